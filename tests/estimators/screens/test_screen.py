"""Screens through the public interface, against `effect` on a small table and against independent answers."""

import base64
import hashlib
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pplci
from pplci.cli import main
from pplci.estimators.screens import linear
from tests.support import screens
from tests.support.screens import simulate_count_screen

OPTIONS = screens.OPTIONS | {"library_size": False}
"""These tests are of least squares. The count model has its own."""
SCREEN = simulate_count_screen(np.random.default_rng(0), genes=60, targets=4, each=60, controls=300, moved=0.2)
OUTCOMES = ["G02", "G07", "G08", "G09"]
CLI_ARGUMENTS = ["--intervention", "guide", "--target", "non-targeting=", "--no-library-size"]
ANY = pplci.Model(confounding="any")


def build_frame(*others):
    """G07 is no count, and has an offset. G08 is seen only under the last target."""
    frame = SCREEN.build_frame(*others)
    frame["G07"] = 1e6 + np.random.default_rng(1).normal(size=len(frame)) + 0.5 * frame["G01"].astype(float)
    frame["G08"] = (frame["guide"] == "G04") * frame["G09"]
    if "lane" in others:
        frame["lane"] = frame["lane"].astype("category")
    return frame


SCREEN.cells["lane"] = np.arange(len(SCREEN.cells)) % 15


def assert_same_result(result, expected, tolerance=1e-6):
    assert np.array(result.intervals) == pytest.approx(np.array(expected.intervals), rel=tolerance, abs=1e-9)
    assert result.pvalue == pytest.approx(expected.pvalue, rel=20 * tolerance)


@pytest.mark.parametrize("roles", [{}, {"cluster": "plate"}], ids=str)
def test_screen_without_covariates_gives_the_sets_of_a_small_table(roles, monkeypatch):
    # A screen has no allowance for outliers of the cause, which G03's skewed counts would get in a small table.
    monkeypatch.setattr("pplci.estimators.protection.may_change_estimate", lambda *arguments: False)
    frame = build_frame(*roles.values())
    if roles:  # A small table would compare the guides within any plate that has several.
        frame["plate"] = frame["plate"].astype(str) + frame["guide"].astype(str)
    screen = pplci.Dataset(frame, **OPTIONS, **roles)
    small = pplci.Dataset(frame, **screens.OPTIONS, **roles, variables=["G01", "G03", "G04", *OUTCOMES])
    results = pplci.effects(screen, causes=screen.targets, alpha=0.1)
    assert isinstance(results, pplci.ScreenEffects)
    assert len(results) == 4 * 59
    for cause in ("G01", "G03"):
        for outcome in OUTCOMES:
            result, expected = results[cause, outcome], pplci.effect(small, cause, outcome, alpha=0.1)
            assert_same_result(result, expected)
            assert result.shifts.cause == pytest.approx(expected.shifts.cause)
    assert_same_result(pplci.effect(screen, "G01", "G07", alpha=0.1), results["G01", "G07"])
    low, high = results["G01", "G07"].hull
    assert results["G01", "G07"].profile([low, high]) == pytest.approx(results["G01", "G07"].threshold, rel=1e-4)


