"""The adaptive fit of one design, from the estimand to the estimate and its report."""

import math
from typing import NamedTuple

import numpy as np

from pplci.answers.overlap import Overlap
from pplci.arrays import Floats, Mask
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, SECOND_ARM
from pplci.estimators.adaptive.contrast import NotIdentifiedError, resolve_comparison
from pplci.estimators.adaptive.correction import Correction
from pplci.estimators.adaptive.inference import EffectInference, Outcomes, limit_classical_variance
from pplci.estimators.adaptive.nonlinearity import find_nonlinear_responses
from pplci.estimators.adaptive.population import list_categorical_covariates, select_population
from pplci.estimators.adaptive.propensity import compute_inverse_propensity_weights, fit_probabilities
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.estimators.adaptive.search import FINE_SEARCH, OutcomeModel, SearchPrecision, TermSearch
from pplci.estimators.estimate import Estimate
from pplci.estimators.ols import Design, estimate_last_slope
from pplci.estimators.overlap import summarize_overlap
from pplci.model.estimand import Estimand, TargetPopulation
from pplci.numerics.least_squares import OrthonormalBasis

_NEGLIGIBLE_WEIGHT = 1e-14
"""Relative. An observation with this weight has no effect on the fit, and still gets its fitted values."""
_MIN_RELATIVE_DENSITY = 0.05
_MAX_RELATIVE_WEIGHT = 0.25
"""Of the norm of the outcome model's weights. So no one observation adds more than 6% to the variance."""
_EXTRAPOLATION_POWER = 1.5
"""Extrapolation errs on a fraction of the population, and by more the larger that fraction is."""


class EffectDesign(NamedTuple):
    """A `Design`, with what the adaptive fit needs besides. Its batch has size 1."""

    design: Design
    is_fitted: Mask
    in_population: Mask
    """Both `(observation,)`. Every observation is one or both."""
    cause_offset: float
    """What centering subtracted from the regressor."""
    response_offsets: Floats
    sampled_fraction: float = 1.0
    precision: SearchPrecision = FINE_SEARCH


class EffectReport(NamedTuple):
    """What a fit reports beside its estimate."""

    means: Floats | None = None
    """`(response, 2)`: the interventional means. None for a slope."""
    population_restriction: str | None = None
    overlap: Overlap | None = None
    notes: tuple[str, ...] = ()
    is_nonlinear: Mask | None = None
    """`(response,)`, for the slope of a cause with more than two values."""
    predictions: Floats | None = None
    """`(response, observation)`: the outcome model, without the cause's effect."""


def fit_adaptive(sample: EffectDesign, estimand: Estimand, with_report: bool) -> tuple[Estimate, EffectReport]:
    """The estimate of `estimand` for each response, as a batch of one. All responses share the selected terms."""
    try:
        return AdaptiveFit(sample, estimand).estimate_effect(with_report)
    except NotIdentifiedError as error:
        notes = (f"{error} So no effect is ruled out.",) if error.args else ()
        return Estimate.build_unidentified(len(sample.response_offsets)), EffectReport(notes=notes)


