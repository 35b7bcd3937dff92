"""What a test of a user's PyMC model gives for one scalar."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from pplci.arrays import Floats


class PosteriorSample(NamedTuple):
    draws: Floats
    """`(draw,)`."""
    ratio_intervals: list[tuple[float, float]] | None
    """The likelihood-ratio set, which the posterior's interval approaches as the prior flattens. None if unsolved."""


class ModelAnswer(NamedTuple):
    name: str
    method: str
    alpha: float
    threshold: float
    bounds: tuple[float, float]
    """The range of the variable, as far as it is known."""
    intervals: list[tuple[float, float]]
    estimate: float | None = None
    standard_error: float | None = None
    compute_statistics: Callable[[Floats], Floats] | None = None
    roles: Mapping[str, str] = MappingProxyType({})
    irregularities: tuple[str, ...] = ()
    """Clauses that say why the chi-square threshold may be unreliable."""
    failure: str | None = None
    """Why the set is wider than the exact one."""
    posterior: PosteriorSample | None = None
