"""The log of column errors, and checks of whole columns: constants, collinearity, and rows of sums or means."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.regime import Regime
from pplci.data.statistics import SufficientStatistics
from pplci.errors import DataError, format_names
from pplci.io.tables.parsing import ColumnProfile, ParsedChunk
from pplci.io.tables.table import ChunkOrigin
from pplci.numerics.r_factor import merge_r_factors_per_replicate

_INPUT_TOLERANCE = 2e-14
"""Relative to the raw values: a spreadsheet keeps 15 digits."""
_FACTORIZATION_TOLERANCE = 1e-12
"""Relative to the shifted values: the rounding error of the QR factorization."""
_MIN_WEIGHT_FRACTION = 1e-4
"""A column takes part in a collinearity if its weight is this fraction of the largest. Less is rounding."""
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 2
"""With no more rows than this beyond the rank, an exact fit says that rows are few, not that columns are collinear."""

_BOUNDARY_ROW_COUNT = 8
"""How many rows at each end of a table may be summaries: a count, a sum, a mean and so on."""

_MIN_SUMMED_ROWS = 9
"""With fewer rows, small integers would add up by chance."""
_SUM_TOLERANCE = 1e-3
"""Relative. A sum may be shown rounded, or be that of values which are."""
_MEAN_TOLERANCE = 1e-3
"""As a fraction of the column's range. The mean must also agree in every digit that is shown."""