@pytest.mark.parametrize("value_kind", ["continuous", "measured", "two", "constant", "placebo", "one-sided"])
def test_hard_interventions_give_the_sets_of_a_small_table(value_kind):
    rng = np.random.default_rng(2)
    values, guide = rng.normal(size=(900, 31)), np.repeat(["", "X1", "X2", "X1;X2"], [400, 250, 200, 50])
    confounder, first = rng.normal(size=900), guide == "X1"
    values[:, 0] += confounder + 10
    intervention_values = {
        "continuous": rng.normal(9, 2, 250),
        "measured": values[first, 0] - 4,
        "two": rng.integers(2, size=250),
    }
    if value_kind in ("placebo", "one-sided"):
        values[:, 0] = 0
        intervention_values |= {"placebo": rng.choice([8, 9, 10], 250), "one-sided": confounder[first] > 0}
    values[first, 0] = intervention_values.get(value_kind, 0.0)
    values[:, 2] += 0.5 * values[:, 0] + 2 * confounder
    small = pplci.Dataset(values[:, :3], intervention=guide)
    expected = pplci.effect(small, "X1", "X3")
    assert ("soft=False" in " ".join(expected.notes)) == (value_kind in ("continuous", "measured", "one-sided"))
    cells = SCREEN._replace(counts=np.tile(values, 2), cells=pd.DataFrame({"guide": guide})).build_anndata()
    cells.X, cells.var_names = type(cells.X)(np.tile(values, 2)), [f"X{k + 1}" for k in range(62)]
    for data in (pplci.Dataset(values, intervention=guide), pplci.Dataset(cells, intervention="guide", soft=False)):
        if data.is_screen:
            expected = pplci.effect(pplci.Dataset(values[:, :3], intervention=guide, soft=False), "X1", "X3")
        results = pplci.effects(data, causes=data.targets)
        result, row = results["X1", "X3"], results.to_frame().query("cause == 'X1' and outcome == 'X3'")
        estimates = np.array([row["estimate"].item(), result.estimate, expected.estimate], float)
        np.testing.assert_allclose(estimates, estimates[-1])
        assert_same_result(result, expected)
        assert result.notes == expected.notes
        assert result.shifts.outcome == pytest.approx(expected.shifts.outcome)


def test_contrast_is_a_scaled_slope_only_for_a_named_method():
    screen = pplci.Dataset(build_frame(), **OPTIONS)
    with pytest.raises(pplci.NotApplicableError, match="only if the response is linear"):
        pplci.effects(screen, contrast=(2, 0))
    slopes = pplci.effects(screen, causes="G01").to_frame()
    scaled = pplci.effects(screen, causes="G01", contrast=(2, 0), method="experiment").to_frame()
    np.testing.assert_allclose(scaled[["estimate", "standard_error"]], slopes[["estimate", "standard_error"]] * [-2, 2])


def test_estimate_and_standard_error_equal_those_of_two_stage_least_squares():
    frame = build_frame()
    [row] = pplci.effects(pplci.Dataset(frame, **OPTIONS), causes="G01", outcomes="G07").to_frame().itertuples()
    arms = [frame.loc[frame["guide"] == label, ["G07", "G01"]].astype(float) for label in ("G01", "non-targeting")]
    reduced_form, first_stage = arms[0].mean() - arms[1].mean()
    treated, controls = (arm["G07"] - reduced_form / first_stage * arm["G01"] for arm in arms)
    pooled_variance = (59 * treated.var() + 299 * controls.var()) / 358 * (1 / 60 + 1 / 300)
    variance = max(pooled_variance, treated.sem() ** 2 + controls.sem() ** 2)
    assert (row.estimate, row.standard_error) == pytest.approx(
        (reduced_form / first_stage, variance**0.5 / -first_stage)
    )


def test_result_with_covariates_names_its_estimator_and_has_a_consistent_profile():
    results = pplci.effects(pplci.Dataset(build_frame("depth"), **OPTIONS, covariates=["depth"]))
    result = pickle.loads(pickle.dumps(results["G01", "G07"]))
    assert "fixed-spline" in " ".join(result.assumptions)
    assert "spline" in str(results)
    assert "spline" not in str(pplci.effects(pplci.Dataset(build_frame(), **OPTIONS)))
    assert result.profile(list(result.hull)) == pytest.approx(result.threshold, rel=1e-4)


def test_unmeasured_target_gives_the_wider_of_two_t_intervals():
    frame = build_frame().drop(columns="G01")
    with pytest.raises(pplci.DataError, match="unmeasured_targets=True"):
        pplci.Dataset(frame, **OPTIONS)
    screen = pplci.Dataset(frame, **OPTIONS, unmeasured_targets=True)
    assert screen.targets == ("G02", "G03", "G04", "G01")
    result = pplci.effect(screen, "G01", "G07")
    treated, controls = (frame.loc[frame["guide"] == label, "G07"] for label in ("G01", "non-targeting"))
    pooled = stats.ttest_ind(treated, controls).confidence_interval()
    df = (1 / 60 + 1 / 300) ** 2 / (1 / (60**2 * 59) + 1 / (300**2 * 299))
    half_width = max(stats.t.ppf(0.975, df) * np.hypot(treated.sem(), controls.sem()), (pooled.high - pooled.low) / 2)
    assert result.intervals[0] == pytest.approx(treated.mean() - controls.mean() + np.array([-half_width, half_width]))
    assert "Changing G01 from control to treated lowers G07" in str(result)
    for options in ({"method": "lrt"}, {"contrast": (0, 2)}):
        with pytest.raises(pplci.NotApplicableError):
            pplci.effect(screen, "G01", "G07", **options)
    with pytest.raises(pplci.DataError, match="only be the cause"):
        pplci.effect(screen, "G02", "G01")


