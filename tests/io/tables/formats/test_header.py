"""Files as people save them, with titles, indexes and sheets, give the clean file's rows."""

import gzip
import io

import pandas as pd
import pytest

import pplci
from tests.support.systems import simulate_triangle

FRAME = simulate_triangle(count=20).round(4).rename(columns={"X2": "größe"}).replace("X2", "größe")
CLEAN = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
HEADER, BODY = CLEAN.split("\n", 1)


def assert_same_rows(data):
    pd.testing.assert_frame_equal(data.to_frame(), FRAME, check_dtype=False, rtol=1e-12)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r").encode(),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        GERMAN.encode(),
        f"sep=;\n{GERMAN}".encode(),
        f"Trial 7, week 2\nExported;2024-03-01\n\n{GERMAN}".encode(),
        f"# version 1.2\n{CLEAN}".encode(),
        f"Trial,,,\n,,,\n{HEADER}\n\n{BODY}\n,,,\n\n".encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace("\n", ",\n").encode(),
        CLEAN.replace("-", "−").encode(),
        CLEAN.replace(",\n", ",NA\n").encode(),
        FRAME.to_csv().encode(),
        FRAME.to_csv(index_label=False).encode(),
        FRAME.rename(index="cell {}".format).to_csv(quoting=1).encode(),
        gzip.compress(GERMAN.encode()),
    ],
    ids=range(18),
)
def test_text_as_saved(tmp_path, content):
    (tmp_path / "rows.csv").write_bytes(content)
    assert_same_rows(pplci.read(tmp_path / "rows.csv", intervention="do"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;2,345\n3,456;1,111\n7,123;4,000\n", "decimal=','"),
        ("1.5,2.5\n3.5,1.25\n2.5,7.5\n", "no header"),
        ("a,b\nmg,mm\n1.5,2.5\n3.5,1.25\n2.5,7.5\n", "row 2: column 'a' holds 'mg'"),
        ("a,b\n1.5,2.5\n3,5,1.25\n2.5,7.5\n4.5,1.5\n", "row 3, has more cells"),
        ("a,a\n1.5,2.5\n3.5,1.25\n2.5,7.5\n", "more than one column called 'a'"),
        ("a;b\n1,5;2,5\n3.5;1,25\n2,5;7,5\n", "row 3: column 'a' holds '3.5'"),
        ("a,,b\n1.5,0.3,2.5\n3.5,0.1,1.25\n2.5,0.7,7.5\n", "no name in column 2"),
        ("", "no table"),
    ],
)
def test_ambiguous_text_names_the_cause(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(pplci.DataError, match=message):
        pplci.read(tmp_path / "rows.csv")


def test_thousands_are_read_once_the_decimal_mark_is_known(tmp_path):
    (tmp_path / "rows.csv").write_text("a;b\n1.234;2,5\n2.000,5;1\n17;7,25\n3;3\n")
    assert pplci.read(tmp_path / "rows.csv").to_frame()["a"].tolist() == [1234, 2000.5, 17, 3]


def test_columns_named_by_numbers(tmp_path):
    FRAME.drop(columns="do").set_axis(range(3), axis=1).to_csv(tmp_path / "rows.csv")
    data = pplci.read(tmp_path / "rows.csv")
    assert (data.variables, len(data)) == (("0", "1", "2"), 100)


def test_a_first_row_that_counts_is_no_header(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n\n1,2\n5,3\n4,9\n")
    assert pplci.read(tmp_path / "rows.csv").to_frame()["a"].tolist() == [1, 5, 4]


def test_numbered_files_are_not_intervention_codes(tmp_path):
    for number in (1, 2):
        FRAME.drop(columns="do")[number::2].to_csv(tmp_path / f"{number}.csv", index=False)
    with pytest.raises(pplci.DataError, match="The label '1'"):
        pplci.read(tmp_path)
    assert pplci.read(tmp_path, targets={"*": []}).rows_by_regime == {"observational": 99}


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(GERMAN.encode())))
    assert_same_rows(pplci.read("-", intervention="do"))


def test_excel_and_parquet(tmp_path):
    FRAME.to_excel(tmp_path / "rows.xlsx", startrow=2, startcol=1)
    FRAME.set_axis(range(0, 200, 2)).iloc[list(range(100))].to_parquet(tmp_path / "rows.parquet")
    for name in ("rows.xlsx", "rows.parquet"):
        assert_same_rows(pplci.read(tmp_path / name, intervention="do"))


def test_a_merged_label_holds_for_all_its_rows(tmp_path):
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
        FRAME.to_excel(book, index=False)
        book.sheets["Sheet1"].merge_cells("D42:D61")
    assert_same_rows(pplci.read(tmp_path / "rows.xlsx", intervention="do"))


def test_a_file_or_sheet_for_each_condition(tmp_path):
    parts = {do or "control": part.drop(columns="do") for do, part in FRAME.groupby("do", sort=False)}
    parts["X3"] = parts["X3"].rename(columns=str.lower).iloc[:, ::-1]
    (tmp_path / "runs").mkdir()
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["Four conditions"]}).to_excel(book, sheet_name="Notes", index=False)
        for number, (name, part) in enumerate(parts.items()):
            part.to_excel(book, sheet_name=name, index=False)
            part.to_csv(tmp_path / "runs" / f"{number} {name}.csv", index=False)
    assert_same_rows(pplci.read(tmp_path / "book.xlsx"))
    assert_same_rows(pplci.read(tmp_path / "runs", targets={"*control": [], "*X1": "X1", "2*": "größe", "3 X3": "X3"}))
    with pytest.raises(pplci.DataError, match=r"'0 control'.*targets"):
        pplci.read(tmp_path / "runs" / "*.csv")
    with pytest.raises(pplci.DataError, match="only once"):
        pplci.read([tmp_path / "book.xlsx"] * 2)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.xlsx", "rows.csv.gz"])
def test_a_corrupt_file_is_an_error(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(CLEAN.encode())[:-20])
    with pytest.raises(pplci.DataError, match="Cannot read"):
        pplci.read(tmp_path / name)
