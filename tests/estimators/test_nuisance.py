"""Declared clusters and time remove confounding, and an outlier in the cause does not decide the answer."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pplci
from pplci.estimators.outliers import find_outliers
from tests.audits import dependent_designs as designs
from tests.audits.dependent_designs import EFFECT, compute_width, estimate_effect

ROUTES = ("adjustment", *designs.OTHER_ROUTES)
DIRECT_EDGE = {"graph": "x -> y"}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def has_note(result, text):
    return any(text in note for note in result.notes)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", ["linear", "curved", "seasonal", "shifts"])
def test_time_removes_a_common_trend(rng, route, shape):
    result = estimate_effect(*designs.generate_trend(rng, 1.5, shape, route, row_count=400))
    assert EFFECT in result and compute_width(result) < 0.45


def test_independent_random_walks_get_the_precision_of_differences(rng):
    result = estimate_effect(*designs.generate_persistent_errors(rng, 1, row_count=400))
    assert EFFECT in result and compute_width(result) < 1.6 * 2 * 1.96 / np.sqrt(400)


def test_dates_with_gaps_keep_their_season_in_any_row_order(rng):
    days = np.sort(rng.choice(600, 400, replace=False))
    weekend = 2.0 * (days % 7 >= 5)
    frame, options, model = designs.build_system(rng, "adjustment", weekend, weekend)
    frame, options = frame.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")), {"time": "day"}
    result = estimate_effect(frame, options, model)
    assert EFFECT in result and compute_width(result) < 0.3
    assert estimate_effect(frame.sample(frac=1, random_state=0), options, model).hull == pytest.approx(result.hull)


def test_before_and_after_design_is_an_interrupted_time_series(rng):
    frame, options, model = designs.generate_before_and_after(rng, 1)
    result = estimate_effect(frame, options, model)
    assert np.mean(result.hull) == pytest.approx(smf.ols("y ~ x + day", frame).fit().params["x"])
    assert compute_width(result) < 2 and has_note(result, "only a linear trend")


@pytest.mark.parametrize("route", ROUTES)
def test_clusters_remove_cluster_level_confounding(rng, route):
    result = estimate_effect(*designs.generate_clusters(rng, 1.5, route))
    assert EFFECT in result and compute_width(result) < 0.35


def test_pairs_with_a_binary_cause_get_the_matched_analysis(rng):
    frame, options, model = designs.generate_clusters(rng, 1, shape=(150, 2), is_binary=True)
    differences = frame.groupby("site").diff().query("x.abs() == 1").eval("x * y")
    result = estimate_effect(frame, options, model)
    assert result.hull == pytest.approx(differences.mean() + 2 * differences.sem() * np.array([-1, 1]), abs=0.04)
    assert has_note(result, f"{len(differences)} of 150 levels of site")


def test_panel_gets_two_way_fixed_effects(rng):
    frame, options, model = designs.generate_panel(rng, 1)
    expected = smf.ols("y ~ x + C(site) + C(day)", frame).fit().params["x"]
    assert np.mean(estimate_effect(frame, options, model).hull) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("crossover", [0, 0.004])
def test_cluster_randomized_trial_compares_clusters(rng, crossover):
    frame, options, model = designs.generate_cluster_trial(rng, crossover)
    result = estimate_effect(frame, options, model)
    assert np.mean(result.hull) == pytest.approx(smf.ols("y ~ x", frame).fit().params["x"])
    assert has_note(result, "Rows with different site are compared")


def test_significant_shift_overrides_the_limit_on_variance_inflation(rng):
    assert EFFECT in estimate_effect(*designs.generate_clusters(rng, 5, cause_scale=10))


def test_outcome_that_is_copied_within_clusters_is_not_a_zero_effect(rng):
    """The cause was imputed five times for half of the subjects, by draws given the outcome."""
    x, subject = rng.normal(size=300), np.arange(300).repeat(5)
    y = EFFECT * x + rng.normal(size=300)
    imputed = 0.4 * y[subject] + np.sqrt(0.8) * rng.normal(size=len(subject))
    frame = pd.DataFrame({"x": np.where(subject % 2, x[subject], imputed), "y": y[subject], "subject": subject})
    result = estimate_effect(frame, {"cluster": "subject"}, DIRECT_EDGE)
    assert EFFECT in result and 0 not in result


def test_arms_in_different_clusters_stay_comparable(rng):
    """The cause varies within each cluster, but never between the two arms of the contrast."""
    site = np.arange(40).repeat(10)
    x = np.where(rng.random(400) < 0.5, 2, site % 2)
    frame = pd.DataFrame({"x": x, "y": EFFECT * x + rng.normal(size=400), "site": site})
    result = pplci.effect(pplci.Dataset(frame, cluster="site"), "x", "y", pplci.Model(**DIRECT_EDGE), contrast=(0, 1))
    assert EFFECT in result and compute_width(result) < 1


@pytest.mark.parametrize("route", ["covariate", "experiment", "unknown graph"])
@pytest.mark.parametrize(("size", "count"), [(30, 1), (1e4, 1), (1e3, 3)])
def test_outliers_in_the_cause_are_left_out_with_a_note(rng, route, size, count):
    result = estimate_effect(*designs.generate_outliers(rng, size, count, route))
    assert EFFECT in result and compute_width(result) < 0.6 and has_note(result, "so far from all others")


@pytest.mark.parametrize(("route", "column"), [("instrument", "x"), ("front door", "x"), ("covariate", "z")])
def test_outlier_in_a_first_stage_or_an_adjustment_variable(rng, route, column):
    result = estimate_effect(*designs.generate_outliers(rng, 1e3, route=route, column=column, row_count=1000))
    assert EFFECT in result and compute_width(result) < 0.3


def test_outlier_outside_the_subsample_of_a_long_table(rng):
    result = estimate_effect(*designs.generate_outliers(rng, 1e3, row_count=400_000))
    assert EFFECT in result and has_note(result, "so far from all others")


def test_rare_treatments_and_ordinary_tails_are_not_outliers(rng):
    causes = [np.arange(500) < 2, np.r_[np.zeros(500), 1, 1, 1, 20], *rng.normal(size=(200, 25))]
    assert not any(find_outliers(cause[None] * 1.0) for cause in causes)


@pytest.mark.parametrize("role", ["cluster", "time"])
def test_fixed_effects_past_the_memory_limit_are_refused_unless_they_absorb_the_cause(rng, monkeypatch, role):
    group, site = rng.integers(50, size=1500), rng.integers(40, size=1500)
    confounder = rng.normal(size=50)[group]
    x = confounder + rng.normal(size=1500)
    frame = pd.DataFrame({"x": x, "y": 0.5 * x + confounder + rng.normal(size=1500), "group": group, "site": site})

    def estimate_with_sites(frame):
        return pplci.effect(pplci.Dataset(frame, covariates="C(site)", **{role: "group"}), "x", "y", "x -> y")

    assert 0.5 in estimate_with_sites(frame)
    group_level_hull = estimate_with_sites(frame.assign(x=confounder)).hull
    monkeypatch.setattr("pplci.estimators.nuisance.MAX_DENSE_BYTES", 1000)
    with pytest.raises(pplci.BudgetError, match="Fixed effects for both group and site"):
        estimate_with_sites(frame)
    assert estimate_with_sites(frame.assign(x=confounder)).hull == group_level_hull


def test_clusters_are_compared_within_although_the_cause_varies_mostly_between(rng):
    frame, options, model = designs.generate_clusters(rng, 0.3, cause_scale=10)
    result = estimate_effect(frame, options, model)
    assert result.estimate == pytest.approx(smf.ols("y ~ x + C(site)", frame).fit().params["x"], abs=0.005)
    assert has_note(result, "confounding='none'")
    assert compute_width(estimate_effect(frame, options, model | {"confounding": "none"})) < compute_width(result) / 3


def test_the_joint_test_of_instruments_compares_within_clusters(rng):
    frame, options, _ = designs.generate_clusters(rng, 1.5, "instrument")
    frame["w"] = rng.normal(size=len(frame))
    frame["x"] += frame.w
    frame["y"] += EFFECT * frame.w
    model = {"graph": "v -> x -> y; w -> x; x <-> y"}
    shifted = frame.assign(y=frame.y + 3 * frame.groupby("site").v.transform("mean"))
    result, expected = estimate_effect(shifted, options, model), estimate_effect(frame, options, model)
    assert EFFECT in result and result.hull == pytest.approx(expected.hull, abs=0.005)


@pytest.mark.parametrize("route", ["instrument", "front door"])
def test_an_excluded_outlier_has_a_note_on_every_route(rng, route):
    assert has_note(estimate_effect(*designs.generate_outliers(rng, 1000, route=route)), "1 of the rows was left out")


def test_mild_outliers_widen_the_set_by_their_influence(rng):
    frame, options, model = designs.generate_outliers(rng, 0, route="adjustment")
    frame.loc[:2, "x"] = 6.5
    result = estimate_effect(frame, options, model)
    slopes = [smf.ols("y ~ x", rows).fit(cov_type="HC2") for rows in (frame, frame[3:])]
    change = slopes[0].params["x"] - slopes[1].params["x"]
    assert not has_note(result, "left out")
    assert result.standard_error == pytest.approx(np.hypot(slopes[0].bse["x"], change), rel=0.02)


@pytest.mark.parametrize(("route", "row_count"), [("adjustment", 5000), ("experiment", 5000), ("adjustment", 150_000)])
def test_undeclared_autocorrelation_widens_the_set(rng, route, row_count):
    """For independent AR(1) series, the slope's variance is (1 + r^2) / (1 - r^2) over the number of rows."""
    result = estimate_effect(*designs.generate_undeclared_series(rng, 0.8, route=route, row_count=row_count))
    assert result.standard_error == pytest.approx(np.sqrt(1.64 / 0.36 / row_count), rel=0.2)


