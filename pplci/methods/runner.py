"""The built-in methods by name, the one function that runs any method, and the callbacks that results are given."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from pplci.answers.answer import Answer
from pplci.answers.assumptions import SolvedPair, get_model_assumptions, list_design_assumptions
from pplci.answers.diagnostics import PairDiagnostics, Robustness, Strategy, StrategyKind
from pplci.answers.outcome_range import apply_outcome_range
from pplci.answers.provenance import ASYMPTOTIC, NO_GUARANTEE, MethodCallbacks, Provenance
from pplci.arrays import Floats
from pplci.dataset.serialization import DatasetWithoutRows
from pplci.errors import BudgetError, NotApplicableError, PplciError, suggest_name
from pplci.estimators.sensitivity import ConfounderStrength, find_strongest_confounder
from pplci.methods.ancestral import Ancestral
from pplci.methods.auto import Auto, get_route_rule
from pplci.methods.baselines import Bootstrap, LearnThenFit
from pplci.methods.experiment import ExperimentMethod
from pplci.methods.likelihood_ratio import DualLikelihoodRatio, LikelihoodRatio, SplitLikelihoodRatio
from pplci.methods.method import BuiltInMethod, Method
from pplci.methods.two_stage import TwoStage
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.search_limits import SearchBudgetError
from pplci.value_set import ValueSet

_BUILT_IN_METHODS = (
    Auto(),
    ExperimentMethod(),
    Ancestral(),
    TwoStage(),
    SplitLikelihoodRatio(),
    LikelihoodRatio(),
    DualLikelihoodRatio(),
    LearnThenFit(),
    Bootstrap(),
)
"""The default, and then from the fewest assumptions to the most."""
METHODS: dict[str, Method] = {method.name: method for method in _BUILT_IN_METHODS}

MIN_PVALUE = 1e-12
"""Below this level, 1 - alpha has too few digits for some critical values."""
_LOWER_BRACKET_LEVELS = (1e-4, MIN_PVALUE)
_UPPER_BRACKET_LEVELS = (0.999,)
_Z_TOLERANCE = 1e-6
"""In standard normal units, which gives a p-value five digits."""


def resolve_method(method: str | Method, evaluation: ArrayLike | None = None, repeats: int = 1) -> Method:
    """The method that the user's options name."""
    if isinstance(method, str) and method not in METHODS:
        raise PplciError(f"There is no method {method!r}. {suggest_name(method, METHODS)}")
    if not isinstance(method, str | Method):
        raise PplciError(f"method must be a name or a pplci.Method, not {method!r}.")
    if evaluation is not None or repeats != 1:
        if method != SplitLikelihoodRatio.name:
            raise PplciError("evaluation and repeats belong to method 'split'.")
        return SplitLikelihoodRatio(evaluation, repeats)
    return METHODS[method] if isinstance(method, str) else method


def get_objection(method: Method, question: Question) -> str | None:
    """Why `method` does not apply to the problem or to the estimand, or None."""
    return method.objection(question) or _get_estimand_objection(method, question)


def _solves_estimand(method: Method, question: Question) -> bool:
    return isinstance(method, BuiltInMethod) and method.solves_estimand(question)


def _get_estimand_objection(method: Method, question: Question) -> str | None:
    estimand, model = question.estimand, question.model
    if estimand.is_default or _solves_estimand(method, question):
        return None
    options = estimand.format_options()
    if not isinstance(method, LikelihoodRatio | SplitLikelihoodRatio):
        return f"it gives only a difference in the whole population, and not {options}"
    if not estimand.averages_over_all:
        return f"a likelihood averages over all rows, so it cannot give estimand={estimand.population.value!r}"
    # The g-formula omits the mean of additive noise, which cancels only in a difference.
    outcomes = {question.data.variables[outcome] for outcome in question.pairs[:, 1]}
    if not any(model.get_node(outcome, ()).family.additive for outcome in outcomes):
        return None
    return f"for {options} a likelihood needs a graph, and binary, count or positive noise (--noise) for the outcome"


def _get_answer_factor(method: Method, question: Question) -> float:
    """The factor that converts `method`'s answer to the estimand."""
    return 1.0 if _solves_estimand(method, question) else question.contrast_length


def check_applicable(method: Method, question: Question) -> None:
    if reason := get_objection(method, question):
        valid_methods = [each for each in METHODS.values() if each.guarantee != NO_GUARANTEE]
        names = [repr(each.name) for each in valid_methods if not get_objection(each, question)]
        advice = f"Use method {' or '.join(names)}." if names else "No other method does."
        raise NotApplicableError(f"The method {method.name!r} does not apply: {reason}. {advice}")


def run_method(method: Method, question: Question) -> Answer:
    """Check that `method` applies, solve, and scale the sets to the contrast."""
    check_applicable(method, question)
    try:
        answer = method.solve(question)
    except SearchBudgetError as error:
        if isinstance(method, Auto | Ancestral):
            raise
        raise BudgetError(f"{error} The default method, 'auto', needs no exact search.") from error
    if _solves_estimand(method, question):
        return apply_outcome_range(question, answer)
    return answer.scaled(question.contrast_length)


def build_callbacks(method: Method) -> MethodCallbacks:
    """What a result of `method` may compute on demand."""
    return MethodCallbacks(
        run=partial(run_method, method),
        describe=partial(_describe_pair, method),
        compute_pvalue=partial(compute_pvalue, method),
        compute_profile=partial(_compute_profile, method) if hasattr(method, "profile") else None,
        run_with_confounding=partial(_run_with_confounding, method),
        find_strongest_adjuster=_find_strongest_adjuster,
    )


