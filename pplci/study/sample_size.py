"""How many rows a design needs for a given width, or a given chance of excluding 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pplci.errors import PplciError
from pplci.study.scores import Measures

_MIN_ROW_COUNT = 10
_RATIO_TOLERANCE = 1.03
"""The search stops within this ratio, which is about the simulation's own error."""


class Goal(NamedTuple):
    """Either may be None. With both, both must be met."""

    width: float | None
    power: float | None

    def require_valid(self) -> None:
        if self.width is not None and not 0 < self.width < math.inf:
            raise PplciError(f"width must be a positive number, not {self.width!r}.")
        if self.power is not None and not 0 < self.power < 1:
            raise PplciError(f"power must be a chance above 0 and below 1, such as 0.8, not {self.power!r}.")

    def is_met(self, measures: Measures) -> bool:
        narrow = self.width is None or (not measures.unbounded and measures.width <= self.width)
        return narrow and (self.power is None or 1 - measures.contains_zero >= self.power)

    def __str__(self) -> str:
        requirements = [] if self.width is None else [f"an expected width of at most {self.width:g}"]
        if self.power is not None:
            requirements.append(f"a chance of {100 * self.power:g}% to exclude 0")
        return " and ".join(requirements)


def find_min_row_count(is_sufficient: Callable[[int], bool], upper: int) -> int:
    """Bisect on a log scale, below the row count `upper`, which is known to be sufficient."""
    lower = _MIN_ROW_COUNT - 1
    while upper > max(_RATIO_TOLERANCE * lower, lower + 1):
        middle = max(round(math.sqrt(lower * upper)), lower + 1)
        if is_sufficient(middle):
            upper = middle
        else:
            lower = middle
    return upper
