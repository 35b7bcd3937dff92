"""The graph with named nodes, and its conversion to matrices and to networkx.

A reader returns a `MixedGraph` with whatever the file holds. `require_valid` decides whether a model may use it.

Users pass and receive an `nx.DiGraph`, whose edges are the directed ones. A node with the attribute `latent=True` is
not measured. The graph attributes "bidirected" and "undirected" map pairs of names to those edges' attributes.
"""

import copy
import graphlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from pplci.arrays import Mask
from pplci.errors import ModelError, format_names, suggest_name
from pplci.graph.matrices import GraphMatrices, build_adjacency_matrix
from pplci.graph.orientation import complete_orientation, find_consistent_order
from pplci.names import as_names, clean_name

if TYPE_CHECKING:
    import networkx as nx

type Edge = tuple[str, str]
"""The names of a source and a target."""

type Attributes = dict[str, Any]
"""The attributes that a file or a networkx graph gives a node or an edge, such as its true parameters."""

MAX_NODES = 500
MAX_EDGES = 250_000
"""A short text can denote very many edges, through groups or tiers. This many fill a 500 by 500 matrix."""


class EdgeKind(Enum):
    DIRECTED = auto()
    BIDIRECTED = auto()
    """The two endpoints have a latent confounder."""
    UNDIRECTED = auto()
    """One endpoint causes the other, and it is not known which."""
    UNCERTAIN = auto()
    """An endpoint has a circle or another ambiguous mark, as in `o->`."""


_ARROW_PATTERNS = {
    EdgeKind.DIRECTED: re.compile("-+>|→"),
    EdgeKind.BIDIRECTED: re.compile("<-+>|↔"),
    EdgeKind.UNDIRECTED: re.compile("--+|undirected", re.IGNORECASE),
}
_BACKWARD_ARROW = re.compile("<-+|←")
_SYMMETRIC_ARROWS = {EdgeKind.BIDIRECTED: "<->", EdgeKind.UNDIRECTED: "--"}
_TRUE_VALUES = ("yes", "true", "1")
_FALSE_VALUES = ("no", "false", "0")


class MixedEdge(NamedTuple):
    """An edge of any kind. A directed one leads from `first` to `second`."""

    first: str
    second: str
    kind: EdgeKind
    arrow: str
    """As it was written, for messages."""
    attributes: Attributes

    def __str__(self) -> str:
        return f"{self.first} {self.arrow} {self.second}"


