"""With missing="drop": the incomplete columns that one pair's estimate does not need, and the model without them.

Dropping rows for such a column would waste them, and would select on whatever makes its values missing.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import combinations, compress

import numpy as np

from pplci.arrays import Mask
from pplci.dataset.dataset import Dataset
from pplci.dataset.selection import select_columns_and_regimes
from pplci.graph.identification import identify_effect
from pplci.graph.matrices import GraphMatrices
from pplci.graph.mixed_graph import MixedGraph
from pplci.io.graphs.conversion import as_frozen_networkx
from pplci.model.assumptions import Assumptions
from pplci.problem.roles import RoleRequest


def _list_required_columns(data: Dataset, request: RoleRequest) -> set[str]:
    return {*request.pair, *data.targets, *data.covariate_names, *filter(None, [request.by])}


def find_unused_by_experiment(data: Dataset, model: Assumptions, request: RoleRequest) -> set[str]:
    """An experiment without a graph adjusts only for what is declared to precede the cause."""
    tier_indices = _get_tier_indices(model)
    predecessors = {name for name, index in tier_indices.items() if index < tier_indices.get(request.pair[0], 0)}
    ancestors = {request.pair[0]}
    for _ in model.required:
        ancestors |= {source for source, target in model.required if target in ancestors}
    # It cannot use the rows that set a possible mediator, so it needs no such target either.
    last_index = tier_indices.get(request.pair[1], len(model.tiers))
    mediators = {name for name in data.targets if tier_indices.get(name, 0) <= last_index} - {*request.pair, request.by}
    return set(data.incomplete_columns) - predecessors - ancestors - (_list_required_columns(data, request) - mediators)


def find_unused_in_tiers(data: Dataset, model: Assumptions, request: RoleRequest) -> set[str]:
    """A variable in a later tier than the cause and all targets is in no adjustment set, and tells no orders apart."""
    tier_indices, anchors = _get_tier_indices(model), {request.pair[0], *data.targets}
    if not model.gaussian or model.variances != "unequal" or model.forbidden or not anchors <= tier_indices.keys():
        return set()
    last_index = max(tier_indices[name] for name in anchors)
    later = {name for name in data.incomplete_columns if tier_indices.get(name, 0) > last_index}
    return later - _list_required_columns(data, request)


def _get_tier_indices(model: Assumptions) -> dict[str, int]:
    return {name: index for index, tier in enumerate(model.tiers) for name in tier}


def find_unused_descendants(data: Dataset, model: Assumptions, request: RoleRequest) -> set[str]:
    """The incomplete nodes that are ancestors of nothing required, with their descendants. No model needs these."""
    graph = model.mixed_graph
    ancestors = graph.find_ancestors(_list_required_columns(data, request) & graph.nodes.keys())
    return graph.find_descendants([name for name in data.incomplete_columns if name in graph.nodes.keys() - ancestors])


def find_unused_by_strategy(data: Dataset, model: Assumptions, request: RoleRequest) -> set[str]:
    """The incomplete nodes outside the regressions that identify the effect in a declared graph of a linear model."""
    names = model.mixed_graph.measured
    cause, outcome = map(names.index, request.pair)
    is_used = _find_strategy_nodes(model.mixed_graph.project(names), cause, outcome)
    unused = set(compress(names, ~is_used)) - _list_required_columns(data, request)
    return unused.intersection(data.incomplete_columns)


def _find_strategy_nodes(graph: GraphMatrices, cause: int, outcome: int) -> Mask:
    """`(node,)`: the regressors and instruments of the strategies, of which adjustment needs no other beside it."""
    found, masks = identify_effect(graph, cause, outcome), [np.zeros(graph.node_count, bool)]
    if found.adjustment:
        return found.adjustment.adjustment_set
    if found.instruments:
        masks += [found.instruments.instruments, found.instruments.adjustment_set]
    if found.front_door:
        for regression in (*found.front_door.to_mediators, found.front_door.to_outcome):
            masks += [regression.causes, regression.adjustment_set]
    if not found.is_identified:
        # Only an experiment is left, which adjusts for no descendant of the cause.
        masks.append(graph.ancestor_matrix[:, outcome] & ~graph.ancestor_matrix[cause])
    return np.any(masks, axis=0)


def marginalize_model[Model: Assumptions](model: Model, names: Collection[str]) -> Model:
    """What `model` implies about its other variables. Paths through `names` become edges: the latent projection."""
    if model.graph is not None and model.mixed_graph.find_descendants(names) == set(names):
        return model.drop_variables(names)
    # An edge that was forbidden may now stand for a path.
    reduced = replace(model, forbidden=()).drop_variables({*names, *model.latent})
    if model.graph is None:
        return reduced
    kept = [name for name in model.mixed_graph.measured if name not in names]
    projection, graph = model.mixed_graph.project(kept), MixedGraph({name: {} for name in kept}, [])
    for parent, child in np.argwhere(projection.directed):
        graph.add_edge(kept[parent], "->", kept[child])
    for first, second in combinations(range(len(kept)), 2):
        if projection.bidirected[first, second]:
            graph.add_edge(kept[first], "<->", kept[second])
    return replace(reduced, graph=as_frozen_networkx(graph))


def drop_unused_columns[Model: Assumptions](
    data: Dataset, model: Model, names: Collection[str]
) -> tuple[Dataset, Model]:
    """`data` without the columns `names` and with the rows that only they lacked, and the model of the rest."""
    if not names:
        return data, model
    columns = data.columns if model.graph is None else model.mixed_graph.measured
    kept = {*columns, *data.targets}.difference(names)
    return select_columns_and_regimes(data, kept, "this effect does not need them"), marginalize_model(model, names)
