"""The default method's estimands, estimates and overlap, as printed and tabulated, against known truths."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import pplci
from pplci.cli import main

ROW_COUNT = 4000


def draw_cohort(intercept=0.0, slope=0.8):
    """Return the observed frame, and each row's propensity score."""
    rng = np.random.default_rng(1)
    age = rng.normal(size=ROW_COUNT)
    propensity = expit(intercept + slope * age)
    treated = 1.0 * (rng.random(ROW_COUNT) < propensity)
    cost = 20 + age + treated * (2 + 1.5 * age) + rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"age": age, "treated": treated, "cost": cost}), propensity


def solve_cohort(frame, **options):
    return pplci.effect(pplci.Dataset(frame, covariates=["age"]), "treated", "cost", "treated -> cost", **options)


@pytest.mark.parametrize(
    ("estimand", "name"),
    [
        ("ate", "average treatment effect"),
        ("att", "effect on the treated"),
        ("atc", "effect on the controls"),
        ("overlap", "overlap-weighted effect"),
    ],
)
def test_each_population_has_its_own_effect_means_and_name(estimand, name):
    frame, propensity = draw_cohort()
    treated = frame["treated"]
    weights = {"ate": None, "att": treated, "atc": 1 - treated, "overlap": propensity * (1 - propensity)}[estimand]
    mean_age = np.average(frame["age"], weights=weights)
    result = solve_cohort(frame, estimand=estimand)
    assert result.estimate == pytest.approx(2 + 1.5 * mean_age, abs=3 * result.standard_error)
    assert result.standard_error < 0.06
    assert result.means == pytest.approx((20 + mean_age, 22 + 2.5 * mean_age), abs=0.12)
    assert f"({name})" in str(result).splitlines()[0]
    assert result.to_row()["estimand"] == result.to_dict()["estimand"] == estimand


@pytest.mark.parametrize("scale", ["ratio", "odds-ratio"])
def test_two_by_two_table_has_the_textbook_estimate_and_standard_error(scale):
    events, totals = np.array([120, 180]), np.array([600, 500])
    outcome = np.concatenate([np.arange(total) < count for count, total in zip(events, totals, strict=True)])
    frame = pd.DataFrame({"treated": np.repeat([0, 1], totals), "event": 1 * outcome}).sample(frac=1, random_state=0)
    result = pplci.effect(pplci.Dataset(frame), "treated", "event", "treated -> event", scale=scale)
    risks = events / totals
    link, variances = np.log, 1 / events - 1 / totals
    if scale == "odds-ratio":
        link, variances = logit, 1 / events + 1 / (totals - events)
    assert result.means == pytest.approx(risks)
    assert result.estimate == pytest.approx(np.exp(np.diff(link(risks))[0]))
    assert result.standard_error == pytest.approx(np.sqrt(variances.sum()), rel=0.03)
    assert result.profile(result.hull) == pytest.approx(result.threshold, rel=1e-3)
    assert result.pvalue < 1e-6 and "interval to 1" in " ".join(str(result).split())
    assert result.plot_sensitivity([0, 0.05]).get_yscale() == "log"


def test_unknown_direction_gives_no_estimate_but_prints_both_values():
    frame, _ = draw_cohort()
    result = pplci.effect(pplci.Dataset(frame[["treated", "cost"]]), "treated", "cost", scale="ratio")
    means = frame.groupby("treated")["cost"].mean()
    assert result.text.startswith("{1} ∪ ") and result.estimate is result.standard_error is result.means is None
    assert result.estimate_range == pytest.approx([means[1] / means[0]] * 2)
    assert "1 without a path" in str(result) and np.isnan(result.to_row()["estimate"])


def test_numeric_cause_is_named_an_average_slope():
    frame, _ = draw_cohort()
    result = pplci.effect(pplci.Dataset(frame[["age", "cost"]]), "age", "cost", "age -> cost")
    assert "on cost (average slope): " in str(result) and result.means is None
    assert result.to_dict()["estimand"] == "slope"


def test_poor_overlap_names_the_supported_estimand():
    frame, _ = draw_cohort(intercept=-4.5, slope=2)
    everyone, treated = solve_cohort(frame), solve_cohort(frame, estimand="att")
    text = " ".join(str(everyone).split())
    assert "POOR OVERLAP" in text and "estimand='att'" in text and "estimand='atc'" not in text
    assert "POOR OVERLAP" in everyone.to_row()["notes"] and everyone.to_dict()["overlap"]["poor"]
    assert "POOR OVERLAP" not in str(treated)
    assert treated.overlap.to_frame()["covariate"].tolist() == ["age"]


def test_instrument_names_a_local_effect_and_explains_an_unidentified_estimand():
    rng = np.random.default_rng(2)
    offered, confounder = rng.integers(2, size=1000), rng.normal(size=1000)
    treated = offered * (confounder > -0.5)
    cost = 20 + 2 * treated + confounder + rng.normal(size=1000)
    data = pplci.Dataset(pd.DataFrame({"offered": offered, "treated": treated, "cost": cost}))
    graph = "offered -> treated -> cost; treated <-> cost"
    local = pplci.effect(data, "treated", "cost", graph)
    assert local.estimate == pytest.approx(np.cov(offered, cost)[0, 1] / np.cov(offered, treated)[0, 1])
    assert "(local average treatment effect)" in str(local) and local.to_row()["estimand"] == "late"
    untreated_mean = 20 + confounder[confounder > -0.5].mean()
    assert 1 + 2 / untreated_mean in pplci.effect(data, "treated", "cost", graph, scale="ratio")
    controls = pplci.effect(data, "treated", "cost", graph, estimand="atc")
    text = " ".join(str(controls).split())
    assert controls.text == "(-∞, ∞)" and controls.estimate is None
    assert "do not identify this estimand" in text and "not moved clearly" not in text


def test_subgroups_and_comparison_carry_the_estimand():
    frame, _ = draw_cohort()
    data = pplci.Dataset(frame.assign(site=["north", "south"] * (ROW_COUNT // 2)), covariates=["age", "site"])
    options = {"estimand": "att", "scale": "ratio"}
    subgroups = pplci.effect(data, "treated", "cost", "treated -> cost", by="site", **options)
    assert subgroups["north"].estimate == pytest.approx(solve_cohort(frame[::2], **options).estimate)
    assert "excludes 1" in str(subgroups)
    comparison = pplci.compare(data, "treated", "cost", "treated -> cost", **options)
    assert "auto" in comparison.sets and {"lrt", "bootstrap", "posterior"} <= comparison.skipped.keys()


def test_command_line_takes_estimand_and_scale(tmp_path, capsys):
    frame, _ = draw_cohort()
    frame.to_csv(path := tmp_path / "cohort.csv", index=False)
    options = shlex.split("--cause treated --outcome cost --covariates age --estimand atc --scale ratio --json")
    assert main(["effect", str(path), "--graph", "treated -> cost", *options]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["estimate"] == pytest.approx(solve_cohort(frame, estimand="atc", scale="ratio").estimate)
    assert (printed["estimand"], printed["scale"], printed["null_value"]) == ("atc", "ratio", 1)
