"""Evidence that needs no likelihood: ancestral relations from experiments, and every order that they leave.

If intervening on k changes m, then k is an ancestor of m, whatever the mechanisms and the latent variables. The absence
of a change is never used. The remaining adjustment sets are enumerated if they are few, and otherwise their classical
intervals are bounded by branch and bound.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import stdtrit

from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import compute_transitive_closure, multiply_boolean
from pplci.numerics.grouping import group_equal_rows
from pplci.numerics.interval_union import Intervals, unite_intervals
from pplci.numerics.r_factor_regression import RANK_TOLERANCE, orthogonalize_columns
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup
from pplci.progress import track_progress
from pplci.search.branch_and_bound import Cover, compute_cover
from pplci.search.builder import enumerate_prefix_sets
from pplci.search.subset_bounds import SubsetRegressions
from pplci.structure.evidence import SETS_PER_BATCH, IntervalBounds, RegressionBatch

MAX_ENUMERATION_WORK = 500_000_000
"""Sets times variables squared. Without background knowledge, that enumerates the sets of up to 21 variables."""
_ROUNDING_MARGIN = 1e-9
"""Relative. Added to the cause's and the outcome's squares, it exceeds the rounding in any sequence of eliminations."""
_MIN_PIVOT = 1e-14
"""Relative to a column's norm. Added in a new direction, it makes collinear columns invertible, and changes no fit."""
_SCALE_STEP = 0.02
"""Relative. Branches whose standard errors differ by less are reported as one, with the larger error."""


class AncestralRelations(NamedTuple):
    """Both masks are `(replicate, from, to)`."""

    ancestors: Mask
    contradictory: Mask
    """Relations that form a cycle, among themselves or with the background knowledge. They are dropped."""


def find_ancestral_relations(pvalues: Floats, knowledge: BackgroundKnowledge, alpha: float) -> AncestralRelations:
    """From the `pvalues` of no effect, `(replicate, from, to)`, which are NaN where there is no test."""
    flat = pvalues.reshape(len(pvalues), -1)
    ordered = np.sort(flat, axis=1)
    remaining_count = np.count_nonzero(~np.isnan(flat), axis=1)[:, None] - np.arange(flat.shape[1])
    # Holm's step-down procedure.
    rejected = np.logical_and.accumulate(ordered * remaining_count <= alpha, axis=1)
    significant = pvalues <= np.where(rejected, ordered, -1.0).max(axis=1)[:, None, None]
    in_cycle = compute_transitive_closure(significant | knowledge.precedes).swapaxes(1, 2)
    contradictory = significant & (in_cycle | ~knowledge.possible_ancestor_matrix)
    return AncestralRelations(significant & ~contradictory, contradictory)


class _Predecessors(NamedTuple):
    """The variables that must, and those that may, precede a cause. Both masks are `(variable,)`."""

    required: Mask
    optional: Mask

    @classmethod
    def from_knowledge(cls, knowledge: BackgroundKnowledge, cause: int, outcome: int | None = None) -> _Predecessors:
        """If an `outcome` is given, the cause precedes it."""
        successors = knowledge.precedes[cause].copy()
        successors[cause] = True
        if outcome is not None:
            successors |= knowledge.precedes[outcome]
            successors[outcome] = True
        required = knowledge.precedes[:, cause]
        return cls(required, ~(required | successors))


def enumerate_adjustment_sets(problem: Problem, cause: int) -> Mask | None:
    """`(set, variable)`: every possible set of predecessors of `cause`, or None if there are too many."""
    required, optional = _Predecessors.from_knowledge(problem.knowledge, cause)
    max_set_count = MAX_ENUMERATION_WORK // problem.variable_count**2
    sets = enumerate_prefix_sets(problem.knowledge.precedes, optional, max_set_count)
    return None if sets is None else sets | required


