"""Select a posterior sampler, check its requirements, and run it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pplci.bayes.conjugate import (
    MAX_EXACT_ANCESTORS,
    MAX_VARIABLES,
    ConjugatePosterior,
    GraphPosterior,
    average_over_graphs,
    can_compare_graphs,
)
from pplci.bayes.draws import Draws, draw_covariate_coefficients
from pplci.compiler.layout import Layout
from pplci.compiler.requirements import check_compilation_requirements
from pplci.compiler.unobserved import has_latent_factors
from pplci.errors import BudgetError, NotApplicableError, PplciError, require_count
from pplci.estimators.profile.inference import describe_incidental_parameters
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import (
    NEEDS_NO_CONFOUNDING,
    ProblemFeature,
    Requirements,
    Restriction,
)
from pplci.progress import show_progress
from pplci.structure.order_tests import get_selection_bias_objection

if TYPE_CHECKING:
    from pplci.bayes.regression_draws import RegressionDraws

MAX_COEFFICIENT_COUNT = 100_000_000
"""The limit on edge weights, and on covariate coefficients, over all draws. Each takes 800 MB."""

_OPTIONS_WITHOUT_EFFECT = {
    "progressbar",
    "progressbar_theme",
    "quiet",
    "cores",
    "blas_cores",
    "compute_convergence_checks",
}
"""These options of `pm.sample` do not ask for NUTS where exact draws are possible."""

POSTERIOR_REQUIREMENTS = Requirements(
    "posterior",
    (
        *NEEDS_NO_CONFOUNDING,
        Restriction(
            ProblemFeature.NOT_GAUSSIAN | ProblemFeature.EQUAL_VARIANCES | ProblemFeature.NO_DECLARED_GRAPH,
            "equal variances with non-Gaussian noise need a known graph",
        ),
        Restriction(
            ProblemFeature.EDGE_PRIORS | ProblemFeature.NO_DECLARED_GRAPH,
            "priors on single parameters need a known graph",
        ),
        Restriction(
            ProblemFeature.IMPUTED_VALUES | ProblemFeature.NO_DECLARED_GRAPH,
            "it imputes missing values from their mechanisms, which needs a known graph",
        ),
    ),
)
EXACT_SAMPLER_REQUIREMENTS = Requirements(
    "exact sampler",
    (
        Restriction(ProblemFeature.LATENT_VARIABLES, "latent nodes and bidirected edges need sampler='nuts'"),
        Restriction(ProblemFeature.GROUP_TERMS, "varying intercepts and slopes need sampler='nuts'"),
        Restriction(ProblemFeature.DEPENDENT_OBSERVATIONS, "a cluster needs sampler='nuts'"),
        Restriction(
            ProblemFeature.NOT_GAUSSIAN, "it needs normal noise, and means that are linear in their parameters"
        ),
        Restriction(ProblemFeature.EDGE_PRIORS, "priors on single parameters need sampler='nuts'"),
        Restriction(ProblemFeature.IMPUTED_VALUES, "missing values need sampler='nuts'"),
    ),
)
NUTS_REQUIREMENTS = Requirements("NUTS", (Restriction(ProblemFeature.NO_DECLARED_GRAPH, "it needs a known graph"),))


class PosteriorSample(NamedTuple):
    """The output of a sampler. The chains are concatenated along the first axis of `draws`."""

    problem: Problem
    """The one that was sampled, in which a cluster has become varying intercepts, and imputed covariates nodes."""
    draws: Draws
    chain_count: int
    groups: dict[str, Any] | None = None
    """ArviZ's groups, of a known graph that has no closed form. With NUTS, they include `sample_stats`."""
    graph_posterior: GraphPosterior | None = None
    """The posterior over graphs, if the graph is unknown."""
    regression_draws: "RegressionDraws | None" = None
    """All parameters, if the graph is unknown and the model is not linear Gaussian."""

    @property
    def is_linear(self) -> bool:
        """Whether every effect is a sum over the paths of `draws.weights`."""
        return self.problem.model.linear and not has_latent_factors(self.problem.model)

    @property
    def is_gaussian(self) -> bool:
        """Whether `draws` determine each row's distribution, which is normal."""
        return self.is_linear and self.problem.model.gaussian and not self.problem.data.imputed_names


def has_exact_posterior(question: Question) -> bool:
    """Whether the model is linear Gaussian with conjugate priors, so that its posterior needs no PyMC."""
    return EXACT_SAMPLER_REQUIREMENTS.get_unsupported_reason(question.problem.features) is None


def check_sampler_name(sampler: object) -> None:
    """Raise `PplciError` unless `sampler` is "nuts", "exact" or None."""
    if sampler not in (None, "nuts", "exact"):
        raise PplciError(f"sampler must be 'nuts' or 'exact', not {sampler!r}.")


