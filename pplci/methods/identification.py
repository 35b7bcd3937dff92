"""The default on a declared graph with latent confounders, for a linear model.

It takes the first strategy that identifies each effect, and cross-checks it with the others. The graph and the design
determine the strategies, never the observed values, and a disagreement can only widen the set.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from pplci.answers.answer import Answer
from pplci.answers.assumptions import (
    GRAPH_ADJUSTMENT,
    AssumptionSet,
    SolvedPair,
    add_structural_assumptions,
    can_adjust,
    describe_confounding_bound,
    describe_independence,
    describe_measurement,
    describe_nuisance_functions,
    join_names,
    list_adaptive_assumptions,
)
from pplci.answers.candidates import Inversion
from pplci.answers.combination import PartialAnswer, unite_answers
from pplci.answers.diagnostics import (
    AlternativeStrategy,
    DiagnosticsLog,
    IdentifyingChanges,
    PairDiagnostics,
    Strategy,
    StrategyKind,
)
from pplci.answers.intervals import IntervalTable, SetBuilder
from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.model_check import CHECK_LEVEL
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.experiment import describe_linearity_requirement
from pplci.estimators.front_door import CoefficientSpec, FrontDoorFit
from pplci.estimators.instruments import InstrumentFit, InstrumentSpec, fit_instruments, get_instrument_unit
from pplci.graph.identification import (
    Adjustment,
    FrontDoor,
    InterventionDesign,
    JointInstruments,
    find_conditional_instruments,
    find_declared_instruments,
    find_identifying_nodes,
    find_regime_instrument,
    identify_effect,
    is_observationally_identified,
)
from pplci.graph.matrices import GraphMatrices, find_m_connected
from pplci.methods.experiment import ExperimentMethod, has_experiment, list_experiment_assumptions
from pplci.methods.method import (
    ProfiledMethod,
    build_adjustment_inversion,
    build_fixed_inversion,
    build_unconstrained_inversion,
    compute_profile,
    invert_test,
)
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature
from pplci.problem.target import AVERAGE_SLOPE, Target
from pplci.structure.evidence import FixedEvidence, RegressionBatch

_CROSS_CHECK_ALPHA = 0.05
"""Two independent sets at this level are disjoint by chance at least 0.6% of the time, near the model check's 1%."""


class IdentificationStrategy(NamedTuple):
    """One way to estimate one effect."""

    kind: StrategyKind
    through: Ints
    """The instruments, the mediators or the experiment's targets."""
    regimes: Mask | None
    """The regimes that it uses. None for the experiment on the cause, which does not depend on the graph."""
    build_inversion: Callable[[Question], Inversion]
    instruments: InstrumentSpec | None = None

    def solve(self, question: Question) -> Answer:
        return invert_test(question, self.build_inversion(question))


class _StrategyAnswer(NamedTuple):
    strategy: IdentificationStrategy
    answer: Answer
    is_included: Mask
    """`(replicate,)`: where its set is part of the result."""


class GraphIdentification(ProfiledMethod):
    name = "graph"

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return GRAPH_ADJUSTMENT._replace(list_clauses=_list_assumptions)

    def solve(self, question: Question) -> Answer:
        question = replace(question, problem=question.problem.as_linear_gaussian())
        has_path = question.knowledge.possible_ancestor_matrix[tuple(question.pairs.T)]
        replicates, parts = np.arange(question.data.replicates), []
        if not has_path.all():
            pairs = np.flatnonzero(~has_path)
            parts.append(PartialAnswer(_solve_without_path(question.about(pairs)), replicates, pairs))
        for pair in np.flatnonzero(has_path)[:, None]:
            parts.append(PartialAnswer(_solve_pair(question.about(pair)), replicates, pair))
        return unite_answers(question, parts)

    def profile(self, question: Question, values: Floats) -> Floats:
        question = replace(question, problem=question.problem.as_linear_gaussian())
        if not question.knowledge.possible_ancestor_matrix[tuple(question.pairs[0])]:
            return np.full(len(values), np.inf)
        if not (valid_strategies := _find_valid_strategies(question)):
            return np.zeros(len(values))
        answers, _ = _cross_check(question, valid_strategies)
        inversions = [each.strategy.build_inversion(question) for each in answers if each.is_included[0]]
        return np.minimum.reduce([compute_profile(question, inversion, values) for inversion in inversions])


