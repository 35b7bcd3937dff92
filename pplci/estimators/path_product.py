"""The effect in a known graph as a sum of path products, fitting each mechanism on all regimes that leave it intact.

The interval is the range of that sum over an ellipsoid around the fitted coefficients, so it is valid when an edge is
weak. Each mechanism's axis is scaled to the wider of its classical and its sandwich interval.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pplci.answers.diagnostics import PointEstimate
from pplci.answers.intervals import AdjustmentSets, SetBuilder
from pplci.arrays import Floats, Ints, Mask
from pplci.data.regime import find_mechanism_regimes
from pplci.data.sample import Observations
from pplci.estimators.effect import Regression, fit_effect
from pplci.estimators.estimate import CLASSICAL
from pplci.estimators.ols import Design, RegressionSpec, build_design
from pplci.likelihood.gaussian.chains import CONVERGENCE_FAILURE_NOTE, MediatorChains, fit_chains
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.problem.problem import Problem

_MIN_ADDED_OBSERVATIONS = 60
"""Fewer do not justify giving up one regression's exact coverage, and its independence of the mediators' form."""
_MIN_EXCESS_OBSERVATIONS = 12
"""For each mechanism, beyond two per parent. With fewer, its sandwich is too imprecise."""
_MAX_MEDIATORS = 30
"""The cost of finding an endpoint grows as the fourth power of the number of mediators."""
_RADII = np.geomspace(1 / 64, 64, 97)
"""A profile interpolates between these multiples of the set's own radius, which is the middle one."""


@dataclass(frozen=True)
class PathIntervals:
    """`Candidates`: one interval for each of some replicates."""

    cause: int
    outcome: int
    sets: AdjustmentSets
    chains: MediatorChains
    radius: float

    @property
    def estimate(self) -> PointEstimate:
        """Of the first replicate. The standard error is that which gives the interval's width."""
        half_widths, _ = self._compute_half_widths(np.zeros(1, int), np.array([self.radius]))
        return PointEstimate(float(self.chains.estimate[0]), float(half_widths.mean() / self.radius))

    def _compute_half_widths(self, indices: Ints, radius: Floats) -> tuple[Floats, Mask]:
        """`(2, index)`: below and above the estimate. Also where the optimizer failed, and an outer bound is used."""
        chains, sign = self.chains.select(np.tile(indices, 2)), np.repeat([-1.0, 1.0], len(indices))
        half_widths, has_failed = chains.maximize_distance(np.tile(radius, 2), sign)
        return half_widths.reshape(2, -1), has_failed

    def add_to(self, builder: SetBuilder) -> None:
        center, indices = self.chains.estimate, np.arange(len(self.sets.replicate))
        (below, above), has_failed = self._compute_half_widths(indices, np.full(len(indices), self.radius))
        low, high = (center - below)[:, None], (center + above)[:, None]
        builder.add_intervals(self.cause, np.array([self.outcome]), self.sets, low, high)
        if has_failed.any():
            builder.add_note(CONVERGENCE_FAILURE_NOTE, failure=True)

    def evaluate_deviance(self, values: Floats) -> Floats:
        radii = self.radius * np.append(0.0, _RADII)
        below, above = np.maximum.accumulate(self._compute_half_widths(np.zeros(len(radii), int), radii)[0], axis=1)
        distance = values - self.chains.estimate[0]
        return np.maximum(np.interp(-distance, below, radii), np.interp(distance, above, radii)) ** 2


def find_added_regimes(problem: Problem, cause: int, outcome: int) -> Mask:
    """`(regime,)`: those that the path product can use and one regression cannot. All False if they are too small."""
    data, causal_nodes = problem.data, problem.knowledge.get_causal_nodes(cause, outcome)
    is_usable, is_hard = ~data.soft[:, causal_nodes].any(axis=1), data.hard[:, causal_nodes]
    is_added = is_usable & is_hard.any(axis=1) & ~is_hard.all(axis=1)
    excess = (data.counts * is_usable) @ ~is_hard - 2 * problem.knowledge.allowed[:, causal_nodes].sum(axis=0)
    is_enough = data.counts[is_added].sum() >= _MIN_ADDED_OBSERVATIONS and excess.min() >= _MIN_EXCESS_OBSERVATIONS
    return is_added & is_enough & (causal_nodes.sum() - 1 <= _MAX_MEDIATORS)


class _MechanismFit(NamedTuple):
    """The cause's effect on one node, given its effects on the node's parents. Every field is `(replicate,)`."""

    effect: Floats
    critical_value: Floats
    """The wider interval's half-width over the classical standard error."""


