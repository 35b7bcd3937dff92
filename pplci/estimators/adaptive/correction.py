"""The correction of the outcome model's weights that makes the estimate doubly robust.

It moves them toward inverse-propensity weights: those of a logistic regression for two arms, or else those that balance
more terms. That removes bias and adds variance, so it is shrunk by the evidence that there is a bias to remove.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.regression import GrowingRegression, sum_squares_by_cluster
from pplci.estimators.adaptive.search import OutcomeModel
from pplci.numerics.sandwich import LEVERAGE_TOLERANCE

_MIN_BIAS_VARIANCE = 0.03
"""The prior variance of the outcome model's bias without any evidence of one, as a fraction of the estimate's."""
_NONLINEAR_BIAS_VARIANCE = 1.5
"""What proven nonlinearity adds to that, as a multiple of the correction's variance."""
_HALF_EVIDENCE = 15.0
"""Nonlinearity is half proven when the selected terms exceed their thresholds by this much in all."""
_HAUSMAN_THRESHOLD = 2.0
"""Beyond this squared t statistic, the correction itself is evidence of bias."""


class Shrinkage(NamedTuple):
    """Each step's multiplier, `(step,)`, under a normal prior on the bias."""

    factors: Floats
    prior_factors: Floats
    """Without the evidence of the correction itself."""


class Correction(NamedTuple):
    """Changes to the outcome model's weights that leave its terms balanced."""

    steps: Floats
    """`(2, step, observation)`: for the interventional mean at each end of the contrast."""
    support: Floats
    """`(step,)`: 1, or less the more a step extrapolates. The bias that it removes is expected to be less too."""
    extrapolation_error: float = 0.0
    """In standard deviations of the outcome: the bias to allow for where an arm has no observations to weight."""

    @classmethod
    def from_added_terms(cls, regression: GrowingRegression, model: OutcomeModel, support: Floats) -> Correction:
        """One step for each vector that was added after the outcome model."""
        coordinates = regression.compute_mean_coordinates()[:, model.size :]
        return cls(coordinates[:, :, None] * regression.vectors[model.size :], support)

    @classmethod
    def from_weights(
        cls, regression: GrowingRegression, model: OutcomeModel, weights: Floats, extrapolation_error: float
    ) -> Correction:
        """One step, to `weights`, `(2, observation)`, as far as they differ outside the outcome model's span."""
        vectors, scaled = regression.vectors[: model.size], weights / regression.row_scale
        residuals = regression.base.absorb_fixed_effects(scaled) - (scaled @ vectors.T) @ vectors
        return cls(residuals[:, None], np.ones(1), extrapolation_error)

    def compute_shrinkage(
        self, model: OutcomeModel, model_weights: Floats, clusters: Ints | None, sampled_fraction: float
    ) -> Shrinkage:
        """`model_weights`, `(observation,)`, give the difference in means. The factors tend to 1 if its bias persists.

        All responses get the largest factors, so that they share their weights.
        """
        steps, support = self.steps[1] - self.steps[0], self.support
        # The prior variance of the bias that a fully supported step removes, over the variance that it adds.
        prior_ratio = hausman_ratio = 0.0
        for response in model.noisy_responses if len(support) else ():
            residuals = model.residuals[response]
            adjusted = residuals / np.sqrt(np.maximum(1 - model.leverage, LEVERAGE_TOLERANCE))
            model_variance, prior_scale, test_variance = (
                sum_squares_by_cluster(weights * adjusted, clusters)
                for weights in (model_weights, np.sqrt(support) @ steps, support @ steps)
            )
            if not min(prior_scale, test_variance) > 0:
                continue
            own = [each for each in model.selections if each.response == response]
            evidence = sum(max(each.statistic - each.threshold, 0) for each in own)
            ratio = _MIN_BIAS_VARIANCE * sampled_fraction * model_variance / prior_scale
            prior_ratio = max(prior_ratio, ratio + _NONLINEAR_BIAS_VARIANCE * evidence / (evidence + _HALF_EVIDENCE))
            hausman_statistic = float(support @ steps @ residuals) ** 2 / test_variance
            hausman_ratio = max(hausman_ratio, hausman_statistic - _HAUSMAN_THRESHOLD)
        return Shrinkage._make(1 - 1 / (1 + ratio * support) for ratio in (prior_ratio + hausman_ratio, prior_ratio))
