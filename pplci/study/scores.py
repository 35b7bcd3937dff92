"""Batches of replicates: their size, the sums that score their sets, and the resulting Monte Carlo estimates."""

import math
from typing import NamedTuple

import numpy as np

from pplci.answers.answer import Answer
from pplci.arrays import Floats, Mask
from pplci.model.assumptions import Assumptions
from pplci.model.families import ANY
from pplci.search.dense import estimate_dense_bytes

# Batches are seeded one by one, so changing any of these numbers changes every study's results.
_MAX_BATCH_ELEMENT_COUNT = 1_500_000
_MAX_BATCH_SIZE = 1000
# Where no search is expected, a large one counts for less. It would then take up to 600 MB.
_MAX_SMALL_SEARCH_BYTES, _UNEXPECTED_SEARCH_DISCOUNT = 100_000, 200
# The general maximiser takes one replicate at a time, so small batches only serve to distribute the work.
_NON_GAUSSIAN_BATCH_SIZE = 5
# The search's memory doubles with each variable. Long before this many, a batch is one replicate.
_MAX_SEARCH_VARIABLE_COUNT = 30


def compute_batch_size(variable_count: int, row_count: int, model: Assumptions, expects_search: bool = True) -> int:
    """As many replicates as keep the arrays in cache. It depends on nothing but the setting, and so do results."""
    if not model.has_plain_nodes:
        # Knots, levels, groups and censoring belong to one table.
        return 1
    if not model.gaussian and ANY not in model.families:
        return _NON_GAUSSIAN_BATCH_SIZE
    values, search_bytes = variable_count * row_count, 0
    if model.graph is None:
        search_bytes = estimate_dense_bytes(min(variable_count, _MAX_SEARCH_VARIABLE_COUNT), 1, True)
    if not expects_search and search_bytes > _MAX_SMALL_SEARCH_BYTES:
        # The search must still fit in memory if it runs, as for an experiment with too few rows.
        search_bytes //= _UNEXPECTED_SEARCH_DISCOUNT
    return int(np.clip(_MAX_BATCH_ELEMENT_COUNT // (values + search_bytes // 2), 1, _MAX_BATCH_SIZE))


class ScoreSums(NamedTuple):
    """Sums over one pair's sets. Those of several batches add up. Checkpoints store them in this order."""

    sets: float
    covering: float
    containing_zero: float
    bounded: float
    widths: float
    """Of the bounded sets. A width is that of the smallest interval that holds the set."""
    squared_widths: float
    failed_checks: float


def compute_scores(answer: Answer, truth: Floats, failed_checks: Mask | bool = False) -> Floats:
    """`(pair, field of ScoreSums)`. `truth` and `failed_checks` broadcast against `(replicate, pair)`."""
    bounded = np.isfinite(answer.widths)
    widths = np.where(bounded, answer.widths, 0.0)

    def total(terms: Floats | Mask | float) -> Floats:
        return np.broadcast_to(terms, widths.shape).sum(axis=0)

    totals = {
        "sets": total(1.0),
        "covering": total(answer.contains(truth)),
        "containing_zero": total(answer.contains(0.0)),
        "bounded": total(bounded),
        "widths": total(widths),
        "squared_widths": total(widths**2),
        "failed_checks": total(failed_checks),
    }
    return np.stack([totals[name] for name in ScoreSums._fields], axis=1)


class Measures(NamedTuple):
    """Columns of the results: proportions of the sets and their mean width, with Monte Carlo standard errors."""

    coverage: float
    coverage_error: float
    width: float
    """The mean over the bounded sets."""
    width_error: float
    unbounded: float
    contains_zero: float
    contains_zero_error: float
    check_failed: float
    check_failed_error: float

    @classmethod
    def from_sums(cls, sums: ScoreSums) -> Measures:
        def compute_standard_error(success_count: float) -> float:
            return math.sqrt(success_count * (sums.sets - success_count) / sums.sets**3)

        width = sums.widths / sums.bounded if sums.bounded else math.inf
        width_error = math.nan
        if sums.bounded > 1:
            variance = max(sums.squared_widths / sums.bounded - width**2, 0)
            width_error = math.sqrt(variance / (sums.bounded - 1))
        return cls(
            coverage=sums.covering / sums.sets,
            coverage_error=compute_standard_error(sums.covering),
            width=width,
            width_error=width_error,
            unbounded=1 - sums.bounded / sums.sets,
            contains_zero=sums.containing_zero / sums.sets,
            contains_zero_error=compute_standard_error(sums.containing_zero),
            check_failed=sums.failed_checks / sums.sets,
            check_failed_error=compute_standard_error(sums.failed_checks),
        )


def sum_scores(scores: list[Floats]) -> list[ScoreSums]:
    """Sum the scores of several batches, for each pair."""
    return [ScoreSums(*sums) for sums in np.sum(scores, axis=0).tolist()]
