"""Parse raw chunks to matrices of floats. An invalid cell is recorded as an error of its column, and stops nothing."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.io.tables.cells import (
    NO_VALUES,
    ListedValues,
    describe_invalid_cell,
    has_numeric_type,
    infer_decimal_mark,
    parse_numbers,
    require_no_dotted_thousands,
)
from pplci.io.tables.interventions import RowLabels
from pplci.io.tables.options import ReadOptions
from pplci.io.tables.reader import RawChunk
from pplci.io.tables.table import MAX_CHUNK_ROWS, ChunkOrigin

MAX_MAGNITUDE = 1e100
"""The squares of larger values, and their products, would overflow."""
PLACEHOLDER = 1.0
"""Fills the cells that an invalid column cannot provide. It has a logarithm, and the column is dropped later."""
_DECIMAL_SAMPLE_SIZE = 1000
"""The number of rows of text from which the decimal mark is inferred."""


class ColumnProfile(NamedTuple):
    """Of the cells that are not missing, before any logarithm. Each field is `(column,)`."""

    minima: Floats
    """NaN where all cells are missing."""
    maxima: Floats
    sums: Floats
    has_missing: Mask

    @classmethod
    def merge(cls, profiles: Sequence[ColumnProfile]) -> ColumnProfile:
        """The profile of several chunks together."""
        if len(profiles) == 1:
            return profiles[0]
        minima, maxima, sums, has_missing = zip(*profiles, strict=True)
        return cls(np.fmin.reduce(minima), np.fmax.reduce(maxima), np.sum(sums, axis=0), np.any(has_missing, axis=0))


class ParsedChunk(NamedTuple):
    """All rows of a chunk as floats, before any logarithm."""

    origin: ChunkOrigin
    column_indices: Mapping[str, int]
    """By column name."""
    values: Floats
    """(column, row), with NaN for missing cells. A column with an error holds `PLACEHOLDER`."""
    row_labels: RowLabels
    profile: ColumnProfile
    errors: dict[str, str]
    """A message on the first invalid cell of each column that has one."""

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """The indices of those of the columns `names` that have no error in this chunk."""
        return [self.column_indices[name] for name in names if name not in self.errors]

    def take_columns(self, indices: list[int]) -> Floats:
        """`(column, row)`. The leading columns need no copy."""
        return self.values[: len(indices)] if indices == list(range(len(indices))) else self.values[indices]


class ChunkParser:
    """Parses the columns `names` of raw chunks. Several threads may use it at once."""

    def __init__(
        self, names: Sequence[str], options: ReadOptions, logged: Collection[str], encoded: Collection[str]
    ) -> None:
        """`logged` are the columns whose logarithm is taken later. The `encoded` ones hold no missing codes."""
        self.names = names
        self.column_indices = {name: index for index, name in enumerate(names)}
        self.is_logged: Mask = np.array([name in logged for name in names], bool)
        self._missing_codes = [
            NO_VALUES if name in encoded else ListedValues.for_column(name, options.missing_codes) for name in names
        ]

    def parse(self, chunk: RawChunk) -> ParsedChunk:
        """Convert the cells, profile the columns, and check their ranges."""
        values = np.empty((len(self.names), chunk.row_count))
        decimal = self._infer_decimal_mark(chunk)
        errors: dict[str, str] = {}
        minima, maxima, sums = np.empty((3, len(values)))
        # Each group of columns, of about half a megabyte, is profiled while it is still in the CPU cache.
        for group in split_into_slices(len(values), MAX_CHUNK_ROWS // chunk.row_count):
            errors |= self._fill_columns(values, range(len(values))[group], chunk, decimal)
            with np.errstate(over="ignore", invalid="ignore"):
                minima[group], maxima[group] = values[group].min(axis=1), values[group].max(axis=1)
                sums[group] = values[group].sum(axis=1)
        profile = ColumnProfile(minima, maxima, sums, has_missing=np.isnan(minima))
        self._complete_profile(chunk.origin, values, profile, errors)
        return ParsedChunk(chunk.origin, self.column_indices, values, chunk.row_labels, profile, errors)

    def convert(self, chunk: RawChunk) -> tuple[Floats, dict[str, str]]:
        """Only the values `(column, row)`, and a message for each column that has a cell which is not a number."""
        values = np.empty((len(self.names), chunk.row_count))
        return values, self._fill_columns(values, range(len(values)), chunk, self._infer_decimal_mark(chunk))

    def _fill_columns(self, values: Floats, indices: range, chunk: RawChunk, decimal: str) -> dict[str, str]:
        errors = {}
        for index in indices:
            name = self.names[index]
            values[index], invalid_index = parse_numbers(chunk.cells[name], decimal, self._missing_codes[index])
            if invalid_index is not None:
                location = chunk.origin.describe_row(invalid_index)
                errors[name] = describe_invalid_cell(location, name, chunk.cells[name][invalid_index])
        return errors

    def _complete_profile(
        self, origin: ChunkOrigin, values: Floats, profile: ColumnProfile, errors: dict[str, str]
    ) -> None:
        """Profile the columns with missing cells, add range errors, and overwrite invalid columns, all in place."""
        for index in np.flatnonzero(profile.has_missing):
            profile.minima[index], profile.maxima[index] = np.fmin.reduce(values[index]), np.fmax.reduce(values[index])
            with np.errstate(over="ignore", invalid="ignore"):
                profile.sums[index] = np.nansum(values[index])
        for name, message in self.find_range_errors(origin, values, profile.minima, profile.maxima).items():
            errors.setdefault(name, message)
        if invalid := [self.column_indices[name] for name in errors]:
            values[invalid] = profile.minima[invalid] = profile.maxima[invalid] = profile.sums[invalid] = PLACEHOLDER
            profile.has_missing[invalid] = False

    def find_range_errors(self, origin: ChunkOrigin, values: Floats, minima: Floats, maxima: Floats) -> dict[str, str]:
        """Messages by column name, on `values` `(column, row)` that are infinite or have no logarithm."""
        errors: dict[str, str] = {}

        def report(indices: Ints, is_invalid: Mask, reason: str) -> None:
            """`is_invalid` is `(column, row)`, for the columns `indices`. The earliest cell is reported first."""
            for row_index, index in sorted(zip(is_invalid.argmax(axis=1).tolist(), indices.tolist(), strict=True)):
                name, location = self.names[index], origin.describe_row(row_index)
                errors.setdefault(name, f"{location}: column {name!r} holds {values[index, row_index]:g}, {reason}")

        if len(indices := np.flatnonzero((minima < -MAX_MAGNITUDE) | (maxima > MAX_MAGNITUDE))):
            reason = f"but values must be finite and within ±{MAX_MAGNITUDE:g}. Correct or drop the row."
            report(indices, np.abs(values[indices]) > MAX_MAGNITUDE, reason)
        if len(indices := np.flatnonzero(self.is_logged & (minima <= 0))):
            report(indices, values[indices] <= 0, "which has no logarithm. Shift the column, or leave it out of log.")
        return errors

    def _infer_decimal_mark(self, chunk: RawChunk) -> str:
        """The decimal mark of the chunk's numbers that are stored as text."""
        if chunk.decimal:
            return chunk.decimal
        columns = (chunk.cells[name] for name in self.names)
        texts = [column[:_DECIMAL_SAMPLE_SIZE] for column in columns if not has_numeric_type(column)]
        require_no_dotted_thousands(texts, chunk.origin.location)
        return infer_decimal_mark(itertools.chain(*texts), chunk.origin.location)
