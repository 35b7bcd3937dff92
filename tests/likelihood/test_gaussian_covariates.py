"""Gaussian methods with covariates, against regressions that have them as ordinary regressors."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import pplci
from pplci.data.statistics import reduce_to_error_contrasts
from pplci.estimators.classical import compute_classical_intervals
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.likelihood.gaussian.goodness_of_fit import get_kurtosis_inflation
from pplci.methods.likelihood_ratio import SplitLikelihoodRatio
from pplci.methods.two_stage import TwoStage
from pplci.problem.problem import Problem
from tests.support.covariates import (
    COVARIATES,
    GRAPH,
    NAMES,
    build_dataset,
    build_design_matrix,
    fit_ols,
    get_endpoints,
    simulate_frame,
)

CLASSICAL = TwoStage(estimator=compute_classical_intervals)


def bind_problem(data, **options):
    return Problem.bind(data, pplci.Model(**options))


@pytest.mark.filterwarnings("ignore:The design matrix is rank")
@pytest.mark.parametrize("confounded", [False, True])
def test_the_classical_interval_is_that_of_least_squares(confounded):
    frame = simulate_frame()
    if confounded:
        frame.loc[frame["do"] == "m", ["site", "batch"]] = "apart"
    result = pplci.effect(build_dataset(frame), "x", "y", model=pplci.Model(GRAPH), method=CLASSICAL)
    untargeted = frame[frame["do"] != "m"]
    np.testing.assert_allclose(get_endpoints(result), fit_ols(untargeted, "y", ["x"]).conf_int().loc["x"], rtol=1e-9)


@pytest.mark.parametrize("method", ["two-stage", "lrt", "split"])
def test_a_cause_that_the_covariates_determine_is_refused(method):
    frame = simulate_frame(targets=("",))
    frame["x"] = np.sin(frame["batch"].str[6:].astype(int)) + frame["age"] / 7
    with pytest.raises(pplci.DataError, match="'age', 'batch' determine the cause 'x'"):
        pplci.effect(build_dataset(frame), "x", "y", model=pplci.Model(GRAPH), method=method)


@pytest.mark.parametrize("method", [CLASSICAL, "lrt", "dual", "learn-then-fit"])
def test_observational_rows_are_as_good_as_their_contrasts(method):
    frame = simulate_frame(targets=("",))
    contrasts = pd.DataFrame(linalg.null_space(build_design_matrix(frame).T).T @ frame[NAMES].to_numpy(), columns=NAMES)
    expected = pplci.effect(contrasts, "x", "y", model=pplci.Model(variances="equal", intercept=False), method=method)
    result = pplci.effect(build_dataset(frame), "x", "y", model=pplci.Model(variances="equal"), method=method)
    # The kurtosis inflation differs between the two, but here it accepts the same orders.
    np.testing.assert_allclose(result.intervals, expected.intervals, rtol=1e-7)


def test_the_search_agrees_with_enumeration():
    frame = simulate_frame()
    costs = get_gaussian_costs(bind_problem(build_dataset(frame)))
    weights = costs.likelihood.counts / costs.likelihood.degrees_of_freedom
    assert 0.9 < weights.min() < weights.max() == 1

    def compute_cost(node, parents):
        fit, contrasts = fit_ols(frame, node, parents), fit_ols(frame, node, []).df_resid
        return weights[NAMES.index(node)] * contrasts * np.log(fit.ssr / contrasts)

    totals = [
        sum(compute_cost(node, order[:index]) for index, node in enumerate(order)) for order in permutations(NAMES)
    ]
    assert costs.search_lattice().min_cost[0] == pytest.approx(min(totals), rel=1e-9)


def test_many_small_levels_do_not_favour_a_wrong_order():
    # Unweighted contrasts prefer y -> x here by a deviance of about 100.
    rng, level_count = np.random.default_rng(0), 1000
    do = np.tile(["", "", "y", "y", "y", "y"], level_count)
    x = rng.normal(size=len(do))
    y = np.where(do == "y", 0.0, 0.7 * x + rng.normal(size=len(do)))
    frame = pd.DataFrame({"x": x, "y": y, "do": do, "subject": np.arange(level_count).repeat(6)})
    data = pplci.Dataset(frame, intervention="do", covariates=["subject"], categorical=["subject"])
    for method in ("two-stage", "lrt", "split"):
        assert 0.7 in pplci.effect(data, "x", "y", method=method)


def test_a_node_without_contrasts_cannot_decide_the_order():
    rng, level_count = np.random.default_rng(0), 300
    do = np.tile(["", "x"], level_count)
    y = rng.normal(size=len(do))
    x = np.where(do == "x", 0.0, y + rng.normal(size=len(do)))
    frame = pd.DataFrame({"x": x, "y": y, "do": do, "subject": np.arange(level_count).repeat(2)})
    data = pplci.Dataset(frame, intervention="do", covariates=["subject"], categorical=["subject"])
    assert 0 in pplci.effect(data, "x", "y", method="two-stage")
    with pytest.raises(pplci.NotApplicableError, match="covariates"):
        pplci.effect(data, "x", "y", method="lrt")


def test_error_contrasts_have_independent_errors_of_equal_variance():
    """Each pseudo-row is linear in the rows, so unit vectors in place of the variables show the whole map."""
    frame = simulate_frame(rows=90, levels=11)
    frame.loc[frame["do"] == "x", "site"] = frame["site"].replace("level 2", "level 1")
    summary = build_dataset(frame).summary
    strata = summary.covariates.strata
    columns = np.vstack((np.eye(90), build_design_matrix(frame).to_numpy().T))
    probe = type(strata)(columns, strata.dense, strata.levels, strata.codes, strata.regime_count)
    factors = np.zeros((1, 3, len(columns) + 1, len(columns) + 1))
    reduced = reduce_to_error_contrasts(
        summary._replace(factors=factors, covariates=summary.covariates._replace(strata=probe))
    )
    at_reference = reduced.factors[0, :, 91:, 0] / reduced.factors[0, :, :1, 0]
    np.testing.assert_allclose(at_reference, at_reference[[0, 0, 0]], atol=1e-9)
    assert not reduced.factors[0, :, 91:, 1:].any()
    for factor, count in zip(reduced.factors[0], reduced.counts, strict=True):
        singular_values = np.linalg.svd(factor[1:91], compute_uv=False)
        np.testing.assert_allclose(singular_values, np.arange(90) < count, atol=1e-9)


def test_split_in_one_graph_compares_the_contrasts_of_the_halves():
    frame = simulate_frame(targets=("", "x")).drop(columns="m")
    evaluation = np.arange(len(frame)) % 4 < 2
    data = pplci.Dataset(frame, intervention="do", covariates=COVARIATES)
    result = pplci.effect(data, "x", "y", model=pplci.Model("x -> y"), method=SplitLikelihoodRatio(evaluation))
    first, second = frame[~evaluation], frame[evaluation]
    slope = fit_ols(first, "y", ["x"]).params["x"]

    def compute_deviance(node, weight, variance=None):
        fit = fit_ols(second.assign(y=second["y"] - weight * second["x"]), node, [])
        variance = variance or fit.scale
        return fit.df_resid * np.log(variance) + fit.ssr / variance

    variance_of_y = fit_ols(first.assign(y=first["y"] - slope * first["x"]), "y", []).scale
    held_out = compute_deviance("x", 0, fit_ols(first, "x", []).scale) + compute_deviance("y", slope, variance_of_y)
    for endpoint in get_endpoints(result):
        assert compute_deviance("x", 0) + compute_deviance("y", endpoint) - held_out == pytest.approx(2 * np.log(20))


def test_the_bootstrap_adjusts():
    frame = simulate_frame(targets=("",))
    result = pplci.effect(build_dataset(frame), "x", "y", model=pplci.Model(GRAPH), method="bootstrap")
    np.testing.assert_allclose(get_endpoints(result), fit_ols(frame, "y", ["x"]).conf_int().loc["x"], atol=0.04)


def test_kurtosis_is_that_of_the_errors():
    frame = simulate_frame(rows=3000, targets=("",), levels=500)
    frame["age"] = stats.t(2).rvs(len(frame), random_state=0)
    frame[NAMES] = np.random.default_rng(1).normal(size=(len(frame), 3)) + frame[["age"]].to_numpy()
    assert get_kurtosis_inflation(bind_problem(build_dataset(frame)))[0] < 1.2
    frame["y"] = np.random.default_rng(1).laplace(size=len(frame))
    assert 1.8 < get_kurtosis_inflation(bind_problem(build_dataset(frame)))[0] < 3


def test_covariates_need_an_intercept():
    with pytest.raises(pplci.ModelError, match="intercept=False"):
        pplci.effect(build_dataset(simulate_frame()), "x", "y", model=pplci.Model(intercept=False))
