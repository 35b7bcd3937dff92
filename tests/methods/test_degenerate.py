"""Degenerate designs give a wide set or a clear error, never a false interval."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pplci
from pplci.numerics import sphere
from tests.support.systems import (
    TRIANGLE,
    build_dataset,
    compute_true_effects,
    list_variable_names,
    simulate_observations,
    simulate_random_frame,
    simulate_triangle,
)

WHOLE_LINE = [(-np.inf, np.inf)]
METHODS = pytest.mark.parametrize("method", ["two-stage", "split", "lrt"])
PAIR = np.array([[0, 0.8], [0, 0]])


@METHODS
def test_a_constant_intervention_value_without_controls_gives_the_whole_line(method):
    frame = simulate_observations(np.random.default_rng(0), PAIR, {(0,): 80, (1,): 80}, do_sd=0)
    assert pplci.effect(build_dataset(frame), "X1", "X2", method=method).intervals == WHOLE_LINE


@pytest.mark.parametrize("method", ["two-stage", "lrt"])
def test_a_cause_that_is_always_set_is_a_randomised_trial(method):
    frame = simulate_observations(np.random.default_rng(0), PAIR, {(0,): 400})
    result = pplci.effect(build_dataset(frame), "X1", "X2", method=method)
    assert np.mean(result.hull) == pytest.approx(np.polyfit(frame.X1, frame.X2, 1)[0])
    assert 0 not in result
    assert pplci.effect(build_dataset(frame), "X2", "X1", method=method).text == "{0}"


@METHODS
def test_a_mediator_that_is_always_set_leaves_the_effect_unidentified(method):
    frame = simulate_observations(np.random.default_rng(0), TRIANGLE, {(1,): 200, (0, 1): 200})
    result = pplci.effect(build_dataset(frame), "X1", "X3", method=method)
    assert result.intervals == WHOLE_LINE
    assert (result.profile([-100, 0, 100]) <= result.threshold).all()


def test_a_half_that_fits_exactly_rules_nothing_out():
    result = pplci.effect(build_dataset(simulate_random_frame(0, 4, {(): 8})), "X1", "X2", method="split")
    assert (result.intervals, result.structural_zero) == (WHOLE_LINE, True)
    assert "fitted exactly" in str(result)


def test_an_undersampled_variable_is_excluded_from_the_order_test():
    data = build_dataset(simulate_observations(np.random.default_rng(0), TRIANGLE, {(): 5, (0,): 300}))
    with pytest.raises(pplci.PplciError, match=r"too few rows.*'X1'.*'two-stage'"):
        pplci.effect(data, "X1", "X3", method="lrt")
    result = pplci.effect(data, "X1", "X3", method="two-stage")
    assert compute_true_effects(TRIANGLE)[0, 2] in result
    assert "left out of the order test" in str(result)


@settings(max_examples=200)
@given(
    seed=st.integers(0, 10_000),
    regimes=st.dictionaries(
        st.sampled_from([(), (0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)]),
        st.sampled_from([1, 2, 3, 5, 12, 40]),
        min_size=1,
    ),
    do_sd=st.sampled_from([0, 1]),
    method=st.sampled_from(["auto", "ancestral", "two-stage", "split", "lrt", "dual"]),
    model=st.sampled_from([{}, {"variances": "equal"}, {"intercept": False}, {"graph": "X1 -> X2 -> X3; X1 -> X3"}]),
)
def test_tiny_designs_cover_the_truth_or_are_refused(seed, regimes, do_sd, method, model):
    frame = simulate_observations(np.random.default_rng(seed), TRIANGLE, regimes, do_sd=do_sd)
    try:
        results = pplci.effects(build_dataset(frame), pplci.Model(**model), method=method, alpha=1e-6)
    except pplci.PplciError as error:
        assert "too few rows" in str(error) or "observational rows only" in str(error)
        return
    for (cause, outcome), result in results.items():
        assert not np.isnan(result.intervals).any()
        assert (
            compute_true_effects(TRIANGLE)[list_variable_names(3).index(cause), list_variable_names(3).index(outcome)]
            in result
        )
        assert "nan" not in str(result)


def test_a_failed_solve_widens_the_set(monkeypatch):
    data = build_dataset(simulate_triangle())
    solved = pplci.effect(data, "X1", "X3", method="lrt")
    monkeypatch.setattr(sphere, "MAX_ITERATIONS", 0)
    failed = pplci.effect(data, "X1", "X3", method="lrt")
    assert failed.hull[0] < solved.hull[0] < solved.hull[1] < failed.hull[1]
    assert "did not converge" in str(failed)
    assert (solved.converged, failed.converged) == (True, False)


def test_too_many_orders_of_mediators_are_refused_before_any_is_solved(monkeypatch):
    monkeypatch.delattr("pplci.estimators.profile.segments.fit_chains")
    monkeypatch.setattr("pplci.estimators.profile.segments.MAX_LINKS", 1000)
    data = build_dataset(simulate_random_frame(0, 12, {(k,): 60 for k in range(12)}, 0))
    with pytest.raises(pplci.BudgetError, match="'two-stage'"):
        pplci.effect(data, "X1", "X2", method="split")


def test_dual_refuses_interventions_and_names_what_to_use():
    with pytest.raises(pplci.PplciError, match=r"observational rows only.*'two-stage'"):
        pplci.effect(build_dataset(simulate_triangle()), "X1", "X3", method="dual")


@pytest.mark.parametrize("variances", ["unequal", "equal"])
def test_a_search_over_the_budget_is_refused_with_advice(variances):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 60)), columns=list_variable_names(60))
    with pytest.raises(pplci.BudgetError, match=r"fewer variables.*tiers"):
        pplci.effect(pplci.Dataset(frame), "X1", "X2", pplci.Model(variances=variances), method="two-stage")


@pytest.mark.parametrize("variances", ["unequal", "equal", "partial"])
def test_dual_covers_the_truth_on_a_dozen_rows(variances):
    """Few of the tiny designs above are observational, so `dual` gets its own count."""
    study = {"model": "M3.1", "n": 12, "assume": {"variances": variances}, "methods": "dual", "replications": 2000}
    assert pplci.run_study(study, workers=1)["coverage"][0] > 0.94
