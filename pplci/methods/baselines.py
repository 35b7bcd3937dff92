"""The methods "learn-then-fit" and "bootstrap", for comparison. Neither is valid after selecting a graph from data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pplci.answers.answer import Answer
from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics, PointEstimate
from pplci.answers.intervals import SetBuilder
from pplci.answers.provenance import NO_GUARANTEE
from pplci.arrays import Floats, split_into_slices
from pplci.data.resampling import draw_bootstrap_statistics
from pplci.data.statistics import SufficientStatistics
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.classical import RegressionSource, TIntervals, compute_classical_intervals
from pplci.graph.matrices import compute_total_effects
from pplci.likelihood.gaussian.costs import build_resample_costs
from pplci.methods.method import BuiltInMethod, build_adjustment_inversion, get_search_cost_objection, invert_test
from pplci.problem import requirements
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature, Restriction
from pplci.progress import track_progress
from pplci.search.dense import estimate_dense_bytes
from pplci.structure.orders import BestOrder

_MAX_BOOTSTRAP_ELEMENTS = 2_000_000_000
"""Array elements that are resampled or searched, over all resamples."""
_MAX_QUICK_RESAMPLE_WORK = 50_000_000
"""Observations times variables squared, for one resample."""
_ELEMENTS_PER_BATCH = 4_000_000
_MAX_DENSE_SEARCH_VARIABLES = 24
_RESAMPLING_TOO_SLOW = "resampling this many rows or variables would take too long"
_NEEDS_UNCONFOUNDED_DAG = (
    requirements.NEEDS_NO_LATENT_NODES,
    requirements.NEEDS_NO_UNDIRECTED_EDGES,
    *requirements.NEEDS_NO_CONFOUNDING,
)


class LearnThenFit(BuiltInMethod):
    """Take the maximum-likelihood order as known, and give its t-interval."""

    name = "learn-then-fit"
    guarantee = NO_GUARANTEE
    restrictions = (
        *_NEEDS_UNCONFOUNDED_DAG,
        Restriction(ProblemFeature.SINGLE_GRAPH, "there is no graph to learn"),
        requirements.NEEDS_LINEAR_GAUSSIAN_MODEL,
        *requirements.NEEDS_SIMPLE_SAMPLE,
    )

    def get_cost_objection(self, problem: Problem) -> str | None:
        return get_search_cost_objection(problem)

    def solve(self, question: Question) -> Answer:
        estimator = RobustAdjustment() if question.data.has_dependent_rows else _estimate_classically
        inversion = build_adjustment_inversion(question, BestOrder(question.problem), estimator)
        return replace(invert_test(question, inversion), threshold=None)


def _estimate_classically(
    problem: Problem, regressions: RegressionSource, alpha: float, diagnostics: DiagnosticsLog
) -> Iterator[TIntervals]:
    """`compute_classical_intervals` for one adjustment set a pair, which also records its estimate."""
    for intervals in compute_classical_intervals(problem, regressions, alpha, diagnostics):
        for index, column in np.argwhere(intervals.has_interval) if problem.data.replicates == 1 else ():
            estimate = PointEstimate(intervals.slope[index, column], intervals.standard_error[index, column])
            diagnostics.record(intervals.cause, int(intervals.outcomes[column]), PairDiagnostics(estimates=(estimate,)))
        yield intervals


@dataclass(frozen=True)
class Bootstrap(BuiltInMethod):
    """Resample each regime's observations or clusters, re-estimate the order and the effect, and take percentiles.

    The estimate is the median of the resamples' effects.
    """

    resamples: int = 200
    name = "bootstrap"
    guarantee = NO_GUARANTEE
    restrictions = (
        *_NEEDS_UNCONFOUNDED_DAG,
        requirements.NEEDS_LINEAR_GAUSSIAN_MODEL,
        *requirements.NEEDS_SIMPLE_SAMPLE,
    )

    def objection(self, question: Question) -> str | None:
        size = question.problem.variable_count
        search_elements = 0 if question.knowledge.has_one_graph else _count_search_elements(size)
        column_count = size + len(question.data.covariate_matrix.dense)
        if self.resamples * (len(question.data) * column_count + search_elements) > _MAX_BOOTSTRAP_ELEMENTS:
            return _RESAMPLING_TOO_SLOW
        return super().objection(question)

    def get_cost_objection(self, problem: Problem) -> str | None:
        is_slow = len(problem.data) * problem.variable_count**2 > _MAX_QUICK_RESAMPLE_WORK
        return get_search_cost_objection(problem) or (_RESAMPLING_TOO_SLOW if is_slow else None)

    def solve(self, question: Question) -> Answer:
        builder, rng = SetBuilder(question), np.random.default_rng(question.random_seed)
        for replicate in range(question.data.replicates):
            effects = self._resample_effects(question.problem.select_replicate(replicate), rng)
            endpoints = np.quantile(effects, [question.alpha / 2, 1 - question.alpha / 2], axis=0)
            for pair, (cause, outcome) in enumerate(question.pairs):
                low, high = endpoints[:, cause, outcome]
                if low == high == 0:
                    builder.zero[replicate, pair] = True
                else:
                    builder.add_pair_intervals(replicate, cause, outcome, [(low, high)])
            medians, deviations = np.median(effects, axis=0), effects.std(axis=0)
            for cause, outcomes in question.by_cause:
                builder.add_estimates(
                    cause, outcomes, medians[None, cause, outcomes], deviations[None, cause, outcomes]
                )
        return Answer.of(builder)

    def _resample_effects(self, problem: Problem, rng: np.random.Generator) -> Floats:
        """`(resample, cause, outcome)`."""
        size, effects = problem.variable_count, []
        element_count = len(problem.data) * size + _count_search_elements(min(size, _MAX_DENSE_SEARCH_VARIABLES))
        spans = split_into_slices(self.resamples, _ELEMENTS_PER_BATCH // element_count)
        for span in track_progress(spans, "Resampling"):
            summaries = draw_bootstrap_statistics(problem.data, span.stop - span.start, rng)
            effects += [_estimate_total_effects(problem, summary) for summary in summaries]
        return np.concatenate(effects)


def _estimate_total_effects(problem: Problem, summary: SufficientStatistics) -> Floats:
    """`(replicate, cause, outcome)`: along the maximum-likelihood order for `summary`."""
    costs = build_resample_costs(problem, summary)
    residual_weights = costs.likelihood.fit_graph(costs.best_graph).residual_weights[:, : problem.variable_count, 1:]
    return compute_total_effects(np.eye(problem.variable_count) - residual_weights.swapaxes(1, 2))


def _count_search_elements(variable_count: int) -> int:
    return estimate_dense_bytes(variable_count, 1, True) // np.dtype(float).itemsize
