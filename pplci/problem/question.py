"""The query that a method answers: pairs of variables, an estimand and a significance level, for a `Problem`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.dataset.recoding import get_categorical
from pplci.dataset.selection import encode_two_levels, find_contrast_levels, select_two_levels
from pplci.errors import DataError, ModelError, format_names, require_alpha, require_seed, suggest_name
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import compute_transitive_closure
from pplci.model.assumptions import Assumptions
from pplci.model.equations import as_equation
from pplci.model.estimand import (
    UNIT_CONTRAST,
    Contrast,
    EffectPath,
    Estimand,
    TotalEffect,
    build_estimand,
    parse_number,
    unpack_contrast,
)
from pplci.model.level_families import Categorical, LevelFamily
from pplci.names import clean_name
from pplci.problem.cause_checks import check_causes
from pplci.problem.interventions import (
    InterventionOptions,
    Names,
    apply_intervention_options,
    declare_categorical_causes,
    parse_intervention_options,
    require_after_covariates,
)
from pplci.problem.node_columns import encode_node_columns, is_category, select_outcome_level
from pplci.problem.problem import Problem
from pplci.problem.roles import RoleRequest, expand_model_wildcards, select_model_columns
from pplci.problem.target import AllLevels, Target


class CauseGroup(NamedTuple):
    """The pairs with one cause, which share most of their computation."""

    cause: int
    outcomes: Ints


@dataclass(frozen=True, eq=False)
class Question:
    """The input of a `Method`: an estimand for some pairs of variables, given a model and data.

    pplci makes these and passes them to a method's `objection` and `solve`.

    Attributes
    ----------
    problem
        The model bound to the rows. Its `data` and `model` are attributes here too.
    pairs
        `(pair, 2)`: each cause and outcome, as indices in `data.variables`.
    alpha
        The significance level: the probability with which a set may exclude the true effect.
    random_seed
        The seed for anything random that the method does.
    estimand
        The function of the interventional means to estimate, with its `contrast`.
    all_levels
        If the contrast left out the rows at the cause's other levels: the data with those rows.
    regression_log
        If given, each union over adjustment sets appends its problem, its regressions and their alpha.

    Examples
    --------
    >>> data = pplci.simulate(pplci.Model.load("M2.1"), 100)
    >>> question = pplci.Question.pose(data, [("X1", "X2")], pplci.Model(), alpha=0.1)
    >>> question.names(0), question.alpha
    (('X1', 'X2'), 0.1)
    """

    problem: Problem
    pairs: Ints
    alpha: float = 0.05
    random_seed: int = 0
    estimand: Estimand = TotalEffect()  # noqa: RUF009 (immutable)
    all_levels: AllLevels | None = None
    regression_log: list[tuple[Problem, Callable[[], Iterator[Any]], float]] | None = None

    @classmethod
    def pose(
        cls,
        data: Any,
        pairs: Sequence[tuple[object, object]] | None,
        model: Assumptions,
        *,
        alpha: float = 0.05,
        random_seed: int = 0,
        contrast: Any = None,
        estimand: str = "ate",
        scale: str = "difference",
        by: object = None,
        spare_search: bool = False,
        causes: Sequence[str] | None = None,
        interventions: InterventionOptions = InterventionOptions(),  # noqa: B008 (a tuple)
    ) -> Question:
        """Validate the arguments, and bind the model to the data. `pairs` holds names, and is None for all pairs.

        The column `by` becomes a covariate, and with `spare_search` so may a large early tier. `causes` limits
        the checks on each cause's relation to the other columns to those names. `interventions` needs one pair.
        """
        require_alpha(alpha)
        require_seed(random_seed)
        all_columns = ensure_dataset(data)
        model = expand_model_wildcards(all_columns, model)
        data = select_model_columns(all_columns, model)
        pair_names = [(clean_name(cause), clean_name(outcome)) for cause, outcome in pairs or ()]
        if len(pair_names) == 1 and pair_names[0][1] not in all_columns.columns:
            data, model = select_outcome_level(data, model, pair_names[0][1], as_indicator=False)
            all_columns = data if pair_names[0][1] in data.variables else all_columns
        _check_pair_names(all_columns, model, [*(name for pair in pair_names for name in pair), *interventions.names])
        by_column = None if by is None else clean_name(by)
        if by_column is not None and by_column not in all_columns.columns:
            raise DataError(f"There is no column {by_column!r}. {suggest_name(by_column, all_columns.columns)}")
        if by_column is not None:
            model = _hold_subgroup_fixed(model, by_column)
        request = RoleRequest(by=by_column, adjust_for_early_tiers=spare_search and not interventions.is_compound)
        unselected, labels = data, contrast
        if len(pair_names) == 1:
            [(cause, outcome)] = pair_names
            if interventions.other_causes:
                model = declare_categorical_causes(data, model, (cause, *interventions.other_causes))
            data, model = encode_node_columns(data, model, (cause, outcome))
            _require_numeric_outcome(data, model, outcome)
            unselected = data
            if not interventions.other_causes:
                data, contrast = _encode_labelled_cause(data, cause, contrast)
            data.pair(cause, outcome)  # Raises an error unless these are two variables.
            request = request._replace(pair=(cause, outcome))
        problem, all_levels = Problem.bind(data, model, request), None
        if len(data) < len(unselected):
            coded, is_selected = encode_two_levels(unselected, cause, *labels)
            all_levels = AllLevels(Problem.bind(coded, model, request), is_selected)
        if pairs is None:
            is_numeric = np.array(
                [not is_category(problem.data, problem.model, name) for name in problem.data.variables]
            )
            indices = np.argwhere(~np.eye(problem.variable_count, dtype=bool) & is_numeric & is_numeric[:, None])
        else:
            indices = np.array([problem.data.pair(*pair) for pair in pair_names], int).reshape(-1, 2)
        target = _resolve_estimand(problem, indices, contrast, estimand, scale, interventions)
        problem = check_causes(problem, all_columns, indices, causes)
        for name, _ in target.other_causes:
            problem = check_causes(problem, all_columns, np.array([[problem.data.index(name), indices[0, 1]]]))
        return cls(problem, indices, float(alpha), int(random_seed), target, all_levels)

    def pose_another(
        self, cause: Names, outcome: str, contrast: Any, scale: str, mediators: Names | None, path: str
    ) -> Question:
        """Another query on the same `problem`, in which every column keeps its role. The options are as in `effect`."""
        cause, interventions = parse_intervention_options(cause, outcome, mediators, path)
        if self.selected_on_cause:
            raise DataError(
                f"Only the rows at two levels of {self.names(0)[0]!r} were used. Pose this query on its own."
            )
        pairs = np.array([self.data.pair(cause, outcome)])
        cause, outcome = (self.data.variables[index] for index in pairs[0])
        require_after_covariates(self.problem, cause)
        _require_numeric_outcome(self.data, self.model, outcome)
        if not interventions.other_causes:
            _, contrast = _encode_labelled_cause(self.data, cause, contrast)
        estimand = _resolve_estimand(self.problem, pairs, contrast, "ate", scale, interventions)
        return replace(self, problem=check_causes(self.problem, self.data, pairs), pairs=pairs, estimand=estimand)

    @property
    def data(self) -> Dataset:
        """The observations. In a study they hold many replicates."""
        return self.problem.data

    @property
    def model(self) -> Assumptions:
        """The user's assumptions."""
        return self.problem.model

    @property
    def knowledge(self) -> BackgroundKnowledge:
        """The model's constraints on the graph, as matrices over `data.variables`."""
        return self.problem.knowledge

    @property
    def contrast(self) -> Contrast | None:
        """The two values of the cause to compare, if any. A cause with labels has the values 0 and 1."""
        return self.estimand.contrast

    @property
    def cause_indices(self) -> Ints:
        """`(cause,)`: the first pair's cause, and then the other targets of a joint intervention."""
        return np.array([self.pairs[0, 0], *(self.data.index(name) for name, _ in self.estimand.other_causes)])

    @property
    def mediator_indices(self) -> Ints:
        """`(mediator,)`: those of a natural effect."""
        return np.array([self.data.index(name) for name in self.estimand.mediators], int)

    @property
    def shifts(self) -> Floats:
        """`(variable,)`: the change of each cause, 0 for each mediator, and NaN for the variables that are not set."""
        shifts = np.full(self.problem.variable_count, np.nan)
        shifts[self.mediator_indices] = 0.0
        other_shifts = [comparison - reference for _, (reference, comparison) in self.estimand.other_causes]
        shifts[self.cause_indices] = [self.estimand.slope_factor, *other_shifts]
        return shifts

    def has_path(self, edges: Mask) -> Mask:
        """`(...)`: whether each graph of `edges`, `(..., from, to)`, has a path for the first pair's effect."""
        (cause, outcome), shifts, mediators = self.pairs[0], self.shifts, self.mediator_indices
        if self.estimand.path is EffectPath.INDIRECT:
            closure = compute_transitive_closure(edges)
            return (closure[..., cause, mediators] & closure[..., mediators, outcome]).any(axis=-1)
        closure = compute_transitive_closure(edges & np.isnan(shifts))
        return closure[..., np.nan_to_num(shifts) != 0, outcome].any(axis=-1)

    @property
    def may_have_effect(self) -> Mask:
        """`(pair,)`: `find_possible_effects` for each pair."""
        return self.find_possible_effects(*self.pairs.T)

    def find_possible_effects(self, causes: int | Ints, outcomes: Ints) -> Mask:
        """Whether the model allows a path to each outcome from its cause, or from any cause of a joint intervention."""
        is_ancestor = self.knowledge.possible_ancestor_matrix
        if self.estimand.is_joint:
            return is_ancestor[self.cause_indices][:, outcomes].any(axis=0)
        return is_ancestor[causes, outcomes]

    @property
    def selected_on_cause(self) -> bool:
        """Whether the rows at the cause's other levels were left out."""
        return self.all_levels is not None

    @property
    def target(self) -> Target:
        """The estimand, with the rows that only define its population."""
        return Target(self.estimand, self.all_levels)

    @property
    def contrast_length(self) -> float:
        """The factor that scales a method's answer to the estimand. In a linear model, the answer is a slope."""
        return self.estimand.slope_factor if self.model.linear else 1.0

    @cached_property
    def by_cause(self) -> list[CauseGroup]:
        """Each cause, with its outcomes."""
        causes, outcomes = self.pairs.T
        return [CauseGroup(cause, outcomes[causes == cause]) for cause in dict.fromkeys(causes.tolist())]

    def names(self, pair: int) -> tuple[str, str]:
        """The cause and the outcome of the pair with this index."""
        cause, outcome = self.pairs[pair]
        return self.data.variables[cause], self.data.variables[outcome]

    def levels(self, pair: int) -> tuple[str, str] | None:
        """The labels of the cause that the pair with this index compares, if it has labels."""
        return self.estimand.get_contrast_labels(self.data.labels.get(self.names(pair)[0]))

    def about(self, pairs: Ints) -> Question:
        """This question about the pairs with these indices."""
        return replace(self, pairs=self.pairs[pairs])

    def only(self, pairs: int | slice) -> Question:
        """This question about some of its pairs, without the cached search results."""
        return replace(self, problem=self.problem.copy_without_cache(), pairs=self.pairs[pairs].reshape(-1, 2))


