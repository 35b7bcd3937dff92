"""Confidence sets for many pairs at once."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pplci.api.check import defer_check
from pplci.api.complete_cases import Pose, pose_adapted, pose_pair_groups
from pplci.api.effect import bind_pose_options, solve
from pplci.api.model import Model, as_model
from pplci.api.screen import find_estimand_objection, select_screened_causes, solve_screen
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import DataError, PplciError, check_keywords, format_names, require_alpha
from pplci.io.tables.options import Names
from pplci.methods.method import Method
from pplci.methods.runner import resolve_method
from pplci.model.estimand import parse_estimand
from pplci.names import NameIndex, as_names
from pplci.problem.estimand_checks import complete_estimand
from pplci.problem.question import Question
from pplci.results.effects import Effects
from pplci.results.merged_pairs import MergedPairs
from pplci.results.pairs import SolvedPairs
from pplci.results.screen_effects import ScreenEffects

_TARGETS_ONLY = "The causes are the screen's targets. To ask about a variable without an experiment, name it in causes."


@check_keywords
def effects(
    data: Dataset,
    model: Model | None = None,
    *,
    causes: Names | None = None,
    outcomes: Names | None = None,
    simultaneous: bool = False,
    method: str | Method = "auto",
    alpha: float = 0.05,
    random_seed: int = 0,
    contrast: tuple[float, float] | None = None,
    estimand: str = "ate",
    scale: str = "difference",
    evaluation: ArrayLike | None = None,
    repeats: int = 1,
) -> Effects:
    """`effect` for every ordered pair of variables, or for some: from one search, or from one pass over a screen.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    model
        What is assumed. By default the graph is unknown. A bare graph is taken as known.
    causes
        Variables, or targets that were not measured. By default a screen's targets, and otherwise all variables.
    outcomes
        By default, all variables.
    simultaneous
        Whether all the sets must hold at once. Each is then made at `alpha` over the number of pairs.
    method, random_seed, evaluation, repeats
        As for `effect`.
    alpha
        Each set misses its truth with at most this probability or, if they are `simultaneous`, any of them does.
    contrast
        As for `effect`. The same two values serve for every cause.
    estimand, scale
        As for `effect`. They must suit every pair, so name the `causes` and `outcomes` that they apply to.

    Returns
    -------
    Effects
        A mapping from `(cause, outcome)` to its `ConfidenceSet`. Categories and covariates are in no pair.
        For a screen it is a `ScreenEffects`.

    Raises
    ------
    DataError, ModelError, NotApplicableError, BudgetError, PplciError
        As for `effect`.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> results = pplci.effects(data, method="lrt")
    >>> len(results)
    12
    >>> results["dose", "response"].text, results["response", "dose"].text
    ('[0.260, 0.699]', '{0}')
    """
    require_alpha(alpha)
    if not isinstance(simultaneous, bool | np.bool_):
        raise PplciError(f"simultaneous must be True or False, not {simultaneous!r}.")
    data, model, solver = ensure_dataset(data), as_model(model), resolve_method(method, evaluation, repeats)
    cause_names = None if causes is None else _resolve_names(data, causes, "causes")
    outcome_names = None if outcomes is None else _resolve_names(data, outcomes, "outcomes")
    notes = []
    if cause_names is None and data.is_screen and data.targets and model.graph is None:
        cause_names = [name for name in data.targets if name not in data.categories]
        notes += [] if set(cause_names).issuperset(data.variables) else [_TARGETS_ONLY]
    screened_causes = select_screened_causes(data, cause_names or data.variables, model, solver)
    parse_estimand(estimand, scale)
    if not data.is_screen and find_estimand_objection(solver, contrast, estimand, scale):
        screened_causes = [name for name in screened_causes if name not in data.variables]

    # All other pairs need the model.
    pose = bind_pose_options(alpha, random_seed, contrast, estimand, scale, causes=cause_names)
    question = None
    if len(screened_causes) < len(cause_names or data.variables):
        question = pose_adapted(pose, data, None, model, solver) or pose(data, None, model)
        other_causes = cause_names and sorted(set(cause_names).difference(screened_causes))
        question = complete_estimand(_select_pairs(question, other_causes, outcome_names))
    all_outcomes = outcome_names or list(data.variables)
    screened_count = len(screened_causes) * len(all_outcomes) - len(set(screened_causes).intersection(all_outcomes))
    pair_count = screened_count + (len(question.pairs) if question else 0)
    if not pair_count:
        raise DataError("There is no pair of different variables among these causes and outcomes.")

    familywise_alpha = float(alpha) if simultaneous else None
    pair_alpha = float(alpha) / pair_count if simultaneous else float(alpha)
    modelled = None
    if question and len(question.pairs):
        solved = _solve_on_available_rows(pose, data, model, replace(question, alpha=pair_alpha), solver)
        if not screened_count:
            return Effects(solved, tuple(notes), familywise_alpha)
        modelled = Effects(solved, (), familywise_alpha)
    notes += _describe_omitted_columns(data) if outcomes is None else []
    screen = solve_screen(
        data, screened_causes, outcome_names, solver, pair_alpha, contrast, random_seed, estimand, scale
    )
    return ScreenEffects(screen, modelled, tuple(notes), familywise_alpha)


def _solve_on_available_rows(
    pose: Pose, data: Dataset, model: Model, question: Question, method: Method
) -> SolvedPairs | MergedPairs:
    """`question` has the complete cases. As in `effect`, a pair also gets the rows that lack only unused columns."""
    if not data.incomplete_columns:
        return solve(question, method)
    groups = pose_pair_groups(pose, data, list(map(question.names, range(len(question.pairs)))), model, method)
    if all(
        group.data.variables == question.data.variables and len(group.data) == len(question.data) for group in groups
    ):
        return solve(question, method)
    parts = [solve(replace(group, alpha=question.alpha, estimand=question.estimand), method) for group in groups]
    return MergedPairs(question, defer_check(question.problem), parts)


def _resolve_names(data: Dataset, names: Names, option: str) -> list[str]:
    """The distinct `names`, which must be variables or, for the option "causes", targets."""
    known_names = NameIndex((*data.variables, *(data.targets if option == "causes" else ())))
    distinct_names = list(dict.fromkeys(as_names(names)))
    if not distinct_names:
        raise DataError(f"{option} is empty. Name at least one, or leave the option out.")
    for name in distinct_names:
        if name not in known_names:
            data.index(name)  # Raises the error, with a suggestion.
    return distinct_names


def _select_pairs(question: Question, causes: list[str] | None, outcomes: list[str] | None) -> Question:
    """None selects all. A name to which the model has given another role is an error."""
    is_selected = np.ones(len(question.pairs), bool)
    for indices, names in zip(question.pairs.T, (causes, outcomes), strict=True):
        if names is not None:
            is_selected &= np.isin(indices, [question.data.index(name) for name in names])
    return question.about(np.flatnonzero(is_selected))


def _describe_omitted_columns(data: Dataset) -> list[str]:
    """A screened pair needs no other column, so an invalid or categorical one is only omitted from the outcomes."""
    notes = [f"Columns left out, as they hold labels: {format_names(data.categories)}."] if data.categories else []
    try:
        data.require_all_usable()
    except DataError as error:
        invalid = [name for name in data.columns if name not in data.variables and name not in data.context.columns]
        notes.append(f"Columns left out, as they are invalid: {format_names(invalid)}. The first: {error}")
    return notes
