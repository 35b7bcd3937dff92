"""Queries on a known graph. It may have latent nodes and bidirected edges."""

from collections.abc import Iterable
from itertools import compress

import networkx as nx
import numpy as np
import pandas as pd

from pplci.arrays import Mask
from pplci.errors import ModelError, format_names
from pplci.graph.matrices import GraphMatrices, compute_total_effects, find_m_connected, find_reachable
from pplci.graph.mixed_graph import EdgeKind, MixedGraph, get_bidirected_edges
from pplci.io.graphs.conversion import GraphLike, as_graph

type Names = str | Iterable[str]
"""One name, or any collection of names."""


def mutilate(graph: GraphLike, targets: Names) -> nx.DiGraph:
    """The graph under an intervention.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list or text.
    targets
        The name or names that are intervened on.

    Returns
    -------
    nx.DiGraph
        A copy without the edges into `targets`, bidirected ones included.

    Raises
    ------
    ModelError
        If the graph has a cycle or an undirected edge, or lacks a name.

    Examples
    --------
    >>> list(pplci.mutilate("age -> dose -> response; age -> response", "dose").edges)
    [('age', 'response'), ('dose', 'response')]
    """
    mixed = _as_directed_graph(graph)
    selected = mixed.select_nodes(targets)
    mutilated = mixed.to_networkx()
    mutilated.remove_edges_from(list(mutilated.in_edges(selected)))
    if bidirected := get_bidirected_edges(mutilated):
        mutilated.graph["bidirected"] = {pair: edge for pair, edge in bidirected.items() if selected.isdisjoint(pair)}
    return mutilated


def is_d_separated(graph: GraphLike, first: Names, second: Names, given: Names = ()) -> bool:
    """Whether the graph implies that two sets of variables are independent given a third.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list or text.
    first, second
        A name or names each.
    given
        The name or names to condition on.

    Returns
    -------
    bool
        True if `given` blocks every path between `first` and `second`. A bidirected edge counts as an unmeasured
        confounder, and undirected edges as any DAG that they stand for.

    Raises
    ------
    ModelError
        If the graph has a cycle or lacks a name, or if the sets overlap.

    Examples
    --------
    >>> collider = "rain -> wet <- sprinkler"
    >>> pplci.is_d_separated(collider, "rain", "sprinkler")
    True
    >>> pplci.is_d_separated(collider, "rain", "sprinkler", given="wet")
    False
    """
    mixed = as_graph(graph).orient_as_dag()
    return _is_separated(mixed, mixed.to_matrices(list(mixed.nodes)), *_build_masks(mixed, first, second, given))


def is_back_door_set(graph: GraphLike, cause: Names, outcome: Names, adjusted: Names = ()) -> bool:
    """Whether a set meets the back-door criterion.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list or text.
    cause, outcome
        A name or names each.
    adjusted
        The name or names to adjust for.

    Returns
    -------
    bool
        True if all of `adjusted` is measured, none of it descends from the cause, and it blocks every path that
        points into the cause.

    Raises
    ------
    ModelError
        If the graph has a cycle or an undirected edge, or lacks a name.

    Examples
    --------
    >>> graph = "age -> dose -> response; age -> response"
    >>> pplci.is_back_door_set(graph, "dose", "response")
    False
    >>> pplci.is_back_door_set(graph, "dose", "response", ["age"])
    True
    """
    mixed = _as_directed_graph(graph)
    matrices = mixed.to_matrices(list(mixed.nodes))
    causes, outcomes, given, latent = _build_masks(mixed, cause, outcome, adjusted, mixed.latent)
    if (given & (matrices.find_descendants(causes) | outcomes | latent)).any():
        return False
    return _is_separated(mixed, matrices.remove_outgoing_edges(causes), causes, outcomes, given)


