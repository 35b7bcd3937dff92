"""Each family's likelihood, mean, quadrature and draws against SciPy and PyMC."""

import pickle
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pplci
from pplci.model.families import UPPER_BOUND, resolve_family
from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler

PREDICTOR, SCALE = 0.4, 1.5
MEAN, PROBABILITY = np.exp(PREDICTOR), special.expit(PREDICTOR)
COUNTS = np.arange(200)


def build_finite(values, probabilities):
    return stats.rv_discrete(values=(values, probabilities / np.sum(probabilities)))


def inflate_zeros(counts, psi):
    return build_finite(COUNTS, psi * counts.pmf(COUNTS) + (1 - psi) * (COUNTS == 0))


def build_ordinal(cdf):
    return build_finite([1, 2, 4, 5], np.diff([0, *cdf(np.array([0, 0.5, 2.0]) - PREDICTOR), 1]))


class Case(NamedTuple):
    family: object
    shape: dict
    reference: object


NEGATIVE_BINOMIAL = stats.nbinom(3, 3 / (3 + MEAN))
GAPS = {"gap[1]": 0.5, "gap[2]": 1.5}
NAMED = {
    "normal": ({}, stats.norm(PREDICTOR, SCALE)),
    "laplace": ({}, stats.laplace(PREDICTOR, SCALE)),
    "student-t": ({"nu": 7.0}, stats.t(7, PREDICTOR, SCALE)),
    "logistic": ({}, stats.logistic(PREDICTOR, SCALE)),
    "binary": ({}, stats.bernoulli(PROBABILITY)),
    "count": ({}, stats.poisson(MEAN)),
    "negative-binomial": ({"alpha": 3.0}, NEGATIVE_BINOMIAL),
    "gamma": ({"alpha": 0.7}, stats.gamma(0.7, scale=MEAN / 0.7)),
    "lognormal": ({"sigma": 0.8}, stats.lognorm(0.8, scale=MEAN)),
    "weibull": ({"alpha": 1.7}, stats.weibull_min(1.7, scale=MEAN)),
    "beta": ({"nu": 4.0}, stats.beta(4 * PROBABILITY, 4 * (1 - PROBABILITY))),
    "zero-inflated-poisson": ({"psi": 0.6}, inflate_zeros(stats.poisson(MEAN), 0.6)),
    "zero-inflated-negative-binomial": ({"psi": 0.6, "alpha": 3.0}, inflate_zeros(NEGATIVE_BINOMIAL, 0.6)),
}
CASES = {name: Case(resolve_family(name), *rest) for name, rest in NAMED.items()} | {
    "binomial": Case(pplci.Binomial(7), {}, stats.binom(7, PROBABILITY)),
    "ordinal": Case(pplci.Ordinal([1, 2, 4, 5]), GAPS, build_ordinal(special.expit)),
    "ordinal-probit": Case(pplci.Ordinal([1, 2, 4, 5], "probit"), GAPS, build_ordinal(special.ndtr)),
    "categorical": Case(
        resolve_family("categorical").with_levels(["a", "b", "c"]),
        {"logit[c]": -1.0},
        build_finite([0, 1, 2], np.exp([0, PREDICTOR, -1])),
    ),
    "probit": Case(pplci.Family("binary", "probit"), {}, stats.bernoulli(special.ndtr(PREDICTOR))),
    "wald": Case(pplci.Family(pm.Wald), {"lam": 3.0}, stats.invgauss(MEAN / 3, scale=3)),
    "half-normal": Case(pplci.Family(pm.HalfNormal), {}, stats.halfnorm(scale=MEAN)),
    "geometric": Case(pplci.Family("Geometric"), {}, stats.geom(PROBABILITY)),
    "log-logistic": Case(
        pplci.Family(lambda median, s: pt.exp(pm.Logistic.dist(pt.log(median), s))),
        {"s": 0.1},
        stats.fisk(10, scale=MEAN),
    ),
    "function": Case(
        pplci.Family(lambda median, sigma: pm.LogNormal.dist(pt.log(median), sigma)),
        {"sigma": 0.05},
        stats.lognorm(0.05, scale=MEAN),
    ),
}


