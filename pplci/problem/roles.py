"""Assign every column a role, so that methods receive only numeric variables and covariates.

Covariates precede every variable. So a column can become a covariate only together with all its possible ancestors.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pplci.data.covariates import MAX_DENSE_BYTES
from pplci.dataset.dataset import Dataset, build_category_error
from pplci.dataset.recoding import set_auxiliary_columns
from pplci.dataset.selection import (
    add_covariates,
    drop_unmeasured_targets,
    expand_category,
    narrow_screen,
    select_columns,
)
from pplci.errors import ModelError, PplciError, format_names
from pplci.graph.mixed_graph import MAX_NODES, EdgeKind, MixedGraph
from pplci.io.graphs.conversion import as_frozen_networkx
from pplci.model.assumptions import Assumptions
from pplci.model.equations import as_equation
from pplci.model.families import NORMAL
from pplci.model.parameters import Priors
from pplci.model.terms import Terms
from pplci.problem.node_columns import encode_node_columns, substitute_constant_columns

MAX_SEARCHED_TIER_SIZE = 8
"""For one pair, a larger tier before the cause becomes covariates. A smaller one adds little to the search."""
MAX_REPORTED_TIER_SIZE = 16
"""The same limit for a result about all variables, where keeping a tier is worth a few seconds."""


class RoleRequest(NamedTuple):
    """The parts of a question that affect the roles."""

    pair: tuple[str, ...] = ()
    """The cause and the outcome, or empty if all variables are of interest."""
    by: str | None = None
    """The column that defines subgroups, which must become a covariate."""
    adjust_for_early_tiers: bool = False
    """Whether a large early tier may become covariates, to avoid the search over its order."""


def expand_model_wildcards[Model: Assumptions](data: Dataset, model: Model) -> Model:
    """Match patterns such as `X*` against the columns, except the cluster, the time and the weights.

    The names of constant columns are replaced by their values too, where the model accepts a number.
    """
    model = substitute_constant_columns(data, model)
    design_columns = (data.cluster_name, data.time_name, data.weights_name)
    return model.expand_wildcards([name for name in data.columns if name not in design_columns])


def select_model_columns(data: Dataset, model: Assumptions) -> Dataset:
    """Keep the measured nodes of a declared graph, or else all columns, and the rows whose targets are among them."""
    model.check_names(data.columns)
    targets = {name for regime in data.regimes for name in (*regime.targets, *regime.soft)} if model.latent else ()
    if latent_targets := [name for name in model.latent if name in targets]:
        raise ModelError(
            f"Some rows intervene on {format_names(latent_targets)}, which the graph marks as latent. Leave "
            "those rows out, or declare them a soft intervention on the measured variables that it acts on."
        )
    if latent_covariates := [name for name in data.covariate_names if name in model.latent]:
        raise ModelError(
            f"The graph marks {format_names(latent_covariates)} as latent, but a covariate is measured. Drop one role."
        )
    if data.wide:
        return narrow_screen(data, None if model.graph is None else set(model.mixed_graph.measured))
    if model.graph is None:
        data.require_all_usable()
        return drop_unmeasured_targets(data)
    names = [*model.mixed_graph.measured, *model.auxiliary_columns]
    if set(model.latent).isdisjoint(data.columns):
        data = select_columns(data, names)
    else:
        data = select_columns(data, names, "the graph does not have them as measured nodes")
    return drop_unmeasured_targets(set_auxiliary_columns(data, model.auxiliary_columns, model.names))


def assign_roles(data: Dataset, model: Assumptions, request: RoleRequest) -> tuple[Dataset, Assumptions]:
    """Return a dataset without categories, and the model of its variables given its covariates."""
    data = select_model_columns(data, model)
    _check_covariates_precede_variables(data, model)
    data, model = encode_node_columns(data, model, request.pair)
    data, model = _encode_category_nodes(data, model, request)
    find_roles = _find_roles_in_tiers if model.graph is None else _find_roles_in_graph
    covariates, excluded = find_roles(data, model, request)
    data = _apply_roles(data, covariates, excluded, request)
    for name in data.categories:
        raise build_category_error(name, data.categories[name])
    if request.adjust_for_early_tiers and (early_variables := _find_large_early_tiers(data, model, request)):
        data = add_covariates(data, early_variables).with_note(
            f"The {len(early_variables)} variables of the earliest tiers were adjusted for as covariates, which spares "
            "the search over their order. Results give no edge or effect of theirs."
        )
    removed = {*data.covariate_names, *excluded} & model.names
    if not removed:
        return data, model
    if len(data.variables) < 2 or (model.graph is not None and len(set(model.mixed_graph.measured) - removed) < 2):
        raise ModelError(
            f"Fewer than two variables are left beside {format_names(sorted(removed))}, which cannot be variables "
            "here. For the effect of a category, name it as the cause, with contrast (--contrast)."
        )
    return _note_ignored_declarations(data, model), model.drop_variables(removed, held_fixed=data.covariate_names)


def _check_covariates_precede_variables(data: Dataset, model: Assumptions) -> None:
    covariates = data.covariate_names
    if not covariates:
        return
    precedences = [*model.required, *(model.graph.edges if model.graph is not None else ())]
    if model.graph is not None and model.latent:
        import networkx as nx

        # `MixedGraph.find_ancestors` would index all edges again for each covariate.
        nodes = [name for name in covariates if name in model.graph]
        precedences = [(earlier, later) for later in nodes for earlier in nx.ancestors(model.graph, later)]
    for index, tier in enumerate(model.tiers):
        for later in [name for name in tier if name in covariates][:1]:
            precedences += [(earlier, later) for earlier_tier in model.tiers[:index] for earlier in earlier_tier]
    for earlier, later in precedences:
        if later in covariates and earlier not in covariates and earlier not in model.latent:
            raise ModelError(
                f"{later!r} is a covariate, so it comes before every variable, but the model puts {earlier!r} before "
                f"it. Make {earlier!r} a covariate too (--covariates), or take {later!r} out of the covariates."
            )


def _find_unassigned(data: Dataset, names: Iterable[str], request: RoleRequest) -> list[str]:
    """The `names` that must be adjusted for or excluded: categories, the cluster, the time, and `request.by`."""
    covariates = data.covariate_names
    return [name for name in names if name not in covariates and (name not in data.variables or name == request.by)]


def _encode_category_nodes(data: Dataset, model: Assumptions, request: RoleRequest) -> tuple[Dataset, Assumptions]:
    """With unmeasured confounding, replace categorical nodes by indicator variables.

    Such a node may be an instrument, a front-door mediator or a collider, so adjusting for it could leave the effect
    unidentified. The identification strategies use its indicators like any other variables.
    """
    may_be_confounded = model.confounding == "any" or (model.has_latent_variables and model.confounding != "none")
    if model.graph is None or model.undirected or not (request.pair and model.linear and may_be_confounded):
        return data, model
    for name, category in data.categories.items():
        graph = model.mixed_graph
        if name not in graph.nodes or name == request.by or name in data.targets:
            continue
        exceeds_node_limit = len(graph.nodes) + len(category.categories) > MAX_NODES
        if exceeds_node_limit or not _may_aid_identification(graph, name, *request.pair):
            continue
        variable_count = len(data.variables)
        data = expand_category(data, name)
        split_graph = as_frozen_networkx(_split_node(graph, name, data.variables[variable_count:]))
        required = tuple(edge for edge in model.required if name not in edge)
        model = replace(model, graph=split_graph, required=required, priors=replace(model.priors, edges={}))
    return data, model


def _may_aid_identification(graph: MixedGraph, name: str, cause: str, outcome: str) -> bool:
    """False for a node that is irrelevant to the pair, or for a root that every strategy would adjust for."""
    dag = graph.expand_bidirected_edges()
    ancestors = dag.find_ancestors([name]) - {name}
    if not ancestors and outcome in dag.get_children(name):
        return False
    if name in dag.find_ancestors([outcome]):
        return True
    is_instrument_proxy = not ancestors.isdisjoint(dag.find_ancestors([cause]))
    return is_instrument_proxy and cause not in ancestors


def _split_node(graph: MixedGraph, name: str, indicators: tuple[str, ...]) -> MixedGraph:
    """The `indicators` get the node's directed edges. It keeps its bidirected edges, as their latent parent."""
    kept = [edge for edge in graph.edges if edge.kind is not EdgeKind.DIRECTED or name not in (edge.first, edge.second)]
    result = MixedGraph(dict(graph.nodes), kept)
    result.add_node(name, {"latent": True})
    for indicator in indicators:
        for parent in (name, *graph.get_parents(name)):
            result.add_edge(parent, "->", indicator)
        for child in graph.get_children(name):
            result.add_edge(indicator, "->", child)
    return result


