"""What the default adds to a route's set where the data contradict the structure that the route assumes.

That is the effect in the graphs with the edges that the data suggest, and an interval beside a structural zero that
rests on more than the declared tiers: after a failed model check, or where a test of that one zero suggests an effect.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pplci.answers.answer import Answer
from pplci.answers.assumptions import join_names
from pplci.answers.candidates import Inversion
from pplci.answers.combination import PartialAnswer, unite_answers
from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.findings import MECHANISM_SHIFT, select_significant
from pplci.diagnostics.missing_edges import MissingEdges, find_missing_edges, find_reversible_neighbors
from pplci.diagnostics.model_check import check_declarations, check_linear_model, is_structure_rejected
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.feedback import compute_feedback_pvalues, estimate_experiment_effects, fit_feedback
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import GraphMatrices, find_reachable, sort_topologically
from pplci.graph.mixed_graph import MixedGraph
from pplci.graph.orientation import find_consistent_order
from pplci.io.graphs.conversion import as_frozen_networkx
from pplci.methods.ancestral import Ancestral, infer_ancestral_knowledge
from pplci.methods.experiment import ExperimentMethod
from pplci.methods.identification import GraphIdentification
from pplci.methods.method import (
    InvertedTest,
    ProfiledMethod,
    build_adjustment_inversion,
    build_fixed_inversion,
    build_unconstrained_inversion,
)
from pplci.model.assumptions import Assumptions
from pplci.model.options import get_tier_indices
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import NOT_ONE_DAG, ProblemFeature
from pplci.structure.alternative_graphs import iterate_alternative_dags
from pplci.structure.evidence import FixedEvidence, RegressionBatch, specify_regression

_WIDENING_LEVEL = 0.1
"""For the tests of the few independences that one pair's set rests on.

An omitted edge or feedback makes a set miss well before the model check has power. A false alarm adds little width.
"""
_INDIRECT_LEVEL = 0.15
"""For all the omitted edges to an outcome's parents. Where the model check has 50% power, this level gives 96%."""
_FEEDBACK_LEVEL = 0.2
"""The model check is nearly the same test. Where that has 50% power, this level gives 94%."""
_FAILED_CHECK, _WEAK_EVIDENCE = "The model check failed", "The rows weakly suggest an effect"
_FEEDBACK_NOTE = (
    "{outcome} affects {cause}, which rules out the reverse effect only if there is no feedback. {evidence}, so the "
    "set includes an estimate that allows for feedback, from the experiment on {outcome}."
)
_OFF_TARGET_NOTE = (
    "Feedback does not explain all that the experiment on {outcome} does to {cause}. So the set also includes the "
    "effect if {cause} comes first, and the intervention reaches it directly."
)
_ZERO_NOTE = "{evidence}, so the set includes the effect if a path does lead from {cause} to {outcome}."
_BATCH_NOTE = (
    "{cause} or {outcome} differs under a condition that does not target it, as a batch effect would. So the set "
    "includes the effect in the orders that the experiments seem to rule out."
)
_EDGE_NOTE = "The rows suggest an edge that the graph lacks, between {edges}. The set includes the effect with it."
_SHIFT_NOTE = "The set includes the estimate without {regimes}, in which a mechanism on the way to {outcome} differs."


@dataclass(frozen=True)
class _FixedTest(InvertedTest):
    inversion: Inversion

    def build_inversion(self, question: Question) -> Inversion:
        return self.inversion


class _Alternative(NamedTuple):
    method: ProfiledMethod
    question: Question
    """About one pair and one replicate, with the alternative's model."""
    note: str
    estimates: tuple[PointEstimate, ...] | None = None
    """If given, they replace the method's own. Weak evidence gives none, and leaves the route's point estimate."""

    def solve(self) -> Answer:
        answer, pair = self.method.solve(self.question), tuple(self.question.pairs[0].tolist())
        own = answer.details.get(pair, PairDiagnostics())
        estimates = own.estimates if self.estimates is None else self.estimates
        diagnostics = PairDiagnostics((self.note, *own.notes), robustness=own.robustness, estimates=estimates)
        return replace(answer, details={pair: diagnostics})


