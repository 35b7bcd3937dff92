"""Whether a response is nonlinear in a numeric cause, so that its average slope depends on the observed values."""

import numpy as np
from scipy.special import fdtrc, fdtri

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, compute_spline_columns
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.estimators.adaptive.search import OutcomeModel
from pplci.numerics.kernel import kernel
from pplci.numerics.sandwich import LEVERAGE_TOLERANCE, compute_sandwich_covariance

_SIGNIFICANCE_LEVEL = 0.01


def find_nonlinear_responses(
    regression: GrowingRegression, model: OutcomeModel, is_fitted: Mask, clusters: Ints | None
) -> Mask:
    """`(response,)`: where a score test finds that the outcome model needs a spline in the cause."""
    cause, vectors = regression.cause_basis.columns[LINEAR_CAUSE], regression.vectors[: model.size]
    columns = compute_spline_columns(cause, cause[is_fitted]) * regression.row_scale
    directions, is_nonlinear = regression.base.absorb_fixed_effects(columns), np.zeros(len(model.residuals), bool)
    directions = directions[
        : _orthonormalize_columns(directions, vectors, LEVERAGE_TOLERANCE * np.vecdot(columns, columns))
    ]
    if not len(directions) or model.df <= len(columns):
        return is_nonlinear
    scores, df = model.residuals @ directions.T, model.df - len(directions)
    explained = np.vecdot(scores, scores)
    unexplained = np.vecdot(model.residuals, model.residuals) - explained
    # Usually not even the classical test is significant.
    if (explained * df < fdtri(len(directions), df, 1 - _SIGNIFICANCE_LEVEL) * len(directions) * unexplained).all():
        return is_nonlinear
    residuals = model.residuals - scores @ directions

    # As in the search, the largest of the classical and the sandwich variances. The last is rounding error.
    influence = residuals[:, None] * (directions / np.maximum(1 - model.leverage - directions**2, 0.1))
    sandwich = compute_sandwich_covariance(influence, clusters)
    variance = np.maximum(np.vecdot(residuals, residuals) * len(directions) / df, sandwich.variances.sum(axis=1))
    variance += 1e-20 * np.vecdot(regression.responses, regression.responses) + np.finfo(float).tiny
    df = max(min(df, sandwich.root.shape[-1] - 1), 1)
    return fdtrc(len(directions), df, explained / variance) < _SIGNIFICANCE_LEVEL


@kernel
def _orthonormalize_columns(columns: Floats, vectors: Floats, min_squared_norms: Floats) -> int:
    """Gram-Schmidt, in place, on the orthonormal `vectors` too. Returns how many columns remain, which come first."""
    count = 0
    for index in range(len(columns)):
        column = columns[index]
        for earlier in range(len(vectors) + count):
            vector, coordinate = vectors[earlier] if earlier < len(vectors) else columns[earlier - len(vectors)], 0.0
            for row in range(column.size):
                coordinate += column[row] * vector[row]
            for row in range(column.size):
                column[row] -= coordinate * vector[row]
        squared_norm = 0.0
        for row in range(column.size):
            squared_norm += column[row] * column[row]
        if squared_norm > min_squared_norms[index]:
            scale = squared_norm**-0.5
            for row in range(column.size):
                columns[count, row] = column[row] * scale
            count += 1
    return count
