"""The front door: the sum, over the mediators, of the cause's effect on each times its effect on the outcome.

Where the outcome is nonlinear in a mediator, functions of it (`mediator_terms`) join the sum.

The delta method fails when both factors are near 0. So the set is the range of that sum over an ellipsoid of
coefficients within one critical value of their estimates, which inverts the minimum-distance test of each effect.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from pplci.answers.diagnostics import PointEstimate
from pplci.answers.intervals import AdjustmentSets, SetBuilder
from pplci.arrays import Floats, Mask
from pplci.data.sample import Observations
from pplci.estimators.effect import Regression, fit_effect
from pplci.estimators.estimate import SANDWICH, Estimate
from pplci.estimators.mediator_terms import MediatorTerms, select_mediator_terms
from pplci.estimators.ols import Design, RegressionSpec, build_design, fit_ols
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import compute_sandwich_covariance
from pplci.problem.problem import Problem
from pplci.problem.target import AVERAGE_SLOPE

_RADII = np.concatenate((np.linspace(0, 4, 401), np.geomspace(4.01, 1e4, 400)))
"""In critical values. The profile interpolates between these, which include 1, so it is exact at the endpoints."""
_BISECTION_COUNT = 45
"""The dual is flat at its minimum, so this many steps give it to rounding error."""


class CoefficientSpec(NamedTuple):
    """The coefficient of `regressor`, in the regression of `response` on it and an adjustment set."""

    regressor: int
    response: int
    adjustment_set: Mask
    regimes: Mask
    transform: Callable[[Design], Design] | None = None
    """Replaces the regressor or the response by a function of it."""


class FrontDoorFit:
    """`Candidates`: each coefficient is an adaptive fit's average slope, and their correlations are least squares'."""

    def __init__(
        self,
        problem: Problem,
        to_mediators: list[CoefficientSpec],
        from_mediators: list[CoefficientSpec],
        adjustment_set: Mask,
        alpha: float,
        unit: float = 1.0,
    ) -> None:
        """For a change of `unit` in the cause. The lists have an entry per mediator. `adjustment_set` is reported."""
        self._cause, self._outcome, self._alpha = to_mediators[0].regressor, from_mediators[0].response, alpha
        self._sets = AdjustmentSets.repeat_for_replicates(adjustment_set, np.zeros(problem.data.replicates))
        specs = [*to_mediators, *from_mediators]
        fits = _fit_coefficients(problem, specs, unit)
        self.notes = tuple(dict.fromkeys(note for fit in fits for note in fit.notes))
        self._center, self._axes = _build_ellipsoid(fits, alpha)
        by_mediator = [select_mediator_terms(fit.design, fit.basis) for fit in fits[len(to_mediators) :]]
        ellipsoids = {}
        for replicate, terms in enumerate(zip(*by_mediator, strict=True)):
            if any(terms):
                extended = _add_term_specs(to_mediators, from_mediators, terms)
                fits = _fit_coefficients(problem.select_replicate(replicate), extended, unit)
                ellipsoids[replicate] = _build_ellipsoid(fits, alpha)
        size = max((center.shape[1] for center, _ in ellipsoids.values()), default=len(specs))
        self._center, self._axes = _pad_ellipsoid(self._center, self._axes, size)
        for replicate, ellipsoid in ellipsoids.items():
            self._center[[replicate]], self._axes[[replicate]] = _pad_ellipsoid(*ellipsoid, size)

    @property
    def estimate(self) -> PointEstimate:
        """Of the first replicate, with the delta method's standard error."""
        gradient = np.roll(self._center[0], self._center.shape[1] // 2)
        with np.errstate(invalid="ignore"):
            standard_error = np.linalg.norm(gradient @ self._axes[0]) / -ndtri(self._alpha / 2)
        return PointEstimate(float(gradient @ self._center[0] / 2), float(standard_error))

    def _compute_endpoints(self, radius: Floats, replicates: slice = slice(None)) -> tuple[Floats, Floats]:
        """`radius`, in critical values, is broadcast against the replicates."""
        center, axes = self._center[replicates], self._axes[replicates] * radius[:, None, None]
        is_unbounded = ~np.isfinite(axes).all(axis=(1, 2))
        axes[is_unbounded] = 0
        form = np.kron([[0, 0.5], [0.5, 0]], np.eye(center.shape[1] // 2))
        low, high = -maximize_on_ellipsoid(-form, center, axes), maximize_on_ellipsoid(form, center, axes)
        return np.where(is_unbounded, -np.inf, low), np.where(is_unbounded, np.inf, high)

    def add_to(self, builder: SetBuilder) -> None:
        low, high = self._compute_endpoints(np.ones(1))
        builder.add_intervals(self._cause, np.array([self._outcome]), self._sets, low[:, None], high[:, None])

    def evaluate_deviance(self, values: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            low, high = self._compute_endpoints(_RADII, slice(1))
        if np.isinf(high).any():
            return np.zeros(len(values))
        radius = np.maximum(np.interp(values, high, _RADII), np.interp(-values, -low, _RADII))
        return radius**2 * chdtri(1, self._alpha)


class _CoefficientFit(NamedTuple):
    estimate: Estimate
    influence: Floats
    """`(replicate, observation or cluster)`: the least-squares fit's, over the observations of all coefficients."""
    design: Design
    basis: OrthonormalBasis
    notes: tuple[str, ...]


def _add_term_specs(
    to_mediators: list[CoefficientSpec], from_mediators: list[CoefficientSpec], terms: Sequence[MediatorTerms | None]
) -> list[CoefficientSpec]:
    """Both stages, each followed by its coefficients for the nonlinear `terms` of every mediator."""
    first_stage, second_stage = list(to_mediators), list(from_mediators)
    for to_mediator, from_mediator, each in zip(to_mediators, from_mediators, terms, strict=True):
        if each is not None:
            for index in range(len(each.coefficients)):
                first_stage.append(to_mediator._replace(transform=partial(each.replace_response, index)))
                second_stage.append(from_mediator._replace(transform=partial(each.replace_regressor, index)))
    return first_stage + second_stage


def _fit_coefficients(problem: Problem, specs: list[CoefficientSpec], unit: float) -> list[_CoefficientFit]:
    """The first half of `specs` are the cause's effects, which are rescaled to a change of `unit`."""
    is_used = np.any([spec.adjustment_set for spec in specs], axis=0)
    is_used[[variable for spec in specs for variable in (spec.regressor, spec.response)]] = True
    regimes = np.any([spec.regimes for spec in specs], axis=0)
    observations = problem.select_observations(regimes, np.flatnonzero(is_used))
    fits, count = [_fit_coefficient(problem, spec, observations, is_used) for spec in specs], len(specs) // 2
    return [*(fit._replace(estimate=fit.estimate.rescale(unit)) for fit in fits[:count]), *fits[count:]]


def _fit_coefficient(
    problem: Problem, spec: CoefficientSpec, observations: Observations, is_used: Mask
) -> _CoefficientFit:
    """`observations` has the variables `is_used`, in the regimes of all the coefficients."""

    def build_transformed_design(*arguments: Any) -> Design:
        design = build_design(*arguments)
        return spec.transform(design) if spec.transform else design

    replicates, outcomes = np.arange(len(observations.values)), np.array([spec.response])
    regression = RegressionSpec(spec.regressor, outcomes, np.flatnonzero(spec.adjustment_set), spec.regimes, replicates)
    row_mask, columns = spec.regimes[observations.codes], is_used.cumsum() - 1
    selected = observations.select(row_mask, columns[regression.list_variables(spec.regressor)])
    design = build_transformed_design(problem, regression, selected)
    linear = fit_ols(design)
    unit_mask = row_mask if observations.clusters is None else np.bincount(observations.clusters, row_mask) > 0
    influence = np.zeros((len(replicates), len(unit_mask)))
    influence[:, unit_mask] = linear.estimate.influence[:, 0]
    fit = fit_effect(problem, Regression.from_spec(regression)._replace(build=build_transformed_design), AVERAGE_SLOPE)
    return _CoefficientFit(fit.estimate, influence, design, linear.basis, fit.report.notes)


def _pad_ellipsoid(center: Floats, axes: Floats, size: int) -> tuple[Floats, Floats]:
    """Append coefficients that are exactly 0 to each stage, up to `size` coefficients in all."""
    count = center.shape[1] // 2
    indices = np.r_[:count, size // 2 : size // 2 + count]
    padded_center, padded_axes = np.zeros((len(center), size)), np.zeros((len(center), size, size))
    padded_center[:, indices], padded_axes[:, indices, : 2 * count] = center, axes
    return padded_center, padded_axes


def _compute_correlation_root(covariance: Floats) -> Floats:
    """A square root of the correlation matrix of each `covariance`, `(replicate, coefficient, coefficient)`."""
    diagonal = np.arange(covariance.shape[1])
    deviations = np.sqrt(covariance[:, diagonal, diagonal])
    deviations = np.where(deviations > 0, deviations, np.inf)
    correlation = covariance / deviations[:, :, None] / deviations[:, None]
    correlation[:, diagonal, diagonal] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]


def _build_ellipsoid(fits: list[_CoefficientFit], alpha: float) -> tuple[Floats, Floats]:
    """The center and the axes. Each stage is inflated by its largest ratio of t half-width to normal half-width."""
    estimates, influence = [fit.estimate for fit in fits], np.stack([fit.influence for fit in fits], axis=1)
    correlation_root = _compute_correlation_root(compute_sandwich_covariance(influence).matrix)
    center = np.hstack([estimate.coefficient for estimate in estimates])
    normal_half_widths = -ndtri(alpha / 2) * np.sqrt(np.hstack([estimate.variance[SANDWICH] for estimate in estimates]))
    half_widths = np.hstack([estimate.compute_half_widths(alpha).max(axis=0) for estimate in estimates])
    with np.errstate(all="ignore"):
        inflation = (half_widths / normal_half_widths).reshape(len(center), 2, -1).max(axis=2)
        scale = normal_half_widths * inflation.repeat(len(estimates) // 2, axis=1)
        return center, scale[:, :, None] * correlation_root


def maximize_on_ellipsoid(form: Floats, center: Floats, axes: Floats) -> Floats:
    """The maximum of x' form x over x = center + axes u with |u| <= 1. `form` must have a positive eigenvalue.

    `center` is `(batch, size)`, and `axes` is `(batch, size, size)`. This minimizes the Lagrange dual, which has no
    duality gap here. Every multiplier gives an upper bound, so an inexact one can only overstate the maximum.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(axes.mT @ form @ axes)
    squared_slopes = ((center @ form)[:, None] @ axes @ eigenvectors)[:, 0] ** 2
    max_eigenvalue = np.maximum(eigenvalues[:, -1:], 0)
    gaps = max_eigenvalue - eigenvalues
    # The multiplier is max_eigenvalue + excess, and the dual increases for any excess above `high`.
    low = np.zeros_like(max_eigenvalue)
    high = np.sqrt(squared_slopes.sum(axis=1, keepdims=True)) + np.finfo(float).tiny ** 0.25
    for _ in range(_BISECTION_COUNT):
        excess = (low + high) / 2
        is_decreasing = (squared_slopes / (gaps + excess) ** 2).sum(axis=1, keepdims=True) > 1
        low, high = np.where(is_decreasing, excess, low), np.where(is_decreasing, high, excess)
    at_center = np.vecdot(center @ form, center)
    return at_center + (max_eigenvalue + high)[:, 0] + (squared_slopes / (gaps + high)).sum(axis=1)
