"""The default's route for joint and natural effects: unite the sequential regressions of all plausible graphs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from pplci.answers.assumptions import (
    AssumptionSet,
    SolvedPair,
    add_structural_assumptions,
    describe_independence,
    join_names,
)
from pplci.answers.candidates import Candidates, Inversion, StructuralZeros
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.answers.intervals import SetBuilder
from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.missing_edges import find_missing_edges
from pplci.diagnostics.model_check import (
    CHECK_LEVEL,
    exceeds_search_budget,
    has_heteroskedastic_binary,
    is_structure_rejected,
)
from pplci.errors import BudgetError
from pplci.estimators.adaptive.contrast import NotIdentifiedError
from pplci.estimators.arm_comparison import differs_only_by_shift
from pplci.estimators.effect import MIN_POPULATION_SIZE, Regression, fit_effect
from pplci.estimators.ols import RegressionSpec
from pplci.estimators.sequential.fit import SequenceEstimate, fit_sequence
from pplci.graph.identification import InterventionDesign
from pplci.graph.matrices import GraphMatrices, sort_topologically
from pplci.graph.mediation import (
    RegressionSequence,
    find_effective_causes,
    find_recanting_witnesses,
    has_direct_path,
    has_indirect_path,
    identify_joint_effect,
    identify_natural_effect,
)
from pplci.methods.ancestral import infer_ancestral_knowledge
from pplci.methods.method import ORDER_ALPHA_FRACTION, ComponentTest, UnionOfTests, build_unconstrained_inversion
from pplci.methods.two_stage import run_conservative_order_test
from pplci.model.estimand import EffectPath
from pplci.model.mechanisms import Formula
from pplci.model.node import Node
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.problem.requirements import ProblemFeature
from pplci.problem.target import AVERAGE_SLOPE
from pplci.progress import track_progress
from pplci.structure.ancestral import enumerate_adjustment_sets
from pplci.structure.candidate_graphs import (
    build_complete_dag,
    iterate_extensions,
    iterate_joint_dags,
    iterate_mediation_dags,
)
from pplci.structure.experiments import has_assigned_levels
from pplci.structure.independence import select_order_test
from pplci.structure.order_tests import has_selection_bias

MAX_GRAPH_COUNT = 2_000
"""That allows two causes among nine variables in any order."""
_DIRECT_EDGE_LEVEL = 0.1
"""Of the test of an omitted edge from a cause to the outcome, on which a structural zero may rest."""
_SHIFT_LEVEL = 0.05
"""Of the test that an arm shifts its target's mean."""
_TOO_MANY_GRAPHS = (
    f"More than {MAX_GRAPH_COUNT:,} structures are plausible, which are too many to fit. Declare a graph or tiers."
)
_ORDER_ADVICE = "If that order is impossible, declare a graph, tiers or covariates."
_MAY_BE_CONFOUNDED = ProblemFeature.ANY_CONFOUNDING | ProblemFeature.BOUNDED_CONFOUNDING


class _PlausibleGraphs(NamedTuple):
    graphs: Iterator[GraphMatrices]
    alpha_spent: float = 0.0
    notes: tuple[str, ...] = ()


class _SequenceInterval(NamedTuple):
    """`Candidates`, for one pair and one replicate."""

    question: Question
    adjustment_set: Mask
    fit: SequenceEstimate

    def add_to(self, builder: SetBuilder) -> None:
        (cause, outcome), question, fit = self.question.pairs[0].tolist(), self.question, self.fit
        builder.add_pair_intervals(0, cause, outcome, [fit.compute_interval(question.alpha)], self.adjustment_set)
        if question.selected_on_cause and fit.population_restriction is None:
            fit = fit._replace(population_restriction="among those at these two levels")
        builder.diagnostics.record(cause, outcome, fit.to_diagnostics(question.contrast is not None))

    def evaluate_deviance(self, values: Floats) -> Floats:
        return self.fit.evaluate_deviance(values)


@dataclass(frozen=True)
class SequentialRegression(UnionOfTests):
    name = "sequential regression"
    supports_compound_estimands = True

    def solves_estimand(self, question: Question) -> bool:
        return True

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        summary = "nothing hidden" if problem.model.graph is None else "the graph"
        return AssumptionSet(summary, _list_assumptions, self.name, requires_model=False)

    def iterate_tests(self, question: Question) -> Iterator[ComponentTest]:
        for replicate in range(question.data.replicates):
            single = replace(question, problem=question.problem.select_replicate(replicate))
            yield ComponentTest(np.array([replicate]), np.zeros(1, int), single, _build_inversion(single))


