"""R's .rds and .rda files, through rdata, which runs no R code.

The parsed objects are converted here: rdata's own conversion keys columns by name, which loses duplicates, and fails on
objects that no table needs.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Mask
from pplci.data.context import Column
from pplci.errors import DataError, format_names
from pplci.io.tables.formats.labelled import ValueLabels, build_labelled_table
from pplci.io.tables.formats.source import Source, import_extra, translate_errors
from pplci.io.tables.table import Table
from pplci.names import clean_name

type RObject = Any
"""An `rdata.parser.RObject`. rdata is optional, so it is imported on first use."""

_NUMERIC_TYPES = ("LGL", "INT", "REAL")
_ATOMIC_TYPES = (*_NUMERIC_TYPES, "STR")
_PERIOD_SECONDS = {"year": 31_557_600, "month": 2_629_800, "day": 86_400, "hour": 3600, "minute": 60}
"""The slots of a lubridate `Period`, whose vector holds only the seconds."""


class _RColumn(NamedTuple):
    """One column of a table. A matrix or a data frame within a data frame gives several."""

    name: str
    values: Column
    """(row,)"""
    labels: ValueLabels
    declared_missing: Mask
    """(row,): haven's user-defined missing values and tagged NAs."""


@dataclass(frozen=True)
class _Unsupported:
    """A cell that is neither a number nor a label. It is an error only if its column is used."""

    r_class: str

    def __repr__(self) -> str:
        return f"<R {self.r_class}>"


def read_r(source: Source) -> list[Table]:
    """A table for each data frame, and each matrix with column names. Other objects are never converted."""
    rdata = import_extra("rdata", "r", source)
    # It warns if the suffix does not match the content.
    with translate_errors(source, "R data"), warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            root = rdata.parser.parse_file(source.path).object
        except (NotImplementedError, KeyError) as error:
            # An unknown type, such as a raw vector, or an unknown ALTREP class: the parser cannot skip either.
            raise DataError(
                f"Cannot read {source.path} as R data: {error}. If R can load it, it holds a type of object that "
                "rdata does not support. Save the data frame alone, with saveRDS()."
            ) from error
        members = [(source.condition, root)] if _is_table(root) else _list_members(root)
        members = [(name, member) for name, member in members if _is_table(member)]
        if not members:
            raise DataError(f"{source.path} holds no data frame, and no matrix with column names.")
        if repeated := [name for name, count in Counter(name for name, _ in members).items() if count > 1]:
            raise DataError(f"{source.path} has more than one data frame called {format_names(repeated)}. Rename one.")
        objects = dict(members)
        tables = {
            name: _build_table(source, objects[name]) for name in source.select_sheets(list(objects), "data frame")
        }
    if len(tables) == 1:
        return list(tables.values())
    return [
        replace(table, location=f"{source.path}, object {name!r},", condition=clean_name(name))
        for name, table in tables.items()
    ]


def _build_table(source: Source, table: RObject) -> Table:
    """The columns keep their order, and any duplicate names."""
    columns = list(_convert_member(None, table, row_count=0))
    frame = pd.DataFrame(dict(enumerate(column.values for column in columns)), copy=False)
    frame.columns = pd.Index([column.name for column in columns])
    labels = [column.labels for column in columns]
    return build_labelled_table(source, frame, labels, lambda index: columns[index].declared_missing)


def _list_members(container: RObject) -> list[tuple[str, RObject]]:
    """The names and members of a list, or of a pairlist such as a workspace. An unnamed list has none."""
    if container.info.type.name == "VEC":
        names = _get_attributes(container).get("names")
        return [] if names is None else list(zip(_convert_names(names), container.value, strict=True))
    members = []
    while container.info.type.name == "LIST":
        member, rest = container.value
        if container.tag is not None:
            symbol = container.tag.referenced_object or container.tag
            members.append((str(_convert_storage(symbol)), member))
        container = rest
    return members


def _is_table(candidate: RObject) -> bool:
    """Whether the object is a data frame, or a numeric matrix with column names."""
    if candidate.info.type.name == "VEC":
        return "data.frame" in _get_classes(_get_attributes(candidate))
    return candidate.info.type.name in _NUMERIC_TYPES and bool(_get_column_names(_get_attributes(candidate)))


def _convert_member(name: str | None, member: RObject, row_count: int) -> Iterator[_RColumn]:
    """`name` is None for the table itself. Nested columns are named as R prints them: `outer.inner`."""
    attributes = _get_attributes(member)
    classes, r_type = _get_classes(attributes), member.info.type.name
    prefix = "" if name is None else f"{name}."
    if r_type == "VEC" and "data.frame" in classes:
        for inner_name, inner in _list_members(member):
            yield from _convert_member(prefix + inner_name, inner, _count_rows(attributes["row.names"]))
        return
    if r_type in _ATOMIC_TYPES:
        column = _convert_vector(name or "", member, attributes)
        if "dim" in attributes:
            height, *other_dimensions = map(int, _convert_storage(attributes["dim"]))
            names = _get_column_names(attributes) or [str(k + 1) for k in range(int(np.prod(other_dimensions)))]
            for index, inner_name in enumerate(names):
                rows = slice(index * height, (index + 1) * height)
                full_name = name if name is not None and len(names) == 1 else prefix + inner_name
                yield _RColumn(full_name, column.values[rows], column.labels, column.declared_missing[rows])
            return
        # A packed vector, such as one of class `bit`, has another length.
        if len(column.values) == row_count:
            yield column
            return
    cells: Column = np.empty(row_count, object)
    if "POSIXlt" in classes:
        cells = _convert_calendar_fields(member)
    elif r_type == "VEC" and set(classes) <= {"AsIs", "list", "vctrs_list_of", "vctrs_vctr"}:
        cells = np.fromiter(map(_convert_list_cell, member.value), object)
    else:
        cells.fill(_Unsupported(classes[0] if classes else r_type.lower()))
    yield _RColumn(name or "", cells, {}, np.zeros(row_count, bool))