def test_rows_with_excluded_targets_are_never_observational():
    frame = pd.read_csv("examples/trial.csv")
    data = pplci.Dataset(frame, intervention="do", exclude="marker")
    assert data.targets == ("dose", "marker")
    assert data.rows_by_regime["observational"] == 200
    without = pplci.Dataset(frame[frame["do"] != "marker"], intervention="do", exclude="marker")
    for method in ("auto", "lrt"):
        result = pplci.effect(data, "age", "response", method=method)
        assert result.intervals == pplci.effect(without, "age", "response", method=method).intervals
        assert "50 rows were left out" in result.notes[0]
    mixed = pplci.effects(data, causes=["marker", "age"], outcomes="response", simultaneous=True)
    assert [(result.route, result.alpha) for result in mixed.values()] == [("experiment", 0.025), ("two-stage", 0.025)]
    assert list(mixed.to_frame()["measure"]) == ["shift", "effect"]
    graph = pplci.effect(pplci.Dataset(build_frame(), **OPTIONS), "G01", "G07", "G01 -> G07")
    assert sorted(graph.rows_by_regime.values()) == [60, 300]


def test_shared_controls_approximate_separate_fits(monkeypatch):
    frame = build_frame("depth", "plate", "lane")
    frame["lane"] = frame["lane"].cat.add_categories(99).mask((frame["guide"] == "G02") & (frame.index % 3 == 0), 99)
    screen = pplci.Dataset(frame, **OPTIONS, covariates=["depth", "plate", "lane"])
    exact = pplci.effects(screen)
    monkeypatch.setattr(linear, "_MAX_SEPARATE_FIT_COST", 0)
    shared = pplci.effects(screen)
    assert "One fit of the controls" in " ".join(shared.notes)
    actual, expected = shared._screen.fits.estimate, exact._screen.fits.estimate
    assert actual.coefficient == pytest.approx(expected.coefficient, abs=1e-8)
    assert actual.variance[0] == pytest.approx(expected.variance[0], rel=1e-6, abs=1e-20)
    assert actual.covariance[0] == pytest.approx(expected.covariance[0], rel=1e-6, abs=1e-12)
    assert actual.df == pytest.approx(expected.df, rel=0.1)
    ratios = shared.to_frame().eval("shift_high - shift_low") / exact.to_frame().eval("shift_high - shift_low")
    assert ratios.median() == pytest.approx(1, abs=0.02)
    assert ratios.between(0.8, 1.25).all()


