"""The fast path without covariates: each estimate is a difference of two means, which is `fit_ols` in closed form.

It takes one pass over the rows and one matrix product of the controls. With clusters, a second step replaces the HC2
sandwich by CR2, from each arm's residual sums by cluster.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pplci.arrays import Floats, Ints, split_into_slices
from pplci.data.storage import Chunk, is_sparse, stack_chunks, take_entries, to_dense
from pplci.estimators.estimate import SANDWICH, Estimate, compute_moments
from pplci.estimators.rare_events import compute_rare_event_variance
from pplci.estimators.screens.arms import UNUSED
from pplci.estimators.screens.layout import CauseBatch, ScreenLayout, run_in_threads, store_tile
from pplci.numerics.kernel import inline, kernel
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import adjust_for_leverage, compute_sandwich_covariance
from pplci.progress import track_progress

_MAX_PAIRS_PER_PASS = 20_000_000
"""Their sums take 1 GB."""
_MAX_PAIRS_PER_STEP = 100_000
"""Converting this many sums to estimates stays in cache."""
_TILE_ROWS, _TILE_COLUMNS = 3_000, 500
"""The block of the controls that is dense at once."""
_SUM, _SQUARES, _CROSS_PRODUCTS, _MINIMUM, _MAXIMUM, _STORED_COUNT = range(6)


class _ArmMoments(NamedTuple):
    """Each field broadcasts to `(cause, response)`. The last response is the cause."""

    size: Floats
    mean: Floats
    squares: Floats
    cross_products: Floats
    """These two are sums over the residuals; the cross products are with the cause's."""


