"""Excel and OpenDocument workbooks, through calamine."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from pplci.errors import DataError, format_names
from pplci.io.tables.cells import UNCALCULATED_FORMULA
from pplci.io.tables.formats.header import Header, find_categorical_header, find_header
from pplci.io.tables.formats.source import ALL_SHEETS, Source, translate_errors
from pplci.io.tables.table import Table
from pplci.names import clean_name

type Grid = list[list[Any]]
"""A sheet's cells, by row and column from A1. An empty cell is the empty string."""

type CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The zero-based (row, column) of the top-left and the bottom-right cell."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_FORMULA_WITH_NO_VALUE_OR_ZERO = re.compile(rb"(?:f>|<f [^>]*/>)\s*(?:<v\s*/>|<v>0?</v>)?\s*</(?:\w+:)?c>")


def read_excel(source: Source) -> list[Table]:
    """A table for each visible sheet that holds one. A hidden sheet is read only if it is named."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with translate_errors(source, "a workbook"), CalamineWorkbook.from_path(source.path) as book:
        hidden = [sheet.name for sheet in book.sheets_metadata if sheet.visible != SheetVisibleEnum.Visible]
        if source.sheets and ALL_SHEETS not in source.sheets:
            hidden = []
        names = [name for name in source.select_sheets(book.sheet_names, "sheet") if name not in hidden]
        grids, merged_ranges = _read_sheets(book, names, source.path)
        _mark_uncalculated_formulas(source.path, grids)
    for name, grid in grids.items():
        _fill_merged_rows(grid, merged_ranges.get(name, ()))
    notes = [f"Hidden sheets of {source.path.name} were skipped: {format_names(hidden)}."] if hidden else []
    locations = {name: f"{source.path}, sheet {name!r}," for name in grids}
    headers = {name: find_header(grid, locations[name]) for name, grid in grids.items()}
    # Beside a sheet of numbers, one of text alone is a legend.
    if not any(headers.values()):
        headers = {name: find_categorical_header(grid) for name, grid in grids.items()}
    tables = []
    for name, header in headers.items():
        if header is not None:
            column_names = _fill_merged_columns(grids[name], merged_ranges.get(name, ()), header)
            cells = pd.DataFrame(grids[name][header.row_index + 1 :], columns=column_names, dtype=object)
            table = source.build_table(cells.mask(cells == "").infer_objects(), notes)
            table = replace(
                table,
                location=locations[name],
                condition=clean_name(name),
                first_row_number=header.first_data_row_number,
            )
            tables.append(table)
    if not tables:
        raise DataError(" ".join([f"{source.path} has no sheet with a table of numbers.", *notes]))
    return [replace(tables[0], condition=source.condition)] if len(tables) == 1 else tables


def _read_sheets(book: Any, names: list[str], path: Path) -> tuple[dict[str, Grid], dict[str, list[CellRange]]]:
    """The cells and the merged ranges, by sheet name."""
    from python_calamine import MergedCellsNotSupported

    grids, merged_ranges = {}, {}
    try:
        for name in names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            grids[name], merged_ranges[name] = _read_grid(sheet), sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        grids = {name: _read_grid(book.get_sheet_by_name(name, load_merged_cells=False)) for name in names}
        merged_ranges = _read_ods_ranges(path)
    return grids, merged_ranges


def _read_grid(sheet: Any) -> Grid:
    """An error becomes its text, such as #REF!."""
    from python_calamine import CellError

    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for row in grid:
        if CellError in map(type, row):
            row[:] = [cell.value if isinstance(cell, CellError) else cell for cell in row]
    return grid


def _mark_uncalculated_formulas(path: Path, grids: dict[str, Grid]) -> None:
    """Programs that write formulas without calculating them store no value, or 0. Calamine cannot tell."""
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return
    # openpyxl can, but is ten times slower, so a search of the raw XML skips it for most workbooks.
    with zipfile.ZipFile(path) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if "worksheets/" in name)
        if not any(b"f>" in xml and _FORMULA_WITH_NO_VALUE_OR_ZERO.search(xml) for xml in sheets):
            return
        books = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        awaits_calculation = any(b'fullCalcOnLoad="1"' in xml for xml in books)
    for name, grid in grids.items():
        for row, column in _find_uncalculated_formulas(path, name, awaits_calculation):
            grid.extend([] for _ in range(len(grid), row + 1))
            grid[row] += [""] * (column + 1 - len(grid[row]))
            grid[row][column] = UNCALCULATED_FORMULA
        width = max(map(len, grid), default=0)
        for cells in grid:
            cells += [""] * (width - len(cells))


