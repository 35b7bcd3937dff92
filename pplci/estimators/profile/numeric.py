"""The `Specialization` for any families and mechanisms, one replicate at a time. This module loads PyTensor."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from pplci.answers.candidates import Candidates, Inversion, StructuralZeros
from pplci.arrays import Floats, Mask
from pplci.data.covariate_regression import CovariateOffsets
from pplci.errors import UnsolvedError
from pplci.estimators.profile.specialization import (
    ZERO_HELD_OUT_LIKELIHOOD,
    Estimates,
    MaximumLikelihood,
    ProfileCandidates,
    build_node_estimates,
    compute_lrt_critical_values,
    describe_constant_half,
    widen_on_failure,
)
from pplci.likelihood.direct_profile import DirectProfile
from pplci.likelihood.nodes import NodeLikelihood
from pplci.likelihood.numeric import NumericLikelihood
from pplci.likelihood.profile import Interval, LocalProfile
from pplci.model.families import NORMAL
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.structure.orders import MediatorOrders, MediatorOrderSearch, iterate_dag_mediator_orders, iterate_dag_zeros

MAX_PARTIAL_ORDERS = 2_000
"""Of the mediators. Each complete one needs a profile of its own."""
MAX_DIRECT_PARTIAL_ORDERS = 30_000
"""The same where `DirectProfile` finds the endpoints."""


def invert_lrt(question: Question) -> Inversion:
    # This likelihood counts every observation, so correct for the degrees of freedom that the covariates take.
    summary, regimes = question.problem.summary, question.problem.mechanisms.regimes
    correction = (regimes @ summary.counts / np.maximum(summary.count_degrees_of_freedom(regimes), 1)).max(initial=1)
    return _invert_test(question, None, float(correction * compute_lrt_critical_values(question).effect))


def invert_split_test(question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
    return _invert_test(question, evaluation_mask, critical_value)


def _invert_test(question: Question, evaluation_mask: Mask | None, critical_value: float) -> Inversion:
    """Without an `evaluation_mask`, this is the likelihood-ratio test on all observations."""

    @lru_cache(maxsize=1)
    def fit_replicate(replicate: int) -> tuple[NumericLikelihood, float]:
        """Return the likelihood to profile, and the deviance that the statistic is measured from."""
        problem = question.problem.select_replicate(replicate)
        likelihood = NumericLikelihood(problem, evaluation_mask)
        if evaluation_mask is None:
            return likelihood, likelihood.min_deviance
        if reason := describe_constant_half(problem, evaluation_mask):
            raise UnsolvedError(reason)
        return likelihood, likelihood.compute_held_out_deviance(NumericLikelihood(problem, ~evaluation_mask))

    def compute_statistic(deviance: Floats) -> Floats:
        # A deviance of minus infinity comes from a failure, which leaves no reference.
        return deviance if np.isneginf(deviance).any() else deviance - fit_replicate(0)[1]

    def test_replicate(replicate: int, max_statistic: float) -> Iterator[Candidates]:
        likelihood, reference = fit_replicate(replicate)
        if not np.isfinite(reference):
            raise UnsolvedError(ZERO_HELD_OUT_LIKELIHOOD)
        yield from _generate_candidates(question, likelihood, replicate, reference + max_statistic)

    def test_replicates(max_statistic: float) -> Iterator[Candidates]:
        for replicate in range(question.data.replicates):
            yield from widen_on_failure(question, replicate, test_replicate(replicate, max_statistic))

    return Inversion(critical_value, test_replicates, compute_statistic)


@dataclass(frozen=True)
class _OrderCandidates(ProfileCandidates):
    """One of a pair's many orders. Most lie within the intervals of earlier ones, and need no endpoints."""

    profile: LocalProfile
    pair_intervals: list[Interval] = field(kw_only=True)
    """Those found so far. The pair's orders share this list."""

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        estimate = self.profile.estimate
        enclosing = np.array([(lower, upper) for lower, upper in self.pair_intervals if lower <= estimate <= upper])
        if enclosing.size and self.profile.stays_within(max_deviance, enclosing.min(), enclosing.max()):
            return [(estimate, estimate)]  # This still reports its adjustment set.
        intervals = self.profile.compute_intervals(max_deviance)
        self.pair_intervals.extend(intervals)
        return intervals


