"""The cause's own experiment as an instrument: its intervention value, or the indicator of the treated observations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from pplci.answers.diagnostics import (
    DiagnosticsLog,
    ExperimentSummary,
    MeanDifference,
    MeanDifferences,
    PairDiagnostics,
)
from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix
from pplci.data.sample import Observations
from pplci.estimators.adaptive.fit import EffectReport
from pplci.estimators.anderson_rubin import AndersonRubinCandidates
from pplci.estimators.arm_comparison import (
    MIN_SHIFT,
    ShiftEvidence,
    WeakShiftCandidates,
    classify_shifts,
    differs_only_by_shift,
)
from pplci.estimators.effect import EffectFit, Regression, fit_effect, selects_terms
from pplci.estimators.estimate import CLASSICAL, SANDWICH, Estimate, compute_interval
from pplci.estimators.instruments import fit_reduced_forms, get_instrument_unit
from pplci.estimators.ols import MIN_SUBSAMPLE_DF, Design, OlsFit, RegressionSpec, build_design, fit_ols
from pplci.estimators.rare_events import get_event_sizes
from pplci.model.estimand import Estimand, TargetPopulation
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup
from pplci.problem.target import AVERAGE_SLOPE, Target
from pplci.structure.experiments import (
    Experiment,
    add_control_arm,
    find_experiments_for_cause,
    find_possibly_soft_replicates,
    get_intervention_values,
    is_cause_assigned,
)


def iterate_experiment_fits(
    problem: Problem, experiment: Experiment, alpha: float, target: Target = AVERAGE_SLOPE
) -> Iterator[ExperimentFit]:
    """One fit for all the outcomes or, where terms are selected, for each."""
    is_shared = not selects_terms(problem, _build_spec(experiment), target)
    for outcomes in [experiment.outcomes] if is_shared else experiment.outcomes[:, None]:
        yield ExperimentFit(problem, experiment._replace(outcomes=outcomes), alpha, target)


class ExperimentFit:
    """The outcomes and the cause, regressed on the instrument.

    Where the design assigns the cause's value, the cause is its own instrument, and any estimand can be fitted.
    Otherwise the estimand must be a multiple of the slope, or a ratio of the compliers' means. With `is_homogeneous`,
    the effect is assumed to be linear and the same in every population, so that any difference is such a multiple.
    """

    def __init__(
        self,
        problem: Problem,
        experiment: Experiment,
        alpha: float,
        target: Target = AVERAGE_SLOPE,
        is_homogeneous: bool = False,
    ) -> None:
        self._problem, self._experiment, self._alpha, self._target = problem, experiment, alpha, target
        self._is_slope = target.estimand == AVERAGE_SLOPE.estimand
        self._is_homogeneous, replicates = is_homogeneous, experiment.replicates
        adjustment_sets = np.tile(experiment.adjustment_set, (len(replicates), 1))
        self._sets = AdjustmentSets(replicates, adjustment_sets, np.zeros(len(replicates)))

    @cached_property
    def _fit(self) -> EffectFit:
        problem, experiment, target = self._problem, self._experiment, self._target
        cause = problem.data.variables[experiment.cause]
        if not self._is_slope and is_cause_assigned(problem, experiment):
            return _fit_assigned_cause(problem, experiment, target)
        if self._is_homogeneous:
            estimand = replace(target.estimand, population=TargetPopulation.ALL)
            has_unit = estimand.is_default or get_instrument_unit(problem, experiment.cause, Target(estimand))
            # Selecting observations by the cause's value makes the arm dependent on the cause's parents.
            if has_unit and target.all_levels is None:
                return _fit_instrument(problem, experiment, estimand)
            note = f"The comparison with the controls cannot estimate this effect of {cause}, so none is ruled out."
        elif get_instrument_unit(problem, experiment.cause, target):
            return _fit_instrument(problem, experiment, target.estimand)
        else:
            note = describe_linearity_requirement(target, cause, "This experiment")
        unidentified = [Estimate.build_unidentified(len(experiment.outcomes) + 1)] * len(experiment.replicates)
        return EffectFit(Estimate.concatenate(unidentified), EffectReport(notes=(note,)))

    @cached_property
    def candidates(self) -> AndersonRubinCandidates:
        """The confidence sets of the experiment's replicates and outcomes."""
        cause, outcomes = self._experiment[:2]
        return AndersonRubinCandidates(self._fit.estimate, self._alpha, cause=cause, outcomes=outcomes, sets=self._sets)

    def cross_check_controls(self, diagnostics: DiagnosticsLog) -> list[AndersonRubinCandidates]:
        """The sets with the arm as the instrument, where the interventions may be soft."""
        if self._problem.data.replicates == 1 and self._soft_candidates:
            cause, outcomes = self._experiment[:2]
            is_strong, is_weak = (each[0] for each in self._shift_evidence)
            self._arm_fit._record_estimates(diagnostics, is_strong)
            for column in np.flatnonzero(is_strong | is_weak).tolist():
                note = describe_soft_allowance(self._problem.data.variables[cause], is_weak[column])
                diagnostics.record_note(cause, int(outcomes[column]), note)
        return self._soft_candidates

    def compute_pvalues(self, cross_check: bool) -> Floats:
        """`(replicate, outcome)`: of no effect. With `cross_check`, for the union with `cross_check_controls`."""
        tests = [self.candidates, *(self._soft_candidates if cross_check else ())]
        return np.max([each.compute_pvalues() * each.is_active for each in tests], axis=0)

    def compute_soft_wald_ratios(self) -> tuple[Floats, Floats]:
        """With the arm as the instrument, and their standard errors. NaN unless it may be soft, with a clear shift."""
        is_strong = self._shift_evidence.is_strong
        ratios, standard_errors = self._arm_fit.candidates.compute_wald_ratios() if is_strong.any() else (0.0, 0.0)
        return np.where(is_strong, ratios, np.nan), np.where(is_strong, standard_errors, np.nan)

    def record_diagnostics(self, cross_check: bool, diagnostics: DiagnosticsLog) -> None:
        """Record the first replicate's sample size, estimates, mean differences and p-values."""
        experiment, differences = self._experiment, self._get_mean_differences(cross_check)
        row_count = int(self._problem.data.counts[experiment.stratum >= 0].sum())
        self._record_estimates(diagnostics)
        for outcome, pvalue in zip(experiment.outcomes.tolist(), self.compute_pvalues(cross_check)[0], strict=True):
            summary = ExperimentSummary(
                experiment.has_varying_values, row_count, differences.get(outcome), float(pvalue)
            )
            diagnostics.record(experiment.cause, outcome, PairDiagnostics(experiment=summary))

    def _record_estimates(self, diagnostics: DiagnosticsLog, is_recorded: Mask | None = None) -> None:
        """`is_recorded` is `(outcome,)`."""
        variables, (cause, outcomes) = self._problem.data.variables, self._experiment[:2]
        values, standard_errors = self.candidates.compute_wald_ratios()
        for column, outcome in enumerate(outcomes.tolist()):
            if is_recorded is not None and not is_recorded[column]:
                continue
            names = variables[cause], variables[outcome]
            record = self._fit.to_diagnostics(names, column, values[0, column], standard_errors[0, column])
            diagnostics.record(cause, outcome, record)

    @cached_property
    def _shift_evidence(self) -> ShiftEvidence:
        """Where the cause's values may be confounded within the arm. It does not depend on which set is narrower."""
        problem, experiment = self._problem, self._experiment
        comparison = self._fit_with_controls if experiment.has_varying_values else None
        if not comparison or not (may_be_soft := find_possibly_soft_replicates(problem, comparison._experiment)).any():
            return ShiftEvidence(*np.zeros((2, len(experiment.replicates), len(experiment.outcomes)), bool))
        is_significant, evidence = classify_shifts(comparison.candidates.fit)
        for index in np.flatnonzero(may_be_soft & ~is_significant & np.any(evidence, axis=(0, 2))).tolist():
            may_be_soft[index] = _differs_only_by_shift(problem, comparison._experiment, experiment.replicates[index])
        return ShiftEvidence(*(each & may_be_soft[:, None] for each in evidence))

    @property
    def _has_significant_shift(self) -> bool:
        """In the first replicate."""
        return bool(self._shift_evidence.is_strong[0].all())

    @cached_property
    def _soft_candidates(self) -> list[AndersonRubinCandidates]:
        is_strong, is_weak = self._shift_evidence
        if not (is_strong | is_weak).any():
            return []
        sets = self._arm_fit.candidates
        if self._target.estimand.null_value:
            # A ratio is linearized around the compliers' means, so its fit has no within-arm slope.
            return [replace(sets, is_active=is_strong | is_weak)]
        weak = WeakShiftCandidates(
            sets.fit, sets.alpha, is_weak, cause=sets.cause, outcomes=sets.outcomes, sets=sets.sets
        )
        return [each for each in (replace(sets, is_active=is_strong), weak) if np.any(each.is_active)]

    @cached_property
    def _fit_with_controls(self) -> ExperimentFit | None:
        """The slope, with the arm as the instrument."""
        comparison = add_control_arm(self._problem, self._experiment)
        return comparison and ExperimentFit(self._problem, comparison, self._alpha)

    @cached_property
    def _arm_fit(self) -> ExperimentFit:
        """The target, with the arm as the instrument."""
        slope = self._fit_with_controls
        assert slope is not None
        return (
            slope
            if self._is_slope
            else ExperimentFit(self._problem, slope._experiment, self._alpha, self._target, True)
        )

    def _get_mean_differences(self, cross_check: bool = False) -> dict[int, MeanDifferences]:
        """By outcome: between two values that were set, or else between the treated and the controls."""
        problem, experiment = self._problem, self._experiment
        values = None
        if experiment.has_varying_values:
            values = np.unique(get_intervention_values(problem, experiment.cause, experiment.stratum >= 0)[0])
            if len(values) != 2 or (cross_check and self._has_significant_shift):
                return self._fit_with_controls._get_mean_differences() if self._fit_with_controls else {}
            values = values + problem.summary.shift[0, experiment.cause]
        slope = self if self._is_slope else ExperimentFit(problem, experiment, self._alpha)
        differences = compute_mean_differences(slope.candidates.fit, self._alpha, values)
        return dict(zip(experiment.outcomes.tolist(), differences, strict=True))


