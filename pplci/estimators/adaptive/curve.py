"""The adaptive fit of a dose-response curve: the interventional mean at each of many values of the cause.

One regression serves all values. Its terms are selected for several contrasts in turn, since a term that is balanced
for one may bias another. A continuous cause gets a spline with more knots than predict best, so that the smoothing
bias is small beside the standard error; and one jump, if the data show it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, NO_CAUSE, CauseBasis, find_arms, find_ties
from pplci.estimators.adaptive.contrast import NotIdentifiedError
from pplci.estimators.adaptive.correction import Correction
from pplci.estimators.adaptive.fit import AdaptiveFit, EffectDesign
from pplci.estimators.adaptive.inference import EffectInference, Outcomes, limit_classical_variance
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.estimators.adaptive.search import OutcomeModel, Selection, Term, TermSearch
from pplci.estimators.estimate import Estimate
from pplci.model.estimand import UNIT_CONTRAST, TotalEffect

INNER_QUANTILES = 0.02, 0.98
"""The knots, and the default values, span these quantiles of the cause."""
_ANCHOR_QUANTILES = 0.97, 0.03, 0.5
_KNOT_COUNTS = 3, 4, 5, 6, 8, 10, 13, 17, 22, 28
_PILOT_KNOT_COUNT, _MIN_ROWS_PER_KNOT = 6, 6
_UNDERSMOOTHING_STEPS = 2
"""The spline is this many entries of `_KNOT_COUNTS` beyond the one with the least penalized deviance."""
_KNOT_PENALTY, _JUMP_PENALTY = 3.0, 13.0
"""In deviance. With the AIC's 2, noise too often selects the largest spline."""
_SQUARED_BIAS_FRACTION = 0.15
"""From the audit: the allowance for the spline's remaining squared bias, as a fraction of the variance."""
_JUMP_LOCATION_DEVIANCE = 9.0
"""Locations within this of the best form a 98% confidence set for a change point (Siegmund 1988)."""
_MIN_POINT_MASS, _MIN_POINT_MASS_FRACTION = 6, 0.05
_MAX_DISTANCE, _EXTREME_COUNT = 0.05, 10
"""A value may be this fraction of the range from the nearest observed one. Outside the range, it may be no further than
the most extreme ones extend."""
_TIE_TOLERANCE = 1e-6
_EVENT_SIZE_FACTOR = 1.5
"""The allowance for rare events suits a critical value of 2, and a band's is about 3."""


@dataclass(frozen=True)
class _SecondMean(TotalEffect):
    """The interventional mean at the second value of the contrast."""

    def evaluate(self, means: Floats) -> Floats:
        return means[..., 1]

    def compute_gradient(self, means: Floats) -> Floats:
        return np.broadcast_to([0.0, 1.0], means.shape)


def find_supported_values(observed: Floats, values: Floats, interpolates: bool = False) -> Mask:
    """`(value,)`: those at an arm of the `observed` cause, or near its values if it is continuous.

    A model that `interpolates` supports the whole observed range.
    """
    ordered = np.sort(observed)
    ends, span = ordered[[0, -1]], np.ptp(ordered)
    if (arms := find_arms(observed)) is not None:
        return find_ties(arms, values).any(axis=1) | (interpolates & (ends[0] <= values) & (values <= ends[1]))
    margins = np.clip(np.abs(ordered[[_EXTREME_COUNT, -1 - _EXTREME_COUNT]] - ends), 1e-6 * span, _MAX_DISTANCE * span)
    index = ordered.searchsorted(values).clip(1, len(ordered) - 1)
    is_near = np.abs(ordered[[index - 1, index]] - values).min(axis=0) <= _MAX_DISTANCE * span * (1 + 1e-6)
    return (is_near | interpolates) & (ends[0] - margins[0] <= values) & (values <= ends[1] + margins[1])


def _place_knots(observed: Floats, knot_count: int) -> Floats:
    """Mostly by quantile, and at the two extremes of the `observed` values."""
    distinct, counts = np.unique(observed, return_counts=True)
    # A point mass would draw several knots to one value.
    sample = observed if counts.max() < len(observed) / knot_count else distinct
    quantiles = np.quantile(sample, np.linspace(*INNER_QUANTILES, knot_count))
    knots = (3 * quantiles + np.linspace(quantiles[0], quantiles[-1], knot_count)) / 4
    # A long tail gets an interval of its own.
    has_tails = np.abs(distinct[[0, -1]] - knots[[0, -1]]) > np.diff(knots)[[0, -1]]
    return np.array([distinct[0], *knots[1 - has_tails[0] : knot_count - 1 + has_tails[1]], distinct[-1]])


