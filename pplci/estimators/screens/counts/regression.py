"""Each gene's negative binomial regression on the controls, for many genes at once.

The variance function mean + dispersion * mean^2 only weights the cells. A residual is weight * (count - mean), with
weight = 1 / (1 + dispersion * mean). Arrays over cells are in single precision.
"""

from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.screens.counts.design import CountDesign, sum_by_code
from pplci.estimators.screens.counts.saddlepoint import BIN_COUNT, fill_histograms

_PRIOR_PRECISION = 0.25
"""Of each term's coefficient. It keeps a sparse gene's fit finite."""
_PRIOR_COUNT = 0.5
"""Added to each level, at the gene's overall rate, for the same purpose."""
_DISPERSION_ITERATIONS, _MAX_ITERATIONS = 3, 30
_MAX_STEP = 1.5
_TOLERANCE, _FAILURE_TOLERANCE = 1e-3, 0.25
"""Of a step's squared length in standard errors."""
_MAX_LOG_MEAN = 30.0
_POISSON_PRIOR_WEIGHT = 3.0
"""A gene with few counts gets nearly the variance function's own scale."""
_MAX_STORED_RESIDUALS = 2_000


class GeneFits(NamedTuple):
    """The first axis of each field is the gene."""

    intercepts: Floats
    """`(gene, level)`."""
    coefficients: Floats
    """`(gene, term)`."""
    dispersion: Floats
    scale: Floats
    """The residuals' variance over that of the variance function. Infinite if the fit did not converge."""
    level_information: Floats
    """`(gene, level)`: the sums of weight * mean."""
    level_means: Floats
    """`(gene, level, term)`: the terms' means under those weights."""
    covariance: Floats
    """`(gene, term, term)`: of the coefficients, at a `scale` of 1."""
    total_information: Floats
    """The sum of weight * mean over all rows, without the priors."""
    is_detected: Mask
    """Whether any control has a count."""
    residual_deviation: Floats
    histograms: Floats
    """`(gene, 2, bin)`: of the residuals over `residual_deviation`."""
    directions: Floats
    """`(gene, sampled row)`: residuals scaled to unit length, whose products are correlations."""

    def select(self, genes: Ints | slice) -> GeneFits:
        """Without the `directions`."""
        fields: list[Any] = [*(field[genes] for field in self[:-1]), self.directions[:0]]
        return GeneFits(*fields)

    def compute_means(self, design: CountDesign, rows: Ints, extra_offset: Floats | None) -> Floats:
        """`(row, gene)`, as is `extra_offset`."""
        return _compute_means(design, rows, self.intercepts, self.coefficients, extra_offset)

    def compute_prediction_variance(self, design: CountDesign, rows: Ints, weighted_means: Floats) -> Floats:
        """`(gene,)`: of the sum of `weighted_means`, `(row, gene)`, from the error of the fit, at a `scale` of 1."""
        level_sums = sum_by_code(weighted_means, design.levels[rows], self.intercepts.shape[1]).T
        gradient = weighted_means.T @ design.terms[rows] - np.einsum("gl,glt->gt", level_sums, self.level_means)
        within_levels = np.vecdot(gradient, np.einsum("gst,gt->gs", self.covariance, gradient))
        return np.vecdot(level_sums, level_sums / self.level_information) + within_levels


