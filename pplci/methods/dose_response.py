"""The band for a dose-response curve, from a method's set for one contrast.

The default's is the union over the structures of that set, so a curve takes the same route as any effect. A
likelihood's is that of the declared mechanisms.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pplci.answers.band import Band
from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics, Route, StrategyKind
from pplci.arrays import Floats, Mask
from pplci.errors import NotApplicableError
from pplci.estimators.adaptive.curve import INNER_QUANTILES, find_supported_values
from pplci.estimators.classical import RegressionSource, compute_classical_intervals
from pplci.estimators.dose_response import (
    describe_unsupported_values,
    estimate_adjusted_band,
    estimate_linear_band,
    find_baseline_regimes,
    get_observed_values,
)
from pplci.estimators.experiment import describe_soft_allowance
from pplci.estimators.ols import RegressionSpec
from pplci.estimators.refit import ExtremalSetSelector
from pplci.methods.alternatives import build_tier_view
from pplci.methods.likelihood_ratio import LikelihoodRatio, SplitLikelihoodRatio
from pplci.methods.method import ORDER_ALPHA_FRACTION
from pplci.model.estimand import Contrast, InterventionalCurve
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature
from pplci.progress import track_progress
from pplci.structure.experiments import find_experiments, is_cause_assigned
from pplci.value_set import ValueSet

_VALUE_COUNT = 25
_CONTRAST_QUANTILES = 0.1, 0.9
_MAX_FITTED_SETS = 32
"""Of more adjustment sets, only the extremal ones are fitted, as for an effect."""
_EXTREMAL_NOTE = (
    "Over {count} adjustment sets are plausible. The band is that of the most plausible, the smallest, the largest, "
    "and those with the least and the greatest slope."
)
_LINES_NOTE = "Part of the default's allowance needs a linear effect, so the band also holds straight lines."
_UNIDENTIFIED_NOTE = "The graph and the design do not identify the curve: nothing removes the hidden confounding."
_UNBOUNDED_NOTE = "These rows do not bound the difference between two doses, so they do not identify the curve."
_SLOPE_ONLY_NOTE = (
    "An instrument, a front door or an intervention that only shifts {cause} identifies an average effect, and not "
    "the mean of {outcome} at each dose."
)
_SYMMETRIC_NOISE = "Normal", "StudentT", "Laplace", "Logistic"
_MECHANISM_USED_NOTE = (
    "The estimate is that of the declared mechanisms, and the band holds even if they are wrong. The method 'lrt' "
    "assumes them, which narrows the band and lets it interpolate between doses."
)
_MECHANISM_REJECTED_NOTE = "The curve of the declared mechanisms leaves the band, so the estimate does not use them."
_CONFOUNDING_NOTE = (
    "A bound on hidden causes limits the bias of an average effect, and not that at each dose. For one contrast, "
    "use effect."
)


def select_contrast(question: Question) -> Contrast:
    """Two well-observed values of the cause: of those that the design sets, if they vary."""
    observed = _get_doses(question, question.data.hard[:, question.pairs[0, 0]])
    if len(np.unique(observed)) < 2:
        observed = _get_doses(question)
    low, high = np.quantile(observed, _CONTRAST_QUANTILES, method="nearest").tolist()
    return (low, high) if low < high else (float(observed.min()), float(observed.max()))


def _get_doses(question: Question, regimes: Mask | None = None) -> Floats:
    regimes = question.data.counts > 0 if regimes is None else regimes
    return get_observed_values(question.problem, int(question.pairs[0, 0]), regimes)


def select_values(question: Question, regimes: Mask | None = None) -> Floats:
    """The cause's values in `regimes` if they are few, and otherwise an even grid without the sparse tails."""
    observed = _get_doses(question, regimes)
    distinct = np.unique(observed)
    if len(distinct) <= _VALUE_COUNT:
        return distinct
    low, high = np.quantile(observed, INNER_QUANTILES)
    low, high = (low, high) if low < high else distinct[[0, -1]]
    grid = np.linspace(low, high, _VALUE_COUNT).round(2 - int(np.floor(np.log10(high - low))))
    return grid[find_supported_values(observed, grid)]


def restrict_band(question: Question, values: Floats, band: Band) -> Band:
    """Unbounded outside the range of the doses, whatever the method; and within [0, 1] for a binary outcome."""
    observed, (cause, outcome) = _get_doses(question), question.names(0)
    is_supported = find_supported_values(observed, values, interpolates=True) | np.isinf(band.lower)
    band = band.restrict_values(is_supported, describe_unsupported_values(observed, values, is_supported, cause))
    return band.clip_limits(0, 1) if outcome in question.data.binary else band