def find_shift_only_replicates(problem: Problem, target: int) -> Mask:
    """`(replicate,)`: where an arm with varying values of `target` differs from its controls only by a shift."""
    is_shift_only = np.zeros(problem.data.replicates, bool)
    others = np.flatnonzero(np.arange(problem.variable_count) != target)
    for experiment in find_experiments_for_cause(problem, CauseGroup(target, others)):
        if experiment.has_varying_values and (comparison := add_control_arm(problem, experiment)):
            for replicate in experiment.replicates.tolist():
                is_shift_only[replicate] |= _differs_only_by_shift(problem, comparison, replicate)
    return is_shift_only


def _differs_only_by_shift(problem: Problem, comparison: Experiment, replicate: int) -> bool:
    """`comparison` has a control arm. It tests the covariates too."""
    data, subsample, cause = problem.data, problem.subsample, comparison.cause
    is_used = comparison.stratum >= 0
    # Another target's values are set by the design, and may be constant.
    variables = np.flatnonzero(~data.targeted[is_used].any(axis=0))
    values = subsample.values[replicate, [cause, *variables]]
    columns = np.concatenate((values, subsample.covariates.dense))
    treated, controls = (
        columns[:, (is_used & arm)[subsample.codes]] for arm in (data.targeted[:, cause], ~data.targeted[:, cause])
    )
    return differs_only_by_shift(treated, controls, data.design_effect.inflation)


