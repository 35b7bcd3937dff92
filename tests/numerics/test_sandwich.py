"""Sandwich covariances, against statsmodels and dense matrices."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import linalg

from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import adjust_for_leverage, compute_sandwich_covariance

RNG = np.random.default_rng(0)
DESIGN = np.column_stack((np.ones(60), RNG.normal(size=(60, 3))))
RESPONSE = DESIGN.sum(axis=1) + DESIGN[:, 1] * RNG.normal(size=60)
# Clusters with fewer and with more observations than the design has terms.
CLUSTERS = RNG.permutation(np.repeat(np.arange(10), [1, 2, 2, 3, 4, 6, 8, 9, 11, 14]))


@pytest.mark.parametrize("clusters", [None, CLUSTERS], ids=["independent", "clustered"])
def test_covariance_matches_statsmodels(clusters):
    model = sm.OLS(RESPONSE, DESIGN)
    options = {"groups": clusters, "use_correction": False}
    fit = model.fit(cov_type="HC0") if clusters is None else model.fit(cov_type="cluster", cov_kwds=options)
    covariance = compute_sandwich_covariance(np.linalg.pinv(DESIGN) * fit.resid, clusters)
    np.testing.assert_allclose(covariance.matrix, fit.cov_params())
    np.testing.assert_allclose(covariance.variances, fit.bse**2)
    np.testing.assert_allclose(covariance.compute_column(-1), fit.cov_params()[-1])


@pytest.mark.parametrize("clusters", [None, CLUSTERS], ids=["HC2", "CR2"])
@pytest.mark.parametrize("coordinates", [None, np.array([[0.5, -0.5, 0.5, 0.5]])], ids=["last term", "combination"])
def test_adjusted_weights_match_the_dense_formula(clusters, coordinates):
    basis = OrthonormalBasis.from_terms(DESIGN.T[None].copy())
    weights = basis.vectors[0, -1] if coordinates is None else coordinates[0] @ basis.vectors[0]
    codes = np.arange(60) if clusters is None else clusters
    blocks = (np.eye(60) - DESIGN @ np.linalg.pinv(DESIGN)) * (codes[:, None] == codes)
    adjustment = adjust_for_leverage(basis, clusters, None if coordinates is None else weights[None])
    np.testing.assert_allclose(adjustment.weights[0], np.linalg.solve(linalg.sqrtm(blocks), weights))
    assert not adjustment.is_unbounded[0]
