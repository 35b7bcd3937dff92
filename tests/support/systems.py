"""Seeded systems and rows, drawn without pplci."""

import networkx as nx
import numpy as np
import pandas as pd

import pplci
from pplci.estimators.classical import compute_classical_intervals
from pplci.methods.two_stage import TwoStage


def list_variable_names(size):
    return [f"X{k + 1}" for k in range(size)]


def sample_weights(rng, size, probability=0.6, low=0.3, high=1.0):
    """By (from, to), in a random causal order."""
    weights = rng.uniform(low, high, (size, size)) * rng.choice([-1, 1], (size, size))
    order = rng.permutation(size)
    return (np.triu(rng.random((size, size)) < probability, 1) * weights)[np.ix_(order, order)]


def simulate_sparse_system(seed, size, rows, each=0, targets=None, **options):
    """Three neighbours a variable, and a random pair that a path joins. Gives the weights, the pair and the rows."""
    rng = np.random.default_rng(seed)
    weights = sample_weights(rng, size, 3 / (size - 1), 0.5)
    connected_pairs = np.argwhere((compute_true_effects(weights) != 0) & ~np.eye(size, dtype=bool))
    pair = tuple(connected_pairs[rng.integers(len(connected_pairs))])
    regimes = {(): rows} | {(k,): each for k in (range(size) if targets is None else targets) if each}
    return weights, pair, simulate_observations(rng, weights, regimes, **options)


def compute_true_effects(weights):
    return np.linalg.inv(np.eye(len(weights)) - weights).round(12)


def build_digraph(weights):
    return nx.from_numpy_array(weights, create_using=nx.DiGraph, nodelist=list_variable_names(len(weights)))


def simulate_observations(rng, weights, regimes, *, sd=1.0, do_sd=1.5, noise=None):
    """`regimes` maps tuples of targets' indices to counts of rows."""
    size, parts = len(weights), []
    for targets, count in regimes.items():
        errors = (noise or rng.standard_normal)(size=(count, size)) * sd
        cut = weights.copy()
        cut[:, list(targets)] = 0
        errors[:, list(targets)] = rng.normal(1.0, do_sd, (count, len(targets)))
        part = pd.DataFrame(errors @ np.linalg.inv(np.eye(size) - cut), columns=list_variable_names(size))
        parts.append(part.assign(do=";".join(f"X{k + 1}" for k in targets)))
    return pd.concat(parts, ignore_index=True)


def build_dataset(frame, **options):
    return pplci.Dataset(frame, intervention="do", **options)


def simulate_random_frame(seed, size, regimes, probability=0.6, **options):
    rng = np.random.default_rng(seed)
    return simulate_observations(rng, sample_weights(rng, size, probability), regimes, **options)


TRIANGLE = np.array([[0, 0.5, 0.25], [0, 0, 0.5], [0, 0, 0]])


def simulate_triangle(seed=0, count=100, **options):
    regimes = {(): 2 * count, (0,): count, (1,): count, (2,): count}
    return simulate_observations(np.random.default_rng(seed), TRIANGLE, regimes, **options)


def get_even_row_mask(frame):
    return np.arange(len(frame)) % 2 == 0


def assert_same_set(result, intervals, zero, tolerance=1e-7):
    assert result.structural_zero == zero
    actual, expected = np.reshape(result.intervals, (-1, 2)), np.reshape(intervals, (-1, 2))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal_results(result, other, tolerance=1e-7, factor=1.0):
    assert_same_set(result, np.array(other.intervals) * factor, other.structural_zero, tolerance)


CLASSICAL = TwoStage(estimator=compute_classical_intervals)
"""Two-stage with classical t-intervals, which enumeration gives exactly."""
