"""The model check: whether any plausible order explains the data, under the declared model and without confounding.

It depends on neither the pair nor the requested level, so every question gets the same result.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.findings import (
    ADVICE_BY_KIND,
    AUTOCORRELATION,
    CONFOUNDING,
    DEPENDENT_ERRORS,
    FAMILY_LEVEL_FRACTION,
    HETEROSKEDASTICITY,
    NONLINEARITY,
    Finding,
    MechanismFindings,
    adjust_pvalue,
    get_min_pvalue,
    has_testable_families,
    select_significant,
)
from pplci.diagnostics.global_tests import SaturatedModelTest, compare_with_saturated_model, find_autocorrelation
from pplci.diagnostics.sequential_tests import (
    MIN_NEIGHBORHOOD_OBSERVATIONS,
    NeighborhoodProblem,
    OrderTester,
    SeparationTester,
    restrict_to_neighborhoods,
)
from pplci.errors import BudgetError, UnsolvedError
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.problem.node_columns import bind_nodes
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import NOT_ONE_DAG
from pplci.search.builder import is_dense_search_quick
from pplci.search_limits import SearchLimits
from pplci.structure.independence import (
    INDEPENDENCE_ALPHA,
    IndependenceResult,
    run_independence_tests,
    uses_independence_test,
)
from pplci.structure.order_tests import may_search_be_quick

CHECK_LEVEL = 0.01
"""A failure widens the default's set, so type I errors are kept rare."""
_SATURATED_LEVEL_FRACTION = 0.25
"""Of the level. The rest goes to the sequential tests, which have more power against a single departure."""
_INDEPENDENCE_LEVEL_FRACTION = INDEPENDENCE_ALPHA / CHECK_LEVEL
"""Where orders are ranked by the independence of their errors. The check then fails whenever no order passes."""
_SEARCH_TOO_LARGE = (
    f"the orders are too many to search, and what needs no search needs {MIN_NEIGHBORHOOD_OBSERVATIONS} rows without "
    "intervention"
)


@dataclass(frozen=True)
class ModelCheck:
    """Whether any permitted graph explains the data, under the declared model and without unmeasured confounding."""

    pvalue: float | None
    """None where there is no check."""
    statistic: float | None = None
    df: int = 0
    """These two are of the comparison with the saturated model, where there is one."""
    reason: str | None = None
    """Why there is no check."""
    contradictions: tuple[str, ...] = ()
    """After a failure, sentences on what contradicts the model most."""
    not_normal: tuple[str, ...] = ()
    """The variables whose errors are significantly non-normal. That alone is no failure."""
    dependent_rows: str | None = None
    """A warning about autocorrelated errors. It is no failure: the order of a file's rows may mean nothing."""
    left_out: str | None = None
    """What was not tested, if the orders are too many for the whole check."""
    wrong_means: tuple[str, ...] = ()
    wrong_families: tuple[str, ...] = ()
    """After a failure, the variables whose mean in a nonlinear model, or whose declared family, does not fit."""
    only_families: bool = False
    """Whether nothing but a declared family fails."""
    untested: tuple[str, ...] = ()
    """The variables whose declared mean or family could not be fitted, or has too few observations to test."""
    only_form_tested: bool = False
    """Whether the data could contradict only the form of the regressions, and no edge, order or intervention."""
    heteroskedastic_binary: bool = False
    """Whether a 0/1 variable's variance changes with its mean. It is no failure, but violates a normal likelihood."""

    @property
    def failed(self) -> bool:
        """Whether the p-value is below 0.01."""
        return self.pvalue is not None and self.pvalue < CHECK_LEVEL

    def to_dict(self) -> dict[str, Any]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return fields | {"failed": self.failed}