@dataclass(frozen=True)
class AncestralEvidence:
    """Every order that `problem.knowledge` permits. Each pair uses the regimes that are valid for all its sets."""

    problem: Problem
    """Its knowledge includes the ancestral relations that were found."""
    alpha_spent: float
    notes: tuple[str, ...]
    interval_alpha: float
    max_splits: int
    """These two apply to the bounds of each pair in each replicate."""
    bounds_by_pair: dict[tuple[int, int], list[RegressionBatch]] = field(default_factory=dict, compare=False)
    """A cache, by cause and outcome, of the batch of extremal sets and the batch of bounds."""

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        knowledge, cause = self.problem.knowledge, pairs.cause
        sets = enumerate_adjustment_sets(self.problem, cause)
        # Every set adjusts for the variables that must precede the cause.
        invalidating = knowledge.find_invalidating_targets(cause, pairs.outcomes) & ~knowledge.precedes[:, cause]
        regimes = ~multiply_boolean(invalidating, self.problem.data.targeted.T)
        for columns in group_equal_rows(regimes):
            group = CauseGroup(cause, pairs.outcomes[columns])
            if sets is None:
                yield from self._iterate_bounds(group, regimes[columns[0]])
            else:
                yield from self._iterate_sets(group, regimes[columns[0]], sets)

    def _iterate_sets(self, pairs: CauseGroup, regimes: Mask, sets: Mask) -> Iterator[RegressionBatch]:
        for span in split_into_slices(self.problem.data.replicates * len(sets), SETS_PER_BATCH):
            replicate, index = np.divmod(np.arange(span.start, span.stop), len(sets))
            selected = sets[index]
            has_path = self.problem.knowledge.find_possible_descendants(pairs.cause, selected)[:, pairs.outcomes]
            adjustment_sets = AdjustmentSets(replicate, selected, np.zeros(len(selected)))
            yield RegressionBatch(*pairs, adjustment_sets, has_path, np.tile(regimes, (len(selected), 1)))

    def _iterate_bounds(self, pairs: CauseGroup, regimes: Mask) -> Iterator[RegressionBatch]:
        problem, cause = self.problem, pairs.cause
        required, optional = _Predecessors.from_knowledge(problem.knowledge, cause)
        # A larger set leaves fewer paths. So the smallest shows every possible effect, and the largest every zero.
        descendants = problem.knowledge.find_possible_descendants(cause, np.array([required, required | optional]))
        may_have_path, must_have_path = descendants[:, pairs.outcomes]
        if not must_have_path.all():
            yield RegressionBatch.from_zero_effects(problem, cause, pairs.outcomes[~must_have_path])
        pooled, replicates = None, np.arange(problem.data.replicates)
        for outcome in pairs.outcomes[may_have_path].tolist():
            if (cause, outcome) not in self.bounds_by_pair:
                pooled = pooled or problem.summary.pool(replicates, np.tile(regimes, (len(replicates), 1)))
                self.bounds_by_pair[cause, outcome] = self._bound_pair(cause, outcome, regimes, *pooled)
            yield from self.bounds_by_pair[cause, outcome]

    def _bound_pair(self, cause: int, outcome: int, regimes: Mask, factors: Floats, df: Ints) -> list[RegressionBatch]:
        predecessors = _Predecessors.from_knowledge(self.problem.knowledge, cause, outcome)
        replicates = track_progress(zip(factors, df.tolist(), strict=True), "Bounding sets", len(df))
        results = [self._bound_intervals(*statistics, cause, outcome, predecessors) for statistics in replicates]
        bounds, extremal_sets = zip(*results, strict=True)

        def build_batch(sets_by_replicate: Sequence[Mask], score: float) -> RegressionBatch:
            """Forbidden edges are relaxed: each set counts, although it may leave no path to the outcome."""
            replicate = np.arange(len(df)).repeat([len(sets) for sets in sets_by_replicate])
            sets = AdjustmentSets(replicate, np.concatenate(sets_by_replicate), np.full(len(replicate), score))
            has_path = np.ones((len(replicate), 1), bool)
            return RegressionBatch(cause, np.array([outcome]), sets, has_path, np.tile(regimes, (len(replicate), 1)))

        # A score of NaN marks a bound, which belongs to no single set.
        groups = build_batch([np.tile(predecessors.required, (len(part.low), 1)) for part in bounds], np.nan)
        all_bounds = IntervalBounds._make(map(np.concatenate, zip(*bounds, strict=True)))
        return [build_batch(extremal_sets, 0.0), groups._replace(bounds=all_bounds)]

    def _bound_intervals(
        self, factor: Floats, pooled_df: int, cause: int, outcome: int, predecessors: _Predecessors
    ) -> tuple[IntervalBounds, Mask]:
        """For one replicate's pooled R `factor`: bounds that enclose the interval of every permitted set.

        Also return extremal sets, `(set, variable)`: the smallest, the largest, and those with the lowest and highest
        endpoints that were found.
        """
        optional = np.flatnonzero(predecessors.optional)
        extremal_sets = np.tile(predecessors.required, (4, 1))
        extremal_sets[1, optional] = True
        # Column 0 is the intercept.
        required_columns = np.concatenate(([0], np.flatnonzero(predecessors.required) + 1))
        other_columns = np.concatenate((optional, [cause, outcome])) + 1
        columns = np.concatenate((required_columns, other_columns))
        has_rank = orthogonalize_columns(factor[None], np.zeros(1, int), columns).rss[0] > 0
        min_df = pooled_df - int(has_rank[:-1].sum())
        if min_df < 1 or not has_rank[-2:].all():
            # The largest set leaves no residual variance in the outcome or in the cause.
            return IntervalBounds(*np.array([[-np.inf], [np.inf], [np.inf], [1.0]])), extremal_sets[1:2]

        required_columns = required_columns[has_rank[: len(required_columns)]]
        df = np.maximum(pooled_df - len(required_columns) - 1 - len(optional) + np.arange(len(optional) + 1), min_df)
        matrices, slope, unit = _standardize_scatter(factor[required_columns], factor[other_columns])
        precedes = self.problem.knowledge.precedes[np.ix_(optional, optional)] | np.eye(len(optional), dtype=bool)
        critical = -stdtrit(df, self.interval_alpha / 2) / np.sqrt(df)
        cover = compute_cover(SubsetRegressions(matrices, np.array([precedes.T, precedes]), critical), self.max_splits)
        extremal_sets[2:, optional] = cover.extremes
        low, high, scale, group_df = _merge_branches(cover, df)
        bounds = IntervalBounds(slope + unit * low, slope + unit * high, unit * scale, group_df)
        return bounds, np.unique(extremal_sets, axis=0)


