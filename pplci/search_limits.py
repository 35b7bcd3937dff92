"""How much work an exact search over orders may do. A `Problem` carries the limits, and `search` enforces them."""

from enum import Enum, auto

from pplci.errors import BudgetError

SEARCH_ADVICE = "Use fewer variables, or narrow their order with finer tiers or a fuller graph."


class SearchLimits(Enum):
    """Each limit is an operation count, not a duration, so that a job takes the same route on every machine."""

    FULL = auto()
    """For a method that the user requested by name."""
    QUICK = auto()
    """About three seconds: for the default method, the model check and `compare`."""


class SearchBudgetError(BudgetError):
    """An exact search over orders would exceed its limits. The message ends with `SEARCH_ADVICE`."""

    def __str__(self) -> str:
        return f"{super().__str__()} {SEARCH_ADVICE}"
