"""Branch and bound over adjustment sets, with a local search for the subsets whose intervals extend furthest.

Branches are split until their bounds are close to intervals that some subset attains, or `max_splits` is reached.
The leaves cover every subset at any time, so stopping early only widens their union.
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import inline, kernel
from pplci.search.subset_bounds import IN, OUT, SearchTree, SubsetRegressions, TreeCursor, record_branch, split_branches

_TOLERANCE = 0.001
"""A branch is not split once it exceeds the attained intervals by at most this fraction of their width."""
_BATCH_FRACTION, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 0.2, 48, 8192
"""The loosest open branches are split in one batch. That keeps the batches few, and short enough for Ctrl-C."""
_RESTART_FRACTIONS = (0.02, 0.15, 0.6)
"""After these fractions of `max_splits`, the local search restarts from the branches that set the endpoints."""
_GAP_FRACTION, _MAX_GAPS = 0.25, 4
"""Once the endpoints have converged, this fraction of `max_splits` goes to the widest gaps between intervals."""
_SIGNS = (-1.0, 1.0)
_MIN_PIVOT = 1e-9
"""The variables have sums of squares of 1. One with a smaller residual is collinear with those that are in."""
_MIN_GAIN = 1e-6
"""In the units of `SubsetRegressions`. It prevents rounding error from toggling a variable back and forth."""


class Cover(NamedTuple):
    """The leaves of the search tree, which together contain every subset."""

    outer: Floats
    scale: Floats
    """As in `SearchTree`."""
    excluded_count: Ints
    """`(branch,)`: the number of variables that are out."""
    extremes: Mask
    """`(2, variable)`: the subsets with the lowest and the highest endpoint that were found."""


def compute_cover(regressions: SubsetRegressions, max_splits: int) -> Cover:
    """Bound the interval of every subset, with at most `max_splits` splits."""
    search = _BranchAndBound(regressions, max_splits)
    for fraction in _RESTART_FRACTIONS:
        if search.refine_bounds(int(fraction * max_splits), gap_count=0):
            break
        search.restart_local_search()
    if search.refine_bounds(max_splits, gap_count=0):
        search.refine_bounds(min(max_splits, search.split_count + int(_GAP_FRACTION * max_splits)), _MAX_GAPS)
    return search.get_cover()


class _BranchAndBound:
    def __init__(self, regressions: SubsetRegressions, max_splits: int) -> None:
        self._regressions, self._variable_count = regressions, len(regressions.critical) - 1
        self._tree, self._cursor = SearchTree.allocate(2 * max_splits + 1), TreeCursor.from_root(regressions)
        record_branch(regressions, self._tree, self._cursor, 0)
        self.split_count = 0
        self._leaves = np.zeros(1, np.int64)
        """In the order of the tree, so that neighbours share their eliminations."""
        self._extremes, self._incumbents = np.zeros((2, self._variable_count), bool), np.full(2, -np.inf)
        """The most extreme endpoints so far, each times its sign."""
        for endpoint in range(2):
            self._improve_incumbent(np.zeros(self._variable_count, bool), endpoint)

    def _improve_incumbent(self, start: Mask, endpoint: int) -> None:
        subset, objective = _search_locally(self._regressions, start, _SIGNS[endpoint])
        if objective > self._incumbents[endpoint]:
            self._extremes[endpoint], self._incumbents[endpoint] = subset, objective

    def _get_subset(self, branch: int, side: int) -> Mask:
        """The branch's short set, or for the side OUT its long one."""
        fixed = np.zeros(self._variable_count, bool)
        while branch:
            branch, is_in = self._tree.parent[branch], branch % 2
            if is_in == (side == IN):
                fixed |= self._regressions.implies[side, self._tree.variable[branch]]
        return fixed if side == IN else ~fixed

    def restart_local_search(self) -> None:
        for endpoint, sign in enumerate(_SIGNS):
            branch = self._leaves[(sign * self._tree.outer[self._leaves, endpoint]).argmax()]
            self._improve_incumbent(self._get_subset(branch, IN), endpoint)

    def _update_incumbents(self, branches: slice) -> None:
        for endpoint, sign in enumerate(_SIGNS):
            endpoints = np.fmax(sign * self._tree.inner[branches, endpoint], -np.inf)
            branch = branches.start + int(endpoints.argmax())
            if endpoints.max() > self._incumbents[endpoint] + _TOLERANCE * self._incumbents.sum():
                self._improve_incumbent(self._get_subset(branch, IN if branch % 2 else OUT), endpoint)

    def _find_gaps(self, gap_count: int) -> Floats:
        """`(gap, 2)`: where no interval is attained: the two rays, or else the `gap_count` widest inner gaps."""
        if not gap_count:
            return np.array([[-np.inf, -self._incumbents[0]], [self._incumbents[1], np.inf]])
        low, high = np.sort(self._tree.inner[: 2 * self.split_count + 1], axis=0).T
        between = np.column_stack((high[:-1], low[1:]))[high[:-1] < low[1:]]
        return between[(between[:, 0] - between[:, 1]).argsort()[:gap_count]]

    def refine_bounds(self, max_splits: int, gap_count: int) -> bool:
        """Continue up to a total of `max_splits`. Return True if no branch needs another split."""
        tree = self._tree
        while True:
            outer, gaps = tree.outer[self._leaves], self._find_gaps(gap_count)
            # How far a branch's upper bound must fall, or its lower bound rise, to leave a gap.
            overlap, signs = np.zeros(len(outer)), np.ones(len(outer))
            for start, stop in gaps:
                with np.errstate(invalid="ignore"):
                    fall, rise = outer[:, 1] - start, stop - outer[:, 0]
                    is_larger = np.fmin(fall, rise) > overlap
                    overlap[is_larger] = np.fmin(fall, rise)[is_larger]
                    signs[is_larger] = np.where(fall < rise, 1.0, -1.0)[is_larger]
            (open_leaves,) = (overlap > _TOLERANCE * self._incumbents.sum()).nonzero()
            open_leaves = open_leaves[tree.fixed[self._leaves[open_leaves]].sum(axis=1) < self._variable_count]
            if not open_leaves.size or self.split_count >= max_splits:
                return not open_leaves.size
            batch_size = min(max(int(_BATCH_FRACTION * len(open_leaves)), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
            count = min(batch_size, len(open_leaves), max_splits - self.split_count)
            selected = np.sort(open_leaves[np.argpartition(-overlap[open_leaves], count - 1)[:count]])
            self._split_leaves(selected, signs[selected])

    def _split_leaves(self, indices: Ints, signs: Floats) -> None:
        first = 2 * self.split_count + 1
        split_branches(self._regressions, self._tree, self._cursor, self._leaves[indices], signs, first)
        self.split_count += len(indices)
        children = first + 2 * np.arange(len(indices))
        self._leaves[indices] = children
        self._leaves = np.insert(self._leaves, indices + 1, children + 1)
        self._update_incumbents(slice(first, 2 * self.split_count + 1))

    def get_cover(self) -> Cover:
        tree, leaves = self._tree, self._leaves
        return Cover(tree.outer[leaves], tree.scale[leaves], tree.fixed[leaves, OUT], self._extremes)


@inline
def _compute_endpoint(cause: float, cross: float, outcome: float, sign: float, critical: float) -> float:
    return (sign * cross + critical * math.sqrt(cause * outcome - cross * cross)) / cause


@kernel
def _toggle_variable(
    swept: Floats, regressions: SubsetRegressions, included: Mask, blockers: Ints, variable: int, column: Floats
) -> None:
    """The sweep operator, which is its own inverse but for a sign."""
    pivot, is_leaving = swept[variable, variable], included[variable]
    for row in range(column.size):
        column[row] = swept[variable, row]
    for row in range(column.size):
        weight = column[row] / pivot
        for other in range(column.size):
            swept[row, other] -= weight * column[other]
    for row in range(column.size):
        swept[row, variable] = swept[variable, row] = (-column[row] if is_leaving else column[row]) / pivot
    swept[variable, variable] = -1 / pivot
    included[variable] = not is_leaving
    for other in range(included.size):
        if other != variable:
            blockers[OUT, other] += (-1 if is_leaving else 1) * regressions.implies[IN, variable, other]
            blockers[IN, other] += (1 if is_leaving else -1) * regressions.implies[OUT, variable, other]


@kernel
def _run_local_search(
    swept: Floats,
    regressions: SubsetRegressions,
    start: Mask,
    sign: float,
    included: Mask,
    blockers: Ints,
    column: Floats,
) -> float:
    """`blockers[side, v]` counts the variables that must move to that side before v can."""
    count = included.size
    for variable in range(count):
        if start[variable] and swept[variable, variable] > _MIN_PIVOT:
            _toggle_variable(swept, regressions, included, blockers, variable, column)
    objective = -math.inf
    for _ in range(2 * count + 1):
        cause, cross, outcome = swept[count, count], swept[count, count + 1], swept[count + 1, count + 1]
        excluded_count = count - included.sum()
        objective = _compute_endpoint(cause, cross, outcome, sign, regressions.critical[excluded_count])
        best, best_objective = -1, objective + _MIN_GAIN
        for variable in range(count):
            pivot, is_leaving = swept[variable, variable], included[variable]
            if blockers[OUT if is_leaving else IN, variable] or not (is_leaving or pivot > _MIN_PIVOT):
                continue
            x, y = swept[count, variable], swept[count + 1, variable]
            critical = regressions.critical[excluded_count + 1 if is_leaving else excluded_count - 1]
            candidate = _compute_endpoint(
                cause - x * x / pivot, cross - x * y / pivot, outcome - y * y / pivot, sign, critical
            )
            if candidate > best_objective:
                best, best_objective = variable, candidate
        if best < 0:
            break
        _toggle_variable(swept, regressions, included, blockers, best, column)
    return objective


def _search_locally(regressions: SubsetRegressions, start: Mask, sign: float) -> tuple[Mask, float]:
    """From `start`, add or drop one variable at a time while `sign * endpoint` grows. Also return that product.

    The result is only a proposal, so rounding error cannot invalidate the bounds.
    """
    included, blockers = np.zeros(len(start), bool), np.zeros((2, len(start)), np.int64)
    blockers[IN] = regressions.implies[IN].sum(axis=1) - 1
    objective = _run_local_search(
        regressions.matrices[IN].copy(), regressions, start, sign, included, blockers, np.empty(len(start) + 2)
    )
    # A collinear variable that was skipped may be implied by the others.
    return np.asarray(regressions.implies[IN, included].any(axis=0)), objective