def _find_roles_in_graph(data: Dataset, model: Assumptions, request: RoleRequest) -> tuple[set[str], set[str]]:
    """The columns that become covariates, and those that are excluded."""
    graph = model.mixed_graph
    if request.by is not None and request.by not in (*graph.nodes, *data.covariate_names):
        raise _build_role_error(data, request.by, request, "the graph does not have it")
    unassigned = _find_unassigned(data, graph.measured, request)
    if not unassigned:
        return set(), set()
    if request.pair:
        # A node that is no ancestor of the pair is excluded, together with its descendants.
        relevant = graph.find_ancestors(filter(None, (*request.pair, request.by)))
        excluded = graph.find_descendants([name for name in unassigned if name not in relevant])
    else:
        excluded = _select_exclusions_for_all_pairs(data, graph, unassigned)
    if request.pair and model.linear and model.variances == "unequal" and not model.has_latent_variables:
        # A root whose only child is the cause is part of its error term. Adjusting for it would only widen the set.
        roots = (name for name in unassigned if graph.find_ancestors([name]) == {name} and name != request.by)
        excluded |= {name for name in roots if set(graph.get_children(name)) - excluded == {request.pair[0]}}
    covariates = [name for name in unassigned if name not in excluded]
    for name in covariates:
        _check_adjustable(data, name, graph.find_ancestors([name]), request)
    return graph.find_ancestors(covariates).difference(model.latent), excluded


