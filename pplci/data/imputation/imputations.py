"""`impute_columns`: validation, limits and the schedule of the chain; and `Imputations`, its result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.data.context import Column
from pplci.data.imputation.chain import Chain
from pplci.data.imputation.columns import DiscreteColumn, ModelColumn, encode_column
from pplci.data.imputation.design import Design
from pplci.data.imputation.selection import select_terms
from pplci.errors import BudgetError, DataError, format_names

MIN_IMPUTATIONS, MAX_IMPUTATIONS = 5, 40
MAX_PREDICTORS = 200
"""A number is one predictor, and a category of at most 12 levels is one fewer than its levels."""
MAX_CELLS = 5_000_000
"""Rows times predictors."""
MAX_WORK = 5_000_000_000
"""Rows times predictors, times the regressions of incomplete columns in all sweeps."""
MAX_LEVELS = 1_000
"""Of an incomplete category."""
_MIN_RESIDUAL_DF = 5
_SEED = 0x5EED_1A9B_7C3D


@dataclass(frozen=True, eq=False)
class Imputations:
    """The imputed cells of `count` completed copies of some columns. See `impute_columns` for an example."""

    count: int
    missing_rows: dict[str, Ints]
    """The row indices of each incomplete column."""
    values: dict[str, Floats | Ints]
    """`(imputation, missing row)`: numbers, or the codes of a category."""

    def __len__(self) -> int:
        return self.count

    def complete_column(self, name: str, column: Column, index: int) -> Column:
        """A copy of `column` with the values of imputation `index`. A complete column is returned as it is."""
        if name not in self.values:
            return column
        is_categorical = isinstance(column, pd.Categorical)
        completed = np.array(column.codes) if is_categorical else np.array(column, float)
        completed[self.missing_rows[name]] = self.values[name][index]
        return pd.Categorical.from_codes(completed, dtype=column.dtype) if is_categorical else completed


def impute_columns(
    columns: Mapping[str, Column],
    *,
    regimes: pd.Categorical | None = None,
    clusters: Ints | None = None,
    weights: Floats | None = None,
) -> Imputations:
    """Draw multiple imputations of the missing values, assuming that they are missing at random given all columns.

    `columns` are numeric with NaN, or categorical, and all `(row,)`. The rows' `regimes`, `clusters` and sampling
    `weights` are complete, and are further predictors. The result is deterministic, whatever the order of `columns`.
    Raises `DataError` if a column has too few observed values, and `BudgetError` past a limit of this module.

    Examples
    --------
    >>> import numpy as np
    >>> dose = np.arange(40.0)
    >>> response = np.where(dose == 7, np.nan, 2 * dose)
    >>> imputations = impute_columns({"dose": dose, "response": response})
    >>> print(len(imputations), imputations.complete_column("response", response, 0)[7])
    5 14.0
    """
    is_missing = {name: np.asarray(pd.isna(columns[name])) for name in sorted(columns)}
    is_missing = {name: mask for name, mask in is_missing.items() if mask.any()}
    if not is_missing:
        return Imputations(1, {}, {})
    _require_observed_regimes(is_missing, regimes)
    named_columns = {name: encode_column(columns[name]) for name in sorted(columns)}
    model_columns = list(named_columns.values())
    model_columns += [
        encode_column(column)
        for column in (regimes, None if weights is None else np.log(weights))
        if column is not None
    ]
    cluster_codes = None
    if clusters is not None and 1 < len(np.unique(clusters)) < len(clusters):
        model_columns.append(DiscreteColumn(clusters, np.ones(len(clusters), bool), is_cluster=True))
        cluster_codes = model_columns[-1].values
    incomplete_columns = {name: named_columns[name] for name in is_missing}
    predictor_count = sum(column.linear_count for column in model_columns)
    _require_estimable(incomplete_columns, predictor_count)

    # An analysis loses at most its incomplete rows, and rarely more information than twice one column's fraction.
    masks = np.array(list(is_missing.values()))
    max_fraction = masks.mean(axis=1).max()
    missing_information = min(masks.any(axis=0).mean(), 2 * max_fraction)
    count = min(max(math.ceil(50 * missing_information), MIN_IMPUTATIONS), MAX_IMPUTATIONS)
    # The chain's autocorrelation at lag 1 is about the fraction of missing information. Thin it to 0.15.
    thinning = math.ceil(math.log(0.15) / math.log(min(1.25 * max_fraction, 0.8)))
    regression_count = sum(max(column.linear_count, 1) for column in incomplete_columns.values())
    _require_bounded_work(masks.shape[1], predictor_count, regression_count * (count * thinning + 3 * (thinning + 1)))

    rng = np.random.default_rng(_SEED)
    chain = _run_burn_in(model_columns, cluster_codes, thinning + 1, rng)
    draws: dict[str, list[np.ndarray]] = {name: [] for name in incomplete_columns}
    for _ in range(count):
        chain.run_sweeps(thinning, rng)
        for name, column in incomplete_columns.items():
            draws[name].append(column.decode(column.values[column.missing_rows]))
    missing_rows = {name: column.missing_rows for name, column in incomplete_columns.items()}
    return Imputations(count, missing_rows, {name: np.array(values) for name, values in draws.items()})


def _run_burn_in(
    columns: list[ModelColumn], clusters: Ints | None, sweep_count: int, rng: np.random.Generator
) -> Chain:
    """Start from a linear model. Its imputations attenuate nonlinear terms, so the terms are selected twice."""
    for column in columns:
        column.values[column.missing_rows] = rng.choice(column.values[column.is_observed], len(column.missing_rows))
    chain = Chain(Design(columns, [], clusters), None, rng)
    chain.run_sweeps(sweep_count, rng)
    for _ in range(2):
        chain = Chain(Design(columns, select_terms(columns, rng), clusters), chain, rng)
        chain.run_sweeps(sweep_count, rng)
    return chain


def _require_observed_regimes(is_missing: Mapping[str, np.ndarray], regimes: pd.Categorical | None) -> None:
    for name, mask in is_missing.items():
        if mask.all():
            raise DataError(f"{name!r} has no observed value, so it cannot be imputed.")
        if regimes is not None and len(unobserved := np.setdiff1d(regimes.codes, regimes.codes[~mask])):
            raise DataError(
                f"{name!r} is missing in every row of the regime {format_names(regimes.categories[unobserved])}, so "
                "its distribution there cannot be estimated for imputation. Remove the rows of that regime."
            )


def _require_estimable(incomplete_columns: Mapping[str, ModelColumn], predictor_count: int) -> None:
    row_count = len(next(iter(incomplete_columns.values())).values)
    if predictor_count > MAX_PREDICTORS or row_count * predictor_count > MAX_CELLS:
        raise BudgetError(
            f"Imputing {row_count:,} rows with {predictor_count:,} predictors is past the limit of {MAX_PREDICTORS} "
            f"predictors and {MAX_CELLS:,} rows times predictors. Exclude the columns that are unrelated to both the "
            "analysis and the missingness."
        )
    for name, column in incomplete_columns.items():
        if isinstance(column, DiscreteColumn) and len(column.levels) > MAX_LEVELS:
            raise BudgetError(
                f"{name!r} has missing values and {len(column.levels):,} levels, which is past the limit of "
                f"{MAX_LEVELS:,} levels for imputation. If it is an identifier, exclude it."
            )
        observed_count = row_count - len(column.missing_rows)
        if observed_count < (required_count := predictor_count + _MIN_RESIDUAL_DF):
            raise DataError(
                f"{name!r} has {observed_count:,} observed values, and imputing it from the other columns needs at "
                f"least {required_count:,}."
            )


def _require_bounded_work(row_count: int, predictor_count: int, fit_count: int) -> None:
    if row_count * predictor_count * fit_count > MAX_WORK:
        raise BudgetError(
            f"Imputation needs {fit_count:,} regressions of {row_count:,} rows on {predictor_count:,} predictors, "
            f"whose product is past the limit of {MAX_WORK:,}. Exclude the columns that are unrelated to both the "
            "analysis and the missingness, starting with the most incomplete."
        )
