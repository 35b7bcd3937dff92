"""The order test for errors of any distribution: in the true order, each residual is independent of its predecessors.

A step costs -2 log of its p-value, so the true order's cost is a chi-square (Fisher's method). Orders are kept within
its critical value of the best, so that a slight misfit of all does not single one out. If interventions or forbidden
edges also distinguish orders, only the steps that the likelihood-ratio test keeps are tested.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.sample import Observations
from pplci.data.subsampling import draw_systematic_sample
from pplci.errors import format_names
from pplci.numerics.grouping import group_equal_rows
from pplci.numerics.independence import StandardizedSample, compute_independence_scores
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.problem.problem import Problem
from pplci.problem.requirements import NOT_ONE_DAG, ProblemFeature
from pplci.progress import track_progress
from pplci.search.dense import BY_NODE, CostTable, DenseLattice, decode_sets, encode_sets, remove_bit
from pplci.structure.order_tests import run_likelihood_order_test
from pplci.structure.orders import OrderConfidenceSet, OrderTest

INDEPENDENCE_ALPHA = 0.005
"""The maximum alpha of each of the two tests. The model check uses it too, and so fails if no order passes."""
_MAX_VARIABLES = 20
_MAX_WORK = 500_000_000
"""Residuals times rows, for one replicate. All the orders of 14 variables on 2,000 rows just fit."""
_TARGET_WORK = 100_000_000
_MIN_SAMPLE_SIZE = 2_000
"""Larger samples are thinned to what keeps a search of all orders within `_TARGET_WORK`, but not below this."""
_MIN_ROWS_PER_VARIABLE = 20
"""With fewer, the test has almost no power, and its type I error rate is unreliable."""
_MIN_TAIL_FACTOR = 2.5
"""For the likelihood-ratio test, as a nonlinear relation fitted in reverse mimics heavy tails. From the audit."""
_REGRESSIONS_PER_CALL = 1024
_SKIPPED_NOTE = "The shape of the noise was not used to tell orders apart, as {}."


class IndependenceResult(NamedTuple):
    orders: OrderConfidenceSet
    """If no order passes, those that the likelihood-ratio test keeps."""
    pvalue: Floats
    """`(replicate,)`: of the best order; NaN without a test. Far below alpha, it is an upper bound."""
    order: Ints
    """`(replicate, position)`: the best order or, if none passes, one with the longest prefix that does."""
    worst_node: Ints
    """`(replicate,)`: the variable whose step in that order costs most."""


def is_order_testable(problem: Problem) -> bool:
    """Whether the order is unknown, and the model declares no confounding that would invalidate a test of it."""
    return not problem.features & (
        NOT_ONE_DAG | ProblemFeature.SINGLE_GRAPH | ProblemFeature.ANY_CONFOUNDING | ProblemFeature.BOUNDED_CONFOUNDING
    )


def uses_independence_test(problem: Problem) -> bool:
    """Whether the default and the model check run this test."""
    return not problem.model.gaussian and is_order_testable(problem) and get_unsupported_reason(problem) is None


def get_unsupported_reason(problem: Problem) -> str | None:
    """Why the design allows no such test, or None if it does."""
    if ProblemFeature.DEPENDENT_OBSERVATIONS in problem.features:
        return "that test needs independent rows, and a cluster or a time is declared"
    if problem.data.has_design_effect:
        return "that test cannot allow for sampling weights or imputed values"
    if problem.variable_count > _MAX_VARIABLES:
        return f"that test is limited to {_MAX_VARIABLES} variables"
    if (problem.data.counts @ ~problem.data.targeted).max() < _MIN_ROWS_PER_VARIABLE * problem.variable_count:
        return f"that test needs {_MIN_ROWS_PER_VARIABLE} rows for each variable"
    return None


def run_independence_order_test(problem: Problem, alpha: float) -> OrderConfidenceSet:
    """An `OrderTest`, for a problem for which `get_unsupported_reason` is None."""
    return problem.memoize(run_independence_tests, min(alpha / 2, INDEPENDENCE_ALPHA)).orders


def select_order_test(problem: Problem, fallback: OrderTest) -> OrderTest:
    """This test if the errors are declared non-normal, and else `fallback`. If it is unsupported, a note says why."""
    if uses_independence_test(problem):
        return run_independence_order_test
    if problem.model.gaussian or not is_order_testable(problem):
        return fallback

    def run_fallback(view: Problem, alpha: float) -> OrderConfidenceSet:
        orders = fallback(view, alpha)
        return replace(orders, notes=(*orders.notes, _SKIPPED_NOTE.format(get_unsupported_reason(problem))))

    return run_fallback


def run_independence_tests(problem: Problem, alpha: float) -> IndependenceResult:
    """The likelihood-ratio test and the independence test each spend up to `alpha`."""
    variable_count, replicate_count = problem.variable_count, problem.data.replicates
    likelihood_orders = run_likelihood_order_test(problem, alpha, min_tail_factor=_MIN_TAIL_FACTOR)
    permitted = _tabulate_steps(likelihood_orders)
    df = 2 * (variable_count - 1)
    critical_value = chdtri(df, alpha)
    tester = _StepTester(problem, permitted, 2 * critical_value)
    lattice = DenseLattice(CostTable(BY_NODE, tester.costs, np.ones(replicate_count)), problem.knowledge.precedes)
    pvalue, order = np.where(tester.exceeds_budget, np.nan, chdtrc(df, lattice.min_cost)), lattice.find_best_order()
    predecessors = np.cumsum(1 << order, axis=1) - (1 << order)
    step_costs = tester.costs[order, np.arange(replicate_count)[:, None], remove_bit(predecessors, order)]
    worst_node = order[np.arange(replicate_count), step_costs.argmax(axis=1)]

    notes = [*likelihood_orders.notes, *tester.notes]
    unranked = tester.exceeds_budget | (lattice.min_cost > critical_value)
    if unranked.any():
        tester.costs[:, unranked] = np.where(permitted[:, unranked], 0.0, np.inf)
        lattice = DenseLattice(lattice.table, problem.knowledge.precedes)
    if tester.exceeds_budget.all():
        reason = "that search would pass its budget. Declaring tiers would help"
        notes = [*likelihood_orders.notes, _SKIPPED_NOTE.format(reason)]
    alpha_spent = likelihood_orders.alpha_spent + alpha
    orders = OrderConfidenceSet(problem, lattice, lattice.min_cost + critical_value, alpha_spent, tuple(notes))
    return IndependenceResult(orders, pvalue, order, worst_node)


def _tabulate_steps(orders: OrderConfidenceSet) -> Mask:
    """The steps of `orders`, in the layout of a `BY_NODE` table."""
    variable_count = orders.problem.variable_count
    mask = np.zeros((variable_count, orders.problem.data.replicates, 1 << (variable_count - 1)), bool)
    for node in range(variable_count):
        for steps in orders.lattice.iterate_steps(node, orders.limit):
            mask[node, steps.replicate, remove_bit(encode_sets(steps.predecessors), node)] = True
    return mask


class _StepTester:
    """Tests the steps one layer at a time, from only those sets that can come first within `limit`.

    `costs` is a `BY_NODE` table. A permitted step that was not tested costs 0, which is a lower bound.
    """

    def __init__(self, problem: Problem, permitted: Mask, limit: float) -> None:
        variable_count, replicate_count = problem.variable_count, problem.data.replicates
        self.costs = np.where(permitted, 0.0, np.inf)
        self.exceeds_budget = np.zeros(replicate_count, bool)
        self.notes: list[str] = []
        self._work = np.zeros(replicate_count)
        self._groups = self._group_nodes(problem)

        nodes, prefix_cost = np.arange(variable_count), np.full((replicate_count, 1 << variable_count), np.inf)
        prefix_cost[:, 0] = 0.0
        set_sizes = np.bitwise_count(np.arange(1 << variable_count))
        for depth in track_progress(range(variable_count), "Testing orders", variable_count):
            (masks,) = (set_sizes == depth).nonzero()
            replicate, index = ((prefix_cost[:, masks] <= limit) & ~self.exceeds_budget[:, None]).nonzero()
            masks, placed = masks[index], decode_sets(masks[index], variable_count)
            table_index = nodes, replicate[:, None], remove_bit(masks[:, None], nodes)
            requested = permitted[table_index] & ~placed
            cost = self._compute_step_costs(replicate, placed, requested, depth)
            state, node = requested.nonzero()
            self.costs[node, replicate[state], remove_bit(masks[state], node)] = cost[state, node]
            total = prefix_cost[replicate[state], masks[state]] + cost[state, node]
            np.minimum.at(prefix_cost, (replicate[state], masks[state] | (1 << node)), total)

    def _compute_step_costs(self, replicate: Ints, placed: Mask, requested: Mask, depth: int) -> Floats:
        """`(state, node)`, for states that have each placed `depth` variables."""
        cost = np.zeros(placed.shape)
        if not depth:
            return cost
        for nodes, sample in self._groups:
            test_counts = (requested & nodes).sum(axis=1)
            np.add.at(self._work, replicate, np.where(test_counts > 0, depth + test_counts, 0) * sample.values.shape[2])
        self.exceeds_budget |= self._work > _MAX_WORK
        for nodes, sample in self._groups:
            tested = requested & nodes & ~self.exceeds_budget[replicate, None]
            response_counts = tested.sum(axis=1)
            for response_count in np.unique(response_counts[response_counts > 0]):
                (group,) = (response_counts == response_count).nonzero()
                for span in split_into_slices(len(group), _REGRESSIONS_PER_CALL):
                    states = group[span]
                    regressors = placed[states].nonzero()[1].reshape(len(states), depth)
                    responses = tested[states].nonzero()[1].reshape(len(states), response_count)
                    scores = compute_independence_scores(sample, replicate[states], regressors, responses)
                    cost[states[:, None], responses] = scores
        return cost

    def _group_nodes(self, problem: Problem) -> list[tuple[Mask, StandardizedSample]]:
        """Each set of variables that follow their own mechanisms in the same regimes, with its sample."""
        own_regimes, variable_count = ~problem.data.targeted.T, problem.variable_count
        subsample = problem.subsample
        node_groups = list(group_equal_rows(own_regimes))
        max_rows = max(_TARGET_WORK // (len(node_groups) * variable_count << variable_count), _MIN_SAMPLE_SIZE)
        groups, untested, sample_size = [], [], 0
        for nodes in node_groups:
            regimes = own_regimes[nodes[0]]
            sample = _prepare_sample(problem, subsample.select(regimes[subsample.codes]), max_rows)
            if sample is None:
                untested += [problem.data.variables[node] for node in nodes]
                continue
            groups.append((np.isin(np.arange(variable_count), nodes), sample))
            if sample.values.shape[2] < problem.data.counts[regimes].sum():
                sample_size = max(sample_size, sample.values.shape[2])
        if untested:
            self.notes.append(f"Too few rows to test the independence of the noise in: {format_names(untested)}.")
        if sample_size:
            self.notes.append(f"The order test of independent noise used a sample of {sample_size:,} rows.")
        return groups


def _prepare_sample(problem: Problem, observations: Observations, max_rows: int) -> StandardizedSample | None:
    """Thin the observations to about `max_rows`, and partial out the covariates. None if they are too few."""
    values, covariates = observations.values, observations.covariates
    row_count, min_rows = values.shape[2], _MIN_ROWS_PER_VARIABLE * problem.variable_count
    if row_count < min_rows:
        return None
    if not problem.data.has_covariates:
        if row_count > max_rows:
            values = np.stack([replicate[:, draw_systematic_sample(replicate, max_rows)] for replicate in values])
        return StandardizedSample.from_values(values, None)
    terms = np.vstack((np.ones(row_count), covariates.expandable_columns, covariates.fixed_columns))
    if (codes := covariates.absorbed) is None:
        indices = draw_systematic_sample(values[0], max_rows)
    else:
        # Whole fixed-effect levels are kept, as observations are compared only within a level.
        (indices,) = (codes % min(-(-row_count // max_rows), codes.max() + 1) == 0).nonzero()
        codes = np.unique(codes[indices], return_inverse=True)[1]
    basis = OrthonormalBasis.from_terms(terms[None, :, indices], codes)
    sample = StandardizedSample.from_values(values[:, :, indices], basis)
    return sample if sample.df >= min_rows else None
