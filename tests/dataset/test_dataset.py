"""Frames, the ways of marking interventions, and bad input."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import pplci
from tests.support.systems import (
    assert_equal_results,
    build_dataset,
    list_variable_names,
    simulate_random_frame,
    simulate_triangle,
)

FRAME = simulate_triangle(count=20)
VALUES = FRAME[list_variable_names(3)]
MASK = pd.DataFrame({name: FRAME["do"] == name for name in list_variable_names(3)})
CODES = MASK.to_numpy() @ [1, 2, 3]
LABELS = {"": "rest", "X1": "Drug A", "X2": "drug b", "X3": "drug c"}
TARGETS = {"rest": [], "drug a": ["x1"], "* b": "X2", "drug c": ["X3"]}


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_dataset(pl.from_pandas(FRAME)),
        lambda: build_dataset(pa.Table.from_pandas(FRAME)),
        lambda: build_dataset(FRAME.convert_dtypes()),
        lambda: build_dataset(FRAME.convert_dtypes(dtype_backend="pyarrow")),
        lambda: build_dataset(FRAME.astype({"do": "category"})),
        lambda: build_dataset(FRAME.astype(str)),
        lambda: build_dataset(FRAME.to_dict("list")),
        lambda: build_dataset(FRAME.assign(do=CODES)),
        lambda: build_dataset(FRAME.assign(do=CODES * 1.0)),
        lambda: build_dataset(FRAME.assign(do=[[name] if name else [] for name in FRAME["do"]])),
        lambda: build_dataset(FRAME.assign(do=FRAME["do"].map(LABELS)), targets=TARGETS),
        lambda: build_dataset(FRAME.assign(do=FRAME["do"].str.lower() + " ")),
        lambda: build_dataset(
            FRAME.assign(do=FRAME["do"].where(FRAME["do"] != "", np.resize(["None", "obs", "-", None], 100)))
        ),
        lambda: build_dataset(FRAME.assign(note="text"), exclude="note"),
        lambda: build_dataset(FRAME.assign(id=range(100)), variables=["X3", "X1", "X2"]),
        lambda: build_dataset(FRAME.assign(**np.exp(VALUES[["X2"]])), log="X2"),
        lambda: build_dataset(FRAME.assign(**np.exp(VALUES)), log=True),
        lambda: pplci.Dataset(VALUES.to_numpy(), intervention=MASK.to_numpy()),
        lambda: pplci.Dataset(VALUES.to_numpy(), intervention=CODES),
        lambda: pplci.Dataset(VALUES, intervention=MASK[["X3", "X1", "X2"]]),
        lambda: pplci.Dataset(VALUES, intervention=FRAME["do"]),
        lambda: pplci.Dataset(VALUES.join(MASK.add_prefix("set ")), intervention={n: f"set {n}" for n in MASK}),
        lambda: pplci.Dataset(
            {LABELS[do]: part[list_variable_names(3)] for do, part in FRAME.groupby("do")}, targets=TARGETS
        ),
    ],
)
def test_every_form_gives_the_same_set(build):
    data, expected = build(), build_dataset(FRAME)
    assert data.rows_by_regime == expected.rows_by_regime
    assert_equal_results(pplci.effect(data, "X1", "X3"), pplci.effect(expected, "X1", "X3"), 1e-10)


def replace_cell(value, column="X2", row=6):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (replace_cell("high"), {}, "row 7: column 'X2' holds 'high'"),
        (replace_cell(np.inf), {}, "row 7: column 'X2' holds inf"),
        (replace_cell(np.nan), {}, "missing: 1 in 'X2'.*row 7.*missing='drop'"),
        (replace_cell("X22", "do"), {}, "'X22'.*Did you mean 'X2'"),
        (FRAME.rename(columns={"X2": "X1"}), {}, "more than one column called 'X1'"),
        (FRAME.assign(flat=1e9), {}, "constant.*'flat'"),
        (FRAME.assign(total=FRAME.X1 + 2 * FRAME.X3), {}, "collinear.*: 'X1', 'X3', 'total'"),
        (FRAME.assign(X1=FRAME.X1 + 1e9, copy=FRAME.X1 - FRAME.X2), {}, "collinear.*: 'X1', 'X2', 'copy'"),
        (FRAME.assign(run=range(1, 101)), {}, "'run' looks like a row number"),
        (FRAME.assign(do=CODES + 1), {}, "code 4 is past"),
        (FRAME.assign(do=CODES), {"variables": ["X3", "X2", "X1"]}, "code 1 means one variable"),
        (FRAME.assign(do=np.where(np.arange(100) == 50, np.nan, CODES)), {}, "cells are empty"),
        (FRAME.assign(do=CODES), {"intervention": None}, "'do' looks like intervention codes"),
        (FRAME, {"intervention": None}, "column 'do' holds 'X1'.*pass it as intervention"),
        (FRAME, {"intervention": "doo"}, "no column 'doo'. Did you mean 'do'"),
        (FRAME, {"log": True}, "no logarithm"),
        (FRAME, {"targets": {"a": ["X9"]}}, "'X9'"),
        (FRAME, {"soft": "X7"}, "No condition is called 'X7'"),
        (FRAME.set_index("do"), {"intervention": None}, "index 'do' looks like interventions"),
        (FRAME[:2], {}, "too few rows"),
        (FRAME[:0], {}, "no rows"),
        (FRAME[["X1", "do"]], {}, "two variables"),
        (VALUES, {"intervention": MASK[:50]}, "cover only 50 rows"),
        (VALUES.set_axis([1, 2, 0], axis=1).assign(do=CODES % 3), {}, "names or their positions"),
        (pd.concat([FRAME, VALUES.sum().to_frame().T]), {}, "sums of the columns"),
        ("trial.csv", {}, "use pplci.read"),
    ],
)
def test_bad_input_is_named(frame, options, message):
    with pytest.raises(pplci.DataError, match=message):
        pplci.effects(pplci.Dataset(frame, **{"intervention": "do"} | options))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("X1", "X1"), {}, "are the same"),
        (("X1", "X33"), {}, "Did you mean 'X3'"),
        (("X1", "X2"), {"alpha": 5}, "alpha must lie"),
        (("X1", "X2"), {"alpha": float("nan")}, "alpha must lie"),
        (("X1", "X2"), {"method": "spilt"}, "Did you mean 'split'"),
        (("X1", "X2"), {"random_seed": -1}, "random_seed"),
        (("X1", "X2"), {"repeats": 3}, "belong to method 'split'"),
        (("X1", "X2"), {"method": "split", "evaluation": [True]}, "boolean mask of the 100 rows"),
    ],
)
def test_bad_questions_are_named(arguments, options, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.effect(build_dataset(FRAME), *arguments, **options)


def test_dropping_rows_is_recorded():
    result = pplci.effect(build_dataset(replace_cell("NA"), missing="drop"), "X1", "X2")
    expected = pplci.effect(build_dataset(FRAME.drop(6)), "X1", "X2")
    assert_equal_results(result, expected, 1e-10)
    assert result.to_dict()["notes"] == ["Rows dropped for missing values: 1 (missing: 1 in 'X2').", *expected.notes]


def test_a_column_that_may_be_codes_is_pointed_out():
    with pytest.warns(pplci.PplciWarning, match="'arm' looks like intervention codes"):
        data = pplci.Dataset(VALUES.assign(arm=CODES))
    assert "'arm' looks like" in str(pplci.effect(data, "X1", "X2"))


@pytest.mark.filterwarnings("error")
def test_a_rating_without_the_observational_code_is_not_pointed_out():
    assert not pplci.Dataset(VALUES.assign(rating=np.maximum(CODES, 1))).notes


def test_a_column_may_be_constant_where_it_was_set():
    frame = simulate_random_frame(0, 3, {(): 30, (0,): 30}, do_sd=0)
    assert build_dataset(frame).rows_by_regime == {"observational": 30, "do(X1)": 30}


def test_later_changes_to_the_frame_do_not_reach_the_dataset():
    frame = FRAME.copy()
    data = build_dataset(frame)
    frame.loc[:, "X1"] = 0.0
    pd.testing.assert_frame_equal(data.to_frame(), FRAME, check_dtype=False)


def test_limits_are_refused():
    with pytest.raises(pplci.BudgetError, match="limit of 500"):
        pplci.Dataset(np.zeros((3, 501)))
    with pytest.raises(pplci.BudgetError, match="2,000 distinct labels"):
        build_dataset(simulate_random_frame(0, 2, {(): 3000}).assign(do=np.arange(3000) / 7))


@pytest.mark.parametrize(
    "intervention", [FRAME["do"], pd.DataFrame({"X1": FRAME["do"] == "X1"})], ids=["labels", "mask"]
)
def test_separate_interventions_in_another_row_order_are_an_error(intervention):
    frame = FRAME.drop(columns="do").sort_values("X2")
    with pytest.raises(pplci.DataError, match="index in another order"):
        pplci.Dataset(frame, intervention=intervention)
    data = pplci.Dataset(frame, intervention=intervention.loc[frame.index])
    assert list(data.to_frame()["do"] == "X1") == list(FRAME["do"][frame.index] == "X1")
