"""`profile_likelihood` on models of the kinds in PyMC's example gallery, with simulated data.

Run `python -m tests.audits.pymc_gallery [word ...]`. It prints each set beside the true value.
"""

import time
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit, ndtr

import pplci
from tests.audits import arguments

GALLERY = {}


def register_model(variable, truth):
    def add_model(declare):
        GALLERY[declare.__name__.removeprefix("declare_")] = declare, variable, truth

    return add_model


def build_line(x):
    return pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * x


@register_model("lift", 0.25)
def declare_ab_test(rng):
    rates = pm.Beta("rates", 100, 100, shape=2)
    pm.Deterministic("lift", rates[1] / rates[0] - 1)
    pm.Binomial("y", 2000, rates, observed=rng.binomial(2000, [0.2, 0.25]))


@register_model("effect_size", 0.5)
def declare_two_group_student_t(rng):
    means, sds, nu = (
        pm.Normal("means", 100, 10, shape=2),
        pm.Uniform("sds", 0.1, 10, shape=2),
        pm.Exponential("nu", 1 / 29),
    )
    pm.Deterministic("effect_size", (means[0] - means[1]) / pt.sqrt((sds**2).mean()))
    for index, mean in enumerate((101, 100)):
        pm.StudentT(
            f"y{index}", nu + 1, mu=means[index], lam=sds[index] ** -2, observed=mean + 2 * rng.standard_t(4, 60)
        )


@register_model("indirect", 0.3)
def declare_mediation(rng):
    x = rng.normal(size=100)
    m = 0.5 * x + rng.normal(size=100)
    first, second = pm.Normal("first"), pm.Normal("second")
    mediator = pm.Normal("m", first * pm.Data("x", x), pm.HalfCauchy("m_sd", 1), observed=m)
    pm.Normal("y", build_line(x) + second * mediator, pm.HalfCauchy("y_sd", 1), observed=0.6 * m + rng.normal(size=100))
    pm.Deterministic("indirect", first * second)


@register_model("ld50", 0.4)
def declare_bioassay(rng):
    dose, intercept, slope = np.linspace(-1, 1, 6), pm.Normal("intercept", 0, 10), pm.Normal("slope", 0, 10)
    pm.Deterministic("ld50", -intercept / slope)
    pm.Binomial("y", 8, pm.math.invlogit(intercept + slope * dose), observed=rng.binomial(8, expit(3 * (dose - 0.4))))


@register_model("slope", 1)
def declare_quantile_regression(rng):
    x = rng.normal(size=200)
    pm.AsymmetricLaplace("y", mu=build_line(x), b=pm.HalfCauchy("scale", 1), q=0.9, observed=x + rng.normal(size=200))


@register_model("slope", 1)
def declare_truncated_regression(rng):
    x = rng.normal(size=600)
    y = x + rng.normal(size=600)
    is_kept = np.abs(y) < 1.5
    pm.TruncatedNormal("y", build_line(x[is_kept]), pm.HalfNormal("sd"), lower=-1.5, upper=1.5, observed=y[is_kept])


@register_model("slope", 0.5)
def declare_hurdle_lognormal(rng):
    x = rng.normal(size=400)
    observed = (rng.random(400) < 0.7) * rng.lognormal(0.5 * x, 0.6)
    pm.HurdleLogNormal("y", pm.Beta("psi", 1, 1), build_line(x), pm.HalfNormal("sd"), observed=observed)


@register_model("log_hazard_ratio", 0.7)
def declare_piecewise_exponential_survival(rng):
    x = rng.integers(0, 2, 150)
    times, starts = rng.exponential(3 / np.exp(0.7 * x))[:, None], np.arange(8)
    exposure = np.clip(times - starts, 0, 1)
    rate = pt.outer(pt.exp(pm.Normal("log_hazard_ratio", 0, 1000) * x), pm.Gamma("baseline", 0.01, 0.01, shape=8))
    pm.Poisson("y", exposure * rate, observed=(times > starts) & (times <= starts + 1))


@register_model("slope", 0.5)
def declare_weibull_survival_with_a_potential(rng):
    x = rng.normal(size=300)
    times = np.exp(1 + 0.5 * x) * rng.weibull(1.5, 300)
    shape, scale, is_event = pm.HalfNormal("shape", 5), pt.exp(build_line(x)), times < 4
    pm.Weibull("y", shape, scale[is_event], observed=times[is_event])
    pm.Potential("censored", -((4 / scale[~is_event]) ** shape))


