"""Memory-bounded access to a screen's values, and the `Estimate` that its fits fill.

A *column* is an index among the variables that are read, which are the outcomes and the measured causes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.covariates import select_codes
from pplci.data.sample import Sample
from pplci.data.storage import Chunk, is_sparse, to_dense
from pplci.estimators.estimate import Estimate
from pplci.estimators.ols import Design
from pplci.estimators.rare_events import Extreme, Extremes
from pplci.estimators.screens.arms import UNMEASURED, Arms
from pplci.estimators.screens.covariate_terms import build_spline_terms, compute_index_coefficients, find_spline_columns
from pplci.numerics.kernel import inline, kernel
from pplci.parallel import map_with_single_blas_thread
from pplci.progress import track_progress

_MAX_BATCH_BYTES = 400_000_000
"""Of the treated rows that one pass gathers, in their stored format."""
_MAX_TILE_ELEMENTS = 20_000_000
"""Rows times outcomes that are dense at once."""


class CauseBatch(NamedTuple):
    """The controls and the treated rows of some causes, in memory."""

    causes: Ints
    rows: Ints
    """Their indices in the screen, ascending."""
    stored: Chunk

    def get_values(self, rows: Ints, columns: Ints | None = None) -> Floats:
        """`(row, column)`, minus the batch's first row, which makes a constant column exactly 0."""
        selected = self.stored[self.rows.searchsorted(rows)]
        values = to_dense(selected if columns is None else selected[:, columns])
        values -= to_dense(self.stored[:1] if columns is None else self.stored[:1][:, columns])
        return values