def compute_path_intervals(problem: Problem, cause: int, outcome: int, alpha: float) -> PathIntervals:
    """For the replicates in which no mechanism has collinear parents or depends on one observation."""
    data, knowledge, replicates = problem.data, problem.knowledge, np.arange(problem.data.replicates)
    causal_nodes = knowledge.get_causal_nodes(cause, outcome)
    nodes = knowledge.causal_order[causal_nodes[knowledge.causal_order]]
    is_usable = np.asarray(~data.soft[:, causal_nodes].any(axis=1))
    is_unaffected = ~causal_nodes & (np.arange(problem.variable_count) != cause)
    mechanisms = find_mechanism_regimes(data.hard[is_usable], data.soft[is_usable])
    statistics = GaussianLikelihood(problem.summary.select_regimes(is_usable), mechanisms, knowledge, False)
    batch_shape = len(replicates), 1
    chains = fit_chains(statistics, replicates, np.tile(is_unaffected, batch_shape), cause, np.tile(nodes, batch_shape))

    effects, node_fits, residual_df = np.zeros((len(replicates), problem.variable_count)), [], []
    effects[:, cause] = 1.0
    for node in nodes.tolist():
        parents, regimes = knowledge.allowed[:, node], is_usable & ~data.hard[:, node]
        responses = np.append(node, np.flatnonzero(parents & ~is_unaffected))
        spec = RegressionSpec(cause, responses, np.flatnonzero(parents & is_unaffected), regimes, replicates)
        node_fits.append(_fit_mechanism(problem, spec, effects[:, responses[1:]], alpha))
        residual_df.append(regimes @ data.counts - parents.sum() - problem.model.intercept)
        effects[:, node] = node_fits[-1].effect
    fit, radius = _MechanismFit._make(map(np.array, zip(*node_fits, strict=True))), -ndtri(alpha / 2)

    with np.errstate(all="ignore"):
        # The chains have maximum-likelihood variances, which divide by the sample size and not by the df.
        df_correction = np.sqrt(statistics.counts[nodes] / residual_df)[:, None]
        scale = chains.error_scale * fit.critical_value / radius * df_correction
    solved = np.flatnonzero(~chains.is_unidentified & (scale > 0).all(axis=0) & np.isfinite(scale).all(axis=0))
    adjustment_set = knowledge.find_optimal_adjustment_set(cause, outcome)
    sets = AdjustmentSets.repeat_for_replicates(adjustment_set, np.zeros(len(replicates))).select(solved)
    chains = chains._replace(error_scale=scale, curvature=np.zeros_like(scale)).select(solved)
    return PathIntervals(cause, outcome, sets, chains, radius)


def _fit_mechanism(problem: Problem, spec: RegressionSpec, parent_effects: Floats, alpha: float) -> _MechanismFit:
    """`spec.outcomes` is the node and then its affected parents. `parent_effects` is `(replicate, parent)`."""
    regression = Regression.from_spec(spec)._replace(build=partial(_build_reparameterized_design, parent_effects))
    estimate = fit_effect(problem, regression, None, len(problem.data)).estimate
    with np.errstate(all="ignore"):
        critical_value = estimate.compute_half_widths(alpha).max(axis=0) / np.sqrt(estimate.variance[CLASSICAL])
    return _MechanismFit(estimate.coefficient[:, 0], critical_value[:, 0])


def _build_reparameterized_design(
    effects: Floats, problem: Problem, spec: RegressionSpec, observations: Observations
) -> Design:
    """Recombine the affected parents so that the cause has effect 1 on one of them and 0 on the rest.

    That one becomes the regressor, and its coefficient is the cause's effect on the node.
    """
    design = build_design(problem, spec, observations)
    parents, replicates = design.responses[:, 1:], np.arange(len(effects))
    deviations = parents.std(axis=2)
    pivot = (np.abs(effects) / np.where(deviations > 0, deviations, np.inf)).argmax(axis=1)
    pivot_effect = effects[replicates, pivot, None]
    regressor = parents[replicates, pivot] / np.where(pivot_effect != 0, pivot_effect, np.inf)
    is_other = np.arange(effects.shape[1]) != pivot[:, None]
    others = (parents - effects[:, :, None] * regressor[:, None])[is_other].reshape(len(effects), -1, parents.shape[2])
    return design._replace(
        regressor=regressor,
        fixed_terms=np.concatenate((design.fixed_terms, others), axis=1),
        responses=design.responses[:, :1],
        event_size=design.event_size[:, :1],
    )
