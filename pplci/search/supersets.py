"""Nearest-value queries over the supersets of a set, for costs that couple two steps."""

import math

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.numerics.kernel import kernel
from pplci.parallel import map_in_threads
from pplci.progress import track_progress
from pplci.search.dense import encode_sets
from pplci.search_limits import SearchBudgetError

MAX_SET_PAIRS = 4_000_000_000
"""The limit on the expected number of comparisons between an inner and an outer set."""
_SETS_PER_TASK = 4096


@kernel
def _find_bracketing_values(
    nearest: Floats, keys: Ints, targets: Floats, starts: Ints, values: Floats, full_mask: int
) -> None:
    """The outer sets with key k have the values `values[starts[k] : starts[k + 1]]`."""
    for query in range(keys.size):
        below, above = -math.inf, math.inf
        missing = full_mask & ~keys[query]
        added = missing
        while True:  # over every subset of the missing variables
            superset = keys[query] | added
            for entry in range(starts[superset], starts[superset + 1]):
                value = values[entry]
                below = max(below, value if value <= targets[query] else -math.inf)
                above = min(above, value if value > targets[query] else math.inf)
            if added == 0:
                break
            added = (added - 1) & missing
        nearest[query, 0] = below
        nearest[query, 1] = above


class SupersetIndex:
    """Pairs each inner set with the outer sets of the same replicate that contain it.

    `inner` and `outer` are `(set, variable)`, and `values` has an entry for each outer set.
    """

    def __init__(self, inner_replicate: Ints, inner: Mask, outer_replicate: Ints, outer: Mask, values: Floats) -> None:
        # A variable that is in no inner set, or in every outer set, has no effect on containment.
        relevant = inner.any(axis=0) & ~outer.all(axis=0)
        bit_count = int(relevant.sum())
        supersets_per_set = 1.5**bit_count  # on average: 3^bits nested pairs among 2^bits sets
        values_per_superset = max(1, len(outer) / 2**bit_count / (outer_replicate.max(initial=0) + 1))
        if len(inner) * supersets_per_set * values_per_superset > MAX_SET_PAIRS:
            raise SearchBudgetError(f"Partial variances would compare over {MAX_SET_PAIRS:,} pairs of sets.")

        # A set's key is the bit mask of its relevant variables, with the replicate in the higher bits.
        self._full_mask = (1 << bit_count) - 1
        self._inner_keys = (inner_replicate << bit_count) | encode_sets(inner[:, relevant])
        outer_keys = (outer_replicate << bit_count) | encode_sets(outer[:, relevant])
        self._values = values[outer_keys.argsort(kind="stable")]
        sets_per_key = np.bincount(outer_keys, minlength=(inner_replicate.max(initial=0) + 1) << bit_count)
        self._starts = np.concatenate(([0], sets_per_key.cumsum()))

    def find_nearest(self, targets: Floats) -> Floats:
        """`(inner set, 2)`: its supersets' values just below and just above its target, or infinities."""
        nearest = np.empty((len(targets), 2))

        def fill_span(span: slice) -> None:
            _find_bracketing_values(
                nearest[span], self._inner_keys[span], targets[span], self._starts, self._values, self._full_mask
            )

        spans = split_into_slices(len(targets), _SETS_PER_TASK)
        list(track_progress(map_in_threads(fill_span, spans), "Pairing sets", len(spans)))
        return nearest