def has_declared_instrument(question: Question) -> Mask:
    """`(pair,)`, for a model that allows any confounding."""
    problem, has_instrument = question.problem, np.zeros(len(question.pairs), bool)
    if problem.model.graph is not None and problem.model.linear and problem.knowledge.has_one_graph:
        for pair in np.flatnonzero(question.knowledge.possible_ancestor_matrix[tuple(question.pairs.T)])[:, None]:
            has_instrument[pair] = bool(_find_valid_strategies(question.about(pair)))
    return has_instrument


def _solve_without_path(question: Question) -> Answer:
    answer, diagnostics = Answer.of(SetBuilder(question)), PairDiagnostics(strategy=Strategy(StrategyKind.NO_PATH))
    return replace(answer, zero=~answer.zero, details=dict.fromkeys(map(tuple, question.pairs.tolist()), diagnostics))


def _solve_pair(question: Question) -> Answer:
    cause, outcome = question.pairs[0].tolist()
    replicates = np.arange(question.data.replicates)
    if valid_strategies := _find_valid_strategies(question):
        answers, summary = _cross_check(question, valid_strategies)
        # The union keeps the notes of all parts and the other diagnostics of the last, so the first strategy is last.
        parts = [
            PartialAnswer(each.answer, replicates, np.zeros(1, int), each.is_included[:, None]) for each in answers
        ]
        answer = unite_answers(question, parts[::-1])
    else:
        builder = SetBuilder(question)
        for replicate in replicates.tolist():
            builder.add_pair_intervals(replicate, cause, outcome, [(-np.inf, np.inf)])
        answer = Answer.of(builder)
        summary = Strategy(StrategyKind.NOT_IDENTIFIED, identifying_changes=_suggest_changes(question))
    diagnostics = answer.details.get((cause, outcome), PairDiagnostics())
    return replace(answer, details={(cause, outcome): diagnostics._replace(strategy=summary)})


def _cross_check(
    question: Question, valid_strategies: list[IdentificationStrategy]
) -> tuple[list[_StrategyAnswer], Strategy]:
    """The sets to unite, and their summary for the first replicate."""
    primary, *others = valid_strategies
    answers = compared = [strategy.solve(question) for strategy in valid_strategies]
    if others and question.alpha != _CROSS_CHECK_ALPHA:
        compared = [strategy.solve(replace(question, alpha=_CROSS_CHECK_ALPHA)) for strategy in valid_strategies]
    # The experiment on the cause does not depend on the graph, so no strategy that does can widen its set.
    may_widen = primary.regimes is not None
    united = [_StrategyAnswer(primary, answers[0], np.ones(question.data.replicates, bool))]
    alternatives = []
    for strategy, answer, compared_answer in zip(others, answers[1:], compared[1:], strict=True):
        disagrees = _are_disjoint(compared[0], compared_answer)
        united.append(_StrategyAnswer(strategy, answer, disagrees & may_widen))
        alternatives.append(_summarize_alternative(question, strategy, answer, disagrees))
    row_count = None if primary.regimes is None else int(question.data.counts[primary.regimes].sum())
    summary = Strategy(primary.kind, _get_names(question, primary.through), row_count)

    if primary.instruments is not None:
        fit = _get_instrument_fit(question, primary.instruments).candidates
        summary = summary._replace(first_stage_f=float(fit.compute_first_stage_f()[0]))
        pvalues = np.full(question.data.replicates, np.nan)
        pvalues = fit.joint_test.compute_overidentification_pvalue() if fit.joint_test else pvalues
        if not np.isnan(pvalues[0]):
            pvalue = float(pvalues[0])
            summary = summary._replace(agreement_pvalue=pvalue, instruments_disagree=pvalue < CHECK_LEVEL)
        if (pvalues < CHECK_LEVEL).any():
            for strategy in _split_instruments(primary.instruments):
                united.append(_StrategyAnswer(strategy, strategy.solve(question), pvalues < CHECK_LEVEL))
                alternatives += [_summarize_alternative(question, *united[-1])] if summary.instruments_disagree else []
    is_widened = any(each.is_included[0] for each in united[1:])
    return united, summary._replace(alternatives=tuple(alternatives), is_widened=is_widened)


