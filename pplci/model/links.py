"""Link functions and supports. The functions here take NumPy arrays or PyTensor tensors, and return the same kind."""

import math
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

from pplci.arrays import Floats, Mask
from pplci.errors import ModelError, suggest_name
from pplci.model.parameters import Parameter

type Tensor = Any
"""A PyTensor variable, or a number or array in its place. PyTensor is too slow to import for an annotation."""

_NUMPY_FUNCTIONS = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "clip")},
    **{name: getattr(special, name) for name in ("erfc", "erfcinv", "gammaln")},
    eq=np.equal,
    stack=np.stack,
    switch=np.where,
    sigmoid=special.expit,
    softplus=lambda value: np.logaddexp(0.0, value),
)


def get_namespace(*values: Tensor) -> Any:
    """Return `pytensor.tensor` if any of `values` is symbolic, and otherwise NumPy's functions under the same names."""
    if all(isinstance(value, np.ndarray | np.generic | int | float) for value in values):
        return _NUMPY_FUNCTIONS
    import pytensor.tensor as pt

    return pt


def build_indicator(values: Tensor, level: float) -> Tensor:
    """Return 1.0 where `values` equals `level`, and 0.0 elsewhere."""
    return get_namespace(values).eq(values, np.float64(level)).astype("float64")


class Link(Enum):
    """The function that maps a distribution's parameter to its predictor."""

    IDENTITY = "identity"
    LOG = "log"
    LOGIT = "logit"
    PROBIT = "probit"
    CLOGLOG = "cloglog"
    SOFTPLUS = "softplus"

    @classmethod
    def parse(cls, name: str | Link) -> Link:
        names = [link.value for link in cls]
        if not isinstance(name, Link) and name not in names:
            raise ModelError(f"There is no link {name!r}. {suggest_name(name, names)}")
        return cls(name)

    def apply(self, value: Tensor) -> Tensor:
        """Return the predictor for a parameter `value`."""
        xp = get_namespace(value)
        match self:
            case Link.LOG:
                return xp.log(value)
            case Link.LOGIT:
                return xp.log(value) - xp.log1p(-value)
            case Link.PROBIT:
                return -math.sqrt(2) * xp.erfcinv(2 * value)
            case Link.CLOGLOG:
                return xp.log(-xp.log1p(-value))
            case Link.SOFTPLUS:
                return value + xp.log(-xp.expm1(-value))
        return value

    def apply_inverse(self, predictor: Tensor) -> Tensor:
        """Return the parameter for a `predictor`."""
        xp = get_namespace(predictor)
        match self:
            case Link.LOG:
                return xp.exp(predictor)
            case Link.LOGIT:
                return xp.sigmoid(predictor)
            case Link.PROBIT:
                return xp.erfc(-predictor / math.sqrt(2)) / 2
            case Link.CLOGLOG:
                return -xp.expm1(-xp.exp(predictor))
            case Link.SOFTPLUS:
                return xp.softplus(predictor)
        return predictor

    @property
    def default_parameter(self) -> Parameter:
        """A parameter whose bounds are the range of the inverse link."""
        if self is Link.IDENTITY:
            return Parameter(0.0)
        return Parameter(1.0, lower=0.0) if self in (Link.LOG, Link.SOFTPLUS) else Parameter(0.5, 1.0, 0.0, 1.0)

    @classmethod
    def from_bounds(cls, parameter: Parameter) -> Link:
        """Return the default link of a parameter: logit within [0, 1], log if positive, and otherwise the identity."""
        if parameter.lower < 0:
            return cls.IDENTITY
        return cls.LOGIT if parameter.upper <= 1 else cls.LOG


class Support(Enum):
    """The values that a family generates. Each enum value completes "it must hold"."""

    REAL = "real numbers"
    POSITIVE = "positive numbers"
    NON_NEGATIVE = "numbers from 0"
    """Positive numbers, and an atom at 0."""
    UNIT = "numbers strictly between 0 and 1"
    BINARY = "0 or 1"
    COUNT = "whole numbers from 0"
    LEVELS = "its levels"

    @property
    def is_discrete(self) -> bool:
        return self in (Support.BINARY, Support.COUNT, Support.LEVELS)

    @property
    def link(self) -> Link:
        """The default link of a mean in this support."""
        if self in (Support.REAL, Support.LEVELS):
            return Link.IDENTITY
        return Link.LOGIT if self in (Support.UNIT, Support.BINARY) else Link.LOG

    def contains(self, values: Floats) -> Mask:
        match self:
            case Support.POSITIVE:
                return values > 0
            case Support.NON_NEGATIVE:
                return values >= 0
            case Support.UNIT:
                return (values > 0) & (values < 1)
            case Support.BINARY:
                return (values == 0) | (values == 1)
            case Support.COUNT:
                return (values >= 0) & (values % 1 == 0)
        return np.ones(values.shape, bool)