@dataclass
class MixedGraph:
    """Nodes, some of them latent, and edges of every kind, each in the order in which they were given.

    Only `add_node`, `add_edge` and `sort_edges` modify the graph. The other methods return a new one, which shares the
    attributes.
    """

    nodes: dict[str, Attributes] = field(default_factory=dict)
    edges: list[MixedEdge] = field(default_factory=list)
    undirected_notation: Literal["dot", "networkx"] | None = None
    """Set if the whole graph was declared to be undirected. The error message depends on the notation."""
    ancestral_kind: Literal["MAG", "PAG"] | None = None
    """Set if the file declares an ancestral graph, in which `a -> b` does not exclude a latent confounder."""

    def add_node(self, name: str, attributes: Mapping[str, Any] | None = None) -> None:
        """Add a node, or update the attributes of an existing one."""
        self.nodes[name] = {**self.nodes.get(name, {}), **(attributes or {})}

    def add_edge(self, left: str, arrow: str, right: str, attributes: Mapping[str, Any] | None = None) -> None:
        """Add an edge as it is written, such as `a <- b` or `a <-> b`, and any endpoint that is new."""
        self.nodes.setdefault(left, {})
        self.nodes.setdefault(right, {})
        if is_backward_arrow(arrow):
            left, arrow, right = right, "->", left
        self.edges.append(MixedEdge(left, right, _parse_edge_kind(arrow), arrow, dict(attributes or {})))

    def sort_edges(self) -> None:
        """List each node's parents in the order of the nodes, whatever the order of the edges was."""
        index_of = {name: index for index, name in enumerate(self.nodes)}
        self.edges.sort(key=lambda edge: index_of[edge.first])

    @property
    def latent(self) -> list[str]:
        """The nodes that are not measured."""
        return [name for name, attributes in self.nodes.items() if _is_latent(attributes)]

    @property
    def measured(self) -> list[str]:
        return [name for name, attributes in self.nodes.items() if not _is_latent(attributes)]

    @property
    def has_latent_variables(self) -> bool:
        """Whether there is a latent node or a bidirected edge."""
        return bool(self.latent or self.get_edges(EdgeKind.BIDIRECTED))

    def get_edges(self, kind: EdgeKind = EdgeKind.DIRECTED) -> list[Edge]:
        """The endpoints of each edge of one kind."""
        return [(edge.first, edge.second) for edge in self.edges if edge.kind is kind]

    def get_parents(self, name: str) -> list[str]:
        return [edge.first for edge in self.edges if edge.second == name and edge.kind is EdgeKind.DIRECTED]

    def get_children(self, name: str) -> list[str]:
        return [edge.second for edge in self.edges if edge.first == name and edge.kind is EdgeKind.DIRECTED]

    def select_nodes(self, names: str | Iterable[str]) -> set[str]:
        """A user's name or names as a set. Raises `ModelError` for one that is not a node."""
        selected = as_names(names)
        for name in selected:
            if name not in self.nodes:
                raise ModelError(f"The graph has no node {name!r}. {suggest_name(name, self.nodes)}")
        return set(selected)

    def find_ancestors(self, names: Iterable[str]) -> set[str]:
        """`names` and their possible ancestors: an undirected edge leads both ways."""
        return _find_reachable_nodes(names, [edge[::-1] for edge in self._list_possibly_directed_edges()])

    def find_descendants(self, names: Iterable[str]) -> set[str]:
        """`names` and their possible descendants: an undirected edge leads both ways."""
        return _find_reachable_nodes(names, self._list_possibly_directed_edges())

    def _list_possibly_directed_edges(self) -> list[Edge]:
        undirected = self.get_edges(EdgeKind.UNDIRECTED)
        return [*self.get_edges(), *undirected, *(edge[::-1] for edge in undirected)]

    def drop_nodes(self, names: Iterable[str]) -> MixedGraph:
        """The subgraph that the other nodes induce."""
        dropped = set(names)
        nodes = {name: attributes for name, attributes in self.nodes.items() if name not in dropped}
        edges = [edge for edge in self.edges if edge.first in nodes and edge.second in nodes]
        return replace(self, nodes=nodes, edges=edges)

    def rename_nodes(self, new_names: Mapping[str, object]) -> MixedGraph:
        """The same graph with a new name for every node."""
        names = _clean_distinct_names(new_names)
        nodes = {names[name]: attributes for name, attributes in self.nodes.items()}
        edges = [edge._replace(first=names[edge.first], second=names[edge.second]) for edge in self.edges]
        return replace(self, nodes=nodes, edges=edges)

    def expand_bidirected_edges(self) -> MixedGraph:
        """Replace each bidirected edge by a latent parent of its endpoints. The separations stay the same."""
        expanded = MixedGraph(dict(self.nodes), [edge for edge in self.edges if edge.kind is not EdgeKind.BIDIRECTED])
        for endpoints in self.get_edges(EdgeKind.BIDIRECTED):
            confounder = " <-> ".join(endpoints)
            expanded.add_node(confounder, {"latent": True})
            for endpoint in endpoints:
                expanded.add_edge(confounder, "->", endpoint)
        return expanded

    def condition_on(self, names: Collection[str]) -> MixedGraph:
        """The graph of the other nodes, conditional on `names`, which must include all their measured ancestors.

        Conditioning on a collider makes its latent parents dependent, and so confounds their other children.
        """
        fixed = self.find_ancestors(names)
        latent = fixed.intersection(self.latent)
        links = [*self.get_edges(EdgeKind.BIDIRECTED), *(edge for edge in self.get_edges() if edge[0] in latent)]
        links = [edge for link in links for edge in (link, link[::-1]) if edge[0] in fixed]
        conditional = self.drop_nodes(fixed)
        confounded = {frozenset(edge) for edge in conditional.get_edges(EdgeKind.BIDIRECTED)}
        visited: set[str] = set()
        for name in dict.fromkeys(source for source, _ in links):
            if name not in visited:
                component = _find_reachable_nodes([name], links)
                visited |= component
                for first, second in itertools.combinations(filter(component.__contains__, conditional.nodes), 2):
                    if frozenset((first, second)) not in confounded:
                        confounded.add(frozenset((first, second)))
                        conditional.add_edge(first, "<->", second)
        return conditional

    def orient(self, edges: Mask) -> MixedGraph:
        """Direct each undirected edge as the `(from, to)` matrix `edges` over `nodes` does, if it does."""
        index_of = {name: index for index, name in enumerate(self.nodes)}
        oriented = MixedGraph(dict(self.nodes), [edge for edge in self.edges if edge.kind is not EdgeKind.UNDIRECTED])
        for edge in self.edges:
            if edge.kind is EdgeKind.UNDIRECTED:
                first, second = index_of[edge.first], index_of[edge.second]
                arrow = "->" if edges[first, second] else "<-" if edges[second, first] else "--"
                oriented.add_edge(edge.first, arrow, edge.second)
        return oriented

    def orient_as_dag(self) -> MixedGraph:
        """One of the DAGs that a graph with undirected edges represents. All of them have the same separations."""
        if not self.get_edges(EdgeKind.UNDIRECTED):
            return self
        names = list(self.nodes)
        positions = find_consistent_order(complete_orientation(self.to_matrices(names), names)).argsort()
        return self.orient(positions[:, None] < positions)

    def to_matrices(self, variables: Sequence[str]) -> GraphMatrices:
        """The matrix view. `variables` must include every node; any further name is an isolated node."""
        directed = build_adjacency_matrix(variables, self.get_edges())
        bidirected = build_adjacency_matrix(variables, self.get_edges(EdgeKind.BIDIRECTED))
        undirected = build_adjacency_matrix(variables, self.get_edges(EdgeKind.UNDIRECTED))
        return GraphMatrices(directed, bidirected | bidirected.T, undirected | undirected.T).orient(directed)

    def project(self, variables: Sequence[str]) -> GraphMatrices:
        """The latent projection onto `variables`, in their order. Every other node counts as latent."""
        for edge in self.edges:
            if edge.kind not in (EdgeKind.DIRECTED, EdgeKind.BIDIRECTED):
                raise ModelError(f"{edge} has no direction. In a graph with hidden causes, every edge needs one.")
        nodes = list(dict.fromkeys([*variables, *self.nodes]))
        return self.to_matrices(nodes).project(np.arange(len(nodes)) < len(variables))

    @classmethod
    def from_networkx(cls, graph: "nx.Graph") -> MixedGraph:
        """A copy, with strings for names. The directed edges are grouped by their source."""
        names = _clean_distinct_names({node: node for node in graph})
        nodes = {names[node]: copy.deepcopy(attributes) for node, attributes in graph.nodes(data=True)}
        kind, arrow = (EdgeKind.DIRECTED, "->") if graph.is_directed() else (EdgeKind.UNDIRECTED, "--")
        edges = [
            MixedEdge(names[source], names[target], kind, arrow, dict(attributes))
            for source, target, attributes in graph.edges(data=True)
        ]
        mixed = cls(nodes, edges, undirected_notation=None if graph.is_directed() else "networkx")
        for kind, arrow in _SYMMETRIC_ARROWS.items():
            for (first, second), attributes in get_networkx_edges(graph, kind).items():
                mixed.add_edge(names[first], arrow, names[second], attributes)
        return mixed

    def to_networkx(self) -> "nx.DiGraph":
        """A copy, in which repeated edges are merged. A pair that is both directed and undirected is directed."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(self.nodes.items())
        graph.add_nodes_from(self.latent, latent=True)
        graph.add_edges_from(
            (edge.first, edge.second, edge.attributes) for edge in self.edges if edge.kind is EdgeKind.DIRECTED
        )
        for first, second, kind, _, attributes in self.edges:
            if kind is EdgeKind.UNDIRECTED and (graph.has_edge(first, second) or graph.has_edge(second, first)):
                continue
            if kind is not EdgeKind.DIRECTED:
                pairs = graph.graph.setdefault(kind.name.lower(), {})
                pair = (second, first) if (second, first) in pairs else (first, second)
                pairs.setdefault(pair, {}).update(attributes)
        return graph

    def require_causal_edges(self) -> None:
        """Raise `ModelError` for a MAG, a PAG or selection nodes, whose edges do not mean those of a causal diagram."""
        advice = "pplci takes neither MAGs nor PAGs. Declare a DAG, or tiers in place of a graph."
        for edge in self.edges:
            if edge.kind is EdgeKind.UNCERTAIN:
                raise ModelError(
                    f"{edge} is an edge of a PAG (partial ancestral graph), whose circles leave its direction open. "
                    f"{advice}"
                )
        if self.ancestral_kind:
            adjective = "maximal" if self.ancestral_kind == "MAG" else "partial"
            raise ModelError(
                f"The graph is a {self.ancestral_kind} ({adjective} ancestral graph), in which a -> b may hide a "
                f"common cause. {advice}"
            )
        if selected := [name for name, values in self.nodes.items() if _has_value(values, "selected", _TRUE_VALUES)]:
            raise ModelError(
                f"The graph has selection nodes: {format_names(selected)}. pplci cannot correct for selection. "
                "Remove the mark only if the rows were not selected on them."
            )

    def require_valid(self) -> None:
        """Raise `ModelError` unless the graph is a DAG, an ADMG or a PDAG, with 2 to `MAX_NODES` nodes."""
        self.require_causal_edges()
        directed = self.get_edges()
        if self.undirected_notation == "dot" and not directed:
            raise ModelError("The graph has edges without a direction. Use a digraph, with -> for every edge.")
        if self.undirected_notation == "networkx" and not directed:
            raise ModelError("The graph's edges have no direction. Use a directed graph.")
        for edge in self.edges:
            if edge.first == edge.second and edge.kind is not EdgeKind.DIRECTED:
                raise ModelError(f"The edge {edge} joins a node to itself.")
        # Tools disagree on what an undirected edge means in a graph with latent variables.
        undirected = self.get_edges(EdgeKind.UNDIRECTED)
        if undirected and self.has_latent_variables:
            raise ModelError(
                f"{' -- '.join(undirected[0])} is an edge without a direction. In a graph with latent nodes or "
                "bidirected edges, every other edge needs one. Orient it, or draw <-> if it stands for a hidden common "
                "cause."
            )
        require_acyclic(directed, "The graph has a cycle")
        if not 2 <= len(self.nodes) <= MAX_NODES:
            raise ModelError(
                f"A graph needs 2 to {MAX_NODES} nodes, but this one has {len(self.nodes)}. Write edges as a -> b; "
                "for a file or a bundled model use Model.load."
            )


def require_acyclic(edges: Iterable[tuple[Hashable, Hashable]], message: str) -> None:
    """Raise `ModelError` with `message` and a cycle. Nodes that are not strings are auxiliary, and are not shown."""
    sorter: graphlib.TopologicalSorter[Hashable] = graphlib.TopologicalSorter()
    for source, target in edges:
        # The cycle that is reported starts at the earliest node that was added.
        sorter.add(source)
        sorter.add(target, source)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [node for node in error.args[1][:-1] if isinstance(node, str)]
        raise ModelError(f"{message}: {' -> '.join([*names, names[0]])}.") from None


def get_networkx_edges(graph: "nx.Graph", kind: EdgeKind) -> dict[Edge, Attributes]:
    """The pairs in the graph attribute "bidirected" or "undirected" of which both endpoints are still nodes."""
    key = kind.name.lower()
    pairs = graph.graph.get(key) or {}
    if not isinstance(pairs, Collection) or any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in pairs):
        raise ModelError(f"The graph's attribute {key!r} must hold pairs of nodes, not {pairs!r}.")
    return {
        (first, second): pairs[first, second] if isinstance(pairs, Mapping) else {}
        for first, second in pairs
        if first in graph and second in graph
    }


def get_bidirected_edges(graph: "nx.DiGraph") -> dict[Edge, Attributes]:
    """Each pair once. In a graph with true or fitted values, `covariance` is that of the two error terms."""
    return get_networkx_edges(graph, EdgeKind.BIDIRECTED)


def is_backward_arrow(arrow: str) -> bool:
    return _BACKWARD_ARROW.fullmatch(arrow) is not None


def _parse_edge_kind(arrow: str) -> EdgeKind:
    for kind, pattern in _ARROW_PATTERNS.items():
        if pattern.fullmatch(arrow):
            return kind
    return EdgeKind.UNCERTAIN


def _is_latent(attributes: Attributes) -> bool:
    """Tools write either `observed="no"` or `latent=true`."""
    return _has_value(attributes, "observed", _FALSE_VALUES) or _has_value(attributes, "latent", _TRUE_VALUES)


def _has_value(attributes: Attributes, key: str, values: Collection[str]) -> bool:
    return key in attributes and str(attributes[key]).strip('"').casefold() in values


def _clean_distinct_names[Node](labels: Mapping[Node, object]) -> dict[Node, str]:
    names = {node: clean_name(label) for node, label in labels.items()}
    if len(set(names.values())) < len(names):
        raise ModelError("Two nodes of the graph have the same name when written as text.")
    return names


def _find_reachable_nodes(start: Iterable[str], edges: Iterable[Edge]) -> set[str]:
    """`start`, and the nodes to which `edges` lead from it."""
    successors = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    reachable = frontier = set(start)
    while frontier:
        frontier = {target for source in frontier for target in successors[source]} - reachable
        reachable = reachable | frontier
    return reachable
