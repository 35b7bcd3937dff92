"""Invariance and consistency properties of the methods that search over orders."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pplci
from tests.support.systems import (
    assert_equal_results,
    build_dataset,
    get_even_row_mask,
    list_variable_names,
    simulate_random_frame,
)

SEEDS = st.integers(0, 10_000)
SETTINGS = pytest.mark.parametrize(
    ("method", "variances"),
    [
        *itertools.product(("auto", "two-stage", "split", "lrt", "dual"), ("unequal", "equal")),
        ("dual", "partial"),
        ("ancestral", "unequal"),
    ],
)


def simulate_frame(method, seed):
    return simulate_random_frame(seed, 4, {(): 90} if method == "dual" else {(): 60, (0,): 30, (1, 3): 30})


def solve(frame, method, variances, cause="X1", outcome="X3", **options):
    return pplci.effect(
        build_dataset(frame), cause, outcome, pplci.Model(variances=variances), method=method, **options
    )


@SETTINGS
@given(seed=SEEDS, order=st.permutations(list_variable_names(4)))
def test_column_order_and_names(method, variances, seed, order):
    frame = simulate_frame(method, seed)
    renamed = {"X1": "IL-6", "X2": "blood pressure", "X3": "0", "X4": "bp.sys"}
    other = frame[["do", *order]].rename(columns=renamed).replace({"X1": "IL-6", "X2;X4": "bp.sys;blood pressure"})
    assert_equal_results(solve(other, method, variances, "IL-6", 0), solve(frame, method, variances))


@SETTINGS
@given(seed=SEEDS)
def test_offsets(method, variances, seed):
    frame = simulate_frame(method, seed)
    shifted = frame.assign(X1=frame.X1 + 1e9, X2=frame.X2 - 3e8, X3=frame.X3 + 7)
    # Subtract the offsets again, so that both sides have the input's rounding.
    rounded = shifted.assign(X1=shifted.X1 - 1e9, X2=shifted.X2 + 3e8, X3=shifted.X3 - 7)
    assert_equal_results(solve(shifted, method, variances), solve(rounded, method, variances), 1e-9)


@pytest.mark.parametrize("method", ["auto", "ancestral", "two-stage", "split", "lrt", "dual"])
@given(seed=SEEDS, powers=st.lists(st.integers(-9, 9), min_size=4, max_size=4))
def test_units(method, seed, powers):
    frame, units = simulate_frame(method, seed), 10.0 ** np.array(powers)
    rescaled, original = (
        solve(frame.assign(**(frame[list_variable_names(4)] * units)), method, "unequal"),
        solve(frame, method, "unequal"),
    )
    assert rescaled.structural_zero == original.structural_zero
    np.testing.assert_allclose(np.array(rescaled.intervals) * units[0] / units[2], original.intervals, atol=1e-8)


@SETTINGS
@given(seed=SEEDS)
def test_sets_nest_in_alpha(method, variances, seed):
    wide, narrow = (solve(simulate_frame(method, seed), method, variances, alpha=alpha) for alpha in (0.01, 0.2))
    assert wide.structural_zero >= narrow.structural_zero
    for low, high in narrow.intervals:
        assert any(outer_low < low and high < outer_high for outer_low, outer_high in wide.intervals)


@SETTINGS
def test_all_pairs_agree_with_each_pair(method, variances):
    frame = simulate_frame(method, 1)
    results = pplci.effects(build_dataset(frame), pplci.Model(variances=variances), method=method)
    assert len(results) == 12
    for (cause, outcome), result in results.items():
        assert_equal_results(result, solve(frame, method, variances, cause, outcome))


@SETTINGS
def test_the_profile_meets_its_threshold_at_the_endpoints(method, variances):
    results = pplci.effects(build_dataset(simulate_frame(method, 2)), pplci.Model(variances=variances), method=method)
    for result in [result for result in results.values() if result.intervals][:3]:
        np.testing.assert_allclose(result.profile(result.intervals), result.threshold, rtol=1e-6)
        values = np.linspace(result.hull[0] - 1, result.hull[1] + 1, 14)
        assert list(result.profile(values) <= result.threshold) == [value in result for value in values]


def test_the_split_depends_on_the_seed_alone():
    frame = simulate_frame("split", 0)
    first, again, other = (solve(frame, "split", "unequal", random_seed=seed) for seed in (1, 1, 2))
    assert first.intervals == again.intervals != other.intervals
    assert solve(frame, "split", "unequal", evaluation=get_even_row_mask(frame)).threshold == pytest.approx(
        2 * np.log(20)
    )
