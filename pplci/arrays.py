"""Array types, and slicing into batches.

Docstrings state shapes by naming the axes, as in `(replicate, variable, row)`. A `(from, to)`
matrix has a row for each edge's source and a column for its target.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
"""Measurements, and whatever is computed from them."""

type Ints = NDArray[np.integer[Any]]
"""Indices, codes and counts."""

type Mask = NDArray[np.bool_]
"""A boolean mask along the last axis: a set of variables, regimes or observations, or a graph's edges."""


def split_into_slices(length: int, max_length: int) -> list[slice]:
    """Consecutive slices of at most `max_length` items, and at least one, that cover `length` items."""
    step = max(max_length, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