class LinearGoodnessOfFit(NamedTuple):
    """The check of every replicate of a linear model, apart from its declared families."""

    pvalue: Floats
    """`(replicate,)`: NaN where there was nothing to test."""
    order: Ints
    """`(replicate, position)`: the order with the greatest p-value."""
    tester: OrderTester | SeparationTester
    saturated: SaturatedModelTest | None = None
    neighborhoods: NeighborhoodProblem | None = None
    """What was tested, if the whole problem exceeds the search budget."""
    independence: IndependenceResult | None = None
    is_heteroskedastic_binary: Mask | bool = False
    """`(replicate,)`: where the check passes only because a 0/1 variable's variance may change with its mean."""

    def list_findings(self, problem: Problem, order: Ints) -> list[Finding]:
        """Of the first replicate, along `order`."""
        exogenous = _list_untested_roots(problem)
        findings = [finding for finding in self.tester.list_findings(order) if finding.variable not in exogenous]
        if self.independence is None or not self.independence.pvalue[0] < INDEPENDENCE_ALPHA:
            return findings
        name = problem.data.variables[self.independence.worst_node[0]]
        pvalue = float(adjust_pvalue(self.independence.pvalue[0], 1 / _INDEPENDENCE_LEVEL_FRACTION))
        return [*findings, Finding(name, "all", DEPENDENT_ERRORS, pvalue, 0.0, "in the order that comes nearest")]


def check_linear_model(problem: Problem) -> LinearGoodnessOfFit | str:
    """The cached check of all replicates, or the reason why there is none."""
    if not problem.model.linear:
        if problem.model.has_unknown_edges and not problem.model.has_latent_variables:
            return "no best order was found in which to test the families"
        return "it takes no hidden causes in a nonlinear model"
    fit = _get_linear_fit(problem, tests_binary_variance=True)
    if isinstance(fit, str) or not (is_rejected := fit.pvalue < CHECK_LEVEL).any() or not problem.data.binary:
        return fit
    relaxed = _get_linear_fit(problem, tests_binary_variance=False)
    if isinstance(relaxed, str):
        return fit
    pvalue = np.where(is_rejected, relaxed.pvalue, fit.pvalue)
    return relaxed._replace(pvalue=pvalue, is_heteroskedastic_binary=is_rejected & ~(pvalue < CHECK_LEVEL))


def _get_linear_fit(problem: Problem, tests_binary_variance: bool) -> LinearGoodnessOfFit | str:
    gaussian = problem.self_weighting.as_linear_gaussian()
    fit = gaussian.memoize(_run_linear_tests, uses_independence_test(problem), tests_binary_variance)
    if isinstance(fit, str):
        return fit
    fraction = 1 - FAMILY_LEVEL_FRACTION * has_testable_families(problem)
    fraction -= _INDEPENDENCE_LEVEL_FRACTION * bool(fit.independence)
    pvalue = adjust_pvalue(fit.pvalue, 1 / fraction) if fraction < 1 else fit.pvalue
    if fit.independence:
        pvalue = np.fmin(pvalue, adjust_pvalue(fit.independence.pvalue, 1 / _INDEPENDENCE_LEVEL_FRACTION))
    return fit._replace(pvalue=pvalue)


def _run_linear_tests(
    problem: Problem, with_independence: bool, tests_binary_variance: bool
) -> LinearGoodnessOfFit | str:
    if problem.features & NOT_ONE_DAG:
        separations = SeparationTester(problem, tests_binary_variance)
        orders = np.tile(separations.order, (problem.data.replicates, 1))
        return LinearGoodnessOfFit(separations.compute_pvalue(), orders, separations)
    if exogenous := _list_untested_roots(problem):
        # The saturated model would test their independence. They come first, so that the rest are tested against them.
        order = np.array(
            sorted(problem.knowledge.causal_order, key=lambda node: problem.data.variables[node] not in exogenous)
        )
        fit = LinearGoodnessOfFit(
            np.ones(1), order[None], OrderTester(problem, tests_binary_variance=tests_binary_variance)
        )
        return fit._replace(pvalue=np.array([get_min_pvalue(fit.list_findings(problem, order))]))
    if may_search_be_quick(problem):
        with suppress(BudgetError):
            return _run_full_tests(
                problem.replace_search_limits(SearchLimits.QUICK), with_independence, tests_binary_variance
            )
    neighborhoods = restrict_to_neighborhoods(problem)
    if neighborhoods is None:
        return _SEARCH_TOO_LARGE
    tester = OrderTester(neighborhoods.problem, neighborhoods.neighbors, tests_binary_variance)
    pvalue, orders = tester.search_orders(CHECK_LEVEL, is_decided=np.zeros(1, bool))
    return LinearGoodnessOfFit(pvalue, orders, tester, neighborhoods=neighborhoods)


