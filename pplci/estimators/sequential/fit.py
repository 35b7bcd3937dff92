"""Chain the stages of a regression sequence into an estimate, and into an interval that is valid for a product.

Each stage's weights balance its terms, so the sum of the stages' influence values is that of the doubly robust
estimator. The estimate is also bilinear in the last stage and the earlier ones. That matters for an indirect effect,
where the delta method fails near 0. So the interval is the range of the estimate over a disk of both errors.
"""

from typing import NamedTuple

import numpy as np

from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.contrast import NotIdentifiedError
from pplci.estimators.estimate import SANDWICH, Estimate, compute_t_critical_value, convert_t_to_chi2
from pplci.estimators.pooling import pool_estimates
from pplci.estimators.rare_events import compute_rare_event_variance
from pplci.estimators.sequential.designs import SequenceDesign, SequenceDesigner
from pplci.estimators.sequential.settings import UNSET, Settings, build_settings
from pplci.estimators.sequential.stage import StageError, StageFit
from pplci.estimators.serial_variance import add_serial_variance
from pplci.graph.mediation import RegressionSequence
from pplci.model.estimand import Estimand
from pplci.numerics.sandwich import compute_sandwich_covariance
from pplci.problem.problem import Problem
from pplci.problem.question import Question

_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)
_RADII = np.concatenate((np.linspace(0, 8, 401), np.geomspace(8.05, 1e4, 200)))
"""In standard errors. The profile interpolates between these."""


class SequenceEstimate(NamedTuple):
    estimate: Estimate
    """A batch of one, with one response."""
    last_stage_fraction: float
    """Of the variance."""
    cross_term: float
    """The coefficient of the product of the two standardized errors: the last stage's, and the earlier stages'."""
    means: Floats
    """`(2,)`."""
    population_restriction: str | None
    notes: tuple[str, ...]

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(self.estimate.variance[SANDWICH].item()))

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        low, high = self._compute_range(compute_t_critical_value(self.estimate.df[SANDWICH, 0], alpha))
        return low.item(), high.item()

    def evaluate_deviance(self, values: Floats) -> Floats:
        """The chi-square statistic at each of the `values`."""
        low, high = self._compute_range(_RADII)
        radius = np.maximum(np.interp(values, high, _RADII), np.interp(-values, -low, _RADII))
        return convert_t_to_chi2(radius, self.estimate.df[SANDWICH, 0])

    def to_diagnostics(self, has_means: bool) -> PairDiagnostics:
        means = (float(self.means[0]), float(self.means[1])) if has_means else None
        value = self.estimate.coefficient.item()
        estimate = PointEstimate(value, self.standard_error, means, self.population_restriction)
        return PairDiagnostics(self.notes, estimates=(estimate,))

    def _compute_range(self, radii: Floats) -> tuple[Floats, Floats]:
        """`(radius,)` each. A harmonic function has its extremes on the boundary."""
        angles = _ANGLES + np.arccos(np.sqrt(self.last_stage_fraction))
        linear, product = self.standard_error * np.cos(_ANGLES), self.cross_term * np.cos(angles) * np.sin(angles)
        values = self.estimate.coefficient.item() + np.outer(radii, linear) + np.outer(radii**2, product)
        return values.min(axis=1), values.max(axis=1)


def fit_sequence(question: Question, sequence: RegressionSequence) -> SequenceEstimate:
    """For one pair and one replicate, pooled over any imputations. Raises `NotIdentifiedError`."""
    problem, outcome = question.problem, int(question.pairs[0, 1])
    sequence = _merge_constant_stage(question, sequence)
    settings, fits = build_settings(question, sequence), []
    for copy in problem.imputations or (problem,):
        sample = SequenceDesigner(copy, sequence, outcome, settings).build()
        fits.append(_SequenceFit(sample, settings).estimate_effect(copy, question.estimand, outcome))
    return fits[0]._replace(
        estimate=pool_estimates([fit.estimate for fit in fits]),
        last_stage_fraction=float(np.mean([fit.last_stage_fraction for fit in fits])),
        cross_term=float(np.mean([fit.cross_term for fit in fits])),
        means=np.mean([fit.means for fit in fits], axis=0),
    )


def _merge_constant_stage(question: Question, sequence: RegressionSequence) -> RegressionSequence:
    """If all rows of the last stage have the one value that it sets, the previous stage can use them directly."""
    *earlier, last = sequence.stages
    contrast = build_settings(question, sequence).contrasts.get(last.cause)
    if not earlier or contrast is None or contrast[0] != contrast[1]:
        return sequence
    values = question.data.select_observations(last.regimes, np.array([last.cause]), center=False).values
    if not np.allclose(values, contrast[0], rtol=1e-6, atol=0):
        return sequence
    earlier[-1] = earlier[-1]._replace(regimes=earlier[-1].regimes & last.regimes)
    return _merge_constant_stage(question, sequence._replace(stages=tuple(earlier)))


