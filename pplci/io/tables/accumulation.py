"""Accumulate sufficient statistics by intervention label, chunk by chunk, before the labels are resolved to regimes."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.data.statistics import SufficientStatistics, merge_factor_pairs
from pplci.data.subsampling import Subsample, Subsampler, compute_sampling_rates
from pplci.errors import BudgetError
from pplci.io.tables.interventions import Label, RowLabels
from pplci.io.tables.missing import MissingCounts
from pplci.io.tables.parsing import PLACEHOLDER, ParsedChunk
from pplci.io.tables.validation import ChunkBoundary, require_no_subtotal
from pplci.io.tables.weights import WeightColumns
from pplci.numerics.r_factor import compute_r_factors, merge_r_factors_per_replicate
from pplci.parallel import map_in_threads
from pplci.progress import track_progress

MAX_LABELS = 2_000
MAX_FACTOR_BYTES = 1_000_000_000
_MAX_SUBSAMPLED_VARIABLES = 50
"""With more, a subsample is large, and a pass of its own is a small part of the work that needs one."""


class TooManyLabelsError(BudgetError):
    """The table may still be read as a screen."""


def check_label_count(label_count: int, variable_count: int) -> None:
    """Each label has a factor, whose size is quadratic in `variable_count`."""
    max_count = min(MAX_LABELS, MAX_FACTOR_BYTES // (8 * (1 + variable_count) ** 2))
    if label_count > max_count:
        raise TooManyLabelsError(
            f"The interventions have more than {max_count:,} distinct labels, the limit for {variable_count} "
            "variables. Check that the intervention column holds targets, not values."
        )


class ColumnSelection(NamedTuple):
    """The columns of one dataset. They determine which rows of the table it has."""

    names: list[str]
    """The variables, then the categories and the context columns."""
    variable_count: int
    numeric: list[str]
    """Those that do not encode labels or times, and so could be summed."""
    logged: Collection[str]
    drops_incomplete: bool
    """If not, incomplete rows are kept with `placeholder`, so that the complete columns remain usable."""
    weights: WeightColumns
    placeholder: float = PLACEHOLDER

    @property
    def variables(self) -> list[str]:
        return self.names[: self.variable_count]

    def check_repeated_size(self, row_count: float) -> None:
        self.weights.check_repeated_size(row_count, len(self.names), self.variable_count)

    def select_rows(self, chunk: ParsedChunk) -> SelectedRows:
        """Take the columns, drop or repeat rows, and take logarithms. `chunk` is not modified."""
        indices = [chunk.column_indices[name] for name in self.names]
        values, row_labels, missing = chunk.take_columns(indices), chunk.row_labels, MissingCounts()
        has_zero_weight = self.weights.find_zero_rows(chunk, indices)
        if chunk.profile.has_missing[indices].any() or has_zero_weight.any():
            is_valid = [name not in chunk.errors for name in self.names]
            names, is_missing = list(itertools.compress(self.names, is_valid)), np.isnan(values)[is_valid]
            is_missing &= ~has_zero_weight
            missing.zero_weight_row_count = int(has_zero_weight.sum())
            is_blank = missing.count_rows(names, is_missing, row_labels.find_labelled_rows(), chunk.origin)
            is_kept = ~(has_zero_weight | (is_missing.any(axis=0) if self.drops_incomplete else is_blank))
            values, row_labels = values.compress(is_kept, axis=1), row_labels.select_rows(is_kept)
            if not self.drops_incomplete:
                values[np.isnan(values)] = self.placeholder
        if self.weights.frequency in self.names:
            frequencies = values[self.names.index(self.weights.frequency)]
            self.check_repeated_size(frequencies.sum())
            row_indices = np.arange(len(frequencies)).repeat(frequencies.astype(int))
            values, row_labels = values.take(row_indices, axis=1), row_labels.select_rows(row_indices)
        if logged_indices := [index for index, name in enumerate(self.names) if name in self.logged]:
            values = values.copy() if np.may_share_memory(values, chunk.values) else values
            for index in logged_indices:
                np.log(values[index], out=values[index])
        return SelectedRows(chunk, values, row_labels, missing)


class SelectedRows(NamedTuple):
    """The part of a chunk that belongs to a `ColumnSelection`."""

    chunk: ParsedChunk
    values: Floats
    """(column, row), all finite unless the selection's `placeholder` is NaN."""
    row_labels: RowLabels
    missing: MissingCounts


