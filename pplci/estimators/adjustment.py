"""Covariate adjustment, by the adaptive estimator or by least squares with a sandwich covariance.

Both need the observations, so of many adjustment sets only the extremal ones are fitted; see `refit`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
from scipy.special import ndtri

from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics
from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.search import COARSE_SEARCH, FINE_SEARCH
from pplci.estimators.classical import RegressionSource, TIntervals, compute_classical_intervals
from pplci.estimators.effect import EffectFit, Regression, fit_effect, selects_terms
from pplci.estimators.estimate import CLASSICAL, SANDWICH, Estimate
from pplci.estimators.ols import MIN_SUBSAMPLE_DF, RegressionSpec
from pplci.estimators.refit import ExtremalSetSelector, RefitSelection, WidenedIntervals, Widening, propagate_widening
from pplci.numerics.grouping import group_equal_rows
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.problem.target import Target

_MAX_RETAINED_INTERVALS = 4_000_000
"""With more, the classical intervals are recomputed for the second pass instead of being kept in memory."""
_MIN_THREADED_OBSERVATIONS = 10_000
"""With fewer, a fit holds the interpreter lock for too much of its time to gain from threads."""
_MAX_THREADED_ELEMENTS = 400_000
"""Observations times adjustment variables. A larger adaptive fit takes over 50 MB, so it runs alone."""
_STRUCTURAL_FRACTION = 0.025
"""Where many sets disagree, a subsample suffices whose standard error is this fraction of their estimates' range."""
_MIN_SUBSAMPLE_SIZE = 2_000
_MAX_SUBSAMPLE_Z_SCORE, _MIN_WIDTH_RATIO = 4.5, 0.88
_MAX_VARIANCE_INFLATION, _MAX_REFITTED_OBSERVATIONS = 1.5, 1_000_000
"""If subsampling multiplies the variance by more, a dataset of up to this size is refitted on all its observations."""


@dataclass(frozen=True)
class RobustAdjustment:
    """An `Estimator`. Each interval is the wider of the classical and the sandwich one."""

    target: Target | None = None
    """For the adaptive estimator. Without one, the estimate is the least-squares slope."""

    def __call__(
        self, problem: Problem, regressions: RegressionSource, alpha: float, diagnostics: DiagnosticsLog
    ) -> Iterator[WidenedIntervals]:
        factors = _linearize_estimand(problem, self.target)

        def iterate_classical_intervals() -> Iterator[TIntervals]:
            for intervals in compute_classical_intervals(problem, regressions, alpha, diagnostics):
                yield intervals if factors is None else _rescale_intervals(intervals, factors)

        selector = ExtremalSetSelector(problem)
        retained: list[TIntervals] = []
        interval_count, cause = 0, None
        for intervals in iterate_classical_intervals():
            selector.add_batch(intervals)
            interval_count, cause = interval_count + intervals.slope.size, intervals.cause
            retained = [*retained, intervals] if interval_count <= _MAX_RETAINED_INTERVALS else []
        if cause is None:
            return
        selection = selector.get_selection()
        refits = _Refits(problem, cause, selection, alpha, self.target, factors)
        for entry, record in sorted(refits.diagnostics.items()):
            diagnostics.record(cause, int(selection.outcome[entry]), record)
        widenings = propagate_widening(problem, selection, refits.widening, retained or iterate_classical_intervals())
        yield from starmap(WidenedIntervals.from_widening, widenings)


def _linearize_estimand(problem: Problem, target: Target | None) -> Floats | None:
    """`(replicate, variable)`: about how large the estimand is for each unit of slope. None if it is the slope."""
    if target is None or (target.estimand.contrast is None and not target.estimand.null_value):
        return None
    means = problem.subsample.values.mean(axis=2) + problem.summary.shift
    with np.errstate(all="ignore"):
        derivatives = target.estimand.compute_gradient(np.stack((means, means), axis=-1))[..., 1]
    return target.estimand.slope_factor * np.where(np.isfinite(derivatives), derivatives, 1.0)


def _rescale_intervals(intervals: TIntervals, factors: Floats) -> TIntervals:
    factor = factors[:, intervals.outcomes][intervals.sets.replicate]
    slack = None if intervals.slack is None else intervals.slack * np.abs(factor)
    standard_error = intervals.standard_error * np.abs(factor)
    return replace(intervals, slope=intervals.slope * factor, standard_error=standard_error, slack=slack)