def pose_curve(question: Question, values: Floats) -> Question:
    """The question about the means at `values`, for the g-formula. Raises `NotApplicableError`."""
    for name in question.data.variables:
        family = question.model.get_declared_family(name).uncensored
        if family.additive and family.source not in _SYMMETRIC_NOISE:
            raise NotApplicableError(
                f"The declared model does not apply: the noise of {name!r} need not have the mean 0, so it gives "
                "differences, but not the level of a curve. Use the method 'auto'."
            )
    # A mechanism may be undefined at a value that `restrict_band` excludes, so an observed dose replaces that.
    observed = _get_doses(question)
    doses = np.where(find_supported_values(observed, values, interpolates=True), values, observed[0])
    return replace(question, estimand=InterventionalCurve(values=tuple(doses.tolist())))


def pose_likelihood_contrast(question: Question, method: str) -> Question:
    """What "lrt" or "split" must solve first. A line spends half of alpha on its slope, and half on its level."""
    if question.model.linear:
        return replace(question, alpha=question.alpha / 2)
    if not question.knowledge.has_one_graph:
        raise NotApplicableError(
            f"The method {method!r} does not apply: a nonlinear curve needs a known graph. Use the method 'auto'."
        )
    return question


def estimate_likelihood_band(
    question: Question, method: str, effects: ValueSet, threshold: float, values: Floats
) -> Band:
    """`effects` and `threshold` are of the `method`'s set for `question`, which is from `pose_likelihood_contrast`."""
    if question.model.linear:
        return _estimate_lines(question, effects, values, question.alpha)
    from pplci.estimators.profile.curve import profile_curve

    question = pose_curve(question, values)
    if method == SplitLikelihoodRatio.name:
        return profile_curve(question, (SplitLikelihoodRatio().get_evaluation_mask(question), threshold))
    return profile_curve(replace(question, problem=question.problem.with_varying_intercepts()), None)


def apply_declared_mechanisms(question: Question, values: Floats, band: Band) -> Band:
    """The default's `band`, with the declared model's estimate if that lies within it. The bounds do not change."""
    from pplci.estimators.profile.curve import estimate_curve

    if np.isnan(band.estimate).all() or LikelihoodRatio().objection(question):
        return band
    estimate = estimate_curve(pose_curve(question, values))
    if not ((band.lower <= estimate) & (estimate <= band.upper)).all():
        return band._replace(notes=(*band.notes, _MECHANISM_REJECTED_NOTE))
    estimate = np.where(np.isnan(band.estimate), np.nan, estimate)
    return band._replace(estimate=estimate, notes=(*band.notes, _MECHANISM_USED_NOTE))


def _estimate_lines(question: Question, effects: ValueSet, values: Floats, alpha: float) -> Band:
    """The straight lines whose change over `question.contrast` is in the hull of `effects`."""
    low, high = np.array(effects.hull or (-np.inf, np.inf)) / question.estimand.slope_factor
    cause, outcome = question.pairs[0].tolist()
    band = estimate_linear_band(question.problem, (cause, outcome), (low, high), values, alpha)
    has_one_slope = len(effects.intervals) + effects.structural_zero == 1
    return band if has_one_slope else band._replace(estimate=np.full(len(values), np.nan))


