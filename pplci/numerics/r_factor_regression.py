"""Least squares on R factors, by modified Gram-Schmidt. Collinear columns are skipped, and excluded from the rank.

The kernels keep a stack `residuals`, `(depth, position, row)`. Depth 0 holds the selected columns of an R factor, and
each further depth holds their residuals after one more column is partialled out. Consecutive regressions reuse their
common prefix of the stack.
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import inline, kernel
from pplci.numerics.r_factor import count_changes

RANK_TOLERANCE = 1e-25
"""A column is collinear with others if its residual has less than this fraction of its squared norm.

That is 3e-13 of its norm, or about a thousand rounding errors.
"""
ABSENT = -1
"""Sentinel for a missing column or variable. As a column it reads as zeros, so it can pad a batch."""


class _Workspace(NamedTuple):
    """Scratch arrays for a kernel that pushes and pops the stack."""

    residuals: Floats
    """`(depth, position, row)`."""
    tolerances: Floats
    """`(position,)`: the squared norm up to which a residual is rounding error."""
    slopes: Floats
    """`(position,)`: on the column that was last regressed out."""
    log_determinants: Floats
    """`(depth,)`: the log determinant of the Gram matrix of the columns regressed out."""
    ranks: Floats
    """`(depth,)`: their rank."""


def _allocate_workspace(stack_size: int, position_count: int, row_count: int) -> _Workspace:
    residuals = np.empty((stack_size, position_count, row_count))
    return _Workspace(
        residuals, np.zeros(position_count), np.zeros(position_count), np.zeros(stack_size), np.zeros(stack_size)
    )


@inline
def _compute_inner_product(residuals: Floats, depth: int, first: int, second: int) -> float:
    total = 0.0
    for row in range(residuals.shape[2]):
        total += residuals[depth, first, row] * residuals[depth, second, row]
    return total


@inline
def _compute_rss(residuals: Floats, depth: int, position: int, tolerances: Floats) -> float:
    """The residual sum of squares of a column, or 0 if it is within tolerance."""
    rss = _compute_inner_product(residuals, depth, position, position)
    return rss if rss > tolerances[position] else 0.0


@inline
def _load_columns(residuals: Floats, tolerances: Floats, factor: Floats, columns: Ints, rank_tolerance: float) -> None:
    """Copy these `columns` of `factor` to depth 0, and set their `tolerances`."""
    for position in range(columns.size):
        column = columns[position]
        for row in range(residuals.shape[2]):
            residuals[0, position, row] = factor[column, row] if column >= 0 else 0.0
        tolerances[position] = rank_tolerance * _compute_inner_product(residuals, 0, position, position)


@inline
def _regress_out(residuals: Floats, source: int, target: int, pivot: int, pivot_rss: float, slopes: Floats) -> None:
    """Regress the columns after `pivot` on it, from depth `source` to `target`. `pivot_rss` is its squared norm."""
    inverse = 1.0 / pivot_rss if pivot_rss > 0.0 else 0.0
    for position in range(pivot + 1, residuals.shape[1]):
        slope = _compute_inner_product(residuals, source, pivot, position) * inverse
        slopes[position] = slope
        for row in range(residuals.shape[2]):
            residuals[target, position, row] = residuals[source, position, row] - slope * residuals[source, pivot, row]


class Orthogonalization(NamedTuple):
    """Each column regressed on those before it."""

    slopes: Floats
    """`(query, position, position)`, a unit upper triangle: the columns are the residuals times this."""
    rss: Floats
    """`(query, position)`: residual sums of squares; exactly 0 for a collinear column."""

    @property
    def rank(self) -> Ints:
        """`(query,)`: the rank of all columns but the last."""
        return (self.rss[:, :-1] > 0).sum(axis=1)

    def compute_coefficients(self, shocks: Floats | float = 0.0) -> Floats:
        """`(query, position - 1)`: of the last column on the others.

        Standard normal `shocks` of that shape add the sampling error that errors of unit variance would cause.
        """
        column_rss = self.rss[:, :-1]
        on_residuals = self.slopes[:, :-1, -1] + shocks / np.sqrt(np.where(column_rss > 0, column_rss, np.inf))
        return np.linalg.solve(self.slopes[:, :-1, :-1], on_residuals[..., None])[..., 0]


@kernel
def _orthogonalize_columns(
    result: Orthogonalization,
    factors: Floats,
    factor_index: Ints,
    columns: Ints,
    residuals: Floats,
    tolerances: Floats,
    rank_tolerance: float,
) -> None:
    slopes, column_rss = result
    position_count = columns.shape[1]
    for query in range(factor_index.size):
        _load_columns(residuals, tolerances, factors[factor_index[query]], columns[query], rank_tolerance)
        depth = 0  # nothing is reused here, so two depths alternate
        for pivot in range(position_count):
            rss = _compute_rss(residuals, depth, pivot, tolerances)
            column_rss[query, pivot] = rss
            slopes[query, pivot, pivot] = 1.0
            if rss > 0.0:
                _regress_out(residuals, depth, 1 - depth, pivot, rss, slopes[query, pivot])
                depth = 1 - depth
            elif pivot + 1 < position_count:
                # A collinear predictor is dropped. The last column is the response, and keeps its slopes.
                for earlier in range(pivot):
                    slopes[query, earlier, pivot] = 0.0


def orthogonalize_columns(
    factors: Floats, factor_index: Ints, columns: Ints, rank_tolerance: float = RANK_TOLERANCE
) -> Orthogonalization:
    """For each query q, orthogonalize the `columns[q]` of `factors[factor_index[q]]` in turn.

    `factors` is `(factor, column, row)`. `columns` is `(query, position)`, or `(position,)` for all queries,
    and may be padded with `ABSENT`.
    """
    query_count = len(factor_index)
    position_count = columns.shape[-1]
    # A fresh copy always has the same numba type, so the kernel is compiled only once.
    columns_by_query = np.empty((query_count, position_count), np.int64)
    columns_by_query[:] = columns
    result = Orthogonalization(
        np.zeros((query_count, position_count, position_count)), np.empty((query_count, position_count))
    )
    residuals = np.empty((2, position_count, factors.shape[2]))
    _orthogonalize_columns(
        result, factors, factor_index, columns_by_query, residuals, np.empty(position_count), rank_tolerance
    )
    return result


def _get_column(variable: int) -> int:
    return variable + 1 if variable >= 0 else ABSENT


def get_factor_columns(mask: Mask) -> Ints:
    """`(query, position)`: the R factor columns of the variables in `mask`, padded with `ABSENT`."""
    sizes = mask.sum(axis=1, keepdims=True)
    position_count = sizes.max(initial=0)
    selected_first = (~mask).argsort(axis=1, kind="stable")[:, :position_count]
    return np.where(np.arange(position_count) < sizes, selected_first + 1, ABSENT)


def build_regression_columns(predictors: Mask, response: Ints | int) -> Ints:
    """For `orthogonalize_columns`: the constant, the `predictors`, `(query, variable)`, and the response."""
    predictor_columns = get_factor_columns(predictors)
    columns = np.zeros((len(predictor_columns), predictor_columns.shape[1] + 2), np.int64)
    columns[:, 1:-1] = predictor_columns
    columns[:, -1] = response + 1
    return columns


class AdjustedRegressions(NamedTuple):
    """Regressions of outcomes on the constant, an adjustment set and a cause."""

    cause_rss: Floats
    """`(query, 1)`: the cause's residual sum of squares given the set; 0 if the set determines it."""
    rank: Floats
    """`(query, 1)`: of the constant, the set and the cause."""
    log_determinant: Floats
    """`(query, 1)`: the log determinant of the Gram matrix of the constant and the set."""
    slope: Floats
    """`(query, outcome)`: the cause's coefficient; 0 if the set determines the cause."""
    rss: Floats
    """`(query, outcome)`: the residual sum of squares."""