def _list_untested_roots(problem: Problem) -> tuple[str, ...]:
    """The exogenous roots of formulas, if there are several, whose joint distribution the model leaves open."""
    names = tuple(name for name in problem.model.exogenous if name not in problem.data.targets)
    is_fixed_order = problem.data.replicates == 1 and problem.knowledge.has_one_graph
    return names if len(problem.model.exogenous) > 1 and is_fixed_order else ()


def _run_full_tests(problem: Problem, with_independence: bool, tests_binary_variance: bool) -> LinearGoodnessOfFit:
    independence = problem.memoize(run_independence_tests, INDEPENDENCE_ALPHA) if with_independence else None
    if not is_dense_search_quick(problem.variable_count, True):
        # A named method may have cached a larger search. Using it would make the result depend on the method.
        problem = problem.with_knowledge(problem.knowledge)
    tester = OrderTester(problem, tests_binary_variance=tests_binary_variance)
    # The saturated model compares the regimes' variances too.
    saturated = (
        compare_with_saturated_model(problem) if tests_binary_variance or not _may_shift_binary(problem) else None
    )
    pvalue, fraction = np.full(problem.data.replicates, np.nan), 1.0
    if saturated is not None:
        pvalue, fraction = adjust_pvalue(saturated.pvalue, 1 / _SATURATED_LEVEL_FRACTION), 1 - _SATURATED_LEVEL_FRACTION
    is_decided, initial_orders = pvalue < CHECK_LEVEL, None
    if independence and not np.isnan(independence.pvalue).all():
        is_decided, initial_orders = independence.pvalue < INDEPENDENCE_ALPHA, independence.order
    sequential_pvalue, orders = tester.search_orders(fraction * CHECK_LEVEL, is_decided, initial_orders)
    pvalue = np.fmin(pvalue, adjust_pvalue(sequential_pvalue, 1 / fraction))
    return LinearGoodnessOfFit(pvalue, orders, tester, saturated, independence=independence)


def _may_shift_binary(problem: Problem) -> bool:
    """Whether an intervention on another variable may change the mean of a 0/1 variable."""
    data = problem.data
    is_descendant = problem.knowledge.possible_ancestor_matrix[data.targeted.any(axis=0)].any(axis=0)
    return bool(is_descendant[np.isin(data.variables, data.binary)].any())


def check_declarations(problem: Problem, replicate: int = 0) -> MechanismFindings | None:
    """The cached tests of the declared means and families, if there are any."""
    problem = problem.self_weighting
    if not problem.model.linear:
        if problem.features & NOT_ONE_DAG:
            return None
        from pplci.diagnostics.mechanism_tests import check_mechanisms

        try:
            return get_best_graph_view(problem.select_replicate(replicate)).memoize(check_mechanisms)
        except BudgetError, UnsolvedError:
            if problem.model.has_unknown_edges:
                return None
            raise
    if not has_testable_families(problem) or isinstance(fit := check_linear_model(problem), str) or fit.neighborhoods:
        return None
    from pplci.diagnostics.mechanism_tests import check_families

    return problem.select_replicate(replicate).memoize(check_families, tuple(fit.order[replicate].tolist()))


def get_best_graph_view(problem: Problem) -> Problem:
    """A nonlinear problem on its declared graph or, without one, on the maximal graph of its best order."""
    return problem.memoize(_build_best_graph_view) if problem.model.has_unknown_edges else problem


