"""Several methods and the posterior, on one question."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pplci.api.check import defer_check
from pplci.api.complete_cases import pose_on_complete_cases
from pplci.api.effect import bind_pose_options, needs_pair_dataset, solve
from pplci.api.model import Model, as_model
from pplci.api.posterior import build_posterior, require_posterior_estimand
from pplci.api.screen import (
    describe_model_limit,
    extract_pair_dataset,
    requires_screen,
    solve_screened_pair,
    supports_screens,
)
from pplci.bayes.sampling import check_sampler_name, has_exact_posterior, sample_posterior
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import BudgetError, NotApplicableError, PplciError, UnsolvedError, check_keywords
from pplci.methods.auto import Auto
from pplci.methods.method import BuiltInMethod, Method
from pplci.methods.runner import METHODS, get_objection, resolve_method
from pplci.model.estimand import ContrastLike, JointContrastLike
from pplci.names import clean_name
from pplci.problem.estimand_checks import complete_estimand
from pplci.problem.interventions import Names, parse_intervention_options
from pplci.problem.question import Question
from pplci.progress import count_steps
from pplci.results.comparison import Comparison
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.diagnosis import DeferredCheck
from pplci.results.effects import Effects
from pplci.search_limits import SearchLimits

_ALL_METHODS = tuple(METHODS)
# The defaults of `posterior`.
_DRAW_COUNT, _CHAIN_COUNT = 1000, 4
_MAX_VARIABLES_FOR_NUTS = 50
# A report draws the order only where all pairs cost little more than the requested one.
_MAX_VARIABLES_FOR_CLOSED_FORMS = 12
_MAX_VARIABLES_FOR_OTHER_METHODS = 6


@check_keywords
def compare(
    data: Dataset,
    cause: Names,
    outcome: str,
    model: Model | None = None,
    *,
    methods: Sequence[str | Method] = _ALL_METHODS,
    extra_methods: Sequence[Method] = (),
    alpha: float = 0.05,
    random_seed: int = 0,
    contrast: ContrastLike | JointContrastLike | None = None,
    estimand: str = "ate",
    scale: str = "difference",
    mediators: Names | None = None,
    path: str = "total",
    sampler: str | None = None,
) -> Comparison:
    """Run each method that applies, and the posterior, on one question.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    cause, outcome
        The names of two variables. A list of causes asks for their joint effect.
    model
        What is assumed. By default: linear, Gaussian, and any DAG. A bare graph is taken as known.
    methods
        Names or `Method` objects. By default, all that are built in: "auto", then the others from the
        fewest assumptions to the most, then the baselines. The first that applies gives a report its answer.
        Those whose search would take over a few seconds are left out, unless they are listed here.
    extra_methods
        Your own methods, to run after those.
    alpha, random_seed, contrast, estimand, scale, mediators, path
        As for `effect`.
    sampler
        As for `posterior`.

    Returns
    -------
    Comparison
        What does not apply, or would pass a budget, is in its `skipped` with the reason.

    Raises
    ------
    NotApplicableError
        If no method gives a set.
    DataError, ModelError, PplciError
        As for `effect`.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.compare(data, "dose", "response", methods=["lrt", "split"])
    95% sets for the total effect of dose on response
    <BLANKLINE>
    method     set             estimate  width  guarantee      rests on
    lrt        [0.260, 0.699]  ...              asymptotic     nothing hidden; linear; normal
    split      ...                              finite-sample  nothing hidden; linear; normal
    posterior  ...                              Bayesian       the prior too
    ...
    """
    data = ensure_dataset(data)
    check_sampler_name(sampler)
    listed_methods = [methods] if isinstance(methods, str | Method) else methods
    solvers = [resolve_method(method) for method in (*listed_methods, *extra_methods)]
    if not solvers:
        raise PplciError("methods is empty. Name at least one, or leave the option out.")
    model = as_model(model)
    cause, interventions = parse_intervention_options(cause, outcome, mediators, path)
    if not interventions.is_compound and requires_screen(data, cause, model):
        if not needs_pair_dataset(data, cause, Auto(), contrast, estimand, scale):
            return _compare_on_screen(data, (cause, outcome), solvers, alpha, contrast, random_seed)
        data, model = extract_pair_dataset(data, (cause, outcome)), Model(confounding="any")
    pose = bind_pose_options(alpha, random_seed, contrast, estimand, scale, interventions=interventions)
    question = complete_estimand(pose(data, [(cause, outcome)], model))
    shared_check = defer_check(question.problem)
    sets: dict[str, ConfidenceSet] = {}
    skipped: dict[str, str] = {}
    # The posterior is the last step.
    with count_steps("Comparing methods", len(solvers) + 1) as advance:
        for method in solvers:
            is_requested = methods is not _ALL_METHODS or method in extra_methods
            # A method that needs fewer of the incomplete columns has more observations.
            own_question = question
            try:
                if not interventions.is_compound and (data.incomplete_columns or not question.model.linear):
                    own_question = pose_on_complete_cases(pose, data, (cause, outcome), model, method)
            except NotApplicableError as error:
                skipped[method.name] = str(error)
                advance()
                continue
            if len(own_question.data) != len(question.data) or own_question.problem.declared_view:
                own_question = (
                    own_question if own_question.contrast else replace(own_question, estimand=question.estimand)
                )
                result = _try_method(complete_estimand(own_question), method, None, is_requested)
            else:
                result = _try_method(question, method, shared_check, is_requested)
            if isinstance(result, str):
                skipped[method.name] = result
            else:
                sets[method.name] = result
            advance()
        if not sets:
            reasons = " ".join(f"{name}: {reason.rstrip('.')}." for name, reason in skipped.items())
            raise NotApplicableError(f"No method applies. {reasons}")
        return compare_with_posterior(question, sets, skipped, sampler)


def _try_method(
    question: Question, method: Method, check: DeferredCheck | None, is_requested: bool
) -> ConfidenceSet | str:
    """The set, or the reason why there is none. A method that was not requested by name gets only a few seconds."""
    try:
        objection = get_objection(method, question)
        if not objection and not is_requested and isinstance(method, BuiltInMethod):
            objection = method.get_cost_objection(question.problem)
        if objection:
            return objection
        search_limits = SearchLimits.FULL if is_requested else SearchLimits.QUICK
        return solve(question, method, check, search_limits)[question.names(0)]
    except (BudgetError, NotApplicableError) as error:
        return str(error)


def _compare_on_screen(
    data: Dataset,
    pair: tuple[object, object],
    methods: Sequence[Method],
    alpha: float,
    contrast: Any,
    random_seed: int,
) -> Comparison:
    is_measured = clean_name(pair[0]) in data.variables
    reason = describe_model_limit(data) if is_measured else "it needs the cause to be measured"
    skipped = {method.name: reason for method in methods if not supports_screens(method)}
    sets = {
        method.name: solve_screened_pair(data, pair, method, alpha, contrast, random_seed)
        for method in filter(supports_screens, methods)
    }
    if not sets:
        raise NotApplicableError(f"No method applies. {', '.join(skipped)}: {reason}. Use method 'auto'.")
    return Comparison(sets, None, skipped | {"posterior": reason})


def compare_with_posterior(
    question: Question, sets: dict[str, ConfidenceSet], skipped: dict[str, str], sampler: str | None
) -> Comparison:
    """Add the posterior to one or more `sets` for `question`, or add to `skipped` why there is none."""
    lead = next(iter(sets.values()))
    if (experiment := lead.provenance.diagnostics.experiment) and experiment.is_screen:
        return Comparison(sets, None, skipped | {"posterior": "it needs a model of all the screen's variables"})
    solve_all_pairs = partial(_solve_all_pairs, lead.question, lead.solver) if _are_all_pairs_cheap(lead) else None
    question, posterior = question.only(0), None
    variable_count = question.problem.variable_count
    needs_nuts = sampler is None and question.model.graph is not None and not has_exact_posterior(question)
    if needs_nuts and variable_count > _MAX_VARIABLES_FOR_NUTS:
        reason = f"NUTS on {variable_count} variables would take too long; to run it, name the sampler"
    else:
        try:
            require_posterior_estimand(question)
            sample = sample_posterior(question, sampler, _DRAW_COUNT, _CHAIN_COUNT)
            posterior = build_posterior(question, sample, sets.get(Auto.name))
        except (BudgetError, NotApplicableError, UnsolvedError) as error:
            reason = str(error).removeprefix("'posterior' does not apply: ").removesuffix(".")
    return Comparison(sets, posterior, skipped if posterior else skipped | {"posterior": reason}, solve_all_pairs)


def _are_all_pairs_cheap(result: ConfidenceSet) -> bool:
    problem = result.question.problem
    has_closed_form = isinstance(result.solver, BuiltInMethod) and result.solver.has_closed_form
    limit = _MAX_VARIABLES_FOR_CLOSED_FORMS if has_closed_form else _MAX_VARIABLES_FOR_OTHER_METHODS
    # Roles that were assigned for this pair need not suit the others.
    return (
        not result.question.estimand.is_compound
        and problem.model.gaussian
        and problem.variable_count <= limit
        and problem.declared is problem.model
    )


def _solve_all_pairs(question: Question, method: Method) -> Effects:
    all_pairs = Question.pose(
        question.data, None, question.model, alpha=question.alpha, random_seed=question.random_seed, causes=()
    )
    return Effects(solve(all_pairs, method))
