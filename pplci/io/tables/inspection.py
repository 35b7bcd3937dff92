"""Inspect the first chunk: infer the columns' types, and detect columns that only look like variables."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pplci.data.context import Column
from pplci.errors import DataError, format_names
from pplci.io.tables.categorical import has_identifier_pattern, is_categorical, is_identifier_column
from pplci.io.tables.cells import ListedValues, get_integer_values, has_date_type, has_numeric_type, looks_numeric
from pplci.io.tables.interventions import NO_INTERVENTION
from pplci.io.tables.options import ColumnRoles, ReadOptions, list_named_columns
from pplci.io.tables.table import ChunkOrigin, Table
from pplci.names import is_unnamed

_EXCLUDE_OR_LIST = "Leave it out with exclude (--exclude), or keep it by listing it in variables (--variables)."
_ROW_NUMBER_NAME = re.compile(r"(?i)(.*[ _.])?(id|index|idx|row|rownames|no\.?|nr\.?)|#|\.\.\.1")
_POSSIBLE_INTERVENTION_NAME = re.compile(r"(?i)do|f|(.*[ _.])?(intervention|target|regime|condition|env(ironment)?)s?")
_CERTAIN_INTERVENTION_NAME = re.compile(r"(?i)do|ko|guide|perturbation|(.*[ _.])?targets?")
# Fewer distinct integers than these could be measurements: under a name such as "id", and under any name.
_MIN_NAMED_ROW_NUMBERS = 5
_MIN_ROW_NUMBERS = 10
_TEXT_SAMPLE_SIZE = 50
_MAX_INSPECTED_LABELS = 2_000


@dataclass
class Inspection:
    """What the first chunk shows. All fields but `errors` list column names."""

    categorical: list[str] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)
    identifiers: list[str] = field(default_factory=list)
    """Those of `categorical` that hold integers, and were not declared."""
    possible_conditions: list[str] = field(default_factory=list)
    possible_codes: list[str] = field(default_factory=list)
    possible_identifiers: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """Messages by column name."""

    def format_notes(self, names: Collection[str]) -> list[str]:
        """The notes on those of the columns that are among `names`."""
        identifiers = [name for name in self.identifiers if name in names]
        return [f"{name!r} was read as a category, as its numbers look like identifiers." for name in identifiers]

    def format_warnings(self, names: Collection[str]) -> list[str]:
        """The warnings on those of the columns that are among `names`."""
        warnings = [
            f"All rows count as observational. If {name!r} marks interventions, pass it as intervention "
            "(--intervention)."
            for name in self.possible_conditions
            if name in names
        ]
        possible_codes = [name for name in self.possible_codes if name in names]
        # Several such columns are more likely ratings than codes.
        if len(possible_codes) == 1:
            warnings.append(_describe_codes(possible_codes[0]))
        return warnings + [
            f"The column {name!r} is fitted as a number. If it identifies units or groups, list it in categorical "
            "(--categorical)."
            for name in self.possible_identifiers
            if name in names
        ]


def inspect_columns(
    head: Mapping[str, Column], origin: ChunkOrigin, roles: ColumnRoles, options: ReadOptions, has_interventions: bool
) -> Inspection:
    """`head` holds the first chunk's cells. Numeric columns that `variables` lists are accepted as they are."""
    inspection = Inspection()
    selected = [name for name in roles.selected if name in head]
    listed = () if options.variables is None else selected
    # In a table of counts, every value of a numeric column occurs about equally often, as identifiers do.
    is_aggregated = roles.frequency_weights is not None
    for name, column in head.items():
        if name in roles.weight_columns:
            continue
        if name == roles.time:
            inspection.dates.append(name)
        elif name in roles.categorical:
            inspection.categorical.append(name)
        elif name not in selected and has_date_type(column):
            inspection.dates.append(name)
        elif is_categorical(column, ListedValues.for_column(name, options.missing_codes)):
            inspection.categorical.append(name)
        elif name not in listed and is_identifier_column(name, column, by_name_only=is_aggregated):
            inspection.categorical.append(name)
            inspection.identifiers.append(name)
    if listed:
        return inspection
    for name in selected:
        if name not in inspection.categorical:
            _inspect_integers(inspection, name, head[name], 0 if has_interventions else len(roles.selected))
        elif not has_interventions and name not in roles.categorical:
            _require_no_undeclared_targets(name, head[name], origin, roles.selected)
            if _POSSIBLE_INTERVENTION_NAME.fullmatch(name) or _CERTAIN_INTERVENTION_NAME.fullmatch(name):
                inspection.possible_conditions.append(name)
    if is_aggregated:
        inspection.possible_identifiers.clear()
    return inspection


