"""The `Objective` of a PyMC model: its Hessian from PyTensor's gradient, and the search for its local maxima."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.errors import BudgetError, ModelError, UnsolvedError
from pplci.likelihood.compiled.marginal import ConditionalLikelihood
from pplci.numerics.basin import Basin
from pplci.numerics.newton import (
    NO_SMOOTHING,
    SMOOTHING_WIDTHS,
    Curvature,
    Derivatives,
    OptimizerOptions,
    Solution,
    is_same_maximum,
    maximize,
    select_distinct_maxima,
)

MAX_PARAMETERS = 1_000
"""A Hessian takes one gradient for each parameter, and every step an eigendecomposition."""
_DIFFERENCE_STEP = 1e-3
"""In standard errors, and at most this fraction of a coordinate's magnitude or of 1."""
_MIN_STEP_EIGENVALUE = 1e-6
"""On a unit diagonal. It bounds the difference step along a flat direction."""
_HESSIAN_ERROR = 3e-3
_MIN_UPDATED_EIGENVALUE = 1e-9
_MAX_SECANT_ERROR = 0.05
"""A Hessian that predicts the gradient's change to this squared relative error is updated, and not recomputed."""
_MAX_TRANSFORMED_STEP = 3.0
"""On the scale of a logarithm or log odds. A longer step could land where the gradient has vanished."""
_MAX_FORGONE_GAIN = 1e-3
"""In log-likelihood. It moves an endpoint by about 0.0001 of the set's width."""
_SATURATED_STANDARD_ERROR = 2.0
"""A transformed coordinate that is this uncertain may be near a bound of its parameter."""
_RELEASE_DISTANCES = np.array([12, 9, 6, 4, 2, 0, -2, -4])
"""From the initial value towards the bound."""
_START_COUNT, _MAX_START_COUNT = 12, 120
"""For each distinct height of a local maximum, and in all."""
_START_SPREAD = 1.6
"""In log odds, this makes a start nearly uniform between two bounds."""
_MAX_SUBSAMPLE_DROP = 100.0
"""In log-likelihood. A maximum this far below a subsample's best is so by about seven standard deviations."""


class _HessianState(NamedTuple):
    point: Floats
    value: float
    gradient: Floats
    hessian: Floats
    smoothing: float
    origin: Floats | None
    """The point of the last Hessian by differences. None if the next one must be by differences too."""


