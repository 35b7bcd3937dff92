"""`profile_likelihood` against R, closed forms and direct optimization."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import optimize, special, stats

import pplci
from pplci.report.canvas import create_offscreen_figure
from tests.support import pymc_models as models

THRESHOLD = stats.chi2.ppf(0.95, 1)
TABLE = models.simulate_table()
REFERENCES = pd.read_csv(Path(__file__).parents[1] / "reference" / "profile_intervals.csv")
"""From R 4.2 with MASS, survival and lme4 1.1-31, by the calls in profile_intervals.R."""


def invert_profile(log_likelihood, low, high):
    """The likelihood-ratio interval of a unimodal profile."""
    top = optimize.minimize_scalar(lambda value: -log_likelihood(value), bounds=(low, high), options={"xatol": 1e-10})

    def compute_excess(value):
        return -2 * (top.fun + log_likelihood(value)) - THRESHOLD

    return [optimize.brentq(compute_excess, end, top.x, xtol=1e-12) for end in (low, high)]


def assert_endpoints(result, expected, tolerance=1e-3):
    assert result.converged and len(result.intervals) == 1
    assert result.intervals[0] == pytest.approx(expected, abs=tolerance * (expected[1] - expected[0]))


def build_idata(**draws):
    variables = {name: (("chain", "draw", *"abc"[: values.ndim - 1]), values[None]) for name, values in draws.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


@pytest.mark.parametrize(("name", "variable", "low", "high"), REFERENCES.to_numpy().tolist())
def test_endpoints_equal_those_of_r(name, variable, low, high):
    build = (
        partial(models.build_crossed, is_binary=True) if name == "crossed_binary" else getattr(models, f"build_{name}")
    )
    assert_endpoints(pplci.profile_likelihood(build(TABLE), variable), [low, high])


@pytest.mark.parametrize(
    ("build", "treatment"),
    [
        (models.build_linear_mixed, "integrated out exactly"),
        (models.build_logistic_mixed, "integrated out by adaptive Gauss-Hermite quadrature"),
        (models.build_varying_slopes, "integrated out exactly"),
    ],
)
def test_centered_and_non_centered_effects_agree(build, treatment):
    centered, other = (pplci.profile_likelihood(build(TABLE, is_centered=form), "slope") for form in (True, False))
    assert_endpoints(other, centered.hull, 1e-4)
    assert centered.roles["effects"].startswith(treatment) and other.roles["effects"].startswith(treatment)
    assert centered.roles["slope"] == "maximized, with no prior"


def test_beta_random_effects_give_the_beta_binomial_likelihood():
    successes = np.random.default_rng(0).binomial(20, np.random.default_rng(1).beta(3, 6, 40))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean"), pm.HalfNormal("size", 10)
        pm.Binomial("y", 20, pm.Beta("p", mean * size, (1 - mean) * size, shape=40), observed=successes)

    def compute_profile(mean):
        def compute_cost(size):
            return -stats.betabinom.logpmf(successes, 20, mean * size, (1 - mean) * size).sum()

        return -optimize.minimize_scalar(compute_cost, bounds=(1, 200)).fun

    assert_endpoints(pplci.profile_likelihood(model, "mean"), invert_profile(compute_profile, 0.1, 0.7))


def test_a_latent_random_walk_gives_the_gaussian_marginal_likelihood():
    rng = np.random.default_rng(0)
    series = np.cumsum(rng.normal(0, 0.5, 70)) + rng.standard_normal(70)
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("step"), init_dist=pm.Normal.dist(0, 3), shape=70)
        pm.Normal("y", level, 1, observed=series)

    def compute_profile(step):
        covariance = 9 + step**2 * np.minimum.outer(np.arange(70), np.arange(70)) + np.eye(70)
        return stats.multivariate_normal.logpdf(series, cov=covariance)

    assert_endpoints(pplci.profile_likelihood(model, "step"), invert_profile(compute_profile, 0.01, 3))


def test_a_variance_at_zero_leaves_its_bound_when_the_mean_moves():
    """The eight schools of Rubin (1981)."""
    effects, errors = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        school = pm.Normal("school", pm.Normal("mean", 0, 5), pm.HalfCauchy("sd", 5), shape=8)
        pm.Normal("y", school, errors, observed=effects)
    sds = np.linspace(0, 30, 30_001)[:, None]

    def compute_profile(mean):
        return stats.norm.logpdf(effects, mean, np.hypot(errors, sds)).sum(axis=1).max()

    result = pplci.profile_likelihood(model, "mean")
    assert_endpoints(result, invert_profile(compute_profile, -20, 40))
    assert "'sd' is at a bound" in result.notes[0] and 'method="split"' in result.notes[0]
    assert pplci.profile_likelihood(model, "sd").intervals[0][0] == 0


@pytest.mark.parametrize(("numerator", "denominator"), [(4, 1.2), (4, -1.9), (-3, 0.01), (1, 0.5), (4, 2.2), (0.5, 6)])
def test_a_ratio_gives_fiellers_set(numerator, denominator):
    with pm.Model() as model:
        means = pm.Normal("means", shape=2)
        pm.Deterministic("ratio", means[0] / means[1])
        pm.Normal("y", means, 1, observed=[numerator, denominator])
    roots = np.sort(np.roots([denominator**2 - THRESHOLD, -2 * numerator * denominator, numerator**2 - THRESHOLD]))
    if np.iscomplexobj(roots):
        expected = [(-np.inf, np.inf)]
    else:
        expected = [roots] if denominator**2 > THRESHOLD else [(-np.inf, roots[0]), (roots[1], np.inf)]
    result = pplci.profile_likelihood(model, "ratio")
    assert result.converged
    np.testing.assert_allclose(result.intervals, expected, rtol=1e-3)


def test_bounds_and_transforms_are_respected():
    with pm.Model() as model:
        p, mean = pm.Beta("p", 2, 2), pm.Normal("mean")
        pm.Deterministic("odds", p / (1 - p))
        pm.Deterministic("square", mean**2)
        pm.Binomial("successes", 20, p, observed=0)
        pm.Normal("y", mean, 1, observed=1.0)
        pm.Normal("z", pm.Uniform("bounded", -1, 0.5), 1, observed=1.5)
    upper = 1 - np.exp(-THRESHOLD / 40)
    expected = {
        "p": (0, upper),
        "odds": (0, upper / (1 - upper)),
        "square": (0, (1 + np.sqrt(THRESHOLD)) ** 2),
        "bounded": (1.5 - np.sqrt(1 + THRESHOLD), 0.5),
    }
    for name, endpoints in expected.items():
        result = pplci.profile_likelihood(model, name)
        assert_endpoints(result, endpoints, 1e-4)
        assert (0.5 if name == "bounded" else 0) in result


@pytest.mark.parametrize("seed", range(3))
def test_negative_binomial_counts_without_overdispersion_give_the_poisson_interval(seed):
    table = TABLE.assign(count=np.random.default_rng(seed).binomial(4, special.expit(TABLE["x"] / 3)))
    with pm.Model() as model:
        pm.NegativeBinomial(
            "y", pt.exp(models.build_predictor(table)), pm.HalfCauchy("alpha", 1), observed=table["count"]
        )
    expected = pplci.profile_likelihood(models.build_poisson(table), "slope").hull
    assert_endpoints(pplci.profile_likelihood(model, "slope"), expected)
    assert pplci.profile_likelihood(model, "alpha").hull[1] == np.inf


def test_a_partly_identified_parameter_has_its_identified_set():
    with pm.Model() as model:
        pm.Binomial("y", 10_000, pm.Beta("prevalence", 1, 1) * pm.Uniform("sensitivity", 0.5, 0.9), observed=3000)
    low, high = invert_profile(lambda p: stats.binom.logpmf(3000, 10_000, p), 0.2, 0.4)
    assert_endpoints(pplci.profile_likelihood(model, "prevalence"), [low / 0.9, high / 0.5])


def test_only_unidentified_quantities_are_unbounded():
    with pm.Model() as model:
        first, second = pm.Normal("first"), pm.Normal("second")
        pm.HalfNormal("unused")
        pm.Normal("y", pm.Deterministic("sum", first + second), 2, observed=np.arange(4.0))
    assert pplci.profile_likelihood(model, "first").intervals == [(-np.inf, np.inf)]
    assert pplci.profile_likelihood(model, "unused").intervals == [(0, np.inf)]
    assert_endpoints(pplci.profile_likelihood(model, "sum"), 1.5 + np.sqrt(THRESHOLD) * np.array([-1, 1]))


def test_two_flat_directions_are_no_failure():
    with pm.Model() as model:
        mean = pm.Normal("a") + pm.Normal("b") + pm.HalfNormal("c") * pm.HalfNormal("d") * TABLE["x"].to_numpy()
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=TABLE["grouped"])
    for name, expected in (("a", (-np.inf, np.inf)), ("c", (0, np.inf))):
        result = pplci.profile_likelihood(model, name)
        assert (result.intervals, result.converged) == ([expected], True)


def test_separation_gives_a_one_sided_set():
    x = TABLE["x"].to_numpy()[:30]
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("intercept") + pm.Normal("slope") * x, observed=x > 0)
    ((low, high),) = pplci.profile_likelihood(model, "slope").intervals
    deviance = optimize.minimize_scalar(
        lambda intercept: -2 * special.log_expit(np.sign(x) * (intercept + low * x)).sum()
    )
    assert high == np.inf and deviance.fun == pytest.approx(THRESHOLD, abs=1e-3)


def test_label_switching_gives_an_interval_for_each_component():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        observed = np.append(rng.normal(-4, 1, 50), rng.normal(4, 1, 50))
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 5, shape=2), sigma=1, observed=observed)
    result = pplci.profile_likelihood(model, "mu[0]")
    expected = observed.reshape(2, 50).mean(axis=1, keepdims=True) + np.sqrt(THRESHOLD / 50) * np.array([-1, 1])
    np.testing.assert_allclose(result.intervals, expected, atol=1e-3)
    assert "'y' is a mixture" in result.notes[0]


@pytest.mark.parametrize("seed", [4, 5])
def test_a_model_with_many_maxima_gets_the_highest(seed):
    rng = np.random.default_rng(seed)
    frequency, x = rng.uniform(1, 5.5), np.sort(rng.uniform(0, 10, 80))
    with pm.Model() as model:
        mean = pm.HalfNormal("a") * pt.sin(pm.Uniform("frequency", 0.5, 6) * x + pm.Normal("phase"))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(np.sin(frequency * x + 1), 0.5))
    assert pplci.profile_likelihood(model, "frequency").estimate == pytest.approx(frequency, abs=0.2)


def test_a_nonsmooth_likelihood():
    values = 1e-4 * np.random.default_rng(0).laplace(size=51)
    with pm.Model() as model:
        pm.Laplace("y", pm.Normal("median"), pm.HalfNormal("scale"), observed=values)
    expected = invert_profile(lambda median: -51 * np.log(np.abs(values - median).mean()), -1e-4, 1e-4)
    assert_endpoints(pplci.profile_likelihood(model, "median"), expected)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_units_offsets_and_priors_do_not_matter(unit):
    x, y = 2000 + TABLE["x"].to_numpy(), unit * (500 + TABLE["grouped"].to_numpy())
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("intercept") + pm.Normal("slope", 3, 0.01) * x, pm.HalfNormal("sigma"), observed=y)
    fit = stats.linregress(x, y)
    radius = fit.stderr * np.sqrt(198 * np.expm1(THRESHOLD / 200))
    result = pplci.profile_likelihood(model, "slope")
    assert_endpoints(result, [fit.slope - radius, fit.slope + radius])
    assert (result.estimate, result.standard_error) == pytest.approx((fit.slope, fit.stderr * np.sqrt(0.99)), rel=1e-3)


def test_a_failed_solve_widens_the_set_to_the_support():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfNormal("upper", 20), observed=[1.0, 4.0, 2.5])
    result = pplci.profile_likelihood(model, "upper")
    assert (result.intervals, result.converged) == ([(0, np.inf)], False)
    assert "widened" in str(result)


def test_a_potential_is_likelihood_and_data_are_read_once():
    with pm.Model() as model:
        pm.Potential("fit", -((pm.Data("y", [0.0, 2.0]) - pm.Normal("mean")) ** 2).sum() / 2)
    result = pplci.profile_likelihood(model, "mean")
    pm.set_data({"y": [5.0, 6.0]}, model=model)
    assert result.profile([1, 2]) == pytest.approx([0, 2], abs=1e-6)
    assert result.roles["fit"] == "a potential, counted as likelihood"
    assert pplci.profile_likelihood(model, "mean").estimate == pytest.approx(5.5)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_values_are_integrated_out():
    x, y = TABLE["x"].to_numpy().copy(), TABLE["grouped"].to_numpy()
    x[:60] = np.nan
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * pm.Normal("x", observed=x), 1.5, observed=y)

    def compute_profile(slope):
        return stats.norm.logpdf(y, slope * np.nan_to_num(x), np.hypot(1.5, slope * np.isnan(x))).sum()

    assert_endpoints(pplci.profile_likelihood(model, "slope"), invert_profile(compute_profile, -1, 2))


def test_named_dimensions():
    import pymc.dims as pmd

    with pm.Model(coords={"row": TABLE.index, "level": range(20)}) as model:
        x, w, group, y = (pmd.Data(name, TABLE[name], dims="row") for name in ("x", "w", "group", "intercepts_only"))
        effects = pmd.HalfNormal("group_sd") * pmd.Normal("effects", dims="level")
        mean = pmd.Normal("intercept") + pmd.Normal("slope") * x + pmd.Normal("other") * w + effects.isel(level=group)
        pmd.Normal("y", mean, pmd.HalfNormal("sigma"), observed=y)
    expected = REFERENCES.set_index(["model", "variable"]).loc["linear_mixed", "slope"]
    assert_endpoints(pplci.profile_likelihood(model, "slope"), expected.tolist())


def test_bambi_and_pathmc_models_work_as_they_are():
    import bambi
    import pathmc

    expected = REFERENCES.set_index(["model", "variable"]).loc["linear_mixed"]
    model = bambi.Model("intercepts_only ~ x + w + (1 | group)", TABLE)
    for name, variable in {"x": "slope", "Intercept": "intercept", "1|group_sigma": "group_sd"}.items():
        assert_endpoints(pplci.profile_likelihood(model, name), expected.loc[variable].tolist())
    assert pplci.profile_likelihood(model.backend.model, "x").hull == pplci.profile_likelihood(model, "x").hull

    fit = stats.linregress(TABLE["x"], TABLE["grouped"])
    radius = fit.stderr * np.sqrt(198 * np.expm1(THRESHOLD / 200))
    result = pplci.profile_likelihood(pathmc.model("grouped ~ x\ncost ~ grouped", data=TABLE), "beta_grouped")
    assert_endpoints(result["x"], [fit.slope - radius, fit.slope + radius])


def test_the_split_set_of_a_normal_mean():
    """With the values 2^i, the set's center shows which half it was tested on."""
    values = 2.0 ** np.arange(8)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), 30, observed=values)
    result = pplci.profile_likelihood(model, "mean", method="split", random_seed=3)
    is_tested = (round(2 * sum(result.hull)) >> np.arange(8)) % 2 == 1
    tested, trained = values[is_tested].mean(), values[~is_tested].mean()
    radius = np.sqrt((tested - trained) ** 2 + 2 * np.log(20) * 900 / 4)
    assert is_tested.sum() == 4 and result.estimate == pytest.approx(values.mean())
    assert_endpoints(result, [tested - radius, tested + radius])


