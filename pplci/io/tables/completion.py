"""Complete a table's missing cells by multiple imputation, from all its usable columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.data.context import Column, ImputedColumn
from pplci.data.regime import Regime
from pplci.io.tables.missing import MissingCounts
from pplci.io.tables.parsing import ColumnProfile
from pplci.io.tables.schema import Schema

_MIN_ROWS_PER_IDENTIFIER = 10
"""A complete column of identifiers with fewer rows for each level predicts nothing, unless it is a covariate."""


def find_imputation_errors(
    schema: Schema, missing: MissingCounts, profile: ColumnProfile, column_indices: Mapping[str, int]
) -> dict[str, str]:
    """Messages by name, on the incomplete columns that cannot be imputed."""
    errors = {}
    for name, count in missing.cell_counts.items():
        index = column_indices[name]
        if name in schema.roles.design:
            errors[name] = (
                f"{name!r} is the cluster or the time, which cannot be imputed, and lacks {count:,} values. The first: "
                f"{missing.first_locations[name]}. Fill them in, or leave those rows out."
            )
        elif not profile.minima[index] < profile.maxima[index]:
            errors[name] = (
                f"{name!r} is empty or constant where it was observed, so it cannot be imputed. Leave it out with "
                "exclude (--exclude)."
            )
    return errors


def impute_in_place(
    values: Floats, names: Sequence[str], schema: Schema, regimes: Sequence[Regime], regime_codes: Ints
) -> dict[str, ImputedColumn]:
    """Replace the NaNs of `values`, `(column, row)`, by the first completed copy. Returns the draws of all copies."""
    from pplci.data.imputation import impute_columns

    roles, row_count = schema.roles, len(regime_codes)
    by_name = dict(zip(names, values, strict=True))
    predictors: dict[str, Column] = {}
    for name, column in by_name.items():
        is_used = name in (*roles.selected, *roles.covariates.columns, roles.time)
        levels = schema.get_levels(name)
        is_sparse_identifier = name in schema.inspection.identifiers and name not in roles.context
        is_sparse_identifier &= len(levels) * _MIN_ROWS_PER_IDENTIFIER > row_count and not np.isnan(column).any()
        if is_used and not is_sparse_identifier:
            codes = np.nan_to_num(column, nan=-1).astype(int) if levels else None
            predictors[name] = column if codes is None else pd.Categorical.from_codes(codes, pd.Index(levels, object))
    imputations = impute_columns(
        predictors,
        regimes=pd.Categorical.from_codes(regime_codes.astype(int), pd.Index(map(str, regimes), object)),
        clusters=None if roles.cluster is None else np.unique(by_name[roles.cluster], return_inverse=True)[1],
        weights=None if roles.weights is None else by_name[roles.weights],
    )
    imputed = {}
    for name, row_indices in imputations.missing_rows.items():
        draws, cell_indices = np.asarray(imputations.values[name], float), np.full(row_count, -1)
        cell_indices[row_indices] = np.arange(len(row_indices))
        by_name[name][row_indices] = draws[0]
        imputed[name] = ImputedColumn(cell_indices, draws, schema.get_levels(name) or None)
    return imputed
