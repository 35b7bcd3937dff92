"""How a method declares its assumptions, and the clauses that several methods share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pplci.answers.diagnostics import PairDiagnostics
from pplci.data.dependence import REPEATED_ROWS
from pplci.dataset.dataset import Dataset
from pplci.io.tables.missing import DROPPED_ROWS_PREFIX
from pplci.model.assumptions import Assumptions
from pplci.model.estimand import TargetPopulation
from pplci.problem.question import Question

INDEPENDENT_NOISE = "each variable's noise is independent of all that comes before it, in size and shape too"
EQUAL_VARIANCES = "all errors have the same variance, which the rows cannot confirm"
_NO_CONFOUNDERS = "no hidden variable drives two measured ones"
_MODULARITY = "an intervention changes no mechanism but its targets'"
_MAX_LISTED_NAMES = 6
_VARIANCE_CLAUSES = {
    "unequal": "each variable has its own error variance",
    "equal": EQUAL_VARIANCES,
    "partial": "the cause's and the outcome's errors have the same variance, which the rows cannot confirm",
}
_OVERLAP_CLAUSES = {
    TargetPopulation.ALL: "both compared values of {cause} can occur at every value of what is adjusted for (overlap)",
    TargetPopulation.TREATED: "controls can occur at every value of what is adjusted for that the treated have "
    "(overlap)",
    TargetPopulation.CONTROLS: "treated rows can occur at every value of what is adjusted for that the controls have "
    "(overlap)",
    TargetPopulation.OVERLAP: "both compared values of {cause} can occur at some values of what is adjusted for",
}


class SolvedPair(NamedTuple):
    """The pair whose assumptions are listed."""

    question: Question
    """About this pair only."""
    diagnostics: PairDiagnostics
    cause: str
    outcome: str
    is_named: bool
    """False if `cause` and `outcome` are placeholders, and the clauses must then name no other variable."""
    is_scaled_slope: bool = False
    """Whether the method estimates a slope, and multiplies it by the length of any contrast."""

    @property
    def has_binary_cause(self) -> bool:
        """False for placeholders, whose clauses must hold for the other pairs too."""
        return self.is_named and self.cause in self.question.data.binary


class AssumptionSet(NamedTuple):
    """What a method's guarantee depends on, for one problem."""

    summary: str
    """A few words, for a table that compares methods."""
    list_clauses: Callable[[SolvedPair], list[str]]
    """It must be picklable, as results keep it."""
    regression_route: str | None = None
    """The default's route that has these assumptions, if any."""
    requires_model: bool = True
    """Whether a failed model check voids the set."""


def get_model_assumptions(model: Assumptions) -> AssumptionSet:
    """Those of a method that takes the whole declared model to be true, as a likelihood does."""
    structure = "nothing hidden; linear" if model.graph is None else "the graph"
    return AssumptionSet(f"{structure}; {'normal' if model.gaussian else 'declared noise'}", list_model_assumptions)


def list_model_assumptions(pair: SolvedPair) -> list[str]:
    model, data = pair.question.model, pair.question.data
    means = "the declared mechanisms are right" if model.mechanisms else "effects are linear"
    if not model.linear and not model.mechanisms:
        means += " on the scale of each family's link"
    if data.has_covariates:
        means += ", and the covariates' terms enter linearly"
    families = sorted({model.get_node(name, ()).family.name for name in data.variables})
    errors = "errors and hidden causes are" if model.has_latent_variables else "errors are independent and"
    clauses = [
        describe_graph(model),
        *list_covariate_assumptions(data),
        "the graph shows all hidden causes" if model.has_latent_variables else _NO_CONFOUNDERS,
        _qualify_intercept(means, model),
        f"{_describe_group_effects(model) or describe_independence(data)}, and {errors} {' or '.join(families)}",
        _VARIANCE_CLAUSES[model.variances],
        describe_measurement(pair),
    ]
    if data.hard.any():
        clauses.append("an intervention sets its targets regardless of the other variables")
    if data.targeted.any():
        clauses.append(_MODULARITY)
    return clauses


def _describe_group_effects(model: Assumptions) -> str | None:
    groups = (
        sorted({term.group for node in model.declared_nodes for term in node.group_terms}) if model.mechanisms else []
    )
    if not groups:
        return None
    return (
        f"rows are independent given the effects of {join_names(groups)}, which are normal and unrelated to the parents"
    )


def list_adjustment_assumptions(
    pair: SolvedPair, means: Sequence[str] | None = None, confounding: str = _NO_CONFOUNDERS, extra: Sequence[str] = ()
) -> list[str]:
    """Those of regression adjustment. `means` replaces the adaptive estimator's clauses."""
    question, model = pair.question, pair.question.model
    if model.confounding == "any" or not question.may_have_effect[0]:
        return add_structural_assumptions(pair, [])
    if model.confounding_bound is not None:
        confounding = describe_confounding_bound(model.confounding_bound, pair.cause, pair.outcome)
    means = list_adaptive_assumptions(pair) if means is None else means
    intercepts = [] if model.intercept else ["the means are without intercepts"]
    clauses = [confounding, *means, *intercepts, describe_measurement(pair), describe_independence(question.data)]
    return add_structural_assumptions(pair, [*clauses, *extra])


def list_mechanism_assumptions(pair: SolvedPair) -> list[str]:
    """Those of a sandwich-adjusted likelihood on a declared graph."""
    return list_adjustment_assumptions(pair, ["the declared means are right, though the noise may differ"])