def evaluate(tensor):
    with disable_compiler():
        return compile_graph([], [pt.as_tensor(tensor)])()[0]


def build_arguments(shape, size=()):
    return np.full(size, PREDICTOR), np.float64(SCALE), {key: np.float64(value) for key, value in shape.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_log_likelihood_equals_that_of_pymc_and_scipy(name):
    family, shape, reference = CASES[name]
    observed, arguments = reference.rvs(size=20, random_state=0) * 1.0, build_arguments(shape, 20)
    expected = reference.logpmf(observed) if family.discrete else reference.logpdf(observed)
    distribution = family.distribution(*arguments)
    pymc_log_density = pm.logp(distribution, family.encode(observed).astype(distribution.dtype))
    np.testing.assert_allclose(evaluate(family.build_log_likelihood(observed, *arguments)), expected, rtol=1e-7)
    np.testing.assert_allclose(evaluate(pymc_log_density), expected, rtol=1e-7)
    np.testing.assert_array_equal(family.decode(family.encode(observed)), observed)


@pytest.mark.parametrize("name", CASES)
def test_draws_and_the_unit_variance_match_the_distribution(name):
    family, shape, reference = CASES[name]
    draws = family.draw(np.random.default_rng(0), *build_arguments(shape, 20_000))
    quantiles = reference.ppf([0.05, 0.3, 0.5, 0.7, 0.95])
    # About four binomial standard errors.
    np.testing.assert_allclose((draws[:, None] <= quantiles).mean(axis=0), reference.cdf(quantiles), atol=0.015)
    if (unit_variance := family.compute_unit_variance(shape)) is not None:
        assert unit_variance * SCALE**2 == pytest.approx(reference.var())


@pytest.mark.parametrize("name", CASES)
def test_the_mean_and_the_quadrature_match_the_moments(name):
    family, shape, reference = CASES[name]
    arguments = build_arguments(shape)
    rule = map(pt.as_tensor, family.build_rule(32, 10))
    values, weights = map(evaluate, family.build_quadrature(*rule, *arguments))
    assert evaluate(family.build_mean(*arguments)) == pytest.approx(reference.mean(), rel=1e-5)
    assert np.average(values**2, weights=weights) == pytest.approx(reference.moment(2), rel=1e-4)


def test_a_hurdle_gamma_has_an_atom_at_zero():
    family, positive = resolve_family("hurdle-gamma"), stats.gamma(2, scale=MEAN / 2)
    arguments, observed = build_arguments({"psi": 0.6, "alpha": 2.0}), np.array([0.0, 0.3, 4.0])
    expected = [np.log(0.4), *(np.log(0.6) + positive.logpdf(observed[1:]))]
    np.testing.assert_allclose(evaluate(family.build_log_likelihood(observed, *arguments)), expected)
    np.testing.assert_allclose(evaluate(pm.logp(family.distribution(*arguments), observed)), expected)
    rule = map(pt.as_tensor, family.build_rule(32, 0))
    values, weights = map(evaluate, family.build_quadrature(*rule, *arguments))
    assert np.average(values == 0, weights=weights) == pytest.approx(0.4, rel=1e-6)
    assert np.average(values, weights=weights) == pytest.approx(evaluate(family.build_mean(*arguments)), rel=1e-6)
    assert evaluate(family.build_mean(*arguments)) == pytest.approx(0.6 * MEAN)


def test_a_censored_value_contributes_its_survival_probability():
    family, reference = pplci.Censored("weibull", event="died"), NAMED["weibull"][1]
    arguments, observed = build_arguments({"alpha": 1.7, UPPER_BOUND: [np.inf, 2.0]}), np.array([1.0, 2.0])
    expected = [reference.logpdf(1), reference.logsf(2)]
    np.testing.assert_allclose(evaluate(family.build_log_likelihood(observed, *arguments)), expected)
    assert family.build_mean(*arguments) == pytest.approx(reference.mean())


def test_noise_that_wraps_a_censored_distribution_is_censored():
    noise = pplci.Noise(lambda mu, sigma: pm.Censored.dist(pm.Normal.dist(mu, sigma), lower=None, upper=30))
    family = resolve_family(noise)
    assert family.options == {"upper": 30}
    log_density = family.build_log_likelihood(np.array([40.0]), *build_arguments({}))
    assert evaluate(log_density) == pytest.approx(stats.norm(PREDICTOR, SCALE).logpdf(40))


def test_noise_that_is_truncated_far_from_zero_is_refused():
    noise = pplci.Noise(lambda mu, sigma: pm.TruncatedNormal.dist(mu, sigma, upper=500))
    with pytest.raises(pplci.ModelError, match="not a location-scale"):
        resolve_family(noise)


@pytest.mark.parametrize(
    "distribution, expected",
    [
        (pm.Poisson, "poisson"),
        (pm.Bernoulli, "bernoulli"),
        (pm.Gamma, "gamma"),
        (pm.OrderedLogistic, "ordinal"),
        (pm.Logistic, "Logistic"),
        (pm.Exponential, "Exponential(scale=log)"),
        (pm.Wald, "Wald(mu=log, lam)"),
    ],
)
def test_a_pymc_distribution_gets_its_usual_link(distribution, expected):
    assert resolve_family(distribution).name == expected


@pytest.mark.parametrize(
    "declare, message",
    [
        (lambda: pplci.Family(pm.Wald, "logarithm"), "no link 'logarithm'"),
        (lambda: pplci.Family(pm.Wald, shape=2), "no argument 'shape'"),
        (lambda: pplci.Family("Wold"), "no distribution 'Wold'"),
        (lambda: pplci.Family(pm.Binomial), "Name its parameters"),
        (lambda: pplci.Censored("normal"), "needs lower"),
        (lambda: pplci.Censored("binary", upper=1), "cannot be censored"),
        (lambda: pplci.Binomial(2.5), "whole number"),
        (lambda: pplci.Ordinal(["a", "a"]), "distinct levels"),
    ],
)
def test_an_invalid_family_is_refused(declare, message):
    with pytest.raises(pplci.ModelError, match=message):
        declare()


@pytest.mark.parametrize("name", [*NAMED, "any", "ordinal", "categorical"])
def test_a_named_family_keeps_its_identity_when_pickled(name):
    assert pickle.loads(pickle.dumps(resolve_family(name))) is resolve_family(name)


def test_a_custom_family_survives_pickling():
    noise = pplci.Noise("StudentT", nu=4)
    restored = pickle.loads(pickle.dumps(noise))
    assert (restored.name, restored.fixed_arguments, restored.is_named) == ("StudentT", {"nu": 4}, False)
    for family in (pplci.Ordinal(["low", "high"]), pplci.Binomial("n"), pplci.Censored("gamma", upper=3)):
        assert pickle.loads(pickle.dumps(family)) == family


def test_the_text_from_which_studies_derive_seeds_is_stable():
    model = pplci.Model("x -> y", noise={"y": "logistic"}, mechanisms={"y": "a * x"})
    assert repr([model.get_node("x", ())[:4], model.get_node("y", ["x"])[:4]]) == (
        "[('x', (), Linear(intercept=True), normal), ('y', ('x',), Formula('a * x'), Logistic)]"
    )


def test_the_derivatives_of_a_censored_gamma_in_its_shape_equal_finite_differences():
    alpha, family = pt.dscalar(), pplci.Censored("gamma", upper=2)
    with disable_compiler():
        value = family.build_log_likelihood(np.array([2.0]), PREDICTOR, 1.0, {"alpha": alpha, UPPER_BOUND: 2.0})[0]
        first = pt.grad(value, alpha)
        derivatives = compile_graph([alpha], [value, first, pt.grad(first, alpha)])(1.7)
    shapes, step = 1.7 + np.array([-1e-3, 0, 1e-3]), 1e-3
    low, middle, high = stats.gamma(shapes, scale=MEAN / shapes).logsf(2)
    np.testing.assert_allclose(
        derivatives, [middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2], rtol=1e-4
    )