def fit_mean_differences(layout: ScreenLayout, causes: Ints, output: Estimate) -> None:
    """Fill `output` for these `causes`, with the treatment indicator as the instrument."""
    arms, column_count = layout.arms, len(layout.variables)
    for span in split_into_slices(len(causes), _MAX_PAIRS_PER_PASS // column_count):
        batch = causes[span]
        sums, control_products = _accumulate_sums(layout, batch)
        for step in split_into_slices(len(batch), _MAX_PAIRS_PER_STEP // column_count):
            cause_columns = layout.cause_columns[batch[step]]
            control_sums = np.repeat(sums[-1:], len(cause_columns), axis=0)
            control_sums[:, _CROSS_PRODUCTS] = control_products[step]
            treated = _center_sums(sums[step], arms.treated_counts[batch[step]], layout.outcome_columns, cause_columns)
            controls = _center_sums(
                control_sums, np.array([len(arms.control_rows)]), layout.outcome_columns, cause_columns
            )
            estimate = _compare_arms(treated, controls, np.append(layout.event_size, 0.0))
            store_tile(output, batch[step], slice(len(layout.outcomes)), estimate)
    if arms.sandwich_clusters is not None:
        _apply_cluster_sandwich(layout, causes, arms.sandwich_clusters, output)


def _compare_arms(treated: _ArmMoments, controls: _ArmMoments, event_size: Floats) -> Estimate:
    residual_df, squared_weights = treated.size + controls.size - 2, 1 / treated.size + 1 / controls.size

    def combine_sums(of_treated: Floats, of_controls: Floats) -> Floats:
        classical = (of_treated + of_controls) * (squared_weights / residual_df)
        hc2 = of_treated / (treated.size * (treated.size - 1)) + of_controls / (controls.size * (controls.size - 1))
        return np.array((classical, hc2))

    variance = combine_sums(treated.squares, controls.squares)
    max_weight = 1 / np.minimum(treated.size, controls.size)
    variance[SANDWICH] += compute_rare_event_variance(max_weight, event_size, variance[SANDWICH] / squared_weights)
    # Bell and McCaffrey's degrees of freedom, which are Welch's under equal variances.
    sandwich_df = squared_weights**2 / sum(1 / (arm.size**2 * (arm.size - 1)) for arm in (treated, controls))
    covariance = combine_sums(treated.cross_products, controls.cross_products)
    return Estimate(treated.mean - controls.mean, variance, covariance, np.array((residual_df, sandwich_df)))


def _center_sums(sums: Floats, sizes: Ints, outcome_columns: Ints, cause_columns: Ints) -> _ArmMoments:
    """`sums` is `(cause, statistic, column)`."""
    size = sizes[:, None].astype(float)
    cause_sums = sums[np.arange(len(cause_columns)), :, cause_columns]
    statistics = np.concatenate((sums[:, :, outcome_columns], cause_sums[:, :, None]), axis=2)
    total, squares, cross_products, minimum, maximum, stored_count = statistics.swapaxes(0, 1)
    has_zeros = stored_count < size
    minimum, maximum = np.where(has_zeros, minimum.clip(max=0), minimum), np.where(has_zeros, maximum.clip(0), maximum)
    # Rounding error must not give a constant column a variance.
    varies = minimum < maximum
    mean = np.where(varies, total / size, minimum)
    # Far from the offset, cancellation leaves only rounding error. Adding its bound keeps that from narrowing a set.
    squares = (np.maximum(squares - total * mean, 0) + size * np.finfo(float).eps * squares) * varies
    cross_products = (cross_products - total * mean[:, -1:]) * (varies & varies[:, -1:])
    cross_products[:, -1] = squares[:, -1]
    return _ArmMoments(size, mean, squares, cross_products)


def _accumulate_sums(layout: ScreenLayout, causes: Ints) -> tuple[Floats, Floats]:
    """The sums, `(cause and then controls, statistic, column)`, and the controls' cross products, `(cause, column)`."""
    arms, low, high = layout.arms, layout.extremes.minimum.value, layout.extremes.maximum.value
    # An offset would cost digits. A column that has one contains no zeros, so subtracting it preserves sparsity.
    # The exception is a knockout of that column, which `_add_knockout_zeros` accounts for.
    offset = np.where((low > 0) & (low <= high), low, np.where((high < 0) & (low <= high), high, 0.0))
    slot_by_arm = np.full(len(arms.causes) + 2, UNUSED)
    slot_by_arm[[*causes, len(arms.causes)]] = np.arange(len(causes) + 1)
    cause_columns = layout.cause_columns[causes]
    sums, control_chunks = np.zeros((len(causes) + 1, 6, len(offset))), []
    sums[:, _MINIMUM], sums[:, _MAXIMUM] = np.inf, -np.inf
    for span, chunk in track_progress(arms.data.matrix.iterate_chunks(layout.variables), "Comparing with the controls"):
        slots = slot_by_arm[arms.arm_by_row[span]]
        columns = np.append(cause_columns, 0)[slots]
        cause_values = take_entries(chunk, columns) - offset[columns]
        if is_sparse(chunk):
            _add_sparse(sums, slots, cause_values, offset, chunk.data, chunk.indices, chunk.indptr)
        else:
            _add_dense(sums, slots, cause_values, offset, chunk)
        control_chunks.append(chunk[np.flatnonzero(slots == len(causes))])
    _add_knockout_zeros(sums[:-1], arms.treated_counts[causes], cause_columns, offset[cause_columns])
    return sums, _compute_cross_products(stack_chunks(control_chunks), offset, cause_columns)


def _compute_cross_products(controls: Chunk, offset: Floats, cause_columns: Ints) -> Floats:
    products = np.zeros((len(cause_columns), len(offset)))

    def add_tile(rows: Chunk, cause_values: Floats, columns: slice) -> None:
        products[:, columns] += cause_values @ (to_dense(rows[:, columns]) - offset[columns])

    for span in split_into_slices(controls.shape[0], _TILE_ROWS):
        rows = controls[span]
        cause_values = (to_dense(rows[:, cause_columns]) - offset[cause_columns]).T
        run_in_threads(
            partial(add_tile, rows, cause_values),
            split_into_slices(len(offset), _TILE_COLUMNS),
            "Comparing the controls",
        )
    return products


def _add_knockout_zeros(sums: Floats, sizes: Ints, cause_columns: Ints, offset: Floats) -> None:
    """Account for the zeros that a sparse matrix omits from each cause's own column, which may have an offset."""
    causes = np.arange(len(cause_columns))
    cause_sums = sums[causes, :, cause_columns].T
    zero_counts = sizes - cause_sums[_STORED_COUNT]
    cause_sums[_SUM] -= zero_counts * offset
    cause_sums[_SQUARES] += zero_counts * offset**2
    cause_sums[_MINIMUM] = np.minimum(cause_sums[_MINIMUM], np.where(zero_counts > 0, -offset, np.inf))
    cause_sums[_MAXIMUM] = np.maximum(cause_sums[_MAXIMUM], np.where(zero_counts > 0, -offset, -np.inf))
    cause_sums[_STORED_COUNT] = sizes
    sums[causes, :, cause_columns] = cause_sums.T


@inline
def _add_value(sums: Floats, column: int, value: float, cause_value: float) -> None:
    sums[_SUM, column] += value
    sums[_SQUARES, column] += value * value
    sums[_CROSS_PRODUCTS, column] += value * cause_value
    sums[_MINIMUM, column] = min(sums[_MINIMUM, column], value)
    sums[_MAXIMUM, column] = max(sums[_MAXIMUM, column], value)
    sums[_STORED_COUNT, column] += 1


@kernel
def _add_dense(sums: Floats, slots: Ints, cause_values: Floats, offset: Floats, chunk: Floats) -> None:
    for row in range(slots.size):
        if slots[row] != UNUSED:
            arm_sums = sums[slots[row]]
            for column in range(offset.size):
                _add_value(arm_sums, column, chunk[row, column] - offset[column], cause_values[row])


@kernel
def _add_sparse(
    sums: Floats, slots: Ints, cause_values: Floats, offset: Floats, values: Floats, columns: Ints, row_starts: Ints
) -> None:
    for row in range(slots.size):
        if slots[row] != UNUSED:
            arm_sums = sums[slots[row]]
            for entry in range(row_starts[row], row_starts[row + 1]):
                _add_value(arm_sums, columns[entry], values[entry] - offset[columns[entry]], cause_values[row])


class _ClusterSums:
    """One arm's residuals, summed within each of its clusters. An arm's CR2 weights are constant within a cluster."""

    def __init__(self, values: Floats, clusters: Ints) -> None:
        """`values` is `(row, response)`, and `clusters` is `(row,)`."""
        residuals = values - values.mean(axis=0)
        self.clusters = clusters
        _, self.first_rows, codes = np.unique(clusters, return_index=True, return_inverse=True)
        self.sums = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ residuals


def _apply_cluster_sandwich(layout: ScreenLayout, causes: Ints, clusters: Ints, output: Estimate) -> None:
    arms = layout.arms

    def fit_cause(batch: CauseBatch, tile: slice, columns: Ints, controls: _ClusterSums, index: int) -> None:
        cause, outcome_count = batch.causes[index], tile.stop - tile.start
        rows, responses = arms.treated_rows[cause], np.append(np.arange(outcome_count), outcome_count + index)
        treated = _ClusterSums(batch.get_values(rows, columns[responses]), clusters[rows])
        distinct, codes = np.unique(np.append(controls.clusters, treated.clusters), return_inverse=True)
        is_treated = np.arange(len(codes)) >= len(arms.control_rows)
        basis = OrthonormalBasis.from_terms(np.array([[np.ones(len(codes)), is_treated]]))
        adjustment = adjust_for_leverage(basis, codes)
        weights = adjustment.weights[0] / basis.norms[0, -1]
        influence = np.zeros((len(distinct), outcome_count + 1))
        for arm, mask, selected in ((controls, ~is_treated, responses), (treated, is_treated, slice(None))):
            influence[codes[mask][arm.first_rows]] += weights[mask][arm.first_rows, None] * arm.sums[:, selected]
        variance, covariance = compute_moments(compute_sandwich_covariance(influence.T))
        max_weight = 1 / min(len(arms.control_rows), len(rows))
        error_variance = variance[:-1] / (1 / len(arms.control_rows) + 1 / len(rows))
        variance[:-1] += compute_rare_event_variance(max_weight, layout.event_size[tile], error_variance)
        variance += np.inf if adjustment.is_unbounded[0] else 0.0
        for target, values in ((output.variance, variance), (output.covariance, covariance)):
            target[SANDWICH, cause, tile], target[SANDWICH, cause, -1] = values[:-1], values[-1]
        output.df[SANDWICH, cause] = max(adjustment.df[0], 1.0)

    for batch in layout.read_batches(causes):
        for tile in layout.split_outcomes(len(arms.control_rows)):
            columns = np.append(layout.outcome_columns[tile], layout.cause_columns[batch.causes])
            controls = _ClusterSums(batch.get_values(arms.control_rows, columns), clusters[arms.control_rows])
            fit_index = partial(fit_cause, batch, tile, columns, controls)
            run_in_threads(fit_index, range(len(batch.causes)), "Allowing for clusters")
