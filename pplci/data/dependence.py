"""Dependent observations: blocks of time that serve as clusters, and the design effects of clusters and imputation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import fdtrc, fdtri

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.grouping import demean_by_group, sum_by_group
from pplci.numerics.least_squares import OrthonormalBasis

REPEATED_ROWS = "repeated rows"
"""The name of the cluster that is made of the copies of each row, where none is declared."""
_BLOCK_LENGTH_FACTOR = 30
"""Blocks of this many times r / (1 - r^2) steps lose under 7% of the variance of the sum of an AR(1) series."""
_MIN_BLOCK_COUNT = 5
"""With fewer blocks, the t critical value grows faster than that loss shrinks."""
_MAX_VARIANCE_LOSS = 0.07
"""The same 7%, for blocks whose length follows from the whole autocovariance function."""
_MAX_IMPUTED_FRACTION = 0.999
"""It keeps the design effect finite where a regime has no observed value of a column."""


class DesignEffect(NamedTuple):
    """How dependence between observations changes a test that assumes independence. The default changes nothing."""

    inflation: float = 1.0
    """An upper bound on the factor by which the test statistic grows."""
    df: float = np.inf
    """The degrees of freedom of that bound's estimate."""

    def compute_pvalue(self, statistic: Floats, df: Floats | Ints | int, residual_df: Floats | Ints | float) -> Floats:
        """The corrected p-value of an F statistic."""
        return fdtrc(df, np.minimum(residual_df, self.df), statistic / self.inflation)

    def compute_chi2_critical_value(self, df: Floats | Ints, alpha: float) -> Floats:
        """The corrected critical value of a chi-square statistic."""
        return self.inflation * df * fdtri(df, self.df, 1 - alpha)


def count_by_cluster_and_regime(clusters: Ints, regime_codes: Ints, regime_count: int) -> Floats:
    """`(cluster, regime)`: the number of observations."""
    counts = np.zeros((clusters.max() + 1, regime_count))
    np.add.at(counts, (clusters, regime_codes), 1)
    return counts


def assign_time_blocks(residuals: Floats, time_ranks: Ints) -> Ints:
    """`(row,)`: the index of each row's block of consecutive time steps.

    The block length suits the linear combination of the orthonormal `residuals`, `(direction, row)`, with the largest
    autocorrelation, and is at least the square root of the number of steps.
    """
    step_count = int(time_ranks.max()) + 1
    series = OrthonormalBasis.from_terms(sum_by_group(residuals, time_ranks, step_count)[None]).vectors[0]
    lagged_products = series[:, 1:] @ series[:, :-1].T
    autocorrelation = np.linalg.eigvalsh(lagged_products + lagged_products.T).max(initial=0.0) / 2
    autocorrelation = correct_autocorrelation(autocorrelation, step_count)
    block_length = max(_BLOCK_LENGTH_FACTOR * autocorrelation / (1 - autocorrelation**2), np.sqrt(step_count))
    block_count = min(max(int(step_count / block_length), _MIN_BLOCK_COUNT), step_count)
    return time_ranks * block_count // step_count


def correct_autocorrelation(autocorrelation: float, step_count: int) -> float:
    """Kendall's correction of the downward bias of a lag-1 autocorrelation in a short series."""
    return min(autocorrelation + (1 + 3 * autocorrelation) / step_count, 0.999)


