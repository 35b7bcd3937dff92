"""The nonlinear covariate terms of a screen: a quadratic spline in each numeric covariate, and one squared index.

The general estimator selects terms for each outcome, which a million pairs cannot afford. These terms are the same for
every outcome, and no budget of rows removes any.

The *index* of a cause is its linear discriminant: the combination of covariates in which its treated rows differ from
the controls. A difference in means unbalances the covariates' pairwise products only along the square of that index,
so that one term replaces them all.
"""

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.data.covariates import CovariateMatrix

SPLINE_TERM_COUNT = 3
"""For each covariate, in addition to its linear term."""
_QUARTILES = (0.25, 0.5, 0.75)


def find_spline_columns(covariates: CovariateMatrix) -> Mask:
    """`(column,)`: the expandable dense columns that have more than two distinct values."""
    values = covariates.dense
    is_interior = (values > values.min(axis=1, keepdims=True)) & (values < values.max(axis=1, keepdims=True))
    return covariates.is_expandable & is_interior.any(axis=1)


def build_spline_terms(values: Floats, reference: Floats) -> Floats:
    """`(term, row)`: each covariate's square, and its squared excess beyond each outer quartile of `reference`.

    `values` is `(covariate, row)`, and `reference` is `(covariate, reference row)`.
    """
    if not len(values):
        return values
    lower, median, upper = np.quantile(reference, _QUARTILES, axis=1, keepdims=True)
    return np.concatenate((values - median, np.minimum(values - lower, 0), np.maximum(values - upper, 0))) ** 2


def compute_index_coefficients(differences: Floats, reference: Floats) -> Floats:
    """`(cause, column)`, from the `differences` in covariate means, of the same shape.

    `reference`, `(column, reference row)`, must be centered. A column that is constant in it gets the coefficient 0.
    """
    scale = np.where(np.ptp(reference, axis=1) > 0, np.linalg.norm(reference, axis=1), np.inf)
    standardized = reference / scale[:, None]
    return (differences / scale) @ np.linalg.pinv(standardized @ standardized.T, 1e-10, hermitian=True) / scale