def test_an_array_has_a_set_for_each_element():
    with pm.Model(coords={"arm": ["placebo", "drug"], "sex": ["f", "m"]}) as model:
        pm.Normal("y", pm.Normal("mean", dims=("arm", "sex")), 1, observed=[[0, 1], [2, 3]])
    result = pplci.profile_likelihood(model, "mean")
    assert [each.estimate for each in result] == pytest.approx([0, 1, 2, 3], abs=1e-6)
    assert result[2] is result[1, 0] is result["drug, f"] is result["mean[drug, f]"]
    for name in ("mean[drug, f]", "mean[1,0]"):
        assert_endpoints(pplci.profile_likelihood(model, name), result[2].hull)
    assert result.to_frame()["name"][3] == "mean[drug, m]" and "[1.04, 4.96]" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["sets"][0]["intervals"] == [list(result[0].hull)]
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize(
    ("name", "sd", "expected"),
    [("mean", 1, "little rests on the prior"), ("mean", 0.5, "50% as wide"), ("unused", 1, "rests on the prior.")],
)
@pytest.mark.parametrize("method", ["lrt", "split"])
def test_the_text_and_plot_say_what_rests_on_the_prior(name, sd, expected, method):
    with pm.Model() as model:
        pm.Normal("unused")
        pm.Normal("y", pm.Normal("mean"), 2, observed=[-1, 1, -1, 1])
    idata = build_idata(**{name: stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1], 0, sd)})
    result = pplci.profile_likelihood(model, name, method=method, idata=idata)
    assert expected in " ".join(str(result).split())
    assert result.credible_interval == pytest.approx((-1.96 * sd, 1.96 * sd), abs=0.01)
    assert result.intervals == pplci.profile_likelihood(model, name, method=method).intervals
    ax = result.plot_profile(ax=create_offscreen_figure())
    assert ax.get_xlabel() == name and "posterior" in ax.get_legend_handles_labels()[1]


