"""Adjustment that also uses observations which intervene downstream of the cause: on a mediator, or the outcome.

Such observations are informative about the effect if the downstream variables are linear in each other. A known graph
uses `path_product`, and an unknown order `joint_regression`. Where neither applies, the intervals of `RobustAdjustment`
remain. That choice depends on the design and the adjustment sets, never on an interval's width. The default method
does not assume that linearity, and so does not use this estimator.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from pplci.answers.candidates import Candidates
from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics, PointEstimate
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adjustment import RobustAdjustment
from pplci.estimators.classical import RegressionSource, TIntervals
from pplci.estimators.estimate import SANDWICH, compute_t_critical_value
from pplci.estimators.joint_regression import JointRegression, JointSpec, group_outcomes
from pplci.estimators.path_product import compute_path_intervals, find_added_regimes
from pplci.estimators.rare_events import get_event_sizes
from pplci.estimators.refit import ExtremalSetSelector, RefitSelection, WidenedIntervals, Widening, propagate_widening
from pplci.estimators.sensitivity import record_robustness
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.problem.requirements import NOT_ONE_DAG, ProblemFeature

MAX_OPERATIONS = 1.5e9
"""For one pair, as counted by `JointSpec.count_operations`. It takes about half a second, and covers 13 variables."""
_UNSUPPORTED = (
    ProblemFeature.COVARIATES
    | ProblemFeature.DEPENDENT_OBSERVATIONS
    | ProblemFeature.SAMPLING_WEIGHTS
    | ProblemFeature.IMPUTED_VALUES
    | ProblemFeature.BOUNDED_CONFOUNDING
    | ProblemFeature.ANY_CONFOUNDING
    | NOT_ONE_DAG
)
_LIMIT_NOTE = (
    "Observations that intervene downstream of the cause were excluded, as too many adjustment sets remain to fit "
    "each on all observations. Declaring tiers would leave fewer."
)


@dataclass(frozen=True)
class DownstreamAdjustment:
    """An `Estimator`. Its *base* intervals are those of `RobustAdjustment`, which exclude downstream interventions."""

    def __call__(
        self, problem: Problem, regressions: RegressionSource, alpha: float, diagnostics: DiagnosticsLog
    ) -> Iterator[Candidates]:
        batches = RobustAdjustment()(problem, regressions, alpha, diagnostics)
        if problem.features & _UNSUPPORTED or not problem.data.hard.any():
            return batches
        if problem.knowledge.has_one_graph:
            return self._fit_known_graph(problem, batches, alpha, diagnostics)
        is_affordable = count_operations(problem, regressions) <= MAX_OPERATIONS
        return self._fit_unknown_order(problem, batches, is_affordable, alpha, diagnostics)

    def _fit_known_graph(
        self, problem: Problem, batches: Iterable[WidenedIntervals], alpha: float, diagnostics: DiagnosticsLog
    ) -> Iterator[Candidates]:
        for base in batches:
            is_fitted, added_counts = np.zeros(base.has_interval.shape, bool), np.zeros(base.has_interval.shape, int)
            path_intervals = []
            for column, outcome in enumerate(base.outcomes.tolist()):
                added_counts[:, column] = problem.data.counts @ find_added_regimes(problem, base.cause, outcome)
                if added_counts[:, column].any():
                    intervals = compute_path_intervals(problem, base.cause, outcome, alpha)
                    is_fitted[:, column] = np.isin(base.sets.replicate, intervals.sets.replicate)
                    if is_fitted[:, column].any():
                        path_intervals.append(intervals)
            yield self._drop_superseded(problem, base, is_fitted, added_counts, diagnostics)
            for intervals in path_intervals:
                if problem.data.replicates == 1:
                    diagnostics.record(base.cause, intervals.outcome, PairDiagnostics(estimates=(intervals.estimate,)))
                yield intervals

    def _fit_unknown_order(
        self,
        problem: Problem,
        batches: Iterable[WidenedIntervals],
        is_affordable: Mask,
        alpha: float,
        diagnostics: DiagnosticsLog,
    ) -> Iterator[Candidates]:
        """`is_affordable` is `(replicate, variable)`."""
        selector, joint_batches = ExtremalSetSelector(problem), []
        for base in batches:
            if problem.data.replicates == 1:
                for outcome in base.outcomes[~is_affordable[0, base.outcomes] & base.has_interval.any(axis=0)].tolist():
                    diagnostics.record_note(base.cause, outcome, _LIMIT_NOTE)
            is_requested = base.has_interval & is_affordable[:, base.outcomes][base.sets.replicate]
            if not is_requested.any():
                yield base
                continue
            joint, added_counts = _compute_joint_intervals(problem, base, is_requested)
            yield self._drop_superseded(problem, base, joint.has_interval, added_counts, diagnostics)
            if joint.has_interval.any():
                selector.add_batch(joint)
                joint_batches.append(joint)
        if not joint_batches:
            return
        selection = selector.get_selection()
        ratio = _compute_sandwich_ratios(problem, joint_batches[0].cause, selection, alpha)
        standard_errors = ratio * selection.half_width / -ndtri(alpha / 2)
        for entry in range(len(ratio) if problem.data.replicates == 1 else 0):
            record = PairDiagnostics(estimates=(PointEstimate(selection.slope[entry], standard_errors[entry]),))
            diagnostics.record(joint_batches[0].cause, int(selection.outcome[entry]), record)
        refitted = Widening.identity(len(ratio))._replace(ratio=ratio)
        for joint, widening in propagate_widening(problem, selection, refitted, joint_batches):
            yield replace(WidenedIntervals.from_widening(joint, widening), is_single_regression=False)

    def _drop_superseded(
        self, problem: Problem, base: WidenedIntervals, is_fitted: Mask, added_counts: Ints, diagnostics: DiagnosticsLog
    ) -> WidenedIntervals:
        """The `base` intervals that stay in the union. `is_fitted` and `added_counts` are `(set, outcome)`."""
        if not is_fitted.any():
            return base
        if problem.data.replicates == 1:
            # A confounding bound reverts to the base intervals, so they determine the robustness value.
            record_robustness(base, diagnostics)
            for column in np.flatnonzero(is_fitted.any(axis=0)):
                outcome, added_count = base.outcomes[column].item(), added_counts[is_fitted[:, column], column].max()
                diagnostics.record(base.cause, outcome, PairDiagnostics(downstream_observation_count=int(added_count)))
                if (is_fitted == base.has_interval)[:, column].all():
                    diagnostics.drop_estimates(base.cause, outcome)
        return replace(base, has_interval=base.has_interval & ~is_fitted)


def count_operations(problem: Problem, regressions: RegressionSource) -> Floats:
    """`(replicate, variable)`: for each outcome, independently of the others. Counting stops above MAX_OPERATIONS."""
    counts = np.zeros((problem.data.replicates, problem.variable_count))
    for batch in regressions():
        for columns, ancestors in group_outcomes(problem, batch.outcomes):
            if (counts[:, batch.outcomes[columns]] <= MAX_OPERATIONS).any():
                spec = JointSpec.from_sets(problem, batch.cause, batch.sets.mask, ancestors)
                index = batch.sets.replicate[:, None], batch.outcomes[columns]
                np.add.at(counts, index, spec.count_operations()[:, None] * batch.has_path[:, columns])
    return counts


def _compute_joint_intervals(problem: Problem, base: WidenedIntervals, is_requested: Mask) -> tuple[TIntervals, Ints]:
    """Intervals under homoskedasticity, wherever the fit exists; and the added observation counts, `(set, outcome)`."""
    sets, alpha, df = base.sets, base.classical.alpha, base.classical.df
    # Only the base fit protects against rare events, and against an estimate that depends on one observation.
    counts_events = get_event_sizes(problem, base.outcomes)[sets.replicate] > 0
    is_requested = is_requested & ~counts_events & np.isfinite(base.compute_half_width())
    slope, variance = np.zeros((2, *is_requested.shape))
    is_fitted, added_counts = np.zeros(is_requested.shape, bool), np.zeros(is_requested.shape, int)

    def fit_batch(spec: JointSpec, columns: Ints, rows: Ints) -> None:
        outcomes = np.tile(base.outcomes[columns], (len(rows), 1))
        fit = JointRegression(problem, base.cause, sets.replicate[rows], spec.select(rows), outcomes)
        # The intervals have one df per set, but the fit's df depends on the outcome, so rescale the variance instead.
        scale = compute_t_critical_value(fit.df[:, None], alpha) / compute_t_critical_value(df[rows], alpha)
        index = np.ix_(rows, columns)
        slope[index], variance[index], is_fitted[index] = fit.slope, fit.variance * scale**2, fit.is_solved[:, None]

    for columns, ancestors in group_outcomes(problem, base.outcomes):
        spec = JointSpec.from_sets(problem, base.cause, sets.mask, ancestors)
        spec.added_regimes[~is_requested[:, columns].any(axis=1)] = False
        added_counts[:, columns] = (spec.added_regimes @ problem.data.counts)[:, None]
        list(map_in_threads(partial(fit_batch, spec, columns), spec.split_batches()))
    is_fitted &= is_requested
    standard_error = np.sqrt(np.where(is_fitted, variance, 1.0))
    return replace(base.classical, has_interval=is_fitted, slope=slope, standard_error=standard_error), added_counts


def _compute_sandwich_ratios(problem: Problem, cause: int, selection: RefitSelection, alpha: float) -> Floats:
    """`(entry,)`: the joint regression's sandwich half-width over the homoskedastic one, and at least 1."""
    half_width = np.full(len(selection.replicate), np.inf)
    for entries, ancestors in group_outcomes(problem, selection.outcome):
        spec = JointSpec.from_sets(problem, cause, selection.adjustment_set[entries], ancestors)
        for rows in spec.split_batches():
            batch = selection.select(entries[rows])
            fit = JointRegression(problem, cause, batch.replicate, spec.select(rows), batch.outcome[:, None])
            half_width[entries[rows]] = fit.compute_estimate().compute_half_widths(alpha)[SANDWICH, :, 0]
    return np.where(np.isnan(half_width), np.inf, np.maximum(half_width / selection.half_width, 1.0))
