"""Graphs as boolean `(from, to)` adjacency matrices: reachability, latent projection and m-separation.

In the functions, leading axes hold stacks of graphs or sets.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints, Mask


def build_adjacency_matrix(variables: Sequence[str], edges: Iterable[tuple[str, str]]) -> Mask:
    """Named edges as a `(from, to)` matrix over `variables`."""
    index_of = {name: index for index, name in enumerate(variables)}
    matrix = np.zeros((len(variables), len(variables)), bool)
    for source, target in edges:
        matrix[index_of[source], index_of[target]] = True
    return matrix


def multiply_boolean(left: Mask, right: Mask) -> Mask:
    """The boolean matrix product."""
    if left.ndim == 1 and right.ndim == 2:
        return np.any(right[left], axis=0)
    # Only floating-point products use BLAS.
    return left.astype(np.float32) @ right.astype(np.float32) > 0


def find_reachable(start: Mask, edges: Mask, within: Mask | bool = True) -> Mask:
    """`(..., node)`: `start`, and the nodes to which `edges` lead from it without leaving `within`."""
    reachable = frontier = start
    while frontier.any():
        frontier = multiply_boolean(frontier, edges) & within & ~reachable
        reachable = reachable | frontier
    return reachable


def compute_transitive_closure(edges: Mask) -> Mask:
    """`[a, b]` is True if a directed path leads from a to b."""
    closure = edges
    while True:
        extended = closure | multiply_boolean(closure, closure)
        if (extended == closure).all():
            return closure
        closure = extended


def sort_topologically(edges: Mask) -> Ints:
    """The nodes of a DAG in a causal order: a node has more ancestors than any of its parents."""
    return compute_transitive_closure(edges).sum(axis=-2).argsort(axis=-1, kind="stable")


def compute_total_effects(weights: Floats) -> Floats:
    """Total effects `(cause, outcome)` from edge weights `(from, to)`. Exactly 0 where there is no directed path."""
    node_count = weights.shape[-1]
    total = np.eye(node_count) + weights
    # Each iteration doubles the length of the longest path that is counted.
    for _ in range(node_count.bit_length() - 1):
        weights = weights @ weights
        total = total + total @ weights
    return total


class GraphMatrices:
    """A mixed graph as one `(from, to)` matrix for each kind of edge. No method modifies it.

    It is a DAG, an acyclic directed mixed graph (ADMG) if it has `bidirected` edges, or a partially directed graph
    (PDAG) if it has `undirected` ones. Those two matrices are symmetric, with an empty diagonal. No pair is both
    directed and undirected.
    """

    def __init__(self, directed: Mask, bidirected: Mask | None = None, undirected: Mask | None = None) -> None:
        self.directed = directed
        self.bidirected = np.zeros_like(directed) if bidirected is None else bidirected
        self.undirected = np.zeros_like(directed) if undirected is None else undirected

    @property
    def node_count(self) -> int:
        return len(self.directed)

    @cached_property
    def ancestor_matrix(self) -> Mask:
        """`[a, b]` is True if a is b, or a directed path leads from a to b."""
        return compute_transitive_closure(self.directed | np.eye(self.node_count, dtype=bool))

    @property
    def nonadjacent(self) -> Mask:
        """The pairs of distinct nodes without an edge."""
        adjacent = self.directed | self.directed.T | self.bidirected | self.undirected
        return ~(adjacent | np.eye(self.node_count, dtype=bool))

    def to_mask(self, node: int) -> Mask:
        """The set that contains only `node`."""
        return np.arange(self.node_count) == node

    def get_parents(self, nodes: Mask) -> Mask:
        return multiply_boolean(nodes, self.directed.T)

    def find_ancestors(self, nodes: Mask) -> Mask:
        """The result includes `nodes`."""
        return find_reachable(nodes, self.directed.T)

    def find_descendants(self, nodes: Mask) -> Mask:
        """The result includes `nodes`."""
        return find_reachable(nodes, self.directed)

    def get_causal_nodes(self, cause: int, outcome: int) -> Mask:
        """cn(cause, outcome): the mediators and the outcome. Empty without a directed path between the two."""
        return self.ancestor_matrix[cause] & self.ancestor_matrix[:, outcome] & ~self.to_mask(cause)

    def get_subgraph(self, nodes: Mask) -> GraphMatrices:
        """The subgraph that `nodes` induce."""
        matrices = (self.directed, self.bidirected, self.undirected)
        return GraphMatrices(*(matrix[nodes][:, nodes] for matrix in matrices))

    def intervene(self, targets: Mask) -> GraphMatrices:
        """The graph under a hard intervention, which removes every edge with an arrowhead at a target."""
        return GraphMatrices(self.directed & ~targets, self.bidirected & ~targets & ~targets[:, None], self.undirected)

    def remove_outgoing_edges(self, sources: Mask, targets: Mask | bool = True) -> GraphMatrices:
        """The graph without the directed edges from `sources` to `targets`, which are all nodes by default."""
        return GraphMatrices(self.directed & ~(sources[:, None] & targets), self.bidirected, self.undirected)

    def orient(self, edges: Mask) -> GraphMatrices:
        """The graph in which `edges`, `(from, to)`, are directed."""
        return GraphMatrices(self.directed | edges, self.bidirected, self.undirected & ~edges & ~edges.T)

    def project(self, measured: Mask) -> GraphMatrices:
        """The latent projection of an ADMG (Verma and Pearl): the same effects and separations among `measured`."""
        # [a, b]: a is b, or a is latent and has a directed path to b through latent nodes alone.
        from_latent = self.directed & ~measured[:, None]
        latent_paths = compute_transitive_closure(from_latent | np.eye(self.node_count, dtype=bool))[:, measured]
        confounded = multiply_boolean(latent_paths.T, latent_paths | multiply_boolean(self.bidirected, latent_paths))
        np.fill_diagonal(confounded, False)
        return GraphMatrices(multiply_boolean(self.directed[measured], latent_paths), confounded)


def _follow_open_walks(graph: GraphMatrices, start: Mask, given: Mask) -> tuple[Mask, Mask]:
    """The nodes at which an open walk from `start` ends with an arrowhead, and those at which one ends with a tail.

    A walk is open if its colliders are all given, and its other inner nodes are not. It may turn back at a given
    descendant, so the descendants of colliders need no rule.
    """
    start, given = np.broadcast_arrays(start, given)
    # A walk leaves a start node as it would leave a node that it entered from a child.
    by_head = new_by_head = np.zeros_like(start)
    by_tail = new_by_tail = start
    while new_by_head.any() or new_by_tail.any():
        leave_by_tail = (new_by_head | new_by_tail) & ~given
        leave_by_head = (new_by_head & given) | (new_by_tail & ~given)
        heads = multiply_boolean(leave_by_tail, graph.directed) | multiply_boolean(leave_by_head, graph.bidirected)
        new_by_head = heads & ~by_head
        new_by_tail = graph.get_parents(leave_by_head) & ~by_tail
        by_head = by_head | new_by_head
        by_tail = by_tail | new_by_tail
    return by_head, by_tail


def find_m_connected(graph: GraphMatrices, start: Mask, given: Mask) -> Mask:
    """The nodes that are m-connected to `start`, which must not be given. A given node is tested given the others."""
    by_head, by_tail = _follow_open_walks(graph, start, given)
    return by_head | by_tail


def find_invalidating_targets(graph: GraphMatrices, response: int, given: Mask) -> Mask:
    """The targets at which an intervention, hard or soft, may change the regression of `response` on `given`.

    They are those from which a new parent, the intervention's indicator, would be m-connected to `response`.
    """
    by_head, by_tail = _follow_open_walks(graph, graph.to_mask(response), given)
    return np.where(given, by_head, by_tail)


def find_district(graph: GraphMatrices, start: Mask, within: Mask) -> Mask:
    """`start`, and the nodes that bidirected edges join to it without leaving `within`."""
    return find_reachable(start, graph.bidirected, within)