def _build_spec(experiment: Experiment) -> RegressionSpec:
    variables, regimes = np.flatnonzero(experiment.adjustment_set), experiment.stratum >= 0
    cause = experiment.cause
    return RegressionSpec(cause, experiment.outcomes, variables, regimes, experiment.replicates, instrumented=cause)


def _build_regression(problem: Problem, experiment: Experiment, unit: float = 1.0) -> Regression:
    spec = _build_spec(experiment)
    is_other_target = problem.data.hard[spec.regimes].any(axis=0)
    is_other_target[experiment.cause] = False
    other_targets = np.flatnonzero(is_other_target & ~experiment.adjustment_set)
    is_stratified = bool(is_other_target.any()) or len(np.unique(experiment.stratum[spec.regimes])) > 1
    # The controls alone are not the population, since the allocation may depend on the covariates.
    has_controls = not problem.data.targeted[spec.regimes, experiment.cause].all()
    build = partial(_build_stratified_design, experiment, other_targets, unit)
    return Regression(
        spec, spec.list_variables(*other_targets), build, has_own_population=is_stratified or has_controls
    )


def _build_stratified_design(
    experiment: Experiment,
    other_targets: Ints,
    unit: float,
    problem: Problem,
    spec: RegressionSpec,
    observations: Observations,
    constant: Floats | float = 1.0,
) -> Design:
    """The last response is the cause, in multiples of `unit`."""
    data, values, codes = problem.data, observations.values, observations.codes
    shape, strata = (len(values), len(codes)), np.unique(experiment.stratum[spec.regimes])
    instrument = (
        values[:, -1].copy() if experiment.has_varying_values else data.targeted[codes, spec.regressor] * constant
    )
    values[:, -1] /= unit
    # Each stratum has its own intercept, and a slope for each of its hard targets. A soft target gets none, since
    # its value may depend on the cause or the outcome.
    target_values, terms = values[:, len(spec.adjustment_variables) :][:, : len(other_targets)], []
    for stratum in strata:
        in_stratum = (experiment.stratum[codes] == stratum) | (len(strata) == 1)
        is_hard = data.hard[np.argmax(experiment.stratum == stratum), other_targets]
        terms += [np.broadcast_to(in_stratum * constant, shape)[:, None], target_values[:, is_hard] * in_stratum]
    return build_design(problem, spec, observations, np.broadcast_to(instrument, shape), np.concatenate(terms, axis=1))


