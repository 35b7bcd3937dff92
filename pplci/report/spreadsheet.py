"""Writes tables as CSV, TSV, Excel, Parquet or JSON records. A spreadsheet never evaluates their text as a formula."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from pplci.errors import PplciError
from pplci.files import FilePath, write_atomically
from pplci.names import FORMULA_PREFIXES
from pplci.value_set import to_json_number

# A spreadsheet skips a leading tab or carriage return, and would then run what follows.
_UNSAFE_PREFIXES = (*FORMULA_PREFIXES, "\t", "\r")
_MAX_SHEET_ROWS = 1_048_576


def format_csv(frame: pd.DataFrame, header: bool = True, separator: str = ",") -> str:
    """The frame without its index, and with an apostrophe before any text that could run as a formula."""
    text_columns = frame.select_dtypes(exclude=["number", "bool"])
    escaped = frame.copy()
    escaped[text_columns.columns] = text_columns.map(_escape_formula)
    return escaped.rename(columns=_escape_formula).to_csv(
        index=False, header=header, sep=separator, lineterminator="\n"
    )


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_UNSAFE_PREFIXES):
        return f"'{cell}"
    return cell


def write_table(path: FilePath, frames: Iterable[pd.DataFrame], inputs: Iterable[FilePath] = ()) -> None:
    """Write the chunks `frames` of one table, one at a time, in the format that the suffix of `path` names."""
    suffix = Path(path).suffix.lower()
    if suffix not in TABLE_WRITERS:
        raise PplciError(f"Cannot tell the format of {path}. End the name with one of {', '.join(TABLE_WRITERS)}.")
    with write_atomically(path, inputs) as temporary_path:
        TABLE_WRITERS[suffix](temporary_path, iter(frames))


def _write_delimited(separator: str, path: Path, frames: Iterator[pd.DataFrame]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(format_csv(frame, index == 0, separator) for index, frame in enumerate(frames))


def _write_workbook(path: Path, frames: Iterator[pd.DataFrame]) -> None:
    from openpyxl import Workbook

    workbook, content = Workbook(write_only=True), io.BytesIO()
    sheet = workbook.create_sheet()
    try:
        _fill_sheet(sheet, frames)
        workbook.save(content)
    except BaseException as error:
        # Left open, the sheet would fail again when it is garbage-collected.
        with suppress(Exception):
            sheet.close()
        # The rows pass through a temporary file. lxml, if it is installed, has its own error for a failure there.
        if type(error).__name__ == "SerialisationError":
            raise OSError(f"a temporary file could not be written ({error})") from error
        raise
    path.write_bytes(content.getvalue())


def _fill_sheet(sheet: Any, frames: Iterator[pd.DataFrame]) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    row_count = 1

    def create_cell(value: object) -> object:
        json_value = _to_json_value(value)
        if not isinstance(json_value, str | list):
            return json_value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(json_value)))
        cell.data_type = "s"  # Otherwise text that starts with = would be stored as a formula.
        return cell

    for index, frame in enumerate(frames):
        row_count += len(frame)
        if row_count > _MAX_SHEET_ROWS:
            raise PplciError(f"A sheet holds only {_MAX_SHEET_ROWS:,} rows. Write .csv or .parquet instead.")
        for row in chain([frame.columns] if index == 0 else [], frame.itertuples(index=False)):
            sheet.append([create_cell(value) for value in row])


def _write_parquet(path: Path, frames: Iterator[pd.DataFrame]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    first = pa.Table.from_pandas(next(frames), preserve_index=False)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pa.Table.from_pandas(frame, first.schema, preserve_index=False))


TABLE_WRITERS: dict[str, Callable[[Path, Iterator[pd.DataFrame]], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
    ".xlsx": _write_workbook,
}


def to_json_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """The frame's rows. NaN becomes None, and an infinite number becomes text."""
    return [{str(name): _to_json_value(cell) for name, cell in row.items()} for row in frame.to_dict("records")]


def _to_json_value(cell: object) -> object:
    if isinstance(cell, list):
        return [_to_json_value(item) for item in cell]
    if isinstance(cell, float):
        return None if math.isnan(cell) else to_json_number(cell)
    return cell
