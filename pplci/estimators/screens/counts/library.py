"""Recognize a screen of raw counts, and find each cell's library size."""

from dataclasses import dataclass

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.sample import Sample
from pplci.data.storage import Chunk, is_sparse, to_dense
from pplci.errors import DataError
from pplci.numerics.kernel import kernel

MIN_PANEL_SIZE = 10
"""The sum of fewer genes is no measure of depth."""
_MAX_REFERENCE_GENES, _MAX_REFERENCE_RANK = 200, 2_000
_MIN_DISPERSION = 0.8
"""The variance of a count is at least its mean. That of a rating or a binary outcome is less."""
_MAX_INSPECTED_ELEMENTS = 2_000_000


@dataclass(frozen=True, eq=False)
class Library:
    """Which variables of a screen are counts, and what they are normalized by."""

    is_count: Mask
    """`(variable,)`."""
    sizes: Floats
    """`(row,)`."""
    is_row_sum: bool
    """Whether `sizes` are the sums of the counts, so that a change in some genes moves the shares of all."""
    reference_genes: Ints
    """The indices, ascending, of the genes whose common fold change measures a change in the row sums."""

    @property
    def measures_depth(self) -> bool:
        return not self.is_row_sum or int(self.is_count.sum()) >= MIN_PANEL_SIZE


def find_library(data: Sample) -> Library | None:
    """None unless most variables, and all measured targets, hold raw counts."""
    declared, variable_count = data.context.library_size, len(data.variables)
    if not data.context.allows_count_model or not (declared or _has_count_dispersion(data)):
        return None
    row_sums, column_sums, defects = np.zeros(len(data)), np.zeros(variable_count), np.zeros(variable_count)
    for span, chunk in data.matrix.iterate_chunks():
        _add_chunk(chunk, row_sums[span], column_sums, defects)
        if (defects > 0).mean() >= 0.5:
            break
    is_count = defects == 0
    if is_count.mean() <= 0.5 or not is_count[np.isin(data.variables, data.targets)].all():
        if declared:
            raise DataError(
                f"library_size applies to raw counts, but {data.variables[is_count.argmin()]!r} holds negative or "
                f"fractional values. For normalised values, list {declared.name!r} in covariates instead."
            )
        return None
    if not is_count.all():
        chunks = data.matrix.iterate_chunks(np.flatnonzero(is_count))
        row_sums = np.concatenate([chunk.sum(axis=1, dtype=float) for _, chunk in chunks])
    by_abundance = np.flatnonzero(is_count)[np.argsort(-column_sums[is_count], kind="stable")]
    is_row_sum = declared is None or np.array_equal(declared.values, row_sums)
    sizes = row_sums if declared is None else declared.values
    return Library(is_count, sizes, is_row_sum, _select_reference_genes(by_abundance))


def _select_reference_genes(by_abundance: Ints) -> Ints:
    """Evenly spaced ranks in the more abundant half of the genes, or the top ranks of a small panel.

    The top ranks of a transcriptome would not do: most are ribosomal protein genes, which are co-regulated.
    """
    candidates = by_abundance[: np.clip(len(by_abundance) // 2, _MAX_REFERENCE_GENES, _MAX_REFERENCE_RANK)]
    count = min(len(candidates), _MAX_REFERENCE_GENES)
    return np.sort(candidates[np.arange(count) * len(candidates) // count])


def _has_count_dispersion(data: Sample) -> bool:
    _, chunk = next(data.matrix.iterate_chunks())
    head = to_dense(chunk[: max(_MAX_INSPECTED_ELEMENTS // chunk.shape[1], 100)])
    head = head[:, head.mean(axis=0) > 0]
    return bool(head.max(initial=0) > 1 and np.median(head.var(axis=0) / head.mean(axis=0)) >= _MIN_DISPERSION)


def _add_chunk(chunk: Chunk, row_sums: Floats, column_sums: Floats, defects: Floats) -> None:
    """A column's entry in `defects` becomes positive if it has a negative or fractional value."""
    if is_sparse(chunk):
        _add_sparse(chunk.data, chunk.indices, chunk.indptr, row_sums, column_sums, defects)
    else:
        row_sums += chunk.sum(axis=1, dtype=float)
        column_sums += chunk.sum(axis=0, dtype=float)
        defects += (chunk != np.abs(np.floor(chunk))).any(axis=0)


@kernel
def _add_sparse(
    values: Floats, columns: Ints, row_starts: Ints, row_sums: Floats, column_sums: Floats, defects: Floats
) -> None:
    for row in range(row_sums.size):
        total = 0.0
        for entry in range(row_starts[row], row_starts[row + 1]):
            value = values[entry]
            total += value
            column_sums[columns[entry]] += value
            if value != abs(np.floor(value)):
                defects[columns[entry]] = 1.0
        row_sums[row] = total
