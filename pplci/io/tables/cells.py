"""Parse cells as numbers or times, without guessing a decimal mark or the order of day and month."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.data.context import Column
from pplci.errors import DataError
from pplci.io.tables.sentinels import SENTINEL_CODES, list_both_precisions
from pplci.names import clean_name

type CellValues = str | float | Iterable[str | float] | Mapping[str, str | float | Iterable[str | float]]
"""Values that apply to every column, or a mapping from columns to theirs."""

MISSING_TEXTS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "–", "—", ".", "?"})
"""Text that means "missing" among numbers, in lower case."""

UNCALCULATED_FORMULA = "#FORMULA WITHOUT A VALUE!"
"""Stands for a spreadsheet's formula that was never calculated."""

DECLARED_MISSING = "#MISSING"
"""Stands for a missing value of SPSS, Stata or R in an intervention column, where it must not mean a control row."""

SPREADSHEET_ERROR = re.compile(r"(?i)#(n/a|nv|getting_data|[^\W\d][\w /]*[!?])")
"""Such as #N/A, #DIV/0! or #NAME?."""

_MAX_SHOWN_CHARACTERS = 60
_DOTTED = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_BELOW_THOUSAND = re.compile(r"[+-]?[1-9]\d{0,2}")
_BOOLEAN_TEXTS = {"true": "1", "false": "0"}
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)(e[+-]?\d+)?")

_MICROSECONDS_PER_DAY = 86_400e6
_ISO_DATE = re.compile(r"\d{4}[-/]\d[-/\dT :.+Z]*")
_YEAR_LAST_DATE = r"(?<![\d:./-])(\d\d?)[-./ ]+(\d\d?)[-./ ]+(\d{4}|\d\d)(?![\d:])"


def _build_grouping_pattern(separators: str) -> str:
    """A pattern for integers whose digits are grouped by any of the `separators`."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"


_GROUPED_INTEGER = {mark: re.compile(_build_grouping_pattern(mark)) for mark in ".,"}
_GROUPED_NUMBER = {
    decimal: re.compile(_build_grouping_pattern(f"{grouping}' ") + rf"(?:[{decimal}]\d*)?")
    for decimal, grouping in _OTHER_MARK.items()
}


def normalize_text(cell: object) -> str:
    """A cell's text in lower case, with single spaces and an ASCII minus sign."""
    return " ".join(str(cell).split()).replace("−", "-").casefold()


def looks_numeric(cell: object) -> bool:
    """Whether the cell is a number under some decimal mark."""
    return _NUMBER.fullmatch(normalize_text(cell)) is not None


def has_numeric_type(column: Column) -> bool:
    return column.dtype.kind in "fiub"


class DecimalEvidence(NamedTuple):
    """What text cells reveal about their decimal mark."""

    mark: str | None
    """The mark that most unambiguous cells use, if there are any."""
    ambiguous_cells: dict[str, str]
    """For each mark, a cell such as "1,234" in which it could be decimal or could group thousands."""


def collect_decimal_evidence(cells: Iterable[object]) -> DecimalEvidence:
    """Count the cells that are numbers under only one of the decimal marks."""
    votes = {".": 0, ",": 0}
    ambiguous_cells = {}
    for text in (normalize_text(cell) for cell in cells if isinstance(cell, str)):
        marks = re.findall("[.,]", text)
        if not marks or not _NUMBER.fullmatch(text):
            continue
        last_mark = marks[-1]
        if not _GROUPED_INTEGER[last_mark].fullmatch(text):
            # A mark that comes twice, as in a date, is not decimal.
            if marks.count(last_mark) == 1:
                votes[last_mark] += 1
        elif len(marks) > 1:
            votes[_OTHER_MARK[last_mark]] += 1
        else:
            ambiguous_cells[last_mark] = text
    if not any(votes.values()):
        return DecimalEvidence(None, ambiguous_cells)
    return DecimalEvidence("," if votes[","] > votes["."] else ".", ambiguous_cells)


def infer_decimal_mark(cells: Iterable[object], location: str, ambiguous_marks: str = ",") -> str:
    """The decimal mark that text cells prove. A mark in `ambiguous_marks` that might group thousands is an error."""
    evidence = collect_decimal_evidence(cells)
    if evidence.mark:
        return evidence.mark
    for mark in ambiguous_marks:
        if mark in evidence.ambiguous_cells:
            raise _build_ambiguous_decimal_error(location, repr(evidence.ambiguous_cells[mark]))
    return "."


