"""Tables from objects in memory: pandas, Polars, Arrow and Dask frames, arrays and AnnData."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import split_into_slices
from pplci.data.context import Column
from pplci.data.storage import is_sparse
from pplci.errors import DataError, format_names
from pplci.io.tables.table import MAX_CHUNK_ROWS, ColumnRequest, Table, get_chunk_row_count, get_column
from pplci.names import clean_name, is_unnamed

_MATRIX_ELEMENT_COUNT = 2**21
"""Small enough that transposing a frame's rows stays near the CPU cache."""
_READS_PER_CHUNK = 4
"""The rows read from a stored matrix are briefly held twice, in addition to those that are kept."""


class AnnDataAxes(NamedTuple):
    """What a table needs of an AnnData object, beside its matrix."""

    obs: pd.DataFrame
    var_names: Sequence[str]


def build_frame_tables(frames: Any) -> list[Table]:
    """One frame, or a mapping from conditions to frames."""
    if isinstance(frames, Mapping) and frames and all(map(_is_two_dimensional, frames.values())):
        return [build_frame_table(frame, clean_name(condition)) for condition, frame in frames.items()]
    return [build_frame_table(frames)]


def _is_two_dimensional(candidate: object) -> bool:
    return len(getattr(candidate, "shape", ())) == 2