@pytest.mark.parametrize(("shape", "strength"), [((3000, 3), 0.6), ((300, 60), 1.0)])
def test_undeclared_clusters_of_consecutive_rows_get_their_design_effect(rng, shape, strength):
    """Moulton's factor is 1 + (size - 1) times the product of the two intraclass correlations."""
    result = estimate_effect(*designs.generate_undeclared_clusters(rng, strength, shape))
    design_effect = 1 + (shape[1] - 1) * (strength**2 / (1 + strength**2)) ** 2
    assert result.standard_error == pytest.approx(np.sqrt(design_effect / np.prod(shape)), rel=0.15)


@pytest.mark.parametrize("keys", [["x", "y"], ["site", "y"], ["site", "x", "y"]])
@pytest.mark.parametrize("is_binary", [False, True])
def test_sorting_by_groups_and_then_by_the_outcome_does_not_widen_the_set(rng, keys, is_binary):
    z = rng.normal(size=1000)
    x = 1.0 * (z + rng.normal(size=1000) > 0)
    y = 0.5 * x + z + rng.normal(size=1000)
    frame = pd.DataFrame({"z": z, "x": x, "y": 1.0 * (y > 0) if is_binary else y, "site": rng.integers(0, 8, 1000)})
    original, ordered = (
        pplci.effect(each.drop(columns="site"), "x", "y", "z -> x -> y; z -> y").hull
        for each in (frame, frame.sort_values(keys))
    )
    assert ordered == pytest.approx(original)


@pytest.mark.parametrize("column", ["x", "y", "z"])
def test_sorting_independent_rows_does_not_widen_the_set(rng, column):
    frame, options, model = designs.generate_outliers(rng, 0, row_count=1000)
    expected = estimate_effect(frame, options, model).hull
    assert estimate_effect(frame.sort_values(column), options, model).hull == pytest.approx(expected)
