"""Sample splitting, the bootstrap and resampling by weight, all stratified by regime."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Ints, Mask
from pplci.data.dependence import count_by_cluster_and_regime
from pplci.data.sample import Sample
from pplci.data.statistics import SufficientStatistics, compute_statistics
from pplci.data.storage import Block
from pplci.data.subsampling import Subsampler
from pplci.numerics.grouping import sort_rows_by_group


class SplitStatistics(NamedTuple):
    estimation: SufficientStatistics
    evaluation: SufficientStatistics

    @classmethod
    def from_interleaved(cls, interleaved: SufficientStatistics) -> SplitStatistics:
        """Separate the result of `summarize_split`."""
        return cls(interleaved.select_regimes(slice(0, None, 2)), interleaved.select_regimes(slice(1, None, 2)))


def draw_evaluation_mask(sample: Sample, seed: int, units: Ints | None = None) -> Mask:
    """`(row,)`: a uniformly random half of each regime's observations, rounded up, or half of the `units`.

    `units`, `(row,)`, are groups of rows that stay together. By default they are any declared clusters.
    """
    rng = np.random.default_rng(seed)
    units = sample.clusters if units is None else units
    if units is not None:
        strata = _find_modal_regimes(sample, units)
        is_selected = np.zeros(len(strata), bool)
        is_selected[np.lexsort((rng.random(len(strata)), strata))[::2]] = True
        return is_selected[units]
    regime_masks = [rng.permutation(np.resize([True, False], count)) for count in sample.counts]
    starts, block_masks = np.zeros(len(regime_masks), int), []
    for block in sample.blocks():
        row_indices, boundaries = sort_rows_by_group(block.codes, len(regime_masks))
        stops = starts + np.diff(boundaries)
        parts = [mask[start:stop] for mask, start, stop in zip(regime_masks, starts, stops, strict=True)]
        block_mask = np.empty(len(row_indices), bool)
        block_mask[row_indices] = np.concatenate(parts)
        block_masks.append(block_mask)
        starts = stops
    return np.concatenate(block_masks)


def summarize_split(sample: Sample, is_evaluation: Mask) -> SufficientStatistics:
    """Split each regime into two, its estimation rows and then its evaluation rows, in one pass."""

    def iterate_blocks() -> Iterator[Block]:
        start = 0
        for block in sample.blocks():
            stop = start + len(block.codes)
            yield Block(block.values, 2 * block.codes + is_evaluation[start:stop])
            start = stop

    group_count = 2 * len(sample.regimes)
    statistics = compute_statistics(iterate_blocks(), sample.shift, group_count)
    if not sample.has_covariates:
        return statistics
    return statistics.attach_strata(sample.strata.regroup(2 * sample.rows.codes + is_evaluation, group_count))


def draw_bootstrap_statistics(sample: Sample, count: int, rng: np.random.Generator) -> Iterator[SufficientStatistics]:
    """Yield the statistics of `count` resamples of a sample that has one replicate.

    Without clusters or covariates there is one item, whose replicates are the resamples.
    """
    values, codes = sample.rows
    regime_count, clusters = len(sample.regimes), sample.effective_clusters
    if clusters is not None:
        members = np.split(clusters.argsort(kind="stable"), np.bincount(clusters).cumsum()[:-1])
        for drawn in _resample_within_strata(_find_modal_regimes(sample, clusters), regime_count, count, rng):
            yield _summarize_rows(sample, np.concatenate([members[cluster] for cluster in drawn]))
        return
    resamples = _resample_within_strata(codes, regime_count, count, rng)
    if sample.has_covariates:
        yield from (_summarize_rows(sample, row_indices) for row_indices in resamples)
        return
    block = Block(np.ascontiguousarray(values[0].take(resamples, axis=1).swapaxes(0, 1)), codes[resamples[0]])
    yield compute_statistics([block], sample.shift.repeat(count, axis=0), regime_count)


def resample_by_weight(sample: Sample) -> Ints:
    """Ascending row indices that form an equally weighted sample of the population, with the same regime sizes.

    This is systematic resampling: a row's multiplicity is its weight, over its regime's mean weight, rounded up or
    down. The rows are first sorted by a hash of their values, so the result does not depend on the row order.
    """
    assert sample.weights is not None
    hashes = Subsampler(sample.variables).compute_hashes(sample.rows.values[0])
    order = np.lexsort((sample.weights, hashes, sample.codes))
    mean_weights = np.bincount(sample.codes, sample.weights) / sample.counts
    cumulative = np.cumsum((sample.weights / mean_weights[sample.codes])[order])
    return np.sort(order[cumulative.searchsorted(np.arange(len(order)) + 0.5)])


def _find_modal_regimes(sample: Sample, clusters: Ints) -> Ints:
    """`(cluster,)`: the regime that has the most of its observations."""
    return count_by_cluster_and_regime(clusters, sample.rows.codes, len(sample.regimes)).argmax(axis=1)


def _summarize_rows(sample: Sample, row_indices: Ints) -> SufficientStatistics:
    """`row_indices` may repeat, and may leave a regime empty."""
    values, codes = sample.rows
    block = Block(values.take(row_indices, axis=2), codes[row_indices])
    statistics = compute_statistics([block], sample.shift, len(sample.regimes))
    return statistics.attach_strata(sample.strata.select_rows(row_indices)) if sample.has_covariates else statistics


def _resample_within_strata(strata: Ints, stratum_count: int, count: int, rng: np.random.Generator) -> Ints:
    """`(resample, item)`: indices drawn with replacement. Each column has the same stratum in every resample."""
    items, boundaries = sort_rows_by_group(strata, stratum_count)
    strata = strata[items]
    offsets = (rng.random((count, len(items))) * np.diff(boundaries)[strata]).astype(int)
    return items[boundaries[strata] + offsets].view(np.int64)
