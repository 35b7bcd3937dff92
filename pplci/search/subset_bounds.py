"""Bounds on the intervals of all the subsets in a *branch* of the search tree, where each variable is in, out or free.

The *short* regression adjusts for the variables that are in, and the *long* one for the free ones too. Putting a
variable in eliminates it from the scatter matrix, and leaving it out eliminates it from the inverse. So the two are
one step on different *sides*. docs/mathematics.md derives the bounds.
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.numerics.kernel import inline, kernel

IN, OUT = 0, 1
_MIN_PIVOT = 1e-6
"""Eliminating a variable with less than this fraction of its square left would cost too many digits. Skipping that step
leaves the short fit shorter or the long fit longer, so the bounds still hold."""
_SQUARE, _WITH_CAUSE, _WITH_OUTCOME, _COLUMN = range(4)
_MIN_GAIN = 1e-3
"""As a fraction of a branch's bound. It ranks variables that tighten only one child by their gain there."""


class SubsetRegressions(NamedTuple):
    """The regressions of an outcome on a cause and on a subset of n variables."""

    matrices: Floats
    """`(side, n + 2, n + 2)`: the scatter of the variables, the cause and the outcome; and its inverse."""
    implies: Mask
    """`(side, n, n)`: `[side, a, b]` if fixing a on that side fixes b there too. It is transitive."""
    critical: Floats
    """`(n + 1,)`: the t critical value over the root of the df, by the number of variables that are out."""


class SearchTree(NamedTuple):
    """Branch 0 contains every subset. An odd branch puts its parent's `variable` in, and the next one leaves it out."""

    parent: Ints
    variable: Ints
    fixed: Ints
    """`(branch, side)`: how many variables are in, and how many out."""
    outer: Floats
    """`(branch, 2)`: endpoints that enclose the interval of every subset in the branch."""
    scale: Floats
    """An upper bound on each of their standard errors times the root of its df."""
    inner: Floats
    """`(branch, 2)`: the interval of an odd branch's short regression, or of an even branch's long one."""

    @classmethod
    def allocate(cls, capacity: int) -> SearchTree:
        parent, variable = np.zeros((2, capacity), np.int64)
        outer, inner = np.empty((2, capacity, 2))
        return cls(parent, variable, np.zeros((capacity, 2), np.int64), outer, np.empty(capacity), inner)


class TreeCursor(NamedTuple):
    """The eliminations down to the branch that was last visited. Its neighbours in the tree share most of them."""

    stack: Floats
    """`(side, steps taken, 4, n + 2)`: the Schur complement's diagonal and last two rows, and a Cholesky column."""
    order: Ints
    """`(side, step)`: the variables that are fixed."""
    steps: Ints
    """`(side,)`: the number of those."""
    free: Mask
    path: Ints
    """`(2, n + 2)`: the branches from the root to the last one, ended by -1; and scratch for the next path."""
    gains: Floats

    @classmethod
    def from_root(cls, regressions: SubsetRegressions) -> TreeCursor:
        variable_count = len(regressions.critical) - 1
        stack = np.empty((2, variable_count + 1, 4, variable_count + 2))
        stack[:, 0, _SQUARE] = regressions.matrices.diagonal(axis1=1, axis2=2)
        stack[:, 0, _WITH_CAUSE : _WITH_OUTCOME + 1] = regressions.matrices[:, variable_count:]
        order, steps = np.zeros((2, variable_count), np.int64), np.zeros(2, np.int64)
        free, path = np.ones(variable_count, bool), np.full((2, variable_count + 2), -1)
        return cls(stack, order, steps, free, path, np.empty(variable_count))


type Fit = tuple[float, float, float]
"""The slope, the reciprocal of the cause's residual sum of squares, and the outcome's residual sum of squares."""


@inline
def _compute_fit(side: int, cause: float, cross: float, outcome: float) -> Fit:
    """From the remaining entries for the cause and the outcome, in the scatter or in its inverse."""
    if side == IN:
        return cross / cause, 1 / cause, outcome - cross * cross / cause
    return -cross / outcome, cause - cross * cross / outcome, 1 / outcome


