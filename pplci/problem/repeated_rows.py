"""Find observations that occur more than once, as after a join, stacked imputations or matching with replacement."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.data.context import NamedColumn
from pplci.data.dependence import REPEATED_ROWS
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError
from pplci.io.tables.categorical import has_unit_name

_MIN_DESIGN_EFFECT = 1.05
"""With less, a 95% interval that ignores the repeats still covers more than 94.4%."""
_MIN_DISTINCT_VALUES = 20
"""A column with fewer is discrete, and its ties are no evidence of repeats."""
_PROBE_ROWS = 500
_MIN_Z_SCORE = 4.0
_MIN_EXCESS_RATIO, _MIN_COMPLETE_AGREEMENT, _MIN_EXCESS = 3.0, 0.9, 0.1
"""Tied rows must agree this many times as often as neighboring ones, or nearly always and by that margin."""
_MAX_UNNAMED_UNIT_SIZE = 20


def cluster_repeated_rows(data: Dataset, pair: Sequence[str]) -> Dataset:
    """`data`, in which the copies of a row form a cluster if chance cannot explain their ties.

    `pair` names the cause and the outcome, or is empty. Copies must agree in those, or else in all columns.
    """
    if data.has_dependent_rows or data.frequency_name or data.replicates > 1 or len(data) < _MIN_DISTINCT_VALUES:
        return data
    observations = data.get_stratified_subsample()
    variables, covariates = observations.values[0], observations.covariates.dense
    keys = [[variables[data.index(name)] for name in pair]] if pair else []
    if not pair or len(variables) + len(covariates) > 2:
        keys.append([*variables, *covariates])
    clusters = next((found for key in keys if (found := _find_copies(key)) is not None), None)
    if clusters is None:
        return data
    if data.sampling_rates.min() < 1:
        rows = data.rows.values[0, [data.index(name) for name in pair] or slice(None)]
        clusters = _find_copies(list(rows)) if pair else None
        clusters = _encode_rows(list(data.rows.values[0])) if clusters is None else clusters
    note = (
        f"The {len(data):,} rows hold only {clusters.max() + 1:,} distinct observations, with more ties than chance "
        "gives. The copies of each were treated as one cluster. If a column identifies the units, pass it as cluster "
        "(--cluster)."
    )
    context = replace(data.context, cluster=NamedColumn(REPEATED_ROWS, pd.Categorical(clusters)))
    return data._derive(context=context, notes=(*data.notes, note))


def _encode_rows(columns: Sequence[Floats]) -> Ints:
    """`(row,)`: codes from 0, which are equal for rows that agree in all `columns`."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = pd.factorize(codes * len(codes) + pd.factorize(column)[0])[0]
    return codes


def _count_distinct(values: Floats) -> Ints:
    """Along the last axis."""
    ordered = np.sort(values)
    return (ordered[..., 1:] != ordered[..., :-1]).sum(axis=-1) + 1


def _find_copies(columns: Sequence[Floats]) -> Ints | None:
    """`(row,)`: cluster codes, or None if the ties in `columns`, each `(row,)`, are few or may be chance.

    By chance, rows that are tied in the finest column agree in the others about as often as rows at neighboring values
    do, however the columns depend on each other. Copies agree more often.
    """
    row_count = len(columns[0])
    counts = _count_distinct(np.array([column[:: row_count // _PROBE_ROWS + 1] for column in columns]))
    index = int(counts.argmax())
    finest, others = columns[index], [*columns[:index], *columns[index + 1 :]]
    if counts[index] < _MIN_DISTINCT_VALUES or not others:
        return None
    # Copies have equal sums, so one sort clears most tables.
    if _count_distinct(finest + np.pi * sum(others)) > 0.99 * row_count:
        return None
    _, ranks, sizes = np.unique(finest, return_inverse=True, return_counts=True)
    patterns = _encode_rows(others)
    cells, cell_indices, cell_sizes = np.unique(ranks * row_count + patterns, return_inverse=True, return_counts=True)
    # Ties at a point mass, such as an income of 0, and between equal columns, are chance.
    is_ordinary = sizes <= 10 * np.median(sizes) + 10
    is_ordinary[ranks[finest == others[0]]] = False
    cell_ranks, successors = cells // row_count, cells.searchsorted(cells + row_count).clip(max=len(cells) - 1)
    tied = np.bincount(cell_ranks, cell_sizes * (cell_sizes - 1.0))
    adjacent = np.bincount(cell_ranks, cell_sizes * cell_sizes[successors] * (cells[successors] == cells + row_count))
    used = np.flatnonzero((is_ordinary & (sizes > 1))[:-1])
    if len(used) < _MIN_Z_SCORE or 1 + tied[used].sum() / row_count < _MIN_DESIGN_EFFECT:
        return None
    tied_rates = tied[used] / (sizes * (sizes - 1.0))[used]
    chance_rate = ((adjacent[:-1] / (sizes[:-1] * sizes[1:])).sum() + 1) / len(sizes)
    excess = tied_rates.mean() - chance_rate
    min_rate = min(_MIN_EXCESS_RATIO * chance_rate, max(_MIN_COMPLETE_AGREEMENT, chance_rate + _MIN_EXCESS))
    # Pairs that share a row are dependent, so a value counts for only as many pairs as it has rows.
    inverse_count = (1 / (sizes[used] - 1)).mean() / len(used) + (1 / sizes).mean() / len(sizes)
    if tied_rates.mean() <= min_rate or excess**2 <= _MIN_Z_SCORE**2 * chance_rate * (1 - chance_rate) * inverse_count:
        return None
    # A control that is matched very often is no point mass: all the rows at its value agree.
    is_ordinary |= tied > _MIN_COMPLETE_AGREEMENT * sizes * (sizes - 1.0)
    return pd.factorize(np.where(is_ordinary[ranks], cell_indices, -1 - np.arange(row_count)))[0]


def check_repeated_identifiers(table: Dataset, used_names: Collection[str], outcome: str) -> None:
    """Raise a `DataError` if a category outside `used_names` identifies units whose rows have dependent outcomes."""
    if table.cluster_name or table.frequency_name or table.wide or outcome not in table.variables:
        return
    for name, column in table.categories.items():
        codes, row_count, unit_count = column.codes, len(table), len(column.categories)
        if name in used_names or not _MIN_DISTINCT_VALUES <= unit_count < row_count:
            continue
        if row_count > _MAX_UNNAMED_UNIT_SIZE * unit_count and not has_unit_name(name):
            continue
        # Ranks keep an outlier from dominating the sum of products.
        scores = pd.Series(table.rows.values[0, table.index(outcome)]).rank().to_numpy() - (row_count + 1) / 2
        squares = np.bincount(codes, scores**2)
        excess = np.bincount(codes, scores) ** 2 - squares
        variance = 2 * (squares**2 - np.bincount(codes, scores**4)).sum()
        if excess.sum() > max(_MIN_Z_SCORE * np.sqrt(variance), (_MIN_DESIGN_EFFECT - 1) * squares.sum()):
            raise DataError(
                f"{name!r} has {unit_count:,} values in {row_count:,} rows, and rows with the same value have similar "
                f"{outcome!r}, as after a join, matching with replacement or stacking imputations. Counting them as "
                f"independent would make the set too narrow. Pass {name!r} as cluster (--cluster). Only if the cause "
                "affects that column, leave it out with exclude (--exclude)."
            )
