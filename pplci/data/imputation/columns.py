"""The columns of an imputation model: their current values, basis functions and support."""

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.context import Column

MAX_INDICATOR_LEVELS = 12
"""A category with more levels is a grouping: it enters other columns' models as a random intercept."""
_KNOT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_MIN_POINT_MASS = 0.05
"""The least frequency of a point mass, in a column that is otherwise continuous."""


class NumericColumn:
    """Basis function 0 is the z-score. The others are its square, its cube and linear splines."""

    linear_count = 1
    is_grouping = False

    def __init__(self, values: Floats) -> None:
        self.is_observed: Mask = ~np.isnan(values)
        self.missing_rows: Ints = np.flatnonzero(~self.is_observed)
        self.values: np.ndarray = values.copy()
        observed = values[self.is_observed]
        self.mean, self.standard_deviation = observed.mean(), observed.std()
        self.support, counts = np.unique(observed, return_counts=True)
        self._knots = np.unique(self.standardize(np.quantile(observed, _KNOT_QUANTILES)))
        self.basis_count = 3 + len(self._knots)
        self._is_integer = bool((self.support == np.round(self.support)).all())
        self._is_tied = np.median(counts) > 1
        self.bounds = _infer_bounds(self.support, counts)
        # In a column of counts every value is frequent, and none is a point mass beside a continuous part.
        is_frequent = counts > max(_MIN_POINT_MASS * len(observed), 10 * np.median(counts))
        self.point_masses = self.support[is_frequent & (counts[~is_frequent].sum() < 5 * len(counts))]
        self.is_continuous = len(self.support) > MAX_INDICATOR_LEVELS and int(counts.max()) < 0.2 * len(observed)
        self.is_continuous &= len(self.point_masses) == 0

    def standardize(self, values: Floats) -> Floats:
        return (values - self.mean) / self.standard_deviation

    def evaluate_basis(self, index: int, values: Floats) -> Floats:
        scores = self.standardize(values)
        if index == 0:
            return scores
        if index < 3:
            return scores * scores if index == 1 else scores * scores * scores
        return np.abs(scores - self._knots[index - 3])

    def round_to_support(self, values: Floats, rng: np.random.Generator) -> Floats:
        """Round at random and without bias: to an adjacent observed value if most are tied, or else to an integer."""
        values, uniforms = values.clip(*self.bounds), rng.random(values.shape)
        rounded = np.floor(values + uniforms) if self._is_integer else values
        if not self._is_tied:
            return rounded
        upper_indices = np.searchsorted(self.support, values).clip(1, len(self.support) - 1)
        lower, upper = self.support[upper_indices - 1], self.support[upper_indices]
        adjacent = np.where(uniforms * (upper - lower) < values - lower, upper, lower)
        return np.where((lower <= values) & (values <= upper), adjacent, rounded)

    def decode(self, values: Floats) -> Floats:
        return values


class DiscreteColumn:
    """A category, or a number with at most two values. `values` are indices into `levels`, by decreasing frequency.

    Basis function k is the centered indicator of level k + 1.
    """

    def __init__(self, values: np.ndarray, is_observed: Mask, is_cluster: bool = False) -> None:
        self.is_observed = is_observed
        self.missing_rows: Ints = np.flatnonzero(~is_observed)
        levels, codes, counts = np.unique(values[is_observed], return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.levels, self._frequencies = levels[order], counts[order] / counts.sum()
        self.values: np.ndarray = np.zeros(len(values), np.intp)
        self.values[is_observed] = np.argsort(order)[codes]
        self.is_cluster = is_cluster
        self.is_grouping = is_cluster or len(levels) > MAX_INDICATOR_LEVELS
        self.basis_count = self.linear_count = 0 if self.is_grouping else len(levels) - 1

    def evaluate_basis(self, index: int, values: Ints) -> Floats:
        return (values == index + 1) - self._frequencies[index + 1]

    def decode(self, values: Ints) -> Floats | Ints:
        return self.levels[values]


type ModelColumn = NumericColumn | DiscreteColumn


def encode_column(column: Column) -> ModelColumn:
    """`column` is numeric with NaN, or categorical."""
    if isinstance(column, pd.Categorical):
        return DiscreteColumn(column.codes, column.codes >= 0)
    values = np.asarray(column, float)
    is_observed = ~np.isnan(values)
    return NumericColumn(values) if len(np.unique(values[is_observed])) > 2 else DiscreteColumn(values, is_observed)


def _infer_bounds(support: Floats, counts: Ints) -> tuple[float, float]:
    """The observed extremes, on a short scale or where they are tied, and otherwise half the range beyond them.

    Signs and the unit interval are kept. The bound of a positive column is positive, so that its logarithm exists.
    """
    minimum, maximum = support[0], support[-1]
    has_floor, has_ceiling = (counts[[0, -1]] > 1) | (len(support) <= MAX_INDICATOR_LEVELS)
    has_ceiling |= maximum <= 0 or (minimum >= 0 and maximum <= 1)
    margin = (maximum - minimum) / 2
    lower = minimum - margin
    if minimum >= 0:
        lower = max(lower, np.ceil(minimum / 2) if minimum >= 1 else minimum / 2)
    return minimum if has_floor else lower, maximum if has_ceiling else maximum + margin
