"""The union over very many adjustment sets: bounds against enumeration, and the default at sizes past its search."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pplci
from pplci.diagnostics.model_check import is_model_rejected
from pplci.estimators.classical import compute_classical_intervals
from pplci.graph.matrices import compute_transitive_closure
from pplci.methods.method import build_adjustment_inversion, invert_test
from pplci.structure.ancestral import AncestralEvidence
from tests.support.systems import (
    assert_equal_results,
    build_dataset,
    build_digraph,
    compute_true_effects,
    list_variable_names,
    sample_weights,
    simulate_observations,
    simulate_random_frame,
    simulate_sparse_system,
)


@pytest.fixture
def without_enumeration(monkeypatch):
    monkeypatch.setattr("pplci.structure.ancestral.MAX_ENUMERATION_WORK", 0)


def compute_bounds(question, max_splits):
    answer = invert_test(
        question,
        build_adjustment_inversion(
            question, AncestralEvidence(question.problem, 0.0, (), 0.05, max_splits), compute_classical_intervals
        ),
    )
    return answer.merged.endpoints, answer.zero[0, 0]


def enumerate_intervals(values, precedes, intercept=True, extra=None):
    """Of column 0 on column 1, by a singular value decomposition of the raw rows for each permitted set."""
    row_count, variable_count = values.shape
    sets = np.array([(False, False, *flags) for flags in itertools.product((False, True), repeat=variable_count - 2)])
    permitted = ~((~sets @ precedes) & (sets | (np.arange(variable_count) == 0))).any(axis=1)
    fixed_columns = np.hstack([np.ones((row_count, int(intercept))), *([] if extra is None else [extra])])
    # An orthogonal change of the rows leaves every regression as it was, and reduces their number.
    reduced = np.linalg.qr(np.hstack((fixed_columns, values)), mode="r")
    reduced_fixed, reduced = reduced[:, : fixed_columns.shape[1]], reduced[:, fixed_columns.shape[1] :]
    terms = np.concatenate((np.tile(reduced_fixed, (permitted.sum(), 1, 1)), reduced * sets[permitted, None]), axis=2)
    terms /= np.maximum(np.linalg.norm(terms, axis=1, keepdims=True), 1e-300)
    basis, singular_values, _ = np.linalg.svd(terms, full_matrices=False)
    basis *= (singular_values > 1e-11)[:, None]
    x, y = (reduced[:, :2] - basis @ (basis.swapaxes(1, 2) @ reduced[:, :2])).transpose(2, 0, 1)
    slope, df = (x * y).sum(axis=1) / (x * x).sum(axis=1), row_count - (singular_values > 1e-11).sum(axis=1) - 1
    error = np.sqrt(((y - slope[:, None] * x) ** 2).sum(axis=1) / (x * x).sum(axis=1) / df)
    return slope[:, None] + np.outer(stats.t.ppf(0.975, df) * error, [-1, 1])


def build_ill_conditioned_case(seed):
    rng = np.random.default_rng(seed)
    variable_count = 14 if seed % 20 == 0 else int(rng.integers(3, 12))
    row_count = int(rng.choice([variable_count + 2, 30, 200, 3000]))
    frame = simulate_random_frame(
        seed, variable_count, {(): row_count}, rng.choice([0, 0.2, 0.6, 1]), sd=rng.lognormal(0, 1, variable_count)
    )
    frame = frame.drop(columns="do")
    if variable_count > 5 and seed % 3 == 0:
        frame["X5"] = frame["X3"] + frame["X4"] + rng.choice([0, 1e-6, 1e-3]) * rng.normal(size=row_count)
    frame = (frame + rng.normal(0, 3, variable_count)) * 10.0 ** rng.integers(-4, 5, variable_count)
    order = [k for k in rng.permutation(variable_count) if k != 1]
    order.insert(rng.integers(order.index(0) + 1, variable_count + 1), 1)
    edges = [pair for pair in itertools.combinations(order, 2) if rng.random() < (seed % 2) * 1.5 / variable_count]
    precedes = np.zeros((variable_count, variable_count), bool)
    precedes[tuple(np.array(edges, int).reshape(-1, 2).T)] = True
    required = [(f"X{a + 1}", f"X{b + 1}") for a, b in edges]
    return frame, compute_transitive_closure(precedes), pplci.Model(required=required, intercept=seed % 7 != 0)


@pytest.mark.filterwarnings("ignore::pplci.PplciWarning")
@pytest.mark.parametrize("seed", range(60))
def test_at_any_budget_the_bounds_enclose_every_interval(seed, without_enumeration):
    frame, precedes, model = build_ill_conditioned_case(seed)
    # No set can use rows that target the outcome. They let columns be collinear on the rest without being refused.
    outcome_targeted = frame.sample(20, replace=True, random_state=0) * np.random.default_rng(0).normal(
        size=(20, frame.shape[1])
    )
    data = build_dataset(pd.concat((frame.assign(do=""), outcome_targeted.assign(do="X2"))))
    question = pplci.Question.pose(data, [("X1", "X2")], model)
    exact = enumerate_intervals(frame.to_numpy(), precedes, model.intercept)
    width = np.ptp(exact)
    for max_splits in (0, 1, 5, 40, 5000):
        endpoints, zero = compute_bounds(question, max_splits)
        # The tolerance is for the rounding in the enumeration itself.
        encloses = (endpoints[:, 0] <= exact[:, :1] + 1e-9 * width) & (exact[:, 1:] - 1e-9 * width <= endpoints[:, 1])
        assert encloses.any(axis=1).all()
        assert zero == (not precedes[0, 1])
    if seed % 3:  # Collinear adjustment variables may keep a bound from converging.
        assert np.ptp(endpoints) < 1.01 * width


def test_bounds_allow_for_covariates_and_use_only_rows_that_every_set_can(without_enumeration):
    frame = simulate_random_frame(1, 9, {(): 150, (0,): 40, (3,): 50, (4,): 60})
    frame["site"] = np.arange(len(frame)) % 3 + frame["X1"] / 4
    model = pplci.Model(required=[("X4", "X1")])
    endpoints, _ = compute_bounds(
        pplci.Question.pose(build_dataset(frame, covariates=["site"]), [("X1", "X2")], model), 5000
    )
    used, precedes = frame[frame["do"] != "X5"], np.zeros((9, 9), bool)
    precedes[3, 0] = True
    exact = enumerate_intervals(used[list_variable_names(9)].to_numpy(), precedes, extra=used[["site"]].to_numpy())
    assert 0 <= exact.min() - endpoints.min() < 0.005 * np.ptp(exact) > endpoints.max() - exact.max() >= 0


def test_a_gap_between_the_intervals_stays_open(without_enumeration):
    weights = np.zeros((12, 12))
    weights[2, 0] = weights[2, 1] = 1.0
    data = build_dataset(simulate_observations(np.random.default_rng(0), weights, {(): 3000}))
    result = pplci.effect(data, "X1", "X2", method="ancestral")
    assert -0.02 in result and 0.5 in result and 0.25 not in result
    assert (result.profile([-0.02, 0.25, 0.5]) <= result.threshold).tolist() == [True, False, True]


@pytest.mark.parametrize("seed", range(4))
def test_bounds_keep_the_zeros_and_intervals_of_the_enumeration(seed, monkeypatch):
    data = build_dataset(simulate_random_frame(seed, 6, {(): 300, (2,): 100}, 0.5))
    model = pplci.Model(tiers=[["X1", "X2"], ["X5"]], forbidden=[("X1", "X5"), ("X1", "X2"), ("X1", "X4")])
    enumerated = pplci.effects(data, model, method="ancestral")
    monkeypatch.setattr("pplci.structure.ancestral.MAX_ENUMERATION_WORK", 0)
    for pair, result in pplci.effects(data, model, method="ancestral").items():
        assert result.structural_zero == enumerated[pair].structural_zero
        assert bool(result.intervals) == bool(enumerated[pair].intervals)
        assert enumerated[pair].excess == 0
        for low, high in enumerated[pair].intervals:
            assert (low + high) / 2 in result


WEIGHTS = sample_weights(np.random.default_rng(3), 40, 3 / 39)
LARGE = simulate_observations(np.random.default_rng(4), WEIGHTS, {(): 400} | {(k,): 30 for k in range(10, 40)})
CAUSE, OUTCOME = next(pair for pair in np.argwhere(WEIGHTS) if pair[0] < 10)
PAIR = list_variable_names(40)[CAUSE], list_variable_names(40)[OUTCOME]


@pytest.mark.parametrize("options", [{}, {"cluster": "family"}, {"time": "family"}, {"covariates": ["family"]}])
def test_the_default_answers_past_its_budget_without_starting_a_search(options, monkeypatch):
    monkeypatch.delattr("pplci.likelihood.gaussian.costs.GaussianCosts.search_lattice")
    frame = LARGE.assign(family=np.arange(len(LARGE)) // 4) if options else LARGE
    result = pplci.effect(build_dataset(frame, **options), *PAIR)
    assert result.route == "ancestral" and compute_true_effects(WEIGHTS)[CAUSE, OUTCOME] in result
    assert 0 < result.excess == result.to_dict()["excess"] < 0.03
    text = " ".join(str(result).split())
    assert "outer set" in text and "left out the comparison of regimes" in text
    assert not result.model_check.failed


def test_bounds_widen_for_confounding_at_least_as_far_as_the_enumeration(monkeypatch):
    data, model = build_dataset(simulate_random_frame(2, 10, {(): 2000}, 0.4)), pplci.Model(confounding=0.1)
    low, high = pplci.effect(data, "X1", "X2", model).hull
    monkeypatch.setattr("pplci.structure.ancestral.MAX_ENUMERATION_WORK", 0)
    outer_low, outer_high = pplci.effect(data, "X1", "X2", model).hull
    assert outer_low <= low and high <= outer_high and outer_high - outer_low < 1.25 * (high - low)


def test_more_variables_than_rows_give_the_whole_line():
    result = pplci.effect(build_dataset(LARGE[:35]), *PAIR)
    assert result.intervals == [(-np.inf, np.inf)] and result.excess == 0 and result.model_check.pvalue is None


def test_the_partial_check_detects_nonlinearity():
    rng = np.random.default_rng(0)
    frame = simulate_observations(rng, WEIGHTS, {(): 1500, (0,): 20})
    nonlinear = frame.assign(X41=3 * np.tanh(frame["X7"]) + rng.normal(0, 0.3, len(frame)))
    diagnosis = pplci.check(build_dataset(nonlinear))
    assert diagnosis.model_check.failed and diagnosis.findings[0].variable in ("X41", "X7")
    assert "regimes" in diagnosis.model_check.left_out


def test_compare_leaves_out_the_searches_by_name_before_starting_them(monkeypatch):
    monkeypatch.delattr("pplci.likelihood.gaussian.costs.GaussianCosts.search_lattice")
    comparison = pplci.compare(build_dataset(LARGE), *PAIR)
    assert list(comparison.sets) == ["auto", "ancestral"]
    assert all("too long" in comparison.skipped[name] for name in ("two-stage", "split", "lrt", "learn-then-fit"))


def test_all_pairs_of_hundreds_of_variables_are_refused_with_advice():
    with pytest.raises(pplci.BudgetError, match=r"89,700 pairs.*causes and outcomes"):
        pplci.effects(build_dataset(simulate_random_frame(0, 300, {(): 400}, 0)))


def test_a_plan_from_a_large_pilot_names_the_designs_that_it_leaves_out(monkeypatch):
    monkeypatch.setattr("pplci.study.design_simulation._MAX_DESIGN_COST", 50_000_000)
    pilot = build_dataset(LARGE[:400].drop(columns=list_variable_names(40)[24:]))
    plan = pplci.plan(pilot, "X1", "X2", 100, targets=["X1"], observational=[0], replications=10)
    assert all("do(X1)" in name for name in plan.designs)
    assert "too long: 'observational rows only'" in plan.notes[-1] and "random orders" in plan.notes[-2]


@pytest.mark.parametrize("intercept", [True, False])
def test_a_small_regression_in_a_wide_table_is_the_same_on_the_rows(intercept, monkeypatch):
    arguments = build_dataset(LARGE), *PAIR, pplci.Model(build_digraph(WEIGHTS), intercept=intercept)
    by_factors = pplci.effect(*arguments)
    monkeypatch.setattr("pplci.estimators.classical._MAX_MERGED_VARIABLES", 0)
    assert_equal_results(pplci.effect(*arguments), by_factors)


def test_of_very_many_pairs_those_without_an_interval_are_only_counted(monkeypatch):
    weights = WEIGHTS[:12, :12] + np.diag([0.5] + [0] * 10, 1)
    arguments = (
        build_dataset(simulate_observations(np.random.default_rng(0), weights, {(): 100})),
        build_digraph(weights),
    )
    results = pplci.effects(*arguments)
    expected, zero_count = str(results), sum(result.text == "{0}" for result in results.values())
    true_zero_count = 144 - np.count_nonzero(compute_true_effects(weights))
    # By design, about a quarter of the true zeros gain an interval for a possibly omitted edge.
    assert 0.7 * true_zero_count < zero_count <= true_zero_count
    monkeypatch.setattr("pplci.results.effects._MAX_PRINTED_PAIRS", 10)
    brief = str(pplci.effects(*arguments))
    assert f"The {zero_count} pairs whose set is {{0}} alone" in brief
    assert brief.count("excludes 0") == expected.count("excludes 0") > 0
    assert brief[brief.index("Method") :] == expected[expected.index("Method") :]


def test_a_batch_that_is_halved_gives_the_same_intervals(monkeypatch):
    data = build_dataset(simulate_random_frame(0, 7, {(): 100}))
    expected = pplci.effect(data, "X1", "X2")
    monkeypatch.setattr("pplci.estimators.classical._MAX_STACKED_VARIABLES", 2)
    assert_equal_results(pplci.effect(data, "X1", "X2"), expected)


def test_skewed_noise_passes_the_part_of_the_check_although_one_greedy_search_fails():
    seed = [38, *b"nothing known, n=1000, skewed noise"]  # A run of audits.large.
    *_, frame = simulate_sparse_system(seed, 100, 1000, noise=np.random.default_rng([*seed, 1]).standard_exponential)
    assert not is_model_rejected(pplci.Question.pose(build_dataset(frame), [("X1", "X2")], pplci.Model()).problem).any()
