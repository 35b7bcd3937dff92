"""Anderson-Rubin (Fieller) sets: accept an effect if the instruments do not explain outcome - effect * cause.

The condition is a quadratic inequality in the effect, so the set is an interval, two rays or the whole line, and with
several instruments it may be empty. It is valid however weak the instruments are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc, fdtri, stdtr

from pplci.answers.intervals import AdjustmentSets, SetBuilder
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.estimate import MIN_PVALUE, Estimate, compute_t_critical_value, convert_t_to_chi2


class QuadraticForm(NamedTuple):
    """The entries of symmetric 2 by 2 matrices over the outcome and the cause. They broadcast against each other."""

    outcome: Floats
    cross: Floats
    cause: Floats

    @classmethod
    def from_matrices(cls, matrices: Floats) -> QuadraticForm:
        """Convert `(..., 2, 2)` to entries of shape `(..., 1)`, whose last axis is the outcome."""
        return cls(matrices[..., 0, :1], matrices[..., 0, 1:], matrices[..., 1, 1:])

    @property
    def determinant(self) -> Floats:
        return self.outcome * self.cause - self.cross**2

    def compute_mixed_determinant(self, other: QuadraticForm) -> Floats:
        """The coefficient of t in the determinant of self + t * other."""
        return self.cause * other.outcome - 2 * self.cross * other.cross + self.outcome * other.cause

    def evaluate(self, effects: Floats | float) -> Floats:
        """The form's value for the combination outcome - effect * cause."""
        return self.outcome - 2 * effects * self.cross + effects**2 * self.cause


def solve_quadratic_inequality(
    explained: QuadraticForm, determinant: Floats | float, null_covariance: QuadraticForm, critical_value: Floats
) -> tuple[Floats, Floats]:
    """Find the effects at which `explained` is at most `critical_value` times `null_covariance`.

    `determinant` is that of `explained`, which is exactly 0 for one instrument. Returns the lower and the upper bounds,
    `(piece, batch, outcome)`, with two pieces for each covariance type. An empty piece is (inf, -inf).
    """
    with np.errstate(all="ignore"):
        quadratic = explained.cause - critical_value * null_covariance.cause
        linear = explained.cross - critical_value * null_covariance.cross
        # linear^2 - quadratic * constant, expanded so that a precise estimate loses no digits to cancellation.
        mixed = explained.compute_mixed_determinant(null_covariance)
        discriminant = critical_value * (mixed - critical_value * null_covariance.determinant) - determinant
        roots = np.sort((linear + np.multiply.outer([-1, 1], np.sqrt(discriminant))) / quadratic, axis=0)
    is_solved = (discriminant > 0) & (null_covariance.outcome > 0) & np.isfinite(roots).all(axis=0)
    is_interval, is_rays = is_solved & (quadratic > 0), is_solved & (quadratic < 0)
    is_empty = (determinant > 0) & (discriminant < 0) & (quadratic > 0)
    first_low = np.select([is_interval, is_empty], [roots[0], np.inf], -np.inf)
    first_high = np.select([is_interval, is_rays, is_empty], [roots[1], roots[0], -np.inf], np.inf)
    second_low, second_high = np.where(is_rays, roots[1], np.inf), np.where(is_rays, np.inf, -np.inf)
    return np.concatenate((first_low, second_low)), np.concatenate((first_high, second_high))


class JointTest(NamedTuple):
    """The test of several instruments at once, for one outcome.

    With orthonormal instruments, let g be the coefficients of outcome - effect * cause on them. The statistic is |g|^2
    over the trace of g's covariance. With the classical covariance it is exactly F. With the sandwich it is nearly F,
    on Box's (1954) degrees of freedom, and needs no inverse of a matrix that few clusters could not estimate.
    """

    explained: QuadraticForm
    """`(batch, 1)`: sums of products of the coefficients."""
    null_covariance: QuadraticForm
    """`(2, batch, 1)`, by covariance type: the expectation of those under the null. NaN if it cannot be estimated."""
    numerator_df: Floats
    denominator_df: Floats
    """Both `(2, batch, 1)`."""

    def compute_pieces(self, alpha: float) -> tuple[Floats, Floats]:
        """As `solve_quadratic_inequality`. The set is empty where the instruments disagree."""
        critical_value = fdtri(self.numerator_df, self.denominator_df, 1 - alpha)
        explained = self.explained
        return solve_quadratic_inequality(explained, explained.determinant, self.null_covariance, critical_value)

    def compute_statistic(self, effects: Floats | float) -> Floats:
        """`(batch, effect)`: the chi-square, with one df, that has the larger of the two covariance types' p-values."""
        with np.errstate(all="ignore"):
            f_statistic = self.explained.evaluate(effects) / self.null_covariance.evaluate(effects)
            pvalue = fdtrc(self.numerator_df, self.denominator_df, f_statistic)
        return chdtri(1, np.maximum(np.nan_to_num(pvalue, nan=1.0).max(axis=0), MIN_PVALUE))

    def compute_overidentification_pvalue(self) -> Floats:
        """`(batch,)`: the p-value at the best-fitting effect, which costs one df. Conservative for weak instruments."""
        instrument_count = self.numerator_df[0]
        with np.errstate(all="ignore"):
            # The smaller root of det(explained - root * null_covariance), in the form without cancellation.
            half_sum = self.explained.compute_mixed_determinant(self.null_covariance) / 2
            product = np.maximum(self.explained.determinant, 0)
            discriminant = np.maximum(half_sum**2 - product * self.null_covariance.determinant, 0)
            root = product / (half_sum + np.sqrt(discriminant))
            f_statistic = root * instrument_count / (instrument_count - 1)
            pvalue = fdtrc(np.maximum(self.numerator_df - 1, 1), self.denominator_df, f_statistic)
        return np.where(instrument_count > 1, np.nan_to_num(pvalue, nan=1.0).max(axis=0), np.nan)[:, 0]


