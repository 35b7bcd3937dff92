"""With missing="drop", pose each pair's question on all the rows that have the columns that its method uses."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from pplci.api.model import Model
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError, NotApplicableError
from pplci.methods.ancestral import Ancestral
from pplci.methods.auto import Auto
from pplci.methods.experiment import ExperimentMethod, has_experiment
from pplci.methods.method import Method
from pplci.model.families import Censored
from pplci.names import clean_name
from pplci.problem import complete_cases
from pplci.problem.node_columns import LevelOutcomeError, parse_restricted_outcome
from pplci.problem.question import Question
from pplci.problem.roles import RoleRequest, expand_model_wildcards
from pplci.problem.undeclared import drop_declarations

type Pair = tuple[str, str]
type Pose = Callable[..., Question]
"""`Question.pose`, with its keyword arguments bound."""


def pose_on_complete_cases(
    pose: Pose, data: Dataset, pair: tuple[object, object], model: Model, method: Method, by: object = None
) -> Question:
    """The question about one `pair`, without the incomplete columns that `method` does not need for it."""
    names = clean_name(pair[0]), clean_name(pair[1])
    return pose_pair_groups(pose, data, [names], model, method, None if by is None else clean_name(by))[0]


def pose_pair_groups(
    pose: Pose, data: Dataset, pairs: list[Pair], model: Model, method: Method, by: str | None = None
) -> list[Question]:
    """One question for each group of `pairs` that need the same incomplete columns, and so have the same rows."""
    if (adapted := _adapt_to_method(pose, data, model, method, pairs)) is not None:
        pose, data, model = adapted
    if not data.incomplete_columns:
        return [pose(data, pairs, model)]
    model = expand_model_wildcards(data, model)
    model.check_names(data.columns)
    groups: dict[frozenset[str], list[Pair]] = {}
    for pair in pairs:
        unused = _find_unused_columns(pose, data, model, method, RoleRequest(pair, by))
        groups.setdefault(frozenset(unused), []).append(pair)
    return [_pose_without(pose, data, group, model, unused) for unused, group in groups.items()]


def pose_adapted(pose: Pose, data: Dataset, pairs: list[Pair] | None, model: Model, method: Method) -> Question | None:
    """The question without the declarations that `method` does not use, or None if it takes the model as it is."""
    adapted = _adapt_to_method(pose, data, model, method, pairs)
    return adapted and adapted[0](adapted[1], pairs, adapted[2])


def _adapt_to_method(
    pose: Pose, data: Dataset, model: Model, method: Method, pairs: list[Pair] | None
) -> tuple[Pose, Dataset, Model] | None:
    """The `pose` that is returned keeps the declared model in its problem, for the model check."""
    if not isinstance(method, Auto | ExperimentMethod):
        return None
    pair = pairs[0] if pairs and len(pairs) == 1 else ()
    outcomes = [outcome for _, outcome in pairs] if pairs else model.names
    if isinstance(method, ExperimentMethod) and any(
        isinstance(model.get_node(name, ()).family, Censored) for name in outcomes
    ):
        raise NotApplicableError(
            "A comparison of censored values is biased. Use the method 'lrt', or a restricted mean."
        )
    plain_data, plain_model = drop_declarations(data, model, pair)
    if plain_model is model:
        return None
    if pair and (restricted := parse_restricted_outcome(data, model, pair[1])):
        pairs = [(pair[0], restricted.name)]
    try:
        declared = pose(data, pairs, model, by=None).problem
    except LevelOutcomeError:
        return pose, plain_data, cast(Model, plain_model)

    def pose_with_declared_view(*arguments: Any) -> Question:
        question = pose(*arguments)
        return replace(question, problem=replace(question.problem, declared_view=declared))

    return pose_with_declared_view, plain_data, cast(Model, plain_model)


def _pose_without(pose: Pose, data: Dataset, pairs: list[Pair], model: Model, unused: frozenset[str]) -> Question:
    reduced_data, reduced_model = complete_cases.drop_unused_columns(data, model, unused)
    return pose(reduced_data, pairs, reduced_model)


def _find_unused_columns(pose: Pose, data: Dataset, model: Model, method: Method, request: RoleRequest) -> set[str]:
    cause, outcome = request.pair
    known_names = data.columns if model.graph is None else model.mixed_graph.measured
    if cause == outcome or cause not in known_names or outcome not in known_names:
        return set()  # `Question.pose` raises the error.
    if model.graph is not None:
        return _find_unused_in_graph(data, model, method, request)
    takes_experiment = isinstance(method, ExperimentMethod) or (
        isinstance(method, Auto) and model.confounding != "none"
    )
    if takes_experiment and cause in data.targets:
        unused = complete_cases.find_unused_by_experiment(data, model, request)
        with suppress(DataError):  # Posing the question again raises it.
            if unused and has_experiment(_pose_without(pose, data, [(cause, outcome)], model, frozenset(unused))).all():
                return unused
    return complete_cases.find_unused_in_tiers(data, model, request)


def _find_unused_in_graph(data: Dataset, model: Model, method: Method, request: RoleRequest) -> set[str]:
    """A likelihood uses every ancestor of the outcome. A regression uses only its own terms."""
    is_projectable = model.linear and model.variances == "unequal" and not model.undirected and not model.mechanisms
    if is_projectable and model.confounding != "any" and isinstance(method, Auto | ExperimentMethod | Ancestral):
        unused = complete_cases.find_unused_by_strategy(data, model, request)
        # Marginalizing a common cause leaves a bidirected edge, which the method "ancestral" refuses.
        if not isinstance(method, Ancestral) or not complete_cases.marginalize_model(model, unused).bidirected:
            return unused
    return complete_cases.find_unused_descendants(data, model, request)
