"""Confidence sets for total, joint and natural effects."""

from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from pplci.api.check import defer_check
from pplci.api.complete_cases import pose_on_complete_cases
from pplci.api.model import Model, as_model
from pplci.api.screen import extract_pair_dataset, find_estimand_objection, is_screened, solve_screened_pair
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import PplciError, check_keywords
from pplci.methods.method import Method, build_unconstrained_inversion, invert_test
from pplci.methods.runner import build_callbacks, check_applicable, get_objection, resolve_method
from pplci.model.estimand import ContrastLike, JointContrastLike
from pplci.names import clean_name
from pplci.problem.estimand_checks import complete_estimand
from pplci.problem.interventions import Names, parse_intervention_options
from pplci.problem.question import Question
from pplci.problem.subgroups import Subgroup, iterate_subgroups
from pplci.progress import show_progress, track_progress
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.diagnosis import DeferredCheck
from pplci.results.pairs import SolvedPairs
from pplci.results.subgroups import Subgroups
from pplci.search_limits import SearchLimits


@overload
def effect(
    data: Dataset,
    cause: Names,
    outcome: str,
    model: Model | None = ...,
    *,
    method: str | Method = ...,
    alpha: float = ...,
    random_seed: int = ...,
    contrast: ContrastLike | JointContrastLike | None = ...,
    estimand: str = ...,
    scale: str = ...,
    mediators: Names | None = ...,
    path: str = ...,
    by: None = ...,
    evaluation: ArrayLike | None = ...,
    repeats: int = ...,
) -> ConfidenceSet: ...


@overload
def effect(
    data: Dataset,
    cause: Names,
    outcome: str,
    model: Model | None = ...,
    *,
    method: str | Method = ...,
    alpha: float = ...,
    random_seed: int = ...,
    contrast: ContrastLike | JointContrastLike | None = ...,
    estimand: str = ...,
    scale: str = ...,
    mediators: Names | None = ...,
    path: str = ...,
    by: str,
    evaluation: ArrayLike | None = ...,
    repeats: int = ...,
) -> Subgroups: ...


@check_keywords
def effect(
    data: Dataset,
    cause: Names,
    outcome: str,
    model: Model | None = None,
    *,
    method: str | Method = "auto",
    alpha: float = 0.05,
    random_seed: int = 0,
    contrast: ContrastLike | JointContrastLike | None = None,
    estimand: str = "ate",
    scale: str = "difference",
    mediators: Names | None = None,
    path: str = "total",
    by: str | None = None,
    evaluation: ArrayLike | None = None,
    repeats: int = 1,
) -> ConfidenceSet | Subgroups:
    """A confidence set for the effect of `cause` on `outcome` that allows for uncertainty about the graph.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    cause, outcome
        The names of two variables. The cause may also be a target that was not measured. A list of causes asks for
        the effect of intervening on all of them at once.
    model
        What is assumed. By default the graph is unknown. A bare graph is taken as known.
    method
        "auto" takes the declared graph, the cause's own experiment or "two-stage", whichever applies first,
        and a wider set if the model check fails. Or name one of "experiment", "ancestral", "two-stage",
        "split", "lrt" and "dual", or give a `Method`. The baselines "learn-then-fit" and "bootstrap" have
        no guarantee.
    alpha
        The set misses the truth with at most this probability.
    random_seed
        The seed for anything random that the method does, such as splitting the rows.
    contrast
        Two values (a, b) of the cause. The effect is then E[outcome | do(b)] - E[outcome | do(a)].
        By default it is the average slope: that of raising the cause by 1. A nonlinear model needs a contrast,
        unless the cause has two values. For a category, a and b are labels. A named method with a linear
        model multiplies the slope by b - a, and "auto" assumes no linearity. With several causes, a and b each
        have a value for every cause, as in `((0, 0), (1, 1))`, which is the default for binary causes.
    estimand
        The population over which the effect is averaged: "ate" (all rows), "att" (the treated, whose cause is b),
        "atc" (the controls) or "overlap" (weighted by how likely a row is to be in either arm).
    scale
        How the two means are compared: "difference", "ratio" (for a non-negative outcome) or "odds-ratio" (for one
        in [0, 1]). Another estimand or scale than the default needs a two-valued cause, or a `contrast`.
    mediators
        For a natural effect: one name or several. By default, all nodes between the pair in the declared graph.
    path
        "total", or a natural effect. With the mediators M, "direct" compares Y(b, M(a)) with Y(a, M(a)), and
        "indirect" compares Y(b, M(b)) with Y(b, M(a)).
    by
        A covariate, or a column of few values that the model puts before the cause. Each of its levels gets a set.
    evaluation
        For "split": a boolean mask of the rows to test on, in place of a random choice.
    repeats
        For "split": the number of random splits to combine.

    Returns
    -------
    ConfidenceSet
        Disjoint intervals, with or without the effect of exactly zero.
    Subgroups
        With `by`: a mapping from its levels to such sets.

    Raises
    ------
    DataError
        If `cause` or `outcome` is not a variable, or the model could not have produced the rows.
    ModelError
        If the model does not match the data's variables or interventions.
    NotApplicableError
        If the method does not apply to this model or these rows. The message names those that do.
    BudgetError
        If the search over graphs would pass its limit of time or memory.
    PplciError
        If an option is misspelled or out of range.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.effect(data, "dose", "response", method="lrt")
    95% confidence set for the total effect of dose on response: [0.260, 0.699]
    <BLANKLINE>
    Raising dose raises response.
    ...

    A two-valued cause also has an effect on the treated.

    >>> cohort = pplci.read("examples/cohort.csv", covariates=["sex", "age", "education"], cluster="clinic")
    >>> round(pplci.effect(cohort, "quit", "gain", "quit -> gain", estimand="att").estimate)
    3

    No row intervenes on age, so the data alone leave open whether it comes before the dose.

    >>> 0 in pplci.effect(data, "age", "dose", method="lrt")
    True
    >>> model = pplci.Model(tiers=[["age"], ["dose", "marker", "response"]])
    >>> 0 in pplci.effect(data, "age", "dose", model, method="lrt")
    False
    """
    solver = resolve_method(method, evaluation, repeats)
    data, model = ensure_dataset(data), as_model(model)
    cause, interventions = parse_intervention_options(cause, outcome, mediators, path)
    if not interventions.is_compound and is_screened(data, cause, model, solver):
        if by is None and not needs_pair_dataset(data, cause, solver, contrast, estimand, scale):
            return solve_screened_pair(data, (cause, outcome), solver, alpha, contrast, random_seed)
        data, model = extract_pair_dataset(data, (cause, outcome)), Model(confounding="any")
    pose = bind_pose_options(alpha, random_seed, contrast, estimand, scale, by=by, interventions=interventions)
    if interventions.is_compound:
        question = complete_estimand(pose(data, [(cause, outcome)], model))
    else:
        question = complete_estimand(pose_on_complete_cases(pose, data, (cause, outcome), model, solver, by))
    if by is None:
        return solve(question, solver)[cause, outcome]
    return _solve_subgroups(question, clean_name(by), solver, evaluation)