@dataclass(frozen=True)
class AndersonRubin:
    """The union over both covariance types and any joint test. If all their sets are bounded, it is their hull."""

    fit: Estimate
    """The coefficients of one instrument: for each outcome, and last for the cause."""
    alpha: float
    is_active: Mask | bool = True
    """`(batch, outcome)`: where the set applies. Elsewhere it is empty."""
    joint_test: JointTest | None = None
    """Where that instrument combines several: their joint test."""

    def compute_pieces(self) -> tuple[Floats, Floats]:
        """The lower and the upper bounds, `(piece, batch, outcome)`. An empty piece is (inf, -inf)."""
        low, high = map(np.concatenate, zip(*self._invert_tests(), strict=True))
        is_nonempty = low <= high
        hull_low = np.where(is_nonempty, low, np.inf).min(axis=0)
        hull_high = np.where(is_nonempty, high, -np.inf).max(axis=0)
        is_bounded = np.isfinite(hull_low) & np.isfinite(hull_high)
        low, high = np.where(is_bounded, hull_low, low), np.where(is_bounded, hull_high, high)
        return np.where(self.is_active, low, np.inf), np.where(self.is_active, high, -np.inf)

    def _invert_tests(self) -> list[tuple[Floats, Floats]]:
        """The pieces of each test's set."""
        joint_pieces = [self.joint_test.compute_pieces(self.alpha)] if self.joint_test else []
        return [_solve_single_instrument(self.fit, self.alpha), *joint_pieces]

    def compute_wald_ratios(self) -> tuple[Floats, Floats]:
        """The Wald ratios and their delta-method standard errors, both `(batch, outcome)`."""
        first_stage = self.fit.coefficient[:, -1:]
        with np.errstate(all="ignore"):
            ratios = self.fit.coefficient[:, :-1] / first_stage
            variance = np.maximum(get_null_covariance(self.fit).evaluate(ratios).max(axis=0), 0)
            return ratios, np.sqrt(variance) / np.abs(first_stage)

    def compute_pvalues(self) -> Floats:
        """`(batch, outcome)`, for one instrument: the set excludes 0 exactly if `alpha` is above this."""
        variance = get_null_covariance(self.fit).outcome
        with np.errstate(all="ignore"):
            t_statistic = np.where(variance > 0, np.abs(self.fit.coefficient[:, :-1]) / np.sqrt(variance), 0.0)
        return 2 * stdtr(self.fit.df, -t_statistic).max(axis=0)

    def compute_statistic(self, effects: Floats | float) -> Floats:
        """`(batch, outcome)`, broadcast against `effects`: the least chi-square of any test and covariance type."""
        coefficient = self.fit.coefficient[:, :-1] - effects * self.fit.coefficient[:, -1:]
        with np.errstate(all="ignore"):
            variance = get_null_covariance(self.fit).evaluate(effects)
            chi2 = convert_t_to_chi2(coefficient / np.sqrt(variance), self.fit.df)
        statistic = np.where(variance > 0, chi2, 0.0).min(axis=0)
        return np.minimum(statistic, self.joint_test.compute_statistic(effects)) if self.joint_test else statistic

    def compute_first_stage_f(self) -> Floats:
        """`(batch,)`: the F statistic of the instruments in the first stage, by the larger variance."""
        with np.errstate(all="ignore"):
            if self.joint_test is None:
                return self.fit.coefficient[:, -1] ** 2 / self.fit.variance[..., -1].max(axis=0)
            explained, null_covariance = self.joint_test.explained, self.joint_test.null_covariance
            return np.nan_to_num(explained.cause / null_covariance.cause).min(axis=0)[:, 0]


@dataclass(frozen=True, kw_only=True)
class AndersonRubinCandidates(AndersonRubin):
    """`Candidates`: the sets of one cause, whose batch is some of the replicates."""

    cause: int
    outcomes: Ints
    sets: AdjustmentSets
    """One for each replicate of the batch."""

    def add_to(self, builder: SetBuilder) -> None:
        low, high = self.compute_pieces()
        sets = self.sets.select(np.tile(np.arange(low.shape[1]), len(low)))
        builder.add_intervals(self.cause, self.outcomes, sets, np.concatenate(low), np.concatenate(high))

    def evaluate_deviance(self, values: Floats) -> Floats:
        statistic = np.where(self.is_active, self.compute_statistic(values), np.inf)[0]
        low, high = self.compute_pieces()
        is_inside = ((low[:, 0] <= values) & (values <= high[:, 0])).any(axis=0)
        # An effect between the two tests' sets is in their hull although each rejects it.
        return np.where(is_inside, np.minimum(statistic, chdtri(1, self.alpha) * (1 - 1e-9)), statistic)


def get_null_covariance(fit: Estimate) -> QuadraticForm:
    """A count that is constant in both arms has classical variance 0, and takes the rare-event variance instead."""
    variance = fit.variance[..., :-1]
    max_variance = variance.max(axis=0)
    variance = np.where(variance <= 1e-20 * max_variance, max_variance, variance)  # Anything less is rounding error.
    return QuadraticForm(variance, fit.covariance[..., :-1], fit.variance[..., -1:])


def _solve_single_instrument(fit: Estimate, alpha: float) -> tuple[Floats, Floats]:
    reduced_form, first_stage = fit.coefficient[:, :-1], fit.coefficient[:, -1:]
    explained = QuadraticForm(reduced_form**2, reduced_form * first_stage, first_stage**2)
    critical_value = compute_t_critical_value(fit.df, alpha) ** 2
    return solve_quadratic_inequality(explained, 0.0, get_null_covariance(fit), critical_value)