class DefaultCurve:
    """From the default's `effects` for `question.contrast`, with their `diagnostics` and `question.regression_log`."""

    def __init__(self, question: Question, effects: ValueSet, diagnostics: PairDiagnostics) -> None:
        self._question, self._effects, self._diagnostics = question, effects, diagnostics
        self._problem, self._notes = question.problem.as_linear_gaussian(), list[str]()
        self._cause, self._outcome = question.pairs[0].tolist()
        self._regressions = list(self._iterate_experiments())
        by_key: dict[bytes, tuple[float, RegressionSpec, float]] = {}
        while question.regression_log:
            # The log is emptied, as it holds the search's tables, which a result must neither retain nor pickle.
            problem, regressions, alpha = question.regression_log.pop(0)
            for score, adjustment_set, regimes in self._list_adjustment_sets(problem, regressions, alpha):
                entry = score, self._build_spec(adjustment_set, regimes), alpha
                key = adjustment_set.tobytes() + regimes.tobytes()
                earlier = by_key.get(key, entry)
                by_key[key] = min(score, earlier[0]), entry[1], min(alpha, earlier[2])
        self._rests_on_adjustment = bool(by_key)
        self._regressions += [entry[1:] for entry in sorted(by_key.values(), key=lambda entry: entry[0])]

    @property
    def regimes(self) -> Mask:
        """`(regime,)`: those that every plausible regression fits, or else all."""
        regimes = np.all([self._problem.data.counts > 0, *(spec.regimes for spec, _ in self._regressions)], axis=0)
        return regimes if regimes.any() else ~regimes

    def estimate_band(self, values: Floats, has_consensus: bool) -> Band:
        """Unless the structures agree on the contrast's estimate (`has_consensus`), each has a curve of its own."""
        question, effects, problem = self._question, self._effects, self._problem
        names, pair = dict(zip(("cause", "outcome"), question.names(0), strict=True)), (self._cause, self._outcome)
        if not np.isfinite(effects.intervals).all() or ProblemFeature.CENSORING in question.problem.features:
            strategy = self._diagnostics.strategy
            is_unidentified = strategy is not None and strategy.kind is StrategyKind.NOT_IDENTIFIED
            return Band.build_unbounded(len(values), _UNIDENTIFIED_NOTE if is_unidentified else _UNBOUNDED_NOTE)
        if self._rests_on_adjustment and problem.model.confounding_bound:
            return Band.build_unbounded(len(values), _CONFOUNDING_NOTE)
        if effects.intervals and not self._regressions:
            return Band.build_unbounded(len(values), _SLOPE_ONLY_NOTE.format_map(names))
        regressions = track_progress(self._regressions, "Fitting each curve", len(self._regressions))
        bands = [estimate_adjusted_band(problem, spec, values, alpha) for spec, alpha in regressions]
        alpha = question.alpha * (1 - ORDER_ALPHA_FRACTION * (not question.knowledge.has_one_graph))
        if effects.structural_zero:
            bands.append(estimate_linear_band(problem, pair, (0.0, 0.0), values, alpha))
        curves = tuple(band.estimate for band in bands)
        if self._has_linear_part():
            lines = _estimate_lines(question, effects, values, alpha)
            bands.append(lines._replace(notes=(*lines.notes, _LINES_NOTE)))
        band = Band.from_union(bands)
        band = band._replace(notes=(*band.notes, *dict.fromkeys(self._notes)))
        if has_consensus or len(curves) == 1:
            return band
        return band._replace(estimate=np.full(len(values), np.nan), curves=curves)

    def _has_linear_part(self) -> bool:
        """Whether the contrast's set has a part that no regression gives, and that assumes a linear effect.

        That allows for soft interventions, for a strategy that disagrees, for unlisted sets, or for feedback.
        """
        diagnostics, data = self._diagnostics, self._problem.data
        soft_notes = {describe_soft_allowance(data.variables[self._cause], is_weak) for is_weak in (False, True)}
        if soft_notes & set(diagnostics.notes) or diagnostics.is_outer_set:
            return True
        if diagnostics.strategy and diagnostics.strategy.is_widened:
            return True
        may_have_feedback = self._effects.structural_zero and data.targeted[:, self._outcome].any()
        is_two_valued = self._question.target.get_slope_factor(self._problem, self._cause) is not None
        return bool(may_have_feedback and self._effects.intervals and is_two_valued)

    def _build_spec(self, adjustment_set: Mask, regimes: Mask) -> RegressionSpec:
        outcomes, replicates = np.array([self._outcome]), np.zeros(1, int)
        return RegressionSpec(self._cause, outcomes, np.flatnonzero(adjustment_set), regimes, replicates)

    def _iterate_experiments(self) -> Iterator[tuple[RegressionSpec, float]]:
        """The regression on one stratum of the route's experiment: that without other targets, or else the largest."""
        problem, route, data = self._problem, self._diagnostics.route, self._problem.data
        if self._diagnostics.experiment is None:
            return
        if route is Route.EXPERIMENT_OVER_ZERO:
            problem = problem.memoize(build_tier_view)
        elif route is Route.EXPERIMENT_OVER_GRAPH:
            problem = problem.without_graph()
        for experiment in find_experiments(replace(self._question, problem=problem)):
            if not is_cause_assigned(problem, experiment):
                continue
            is_used = experiment.stratum >= 0
            regimes = is_used & find_baseline_regimes(problem, self._cause)
            if len(np.unique(get_observed_values(problem, self._cause, regimes))) < 2:
                regimes = experiment.stratum == np.bincount(experiment.stratum[is_used], data.counts[is_used]).argmax()
                self._notes.append("The curve is that under the experiment's other interventions.")
            is_other_target = data.hard[regimes].any(axis=0) & (np.arange(problem.variable_count) != self._cause)
            yield self._build_spec(experiment.adjustment_set | is_other_target, regimes), self._question.alpha

    def _list_adjustment_sets(
        self, problem: Problem, regressions: RegressionSource, alpha: float
    ) -> list[tuple[float, Mask, Mask]]:
        """Each set's score, variables and regimes."""
        sets: list[tuple[float, Mask, Mask]] = []
        for batch in regressions():
            if batch.bounds is not None or len(sets) + len(batch.regimes) > _MAX_FITTED_SETS:
                break
            sets += zip(batch.sets.score.tolist(), batch.sets.mask, batch.regimes, strict=True)
        else:
            return sets
        selector = ExtremalSetSelector(problem)
        for intervals in compute_classical_intervals(problem, regressions, alpha, DiagnosticsLog()):
            selector.add_batch(intervals)
        selection = selector.get_selection()
        self._notes.append(_EXTREMAL_NOTE.format(count=_MAX_FITTED_SETS))
        return [(0.0, *each) for each in zip(selection.adjustment_set, selection.regimes, strict=True)]