class _Refits:
    """Fits each distinct set of `selection` once, for all the replicates and outcomes that can share the fit."""

    def __init__(
        self,
        problem: Problem,
        cause: int,
        selection: RefitSelection,
        alpha: float,
        target: Target | None,
        factors: Floats | None,
    ) -> None:
        self._problem, self._cause, self._selection = problem, cause, selection
        self._alpha, self._target, self._factors = alpha, target, factors
        self.widening = Widening.identity(len(selection.replicate))
        self.diagnostics: dict[int, PairDiagnostics] = {}
        """By entry, for a dataset of one replicate."""
        groups = []
        for entries in group_equal_rows(np.hstack((selection.adjustment_set, selection.regimes))):
            if len(entries) > 1 and selects_terms(problem, self._build_spec(entries), target):
                groups += [entries[same] for same in group_equal_rows(selection.outcome[entries, None])]
            else:
                groups.append(entries)
        fitted_count = problem.data.counts @ problem.data.sampling_rates
        column_counts = selection.adjustment_set.sum(axis=1) + len(problem.data.covariate_names)
        is_large = column_counts * fitted_count > _MAX_THREADED_ELEMENTS
        map_groups = map_in_threads if fitted_count > _MIN_THREADED_OBSERVATIONS else map
        list(map(self._refit_set, (entries for entries in groups if is_large[entries[0]])))
        list(map_groups(self._refit_set, (entries for entries in groups if not is_large[entries[0]])))

    def _build_spec(self, entries: Ints) -> RegressionSpec:
        selection, first = self._selection, entries[0]
        replicates, outcomes = (np.bincount(each[entries]).nonzero()[0] for each in selection[:2])
        variables = selection.adjustment_set[first].nonzero()[0]
        return RegressionSpec(self._cause, outcomes, variables, selection.regimes[first], replicates)

    def _get_max_size(self, spec: RegressionSpec) -> int:
        """The size of the subsample, if the dataset is longer. It does not depend on the confidence level."""
        selection, data = self._selection, self._problem.data
        if self._target is None or len(spec.outcomes) > 1 or data.replicates > 1 or len(data) < 2 * _MIN_SUBSAMPLE_SIZE:
            return len(data)
        own = selection.select(selection.outcome == spec.outcomes[0])
        if own.is_exhaustive.all():
            return len(data)
        standard_error, spread = own.half_width.min() / -ndtri(self._alpha / 2), np.ptp(own.slope)
        with np.errstate(divide="ignore"):
            size = min(len(data) * (standard_error / (_STRUCTURAL_FRACTION * spread)) ** 2, len(data))
        return _MIN_SUBSAMPLE_SIZE * 2 ** int(np.ceil(np.log2(max(size / _MIN_SUBSAMPLE_SIZE, 1))))

    def _misses_outliers(
        self, selection: RefitSelection, linear: Estimate, index: tuple[Ints, Ints], fit: EffectFit
    ) -> bool:
        """Whether least squares on all observations is so unlike `linear`, on the subsample, that a few decide it."""
        factor = 1.0 if self._factors is None else self._factors[0, selection.outcome]
        half_widths = linear.compute_half_widths(self._alpha)[CLASSICAL][index] * np.sqrt(fit.sampled_fraction)
        shifts = selection.slope / factor - linear.coefficient[index]
        is_shifted = shifts**2 > _MAX_SUBSAMPLE_Z_SCORE**2 * linear.variance[SANDWICH][index]
        return bool((is_shifted | (selection.half_width < _MIN_WIDTH_RATIO * np.abs(factor) * half_widths)).any())

    def _refit_set(self, entries: Ints) -> None:
        """Thread-safe, since each call writes only to its own `entries`."""
        problem, selection, spec = self._problem, self._selection.select(entries), self._build_spec(entries)
        index = spec.replicates.searchsorted(selection.replicate), spec.outcomes.searchsorted(selection.outcome)
        key = (self._cause, *(tuple(field.tolist()) for field in spec[1:5]), bool(selection.is_exhaustive.all()))
        fit, linear = problem.memoize_across_views(_fit_cached_set, key, self._target, self._get_max_size(spec))
        if self._target and linear is not None and self._misses_outliers(selection, linear, index, fit):
            fit, linear = problem.memoize_across_views(_fit_cached_set, key, self._target, None)
        estimate, center, scale = fit.estimate, fit.estimate.coefficient[index], 1.0
        if linear is not None:
            factor = np.ones(len(spec.outcomes)) if self._factors is None else self._factors[0, spec.outcomes]
            multiplier, estimate = _apply_control_variate(fit, linear)
            center = center + multiplier[index] * (selection.slope / factor[index[1]] - linear.coefficient[index])
            # The classical interval on all observations corrects the subsample's error variance.
            expected = (np.abs(factor) * linear.compute_half_widths(self._alpha)[CLASSICAL])[index]
            scale = selection.half_width / (expected * np.sqrt(fit.sampled_fraction)) if self._target is None else 1.0

        half_widths = estimate.compute_half_widths(self._alpha)[:, *index] * scale
        with np.errstate(all="ignore"):
            ratios = np.where(np.isnan(half_widths), np.inf, half_widths / selection.half_width)
        ratio = ratios.max(axis=0)
        shift = np.where(np.isfinite(ratio), center - selection.slope, 0.0)
        for field, values in zip(self.widening, (ratio, -shift, shift, ratios[CLASSICAL]), strict=True):
            field[entries] = values
        if problem.data.replicates == 1:
            standard_errors = np.sqrt(estimate.variance.max(axis=0))[index] * scale
            for position, (entry, outcome) in enumerate(zip(entries.tolist(), selection.outcome, strict=True)):
                names = problem.data.variables[self._cause], problem.data.variables[outcome]
                arguments = index[1][position], center[position], standard_errors[position]
                self.diagnostics[entry] = fit.to_diagnostics(names, *arguments)