def _are_disjoint(first: Answer, second: Answer) -> Mask:
    """`(replicate,)`: two sets are disjoint if and only if their union has as many intervals as both together."""
    both, replicate_count = IntervalTable.concatenate([first.merged, second.merged]), len(first.zero)
    union = both.merge_overlaps()
    return np.bincount(both.key, minlength=replicate_count) == np.bincount(union.key, minlength=replicate_count)


def _summarize_alternative(
    question: Question, strategy: IdentificationStrategy, answer: Answer, disagrees: Mask
) -> AlternativeStrategy:
    names = _get_names(question, strategy.through)
    return AlternativeStrategy(strategy.kind, names, answer.value_set(0), bool(disagrees[0]))


def _get_names(question: Question, variables: Ints) -> tuple[str, ...]:
    return tuple(question.data.variables[variable] for variable in variables.tolist())


def _find_valid_strategies(question: Question) -> list[IdentificationStrategy]:
    """For one pair with a directed path, in the order of preference."""
    # Selection on the cause, which is a collider, associates every instrument with the latent confounders.
    return [each for each in _find_strategies(question) if each.instruments is None or not question.selected_on_cause]


def _find_strategies(question: Question) -> list[IdentificationStrategy]:
    """The strategies that would be valid without selection on the cause.

    Adjustment pools the most observations, and an experiment has the fewest assumptions. A front door precedes
    instruments because it cannot be weak, while any unconfounded parent of the cause is an instrument, however weak.
    """
    problem, (cause, outcome) = question.problem, question.pairs[0].tolist()
    design = InterventionDesign(problem.data.targeted, problem.data.hard)
    if ProblemFeature.ANY_CONFOUNDING in problem.features:
        instruments = find_declared_instruments(problem.projection, cause, outcome)
        return list(_find_instrument_strategies(cause, outcome, instruments, design))
    criteria, strategies = identify_effect(problem.projection, cause, outcome, design), []
    if criteria.adjustment:
        adjustment = _add_parents(problem.projection, cause, criteria.adjustment)
        regimes = design.select_regimes(adjustment.invalidating_targets)
        strategies.append(
            _build_adjustment_strategy(StrategyKind.ADJUSTMENT, np.array([], int), adjustment.adjustment_set, regimes)
        )
    if has_experiment(question).any():
        build_inversion = ExperimentMethod(cross_check=True, assumes_linearity=False).build_inversion
        strategies.append(IdentificationStrategy(StrategyKind.EXPERIMENT, np.array([cause]), None, build_inversion))
    # For interventions on the cause itself, `has_experiment` has already tested whether their values vary.
    if experiments := [each for each in criteria.experimental_adjustments if not each.targets[cause]]:
        largest = max(experiments, key=lambda each: problem.data.counts[each.regimes].sum())
        targets, adjustment_set = np.flatnonzero(largest.targets), largest.adjustment.adjustment_set
        strategies.append(_build_adjustment_strategy(StrategyKind.EXPERIMENT, targets, adjustment_set, largest.regimes))
    if criteria.front_door:
        strategies.append(_build_front_door_strategy(cause, outcome, criteria.front_door, design))
    strategies += _find_instrument_strategies(cause, outcome, criteria.instruments, design)
    return strategies or list(_find_regime_instrument_strategies(problem, cause, outcome, design))


