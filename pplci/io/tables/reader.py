"""Read the requested columns of all tables as one sequence of raw chunks, with each row's intervention label."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pplci.data.context import Column
from pplci.data.sample import MAX_VARIABLES
from pplci.errors import DataError, format_names
from pplci.io.tables.inspection import inspect_row_names, is_row_number, is_text
from pplci.io.tables.interventions import Label, RegimeResolver, RowLabeler, RowLabels
from pplci.io.tables.options import ReadOptions, assign_column_roles, list_named_columns
from pplci.io.tables.table import ChunkOrigin, ColumnRequest, Table, drain
from pplci.names import NameIndex, is_unnamed

FILE_CHANGED = "A data file changed while it was in use. Read it again."


class RawChunk(NamedTuple):
    """Some rows of one table, as its format reader returned them."""

    origin: ChunkOrigin
    cells: dict[str, Column]
    """By column name, each `(row,)`."""
    row_labels: RowLabels
    decimal: str | None
    """The table's decimal mark, if it is known."""

    @property
    def row_count(self) -> int:
        return len(self.row_labels.codes)

    def select_columns(self, names: Sequence[str]) -> RawChunk:
        return self._replace(cells={name: self.cells[name] for name in names})


class _RecordedPass(NamedTuple):
    names: set[str]
    consumed: list[RawChunk]
    remaining: Iterator[RawChunk]


