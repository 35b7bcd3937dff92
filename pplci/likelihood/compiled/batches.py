"""A fast path for long data: the likelihood as a sum over batches of rows, whose arrays stay in the CPU cache."""

import numpy as np

from pplci.arrays import Floats, Mask, split_into_slices
from pplci.likelihood.compiled.graph import ModelGraph
from pplci.likelihood.compiled.marginal import ConditionalLikelihood
from pplci.numerics.newton import NO_SMOOTHING

BATCH_SIZE = 12_000
MIN_BATCH_COUNT = 4


class BatchedLikelihood(ConditionalLikelihood):
    def __init__(self, graph: ModelGraph, term_mask: Mask | None) -> None:
        super().__init__(graph, term_mask)
        self._row_count = graph.term_blocks[0].shape[0]
        self._batches = [self.select_rows(rows) for rows in split_into_slices(self._row_count, BATCH_SIZE)]

    def evaluate(self, point: Floats, smoothing: float) -> float:
        return sum(batch.evaluate(point, smoothing) for batch in self._batches)

    def differentiate(self, point: Floats, smoothing: float) -> tuple[float, Floats]:
        values, gradients = zip(*(batch.differentiate(point, smoothing) for batch in self._batches), strict=True)
        return sum(values), np.sum(gradients, axis=0)

    def draw_subsample(self) -> ConditionalLikelihood:
        return self.select_rows(np.random.default_rng(0).choice(self._row_count, BATCH_SIZE, replace=False))


def build_likelihood(graph: ModelGraph, term_mask: Mask | None) -> ConditionalLikelihood:
    """For a model without random effects. Batches are used if they agree with all rows at a random point."""
    whole, lengths = ConditionalLikelihood(graph, term_mask), {block.shape[:1] for block in graph.term_blocks}
    if len(lengths) > 1 or lengths.pop() < (MIN_BATCH_COUNT * BATCH_SIZE,):
        return whole
    batched = BatchedLikelihood(graph, term_mask)
    point = graph.initial_point + 0.01 * np.random.default_rng(0).random(len(graph.initial_point))
    try:
        value, gradient = batched.differentiate(point, NO_SMOOTHING)
    except ValueError, IndexError, AssertionError:  # An operation needs the shape of all rows.
        return whole
    expected_value, expected_gradient = whole.differentiate(point, NO_SMOOTHING)
    is_equal = np.isclose(value, expected_value, rtol=1e-12) and np.allclose(gradient, expected_gradient, rtol=1e-9)
    return batched if is_equal else whole
