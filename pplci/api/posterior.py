"""The posterior of a total, joint or natural effect."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pplci.api.effect import effect, solve
from pplci.api.model import Model, as_model
from pplci.arrays import Floats
from pplci.bayes.checks import describe_prior_dependence, run_predictive_check
from pplci.bayes.conjugate import average_over_graphs
from pplci.bayes.sampling import PosteriorSample, sample_posterior
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.model_check import ModelCheck, run_model_check
from pplci.errors import BudgetError, NotApplicableError, UnsolvedError, check_keywords
from pplci.methods.auto import Auto
from pplci.model.estimand import ContrastLike, JointContrastLike
from pplci.model.families import NORMAL
from pplci.problem.estimand_checks import complete_estimand, describe_cross_world_dependence
from pplci.problem.interventions import Names, parse_intervention_options
from pplci.problem.question import Question
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.posterior import Posterior, PosteriorCallbacks
from pplci.simulation.true_effects import compute_true_effects


@check_keywords
def posterior(
    data: Dataset,
    cause: Names,
    outcome: str,
    model: Model | None = None,
    *,
    alpha: float = 0.05,
    random_seed: int = 0,
    contrast: ContrastLike | JointContrastLike | None = None,
    scale: str = "difference",
    mediators: Names | None = None,
    path: str = "total",
    draws: int = 1000,
    chains: int = 4,
    tune: int = 500,
    sampler: str | None = None,
    **sample_kwargs: Any,
) -> Posterior:
    """The posterior of the effect of `cause` on `outcome`, under `model.priors`.

    On a known graph, linear Gaussian mechanisms get exact draws, and NUTS samples the rest. A declared cluster gives
    varying intercepts, and missing values are imputed within the model. Otherwise all permitted DAGs are averaged:
    exactly if the model is linear Gaussian, and else by Laplace's approximation with importance sampling.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    cause, outcome
        The names of two variables. A list of causes asks for their joint effect.
    model
        What is assumed, with its priors. By default: linear, Gaussian, and any DAG. A bare graph is
        taken as known.
    alpha
        The credible set leaves out this much probability.
    random_seed
        The seed for the draws.
    contrast
        Two values or labels (a, b) of the cause, as for `effect`.
    scale
        As for `effect`. For a binary or count outcome, declare its noise, so that every draw's means are in range.
    mediators, path
        For a natural direct or indirect effect, as for `effect`.
    draws
        The number of draws in each chain.
    chains
        The number of chains.
    tune
        The number of steps in which each NUTS chain adapts before it draws.
    sampler
        "nuts" samples every mechanism by NUTS. "exact" refuses a model that would need it.
    **sample_kwargs
        Options of `pm.sample`, such as `target_accept`, `cores` and `nuts_sampler`. The default is nutpie if it is
        installed. An option that affects only NUTS selects it.

    Returns
    -------
    Posterior
        The draws, the probability of no effect, and the credible set.

    Raises
    ------
    DataError
        If `cause` or `outcome` is not a variable, or the model could not have produced the rows.
    ModelError
        If the model does not match the data's variables or interventions.
    NotApplicableError
        If the sampler does not apply to the model. NUTS, for one, needs a known graph.
    BudgetError
        If there are too many variables to average over graphs, or too many draws to hold.
    PplciError
        If an option is misspelled or out of range.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.posterior(data, "dose", "response")
    95% credible set for the total effect of dose on response: [0.3..., 0.6...]
    <BLANKLINE>
    P(no effect)    0.000
    ...
    >>> known = pplci.posterior(data, "marker", "dose", "dose -> marker -> response")
    >>> known.credible_set
    {0}
    """
    first_cause, interventions = parse_intervention_options(cause, outcome, mediators, path)
    question = Question.pose(
        data,
        [(first_cause, outcome)],
        as_model(model),
        alpha=alpha,
        random_seed=random_seed,
        contrast=contrast,
        scale=scale,
        spare_search=True,
        interventions=interventions,
    )
    question = complete_estimand(question)
    require_posterior_estimand(question)
    # `pm.sample` would see only the mechanisms that NUTS samples, and only some of those by row.
    idata_options = dict(sample_kwargs.pop("idata_kwargs", None) or {})
    keeps_log_likelihood = bool(idata_options.pop("log_likelihood", False))
    options = sample_kwargs | ({"idata_kwargs": idata_options} if idata_options else {})
    sample, estimate_default = sample_posterior(question, sampler, draws, chains, tune, options), None
    if not question.model.linear:
        # The default method binds the data without the declared families, so it starts from the user's arguments.
        arguments = {"alpha": alpha, "random_seed": random_seed, "contrast": contrast, "scale": scale}
        estimate_default = partial(effect, data, cause, outcome, model, mediators=mediators, path=path, **arguments)
    result = build_posterior(question, sample, estimate_default=estimate_default)
    if keeps_log_likelihood:
        result.idata = result.with_log_likelihood()
    return result


def require_posterior_estimand(question: Question) -> None:
    """Raise `NotApplicableError` unless the draws determine the estimand. Call it before sampling."""
    estimand, model = question.estimand, question.model
    if estimand.is_compound and model.has_latent_variables:
        raise NotApplicableError(
            "'posterior' does not apply: with hidden causes it gives only the total effect of one cause."
        )
    if reason := describe_cross_world_dependence(question):
        raise NotApplicableError(f"'posterior' does not apply: {reason}")
    if not estimand.averages_over_all:
        raise NotApplicableError(
            f"'posterior' does not apply: it averages over all rows, so it cannot give estimand="
            f"{estimand.population.value!r}."
        )
    families = {name: model.get_declared_family(name).uncensored for name in question.data.variables}
    has_centered_errors = all(family is NORMAL or not family.additive for family in families.values())
    if estimand.null_value and not has_centered_errors and families[question.names(0)[1]].additive:
        raise NotApplicableError(
            f"'posterior' does not apply: scale={estimand.scale!r} needs normal noise, or for the outcome a family "
            "with a mean parameter, such as binary, count or gamma."
        )


def build_posterior(
    question: Question,
    posterior_sample: PosteriorSample,
    default_set: ConfidenceSet | None = None,
    estimate_default: Callable[[], ConfidenceSet] | None = None,
) -> Posterior:
    """Without `default_set`, the default method's set is computed when the posterior is first compared with it."""
    effects = compute_posterior_effects(question, posterior_sample)
    if question.estimand.null_value and not np.isfinite(effects).all():
        raise NotApplicableError(
            f"'posterior' does not apply: in {1 - np.isfinite(effects).mean():.2%} of the draws, a mean of "
            f"{question.names(0)[1]!r} lies outside the range that scale={question.estimand.scale!r} needs. Declare a "
            "graph with binary or count noise for it, or use scale='difference'."
        )
    callbacks = PosteriorCallbacks(
        check_model=_check_model,
        solve_default=partial(_solve_default, estimate_default),
        check_identification=describe_prior_dependence,
        check_predictions=run_predictive_check,
        compute_ancestor_probabilities=_compute_ancestor_probabilities,
        answer_query=_answer_query,
    )
    return Posterior(question, posterior_sample, effects, callbacks, default_set)