def _select_exclusions_for_all_pairs(data: Dataset, graph: MixedGraph, unassigned: list[str]) -> set[str]:
    """A category between variables turns its ancestors into covariates, or excludes its descendants: the fewer."""
    variables = set(data.variables)
    excluded = [name for name in unassigned if variables.isdisjoint(graph.find_descendants([name]))]
    intermediate = [name for name in unassigned if name not in excluded and variables & graph.find_ancestors([name])]
    ancestors = variables & graph.find_ancestors(intermediate)
    descendants = variables & graph.find_descendants(intermediate)
    if len(descendants) < len(ancestors) or not ancestors.isdisjoint(data.targets):
        excluded += intermediate
    return graph.find_descendants(excluded)


def _find_roles_in_tiers(data: Dataset, model: Assumptions, request: RoleRequest) -> tuple[set[str], set[str]]:
    """The columns that become covariates, and those that are excluded."""
    tier_indices = {name: index for index, tier in enumerate(model.tiers) for name in tier}
    names = dict.fromkeys(filter(None, (*data.categories, *model.names, request.by)))
    untiered = [name for name in data.variables if name not in tier_indices]
    covariates: set[str] = set()
    excluded: set[str] = set()
    for name in sorted(_find_unassigned(data, names, request)):
        if name not in tier_indices:
            raise _build_role_error(data, name, request, "no tier has it")
        later = {other for other, index in tier_indices.items() if index >= tier_indices[name]}
        if not untiered and later.isdisjoint((*(request.pair or data.variables), *data.targets, request.by)):
            excluded |= later
            continue
        earlier = {other for other, index in tier_indices.items() if index <= tier_indices[name]}
        _check_adjustable(data, name, earlier, request)
        if untiered and not _may_ignore_order(data, model, request, untiered):
            reason = f"it may come after {format_names(untiered)}, which no tier has"
            raise _build_role_error(data, name, request, reason)
        covariates |= earlier
    return covariates, excluded


def _may_ignore_order(data: Dataset, model: Assumptions, request: RoleRequest, untiered: list[str]) -> bool:
    """Whether it is irrelevant that the `untiered` variables may precede a tier that precedes the cause.

    The adjustment sets are the same either way. Only a test of the order could be invalidated.
    """
    if not request.pair or not {request.pair[0], *data.targets}.isdisjoint(untiered):
        return False
    return model.gaussian and model.variances == "unequal" and not model.forbidden and not model.required


