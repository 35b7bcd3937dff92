"""Build the cheaper representation of a lattice, or raise `SearchBudgetError` before starting."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.search.dense import DIFFERENCE, MAX_DENSE_BYTES, CostTable, DenseLattice, estimate_dense_bytes
from pplci.search.lattice import Lattice, LimitFunction
from pplci.search.pruned import MAX_STORED_STEPS, PrunedLattice, StepCosts
from pplci.search_limits import SearchBudgetError, SearchLimits

MAX_SEARCH_VARIABLES = 200
"""For an exact search under any `SearchLimits`."""
_ALWAYS_DENSE_BYTES = 1_000_000
"""For each replicate. A dense lattice this small is searched faster than it can be pruned."""
_DENSE_BYTES_PER_PRUNED_STATE = 6_000
"""One pruned state takes about as long as this much of a dense lattice."""

# `SearchLimits.QUICK`. Each of these takes about three seconds.
_MAX_QUICK_DENSE_BYTES = 220_000_000
"""That is 21 variables if each needs its own table, and otherwise 23."""
_MAX_CONSTRAINED_WORK = 200_000_000
"""States times variables squared, if the order constraints leave so few states that all can be visited."""
_MAX_PRUNING_WORK = {False: 150_000_000, True: 15_000_000}
"""The same if the number of pruned states depends on the data. The key is `by_node`."""


class SearchCosts(StepCosts, Protocol):
    """Step costs in both forms: on demand for a pruned lattice, and as a table for a dense one."""

    @property
    def replicates(self) -> int:
        """The number of datasets that are searched together."""

    @property
    def by_node(self) -> bool:
        """Whether the table needs an array for each node."""

    @property
    def has_tight_bounds(self) -> bool:
        """Whether the bounds of `compute_step_costs` are tight enough to prune with."""

    def build_table(self) -> CostTable:
        """The cost of every step."""


@dataclass(frozen=True)
class ZeroCosts:
    """Every order costs 0, so that the lattice has all that the order constraints permit."""

    variable_count: int
    replicates: int
    by_node = False
    has_tight_bounds = False

    def build_table(self) -> CostTable:
        return CostTable(DIFFERENCE, np.zeros((1, self.replicates, 1 << self.variable_count)), np.ones(self.replicates))

    def compute_step_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> tuple[Floats, Floats]:
        return np.zeros(predecessors.shape), np.zeros(predecessors.shape)


def build_lattice(
    costs: SearchCosts,
    precedes: Mask,
    limit_function: LimitFunction = lambda min_cost: min_cost,
    limits: SearchLimits = SearchLimits.FULL,
) -> Lattice:
    """A lattice with at least the orders that cost up to `limit_function(best cost)`.

    `precedes[a, b]` requires that a comes before b. Raises `SearchBudgetError` if the lattice would exceed `limits`.
    """
    variable_count = len(precedes)
    if variable_count > MAX_SEARCH_VARIABLES:
        raise SearchBudgetError(
            f"An exact search is limited to {MAX_SEARCH_VARIABLES} variables, and there are {variable_count}."
        )

    def build_pruned(max_states: int) -> Lattice:
        return PrunedLattice(costs, precedes, costs.replicates, limit_function, max_states)

    dense_bytes = estimate_dense_bytes(variable_count, costs.replicates, costs.by_node)
    is_prunable = costs.has_tight_bounds or precedes.any()
    if limits is SearchLimits.QUICK and not is_dense_search_quick(variable_count, costs.by_node):
        if not is_prunable:
            raise SearchBudgetError(f"Searching all orders of {variable_count} variables would take too long.")
        if has_few_states(precedes):
            return build_pruned(MAX_STORED_STEPS)
        return build_pruned(get_quick_state_limit(variable_count, costs.by_node) * costs.replicates)
    if dense_bytes > MAX_DENSE_BYTES:
        if not is_prunable:
            raise SearchBudgetError(
                f"Searching all orders of {variable_count} variables would take {dense_bytes / 1e9:.3g} GB, past the "
                f"budget of {MAX_DENSE_BYTES / 1e9:g} GB."
            )
        return build_pruned(MAX_STORED_STEPS)
    if is_prunable and dense_bytes > _ALWAYS_DENSE_BYTES * costs.replicates:
        # Try pruning for about the time that the dense search would take.
        with suppress(SearchBudgetError):
            return build_pruned(dense_bytes // _DENSE_BYTES_PER_PRUNED_STATE)
    return DenseLattice(costs.build_table(), precedes)


def is_dense_search_quick(variable_count: int, by_node: bool) -> bool:
    """Whether a dense lattice is within `SearchLimits.QUICK`."""
    return estimate_dense_bytes(variable_count, 1, by_node) <= _MAX_QUICK_DENSE_BYTES


def has_few_states(precedes: Mask) -> bool:
    """Whether the order constraints alone keep a pruned search within `SearchLimits.QUICK`."""
    max_states = _MAX_CONSTRAINED_WORK // len(precedes) ** 2
    return enumerate_prefix_sets(precedes, np.ones(len(precedes), bool), max_states) is not None


def get_quick_state_limit(variable_count: int, by_node: bool) -> int:
    """For each replicate: the number of states that a pruned search may reach under `SearchLimits.QUICK`."""
    return _MAX_PRUNING_WORK[by_node] // variable_count**2


def enumerate_prefix_sets(precedes: Mask, variables: Mask, max_count: int) -> Mask | None:
    """`(set, variable)`: the subsets of `variables` that can start an order, or None if there are over `max_count`.

    These are the order ideals of `precedes`, which must be transitive. Consecutive sets differ in few variables, as in
    binary counting.
    """
    prerequisites = precedes.T & variables
    depth = prerequisites.sum(axis=1)
    # Variables of one depth are unordered, so each subset of them gives another set.
    if 2 ** int(np.bincount(depth[variables]).max(initial=0)) > max_count:
        return None
    sets = np.zeros((1, len(variables)), bool)
    for variable in np.flatnonzero(variables)[depth[variables].argsort(kind="stable")]:
        extended = sets[sets[:, prerequisites[variable]].all(axis=1)]
        if len(sets) + len(extended) > max_count:
            return None
        extended[:, variable] = True
        sets = np.concatenate((sets, extended))
    return sets
