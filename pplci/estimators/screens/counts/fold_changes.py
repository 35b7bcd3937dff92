"""Fold changes with their intervals, and the sets for shifts and effects that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from pplci.arrays import Floats, Ints
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.estimate import MIN_PVALUE, Estimate, compute_t_critical_value

_NORMAL_DF = 1e12
_MAX_CORRELATION = 0.99
_MARGIN = 1e-6
"""An interval that must hold 1 does so by more than rounding error."""


class FoldChanges(NamedTuple):
    """All fields have one shape. At a true fold change f, `ratio` has the variance linear * f + quadratic * f^2."""

    ratio: Floats
    linear: Floats
    """Infinite where the fold change is not identified."""
    quadratic: Floats
    score: Floats
    """The signed normal score of the test of no effect."""
    baseline: Floats
    """The treated cells' mean count without the intervention."""
    baseline_variance: Floats
    """Of its logarithm."""
    correlation: Floats
    """Between the residuals of the outcome and of the cause."""

    @classmethod
    def allocate(cls, shape: tuple[int, int]) -> FoldChanges:
        """All unidentified, in single precision."""
        return cls._make(np.full(shape, value, np.float32) for value in (np.nan, np.inf, 0, 0, np.nan, 0, 0))

    def select(self, causes: Ints, responses: Ints) -> FoldChanges:
        return FoldChanges._make(field[causes, responses].astype(float) for field in self)

    def compute_finite_log2_ratios(self) -> Floats:
        """For plots: with about half a count added to the observed and the expected sum, and 0 if unidentified."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.log2((self.ratio + self.linear / 2) / (1 + self.linear / 2)))

    def compute_intervals(self, alpha: float) -> Floats:
        """`(3, ...)`: the fold change, and its score interval, which excludes 1 exactly if the test rejects.

        The bound on the side of 1 gets a critical value that passes from the normal one to that of the permutation
        test as the bound approaches 1.
        """
        critical_value, score, is_increase = -ndtri(alpha / 2), np.abs(self.score), self.ratio > 1
        is_rejected = convert_to_pvalues(score) < alpha
        with np.errstate(all="ignore"):
            normal_score = np.abs(self.ratio - 1) / np.sqrt(self.linear + self.quadratic)
            position = np.minimum(critical_value / score, 1)
            near = critical_value + (normal_score - score) * position**3
            limits = np.minimum(critical_value, normal_score * position) / 2, normal_score * position**0.25
            near = np.where(is_rejected, np.clip(near, *limits), np.maximum(near, critical_value))
            low = self._solve(np.where(is_increase, near, critical_value), 1.0)[0]
            upper_value = np.where(is_increase, critical_value, near)
            # The normal approximation would leave a skewed sum without an upper bound.
            deviation = upper_value * np.sqrt(self.quadratic)
            shrinkage = np.where((is_increase | ~is_rejected) & (deviation > 0), np.tanh(deviation) / deviation, 1.0)
            high = self._solve(upper_value, shrinkage**2)[1]
        low, high = np.where(is_rejected, (low, high), (np.minimum(low, 1 - _MARGIN), np.maximum(high, 1 + _MARGIN)))
        is_identified = np.isfinite(self.linear)
        return np.array([self.ratio, np.where(is_identified, low, 0.0), np.where(is_identified, high, np.inf)])

    def _solve(self, critical_value: Floats, quadratic_factor: Floats | float) -> tuple[Floats, Floats]:
        """The roots of (ratio - f)^2 = critical_value^2 * variance(f)."""
        leading = 1 - critical_value**2 * self.quadratic * quadratic_factor
        center = self.ratio + critical_value**2 * self.linear / 2
        far = center + np.sqrt(center**2 - leading * self.ratio**2)
        return self.ratio**2 / far, np.where(leading > 0, far / leading, np.inf)

    def compute_shifts(self, alpha: float) -> Floats:
        """`(3, ...)`: the difference in mean counts, and its bounds."""
        ratio, *bounds = self.compute_intervals(alpha)
        with np.errstate(all="ignore"):
            # After a decrease, the baseline's error matters more to the difference than to the fold change.
            extra = ndtri(alpha / 2) ** 2 * self.baseline_variance * np.maximum(1 - np.square(bounds), 0)
            lower, upper = np.sqrt((bounds - ratio) ** 2 + extra)
            high = np.where(bounds[1] < 1, np.minimum(ratio + upper, (bounds[1] + 1) / 2), ratio + upper)
            shifts = (np.array([ratio, ratio - lower, high]) - 1) * self.baseline
        return np.where(
            np.isfinite(self.linear), shifts, np.array([np.nan, -np.inf, np.inf]).reshape(3, *[1] * ratio.ndim)
        )


def convert_to_pvalues(scores: Floats) -> Floats:
    """Two-sided."""
    return np.maximum(2 * ndtr(-np.abs(scores, dtype=float)), MIN_PVALUE)


@dataclass(frozen=True, kw_only=True)
class RecenteredFieller(AndersonRubin):
    """Fieller's set for the ratio of two shifts with asymmetric intervals, each taken about its midpoint."""

    estimates: Floats
    """`(pair, 2)`: the shifts of the outcome and of the cause."""

    @classmethod
    def from_shifts(cls, shifts: Floats, correlation: Floats, alpha: float) -> RecenteredFieller:
        """`shifts` is `(estimate or bound, pair, outcome or cause)`, and `correlation` is `(pair,)`."""
        estimates, low, high = shifts
        df = np.full((2, len(low), 1), _NORMAL_DF)
        with np.errstate(all="ignore"):
            deviation = (high - low) / (2 * compute_t_critical_value(df[0], alpha))
            midpoint = np.where(np.isfinite(deviation), (low + high) / 2, 0.0)
            correlations = np.column_stack((correlation.clip(-_MAX_CORRELATION, _MAX_CORRELATION), np.ones(len(low))))
            covariance = np.nan_to_num(correlations * deviation * deviation[:, -1:], posinf=0, neginf=0)
        fit = Estimate(midpoint, np.array([deviation**2] * 2), np.array([covariance] * 2), df)
        return cls(fit, alpha, estimates=estimates)

    def compute_wald_ratios(self) -> tuple[Floats, Floats]:
        with np.errstate(all="ignore"):
            return self.estimates[:, :1] / self.estimates[:, 1:], super().compute_wald_ratios()[1]
