"""Bands for the dose-response curve under one structure: adjustment for a set, or a straight line of a given slope."""

from collections.abc import Sequence

import numpy as np

from pplci.answers.band import Band, compute_pointwise_alpha
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adaptive.cause_basis import find_arms
from pplci.estimators.adaptive.contrast import NotIdentifiedError
from pplci.estimators.adaptive.curve import CurveFit, find_supported_values
from pplci.estimators.effect import MIN_POPULATION_SIZE, Regression, fit_effect
from pplci.estimators.estimate import Estimate, compute_interval
from pplci.estimators.ols import Design, RegressionSpec, fit_ols
from pplci.estimators.pooling import pool_estimates
from pplci.estimators.rare_events import get_event_sizes
from pplci.estimators.serial_variance import add_serial_variance
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.problem.problem import Problem
from pplci.problem.target import AVERAGE_SLOPE

_SUBSAMPLE_SIZE = 200_000
"""Of a longer dataset. The spline's columns and the fit then take about 200 MB."""
_OTHER_TARGETS_NOTE = (
    "Too few rows leave the variables other than {cause} alone, so the curve is averaged over the rows that "
    "intervene on those too."
)


def find_baseline_regimes(problem: Problem, cause: int) -> Mask:
    """`(regime,)`: those that intervene on no other variable than `cause`."""
    return problem.data.targeted.sum(axis=1) == problem.data.targeted[:, cause]


def get_observed_values(problem: Problem, variable: int, regimes: Mask) -> Floats:
    """`(row,)`: the values of `variable` in these `regimes`; of a long dataset, in its subsample."""
    return problem.data.select_observations(regimes, np.array([variable]), subsample=True, center=False).values[0, 0]


def describe_unsupported_values(observed: Floats, values: Floats, is_supported: Mask, cause: str) -> str:
    distinct, unsupported = np.unique(observed), [f"{value:g}" for value in values[~is_supported]]
    listed = ", ".join(unsupported) if len(unsupported) <= 6 else f"{len(unsupported)} of the values"
    known = f"ranges from {distinct[0]:.4g} to {distinct[-1]:.4g}"
    if ((distinct[0] < values) & (values < distinct[-1]) & ~is_supported).any():
        known += ", with gaps"
    if find_arms(observed) is not None:
        known = f"takes only the values {', '.join(f'{value:.6g}' for value in distinct.round(10))}"
    return (
        f"The rows cannot answer at {listed}, outside the observed doses: in the rows that identify the curve, "
        f"{cause} {known}."
    )


def estimate_adjusted_band(problem: Problem, spec: RegressionSpec, values: Floats, alpha: float) -> Band:
    """The adaptive estimator's band at `values`, `(value,)`, for the one outcome and replicate of `spec`."""
    cause = problem.data.variables[spec.regressor]
    if not problem.data.counts[spec.regimes].sum():
        return Band.build_unbounded(len(values), "In a plausible structure, no row identifies the curve.")
    regression, fits = Regression.from_spec(spec)._replace(keeps_predictions=True), []
    is_supported = None
    for copy in problem.imputations or (problem,):
        # The slope's fit decides on the outliers, and on the terms for clusters and trends.
        slope = fit_effect(copy, regression, AVERAGE_SLOPE, _SUBSAMPLE_SIZE)
        assert slope.sample is not None
        sample, design, notes = slope.sample, slope.sample.design, slope.report.notes
        if design.fixed_effect_name == copy.data.cluster_name:
            # A row that only defines the population borrows another's fixed effect, and so its sampling error.
            sample = sample._replace(design=design._replace(clusters=design.fixed_effect_codes))
        observed = design.regressor[0, sample.is_fitted] + sample.cause_offset
        is_supported = find_supported_values(observed, values) if is_supported is None else is_supported
        try:
            fit = CurveFit(sample)
        except NotIdentifiedError as error:
            return Band.build_unbounded(
                len(values), str(error) or f"{cause} does not vary, given what is adjusted for."
            )
        estimates = [fit.estimate_mean(value - sample.cause_offset) for value in values[is_supported].tolist()]
        if not copy.data.has_dependent_rows:
            estimates = [add_serial_variance(copy, each, design.responses[0], False) for each in estimates]
        fits.append(estimates)
    assert is_supported is not None
    if restriction := fit.population_restriction or slope.report.population_restriction:
        notes += (f"The curve is averaged over the rows {restriction}.",)
    if slope.sampled_fraction < 1:
        notes += (f"The curve is fitted to a subsample of {sample.is_fitted.sum():,} rows.",)
    is_baseline = find_baseline_regimes(problem, spec.regressor)
    is_adjusted = spec.adjustment_variables.size or problem.data.has_covariates
    if is_adjusted and problem.data.counts[is_baseline].sum() < MIN_POPULATION_SIZE and not is_baseline.all():
        notes += (_OTHER_TARGETS_NOTE.format(cause=cause),)
    bounds = np.full((3, len(values)), np.nan)
    if is_supported.any():
        bounds[:, is_supported] = _compute_simultaneous_intervals(fits, alpha)
    band = Band(bounds[0], bounds[1], bounds[2], notes)
    return band.restrict_values(is_supported, describe_unsupported_values(observed, values, is_supported, cause))


