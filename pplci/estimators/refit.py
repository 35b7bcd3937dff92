"""Refit a few extremal adjustment sets on the observations, and adjust all other sets' classical intervals to match.

A sandwich or an adaptive fit costs a pass over the observations, and there may be millions of plausible sets. So one
pass over the classical intervals selects the sets to refit, and a second pass gives the others their range of changes.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.answers.candidates import Candidates, SymmetricIntervals
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.classical import Estimator, RegressionSource, TIntervals
from pplci.numerics.kernel import kernel
from pplci.problem.problem import Problem

_MAX_EXHAUSTIVE_SETS = 8
"""Up to this many sets are all refitted. Of more, only the extremal ones are."""
_MAX_SEPARATE_FITS = 64
"""For `RefitEachSet`. Each fit takes a few milliseconds, so this many keep a pair well under a second."""
_CRITERION_COUNT = 5
"""The extremal sets have the best score, the least and the most variables, and the lowest and the highest endpoint."""
_TIE_TOLERANCE = 1e-9
"""Relative. Equivalent orders have scores that differ only by rounding."""


class _SetBatch(NamedTuple):
    replicate: Ints
    score: Floats
    size: Ints
    """These three are `(set,)`."""
    outcomes: Ints
    """`(outcome,)`: variable indices."""
    has_interval: Mask
    slope: Floats
    half_width: Floats
    """These three are `(set, outcome)`."""


class _RunningMinima(NamedTuple):
    set_index: Ints
    """`(replicate, variable, slot)`: an index in the pass, or -1. Each criterion's argmin, then the first sets seen."""
    minimum: Floats
    half_width: Floats
    """Both `(replicate, variable, criterion)`. Ties go to the narrower interval, so column order has no effect."""
    set_count: Ints
    """`(replicate, variable)`."""


@kernel
def _update_minima(minima: _RunningMinima, batch: _SetBatch, first_index: int, criteria: Floats) -> None:
    set_index, minimum, count = minima.set_index, minima.minimum, minima.set_count
    for row in range(batch.replicate.size):
        replicate = batch.replicate[row]
        criteria[0], criteria[1], criteria[2] = batch.score[row], batch.size[row], -batch.size[row]
        for column in range(batch.outcomes.size):
            if not batch.has_interval[row, column]:
                continue
            outcome, half_width = batch.outcomes[column], batch.half_width[row, column]
            criteria[3], criteria[4] = batch.slope[row, column] - half_width, -batch.slope[row, column] - half_width
            if count[replicate, outcome] < _MAX_EXHAUSTIVE_SETS:
                set_index[replicate, outcome, _CRITERION_COUNT + count[replicate, outcome]] = first_index + row
            count[replicate, outcome] += 1
            for slot in range(_CRITERION_COUNT):
                gain = minimum[replicate, outcome, slot] - criteria[slot]
                margin = _TIE_TOLERANCE * abs(criteria[slot]) if math.isfinite(criteria[slot]) else 0.0
                if gain > margin or (gain >= -margin and half_width < minima.half_width[replicate, outcome, slot]):
                    set_index[replicate, outcome, slot] = first_index + row
                    minimum[replicate, outcome, slot] = criteria[slot]
                    minima.half_width[replicate, outcome, slot] = half_width


class RefitSelection(NamedTuple):
    """One entry for each set to refit, in each replicate and for each outcome. The first axis is the entry."""

    replicate: Ints
    outcome: Ints
    set_index: Ints
    """In the pass over all sets."""
    adjustment_set: Mask
    regimes: Mask
    slope: Floats
    half_width: Floats
    """Of the classical interval."""
    is_exhaustive: Mask
    """Whether all the sets of its replicate and outcome are refitted."""

    def select(self, entries: Ints | Mask) -> RefitSelection:
        return RefitSelection._make(field[entries] for field in self)


class ExtremalSetSelector:
    """Selects the sets to refit, from a stream of all the batches of one cause's classical intervals."""

    def __init__(self, problem: Problem) -> None:
        shape = problem.data.replicates, problem.variable_count
        self._minima = _RunningMinima(
            set_index=np.full((*shape, _CRITERION_COUNT + _MAX_EXHAUSTIVE_SETS), -1),
            minimum=np.full((*shape, _CRITERION_COUNT), np.inf),
            half_width=np.full((*shape, _CRITERION_COUNT), np.inf),
            set_count=np.zeros(shape, np.int64),
        )
        self._set_count = 0
        self._candidates: list[RefitSelection] = []

    def add_batch(self, intervals: TIntervals) -> None:
        sets, outcomes, first_index = intervals.sets, intervals.outcomes, self._set_count
        self._set_count += len(sets.replicate)
        if intervals.slack is not None:  # These are bounds on groups of sets, which cannot be refitted.
            return
        sizes, half_width = np.count_nonzero(sets.mask, axis=1), intervals.compute_half_width()
        fields = sets.replicate, sets.score, sizes, outcomes, intervals.has_interval, intervals.slope, half_width
        batch = _SetBatch._make(map(np.ascontiguousarray, fields))
        _update_minima(self._minima, batch, first_index, np.empty(_CRITERION_COUNT))

        # The batch is not retained, so copy the sets that now occupy a slot.
        set_index = self._minima.set_index[:, outcomes]
        is_new = set_index >= first_index
        flat_indices = np.unique((set_index[is_new] - first_index) * len(outcomes) + is_new.nonzero()[1])
        row, column = np.divmod(flat_indices, len(outcomes))
        self._candidates.append(
            RefitSelection(
                sets.replicate[row],
                outcomes[column],
                row + first_index,
                sets.mask[row],
                intervals.regimes[row],
                intervals.slope[row, column],
                half_width[row, column],
                np.zeros(len(row), bool),
            )
        )

    def get_selection(self) -> RefitSelection:
        """For the replicates and outcomes whose classical union is bounded. The others cannot get wider."""
        minima = self._minima
        candidates = RefitSelection._make(map(np.concatenate, zip(*self._candidates, strict=True)))
        index = candidates.replicate, candidates.outcome
        is_extremal = (minima.set_index[index][:, :_CRITERION_COUNT] == candidates.set_index[:, None]).any(axis=1)
        is_bounded = np.isfinite(minima.minimum[index]).all(axis=1)
        is_exhaustive = minima.set_count[index] <= _MAX_EXHAUSTIVE_SETS
        return candidates._replace(is_exhaustive=is_exhaustive).select(is_bounded & (is_extremal | is_exhaustive))


