"""The adaptive fit of one replicate, with its protections against outliers and dependent rows."""

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.estimators.adaptive.cause_basis import find_arms, find_ties
from pplci.estimators.adaptive.fit import EffectDesign, EffectReport, fit_adaptive
from pplci.estimators.estimate import Estimate
from pplci.estimators.nuisance import add_nuisance_terms
from pplci.estimators.ols import RegressionSpec
from pplci.estimators.outliers import add_outlier_variance, build_mild_limits, exclude_outliers, may_change_estimate
from pplci.estimators.serial_variance import add_serial_variance
from pplci.problem.problem import Problem
from pplci.problem.target import Target

type ProtectedFit = tuple[Estimate, EffectReport, EffectDesign]
"""The design is the one that was fitted: with the nuisance terms, and without the gross outliers."""


def fit_protected(
    problem: Problem,
    spec: RegressionSpec,
    sample: EffectDesign,
    target: Target,
    times: Floats | None,
    first_stage_name: str | None,
) -> ProtectedFit:
    """`times` is `(observation,)`. With a `first_stage_name`, the last response is the cause of that name."""
    sample, notes = exclude_outliers(sample, first_stage_name)
    estimate, report, fitted = _fit_with_nuisance_terms(problem, spec, sample, target, times)
    trimmed = exclude_outliers(sample, first_stage_name, build_mild_limits(int(sample.is_fitted.sum())))[0]
    if trimmed is not sample and may_change_estimate(estimate, sample, trimmed):
        estimate = add_outlier_variance(estimate, _fit_with_nuisance_terms(problem, spec, trimmed, target, times)[0])
    if problem.data.replicates == 1 and not problem.data.has_dependent_rows:
        estimate = add_serial_variance(problem, estimate, sample.design.responses[0], first_stage_name is not None)
    return estimate, report._replace(notes=notes + report.notes), fitted


def _fit_with_nuisance_terms(
    problem: Problem, spec: RegressionSpec, sample: EffectDesign, target: Target, times: Floats | None
) -> ProtectedFit:
    data, restriction, notes = problem.data, None, tuple[str, ...]()
    if data.has_dependent_rows:
        is_compared = _find_compared_observations(sample, target)
        # Views share their fits, so only the declared model may affect one.
        is_unconfounded = (problem.declared or problem.model).confounding == "none"
        is_unconfounded |= bool(data.targeted[spec.regimes, spec.regressor].any())
        protected, notes = add_nuisance_terms(sample.design, data, times, is_compared, is_unconfounded)
        sample = sample._replace(design=protected)
        if protected.fixed_effect_name == data.cluster_name:
            sample, restriction = _exclude_concordant_clusters(sample, is_compared)
    estimate, report = fit_adaptive(sample, target.estimand, with_report=data.replicates == 1)
    restriction = report.population_restriction or restriction
    return estimate, report._replace(notes=notes + report.notes, population_restriction=restriction), sample


def _exclude_concordant_clusters(sample: EffectDesign, is_compared: Mask) -> tuple[EffectDesign, str | None]:
    """With two arms, clusters that have only one leave the population, as in a matched analysis. Names the rest."""
    cause, codes = sample.design.regressor[0, is_compared], sample.design.fixed_effect_codes
    if codes is None or (arms := find_arms(cause)) is None or len(arms) != 2:
        return sample, None
    varies = np.all([np.bincount(codes[is_compared], cause == arm, codes.max() + 1) for arm in arms], axis=0)
    if varies.all() or not (in_population := sample.in_population & varies[codes]).any():
        return sample, None
    name = sample.design.fixed_effect_name
    restriction = f"in the {varies.sum()} of {len(varies)} levels of {name} in which the cause varies"
    return sample._replace(in_population=in_population), restriction


def _find_compared_observations(sample: EffectDesign, target: Target) -> Mask:
    """The fitted observations or, for a contrast between two arms, those in the two."""
    cause, contrast = sample.design.regressor[0], target.estimand.contrast
    if contrast is None or find_arms(cause[sample.is_fitted]) is None:
        return sample.is_fitted
    return sample.is_fitted & find_ties(cause, np.array(contrast) - sample.cause_offset).any(axis=0)