@inline
def _compute_fit_after(side: int, frame: Floats, variable: int, weight: float) -> Fit:
    """If `variable` were eliminated too. `weight` is the reciprocal of its square, or 0 for the fit as it is."""
    cause, outcome = frame[_WITH_CAUSE, variable], frame[_WITH_OUTCOME, variable]
    last = frame.shape[1] - 1
    return _compute_fit(
        side,
        frame[_WITH_CAUSE, last - 1] - weight * cause * cause,
        frame[_WITH_CAUSE, last] - weight * cause * outcome,
        frame[_WITH_OUTCOME, last] - weight * outcome * outcome,
    )


@inline
def _compute_bound(short: Fit, long: Fit, sign: float, critical: float, tilt: float) -> float:
    """An upper bound on `sign * slope + critical * sqrt(rss * reciprocal)`, for any fit between the two; `tilt` > 0."""
    rss_weight, reciprocal_weight = critical * tilt / 2, critical / tilt / 2
    slopes, reciprocals, squares = sign * (long[0] - short[0]), long[1] - short[1], short[2] - long[2]
    middle = sign * (short[0] + long[0]) + reciprocal_weight * (short[1] + long[1]) + rss_weight * (short[2] + long[2])
    along = slopes + reciprocal_weight * reciprocals - rss_weight * squares
    across = abs(reciprocals * squares - slopes * slopes) * (1 + critical * critical)
    return (middle + math.sqrt(across + along * along)) / 2


@inline
def _compute_middle_tilt(short: Fit, long: Fit) -> float:
    return math.sqrt((short[1] + long[1]) / (short[2] + long[2]))


@kernel
def _eliminate_variable(matrix: Floats, stack: Floats, step: int, variable: int) -> None:
    """One column of a Cholesky factor, from those before it. That costs a row for each, and not a whole matrix."""
    before, after, width = stack[step], stack[step + 1], matrix.shape[0]
    column, square = after[_COLUMN], before[_SQUARE, variable]
    for other in range(width):
        column[other] = matrix[variable, other]
    for earlier in range(1, step + 1):
        along = stack[earlier, _COLUMN]
        weight = along[variable]
        for other in range(width):
            column[other] -= weight * along[other]
    scale = 1 / math.sqrt(square) if square > _MIN_PIVOT * matrix[variable, variable] else 0.0
    cause, outcome = column[width - 2] * scale, column[width - 1] * scale
    for other in range(width):
        column[other] *= scale
    for other in range(width):
        after[_SQUARE, other] = before[_SQUARE, other] - column[other] * column[other]
    for row, weight in ((_WITH_CAUSE, cause), (_WITH_OUTCOME, outcome)):
        for other in range(width):
            after[row, other] = before[row, other] - weight * column[other]


@kernel
def _fix_variable(regressions: SubsetRegressions, cursor: TreeCursor, side: int, variable: int) -> None:
    implied, free, count = regressions.implies[side, variable], cursor.free, cursor.steps
    for other in range(free.size):
        if implied[other] and free[other]:
            _eliminate_variable(regressions.matrices[side], cursor.stack[side], count[side], other)
            free[other], cursor.order[side, count[side]] = False, other
            count[side] += 1


@inline
def _unfix_variables(cursor: TreeCursor, fixed: Ints) -> None:
    for side in range(2):
        for step in range(fixed[side], cursor.steps[side]):
            cursor.free[cursor.order[side, step]] = True
        cursor.steps[side] = fixed[side]