@dataclass(frozen=True)
class AlternativeStructures(ProfiledMethod):
    """Its set is empty unless the data contradict the structure."""

    tests_zeros: bool = field(default=True, compare=False)
    """Whether a structural zero has its own test, besides the model check. `ROUTES` does not distinguish the two."""
    name = "alternatives"

    def solve(self, question: Question) -> Answer:
        parts = [
            PartialAnswer(alternative.solve(), np.array([replicate]), np.array([pair]))
            for replicate, pair, alternative in _iterate_alternatives(question, self.tests_zeros)
        ]
        return unite_answers(question, parts)

    def profile(self, question: Question, values: Floats) -> Floats:
        alternatives = _iterate_alternatives(question, self.tests_zeros)
        profiles = [each.method.profile(each.question, values) for *_, each in alternatives]
        return np.minimum.reduce([np.full(len(values), np.inf), *profiles])


class ExperimentWithTiers(ExperimentMethod):
    """The cause's experiment, without the declared graph, required edges and forbidden edges."""

    def build_inversion(self, question: Question) -> Inversion:
        return super().build_inversion(replace(question, problem=question.problem.memoize(build_tier_view)))


def _iterate_alternatives(question: Question, tests_zeros: bool) -> Iterator[tuple[int, int, _Alternative]]:
    """With the indices of the replicate and the pair. The model check runs only if its result could matter."""
    checked, problem = question.problem, question.problem.as_linear_gaussian()
    data, pairs, has_graph = problem.data, tuple(question.pairs.T), problem.model.graph is not None
    allows_any_confounding = ProblemFeature.ANY_CONFOUNDING in problem.features
    uses_graph, is_target = has_graph and not allows_any_confounding, data.targeted.any(axis=0)
    is_permitted = ~problem.memoize(build_tier_view).knowledge.precedes.T[pairs]
    has_path = problem.knowledge.possible_ancestor_matrix[pairs]
    may_be_zero = is_permitted & (~has_path | (not uses_graph and is_target[pairs[1]]))
    uses_ancestors = ~is_target[pairs[0]] & (is_target.any() and not allows_any_confounding)
    may_be_shifted = has_path & (len(data.regimes) > 1 if uses_graph else uses_ancestors)
    is_rejected = np.zeros(data.replicates, bool)
    if (may_be_zero | may_be_shifted).any():
        is_rejected = is_structure_rejected(checked)
    edges = problem.memoize(find_missing_edges) if uses_graph else None
    is_suspect = is_rejected[:, None] & (may_be_zero | may_be_shifted)
    if tests_zeros:
        is_suspect |= _find_doubtful_zeros(replace(question, problem=problem), may_be_zero & ~is_suspect, edges)
    if edges:
        has_weak_edge = (edges.pvalue < _WIDENING_LEVEL).any(axis=2)[:, pairs[0]]
        is_suspect |= has_path & (has_weak_edge | edges.is_significant.any(axis=(1, 2))[:, None])
    if not checked.model.linear and is_suspect.any():
        # A declared nonlinear mechanism can itself cause a linear partial correlation.
        is_suspect &= is_structure_rejected(checked)[:, None]

    for replicate in np.flatnonzero(is_suspect.any(axis=1)).tolist():
        single = replace(question, problem=problem.select_replicate(replicate))
        knowledge = single.knowledge if uses_graph else infer_ancestral_knowledge(single)
        declared = knowledge if uses_graph else infer_ancestral_knowledge(single, as_declared=True)
        is_zero, is_declared_zero = (
            may_be_zero & ~each.possible_ancestor_matrix[pairs] for each in (knowledge, declared)
        )
        own_edges, shifted = edges and MissingEdges._make(each[replicate] for each in edges), None
        if is_rejected[replicate] and may_be_shifted.any():
            shifted = _find_shifted_mechanisms(checked.select_replicate(replicate))
        for pair in np.flatnonzero(is_suspect[replicate]).tolist():
            about = single.about(np.array([pair]))
            if is_declared_zero[pair] and not is_zero[pair]:
                alternatives = _iterate_zero_alternatives(about, declared, None, is_rejected[replicate])
                yield from ((replicate, pair, each) for each in alternatives)
            if is_zero[pair]:
                alternatives = _iterate_zero_alternatives(about, knowledge, own_edges, is_rejected[replicate])
            elif own_edges:
                alternatives = _iterate_graph_alternatives(about, own_edges, shifted)
            elif shifted is not None and may_be_shifted[pair]:
                alternatives = _iterate_batch_alternatives(about, knowledge, shifted)
            else:
                continue
            yield from ((replicate, pair, each) for each in alternatives)