def assign_score_blocks(factors: Floats, time_ranks: Ints, fitted_fraction: float) -> Ints:
    """`(row,)`: the shortest blocks that keep the variance of the inner product of two independent series.

    `factors`, `(2, row)`, are the residuals of a regressor and of a response. Fitting `fitted_fraction` of the time
    steps' degrees of freedom correlates residuals too, but the leverage adjustment already allows for that.
    """
    step_count = int(time_ranks.max()) + 1
    size, max_length = next_fast_len(2 * step_count, real=True), step_count // _MIN_BLOCK_COUNT
    autocovariances = irfft(np.abs(rfft(sum_by_group(factors, time_ranks), size)) ** 2, size)[:, : max_length + 1]
    products, lengths = autocovariances.prod(axis=0), np.arange(1, max_length + 1)
    total = 2 * products.sum() - products[0]
    # Blocks of each length keep a covariance with Bartlett's weights.
    kept = products[0] + 2 * (products[1:].cumsum() - (lengths * products[1:]).cumsum() / lengths)
    is_sufficient = kept >= (1 - _MAX_VARIANCE_LOSS) * (1 - fitted_fraction / lengths) * total
    length = lengths[is_sufficient].min(initial=max_length)
    return time_ranks * (step_count // length) // step_count


def estimate_design_effect(residuals: Floats, clusters: Ints, regime_codes: Ints, regime_count: int) -> DesignEffect:
    """The largest design effect of a linear combination of the `residuals`, or of their sum of squares.

    The causal order is unknown, so any combination could be an error term. `residuals` is `(direction, row)`, and
    orthonormal.
    """
    counts = count_by_cluster_and_regime(clusters, regime_codes, regime_count).T  # (regime, cluster)
    regime_sizes, cluster_sizes = counts.sum(axis=1), counts.sum(axis=0)
    cluster_count = len(cluster_sizes)
    # The regime means cost one degree of freedom if all regimes share their clusters, and one each if none do.
    df = cluster_count - (counts**2 / np.outer(regime_sizes, np.maximum(cluster_sizes, 1))).sum()
    if df < 1 - 1e-9:  # The tolerance is for rounding in the sum.
        return DesignEffect(np.inf, 1.0)
    squares = OrthonormalBasis.from_terms(
        demean_by_group((residuals**2).sum(axis=0, keepdims=True), regime_codes)[None]
    ).vectors[0]
    cluster_sums = [sum_by_group(directions, clusters, cluster_count) for directions in (residuals, squares)]
    inflation = max(np.linalg.eigvalsh(sums @ sums.T).max(initial=0.0) for sums in cluster_sums) * cluster_count / df
    # A regime that consists of the larger clusters has a larger design effect than the whole sample.
    mean_cluster_sizes = (counts**2).sum(axis=1) / regime_sizes
    inflation *= max(mean_cluster_sizes.max() * len(clusters) / (cluster_sizes**2).sum(), 1.0)
    return DesignEffect(float(np.clip(inflation, 1.0, cluster_sizes.max())), float(df))


def estimate_imputation_inflation(copies: Iterable[Floats], is_imputed: Mask, regime_codes: Ints) -> float:
    """The design effect of a test on one completed copy: 1 + 2 r, for the relative increase r in variance.

    By Rubin's rules the pooled estimate has 1 + r times the complete-data variance, and one copy's deviation from it
    adds r. Here r is the largest over the regimes of two estimates: the odds that a cell of a column is imputed, and
    the variance between the `copies`, each `(variable, row)`, of a whitened mean or covariance. `is_imputed` is
    `(column, row)`, and includes the covariates.
    """
    counts = np.bincount(regime_codes)
    fraction = min((sum_by_group(is_imputed * 1.0, regime_codes) / counts).max(), _MAX_IMPUTED_FRACTION)
    row_indices = np.split(regime_codes.argsort(kind="stable"), counts.cumsum()[:-1])
    whiteners: list[Floats] = []
    sums, squares, copy_count = np.zeros(()), np.zeros(()), 0
    for values in copies:
        if not copy_count:
            center, scale = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
        columns = np.vstack((np.ones(len(regime_codes)), (values - center) / np.where(scale > 0, scale, 1)))
        parts = [columns[:, rows] for rows in row_indices]
        whiteners = whiteners or [_compute_whitener(part @ part.T / part.shape[1]) for part in parts]
        moments = np.array([w @ (part @ part.T) @ w.T for w, part in zip(whiteners, parts, strict=True)])
        sums, squares, copy_count = sums + moments, squares + moments**2, copy_count + 1
    between = (squares - sums**2 / copy_count) / (copy_count - 1)  # (regime, direction, direction)
    # For normal data, a sum of squares of n whitened values has variance 2 n, and any other sum of products has n.
    within = counts[:, None, None] * (1 + np.eye(len(columns)))
    return float(1 + 2 * max(fraction / (1 - fraction), (between / within).max()))


def _compute_whitener(second_moments: Floats) -> Floats:
    """The symmetric inverse square root, which is 0 along directions without variance."""
    eigenvalues, vectors = np.linalg.eigh(second_moments)
    return vectors / np.sqrt(np.where(eigenvalues > 1e-10, eigenvalues, np.inf)) @ vectors.T
