"""Sufficient statistics of each regime for a Gaussian likelihood, and how regimes are pooled.

A *factor* of some observations is a square matrix F, the transposed R of their QR decomposition, such that F F' is
the Gram matrix of the constant and the variables. It holds the same information with twice the digits.

The *error contrasts* of some observations are their linear combinations that are orthogonal to the intercept and the
covariates. They follow the same regressions without covariates. docs/mathematics.md has the argument.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariate_regression import RANK_TOLERANCE, PartialledFactor, Strata, factorize_groups
from pplci.data.regime import MechanismRegimes
from pplci.data.storage import Block
from pplci.numerics.r_factor import compute_r_factors, merge_r_factors, merge_r_factors_per_replicate
from pplci.parallel import map_in_threads

_SCALING_ITERATION_COUNT = 200
"""Of iterative proportional fitting. The remaining error is counted in `LikelihoodWeights.imbalance`."""
_DEGREES_OF_FREEDOM_TOLERANCE = 1e-6
"""A smaller sum of 1 - leverage is rounding error."""
_ANGLE_TOLERANCE = 1e-8
"""A smaller sine of an angle between subspaces is rounding error."""


class RegimeStrata(NamedTuple):
    """A selection of the regimes of a `Strata`, which shares its cached statistics."""

    strata: Strata
    regime_indices: Ints
    """`(regime,)`: the index of each selected regime among all."""

    def expand_mask(self, regimes: Mask) -> Mask:
        """From a mask of the selected regimes to a mask of all."""
        mask = np.zeros(self.strata.regime_count, bool)
        mask[self.regime_indices[regimes]] = True
        return mask


class PooledStatistics(NamedTuple):
    """One factor for each query, with any covariates partialled out."""

    factors: Floats
    """`(query, column, row)`. With covariates, the constant is partialled out too, so its column is zero."""
    degrees_of_freedom: Ints
    """`(query,)`: the residual degrees of freedom, observations minus the rank of what was partialled out."""


class SufficientStatistics(NamedTuple):
    """The factor and the number of observations of each regime."""

    factors: Floats
    """`(replicate, regime, 1 + variable, 1 + variable)`: of the constant and the variables minus `shift`."""
    counts: Ints
    """`(regime,)`: the number of observations, whatever their sampling weights."""
    shift: Floats
    """`(replicate, variable)`: the centering offset, which prevents a loss of digits for a large mean."""
    covariates: RegimeStrata | None = None
    """What `pool` partials out. `factors` and `counts` ignore the covariates."""

    @property
    def has_covariates(self) -> bool:
        return self.covariates is not None

    def attach_strata(self, strata: Strata) -> SufficientStatistics:
        """With the covariates of `strata`, which has the same observations and regimes."""
        return self._replace(covariates=RegimeStrata(strata, np.arange(strata.regime_count)))

    def drop_intercept(self) -> SufficientStatistics:
        """The factors of the uncentered variables, with the constant set to zero."""
        factors = self.factors.copy()
        factors[:, :, 1:] += self.shift[:, None, :, None] * factors[:, :, :1]
        factors[:, :, 0] = 0.0
        return self._replace(factors=factors, shift=np.zeros_like(self.shift))

    def compute_moments(self) -> tuple[Floats, Floats]:
        """The first replicate's means and standard deviations over all regimes, each `(variable,)`."""
        constant, variables = self.factors[0, :, 0], self.factors[0, :, 1:]
        count = self.counts.sum()
        shifted_means = np.einsum("rc,rkc->k", constant, variables) / count
        deviations = variables - shifted_means[:, None] * constant[:, None]
        return self.shift[0] + shifted_means, np.sqrt((deviations**2).sum(axis=(0, 2)) / count)

    def select_variables(self, indices: Sequence[int]) -> SufficientStatistics:
        """The statistics of these variables, without covariates."""
        r_factors = np.linalg.qr(self.factors[:, :, [0, *(index + 1 for index in indices)]].swapaxes(2, 3)).R
        factors = np.ascontiguousarray(r_factors.swapaxes(2, 3))
        return SufficientStatistics(factors, self.counts, self.shift[:, indices].copy())

    def select_regimes(self, selection: Ints | Mask | slice) -> SufficientStatistics:
        """The statistics of the selected regimes."""
        factors = np.ascontiguousarray(self.factors[:, selection])
        strata = self.covariates and self.covariates._replace(regime_indices=self.covariates.regime_indices[selection])
        return SufficientStatistics(factors, self.counts[selection], self.shift, strata)

    def pool(self, replicates: Ints, regimes: Mask) -> PooledStatistics:
        """Pool the observations of `regimes[query]`, `(query, regime)`, in `replicates[query]`."""
        if self.covariates is None:
            return PooledStatistics(merge_r_factors(self.factors, replicates, regimes), regimes @ self.counts)
        factors, degrees_of_freedom = np.zeros((len(regimes), *self.factors.shape[2:])), np.zeros(len(regimes), int)
        for query in np.flatnonzero(regimes @ self.counts):
            mask = self.covariates.expand_mask(regimes[query])
            factors[query, 1:, 1:], degrees_of_freedom[query] = self.covariates.strata.pool(mask)
        return PooledStatistics(factors, degrees_of_freedom)

    def count_degrees_of_freedom(self, regimes: Mask) -> Ints:
        """`(query,)`: the degrees of freedom of `pool`, but at least 1 for a query that has observations.

        So 0 means that there are no observations, and not that the covariates fit all of them exactly.
        """
        observation_counts = regimes @ self.counts
        if self.covariates is None:
            return observation_counts
        distinct, inverse = np.unique(regimes, axis=0, return_inverse=True)
        _, degrees_of_freedom = self.pool(np.zeros(len(distinct), int), distinct)
        return np.maximum(degrees_of_freedom[inverse], np.minimum(observation_counts, 1))


