"""CSV, TSV and other delimited text files, in any dialect."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.data.context import Column
from pplci.errors import DataError
from pplci.io.tables.cells import collect_decimal_evidence, infer_decimal_mark, require_no_dotted_thousands
from pplci.io.tables.formats.header import HEADER_SEARCH_ROW_COUNT, Header, find_categorical_header, find_header
from pplci.io.tables.formats.source import InputFile, Source, Utf8Stream
from pplci.io.tables.table import ColumnRequest, Table, get_chunk_row_count

_DELIMITERS = ",;\t| "
_DELIMITER_SAMPLE_LINES = 30
_DELIMITER_SAMPLE_WIDTH = 500
"""In characters. Detection takes seconds on whole lines of a table with thousands of columns."""
_PADDING = re.compile(r" *([,;\t| ]) *")
_LOOKAHEAD_LINES = 10_000
"""In a sorted file, the first label, or the first integer below 1,000, may come late."""
_TAIL_LINES = 20
"""After this many rows without a label, a last row without one is no sign of truncation."""
_ZERO_DECIMALS = re.compile(r"^(\d+),(0+)$")


class _TextWithTail(io.TextIOWrapper):
    """Keeps the last two blocks that were read, as a compressed file cannot be read backwards."""

    tail: tuple[str, str] = ("", "")
    has_quotes = False

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, "utf-8-sig")

    def read(self, size: int | None = -1) -> str:
        text = super().read(size)
        if text:
            self.tail = (self.tail[-1], text)
            self.has_quotes |= '"' in text
        return text


class _TextLayout(NamedTuple):
    encoding: str | None
    """None if the first rows are ASCII, and `encoding` was not set."""
    delimiter: str
    decimal: str
    header: Header
    max_row_width: int
    """In cells, among the first rows."""
    notes: tuple[str, ...]


def read_text(source: Source) -> list[Table]:
    """One table, which is parsed a chunk at a time."""
    file = InputFile(source.path)
    layout = _detect_layout(file, source)
    if layout.delimiter == " ":
        _require_complete_rows(file, layout)
    table = Table(
        location=file.name,
        header=layout.header.names,
        read_chunks=lambda request: _read_chunks(file, layout, request),
        condition=source.condition,
        first_row_number=layout.header.first_data_row_number,
        decimal=layout.decimal,
        get_fingerprint=file.get_fingerprint,
        notes=layout.notes,
        is_text=True,
    )
    return [table]


def detect_delimiter(lines: list[str]) -> str:
    """The delimiter of these lines. If they have a single column, it is a comma."""
    # The parser skips blank lines and padding, so the sample has neither.
    head = itertools.islice(filter(str.strip, lines), _DELIMITER_SAMPLE_LINES)
    sample = "\n".join(_PADDING.sub(r"\1", line[:_DELIMITER_SAMPLE_WIDTH].strip(" \r\n")) for line in head)
    if set(_DELIMITERS).intersection(sample) <= {","}:
        return ","
    from clevercsv import Detector  # Importing it takes 0.2 s, so it waits until there is a delimiter to choose.

    dialect = Detector().detect(sample, delimiters=list(_DELIMITERS))
    if dialect is None:
        raise DataError("Several delimiters fit the file equally well. Set delimiter (--delimiter).")
    return dialect.delimiter or ","


def _split_lines(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _detect_layout(file: InputFile, source: Source) -> _TextLayout:
    with file.open() as content:
        stream = Utf8Stream(content, source.encoding, file.name)
        text = _TextWithTail(stream)
        lines = list(itertools.islice(text, HEADER_SEARCH_ROW_COUNT))
        delimiter = source.delimiter or detect_delimiter(lines)
        grid = _split_lines(lines, delimiter)
        header = find_header(grid, file.name) or find_categorical_header(grid)
        if header is None:
            raise DataError(
                f"{file.name} holds no table of numbers under a header, with delimiter={delimiter!r}. "
                "If its cells are separated otherwise, set delimiter (--delimiter)."
            )
        body = [cells for cells in grid[header.row_index + 1 :] if any(cells)]
        later_rows = csv.reader(itertools.islice(text, _LOOKAHEAD_LINES), delimiter=delimiter, skipinitialspace=True)
        thousands_rows, row_name_rows = itertools.tee(later_rows)
        decimal = source.decimal or collect_decimal_evidence(itertools.chain(*body)).mark
        if decimal is None:
            # Where semicolons split the cells, a dot is as likely to group thousands as a comma is.
            decimal = infer_decimal_mark(
                itertools.chain(*body), file.name, ambiguous_marks=",." if delimiter == ";" else ","
            )
            if any("." in cell for cells in body for cell in cells):
                require_no_dotted_thousands(itertools.zip_longest(*body, *thousands_rows), file.name)
        if _has_row_names(header, body, row_name_rows, lines[-1]):
            if len({cells[0] for cells in body}) < len(body):
                raise DataError(f"{file.name} has one more cell in each row than in its header. Name every column.")
            header = header._replace(names=["", *header.names])
    notes = []
    if source.encoding is None and stream.source_encoding == "Windows-1252":
        examples = [f", which gives {cell!r}" for cell in itertools.chain(header.names, *body) if not cell.isascii()]
        notes.append(
            f"{file.name} is not Unicode, and was decoded as Windows-1252{''.join(examples[:1])}. "
            "If it has another code page, set encoding (--encoding), such as 'cp1251'."
        )
    max_row_width = max(map(len, [header.names, *body]))
    return _TextLayout(stream.source_encoding, delimiter, decimal, header, max_row_width, tuple(notes))


def _has_row_names(header: Header, body: list[list[str]], later_rows: Iterable[list[str]], last_line: str) -> bool:
    """R's write.table gives its row names no cell in the header. A trailing delimiter also adds a cell to each row."""
    name_count = len(header.names)
    if not body or any(len(cells) != name_count + 1 for cells in body):
        return False
    return last_line.endswith('""\n') or any(any(cells[name_count:]) for cells in itertools.chain(body, later_rows))


