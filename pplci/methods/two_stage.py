"""The method "two-stage": discard the orders that a test rejects, then unite the intervals of the remaining ones."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from pplci.answers.assumptions import (
    EQUAL_VARIANCES,
    GRAPH_ADJUSTMENT,
    INDEPENDENT_NOISE,
    AssumptionSet,
    SolvedPair,
    list_adaptive_assumptions,
    list_adjustment_assumptions,
)
from pplci.answers.candidates import Inversion
from pplci.answers.provenance import FINITE_SAMPLE
from pplci.arrays import Floats
from pplci.diagnostics.model_check import check_linear_model
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.classical import Estimator
from pplci.estimators.downstream_interventions import DownstreamAdjustment
from pplci.estimators.refit import RefitEachSet
from pplci.methods.method import (
    ORDER_ALPHA_FRACTION,
    InvertedTest,
    build_adjustment_inversion,
    compute_rescaled_profile,
    get_search_cost_objection,
)
from pplci.problem import requirements
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature, Restriction
from pplci.structure.evidence import DagEvidence, PdagEvidence, StructureEvidence
from pplci.structure.independence import select_order_test, uses_independence_test
from pplci.structure.order_tests import (
    describe_selection_bias,
    has_order_test,
    has_selection_bias,
    run_likelihood_order_test,
)
from pplci.structure.orders import OrderConfidenceSet, OrderTest, build_permitted_orders

_HEAVY_TAIL_LEVEL = 0.03
"""About how often normal errors are classed as heavy-tailed, which only retains a few more orders."""
_MARGINAL_PASS_PVALUE = 0.1
"""Where the model check has 50% power, most nonlinearities that it misses still bring its p-value below this."""
_MIN_TAIL_FACTOR = 2.5
"""From the audit: with less, a cubic mechanism misleads the order test before the model check can detect it."""


@dataclass(frozen=True)
class TwoStage(InvertedTest):
    order_test: OrderTest = run_likelihood_order_test
    estimator: Estimator = DownstreamAdjustment()  # noqa: RUF009 (it is frozen)
    adjusts_for_parents: bool = False
    """Whether a declared graph's optimal adjustment set gains the cause's parents, in case an edge is omitted."""
    name = "two-stage"
    has_closed_form = True
    restrictions = (
        requirements.NEEDS_NO_LATENT_NODES,
        requirements.NEEDS_NO_ARBITRARY_CONFOUNDING,
        Restriction(
            ProblemFeature.BOUNDED_CONFOUNDING | ProblemFeature.UNKNOWN_ORDER,
            "an unmeasured confounder could bias its order test",
        ),
        requirements.NEEDS_LINEAR_GAUSSIAN_MODEL,
        requirements.NEEDS_NO_PARTIAL_VARIANCES,
    )

    def get_cost_objection(self, problem: Problem) -> str | None:
        return get_search_cost_objection(problem) if problem.model.graph is None else None

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return _build_assumptions(problem, is_robust=False)

    def build_inversion(self, question: Question) -> Inversion:
        problem, estimator = question.problem, self.estimator
        evidence: StructureEvidence
        if problem.knowledge.has_one_graph:
            evidence = DagEvidence(problem, self.adjusts_for_parents and problem.model.graph is not None)
        elif ProblemFeature.UNDIRECTED_EDGES in problem.features:
            evidence, estimator = PdagEvidence(problem, self.adjusts_for_parents), RefitEachSet(estimator)
        elif has_selection_bias(question):
            evidence = build_permitted_orders(problem, (describe_selection_bias(question),))
        else:
            evidence = self.order_test(problem, ORDER_ALPHA_FRACTION * question.alpha)
        inversion = build_adjustment_inversion(question, evidence, estimator)
        is_exact = not evidence.alpha_spent and not problem.data.has_design_effect
        return inversion._replace(guarantee=FINITE_SAMPLE) if is_exact else inversion


class RobustTwoStage(InvertedTest):
    """The default's form of `TwoStage`, for any model: a conservative order test, and adaptive adjustment."""

    name = TwoStage.name

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return _build_assumptions(problem, is_robust=True)

    def build_inversion(self, question: Question) -> Inversion:
        order_test = select_order_test(question.problem, run_conservative_order_test)
        method = TwoStage(order_test, RobustAdjustment(question.target), adjusts_for_parents=True)
        inversion = method.build_inversion(replace(question, problem=question.problem.as_linear_gaussian()))
        return inversion._replace(guarantee=None)

    def profile(self, question: Question, values: Floats) -> Floats:
        return compute_rescaled_profile(question, self.build_inversion(question), values)


def run_conservative_order_test(problem: Problem, alpha: float) -> OrderConfidenceSet:
    """An `OrderTest` with a larger critical value if the errors have heavy tails, or the check passes marginally.

    A nonlinear mechanism can resemble a linear one in the reverse direction with heavy-tailed errors. The model check
    cannot distinguish them without rejecting linear models with heavy tails, so the order test allows for both.
    """
    fit = check_linear_model(problem)
    if isinstance(fit, str) or not has_order_test(problem):
        return run_likelihood_order_test(problem, alpha)
    kurtosis_z = fit.tester.get_normality(fit.order).kurtosis_z.max(axis=1)
    has_heavy_tails = kurtosis_z > -ndtri(_HEAVY_TAIL_LEVEL / problem.variable_count)
    is_ambiguous = has_heavy_tails | (fit.pvalue < _MARGINAL_PASS_PVALUE)
    return run_likelihood_order_test(problem, alpha, min_tail_factor=np.where(is_ambiguous, _MIN_TAIL_FACTOR, 1.0))


def _build_assumptions(problem: Problem, is_robust: bool) -> AssumptionSet:
    list_clauses = partial(_list_assumptions, is_robust=is_robust)
    if problem.model.graph is not None:
        return GRAPH_ADJUSTMENT._replace(list_clauses=list_clauses, requires_model=not is_robust)
    needs_linearity = not is_robust or _tests_order(problem)
    list_clauses = partial(list_clauses, tests_order=needs_linearity)
    summary = "nothing hidden; linear" if needs_linearity else "nothing hidden"
    return AssumptionSet(summary, list_clauses, TwoStage.name, requires_model=not is_robust)


def _tests_order(problem: Problem) -> bool:
    return uses_independence_test(problem) or problem.as_linear_gaussian().memoize(has_order_test)


def _list_assumptions(pair: SolvedPair, is_robust: bool, tests_order: bool = False) -> list[str]:
    problem, downstream = pair.question.problem, pair.diagnostics.downstream_observation_count
    has_graph, extra = problem.model.graph is not None, []
    if is_robust:
        means = list_adaptive_assumptions(pair)
        if tests_order:
            means.append("effects are linear, for the test of the causal order only")
    elif not has_graph and (downstream or not problem.knowledge.has_one_graph):
        means = ["effects are linear"]
    else:
        means = [f"{pair.outcome} is linear in {pair.cause} and in what is adjusted for"]
    if downstream and has_graph:
        means.append(f"every effect on the paths from {pair.cause} to {pair.outcome} is linear")
    if not has_graph and problem.model.gaussian and problem.equal_variances:
        extra.append(EQUAL_VARIANCES)
    if not has_graph and is_robust and uses_independence_test(problem):
        extra.append(INDEPENDENT_NOISE)
    return list_adjustment_assumptions(pair, means, extra=extra)
