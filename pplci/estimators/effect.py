"""Fit a regression of a problem: on which observations, for each replicate, and pooled over imputations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix
from pplci.data.sample import Observations
from pplci.estimators.adaptive.fit import EffectDesign, EffectReport
from pplci.estimators.adaptive.search import FINE_SEARCH, SearchPrecision
from pplci.estimators.estimate import Estimate
from pplci.estimators.ols import Design, RegressionSpec, build_design, fit_ols
from pplci.estimators.outliers import list_items_with_outliers
from pplci.estimators.pooling import pool_estimates
from pplci.estimators.protection import fit_protected
from pplci.estimators.serial_variance import needs_all_rows
from pplci.numerics.grouping import sort_lexicographically
from pplci.problem.problem import Problem
from pplci.problem.target import Target

MIN_POPULATION_SIZE = 20
"""An average over fewer observations would be too imprecise to define the estimand."""

type DesignBuilder = Callable[..., Design]
"""Called like `build_design`, with a problem, a spec and observations."""


class Regression(NamedTuple):
    spec: RegressionSpec
    variables: Ints
    """The columns that `build` needs, as from `spec.list_variables`."""
    build: DesignBuilder = build_design
    has_own_population: bool = False
    """Whether its design is defined only in its own regimes, which are then the population."""
    keeps_predictions: bool = False
    precision: SearchPrecision = FINE_SEARCH

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Regression:
        return cls(spec, spec.list_variables(spec.regressor))


class EffectFit(NamedTuple):
    estimate: Estimate
    """Its batch is the replicates."""
    report: EffectReport = EffectReport()
    """Only for a dataset of one replicate."""
    sampled_fraction: float = 1.0
    predictions: Floats | None = None
    """`(replicate, response, observation)`, as in `EffectReport`, if the regression `keeps_predictions`."""
    sample: EffectDesign | None = None
    """Likewise, for one replicate: what was fitted, with the nuisance terms and without the gross outliers."""

    def to_diagnostics(
        self, names: tuple[str, str], column: int, value: float, standard_error: float
    ) -> PairDiagnostics:
        """For the response in this `column`. `names` are those of the cause and the outcome."""
        report, (cause, outcome) = self.report, names
        means = None if report.means is None else tuple(report.means[column].tolist())
        notes = report.notes
        if report.is_nonlinear is not None and report.is_nonlinear[column]:
            notes += (
                f"{outcome} is nonlinear in {cause}, so this average slope depends on the observed values of {cause}. "
                "For the effect of a change from a to b, give contrast=(a, b) (--contrast A B).",
            )
        estimate = PointEstimate(float(value), float(standard_error), means, report.population_restriction)
        return PairDiagnostics(notes=notes, estimates=(estimate,), overlap=report.overlap)


def selects_terms(problem: Problem, spec: RegressionSpec, target: Target | None) -> bool:
    """Whether the fit depends on the outcome, so that each outcome needs its own."""
    if target is None:
        return False
    is_adjusted = spec.adjustment_variables.size > 0 or problem.data.has_covariates
    return is_adjusted or problem.data.has_dependent_rows or target.get_slope_factor(problem, spec.regressor) is None


def fit_effect(
    problem: Problem, regression: Regression, target: Target | None, max_size: int | None = None
) -> EffectFit:
    """The adaptive estimate of `target` or, without one, the least-squares slope.

    With `max_size`, a long dataset is fitted on a subsample: its own, or a smaller one of about that size.
    """
    fits = [_fit_copy(copy, regression, target, max_size) for copy in problem.imputations or (problem,)]
    if len(fits) == 1:
        return fits[0]
    report, means = fits[0].report, [fit.report.means for fit in fits if fit.report.means is not None]
    report = report._replace(means=np.mean(means, axis=0) if len(means) == len(fits) else None)
    return fits[0]._replace(estimate=pool_estimates([fit.estimate for fit in fits]), report=report)


def _fit_copy(problem: Problem, regression: Regression, target: Target | None, max_size: int | None) -> EffectFit:
    spec, data = regression.spec, problem.data
    # Without a search or an outlier, the adaptive fit is least squares, which takes all replicates at once.
    least_squares, items = None, list[int]()
    if target is None or (data.replicates > 1 and not selects_terms(problem, spec, target)):
        observations = load_observations(problem, regression, max_size)
        sampled_fraction = len(observations.codes) / data.counts[spec.regimes].sum()
        design = regression.build(problem, spec, observations)
        items = [] if target is None else list_items_with_outliers(design, _has_first_stage(spec, design))
        least_squares = fit_ols(design).estimate
        if target and target.estimand.contrast:
            least_squares = least_squares.rescale(target.estimand.slope_factor)
        if target is None or not items:
            return EffectFit(least_squares, sampled_fraction=sampled_fraction)

    observations, is_fitted, in_population = _load_with_population(problem, regression, target, max_size)
    design, offsets = regression.build(problem, spec, observations), problem.summary.shift[spec.replicates]
    responses = np.concatenate((spec.outcomes, regression.variables[-1:]))[: design.responses.shape[1]]
    sampled_fraction = is_fitted.sum() / data.counts[spec.regimes].sum()
    estimates, predictions = [], np.zeros(design.responses.shape) if regression.keeps_predictions else None
    first_stage_name = data.variables[regression.variables[-1]] if _has_first_stage(spec, design) else None
    for item in items or range(len(offsets)):
        offset = offsets[item]
        arguments = is_fitted, in_population, offset[spec.regressor], offset[responses], sampled_fraction
        sample = EffectDesign(design.select(slice(item, item + 1)), *arguments, regression.precision)
        estimate, report, sample = fit_protected(problem, spec, sample, target, observations.times, first_stage_name)
        estimates.append(estimate if data.replicates == 1 else estimate.select(slice(None)))
        if predictions is not None and report.predictions is not None:
            predictions[item] = report.predictions
    if least_squares is not None:
        merged = least_squares.select(np.arange(len(offsets)))
        merged.assign(np.array(items), Estimate.concatenate(estimates))
        return EffectFit(merged, sampled_fraction=sampled_fraction)
    if design.adjustment_matrix.size and _lacks_other_levels(problem, target):
        restriction = ", ".join(filter(None, ("among those at these two levels", report.population_restriction)))
        report = report._replace(population_restriction=restriction)
    fitted = sample if regression.keeps_predictions and len(estimates) == 1 else None
    report = report._replace(predictions=None)
    return EffectFit(Estimate.concatenate(estimates), report, sampled_fraction, predictions, fitted)


def _has_first_stage(spec: RegressionSpec, design: Design) -> bool:
    return spec.instrumented is not None and design.responses.shape[1] > len(spec.outcomes)


def load_observations(problem: Problem, regression: Regression, max_size: int | None = None) -> Observations:
    """The observations that `fit_effect` fits, for the same `max_size`."""
    spec, max_size = regression.spec, None if needs_all_rows(problem) else max_size
    subsample = max_size is not None
    observations = problem.select_observations(spec.regimes, regression.variables, spec.replicates, subsample=subsample)
    if max_size is None or len(observations.codes) < 2 * max_size or problem.data.replicates > 1:
        return observations
    # A systematic sample in the order of the values, so that the order of the rows has no effect.
    keys = observations.values[0, len(spec.adjustment_variables) :][::-1]
    step, is_sampled = len(observations.codes) // max_size, np.zeros(len(observations.codes), bool)
    is_sampled[sort_lexicographically(keys)[step // 2 :: step]] = True
    return observations.select(is_sampled)


def _lacks_other_levels(problem: Problem, target: Target) -> bool:
    """Whether the population should include levels of the cause that cannot be aligned with these observations."""
    if target.all_levels is None or not target.estimand.averages_over_all:
        return False
    full, data = target.all_levels.problem.data, problem.data
    is_aligned = target.all_levels.is_selected.sum() == len(data) and full.variables == data.variables
    return not is_aligned or bool(full.imputed_names)


def _load_with_population(
    problem: Problem, regression: Regression, target: Target, max_size: int | None
) -> tuple[Observations, Mask, Mask]:
    """The observations that are fitted or in the population; and masks of each kind."""
    spec, data = regression.spec, problem.data
    is_adjusted = spec.adjustment_variables.size > 0 or data.has_covariates
    population = spec.regimes
    if is_adjusted and not regression.has_own_population:
        population = _find_population_regimes(problem, spec)
    if (
        is_adjusted
        and target.all_levels
        and target.estimand.averages_over_all
        and not _lacks_other_levels(problem, target)
    ):
        full = target.all_levels.problem.data
        codes = np.array([data.regimes.index(each) if each in data.regimes else -1 for each in full.regimes])
        is_used = (spec.regimes | population)[codes] & (codes >= 0)
        observations = full.select_observations(is_used, regression.variables)
        values = observations.values - problem.summary.shift[:, regression.variables, None]
        observations = observations._replace(values=values, codes=codes[observations.codes])
        is_selected = target.all_levels.is_selected[is_used[full.codes]]
        return observations, spec.regimes[observations.codes] & is_selected, population[observations.codes]

    added = population & ~spec.regimes
    if not added.any():
        observations = load_observations(problem, regression, max_size)
    elif data.sampling_rates.min() == 1:
        observations = load_observations(problem, regression._replace(spec=spec._replace(regimes=spec.regimes | added)))
    else:
        # A subsampled dataset has no covariates, clusters or weights to align.
        fitted = load_observations(problem, regression, max_size)
        others = problem.select_observations(added, regression.variables, spec.replicates, subsample=True)
        values = np.concatenate((fitted.values, others.values), axis=2)
        codes = np.concatenate((fitted.codes, others.codes))
        observations = Observations(values, codes, CovariateMatrix.build_empty(len(codes)), None)
    return observations, spec.regimes[observations.codes], population[observations.codes]


def _find_population_regimes(problem: Problem, spec: RegressionSpec) -> Mask:
    """The regimes that target at most the regressor, if they are large enough.

    Those leave the adjustment variables' distribution as it is.
    """
    data = problem.data
    mask = data.targeted.sum(axis=1) == data.targeted[:, spec.regressor]
    return mask if data.counts[mask].sum() >= MIN_POPULATION_SIZE else spec.regimes