def reduce_to_total_effect(question: Question) -> Question:
    """Without a direct path, the indirect effect is the total one, which an instrument or front door may identify."""
    problem, estimand = question.problem, question.estimand
    if estimand.path is not EffectPath.INDIRECT or not problem.model.has_latent_variables:
        return question
    graph, (cause, outcome) = _add_confounding(problem, problem.projection), question.pairs[0].tolist()
    arguments = graph, cause, outcome, _get_mask(question, question.mediator_indices)
    if has_direct_path(*arguments) or identify_natural_effect(*arguments, _get_design(problem)):
        return question
    return replace(question, estimand=replace(estimand, path=EffectPath.TOTAL, mediators=()))


def _build_inversion(question: Question) -> Inversion:
    """For one replicate. If any plausible graph leaves the effect unidentified, the set is unbounded."""
    notes = _describe_possibly_soft_targets(question.problem)
    try:
        graphs, alpha_spent, graph_notes = _find_plausible_graphs(question)
        notes += graph_notes
        listed = list(itertools.islice(graphs, MAX_GRAPH_COUNT + 1))
        if not 0 < len(listed) <= MAX_GRAPH_COUNT:
            raise NotIdentifiedError(_TOO_MANY_GRAPHS)
        sequences = [_identify_effect(question, _add_confounding(question.problem, graph)) for graph in listed]
        distinct = list({each.to_bytes(): each for each in sequences if each}.values())
        remaining = replace(question, alpha=question.alpha - alpha_spent)
        candidates: list[Candidates] = [
            _SequenceInterval(
                remaining, each.stages[-1].adjustment_set & ~each.stages[-1].modifiers, _get_fit(question, each)
            )
            for each in track_progress(distinct, "Fitting each structure", len(distinct))
        ]
    except NotIdentifiedError as error:
        reason = str(error) or "No rows identify the effect."
        reason = reason.replace(", or none for the average slope", "") if question.estimand.is_joint else reason
        return build_unconstrained_inversion(question, reason)._replace(notes=notes)
    if not all(sequences):
        candidates.append(StructuralZeros.from_pair(0, *question.pairs[0].tolist()))
    arguments = chdtri(1, remaining.alpha), lambda _: iter(candidates)
    return Inversion(*arguments, notes=notes, depends_on_critical_value=False, diagnostics=DiagnosticsLog())


def _describe_possibly_soft_targets(problem: Problem) -> tuple[str, ...]:
    """A note, unless adjustment in a declared graph serves hard and soft interventions alike."""
    is_irrelevant = problem.model.graph is not None and not problem.model.has_latent_variables
    if (is_irrelevant and not problem.features & _MAY_BE_CONFOUNDED) or not (
        targets := problem.memoize(_find_possibly_soft_targets)
    ).any():
        return ()
    return (
        f"The interventions on {_join_variables(problem, targets)} may only have pushed their targets, so they are not "
        "taken to remove confounding. If they set them, declare soft=False (--no-soft).",
    )


def _get_fit(question: Question, sequence: RegressionSequence) -> SequenceEstimate:
    """Cached, as a p-value solves at several levels."""
    fits = question.problem.memoize_across_views(_create_fit_cache, question.estimand, *question.pairs[0].tolist())
    if (key := sequence.to_bytes()) not in fits:
        fits[key] = fit_sequence(question, sequence)
    return fits[key]


def _create_fit_cache(*_: object) -> dict[bytes, SequenceEstimate]:
    return {}


def _get_mask(question: Question, variables: Ints) -> Mask:
    return np.isin(np.arange(question.problem.variable_count), variables)


def _get_design(problem: Problem) -> InterventionDesign:
    return InterventionDesign(problem.data.targeted, problem.data.hard & ~problem.memoize(_find_possibly_soft_targets))


