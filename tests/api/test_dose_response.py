import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pplci
from pplci.answers.band import Band, compute_pointwise_alpha
from pplci.cli.entry import main
from tests.support.dose_response import draw_study

GRAPH = "z -> x -> y; z -> y"
SATURATION = pplci.Formula("base + top * x / (half + x)", half=pplci.Parameter(start=2, lower=0))


def estimate_table(data, model=None, **options):
    return pplci.estimate_dose_response(data, "x", "y", model, **options).to_frame()


def assert_contains(table, truth, max_width=np.inf):
    assert (table["lower"] <= truth).all() and (truth <= table["upper"]).all()
    assert (table["upper"] - table["lower"]).max() < max_width


def draw_confounded_frame(row_count=600, seed=0):
    """The curve is 1 + sin(x)."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=row_count)
    x = 0.7 * z + rng.normal(size=row_count)
    return pd.DataFrame({"z": z, "x": x, "y": np.sin(x) + z + z**2 + 0.5 * rng.normal(size=row_count)})


def draw_trial(doses, curve, row_count=400):
    rng = np.random.default_rng(0)
    x = rng.choice(doses, row_count)
    frame = pd.DataFrame({"x": x, "y": curve(x) + 0.5 * rng.normal(size=row_count), "do": "x"})
    return pplci.Dataset(frame, intervention="do")


@pytest.mark.parametrize("feature", ["heteroskedastic", "binary", "arms", "clusters", "weights", "experiment"])
def test_band_contains_the_simulated_curve(feature):
    study = draw_study(np.random.default_rng(3), 1500, ["nonlinear", "modifier", feature])
    table = estimate_table(study.data, study.model)
    lower, upper = study.compute_analyst_band(table["value"])
    assert list(table.columns) == ["value", "estimate", "lower", "upper"]
    assert_contains(table, study.simulate_curve(table["value"]))
    assert (table["upper"] - table["lower"]).mean() < 5 * (upper - lower).mean()


def test_arms_equal_their_means_with_sidak_intervals():
    data = draw_trial([0.0, 1, 4], np.sqrt, 3000)
    table, groups = estimate_table(data), data.to_frame().groupby("x")["y"]
    assert table["value"].tolist() == [0, 1, 4]
    np.testing.assert_allclose(table["estimate"], groups.mean())
    critical_value = stats.norm.isf((1 - 0.95 ** (1 / 3)) / 2)
    np.testing.assert_allclose(table["upper"] - table["estimate"], critical_value * groups.sem(), rtol=0.03)


def test_values_outside_the_doses_are_unbounded():
    result = pplci.estimate_dose_response(draw_trial([0.0, 1, 4], np.sqrt), "x", "y", values=[4, 2, -1])
    assert np.isfinite(result.to_frame()[["estimate", "lower", "upper"]]).sum(axis=1).tolist() == [3, 0, 0]
    assert "cannot answer at 2, -1" in result.notes[-1] and "only the values 0, 1, 4" in result.notes[-1]
    gapped = draw_trial(np.r_[np.linspace(0, 1, 50), np.linspace(9, 10, 50)], np.sqrt)
    assert np.isfinite(estimate_table(gapped, values=[0, 5, 10, 11])["upper"]).tolist() == [True, False, True, False]


@pytest.mark.parametrize("method", ["lrt", "split", "posterior"])
def test_declared_model_interpolates_but_does_not_extrapolate(method):
    data = draw_trial([0.0, 1, 4], lambda x: 1 + 2 * x)
    table = estimate_table(data, "x -> y", values=[0, 2, 5], method=method)
    assert_contains(table[:2], np.array([1, 5]), max_width=0.6)
    assert table["upper"][2] == np.inf


def test_band_does_not_depend_on_units_or_row_order():
    frame, values = draw_confounded_frame(), np.array([-1.5, 0, 1])
    table = estimate_table(pplci.Dataset(frame), GRAPH, values=values)
    rescaled = (frame * [1e3, 1e-3, 10] + [0, 5, 1e4]).sample(frac=1, random_state=0)
    other = estimate_table(pplci.Dataset(rescaled), GRAPH, values=values * 1e-3 + 5)
    assert_contains(table, 1 + np.sin(values), max_width=1.2)
    np.testing.assert_allclose((other.iloc[:, 1:] - 1e4) / 10, table.iloc[:, 1:], atol=0.01)


def test_unknown_graph_unites_the_flat_curve_with_each_adjustment():
    frame, values = draw_confounded_frame(), np.array([-1.5, 0, 1.5])
    data = pplci.Dataset(frame)
    table = estimate_table(data, values=values)
    assert table["estimate"].isna().all()
    assert_contains(table, frame["y"].mean(), max_width=5)
    for graph in (GRAPH, "x -> y; x -> z -> y"):
        known = estimate_table(data, graph, values=values)
        assert_contains(table, known["lower"])
        assert_contains(table, known["upper"])
    assert_contains(estimate_table(data, "z -> x; z -> y; x -- y", values=values), frame["y"].mean(), max_width=3)


def test_curve_without_a_path_is_the_t_interval_of_the_mean():
    frame = draw_confounded_frame()
    table = estimate_table(pplci.Dataset(frame), pplci.Model(tiers=[["z"], ["y"], ["x"]]), values=[-1, 1])
    expected = stats.ttest_1samp(frame["y"], 0).confidence_interval()
    np.testing.assert_allclose(table[["lower", "upper"]], [expected, expected], rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (pplci.Model(GRAPH + "; x <-> y"), "not identified"),
        (pplci.Model("z -> x -> y; x <-> y"), "identifies an average slope"),
        (pplci.Model(confounding="any"), "A hidden cause could explain"),
        (pplci.Model(GRAPH, confounding=0.05), "A bound on hidden causes"),
    ],
)
def test_unidentified_curve_is_unbounded_with_the_reason(model, reason):
    result = pplci.estimate_dose_response(pplci.Dataset(draw_confounded_frame()), "x", "y", model, values=[0, 1])
    assert np.isinf(result.to_frame()[["lower", "upper"]]).all(axis=None)
    assert reason in " ".join(str(result).split())


def test_soft_intervention_does_not_bias_the_default():
    rng = np.random.default_rng(0)
    hidden, is_treated = rng.normal(size=2000), np.arange(2000) % 2 == 0
    x = hidden + 2 * is_treated + rng.normal(size=2000)
    frame = pd.DataFrame({"x": x, "y": x + 2 * hidden + rng.normal(size=2000), "do": np.where(is_treated, "x", "")})
    table = estimate_table(pplci.Dataset(frame, intervention="do"))
    assert_contains(table, table["value"], max_width=10)


def test_population_excludes_rows_that_intervene_on_a_confounder():
    rng = np.random.default_rng(0)
    is_set = np.arange(1000) < 500
    z = rng.normal(size=1000) + 3 * is_set
    x = rng.normal(size=1000) + 0.2 * z
    frame = pd.DataFrame({"z": z, "x": x, "y": x + z + rng.normal(size=1000), "do": np.where(is_set, "z", "")})
    for method in ("auto", "lrt", "posterior"):
        table = estimate_table(pplci.Dataset(frame, intervention="do"), GRAPH, values=[0, 1], method=method)
        assert_contains(table, table["value"], max_width=0.8)


def test_imputed_confounder():
    frame = draw_confounded_frame().assign(y=lambda rows: rows["y"] - rows["z"] ** 2)
    frame.loc[(frame["y"] > 0) & (np.arange(len(frame)) % 2 == 0), "z"] = np.nan
    table = estimate_table(pplci.Dataset(frame, missing="impute"), GRAPH, values=[-1, 0, 1])
    assert_contains(table, np.sin(table["value"]), max_width=0.8)


def test_default_uses_a_declared_mechanism_only_if_it_fits():
    model, doses = pplci.Model("x -> y", mechanisms={"y": SATURATION}), [0.0, 1, 2, 5, 10, 20]
    data = draw_trial(doses, lambda x: 1 + 6 * x / (3 + x))
    table, declared = estimate_table(data, model), estimate_table(data, model, method="lrt")
    np.testing.assert_allclose(table["estimate"], declared["estimate"])
    np.testing.assert_allclose(table["upper"], estimate_table(data, "x -> y")["upper"])
    rows, values = data.to_frame(), np.array(doses)
    (base, top, half), covariance = optimize.curve_fit(lambda x, a, b, c: a + b * x / (c + x), rows["x"], rows["y"])
    gradients = np.array([np.ones(6), values / (half + values), -top * values / (half + values) ** 2]).T
    np.testing.assert_allclose(declared["estimate"], base + top * values / (half + values), rtol=1e-4)
    critical_values = (
        (declared["upper"] - declared["lower"]) / 2 / np.sqrt(np.diag(gradients @ covariance @ gradients.T))
    )
    # The sup-t critical value lies between those of one interval and of Scheffé's band.
    assert critical_values.between(2.3, stats.chi(3).ppf(0.95)).all()
    wrong = pplci.estimate_dose_response(draw_trial(doses, lambda x: x * np.exp(1 - x / 5)), "x", "y", model)
    assert_contains(wrong.to_frame(), wrong.values * np.exp(1 - wrong.values / 5), max_width=0.5)
    assert "leaves the band" in wrong.notes[-1]


def test_every_method_equals_the_simulated_intervention_through_a_mediator():
    def simulate_rows(rng, row_count, dose=None):
        z = rng.normal(size=row_count)
        x = 0.5 * z + rng.normal(size=row_count) if dose is None else np.full(row_count, dose)
        m = 0.8 * x + rng.normal(size=row_count)
        return pd.DataFrame({"z": z, "x": x, "m": m, "y": 0.3 * m**2 + 0.5 * m * z + rng.normal(size=row_count)})

    rng, values = np.random.default_rng(0), [-1.5, 0, 1.5]
    model = pplci.Model("x ~ z; m ~ x; y ~ I(m**2) + m:z")
    result = pplci.compare_dose_responses(pplci.Dataset(simulate_rows(rng, 600)), "x", "y", model, values=values)
    truth = [simulate_rows(rng, 200_000, value)["y"].mean() for value in values]
    assert result.methods == ("auto", "lrt", "split", "posterior")
    tables = dict(iter(result.to_frame().groupby("method")))
    for table in tables.values():
        assert_contains(table, truth, max_width=1.5)
    np.testing.assert_allclose(tables["lrt"].iloc[:, 1:], tables["posterior"].iloc[:, 1:], atol=0.03)


def test_likelihood_refuses_noise_without_a_zero_mean():
    model = pplci.Model("x -> y", mechanisms={"y": SATURATION}, noise={"y": pplci.Noise("Gumbel")})
    with pytest.raises(pplci.NotApplicableError, match="need not have the mean 0"):
        estimate_table(draw_trial([0.0, 1, 4], np.sqrt), model, method="posterior")


@pytest.mark.parametrize(
    "options", [{"values": []}, {"values": [np.nan]}, {"values": "low"}, {"values": [[1]]}, {"method": "dual"}]
)
def test_invalid_options(options):
    with pytest.raises(pplci.PplciError, match=next(iter(options))):
        estimate_table(draw_trial([0.0, 1], np.sqrt), **options)


def test_pointwise_alpha_equals_the_equicorrelated_normal_probability():
    covariance = 0.7 + 0.3 * np.eye(5)
    limit = np.full(5, stats.norm.isf(compute_pointwise_alpha(covariance, 0.05) / 2))
    probability = stats.multivariate_normal(cov=covariance, seed=0).cdf(limit, lower_limit=-limit)
    assert probability == pytest.approx(0.95, abs=0.004)


def test_credible_band_holds_whole_draws():
    draws = np.random.default_rng(0).normal(size=(4000, 6)).cumsum(axis=1)
    band = Band.from_draws(draws, 0.1)
    assert 0.9 <= ((band.lower <= draws) & (draws <= band.upper)).all(axis=1).mean() < 0.905


def test_command_writes_json_a_plot_and_a_report(tmp_path, capsys):
    data = draw_trial([0.0, 1, 4], np.sqrt)
    data.to_frame().to_csv(tmp_path / "trial.csv", index=False)
    arguments = ["dose-response", str(tmp_path / "trial.csv"), "--intervention", "do", "--cause", "x", "--outcome", "y"]
    outputs = ["--json", "--plot", str(tmp_path / "curve.png"), "--report", str(tmp_path / "curve.html")]
    main([*arguments, "--values", "-1", "4", "--method", "all", *outputs])
    curves = json.loads(capsys.readouterr().out)["curves"]
    result = pickle.loads(pickle.dumps(pplci.estimate_dose_response(data, "x", "y", values=[-1, 4])))
    assert [curve["method"] for curve in curves] == ["auto", "lrt", "split", "posterior"]
    assert curves[0]["lower"] == ["-Infinity", pytest.approx(result.to_frame()["lower"][1])]
    assert (tmp_path / "curve.png").stat().st_size and "data:image/png" in (tmp_path / "curve.html").read_text()


def test_band_holds_on_both_sides_of_a_jump():
    data = draw_trial(np.linspace(0, 10, 1000), lambda x: 0.1 * x + 4 * (x > 3.3), 1000)
    table = estimate_table(data, values=np.linspace(0, 10, 201))
    assert_contains(table, 0.1 * table["value"] + 4 * (table["value"] > 3.3))
    assert (table["upper"] - table["lower"]).median() < 0.35


def test_posterior_allows_for_the_sampled_covariates():
    frame = draw_confounded_frame().assign(y=lambda rows: rows["y"] + 5 * rows["z"])
    table = estimate_table(pplci.Dataset(frame, covariates=["z"]), "x -> y", values=[0], method="posterior")
    slope = np.linalg.lstsq(frame[["x", "z"]].assign(constant=1), frame["y"])[0][0]
    expected = 1.96 * (frame["y"] - slope * frame["x"]).sem()
    assert (table["upper"] - table["lower"])[0] / 2 == pytest.approx(expected, rel=0.05)
