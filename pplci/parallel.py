"""Thread pools, for kernels and NumPy calls that release the GIL."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any

THREAD_COUNT = min(os.process_cpu_count() or 1, 4)
"""Each thread holds a chunk of observations, so this bounds the memory."""


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with a bounded number of items in memory. A single item starts no thread."""
    remaining = iter(items)
    first_two = list(itertools.islice(remaining, 2))
    if len(first_two) < 2:
        yield from map(function, first_two)
        return
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        yield from pool.map(function, itertools.chain(first_two, remaining), buffersize=THREAD_COUNT + 1)


def map_with_single_blas_thread[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`map_in_threads` for a `function` that multiplies matrices, where BLAS threads would oversubscribe the cores."""
    with _get_thread_pool_controller().limit(limits=1, user_api="blas") if len(items) > 1 else nullcontext():
        yield from map_in_threads(function, items)


@cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
