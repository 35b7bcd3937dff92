"""Random mixed graphs, with linear systems on them."""

from typing import NamedTuple

import numpy as np

from pplci.graph.matrices import GraphMatrices


class System(NamedTuple):
    weights: np.ndarray
    noise: np.ndarray

    @classmethod
    def from_graph(cls, graph, rng):
        def sample_weights(edges):
            return edges * rng.uniform(0.4, 1.2, edges.shape) * rng.choice([-1, 1], edges.shape)

        shared = sample_weights(np.triu(graph.bidirected))
        shared += shared.T
        return cls(
            sample_weights(graph.directed),
            shared + np.diag(np.abs(shared).sum(0) + rng.uniform(0.5, 1, graph.node_count)),
        )

    @property
    def effects(self):
        return np.linalg.inv(np.eye(len(self.weights)) - self.weights)

    @property
    def covariance(self):
        return self.effects.T @ self.noise @ self.effects

    def apply_intervention(self, targeted, hard, rng):
        """A hard target loses its causes. A soft one gets other weights and more noise."""
        scale = np.where(hard, 0, np.where(targeted, rng.uniform(1.5, 2, len(hard)), 1))
        return System(self.weights * scale, self.noise * np.outer(scale, scale) + np.diag(targeted * 1.3))


def sample_graph(rng, size):
    order = rng.permutation(size)
    directed = np.triu(rng.random((size, size)) < rng.uniform(0.25, 0.6), 1)
    bidirected = np.triu(rng.random((size, size)) < rng.uniform(0.05, 0.35), 1)
    return GraphMatrices(directed[order][:, order], (bidirected | bidirected.T)[order][:, order])


def generate_questions(seed, count, largest=7):
    """Graphs, each with a system on it and a pair that a path joins."""
    rng = np.random.default_rng(seed)
    while count:
        graph = sample_graph(rng, rng.integers(3, largest + 1))
        pairs = np.argwhere(graph.ancestor_matrix & ~np.eye(graph.node_count, dtype=bool))
        if len(pairs):
            count -= 1
            yield graph, System.from_graph(graph, rng), *rng.choice(pairs).tolist()
