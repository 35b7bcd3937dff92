"""From tables to the parts of a dataset, in one forward pass.

Each chunk goes through these stages once:

1. `reader` takes it from a format reader, and `interventions` gives each row a label.
2. `inspection` infers the columns' types from the first chunk, and `schema` encodes labels and times as floats.
3. `parsing` converts the cells to floats, and records an error for each column that has an invalid cell.
4. `accumulation` adds the rows to the sufficient statistics of their labels, and `store` keeps the parsed chunk.

After the pass, `ParsedTable` resolves the labels to regimes and checks whole columns (`missing`, `validation`).
With missing="impute", `completion` then fills in the missing cells.
A column with an error is dropped from the statistics, and its error is raised only if a model uses it.
`screens` replaces stage 4 and these checks for a table that has thousands of variables or labels.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from pandas.api.types import union_categoricals

from pplci.arrays import Floats, Ints
from pplci.data.context import ImputedColumn
from pplci.data.formula import describe_formula_roles
from pplci.data.regime import Regime
from pplci.data.sample import check_variable_count
from pplci.data.statistics import SufficientStatistics
from pplci.data.storage import Block
from pplci.errors import DataError, format_names
from pplci.io.tables.accumulation import Accumulator, ColumnSelection, SelectedRows, TableSummary, TooManyLabelsError
from pplci.io.tables.cells import ListedValues
from pplci.io.tables.completion import find_imputation_errors, impute_in_place
from pplci.io.tables.inspection import inspect_columns
from pplci.io.tables.missing import find_sentinel_errors
from pplci.io.tables.options import ReadOptions, list_named_columns
from pplci.io.tables.parsing import ChunkParser, ColumnProfile, ParsedChunk
from pplci.io.tables.reader import TableReader
from pplci.io.tables.schema import NO_ENCODING, DatasetParts, build_schema
from pplci.io.tables.screens import is_screen, may_be_screen, read_screen
from pplci.io.tables.store import ChunkStore
from pplci.io.tables.table import Table, drain
from pplci.io.tables.undeclared_weights import WeightEvidence, detect_undeclared_weights
from pplci.io.tables.validation import (
    ColumnErrorLog,
    find_degeneracy_errors,
    require_no_subtotal,
    require_no_summary_rows,
)
from pplci.io.tables.weights import WeightColumns

_CONSTANT_TOLERANCE = 1e-9
"""Relative. A mean of equal values differs from them only by rounding."""


def read_tables(tables: list[Table], options: ReadOptions) -> tuple[DatasetParts, ParsedTable | None]:
    """The parts of the dataset, and the parsed table if a selection of its columns could have other rows or errors."""
    reader = TableReader(tables, options)
    if not is_screen(reader):
        try:
            return ParsedTable(reader).build_default_parts()
        except TooManyLabelsError:
            # Only the rows show that a table of few variables is a screen. That resumes the recorded pass.
            if not may_be_screen(reader):
                raise
    return read_screen(reader), None


class ParsedTable:
    """The result of the forward pass, from which a dataset of any of the columns is built without parsing again."""

    def __init__(self, reader: TableReader) -> None:
        """Make the pass."""
        options, roles = reader.options, reader.roles
        check_variable_count(len(roles.selected))
        if options.requires_screen:
            options.require_screen_support()
        # Columns that an option names are in use, whatever the model.
        required = {*roles.context, *roles.intervention, *(() if options.variables is None else roles.selected)}
        self._location = reader.tables[0].location
        self._errors = errors = ColumnErrorLog(roles.selected, required)
        names = list(dict.fromkeys([*roles.selected, *roles.context]))
        errors.record(reader.find_header_errors([*names, *roles.intervention]))

        start_pass = reader.record_chunks if may_be_screen(reader) else reader.read_chunks
        raw_chunks = start_pass(errors.filter_valid(names))
        buffered = [next(raw_chunks)]
        head = dict(buffered[0].cells)
        inspection = inspect_columns(head, buffered[0].origin, roles, options, reader.labeler.is_declared)
        errors.record(inspection.errors)
        reader.label_columns.update(inspection.categorical)
        if inspection.categorical or inspection.dates:
            buffered += raw_chunks
        self._schema = schema = build_schema(reader, inspection, buffered, roles.selected, errors)
        self._resolver = reader.build_resolver(roles.selected)

        selection = self._select_columns(roles.selected, errors)
        parser = ChunkParser(selection.names, options, schema.logged, schema.encodings)
        has_context = schema.encodings or roles.context or options.time is True
        self._column_indices = parser.column_indices
        self._store = ChunkStore(reader if reader.can_reread and not has_context else None, parser, selection)
        accumulator = Accumulator(selection, may_subsample=self._store.can_stream)
        # Listing a column in `variables` or `exclude` says that it holds no weights.
        candidates = list_named_columns(reader.tables[0], [*roles.skipped, *required])
        self._weight_evidence: dict[str, WeightEvidence] | None = None
        for summary in accumulator.add_chunks(itertools.chain(drain(buffered), raw_chunks), parser.parse):
            chunk = summary.rows.chunk
            errors.record(chunk.errors)
            if self._weight_evidence is None:
                self._weight_evidence = detect_undeclared_weights(chunk, candidates, roles, schema.encodings)
            self._store.add(summary, accumulator.shift)
            if self._store.is_streamed:
                accumulator.start_subsample()
                reader.discard_recording()
        reader.discard_recording()
        self._summary = accumulator.finish()
        reader.set_code_order(self._resolver, errors.filter_valid(selection.variables), head)

        self.incomplete_columns = tuple(
            name for name in roles.selected if selection.drops_incomplete and name in self._summary.missing.cell_counts
        )
        """The variables and categories whose missing values cost rows, with missing="drop"."""
        self._cell_errors = dict(errors.messages)
        """The errors found in the pass. Unlike later ones, they do not depend on which other columns are selected."""
        self._row_dropping_columns: set[str] = set()
        """Those for which the default dataset dropped rows."""
        self._parts_by_columns: dict[tuple[str, ...], DatasetParts] = {}

    def build_default_parts(self) -> tuple[DatasetParts, ParsedTable | None]:
        """The dataset of all valid columns, and this table if `build_parts` may be needed."""
        roles = self._schema.roles
        summary, regimes, regime_indices, statistics = self._validate(roles.selected, self._errors)
        if summary.selection.drops_incomplete:
            self._row_dropping_columns = summary.missing.cell_counts.keys() & roles.selected
        has_later_errors = self._errors.messages != self._cell_errors
        is_retained = has_later_errors or bool(self._row_dropping_columns)
        # Blocks that are built on each pass avoid a second copy of the values beside the retained chunks.
        chunks: Iterable[ParsedChunk] | None = None
        if not has_later_errors:
            chunks = self._store if is_retained else self._store.drain()
        parts = self._assemble(summary, regimes, regime_indices, statistics, chunks)
        return parts._replace(column_errors=tuple(self._errors.messages.items())), self if is_retained else None

    def build_parts(self, names: Collection[str]) -> DatasetParts | None:
        """The dataset of the columns `names`, or None if dropping the others from the default dataset gives the same.

        An error in one of these columns is raised. Context columns are always included.
        """
        selected = tuple(name for name in self._schema.roles.selected if name in names)
        if self._errors.messages.keys().isdisjoint(selected) and self._row_dropping_columns.issubset(selected):
            return None
        if selected not in self._parts_by_columns:
            errors = ColumnErrorLog(selected, required={*selected, *self._schema.roles.context})
            errors.record({name: message for name, message in self._cell_errors.items() if name in selected})
            if len(selected) < 2:
                raise DataError(f"At least two variables are needed, but the model uses {len(selected)}.")
            self._parts_by_columns[selected] = self._assemble(*self._validate(selected, errors), self._store)
        return self._parts_by_columns[selected]

    def _select_columns(self, selected: Sequence[str], errors: ColumnErrorLog) -> ColumnSelection:
        """The valid ones of the `selected` variables and categories, and the context columns."""
        schema, valid = self._schema, errors.filter_valid(selected)
        variables = [name for name in valid if not schema.is_category(name)]
        if len(valid) < 2 or not variables:
            errors.raise_first()
            message = f"{self._location} needs at least two variables, but has {format_names(variables) or 'none'}."
            terms = schema.roles.covariates
            raise DataError(
                f"{message} {describe_formula_roles(terms.formula, terms.columns)}" if terms.formula else message
            )
        names = list(dict.fromkeys([*variables, *valid, *schema.roles.context]))
        numeric = [name for name in names if name not in schema.encodings]
        weights = WeightColumns(schema.roles.weights, schema.roles.frequency_weights)
        return ColumnSelection(names, len(variables), numeric, schema.logged, schema.options.missing == "drop", weights)

    def _validate(
        self, selected: Sequence[str], errors: ColumnErrorLog
    ) -> tuple[TableSummary, tuple[Regime, ...], Ints, SufficientStatistics]:
        """Check whole columns, and drop those that fail until the rest pass.

        Returns the summary of the rest, their regimes, each label's index among those, and the statistics by regime.
        """
        while True:
            summary = self._summarize(self._select_columns(selected, errors))
            selection = summary.selection
            messages = summary.missing.find_errors(self._schema.options.missing, int(summary.statistics.counts.sum()))
            if not messages and self._needs_imputation(summary):
                profile = ColumnProfile.merge([boundary.profile for boundary in summary.boundaries])
                messages = find_imputation_errors(self._schema, summary.missing, profile, self._column_indices)
            if not messages:
                regimes, regime_indices = self._resolver.resolve(summary.labels)
                errors.raise_first({name for regime in regimes for name in (*regime.targets, *regime.soft)})
                statistics = summary.merge_statistics(regime_indices)
                require_no_summary_rows(summary.boundaries, [self._column_indices[name] for name in selection.numeric])
                messages = self._find_sentinel_errors(summary, regimes, statistics)
                messages = messages or find_degeneracy_errors(selection.variables, regimes, statistics)
                if not messages:
                    return summary, regimes, regime_indices, statistics
            errors.record(messages)

    def _needs_imputation(self, summary: TableSummary) -> bool:
        return self._schema.options.missing == "impute" and bool(summary.missing.cell_counts)

    def _summarize(self, selection: ColumnSelection) -> TableSummary:
        """Reuse the statistics of the last pass, unless `selection` has other rows and needs one over the store."""
        if not self._summary.has_rows_of(selection):
            accumulator = Accumulator(selection, may_subsample=self._store.is_streamed)
            accumulator.start_subsample()
            for _ in accumulator.add_chunks(self._store, lambda chunk: chunk):
                pass
            self._summary = accumulator.finish()
        elif selection.numeric != self._summary.selection.numeric:
            # A dropped column, such as a constant, may have hidden a subtotal.
            last_table_index = self._summary.boundaries[-1].origin.table_index
            for chunk in self._store:
                require_no_subtotal(chunk, selection.numeric)
                if chunk.origin.table_index == last_table_index:
                    break
        return self._summary.select_columns(selection)

    def _find_sentinel_errors(
        self, summary: TableSummary, regimes: Sequence[Regime], statistics: SufficientStatistics
    ) -> dict[str, str]:
        option, selection = self._schema.options.real_values, summary.selection
        if option is True:
            return {}
        real_values = {
            name: list(ListedValues.for_column(name, option).numbers)
            for name in selection.names
            if self._schema.encodings.get(name, NO_ENCODING) == NO_ENCODING and name != selection.weights.frequency
        }
        for name, value in _list_constant_intervention_values(selection.variables, regimes, statistics):
            real_values.get(name, []).append(value)
        profiles = [boundary.profile for boundary in summary.boundaries]
        return find_sentinel_errors(self._store, profiles, self._column_indices, real_values)

    def _assemble(
        self,
        summary: TableSummary,
        regimes: tuple[Regime, ...],
        regime_indices: Ints,
        statistics: SufficientStatistics,
        chunks: Iterable[ParsedChunk] | None,
    ) -> DatasetParts:
        """The blocks are built now from `chunks`, or on each pass if that is None or the store is streamed."""
        schema, selection, store = self._schema, summary.selection, self._store
        regime_by_label = dict(zip(summary.labels, regime_indices.tolist(), strict=True))

        def get_regime_codes(rows: SelectedRows) -> Ints:
            # A label that no kept row has belongs to no regime, and is never looked up.
            indices = np.array([regime_by_label.get(label, 0) for label in rows.row_labels.labels], np.uint16)
            return indices[rows.row_labels.codes]

        def build_block(rows: SelectedRows) -> Block:
            values = rows.values[: selection.variable_count]
            # A copy lets the other columns be freed.
            has_other_columns = len(rows.chunk.values) > len(values)
            return Block((values.copy() if has_other_columns else values)[None], get_regime_codes(rows))

        categories = [name for name in selection.names if name in schema.roles.selected and schema.is_category(name)]
        context_pieces: dict[str, list[Floats]] = {name: [] for name in (*categories, *schema.roles.context)}
        is_lazy = chunks is None or store.is_streamed
        selected_rows: Iterable[SelectedRows] = map(selection.select_rows, chunks or store)
        imputed: dict[str, ImputedColumn] = {}
        if self._needs_imputation(summary):
            incomplete = list(map(selection._replace(placeholder=np.nan).select_rows, chunks or store))
            values = np.concatenate([rows.values for rows in incomplete], axis=1)
            codes = np.concatenate([get_regime_codes(rows) for rows in incomplete])
            imputed, is_lazy = impute_in_place(values, selection.names, schema, regimes, codes), False
            completed = np.split(values, np.cumsum([rows.values.shape[1] for rows in incomplete])[:-1], axis=1)
            selected_rows = [
                rows._replace(values=part.copy()) for rows, part in zip(incomplete, completed, strict=True)
            ]
        stored_blocks, row_labels, keeps_guides = [], [], schema.options.requires_screen
        if context_pieces or keeps_guides or not is_lazy:
            for rows in selected_rows:
                row_labels += [rows.row_labels.to_categorical()] if keeps_guides else []
                for name, pieces in context_pieces.items():
                    pieces.append(rows.values[selection.names.index(name)].copy())
                if not is_lazy:
                    stored_blocks.append(build_block(rows))

        def read_blocks() -> Iterator[Block]:
            return (build_block(selection.select_rows(chunk)) for chunk in store)

        columns = {name: np.concatenate(pieces) for name, pieces in context_pieces.items()}
        context = schema.build_context(selection.variables, columns, int(statistics.counts.sum()), categories)
        if keeps_guides:
            context = context.add_guides(union_categoricals(row_labels))
        parts = DatasetParts(
            variables=tuple(selection.variables),
            regimes=regimes,
            blocks=read_blocks if is_lazy else stored_blocks,
            context=replace(context, imputed=imputed),
            # The pass has neither weighted the rows nor completed them.
            summary=None if schema.roles.weights or imputed else statistics,
            subsample=None if imputed else summary.merge_subsample(regime_indices, statistics.counts),
            is_screen=schema.options.requires_screen,
            weight_evidence=tuple((self._weight_evidence or {}).items()),
        )
        imputation_count = max((len(column.draws) for column in imputed.values()), default=0)
        return schema.add_notes(parts, selection.names, summary.missing.format_notes(imputation_count))

    def __getstate__(self) -> dict[str, object]:
        """The cached parts may hold functions that read files, which cannot be pickled."""
        return {**vars(self), "_parts_by_columns": {}}


def _list_constant_intervention_values(
    variables: Sequence[str], regimes: Sequence[Regime], statistics: SufficientStatistics
) -> Iterator[tuple[str, float]]:
    """Each target, with any integer that all rows of a regime set it to. However extreme, that is no sentinel."""
    for regime, factor, count in zip(regimes, statistics.factors[0], statistics.counts, strict=True):
        for name in filter(variables.__contains__, regime.targets) if count > 1 else ():
            index = variables.index(name)
            mean = statistics.shift[0, index] + factor[0] @ factor[1 + index] / count
            if abs(mean - round(mean)) <= _CONSTANT_TOLERANCE * abs(mean):
                yield name, float(round(mean))
