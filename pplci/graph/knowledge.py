"""Background knowledge: the set of DAGs that are permitted before the data are seen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.graph.matrices import (
    GraphMatrices,
    compute_transitive_closure,
    find_reachable,
    multiply_boolean,
    sort_topologically,
)


@dataclass(frozen=True, eq=False)
class BackgroundKnowledge:
    """Constraints on an unknown DAG, of which a declared graph is the tightest. Every matrix is `(from, to)`."""

    allowed: Mask
    """The edges that some permitted DAG has."""
    precedes: Mask
    """The pairs whose order is fixed."""
    required: Mask
    """The edges that every permitted DAG has."""

    @classmethod
    def from_dag(cls, edges: Mask) -> BackgroundKnowledge:
        return cls.from_pdag(GraphMatrices(edges))

    @classmethod
    def from_pdag(cls, graph: GraphMatrices) -> BackgroundKnowledge:
        """It permits more than the DAGs that `graph` represents, as it does not exclude new colliders."""
        return cls(graph.directed | graph.undirected, compute_transitive_closure(graph.directed), graph.directed)

    @classmethod
    def from_constraints(cls, tier: Floats, required: Mask, forbidden: Mask) -> BackgroundKnowledge:
        """`tier` gives each variable's tier, or NaN if it is in none."""
        precedes = compute_transitive_closure((tier[:, None] < tier) | required)
        return cls(~(precedes.T | forbidden | np.eye(len(tier), dtype=bool)), precedes, required)

    def with_ancestors(self, ancestors: Mask) -> BackgroundKnowledge:
        """Add the constraint that a precedes b wherever `ancestors[a, b]`."""
        precedes = compute_transitive_closure(self.precedes | ancestors)
        return BackgroundKnowledge(self.allowed & ~precedes.T, precedes, self.required)

    @property
    def variable_count(self) -> int:
        return len(self.allowed)

    @cached_property
    def forbidden(self) -> Mask:
        """The edges that are excluded although they agree with a permitted order."""
        return ~(self.allowed | self.precedes.T | np.eye(self.variable_count, dtype=bool))

    @cached_property
    def unordered_pairs(self) -> Mask:
        """The pairs of which either variable may come first."""
        return ~(self.precedes | self.precedes.T)

    @cached_property
    def possible_ancestor_matrix(self) -> Mask:
        """`[a, b]` is True if a may be an ancestor of b."""
        return compute_transitive_closure(self.allowed) & ~self.precedes.T

    @cached_property
    def has_one_graph(self) -> bool:
        """Whether `allowed` is a DAG, of which every permitted DAG is a subgraph."""
        if (self.allowed & self.allowed.T).any():
            return False
        return not compute_transitive_closure(self.allowed | self.precedes).diagonal().any()

    @cached_property
    def causal_order(self) -> Ints:
        """A causal order of `allowed`, if `has_one_graph`."""
        return sort_topologically(self.allowed)

    def build_maximal_dags(self, orders: Ints) -> Mask:
        """From `orders`, `(..., position)`, to the maximal permitted DAG along each, `(..., from, to)`."""
        positions = orders.argsort(axis=-1)
        return (positions[..., :, None] < positions[..., None, :]) & self.allowed

    def get_causal_nodes(self, cause: int, outcome: int) -> Mask:
        """The outcome, and the variables that may lie on a directed path to it from the cause."""
        causal_nodes = self.possible_ancestor_matrix[cause] & self.possible_ancestor_matrix[:, outcome]
        causal_nodes[outcome] = True
        return causal_nodes

    def find_optimal_adjustment_set(self, cause: int, outcome: int) -> Mask:
        """The optimal adjustment set in `allowed`, if `has_one_graph`."""
        return find_unconfounded_adjustment_set(self.allowed, cause, self.get_causal_nodes(cause, outcome))

    def find_invalidating_targets(self, cause: int, outcomes: Ints, candidates: Mask | bool = True) -> Mask:
        """`(outcome, variable)`: the outcome, and its possible ancestors among `candidates`, except for `cause`.

        An intervention on one may change the outcome's regression on the cause, unless that adjusts for the target.
        """
        targets = self.possible_ancestor_matrix.T[outcomes] & candidates
        targets[np.arange(len(outcomes)), outcomes] = True
        targets[:, cause] = False
        return targets

    def find_possible_descendants(self, cause: int, predecessors: Mask) -> Mask:
        """`(set, variable)`: the possible descendants of `cause` if exactly `predecessors` come before it."""
        successors = ~predecessors
        successors[:, cause] = False
        children = successors & self.allowed[cause]
        # Without a forbidden edge out of the cause, every possible descendant is a possible child.
        return find_reachable(children, self.allowed, successors) if self.forbidden[cause].any() else children


def find_unconfounded_adjustment_set(edges: Mask, cause: int, causal_nodes: Mask) -> Mask:
    """The optimal adjustment set without latent confounders: the other parents of the mediators and the outcome.

    It is the special case of the O-set of identification.py that needs no ancestor matrix.
    """
    adjustment_set = multiply_boolean(causal_nodes, edges.T) & ~causal_nodes
    adjustment_set[cause] = False
    return adjustment_set
