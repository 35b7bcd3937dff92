"""Whether an ascent from a start ends at a known maximum, at one gradient a step where Newton's takes a Hessian."""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.numerics.newton import DifferentiableFunction, Solution

_MAX_EVALUATIONS = 60
_MAX_DISTANCE, _MAX_GRADIENT_ERROR = 4.0, 0.5
"""In standard errors. A point this near, whose gradient is this close to the quadratic's, has reached the maximum."""


class Basin(NamedTuple):
    """The basin of attraction of a log-likelihood's `maximum`, under the BFGS method."""

    differentiate: DifferentiableFunction
    maximum: Solution
    axes: Floats
    """`(coordinate, coordinate)`: a square root of the inverse of the negative Hessian at `maximum`."""
    max_steps: Floats
    """`(coordinate,)`: the longest step in each."""

    def attracts_start(self, start: Floats) -> bool:
        """False if the ascent fails, stops elsewhere, or rises above the maximum."""
        with np.errstate(all="ignore"):
            offset, inverse_hessian = np.linalg.solve(self.axes, start - self.maximum.point), np.eye(len(start))
            (value, gradient), fraction = self._differentiate_whitened(offset), 1.0
            for _ in range(_MAX_EVALUATIONS):
                if not np.isfinite(value + gradient.sum()) or value > self.maximum.value + 1e-3:
                    return False
                if np.linalg.norm(offset) < _MAX_DISTANCE and np.linalg.norm(gradient + offset) < _MAX_GRADIENT_ERROR:
                    return True
                step = inverse_hessian @ gradient
                if step @ gradient < 1e-4:
                    return False
                step *= fraction / max((np.abs(self.axes @ step) / self.max_steps).max(), 1.0)
                trial_value, trial_gradient = self._differentiate_whitened(offset + step)
                if not (trial_value > value and np.isfinite(trial_gradient.sum())):
                    fraction /= 5
                    continue
                change = gradient - trial_gradient
                if (curvature := step @ change) > 0:
                    projection = np.eye(len(step)) - np.outer(step, change) / curvature
                    scale = curvature / (change @ inverse_hessian @ change)
                    inverse_hessian = (
                        scale * projection @ inverse_hessian @ projection.T + np.outer(step, step) / curvature
                    )
                else:
                    inverse_hessian = 3 * inverse_hessian
                offset, value, gradient, fraction = offset + step, trial_value, trial_gradient, 1.0
        return False

    def _differentiate_whitened(self, offset: Floats) -> tuple[float, Floats]:
        value, gradient = self.differentiate(self.maximum.point + self.axes @ offset)
        return value, gradient @ self.axes
