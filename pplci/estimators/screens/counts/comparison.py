"""Compare one arm's counts with the means that the controls' regression predicts for its cells."""

import numpy as np
from scipy.special import exprel

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.screens.counts.design import CountDesign, sum_by_code
from pplci.estimators.screens.counts.regression import GeneFits
from pplci.estimators.screens.counts.saddlepoint import BIN_COUNT, fill_permutation_scores

_BIWEIGHT_CUTOFF, _BIWEIGHT_ITERATIONS = 4.0, 6
"""A gene that is this many standard errors from the others has no weight in their common factor."""
_BIWEIGHT_EXCESS_VARIANCE = 0.1
"""At that cutoff, the biweight's variance exceeds the weighted mean's by this fraction, for normal errors."""
_MAX_LEVERAGE = 0.999
_SECOND_ORDER_FACTOR = 8.0
"""The reciprocal of a normal mean with squared coefficient of variation c has the relative variance c * (1 + 8 c)."""
_BOUNDARY_VARIANCE = 0.04
"""An arm without counts is at the edge of the permutation distribution, which this relative variance smooths."""


class ArmComparison:
    """Arrays are `(gene,)`, or `(row, gene)` where stated. A fold change is `observed / expected`."""

    def __init__(
        self, counts: Floats, genes: GeneFits, design: CountDesign, rows: Ints, extra_offset: Floats | None
    ) -> None:
        """`counts` and `extra_offset` are `(row, gene)`."""
        self._genes, self._ones = genes, np.ones(len(rows), np.float32)
        means = genes.compute_means(design, rows, extra_offset)
        weights = np.reciprocal(1 + genes.dispersion * means)
        self._weighted_counts, self._weighted_means = weights * counts, weights * means
        self.observed = (self._ones @ self._weighted_counts).astype(float)
        self._predicted = (self._ones @ self._weighted_means).astype(float)
        self._mean_count = (self._ones @ means) / len(rows)
        self._poisson_sum = np.einsum("rg,rg->g", weights, self._weighted_means)
        self._leverage = genes.compute_prediction_variance(design, rows, self._weighted_means) / self._predicted
        self._factor = np.ones(len(self.observed))
        self._levels = design.levels[rows]
        self.baseline_variance = genes.scale * self._leverage / self._predicted
        """Of the logarithm of `expected`."""

    @property
    def expected(self) -> Floats:
        return self._factor * self._predicted

    @property
    def ratio(self) -> Floats:
        return self.observed / self.expected

    @property
    def baseline(self) -> Floats:
        """The mean count that the arm's cells would have without the intervention."""
        return self._factor * self._mean_count

    @property
    def variance_coefficients(self) -> tuple[Floats, Floats]:
        """At a true fold change f, the arm's own counts give `ratio` the variance first * f + second * f^2."""
        scale = self._genes.scale / self._predicted**2
        return scale * self._poisson_sum / self._factor, scale * np.maximum(self._predicted - self._poisson_sum, 0)

    def rescale(self, factor: Floats | float) -> None:
        """Multiply the predicted means."""
        self._factor = self._factor * factor

    def correct_plug_in_bias(self) -> None:
        """For rows outside the regression: a mean that is too low by chance also gets too much weight."""
        genes = self._genes
        squares = sum_by_code(self._weighted_means**2, self._levels, genes.intercepts.shape[1]).T
        leverages = 1 / genes.level_information + (genes.coefficients.shape[1] / genes.total_information)[:, None]
        biases = genes.dispersion[:, None] * squares * np.minimum(leverages, 1) / self._predicted[:, None]
        # The same randomness of the weights adds second-order terms to the variance, most in levels with few controls.
        sums = sum_by_code(self._weighted_means, self._levels, genes.intercepts.shape[1]).T
        inflation = np.vecdot(biases, 1 + _SECOND_ORDER_FACTOR * sums / genes.level_information)
        self.baseline_variance = self.baseline_variance + genes.scale * inflation / self._predicted
        self.rescale(1 + biases.sum(axis=1))

    def exclude_from_fit(self, is_fitted: Mask) -> None:
        """Remove, to first order, the influence that the rows in `is_fitted` had on the regression."""
        fitted_means = self._weighted_means[is_fitted].sum(axis=0)
        residual_sum = self._weighted_counts[is_fitted].sum(axis=0) - fitted_means
        remainder = 1 - np.minimum(self._leverage * fitted_means / self._predicted, _MAX_LEVERAGE)
        self.rescale(np.maximum(1 - self._leverage * residual_sum / (self._predicted * remainder), 1 - _MAX_LEVERAGE))
        self.baseline_variance = self.baseline_variance / (remainder * np.minimum(self._factor, 1))

    def remove_common_factor(self, reference: Ints, correlations: Floats) -> tuple[float, float]:
        """Divide by the fold change that most `reference` genes share, and add its error to `baseline_variance`.

        When some genes move the total, the shares of all others move by one factor. Returns that factor and the
        variance of its logarithm. `correlations`, `(gene, reference gene)`, are those of the controls' residuals.
        """
        first, second = self.variance_coefficients
        second = second + self.baseline_variance
        factor, weights = _estimate_common_ratio(self.ratio[reference], first[reference], second[reference])
        if not (precision := weights.sum()) > 0:
            return 1.0, np.inf
        deviations = np.nan_to_num(np.sqrt(first / factor + second), posinf=0)
        coefficients = weights / precision * deviations[reference]
        covariance = deviations * (correlations @ coefficients.astype(np.float32))
        variance = weights @ covariance[reference] / precision + _BIWEIGHT_EXCESS_VARIANCE / (precision * factor**2)
        self.baseline_variance = self.baseline_variance + np.maximum(variance - 2 * covariance, 0)
        self.rescale(factor)
        return factor, float(variance)

    def compute_empirical_variance(self) -> Floats:
        """The variance of `ratio` by the arm's own residuals. It is larger where only some cells respond."""
        residuals = self._weighted_counts - self._weighted_means * (self.observed / self._predicted).astype(np.float32)
        row_count = len(self._ones)
        return np.einsum("rg,rg->g", residuals, residuals) * row_count / (row_count - 1) / self.expected**2

    def compute_scores(self, extra_variance: Floats | float, is_tested: Mask) -> Floats:
        """The signed normal score of no effect. It is the permutation test's where `is_tested`, and elsewhere 0.

        `extra_variance` is added to that of the log fold change.
        """
        genes, own_variance = self._genes, np.add(*self.variance_coefficients)
        odds = self.expected / genes.total_information
        # What the permutation distribution lacks is normal on the log scale, so it is converted at the estimate.
        variance = own_variance + self.baseline_variance + extra_variance
        excess = np.maximum(variance - own_variance * (1 + odds), 0)
        variance += excess * (exprel(np.log((self.observed + 0.5) / (self.expected + 0.5))) ** 2 - 1)
        scores = np.where(is_tested, np.nan_to_num((self.ratio - 1) / np.sqrt(variance)), 0.0)
        residuals = self._weighted_counts - self._weighted_means * self._factor.astype(np.float32)
        residuals /= genes.residual_deviation
        excess = np.maximum(variance * self.expected / (genes.scale * (1 + odds)) - 1, 0)
        # This nears 1 as one arm has all the counts.
        extremity = np.maximum(1 - self.ratio, (self.ratio - 1) * odds / (self.ratio * odds + 1))
        noise_fractions = np.array([excess, _BOUNDARY_VARIANCE * np.where(genes.is_detected, extremity**4, 1.0)])
        work = np.empty((2, BIN_COUNT))
        fill_permutation_scores(residuals, genes.histograms, odds / (1 + odds), noise_fractions, scores, work)
        return scores


