"""Change the representation of a column: a category or a covariate as a variable, or a variable as a category."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.data.context import Column, ImputedColumn, convert_dates_to_days, encode_covariates
from pplci.data.storage import Block
from pplci.dataset.dataset import Dataset
from pplci.dataset.selection import get_column, select_columns
from pplci.errors import DataError, format_names
from pplci.io.tables.categorical import build_categorical, format_level
from pplci.io.tables.cells import NO_VALUES


def get_categorical(data: Dataset, name: str) -> pd.Categorical:
    """Return any column as a category, whose levels are text."""
    column = get_column(data, name)
    return column if isinstance(column, pd.Categorical) else build_categorical([column], NO_VALUES)


def set_auxiliary_columns(data: Dataset, names: Sequence[str], node_names: Collection[str]) -> Dataset:
    """Copy the columns `names` to `Context.auxiliary`. Only those in `node_names` remain variables or categories."""
    names = [name for name in names if name not in data.context.auxiliary]
    if not names:
        return data
    if imputed := [name for name in names if name in data.imputed_names]:
        raise DataError(
            f"Groups, censoring and standard errors cannot be imputed, but {format_names(imputed)} has missing values."
        )
    auxiliary = {**data.context.auxiliary, **{name: get_column(data, name) for name in names}}
    kept = [name for name in (*data.variables, *data.categories) if name not in names or name in node_names]
    data = data._derive(context=replace(data.context, auxiliary=auxiliary))
    return select_columns(data, kept, "")._derive(notes=data.notes)


def convert_to_variable(data: Dataset, name: str, labels: Sequence[str] | None = None) -> Dataset:
    """Make a variable of any column. One with labels is coded by index in `labels`, by default its own levels.

    A covariate stops being one. The cluster and the time keep that role too.
    """
    column, context = get_column(data, name), data.context
    if name in data.covariate_names:
        assert data.covariates is not None
        terms = data.covariates.terms
        if terms.formula and (name not in terms.plain or name in terms.formula):
            raise DataError(f"{name!r} is in both the covariate formula and the model's terms. Keep it in the model.")
        remaining = terms._replace(
            columns=tuple(other for other in terms.columns if other != name),
            plain=tuple(other for other in terms.plain if other != name),
        )
        context = replace(
            context, covariates=encode_covariates(context.columns, remaining) if remaining.columns else None
        )
    context = context.drop_columns([name])
    if not isinstance(column, pd.Categorical):
        return set_variables(data._derive(context=context), {name: np.asarray(convert_dates_to_days(column), float)})
    index = pd.Index(list(column.categories if labels is None else labels), object)
    if unknown := [level for level in column.categories if level not in index]:
        raise DataError(
            f"{name!r} holds {format_names(unknown)}, but its levels are declared as {format_names(index)}."
        )
    imputed = dict(context.imputed)
    if name in imputed:
        levels = imputed[name].levels or data.labels[name]
        draws = index.get_indexer(levels)[imputed[name].draws.astype(int)].astype(float)
        imputed[name] = ImputedColumn(imputed[name].cell_indices, draws)
    context = replace(context, labels={**context.labels, name: tuple(index)}, imputed=imputed)
    return set_variables(data._derive(context=context), {name: index.get_indexer(column.categories)[column.codes]})


def convert_to_category(data: Dataset, name: str) -> Dataset:
    """Make a category of a variable whose numbers are codes."""
    category, imputed = get_categorical(data, name), dict(data.context.imputed)
    if name in imputed:
        values, codes = np.unique(imputed[name].draws, return_inverse=True)
        labels = [data.labels[name][int(value)] if name in data.labels else format_level(value) for value in values]
        imputed[name] = ImputedColumn(imputed[name].cell_indices, codes.astype(float), tuple(labels))
    context = replace(data.context, categories={**data.categories, name: category}, imputed=imputed)
    indices = [index for index, other in enumerate(data.variables) if other != name]
    selected = data._select_variables(indices, data.context)
    return selected._derive(context=replace(context, labels=selected.labels))


def derive_variables(data: Dataset, name: str, value_maps: Mapping[str, Mapping[str, float]], keep: bool) -> Dataset:
    """Add variables that are functions of the column `name`, each given as its value for every label.

    An intervention on `name` targets them too. Unless `keep` is true, `name` is then removed.
    """
    source = convert_to_category(data, name) if name in data.variables else data
    category, imputed, columns = source.categories[name], dict(data.context.imputed), {}
    for new_name, by_label in value_maps.items():
        columns[new_name] = np.array([by_label[label] for label in category.categories])[category.codes]
        if cells := source.context.imputed.get(name):
            draws = np.array([by_label.get(label, 0.0) for label in cells.levels or ()])[cells.draws.astype(int)]
            imputed[new_name] = ImputedColumn(cells.cell_indices, draws)
    base = data if keep else source._derive(context=source.context.drop_columns([name]))
    return set_variables(base._derive(context=replace(base.context, imputed=imputed)), columns, name, keep)


def set_variables(data: Dataset, columns: Mapping[str, Column], like: str | None = None, keep: bool = True) -> Dataset:
    """Replace the variables that have these names, and append the others.

    An intervention on `like` targets them too. Unless `keep` is true, it no longer targets `like`.
    """

    def rename_targets(targets: tuple[str, ...]) -> tuple[str, ...]:
        return (*(other for other in targets if keep or other != like), *columns) if like in targets else targets

    regimes = tuple(
        replace(regime, targets=rename_targets(regime.targets), soft=rename_targets(regime.soft))
        for regime in data.regimes
    )
    values, codes = data.rows
    by_name: dict[str, Floats] = dict(zip(data.variables, values.swapaxes(0, 1), strict=True))
    by_name |= {name: np.broadcast_to(column, (len(values), len(codes))) for name, column in columns.items()}
    block = Block(np.stack(list(by_name.values()), axis=1, dtype=float), codes)
    return data._derive(variables=tuple(by_name), blocks=[block], regimes=regimes)