def _find_doubtful_zeros(question: Question, is_tested: Mask, edges: MissingEdges | None) -> Mask:
    """`(replicate, pair)`, like `is_tested`: where a test of the pair's own structural zero rejects it.

    That is a test of feedback if the outcome may precede the cause, and otherwise of the graph's independence.
    """
    problem, (causes, outcomes) = question.problem, question.pairs.T
    is_reverse = problem.knowledge.possible_ancestor_matrix[outcomes, causes]
    is_doubtful = np.zeros(is_tested.shape, bool)
    if edges and is_tested[:, ~is_reverse].any():
        pvalues = edges.edge_pvalue
        direct = pvalues[:, causes, outcomes]
        # An omitted edge to a parent of the outcome opens a path too.
        parents = problem.memoize(_get_graph_and_order)[0].directed.T[outcomes] & ~np.isnan(edges.pvalue[0, causes])
        indirect = np.where(parents, pvalues[:, causes], 1.0).min(axis=2) * np.maximum(parents.sum(axis=1), 1)
        is_doubtful = ~is_reverse & ((direct < _WIDENING_LEVEL) | (indirect < _INDIRECT_LEVEL))
    if not _may_be_confounded(problem):
        has_experiment = problem.data.targeted.any(axis=0)[outcomes]
        for pair in np.flatnonzero(is_tested.any(axis=0) & is_reverse & has_experiment).tolist():
            cause, outcome = question.pairs[pair].tolist()
            tier_view = problem.memoize(build_tier_view)
            reverse = tier_view.memoize(estimate_experiment_effects, outcome)
            if (is_ancestor := (reverse.declared_pvalue[:, cause] < question.alpha) | (edges is not None)).any():
                pvalues, soft_pvalues = (
                    compute_feedback_pvalues(problem, (cause, outcome), each) for each in (reverse, reverse.as_soft())
                )
                is_doubtful[:, pair] = is_ancestor & ((pvalues < _FEEDBACK_LEVEL) | (soft_pvalues < _WIDENING_LEVEL))
    return is_tested & is_doubtful


def _may_be_confounded(problem: Problem) -> bool:
    return problem.model.confounding not in (None, "none") or problem.model.has_latent_variables


def build_tier_view(problem: Problem) -> Problem:
    """A view whose only background knowledge is the declared tiers."""
    no_edges = np.zeros((problem.variable_count,) * 2, bool)
    tiers = get_tier_indices(problem.model.tiers, problem.data.variables)
    return problem.with_knowledge(BackgroundKnowledge.from_constraints(tiers, no_edges, no_edges))


def _find_shifted_mechanisms(problem: Problem) -> Mask:
    """`(regime, variable)`: where the failed model check finds a change in a variable that is not a target."""
    data, fit = problem.data, check_linear_model(problem)
    if isinstance(fit, str):
        findings = declarations.means if (declarations := check_declarations(problem)) else []
    else:
        findings = fit.list_findings(problem, fit.order[0])
    shifted, regimes = np.zeros(data.targeted.shape, bool), list(map(str, data.regimes))
    for finding in select_significant(findings):
        if finding.kind == MECHANISM_SHIFT and finding.regime in regimes:
            shifted[regimes.index(finding.regime), data.index(finding.variable)] = True
    return shifted


