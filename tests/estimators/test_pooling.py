"""Rubin's rules, against the published formulas and a grid search over linear combinations."""

import numpy as np
import pytest

from pplci.estimators.estimate import Estimate
from pplci.estimators.pooling import pool_estimates


def build_estimate(coefficients, matrix, df=30.0):
    """One regression, whose sandwich covariance is twice the classical `matrix`."""
    matrices = np.array([matrix, 2 * np.array(matrix)], float)
    variance = matrices.diagonal(axis1=1, axis2=2)[:, None]
    return Estimate(np.array([coefficients], float), variance, matrices[:, None, -1], np.full((2, 1, 1), df))


def compute_published_df(between, total, count, complete_df):
    fraction = (1 + 1 / count) * between / total
    large_sample_df = (count - 1) / fraction**2
    observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - fraction)
    return large_sample_df * observed_df / (large_sample_df + observed_df)


def test_one_response_follows_the_published_formulas():
    pooled = pool_estimates([build_estimate([slope], [[variance]]) for slope, variance in [(1, 3), (2, 4), (6, 8)]])
    expected_variances = np.array([5, 10]) + 4 / 3 * 7
    assert pooled.coefficient.item() == pytest.approx(3)
    assert pooled.variance.ravel() == pytest.approx(expected_variances)
    assert pooled.df.ravel() == pytest.approx(compute_published_df(7, expected_variances, 3, 30))


def test_pooling_commutes_with_anderson_rubin_combinations():
    coefficients = np.random.default_rng(0).multivariate_normal([1, 2], [[1, -0.4], [-0.4, 0.5]], 8)
    within = np.array([[2, 0.9], [0.9, 1]])
    pooled = pool_estimates([build_estimate(pair, within) for pair in coefficients])
    angles = np.linspace(0, np.pi, 5000)
    combinations = np.array([np.cos(angles), np.sin(angles)])
    between = (coefficients @ combinations).var(axis=0, ddof=1)
    total = (combinations * (within @ combinations)).sum(axis=0) + 9 / 8 * between
    matrix = np.array([[pooled.variance[0, 0, 0], pooled.covariance[0, 0, 0]], pooled.covariance[0, 0]])
    assert (combinations * (matrix @ combinations)).sum(axis=0) == pytest.approx(total)
    assert pooled.df[0].item() == pytest.approx(compute_published_df(between, total, 8, 30).min(), rel=1e-5)


def test_identical_estimates_are_unchanged():
    estimate = build_estimate([0.1, 0.7], [[2, 0.5], [0.5, 1]], df=3)
    for actual, expected in zip(pool_estimates([estimate] * 7)[:4], estimate, strict=False):
        np.testing.assert_allclose(actual, expected)
    assert pool_estimates([estimate]) is estimate


@pytest.mark.parametrize("coefficient", [0.0, np.nan])
def test_unidentified_coefficient_has_infinite_variance(coefficient):
    identified = [build_estimate([slope, slope], np.eye(2)) for slope in (1, 2)]
    pooled = pool_estimates([*identified, build_estimate([coefficient, 3], [[np.inf, 0], [0, 1]])])
    assert np.isposinf(pooled.compute_half_widths(0.05)[..., 0]).all()
    assert pooled.variance[0, 0, 1] == pytest.approx(1 + 4 / 3)


def test_infinite_complete_df_gives_the_large_sample_df():
    pooled = pool_estimates([build_estimate([slope], [[4]], df=np.inf) for slope in (1, 2, 3)])
    assert pooled.df[0].item() == pytest.approx(2 / 0.25**2)


def test_zero_within_variance_gives_a_finite_interval():
    pooled = pool_estimates([build_estimate([slope], [[0]]) for slope in (1, 2, 3)])
    assert pooled.df.ravel().tolist() == [1, 1]