def fit_genes(counts: Floats, design: CountDesign, rows: Ints, extra_offset: Floats | None) -> GeneFits:
    """Fisher scoring, with a moment estimate of the dispersion. `counts` and `extra_offset` are `(row, gene)`."""
    terms, levels, ones = design.terms[rows], design.levels[rows], np.ones(len(rows), np.float32)
    gene_count, term_count, level_count = counts.shape[1], terms.shape[1], int(levels.max()) + 1
    totals = ones @ counts
    overall = np.log(np.maximum(totals, _PRIOR_COUNT) / np.exp(design.offset[rows]).sum())[:, None]
    intercepts, coefficients = overall.repeat(level_count, axis=1), np.zeros((gene_count, term_count), np.float32)
    dispersion, distance = np.ones(gene_count, np.float32), np.full(gene_count, np.inf)
    for iteration in range(_MAX_ITERATIONS):
        means = _compute_means(design, rows, intercepts, coefficients, extra_offset)
        weights = 1 / (1 + dispersion * means)
        information, residuals = weights * means, weights * (counts - means)
        if iteration < _DISPERSION_ITERATIONS:
            excess = np.einsum("rg,rg->g", residuals, residuals) - np.einsum("rg,rg->g", weights, information)
            dispersion = np.maximum(excess / np.einsum("rg,rg->g", information, information), 0)
        prior_information = _PRIOR_COUNT * np.exp(intercepts - overall)
        level_information = sum_by_code(information, levels, level_count).T + prior_information
        level_means, covariance = _invert_information(information, terms, levels, level_information)
        if iteration > _DISPERSION_ITERATIONS and (distance.max() < _TOLERANCE or iteration == _MAX_ITERATIONS - 1):
            break
        level_score = sum_by_code(residuals, levels, level_count).T + _PRIOR_COUNT - prior_information
        score = (
            residuals.T @ terms - _PRIOR_PRECISION * coefficients - np.einsum("gl,glt->gt", level_score, level_means)
        )
        step = np.einsum("gst,gt->gs", covariance, score)
        level_step = level_score / level_information - np.einsum("glt,gt->gl", level_means, step)
        distance = np.vecdot(score, step) + np.vecdot(level_score, level_score / level_information)
        length = np.maximum(np.abs(level_step).max(axis=1), np.abs(step).max(axis=1, initial=0))
        # Fisher scoring oscillates where a few cells dominate, so later steps are shorter.
        damping = _MAX_STEP / np.maximum(length, _MAX_STEP)[:, None] * (1.0 if iteration < 10 else 0.5)
        intercepts += damping * level_step
        coefficients += damping * step

    # The priors must not move the overall rate, as each arm is compared with that.
    total_information = ones @ information
    correction = np.where(totals > 0, (ones @ residuals) / total_information, 0)
    residuals -= correction * information
    intercepts += np.log1p(correction)[:, None]
    residuals *= np.sqrt(len(rows) / max(len(rows) - term_count - level_count, 1), dtype=np.float32)
    squares = np.einsum("rg,rg->g", residuals, residuals)
    scale = (squares + _POISSON_PRIOR_WEIGHT) / (total_information + _POISSON_PRIOR_WEIGHT)
    is_valid = (distance < _FAILURE_TOLERANCE) & (len(rows) > term_count + level_count)
    deviation, histograms = np.sqrt(np.maximum(squares, 1e-12) / len(rows)), np.zeros((gene_count, 2, BIN_COUNT))
    fill_histograms(np.ascontiguousarray(residuals.T), deviation, histograms)
    sampled = residuals[:: -(-len(rows) // _MAX_STORED_RESIDUALS)].T
    directions = sampled / np.maximum(np.linalg.norm(sampled, axis=1, keepdims=True), 1e-12)
    return GeneFits(
        intercepts,
        coefficients,
        dispersion,
        np.where(is_valid, scale, np.inf),
        level_information,
        level_means,
        covariance,
        total_information * (1 + correction),
        totals > 0,
        deviation,
        histograms,
        directions,
    )


def _compute_means(
    design: CountDesign, rows: Ints, intercepts: Floats, coefficients: Floats, extra_offset: Floats | None
) -> Floats:
    has_levels = intercepts.shape[1] > 1
    terms = np.column_stack((design.terms[rows], design.offset[rows], np.ones(len(rows), np.float32)))
    slopes = np.column_stack((coefficients, np.ones_like(intercepts[:, 0]), intercepts[:, 0] * (not has_levels)))
    log_means = terms @ slopes.T
    if has_levels:
        log_means += np.ascontiguousarray(intercepts.T)[design.levels[rows]]
    if extra_offset is not None:
        log_means += extra_offset
    return np.exp(log_means.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN, out=log_means), out=log_means)


def _invert_information(
    information: Floats, terms: Floats, levels: Ints, level_information: Floats
) -> tuple[Floats, Floats]:
    """The `level_means` and the `covariance` of `GeneFits`, by the Schur complement of the levels."""
    (gene_count, level_count), term_count = level_information.shape, terms.shape[1]
    level_sums = np.empty((gene_count, level_count, term_count), np.float32)
    gram = np.empty((gene_count, term_count, term_count))
    for term in range(term_count):
        products = information.T @ (terms[:, : term + 1] * terms[:, term, None])
        gram[:, term, : term + 1] = gram[:, : term + 1, term] = products
        level_sums[:, :, term] = sum_by_code(information, levels, level_count, terms[:, term]).T
    level_means = level_sums / level_information[:, :, None]
    gram -= level_means.swapaxes(1, 2).astype(float) @ level_sums
    # The second term outweighs the rounding error of single precision, which could make the matrix indefinite.
    ridge = _PRIOR_PRECISION + 1e-6 * level_information.sum(axis=1)
    return level_means, np.linalg.inv(gram + ridge[:, None, None] * np.eye(term_count)).astype(np.float32)
