"""The interface of every source of rows: a header, and columns that arrive in chunks."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import split_into_slices
from pplci.data.context import Column
from pplci.io.tables.cells import CellValues

MAX_CHUNK_ROWS = 65_536
"""Large enough to amortize the overhead of each call, and small enough that a column stays in the CPU cache."""
MAX_CHUNK_CELLS = 2**25
"""A chunk of a screen has fewer rows, which limits it to 256 MB."""


def get_column(series: pd.Series) -> Column:
    """The values `(row,)`, without a copy where possible. Timezone-aware times become UTC, and periods objects."""
    if isinstance(series.dtype, np.dtype):
        return series.values
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    return series.to_numpy() if isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype) else series.array


def get_chunk_row_count(column_count: int) -> int:
    """The number of rows in a full chunk of `column_count` columns."""
    return max(min(MAX_CHUNK_ROWS, MAX_CHUNK_CELLS // max(column_count, 1)), 1)


def drain[Item](items: list[Item]) -> Iterator[Item]:
    """Remove each item as it is yielded, so that a chunk is freed once its successor in the pipeline exists."""
    while items:
        yield items.pop(0)


class ColumnRequest(NamedTuple):
    """The columns that a pass over a table reads, by their indices in the header."""

    indices: Sequence[int]
    label_indices: Collection[int] = ()
    """Those among them that hold labels. A reader that parses text must leave these as they were written."""
    intervention_indices: Collection[int] = ()
    """Those that mark interventions. They hold labels too, and an empty cell among them has a meaning."""
    real_values: CellValues | bool | None = None
    """The option of that name, for readers that infer from a value label that a code is missing."""

    def split_rows(self, columns: Sequence[Column], row_count: int) -> Iterator[list[Column]]:
        """The chunks of the requested `columns`, each `(row,)`, which are in memory."""
        for rows in split_into_slices(row_count, get_chunk_row_count(len(self.indices))):
            yield [column[rows] for column in columns]


@dataclass(frozen=True)
class Table:
    """What a format reader returns. The first three fields are all that it must provide."""

    location: str
    """Where the rows come from, for messages."""
    header: list[str]
    read_chunks: Callable[[ColumnRequest], Iterator[list[Column]]]
    """Starts a pass. Each chunk holds some rows of the requested columns, in the requested order."""
    condition: str | None = None
    """The name of the file or sheet, which may serve as an intervention label."""
    first_row_number: int = 1
    """The number of the first data row, as a spreadsheet or an editor shows it."""
    decimal: str | None = None
    """The decimal mark of numbers that are stored as text, if it is known."""
    get_fingerprint: Callable[[], Hashable] | None = None
    """Set if the rows can be read again, and so need not stay in memory. Any edit of them changes its value."""
    index_columns: tuple[str, ...] = ()
    """Columns that name the rows. They are used only where an option names them."""
    annotation_columns: tuple[str, ...] = ()
    """Columns that describe the rows, as AnnData's `obs` does. They too are used only where an option names them."""
    ambiguous_columns: tuple[str, ...] = ()
    """Variables whose name an annotation has too. That annotation is not in the header."""
    notes: tuple[str, ...] = ()
    """What the reader left out or inferred."""
    read_matrices: Callable[[Sequence[int]], Iterator[Any] | None] | None = None
    """Starts a pass over these columns as dense or sparse `(row, column)` matrices, or None unless all are numeric."""
    is_text: bool = False
    """Whether each pass must parse text."""


class ChunkOrigin(NamedTuple):
    """Where a chunk's rows come from."""

    table_index: int
    location: str
    first_row_number: int
    """As a spreadsheet or an editor shows it."""
    starts_table: bool

    def describe_row(self, row_index: int) -> str:
        """The location of a row of the chunk, for messages."""
        return f"{self.location.rstrip(',')}, row {self.first_row_number + row_index}"
