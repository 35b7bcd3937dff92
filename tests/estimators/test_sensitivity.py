"""Robustness values and confounding bounds, against PySensemakr and regressions that adjust for the confounder."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import pplci
from pplci.cli.entry import main
from tests.support.systems import CLASSICAL

GRAPH = "z -> x -> y; z -> y"


def simulate_confounded(row_count=600, confounding=0.0, effect=0.5, seed=0):
    rng = np.random.default_rng(seed)
    u, z, w = rng.normal(size=(3, row_count))
    x = 0.7 * z + 0.2 * w + confounding * u + rng.normal(size=row_count)
    y = effect * x + 0.5 * z + 0.1 * w + confounding * u + rng.normal(size=row_count)
    return pd.DataFrame({"u": u, "z": z, "w": w, "x": x, "y": y})


def simulate_t_statistic(t, df):
    """Observations on which x has exactly this t statistic, given z."""
    basis = np.linalg.qr(np.column_stack((np.ones(df + 3), np.random.default_rng(0).normal(size=(df + 3, 3))))).Q
    _, z, x, noise = basis.T
    return pd.DataFrame({"z": z, "x": x + z, "y": t * x + np.sqrt(df) * noise + z})


# PySensemakr 0.0.8: robustness_value(t_statistic=t, dof=df, alpha=alpha). The third is past the bound's turning point.
@pytest.mark.parametrize(
    "t, df, alpha, expected",
    [
        (4.18445, 783, 0.05, 0.076257966),
        (9.0, 40, 0.05, 0.6501333026),
        (30.0, 6, 0.05, 0.98462531),
        (-3.0, 100, 0.01, 0.0353928607),
        (1.5, 100, 0.05, 0.0),
    ],
)
def test_robustness_value_matches_pysensemakr(t, df, alpha, expected):
    result = pplci.effect(simulate_t_statistic(t, df), "x", "y", GRAPH, method=CLASSICAL, alpha=alpha)
    assert result.robustness_value == pytest.approx(expected, abs=1e-8)


def compute_partial_r2(formula, name, frame):
    fit = smf.ols(formula, frame).fit()
    return fit.tvalues[name] ** 2 / (fit.tvalues[name] ** 2 + fit.df_resid)


@pytest.mark.parametrize("seed", range(5))
def test_bounded_set_contains_the_interval_adjusted_for_the_confounder(seed):
    frame = simulate_confounded(confounding=0.6, seed=seed).drop(columns="w")
    bound = max(compute_partial_r2("x ~ z + u", "u", frame), compute_partial_r2("y ~ x + z + u", "u", frame))
    low, high = smf.ols("y ~ x + z + u", frame).fit().conf_int().loc["x"]
    bounded = pplci.effect(frame, "x", "y", pplci.Model(GRAPH, confounding=bound), method=CLASSICAL)
    assert low in bounded and high in bounded
    assert low not in pplci.effect(frame, "x", "y", GRAPH)
    # The two partial R-squared values are close, so the bound is nearly attained.
    assert low - bounded.hull[0] < 0.12


def test_bias_bound_uses_the_classical_standard_error_under_heteroskedasticity():
    frame = simulate_confounded().drop(columns=["u", "w"])
    frame["y"] = 0.5 * frame["x"] + np.random.default_rng(1).normal(size=600) * frame["x"] ** 2
    unconfounded, bounded = (
        pplci.effect(frame, "x", "y", pplci.Model(GRAPH, confounding=bound), method="two-stage")
        for bound in (None, 0.1)
    )
    fit = smf.ols("y ~ x + z", frame).fit()
    bias = fit.bse["x"] * np.sqrt(fit.df_resid) * 0.1 / np.sqrt(0.9)
    assert bounded.hull[1] - unconfounded.hull[1] == pytest.approx(bias, rel=0.01)


MODELS = {
    "graph": {"graph": f"{GRAPH}; w -> x; w -> y"},
    "tiers": {"tiers": [["z"], ["x"], ["y"]]},
    "undirected": {"graph": "z -- x; x -> y; z -> y; w -> y"},
    "latent": {"graph": f"{GRAPH}; w -> x; w -> y; z <-> w"},
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("contrast", [None, (2, 0)])
def test_robustness_value_is_the_bound_at_which_the_set_reaches_zero(kind, contrast):
    frame = simulate_confounded().drop(columns="u")
    value = pplci.effect(frame, "x", "y", pplci.Model(**MODELS[kind]), contrast=contrast).robustness_value
    below, above = (
        pplci.effect(frame, "x", "y", pplci.Model(**MODELS[kind], confounding=value + step), contrast=contrast)
        for step in (-1e-6, 1e-6)
    )
    assert 0 not in below and 0 in above
    # A contrast is estimated by a spline, whose weights have a larger norm and so allow more bias than the slope's.
    slope_value = pplci.effect(frame, "x", "y", pplci.Model(**MODELS[kind])).robustness_value
    assert 0.2 < slope_value < 0.5 and 0 < value <= slope_value
    assert above.robustness_value == pytest.approx(value)
    assert above.route == ("ancestral" if kind == "tiers" else "graph")
    assert "explain at most" in "; ".join(above.assumptions)
    endpoints = np.array(above.hull)
    np.testing.assert_allclose(above.profile(endpoints), above.threshold, rtol=1e-6)


def test_only_adjustment_has_a_robustness_value():
    data = pplci.read("examples/trial.csv", intervention="do")
    experiment = pplci.effect(data, "dose", "response", pplci.Model(confounding=0.2))
    assert experiment.robustness_value is None
    assert experiment.intervals == pplci.effect(data, "dose", "response").intervals
    assert pplci.effect(data, "dose", "response", method="lrt").robustness_value is None
    assert pplci.effect(simulate_confounded(), "y", "x", GRAPH).robustness_value is None
    with pytest.raises(pplci.NotApplicableError, match="adjustment"):
        experiment.plot_sensitivity()


def test_unknown_order_has_robustness_value_zero():
    result = pplci.effect(simulate_confounded()[["z", "x", "y"]], "x", "y")
    assert result.structural_zero and result.robustness_value == 0
    assert "if x does come first, a hidden common cause would have to explain" in " ".join(str(result).split())


@pytest.mark.parametrize("levels", [3, 30])
def test_strongest_confounder_may_be_categorical(levels):
    frame, rng = simulate_confounded().drop(columns="u"), np.random.default_rng(1)
    site = rng.integers(levels, size=600)
    site_effect = 2 * np.linspace(-1, 1, levels)[site]
    frame = frame.assign(site=[f"s{k}" for k in site], x=frame["x"] + site_effect, y=frame["y"] + 1.5 * site_effect)
    result = pplci.effect(pplci.Dataset(frame, covariates=["site", "w"]), "x", "y", GRAPH)
    partial_r2 = [
        1 - smf.ols(f"{formula} + site", frame).fit().ssr / smf.ols(formula, frame).fit().ssr
        for formula in ("x ~ z + w", "y ~ x + z + w")
    ]
    name, *actual = result.to_dict()["strongest_adjuster"].values()
    assert name == "site"
    np.testing.assert_allclose(actual, partial_r2, rtol=1e-6)
    assert f"site, explains {partial_r2[0]:.0%} of x's and {partial_r2[1]:.0%} of y's" in " ".join(str(result).split())


def test_plot_shows_the_set_at_each_bound():
    frame = simulate_confounded()
    ax = pplci.effect(frame, "x", "y", GRAPH).plot_sensitivity([0.0, 0.2])
    drawn = next(line.get_ydata() for line in ax.lines if list(line.get_xdata()) == [0.2, 0.2])
    np.testing.assert_allclose(drawn, pplci.effect(frame, "x", "y", pplci.Model(GRAPH, confounding=0.2)).hull)


@pytest.mark.parametrize("bound", [1, 5, -0.1, float("nan"), True, "5%"])
def test_bound_must_be_a_proportion(bound):
    with pytest.raises(pplci.ModelError, match="fraction from 0 to below 1"):
        pplci.Model(confounding=bound)


@pytest.mark.parametrize("method", ["two-stage", "split", "lrt", "dual", "bootstrap"])
def test_methods_without_support_reject_a_bound(method):
    with pytest.raises(pplci.NotApplicableError, match="'auto'"):
        pplci.effect(simulate_confounded(), "x", "y", pplci.Model(confounding=0.05), method=method)


def test_bound_works_on_the_command_line_in_a_model_file_and_in_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate_confounded().to_csv("rows.csv", index=False)
    (tmp_path / "model.toml").write_text(f'graph = "{GRAPH}"\nconfounding = 0.05\n')
    arguments = ["effect", "rows.csv", "--cause", "x", "--outcome", "y", "--json"]
    results = []
    for options in (["--model", "model.toml"], ["--graph", GRAPH, "--confounding", "0.05", "--report", "page.html"]):
        assert main([*arguments, *options]) == 0
        results.append(json.loads(capsys.readouterr().out))
    fit = smf.ols("y ~ x + z", simulate_confounded()).fit()
    narrowest = stats.t.isf(0.025, 597) * fit.bse["x"] + fit.bse["x"] * np.sqrt(597) * 0.05 / np.sqrt(0.95)
    assert results[0]["intervals"] == results[1]["intervals"]
    assert 1 < np.ptp(results[0]["intervals"]) / (2 * narrowest) < 1.1
    assert "as the bound on a hidden common cause grows" in (tmp_path / "page.html").read_text(encoding="utf-8")