class AdaptiveFit:
    def __init__(self, sample: EffectDesign, estimand: Estimand) -> None:
        self._sample, design = sample, sample.design
        cause, name = design.regressor[0], design.names[-1]
        self._comparison = resolve_comparison(estimand, cause, sample.cause_offset, name, sample.is_fitted)
        self._is_fitted, self._categorical = self._comparison.is_fitted, list_categorical_covariates(design)
        self._population = select_population(design, self._categorical, self._comparison, sample.in_population)
        self._fitted_count = np.count_nonzero(self._is_fitted)
        self._weights = np.ones(len(cause)) if design.weights is None else design.weights
        self._base = self._build_base(self._is_fitted)

    def estimate_effect(self, with_report: bool) -> tuple[Estimate, EffectReport]:
        design, comparison = self._sample.design, self._comparison
        regression, search = self._start_search(self._compute_population_weights())
        initial_size = regression.size
        # An instrument's first stage is last, and its terms may be parents of the outcome's.
        if search:
            for response in reversed(range(len(regression.responses))):
                search.select_for_outcome(response)
        model = OutcomeModel.from_regression(
            regression, self._count_df(regression), search.selections if search else ()
        )
        is_slope = comparison.at_contrast is None and comparison.estimand.contrast is None
        support = search.select_for_balance() if search and comparison.at_contrast is None else np.empty(0)
        if is_slope and comparison.estimand.is_default and regression.size == initial_size and model.df >= 1:
            estimate, report = self._infer_by_least_squares(regression, model)
        else:
            estimate, report = self._infer_with_correction(regression, model, search, support, with_report)
        # Equal error variances are implausible where the means' ratio matters, and say nothing about a weighted design.
        if comparison.estimand.null_value or design.weights is not None:
            estimate = estimate.keep_sandwich()
        elif search:
            estimate = limit_classical_variance(estimate)
        if not with_report:
            return estimate, report
        is_nonlinear = (
            find_nonlinear_responses(regression, model, self._is_fitted, design.clusters) if is_slope else None
        )
        restriction, notes = self._population.restriction, self._list_notes()
        return estimate, report._replace(population_restriction=restriction, notes=notes, is_nonlinear=is_nonlinear)

    def _infer_by_least_squares(
        self, regression: GrowingRegression, model: OutcomeModel
    ) -> tuple[Estimate, EffectReport]:
        """What `_infer_with_correction` gives for a slope if no term was selected, in a fifth of its time."""
        vectors, cause_basis = regression.vectors, regression.cause_basis
        norm = self._comparison.slope_step / math.sqrt(regression.weight_squares)
        basis = self._base._replace(vectors=vectors[None], leverage=model.leverage[None], norms=np.array([[norm]]))
        coordinates, residuals = regression.responses @ vectors[-1], model.residuals[None].copy()
        estimate = estimate_last_slope(self._sample.design, basis, coordinates[None], residuals, np.array([model.df]))
        midpoint = sum(cause_basis.at_contrast[LINEAR_CAUSE].tolist()) / 2
        step = self._comparison.slope_step / cause_basis.differences[LINEAR_CAUSE]
        change = estimate.coefficient.T * step * (midpoint - cause_basis.columns[LINEAR_CAUSE])
        return estimate, EffectReport(
            predictions=(regression.responses - model.residuals) / regression.row_scale + change
        )

    def _infer_with_correction(
        self,
        regression: GrowingRegression,
        model: OutcomeModel,
        search: TermSearch | None,
        support: Floats,
        with_report: bool,
    ) -> tuple[Estimate, EffectReport]:
        """`support` is from `TermSearch.select_for_balance`. Two arms are balanced by their propensity instead."""
        design, comparison, offsets = self._sample.design, self._comparison, self._sample.response_offsets
        propensity = None
        if search and comparison.at_contrast is not None:
            weight_norm = float(np.linalg.norm(regression.weights * regression.row_scale))
            propensity = self._estimate_propensity(regression, search)
            correction = self._correct_by_propensity(regression, model, propensity, weight_norm)
        else:
            correction = Correction.from_added_terms(regression, model, support)

        responses = design.responses[0][:, self._is_fitted] + offsets[:, None]
        outcomes = Outcomes(offsets, design.event_size[0], (np.abs(np.abs(responses - 0.5) - 0.5) < 1e-9).all(axis=1))
        arguments = outcomes, design.clusters, self._sample.sampled_fraction
        inference = EffectInference(regression, model, correction, *arguments)
        estimate = inference.compute_estimate(comparison.estimand).rescale(1 / comparison.slope_step)
        report = EffectReport(predictions=inference.predictions.mean(axis=1))
        if with_report and comparison.estimand.contrast is not None:
            report = report._replace(means=inference.get_means(comparison.estimand))
        if with_report and propensity is not None:
            report = report._replace(overlap=self._summarize_overlap(propensity, inference.weights))
        return estimate, report

    @property
    def _in_arm(self) -> Mask:
        """`(2, observation)`: the fitted observations of each arm, in the levels that identify the effect."""
        assert self._comparison.at_contrast is not None
        return self._comparison.at_contrast & self._is_fitted & self._population.is_identified

    def _build_base(self, is_fitted: Mask) -> OrthonormalBasis:
        """The terms that do not depend on the cause, and are always in the fit."""
        design, comparison, weights = self._sample.design, self._comparison, self._sample.design.weights
        # Terms that are added, and means, need a constant even where the model has no intercept.
        needs_constant = design.adjustment_matrix.size or comparison.has_spline or not comparison.estimand.is_default
        terms = [np.ones((1, int(bool(needs_constant)), len(is_fitted))), design.fixed_terms, design.adjustment_matrix]
        adoption = self._population.adoption
        if adoption and adoption.period.name not in [each.name for each in self._categorical]:
            terms.append(np.arange(adoption.period.codes.max())[None, :, None] == adoption.period.codes)
        if not is_fitted.all():
            weights = self._weights * np.where(is_fitted, 1.0, _NEGLIGIBLE_WEIGHT)
        return OrthonormalBasis.from_terms(np.concatenate(terms, axis=1), design.fixed_effect_codes, weights=weights)

    def _count_df(self, regression: GrowingRegression) -> int:
        codes = self._base.fixed_effect_codes
        fixed_effect_count = 0 if codes is None else np.count_nonzero(np.bincount(codes[self._is_fitted]))
        return int(self._fitted_count - regression.size - fixed_effect_count)

    def _compute_population_weights(self) -> Floats:
        weights = self._weights * self._population.is_member
        if self._population.kind is not TargetPopulation.OVERLAP:
            return weights
        # Given the covariates, the mean of (x - e)^2 is e (1 - e). Unlike that, it is insensitive to errors in e.
        weights = self._weights * self._in_arm.any(axis=0)
        return weights * (self._in_arm[1] - self._estimate_propensity(*self._start_search(weights))) ** 2

    def _start_search(self, population: Floats) -> tuple[GrowingRegression, TermSearch | None]:
        """There is no search if there are no candidates."""
        design, population = self._sample.design, population / population.sum()
        regression = GrowingRegression(self._base, self._comparison.basis, design.responses[0], population)
        if not regression.cause_terms:
            raise NotIdentifiedError
        if self._population.adoption:
            # Without overlap, a product of the covariates could imitate the cause, so there is no search.
            if extension := regression.orthonormalize(SECOND_ARM, self._build_imputation_modifier(population)):
                regression.append(extension)
            return regression, None
        covariates = self._build_search_covariates()
        if not len(covariates) and not self._comparison.has_spline:
            return regression, None
        counts = self._count_df(regression), int(self._fitted_count)
        return regression, TermSearch(regression, covariates, *counts, design.clusters, self._sample.precision)

    def _build_search_covariates(self) -> Floats:
        """`(covariate, observation)`. A categorical one is the rank of each level's mean of the cause."""
        design, many_valued = self._sample.design, [each for each in self._categorical if each.codes.max() > 1]
        if not many_valued:
            return np.ascontiguousarray(design.adjustment_matrix[0])
        cause = self._comparison.basis.columns[LINEAR_CAUSE] * self._is_fitted
        columns = [*design.adjustment_matrix[0, ~np.isin(design.sources, [each.name for each in many_valued])]]
        for _, codes in many_valued:
            means = np.bincount(codes, cause) / np.maximum(np.bincount(codes, self._is_fitted), 1)
            columns.append(means.round(9).argsort(kind="stable").argsort()[codes])
        return np.array(columns, float).reshape(-1, len(cause))

    def _build_imputation_modifier(self, population: Floats) -> Floats:
        """`(observation,)`: with this one modifier, least squares is Borusyak et al.'s (2024) imputation estimator.

        That compares the treated with a regression on the controls alone, and so allows for any heterogeneity.
        """
        assert self._comparison.at_contrast is not None
        basis = self._build_base(self._is_fitted & self._comparison.at_contrast[0])
        return _project_population(basis, population) + population / self._weights

    def _estimate_propensity(self, regression: GrowingRegression, search: TermSearch | None) -> Floats:
        """`(observation,)`: the probability of the second arm, among the observations in either."""
        is_treated, weights = self._in_arm[1], self._weights * self._in_arm.any(axis=0)
        if search is None:
            return np.full(len(weights), np.average(is_treated, weights=weights))
        search.select_for_propensity()
        return fit_probabilities(
            is_treated, weights, search.linear_propensity_index, regression.compute_covariate_basis()
        )

    def _correct_by_propensity(
        self, regression: GrowingRegression, model: OutcomeModel, propensity: Floats, weight_norm: float
    ) -> Correction:
        """`weight_norm` is that of the outcome model's weights."""
        weights, is_included = self._weights, self._sample.in_population
        if self._population.kind is TargetPopulation.ALL and not np.array_equal(is_included, self._is_fitted):
            # Further arms or regimes are in the population only, or in the fit only.
            index = _project_population(self._base, regression.population)
            included, fitted = (fit_probabilities(mask, weights, index) for mask in (is_included, self._is_fitted))
            weights = weights * included / np.maximum(fitted, _MIN_RELATIVE_DENSITY * self._is_fitted.mean())
        arguments = propensity, self._in_arm, weights, self._population.kind, _MAX_RELATIVE_WEIGHT * weight_norm
        inverse, missed = compute_inverse_propensity_weights(*arguments)
        extrapolation_error = float(regression.population @ missed) ** _EXTRAPOLATION_POWER
        return Correction.from_weights(regression, model, inverse, extrapolation_error)

    def _summarize_overlap(self, propensity: Floats, weights: Floats) -> Overlap:
        design, rows = self._sample.design, self._in_arm.any(axis=0)
        sampling_weights = None if design.weights is None else design.weights[rows]
        columns, names = design.adjustment_matrix[0][:, rows], design.names[:-1]
        arguments = self._in_arm[1, rows], propensity[rows], weights[rows], sampling_weights, columns, names
        return summarize_overlap(*arguments, self._population.kind)

    def _list_notes(self) -> tuple[str, ...]:
        if not (adoption := self._population.adoption):
            return ()
        return (
            f"{adoption.unit.name} and {adoption.period.name} together determine {self._sample.design.names[-1]}, "
            "as in staggered adoption. So only the effect on the treated is identified, and this set is for that. It "
            "assumes parallel trends: without treatment, the effects of those two and of other covariates would add.",
        )


def _project_population(basis: OrthonormalBasis, population: Floats) -> Floats:
    """`(observation,)`: the function in the span of `basis` that reweights its observations to match `population`."""
    row_scale = np.ones(len(population)) if basis.row_scale is None else basis.row_scale
    vectors = basis.vectors[0] / row_scale
    projection = (vectors @ population) @ vectors
    if (codes := basis.fixed_effect_codes) is not None:
        projection += (np.bincount(codes, population) / np.bincount(codes, row_scale**2))[codes]
    return projection
