"""Score tests of a linear regression that keep their level under heavy tails and heteroskedasticity.

Residuals are clipped (a Huber score), so that a few outliers can neither cause a rejection nor mask a departure.
The first axis of every array is the batch of replicates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.dependence import DesignEffect
from pplci.numerics.clipping import clip_outliers, scale_by_mean_deviation
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.r_factor import compute_r_factors

MIN_OBSERVATIONS = 10
"""In a tested regime, and beyond what a fit needs. With fewer, the tails of the null distributions are inaccurate."""
MAX_INTERACTION_PARENTS = 12
"""With more parents, their products are too many to test one by one. Powers of the fitted value replace them."""
COLLINEARITY_TOLERANCE = 1e-10
"""A column whose residual has less than this proportion of its sum of squares lies in the span of the terms."""
_MOMENT_CLIP_THRESHOLD = 4.0
"""Skewness shows further in the tails, so it is clipped later."""
_TILE_ELEMENTS, _MIN_TILE_ROWS = 32_768, 256
_NON_NORMAL_Z = 4.0
"""Errors are not normal if their skewness or kurtosis is this many standard errors from a normal's."""
_MAX_DISCRETE_VALUES, _MAX_DISCRETE_FRACTION = 10, 0.25
"""A variable with at most so many distinct values, in number and as a fraction of the observations, is discrete."""


class ScoreTest(NamedTuple):
    pvalue: Floats
    size: Floats
    """The proportion of the clipped residuals' variation that the tested term explains."""


class Normality(NamedTuple):
    """Of one variable's errors. Non-normality alone does not fail the model check. Both fields are `(batch,)`."""

    is_rejected: Mask
    kurtosis_z: Floats
    """The excess kurtosis, in a normal sample's standard errors."""

    @classmethod
    def create_empty(cls, shape: int | tuple[int, ...]) -> Normality:
        return cls(np.zeros(shape, bool), np.zeros(shape))


def assess_normality(response: Floats, residuals: Floats) -> Normality:
    """Both are `(batch, observation)`, and `residuals` have mean 0."""
    count, squares = residuals.shape[1], residuals * residuals
    variance = squares.sum(axis=1) / count
    variance[variance == 0] = np.inf
    skewness_z = np.vecdot(squares, residuals) / (count * variance**1.5) * np.sqrt(count / 6)
    kurtosis_z = (np.vecdot(squares, squares) / (count * variance**2) - 3) * np.sqrt(count / 24)
    distinct_count = 1 + np.count_nonzero(np.diff(np.sort(response, axis=1), axis=1), axis=1)
    is_discrete = distinct_count <= min(_MAX_DISCRETE_VALUES, _MAX_DISCRETE_FRACTION * count)
    return Normality((np.maximum(np.abs(skewness_z), np.abs(kurtosis_z)) > _NON_NORMAL_Z) | is_discrete, kurtosis_z)


def compute_moment_scores(residuals: Floats) -> Floats:
    """From `(batch, 1, observation)` to `(batch, 2, observation)`: each residual's clipped square and cube.

    An error in a fitted slope would correlate them with that parent. Subtracting their mean derivative times the
    residual cancels that, for any error distribution.
    """
    scaled = scale_by_mean_deviation(residuals)
    clipped = np.clip(scaled, -_MOMENT_CLIP_THRESHOLD, _MOMENT_CLIP_THRESHOLD)
    squares = clipped * clipped
    derivatives = np.concatenate((2 * clipped, 3 * squares), axis=1) * (clipped == scaled)
    return np.concatenate((squares, squares * clipped), axis=1) - derivatives.mean(axis=2, keepdims=True) * scaled


