"""Likelihoods with latent confounders, against dense normal densities, SciPy and the formulas for instruments."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, stats

import pplci
from pplci.bayes.checks import compute_gaussian_log_likelihood, describe_prior_dependence
from pplci.bayes.draws import Draws
from pplci.estimators.profile.latent import compute_conditional_critical_value
from pplci.graph.identification import identify_effect
from pplci.likelihood.latent import LatentLikelihood, build_latent_profile
from pplci.problem.problem import Problem
from pplci.problem.question import Question

INSTRUMENT = "z -> x -> y; x <-> y"
NAMES = ["a", "b", "c", "d"]
CHAIN = "a -> b -> c -> d; a <-> c; a <-> d; b <-> d"
EDGES, LINKS = ([0, 1, 2], [1, 2, 3]), ([0, 0, 1], [2, 3, 3])
MODEL_FILE = """
graph = "a -> b -> c -> d; a <-> d; b <-> d; u [latent]; u -> a; u -> c"
nodes.a = { weights = { u = 1.0 }, covariances = { d = 0.4 }, intercept = 3.0 }
nodes.b = { weights = { a = 0.8 }, covariances = { d = -0.5 }, variance = 2.0 }
nodes.c = { weights = { b = -0.7, u = 0.6 } }
nodes.d = { weights = { c = 0.5 } }
"""


@pytest.fixture
def truth(tmp_path):
    (tmp_path / "truth.toml").write_text(MODEL_FILE)
    return pplci.Model.load(tmp_path / "truth.toml")


@pytest.fixture
def chain(truth):
    return pplci.simulate(truth, 300, pplci.Do("b", 150, mean=1))


def simulate_instrument(strength, seed=1, row_count=500):
    rng = np.random.default_rng(seed)
    z, other, confounder, first, second, age = rng.normal(size=(6, row_count))
    x = strength * (z + other + age) + confounder + first / 2
    return pd.DataFrame({"z": z + age, "other": other, "age": age, "x": x, "y": x / 2 + confounder + age + second / 2})


def unpack_point(point):
    """From 3 weights, 4 intercepts, 4 variances and 3 covariances."""
    weights, covariance = np.zeros((4, 4)), np.diag(point[7:11])
    weights[EDGES] = point[:3]
    covariance[LINKS] = covariance[LINKS[::-1]] = point[11:]
    return weights, point[3:7], covariance


def compute_dense_loglik(data, point):
    """Treat each regime as one multivariate normal distribution, in the graph that its intervention leaves."""
    weights, intercepts, covariance = unpack_point(point)
    if np.linalg.eigvalsh(covariance)[0] <= 1e-6:
        return -1e9
    total = 0.0
    for regime, hard in enumerate(data.hard):
        observations, is_modeled = data.rows.values[0].T[data.rows.codes == regime], ~hard
        total_effects = np.linalg.inv(np.eye(4) - weights * is_modeled)
        means = np.where(hard, observations, intercepts) @ total_effects
        distribution = stats.multivariate_normal(
            cov=(total_effects.T @ (covariance * np.outer(is_modeled, is_modeled)) @ total_effects)[is_modeled][
                :, is_modeled
            ]
        )
        total += distribution.logpdf((observations - means)[:, is_modeled]).sum()
    return total


def pack_point(fitted):
    graph = fitted.graph
    return np.array(
        [graph.edges[NAMES[source], NAMES[target]]["weight"] for source, target in zip(*EDGES, strict=True)]
        + [graph.nodes[name][key] for key in ("intercept", "variance") for name in NAMES]
        + [graph.graph["bidirected"][NAMES[one], NAMES[other]]["covariance"] for one, other in zip(*LINKS, strict=True)]
    )


def test_a_saved_fit_recovers_the_simulated_parameters(truth, tmp_path):
    data = pplci.simulate(truth, 100_000, pplci.Do("b", 100_000))
    assert data.variables == tuple(NAMES)
    expected = [0.8, -0.7, 0.5, 3, 0, 0, 0, 2, 2, 1.36, 1, 0.6, 0.4, -0.5]
    pplci.fit(data, truth).save(tmp_path / "fit.toml")
    np.testing.assert_allclose(pack_point(pplci.Model.load(tmp_path / "fit.toml")), expected, atol=0.03)
    with pytest.raises(pplci.ModelError, match="latent"):
        pplci.simulate(truth, 10, pplci.Do("u", 10))


def test_the_fit_and_the_profile_are_those_of_the_dense_likelihood(chain):
    fitted = pplci.fit(chain, CHAIN)
    best = pack_point(fitted)
    assert fitted.loglik == pytest.approx(compute_dense_loglik(chain, best), abs=1e-8)
    assert np.abs(optimize.approx_fprime(best, lambda point: compute_dense_loglik(chain, point))).max() < 1e-2

    result = pplci.effect(chain, "b", "d", CHAIN, method="lrt")
    endpoint = result.intervals[0][1]
    at_endpoint = optimize.minimize(
        lambda rest: -compute_dense_loglik(chain, np.insert(rest, 2, endpoint / rest[1])), np.delete(best, 2)
    )
    # The corrections for 300 observations and for the restrictions add a few percent.
    assert 1 < 2 * (fitted.loglik + at_endpoint.fun) / stats.chi2(1).isf(0.05) < 1.1


@pytest.mark.parametrize("sufficient", [False, True])
def test_the_pymc_model_has_the_dense_likelihood(chain, sufficient):
    import pymc as pm

    point = pack_point(pplci.fit(chain, CHAIN)) + 0.05
    weights, intercepts, covariance = unpack_point(point)
    root = np.linalg.cholesky(covariance)
    values = {
        "weight": point[:3],
        "level": intercepts + chain.rows.values[0].mean(axis=1) @ weights,
        "variance": root.diagonal() ** 2,
        "coupling": (root / root.diagonal())[LINKS[::-1]],
    }
    fixed = pm.do(pplci.Model(CHAIN).to_pymc(chain, sufficient=sufficient), values)
    assert fixed.logp().eval(mode="FAST_COMPILE") == pytest.approx(compute_dense_loglik(chain, point))


def test_the_rows_log_likelihoods_add_up_to_the_dense_one(chain):
    point = pack_point(pplci.fit(chain, CHAIN))
    weights, intercepts, covariance = (matrix[None] for matrix in unpack_point(point))
    scales = np.sqrt(point[None, 7:11])
    draws = Draws(weights != 0, weights, intercepts, scales, [{}] * 4, (), covariance / scales / scales.T)
    pointwise = compute_gaussian_log_likelihood(Question.pose(chain, [], pplci.Model(CHAIN)).problem, draws)
    assert pointwise.sum() == pytest.approx(compute_dense_loglik(chain, point))


def test_the_fit_with_two_instruments_is_liml():
    frame = simulate_instrument(0.2)
    fitted = pplci.fit(pplci.Dataset(frame, covariates=["age"]), f"{INSTRUMENT}; other -> x")

    def compute_scatter(regressors):
        columns, pair = np.column_stack((np.ones(len(frame)), frame[regressors])), frame[["y", "x"]].to_numpy()
        residuals = pair - columns @ np.linalg.lstsq(columns, pair)[0]
        return residuals.T @ residuals

    y_loading, x_loading = linalg.eigh(compute_scatter(["age"]), compute_scatter(["age", "z", "other"]))[1][:, 0]
    assert fitted.graph.edges["x", "y"]["weight"] == pytest.approx(-x_loading / y_loading, abs=1e-6)


@pytest.mark.parametrize(("strength", "interval_count"), [(0.5, 1), (0.03, 2), (0.0, 1)])
def test_one_instrument_gives_the_set_of_anderson_and_rubin(strength, interval_count):
    frame = simulate_instrument(strength)
    data = pplci.Dataset(frame.drop(columns="other"), covariates=["age"])
    result = pplci.effect(data, "x", "y", INSTRUMENT, method="lrt")
    design = np.column_stack((np.ones(len(frame)), frame["age"]))
    z, x, y = (frame[name] - design @ np.linalg.lstsq(design, frame[name])[0] for name in "zxy")
    row_count = len(frame) - 1
    assert len(result.intervals) == interval_count
    near_endpoints = [
        endpoint + side for endpoint in np.ravel(result.intervals) if np.isfinite(endpoint) for side in (-1e-4, 1e-4)
    ]
    for effect in (*near_endpoints, *np.tan(np.linspace(-1.5707, 1.5707, 41))):
        deviance = -(row_count - 5) * np.log(1 - np.corrcoef(z, y - effect * x)[0, 1] ** 2)
        assert (effect in result) == (deviance <= stats.chi2(1).isf(0.05))


def test_the_critical_value_is_that_of_the_conditional_test():
    rng, restriction_count, strength = np.random.default_rng(0), 5, 20.0
    critical_value = compute_conditional_critical_value(restriction_count, strength, 0.05)
    first, rest, conditioning = (
        rng.chisquare(1, 200_000),
        rng.chisquare(restriction_count, 200_000),
        strength - critical_value,
    )
    ratio = (first + rest - conditioning + np.sqrt((first + rest + conditioning) ** 2 - 4 * rest * conditioning)) / 2
    assert (ratio > critical_value).mean() == pytest.approx(0.05, abs=0.002)
    assert compute_conditional_critical_value(restriction_count, 1e9, 0.05) == pytest.approx(stats.chi2(1).isf(0.05))


def test_split_is_bounded_only_where_the_effect_is_identified():
    data = pplci.Dataset(simulate_instrument(1.0), covariates=["age"])
    low, high = pplci.effect(data, "x", "y", f"{INSTRUMENT}; other -> x", method="split").hull
    assert 0 < low < 0.5 < high < 1
    for method in ("split", "lrt"):
        result = pplci.effect(data, "x", "y", f"{INSTRUMENT}; z -> y", method=method)
        assert result.intervals == [(-np.inf, np.inf)]
        assert "identify" in result.notes[-1]
    assert "NOT IDENTIFIED" in str(pplci.fit(data, f"{INSTRUMENT}; z -> y"))


@pytest.mark.parametrize(
    ("strength", "graph", "expected"),
    [(1, INSTRUMENT, "None"), (0, INSTRUMENT, "weakly"), (1, "x -> y; x <-> y", "not id")],
)
def test_a_posterior_reports_its_dependence_on_the_prior(strength, graph, expected):
    data = pplci.Dataset(simulate_instrument(strength), covariates=["age"])
    assert expected in str(describe_prior_dependence(Question.pose(data, [("x", "y")], pplci.Model(graph))))


@pytest.mark.parametrize(
    ("arm", "identified"),
    [(pplci.Do("a", 50, sd=0), True), (pplci.Soft("a", 50), True), (pplci.Do("b", 50), False)],
)
def test_an_experiment_on_the_cause_identifies_its_effect(truth, arm, identified):
    problem = Problem.bind(pplci.simulate(truth, 50, arm), pplci.Model("a -> b; a <-> b"))
    assert LatentLikelihood(problem).is_identified(0, 1) == identified


def test_the_rank_finds_all_that_the_strategies_do_and_more():
    rng, rank_only_count = np.random.default_rng(0), 0
    data = pplci.Dataset(pd.DataFrame(rng.normal(size=(30, 5)), columns=list("abcde")))
    for _ in range(60):
        pairs = [(one, other) for one in "abcde" for other in "abcde" if one < other]
        edges = [f"{a} {arrow} {b}" for a, b in pairs for arrow in ("->", "<->") if rng.random() < 0.45]
        problem = Problem.bind(data, pplci.Model("; ".join([*"abcde", *edges])))
        by_rank, by_graph = (
            LatentLikelihood(problem).is_identified(1, 4),
            identify_effect(problem.projection, 1, 4).is_identified,
        )
        assert by_rank or not by_graph
        rank_only_count += by_rank and not by_graph
    assert rank_only_count


@pytest.mark.parametrize("options", [{"noise": "laplace"}, {"variances": "equal"}])
def test_other_models_are_refused(options):
    with pytest.raises(pplci.NotApplicableError, match="hidden causes"):
        pplci.fit(pplci.Dataset(simulate_instrument(1.0)), pplci.Model(INSTRUMENT, **options))


def test_an_unconverged_maximum_stays_in_the_set():
    frame = simulate_instrument(0.5, row_count=20_000)[["z", "x", "y"]]
    likelihood = LatentLikelihood(Question.pose(frame, [("x", "y")], pplci.Model(INSTRUMENT)).problem)
    objective, effect = likelihood.build_effect(1, 2)
    maxima = likelihood.find_maxima(objective)
    unconverged = build_latent_profile(objective, effect, [maximum._replace(converged=False) for maximum in maxima])
    np.testing.assert_allclose(
        unconverged.compute_intervals(4.0),
        build_latent_profile(objective, effect, maxima).compute_intervals(4.0),
        rtol=1e-6,
    )


def test_repeated_splits_say_why_the_set_is_the_line():
    frame = simulate_instrument(0.5)[["z", "x", "y"]]
    result = pplci.effect(frame, "x", "y", f"{INSTRUMENT}; z -> y", method="split", repeats=3)
    assert result.excess == 0 and "no number of such rows would identify" in result.notes[-1]