class TableReader:
    """Reads tables that are pooled into one dataset. Columns are named as in the first table."""

    def __init__(self, tables: list[Table], options: ReadOptions) -> None:
        self.tables, self.options = tables, options
        self.labeler = RowLabeler(tables, options)
        if not self.labeler.is_declared and (options.targets or options.soft or options.unmeasured_targets):
            raise DataError("targets and soft explain the labels of a column. Name it with intervention.")
        if not self.labeler.is_declared and options.requires_screen:
            raise DataError("library_size and guide describe a screen. Name its column of targets with intervention.")
        self.roles = assign_column_roles(tables[0], options, self.labeler.columns)
        self.labeler.set_mask_names(self.roles.selected)
        self.notes = list(dict.fromkeys(note for table in tables for note in table.notes))
        self.label_columns = self.roles.categorical - {self.roles.time}
        """Columns that are read as labels. Those found in the first chunk are added for the later tables."""
        self.ignored_columns: set[str] = set()
        """Columns that the first chunk showed to be of no use. The later tables need not have them."""
        self._fingerprints = [table.get_fingerprint and table.get_fingerprint() for table in tables]
        self._header_indices = [NameIndex(table.header) for table in tables]
        self._seen_labels: set[Label] = set()
        self._has_read_first_chunk = False
        self._unrequested_head: dict[str, Column] = {}
        """The first chunk's cells in further columns, for `set_code_order`."""
        self._recorded_pass: _RecordedPass | None = None
        if options.variables is None:
            self._require_no_extra_columns()

    @property
    def can_reread(self) -> bool:
        """Whether all tables are files that can be read again."""
        return all(table.get_fingerprint for table in self.tables)

    @property
    def declares_screen(self) -> bool:
        """Whether the options or the format, AnnData, are those of a screen."""
        return self.options.declares_screen or bool(self.tables[0].annotation_columns)

    def has_changed(self, table_index: int) -> bool:
        """Whether a file may have been edited since before the first pass."""
        get_fingerprint = self.tables[table_index].get_fingerprint
        return get_fingerprint is not None and get_fingerprint() != self._fingerprints[table_index]

    def _require_no_extra_columns(self) -> None:
        selected = NameIndex(self.roles.selected)
        for table in self.tables[1:]:
            names = list_named_columns(table, self.roles.skipped + self.roles.context)
            if extra := [name for name in names if selected.find(name) is None]:
                raise DataError(
                    f"{table.location} has the columns {format_names(extra)}, which the first table lacks. Choose the "
                    "shared ones with variables (--variables)."
                )

    def find_header_errors(self, names: Sequence[str]) -> dict[str, str]:
        """A message for each of the columns `names` that some table lacks, or has twice."""
        errors: dict[str, str] = {}
        for table, header_index in zip(self.tables, self._header_indices, strict=True):
            name_counts, duplicates = Counter(table.header), {}
            for name in names:
                try:
                    spelling = table.header[header_index.locate(name, table.location)]
                except DataError as error:
                    errors.setdefault(name, str(error))
                    continue
                if name_counts[spelling] > 1:
                    duplicates[name] = spelling
            for name in duplicates:
                repeated = format_names(duplicates.values())
                errors.setdefault(
                    name, f"{table.location} has more than one column called {repeated}. Rename or drop one."
                )
        return errors

    def _locate_columns(self, table_index: int, names: Sequence[str]) -> list[int]:
        return [self._header_indices[table_index].locate(name, self.tables[table_index].location) for name in names]

    def read_chunks(self, names: Sequence[str]) -> Iterator[RawChunk]:
        """Start a pass over the columns `names` of all tables. It yields at least one chunk, and none is empty."""
        recorded, self._recorded_pass = self._recorded_pass, None
        if recorded and recorded.names.issuperset(names):
            return itertools.chain(drain(recorded.consumed), recorded.remaining)
        return self._read_tables(names)

    def record_chunks(self, names: Sequence[str]) -> Iterator[RawChunk]:
        """Like `read_chunks`. Until `discard_recording`, the next pass replays these chunks and resumes this one."""
        remaining = self._read_tables(names)
        self._recorded_pass = _RecordedPass(set(names), [], remaining)
        for chunk in remaining:
            if self._recorded_pass:
                # A copy of the mapping, as `build_schema` replaces columns in it.
                self._recorded_pass.consumed.append(chunk._replace(cells=dict(chunk.cells)))
            yield chunk

    def discard_recording(self) -> None:
        self._recorded_pass = None

    def _read_tables(self, names: Sequence[str]) -> Iterator[RawChunk]:
        row_offset = 0
        for table_index, table in enumerate(self.tables):
            names = [name for name in names if name not in self.ignored_columns]
            row_number = table.first_row_number
            for columns, intervention_cells in self._read_table(table_index, names):
                row_count = len((columns or intervention_cells)[0])
                row_labels = self.labeler.label_rows(table, intervention_cells, row_offset, row_count)
                self._seen_labels.update(row_labels.labels)
                origin = ChunkOrigin(table_index, table.location, row_number, row_number == table.first_row_number)
                yield RawChunk(origin, dict(zip(names, columns, strict=True)), row_labels, table.decimal)
                row_number += row_count
                row_offset += row_count
            if not row_offset:
                raise DataError(f"{table.location} has no rows.")
        if (covered_count := self.labeler.external_row_count) not in (None, row_offset):
            raise DataError(f"The interventions cover {covered_count} rows, but the table has {row_offset}.")

    def _read_table(self, table_index: int, names: Sequence[str]) -> Iterator[tuple[list[Column], list[Column]]]:
        """The cells of `names` and of the intervention columns. The very first chunk also shows any row names."""
        table = self.tables[table_index]
        indices = self._locate_columns(table_index, [*names, *self.roles.intervention])
        row_name_indices, unrequested = [], []
        if not self._has_read_first_chunk:
            row_name_indices = self._list_row_name_columns(indices)
            # Text is parsed in all its columns, so these cost nothing now, and would cost a second parse later.
            if table.is_text and self.labeler.is_declared:
                requested = set(names)
                unrequested = [name for name in self._list_countable_columns() if name not in requested]
        request = ColumnRequest(
            indices=[*indices, *row_name_indices, *self._locate_columns(table_index, unrequested)],
            label_indices=[index for name, index in zip(names, indices, strict=False) if name in self.label_columns],
            intervention_indices=indices[len(names) :],
            real_values=self.options.real_values,
        )
        for columns in table.read_chunks(request):
            if not columns or not len(columns[0]):
                continue
            if not self._has_read_first_chunk:
                row_names = dict(zip(row_name_indices, columns[len(indices) :], strict=False))
                self.notes += inspect_row_names(table, row_names, self.options, self.labeler.is_declared)
                self._unrequested_head = dict(zip(unrequested, columns[len(indices) + len(row_names) :], strict=True))
                self._has_read_first_chunk = True
            yield columns[: len(names)], columns[len(names) : len(indices)]

    def _list_row_name_columns(self, requested: Collection[int]) -> list[int]:
        """The first table's index columns without a role, and its unnamed columns unless `variables` is given."""
        table = self.tables[0]
        unused = {*table.index_columns} - {*self.roles.skipped}
        if self.options.variables is None:
            unused |= {*filter(is_unnamed, table.header)} - {*self.roles.skipped, *table.annotation_columns}
        return [index for index, name in enumerate(table.header) if name in unused and index not in requested]

    def read_matrices(self, names: Sequence[str]) -> Iterator[tuple[ChunkOrigin, Any]] | None:
        """Start a pass over the columns `names` as `(row, column)` matrices, if every table stores them as numbers."""
        passes = []
        for table_index, table in enumerate(self.tables):
            indices = [self._header_indices[table_index].find(name) for name in names]
            located = [index for index in indices if index is not None]
            matrices = table.read_matrices(located) if table.read_matrices and located == indices else None
            if matrices is None:
                return None
            passes.append(matrices)
        return self._add_origins(passes)

    def _add_origins(self, passes: list[Iterator[Any]]) -> Iterator[tuple[ChunkOrigin, Any]]:
        for table_index, (table, matrices) in enumerate(zip(self.tables, passes, strict=True)):
            row_number = table.first_row_number
            for matrix in matrices:
                yield ChunkOrigin(table_index, table.location, row_number, row_number == table.first_row_number), matrix
                row_number += matrix.shape[0]

    def build_resolver(self, variables: Sequence[str], is_screen: bool = False) -> RegimeResolver:
        """A resolver for labels whose measured targets are among `variables`."""
        table, roles = self.tables[0], self.roles
        used = {*variables, *roles.intervention, *roles.context, *table.annotation_columns, *table.index_columns}
        unselected = [name for name in table.header if name not in used and not is_unnamed(name)]
        return RegimeResolver(
            variables, self.options, unselected, roles.context, is_screen or self.options.declares_screen
        )

    def set_code_order(self, resolver: RegimeResolver, variables: Collection[str], head: Mapping[str, Column]) -> None:
        """After a pass, tell `resolver` which columns integer codes count, regardless of the option `variables`.

        `head` holds cells of the first chunk. If codes occur, a columnar format reads the first chunk's other columns.
        """
        cells, counted = {**self._unrequested_head, **head}, set(variables)
        self._unrequested_head = {}
        # The numbers that name files or sheets are no codes.
        if self.labeler.by_condition or not resolver.may_be_codes(self._seen_labels):
            return
        names = self._list_countable_columns()
        if unread := [name for name in names if name not in cells and name not in counted]:
            cells |= zip(
                unread, next(self.tables[0].read_chunks(ColumnRequest(self._locate_columns(0, unread)))), strict=True
            )
        resolver.code_order = [
            name for name in names if name in counted or not (is_text(cells[name]) or is_row_number(name, cells[name]))
        ]

    def _list_countable_columns(self) -> list[str]:
        """The first table's columns that integer codes count, unless they hold text or row numbers."""
        roles = self.roles
        names = list_named_columns(self.tables[0], [*roles.skipped, *roles.design])
        return names if self.options.variables is None else names[:MAX_VARIABLES]
