"""The `Specialization` for linear Gaussian models: closed forms for all orders and replicates at once."""

from collections.abc import Iterator

import numpy as np

from pplci.answers.candidates import Candidates, Inversion, QuadraticIntervals, StructuralZeros, Unconstrained
from pplci.arrays import Floats, Mask
from pplci.data.resampling import SplitStatistics, summarize_split
from pplci.data.statistics import reduce_to_error_contrasts
from pplci.errors import DataError, format_names
from pplci.estimators.profile.joint import generate_joint_candidates
from pplci.estimators.profile.segments import BoundedSegments, ChainCandidates, generate_chain_candidates
from pplci.estimators.profile.specialization import (
    MaximumLikelihood,
    build_linear_estimates,
    compute_lrt_critical_values,
    describe_constant_half,
)
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import multiply_boolean
from pplci.likelihood.gaussian.costs import GaussianCosts, build_resample_costs, get_gaussian_costs
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.numerics.r_factor_regression import regress_on_adjustment_sets
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.search.lattice import LimitFunction, Steps, add_tie_margin
from pplci.structure.orders import (
    MediatorOrderSearch,
    get_adjustment_sets,
    iterate_dag_mediator_orders,
    iterate_dag_zeros,
)

MAX_PARTIAL_ORDERS = 30_000
_EXACT_FIT = "There are so few rows that one half can be fitted exactly."


def invert_lrt(question: Question) -> Inversion:
    costs = get_gaussian_costs(question.problem)
    scale, critical_values = costs.deviance_scale, compute_lrt_critical_values(question, costs.likelihood.imbalance)

    def generate_candidates(max_statistic: float) -> Iterator[Candidates]:
        return _generate_candidates(
            question,
            costs,
            get_limit=lambda best: scale.compute_limit(best, max_statistic),
            get_zero_limit=lambda best: scale.compute_limit(best, critical_values.zero),
        )

    return Inversion(
        critical_values.effect, generate_candidates, lambda cost: scale.compute_difference(cost, costs.find_min_cost())
    )


