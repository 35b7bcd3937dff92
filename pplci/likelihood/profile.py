"""The profile inverter: the confidence set of any differentiable estimand under any `Objective`.

The profile log-likelihood at a *target* is the objective's maximum subject to `estimand(point) == target`, and the
*deviance* is twice its distance below the global maximum. The root of the deviance is nearly linear in the target,
with a slope of one over the standard error, so steps are extrapolated and roots are found on that scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.errors import UnsolvedError
from pplci.graph.matrices import compute_total_effects
from pplci.numerics.newton import (
    SMOOTHING_WIDTHS,
    Curvature,
    DifferentiableFunction,
    Objective,
    OptimizerOptions,
    Solution,
    maximize,
)

_MAX_STEPS = 120
_FLAT_EIGENVALUE = 1e-12
"""On a unit diagonal, a smaller eigenvalue is rounding error."""
_UNBOUNDED_DISTANCE = 1e7
"""In standard errors. If a target this far from the estimate is accepted, the set is unbounded."""
_OVERSHOOT = 1.05
"""Step slightly past the predicted endpoint, so that one step usually brackets it."""
_MIN_RESTARTS = 2
_MAX_RESTARTS = 8
"""For an endpoint that is far from the Wald interval's."""
_ENDPOINT_TOLERANCE = 1e-5
"""An endpoint is final if restarts raise its log-likelihood by less than this above the threshold."""

type Interval = tuple[float, float]


class LinearEffect:
    """A linear model's estimand: a call returns the total effect of `cause` on `outcome`, and its gradient.

    `sources`, `targets` and `indices` are `(edge,)`: each edge's two variables, and its weight's index in a point.
    """

    def __init__(self, cause: int, outcome: int, sources: Ints, targets: Ints, indices: Ints) -> None:
        self.indices = indices
        # Only the variables that occur get a row of the weight matrix.
        variables = np.unique([cause, outcome, *sources, *targets])
        self._variable_count = len(variables)
        self._cause, self._outcome = variables.searchsorted([cause, outcome])
        self._sources, self._targets = variables.searchsorted([sources, targets])

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        weights = np.zeros((self._variable_count, self._variable_count))
        weights[self._sources, self._targets] = point[self.indices]
        total_effects = compute_total_effects(weights)
        gradient = np.zeros(len(point))
        gradient[self.indices] = total_effects[self._cause, self._sources] * total_effects[self._targets, self._outcome]
        return float(total_effects[self._cause, self._outcome]), gradient


class _WaldApproximation(NamedTuple):
    information: Curvature
    standard_error: float


class ProfilePoint(NamedTuple):
    """The constrained maximum at one value of the estimand."""

    target: float
    solution: Solution


def compute_standard_error(information: Curvature, estimand_gradient: Floats) -> float:
    """Apply the delta method. Infinite if the estimand changes along a direction in which the likelihood is flat."""
    variances = (estimand_gradient @ information.inverse_root) ** 2
    is_flat = np.abs(information.eigenvalues) < _FLAT_EIGENVALUE
    return np.inf if variances[is_flat].sum() > variances[~is_flat].sum() else float(np.sqrt(variances.sum()))


def is_accepted(solution: Solution, threshold: float) -> bool:
    """Whether its target is in the set. An unconverged solution could have reached any value, so it rejects nothing."""
    return not solution.converged or solution.value >= threshold


def build_convergence_error(target: float) -> UnsolvedError:
    return UnsolvedError(f"The optimizer did not converge with the estimand fixed at {target:g}.")


def compute_root_deviance(reference: float, log_likelihood: float) -> float:
    return float(np.sqrt(2 * max(reference - log_likelihood, 0.0)))