def _fit_assigned_cause(problem: Problem, experiment: Experiment, target: Target) -> EffectFit:
    """The outcomes on the cause itself. The first stage is exactly 1."""
    regression = _build_regression(problem, experiment._replace(has_varying_values=True))

    def build_without_first_stage(problem: Problem, spec: RegressionSpec, observations: Observations) -> Design:
        design = regression.build(problem, spec, observations)
        return design._replace(responses=design.responses[:, :-1], event_size=design.event_size[:, :-1])

    fit = fit_effect(problem, regression._replace(build=build_without_first_stage), target)
    coefficient, variance, _, df, _ = fit.estimate
    padding = (0, 0), (0, 0), (0, 1)
    variance = np.pad(variance, padding)
    return fit._replace(
        estimate=Estimate(np.pad(coefficient, padding[1:], constant_values=1), variance, np.zeros_like(variance), df)
    )


def _fit_instrument(problem: Problem, experiment: Experiment, estimand: Estimand) -> EffectFit:
    """The last response is the cause, in multiples of the contrast's length."""
    data, regression = problem.data, _build_regression(problem, experiment, estimand.slope_factor)
    if estimand.null_value:
        return fit_reduced_forms(problem, regression, estimand)[0]
    spec, regimes = regression.spec, regression.spec.regimes
    # A subsample can miss rare events, and its adaptive fit would widen the set.
    is_long = data.sampling_rates[regimes].min() < 1
    if is_long and not spec.adjustment_variables.size and not get_event_sizes(problem, spec.outcomes).any():
        fit = fit_effect(problem, regression, AVERAGE_SLOPE, len(data))
        if fit.estimate.df[SANDWICH].min() >= MIN_SUBSAMPLE_DF and np.isfinite(fit.estimate.variance).all():
            observations, constant = _build_pseudo_observations(problem, regimes, regression.variables)
            exact = fit_ols(regression.build(problem, spec, observations, constant))
            estimate = _combine_moments(exact, int(data.counts[regimes].sum()), fit)
            return EffectFit(estimate, fit.report._replace(means=None))
    fit = fit_effect(problem, regression, AVERAGE_SLOPE)
    # The means and the overlap are those of the instrument's values, which are the cause's only under full compliance.
    report, first_stage = fit.report, fit.estimate.coefficient[0, -1]
    if (report.means is None and report.overlap is None) or not is_cause_assigned(problem, experiment):
        return fit._replace(report=report._replace(means=None, overlap=None))
    means = (
        report.means[:, :: round(first_stage)] if report.means is not None and np.isclose(abs(first_stage), 1) else None
    )
    return fit._replace(report=report._replace(means=means))


