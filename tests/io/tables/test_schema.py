"""Categories, covariates, clusters and times."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import rdata

import pplci
from pplci.cli.inputs import read_data
from pplci.cli.parser import build_parser
from tests.support.cohort_table import COHORT, ROLES, ROW_COUNT, XY, write_csv


def assert_spans(covariates, *columns):
    """`dense` and the constant span exactly these columns and the constant."""
    expected = np.column_stack([np.ones(len(covariates.frame)), *columns]).astype(float)
    both = np.column_stack([expected, covariates.dense.T])
    assert np.linalg.matrix_rank(both) == np.linalg.matrix_rank(expected) == 1 + len(covariates.dense)


@pytest.mark.parametrize("from_file", [False, True])
def test_every_role(tmp_path, from_file):
    data = pplci.read(write_csv(COHORT, tmp_path), **ROLES) if from_file else pplci.Dataset(COHORT, **ROLES)
    assert (data.variables, data.labels) == (("x", "y", "sex"), {"sex": ("female", "male")})
    assert data.summary.factors.shape == (1, 2, 4, 4)
    np.testing.assert_array_equal(data.rows.values[0, 2], COHORT.sex == "male")
    assert list(data.categories["arm"]) == list(COHORT.arm)
    covariates = data.covariates
    assert (covariates.names, covariates.dense_names) == (("age", "plate"), ("age",))
    np.testing.assert_allclose(covariates.dense[0], COHORT.age - COHORT.age.mean(), atol=1e-12)
    assert (covariates.absorbed_name, covariates.is_numeric.tolist()) == ("plate", [True])
    assert [f"P{code}" for code in covariates.absorbed] == list(COHORT.plate)
    np.testing.assert_array_equal(data.clusters, COHORT.ward // 10)
    np.testing.assert_array_equal(data.time_rank, np.arange(ROW_COUNT)[::-1])
    assert (data.cluster_name, data.time_name) == ("ward", "day")


def test_the_command_line_takes_the_roles(tmp_path):
    def read(*arguments):
        options = build_parser().parse_args(["check", str(write_csv(COHORT, tmp_path)), *arguments])
        return read_data(options)

    common = ["--intervention", "do", "--cluster", "ward", "--time", "day"]
    assert repr(read(*common, "--covariates", "age,plate")) == repr(pplci.Dataset(COHORT, **ROLES))
    assert len(read(*common, "--covariates", "bs(age, df=4) + sex").covariates.dense) == 5


@pytest.mark.parametrize("name", ["age", "sex", "arm", "plate", "ward", "day"])
def test_missing_values_in_any_role(name):
    frame = COHORT.assign(**{name: COHORT[name].mask(COHORT.index == 7)})
    with pytest.raises(pplci.DataError, match=f"missing: 1 in '{name}'.*row 8"):
        pplci.Dataset(frame, **ROLES).to_frame()
    dropped = pplci.Dataset(frame, missing="drop", **ROLES)
    pd.testing.assert_frame_equal(dropped.to_frame(), pplci.Dataset(COHORT.drop(7), **ROLES).to_frame())


CODES = np.resize([3, 1, 2], ROW_COUNT)
CODED = XY.assign(kind=CODES)
FACTOR = XY.assign(kind=pd.Categorical(CODES.astype(str).astype(object)))
NAMES = {1: "1", 2: "2", 3: "3"}


def write_and_read(write, path):
    write(path)
    return pplci.read(path)


@pytest.mark.parametrize(
    "build",
    [
        lambda directory: pplci.Dataset(CODED.astype({"kind": "category"})),
        lambda directory: pplci.Dataset(pl.from_pandas(FACTOR)),
        lambda directory: pplci.Dataset(pa.table({**XY, "kind": pa.array(CODES).dictionary_encode()})),
        lambda directory: pplci.Dataset(pa.table(FACTOR).to_pandas(types_mapper=pd.ArrowDtype)),
        lambda directory: pplci.Dataset(CODED * 1.0, categorical="kind"),
        lambda directory: write_and_read(FACTOR.to_parquet, directory / "rows.parquet"),
        lambda directory: write_and_read(lambda path: FACTOR.to_stata(path, write_index=False), directory / "rows.dta"),
        lambda directory: write_and_read(lambda path: rdata.write_rds(path, FACTOR), directory / "rows.rds"),
        lambda directory: write_and_read(
            lambda path: pyreadstat.write_sav(CODED, path, variable_value_labels={"kind": NAMES}),
            directory / "rows.sav",
        ),
    ],
)
def test_categories_are_never_numbers(tmp_path, build):
    data = build(tmp_path)
    assert data.variables == ("x", "y")
    assert list(data.categories["kind"]) == list(CODES.astype(str))
    with pytest.raises(pplci.DataError, match=r"'kind' is a category.*covariates.*contrast=\('1', '2'\)"):
        data.index("kind")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["yes", "no"], ("no", "yes")),
        (["active", "placebo"], ("placebo", "active")),
        (["Case", "Control"], ("Control", "Case")),
        (["aspirin", "none"], ("none", "aspirin")),
        (["current", "non-smoker"], ("non-smoker", "current")),
        (["+", "-"], ("-", "+")),
        (["drug", "0"], ("0", "drug")),
        (["week 10", "week 2"], ("week 2", "week 10")),
        (pd.Categorical(["no", "yes"], ["yes", "unused", "no"]), ("yes", "no")),
        (pd.Categorical(["active", "placebo"], ordered=True), ("active", "placebo")),
        (pd.Categorical(["active", "placebo"]), ("placebo", "active")),
    ],
)
def test_two_labels_are_a_variable(cells, labels):
    column = pd.Series(cells).take(np.arange(ROW_COUNT) % 2).values
    data = pplci.Dataset(XY.assign(arm=column))
    assert data.labels == {"arm": labels}
    np.testing.assert_array_equal(data.rows.values[0, 2], column == labels[1])


def test_a_file_of_labels_alone(tmp_path):
    frame = COHORT[["sex"]].assign(died=np.resize(["no", "no", "yes"], ROW_COUNT))
    frame.to_excel(tmp_path / "rows.xlsx", index=False)
    for path in (write_csv(frame, tmp_path), tmp_path / "rows.xlsx"):
        assert pplci.read(path).labels == {"sex": ("female", "male"), "died": ("no", "yes")}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0", "1"] * 59 + ["l", "0"], "row 119: column 'z' holds 'l'"),
        (["0"] * 119 + ["l"], "row 120: column 'z' holds 'l'"),
        ([f"{dose} mg" for dose in range(20)] * 6, "row 1: column 'z' holds '0 mg'"),
        ([f"remark {number}" for number in range(ROW_COUNT)], "120 labels in 120 rows"),
        (["a", "b", "#REF!"] * 40, "row 3: column 'z' holds '#REF!'"),
        (["a"] * ROW_COUNT, "constant.*'z'"),
    ],
)
def test_text_that_is_no_category(cells, message):
    with pytest.raises(pplci.DataError, match=message):
        pplci.Dataset(XY.assign(z=cells)).to_frame()


@pytest.mark.parametrize(
    ("name", "units"), [("Subject_ID", np.resize([7, 3, 12], ROW_COUNT)), ("who", np.arange(ROW_COUNT) // 3)]
)
def test_identifiers_are_categories_unless_listed(name, units):
    data = pplci.Dataset(XY.assign(**{name: units}))
    assert list(data.categories) == [name]
    assert "read as a category" in data.notes[0]
    assert pplci.Dataset(XY.assign(**{name: units}), variables=["x", name]).variables == ("x", name)


def test_a_formula():
    frame = COHORT.drop(columns=["do", "day"]).rename(columns={"age": "age (y)"})
    formula = "~ sex * `age (y)` + I(`age (y)` ** 2) + C(ward) + C(plate) + poly(y, 2)"
    covariates = pplci.Dataset(frame, covariates=formula).covariates
    assert set(covariates.names) == {"sex", "age (y)", "ward", "plate", "y"}
    assert covariates.absorbed_name == "plate"
    assert np.array(covariates.dense_names)[covariates.is_numeric].tolist() == ["age (y)"]
    male, age = COHORT.sex == "male", COHORT.age - 50
    assert_spans(covariates, male, age, male * age, age**2, pd.get_dummies(COHORT.ward), COHORT.y, COHORT.y**2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "agee"}, "no column 'agee'. Did you mean 'age'"),
        ({"covariates": "sex + agee"}, "no column 'agee'. Did you mean 'age'"),
        ({"covariates": "sex + bs(agee, df=4)"}, "Cannot compute.*agee"),
        ({"covariates": "sex + (age"}, "as a formula"),
        ({"covariates": "y ~ age"}, "right side"),
        ({"covariates": "log(age - 50)"}, "missing or infinite"),
        ({"covariates": ["do"]}, "cannot also"),
        ({"covariates": ["x"]}, "target 'x', which is not among the variables"),
        ({"cluster": ["ward", "plate"]}, "name of one column"),
        ({"time": "arm"}, "time column 'arm' holds 'placebo'"),
        ({"log": "sex"}, "no logarithm"),
    ],
)
def test_bad_roles_are_named(options, message):
    with pytest.raises(pplci.DataError, match=message):
        pplci.Dataset(COHORT.drop(columns="day"), intervention="do", **options).to_frame()


def test_redundant_covariates_are_skipped():
    year = 2000 + COHORT.age / 5
    frame = XY.assign(plate=COHORT.plate, year=year, square=year**2, cube=year**3, flat=0.1)
    frame = frame.assign(shelf=frame.plate.str.len(), months=12 * year)
    data = pplci.Dataset(frame, covariates=frame.columns[2:])
    assert data.covariates.dense_names == ("year", "square", "cube")
    assert "'flat', 'shelf', 'months'" in data.notes[0]


def test_a_covariate_may_be_the_cluster_or_the_time():
    data = pplci.Dataset(COHORT[["x", "y", "ward", "day"]], covariates=["ward", "day"], cluster="ward", time="day")
    assert_spans(data.covariates, pd.get_dummies(COHORT.ward), np.arange(ROW_COUNT))
    data = pplci.Dataset(COHORT[["x", "y", "ward"]], covariates="C(ward)", time="ward")
    assert_spans(data.covariates, pd.get_dummies(COHORT.ward))
    np.testing.assert_array_equal(data.time_rank, COHORT.ward // 10)


@pytest.mark.parametrize(
    "variant", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%Y-%m-%dT%H:%M:%S+01:00", "%Y%m%d"]
)
def test_dates_as_text(tmp_path, variant):
    data = pplci.read(write_csv(XY.assign(day=COHORT.day.dt.strftime(variant)), tmp_path), time="day")
    np.testing.assert_array_equal(data.time_rank, np.arange(ROW_COUNT)[::-1])


def test_dates_whose_order_is_ambiguous():
    with pytest.raises(pplci.DataError, match="day or the month"):
        pplci.Dataset(XY.assign(day=np.resize(["01/02/2024", "02/01/2024"], ROW_COUNT)), time="day")


def test_cluster_labels_are_text(tmp_path):
    data = pplci.read(write_csv(XY.assign(pen=np.resize(["1.1", "1.10", "01"], ROW_COUNT)), tmp_path), cluster="pen")
    assert data.clusters.max() == 2