def _find_uncalculated_formulas(path: Path, sheet: str, awaits_calculation: bool) -> list[tuple[int, int]]:
    """The zero-based row and column of each formula without a value."""
    formulas = {(cell.row, cell.column) for cell in _load_cells(path, sheet, data_only=False) if cell.data_type == "f"}
    stored = [cell for cell in _load_cells(path, sheet, data_only=True) if (cell.row, cell.column) in formulas]
    if not (awaits_calculation and all(cell.value == 0 for cell in stored)):
        # A formula that gave the empty text has no value either, but has the type of text.
        stored = [cell for cell in stored if cell.value is None and cell.data_type != "str"]
    return [(cell.row - 1, cell.column - 1) for cell in stored]


def _load_cells(path: Path, sheet: str, data_only: bool) -> list[Any]:
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import EMPTY_CELL

    # It warns of styles and extensions that it would lose on saving.
    with warnings.catch_warnings(action="ignore"), closing(load_workbook(path, True, data_only=data_only)) as book:
        if sheet not in [worksheet.title for worksheet in book.worksheets]:
            return []
        book[sheet].reset_dimensions()
        return [cell for row in book[sheet].iter_rows() for cell in row if cell is not EMPTY_CELL]


def _fill_merged_rows(grid: Grid, ranges: Sequence[CellRange]) -> None:
    """Copy each range's value down its first column, and clear the other cells that it covers.

    A workbook stores a merged range's value in its top-left cell only.
    A row that only continues the merged cells of the row above stays blank: filling it would duplicate a record.
    """
    copied: dict[int, set[int]] = {}
    for (top, left), (bottom, right) in _select_nonempty(grid, ranges):
        value = grid[top][left]
        for row_index, row in enumerate(grid[top : bottom + 1], top):
            row[left : right + 1] = [value] + [""] * (len(row[left : right + 1]) - 1)
            if row_index > top:
                copied.setdefault(row_index, set()).add(left)
    for row_index in sorted(copied, reverse=True):
        row = grid[row_index]
        filled = {column for column, cell in enumerate(row) if cell != ""}
        if filled == copied[row_index] and row == grid[row_index - 1]:
            row[:] = [""] * len(row)


def _fill_merged_columns(grid: Grid, ranges: Sequence[CellRange], header: Header) -> list[str]:
    """After `_fill_merged_rows`, copy each range's value to all named columns that it covers. Return the column names.

    A merged header cell names each of its columns that holds values, so two such columns have duplicate names.
    """
    names = list(header.names)
    wide_ranges = [(start, end) for start, end in _select_nonempty(grid, ranges) if start[1] < end[1]]
    for (top, left), (bottom, right) in wide_ranges:
        if top <= header.row_index <= bottom:
            columns = range(left, min(right + 1, len(names)))
            used = [column for column in columns if any(row[column] != "" for row in grid[header.row_index + 1 :])]
            for column in columns if used else ():
                names[column] = header.names[left] if column in used else ""
    for (top, left), (bottom, right) in wide_ranges:
        named = [column for column, name in enumerate(names[left : right + 1], left) if name]
        for row in grid[max(top, header.row_index + 1) : bottom + 1] if named else ():
            value, row[left] = row[left], ""
            for column in named:
                row[column] = value
    return names


def _select_nonempty(grid: Grid, ranges: Sequence[CellRange]) -> Iterator[CellRange]:
    for (top, left), end in ranges:
        if top < len(grid) and left < len(grid[top]) and grid[top][left] != "":
            yield (top, left), end


def _read_ods_ranges(path: Path) -> dict[str, list[CellRange]]:
    """The merged ranges of an OpenDocument workbook, by sheet name. Calamine does not report them."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    if b"-spanned" not in content:
        return {}
    sheets = ElementTree.fromstring(content).iterfind(f"./*/*/{_TABLE}table")
    return {sheet.attrib[f"{_TABLE}name"]: list(_find_ods_ranges(sheet)) for sheet in sheets}


def _find_ods_ranges(sheet: ElementTree.Element) -> Iterator[CellRange]:
    def get_count(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{_TABLE}number-{attribute}", 1))

    row_index = 0
    for row in sheet.iter(f"{_TABLE}table-row"):
        row_indices = range(row_index, row_index := row_index + get_count(row, "rows-repeated"))
        column_index = 0
        for cell in row:
            column_indices = range(column_index, column_index := column_index + get_count(cell, "columns-repeated"))
            height, width = get_count(cell, "rows-spanned"), get_count(cell, "columns-spanned")
            if height * width > 1 and cell.tag == f"{_TABLE}table-cell":
                for top in row_indices:
                    yield from (((top, left), (top + height - 1, left + width - 1)) for left in column_indices)
