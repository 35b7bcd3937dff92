"""Encodings, delimiters, compression and format selection of data files."""

import bz2
import csv
import gzip
import io
import lzma
import sqlite3
import sys
import tempfile
import zipfile
from compression import zstd
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import pplci
from pplci.cli import main
from pplci.io.tables.formats.source import InputFile
from tests.support.systems import simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
CSV = FRAME.to_csv(index=False)
LONG_CSV = "x,y,site\n" + "".join(f"{row % 97}.5,{row % 89}.25,north\n" for row in range(80_000))


def read_bytes(directory, content, name="rows.csv", **options):
    (directory / name).write_bytes(content)
    return pplci.read(directory / name, **options)


def assert_same_rows(data, expected=FRAME):
    pd.testing.assert_frame_equal(data.to_frame(), expected, check_dtype=False, rtol=1e-12)


def compress_zip(content, names=("export/rows.csv", "__MACOSX/export/._rows.csv")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress, "zip": compress_zip}


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1251", "возраст"), ("cp1250", "płeć"), ("shift_jis", "年齢"), ("utf-16-be", "âge")]
)
def test_explicit_encoding(tmp_path, encoding, name):
    data = read_bytes(tmp_path, CSV.replace("X1", name).encode(encoding), intervention="do", encoding=encoding)
    assert data.variables == (name, "X2", "X3")
    assert not data.notes


def test_encoding_option_of_the_command_line(tmp_path, capsys):
    (tmp_path / "rows.csv").write_bytes(CSV.replace("X1", "возраст").encode("cp1251"))
    assert main(["effects", str(tmp_path / "rows.csv"), "--intervention", "do", "--encoding", "cp1251"]) == 0
    assert "возраст" in capsys.readouterr().out


def test_an_assumed_code_page_is_reported(tmp_path):
    data = read_bytes(tmp_path, CSV.replace("X1", "возраст").encode("cp1251"), intervention="do")
    assert "Windows-1252, which gives 'âîçðàñò'" in data.notes[0]
    assert "--encoding" in data.notes[0]