def _estimate_common_ratio(ratios: Floats, linear: Floats, quadratic: Floats) -> tuple[float, Floats]:
    """Tukey's biweight location of `ratios`, and each one's precision times its biweight. Arrays are `(gene,)`.

    At a true value f, a ratio has the variance `linear` * f + `quadratic` * f^2. All weights are 0 if no ratio is
    positive and has a finite variance.
    """
    weights = np.where(ratios > 0, np.nan_to_num((linear + quadratic) ** -0.5), 0)
    if not weights.any():
        return 1.0, weights
    # The start is a weighted median, so it is within the cutoff of at least one ratio.
    order = ratios.argsort()
    location = float(ratios[order[weights[order].cumsum().searchsorted(weights.sum() / 2)]])
    for _ in range(_BIWEIGHT_ITERATIONS):
        # The variance at this point gives deviance residuals to second order. Unlike Pearson residuals they are
        # symmetric, so the weights do not bias the mean of skewed ratios.
        intermediate = (2 * location + ratios) / 3
        distances = (ratios - location) ** 2 / (intermediate * (linear + quadratic * intermediate))
        updated = np.maximum(1 - distances / _BIWEIGHT_CUTOFF**2, 0) ** 2 / (location * (linear + quadratic * location))
        if not (weighted_sum := updated @ ratios) > 0:
            break
        location, weights = float(weighted_sum / updated.sum()), updated
    return location, weights
