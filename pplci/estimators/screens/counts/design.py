"""The terms of the count model, which all genes share."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix, Covariates
from pplci.estimators.screens.covariate_terms import find_spline_columns

_MIN_LIBRARY_CORRELATION = 0.9999
"""A covariate that correlates so with the library size, or with its logarithm, is the library size."""
_MIN_DEPTH_CORRELATION = 0.9
"""A covariate that correlates so measures depth, which the offset nearly accounts for, and it gets no square."""
_MAX_SQUARED_SCORE = 3.0
"""A covariate's square is constant beyond this many standard deviations, so that it does not extrapolate."""
_MIN_SIZE = 1e-3
"""In place of a library size of 0. Such a cell has no weight."""
_NULL_SPACE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class CountDesign:
    """A cell's log mean is its `offset`, plus the intercept of its level, plus a linear function of its `terms`."""

    offset: Floats
    """`(row,)`: the log library size, centered."""
    terms: Floats
    """`(row, term)`: the covariates and the squares of the numeric ones, centered on the controls."""
    levels: Ints
    """`(row,)`: the absorbed covariate's level among those that have controls, and otherwise 0."""
    is_comparable: Mask
    """`(row,)`: False where no control determines the mean, as in a batch without controls."""

    @classmethod
    def from_covariates(cls, covariates: CovariateMatrix, sizes: Floats, controls: Ints) -> CountDesign:
        """`sizes` is `(row,)`, and `controls` are row indices."""
        offset = np.log(np.maximum(sizes, _MIN_SIZE))
        # The offset adjusts for the library size. Within an arm, that varies with cell size, so a slope in it would
        # misjudge an arm that was sequenced less deeply.
        values = _reduce_skewness(covariates)
        correlations = np.maximum(_compute_correlations(values, sizes), _compute_correlations(values, offset))
        is_kept = correlations < _MIN_LIBRARY_CORRELATION
        values, has_square = values[is_kept], find_spline_columns(covariates) & (correlations < _MIN_DEPTH_CORRELATION)
        values -= values[:, controls].mean(axis=1, keepdims=True)
        is_binary = ((values == values.min(axis=1)[:, None]) | (values == values.max(axis=1)[:, None])).all(axis=1)
        values /= np.where(is_binary, np.ptp(values, axis=1), values.std(axis=1))[:, None]
        squares = values[has_square[is_kept]].clip(-_MAX_SQUARED_SCORE, _MAX_SQUARED_SCORE) ** 2 / 2
        terms = np.concatenate((values, squares - squares[:, controls].mean(axis=1, keepdims=True)))
        codes = np.zeros(len(sizes), int) if covariates.absorbed is None else covariates.absorbed
        has_controls = np.bincount(codes[controls], minlength=codes.max() + 1) > 0
        levels = ((has_controls.cumsum() - 1) * has_controls)[codes]
        is_comparable = has_controls[codes] & _is_in_row_space(values.T, levels, controls)
        offset -= np.median(offset[controls])
        return cls(offset.astype(np.float32), np.ascontiguousarray(terms.T, np.float32), levels, is_comparable)


def sum_by_code(values: Floats, codes: Ints, code_count: int, weights: Floats | None = None) -> Floats:
    """Reduce `(row, column)` to `(code, column)`, with `weights` of shape `(row,)`."""
    weights = np.ones(len(codes), values.dtype) if weights is None else np.ascontiguousarray(weights)
    if code_count == 1:
        return (weights @ values)[None]
    return sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (code_count, len(codes))) @ values


def _reduce_skewness(covariates: CovariateMatrix) -> Floats:
    """The dense columns, with each positive covariate's logarithm in its place if that is the less skewed."""
    columns = covariates.dense.copy()
    if isinstance(covariates, Covariates):
        for index in np.flatnonzero(covariates.is_numeric & find_spline_columns(covariates)).tolist():
            values = covariates.frame[covariates.dense_names[index]].to_numpy(float)
            if values.min() > 0 and _compute_skewness(np.log(values)) < _compute_skewness(values):
                columns[index] = np.log(values)
    return columns


def _compute_skewness(values: Floats) -> float:
    """Its absolute value."""
    return abs(float(((values - values.mean()) ** 3).mean() / values.std() ** 3))


def _compute_correlations(columns: Floats, reference: Floats) -> Floats:
    """`(column,)`: absolute values, and 0 if `reference` is constant."""
    centered = reference - reference.mean()
    return np.abs(columns @ centered) / np.maximum(len(reference) * columns.std(axis=1) * centered.std(), 1e-6)


def _is_in_row_space(terms: Floats, levels: Ints, controls: Ints) -> Mask:
    """`(row,)`: whether the row's `terms`, `(row, term)`, lie in the span of the controls', within levels."""
    counts = np.bincount(levels[controls])
    within = terms - (sum_by_code(terms[controls], levels[controls], len(counts)) / counts[:, None])[levels]
    variances, directions = np.linalg.eigh(within[controls].T @ within[controls])
    null_space = directions[:, variances < _NULL_SPACE_TOLERANCE]
    return np.asarray((np.abs(within @ null_space) < np.sqrt(_NULL_SPACE_TOLERANCE)).all(axis=1))