# The kernel writes one row for each query, which is faster than five arrays. The row has the fields of
# `AdjustedRegressions` in order, so its residual sums of squares follow the slopes.
_CAUSE_RSS, _RANK, _LOG_DETERMINANT, _FIRST_SLOPE = range(4)


@kernel
def _regress_on_sets(
    fits: Floats,
    factors: Floats,
    factor_index: Ints,
    sets: Mask,
    columns: Ints,
    common_count: int,
    workspace: _Workspace,
) -> None:
    """`columns` lists the constant, each variable that is in some set, the cause, and the outcomes.

    The first `common_count` are in every regression. They are never popped, so two depths alternate for them.
    """
    residuals, tolerances, slopes, log_determinants, ranks = workspace
    outcome_count = (fits.shape[1] - _FIRST_SLOPE) // 2
    first_rss = _FIRST_SLOPE + outcome_count
    cause_position = columns.size - outcome_count - 1
    for query in range(factor_index.size):
        # The previous query's stack is valid up to the first variable on which the two sets differ.
        is_reusable = query > 0 and factor_index[query] == factor_index[query - 1]
        if not is_reusable:
            _load_columns(residuals, tolerances, factors[factor_index[query]], columns, RANK_TOLERANCE)
            ranks[0] = log_determinants[0] = 0.0
        depth = common_count % 2 if is_reusable else 0
        for position in range(common_count if is_reusable else 0, cause_position):
            variable = columns[position] - 1
            if position >= common_count:
                is_reusable = is_reusable and sets[query, variable] == sets[query - 1, variable]
                if not sets[query, variable]:
                    continue
            target = 1 - depth if position < common_count else depth + 1
            if not is_reusable:
                rss = _compute_rss(residuals, depth, position, tolerances)
                _regress_out(residuals, depth, target, position, rss, slopes)
                ranks[target] = ranks[depth] + (rss > 0.0)
                log_determinants[target] = log_determinants[depth] + (math.log(rss) if rss > 0.0 else 0.0)
            depth = target

        cause_rss = _compute_rss(residuals, depth, cause_position, tolerances)
        fits[query, _CAUSE_RSS] = cause_rss
        fits[query, _RANK] = ranks[depth] + (cause_rss > 0.0)
        fits[query, _LOG_DETERMINANT] = log_determinants[depth]
        if cause_rss > 0.0:
            _regress_out(residuals, depth, depth + 1, cause_position, cause_rss, slopes)
            depth += 1
        for outcome in range(outcome_count):
            outcome_position = cause_position + 1 + outcome
            fits[query, _FIRST_SLOPE + outcome] = slopes[outcome_position] if cause_rss > 0.0 else 0.0
            fits[query, first_rss + outcome] = _compute_rss(residuals, depth, outcome_position, tolerances)