def _iterate_zero_alternatives(
    question: Question, knowledge: BackgroundKnowledge, edges: MissingEdges | None, is_rejected: bool
) -> Iterator[_Alternative]:
    """For a pair to which `knowledge` allows no directed path. `is_rejected` says whether the model check failed."""
    problem, (cause, outcome) = question.problem, question.pairs[0].tolist()
    names = dict(zip(("cause", "outcome"), question.names(0), strict=True))
    names["evidence"] = _FAILED_CHECK if is_rejected else _WEAK_EVIDENCE
    tier_view = problem.memoize(build_tier_view)
    unit = question.target.get_slope_factor(problem, cause)
    if knowledge.precedes[outcome, cause] and unit and not _may_be_confounded(problem):
        reverse = tier_view.memoize(estimate_experiment_effects, outcome)
        if fit := fit_feedback(problem, (cause, outcome), reverse, question.alpha, unit):
            soft_fit = fit_feedback(problem, (cause, outcome), reverse.as_soft(), question.alpha, unit)
            for candidates in [each.candidates for each in (fit, soft_fit) if each]:
                value, standard_error = candidates.compute_wald_ratios()
                estimate = PointEstimate(value.item(), standard_error.item())
                test = _FixedTest(build_fixed_inversion(question, candidates))
                yield _Alternative(test, question, _FEEDBACK_NOTE.format_map(names), (estimate,))
            if fit.is_rejected and is_rejected:
                yield _Alternative(
                    _build_adjustment_test(question, fit.regression), question, _OFF_TARGET_NOTE.format_map(names)
                )
            return
    if not is_rejected and knowledge.possible_ancestor_matrix[outcome, cause]:
        return
    note, undeclared = _ZERO_NOTE.format_map(names), replace(question, problem=tier_view)
    if edges:
        yield from (each._replace(note=note) for each in _iterate_graph_alternatives(question, edges))
    elif ProblemFeature.ANY_CONFOUNDING in problem.features:
        reason = "With hidden causes, feedback is not identified."
        yield _Alternative(_FixedTest(build_unconstrained_inversion(undeclared, reason)), undeclared, note)
    else:
        yield _Alternative(Ancestral(assumes_linearity=False, uses_experiments=False), undeclared, note)


def _iterate_batch_alternatives(
    question: Question, knowledge: BackgroundKnowledge, shifted: Mask
) -> Iterator[_Alternative]:
    """A `shifted` mechanism, `(regime, variable)`, can fake the ancestral relations that `knowledge` includes."""
    if shifted[:, question.pairs[0]].any() and (knowledge.precedes != question.knowledge.precedes).any():
        note = _BATCH_NOTE.format_map(dict(zip(("cause", "outcome"), question.names(0), strict=True)))
        yield _Alternative(Ancestral(assumes_linearity=False, uses_experiments=False), question, note)