def test_explicit_utf8_skips_the_byte_order_mark(tmp_path):
    assert_same_rows(read_bytes(tmp_path, CSV.encode("utf-8-sig"), intervention="do", encoding="utf-8"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_single_accent_is_decoded_at_any_offset(tmp_path, encoding):
    assert read_bytes(tmp_path, CSV.replace("X1", "é").encode(encoding), intervention="do").variables[0] == "é"
    data = read_bytes(tmp_path, f"{LONG_CSV}1.5,2.5,café\n".encode(encoding))
    assert data.labels == {"site": ("café", "north")}


@pytest.mark.parametrize("encoding", ["no-such-codec", "base64", "", 1251, "utf-8", "ascii", "utf-16"])
def test_a_wrong_encoding_is_named(tmp_path, encoding):
    with pytest.raises(pplci.DataError, match="encoding"):
        read_bytes(tmp_path, CSV.replace("X1", "возраст").encode("cp1251"), intervention="do", encoding=encoding)


SPACE_DELIMITED = {
    "write.table": FRAME.rename(index=str).to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "decimal comma": FRAME.replace("", "NA").to_csv(sep=" ", index=False, decimal=","),
    "pandas": FRAME.to_csv(sep=" "),
    "aligned": FRAME.replace("", "NA").to_string(index=False),
    "aligned with index": FRAME.to_string(),
}


@pytest.mark.parametrize("style", SPACE_DELIMITED)
def test_space_delimited_text(tmp_path, style):
    assert_same_rows(read_bytes(tmp_path, SPACE_DELIMITED[style].encode(), "rows.txt", intervention="do"))


@pytest.mark.parametrize("delimiter", " ,\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_row_names_when_the_first_label_comes_late(tmp_path, delimiter, quoting):
    frame = simulate_triangle(count=150).round(4)
    text = frame.rename(index=str).to_csv(sep=delimiter, index_label=False, quoting=quoting)
    assert_same_rows(read_bytes(tmp_path, text.encode(), intervention="do"), frame)


def test_an_empty_cell_between_spaces_shifts_no_column(tmp_path):
    frame = FRAME.assign(X2=FRAME.X2.mask(FRAME.index == 90))
    with pytest.raises(pplci.DataError, match="row 92, has 3 space-delimited cells, not 4"):
        read_bytes(tmp_path, frame.to_csv(sep=" ", index=False).encode(), intervention="do", missing="drop")


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_spaces_in_names_and_padding_are_no_delimiter(tmp_path, delimiter):
    frame = FRAME.replace(r"X(\d)", r"dose \1 in mg", regex=True).rename(
        columns=lambda name: name.replace("X", "dose ")
    )
    frame = frame.rename(columns=lambda name: name if name == "do" else f"{name} in mg")
    text = "Trial 7 of week 2\n\n" + frame.to_csv(sep=delimiter, index=False).replace(delimiter, f" {delimiter} ")
    assert_same_rows(read_bytes(tmp_path, text.encode(), intervention="do"), frame)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files(tmp_path, monkeypatch, suffix):
    compress = COMPRESSORS[suffix]
    content = compress(CSV.encode())
    assert_same_rows(read_bytes(tmp_path, content, f"rows.csv.{suffix}", intervention="do"))
    assert_same_rows(read_bytes(tmp_path, compress(FRAME.to_parquet()), f"rows.parquet.{suffix}", intervention="do"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert_same_rows(pplci.read("-", intervention="do"))
    with pytest.raises(pplci.DataError, match="Cannot read"):
        read_bytes(tmp_path, content[:-30], f"rows.csv.{suffix}", intervention="do")
    values = compress(FRAME.drop(columns="do").to_csv(index=False).encode())
    assert read_bytes(tmp_path, values, f"rest.csv.{suffix}", targets={"rest": []}).rows_by_regime == {
        "observational": 100
    }


def test_an_archive_of_several_files_lists_them(tmp_path):
    with pytest.raises(pplci.DataError, match=r"'a\.csv', 'b\.csv'"):
        read_bytes(tmp_path, compress_zip(CSV, ["a.csv", "b.csv"]), "rows.zip")


def write_arrow_stream(path):
    table = pa.Table.from_pandas(FRAME)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "df.parquet.gzip": lambda path: FRAME.to_parquet(path, compression="gzip"),
    "parquet.csv": FRAME.to_parquet,
    "rows.feather": FRAME.to_feather,
    "feather.parquet": FRAME.to_feather,
    "rows.arrow": write_arrow_stream,
    "stata.dat": lambda path: pytest.importorskip("pyreadstat").write_dta(FRAME, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_signature_selects_the_reader(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_same_rows(pplci.read(tmp_path / name, intervention="do"))


@pytest.mark.parametrize("name", ["PAR1", "ARROW1", "BZh", "BMI", "MZ", "ID3"])
def test_a_column_name_is_no_signature(tmp_path, name):
    text = CSV.replace("X1", name).replace("X2", "âge")
    assert read_bytes(tmp_path, text.encode(), intervention="do").variables == (name, "âge", "X3")


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_an_unsupported_binary_file_gets_no_advice_on_utf8(tmp_path, encoding):
    with closing(sqlite3.connect(tmp_path / "rows.db")) as connection:
        FRAME.to_sql("rows", connection)
    with pytest.raises(pplci.DataError) as error:
        pplci.read(tmp_path / "rows.db", encoding=encoding)
    assert "UTF-8" not in str(error.value)
    assert encoding or "sqlite" in str(error.value)


def test_a_workbook_under_another_suffix_is_named(tmp_path):
    FRAME.to_excel(tmp_path / "rows.xlsx")
    with pytest.raises(pplci.DataError, match=r"is a workbook.*\.xlsx"):
        pplci.read((tmp_path / "rows.xlsx").rename(tmp_path / "rows.csv"))


def test_the_copy_of_a_pipe_is_unnamed_and_has_independent_readers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LONG_CSV.encode())))
    file = InputFile(Path("-"))
    with file.open() as first, file.open() as second:
        head = first.read(10)
        assert second.read() == head + first.read() == LONG_CSV.encode()
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("closing_row", [11, 20])
@pytest.mark.parametrize("note_index", [0, 1, 2])
def test_stray_quotes_do_not_swallow_rows(tmp_path, note_index, closing_row):
    def write_table(notes):
        rows = [["x", "y"], *([str(number * 7 % 23 / 4), str(number * number % 17 / 4)] for number in range(40))]
        for number, cells in enumerate(rows):
            cells.insert(note_index, notes.get(number, "note"))
        (tmp_path / "rows.csv").write_text("".join(f"{','.join(cells)}\n" for cells in rows))
        return tmp_path / "rows.csv"

    with pytest.raises(pplci.DataError, match="row 11, opens a quote in column 'note'"):
        pplci.read(write_table({10: '"', closing_row: '"'}), exclude="note")
    for irregular_note in ("a,b", "note\n"):
        with pytest.raises(pplci.DataError, match="row 11, opens a quote in column 'note'"):
            pplci.read(write_table({10: '"', 15: irregular_note, 20: '"'}), exclude="note")
    assert len(pplci.read(write_table({10: '"first, line\nsecond line"'}), exclude="note")) == 40


def test_a_file_with_only_commas_is_read_without_importing_clevercsv(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "clevercsv", None)
    path = tmp_path / "table.csv"
    path.write_text("x,y\n1,2.5\n3,4.5\n2,0.5\n")
    assert pplci.read(path).to_frame()["y"].tolist() == [2.5, 4.5, 0.5]