def _resolve_estimand(
    problem: Problem, pairs: Ints, contrast: Any, population: str, scale: str, interventions: InterventionOptions
) -> Estimand:
    causes = [problem.data.variables[cause] for cause in pairs[:, 0]]
    single_contrast = None if interventions.other_causes else contrast
    estimand = build_estimand(problem.model, causes, single_contrast, population, scale)
    if interventions.is_compound:
        pair = causes[0], problem.data.variables[pairs[0, 1]]
        estimand = apply_intervention_options(estimand, problem, pair, interventions, contrast)
    for name, values in (*dict.fromkeys(causes, estimand.contrast).items(), *estimand.other_causes):
        _check_contrast_levels(problem.model, name, values)
    return estimand


def _check_pair_names(data: Dataset, model: Assumptions, names: list[str]) -> None:
    for name in names:
        if name in model.latent:
            raise ModelError(f"The graph marks {name!r} as latent, so it can be neither the cause nor the outcome.")
        if name not in data.columns or (name in data.context.columns and name not in data.categories):
            data.index(name)  # Raises the error that explains why `name` is not a variable.
        if model.graph is not None and name not in model.graph:
            raise ModelError(f"The graph has no node {name!r}. Add it, with its edges.")


def _hold_subgroup_fixed(model: Assumptions, by: str) -> Assumptions:
    """Each subgroup is fitted alone, so its terms need no factor of `by`."""
    equations = {name: as_equation(mechanism) for name, mechanism in model.mechanisms.items()}
    changed = {name: equation.hold_fixed(by) for name, equation in equations.items() if by in equation.names}
    return replace(model, mechanisms={**model.mechanisms, **changed}) if changed else model


