"""What a method returns: a set for every replicate and pair, held as arrays."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from pplci.answers.diagnostics import PairDiagnostics
from pplci.answers.intervals import IntervalTable, SetBuilder
from pplci.arrays import Floats, Mask
from pplci.dataset.dataset import Dataset
from pplci.numerics.interval_union import MAX_LABELS
from pplci.problem.question import Question
from pplci.value_set import ValueSet

type PairSolver = Callable[[Dataset, str, str], tuple[Iterable[tuple[float, float]], bool]]


class Piece(NamedTuple):
    """One interval of a set, and the adjustment sets that contribute to it."""

    low: float
    high: float
    adjustment_sets: tuple[tuple[str, ...], ...]
    """The most plausible first."""
    more: bool
    """Whether there are further adjustment sets."""


@dataclass(frozen=True)
class Answer:
    """What a `Method` returns: a set of effects for every replicate and pair of a `Question`.

    Make one with `Answer.collect`.

    Attributes
    ----------
    merged
        The intervals of all the sets.
    zero
        `(replicate, pair)`: whether the structural zero is in the set.
    notes
        Sentences for the result to print.
    threshold
        The critical value of the test that was inverted, if there is one.
    guarantee
        The guarantee, where it differs from the method's own.
    converged
        False if a solve failed, and a set is therefore wider than the exact one.
    details
        The diagnostics of each pair, by the indices of its cause and its outcome.

    Examples
    --------
    >>> data = pplci.simulate(pplci.Model.load("M2.1"), 100)
    >>> question = pplci.Question.pose(data, [("X1", "X2")], pplci.Model())
    >>> answer = pplci.Answer.collect(question, lambda data, cause, outcome: ([(0.25, 0.75)], True))
    >>> answer.contains(0.5).tolist(), answer.widths.tolist()
    ([[True]], [[0.75]])
    """

    merged: IntervalTable
    zero: Mask
    notes: Sequence[str] = ()
    threshold: float | None = None
    guarantee: str | None = None
    converged: bool = True
    details: Mapping[tuple[int, int], PairDiagnostics] = field(default_factory=dict)

    @classmethod
    def of(cls, builder: SetBuilder) -> Answer:
        """The sets that `builder` has accumulated."""
        by_pair = builder.collect_diagnostics()
        return cls(builder.merge_intervals(), builder.zero, builder.notes, converged=builder.converged, details=by_pair)

    @classmethod
    def collect(cls, question: Question, solve: PairSolver) -> Answer:
        """Build an answer by solving each replicate and pair on its own.

        Parameters
        ----------
        question
            What the method was asked.
        solve
            Called as `solve(data, cause, outcome)`, with one replicate's data and two names. It returns
            the set's intervals as `(low, high)` pairs, and whether the structural zero is in the set.

        Returns
        -------
        Answer

        Examples
        --------
        >>> question = pplci.Question.pose(pplci.simulate(pplci.Model.load("M2.1"), 50), None, pplci.Model())
        >>> pplci.Answer.collect(question, lambda data, cause, outcome: ([], cause == "X2")).zero.tolist()
        [[False, True]]
        """
        builder = SetBuilder(question)
        for replicate in range(question.data.replicates):
            data = question.problem.select_replicate(replicate).data
            for pair, (cause, outcome) in enumerate(question.pairs):
                intervals, builder.zero[replicate, pair] = solve(data, *question.names(pair))
                builder.add_pair_intervals(replicate, cause, outcome, intervals)
        return cls.of(builder)

    def pieces(self, replicate: int, pair: int, variables: Sequence[str]) -> tuple[Piece, ...]:
        """The intervals of one set, with their adjustment sets named from `variables`."""
        table, key = self.merged, replicate * self.zero.shape[1] + pair
        pieces = []
        for interval in range(table.key.searchsorted(key), table.key.searchsorted(key, "right")):
            ranks = zip(table.adjustment_sets[interval].tolist(), table.scores[interval].tolist(), strict=True)
            named_sets = tuple([tuple(compress(variables, mask)) for mask, score in ranks if not math.isnan(score)])
            low, high = table.endpoints[interval].tolist()
            pieces.append(Piece(low, high, named_sets[: MAX_LABELS - 1], more=len(named_sets) == MAX_LABELS))
        return tuple(pieces)

    def value_set(self, pair: int) -> ValueSet:
        """The first replicate's set for the pair with this index."""
        intervals = self.merged.endpoints[self.merged.key == pair].tolist()
        return ValueSet([(low, high) for low, high in intervals], bool(self.zero[0, pair]))

    def contains(self, values: Floats | float) -> Mask:
        """`(replicate, pair)`: whether each set contains its value."""
        key, values = np.arange(self.zero.size).reshape(self.zero.shape), np.asarray(values)
        return (self.merged.locate(key, values, values) >= 0) | (self.zero & (values == 0))

    @property
    def widths(self) -> Floats:
        """`(replicate, pair)`: the width of the smallest interval that contains each set."""
        low = np.where(self.zero.ravel(), 0.0, np.inf)
        high = -low
        np.minimum.at(low, self.merged.key, self.merged.endpoints[:, 0])
        np.maximum.at(high, self.merged.key, self.merged.endpoints[:, 1])
        return np.maximum(high - low, 0.0).reshape(self.zero.shape)

    def scaled(self, factor: float) -> Answer:
        """The answer for a change in the cause that is `factor` times as large."""
        if factor == 1:
            return self
        endpoints = np.sort(self.merged.endpoints * factor)
        details = {
            pair: diagnostics._replace(estimates=tuple(each.rescale(factor) for each in diagnostics.estimates))
            for pair, diagnostics in self.details.items()
            if diagnostics.estimates
        }
        merged = self.merged._replace(endpoints=endpoints).merge_overlaps()
        return replace(self, merged=merged, details={**self.details, **details})
