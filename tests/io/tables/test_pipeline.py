"""A table is parsed once, and a column's error is raised only if a model uses the column."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.dataset.selection import select_columns
from tests.support.cohort_table import COHORT, ROLES, ROW_COUNT, XY, write_csv


def test_a_sentinel_in_a_covariate_is_never_deferred(tmp_path):
    with pytest.raises(pplci.DataError, match="'age' holds 999"):
        pplci.read(write_csv(COHORT.assign(age=COHORT.age.mask(COHORT.index == 7, 999)), tmp_path), **ROLES)


VALID = XY.assign(z=COHORT.age)
INVALID_COLUMNS = {
    "constant": (1.5, "constant"),
    "row number": (np.arange(ROW_COUNT), "row number"),
    "remarks": ([f"remark {number}" for number in range(ROW_COUNT)], "no category"),
    "mistyped": (COHORT.age.astype(object).mask(XY.index == 3, "4O.1"), "holds '4O.1'"),
    "missing": ((COHORT.age**2).mask(XY.index < 9), "missing: 9 in 'w'"),
    "empty": (np.nan, "missing: 120 in 'w'"),
    "missing label": (COHORT.arm.mask(XY.index < 9), "missing: 9 in 'w'"),
    "sentinel": ((XY.x**2).mask(XY.index < 2, -999), "holds -999"),
    "infinite": ((XY.x**2).mask(XY.index < 2, np.inf), "holds inf"),
    "collinear": (VALID.sum(axis=1), "collinear"),
}


@pytest.mark.parametrize("error_kind", INVALID_COLUMNS)
def test_a_column_error_is_deferred_until_the_column_is_used(tmp_path, error_kind):
    cells, message = INVALID_COLUMNS[error_kind]
    frame = VALID.assign(w=cells)
    from_file = pplci.read(write_csv(frame, tmp_path))
    for data in (from_file, pplci.Dataset(frame), pickle.loads(pickle.dumps(from_file))):
        selection = select_columns(data, ["x", "y", "z", "hidden"])
        pd.testing.assert_frame_equal(selection.to_frame(), VALID)
        assert selection.notes == ("Columns left out, as the graph does not have them: 'w'.",)
        for use in (data.require_all_usable, data.to_frame):
            with pytest.raises(pplci.DataError, match=message):
                use()
        with pytest.raises(pplci.DataError, match=message):
            select_columns(data, data.columns)
        if error_kind != "collinear":
            with pytest.raises(pplci.DataError, match=message):
                select_columns(data, ["x", "w"])


def test_collinear_columns_may_be_used_apart(tmp_path):
    assert select_columns(pplci.read(write_csv(VALID.assign(w=XY.x + XY.y), tmp_path)), ["x", "w"]).variables == (
        "x",
        "w",
    )


def test_many_invalid_columns(tmp_path):
    frame = VALID.assign(**{name: cells for name, (cells, _) in INVALID_COLUMNS.items()}, do=np.arange(ROW_COUNT) % 2)
    data = select_columns(pplci.read(write_csv(frame, tmp_path), intervention="do"), ["y", "z"])
    assert (data.variables, data.rows_by_regime) == (("x", "y", "z"), {"observational": 60, "do(x)": 60})


def test_an_error_in_a_target_is_raised_at_once(tmp_path):
    frame = VALID.assign(w=INVALID_COLUMNS["sentinel"][0], do=np.resize(["", "w"], ROW_COUNT))
    with pytest.raises(pplci.DataError, match="holds -999"):
        pplci.read(write_csv(frame, tmp_path), intervention="do")


def test_undeclared_interventions_are_never_ignored(tmp_path):
    with pytest.raises(pplci.DataError, match="pass it as intervention"):
        pplci.read(write_csv(VALID.assign(setting=COHORT["do"]), tmp_path))


@pytest.mark.parametrize("missing_count", [9, ROW_COUNT - 1])
def test_rows_are_not_dropped_for_a_column_outside_the_graph(tmp_path, missing_count):
    frame = VALID.assign(w=(XY.x**2).mask(XY.index < missing_count), z=VALID.z.mask(XY.index == 50))
    datasets = [pplci.read(write_csv(frame, tmp_path), missing="drop")]
    if missing_count == 9:
        datasets.append(pplci.Dataset(frame, missing="drop"))
    (tmp_path / "rows.csv").unlink()
    frame.loc[:, "x"] = 0.0
    for data in (*datasets, *pickle.loads(pickle.dumps(datasets))):
        pd.testing.assert_frame_equal(select_columns(data, ["x", "y"]).to_frame(), XY)
        assert len(select_columns(data, ["x", "y", "z"])) == ROW_COUNT - 1


@pytest.fixture
def parse_calls(monkeypatch):
    """One entry for each pass over a text file. Chunks have 50 rows."""
    calls, read_csv = [], pd.read_csv

    def count_call(*arguments, **options):
        calls.append(options)
        return read_csv(*arguments, **options)

    monkeypatch.setattr(pd, "read_csv", count_call)
    monkeypatch.setattr("pplci.io.tables.table.MAX_CHUNK_ROWS", 50)
    return calls


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize("max_bytes", [10**9, 1000], ids=["in memory", "spooled"])
def test_invalid_columns_cause_no_second_parse(tmp_path, monkeypatch, parse_calls, missing, max_bytes):
    monkeypatch.setattr("pplci.io.tables.store.MAX_IN_MEMORY_BYTES", max_bytes)
    columns = {name: cells for name, (cells, _) in INVALID_COLUMNS.items() if name != "missing label"}
    # Its missing cell drops a row two chunks before its invalid cell is found.
    columns["late"] = (XY.y**2).astype(object).mask(XY.index == 20).mask(XY.index == 110, "4O.1")
    frame = VALID.assign(**columns, do=np.arange(ROW_COUNT) % 2)
    data = pplci.read(write_csv(frame, tmp_path), intervention="do", missing=missing)
    selection = select_columns(data, ["y", "z"])
    pd.testing.assert_frame_equal(selection.to_frame().drop(columns="do"), VALID)
    np.testing.assert_allclose(selection.summary.compute_moments(), [VALID.mean(), VALID.std(ddof=0)], rtol=1e-12)
    with pytest.raises(pplci.DataError, match=r"row 112: column 'late' holds '4O\.1'"):
        select_columns(data, ["y", "late"])
    assert len(parse_calls) == 1


def test_a_screen_is_parsed_once(tmp_path, parse_calls):
    counts = pd.DataFrame(np.random.default_rng(0).poisson(2, (ROW_COUNT, 60))).add_prefix("G")
    frame = counts.assign(arm=COHORT.arm, plate=COHORT.plate, do=np.resize(["", "G1"], ROW_COUNT))
    data = pplci.read(write_csv(frame, tmp_path), intervention="do", soft=True, covariates="plate")
    assert data.wide and len(parse_calls) == 1
    np.testing.assert_array_equal(data.rows.values[0].T, counts)
    assert list(data.covariates.frame["plate"]) == list(COHORT.plate)


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize("max_labels", [10, 30], ids=["first chunk", "second chunk"])
@pytest.mark.parametrize("max_bytes", [10**9, 1000], ids=["in memory", "streamed"])
def test_too_many_labels_resume_the_pass_as_a_screen(
    tmp_path, monkeypatch, parse_calls, has_categories, max_labels, max_bytes
):
    monkeypatch.setattr("pplci.io.tables.accumulation.MAX_LABELS", max_labels)
    monkeypatch.setattr("pplci.io.tables.store.MAX_IN_MEMORY_BYTES", max_bytes)
    labels = [f"guide{index // 2}" for index in range(ROW_COUNT)]
    frame = VALID.assign(do=labels, **({"sex": COHORT.sex} if has_categories else {}))
    data = pplci.read(write_csv(frame, tmp_path), intervention="do", unmeasured_targets=True)
    assert data.wide and data.variables == ("x", "y", "z")
    np.testing.assert_array_equal(data.rows.values[0].T, VALID)
    assert [data.regimes[code].unmeasured for code in data.codes] == [(label,) for label in labels]
    was_streamed = max_bytes == 1000 and max_labels == 30 and not has_categories
    assert len(parse_calls) == (2 if was_streamed else 1)


def test_integer_codes_beside_unselected_columns_cause_no_second_parse(tmp_path, parse_calls):
    frame = pd.concat([COHORT.arm, VALID], axis=1).assign(do=np.resize([0, 2], ROW_COUNT))
    data = pplci.read(write_csv(frame, tmp_path), intervention="do", variables=["x", "y"])
    assert data.rows_by_regime == {"observational": 60, "do(y)": 60}
    assert len(parse_calls) == 1


@pytest.mark.parametrize("cells", [2024, (XY.x**2).mask(XY.index == 40)], ids=["constant", "missing"])
def test_an_invalid_column_does_not_hide_a_subtotal(cells):
    frame = VALID.copy()
    frame.loc[40] = VALID[:40].sum()
    with pytest.raises(pplci.DataError, match="row 41 holds the sums"):
        pplci.Dataset(frame.assign(w=cells))


def test_a_missing_value_error_names_only_the_used_columns():
    data = pplci.Dataset(VALID.assign(v=(XY.x**2).mask(XY.index < 9), w=(XY.y**2).mask(XY.index == 30)))
    with pytest.raises(pplci.DataError, match=r"missing: 1 in 'w'\. The first: The table, row 31\."):
        select_columns(data, ["x", "w"])