@inline
def _move_cursor(regressions: SubsetRegressions, tree: SearchTree, cursor: TreeCursor, branch: int) -> None:
    path, upwards = cursor.path[0], cursor.path[1]
    depth, upwards[0] = 0, branch
    while upwards[depth]:
        upwards[depth + 1] = tree.parent[upwards[depth]]
        depth += 1
    shared = 0
    while shared < depth and path[shared + 1] == upwards[depth - shared - 1]:
        shared += 1
    _unfix_variables(cursor, tree.fixed[upwards[depth - shared]])
    for index in range(shared + 1, depth + 1):
        path[index] = upwards[depth - index]
        _fix_variable(regressions, cursor, 1 - path[index] % 2, tree.variable[tree.parent[path[index]]])
    path[depth + 1] = -1


@inline
def _select_branching_variable(regressions: SubsetRegressions, cursor: TreeCursor, sign: float) -> int:
    """The variable that tightens both children most, on the side that `sign` gives."""
    inside, outside = cursor.stack[IN, cursor.steps[IN]], cursor.stack[OUT, cursor.steps[OUT]]
    short, long = _compute_fit_after(IN, inside, 0, 0.0), _compute_fit_after(OUT, outside, 0, 0.0)
    critical, tilt, gains = regressions.critical[cursor.steps[OUT]], _compute_middle_tilt(short, long), cursor.gains
    bound = _compute_bound(short, long, sign, critical, tilt)
    min_gain = _MIN_GAIN * (bound - sign * (short[0] + long[0]) / 2)
    for variable in range(gains.size):
        longer = _compute_fit_after(IN, inside, variable, 1 / inside[_SQUARE, variable])
        shorter = _compute_fit_after(OUT, outside, variable, 1 / outside[_SQUARE, variable])
        if_in = _compute_bound(longer, long, sign, critical, tilt)
        if_out = _compute_bound(short, shorter, sign, critical, tilt)
        gains[variable] = (bound - if_in + min_gain) * (bound - if_out + min_gain)
    best, best_gain = -1, -1.0
    for variable in range(gains.size):
        if cursor.free[variable] and (best < 0 or gains[variable] > best_gain):
            best, best_gain = variable, gains[variable] if gains[variable] > 0 else 0.0  # NaN gains nothing.
    return best


@kernel
def record_branch(regressions: SubsetRegressions, tree: SearchTree, cursor: TreeCursor, branch: int) -> None:
    """Fill in the branch that the cursor points to."""
    inside, outside = cursor.steps[IN], cursor.steps[OUT]
    short = _compute_fit_after(IN, cursor.stack[IN, inside], 0, 0.0)
    long = _compute_fit_after(OUT, cursor.stack[OUT, outside], 0, 0.0)
    tree.fixed[branch, IN], tree.fixed[branch, OUT] = inside, outside
    tree.scale[branch] = math.sqrt(short[2] * long[1])
    critical = regressions.critical[outside]
    fit, fit_critical = (short, regressions.critical[cursor.free.size - inside]) if branch % 2 else (long, critical)
    for endpoint in range(2):
        sign = 2.0 * endpoint - 1.0
        at_corner = _compute_bound(short, long, sign, critical, math.sqrt(long[1] / short[2]))
        bound = min(at_corner, _compute_bound(short, long, sign, critical, _compute_middle_tilt(short, long)))
        tree.outer[branch, endpoint] = sign * (bound if bound < math.inf else math.inf)  # NaN bounds nothing.
        tree.inner[branch, endpoint] = fit[0] + sign * fit_critical * math.sqrt(fit[1] * fit[2])


@kernel
def split_branches(
    regressions: SubsetRegressions,
    tree: SearchTree,
    cursor: TreeCursor,
    branches: Ints,
    signs: Floats,
    first_child: int,
) -> None:
    """Give each of the `branches` two children, so as to tighten its lower (sign -1) or upper (1) bound."""
    for index in range(branches.size):
        branch = branches[index]
        _move_cursor(regressions, tree, cursor, branch)
        tree.variable[branch] = _select_branching_variable(regressions, cursor, signs[index])
        for side in range(2):
            child = first_child + 2 * index + side
            tree.parent[child] = branch
            _fix_variable(regressions, cursor, side, tree.variable[branch])
            record_branch(regressions, tree, cursor, child)
            _unfix_variables(cursor, tree.fixed[branch])