def bind_pose_options(
    alpha: float, random_seed: int, contrast: Any, estimand: str, scale: str, **options: Any
) -> partial[Question]:
    """`Question.pose`, with the options that the verbs share and any further `options`."""
    options |= {"contrast": contrast, "estimand": estimand, "scale": scale}
    return partial(Question.pose, alpha=alpha, random_seed=random_seed, spare_search=True, **options)


def needs_pair_dataset(data: Dataset, cause: object, method: Method, contrast: Any, estimand: str, scale: str) -> bool:
    """Whether a screened pair must take the general path. The screen refuses a contrast of an unmeasured target."""
    is_defined = contrast is None or clean_name(cause) in data.variables
    return is_defined and find_estimand_objection(method, contrast, estimand, scale) is not None


def solve(
    question: Question,
    method: Method,
    check: DeferredCheck | None = None,
    search_limits: SearchLimits = SearchLimits.FULL,
) -> SolvedPairs:
    """Run `method`. Pass `check` to share it with other answers to the same question.

    `search_limits` apply to this run only, and not to what the result computes later.
    """
    # Created before the search, so that an earlier search's tables are released by then.
    check = check or defer_check(question.problem)
    callbacks = build_callbacks(method)
    with show_progress("Solving"):
        answer = callbacks.run(replace(question, problem=question.problem.replace_search_limits(search_limits)))
        return SolvedPairs(question, method, answer, callbacks, check)


def _solve_subgroups(question: Question, by: str, method: Method, evaluation: ArrayLike | None) -> Subgroups:
    check_applicable(method, question)
    mask = None if evaluation is None else np.asarray(evaluation)
    if mask is not None and mask.shape != (len(question.data),):
        raise PplciError(f"evaluation must be a boolean mask of the {len(question.data)} rows.")
    assert question.data.covariates is not None
    level_count, sets = question.data.covariates.frame[by].nunique(), {}
    for subgroup in track_progress(iterate_subgroups(question, by), "Solving each subgroup", level_count):
        subgroup_method = method if mask is None else resolve_method(method.name, mask[subgroup.row_mask])
        sets[subgroup.level] = _solve_subgroup(subgroup, subgroup_method)
    return Subgroups(by, question, sets)


def _solve_subgroup(subgroup: Subgroup, method: Method) -> ConfidenceSet:
    """A subgroup to which `method` does not apply gets an unbounded set, with the reason."""
    question, reason = subgroup.question, subgroup.unsupported_reason
    if reason is None:
        objection = get_objection(method, question)
        if objection is None:
            return solve(question, method)[question.names(0)]
        reason = f"The method {method.name!r} does not apply to the subgroup: {objection}."
    answer = invert_test(question, build_unconstrained_inversion(question, reason))
    check = DeferredCheck.from_reason(question.problem, "the subgroup's rows were not fitted")
    return SolvedPairs(question, method, answer, build_callbacks(method), check)[question.names(0)]
