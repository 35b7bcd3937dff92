"""Prepare the columns that a model's nodes read, and validate them against the nodes' families."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.dataset.dataset import Dataset
from pplci.dataset.recoding import convert_to_variable, derive_variables, get_categorical
from pplci.dataset.selection import get_column
from pplci.errors import DataError, ModelError, format_names, suggest_name
from pplci.graph.mixed_graph import MixedGraph
from pplci.io.graphs.conversion import as_frozen_networkx
from pplci.io.tables.categorical import format_level
from pplci.io.tables.validation import ConstantColumnMessage
from pplci.model.assumptions import Assumptions
from pplci.model.binding import bind_model
from pplci.model.equations import Equation, as_equation
from pplci.model.families import BINARY, CATEGORICAL, LOWER_BOUND, NORMAL, UPPER_BOUND, Binomial, Censored
from pplci.model.family import Family
from pplci.model.level_families import MAX_LEVELS, Categorical, LevelFamily, Ordinal, parse_increasing_numbers
from pplci.model.links import Support
from pplci.model.node import Node
from pplci.model.terms import Terms
from pplci.names import find_name

_CENSORING_CODES = {"left": -1.0, "none": 0.0, "right": 1.0}
_UNCENSORED_INDICATORS = (("event", 1), ("censored", 0))
_BOOLEAN_LABELS = {"0": 0.0, "no": 0.0, "false": 0.0, "1": 1.0, "yes": 1.0, "true": 1.0}


class LevelOutcomeError(ModelError):
    """The outcome is a function of a variable whose mean only a regression estimates, such as one of its levels."""


class RestrictedOutcome(NamedTuple):
    """An outcome such as "min(months, 36)"."""

    label: str
    name: str
    limit: float
    sign: int
    """1 for the minimum, and -1 for the maximum."""


def parse_restricted_outcome(data: Dataset, model: Assumptions, outcome: str) -> RestrictedOutcome | None:
    """Return None unless `outcome` has that form, for a variable of the declared graph."""
    match = re.fullmatch(r"(min|max)\( *(.+?) *, *([-+]?\d*\.?\d+(?:e[-+]?\d+)?) *\)", outcome)
    if not match or outcome in data.columns or match[2] not in data.variables or match[2] not in (model.graph or ()):
        return None
    return RestrictedOutcome(outcome, match[2], float(match[3]), 1 if match[1] == "min" else -1)


def add_sibling_node(graph: MixedGraph, name: str, sibling: str) -> MixedGraph:
    """Return `graph` with the node `sibling`, which has the parents and the hidden causes of `name`."""
    extended = MixedGraph(dict(graph.nodes), list(graph.edges))
    extended.add_node(sibling)
    for edge in graph.edges:
        if edge.second == name or (edge.first == name and edge.arrow == "<->"):
            extended.add_edge(edge.first if edge.second == name else edge.second, edge.arrow, sibling)
    return extended


def substitute_constant_columns[Model: Assumptions](data: Dataset, model: Model) -> Model:
    """Replace each constant column of trials, censoring bounds or standard errors by its value."""
    errors = data._column_errors.items()
    constants = {name: error.value for name, error in errors if isinstance(error, ConstantColumnMessage)}
    if model.linear or not constants:
        return model
    families, mechanisms, trial_names = {}, dict(model.mechanisms), set()
    for node in model.declared_nodes:
        family = node.family.uncensored
        if isinstance(family, Binomial) and family.trials in constants:
            trial_names.add(str(family.trials))
            family = Binomial(constants[str(family.trials)])
        if isinstance(node.family, Censored):
            options: dict[str, Any] = {key: constants.get(value, value) for key, value in node.family.options.items()}
            # An indicator that censors no row declares nothing.
            options = {key: value for key, value in options.items() if (key, value) not in _UNCENSORED_INDICATORS}
            family = Censored(family, **options) if options else family
        if family != node.family:
            families[node.name] = family
            if isinstance(equation := mechanisms.get(node.name), Equation):
                mechanisms[node.name] = replace(equation, options=())
    standard_errors = {name: constants.get(str(error), error) for name, error in model.measurement_error.items()}
    if not families and standard_errors == model.measurement_error:
        return model
    graph = model.mixed_graph.drop_nodes(trial_names)
    noise = {name: families.get(name, model.get_declared_family(name)) for name in graph.nodes}
    return replace(
        model, graph=as_frozen_networkx(graph), noise=noise, mechanisms=mechanisms, measurement_error=standard_errors
    )


def is_category(data: Dataset, model: Assumptions, name: str) -> bool:
    """Whether `name` has more than two unordered levels, by its column or by its declared family."""
    family = model.get_declared_family(name)
    is_text = name in data.categories or len(data.labels.get(name, ())) > 2
    return isinstance(family, Categorical) or (is_text and not isinstance(family, Ordinal))


def find_unadjustable_categories(data: Dataset, model: Assumptions, pair: Sequence[str]) -> list[str]:
    """The categories of a DAG that cause the outcome and cannot be covariates, as an intervention may change them."""
    if not pair or model.graph is None or model.undirected or model.has_latent_variables:
        return []
    graph = model.mixed_graph
    changed = graph.find_descendants([name for name in (*pair, *data.targets) if name in graph.nodes])
    relevant = changed & graph.find_ancestors(pair)
    return [name for name in graph.nodes if name in relevant - {*pair} and is_category(data, model, name)]


def encode_node_columns(data: Dataset, model: Assumptions, pair: Sequence[str]) -> tuple[Dataset, Assumptions]:
    """Make variables of the categories and covariates that must be nodes. The others keep their roles."""
    if model.has_unknown_edges:
        for name in () if model.linear else (*data.variables, *data.categories):
            family = model.get_declared_family(name)
            if isinstance(family, Ordinal) and (name in data.categories or name in data.labels):
                data = encode_ordinal(data, name, family)
            elif isinstance(family, LevelFamily) and name in data.categories:
                data = convert_to_variable(data, name)
        return data, model
    if mediators := find_unadjustable_categories(data, model, pair) if model.confounding_bound is None else []:
        undeclared = [name for name in mediators if model.get_declared_family(name) is NORMAL]
        model = model.replace_families(dict.fromkeys(undeclared, CATEGORICAL))
    if model.linear:
        return data, model
    data, model = _convert_covariates(data, model)
    assert model.graph is not None
    in_terms = _list_term_names(model)
    has_declarations = bool(model.mechanisms) or any(isinstance(family, LevelFamily) for family in model.families)
    for name in model.mixed_graph.measured:
        family = model.get_declared_family(name)
        if isinstance(family, Ordinal) and (name in data.categories or name in data.labels):
            data = encode_ordinal(data, name, family)
        elif name in data.categories:
            is_inner_node = has_declarations and model.graph.in_degree(name) > 0
            if isinstance(family, LevelFamily) or name in (*in_terms, *pair[:1]) or is_inner_node:
                if (count := len(data.categories[name].categories)) > MAX_LEVELS:
                    raise ModelError(
                        f"{name!r} has {count:,} levels, past the limit of {MAX_LEVELS} for a node. Use a group term "
                        f"such as (1 | {name}), or list it in covariates and leave it out of the graph."
                    )
                data = convert_to_variable(data, name)
    return data, model


def _list_term_names(model: Assumptions) -> set[str]:
    """The variables that a formula's terms or a family's arguments read."""
    names = {name for mechanism in model.mechanisms.values() for name in as_equation(mechanism).names}
    return names | {name for node in model.declared_nodes for name in node.family.parent_arguments.values()}


def _convert_covariates(data: Dataset, model: Assumptions) -> tuple[Dataset, Assumptions]:
    """A covariate that a term reads becomes a variable, with an edge to every variable that it was adjusted for in."""
    graph = model.mixed_graph
    in_terms = [name for name in _list_term_names(model) if name not in (*data.variables, *data.categories)]
    reached = graph.find_descendants([name for name in in_terms if name not in model.latent])
    names = [name for name in graph.measured if name in reached and name not in (*data.variables, *data.categories)]
    covariates = [name for name in names if name in data.covariate_names]
    is_regression = all(isinstance(as_equation(each).mechanism, Terms) for each in model.mechanisms.values())
    if not names or (covariates and not is_regression):
        return data, model
    extended = MixedGraph(graph.nodes, list(graph.edges))
    for child in (name for name in graph.measured if name in (*data.variables, *data.categories)):
        for name in covariates:
            extended.add_edge(name, "->", child)
    for name in names:
        data = convert_to_variable(data, name)
    return data, model.replace_graph(extended)


def convert_imputed_covariates(data: Dataset, model: Assumptions) -> tuple[Dataset, Assumptions]:
    """Each imputed covariate becomes a normal, binary or categorical node, and a parent of all later variables.

    Nothing changes without one DAG of measured variables, or if the covariates or a mechanism have a formula that
    has no term for such a parent.
    """
    names = [name for name in data.covariate_names if name in data.imputed_names]
    if not names or model.graph is None or model.undirected or model.has_latent_variables:
        return data, model
    assert data.covariates is not None
    mechanisms = [as_equation(each).mechanism for each in model.mechanisms.values()]
    if data.covariates.terms.formula or not all(each is None or isinstance(each, Terms) for each in mechanisms):
        return data, model
    graph, families = MixedGraph(dict(model.mixed_graph.nodes), list(model.mixed_graph.edges)), {}
    for name in names:
        graph.add_node(name)
        for child in data.variables:
            graph.add_edge(name, "->", child)
        data = convert_to_variable(data, name)
        values = data.rows.values[0, data.index(name)]
        is_observed = data.context.imputed[name].cell_indices < 0
        is_binary = name in data.labels or np.isin(values[is_observed], (0, 1)).all()
        families[name] = CATEGORICAL if len(data.labels.get(name, ())) > 2 else BINARY if is_binary else NORMAL
    return data, model.replace_graph(graph).replace_families(families)


def encode_ordinal(data: Dataset, name: str, family: Ordinal) -> Dataset:
    """Make a variable of a column of labels. Those that are increasing numbers are their own codes."""
    labels = _get_ordered_labels(data, name, family)
    data = convert_to_variable(data, name, labels)
    numbers = parse_increasing_numbers(labels)
    return (
        derive_variables(data, name, {name: dict(zip(labels, numbers, strict=True))}, keep=False) if numbers else data
    )


def _get_ordered_labels(data: Dataset, name: str, family: Ordinal) -> tuple[str, ...]:
    column = get_categorical(data, name)
    labels = tuple(column.categories)
    if family.labels:
        return family.labels
    if len(labels) > 2 and name in data.categories and not column.ordered and not parse_increasing_numbers(labels):
        raise DataError(
            f"{name!r} is ordinal, but the order of its labels {format_names(labels)} is unknown. Declare "
            "pplci.Ordinal([...]) with them from lowest to highest (levels, in a model file)."
        )
    return labels


def select_outcome_level(
    data: Dataset, model: Assumptions, outcome: str, *, as_indicator: bool
) -> tuple[Dataset, Assumptions]:
    """For an `outcome` such as "choice=bus", add a variable of that name whose mean is the level's probability.

    It is a categorical copy of the node, or with `as_indicator` a 0/1 column. Any other `outcome` changes nothing.
    """
    if not as_indicator and parse_restricted_outcome(data, model, outcome):
        raise LevelOutcomeError(f"{outcome!r} is a restricted mean, which needs no family. Use the method 'auto'.")
    name, _, level = outcome.partition("=")
    name = name.strip()
    family = model.get_declared_family(name)
    is_node = isinstance(family, Categorical) if model.has_unknown_edges else name in (model.graph or ())
    if outcome in data.columns or not is_node or name not in data.columns:
        return data, model
    labels = list(get_categorical(data, name).categories)
    if (index := find_name(format_level(level), labels)) is None:
        raise DataError(f"{name!r} has no level {level!r}. {suggest_name(level, labels)}")
    has_children = not model.has_unknown_edges and bool(model.mixed_graph.get_children(name))
    if not as_indicator and not is_category(data, model, name):
        raise LevelOutcomeError(f"A likelihood gives the effect on one level only if {name!r} is declared categorical.")
    values = {label: float(code == index if as_indicator else code) for code, label in enumerate(labels)}
    data = derive_variables(data, name, {outcome: values}, keep=has_children)
    family = CATEGORICAL.with_levels(labels, are_coded=True).with_outcome_level(labels[index])
    if model.has_unknown_edges:
        families = {other: model.get_declared_family(other) for other in (*data.variables, *data.categories)}
        model = model.replace_variable(name, [outcome])
        return data, replace(model, noise=families | {outcome: family})
    model = model.replace_graph(add_sibling_node(model.mixed_graph, name, outcome))
    if not as_indicator:
        mechanisms = {**model.mechanisms, **({outcome: model.mechanisms[name]} if name in model.mechanisms else {})}
        priors = model.priors._copy_node(name, outcome, keep=has_children)
        model = replace(model.replace_families({outcome: family}), mechanisms=mechanisms, priors=priors)
    return data, model if has_children else model.drop_variables([name])


def bind_nodes(data: Dataset, model: Assumptions) -> Assumptions:
    """Return the model with levels and knots from `data`, or raise `DataError` for a value outside a support."""
    if model.linear:
        return model
    values = data.rows.values.swapaxes(0, 1).reshape(len(data.variables), -1)
    bound = bind_model(model, dict(zip(data.variables, values, strict=True)), data.labels)
    for name in data.variables:
        _check_support(data, bound.get_node(name, bound.graph.pred[name] if bound.graph else ()))
    for name in model.measurement_error:
        if bound.get_declared_family(name).support is not Support.REAL:
            raise ModelError(f"{name!r} is measured with normal error, so its family must be on the whole line.")
    return bound


def _check_support(data: Dataset, node: Node) -> None:
    family, index = node.family, data.index(node.name)
    is_generated = ~data.hard[data.rows.codes, index] | isinstance(family, LevelFamily)
    values = data.rows.values[:, index, is_generated]
    if (is_outside := ~family.contains(values)).any():
        support = format_names(family.labels) if isinstance(family, LevelFamily) else family.support.value
        advice = " For zeros, declare 'hurdle-gamma'." * (family.support is Support.POSITIVE and 0 in values)
        raise DataError(
            f"{node.name!r} is declared {family}, so it must hold {support}, not {values[is_outside][0]:g}.{advice}"
        )
    if isinstance(binomial := family.uncensored, Binomial):
        source = binomial.trials
        trials = data.rows.values[:, data.index(source), is_generated] if isinstance(source, str) else source
        if np.any((values > trials) | (trials % 1 != 0)):
            raise DataError(f"The trials of {node.name!r}, {binomial.trials!r}, must be whole numbers no less than it.")
    bounds = build_censoring_bounds(data, node.name, family)
    for key, exceeds in ((LOWER_BOUND, np.less), (UPPER_BOUND, np.greater)):
        if key in bounds and (is_outside := exceeds(values, bounds[key][is_generated])).any():
            raise DataError(f"{node.name!r} is {family}, but holds {values[is_outside][0]:g}, which is past the bound.")


def build_censoring_bounds(data: Dataset, name: str, family: Family) -> dict[str, Floats]:
    """Return each row's bounds, `(row,)`, under `LOWER_BOUND` and `UPPER_BOUND`. A side without any has no entry."""
    if not isinstance(family, Censored):
        return {}
    options = family.options
    keys = {"lower": LOWER_BOUND, "upper": UPPER_BOUND}
    bounds = {key: get_numbers(data, options[side]) for side, key in keys.items() if side in options}
    for option in {"event", "censored"}.intersection(options):
        sides, values = _read_censoring_sides(data, option, options[option]), data.rows.values[0, data.index(name)]
        for side, key in ((-1, LOWER_BOUND), (1, UPPER_BOUND)):
            if (sides == side).any():
                bounds[key] = np.where(sides == side, values, bounds.get(key, side * np.inf))
    return bounds


