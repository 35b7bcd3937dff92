"""Partially directed graphs, against the enumerated DAGs that they represent."""

from collections import defaultdict

import numpy as np
import pytest

from pplci.errors import BudgetError, ModelError
from pplci.graph.knowledge import BackgroundKnowledge, find_unconfounded_adjustment_set
from pplci.graph.matrices import GraphMatrices, compute_transitive_closure
from pplci.graph.orientation import complete_orientation, find_parent_sets
from pplci.io.graphs.formats import parse_graph_text
from tests.support.partially_directed_graphs import enumerate_dags, generate_graphs

NAMES = list("abcdefg")


def test_completion_directs_what_all_dags_share_or_refuses():
    error_count = 0
    for graph in generate_graphs(0, 400):
        dags = enumerate_dags(graph)
        names = NAMES[: len(graph.directed)]
        if dags:
            assert np.array_equal(complete_orientation(graph, names).directed, np.all(dags, axis=0))
        else:
            error_count += 1
            with pytest.raises(ModelError, match="No DAG fits"):
                complete_orientation(graph, names)
    assert error_count > 10


def test_parent_sets_are_those_of_the_enumerated_dags():
    for graph in generate_graphs(1, 150):
        dags = enumerate_dags(graph)
        if not dags:
            continue
        node_count = len(graph.directed)
        for cause in range(node_count):
            by_parents = defaultdict(list)
            for dag in dags:
                by_parents[dag[:, cause].tobytes()].append(dag)
            parent_sets = find_parent_sets(complete_orientation(graph, NAMES[:node_count]), cause)
            assert sorted(parent_set.parents.tobytes() for parent_set in parent_sets) == sorted(by_parents)
            for parent_set in parent_sets:
                matching_dags = np.array(by_parents[parent_set.parents.tobytes()])
                ancestor_matrices = compute_transitive_closure(matching_dags)
                assert np.array_equal(parent_set.graph.directed, matching_dags.all(axis=0))
                assert (ancestor_matrices[:, cause] == parent_set.descendants).all()
                for outcome in np.flatnonzero(parent_set.descendants):
                    causal_nodes = parent_set.find_causal_nodes(outcome)
                    adjustment_set = find_unconfounded_adjustment_set(parent_set.graph.directed, cause, causal_nodes)
                    mediators = (ancestor_matrices[:, cause] & ancestor_matrices[:, :, outcome]).any(axis=0)
                    assert np.array_equal(causal_nodes, mediators | graph.to_mask(outcome))
                    for dag in matching_dags[[0, -1]]:
                        optimal = BackgroundKnowledge.from_dag(dag).find_optimal_adjustment_set(cause, outcome)
                        assert np.array_equal(adjustment_set, optimal)


def test_a_drawn_graph():
    graph = complete_orientation(parse_graph_text("z -- x; x -> y; z -> y").to_matrices("xyz"), list("xyz"))
    assert [parent_set.parents.tolist() for parent_set in find_parent_sets(graph, 0)] == [
        [False, False, False],
        [False, False, True],
    ]
    with pytest.raises(ModelError, match="among 'a', 'b', 'c', 'd' are"):
        complete_orientation(parse_graph_text("a -- b -- c -- d -- a; d -> e").to_matrices(NAMES), NAMES)


def test_too_many_parent_sets_are_refused_at_once():
    complete = GraphMatrices(np.zeros((100, 100), bool), undirected=~np.eye(100, dtype=bool))
    with pytest.raises(BudgetError, match="99 undirected edges"):
        find_parent_sets(complete, 0)
