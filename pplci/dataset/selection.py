"""Derive a dataset from another: select columns, regimes or replicates, or give a column another role."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from pplci.arrays import Ints, Mask
from pplci.data.context import Column, ImputedColumn, NamedColumn
from pplci.data.resampling import resample_by_weight
from pplci.data.sample import MAX_VARIABLES
from pplci.data.statistics import SufficientStatistics
from pplci.data.storage import Block, to_dense
from pplci.dataset.dataset import Dataset
from pplci.errors import BudgetError, DataError, format_names, suggest_name
from pplci.io.tables.accumulation import check_label_count
from pplci.io.tables.categorical import build_categorical, format_level
from pplci.io.tables.cells import NO_VALUES
from pplci.io.tables.options import Names
from pplci.names import as_names, clean_name, find_name


def select_columns(data: Dataset, names: Collection[str], reason: str = "the graph does not have them") -> Dataset:
    """The dataset that the table would give if it had no other variables or categories than these.

    The errors of other columns are discarded, and rows that were dropped only for their missing values are restored.
    For that, call this before any other function that derives a dataset.

    Parameters
    ----------
    names
        The columns that a graph uses. Targets, covariates, the cluster, the time and the weights always stay.
        Names that are not columns are ignored.
    reason
        Why the others are left out, for `notes`.

    Raises
    ------
    DataError
        If one of these columns has an error.

    Examples
    --------
    >>> select_columns(pplci.read("examples/trial.csv", intervention="do"), ["dose", "response"]).variables
    ('dose', 'marker', 'response')
    """
    return _select_columns(data, {*map(clean_name, names), *data.targets}, reason)


def select_columns_and_regimes(data: Dataset, names: Collection[str], reason: str) -> Dataset:
    """As `select_columns`, but a target that is not among the `names` is left out too, with the rows that set it."""
    data = _select_columns(data, set(names), reason)
    regime_mask = np.array([set(data.columns).issuperset((*regime.targets, *regime.soft)) for regime in data.regimes])
    if regime_mask.all():
        return data
    note = f"{data.counts[~regime_mask].sum():,} rows were left out, as they intervene on one of those columns."
    return data.select_rows(_find_regime_rows(data, regime_mask)).with_note(note)


def _select_columns(data: Dataset, used: set[str], reason: str) -> Dataset:
    left_out = [name for name in (*data.variables, *data.categories, *data._column_errors) if name not in used]
    if not left_out:
        data.require_all_usable()
        return data
    note = f"Columns left out, as {reason}: {format_names(left_out)}."
    parts = data._parsed_table.build_parts(used) if data._parsed_table else None
    if parts is not None:
        return Dataset._from_parts(parts._replace(notes=(*parts.notes, note)), data.sources)
    for name in data._column_errors:
        if name in used:
            raise DataError(data._column_errors[name])
    indices = [index for index, name in enumerate(data.variables) if name in used]
    context = data.context.drop_columns(left_out)
    return data._select_variables(indices, context, notes=(*data.notes, note), column_errors=())


def add_covariates(data: Dataset, names: Names) -> Dataset:
    """Make further covariates of some variables or categories, or of the cluster or the time.

    Parameters
    ----------
    names
        The columns. Those that are covariates already stay so.

    Raises
    ------
    DataError
        If one is an intervention's target or is not a column, or if a variable differs between replicates.

    Examples
    --------
    >>> data = add_covariates(pplci.read("examples/trial.csv", intervention="do"), ["age"])
    >>> data.variables, data.covariates.names
    (('dose', 'marker', 'response'), ('age',))
    """
    columns = {name: get_column(data, name) for name in as_names(names) if name not in data.covariate_names}
    if not columns:
        return data
    if targets := [name for name in columns if name in data.targets]:
        raise DataError(f"An intervention's target cannot be a covariate: {format_names(targets)}.")
    indices = [index for index, name in enumerate(data.variables) if name not in columns]
    return data._select_variables(indices, data.context.add_covariates(columns))


def drop_constant_covariates(data: Dataset) -> Dataset:
    """Drop the covariates if all are constant, as they may be after a selection of rows."""
    if data.covariates is None or len(data.covariates.dense) or data.covariates.absorbed is not None:
        return data
    return data._derive(context=replace(data.context, covariates=None))


def select_two_levels(data: Dataset, name: str, first: object, second: object) -> Dataset:
    """Make a 0/1 variable of two levels of a column, and keep the rows at those levels.

    Parameters
    ----------
    name
        A category, or a variable whose values are labels or codes.
    first, second
        The levels that become 0 and 1. They match as text, so 2, 2.0 and "2" agree.

    Returns
    -------
    Dataset
        With ``labels[name] == (first, second)``, as text. A category becomes the last variable.

    Raises
    ------
    DataError
        If the column has no such level, or has another role.

    Examples
    --------
    >>> columns = {"arm": ["placebo", "low", "high"] * 3, "y": [1.0, 1.4, 2.9, 0.2, 1.9, 2.1, 0.7, 0.8, 3.3]}
    >>> data = select_two_levels(pplci.Dataset(columns), "arm", "placebo", "high")
    >>> data.labels, len(data)
    ({'arm': ('placebo', 'high')}, 6)
    """
    coded, is_selected = encode_two_levels(data, name, first, second)
    if is_selected.all():
        return coded
    selection, name = coded.select_rows(is_selected), clean_name(name)
    return selection.with_note(
        f"Only the {len(selection):,} rows where {name!r} is one of {format_names(coded.labels[name])} were used."
    )


def encode_two_levels(data: Dataset, name: str, first: object, second: object) -> tuple[Dataset, Mask]:
    """`select_two_levels`, but the other levels are kept, as 0. Also returns `(row,)`: which rows are at the two."""
    name = clean_name(name)
    index = len(data.variables) if name in data.categories else data.index(name)
    require_observed(data, name, "compare two of its levels")
    category = build_categorical([get_column(data, name)], NO_VALUES)
    levels = list(category.categories)
    zero, one = find_contrast_levels(name, levels, first, second)
    values, codes = data.rows
    column = np.broadcast_to(category.codes == one, (len(values), 1, len(codes)))
    values = np.concatenate((values[:, :index], column, values[:, index + 1 :]), axis=1)
    context = data.context.drop_columns([name])
    coded = data._derive(
        variables=(*data.variables[:index], name, *data.variables[index + 1 :]),
        blocks=[Block(values, codes)],
        context=replace(context, labels={**context.labels, name: (levels[zero], levels[one])}),
    )
    return coded, (category.codes == zero) | (category.codes == one)


def require_observed(data: Dataset, name: str, purpose: str) -> None:
    """Rows cannot be selected by a column with imputed cells, as each completed copy would have other rows."""
    if name in data.imputed_names:
        raise DataError(
            f"{name!r} has imputed values, so it cannot select the rows to {purpose}. Leave out the rows that lack it, "
            "which is valid only if lacking it does not depend on the outcome, and impute the other columns."
        )


def find_contrast_levels(name: str, levels: list[str], first: object, second: object) -> tuple[int, int]:
    """The indices of a contrast's two levels among the `levels` of the column `name`."""
    zero, one = (find_level(name, level, levels) for level in (first, second))
    if zero == one:
        raise DataError(f"A contrast needs two levels of {name!r}, but both are {levels[zero]!r}.")
    return zero, one


