"""Selection of the squares, splines and products that the conditional models share."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.imputation.columns import DiscreteColumn, ModelColumn
from pplci.data.imputation.design import Design, Factor, Term, evaluate_terms, get_term_columns, list_linear_terms
from pplci.data.imputation.logistic import fit_logistic

MAX_NONLINEAR_TERMS = 60
_MIN_ROWS_PER_TERM = 12
MIN_TERM_STATISTIC = 8.0
"""The likelihood-ratio statistic at which a term is selected."""
_SPLINE_PENALTY = 4.0
"""Subtracted from the statistics of cubes and splines, so that a square is not replaced by a chance approximation."""
_MAX_PRODUCTS = 500
_MAX_SELECTION_ROWS = 20_000
_MAX_SELECTION_WORK = 1e10
"""Multiplications in the Gram matrix of the candidate terms, and in the screening of products."""
RIDGE = 1e-6
"""Per row. It keeps the Gram matrix of collinear features positive definite."""


def select_terms(columns: Sequence[ModelColumn], rng: np.random.Generator) -> list[Term]:
    """The union of the terms that forward selection adds to any column's regression on all the other columns.

    The union keeps a confounding term that predicts the cause strongly and the outcome weakly (double selection).
    """
    linear_terms = list_linear_terms(columns)
    linear_count = len(linear_terms)
    rows = rng.permutation(len(columns[0].values))[:_MAX_SELECTION_ROWS]
    candidates = _screen_products(columns, linear_terms, rows)
    for index, column in enumerate(columns):
        candidates += [(Factor(index, basis),) for basis in range(column.linear_count, column.basis_count)]
    rows = rows[: int(_MAX_SELECTION_WORK / (linear_count + len(candidates)) ** 2)]
    matrix = evaluate_terms(columns, [*linear_terms, *candidates], rows)
    gram = matrix.T @ matrix / len(rows) + RIDGE * np.eye(matrix.shape[1])
    precision = np.linalg.inv(gram[:linear_count, :linear_count])
    slopes = precision @ gram[:linear_count, linear_count:]
    residual_gram = gram[linear_count:, linear_count:] - gram[linear_count:, :linear_count] @ slopes

    candidate_columns = get_term_columns(candidates)
    penalties = np.array([_SPLINE_PENALTY * (len(term) == 1 and term[0].basis > 1) for term in candidates])
    # The number of tests grows with the columns, and so does the statistic that a term needs.
    penalties += max(4 * np.log(linear_count) - MIN_TERM_STATISTIC, 0)
    is_incomplete = np.array([len(column.missing_rows) > 0 for column in columns] + [False])
    term_count = min(
        MAX_NONLINEAR_TERMS, min(int(column.is_observed.sum()) for column in columns) // _MIN_ROWS_PER_TERM
    )
    priorities = np.zeros(len(candidates))
    for feature, ((index, _),) in enumerate(linear_terms[1:], 1):
        target_penalties = np.where((candidate_columns == index).any(axis=1), np.inf, penalties)
        statistics = _select_forward(
            residual_gram, slopes[feature], 1 / precision[feature, feature], target_penalties, len(rows), term_count
        )
        if isinstance(columns[index], DiscreteColumn) and len(selected := np.flatnonzero(statistics)):
            predictors = matrix[:, np.r_[:feature, feature + 1 : linear_count, linear_count + selected]]
            statistics[selected] *= _test_logistic_terms(predictors, matrix[:, feature] > 0)[-len(selected) :]
        # A relation among complete columns matters less to the imputed values.
        is_relevant = is_incomplete[index] | is_incomplete[candidate_columns].any(axis=1)
        priorities = np.maximum(priorities, np.where(is_relevant, statistics, np.sqrt(statistics)))
    # A spline is linear in its tails, and imputing from it would confirm that. So it brings its column's square.
    for term, priority in zip(candidates, priorities.copy(), strict=True):
        if priority > 0 and len(term) == 1:
            square = candidates.index((Factor(term[0].column, 1),))
            priorities[square] = max(priorities[square], priority)
    return [candidates[term] for term in np.argsort(-priorities, kind="stable")[:term_count] if priorities[term] > 0]


def _screen_products(columns: Sequence[ModelColumn], linear_terms: list[Term], rows: Ints) -> list[Term]:
    """The products of two linear terms: all, or those most correlated with a residual of a linear regression."""
    term_columns = get_term_columns(linear_terms)[:, 0]
    pairs = [pair for pair in combinations(range(1, len(linear_terms)), 2) if len(set(term_columns[list(pair)])) == 2]
    if len(pairs) > _MAX_PRODUCTS:
        matrix = evaluate_terms(columns, linear_terms, rows[: int(_MAX_SELECTION_WORK / len(linear_terms) ** 3)])
        residuals = matrix @ np.linalg.inv(matrix.T @ matrix / len(matrix) + RIDGE * np.eye(len(linear_terms)))
        scores = np.zeros((len(linear_terms),) * 2)
        for feature in range(1, len(linear_terms)):
            predictors = matrix * (term_columns != term_columns[feature])
            products = (predictors.T * residuals[:, feature]) @ predictors
            scores = np.maximum(scores, products**2 / (residuals[:, feature] @ residuals[:, feature] + RIDGE))
        scores /= (matrix**2).T @ matrix**2 + RIDGE
        pairs = sorted(pairs, key=lambda pair: -scores[pair])[:_MAX_PRODUCTS]
    return [linear_terms[first] + linear_terms[second] for first, second in pairs]


def _select_forward(
    residual_gram: Floats, slopes: Floats, variance: float, penalties: Floats, row_count: int, term_count: int
) -> Floats:
    """`(candidate,)`: each selected term's statistic, and 0 for the others, in the regression of one linear term.

    `residual_gram` is that of the candidates given all linear terms, and `slopes` are their coefficients on the target.
    `variance` is the target's residual variance given the other linear terms. Each step is a pivoted Cholesky step.
    """
    statistics = np.zeros(len(slopes))
    target_loadings, covariances = slopes * np.sqrt(variance), slopes * variance
    variances = residual_gram.diagonal() + target_loadings**2
    loadings = np.empty((0, len(slopes)))
    for _ in range(min(term_count, len(slopes))):
        partial_r_squared = np.minimum(covariances**2 / (np.maximum(variances, RIDGE) * variance), 1 - 1e-9)
        gains = np.where(variances > 100 * RIDGE, -row_count * np.log1p(-partial_r_squared) - penalties, 0)
        best = gains.argmax()
        if gains[best] < MIN_TERM_STATISTIC:
            break
        statistics[best], norm = gains[best], np.sqrt(variances[best])
        loading = (residual_gram[best] + target_loadings[best] * target_loadings - loadings[:, best] @ loadings) / norm
        variance *= 1 - partial_r_squared[best]
        covariances = covariances - loading * covariances[best] / norm
        variances, loadings = variances - loading**2, np.vstack((loadings, loading))
    return statistics


def _test_logistic_terms(predictors: Floats, is_event: Mask) -> Mask:
    """`(feature,)`: Wald tests. Least squares on an indicator also selects terms that only mimic the logistic link."""
    mode, information = fit_logistic(predictors, is_event, 0.0, np.zeros(predictors.shape[1]), prior_variance=100.0)
    return mode**2 > MIN_TERM_STATISTIC / 2 * np.linalg.inv(information).diagonal()


def prune_features(design: Design, features: Ints, index: int, is_resampled: Mask) -> Ints:
    """Drop the nonlinear terms of the columns in `is_resampled` that do not predict column `index`.

    Where few values are observed, a needless curve would be fitted to the imputed values that it produced itself.
    """
    indices = np.append(features, design.find_terms(index)[0])
    factor = np.linalg.cholesky(design.gram[indices][:, indices] / len(design.matrix) + RIDGE * np.eye(len(indices)))
    is_predictive = len(design.matrix) * (factor[-1, :-1] / factor[-1, -1]) ** 2 > MIN_TERM_STATISTIC / 2
    has_resampled_factor = np.append(is_resampled, False)[design.feature_columns[features]].any(axis=1)
    return features[is_predictive | ~has_resampled_factor | (features < design.linear_count)]