class Profile(ABC):
    """Inverts the likelihood-ratio test of `estimand`. `maxima` are the objective's local maxima, best first.

    Every endpoint is found in the same way: step outwards from an accepted target until one is rejected, find the
    root between the two, and restart there in case a higher local maximum exists. A failed solve widens the set.
    Subclasses supply only the targets and the starting points to try: see `LocalProfile` and `GridProfile`.
    """

    _max_failures: int
    _max_root_iterations: int
    _root_tolerance = 0.0
    """Of the root deviance. If it is positive, it replaces a tolerance relative to the bracket."""
    _min_restart_gain: float
    """In log-likelihood. A restart that gains less has found the same local maximum again."""

    def __init__(self, objective: Objective, estimand: DifferentiableFunction, maxima: list[Solution]) -> None:
        self._objective = objective
        self._estimand = estimand
        self._maxima = maxima
        self._approximations: dict[bytes, _WaldApproximation] = {}
        self.has_failed = False
        """Whether a failed solve has widened the set."""

    @property
    def max_log_likelihood(self) -> float:
        return self._maxima[0].value

    @property
    def estimate(self) -> float:
        """The estimand at the best local maximum."""
        return self._estimand(self._maxima[0].point)[0]

    @property
    def standard_error(self) -> float:
        """The Wald standard error of `estimate`. Infinite if its maximization did not converge."""
        return self._get_wald_approximation(self._maxima[0]).standard_error if self._maxima[0].converged else np.inf

    def _get_wald_approximation(self, maximum: Solution) -> _WaldApproximation:
        """Use the widest smoothing, because a nonsmooth log-likelihood has no useful Hessian of its own."""
        key = maximum.point.tobytes()
        if key not in self._approximations:
            information = Curvature(-self._objective.differentiate(maximum.point, SMOOTHING_WIDTHS[0]).hessian)
            _, gradient = self._estimand(maximum.point)
            self._approximations[key] = _WaldApproximation(information, compute_standard_error(information, gradient))
        return self._approximations[key]

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        """Return the targets whose deviance is at most `max_deviance`. Intervals may overlap or be unbounded."""
        threshold = self.max_log_likelihood - max_deviance / 2
        return [
            (self._find_endpoint(origin, -1, threshold), self._find_endpoint(origin, 1, threshold))
            for origin in self._find_origins(threshold)
        ]

    @abstractmethod
    def compute_deviances(self, targets: Floats) -> Floats:
        """`(target,)`: the deviance at each of `targets`, or NaN where no solve converged."""

    def _find_endpoint(self, origin: ProfilePoint, sign: int, threshold: float) -> float:
        """Return the first target from `origin`, in the direction `sign`, at which the profile falls to `threshold`."""
        inside, failure_count, retry_count = origin, 0, 0
        for _ in range(_MAX_STEPS):
            try:
                trial = self._step_outwards(origin, inside, sign, threshold, retry_count)
                if not isinstance(trial, ProfilePoint):
                    return trial
                if is_accepted(trial.solution, threshold):
                    inside, retry_count = trial, 0
                    continue
                endpoint = self._find_root(inside, trial, threshold)
            except UnsolvedError:
                failure_count += 1
                retry_count += 1
                if failure_count > self._max_failures:
                    break
                continue
            restarts = self._run_restarts(endpoint, self._propose_restarts(origin, endpoint, threshold))
            higher = self._resume_search(restarts, threshold)
            if higher is None:
                return endpoint.target
            inside, retry_count = higher, 0
        self.has_failed = True
        return self._get_outer_bound(inside, sign)

    def _find_root(self, inside: ProfilePoint, outside: ProfilePoint, threshold: float) -> ProfilePoint:
        """Find where the profile crosses `threshold`, between an accepted point and a rejected one."""
        from scipy.optimize import brentq  # It is slow to import, and closed forms do not need it.

        solutions, maximum = dict([inside, outside]), self.max_log_likelihood

        def compute_excess(target: float) -> float:
            if target not in solutions:
                solutions[target] = self._maximize_between(target, solutions)
            _, value, converged = solutions[target]
            if not converged and not value >= threshold:
                raise build_convergence_error(target)
            excess = compute_root_deviance(maximum, value) - compute_root_deviance(maximum, threshold)
            return excess if abs(excess) > self._root_tolerance else 0.0

        if compute_excess(inside.target) >= 0:
            return inside
        # Smoothing makes a nonsmooth profile less precise, so a smaller tolerance would only resolve its error.
        tolerance = abs(outside.target - inside.target) * (1e-6 if self._objective.is_nonsmooth else 1e-8)
        root, result = brentq(
            compute_excess,
            inside.target,
            outside.target,
            xtol=1e-300 if self._root_tolerance else tolerance,
            maxiter=self._max_root_iterations,
            full_output=True,
            disp=False,
        )
        if not result.converged:
            # The computed profile is discontinuous. The nearest rejected target is a conservative endpoint.
            rejected = np.array([target for target, solution in solutions.items() if solution.value < threshold])
            root = float(rejected[np.abs(rejected - root).argmin()])
        return ProfilePoint(root, solutions[root])

    def _run_restarts(
        self, incumbent: ProfilePoint, starts: Iterable[Floats], cutoff: float = -np.inf
    ) -> Iterator[ProfilePoint]:
        """Solve at the incumbent's target from each of `starts`, and yield each solution that is the highest so far.

        A solution below `cutoff` may be left imprecise.
        """
        target, max_value = incumbent.target, incumbent.solution.value
        for start in starts:
            solution = self._maximize_at_target(target, start, max(cutoff, max_value))
            value = self._compute_attained_value(target, solution)
            if value > max_value + self._min_restart_gain:
                max_value = value
                yield ProfilePoint(target, solution)

    @abstractmethod
    def _maximize_at_target(self, target: float, start: Floats, cutoff: float = -np.inf) -> Solution:
        """Solve at `target` from `start`. A solution below `cutoff` may be left imprecise."""

    @abstractmethod
    def _compute_attained_value(self, target: float, solution: Solution) -> float:
        """Return the lower bound that `solution` gives for the profile at `target`, or minus infinity."""

    @abstractmethod
    def _find_origins(self, threshold: float) -> list[ProfilePoint]:
        """Return at least one accepted point in each interval of the set."""

    @abstractmethod
    def _step_outwards(
        self, origin: ProfilePoint, inside: ProfilePoint, sign: int, threshold: float, retry_count: int
    ) -> ProfilePoint | float:
        """Return the next point beyond `inside`, after `retry_count` failures from it.

        If every value on that side is accepted, return the limit of the estimand's range, which may be infinite.
        """

    @abstractmethod
    def _maximize_between(self, target: float, solutions: dict[float, Solution]) -> Solution:
        """Solve at `target` within a bracket. `solutions` has the bracket's two targets, then those solved in it."""

    @abstractmethod
    def _propose_restarts(self, origin: ProfilePoint, endpoint: ProfilePoint, threshold: float) -> Iterable[Floats]:
        """Return starting points that may lead to a higher local maximum at `endpoint`."""

    @abstractmethod
    def _resume_search(self, restarts: Iterator[ProfilePoint], threshold: float) -> ProfilePoint | None:
        """Return the point of `restarts` from which to continue outwards, or None to keep the endpoint."""

    @abstractmethod
    def _get_outer_bound(self, inside: ProfilePoint, sign: int) -> float:
        """Return a conservative endpoint beyond `inside`, for use after a failure."""