def require_no_dotted_thousands(columns: Iterable[Sequence[object]], location: str) -> None:
    """Reject a column such as 828, 1.063, 943, unless some cell proves which mark is decimal.

    A program that writes decimals gives either 828.000 or some fractions of fewer than three digits.
    """
    texts = [[normalize_text(cell) for cell in column if isinstance(cell, str)] for column in columns]
    if any(collect_decimal_evidence(cells).mark for cells in texts):
        return
    for cells in texts:
        dotted = [cell for cell in cells if _DOTTED.fullmatch(cell)]
        if not dotted:
            continue
        # A small integer among decimals, such as 5 among 4.161 and 5.273, is within their range.
        max_plausible = min(max(abs(float(cell)) for cell in dotted) + 1, 99)
        integers = [cell for cell in cells if _BELOW_THOUSAND.fullmatch(cell) and float(cell) not in SENTINEL_CODES]
        outliers = [cell for cell in integers if abs(float(cell)) > max_plausible]
        if outliers:
            raise _build_ambiguous_decimal_error(location, f"{dotted[0]!r} beside {outliers[0]!r}")


def _build_ambiguous_decimal_error(location: str, examples: str) -> DataError:
    return DataError(
        f"{location} holds numbers such as {examples}, whose mark could be decimal or could group "
        "thousands. Say which is the decimal mark with decimal=',' or decimal='.' (--decimal)."
    )


class ListedValues(NamedTuple):
    """The values of `missing_codes` or `real_values` for one column, in the forms that cells are compared with."""

    texts: frozenset[str] = frozenset()
    numbers: tuple[float, ...] = ()

    @classmethod
    def for_column(cls, name: str, option: CellValues | bool | None) -> ListedValues:
        """The values of `option` that apply to the column `name`."""
        if option is None:
            return NO_VALUES
        texts = frozenset(map(normalize_text, _list_values(name, option)))
        numbers = []
        for text in texts:
            with suppress(ValueError):
                numbers += list_both_precisions(float(text))
        return cls(texts, tuple(numbers))


NO_VALUES = ListedValues()


def _list_values(name: str, option: CellValues | bool | None) -> list[object]:
    if isinstance(option, Mapping):
        keys = [key for key in option if clean_name(key).casefold() in (name.casefold(), "*")]
        return [value for key in keys for value in _list_values(name, option[key])]
    if option is None or isinstance(option, bool):
        return []
    return list(option) if isinstance(option, Iterable) and not isinstance(option, str) else [option]


class ParsedNumbers(NamedTuple):
    values: Floats
    """(row,), with NaN for missing cells. They may be of any numeric type, and share the column's memory."""
    first_invalid_index: int | None
    """The index of the first cell that is not a number."""


def parse_numbers(column: Column, decimal: str, missing: ListedValues = NO_VALUES) -> ParsedNumbers:
    """Parse a column as numbers. `missing` holds further values that mean "missing"."""
    if not has_numeric_type(column):
        values, first_invalid_index = _parse_column(column, decimal, missing.texts)
    else:
        values = column if isinstance(column, np.ndarray) else column.to_numpy(float, na_value=np.nan)
        first_invalid_index = None
    if missing.numbers:
        values = np.where(np.isin(values, missing.numbers), np.nan, values)
    return ParsedNumbers(values, first_invalid_index)


def _parse_column(column: Column, decimal: str, missing: frozenset[str]) -> ParsedNumbers:
    values = np.full(len(column), np.nan)
    parsed: dict[str, float] = {}
    for index, cell in enumerate(pd.Series(column).astype(object)):
        try:
            if not isinstance(cell, str):
                values[index] = np.nan if pd.isna(cell) is True else float(cell)
                continue
            if cell not in parsed:
                parsed[cell] = _parse_text(normalize_text(cell), decimal, missing)
            values[index] = parsed[cell]
        except TypeError, ValueError:
            return ParsedNumbers(values, index)
    return ParsedNumbers(values, None)


def _parse_text(text: str, decimal: str, missing: frozenset[str]) -> float:
    if text in MISSING_TEXTS or text in missing:
        return np.nan
    grouping = _OTHER_MARK[decimal]
    if _GROUPED_NUMBER[decimal].fullmatch(text):
        text = re.sub(f"[{grouping}' ]", "", text)
    # Python would read "1_000" as a number.
    if grouping in text or "_" in text:
        raise ValueError(text)
    return float(_BOOLEAN_TEXTS.get(text, text).replace(",", "."))