def _answer_query(
    question: Question, sample: PosteriorSample, cause: Names, outcome: str, options: dict[str, Any]
) -> Posterior:
    """`options` are those of `Posterior.effect`."""
    question = complete_estimand(question.pose_another(cause, outcome, **options))
    require_posterior_estimand(question)
    if sample.graph_posterior:
        # Its exact ancestor probabilities are those of the first query's cause.
        sample = sample._replace(
            graph_posterior=sample.graph_posterior._replace(ancestor_probabilities=np.empty((0, 0)))
        )
    return build_posterior(question, sample)


def compute_posterior_effects(question: Question, sample: PosteriorSample) -> Floats:
    """Return the estimand in each draw."""
    problem, pair = sample.problem, question.names(0)
    if sample.regression_draws and not sample.is_linear:
        return question.estimand.evaluate(sample.regression_draws.compute_means(question, sample.draws.edges))
    if sample.groups is None or sample.is_linear:
        return compute_true_effects(sample.draws.build_systems(problem.model, problem.data), *pair, question.estimand)
    from pplci.bayes.model_draws import compute_effect_draws

    return compute_effect_draws(problem, *pair, question.estimand, sample.groups["posterior"], question.random_seed)


def _check_model(question: Question) -> ModelCheck:
    return run_model_check(question.problem.copy_without_cache())


def _solve_default(estimate: Callable[[], ConfidenceSet] | None, question: Question) -> ConfidenceSet | str:
    try:
        return estimate() if estimate else solve(question.only(0), Auto())[question.names(0)]
    except (BudgetError, NotApplicableError, UnsolvedError) as error:
        return str(error)


def _compute_ancestor_probabilities(question: Question) -> Floats:
    all_causes = list(range(question.problem.variable_count))
    # No graph is drawn, so the generator is unused.
    return average_over_graphs(question, all_causes, 0, np.random.default_rng(0)).ancestor_probabilities
