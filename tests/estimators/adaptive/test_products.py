"""The kernel's statistics are those of each product's own column."""

import numpy as np

from pplci.estimators.adaptive.products import score_products


def test_scores_are_the_largest_statistics_of_each_covariate():
    rng, row_count = np.random.default_rng(0), 2500
    linear, (weights, residuals, cause) = rng.normal(size=(5, row_count)), rng.normal(size=(3, row_count))
    row_scale, products = rng.uniform(0.5, 2, row_count), linear[:, None] * linear
    weights, residuals = weights + products[0, 1] / 5, 1e30 * (residuals + cause * products[2, 4] / 5)
    imbalance, outcome, modifier = (
        (products @ values) ** 2 / (values @ values) / (products**2).mean(axis=2) * (1 - np.eye(5))
        for values in np.array([weights, residuals, residuals * cause]) * row_scale
    )
    expected = np.max([imbalance, outcome + imbalance.clip(max=8), modifier], axis=2)
    scores = score_products(linear.astype(np.float32), weights, residuals, cause, row_scale)
    np.testing.assert_allclose(scores, expected, rtol=1e-4)
