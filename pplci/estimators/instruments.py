"""Instrumental variables: from instruments and their conditioning set to a set that is robust to weak instruments."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask
from pplci.data.sample import Observations
from pplci.estimators.adaptive.fit import EffectReport
from pplci.estimators.anderson_rubin import AndersonRubinCandidates, JointTest, QuadraticForm
from pplci.estimators.effect import EffectFit, Regression, fit_effect, load_observations
from pplci.estimators.nuisance import select_design_rows
from pplci.estimators.ols import Design, RegressionSpec, build_design
from pplci.estimators.rare_events import compute_rare_event_variance
from pplci.model.estimand import Estimand, TotalEffect
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import FactoredCovariance, adjust_for_leverage, compute_sandwich_covariance
from pplci.problem.problem import Problem
from pplci.problem.target import AVERAGE_SLOPE, Target

_DIRECTION_COUNT = 16
"""Box's df depend on the effect, so their minimum is taken over this many evenly spaced mixtures of the residuals."""
_ARM_SIGNS = np.array([-1.0, 1.0])
"""The change in each arm's indicator when the cause goes from the contrast's first value to its second."""
_UNDEFINED_RATIO_NOTE = (
    "An estimated mean of the compliers is outside the range in which this scale is defined, so no effect is ruled "
    "out. scale='difference' has no such limit."
)


class InstrumentSpec(NamedTuple):
    """The variables and the regimes of one instrumental-variable analysis."""

    cause: int
    outcome: int
    instruments: Ints
    adjustment_set: Mask
    regimes: Mask
    by_intervention: bool = False
    """If True, the instruments are not those variables' values, but the interventions on them."""


class InstrumentFit(NamedTuple):
    candidates: AndersonRubinCandidates
    diagnostics: PairDiagnostics
    """Of the first replicate."""


def get_instrument_unit(problem: Problem, cause: int, target: Target) -> float | None:
    """The change in the cause that `target` is about. None if an instrument cannot identify `target`.

    An instrument identifies a slope and, if the cause takes only the contrast's values, the compliers' two means.
    """
    estimand = target.estimand
    if not estimand.averages_over_all:
        return None
    return Target(TotalEffect(estimand.contrast)).get_slope_factor(problem, cause)


def fit_reduced_forms(problem: Problem, regression: Regression, estimand: Estimand) -> tuple[EffectFit, Regression]:
    """The instrument's coefficients, whose ratio is `estimand` among the compliers; and the regression that gave them.

    The last response of `regression` is the cause, in multiples of `get_instrument_unit`. For a ratio of means, the one
    outcome is replaced by the ratio's linearization around the compliers' means, so that the Anderson-Rubin set is
    still unbounded where the instrument is weak.
    """
    if not estimand.null_value:
        return fit_effect(problem, regression, AVERAGE_SLOPE), regression
    spec, (reference, _) = regression.spec, estimand.intervention_values

    def build_from_arms(
        combine: Callable[[Floats, Floats], Floats], problem: Problem, _: RegressionSpec, observations: Observations
    ) -> Design:
        """`combine` takes the arms' indicators, `(batch, 2, observation)`, and the outcome, without centering."""
        design, offsets = regression.build(problem, spec, observations), problem.summary.shift[spec.replicates]
        outcome, cause = np.split(design.responses, 2, axis=1)
        is_treated = cause + (offsets[:, spec.instrumented, None, None] - reference) / estimand.slope_factor
        arms = np.concatenate((1 - is_treated, is_treated), axis=1)
        responses = np.concatenate((combine(arms, outcome + offsets[:, spec.outcomes, None]), cause), axis=1)
        return design._replace(responses=responses, event_size=np.zeros(responses.shape[:2]))

    # The instrument moves the compliers, with their outcomes, from one arm to the other (Abadie, 2002).
    by_arm = regression._replace(
        spec=spec._replace(outcomes=spec.outcomes.repeat(2)), build=partial(build_from_arms, np.multiply)
    )
    shifts = fit_effect(problem, by_arm, AVERAGE_SLOPE).estimate.coefficient
    with np.errstate(all="ignore"):
        means = shifts[:, :2] * _ARM_SIGNS / shifts[:, 2:]
        is_defined = ((estimand.outcome_range[0] < means) & (means < estimand.outcome_range[1])).all(axis=1)
    means = np.where(is_defined[:, None], means, 0.5)
    values, gradient = estimand.evaluate(means)[:, None, None], estimand.compute_gradient(means)[:, None]

    def linearize_outcome(arms: Floats, outcome: Floats) -> Floats:
        return values * arms[:, 1:] + (gradient * _ARM_SIGNS) @ (arms * (outcome - means[:, :, None]))

    linearized = regression._replace(build=partial(build_from_arms, linearize_outcome))
    fit = fit_effect(problem, linearized, AVERAGE_SLOPE)
    estimate = fit.estimate.keep_sandwich()
    estimate.variance[:, ~is_defined, 0] = np.inf
    notes = fit.report.notes if is_defined[0] else (*fit.report.notes, _UNDEFINED_RATIO_NOTE)
    report = EffectReport(means=means[:1] if is_defined[0] else None, notes=notes)
    return fit._replace(estimate=estimate, report=report), linearized


