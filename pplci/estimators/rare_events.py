"""A variance correction for outcomes that count events: binary, count, or with a point mass at an extreme."""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.problem.problem import Problem

_MIN_POINT_MASS = 0.1
"""An outcome with this fraction of its observations at its minimum or maximum is treated as a count."""
_TAIL_EVENT_FACTOR = 4.0
"""The rare events that a small arm misses are in the tail, at about this multiple of the mean event size."""
_TAIL_EVENT_FRACTIONS = (1 / 6, 1 / 2)
"""That multiple falls to 1 between these fractions of observations that are events."""


class Extreme(NamedTuple):
    """The minimum or the maximum of each outcome. Every field is `(outcome,)`."""

    value: Floats
    tie_count: Floats
    gap: Floats
    """The distance to the next distinct value; infinite if there is none."""


class Extremes(NamedTuple):
    """The summary of each outcome that decides whether it counts events."""

    minimum: Extreme
    maximum: Extreme
    observation_count: Floats | int
    is_integer: Mask

    @classmethod
    def from_values(cls, values: Floats, offset: Floats) -> Extremes:
        """`values` is `(outcome, observation)`, minus each outcome's centering `offset`."""
        extremes = []
        for sign in (1, -1):
            minimum = (sign * values).min(axis=1)
            distances = sign * values - minimum[:, None]
            gap = np.where(distances > 0, distances, np.inf).min(axis=1)
            extremes.append(Extreme(sign * minimum + offset, (distances == 0).sum(axis=1), gap))
        uncentered = values + offset[:, None]
        # Subtracting the offset and adding it back causes rounding error.
        is_integer = np.abs(uncentered - uncentered.round()).max(axis=1) < 1e-9
        return cls(extremes[0], extremes[1], values.shape[1], is_integer)

    def compute_event_sizes(self) -> Floats:
        """`(outcome,)`: the size of a large event for an outcome that counts events, and otherwise 0."""
        low, high = self.minimum.value, self.maximum.value
        # Values in tiny units all round to 0, but are not counts.
        sizes = (self.is_integer & (np.abs(low - 0.5) < 1) & ((high > 0.5) | (high == low))) * 1.0
        min_tie_count = np.maximum(_MIN_POINT_MASS * self.observation_count, 2)
        for extreme in (self.minimum, self.maximum):
            has_point_mass = (extreme.tie_count >= min_tie_count) & np.isfinite(extreme.gap)
            sizes = np.where(has_point_mass, np.maximum(sizes, extreme.gap), sizes)
        # The largest of m exponential events is about 1 + log m times their mean.
        event_count = self.observation_count - np.maximum(self.minimum.tie_count, self.maximum.tie_count)
        event_fraction = event_count / np.maximum(self.observation_count, 1)
        tail_factor = np.interp(event_fraction, _TAIL_EVENT_FRACTIONS, (_TAIL_EVENT_FACTOR, 1.0))
        range_fraction = np.minimum(tail_factor / (1 + np.log(np.maximum(event_count, 1))), 1.0)
        return np.where(sizes > 0, np.maximum(sizes, (high - low) * range_fraction), 0.0)


def get_event_sizes(problem: Problem, outcomes: Ints) -> Floats:
    """`(replicate, outcome)`: the size of one event for an outcome that counts events, and otherwise 0."""
    return np.array([problem.memoize_across_views(_compute_event_size, outcome) for outcome in outcomes.tolist()]).T


def _compute_event_size(problem: Problem, outcome: int) -> Floats:
    subsample = problem.subsample
    # Exclude observations that intervene on `outcome`: a constant do-value would be detected as a point mass.
    values = subsample.values[:, outcome].compress(~problem.data.hard[subsample.codes, outcome], axis=1)
    if not values.size:
        return np.zeros(len(values))
    return Extremes.from_values(values, problem.summary.shift[:, outcome]).compute_event_sizes()


def compute_rare_event_variance(max_weight: Floats | float, event_size: Floats, error_variance: Floats) -> Floats:
    """The variance of two more events at the largest weight, or less as events are common.

    It is added to the sandwich variance, which is smallest exactly when a sample has too few of the rare events.
    `error_variance` is that sandwich over the sum of the squared weights. At a risk of one half, nothing is added.
    """
    return 2 * max_weight**2 * np.fmax(event_size**2 - 4 * error_variance, 0.0)