def _add_parents(graph: GraphMatrices, cause: int, adjustment: Adjustment) -> Adjustment:
    """Also adjust for the cause's parents, in case one has an omitted edge, unless that opens a back-door path."""
    extended = adjustment.adjustment_set | graph.directed[:, cause]
    if find_m_connected(graph.remove_outgoing_edges(adjustment.causes), adjustment.causes, extended)[
        adjustment.response
    ]:
        return adjustment
    candidate = Adjustment.from_graph(graph, adjustment.response, adjustment.causes, extended)
    return adjustment if (candidate.invalidating_targets > adjustment.invalidating_targets).any() else candidate


def _build_adjustment_strategy(
    kind: StrategyKind, targets: Ints, adjustment_set: Mask, regimes: Mask
) -> IdentificationStrategy:
    def build_inversion(question: Question) -> Inversion:
        cause, outcome = question.pairs[0].tolist()
        batch = RegressionBatch.from_adjustment_set(question.problem, cause, outcome, adjustment_set, regimes)
        return build_adjustment_inversion(question, FixedEvidence(batch), RobustAdjustment(question.target))

    return IdentificationStrategy(kind, targets, regimes, build_inversion)


def _build_front_door_strategy(
    cause: int, outcome: int, front_door: FrontDoor, design: InterventionDesign
) -> IdentificationStrategy:
    to_outcome, mediators = front_door.to_outcome, np.flatnonzero(front_door.to_outcome.causes)
    first_stage = [
        CoefficientSpec(cause, step.response, step.adjustment_set, design.select_regimes(step.invalidating_targets))
        for step in front_door.to_mediators
    ]
    regressors = to_outcome.adjustment_set | to_outcome.causes
    outcome_regimes = design.select_regimes(to_outcome.invalidating_targets)
    second_stage = [
        CoefficientSpec(mediator, outcome, regressors & (np.arange(len(regressors)) != mediator), outcome_regimes)
        for mediator in mediators.tolist()
    ]
    adjustment_set = np.any([step.adjustment_set for step in (to_outcome, *front_door.to_mediators)], axis=0)
    adjustment_set[[cause, *mediators]] = False
    regimes = np.any([regression.regimes for regression in (*first_stage, *second_stage)], axis=0)

    def build_inversion(question: Question) -> Inversion:
        if not (unit := question.target.get_slope_factor(question.problem, cause)):
            return _build_unidentified_inversion(question, "The front door")
        fit = FrontDoorFit(question.problem, first_stage, second_stage, adjustment_set, question.alpha, unit)
        log = _start_log(question, PairDiagnostics(fit.notes, estimates=(fit.estimate,)))
        return build_fixed_inversion(question, fit, log)

    return IdentificationStrategy(StrategyKind.FRONT_DOOR, mediators, regimes, build_inversion)


def _find_instrument_strategies(
    cause: int, outcome: int, instruments: JointInstruments | None, design: InterventionDesign
) -> Iterator[IdentificationStrategy]:
    if instruments is None:
        return
    # An instrument has no effect on a cause that is under a hard intervention.
    regimes = design.select_regimes(instruments.invalidating_targets) & ~design.hard[:, cause]
    if regimes.any():
        indices = np.flatnonzero(instruments.instruments)
        yield _build_instrument_strategy(InstrumentSpec(cause, outcome, indices, instruments.adjustment_set, regimes))


