"""Subgroup analysis: one question for each level of a covariate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Mask
from pplci.dataset.dataset import Dataset
from pplci.dataset.selection import drop_constant_covariates, require_observed, select_columns
from pplci.errors import DataError, format_names
from pplci.problem.problem import Problem
from pplci.problem.question import Question

type Level = str | float

_MAX_NUMERIC_LEVELS = 20
"""A numeric column with more distinct values is continuous, and its subgroups would be single observations."""


class Subgroup(NamedTuple):
    level: Level
    row_mask: Mask
    """`(row,)`: the subgroup's rows among those of the original question."""
    question: Question
    unsupported_reason: str | None
    """A sentence on why the effect cannot be estimated in this subgroup, or None."""


def iterate_subgroups(question: Question, by: str) -> Iterator[Subgroup]:
    """`question` is about one pair, and `by` is one of its covariates."""
    assert question.data.covariates is not None
    require_observed(question.data, by, "form subgroups")
    column = question.data.covariates.frame[by]
    codes, levels = pd.factorize(column, sort=True)
    if column.dtype != "category" and len(levels) > _MAX_NUMERIC_LEVELS:
        raise DataError(
            f"{by!r} has {len(levels):,} distinct numbers, too many for subgroups. Make a column of bands, or list it "
            "in categorical (--categorical) if they are codes."
        )
    for code, value in enumerate(levels.tolist()):
        level = int(value) if isinstance(value, float) and value.is_integer() else value
        row_mask = codes == code
        data = drop_constant_covariates(question.data.select_rows(row_mask))
        restricted = _restrict_question(question, data.with_note(format_subgroup_note(by, level)))
        yield Subgroup(level, row_mask, restricted, _get_unsupported_reason(restricted))


def format_subgroup_note(by: str, level: Level) -> str:
    return f"These are the rows where {by!r} is {level!r}."


def _restrict_question(question: Question, data: Dataset) -> Question:
    """Bind `question` to the subgroup's `data`. Other variables that are constant cannot confound, and are removed.

    If the model excludes edges, a mediator is kept: removing it would remove the path, and give an effect of 0.
    """
    model, pair = question.model, question.names(0)
    required = {*pair, *data.targets}
    if model.graph is not None or model.forbidden:
        required |= set(compress(question.data.variables, question.knowledge.get_causal_nodes(*question.pairs[0])))
    removable = [name for name in _find_constant_variables(data) if name not in required]
    if removable and not model.mechanisms:
        remaining = [name for name in data.variables if name not in removable]
        data = select_columns(data, remaining, "they are constant here")
        model = model.drop_variables(removable)
    problem = replace(Problem.bind(data, model), declared=question.problem.declared)
    return replace(question, problem=problem, pairs=np.array([problem.data.pair(*pair)]))


def _find_constant_variables(data: Dataset) -> list[str]:
    return [name for name, values in zip(data.variables, data.rows.values[0], strict=True) if np.ptp(values) == 0]


def _get_unsupported_reason(question: Question) -> str | None:
    data = question.data
    coefficient_count = len(data.variables) + data.covariate_matrix.column_count
    if len(data) <= coefficient_count:
        return f"The subgroup has too few rows: {len(data):,}, for {coefficient_count:,} coefficients."
    if constant_variables := _find_constant_variables(data):
        return f"The subgroup has only one value of {format_names(constant_variables)}."
    try:
        data.require_variation()
    except DataError:
        return "In the subgroup, one variable follows exactly from the others."
    return None
