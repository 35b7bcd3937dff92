"""The intervals of many confidence sets in flat arrays, and how they are accumulated in bounded memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics, PointEstimate
from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.interval_union import Intervals, IntervalUnion, unite_intervals
from pplci.problem.question import Question

_MAX_PENDING_TABLES = 256
"""Uniting the pending tables this often bounds memory, and costs little beside computing them."""


class AdjustmentSets(NamedTuple):
    """A batch of adjustment sets for one cause."""

    replicate: Ints
    """`(set,)`."""
    mask: Mask
    """`(set, variable)`."""
    score: Floats
    """`(set,)`: the deviance of the best order that implies this set. Lower is more plausible."""

    @classmethod
    def repeat_for_replicates(cls, adjustment_set: Mask, score: Floats) -> AdjustmentSets:
        """Repeat one `adjustment_set`, `(variable,)`, with its `score` in each replicate."""
        return cls(np.arange(len(score)), np.tile(adjustment_set, (len(score), 1)), score)

    def select(self, selection: Ints | Mask | slice) -> AdjustmentSets:
        return AdjustmentSets(self.replicate[selection], self.mask[selection], self.score[selection])


class IntervalTable(NamedTuple):
    """The disjoint intervals of many sets, sorted by key and then by value."""

    key: Ints
    """`(interval,)`: the set that it belongs to, numbered `replicate * pair_count + pair`."""
    endpoints: Floats
    """`(interval, 2)`."""
    adjustment_sets: Mask
    """`(interval, rank, variable)`: the most plausible adjustment sets that contribute to each interval."""
    scores: Floats
    """`(interval, rank)`: lower is more plausible, and NaN marks an unused rank."""

    @classmethod
    def create_empty(cls, variable_count: int) -> IntervalTable:
        return cls(np.empty(0, int), np.empty((0, 2)), np.empty((0, 1, variable_count), bool), np.empty((0, 1)))

    @classmethod
    def from_union(cls, key: Ints, union: IntervalUnion, intervals: Intervals) -> IntervalTable:
        scores = np.where(union.best_rows < 0, np.nan, intervals.score[union.best_rows])
        return cls(key, union.endpoints, intervals.labels[union.best_rows], scores)

    @classmethod
    def concatenate(cls, tables: Sequence[IntervalTable]) -> IntervalTable:
        """The intervals of all `tables`. They may overlap and be unsorted until `merge_overlaps` is called."""
        nonempty = [table for table in tables if table.key.size] or tables[:1]
        return cls._make(map(np.concatenate, zip(*nonempty, strict=True)))

    def merge_overlaps(self) -> IntervalTable:
        """Sort the intervals, and merge those of one key that overlap."""
        is_used = ~np.isnan(self.scores)
        is_used[:, 0] = True  # Keep an interval that has no adjustment set.
        row, rank = is_used.nonzero()
        intervals = Intervals(
            group=self.key[row],
            low=self.endpoints[row, :1],
            high=self.endpoints[row, 1:],
            labels=self.adjustment_sets[row, rank],
            score=self.scores[row, rank],
        )
        union = unite_intervals(intervals)
        return IntervalTable.from_union(union.group, union, intervals)

    def locate(self, key: Ints, low: Floats, high: Floats) -> Ints:
        """For each `key`, the index of its interval that contains `[low, high]`, or -1."""
        start = self.key.searchsorted(key)
        stop = self.key.searchsorted(key, side="right")
        containing_index = np.full(np.shape(key), -1)
        for offset in range((stop - start).max(initial=0)):
            index = np.minimum(start + offset, len(self.key) - 1)
            has_key = (start <= index) & (index < stop)
            contains = has_key & (self.endpoints[index, 0] <= low) & (high <= self.endpoints[index, 1])
            containing_index[contains] = index[contains]
        return containing_index


def mark_zeros(zero: Mask, replicate: Ints, columns: Ints, is_zero: Mask) -> None:
    """Set `zero`, `(replicate, column)`, wherever a structure has a zero effect. `is_zero` is `(structure, column)`."""
    if len(zero) == 1:
        zero[0, columns] |= is_zero.any(axis=0)
    else:
        structure, column = is_zero.nonzero()
        zero[replicate[structure], columns[column]] = True


class SetBuilder:
    """Accumulates the union of intervals and structural zeros for every replicate and pair of a question."""

    def __init__(self, question: Question, diagnostics: DiagnosticsLog | None = None) -> None:
        self._variable_count = question.problem.variable_count
        self._pair_count = len(question.pairs)
        self._pair_index = np.zeros((self._variable_count, self._variable_count), int)
        self._pair_index[tuple(question.pairs.T)] = np.arange(self._pair_count)
        self._tables: list[IntervalTable] = []
        self.zero: Mask = np.zeros((question.data.replicates, self._pair_count), bool)
        """`(replicate, pair)`: whether the structural zero is in the set."""
        self.diagnostics = diagnostics or DiagnosticsLog()
        self.notes: list[str] = []
        """Notes on the whole answer."""
        self.converged = True
        self.means: dict[tuple[int, int], tuple[float, float]] = {}
        """By (cause, outcome): the interventional means that belong to the estimate of `add_estimates`, if known."""
        self._pairs = question.pairs
        # `(statistic, pair)`: the maxima of minus the estimate, of the estimate, and of its standard error.
        self._estimate_maxima = np.full((3, self._pair_count), -np.inf)

    def get_key(self, replicate: Ints, cause: int, outcome: Ints | int) -> Ints:
        return replicate * self._pair_count + self._pair_index[cause, outcome]

    def add_intervals(self, cause: int, outcomes: Ints, sets: AdjustmentSets, low: Floats, high: Floats) -> None:
        """`low` and `high` are `(set, outcome)`. `low > high` is no interval, and NaN is the whole line."""
        intervals = Intervals(sets.replicate, low, high, sets.mask, sets.score)
        union = unite_intervals(intervals)
        key = self.get_key(union.group, cause, outcomes[union.column])
        self._tables.append(IntervalTable.from_union(key, union, intervals))
        if len(self._tables) > _MAX_PENDING_TABLES:
            self.merge_intervals()

    def add_pair_intervals(
        self,
        replicate: int,
        cause: int,
        outcome: int,
        intervals: Iterable[tuple[float, float]],
        adjustment_set: Mask | None = None,
    ) -> None:
        """Add the `intervals` of one replicate and pair, with their `adjustment_set` if they have one."""
        endpoints = np.sort(np.array(list(intervals), float).reshape(-1, 2))
        count, score = len(endpoints), 0.0
        if adjustment_set is None:
            adjustment_set, score = np.zeros(self._variable_count, bool), np.nan
        sets = AdjustmentSets(np.full(count, replicate), np.tile(adjustment_set, (count, 1)), np.full(count, score))
        self.add_intervals(cause, np.array([outcome]), sets, endpoints[:, :1], endpoints[:, 1:])

    def add_zeros(self, cause: int, outcomes: Ints, replicate: Ints, is_zero: Mask) -> None:
        """`is_zero` is `(structure, outcome)`, and `replicate` is `(structure,)`."""
        mark_zeros(self.zero, replicate, self._pair_index[cause, outcomes], is_zero)

    def add_estimates(
        self, cause: int, outcomes: Ints, values: Floats, standard_errors: Floats, is_included: Mask | bool = True
    ) -> None:
        """Add point estimates, `(structure, outcome)`. Only each pair's extremes are kept, and none for a study."""
        if len(self.zero) == 1:
            # Reducing contiguous rows is about five times as fast as a reduction with `where`.
            maxima = [
                np.where(is_included, statistic, -np.inf).T.copy().max(axis=1, initial=-np.inf)
                for statistic in (-values, values, standard_errors)
            ]
            pairs = self._pair_index[cause, outcomes]
            self._estimate_maxima[:, pairs] = np.maximum(self._estimate_maxima[:, pairs], maxima)

    def collect_diagnostics(self) -> dict[tuple[int, int], PairDiagnostics]:
        """The log's records, with the estimates from `add_estimates`."""
        has_estimate = ~np.isneginf(self._estimate_maxima[2])
        rows = zip(self._pairs[has_estimate].tolist(), self._estimate_maxima.T[has_estimate].tolist(), strict=True)
        for (cause, outcome), (negated_min, max_value, standard_error) in rows:
            standard_error *= self.diagnostics.standard_error_factor
            means = self.means.get((cause, outcome))
            estimates = tuple(PointEstimate(value, standard_error, means) for value in (-negated_min, max_value))
            self.diagnostics.record(cause, outcome, PairDiagnostics(estimates=estimates))
        return self.diagnostics.by_pair

    def add_note(self, text: str, failure: bool = False) -> None:
        """Add a note on the whole answer. With `failure`, it reports a solve that did not converge."""
        if failure:
            self.converged = False
        if text not in self.notes:
            self.notes.append(text)

    def merge_intervals(self) -> IntervalTable:
        """The union of all intervals added so far."""
        if not self._tables:
            return IntervalTable.create_empty(self._variable_count)
        table = IntervalTable.concatenate(self._tables)
        is_merged = len(self._tables) == 1 and (table.key[1:] >= table.key[:-1]).all()
        self._tables = [table if is_merged else table.merge_overlaps()]
        return self._tables[0]