def _compute_profile(method: Any, question: Question, values: Floats) -> Floats:
    return method.profile(question, values / _get_answer_factor(method, question))


def _describe_pair(
    method: Method, question: Question, diagnostics: PairDiagnostics, guarantee: str | None, has_interval: bool
) -> Provenance:
    """`question` is about one pair, and `guarantee` is that of the whole answer, if it has its own."""
    route, reason = method.name, None
    if diagnostics.route is not None:
        rule = get_route_rule(diagnostics.route, question)
        route, reason = diagnostics.route.title, rule.format_reason(question)
        assumptions = rule.methods[-1].get_assumptions(question.problem)
    elif isinstance(method, BuiltInMethod):
        assumptions = method.get_assumptions(question.problem)
    else:
        assumptions = get_model_assumptions(question.model)._replace(summary="")

    strategy = None
    if assumptions.regression_route == "graph" and (question.model.linear or diagnostics.strategy):
        strategy = diagnostics.strategy or Strategy(StrategyKind.ADJUSTMENT if has_interval else StrategyKind.NO_PATH)
        alternatives = (
            each._replace(values=question.estimand.report_set(each.values)) for each in strategy.alternatives
        )
        strategy = strategy._replace(alternatives=tuple(alternatives))
    guarantee = diagnostics.guarantee or guarantee or method.guarantee
    if diagnostics.downstream_observation_count:
        guarantee = ASYMPTOTIC  # Only a single regression is exact.
    return Provenance(
        route=route,
        route_reason=reason,
        regression_route=assumptions.regression_route,
        is_built_in=isinstance(method, BuiltInMethod),
        requires_model=assumptions.requires_model,
        guarantee=guarantee,
        strategy=strategy,
        diagnostics=diagnostics,
        answer_factor=_get_answer_factor(method, question),
        assumption_summary=assumptions.summary,
        list_assumptions=partial(_list_assumptions, assumptions.list_clauses, method, question, diagnostics),
    )


def _list_assumptions(
    list_clauses: Callable[[SolvedPair], list[str]],
    method: Method,
    question: Question,
    diagnostics: PairDiagnostics,
    placeholders: tuple[str, str] | None = None,
) -> list[str]:
    cause, outcome = placeholders or question.names(0)
    pair = SolvedPair(
        question, diagnostics, cause, outcome, placeholders is None, not _solves_estimand(method, question)
    )
    return [*list_clauses(pair), *list_design_assumptions(pair)]


def compute_pvalue(method: Method, question: Question, confidence_set: ValueSet) -> float:
    """The p-value of no effect: the alpha at which 0 leaves the set of `question`'s one pair.

    The root finder starts from `confidence_set`, the set at `question.alpha`, so the two always agree.
    """
    from scipy.optimize import brentq

    question, start = question.only(0), _compute_z(question.alpha)
    margins = {start: _compute_margin(confidence_set)}

    def get_margin(z: float) -> float:
        if z not in margins:
            try:
                answer = run_method(method, replace(question, alpha=_compute_alpha(z)))
                margins[z] = _compute_margin(answer.value_set(0))
            except BudgetError:
                # A level that leaves too many orders to search does not reject 0.
                margins[z] = -1.0
        return margins[z]

    is_rejected = 0 not in confidence_set
    if is_rejected:
        levels = [level for level in _LOWER_BRACKET_LEVELS if level < question.alpha]
    else:
        levels = [level for level in _UPPER_BRACKET_LEVELS if level > question.alpha]
    pvalue = MIN_PVALUE if is_rejected else 1.0
    for stop in map(_compute_z, levels):
        if (get_margin(stop) > 0) != is_rejected:
            pvalue = _compute_alpha(brentq(get_margin, start, stop, xtol=_Z_TOLERANCE))
            break
        start = stop
    return min(pvalue, math.nextafter(question.alpha, 0)) if is_rejected else max(pvalue, question.alpha)


def _compute_z(alpha: float) -> float:
    """The two-sided normal critical value. Endpoints are nearly linear in it, so a root takes few solves."""
    return float(-ndtri(alpha / 2))


def _compute_alpha(z: float) -> float:
    return float(2 * ndtr(-z))


def _compute_margin(confidence_set: ValueSet) -> float:
    """The distance of 0 from the nearest endpoint: positive outside the set, and negative inside it."""
    distance = min(map(abs, confidence_set.finite_endpoints), default=1.0)
    if 0 not in confidence_set:
        return distance
    return -1.0 if confidence_set.structural_zero else -max(distance, float(np.finfo(float).tiny))


def _run_with_confounding(method: Method, question: Question, bounds: list[float]) -> list[ValueSet]:
    """The set under `confounding=bound` for each of the `bounds`. All share one problem's cached regressions."""
    problem, sets = question.problem.copy_without_cache(), []
    for bound in track_progress(bounds, "Raising the bound", len(bounds)):
        bounded = replace(question, problem=problem.with_confounding(bound))
        answer = run_method(Auto() if get_objection(method, bounded) else method, bounded)
        sets.append(question.estimand.report_set(answer.value_set(0)))
    return sets


def _find_strongest_adjuster(question: Question, robustness: Robustness) -> ConfounderStrength | None:
    if isinstance(question.data, DatasetWithoutRows):
        return None
    return find_strongest_confounder(
        question.problem.copy_without_cache(), question.pairs[0], robustness.adjustment_set, robustness.regimes
    )
