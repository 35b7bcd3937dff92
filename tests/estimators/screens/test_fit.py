"""Each fast path of a screen, against the general path: one regression with influence values for each cause."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline

import pplci
from pplci.estimators.estimate import CLASSICAL, SANDWICH
from pplci.estimators.rare_events import Extremes
from pplci.estimators.screens.arms import Arms
from pplci.estimators.screens.layout import ScreenLayout
from pplci.estimators.screens.linear import fit_separately
from pplci.estimators.screens.mean_difference import fit_mean_differences
from pplci.estimators.screens.shared_controls import fit_with_shared_controls
from pplci.numerics.sandwich import compute_sandwich_covariance
from tests.support.screens import OPTIONS, simulate_count_screen

SCREEN = simulate_count_screen(np.random.default_rng(0), genes=40, targets=3, each=50, controls=200)
CAUSES = np.arange(3)


def build_layout(source, **roles):
    data = pplci.Dataset(source, **OPTIONS, **roles)
    return ScreenLayout(Arms.from_targets(data, data.targets), np.arange(len(data.variables)))


def build_spline_basis(values, is_control):
    """SciPy's quadratic B-splines, with knots at the controls' outer quartiles."""
    knots = [*[values.min()] * 3, *np.quantile(values[is_control], [0.25, 0.75]), *[values.max()] * 3]
    return BSpline.design_matrix(values, knots, 2).toarray()


def fit_general_path(layout):
    estimate = layout.allocate_estimate()
    fit_separately(layout, CAUSES, estimate)
    return estimate


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("roles", [{}, {"cluster": "plate"}], ids=["HC2", "CR2"])
def test_mean_differences_equal_the_general_path(roles, is_sparse):
    layout = build_layout(SCREEN.build_anndata() if is_sparse else SCREEN.build_frame(*roles.values()), **roles)
    across_clusters = replace(layout.arms, covariates=layout.arms.data.covariate_matrix, is_within_clusters=False)
    layout = replace(layout, arms=across_clusters)
    actual, expected = layout.allocate_estimate(), fit_general_path(layout)
    fit_mean_differences(layout, CAUSES, actual)
    for field in ("coefficient", "variance", "covariance", "df"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-9, atol=1e-12)


def test_shared_controls_equal_the_general_path_apart_from_the_controls_residuals():
    frame = SCREEN.build_frame("depth", "plate")
    # Continuous outcomes have no rare-event variance, and a plate without controls is a novel term.
    frame[SCREEN.genes] += np.random.default_rng(1).normal(size=SCREEN.counts.shape)
    frame.loc[(frame["guide"] == "G02") & (frame.index % 3 == 0), "plate"] = "treated only"
    layout = build_layout(frame, covariates=["depth", "plate"])
    actual, expected = layout.allocate_estimate(), fit_general_path(layout)
    assert fit_with_shared_controls(layout, CAUSES, actual).tolist() == CAUSES.tolist()
    np.testing.assert_allclose(actual.coefficient, expected.coefficient, atol=1e-10)
    for field in ("variance", "covariance", "df"):
        np.testing.assert_allclose(getattr(actual, field)[CLASSICAL], getattr(expected, field)[CLASSICAL], atol=1e-10)

    def compute_hc2_residuals(design, values):
        residual_maker = np.eye(len(design)) - design @ np.linalg.pinv(design)
        return residual_maker @ values / np.sqrt(residual_maker.diagonal())[:, None]

    arms, control_count = layout.arms, len(layout.arms.control_rows)
    for cause in CAUSES:
        rows = np.append(arms.control_rows, arms.treated_rows[cause])
        is_treated, values = np.arange(len(rows)) >= control_count, frame[SCREEN.genes].to_numpy(float)[rows]
        spline = build_spline_basis(frame["depth"].to_numpy()[rows], ~is_treated)
        plates = pd.get_dummies(frame["plate"].iloc[rows], drop_first=True)
        linear = np.column_stack((frame["depth"].iloc[rows], plates)).astype(float)
        difference = linear[is_treated].mean(axis=0) - linear[~is_treated].mean(axis=0)
        index = linear @ np.linalg.lstsq(np.cov(linear[~is_treated].T), difference)[0]
        design = np.column_stack((spline, plates, index**2, is_treated))
        residuals = compute_hc2_residuals(design, values)
        residuals[~is_treated] = compute_hc2_residuals(design[~is_treated, :-2], values[~is_treated])
        sandwich = compute_sandwich_covariance(np.linalg.pinv(design)[-1] * residuals.T)
        np.testing.assert_allclose(actual.variance[SANDWICH, cause, :-1], sandwich.variances)
        np.testing.assert_allclose(actual.covariance[SANDWICH, cause, :-1], sandwich.compute_column(cause), atol=1e-10)


@pytest.mark.parametrize("scale", [1e-3, 1e-5, 1e-7])
def test_outlying_target_does_not_change_the_terms_of_the_others(scale):
    """Only G02's covariate has the full range."""
    screen = simulate_count_screen(np.random.default_rng(0), genes=60, targets=4, each=60, controls=300, moved=0.2)
    frame = screen.build_frame("depth")
    depth = frame["depth"].to_numpy(copy=True)
    frame["depth"] = 1 + (depth - 1) * np.where(frame["guide"] == "G02", 1, scale)
    layout = build_layout(frame, covariates=["depth"])
    estimate = layout.allocate_estimate()
    assert fit_with_shared_controls(layout, np.arange(4), estimate).tolist() == [0, 2, 3]

    # The reference uses the covariate before scaling, which spans the same terms and is well conditioned.
    rows = layout.arms.get_compared_rows(0)
    is_treated = frame["guide"].to_numpy()[rows] == "G01"
    design = np.column_stack((build_spline_basis(depth[rows], ~is_treated), is_treated))
    expected = np.linalg.lstsq(design, screen.counts[rows].astype(float))[0][-1]
    np.testing.assert_allclose(estimate.coefficient[0, :-1], expected, atol=1e-6)


