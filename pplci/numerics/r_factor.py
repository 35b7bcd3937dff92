"""Compute the R factors of observations, and merge R factors, by Householder reflections.

Observations pass through a *tile*: a `(column, row)` buffer that is small enough to stay in the processor's cache.
"""

import math

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.grouping import RowGroups, sort_rows_by_group
from pplci.numerics.kernel import inline, kernel

_TILE_ROWS = 256
_MIN_SQUARED_NORM = 1e-280
"""A column with a smaller squared norm is treated as zero, since dividing by it could overflow."""
_SAMPLED_CHANGES = 1024
"""Pairs of rows that `count_changes` compares. The counts affect only speed, so a sample suffices."""


@inline
def _absorb_tile(factor: Floats, tile: Floats, length: int) -> None:
    """Update the triangular `factor` with the first `length` rows of `tile`, which is overwritten.

    Each pivot's reflection zeroes its column of the tile. The reflection's vector is `head` in the factor's
    pivot row and `tail` in the tile. It subtracts `scale * (vector @ column) * vector` from each later column.
    """
    size = factor.shape[0]
    for pivot in range(size):
        squared_norm = 0.0
        for row in range(length):
            squared_norm += tile[pivot, row] * tile[pivot, row]
        if squared_norm < _MIN_SQUARED_NORM:
            continue
        diagonal = factor[pivot, pivot]
        # The opposite sign keeps `head` free of cancellation.
        norm = -math.copysign(math.sqrt(diagonal * diagonal + squared_norm), diagonal)
        head = diagonal - norm
        factor[pivot, pivot] = norm
        scale = 2.0 / (head * head + squared_norm)

        # Three columns at a time share their loads of the pivot. The remaining one or two are updated singly.
        first_triple = pivot + 1 + (size - pivot - 1) % 3
        for column in range(first_triple, size, 3):
            a, b, c = head * factor[column, pivot], head * factor[column + 1, pivot], head * factor[column + 2, pivot]
            tail = tile[pivot]
            first, second, third = tile[column], tile[column + 1], tile[column + 2]
            for row in range(length):
                a += tail[row] * first[row]
                b += tail[row] * second[row]
                c += tail[row] * third[row]
            a, b, c = a * scale, b * scale, c * scale
            factor[column, pivot] -= a * head
            factor[column + 1, pivot] -= b * head
            factor[column + 2, pivot] -= c * head
            for row in range(length):
                value = tail[row]
                first[row] -= a * value
                second[row] -= b * value
                third[row] -= c * value
        for column in range(pivot + 1, first_triple):
            dot = head * factor[column, pivot]
            for row in range(length):
                dot += tile[pivot, row] * tile[column, row]
            dot *= scale
            factor[column, pivot] -= dot * head
            for row in range(length):
                tile[column, row] -= dot * tile[pivot, row]


@inline
def _load_tile(tile: Floats, values: Floats, offset: Floats, rows: Ints) -> None:
    """Copy the constant and these `rows` of `values`, `(variable, row)`, minus `offset`, into `tile`."""
    for row in range(rows.size):
        tile[0, row] = 1.0
    for variable in range(values.shape[0]):
        center = offset[variable]
        for row in range(rows.size):
            tile[variable + 1, row] = values[variable, rows[row]] - center


@kernel
def _absorb_rows(factors: Floats, values: Floats, offset: Floats, groups: RowGroups, tile: Floats) -> None:
    rows, boundaries = groups
    for replicate in range(values.shape[0]):
        for group in range(boundaries.size - 1):
            for start in range(boundaries[group], boundaries[group + 1], _TILE_ROWS):
                tile_rows = rows[start : min(start + _TILE_ROWS, boundaries[group + 1])]
                _load_tile(tile, values[replicate], offset[replicate], tile_rows)
                _absorb_tile(factors[replicate, group], tile, tile_rows.size)


def compute_r_factors(values: Floats, offset: Floats, codes: Ints, group_count: int) -> tuple[Floats, Ints]:
    """Factorize `values`, `(replicate, variable, row)`, minus `offset`, `(replicate, variable)`, for each group.

    `codes` gives each row's group. Returns the R factors, `(replicate, group, column, row)`, and the group sizes.
    """
    size = values.shape[1] + 1
    factors = np.zeros((len(values), group_count, size, size))
    grouped = sort_rows_by_group(codes, group_count)
    _absorb_rows(factors, values, offset, grouped, np.empty((size, _TILE_ROWS)))
    return factors, grouped.boundaries[1:] - grouped.boundaries[:-1]


