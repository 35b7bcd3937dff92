"""The method "experiment": use the interventions on the cause. It needs no graph, and allows for any confounding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from pplci.answers.assumptions import (
    AssumptionSet,
    SolvedPair,
    describe_independence,
    list_adjustment_assumptions,
    list_covariate_assumptions,
)
from pplci.answers.candidates import Candidates, Inversion, StructuralZeros, Unconstrained
from pplci.answers.combination import PartialAnswer
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.arrays import Mask
from pplci.errors import format_names
from pplci.estimators.arm_comparison import MIN_SHIFT
from pplci.estimators.experiment import describe_soft_allowance, iterate_experiment_fits
from pplci.methods.method import AdaptiveMethod, InvertedTest
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.target import Target
from pplci.structure.experiments import find_experiments

_NO_EXPERIMENT = "The cause has no experiment that leaves the outcome and its possible mediators alone."


def has_experiment(question: Question) -> Mask:
    """`(replicate, pair)`. It depends only on the design."""
    size = question.problem.variable_count
    is_covered = np.zeros((question.data.replicates, size, size), bool)
    for experiment in find_experiments(question):
        is_covered[experiment.replicates[:, None], experiment.cause, experiment.outcomes] = True
    return is_covered[:, question.pairs[:, 0], question.pairs[:, 1]]


@dataclass(frozen=True)
class ExperimentMethod(AdaptiveMethod, InvertedTest):
    cross_check: bool = False
    """Whether to widen the set where interventions that are marked as hard may be soft."""
    ignore_graph: bool = False
    """Whether to use only the background knowledge that was declared apart from a graph."""
    name = "experiment"
    has_closed_form = True

    def objection(self, question: Question) -> str | None:
        if has_experiment(question).any():
            return None
        causes = format_names(question.data.variables[pairs.cause] for pairs in question.by_cause)
        if not question.model.linear:
            return (
                f"in a nonlinear model it needs rows that set {causes} to exactly the two doses of the contrast, and "
                "that leave the outcome's other causes alone"
            )
        return (
            f"it needs rows that intervene on {causes}, and not on the outcome or a possible mediator, "
            "with do-values that vary or with control rows"
        )

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return AssumptionSet("the experiment", list_experiment_assumptions, self.name, requires_model=False)

    def build_inversion(self, question: Question) -> Inversion:
        if self.ignore_graph:
            question = replace(question, problem=question.problem.without_graph())
        log = DiagnosticsLog()
        return Inversion(
            chdtri(1, question.alpha),
            lambda _: _iterate_candidates(question, self.get_target(question), self.cross_check, log),
            depends_on_critical_value=False,
            diagnostics=log,
        )


def _iterate_candidates(
    question: Question, target: Target, cross_check: bool, log: DiagnosticsLog
) -> Iterator[Candidates]:
    problem = question.problem
    for experiment in find_experiments(question):
        cause, outcomes, replicates = experiment[:3]
        may_have_path = question.knowledge.possible_ancestor_matrix[cause, outcomes]
        yield StructuralZeros(cause, outcomes, replicates, np.tile(~may_have_path, (len(replicates), 1)))
        tested = experiment._replace(outcomes=outcomes[may_have_path])
        for fit in iterate_experiment_fits(problem, tested, question.alpha, target) if may_have_path.any() else ():
            yield fit.candidates
            if cross_check:
                yield from fit.cross_check_controls(log)
            if problem.data.replicates == 1:
                fit.record_diagnostics(cross_check, log)
    lacks_experiment = ~has_experiment(question)
    for pair in np.flatnonzero(lacks_experiment.any(axis=0)).tolist():
        replicates = np.flatnonzero(lacks_experiment[:, pair])
        yield Unconstrained(question.about(np.array([pair])), replicates, _NO_EXPERIMENT, is_pair_note=True)


class ArmInstrument(InvertedTest):
    """The part of the default's set that allows for soft interventions, on routes that pool the cause's regimes.

    It is empty where the interventions on the cause are hard, or are declared soft.
    """

    name = ExperimentMethod.name

    def solve_where(self, question: Question, is_included: Mask) -> list[PartialAnswer]:
        """`is_included` is `(replicate, pair)`. The list is empty if no pair can need the allowance."""
        data = question.data
        pairs = np.flatnonzero(is_included.any(axis=0) & data.hard[:, question.pairs[:, 0]].any(axis=0))
        if data.context.is_hard_declared or not pairs.size:
            return []
        return [PartialAnswer(self.solve(question.about(pairs)), np.arange(data.replicates), pairs, is_included)]

    def build_inversion(self, question: Question) -> Inversion:
        problem, knowledge, log = question.problem, question.knowledge, DiagnosticsLog()

        def iterate_candidates(_: float) -> Iterator[Candidates]:
            for experiment in find_experiments(question):
                cause, outcomes = experiment[:2]
                outcomes = outcomes[knowledge.possible_ancestor_matrix[cause, outcomes]]
                if not experiment.has_varying_values or not outcomes.size:
                    continue
                experiments = [experiment._replace(outcomes=outcomes)]
                if knowledge.has_one_graph:
                    # The outcome's other parents are independent of the arm, and reduce the variance.
                    experiments = [
                        experiment._replace(
                            outcomes=outcome,
                            adjustment_set=knowledge.find_optimal_adjustment_set(cause, outcome.item()),
                        )
                        for outcome in outcomes[:, None]
                    ]
                for each in experiments:
                    for fit in iterate_experiment_fits(problem, each, question.alpha, question.target):
                        yield from fit.cross_check_controls(log)

        return Inversion(
            chdtri(1, question.alpha), iterate_candidates, depends_on_critical_value=False, diagnostics=log
        )


def list_experiment_assumptions(pair: SolvedPair) -> list[str]:
    question, experiment = pair.question, pair.diagnostics.experiment
    if experiment is None:
        return list_adjustment_assumptions(pair)
    data, cause, outcome = question.data, pair.cause, pair.outcome
    index = int(question.pairs[0, 0])
    is_shift_weak = describe_soft_allowance(data.variables[index], True) in pair.diagnostics.notes
    allows_soft = is_shift_weak or describe_soft_allowance(data.variables[index]) in pair.diagnostics.notes
    clauses = [f"the intervention reaches {outcome} only through {cause}"] if experiment.is_measured else []
    given = f", given what is declared to precede {cause}" if question.knowledge.precedes[:, index].any() else ""
    doses = f"rows with different doses are otherwise alike{given}"
    arms = f"its rows and the control rows are otherwise alike{given}"
    if not experiment.intervention_values_vary:
        clauses.append(arms)
    elif allows_soft:
        shift = f"it pushed {cause} by at least {MIN_SHIFT:g} standard errors and " if is_shift_weak else ""
        clauses.append(f"either the intervention set {cause} and {doses}, or {shift}{arms}")
    else:
        clauses += [f"the intervention set {cause}, and did not merely push it", doses]
    clauses.append("whatever the allocation depended on is adjusted for")
    shifts = experiment.mean_differences
    is_partial = shifts is None or shifts.cause.high - shifts.cause.low > 1e-9 * abs(shifts.cause.estimate)
    if experiment.is_measured and (allows_soft or (is_partial and not experiment.intervention_values_vary)):
        clauses.append(
            f"the comparison with the controls is for the rows whose {cause} the intervention moves, all in one "
            f"direction; it holds for others only if the effect is linear and the same in all rows"
        )
    if (data.targeted[data.targeted[:, index]].sum(axis=1) > 1).any():
        clauses.append(
            f"any other target in the rows used is set in every row, or does not modify the effect of {cause}"
        )
    return [*clauses, *list_covariate_assumptions(data), describe_independence(data)]
