"""Gaussian node costs for the search over causal orders, and their cache on a `Problem`."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.regime import find_mechanism_regimes
from pplci.data.statistics import SufficientStatistics, reduce_to_error_contrasts
from pplci.errors import DataError
from pplci.graph.matrices import sort_topologically
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.numerics.r_factor_regression import (
    ABSENT,
    fill_subset_tables,
    orthogonalize_columns,
    regress_on_adjustment_sets,
)
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.progress import track_progress
from pplci.search.builder import build_lattice
from pplci.search.dense import BY_NODE, DIFFERENCE, RATIO, CostTable, DenseLattice
from pplci.search.lattice import Lattice, LimitFunction
from pplci.search_limits import SearchLimits

_SETS_PER_TASK = 1 << 17
"""Less work than this is not worth a thread."""
_STATES_PER_TASK = 4096
_MIN_RSS = 1e-300
"""Keeps the reciprocal of an exact fit finite."""
_MIN_SHARED_MINOR_VARIABLES = 10
"""With fewer, a table for each node takes no longer than the test of the rank."""
_MIN_MINOR_RATIO = 1e-16
"""A column whose residual has less of its squared norm makes the minors too nearly singular to share."""
_MAX_LOG_MINOR = 700
"""The exponential overflows just past 709."""
_MAX_LOG_BOUND = 600
"""Lets bounds be multiplied and added without overflow."""
_BOUND_SLACK = 1e-5
"""Relative. It keeps a bound below the true cost despite rounding error in ill-conditioned data."""


def fill_log_minors(table: Floats, factors: Floats) -> None:
    """Fill `table`, `(factor, set)`, with the log determinant of every subset's scatter matrix."""
    variables = np.arange(factors.shape[1] - 1)
    batches = split_into_slices(table.shape[1], _SETS_PER_TASK)
    tasks = map_in_threads(lambda batch: fill_subset_tables(table, factors, variables, ABSENT, batch), batches)
    list(track_progress(tasks, "Scoring sets", len(batches)))


@dataclass
class _SearchCache:
    lattice: Lattice | None = None
    best_graph: Mask | None = None


