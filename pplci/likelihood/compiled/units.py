"""The independent units of a PyMC model's observations, and a random half of them for the split test."""

import numpy as np
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors, graph_inputs

from pplci.arrays import Floats, Ints, Mask
from pplci.errors import NotApplicableError, format_names
from pplci.likelihood.compiled.graph import Block, ModelGraph
from pplci.likelihood.compiled.sparsity import EffectStructure
from pplci.numerics.grouping import merge_groupings
from pplci.numerics.pytensor_interpreter import compile_graph, lower_dimensions

_SERIES_OPERATIONS = (AutoRegressiveRV, EulerMaruyamaRV, GARCH11RV, RandomWalkRV)
_MAX_LAG = 24
_MIN_DISTINCT_CHANGES = 8
"""A lagged copy of a column that changes its value fewer times could be a coincidence."""
_ALTERNATIVE = "Use method='lrt', which needs no split."


def draw_split(graph: ModelGraph, structure: EffectStructure | None, seed: int) -> tuple[Mask, Mask]:
    """Return the terms of the training half and of the evaluation half, each `(term,)`. Both have the effects' own."""
    units = _assign_units(graph, structure)
    unit_count = units.max() + 1
    if unit_count < 2:
        names = format_names(graph.roles.random_effects)
        raise NotApplicableError(f"The split test needs independent groups, but {names} link all rows. {_ALTERNATIVE}")
    is_evaluation = (np.random.default_rng(seed).permutation(unit_count) % 2 == 0)[units]
    padding = (0, graph.term_count - len(units))
    return np.pad(~is_evaluation, padding, constant_values=True), np.pad(is_evaluation, padding, constant_values=True)


def _assign_units(graph: ModelGraph, structure: EffectStructure | None) -> Ints:
    """`(data term,)`. A unit is a row of the observed variables of one length, with all rows that share its effects."""
    blocks = graph.term_blocks[: len(graph.data_variables)]
    for block in blocks:
        _require_rows(graph, block, blocks)
    lengths = sorted({block.shape[0] for block in blocks})
    offsets = dict(zip(lengths, np.cumsum([0, *lengths]), strict=False))
    rows = np.concatenate([offsets[block.shape[0]] + np.indices(block.shape)[0].ravel() for block in blocks])
    if structure is None:
        return rows
    if structure.term_groups is None:
        names = format_names(graph.roles.random_effects)
        raise NotApplicableError(f"The split test needs a density for each group of {names}. {_ALTERNATIVE}")
    groups = structure.term_groups[: len(rows)]
    return merge_groupings([rows, np.where(groups >= 0, groups, groups.max() + 1 + rows)])


def _require_rows(graph: ModelGraph, block: Block, blocks: list[Block]) -> None:
    variable, model = block.variable, graph.model
    if isinstance(variable.owner.op, _SERIES_OPERATIONS) or _has_lagged_copy(graph, variable):
        raise NotApplicableError(
            f"{variable.name!r} is a time series, which has no two independent halves. {_ALTERNATIVE}"
        )
    if not block.shape or block.shape[0] < 2:
        raise NotApplicableError(
            f"{variable.name!r} has one joint density, so its data cannot be split. Give it a value for each row. "
            f"{_ALTERNATIVE}"
        )
    parents = set(ancestors(variable.owner.inputs, blockers=model.basic_RVs))
    for other in blocks:
        if other.variable in parents and other.shape[:1] != block.shape[:1]:
            raise NotApplicableError(
                f"{variable.name!r} depends on {other.variable.name!r}, whose rows differ from its own, so the split "
                f"test cannot pair them. {_ALTERNATIVE}"
            )


def _has_lagged_copy(graph: ModelGraph, variable: Variable) -> bool:
    """Whether a predictor holds earlier values of the observed `variable`, as in an autoregression written by hand."""
    if variable not in graph.model.observed_RVs:
        return False
    (observed,) = compile_graph([], lower_dimensions([graph.model.rvs_to_values[variable]]))()
    if np.ndim(observed) != 1:
        return False
    roots = [root for root in graph_inputs([variable]) if isinstance(root, SharedVariable | Constant)]
    arrays = [root.get_value() if isinstance(root, SharedVariable) else root.data for root in roots]
    predictors = [array.reshape(len(array), -1).T for array in arrays if np.shape(array)[:1] == observed.shape]
    return any(_is_lagged(column, observed) for columns in predictors for column in columns)


def _is_lagged(column: Floats, observed: Floats) -> bool:
    """In a panel, the first row of each series breaks the match, so three quarters of the changes suffice."""
    changes = np.flatnonzero(np.diff(observed[: -_MAX_LAG - 1]))[:200] + 1
    if len(changes) < _MIN_DISTINCT_CHANGES:
        return False
    is_copy = [
        (column[changes + lag] == observed[changes]) & (column[changes + lag - 1] == observed[changes - 1])
        for lag in range(1, _MAX_LAG + 1)
    ]
    return bool(np.mean(is_copy, axis=1).max() > 0.75)