def _find_possibly_soft_targets(problem: Problem) -> Mask:
    """`(variable,)`: those that are not declared hard, and whose arm differs from the controls only by a shift.

    Unlike `find_shift_only_replicates`, it compares an arm that has several targets with the observational rows.
    """
    data, subsample, may_be_soft = problem.data, problem.subsample, np.zeros(problem.variable_count, bool)
    critical_value = chdtri(1, _SHIFT_LEVEL)
    is_control = ~data.targeted.any(axis=1)[subsample.codes]
    if data.context.is_hard_declared or is_control.sum() < MIN_POPULATION_SIZE:
        return may_be_soft
    for target in np.flatnonzero(data.hard.any(axis=0)).tolist():
        untargeted = np.flatnonzero(~data.targeted[data.hard[:, target]].any(axis=0))
        columns = np.concatenate((subsample.values[0, [target, *untargeted]], subsample.covariates.dense))
        treated, controls = columns[:, data.hard[subsample.codes, target]], columns[:, is_control]
        arms = treated[0], controls[0]
        is_shifted = (arms[0].mean() - arms[1].mean()) ** 2 > critical_value * sum(arm.var() / len(arm) for arm in arms)
        if is_shifted and all(map(np.ptp, arms)) and not has_assigned_levels(*arms):
            may_be_soft[target] = differs_only_by_shift(treated, controls, data.design_effect.inflation)
    return may_be_soft


def _add_confounding(problem: Problem, graph: GraphMatrices) -> GraphMatrices:
    """A bound on the confounding counts as any confounding, as it has no bias formula for these effects."""
    return _confound_all_pairs(graph) if problem.features & _MAY_BE_CONFOUNDED else graph


def _confound_all_pairs(graph: GraphMatrices) -> GraphMatrices:
    return GraphMatrices(graph.directed, ~np.eye(graph.node_count, dtype=bool))


def _find_plausible_graphs(question: Question) -> _PlausibleGraphs:
    problem, knowledge, causes = question.problem, question.knowledge, question.cause_indices
    if ProblemFeature.UNDIRECTED_EDGES in problem.features:
        return _PlausibleGraphs(iterate_extensions(problem.pdag))
    if problem.model.graph is not None:
        return _add_suggested_edges(question, problem.projection)
    if knowledge.has_one_graph:
        return _PlausibleGraphs(iter([GraphMatrices(knowledge.allowed)]))
    if _uses_joint_experiment(question):
        baseline = knowledge.precedes[:, causes].all(axis=1)
        graph = build_complete_dag(question, [baseline, baseline | _get_mask(question, causes)])
        return _PlausibleGraphs(iter([_confound_all_pairs(graph)]))
    try:
        predecessor_sets, alpha_spent = _find_predecessor_sets(question)
    except BudgetError:
        raise NotIdentifiedError(_TOO_MANY_GRAPHS) from None
    if question.estimand.is_joint:
        return _PlausibleGraphs(iterate_joint_dags(question, predecessor_sets), alpha_spent)
    return _PlausibleGraphs(iterate_mediation_dags(question, predecessor_sets[causes[0]]), alpha_spent)


def _uses_joint_experiment(question: Question) -> bool:
    """Whether some rows set all causes. They need no other assumption, unless it is declared that nothing is hidden."""
    problem = question.problem
    has_experiment = _get_design(problem).hard[:, question.cause_indices].all(axis=1).any()
    is_undeclared = problem.model.graph is None and ProblemFeature.NO_CONFOUNDING not in problem.features
    return bool(has_experiment) and is_undeclared and question.estimand.is_joint


def _find_predecessor_sets(question: Question) -> tuple[dict[int, Mask], float]:
    """By cause, `(set, variable)`; and the alpha spent on them. After a failed model check, no order is tested."""
    problem, causes, alpha = question.problem, question.cause_indices.tolist(), ORDER_ALPHA_FRACTION * question.alpha
    is_confounded = problem.features & _MAY_BE_CONFOUNDED or has_selection_bias(question)
    may_be_soft = problem.memoize(_find_possibly_soft_targets).any()
    if is_confounded or may_be_soft or exceeds_search_budget(problem) or is_structure_rejected(problem)[0]:
        alpha = 0.0
    elif has_heteroskedastic_binary(problem)[0]:
        alpha *= bool(problem.data.targeted.any())
        problem = problem.with_knowledge(infer_ancestral_knowledge(question))
    else:
        orders = select_order_test(problem, run_conservative_order_test)(problem.as_linear_gaussian(), alpha)
        sets = {}
        for cause in causes:
            batches = orders.iterate_regressions(CauseGroup(cause, question.pairs[:, 1]))
            masks = (mask for batch in batches for mask in batch.sets.mask)
            sets[cause] = np.array(list(itertools.islice(masks, MAX_GRAPH_COUNT + 1)))
        if not all(0 < len(each) <= MAX_GRAPH_COUNT for each in sets.values()):
            raise NotIdentifiedError(_TOO_MANY_GRAPHS)
        return sets, orders.alpha_spent
    permitted = {cause: enumerate_adjustment_sets(problem, cause) for cause in causes}
    listed = {cause: each for cause, each in permitted.items() if each is not None and len(each) <= MAX_GRAPH_COUNT}
    if len(listed) < len(causes):
        raise NotIdentifiedError(_TOO_MANY_GRAPHS)
    return listed, alpha