def _check_adjustable(data: Dataset, name: str, ancestors: set[str], request: RoleRequest) -> None:
    """`ancestors` holds the column `name` and all its possible ancestors."""
    for role, variable in zip(("cause", "outcome"), request.pair, strict=False):
        if variable in ancestors:
            raise _build_role_error(data, name, request, f"the model lets it come after the {role}, {variable!r}")
    if targets := [target for target in data.targets if target in ancestors]:
        raise _build_role_error(data, name, request, f"the interventions on {format_names(targets)} may change it")


def _build_role_error(data: Dataset, name: str, request: RoleRequest, reason: str) -> PplciError:
    if name == request.by:
        return ModelError(
            f"Subgroups need a column that is known to come before the cause, and {name!r} is not: {reason}. If it "
            "does, list it in covariates (--covariates), or declare that with a graph or tiers."
        )
    explanation = f"It cannot be adjusted for here, as {reason}."
    if name in data.categories:
        return build_category_error(name, data.categories[name], explanation)
    role = "the column of weights" if name == data.weights_name else "the cluster or the time"
    return ModelError(f"{name!r} is {role}, so a model can only have it adjusted for. {explanation}")


def _apply_roles(data: Dataset, covariates: set[str], excluded: set[str], request: RoleRequest) -> Dataset:
    if excluded:
        reason = "this effect does not need them" if request.pair else "a category cannot be a variable or precede one"
        data = select_columns(data, [name for name in data.columns if name not in excluded], reason)
    former_variables = [name for name in data.variables if name in covariates and name != request.by]
    data = add_covariates(data, [name for name in data.columns if name in covariates])
    if former_variables and not request.pair:
        return data.with_note(
            "These may precede a category, so they became covariates with it, and results give no edge or effect of "
            f"theirs: {format_names(former_variables)}."
        )
    return data


def _find_large_early_tiers(data: Dataset, model: Assumptions, request: RoleRequest) -> list[str]:
    """The variables up to the last large tier whose order nothing depends on, if they precede all other variables."""
    max_tier_size = MAX_SEARCHED_TIER_SIZE if request.pair else MAX_REPORTED_TIER_SIZE
    if model.graph is not None or len(data.variables) <= max_tier_size:
        return []
    tiers = [[name for name in tier if name in data.variables] for tier in model.tiers]
    if sum(map(len, tiers)) < len(data.variables) or data.replicates > 1:
        return []
    if model.variances == "equal" or not model.intercept or model.priors.edge_probability != Priors.edge_probability:
        return []
    forbidden_endpoints = (name for edge in model.forbidden for name in edge)
    required_variables = {*request.pair, *data.targets, *model.priors.variable_names, *forbidden_endpoints}
    candidates: list[str] = []
    selected: list[str] = []
    for tier in tiers:
        candidates = candidates + tier
        if any(name in required_variables or model.get_node(name, ()).family is not NORMAL for name in tier):
            break
        if len(data.variables) - len(candidates) < 2 or 8 * len(candidates) * len(data) > MAX_DENSE_BYTES:
            break
        if len(tier) > max_tier_size or len(candidates) > MAX_REPORTED_TIER_SIZE:
            selected = candidates
    return selected


def _note_ignored_declarations(data: Dataset, model: Assumptions) -> Dataset:
    """Covariates have no distribution of their own, and enter every variable's mean linearly."""
    covariates = set(data.covariate_names)
    for name, equation in ((name, as_equation(mechanism)) for name, mechanism in model.mechanisms.items()):
        inputs = equation.names if isinstance(equation.mechanism, Terms) else model.mixed_graph.get_parents(name)
        if name in data.variables and (parents := sorted(covariates.intersection(inputs))):
            raise ModelError(
                f"The mechanism of {name!r} takes {format_names(parents)}, but a covariate or a category cannot "
                "enter a declared mechanism. Take that parent out of the graph and the mechanism, and list it in "
                "covariates."
            )
    names_with_noise = model.noise if isinstance(model.noise, dict) else ()
    forbidden_sources = (source for source, target in model.forbidden if target in data.variables)
    declared = {*model.priors.variable_names, *names_with_noise, *model.mechanisms, *forbidden_sources}
    if ignored := sorted(covariates & declared):
        return data.with_note(
            "Covariates are taken as given, and every variable is adjusted for them. So the noise, mechanisms, priors "
            f"and forbidden edges of these were not used: {format_names(ignored)}."
        )
    return data
