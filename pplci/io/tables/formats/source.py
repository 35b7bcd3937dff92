"""A data file and the options on its format, and binary streams over it: decompressed, or transcoded to UTF-8."""

import bz2
import codecs
import csv
import gzip
import importlib
import io
import lzma
import shutil
import sys
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Buffer, Callable, Hashable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, Any

from pandas.errors import ParserError

from pplci.errors import DataError, PplciError, format_names, suggest_name
from pplci.files import detect_encoding
from pplci.io.tables.cells import CellValues
from pplci.io.tables.formats.frames import build_frame_table
from pplci.io.tables.table import Table
from pplci.names import clean_name, find_name

ALL_SHEETS = "*"
STANDARD_INPUT = "-"
SIGNATURE_BYTES = 16

_BLOCK_BYTES = 1 << 18
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): zstd.open,
}
_ZIP_SIGNATURE = b"PK\x03\x04"
_WORKBOOK_MEMBERS = {"xl/workbook.xml": ".xlsx", "xl/workbook.bin": ".xlsb", "content.xml": ".ods"}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zip")


@dataclass(frozen=True)
class Source:
    """One file, or one directory of Parquet parts, and the options of `read` that concern its format."""

    path: Path
    sheets: Sequence[str] = ()
    """The sheets, R objects or AnnData layers to read. Empty means the default."""
    decimal: str | None = None
    delimiter: str | None = None
    missing_codes: CellValues | None = None
    """For readers that replace codes by value labels, after which the codes cannot be matched."""
    encoding: str | None = None
    """The codec of a text file. None means that it is detected."""

    @property
    def condition(self) -> str:
        """The file name without its suffix, which may serve as an intervention label."""
        is_compressed = self.path.suffix.lower() in _COMPRESSION_SUFFIXES
        return clean_name(Path(self.path.stem).stem if is_compressed else self.path.stem)

    def build_table(self, frame: Any, notes: Sequence[str] = ()) -> Table:
        """For a reader whose library returns the whole file as a pandas frame or an Arrow table."""
        table = build_frame_table(frame, self.condition)
        return replace(table, location=str(self.path), decimal=self.decimal, notes=tuple(notes))

    def select_sheets(self, names: Sequence[str], kind: str) -> list[str]:
        """Those of `names`, a file's sheets or other parts of this `kind`, that `sheets` lists. By default, all."""
        if not self.sheets or ALL_SHEETS in self.sheets:
            return list(names)
        clean_names = [clean_name(name) for name in names]
        selected = []
        for name in self.sheets:
            index = find_name(name, clean_names)
            if index is None:
                raise DataError(f"{self.path} has no {kind} {name!r}. {suggest_name(name, clean_names)}")
            selected.append(names[index])
        return list(dict.fromkeys(selected))


type FormatReader = Callable[[Source], list[Table]]
"""Returns the file's tables. If there are several, the `condition` of each is its own name."""


def import_extra(module: str, extra: str, source: Source) -> ModuleType:
    """Import an optional `module`. If it is not installed, the error names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(
            f"Reading {source.path} needs the package {module}. Install it with: pip install 'pplci[{extra}]'"
        ) from error


@contextmanager
def translate_errors(source: Source, kind: str) -> Iterator[None]:
    """Convert a library's exceptions to `DataError`. On a corrupt file, parsers raise nearly any class."""
    try:
        yield
    except PplciError, MemoryError:
        raise
    except Exception as error:
        raise DataError(f"Cannot read {source.path} as {kind}: {str(error).strip() or repr(error)}") from error


