"""Find the header among the first rows of a sheet or text file, below any title."""

from collections.abc import Sequence
from typing import NamedTuple

from pplci.errors import DataError
from pplci.io.tables.cells import looks_numeric
from pplci.names import clean_name

HEADER_SEARCH_ROW_COUNT = 200
"""Enough for the data rows to outnumber those of any title."""


class Header(NamedTuple):
    """The row that names the columns."""

    row_index: int
    names: list[str]

    @property
    def first_data_row_number(self) -> int:
        """One-based, as a spreadsheet or an editor shows it."""
        return self.row_index + 2


def find_header(grid: Sequence[Sequence[object]], location: str) -> Header | None:
    """The header, or None if the grid holds no table of numbers."""
    rows = [[clean_name(cell) for cell in row] for row in grid[:HEADER_SEARCH_ROW_COUNT]]
    numeric_columns = _find_numeric_columns(rows)
    if not numeric_columns:
        return None
    best: Header | None = None
    follows_gap = True
    for index, row in enumerate(rows):
        number_count = sum(looks_numeric(row[column]) for column in numeric_columns if column < len(row))
        could_be_header = _could_name_columns(row, len(numeric_columns))
        if best is None:
            if could_be_header:
                best = Header(index, row)
            elif number_count == len(numeric_columns) > 1:
                break
        else:
            is_wider = _count_nonempty(row) > _count_nonempty(best.names)
            # Of adjacent rows of text the first is the header, so that a row of units below it is reported.
            outranks_best = (follows_gap and is_wider) if number_count else (follows_gap or is_wider)
            if could_be_header and outranks_best:
                best = Header(index, row)
            elif number_count:
                break
        follows_gap = not any(row)
    if best is None:
        raise DataError(f"{location} has no header above its numbers. Add a row that names two or more columns.")
    return best


def find_categorical_header(grid: Sequence[Sequence[object]]) -> Header | None:
    """For a grid without numbers: the first full row, if its names differ and the labels below them repeat."""
    rows = [[clean_name(cell) for cell in row] for row in grid[:HEADER_SEARCH_ROW_COUNT]]
    width = max(map(_count_nonempty, rows), default=0)
    if width < 2:
        return None
    index, names = next((index, row) for index, row in enumerate(rows) if _count_nonempty(row) == width)
    body_cells = [cell for row in rows[index + 1 :] for cell in row if cell]
    is_header = len(set(names) - {""}) == width and set(names).isdisjoint(body_cells)
    return Header(index, names) if is_header and 2 * len(set(body_cells)) < len(body_cells) else None


def _count_nonempty(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell)


def _find_numeric_columns(rows: list[list[str]]) -> list[int]:
    """The columns in which most cells are numbers, judged from the lower rows, which no title reaches."""
    rows_with_numbers = [row for row in rows if any(map(looks_numeric, row))]
    lower_rows = rows_with_numbers[len(rows_with_numbers) // 2 :]
    numeric_columns = []
    for column in range(max(map(len, lower_rows), default=0)):
        cells = [row[column] for row in lower_rows if column < len(row)]
        if 2 * sum(map(looks_numeric, cells)) > _count_nonempty(cells):
            numeric_columns.append(column)
    return numeric_columns


def _could_name_columns(row: list[str], numeric_count: int) -> bool:
    """Whether `row` names each numeric column, except an index. Names may be years, or number the columns."""
    names = [cell for cell in row if cell]
    numbers = [cell for cell in names if looks_numeric(cell)]
    is_column_numbering = any(numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1))
    is_mostly_text = all(cell.isdigit() for cell in numbers) and 2 * len(numbers) <= len(names)
    return len(names) >= max(numeric_count - 1, 2) and (is_mostly_text or is_column_numbering)