class ColumnErrorLog:
    """The first error of each column. A table is read before its model is known, so most are raised only on use."""

    def __init__(self, selected: Sequence[str], required: Collection[str]) -> None:
        """An error in a `required` column is raised at once, and so is one that leaves under two of the `selected`."""
        self._selected, self._required = selected, required
        self.messages: dict[str, str] = {}
        """By column name, in order of detection."""

    def record(self, messages: Mapping[str, str]) -> None:
        """`messages` are by column name."""
        for name, message in messages.items():
            if name in self._required:
                raise DataError(message)
            self.messages.setdefault(name, message)
        if messages and len(self.filter_valid(self._selected)) < 2:
            self.raise_first()

    def filter_valid(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have no error."""
        return [name for name in names if name not in self.messages]

    def raise_first(self, names: Collection[str] | None = None) -> None:
        """Raise the earliest error, if there is one: among the columns `names`, or by default among all."""
        for name, message in self.messages.items():
            if names is None or name in names:
                raise DataError(message)


class ConstantColumnMessage(str):
    """The error of a constant column. A model may still use its `value`, as a number of trials or a bound."""

    value: float


def find_degeneracy_errors(
    variables: Sequence[str], regimes: Sequence[Regime], summary: SufficientStatistics
) -> dict[str, str]:
    """Messages by name, on variables that are constant or collinear on the rows where they were not intervened on."""
    # (variable, regime)
    is_observed = np.array([[name not in regime.targets for regime in regimes] for name in variables])
    shift = summary.shift[0]
    # A target that is constant in the other rows has a placebo arm, if the interventions give it another value.
    pooled = merge_r_factors_per_replicate(summary.factors, np.ones((1, len(regimes)), bool))[0, 0]
    may_have_placebo = ~is_observed.all(axis=1) & (np.linalg.norm(_scale_by_tolerance(pooled, shift), axis=1) > 1)
    # More rows cannot lower the rank, so the largest regime usually settles it for nearly all variables.
    largest = summary.counts.argmax()
    has_variation = is_observed[:, largest] & _has_full_rank(_scale_by_tolerance(summary.factors[0, largest], shift))
    for regime_mask in map(np.array, sorted(set(map(tuple, is_observed[~has_variation].tolist())))):
        if not regime_mask.any():
            continue
        factor = merge_r_factors_per_replicate(summary.factors, regime_mask[None])[0, 0]
        scaled = _scale_by_tolerance(factor, shift)
        if not _has_full_rank(scaled):
            is_checked = (is_observed == regime_mask).all(axis=1)
            is_checked &= ~may_have_placebo | (np.linalg.norm(scaled, axis=1) > 1)
            row_count = int(summary.counts[regime_mask].sum())
            means = shift + factor[1:, 0] / factor[0, 0]
            if errors := _describe_dependency(variables, regimes, scaled, is_checked, row_count, means):
                return errors
    return {}


def _scale_by_tolerance(factor: Floats, shift: Floats) -> Floats:
    """The R factor of the centred variables, scaled so that a norm below 1 may be rounding alone."""
    raw_norms = np.linalg.norm(factor[1:] + shift[:, None] * factor[0], axis=1)
    shifted_norms = np.linalg.norm(factor[1:], axis=1)
    tolerances = np.maximum(_INPUT_TOLERANCE * raw_norms, _FACTORIZATION_TOLERANCE * shifted_norms)
    return factor[1:, 1:] / np.maximum(tolerances, np.finfo(float).tiny)[:, None]


def _has_full_rank(scaled: Floats) -> bool:
    return bool(np.linalg.svd(scaled, compute_uv=False)[-1] > 1)


def _describe_dependency(
    variables: Sequence[str], regimes: Sequence[Regime], scaled: Floats, is_checked: Mask, row_count: int, means: Floats
) -> dict[str, str]:
    """Messages on those of the variables in `is_checked`, whose own rows these are, that are constant or collinear."""
    names = np.array(variables)
    norms = np.linalg.norm(scaled, axis=1)
    constant = norms <= 1
    if (constant & is_checked).any() and row_count > _MIN_RESIDUAL_DEGREES_OF_FREEDOM:
        message = (
            f"These columns are constant, other than where intervened on: "
            f"{format_names(names[constant & is_checked])}. Leave them out with exclude (--exclude)."
        )
        errors: dict[str, str] = {}
        for index in np.flatnonzero(constant & is_checked).tolist():
            errors[variables[index]] = error = ConstantColumnMessage(message)
            # The mean of equal values has rounding error in its last digits.
            error.value = float(f"{means[index]:.13g}")
        return errors
    varying = ~constant
    directions, singular_values, _ = np.linalg.svd(scaled[varying], full_matrices=False)
    weights = np.linalg.norm(directions[:, singular_values <= 1], axis=1) * norms[varying]
    is_involved = weights > _MIN_WEIGHT_FRACTION * weights.max(initial=0)
    rank = np.count_nonzero(singular_values > 1)
    if (is_involved & is_checked[varying]).any() and row_count > rank + _MIN_RESIDUAL_DEGREES_OF_FREEDOM:
        # Removing any one of them is enough. One that is never a target can be excluded.
        targets = {name for regime in regimes for name in (*regime.targets, *regime.soft)}
        removable = [name for name in names[varying][is_involved] if name not in targets]
        message = (
            f"These columns are exactly collinear, so one follows from the others: "
            f"{format_names(names[varying][is_involved])}. Leave one out with exclude (--exclude)."
        )
        if not removable:
            raise DataError(message)
        return {str(removable[-1]): message}
    return {}


class ChunkBoundary(NamedTuple):
    """What the search for summary rows needs from a chunk. Empty rows are skipped, and missing cells count as 0."""

    origin: ChunkOrigin
    profile: ColumnProfile
    row_count: int
    first_rows: Floats
    """(column, row): the first `_BOUNDARY_ROW_COUNT` rows, in all columns of the chunk."""
    last_rows: Floats
    first_indices: list[int]
    """(row,): the indices of those rows in the chunk."""
    last_indices: list[int]

    @classmethod
    def from_chunk(cls, chunk: ParsedChunk, names: Sequence[str]) -> ChunkBoundary:
        """`names` are the columns that could be summed."""
        row_indices = _find_nonempty_rows(chunk, chunk.get_indices(names))
        first, last = list(row_indices[:_BOUNDARY_ROW_COUNT]), list(row_indices[-_BOUNDARY_ROW_COUNT:])
        first_rows, last_rows = chunk.values[:, first], chunk.values[:, last]
        first_rows[np.isnan(first_rows)] = last_rows[np.isnan(last_rows)] = 0
        return cls(chunk.origin, chunk.profile, len(row_indices), first_rows, last_rows, first, last)


def _find_nonempty_rows(chunk: ParsedChunk, indices: list[int]) -> Ints | range:
    if not indices or not chunk.profile.has_missing[indices].all():
        return range(chunk.values.shape[1])
    return np.flatnonzero(~np.isnan(chunk.values[indices]).all(axis=0))


def _build_error(origin: ChunkOrigin, row_index: int, statistic: str) -> DataError:
    return DataError(
        f"{origin.describe_row(row_index)} holds the {statistic} of the columns, not a measurement. Remove it, and any "
        "other row of totals or means."
    )


def require_no_subtotal(chunk: ParsedChunk, names: Sequence[str]) -> None:
    """No row of a table's first chunk may be the sum of all above it, in the columns `names`."""
    indices = chunk.get_indices(names)
    if not chunk.origin.starts_table or not indices or not len(row_indices := _find_nonempty_rows(chunk, indices)):
        return
    values = chunk.take_columns(indices)
    if chunk.profile.has_missing[indices].any():
        values = np.nan_to_num(values[:, row_indices])
    # One column is enough to find the candidates.
    leading = values[np.abs(values[:, -1]).argmax()]
    close = np.abs(leading.cumsum() - 2 * leading) < _SUM_TOLERANCE * np.abs(leading)
    for row in _MIN_SUMMED_ROWS + np.flatnonzero(close[_MIN_SUMMED_ROWS:]):
        above = values[:, :row]
        if _is_sum(values[:, row], above.sum(axis=1)) and _is_significant_match(values[:, row], above):
            raise _build_error(chunk.origin, row_indices[row], "sums")


def require_no_summary_rows(boundaries: Sequence[ChunkBoundary], indices: list[int]) -> None:
    """No row near either end of a table may hold the sums or means of the rows in between, in the columns `indices`."""
    for _, chunks in itertools.groupby(boundaries, lambda boundary: boundary.origin.table_index):
        _check_table_ends(list(chunks), indices)


def _check_table_ends(chunks: Sequence[ChunkBoundary], indices: list[int]) -> None:
    profile = ColumnProfile.merge([chunk.profile for chunk in chunks])
    sums, ranges = profile.sums[indices], (profile.maxima - profile.minima)[indices]
    row_count = sum(chunk.row_count for chunk in chunks)
    if row_count <= _MIN_SUMMED_ROWS or len(sums) < 2:
        return
    depth = min(_BOUNDARY_ROW_COUNT, row_count - _MIN_SUMMED_ROWS)
    # (column, end, row): the last rows and the first, each from the outside in.
    last = np.concatenate([chunk.last_rows for chunk in chunks], axis=1)[indices, ::-1]
    first = np.concatenate([chunk.first_rows for chunk in chunks], axis=1)[indices]
    outer_rows = np.stack((last[:, :depth], first[:, :depth]), axis=1)
    # (column, end, cut): the sums and means of what is left once the rows up to the cut are taken away.
    inner_sums = sums[:, None, None] - outer_rows.cumsum(axis=2)
    inner_means = inner_sums / (row_count - 1 - np.arange(depth))
    # (end, row, cut)
    are_sums = _is_sum(outer_rows[..., None], inner_sums[:, :, None])
    distances = np.abs(outer_rows[..., None] - inner_means[:, :, None])
    are_means = (distances <= _MEAN_TOLERANCE * ranges[:, None, None, None]).all(axis=0)
    for end, row, cut in np.argwhere(are_sums | are_means).tolist():
        if row > cut:
            continue
        if end == 0:
            origin, row_index = [(chunk.origin, index) for chunk in chunks for index in chunk.last_indices][-1 - row]
        else:
            origin, row_index = [(chunk.origin, index) for chunk in chunks for index in chunk.first_indices][row]
        if are_sums[end, row, cut] and _is_significant_match(outer_rows[:, end, row], outer_rows[:, 1 - end]):
            raise _build_error(origin, row_index, "sums")
        if are_means[end, row, cut] and _is_rounded_from(outer_rows[:, end, row], inner_means[:, end, cut]):
            raise _build_error(origin, row_index, "means")


def _is_sum(row: Floats, sums: Floats) -> Mask:
    """The first axis of both is the column."""
    return np.asarray((np.abs(row - sums) <= _SUM_TOLERANCE * np.abs(row)).all(axis=0))


def _is_significant_match(row: Floats, others: Floats) -> bool:
    """Two fractions do not add up by chance. Two integers may, unless they far exceed the `others` (column, row)."""
    is_fraction = row % 1 != 0
    is_large = np.abs(row) > 3 * np.maximum(np.abs(others).max(axis=1), 1)
    return bool(np.count_nonzero(is_fraction | is_large) >= 2)


def _is_rounded_from(row: Floats, means: Floats) -> bool:
    """Whether each cell is its mean to all the digits that it shows, and two of them show at least two decimals."""
    decimals = np.array([len(np.format_float_positional(cell, 9, trim="-").partition(".")[2]) for cell in row])
    return bool((np.abs(row - means) <= 0.51 * 10.0**-decimals).all() and np.count_nonzero(decimals >= 2) >= 2)
