"""A band that holds a curve at several values at once, and the levels that make it simultaneous."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pplci.arrays import Floats, Mask

_SIMULATION_COUNT = 20_000
"""The simulated critical value then gives the level to within 0.002."""


class Band(NamedTuple):
    """Every array is `(value,)`. Where nothing is ruled out, the bounds are infinite and `estimate` is NaN."""

    estimate: Floats
    lower: Floats
    upper: Floats
    notes: tuple[str, ...] = ()
    curves: tuple[Floats, ...] = ()
    """Where the plausible structures disagree: the estimate under each."""

    @classmethod
    def build_unbounded(cls, value_count: int, *notes: str) -> Band:
        return cls(np.full(value_count, np.nan), np.full(value_count, -np.inf), np.full(value_count, np.inf), notes)

    @classmethod
    def from_union(cls, bands: Sequence[Band]) -> Band:
        """The hull of `bands` at each value, with the estimate of the first."""
        notes = tuple(dict.fromkeys(note for band in bands for note in band.notes))
        lower = np.stack([band.lower for band in bands]).min(axis=0)
        upper = np.stack([band.upper for band in bands]).max(axis=0)
        return cls(bands[0].estimate, lower, upper, notes).restrict_values(np.ones(len(lower), bool))

    @classmethod
    def from_draws(cls, draws: Floats, alpha: float) -> Band:
        """The narrowest envelope of pointwise quantiles that holds 1 - `alpha` of `draws`, `(draw, value)`, entirely.

        That is the simultaneous credible band of Besag et al. (1995), around the median.
        """
        if not np.isfinite(draws).all():
            return cls.build_unbounded(draws.shape[1], "In some draws the mean is not finite.")
        ranks, ordered = draws.argsort(axis=0).argsort(axis=0), np.sort(draws, axis=0)
        depths = np.minimum(ranks, len(draws) - 1 - ranks).min(axis=1)
        depth = int(np.quantile(depths, alpha, method="lower"))
        return cls(np.median(draws, axis=0), ordered[depth], ordered[-1 - depth])

    def restrict_values(self, is_answered: Mask, note: str | None = None) -> Band:
        """Unbounded outside `is_answered`, and where a bound is NaN. The `note` is added if that excludes a value."""
        notes = self.notes if note is None or is_answered.all() else (*self.notes, note)
        is_kept = is_answered & (self.lower <= self.upper)
        lower, upper = np.where(is_kept, self.lower, -np.inf), np.where(is_kept, self.upper, np.inf)
        estimate, *curves = (
            np.where(np.isfinite(lower) | np.isfinite(upper), curve, np.nan) for curve in (self.estimate, *self.curves)
        )
        return Band(estimate, lower, upper, notes, tuple(curves))

    def clip_limits(self, low: float, high: float) -> Band:
        """Limit it to the outcome's range. An infinite bound stays so, to show that nothing is ruled out."""
        estimate, lower, upper, *curves = (
            np.where(np.isinf(each), each, each.clip(low, high)) for each in (*self[:3], *self.curves)
        )
        return Band(estimate, lower, upper, self.notes, tuple(curves))


def compute_pointwise_alpha(covariance: Floats, alpha: float) -> float:
    """The level of each interval at which all hold with probability 1 - `alpha`: that of the sup-t band.

    `covariance`, `(estimate, estimate)`, is of jointly normal estimates.

    Examples
    --------
    >>> round(compute_pointwise_alpha(np.eye(2), 0.05), 2), round(compute_pointwise_alpha(np.ones((9, 9)), 0.05), 2)
    (0.03, 0.05)
    """
    scales = np.sqrt(covariance.diagonal())
    independent_alpha = 1 - (1 - alpha) ** (1 / len(scales))
    if len(scales) == 1 or not (np.isfinite(covariance).all() and scales.all()) or alpha * _SIMULATION_COUNT < 100:
        return independent_alpha
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales[:, None])
    # The symmetric root does not depend on the eigenvectors' signs, so rounding cannot change the simulation.
    root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    maxima = np.abs(root @ np.random.default_rng(0).standard_normal((len(root), _SIMULATION_COUNT))).max(axis=0)
    return float(np.clip(2 * ndtr(-np.quantile(maxima, 1 - alpha)), independent_alpha, alpha))
