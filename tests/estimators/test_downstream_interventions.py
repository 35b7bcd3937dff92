"""Adjustment with downstream interventions, against independent fits and the base regimes' intervals."""

import sys

import numpy as np
import pytest
from scipy import optimize, stats

import pplci
from pplci.data import subsampling
from pplci.estimators import downstream_interventions, joint_regression
from pplci.estimators.estimate import SANDWICH
from pplci.estimators.joint_regression import JointRegression, JointSpec
from pplci.methods.runner import METHODS, run_method
from pplci.problem.question import Question
from pplci.structure.order_tests import compute_swap_critical_values
from tests.support import scenarios as s
from tests.support.downstream_scenarios import (
    WITHOUT_DOWNSTREAM,
    build_nonlinear_confounder,
    build_nonlinear_mediator,
    build_random_system,
)
from tests.support.systems import assert_equal_results, build_dataset, build_digraph, simulate_observations

DIAMOND = np.array([[0, 6, 5, 0, 3], [0, 0, 8, -7, 0], [0, 0, 0, 6, 7], [0, 0, 0, 0, 8], [0, 0, 0, 0, 0]]) / 10
REGIMES = {(): 300, (0,): 100, (2,): 200, (3,): 200, (2, 4): 100, (1, 3): 100}
FIRST_TWO = pplci.Model(tiers=[["X1"], ["X2"], ["X3", "X4", "X5"]])
KNOWN = pplci.Model(build_digraph(DIAMOND))
MODELS = pytest.mark.parametrize("model", [pplci.Model(), FIRST_TWO, KNOWN], ids=["unknown", "tiers", "graph"])


def simulate_diamond(seed=0, regimes=REGIMES, **options):
    return simulate_observations(np.random.default_rng(seed), DIAMOND, regimes, **options)


def estimate_effect(frame, model, method="two-stage", **options):
    return pplci.effect(build_dataset(frame, **options), "X2", "X5", model, method=method)


def get_width(result):
    return result.intervals[-1][1] - result.intervals[0][0]


def test_joint_regression_solves_its_estimating_equations(monkeypatch):
    """Weighted least squares in G and every regime's effects, by SciPy, with the weights at their fixed point."""
    frame = simulate_diamond()
    regressors, downstream = (
        np.column_stack([np.ones(len(frame)), frame[["X1", "X2"]]]),
        frame[["X3", "X4", "X5"]].to_numpy(),
    )
    base = frame["do"].isin(["", "X1"]).to_numpy()
    start = np.linalg.lstsq(regressors[base], downstream[base])[0]
    covariance = np.cov((downstream - regressors @ start)[base].T, ddof=3)
    targets = {"X3": [0], "X4": [1], "X3;X5": [0, 2], "X2;X4": [1]}

    def compute_residuals(vector, weighted_at):
        parts = []
        for label, target_columns in [(None, []), *targets.items()]:
            rows = base if label is None else (frame["do"] == label).to_numpy()
            errors, fixed = (downstream[rows] - regressors[rows] @ g.reshape(3, 3) for g in (vector, weighted_at))
            other_columns = np.setdiff1d(range(3), target_columns)
            mix = (np.eye(3) - np.eye(3)[:, target_columns] @ np.linalg.lstsq(fixed[:, target_columns], fixed)[0])[
                :, other_columns
            ]
            errors = (
                errors[:, other_columns]
                - errors[:, target_columns] @ np.linalg.lstsq(errors[:, target_columns], errors[:, other_columns])[0]
            )
            parts.append((errors @ np.linalg.cholesky(np.linalg.inv(mix.T @ covariance @ mix))).ravel())
        return np.concatenate(parts)

    vector = start.ravel()
    for _ in range(4):
        solved = optimize.least_squares(compute_residuals, vector, args=(vector,), xtol=1e-12, ftol=1e-14)
        vector = solved.x
    problem = Question.pose(build_dataset(frame), [("X2", "X5")], pplci.Model()).problem
    spec = JointSpec.from_sets(problem, 1, np.arange(5)[None] == 0, np.ones(5, bool))
    arguments = problem, 1, np.zeros(1, int), spec, np.array([[4]])
    variance = np.linalg.inv(solved.jac.T @ solved.jac)[-1, -1]
    assert JointRegression(*arguments).slope.item() == pytest.approx(vector[-1], abs=0.01 * variance**0.5)
    monkeypatch.setattr(joint_regression, "_GAUSS_NEWTON_STEPS", 10)
    fit = JointRegression(*arguments)
    assert fit.slope.item() == pytest.approx(vector[-1], abs=1e-6)
    # The allowance for estimated weights is under 1% here, and the sandwich has a sampling error of its own.
    assert fit.variance.item() == pytest.approx(variance, rel=0.01)
    assert fit.compute_estimate().variance[SANDWICH].item() == pytest.approx(variance, rel=0.2)


