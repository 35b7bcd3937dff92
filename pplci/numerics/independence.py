"""Hansen's J test that a regression's residual is independent of its regressors, on bounded functions of both.

Each regressor enters through its own residual on the other regressors. That is nearer to a single error
term than the regressor is, and so further from normal. docs/mathematics.md derives the statistic.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from pplci.arrays import Floats, Ints, split_into_slices
from pplci.numerics.kernel import kernel
from pplci.numerics.least_squares import OrthonormalBasis, invert_with_ridge

_FUNCTION_COUNT = 3
"""Of a residual u, in mean absolute deviations: u clipped, u w and w, where w = 1 / (1 + `_CURVATURE` u^2)."""
_CLIP, _CURVATURE = 4.0, 0.5
_RIDGE = 1e-3
"""Added to each function's variance. A residual with few values has fewer than three, and the rest are damped."""
_REFERENCE_VARIANCE, _RIDGE_POWER = 3.0, 5
"""A response's ridge grows by regressors / rows times (u's variance / 3)^5. That variance is 1.6 for normal errors,
and 3 for lognormal. Where it is far more, errors in the fit blur a narrow peak. The power is from the audit."""
_EXACT_FIT_TOLERANCE = 1e-7
"""A residual that is smaller than this fraction of its variable is rounding error, and is not tested."""
_ELEMENTS_PER_CHUNK = 1 << 18
"""The functions of one chunk of regressions stay in cache."""


class StandardizedSample(NamedTuple):
    values: Floats
    """`(replicate, variable, row)`: residuals on the intercept and `covariate_basis`, at variance 1 unless constant."""
    correlations: Floats
    """`(replicate, variable, variable)`."""
    covariate_basis: OrthonormalBasis | None
    """The terms that every regression includes, or None for the intercept alone."""
    df: int
    """The number of observations, minus the rank of those terms."""

    @classmethod
    def from_values(cls, values: Floats, covariate_basis: OrthonormalBasis | None) -> StandardizedSample:
        centered = values - values[:, :, :1]  # A constant is then exactly 0.
        centered -= centered.mean(axis=2, keepdims=True)
        residuals = centered if covariate_basis is None else covariate_basis.compute_residuals(centered)
        standard_deviation = residuals.std(axis=2, keepdims=True)
        has_variance = standard_deviation > _EXACT_FIT_TOLERANCE * centered.std(axis=2, keepdims=True)
        residuals /= np.where(has_variance, standard_deviation, np.inf)
        row_count = values.shape[2]
        rank = 1 if covariate_basis is None else int(covariate_basis.rank[0])
        correlations = residuals @ residuals.swapaxes(1, 2) / row_count
        return cls(np.ascontiguousarray(residuals), correlations, covariate_basis, row_count - rank)