def fit_instruments(
    problem: Problem, spec: InstrumentSpec, alpha: float, target: Target = AVERAGE_SLOPE
) -> InstrumentFit:
    """The Anderson-Rubin set for `target`, which needs a `get_instrument_unit`, from adaptive fits of both stages.

    The joint set of several instruments shrinks as they disagree, and may be empty. So the union includes the set of
    their best linear combination, taken as one instrument, which does not shrink.
    """
    variables, replicates = np.flatnonzero(spec.adjustment_set), np.arange(problem.data.replicates)
    estimand = target.estimand
    outcomes = np.array([spec.outcome])
    first = RegressionSpec(spec.instruments[0], outcomes, variables, spec.regimes, replicates, spec.cause)

    def get_instruments(problem: Problem, observations: Observations) -> Floats:
        """`(replicate, instrument, observation)`."""
        values = observations.values[:, len(variables) : -2]
        if spec.by_intervention:
            return _encode_interventions(problem, spec.instruments, values, observations.codes)
        return values

    def build_combined_design(problem: Problem, _: RegressionSpec, observations: Observations) -> Design:
        instruments = get_instruments(problem, observations)
        observations.values[:, -1] /= estimand.slope_factor
        design = build_design(problem, first, observations, regressor=instruments[:, 0])
        return (
            design._replace(regressor=_combine_instruments(design, instruments)) if instruments.shape[1] > 1 else design
        )

    may_be_joint = len(spec.instruments) > 1 or spec.by_intervention
    regression = Regression(first, first.list_variables(*spec.instruments), build_combined_design, True, may_be_joint)
    (fit, regression), joint_test = fit_reduced_forms(problem, regression, estimand), None
    if may_be_joint:
        observations = load_observations(problem, regression)
        instruments = get_instruments(problem, observations)
        if instruments.shape[1] > 1:
            design, rows = regression.build(problem, first, observations), np.arange(instruments.shape[2])
            if fit.sample:
                design, rows = fit.sample.design, np.flatnonzero(fit.sample.is_fitted)
            # Both outcome models stand in for the terms that they selected.
            nonlinear = [] if fit.predictions is None or not design.adjustment_matrix.size else [fit.predictions]
            controls = np.concatenate((design.fixed_terms, design.adjustment_matrix, *nonlinear), axis=1)
            design = select_design_rows(design, rows)
            joint_test = fit_joint_test(design, controls.take(rows, 2), instruments.take(rows, 2))
    sets = AdjustmentSets.repeat_for_replicates(spec.adjustment_set, np.zeros(len(replicates)))
    candidates = AndersonRubinCandidates(
        fit.estimate.select(slice(None)), alpha, joint_test=joint_test, cause=spec.cause, outcomes=outcomes, sets=sets
    )
    value, standard_error = (float(each[0, 0]) for each in candidates.compute_wald_ratios())
    means = None if fit.report.means is None else tuple(fit.report.means[0].tolist())
    estimate = PointEstimate(value, standard_error, means if estimand.null_value else None)
    return InstrumentFit(candidates, PairDiagnostics(fit.report.notes, estimates=(estimate,)))


def _encode_interventions(problem: Problem, targets: Ints, values: Floats, codes: Ints) -> Floats:
    """One indicator for each target, whatever its number of conditions, and its intervention values if they vary."""
    columns = []
    for index, target in enumerate(targets.tolist()):
        is_treated, is_hard = problem.data.targeted[codes, target], problem.data.hard[codes, target]
        if not is_treated.all():
            columns.append(np.broadcast_to(is_treated * 1.0, values[:, 0].shape))
        intervention_values = values[:, index, is_hard]
        if intervention_values.size and np.ptp(intervention_values, axis=1).any():
            columns.append((values[:, index] - intervention_values.mean(axis=1, keepdims=True)) * is_hard)
    return np.stack(columns or [np.zeros_like(values[:, 0])], axis=1)


