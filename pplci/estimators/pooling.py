"""Rubin's rules: one `Estimate` from the estimates of several imputations."""

from collections.abc import Sequence

import numpy as np

from pplci.arrays import Floats
from pplci.estimators.estimate import Estimate

_SINGULARITY_TOLERANCE = 1e-8
"""Two coefficients are collinear if 1 minus their squared correlation is below this."""


def pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Pool one estimate for each imputation, with the degrees of freedom of Barnard and Rubin (1999).

    The responses of a regression share one `df`. It is that of the largest fraction of missing information among all
    linear combinations of a response with the last response, which are what an Anderson-Rubin set tests. A coefficient
    that any imputation leaves unidentified has infinite variance. The result has no influence values, except that a
    single estimate is returned unchanged.

    Examples
    --------
    >>> import numpy as np
    >>> ones = np.ones((2, 1, 1))
    >>> pooled = pool_estimates([Estimate(np.array([[slope]]), ones, ones, 100 * ones) for slope in (1.0, 2.0, 3.0)])
    >>> print(pooled.coefficient.item(), round(pooled.variance[0].item(), 3))
    2.0 2.333
    """
    count = len(estimates)
    if count == 1:
        return estimates[0]
    coefficients = np.array([estimate.coefficient for estimate in estimates])  # (imputation, batch, response)
    with np.errstate(all="ignore"):
        # Centering on the first imputation makes the deviations of identical estimates exactly 0.
        deviations = coefficients - coefficients[0]
        mean_deviation = deviations.mean(axis=0)
        deviations -= mean_deviation
        inflation_factor = (1 + 1 / count) / (count - 1)
        between_variance = inflation_factor * (deviations**2).sum(axis=0)
        between_covariance = inflation_factor * (deviations * deviations[..., -1:]).sum(axis=0)
        variance = np.mean([estimate.variance for estimate in estimates], axis=0) + between_variance
        covariance = np.mean([estimate.covariance for estimate in estimates], axis=0) + between_covariance
        variance = np.where(np.isnan(variance), np.inf, variance)
        missing_information = _compute_missing_information(between_variance, between_covariance, variance, covariance)
        complete_df = 1 / np.mean([1 / np.asarray(estimate.df, float) for estimate in estimates], axis=0)
        df = _compute_barnard_rubin_df(missing_information.max(axis=-1, keepdims=True), complete_df, count)
    return Estimate(coefficients[0] + mean_deviation, variance, covariance, df)


def _compute_missing_information(
    between_variance: Floats, between_covariance: Floats, variance: Floats, covariance: Floats
) -> Floats:
    """`(2, batch, response)`: the largest ratio of between-imputation to total variance, over linear combinations.

    That is the larger generalized eigenvalue of two 2 by 2 matrices, over a response and the last response.
    """
    ratio = np.nan_to_num(between_variance / variance, nan=0.0)
    scale = np.sqrt(variance * variance[..., -1:])
    correlation, cross_ratio = covariance / scale, between_covariance / scale
    determinant = 1 - correlation**2
    half_trace = (ratio + ratio[..., -1:]) / 2 - correlation * cross_ratio
    discriminant = half_trace**2 - determinant * (ratio * ratio[..., -1:] - cross_ratio**2)
    eigenvalue = (half_trace + np.sqrt(np.maximum(discriminant, 0))) / determinant
    return np.clip(np.where(determinant > _SINGULARITY_TOLERANCE, np.fmax(eigenvalue, ratio), ratio), 0, 1)


def _compute_barnard_rubin_df(missing_information: Floats, complete_df: Floats, count: int) -> Floats:
    """At least 1, unless `complete_df` is less. Where the imputations agree exactly, `complete_df` is kept."""
    observed_df = complete_df * (1 - 2 / (complete_df + 3)) * (1 - missing_information)
    df = np.fmax(1 / (missing_information**2 / (count - 1) + 1 / observed_df), 1)
    return np.where(missing_information > 0, np.minimum(df, complete_df), complete_df)