def get_integer_values(column: Column) -> Floats | None:
    """The values that are not missing, if there are some and all are integers."""
    if not has_numeric_type(column):
        return None
    values = parse_numbers(column, ".").values
    starts_with_fraction = float(values[0]) % 1 > 0
    if starts_with_fraction:
        return None
    values = values[~np.isnan(values)].astype(float)
    return values if len(values) and np.isfinite(values).all() and not (values % 1).any() else None


def quote_cell(cell: object) -> str:
    """The start of a cell's text, for messages."""
    return repr(str(cell)[:_MAX_SHOWN_CHARACTERS])


def describe_invalid_cell(location: str, name: str, cell: object) -> str:
    """The error message for a `cell` of the column `name` that is not a number."""
    if isinstance(cell, str) and cell == UNCALCULATED_FORMULA:
        return (
            f"{location}: column {name!r} holds a formula without a value. Open the workbook in a spreadsheet "
            "program and save it, so that its formulas are calculated."
        )
    return (
        f"{location}: column {name!r} holds {quote_cell(cell)}, which is not a number. Correct the cell "
        "or, if it means a missing value, list it in missing_codes (--missing-codes). If the column holds labels, "
        "list it in categorical (--categorical); if it marks interventions, pass it as intervention (--intervention)."
    )


def has_date_type(column: Column) -> bool:
    return column.dtype.kind == "M"


def convert_days_to_dates(days: Column) -> Column:
    """`days` count from 1970."""
    return np.round(days * _MICROSECONDS_PER_DAY).astype("datetime64[us]")


def parse_times(name: str, chunks: Sequence[Column], decimal: str, missing: ListedValues) -> Column:
    """Concatenate the chunks of a column, as floats or as dates. Missing cells are NaN or NaT."""
    cells = pd.concat([pd.Series(chunk) for chunk in chunks], ignore_index=True)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        if cells.cat.ordered:
            return np.where(cells.isna(), np.nan, cells.cat.codes)
        cells = cells.astype(object)
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds().to_numpy(float, na_value=np.nan)
    if not has_date_type(cells):
        numbers = parse_numbers(cells.values, decimal, missing)
        if has_numeric_type(cells) or numbers.first_invalid_index is None:
            return np.asarray(numbers.values, float)
        missing_cells = [
            cell
            for cell in cells.dropna().unique()
            if normalize_text(cell) in MISSING_TEXTS or normalize_text(cell) in missing.texts
        ]
        cells = _parse_dates(name, cells.mask(cells.isin(missing_cells)), numbers.first_invalid_index)
    return pd.to_datetime(cells, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")


def _parse_dates(name: str, cells: pd.Series, first_invalid_index: int) -> pd.Series:
    text = cells.astype(str).str.strip()
    first_cell = text.dropna().iloc[0]
    is_iso = _ISO_DATE.fullmatch(first_cell) is not None
    is_day_first = not is_iso and _infer_day_first(name, text)
    # pandas warns if it infers no format, as for two-digit years, and then parses each cell.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dates = pd.to_datetime(
            text, format="ISO8601" if is_iso else None, dayfirst=is_day_first, errors="coerce", utc=True
        )
    if dates.count() < cells.count():
        are_dates = dates.count() > 0 and not first_cell.isdecimal()
        row_index = int((dates.isna() & cells.notna()).argmax()) if are_dates else first_invalid_index
        raise DataError(
            f"The time column {name!r} holds {str(cells[row_index])!r} in data row {row_index + 1}, which is not a "
            "number or a date like the others. Correct the cell, or write dates as 2024-03-31."
        )
    return dates


def _infer_day_first(name: str, text: pd.Series) -> bool:
    """Whether the day precedes the month. Dates such as 01/02/2024 are an error unless a day above 12 settles that."""
    distinct = text.dropna().drop_duplicates()
    fields = distinct.str.extract(_YEAR_LAST_DATE).dropna().astype(int)
    first, second, year = fields[0], fields[1], fields[2]
    is_day_first, is_month_first = bool((first > 12).any()), bool((second > 12).any())
    could_start_with_year = is_day_first and year.max() <= 31 and year.nunique() > first.nunique()
    if could_start_with_year or (is_day_first == is_month_first and (first != second).any()):
        raise DataError(
            f"The time column {name!r} holds dates such as {distinct[(first != second).idxmax()]!r}, which could start "
            f"with the day or the {'year' if could_start_with_year else 'month'}. Write them as 2024-03-31."
        )
    return is_day_first
