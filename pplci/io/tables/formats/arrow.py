"""Parquet files, directories of parts as Spark, Dask and Hive write them, and Arrow IPC (Feather), through Arrow."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from pplci.data.context import Column
from pplci.errors import DataError, format_names
from pplci.io.tables.formats.frames import convert_arrow_column
from pplci.io.tables.formats.source import InputFile, Source, compute_file_fingerprint, translate_errors
from pplci.io.tables.table import ColumnRequest, Table, get_chunk_row_count
from pplci.names import clean_name, get_natural_sort_key, is_unnamed

ARROW_FILE_SIGNATURE = b"ARROW1"
ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
PARQUET_SIGNATURE = b"PAR1"

_BUFFER_BYTES = 1 << 20
"""Reading through a buffer keeps a large row group from being held whole."""
_WRITER_MARKER_FILES = ("_SUCCESS", "_metadata", "_common_metadata", "_delta_log")
_PART_NAME = re.compile(r"(part|data|chunk)[-_.]\d.*|\d{6}_\d+.*|[0-9a-f]{32}-\d+\..*|\d{8}\.parquet")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_parquet_directory(directory: Path) -> bool:
    """Whether `directory` is one table in parts, rather than a file for each condition."""
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith((".", "_"))]
    is_one_table = (
        directory.suffix.lower() in (".parquet", ".pq")
        or any((directory / marker).exists() for marker in _WRITER_MARKER_FILES)
        or all("=" in entry.name if entry.is_dir() else _PART_NAME.fullmatch(entry.name) for entry in entries)
    )
    parts = list_parts(directory) if is_one_table else []
    if not parts:
        return False
    try:
        with parts[0].open("rb") as file:
            return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE
    except OSError:
        return False


def list_parts(directory: Path) -> list[Path]:
    """The data files below `directory`, in natural order. The writers' own files start with . or _."""
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    parts = [file for file in files if not any(name.startswith((".", "_")) for name in file.parts)]
    return [directory / part for part in sorted(parts, key=lambda part: get_natural_sort_key(part.as_posix()))]


def read_parquet(source: Source) -> list[Table]:
    """One table. Partition keys such as `site=north` are further columns, and a stored index is not a variable."""
    import pyarrow.parquet as pq

    root = source.path.absolute()
    if (root / "_delta_log").exists():
        raise DataError(f"{source.path} is a Delta table, whose directory keeps old rows too. Export it as Parquet.")
    parts = list_parts(root) if root.is_dir() else [root]
    with translate_errors(source, "Parquet"):
        schemas = [pq.read_schema(part) for part in parts]
    keys = [_parse_partition_keys(part.relative_to(root)) for part in parts]
    names = [
        [*schema.names, *(key for key in part_keys if key not in schema.names)]
        for schema, part_keys in zip(schemas, keys, strict=True)
    ]
    for part, part_names in zip(parts, names, strict=True):
        unshared = set(part_names) ^ set(names[0])
        if unshared:
            raise DataError(
                f"{part} and {parts[0]} are parts of one table, but only one has {format_names(sorted(unshared))}."
            )

    def read_chunks(request: ColumnRequest) -> Iterator[list[Column]]:
        requested_names = [names[0][index] for index in request.indices]
        label_names = [names[0][index] for index in request.intervention_indices]
        with translate_errors(source, "Parquet"):
            for part, part_keys in zip(parts, keys, strict=True):
                yield from _read_part(part, part_keys, requested_names, label_names)

    # A range is stored as a description, and other indexes as columns.
    stored_index = (schemas[0].pandas_metadata or {}).get("index_columns", ())
    index_names = [name for name in stored_index if name in names[0] and not is_unnamed(name)]
    table = Table(
        location=str(source.path),
        header=[clean_name(name) for name in names[0]],
        read_chunks=read_chunks,
        condition=source.condition,
        decimal=source.decimal,
        get_fingerprint=lambda: compute_file_fingerprint(*parts),
        index_columns=tuple(map(clean_name, index_names)),
    )
    return [table]


def _parse_partition_keys(part: Path) -> dict[str, str | None]:
    """Values stay text, so that a label such as 01 is kept as it is."""
    pairs = (directory.partition("=") for directory in part.parent.parts if "=" in directory)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, _, value in pairs}


def _read_part(
    part: Path, keys: dict[str, str | None], requested_names: Sequence[str], label_names: Sequence[str]
) -> Iterator[list[Column]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(part)
    schema = metadata.schema.to_arrow_schema()
    schema_names = set(schema.names)
    stored_names = [name for name in dict.fromkeys(requested_names) if name in schema_names]
    string_types = (pa.string(), pa.large_string())
    dictionary_names = [
        name for name in label_names if name in stored_names and schema.field(name).type in string_types
    ]
    # Only pandas stores levels in an order that the user chose.
    from_pandas = schema.pandas_metadata is not None
    with pq.ParquetFile(
        part, metadata=metadata, read_dictionary=dictionary_names, pre_buffer=False, buffer_size=_BUFFER_BYTES
    ) as file:
        for batch in file.iter_batches(get_chunk_row_count(len(stored_names)), columns=stored_names, use_threads=False):
            yield [
                convert_arrow_column(batch.column(name), keeps_level_order=from_pandas and name not in dictionary_names)
                if name in schema_names
                else np.full(batch.num_rows, keys[name], object)
                for name in requested_names
            ]
    pa.default_memory_pool().release_unused()  # Arrow would keep its buffers from the fits that follow.


def read_arrow(source: Source) -> list[Table]:
    """An Arrow file or stream, or a Parquet file inside a compressed file. It is read into memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with InputFile(source.path).open() as stream:
        content = stream.read()
    with translate_errors(source, "Arrow data"):
        if content.startswith(PARQUET_SIGNATURE):
            table = pq.ParquetFile(pa.BufferReader(content)).read()
        else:
            open_reader = pa.ipc.open_stream if content.startswith(ARROW_STREAM_SIGNATURE) else pa.ipc.open_file
            table = open_reader(content).read_all()
        return [source.build_table(table)]