class _Jump(NamedTuple):
    """A discontinuity of the curve."""

    location: float
    plausible_range: tuple[float, float]
    size: float
    deviance: float
    """What it explains."""


def _find_jump(cause: Floats, terms: Floats, residuals: Floats, row_scale: Floats) -> _Jump | None:
    """The step in `cause` that best explains the `residuals` of `terms`, `(term, observation)`, if any."""
    order = cause.argsort()
    cause, scales, vectors = cause[order], row_scale[order], np.linalg.qr((terms * row_scale).T[order]).Q
    # By cumulative sums, for the indicator of the observations up to each cut.
    cuts = np.flatnonzero(np.diff(cause) > 0)
    cuts = cuts[(cuts >= _EXTREME_COUNT) & (cuts < len(cause) - 1 - _EXTREME_COUNT)]
    products, totals = (residuals[order] * scales).cumsum()[cuts], (scales**2).cumsum()[cuts]
    norms = totals - np.square((vectors * scales[:, None]).cumsum(axis=0)[cuts]).sum(axis=1)
    gains = products**2 / np.where(norms > 1e-9 * totals, norms, np.inf)
    if not gains.any():
        return None
    deviances = -len(cause) * np.log((1 - gains / (residuals @ residuals)).clip(1e-12))
    # Where the noise is larger, so is a chance step. Successive differences show that noise, and not the step.
    squares, radius = np.diff(residuals[order]) ** 2, max(len(cause) // 20, _EXTREME_COUNT)
    starts, stops = np.maximum(cuts - radius, 0), np.minimum(cuts + radius, len(squares))
    sums = np.append(0, squares.cumsum())
    statistics = deviances / np.maximum((sums[stops] - sums[starts]) / (stops - starts) / squares.mean(), 1)
    if statistics[best := statistics.argmax()] < _JUMP_PENALTY:
        return None
    # A distant cut is another jump, and no other location of this one.
    plausible = cuts[(statistics >= statistics[best] - _JUMP_LOCATION_DEVIANCE) & (np.abs(cuts - cuts[best]) <= radius)]
    limits = cause[plausible[0]], cause[plausible[-1] + 1]
    location = float(cause[cuts[best] : cuts[best] + 2].mean())
    return _Jump(location, limits, -products[best] / norms[best], deviances[best])


class _CurveBasis:
    """Functions of the cause: the constant, the line, the other required ones, and then the candidates."""

    modified: Collection[int]
    balanced: Collection[int]
    """The functions that may multiply those of the covariates: in the search for the outcome, and for balance."""

    def __init__(
        self,
        observed: Floats,
        knot_count: int,
        shape: Callable[[Floats], Floats] | None = None,
        jump: _Jump | None = None,
    ) -> None:
        """`shape` estimates the curve. A covariate that multiplies the effect modifies that function."""
        from scipy.interpolate import CubicSpline

        self._center, self._scale, self._shape, self.jump = observed.mean(), observed.std(), shape, jump
        self._distinct, counts = np.unique(observed, return_counts=True)
        self.has_arms = find_arms(observed) is not None
        if self.has_arms:
            self.required_count = len(counts)
            self._masses = np.roll(np.arange(len(counts)), -2)
            self.modified = self.balanced = range(len(counts) + 2)
            return
        knots = _place_knots(observed, knot_count)
        self._spline = CubicSpline(knots, np.eye(len(knots))[:, 1:-1], bc_type="natural")
        self._masses = np.flatnonzero(counts >= max(_MIN_POINT_MASS, _MIN_POINT_MASS_FRACTION * len(observed)))
        # The least dose is often no exposure at all, which need not continue the curve.
        self.required_count = len(knots) + bool(jump) + (0 in self._masses)
        # The spline's own functions are local, so their products with a covariate would rest on a few observations.
        first_smooth = len(knots) + bool(jump) + len(self._masses)
        self.modified = (NO_CAUSE, LINEAR_CAUSE, *range(len(knots), first_smooth + 3 + (shape is not None)))
        self.balanced = NO_CAUSE, LINEAR_CAUSE

    def evaluate(self, values: Floats) -> Floats:
        """`(function, value)`."""
        scores = (values - self._center) / self._scale
        tolerance = _TIE_TOLERANCE * np.ptp(self._distinct)
        indicators = np.abs(values - self._distinct[self._masses, None]) <= tolerance
        if self.has_arms:
            return np.array([np.ones(len(values)), scores, *indicators])
        smooth = [np.exp(-(scores**2) / 2), np.tanh(1.5 * scores), np.abs(scores)]
        smooth += [self._shape(values)] if self._shape else []
        steps = [values > self.jump.location] if self.jump else []
        return np.array([np.ones(len(values)), scores, *self._spline(values).T, *steps, *indicators, *smooth])


class _RestrictedSearch(TermSearch):
    """Its candidates have only the `allowed_functions` of the cause."""

    allowed_functions: Collection[int]

    def _scan_parents(self, parents: Sequence[Term]) -> None:
        super()._scan_parents([parent for parent in parents if parent.cause_function in self.allowed_functions])


class CurveFit(AdaptiveFit):
    """Of a design with one response. Raises `NotIdentifiedError`."""

    def __init__(self, sample: EffectDesign) -> None:
        super().__init__(sample, TotalEffect())
        if self._population.adoption:
            raise NotIdentifiedError("With staggered adoption, only the effect on the treated is identified.")
        self._comparison = self._comparison._replace(estimand=TotalEffect(UNIT_CONTRAST), at_contrast=None)
        self._base, self._cause = self._build_base(self._is_fitted), sample.design.regressor[0]
        self._observed, self._covariates = self._cause[self._is_fitted], self._build_search_covariates()
        self.population_restriction = self._population.restriction
        arms = find_arms(self._observed)
        anchors = np.quantile(self._observed, _ANCHOR_QUANTILES) if arms is None else arms
        self._basis = self._select_spline(anchors[:1]) if arms is None else _CurveBasis(self._observed, 0)
        regression = self._regression = self._start_regression()
        selections: list[Selection] = []
        for search in self._iterate_searches(regression, anchors, self._basis.modified):
            search.select_for_outcome(0)
            selections += search.selections
        self._model = OutcomeModel.from_regression(regression, self._count_df(regression), selections)
        searches = self._iterate_searches(regression, anchors, self._basis.balanced)
        self._support = np.concatenate([np.empty(0), *(search.select_for_balance() for search in searches)])

    def estimate_mean(self, value: float) -> Estimate:
        """E[response | do(cause = `value`)], as a batch of one. `value` is centered like the design's regressor."""
        sample, design, regression = self._sample, self._sample.design, self._regression
        self._set_contrast(regression, value)
        correction = Correction.from_added_terms(regression, self._model, self._support)
        # The evidence for the correction is then that of this one mean.
        correction.steps[0] = 0
        outcomes = Outcomes(sample.response_offsets, _EVENT_SIZE_FACTOR * design.event_size[0], np.zeros(1, bool))
        inference = EffectInference(regression, self._model, correction, outcomes, design.clusters, 1.0)
        estimate = inference.compute_estimate(_SecondMean(UNIT_CONTRAST))
        estimate = limit_classical_variance(estimate) if design.weights is None else estimate.keep_sandwich()
        if not self._basis.has_arms:
            estimate = estimate._replace(variance=(1 + _SQUARED_BIAS_FRACTION) * estimate.variance)
        if (jump := self._basis.jump) and jump.plausible_range[0] < value < jump.plausible_range[1]:
            # The value may be on the other side of the jump. The half-width exceeds two standard errors.
            estimate = estimate._replace(variance=estimate.variance + (jump.size / 2) ** 2)
        return estimate._replace(coefficient=estimate.coefficient + sample.response_offsets)

    def _start_regression(self) -> GrowingRegression:
        columns, population = self._basis.evaluate(self._cause), self._compute_population_weights()
        averages = columns @ self._is_fitted / len(self._observed)
        basis = CauseBasis(columns, np.column_stack((averages, averages)), self._basis.required_count)
        responses = self._sample.design.responses[0]
        regression = GrowingRegression(self._base, basis, responses, population / population.sum())
        if not regression.cause_terms:
            raise NotIdentifiedError
        # At an extreme dose, the observed covariates are least like the population's. So a modifier that is too weak
        # to be selected would bias the curve there, as far as it follows the propensity score.
        if len(self._covariates) and self._count_df(regression) > len(self._observed) / 2:
            propensity = regression.fitted_cause
            for function, factor in ((LINEAR_CAUSE, propensity), (NO_CAUSE, propensity**2)):
                if extension := regression.orthonormalize(function, factor):
                    regression.append(extension)
        return regression

    def _set_contrast(self, regression: GrowingRegression, value: float) -> None:
        """Make `regression` estimate the mean at `value`, less the average over the observed values."""
        basis = regression.cause_basis
        at_contrast = np.column_stack((basis.at_contrast[:, 0], self._basis.evaluate(np.array([value]))))
        regression.cause_basis = basis._replace(at_contrast=at_contrast)
        regression.weights = np.diff(regression.compute_mean_coordinates(), axis=0)[0] @ regression.vectors
        regression.weight_squares = float(regression.weights @ regression.weights)

    def _iterate_searches(
        self, regression: GrowingRegression, values: Floats, functions: Collection[int]
    ) -> Iterator[TermSearch]:
        """A search among products with `functions` of the cause, for the contrast of each of `values`."""
        for value in values.tolist() if len(self._covariates) or not self._basis.has_arms else ():
            self._set_contrast(regression, value)
            if (df := self._count_df(regression)) > 1 and regression.weight_squares > 0:
                arguments = len(self._observed), self._sample.design.clusters, self._sample.precision
                search = _RestrictedSearch(regression, self._covariates, df, *arguments)
                search.allowed_functions = functions
                yield search

    def _select_spline(self, anchors: Floats) -> _CurveBasis:
        """By the penalized deviance of the response without a pilot fit's covariate terms, which would hide detail."""
        observed = self._observed
        max_count = min(len(observed) // _MIN_ROWS_PER_KNOT, len(np.unique(observed)) - 2)
        counts = [count for count in _KNOT_COUNTS if count <= max(max_count, _KNOT_COUNTS[0])]
        basis = self._basis = _CurveBasis(observed, min(_PILOT_KNOT_COUNT, counts[-1]))
        pilot = self._start_regression()
        for search in self._iterate_searches(pilot, anchors, basis.modified):
            search.select_for_outcome(0)
        # The average curve is linear in the basis functions, so its changes at unit vectors are its coefficients.
        columns, coordinates = pilot.cause_basis.columns, pilot.vectors @ pilot.responses[0]
        means = pilot.predict(coordinates, np.eye(len(columns) + 1, len(columns))) @ pilot.population
        coefficients, scores = means[:-1] - means[-1], list[tuple[float, int, _Jump | None]]()
        response = pilot.residuals[0] / pilot.row_scale + coefficients @ columns
        for index, count in enumerate(counts):
            candidate, rows = _CurveBasis(observed, count), self._is_fitted
            terms = candidate.evaluate(self._cause)[: candidate.required_count]
            adjusted = self._base.compute_residuals(np.vstack((terms[1:], response))[None] * pilot.row_scale)[0]
            residuals = adjusted[-1] - np.linalg.lstsq(adjusted[:-1].T, adjusted[-1])[0] @ adjusted[:-1]
            score = len(observed) * math.log(residuals @ residuals + 1e-300) + _KNOT_PENALTY * len(terms)
            scores.append((score, index, None))
            if jump := _find_jump(observed, terms[:, rows], residuals[rows], pilot.row_scale[rows]):
                scores.append((score - jump.deviance + _JUMP_PENALTY, index, jump))
        _, index, jump = min(scores, key=lambda entry: entry[0])
        count = counts[min(index + _UNDERSMOOTHING_STEPS, len(counts) - 1)]
        coefficients /= (coefficients @ columns).std() or 1.0
        coefficients[NO_CAUSE] -= (coefficients @ columns).mean()
        return _CurveBasis(observed, count, lambda values: coefficients @ basis.evaluate(values), jump)