class Widening(NamedTuple):
    """How classical intervals are widened. All fields have the same shape."""

    ratio: Floats
    """Multiplies the half-width."""
    lower_extension: Floats
    upper_extension: Floats
    """Then move the endpoints outward, in the estimand's units. A shift makes one of them negative."""
    bias_ratio: Floats
    """Multiplies the bound on unmeasured confounding bias, which depends on the fit's weights and residuals."""

    @classmethod
    def identity(cls, shape: int | tuple[int, ...]) -> Widening:
        return cls(np.ones(shape), np.zeros(shape), np.zeros(shape), np.ones(shape))


def propagate_widening(
    problem: Problem, selection: RefitSelection, refitted: Widening, batches: Iterable[TIntervals]
) -> Iterator[tuple[TIntervals, Widening]]:
    """Give each set of `selection` its `refitted` widening, and every other set of `batches` the maximum of those.

    `batches` must repeat the stream that produced `selection`.
    """
    maximum = Widening.identity((problem.data.replicates, problem.variable_count))
    for field, values in zip(maximum, refitted, strict=True):
        field[selection.replicate, selection.outcome] = values
        np.maximum.at(field, (selection.replicate, selection.outcome), values)
    first_index = 0
    for intervals in batches:
        replicate, outcomes = intervals.sets.replicate, intervals.outcomes
        widening = Widening._make(field[:, outcomes][replicate] for field in maximum)
        in_batch = (first_index <= selection.set_index) & (selection.set_index < first_index + len(replicate))
        columns = np.zeros(problem.variable_count, int)
        columns[outcomes] = np.arange(len(outcomes))
        index = selection.set_index[in_batch] - first_index, columns[selection.outcome[in_batch]]
        for field, values in zip(widening, refitted, strict=True):
            field[index] = values[in_batch]
        first_index += len(replicate)
        yield intervals, widening


@dataclass
class WidenedIntervals(SymmetricIntervals):
    """Classical intervals after a `Widening`. `slope` is their new midpoint, and `extension` is symmetric around it."""

    classical: TIntervals
    ratio: Floats
    extension: Floats
    bias_ratio: Floats
    is_single_regression: bool = True
    """If so, the classical standard error gives a bound on unmeasured confounding bias."""

    @classmethod
    def from_widening(cls, intervals: TIntervals, widening: Widening) -> WidenedIntervals:
        lower, upper = widening.lower_extension, widening.upper_extension
        return cls(
            intervals.cause,
            intervals.outcomes,
            intervals.sets,
            intervals.has_interval,
            intervals.slope + (upper - lower) / 2,
            classical=intervals,
            ratio=widening.ratio,
            extension=(upper + lower) / 2 + (0 if intervals.slack is None else intervals.slack),
            bias_ratio=widening.bias_ratio,
        )

    def compute_half_width(self) -> Floats:
        return self.classical.compute_half_width() * self.ratio + self.extension

    def compute_deviance(self, set_indices: Ints, distance: Floats) -> Floats:
        excess = np.maximum(np.abs(distance) - self.extension[set_indices], 0)
        return self.classical.compute_deviance(set_indices, excess / self.ratio[set_indices])


@dataclass(frozen=True)
class RefitEachSet:
    """An `Estimator` that gives `estimator` so few sets at a time that it refits all of them.

    Each batch of regressions must have one set and one outcome, and the batches must be grouped by outcome.
    """

    estimator: Estimator

    def __call__(
        self, problem: Problem, regressions: RegressionSource, alpha: float, diagnostics: DiagnosticsLog
    ) -> Iterator[Candidates]:
        for outcome, group in itertools.groupby(regressions(), lambda batch: int(batch.outcomes[0])):
            batches = list(group)
            is_exhaustive = len(batches) <= _MAX_SEPARATE_FITS
            chunk_size = _MAX_EXHAUSTIVE_SETS if is_exhaustive else len(batches)
            for chunk in itertools.batched(batches, chunk_size, strict=False):
                yield from self.estimator(problem, chunk.__iter__, alpha, diagnostics)
            if not is_exhaustive:
                note = (
                    f"The graph allows {len(batches):,} adjustment sets. The extremal ones were refitted on the "
                    "observations, and the others' least-squares intervals were moved and widened to match."
                )
                diagnostics.record_note(batches[0].cause, outcome, note)
