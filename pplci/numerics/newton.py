"""The `Objective` protocol, and Newton's method for a local maximum with at most one equality constraint."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from pplci.arrays import Floats
from pplci.errors import UnsolvedError

MAX_ITERATIONS = 200
SMOOTHING_WIDTHS = 10.0 ** -np.arange(1, 8)
"""A nonsmooth objective is maximized at each of these widths in turn."""
NO_SMOOTHING = 1e-100
"""A width that leaves the objective unchanged, but avoids 0 / 0 in the gradient at a nondifferentiable point."""

_CONVERGENCE_TOLERANCE = 1e-11
"""Of the squared Newton decrement. The point is then within 3e-6 standard errors of the maximum."""
_STALL_TOLERANCE = 1e-6
"""The same, when rounding error makes the line search fail."""
_SADDLE_EIGENVALUE = -1e-6
"""On a unit diagonal, a negative eigenvalue above this is rounding error in a flat direction."""
_MIN_EIGENVALUE = 1e-14
"""On a unit diagonal, a smaller eigenvalue is rounding error."""
_MAX_FLAT_EIGENVALUE = 1e-5
"""On a unit diagonal, a smaller eigenvalue would amplify an eigenvector's error into a long step."""
_CORRECTION_DAMPING = 1e-5
"""On a unit diagonal, directions with a larger eigenvalue lead across a ridge, not along it."""
_MIN_DIAGONAL = 1e-200
"""Scaling by a smaller diagonal element could overflow."""
_STEP_LENGTHS = 0.3 ** np.arange(30)
"""Backtracking continues until the step is below machine precision."""
_PROJECTION_STEP_LENGTHS = 0.5 ** np.arange(30)
_MIN_EXTENDED_GAIN = 0.6
"""Over the squared decrement. A quadratic gives 0.5, and an exponential tail 0.63."""
_MAX_PROJECTION_ITERATIONS = 60
_FEASIBILITY_TOLERANCE = 1e-11
"""In standard errors of the constrained function: far below what could change the objective."""
_STALLED_FEASIBILITY_TOLERANCE = 1e-6
"""The same, when rounding error allows no closer point."""
_SAME_MAXIMUM_TOLERANCE = 1e-5
"""Solutions that converge to one maximum agree to this, even for a nonsmooth objective."""
_MISSED_MAXIMUM_MARGIN = 1e-4
"""An unconverged solution this far above every maximum shows that the global maximum was missed."""

type DifferentiableFunction = Callable[[Floats], tuple[float, Floats]]
"""Maps a point, `(coordinate,)`, to a value and its gradient, `(coordinate,)`."""


class Derivatives(NamedTuple):
    value: float
    gradient: Floats
    """`(coordinate,)`."""
    hessian: Floats
    """`(coordinate, coordinate)`. It may be approximate, but should be exact at a maximum."""


class Objective(Protocol):
    """A log-likelihood as a function of one unconstrained parameter vector, the *point*.

    This is all that `maximize` and `pplci.likelihood.profile.Profile` require of a model.
    Outside the model's domain, the value may be NaN or minus infinity.
    """

    @property
    def is_nonsmooth(self) -> bool:
        """Whether it has nondifferentiable points. If not, `smoothing` is ignored."""

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        """Return the value, with nondifferentiable points smoothed over the width `smoothing`."""

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        """Return the value of `evaluate`, with its gradient and Hessian."""


class Solution(NamedTuple):
    point: Floats
    value: float
    converged: bool


class OptimizerOptions(NamedTuple):
    max_iterations: int | None = None
    """By default, `MAX_ITERATIONS`."""
    max_corrections: int = 0
    """Second-order corrections that return a step to a narrow, curved ridge before the line search shortens it."""
    cutoff: float = -np.inf
    """A nonsmooth maximum that must be below this is not refined. Its value then shows only that it is below."""
    tolerance: float = _CONVERGENCE_TOLERANCE
    """Of the squared Newton decrement, for a smooth objective."""
    max_steps: Floats | None = None
    """`(coordinate,)`: the longest step in each."""
    hessian_error: float = 0.0
    """The `relative_error` of each `Curvature`."""


