"""Random partially directed graphs, and their DAGs by enumeration."""

import itertools

import numpy as np

from pplci.graph.matrices import GraphMatrices


def find_colliders(directed, nonadjacent):
    """`[a, b, c]` for a -> c <- b."""
    return directed[:, None, :] & directed[None, :, :] & nonadjacent[:, :, None]


def enumerate_dags(graph):
    """Every order of the nodes directs the skeleton in some way."""
    nonadjacent = graph.nonadjacent
    ranks = np.array(list(itertools.permutations(range(len(nonadjacent)))))
    dags = (ranks[:, :, None] < ranks[:, None, :]) & ~nonadjacent
    distinct = {dag.tobytes(): dag for dag in dags[(dags >= graph.directed).all(axis=(1, 2))]}
    colliders = find_colliders(graph.directed, nonadjacent)
    return [dag for dag in distinct.values() if np.array_equal(find_colliders(dag, nonadjacent), colliders)]


def generate_graphs(seed, count):
    """A DAG's colliders and some more of its edges. Every fourth has arbitrary directions, and may fit no DAG."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        node_count = rng.integers(3, 8)
        order = rng.permutation(node_count)
        dag = np.triu(rng.random((node_count, node_count)) < rng.uniform(0.3, 0.9), 1)[order][:, order]
        skeleton = GraphMatrices(np.zeros_like(dag), undirected=dag | dag.T)
        known = dag & (rng.random(dag.shape) < rng.choice([0, 0.15, 0.3]))
        if index % 4:
            yield skeleton.orient(known | find_colliders(dag, skeleton.nonadjacent).any(axis=1))
        else:
            flipped = known & (rng.random(dag.shape) < 0.5)
            yield skeleton.orient((known & ~flipped) | flipped.T)
