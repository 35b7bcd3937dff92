"""Plausible chains of steps through a lattice, for queries that depend on more than one step.

Few chains are enumerated. Many are merged into *segments*: all chains from one start that have placed the same set.
There are about 3^d segments, and d! chains.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.errors import BudgetError
from pplci.search.lattice import Lattice, add_tie_margin
from pplci.search_limits import SEARCH_ADVICE

_CHAINS_PER_STEP = 1 << 16
"""Extending this many at a time bounds memory, and lets `max_chains` stop the enumeration early."""


class Chains(NamedTuple):
    """Chains of one length."""

    origin: Ints
    """`(chain,)`: which of the starting states each came from."""
    nodes: Ints
    """`(chain, position)`."""
    total: Floats
    """`(chain,)`: the cost of the best order that contains the chain."""


def enumerate_chains(
    lattice: Lattice, states: Ints, total: Floats, limit: Floats, may_follow: Mask, max_chains: int, goal: int | None
) -> list[Chains]:
    """Every chain from `states` that ends by placing `goal` or, for None, all variables.

    `total` is the cost of the best order through each state. A chain must lie in an order within `limit`,
    `(replicate,)`. `may_follow[a, b]` is False where placing b directly after a only repeats another chain.

    Raises `BudgetError` past `max_chains` partial chains for each replicate, which is before any chain is solved.
    """
    limit, all_nodes = add_tie_margin(limit), np.arange(lattice.variable_count)
    origin = np.arange(len(states))
    nodes: Ints = np.empty((len(states), 0), np.int8 if lattice.variable_count < 128 else int)
    prefix_cost = total - lattice.suffix_cost[states]
    chain_count, finished = 0, []
    while len(states):
        extensions = []
        for span in split_into_slices(len(states), _CHAINS_PER_STEP):
            cost, next_states = lattice.get_transitions(states[span], all_nodes)
            cost += prefix_cost[span, None]
            plausible = cost + lattice.suffix_cost[next_states] <= limit[lattice.get_replicates(states[span]), None]
            if nodes.shape[1]:
                plausible &= may_follow[nodes[span, -1]]
            chain, node = plausible.nonzero()
            extensions.append((chain + span.start, node, cost[chain, node], next_states[chain, node]))
            chain_count += len(chain)
            if chain_count > max_chains * len(limit):
                raise BudgetError(
                    f"More than {max_chains:,} orderings fit the data and must be solved apart. "
                    f"{SEARCH_ADVICE} The method 'two-stage' does not depend on the order of the mediators."
                )
        chain, node, prefix_cost, states = map(np.concatenate, zip(*extensions, strict=True))
        origin, nodes = origin[chain], np.column_stack((nodes[chain], node.astype(nodes.dtype)))
        is_complete = np.full(len(node), nodes.shape[1] == lattice.variable_count)
        done = is_complete if goal is None else node == goal
        if done.any():
            finished.append(Chains(origin[done], nodes[done], prefix_cost[done] + lattice.suffix_cost[states[done]]))
        origin, nodes, prefix_cost, states = origin[~done], nodes[~done], prefix_cost[~done], states[~done]
    return finished


def enumerate_orders(lattice: Lattice, limit: Floats, may_follow: Mask, max_chains: int) -> Ints:
    """`(order, position)`: every complete order of the first replicate within `limit`."""
    complete = enumerate_chains(
        lattice, lattice.roots[:1], lattice.min_cost[:1], limit, may_follow, max_chains, goal=None
    )
    return np.concatenate([chains.nodes for chains in complete]).astype(np.int64)


def build_symmetry_constraint(interchangeable: Mask) -> Mask:
    """A `may_follow` that keeps one of the chains which differ only by swapping interchangeable neighbours."""
    return ~np.tril(interchangeable)


class SegmentLayer(NamedTuple):
    """The segments of one length, and the *links*, or steps, into them from the previous layer."""

    origin: Ints
    state: Ints
    prefix_cost: Floats
    """The minimum cost up to the state."""
    chain_count: Floats
    """These four are `(segment,)`. This one is an upper bound on the number of plausible chains."""
    source: Ints
    node: Ints
    cost: Floats
    target: Ints
    """These four are `(link,)`, sorted by `target`, and then by the cost up to it."""
    first_links: Ints
    """`(segment,)`: the index of the cheapest link into each."""


def build_segment_layers(
    lattice: Lattice, states: Ints, total: Floats, goal: int, limit: float, max_links: int, band_count: int
) -> list[SegmentLayer] | None:
    """The segments of one replicate, before `goal` is placed. None if they have more than `max_links` links.

    `total` is the cost of the best order through each of the `states`. Chains are merged only within one of
    `band_count` cost bands, so that those which fit badly are not credited with the slack of the best one.
    """
    limit, nodes = float(add_tie_margin(np.array(limit))), np.delete(np.arange(lattice.variable_count), goal)
    empty = np.empty(0, int)
    start_cost = total - lattice.suffix_cost[states]
    origin, chain_count = np.arange(len(states)), np.ones(len(states))
    layers = [SegmentLayer(origin, states, start_cost, chain_count, empty, empty, start_cost[:0], empty, empty)]
    link_count = 0
    while True:
        last = layers[-1]
        costs, next_states = lattice.get_transitions(last.state, nodes)
        source, column = (last.prefix_cost[:, None] + costs + lattice.suffix_cost[next_states] <= limit).nonzero()
        link_count += len(source)
        if link_count > max_links:
            return None
        if not len(source):
            return layers
        cost, next_state = costs[source, column], next_states[source, column]
        prefix_cost = last.prefix_cost[source] + cost
        fraction = (prefix_cost + lattice.suffix_cost[next_state] - total.min()) / (limit - total.min())
        band = np.clip(np.nan_to_num(fraction) * band_count, 0, band_count - 1).astype(int)
        key = (next_state * len(states) + last.origin[source]) * band_count + band
        order = np.lexsort((prefix_cost, key))
        source, node, cost = source[order], nodes[column[order]], cost[order]
        is_first = np.diff(key[order], prepend=-1) > 0
        first, target = np.flatnonzero(is_first), is_first.cumsum() - 1
        keys = key[order[first]]
        state, origin = np.divmod(keys // band_count, len(states))
        chain_count = np.bincount(target, last.chain_count[source]).astype(float)
        layers.append(
            SegmentLayer(origin, state, prefix_cost[order[first]], chain_count, source, node, cost, target, first)
        )


def expand_segments(
    layers: list[SegmentLayer], segments: Ints, goal: int, suffix_cost: Floats, limit: float, best_only: bool
) -> Chains:
    """The chains within `limit` of some `segments` of the last layer, each followed by `goal`.

    `suffix_cost`, `(segment,)`, is the minimum cost of placing `goal` and then all remaining variables.
    """
    nodes = np.full((len(segments), 1), goal)
    for layer, previous in zip(layers[:0:-1], layers[-2::-1], strict=True):
        counts = np.ones(len(segments), int) if best_only else np.bincount(layer.target)[segments]
        chain = np.arange(len(segments)).repeat(counts)
        link = (layer.first_links[segments] - (counts.cumsum() - counts))[chain] + np.arange(len(chain))
        suffix_cost = suffix_cost[chain] + layer.cost[link]
        kept = previous.prefix_cost[layer.source[link]] + suffix_cost <= add_tie_margin(np.array(limit))
        segments, suffix_cost = layer.source[link[kept]], suffix_cost[kept]
        nodes = np.column_stack((layer.node[link], nodes[chain]))[kept]
    return Chains(segments, nodes, layers[0].prefix_cost[segments] + suffix_cost)
