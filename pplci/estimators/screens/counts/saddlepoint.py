"""The permutation distribution of a sum of residuals, by Skovgaard's (1987) double saddlepoint approximation.

The treated and control residuals are pooled in a histogram, and the treated arm is a sample from it without
replacement. Since the pool holds the treated cells' own residuals, one outlier among them cannot give a small
p-value.
"""

import math

import numpy as np

from pplci.arrays import Floats
from pplci.numerics.kernel import inline, kernel

BIN_COUNT = 64
_NEGATIVE_BIN_COUNT, _BINS_PER_ROOT = 16, 4.0
"""Bins are uniform in the signed square root of the standardized residual."""
_MIN_ABSOLUTE_SCORE = 1.0
"""Nearer to the center, the normal approximation serves."""
_MAX_ITERATIONS, _TOLERANCE = 60, 1e-6
_MIN_WALD_STATISTIC = 0.4
"""At 1 / sqrt(2 pi), the approximation equals Chernoff's bound, which also holds at the edge of the support."""


@inline
def _find_bin(value: float) -> int:
    position = _NEGATIVE_BIN_COUNT + math.copysign(_BINS_PER_ROOT * math.sqrt(abs(value)), value)
    return int(min(max(position, 0.0), BIN_COUNT - 1.0))


@kernel
def fill_histograms(residuals: Floats, scales: Floats, histograms: Floats) -> None:
    """Add `residuals`, `(gene, row)`, over their `scales`, to `histograms`: `(gene, counts or sums, bin)`."""
    for gene in range(residuals.shape[0]):
        factor = 1.0 / scales[gene]
        for row in range(residuals.shape[1]):
            value = residuals[gene, row] * factor
            index = _find_bin(value)
            histograms[gene, 0, index] += 1.0
            histograms[gene, 1, index] += value


@inline
def _solve_saddlepoint(
    counts: Floats, values: Floats, atom_count: int, fraction: float, target: float, noise: float
) -> float:
    """The normal score of the upper tail at `target`, for a sample of this `fraction` of the centered `values`.

    The sum also has a normal term, whose variance is `noise`.
    """
    size, squares = 0.0, 0.0
    for atom in range(atom_count):
        size += counts[atom]
        squares += counts[atom] * values[atom] ** 2
    # Newton's method maximizes the concave rate function, so an unfinished solve understates the evidence.
    slope, intercept, rate, wald = 0.0, 0.0, 0.0, 0.0
    null_information = size * fraction * (1 - fraction)
    slope_step, intercept_step = target / (squares * fraction * (1 - fraction) + noise), 0.0
    slope_step = min(slope_step, 8.0 / float(values[:atom_count].max()))
    for _ in range(_MAX_ITERATIONS):
        new_slope, new_intercept = slope + slope_step, intercept + intercept_step
        new_rate = new_slope * (target - noise * new_slope / 2) + new_intercept * size * fraction
        size_error, sum_error = size * fraction, target - noise * new_slope
        information, cross, curvature = 0.0, 0.0, noise
        for atom in range(atom_count):
            exponent = new_slope * values[atom] + new_intercept
            odds = fraction * math.exp(min(exponent, 300.0))
            probability = odds / (1 - fraction + odds)
            new_rate -= counts[atom] * (math.log(1 - fraction + odds) + max(exponent - 300.0, 0.0))
            size_error -= counts[atom] * probability
            sum_error -= counts[atom] * probability * values[atom]
            weight = counts[atom] * probability * (1 - probability)
            information += weight
            cross += weight * values[atom]
            curvature += weight * values[atom] ** 2
        if not new_rate >= rate:
            slope_step, intercept_step = slope_step / 4, intercept_step / 4
            continue
        determinant = information * curvature - cross**2
        slope, intercept, rate = new_slope, new_intercept, new_rate
        wald = slope * math.sqrt(max(determinant, 0.0) / null_information)
        if not determinant > 1e-9 * information * curvature:
            break
        slope_step = (information * sum_error - cross * size_error) / determinant
        intercept_step = (curvature * size_error - cross * sum_error) / determinant
        if slope_step * sum_error + intercept_step * size_error < _TOLERANCE:
            break
    root = math.sqrt(2 * rate)
    return max(root + math.log(max(wald, _MIN_WALD_STATISTIC) / root) / root, 0.0) if root > 0.5 else root


@kernel
def fill_permutation_scores(
    residuals: Floats, histograms: Floats, fractions: Floats, noise_fractions: Floats, scores: Floats, work: Floats
) -> None:
    """Replace the `scores`, `(gene,)`, by signed normal scores whose tail probability is that of the permutation test.

    `residuals`, `(treated row, gene)`, are on the scale of the controls' `histograms`, whose mean square is 1.
    `fractions` is the treated rows' share of the pooled variance. A normal term joins their sum. `noise_fractions`,
    `(2, gene)`, gives its variance as fractions of the sum's: by the controls alone, and by the pooled residuals.
    `work` is `(2, BIN_COUNT)`.
    """
    counts, values = work[0], work[1]
    for gene in range(scores.size):
        if not abs(scores[gene]) >= _MIN_ABSOLUTE_SCORE:
            continue
        size, total, treated_total = 0.0, 0.0, 0.0
        for index in range(BIN_COUNT):
            counts[index], values[index] = histograms[gene, 0, index], histograms[gene, 1, index]
            size += counts[index]
            total += values[index]
        squares, noise = size, noise_fractions[0, gene] * size / (1 - fractions[gene])
        for row in range(residuals.shape[0]):
            value = np.float64(residuals[row, gene])
            index = _find_bin(value)
            counts[index] += 1.0
            values[index] += value
            treated_total += value
            squares += value * value
        size += residuals.shape[0]
        mean = (total + treated_total) / size
        target = treated_total - fractions[gene] * size * mean
        sign, atom_count, binned_squares = math.copysign(1.0, target), 0, 0.0
        for index in range(BIN_COUNT):
            if counts[index] > 0:
                count, value = counts[index], sign * (values[index] / counts[index] - mean)
                counts[atom_count], values[atom_count] = count, value
                binned_squares += count * value * value
                atom_count += 1
        # The normal term also restores the variance within bins.
        noise += (squares - size * mean * mean) * (1 + noise_fractions[1, gene]) - binned_squares
        noise *= fractions[gene] * (1 - fractions[gene])
        if atom_count > 1 and target * scores[gene] > 0:
            scores[gene] = sign * _solve_saddlepoint(
                counts, values, atom_count, fractions[gene], abs(target), max(noise, 0.0)
            )
        else:
            scores[gene] = 0.0
