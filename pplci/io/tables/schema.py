"""The types of a table's columns: encode labels and times as floats, and build a dataset's context and notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.data.context import Column, Context, NamedColumn, convert_dates_to_days, encode_covariates
from pplci.data.regime import Regime
from pplci.data.statistics import SufficientStatistics
from pplci.data.storage import Blocks, WideStorage
from pplci.data.subsampling import Subsample
from pplci.errors import DataError, format_names
from pplci.io.tables.categorical import build_categorical
from pplci.io.tables.cells import (
    NO_VALUES,
    SPREADSHEET_ERROR,
    ListedValues,
    convert_days_to_dates,
    describe_invalid_cell,
    has_date_type,
    parse_times,
    quote_cell,
)
from pplci.io.tables.inspection import Inspection
from pplci.io.tables.interventions import describe_possible_controls
from pplci.io.tables.options import ColumnRoles, ReadOptions
from pplci.io.tables.reader import RawChunk, TableReader
from pplci.io.tables.undeclared_weights import WeightEvidence
from pplci.io.tables.validation import ColumnErrorLog
from pplci.names import NameIndex, as_names

_MAX_DISTINCT_FRACTION = 0.9
"""Text in which more of the cells differ is a name or a comment. As a category it would leave nothing to compare."""
_ROW_ORDER_NAME = "row order"


class DatasetParts(NamedTuple):
    """The arguments of `Sample`, and the further attributes of `Dataset` that reading a table determines."""

    variables: tuple[str, ...]
    regimes: tuple[Regime, ...]
    blocks: Blocks
    context: Context | None = None
    summary: SufficientStatistics | None = None
    subsample: Subsample | None = None
    wide: WideStorage | None = None
    notes: tuple[str, ...] = ()
    is_screen: bool = False
    warnings: tuple[str, ...] = ()
    """Those of `notes` that are also issued as warnings."""
    column_errors: tuple[tuple[str, str], ...] = ()
    """The name and the error message of each column that was left out as invalid, in order of detection."""
    weight_evidence: tuple[tuple[str, WeightEvidence], ...] = ()
    """The columns that look like undeclared weights or counts."""


class Encoding(NamedTuple):
    """How a column of labels or times is represented by floats."""

    levels: tuple[str, ...] | None = None
    """For a category, whose floats are its codes."""
    is_date: bool = False
    """If so, the floats are days since 1970."""
    is_ordered: bool = False
    """Whether the table declares the order of the `levels`."""

    def decode(self, values: Floats) -> Column:
        """The labels or times of `values` `(row,)`, none of which is missing."""
        if self.levels is not None:
            levels = pd.Index(self.levels, object)
            return pd.Categorical.from_codes(
                values.astype(int), levels, self.is_ordered, validate=False
            ).remove_unused_categories()
        return convert_days_to_dates(values) if self.is_date else values


NO_ENCODING = Encoding()


@dataclass(frozen=True)
class Schema:
    """What is known about the columns before their values are parsed. It holds no rows and no open file."""

    options: ReadOptions
    roles: ColumnRoles
    inspection: Inspection
    encodings: dict[str, Encoding]
    logged: set[str]
    """The columns that the option `log` names."""
    table_notes: list[str]
    declares_interventions: bool

    def is_category(self, name: str) -> bool:
        """Whether the column has more than two labels. With two, it is a 0/1 variable."""
        return len(self.get_levels(name)) > 2

    def get_levels(self, name: str) -> tuple[str, ...]:
        """Empty for a column of numbers or times."""
        return self.encodings.get(name, NO_ENCODING).levels or ()

    def build_context(
        self, variables: Sequence[str], values: Mapping[str, Floats], row_count: int, categories: Sequence[str]
    ) -> Context:
        """`values` has the kept rows `(row,)` of the `categories` and of the context columns."""
        roles = self.roles
        columns = {name: self.encodings.get(name, Encoding()).decode(column) for name, column in values.items()}
        time = None if roles.time is None else NamedColumn(roles.time, columns[roles.time])
        if time is not None and time.name in roles.categorical:
            columns[time.name] = build_categorical([time.values], NO_VALUES)
        if self.options.time is True:
            time = NamedColumn(_ROW_ORDER_NAME, np.arange(float(row_count)))
        cluster = None if roles.cluster is None else NamedColumn(roles.cluster, columns[roles.cluster])
        if cluster is not None and len(cluster.values.categories) < 2:
            raise DataError(f"All rows are in one cluster of {roles.cluster!r}. At least two are needed.")
        library_size = NamedColumn(roles.library_size, columns[roles.library_size]) if roles.library_size else None
        if library_size and (library_size.name in self.encodings or not (library_size.values > 0).all()):
            raise DataError(
                f"library_size must be each row's total count, but {library_size.name!r} holds values that are not "
                "positive numbers. Leave out the rows without counts."
            )
        return Context(
            labels={name: (levels[0], levels[-1]) for name in variables if (levels := self.get_levels(name))},
            categories={name: columns[name] for name in categories},
            covariates=encode_covariates(columns, roles.covariates) if roles.covariates.columns else None,
            cluster=cluster,
            time=time,
            weights=None if roles.weights is None else NamedColumn(roles.weights, columns[roles.weights]),
            frequency_name=roles.frequency_weights,
            is_hard_declared=self.options.soft is not None,
            library_size=library_size,
            allows_count_model=self.options.library_size is not False,
            guides=None if roles.guide is None else columns[roles.guide],
        )

    def add_notes(self, parts: DatasetParts, names: Sequence[str], row_notes: Sequence[str]) -> DatasetParts:
        """`parts` with its notes and warnings. `names` are all of its columns."""
        warnings = self.inspection.format_warnings(names) + self._describe_case_duplicates(names)
        notes = [*self.table_notes, *self.inspection.format_notes(names), *row_notes, *warnings]
        notes += describe_possible_controls(parts.regimes)
        if logged := [name for name in names if name in self.logged]:
            notes.append(f"Effects are on the log scale of {format_names(logged)}.")
        if self.declares_interventions and parts.regimes == (Regime(),):
            notes.append("Interventions were declared, but no row has one.")
        if parts.context and parts.context.covariates and parts.context.covariates.redundant:
            redundant = format_names(parts.context.covariates.redundant)
            notes.append(f"These covariates add nothing, as they are constant or follow from the others: {redundant}.")
        return parts._replace(notes=tuple(notes), warnings=tuple(warnings))

    def _describe_case_duplicates(self, names: Sequence[str]) -> list[str]:
        """Labels that differ only in letter case stay distinct, as the genotypes Aa and aa must."""
        warnings = []
        for name in filter(names.__contains__, self.encodings):
            levels = pd.Index(self.get_levels(name), object)
            is_duplicate = pd.Index([level.casefold() for level in levels], object).duplicated(keep=False)
            if is_duplicate.any():
                duplicates = format_names(levels[is_duplicate])
                warnings.append(f"In {name!r}, labels that differ only in letter case are kept apart: {duplicates}.")
        return warnings


def build_schema(
    reader: TableReader,
    inspection: Inspection,
    chunks: list[RawChunk],
    variables: Sequence[str],
    errors: ColumnErrorLog,
) -> Schema:
    """Also replace the labels and times in `chunks` by floats, in place. `variables` may include categories.

    Levels can be ordered only once all are known, so `chunks` must be all chunks if `inspection` found any such column.
    """
    options, roles = reader.options, reader.roles
    encodings = _encode_columns(chunks, inspection, roles, options, errors)
    logged = list_logged_columns(reader, [name for name in variables if name not in encodings])
    encoded = [name for name in logged if name in encodings]
    errors.record({name: f"{name!r} holds labels or times, which have no logarithm." for name in encoded})
    return Schema(options, roles, inspection, encodings, set(logged), reader.notes, reader.labeler.is_declared)


def list_logged_columns(reader: TableReader, numeric_variables: Sequence[str]) -> list[str]:
    """The columns that the option `log` names. True means all `numeric_variables`."""
    if isinstance(reader.options.log, bool):
        return list(numeric_variables) if reader.options.log else []
    known = NameIndex([*reader.roles.selected, *reader.roles.covariates.columns])
    names = [known.names[known.locate(name, "The selection")] for name in as_names(reader.options.log)]
    if weight_columns := [name for name in names if name in reader.roles.weight_columns]:
        raise DataError(f"log cannot name a column of weights: {format_names(weight_columns)}.")
    return names


def _encode_columns(
    chunks: list[RawChunk], inspection: Inspection, roles: ColumnRoles, options: ReadOptions, errors: ColumnErrorLog
) -> dict[str, Encoding]:
    encodings = {}
    for name in errors.filter_valid(chunks[0].cells):
        missing = ListedValues.for_column(name, options.missing_codes)
        if name in inspection.dates:
            times = parse_times(name, [chunk.cells[name] for chunk in chunks], chunks[0].decimal or ".", missing)
            values, encodings[name] = convert_dates_to_days(times), Encoding(is_date=has_date_type(times))
        elif name in inspection.categorical:
            column = build_categorical([chunk.cells[name] for chunk in chunks], missing)
            if message := _describe_invalid_levels(name, column, chunks, is_declared=name in roles.categorical):
                errors.record({name: message})
                continue
            values = np.where(column.codes >= 0, column.codes, np.nan)
            encodings[name] = Encoding(tuple(column.categories), is_ordered=bool(column.ordered))
        else:
            continue
        start = 0
        for chunk in chunks:
            chunk.cells[name] = values[start : (start := start + chunk.row_count)]
    return encodings


def _describe_invalid_levels(
    name: str, column: pd.Categorical, chunks: Sequence[RawChunk], is_declared: bool
) -> str | None:
    """A spreadsheet error such as #REF! is no level, and the levels of an undeclared category must repeat."""
    invalid = [level for level in column.categories if level.startswith("#") and SPREADSHEET_ERROR.fullmatch(level)]
    if invalid:
        row_index = int(column.isin(invalid).argmax())
        return describe_invalid_cell(_describe_row(chunks, row_index), name, column[row_index])
    is_present = column.codes >= 0
    level_count = len(column.categories)
    if not is_declared and level_count > max(2, _MAX_DISTINCT_FRACTION * is_present.sum()):
        row_index = int(is_present.argmax())
        return (
            f"{_describe_row(chunks, row_index)}: column {name!r} holds {quote_cell(column[row_index])}, which is not "
            f"a number. With {level_count:,} labels in {is_present.sum():,} rows, it is no category either. If it "
            "orders the rows, pass it as time (--time); if it only names them, leave it out with exclude (--exclude)."
        )
    return None


def _describe_row(chunks: Sequence[RawChunk], row_index: int) -> str:
    """`row_index` counts through all `chunks`."""
    for chunk in chunks:
        if row_index < chunk.row_count:
            break
        row_index -= chunk.row_count
    return chunk.origin.describe_row(row_index)
