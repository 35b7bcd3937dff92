"""Validate the declared columns of sampling weights and frequency weights."""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Mask
from pplci.errors import BudgetError, DataError
from pplci.io.tables.parsing import ParsedChunk

MAX_REPEATED_VALUES = 50_000_000
"""The limit on the sum of the frequency weights times the number of columns. The repeated rows are held in memory."""
MAX_REPEATED_ROWS_WITH_CONTEXT = 500_000
"""With categories, covariates, a cluster, a time or sampling weights, fits use every row, and not a subsample."""


class WeightColumns(NamedTuple):
    """The names of the declared columns."""

    sampling: str | None = None
    frequency: str | None = None

    def find_zero_rows(self, chunk: ParsedChunk, column_indices: list[int]) -> Mask:
        """`(row,)`: where a weight is 0. An invalid weight is an error, unless its row is blank in `column_indices`."""
        is_zero = np.zeros(chunk.values.shape[1], bool)
        for name in filter(None, self):
            weights = chunk.values[chunk.column_indices[name]]
            is_missing = np.isnan(weights)
            if is_missing.any():
                is_missing &= (
                    ~np.isnan(chunk.values[column_indices]).all(axis=0) | chunk.row_labels.find_labelled_rows()
                )
            is_fraction = (weights % 1 > 0) & (name == self.frequency)
            violations = {
                "no weight. Every row needs one, and a weight of 0 leaves it out": is_missing,
                "{:g}, but a weight cannot be negative": weights < 0,
                "{:.15g}, but frequency_weights are whole numbers. For sampling weights, use weights": is_fraction,
            }
            for description, is_invalid in violations.items():
                if is_invalid.any():
                    row_index = int(is_invalid.argmax())
                    location, cell = chunk.origin.describe_row(row_index), description.format(weights[row_index])
                    raise DataError(f"{location}: column {name!r} holds {cell}.")
            is_zero |= weights == 0
        return is_zero

    def check_repeated_size(self, row_count: float, column_count: int, variable_count: int) -> None:
        """`row_count` is the sum of the frequency weights so far. `column_count` includes their column."""
        if self.frequency is None:
            return
        max_row_count, scope = MAX_REPEATED_VALUES // column_count, f"for {column_count} columns"
        if column_count > variable_count + 1 and max_row_count > MAX_REPEATED_ROWS_WITH_CONTEXT:
            max_row_count = MAX_REPEATED_ROWS_WITH_CONTEXT
            scope = "with categories, covariates, a cluster, a time or sampling weights"
        if row_count > max_row_count:
            raise BudgetError(
                f"The counts in {self.frequency!r} sum to at least {row_count:,.0f} observations, past the limit of "
                f"{max_row_count:,} {scope}. Analyse a random sample of the observations, by drawing each count from "
                "a binomial distribution with one probability for all rows."
            )
