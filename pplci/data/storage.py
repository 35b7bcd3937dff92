"""How a sample's values are stored: in chunks of rows, which are in memory or are read from a file on each pass."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask


class Block(NamedTuple):
    """Consecutive rows of a table."""

    values: Floats
    """`(replicate, variable, row)`."""
    codes: Ints
    """`(row,)`: the index of each row's regime."""


type Blocks = list[Block] | Callable[[], Iterator[Block]]
"""Blocks in memory, or a function that starts a pass over them."""

type Chunk = Any
"""`(row, variable)`: a C-ordered NumPy array or a SciPy CSR array, of single or double precision."""


def concatenate_blocks(blocks: list[Block]) -> Block:
    """A single block is returned without a copy."""
    if len(blocks) == 1:
        return blocks[0]
    return Block._make(np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True))


class ChunkedMatrix:
    """The `(row, variable)` values of a screen, dense or sparse."""

    def __init__(self, chunks: list[Chunk] | Callable[[], Iterator[Chunk]], bytes_per_row: float) -> None:
        """`chunks` is a list in memory, or a function that starts a pass over them."""
        self._chunks = chunks
        self.bytes_per_row = bytes_per_row

    def iterate_chunks(self, columns: Ints | None = None) -> Iterator[tuple[slice, Chunk]]:
        """Yield each chunk with the slice of rows that it holds. `columns` must be ascending."""
        start = 0
        for chunk in self._chunks() if callable(self._chunks) else self._chunks:
            if columns is not None and len(columns) < chunk.shape[1]:
                chunk = chunk[:, columns] if is_sparse(chunk) else chunk.take(columns, axis=1)
            yield slice(start, start + chunk.shape[0]), chunk
            start += chunk.shape[0]

    def take(self, rows: Ints, columns: Ints) -> Chunk:
        """Read a submatrix in one pass. `rows` must be ascending. The result is sparse if any chunk is."""
        parts = []
        for span, chunk in self.iterate_chunks():
            chunk_rows = rows[slice(*rows.searchsorted([span.start, span.stop]))] - span.start
            if np.array_equal(columns, np.arange(chunk.shape[1])):
                parts.append(chunk[chunk_rows])
            elif is_sparse(chunk):
                parts.append(chunk[chunk_rows][:, columns])
            else:
                parts.append(chunk[np.ix_(chunk_rows, columns)])
        return stack_chunks(parts)

    def select_rows(self, mask: Mask) -> ChunkedMatrix:
        """The rows where `mask` is True. A streamed matrix remains streamed."""

        def iterate_chunks() -> Iterator[Chunk]:
            return (chunk[np.flatnonzero(mask[span])] for span, chunk in self.iterate_chunks() if mask[span].any())

        return ChunkedMatrix(iterate_chunks if callable(self._chunks) else list(iterate_chunks()), self.bytes_per_row)

    def take_entries(self, columns: Ints) -> Floats:
        """`(row,)`: the element `[row, columns[row]]` of each row."""
        return np.concatenate([take_entries(chunk, columns[span]) for span, chunk in self.iterate_chunks()])

    def __getstate__(self) -> dict[str, Any]:
        """A function that reads files cannot be pickled, so the chunks are pickled instead."""
        return {**self.__dict__, "_chunks": [chunk for _, chunk in self.iterate_chunks()]}


class WideStorage(NamedTuple):
    """The rows of a screen, which has too many variables for sufficient statistics."""

    matrix: ChunkedMatrix
    codes: Ints
    """`(row,)`: the index of each row's regime."""

    def iterate_blocks(self) -> Iterator[Block]:
        for span, chunk in self.matrix.iterate_chunks():
            yield Block(np.ascontiguousarray(to_dense(chunk).T)[None], self.codes[span])


def is_sparse(chunk: Chunk) -> bool:
    """Test without importing `scipy.sparse`."""
    return hasattr(type(chunk), "nnz")


def stack_chunks(chunks: list[Chunk]) -> Chunk:
    if any(map(is_sparse, chunks)):
        from scipy import sparse

        return sparse.vstack([sparse.csr_array(chunk) for chunk in chunks], "csr")
    return np.concatenate(chunks)


def take_entries(chunk: Chunk, columns: Ints) -> Floats:
    """`(row,)`: the element `[row, columns[row]]` of each row."""
    return np.asarray(chunk[np.arange(len(columns)), columns], float).ravel() if len(columns) else np.empty(0)


def to_dense(chunk: Chunk) -> Floats:
    return np.asarray(chunk.toarray() if is_sparse(chunk) else chunk, float)


def count_bytes(chunk: Chunk) -> int:
    return chunk.data.nbytes + chunk.indices.nbytes if is_sparse(chunk) else chunk.nbytes
