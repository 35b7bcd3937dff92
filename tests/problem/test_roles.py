"""The roles of categories and early tiers, against regressions in statsmodels."""

import numpy as np
import pandas as pd
import pytest

import pplci
from tests.support.categories import GRAPH, TIERS, simulate_regions
from tests.support.sandwich import compute_wider_interval

ENCODINGS = {
    "text": lambda region: region,
    "category": lambda region: region.astype("category"),
    "category of codes": lambda region: region.map({"N": 1, "E": 2, "S": 3, "W": 4}).astype("category"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("role", ["graph", "tier", "covariate", "formula"])
def test_a_category_gets_a_mean_for_each_level_in_every_role(role, encoding):
    frame = simulate_regions()
    covariates = {"covariate": ["region"], "formula": "C(region)"}.get(role)
    data = pplci.Dataset(frame.assign(region=ENCODINGS[encoding](frame["region"])), covariates=covariates)
    result = pplci.effect(data, "x", "y", {"graph": GRAPH, "tier": TIERS}.get(role, "x -> y"), method="two-stage")
    np.testing.assert_allclose(result.intervals, [compute_wider_interval("y ~ C(region) + x", frame)], rtol=1e-3)
    assert result.to_dict()["covariates"] == ["region"]


@pytest.mark.parametrize(
    "outcome, model",
    [
        ("y", None),
        ("y", pplci.Model(tiers=[["x"], ["region"], ["y"]])),
    ],
)
def test_a_category_without_a_role_raises_an_error_that_lists_the_roles(outcome, model):
    with pytest.raises(pplci.PplciError) as error:
        pplci.effect(simulate_regions(), "x", outcome, model)
    message = str(error.value)
    assert all(role in message for role in ("covariates", "declared graph", "earlier tier", "contrast"))
    assert "exclude" not in message.partition("covariates")[0]


def test_what_precedes_a_category_is_adjusted_for_with_it():
    frame = simulate_regions().assign(age=np.random.default_rng(2).normal(size=400))
    result = pplci.effect(frame, "x", "y", f"age -> region; age -> y; {GRAPH}", method="two-stage")
    np.testing.assert_allclose(result.intervals, [compute_wider_interval("y ~ age + C(region) + x", frame)], rtol=1e-3)


def test_a_category_after_the_outcome_is_not_adjusted_for():
    frame = simulate_regions().assign(verdict=lambda rows: pd.cut(rows["y"], 3, labels=["poor", "fair", "good"]))
    result = pplci.effect(frame, "x", "y", f"{GRAPH}; y -> verdict")
    assert result.intervals == pplci.effect(simulate_regions(), "x", "y", GRAPH).intervals


def test_a_large_early_tier_costs_one_regression():
    rng, names = np.random.default_rng(0), [f"c{k}" for k in range(40)]
    frame = pd.DataFrame(rng.normal(size=(500, 40)), columns=names)
    frame["x"] = frame[names[:5]].sum(axis=1) + rng.normal(size=500)
    frame["y"] = 0.5 * frame["x"] + frame[names[:9]].sum(axis=1) + rng.normal(size=500)
    model = pplci.Model(tiers=[names, ["x"], ["y"]])
    result = pplci.effect(frame, "x", "y", model, method="two-stage")
    np.testing.assert_allclose(
        result.intervals, [compute_wider_interval(f"y ~ {' + '.join(names)} + x", frame)], rtol=1e-3
    )
    assert pplci.check(frame, model).model_check.pvalue is not None


def test_columns_outside_the_graph_are_ignored(tmp_path):
    frame = simulate_regions()
    frame.assign(remark=[f"seen on day {k}" for k in range(400)], version=1, weight=np.nan, row=range(400)).to_csv(
        tmp_path / "rows.csv", index=False
    )
    result = pplci.effect(pplci.read(tmp_path / "rows.csv"), "x", "y", GRAPH)
    np.testing.assert_allclose(result.intervals, pplci.effect(frame, "x", "y", GRAPH).intervals)
