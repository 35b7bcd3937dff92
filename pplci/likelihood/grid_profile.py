"""A `Profile` that is first evaluated on a grid over the whole real line, for weakly identified estimands.

Such a profile can have a horizontal asymptote, or fall and rise again. `LocalProfile` would then miss an interval
that contains no local maximum, such as the second ray of the set for a weak instrumental variable.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from pplci.arrays import Floats
from pplci.likelihood.profile import Interval, Profile, ProfilePoint, is_accepted
from pplci.numerics.newton import DifferentiableFunction, Objective, OptimizerOptions, Solution, maximize

_GRID_LIMIT = 200.0
"""Here a profile is near its asymptote, and linear in one over the target. Far beyond, rounding error dominates."""
_MIN_ASYMPTOTE_RATIO = 0.8
"""Of the asymptotic deviance to that at `_GRID_LIMIT`. A steeper fall comes from a poor solve at the nearer target."""
_GRID_RATIO = 3.0
"""Each grid target is this many times as far from the estimate as the previous one."""
_MIN_RELATIVE_GAIN = 1e-5
"""Of the gap to the maximum, or of 1: more than two solutions at one local maximum can differ by."""
_BATCH_OPTIONS, _MAX_BATCHES = OptimizerOptions(max_iterations=8, max_corrections=2), 10
"""The progress of a solve is assessed after each batch of iterations."""
_EXTRAPOLATED_BATCHES, _PLATEAU_FRACTION = 20, 0.06
"""It is on a plateau if that many more batches would close this fraction of its gap, for each batch so far."""
_MAX_PASSES = 10
"""Of finding all endpoints. A restart that finds a higher ridge updates the grid, and calls for another pass."""


class GridProfile(Profile):
    """The estimand must be scaled so that its plausible values are of order 1. `maxima` may be unconverged.

    `propose_starts(point, target)` returns modifications of `point` at which the estimand equals `target`, and
    `default_start` is used if no maximum has converged.
    """

    _max_failures = 0
    _max_root_iterations = 15
    _min_restart_gain = 1e-3
    """A smaller gain would move an endpoint by less than a thousandth of a standard error."""

    def __init__(
        self,
        objective: Objective,
        estimand: DifferentiableFunction,
        maxima: list[Solution],
        propose_starts: Callable[[Floats, float], list[Floats]],
        default_start: Floats,
    ) -> None:
        super().__init__(objective, estimand, maxima)
        self._propose_starts = propose_starts
        self._grid: dict[float, Solution] = {}
        """The best known solution at each target."""
        self._has_new_ridge = False
        self._fill_grid(default_start)
        self._max_log_likelihood = max(maxima[0].value, *(solution.value for solution in self._grid.values()))

    @property
    def max_log_likelihood(self) -> float:
        return self._max_log_likelihood

    @cached_property
    def asymptotic_deviances(self) -> tuple[float, float]:
        """Lower bounds on the deviance as the target tends to minus and to plus infinity."""

        def extrapolate_deviance(limit: float) -> float:
            outer, inner = (self._compute_deviance(self._grid[target]) for target in (limit, limit / 2))
            return float(np.clip(2 * outer - inner, _MIN_ASYMPTOTE_RATIO * outer, outer))

        return extrapolate_deviance(-_GRID_LIMIT), extrapolate_deviance(_GRID_LIMIT)

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        for _ in range(_MAX_PASSES):
            self._has_new_ridge = False
            intervals = super().compute_intervals(max_deviance)
            if not self._has_new_ridge:
                intervals += self._find_rays(max_deviance)
                self.has_failed |= not intervals
                return intervals or [(-np.inf, np.inf)]
        self.has_failed = True
        return [(-np.inf, np.inf)]

    def compute_deviances(self, targets: Floats) -> Floats:
        grid_targets, deviances = np.array(sorted(self._grid)), np.full(len(targets), np.nan)
        for index, (target, right) in enumerate(zip(targets, grid_targets.searchsorted(targets), strict=True)):
            neighbors = grid_targets[max(right - 1, 0) : right + 1]
            solution = self._maximize_between(target, {neighbor: self._grid[neighbor] for neighbor in neighbors})
            if solution.converged:
                deviances[index] = max(self._compute_deviance(solution), 0.0)
        return deviances

    def _compute_deviance(self, solution: Solution) -> float:
        """Return 0 if the optimizer did not converge, so that the target is not rejected."""
        return 2 * (self.max_log_likelihood - solution.value) if solution.converged else 0.0

    def _find_rays(self, max_deviance: float) -> list[Interval]:
        """Beyond the grid there may be a local maximum, or the deviance may fall to an accepted asymptote."""
        threshold, edge = self.max_log_likelihood - max_deviance / 2, _GRID_LIMIT / 2
        estimates = [self._estimand(maximum.point)[0] for maximum in self._maxima if maximum.value >= threshold]
        return [
            (-np.inf, -edge) if sign < 0 else (edge, np.inf)
            for sign, asymptote in zip((-1, 1), self.asymptotic_deviances, strict=True)
            if asymptote <= max_deviance or any(sign * estimate >= edge for estimate in estimates)
        ]

    def _find_origins(self, threshold: float) -> list[ProfilePoint]:
        """Return the first point of each run of accepted grid points."""
        points = [ProfilePoint(target, self._grid[target]) for target in sorted(self._grid)]
        self.has_failed = any(not solution.converged and solution.value < threshold for _, solution in points)
        runs = groupby(points, key=lambda point: is_accepted(point.solution, threshold))
        return [next(run) for accepted, run in runs if accepted]

    def _step_outwards(
        self, origin: ProfilePoint, inside: ProfilePoint, sign: int, threshold: float, retry_count: int
    ) -> ProfilePoint | float:
        target = self._get_outer_bound(inside, sign)
        return target if np.isinf(target) else ProfilePoint(target, self._grid[target])

    def _get_outer_bound(self, inside: ProfilePoint, sign: int) -> float:
        """Return the next grid target."""
        return sign * min(
            (sign * target for target in self._grid if sign * target > sign * inside.target), default=np.inf
        )

    def _maximize_between(self, target: float, solutions: dict[float, Solution]) -> Solution:
        """Start from both ends of the bracket, because they may lie on different ridges."""
        first, *others = (
            self._maximize_at_target(target, solutions[bound].point) for bound in sorted(list(solutions)[:2])
        )
        return next((other for other in others if self._is_better(other, first)), first)

    def _propose_restarts(self, origin: ProfilePoint, endpoint: ProfilePoint, threshold: float) -> list[Floats]:
        """A single proposed start lies on the ridge that the grid has already followed."""
        starts = self._propose_starts(self._maxima[0].point, endpoint.target)
        return starts if len(starts) > 1 else []

    def _resume_search(self, restarts: Iterator[ProfilePoint], threshold: float) -> None:
        """A higher ridge can change any grid point, so the search resumes in the next pass."""
        if (higher := next(restarts, None)) is not None:
            self._follow_ridge(higher.target, higher.solution.point)
            self._has_new_ridge = True

    def _compute_attained_value(self, target: float, solution: Solution) -> float:
        """`solution.value` may be extrapolated, so evaluate the objective."""
        return self._objective.evaluate(solution.point) if self._is_feasible(target, solution.point) else -np.inf

    def _fill_grid(self, default_start: Floats) -> None:
        """The grid is geometric around the estimate, and starts at about one standard error."""
        edge = _GRID_LIMIT / 2
        maxima = [maximum for maximum in self._maxima if abs(self._estimand(maximum.point)[0]) < edge]
        starts = [maximum.point for maximum in maxima if maximum.converged] or [default_start]
        estimate, unsolved = self._estimand(starts[0])[0], Solution(starts[0], -np.inf, False)
        standard_error = self._get_wald_approximation(unsolved).standard_error
        spacing = float(np.clip(np.nan_to_num(standard_error, nan=1.0), 1 / _GRID_LIMIT**3, 0.1))
        distances = spacing * _GRID_RATIO ** np.arange(np.log(_GRID_LIMIT / spacing) / np.log(_GRID_RATIO))
        targets = [target for target in (*(estimate - distances), 0.0, *(estimate + distances)) if abs(target) < edge]
        self._grid = dict.fromkeys([*targets, -_GRID_LIMIT, -edge, edge, _GRID_LIMIT], unsolved)

        # An unconverged solution may still be the highest, on a peak that is narrower than the grid's spacing.
        for start in starts + [maximum.point for maximum in maxima[:1] if not maximum.converged]:
            # Round the target, so that duplicates of one maximum add only one grid point.
            offset = spacing / 100 * round((self._estimand(start)[0] - estimate) / spacing * 100)
            self._follow_ridge(estimate + offset, start)
        # At an extreme target, the starting point decides which ridge the optimizer finds.
        for target in (-edge, edge):
            for start in self._propose_starts(starts[0], target):
                self._follow_ridge(target, start)
        for target in [target for target, solution in self._grid.items() if not solution.converged]:
            for start in self._propose_starts(starts[0], target):
                self._follow_ridge(target, start)

    def _follow_ridge(self, target: float, start: Floats) -> None:
        """Solve from `start`, and continue along the grid in both directions while that improves the solutions."""
        if not self._update_grid(target, start):
            return
        targets = sorted(self._grid)
        index = targets.index(target)
        for remaining in (targets[index:], targets[index::-1]):
            for previous, current in pairwise(remaining):
                if not self._update_grid(current, self._grid[previous].point):
                    break

    def _update_grid(self, target: float, start: Floats) -> bool:
        """Solve from `start`, and return whether the solution replaced the grid's."""
        solution, incumbent = self._maximize_at_target(target, start), self._grid.get(target)
        if not np.isfinite(solution.value) or not self._is_feasible(target, solution.point):
            return False
        if incumbent is None or self._is_better(solution, incumbent):
            self._grid[target] = solution
            return True
        return False

    def _maximize_at_target(self, target: float, start: Floats, cutoff: float = -np.inf) -> Solution:
        """The supremum may be at infinite parameters, where the iterations reach a plateau but never converge.

        A plateau far below the maximum counts as converged, at a value that allows for many further gains.
        That test needs precise values, so `cutoff` is ignored.
        """
        previous_value = -np.inf
        for batch_count in range(1, _MAX_BATCHES + 1):
            solution = maximize(self._objective, start, self._estimand, target, _BATCH_OPTIONS)
            if solution.converged or not np.isfinite(solution.value) or not self._is_feasible(target, solution.point):
                break
            start, value = solution.point, self._objective.evaluate(solution.point)
            extrapolated = value + _EXTRAPOLATED_BATCHES * (value - previous_value)
            if extrapolated - value <= _PLATEAU_FRACTION * batch_count * (self._maxima[0].value - value):
                return Solution(start, extrapolated, True)
            previous_value = value
        return solution

    def _is_feasible(self, target: float, point: Floats) -> bool:
        return bool(np.isclose(self._estimand(point)[0], target))

    def _is_better(self, solution: Solution, incumbent: Solution) -> bool:
        margin = _MIN_RELATIVE_GAIN * max(self._maxima[0].value - solution.value, 1.0)
        if solution.converged and not incumbent.converged:
            return not solution.value < incumbent.value - margin
        return solution.value > incumbent.value + margin
