"""Each format gives the rows that were written, with their labels and missing values."""

import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import rdata
from scipy import sparse

import pplci
from pplci.io.tables.formats.registry import list_data_files
from tests.support.systems import build_dataset, list_variable_names, simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
VALUES = FRAME[list_variable_names(3)]
ARMS = {0: "none", 1: "X1", 2: "X2", 3: "X3"}
CODED = FRAME.assign(do=FRAME["do"].map({"": 0, "X1": 1, "X2": 2, "X3": 3}) + 10)
LABELS = {code + 10: label for code, label in ARMS.items()}
FACTOR = pd.Categorical(FRAME["do"].replace("", None).astype(object))


def assert_same_rows(data, frame=FRAME):
    rows, expected = (each.sort_values("X3", ignore_index=True) for each in (data.to_frame(), frame))
    pd.testing.assert_frame_equal(rows, expected, check_dtype=False, rtol=1e-12)


def build_anndata(matrix):
    obs = pd.DataFrame({"do": FACTOR, "depth": np.arange(100)}, index=[f"cell{k}" for k in range(100)])
    return pytest.importorskip("anndata").AnnData(matrix, obs=obs, var=pd.DataFrame(index=list_variable_names(3)))


WRITERS = {
    "text.dta": lambda path: pyreadstat.write_dta(FRAME, path),
    "labelled.dta": lambda path: pyreadstat.write_dta(CODED, path, variable_value_labels={"do": LABELS}),
    "labelled.sav": lambda path: pyreadstat.write_sav(CODED, path, variable_value_labels={"do": LABELS}),
    "text.zsav": lambda path: pyreadstat.write_sav(FRAME, path, compress=True),
    "factor.rds": lambda path: rdata.write_rds(path, VALUES.assign(do=FACTOR)),
    "factor.RData": lambda path: rdata.write_rda(path, {"seed": 1, "trial": VALUES.assign(do=FACTOR)}),
    "dense.h5ad": lambda path: build_anndata(VALUES.to_numpy()).write_h5ad(path),
    "sparse.h5ad": lambda path: build_anndata(sparse.csr_matrix(VALUES.to_numpy())).write_h5ad(path),
    "polars.parquet": lambda path: pl.from_pandas(VALUES.assign(do=FACTOR)).write_parquet(path),
    "indexed.parquet": lambda path: FRAME.set_axis(pd.Index(VALUES.X1**2, name="weight")).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_same_rows(pplci.read(tmp_path / name, intervention="do"))


@pytest.mark.parametrize("suffix", ["dta", "sav", "rds", "h5ad"])
def test_a_corrupt_file_is_an_error(tmp_path, suffix):
    if suffix == "h5ad":
        pytest.importorskip("anndata")
    (tmp_path / f"rows.{suffix}").write_text(FRAME.to_csv())
    with pytest.raises(pplci.DataError, match="Cannot read"):
        pplci.read(tmp_path / f"rows.{suffix}")


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("rds", "rdata", "r"), ("h5ad", "anndata", "anndata")],
)
def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch, suffix, module, extra):
    if suffix == "h5ad":
        pytest.importorskip("h5py")
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"rows.{suffix}").touch()
    with pytest.raises(pplci.DataError, match=rf"pip install 'pplci\[{extra}\]'"):
        pplci.read(tmp_path / f"rows.{suffix}")


def test_no_reader_is_imported_before_it_is_needed():
    heavy = {"anndata", "formulaic", "openpyxl", "pyreadstat", "rdata"}
    code = f"import sys; from pplci import read; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_value_codes_are_missing(tmp_path):
    marked = VALUES.astype({"X2": object})
    marked.loc[4, "X2"] = "a"
    pyreadstat.write_dta(marked, tmp_path / "rows.dta", missing_user_values={"X2": ["a"]})
    coded = VALUES.assign(X2=VALUES.X2.mask(VALUES.index == 4, 3.0))
    pyreadstat.write_sav(coded, tmp_path / "rows.sav", missing_ranges={"X2": [3.0]})
    pyreadstat.write_sav(coded, tmp_path / "refused.sav", variable_value_labels={"X2": {3.0: "Refused"}})
    rdata.write_rds(tmp_path / "rows.rds", VALUES.assign(X2=pd.array([1, 5, 2, 8, None] + [3] * 95, "Int32")))
    for path in tmp_path.iterdir():
        with pytest.raises(pplci.DataError, match=r"missing: 1 in 'X2'.*row 5"):
            pplci.read(path).to_frame()


