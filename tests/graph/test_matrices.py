"""The matrix primitives, against their definitions."""

import numpy as np

from pplci.graph.matrices import compute_transitive_closure, find_reachable, multiply_boolean


def test_the_product_with_a_vector_equals_the_general_product():
    left, right = np.random.default_rng(0).random((2, 12, 12)) < 0.2
    expected = left.astype(int) @ right.astype(int) > 0
    assert np.array_equal(multiply_boolean(left, right), expected)
    assert np.array_equal([multiply_boolean(row, right) for row in left], expected)


def test_reachable_nodes_are_a_row_of_the_transitive_closure():
    rng = np.random.default_rng(1)
    edges, within, identity = rng.random((12, 12)) < 0.15, rng.random(12) < 0.8, np.eye(12, dtype=bool)
    expected = compute_transitive_closure((edges & within) | identity)
    assert np.array_equal(find_reachable(identity, edges, within), expected)