def _generate_candidates(
    question: Question, likelihood: NumericLikelihood, replicate: int, limit: float
) -> Iterator[Candidates]:
    """Yield every structure whose deviance is at most `limit`."""
    knowledge, intervals_by_pair = question.knowledge, dict[tuple[int, int], list[Interval]]()
    is_direct = question.model.has_unknown_edges and not question.model.linear

    def profile_orders(orders: MediatorOrders) -> Iterator[Candidates]:
        pair = orders.cause, orders.outcome
        # The best-fitting orders come first, because their intervals tend to contain the others'.
        for index in track_progress(orders.sets.score.argsort().tolist(), "Solving orders", len(orders.nodes)):
            deviance, path = float(orders.sets.score[index]), [orders.cause, *orders.nodes[index]]
            fit = likelihood.fit_estimand(question.estimand, path, orders.other_nodes[index], limit - deviance)
            yield _OrderCandidates(
                (DirectProfile if is_direct else LocalProfile)(fit.joint, fit.estimand, fit.maxima, fit.is_unimodal),
                replicate,
                pair,
                deviance,
                limit,
                adjustment_set=orders.sets.mask[index],
                deviance_inflation=fit.deviance_inflation,
                quadrature_error=fit.quadrature_error,
                means=fit.means,
                pair_intervals=intervals_by_pair.setdefault(pair, []),
            )

    if knowledge.has_one_graph:
        yield from iterate_dag_zeros(question)
        if knowledge.possible_ancestor_matrix[tuple(question.pairs.T)].any():
            for orders in iterate_dag_mediator_orders(question, np.array([likelihood.min_deviance])):
                yield from profile_orders(orders)
        return
    # Two neighbours in an order have one joint distribution either way, if both are normal on the same rows.
    is_normal = np.array([question.model.get_declared_family(name) is NORMAL for name in question.data.variables])
    is_swappable = is_normal & ~question.data.targeted.any(axis=0) & ~knowledge.forbidden.any(axis=0)
    limits, budget = np.array([limit]), MAX_DIRECT_PARTIAL_ORDERS if is_direct else MAX_PARTIAL_ORDERS
    interchangeable = np.outer(is_swappable, is_swappable) & ~np.eye(len(is_normal), dtype=bool)
    search = MediatorOrderSearch(knowledge, likelihood.lattice, limits, np.array([np.inf]), interchangeable, budget)
    for cause, outcome in question.pairs:
        zero = StructuralZeros.from_pair(replicate, cause, outcome)
        for steps in likelihood.lattice.iterate_steps(cause, limits):
            has_path = knowledge.find_possible_descendants(cause, steps.predecessors)[:, outcome]
            if not has_path.all():
                yield zero
            for batch in search.iterate_orders(steps.select(has_path), cause, outcome):
                yield from profile_orders(batch) if isinstance(batch, MediatorOrders) else [zero]


def maximize_likelihood(problem: Problem) -> MaximumLikelihood:
    likelihood = NumericLikelihood(problem)
    # The first mechanisms are the variables' own.
    terms = likelihood.get_terms(likelihood.best_graph)[: problem.variable_count]
    points = likelihood.best_points
    estimates = {term.node.name: _build_estimates(problem, term, points[term]) for term in terms if term in points}
    return MaximumLikelihood(-likelihood.min_deviance / 2, likelihood.best_graph, estimates, notes=[])


def _build_estimates(problem: Problem, term: NodeLikelihood, point: Floats) -> Estimates:
    mean_parameters, scale, shape = term.get_named_parameters(point)
    scales = {"scale": scale} if term.node.has_scale else {}
    estimates = build_node_estimates(term.node, {**shape, **scales, **mean_parameters})
    if (covariates := problem.data.covariates) is not None:
        estimates["covariates"] = {}
        for start, predictor in zip(term.predictor_starts, term.node.predictors, strict=True):
            offsets = CovariateOffsets.from_coefficients(covariates, point[start:][term.covariate_slice])
            prefix = f"{predictor.target}." if start else ""
            estimates["covariates"] |= {prefix + name: value for name, value in offsets.to_dict(covariates).items()}
    return estimates
