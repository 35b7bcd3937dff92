"""The interface between evidence on the structure and an estimator, and the evidence of a declared graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask
from pplci.graph.knowledge import find_unconfounded_adjustment_set
from pplci.graph.orientation import ParentSet, find_parent_sets
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup

SETS_PER_BATCH = 1 << 15


class IntervalBounds(NamedTuple):
    """Bounds that hold for every adjustment set in a group, for one outcome. Every field is `(group,)`."""

    low: Floats
    high: Floats
    """Their classical intervals lie between these."""
    scale: Floats
    """An upper bound on their standard errors times the root of their degrees of freedom."""
    df: Floats
    """A lower bound on their degrees of freedom."""


class RegressionBatch(NamedTuple):
    """Plausible adjustment sets for one cause, and the regimes in which each may be used."""

    cause: int
    outcomes: Ints
    sets: AdjustmentSets
    has_path: Mask
    """`(set, outcome)`: whether a directed path may lead to the outcome. Elsewhere the effect is exactly 0."""
    regimes: Mask
    """`(set, regime)`: the regimes in which the outcomes have the same distribution, given the cause and the set."""
    bounds: IntervalBounds | None = None
    """If given, each entry of `sets` represents a group of sets that are too many to enumerate."""

    @classmethod
    def from_adjustment_set(
        cls, problem: Problem, cause: int, outcome: int, adjustment_set: Mask, regimes: Mask
    ) -> RegressionBatch:
        """The same regression in every replicate."""
        replicate_count = problem.data.replicates
        sets = AdjustmentSets.repeat_for_replicates(adjustment_set, np.zeros(replicate_count))
        has_path = np.ones((replicate_count, 1), bool)
        return cls(cause, np.array([outcome]), sets, has_path, np.tile(regimes, (replicate_count, 1)))

    @classmethod
    def from_zero_effects(cls, problem: Problem, cause: int, outcomes: Ints) -> RegressionBatch:
        """A structure without a directed path to any of the `outcomes`, in every replicate."""
        replicate_count = problem.data.replicates
        sets = AdjustmentSets.repeat_for_replicates(np.zeros(problem.variable_count, bool), np.zeros(replicate_count))
        has_path = np.zeros((replicate_count, len(outcomes)), bool)
        return cls(cause, outcomes, sets, has_path, np.zeros((replicate_count, len(problem.data.regimes)), bool))

    def select(self, indices: Ints | Mask | slice) -> RegressionBatch:
        bounds = self.bounds and IntervalBounds._make(field[indices] for field in self.bounds)
        sets = self.sets.select(indices)
        return self._replace(sets=sets, has_path=self.has_path[indices], regimes=self.regimes[indices], bounds=bounds)

    def drop_zero_effects(self) -> RegressionBatch:
        """Drop the sets and the outcomes that need no regression, as their effects are 0."""
        batch = self.select(np.flatnonzero(self.has_path.any(axis=1)))
        has_path = batch.has_path.any(axis=0)
        if has_path.all():
            return batch
        return batch._replace(outcomes=batch.outcomes[has_path], has_path=batch.has_path[:, has_path])


class StructureEvidence(Protocol):
    """The structures that remain plausible, for every replicate of a problem."""

    @property
    def alpha_spent(self) -> float:
        """An upper bound on the probability that the true structure was discarded."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the result to print."""

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        """A new iterator over every plausible adjustment set, in batches of bounded size."""


@dataclass(frozen=True)
class DagEvidence:
    """A declared DAG: the optimal adjustment set, in the regimes that target neither a mediator nor the outcome."""

    problem: Problem
    with_parents: bool = False
    alpha_spent = 0.0
    notes = ()

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        problem, knowledge, cause = self.problem, self.problem.knowledge, pairs.cause
        has_path = knowledge.possible_ancestor_matrix[cause, pairs.outcomes]
        if not has_path.all():
            yield RegressionBatch.from_zero_effects(problem, cause, pairs.outcomes[~has_path])
        for outcome in pairs.outcomes[has_path].tolist():
            causal_nodes = knowledge.get_causal_nodes(cause, outcome)
            regression = specify_regression(problem, knowledge.allowed, cause, causal_nodes, self.with_parents)
            yield RegressionBatch.from_adjustment_set(problem, cause, outcome, *regression)


@dataclass(frozen=True)
class PdagEvidence:
    """A graph with undirected edges: the regression of `DagEvidence` for each possible parent set of the cause."""

    problem: Problem
    with_parents: bool = False
    alpha_spent = 0.0
    notes = ()

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        problem, cause = self.problem, pairs.cause
        parent_sets = problem.memoize(_find_parent_sets, cause)
        for outcome in pairs.outcomes.tolist():
            with_path = [parent_set for parent_set in parent_sets if parent_set.descendants[outcome]]
            if len(with_path) < len(parent_sets):
                yield RegressionBatch.from_zero_effects(problem, cause, np.array([outcome]))
            seen = set()
            for parent_set in with_path:
                causal_nodes = parent_set.find_causal_nodes(outcome)
                edges = parent_set.graph.directed
                adjustment_set, regimes = specify_regression(problem, edges, cause, causal_nodes, self.with_parents)
                if (key := (adjustment_set.tobytes(), regimes.tobytes())) not in seen:
                    seen.add(key)
                    yield RegressionBatch.from_adjustment_set(problem, cause, outcome, adjustment_set, regimes)


@dataclass(frozen=True)
class FixedEvidence:
    """Given adjustment sets for one pair."""

    batch: RegressionBatch
    alpha_spent = 0.0
    notes = ()

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        yield self.batch


def specify_regression(
    problem: Problem, edges: Mask, cause: int, causal_nodes: Mask, with_parents: bool = True
) -> tuple[Mask, Mask]:
    """The optimal adjustment set, and the regimes in which it is valid.

    `with_parents` adds the cause's parents. The set then stays valid if `edges` omits an edge into the cause, or one
    into a causal node.
    """
    regimes = ~np.any(problem.data.targeted[:, causal_nodes], axis=1)
    return find_unconfounded_adjustment_set(edges, cause, causal_nodes) | (edges[:, cause] & with_parents), regimes


def _find_parent_sets(problem: Problem, cause: int) -> list[ParentSet]:
    return find_parent_sets(problem.pdag, cause)
