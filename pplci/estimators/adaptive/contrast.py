"""What an estimand compares: two arms, two values of a continuous cause, or a slope."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.estimators.adaptive.cause_basis import CauseBasis, compute_mean_and_scale, find_arms, find_ties
from pplci.model.estimand import Estimand

_MAX_EXTRAPOLATION, _EXTREME_COUNT = 0.05, 10
"""A contrast may lie outside the observed values by this fraction of their range, but no further than the most extreme
ones extend. So a dose that is drawn between 0 and 10 has an effect from 0 to 10."""
_ADVICE = "as the contrast, or none for the average slope"


class NotIdentifiedError(Exception):
    """The data do not identify the estimand. Its message, if any, is the note for the unbounded set."""


class Comparison(NamedTuple):
    estimand: Estimand
    """It has a contrast unless it is a slope."""
    basis: CauseBasis
    is_fitted: Mask
    """`(observation,)`. Two arms are compared without the observations at other values."""
    at_contrast: Mask | None = None
    """`(2, observation)`: the observations in each of two arms. None unless arms are compared."""
    slope_step: float = 1.0
    """A slope is estimated over this change in the cause, as a change of 1 could be lost to rounding."""

    @property
    def has_spline(self) -> bool:
        return self.at_contrast is None and self.estimand.contrast is not None


def resolve_comparison(estimand: Estimand, cause: Floats, offset: float, name: str, is_fitted: Mask) -> Comparison:
    """`cause`, `(observation,)`, is minus its centering `offset`. Raises `NotIdentifiedError`."""
    observed, unit = cause[is_fitted], np.arange(2.0)
    arms = find_arms(observed)
    if arms is not None and len(arms) < 2:
        raise NotIdentifiedError
    if estimand.contrast is None:
        if arms is None or len(arms) > 2:
            mean, step = compute_mean_and_scale(observed)
            basis = CauseBasis.build_linear(cause, np.array((mean - step / 2, mean + step / 2)))
            return Comparison(estimand, basis, is_fitted, slope_step=step)
        if np.isclose(arms[1] - arms[0], 1):
            estimand = replace(estimand, contrast=(arms[0] + offset, arms[1] + offset))
        basis = CauseBasis.build_linear(cause, arms, arms)
        return Comparison(estimand, basis, is_fitted, find_ties(cause, arms), float(arms[1] - arms[0]))

    contrast = np.array(estimand.contrast) - offset
    if arms is None:
        _require_observed_range(observed, contrast, offset, name)
        if not estimand.averages_over_all:
            options = estimand.format_options()
            raise NotIdentifiedError(f"{options} needs a treated and a control arm, but {name} is continuous.")
        return Comparison(estimand, CauseBasis.build_spline(cause, contrast, is_fitted), is_fitted)
    is_arm = find_ties(arms, contrast)
    if not is_arm.any(axis=1).all():
        values = ", ".join(f"{value:g}" for value in np.round(arms + offset, 10))
        raise NotIdentifiedError(
            f"In the rows that identify the effect, {name} takes only the values {values}, and nothing is assumed "
            f"about others. Give two of those {_ADVICE}."
        )
    at_contrast = find_ties(cause, arms[is_arm.argmax(axis=1)])
    basis = CauseBasis.build_linear(at_contrast[1] * 1.0, unit, unit)
    return Comparison(estimand, basis, is_fitted & at_contrast.any(axis=0), at_contrast)


def _require_observed_range(observed: Floats, contrast: Floats, offset: float, name: str) -> None:
    ordered = np.sort(observed)
    ends, inner = ordered[[0, -1]], ordered[[_EXTREME_COUNT, -1 - _EXTREME_COUNT]]
    margins = np.clip(np.abs(inner - ends), 1e-6 * np.ptp(ends), _MAX_EXTRAPOLATION * np.ptp(ends))
    if contrast.min() < ends[0] - margins[0] or contrast.max() > ends[1] + margins[1]:
        low, high = ends + offset
        raise NotIdentifiedError(
            f"The contrast lies outside the observed values of {name}, {low:.4g} to {high:.4g}. Give two values "
            f"between those {_ADVICE}."
        )
