"""Sandwich covariances, which are robust to heteroskedasticity and to dependence within clusters.

An estimator supplies *influence values*: each observation's first-order contribution to its error.
`compute_sandwich_covariance` turns them into a covariance. For least squares, an influence value is a weight times a
residual. Residuals are too small where leverage is high, so `adjust_for_leverage` corrects the weights (HC2, or CR2
with clusters) and gives the degrees of freedom of Bell and McCaffrey (2002).
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.grouping import demean_by_group, sum_by_group
from pplci.numerics.kernel import kernel
from pplci.numerics.least_squares import OrthonormalBasis, compute_fixed_effect_leverage

LEVERAGE_TOLERANCE = 1e-8
"""A leverage within this of 1 is 1. A direction with less than this fraction of the squared weights has no weight."""
_MAX_EXACT_DF = 250
"""Above this, a lower bound replaces the degrees of freedom. That widens an interval by less than 0.1%."""


class FactoredCovariance(NamedTuple):
    """The covariance `root @ root.T`. It stays factored, since the matrix of 20,000 estimates would take 3 GB."""

    root: Floats
    """`(..., estimate, cluster)`: the influence values of independent units."""

    @property
    def variances(self) -> Floats:
        """`(..., estimate)`."""
        return np.vecdot(self.root, self.root)

    @property
    def matrix(self) -> Floats:
        """`(..., estimate, estimate)`."""
        return self.root @ self.root.swapaxes(-1, -2)

    def compute_column(self, index: int) -> Floats:
        """`(..., estimate)`: the covariance of each estimate with estimate `index`."""
        return np.vecdot(self.root, self.root[..., index, None, :])


def compute_sandwich_covariance(influence: Floats, clusters: Ints | None = None) -> FactoredCovariance:
    """The covariance of estimates whose errors are the sums of `influence`, `(..., estimate, observation)`.

    `clusters`, `(observation,)`, holds codes from 0. Without it, the observations are independent.
    """
    return FactoredCovariance(influence if clusters is None else sum_by_group(influence, clusters))


class LeverageAdjustment(NamedTuple):
    """For one linear combination of the coefficients of each regression of a batch."""

    weights: Floats
    """`(batch, observation)`: the adjusted weights, whose products with the residuals are the influence values."""
    df: Floats
    """`(batch,)`."""
    is_unbounded: Mask
    """`(batch,)`: whether the estimate depends on an observation or cluster of leverage 1, whose residual is 0."""


def adjust_for_leverage(
    basis: OrthonormalBasis, clusters: Ints | None = None, weights: Floats | None = None
) -> LeverageAdjustment:
    """Adjust the `weights` of an estimate that is linear in the response: `(batch, observation)`, with norm 1.

    By default they are the last vector, which gives the last term's coefficient. With `clusters`, whose codes must be
    contiguous, the batch must have size 1.
    """
    if clusters is None:
        return _compute_hc2(basis, basis.vectors if weights is None else np.ascontiguousarray(weights[:, None]))
    return _compute_cr2(basis, basis.vectors[0, -1] if weights is None else weights[0], clusters)


def _get_fixed_effect_leverage(basis: OrthonormalBasis) -> Floats:
    assert basis.fixed_effect_codes is not None
    return compute_fixed_effect_leverage(
        basis.fixed_effect_codes, None if basis.row_scale is None else basis.row_scale**2
    )


def _compute_hc2(basis: OrthonormalBasis, vectors: Floats) -> LeverageAdjustment:
    """The weights to adjust are the last of `vectors`, `(batch, vector, observation)`."""
    batch_size = len(vectors)
    result = LeverageAdjustment(np.empty(basis.leverage.shape), np.empty(batch_size), np.zeros(batch_size, bool))
    traces = np.empty(batch_size)
    _fill_hc2(result, traces, vectors, basis.leverage)
    low_df = np.flatnonzero(result.df < _MAX_EXACT_DF)
    if low_df.size:
        trace_of_square = _compute_trace_of_square(basis, low_df, result.weights[low_df])
        result.df[low_df] = traces[low_df] ** 2 / np.where(trace_of_square > 0, trace_of_square, np.inf)
    return result


@kernel
def _fill_hc2(result: LeverageAdjustment, traces: Floats, vectors: Floats, leverages: Floats) -> None:
    """Fill `result`, with a lower bound for its df.

    Under homoskedastic normal errors the sandwich variance is a quadratic form in A = M diag(adjusted^2) M, where M
    is the residual maker. A chi-square with trace(A)^2 / trace(A^2) degrees of freedom matches its first two moments.
    """
    for item in range(leverages.shape[0]):
        weights, leverage, adjusted = vectors[item, -1], leverages[item], result.weights[item]
        trace = trace_of_square_bound = 0.0
        unbounded_count = 0
        for row in range(weights.size):
            one_minus_leverage = 1 - leverage[row]
            is_exact_fit = one_minus_leverage < LEVERAGE_TOLERANCE
            unbounded_count += is_exact_fit & (weights[row] * weights[row] > LEVERAGE_TOLERANCE)
            adjusted[row] = 0.0 if is_exact_fit else weights[row] / math.sqrt(one_minus_leverage)
            square = adjusted[row] * adjusted[row]
            trace += square * one_minus_leverage
            trace_of_square_bound += square * square * one_minus_leverage
        traces[item], result.is_unbounded[item] = trace, unbounded_count > 0
        result.df[item] = trace * trace / trace_of_square_bound if trace_of_square_bound > 0 else 0.0


def _compute_trace_of_square(basis: OrthonormalBasis, items: Ints, adjusted: Floats) -> Floats:
    """trace(A^2) for these `items` of the batch, without forming a matrix of observations by observations."""
    squares, scaled = adjusted * adjusted, basis.vectors[items] * adjusted[:, None]
    trace = np.vecdot(squares**2, 1 - 2 * basis.leverage[items])
    trace += ((scaled @ scaled.swapaxes(1, 2)) ** 2).sum(axis=(1, 2))
    if basis.fixed_effect_codes is not None:
        # The indicator of each fixed effect is one more vector of the basis.
        leverage = _get_fixed_effect_leverage(basis)
        cross_terms = sum_by_group(scaled * (adjusted * np.sqrt(leverage))[:, None], basis.fixed_effect_codes) ** 2
        diagonal_terms = sum_by_group(squares * leverage, basis.fixed_effect_codes) ** 2
        trace += 2 * cross_terms.sum(axis=(1, 2)) + diagonal_terms.sum(axis=1)
    return trace


def _compute_cr2(basis: OrthonormalBasis, weights: Floats, clusters: Ints) -> LeverageAdjustment:
    """For a batch of one. `weights` is `(observation,)`."""
    vectors = basis.vectors[0]
    adjusted, is_unbounded = _adjust_cluster_blocks(vectors, weights, clusters)
    if basis.fixed_effect_codes is not None:
        adjusted = _adjust_for_fixed_effects(adjusted, basis, clusters)

    # The variance is a quadratic form in the errors, with the eigenvalues of diag(squares) - projections' projections.
    squares, projections = sum_by_group(adjusted**2, clusters), sum_by_group(vectors * adjusted, clusters)
    explained = (projections**2).sum(axis=0)
    trace = (squares - explained).sum()
    trace_of_square = (squares * (squares - 2 * explained)).sum() + ((projections @ projections.T) ** 2).sum()
    df = trace**2 / trace_of_square if trace_of_square > 0 else 0.0
    df = min(df, _compute_random_effects_df(vectors, adjusted, projections, clusters))
    return LeverageAdjustment(adjusted[None], np.array([df]), np.array([is_unbounded]))


def _adjust_cluster_blocks(vectors: Floats, weights: Floats, clusters: Ints) -> tuple[Floats, bool]:
    """Multiply the weights of each cluster by (I - H)^(-1/2), where H is the cluster's block of the hat matrix.

    Also returns whether the weights have a component along which some cluster is fitted exactly.
    """
    order, sizes = clusters.argsort(kind="stable"), np.bincount(clusters)
    starts, adjusted, is_unbounded = sizes.cumsum() - sizes, np.empty(len(clusters)), False
    # Clusters of similar size are padded to a power of 2, and solved together.
    padded_sizes = 2 ** np.ceil(np.log2(sizes)).astype(int)
    for size in np.unique(padded_sizes):
        selected = np.flatnonzero(padded_sizes == size)
        is_row = np.arange(size) < sizes[selected, None]
        rows = order[np.where(is_row, starts[selected, None] + np.arange(size), 0)]
        blocks = vectors.T[rows] * is_row[:, :, None]
        # Both Gram matrices have the block's leverages as eigenvalues, so decompose the smaller.
        is_wide = size <= len(vectors)
        gram = blocks @ blocks.swapaxes(1, 2) if is_wide else blocks.swapaxes(1, 2) @ blocks
        leverages, eigenvectors = np.linalg.eigh(gram)
        own = weights[rows] * is_row
        components = np.vecmat(own if is_wide else np.vecmat(own, blocks), eigenvectors)
        is_exact_fit = leverages > 1 - LEVERAGE_TOLERANCE
        is_unbounded |= bool((is_exact_fit & (components**2 > LEVERAGE_TOLERANCE)).any())
        # (1 - h)^(-1/2) - 1, divided by h without cancellation. An exactly fitted direction loses its weight.
        root = np.sqrt(np.where(is_exact_fit, 1.0, 1 - leverages))
        gain = np.where(is_exact_fit, -1.0, 1 / (root * (1 + root)))
        scaled = np.matvec(eigenvectors, components * gain * (leverages if is_wide else 1))
        adjusted[rows[is_row]] = (own + (scaled if is_wide else np.matvec(blocks, scaled)))[is_row]
    return adjusted, is_unbounded


def _adjust_for_fixed_effects(weights: Floats, basis: OrthonormalBasis, clusters: Ints) -> Floats:
    """A fixed effect has leverage in each cluster that it intersects. One that is nested in a cluster needs none."""
    strata = np.unique(basis.fixed_effect_codes * (clusters.max() + 1) + clusters, return_inverse=True)[1]
    fractions = np.bincount(strata, _get_fixed_effect_leverage(basis))[strata]
    inflation = 1 / np.sqrt(np.where(fractions < 1 - LEVERAGE_TOLERANCE, 1 - fractions, 1.0))
    return weights + (inflation - 1) * (weights - demean_by_group(weights, strata, basis.row_scale))


def _compute_random_effects_df(vectors: Floats, adjusted: Floats, projections: Floats, clusters: Ints) -> float:
    """Match the same two moments under perfect correlation within clusters (after Imbens and Kolesár 2016).

    Large clusters then dominate, which lowers the effective number of clusters.
    """
    weight_sums, vector_sums = sum_by_group(adjusted, clusters), sum_by_group(vectors, clusters)
    if weight_sums @ weight_sums <= LEVERAGE_TOLERANCE * (adjusted @ adjusted):
        # The weights cancel within each cluster, and so would its random effect.
        return np.inf
    # The form is C C' for C = diag(weight_sums) - projections' vector_sums, which is diag(squares) + outer' core outer.
    squares, outer = weight_sums**2, np.vstack((projections, vector_sums * weight_sums))
    identity = np.eye(len(vectors))
    core = np.block([[vector_sums @ vector_sums.T, -identity], [-identity, np.zeros_like(identity)]])
    diagonal, product = ((core @ outer) * outer).sum(axis=0), core @ (outer @ outer.T)
    trace_of_square = (squares * (squares + 2 * diagonal)).sum() + (product * product.T).sum()
    return float((squares + diagonal).sum() ** 2 / trace_of_square) if trace_of_square > 0 else np.inf
