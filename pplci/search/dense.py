"""The lattice of all subsets.

A set is encoded as a bit mask, in which bit k stands for variable k. A state's id is its set's mask, with the
replicate in the higher bits.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.numerics.kernel import inline, kernel
from pplci.parallel import map_in_threads
from pplci.progress import track_progress
from pplci.search.lattice import Lattice, Transitions

BY_NODE, DIFFERENCE, RATIO = range(3)
MAX_DENSE_BYTES = 2_000_000_000
NEGLIGIBLE_LOG_WEIGHT = 40.0
"""A weight that is this many factors of e smaller than another is lost in rounding when they are added."""

_STATES_PER_SWEEP = 1 << 19
"""Ctrl-C is handled, and the progress bar is updated, between kernel calls of this size."""
_STATES_PER_CHUNK = 1 << 16
"""Bounds the memory that the regressions on one chunk of candidates take."""
_MIN_STATES_FOR_THREADS = 1 << 15

# Multiplying De Bruijn's number by a single bit leaves a different pattern in bits 27 to 31 for each of the
# 32 positions. So a table gives the position without a branch.
_DE_BRUIJN = 0x077CB531
_BIT_POSITION = np.argsort((((1 << np.arange(32)) * _DE_BRUIJN) >> 27) & 31)


class CostTable(NamedTuple):
    """The cost of placing node k after the set P, in replicate b. `kind` says how to read it.

    BY_NODE: `values[k, b, P without bit k]`.
    DIFFERENCE: `values[0, b, P + k] - values[0, b, P]`.
    RATIO: the quotient of those two, times `unit[b]`.
    """

    kind: int
    values: Floats
    """`(node or 1, replicate, set)`."""
    unit: Floats
    """`(replicate,)`."""


def estimate_dense_bytes(variable_count: int, replicate_count: int, by_node: bool) -> int:
    """The bytes that a dense lattice needs, with its table of costs."""
    state_count = replicate_count * 2**variable_count
    cost_count = variable_count * state_count // 2 if by_node else state_count
    return 8 * (cost_count + 2 * state_count)  # each state also has a prefix cost and a suffix cost


def encode_sets(sets: Mask) -> Ints:
    """From boolean `(..., variable)` sets to bit masks."""
    return sets @ (1 << np.arange(sets.shape[-1]))


def decode_sets(masks: Ints, variable_count: int) -> Mask:
    """`(set, variable)`: the lowest bits of each mask, for a `variable_count` of at most 32."""
    octets = masks.astype("<u4").reshape(-1, 1).view(np.uint8)
    return np.unpackbits(octets, axis=1, count=variable_count, bitorder="little").view(bool)


def remove_bit(masks: Ints, bit: Ints | int) -> Ints:
    """Remove `bit` and shift the higher bits down, as BY_NODE tables index sets."""
    return ((masks >> (bit + 1)) << bit) | (masks & ((1 << bit) - 1))


remove_bit_inline = cast(Callable[[int, int], int], inline(remove_bit))
"""The same for a single mask, within a kernel. After changing it, clear the cached kernels of dag_distribution.py."""


@inline
def _get_step_cost(kind: int, values: Floats, unit: Floats, replicate: int, predecessors: int, node: int) -> float:
    """Read a `CostTable`, given as its three fields."""
    if kind == BY_NODE:
        return values[node, replicate, remove_bit_inline(predecessors, node)]
    upper = values[0, replicate, predecessors | (1 << node)]
    lower = values[0, replicate, predecessors]
    return upper - lower if kind == DIFFERENCE else upper / lower * unit[replicate]


@kernel
def _fill_path_costs(
    minima: Floats, table: CostTable, prerequisites: Ints, forward: bool, sum_weights: bool, span: tuple[int, int]
) -> None:
    """Fill a span of `minima`, `(replicate, set)`: `prefix_cost` if `forward`, and otherwise `suffix_cost`.

    The span counts states from the sweep's own end of the lattice, so each state's neighbours on that side are
    filled before it. `prerequisites[k]` is the set that must precede node k.
    """
    kind, values, unit = table
    start, stop = span
    node_count = prerequisites.size
    full_mask = (1 << node_count) - 1
    path_costs = np.empty(node_count)
    for state_id in range(start, stop):
        replicate = state_id >> node_count
        # The nodes whose steps link this state to those already filled: placed if forward, else unplaced.
        linking = state_id & full_mask
        state = linking if forward else full_mask ^ linking
        minimum = math.inf if linking else 0.0
        count = 0
        while linking:
            bit = linking & -linking  # the lowest one
            linking ^= bit
            node = _BIT_POSITION[((bit * _DE_BRUIJN) >> 27) & 31]
            predecessors = state & ~bit
            if (prerequisites[node] & ~predecessors) == 0:
                step_cost = _get_step_cost(kind, values, unit, replicate, predecessors, node)
                path_costs[count] = minima[replicate, state ^ bit] + step_cost
                minimum = min(minimum, path_costs[count])
                count += 1
        if sum_weights and count > 1 and minimum < math.inf:
            relative_weight = 0.0
            for index in range(count):
                if path_costs[index] - minimum < NEGLIGIBLE_LOG_WEIGHT:
                    relative_weight += math.exp(minimum - path_costs[index])
            minimum -= math.log(relative_weight)
        minima[replicate, state] = minimum


@kernel
def _fill_transitions(
    costs: Floats, next_states: Ints, table: CostTable, prerequisites: Ints, states: Ints, nodes: Ints
) -> None:
    kind, values, unit = table
    for row in range(states.size):
        replicate = states[row] >> prerequisites.size
        predecessors = states[row] & ((1 << prerequisites.size) - 1)
        for column in range(nodes.size):
            node = nodes[column]
            next_states[row, column] = states[row] | (1 << node)
            if (predecessors >> node) & 1 or prerequisites[node] & ~predecessors:
                costs[row, column] = math.inf
            else:
                costs[row, column] = _get_step_cost(kind, values, unit, replicate, predecessors, node)


class DenseLattice(Lattice):
    """Holds every order in which a comes before b wherever `precedes[a, b]`.

    With `sum_weights`, costs are negative log weights, and `suffix_cost` and `prefix_cost` sum the weights of all
    orders instead of taking the best.
    """

    def __init__(self, table: CostTable, precedes: Mask, sum_weights: bool = False) -> None:
        self.variable_count = len(precedes)
        self.table = table
        self._prerequisites = encode_sets(precedes.T)
        replicate_count = table.values.shape[1]
        self.roots = np.arange(replicate_count) << self.variable_count
        suffix_cost, prefix_cost = np.empty((2, replicate_count, 1 << self.variable_count))
        self.suffix_cost, self.prefix_cost = suffix_cost.ravel(), prefix_cost.ravel()

        def fill_span(span: slice, forward: bool) -> None:
            minima = prefix_cost if forward else suffix_cost
            _fill_path_costs(minima, table, self._prerequisites, forward, sum_weights, (span.start, span.stop))

        # The two directions are independent, so they can run in parallel.
        map_function = map_in_threads if suffix_cost.size > _MIN_STATES_FOR_THREADS else map
        spans = split_into_slices(suffix_cost.size, _STATES_PER_SWEEP)
        for span in track_progress(spans, "Searching orders", len(spans)):
            list(map_function(partial(fill_span, span), (True, False)))

    def get_replicates(self, states: Ints) -> Ints:
        return states >> self.variable_count

    def get_prefix_sets(self, states: Ints) -> Mask:
        return decode_sets(states, self.variable_count)

    def get_transitions(self, states: Ints, nodes: Ints) -> Transitions:
        shape = (len(states), len(nodes))
        costs = np.empty(shape)
        next_states = np.empty(shape, np.int64)
        _fill_transitions(costs, next_states, self.table, self._prerequisites, states, nodes)
        return Transitions(costs, next_states)

    def iterate_candidate_states(self, node: int, limit: Floats) -> Iterator[Ints]:
        # The chunk size is a power of two, so a chunk is whole replicates or a part of one.
        spans = split_into_slices(self.suffix_cost.size, _STATES_PER_CHUNK)
        for span in track_progress(spans, "Testing adjustment sets", len(spans)):
            first_replicate = span.start >> self.variable_count
            last_replicate = (span.stop - 1) >> self.variable_count
            limits = limit[first_replicate : last_replicate + 1, None]
            best_through = (self.prefix_cost[span] + self.suffix_cost[span]).reshape(len(limits), -1)
            (plausible,) = (best_through <= limits).ravel().nonzero()
            states = plausible + span.start
            states = states[(states & (1 << node)) == 0]
            if states.size:
                yield states