def _standardize_scatter(required: Floats, others: Floats) -> tuple[Floats, float, float]:
    """`SubsetRegressions.matrices`, from an R factor's columns. The last two `others` are the cause and the outcome.

    The units are such that the long regression has slope 0 and sums of squares 1. Also return that slope and its unit
    on the original scale.
    """
    factor = _compute_r_factor(np.vstack((required, others)).T)[len(required) :, len(required) :]
    squares = (factor**2).sum(axis=0)
    has_variance = squares > RANK_TOLERANCE * (others**2).sum(axis=1)
    norms = np.sqrt(np.where(has_variance, squares, np.inf))
    ridge = np.diag(np.where(has_variance, _MIN_PIVOT, 1.0))[:-2]
    factor = _compute_r_factor(np.vstack((factor / norms, ridge)))

    (cause_norm, cross), (_, residual_norm) = factor[-2:, -2:]
    factor[:, -1] = (factor[:, -1] - cross / cause_norm * factor[:, -2]) / abs(residual_norm)
    factor[:, -2] /= abs(cause_norm)
    # Solved row by row, each row of the inverse is orthogonal to the other columns, however collinear they are.
    inverse = solve_triangular(factor, np.eye(len(factor)), trans="T", check_finite=False).T
    matrices = np.array([factor.T @ factor, inverse @ inverse.T])
    matrices[:, [-2, -1], [-2, -1]] *= 1 + _ROUNDING_MARGIN
    ratio = norms[-1] / norms[-2]
    return matrices, ratio * cross / cause_norm, ratio * abs(residual_norm / cause_norm)


def _compute_r_factor(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _merge_branches(cover: Cover, df: Ints) -> IntervalBounds:
    """Merge the branches that overlap and have nearly the same standard error."""
    scale = np.nan_to_num(cover.scale, nan=np.inf, posinf=np.inf)
    _, group = np.unique(np.floor(np.log(scale) / _SCALE_STEP), return_inverse=True)
    max_scale, min_df = np.zeros(group.max() + 1), np.full(group.max() + 1, np.inf)
    np.maximum.at(max_scale, group, scale)
    np.minimum.at(min_df, group, df[cover.excluded_count].astype(float))
    order = group.argsort(kind="stable")
    low, high = cover.outer[order].T[:, :, None]
    union = unite_intervals(Intervals(group[order], low, high, np.zeros((len(group), 1), bool), np.zeros(len(group))))
    return IntervalBounds(union.endpoints[:, 0], union.endpoints[:, 1], max_scale[union.group], min_df[union.group])
