"""The interface of a subset lattice, whether it is stored densely or pruned.

A *state* is a set of variables that come first in an order, in one replicate of the problem.
A *step* places one more variable. An order is a chain of steps, and costs their sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask

_TIE_MARGIN = 1e-11
"""Relative. Well above the rounding in a sum of step costs, and far below any statistical difference."""
_MAX_LIMIT = 1e300
"""Limits stay finite, so that they always exclude the forbidden steps, which cost infinity."""

LimitFunction = Callable[[Floats], Floats]
"""From each replicate's best cost to the maximum cost of an order of interest."""


class Steps(NamedTuple):
    """Placements of one variable, with one entry for each set of predecessors."""

    replicate: Ints
    """`(step,)`."""
    predecessors: Mask
    """`(step, variable)`."""
    cost: Floats
    """`(step,)`: the cost of this step alone."""
    total: Floats
    """`(step,)`: the cost of the best order that takes this step."""
    next_state: Ints
    """`(step,)`: the state that the step leads to."""

    def select(self, indices: Ints | Mask | slice) -> Steps:
        return Steps._make(field[indices] for field in self)


class Transitions(NamedTuple):
    """The step for each combination of a state and a node."""

    cost: Floats
    """`(state, node)`: infinity for a step that is not allowed."""
    next_state: Ints
    """`(state, node)`: the state that an allowed step leads to."""


def add_tie_margin(limit: Floats, margin: float = _TIE_MARGIN) -> Floats:
    """Increase `limit` by the relative `margin`, so that orders which tie up to rounding are all kept."""
    return np.minimum(limit * (1 + margin * np.sign(limit)), _MAX_LIMIT)


class Lattice(ABC):
    """A state is an integer id, which each subclass assigns in its own way. A `limit` is `(replicate,)`."""

    variable_count: int
    roots: Ints
    """`(replicate,)`: the empty state."""
    prefix_cost: Floats
    """`(state,)`: the minimum cost of ordering the state's variables first."""
    suffix_cost: Floats
    """`(state,)`: the minimum cost of ordering the rest after them."""

    @abstractmethod
    def get_replicates(self, states: Ints) -> Ints:
        """`(state,)`: the replicate that each state belongs to."""

    @abstractmethod
    def get_prefix_sets(self, states: Ints) -> Mask:
        """`(state, variable)`: the variables in each state."""

    @abstractmethod
    def get_transitions(self, states: Ints, nodes: Ints) -> Transitions:
        """Place each of `nodes` next after each of `states`."""

    @abstractmethod
    def iterate_candidate_states(self, node: int, limit: Floats) -> Iterator[Ints]:
        """In chunks, all states within the limit from which `node` may be placed, and perhaps others."""

    @property
    def min_cost(self) -> Floats:
        """`(replicate,)`: the cost of the best order."""
        return self.suffix_cost[self.roots]

    def find_best_order(self, preferred: Ints | None = None, slack: Floats | float = 0.0) -> Ints:
        """`(replicate, position)`: the variables in the best order.

        Steps within `slack` of the best one tie with it, and the earliest in the `preferred` order is then taken.
        """
        states = self.roots
        nodes = np.arange(self.variable_count)
        replicates = np.arange(len(states))
        order = np.empty((len(states), self.variable_count), np.int64)
        rank = nodes if preferred is None else preferred.argsort(axis=1)
        for position in range(self.variable_count):
            cost, next_states = self.get_transitions(states, nodes)
            total = cost + self.suffix_cost[next_states]
            is_worse = total > (total.min(axis=1) + slack)[:, None]
            order[:, position] = np.where(is_worse, self.variable_count, rank).argmin(axis=1)
            states = next_states[replicates, order[:, position]]
        return order

    def get_node_transitions(self, states: Ints, node: int) -> tuple[Floats, Ints]:
        """`get_transitions` for one node: the costs and the next states, both `(state,)`."""
        cost, next_states = self.get_transitions(states, np.array([node]))
        return cost[:, 0], next_states[:, 0]

    def iterate_steps(self, node: int, limit: Floats) -> Iterator[Steps]:
        """In chunks, every placement of `node` in an order that costs at most its replicate's `limit`."""
        limit = add_tie_margin(limit)
        for states in self.iterate_candidate_states(node, limit):
            cost, next_states = self.get_node_transitions(states, node)
            total = self.prefix_cost[states] + cost + self.suffix_cost[next_states]
            replicate = self.get_replicates(states)
            (kept,) = (total <= limit[replicate]).nonzero()
            if kept.size:
                yield Steps(
                    replicate[kept], self.get_prefix_sets(states[kept]), cost[kept], total[kept], next_states[kept]
                )