class _SequenceFit:
    def __init__(self, sample: SequenceDesign, settings: Settings) -> None:
        self._sample, self._combination, self._clusters = sample, settings.combination, sample.stages[0].design.clusters
        self._ends: Ints = settings.ends.T
        """`(stage, chain)`."""
        self._outcome = sample.stages[-1].design.responses[0, 0]
        self._fits, self._responses = list[StageFit](), [np.tile(self._outcome, (len(settings.ends), 1))]
        """`_responses[stage + 1]` are the responses of a stage, and `_responses[stage]` its predictions."""
        for index in reversed(range(len(sample.stages))):
            _, distinct = np.unique(settings.ends[:, index + 1 :], axis=0, return_index=True)
            later_terms = self._fits[0].terms if self._fits else []
            self._fits.insert(0, StageFit(sample.stages[index], self._responses[0][distinct], later_terms))
            self._responses.insert(0, self._fits[0].predict(self._responses[0], self._ends[index]))

    def estimate_effect(self, problem: Problem, estimand: Estimand, outcome: int) -> SequenceEstimate:
        sample = self._sample
        centered = self._combination @ self._responses[0] @ sample.population
        means = centered + problem.summary.shift[0, outcome]
        # A large offset would cost a difference its precision.
        compared = centered if estimand.is_difference else means
        with np.errstate(all="ignore"):
            value = estimand.evaluate(compared) / sample.slope_step
            gradient = estimand.compute_gradient(compared) @ self._combination / sample.slope_step
        if not np.isfinite([value, *gradient]).all():
            raise NotIdentifiedError(
                f"The estimated means, {means[0]:.3g} and {means[1]:.3g}, have no {estimand.scale}."
            )
        weights = [np.outer(gradient, sample.population)]
        for fit, ends in zip(self._fits, self._ends, strict=True):
            weights.append(fit.propagate_weights(weights[-1], ends))

        errors = self._compute_errors(self._responses, weights)
        units = compute_sandwich_covariance(np.array([each.influence for each in errors]), self._clusters).root
        variances, total = np.vecdot(units, units), units.sum(axis=0)
        variance = total @ total + sum(each.squared_bias for each in errors)
        if not np.isfinite(variance):
            raise NotIdentifiedError("The estimate depends on a row or a cluster that its regression fits exactly.")
        outcome_weights, event_size = weights[-1].sum(axis=0), sample.stages[-1].design.event_size[0]
        error_variance = variances[-1:] / max(outcome_weights @ outcome_weights, np.finfo(float).tiny)
        variance += compute_rare_event_variance(np.abs(outcome_weights).max(), event_size, error_variance).item()
        # Satterthwaite's approximation.
        fractions, max_df = variances / max(variances.sum(), np.finfo(float).tiny), max(len(total) - 1, 1)
        df = 1 / max((fractions**2 / [each.df for each in errors]).sum(), 1 / max_df)
        moments, shape = np.full((2, 1, 1), variance), (2, 1, 1)
        estimate = Estimate(np.array([[value]]), moments, moments, np.full(shape, df), total[None, None])
        if not problem.data.has_dependent_rows:
            estimate = add_serial_variance(problem, estimate, self._outcome[None], False)
        cross_term = self._compute_cross_term(units, weights) if estimand.is_natural else 0.0
        arguments = means, sample.population_restriction, sample.notes
        return SequenceEstimate(estimate, float(fractions[-1]), cross_term, *arguments)

    def _compute_errors(self, responses: list[Floats], weights: list[Floats]) -> list[StageError]:
        """That of the population's sample, and then that of each stage for which there are `responses`."""
        population, predictions = self._sample.population, responses[0]
        deviations = predictions - (predictions @ population)[:, None]
        unit_count = len(population) if self._clusters is None else self._clusters.max() + 1
        errors = [StageError((weights[0] * deviations).sum(axis=0), max(unit_count - 1, 1), 0.0)]
        stages = zip(self._fits, responses[1:], weights, self._ends, strict=False)
        return errors + [fit.compute_error(values, factors, ends) for fit, values, factors, ends in stages]

    def _compute_cross_term(self, units: Floats, weights: list[Floats]) -> float:
        """Move the last stage by one standard error, and see how far the earlier stages' standard error moves.

        `units` is `(error, observation or cluster)`: the influence values of `_compute_errors`.
        """
        last, earlier = units[-1], units[:-1].sum(axis=0)
        if not (scale := np.linalg.norm(last) * np.linalg.norm(earlier)):
            return 0.0
        fitted = self._fits[-1].predict(self._outcome[None], np.array([UNSET]))[0]
        shift = (self._outcome - fitted) * (last if self._clusters is None else last[self._clusters])
        responses = [np.tile(shift, (self._ends.shape[1], 1))]
        for fit, ends in zip(self._fits[::-1], self._ends[::-1], strict=True):
            responses.insert(0, fit.predict(responses[0], ends))
        influence = np.sum([each.influence for each in self._compute_errors(responses[:-1], weights)], axis=0)
        return float(compute_sandwich_covariance(influence, self._clusters).root @ earlier / scale)