def _build_pseudo_observations(problem: Problem, regimes: Mask, variables: Ints) -> tuple[Observations, Floats]:
    """The rows of the regimes' R factors, which have the Gram matrix of all observations; and their constant column."""
    summary = problem.data.summary
    columns = np.concatenate(summary.factors[0, regimes], axis=1)
    # Designs are centered by the problem's offset, which is 0 in a model without intercepts.
    values = columns[1:] + (summary.shift - problem.summary.shift)[0, :, None] * columns[0]
    codes = np.flatnonzero(regimes).repeat(len(columns))
    return Observations(values[None, variables], codes, CovariateMatrix.build_empty(len(codes)), None), columns[0]


def _combine_moments(exact: OlsFit, observation_count: int, fit: EffectFit) -> Estimate:
    """The coefficients and classical errors of the `exact` fit on pseudo-observations, with a subsample's sandwich."""
    sampled = fit.estimate
    estimate, residual_df = exact.estimate, observation_count - exact.basis.rank[:, None]
    for moments, sampled_moments in ((estimate.variance, sampled.variance), (estimate.covariance, sampled.covariance)):
        moments[CLASSICAL] *= estimate.df[CLASSICAL] / residual_df
        moments[SANDWICH] = sampled_moments[SANDWICH] * fit.sampled_fraction
    estimate.df[CLASSICAL], estimate.df[SANDWICH] = residual_df, sampled.df[SANDWICH]
    return estimate


def describe_linearity_requirement(target: Target, cause: str, design: str) -> str:
    """The note for an unbounded set, where `design` identifies only a slope, and `target` is no multiple of that."""
    options, condition = target.estimand.format_options(), ""
    if target.estimand.is_default:
        options, condition = "the contrast", f", unless the outcome is linear in {cause}"
    return f"{design} identifies an average slope, and not {options}{condition}. Leave that out to get the slope."


def describe_soft_allowance(cause: str, is_shift_weak: bool = False) -> str:
    reason = (
        f"The intervention shifts {cause}, but may not have set it, as with noncompliance or a knock-down. So the set "
        "also holds the effect that comparing the arms gives."
    )
    if is_shift_weak:
        reason = (
            f"The treated rows resemble the controls, as after a weak knock-down of {cause} or low compliance. So the "
            f"set also holds the effects that fit a push of at least {MIN_SHIFT:g} standard errors; soft=True (--soft) "
            "allows for a weaker one."
        )
    return f"{reason} If the design alone determined every treated row's {cause}, soft=False (--no-soft) narrows it."


def compute_mean_differences(
    estimate: Estimate, alpha: float, intervention_values: Floats | None
) -> list[MeanDifferences]:
    """For each outcome of the batch's first item: between two `intervention_values`, or else from the controls."""
    step, description = 1.0, "the treated rows less the control rows"
    if intervention_values is not None:
        low, high = np.round(intervention_values, 12)  # Centering and uncentering causes rounding error.
        step = intervention_values[1] - intervention_values[0]
        description = f"the rows set to {high:g} less those set to {low:g}"
    *outcomes, cause = (MeanDifference(*each) for each in (compute_interval(estimate, alpha)[:, 0] * step).T.tolist())
    return [MeanDifferences(cause, outcome, description) for outcome in outcomes]
