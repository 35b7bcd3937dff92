"""Subgroup analyses, against regressions in statsmodels."""

import json

import numpy as np
import pytest

import pplci
from pplci.cli.entry import main
from tests.support.categories import GRAPH, TIERS, get_text, simulate_regions
from tests.support.sandwich import compute_wider_interval


@pytest.mark.parametrize("model", [GRAPH, TIERS])
def test_each_subgroup_is_the_analysis_of_its_rows(model, monkeypatch):
    # One region has two mild outliers by chance, for which the reference makes no allowance.
    monkeypatch.setattr("pplci.estimators.protection.may_change_estimate", lambda *arguments: False)
    frame = simulate_regions()
    subgroups = pplci.effect(frame, "x", "y", model, by="region")
    assert set(subgroups) == set("NESW")
    for level, rows in frame.groupby("region"):
        np.testing.assert_allclose(subgroups[level].intervals, [compute_wider_interval("y ~ x", rows)], rtol=1e-3)
    assert set(subgroups.to_frame()["level"]) == set("NESW")


def test_a_subgroup_that_is_too_small_is_unbounded_and_raises_no_error():
    frame = simulate_regions()
    frame.loc[:1, "region"] = "island"
    subgroups = pplci.effect(frame, "x", "y", GRAPH, by="region")
    assert subgroups["island"].hull == (-np.inf, np.inf) and 0.5 in subgroups["N"]
    assert "too few rows" in get_text(subgroups)


def test_a_subgroup_of_one_row_does_not_lose_its_mediator():
    frame = simulate_regions().assign(m=lambda rows: rows["x"] + np.random.default_rng(1).normal(size=400))
    frame.loc[0, "region"] = "island"
    subgroups = pplci.effect(pplci.Dataset(frame, covariates=["region"]), "x", "y", "x -> m -> y", by="region")
    assert subgroups["island"].hull == (-np.inf, np.inf)


def test_subgroups_need_a_column_that_precedes_the_cause():
    frame = simulate_regions().assign(high=lambda rows: (rows["y"] > 0) * 1)
    with pytest.raises(pplci.ModelError, match="come before the cause"):
        pplci.effect(frame, "x", "y", f"{GRAPH}; y -> high", by="high")


def test_the_command_line_gives_subgroups_and_keeps_labels_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate_regions().replace({"region": {"N": "<b>=N"}}).to_csv("rows.csv", index=False)
    arguments = ["effect", "rows.csv", "--cause", "x", "--outcome", "y", "--graph", GRAPH, "--by", "region"]
    assert main([*arguments, "--json", "--report", "page.html"]) == 0
    assert len(json.loads(capsys.readouterr().out)["subgroups"]) == 4
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;=N" in page and "<b>=N" not in page