@inline
def _sum_tile_fourth_powers(tile: Floats, weights: Floats, length: int) -> float:
    """The sum of `(weights @ tile) ** 4` over the first `length` rows. The tile's last column is scratch."""
    combined = tile[-1]
    for row in range(length):
        combined[row] = weights[0]
    # Four columns at a time share their load and store of `combined`.
    for column in range(1, weights.size, 4):
        a, b, c, d = weights[column], weights[column + 1], weights[column + 2], weights[column + 3]
        first, second, third, fourth = tile[column], tile[column + 1], tile[column + 2], tile[column + 3]
        for row in range(length):
            combined[row] += a * first[row] + b * second[row] + c * third[row] + d * fourth[row]
    total = 0.0
    for row in range(length):
        square = combined[row] * combined[row]
        total += square * square
    return total


@kernel
def _add_fourth_powers(
    sums: Floats, weights: Floats, values: Floats, offset: Floats, groups: RowGroups, tile: Floats
) -> None:
    rows, boundaries = groups
    for replicate in range(values.shape[0]):
        for group in range(boundaries.size - 1):
            for start in range(boundaries[group], boundaries[group + 1], _TILE_ROWS):
                tile_rows = rows[start : min(start + _TILE_ROWS, boundaries[group + 1])]
                _load_tile(tile, values[replicate], offset[replicate], tile_rows)
                for combination in range(weights.shape[2]):
                    sums[replicate, group, combination] += _sum_tile_fourth_powers(
                        tile, weights[replicate, group, combination], tile_rows.size
                    )


def sum_fourth_powers(values: Floats, offset: Floats, codes: Ints, weights: Floats) -> Floats:
    """`(replicate, group, combination)`: the sum over a group's rows of `(weights @ (1, row - offset)) ** 4`.

    `weights` is `(replicate, group, combination, column)`. The other arguments are those of `compute_r_factors`.
    """
    sums = np.zeros(weights.shape[:3])
    padding = np.zeros((*sums.shape, -values.shape[1] % 4))  # the kernel takes variables four at a time
    padded = np.concatenate((weights, padding), axis=3)
    tile = np.zeros((padded.shape[3] + 1, _TILE_ROWS))
    _add_fourth_powers(sums, padded, values, offset, sort_rows_by_group(codes, weights.shape[1]), tile)
    return sums


def count_changes(masks: Mask) -> Ints:
    """Count how often each column of `masks` differs between consecutive rows, among the leading rows."""
    leading = masks[: _SAMPLED_CHANGES + 1]
    return (leading[1:] != leading[:-1]).sum(axis=0)


@kernel
def _merge_parts(merged: Floats, factors: Floats, replicate: Ints, mask: Mask, order: Ints, stack: Floats) -> None:
    """`stack[depth]` holds the query's first `depth` parts merged, and the last stack entry serves as the tile."""
    size = factors.shape[2]
    tile = stack[-1]
    for query in range(replicate.size):
        depth = 0
        # The previous query's stack is valid up to the first part on which the two differ.
        is_reusable = query > 0 and replicate[query] == replicate[query - 1]
        for part in order:
            is_reusable = is_reusable and mask[query, part] == mask[query - 1, part]
            if not mask[query, part]:
                continue
            depth += 1
            if not is_reusable:
                for column in range(size):
                    for row in range(size):
                        stack[depth, column, row] = stack[depth - 1, column, row]
                        tile[column, row] = factors[replicate[query], part, column, row]
                _absorb_tile(stack[depth], tile, size)
        for column in range(size):
            for row in range(size):
                merged[query, column, row] = stack[depth, column, row]


def merge_r_factors(factors: Floats, replicate: Ints, mask: Mask) -> Floats:
    """`(query, column, row)`: for each query q, the R factor of the union of `factors[replicate[q], mask[q]]`.

    `factors` is `(replicate, part, column, row)` and `mask` is `(query, part)`. Consecutive queries
    share the work on the parts that they agree on.
    """
    part_count, size = factors.shape[1:3]
    merged = np.empty((len(replicate), size, size))
    stable_first = count_changes(mask).argsort(kind="stable")
    stack = np.zeros((part_count + 2, size, size))
    _merge_parts(merged, factors, replicate, np.ascontiguousarray(mask), stable_first, stack)
    return merged


def merge_r_factors_per_replicate(factors: Floats, mask: Mask) -> Floats:
    """`(replicate, choice, column, row)`: merge for every replicate and row of `mask`, `(choice, part)`."""
    replicate_count, part_count, size, _ = factors.shape
    if mask.shape == (part_count, part_count) and (mask == np.eye(part_count, dtype=bool)).all():
        return factors  # each part is selected alone
    replicate = np.arange(replicate_count).repeat(len(mask))
    mask_by_query = mask[None].repeat(replicate_count, axis=0).reshape(len(replicate), part_count)
    return merge_r_factors(factors, replicate, mask_by_query).reshape(replicate_count, -1, size, size)
