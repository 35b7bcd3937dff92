"""The columns of a sample that are not variables: covariates, categories, the cluster, the time and the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import Covariates, build_covariates
from pplci.data.formula import CovariateTerms
from pplci.data.regime import Regime
from pplci.errors import format_names

type Column = Any
"""A NumPy array or a pandas extension array, which have no common base class."""

_MIN_OVERLAP = 0.1
"""The fraction of a regime's rows that must share a level with other regimes, or it is nearly confounded."""


class NamedColumn(NamedTuple):
    name: str
    values: Column


class ImputedColumn(NamedTuple):
    """The values that each completed copy of a sample has in the missing cells of one column."""

    cell_indices: Ints
    """`(row,)`: the index of each row's cell in `draws`, or -1 where the value was observed."""
    draws: Floats
    """`(copy, cell)`: numbers, or indices into `levels`."""
    levels: tuple[str, ...] | None = None

    def select_rows(self, rows: Mask | Ints) -> ImputedColumn:
        return self._replace(cell_indices=self.cell_indices[rows])

    def fill_column(self, column: Column, copy_index: int) -> Column:
        """A new `column`, `(row,)`, with the draws of one copy. A level that `column` lacks leaves a cell unchanged."""
        row_indices = np.flatnonzero(self.cell_indices >= 0)
        draws = self.draws[copy_index, self.cell_indices[row_indices]]
        if not isinstance(column, pd.Categorical):
            filled = np.array(column, float)
            filled[row_indices] = draws
            return filled
        codes, drawn_codes = column.codes.copy(), column.categories.get_indexer(self.levels)[draws.astype(int)]
        codes[row_indices[drawn_codes >= 0]] = drawn_codes[drawn_codes >= 0]
        return pd.Categorical.from_codes(codes, column.categories).remove_unused_categories()


@dataclass(frozen=True, eq=False)
class Context:
    """Every column is aligned with the sample's rows, and has no missing value or unused level."""

    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The labels of 0 and of 1, for each variable that was a column of two labels. Binding codes more levels too."""
    categories: dict[str, pd.Categorical] = field(default_factory=dict)
    """The columns of more than two labels, which have no role yet."""
    covariates: Covariates | None = None
    cluster: NamedColumn | None = None
    """Categorical."""
    time: NamedColumn | None = None
    """Numbers or dates."""
    weights: NamedColumn | None = None
    """Positive sampling weights, in the table's unit."""
    frequency_name: str | None = None
    """The column of counts by which the table's rows were repeated."""
    imputed: dict[str, ImputedColumn] = field(default_factory=dict)
    """By column name, variables included. The columns themselves hold the first completed copy."""
    auxiliary: dict[str, Column] = field(default_factory=dict)
    """The columns that a model's nodes read beside the variables: groups, censoring and standard errors."""
    is_completed_copy: bool = False
    is_hard_declared: bool = False
    """Whether the user vouches that the interventions not marked as soft are hard. If not, they may be either."""
    library_size: NamedColumn | None = None
    """Each row's declared total count, which is positive."""
    allows_count_model: bool = True
    """False if a screen's counts are to be analysed as plain numbers."""
    guides: pd.Categorical | None = None
    """Each row's label in a screen, which lists its guides."""

    @property
    def columns(self) -> dict[str, Column]:
        """The auxiliary columns, the categories, the covariates and the columns with another role, by name."""
        named_columns = dict(filter(None, (self.time, self.cluster, self.weights, self.library_size)))
        return {**self.auxiliary, **self.categories, **self._get_covariate_columns(), **named_columns}

    @property
    def is_tied_to_rows(self) -> bool:
        """Whether anything is aligned with all the rows, so that a subsample cannot stand in for them."""
        return bool(self.columns or self.imputed or self.is_completed_copy)

    def _get_covariate_columns(self) -> dict[str, Column]:
        if self.covariates is None:
            return {}
        return {name: self.covariates.frame[name].values for name in self.covariates.names}

    def select_rows(self, rows: Mask | Ints) -> Context:
        """`rows` is a mask, or indices that may repeat. The covariates are encoded and centered again."""
        covariate_columns = {name: _select_rows(column, rows) for name, column in self._get_covariate_columns().items()}
        return replace(
            self,
            categories={name: _select_rows(column, rows) for name, column in self.categories.items()},
            auxiliary={name: _select_rows(column, rows) for name, column in self.auxiliary.items()},
            covariates=self.covariates and encode_covariates(covariate_columns, self.covariates.terms),
            cluster=self.cluster and self.cluster._replace(values=_select_rows(self.cluster.values, rows)),
            time=self.time and self.time._replace(values=self.time.values[rows]),
            weights=self.weights and self.weights._replace(values=self.weights.values[rows]),
            imputed={name: column.select_rows(rows) for name, column in self.imputed.items()},
            library_size=self.library_size and self.library_size._replace(values=self.library_size.values[rows]),
            guides=None if self.guides is None else self.guides[rows],
        )

    def add_guides(self, labels: pd.Categorical) -> Context:
        """Take the intervention `labels`, `(row,)`, as the guides, unless a column of guides was declared."""
        return replace(self, guides=labels) if self.guides is None else self

    def fill_column(self, name: str, column: Column, copy_index: int) -> Column:
        """The column `name`, `(row,)`, as it is in one completed copy."""
        return self.imputed[name].fill_column(column, copy_index) if name in self.imputed else column

    def select_imputation(self, copy_index: int) -> Context:
        """The context of one completed copy, in which no value counts as imputed."""
        covariates = self.covariates
        if covariates is not None and not self.imputed.keys().isdisjoint(covariates.names):
            columns = self._get_covariate_columns()
            filled = {name: self.fill_column(name, column, copy_index) for name, column in columns.items()}
            covariates = encode_covariates(filled, covariates.terms)
        categories = {name: self.fill_column(name, column, copy_index) for name, column in self.categories.items()}
        return replace(self, categories=categories, covariates=covariates, imputed={}, is_completed_copy=True)

    def drop_columns(self, names: Sequence[str]) -> Context:
        """Drop the labels and the categories with these names."""
        return replace(
            self,
            labels={name: pair for name, pair in self.labels.items() if name not in names},
            categories={name: column for name, column in self.categories.items() if name not in names},
        )

    def add_covariates(self, columns: Mapping[str, Column]) -> Context:
        """Add `columns` as plain covariates. They keep no other role, except as the cluster or the time."""
        terms = self.covariates.terms if self.covariates else CovariateTerms()
        covariates = encode_covariates({**columns, **self._get_covariate_columns()}, terms.add_plain(list(columns)))
        return replace(self.drop_columns(list(columns)), covariates=covariates)


