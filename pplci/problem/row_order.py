"""Test whether neighboring rows are dependent, where neither a cluster nor a time is declared."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pplci.arrays import Floats
from pplci.numerics.clipping import clip_outliers
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.problem.problem import Problem

_MAX_TESTED_ROWS = 20_000
_MAX_SORTED_FRACTION = 0.2
"""Of the reversals in a random order. A random walk has them all, and a sort within groups of ten has a fifth."""
_MIN_AUTOCORRELATION = 0.15
"""A weaker lag-1 autocorrelation costs a few points of coverage at most, unless it decays slowly."""


class Autocorrelations(NamedTuple):
    """Of each variable's residual on all the others, at lag 1. Both fields are `(variable,)`."""

    correlation: Floats
    pvalue: Floats
    """Familywise. It is 1 if the variable is not tested, its correlation is weak, or the rows are sorted by it."""


def get_autocorrelations(problem: Problem) -> Autocorrelations:
    """In the first replicate's leading rows. The result is cached."""
    return problem.memoize_across_views(_compute_autocorrelations)


def _compute_autocorrelations(problem: Problem) -> Autocorrelations:
    data, count = problem.data, problem.variable_count
    block = next(data.blocks())
    codes = block.codes[:_MAX_TESTED_ROWS]
    # Frequency weights put the repeats of a row next to each other.
    if data.has_dependent_rows or data.frequency_name or len(codes) < 2 * count + 20:
        return Autocorrelations(np.zeros(count), np.ones(count))
    raw_values = block.values[0, :, :_MAX_TESTED_ROWS]
    values = raw_values - raw_values[:, :1]
    if data.has_covariates:
        covariate_basis = data.covariate_matrix.select_rows(np.arange(len(codes))).build_basis()
        values = covariate_basis.compute_residuals(values[None])[0]
    basis = OrthonormalBasis.from_terms(demean_by_group(values, codes)[None])
    # Row k of the inverse scatter matrix gives k's residual on all the others.
    errors = clip_outliers(basis.compute_coefficients(np.eye(count)[None])[0].T @ basis.vectors[0])
    errors *= ~data.hard[codes].T
    correlation, z_statistic = compute_lag_statistics(errors)
    differences = np.diff(raw_values, axis=1)[:, codes[1:] == codes[:-1]]
    is_sorted = (differences >= 0).all(axis=1) | (differences <= 0).all(axis=1)
    is_tested = (correlation > _MIN_AUTOCORRELATION) & ~is_sorted
    return Autocorrelations(correlation, np.where(is_tested, count * ndtr(-z_statistic), 1.0))


def is_sorted_within_groups(values: Floats) -> bool:
    """Whether `values`, `(row,)`, rise or fall far more seldom than in a random order, as after sorting by any keys."""
    differences, proportions = np.diff(values), np.unique_counts(values).counts / len(values)
    expected_count = len(differences) * (1 - proportions @ proportions) / 2
    return bool(min((differences < 0).sum(), (differences > 0).sum()) < _MAX_SORTED_FRACTION * expected_count)


def compute_lag_statistics(series: Floats) -> tuple[Floats, Floats]:
    """The lag-1 autocorrelation of each centered `series`, `(series, row)`, and its robust z statistic."""
    products = series[:, 1:] * series[:, :-1]
    total = products.sum(axis=1)
    correlation = total / np.maximum(np.vecdot(series, series), 1e-300)
    return correlation, total / np.sqrt(np.maximum(np.vecdot(products, products), 1e-300))
