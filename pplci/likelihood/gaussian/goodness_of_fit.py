"""The likelihood ratio of the best order to the saturated model, and its inflation by excess kurtosis.

In the saturated model, every regime has a Gaussian distribution of its own.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, ndtri

from pplci.arrays import Floats, Ints, Mask
from pplci.data.sample import Sample
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.likelihood.gaussian.likelihood import compute_log_variance
from pplci.numerics.r_factor import sum_fourth_powers
from pplci.numerics.r_factor_regression import Orthogonalization, orthogonalize_columns
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.progress import track_progress

_MIN_EXPECTED_STATISTIC = 1e-9
"""Keeps the Bartlett factor positive where the two models coincide, since statistics are divided by it."""
_MAX_SELECTION_BIAS = 0.25
"""Small samples understate the kurtosis of heavy tails, so a larger discount would remove the correction."""


class LackOfFit(NamedTuple):
    """A likelihood-ratio test. Every field is `(replicate,)`."""

    statistic: Floats
    df: Floats
    bartlett_factor: Floats
    """The statistic's exact mean under the true order, over `df`."""


class _ModelFit(NamedTuple):
    """One of the two models. Every field is `(replicate,)`."""

    deviance: Floats
    """Up to a constant that both models share."""
    expected_deviance: Floats
    """If the model holds with unit variances. The true variances cancel between the two models."""
    parameter_count: Floats


def compute_lack_of_fit(costs: GaussianCosts, hard_targets: Mask) -> LackOfFit:
    """`costs` come from `get_error_contrast_costs`. `hard_targets`, `(regime, variable)`, is of the same regimes."""
    summary = costs.likelihood.summary
    assert not summary.has_covariates
    (_, rss), _ = _orthogonalize_targets_first(summary.factors, hard_targets)
    saturated = _fit_saturated_model(summary.counts[:, None], rss, hard_targets)
    best = _fit_best_order(costs, has_intercept=np.asarray(rss[:, :, 0].any(axis=1)))
    df = saturated.parameter_count - best.parameter_count
    expected_statistic = np.maximum(best.expected_deviance - saturated.expected_deviance, _MIN_EXPECTED_STATISTIC)
    return LackOfFit(np.maximum(best.deviance - saturated.deviance, 0), df, expected_statistic / np.maximum(df, 1))


def _orthogonalize_targets_first(factors: Floats, hard_targets: Mask) -> tuple[Orthogonalization, Ints]:
    """Orthogonalize `factors`, `(replicate, regime, column, row)`, with each regime's targets after the constant.

    The result has the axes `(replicate, regime)` for `query`. Also returns the columns' order, `(regime, position)`.
    """
    order = np.column_stack((np.zeros(len(hard_targets), int), (~hard_targets).argsort(axis=1, kind="stable") + 1))
    flat = factors.reshape(-1, *factors.shape[2:])
    slopes, rss = orthogonalize_columns(flat, np.arange(len(flat)), np.tile(order, (len(factors), 1)))
    return Orthogonalization(slopes.reshape(factors.shape), rss.reshape(factors.shape[:3])), order


def _compute_expected_deviance(counts: Ints | Floats | float, rank: Ints | Floats) -> Floats:
    """Return the mean of n log(RSS / n), where RSS is chi-square with n - rank degrees of freedom."""
    return counts * (digamma(np.maximum(counts - rank, 1) / 2) + np.log(2 / np.maximum(counts, 1)))


def _fit_saturated_model(counts: Ints, rss: Floats, hard_targets: Mask) -> _ModelFit:
    """In each regime, regress each non-target on all variables before it. `rss` is `(replicate, regime, position)`."""
    is_modeled = np.arange(rss.shape[2]) > hard_targets.sum(axis=1, keepdims=True)
    adds_rank = (rss > 0) | is_modeled
    rank = adds_rank.cumsum(axis=2) - adds_rank

    def sum_regressions(terms: Floats | Ints) -> Floats:
        return np.where(is_modeled, terms, 0).sum(axis=(1, 2))

    return _ModelFit(
        deviance=sum_regressions(counts * compute_log_variance(rss, counts)),
        expected_deviance=sum_regressions(_compute_expected_deviance(counts, rank)),
        parameter_count=sum_regressions(rank + 1),  # The coefficients and a variance.
    )