def build_frame_table(frame: Any, condition: str | None = None) -> Table:
    """A frame, an AnnData object, a mapping of columns, or a dense or sparse array with columns X1, X2, ..."""
    location = "The table" if condition is None else f"The table {condition!r}"
    # A Polars LazyFrame has no shape.
    frame = frame.collect() if hasattr(type(frame), "collect_schema") and not hasattr(frame, "shape") else frame
    frame = _compute_dask(frame)
    if not isinstance(frame, pd.DataFrame):
        if hasattr(frame, "obs") and hasattr(frame, "var_names"):
            return build_anndata_table(frame, frame.X, location, condition)
        if is_sparse(frame):
            axes = AnnDataAxes(pd.DataFrame(index=range(frame.shape[0])), _name_array_columns(frame))
            return build_anndata_table(axes, frame, location, condition)
        frame = _convert_to_pandas(frame)
    names = [clean_name(name) for name in frame.columns.tolist()]
    levels = _get_index_levels(frame, names)

    def read_chunks(request: ColumnRequest) -> Iterator[list[Column]]:
        columns = [*_list_columns(frame), *(values for _, values in levels)]
        return request.split_rows([columns[index] for index in request.indices], len(frame))

    def read_matrices(indices: Sequence[int]) -> Iterator[Any] | None:
        if max(indices) >= len(names):
            return None
        dtypes = frame.dtypes.iloc[list(indices)]
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in dtypes):
            return None
        spans = split_into_slices(len(frame), _MATRIX_ELEMENT_COUNT // len(indices))
        # With both in one step, pandas may copy all the rows each time.
        return (frame.iloc[rows].iloc[:, _simplify_indices(indices)].to_numpy() for rows in spans)

    level_names = tuple(name for name, _ in levels)
    return Table(
        location, [*names, *level_names], read_chunks, condition, index_columns=level_names, read_matrices=read_matrices
    )


def _list_columns(frame: pd.DataFrame) -> list[Column]:
    """Each column's values `(row,)`. For a small frame of floats, one matrix is quicker than a Series for each."""
    if frame.size <= MAX_CHUNK_ROWS and all(dtype == np.float64 for dtype in frame.dtypes.tolist()):
        return list(frame.to_numpy().T)
    return [get_column(series) for _, series in frame.items()]


def _name_array_columns(array: Any) -> list[str]:
    return [f"X{index + 1}" for index in range(array.shape[1])]


def _get_index_levels(frame: pd.DataFrame, column_names: Collection[str]) -> list[tuple[str, Column]]:
    """The name and values `(row,)` of each named level. A column takes precedence over a level of the same name."""
    names = ["" if name is None else clean_name(name) for name in frame.index.names]
    return [
        (name, get_column(pd.Series(frame.index.get_level_values(level))))
        for level, name in enumerate(names)
        if not is_unnamed(name) and name not in column_names
    ]


def _simplify_indices(indices: Sequence[int]) -> slice | list[int]:
    """A slice if the indices are consecutive, as that needs no copy."""
    span = range(indices[0], indices[-1] + 1)
    return slice(span.start, span.stop) if list(span) == list(indices) else list(indices)


def build_anndata_table(annotated: Any, matrix: Any, location: str, condition: str | None) -> Table:
    """The genes of `matrix` (cell, gene), then the columns of `annotated.obs`. Only requested genes are made dense."""
    if matrix is None:
        raise DataError(f"{location} has no matrix X.")
    if getattr(matrix, "format", "csr") != "csr":
        matrix = (matrix.to_memory() if hasattr(matrix, "to_memory") else matrix).tocsr()
    genes = [clean_name(name) for name in annotated.var_names]
    obs = annotated.obs.to_memory() if hasattr(type(annotated.obs), "to_memory") else annotated.obs
    obs_columns = [(clean_name(name), get_column(series)) for name, series in obs.items()]
    obs_columns += _get_index_levels(obs, [*genes, *(name for name, _ in obs_columns)])
    gene_set = set(genes)
    ambiguous = tuple(name for name, _ in obs_columns if name in gene_set)
    obs_columns = [(name, values) for name, values in obs_columns if name not in gene_set]
    annotations = tuple(name for name, _ in obs_columns)
    notes = (f"These names refer to genes, not to the columns of obs: {format_names(ambiguous)}.",) if ambiguous else ()

    def read_rows(rows: slice) -> Any:
        rows_read = _compute_dask(matrix[rows])
        return rows_read.tocsr() if is_sparse(rows_read) else rows_read

    def read_chunks(request: ColumnRequest) -> Iterator[list[Column]]:
        gene_indices = [index for index in request.indices if index < len(genes)]
        obs_by_index = dict(enumerate((values for _, values in obs_columns), len(genes)))
        for rows in split_into_slices(len(obs), get_chunk_row_count(len(genes) if gene_indices else 1)):
            selected = read_rows(rows)[:, gene_indices] if gene_indices else np.empty((0, 0))
            dense = selected.toarray() if hasattr(selected, "toarray") else np.asarray(selected)
            genes_by_index = dict(zip(gene_indices, np.ascontiguousarray(dense.T), strict=True))
            yield [genes_by_index[k] if k in genes_by_index else obs_by_index[k][rows] for k in request.indices]

    def read_matrices(indices: Sequence[int]) -> Iterator[Any] | None:
        if max(indices) >= len(genes):
            return None
        spans = split_into_slices(len(obs), get_chunk_row_count(_READS_PER_CHUNK * len(genes)))
        if list(indices) == list(range(len(genes))):
            return map(read_rows, spans)
        return (read_rows(rows)[:, list(indices)] for rows in spans)

    header = [*genes, *annotations]
    return Table(
        location,
        header,
        read_chunks,
        condition,
        annotation_columns=annotations,
        ambiguous_columns=ambiguous,
        notes=notes,
        read_matrices=read_matrices,
    )


def _compute_dask(collection: Any) -> Any:
    """Evaluate a Dask collection. Any other object is returned unchanged."""
    return collection.compute() if hasattr(type(collection), "__dask_graph__") else collection


def convert_arrow_column(array: Any, keeps_level_order: bool = True) -> Column:
    """One Arrow array. Unless `keeps_level_order`, the levels of an unordered category are sorted."""
    import pyarrow as pa

    if pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_dictionary(array.type):
        # Polars uses unsigned codes, which cannot hold the -1 of a null.
        codes = array.indices.cast(pa.int32())
        codes = codes.fill_null(-1) if array.null_count else codes
        levels = pd.Index(array.dictionary.to_pylist(), object)
        column = pd.Categorical.from_codes(codes.to_numpy(), levels, bool(array.type.ordered), validate=False)
        return column if keeps_level_order or column.ordered else column.reorder_categories(levels.sort_values())
    return get_column(array.to_pandas())


def _convert_to_pandas(frame: Any) -> pd.DataFrame:
    if hasattr(frame, "to_arrow") and _is_two_dimensional(frame):
        frame = frame.to_arrow()
    if hasattr(frame, "column_names") and hasattr(frame, "schema") and not frame.schema.pandas_metadata:
        arrays = (array.combine_chunks() if hasattr(array, "combine_chunks") else array for array in frame.columns)
        columns = {index: convert_arrow_column(array, keeps_level_order=False) for index, array in enumerate(arrays)}
        return pd.DataFrame(columns, copy=False).set_axis(frame.column_names, axis=1)
    if hasattr(frame, "to_pandas"):
        return frame.to_pandas()
    if isinstance(frame, np.ndarray) and frame.ndim == 2:
        return pd.DataFrame(frame, columns=_name_array_columns(frame))
    if isinstance(frame, Mapping) or (isinstance(frame, np.ndarray) and frame.dtype.names):
        try:
            return pd.DataFrame(frame)
        except ValueError as error:
            raise DataError(f"These columns do not form a table: {error}.") from error
    raise DataError(
        f"Expected a pandas, Polars, Arrow or Dask frame, an AnnData object or a two-dimensional array, not "
        f"{type(frame).__name__}. For a file, use pplci.read."
    )
