"""Categorical columns: tell them from numeric ones, and order their levels."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.data.context import Column
from pplci.io.tables.cells import (
    MISSING_TEXTS,
    ListedValues,
    get_integer_values,
    has_numeric_type,
    looks_numeric,
    normalize_text,
)
from pplci.names import clean_name, get_natural_sort_key

_MAX_INSPECTED_LABELS = 200
_MAX_DISCRETE_LEVELS = 10
_NUMBER_WITH_UNIT = re.compile(r"[<>≤≥~$€£¥]? ?[+-]?\d[\d.,' ]*\D*")
_NUMBER_WORDS = frozenset({"true", "false", "inf", "+inf", "-inf", "infinity", "-infinity"})
_ZERO_DECIMALS = re.compile(r"(-?\d+)\.0+")

_UNIT_NAME = re.compile(
    r"(.*[ _.])?(id|subj|subject|patient|participant|person|individual|animal|mouse|donor|batch|plate|site|clinic"
    r"|hospital|centre|center|cluster|household|firm|litter|cage|region|country|county)([ _.]?(id|no|nr|code))?",
    re.IGNORECASE,
)
_MIN_UNNAMED_UNITS = 30
"""Fewer consecutive numbers, each on a run of rows, could as well be treatment levels."""
_MAX_UNIT_SIZE_RATIO = 5
"""The size of the largest unit over the median size. A sorted column of counts is less balanced."""

_REFERENCE_LEVELS = (
    r"0|false|no|n|none|never|not|non|without|absent|negative|neg|off|-",
    r"control|ctrl|ctl|placebo|sham|vehicle|dmso|mock|saline|untreated|unexposed|usual care|standard( care)?",
    r"baseline|reference|ref|before|pre|wt|wild.?type|healthy|normal|alive|failure|fail|low",
)
"""Patterns of labels that become the reference level 0, the most certain first."""


def is_categorical(column: Column, missing: ListedValues) -> bool:
    """Whether a column is a category. Numbers with some mistyped cells are not, and nor are "12 mg", "7.5 mg", ..."""
    if has_numeric_type(column) or column.dtype.kind in "mM":
        return False
    if isinstance(column, pd.Categorical) or str(column.dtype).startswith("dictionary"):
        return True
    try:
        codes, distinct = pd.factorize(column)
    except TypeError:
        return False
    counts = np.bincount(codes + 1)[1:]
    # The number of rows of each distinct cell.
    number_counts: list[int] = []
    label_counts: list[int] = []
    unit_suffix_count = 0
    for cell, count in zip(distinct[:_MAX_INSPECTED_LABELS], counts, strict=False):
        text = normalize_text(cell)
        if text in MISSING_TEXTS or text in missing.texts:
            continue
        is_number = not isinstance(cell, str) or looks_numeric(text) or text in _NUMBER_WORDS
        (number_counts if is_number else label_counts).append(count)
        if not is_number and _NUMBER_WITH_UNIT.fullmatch(text):
            unit_suffix_count += 1
    if unit_suffix_count > _MAX_DISCRETE_LEVELS and 2 * unit_suffix_count > len(label_counts):
        return False
    # Of two labels such as 0 and "drug", or "+" and "-", neither is a typo.
    if len(label_counts) == 1 and len(number_counts) <= 1 and min(number_counts + label_counts) > 1:
        return True
    return len(label_counts) > len(number_counts) and sum(label_counts) > sum(number_counts)


def is_identifier_column(name: str, column: Column, by_name_only: bool = False) -> bool:
    """Whether integers identify units, such as subjects, by the column's name or by how they repeat."""
    values = get_integer_values(column)
    if values is None:
        return False
    _, counts = np.unique(values, return_counts=True)
    if len(counts) < 3 or len(counts) == len(values):
        return False
    if has_unit_name(name):
        return True
    if by_name_only:
        return False
    is_balanced = counts.max() <= _MAX_UNIT_SIZE_RATIO * np.median(counts)
    return bool(
        len(counts) >= _MIN_UNNAMED_UNITS and values.min() in (0, 1) and is_balanced and has_identifier_pattern(values)
    )


def has_unit_name(name: str) -> bool:
    """Whether a column's name is that of a sampling unit, such as "patient_id"."""
    return _UNIT_NAME.fullmatch(name) is not None


def has_identifier_pattern(values: Floats) -> bool:
    """Whether many consecutive integers repeat, each on one run of rows or all equally often."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MAX_DISCRETE_LEVELS or np.ptp(distinct) != len(distinct) - 1 or np.median(counts) < 2:
        return False
    return bool(np.count_nonzero(np.diff(values)) == len(distinct) - 1 or counts.min() == counts.max())


def format_level(level: object) -> str:
    """Levels match as text, so 2, 2.0 and "2" agree."""
    text = clean_name(level)
    integer = _ZERO_DECIMALS.fullmatch(text)
    return integer[1] if integer else text


def build_categorical(chunks: Sequence[Column], missing: ListedValues) -> pd.Categorical:
    """Concatenate a column's chunks. Its levels are text, in the declared order or else sorted, and all occur."""
    index_by_level: dict[str, int] = {}
    codes = []
    is_declared = all(isinstance(chunk, pd.Categorical) for chunk in chunks)
    for chunk in chunks:
        chunk_codes, cells = (chunk.codes, chunk.categories) if is_declared else _factorize_column(chunk)
        indices = [index_by_level.setdefault(format_level(cell), len(index_by_level)) for cell in cells.tolist()]
        # A missing cell's code, -1, selects the last entry.
        codes.append(np.array([*indices, -1])[chunk_codes])
    column = pd.Categorical.from_codes(np.concatenate(codes), pd.Index(list(index_by_level), object), validate=False)
    column = column.remove_categories(_find_missing_levels(list(index_by_level), missing, is_declared))
    occurring = set(column.remove_unused_categories().categories)
    levels = [level for level in index_by_level if level in occurring]
    # An order that is merely alphabetical is a library's default.
    if not (is_declared and (chunks[0].ordered or levels != sorted(levels))):
        levels = _sort_levels(levels)
    return column.set_categories(pd.Index(levels, object), ordered=is_declared and chunks[0].ordered)


def _factorize_column(column: Column) -> tuple[Ints, Column]:
    try:
        return pd.factorize(column)
    except TypeError:
        return pd.factorize(np.array([str(cell) for cell in column], object))


def _find_missing_levels(levels: list[str], missing: ListedValues, is_declared: bool) -> list[str]:
    """Among labels, "none" is an answer, and so is "-" beside "+". A declared level always is, unless listed."""
    missing_texts = {""} if is_declared else MISSING_TEXTS - {"none"} - ({"-"} if "+" in levels else set())
    listed = missing.texts | {format_level(number) for number in missing.numbers}
    return [level for level in levels if level.casefold() in missing_texts or normalize_text(level) in listed]


def _sort_levels(levels: list[str]) -> list[str]:
    """A label such as "no" or "placebo" comes first, and the rest are sorted."""
    with suppress(ValueError):
        return sorted(levels, key=float)
    levels = sorted(levels, key=lambda level: (get_natural_sort_key(level.casefold()), level))
    for pattern in _REFERENCE_LEVELS:
        # The word may also lead a phrase, as in "no treatment" or "non-smoker".
        references = [level for level in levels if re.fullmatch(rf"(?i)({pattern})([ _-].*)?", level)]
        if len(references) == 1:
            return [*references, *(level for level in levels if level != references[0])]
    return levels
