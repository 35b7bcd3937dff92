"""The effects that a soft intervention can explain, where the arm's shift of the cause is not clearly significant.

A soft arm without a shift has the distribution of a hard arm whose doses are drawn like unconfounded natural values,
for any effect. So the hard arm gets a bounded set only if a soft arm is assumed to have some minimum shift.

Let `bias` be the effect minus the within-arm slope, in units of the outcome's residual SD over the cause's SD. If a
soft arm's shift is t standard errors, then the z statistics of the shift, and of the arm's coefficient given the cause,
are independent with means t and t * bias. The Anderson-Rubin test uses the combination of them that is free of t. This
module uses the orthogonal one, which estimates t.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri, stdtr

from pplci.arrays import Floats, Mask
from pplci.estimators.anderson_rubin import AndersonRubinCandidates, get_null_covariance
from pplci.estimators.estimate import MIN_PVALUE, Estimate, compute_t_critical_value

MIN_SHIFT = 2.75
"""In standard errors. A lower value covers weaker soft arms, and widens the sets of more hard ones."""
_SHIFT_ALPHA = 0.01
"""An arm whose shift is significant at this level gets the Anderson-Rubin set, which assumes no minimum shift."""
_DIRECT_EFFECT_Z = 3.09
"""So does an arm that predicts the outcome given the cause, at a level of 0.002. Unconfounded doses would not."""
_MIN_SHIFT_Z = MIN_SHIFT - 1.645
"""A smaller z statistic rejects `MIN_SHIFT` at a one-sided level of 0.05."""
_INVARIANCE_ALPHA = 0.01
"""Familywise."""
_MIN_SQUARE_VARIANCE = 2.0
"""Of a standardized variable's square, as for a normal one. A binary cause's variance changes with its mean."""


class ArmStatistics(NamedTuple):
    """Each field broadcasts to `(2, batch, outcome)`, by covariance type."""

    shift_z: Floats
    direct_effect_z: Floats
    """Of the arm's coefficient in the outcome's regression on the arm and the cause."""
    slope: Floats
    """The cause's coefficient in that regression."""
    bias_unit: Floats

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> ArmStatistics:
        """`estimate` has the arm's coefficients: for each outcome, and last for the cause."""
        covariance = get_null_covariance(estimate)
        reduced_form, shift = estimate.coefficient[:, :-1], estimate.coefficient[:, -1:]
        with np.errstate(all="ignore"):
            slope, shift_error = covariance.cross / covariance.cause, np.sqrt(covariance.cause)
            direct_error = np.sqrt(covariance.evaluate(slope))
            direct_effect_z = (reduced_form - slope * shift) / direct_error
            return cls(shift / shift_error, direct_effect_z, slope, direct_error / shift_error)


class ShiftEvidence(NamedTuple):
    """Disjoint masks, `(batch, outcome)`. Where both are False, the data reject a soft intervention."""

    is_strong: Mask
    """The Anderson-Rubin set applies."""
    is_weak: Mask
    """`WeakShiftCandidates` applies."""


def classify_shifts(estimate: Estimate) -> tuple[Mask, ShiftEvidence]:
    """`(batch,)`: where the shift is significant; and the evidence.

    Where it is not significant, the evidence holds only for an arm that `differs_only_by_shift`.
    """
    statistics = ArmStatistics.from_estimate(estimate)
    is_significant = np.abs(estimate.coefficient[:, -1]) > estimate.compute_half_widths(_SHIFT_ALPHA).max(axis=0)[:, -1]
    is_strong = is_significant[:, None] | (np.abs(statistics.direct_effect_z).min(axis=0) > _DIRECT_EFFECT_Z)
    is_weak = ~is_strong & (np.abs(statistics.shift_z).min(axis=0) > _MIN_SHIFT_Z)
    return is_significant, ShiftEvidence(is_strong, is_weak)


class WeakShiftCandidates(AndersonRubinCandidates):
    """The effects given which the estimated shift is not significantly below `MIN_SHIFT`. The set is bounded.

    That estimate is (shift_z + bias * direct_effect_z) / (1 + bias^2). Its standard error is at most
    (1 + bias^2 / 2) / (1 + bias^2), and this bound makes the condition a quadratic inequality for each sign.
    """

    def _invert_tests(self) -> list[tuple[Floats, Floats]]:
        shift_z, direct_effect_z, slope, bias_unit = ArmStatistics.from_estimate(self.fit)
        critical_value = compute_t_critical_value(self.fit.df, 2 * self.alpha)
        quadratic, pieces = MIN_SHIFT - critical_value / 2, []
        for sign in (-1, 1):
            with np.errstate(all="ignore"):
                center = sign * direct_effect_z / (2 * quadratic)
                squared_radius = center**2 + (sign * shift_z + critical_value - MIN_SHIFT) / quadratic
                low, high = slope + bias_unit * (center + np.multiply.outer([-1, 1], np.sqrt(squared_radius)))
            cases = [(quadratic <= 0) | ~np.isfinite(squared_radius), squared_radius < 0]
            pieces.append((np.select(cases, [-np.inf, np.inf], low), np.select(cases, [np.inf, -np.inf], high)))
        return pieces

    def compute_pvalues(self, effects: Floats | float = 0.0) -> Floats:
        """`(batch, outcome)`, broadcast against `effects`."""
        shift_z, direct_effect_z, slope, bias_unit = ArmStatistics.from_estimate(self.fit)
        with np.errstate(all="ignore"):
            bias = (effects - slope) / bias_unit
            t_statistic = (np.abs(shift_z + bias * direct_effect_z) - MIN_SHIFT * (1 + bias**2)) / (1 + bias**2 / 2)
        return np.nan_to_num(stdtr(self.fit.df, t_statistic), nan=1.0).max(axis=0)

    def compute_statistic(self, effects: Floats | float) -> Floats:
        return chdtri(1, np.maximum(self.compute_pvalues(effects), MIN_PVALUE))


def differs_only_by_shift(treated: Floats, controls: Floats, design_effect: float = 1.0) -> bool:
    """Whether the cause's variance, and each other column's slope on it, may be the same in both arms.

    Both arms are `(column, row)`, with the cause first. A hard intervention removes the cause's dependence on its
    parents, and any confounding, so it changes those slopes.
    """
    (first, first_variance), (second, second_variance) = map(_compute_arm_statistics, (treated, controls))
    critical_value = ndtri(_INVARIANCE_ALPHA / (2 * len(treated)))
    margin = critical_value**2 * design_effect * (first_variance + second_variance)
    return not ((first - second) ** 2 > margin).any()


def _compute_arm_statistics(columns: Floats) -> tuple[Floats, Floats]:
    """The cause's log variance and the other columns' slopes on it, `(column,)`; and their sandwich variances."""
    centered = columns - columns.mean(axis=1, keepdims=True)
    cause, others = centered[0], centered[1:]
    squares = cause**2
    total = max(squares.sum(), 1e-100)
    slopes = others @ cause / total
    slope_variances = (others - slopes[:, None] * cause) ** 2 @ squares / total**2
    square_variance = max(np.var(squares * len(cause) / total), _MIN_SQUARE_VARIANCE)
    return np.append(np.log(total / len(cause)), slopes), np.append(square_variance / len(cause), slope_variances)
