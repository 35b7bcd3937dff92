"""Checks of how the other columns relate to the cause: columns computed from it or determining it, and sibling arms.

A finding is an error where the answer would be wrong or unidentified under every reading of it, and otherwise a note.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import Covariates
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError, format_names
from pplci.problem.derived_columns import MIN_ROW_COUNT, Derivation, DerivationFinder
from pplci.problem.problem import Problem
from pplci.problem.repeated_rows import check_repeated_identifiers

_MAX_SAMPLED_ROWS = 500
_MIN_INFORMATIVE_ROWS = 100
"""If fewer sampled rows differ from the cause's median, as under a rare treatment, up to this many are added."""
_MIN_RESIDUAL_DF = 10
"""With fewer, an exact fit of the cause says only that the covariates are too many for the rows."""
_EXACT_FIT_TOLERANCE = 1e-7
"""Relative to the norm of the centered cause."""
_MIN_EXPECTED_OVERLAP = 8
"""Of two independent indicators. With less, they may be mutually exclusive by chance."""
_MIN_CLUSTER_VALUES = 20
"""In dependent rows, a cause with fewer distinct values may share a cluster-level pattern with a column by chance."""


def check_causes(problem: Problem, table: Dataset, pairs: Ints, causes: Collection[str] | None = None) -> Problem:
    """Raise a `DataError`, or return `problem` with any notes on the causes of `pairs`, `(pair, 2)`.

    `table` is the dataset before the model's columns were selected. `causes` limits the checks to those names.
    """
    data = problem.data
    indices = [
        index for index in dict.fromkeys(pairs[:, 0].tolist()) if causes is None or data.variables[index] in causes
    ]
    if not indices or data.replicates > 1 or len(data) < MIN_ROW_COUNT:
        return problem
    if table.categories:
        for outcome_index in dict.fromkeys(pairs[:, 1].tolist()):
            used_names = {*data.columns, *(problem.declared or problem.model).names}
            check_repeated_identifiers(table, used_names, data.variables[outcome_index])
    if len(pairs) == 1 and max(len(table.variables), len(data.variables)) == 2 and not data.has_covariates:
        return problem
    notes = list(_check_determined_causes(data, indices))
    columns = _Columns.from_dataset(data if table.wide or {*data.variables} - {*table.variables} else table, data)
    names = [name for name in columns.arrays if name in data.variables or name in data.covariate_names]
    rows = _sample_rows(columns.arrays[data.variables[indices[0]]], oversample=len(indices) == 1)
    values = np.array([columns.arrays[name][rows] for name in names], float)
    is_numeric = np.array([name not in columns.categorical for name in names])
    finder, outcome = DerivationFinder(values, is_numeric), data.variables[pairs[0, 1]] if len(pairs) == 1 else None
    for cause in (data.variables[index] for index in indices):
        index = names.index(cause)
        for derivation in finder.find_derivations(index) if len(rows) >= MIN_ROW_COUNT else ():
            if data.has_dependent_rows and not derivation.operands and len(set(values[index])) < _MIN_CLUSTER_VALUES:
                derivation = derivation._replace(is_conclusive=False)
            notes += _check_derivation(problem, names, cause, outcome, derivation)
        if _is_indicator(values[index]) and _is_indicator(columns.arrays[cause]):
            separating = compress(names, is_numeric & _find_separating_columns(values, values[index] == 1))
            notes += _describe_separation(columns, cause, [name for name in separating if name not in (cause, outcome)])
            notes += _describe_sibling_arms(problem, columns, cause, outcome)
    for note in dict.fromkeys(notes):
        data = data if note in data.notes else data.with_note(note)
    return problem if data is problem.data else replace(problem, data=data)


