"""Convert whatever a user may pass as a graph or as a list of edges."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd

from pplci.errors import ModelError, format_names
from pplci.graph.mixed_graph import Edge, EdgeKind, MixedGraph
from pplci.io.graphs.formats import parse_graph_text, read_graph
from pplci.io.graphs.formulas import FORMULAS_ATTRIBUTE
from pplci.names import clean_name

if TYPE_CHECKING:
    import networkx as nx


class HasGraph(Protocol):
    """A `Model` or a `Fit`."""

    @property
    def graph(self) -> "nx.DiGraph | None": ...


type EdgesLike = str | Iterable[str | Iterable[str | int]]
"""Text such as "a -> b", or a list of such texts and of (cause, effect) pairs."""

type GraphLike = nx.DiGraph | MixedGraph | HasGraph | EdgesLike


def as_graph(graph: GraphLike) -> MixedGraph:
    """A graph that has passed `MixedGraph.require_valid`. Attributes, such as weights, are kept."""
    import networkx as nx

    # A networkx graph has a `graph` too, but that holds its attributes.
    source = graph if isinstance(graph, nx.Graph) else getattr(graph, "graph", graph)
    if isinstance(source, MixedGraph):
        converted = source
    elif isinstance(source, nx.Graph):
        converted = MixedGraph.from_networkx(source)
    elif isinstance(source, str):
        converted = read_graph("", source)
    elif (table := _format_table(source)) is not None:
        converted = read_graph(".csv", table)
    else:
        converted = _parse_edge_list(source, "graph")
    converted.require_valid()
    return converted


def as_frozen_networkx(graph: GraphLike) -> "nx.DiGraph":
    """`as_graph`, in the form that `Model.graph` has."""
    import networkx as nx

    return nx.freeze(as_graph(graph).to_networkx())


def as_edges(edges: EdgesLike | None, option: str) -> tuple[Edge, ...]:
    """Distinct directed edges, which may form a cycle. Errors name the `option` that they were passed as."""
    graph = _parse_edge_list(edges, option)
    for edge in graph.edges:
        if edge.kind is not EdgeKind.DIRECTED:
            raise ModelError(f"{option} takes directed edges, not {edge}. Put that one in a graph.")
    if graph.latent:
        raise ModelError(f"{option} cannot mark {format_names(graph.latent)} as latent. Only a graph has latent nodes.")
    return tuple(dict.fromkeys(graph.get_edges()))


def _format_table(graph: object) -> str | None:
    """A DataFrame or a square numeric array as CSV, or None for any other object."""
    if isinstance(graph, np.ndarray) and graph.dtype.kind in "fiub" and graph.shape == graph.shape[:1] * 2:
        if len(graph) == 2 and ((graph >= 0) & (graph == graph.round())).all():
            # Two edges between numbered nodes.
            return None
        names = [f"X{number}" for number in range(1, len(graph) + 1)]
        graph = pd.DataFrame(graph, names, names)
    if not isinstance(graph, pd.DataFrame):
        return None
    # An edge list's missing endpoint must stay empty, or it would be a node named "nan".
    is_numeric = all(map(pd.api.types.is_numeric_dtype, graph.dtypes))
    return graph.to_csv(na_rep="nan" if is_numeric and graph.shape[0] == graph.shape[1] else "")


def _parse_edge_list(edges: object, option: str) -> MixedGraph:
    graph = MixedGraph()
    if edges is None:
        return graph
    if isinstance(edges, Mapping) or not isinstance(edges, Iterable):
        raise ModelError(f"{option} must be a list of (cause, effect) pairs, not {edges!r}.")
    for entry in [edges] if isinstance(edges, str) else edges:
        if not _add_entry(graph, entry):
            raise ModelError(f"{option} must hold (cause, effect) pairs, but holds {entry!r}.")
    return graph


def _add_entry(graph: MixedGraph, entry: object) -> bool:
    """Add a pair, or the edges of a text. Return False if `entry` is neither."""
    if isinstance(entry, str):
        parsed = parse_graph_text(entry)
        parsed.require_causal_edges()
        for edge in parsed.edges:
            graph.add_edge(edge.first, edge.arrow, edge.second)
        for name in parsed.latent:
            graph.add_node(name, {"latent": True})
        for name, attributes in parsed.nodes.items():
            if statements := attributes.get(FORMULAS_ATTRIBUTE):
                earlier = graph.nodes.get(name, {}).get(FORMULAS_ATTRIBUTE, ())
                graph.add_node(name, {FORMULAS_ATTRIBUTE: (*earlier, *statements)})
        return bool(parsed.edges or parsed.latent or "~" in entry)
    endpoints = list(entry) if isinstance(entry, Iterable) else []
    if len(endpoints) != 2:
        return False
    graph.add_edge(clean_name(endpoints[0]), "->", clean_name(endpoints[1]))
    return True
