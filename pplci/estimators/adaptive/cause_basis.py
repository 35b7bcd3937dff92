"""The functions of the cause that a term may have as a factor, and their values at the two ends of the contrast."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Mask

NO_CAUSE, LINEAR_CAUSE, SECOND_ARM = 0, 1, 2
"""Indices of the first functions: the constant, the standardized cause and, for two arms, the second's indicator."""
MAX_ARM_COUNT = 10
"""A cause with at most this many values has arms, and nothing is assumed between them."""
_VALUE_TOLERANCE = 1e-6
"""Relative to the range of the cause. It allows for a file in single precision."""
_OPTIONAL_KNOT_QUANTILES = np.linspace(0.04, 0.96, 15)
_MIN_POINT_MASS = 6


class CauseBasis(NamedTuple):
    columns: Floats
    """`(function, observation)`."""
    at_contrast: Floats
    """`(function, 2)`."""
    required_count: int
    """The first functions are in every fit. The others are candidates."""

    @property
    def differences(self) -> Floats:
        """`(function,)`: each function's change over the contrast."""
        return self.at_contrast[:, 1] - self.at_contrast[:, 0]

    @classmethod
    def build_linear(cls, cause: Floats, contrast: Floats, arms: Floats | None = None) -> CauseBasis:
        """For a slope, or a cause whose two values are `arms`. Each arm may then have terms of its own."""
        values, (mean, scale) = np.concatenate((cause, contrast)), compute_mean_and_scale(cause)
        functions = [np.ones(len(values)), (values - mean) / (scale or 1.0)]
        if arms is not None:
            in_second_arm = (values - arms[0]) / (arms[1] - arms[0])
            functions += [in_second_arm, 1 - in_second_arm]
        return cls._from_functions(functions, 2)

    @classmethod
    def build_spline(cls, cause: Floats, contrast: Floats, is_fitted: Mask) -> CauseBasis:
        """A natural cubic spline, with hinges, steps and the contrast's own point masses as candidates."""
        linear = cls.build_linear(cause, contrast)
        values = np.concatenate((linear.columns[LINEAR_CAUSE], linear.at_contrast[LINEAR_CAUSE]))
        observed, ends = values[:-2][is_fitted], values[-2:]
        spline = compute_spline_columns(values, observed, ends)
        knots = np.unique(np.quantile(observed, _OPTIONAL_KNOT_QUANTILES))[:, None]
        distances = np.where(knots < 0, knots - values, values - knots)  # Each faces its own tail.
        is_tied = find_ties(values, ends)
        point_masses = is_tied[is_tied[:, :-2] @ (is_fitted * 1.0) >= _MIN_POINT_MASS]
        optional = [*np.maximum(distances, 0), *(distances > 0), *point_masses]
        return cls._from_functions([np.ones(len(values)), values, *spline, *optional], 2 + len(spline))

    @classmethod
    def _from_functions(cls, functions: Sequence[Floats], required_count: int) -> CauseBasis:
        matrix = np.array(functions, float)
        return cls(np.ascontiguousarray(matrix[:, :-2]), matrix[:, -2:], required_count)


def compute_mean_and_scale(values: Floats) -> tuple[float, float]:
    """The mean and the standard deviation of a vector. On a short one, `mean` and `std` take five times as long."""
    mean = float(values.sum()) / len(values)
    deviations = values - mean
    return mean, math.sqrt(deviations @ deviations / len(values))


def compute_spline_columns(values: Floats, observed: Floats, included: Floats | None = None) -> Floats:
    """`(function, value)`: the nonlinear part of a natural cubic spline, with knots that suit the `observed` values.

    The outer knots enclose any `included` values, where the curve must not be forced to be linear.
    """
    knot_count = 3 + (len(observed) >= 50) + (len(observed) >= 1000)
    fractions, ordered, quantiles = [index / (knot_count - 1) for index in range(knot_count)], np.sort(observed), []
    # In Python floats, since NumPy's overhead would dominate in a small fit.
    for fraction in fractions:
        rank, remainder = divmod((0.02 + 0.96 * fraction) * (len(ordered) - 1), 1)
        neighbors = ordered[int(rank) : int(rank) + 2].tolist()
        quantiles.append(neighbors[0] + remainder * (neighbors[-1] - neighbors[0]))
    if included is not None:
        quantiles[0], quantiles[-1] = min(quantiles[0], included.min()), max(quantiles[-1], included.max())
    if quantiles[0] == quantiles[-1]:
        quantiles[0], quantiles[-1] = ordered[0], ordered[-1]
    # Quantiles alone leave a long tail too stiff, and coincide at a point mass.
    low, span = quantiles[0], quantiles[-1] - quantiles[0]
    knots = np.array(
        [[(3 * each + low + fraction * span) / 4] for each, fraction in zip(quantiles, fractions, strict=True)]
    )
    # In place, since a million observations take 8 MB for each knot.
    cubes = values - knots
    for hinge in np.maximum(cubes, 0, out=cubes):
        hinge *= hinge * hinge
    cubes[:-1] -= cubes[-1]
    cubes[:-1] /= knots[-1] - knots[:-1]
    return cubes[:-2] - cubes[-2]


def find_ties(values: Floats, targets: Floats) -> Mask:
    """`(target, value)`: which `values` equal each target, apart from rounding."""
    return np.abs(values - targets[:, None]) <= _VALUE_TOLERANCE * np.ptp(values)


def find_arms(cause: Floats) -> Floats | None:
    """The distinct values of `cause`, or None if there are more than MAX_ARM_COUNT."""
    # The first observations identify a continuous cause, without a sort of all.
    if len(set(cause[: 4 * MAX_ARM_COUNT].tolist())) > MAX_ARM_COUNT:
        return None
    arms = np.unique(cause)
    return arms if len(arms) <= MAX_ARM_COUNT else None
