"""The graphs that differ from a declared one by edges that the data suggest, as far as one pair can tell them apart."""

import itertools
from collections.abc import Iterator

import numpy as np

from pplci.arrays import Ints, Mask
from pplci.graph.matrices import GraphMatrices, find_reachable

_MAX_INDEPENDENT_NEIGHBORS = 8
"""Of more neighbors with an unknown direction, the parents are none, all, any one, or all but any one."""


def iterate_alternative_dags(
    graph: GraphMatrices, order: Ints, added: Mask, reversible: Mask, precedes: Mask, pair: tuple[int, int]
) -> Iterator[Mask]:
    """The directed edges of one acyclic graph for each possible parent set of the cause.

    `order` is a causal order of `graph`, and `added` is symmetric. `reversible` marks the neighbors of the cause whose
    declared direction is in doubt, and `precedes` is the order that no graph may violate. If `graph` has no directed
    path for the `pair`, each alternative has a direct edge, and reverses any path from the outcome to the cause.
    """
    cause, outcome = pair
    skeleton = graph.directed | graph.undirected | added
    directed = graph.directed.copy()
    directed[reversible, cause] = directed[cause, reversible] = False
    is_cause, is_outcome = graph.to_mask(cause), graph.to_mask(outcome)
    if lacks_path := not find_reachable(is_cause, graph.directed | graph.undirected)[outcome]:
        directed[find_reachable(is_outcome, directed), cause] = False
        skeleton[cause, outcome] = directed[cause, outcome] = True
    skeleton |= skeleton.T
    fixed = directed | precedes
    descendants = find_reachable(is_cause, fixed)
    optional = skeleton[cause] & ~descendants & ~find_reachable(is_cause, fixed.T)
    possible = directed | (skeleton & ~(graph.ancestor_matrix | precedes).T)
    position, seen = order.argsort(), set()
    for parents in _iterate_subsets(optional):
        earlier = find_reachable(parents | is_cause, fixed.T)
        later = find_reachable(descendants | (optional & ~earlier), possible, ~earlier)
        if later.tobytes() not in seen and (later[outcome] or not lacks_path):
            seen.add(later.tobytes())
            rank = (position + len(order) * (2 * later - is_cause)).astype(np.int32)
            yield skeleton & (rank[:, None] < rank)


def _iterate_subsets(members: Mask) -> Iterator[Mask]:
    indices = np.flatnonzero(members).tolist()
    count = len(indices)
    for size in range(count + 1) if count <= _MAX_INDEPENDENT_NEIGHBORS else (0, 1, count - 1, count):
        for subset in itertools.combinations(indices, size):
            yield np.bincount(np.array(subset, int), minlength=len(members)) > 0
