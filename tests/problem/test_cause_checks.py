"""Columns that are computed from the cause, that determine it, or that are its sibling arms."""

import numpy as np
import pandas as pd
import pytest

import pplci
from tests.support.paths import TESTS

FIXTURES = TESTS / "faults" / "estimates"
FORMULAS = {
    "product": lambda x, w, v: x * w,
    "centered product": lambda x, w, v: (x - x.mean()) * (w - w.mean()),
    "square": lambda x, w, v: (x - 4) ** 2,
    "log": lambda x, w, v: np.log(x),
    "root": lambda x, w, v: 10 * np.sqrt(x),
    "percentage": lambda x, w, v: 100 * x / w,
    "inverse ratio": lambda x, w, v: 10 * w / x,
    "body mass index": lambda x, w, v: 50 * x / w**2,
    "share": lambda x, w, v: 100 * x / (x + w),
    "other units": lambda x, w, v: 2.20462 * x,
    "sum": lambda x, w, v: 1.1 * x + w,
    "sum of three": lambda x, w, v: 1.1 * x + w + v,
    "threshold": lambda x, w, v: (x > 4.513) * 1.0,
    "hinge": lambda x, w, v: np.maximum(x - 4.513, 0),
    "product with an absent indicator": lambda x, w, v: x * (v > 1),
    "bins": lambda x, w, v: np.digitize(x, [3.003, 4.004, 6.006]) * 2.5,
}


