"""Resolve the options that name further variables: the causes of a joint intervention, and mediators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pplci.dataset.dataset import Dataset
from pplci.dataset.selection import find_level
from pplci.errors import DataError, ModelError, PplciError, format_names
from pplci.model.assumptions import Assumptions
from pplci.model.estimand import Contrast, EffectPath, Estimand, parse_number
from pplci.model.families import CATEGORICAL, NORMAL
from pplci.names import clean_name
from pplci.problem.problem import Problem

type Names = str | Sequence[str]


class InterventionOptions(NamedTuple):
    """The parts of a question that make its estimand compound, before they are checked against the data."""

    other_causes: tuple[str, ...] = ()
    mediators: tuple[str, ...] | None = None
    path: EffectPath = EffectPath.TOTAL

    @property
    def is_compound(self) -> bool:
        return bool(self.other_causes) or self.path is not EffectPath.TOTAL

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.other_causes, *(self.mediators or ()))


def parse_intervention_options(
    cause: Names, outcome: object, mediators: Names | None, path: str
) -> tuple[str, InterventionOptions]:
    """Return the first cause, and the other options. Raise `PplciError` if they contradict each other."""
    choices = [each.value for each in EffectPath]
    if path not in choices:
        raise PplciError(f"path must be one of {format_names(choices)}, not {path!r}.")
    causes = _parse_names("cause", cause)
    options = InterventionOptions(
        causes[1:], None if mediators is None else _parse_names("mediators", mediators), EffectPath(path)
    )
    if options.other_causes and (options.mediators or options.path is not EffectPath.TOTAL):
        raise PplciError("mediators and path need one cause. To hold a mediator fixed, list it among the causes.")
    if options.mediators and options.path is EffectPath.TOTAL:
        # The total effect does not depend on the mediators, so their names need no check.
        return causes[0], InterventionOptions()
    names = [causes[0], *options.names, clean_name(outcome)]
    if options.names and (repeated := sorted({name for name in names if names.count(name) > 1})):
        raise PplciError(
            f"The causes, the mediators and the outcome must differ, but {format_names(repeated)} repeats."
        )
    return causes[0], options


def _parse_names(option: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)
    if not names:
        raise PplciError(f"{option} is empty. Name at least one variable.")
    return tuple(map(clean_name, names))


def declare_categorical_causes(data: Dataset, model: Assumptions, causes: Sequence[str]) -> Assumptions:
    """Return `model` with a family for each category among the `causes` of a joint effect, so that it is a node."""
    names = [name for name in causes if name in data.categories and model.get_declared_family(name) is NORMAL]
    if names and (model.graph is None or model.undirected):
        raise ModelError(f"A joint intervention on the category {format_names(names)} needs a known graph.")
    return model.replace_families(dict.fromkeys(names, CATEGORICAL)) if names else model


def apply_intervention_options(
    estimand: Estimand, problem: Problem, pair: tuple[str, str], options: InterventionOptions, contrast: Any
) -> Estimand:
    """Return `estimand` with the `options`. `contrast` is the user's, and is read only for a joint intervention."""
    if not estimand.averages_over_all:
        raise PplciError(f"A joint, direct or indirect effect needs estimand='ate', not {estimand.population.value!r}.")
    data, (cause, outcome) = problem.data, pair
    if options.other_causes:
        causes = [cause, *(_get_variable_name(data, name, "cause") for name in options.other_causes)]
        for name in causes[1:]:
            require_after_covariates(problem, name)
        first, *others = _parse_joint_contrast(data, causes, contrast)
        return replace(estimand, contrast=first, other_causes=tuple(zip(causes[1:], others, strict=True)))
    model = problem.declared or problem.model
    names = options.mediators or _list_intermediate_nodes(model, cause, outcome)
    mediators = tuple(_get_variable_name(data, name, "mediator") for name in names)
    if model.graph is not None and (unconnected := set(mediators) - set(_list_intermediate_nodes(model, *pair))):
        raise ModelError(
            f"No path of the graph leads from {cause!r} through {format_names(sorted(unconnected))} to {outcome!r}. "
            "A mediator must lie on one."
        )
    return replace(estimand, path=options.path, mediators=mediators)


def require_after_covariates(problem: Problem, cause: str) -> None:
    """For a cause that the columns' roles were not assigned for. A tier that is adjusted for must precede it."""
    tiered = {name for tier in (problem.declared or problem.model).tiers for name in tier}
    if cause not in tiered and (adjusted := sorted(tiered.intersection(problem.data.covariate_names))):
        raise ModelError(f"No tier has {cause!r}, so it may precede {format_names(adjusted)}. Put it in a tier.")


def _get_variable_name(data: Dataset, name: str, role: str) -> str:
    if name in data.covariate_names:
        raise ModelError(
            f"{name!r} cannot be a {role}, as it is adjusted for here: it is a covariate or a category, or precedes "
            "one. Take it out of covariates, or declare a graph."
        )
    return data.variables[data.index(name)]


def _list_intermediate_nodes(model: Assumptions, cause: str, outcome: str) -> list[str]:
    """Return the measured nodes of the declared graph that may lie on a directed path from `cause` to `outcome`."""
    if model.graph is None:
        raise PplciError("A direct or indirect effect needs mediators (--mediators), or a graph that shows them.")
    graph = model.mixed_graph
    between = graph.drop_nodes([outcome]).find_descendants([cause]) & graph.drop_nodes([cause]).find_ancestors(
        [outcome]
    )
    if names := [name for name in graph.measured if name in between]:
        return names
    raise ModelError(f"The graph has no measured node between {cause!r} and {outcome!r}, so there is no mediator.")


def _parse_joint_contrast(data: Dataset, causes: Sequence[str], contrast: Any) -> list[Contrast]:
    """Return each cause's reference value and comparison value. Binary causes go from 0 to 1 by default."""
    example = ((0,) * len(causes), (1,) * len(causes))
    if contrast is None and set(causes) <= set(data.binary):
        contrast = example
    option = " ".join(",".join(map(str, setting)) for setting in example)
    error = PplciError(
        f"A joint intervention on {format_names(causes)} needs a contrast of two different settings with one value "
        f"for each cause, such as contrast={example} (--contrast {option})"
        + ("." if contrast is None else f", not {contrast!r}.")
    )
    try:
        reference, comparison = contrast
        by_cause = list(zip(causes, reference, comparison, strict=True))
    except TypeError, ValueError:
        raise error from None
    contrasts = [
        (_parse_value(data, name, first), _parse_value(data, name, second)) for name, first, second in by_cause
    ]
    if isinstance(reference, str) or isinstance(comparison, str) or all(first == second for first, second in contrasts):
        raise error
    return contrasts


def _parse_value(data: Dataset, cause: str, value: object) -> float:
    """Return a value of `cause` as a number. A label's code is accepted too, unless some label is itself a number."""
    number, labels = parse_number(value), list(data.labels.get(cause, ()))
    is_code = number in range(len(labels)) and all(math.isnan(parse_number(label)) for label in labels)
    if labels and not is_code:
        return float(find_level(cause, value, labels))
    if not math.isfinite(number):
        raise DataError(f"A value of {cause!r} in contrast must be a finite number, not {value!r}.")
    return number
