"""Estimands, scales and point estimates as users see them, against statsmodels and closed forms."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import pplci
from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.answers.point_estimates import summarize_estimates
from pplci.value_set import ValueSet

LOGISTIC = pplci.Model("treated -> event", noise={"event": "binary"})


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    age = rng.normal(size=2000)
    treated = 1.0 * (rng.random(2000) < expit(0.8 * age))
    event = 1.0 * (rng.random(2000) < expit(-1 + 0.7 * treated + 0.5 * age))
    cost = 10 + age + treated * (2 + 1.5 * age) + rng.normal(size=2000)
    return pd.DataFrame({"age": age, "treated": treated, "event": event, "cost": cost})


@pytest.fixture(scope="module")
def two_by_two(frame):
    return pplci.Dataset(frame[["treated", "event"]])


@pytest.fixture(scope="module")
def odds_ratio(two_by_two):
    return pplci.effect(two_by_two, "treated", "event", LOGISTIC, method="lrt", scale="odds-ratio")


# The scale.


def test_likelihood_odds_ratio_matches_logistic_regression(frame, odds_ratio):
    fit = smf.logit("event ~ treated", frame).fit(disp=0)
    assert odds_ratio.intervals[0] == pytest.approx(np.exp(fit.conf_int().loc["treated"]), rel=3e-3)
    assert odds_ratio.null_value == 1 and 1 not in odds_ratio
    assert odds_ratio.estimate == pytest.approx(np.exp(fit.params["treated"]), rel=1e-5)
    assert odds_ratio.standard_error == pytest.approx(fit.bse["treated"], rel=1e-3)
    assert "(an odds ratio)" in str(odds_ratio) and "raises the probability" in str(odds_ratio)


def test_ratio_profile_meets_the_threshold_at_the_endpoints(odds_ratio):
    assert odds_ratio.profile(odds_ratio.hull) == pytest.approx(odds_ratio.threshold, rel=1e-3)
    with pytest.raises(pplci.PplciError, match="positive"):
        odds_ratio.profile([0.0])


def test_pvalue_tests_a_ratio_of_one(frame):
    subset = frame[["treated", "event"]][:150]
    result = pplci.effect(pplci.Dataset(subset), "treated", "event", LOGISTIC, method="lrt", scale="ratio")
    assert result.pvalue == pytest.approx(smf.logit("event ~ treated", subset).fit(disp=0).llr_pvalue, rel=0.15)


def test_ratios_are_plotted_on_a_log_axis(odds_ratio):
    for ax in (odds_ratio.plot(), odds_ratio.plot_profile()):
        low, high = ax.get_xlim()
        assert ax.get_xscale() == "log" and 0 < low < odds_ratio.hull[0] < odds_ratio.hull[1] < high


def test_structural_null_of_a_ratio_is_one(two_by_two):
    model = pplci.Model("treated -> event", noise="binary")
    results = pplci.effects(two_by_two, model, method="lrt", scale="ratio")
    reverse = pickle.loads(pickle.dumps(results["event", "treated"]))
    assert (reverse.text, reverse.hull, reverse.estimate, reverse.pvalue) == ("{1}", (1, 1), 1, 1)
    assert 1 in reverse and 0 not in reverse
    assert results.to_frame().set_index("cause")["excludes_zero"].to_dict() == {"treated": True, "event": False}
    assert results.discoveries()["cause"].tolist() == ["treated"]
    assert "excludes 1" in str(results) and "{0}" not in str(results) + str(reverse)
    assert json.loads(json.dumps(reverse.to_dict(), allow_nan=False))["null_value"] == 1


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [([(1.04, 120.0)], "[1.04, 120]"), ([(0.0, np.inf)], "[0, ∞)"), ([(0.2, 0.9996)], "[0.20, 0.9996]")],
)
def test_printed_ratio_stays_on_its_side_of_one(intervals, expected):
    assert ValueSet(intervals, False, null_value=1.0).text == expected


@pytest.mark.parametrize("graph", ["treated -> cost", None])
def test_linear_posterior_ratio_matches_standardised_least_squares(frame, graph):
    data = pplci.Dataset(frame[["age", "treated", "cost"]], covariates=["age"])
    model = pplci.Model(graph) if graph else pplci.Model(tiers=[["treated"], ["cost"]])
    result = pplci.posterior(data, "treated", "cost", model, scale="ratio", sampler="exact")
    fit = smf.ols("cost ~ treated + age", frame).fit()
    expected = fit.predict(frame.assign(treated=1)).mean() / fit.predict(frame.assign(treated=0)).mean()
    assert np.median(result.draws) == pytest.approx(expected, abs=1e-3)
    assert expected in result.credible_set and result.credible_set.null_value == 1
    assert result.plot().get_xscale() == "log"


# Validation and refusals.


@pytest.mark.parametrize(
    ("cause", "outcome", "options", "message"),
    [
        ("age", "cost", {"estimand": "att"}, "compares two values"),
        ("age", "cost", {"scale": "ratio"}, "compares two values"),
        ("treated", "cost", {"scale": "odds-ratio"}, r"in \[0, 1\]"),
        ("treated", "age", {"scale": "ratio"}, "non-negative"),
        ("treated", "cost", {"scale": "log"}, "'odds-ratio'"),
        ("treated", "cost", {"estimand": "late"}, "'overlap'"),
        ("treated", "cost", {"scale": "ratio", "method": "lrt"}, "binary, count or positive noise"),
        ("treated", "cost", {"estimand": "att", "method": "lrt"}, "averages over all rows"),
        ("treated", "cost", {"estimand": "att", "method": "bootstrap"}, "only a difference"),
    ],
)
def test_undefined_or_unsupported_estimand_is_refused(frame, cause, outcome, options, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.effect(pplci.Dataset(frame), cause, outcome, **options)


@pytest.mark.parametrize("levels", [(0, 1), (1, 2), ("no", "yes")])
def test_two_valued_cause_needs_no_contrast_in_a_nonlinear_model(frame, levels):
    data = pplci.Dataset(frame[["treated", "event"]].assign(treated=np.array(levels)[frame["treated"].astype(int)]))
    expected = frame.groupby("treated")["event"].mean().diff().iloc[1]
    single = pplci.effect(data, "treated", "event", LOGISTIC, method="lrt")
    assert np.mean(single.hull) == pytest.approx(expected, abs=1e-3)
    assert pplci.effects(data, LOGISTIC, causes="treated", method="lrt")["treated", "event"].hull == single.hull


def test_numeric_cause_needs_a_contrast_in_a_nonlinear_model(frame):
    model = pplci.Model("age -> event", noise={"event": "binary"})
    with pytest.raises(pplci.PplciError, match="Give contrast"):
        pplci.effect(pplci.Dataset(frame[["age", "event"]]), "age", "event", model)


# The point estimate.


@pytest.mark.parametrize(
    ("estimates", "has_zero", "expected"),
    [
        ([(1.0, 0.1), (1.01, 0.12), (1.02, 0.1)], False, (1.01, 0.12)),
        ([(1.0, 0.1), (1.03, 0.1)], False, None),
        ([(1.0, 0.1)], True, None),
        ([(1.0, 0.1), (1.0, np.inf)], False, None),
    ],
)
def test_estimate_needs_all_structures_to_agree(estimates, has_zero, expected):
    diagnostics = PairDiagnostics(estimates=tuple(PointEstimate(*estimate) for estimate in estimates))
    summary = summarize_estimates(ValueSet([(0.7, 1.3)], has_zero), diagnostics, False)
    assert (summary.consensus and summary.consensus[:2]) == expected
    assert summary.value_range == (estimates[0][0], estimates[-1][0])


def test_bootstrap_gives_the_least_squares_estimate_scaled_to_the_contrast(frame):
    data, model = pplci.Dataset(frame[["age", "cost"]]), pplci.Model(tiers=[["age"], ["cost"]])
    fit = smf.ols("cost ~ age", frame).fit(cov_type="HC2")
    result = pplci.effect(data, "age", "cost", model, method="bootstrap", contrast=(2, 0))
    assert result.estimate == pytest.approx(-2 * fit.params["age"], abs=0.6 * fit.bse["age"])
    assert result.standard_error == pytest.approx(2 * fit.bse["age"], rel=0.2)
