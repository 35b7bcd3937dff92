"""Partially directed graphs: CPDAGs, and those with further orientations (MPDAGs).

One represents the DAGs that orient its undirected edges without a cycle or a new unshielded collider. The possible
parent sets of a cause (semi-local IDA) follow from its neighbourhood alone (Fang and He 2020), so the DAGs are never
enumerated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Ints, Mask
from pplci.errors import BudgetError, ModelError, format_names
from pplci.graph.matrices import GraphMatrices, find_reachable, multiply_boolean

MAX_PARENT_SETS = 4096
"""As many as twelve undirected neighbours give when all are adjacent. Each takes up to about a millisecond."""


def complete_orientation(graph: GraphMatrices, names: Sequence[str], precedes: Mask | None = None) -> GraphMatrices:
    """Direct every edge on which all DAGs of `graph` agree. Raise `ModelError`, with `names`, if there is no such DAG.

    `precedes[a, b]` is the background knowledge that an edge between the two would be a -> b.
    """
    not_eliminated = _eliminate_sinks(graph) < 0
    if not_eliminated.any():
        raise ModelError(
            f"No DAG fits the graph: however the edges among {format_names(np.array(names)[not_eliminated])} are "
            "directed, they form a cycle or a collider that the graph does not show. Direct more of them, or declare "
            "tiers."
        )
    # The colliders are those that were drawn, so the orientations that they force come first.
    completed = apply_meek_rules(graph)
    if precedes is None:
        return completed
    for source, target in np.argwhere(precedes & graph.undirected):
        if completed.directed[target, source]:
            raise ModelError(
                f"The edge {names[source]} -- {names[target]} has no possible direction, given the rest "
                "of the graph and the tiers, covariates, required and forbidden edges."
            )
        if completed.undirected[source, target]:
            completed = apply_meek_rules(completed.orient(np.outer(graph.to_mask(source), graph.to_mask(target))))
    return completed


def apply_meek_rules(graph: GraphMatrices) -> GraphMatrices:
    """Apply Meek's four rules (1995) until none applies. The graph must represent at least one DAG."""
    nonadjacent = graph.nonadjacent
    while graph.undirected.any():
        # Rule 1: c -> a -- b with c not adjacent to b. Rule 2: a -> c -> b.
        rule_1 = multiply_boolean(graph.directed.T, nonadjacent)
        rule_2 = multiply_boolean(graph.directed, graph.directed)
        forced = graph.undirected & (rule_1 | rule_2)
        if not forced.any():
            forced = _find_edges_for_rules_3_and_4(graph, nonadjacent)
        if not forced.any():
            break
        graph = graph.orient(forced)
    return graph


def _find_edges_for_rules_3_and_4(graph: GraphMatrices, nonadjacent: Mask) -> Mask:
    """`[a, b]` is True where one of these rules directs a -- b as a -> b."""
    directed, undirected = graph.directed, graph.undirected
    forced = np.zeros_like(directed)
    for source, target in np.argwhere(undirected & multiply_boolean(~nonadjacent, directed)):
        neighbours = undirected[source]
        # Rule 3: a -- c -> b and a -- d -> b, with c not adjacent to d.
        between = neighbours & directed[:, target]
        # Rule 4: a -- c -> d -> b, with c not adjacent to b, and d adjacent to a.
        first = neighbours & nonadjacent[target]
        second = ~nonadjacent[source] & directed[:, target]
        forced[source, target] = nonadjacent[between][:, between].any() or directed[first][:, second].any()
    return forced


def find_consistent_order(graph: GraphMatrices) -> Ints:
    """A causal order of one of the graph's DAGs."""
    return _eliminate_sinks(graph).argsort(kind="stable")[::-1]


def _eliminate_sinks(graph: GraphMatrices) -> Ints:
    """Remove nodes that can be a sink, for as long as there is one (Dor and Tarsi 1992).

    Return the iteration in which each node is removed, or -1 if it remains.
    """
    nonadjacent = graph.nonadjacent
    iterations = np.full(graph.node_count, -1)
    while True:
        remaining = iterations < 0
        neighbours = graph.undirected & remaining
        adjacent = neighbours | (graph.directed.T & remaining)
        has_child = (graph.directed & remaining).any(axis=1)
        makes_collider = (multiply_boolean(neighbours, nonadjacent) & adjacent).any(axis=1)
        # A possible sink stays one when others are removed, so all are removed at once.
        sinks = remaining & ~has_child & ~makes_collider
        if not sinks.any():
            return iterations
        iterations[sinks] = iterations.max() + 1