def merge_factor_pairs(first: Floats, second: Floats) -> Floats:
    """Merge two stacks of factors of the same shape, pair by pair."""
    pairs = np.stack((first, second), axis=-3).reshape(-1, 2, *first.shape[-2:])
    return merge_r_factors_per_replicate(pairs, np.ones((1, 2), bool)).reshape(first.shape)


def compute_statistics(blocks: Iterable[Block], shift: Floats, regime_count: int) -> SufficientStatistics:
    """Make one pass over `blocks`. `shift` is the centering offset, `(replicate, variable)`."""
    parts = map_in_threads(lambda block: compute_r_factors(block.values, shift, block.codes, regime_count), blocks)
    factors, counts = next(parts)
    for block_factors, block_counts in parts:
        factors = merge_factor_pairs(factors, block_factors)
        counts = counts + block_counts
    return SufficientStatistics(factors, counts, shift)


def compute_weighted_statistics(
    block: Block, weights: Floats, shift: Floats, regime_count: int
) -> SufficientStatistics:
    """Of one replicate. Each row, with its constant, is scaled by the square root of its weight, `(row,)`."""
    columns = np.vstack((np.ones(len(weights)), block.values[0] - shift[0, :, None])) * np.sqrt(weights)
    factors = factorize_groups(columns, block.codes, regime_count)
    return SufficientStatistics(factors[None], np.bincount(block.codes, minlength=regime_count), shift)


def pool_by_mechanism(
    statistics: SufficientStatistics, mechanisms: MechanismRegimes, shift: Floats
) -> tuple[SufficientStatistics, MechanismRegimes]:
    """Replace the regimes by one of error contrasts for each distinct set of regimes that a mechanism is active in.

    Error contrasts do not depend on the centering offset, so the result has the caller's `shift`, `(variable,)`.
    Without covariates, the arguments are returned unchanged.
    """
    if not statistics.has_covariates:
        return statistics, mechanisms
    groups, group_indices = np.unique(mechanisms.regimes, axis=0, return_inverse=True)
    factors, degrees_of_freedom = statistics.pool(np.zeros(len(groups), int), groups)
    pooled = SufficientStatistics(factors[None], degrees_of_freedom, shift[None])
    return pooled, MechanismRegimes(mechanisms.node, group_indices[:, None] == np.arange(len(groups)))


class LikelihoodWeights(NamedTuple):
    weights: Floats
    """`(group,)`, at most 1: the power to which each group's likelihood is raised."""
    imbalance: float = 0.0
    """A bound on what the remaining imbalance adds to the square root of the true order's deviance."""


def compute_likelihood_weights(statistics: SufficientStatistics, groups: Mask) -> LikelihoodWeights:
    """Weights that give a regime equal degrees of freedom in each of the `groups`, `(group, regime)`, that has it.

    Covariates cost a regime more degrees of freedom in a mechanism with fewer observations. Without weights, an order
    would gain by giving the parents to the mechanism that keeps more, and with many levels a wrong order could win.
    """
    assert statistics.covariates is not None
    strata, regime_indices = statistics.covariates
    masks = map(statistics.covariates.expand_mask, groups)
    # (group, regime)
    regime_df = np.array([strata.allocate_degrees_of_freedom(mask)[regime_indices] for mask in masks])
    regime_df[regime_df < _DEGREES_OF_FREEDOM_TOLERANCE] = 0.0
    is_group_used, is_regime_used = np.asarray(regime_df.any(axis=1)), np.asarray(regime_df.any(axis=0))
    weights = np.ones(len(groups))
    if not is_group_used.any():
        return LikelihoodWeights(weights)
    regime_df, is_member = regime_df[is_group_used][:, is_regime_used], groups[is_group_used][:, is_regime_used]

    # Iterative proportional fitting of `regime_df` by `group_scales[group] * regime_scales[regime]`.
    group_scales = np.ones(len(regime_df))
    for _ in range(_SCALING_ITERATION_COUNT):
        regime_scales = regime_df.sum(axis=0) / (group_scales @ is_member)
        group_scales = regime_df.sum(axis=1) / (is_member @ regime_scales)
    weights[is_group_used] = group_scales.min() / group_scales
    weighted = regime_df * weights[is_group_used, None]
    means = weighted.sum(axis=0) / is_member.sum(axis=0)
    return LikelihoodWeights(weights, float(np.sqrt((is_member * (weighted - means) ** 2 / (2 * means)).sum())))


