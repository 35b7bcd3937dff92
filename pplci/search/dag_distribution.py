"""Sum-product over DAGs: a DAG is an order and a parent set within each node's predecessors.

Tables hold costs, which are negative log weights. They are `(node, set)`, where a set is a bit mask without the
node's own bit. `costs[k, P]` is for P as k's parents, and `sums[k, P]` for all the parent sets within P together.
"""

import math

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.numerics.kernel import kernel
from pplci.parallel import map_in_threads
from pplci.progress import track_progress
from pplci.search.dense import (
    BY_NODE,
    NEGLIGIBLE_LOG_WEIGHT,
    CostTable,
    DenseLattice,
    decode_sets,
    remove_bit,
    remove_bit_inline,
)

_NEGLIGIBLE_PROBABILITY = 1e-18
"""A term this small is lost in rounding beside probabilities that sum to 1."""
_MIN_ENTRIES_FOR_THREADS = 1 << 17
_DRAWS_PER_TASK = 1000


@kernel
def _add_subsets(table: Floats) -> None:
    """Turn one node's `costs` into its `sums`, in place. Each pass adds in the sets that lack one more bit."""
    bit = 1
    while bit < table.size:
        for start in range(0, table.size, 2 * bit):
            for without_bit in range(start, start + bit):
                with_bit = without_bit + bit
                minimum = min(table[without_bit], table[with_bit])
                gap = abs(table[without_bit] - table[with_bit])
                table[with_bit] = minimum - math.log1p(math.exp(-gap)) if gap < NEGLIGIBLE_LOG_WEIGHT else minimum
        bit *= 2


@kernel
def _sample_parents(parents: Ints, costs: Floats, sums: Floats, predecessors: Ints, uniform: Floats) -> None:
    """For one node and each draw, sample a subset of the predecessors by inverting its distribution at `uniform`."""
    for draw in range(predecessors.size):
        subset = predecessors[draw]
        remaining = uniform[draw]
        while remaining >= 0.0:
            gap = costs[subset] - sums[predecessors[draw]]
            if gap < NEGLIGIBLE_LOG_WEIGHT:
                parents[draw] = subset
                remaining -= math.exp(-gap)
            if subset == 0:
                break
            subset = (subset - 1) & predecessors[draw]


@kernel
def _add_edges(edges: Floats, probabilities: Floats, sums: Floats, node: int) -> None:
    """Fill the column of `edges` that leads into `node`. `probabilities[P]`: exactly P precedes it.

    The parent sets within P that lack a variable are those within P minus that variable.
    """
    for predecessors in range(probabilities.size):
        if probabilities[predecessors] > _NEGLIGIBLE_PROBABILITY:
            for bit in range(edges.shape[0] - 1):
                if (predecessors >> bit) & 1:
                    parent = bit + 1 if bit >= node else bit
                    edge_probability = -math.expm1(sums[predecessors] - sums[predecessors ^ (1 << bit)])
                    edges[parent, node] += probabilities[predecessors] * edge_probability


@kernel
def _add_descendants(
    probabilities: Floats, mass: Floats, ternary: Ints, transitions: Floats, sums: Floats, cause: int
) -> None:
    """Fill `probabilities`, `(node,)`, with the probability that each node is the cause or its descendant.

    `mass` carries probability through pairs of a placed set and the cause's descendants in it. A pair is indexed
    in base 3, where a variable's digit is 0 if unplaced, 1 if placed and 2 if also a descendant. `ternary[P]`
    reads the mask P in base 3, and `transitions[k, P]` is the probability that k comes next after P.
    """
    node_count = probabilities.size
    mass[0] = 1.0
    for placed in range(ternary.size):
        descendants = placed
        while True:  # over every subset of the placed variables
            pair = ternary[placed] + ternary[descendants]
            if mass[pair] > _NEGLIGIBLE_PROBABILITY:
                for node in range(node_count):
                    predecessors = remove_bit_inline(placed, node)
                    if not (placed >> node) & 1 and transitions[node, predecessors] > 0.0:
                        flow = mass[pair] * transitions[node, predecessors]
                        # The probability that no parent is a descendant.
                        others = remove_bit_inline(placed ^ descendants, node)
                        unaffected = math.exp(sums[node, predecessors] - sums[node, others])
                        if node == cause:
                            unaffected = 0.0
                        mass[pair + ternary[1 << node]] += flow * unaffected
                        mass[pair + 2 * ternary[1 << node]] += flow * (1.0 - unaffected)
                        probabilities[node] += flow * (1.0 - unaffected)
            if descendants == 0:
                break
            descendants = (descendants - 1) & placed