class Curvature:
    """A symmetric matrix, scaled to a unit diagonal so that units do not matter, and made positive definite."""

    def __init__(self, matrix: Floats, normal: Floats | None = None, relative_error: float = 0.0) -> None:
        """With `normal`, the matrix is restricted to the directions orthogonal to it.

        `relative_error` is that of an approximate matrix's eigenvectors.
        """
        self.relative_error = relative_error
        diagonal = np.abs(matrix.diagonal())
        basis = np.diag(1 / np.sqrt(np.where(diagonal > _MIN_DIAGONAL, diagonal, 1.0)))
        if normal is not None:
            rotation, _ = np.linalg.qr((basis @ normal)[:, None], mode="complete")
            basis = basis @ rotation[:, 1:]
        eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ matrix @ basis)
        self.eigenvalues = eigenvalues
        """Ascending, and with their original signs."""
        self.inverse_root = basis @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE))
        """`(coordinate, eigenvalue)`. Times its transpose, it is the inverse."""

    def whiten(self, vector: Floats, max_flat_eigenvalue: float = _MAX_FLAT_EIGENVALUE) -> Floats:
        """Return `vector @ inverse_root`, without components along flat directions that may be mere error."""
        whitened = vector @ self.inverse_root
        if self.relative_error:
            magnitudes = np.maximum(np.abs(self.eigenvalues), _MIN_EIGENVALUE)
            components = np.abs(whitened) * np.sqrt(magnitudes)
            is_error = components < self.relative_error * components.max(initial=0)
            whitened[is_error & (magnitudes < max_flat_eigenvalue)] = 0.0
        return whitened

    def solve(self, vector: Floats) -> Floats:
        return self.inverse_root @ self.whiten(vector)


class _EqualityConstraint:
    """The feasible points are those at which `function` equals `target`."""

    def __init__(
        self, function: DifferentiableFunction, target: float, coordinate_count: int, max_steps: Floats | None
    ) -> None:
        self.function, self._target, self._max_steps = function, target, max_steps
        self._previous_iterate: tuple[Floats, Floats] | None = None
        self._hessian = np.zeros((coordinate_count, coordinate_count))
        """The quasi-Newton approximation for `function`."""

    def project(self, point: Floats, metric: Curvature) -> Floats | None:
        """Return a feasible point that is close in `metric`: `point` itself if it is feasible, and None on failure."""
        value, normal = self.function(point)
        rounding_error = 1e-14 * abs(self._target)
        for _ in range(_MAX_PROJECTION_ITERATIONS):
            direction = metric.solve(normal)
            variance = direction @ normal
            violation = self._target - value
            if not variance > 0:
                return None
            if abs(violation) <= _FEASIBILITY_TOLERANCE * np.sqrt(variance) + rounding_error:
                return point
            step = violation / variance * direction
            if self._max_steps is not None:
                step /= max((np.abs(step) / self._max_steps).max(), 1.0)
            for step_length in _PROJECTION_STEP_LENGTHS:
                trial = point + step_length * step
                value, normal = self.function(trial)
                if abs(self._target - value) < abs(violation):
                    break
            else:
                return point if abs(violation) <= _STALLED_FEASIBILITY_TOLERANCE * np.sqrt(variance) else None
            point = trial
        return None

    def compute_reduced_curvature(self, point: Floats, derivatives: Derivatives, metric: Curvature) -> Curvature:
        """Return the Lagrangian's curvature in the tangent space of the constraint."""
        _, normal = self.function(point)
        self._update_hessian(point, normal)
        direction = metric.solve(normal)
        multiplier = (direction @ derivatives.gradient) / (direction @ normal)
        return Curvature(multiplier * self._hessian - derivatives.hessian, normal, metric.relative_error)

    def _update_hessian(self, point: Floats, normal: Floats) -> None:
        """Apply the symmetric rank-one (SR1) update."""
        if self._previous_iterate is not None:
            previous_point, previous_normal = self._previous_iterate
            step = point - previous_point
            residual = normal - previous_normal - self._hessian @ step
            # Skip an update whose denominator has lost three digits to cancellation, or is rounding error.
            min_denominator = 1e-3 * (np.abs(residual) @ np.abs(step))
            rounding_error = 1e-14 * (np.abs(normal) @ np.abs(step))
            if abs(residual @ step) > min_denominator > rounding_error:
                self._hessian += np.outer(residual, residual) / (residual @ step)
        self._previous_iterate = point, normal