def encode_covariates(columns: Mapping[str, Column], terms: CovariateTerms) -> Covariates:
    """`columns` holds at least the columns of `terms`."""
    frame = pd.DataFrame({name: convert_dates_to_days(columns[name]) for name in terms.columns}, copy=False)
    return build_covariates(frame, terms)


def convert_dates_to_days(column: Column) -> Column:
    """Dates become days since 1970. Any other column is returned unchanged."""
    if column.dtype.kind != "M":
        return column
    return (np.asarray(column, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _select_rows(column: Column, rows: Mask | Ints) -> Column:
    return column[rows].remove_unused_categories() if isinstance(column, pd.Categorical) else column[rows]


def describe_confounded_batches(covariates: pd.DataFrame, regimes: Sequence[Regime], regime_codes: Ints) -> list[str]:
    """A note for each categorical covariate that is confounded with some regimes, so that no comparison is left.

    The reference is the observational regime, or else the largest.
    """
    if len(regimes) < 2:
        return []
    notes = []
    for name, column in covariates.items():
        if column.dtype != "category":
            continue
        shape = (len(column.cat.categories), len(regimes))
        strata = np.ravel_multi_index((column.cat.codes.to_numpy(), regime_codes), shape)
        counts = np.bincount(strata, minlength=np.prod(shape)).reshape(shape)  # (level, regime)
        regime_counts = counts.sum(axis=0)
        reference = regimes.index(Regime()) if Regime() in regimes else int(regime_counts.argmax())
        is_confounded = ~_find_connected_regimes(reference, counts > 0)
        is_shared_level = np.count_nonzero(counts, axis=1) > 1
        is_nearly_confounded = ~is_confounded & (counts[is_shared_level].sum(axis=0) < _MIN_OVERLAP * regime_counts)
        is_nearly_confounded[reference] = False
        if is_confounded.any():
            notes.append(
                f"{name!r} is confounded with {format_names(compress(regimes, is_confounded))}: none of its levels "
                f"links those rows to the {str(regimes[reference])!r} ones, so a shift between them could be either."
            )
        if is_nearly_confounded.any():
            notes.append(
                f"{name!r} is nearly confounded with {format_names(compress(regimes, is_nearly_confounded))}: "
                f"under {_MIN_OVERLAP:.0%} of those rows share a level with another condition."
            )
    return notes


def _find_connected_regimes(reference: int, incidence: Mask) -> Mask:
    """`(regime,)`: the connected component of `reference` in the bipartite graph `incidence`, `(level, regime)`."""
    is_connected = np.arange(incidence.shape[1]) == reference
    while True:
        expanded = is_connected | incidence[incidence[:, is_connected].any(axis=1)].any(axis=0)
        if (expanded == is_connected).all():
            return is_connected
        is_connected = np.asarray(expanded)