def declare_discrete_latent():
    pm.Normal("y", pm.Normal("b") * pm.Bernoulli("state", 0.5, shape=3), observed=[1, 2, 3])


def declare_simulator():
    pm.Simulator("state", lambda rng, mean, size: rng.normal(mean, size=size), pm.Normal("b"), observed=[1.0, 2.0])


def declare_step_function():
    pm.Normal("y", pt.switch(np.arange(9) < pm.Uniform("state", 0, 9), 0, pm.Normal("b")), observed=np.arange(9.0))


def declare_autoregression():
    pm.AR("state", pm.Normal("b", shape=1), init_dist=pm.Normal.dist(), observed=TABLE["x"].to_numpy())


def declare_lagged_regression():
    series = TABLE["x"].to_numpy()
    pm.Normal("state", pm.Normal("b") * series[:-2], observed=series[2:])


def declare_factor_model():
    pm.Normal("y", pm.Normal("state", shape=(5, 1)) * pm.Normal("b", shape=3), observed=np.ones((5, 3)))


def declare_scaled_random_walk():
    walk = pm.GaussianRandomWalk("state", init_dist=pm.Normal.dist(), shape=5)
    pm.Normal("y", pm.HalfNormal("b") * (walk - walk.mean()), observed=np.arange(5))


