"""The compiled log density against PyMC models that are written by hand, at the same arbitrary parameter values."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit

import pplci
from pplci.compiler.layout import Layout
from pplci.compiler.pymc_model import CompiledModel, Purpose
from pplci.numerics.pytensor_interpreter import compile_graph

ROW_COUNT = 40
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, ROW_COUNT))
POSITIVE, COUNTS, LEVELS = RNG.gamma(2, size=ROW_COUNT), RNG.poisson(1.5, ROW_COUNT), np.arange(ROW_COUNT) % 4
IS_EVENT, SITES = RNG.random(ROW_COUNT) < 0.7, np.arange(ROW_COUNT) % 5
ETA = 0.2 + 0.5 * X - 0.3 * Z
MEAN = np.exp(ETA)
# By family: `noise`, the outcome, its other parameters, and the hand-written distribution.
FAMILIES = {
    "normal": ("normal", Z + POSITIVE, {}, lambda: pm.Normal.dist(ETA, 1.0)),
    "student-t": ("student-t", Z + POSITIVE, {"nu": 4.0}, lambda: pm.StudentT.dist(4.0, mu=ETA, sigma=1.0)),
    "binary": ("binary", COUNTS % 2, {}, lambda: pm.Bernoulli.dist(logit_p=ETA)),
    "poisson": (pm.Poisson, COUNTS, {}, lambda: pm.Poisson.dist(MEAN)),
    "negative-binomial": ("negative-binomial", COUNTS, {"alpha": 3.0}, lambda: pm.NegativeBinomial.dist(MEAN, 3.0)),
    "gamma": ("gamma", POSITIVE, {"alpha": 3.0}, lambda: pm.Gamma.dist(mu=MEAN, sigma=MEAN / 3**0.5)),
    "lognormal": ("lognormal", POSITIVE, {"sigma": 0.7}, lambda: pm.LogNormal.dist(ETA, 0.7)),
    "weibull": ("weibull", POSITIVE, {"alpha": 1.5}, lambda: pm.Weibull.dist(1.5, MEAN)),
    "beta": ("beta", expit(POSITIVE - 2), {"nu": 6.0}, lambda: pm.Beta.dist(6 * expit(ETA), 6 * expit(-ETA))),
    "binomial": (pplci.Binomial(9), COUNTS, {}, lambda: pm.Binomial.dist(9, logit_p=ETA)),
    "ordinal": (
        "ordinal",
        LEVELS,
        {"gap[1]": 0.8, "gap[2]": 1.2},
        lambda: pm.OrderedLogistic.dist(ETA, np.array([0.0, 0.8, 2.0])),
    ),
    "zero-inflated-poisson": (
        "zero-inflated-poisson",
        COUNTS,
        {"psi": 0.6},
        lambda: pm.ZeroInflatedPoisson.dist(0.6, MEAN),
    ),
    "zero-inflated-negative-binomial": (
        "zero-inflated-negative-binomial",
        COUNTS,
        {"psi": 0.6, "alpha": 3.0},
        lambda: pm.ZeroInflatedNegativeBinomial.dist(0.6, MEAN, 3.0),
    ),
    "hurdle-gamma": (
        "hurdle-gamma",
        POSITIVE * IS_EVENT,
        {"psi": 0.6, "alpha": 3.0},
        lambda: pm.HurdleGamma.dist(0.6, 3.0, 3.0 / MEAN),
    ),
    "censored": (
        pplci.Censored("weibull", event="event"),
        POSITIVE,
        {"alpha": 1.5},
        lambda: pm.Censored.dist(pm.Weibull.dist(1.5, MEAN), None, np.where(IS_EVENT, np.inf, POSITIVE)),
    ),
    "custom": (
        pplci.Family("Wald", {"mu": "log", "lam": "log"}),
        POSITIVE,
        {"lam": 2.0},
        lambda: pm.Wald.dist(MEAN, 2.0),
    ),
}


def evaluate(tensor):
    return compile_graph([], [tensor])()[0]


def compute_log_densities(frame, model, names, weights, intercepts, other_values, **options):
    """Return the log density of the variables `names`, in the conditioned model and in the one that NUTS samples."""
    problem = pplci.Question.pose(pplci.Dataset(frame, **options), [], model).problem.with_varying_intercepts()
    layout, totals = Layout(problem), []
    components = layout.list_levels(range(len(layout.nodes)))
    values = {
        "weight": [weights.get(label, 0.0) for label in layout.build_coords(range(len(layout.nodes)))["edge"]],
        "level": [
            intercepts.get(each.label, 0.0) + sum(weights.get(w.label, 0.0) * w.location for w in each.weights)
            for each in components
        ],
        "variance": np.ones(len(layout.list_variances(range(len(layout.nodes))))),
        **other_values,
    }
    for purpose in (Purpose.CONDITIONED, Purpose.SAMPLING):
        compiled = pm.model.transform.conditioning.remove_value_transforms(CompiledModel(layout, purpose).model)
        function = compile_graph(compiled.value_vars, [compiled.logp([compiled[name] for name in names])])
        totals.append(float(function(*(values[variable.name] for variable in compiled.value_vars))[0]))
    return totals


WEIGHTS, INTERCEPTS = {"x -> y": 0.5, "z -> y": -0.3}, {"y": 0.2}


@pytest.mark.filterwarnings("ignore:.*looks like intervention codes")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_hand_written_density(family):
    noise, outcome, shape, build_distribution = FAMILIES[family]
    frame = pd.DataFrame({"x": X, "z": Z, "y": outcome, "event": IS_EVENT.astype(int)})
    values = {f"y.{name}": value for name, value in shape.items()}
    actual = compute_log_densities(
        frame, pplci.Model("y ~ x + z", noise={"y": noise}), ["y"], WEIGHTS, INTERCEPTS, values
    )
    assert actual == pytest.approx([evaluate(pm.logp(build_distribution(), outcome).sum())] * 2, rel=1e-7)


def test_a_categorical_node_has_a_predictor_for_each_level():
    frame = pd.DataFrame({"x": X, "z": Z, "y": np.array(list("abca"))[LEVELS]})
    model = pplci.Model("y ~ x + z", noise={"y": "categorical"})
    weights, intercepts = WEIGHTS | {"x -> y.logit[c]": -1.0}, INTERCEPTS | {"y.logit[c]": 0.4}
    distribution = pm.Categorical.dist(logit_p=np.column_stack((0 * X, ETA, 0.4 - X)))
    expected = evaluate(pm.logp(distribution, LEVELS % 3).sum())
    assert compute_log_densities(frame, model, ["y"], weights, intercepts, {}) == pytest.approx([expected] * 2)


def test_interactions_offsets_and_a_predicted_scale():
    frame = pd.DataFrame({"x": X, "z": Z, "t": POSITIVE, "y": Z + COUNTS})
    model = pplci.Model("y ~ x * z + offset(log(t)); sigma(y) ~ x")
    weights, intercepts = WEIGHTS | {"x:z -> y": 0.7, "x -> y.scale": 0.3}, INTERCEPTS | {"y.scale": -0.1}
    expected = stats.norm.logpdf(frame.y, ETA + 0.7 * X * Z + np.log(POSITIVE), np.exp(0.3 * X - 0.1)).sum()
    assert compute_log_densities(frame, model, ["y"], weights, intercepts, {}) == pytest.approx([expected] * 2)


def test_correlated_group_effects():
    frame = pd.DataFrame({"x": X, "z": Z, "y": COUNTS, "site": [f"site {code}" for code in SITES]})
    standardized = np.random.default_rng(1).normal(size=(5, 2))
    values = {
        "y.sd[site:intercept]": 0.8,
        "y.sd[site:x]": 0.5,
        "y.correlation[site:intercept,x]": -0.6,
        "y.offset[site:intercept,x]": standardized,
    }
    effects = (standardized @ np.linalg.cholesky([[0.64, -0.24], [-0.24, 0.25]]).T)[SITES]
    expected = stats.poisson.logpmf(COUNTS, np.exp(ETA + effects[:, 0] + effects[:, 1] * X)).sum()
    model = pplci.Model("y ~ x + z + (1 + x | site)", noise={"y": "poisson"})
    assert compute_log_densities(frame, model, ["y"], WEIGHTS, INTERCEPTS, values) == pytest.approx([expected] * 2)


def test_a_cluster_gives_varying_intercepts():
    frame, standardized = pd.DataFrame({"x": X, "z": Z, "y": Z + POSITIVE, "site": SITES}), np.linspace(-1, 1, 5)
    values = {f"{name}.sd[site:intercept]": 0.8 for name in "xzy"}
    values |= {f"{name}.offset[site:intercept]": standardized for name in "xzy"}
    actual = compute_log_densities(frame, pplci.Model("y ~ x + z"), ["y"], WEIGHTS, INTERCEPTS, values, cluster="site")
    assert actual == pytest.approx([stats.norm.logpdf(frame.y, ETA + 0.8 * standardized[SITES]).sum()] * 2)


def test_missing_parents_are_free_variables_and_missing_leaves_have_no_term():
    is_x_missing, is_y_missing = SITES == 0, LEVELS == 0
    outcome = Z + POSITIVE
    frame = pd.DataFrame({"x": np.where(is_x_missing, np.nan, X), "z": Z, "y": np.where(is_y_missing, np.nan, outcome)})
    values, names = {"x.unobserved": X[is_x_missing]}, ["x", "x.unobserved", "y"]
    actual = compute_log_densities(
        frame, pplci.Model("y ~ x + z"), names, WEIGHTS, INTERCEPTS, values, missing="impute"
    )
    assert actual == pytest.approx(
        [stats.norm.logpdf(X).sum() + stats.norm.logpdf(outcome, ETA)[~is_y_missing].sum()] * 2
    )


def test_children_read_the_true_value_of_a_mismeasured_variable():
    frame = pd.DataFrame({"x": X + 0.3 * Z, "z": Z, "y": Z + COUNTS, "error": POSITIVE})
    model, names = pplci.Model("y ~ x + z", measurement_error={"x": "error"}), ["x.unobserved", "x.measured", "y"]
    expected = (stats.norm.logpdf(X) + stats.norm.logpdf(frame.x, X, POSITIVE) + stats.norm.logpdf(frame.y, ETA)).sum()
    actual = compute_log_densities(frame, model, names, WEIGHTS, INTERCEPTS, {"x.unobserved": X})
    assert actual == pytest.approx([expected] * 2)


def test_a_latent_node_with_proxies_is_a_standard_normal_factor():
    frame = pd.DataFrame({"a": Z + POSITIVE, "b": X - Z, "x": X, "y": COUNTS})
    model = pplci.Model("z =~ a + b; y ~ x + z", noise={"y": "poisson"})
    log_densities = (
        stats.norm.logpdf([Z, frame.a - 0.9 * Z, frame.b + Z]).sum() + stats.poisson.logpmf(COUNTS, MEAN).sum()
    )
    weights, values = WEIGHTS | {"z -> b": -1.0}, {"z": Z, "a.weight[z]": 0.9}
    actual = compute_log_densities(frame, model, ["z", "a", "b", "y"], weights, INTERCEPTS, values)
    assert actual == pytest.approx([log_densities] * 2)


def test_any_distribution_is_a_prior(tmp_path):
    (tmp_path / "model.toml").write_text(
        """graph = "y ~ x + z"
        [priors.edges]
        "x -> y" = { distribution = "Laplace", mu = 0, b = 2 }
        [priors.parameters]
        "y.scale" = { distribution = "HalfNormal", sigma = 3 }
        "y.intercept" = { distribution = "Cauchy", alpha = 0, beta = 1 }"""
    )
    parameters = {"y.sigma": pm.HalfNormal.dist(3), "y.intercept": pm.Cauchy.dist(0, 1)}
    priors = pplci.Priors(edges={("x", "y"): pm.Laplace.dist(0, 2)}, parameters=parameters)
    frame, values = (
        pd.DataFrame({"x": X, "z": Z, "y": Z + POSITIVE}),
        {"y.weight[x]": 0.5, "y.scale": 1.5, "y.intercept": 0.2},
    )
    log_prior = stats.laplace.logpdf(0.5, scale=2) + stats.halfnorm.logpdf(1.5, scale=3) + stats.cauchy.logpdf(0.2)
    expected = log_prior + stats.norm.logpdf(frame.y, ETA, 1.5).sum()
    for model in (pplci.Model("y ~ x + z", priors=priors), pplci.Model.load(tmp_path / "model.toml")):
        assert compute_log_densities(frame, model, ["y", *values], WEIGHTS, {}, values) == pytest.approx([expected] * 2)
    with pytest.raises(pplci.ModelError, match=r"Did you mean 'y\.intercept'"):
        pplci.Model("y ~ x", priors=pplci.Priors(parameters={"y.intercep": pm.Flat.dist()})).to_pymc(frame)
    with pytest.raises(pplci.ModelError, match="continuous scalar distribution"):
        pplci.Priors(parameters={"y.scale": pt.constant(1.0)})