class LocalProfile(Profile):
    """Follows the profile outwards from each local maximum, in steps predicted from the standard error.

    That suffices if every interval of the set contains a local maximum. `is_unimodal` asserts that there is one
    maximum at each target, which makes restarts unnecessary.
    """

    _max_failures = 8
    _max_root_iterations = 100
    _min_restart_gain = 1e-6

    def __init__(
        self, objective: Objective, estimand: DifferentiableFunction, maxima: list[Solution], is_unimodal: bool = False
    ) -> None:
        super().__init__(objective, estimand, maxima)
        self._is_unimodal = is_unimodal

    def stays_within(self, max_deviance: float, lower_bound: float, upper_bound: float) -> bool:
        """Whether `compute_intervals(max_deviance)` lies within the bounds. This takes far fewer solves."""
        threshold = self.max_log_likelihood - max_deviance / 2
        for estimate, maximum in self._find_origins(threshold):
            if not lower_bound <= estimate <= upper_bound:
                return False
            for bound in filter(np.isfinite, (lower_bound, upper_bound)):
                solution = self._maximize_at_target(bound, maximum.point, threshold)
                if is_accepted(solution, threshold):
                    return False
                if self._improve_solution(bound, solution, maximum, threshold).value >= threshold:
                    return False
        return True

    def compute_deviances(self, targets: Floats) -> Floats:
        deviances = np.full(len(targets), np.nan)
        for estimate, maximum in self._find_origins(-np.inf):
            if np.isinf(self._get_wald_approximation(maximum).standard_error):
                return np.zeros(len(targets))
            # Work outwards, and start each solve from the previous one on its side of the estimate.
            previous = {"below": maximum, "above": maximum}
            for index in np.abs(targets - estimate).argsort():
                side = "above" if targets[index] > estimate else "below"
                solution = self._maximize_at_target(targets[index], previous[side].point)
                if solution.converged:
                    previous[side] = self._improve_solution(targets[index], solution, maximum)
                    deviances[index] = np.fmin(deviances[index], 2 * (self.max_log_likelihood - previous[side].value))
        return deviances

    def _find_origins(self, threshold: float) -> list[ProfilePoint]:
        accepted = [maximum for maximum in self._maxima if maximum.value >= threshold]
        return [ProfilePoint(self._estimand(maximum.point)[0], maximum) for maximum in accepted]

    def _step_outwards(
        self, origin: ProfilePoint, inside: ProfilePoint, sign: int, threshold: float, retry_count: int
    ) -> ProfilePoint | float:
        estimate, maximum = origin
        standard_error, distance = self._get_wald_approximation(maximum).standard_error, abs(inside.target - estimate)
        radius = _OVERSHOOT * compute_root_deviance(maximum.value, threshold)
        step = radius * standard_error
        if not np.isfinite(step) or distance > _UNBOUNDED_DISTANCE * standard_error:
            return sign * np.inf
        if inside is not origin:
            # Extrapolate the root deviance, which may still be 0, to between 1.1 and 4 times the distance.
            growth = radius / max(compute_root_deviance(maximum.value, inside.solution.value), 1e-9) - 1
            step = distance * np.clip(growth, 0.1, 3)
        target = inside.target + sign * step / 3**retry_count
        return ProfilePoint(target, self._maximize_between(target, dict([inside])))

    def _maximize_between(self, target: float, solutions: dict[float, Solution]) -> Solution:
        nearest = min(solutions, key=lambda solved_target: abs(solved_target - target))
        solution = self._maximize_at_target(target, solutions[nearest].point)
        if not solution.converged:
            raise build_convergence_error(target)
        return solution

    def _propose_restarts(self, origin: ProfilePoint, endpoint: ProfilePoint, threshold: float) -> Iterable[Floats]:
        estimate, maximum = origin
        standard_error = self._get_wald_approximation(maximum).standard_error
        wald_distance = standard_error * compute_root_deviance(maximum.value, threshold)
        is_quadratic = abs(abs(endpoint.target - estimate) - wald_distance) < 0.1 * wald_distance
        return self._draw_starts(maximum, endpoint.solution, _MIN_RESTARTS if is_quadratic else _MAX_RESTARTS)

    def _resume_search(self, restarts: Iterator[ProfilePoint], threshold: float) -> ProfilePoint | None:
        accepted = [point for point in restarts if point.solution.value >= threshold + _ENDPOINT_TOLERANCE]
        return accepted[-1] if accepted else None

    def _get_outer_bound(self, inside: ProfilePoint, sign: int) -> float:
        return sign * np.inf

    def _maximize_at_target(self, target: float, start: Floats, cutoff: float = -np.inf) -> Solution:
        return maximize(self._objective, start, self._estimand, target, OptimizerOptions(cutoff=cutoff))

    def _compute_attained_value(self, target: float, solution: Solution) -> float:
        return solution.value if solution.converged else -np.inf

    def _improve_solution(
        self, target: float, solution: Solution, maximum: Solution, cutoff: float = -np.inf
    ) -> Solution:
        """Return the highest of `solution` and the restarts around `maximum`."""
        starts = self._draw_starts(maximum, solution, _MIN_RESTARTS)
        improvements = list(self._run_restarts(ProfilePoint(target, solution), starts, cutoff))
        return improvements[-1].solution if improvements else solution

    def _draw_starts(self, maximum: Solution, incumbent: Solution, start_count: int) -> list[Floats]:
        """Each whitened coordinate's standard deviation is two thirds of the distance from `maximum` to `incumbent`."""
        if self._is_unimodal:
            return []
        inverse_root = self._get_wald_approximation(maximum).information.inverse_root
        radius = np.sqrt(2 * max(maximum.value - incumbent.value, 1.0))
        deviates = np.random.default_rng(0).standard_normal((start_count, inverse_root.shape[1]))
        return [maximum.point + radius * inverse_root @ deviate / 1.5 for deviate in deviates]