def _add_suggested_edges(question: Question, graph: GraphMatrices) -> _PlausibleGraphs:
    """The declared graph and, if the data contradict it, the graph with the edges that they suggest."""
    problem, outcome, causes = question.problem, question.pairs[0, 1], _get_mask(question, question.cause_indices)
    if problem.features & _MAY_BE_CONFOUNDED:
        return _PlausibleGraphs(iter([graph]))
    edges = problem.as_linear_gaussian().memoize(find_missing_edges)
    levels = np.where(edges.is_significant[0], CHECK_LEVEL, 0.0)
    levels[causes & (edges.edge_pvalue[0, :, outcome] < _DIRECT_EDGE_LEVEL), outcome] = _DIRECT_EDGE_LEVEL
    # Of the causal orders, this one has the outcome late and gives the causes no further descendants.
    blocks = [graph.find_descendants(start) for start in (causes, graph.to_mask(outcome))]
    position = sort_topologically(graph.directed).argsort() + graph.node_count * np.sum(blocks, axis=0)
    added = (levels > 0) & (position[:, None] < position) & (position <= position[outcome])
    for source, target in np.argwhere(added).tolist():
        added[source, target] = _confirms_edge(problem, graph, source, target, levels[source, target])
    extended = GraphMatrices(graph.directed | added, graph.bidirected)
    if not added.any() or _has_equal_sequences(question, graph, extended):
        return _PlausibleGraphs(iter([graph]))
    names = join_names([" -> ".join(problem.data.variables[node] for node in edge) for edge in np.argwhere(added)])
    note = f"The rows suggest {names}, which the graph lacks. The set includes the effect with that."
    return _PlausibleGraphs(iter([graph, extended]), notes=(note,))


def _confirms_edge(problem: Problem, graph: GraphMatrices, source: int, target: int, level: float) -> bool:
    """Whether the adaptive estimator finds it too. A nonlinear mechanism alone can cause a partial correlation."""
    parents, regimes = np.flatnonzero(graph.directed[:, target]), ~problem.data.targeted[:, target]
    if graph.bidirected[target].any() or not regimes.any():
        return True
    spec = RegressionSpec(source, np.array([target]), parents, regimes, np.zeros(1, int))
    estimate = fit_effect(problem, Regression.from_spec(spec), AVERAGE_SLOPE).estimate
    return bool(np.abs(estimate.coefficient).item() > estimate.compute_half_widths(level).max())


def _has_equal_sequences(question: Question, *graphs: GraphMatrices) -> bool:
    try:
        return len({(each := _identify_effect(question, graph)) and each.to_bytes() for graph in graphs}) == 1
    except NotIdentifiedError:
        return False


def _identify_effect(question: Question, graph: GraphMatrices) -> RegressionSequence | None:
    """None for a structural zero. Raises `NotIdentifiedError`."""
    estimand, design, outcome = question.estimand, _get_design(question.problem), int(question.pairs[0, 1])
    if not question.may_have_effect[0]:
        return None
    if estimand.is_natural:
        return _identify_natural_effect(question, graph)
    causes = find_effective_causes(graph, _get_mask(question, question.cause_indices), outcome)
    if not causes[question.cause_indices[np.ptp(estimand.intervention_table, axis=1) > 0]].any():
        return None
    if sequence := identify_joint_effect(graph, causes, outcome, design):
        return sequence
    raise NotIdentifiedError(_describe_confounding(question, graph, causes))


