"""Derived datasets: selections of rows and levels, and further covariates."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.dataset.selection import add_covariates, select_two_levels
from tests.support.cohort_table import COHORT, ROLES, ROW_COUNT, XY


@pytest.mark.parametrize(
    "change",
    [
        lambda data: pickle.loads(pickle.dumps(data)),
        lambda data: pickle.loads(pickle.dumps(data.restrict([0, 1, 2], "All."))),
        lambda data: data.replicate(0),
        lambda data: data.select_rows(np.ones(ROW_COUNT, bool)),
        lambda data: pplci.Dataset(data.to_frame(), **ROLES),
    ],
)
def test_derived_datasets_keep_the_roles(change):
    data = pplci.Dataset(COHORT, **ROLES)
    changed = change(data)
    pd.testing.assert_frame_equal(changed.to_frame(), data.to_frame())
    np.testing.assert_array_equal(changed.covariates.dense, data.covariates.dense)
    assert changed.labels == data.labels


def test_selecting_rows_drops_what_is_left_empty():
    mask = ((COHORT["do"] == "") & (COHORT.ward != 0) & COHORT.plate.isin(["P3", "P5", "P9"])).to_numpy()
    data, expected = pplci.Dataset(COHORT, **ROLES).select_rows(mask), pplci.Dataset(COHORT[mask], **ROLES)
    assert data.rows_by_regime == {"observational": mask.sum()}
    assert data.covariates.dense_names == ("age", "plate[P5]", "plate[P9]")
    for name in ("clusters", "time_rank", "counts"):
        np.testing.assert_array_equal(getattr(data, name), getattr(expected, name))
    np.testing.assert_allclose(data.covariates.dense, expected.covariates.dense)


CODES = np.resize([3, 1, 2], ROW_COUNT)
CODED = XY.assign(kind=CODES)


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        (["a"] * 50 + ["b"] * 50 + ["c"] * 20, "'run' is confounded with 'do(x)'"),
        (["a"] * 50 + ["b"] * 51 + ["c"] * 19, "'run' is nearly confounded with 'do(x)'"),
        (["a", "b", "c"] * 40, ""),
    ],
)
def test_a_batch_that_is_confounded_with_a_condition(runs, note):
    frame = XY.assign(run=runs, do=COHORT["do"])
    declared = pplci.Dataset(frame, intervention="do", covariates="run")
    for data in (declared, add_covariates(pplci.Dataset(frame, intervention="do"), "run")):
        assert "".join(data.notes).partition(":")[0] == note


def test_further_covariates():
    data = add_covariates(pplci.Dataset(COHORT, **ROLES), ["sex", "arm", "age", "ward"])
    expected = pplci.Dataset(COHORT, **ROLES | {"covariates": ["age", "plate", "sex", "arm", "ward"]})
    assert (data.variables, data.labels, data.categories) == (("x", "y"), {}, {})
    np.testing.assert_array_equal(data.covariates.dense, expected.covariates.dense)
    np.testing.assert_allclose(data.summary.compute_moments(), expected.summary.compute_moments())
    with pytest.raises(pplci.DataError, match="target cannot be a covariate: 'x'"):
        add_covariates(data, "x")


def test_an_indicator_of_two_levels():
    data = select_two_levels(pplci.Dataset(COHORT, **ROLES), "arm", "high", "Placebo")
    kept = COHORT[COHORT.arm != "low"]
    assert (data.labels["arm"], data.categories) == (("high", "placebo"), {})
    np.testing.assert_array_equal(data.rows.values[0, data.index("arm")], kept.arm == "placebo")
    np.testing.assert_array_equal(data.covariates.frame["age"], kept.age)
    assert select_two_levels(data, "sex", "male", "female").labels["sex"] == ("male", "female")
    for options in ({}, {"categorical": "kind"}):
        coded = pplci.Dataset(CODED, variables=["x", "y", "kind"], **options)
        assert select_two_levels(coded, "kind", 2.0, "3").rows.values[0, 2, :4].tolist() == [1, 0, 1, 0]
        with pytest.raises(pplci.DataError, match="no level '4'"):
            select_two_levels(coded, "kind", 2, 4)


def test_a_category_may_be_a_target():
    data = pplci.Dataset(XY.assign(arm=COHORT.arm, do="arm"), intervention="do")
    assert data.targets == ("arm",)
    assert select_two_levels(data, "arm", "low", "high").hard.tolist() == [[False, False, True]]