class GaussianCosts:
    """The cost of placing a node after a set: from its residual sum of squares or, if `dual`, the reciprocal.

    This implements `pplci.search.builder.SearchCosts`, and caches the lattice that it has searched.
    """

    def __init__(
        self, likelihood: GaussianLikelihood, dual: bool = False, search_limits: SearchLimits = SearchLimits.FULL
    ) -> None:
        self.likelihood = likelihood
        self.replicates = likelihood.replicate_count
        self.deviance_scale = likelihood.deviance_scale._replace(is_pooled=dual or likelihood.equal_variances)
        self._is_dual = dual
        self._search_limits = search_limits
        # The dual costs ignore forbidden edges, which makes them a lower bound.
        self._forbidden = np.zeros_like(likelihood.knowledge.forbidden) if dual else likelihood.knowledge.forbidden
        self._cache = _SearchCache()

    def replace_search_limits(self, search_limits: SearchLimits) -> GaussianCosts:
        """Return a view that shares the results of every search."""
        view = copy.copy(self)
        view._search_limits = search_limits
        return view

    def search_lattice(self, get_limit: LimitFunction = lambda best: best) -> Lattice:
        """Return at least the orders that cost up to `get_limit(best cost)`. A dense lattice has all, and is reused."""
        if not isinstance(self._cache.lattice, DenseLattice):
            precedes = self.likelihood.knowledge.precedes
            self._cache.lattice = build_lattice(self, precedes, get_limit, self._search_limits)
        return self._cache.lattice

    def find_min_cost(self) -> Floats:
        """`(replicate,)`: the cost of the best permitted graph."""
        if self.likelihood.knowledge.has_one_graph:
            return self.likelihood.compute_total_cost(self.likelihood.maximal_fits)
        return self.search_lattice().min_cost

    @property
    def best_graph(self) -> Mask:
        """`(replicate or 1, from, to)`: the edges of the maximal graph of the best order."""
        knowledge, cache = self.likelihood.knowledge, self._cache
        if knowledge.has_one_graph:
            return knowledge.allowed[None]
        if cache.best_graph is None:
            if self.likelihood.interchangeable.all() and self.has_common_observations:  # All orders tie.
                cache.best_graph = knowledge.build_maximal_dags(sort_topologically(knowledge.precedes))[None]
            else:
                lattice = cache.lattice or self.search_lattice()
                cache.best_graph = knowledge.build_maximal_dags(lattice.find_best_order())
        return cache.best_graph

    @cached_property
    def _sequential_rss(self) -> Floats:
        """`(replicate, column)`: each column's residual sum of squares on those before it. Requires a single group."""
        columns = np.arange(self.likelihood.variable_count + 1)
        return orthogonalize_columns(self.likelihood.factors, np.arange(self.replicates), columns).rss

    @cached_property
    def has_common_observations(self) -> bool:
        """Whether all nodes have the same observations, and those have full rank."""
        likelihood = self.likelihood
        has_one_factor = likelihood.group_count == 1 and len(likelihood.node) == likelihood.variable_count
        return has_one_factor and bool(self._sequential_rss[:, 1:].all())

    @property
    def by_node(self) -> bool:
        """Whether `build_table` needs an array for each node."""
        return not self.has_common_observations or bool(self._forbidden.any())

    @property
    def has_tight_bounds(self) -> bool:
        """Whether the geometric mean bounds the later steps, which is tight enough for pruning."""
        return self.has_common_observations and self.deviance_scale.is_pooled

    def _compute_cost(self, rss: Floats, counts: Ints | Floats) -> Floats:
        return 1 / np.maximum(rss, _MIN_RSS) if self._is_dual else self.likelihood.compute_cost(rss, counts)

    def build_table(self) -> CostTable:
        """Compute the cost of every step, for a dense lattice."""
        return self._build_node_table() if self.by_node else self._build_minor_table()

    def _build_node_table(self) -> CostTable:
        likelihood = self.likelihood
        replicates, variables = np.arange(self.replicates), np.arange(likelihood.variable_count)
        set_count = 1 << (likelihood.variable_count - 1)
        values = np.zeros((likelihood.variable_count, self.replicates, set_count))

        is_unrestricted = ~(self._forbidden & (variables != variables[:, None])).any(axis=0)
        minors = self._compute_shared_minors(is_unrestricted[likelihood.node])

        def fill_node(node: int) -> None:
            regressors = np.where(self._forbidden[:, node], ABSENT, variables)[variables != node]
            rss = np.empty((self.replicates, set_count))
            for mechanism in np.flatnonzero(likelihood.node == node).tolist():
                if (shared := minors.get(likelihood.group[mechanism])) is not None and is_unrestricted[node]:
                    # The axes are the replicate, the higher bits, the node's bit and the lower bits.
                    by_bit = shared.reshape(self.replicates, -1, 2, 1 << node)
                    values[node] += (by_bit[:, :, 1] - by_bit[:, :, 0]).reshape(rss.shape)
                    continue
                factors = likelihood.factors[likelihood.get_factor_index(replicates, mechanism)]
                fill_subset_tables(rss, factors, regressors, node, slice(0, set_count))
                values[node] += self._compute_cost(rss, likelihood.counts[mechanism])

        map_tasks = map_in_threads if values.size > _SETS_PER_TASK else map
        list(track_progress(map_tasks(fill_node, range(len(variables))), "Scoring sets", len(variables)))
        return CostTable(BY_NODE, values, np.ones(self.replicates))

    def _compute_shared_minors(self, is_eligible: Mask) -> dict[int, Floats]:
        """By group, `(replicate, set)`: a table whose differences are the costs of all the group's mechanisms.

        It costs as much as two mechanisms' own tables. `is_eligible`, `(mechanism,)`, marks those that could use it.
        """
        likelihood, tables = self.likelihood, dict[int, Floats]()
        if self.deviance_scale.is_pooled or likelihood.variable_count < _MIN_SHARED_MINOR_VARIABLES:
            return tables
        replicates, columns = np.arange(self.replicates), np.arange(likelihood.variable_count + 1)
        for group in np.flatnonzero(np.bincount(likelihood.group[is_eligible]) > 2).tolist():
            mechanism = int(np.argmax(likelihood.group == group))
            factors, count = (
                likelihood.factors[likelihood.get_factor_index(replicates, mechanism)],
                likelihood.counts[mechanism],
            )
            if count >= 1 and orthogonalize_columns(factors, replicates, columns, _MIN_MINOR_RATIO).rss[:, 1:].all():
                tables[group] = np.empty((self.replicates, 1 << likelihood.variable_count))
                fill_log_minors(tables[group], factors / np.sqrt(count))
                tables[group] *= count
        return tables

    def _build_minor_table(self) -> CostTable:
        """A residual sum of squares is a ratio of two principal minors, so one table serves all nodes."""
        if not self.deviance_scale.is_pooled:
            observation_count = self.likelihood.counts[0]
            values = self._compute_log_minors(np.full(1, observation_count))
            values *= observation_count
            return CostTable(DIFFERENCE, values, np.ones(self.replicates))

        # Dividing by the geometric mean keeps products of many residual sums of squares within range.
        mean_rss = np.exp(np.log(self._sequential_rss[:, 1:]).mean(axis=1))
        values = self._compute_log_minors(mean_rss)
        if self._is_dual:
            np.negative(values, out=values)
        if not -_MAX_LOG_MINOR < values.min() <= values.max() < _MAX_LOG_MINOR:
            raise DataError("The columns' scales differ too much for equal variances. Use variances='unequal'.")
        return CostTable(RATIO, np.exp(values, out=values), 1 / mean_rss if self._is_dual else mean_rss)

    def _compute_log_minors(self, divisor: Floats) -> Floats:
        """`(1, replicate, set)`: of the scatter matrix over `divisor`, which is `(replicate,)` or `(1,)`."""
        values = np.empty((1, self.replicates, 1 << self.likelihood.variable_count))
        fill_log_minors(values[0], self.likelihood.factors / np.sqrt(divisor)[:, None, None])
        return values

    def compute_step_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> tuple[Floats, Floats]:
        """For a pruned lattice: each step's cost, and a lower bound on all later steps, both `(state, node)`."""
        batches = split_into_slices(len(replicate), _STATES_PER_TASK)
        if len(batches) == 1:
            return self._compute_step_costs(replicate, predecessors, allowed)
        cost, bound = np.empty(predecessors.shape), np.empty(predecessors.shape)

        def fill_batch(batch: slice) -> None:
            cost[batch], bound[batch] = self._compute_step_costs(replicate[batch], predecessors[batch], allowed[batch])

        list(map_in_threads(fill_batch, batches))
        return cost, bound

    def _compute_step_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> tuple[Floats, Floats]:
        factors = self.likelihood.factors
        if self.has_tight_bounds and not self.by_node:
            # One elimination gives both the costs and the bound.
            nodes = np.flatnonzero(allowed.any(axis=0))
            fit = regress_on_adjustment_sets(factors, replicate, predecessors, ABSENT, nodes)
            rss = np.ones(predecessors.shape)
            rss[:, nodes] = fit.rss
            cost = self._compute_cost(rss, self.likelihood.counts)
            return cost, self._compute_geometric_bound(replicate, predecessors, fit.log_determinant, rss)

        cost = self._sum_mechanism_costs(replicate, predecessors, allowed)
        if self.has_tight_bounds:
            nodes = np.arange(self.likelihood.variable_count)
            fit = regress_on_adjustment_sets(factors, replicate, predecessors, ABSENT, nodes)
            return cost, self._compute_geometric_bound(replicate, predecessors, fit.log_determinant, fit.rss)
        min_remaining = np.where(predecessors, 0.0, self._min_node_costs[replicate])
        return cost, min_remaining.sum(axis=1, keepdims=True) - min_remaining

    @cached_property
    def _mechanism_batches(self) -> list[Ints]:
        """Mechanisms that one elimination serves, because they share observations and forbidden parents."""
        batches: dict[tuple[int, bytes], list[int]] = {}
        for mechanism, node in enumerate(self.likelihood.node):
            key = (self.likelihood.group[mechanism], self._forbidden[:, node].tobytes())
            batches.setdefault(key, []).append(mechanism)
        return [np.array(batch) for batch in batches.values()]

    def _sum_mechanism_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> Floats:
        """`(state, node)`: the total over each node's mechanisms, on their own observations and permitted parents."""
        likelihood = self.likelihood
        is_needed = np.asarray(allowed.any(axis=0))[likelihood.node]
        cost = np.zeros(predecessors.shape)
        for batch in self._mechanism_batches:
            mechanisms = batch[is_needed[batch]]
            if not mechanisms.size:
                continue
            nodes = likelihood.node[mechanisms]
            states = np.flatnonzero(allowed[:, nodes].any(axis=1))
            parents = predecessors[states] & ~self._forbidden[:, nodes[0]]
            factor_index = likelihood.get_factor_index(replicate[states], mechanisms[0])
            fit = regress_on_adjustment_sets(likelihood.factors, factor_index, parents, ABSENT, nodes)
            cost[states[:, None], nodes] += self._compute_cost(fit.rss, likelihood.counts[mechanisms])
        return cost

    @cached_property
    def _min_node_costs(self) -> Floats:
        """`(replicate, node)`: the cost with all allowed parents. A dual cost is bounded only by 0."""
        likelihood = self.likelihood
        if self._is_dual:
            return np.zeros((self.replicates, likelihood.variable_count))
        mechanism_costs = likelihood.compute_cost(likelihood.maximal_fits.rss, likelihood.counts)
        return mechanism_costs @ (likelihood.node[:, None] == np.arange(likelihood.variable_count))

    def _compute_geometric_bound(
        self, replicate: Ints, predecessors: Mask, log_determinant: Floats, rss: Floats
    ) -> Floats:
        """`(state, node)`: a lower bound on the later steps, from the set's `log_determinant` and the node's `rss`.

        The later residual sums of squares have the same product in any order, and a mean is at least a geometric mean.
        """
        remaining_count = self.likelihood.variable_count - 1 - predecessors.sum(axis=1, keepdims=True)
        full_log_determinant = np.log(np.where(self._sequential_rss > 0, self._sequential_rss, 1.0)).sum(axis=1)
        log_product = full_log_determinant[replicate, None] - log_determinant - np.log(np.where(rss > 0, rss, 1.0))
        log_mean = log_product / np.maximum(remaining_count, 1)
        if self._is_dual:
            log_mean = -log_mean
        return remaining_count * np.exp(np.minimum(log_mean, _MAX_LOG_BOUND)) * (1 - _BOUND_SLACK)


