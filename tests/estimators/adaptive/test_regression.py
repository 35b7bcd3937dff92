"""A regression that grows by terms equals least squares on all of them, with fixed effects and weights too."""

import numpy as np
import pytest

from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, NO_CAUSE, CauseBasis
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.numerics.least_squares import OrthonormalBasis


@pytest.mark.parametrize("is_weighted", [False, True])
def test_weights_give_the_standardized_contrast_of_least_squares(is_weighted):
    rng, row_count = np.random.default_rng(0), 200
    x, y, *covariates = rng.normal(size=(42, row_count))
    sites, population = rng.integers(5, size=row_count), rng.dirichlet(np.ones(row_count))
    weights = rng.uniform(0.2, 3, row_count) if is_weighted else None
    base = OrthonormalBasis.from_terms(np.array([covariates[:2]]), sites, weights=weights)
    regression = GrowingRegression(base, CauseBasis.build_linear(x, np.array([-1.0, 2.0])), y[None], population)
    terms = [(LINEAR_CAUSE, covariates[0]), *((NO_CAUSE, column) for column in covariates[2:]), (LINEAR_CAUSE, x**2)]
    for function, factor in terms:
        regression.append(regression.orthonormalize(function, factor))
    assert regression.orthonormalize(NO_CAUSE, covariates[0] + (sites == 1)) is None

    def build_matrix(cause):
        centered = cause - x.mean()
        return np.column_stack([np.eye(5)[sites], *covariates, centered, centered * covariates[0], centered * x**2])

    scale = regression.row_scale
    coefficients = np.linalg.lstsq(build_matrix(x) * scale[:, None], y * scale)[0]
    low, high = (build_matrix(np.full(row_count, value)) @ coefficients for value in (-1, 2))
    np.testing.assert_allclose(regression.weights @ (y * scale), population @ (high - low))
    np.testing.assert_allclose(regression.residuals[0] / scale, y - build_matrix(x) @ coefficients, atol=1e-10)
    change = regression.predict(regression.vectors @ (y * scale), regression.cause_basis.at_contrast[:, 1])
    np.testing.assert_allclose(change, high - build_matrix(x) @ coefficients, atol=1e-10)