def regress_on_adjustment_sets(
    factors: Floats, factor_index: Ints, sets: Mask, cause: int, outcomes: Ints
) -> AdjustedRegressions:
    """For each query q, regress each outcome on the constant, `sets[q]` and `cause`, in `factors[factor_index[q]]`.

    `factors` is `(factor, column, row)`, `sets` is `(query, variable)`, and `cause` may be `ABSENT`.
    Consecutive queries share the work on the variables that they agree on, so a list of all
    subsets in binary order costs a constant for each.
    """
    (used,) = np.asarray(sets.any(axis=0)).nonzero()
    changes = count_changes(sets)[used]
    varies = changes > 0
    varies[~varies] = ~sets[:, used[~varies]].all(axis=0)
    stable_first = used[np.lexsort((-used, changes, varies))]
    columns = np.concatenate(([0], stable_first + 1, [_get_column(cause)], outcomes + 1))
    first_rss = _FIRST_SLOPE + len(outcomes)
    fits = np.empty((len(factor_index), first_rss + len(outcomes)))
    common_count = 1 + len(used) - int(varies.sum())
    stack_size = int(varies.sum()) + 3  # two for the common columns, one per other variable, one for the cause
    workspace = _allocate_workspace(stack_size, len(columns), factors.shape[2])
    _regress_on_sets(fits, factors, factor_index, np.ascontiguousarray(sets), columns, common_count, workspace)
    return AdjustedRegressions(
        cause_rss=fits[:, _CAUSE_RSS, None],
        rank=fits[:, _RANK, None],
        log_determinant=fits[:, _LOG_DETERMINANT, None],
        slope=fits[:, _FIRST_SLOPE:first_rss],
        rss=fits[:, first_rss:],
    )


@kernel
def _fill_subset_tables(
    tables: Floats, factors: Floats, columns: Ints, bit_count: int, span: tuple[int, int], workspace: _Workspace
) -> None:
    """`columns` lists the constant, the variables from the highest bit to the lowest, and any response."""
    residuals, tolerances, slopes, log_determinants, _ = workspace
    start, stop = span
    has_response = columns.size > bit_count + 1
    for table in range(tables.shape[0]):
        _load_columns(residuals, tolerances, factors[table], columns, RANK_TOLERANCE)
        _regress_out(residuals, 0, 1, 0, _compute_rss(residuals, 0, 0, tolerances), slopes)
        depth = 1
        for subset in range(start, stop):
            # The first subset pushes all its bits. After that, counting up clears the trailing ones and sets
            # one bit: pop them, and push that one.
            low, high = 0, bit_count
            if subset > start:
                while not (subset >> low) & 1:
                    low += 1
                depth -= low
                high = low + 1
            for bit in range(high - 1, low - 1, -1):
                if (subset >> bit) & 1:
                    rss = _compute_rss(residuals, depth, bit_count - bit, tolerances)
                    _regress_out(residuals, depth, depth + 1, bit_count - bit, rss, slopes)
                    log_determinants[depth + 1] = log_determinants[depth] + math.log(rss)
                    depth += 1
            if has_response:
                tables[table, subset] = _compute_rss(residuals, depth, bit_count + 1, tolerances)
            else:
                tables[table, subset] = log_determinants[depth]


def fill_subset_tables(tables: Floats, factors: Floats, variables: Ints, response: int, subsets: slice) -> None:
    """Fill `tables[t, subsets]` from `factors[t]`. Bit b of a subset represents `variables[b]`.

    An entry is the response's residual sum of squares on the constant and the subset or, if the response is
    `ABSENT`, the log determinant of the subset's Gram matrix. An `ABSENT` variable explains nothing.
    """
    columns = [0, *(_get_column(variable) for variable in reversed(variables.tolist()))]
    if response >= 0:
        columns.append(response + 1)
    stack_size = len(variables) + 2  # the columns as loaded, then one for the constant and one per variable
    workspace = _allocate_workspace(stack_size, len(columns), factors.shape[2])
    _fill_subset_tables(tables, factors, np.array(columns), len(variables), (subsets.start, subsets.stop), workspace)
