"""Draw a subsample of a long table in one pass, before the regimes' sizes are known.

Each row gets a *key* between 0 and 1, which is a hash of its values, so the order of rows and columns has no effect.
The subsample holds the rows whose key is below their regime's sampling rate. Rates only decrease as rows arrive.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.numerics.kernel import kernel

SUBSAMPLE_SIZE = 100_000
"""A table of up to this many rows is used whole. From a longer one, about this many are drawn uniformly."""
_TOTAL_REGIME_QUOTA = 100_000
"""Divided equally among the regimes as their minimum sizes, so that a small regime is oversampled."""
_MIN_REGIME_QUOTA, _MAX_REGIME_QUOTA = 1_000, 50_000
_MAX_DUPLICATES = 3
"""Identical rows have one key, and so are drawn together. With more duplicates than this, each gets its own key."""
_MAX_GROWTH = 1.5
"""The factor by which the stored rows may grow before they are filtered at the latest rates."""
_SPLITMIX64_INCREMENT = 0x9E3779B97F4A7C15


def compute_sampling_rates(counts: Ints) -> Floats:
    """`(regime,)`, from the number of observations in each."""
    quota = np.clip(_TOTAL_REGIME_QUOTA / len(counts), _MIN_REGIME_QUOTA, _MAX_REGIME_QUOTA)
    return np.minimum(np.maximum(SUBSAMPLE_SIZE / max(int(counts.sum()), 1), quota / np.maximum(counts, 1)), 1.0)


class Subsample(NamedTuple):
    values: Floats
    """`(variable, row)`."""
    codes: Ints
    """`(row,)`: the index of each row's regime."""
    keys: Floats
    """`(row,)`: uniform between 0 and 1."""

    def select(self, row_indices: Ints) -> Subsample:
        return Subsample._make(array.take(row_indices, axis=-1) for array in self)


class Subsampler:
    """Accumulates a subsample from the blocks of rows that are passed to `add`."""

    def __init__(self, variables: Sequence[str]) -> None:
        self._hash_order = np.argsort(variables)
        self._parts: list[Subsample] = []
        self._filtered_row_count = SUBSAMPLE_SIZE
        self._duplicate_counts: dict[np.uint64, np.uint64] | None = None
        """How often each hash has occurred, if the first block has many duplicates."""

    def compute_hashes(self, values: Floats) -> Ints:
        """`(row,)`, from `(variable, row)`. This method is thread-safe."""
        hashes = np.zeros(values.shape[1], np.uint64)
        _accumulate_hashes(hashes, values, self._hash_order)
        return pd.util.hash_array(hashes)

    def add(self, values: Floats, codes: Ints, hashes: Ints, rates: Floats) -> None:
        """None of the `rates`, `(regime,)`, may exceed its value for an earlier block."""
        if not self._parts and np.unique(hashes, return_counts=True)[1].max(initial=0) > _MAX_DUPLICATES:
            self._duplicate_counts = numba.typed.Dict.empty(numba.uint64, numba.uint64)
        if self._duplicate_counts is not None:
            _distinguish_duplicates(hashes, self._duplicate_counts)
            hashes = pd.util.hash_array(hashes)
        keys = (hashes >> np.uint64(11)).view(np.int64) * 2.0**-53
        row_indices = np.flatnonzero(keys < rates.take(codes))
        self._parts.append(Subsample(values[:, row_indices], codes[row_indices], keys[row_indices]))
        if self._count_rows() > _MAX_GROWTH * self._filtered_row_count:
            self._filter_rows(rates)

    def get_subsample(self, rates: Floats) -> Subsample:
        """The subsample at the final `rates`, sorted by key so that it does not depend on the table's row order."""
        self._filter_rows(rates)
        subsample = Subsample._make(np.concatenate(arrays, axis=-1) for arrays in zip(*self._parts, strict=True))
        return subsample.select(subsample.keys.argsort())

    def _count_rows(self) -> int:
        return sum(len(part.codes) for part in self._parts)

    def _filter_rows(self, rates: Floats) -> None:
        for index, part in enumerate(self._parts):
            self._parts[index] = part.select(np.flatnonzero(part.keys < rates[part.codes]))
        self._filtered_row_count = max(self._count_rows(), SUBSAMPLE_SIZE)


def draw_systematic_sample(values: Floats, max_row_count: int) -> Ints:
    """Row indices of `values`, `(variable, row)`, evenly spaced by the rank of the rows' standardized sums.

    The selected rows do not depend on the row order.
    """
    row_count = values.shape[1]
    if row_count <= max_row_count:
        return np.arange(row_count)
    scales = values.std(axis=1, keepdims=True)
    order = (values / np.where(scales > 0, scales, np.inf)).sum(axis=0).argsort()
    return np.sort(order[((np.arange(max_row_count) + 0.5) * row_count / max_row_count).astype(int)])


@kernel
def _accumulate_hashes(hashes: Ints, values: Floats, variables: Ints) -> None:
    for variable in variables:
        for row in range(values.shape[1]):
            # Single precision, so that losing the last digit in a saved file does not change the hash.
            bits = np.float32(values[variable, row]).view(np.uint32)
            mixed = (hashes[row] + np.uint64(bits)) * np.uint64(_SPLITMIX64_INCREMENT)
            hashes[row] = mixed ^ (mixed >> np.uint64(29))


@kernel
def _distinguish_duplicates(hashes: Ints, counts: dict[np.uint64, np.uint64]) -> None:
    """Add k to the hash of a row's k-th duplicate."""
    for row in range(hashes.size):
        count = counts.get(hashes[row], np.uint64(0))
        counts[hashes[row]] = count + np.uint64(1)
        hashes[row] += count
