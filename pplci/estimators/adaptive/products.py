"""Score the products of all pairs of covariates at once, since a pair may matter although neither has a main effect."""

import math

import numpy as np

from pplci.arrays import Floats
from pplci.numerics.kernel import kernel

_TILE_ROWS = 1024
_MAX_IMBALANCE_STATISTIC = 8.0
"""The most that a product's imbalance adds to its statistic in the outcome equation."""


def score_products(linear: Floats, weights: Floats, residuals: Floats, cause: Floats, row_scale: Floats) -> Floats:
    """`(3, covariate)`: the largest approximate squared t statistic of each covariate's products with another.

    The rows are for imbalance, for the outcome equation with an allowance for imbalance, and for the outcome equation
    as a modifier of `cause`. `linear` is `(covariate, observation)`, standardized and in single precision. The others
    are `(observation,)`, as in `GrowingRegression`.
    """
    count = len(linear)
    scores, sums, tile = np.zeros((3, count)), np.zeros((count, count, 4)), np.empty((3, _TILE_ROWS), np.float32)
    _fill_product_scores(scores, linear, (weights, residuals, cause, row_scale), sums, tile)
    return scores


@kernel
def _fill_product_scores(
    scores: Floats, linear: Floats, columns: tuple[Floats, ...], sums: Floats, tile: Floats
) -> None:
    (weights, residuals, cause, row_scale), (count, row_count) = columns, linear.shape
    weight_squares = residual_squares = modifier_squares = 0.0
    for row in range(row_count):
        weight, residual = weights[row] * row_scale[row], residuals[row] * row_scale[row]
        weight_squares, residual_squares = weight_squares + weight * weight, residual_squares + residual * residual
        modifier_squares += residual * residual * cause[row] * cause[row]
    # At norm 1, no value overflows in single precision.
    weight_scale, residual_scale = 1 / math.sqrt(weight_squares + 1e-300), 1 / math.sqrt(residual_squares + 1e-300)
    modifier_scale = 1 / math.sqrt(modifier_squares + 1e-300)
    for start in range(0, row_count, _TILE_ROWS):
        stop = min(start + _TILE_ROWS, row_count)
        for row in range(start, stop):
            tile[0, row - start] = weights[row] * row_scale[row] * weight_scale
            tile[1, row - start] = residuals[row] * row_scale[row] * residual_scale
            tile[2, row - start] = residuals[row] * row_scale[row] * cause[row] * modifier_scale
        for first in range(count):
            for second in range(first):
                a, b = linear[first, start:stop], linear[second, start:stop]
                imbalance = outcome = modifier = norm = np.float32(0)
                for row in range(a.size):
                    product = a[row] * b[row]
                    imbalance, outcome = imbalance + product * tile[0, row], outcome + product * tile[1, row]
                    modifier, norm = modifier + product * tile[2, row], norm + product * product
                for index, value in enumerate((imbalance, outcome, modifier, norm)):
                    sums[first, second, index] += value
    for first in range(count):
        for second in range(first):
            own = sums[first, second]
            scale = row_count / (own[3] + 1e-9)
            balance = own[0] * own[0] * scale
            statistics = (
                balance,
                own[1] * own[1] * scale + min(balance, _MAX_IMBALANCE_STATISTIC),
                own[2] * own[2] * scale,
            )
            for index, statistic in enumerate(statistics):
                scores[index, first] = max(scores[index, first], statistic)
                scores[index, second] = max(scores[index, second], statistic)