def reduce_to_error_contrasts(statistics: SufficientStatistics) -> SufficientStatistics:
    """Reduce each regime exactly to fewer independent observations without covariates.

    These are the regime's error contrasts, which have no intercept, and its fitted mean at a reference value of the
    covariates. So a method that is exact without covariates is exact on the result. The reduction ignores that the
    regimes share the covariates' coefficients. A regime whose mean at the reference is not estimable has no mean.
    """
    if statistics.covariates is None:
        return statistics
    strata, regime_indices = statistics.covariates
    dense_count = len(strata.dense)
    largest_first = np.argsort(-statistics.counts, kind="stable")[: np.count_nonzero(statistics.counts)]
    factors, counts = np.zeros_like(statistics.factors), np.zeros_like(statistics.counts)
    fits: dict[int, PartialledFactor] = {}
    for regime in largest_first:
        fits[regime] = strata.partial_out(np.arange(strata.regime_count) == regime_indices[regime])
        factors[0, regime, 1:, 1:] = fits[regime].factor
        counts[regime] = fits[regime].degrees_of_freedom
    if not fits:
        return SufficientStatistics(factors, counts, statistics.shift)

    has_common_levels, means, variances = _average_over_common_levels(strata, regime_indices[largest_first])
    comparable = largest_first[has_common_levels]
    reference, is_estimable = _find_reference(means[:, :dense_count], [fits[regime].whitener for regime in comparable])
    for index in np.flatnonzero(is_estimable):
        regime = comparable[index]
        step = fits[regime].whitener @ (reference - means[index, :dense_count])
        fitted_mean = means[index, dense_count:] + fits[regime].loadings @ step
        factors[0, regime, :, 0] = np.append(1.0, fitted_mean) / np.sqrt(variances[index] + step @ step)
        counts[regime] += 1
    return SufficientStatistics(factors, counts, statistics.shift)


def _average_over_common_levels(strata: Strata, regime_indices: Ints) -> tuple[Mask, Floats, Floats]:
    """Select, in order, each regime that has an absorbed level in common with all those selected before it.

    Returns the selection mask; the selected regimes' means over the common levels, `(regime, column)`, with the same
    level weights in every regime; and the variances of those means for unit error variance, `(regime,)`.
    """
    table = strata.table
    common_levels = np.arange(strata.level_count)
    is_selected = np.zeros(len(regime_indices), bool)
    for index, regime in enumerate(regime_indices):
        intersection = np.intersect1d(common_levels, table.level[table.regime == regime], assume_unique=True)
        if intersection.size:
            common_levels, is_selected[index] = intersection, True
    keys = table.regime * strata.level_count + table.level
    stratum_indices = np.searchsorted(keys, regime_indices[is_selected, None] * strata.level_count + common_levels)
    counts = table.counts[stratum_indices]  # (regime, level)
    weights = 1 / (1 / counts).sum(axis=0)
    weights /= weights.sum()
    return is_selected, weights @ table.means[stratum_indices], (weights**2 / counts).sum(axis=1)


def _find_reference(means: Floats, whiteners: list[Floats]) -> tuple[Floats, Mask]:
    """A value of the dense columns, and the regimes whose mean is estimable there. Earlier regimes have priority.

    A regime extrapolates from its own `means`, `(regime, column)`, only along the directions in which its rows vary.
    """
    reference = means[0]
    free_directions = np.eye(len(reference))
    is_estimable = np.zeros(len(means), bool)
    for regime, (mean, whitener) in enumerate(zip(means, whiteners, strict=True)):
        constraints = np.linalg.qr(whitener.T, mode="complete").Q[:, len(whitener) :].T
        left, sines, right = np.linalg.svd(constraints @ free_directions)
        rank = np.count_nonzero(sines > _ANGLE_TOLERANCE)
        step = right[:rank].T @ (left[:, :rank].T @ constraints @ (mean - reference) / sines[:rank])
        candidate = reference + free_directions @ step
        if np.linalg.norm(constraints @ (mean - candidate)) <= RANK_TOLERANCE:
            reference, free_directions, is_estimable[regime] = candidate, free_directions @ right[rank:].T, True
    return reference, is_estimable