def _build_best_graph_view(problem: Problem) -> Problem:
    from pplci.likelihood.numeric import NumericLikelihood

    edges = problem.memoize(NumericLikelihood).best_graph
    model = bind_nodes(problem.data, problem.model.replace_edges(problem.data.variables, edges))
    return replace(problem, model=model, knowledge=BackgroundKnowledge.from_dag(edges))


def is_structure_rejected(problem: Problem) -> Mask:
    """`(replicate,)`: where the check fails for more than a declared family, which the default does not depend on."""
    if not problem.model.linear:
        return _are_declarations_rejected(problem, with_families=False)
    fit = check_linear_model(problem)
    is_rejected = np.zeros(problem.data.replicates, bool) if isinstance(fit, str) else fit.pvalue < CHECK_LEVEL
    if is_rejected.any() and (declared := get_checked_view(problem)) is not problem:
        # The declared terms may explain what a linear model does not.
        return is_rejected & is_structure_rejected(declared)
    return is_rejected


def get_checked_view(problem: Problem) -> Problem:
    """The problem with the declared families and terms, unless some of its variables cannot be tested."""
    view = problem.declared_view
    if view is None or view.model.linear:
        return view or problem
    if view.model.has_unknown_edges:
        return problem  # The families could select an order, on which the default's route must not depend.
    declarations = check_declarations(view)
    return problem if declarations is None or declarations.untested else view


def has_heteroskedastic_binary(problem: Problem) -> Mask:
    """`(replicate,)`: where the check passes, but a 0/1 variable's heteroskedasticity could mislead the order test."""
    fit = check_linear_model(problem)
    return np.zeros(problem.data.replicates, bool) | (not isinstance(fit, str) and fit.is_heteroskedastic_binary)


def is_model_rejected(problem: Problem) -> Mask:
    """`(replicate,)`: where the check fails."""
    is_rejected = _are_declarations_rejected(problem, with_families=True)
    return is_structure_rejected(problem) | is_rejected if problem.model.linear else is_rejected


def _are_declarations_rejected(problem: Problem, with_families: bool) -> Mask:
    by_replicate = (check_declarations(problem, replicate) for replicate in range(problem.data.replicates))
    pvalues = [get_min_pvalue(each.means + each.families * with_families if each else ()) for each in by_replicate]
    return np.array(pvalues) < CHECK_LEVEL


def exceeds_search_budget(problem: Problem) -> bool:
    """Whether the full check takes too long. If the design alone shows that, no part of the check is run."""
    if not may_search_be_quick(problem.as_linear_gaussian()):
        return True
    fit = check_linear_model(problem)
    return fit == _SEARCH_TOO_LARGE if isinstance(fit, str) else fit.neighborhoods is not None


def run_model_check(problem: Problem) -> ModelCheck:
    """Of the first replicate."""
    problem = get_checked_view(problem)
    check, declarations = _summarize_linear_check(problem), check_declarations(problem)
    if declarations is None:
        return check
    structure_pvalue = get_min_pvalue(declarations.means) if check.pvalue is None else check.pvalue
    pvalue = float(np.fmin(structure_pvalue, get_min_pvalue(declarations.families)))
    check = replace(check, not_normal=check.not_normal or declarations.not_normal, untested=declarations.untested)
    if np.isnan(pvalue):
        return check if problem.model.linear else replace(check, reason="no variable could be fitted and tested")
    check = replace(
        check,
        pvalue=pvalue,
        reason=None,
        only_form_tested=problem.model.linear and (check.only_form_tested or check.pvalue is None),
    )
    if not check.failed:
        return check
    means, families = select_significant(declarations.means), select_significant(declarations.families)
    only_families = not structure_pvalue < CHECK_LEVEL
    return replace(
        check,
        contradictions=(*check.contradictions, *(finding.describe() for finding in means[:1] + families[:1])),
        wrong_means=tuple(dict.fromkeys(finding.variable for finding in means if not only_families)),
        wrong_families=tuple(finding.variable for finding in families),
        only_families=only_families,
    )