def _fit_best_order(costs: GaussianCosts, has_intercept: Mask) -> _ModelFit:
    """Fit the maximal graph of the best order. `has_intercept` is `(replicate,)`."""
    likelihood = costs.likelihood
    fits = likelihood.fit_graph(costs.best_graph, coefficients=False)
    rank = fits.rank.copy()
    # Where orders differ in their number of parameters, the true one may have the fewest. In it, a soft
    # intervention's mechanism has no parents, and an edge whose reverse is forbidden is missing.
    missing_edge_count: Ints | int = 0
    if not likelihood.knowledge.has_one_graph:
        rank[:, likelihood.variable_count :] = has_intercept[:, None]
        missing_edge_count = (likelihood.knowledge.forbidden & costs.best_graph.swapaxes(1, 2)).sum(axis=(1, 2))

    is_observed = likelihood.counts > 0
    deviance = likelihood.compute_total_cost(fits)
    if likelihood.equal_variances:
        total_count = likelihood.deviance_scale.density_count
        deviance = total_count * np.log(deviance / total_count)
        expected_deviance = _compute_expected_deviance(total_count, rank.sum(axis=1))
    else:
        expected_deviance = _compute_expected_deviance(likelihood.counts, rank).sum(axis=1)
    parameter_count = rank[:, is_observed].sum(axis=1) + (1 if likelihood.equal_variances else is_observed.sum())
    # Each parameter that is dropped raises the expected deviance by about 1.
    return _ModelFit(deviance, expected_deviance + missing_edge_count, parameter_count - missing_edge_count)


def find_large_regimes(data: Sample) -> Mask:
    """`(regime,)`: those with enough observations for a Gaussian distribution of their own."""
    counts = data.counts
    if data.has_covariates:
        counts = data.summary.count_degrees_of_freedom(np.eye(len(counts), dtype=bool))
    return counts >= _get_min_sample_size(data)


def _get_min_sample_size(data: Sample) -> int:
    """Two observations for each column of a factor."""
    return 2 * (len(data.variables) + 1)


def get_kurtosis_inflation(problem: Problem) -> Floats:
    """`(replicate,)`: the factor by which heavy tails inflate a test that compares variances. It is cached.

    It is 1 plus half the greatest excess kurtosis of a variable given all others, corrected for selection bias.
    """
    return problem.memoize_across_views(_compute_kurtosis_inflation)


def _compute_kurtosis_inflation(problem: Problem) -> Floats:
    data = problem.data
    is_included = find_large_regimes(data)[:, None] & ~data.hard
    if data.has_covariates:
        excess_kurtosis, counts = _estimate_kurtosis_with_covariates(data, is_included)
    elif is_included.any():
        excess_kurtosis, counts = _estimate_kurtosis(data, is_included)
    else:
        return np.ones(data.replicates)
    # The maximum of many estimates is positive by chance alone. So subtract its expectation in Gaussian data, by
    # Blom's formula with a standard error of sqrt(24 / count).
    estimate_count = np.maximum((counts > 0).sum(axis=1, keepdims=True), 1)
    bias = ndtri((estimate_count - 3 / 8) / (estimate_count + 1 / 4)) * np.sqrt(24 / np.maximum(counts, 1))
    return np.maximum(1.0, 1 + (excess_kurtosis - np.minimum(bias, _MAX_SELECTION_BIAS)).max(axis=1) / 2)


