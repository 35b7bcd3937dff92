"""A set of effects: disjoint intervals, with or without the null value."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

# An endpoint that needs these many decimal places is written in fixed-point notation.
_FIXED_POINT_DECIMAL_PLACES = range(-4, 7)
# A float has no more digits than these after its first.
_MAX_DECIMALS = 16
# In units of the last printed digit. Without it, 0.07 * 100 = 7.000000000000001 would be rounded up to 8.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, repr=False)
class ValueSet:
    """What confidence sets and credible sets have in common. `value in values` tests membership.

    Attributes
    ----------
    intervals
        The lower and upper endpoint of each interval. They are sorted and disjoint, and may be infinite.
    structural_zero
        Whether the effect may be exactly `null_value` because no path leads from the cause to the outcome.
    null_value
        The value that means no effect: 0 for a difference, and 1 for a ratio.

    Examples
    --------
    >>> values = ValueSet([(0.3104, 0.7196)], structural_zero=True)
    >>> values
    {0} ∪ [0.310, 0.720]
    >>> 0 in values, 0.1 in values, values.hull
    (True, False, (0.0, 0.7196))
    """

    intervals: list[tuple[float, float]]
    structural_zero: bool
    null_value: float = field(default=0.0, kw_only=True)

    def __contains__(self, value: float) -> bool:
        if self.structural_zero and value == self.null_value:
            return True
        return any(low <= value <= high for low, high in self.intervals)

    @property
    def hull(self) -> tuple[float, float] | None:
        """The smallest interval that holds the set, or None if the set is empty."""
        points = [endpoint for interval in self.intervals for endpoint in interval]
        if self.structural_zero:
            points.append(self.null_value)
        return (min(points), max(points)) if points else None

    @property
    def finite_endpoints(self) -> list[float]:
        """The endpoints of the intervals that bound the effect, in order. For a ratio, 0 is no bound."""
        minimum = 0.0 if self.null_value else -math.inf
        return [endpoint for interval in self.intervals for endpoint in interval if minimum < endpoint < math.inf]

    @property
    def text(self) -> str:
        """The set as it is printed, such as `{0} ∪ [0.31, 0.72]`. Its endpoints are rounded outwards."""
        parts = [f"{{{self.null_value:g}}}"] if self.structural_zero else []
        parts += [format_interval(low, high, self.null_value) for low, high in self.intervals]
        return " ∪ ".join(parts) or "∅"

    def to_dict(self) -> dict[str, Any]:
        """The set as plain JSON.

        Returns
        -------
        dict
            `set`, `intervals` and `structural_zero`. An unbounded endpoint is the text "-Infinity" or "Infinity".
        """
        intervals = [[to_json_number(low), to_json_number(high)] for low, high in self.intervals]
        return {"set": self.text, "intervals": intervals, "structural_zero": self.structural_zero}

    def to_row(self) -> dict[str, Any]:
        """The set as one row of a table.

        Returns
        -------
        dict
            A value for each column. `width` is that of the hull, and is NaN if the set is empty.
            `excludes_zero` says whether the set excludes `null_value`.
        """
        low, high = self.hull or (math.nan, math.nan)
        return {
            "set": self.text,
            "intervals": [list(interval) for interval in self.intervals],
            "structural_zero": self.structural_zero,
            "excludes_zero": self.null_value not in self,
            "hull_low": low,
            "hull_high": high,
            "width": high - low,
        }

    def __repr__(self) -> str:
        return self.text


def merge_intervals(intervals: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the union of `intervals`, sorted and disjoint. An interval with `low > high` is empty."""
    merged: list[tuple[float, float]] = []
    max_high = -math.inf
    for low, high in sorted((float(low), float(high)) for low, high in intervals):
        if low <= high:
            start = merged.pop()[0] if merged and low <= max_high else low
            max_high = max(max_high, high)
            merged.append((start, max_high))
    return merged


def to_json_number(value: float) -> float | str:
    """JSON has no infinity. Python's float() and JavaScript's Number() both read this text."""
    if math.isfinite(value):
        return value
    return "Infinity" if value > 0 else "-Infinity"


def format_interval(low: float, high: float, null_value: float = 0.0) -> str:
    """To about a hundredth of the width, rounded outwards, so that the printed interval is never narrower."""
    opening = "(" if math.isinf(low) else "["
    closing = ")" if math.isinf(high) else "]"
    width = high - low
    lower, upper = (
        _format_endpoint(low, width, null_value, _round_down),
        _format_endpoint(high, width, null_value, _round_up),
    )
    return f"{opening}{lower}, {upper}{closing}"


def _round_up(value: float) -> int:
    return math.ceil(value - _ROUNDING_TOLERANCE)


def _round_down(value: float) -> int:
    return math.floor(value + _ROUNDING_TOLERANCE)


def _get_exponent(value: float) -> int:
    """The power of ten of the first digit."""
    return math.floor(math.log10(abs(value))) if value else 0


def _format_endpoint(endpoint: float, width: float, null_value: float, round_outwards: Callable[[float], int]) -> str:
    if math.isinf(endpoint):
        return "∞" if endpoint > 0 else "-∞"
    if null_value and not endpoint:
        return "0"
    scale = width if 0 < width < math.inf else abs(endpoint) or 1.0
    # The last digit is worth between a fiftieth and a five-hundredth of the scale.
    places = 2 - _get_exponent(2 * scale)
    # An endpoint near zero keeps its sign and one digit, and one near the null value stays on its side of that.
    for distance in filter(None, (endpoint, endpoint - null_value)):
        places = max(places, -_get_exponent(distance))
    rounded = round_outwards(endpoint * 10.0**places) / 10.0**places
    if places in _FIXED_POINT_DECIMAL_PLACES:
        return f"{rounded:.{max(places, 0)}f}"
    decimals = min(max(places + _get_exponent(rounded), 0), _MAX_DECIMALS)
    return f"{rounded:.{decimals}e}"