def _summarize_linear_check(problem: Problem) -> ModelCheck:
    fit, autocorrelated = check_linear_model(problem), find_autocorrelation(problem)
    warning = f"{autocorrelated[0].describe()} {ADVICE_BY_KIND[AUTOCORRELATION]}" if autocorrelated else None
    if isinstance(fit, str):
        return ModelCheck(None, reason=fit, dependent_rows=warning)
    pvalue, saturated = float(fit.pvalue[0]), fit.saturated
    not_normal = tuple(compress(problem.data.variables, fit.tester.get_normality(fit.order).is_rejected[0]))
    is_heteroskedastic = bool(has_heteroskedastic_binary(problem)[0])
    kinds = fit.tester.get_tested_kinds(fit.order[0])
    has_global_test = any(test is not None and not np.isnan(test.pvalue[0]) for test in (saturated, fit.independence))
    if np.isnan(pvalue) or not (kinds or has_global_test):
        reason = f"the {'model' if problem.model.graph is None else 'graph'} implies nothing that these rows can test"
        if np.isnan(pvalue) and not is_heteroskedastic and not problem.features & NOT_ONE_DAG:
            reason = "the rows are too few to test anything"
        return ModelCheck(
            None,
            reason=reason,
            not_normal=not_normal,
            dependent_rows=warning,
            heteroskedastic_binary=is_heteroskedastic,
        )
    findings = select_significant(fit.list_findings(problem, fit.order[0])) if pvalue < CHECK_LEVEL else []
    return ModelCheck(
        pvalue,
        statistic=None if saturated is None else float(saturated.statistic[0]),
        df=0 if saturated is None else int(saturated.df[0]),
        contradictions=_describe_contradictions(findings),
        not_normal=not_normal,
        dependent_rows=warning,
        left_out=fit.neighborhoods and fit.neighborhoods.omissions,
        only_form_tested=not has_global_test and kinds <= {NONLINEARITY, HETEROSKEDASTICITY},
        heteroskedastic_binary=is_heteroskedastic,
    )


def _describe_contradictions(findings: list[Finding]) -> tuple[str, ...]:
    """The largest finding, and the largest disagreement with an experiment that no larger nonlinearity explains."""
    nonlinear_variables = set()
    for finding in findings:
        if finding.kind == NONLINEARITY:
            nonlinear_variables.add(finding.variable)
        if finding.kind == CONFOUNDING and finding.variable not in nonlinear_variables:
            # A mechanism shift of the same variable in the same regime is the same departure.
            is_duplicate = (findings[0].variable, findings[0].regime) == (finding.variable, finding.regime)
            return (finding.describe(),) if is_duplicate else (findings[0].describe(), finding.describe())
    return tuple(finding.describe() for finding in findings[:1])


def find_relevant_failures(question: Question, check: ModelCheck) -> list[str]:
    """The failures of `check` that the first pair's effect depends on, in a nonlinear model.

    It depends on the means of the causal nodes, and on the whole distribution of any input to a nonlinear mechanism.
    """
    problem, (cause, outcome) = question.problem, question.pairs[0]
    if not (check.failed or check.not_normal) or not problem.knowledge.possible_ancestor_matrix[cause, outcome]:
        return []
    from pplci.compiler.g_formula import get_g_formula

    g_formula = get_g_formula(problem.nodes, *question.names(0), problem.data.has_covariates)
    integrated = {node.name for node in g_formula.integrated_nodes}
    causal_nodes = set(compress(problem.data.variables, problem.knowledge.get_causal_nodes(cause, outcome)))
    means = [f"the mean of {name}" for name in check.wrong_means if name in causal_nodes | integrated]
    families = dict.fromkeys((*check.wrong_families, *check.not_normal))
    return means + [f"the family of {name}" for name in families if name in integrated]
