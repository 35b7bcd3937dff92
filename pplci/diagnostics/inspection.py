"""Where the model fails: which variable, in which regime, and in what way."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pplci.arrays import Ints
from pplci.data.regime import find_mechanism_regimes
from pplci.diagnostics.findings import Finding, Residuals, select_significant
from pplci.diagnostics.global_tests import find_autocorrelation, find_unequal_variances
from pplci.diagnostics.model_check import (
    ModelCheck,
    check_declarations,
    check_linear_model,
    exceeds_search_budget,
    get_best_graph_view,
    run_model_check,
)
from pplci.diagnostics.score_tests import MIN_OBSERVATIONS
from pplci.diagnostics.sequential_tests import OrderTester
from pplci.errors import BudgetError, NotApplicableError, format_names
from pplci.graph.matrices import sort_topologically
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.likelihood.gaussian.goodness_of_fit import find_large_regimes
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.problem.problem import Problem
from pplci.search_limits import SearchBudgetError, SearchLimits

_CONSTANT_TOLERANCE = 1e-10
"""An intervention value whose norm about its mean is below this fraction of its offset is constant."""


class Inspection(NamedTuple):
    model_check: ModelCheck
    findings: list[Finding]
    """Largest first. Apart from autocorrelation, there are none unless the check fails."""
    order: list[str]
    residuals: dict[str, Residuals]
    notes: list[str]


def inspect_model(problem: Problem) -> Inspection:
    return _inspect_linear_model(problem) if problem.model.linear else _inspect_mechanisms(problem)


def _inspect_linear_model(problem: Problem) -> Inspection:
    data, gaussian = problem.data, problem.self_weighting.as_linear_gaussian()
    if not find_large_regimes(data).any() and not exceeds_search_budget(problem):
        min_count = 2 * problem.variable_count + 2
        raise NotApplicableError(f"There are too few rows: check needs {min_count} in some regime.")
    fit, check = check_linear_model(problem), run_model_check(problem)
    if isinstance(fit, str):
        raise SearchBudgetError(f"There is no model check, as {fit}.")
    tested, neighbors = (gaussian, None) if fit.neighborhoods is None else fit.neighborhoods[:2]
    order = fit.order[0]
    if check.failed and tested.data.hard.any():
        with suppress(BudgetError):
            order = _find_order_with_soft_targets(tested)
    residuals = OrderTester(tested, neighbors).compute_residuals(order)
    findings = find_autocorrelation(problem)
    if check.failed and not check.only_families:
        findings += select_significant(fit.list_findings(tested, order) + find_unequal_variances(tested, residuals))
    findings += _list_declaration_findings(problem, check)

    notes = list(data.notes)
    if small := [regime for regime, count in zip(data.regimes, data.counts, strict=True) if count < MIN_OBSERVATIONS]:
        notes.append(f"Too few rows to inspect: {format_names(small)}.")
    if fit.neighborhoods is not None:
        regime = data.regimes.index(tested.data.regimes[0])
        residuals = {name: each._replace(codes=each.codes + regime) for name, each in residuals.items()}
    elif (sample_size := len(gaussian.subsample.codes)) < len(data):
        notes.append(f"The findings use a sample of {sample_size:,} rows.")
    return Inspection(check, findings, [data.variables[node] for node in order], residuals, notes)


def _inspect_mechanisms(problem: Problem) -> Inspection:
    check, declarations, data = run_model_check(problem), check_declarations(problem), problem.data
    if declarations is None or check.pvalue is None:
        raise NotApplicableError(f"There is no model check, as {check.reason}.")
    findings = [*find_autocorrelation(problem), *_list_declaration_findings(problem, check)]
    order = [data.variables[node] for node in get_best_graph_view(problem).knowledge.causal_order]
    return Inspection(check, findings, order, declarations.residuals, list(data.notes))


def _list_declaration_findings(problem: Problem, check: ModelCheck) -> list[Finding]:
    declarations = check_declarations(problem)
    return select_significant(declarations.means + declarations.families) if declarations and check.failed else []


def _find_order_with_soft_targets(problem: Problem) -> Ints:
    """An imperfect intervention misleads the order, so treat each target whose values vary as a soft target."""
    data, regimes = problem.data, find_large_regimes(problem.data)
    statistics = problem.summary.select_regimes(regimes)
    factors = statistics.factors[0, :, 1:]
    is_constant = np.linalg.norm(factors[:, :, 1:], axis=2) <= _CONSTANT_TOLERANCE * np.abs(factors[:, :, 0])
    hard = data.hard[regimes] & is_constant
    mechanisms = find_mechanism_regimes(hard, data.targeted[regimes] & ~hard)
    likelihood = GaussianLikelihood(statistics, mechanisms, problem.knowledge, False)
    costs = GaussianCosts(likelihood, search_limits=SearchLimits.QUICK)
    return sort_topologically(costs.best_graph[0] | problem.knowledge.precedes)