def declare_effects_under_laplace_errors():
    effects = pm.Normal("state", 0, pm.HalfNormal("b"), shape=20)
    pm.Laplace("y", effects[TABLE["group"].to_numpy()], 1, observed=TABLE["grouped"])


def declare_horseshoe():
    weights = pm.Normal("state", shape=2) * pm.HalfCauchy("local", 1, shape=2)
    pm.Normal("y", pm.Normal("b") + TABLE[["x", "w"]].to_numpy() @ weights, observed=TABLE["grouped"])


@pytest.mark.parametrize(
    ("declare", "advice"),
    [
        (declare_discrete_latent, "pm.Mixture"),
        (declare_simulator, "log density"),
        (declare_step_function, "sigmoid"),
        (declare_autoregression, "method='lrt'"),
        (declare_lagged_regression, "method='lrt'"),
        (declare_factor_model, "random_effects"),
        (declare_horseshoe, "random_effects"),
        (declare_scaled_random_walk, "random_effects"),
        (declare_effects_under_laplace_errors, "smooth distribution"),
    ],
)
def test_a_refusal_names_the_variable_and_the_way_forward(declare, advice):
    with pm.Model() as model:
        declare()
    with pytest.raises(pplci.PplciError, match="'state'") as caught:
        pplci.profile_likelihood(model, "b", method="split" if "lrt" in advice else "lrt")
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"var_name": "slop"}, "Did you mean 'slope'"),
        ({"var_name": "y"}, "no free variable or Deterministic 'y'"),
        ({"var_name": "effects"}, "integrated out as a random effect"),
        ({"random_effects": ["efects"]}, "Did you mean 'effects'"),
        ({"method": "dual"}, "no method 'dual'"),
        ({"alpha": 95}, "alpha must lie"),
        ({"model": "y ~ x"}, "must be a pm.Model"),
        ({"idata": build_idata(other=np.zeros(5))}, "no posterior draws of 'slope'"),
        ({"method": "split"}, "link all rows"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.profile_likelihood(**{"model": models.build_crossed(TABLE), "var_name": "slope", **arguments})


def test_random_effects_overrides_the_recognition():
    result = pplci.profile_likelihood(models.build_linear_mixed(TABLE), "slope", random_effects=[])
    design = np.column_stack((TABLE[["x", "w"]], np.eye(20)[TABLE["group"]]))
    assert result.estimate == pytest.approx(np.linalg.lstsq(design, TABLE["intercepts_only"])[0][0], abs=1e-5)
    assert result.roles["group_sd"] == "not in the likelihood"
