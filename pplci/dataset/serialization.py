"""What a result's pickle keeps of a large dataset: its names, counts and notes, and none of its rows."""

from dataclasses import replace
from typing import NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from pplci.data.context import Context
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError

MAX_PICKLED_CELLS = 20_000
"""A smaller dataset is pickled whole, so that the result can still be solved again."""
_KEPT_ATTRIBUTES = (
    "variables",
    "regimes",
    "notes",
    "sources",
    "is_screen",
    "counts",
    "shift",
    "binary",
    "imputed_names",
    "_column_errors",
    "_weight_evidence",
)


class DatasetWithoutRows(Dataset):
    """Whatever needs the rows raises `DataError`. With covariates that includes the statistics."""

    def __init__(self, data: Dataset) -> None:
        vars(self).update({name: getattr(data, name) for name in _KEPT_ATTRIBUTES})
        self.context, self._parsed_table, self._blocks = _strip_context(data.context), None, []
        self.weights = None if data.weights is None else np.zeros(0)
        if data.covariates is None:
            self.summary = data.summary

    def blocks(self) -> NoReturn:
        raise DataError(
            "This needs the rows, which a result leaves behind when it is pickled. Do it before pickling, or keep "
            "the dataset too and ask again."
        )

    def _derive(self, **changes: object) -> NoReturn:
        self.blocks()


_STRIPPED_DATASETS: WeakKeyDictionary[Dataset, DatasetWithoutRows] = WeakKeyDictionary()
"""One for each dataset, so that a pickle of many results holds it once."""


def strip_large_dataset(data: Dataset, whole: Dataset | None = None) -> Dataset:
    """The dataset to pickle. That is `data` if it is small, or a screen, whose sets are computed from rows on demand.

    A part of a large `whole` counts as large from then on, or its parts together would hold all its rows.
    """
    is_stripped = data in _STRIPPED_DATASETS or isinstance(data, DatasetWithoutRows)
    if not is_stripped and _is_large(data if whole is None else whole):
        _STRIPPED_DATASETS[data] = DatasetWithoutRows(data)
    return _STRIPPED_DATASETS.get(data, data)


def _is_large(data: Dataset) -> bool:
    column_count = len(data.variables) + len(data.context.columns)
    return not data.wide and data.replicates * len(data) * column_count > MAX_PICKLED_CELLS


def _strip_context(context: Context) -> Context:
    """The columns keep their names, types and levels."""
    covariates, no_rows = context.covariates, np.zeros(0, int)
    if covariates is not None:
        absorbed = None if covariates.absorbed is None else no_rows
        covariates = replace(
            covariates, frame=covariates.frame.take(no_rows), dense=covariates.dense[:, no_rows], absorbed=absorbed
        )
    return replace(
        context,
        categories={name: column[no_rows] for name, column in context.categories.items()},
        covariates=covariates,
        cluster=context.cluster and context.cluster._replace(values=context.cluster.values[no_rows]),
        time=context.time and context.time._replace(values=context.time.values[no_rows]),
        weights=context.weights and context.weights._replace(values=context.weights.values[no_rows]),
        library_size=context.library_size and context.library_size._replace(values=np.zeros(0)),
        guides=None,
        imputed={
            name: column._replace(cell_indices=no_rows, draws=column.draws[:, no_rows])
            for name, column in context.imputed.items()
        },
    )