class ModelObjective:
    """PyTensor cannot differentiate every gradient again, so the Hessian is by differences, with BFGS updates."""

    def __init__(self, likelihood: ConditionalLikelihood) -> None:
        self.likelihood, self.graph = likelihood, likelihood.graph
        if len(self.graph.initial_point) > MAX_PARAMETERS:
            largest = max(self.graph.parameter_blocks, key=lambda block: np.prod(block.shape)).variable.name
            raise BudgetError(
                f"The model has {len(self.graph.initial_point):,} parameters, past the limit of {MAX_PARAMETERS:,}. "
                f"If {largest!r} is a random effect, pass it in random_effects."
            )
        self.is_nonsmooth = self.graph.is_nonsmooth
        # Integration leaves an error of about 1e-9 in the value, below which a line search fails.
        tolerance = 1e-7 if self.graph.effect_blocks else 1e-9
        self._scales = self.graph.transform_scales
        self.max_steps = _MAX_TRANSFORMED_STEP * self._scales
        self.options = OptimizerOptions(tolerance=tolerance, max_steps=self.max_steps, hessian_error=_HESSIAN_ERROR)
        self._state: _HessianState | None = None
        self._last_value: tuple[object, float] = None, np.nan

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        """Newton's method asks twice for the value that ends a line search, so the last one is kept."""
        key = (point.tobytes(), smoothing, self.likelihood.node_count)
        if key != self._last_value[0]:
            with np.errstate(all="ignore"):
                self._last_value = key, self.likelihood.evaluate(point, smoothing)
        return self._last_value[1]

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        smoothing, state = smoothing if self.is_nonsmooth else NO_SMOOTHING, self._state
        with np.errstate(all="ignore"):
            if state and state.smoothing == smoothing and np.isfinite(state.value) and (state.point == point).all():
                value, gradient = state.value, state.gradient
            else:
                value, gradient = self.likelihood.differentiate(point, smoothing)
            if not np.isfinite(value + gradient.sum()):
                return Derivatives(np.nan, gradient, np.full((len(point), len(point)), np.nan))
            if (
                state
                and state.smoothing == smoothing
                and (hessian := self._update_hessian(state, point, gradient)) is not None
            ):
                origin = state.origin
            else:
                hessian, origin = self._compute_hessian(point, gradient, smoothing), point
        is_finite = np.isfinite(hessian).all()
        self._state = _HessianState(point, value, gradient, hessian, smoothing, origin) if is_finite else None
        return self._hold_diverging_coordinates(point, Derivatives(value, gradient, hessian))

    def _hold_diverging_coordinates(self, point: Floats, derivatives: Derivatives) -> Derivatives:
        """Stop a parameter on its way to infinity, where densities such as the negative binomial lose their precision.

        With a vanishing slope and curvature on a logarithmic scale, the slope is about all that is left to gain.
        """
        value, gradient, hessian = derivatives
        is_held = self.graph.is_unbounded_above & (point > self.graph.initial_point + self.max_steps)
        if not is_held.any():
            return derivatives
        scales, curvatures = np.where(is_held, self._scales, 1.0), np.abs(hessian.diagonal())
        is_held &= np.maximum(np.abs(gradient) * scales, curvatures * scales**2) < _MAX_FORGONE_GAIN
        decoupled = np.where(is_held | is_held[:, None], -np.diag(curvatures), hessian)
        return Derivatives(value, np.where(is_held, 0.0, gradient), decoupled)

    def limit_start(self, start: Floats, solution: Floats) -> Floats:
        """Keep `start` from taking a parameter further towards infinity than `solution` has."""
        is_diverging = self.graph.is_unbounded_above & (solution > self.graph.initial_point + 2 * self.max_steps)
        return np.where(is_diverging, np.minimum(start, solution), start)

    def _update_hessian(self, state: _HessianState, point: Floats, gradient: Floats) -> Floats | None:
        """Return the BFGS update, or None if the Hessian of `state` is no good approximation at `point`."""
        if state.origin is None or (np.abs(point - state.origin) > self._scales).any():
            return None
        step, change = point - state.point, gradient - state.gradient
        if not step.any():
            return state.hessian
        curvature, predicted = Curvature(-state.hessian), state.hessian @ step
        relative_error = (change - predicted) @ curvature.solve(change - predicted) / -(step @ predicted)
        if curvature.eigenvalues[0] < _MIN_UPDATED_EIGENVALUE or not relative_error <= _MAX_SECANT_ERROR:
            return None
        return (
            state.hessian
            - np.outer(predicted, predicted) / (step @ predicted)
            + np.outer(change, change) / (step @ change)
        )

    def _compute_hessian(self, point: Floats, gradient: Floats, smoothing: float) -> Floats:
        """Step along the axes of the previous Hessian, so that the error is relative even under collinearity."""
        hessian = np.full((len(point), len(point)), np.nan) if self._state is None else self._state.hessian
        size = _DIFFERENCE_STEP * (np.sqrt(max(smoothing, SMOOTHING_WIDTHS[-1])) if self.is_nonsmooth else 1)
        limits = size * np.maximum(np.abs(point), 1)
        steps = np.diag(1e-3 * limits)
        for _ in range(6):
            if np.isfinite(hessian).all():
                curvature = Curvature(-hessian)
                magnitudes = np.abs(curvature.eigenvalues)
                damping = np.sqrt(np.maximum(magnitudes, 1e-14) / np.maximum(magnitudes, _MIN_STEP_EIGENVALUE))
                steps = size * curvature.inverse_root * damping
                # Scaling the rows keeps the steps linearly independent.
                steps /= np.maximum(np.abs(steps).max(axis=1) / limits, 1)[:, None]
            changes = np.array(
                [self.likelihood.differentiate(point + step, smoothing)[1] - gradient for step in steps.T]
            )
            whitened, inverse = changes @ steps, np.linalg.inv(steps)
            hessian = inverse.T @ (whitened + whitened.T) @ inverse / 2
            is_inert = (gradient == 0) & ~changes.any(axis=0)
            hessian[is_inert] = hessian[:, is_inert] = 0.0
            if np.abs(whitened).max() < (100 * size) ** 2:
                break
            steps *= 1e-2
        return hessian

    def find_saturated_coordinates(self, point: Floats) -> Ints:
        """Return the transformed coordinates in which the likelihood is nearly flat at `point`, as it is at a bound."""
        precisions = np.sqrt(np.abs(self.differentiate(point, SMOOTHING_WIDTHS[0]).hessian.diagonal()))
        return np.flatnonzero(precisions < 1 / (_SATURATED_STANDARD_ERROR * self._scales))

    def release_bounds(self, solution: Solution) -> Iterator[Floats]:
        """Yield points in which a parameter that has converged to a bound is moved back inside.

        Its transform has flattened the gradient there, so Newton's method would not move it when the others change.
        """
        point = solution.point
        for index in self.find_saturated_coordinates(point):
            initial = self.graph.initial_point[index]
            trials = np.tile(point, (len(_RELEASE_DISTANCES), 1))
            trials[:, index] = initial + np.sign(point[index] - initial) * self._scales[index] * _RELEASE_DISTANCES
            values = np.nan_to_num([self.evaluate(trial) for trial in trials], nan=-np.inf)
            # Prefer the innermost trial that is plausible, where the gradient is largest.
            yield trials[np.flatnonzero(values >= values.max() - 1)[-1]]

    def find_maxima(self) -> list[Solution]:
        """Return the local maxima, best first. Raises `UnsolvedError` if the highest point found is not one."""
        maxima = self._continue_from_subsample() or self._search_maxima()
        while self.likelihood.refine_quadrature(maxima[0].point):
            self._state = self._state and self._state._replace(value=np.nan)
            maxima = select_distinct_maxima(
                self, [self._maximize_from(maximum.point) for maximum in maxima], "the model"
            )
        # Standard errors need the Hessian at the maximum, and not an update of an earlier one.
        self._state = self._state and self._state._replace(origin=None)
        return maxima

    def _continue_from_subsample(self) -> list[Solution]:
        """Of long data, search a subsample, and refine its plausible maxima. The list is empty if that fails."""
        if (subsample := self.likelihood.draw_subsample()) is None:
            return []
        coarse, solutions = ModelObjective(subsample), []
        with suppress(UnsolvedError):
            maxima = coarse.find_maxima()
            for point in (each.point for each in maxima if each.value > maxima[0].value - _MAX_SUBSAMPLE_DROP):
                hessian = coarse.differentiate(point, SMOOTHING_WIDTHS[0]).hessian
                if (
                    Curvature(-hessian).eigenvalues[0] < _MIN_UPDATED_EIGENVALUE
                    or coarse.find_saturated_coordinates(point).size
                ):
                    return []  # The subsample may lack the few rows that determine a parameter.
                hessian = hessian * self.graph.term_count / subsample.graph.term_count
                self._state = _HessianState(
                    point, *self.likelihood.differentiate(point, NO_SMOOTHING), hessian, NO_SMOOTHING, point
                )
                solutions.append(self._maximize_from(point))
            return select_distinct_maxima(self, solutions, "the model")
        return []

    def _search_maxima(self) -> list[Solution]:
        rng, graph = np.random.default_rng(0), self.graph
        first = self._maximize_from(self._find_finite_start(rng))
        self._require_gradients(first.point, rng)
        basin = self._build_basin(first)
        released = map(self._maximize_from, self.release_bounds(first) if first.converged else ())
        solutions = [first, *(solution for solution in released if not self._is_same_maximum(first, solution))]
        for index in range(_MAX_START_COUNT):
            # Each further height of a maximum suggests others that no start has reached.
            height_count = len({round(solution.value, 2) for solution in solutions if solution.converged})
            if index >= _START_COUNT * max(height_count, 1):
                break
            best = max(solutions, key=lambda solution: np.nan_to_num(solution.value, nan=-np.inf))
            start = self._draw_start(best.point if index % 2 else graph.initial_point, best.point, rng)
            start = self.limit_start(start, best.point)
            # With several maxima, a start that ascends towards a known one may still end at another.
            if height_count <= 1 and index >= _START_COUNT // 2 and self._ascends_to_any(start, solutions):
                continue
            if height_count == 1 and basin is not None and basin.attracts_start(start):
                continue
            solution = self._maximize_from(start)
            # Along a flat direction, the earliest solution is the one nearest to the initial values.
            if not any(known.converged and self._is_same_maximum(known, solution) for known in solutions):
                solutions.append(solution)
        return select_distinct_maxima(self, solutions, "the model")

    def _build_basin(self, maximum: Solution) -> Basin | None:
        """None unless the likelihood is smooth, and curved in every direction at `maximum`."""
        if self.is_nonsmooth or not maximum.converged or self.find_saturated_coordinates(maximum.point).size:
            return None
        curvature = Curvature(-self.differentiate(maximum.point).hessian)
        if curvature.eigenvalues[0] < _MIN_STEP_EIGENVALUE:
            return None
        differentiate = partial(self.likelihood.differentiate, smoothing=NO_SMOOTHING)
        return Basin(differentiate, maximum, curvature.inverse_root, self.max_steps)

    def _is_same_maximum(self, first: Solution, second: Solution) -> bool:
        """Two solutions may have stopped at different distances from an infinite bound."""
        aligned = self.limit_start(second.point, first.point), self.limit_start(first.point, second.point)
        if (aligned[0] == second.point).all() and (aligned[1] == first.point).all():
            return is_same_maximum(self, first, second)
        midpoint_value = self.evaluate((aligned[0] + aligned[1]) / 2)
        return bool(np.ptp([first.value, second.value, midpoint_value]) < 2 * _MAX_FORGONE_GAIN)

    def _maximize_from(self, start: Floats) -> Solution:
        return maximize(self, start, options=self.options)

    def _draw_start(self, center: Floats, estimate: Floats, rng: np.random.Generator) -> Floats:
        magnitudes = np.where(
            np.isfinite(self._scales), _START_SPREAD * self._scales, np.maximum(np.abs(center), np.abs(estimate))
        )
        return center + np.where(magnitudes > 0, magnitudes, 1.0) * rng.standard_normal(len(center))

    def _find_finite_start(self, rng: np.random.Generator) -> Floats:
        start = initial = self.graph.initial_point
        for scale in np.tile(10.0 ** np.arange(-3, 2), 10):
            with np.errstate(all="ignore"):
                value, gradient = self.likelihood.differentiate(start, SMOOTHING_WIDTHS[0])
            if np.isfinite(value + gradient.sum()):
                return start
            start = initial + scale * rng.standard_normal(len(initial))
        raise UnsolvedError("The likelihood or its gradient is not finite near the initial values. Give an initval.")

    def _ascends_to_any(self, start: Floats, solutions: list[Solution]) -> bool:
        """Whether `start` is infeasible, or the objective rises from it towards a higher maximum in `solutions`."""
        with np.errstate(all="ignore"):
            value, gradient = self.likelihood.differentiate(start, SMOOTHING_WIDTHS[0])
            return not np.isfinite(value + gradient.sum()) or any(
                solution.converged and solution.value > value and gradient @ (solution.point - start) > 0
                for solution in solutions
            )

    def _require_gradients(self, point: Floats, rng: np.random.Generator) -> None:
        """A parameter that acts only through a step function would stay at its initial value, and bias the others."""
        value, gradient = self.likelihood.differentiate(point, SMOOTHING_WIDTHS[0])
        for block in self.graph.parameter_blocks:
            if gradient[block.indices].any():
                continue
            for _ in range(4):
                trial = point.copy()
                trial[block.indices] = self._draw_start(point, point, rng)[block.indices]
                trial_value, trial_gradient = self.likelihood.differentiate(trial, SMOOTHING_WIDTHS[0])
                if abs(trial_value - value) > 1e-3 and not trial_gradient[block.indices].any():
                    raise ModelError(
                        f"The likelihood is a step function of {block.variable.name!r}, so it has no gradient in it. "
                        "Replace the step by a smooth transition such as pm.math.sigmoid, or fix its value with pm.do."
                    )