@pytest.mark.parametrize(
    "storage_format", ["anndata", "csr.h5ad", "csc.h5ad", "dense.h5ad", "rows.csv", "rows.parquet"]
)
def test_every_format_gives_the_same_result_and_files_are_streamed(storage_format, tmp_path, monkeypatch):
    monkeypatch.setattr("pplci.io.tables.screens.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("pplci.io.tables.table.MAX_CHUNK_CELLS", 12_000)
    cells, path = SCREEN.build_anndata(), tmp_path / storage_format
    if storage_format.endswith("h5ad"):
        cells.X = {"csr": cells.X, "csc": cells.X.tocsc(), "den": cells.X.toarray()}[storage_format[:3]]
        cells.write_h5ad(path)
    elif storage_format != "anndata":
        getattr(SCREEN.build_frame(), f"to_{path.suffix[1:]}")(path, index=False)
    screen = pplci.Dataset(cells, **OPTIONS) if storage_format == "anndata" else pplci.read(path, **OPTIONS)
    expected = pplci.effects(pplci.Dataset(SCREEN.build_frame(), **OPTIONS))
    results = pplci.effects(screen)
    pd.testing.assert_frame_equal(*(each.to_frame().drop(columns="intervals") for each in (results, expected)))
    assert_same_result(pickle.loads(pickle.dumps(results))["G01", "G09"], expected["G01", "G09"])
    if storage_format == "rows.csv":
        SCREEN.build_frame()[::-1].to_csv(path, index=False)
        with pytest.raises(pplci.DataError, match="changed"):
            pplci.effects(screen)


@pytest.mark.parametrize("roles", [{}, {"cluster": "plate"}, {"covariates": ["depth"]}], ids=str)
def test_result_is_invariant_to_pass_batch_and_tile_sizes(roles, monkeypatch):
    screen = pplci.Dataset(SCREEN.build_anndata()[:, 1:], **OPTIONS, **roles, unmeasured_targets=True)
    expected = pplci.effects(screen).to_frame().drop(columns="intervals")
    limits = {
        "layout._MAX_BATCH_BYTES": 1,
        "layout._MAX_TILE_ELEMENTS": 9000,
        "mean_difference._MAX_PAIRS_PER_PASS": 180,
        "mean_difference._TILE_ROWS": 70,
        "mean_difference._TILE_COLUMNS": 25,
    }
    for name, limit in limits.items():
        monkeypatch.setattr(f"pplci.estimators.screens.{name}", limit)
    pd.testing.assert_frame_equal(pplci.effects(screen).to_frame().drop(columns="intervals"), expected)


def test_invalid_screens_get_clear_errors():
    frame = build_frame("plate").assign(G10=0.0)
    frame.loc[0, "guide"] = "G05"
    results = pplci.effects(pplci.Dataset(frame, **OPTIONS))
    assert "'plate'" in results.notes[0]
    assert results["G01", "G10"].pvalue == results["G05", "G01"].pvalue == 1
    assert results["G05", "G01"].intervals == [(-np.inf, np.inf)]
    frame.loc[3, "G11"] = np.nan
    with pytest.raises(pplci.DataError, match=r"1 in 'G11'.*row 4"):
        pplci.Dataset(frame, **OPTIONS)
    dropped = pplci.effects(pplci.Dataset(frame, **OPTIONS, missing="drop"))
    assert_same_result(dropped["G01", "G07"], pplci.effects(pplci.Dataset(frame.dropna(), **OPTIONS))["G01", "G07"])
    with pytest.raises(pplci.DataError, match="must be finite"):
        pplci.Dataset(frame.fillna(np.inf), **OPTIONS)
    with pytest.raises(pplci.DataError, match=r"No row is a control.*'non-targeting'"):
        pplci.effects(pplci.Dataset(build_frame(), intervention="guide", soft=True, unmeasured_targets=True))
    unmapped = pplci.Dataset(build_frame().replace("G04", ""), intervention="guide", soft=True, unmeasured_targets=True)
    assert "taken for targets: 'non-targeting'" in unmapped.notes[0]
    for options, message in (({"causes": "G1"}, "Did you mean"), ({"causes": "G01", "outcomes": "G01"}, "no pair")):
        with pytest.raises(pplci.DataError, match=message):
            pplci.effects(pplci.Dataset(build_frame(), **OPTIONS), **options)


def test_discoveries_follow_benjamini_hochberg_with_adjusted_sets():
    screen = pplci.Dataset(build_frame(), **OPTIONS)
    results = pplci.effects(screen)
    all_pairs, discovered = results.to_frame(), results.discoveries(fdr=0.1)
    rates = stats.false_discovery_control(all_pairs["pvalue"])
    assert 0 < len(discovered) < len(all_pairs)
    assert discovered["qvalue"].to_numpy() == pytest.approx(np.sort(rates[rates < 0.1]))
    assert discovered["excludes_zero"].all()
    assert (all_pairs["excludes_zero"] == (all_pairs["pvalue"] < 0.05)).all()
    last = discovered.iloc[-1]
    assert (
        last["set"]
        == pplci.effect(screen, last["cause"], last["outcome"], alpha=0.1 * len(discovered) / len(all_pairs)).text
    )
    assert list(results.discoveries(1e-200)) == list(discovered)
    joint = pplci.effects(screen, simultaneous=True)
    assert_same_result(joint["G01", "G07"], pplci.effect(screen, "G01", "G07", alpha=0.05 / len(all_pairs)))
    with pytest.raises(pplci.PplciError, match="fdr must"):
        results.discoveries(5)


def test_screen_of_20_000_genes_skips_expensive_methods(tmp_path):
    large = simulate_count_screen(np.random.default_rng(3), genes=20_000, targets=2, each=30, controls=60, dispersion=0)
    screen = pplci.Dataset(large.build_anndata(), **OPTIONS)
    comparison = pplci.compare(screen, "G01", "G19999")
    assert list(comparison.sets) == ["auto", "experiment"]
    assert {"two-stage", "split", "lrt", "posterior"} < set(comparison.skipped)
    assert "20,000 variables" in str(comparison)
    assert list(pplci.check(screen).skipped) == ["model check", "predictions"]
    plan = pplci.plan(screen, "G01", "G19999", 400, replications=20)
    assert plan.table["width"].max() < np.ptp(comparison.lead.hull)
    assert "Left out" in str(plan)
    with pytest.raises(pplci.BudgetError, match="select some variables"):
        pplci.effect(screen, "G50", "G51")
    with pytest.raises(pplci.DataError, match="Did you mean"):
        pplci.effect(screen, "G01x", "G51")


def test_command_line_and_report(tmp_path, capsys):
    name = "<img src=x>"
    build_frame().rename(columns={"G07": name}).to_csv(tmp_path / "screen.csv", index=False)
    command = ["effects", str(tmp_path / "screen.csv"), *CLI_ARGUMENTS]
    expected = pplci.effects(pplci.read(tmp_path / "screen.csv", **OPTIONS))
    assert main([*command, "--out", str(tmp_path / "all.parquet")]) == 0
    assert list(pd.read_parquet(tmp_path / "all.parquet")["set"]) == list(expected.to_frame()["set"])
    assert main([*command, "--fdr", "0.1", "--json", "--report", str(tmp_path / "page.html")]) == 0
    assert len(json.loads(capsys.readouterr().out)["discoveries"]) == len(expected.discoveries(0.1))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert (page.count("<img"), page.count('type="search"'), page.count("<script")) == (4, 2, 1)
    script = re.search("<script>(.*)</script>", page, re.DOTALL)[1]
    assert f"script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in page
    assert "&lt;img src=x&gt;" in page
    assert main([*command, "--causes", "G01,G02", "--outcomes", "G09", "--simultaneous"]) == 0
    assert len(re.findall(r"^G0[12] +G09", capsys.readouterr().out, re.MULTILINE)) == 2


def test_targets_with_outlying_covariates_are_fitted_separately(monkeypatch):
    frame = build_frame("depth")
    frame["depth"] = 1 + (frame["depth"] - 1) * np.where(frame["guide"] == "G02", 1, 1e-6)
    screen = pplci.Dataset(frame, **OPTIONS, covariates=["depth"])
    exact = pplci.effects(screen, outcomes=OUTCOMES)
    monkeypatch.setattr(linear, "_MAX_SEPARATE_FIT_COST", 0)
    shared = pplci.effects(screen, outcomes=OUTCOMES)
    assert "One fit of the controls" in " ".join(shared.notes)
    assert shared["G02", "G07"].shifts == exact["G02", "G07"].shifts


def test_rounding_error_does_not_narrow_a_column_far_from_its_minimum():
    frame, names = build_frame(), SCREEN.genes[10:]
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(len(frame), len(names))), columns=names)
    frame[names] = noise + np.geomspace(1e6, 1e9, len(names))
    frame.loc[(frame["guide"] == "G04").idxmax(), names] = 0.0
    actual = pplci.effects(pplci.Dataset(frame, **OPTIONS), causes="G01", outcomes=names).to_frame()
    low, high = stats.ttest_ind(
        noise[frame["guide"] == "G01"], noise[frame["guide"] == "non-targeting"]
    ).confidence_interval()
    assert ((actual["shift_high"] - actual["shift_low"]).to_numpy() >= high - low).all()