def invert_split_test(question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
    problem, regimes = question.problem, question.problem.mechanisms.regimes
    summary = summarize_split(problem.data, evaluation_mask)
    # The nodes' own error contrasts have a joint density only within one order, or on the same observations.
    if not problem.knowledge.has_one_graph and (regimes != regimes[0]).any():
        summary = reduce_to_error_contrasts(summary)
    training, evaluation = (build_resample_costs(problem, half) for half in SplitStatistics.from_interleaved(summary))
    fits = training.likelihood.fit_graph(training.best_graph)
    held_out = evaluation.likelihood.compute_deviance(fits, training.likelihood.estimate_variances(fits))
    is_degenerate = ~np.isfinite(held_out) | evaluation.likelihood.has_exact_fit | training.likelihood.has_exact_fit
    scale = evaluation.deviance_scale
    reference = scale.to_cost(np.where(is_degenerate, 0.0, held_out)) if scale.density_count else held_out

    def generate_candidates(max_statistic: float) -> Iterator[Candidates]:
        if is_degenerate.any():
            reason = describe_constant_half(problem, evaluation_mask) or _EXACT_FIT
            yield Unconstrained(question, np.flatnonzero(is_degenerate), reason)
        if not is_degenerate.all():
            limit = np.where(is_degenerate, -np.inf, scale.compute_limit(reference, max_statistic))
            yield from _generate_candidates(question, evaluation, lambda _: limit, lambda _: limit)

    def compute_statistic(cost: Floats) -> Floats:
        return cost if is_degenerate[0] else scale.compute_difference(cost, reference)

    return Inversion(critical_value, generate_candidates, compute_statistic)


def _generate_candidates(
    question: Question, costs: GaussianCosts, get_limit: LimitFunction, get_zero_limit: LimitFunction
) -> Iterator[Candidates]:
    """Yield every order within a limit. Each limit is a function of the best cost: for effects, and for zeros."""
    if question.estimand.is_compound:
        yield from generate_joint_candidates(question, costs, get_limit, get_zero_limit)
        return
    likelihood, knowledge = costs.likelihood, question.knowledge
    if knowledge.has_one_graph:
        min_cost = costs.find_min_cost()
        limit = get_limit(min_cost)
        is_accepted = min_cost <= add_tie_margin(limit)
        yield from iterate_dag_zeros(question)
        if is_accepted.any():
            for orders in iterate_dag_mediator_orders(question, min_cost):
                yield ChainCandidates.fit_orders(costs, orders.select(is_accepted), limit)
        return

    lattice = costs.search_lattice(get_limit)
    limit, zero_limit = get_limit(lattice.min_cost), add_tie_margin(get_zero_limit(lattice.min_cost))
    search = MediatorOrderSearch(knowledge, lattice, limit, zero_limit, likelihood.interchangeable, MAX_PARTIAL_ORDERS)
    for pairs in question.by_cause:
        cause, outcomes = pairs
        bounds_by_outcome: dict[int, list[BoundedSegments]] = {}
        for steps in lattice.iterate_steps(cause, limit):
            has_path = knowledge.find_possible_descendants(cause, steps.predecessors)[:, outcomes]
            accepts_zero = steps.total <= zero_limit[steps.replicate]
            yield StructuralZeros(cause, outcomes, steps.replicate, ~has_path & accepts_zero[:, None])
            has_closed_form = _has_closed_form(likelihood, pairs, steps)
            yield from _generate_quadratics(likelihood, pairs, steps, has_path & has_closed_form, limit)
            for outcome, needs_chains in zip(outcomes.tolist(), (has_path & ~has_closed_form).T, strict=True):
                first_steps = steps.select(needs_chains)
                for batch in generate_chain_candidates(question, costs, search, (cause, outcome), first_steps):
                    if isinstance(batch, BoundedSegments):
                        bounds_by_outcome.setdefault(outcome, []).append(batch)
                    else:
                        yield batch
        yield from map(BoundedSegments.concatenate, bounds_by_outcome.values())


def _has_closed_form(likelihood: GaussianLikelihood, pairs: CauseGroup, steps: Steps) -> Mask:
    """`(step, outcome)`: whether all possible mediators are interchangeable with the outcome."""
    successors = ~steps.predecessors
    successors[:, pairs.cause] = False
    order_matters = ~likelihood.interchangeable[:, pairs.outcomes] & ~likelihood.knowledge.precedes[pairs.outcomes].T
    return ~multiply_boolean(successors, order_matters)


def _generate_quadratics(
    likelihood: GaussianLikelihood, pairs: CauseGroup, steps: Steps, mask: Mask, limit: Floats
) -> Iterator[Candidates]:
    """One regression serves all the outcomes that share their observations. `mask` is `(step, outcome)`."""
    groups = likelihood.group[pairs.outcomes]
    for group in set(groups[mask.any(axis=0)]):
        outcomes = pairs.outcomes[groups == group]
        factor_index = likelihood.get_factor_index(steps.replicate, outcomes[0])
        fit = regress_on_adjustment_sets(likelihood.factors, factor_index, steps.predecessors, pairs.cause, outcomes)
        yield QuadraticIntervals(
            pairs.cause,
            outcomes,
            get_adjustment_sets(steps),
            mask[:, groups == group],
            fit.slope,
            curvature=fit.cause_rss / np.where(fit.rss > 0, fit.rss, np.inf),
            observation_count=likelihood.counts[outcomes[0]],
            limit=limit,
        )


def maximize_likelihood(problem: Problem) -> MaximumLikelihood:
    """Fit by least squares. Each `[0]` selects the only replicate."""
    names, has_covariates, costs = problem.data.variables, problem.data.has_covariates, get_gaussian_costs(problem)
    likelihood, edges = costs.likelihood, costs.best_graph[0]
    if has_covariates and not problem.knowledge.has_one_graph:
        # The likelihood weights that make orders comparable must not affect the estimates.
        return maximize_likelihood(problem.with_knowledge(BackgroundKnowledge.from_dag(edges)))
    fits = likelihood.fit_graph(edges)
    variances, counts = likelihood.estimate_variances(fits)[0], problem.mechanisms.regimes @ problem.data.counts
    if exact_fits := [names[node] for node in likelihood.node[(variances == 0) & (counts > 0)]]:
        raise DataError(
            f"There are too few rows: {format_names(exact_fits)} can be fitted exactly, "
            "so the likelihood has no maximum."
        )

    estimates, collinear = {}, []
    # The first mechanisms are the variables' own.
    for node in np.flatnonzero(counts[: problem.variable_count]).tolist():
        # The residual is `constant + coefficients @ (variables - shift)`, in which the node's own coefficient is 1.
        constant, coefficients = fits.residual_weights[0, node, 0], fits.residual_weights[0, node, 1:]
        intercept = coefficients @ likelihood.summary.shift[0] - constant
        estimates[names[node]] = build_linear_estimates(problem, edges, node, -coefficients, intercept, variances[node])
        if fits.rank[0, node] < edges[:, node].sum() + (problem.model.intercept and not has_covariates):
            collinear.append(names[node])

    notes = []
    if collinear:
        notes.append(
            f"The parents of {format_names(collinear)} are collinear on its rows, so other weights fit as well."
        )
    if has_covariates:
        notes.append("Variances allow for the covariates' degrees of freedom. The log-likelihood is that of all rows.")
    scale = likelihood.deviance_scale._replace(density_count=float(counts.sum()))
    deviance = scale.to_deviance(likelihood.compute_cost(fits.rss, counts).sum(axis=1))[0]
    return MaximumLikelihood(float(-deviance / 2), edges, estimates, notes)
