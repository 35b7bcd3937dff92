"""The record that every regression estimator returns, and the t and chi-square conversions for its inference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from pplci.arrays import Floats, Ints
from pplci.numerics.sandwich import FactoredCovariance, compute_sandwich_covariance

CLASSICAL, SANDWICH = 0, 1
"""Indices of the two covariance types: under homoskedastic errors, and robust to heteroskedasticity and clusters."""
MIN_PVALUE = 1e-300
"""Keeps a test statistic finite where its p-value underflows."""
_NO_INFLUENCE = np.empty((0, 0, 0))


class Estimate(NamedTuple):
    """One coefficient for each response, in each regression of a batch.

    The first axis of `variance`, `covariance` and `df` is the covariance type, CLASSICAL or SANDWICH.
    """

    coefficient: Floats
    """`(batch, response)`."""
    variance: Floats
    """`(2, batch, response)`. Infinite where the coefficient is not identified."""
    covariance: Floats
    """`(2, batch, response)`: with the last response's coefficient, which for an instrument is the first stage."""
    df: Floats
    """`(2, batch, 1)`."""
    influence: Floats = _NO_INFLUENCE
    """`(batch, response, observation or cluster)`. Empty where only the moments are stored, as in a screen."""

    @classmethod
    def from_influence(
        cls, coefficient: Floats, influence: Floats, clusters: Ints | None, classical_moments: Floats, df: Floats
    ) -> Estimate:
        """`influence` is `(batch, response, observation)`, and `classical_moments` is as from `compute_moments`."""
        sandwich = compute_sandwich_covariance(influence, clusters)
        variance, covariance = np.array((classical_moments, compute_moments(sandwich))).swapaxes(0, 1)
        return cls(coefficient, variance, covariance, df, sandwich.root)

    @classmethod
    def build_unidentified(cls, response_count: int) -> Estimate:
        """A batch of one, whose sets are the whole line."""
        zeros = np.zeros((2, 1, response_count))
        return cls(zeros[0].copy(), zeros + np.inf, zeros, np.ones((2, 1, 1)))

    @classmethod
    def concatenate(cls, estimates: Sequence[Estimate]) -> Estimate:
        """One batch of all. Of more than one estimate, it has no influence values."""
        if len(estimates) == 1:
            return estimates[0]
        coefficient, *moments, _ = zip(*estimates, strict=True)
        return cls(np.concatenate(coefficient), *(np.concatenate(each, axis=1) for each in moments))

    def keep_sandwich(self) -> Estimate:
        """With the sandwich in place of the classical covariance, for a design in which that is meaningless."""
        both = [SANDWICH, SANDWICH]
        return self._replace(variance=self.variance[both], covariance=self.covariance[both], df=self.df[both])

    def rescale(self, factor: float) -> Estimate:
        """Of `factor` times each coefficient."""
        moments = self.variance * factor**2, self.covariance * factor**2
        return Estimate(self.coefficient * factor, *moments, self.df, self.influence * factor)

    def select(self, items: Ints | slice) -> Estimate:
        """The moments of some `items` of the batch, without the influence values, whose memory can then be freed."""
        return Estimate(self.coefficient[items], self.variance[:, items], self.covariance[:, items], self.df[:, items])

    def assign(self, items: Ints, source: Estimate) -> None:
        """Overwrite the moments of some `items` of the batch with those of `source`."""
        self.coefficient[items], self.df[:, items] = source.coefficient, source.df
        self.variance[:, items], self.covariance[:, items] = source.variance, source.covariance

    def compute_half_widths(self, alpha: float) -> Floats:
        """`(2, batch, response)`: of the t intervals at confidence level 1 - `alpha`."""
        return compute_t_critical_value(self.df, alpha) * np.sqrt(self.variance)


def compute_moments(covariance: FactoredCovariance) -> Floats:
    """`(2, ..., response)`: each response's variance, and its covariance with the last response."""
    return np.array((covariance.variances, covariance.compute_column(-1)))


def compute_interval(estimate: Estimate, alpha: float) -> Floats:
    """`(3, batch, response)`: the coefficient, and the lower and upper bound of its wider interval."""
    half_width = estimate.compute_half_widths(alpha).max(axis=0)
    return np.array([estimate.coefficient, estimate.coefficient - half_width, estimate.coefficient + half_width])


def compute_t_critical_value(df: Floats, alpha: float) -> Floats:
    """The two-sided critical value. A large batch has few distinct `df`, so each of those is inverted once."""
    if np.size(df) <= 8:
        return -stdtrit(df, alpha / 2)
    distinct_df, inverse = np.unique(df, return_inverse=True)
    return -stdtrit(distinct_df, alpha / 2)[inverse].reshape(np.shape(df))


def convert_t_to_chi2(t_statistic: Floats, df: Floats) -> Floats:
    """The chi-square statistic, with one degree of freedom, that has the t-test's p-value."""
    return ndtri(np.maximum(stdtr(df, -np.abs(t_statistic)), MIN_PVALUE)) ** 2
