"""The entry point of likelihood inference: `split`, `lrt` and `fit` each make one call here.

A new class of models needs an `Objective`, a module that implements `Specialization` with `ProfileCandidates`, and a
branch in `_select_specialization`.
"""

from typing import TYPE_CHECKING, NamedTuple

from pplci.answers.candidates import Inversion
from pplci.arrays import Mask
from pplci.errors import NotApplicableError, format_names
from pplci.estimators.profile import gaussian
from pplci.estimators.profile.specialization import MaximumLikelihood, Specialization
from pplci.model.assumptions import Assumptions
from pplci.model.mechanisms import get_weight_name
from pplci.problem.estimand_checks import is_shift_of_gaussian_model
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import (
    NEEDS_DIRECTED_GRAPH,
    NEEDS_GRAPH_FOR_EQUAL_VARIANCES,
    NEEDS_LIKELIHOOD,
    NEEDS_NO_PARTIAL_VARIANCES,
    ProblemFeature,
    Requirements,
)

if TYPE_CHECKING:
    import networkx as nx

_FIT_REQUIREMENTS = Requirements(
    "fit", (*NEEDS_LIKELIHOOD, NEEDS_DIRECTED_GRAPH, NEEDS_GRAPH_FOR_EQUAL_VARIANCES, NEEDS_NO_PARTIAL_VARIANCES)
)
MAX_COVARIATE_COLUMNS = 100
"""For the numerical likelihood. Each Newton step costs the number of observations times the square of this."""
_MAX_UNCHECKED_COLUMNS = 10
_MIN_OBSERVATIONS_PER_COLUMN = 20
"""With fewer, and more than `_MAX_UNCHECKED_COLUMNS`, estimating the coefficients biases the other parameters."""
_COVARIATE_ADVICE = "Merge levels, or use the default method with a linear model and normal noise, which has no limit"


def _select_specialization(problem: Problem, question: Question | None = None) -> Specialization:
    """`compiled` is the general case, and tests hold the others equal to it. Only `gaussian` is quick to import."""
    needs_g_formula = question and question.estimand.is_compound and not is_shift_of_gaussian_model(question)
    if needs_g_formula or ProblemFeature.COMPILED_LIKELIHOOD in problem.features:
        from pplci.estimators.profile import compiled

        return compiled
    if ProblemFeature.LATENT_VARIABLES in problem.features:
        from pplci.estimators.profile import latent

        return latent
    if problem.model.gaussian:
        return gaussian
    from pplci.estimators.profile import numeric

    return numeric


def invert_lrt(question: Question) -> Inversion:
    """Return the likelihood-ratio test of order and effect together, with critical values for `question.alpha`."""
    return _select_specialization(question.problem, question).invert_lrt(question)


def invert_split_test(question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
    """Return the split likelihood-ratio test, which tests on `evaluation_mask` and fits the alternative on the rest."""
    return _select_specialization(question.problem, question).invert_split_test(
        question, evaluation_mask, critical_value
    )


class FittedGraph(NamedTuple):
    loglik: float
    graph: "nx.DiGraph"
    """With the estimates as attributes of its nodes and edges."""
    notes: list[str]


def fit_maximum_likelihood(problem: Problem) -> FittedGraph:
    """Fit each variable's own mechanism. The mechanisms of soft interventions count only in `loglik`."""
    _FIT_REQUIREMENTS.check(problem.features)
    if reason := describe_incidental_parameters(problem):
        raise NotApplicableError(f"'fit' does not apply: {reason}.")
    maximum = _select_specialization(problem).maximize_likelihood(problem)
    notes = list(maximum.notes)
    if unfitted := [name for name in problem.data.variables if name not in maximum.estimates]:
        notes.append(f"Every row intervenes on {format_names(unfitted)}, so there is no mechanism to fit.")
    if problem.data.has_covariates:
        notes.append("Intercepts and mechanisms are those of a row whose covariates are at their means.")
    if not problem.knowledge.has_one_graph:
        notes.append("This is the best order, and others may fit as well. Use effect for what the data establish.")
    return FittedGraph(maximum.log_likelihood, _build_graph(problem, maximum), notes)


def _build_graph(problem: Problem, maximum: MaximumLikelihood) -> "nx.DiGraph":
    """Store each weight on its edge, and the other estimates on their node."""
    import networkx as nx

    graph = nx.DiGraph(Assumptions().replace_edges(problem.data.variables, maximum.edges).graph)
    if maximum.bidirected:
        graph.graph["bidirected"] = maximum.bidirected
    for name, estimates in maximum.estimates.items():
        remaining = dict(estimates)
        for parent in graph.predecessors(name):
            if get_weight_name(parent) in remaining:
                graph.edges[parent, name]["weight"] = remaining.pop(get_weight_name(parent))
        graph.nodes[name].update(remaining)
    return graph


def describe_covariate_limit(problem: Problem) -> str | None:
    """Return why the covariates would make the fit too slow, as a continuation of "does not apply:", or None."""
    column_count = _count_estimated_columns(problem)
    if column_count <= MAX_COVARIATE_COLUMNS:
        return None
    return (
        f"beyond linear mechanisms and normal noise the covariates may have {MAX_COVARIATE_COLUMNS} coefficients, and "
        f"these need {column_count:,}. {_COVARIATE_ADVICE}"
    )


def describe_incidental_parameters(problem: Problem) -> str | None:
    """Return `describe_covariate_limit`, or why the covariates' coefficients would bias the estimates."""
    column_count, counts = _count_estimated_columns(problem), problem.mechanisms.regimes @ problem.data.counts
    is_too_small = (counts > 0) & (counts < _MIN_OBSERVATIONS_PER_COLUMN * column_count)
    if not _MAX_UNCHECKED_COLUMNS < column_count <= MAX_COVARIATE_COLUMNS or not is_too_small.any():
        return describe_covariate_limit(problem)
    name = problem.data.variables[problem.mechanisms.node[is_too_small][0]]
    return (
        f"the covariates need {column_count} coefficients and {name!r} has {counts[is_too_small][0]:,} rows, but "
        f"beyond linear mechanisms and normal noise, fewer than {_MIN_OBSERVATIONS_PER_COLUMN} rows per coefficient "
        f"bias the estimate. {_COVARIATE_ADVICE}. The method 'split' also stays valid"
    )


def _count_estimated_columns(problem: Problem) -> int:
    """A linear Gaussian model partials its covariates out in closed form, so they do not count."""
    return 0 if problem.model.gaussian else problem.data.covariate_matrix.column_count