def test_labels_on_the_ends_of_a_scale_leave_it_numeric(tmp_path):
    rated = VALUES.assign(pain=np.resize([1, 4, 2, 7, 5, 3, 6], 100))
    rated.to_stata(tmp_path / "rows.dta", write_index=False, value_labels={"pain": {1: "least", 7: "worst"}})
    assert_same_rows(pplci.read(tmp_path / "rows.dta"), rated)


def test_several_r_frames_are_pooled_only_if_chosen(tmp_path):
    frame = VALUES.assign(do=FACTOR)
    rdata.write_rda(tmp_path / "rows.rda", {"raw": frame, "clean": frame})
    with pytest.raises(pplci.DataError, match=r"'raw', 'clean'.*sheet"):
        pplci.read(tmp_path / "rows.rda", intervention="do")
    assert_same_rows(pplci.read(tmp_path / "rows.rda", intervention="do", sheet="clean"))


@pytest.mark.parametrize("variant", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_an_anndata_object(variant):
    screen = build_anndata(variant(VALUES.to_numpy()))
    assert_same_rows(build_dataset(screen))
    assert pplci.Dataset(screen, variables=["X3", "depth"]).variables == ("X3", "depth")


def test_an_anndata_layer(tmp_path):
    screen = build_anndata(np.ones((100, 3)))
    screen.layers["logged"] = VALUES.to_numpy()
    screen.write_h5ad(tmp_path / "rows.h5ad")
    assert_same_rows(pplci.read(tmp_path / "rows.h5ad", intervention="do", sheet="logged"))


@pytest.mark.parametrize("kind", [pl.Categorical, pl.Enum(list_variable_names(3))])
def test_polars_categories_with_nulls(kind):
    labels = pl.Series("do", [label or None for label in FRAME["do"]], kind)
    assert_same_rows(build_dataset(pl.from_pandas(VALUES).with_columns(labels)))


@pytest.mark.parametrize(
    "pattern", ["part-{:05}-1f0c.c000.snappy.parquet", "part.{}.parquet", "{:06}_0"], ids=["Spark", "Dask", "Hive"]
)
def test_a_directory_of_parquet_parts_is_one_table(tmp_path, pattern):
    for number in range(12):
        FRAME[10 * number : 10 * number + 10].to_parquet(tmp_path / pattern.format(number), index=False)
    (tmp_path / ".part-00000.crc").write_bytes(b"crc")
    pd.testing.assert_frame_equal(pplci.read(tmp_path, intervention="do").to_frame(), FRAME, check_dtype=False)
    assert len(list_data_files(tmp_path)) == 12


def test_the_keys_of_partitions_are_columns(tmp_path):
    labelled = FRAME.assign(do=FRAME["do"].map({"": None, "X1": "01", "X2": "a b/c", "X3": "1"}))
    pq.write_to_dataset(pa.Table.from_pandas(labelled), tmp_path, partition_cols=["do"])
    (tmp_path / "_SUCCESS").touch()
    assert_same_rows(pplci.read(tmp_path, intervention="do", targets={"01": "X1", "a b/c": "X2", "1": "X3"}))


def test_parquet_files_named_for_conditions_stay_conditions(tmp_path):
    for label, part in FRAME.groupby("do"):
        part[list_variable_names(3)].to_parquet(tmp_path / f"{label or 'control'}.parquet")
    assert_same_rows(pplci.read(tmp_path))


def test_a_parquet_index_is_used_only_if_named(tmp_path):
    FRAME.set_index("do").to_parquet(tmp_path / "rows.parquet")
    assert_same_rows(pplci.read(tmp_path / "rows.parquet", intervention="do"))
    with pytest.raises(pplci.DataError, match="index 'do' looks like interventions"):
        pplci.read(tmp_path / "rows.parquet")


def write_workbook(path, sheets, hidden=(), cells=None):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False)
            book.sheets[name].sheet_state = "hidden" if name in hidden else "visible"
            for cell, value in (cells or {}).items():
                book.sheets[name][cell] = value
    return path