def check_posterior_requirements(question: Question, sampler: str | None, draws: int, chains: int) -> None:
    """Raise every error that is known before sampling. Those that fewer `draws` would avoid come last."""
    require_count("draws", draws, 10, 1_000_000)
    require_count("chains", chains, 1, 64)
    check_sampler_name(sampler)
    question = _add_implied_terms(question)
    check_compilation_requirements(question.problem, "posterior")
    POSTERIOR_REQUIREMENTS.check(question.problem.features)
    if reason := describe_incidental_parameters(question.problem) or get_selection_bias_objection(question):
        raise NotApplicableError(f"'posterior' does not apply: {reason}.")
    if sampler == "nuts":
        NUTS_REQUIREMENTS.check(question.problem.features)
    elif sampler == "exact" and not _is_conjugate(question):
        EXACT_SAMPLER_REQUIREMENTS.check(question.problem.features)
    variable_count = len(question.data.variables)
    if question.model.graph is None and variable_count > MAX_VARIABLES:
        raise BudgetError(
            f"The exact average over graphs is limited to {MAX_VARIABLES} variables, and there are {variable_count}. "
            "Use fewer variables, or declare the graph."
        )
    if chains * draws * variable_count**2 > MAX_COEFFICIENT_COUNT:
        raise BudgetError(
            f"Draws times variables squared is past the limit of {MAX_COEFFICIENT_COUNT:,}. Use fewer of either."
        )
    if chains * draws * variable_count * question.data.covariate_matrix.column_count > MAX_COEFFICIENT_COUNT:
        raise BudgetError(
            f"Draws times variables times the covariates' coefficients is past the limit of {MAX_COEFFICIENT_COUNT:,}. "
            "Use fewer draws."
        )


def sample_posterior(
    question: Question,
    sampler: str | None,
    draws: int,
    chains: int,
    tune: int = 500,
    options: Mapping[str, Any] | None = None,
) -> PosteriorSample:
    """`sampler` is "nuts" or "exact". By default, draws are exact wherever they can be. `options` go to `pm.sample`."""
    require_count("tune", tune, 0, 1_000_000)
    options = options or {}
    if nuts_options := sorted(options.keys() - _OPTIONS_WITHOUT_EFFECT):
        from pplci.bayes.nuts import check_sample_options

        check_sample_options(options)
        if sampler == "exact":
            raise PplciError(f"{nuts_options[0]} is an option of NUTS, so it cannot go with sampler='exact'.")
    question = _add_implied_terms(question)
    check_posterior_requirements(question, sampler, draws, chains)
    if nuts_options and (question.model.graph is None or _is_conjugate(question)):
        NUTS_REQUIREMENTS.check(question.problem.features)
        sampler = "nuts"
    with show_progress("Sampling"):
        if sampler != "nuts" and has_exact_posterior(question):
            return _sample_exactly(question, draws, chains)
        if question.model.graph is None:
            return _sample_by_importance(question, draws, chains)
        from pplci.bayes.known_graph import sample_known_graph

        settings = {"draws": draws, "chains": chains, "tune": tune, **options}
        parameters, groups = sample_known_graph(question, settings, only_nuts=sampler == "nuts")
        return PosteriorSample(question.problem.copy_without_cache(), parameters, chains, groups=groups)


def _add_implied_terms(question: Question) -> Question:
    return replace(question, problem=question.problem.with_imputed_nodes().with_varying_intercepts())


def _is_conjugate(question: Question) -> bool:
    """Whether every mechanism has exact draws."""
    if has_exact_posterior(question) or question.model.graph is None:
        return has_exact_posterior(question)
    layout = Layout(question.problem, sufficient=True)
    return len(layout.conjugate_mechanisms) == len(layout.nodes)


def _sample_by_importance(question: Question, draws: int, chains: int) -> PosteriorSample:
    from pplci.bayes.laplace import sample_graphs

    graph_posterior, regressions = sample_graphs(question, chains * draws, np.random.default_rng(question.random_seed))
    parameters = regressions.to_draws(question.problem, graph_posterior.graphs)
    problem = question.problem.copy_without_cache()
    return PosteriorSample(problem, parameters, chains, graph_posterior=graph_posterior, regression_draws=regressions)


def _sample_exactly(question: Question, draws: int, chains: int) -> PosteriorSample:
    rng = np.random.default_rng(question.random_seed)
    graphs, graph_posterior = question.knowledge.allowed[None], None
    if question.model.graph is None:
        if not can_compare_graphs(question.problem):
            raise NotApplicableError(
                "'posterior' does not apply: the covariates leave the variables such unequal degrees of freedom "
                "that graphs cannot be compared. Declare the graph, merge levels, or use a confidence set."
            )
        causes = question.pairs[:, 0].tolist() if len(question.data.variables) <= MAX_EXACT_ANCESTORS else []
        graph_posterior = average_over_graphs(question, causes, chains * draws, rng)
        graphs = graph_posterior.graphs
    parameters = ConjugatePosterior(question).draw(graphs, chains * draws, rng)
    parameters = draw_covariate_coefficients(question.problem, parameters, range(len(parameters.named_parameters)), rng)
    return PosteriorSample(question.problem.copy_without_cache(), parameters, chains, graph_posterior=graph_posterior)