def _find_regime_instrument_strategies(
    problem: Problem, cause: int, outcome: int, design: InterventionDesign
) -> Iterator[IdentificationStrategy]:
    """Interventions on ancestors of the cause."""
    criterion = find_regime_instrument(problem.projection, cause, outcome)
    regimes = design.select_regimes(criterion.invalidating_targets)
    is_targeted = design.targeted[regimes].any(axis=0) & (np.arange(problem.variable_count) != cause)
    targets = np.flatnonzero(criterion.relevant_targets & is_targeted)
    if targets.size and (regimes.sum() > 1 or design.hard[regimes][:, targets].any()):
        spec = InstrumentSpec(cause, outcome, targets, criterion.adjustment_set, regimes, by_intervention=True)
        yield _build_instrument_strategy(spec)


def _split_instruments(spec: InstrumentSpec) -> Iterator[IdentificationStrategy]:
    """Each instrument conditional on the others, which is valid even if those affect the outcome directly."""
    for instrument in spec.instruments.tolist():
        adjustment_set = spec.adjustment_set.copy()
        if not spec.by_intervention:
            adjustment_set[spec.instruments[spec.instruments != instrument]] = True
        single = spec._replace(instruments=np.array([instrument]), adjustment_set=adjustment_set)
        yield _build_instrument_strategy(single)


def _build_instrument_strategy(spec: InstrumentSpec) -> IdentificationStrategy:
    def build_inversion(question: Question) -> Inversion:
        if not get_instrument_unit(question.problem, spec.cause, question.target):
            return _build_unidentified_inversion(question, "An instrument")
        fit = _get_instrument_fit(question, spec)
        return build_fixed_inversion(question, fit.candidates, _start_log(question, fit.diagnostics))

    kind = StrategyKind.EXPERIMENT if spec.by_intervention else StrategyKind.INSTRUMENT
    return IdentificationStrategy(kind, spec.instruments, spec.regimes, build_inversion, spec)


def _start_log(question: Question, diagnostics: PairDiagnostics) -> DiagnosticsLog:
    log = DiagnosticsLog()
    if question.data.replicates == 1:
        cause, outcome = question.pairs[0].tolist()
        log.record(cause, outcome, diagnostics)
    return log


def _build_unidentified_inversion(question: Question, design: str) -> Inversion:
    reason = describe_linearity_requirement(question.target, question.names(0)[0], design)
    return build_unconstrained_inversion(question, reason)


def _get_instrument_fit(question: Question, spec: InstrumentSpec) -> InstrumentFit:
    """Cached, as both the set and the diagnostics need it."""
    hashable_spec = tuple(tuple(field.tolist()) if isinstance(field, np.ndarray) else field for field in spec)
    target = question.target if get_instrument_unit(question.problem, spec.cause, question.target) else AVERAGE_SLOPE
    return question.problem.memoize(_fit_cached_instruments, hashable_spec, question.alpha, target)


def _fit_cached_instruments(problem: Problem, hashable_spec: tuple, alpha: float, target: Target) -> InstrumentFit:
    spec = InstrumentSpec._make(np.array(field) if isinstance(field, tuple) else field for field in hashable_spec)
    return fit_instruments(problem, spec, alpha, target)


def _suggest_changes(question: Question) -> IdentifyingChanges:
    """What would identify the effect of one pair that has no valid strategy."""
    if question.selected_on_cause and _find_strategies(question):
        return IdentifyingChanges(keep_all_levels=True)
    problem, (cause, outcome) = question.problem, question.pairs[0].tolist()
    model, declared = problem.model, problem.declared or problem.model
    nodes = [*problem.data.variables, *model.latent]
    if is_observationally_identified(problem.projection, cause, outcome):
        return IdentifyingChanges(randomise=(nodes[cause],), observe=True)
    graph, is_measured = model.mixed_graph.to_matrices(nodes), np.arange(len(nodes)) < problem.variable_count
    changes = find_identifying_nodes(graph, is_measured, cause, outcome)
    declared_edges = {frozenset(edge) for edge in declared.bidirected}
    # Only a bidirected edge among the outcome's ancestors can prevent adjustment.
    is_ancestor = graph.ancestor_matrix[:, outcome]
    confounded_edges = [
        (nodes[first], nodes[second])
        for first, second in np.argwhere(np.triu(graph.bidirected & is_ancestor & is_ancestor[:, None])).tolist()
        if {nodes[first], nodes[second]} in declared_edges
        and is_observationally_identified(
            _add_confounder(graph, first, second).project(np.append(is_measured, True)), cause, outcome
        )
    ]
    return IdentifyingChanges(
        measure=tuple(name for name in compress(nodes, changes.measure) if name in declared.latent),
        measure_between=tuple(confounded_edges),
        randomise=tuple(compress(nodes, changes.randomise)),
        shift=tuple(compress(nodes, changes.shift)),
        free_covariates=_find_instrumental_covariates(problem, nodes[cause], nodes[outcome]),
    )


