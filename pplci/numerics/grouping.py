"""Group-wise operations on arrays: sorting, sums and the within transformation of fixed effects."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import kernel


class RowGroups(NamedTuple):
    """Group g has the row indices `rows[boundaries[g] : boundaries[g + 1]]`, in their original order."""

    rows: Ints
    """`(row,)`."""
    boundaries: Ints
    """`(group + 1,)`."""


def sort_rows_by_group(codes: Ints, group_count: int) -> RowGroups:
    """Sort the row indices by `codes`, which gives each row's group."""
    if group_count == 1:
        return RowGroups(np.arange(len(codes), dtype=np.uint64), np.array([0, len(codes)]))
    dtype: type[np.integer] = np.uint8 if group_count < 256 else np.uint16
    narrow_codes = codes.astype(dtype)  # NumPy radix-sorts narrow integers.
    offsets = np.zeros(group_count + 1, np.int64)
    np.bincount(narrow_codes, minlength=group_count).cumsum(out=offsets[1:])
    # Unsigned indices let numba omit its check for negative ones.
    return RowGroups(narrow_codes.argsort(kind="stable").view(np.uint64), offsets)


def sort_lexicographically(keys: Sequence[Floats] | Floats) -> Ints:
    """`np.lexsort`. Where the last key has no ties, an unstable sort of it is the same, and ten times as fast."""
    order = keys[-1].argsort()
    ordered = keys[-1][order]
    return order if (ordered[1:] > ordered[:-1]).all() else np.lexsort(keys)


def group_equal_rows(keys: Ints | Mask) -> Iterator[Ints]:
    """For each distinct row of `keys`, `(item, key)`, yield the indices of the items that have it."""
    if len(keys) < 2 or (keys == keys[0]).all():
        return iter([np.arange(len(keys))] if len(keys) else [])
    order = np.lexsort(keys.T)
    is_boundary = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    return iter(np.split(order, np.flatnonzero(is_boundary) + 1))


@kernel
def _accumulate_groups(sums: Floats, columns: Floats, codes: Ints) -> None:
    for column in range(columns.shape[0]):
        for row in range(codes.size):
            sums[column, codes[row]] += columns[column, row]


def sum_by_group(columns: Floats, codes: Ints, group_count: int | None = None) -> Floats:
    """Reduce `(..., row)` to `(..., group)`. By default, `group_count` is the maximum of `codes` plus 1."""
    group_count = int(codes.max()) + 1 if group_count is None else group_count
    flat_columns = np.ascontiguousarray(columns, float).reshape(-1, len(codes))
    sums = np.zeros((len(flat_columns), group_count))
    _accumulate_groups(sums, flat_columns, np.ascontiguousarray(codes, np.int64))
    return sums.reshape(*columns.shape[:-1], group_count)


def demean_by_group(columns: Floats, codes: Ints, row_scale: Floats | None = None) -> Floats:
    """Subtract group means from `(..., row)`. This absorbs fixed effects, at one cost for any number of groups.

    A column that is constant within every group becomes exactly 0. With `row_scale`, `(row,)`, the columns have been
    multiplied by it, and the means are weighted by its square.
    """
    sizes = np.bincount(codes, None if row_scale is None else row_scale**2)
    sums = sum_by_group(columns if row_scale is None else columns * row_scale, codes, len(sizes))
    demeaned = (sums / np.where(sizes > 0, sizes, 1)).take(codes, axis=-1)
    if row_scale is not None:
        demeaned *= row_scale
    np.subtract(columns, demeaned, out=demeaned)
    # Rounding leaves about 1e-16 of each value, which least squares would treat as an independent column.
    demeaned[np.vecdot(demeaned, demeaned) <= 1e-24 * np.vecdot(columns, columns)] = 0.0
    return demeaned


def merge_groupings(groupings: Sequence[Ints]) -> Ints:
    """Return `(row,)`: the finest grouping that keeps together the rows of each group in `groupings`, each `(row,)`."""
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    offsets = np.cumsum([0, *(int(codes.max()) + 1 for codes in groupings)])
    sources = np.tile(groupings[0], len(groupings))
    targets = np.concatenate([codes + offset for codes, offset in zip(groupings, offsets, strict=False)])
    adjacency = coo_array((np.ones(len(sources)), (sources, targets)), shape=(offsets[-1],) * 2)
    return np.unique(csgraph.connected_components(adjacency, directed=False)[1][groupings[0]], return_inverse=True)[1]