def compute_file_fingerprint(*paths: Path) -> Hashable:
    """A value that any edit of the files changes. Unlike `st_mtime`, `st_ctime` cannot be set back."""
    try:
        statuses = [path.stat() for path in paths]
    except OSError:
        return None
    return tuple((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses)


def is_pipe(path: Path) -> bool:
    """Whether `path` can be read only once."""
    return str(path) == STANDARD_INPUT or path.is_fifo()


class InputFile:
    """A file that can be opened repeatedly. A pipe is first copied to an unnamed temporary file."""

    def __init__(self, path: Path) -> None:
        self.name = "Standard input" if str(path) == STANDARD_INPUT else str(path)
        self._path = path.absolute()
        self._copy: IO[bytes] | None = None
        self._lock = threading.Lock()
        if is_pipe(path):
            with self._translate_errors(), ExitStack() as stack:
                pipe = sys.stdin.buffer if str(path) == STANDARD_INPUT else stack.enter_context(path.open("rb"))
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
                weakref.finalize(self, self._copy.close)
                shutil.copyfileobj(pipe, self._copy)

    def get_fingerprint(self) -> Hashable:
        """A value that any edit of the file changes. The copy of a pipe cannot be edited."""
        return () if self._copy else compute_file_fingerprint(self._path)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """A binary stream of the decompressed content. Read and parse errors become `DataError`."""
        with self._translate_errors(), ExitStack() as stack:
            file = io.BufferedReader(_Cursor(self._copy, self._lock)) if self._copy else self._path.open("rb")
            stream: Any = stack.enter_context(file)
            signature = file.peek(SIGNATURE_BYTES)
            if signature.startswith(_ZIP_SIGNATURE):
                stream = stack.enter_context(self._open_member(stack.enter_context(zipfile.ZipFile(file))))
            for prefixes, decompress in _DECOMPRESSORS.items():
                if signature.startswith(prefixes):
                    stream = stack.enter_context(decompress(file))
            yield stream

    def _open_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        """Open the archive's only file. Hidden files, which macOS adds, do not count."""
        names = [name for name in archive.namelist() if not name.endswith("/") and PurePosixPath(name).name[:1] != "."]
        for member, suffix in _WORKBOOK_MEMBERS.items():
            if member in names:
                raise DataError(f"{self.name} is a workbook. Pass it as a file whose name ends with {suffix}.")
        if len(names) != 1:
            raise DataError(
                f"{self.name} is a ZIP archive of {len(names)} files, not one: {format_names(names)}. "
                "Extract it, and pass the data files."
            )
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # Encryption, or an unsupported compression method.
            raise DataError(f"Cannot read {self.name}: {error}") from error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (*_READ_ERRORS, csv.Error, ParserError) as error:
            raise DataError(f"Cannot read {self.name}: {str(error).strip()}") from error


class _Cursor(io.RawIOBase):
    """Reads a shared file at an offset of its own, because an unnamed file cannot be opened a second time."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file, self._lock, self._offset = file, lock, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            self._file.seek(self._offset)
            self._offset = self._file.seek(offset, whence)
        return self._offset

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        with self._lock:
            self._file.seek(self._offset)
            content = self._file.read(len(view))
        view[: len(content)] = content
        self._offset += len(content)
        return len(content)


class Utf8Stream(io.BufferedIOBase):
    """Transcodes `stream` from `encoding` to UTF-8.

    If `encoding` is None, it is detected on the first block that is not ASCII text, however late that comes.
    """

    def __init__(self, stream: IO[bytes], encoding: str | None, name: str) -> None:
        self.source_encoding = encoding
        self._stream, self._name = stream, name
        self._blocks = filter(None, self._transcode_blocks())

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        """The next block, whatever the `size`: `io.TextIOWrapper` buffers what it does not need yet."""
        return next(self._blocks, b"")

    def _transcode_blocks(self) -> Iterator[bytes]:
        decoder = None
        # A block ends with its line, so that no multibyte character is truncated.
        while block := self._stream.read(_BLOCK_BYTES) + self._stream.readline(_BLOCK_BYTES):
            if self.source_encoding is None and block.isascii() and b"\0" not in block:
                yield block
                continue
            self.source_encoding = self.source_encoding or detect_encoding(block, self._name, DataError)
            decoder = decoder or codecs.getincrementaldecoder(self.source_encoding)()
            yield self._transcode_block(decoder, block)
        if decoder:
            yield self._transcode_block(decoder, b"")

    def _transcode_block(self, decoder: codecs.IncrementalDecoder, block: bytes) -> bytes:
        try:
            return decoder.decode(block, final=not block).encode()
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise DataError(
                f"Cannot decode {self._name} with encoding={self.source_encoding!r}: {reason}. "
                "Set encoding (--encoding) to the codec that the file was saved with."
            ) from error