@dataclass(frozen=True, eq=False)
class ScreenLayout:
    """The input of every way of fitting a screen."""

    arms: Arms
    outcomes: Ints
    """Their indices among the variables."""

    @cached_property
    def variables(self) -> Ints:
        """`(column,)`: the variables that are read, ascending."""
        causes = self.arms.cause_variables
        return np.union1d(self.outcomes, causes[causes != UNMEASURED])

    @cached_property
    def outcome_columns(self) -> Ints:
        return self.variables.searchsorted(self.outcomes)

    @cached_property
    def cause_columns(self) -> Ints:
        """`(cause,)`. An unmeasured cause gets an arbitrary column, whose estimate `fit_screen` overwrites."""
        return self.variables.searchsorted(self.arms.cause_variables)

    @cached_property
    def extremes(self) -> Extremes:
        """Of each column."""
        return find_extremes(self.arms.data, self.variables)

    @cached_property
    def event_size(self) -> Floats:
        """`(outcome,)`."""
        return self.extremes.compute_event_sizes()[self.outcome_columns]

    @cached_property
    def has_spline(self) -> Mask:
        """`(dense covariate column,)`."""
        return find_spline_columns(self.arms.covariates)

    def split_outcomes(self, row_count: int) -> list[slice]:
        """Split the outcomes into tiles that fit in memory with `row_count` dense rows."""
        return split_into_slices(len(self.outcomes), _MAX_TILE_ELEMENTS // row_count)

    def read_batches(self, causes: Ints) -> Iterator[CauseBatch]:
        """Read the controls with as many causes' rows as fit in memory, in one pass for each batch."""
        arms, matrix = self.arms, self.arms.data.matrix
        max_rows = _MAX_BATCH_BYTES * len(arms.data.variables) / (len(self.variables) * max(matrix.bytes_per_row, 1))
        for group in partition_causes(causes, arms.treated_counts[causes], max_rows):
            rows = np.unique(np.concatenate([arms.control_rows, *(arms.treated_rows[cause] for cause in group)]))
            yield CauseBatch(group, rows, matrix.take(rows, self.variables))

    def build_design(self, rows: Ints, reference_rows: Ints, instrument: Floats | None = None) -> Design:
        """A batch of one regression on `rows`, without responses. `reference_rows` determine the nonlinear terms.

        Without an `instrument`, `(row,)`, it has only the terms that all causes share.
        """
        covariates = self.arms.covariates.select_rows(rows)
        values, reference = covariates.dense, self.arms.covariates.dense[:, reference_rows]
        terms = [build_spline_terms(values[self.has_spline], reference[self.has_spline])]
        if instrument is not None and len(values) > 1:
            center = reference.mean(axis=1, keepdims=True)
            differences = (values - center) @ (instrument - instrument.mean())
            terms.append((compute_index_coefficients(differences[None], reference - center) @ (values - center)) ** 2)
        design = Design(
            regressor=np.zeros((1, len(rows))) if instrument is None else instrument[None],
            adjustment_matrix=np.empty((1, 0, len(rows))),
            fixed_terms=np.ones((1, 1, len(rows))),
            responses=np.empty((1, 0, len(rows))),
            event_size=np.empty((1, 0)),
            names=("the treatment",),
        ).add_covariates(covariates, select_codes(self.arms.sandwich_clusters, rows))
        # The nonlinear terms are last, so that a collinear one is dropped in preference to a linear term.
        return design._replace(adjustment_matrix=np.concatenate((design.adjustment_matrix[0], *terms))[None])

    def allocate_estimate(self) -> Estimate:
        """With infinite variances. The batch is the causes, and the responses are the outcomes and then the cause."""
        shape = len(self.arms.causes), len(self.outcomes) + 1
        return Estimate(np.zeros(shape), np.full((2, *shape), np.inf), np.zeros((2, *shape)), np.ones((2, shape[0], 1)))


def store_tile(output: Estimate, causes: Ints, tile: slice, estimate: Estimate) -> None:
    """Copy in the `estimate` of these `causes`, whose responses are the outcomes of `tile` and then the cause."""
    for target, values in zip(output[:3], estimate[:3], strict=True):
        target[..., causes, tile] = values[..., :-1]
        target[..., causes, -1] = values[..., -1]
    output.df[:, causes] = estimate.df


def run_in_threads[Item](function: Callable[[Item], None], items: Sequence[Item], label: str) -> None:
    """Call `function`, which writes its own output, on each of `items`, with `label` on the progress bar."""
    list(track_progress(map_with_single_blas_thread(function, items), label, len(items)))


def partition_causes(causes: Ints, sizes: Ints, max_size: float) -> list[Ints]:
    """Split `causes` into consecutive groups whose `sizes` sum to about `max_size`."""
    group = (sizes.cumsum() - sizes) // max(max_size, 1)
    return np.split(causes, np.flatnonzero(np.diff(group)) + 1) if len(causes) else []


# The rows of the kernels' table. Each extreme has three: its value, its tie count and the next value. The maximum is
# stored negated.
_MINIMUM, _MAXIMUM, _NON_INTEGER_COUNT, _STORED_COUNT = 0, 3, 6, 7


def find_extremes(data: Sample, variables: Ints) -> Extremes:
    """`Extremes.from_values` in one pass over dense or sparse chunks, without the values set by hard interventions."""
    table = np.zeros((8, len(variables)))
    table[[_MINIMUM, _MINIMUM + 2, _MAXIMUM, _MAXIMUM + 2]] = np.inf
    is_target = _find_hard_targets(data, variables)
    for span, chunk in data.matrix.iterate_chunks(variables):
        if is_target.nnz:
            chunk = _mask_with_nan(chunk, is_target[data.codes[span]])
        if is_sparse(chunk):
            _scan_sparse(table, chunk.data, chunk.indices)
        else:
            _scan_dense(table, chunk)
    _scan_zeros(table, len(data) - table[_STORED_COUNT])
    low, high = (Extreme(table[row], table[row + 1], table[row + 2] - table[row]) for row in (_MINIMUM, _MAXIMUM))
    observation_count = len(data) - data.counts @ is_target
    return Extremes(low, high._replace(value=-high.value), observation_count, table[_NON_INTEGER_COUNT] == 0)


def _find_hard_targets(data: Sample, variables: Ints) -> sparse.csr_array:
    """`(regime, column)`: a sparse `data.hard[:, variables]`."""
    columns = {data.variables[variable]: column for column, variable in enumerate(variables.tolist())}
    entries = [
        (code, columns[name]) for code, regime in enumerate(data.regimes) for name in regime.targets if name in columns
    ]
    indices = tuple(np.array(entries, int).reshape(-1, 2).T)
    return sparse.csr_array((np.ones(len(entries)), indices), (len(data.regimes), len(variables)))


def _mask_with_nan(chunk: Chunk, mask: sparse.csr_array) -> Chunk:
    if is_sparse(chunk):
        return chunk + mask * np.nan
    chunk = chunk.copy()
    chunk[mask.nonzero()] = np.nan
    return chunk


@inline
def _update_minimum(table: Floats, row: int, column: int, value: float, count: float) -> None:
    """Branch-free, since branches on count data are unpredictable. A NaN changes nothing."""
    minimum, tie_count, second = table[row, column], table[row + 1, column], table[row + 2, column]
    is_lower, is_second = value < minimum, (value > minimum) & (value < second)
    table[row, column] = value if is_lower else minimum
    table[row + 1, column] = count if is_lower else tie_count + count * (value == minimum)
    table[row + 2, column] = minimum if is_lower else value if is_second else second


@inline
def _scan_value(table: Floats, column: int, value: float) -> None:
    _update_minimum(table, _MINIMUM, column, value, 1.0)
    _update_minimum(table, _MAXIMUM, column, -value, 1.0)
    table[_NON_INTEGER_COUNT, column] += value - np.floor(value) > 0
    table[_STORED_COUNT, column] += 1


@kernel
def _scan_dense(table: Floats, chunk: Floats) -> None:
    for row in range(chunk.shape[0]):
        for column in range(chunk.shape[1]):
            _scan_value(table, column, np.float64(chunk[row, column]))


@kernel
def _scan_sparse(table: Floats, values: Floats, columns: Ints) -> None:
    for entry in range(values.size):
        _scan_value(table, columns[entry], np.float64(values[entry]))


@kernel
def _scan_zeros(table: Floats, zero_counts: Floats) -> None:
    for column in range(zero_counts.size):
        if zero_counts[column] > 0:
            _update_minimum(table, _MINIMUM, column, 0.0, zero_counts[column])
            _update_minimum(table, _MAXIMUM, column, 0.0, zero_counts[column])
