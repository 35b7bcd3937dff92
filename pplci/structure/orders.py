"""The evidence of a set of causal orders.

A regression adjusts for all that precedes the cause in one of the orders. The profile of a likelihood may also depend
on the order of the mediators.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.answers.candidates import StructuralZeros
from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import compute_transitive_closure, multiply_boolean
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.numerics.grouping import group_equal_rows
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.progress import track_progress
from pplci.search.builder import ZeroCosts, build_lattice
from pplci.search.chains import Chains, build_symmetry_constraint, enumerate_chains
from pplci.search.lattice import Lattice, Steps
from pplci.structure.evidence import SETS_PER_BATCH, RegressionBatch

_FACTOR_ELEMENTS_PER_BATCH = 2_000_000
"""With several regimes, each adjustment set may need its own merged R factor."""
_CHAIN_ELEMENTS_PER_BATCH = 3_000_000
"""A chain of k nodes is solved in arrays of about (k + 2)^3 elements."""


@dataclass(frozen=True)
class OrderConfidenceSet:
    """The orders of `lattice` that cost at most `limit`. It is a `StructureEvidence`."""

    problem: Problem
    lattice: Lattice
    limit: Floats
    """`(replicate,)`."""
    alpha_spent: float = 0.0
    notes: tuple[str, ...] = ()

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        batch_size = SETS_PER_BATCH
        if len(self.problem.data.regimes) > 1:
            batch_size = _FACTOR_ELEMENTS_PER_BATCH // (self.problem.variable_count + 1) ** 2
        for steps in self.lattice.iterate_steps(pairs.cause, self.limit):
            for span in split_into_slices(len(steps.replicate), batch_size):
                yield from _build_batches(self.problem, pairs, get_adjustment_sets(steps).select(span))


type OrderTest = Callable[[Problem, float], OrderConfidenceSet]
"""From a problem and alpha, to orders that include the true one with a probability of at least 1 - alpha."""


def build_permitted_orders(problem: Problem, notes: tuple[str, ...] = ()) -> OrderConfidenceSet:
    """Every order that the background knowledge permits. Nothing is tested, so no alpha is spent."""
    replicate_count = problem.data.replicates
    costs = ZeroCosts(problem.variable_count, replicate_count)
    lattice = build_lattice(costs, problem.knowledge.precedes, limits=problem.search_limits)
    return OrderConfidenceSet(problem, lattice, np.zeros(replicate_count), notes=notes)


@dataclass(frozen=True)
class BestOrder:
    """The best-fitting order, treated as known. It ignores the uncertainty, and serves only as a baseline."""

    problem: Problem
    alpha_spent = 0.0
    notes = ()

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        replicate_count = self.problem.data.replicates
        ancestors = compute_transitive_closure(get_gaussian_costs(self.problem).best_graph)[:, :, pairs.cause]
        ancestors = np.broadcast_to(ancestors, (replicate_count, self.problem.variable_count)).copy()
        sets = AdjustmentSets(np.arange(replicate_count), ancestors, np.zeros(replicate_count))
        return _build_batches(self.problem, pairs, sets)


def get_adjustment_sets(steps: Steps) -> AdjustmentSets:
    return AdjustmentSets(steps.replicate, steps.predecessors, steps.total)


def _build_batches(problem: Problem, pairs: CauseGroup, sets: AdjustmentSets) -> Iterator[RegressionBatch]:
    """For `sets` that each contain all predecessors of the cause.

    The outcome has the same distribution, given the cause and its predecessors, in all regimes that target only those
    and variables that cannot be its ancestors.
    """
    knowledge, targeted, cause = problem.knowledge, problem.data.targeted, pairs.cause
    has_path = knowledge.find_possible_descendants(cause, sets.mask)[:, pairs.outcomes]
    invalidating = knowledge.find_invalidating_targets(cause, pairs.outcomes) & targeted.any(axis=0)
    for columns in group_equal_rows(invalidating):
        targets = invalidating[columns[0]]
        regimes = ~multiply_boolean(~sets.mask[:, targets], targeted[:, targets].T)
        yield RegressionBatch(cause, pairs.outcomes[columns], sets, has_path[:, columns], regimes)


class MediatorOrders(NamedTuple):
    """A batch of partial orders, each from just after the cause up to the outcome."""

    cause: int
    outcome: int
    sets: AdjustmentSets
    other_nodes: Mask
    """`(order, variable)`: the variables that are neither the cause, nor a mediator, nor the outcome."""
    nodes: Ints
    """`(order, position)`: the mediators in order, and then the outcome."""

    def select(self, indices: Ints | Mask) -> MediatorOrders:
        return self._replace(
            sets=self.sets.select(indices), other_nodes=self.other_nodes[indices], nodes=self.nodes[indices]
        )


def iterate_dag_zeros(question: Question) -> Iterator[StructuralZeros]:
    """For a declared DAG: the pairs without a directed path."""
    replicates = np.arange(question.data.replicates)
    for cause, outcomes in question.by_cause:
        is_zero = ~question.knowledge.possible_ancestor_matrix[cause, outcomes]
        yield StructuralZeros(cause, outcomes, replicates, np.tile(is_zero, (len(replicates), 1)))


def iterate_dag_mediator_orders(question: Question, cost: Floats) -> Iterator[MediatorOrders]:
    """For each pair with a directed path in a declared DAG, one order in each replicate. `cost` is `(replicate,)`."""
    knowledge, repeats = question.knowledge, (len(cost), 1)
    for cause, outcome in question.pairs[knowledge.possible_ancestor_matrix[tuple(question.pairs.T)]].tolist():
        causal_nodes = knowledge.get_causal_nodes(cause, outcome)
        other_nodes = ~causal_nodes
        other_nodes[cause] = False
        sets = AdjustmentSets.repeat_for_replicates(knowledge.find_optimal_adjustment_set(cause, outcome), cost)
        nodes = knowledge.causal_order[causal_nodes[knowledge.causal_order]]
        yield MediatorOrders(cause, outcome, sets, np.tile(other_nodes, repeats), np.tile(nodes, repeats))


@dataclass(frozen=True)
class MediatorOrderSearch:
    """Enumerates the plausible orders of the variables between a cause and an outcome."""

    knowledge: BackgroundKnowledge
    lattice: Lattice
    limit: Floats
    zero_limit: Floats
    """Both `(replicate,)`: the maximum cost of an order with a directed path, and of one without."""
    interchangeable: Mask
    """The pairs of nodes that can be swapped without changing the fitted distribution."""
    budget: int
    """The limit on partial chains, for each replicate."""

    def iterate_orders(self, steps: Steps, cause: int, outcome: int) -> Iterator[MediatorOrders | StructuralZeros]:
        """Every plausible continuation of the cause's `steps`. One without a path of allowed edges gives a zero."""
        return self.convert_chains(steps, cause, outcome, self.find_chains(steps, outcome))

    def find_chains(self, steps: Steps, outcome: int) -> list[Chains]:
        """Raises `BudgetError` if there are more than `budget`."""
        swappable = self.interchangeable & self.knowledge.unordered_pairs
        may_follow = build_symmetry_constraint(swappable)
        # A node that could equally come just after the outcome is not a mediator.
        may_follow[:, outcome] = ~swappable[:, outcome]
        return enumerate_chains(
            self.lattice, steps.next_state, steps.total, self.limit, may_follow, self.budget, goal=outcome
        )

    def convert_chains(
        self, steps: Steps, cause: int, outcome: int, chains_by_length: list[Chains], shifts: Floats | None = None
    ) -> Iterator[MediatorOrders | StructuralZeros]:
        """The orders of chains that are already enumerated, in batches of bounded size.

        `shifts` are those of a joint intervention, as in `Question.shifts`.
        """
        for chains in chains_by_length:
            length = chains.nodes.shape[1]
            spans = split_into_slices(len(chains.total), _CHAIN_ELEMENTS_PER_BATCH // (length + 2) ** 3)
            for span in track_progress(spans, f"Solving orders with {length - 1} mediators", len(spans)):
                first = steps.select(chains.origin[span])
                sets = AdjustmentSets(first.replicate, first.predecessors, chains.total[span])
                orders = MediatorOrders(cause, outcome, sets, first.predecessors, chains.nodes[span].astype(int))
                has_path = self._has_path(orders, shifts)
                if not has_path.all():
                    is_zero = ~has_path & (sets.score <= self.zero_limit[sets.replicate])
                    yield StructuralZeros(cause, np.array([outcome]), sets.replicate, is_zero[:, None])
                    orders = orders.select(has_path)
                if len(orders.nodes):
                    yield orders

    def _has_path(self, orders: MediatorOrders, shifts: Floats | None) -> Mask:
        allowed, nodes = self.knowledge.allowed, orders.nodes
        if shifts is not None:
            # A later cause changes by its own shift alone.
            allowed = allowed & np.isnan(shifts)
            allowed[orders.cause] |= np.nan_to_num(shifts) != 0
        is_descendant = allowed[orders.cause, nodes]
        if not is_descendant[:, -1].all():
            for position in range(1, nodes.shape[1]):
                is_parent = allowed[nodes[:, :position], nodes[:, position, None]]
                is_descendant[:, position] |= (is_descendant[:, :position] & is_parent).any(axis=1)
        return is_descendant[:, -1]
