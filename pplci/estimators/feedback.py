"""The effect of a cause that its outcome affects in turn, in a linear cyclic system without latent confounders.

The outcome's experiment gives its effect b on the cause. Given the variables that the outcome does not affect, the
residual cause - b * outcome is then independent of the outcome's error term. So it is an instrument for the cause.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Mask
from pplci.data.sample import Observations
from pplci.estimators.anderson_rubin import AndersonRubinCandidates
from pplci.estimators.classical import compute_t_intervals
from pplci.estimators.effect import Regression, fit_effect
from pplci.estimators.experiment import iterate_experiment_fits
from pplci.estimators.ols import Design, RegressionSpec, build_design
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup
from pplci.structure.evidence import RegressionBatch
from pplci.structure.experiments import MIN_ARM_SIZE, find_experiments_for_cause

_DESCENDANT_LEVEL = 0.01
"""A variable that the outcome's experiment changes at this level may be a mediator, and is not adjusted for."""
_INVARIANCE_Z = 2.58
"""The normal critical value at that level."""


class ExperimentEffects(NamedTuple):
    """Of one target. Every field is `(replicate, variable)`, and NaN where there is no experiment."""

    value: Floats
    standard_error: Floats
    pvalue: Floats
    """Of no effect, whether the interventions are hard or soft."""
    declared_pvalue: Floats
    """Of no effect, if the interventions that are not declared soft are hard, as `value` assumes."""
    soft_value: Floats
    soft_standard_error: Floats
    """If they are soft. Both are NaN where that is ruled out, or the shift is weak."""

    def as_soft(self) -> ExperimentEffects:
        """With the estimates and the p-value that hold for soft interventions in place of the declared ones."""
        return self._replace(
            value=self.soft_value, standard_error=self.soft_standard_error, declared_pvalue=self.pvalue
        )


def estimate_experiment_effects(problem: Problem, target: int) -> ExperimentEffects:
    """On the variables that `target` is not known to precede."""
    effects = np.full((len(ExperimentEffects._fields), problem.data.replicates, problem.variable_count), np.nan)
    outcomes = np.flatnonzero(~problem.knowledge.precedes[target] & (np.arange(problem.variable_count) != target))
    for experiment in find_experiments_for_cause(problem, CauseGroup(target, outcomes)):
        # These statistics do not depend on alpha.
        for fit in iterate_experiment_fits(problem, experiment, alpha=0.5):
            sets = fit.candidates
            pvalues = fit.compute_pvalues(cross_check=True), fit.compute_pvalues(cross_check=False)
            fields = *sets.compute_wald_ratios(), *pvalues, *fit.compute_soft_wald_ratios()
            effects[:, experiment.replicates[:, None], sets.outcomes] = fields
    return ExperimentEffects(*effects)


def compute_feedback_pvalues(problem: Problem, pair: tuple[int, int], reverse: ExperimentEffects) -> Floats:
    """`(replicate,)`: that the cause's slope on the outcome is the same without the outcome's experiment as in it.

    Feedback changes that slope. This takes only sufficient statistics. It is NaN where `fit_feedback` gives None.
    """
    cause, outcome = pair
    adjustment_sets, regimes = _specify_feedback_regression(problem, cause, reverse)
    pvalues = np.full(len(regimes), np.nan)
    replicates = np.flatnonzero(np.isfinite(reverse.standard_error[:, cause]) & regimes.any(axis=1))
    if replicates.size:
        sets = AdjustmentSets(replicates, adjustment_sets[replicates], np.zeros(len(replicates)))
        batch = RegressionBatch(
            outcome, np.array([cause]), sets, np.ones((len(replicates), 1), bool), regimes[replicates]
        )
        ols = compute_t_intervals(problem, batch, 0.5)
        index = ols.sets.replicate, cause
        variance = (
            ols.standard_error[:, 0] ** 2 * problem.data.design_effect.inflation + reverse.standard_error[index] ** 2
        )
        pvalues[index[0]] = chdtrc(1, (ols.slope[:, 0] - reverse.value[index]) ** 2 / variance)
    return pvalues