class _Columns(NamedTuple):
    """The columns of a table, or of its subsample if it is long."""

    arrays: dict[str, np.ndarray]
    """Each is `(row,)`: numbers, or the codes of a categorical column."""
    categorical: set[str]
    """Those of more than two levels."""

    @classmethod
    def from_dataset(cls, table: Dataset, data: Dataset) -> _Columns:
        """The variables of `table`, and those of its other columns that are covariates of `data`."""
        is_subsampled = table.sampling_rates.min() < 1
        arrays = dict(zip(table.variables, table.sample.values if is_subsampled else table.rows.values[0], strict=True))
        covariates = (
            {name: column.values for name, column in table.covariates.frame.items()} if table.covariates else {}
        )
        categorical = set()
        for name, column in (table.categories | covariates).items():
            if name in data.covariate_names:
                arrays[name] = column.codes if isinstance(column, pd.Categorical) else column
                if isinstance(column, pd.Categorical) and len(column.categories) > 2:
                    categorical.add(name)
        return cls(arrays, categorical)


def _sample_rows(cause_values: Floats, oversample: bool) -> Ints:
    """Row indices in a fixed random order. With `oversample`, they include rows at the cause's rare values."""
    rng, row_count = np.random.default_rng(0), len(cause_values)
    rows = rng.choice(row_count, min(row_count, _MAX_SAMPLED_ROWS), replace=False)
    median = np.sort(cause_values[rows])[len(rows) // 2]
    if not oversample or row_count == len(rows) or (cause_values[rows] != median).sum() >= _MIN_INFORMATIVE_ROWS:
        return rows
    rare_rows = rng.permutation(np.flatnonzero(cause_values != median))[:_MIN_INFORMATIVE_ROWS]
    return rng.permutation(np.union1d(rows, rare_rows))


def _is_indicator(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all() and values.any() and not values.all())


def _check_determined_causes(data: Dataset, causes: Sequence[int]) -> Iterator[str]:
    """Find the `causes` that are linear in the covariates' terms. If some others remain, these get only notes."""
    if data.covariates is None:
        return
    pooled = data.summary.pool(np.zeros(1, int), np.ones((1, len(data.regimes)), bool))
    if pooled.degrees_of_freedom[0] < _MIN_RESIDUAL_DF:
        return
    norms = data.summary.compute_moments()[1] * np.sqrt(len(data))
    is_determined = np.linalg.norm(pooled.factors[0, 1:], axis=1) < _EXACT_FIT_TOLERANCE * norms
    for cause in compress(causes, is_determined[causes]):
        name, sources = data.variables[cause], _find_determining_covariates(data.covariates, data.rows.values[0, cause])
        listed = format_names(sources)
        subject = f"covariate {listed} determines" if len(sources) == 1 else f"covariates {listed} determine"
        message = (
            f"The {subject} the cause {name!r}, so its effect is not identified at any sample size. That needs rows "
            f"that differ in {name!r} at the same {listed}. Take a column out of covariates only if it is computed "
            f"from the cause, or affects the outcome only through it."
        )
        if is_determined[causes].all():
            raise DataError(message)
        yield message


def _find_determining_covariates(covariates: Covariates, cause_values: Floats) -> list[str]:
    """The covariates with a nonzero coefficient in the exact fit of `cause_values`, `(row,)`."""
    basis, centered = covariates.build_basis(), cause_values - cause_values.mean()
    coefficients = basis.compute_coefficients(basis.compute_coordinates(centered[None, None]))[0, 0, 1:]
    tolerance = np.sqrt(_EXACT_FIT_TOLERANCE) * centered.std()
    sources = list(compress(covariates.dense_sources, np.abs(coefficients) * covariates.dense.std(axis=1) > tolerance))
    if covariates.absorbed_name and (centered - coefficients @ covariates.dense).std() > tolerance:
        sources.append(covariates.absorbed_name)
    return list(dict.fromkeys(sources))


def _check_derivation(
    problem: Problem, names: Sequence[str], cause: str, outcome: str | None, derivation: Derivation
) -> list[str]:
    """Raise a `DataError` for a conclusive `derivation` that the model does not account for, or return its notes."""
    column, operands = names[derivation.column], [names[index] for index in derivation.operands]
    if column == outcome or _is_declared(problem, cause, [name for name in (column, *operands) if name != outcome]):
        return []
    option = "take it out of covariates and " if column in problem.data.covariate_names else ""
    advice = f"{option}leave it out with exclude (--exclude)"
    source = f"the cause {cause!r}" + (f" and {format_names(operands)}" if operands else "")
    # An outcome may well be computed from the cause and a legitimate column, as revenue is from price and quantity.
    if not derivation.is_conclusive or outcome in operands:
        return [f"In these rows, {column!r} is a function of {source}. If it was computed that way, {advice}."]
    edges = "; ".join(f"{name} -> {cause}" for name in (column, *operands))
    # The relation can be solved for any of its columns, so the advice must not commit to one.
    raise DataError(
        f"{column!r} is computed from {source}, or one of these columns from the rest: they agree up to rounding. "
        f"Adjusting for a column that is computed from the cause does not give the total effect. Whichever "
        f"column that is, {advice}. If the cause is the computed one, declare a graph with {edges!r}."
    )


def _is_declared(problem: Problem, cause: str, columns: Sequence[str]) -> bool:
    """Whether the model puts one of `columns` after the `cause`, or its graph has them all as parents of the cause."""
    data, graph = problem.data, (problem.declared or problem.model).graph
    successors = compress(data.variables, problem.knowledge.precedes[data.index(cause)])
    if not set(successors).isdisjoint(columns):
        return True
    return graph is not None and all(graph.has_edge(name, cause) for name in columns)


def _find_separating_columns(values: Floats, is_treated: Mask) -> Mask:
    """`(column,)`: whether the ranges of `values`, `(column, row)`, in the two arms are disjoint."""
    treated, controls = values[:, is_treated], values[:, ~is_treated]
    return (treated.min(axis=1) > controls.max(axis=1)) | (treated.max(axis=1) < controls.min(axis=1))


def _describe_separation(columns: _Columns, cause: str, candidates: Sequence[str]) -> Iterator[str]:
    """A note for each of the `candidates` that has a threshold between the arms in all of `columns`."""
    is_treated = columns.arrays[cause] == 1
    if min(is_treated.sum(), (~is_treated).sum()) < MIN_ROW_COUNT / 2:
        return
    for name in candidates:
        if _find_separating_columns(columns.arrays[name][None], is_treated)[0]:
            yield (
                f"{name!r} determines the cause {cause!r}: a threshold in it separates the arms. So adjusting for it "
                "extrapolates from one arm to the other, at any sample size."
            )


def _describe_sibling_arms(problem: Problem, columns: _Columns, cause: str, outcome: str | None) -> list[str]:
    """Say which arms are compared, if the `cause` is one of several mutually exclusive indicators."""
    is_treated = columns.arrays[cause] == 1
    is_assigned, treated_rows, siblings = is_treated.copy(), np.flatnonzero(is_treated), []
    exclusive = {
        name: values
        for name, values in columns.arrays.items()
        if name != outcome and not values[treated_rows[0]] and not values[treated_rows].any() and _is_indicator(values)
    }
    # The largest arms come first, since each adds to the evidence on the smaller ones.
    for name, values in sorted(exclusive.items(), key=lambda item: (-item[1].sum(), item[0])):
        if values.mean() * is_assigned.sum() >= _MIN_EXPECTED_OVERLAP and not values[is_assigned].any():
            siblings.append(name)
            is_assigned |= values == 1
    has_controls = not is_assigned.all()
    if len(siblings) + has_controls < 2:
        return []
    finding = f"{cause!r} is never 1 together with {format_names(siblings)}, so they may be arms of one treatment."
    pooled = [name for name in siblings if name not in problem.data.covariate_names]
    reference = [*(f"the {name!r} rows" for name in pooled), *["the rows in which all are 0"] * has_controls]
    if len(reference) < 2:
        return [f"{finding} It is compared with {reference[0]}."] if reference else []
    which = "the other indicators" if has_controls else "the indicators of all other arms but that one"
    return [
        f"{finding} Unless they are adjusted for, it is compared with a mixture of {' and '.join(reference)}. To "
        f"compare it with the control arm alone, list {which} in covariates (--covariates)."
    ]
