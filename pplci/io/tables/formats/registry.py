"""Expand paths to data files, and select the reader of each."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pplci.errors import DataError, format_names
from pplci.files import FilePath
from pplci.io.tables.formats.arrow import (
    ARROW_FILE_SIGNATURE,
    ARROW_STREAM_SIGNATURE,
    PARQUET_SIGNATURE,
    is_parquet_directory,
    list_parts,
    read_arrow,
    read_parquet,
)
from pplci.io.tables.formats.excel import read_excel
from pplci.io.tables.formats.h5ad import read_h5ad
from pplci.io.tables.formats.labelled import read_spss, read_stata
from pplci.io.tables.formats.r import read_r
from pplci.io.tables.formats.source import SIGNATURE_BYTES, STANDARD_INPUT, FormatReader, InputFile, Source, is_pipe
from pplci.io.tables.formats.text import read_text
from pplci.io.tables.table import Table
from pplci.names import clean_name

READERS: dict[tuple[str, ...], FormatReader] = {
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"): read_excel,
    (".parquet", ".pq", ".parq"): read_parquet,
    (".feather", ".arrow", ".arrows", ".ipc"): read_arrow,
    (".dta", ".dta.gz"): read_stata,
    (".sav", ".zsav", ".por"): read_spss,
    (".rds", ".rda", ".rdata"): read_r,
    (".h5ad",): read_h5ad,
}

_READERS_BY_SIGNATURE: dict[tuple[bytes, ...], FormatReader] = {
    (PARQUET_SIGNATURE + b"\x15",): read_parquet,
    (ARROW_FILE_SIGNATURE + b"\0", ARROW_STREAM_SIGNATURE): read_arrow,
    (b"<stata_dta>",): read_stata,
    (b"$FL2", b"$FL3"): read_spss,
}
"""No text starts with these bytes. A bare PAR1 could be a gene's name in a header."""


def expand_inputs(inputs: Any) -> list[tuple[Path, str | None]]:
    """The paths that the first argument of `read` stands for, each with its condition if `inputs` is a mapping."""
    if isinstance(inputs, Mapping):
        return [(path, clean_name(name)) for name, pattern in inputs.items() for path in _expand_pattern(pattern)]
    # A frame is iterable too, but `_expand_pattern` must reject it as a whole.
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str) and not hasattr(inputs, "shape")
    return [(path, None) for pattern in (inputs if is_list else [inputs]) for path in _expand_pattern(pattern)]


def list_data_files(pattern: FilePath) -> list[Path]:
    """The files that a path, a directory or a glob pattern stands for."""
    return [file for path in _expand_pattern(pattern) for file in list_files(path)]


def list_files(path: Path) -> list[Path]:
    """The parts of a Parquet directory, or else the file itself."""
    return list_parts(path) if path.is_dir() else [path]


def _expand_pattern(pattern: FilePath) -> list[Path]:
    """The files, and the directories of Parquet parts, that a path, a directory or a glob pattern stands for."""
    if not isinstance(pattern, str | os.PathLike):
        raise DataError(f"Expected a file's path, not {type(pattern).__name__}. For a frame, use pplci.Dataset.")
    path = Path(pattern).expanduser()
    if path.is_dir() and not is_parquet_directory(path):
        # These prefixes mark hidden files, and the lock file of an open workbook.
        paths = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "~")))
    elif path.exists() or pattern == STANDARD_INPUT:
        paths = [path]
    else:
        paths = sorted(map(Path, glob.glob(str(path))))
    paths = [path for path in paths if not path.is_dir() or is_parquet_directory(path)]
    if not paths:
        raise DataError(f"There is no data file at {pattern}.")
    return paths


def open_tables(source: Source, condition: str | None, has_intervention: bool) -> list[Table]:
    """The tables of one file. Several are pooled only if each is a condition, or `sheet` selects them."""
    tables = _select_reader(source.path)(source)
    if len(tables) > 1:
        names = format_names(table.condition for table in tables)
        if not source.sheets and (has_intervention or condition is not None):
            raise DataError(
                f"{source.path} has several sheets or tables: {names}. A copy or a summary among them would count as "
                "further rows. Name the ones to read with sheet (--sheet), or pool them all with sheet='*'."
            )
        note = f"The rows of {source.path.name} come from several sheets or tables: {names}."
        tables = [replace(table, notes=(*table.notes, note)) for table in tables]
    return tables if condition is None else [replace(table, condition=condition) for table in tables]


def _select_reader(path: Path) -> FormatReader:
    """Select by the file's signature, then by its suffix. Any other file is delimited text.

    A directory holds the parts of a Parquet table.
    """
    if path.is_dir():
        return read_parquet
    if is_pipe(path):
        return read_text
    name = path.name.lower()
    by_suffix = next((reader for suffixes, reader in READERS.items() if name.endswith(suffixes)), None)
    try:
        with path.open("rb") as file:
            reader = _match_signature(file.read(SIGNATURE_BYTES)) or by_suffix
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    if reader:
        return reader
    with InputFile(path).open() as decompressed:
        is_columnar = _match_signature(decompressed.read(SIGNATURE_BYTES)) in (read_parquet, read_arrow)
    return read_arrow if is_columnar else read_text


def _match_signature(head: bytes) -> FormatReader | None:
    return next((reader for prefixes, reader in _READERS_BY_SIGNATURE.items() if head.startswith(prefixes)), None)
