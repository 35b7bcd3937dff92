"""Overlap and covariate balance between the two arms of an adjusted comparison."""

from collections.abc import Sequence

import numpy as np

from pplci.answers.overlap import Balance, Overlap
from pplci.arrays import Floats, Mask
from pplci.model.estimand import TargetPopulation

_MIN_RELATIVE_PROPENSITY = 0.1
"""An arm is almost absent where its probability is below this fraction of its overall share, or of one half if that is
less. With equal arms the limits are 0.05 and 0.95. A rare treatment is not poor overlap in itself."""
_PROPENSITY_MARGIN = 1e-12
"""Keeps inverse-propensity weights finite where the arms are separated."""


def summarize_overlap(
    is_treated: Mask,
    propensity: Floats,
    estimator_weights: Floats,
    sampling_weights: Floats | None,
    columns: Floats,
    names: Sequence[str],
    population: TargetPopulation,
) -> Overlap:
    """Summarise the overlap of two non-empty arms.

    `columns` is `(column, observation)`, with one of `names` for each column. The other arrays are `(observation,)`.
    `estimator_weights` are the signed weights whose inner product with the outcome is the estimate, so they include
    `sampling_weights`, which is None for equal weights.
    """
    weights = np.ones(len(is_treated)) if sampling_weights is None else sampling_weights
    propensity = np.clip(propensity, _PROPENSITY_MARGIN, 1 - _PROPENSITY_MARGIN)
    arms = np.array([~is_treated, is_treated])
    arm_shares = arms @ weights / weights.sum()
    min_control, min_treated = (_MIN_RELATIVE_PROPENSITY * np.minimum(arm_shares, 0.5)).tolist()
    lacks_treated, lacks_controls = propensity < min_treated, propensity > 1 - min_control
    lacks_either = lacks_treated | lacks_controls
    overlap_weights = propensity * (1 - propensity)
    unsupported_fractions = {
        TargetPopulation.ALL: np.average(lacks_either, weights=weights),
        TargetPopulation.TREATED: np.average(lacks_controls, weights=weights * is_treated),
        TargetPopulation.CONTROLS: np.average(lacks_treated, weights=weights * ~is_treated),
        TargetPopulation.OVERLAP: np.average(lacks_either, weights=weights * overlap_weights),
    }
    tilt = population.compute_tilt(1 - propensity, propensity)
    inverse_propensity_weights = weights * tilt / np.where(is_treated, propensity, 1 - propensity)
    differences = _compute_standardized_differences(
        columns, arms, np.array([weights, inverse_propensity_weights, estimator_weights])
    )
    control_size, treated_size = ((arms @ estimator_weights) ** 2 / (arms @ estimator_weights**2)).tolist()
    control_count, treated_count = arms.sum(axis=1).tolist()
    return Overlap(
        population=population,
        observation_counts=(control_count, treated_count),
        effective_sample_sizes=(control_size, treated_size),
        propensity_range=(float(propensity.min()), float(propensity.max())),
        unsupported_fractions=tuple((key, float(value)) for key, value in unsupported_fractions.items()),
        balance=tuple(Balance(name, *row) for name, row in zip(names, differences.tolist(), strict=True)),
    )


def _compute_standardized_differences(columns: Floats, arms: Mask, weightings: Floats) -> Floats:
    """`(column, weighting)`, from `arms`, `(arm, observation)`, and `weightings`, `(weighting, observation)`.

    The standard deviation is pooled under the first weighting, so that the differences share one unit.
    """
    weights = weightings[:, None] * arms
    weights /= weights.sum(axis=-1, keepdims=True)
    # Subtracting one observation avoids cancellation, and makes a constant column exactly zero.
    shifted = columns - columns[:, :1]
    means = weights @ shifted.T
    variances = np.maximum(weights[0] @ np.square(shifted).T - means[0] ** 2, 0)
    differences = means[:, 1] - means[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(differences == 0, 0.0, differences / np.sqrt(variances.mean(axis=0))).T
