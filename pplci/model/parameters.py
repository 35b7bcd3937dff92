"""The named parameters of mechanisms and families, and the priors of a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pplci.errors import ModelError, check_keywords, suggest_name
from pplci.names import clean_name


@dataclass(frozen=True)
class Parameter:
    """An unknown parameter of a mechanism or a noise family, with an initial value and bounds.

    Parameters
    ----------
    start
        A typical value: the optimizer's initial value and, with `spread`, the center of the prior.
    spread
        The standard deviation of the prior, a normal truncated to the bounds. By default the prior of a mechanism's
        parameter is centered at 0, and scales with the mean's sensitivity to it, so that units do not matter.
    lower, upper
        Bounds on the value.

    Raises
    ------
    ModelError
        If `start` is not strictly between the bounds, or `spread` is not positive.

    Examples
    --------
    >>> half = pplci.Parameter(start=2, lower=0)
    >>> pplci.Formula("top * dose / (half + dose)", half=half).parameters(["dose"])["half"]
    Parameter(start=2, spread=None, lower=0, upper=inf)
    """

    start: float = 1.0
    spread: float | None = None
    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        if not self.lower < self.start < self.upper:
            raise ModelError(f"A parameter's start must lie strictly between its bounds: {self}.")
        if self.spread is not None and not 0 < self.spread < math.inf:
            raise ModelError(f"A parameter's spread must be positive: {self}.")


Parameter.__init__ = check_keywords(Parameter.__init__)  # type: ignore[method-assign]


def convert_parameters(declared: Mapping[str, Parameter | float]) -> dict[str, Parameter]:
    """Convert each number in `declared` to an unbounded `Parameter` with that initial value."""
    return {
        name: value if isinstance(value, Parameter) else Parameter(float(value)) for name, value in declared.items()
    }


class Prior:
    """A continuous univariate distribution of PyMC, given by name, so that declaring it does not import PyMC.

    Parameters
    ----------
    distribution
        Its name in PyMC.
    **arguments
        Its arguments, as numbers.

    Examples
    --------
    >>> pplci.Priors(parameters={"response.scale": pplci.Prior("HalfNormal", sigma=2)}).parameters
    {'response.scale': Prior('HalfNormal', sigma=2)}
    """

    def __init__(self, distribution: str, **arguments: float) -> None:
        self._distribution, self._arguments = distribution, arguments

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._arguments.items())
        return f"Prior({', '.join([repr(self._distribution), *arguments])})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prior) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._distribution)


type PriorLike = Prior | Any
"""A `Prior`, or an unnamed PyMC distribution such as `pm.Laplace.dist(0, 1)`."""


def build_prior_distribution(prior: PriorLike) -> Any:
    """Return a new unnamed PyMC distribution, which shares no random generator with `prior`."""
    from pymc.distributions import continuous
    from pymc.distributions.shape_utils import change_dist_size

    if not isinstance(prior, Prior):
        return change_dist_size(prior, ())
    name = prior._distribution
    if name not in continuous.__all__:
        raise ModelError(f"PyMC has no continuous distribution {name!r}. {suggest_name(name, continuous.__all__)}")
    try:
        return getattr(continuous, name).dist(**prior._arguments)
    except (TypeError, ValueError) as error:
        raise ModelError(f"Cannot build {prior}: {error}") from error


def _require_prior(prior: object, owner: str) -> None:
    if isinstance(prior, Prior):
        return
    is_scalar = getattr(prior, "ndim", None) == 0 and str(getattr(prior, "dtype", "")).startswith("float")
    if not is_scalar or getattr(prior, "owner", None) is None:
        raise ModelError(
            f"The prior of {owner} must be a continuous scalar distribution, such as pm.Laplace.dist(0, 1) or "
            f"Prior('Laplace', mu=0, b=1), not {prior!r}."
        )


@dataclass(frozen=True)
class Priors:
    """The priors of a model. The default is conjugate, and scores Markov-equivalent graphs alike.

    For a node k with q parents, where m and s are the variables' `location` and `scale`:

    - variance ~ InverseGamma((q + 3) / 2, strength * s_k^2 / 2)
    - the weight of parent a ~ Normal(0, variance / (strength * s_a^2))
    - the node's mean, where its parents are at m, ~ Normal(m_k, variance)

    Only posteriors use it. No confidence set depends on it.

    Parameters
    ----------
    strength
        The prior sample size: the number of observations that the prior on the weights is worth.
    location
        By variable, its prior mean. The default is its sample mean.
    scale
        By variable, its prior scale. The default is its sample standard deviation, given any covariates.
    edge_probability
        For an unknown graph: the prior probability of each edge that an order allows.
    edges
        For a known graph: by (cause, effect), the prior of the edge's weight. It is the mean and standard deviation
        of a normal distribution, a `Prior`, or an unnamed PyMC distribution such as `pm.Laplace.dist(0, 1)`.
    parameters
        For a known graph: by "NODE.PARAMETER", a `Prior` or an unnamed PyMC distribution. The parameters are
        `intercept`, `scale`, `weight[TERM]`, `sd[GROUP:EFFECT]`, and those of a formula or a family.

    Raises
    ------
    ModelError
        If a number is outside its range.

    Examples
    --------
    >>> sparse = pplci.Model(priors=pplci.Priors(edge_probability=0.2))
    >>> informed = pplci.Priors(edges={("dose", "response"): (0.5, 0.1)})
    >>> pplci.Model("dose -> response", priors=informed).priors.edges
    {('dose', 'response'): (0.5, 0.1)}
    """

    strength: float = 0.5
    location: Mapping[str, float] = field(default_factory=dict)
    scale: Mapping[str, float] = field(default_factory=dict)
    edge_probability: float = 0.5
    edges: Mapping[tuple[str, str], tuple[float, float] | PriorLike] = field(default_factory=dict)
    parameters: Mapping[str, PriorLike] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", {clean_name(name): value for name, value in self.location.items()})
        object.__setattr__(self, "scale", {clean_name(name): value for name, value in self.scale.items()})
        edges = {(clean_name(source), clean_name(target)): prior for (source, target), prior in self.edges.items()}
        object.__setattr__(self, "edges", edges)
        normals = list(self.normal_edges.values())
        for name, prior in self.distributions.items():
            _require_prior(prior, repr(name))
        positive = [self.strength, *self.scale.values(), *(sd for _, sd in normals)]
        if not all(0 < value < math.inf for value in positive):
            raise ModelError("The priors' strength, scales and standard deviations must be positive.")
        if not all(map(math.isfinite, [*self.location.values(), *(mean for mean, _ in normals)])):
            raise ModelError("The priors' locations and means must be finite.")
        if not 0 < self.edge_probability < 1:
            raise ModelError(f"edge_probability must lie strictly between 0 and 1, not {self.edge_probability}.")

    @property
    def normal_edges(self) -> dict[tuple[str, str], tuple[float, float]]:
        """The entries of `edges` that are a mean and a standard deviation."""
        return {edge: (prior[0], prior[1]) for edge, prior in self.edges.items() if isinstance(prior, tuple | list)}

    @property
    def distributions(self) -> dict[str, PriorLike]:
        """`parameters`, and the other entries of `edges` under the names of their weights."""
        edges = {edge: prior for edge, prior in self.edges.items() if not isinstance(prior, tuple | list)}
        return {f"{target}.weight[{source}]": prior for (source, target), prior in edges.items()} | {**self.parameters}

    def _copy_node(self, name: str, new_name: str, *, keep: bool) -> Priors:
        """Return these priors with those of the mechanism of `name` for `new_name`, and with `keep` for both."""
        edges = {(source, new_name): prior for (source, target), prior in self.edges.items() if target == name}
        own = {key: prior for key, prior in self.parameters.items() if key.startswith(f"{name}.")}
        parameters = {key: prior for key, prior in self.parameters.items() if keep or key not in own}
        parameters |= {new_name + key.removeprefix(name): prior for key, prior in own.items()}
        return replace(self, edges={**self.edges, **edges}, parameters=parameters)

    @property
    def variable_names(self) -> list[str]:
        """The variables that `edges`, `location` or `scale` name."""
        return [*(name for edge in self.edges for name in edge), *self.location, *self.scale]


Priors.__init__ = check_keywords(Priors.__init__)  # type: ignore[method-assign]