def list_adaptive_assumptions(pair: SolvedPair) -> list[str]:
    """What the adaptive, doubly robust estimator needs of the distribution. It depends on no row's values."""
    question, cause, outcome = pair.question, pair.cause, pair.outcome
    has_contrast = question.contrast is not None and not pair.is_scaled_slope
    clauses = []
    if can_adjust(pair):
        overlap = "{cause} varies at every value of what is adjusted for (overlap)"
        if has_contrast or pair.has_binary_cause or not question.estimand.averages_over_all:
            overlap = _OVERLAP_CLAUSES[question.estimand.population]
        clauses += [overlap.format(cause=cause), describe_nuisance_functions(outcome, cause)]
    if has_contrast and not pair.has_binary_cause:
        clauses.append(f"if {cause} is continuous, the mean of {outcome} is smooth in it")
    return clauses


def can_adjust(pair: SolvedPair) -> bool:
    """Whether the data have any column, apart from the pair, that an estimator may adjust for."""
    data = pair.question.data
    return data.has_covariates or data.has_dependent_rows or len(data.variables) > 2


def describe_nuisance_functions(outcome: str, treatment: str) -> str:
    """The condition for double robustness: one of the two regressions on the adjustment set can be estimated."""
    return (
        f"how {outcome} or else {treatment} depends on what is adjusted for can be learnt from the rows (smooth "
        "functions, steps and products of up to three)"
    )


def describe_measurement(pair: SolvedPair) -> str:
    """The departures that no observational data can reveal: measurement error, and compositional data."""
    estimand = pair.question.estimand
    causes = ", ".join([pair.cause, *estimand.scheme.other_causes, *estimand.mediators])
    measured = f"{causes} and what is adjusted for are" if can_adjust(pair) else f"{pair.cause} is"
    if names := pair.question.model.measurement_error:
        return f"the only measurement error is that declared for {join_names(sorted(names))}"
    if pair.has_binary_cause or pair.outcome in pair.question.data.binary:
        return f"{measured} measured without error"
    return f"{measured} measured without error, and {pair.cause} and {pair.outcome} are not shares of one total"


def list_design_assumptions(pair: SolvedPair) -> list[str]:
    """Those that every method adds to its own: on the contrast, the conditions, the weights and missing values."""
    question, data = pair.question, pair.question.data
    if not question.may_have_effect[0]:
        return []
    clauses = []
    if question.estimand.is_natural:
        clauses.append(
            f"the noise of {join_names(question.estimand.mediators)} under one value of {pair.cause} is independent of "
            f"that of {pair.outcome} under the other, which no experiment can confirm"
        )
    if pair.is_scaled_slope and question.contrast is not None and question.model.linear and not pair.has_binary_cause:
        clauses.append(f"the contrast is the slope times its length, so {pair.outcome} is linear in {pair.cause}")
    if len(data.regimes) > 1:
        clauses.append("no batch effect coincides with a condition")
    if data.has_dependent_rows:
        clauses.append(f"{pair.cause} in one row does not affect {pair.outcome} in another")
    if data.weights_name is not None:
        clauses.append(f"the weights {data.weights_name} are inversely proportional to the probabilities of sampling")
    if data.imputed_names:
        clauses.append("the imputed values are missing at random given the other columns, which can predict them")
    if any(note.startswith(DROPPED_ROWS_PREFIX) for note in data.notes):
        clauses.append(f"whether a row was dropped does not depend on {pair.outcome}, given the columns before it")
    return clauses


def add_structural_assumptions(pair: SolvedPair, clauses: Sequence[str], graph: str | None = None) -> list[str]:
    """Surround an estimator's `clauses` with those on the graph, the covariates and the interventions."""
    data = pair.question.data
    modularity = [_MODULARITY] if data.targeted.any() else []
    return [graph or describe_graph(pair.question.model), *list_covariate_assumptions(data), *clauses, *modularity]


GRAPH_ADJUSTMENT = AssumptionSet("the graph", list_adjustment_assumptions, "graph", requires_model=False)
"""Those of adjusting for a set that the declared graph determines."""


def describe_graph(model: Assumptions) -> str:
    if model.graph is not None:
        return "the declared graph is right"
    knowledge = {"tiers": model.tiers, "required edges": model.required, "forbidden edges": model.forbidden}
    if declared := [name for name, constraints in knowledge.items() if constraints]:
        return f"the graph is acyclic, and follows the declared {', '.join(declared)}"
    return "the graph is acyclic"


def describe_independence(data: Dataset) -> str:
    """The assumption on the dependence between observations."""
    if data.cluster_name == REPEATED_ROWS:
        return "rows are independent, apart from identical copies"
    if data.cluster_name:
        return f"rows with different {data.cluster_name} are independent"
    if data.time_name:
        return f"rows that are far apart in {data.time_name} are nearly independent"
    return "rows are independent"


def describe_confounding_bound(partial_r_squared: float, cause: str, outcome: str) -> str:
    percentage = f"{100 * partial_r_squared:.6g}%"
    return f"hidden causes explain at most {percentage} of what adjusting leaves of {cause} and of {outcome}"


def list_covariate_assumptions(data: Dataset) -> list[str]:
    return ["the covariates come before the cause"] if data.has_covariates else []


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Such as "a, b and c". A long list is cut short."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} more"]
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _qualify_intercept(clause: str, model: Assumptions) -> str:
    return clause if model.intercept else f"{clause}, without intercepts"