def _combine_instruments(design: Design, instruments: Floats) -> Floats:
    """`(replicate, observation)`: the sum of the instruments, weighted by their first-stage coefficients."""
    terms = np.concatenate((design.fixed_terms, design.adjustment_matrix, instruments), axis=1)
    basis = OrthonormalBasis.from_terms(terms, design.fixed_effect_codes, weights=design.weights)
    coefficients = basis.compute_coefficients(basis.compute_coordinates(basis.scale_rows(design.responses[:, -1:])))
    return (coefficients[:, :, -instruments.shape[1] :] @ instruments)[:, 0]


def fit_joint_test(design: Design, controls: Floats, instruments: Floats) -> JointTest:
    """`controls` and `instruments` are `(batch, term, observation)`, and replace the terms of `design`."""
    batch_size, count, observation_count = instruments.shape
    terms = np.concatenate((controls, instruments), axis=1)
    basis = OrthonormalBasis.from_terms(terms, design.fixed_effect_codes, weights=design.weights)
    responses = basis.scale_rows(design.responses)
    coordinates = basis.compute_coordinates(responses)
    residuals = basis.compute_residuals(responses, coordinates)
    is_independent = basis.norms[:, -count:] > 0
    rank, residual_df = is_independent.sum(axis=1), observation_count - basis.rank
    classical = FactoredCovariance(residuals).matrix * (rank / np.maximum(residual_df, 1))[:, None, None]

    adjustments = [adjust_for_leverage(basis, design.clusters, basis.vectors[:, index]) for index in range(-count, 0)]
    weights, instrument_df, is_unbounded = (np.stack(field, axis=1) for field in zip(*adjustments, strict=True))
    influence = (weights[:, :, None] * residuals[:, None]).reshape(batch_size, 2 * count, observation_count)
    covariance = compute_sandwich_covariance(influence, design.clusters).matrix.reshape(batch_size, count, 2, count, 2)
    sandwich = np.trace(covariance, axis1=1, axis2=3)
    norms = basis.scale_rows(np.linalg.norm(basis.vectors[:, -count:], axis=1))
    error_variance = sandwich[:, [0, 1], [0, 1]] / np.maximum(np.vecdot(norms, norms), 1e-300)[:, None]
    max_weight = norms.max(axis=1, keepdims=True)
    sandwich[:, [0, 1], [0, 1]] += compute_rare_event_variance(max_weight, design.event_size, error_variance)

    null_covariance = np.array((classical if design.weights is None else sandwich, sandwich))
    null_covariance[:, (rank == 0) | (residual_df < 1) | is_unbounded.any(axis=1)] = np.nan
    sandwich_df = (instrument_df * is_independent).sum(axis=1) / np.maximum(rank, 1)
    coefficients = coordinates[:, :, -count:]
    return JointTest(
        explained=QuadraticForm.from_matrices(coefficients @ coefficients.mT),
        null_covariance=QuadraticForm.from_matrices(null_covariance),
        numerator_df=np.fmax(np.array((rank, _compute_box_df(covariance, classical))), 1.0)[..., None],
        denominator_df=np.fmax(np.array((residual_df, sandwich_df)), 1.0)[..., None],
    )


def _compute_box_df(covariance: Floats, residual_covariance: Floats) -> Floats:
    """From `(batch, instrument, response, instrument, response)` and `(batch, response, response)` to `(batch,)`."""
    outcome, cross, cause = QuadraticForm.from_matrices(residual_covariance)
    angles = np.linspace(0, np.pi, _DIRECTION_COUNT, endpoint=False)
    with np.errstate(all="ignore"):
        # The angles are in whitened coordinates, so that the variables' units do not affect the mixtures.
        on_outcome = np.cos(angles) / np.sqrt(outcome - cross**2 / cause)
        mixtures = np.stack((on_outcome, np.sin(angles) / np.sqrt(cause) - on_outcome * cross / cause), axis=1)
        mixed = np.einsum("bid,bkilj,bjd->bdkl", mixtures, covariance, mixtures)
        return (np.trace(mixed, axis1=2, axis2=3) ** 2 / (mixed**2).sum(axis=(2, 3))).min(axis=1)
