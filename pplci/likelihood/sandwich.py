"""The ratio of an estimand's sandwich standard error, which is robust to a wrong family, to its model-based one.

With H the information and g the estimand's gradient, the influence value of observation i is g' H^-1 s_i, where s_i
is its score. Fitting shrinks the scores, so each term's part is divided by one minus the observation's leverage in
that term. For least squares and generalized linear models this is exactly HC3. With clusters, each term's weighted
least-squares approximation is adjusted as in CR2 instead.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.likelihood.nodes import JointLikelihood, NodeLikelihood
from pplci.likelihood.profile import compute_standard_error
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature
from pplci.numerics.sandwich import LEVERAGE_TOLERANCE, adjust_for_leverage, compute_sandwich_covariance

_SEPARATION_VARIANCE = 1e-8
"""A binary or count observation with a smaller fitted variance is perfectly predicted."""
_RANK_TOLERANCE = 1e-20
"""A regressor is collinear if its residual has less than this fraction of its squared norm."""
_MIN_RATIO = 1e-3
"""Below this the scores have vanished, as in an exact fit. That is no evidence of precision."""


class SandwichRatio(NamedTuple):
    ratio: float
    """NaN or infinite if there is no sandwich standard error."""
    df: float = np.inf
    """Finite only with clusters."""


def compute_sandwich_ratio(
    joint: JointLikelihood,
    point: Floats,
    estimand_gradient: Floats,
    row_masks: Mapping[NodeLikelihood, Mask],
    clusters: Ints | None,
) -> SandwichRatio:
    """At the maximum `point`. `row_masks` aligns the terms' observations, since their scores may be correlated."""
    # For a nonsmooth family the information is a kernel density estimate. This is the usual rate for its bandwidth.
    bandwidth = min(term.observation_count for term in joint.indices) ** (-1 / 3)
    hessian = joint.differentiate(point, bandwidth).hessian
    if not np.isfinite(hessian.sum() + estimand_gradient.sum()):
        return SandwichRatio(np.nan)
    information = Curvature(-hessian)
    model_standard_error = compute_standard_error(information, estimand_gradient)
    if not 0 < model_standard_error < np.inf:
        return SandwichRatio(np.nan)

    direction = information.solve(estimand_gradient)
    influence, df = np.zeros(len(next(iter(row_masks.values())))), np.inf
    for term, indices in joint.indices.items():
        term_clusters = None if clusters is None else np.unique(clusters[row_masks[term]], return_inverse=True)[1]
        adjusted = _compute_influence(term, point[indices], direction[indices], term_clusters)
        if adjusted is None:
            return SandwichRatio(np.inf)
        term_influence, term_df = adjusted
        influence[row_masks[term]] += term_influence
        df = min(df, term_df)
    variance = compute_sandwich_covariance(influence[None], clusters).variances[0]
    ratio = float(np.sqrt(variance) / model_standard_error)
    return SandwichRatio(ratio if ratio >= _MIN_RATIO else np.nan, max(df, 1.0))


def _compute_influence(
    term: NodeLikelihood, point: Floats, direction: Floats, clusters: Ints | None
) -> tuple[Floats, float] | None:
    """Return `direction @ scores` adjusted for leverage, `(observation,)`, and its degrees of freedom.

    Returns None under separation, or if one observation or cluster determines a parameter.
    """
    regressors, weights = term.build_weighted_regression(point)
    root_weights = np.sqrt(weights)
    leverage = _build_basis(regressors * root_weights).leverage[0]
    # A parameter of the covariates alone, such as that of a level with one observation, does not affect the estimand.
    covariate_leverage: Floats = np.zeros(term.observation_count)
    if len(term.covariates):
        covariate_design = np.vstack((np.ones(term.observation_count), term.covariates))
        covariate_leverage = _build_basis(covariate_design * root_weights).leverage[0]
    is_informative = covariate_leverage <= 1 - LEVERAGE_TOLERANCE
    # Leverages sum to the number of parameters, so above a half, perfectly predicted observations determine one.
    is_separated = (leverage - covariate_leverage)[weights < _SEPARATION_VARIANCE].sum() > 0.5
    if is_separated or leverage[is_informative].max(initial=0) > 1 - LEVERAGE_TOLERANCE:
        return None
    scores = term.compute_scores(point, SMOOTHING_WIDTHS[-1])
    if clusters is None:
        return direction @ scores / np.where(is_informative, 1 - leverage, np.inf), np.inf

    # Through the mean parameters, an influence value is a weight times a residual. CR2 adjusts the weights.
    mean = slice(term.mean_parameter_count)
    design = regressors * term.transform.constrain(point).first_derivatives[mean, None] * root_weights
    row_weights = direction[mean] @ design
    norm = np.linalg.norm(row_weights)
    if norm == 0:
        return direction @ scores, np.inf
    squared_norms = (design**2).sum(axis=0)
    residuals = (scores[mean] * design).sum(axis=0) / np.where(squared_norms > 0, squared_norms, np.inf)
    basis = _build_basis(design)
    adjustment = adjust_for_leverage(basis, clusters, row_weights[None] / norm)
    if adjustment.is_unbounded[0]:
        return None
    correction = (norm * adjustment.weights[0] - row_weights) * residuals
    return direction @ scores + correction, float(adjustment.df[0])


def _build_basis(design: Floats) -> OrthonormalBasis:
    """`design`, `(regressor, observation)`, is overwritten."""
    return OrthonormalBasis.from_terms(design[None], rank_tolerance=_RANK_TOLERANCE)