class ChunkSummary(NamedTuple):
    """A chunk's statistics, for each label that occurs in it."""

    rows: SelectedRows
    """Its labels are distinct, and in the order of `factors`."""
    factors: Floats
    """(label, 1 + variable, 1 + variable)"""
    counts: Ints
    """(label,)"""

    def compute_checksum(self) -> int:
        """Differs, within one process, for chunks that differ in any way that a result could show."""
        sums = self.rows.chunk.profile.sums
        return hash((self.factors.tobytes(), self.counts.tobytes(), sums.tobytes(), *self.rows.row_labels.labels))


def summarize_rows(rows: SelectedRows, shift: Floats) -> ChunkSummary:
    """`shift` is the centering offset, `(1, variable)`."""
    row_labels, variable_count = rows.row_labels.renumber(), shift.shape[1]
    label_count = len(row_labels.labels)
    check_label_count(label_count, variable_count)
    factors, counts = compute_r_factors(rows.values[None, :variable_count], shift, row_labels.codes, label_count)
    return ChunkSummary(rows._replace(row_labels=row_labels), factors[0], counts)


class TableSummary(NamedTuple):
    """The result of a pass over all chunks. `statistics` and `subsample` have labels in place of regimes."""

    selection: ColumnSelection
    labels: list[Label]
    """In order of appearance."""
    statistics: SufficientStatistics
    subsample: Subsample | None
    missing: MissingCounts
    boundaries: list[ChunkBoundary]

    def has_rows_of(self, selection: ColumnSelection) -> bool:
        """Whether a pass for `selection` would keep the same rows, so that `select_columns` can replace it."""
        names, own_names = set(selection.names), set(self.selection.names)
        if not names < own_names:
            return names == own_names
        if selection.drops_incomplete:
            return self.missing.cell_counts.keys() <= names
        # Further rows can be blank only if every remaining column has missing cells.
        return not self.missing.cell_counts.keys() >= names

    def select_columns(self, selection: ColumnSelection) -> TableSummary:
        """Drop columns, without a pass over the rows. The subsample depends on all variables, and is lost with any."""
        summary = self._replace(selection=selection, missing=self.missing.select_columns(selection.names))
        if selection.variables == self.selection.variables:
            return summary
        indices = [self.selection.names.index(name) for name in selection.variables]
        return summary._replace(statistics=self.statistics.select_variables(indices), subsample=None)

    def merge_statistics(self, regime_indices: Ints) -> SufficientStatistics:
        """The statistics by regime. `regime_indices` is `(label,)`."""
        membership = np.arange(regime_indices.max() + 1)[:, None] == regime_indices  # (regime, label)
        factors = merge_r_factors_per_replicate(self.statistics.factors, membership)
        return SufficientStatistics(factors, membership @ self.statistics.counts, self.statistics.shift)

    def merge_subsample(self, regime_indices: Ints, regime_counts: Ints) -> Subsample | None:
        """The subsample by regime. None if there is none, or if a regime needs a higher rate than its labels had."""
        if self.subsample is None:
            return None
        rates = compute_sampling_rates(regime_counts)[regime_indices]
        if (rates > compute_sampling_rates(self.statistics.counts)).any():
            return None
        subsample = self.subsample.select(np.flatnonzero(self.subsample.keys < rates[self.subsample.codes]))
        return subsample._replace(codes=regime_indices[subsample.codes])