def get_gaussian_costs(problem: Problem, regimes: Mask | None = None) -> GaussianCosts:
    """Return the costs on these `regimes`, by default all. They are cached for every method and diagnostic."""
    mask = [True] * len(problem.data.regimes) if regimes is None else regimes.tolist()
    return problem.memoize(_build_regime_costs, tuple(mask), False, problem.search_limits)


def get_error_contrast_costs(problem: Problem, regimes: Mask) -> GaussianCosts:
    """Return `get_gaussian_costs` after `reduce_to_error_contrasts`, as the test against the saturated model needs."""
    mask = tuple(regimes.tolist())
    return problem.memoize(_build_regime_costs, mask, problem.data.has_covariates, problem.search_limits)


def _build_regime_costs(problem: Problem, mask: tuple[bool, ...], reduce: bool, limits: SearchLimits) -> GaussianCosts:
    if limits is not SearchLimits.FULL:
        return problem.memoize(_build_regime_costs, mask, reduce, SearchLimits.FULL).replace_search_limits(limits)
    regimes = np.array(mask)
    mechanisms = find_mechanism_regimes(problem.data.hard[regimes], problem.data.soft[regimes])
    summary = problem.summary.select_regimes(regimes)
    if reduce:
        summary = reduce_to_error_contrasts(summary)
    return GaussianCosts(GaussianLikelihood(summary, mechanisms, problem.knowledge, problem.equal_variances))


def build_resample_costs(problem: Problem, summary: SufficientStatistics) -> GaussianCosts:
    """Return the costs of a split or a bootstrap resample of the observations, which has the problem's regimes."""
    summary = problem.apply_intercept_option(summary)
    likelihood = GaussianLikelihood(summary, problem.mechanisms, problem.knowledge, problem.equal_variances)
    return GaussianCosts(likelihood, search_limits=problem.search_limits)
