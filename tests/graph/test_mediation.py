"""Identification of natural and joint effects, on named graphs and against the algebra of random linear systems."""

import numpy as np
import pytest

from pplci.graph.identification import InterventionDesign
from pplci.graph.matrices import GraphMatrices, build_adjacency_matrix, compute_total_effects
from pplci.graph.mediation import (
    find_effective_causes,
    find_recanting_witnesses,
    has_direct_path,
    has_indirect_path,
    identify_joint_effect,
    identify_natural_effect,
)

NAMES = "cxlmny"
X, Y = NAMES.index("x"), NAMES.index("y")


def build_graph(directed, bidirected=""):
    edges, confounded = (build_adjacency_matrix(NAMES, map(tuple, each.split())) for each in (directed, bidirected))
    return GraphMatrices(edges, confounded | confounded.T)


def build_mask(names):
    return np.isin(list(NAMES), list(names))


def build_design(*targets):
    hard = np.array([build_mask(names) for names in targets])
    return InterventionDesign(hard, hard)


@pytest.mark.parametrize(
    ("edges", "mediators", "expected"),
    [
        ("xl lm ly my", "m", "l"),
        ("xl lm ly my", "lm", ""),
        ("xl lm ly my", "l", ""),
        ("xl lm my xy", "m", ""),
        ("xl ly xm my", "m", ""),
        ("xm ml ln ly ny", "mn", ""),
        ("xm ml ln ly ny xl", "mn", "l"),
        ("cx cm cy xm my", "m", ""),
    ],
)
def test_recanting_witnesses(edges, mediators, expected):
    graph, mask = build_graph(edges), build_mask(mediators)
    assert (find_recanting_witnesses(graph, X, Y, mask) == build_mask(expected)).all()
    assert (identify_natural_effect(graph, X, Y, mask, build_design("")) is None) == bool(expected)


def test_structural_zeros():
    graph = build_graph("xm my xn")
    assert has_indirect_path(graph, X, Y, build_mask("m")) and not has_direct_path(graph, X, Y, build_mask("m"))
    assert has_direct_path(graph, X, Y, build_mask("n")) and not has_indirect_path(graph, X, Y, build_mask("n"))
    assert (find_effective_causes(graph, build_mask("xmn"), Y) == build_mask("m")).all()


@pytest.mark.parametrize(
    ("bidirected", "expected"),
    [
        ("", [[True, True, False, True], [True, True, True, False]]),
        ("xm", [[False, True, False, False], [True, True, True, False]]),
        ("xy", [[True, True, False, True], [False, True, False, False]]),
        ("my", None),
    ],
)
def test_regimes_of_a_natural_effect(bidirected, expected):
    graph, design = build_graph("xm my xy", bidirected), build_design("", "x", "m", "y")
    sequence = identify_natural_effect(graph, X, Y, build_mask("m"), design)
    assert (sequence and [stage.regimes.tolist() for stage in sequence.stages]) == expected


def compute_covariance(weights, noise, hard):
    """Of a linear system in which the `hard` targets are independent with variance 1."""
    total = compute_total_effects(weights * ~hard)
    return total.T @ (noise * np.outer(~hard, ~hard) + np.diag(hard)) @ total


def test_sequences_give_the_joint_effects_of_random_linear_systems():
    rng, size, identified_count = np.random.default_rng(0), 7, 0
    for _ in range(300):
        weights = np.triu(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.5), 1)
        loadings = rng.normal(size=(2, size)) * (rng.random((2, size)) < 0.3)
        noise = np.eye(size) + loadings.T @ loadings
        graph = GraphMatrices(weights != 0, (noise != 0) & ~np.eye(size, dtype=bool))
        causes = np.isin(np.arange(size), rng.choice(size - 1, rng.integers(2, 4), replace=False))
        causes, hard = find_effective_causes(graph, causes, size - 1), rng.random((4, size)) < 0.25
        hard[0] = False
        if not causes.any() or not (
            sequence := identify_joint_effect(graph, causes, size - 1, InterventionDesign(hard, hard))
        ):
            continue
        identified_count += 1
        response, slopes = np.eye(size)[-1], np.zeros(size)
        for stage in reversed(sequence.stages):
            given = stage.adjustment_set | graph.to_mask(stage.cause)
            covariance = compute_covariance(weights, noise, hard[rng.choice(np.flatnonzero(stage.regimes))])
            coefficients = np.linalg.solve(covariance[np.ix_(given, given)], covariance[given] @ response)
            response = np.zeros(size)
            response[given] = coefficients
            slopes[stage.cause], response[stage.cause] = response[stage.cause], 0
        assert slopes == pytest.approx(compute_total_effects(weights * ~causes)[:, -1] * causes, abs=1e-8)
    assert identified_count > 150