def build_frame(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    w, v = rng.lognormal(1, 0.3, row_count), rng.normal(size=row_count)
    x = w + rng.lognormal(0.5, 0.6, row_count)
    return pd.DataFrame({"x": x, "w": w, "v": v, "y": x + w + rng.normal(size=row_count)})


def pose_question(frame, model=None, cause="x", **options):
    return pplci.Question.pose(pplci.Dataset(frame, **options), [(cause, "y")], model or pplci.Model())


def list_added_notes(frame, **options):
    return [note for note in pose_question(frame, **options).data.notes if "'x'" in note]


@pytest.mark.parametrize("verb", [pplci.effect, pplci.compare, pplci.posterior, pplci.effects])
def test_every_verb_names_the_product_column(verb):
    data = pplci.read(FIXTURES / "product_column.csv", covariates=["w", "xw"])
    with pytest.raises(pplci.DataError, match=r"'xw' is computed from the cause 'x' and 'w'.*out of covariates"):
        verb(data) if verb is pplci.effects else verb(data, "x", "y")


@pytest.mark.parametrize("number_format", ["{:.2f}", "{:.4g}", "{:.9g}"])
@pytest.mark.parametrize("covariates", [None, ["w", "v", "derived"]])
@pytest.mark.parametrize("formula", FORMULAS)
def test_derived_column_is_named_after_rounding(formula, covariates, number_format):
    frame = build_frame()
    frame["derived"] = FORMULAS[formula](frame["x"], frame["w"], frame["v"])
    saved = frame.map(lambda value: float(number_format.format(value)))
    with pytest.raises(pplci.DataError, match="computed from the cause") as error:
        pose_question(saved, covariates=covariates)
    assert "'derived'" in str(error.value)


def test_categorical_bins_and_a_function_of_a_discrete_cause_are_named():
    frame = build_frame()
    frame["band"] = pd.cut(frame["x"], [0, 3.5, 5, 99], labels=["low", "mid", "high"])
    with pytest.raises(pplci.DataError, match="'band' is computed from the cause"):
        pose_question(frame, covariates=["band"])
    frame = build_frame(60).assign(x=np.arange(60) % 4 * 2.5, any_dose=lambda rows: (rows["x"] > 0) * 1)
    with pytest.raises(pplci.DataError, match="'any_dose' is computed from the cause"):
        pose_question(frame, covariates=["any_dose"])


def test_product_with_a_rare_treatment_is_named_in_a_long_table():
    frame = build_frame(120_000).assign(x=lambda rows: (rows.index % 1000 == 0) * 1, xv=lambda rows: rows.x * rows.v)
    with pytest.raises(pplci.DataError, match="'xv' is computed from the cause 'x' and 'v'"):
        pose_question(frame)


def test_declared_graph_accounts_for_a_derived_column():
    frame = build_frame().assign(derived=lambda rows: rows["x"] * rows["w"])
    for graph in ("w -> x -> derived -> y; w -> derived", "w -> x -> y; derived -> x"):
        assert list_added_notes(frame, model=pplci.Model(graph)) == []
    with pytest.raises(pplci.DataError, match="'derived' is computed"):
        pose_question(frame, pplci.Model("w -> x -> y; w -> y; derived -> y"))


def test_relation_among_other_columns_is_ignored():
    frame = build_frame().assign(wv=lambda rows: rows["w"] * rows["v"], w2=lambda rows: rows["w"] ** 2).round(3)
    assert list_added_notes(frame) == []
    assert pplci.Question.pose(frame, None, pplci.Model(), causes=["x"]).data.notes == ()


def test_outcome_that_is_computed_from_the_cause_is_no_error():
    [note] = list_added_notes(build_frame().assign(y=lambda rows: rows["x"] * rows["w"]), covariates=["w"])
    assert "'w' is a function of the cause 'x' and 'y'" in note


@pytest.mark.parametrize("row_count", [6, 12, 25, 60, 400])
@pytest.mark.parametrize("decimals", [1, 3])
def test_strong_predictors_and_tiny_tables_raise_no_error(row_count, decimals):
    for seed in range(10):
        rng, frame = np.random.default_rng(100 + seed), build_frame(row_count, seed)
        frame["baseline"] = frame["x"] + 0.1 * rng.normal(size=row_count)
        frame["group"] = (frame["x"] + 0.3 * rng.normal(size=row_count) > frame["x"].median()) * 1
        question = pose_question(frame.round(decimals), covariates=["baseline", "group"])
        assert question.names(0) == ("x", "y")


def test_cause_that_is_computed_from_covariates_is_no_error():
    frame = build_frame().assign(x=lambda rows: (rows["w"] > 2.7) * 1)
    [note] = list_added_notes(frame, covariates=["w", "v"])
    assert note.startswith("'w' determines the cause 'x'")
    frame = frame.assign(
        treated=frame.index % 2, post=(frame.index >= 200) * 1, x=lambda rows: rows.treated * rows.post
    )
    assert list_added_notes(frame, covariates=["treated", "post"]) == []
    assert list_added_notes(build_frame().assign(x=lambda rows: rows["v"] ** 2), covariates=["v"]) == []


def test_group_with_its_own_range_of_the_cause_is_no_error():
    frame = build_frame().assign(sex=lambda rows: rows.index % 2, x=lambda rows: rows["v"] + 8 * rows["sex"])
    [note] = list_added_notes(frame.drop(columns="v"), covariates=["sex"])
    assert "If it was computed that way" in note


@pytest.mark.parametrize(("column", "covariates"), [("month", "C(firm) + C(month)"), ("firm", "C(firm) + C(month)")])
def test_covariate_that_determines_the_cause_is_named(column, covariates):
    frame = pd.read_csv(FIXTURES / "staggered_all_adopt.csv")
    assert pose_question(frame, cause="on", covariates=covariates, cluster="firm").names(0) == ("on", "y")
    data = pplci.Dataset(frame.assign(on=(frame[column] > 5) * 1), covariates=covariates, cluster="firm")
    with pytest.raises(pplci.DataError, match=f"covariate '{column}' determines the cause 'on'") as error:
        pplci.effect(data, "on", "y", "on -> y")
    assert "more rows" not in str(error.value)
    assert any(f"'{column}' determines" in note for note in pplci.Question.pose(data, None, pplci.Model()).data.notes)


def test_sibling_arms_are_named_and_the_advice_gives_the_effect_against_the_controls():
    path = FIXTURES / "one_hot_arms.csv"
    for model in ("arm_low -> y", None):
        result = pplci.effect(pplci.read(path), "arm_low", "y", model)
        assert "a mixture of the 'arm_high' rows and the rows in which all are 0" in " ".join(result.notes)
    adjusted = pplci.effect(pplci.read(path, covariates=["arm_high"]), "arm_low", "y", "arm_low -> y")
    assert 1 in adjusted
    assert 0 not in adjusted
    assert "compared with the rows in which all are 0" in " ".join(adjusted.notes)


def test_rare_or_complementary_indicators_are_not_sibling_arms():
    frame = build_frame().assign(
        x=lambda rows: (rows.index % 10 == 0) * 1, rare=lambda rows: (rows.index % 50 == 1) * 1
    )
    assert list_added_notes(frame) == []
    question = pose_question(frame.drop(columns="rare").assign(control=1 - frame["x"]), pplci.Model("x -> y"))
    assert "arms" not in " ".join(question.data.notes)


@pytest.mark.parametrize("columns", [["w", "x", "y"], ["w", "x", "xw", "y"]])
def test_formula_that_takes_the_cause_says_so(columns):
    frame = pd.read_csv(FIXTURES / "product_column.csv")[columns]
    with pytest.raises(pplci.DataError, match=r"formula 'x\*w' takes 'x'.*formula took the cause"):
        pose_question(frame, covariates="x*w")
