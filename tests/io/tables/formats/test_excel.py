"""Merged cells and duplicate names in workbooks."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pplci
from tests.support.paths import TESTS

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
FIXTURES = TESTS / "faults" / "tables"
VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)).round(3), columns=["x", "y", "z"])
ARMS = [""] * 30 + ["x"] * 20 + ["y"] * 10
REGIMES = {"observational": 30, "do(x)": 20, "do(y)": 10}


def write_xlsx(path, rows, ranges):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    for top, left, bottom, right in ranges:
        book.active.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    book.save(path)


def write_ods(path, rows, ranges):
    """Leading blank rows are one repeated row, as LibreOffice writes them."""

    def format_cell(row, column, value):
        span = ""
        for top, left, bottom, right in ranges:
            if (row, column) == (top, left):
                span = f' table:number-rows-spanned="{bottom - top + 1}"'
                span += f' table:number-columns-spanned="{right - left + 1}"'
            elif top <= row <= bottom and left <= column <= right:
                return "<table:covered-table-cell/>"
        if value == "":
            return f"<table:table-cell{span}/>"
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        return f"<table:table-cell{span} office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"

    blank_count = next(index for index, row in enumerate(rows) if row)
    body = f'<table:table-row table:number-rows-repeated="{blank_count}"><table:table-cell/></table:table-row>'
    body = body if blank_count else ""
    for index, row in enumerate(rows[blank_count:], blank_count):
        body += f"<table:table-row>{''.join(format_cell(index, *cell) for cell in enumerate(row))}</table:table-row>"
    prefixes = ("office", "table", "text")
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="rows">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )


@pytest.fixture(params=[("rows.xlsx", write_xlsx), ("rows.ods", write_ods)], ids=["xlsx", "ods"])
def write_workbook(request, tmp_path):
    name, write = request.param

    def write_rows(rows, ranges):
        write(tmp_path / name, rows, ranges)
        return tmp_path / name

    return write_rows


@pytest.mark.parametrize("name", ["merged.ods", "merged_two_columns.xlsx"])
def test_merged_labels_keep_treated_rows(name):
    data = pplci.read(FIXTURES / name, intervention="do")
    assert data.rows_by_regime == {"observational": 33, "do(dose)": 17, "do(marker)": 8}


@pytest.mark.parametrize("names", [["do", ""], ["", "do"], ["remark", "do"], ["do", "remark"]])
def test_a_label_merged_over_two_columns_below_a_merged_title(write_workbook, names):
    rows = [[], [], ["", "Trial", "", "", "", ""], ["", "x", "y", "z", *names]]
    rows += [["", *values, arm, ""] for values, arm in zip(VALUES.to_numpy().tolist(), ARMS, strict=True)]
    path = write_workbook(rows, [(2, 1, 2, 5), (34, 4, 53, 5), *((row, 4, row, 5) for row in range(54, 64))])
    data = pplci.read(path, intervention="do", exclude="remark" if "remark" in names else None)
    assert data.rows_by_regime == REGIMES


def test_records_merged_over_two_rows_count_once(write_workbook):
    records = [["x", "y", "z", "do"], *VALUES.assign(do=ARMS).to_numpy().tolist()]
    ranges = [(row, column, row + 1, column) for row in range(0, 122, 2) for column in range(4)]
    path = write_workbook([row for record in records for row in (record, record)], ranges)
    assert pplci.read(path, intervention="do").rows_by_regime == REGIMES


def test_a_merged_header_names_the_column_that_holds_the_labels(write_workbook):
    rows = [["x", "y", "z", "do", ""], *VALUES.assign(blank="", do=ARMS).to_numpy().tolist()]
    assert pplci.read(write_workbook(rows, [(0, 3, 0, 4)]), intervention="do").rows_by_regime == REGIMES


def test_duplicate_names_in_a_workbook(write_workbook):
    with pytest.raises(pplci.DataError, match="more than one column called 'y'"):
        pplci.read(write_workbook([["x", "y", "y"], *VALUES.to_numpy().tolist()], [])).to_frame()