def _find_instrumental_covariates(problem: Problem, cause: str, outcome: str) -> tuple[str, ...]:
    """The covariates that are instruments in the declared graph."""
    declared, covariates = problem.declared, problem.data.covariate_names
    if declared is None or declared.graph is None or not covariates:
        return ()
    names = list(declared.mixed_graph.measured)
    graph = declared.mixed_graph.project(names)
    instruments = find_conditional_instruments(graph, names.index(cause), names.index(outcome))
    return tuple(names[each.instrument] for each in instruments if names[each.instrument] in covariates)


def _add_confounder(graph: GraphMatrices, first: int, second: int) -> GraphMatrices:
    """Replace the bidirected edge between `first` and `second` by a new node that is a parent of both."""
    directed, bidirected = np.pad(graph.directed, (0, 1)), np.pad(graph.bidirected, (0, 1))
    directed[-1, [first, second]] = True
    bidirected[[first, second], [second, first]] = False
    return GraphMatrices(directed, bidirected)


def _list_assumptions(pair: SolvedPair) -> list[str]:
    if pair.diagnostics.experiment:
        return list_experiment_assumptions(pair)
    clauses = _list_strategy_assumptions(pair)
    clauses += [describe_independence(pair.question.data)] if clauses else []
    allows_any_confounding = pair.question.model.confounding == "any"
    graph = "the graph's directed edges are right" if allows_any_confounding else None
    return add_structural_assumptions(pair, clauses, graph)


def _list_strategy_assumptions(pair: SolvedPair) -> list[str]:
    strategy, cause, outcome = pair.diagnostics.strategy, pair.cause, pair.outcome
    if strategy is None or strategy.kind in (StrategyKind.NO_PATH, StrategyKind.NOT_IDENTIFIED):
        return []
    if strategy.kind is StrategyKind.FRONT_DOOR:
        return [
            f"all the effect passes through {join_names(strategy.through) if pair.is_named else 'the mediators'}",
            f"nothing hidden confounds the step from {cause}, or the step to {outcome}, beyond what is adjusted for",
            f"{outcome} is a sum of smooth functions of the mediators",
            "the two steps' effects are uncorrelated across rows",
            "how each step depends on what is adjusted for can be learnt from the rows",
            f"{cause} and the mediators are measured without error",
        ]
    if strategy.first_stage_f is not None:
        is_named = pair.is_named and strategy.kind is StrategyKind.INSTRUMENT
        instruments = join_names(strategy.through, "or") if is_named else "an instrument"
        return [
            f"given what is adjusted for, nothing links {instruments} to {outcome} except through {cause}",
            f"the instrument moves {cause} in one direction only (monotonicity), and the effect is local: an average "
            f"over the rows in which it moves {cause}",
            *[describe_nuisance_functions(outcome, "the instrument")] * can_adjust(pair),
        ]
    bound = pair.question.model.confounding_bound
    confounding = "nothing is hidden but what it shows"
    if bound is not None:
        confounding = describe_confounding_bound(bound, cause, outcome)
    return [confounding, *list_adaptive_assumptions(pair), describe_measurement(pair)]
