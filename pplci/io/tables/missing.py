"""Missing values: count blank and incomplete rows, and report columns that hold sentinel codes."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import DataError
from pplci.io.tables.parsing import ColumnProfile, ParsedChunk
from pplci.io.tables.sentinels import INTERIOR_SENTINEL_CODES, SENTINEL_CODES, find_sentinels
from pplci.io.tables.table import ChunkOrigin

DROPPED_ROWS_PREFIX = "Rows dropped for missing values"
MIN_ROWS = 3
_SCREENING_COPIES = 10
"""An extreme value that is no sentinel even if it occurs this often needs no further pass to count it."""


@dataclass
class MissingCounts:
    """A row is *blank* if it has no value and no label, and otherwise *incomplete* if it lacks any value."""

    blank_row_count: int = 0
    incomplete_row_count: int = 0
    cell_counts: Counter[str] = field(default_factory=Counter)
    """The missing cells in incomplete rows, for each column that has some."""
    first_locations: dict[str, str] = field(default_factory=dict)
    """Of the first such cell in each of those columns, the earliest first."""
    zero_weight_row_count: int = 0
    """The missing cells of these rows are not counted."""

    def count_rows(self, names: Sequence[str], is_missing: Mask, has_label: Mask, origin: ChunkOrigin) -> Mask:
        """Add the rows of a chunk, and return which are blank. `is_missing` is `(column, row)`."""
        is_blank = is_missing.all(axis=0) & ~has_label
        incomplete_rows = np.flatnonzero(is_missing.any(axis=0) & ~is_blank)
        self.blank_row_count += int(is_blank.sum())
        self.incomplete_row_count += len(incomplete_rows)
        if len(incomplete_rows):
            cells = is_missing[:, incomplete_rows]
            counts, first_rows = cells.sum(axis=1), incomplete_rows[cells.argmax(axis=1)]
            for index in sorted(np.flatnonzero(counts).tolist(), key=first_rows.__getitem__):
                self.cell_counts[names[index]] += int(counts[index])
                self.first_locations.setdefault(names[index], origin.describe_row(first_rows[index]))
        return np.asarray(is_blank)

    def add(self, later: MissingCounts) -> None:
        self.blank_row_count += later.blank_row_count
        self.incomplete_row_count += later.incomplete_row_count
        self.zero_weight_row_count += later.zero_weight_row_count
        self.cell_counts += later.cell_counts
        for name, location in later.first_locations.items():
            self.first_locations.setdefault(name, location)

    def select_columns(self, names: Sequence[str]) -> MissingCounts:
        """The counts of the columns `names`, in that order. If that drops any, the row count is an upper bound."""
        cell_counts = Counter({name: self.cell_counts[name] for name in names if name in self.cell_counts})
        locations = {name: location for name, location in self.first_locations.items() if name in cell_counts}
        row_count = min(self.incomplete_row_count, cell_counts.total())
        return MissingCounts(self.blank_row_count, row_count, cell_counts, locations, self.zero_weight_row_count)

    def format_notes(self, imputation_count: int = 0) -> list[str]:
        """On the rows that were left out, or that were imputed `imputation_count` times."""
        notes = [f"Rows of weight 0 left out: {self.zero_weight_row_count}."] if self.zero_weight_row_count else []
        if imputation_count:
            notes.append(f"Missing values were imputed {imputation_count} times: {self._format_cell_counts()}.")
        elif self.incomplete_row_count:
            counts = self._format_cell_counts()
            notes.append(f"{DROPPED_ROWS_PREFIX}: {self.incomplete_row_count} (missing: {counts}).")
        if self.blank_row_count:
            notes.append(f"Empty rows skipped: {self.blank_row_count}.")
        return notes

    def find_errors(self, missing: str, kept_row_count: int) -> dict[str, str]:
        """Messages by column name, if the option `missing` forbids incomplete rows or dropping them leaves too few."""
        if self.cell_counts and missing == "error":
            message = (
                f"Values are missing: {self._format_cell_counts()}. The first: "
                f"{next(iter(self.first_locations.values()))}. Fill them in, impute them with missing='impute' "
                f"(--missing impute), or drop the incomplete rows (up to {self.incomplete_row_count}) with "
                "missing='drop' (--missing drop)."
            )
            return dict.fromkeys(self.cell_counts, message)
        if kept_row_count >= MIN_ROWS:
            return {}
        problem = f"There are too few rows: {kept_row_count}. At least {MIN_ROWS} are needed."
        message = " ".join([problem, *self.format_notes()])
        if not self.cell_counts:
            raise DataError(message)
        return {max(reversed(self.cell_counts), key=self.cell_counts.__getitem__): message}

    def _format_cell_counts(self) -> str:
        return ", ".join(f"{count} in {name!r}" for name, count in self.cell_counts.items())


def find_sentinel_errors(
    chunks: Iterable[ParsedChunk],
    profiles: Sequence[ColumnProfile],
    column_indices: Mapping[str, int],
    real_values: Mapping[str, Collection[float]],
) -> dict[str, str]:
    """Messages by column name. `real_values` has an entry for each column to check, and `profiles` for each chunk.

    The extremes and the first chunk rule out most columns. Only the others take a pass over the stored `chunks`.
    """
    profile, errors = ColumnProfile.merge(profiles), {}
    head = None
    for name, accepted in real_values.items():
        index = column_indices[name]
        minimum, maximum = float(profile.minima[index]), float(profile.maxima[index])
        extreme_codes = [value for value in (minimum, maximum) if value in SENTINEL_CODES]
        if not extreme_codes and minimum > max(INTERIOR_SENTINEL_CODES):
            continue
        head = head or next(iter(chunks))
        if not extreme_codes and not np.isin(head.values[index], INTERIOR_SENTINEL_CODES).any():
            continue
        screened = np.append(head.values[index], extreme_codes * _SCREENING_COPIES)
        if len(profiles) == 1 or find_sentinels(screened, accepted):
            column = [(chunk.origin, chunk.values[index].copy()) for chunk in chunks]
            if message := _describe_sentinels(name, column, accepted):
                errors[name] = message
    return errors


def _describe_sentinels(
    name: str, column: Sequence[tuple[ChunkOrigin, Floats]], real_values: Collection[float]
) -> str | None:
    """`column` has the values `(row,)` of each chunk. None if they hold no sentinel."""
    values = np.concatenate([chunk_values for _, chunk_values in column])
    sentinels = find_sentinels(values, real_values)
    if not sentinels:
        return None
    is_sentinel = np.isin(values, sentinels)
    masks = ((origin, np.isin(chunk_values, sentinels)) for origin, chunk_values in column)
    location = next(origin.describe_row(int(mask.argmax())) for origin, mask in masks if mask.any())
    others = values[~is_sentinel & ~np.isnan(values)]
    # Single precision has changed the later digits of a code such as -99.9.
    codes = [f"{code:.0f}" if code.is_integer() and abs(code) < 1e15 else f"{code:.7g}" for code in sentinels]
    rows = "1 row" if is_sentinel.sum() == 1 else f"{is_sentinel.sum():,} rows"
    in_python, in_shell = ", ".join(codes), ",".join(codes)
    return (
        f"{location}: column {name!r} holds {' and '.join(codes)} ({rows}), which looks like a code for a missing "
        f"value; its other values run from {others.min():g} to {others.max():g}. If so, say "
        f"missing_codes=[{in_python}] (--missing-codes={in_shell}). If it was measured, say real_values=[{in_python}] "
        f"(--real-values={in_shell})."
    )