def _identify_natural_effect(question: Question, graph: GraphMatrices) -> RegressionSequence | None:
    problem, (cause, outcome), design = question.problem, question.pairs[0].tolist(), _get_design(question.problem)
    is_cause, mediators = graph.to_mask(cause), _get_mask(question, question.mediator_indices)
    arguments = graph, cause, outcome, mediators
    is_direct, is_indirect = has_direct_path(*arguments), has_indirect_path(*arguments)
    if not (is_direct if question.estimand.path is EffectPath.DIRECT else is_indirect):
        return None
    sequence = identify_natural_effect(*arguments, design) if is_indirect else None
    if not sequence and not (is_direct and is_indirect):
        sequence = identify_joint_effect(graph, is_cause, outcome, design)
    elif not sequence and _is_declared_linear(problem, graph.get_causal_nodes(cause, outcome)):
        causes = find_effective_causes(graph, is_cause | mediators, outcome) & graph.find_descendants(is_cause)
        sequence = identify_joint_effect(graph, causes, outcome, design, natural=mediators)
    if sequence:
        return sequence
    if not (witnesses := find_recanting_witnesses(*arguments)).any():
        raise NotIdentifiedError(_describe_confounding(question, graph, is_cause | mediators))
    names, (cause_name, outcome_name) = _join_variables(problem, witnesses), question.names(0)
    is_known = problem.model.graph is not None and ProblemFeature.UNDIRECTED_EDGES not in problem.features
    advice = "The method 'lrt' gives the effect if all effects are linear." if is_known else _ORDER_ADVICE
    raise NotIdentifiedError(
        f"{'' if is_known else 'In a plausible graph, '}{cause_name} affects a common cause of a mediator and "
        f"{outcome_name}: {names} (a recanting witness). With {names} among the mediators there would be none. {advice}"
    )


def _is_declared_linear(problem: Problem, variables: Mask) -> bool:
    """Whether each of the `variables` has a linear `Formula` and additive noise. A graph alone declares no form."""
    names = {problem.data.variables[variable] for variable in np.flatnonzero(variables)}
    model = problem.declared or problem.model
    return model.graph is not None and names <= {node.name for node in model.declared_nodes if _is_affine(node)}


def _is_affine(node: Node) -> bool:
    """Whether the mean at the midpoint of two points is the midpoint of their means, at every order of magnitude."""
    if not isinstance(formula := node.mechanism, Formula) or not node.family.additive or "[" in formula.text:
        return False
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2, len(node.parents), 400)) * np.geomspace(1e-12, 1e12, 400)
    parents = dict(zip(node.parents, np.stack((*points, points.mean(axis=0)), axis=1), strict=True))
    with np.errstate(all="ignore"):
        means = formula.mean(parents, {name: rng.uniform(1, 2) for name in formula.parameters(node.parents)})
        first, second, middle = np.broadcast_to(means, (3, 400))
        return bool((np.abs(first + second - 2 * middle) <= 1e-9 * (np.abs(first) + np.abs(second))).all())


def _join_variables(problem: Problem, variables: Mask) -> str:
    return join_names([problem.data.variables[variable] for variable in np.flatnonzero(variables)])


def _describe_confounding(question: Question, graph: GraphMatrices, causes: Mask) -> str:
    """Why no regression sequence is valid, where `causes` include any mediators."""
    problem, names = question.problem, _join_variables(question.problem, causes)
    if not graph.bidirected.any():
        return f"No rows leave intact every mechanism that leads from {names} to {question.names(0)[1]}."
    reason = (
        f"A hidden cause may confound the effects of {names} on {question.names(0)[1]}, and adjusting cannot remove it."
    )
    if ProblemFeature.BOUNDED_CONFOUNDING in problem.features:
        reason += " A bound on the confounding applies only to a total effect."
    if question.estimand.is_joint:
        return f"{reason} Rows that set {names} together would identify the effect."
    return f"{reason} No experiment removes a confounder of a mediator and the outcome, unless the model is linear."


def _list_assumptions(pair: SolvedPair) -> list[str]:
    question, model = pair.question, pair.question.model
    if not question.may_have_effect[0]:
        return add_structural_assumptions(pair, [])
    variables = _get_mask(question, np.append(question.cause_indices, question.mediator_indices))
    names, clauses = _join_variables(question.problem, variables), []
    if _uses_joint_experiment(question) or model.confounding not in (None, "none") or model.has_latent_variables:
        clauses += ["the graph shows all hidden causes"] * model.has_latent_variables
        clauses += ["an intervention sets its targets regardless of the other variables"] * bool(
            question.data.hard.any()
        )
    else:
        clauses.append("no hidden variable drives two measured ones")
        if model.graph is None and not question.knowledge.has_one_graph:
            clauses.append("effects are linear, for any test of the causal order only")
    clauses += [
        f"the needed values of {names} can occur together at every value of what is adjusted for (overlap)",
        f"how {pair.outcome} depends on those variables can be learnt from the rows (smooth functions, steps and "
        "products of up to three)",
        "those variables are measured without error",
        describe_independence(question.data),
    ]
    return add_structural_assumptions(pair, clauses)
