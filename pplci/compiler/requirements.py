"""The problems for which a PyMC model with priors can be compiled. This module does not import PyMC."""

from pplci.compiler.unobserved import describe_unsupported_values, has_latent_factors
from pplci.errors import NotApplicableError
from pplci.problem import requirements
from pplci.problem.problem import Problem
from pplci.problem.requirements import ProblemFeature, Requirements, Restriction

_RESTRICTIONS = (
    requirements.NEEDS_NOISE_FAMILY,
    requirements.NEEDS_EQUAL_WEIGHTS,
    requirements.NEEDS_DIRECTED_GRAPH,
    Restriction(
        ProblemFeature.DEPENDENT_OBSERVATIONS | ProblemFeature.NO_DECLARED_GRAPH,
        "it needs independent rows, or a known graph, on which a cluster gives varying intercepts",
    ),
    Restriction(
        ProblemFeature.TIME_SERIES, "it needs independent rows or clusters, and has no model of a series in time"
    ),
    requirements.NEEDS_INDEPENDENT_OBSERVATIONS,
    requirements.NEEDS_NO_PARTIAL_VARIANCES,
    Restriction(
        ProblemFeature.LATENT_VARIABLES | ProblemFeature.EQUAL_VARIANCES,
        "hidden causes add to the variances of what they act on, so it needs variances='unequal'",
    ),
)
_PROXY_ADVICE = (
    "It can sample a normal latent node that has three children, of which two are proxies with no other edge"
)
_RESTRICTIONS_WITHOUT_FACTORS = (
    Restriction(
        ProblemFeature.LATENT_VARIABLES | ProblemFeature.NOT_GAUSSIAN,
        "it can integrate hidden causes out only if all mechanisms are linear and all noise is normal, without "
        f"groups. {_PROXY_ADVICE}",
    ),
    Restriction(
        ProblemFeature.LATENT_VARIABLES | ProblemFeature.IMPUTED_VALUES,
        f"it can integrate hidden causes out only of complete rows. {_PROXY_ADVICE}",
    ),
)


def check_compilation_requirements(
    problem: Problem, job: str, error_class: type[Exception] = NotApplicableError
) -> None:
    """Raise `error_class` unless the model has a likelihood. Apply `Problem.with_varying_intercepts` first."""
    restrictions = _RESTRICTIONS + (() if has_latent_factors(problem.model) else _RESTRICTIONS_WITHOUT_FACTORS)
    Requirements(job, restrictions).check(problem.features, error_class)
    if problem.knowledge.has_one_graph and (reason := describe_unsupported_values(problem)):
        raise error_class(f"{job!r} does not apply: {reason}.")
