"""Covariates as bin codes, so that every function of one covariate is a short lookup table."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import inline, kernel

MAX_BINS = 256
CONSTANT, LINEAR = 0, 1
"""Indices of smooth functions. The others are the square, the normal score, a bell curve and the rank."""
SMOOTH_FUNCTION_COUNT = 6
TABLE_COUNT = SMOOTH_FUNCTION_COUNT + 2
_TAIL_BIN_FRACTION = 0.4
"""The fraction of the bins that are evenly spaced in normal scores, and not in ranks. They resolve the tails."""
_MIN_OBSERVATIONS_PER_LEVEL = 10
"""With fewer on average, a subset of levels could fit noise."""


class Features(NamedTuple):
    """Binned covariates. Feature 0 is a constant, whose product with a parent term is that term itself."""

    codes: Ints
    """`(feature, observation)`: bins, in the order of the values."""
    bin_counts: Ints
    """`(feature,)`."""
    tables: Floats
    """`(feature, table, bin)`: the smooth functions. `scoring` fills the last two with subsets of discrete levels."""
    is_discrete: Mask
    """`(feature,)`: whether each bin is one value. Their order may then mean nothing, as with the codes of sites."""

    @classmethod
    def allocate(cls, feature_count: int, observation_count: int) -> Features:
        """Only the constant is filled."""
        codes = np.empty((feature_count, observation_count), np.uint8)
        tables = np.empty((feature_count, TABLE_COUNT, MAX_BINS))
        codes[0], tables[0, :, 0] = 0, 1.0
        return cls(codes, np.ones(feature_count, np.int64), tables, np.zeros(feature_count, bool))

    def fill(self, start: int, columns: Floats) -> Floats:
        """Bin `columns`, `(column, observation)`, as the features from `start`. The bins do not depend on units.

        Returns the features' standardized values, with the shape of `columns`, in single precision.
        """
        linear, ordered = np.empty(columns.shape, np.float32), columns.copy()
        ordered.sort()
        _fill_features(self, start, columns, ordered, linear, *_get_rank_tables(columns.shape[1]))
        return linear


@lru_cache(maxsize=16)
def _get_rank_tables(observation_count: int) -> tuple[Mask, Floats]:
    """Whether a bin starts at each rank; and the normal scores at 4,096 evenly spaced ranks."""
    bin_count = min(int(4 * observation_count**0.5), MAX_BINS)
    grid = np.linspace(-1, 1, 1001)
    ranks = ndtr(grid * -ndtri(0.5 / observation_count))
    spacing = (1 - _TAIL_BIN_FRACTION) * ranks + _TAIL_BIN_FRACTION * (grid + 1) / 2
    starts = np.interp(np.arange(1, bin_count) / bin_count, spacing, ranks) * observation_count
    is_start = np.zeros(observation_count + 1, bool)
    is_start[starts.round().astype(int)] = True
    return is_start, ndtri((np.arange(4096) + 0.5) / 4096)


@inline
def _assign_bins(values: Floats, minima: Floats, bin_count: int, codes: Ints) -> None:
    """Each value's bin is the last whose minimum does not exceed it. A branch-free binary search."""
    for index in range(bin_count, MAX_BINS):
        minima[index] = np.inf
    for row in range(codes.size):
        prefix = np.uint64(0)
        for level in range(7, -1, -1):
            prefix += prefix
            prefix += np.uint64(minima[(prefix + np.uint64(1)) << np.uint64(level)] <= values[row])
        codes[row] = prefix


@kernel
def _fill_features(
    features: Features,
    start: int,
    columns: Floats,
    ordered: Floats,
    linear: Floats,
    is_start: Mask,
    normal_scores: Floats,
) -> None:
    """`ordered` has each row of `columns` sorted, which is three times as fast as finding its order."""
    count, max_bins = columns.shape[1], 1
    for rank in range(1, count):
        max_bins += is_start[rank]
    minima = np.empty(MAX_BINS)
    for column in range(columns.shape[0]):
        feature = start + column
        values, functions, codes = ordered[column], features.tables[feature], features.codes[feature]
        # Values that differ only by rounding are tied, so that a fitted index has no more levels than its terms.
        tolerance = 1e-11 * (values[-1] - values[0])
        total, variance, level_count = values[0], 0.0, 1
        for rank in range(count - 1):
            total += values[rank + 1]
            level_count += values[rank + 1] - values[rank] > tolerance
        mean = total / count
        for rank in range(count):
            variance += (values[rank] - mean) ** 2
        variance /= count
        # The constant's table holds the bins' sizes at first.
        last_bin, first_rank, deviation, is_pending = 0, 0, 0.0, False
        for rank in range(1, count + 1):
            deviation += values[rank - 1] - mean
            is_pending |= is_start[rank] or level_count <= max_bins
            if rank == count or (is_pending and values[rank] - values[rank - 1] > tolerance):
                minima[last_bin] = values[first_rank]
                functions[CONSTANT, last_bin], functions[LINEAR, last_bin] = rank - first_rank, deviation
                last_bin, first_rank, deviation, is_pending = last_bin + (rank < count), rank, 0.0, False
        _assign_bins(columns[column], minima, last_bin + 1, codes)
        features.bin_counts[feature] = last_bin + 1
        features.is_discrete[feature] = 2 < level_count <= min(max_bins, count // _MIN_OBSERVATIONS_PER_LEVEL)
        preceding = 0.0
        for index in range(last_bin + 1):
            size = functions[CONSTANT, index]
            value = functions[LINEAR, index] / (size * variance**0.5) if last_bin else 0.0
            quantile = (preceding + size / 2) / count
            score = normal_scores[int(quantile * normal_scores.size)]
            preceding += size
            # Each function is roughly centered, so that its product with a parent is nearly orthogonal to the parent.
            functions[CONSTANT, index], functions[LINEAR, index] = 1.0, value
            functions[2, index], functions[3, index] = value * value - 1, score
            functions[4, index], functions[5, index] = np.exp(-score * score / 2) - 0.5**0.5, 3 * (quantile - 0.5)
        # Padding makes equal tables equal as bytes.
        for index in range(last_bin + 1, MAX_BINS):
            functions[LINEAR, index] = 0.0
        for row in range(count):
            linear[column, row] = functions[LINEAR, codes[row]]
