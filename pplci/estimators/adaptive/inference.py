"""From the outcome model and its correction to an estimate, and a variance that allows for the selection of terms."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adaptive.correction import Correction, Shrinkage
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.estimators.adaptive.search import OutcomeModel
from pplci.estimators.estimate import CLASSICAL, SANDWICH, Estimate, compute_moments
from pplci.estimators.rare_events import compute_rare_event_variance
from pplci.model.estimand import Estimand
from pplci.numerics.sandwich import FactoredCovariance, adjust_for_leverage, compute_sandwich_covariance

_OMITTED_TERM_FRACTION = 0.5
"""Terms just below the threshold are taken to have this fraction of the squared bias of those just above it."""
_MAX_OMITTED_IMBALANCE = 15.0
"""A term with a larger squared t statistic would have been selected for balance."""
_SPURIOUS_FRACTION = 0.7
"""A term whose statistic is this fraction of its threshold is as likely spurious as real."""
_CLASSICAL_EXCESS = 20.0
"""Divided by the sandwich's degrees of freedom."""


class Outcomes(NamedTuple):
    """Every field is `(response,)`."""

    offsets: Floats
    """What centering subtracted."""
    event_sizes: Floats
    is_binary: Mask


class EffectInference:
    """The interventional means of all responses. They are linear in the responses, with the same weights."""

    def __init__(
        self,
        regression: GrowingRegression,
        model: OutcomeModel,
        correction: Correction,
        outcomes: Outcomes,
        clusters: Ints | None,
        sampled_fraction: float,
    ) -> None:
        """`sampled_fraction` is below 1 for a subsample."""
        self._regression, self._model, self._correction = regression, model, correction
        self._outcomes, self._clusters = outcomes, clusters
        vectors, population = regression.vectors[: model.size], regression.population
        self._basis = regression.base._replace(vectors=vectors[None], leverage=model.leverage[None])
        self._mean_coordinates = regression.compute_mean_coordinates()[:, : model.size]
        scaled_population = population / regression.row_scale
        on_fixed_effects = scaled_population - self._basis.absorb_fixed_effects(scaled_population)
        self._model_weights = self._mean_coordinates @ vectors + on_fixed_effects  # (2, observation)

        self._response_coordinates = regression.responses @ vectors.T
        fitted = (regression.responses - model.residuals) / regression.row_scale
        changes = [
            regression.predict(each, regression.cause_basis.at_contrast.T) for each in self._response_coordinates
        ]
        self.predictions: Floats = fitted[:, None] + np.array(changes)
        """`(response, 2, observation)`: of the outcome model, at each end of the contrast."""

        difference = self._model_weights[1] - self._model_weights[0]
        self._shrinkage: Shrinkage = correction.compute_shrinkage(model, difference, clusters, sampled_fraction)
        shrunk = self._shrinkage.factors @ correction.steps
        self.weights: Floats = (difference + shrunk[1] - shrunk[0]) * regression.row_scale
        """`(observation,)`: their inner product with a response is its difference in means."""
        self._centered_means = self.predictions @ population + model.residuals @ shrunk.T
        self._means = self._centered_means + outcomes.offsets[:, None]

    def get_means(self, estimand: Estimand) -> Floats:
        """`(response, 2)`. Risks are clipped to [0, 1], except where the two are only points on a slope."""
        is_risk = self._outcomes.is_binary[:, None] & (estimand.contrast is not None)
        return np.where(is_risk, self._means.clip(0, 1), self._means)

    def compute_estimate(self, estimand: Estimand) -> Estimate:
        """A batch of one, by the delta method. A ratio has one response."""
        means, event_sizes, boundary_variance = self.get_means(estimand), self._outcomes.event_sizes, np.zeros(2)
        if estimand.null_value:
            # An arm without events gets half of one, so that its logarithm exists (Haldane's correction).
            half_event = event_sizes[0] * ((self._model_weights * self._regression.row_scale) ** 2).sum(axis=1) / 2
            inner_means = np.clip(means, estimand.outcome_range[0] + half_event, estimand.outcome_range[1] - half_event)
            boundary_variance = 2 * half_event * np.abs(inner_means - means)[0].clip(max=half_event)
            means, event_sizes = inner_means, event_sizes * (not boundary_variance.any())
        else:
            # A large offset would cost a difference its precision, so only the clipping is applied.
            means = self._centered_means + (means - self._means)
        with np.errstate(all="ignore"):
            values, gradient = estimand.evaluate(means), estimand.compute_gradient(means[0])
        if self._model.df < 1 or not np.isfinite([*values, *gradient]).all():
            return Estimate.build_unidentified(len(means))
        estimate = self._estimate_variance(values, gradient, event_sizes)
        estimate.variance[SANDWICH] += gradient**2 @ boundary_variance
        return estimate

    def _estimate_variance(self, values: Floats, gradient: Floats, event_sizes: Floats) -> Estimate:
        model, clusters, population = self._model, self._clusters, self._regression.population
        # Under the prior that gives the shrinkage, the posterior variance is that of these weights.
        weights = gradient @ (self._model_weights + np.sqrt(self._shrinkage.factors) @ self._correction.steps)
        norm = float(np.linalg.norm(weights))
        adjustment = adjust_for_leverage(self._basis, clusters, weights[None] / norm)
        residuals = model.residuals * np.sqrt(self._compute_overfitting_factors())[:, None]
        # The population is a sample too, which matters as far as the effect varies in it.
        effects = gradient @ self.predictions
        heterogeneity = (population * (effects - (effects @ population)[:, None]))[None]

        sandwich = compute_sandwich_covariance(norm * adjustment.weights * residuals + heterogeneity, clusters)
        classical = compute_moments(FactoredCovariance(residuals[None])) * (norm**2 / model.df)
        population_part = compute_sandwich_covariance(heterogeneity, clusters)
        classical += compute_moments(population_part)
        moments = np.array((classical, compute_moments(sandwich)))
        moments += compute_moments(FactoredCovariance(self._list_possible_biases(gradient, norm)[None]))
        variance, covariance = moments.swapaxes(0, 1)

        row_scale = self._regression.row_scale
        max_weight = np.abs(gradient @ self._model_weights * row_scale).max()
        error_variance = sandwich.variances / np.square(weights * row_scale).sum()
        variance[SANDWICH] += compute_rare_event_variance(max_weight, event_sizes, error_variance)
        if adjustment.is_unbounded[0] and self._has_exactly_fitted_difference():
            variance[SANDWICH] = np.inf
        # Satterthwaite's approximation for the two parts, at the response for which it is least.
        fraction = np.min(population_part.variances / np.maximum(sandwich.variances, np.finfo(float).tiny), initial=1.0)
        residual_df, max_df = max(adjustment.df[0], 1.0), sandwich.root.shape[-1] - 1
        sandwich_df = max(
            min(1 / ((1 - fraction) ** 2 / residual_df + fraction**2 / max(max_df, 1)), max_df), residual_df
        )
        df = np.array([model.df, sandwich_df], float)[:, None, None]
        return Estimate(values[None], variance, covariance, df, sandwich.root)

    def _has_exactly_fitted_difference(self) -> bool:
        """Whether an observation without a residual has different weights in the two means.

        The only one at its level has equal weights, which do not cancel in a ratio. Its error is then part of both its
        predictions, so the population's variance includes it.
        """
        weights = self.weights / self._regression.row_scale
        adjustment = adjust_for_leverage(self._basis, self._clusters, weights[None] / np.linalg.norm(weights))
        return bool(adjustment.is_unbounded[0])

    def _compute_overfitting_factors(self) -> Floats:
        """`(response,)`: a term that was the best of many costs the residuals more than one degree of freedom."""
        factors = np.ones(len(self._model.residuals))
        for selection in self._model.selections:
            factors[selection.response] += selection.statistic * selection.marginality / self._model.df
        return factors

    def _list_possible_biases(self, gradient: Floats, weight_norm: float) -> Floats:
        """`(response, source)`: errors that the residuals do not show. Their squares are added to the variance."""
        model, regression, (factors, prior_factors) = self._model, self._regression, self._shrinkage
        vectors = [selection.vector for selection in model.selections]
        coefficients, imbalances = self._response_coordinates[:, vectors], (gradient @ self._mean_coordinates)[vectors]
        # Terms that narrowly missed selection, judged by those that narrowly passed.
        marginality = np.array([selection.marginality for selection in model.selections])
        max_imbalance = weight_norm * np.sqrt(_MAX_OMITTED_IMBALANCE / model.df)
        omitted = np.minimum(np.abs(imbalances), max_imbalance) * np.sqrt(_OMITTED_TERM_FRACTION * marginality)
        # Terms that passed by chance.
        margins = np.array([each.statistic - _SPURIOUS_FRACTION * each.threshold for each in model.selections])
        spurious = imbalances * np.sqrt(expit(-margins / 2) / 2)
        biases = [coefficients * omitted, coefficients * spurious]
        # The correction, as far as only its own size has let it in.
        doubt = np.sqrt((factors - prior_factors) * (1 - factors))
        biases.append(model.residuals @ (gradient @ (doubt @ self._correction.steps))[:, None])
        if error := self._correction.extrapolation_error * np.abs(gradient).max():
            responses = regression.responses / regression.row_scale
            deviations = responses - (responses @ regression.population)[:, None]
            biases.append(error * deviations * np.sqrt(regression.population))
        return np.hstack(biases)


def limit_classical_variance(estimate: Estimate) -> Estimate:
    """The classical variance guards against an imprecise sandwich, so it may exceed a precise one only slightly."""
    factors = np.array([1 + _CLASSICAL_EXCESS / estimate.df[SANDWICH], np.ones((1, 1))])
    variance, covariance = estimate.variance[SANDWICH] * factors, estimate.covariance[SANDWICH] * factors
    is_excessive = estimate.variance[CLASSICAL, 0, 0] > variance[CLASSICAL, 0, 0]
    return estimate._replace(variance=variance, covariance=covariance) if is_excessive else estimate
