"""Maximize many functions at once, each over a unit sphere. Points are columns: `(coordinate, function)`."""

from collections.abc import Callable

import numpy as np

from pplci.arrays import Floats, Ints

MAX_ITERATIONS = 400
_ANGLE_TOLERANCE = 1e-6
"""At a maximum the gradient is radial. The value's relative error is about the square of this angle."""
_STALLED_STEP_LENGTH = 1e-6
_STALLED_ANGLE_TOLERANCE = 1e-3
"""Near a maximum, rounding error can hide any further gain. A stalled step counts as converged within this angle."""
_MIN_COMPACTION_SIZE = 64
"""For fewer functions than this, dropping the converged ones costs more than evaluating them."""
_MIN_NORM = 1e-300
"""Keeps a zero gradient from causing a division by zero."""

type BatchFunction = Callable[[Floats], tuple[Floats, Floats]]
"""Maps points to their values, `(function,)`, and gradients, `(coordinate, function)`."""


def _compute_norms(vectors: Floats) -> Floats:
    return np.sqrt((vectors * vectors).sum(axis=0))


def _project_gradient(point: Floats, gradient: Floats) -> Floats:
    """Return the component of the normalized gradient that is tangent to the sphere."""
    direction = gradient / np.maximum(_compute_norms(gradient), _MIN_NORM)
    return direction - point * (direction * point).sum(axis=0)


def _update_step_length(step_length: Floats, step: Floats, tangent_decrease: Floats) -> Floats:
    """Return the Barzilai-Borwein step length or, where the function was not concave along `step`, twice the last."""
    curvature = (step * tangent_decrease).sum(axis=0)
    return np.where(curvature > 0, (step * step).sum(axis=0) / curvature, 2 * step_length)


def maximize_on_spheres(select_functions: Callable[[Ints], BatchFunction], starts: Floats) -> Floats:
    """`(function,)`: the local maximum from each column of `starts`, or NaN where the iteration did not converge.

    `select_functions(indices)` returns the functions of those columns. This is projected gradient ascent. A step of
    length 1 moves to the normalized gradient, which is exact for a linear function.
    """
    active: Ints = np.arange(starts.shape[1])
    step_length: Floats = np.ones(len(active))
    maxima = np.full(len(active), np.nan)
    differentiate = select_functions(active)
    point = starts / _compute_norms(starts)
    with np.errstate(all="ignore"):
        value, gradient = differentiate(point)
        tangent = _project_gradient(point, gradient)
        for _ in range(MAX_ITERATIONS):
            angle = _compute_norms(tangent)
            is_stalled = (step_length < _STALLED_STEP_LENGTH) & (angle < _STALLED_ANGLE_TOLERANCE)
            is_converged = (angle < _ANGLE_TOLERANCE) | is_stalled
            maxima[active[is_converged]] = value[is_converged]
            is_running = ~is_converged & np.isfinite(angle)
            if not is_running.any():
                break
            if is_running.mean() < 0.5 and len(is_running) > _MIN_COMPACTION_SIZE:
                active = active[is_running]
                point, tangent = point[:, is_running], tangent[:, is_running]
                value, step_length, angle = value[is_running], step_length[is_running], angle[is_running]
                differentiate = select_functions(active)

            # No step is longer than the sphere's radius.
            trial = point + tangent * np.minimum(step_length, 1 / np.maximum(angle, _ANGLE_TOLERANCE))
            trial /= _compute_norms(trial)
            trial_value, gradient = differentiate(trial)
            trial_tangent = _project_gradient(trial, gradient)

            # A trial that decreases the value is rejected, and repeated at a quarter of the step length.
            is_accepted = trial_value >= value
            next_step_length = _update_step_length(step_length, trial - point, tangent - trial_tangent)
            step_length = np.where(is_accepted, next_step_length, step_length / 4)
            point = np.where(is_accepted, trial, point)
            tangent = np.where(is_accepted, trial_tangent, tangent)
            value = np.where(is_accepted, trial_value, value)
    return maxima
