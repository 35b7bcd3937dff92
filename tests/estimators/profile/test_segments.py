"""`split` and `lrt` past their search limit: the bounds against the solution of every order."""

import numpy as np
import pytest

import pplci
from tests.support.systems import assert_equal_results, build_dataset, simulate_random_frame

MODELS = [
    {},
    {"variances": "equal"},
    {"forbidden": [("X1", "X2"), ("X3", "X4"), ("X4", "X2")]},
    {"tiers": [["X3"], ["X1", "X4"], ["X2"]]},
    {"intercept": False},
]


def force_bounds(monkeypatch, work):
    monkeypatch.setattr("pplci.estimators.profile.gaussian.MAX_PARTIAL_ORDERS", 0)
    monkeypatch.setattr("pplci.estimators.profile.segments.MAX_SOLVER_WORK", work)


@pytest.mark.parametrize("seed", range(10))
def test_bounds_contain_the_exact_set_and_pruning_by_them_is_exact(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    variable_count, row_count = int(rng.integers(4, 6)), int(rng.choice([12, 40, 400]))
    regimes = {(): 2 * row_count} | {(k,): row_count for k in range(variable_count) if k == 2 or rng.random() < 0.8}
    frame = simulate_random_frame(seed, variable_count, regimes, rng.choice([0, 0.3, 0.7]), do_sd=rng.choice([0, 1.5]))
    if seed % 6 == 0:
        frame["age"] = rng.normal(size=len(frame)) + frame["X1"]
    data = build_dataset(frame, covariates=["age"]) if "age" in frame and seed % 5 != 4 else build_dataset(frame)
    options = {"model": pplci.Model(**MODELS[seed % 5]), "method": ("split", "lrt")[seed % 2]}
    exact = pplci.effect(data, "X1", "X2", **options)

    force_bounds(monkeypatch, 10**9)
    pruned = pplci.effect(data, "X1", "X2", **options)
    if not any("outer set" in note for note in pruned.notes):
        assert_equal_results(pruned, exact, 1e-6)

    # With no chain solved at all, the bounds alone must contain the set.
    force_bounds(monkeypatch, 0)
    monkeypatch.setattr("pplci.estimators.profile.segments._PILOT_SEGMENT_COUNT", 0)
    outer = pplci.effect(data, "X1", "X2", **options)
    assert outer.structural_zero >= exact.structural_zero
    for low, high in exact.intervals:
        assert any(start <= low and high <= stop for start, stop in outer.intervals)


def test_an_outer_set_has_a_note_and_agrees_with_its_profile(monkeypatch):
    data = build_dataset(simulate_random_frame(0, 6, {(): 200} | {(k,): 100 for k in range(6)}, 0))
    exact = pplci.effect(data, "X1", "X2", method="split")
    force_bounds(monkeypatch, 0)
    outer = pplci.effect(data, "X1", "X2", method="split")
    assert exact.excess == 0 and "outer set" in outer.notes[-1]
    assert 1 <= np.ptp(outer.hull) / np.ptp(exact.hull) <= 1 + outer.excess + 1e-9 < 1.15
    np.testing.assert_allclose(outer.profile(outer.hull), outer.threshold, rtol=1e-6)
    assert "outer set" in pplci.effect(data, "X1", "X2", method="split", repeats=3).notes[-1]
