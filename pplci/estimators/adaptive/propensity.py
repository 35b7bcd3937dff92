"""The propensity score of two arms, and the inverse-propensity weights of each."""

import math

import numpy as np
from scipy.special import expit, log_expit, logit

from pplci.arrays import Floats, Mask
from pplci.model.estimand import TargetPopulation

_MAX_ITERATIONS = 25
_TOLERANCE = 0.01
"""Of the deviance."""
_PRIOR_VARIANCE = 6.0
"""Of the log odds that all the penalized terms together explain, beyond the index."""
_MIN_RIDGE = 0.01
"""It keeps the coefficients finite where the arms are separated."""


def fit_probabilities(labels: Mask, weights: Floats, index: Floats, penalized: Floats | None = None) -> Floats:
    """`(observation,)`: the fitted values of a logistic regression on a linear-probability `index`.

    `penalized`, `(term, observation)`, has further terms, which are uncorrelated and have variance 1.
    """
    is_used = weights > 0
    if labels[is_used].all():
        return np.ones(len(labels))
    penalized = np.empty((0, len(labels))) if penalized is None else penalized
    terms = np.vstack((np.ones(len(labels)), (index - index.mean()) / (index.std() or 1.0), penalized))
    weights, coefficients = weights / weights[is_used].mean(), np.zeros(len(terms))
    ridge = np.diag([_MIN_RIDGE] * 2 + [len(penalized) / _PRIOR_VARIANCE] * len(penalized))
    coefficients[0] = logit(np.average(labels, weights=weights))
    log_odds, signs = coefficients @ terms, np.where(labels, 1.0, -1.0)
    loss = coefficients @ ridge @ coefficients / 2 - weights @ log_expit(signs * log_odds)
    for _ in range(_MAX_ITERATIONS):
        probabilities = expit(log_odds)
        scaled = terms * np.sqrt(weights * probabilities * (1 - probabilities))
        gradient = terms @ (weights * (labels - probabilities)) - ridge @ coefficients
        step = np.linalg.solve(scaled @ scaled.T + ridge, gradient)
        if gradient @ step < _TOLERANCE:
            break
        # From a rare arm's mean, a full Newton step can overshoot.
        for _ in range(_MAX_ITERATIONS):
            candidate, step = coefficients + step, step / 2
            log_odds = candidate @ terms
            if (candidate_loss := candidate @ ridge @ candidate / 2 - weights @ log_expit(signs * log_odds)) < loss:
                break
        coefficients, loss = candidate, candidate_loss
    return expit(log_odds)


def compute_inverse_propensity_weights(
    propensity: Floats, in_arm: Mask, weights: Floats, population: TargetPopulation, max_weight: float
) -> tuple[Floats, Floats]:
    """The weights with which each arm represents `population`; and the fraction of each observation that they miss.

    `in_arm` and the result's weights are `(2, observation)`. Those include `weights`, and have sum 1 in each arm before
    they are truncated at `max_weight`.
    """
    size, arm_sizes = in_arm.sum(), in_arm.sum(axis=1, keepdims=True)
    # For equal arms the bound is that of Gruber et al. (2022). A rare arm's is lower in proportion.
    bounds = min(10 / (math.sqrt(size) * math.log(size)), 0.5) * arm_sizes / size
    probabilities = np.array([1 - propensity, propensity])
    truncated = np.maximum(probabilities, bounds)
    tilt = population.compute_tilt(*truncated)
    factors = in_arm * weights * tilt / truncated
    factors /= np.maximum(factors.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    # An arm's absence does not matter where the population is as thin as that arm.
    is_needed = tilt > truncated
    return np.minimum(factors, max_weight), (is_needed * (1 - probabilities / truncated)).max(axis=0)