def _require_complete_rows(file: InputFile, layout: _TextLayout) -> None:
    """A run of spaces is one delimiter, so an empty cell would shift the rest of its row into the wrong columns."""
    with file.open() as content:
        text = _TextWithTail(Utf8Stream(content, layout.encoding, file.name))
        rows = enumerate(csv.reader(text, delimiter=" ", skipinitialspace=True), 1)
        expected_count = sum(map(bool, layout.header.names)) + (layout.header.names[0] == "")
        for row_number, cells in itertools.islice(rows, layout.header.row_index + 1, None):
            if len(cells) < expected_count and any(cells):
                raise DataError(
                    f"{file.name}, row {row_number}, has {len(cells)} space-delimited cells, not {expected_count}. "
                    'Write an empty cell as NA or "", and quote names that hold spaces.'
                )


def _read_chunks(file: InputFile, layout: _TextLayout, request: ColumnRequest) -> Iterator[list[Column]]:
    column_count = len(layout.header.names)
    last_row_number = layout.header.first_data_row_number - 1
    text_indices = {*request.label_indices, *request.intervention_indices}
    with file.open() as content:
        text = _TextWithTail(Utf8Stream(content, layout.encoding, file.name))
        for chunk in pd.read_csv(
            text,
            sep=layout.delimiter,
            decimal=layout.decimal,
            skiprows=layout.header.row_index + 1,
            # An extra column detects rows that are too long.
            names=range(layout.max_row_width + 1),
            dtype=dict.fromkeys(text_indices, object) or None,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=get_chunk_row_count(layout.max_row_width),
        ):
            is_overlong = chunk.iloc[:, column_count:].notna().any(axis=1).to_numpy()
            if is_overlong.any():
                raise DataError(
                    f"{file.name}, row {last_row_number + 1 + is_overlong.argmax()}, has more cells than the header's "
                    f"{column_count}. Quote any cell that holds {layout.delimiter!r}."
                )
            if text.has_quotes:
                _require_no_quoted_rows(chunk, layout, file.name, last_row_number + 1)
            last_row_number += len(chunk)
            cells = {index: chunk[index].values for index in request.indices}
            cells |= {index: _factorize_labels(cells[index], layout.decimal) for index in request.intervention_indices}
            yield [cells[index] for index in request.indices]
    label_index = max(request.intervention_indices, default=None)
    if label_index is not None and _is_truncated("".join(text.tail), layout.delimiter, label_index):
        raise DataError(
            f"{file.name} seems cut short: its last row stops before {layout.header.names[label_index]!r}. "
            "Get the whole file or, if that cell is meant to be empty, give the row all its cells and a line break."
        )


def _require_no_quoted_rows(chunk: pd.DataFrame, layout: _TextLayout, name: str, first_row_number: int) -> None:
    """Two stray quotes in a column, such as ditto marks, turn the rows between them into one cell."""
    column_count = len(layout.header.names)
    for index in np.flatnonzero(chunk.dtypes.map(pd.api.types.is_string_dtype)):
        for cell in chunk[index].unique():
            if isinstance(cell, str) and "\n" in cell:
                # The cell would hold the end of one row, any further rows, and the start of another.
                first, *inner, last = cell.split("\n")
                end_counts = first.count(layout.delimiter), last.count(layout.delimiter)
                inner_counts = [line.count(layout.delimiter) for line in inner if line.strip()]
                encloses_rows = not inner_counts or max(inner_counts) >= column_count - 1
                if end_counts == (column_count - 1 - index, index) and encloses_rows:
                    raise DataError(
                        f"{name}, row {first_row_number + (chunk[index] == cell).argmax()}, opens a quote in column "
                        f"{layout.header.names[index]!r} that encloses later rows. Remove the stray quotes."
                    )


def _factorize_labels(cells: Column, decimal: str) -> pd.Categorical:
    """Labels stay as written, except an integer with a decimal comma, such as the code 2,0."""
    codes, labels = pd.factorize(cells)
    if decimal == ",":
        merged_codes, labels = pd.factorize(np.array([_ZERO_DECIMALS.sub(r"\1.\2", label) for label in labels], object))
        # A missing cell's code, -1, selects the last entry.
        codes = np.append(merged_codes, -1)[codes]
    return pd.Categorical.from_codes(codes, pd.Index(labels, object), validate=False)


def _is_truncated(tail: str, delimiter: str, label_index: int) -> bool:
    """Whether the last row may have lost its label, and would be read as observational."""
    lines = tail.rstrip("\n").rsplit("\n", _TAIL_LINES + 1)[1:]
    rows = [cells for cells in _split_lines(lines, delimiter) if any(cells)]
    if len(rows) < 2:
        return False
    *earlier_rows, last_row = rows
    lacks_cell = len(last_row) <= label_index
    if lacks_cell and all(len(cells) > label_index for cells in earlier_rows):
        return True
    stops_at_label = lacks_cell or last_row[label_index:] == [""]
    follows_labels = any(any(cells[label_index : label_index + 1]) for cells in earlier_rows)
    return stops_at_label and follows_labels and not tail.endswith("\n")
