"""The data and the model for a method that needs no likelihood, so that it is valid if a family or a term is wrong.

The graph remains. Categories become covariates or indicators, and groups become fixed effects or the cluster.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pplci.data.context import NamedColumn
from pplci.dataset.dataset import Dataset
from pplci.dataset.recoding import convert_to_category, derive_variables, get_categorical
from pplci.dataset.selection import add_covariates, select_columns
from pplci.errors import NotApplicableError, format_names
from pplci.graph.mixed_graph import MixedGraph
from pplci.model.assumptions import Assumptions
from pplci.model.binding import list_category_factors
from pplci.model.families import NORMAL
from pplci.model.level_families import Categorical, Ordinal
from pplci.model.node import GroupTerm
from pplci.problem.node_columns import (
    encode_ordinal,
    find_unadjustable_categories,
    get_groups,
    has_censored_rows,
    is_category,
    is_constant_within,
    parse_restricted_outcome,
    select_outcome_level,
    substitute_constant_columns,
)
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature
from pplci.problem.restricted_mean import add_restricted_outcome
from pplci.problem.roles import expand_model_wildcards, select_model_columns

_NOTE = "This method uses the graph, but not the declared families and terms. The method 'lrt' and the posterior do."
_FAMILIES_NOTE = (
    "This method does not use the declared families, so it takes no direction from their form. The method 'split' "
    "and the posterior do."
)


def drop_declarations(data: Dataset, model: Assumptions, pair: Sequence[str] = ()) -> tuple[Dataset, Assumptions]:
    """`pair` is the cause and the outcome, or empty for all pairs.

    Both arguments are returned unchanged if `Problem.as_linear_gaussian` suffices, or if the cause or the outcome is
    censored, so that only a family identifies the effect.
    """
    if model.has_unknown_edges:
        return (data, model) if model.linear else _drop_families(data, model, pair)
    if not _needs_conversion(data, model, pair):
        return data, model
    declared, model = model, substitute_constant_columns(data, model)
    assert model.graph is not None
    selected, graph = select_model_columns(data, model), model.mixed_graph
    censored = {node.name for node in model.declared_nodes if has_censored_rows(selected, node)}
    if pair and (restricted := parse_restricted_outcome(selected, model, pair[1])):
        selected, graph = add_restricted_outcome(selected, model, pair[0], restricted)
        censored.add(restricted.name)
    relevant = graph.find_ancestors([name for name in pair if name in graph.nodes] if pair else graph.nodes)
    mismeasured = relevant.intersection(model.measurement_error).difference(pair[1:])
    # A variable whose true values are unknown is latent, which the cause or a target cannot be.
    required = {*pair, *data.targets} if pair else relevant
    if names := sorted(mismeasured & required):
        raise NotApplicableError(
            f"A regression on {format_names(names)} is biased by the measurement error, so the effect needs a "
            "model of the true values. Use the method 'lrt', or posterior."
        )
    if censored & relevant & required:
        return data, declared
    data, is_declared = selected, not model.linear
    plain: Assumptions = replace(model, noise=NORMAL, mechanisms={}, measurement_error={}).replace_graph(graph)
    if pair:
        data, plain = select_outcome_level(data, plain, pair[1], as_indicator=True)
    for name in plain.mixed_graph.measured:
        if name in (*data.categories, *data.labels) and isinstance(family := model.get_declared_family(name), Ordinal):
            data = _convert_ordinal_to_codes(data, name, family, pair)
        elif name in data.variables and name not in pair[:1] and _has_coded_levels(data, model, name):
            data = convert_to_category(data, name)
    for name in find_unadjustable_categories(data, plain, pair):
        data, plain = _split_into_indicators(data, plain, name)
    if pair and pair[0] in data.variables and _has_coded_levels(data, model, pair[0]):
        data = convert_to_category(data, pair[0])
    adjusted_pair = (pair[0], restricted.name) if pair and restricted else pair
    data = _assign_groups(add_covariates(data, _list_exogenous_adjusters(data, model, adjusted_pair)), model, pair)
    data = data.with_note(_NOTE) if is_declared else data
    return _hide_variables(data, plain, sorted(mismeasured | (censored & relevant)), sorted(censored - relevant))


def _drop_families(data: Dataset, model: Assumptions, pair: Sequence[str]) -> tuple[Dataset, Assumptions]:
    """For an unknown graph. The form of the families could identify the order, and must not be evidence on it."""
    model = expand_model_wildcards(data, model)
    model.check_names(data.columns)
    plain = replace(model, noise=NORMAL)
    for name in (name for name in (*data.variables, *data.categories) if model.graph is None or name in model.graph):
        family = model.get_declared_family(name)
        if isinstance(family, Ordinal) and name in (*data.categories, *data.labels):
            data = _convert_ordinal_to_codes(data, name, family, pair)
        elif isinstance(family, Categorical) and pair and name not in pair:
            outcome, _, level = pair[1].partition("=")
            data, plain = _split_into_indicators(data, plain, name, level if outcome.strip() == name else None)
        elif name in data.variables and _has_coded_levels(data, model, name):
            data = convert_to_category(data, name)
    return data.with_note(_FAMILIES_NOTE), plain


def _convert_ordinal_to_codes(data: Dataset, name: str, family: Ordinal, pair: Sequence[str]) -> Dataset:
    data = encode_ordinal(data, name, family)
    if name in pair[:1] or len(data.labels.get(name, ())) <= 2:
        return data
    # Without its labels it is a number, and not a category.
    return data._derive(context=data.context.drop_columns([name]))


def _hide_variables(
    data: Dataset, model: Assumptions, inexact: list[str], irrelevant: list[str]
) -> tuple[Dataset, Assumptions]:
    """Mark the `inexact` variables as latent, and drop the `irrelevant` ones that have no child."""
    graph = model.mixed_graph
    if dropped := [name for name in irrelevant if not list(graph.get_children(name)) and name not in data.targets]:
        data = select_columns(data, [name for name in data.columns if name not in dropped], "")._derive(
            notes=data.notes
        )
        model = model.drop_variables(dropped)
    if not inexact:
        return data, model
    graph = MixedGraph(dict(model.mixed_graph.nodes), list(model.mixed_graph.edges))
    for name in inexact:
        graph.nodes[name] = {**graph.nodes[name], "latent": True}
    note = f"{format_names(inexact)} counts as latent, as only the method 'lrt' and the posterior model true values."
    return data.with_note(note), model.replace_graph(graph)


def require_numeric_regression(question: Question) -> None:
    """Raise `NotApplicableError` if the question has declarations that only `drop_declarations` can drop safely."""
    unsafe = ProblemFeature.GROUP_TERMS | ProblemFeature.MEASUREMENT_ERROR
    has_codes = any(is_category(question.data, question.model, name) for name in question.data.variables)
    if question.problem.features & unsafe or has_codes:
        raise NotApplicableError(
            "Here the default method cannot allow for group terms, categorical nodes or measurement error. "
            f"Use the method 'lrt'{'' if question.estimand.is_compound else ', or call effect for one pair'}."
        )


def _needs_conversion(data: Dataset, model: Assumptions, pair: Sequence[str]) -> bool:
    assert model.graph is not None
    if pair and pair[0] not in model.graph:
        return False
    if pair and pair[1] not in model.graph:
        return pair[1].partition("=")[0].strip() in model.graph or bool(parse_restricted_outcome(data, model, pair[1]))
    if data.categories and find_unadjustable_categories(data, model, pair):
        return True
    if _list_exogenous_adjusters(data, model, pair):
        return True
    if model.linear:
        return False
    return not model.has_plain_nodes or (bool(pair) and pair[0] in data.categories and not model.mechanisms)


def _list_exogenous_adjusters(data: Dataset, model: Assumptions, pair: Sequence[str]) -> list[str]:
    """The exogenous roots that reach the outcome other than through the cause. As covariates they may be dependent."""
    if (
        not pair
        or len(model.exogenous) < 2
        or data.replicates > 1
        or model.variances != "unequal"
        or not model.intercept
    ):
        return []
    outcome = pair[1] if pair[1] in model.mixed_graph.nodes else pair[1].partition("=")[0].strip()
    ancestors = model.mixed_graph.drop_nodes([pair[0]]).find_ancestors([outcome]) if outcome != pair[0] else set()
    return [
        name
        for name in model.exogenous
        if name in ancestors - {outcome, *data.targets, *model.inexact_names} and name in data.variables
    ]


def _has_coded_levels(data: Dataset, model: Assumptions, name: str) -> bool:
    """Whether the numbers of the variable `name` are codes of more than two unordered levels."""
    if (model.graph is not None and name not in model.names) or data.replicates > 1:
        return False
    is_declared = is_category(data, model, name) or (
        name in list_category_factors(model) and model.get_declared_family(name) is NORMAL
    )
    return is_declared and len(np.unique(data.rows.values[0, data.index(name)])) > 2


def _split_into_indicators(
    data: Dataset, model: Assumptions, name: str, outcome_level: str | None = None
) -> tuple[Dataset, Assumptions]:
    """Each level but a reference gets a variable "name=level". The reference is not `outcome_level`."""
    labels = list(get_categorical(data, name).categories)
    levels = labels[:-1] if outcome_level == labels[0] else labels[1:]
    value_maps = {f"{name}={level}": {label: float(label == level) for label in labels} for level in levels}
    return derive_variables(data, name, value_maps, keep=False), model.replace_variable(name, list(value_maps))


def _assign_groups(data: Dataset, model: Assumptions, pair: Sequence[str]) -> Dataset:
    """A group within which the cause varies is adjusted for, as its effects may confound.

    One group becomes the cluster, unless one is declared, or fixed effects remove all the dependence.
    """
    terms: list[GroupTerm] = [term for node in model.declared_nodes for term in node.group_terms]
    if not terms:
        return data
    groups = {term.group: get_groups(data, term.group) for term in terms}
    names = [name for name in (pair[:1] or data.variables) if name in (*data.variables, *data.categories)]
    causes = [
        data.rows.values[0, data.index(name)] if name in data.variables else data.categories[name].codes
        for name in names
    ]
    adjusted = {
        name: column
        for name, column in groups.items()
        if name not in (*model.names, *data.covariate_names)
        and not any(is_constant_within(cause, column) for cause in causes)
    }
    context = data.context.add_covariates(adjusted) if adjusted and data.replicates == 1 else data.context
    fixed = context.covariates.names if context.covariates else ()
    dependent = {
        term.group
        for node in model.declared_nodes
        for term in node.group_terms
        if term.group not in fixed or term.terms.terms or term.target != "mean" or not node.family.additive
    }
    if dependent and context.cluster is None:
        name = min(sorted(dependent), key=lambda group: (group in fixed, len(groups[group].categories)))
        context = replace(context, cluster=NamedColumn(name, groups[name]))
    for name in sorted(set(groups).difference(fixed, model.names)):
        assert context.cluster is not None
        if not is_constant_within(context.cluster.values.codes, groups[name]):
            raise NotApplicableError(
                f"The groups of {name!r} cross the cluster {context.cluster.name!r}, and the cause is constant within "
                "them, so no regression allows for both. Use the method 'lrt', or posterior."
            )
    return data._derive(context=context)
