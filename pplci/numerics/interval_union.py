"""Unions of many intervals, each with the best-scoring labels of the intervals that it merges."""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import inline, kernel

MAX_LABELS = 9
"""A result shows eight labels, and a ninth indicates that there are more."""


class Intervals(NamedTuple):
    """Intervals to unite. Those in one group and one column form one union."""

    group: Ints
    """`(row,)`."""
    low: Floats
    high: Floats
    """Both `(row, column)`. `low > high` is no interval. NaN is the whole line, so that a failure never narrows."""
    labels: Mask
    """`(row, bit)`: the label of each row, such as an adjustment set. Equal labels are reported once."""
    score: Floats
    """`(row,)`: lower is better."""


class IntervalUnion(NamedTuple):
    """Disjoint intervals, sorted by group, column and value."""

    group: Ints
    column: Ints
    endpoints: Floats
    """`(interval, 2)`."""
    best_rows: Ints
    """`(interval, MAX_LABELS)`: the best rows with distinct labels that lie in each interval, padded with -1."""


@inline
def _search_upper_bounds(endpoints: Floats, start: int, stop: int, value: float) -> int:
    """Find the first of the sorted intervals `endpoints[start:stop]` whose upper bound is at least `value`."""
    while start < stop:
        middle = (start + stop) // 2
        if endpoints[middle, 1] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@inline
def _insert_interval(endpoints: Floats, start: int, stop: int, low: float, high: float) -> int:
    """Add an interval to the sorted, disjoint `endpoints[start:stop]`, and return the new stop."""
    first = _search_upper_bounds(endpoints, start, stop, low)
    after = first
    while after < stop and endpoints[after, 0] <= high:
        low = min(low, endpoints[after, 0])
        high = max(high, endpoints[after, 1])
        after += 1
    # One interval replaces those from `first` to `after`, so the later ones move.
    growth = first + 1 - after
    if growth != 0:
        for step in range(stop - after):
            source = stop - 1 - step if growth > 0 else after + step
            endpoints[source + growth, 0] = endpoints[source, 0]
            endpoints[source + growth, 1] = endpoints[source, 1]
    endpoints[first, 0] = low
    endpoints[first, 1] = high
    return stop + growth


@inline
def _insert_best_row(best_rows: Ints, row: int, score: Floats, labels: Mask) -> None:
    """Insert `row` into the sorted `best_rows`, replacing a worse row with the same label, or else the last."""
    index = 0
    while index < MAX_LABELS and best_rows[index] >= 0:
        is_same = True
        for bit in range(labels.shape[1]):
            is_same = is_same and labels[row, bit] == labels[best_rows[index], bit]
        if is_same:
            if score[row] >= score[best_rows[index]]:
                return
            break
        index += 1
    index = min(index, MAX_LABELS - 1)
    while index > 0 and score[best_rows[index - 1]] > score[row]:
        best_rows[index] = best_rows[index - 1]
        index -= 1
    best_rows[index] = row


@kernel
def _fill_union(union: IntervalUnion, intervals: Intervals, rows: Ints, group_starts: Ints) -> int:
    """Fill `union`, and return its length. `rows` lists the rows by group."""
    low, high, score = intervals.low, intervals.high, intervals.score
    endpoints, best_rows = union.endpoints, union.best_rows
    stop = 0
    for group in range(group_starts.size - 1):
        for column in range(low.shape[1]):
            start = stop
            for position in range(group_starts[group], group_starts[group + 1]):
                left, right = low[rows[position], column], high[rows[position], column]
                if math.isnan(left) or math.isnan(right):
                    left, right = -math.inf, math.inf
                if left <= right:
                    stop = _insert_interval(endpoints, start, stop, left, right)
            for interval in range(start, stop):
                union.group[interval] = group
                union.column[interval] = column
                for index in range(MAX_LABELS):
                    best_rows[interval, index] = -1
            for position in range(group_starts[group], group_starts[group + 1]):
                row = rows[position]
                if not low[row, column] > high[row, column]:
                    interval = _search_upper_bounds(endpoints, start, stop, low[row, column])
                    worst = best_rows[interval, MAX_LABELS - 1]
                    if worst < 0 or score[row] < score[worst]:
                        _insert_best_row(best_rows[interval], row, score, intervals.labels)
    return stop


def unite_intervals(intervals: Intervals) -> IntervalUnion:
    """Merge the overlapping `intervals` of each group and column."""
    capacity = intervals.low.size
    union = IntervalUnion(
        group=np.empty(capacity, np.int64),
        column=np.empty(capacity, np.int64),
        endpoints=np.empty((capacity, 2)),
        best_rows=np.empty((capacity, MAX_LABELS), np.int64),
    )
    rows = intervals.group.argsort(kind="stable")
    group_starts = np.concatenate(([0], np.bincount(intervals.group).cumsum()))
    # One memory layout means one compilation.
    count = _fill_union(union, Intervals._make(map(np.ascontiguousarray, intervals)), rows, group_starts)
    return IntervalUnion._make(field[:count].copy() for field in union)
