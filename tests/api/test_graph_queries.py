"""The public graph queries."""

import itertools

import numpy as np
import pytest

import pplci
from tests.support.systems import build_digraph, compute_true_effects, list_variable_names, sample_weights

COLLIDER = "x <- a -> m <- b -> y; x -> y"


def test_mutilation_and_separation():
    assert set(pplci.mutilate(COLLIDER, ["x", "m"]).edges) == {("b", "y"), ("x", "y")}
    assert pplci.is_d_separated(COLLIDER, "a", "b")
    assert not pplci.is_d_separated(COLLIDER, "a", "b", "m")
    with pytest.raises(pplci.ModelError, match="no node 'z'"):
        pplci.is_d_separated(COLLIDER, "a", "z")


def test_back_and_front_doors():
    assert [pplci.is_back_door_set(COLLIDER, "x", "y", adjusted) for adjusted in ([], ["m"], ["m", "a"])] == [
        True,
        False,
        True,
    ]
    graph = "u -> x -> m -> y; u -> y"
    assert pplci.is_front_door_set(graph, "x", "y", "m")
    assert not any(pplci.is_front_door_set(f"{graph}; {extra}", "x", "y", "m") for extra in ("x -> y", "u -> m"))


@pytest.mark.parametrize("seed", range(8))
def test_adjustment_sets_are_those_whose_regression_gives_the_effect(seed):
    weights = sample_weights(np.random.default_rng(seed), 5, 0.5)
    graph, effects = build_digraph(weights), np.linalg.inv(np.eye(5) - weights)
    covariance = effects.T @ effects
    np.testing.assert_allclose(pplci.total_effects(graph), compute_true_effects(weights), atol=1e-11)
    for indices in itertools.chain(*(itertools.combinations([2, 3, 4], size) for size in range(4))):
        slope = np.linalg.solve(covariance[np.ix_([0, *indices], [0, *indices])], covariance[[0, *indices], 1])[0]
        adjusted = [list_variable_names(5)[k] for k in indices]
        is_valid = pplci.is_adjustment_set(graph, "X1", "X2", adjusted)
        assert is_valid == np.isclose(slope, effects[0, 1], atol=1e-9)
        assert is_valid >= pplci.is_back_door_set(graph, "X1", "X2", adjusted)