class ParentSet(NamedTuple):
    """The DAGs in which a cause has exactly these parents. They all give it the same effects."""

    parents: Mask
    graph: GraphMatrices
    """The MPDAG of those DAGs."""
    descendants: Mask
    """The same in all of them, and without the cause. On any other outcome the effect is 0.

    A shortest directed path from the cause has no chord, so its first edge directs the rest by Meek's first rule.
    """

    def find_causal_nodes(self, outcome: int) -> Mask:
        """For an `outcome` among `descendants`: itself, and the variables that are mediators in any of the DAGs."""
        causal_nodes = np.zeros_like(self.descendants)
        subgraph, index = self.graph.get_subgraph(self.descendants), int(self.descendants[:outcome].sum())
        causal_nodes[self.descendants] = _find_possible_ancestors(subgraph, index)
        return causal_nodes


def find_parent_sets(graph: GraphMatrices, cause: int) -> list[ParentSet]:
    """Each possible parent set of `cause`, once. `graph` must come from `complete_orientation`.

    Raises `BudgetError` if there are more than `MAX_PARENT_SETS`.
    """
    # Directing the cause's edges can force only those that undirected edges join to it.
    component = find_reachable(graph.to_mask(cause), graph.undirected)
    block = np.ix_(component, component)
    subgraph, index = graph.get_subgraph(component), int(component[:cause].sum())
    parent_sets = []
    for parents in _enumerate_parent_choices(subgraph, index):
        local_edges = np.zeros_like(subgraph.directed)
        local_edges[parents, index] = True
        local_edges[index] = subgraph.undirected[index] & ~parents
        edges = np.zeros_like(graph.directed)
        edges[block] = apply_meek_rules(subgraph.orient(local_edges)).directed
        oriented = graph.orient(edges)
        descendants = oriented.find_descendants(oriented.directed[cause])
        parent_sets.append(ParentSet(oriented.directed[:, cause], oriented, descendants))
    return parent_sets


def _enumerate_parent_choices(graph: GraphMatrices, cause: int) -> Mask:
    """`(choice, variable)`: the sets of undirected neighbours that, as parents, make no new collider and no cycle."""
    neighbours = graph.undirected[cause]
    from_neighbours = graph.directed & neighbours[:, None]
    nonadjacent = graph.nonadjacent
    # A neighbour can be a parent only if its own parents among the neighbours are, so those are decided first.
    undecided = neighbours.copy()
    choices = np.zeros((1, len(neighbours)), bool)
    while undecided.any():
        neighbour = (undecided & ~from_neighbours[undecided].any(axis=0)).argmax()
        undecided[neighbour] = False
        avoids_cycle = choices[:, from_neighbours[:, neighbour]].all(axis=1)
        avoids_collider = ~choices[:, nonadjacent[neighbour]].any(axis=1)
        extended = choices[avoids_cycle & avoids_collider]
        extended[:, neighbour] = True
        choices = np.concatenate([choices, extended])
        if len(choices) > MAX_PARENT_SETS:
            raise BudgetError(
                f"The cause's {neighbours.sum()} undirected edges allow more than {MAX_PARENT_SETS:,} sets of parents. "
                "Direct some of them, or declare tiers in place of the graph."
            )
    return choices


def _find_possible_ancestors(graph: GraphMatrices, node: int) -> Mask:
    """`node`, and those with an unshielded, possibly directed path to it (Perkovic, Kalisch and Maathuis 2017).

    A shielded path is not sufficient: with further orientations, directing it may close a cycle.
    """
    edges = graph.directed | graph.undirected
    nonadjacent = graph.nonadjacent
    # [a, b]: such a path starts with the edge from a to b.
    first_edges = frontier = edges & graph.to_mask(node)
    while frontier.any():
        second_nodes = frontier.any(axis=1)
        extended = np.zeros_like(edges)
        extended[:, second_nodes] = multiply_boolean(nonadjacent, frontier[second_nodes].T)
        frontier = extended & edges & ~first_edges
        first_edges = first_edges | frontier
    return first_edges.any(axis=1) | graph.to_mask(node)