def _compute_simultaneous_intervals(fits: Sequence[Sequence[Estimate]], alpha: float) -> Floats:
    """`(3, value)`, as from `compute_interval`. `fits` has an estimate for each imputation and value."""
    covariance = np.eye(len(fits[0]))
    if all(estimate.influence.size for estimate in fits[0]):
        influence = np.array([estimate.influence[0, 0] for estimate in fits[0]])
        covariance = influence @ influence.T
    pooled = pool_estimates([Estimate.concatenate(estimates) for estimates in fits])
    return compute_interval(pooled, compute_pointwise_alpha(covariance, alpha))[:, :, 0]


def estimate_linear_band(
    problem: Problem, pair: tuple[int, int], slopes: tuple[float, float], values: Floats, alpha: float
) -> Band:
    """The lines whose slope is between `slopes`, through the means of the cause and the outcome.

    If the effect is linear, the outcome minus the true slope times the cause has the same mean under every intervention
    on the cause. So the band misses with probability at most `alpha`, unless the true slope is outside `slopes`.
    """
    cause, outcome = pair
    is_upstream = problem.knowledge.possible_ancestor_matrix[:, outcome].copy()
    is_upstream[[outcome, cause]] = True, False
    regimes = ~problem.data.targeted[:, is_upstream].any(axis=1)
    if problem.data.counts[regimes].sum() < 2:
        name = problem.data.variables[outcome]
        return Band.build_unbounded(len(values), f"The rows intervene on {name} or its causes, so its mean is unknown.")
    if not np.isfinite(slopes).all():
        return Band.build_unbounded(len(values))
    # The bounds are convex in the slope, so its two limits give their extremes. The midpoint gives the estimate.
    factors = np.array([slopes[0], slopes[1], sum(slopes) / 2])[:, None]
    estimates = []
    for copy in problem.imputations or (problem,):
        rows = copy.data.select_observations(regimes, np.array(pair), center=False)
        responses = (rows.values[0, 1] - factors * rows.values[0, 0])[None]
        constant, event_size = np.ones((1, len(rows.codes))), get_event_sizes(copy, np.full(3, outcome))
        no_terms = np.empty((1, 0, len(rows.codes)))
        design = Design(constant, no_terms, no_terms, responses, event_size, ("",), None, rows.clusters, rows.weights)
        estimate = fit_ols(design).estimate
        is_independent = not copy.data.has_dependent_rows
        estimates.append(add_serial_variance(copy, estimate, responses[0], False) if is_independent else estimate)
    center, lower, upper = compute_interval(pool_estimates(estimates), alpha)[:, 0, :, None] + factors * values
    return Band(center[2], lower.min(axis=0), upper.max(axis=0))


def estimate_covariate_error(problem: Problem, pair: Ints, slope: float) -> float:
    """The standard error that averaging over the rows' covariates adds to the level of a line with this `slope`."""
    rows = problem.select_observations(~problem.data.targeted[:, pair[1]], pair)
    response, covariates = rows.values[0, 1] - slope * rows.values[0, 0], rows.covariates
    basis = OrthonormalBasis.from_terms(
        np.vstack((np.ones(len(response)), covariates.dense))[None], covariates.absorbed
    )
    explained = response - basis.compute_residuals(response[None, None])[0, 0]
    return float(explained.std() / np.sqrt(len(response)))