def _iterate_graph_alternatives(
    question: Question, edges: MissingEdges, shifted: Mask | None = None
) -> Iterator[_Alternative]:
    """For the `edges` of one replicate, and the `(regime, variable)` mechanisms that are `shifted`."""
    problem, (cause, outcome) = question.problem, question.pairs[0].tolist()
    graph, order = problem.memoize(_get_graph_and_order)
    added, declared = edges.is_significant.copy(), None
    if question.knowledge.possible_ancestor_matrix[cause, outcome] and not problem.features & NOT_ONE_DAG:
        declared = specify_regression(
            problem, graph.directed, cause, question.knowledge.get_causal_nodes(cause, outcome)
        )
    if not problem.features & NOT_ONE_DAG:
        is_weak = (declared[0] if declared else graph.directed[:, outcome]) & ~np.isnan(edges.pvalue[cause])
        is_weak &= (edges.pvalue if declared else edges.edge_pvalue)[cause] < _WIDENING_LEVEL
        added[cause, is_weak] = added[is_weak, cause] = True
    reversible = find_reversible_neighbors(problem, graph, edges.is_significant, cause)
    precedes = problem.memoize(build_tier_view).knowledge.precedes
    dags = list(iterate_alternative_dags(graph, order, added, reversible, precedes, (cause, outcome)))
    is_cause, is_outcome = graph.to_mask(cause), graph.to_mask(outcome)
    causal_nodes = [find_reachable(is_cause, dag) & find_reachable(is_outcome, dag.T) & ~is_cause for dag in dags]
    relevant = np.flatnonzero(np.any([is_cause, reversible, *causal_nodes], axis=0)).tolist()
    ends = sorted({(min(node, other), max(node, other)) for node in relevant for other in added[node].nonzero()[0]})
    edge_names = [[problem.data.variables[node] for node in edge] for edge in ends]
    note = _EDGE_NOTE.format(edges=join_names([" and ".join(edge) for edge in edge_names], "and between"))
    needs_alternative = len(edge_names) > 0 or not question.knowledge.possible_ancestor_matrix[cause, outcome]
    if problem.model.has_latent_variables:
        for dag in dags if needs_alternative else ():
            yield _Alternative(GraphIdentification(), replace(question, problem=_replace_dag(problem, dag)), note)
        return

    regressions = [
        specify_regression(problem, dag, cause, nodes) for dag, nodes in zip(dags, causal_nodes, strict=True)
    ]
    sets, regimes = map(np.array, zip(*regressions, strict=True))
    has_path = np.array(causal_nodes)[:, outcome]
    is_new = np.full(len(dags), needs_alternative)
    if declared:
        is_new &= (sets != declared[0]).any(axis=1) | (regimes != declared[1]).any(axis=1) | ~has_path
    if is_new.any():
        estimates = None if edges.is_significant.any() or not declared else ()
        yield _Alternative(_adjust_for_sets(question, sets, regimes, has_path, is_new), question, note, estimates)
    if shifted is not None:
        is_excluded = regimes & (np.array(causal_nodes) @ shifted.T)
        if (is_changed := is_excluded.any(axis=1) & (regimes & ~is_excluded).any(axis=1)).any():
            names = join_names([str(problem.data.regimes[index]) for index in np.flatnonzero(is_excluded.any(axis=0))])
            test = _adjust_for_sets(question, sets, regimes & ~is_excluded, has_path, is_changed)
            yield _Alternative(test, question, _SHIFT_NOTE.format(regimes=names, outcome=question.names(0)[1]))


def _get_graph_and_order(problem: Problem) -> tuple[GraphMatrices, Ints]:
    if ProblemFeature.UNDIRECTED_EDGES in problem.features:
        return problem.pdag, find_consistent_order(problem.pdag)
    precedes = problem.memoize(build_tier_view).knowledge.precedes
    return problem.projection, sort_topologically(problem.projection.directed | precedes)


def _adjust_for_sets(question: Question, sets: Mask, regimes: Mask, has_path: Mask, is_used: Mask) -> _FixedTest:
    """The first axis of each mask is the adjustment set."""
    adjustment_sets = AdjustmentSets(np.zeros(len(sets), int), sets, np.ones(len(sets)))
    batch = RegressionBatch(question.pairs[0, 0], question.pairs[:, 1], adjustment_sets, has_path[:, None], regimes)
    return _build_adjustment_test(question, batch.select(is_used))


def _build_adjustment_test(question: Question, batch: RegressionBatch) -> _FixedTest:
    return _FixedTest(build_adjustment_inversion(question, FixedEvidence(batch), RobustAdjustment(question.target)))


def _replace_dag(problem: Problem, directed: Mask) -> Problem:
    """The problem with these `directed` edges, and the bidirected edges of its latent projection."""
    names, graph = np.array(problem.data.variables, object), MixedGraph()
    for name in names:
        graph.add_node(name)
    for arrow, edges in (("->", directed), ("<->", np.triu(problem.projection.bidirected))):
        for first, second in names[np.argwhere(edges)]:
            graph.add_edge(first, arrow, second)
    model = Assumptions(
        as_frozen_networkx(graph), confounding=problem.model.confounding, intercept=problem.model.intercept
    )
    return Problem(problem.data, model, BackgroundKnowledge.from_dag(directed))