@register_model("concentration", 10)
def declare_dirichlet_multinomial(rng):
    counts = rng.multinomial(50, rng.dirichlet(10 * np.array([0.4, 0.3, 0.2, 0.1]), 30))
    alpha = pm.Dirichlet("fractions", np.ones(4)) * pm.LogNormal("concentration", 1, 1)
    pm.DirichletMultinomial("y", 50, alpha, observed=counts)


@register_model("price", -1)
def declare_discrete_choice(rng):
    prices = rng.normal(size=(400, 3))
    utility = pt.concatenate([pm.Normal("constants", shape=2), [0]]) + pm.Normal("price") * prices
    pm.Categorical("y", pm.math.softmax(utility, axis=1), observed=np.argmax(rng.gumbel(-prices), axis=1))


@register_model("floor", -0.7)
def declare_radon_with_a_group_level_predictor(rng):
    county, floor, uranium = rng.integers(0, 85, 900), rng.integers(0, 2, 900), rng.normal(size=85)
    intercepts = pm.Normal("county", build_line(uranium), pm.HalfCauchy("county_sd", 5), shape=85)
    observed = (1.5 + 0.7 * uranium + rng.normal(0, 0.2, 85))[county] - 0.7 * floor + rng.normal(0, 0.7, 900)
    pm.Normal("y", intercepts[county] + pm.Normal("floor") * floor, pm.Uniform("sd", 0, 100), observed=observed)


@register_model("school_sd", 0.7)
def declare_nested_levels(rng):
    school, room = np.repeat(np.arange(30), 4), np.repeat(np.arange(120), 5)
    schools = pm.Normal("schools", pm.Normal("mean"), pm.HalfNormal("school_sd"), shape=30)
    rooms = pm.Normal("rooms", schools[school], pm.HalfNormal("room_sd"), shape=120)
    observed = rng.normal(rng.normal(rng.normal(0, 0.7, 30)[school], 0.5)[room])
    pm.Normal("y", rooms[room], pm.HalfNormal("sd"), observed=observed)


@register_model("home", 0.2)
def declare_rugby(rng):
    (home, away), strength = rng.integers(0, 6, (2, 60)), rng.normal(0, 0.3, (2, 6))
    attack, defense = (pm.Normal(name, 0, pm.HalfNormal(f"{name}_sd", 2), shape=6) for name in ("attack", "defense"))
    attack, defense, base = attack - attack.mean(), defense - defense.mean(), pm.Normal("base", 3)
    for name, first, second, advantage, true in (("y0", home, away, pm.Normal("home"), 3.2), ("y1", away, home, 0, 3)):
        observed = rng.poisson(np.exp(true + strength[0, first] + strength[1, second]))
        pm.Poisson(name, pt.exp(base + advantage + attack[first] + defense[second]), observed=observed)


@register_model("ability_sd", 1.2)
def declare_item_response(rng):
    observed = rng.random((150, 8)) < expit(rng.normal(0, 1.2, (150, 1)) - np.linspace(-1, 1, 8))
    ability = pm.Normal("ability", shape=(150, 1)) * pm.HalfNormal("ability_sd")
    pm.Bernoulli("y", logit_p=ability - pm.Normal("difficulty", 0, 2, shape=8), observed=observed)


@register_model("slope", 1)
def declare_errors_in_variables(rng):
    x = rng.normal(size=100)
    true_x = pm.Normal("true_x", pm.Normal("x_mean"), pm.HalfNormal("x_sd"), shape=100)
    pm.Normal("x", true_x, 0.5, observed=rng.normal(x, 0.5))
    pm.Normal("y", build_line(true_x), pm.HalfNormal("sd"), observed=rng.normal(x))


@register_model("weights[0]", 1 / 3)
def declare_gaussian_mixture(rng):
    means = pm.Normal("means", [-1, 1], 5, transform=pm.distributions.transforms.ordered)
    observed = np.where(rng.random(300) < 1 / 3, rng.normal(-2, 1, 300), rng.normal(2, 0.7, 300))
    pm.NormalMixture("y", pm.Dirichlet("weights", [1, 1]), means, pm.HalfNormal("sds", shape=2), observed=observed)


@register_model("root_corr[0, 1]", 0.5)
def declare_lkj_covariance(rng):
    root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    observed = rng.multivariate_normal([0, 1], [[1, 1], [1, 4]], 200)
    pm.MvNormal("y", pm.Normal("means", shape=2), chol=root, observed=observed)