def compute_independence_scores(
    sample: StandardizedSample, replicate: Ints, regressors: Ints, responses: Ints
) -> Floats:
    """`(regression, response)`: -2 log p, which is a chi-square with 2 degrees of freedom under independence.

    `replicate` is `(regression,)`. The others list variables, `(regression, regressor or response)`.
    """
    regressor_count, row_count = regressors.shape[1], sample.values.shape[2]
    variables = np.hstack((regressors, responses))
    weights = _compute_residual_weights(sample, replicate, variables, regressor_count)
    width = _FUNCTION_COUNT * variables.shape[1] + regressor_count
    products = np.empty((len(variables), width, width))
    slopes, variances = np.empty((*variables.shape, _FUNCTION_COUNT)), np.empty(variables.shape)
    spans = split_into_slices(len(variables), max(_ELEMENTS_PER_CHUNK // (width * row_count), 1))
    buffer, scratch = np.empty((spans[0].stop, width, row_count)), np.empty(row_count)
    for span in spans:
        functions = buffer[: span.stop - span.start]
        residuals = _Residuals(sample.values, replicate[span], variables[span], weights[span])
        _fill_functions(functions, slopes[span], variances[span], residuals, scratch)
        if sample.covariate_basis is not None:
            functions = sample.covariate_basis.compute_residuals(functions)
        np.matmul(functions, functions.swapaxes(1, 2), out=products[span])
    peakedness = (variances[:, regressor_count:] / _REFERENCE_VARIANCE) ** _RIDGE_POWER
    ridges = _RIDGE + regressor_count / sample.df * peakedness
    r_squared = _sum_squared_correlations(products / row_count, slopes[:, regressor_count:], ridges, regressor_count)
    statistic = (sample.df - regressor_count) * r_squared
    return _compute_chi2_score(statistic, (_FUNCTION_COUNT**2 - 1) * regressor_count)


def _compute_residual_weights(
    sample: StandardizedSample, replicate: Ints, variables: Ints, regressor_count: int
) -> Floats:
    """`(regression, residual, variable)`: of the regressors on each other, and of the other variables on them."""
    regressors = variables[:, :regressor_count]
    correlations = sample.correlations[replicate[:, None, None], regressors[:, :, None], variables[:, None]]
    precision = invert_with_ridge(correlations[:, :, :regressor_count])
    weights = np.tile(np.eye(variables.shape[1]), (len(variables), 1, 1))
    weights[:, :regressor_count, :regressor_count] = precision / precision.diagonal(axis1=1, axis2=2)[:, :, None]
    weights[:, regressor_count:, :regressor_count] = -(precision @ correlations[:, :, regressor_count:]).swapaxes(1, 2)
    return weights


class _Residuals(NamedTuple):
    """Each is a weighted sum of one replicate's listed variables."""

    values: Floats
    replicate: Ints
    variables: Ints
    weights: Floats


@kernel
def _fill_functions(
    functions: Floats, slopes: Floats, variances: Floats, residuals: _Residuals, residual: Floats
) -> None:
    """`functions` gets each u's centered functions, and then the regressors. `slopes` gets their mean derivatives."""
    values, replicate, variables, weights = residuals
    column_count, row_count = variables.shape[1], residual.size
    for item in range(variables.shape[0]):
        for column in range(column_count):
            for row in range(row_count):
                residual[row] = 0.0
            for source in range(column_count):
                weight, column_values = weights[item, column, source], values[replicate[item], variables[item, source]]
                if weight != 0:
                    for row in range(row_count):
                        residual[row] += weight * column_values[row]
            deviation = squares = 0.0
            for row in range(row_count):
                deviation += abs(residual[row])
                squares += residual[row] * residual[row]
            scale = row_count / deviation if deviation > _EXACT_FIT_TOLERANCE * row_count else 0.0

            first = _FUNCTION_COUNT * column
            clipped, odd, even = functions[item, first], functions[item, first + 1], functions[item, first + 2]
            clipped_sum = odd_sum = even_sum = clipped_slope = odd_slope = even_slope = 0.0
            for row in range(row_count):
                u = scale * residual[row]
                w, bounded = 1 / (1 + _CURVATURE * u * u), min(max(u, -_CLIP), _CLIP)
                clipped[row], odd[row], even[row] = bounded, u * w, w
                clipped_sum, odd_sum, even_sum = clipped_sum + bounded, odd_sum + u * w, even_sum + w
                clipped_slope += 1.0 if bounded == u else 0.0
                odd_slope += w * (2 * w - 1)
                even_slope -= 2 * _CURVATURE * u * w * w
            for row in range(row_count):
                clipped[row] -= clipped_sum / row_count
                odd[row] -= odd_sum / row_count
                even[row] -= even_sum / row_count
            slopes[item, column, 0], slopes[item, column, 1] = clipped_slope / row_count, odd_slope / row_count
            slopes[item, column, 2] = even_slope / row_count
            variances[item, column] = scale * scale * squares / row_count
        for column in range(functions.shape[1] - _FUNCTION_COUNT * column_count):
            regressor = functions[item, _FUNCTION_COUNT * column_count + column]
            column_values = values[replicate[item], variables[item, column]]
            for row in range(row_count):
                regressor[row] = column_values[row]


def _sum_squared_correlations(covariances: Floats, slopes: Floats, ridges: Floats, regressor_count: int) -> Floats:
    """`(regression, response)`: summed between the two sides' functions, minus the part that the fit could explain."""
    batch_size, response_count, _ = slopes.shape
    width = _FUNCTION_COUNT * regressor_count
    indices = width + np.arange(response_count * _FUNCTION_COUNT).reshape(response_count, _FUNCTION_COUNT)
    regressor_whitening = _compute_whitening_matrix(covariances[:, :width, :width], np.array(_RIDGE))
    response_whitening = _compute_whitening_matrix(covariances[:, indices[:, :, None], indices[:, None]], ridges)
    correlations = response_whitening @ covariances[:, indices, :width] @ regressor_whitening.swapaxes(1, 2)[:, None]

    # An error in the coefficients moves each function by its mean derivative, times a sum of the regressors.
    linear, _ = np.linalg.qr(regressor_whitening @ covariances[:, :width, -regressor_count:])
    sensitivity = (response_whitening @ slopes[..., None]).reshape(batch_size, response_count, 1, _FUNCTION_COUNT)
    sensitivity /= np.linalg.norm(sensitivity, axis=3, keepdims=True)
    fitted = sensitivity @ correlations @ linear[:, None]
    return np.maximum((correlations**2).sum(axis=(2, 3)) - (fitted**2).sum(axis=(2, 3)), 0.0)


def _compute_whitening_matrix(covariances: Floats, ridges: Floats) -> Floats:
    return np.linalg.inv(np.linalg.cholesky(covariances + ridges[..., None, None] * np.eye(covariances.shape[-1])))


def _compute_chi2_score(statistic: Floats, df: int) -> Floats:
    """-2 log p, by Wilson and Hilferty's cube root, which stays finite for any `statistic`."""
    variance = 2 / (9 * df)
    return -2 * log_ndtr((1 - variance - np.cbrt(statistic / df)) / np.sqrt(variance))