class Accumulator:
    """Makes one pass: iterate over `add_chunks`, and then call `finish`."""

    def __init__(self, selection: ColumnSelection, may_subsample: bool) -> None:
        """`may_subsample` allows for a call of `start_subsample` during the pass."""
        self.selection = selection
        self.shift: Floats = np.zeros((1, selection.variable_count))
        """The centering offset: the mean of the first chunk that keeps any row."""
        self._index_by_label: dict[Label, int] = {}
        self._factors = np.zeros((0, 1 + selection.variable_count, 1 + selection.variable_count))
        self._counts = np.zeros(0, np.int64)
        self._missing = MissingCounts()
        self._boundaries: list[ChunkBoundary] = []
        self._may_subsample = may_subsample and selection.variable_count <= _MAX_SUBSAMPLED_VARIABLES
        self._subsampler: Subsampler | None = None
        self._unsampled_rows: list[SelectedRows] = []

    def add_chunks[Item](self, items: Iterable[Item], parse: Callable[[Item], ParsedChunk]) -> Iterator[ChunkSummary]:
        """Parse and summarize `items` in threads, and yield each summary, in order, once it has been added."""
        remaining, leading_rows = iter(items), []
        for item in remaining:
            leading_rows.append(rows := self.selection.select_rows(parse(item)))
            if rows.values.size:
                self.shift = rows.values[: self.selection.variable_count].mean(axis=1)[None]
                break

        def process(item: Item | SelectedRows) -> tuple[ChunkSummary, ChunkBoundary, Ints | None]:
            rows = item if isinstance(item, SelectedRows) else self.selection.select_rows(parse(item))
            require_no_subtotal(rows.chunk, self.selection.numeric)
            hashes = self._subsampler.compute_hashes(rows.values) if self._subsampler else None
            return (
                summarize_rows(rows, self.shift),
                ChunkBoundary.from_chunk(rows.chunk, self.selection.numeric),
                hashes,
            )

        all_items: Iterator[Item | SelectedRows] = itertools.chain(leading_rows, remaining)
        for summary, boundary, hashes in track_progress(map_in_threads(process, all_items), "Reading"):
            self._missing.add(summary.rows.missing)
            self._boundaries.append(boundary)
            if summary.counts.size:
                self._add_statistics(summary)
                self._add_to_subsample(summary.rows, hashes)
                self.selection.check_repeated_size(int(self._counts.sum()))
            yield summary

    def _add_statistics(self, summary: ChunkSummary) -> None:
        is_first, index_by_label = not self._index_by_label, self._index_by_label
        indices = [index_by_label.setdefault(label, len(index_by_label)) for label in summary.rows.row_labels.labels]
        check_label_count(len(index_by_label), self.selection.variable_count)
        if new_count := len(index_by_label) - len(self._counts):
            self._factors = np.concatenate((self._factors, np.zeros((new_count, *self._factors.shape[1:]))))
            self._counts = np.concatenate((self._counts, np.zeros(new_count, np.int64)))
        factors = summary.factors
        self._factors[indices] = factors if is_first else merge_factor_pairs(self._factors[indices], factors)
        self._counts[indices] += summary.counts

    def start_subsample(self) -> None:
        """Draw a subsample in this pass, from its first row, because another pass would have to read the file."""
        if self._may_subsample and not self._subsampler:
            self._subsampler = Subsampler(self.selection.variables)
            while self._unsampled_rows:
                self._add_to_subsample(self._unsampled_rows.pop(0), None)

    def _add_to_subsample(self, rows: SelectedRows, hashes: Ints | None) -> None:
        if self._subsampler:
            indices = np.array([self._index_by_label[label] for label in rows.row_labels.labels], np.uint16)
            hashes = self._subsampler.compute_hashes(rows.values) if hashes is None else hashes
            rates = compute_sampling_rates(self._counts)
            self._subsampler.add(rows.values, indices.take(rows.row_labels.codes), hashes, rates)
        elif self._may_subsample:
            self._unsampled_rows.append(rows)

    def finish(self) -> TableSummary:
        return TableSummary(
            selection=self.selection,
            labels=list(self._index_by_label),
            statistics=SufficientStatistics(self._factors[None], self._counts, self.shift),
            subsample=self._subsampler.get_subsample(compute_sampling_rates(self._counts))
            if self._subsampler and self._counts.size
            else None,
            missing=self._missing,
            boundaries=self._boundaries,
        )
