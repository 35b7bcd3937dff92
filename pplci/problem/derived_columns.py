"""Find the columns of a table that are functions of another column, the cause, up to the rounding of a saved file.

A cheap filter proposes candidates. A candidate is confirmed only if the rounding of its cells explains its residuals,
so a column that merely predicts the cause well is not reported.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.grouping import sort_lexicographically
from pplci.numerics.kernel import inline, kernel
from pplci.numerics.least_squares import invert_with_ridge

type Form = Callable[..., list[Floats]]
"""From the cause and any operands, to terms. A derived column is a constant plus a linear combination of them."""

_UNARY_FORMS: tuple[Form, ...] = (
    lambda x: [x, x * x, x * x * x],
    lambda x: [np.log(x)],
    lambda x: [np.log1p(x)],
    lambda x: [np.sqrt(x)],
    lambda x: [np.exp(x)],
    lambda x: [np.abs(x)],
    lambda x: [1 / x],
)
_BINARY_FORMS: tuple[Form, ...] = (
    lambda x, w: [x, w, x * w],
    lambda x, w: [x / w, x / (w * w)],
    lambda x, w: [w / x, w / (x * x)],
    lambda x, w: [x / (x + w)],
    lambda x, w: [np.log(x), np.log(w)],
)
MIN_ROW_COUNT = 20
"""Fewer rows can satisfy a relation by chance."""
_MIN_DEPENDENT_ROWS = 8
"""The number of rows in which another value of the cause must give the column another value."""
_PROBE_ROWS, _PROBE_TAIL_ROWS = 24, 8
"""The filter uses this many rows spread over the cause's ranks, and this many more at each extreme."""
_MAX_UNEXPLAINED_FRACTION = 0.01
"""Of a candidate's variance."""
_RESIDUAL_DIRECTION_COUNT = 3
_COLLINEARITY_TOLERANCE = 1e-28
"""Of a term's squared norm."""
_MAX_ROUNDING_FRACTION = 0.15
"""Of a column's standard deviation. A coarser tolerance would accept noise."""
_MAX_INTEGER_ROUNDING_FRACTION = 0.01
"""The same for an integer column, which is more often an exact count or code than a rounded number."""
_SINGLE_PRECISION = 2e-7
_MAX_DIGITS = 8
_MIN_MATCHING_FRACTION = 0.99
"""Of the rows. The error bound of the others may fail near a pole."""
_MIN_CONTINUOUS_VALUES = 20
"""A cause with fewer distinct values is discrete: it was not rounded, and has no density."""
_MIN_CONCLUSIVE_STEP_ROWS = 200
"""In fewer rows, a strong predictor often separates a continuous cause by chance."""
_MIN_RUN_ROWS = 5
_MAX_SPACING_RATIO = 4.0
"""Values of the cause that are this much sparser at a threshold than beside it form separate groups."""


class Derivation(NamedTuple):
    """`column` is a function of the cause and of the `operands`. All are column indices."""

    column: int
    operands: tuple[int, ...] = ()
    is_conclusive: bool = True
    """False for a step function that a strong predictor of the cause could also produce."""