def is_front_door_set(graph: GraphLike, cause: Names, outcome: Names, mediators: Names) -> bool:
    """Whether a set meets the front-door criterion.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list or text.
    cause, outcome
        A name or names each.
    mediators
        The name or names through which the effect should pass.

    Returns
    -------
    bool
        True if the mediators are measured and cut every directed path from the cause to the outcome, no back door is
        open from the cause to them, and the cause blocks every back door from them to the outcome.

    Raises
    ------
    ModelError
        If the graph has a cycle or an undirected edge, or lacks a name.

    Examples
    --------
    >>> graph = "smoking -> tar -> cancer; smoking <- genes -> cancer"
    >>> pplci.is_front_door_set(graph, "smoking", "cancer", "tar")
    True
    """
    mixed = _as_directed_graph(graph)
    matrices = mixed.to_matrices(list(mixed.nodes))
    causes, outcomes, is_mediator, latent = _build_masks(mixed, cause, outcome, mediators, mixed.latent)
    if (is_mediator & (causes | outcomes | latent)).any():
        return False
    if (outcomes & find_reachable(causes, matrices.directed, within=~is_mediator)).any():
        return False
    empty_set = np.zeros_like(is_mediator)
    if not _is_separated(mixed, matrices.remove_outgoing_edges(causes), causes, is_mediator, empty_set):
        return False
    return _is_separated(mixed, matrices.remove_outgoing_edges(is_mediator), is_mediator, outcomes, causes)


def is_adjustment_set(graph: GraphLike, cause: Names, outcome: Names, adjusted: Names = ()) -> bool:
    """Whether adjusting for a set gives the total effect in every model of the graph.

    This criterion is complete: it also accepts the valid sets that the back-door criterion does not.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list or text.
    cause, outcome
        A name or names each.
    adjusted
        The name or names to adjust for.

    Returns
    -------
    bool
        True if all of `adjusted` is measured, none of it lies on or descends from a causal path, and it blocks every
        other path.

    Raises
    ------
    ModelError
        If the graph has a cycle or an undirected edge, or lacks a name.

    Examples
    --------
    >>> graph = "rash <- dose -> response"
    >>> pplci.is_adjustment_set(graph, "dose", "response", "rash")
    True
    >>> pplci.is_back_door_set(graph, "dose", "response", "rash")
    False
    """
    mixed = _as_directed_graph(graph)
    matrices = mixed.to_matrices(list(mixed.nodes))
    causes, outcomes, given, latent = _build_masks(mixed, cause, outcome, adjusted, mixed.latent)
    intervened = matrices.intervene(causes)
    causal_nodes = intervened.find_descendants(causes) & intervened.find_ancestors(outcomes) & ~causes
    if (given & (intervened.find_descendants(causal_nodes) | causes | outcomes | latent)).any():
        return False
    proper_back_door_graph = matrices.remove_outgoing_edges(causes, causal_nodes)
    return _is_separated(mixed, proper_back_door_graph, causes, outcomes, given)


def total_effects(graph: GraphLike) -> pd.DataFrame:
    """The true total effects in a linear system.

    Parameters
    ----------
    graph
        A `Model`, a `Fit` or an `nx.DiGraph`, with the attribute `weight` on each edge.

    Returns
    -------
    pd.DataFrame
        The total effect of each row's variable on each column's.

    Raises
    ------
    ModelError
        If the graph has a cycle, or an edge has no direction or no weight.

    Examples
    --------
    >>> pplci.total_effects(pplci.Model.load("M3.1"))
         X1   X2   X3
    X1  1.0  0.5  0.5
    X2  0.0  1.0  0.5
    X3  0.0  0.0  1.0
    """
    dag = _as_directed_graph(graph).to_networkx()
    for source, target, weight in dag.edges(data="weight"):
        if weight is None:
            raise ModelError(f"The edge {source} -> {target} has no weight.")
    return pd.DataFrame(compute_total_effects(nx.to_numpy_array(dag)), index=list(dag), columns=list(dag))


def _as_directed_graph(graph: GraphLike) -> MixedGraph:
    """For a query that is undefined if the direction of an edge is unknown."""
    mixed = as_graph(graph)
    directed = set(mixed.get_edges())
    for first, second in mixed.get_edges(EdgeKind.UNDIRECTED):
        if directed.isdisjoint([(first, second), (second, first)]):
            raise ModelError(f"{first} -- {second} is an edge without a direction, and here every edge needs one.")
    return mixed


def _build_masks(graph: MixedGraph, *node_sets: Names) -> list[Mask]:
    """A mask over `graph.nodes` for each name or collection of names."""
    return [np.array([name in selected for name in graph.nodes]) for selected in map(graph.select_nodes, node_sets)]


def _is_separated(graph: MixedGraph, matrices: GraphMatrices, first: Mask, second: Mask, given: Mask) -> bool:
    """m-separation in `matrices`. `graph` gives the names for the error."""
    shared = (first & second) | (first & given) | (second & given)
    if shared.any():
        raise ModelError(f"The three sets must not overlap, but share {format_names(compress(graph.nodes, shared))}.")
    return not (find_m_connected(matrices, first, given) & second).any()