@register_model("noise", 0.3)
def declare_marginal_gaussian_process(rng):
    x, covariance = (
        np.linspace(0, 10, 60),
        pm.HalfCauchy("eta", 5) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1)),
    )
    observed = rng.normal(np.sin(x), 0.3)
    pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", x[:, None], observed, pm.HalfCauchy("noise", 5))


@register_model("noise", 0.3)
def declare_hilbert_space_gaussian_process(rng):
    x, covariance = (
        np.linspace(0, 10, 200),
        pm.HalfNormal("eta", 5) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1)),
    )
    mean = pm.gp.HSGP(m=[20], c=2, cov_func=covariance).prior("f", X=x[:, None])
    pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rng.normal(np.sin(x), 0.3))


@register_model("step", 0.1)
def declare_stochastic_volatility(rng):
    start = pm.Normal.dist(0, 100)
    volatility = pm.GaussianRandomWalk("volatility", sigma=pm.Exponential("step", 10), init_dist=start, shape=400)
    observed = np.exp(np.cumsum(rng.normal(0, 0.1, 400))) * rng.standard_t(8, 400)
    pm.StudentT("y", pm.Exponential("nu", 0.1), lam=pt.exp(-2 * volatility), observed=observed)


@register_model("arch", 0.3)
def declare_garch(rng):
    series, sd = np.zeros(300), 1.0
    for index in range(1, 300):
        sd = np.sqrt(0.2 + 0.3 * series[index - 1] ** 2 + 0.5 * sd**2)
        series[index] = sd * rng.normal()
    pm.GARCH11("y", pm.HalfNormal("constant"), pm.Uniform("arch"), pm.Uniform("persistence"), 1.0, observed=series)


@register_model("rate", 0.3)
def declare_logistic_growth_by_scan(rng):
    def advance_size(size, rate, capacity):
        return size + rate * size * (1 - size / capacity)

    sizes = [0.5]
    for _ in range(30):
        sizes.append(advance_size(sizes[-1], 0.3, 10))
    parameters, start = [pm.HalfNormal("rate"), pm.LogNormal("capacity", 2)], pt.as_tensor(np.float64(0.5))
    path = pytensor.scan(advance_size, outputs_info=start, non_sequences=parameters, n_steps=30, return_updates=False)
    pm.LogNormal("y", pt.log(path), pm.HalfNormal("sd"), observed=rng.lognormal(np.log(sizes[1:]), 0.1))


@register_model("angle_sd", 0.027)
def declare_golf_putting(rng):
    angles = np.arcsin(0.107 / np.arange(2, 21))
    success = 2 * pm.math.invprobit(angles / pm.HalfNormal("angle_sd")) - 1
    pm.Binomial("y", 300, success, observed=rng.binomial(300, 2 * ndtr(angles / 0.027) - 1))


@register_model("frequency", 2.3)
def declare_sinusoid(rng):
    x = np.sort(rng.uniform(0, 10, 80))
    mean = pm.HalfNormal("amplitude") * pt.sin(pm.Uniform("frequency", 0.5, 6) * x + pm.Normal("phase"))
    pm.Normal("y", mean, pm.HalfNormal("sd"), observed=rng.normal(np.sin(2.3 * x + 1), 0.5))


@register_model("knot", 30)
def declare_broken_stick(rng):
    x = np.arange(100.0)
    mean = build_line(pt.maximum(x - pm.Uniform("knot", 0, 100), 0))
    pm.Normal("y", mean, pm.HalfNormal("sd"), observed=rng.normal(0.1 * np.maximum(x - 30, 0)))


@register_model("rates[0]", 3)
def declare_discrete_switchpoint(rng):
    is_early, rates = np.arange(100) < pm.DiscreteUniform("year", 0, 99), pm.Exponential("rates", 1, shape=2)
    pm.Poisson("y", pt.switch(is_early, rates[0], rates[1]), observed=rng.poisson(np.repeat([3, 1], [30, 70])))


@register_model("upper", 5)
def declare_uniform_endpoint(rng):
    pm.Uniform("y", 0, pm.HalfNormal("upper", 20), observed=rng.uniform(0, 5, 50))


def main():
    warnings.simplefilter("ignore", DeprecationWarning)
    for name in arguments.select_names(GALLERY):
        declare, variable, truth = GALLERY[name]
        with pm.Model() as model:
            declare(np.random.default_rng(0))
        start = time.process_time()
        try:
            result = pplci.profile_likelihood(model, variable)
            outcome = result.text + " (widened after a failure)" * (not result.converged)
        except pplci.PplciError as error:
            outcome = f"refused: {error}"
        print(f"{name:38}{variable} = {truth:.3g}: {outcome} in {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