class _NewtonSolver(NamedTuple):
    """Newton's method at one smoothing width."""

    objective: Objective
    smoothing: float
    constraint: _EqualityConstraint | None
    options: OptimizerOptions

    def solve(self, point: Floats, tolerance: float) -> Solution:
        value = -np.inf
        is_projected = False
        for _ in range(self.options.max_iterations or MAX_ITERATIONS):
            derivatives = self.objective.differentiate(point, self.smoothing)
            value, gradient, hessian = derivatives
            if not np.isfinite(value + hessian.sum() + gradient.sum()):
                break
            curvature = metric = Curvature(-hessian, relative_error=self.options.hessian_error)
            if self.constraint is not None:
                projection = self.constraint.project(point, metric)
                if projection is None:
                    break
                if projection is not point and not is_projected:
                    point = projection
                    is_projected = True
                    continue
                curvature = self.constraint.compute_reduced_curvature(point, derivatives, metric)
            step = curvature.solve(gradient)
            squared_decrement = float(gradient @ step)
            steps = [step]
            if squared_decrement < tolerance:
                if curvature.eigenvalues.min(initial=0) > _SADDLE_EIGENVALUE:
                    return Solution(point, value, True)
                # Leave a saddle point along the eigenvector in which the objective is convex.
                steps = [curvature.inverse_root[:, 0], -curvature.inverse_root[:, 0]]
            if (limits := self.options.max_steps) is not None and (excess := np.abs(steps) / limits).max() > 1:
                # Clipping keeps the progress in the other coordinates, and scaling keeps the direction of ascent.
                steps = [*np.clip(steps, -limits, limits), *np.divide(steps, excess.max())]
            rounding_error = 1e-15 * abs(value)
            next_point = self._search_line(point, steps, value + rounding_error, metric)
            if next_point is None:
                return Solution(
                    point, value, squared_decrement < max(_STALL_TOLERANCE, tolerance, 100 * self.options.tolerance)
                )
            point = self._extend_step(point, next_point, value, squared_decrement, metric)
        return Solution(point, value, False)

    def _extend_step(self, start: Floats, point: Floats, value: float, decrement: float, metric: Curvature) -> Floats:
        """Lengthen a step that gained more than predicted, as each does towards a bound on a logarithmic scale."""
        if self.options.max_steps is None or self.objective.is_nonsmooth:
            return point
        best_value, step = self.objective.evaluate(point, self.smoothing), point - start
        if best_value - value < _MIN_EXTENDED_GAIN * decrement:
            return point
        for multiple in (3, 6):
            trial = start + np.clip(multiple * step, -self.options.max_steps, self.options.max_steps)
            projection = trial if self.constraint is None else self.constraint.project(trial, metric)
            if projection is None or not (value := self.objective.evaluate(projection, self.smoothing)) > best_value:
                break
            point, best_value = projection, value
        return point

    def _correct_step(self, point: Floats) -> Floats | None:
        """Take a damped Newton step, which moves only in the directions of high curvature."""
        _, gradient, hessian = self.objective.differentiate(point, self.smoothing)
        if not np.isfinite(hessian.sum() + gradient.sum()):
            return None
        damped = _CORRECTION_DAMPING * np.diag(np.abs(hessian.diagonal())) - hessian
        if self.constraint is None:
            return point + Curvature(damped).solve(gradient)
        _, normal = self.constraint.function(point)
        return self.constraint.project(point + Curvature(damped, normal).solve(gradient), Curvature(damped))

    def _search_line(self, point: Floats, steps: list[Floats], min_value: float, metric: Curvature) -> Floats | None:
        """Backtrack along `steps` to a feasible point whose value exceeds `min_value`. Return None on failure."""

        def try_step(step: Floats) -> tuple[float, Floats | None]:
            trial = point + step if self.constraint is None else self.constraint.project(point + step, metric)
            value = -np.inf if trial is None else self.objective.evaluate(trial, self.smoothing)
            for _ in range(self.options.max_corrections):
                if trial is None or not -np.inf < value <= min_value:
                    break
                trial, previous_value = self._correct_step(trial), value
                value = -np.inf if trial is None else self.objective.evaluate(trial, self.smoothing)
                if not value > previous_value:
                    break
            return (value if np.isfinite(value) else -np.inf), trial

        for step_length in _STEP_LENGTHS:
            for step in steps:
                value, trial = try_step(step_length * step)
                if not value > min_value:
                    continue
                if self.objective.is_nonsmooth:
                    # Full steps can oscillate across a nondifferentiable point with almost no gain.
                    midpoint_value, midpoint = try_step(step_length * step / 2)
                    if midpoint_value > value:
                        return midpoint
                return trial
        return None