def test_hidden_sheets_are_skipped_unless_named(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", {"clean": FRAME, "raw": FRAME[:90]}, hidden=["raw"])
    data = pplci.read(path, intervention="do")
    assert_same_rows(data)
    assert data.notes == ("Hidden sheets of book.xlsx were skipped: 'raw'.",)
    assert len(pplci.read(path, intervention="do", sheet="raw")) == 90


def test_pooling_sheets_is_never_silent(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", {"May": FRAME[:50], "June": FRAME[50:]})
    with pytest.raises(pplci.DataError, match=r"several sheets.*'May', 'June'"):
        pplci.read(path, intervention="do")
    for sheet in ("*", ["may", "June"]):
        assert_same_rows(pplci.read(path, intervention="do", sheet=sheet))
    assert "'May', 'June'" in pplci.read(path, exclude="do", targets={"*": []}).notes[0]


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ("D50", "#N/A", "spreadsheet error #N/A"),
        ("D50", "#REF!", "spreadsheet error #REF!"),
        ("D50", '=IF(A50>0,"X1","X2")', "intervention column holds a formula without a value"),
        ("B50", "=A50*2", "row 50: column 'X2' holds a formula without a value"),
        ("B50", "#DIV/0!", "row 50: column 'X2' holds '#DIV/0!'"),
    ],
)
def test_a_spreadsheet_error_is_named(tmp_path, cell, value, message):
    with pytest.raises(pplci.DataError, match=message):
        pplci.read(write_workbook(tmp_path / "book.xlsx", {"rows": FRAME}, cells={cell: value}), intervention="do")


@pytest.mark.parametrize(
    ("stored", "is_calculated"), [('t="str"><f>""</f><v></v>', True), ('><f>""</f><v>0</v>', False)]
)
def test_a_formula_counts_if_it_was_calculated(tmp_path, stored, is_calculated):
    path = write_workbook(tmp_path / "draft.xlsx", {"rows": FRAME}, cells={"D5": 12345})
    with zipfile.ZipFile(path) as draft, zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        for name in draft.namelist():
            book.writestr(name, draft.read(name).replace(b't="n"><v>12345</v>', stored.encode()))
    assert openpyxl.load_workbook(tmp_path / "book.xlsx")["rows"]["D5"].data_type == "f"
    if is_calculated:
        assert_same_rows(pplci.read(tmp_path / "book.xlsx", intervention="do"))
    else:
        with pytest.raises(pplci.DataError, match="formula without a value"):
            pplci.read(tmp_path / "book.xlsx", intervention="do")


def test_r_dates_and_haven_labels(tmp_path):
    converter = rdata.conversion.ConverterFromPythonToR()
    # Symbols are written in full each time, as references to earlier ones would not survive the edits below.
    converter.convert_to_r_sym = lambda name: type(converter)().convert_to_r_sym(name)
    frame = VALUES.assign(smoker=np.resize([1.0, 2.0, 1.0, 9.0], 100), day=19_000.0 - np.arange(100))
    r_data = converter.convert_to_r_data(frame)
    smoker, day = r_data.object.value[3:]
    codes = converter.convert_to_r_object(np.array([1.0, 2.0]))

    def set_attributes(vector, attributes):
        vector.attributes = converter.convert_to_r_attributes(attributes)
        vector.info.attributes = True
        vector.info.object = "class" in attributes

    set_attributes(codes, {"names": np.array(["yes", "no"])})
    classes = np.array(["haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double"])
    set_attributes(smoker, {"labels": None, "na_values": 9.0, "class": classes})
    # The writer has no named vectors, so this one is put at the head of the attributes afterwards.
    smoker.attributes.value = (codes, smoker.attributes.value[1])
    set_attributes(day, {"class": "Date"})
    rdata.unparser.unparse_file(tmp_path / "rows.rds", r_data)
    data = pplci.read(tmp_path / "rows.rds", time="day", missing="drop")
    assert (data.labels, len(data)) == ({"smoker": ("yes", "no")}, 75)
    assert data.to_frame()["day"][0] == pd.Timestamp("2022-01-08")