def _convert_vector(name: str, vector: RObject, attributes: Mapping[str, RObject]) -> _RColumn:
    classes = _get_classes(attributes)
    stored = _convert_storage(vector)
    labels: ValueLabels = {}
    declared_missing = np.zeros(len(stored), bool)
    values: Column = stored
    if "factor" in classes:
        # R counts levels from 1. NA, and the level that addNA() adds, are missing.
        level_codes, levels = pd.factorize(_convert_storage(attributes["levels"]))
        codes = np.append(-1, level_codes)[np.nan_to_num(stored).astype(int).clip(0)]
        values = pd.Categorical.from_codes(codes, list(map(str, levels)), ordered="ordered" in classes)
    elif "nanotime" in classes:
        values = stored.view("datetime64[ns]")
    elif not {"integer64", "nanoduration"}.isdisjoint(classes):
        # bit64 stores each integer in the bits of a double, and NA as the smallest integer.
        integers = stored.view(np.int64)
        values = pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min)
    elif "float32" in classes:
        # The package float stores each number in the bits of an integer. The bits of -0.0 are those of NA.
        values = np.nan_to_num(stored).astype(np.int32).view(np.float32)
    elif "Date" in classes or "POSIXct" in classes:
        values = pd.to_datetime(stored, unit="D" if "Date" in classes else "s").to_numpy()
    elif "Period" in classes:
        values = stored + sum(seconds * _convert_storage(attributes[slot]) for slot, seconds in _PERIOD_SECONDS.items())
    elif not attributes.keys().isdisjoint(("labels", "value.labels", "na_values", "na_range")):
        # haven also gives such a vector a class, but sjlabelled and foreign do not.
        declared_missing = _find_declared_missing(stored, attributes)
        values = pd.Series(stored).mask(declared_missing).values
        labels = _convert_value_labels(attributes.get("labels") or attributes.get("value.labels"), stored)
    if stored.dtype == float and not isinstance(values, pd.arrays.IntegerArray):
        # haven keeps Stata's .a to .z as a letter in the fifth byte of a NaN.
        declared_missing = declared_missing | (np.isnan(stored) & (stored.view(np.uint64) >> 32 & 0xFF != 0))
    return _RColumn(name, values, labels, declared_missing)


def _convert_value_labels(named_codes: RObject | None, stored: np.ndarray) -> ValueLabels:
    names = named_codes and _get_attributes(named_codes).get("names")
    if not names:
        return {}
    codes = _convert_storage(named_codes)
    # foreign stores the codes of a numeric vector as text.
    codes = pd.to_numeric(codes, errors="coerce") if stored.dtype.kind in "fi" else codes
    return dict(zip(codes, _convert_names(names), strict=True))


def _find_declared_missing(stored: np.ndarray, attributes: Mapping[str, RObject]) -> Mask:
    codes = pd.Series(stored)
    is_missing = codes.isin(_convert_storage(attributes["na_values"]) if "na_values" in attributes else ())
    if "na_range" in attributes:
        is_missing |= codes.between(*_convert_storage(attributes["na_range"]))
    return is_missing.to_numpy()


def _convert_calendar_fields(times: RObject) -> Column:
    fields = {name: _convert_storage(field) for name, field in _list_members(times)}
    parts = {"year": fields["year"] + 1900, "month": fields["mon"] + 1, "day": fields["mday"]}
    parts |= {"hour": fields["hour"], "minute": fields["min"], "second": fields["sec"]}
    return pd.to_datetime(pd.DataFrame(parts), errors="coerce").to_numpy()


def _convert_list_cell(cell: RObject) -> object:
    """A list column may hold the targets of each row."""
    r_type = cell.info.type.name
    if r_type not in _ATOMIC_TYPES:
        return None if r_type == "NILVALUE" else _Unsupported(r_type.lower())
    values = list(_convert_vector("", cell, _get_attributes(cell)).values)
    return values[0] if len(values) == 1 else values


def _convert_storage(stored: RObject) -> Any:
    """The object without its attributes. An integer or logical vector that has an NA becomes float, with NaN."""
    from rdata.conversion import convert

    values = convert(replace(stored, attributes=None), default_encoding="utf-8")
    return np.ma.filled(values.astype(float), np.nan) if isinstance(values, np.ma.MaskedArray) else values


def _convert_names(names: RObject) -> list[str]:
    return ["" if name is None else str(name) for name in _convert_storage(names)]


def _get_attributes(owner: RObject) -> dict[str, RObject]:
    return {} if owner.attributes is None else dict(_list_members(owner.attributes))


def _get_classes(attributes: Mapping[str, RObject]) -> list[str]:
    return _convert_names(attributes["class"]) if "class" in attributes else []


def _get_column_names(attributes: Mapping[str, RObject]) -> list[str]:
    dimension_names = attributes["dimnames"].value if "dimnames" in attributes else []
    has_names = len(dimension_names) == 2 and dimension_names[1].info.type.name == "STR"
    return _convert_names(dimension_names[1]) if has_names else []


def _count_rows(row_names: RObject) -> int:
    """R stores automatic row names as `c(NA, -row_count)`."""
    is_compact = row_names.info.type.name == "INT" and len(row_names.value) == 2 and np.ma.is_masked(row_names.value[0])
    return abs(int(row_names.value[1])) if is_compact else len(row_names.value)