def find_level(name: str, level: object, levels: list[str]) -> int:
    """The index of `level` among the `levels` of the column `name`."""
    text = format_level(level)
    index = find_name(text, levels)
    if index is None:
        raise DataError(f"{name!r} has no level {text!r}. {suggest_name(text, levels)}")
    return index


def get_column(data: Dataset, name: str) -> Column:
    """Any one column, with its labels if it has some."""
    context_columns = data.context.columns
    if name in context_columns and name not in data.variables:
        return context_columns[name]
    values = data.rows.values[:, data.index(name)]
    if (values != values[0]).any():
        raise DataError(f"{name!r} differs between replicates. Take one replicate first.")
    if name in data.labels:
        return pd.Categorical.from_codes(
            values[0].astype(int), data.labels[name], ordered=True
        ).remove_unused_categories()
    return values[0]


def expand_category(data: Dataset, name: str) -> Dataset:
    """In place of a category, a 0/1 variable `name=level` for each level but the most frequent. They come last.

    Examples
    --------
    >>> frame = pd.DataFrame({"arm": list("aabcabc"), "x": [1, 3, 2, 5, 4, 7, 6], "y": [2, 1, 4, 3, 7, 5, 9]})
    >>> expand_category(pplci.Dataset(frame), "arm").variables
    ('x', 'y', 'arm=b', 'arm=c')
    """
    category = data.categories[name]
    levels = np.delete(np.arange(len(category.categories)), np.bincount(category.codes).argmax())
    values, codes = data.rows
    indicators = np.broadcast_to(category.codes == levels[:, None], (len(values), len(levels), len(codes)))
    names = {f"{name}={level}": level for level in category.categories[levels]}
    imputed = dict(data.context.imputed)
    if column := imputed.get(name):
        labels = np.array(column.levels, object)[column.draws.astype(int)]  # (copy, cell)
        imputed |= {key: ImputedColumn(column.cell_indices, (labels == level) * 1.0) for key, level in names.items()}
    return data._derive(
        variables=(*data.variables, *names),
        blocks=[Block(np.concatenate((values, indicators), axis=1), codes)],
        context=replace(data.context.drop_columns([name]), imputed=imputed),
    )


