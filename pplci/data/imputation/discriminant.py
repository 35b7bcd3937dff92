"""Imputation of a category with many levels, by linear discriminant analysis with shrunken level means."""

import numpy as np

from pplci.arrays import Floats, Ints, split_into_slices
from pplci.data.imputation.columns import DiscreteColumn

_MAX_BATCH_ELEMENTS = 1_000_000
_RIDGE = 1e-6


def draw_levels(column: DiscreteColumn, features: Floats, rng: np.random.Generator) -> Ints:
    """`(missing row,)`: draws given `features`, `(row, feature)`, and a posterior draw of each level's mean and size.

    This is the conditional distribution that a random intercept in every other column's regression implies.
    """
    codes, level_count = column.values[column.is_observed], len(column.levels)
    features = features - features[column.is_observed].mean(axis=0)
    observed, sizes = features[column.is_observed], np.bincount(codes)[:, None]
    means = np.zeros((level_count, features.shape[1]))
    np.add.at(means, codes, observed / sizes[codes])
    deviations = observed - means[codes]
    variances, axes = np.linalg.eigh(deviations.T @ deviations / max(len(codes) - level_count, 1))
    whitening = axes / np.sqrt(np.maximum(variances, 0) + _RIDGE)
    # In the discriminant coordinates, the within-level covariance is the identity and the between-level one diagonal.
    weighted_means = np.sqrt(sizes) * means @ whitening
    statistics, rotation = np.linalg.eigh(weighted_means.T @ weighted_means)
    transform = whitening @ rotation
    prior_variances = np.maximum(statistics - level_count, 0) / len(codes)
    posterior_variances = prior_variances / (1 + sizes * prior_variances)
    centers = posterior_variances * sizes * (means @ transform)
    centers += np.sqrt(posterior_variances) * rng.standard_normal(centers.shape)
    intercepts = np.log(rng.gamma(sizes[:, 0])) - (centers**2).sum(axis=1) / 2
    scores = features[column.missing_rows] @ transform
    batches = split_into_slices(len(scores), _MAX_BATCH_ELEMENTS // level_count)
    return np.concatenate([draw_indices(scores[batch] @ centers.T + intercepts, rng) for batch in batches])


def draw_indices(log_weights: Floats, rng: np.random.Generator) -> Ints:
    """`(row,)`: one index for each row of `log_weights`, `(row, index)`, drawn in proportion to its weight."""
    cumulative = np.exp(log_weights - log_weights.max(axis=1, keepdims=True)).cumsum(axis=1)
    return (cumulative < rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)