def _estimate_kurtosis(data: Sample, is_included: Mask) -> tuple[Floats, Floats]:
    """Return each variable's excess kurtosis given all others and its sample size, both `(replicate, variable)`.

    It is the weighted mean over the regimes marked in `is_included`, `(regime, variable)`.
    """
    weights, has_residual = _compute_residual_weights(data)
    sums = map_in_threads(
        lambda block: sum_fourth_powers(block.values, data.shift, block.codes, weights), data.blocks()
    )
    counts = data.counts[:, None]
    gaussian_kurtosis = 3 * (counts - 1) / (counts + 1)  # The expectation at this sample size.
    excess_kurtosis = counts * sum(track_progress(sums, "Estimating kurtosis")) - gaussian_kurtosis
    included_counts = np.where(is_included & has_residual, counts, 0)
    total_counts = included_counts.sum(axis=1)
    return (included_counts * excess_kurtosis).sum(axis=1) / np.maximum(total_counts, 1), total_counts


def _compute_residual_weights(data: Sample) -> tuple[Floats, Mask]:
    """Return the weights that give each variable's residual on all others, scaled to a sum of squares of 1.

    They are `(replicate, regime, variable, column)`. The mask, without the last axis, marks the nonzero residuals.
    """
    (slopes, rss), order = _orthogonalize_targets_first(data.summary.factors, data.hard)
    # `root @ root.T` is the inverse scatter matrix, whose row for a variable gives that variable's residual.
    root = np.linalg.inv(slopes) / np.sqrt(np.where(rss > 0, rss, np.inf))[..., None, :]
    root = np.take_along_axis(root, order.argsort(axis=1)[None, :, :, None], axis=2)
    norms = np.linalg.norm(root[:, :, 1:], axis=3)
    normalized = root[:, :, 1:] / np.where(norms > 0, norms, np.inf)[..., None]
    return normalized @ root.swapaxes(2, 3), norms > 0


def _estimate_kurtosis_with_covariates(data: Sample, is_included: Mask) -> tuple[Floats, Floats]:
    """As `_estimate_kurtosis`. A variable without an included regime is estimated on all its regimes together."""
    excess_kurtosis, counts = np.zeros((2, len(data.variables)))
    for regime in np.flatnonzero(is_included.any(axis=1)):
        estimates, degrees_of_freedom = _estimate_residual_kurtosis(data, np.arange(len(is_included)) == regime)
        excess_kurtosis += is_included[regime] * degrees_of_freedom * estimates
        counts += is_included[regime] * degrees_of_freedom
    excess_kurtosis /= np.maximum(counts, 1)
    remaining = np.flatnonzero(counts == 0)
    regime_masks, mask_indices = np.unique(~data.targeted.T[remaining], axis=0, return_inverse=True)
    for index, regimes in enumerate(regime_masks):
        variables = remaining[mask_indices == index]
        estimates, counts[variables] = _estimate_residual_kurtosis(data, regimes)
        excess_kurtosis[variables] = estimates[variables]
    return excess_kurtosis[None], counts[None]


def _estimate_residual_kurtosis(data: Sample, regimes: Mask) -> tuple[Floats, int]:
    """Return each variable's excess kurtosis as it affects a residual sum of squares, and the degrees of freedom.

    With m = 1 - leverage, an observation adds m^2 times the errors' excess kurtosis to the variance of the sum of
    squares, and at least m^4 times it to the sum of fourth powers.
    """
    regression = data.regress_on_covariates(regimes)
    df = regression.degrees_of_freedom
    if df < _get_min_sample_size(data):
        return np.zeros(len(data.variables)), 0
    residuals = regression.compute_residuals(regression.values)
    norms = np.linalg.norm(residuals, axis=1)
    residuals /= np.where(norms > regression.residual_tolerances, norms, np.inf)[:, None]
    squares = (np.linalg.pinv(residuals @ residuals.T, hermitian=True) @ residuals) ** 2
    rss = squares.sum(axis=1)
    kurtosis = (squares**2).sum(axis=1) * (df / np.where(rss > 0, rss, np.inf)) ** 2
    m_squared = (1 - regression.leverage) ** 2
    gaussian_kurtosis = 3 * m_squared.sum() * df / (df + 2)
    return (kurtosis - gaussian_kurtosis) / (m_squared**2).sum() * m_squared.sum() / df, df