class DerivationFinder:
    """`values` is `(column, row)`, with the rows in random order. `is_numeric`, `(column,)`, is False for codes."""

    def __init__(self, values: Floats, is_numeric: Mask) -> None:
        self._values, self._is_numeric = values, is_numeric

    def find_derivations(self, cause: int) -> list[Derivation]:
        """Those with fewer operands come first.

        A product can also be solved for its operand. The column with more distinct values is then the likelier result,
        and after that the later one.
        """
        order = sort_lexicographically([self._values[cause]])
        is_candidate = self._is_numeric & (np.arange(len(self._values)) != cause)
        if not self._change_counts[cause] or not is_candidate.any():
            return []
        with np.errstate(all="ignore"):
            derivations = [
                *self._find_steps(cause, order),
                *self._find_partial_copies(cause, is_candidate),
                *self._find_formulas(cause, order, is_candidate),
                *self._find_sums(cause, is_candidate),
            ]
        return sorted(
            derivations, key=lambda each: (len(each.operands), -len(set(self._values[each.column])), -each.column)
        )

    def _find_steps(self, cause: int, order: Ints) -> Iterator[Derivation]:
        """Thresholds and bins. Sorting by the cause removes most of their changes from row to row."""
        is_candidate = 2 * _count_changes(self._values.take(order, axis=1)) < self._change_counts
        is_candidate[cause] = False
        for column in np.flatnonzero(is_candidate).tolist():
            if derivation := _confirm_step(column, self._values[column], self._values[cause]):
                yield derivation

    @cached_property
    def _change_counts(self) -> Ints:
        return _count_changes(self._values)

    def _find_partial_copies(self, cause: int, is_candidate: Mask) -> Iterator[Derivation]:
        """Columns that are linear in the cause except where they are 0 or clipped: hinges, products with indicators."""
        masks, counts, centered = self._interior_moments
        x = self._values[cause] - self._values[cause].mean()
        squares = (masks @ (x * x) - (masks @ x) ** 2 / counts) * np.vecdot(centered, centered)
        is_linear = (centered @ x) ** 2 > (1 - _MAX_UNEXPLAINED_FRACTION) * squares
        for column in np.flatnonzero(is_candidate & is_linear & (counts >= MIN_ROW_COUNT)).tolist():
            if self._confirm_form([column, cause], lambda *inputs: list(inputs), masks[column] > 0):
                yield Derivation(column)

    @cached_property
    def _interior_moments(self) -> tuple[Floats, Floats, Floats]:
        """Indicators of the cells that are neither 0 nor extreme, their counts, and those cells centered."""
        values = self._values
        masks = ((values > values.min(axis=1)[:, None]) & (values < values.max(axis=1)[:, None]) & (values != 0)) * 1.0
        counts = masks.sum(axis=1)
        return masks, counts, (values - (np.vecdot(values, masks) / counts)[:, None]) * masks

    def _find_formulas(self, cause: int, order: Ints, is_candidate: Mask) -> Iterator[Derivation]:
        """The unary and the binary forms. The filter regresses each column on the terms of all forms at once."""
        tail, inner = _PROBE_TAIL_ROWS, order[_PROBE_TAIL_ROWS:-_PROBE_TAIL_ROWS]
        rows = np.concatenate((order[:tail], inner[:: max(len(inner) // _PROBE_ROWS, 1)], order[-tail:]))
        columns = np.flatnonzero(is_candidate)
        x, probe = self._values[cause, rows], self._values[columns[:, None], rows]
        standardized = _standardize_rows(probe)
        is_close = _compute_unexplained_fractions(_UNARY_FORMS, standardized, x[None])[0] < _MAX_UNEXPLAINED_FRACTION
        for column in columns[is_close].tolist():
            if any(self._confirm_form([column, cause], form) for form in _UNARY_FORMS):
                yield Derivation(column)
        # (operand, column). The cause must explain most of what the operand alone does not.
        fractions = _compute_unexplained_fractions(_BINARY_FORMS, standardized, x + 0 * probe, probe)
        limits = np.minimum(_MAX_UNEXPLAINED_FRACTION, (1 - 1e-9 - (standardized @ standardized.T) ** 2) / 4)
        fractions[fractions >= limits] = np.inf
        for index in np.flatnonzero(np.isfinite(fractions).any(axis=0)):
            column, operand = int(columns[index]), int(columns[fractions[:, index].argmin()])
            if any(self._confirm_form([column, cause, operand], form) for form in _BINARY_FORMS):
                yield Derivation(column, (operand,))

    def _find_sums(self, cause: int, is_candidate: Mask) -> Iterator[Derivation]:
        """A linear relation of any number of columns. The one with the largest coefficient is taken as the sum."""
        precision = self._precision_matrix[cause]
        if (
            precision[cause] * _MAX_UNEXPLAINED_FRACTION < 1
            or self._is_numeric.sum() + MIN_ROW_COUNT > self._values.shape[1]
        ):
            return
        weights = np.abs(precision) * is_candidate
        involved = np.flatnonzero(is_candidate & (weights >= 0.01 * weights.max()))
        column, *operands = involved[(-weights[involved]).argsort()].tolist()
        if self._confirm_form([column, cause, *operands], lambda *inputs: list(inputs)):
            yield Derivation(column, tuple(operands))

    @cached_property
    def _precision_matrix(self) -> Floats:
        standardized = _standardize_rows(self._values) * self._is_numeric[:, None]
        return invert_with_ridge(standardized @ standardized.T)

    def _confirm_form(self, columns: list[int], form: Form, rows: Mask | slice = slice(None)) -> bool:
        """Whether the first of `columns` is `form` of the others in these `rows`, and depends on the second."""
        target, *inputs = self._values[columns][:, rows]

        def evaluate_terms(index: int, replacement: Floats) -> Floats:
            return np.array([np.ones_like(target), *form(*inputs[:index], replacement, *inputs[index + 1 :])])

        terms = evaluate_terms(0, inputs[0])
        is_finite = np.isfinite(terms).all(axis=0)
        if is_finite.mean() < _MIN_MATCHING_FRACTION:
            return False
        target_error, *input_errors = (self._get_rounding_errors(column)[rows] for column in columns)
        changes = np.array(
            [evaluate_terms(index, inputs[index] + error) - terms for index, error in enumerate(input_errors)]
        )
        tolerance = np.ones_like(target)
        # The error that the inputs propagate depends on the coefficients, so the second fit is weighted by it.
        for _ in range(2):
            used = is_finite & np.isfinite(tolerance)
            weighted = terms.compress(used, axis=1) / tolerance[used]
            norms = np.maximum(np.abs(weighted).max(axis=1, initial=0), np.finfo(float).tiny)
            coefficients = np.linalg.lstsq(weighted.T / norms, target[used] / tolerance[used])[0] / norms
            errors = np.vstack((target_error, np.abs(coefficients @ changes)))
            tolerance = 1.5 * errors.sum(axis=0)
        residuals = target - coefficients @ terms
        matches = np.abs(residuals) <= tolerance
        # Rounding errors are uniform, so these ratios have a mean of at most 1. Noise of the same range has more.
        if matches.mean() < _MIN_MATCHING_FRACTION:
            return False
        variance_ratios = (residuals**2 / ((errors**2).sum(axis=0) / 3))[matches]
        depends_on_cause = np.abs(target - coefficients @ evaluate_terms(0, inputs[0][::-1])) > 3 * tolerance
        return bool(
            variance_ratios.mean() < 2
            and depends_on_cause.sum() >= _MIN_DEPENDENT_ROWS
            and _count_changes(target) >= _MIN_DEPENDENT_ROWS
            and np.median(tolerance[used]) <= 1.5 * _MAX_ROUNDING_FRACTION * target.std()
        )

    @cached_property
    def _rounding_errors(self) -> dict[int, Floats]:
        return {}

    def _get_rounding_errors(self, column: int) -> Floats:
        if column not in self._rounding_errors:
            self._rounding_errors[column] = _bound_rounding_errors(self._values[column])
        return self._rounding_errors[column]


def _count_changes(values: Floats) -> Ints:
    return (values[..., 1:] != values[..., :-1]).sum(axis=-1)


def _standardize_rows(values: Floats) -> Floats:
    """Each row of `values` centered and at norm 1, or 0 if it is constant."""
    centered = values - values[:, :1]
    centered -= centered.mean(axis=1, keepdims=True)
    return centered / np.maximum(np.sqrt(np.vecdot(centered, centered)), np.finfo(float).tiny)[:, None]


def _compute_unexplained_fractions(forms: tuple[Form, ...], standardized: Floats, *inputs: Floats) -> Floats:
    """`(batch, column)`: 1 - R^2 of `standardized`, `(column, row)`, on all `forms` of `inputs`, `(batch, row)`.

    A value above `_MAX_UNEXPLAINED_FRACTION` may be only a lower bound.
    """
    terms = np.array([np.ones_like(inputs[0]), *(term for form in forms for term in form(*inputs))])
    fractions = np.empty((len(inputs[0]), len(standardized)))
    _fill_unexplained_fractions(terms, standardized, fractions)
    return fractions


@inline
def _compute_dot(left: Floats, left_index: int, right: Floats, right_index: int) -> float:
    total = 0.0
    for row in range(left.shape[1]):
        total += left[left_index, row] * right[right_index, row]
    return total


@kernel
def _fill_unexplained_fractions(terms: Floats, standardized: Floats, fractions: Floats) -> None:
    """`terms` is `(term, batch, row)`. Its entries that are NaN or overflow when squared count as 0.

    The terms' orthonormal basis is extended by a few vectors. A column's coordinates on those bound its residual from
    below, which rejects most columns.
    """
    term_count, batch_size, row_count = terms.shape
    basis = np.empty((term_count + _RESIDUAL_DIRECTION_COUNT, row_count))
    for item in range(batch_size):
        for index in range(len(basis)):
            for row in range(row_count):
                value = terms[index, item, row] if index < term_count else row == index
                basis[index, row] = value if abs(value) < 1e150 else 0.0
            min_squared_norm = _COLLINEARITY_TOLERANCE * _compute_dot(basis, index, basis, index)
            # The second pass of Gram-Schmidt restores orthogonality for nearly collinear terms.
            for _ in range(2):
                for earlier in range(index):
                    coordinate = _compute_dot(basis, earlier, basis, index)
                    for row in range(row_count):
                        basis[index, row] -= coordinate * basis[earlier, row]
            squared_norm = _compute_dot(basis, index, basis, index)
            scale = squared_norm**-0.5 if squared_norm > min_squared_norm else 0.0
            for row in range(row_count):
                basis[index, row] *= scale
        for column in range(len(standardized)):
            fraction = 0.0
            for index in range(term_count, len(basis)):
                fraction += _compute_dot(basis, index, standardized, column) ** 2
            if fraction <= _MAX_UNEXPLAINED_FRACTION:
                fraction = 1.0
                for index in range(term_count):
                    fraction -= _compute_dot(basis, index, standardized, column) ** 2
            fractions[item, column] = fraction


def _bound_rounding_errors(values: Floats) -> Floats:
    """`(row,)`: half a unit in the last decimal, or in the last significant digit, that the column shows."""
    errors = _SINGLE_PRECISION * np.maximum(np.abs(values), 1e-3 * values.std())
    magnitudes = 10 ** np.floor(np.log10(np.maximum(np.abs(values), 1e-300)))
    for units in (np.ones_like(values), magnitudes):
        for digits in range(_MAX_DIGITS):
            # The first value alone rejects nearly all digit counts.
            spans = (values[span] / units[span] * 10**digits for span in (slice(1), slice(None)))
            if all((np.abs(scaled - scaled.round()) < 1e-6).all() for scaled in spans):
                errors = np.maximum(errors, 0.5 * units / 10**digits)
                break
    return np.minimum(errors, _MAX_INTEGER_ROUNDING_FRACTION * values.std()) if (values % 1 == 0).all() else errors


def _confirm_step(column: int, values: Floats, cause_values: Floats) -> Derivation | None:
    """Each level of `values` must hold one interval of `cause_values`, except that one level may hold both tails."""
    levels, codes = np.unique(values, return_inverse=True)
    distinct, ranks = np.unique(cause_values, return_inverse=True)
    if len(levels) >= len(distinct):
        return None
    # Rounding may put two levels at one value of the cause. Those rows are in the order of their levels' means.
    order = np.lexsort(((np.bincount(codes, ranks) / np.bincount(codes))[codes], ranks))
    codes, ranks = codes[order], ranks[order]
    starts = np.flatnonzero(codes[1:] != codes[:-1]) + 1
    run_lengths = np.diff([0, *starts, len(codes)])
    has_both_tails = codes[0] == codes[-1] and run_lengths.min() >= _MIN_RUN_ROWS
    if len(run_lengths) > len(levels) + has_both_tails or len(codes) - run_lengths.max() < _MIN_DEPENDENT_ROWS:
        return None
    if len(distinct) < _MIN_CONTINUOUS_VALUES:
        is_function = (ranks[starts] > ranks[starts - 1]).all()
        return Derivation(column, is_conclusive=len(codes) >= _MIN_RUN_ROWS * len(distinct)) if is_function else None
    # (window edge, threshold): the middle window has 7 spacings, and the outer ones 20.
    edges = (ranks[starts] + np.array([[-24], [-4], [3], [23]])).clip(0, len(distinct) - 1)
    below, across, above = np.diff(distinct[edges], axis=0) / np.maximum(np.diff(edges, axis=0), 1)
    has_gaps = np.median(across / np.maximum(below, above)) > _MAX_SPACING_RATIO
    return Derivation(column, is_conclusive=len(codes) >= _MIN_CONCLUSIVE_STEP_ROWS and not has_gaps)
