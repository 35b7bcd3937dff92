"""Read a screen: a table with too many variables or labels to keep sufficient statistics for each regime.

It goes through the same reader, parser and schema as any table. Its variables are stored as `(row, variable)` matrices,
in single precision or sparse where that loses nothing, and they are not checked for sentinels or collinearity.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.guides import split_label
from pplci.data.sample import MAX_VARIABLES
from pplci.data.storage import Chunk, ChunkedMatrix, WideStorage, count_bytes, is_sparse, to_dense
from pplci.errors import BudgetError, DataError, format_names
from pplci.io.tables.inspection import inspect_columns, is_text
from pplci.io.tables.interventions import Label, RowLabels
from pplci.io.tables.missing import MissingCounts
from pplci.io.tables.parsing import MAX_MAGNITUDE, ChunkParser
from pplci.io.tables.reader import FILE_CHANGED, RawChunk, TableReader
from pplci.io.tables.schema import DatasetParts, build_schema, list_logged_columns
from pplci.io.tables.table import ChunkOrigin, drain
from pplci.io.tables.validation import ColumnErrorLog
from pplci.names import is_unnamed
from pplci.progress import track_progress

MAX_VALIDATED_VARIABLES = 50
"""A declared screen with more is not validated column by column: a gene that is never detected must not stop it."""
MAX_SCREEN_LABELS = 65_000
"""Of distinct guides or targets. Their combinations are not limited."""
MAX_IN_MEMORY_BYTES = 1_000_000_000
"""A file whose matrices are larger than this is read again for each pass."""
_MAX_SPARSE_DENSITY = 0.25
"""Parsed rows with a smaller fraction of nonzero values are stored as a sparse matrix."""


def is_screen(reader: TableReader) -> bool:
    """Whether the header and the options show that the tables are a screen."""
    max_variables = MAX_VALIDATED_VARIABLES if reader.declares_screen else MAX_VARIABLES
    return reader.labeler.is_declared and len(reader.roles.selected) > max_variables


def may_be_screen(reader: TableReader) -> bool:
    """Whether tables that turn out to have too many labels are a screen, rather than a wrong intervention column."""
    options = reader.options
    is_wide = len(reader.tables[0].header) > MAX_VALIDATED_VARIABLES
    return reader.labeler.is_declared and bool(options.declares_screen or options.targets or is_wide)


class _MatrixChunk(NamedTuple):
    origin: ChunkOrigin
    matrix: Chunk
    """(row, variable), after any logarithm."""
    missing_indices: Ints
    """Of the NaNs, in the flattened matrix."""


class _MatrixParser:
    """Converts the variables of a screen to matrices. An invalid cell is an error at once."""

    def __init__(self, reader: TableReader, variables: list[str], errors: ColumnErrorLog) -> None:
        self._reader, self._variables, self._errors = reader, variables, errors
        logged = set(list_logged_columns(reader, variables))
        self._parser = ChunkParser(variables, reader.options, logged, encoded=())

    def parse(self, chunk: RawChunk) -> _MatrixChunk:
        values, messages = self._parser.convert(chunk)
        self._errors.record(messages)
        matrix = _compact_matrix(values.T)
        is_mostly_zero = np.count_nonzero(matrix) < _MAX_SPARSE_DENSITY * matrix.size
        return self._validate(chunk.origin, _convert_to_csr(matrix) if is_mostly_zero else matrix)

    def read_chunks(self) -> Iterator[_MatrixChunk]:
        """Start a pass over the variables alone."""
        matrices = _read_stored_matrices(self._reader, self._variables)
        if matrices is None:
            return map(self.parse, self._reader.read_chunks(self._variables))
        return (self._validate(origin, _compact_matrix(matrix)) for origin, matrix in matrices if matrix.shape[0])

    def _validate(self, origin: ChunkOrigin, matrix: Chunk) -> _MatrixChunk:
        stored, is_logged = matrix.data if is_sparse(matrix) else matrix, self._parser.is_logged
        # A NaN fails these comparisons too.
        is_finite = float(stored.min(initial=0)) >= -MAX_MAGNITUDE and float(stored.max(initial=0)) <= MAX_MAGNITUDE
        if is_finite and not is_logged.any():
            return _MatrixChunk(origin, matrix, np.empty(0, int))
        values = to_dense(matrix)
        minima, maxima = np.fmin.reduce(values), np.fmax.reduce(values)
        self._errors.record(self._parser.find_range_errors(origin, values.T, minima, maxima))
        if is_logged.any():
            values[:, is_logged] = np.log(values[:, is_logged])
        return _MatrixChunk(origin, values if is_logged.any() else matrix, np.flatnonzero(np.isnan(values)))


def _read_stored_matrices(reader: TableReader, names: Sequence[str]) -> Iterator[tuple[ChunkOrigin, Chunk]] | None:
    """The fast path for frames and AnnData, which need no parsing unless there are `missing_codes` to replace."""
    return None if reader.options.missing_codes else reader.read_matrices(names)


def read_screen(reader: TableReader) -> DatasetParts:
    """One pass. The labels and the context columns are held in memory, and the variables too unless they are large."""
    reader.options.require_screen_support()
    roles = reader.roles
    errors = ColumnErrorLog(roles.selected, required=set(reader.tables[0].header))
    errors.record(reader.find_header_errors([*roles.context, *roles.intervention]))
    candidates = [name for name in roles.selected if name not in roles.context and not is_unnamed(name)]
    variables, head, raw_chunks = _find_variables(
        reader, [name for name in candidates if name not in roles.categorical]
    )
    errors.record(reader.find_header_errors(variables))
    context_head = {name: head.cells[name] for name in roles.context}
    inspection = inspect_columns(context_head, head.origin, roles, reader.options, has_interventions=True)
    reader.label_columns.update(inspection.categorical)

    matrix_parser, context_chunks = _MatrixParser(reader, variables, errors), []

    def split_chunk(chunk: RawChunk) -> _MatrixChunk:
        context_chunks.append(chunk.select_columns(roles.context))
        return matrix_parser.parse(chunk)

    if _read_stored_matrices(reader, variables) is None:
        matrix_chunks: Iterator[_MatrixChunk] = map(split_chunk, raw_chunks)
    else:
        context_chunks += [chunk.select_columns(roles.context) for chunk in raw_chunks]
        matrix_chunks = matrix_parser.read_chunks()
    chunks, row_counts, bytes_per_row = _store_matrices(matrix_chunks, reader.can_reread)

    row_labels = _concatenate_labels(context_chunks)
    if sum(row_counts) != len(row_labels.codes):
        raise DataError(FILE_CHANGED)
    schema = build_schema(reader, inspection, context_chunks, variables, errors)
    context_parser = ChunkParser(roles.context, reader.options, schema.logged, schema.encodings)
    context_values = _parse_context(context_parser, context_chunks, errors)
    names = [*variables, *roles.context]
    is_kept, missing = _find_complete_rows(names, chunks, row_counts, np.isnan(context_values), row_labels)
    errors.record(missing.find_errors(reader.options.missing, int(is_kept.sum())))

    resolver = reader.build_resolver(variables, is_screen=True)
    reader.set_code_order(resolver, variables, head.cells)
    row_labels = row_labels.select_rows(is_kept).renumber()
    regimes, regime_indices = resolver.resolve(row_labels.labels)
    matrix = _select_rows(reader, matrix_parser, chunks, is_kept, bytes_per_row)
    wide = WideStorage(matrix, regime_indices[row_labels.codes])
    columns = {name: values[is_kept] for name, values in zip(roles.context, context_values, strict=True)}
    context = schema.build_context(variables, columns, len(wide.codes), categories=()).add_guides(
        row_labels.to_categorical()
    )
    parts = DatasetParts(tuple(variables), regimes, wide.iterate_blocks, context, wide=wide, is_screen=True)
    notes = missing.format_notes()
    if ignored := [name for name in candidates if name in reader.ignored_columns or name in roles.categorical]:
        advice = "To adjust for one, list it in covariates."
        notes.insert(0, f"Columns left out, as they hold labels: {format_names(ignored)}. {advice}")
    return schema.add_notes(parts, names, notes)


def _find_variables(reader: TableReader, names: list[str]) -> tuple[list[str], RawChunk, Iterator[RawChunk]]:
    """Those of `names` that hold numbers, the other columns of the first chunk, and a pass that starts with that chunk.

    Its chunks have the context columns, and the variables unless those are stored as matrices.
    """
    context = reader.roles.context
    if names and _read_stored_matrices(reader, names) is not None:
        # Some column has to give the number of rows.
        chunks = reader.read_chunks(context if context or reader.roles.intervention else names[-1:])
        head = next(chunks)
        return names, head, itertools.chain([head], chunks)
    if names:
        chunks = reader.read_chunks([*context, *names])
        head = next(chunks)
        cells = head.cells
        reader.ignored_columns = {
            name for name in names if isinstance(cells[name], pd.Categorical) or is_text(cells[name])
        }
        if variables := [name for name in names if name not in reader.ignored_columns]:
            return variables, head.select_columns([*context, *reader.ignored_columns]), itertools.chain([head], chunks)
    raise DataError(f"{reader.tables[0].location} has no column of numbers.")


def _store_matrices(chunks: Iterable[_MatrixChunk], can_reread: bool) -> tuple[list[_MatrixChunk], list[int], float]:
    """The chunks, their numbers of rows, and the bytes per row. Past `MAX_IN_MEMORY_BYTES`, every `matrix` is None."""
    stored: list[_MatrixChunk] = []
    row_counts, byte_count = [], 0
    for chunk in track_progress(chunks, "Reading"):
        stored.append(chunk)
        row_counts.append(chunk.matrix.shape[0])
        byte_count += count_bytes(chunk.matrix)
        if can_reread and byte_count > MAX_IN_MEMORY_BYTES:
            stored = [chunk._replace(matrix=None) for chunk in stored]
    return stored, row_counts, byte_count / sum(row_counts)


def _concatenate_labels(chunks: Sequence[RawChunk]) -> RowLabels:
    index_by_label: dict[Label, int] = {}
    codes, guides = [], set[str]()
    for chunk in chunks:
        indices = [index_by_label.setdefault(label, len(index_by_label)) for label in chunk.row_labels.labels]
        for label in chunk.row_labels.labels:
            guides.update(split_label(label) if isinstance(label, str) else label)
        if len(guides) > MAX_SCREEN_LABELS:
            raise BudgetError(
                f"The interventions have more than {MAX_SCREEN_LABELS:,} distinct labels. Check that the intervention "
                "column holds targets, not values or the names of cells."
            )
        codes.append(np.array(indices, np.uint32)[chunk.row_labels.codes])
    return chunks[0].row_labels._replace(codes=np.concatenate(codes), labels=list(index_by_label))


def _parse_context(parser: ChunkParser, chunks: Sequence[RawChunk], errors: ColumnErrorLog) -> Floats:
    """`(column, row)`, after any logarithm."""
    parsed_chunks = [parser.parse(chunk) for chunk in chunks]
    for chunk in parsed_chunks:
        errors.record(chunk.errors)
    values = np.concatenate([chunk.values for chunk in parsed_chunks], axis=1)
    values[parser.is_logged] = np.log(values[parser.is_logged])
    return values


def _find_complete_rows(
    names: Sequence[str],
    chunks: Sequence[_MatrixChunk],
    row_counts: Sequence[int],
    lacks_context: Mask,
    labels: RowLabels,
) -> tuple[Mask, MissingCounts]:
    """`names` are the variables and then the context columns. `lacks_context` is `(column, row)`."""
    is_complete, missing = np.ones(len(labels.codes), bool), MissingCounts()
    has_label, start = labels.find_labelled_rows(), 0
    for chunk, row_count in zip(chunks, row_counts, strict=True):
        rows = slice(start, start := start + row_count)
        if len(chunk.missing_indices) or lacks_context[:, rows].any():
            lacks_variable = np.zeros((row_count, len(names) - len(lacks_context)), bool)
            lacks_variable.flat[chunk.missing_indices] = True
            is_missing = np.vstack((lacks_variable.T, lacks_context[:, rows]))
            missing.count_rows(names, is_missing, has_label[rows], chunk.origin)
            is_complete[rows] = ~is_missing.any(axis=0)
    return is_complete, missing.select_columns(names)


def _select_rows(
    reader: TableReader, parser: _MatrixParser, chunks: list[_MatrixChunk], is_kept: Mask, bytes_per_row: float
) -> ChunkedMatrix:
    """The kept rows, in memory if `chunks` have their matrices. That empties `chunks`, to free each in turn."""

    def filter_rows(matrix_chunks: Iterable[_MatrixChunk]) -> Iterator[Chunk]:
        start = 0
        for _, matrix, _ in matrix_chunks:
            mask = is_kept[start : (start := start + matrix.shape[0])]
            yield matrix if mask.all() else matrix[np.flatnonzero(mask)]

    def reread() -> Iterator[_MatrixChunk]:
        for chunk in parser.read_chunks():
            if any(map(reader.has_changed, range(len(reader.tables)))):
                raise DataError(FILE_CHANGED)
            yield chunk

    if chunks[0].matrix is None:
        return ChunkedMatrix(lambda: filter_rows(reread()), bytes_per_row)
    return ChunkedMatrix(list(filter_rows(drain(chunks))), bytes_per_row)


def _compact_matrix(matrix: Chunk) -> Chunk:
    """In a form that the kernels accept. A dense matrix is copied, as the user may modify a frame later."""
    if is_sparse(matrix):
        matrix = _convert_to_csr(matrix)
        matrix.data = _reduce_precision(matrix.data)
        return matrix
    reduced = _reduce_precision(matrix)
    return np.array(reduced, order="C", copy=True if reduced is matrix else None)


def _reduce_precision(values: np.ndarray) -> Floats:
    """In single precision if that is exact, as for counts."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore"):
        # The first few values rule it out for most continuous measurements.
        if np.array_equal(values[:8].astype(np.float32), values[:8]):
            single = values.astype(np.float32)
            if np.array_equal(single, values):
                return single
    return values.astype(float, copy=False)


def _convert_to_csr(matrix: Chunk) -> Chunk:
    from scipy import sparse

    matrix = sparse.csr_array(matrix)
    matrix.sum_duplicates()
    return matrix