def _inspect_integers(inspection: Inspection, name: str, column: Column, code_count: int) -> None:
    """Only integers can be identifiers, row numbers, or undeclared intervention codes, which are below `code_count`."""
    values = get_integer_values(column)
    if values is None:
        return
    if values.min() >= 0 and 0 < values.max() < code_count:
        if _POSSIBLE_INTERVENTION_NAME.fullmatch(name):
            raise DataError(f"{_describe_codes(name)} {_EXCLUDE_OR_LIST}")
        # The code 0 marks the observational rows. A column without it is more likely a rating.
        if values.max() > 1 and values.min() == 0:
            inspection.possible_codes.append(name)
    if has_identifier_pattern(values):
        inspection.possible_identifiers.append(name)
    if is_row_number(name, column):
        inspection.errors[name] = (
            f"The column {name!r} looks like a row number. If it orders the rows in time, pass it as time (--time). "
            f"{_EXCLUDE_OR_LIST}"
        )


def _describe_codes(name: str) -> str:
    return f"The column {name!r} looks like intervention codes. If so, pass it as intervention (--intervention)."


def _require_no_undeclared_targets(name: str, column: Column, origin: ChunkOrigin, variables: Sequence[str]) -> None:
    """Labels that name variables mark interventions. Ignoring them would treat their rows as observational."""
    others = {variable.casefold() for variable in variables if variable != name}
    cells = pd.Series(column).dropna().astype(str).drop_duplicates()[:_MAX_INSPECTED_LABELS]
    cells = cells[[cell.strip().casefold() not in NO_INTERVENTION for cell in cells]]
    targets = cells[[others.issuperset(re.split(r"\s*[;,]\s*", cell.strip().casefold())) for cell in cells]]
    # One label among many may equal a variable's name by chance, as a group "A" does.
    if len(targets) and (len(targets) == len(cells) or _CERTAIN_INTERVENTION_NAME.fullmatch(name) or len(targets) > 2):
        raise DataError(
            f"{origin.describe_row(targets.index[0])}: column {name!r} holds {targets.iloc[0]!r}, the "
            "name of a variable. If it marks interventions, pass it as intervention (--intervention). If it is a "
            "category, list it in categorical (--categorical), or leave it out with exclude (--exclude)."
        )


def inspect_row_names(
    table: Table, columns: Mapping[int, Column], options: ReadOptions, has_interventions: bool
) -> list[str]:
    """Notes on the index columns and unnamed columns that are left out. `columns` holds their cells, by index.

    An unnamed column is an error unless it is empty or an index.
    """
    first_named = next((index for index, name in enumerate(table.header) if not is_unnamed(name)), 0)
    notes, index_names = [], []
    for index, column in columns.items():
        name = table.header[index]
        if name in table.index_columns:
            index_names.append(name)
            may_hold_targets = not has_interventions and not has_numeric_type(column)
            if may_hold_targets and pd.Series(column).isin(list_named_columns(table, ())).any():
                raise DataError(
                    f"The index {name!r} looks like interventions. Pass it as intervention (--intervention)."
                )
        elif not pd.isna(column).all():
            is_leading_index = index < first_named and (get_integer_values(column) is not None or is_text(column))
            if not is_leading_index and not name.startswith("__index"):
                raise DataError(f"{table.location} has values but no name in column {index + 1}. Name it or remove it.")
            notes.append("An unnamed index column was left out.")
    if index_names and options.variables is None:
        notes.append(f"The index was left out: {format_names(index_names)}.")
    return notes


def is_row_number(name: str, column: Column) -> bool:
    """Whether the values are distinct integers that are consecutive, or have a name such as "id"."""
    values = get_integer_values(column)
    if values is None or len(values) < _MIN_NAMED_ROW_NUMBERS or len(np.unique(values)) < len(values):
        return False
    is_consecutive = len(values) >= _MIN_ROW_NUMBERS and np.ptp(values) == len(values) - 1
    return is_consecutive or _ROW_NUMBER_NAME.fullmatch(name) is not None


def is_text(column: Column) -> bool:
    """Whether none of the first cells looks like a number."""
    return not has_numeric_type(column) and not any(map(looks_numeric, column[:_TEXT_SAMPLE_SIZE]))
