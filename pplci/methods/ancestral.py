"""The method "ancestral": unite the intervals of every order that the experiments and the background knowledge allow.

No likelihood ranks the orders.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

import numpy as np

from pplci.answers.assumptions import GRAPH_ADJUSTMENT, AssumptionSet, list_adjustment_assumptions
from pplci.answers.candidates import Candidates, Inversion
from pplci.answers.diagnostics import DiagnosticsLog, describe_outer_bound
from pplci.arrays import Floats, Mask
from pplci.data.subsampling import SUBSAMPLE_SIZE
from pplci.errors import BudgetError, format_names
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.classical import Estimator, compute_t_intervals
from pplci.estimators.experiment import find_shift_only_replicates
from pplci.estimators.feedback import estimate_experiment_effects
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.methods.method import (
    ORDER_ALPHA_FRACTION,
    AdaptiveMethod,
    ComponentTest,
    UnionOfTests,
    build_adjustment_inversion,
    build_unconstrained_inversion,
)
from pplci.numerics.grouping import group_equal_rows
from pplci.problem import requirements
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature, Restriction
from pplci.structure.ancestral import AncestralEvidence, enumerate_adjustment_sets, find_ancestral_relations
from pplci.structure.evidence import DagEvidence
from pplci.structure.order_tests import describe_selection_bias, has_selection_bias

_ARBITRARY_CONFOUNDING_NOTE = "A hidden cause could explain any association, and adjusting cannot remove it."
_OUTER_BOUND_SUFFIX = " That is before the allowance for heteroskedasticity, nonlinearity and any confounding."
_NO_RESIDUAL_CONFOUNDING = "no confounding is left after adjusting for all that comes earlier"
MAX_BRANCHINGS, MIN_BRANCHINGS = 100_000, 500
"""Of the branch-and-bound search, for one pair. The maximum takes about a second at 300 variables."""
_MAX_PAIRS_WITH_FULL_BUDGET = 20
_MAX_FITTING_WORK = 300_000_000_000
"""Pairs times observations times variables squared. That takes about five minutes."""
_MAX_VARIABLES_WITHOUT_PAIR_LIMIT = 100


@dataclass(frozen=True)
class Ancestral(AdaptiveMethod, UnionOfTests):
    uses_experiments: bool = True
    """Whether experiments may rule out orders. Otherwise only the background knowledge does."""
    name = "ancestral"
    has_closed_form = True
    restrictions = (
        requirements.NEEDS_NO_LATENT_NODES,
        requirements.NEEDS_NO_UNDIRECTED_EDGES,
        Restriction(ProblemFeature.NOT_LINEAR, "it needs a linear model"),
    )

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        model = problem.model
        if model.graph is not None and model.confounding != "any":
            return GRAPH_ADJUSTMENT
        summary = "nothing hidden" if model.confounding_bound is None else "the bound on hidden causes"
        list_clauses = partial(list_adjustment_assumptions, confounding=_NO_RESIDUAL_CONFOUNDING)
        return AssumptionSet(summary, list_clauses, self.name, requires_model=False)

    def iterate_tests(self, question: Question) -> Iterator[ComponentTest]:
        """One for each group of replicates whose experiments establish the same ancestral relations."""
        problem, knowledge, pairs = question.problem, question.knowledge, np.arange(len(question.pairs))
        estimator = RobustAdjustment(self.get_target(question))
        allows_any_confounding = ProblemFeature.ANY_CONFOUNDING in problem.features
        if knowledge.has_one_graph and not allows_any_confounding:
            inversion = build_adjustment_inversion(question, DagEvidence(problem), estimator)
            yield ComponentTest(np.arange(problem.data.replicates), pairs, question, inversion)
            return
        pvalues = _get_ancestor_pvalues(question, self.uses_experiments)
        alpha_spent = ORDER_ALPHA_FRACTION * question.alpha if np.isfinite(pvalues).any() else 0.0
        relations = find_ancestral_relations(pvalues, knowledge, alpha_spent)
        for replicates in group_equal_rows(relations.ancestors.reshape(len(pvalues), -1)):
            group_knowledge = knowledge.with_ancestors(relations.ancestors[replicates[0]])
            group = replace(question, problem=problem.select_replicates(replicates).with_knowledge(group_knowledge))
            notes = _describe_contradictions(problem, relations.contradictory[replicates[0]])
            notes += (describe_selection_bias(question),) if has_selection_bias(question) else ()
            if allows_any_confounding:
                inversion = build_unconstrained_inversion(group, _ARBITRARY_CONFOUNDING_NOTE)._replace(notes=notes)
            else:
                _check_pair_limit(group)
                interval_alpha, branchings = question.alpha - alpha_spent, _get_branching_budget(question)
                orders = AncestralEvidence(group.problem, alpha_spent, notes, interval_alpha, branchings)
                inversion = _build_bounded_inversion(group, orders, estimator)
            yield ComponentTest(replicates, pairs, group, inversion)


def _build_bounded_inversion(question: Question, orders: AncestralEvidence, estimator: Estimator) -> Inversion:
    inversion = build_adjustment_inversion(question, orders, estimator)

    def iterate_candidates(critical_value: float) -> Iterator[Candidates]:
        yield from inversion.iterate_candidates(critical_value)
        # Which pairs needed bounds is known only after the pass.
        if inversion.diagnostics and question.data.replicates == 1:
            _record_outer_bounds(orders, inversion.diagnostics)

    return inversion._replace(iterate_candidates=iterate_candidates)


def infer_ancestral_knowledge(question: Question, as_declared: bool = False) -> BackgroundKnowledge:
    """The background knowledge, with the ancestral relations that the first replicate's experiments establish.

    With `as_declared`, interventions that are not declared soft are taken to be hard.
    """
    pvalues = _get_ancestor_pvalues(question, as_declared=as_declared)
    relations = find_ancestral_relations(pvalues, question.knowledge, ORDER_ALPHA_FRACTION * question.alpha)
    return question.knowledge.with_ancestors(relations.ancestors[0])


def depends_on_hard_interventions(question: Question) -> Mask | bool:
    """`(replicate, pair)`: where another target is an ancestor of the cause or the outcome only if its arm is hard.

    If that arm is soft, the variable may instead be an ancestor of the target, which the test of the order rules out.
    An arm that changes more than the target's mean counts as hard here.
    """
    problem, (causes, outcomes) = question.problem, question.pairs.T
    if problem.data.context.is_hard_declared:
        return False
    level, is_affected = ORDER_ALPHA_FRACTION * question.alpha, np.zeros((problem.data.replicates, len(causes)), bool)
    for target in np.flatnonzero(problem.data.hard.any(axis=0)).tolist():
        # This test is far cheaper than the fits, and most hard arms fail it.
        if (is_shift_only := find_shift_only_replicates(problem, target)).any():
            effects = problem.memoize(estimate_experiment_effects, target)
            needs_hard = is_shift_only[:, None] & (effects.declared_pvalue < level) & (effects.pvalue >= level)
            is_affected |= (needs_hard[:, causes] | needs_hard[:, outcomes]) & (causes != target)
    return is_affected


def _check_pair_limit(question: Question) -> None:
    """Each pair that needs bounds takes its own regressions, on most of the variables."""
    problem = question.problem
    max_pairs = max(_MAX_FITTING_WORK // (min(len(problem.data), SUBSAMPLE_SIZE) * problem.variable_count**2), 1)
    if problem.variable_count <= _MAX_VARIABLES_WITHOUT_PAIR_LIMIT or len(question.pairs) <= max_pairs:
        return
    bounded_pair_count = sum(
        int(problem.knowledge.possible_ancestor_matrix[cause, outcomes].sum())
        for cause, outcomes in question.by_cause
        if enumerate_adjustment_sets(problem, cause) is None
    )
    if bounded_pair_count > max_pairs:
        raise BudgetError(
            f"With {problem.variable_count} variables in open order, each of {bounded_pair_count:,} pairs needs a "
            f"search of its own, and the limit for these rows is {max_pairs:,}. Name some causes and outcomes "
            "(--causes, --outcomes), ask for one pair with effect, use method 'experiment' for the causes that have "
            "one, or declare tiers or a graph."
        )


def _get_branching_budget(question: Question) -> int:
    """For each pair. A bound gains little from a tenfold budget, so many pairs share one."""
    per_pair = MAX_BRANCHINGS * _MAX_PAIRS_WITH_FULL_BUDGET // (len(question.pairs) * question.data.replicates)
    return min(max(per_pair, MIN_BRANCHINGS), MAX_BRANCHINGS)


def _record_outer_bounds(orders: AncestralEvidence, log: DiagnosticsLog) -> None:
    """For each pair that `orders` bounded, record how much wider its set can be than the exact union."""
    problem = orders.problem
    for (cause, outcome), (extremal_sets, branches) in orders.bounds_by_pair.items():
        assert branches.bounds is not None
        intervals = compute_t_intervals(problem, extremal_sets, orders.interval_alpha)
        has_path = problem.knowledge.find_possible_descendants(cause, intervals.sets.mask)[:, outcome]
        slope, half_width = intervals.slope[has_path], intervals.compute_half_width()[has_path]
        inner = (slope - half_width).min(initial=np.inf), (slope + half_width).max(initial=-np.inf)
        if inner != (-np.inf, np.inf):
            outer = float(branches.bounds.low.min()), float(branches.bounds.high.max())
            log.record(cause, outcome, describe_outer_bound("adjustment sets", inner, outer, _OUTER_BOUND_SUFFIX))


def _get_ancestor_pvalues(question: Question, uses_experiments: bool = True, as_declared: bool = False) -> Floats:
    """One of `_compute_ancestor_pvalues`, but all NaN if selection on the cause could bias the tests."""
    problem = question.problem
    if has_selection_bias(question) or not uses_experiments:
        return np.full((problem.data.replicates, problem.variable_count, problem.variable_count), np.nan)
    return problem.memoize(_compute_ancestor_pvalues)[int(as_declared)]


def _compute_ancestor_pvalues(problem: Problem) -> Floats:
    """`(2, replicate, cause, outcome)`, of no effect: allowing for soft interventions, and taking them as declared.

    They are NaN without an experiment, or where the order is known.
    """
    effects = [problem.memoize(estimate_experiment_effects, target) for target in range(problem.variable_count)]
    return np.stack([(each.pvalue, each.declared_pvalue) for each in effects], axis=2)


def _describe_contradictions(problem: Problem, is_contradictory: Mask) -> tuple[str, ...]:
    names = np.array(problem.data.variables, object)
    relations = list(starmap("{} moves {}".format, names[np.argwhere(is_contradictory)]))
    if not relations:
        return ()
    return (
        f"These findings of the experiments form a cycle, or contradict what was declared, and were not used: "
        f"{format_names(relations, max_count=6)}. That suggests feedback, or interventions that move more than their "
        "targets.",
    )