def _require_numeric_outcome(data: Dataset, model: Assumptions, outcome: str) -> None:
    family = model.get_declared_family(outcome)
    is_node = model.graph is not None or isinstance(family, Categorical)
    if not is_node or not is_category(data, model, outcome) or getattr(family, "outcome_level", None):
        return
    if len(labels := list(get_categorical(data, outcome).categories)) > 2:
        raise DataError(
            f"{outcome!r} is a category with the levels {format_names(labels)}, so it has no mean. Name one level as "
            f"the outcome, as in '{outcome}={labels[1]}', for the effect on its probability. If the levels are "
            "ordered, declare the noise 'ordinal'."
        )


def _check_contrast_levels(model: Assumptions, cause: str, contrast: Contrast | None) -> None:
    family = model.get_declared_family(cause)
    if not isinstance(family, LevelFamily):
        return
    if contrast is None and isinstance(family, Categorical) and len(family.labels) > 2:
        raise DataError(f"{cause!r} is a category, so give two of its levels, as in contrast={family.labels[:2]!r}.")
    if contrast is not None and not family.contains(np.array(contrast)).all():
        raise DataError(f"A contrast of {cause!r} takes two of its levels, {format_names(family.labels)}.")


def _encode_labelled_cause(data: Dataset, cause: str, contrast: Any) -> tuple[Dataset, Any]:
    """Return a dataset in which `cause` is numeric, and `contrast` in those numbers."""
    if contrast is None or (cause not in data.categories and cause not in data.labels):
        return data, contrast
    first, second = unpack_contrast(contrast)
    if cause in data.categories:
        return _select_contrast_rows(data, cause, first, second), UNIT_CONTRAST
    labels = data.labels[cause]
    # The codes are accepted too, unless a label is itself a number.
    has_numeric_label = not all(math.isnan(parse_number(label)) for label in labels)
    if {parse_number(first), parse_number(second)} <= {*range(len(labels))} and not has_numeric_label:
        return data, contrast
    return data, find_contrast_levels(cause, list(labels), first, second)


def _select_contrast_rows(data: Dataset, cause: str, first: object, second: object) -> Dataset:
    selected = select_two_levels(data, cause, first, second)
    selected.require_variation()
    return selected
