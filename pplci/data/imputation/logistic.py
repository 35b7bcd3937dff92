"""Logistic regression with independent normal priors."""

import numpy as np
from scipy.special import expit

from pplci.arrays import Floats, Mask, split_into_slices

_MAX_STEPS = 25
_MAX_BATCH_ROWS = 1_000
"""A batch of weighted rows stays in the CPU cache."""


def fit_logistic(
    matrix: Floats, is_event: Mask, offsets: Floats | float, start: Floats, prior_variance: float
) -> tuple[Floats, Floats]:
    """The posterior mode and its information matrix, by Newton's method. `matrix` is `(row, feature)`."""

    def evaluate_objective(coefficients: Floats) -> tuple[float, Floats]:
        probabilities = expit(matrix @ coefficients + offsets)
        likelihoods = np.where(is_event, probabilities, 1 - probabilities) + 1e-300
        return np.log(likelihoods).sum() - coefficients @ coefficients / (2 * prior_variance), probabilities

    mode, (objective, probabilities) = start, evaluate_objective(start)
    for _ in range(_MAX_STEPS):
        information = np.eye(len(mode)) / prior_variance
        for batch in split_into_slices(len(matrix), _MAX_BATCH_ROWS):
            weighted = matrix[batch] * np.sqrt(probabilities[batch] * (1 - probabilities[batch]))[:, None]
            information += weighted.T @ weighted
        gradient = (is_event - probabilities) @ matrix - mode / prior_variance
        step = np.linalg.solve(information, gradient)
        # A step shorter than a typical posterior draw leaves an error that is negligible beside that draw.
        is_converged = bool(gradient @ step < len(mode) / 2)
        for _ in range(_MAX_STEPS):
            next_objective, probabilities = evaluate_objective(mode + step)
            if next_objective >= objective - 1e-6:
                break
            step, is_converged = step / 2, False
        mode, objective = mode + step, next_objective
        if is_converged:
            break
    return mode, information
