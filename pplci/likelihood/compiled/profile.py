"""The profile of an estimand about which nothing is known: it may be bounded, unidentified, or have a pole."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from pplci.arrays import Floats
from pplci.likelihood.compiled.objective import ModelObjective
from pplci.likelihood.profile import (
    Interval,
    LocalProfile,
    ProfilePoint,
    build_convergence_error,
    compute_root_deviance,
)
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature, DifferentiableFunction, Solution, maximize
from pplci.value_set import merge_intervals

_MAX_LINE_STEPS = 70
_MAX_OVERSHOOT = 1.3
"""A line search ends where the root deviance is between its critical value and this multiple of it."""
_UNBOUNDED_DISTANCE = 1e6
"""In lengths of the first step. If a target this far from the origin is accepted, the set is unbounded."""
_LIMIT_TOLERANCE = 1e-7
"""Relative to the distance from the origin. An estimand this close to its limit along a line has reached it."""
_FLAT_EIGENVALUE, _FLAT_RIDGE = 1e-9, 1e-6
_MAX_INTERPOLATED_DROP, _MAX_ENDPOINT_ERROR = 5.0, 1e-2
"""In log-likelihood."""
_RESTART_COUNT = 4
_PROBE_COUNT, _MIN_PROBE_COUNT = 64, 8
_MAX_NONLINEARITY = 0.05
"""In standard errors. An expensive estimand that is this close to linear at the first probes gets no others."""
_MAX_EXTENSIONS = 20
_MAX_JUMP_ITERATIONS = 20


class ModelProfile(LocalProfile):
    """Each step starts from a line search in the parameters, so that its target is one that the estimand can take.

    Any accepted point whose estimand lies outside the set found so far starts another interval. Such points come from
    the line searches, which may cross a pole, and from random probes of the likelihood region.
    `bounds` are the limits of the estimand's range, as far as they are known.
    """

    _max_failures = 12
    _root_tolerance = 2e-5
    _objective: ModelObjective

    def __init__(
        self,
        objective: ModelObjective,
        estimand: DifferentiableFunction,
        maxima: list[Solution],
        bounds: Interval = (-np.inf, np.inf),
        *,
        is_expensive: bool = False,
    ) -> None:
        super().__init__(objective, estimand, maxima)
        self._bounds = bounds
        self._min_probe_count = _MIN_PROBE_COUNT if is_expensive else _PROBE_COUNT
        self._accepted: list[ProfilePoint] = []
        self._path: list[ProfilePoint] = []
        """The accepted points of the present endpoint's search."""

    @cached_property
    def standard_error(self) -> float:
        """Infinite if the estimand changes along a flat direction, by more than the Hessian's error explains."""
        point = self._maxima[0].point
        information = self._get_wald_approximation(self._maxima[0]).information
        information.relative_error = self._objective.options.hessian_error
        variances = information.whiten(self._estimand(point)[1], _FLAT_EIGENVALUE) ** 2
        is_flat = np.abs(information.eigenvalues) < _FLAT_EIGENVALUE
        return np.inf if variances[is_flat].any() else float(np.sqrt(variances.sum()))

    @cached_property
    def _max_distance(self) -> float:
        """If a target this far from the origin is accepted, the set is unbounded."""
        if np.isfinite(self.standard_error):
            return _UNBOUNDED_DISTANCE**2 * (abs(self.estimate) + self.standard_error) or np.inf
        # Along a flat direction, measure in the standard error that known nuisance parameters would give.
        point = self._maxima[0].point
        precisions = np.abs(self._objective.differentiate(point, SMOOTHING_WIDTHS[0]).hessian.diagonal())
        slopes = np.abs(self._estimand(point)[1]) / np.sqrt(np.where(precisions > 0, precisions, 1.0))
        return _UNBOUNDED_DISTANCE * (abs(self.estimate) + slopes.max())

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        threshold = self.max_log_likelihood - max_deviance / 2
        intervals: list[Interval] = []
        self._accepted = self._find_origins(threshold)
        with np.errstate(all="ignore"):
            for _ in range(len(self._maxima) + _MAX_EXTENSIONS):
                origin = self._find_uncovered_point(intervals, threshold)
                if origin is None:
                    return merge_intervals(intervals)
                intervals.append(
                    (self._find_endpoint(origin, -1, threshold), self._find_endpoint(origin, 1, threshold))
                )
        self.has_failed = True
        return [self._bounds]

    def _find_uncovered_point(self, intervals: list[Interval], threshold: float) -> ProfilePoint | None:
        def is_uncovered(target: float) -> bool:
            return bool(np.isfinite(target)) and not any(lower <= target <= upper for lower, upper in intervals)

        if candidates := [point for point in self._accepted if is_uncovered(point.target)]:
            # Prefer a maximum, and then the point furthest from any pole.
            return self._solve_from(
                min(candidates, key=lambda point: 0 if point.solution.converged else abs(point.target))
            )
        best = self._maxima[0]
        axes = self._get_wald_approximation(best).information.inverse_root
        rng, limits = np.random.default_rng(0), self._objective.max_steps
        directions = rng.standard_normal((_PROBE_COUNT, axes.shape[1]))
        radii = compute_root_deviance(best.value, threshold) * rng.uniform(0.5, 1, _PROBE_COUNT)
        (center, slopes), nonlinearity = self._estimand(best.point), 0.0
        for index, (direction, radius) in enumerate(zip(directions, radii, strict=True)):
            if index == self._min_probe_count and nonlinearity < _MAX_NONLINEARITY * np.linalg.norm(slopes @ axes):
                break
            point = best.point + np.clip(radius * axes @ direction / np.linalg.norm(direction), -limits, limits)
            target, _ = self._estimand(point)
            nonlinearity = np.maximum(nonlinearity, abs(target - center - slopes @ (point - best.point)))
            if is_uncovered(target) and (value := self._objective.evaluate(point)) >= threshold:
                return self._solve_from(ProfilePoint(target, Solution(point, value, False)))
        return None

    def _solve_from(self, feasible: ProfilePoint) -> ProfilePoint:
        """Maximize at the target of `feasible`, which is returned if nothing higher is found."""
        if feasible.solution.converged:
            return feasible
        solution = self._maximize_at_target(feasible.target, feasible.solution.point)
        is_higher = self._compute_attained_value(feasible.target, solution) >= feasible.solution.value - 1e-6
        return ProfilePoint(feasible.target, solution) if is_higher else feasible

    def _step_outwards(
        self, origin: ProfilePoint, inside: ProfilePoint, sign: int, threshold: float, retry_count: int
    ) -> ProfilePoint | float:
        if inside is origin:
            self._path = [origin]
        elif inside is not self._path[-1]:
            self._path.append(inside)
        distances = [abs(point.target - origin.target) for point in self._path]
        # Along the path's secant, unless that has failed or leads nowhere.
        directions = [self._compute_wald_direction(inside, sign)]
        if len(self._path) > 1 and retry_count % 2 == 0:
            directions.insert(0, (inside.solution.point - self._path[-2].solution.point) / 4)
        to_initial_point = self._objective.graph.initial_point - inside.solution.point
        for direction in (*directions, to_initial_point / 4):
            start = self._search_line(origin, inside, direction, sign, threshold)
            if not isinstance(start, ProfilePoint):
                return float(np.clip(start, *self._bounds))
            if sign * (start.target - inside.target) > _compute_resolution(origin, inside):
                break
        else:
            return self._get_attained_limit(origin, inside, sign)
        if len(distances) > 1 and distances[-1] > _UNBOUNDED_DISTANCE * distances[1]:
            return self._get_outer_bound(inside, sign)
        if retry_count:
            point = inside.solution.point + (start.solution.point - inside.solution.point) / 2**retry_count
            start = ProfilePoint(self._estimand(point)[0], Solution(point, self._objective.evaluate(point), False))
        trial = self._solve_from(start)
        if not trial.solution.converged and not trial.solution.value >= threshold:
            raise build_convergence_error(trial.target)
        if retry_count or len(distances) == 1 or trial.solution.value < threshold:
            return trial
        return self._extrapolate_target(origin, inside, trial, threshold) or trial

    def _extrapolate_target(
        self, origin: ProfilePoint, previous: ProfilePoint, inside: ProfilePoint, threshold: float
    ) -> ProfilePoint | None:
        """On a curved ridge a line soon leaves the likelihood region, so try the target that the profile predicts."""
        radius = compute_root_deviance(self.max_log_likelihood, threshold)
        reached = compute_root_deviance(self.max_log_likelihood, inside.solution.value)
        step = (inside.target - origin.target) * min(radius / max(reached, 1e-9) - 1, 2)
        target, (lower, upper) = inside.target + step, self._bounds
        if abs(step) < abs(inside.target - previous.target) or not lower < target < upper:
            return None
        options = self._objective.options._replace(max_iterations=_MAX_JUMP_ITERATIONS)
        solution = maximize(self._objective, inside.solution.point, self._estimand, target, options)
        midpoint_target, _ = self._estimand((inside.solution.point + solution.point) / 2)
        is_connected = 0 < (midpoint_target - inside.target) / step < 1
        return ProfilePoint(target, solution) if solution.converged and is_connected else None

    def _compute_wald_direction(self, inside: ProfilePoint, sign: int) -> Floats:
        """Return the change of the point that moves the estimand by one standard error, and costs least."""
        _, gradient = self._estimand(inside.solution.point)
        hessian = self._objective.differentiate(inside.solution.point, SMOOTHING_WIDTHS[0]).hessian
        if not np.isfinite(hessian.sum() + gradient.sum()):
            raise build_convergence_error(inside.target)
        # A ridge makes all flat directions equally flat, so that they do not mix.
        ridge = _FLAT_RIDGE * np.diag(np.abs(hessian.diagonal())) if np.isinf(self.standard_error) else 0.0
        direction = Curvature(ridge - hessian, relative_error=self._objective.options.hessian_error).solve(gradient)
        if np.isinf(self.standard_error):
            # A long step along one flat direction would magnify an error along another.
            sizes = np.abs(direction) * np.sqrt(np.abs(hessian.diagonal()))
            direction[(sizes < self._objective.options.hessian_error * sizes.max()) & (gradient == 0)] = 0.0
        return sign * direction / (np.sqrt(direction @ gradient) or 1.0)

    def _search_line(
        self, origin: ProfilePoint, inside: ProfilePoint, direction: Floats, sign: int, threshold: float
    ) -> ProfilePoint | float:
        """Return a point just outside the likelihood region, or else the furthest one inside it.

        If the estimand reaches its limit along the line within the region, return that limit.
        """
        base, radius = inside.solution.point, compute_root_deviance(self.max_log_likelihood, threshold)
        initial_root = compute_root_deviance(self.max_log_likelihood, inside.solution.value)
        first_length = max(1.03 * radius - initial_root, 0.05)
        length = first_length / max((first_length * np.abs(direction) / self._objective.max_steps).max(), 1.0)
        furthest, lower, upper = inside, 0.0, np.inf
        for _ in range(_MAX_LINE_STEPS if direction.any() else 0):
            point = base + length * direction
            target, gradient = self._estimand(point)
            trial = ProfilePoint(target, Solution(point, self._objective.evaluate(point), False))
            root = compute_root_deviance(self.max_log_likelihood, trial.solution.value)
            is_progress = sign * (target - furthest.target) > 0 and sign * gradient @ direction >= 0
            if is_progress and radius < root <= _MAX_OVERSHOOT * radius:
                return trial
            if root <= radius:
                self._accepted.append(trial)
            if is_progress and root <= radius:
                furthest, lower = trial, length
                distance = abs(target - origin.target)
                if distance > self._max_distance:
                    return sign * np.inf
                limit, _ = self._estimand(base + 1e9 * length * direction)
                is_at_limit = 0 <= sign * (limit - target) <= _LIMIT_TOLERANCE * distance + 1e-15 * abs(target)
                if is_at_limit and not self._objective.evaluate(base + 3 * length * direction) < threshold:
                    return limit
            else:
                upper = length
            predicted = length * (1.05 * radius - initial_root) / max(root - initial_root, 1e-9)
            if np.isinf(upper):
                length = float(np.clip(predicted, 1.05 * length, 3 * length))
            else:
                is_inner = is_progress and 0.8 * lower + 0.2 * upper < predicted < 0.2 * lower + 0.8 * upper
                length = predicted if is_inner else (lower + upper) / 2
            if upper - lower < 1e-14 * upper:
                break
        return furthest

    def _get_attained_limit(self, origin: ProfilePoint, inside: ProfilePoint, sign: int) -> float:
        """No line leads further. That is no failure if the estimand is stationary there, as a square is at 0."""
        slopes = np.abs([self._estimand(point.solution.point)[1] for point in self._path])
        margin = 10 * _compute_resolution(origin, inside)
        if not (slopes[-1] <= 1e-3 * slopes.max(axis=0)).all():
            raise build_convergence_error(inside.target)
        return (
            0.0
            if 0 <= -sign * inside.target <= margin
            else float(np.clip(inside.target + sign * margin, *self._bounds))
        )

    def _maximize_between(self, target: float, solutions: dict[float, Solution]) -> Solution:
        """Start from the neighbors' interpolation if they are close in likelihood, and otherwise from the higher."""
        below, above = (
            max(each for each in solutions if each < target),
            min(each for each in solutions if each > target),
        )
        lower, higher = sorted((solutions[below], solutions[above]), key=lambda solution: solution.value)
        starts = [higher.point, lower.point]
        if higher.value - lower.value < _MAX_INTERPOLATED_DROP:
            fraction = (target - below) / (above - below)
            starts.insert(0, (1 - fraction) * solutions[below].point + fraction * solutions[above].point)
        for start in starts:
            solution = self._maximize_at_target(target, start)
            if solution.converged and (solution.value >= lower.value or start is higher.point):
                return solution
        raise build_convergence_error(target)

    def _find_root(self, inside: ProfilePoint, outside: ProfilePoint, threshold: float) -> ProfilePoint:
        """A profile is continuous, so a jump across `threshold` shows that a solve missed the maximum."""
        endpoint = super()._find_root(inside, outside, threshold)
        if abs(endpoint.solution.value - threshold) > _MAX_ENDPOINT_ERROR:
            raise build_convergence_error(endpoint.target)
        return endpoint

    def _propose_restarts(self, origin: ProfilePoint, endpoint: ProfilePoint, threshold: float) -> Iterable[Floats]:
        starts = [*self._objective.release_bounds(endpoint.solution)]
        starts += [maximum.point for maximum in self._maxima[1:4]]
        best, point, limits = self._maxima[0], endpoint.solution.point, self._objective.max_steps
        # Where the likelihood is still close to its quadratic approximation, nearby starts lead to the same maximum.
        whitened = np.linalg.lstsq(self._get_wald_approximation(best).information.inverse_root, point - best.point)[0]
        if not 0.7 < np.linalg.norm(whitened) / compute_root_deviance(best.value, threshold) < 1.3:
            random_starts = self._draw_starts(best, endpoint.solution, _RESTART_COUNT)
            starts += [np.clip(start, point - limits, point + limits) for start in random_starts]
        return [self._objective.limit_start(start, point) for start in starts]

    def _improve_solution(
        self, target: float, solution: Solution, maximum: Solution, cutoff: float = -np.inf
    ) -> Solution:
        """Random restarts are left to the endpoints, since a curve has many points."""
        starts = self._objective.release_bounds(solution)
        improvements = list(self._run_restarts(ProfilePoint(target, solution), starts, cutoff))
        return improvements[-1].solution if improvements else solution

    def _get_outer_bound(self, inside: ProfilePoint, sign: int) -> float:
        return self._bounds[sign > 0]

    def _maximize_at_target(self, target: float, start: Floats, cutoff: float = -np.inf) -> Solution:
        return maximize(self._objective, start, self._estimand, target, self._objective.options._replace(cutoff=cutoff))


def _compute_resolution(origin: ProfilePoint, inside: ProfilePoint) -> float:
    """Return the least step from `inside` that counts as progress."""
    distance = abs(inside.target - origin.target)
    return _LIMIT_TOLERANCE * np.clip(abs(inside.target), _LIMIT_TOLERANCE * distance, distance)