class DagDistribution:
    """The distribution over DAGs whose cost is the sum of `parent_costs` and `step_costs`.

    Both are `(node, set)`: the first by the node's parents, and the second by its predecessors in the order.
    `precedes[a, b]` requires that a comes before b.
    """

    def __init__(self, parent_costs: Floats, step_costs: Floats | float, precedes: Mask) -> None:
        self._node_count = len(precedes)
        self._map = map_in_threads if parent_costs.size > _MIN_ENTRIES_FOR_THREADS else map
        self._costs = parent_costs
        self._sums = parent_costs.copy()
        list(track_progress(self._map(_add_subsets, self._sums), "Summing over parents", self._node_count))
        table = CostTable(BY_NODE, (self._sums + step_costs)[:, None], np.ones(1))
        self._lattice = DenseLattice(table, precedes, sum_weights=True)
        self.cost = float(self._lattice.min_cost[0])
        """The negative log of the total weight."""

    def _compute_step_probabilities(self, node: int, *, conditional: bool) -> Floats:
        """`(set,)`: the probability that exactly the set precedes `node`; if `conditional`, given it is a prefix."""
        lattice = self._lattice
        without_node = np.arange(1 << self._node_count).reshape(-1, 2, 1 << node)[:, 0].ravel()
        cost, next_states = lattice.get_node_transitions(without_node, node)
        from_step = cost + lattice.suffix_cost[next_states]
        # A set that cannot come first gives infinity minus infinity, which counts as probability 0.
        with np.errstate(invalid="ignore"):
            if conditional:
                log_probability = lattice.suffix_cost[without_node] - from_step
            else:
                log_probability = self.cost - lattice.prefix_cost[without_node] - from_step
        return np.nan_to_num(np.exp(log_probability))

    def compute_edge_probabilities(self) -> Floats:
        """`(from, to)`."""
        edges = np.zeros((self._node_count, self._node_count))

        def add_node_edges(node: int) -> None:
            _add_edges(edges, self._compute_step_probabilities(node, conditional=False), self._sums[node], node)

        list(self._map(add_node_edges, range(self._node_count)))
        return edges

    def compute_ancestor_probabilities(self, causes: list[int]) -> Floats:
        """`(cause, outcome)`. For d variables, it takes time and memory in proportion to 3^d."""
        node_count = self._node_count
        transitions = np.array([self._compute_step_probabilities(node, conditional=True) for node in range(node_count)])
        ternary = decode_sets(np.arange(1 << node_count), node_count) @ 3 ** np.arange(node_count)
        probabilities = np.zeros((len(causes), node_count))
        for row, cause in zip(probabilities, causes, strict=True):
            _add_descendants(row, np.zeros(3**node_count), ternary, transitions, self._sums, cause)
        return probabilities

    def draw(self, count: int, rng: np.random.Generator) -> Mask:
        """`(draw, from, to)`: the edges of independent DAGs."""
        parents = self._draw_parents(self._draw_predecessors(count, rng), rng)
        edges = np.zeros((count, self._node_count, self._node_count), bool)
        for node in range(self._node_count):
            edges[:, np.arange(self._node_count) != node, node] = decode_sets(parents[node], self._node_count - 1)
        return edges

    def _draw_predecessors(self, count: int, rng: np.random.Generator) -> Ints:
        """`(node, draw)`: the set before each node in independent orders."""
        draws = np.arange(count)
        states: Ints = np.zeros(count, np.int64)
        predecessors = np.empty((self._node_count, count), np.int64)
        for _ in range(self._node_count):
            cost, next_states = self._lattice.get_transitions(states, np.arange(self._node_count))
            # Gumbel noise makes each step the cheapest in proportion to its weight.
            node = (cost + self._lattice.suffix_cost[next_states] - rng.gumbel(size=cost.shape)).argmin(axis=1)
            predecessors[node, draws] = remove_bit(states, node)
            states = next_states[draws, node]
        return predecessors

    def _draw_parents(self, predecessors: Ints, rng: np.random.Generator) -> Ints:
        """`(node, draw)`: a parent set within each set of predecessors."""
        parents = np.zeros_like(predecessors)
        uniform = rng.random(predecessors.shape)

        def sample_node_parents(task: tuple[int, slice]) -> None:
            node, _ = task
            _sample_parents(parents[task], self._costs[node], self._sums[node], predecessors[task], uniform[task])

        spans = split_into_slices(predecessors.shape[1], _DRAWS_PER_TASK)
        tasks = [(node, span) for node in range(self._node_count) for span in spans]
        list(track_progress(self._map(sample_node_parents, tasks), "Drawing graphs", len(tasks)))
        return parents