@pytest.mark.parametrize("scale", [1, 0.05])
def test_known_graph_gives_a_slightly_wider_likelihood_ratio_interval(scale):
    """With weak edges too, where the interval is far from symmetric."""
    frame = simulate_observations(
        np.random.default_rng(1), scale * DIAMOND, {key: 5 * count for key, count in REGIMES.items()}
    )
    actual, expected = estimate_effect(frame, KNOWN), estimate_effect(frame, KNOWN, "lrt")
    np.testing.assert_allclose(actual.intervals, expected.intervals, atol=0.04 * get_width(expected))
    assert get_width(actual) < 0.75 * get_width(estimate_effect(frame, KNOWN, WITHOUT_DOWNSTREAM))


@MODELS
def test_result_reports_the_added_observations(model):
    frame = simulate_diamond()
    result, base = estimate_effect(frame, model), estimate_effect(frame, model, WITHOUT_DOWNSTREAM)
    assert get_width(result) < 0.9 * get_width(base)
    assert result.guarantee == "asymptotic"
    assert "600 rows that set a variable after X2 are used too" in " ".join(str(result).split())
    assert any("effects are linear" in clause or "on the paths" in clause for clause in result.assumptions)
    assert result.pieces[0].adjustment_sets == base.pieces[0].adjustment_sets
    assert result.robustness_value == base.robustness_value
    low, high = result.intervals[0]
    statistic = result.profile([low - 0.01, low, (low + high) / 2, high, high + 0.01])
    np.testing.assert_allclose(statistic[[1, 3]], result.threshold, rtol=1e-6)
    assert statistic[2] < 0.1 and (statistic[[0, 4]] > result.threshold).all()


@MODELS
def test_result_is_invariant_to_units_column_order_and_other_pairs(model):
    frame = simulate_diamond(2)
    result = estimate_effect(frame, model)
    rescaled = frame.assign(X3=frame.X3 * 1e6 + 1e9, X1=frame.X1 * 1e-5, X5=frame.X5 * 10).iloc[:, ::-1]
    assert_equal_results(estimate_effect(rescaled, model), result, 1e-6, factor=10)
    assert_equal_results(pplci.effects(build_dataset(frame), model, method="two-stage")["X2", "X5"], result)


@pytest.mark.parametrize("known", [False, True])
def test_batch_gives_each_replicate_its_own_set(known):
    scenario, edges = build_random_system(0, 4, 1, plain=100, each=40)
    model = pplci.Model("; ".join(map(" -> ".join, edges))) if known else pplci.Model(confounding="none")
    question = Question.pose(scenario.simulate_dataset(4, 0), [("x", "y")], model)
    separate_results = [pplci.effect(question.problem.select_replicate(k).data, "x", "y", model) for k in range(4)]
    widths = [np.ptp([*np.ravel(result.intervals), *[0.0] * result.structural_zero]) for result in separate_results]
    np.testing.assert_allclose(run_method(METHODS["auto"], question).widths[:, 0], widths, rtol=1e-6)


@MODELS
def test_base_fit_remains_where_downstream_interventions_are_unusable(model):
    frame = simulate_diamond().assign(age=np.arange(1000) % 37 / 7, site=np.arange(1000) % 50)
    for options, column in (({"covariates": ["age"]}, "site"), ({"cluster": "site"}, "age")):
        subset = frame.drop(columns=column)
        assert_equal_results(
            estimate_effect(subset, model, **options), estimate_effect(subset, model, WITHOUT_DOWNSTREAM, **options)
        )
    tiny = simulate_diamond(regimes={(): 300, (0,): 100, (2,): 4, (3,): 4})
    assert_equal_results(estimate_effect(tiny, model), estimate_effect(tiny, model, WITHOUT_DOWNSTREAM))
    soft = simulate_diamond(regimes={(): 300, (2,): 200})
    options = {"soft": {"X3": "X3"}}
    assert_equal_results(
        estimate_effect(soft, model, **options), estimate_effect(soft, model, WITHOUT_DOWNSTREAM, **options)
    )


def test_confounding_bound_reaches_zero_at_the_robustness_value():
    frame = simulate_diamond()
    value = estimate_effect(frame, KNOWN).robustness_value
    less, more = (estimate_effect(frame, pplci.Model(KNOWN.graph, confounding=value * k)) for k in (0.99, 1.01))
    assert 0 not in less and 0 in more


def test_collinearity_in_the_base_regimes_keeps_the_base_fit():
    frame = simulate_diamond(regimes={(): 300, (2,): 200, (3,): 200})
    frame.loc[frame["do"] == "", "X1"] = 0.5
    assert_equal_results(estimate_effect(frame, FIRST_TWO), estimate_effect(frame, FIRST_TWO, WITHOUT_DOWNSTREAM))