def _fit_cached_set(
    problem: Problem, key: tuple, target: Target | None, max_size: int | None
) -> tuple[EffectFit, Estimate | None]:
    """The fit and, if it is on a subsample, least squares on the same.

    `key` is a `RegressionSpec` of tuples, and then whether all the outcome's sets are refitted.
    """
    cause, outcomes, variables, regimes, replicates, is_exhaustive = key
    spec = RegressionSpec(cause, np.array(outcomes), np.array(variables, int), np.array(regimes), np.array(replicates))
    # Where the refits stand in for many other sets, their last few percent of precision are not worth the time.
    precision = FINE_SEARCH if is_exhaustive else COARSE_SEARCH
    regression, data = Regression.from_spec(spec)._replace(precision=precision), problem.data
    is_long = data.sampling_rates[spec.regimes].min() < 1 or data.counts[spec.regimes].sum() >= 2 * (max_size or 0)
    if max_size and is_long and not problem.imputations and not (target and target.all_levels):
        linear = fit_effect(problem, regression, None, max_size)
        if linear.estimate.df[SANDWICH].min() >= MIN_SUBSAMPLE_DF:
            fit = fit_effect(problem, regression, target, max_size) if target else linear
            # An arm or an event may be too rare for the subsample.
            if fit.sampled_fraction < 1 and fit.estimate.df[SANDWICH].min() >= MIN_SUBSAMPLE_DF / 4:
                fit, summary = _summarize_difference(fit, linear.estimate)
                can_refit = data.replicates == 1 and len(data) <= min(max_size, _MAX_REFITTED_OBSERVATIONS)
                if not (target and can_refit and _inflates_variance(fit, summary)):
                    return fit, summary
    fit = fit_effect(problem, regression, target)
    return fit._replace(estimate=fit.estimate.select(slice(None))), None


def _summarize_difference(fit: EffectFit, linear: Estimate) -> tuple[EffectFit, Estimate]:
    """Both without influence values. The sandwich `covariance` of `linear` becomes that between the two fits."""
    # The population's own observations, if any, are last.
    influence = fit.estimate.influence[..., : linear.influence.shape[-1]]
    covariance = np.array((linear.covariance[CLASSICAL], np.vecdot(influence, linear.influence)))
    everything = slice(None)
    return fit._replace(estimate=fit.estimate.select(everything)), linear._replace(covariance=covariance).select(
        everything
    )


def _apply_control_variate(fit: EffectFit, linear: Estimate) -> tuple[Floats, Estimate]:
    """The least-squares slope is known on all observations, so its error on the subsample corrects the estimate.

    Returns the multiplier of that error, `(batch, response)`, and `fit.estimate` with the corrected variance.
    """
    variance, fraction = fit.estimate.variance, fit.sampled_fraction
    if np.array_equal(variance, linear.variance):
        return np.ones(variance.shape[1:]), fit.estimate._replace(variance=fraction * variance)
    covariance = linear.covariance[SANDWICH]
    with np.errstate(all="ignore"):
        multiplier = np.nan_to_num(covariance / linear.variance[SANDWICH], posinf=0, neginf=0)
    unexplained = np.maximum(variance[SANDWICH] - multiplier * covariance, 0)
    return multiplier, fit.estimate._replace(variance=fraction * variance + (1 - fraction) * unexplained)


def _inflates_variance(fit: EffectFit, linear: Estimate) -> bool:
    """Whether the corrected estimate is much less precise than a fit on all observations would be."""
    corrected = _apply_control_variate(fit, linear)[1].variance[SANDWICH]
    return bool((corrected > _MAX_VARIANCE_INFLATION * fit.sampled_fraction * fit.estimate.variance[SANDWICH]).any())
