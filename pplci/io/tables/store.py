"""Keep the parsed chunks for later passes: in memory, in a temporary file, or by reading a large file again."""

import itertools
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.errors import DataError
from pplci.io.tables.accumulation import ChunkSummary, ColumnSelection, summarize_rows
from pplci.io.tables.parsing import ChunkParser, ColumnProfile, ParsedChunk
from pplci.io.tables.reader import FILE_CHANGED, TableReader
from pplci.io.tables.table import drain

MAX_IN_MEMORY_BYTES = 32_000_000
"""Files whose parsed values are larger than this are streamed."""
MAX_SPOOL_BYTES = 1_000_000_000
"""Up to this many bytes of a text file's values go to a temporary file, as parsing them again takes far longer."""


class _Spool:
    """Parsed chunks, whose values are in an unnamed temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        self.close = weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, tuple[int, ...], ParsedChunk]] = []
        """The offset and the shape of each chunk's values, and the rest of the chunk."""
        self._byte_count = 0

    def add(self, chunk: ParsedChunk) -> None:
        """Raises `OSError` if the disk is full, or the file would exceed `MAX_SPOOL_BYTES`."""
        if self._byte_count + chunk.values.nbytes > MAX_SPOOL_BYTES:
            raise OSError("The values exceed MAX_SPOOL_BYTES.")
        self._file.write(chunk.values.data)
        self._file.flush()
        self._entries.append((self._byte_count, chunk.values.shape, chunk._replace(values=np.empty(0))))
        self._byte_count += chunk.values.nbytes

    def __iter__(self) -> Iterator[ParsedChunk]:
        for offset, shape, chunk in self._entries:
            yield chunk._replace(values=np.array(np.memmap(self._file, float, "r", offset, shape)))


class _ChunkRecord(NamedTuple):
    """What verifies a chunk that is read again."""

    profile: ColumnProfile | None
    """None if the chunk had errors, so that its checks must be repeated."""
    checksum: int
    shift: Floats
    """The centering offset that `checksum` was computed with."""


class ChunkStore:
    """The parsed chunks of the forward pass. Each iteration is a later pass over them."""

    def __init__(self, reader: TableReader | None, parser: ChunkParser, selection: ColumnSelection) -> None:
        """Without a `reader`, all chunks stay in memory. `selection` is that of the forward pass."""
        self._reader, self._parser, self._selection = reader, parser, selection
        self.can_stream = reader is not None
        self.is_streamed = False
        self._chunks: list[ParsedChunk] = []
        self._first_chunk: ParsedChunk | None = None
        """It stays in memory, so that a test of the leading rows needs no second pass."""
        self._records: list[_ChunkRecord] = []
        self._spool: _Spool | None = None
        self._byte_count = 0

    def add(self, summary: ChunkSummary, shift: Floats) -> None:
        """Store the chunk of `summary`, which was computed with the centering offset `shift`."""
        chunk = summary.rows.chunk
        self._chunks.append(chunk)
        if self._reader is None:
            return
        self._records.append(_ChunkRecord(None if chunk.errors else chunk.profile, summary.compute_checksum(), shift))
        self._byte_count += chunk.values.nbytes
        if self._byte_count <= MAX_IN_MEMORY_BYTES:
            return
        if not self.is_streamed and any(table.is_text for table in self._reader.tables):
            with suppress(OSError):
                self._spool = _Spool()
        if self._spool:
            try:
                for chunk in self._chunks:
                    self._spool.add(chunk)
            except OSError:
                with suppress(OSError):  # Closing retries the failed write.
                    self._spool.close()
                self._spool = None
        self.is_streamed = True
        self._first_chunk = self._first_chunk or self._chunks[0]
        self._chunks.clear()

    def __iter__(self) -> Iterator[ParsedChunk]:
        if not self.is_streamed or self._spool:
            return iter(self._spool or self._chunks)
        head = [] if self._first_chunk is None else [self._first_chunk]
        return itertools.chain(head, itertools.islice(self._reread_chunks(), len(head), None))

    def drain(self) -> Iterator[ParsedChunk]:
        """A last pass over chunks in memory, which frees each in turn."""
        return drain(self._chunks)

    def _reread_chunks(self) -> Iterator[ParsedChunk]:
        if self._reader is None:
            raise DataError("The rows of a large file are not pickled with all its columns. Read the file again.")
        for raw_chunk, record in itertools.zip_longest(self._reader.read_chunks(self._parser.names), self._records):
            if raw_chunk is None or record is None:
                raise DataError(FILE_CHANGED)
            origin, row_labels = raw_chunk.origin, raw_chunk.row_labels
            if record.profile and not self._reader.has_changed(origin.table_index):
                values, errors = self._parser.convert(raw_chunk)
                yield ParsedChunk(origin, self._parser.column_indices, values, row_labels, record.profile, errors)
                continue
            # A file may be touched or overwritten with the same content, so a new fingerprint is no error yet.
            chunk = self._parser.parse(raw_chunk)
            if summarize_rows(self._selection.select_rows(chunk), record.shift).compute_checksum() != record.checksum:
                raise DataError(FILE_CHANGED)
            yield chunk

    def __getstate__(self) -> dict[str, Any]:
        """Readers and open files cannot be pickled."""
        return {**vars(self), "_reader": None, "_spool": None, "_first_chunk": None}