def maximize(
    objective: Objective,
    start: Floats,
    constraint: DifferentiableFunction | None = None,
    target: float = 0.0,
    options: OptimizerOptions = OptimizerOptions(),  # noqa: B008 (a tuple)
) -> Solution:
    """Find a local maximum from `start`, subject to `constraint(point) == target`. Failure is reported, not raised."""
    equality = None if constraint is None else _EqualityConstraint(constraint, target, len(start), options.max_steps)
    with np.errstate(all="ignore"):
        if not objective.is_nonsmooth:
            return _NewtonSolver(objective, NO_SMOOTHING, equality, options).solve(start, options.tolerance)
        previous = None
        for smoothing in SMOOTHING_WIDTHS:
            # Smoothing changes the value by about its width, so a thousandth of that is precise enough.
            solution = _NewtonSolver(objective, smoothing, equality, options).solve(start, 1e-3 * smoothing)
            if previous is not None and _is_below_cutoff(options.cutoff, previous, solution):
                break
            # The maximizer moves in proportion to the width, which falls tenfold, so extrapolate to the next one.
            start = solution.point if previous is None else solution.point + (solution.point - previous.point) / 10
            if not objective.evaluate(start, smoothing / 10) >= objective.evaluate(solution.point, smoothing / 10):
                start = solution.point
            previous = solution
        return solution._replace(value=objective.evaluate(solution.point))


def _is_below_cutoff(cutoff: float, coarse: Solution, fine: Solution) -> bool:
    """Whether less smoothing cannot raise the maximum to `cutoff`, judged from its values at two widths.

    The value is concave in the width, so at most a ninth of the last gain remains. The whole gain is allowed for.
    """
    return coarse.converged and fine.converged and fine.value + abs(fine.value - coarse.value) < cutoff


def find_distinct_maxima(objective: Objective, starts: Iterable[Floats], name: str) -> list[Solution]:
    """Return the converged solutions from `starts`, best first and without duplicates. `name` is for the error."""
    return select_distinct_maxima(objective, [maximize(objective, start) for start in starts], name)


def select_distinct_maxima(objective: Objective, solutions: list[Solution], name: str) -> list[Solution]:
    """Return those of `solutions` that converged, as `find_distinct_maxima` does."""
    maxima = sorted((solution for solution in solutions if solution.converged), key=lambda solution: -solution.value)
    if not maxima or any(solution.value > maxima[0].value + _MISSED_MAXIMUM_MARGIN for solution in solutions):
        raise UnsolvedError(f"The optimizer found no maximum of the likelihood of {name}.")
    return [
        maximum
        for rank, maximum in enumerate(maxima)
        if not any(is_same_maximum(objective, higher, maximum) for higher in maxima[:rank])
    ]


def is_same_maximum(objective: Objective, higher: Solution, lower: Solution) -> bool:
    """Distinct maxima can have equal values, but the objective is then lower at their midpoint."""
    if abs(higher.value - lower.value) > _SAME_MAXIMUM_TOLERANCE:
        return False
    with np.errstate(all="ignore"):
        return objective.evaluate((higher.point + lower.point) / 2) >= lower.value - _SAME_MAXIMUM_TOLERANCE