def select_imputation(data: Dataset, copy_index: int) -> Dataset:
    """One completed copy of a dataset with imputed values. It has the same rows, and counts as fully observed."""
    block = Block(data._fill_values(copy_index)[None], data.rows.codes)
    return data._derive(blocks=[block], context=data.context.select_imputation(copy_index))


def build_self_weighting_resample(data: Dataset) -> Dataset:
    """An unweighted dataset from the population that the weights define. The repeats of a row share a cluster."""
    row_indices = resample_by_weight(data)
    clusters = row_indices if data.effective_clusters is None else data.effective_clusters[row_indices]
    context = replace(data.context, weights=None, cluster=None, time=None).select_rows(row_indices)
    cluster = NamedColumn(data.cluster_name or "resampled row", pd.Categorical(clusters))
    block = Block(data.rows.values.take(row_indices, axis=2), data.rows.codes[row_indices])
    return data._derive(blocks=[block], context=replace(context, cluster=cluster))


def select_replicates(data: Dataset, indices: Ints) -> Dataset:
    """The replicates at these `indices`. Their statistics are not recomputed."""
    summary = SufficientStatistics(data.summary.factors[indices], data.counts, data.shift[indices])
    rows = Block(data.rows.values[indices], data.rows.codes)
    return Dataset.from_parts(data.variables, data.regimes, [rows], summary, data.notes, context=data.context)


def select_regimes(data: Dataset, mask: Mask) -> Dataset:
    """The rows of the regimes in `mask`, `(regime,)`. Without context columns, the statistics are not recomputed."""
    if data.context.is_tied_to_rows:
        return data.select_rows(mask[data.rows.codes])
    new_codes = (mask.cumsum() - 1).astype(np.uint16)

    def read_blocks() -> Iterator[Block]:
        for block in data.blocks():
            rows = mask[block.codes]
            yield Block(block.values.compress(rows, axis=2), new_codes[block.codes[rows]])

    regimes = tuple(compress(data.regimes, mask))
    return Dataset.from_parts(
        data.variables, regimes, read_blocks, data.summary.select_regimes(mask), data.notes, context=data.context
    )


def drop_unmeasured_targets(data: Dataset) -> Dataset:
    """Drop the rows that intervene on something that is not a variable. A model would treat them as observational."""
    regime_mask = np.array([not regime.unmeasured for regime in data.regimes])
    if regime_mask.all():
        return data
    note = _describe_dropped_rows(data, regime_mask, data.variables)
    return data.select_rows(_find_regime_rows(data, regime_mask)).with_note(note)


def narrow_screen(data: Dataset, names: Collection[str] | None) -> Dataset:
    """A dataset that a model can be fitted to: a screen's variables in `names`, or else all, and their regimes."""
    assert data.wide is not None
    indices = [index for index, name in enumerate(data.variables) if names is None or name in names]
    if len(indices) > MAX_VARIABLES:
        raise BudgetError(
            f"{len(indices):,} variables are past the limit of {MAX_VARIABLES} for a model of them all. Without one, "
            "a screen gives the effects of its targets. For anything else, select some variables (--variables), or "
            "declare a graph."
        )
    variables = tuple(data.variables[index] for index in indices)
    regime_mask = np.array([set(regime.all_targets).issubset(variables) for regime in data.regimes])
    check_label_count(int(regime_mask.sum()), len(variables))
    rows = _find_regime_rows(data, regime_mask)
    values = to_dense(data.wide.matrix.take(np.flatnonzero(rows), np.array(indices, int)))
    codes = (regime_mask.cumsum() - 1).astype(np.uint16)[data.codes[rows]]
    notes = data.notes
    if len(variables) < len(data.variables):
        notes += (f"{len(data.variables) - len(variables):,} of the screen's variables were left out.",)
    if not regime_mask.all():
        notes += (_describe_dropped_rows(data, regime_mask, variables),)
    selection = Dataset.from_parts(
        variables,
        tuple(compress(data.regimes, regime_mask)),
        [Block(np.ascontiguousarray(values.T)[None], codes)],
        notes=notes,
        sources=data.sources,
        context=data.context.select_rows(rows),
    )
    selection.require_variation()
    return selection


def _find_regime_rows(data: Dataset, regimes: Mask) -> Mask:
    if not regimes.any():
        raise DataError("Every row intervenes on something that is not among the variables, so none can be used.")
    return regimes[data.codes]


def _describe_dropped_rows(data: Dataset, regime_mask: Mask, variables: Collection[str]) -> str:
    others = [name for name in data.targets if name not in variables]
    return (
        f"{data.counts[~regime_mask].sum():,} rows were left out, as they intervene on something that is not among the "
        f"variables: {format_names(others, max_count=6)}."
    )