def test_operation_limit_reverts_to_the_base_fit_with_a_note(monkeypatch):
    monkeypatch.setattr(downstream_interventions, "MAX_OPERATIONS", 1)
    result = estimate_effect(simulate_diamond(), pplci.Model())
    assert_equal_results(result, estimate_effect(simulate_diamond(), pplci.Model(), WITHOUT_DOWNSTREAM))
    assert any("too many adjustment sets" in note for note in result.notes)


@MODELS
def test_subsample_of_a_long_dataset_gives_the_same_standard_errors(model, monkeypatch):
    frame = simulate_diamond(regimes={key: 30 * count for key, count in REGIMES.items()})
    full = estimate_effect(frame, model)
    monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 10_000)
    monkeypatch.setattr(subsampling, "_TOTAL_REGIME_QUOTA", 10_000)
    assert_equal_results(estimate_effect(frame, model), full, 0.03 * get_width(full))


@pytest.mark.parametrize(
    "model", [KNOWN, pplci.Model(tiers=FIRST_TWO.tiers, confounding="none")], ids=["graph", "tiers"]
)
def test_default_does_not_depend_on_rows_that_set_a_mediator(model):
    frame = simulate_diamond(regimes={(): 300, (0,): 100, (2,): 300, (3,): 300})
    result = estimate_effect(frame, model, "auto")
    base = estimate_effect(frame[frame["do"].isin(["", "X1"])], model, "auto")
    assert (result.estimate, result.standard_error) == pytest.approx((base.estimate, base.standard_error))
    assert get_width(estimate_effect(frame, model)) < 0.9 * get_width(result)


@pytest.mark.parametrize("build_scenario", [build_nonlinear_mediator, build_nonlinear_confounder])
def test_default_covers_where_nonlinearity_biases_the_joint_regression(build_scenario):
    scenario, _ = build_scenario(0, 0.3, 300)
    assert scenario.evaluate_coverage(60, "two-stage")["covers"].mean() < 0.8
    assert scenario._replace(model={"confounding": "none"}).evaluate_coverage(60)["covers"].mean() > 0.9


@pytest.mark.parametrize("options", [{"noise": "uneven"}, {"plain": 24, "each": 12}, {"dose": "at the mean"}], ids=str)
def test_coverage_with_a_known_adjustment_set(options):
    scenario, _ = build_random_system(3, 4, 1, **{"plain": 150, "each": 100} | options)
    order = list(scenario.equations)
    cause_index = order.index("x")
    tiers = [tier for tier in (order[:cause_index], ["x"], order[cause_index + 1 :]) if tier]
    # Three standard errors below 0.95.
    assert scenario._replace(model={"tiers": tiers}).evaluate_coverage(1000, "two-stage")["covers"].mean() > 0.93


def test_rare_event_outcome_keeps_the_base_fit():
    equations = {"x": s.sample_normal, "m": lambda v: v.x + v.normal(), "y": lambda v: v.bernoulli(0.02)}
    arms = [s.Arm(200), s.Arm(200, {"m": s.sample_normal})]
    scenario = s.Scenario(equations, arms, 0.0, {"tiers": [["x"], ["m", "y"]]})
    np.testing.assert_allclose(
        scenario.evaluate_coverage(3, "two-stage")["width"], scenario.evaluate_coverage(3, WITHOUT_DOWNSTREAM)["width"]
    )


def test_swap_critical_values_bound_the_deviance_gain():
    first, second = np.random.default_rng(0).chisquare(1, (2, 200_000, 6))
    gains = np.maximum(first - second, 0).cumsum(axis=1)
    critical_values = compute_swap_critical_values(6, 0.01)[1:]
    assert (np.quantile(gains, 0.99, axis=0) / critical_values).round(1).tolist() == [1.0] * 6
    assert ((gains > critical_values).mean(axis=0) < 0.0105).all()  # Two standard errors above 1%.
    assert (critical_values < stats.chi2.isf(0.01, np.arange(1, 7))).all()


def test_known_graph_needs_no_pytensor(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytensor.tensor", None)
    assert "Later targets" in str(estimate_effect(simulate_diamond(), KNOWN))


def test_optimizer_failure_widens_the_set_and_is_reported(monkeypatch):
    data = build_dataset(simulate_observations(np.random.default_rng(0), DIAMOND, REGIMES))
    solved = pplci.effect(data, "X1", "X5", build_digraph(DIAMOND), method="two-stage")
    monkeypatch.setattr("pplci.numerics.sphere.MAX_ITERATIONS", 0)
    bounded = pplci.effect(data, "X1", "X5", build_digraph(DIAMOND), method="two-stage")
    assert solved.converged and not bounded.converged
    assert bounded.hull[0] < solved.hull[0] and solved.hull[1] < bounded.hull[1]
