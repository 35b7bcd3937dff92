"""The lattice of only those subsets that the order constraints allow and a lower bound cannot exclude.

It is built one *layer* at a time: the states with no variable placed, then with one, and so on.
State ids are assigned in order of creation.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.progress import track_progress
from pplci.search.lattice import Lattice, LimitFunction, Transitions, add_tie_margin
from pplci.search_limits import SearchBudgetError

MAX_STORED_STEPS = 40_000_000
"""The maximum number of states times variables."""
_PRUNING_MARGIN = 1e-6
"""Relative. It covers rounding in ill-conditioned data, where two computations of one cost differ."""
_STATES_PER_CHUNK = 1 << 15
"""Bounds the memory that the regressions on one chunk of candidates take."""


class StepCosts(Protocol):
    """Costs that are computed only for the states that a search reaches."""

    def compute_step_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> tuple[Floats, Floats]:
        """Each step's cost, and a lower bound on the cost of all later steps.

        Both are `(state, node)`, as are `predecessors` and `allowed`. Only the allowed entries are read.
        """


def find_distinct_rows(replicate: Ints, sets: Mask) -> tuple[Ints, Ints]:
    """Group the rows that have the same replicate and the same set, `(row, variable)`.

    Return each group's first row, sorted by replicate and then by the set as a binary number, and each row's group.
    """
    # With the most significant byte first, byte strings sort as the numbers do.
    replicate_bytes = replicate.astype(">u4")[:, None].view(np.uint8)
    octets = np.hstack((replicate_bytes, np.packbits(sets[:, ::-1], axis=1)))
    keys = np.ascontiguousarray(octets).view(f"V{octets.shape[1]}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first, inverse


class _States(NamedTuple):
    """Some states, and the steps out of them."""

    replicate: Ints
    """`(state,)`."""
    placed: Mask
    """`(state, variable)`."""
    prefix_cost: Floats
    """`(state,)`."""
    cost: Floats
    """`(state, node)`: infinity for a step that is pruned or not allowed."""
    next_state: Ints
    """`(state, node)`."""


class PrunedLattice(Lattice):
    """Holds every order that costs at most `limit_function(best cost)`, which must be non-decreasing.

    Raises `SearchBudgetError` if that takes more than `max_states` states.
    """

    def __init__(
        self, costs: StepCosts, precedes: Mask, replicate_count: int, limit_function: LimitFunction, max_states: int
    ) -> None:
        self.variable_count = len(precedes)
        self.roots = np.arange(replicate_count)
        self._costs = costs
        self._max_states = min(max_states, MAX_STORED_STEPS // self.variable_count)
        # NumPy multiplies matrices of floats far faster than those of booleans.
        self._precedes = precedes.astype(np.float32) if precedes.any() else None

        # The best cost is not known yet. A greedy order's is no lower, so its limit keeps all that is needed.
        greedy_cost = self._compute_greedy_cost()
        limit = np.maximum(limit_function(greedy_cost), greedy_cost)
        layers = self._build_layers(add_tie_margin(limit, _PRUNING_MARGIN))
        self._states = _States._make(np.concatenate(field) for field in zip(*layers, strict=True))
        self.prefix_cost = self._states.prefix_cost
        self.suffix_cost = _compute_suffix_costs(layers)

    def _compute_allowed_costs(self, replicate: Ints, placed: Mask) -> tuple[Floats, Floats]:
        """`compute_step_costs`, with infinity for each step that is not allowed."""
        allowed = ~placed
        if self._precedes is not None:
            unplaced_predecessors = allowed.astype(np.float32) @ self._precedes
            allowed &= unplaced_predecessors == 0
        cost, bound = self._costs.compute_step_costs(replicate, placed, allowed)
        return np.where(allowed, cost, np.inf), np.where(allowed, bound, 0.0)

    def _compute_greedy_cost(self) -> Floats:
        """`(replicate,)`: the cost of the order that always takes the most promising step."""
        placed = np.zeros((len(self.roots), self.variable_count), bool)
        total = np.zeros(len(self.roots))
        for _ in range(self.variable_count):
            cost, bound = self._compute_allowed_costs(self.roots, placed)
            node = (cost + np.where(np.isfinite(bound), bound, 0.0)).argmin(axis=1)
            total += cost[self.roots, node]
            placed[self.roots, node] = True
        return total

    def _build_layers(self, limit: Floats) -> list[_States]:
        """Every layer, keeping only the steps that may lie on an order within the limit."""
        replicate = self.roots
        placed = np.zeros((len(replicate), self.variable_count), bool)
        prefix_cost = np.zeros(len(replicate))
        layers = []
        stored = 0
        for depth in track_progress(range(self.variable_count + 1), "Searching orders", self.variable_count + 1):
            cost, bound = self._compute_allowed_costs(replicate, placed)
            state, node = (prefix_cost[:, None] + cost + bound <= limit[replicate, None]).nonzero()

            # Steps that reach the same set lead to one state of the next layer.
            next_placed = placed[state]
            next_placed[np.arange(len(state)), node] = True
            first, inverse = find_distinct_rows(replicate[state], next_placed)
            stored += len(replicate)
            self._check_state_limit(
                stored, current=len(replicate), upcoming=len(first), unplaced=self.variable_count - depth
            )

            kept_cost = np.full(cost.shape, np.inf)
            kept_cost[state, node] = cost[state, node]
            next_state = np.zeros(cost.shape, np.int32)
            next_state[state, node] = stored + inverse
            layers.append(_States(replicate, placed, prefix_cost, kept_cost, next_state))

            next_prefix_cost = np.full(len(first), np.inf)
            np.minimum.at(next_prefix_cost, inverse, prefix_cost[state] + cost[state, node])
            replicate = replicate[state[first]]
            placed = next_placed[first]
            prefix_cost = next_prefix_cost
        return layers

    def _check_state_limit(self, stored: int, *, current: int, upcoming: int, unplaced: int) -> None:
        """`current` and `upcoming` are the state counts of this layer and the next."""
        expected = stored + upcoming
        if upcoming > 2 * current and unplaced > 2:
            # Layers that grow this fast keep growing. Extrapolate at half the rate, to fail before allocating them.
            expected += upcoming * upcoming // current // 2
        if expected > self._max_states:
            raise SearchBudgetError(
                f"Too many orders of these {self.variable_count} variables fit the data: the search would hold more "
                f"than {self._max_states:,} sets."
            )

    def get_replicates(self, states: Ints) -> Ints:
        return self._states.replicate[states]

    def get_prefix_sets(self, states: Ints) -> Mask:
        return self._states.placed[states]

    def get_transitions(self, states: Ints, nodes: Ints) -> Transitions:
        steps = (states[:, None], nodes)
        return Transitions(self._states.cost[steps], self._states.next_state[steps].astype(np.int64))

    def iterate_candidate_states(self, node: int, limit: Floats) -> Iterator[Ints]:
        (states,) = np.isfinite(self._states.cost[:, node]).nonzero()
        return (states[span] for span in split_into_slices(len(states), _STATES_PER_CHUNK))


def _compute_suffix_costs(layers: list[_States]) -> Floats:
    """`(state,)`: the minimum remaining cost, computed backwards from the complete orders of the last layer."""
    suffix_cost = np.zeros(sum(len(layer.replicate) for layer in layers))
    stop = len(suffix_cost) - len(layers[-1].replicate)
    for layer in reversed(layers[:-1]):
        start = stop - len(layer.replicate)
        suffix_cost[start:stop] = (layer.cost + suffix_cost[layer.next_state]).min(axis=1)
        stop = start
    return suffix_cost