def _specify_feedback_regression(problem: Problem, cause: int, reverse: ExperimentEffects) -> tuple[Mask, Mask]:
    """`(replicate, variable)`: those that the outcome does not affect. `(replicate, regime)`: with no other target."""
    adjustment_sets = (reverse.declared_pvalue > _DESCENDANT_LEVEL) & (np.arange(problem.variable_count) != cause)
    return adjustment_sets, ~(~adjustment_sets @ problem.data.targeted.T)


class FeedbackFit(NamedTuple):
    candidates: AndersonRubinCandidates
    regression: RegressionBatch
    """Adjustment on the same variables and regimes. It is valid if the intervention reaches the cause directly."""
    is_rejected: bool
    """Whether the instrument's distribution changes under the intervention, which feedback does not explain."""


def fit_feedback(
    problem: Problem, pair: tuple[int, int], reverse: ExperimentEffects, alpha: float, unit: float
) -> FeedbackFit | None:
    """For one replicate and a change of `unit` in the cause. `reverse` has the effects of the outcome's experiment.

    None if that experiment gives no effect on the cause, or every regime intervenes on a descendant of the outcome.
    """
    cause, outcome = pair
    value, standard_error = reverse.value[0, cause], reverse.standard_error[0, cause]
    adjustment_set, regimes = (each[0] for each in _specify_feedback_regression(problem, cause, reverse))
    if not np.isfinite(value + standard_error) or not regimes.any():
        return None

    def build_instrument_design(problem: Problem, spec: RegressionSpec, observations: Observations) -> Design:
        instrument = observations.values[:, -1] - value * observations.values[:, -2]
        observations.values[:, -1] /= unit
        return build_design(problem, spec, observations, instrument)

    outcomes = np.array([outcome])
    spec = RegressionSpec(cause, outcomes, np.flatnonzero(adjustment_set), regimes, np.zeros(1, int), cause)
    estimate = fit_effect(
        problem, Regression(spec, spec.list_variables(), build_instrument_design, True), None
    ).estimate

    # The error in `value` adds the outcome's covariances with both responses, over the instrument's variance.
    batch = RegressionBatch.from_adjustment_set(problem, outcome, cause, adjustment_set, regimes)
    ols = compute_t_intervals(problem, batch, alpha)
    slope, residual_variance = ols.slope.item(), (ols.standard_error**2 * ols.df).item()
    error = standard_error * np.array([1, slope / unit]) / (residual_variance + (slope - value) ** 2)
    estimate = estimate.select(slice(None))._replace(
        variance=estimate.variance + error**2, covariance=estimate.covariance + error * error[-1]
    )
    sets = AdjustmentSets.repeat_for_replicates(adjustment_set, np.zeros(1))
    return FeedbackFit(
        AndersonRubinCandidates(estimate, alpha, cause=cause, outcomes=outcomes, sets=sets),
        RegressionBatch.from_adjustment_set(problem, cause, outcome, adjustment_set, regimes),
        _rejects_invariance(problem, pair, value, standard_error),
    )


def _rejects_invariance(problem: Problem, pair: tuple[int, int], value: float, standard_error: float) -> bool:
    """Whether the mean or the spread of cause - b * outcome changes with the intervention, for every plausible b."""
    (cause, outcome), (values, codes, *_), targeted = pair, problem.subsample, problem.data.targeted
    residuals = values[0, cause] - (value + _INVARIANCE_Z * standard_error * np.c_[[-1, 1]]) * values[0, outcome]
    has_no_other_target = targeted.sum(axis=1) == targeted[:, outcome]
    arms = [residuals[:, (has_no_other_target & arm)[codes]] for arm in (~targeted[:, outcome], targeted[:, outcome])]
    if min(arm.shape[1] for arm in arms) < MIN_ARM_SIZE:
        return False
    # Each is `(moment, bound of b, observation)`.
    control, treated = (np.array([arm, np.abs(arm - arm.mean(axis=1, keepdims=True))]) for arm in arms)
    variance = sum(arm.var(axis=2) / arm.shape[2] for arm in (control, treated)) * problem.data.design_effect.inflation
    difference, margin = treated.mean(axis=2) - control.mean(axis=2), _INVARIANCE_Z * np.sqrt(variance)
    return bool(((difference > margin).all(axis=1) | (difference < -margin).all(axis=1)).any())