def has_censored_rows(data: Dataset, node: Node) -> bool:
    """Whether any value of the node is at one of its bounds."""
    bounds = build_censoring_bounds(data, node.name, node.family)
    return any((data.rows.values[:, data.index(node.name)] == bound).any() for bound in bounds.values())


def _read_censoring_sides(data: Dataset, option: str, name: str) -> Floats:
    """Return `(row,)`: -1 where the value is left-censored, 1 where it is right-censored, and else 0."""
    column = get_categorical(data, name)
    codes = _BOOLEAN_LABELS if option == "event" else {**_BOOLEAN_LABELS, **_CENSORING_CODES, "-1": -1.0}
    if unknown := [label for label in column.categories if label.casefold() not in codes]:
        raise DataError(
            f"{name!r} is the {option} indicator, so it must hold {format_names(codes)}, not {unknown[0]!r}."
        )
    values = np.array([codes[label.casefold()] for label in column.categories])[column.codes]
    return 1 - values if option == "event" else values


def get_numbers(data: Dataset, source: str | float) -> Floats:
    """Return `(row,)`: the numeric column of this name, or this number for every row."""
    column = get_column(data, source) if isinstance(source, str) else np.full(len(data), source)
    if isinstance(column, pd.Categorical):
        raise DataError(f"{source!r} must hold numbers, not labels such as {column[0]!r}.")
    return np.asarray(column, float)


def get_groups(data: Dataset, group: str) -> pd.Categorical:
    """Return the groups of a `GroupTerm.group`: a column's levels, or the combinations of those joined by ":"."""
    if group in data.columns:
        return get_categorical(data, group)
    first, *others = (np.asarray(get_categorical(data, name), object) for name in group.split(":"))
    return pd.Categorical(sum((":" + other for other in others), first))


def is_constant_within(values: Floats, groups: pd.Categorical) -> bool:
    """Whether `values`, `(row,)`, has one value in each group."""
    last = np.empty(len(groups.categories))
    last[groups.codes] = values
    return bool((values == last[groups.codes]).all())