@pytest.mark.parametrize("fit_causes", [fit_separately, fit_with_shared_controls])
@pytest.mark.parametrize("covariate_count", [1, 12, 25])
def test_square_is_adjusted_for_at_any_covariate_count_and_column_order(fit_causes, covariate_count):
    rng, frame = np.random.default_rng(2), SCREEN.build_frame()
    names = [f"c{index}" for index in range(covariate_count)]
    frame[names] = rng.normal(size=(len(frame), covariate_count))
    frame[names[-1]] *= np.where(frame["guide"] == "G01", 2, 1)
    frame["G09"] = frame[names[-1]] ** 2 + 0.01 * rng.normal(size=len(frame))
    estimates = []
    for covariates in (names, names[::-1]):
        layout = build_layout(frame, covariates=covariates)
        estimates.append(layout.allocate_estimate())
        fit_causes(layout, CAUSES, estimates[-1])
    assert abs(estimates[0].coefficient[0, 8]) < 0.01
    np.testing.assert_allclose(estimates[0].coefficient, estimates[1].coefficient, atol=1e-8)
    np.testing.assert_allclose(estimates[0].variance, estimates[1].variance, rtol=1e-6)


@pytest.mark.parametrize("fit_causes", [fit_separately, fit_with_shared_controls])
def test_squared_index_removes_the_bias_from_a_product_of_shifted_covariates(fit_causes):
    rng = np.random.default_rng(3)
    frame = simulate_count_screen(rng, genes=10, targets=3, each=1000, controls=4000).build_frame()
    frame[["a", "b", "c"]] = rng.normal(size=(len(frame), 3)) + np.outer(frame["guide"] == "G01", [1, -1, 0])
    frame["G09"] = frame["a"] * frame["b"]
    layout = build_layout(frame, covariates=["a", "b", "c"])
    estimate = layout.allocate_estimate()
    fit_causes(layout, CAUSES, estimate)
    # An additive fit gives about -0.5.
    assert abs(estimate.coefficient[0, 8]) < 0.05


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_streamed_extremes_equal_those_in_memory(is_sparse):
    actual = build_layout(SCREEN.build_anndata() if is_sparse else SCREEN.build_frame()).extremes
    expected = Extremes.from_values(SCREEN.counts.T.astype(float), np.zeros(len(SCREEN.genes)))
    np.testing.assert_array_equal([actual.minimum, actual.maximum], [expected.minimum, expected.maximum])
    np.testing.assert_array_equal(actual.compute_event_sizes(), expected.compute_event_sizes())
