"""Operations on the graph with named nodes, against networkx's d-separation."""

import itertools

import networkx as nx
import numpy as np
import pytest

import pplci
from pplci.graph.mixed_graph import EdgeKind, MixedGraph, require_acyclic
from pplci.io.graphs.conversion import as_graph

NAMES = list("abcdef")


def build_random_graph(seed):
    """`NAMES` is a causal order. The nodes "a" and "b" are latent."""
    rng = np.random.default_rng(seed)
    graph = MixedGraph({name: {"latent": name in "ab"} for name in NAMES})
    for (first, second), arrow in itertools.product(itertools.combinations(NAMES, 2), ("->", "<->")):
        if rng.random() < 0.2:
            graph.add_edge(first, arrow, second)
    return graph


def is_separated_in_networkx(graph, first, second, given):
    return nx.is_d_separator(graph.expand_bidirected_edges().to_networkx(), first, second, set(given))


@pytest.mark.parametrize("seed", range(20))
def test_separation_of_sets_agrees_with_networkx(seed):
    graph = build_random_graph(seed)
    for roles in np.random.default_rng(seed).integers(4, size=(10, len(NAMES))):
        first, second, given = (set(itertools.compress(NAMES, roles == role)) for role in range(3))
        expected = is_separated_in_networkx(graph, first, second, given)
        assert pplci.is_d_separated(graph, first, second, given) == expected


@pytest.mark.parametrize("seed", range(40))
def test_conditioning_keeps_the_conditional_separations(seed):
    graph = build_random_graph(seed)
    conditional = graph.condition_on(["c"])
    for first, second, third in itertools.permutations("def"):
        for given in ([], [third]):
            expected = is_separated_in_networkx(graph, first, second, ["c", *given])
            assert is_separated_in_networkx(conditional, first, second, given) == expected


def test_an_undirected_edge_leads_both_ways():
    graph = as_graph("a -- b -> c; d -> c")
    assert graph.find_ancestors(["a"]) == {"a", "b"}
    assert graph.find_descendants(["a"]) == {"a", "b", "c"}


def test_the_oriented_dag_has_no_new_collider():
    dag = as_graph("a -> b -- c -- d").orient_as_dag()
    assert (dag.get_edges(), dag.get_edges(EdgeKind.UNDIRECTED)) == ([("a", "b"), ("b", "c"), ("c", "d")], [])


def test_modifying_a_subgraph_leaves_the_original_unchanged():
    graph = as_graph("a -> b -> c")
    subgraph = graph.drop_nodes(["c"])
    subgraph.add_node("a", {"latent": True})
    subgraph.add_edge("a", "->", "d")
    assert graph == as_graph("a -> b -> c")


def test_the_cycle_in_the_error_omits_auxiliary_nodes():
    with pytest.raises(pplci.ModelError, match=r"^Cyclic: a -> b -> c -> a\.$"):
        require_acyclic([("a", "b"), ("b", 0), (0, "c"), ("c", "a")], "Cyclic")
