"""Random covariate distributions, and random functions of the covariates, for `random_systems` and `random_routes`."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

CALIBRATION_ROW_COUNT = 4000
FACTOR_COUNT = 3
MARGINAL_PROBABILITIES = {
    "normal": 0.3,
    "skewed": 0.15,
    "heavy-tailed": 0.1,
    "uniform": 0.1,
    "binary": 0.23,
    "integer": 0.12,
}
TERM_INPUT_LIMIT = 3.5
"""Nonlinear terms clip their inputs at this many standard deviations, so that every term has finite moments."""


def draw_key(rng, probabilities):
    """Draw a key of the mapping `probabilities`, whose values need not sum to 1."""
    weights = np.array(list(probabilities.values()))
    return list(probabilities)[rng.choice(len(weights), p=weights / weights.sum())]


def draw_signed(rng, low, high, size=None):
    return rng.choice([-1, 1], size) * rng.uniform(low, high, size)


def draw_clustered_normal(rng, cluster, correlation):
    """Standard normal values, `(row,)`, with the intraclass `correlation` within equal values of `cluster`."""
    shared = rng.normal(size=cluster.max() + 1)[cluster]
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=len(cluster))


def draw_marginal(rng, kind):
    """Return a nondecreasing function from a standard normal variable to a covariate of `kind`."""
    shape, threshold, code_count = rng.uniform(0.4, 0.9), ndtri(rng.uniform(0.1, 0.9)), rng.integers(3, 11)
    return {
        "normal": lambda latent: latent,
        "skewed": lambda latent: np.exp(shape * latent),
        "heavy-tailed": lambda latent: np.sinh(shape * latent),
        "uniform": ndtr,
        "binary": lambda latent: 1.0 * (latent > threshold),
        "integer": lambda latent: np.ceil(code_count * ndtr(latent)),
    }[kind]


class Covariates(NamedTuple):
    standardized: np.ndarray
    """`(numeric covariate, row)`."""
    site: np.ndarray
    """`(row,)`: the level of the categorical covariate, or zeros if there is none."""


class CovariateDistribution:
    """A Gaussian factor copula with mixed marginals. With `level_count` > 1, one covariate is the category "site"."""

    def __init__(self, rng, covariate_count, level_count):
        count = covariate_count - (level_count > 1)
        self.kinds = [draw_key(rng, MARGINAL_PROBABILITIES) for _ in range(count)]
        if set(self.kinds) == {"binary"}:
            self.kinds[0] = "normal"
        self.marginals = [draw_marginal(rng, kind) for kind in self.kinds]
        directions = rng.normal(size=(count, FACTOR_COUNT))
        self.communalities = rng.uniform(0, rng.uniform(0.1, 0.85), (count, 1))
        self.loadings = np.sqrt(self.communalities) * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self.units = 10 ** rng.uniform(-1, 2, count)
        level_weights = rng.lognormal(0, 0.5, level_count)
        self.level_probabilities = level_weights / level_weights.sum()
        values = self._draw_values(rng, np.arange(CALIBRATION_ROW_COUNT))
        self.means, self.deviations = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
        self.calibration = self._build_covariates(rng, values)

    def draw_rows(self, rng, cluster):
        """Draw a row for each entry of `cluster`. Their marginal distribution does not depend on `cluster`."""
        return self._build_covariates(rng, self._draw_values(rng, cluster))

    def build_frame(self, covariates):
        """Return `covariates` as a user has them: continuous ones in arbitrary units, and sites as labels."""
        values = covariates.standardized * self.deviations + self.means
        columns = {
            f"z{index}": np.rint(column).astype(int) if kind in ("binary", "integer") else unit * column
            for index, (kind, unit, column) in enumerate(zip(self.kinds, self.units, values, strict=True))
        }
        if len(self.level_probabilities) > 1:
            columns["site"] = np.strings.add("site ", covariates.site.astype(str))
        return pd.DataFrame(columns)

    def standardize_function(self, function):
        """Rescale `function` to mean 0 and variance 1 on the calibration rows. A constant becomes 0."""
        values = function(self.calibration)
        mean, deviation = values.mean(), values.std()
        factor = 1 / deviation if deviation > 1e-9 else 0.0
        return lambda covariates: factor * (function(covariates) - mean)

    def _draw_values(self, rng, cluster):
        factors = np.array([draw_clustered_normal(rng, cluster, 0.3) for _ in range(FACTOR_COUNT)])
        unique = rng.normal(size=(len(self.kinds), len(cluster)))
        latent = self.loadings @ factors + np.sqrt(1 - self.communalities) * unique
        return np.array([marginal(column) for marginal, column in zip(self.marginals, latent, strict=True)])

    def _build_covariates(self, rng, values):
        site = rng.choice(len(self.level_probabilities), values.shape[1], p=self.level_probabilities)
        return Covariates((values - self.means) / self.deviations, site)


# Each of these returns a random function from four standardized covariates, `(4, row)`, to `(row,)`.


def draw_polynomial(rng):
    square, cube = rng.normal(size=2)
    return lambda z: square * z[0] ** 2 + 0.3 * cube * z[0] ** 3


def draw_steps(rng):
    thresholds, heights = np.sort(rng.uniform(-1.2, 1.2, rng.integers(1, 4))), rng.normal(size=4)
    return lambda z: heights[np.searchsorted(thresholds, z[0])]


def draw_sine(rng):
    frequency, phase = rng.uniform(1, 3), rng.uniform(0, 2 * np.pi)
    return lambda z: np.sin(frequency * z[0] + phase)


def draw_absolute_value(rng):
    knot, second_weight = rng.uniform(-0.7, 0.7), rng.choice([0, 0, -1])
    return lambda z: np.abs(z[0] + second_weight * z[1] - knot)


def draw_exponential(rng):
    rate = draw_signed(rng, 0.4, 0.8)
    return lambda z: np.exp(rate * z[0])


def draw_product_of_two(rng):
    offsets = rng.uniform(-0.5, 0.5, (2, 1))
    return lambda z: (z[:2] + offsets).prod(axis=0)


def draw_product_of_three(rng):
    offsets = rng.uniform(-1, 1, (3, 1))
    return lambda z: (z[:3] + offsets).prod(axis=0)


def draw_ratio(rng):
    offset, rate = rng.uniform(0, 2), draw_signed(rng, 0.7, 1.5)
    return lambda z: (z[0] + offset) / (0.5 + np.logaddexp(0, rate * z[1]))


def draw_maximum(rng):
    signs = rng.choice([-1, 1], (rng.integers(2, 5), 1))
    return lambda z: (signs * z[: len(signs)]).max(axis=0)


def draw_single_index(rng):
    direction, offset = draw_signed(rng, 0.3, 0.7, 4), rng.uniform(-0.7, 0.7)
    link = rng.choice([np.square, lambda index: expit(3 * index), lambda index: np.logaddexp(0, 3 * index)])
    return lambda z: link(direction @ z + offset)


def draw_radial_bump(rng):
    center, bandwidth = rng.uniform(-0.8, 0.8, (rng.integers(2, 4), 1)), rng.uniform(0.9, 1.5)
    return lambda z: np.exp(-0.5 * ((z[: len(center)] - center) ** 2).sum(axis=0) / bandwidth**2)


def draw_tree(rng, depth=3):
    if depth == 0 or (depth == 1 and rng.random() < 0.5):
        leaf_value = rng.normal()
        return lambda z: leaf_value
    index, threshold = rng.integers(4), rng.uniform(-0.7, 0.7)
    left, right = draw_tree(rng, depth - 1), draw_tree(rng, depth - 1)
    return lambda z: np.where(z[index] < threshold, left(z), right(z))


def draw_neural_network(rng):
    weights, biases, output_weights = rng.normal(0, 0.8, (6, 4)), rng.normal(size=(6, 1)), rng.normal(size=6)
    activation = rng.choice([np.tanh, lambda values: np.maximum(values, 0)])
    return lambda z: output_weights @ activation(weights @ z + biases)


TERMS = {
    "polynomial": draw_polynomial,
    "steps": draw_steps,
    "sine": draw_sine,
    "absolute-value": draw_absolute_value,
    "exponential": draw_exponential,
    "product-of-two": draw_product_of_two,
    "product-of-three": draw_product_of_three,
    "ratio": draw_ratio,
    "maximum": draw_maximum,
    "single-index": draw_single_index,
    "radial-bump": draw_radial_bump,
    "tree": draw_tree,
    "neural-network": draw_neural_network,
}


class FunctionFamily:
    """Draws functions that share their covariates and nonlinear terms, so that those confound.

    `nonlinearity` is a key of `TERMS`, "mixed" or "none". Each function is standardized on the calibration rows.
    """

    def __init__(self, rng, distribution, nonlinearity):
        self.distribution, count = distribution, len(distribution.kinds)
        self.active = rng.permutation(count)[: rng.integers(3, 26)]
        self.importances = np.arange(1, len(self.active) + 1) ** -rng.uniform(0.3, 1)
        self.shared_coefficients = rng.normal(size=len(self.active))
        self.shared_level_effects = rng.normal(size=len(distribution.level_probabilities))
        term_count = 0 if nonlinearity == "none" else rng.integers(1, 5)
        self.terms = [self._draw_term(rng, nonlinearity) for _ in range(term_count)]

    def draw_function(self, rng, max_linear_count=None):
        """Draw a sum of linear terms, nonlinear terms (20% to 60% of the variance of those two) and site effects."""
        standardize = self.distribution.standardize_function
        active, terms = self.active[:max_linear_count], [term for term in self.terms if rng.random() < 0.8]
        coefficients = (self.importances * (self.shared_coefficients + rng.normal(size=len(self.active))))[
            : len(active)
        ]
        term_weights = draw_signed(rng, 0.5, 1.5, len(terms))
        level_effects = self.shared_level_effects + rng.normal(size=len(self.shared_level_effects))
        parts = [
            standardize(lambda rows: coefficients @ rows.standardized[active]),
            standardize(lambda rows: level_effects[rows.site]),
        ]
        nonlinear_share = rng.uniform(0.2, 0.6)
        weights = [np.sqrt(1 - nonlinear_share), rng.uniform(0.15, 0.6)]
        if terms:
            parts.append(standardize(lambda rows: term_weights @ [term(rows) for term in terms]))
            weights.append(np.sqrt(nonlinear_share))
        return standardize(lambda rows: np.dot(weights, [part(rows) for part in parts]))

    def _draw_term(self, rng, nonlinearity):
        term = TERMS[rng.choice(list(TERMS)) if nonlinearity == "mixed" else nonlinearity](rng)
        kinds = np.array(self.distribution.kinds)
        first = rng.choice(np.flatnonzero(kinds != "binary"))
        others = rng.permutation(np.setdiff1d(self.active, first))[:3]
        inputs = np.resize(np.r_[first, others], 4)
        return self.distribution.standardize_function(
            lambda rows: term(rows.standardized[inputs].clip(-TERM_INPUT_LIMIT, TERM_INPUT_LIMIT))
        )
