"""Pooled statistics and the regression on covariates, against least squares on the full design matrix."""

import numpy as np
import pandas as pd
import pytest

from pplci.dataset.dataset import Dataset

SELECTIONS = np.array([[True, True, True], [True, False, True], [False, True, False]])


def simulate_frame():
    """In the second regime, `sex` is constant and most sites are absent."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(5, 1, (240, 3)), columns=["x", "y", "age"])
    frame = frame.assign(
        do=np.resize(["", "x", "y"], 240), site=rng.integers(14, size=240), sex=rng.integers(2, size=240)
    )
    frame.loc[frame["do"] == "x", ["site", "sex"]] %= [4, 1]
    return frame.astype({"site": "category"})


def fit_reference(frame, covariates, regimes):
    """The residuals of x and y, `(variable, row)`, and their degrees of freedom."""
    selected = frame[np.resize(regimes, len(frame))]
    design = pd.get_dummies(selected.assign(intercept=1)[["intercept", *covariates]]).to_numpy(float)
    responses = selected[["x", "y"]].to_numpy()
    coefficients, _, rank, _ = np.linalg.lstsq(design, responses)
    return (responses - design @ coefficients).T, len(selected) - rank


def make_dataset(frame, covariates):
    return Dataset(frame, intervention="do", variables=["x", "y"], covariates=covariates or None)


@pytest.mark.parametrize("covariates", [["age"], ["site"], ["age", "sex", "site"]])
def test_pooling_partials_out_the_covariates(covariates):
    frame = simulate_frame()
    statistics = make_dataset(frame, covariates).summary
    factors, degrees_of_freedom = statistics.pool(np.zeros(3, int), SELECTIONS)
    for regimes, factor, df in zip(SELECTIONS, factors, degrees_of_freedom, strict=True):
        residuals, expected_df = fit_reference(frame, covariates, regimes)
        np.testing.assert_allclose(factor[1:] @ factor[1:].T, residuals @ residuals.T)
        assert df == expected_df
    np.testing.assert_array_equal(statistics.count_degrees_of_freedom(SELECTIONS), degrees_of_freedom)
    np.testing.assert_array_equal(statistics.counts, [80, 80, 80])


def test_pooling_without_covariates_equals_the_general_path_with_no_columns():
    data = make_dataset(simulate_frame(), [])
    fast, counts = data.summary.pool(np.zeros(3, int), SELECTIONS)
    general, degrees_of_freedom = data.summary.attach_strata(data.strata).pool(np.zeros(3, int), SELECTIONS)
    # Only the general path partials out the intercept, so take the Schur complement of the other.
    gram = fast @ fast.swapaxes(1, 2)
    partialled = gram - gram[:, :, :1] * gram[:, :1] / gram[:, :1, :1]
    np.testing.assert_allclose(general @ general.swapaxes(1, 2), partialled, atol=1e-9)
    np.testing.assert_array_equal(degrees_of_freedom, counts - 1)


@pytest.mark.parametrize("covariates", [[], ["age", "sex", "site"]])
@pytest.mark.parametrize("regimes", SELECTIONS)
def test_the_regression_on_covariates_is_least_squares(covariates, regimes):
    frame = simulate_frame()
    data = make_dataset(frame, covariates)
    regression = data.regress_on_covariates(regimes)
    residuals, degrees_of_freedom = fit_reference(frame, covariates, regimes)
    np.testing.assert_allclose(regression.compute_residuals(regression.values), residuals, atol=1e-9)
    assert regression.degrees_of_freedom == degrees_of_freedom
    intercepts, offsets = regression.compute_coefficients(regression.values)
    fitted = intercepts[:, None] + offsets.evaluate(data.covariate_matrix, np.flatnonzero(regression.row_mask))
    np.testing.assert_allclose(fitted, regression.values - residuals, atol=1e-9)
