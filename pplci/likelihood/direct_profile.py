"""A fast path of `LocalProfile`, for a search that must profile thousands of structures."""

import numpy as np

from pplci.arrays import Floats
from pplci.likelihood.profile import Interval, LocalProfile
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature, Solution

_MAX_EVALUATIONS = 60
_STEP_TOLERANCE = 0.04
"""Relative to the radius of the accepted region. The endpoint's relative error is about the square of this."""
_COARSE_TOLERANCE = 0.4
"""The same, to show that an endpoint is within a bound."""
_KNOT_RADII = 1.5 ** np.arange(12)
"""The roots of the deviance between which `compute_deviances` interpolates."""


class DirectProfile(LocalProfile):
    """Each endpoint is the estimand's extreme over the accepted region, by sequential quadratic approximation.

    That takes a few evaluations, where root finding takes hundreds. If it does not converge, the endpoint is infinite.
    """

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        threshold = self.max_log_likelihood - max_deviance / 2
        intervals = [
            (self._find_extreme(maximum, -1, threshold), self._find_extreme(maximum, 1, threshold))
            for maximum in self._maxima
            if maximum.value >= threshold
        ]
        self.has_failed |= bool(np.isinf(intervals).any())
        return intervals

    def stays_within(self, max_deviance: float, lower_bound: float, upper_bound: float) -> bool:
        threshold = self.max_log_likelihood - max_deviance / 2
        return all(
            np.isinf(bound) or sign * self._find_extreme(maximum, sign, threshold, bound) <= sign * bound
            for maximum in self._maxima
            if maximum.value >= threshold
            for sign, bound in ((-1, lower_bound), (1, upper_bound))
        )

    def compute_deviances(self, targets: Floats) -> Floats:
        """Beyond the last endpoint that converges, the deviance there is a lower bound."""
        from scipy.interpolate import PchipInterpolator

        deviances = np.full(len(targets), np.inf)
        for estimate, maximum in self._find_origins(-np.inf):
            for sign in (-1, 1):
                distances, knots = sign * (targets - estimate), [0.0]
                for radius in _KNOT_RADII:
                    if knots[-1] >= distances.max():
                        break
                    knot = sign * (self._find_extreme(maximum, sign, maximum.value - radius**2 / 2) - estimate)
                    if not knots[-1] < knot < np.inf:
                        break
                    knots.append(knot)
                radii = np.zeros(len(targets))
                if len(knots) > 1:
                    radii = PchipInterpolator(knots, [0, *_KNOT_RADII][: len(knots)])(distances.clip(0, knots[-1]))
                own = radii**2 + 2 * (self.max_log_likelihood - maximum.value)
                deviances = np.where(distances >= 0, np.minimum(deviances, own), deviances)
        return deviances

    @np.errstate(all="ignore")
    def _find_extreme(self, maximum: Solution, sign: int, threshold: float, bound: float = np.nan) -> float:
        """Step repeatedly to the extreme of the linearized estimand, on the quadratic log-likelihood.

        An extreme that is clearly within `bound` is left imprecise.
        """
        point, value, max_deviance = maximum.point, maximum.value, 2 * (maximum.value - threshold)
        estimate, normal = self._estimand(point)
        if max_deviance <= 0:
            return estimate
        inverse_root = self._get_wald_approximation(maximum).information.inverse_root
        gradient, step, damping = np.zeros_like(point), np.zeros_like(point), 1.0
        is_feasible = True
        for _ in range(_MAX_EVALUATIONS):
            if is_feasible:
                center, direction = gradient @ inverse_root, sign * normal @ inverse_root
                squared_radius = float(center @ center) + 2 * (value - threshold)
                whitened = center + np.sqrt(max(squared_radius, 0.0)) * direction / np.linalg.norm(direction)
                length = np.sqrt(whitened @ whitened / max_deviance) if squared_radius > 0 else np.inf
                # The remainder allows for what further steps would add.
                remainder = length**2 * np.linalg.norm(direction) * np.sqrt(max_deviance)
                extreme = estimate + sign * (direction @ whitened + remainder)
                is_within = length < _COARSE_TOLERANCE and sign * (bound - extreme) > 2 * remainder
                if length < _STEP_TOLERANCE or is_within:
                    return float(extreme)
                previous = np.linalg.solve(inverse_root, step)
                is_oscillating = whitened @ previous < -0.5 * previous @ previous
                damping = damping / 2 if is_oscillating else min(1.25 * damping, 1.0)
                step = damping * inverse_root @ whitened
            else:
                step = step / 2
            value, gradient, hessian = self._objective.differentiate(point + step)
            if self._objective.is_nonsmooth:
                hessian = self._objective.differentiate(point + step, SMOOTHING_WIDTHS[0]).hessian
            if is_feasible := value > threshold - max_deviance and bool(np.isfinite(hessian).all()):
                estimate, normal = self._estimand(point + step)
            if is_feasible := is_feasible and np.isfinite(estimate + normal.sum()):
                point, inverse_root = point + step, Curvature(-hessian).inverse_root
        return sign * np.inf
