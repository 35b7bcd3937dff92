"""The functions of a formula that depend on the data: splines, polynomials and standardization.

Each is a pair. `bind` completes the options from a column's values, and leaves complete options unchanged. `build`
then computes the columns from those options alone, so an intervention on the variable does not move a knot.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.model.links import Tensor, get_namespace

MAX_COLUMN_COUNT = 50
_MAX_DEGREE = 5

type Options = dict[str, Any]


class Basis(NamedTuple):
    bind: Callable[..., Options]
    """`(values, *arguments, **options)`. `values` is None without data. It raises `ValueError` for invalid options."""
    build: Callable[..., list[Tensor]]
    """`(x, **options)`, elementwise in `x`."""


def _require_values(values: Floats | None, options: str) -> Floats:
    if values is None:
        raise ValueError(f"without data it needs {options}")
    return values


def _require_count(name: str, value: object, minimum: int, maximum: int) -> int:
    if not isinstance(value, int) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}")
    return value


def _bind_knots(
    values: Floats | None, count: int, knots: Sequence[float] | None, lower: float | None, upper: float | None
) -> Options:
    """Without `knots`, there are `count` at the quantiles, as in R."""
    needed = "knots, lower_bound and upper_bound"
    if knots is None:
        levels = np.linspace(0, 1, count + 2)[1:-1]
        knots = np.quantile(_require_values(values, needed), levels).tolist() if count else []
    first = float(_require_values(values, needed).min() if lower is None else lower)
    last = float(_require_values(values, needed).max() if upper is None else upper)
    inner = tuple(map(float, knots or ()))
    if len(inner) > MAX_COLUMN_COUNT or not all(left < right for left, right in pairwise((first, *inner, last))):
        raise ValueError("its knots must be distinct and inside the bounds. For a column with many ties, lower df")
    return {"knots": inner, "lower_bound": first, "upper_bound": last}


def _bind_b_spline(
    values: Floats | None,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Options:
    degree = _require_count("degree", degree, 1, _MAX_DEGREE)
    count = _require_count("df", degree if df is None else df, degree, MAX_COLUMN_COUNT) - degree
    return {**_bind_knots(values, count, knots, lower_bound, upper_bound), "degree": degree}


def _build_b_spline(
    x: Tensor, knots: Sequence[float], lower_bound: float, upper_bound: float, degree: int
) -> list[Tensor]:
    """R's `bs`, by the Cox-de Boor recursion. Outside the bounds it continues linearly."""
    inside = get_namespace(x).clip(x, np.float64(lower_bound), np.float64(upper_bound))
    sequence = np.array([*[lower_bound] * (degree + 1), *knots, *[upper_bound] * (degree + 1)])
    steps = [1.0, *((inside >= knot).astype("float64") for knot in sequence[degree + 1 : -degree - 1]), 0.0]
    splines = {degree + index: left - right for index, (left, right) in enumerate(pairwise(steps))}
    for order in range(1, degree + 1):
        previous, splines = splines, {}
        for index, spline in previous.items():
            rising = (inside - sequence[index]) / (sequence[index + order] - sequence[index]) * spline
            splines[index - 1] = splines.get(index - 1, 0.0) + spline - rising
            splines[index] = rising
    columns = [splines[index] for index in range(len(splines))]
    # Only the two outermost splines have a slope at each bound.
    below = (x - inside) * (x < inside) * (degree / (sequence[degree + 1] - lower_bound))
    above = (x - inside) * (x > inside) * (degree / (upper_bound - sequence[-degree - 2]))
    for index, extension in ((1, below), (-2, -above), (-1, above)):
        columns[index] = columns[index] + extension
    return columns[1:]


def _bind_natural_spline(
    values: Floats | None,
    df: int = 3,
    knots: Sequence[float] | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Options:
    return _bind_knots(values, _require_count("df", df, 1, MAX_COLUMN_COUNT) - 1, knots, lower_bound, upper_bound)


def _build_natural_spline(x: Tensor, knots: Sequence[float], lower_bound: float, upper_bound: float) -> list[Tensor]:
    """The span of R's `ns`, in the truncated power basis on the unit interval."""
    width = np.float64(upper_bound - lower_bound)
    unit = (x - np.float64(lower_bound)) / width

    def build_cube(knot: np.float64) -> Tensor:
        return (unit > knot) * (unit - knot) ** 3

    positions = (np.array([lower_bound, *knots]) - lower_bound) / width
    *others, last = ((build_cube(knot) - build_cube(np.float64(1))) / (1 - knot) for knot in positions)
    return [unit, *(other - last for other in others)]


def _bind_polynomial(
    values: Floats | None,
    degree: int = 1,
    raw: bool = False,
    centers: Sequence[float] | None = None,
    norms: Sequence[float] | None = None,
) -> Options:
    """The recurrence coefficients of the polynomials that are orthogonal on `values`, with a mean square of 1."""
    degree = _require_count("degree", degree, 1, 2 * _MAX_DEGREE)
    if raw:
        return {"degree": degree, "raw": True}
    if centers is None or norms is None:
        values = _require_values(values, "raw=True")
        if len(np.unique(values)) <= degree:
            raise ValueError(f"degree {degree} needs more distinct values")
        centers, norms, previous, current = [], [], np.zeros(len(values)), np.ones(len(values))
        for _ in range(degree):
            center = float((values * current**2).mean())
            following = (values - center) * current - (norms[-1] if norms else 0.0) * previous
            centers, norms = [*centers, center], [*norms, float(np.sqrt((following**2).mean()))]
            previous, current = current, following / norms[-1]
    return {"degree": degree, "centers": tuple(centers), "norms": tuple(norms)}


def _build_polynomial(
    x: Tensor, degree: int, raw: bool = False, centers: Sequence[float] = (), norms: Sequence[float] = ()
) -> list[Tensor]:
    if raw:
        return [x**power for power in range(1, degree + 1)]
    columns: list[Tensor] = [0.0, 1.0]
    for center, previous_norm, norm in np.array([centers, (0.0, *norms[:-1]), norms]).T:
        columns.append(((x - center) * columns[-1] - columns[-2] * previous_norm) / norm)
    return columns[2:]


def _bind_center(values: Floats | None, mean: float | None = None) -> Options:
    return {"mean": float(_require_values(values, "mean").mean() if mean is None else mean)}


def _bind_scale(values: Floats | None, mean: float | None = None, sd: float | None = None) -> Options:
    return {**_bind_center(values, mean), "sd": float(_require_values(values, "sd").std(ddof=1) if sd is None else sd)}


def _build_standardized(x: Tensor, mean: float, sd: float = 1.0) -> list[Tensor]:
    return [(x - np.float64(mean)) / np.float64(sd)]


BASES = {
    "bs": Basis(_bind_b_spline, _build_b_spline),
    **dict.fromkeys(("ns", "cr"), Basis(_bind_natural_spline, _build_natural_spline)),
    "poly": Basis(_bind_polynomial, _build_polynomial),
    "center": Basis(_bind_center, _build_standardized),
    **dict.fromkeys(("scale", "standardize"), Basis(_bind_scale, _build_standardized)),
}