class ClippedRegression:
    """Responses, `(batch, response, observation)`, regressed on a basis that includes the constant."""

    def __init__(
        self, basis: OrthonormalBasis, responses: Floats, design_effect: DesignEffect, clip: bool = True
    ) -> None:
        self.basis, self.design_effect = basis, design_effect
        self.residuals = basis.compute_residuals(responses)
        self.scores = basis.compute_residuals(clip_outliers(self.residuals)) if clip else self.residuals
        self._df = np.maximum(responses.shape[2] - basis.rank, 2)[:, None]
        self._sum_of_squares = np.vecdot(self.scores, self.scores)

    def score_columns(self, columns: Floats) -> ScoreTest:
        """Test each of the `columns` as an added term. The fields are `(batch, response, column)`."""
        return self._score_added_terms(lambda tile: columns[:, :, tile], columns.shape[1])

    def score_products(self, factors: Floats, first: Sequence[int], second: Sequence[int]) -> ScoreTest:
        """`score_columns` for the products of the `first` and the `second` factors, without holding them all."""
        return self._score_added_terms(lambda tile: factors[:, first, tile] * factors[:, second, tile], len(first))

    def _score_added_terms(self, get_columns: Callable[[slice], Floats], column_count: int) -> ScoreTest:
        """Processes a tile of observations at a time, so that long columns stay in cache."""
        vectors, count = self.basis.vectors, self.scores.shape[2]
        tile_rows = max(_TILE_ELEMENTS // column_count, _MIN_TILE_ROWS)
        if self.basis.fixed_effect_codes is not None:
            tile_rows = count  # Absorbing a fixed effect needs all its observations.
        tiles, coordinates = split_into_slices(count, tile_rows), None
        if len(tiles) > 1:
            coordinates = np.sum([get_columns(tile) @ vectors[:, :, tile].swapaxes(1, 2) for tile in tiles], axis=0)
        total, robust_variance, partial_squares, raw_squares = np.zeros((4, *self.scores.shape[:2], column_count))
        for tile in tiles:
            columns, scores = get_columns(tile), self.scores[:, :, tile]
            residualized = self.basis._replace(vectors=vectors[:, :, tile]).compute_residuals(columns, coordinates)
            total += scores @ residualized.swapaxes(1, 2)
            np.square(residualized, out=residualized)
            robust_variance += scores**2 @ residualized.swapaxes(1, 2)
            partial_squares += residualized.sum(axis=2)[:, None]
            raw_squares += np.vecdot(columns, columns)[:, None]
        partial_squares = np.where(partial_squares > COLLINEARITY_TOLERANCE * raw_squares, partial_squares, np.inf)
        squares, df = self._sum_of_squares[:, :, None], self._df[:, :, None]
        explained = total**2 / partial_squares
        with np.errstate(all="ignore"):
            size = np.fmax(explained / squares, 0.0)  # For an exact fit, 0 / 0 counts as 0.
            # The larger of the homoskedastic and the heteroskedasticity-robust variance.
            variance = np.maximum(squares * np.maximum(1 - size, 0) / (df - 1), robust_variance / partial_squares)
            statistic = np.fmax(explained / variance, 0.0)
        return ScoreTest(self.design_effect.compute_pvalue(statistic, 1, df - 1), size)


class GroupComparison:
    """Tests of whether one response has the same distribution in each group as in the rest, by `(batch, group)`."""

    def __init__(self, fit: ClippedRegression, codes: Ints, group_count: int) -> None:
        scores, vectors, leverage = fit.scores[:, 0], fit.basis.vectors, fit.basis.leverage
        deviation = np.abs(scores) / np.sqrt(np.maximum(1 - leverage, COLLINEARITY_TOLERANCE))
        deviation -= deviation.mean(axis=1, keepdims=True)
        columns = np.concatenate((np.stack((scores, scores * np.sqrt(leverage), deviation), axis=1), vectors), axis=1)
        factors, self._counts = compute_r_factors(columns, np.zeros(columns.shape[:2]), codes, group_count)
        # (batch, group, column, column): the cross products of the constant and those columns.
        self._sums = factors @ factors.swapaxes(2, 3)
        self._sum_of_squares = np.maximum(self._sums[:, :, 1, 1].sum(axis=1, keepdims=True), 1e-300)
        self._design_effect = fit.design_effect
        self._df = np.maximum(len(codes) - fit.basis.rank, 1)[:, None]
        self._mean_deviation = np.maximum(np.abs(scores).mean(axis=1, keepdims=True), 1e-300)

    def _compute_variance(self, group_squares: Floats, group_weight: Floats | Ints) -> Floats:
        """The larger of the pooled variance and the group's own."""
        return np.maximum(self._sum_of_squares / self._df, group_squares / np.maximum(group_weight, 1e-300))

    def score_intercept(self) -> ScoreTest:
        sums, counts = self._sums, self._counts
        partial_squares = counts - (sums[:, :, 0, 4:] ** 2).sum(axis=2)
        is_estimable = partial_squares > COLLINEARITY_TOLERANCE * counts
        explained = sums[:, :, 0, 1] ** 2 / np.where(is_estimable, partial_squares, np.inf)
        statistic = explained / self._compute_variance(sums[:, :, 1, 1], counts)
        return ScoreTest(self._design_effect.compute_pvalue(statistic, 1, self._df), explained / self._sum_of_squares)

    def score_coefficients(self) -> ScoreTest:
        """The intercept and all the slopes jointly (a Chow test)."""
        eigenvalues, directions = np.linalg.eigh(self._sums[:, :, 4:, 4:])
        # A direction that lies entirely inside the group, or entirely outside, cannot be compared.
        information = eigenvalues * (1 - eigenvalues)
        is_comparable = information > np.sqrt(COLLINEARITY_TOLERANCE)
        projections = (self._sums[:, :, 1, None, 4:] @ directions)[:, :, 0]
        explained = (projections**2 / np.where(is_comparable, information, np.inf)).sum(axis=2)
        rank = np.maximum(is_comparable.sum(axis=2), 1)
        statistic = explained / rank / self._compute_variance(self._sums[:, :, 2, 2], eigenvalues.sum(axis=2))
        pvalue = self._design_effect.compute_pvalue(statistic, rank, self._df)
        return ScoreTest(pvalue, explained / self._sum_of_squares)

    def score_scale(self) -> ScoreTest:
        """Levene's test."""
        counts, total = np.maximum(self._counts, 1), self._counts.sum()
        sums, squares = self._sums[:, :, 0, 3], self._sums[:, :, 3, 3]
        pooled = np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)
        explained = sums**2 / np.maximum(counts * (1 - counts / total), 1e-300)
        variance = np.maximum(pooled / total, (squares - sums**2 / counts) / counts)
        pvalue = self._design_effect.compute_pvalue(explained / variance, 1, np.maximum(counts - 1, 1))
        return ScoreTest(pvalue, explained / pooled)

    def compute_mean_differences(self) -> Floats:
        """Each group's mean minus the rest's, in standard deviations."""
        counts, total = np.maximum(self._counts, 1), self._counts.sum()
        differences = self._sums[:, :, 0, 1] / np.maximum(counts * (1 - counts / total), 1)
        return differences / np.sqrt(self._sum_of_squares / total)

    def compute_scale_ratios(self) -> Floats:
        """Each group's mean absolute residual over the rest's."""
        sums, counts, total = self._sums[:, :, 0, 3], np.maximum(self._counts, 1), self._counts.sum()
        outside = self._mean_deviation - sums / np.maximum(total - counts, 1)
        return (self._mean_deviation + sums / counts) / np.maximum(outside, 1e-300)
