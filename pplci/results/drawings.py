"""Graph drawings: of a declared graph, and of the partial order that the sets of all pairs establish."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import networkx as nx

from pplci.dataset.dataset import Dataset
from pplci.graph.mixed_graph import EdgeKind, MixedGraph
from pplci.io.graphs.conversion import as_graph
from pplci.report.graph_plots import Drawing, Link, LinkKind
from pplci.results.inference import PairInference
from pplci.value_set import ValueSet

SetsByPair = Mapping[tuple[str, str], ValueSet]


def build_graph_drawing(graph: Any, intervened: Any = ()) -> Drawing:
    """`graph` is anything that `as_graph` takes, and `intervened` is one name or several."""
    # The round trip merges repeated edges.
    mixed_graph = MixedGraph.from_networkx(as_graph(graph).to_networkx())
    targets = mixed_graph.select_nodes(intervened)
    links = [
        Link(source, target, LinkKind.CUT if target in targets else LinkKind.EDGE)
        for source, target in mixed_graph.get_edges()
    ]
    links += [Link(*edge, LinkKind.UNDIRECTED) for edge in mixed_graph.get_edges(EdgeKind.UNDIRECTED)]
    links += [
        Link(*edge, LinkKind.CUT if targets.intersection(edge) else LinkKind.CONFOUNDER, is_bidirected=True)
        for edge in mixed_graph.get_edges(EdgeKind.BIDIRECTED)
    ]
    return Drawing(mixed_graph.orient_as_dag().to_networkx(), links, targets, mixed_graph.latent)


def build_order_drawing(results: Mapping[tuple[str, str], PairInference], data: Dataset) -> Drawing:
    """Arrows that follow by transitivity are omitted."""
    sets = {pair: _get_order_evidence(result) for pair, result in results.items()}
    comes_before = _find_partial_order(sets, data.variables)
    affects = nx.DiGraph([pair for pair in comes_before.edges if sets[pair].null_value not in sets[pair]])
    links = [Link(cause, outcome, LinkKind.AFFECTS) for cause, outcome in nx.transitive_reduction(affects).edges]
    for earlier, later in sorted(nx.transitive_reduction(comes_before).edges - affects.edges):
        links.append(Link(earlier, later, LinkKind.COMES_BEFORE))
    comparable = nx.transitive_closure_dag(comes_before).to_undirected()
    links += [link for link in _find_unordered_links(sets, data.variables) if not comparable.has_edge(*link[:2])]
    intervened = {name for regime in data.regimes for name in (*regime.targets, *regime.soft)}
    return Drawing(comes_before, links, intervened)


def _get_order_evidence(result: PairInference) -> ValueSet:
    """An experiment whose set contains 0 does not show that the cause comes first, unless that is declared."""
    is_declared = result.question.knowledge.precedes[tuple(result.question.pairs[0])]
    if result.route == "experiment" and result.null_value in result and not is_declared:
        return ValueSet(result.intervals, True, null_value=result.null_value)
    return result


def _find_partial_order(sets: SetsByPair, variables: Sequence[str]) -> nx.DiGraph:
    """An edge for each pair whose cause comes first in every plausible graph."""
    order = nx.empty_graph(variables, nx.DiGraph)
    order.add_edges_from(pair for pair, values in sets.items() if not values.structural_zero)
    # Repeated splits vote on each pair separately, so they can produce a cycle, which establishes no order.
    for component in list(nx.strongly_connected_components(order)):
        order.remove_edges_from(list(order.subgraph(component).edges))
    return order


def _find_unordered_links(sets: SetsByPair, variables: Sequence[str]) -> Iterator[Link]:
    """The pairs in which either variable may affect the other."""
    for first, second in itertools.combinations(variables, 2):
        forwards = sets[first, second].intervals
        backwards = sets[second, first].intervals
        if forwards and backwards:
            may_be_unrelated = any(low <= sets[first, second].null_value <= high for low, high in forwards + backwards)
            yield Link(first, second, LinkKind.ORDER_OPEN if may_be_unrelated else LinkKind.LINKED)
