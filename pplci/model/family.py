"""`Family`: a PyMC distribution with a link for each parameter, and `Noise`, its additive special case.

`Family.distribution` is the one definition of a node's likelihood. PyMC and PyTensor are imported on first use, as the
closed-form paths need neither.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import ModelError, format_names, suggest_name
from pplci.model.links import Link, Support, Tensor
from pplci.model.parameters import Parameter
from pplci.model.pymc_distributions import (
    PARAMETRIZATIONS,
    DistributionLike,
    get_constructor,
    get_distribution_name,
    infer_support,
    list_arguments,
)
from pplci.names import clean_name

NAMED_FAMILIES: dict[str, Family] = {}
"""The built-in families by name, which `families.py` registers."""

_SCALE_ARGUMENT_NAMES = ("sigma", "scale", "b", "s", "beta")
"""The names that PyMC's distributions give their scale parameter."""
_LOG_DENSITY_TOLERANCE = 1e-5
"""Allows for PyTensor in single precision. A family that is not location-scale exceeds it by far."""
_FAR = 2.0**30
_PYMC_ERRORS = (TypeError, ValueError, AttributeError, NotImplementedError)
_LOWEST_ORDER = 3
_MEAN_ORDER = 32
"""The order of the quadrature for a continuous mean without a closed form."""
_MAX_COORDINATE = {Link.IDENTITY: 1e150, Link.LOG: 200.0, Link.LOGIT: 34.0}
"""By the support's link: the bound within which the inverse link stays strictly inside the support."""
_MIN_LOG_WEIGHT = -200.0
"""A quadrature point with less weight is replaced by a typical value, so that no child's predictor overflows there."""


class Arguments(NamedTuple):
    """The arguments of a `Family`'s methods. Each is a scalar or by observation, and all broadcast."""

    predictor: Tensor
    """The main parameter, on the scale of its link."""
    scale: Tensor
    """Of additive noise. Other families ignore it."""
    shape: Mapping[str, Tensor]
    """The other parameters on their own scale, and the arguments that columns supply."""


class ClosedForms(NamedTuple):
    """Optional fast paths of a built-in family, which tests hold equal to its PyMC distribution."""

    sampler: Callable[..., Floats] | None = None
    """`(rng, main parameter, scale, **shape)` in NumPy, so that simulation does not import PyMC."""
    unit_variance: Callable[..., float | None] | None = None
    """From `**shape` to the variance of additive noise at scale 1."""
    log_density: Callable[..., Tensor] | None = None
    """`(observed, predictor, **shape)`, where PyMC's expression has too many branches to differentiate twice."""
    log_concave: bool = False
    """If true, a linear node's likelihood is unimodal, so one starting point suffices."""


class Family:
    """The distribution of a variable given its parents: any PyMC distribution, with a link for each parameter.

    Parameters
    ----------
    distribution
        A PyMC distribution such as `pm.Wald`, its name, or a function of named parameters that returns
        `pm.Something.dist(...)`. Or the name of a built-in family, to change its link.
    link
        "identity", "log", "logit", "probit", "cloglog" or "softplus", for the parameter that the parents predict:
        the mean where PyMC has one, and a function's first. Or a mapping from parameters to links, whose first
        entry is that parameter. The default is log for a positive outcome and logit for a bounded one.
    mean
        The name of the parameter that is the mean, or a function from all parameters to it. If it is neither given
        nor known for the distribution, it is computed by quadrature.
    **arguments
        Other arguments of the distribution: a `Parameter` is estimated, a number is fixed, and a string names a
        column, which becomes a parent. Any other parameter is estimated, as positive unless its link says otherwise.

    Attributes
    ----------
    name
        As results print it.
    link
        That of the main predictor.
    shape
        The other estimated parameters, by name. A formula such as `lam(y) ~ x` gives one a predictor of its own.

    Raises
    ------
    ModelError
        If PyMC cannot build the distribution from these arguments, or it is multivariate.

    Examples
    --------
    >>> inverse_gaussian = pplci.Family("Wald", {"mu": "log", "lam": "log"})
    >>> inverse_gaussian, list(inverse_gaussian.shape)
    (Wald(mu=log, lam), ['lam'])
    >>> pplci.Model("died ~ dose", noise={"died": pplci.Family("binary", "probit")}).linear
    False
    """

    name: str
    source: DistributionLike
    source_name: str | None = None
    """The name from which a model file can rebuild a custom family, if there is one."""
    link: Link = Link.IDENTITY
    main_parameter: str = "mu"
    shape: Mapping[str, Parameter] = {}
    shape_links: Mapping[str, Link] = {}
    fixed_arguments: Mapping[str, float] = {}
    parent_arguments: Mapping[str, str] = {}
    """By argument of `source`, the parent that supplies it."""
    support: Support = Support.REAL
    additive: bool = False
    """Whether the family is location-scale noise. Only then does it have a scale parameter."""
    mean: str | Callable[..., Tensor] | None = None
    closed_forms: ClosedForms = ClosedForms()
    max_count: float = 100.0
    """The largest observed value, which bounds the sum for a count's mean without a closed form."""

    def __init__(
        self,
        distribution: DistributionLike,
        link: str | Mapping[str, str] | None = None,
        *,
        mean: str | Callable[..., Tensor] | None = None,
        **arguments: Parameter | float | str,
    ) -> None:
        named = NAMED_FAMILIES.get(distribution) if isinstance(distribution, str) else None
        if named is not None and type(named) is Family and not named.additive:
            self.source, self.support, self.mean = named.source, named.support, mean or named.mean
            self.closed_forms = ClosedForms(named.closed_forms.sampler)
            links = {named.main_parameter: named.link.value}
            self._set_parameters(links | _as_links(link, named.main_parameter), {**named.shape, **arguments})
        else:
            self.source = distribution if named is None or not named.additive else named.source
            self._infer_parametrization(link, mean, arguments)
        is_builtin = isinstance(distribution, str) or str(getattr(distribution, "__module__", "")).startswith("pymc.")
        if is_builtin and mean is None and not any(isinstance(value, Parameter) for value in arguments.values()):
            self.source_name = get_distribution_name(distribution)
        details = [f"{self.main_parameter}={self.link.value}", *self.shape]
        details += [f"{name}={value!r}" for name, value in {**self.fixed_arguments, **self.parent_arguments}.items()]
        self.name = f"{get_distribution_name(distribution)}({', '.join(details)})"

    @classmethod
    def define(cls, name: str, source: DistributionLike, **attributes: Any) -> Self:
        """Return a family with these attributes. Nothing is inferred or validated, so PyMC is not imported."""
        family = cls.__new__(cls)
        vars(family).update(attributes, name=name, source=source)
        return family

    def _infer_parametrization(
        self, link: str | Mapping[str, str] | None, mean: Any, arguments: Mapping[str, Parameter | float | str]
    ) -> None:
        name, is_required = get_distribution_name(self.source), list_arguments(self.source)
        known = PARAMETRIZATIONS.get(name) if isinstance(self.source, str) or hasattr(self.source, "dist") else None
        declared = {*(link if isinstance(link, Mapping) else ()), *arguments}
        for key in declared - {*is_required}:
            raise ModelError(f"{name} has no argument {key!r}. {suggest_name(key, is_required)}")
        if known is not None and not declared <= {*known.links, "n", "lower", "upper"}:
            known = None  # The user chose another parametrization.
        defaults = known.links if known else {key: "log" for key, required in is_required.items() if required}
        main = next((key for key in (*defaults, *is_required) if key not in arguments), "")
        given = _as_links(link, main)
        links = given | {key: value for key, value in defaults.items() if key not in {*given, *arguments}}
        if not links:
            raise ModelError(f"Name the parameters of {name} with their links, as in {{'mu': 'log', 'sigma': 'log'}}.")
        self._set_parameters(links, arguments)
        self.mean = mean or (known.mean if known else None)
        if isinstance(self.mean, str) and self.mean not in is_required:
            raise ModelError(f"mean must name a parameter of {name}, one of {format_names(is_required)}.")
        values = {key: parameter.start for key, parameter in self.shape.items()}
        values |= dict.fromkeys(self.parent_arguments, 10.0)
        try:
            # Half is inside the range of every link.
            self.support = infer_support(self.distribution(self.link.apply(np.float64(0.5)), 1.0, values), name)
        except _PYMC_ERRORS as error:
            if isinstance(error, ModelError):
                raise
            raise ModelError(
                f"Cannot build {name} from {format_names([*links, *arguments])}: {error}. Name its parameters with "
                "their links, as in Family(pm.Wald, {'mu': 'log', 'lam': 'log'})."
            ) from error
        if not given and not known:
            self.link = Link.LOGIT if self.main_parameter == "p" else self.support.link

    def _set_parameters(self, links: Mapping[str, str], arguments: Mapping[str, Parameter | float | str]) -> None:
        (self.main_parameter, self.link), *others = ((key, Link.parse(link)) for key, link in links.items())
        if self.main_parameter in arguments:
            raise ModelError(f"{self.main_parameter!r} is predicted from the parents, so it cannot be an argument too.")
        self.shape_links = dict(others)
        values = {**{key: link.default_parameter for key, link in others}, **arguments}
        self.shape = {key: value for key, value in values.items() if isinstance(value, Parameter)}
        self.parent_arguments = {key: clean_name(value) for key, value in values.items() if isinstance(value, str)}
        self.fixed_arguments = {key: value for key, value in values.items() if not isinstance(value, Parameter | str)}

    # Properties

    @property
    def discrete(self) -> bool:
        """Whether the values are whole numbers or levels."""
        return self.support.is_discrete

    @property
    def log_concave(self) -> bool:
        """See `ClosedForms.log_concave`."""
        return self.closed_forms.log_concave

    @property
    def is_named(self) -> bool:
        """Whether `resolve_family` returns this object for its name."""
        return NAMED_FAMILIES.get(self.name.casefold()) is self

    @property
    def uncensored(self) -> Family:
        """The family without any censoring."""
        return self

    def get_link(self, parameter_name: str) -> Link:
        """Return the link that a predictor of this shape parameter has."""
        return self.shape_links.get(parameter_name) or Link.from_bounds(self.shape[parameter_name])

    # Data

    def bind(self, values: Floats, labels: tuple[str, ...] | None) -> Family:
        """Return the family for a column with these `values`, which are codes of `labels` if there are any."""
        if self.mean is not None or self.support is not Support.COUNT:
            return self
        bound = copy.copy(self)
        bound.max_count = float(values.max())
        return bound

    def encode(self, values: Tensor) -> Tensor:
        """Convert a column's values to those of `distribution`."""
        return values

    def decode(self, draws: Tensor) -> Tensor:
        """Convert values of `distribution` to those of the column."""
        return draws

    def contains(self, values: Floats) -> Mask:
        """Return which `values` are in the support."""
        return self.support.contains(values)

    def estimate_predictor(self, values: Floats) -> float:
        """Return a typical main predictor for a column with these `values`."""
        if self.support is Support.NON_NEGATIVE:
            values = values[values > 0]
        if not values.size:
            return 0.0
        if self.link is Link.IDENTITY:
            is_log_scale = self.support in (Support.POSITIVE, Support.NON_NEGATIVE) and not isinstance(self.mean, str)
            return float((np.log(values) if is_log_scale else values).mean())
        if self.link.default_parameter.upper == 1:
            if self.support not in (Support.UNIT, Support.BINARY):
                return 0.0
            return float(self.link.apply((values.sum() + 0.5) / (values.size + 1)))
        # Half a count keeps the logarithm finite for a column of zeros.
        return float(self.link.apply((np.abs(values).sum() + 0.5 * self.discrete) / values.size))

    # The distribution

    def _get_parameters(self, predictor: Tensor, shape: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.main_parameter: self.link.apply_inverse(predictor), **self.fixed_arguments, **shape}

    def distribution(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        """Return an unnamed PyMC distribution. The arguments are the fields of `Arguments`."""
        constructor = get_constructor(self.source)
        if not self.additive:
            return constructor(**self._get_parameters(predictor, shape))
        arguments = {**self.fixed_arguments, **shape}
        if constructor is self.source:
            return constructor(predictor, scale, **arguments)
        names = list(list_arguments(self.source))
        scale_name = next((name for name in _SCALE_ARGUMENT_NAMES if name in names), "scale")
        return constructor(**{"mu" if "mu" in names else names[0]: predictor, scale_name: scale}, **arguments)

    def build_log_likelihood(
        self, observed: Tensor, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]
    ) -> Tensor:
        """Return the log density of each `observed` value, as PyMC computes it for an observed `distribution`."""
        import pymc as pm
        import pytensor.tensor as pt

        if self.closed_forms.log_density is not None:
            return self.closed_forms.log_density(pt.as_tensor(observed), predictor, **self.fixed_arguments, **shape)
        distribution = self.distribution(predictor, scale, shape)
        return pm.logp(distribution, observed.astype(distribution.dtype))

    def build_mean(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        """Return the conditional mean. For additive noise it is the location, which differs by a constant at most."""
        if self.additive:
            return predictor
        if self.mean is not None:
            parameters = self._get_parameters(predictor, shape)
            return parameters[self.mean] if isinstance(self.mean, str) else self.mean(**parameters)
        import pytensor.tensor as pt

        def append_axis(value: Tensor) -> Tensor:
            return pt.as_tensor(value)[..., None]

        points, weights = self.build_rule(4 * _LOWEST_ORDER if self.discrete else _MEAN_ORDER, self.max_count)
        shape = {name: append_axis(value) for name, value in shape.items()}
        values, weights = self.build_quadrature(
            pt.as_tensor(points), pt.as_tensor(weights), append_axis(predictor), scale, shape
        )
        return (values * weights).sum(axis=-1) / weights.sum(axis=-1)

    def draw(self, rng: np.random.Generator, predictor: Floats, scale: Floats, shape: Mapping[str, Floats]) -> Floats:
        """Draw a value for each element of `predictor`, against which `scale` and `shape` broadcast."""
        if self.closed_forms.sampler is not None:
            with np.errstate(over="ignore"):
                main = self.link.apply_inverse(predictor)
            return self.closed_forms.sampler(rng, main, scale, **self.fixed_arguments, **shape)
        import pymc as pm

        distribution = self.distribution(predictor, np.broadcast_to(scale, predictor.shape), shape)
        return pm.draw(distribution, random_seed=rng, mode="FAST_COMPILE")

    def compute_unit_variance(self, shape: Mapping[str, float]) -> float | None:
        """Return the variance of additive noise at scale 1, or None if it is unknown or infinite."""
        return None if self.closed_forms.unit_variance is None else self.closed_forms.unit_variance(**shape)

    # Quadrature

    def build_rule(self, order: int, max_count: float) -> tuple[Floats, Floats]:
        """Return the points and weights, each `(point,)`, for `build_quadrature`. `max_count` bounds a count."""
        if self.discrete:
            # At the lowest order a count's support ends 10 past `max_count`. It grows in proportion to the order.
            size = 2 if self.support is Support.BINARY else int(order * (max_count + 10) / _LOWEST_ORDER)
            return np.arange(size, dtype=float), np.ones(size)
        if self.additive and self.source == "Normal":
            return np.polynomial.hermite_e.hermegauss(order)
        if self.additive:
            # Gauss-Legendre on each half line, which suits both heavy tails and a density that is nonsmooth at 0.
            roots, weights = np.polynomial.legendre.leggauss(order)
            fractions = (roots + 1) / 2
            points = 2 * fractions / (1 - fractions)
            return np.concatenate((-points, points)), np.tile(weights / (1 - fractions) ** 2, 2)
        # The trapezoidal rule after a sinh substitution, whose range grows with the order.
        grid = np.linspace(-1, 1, 2 * order + 1) * math.asinh(4 + order / 2)
        points, weights = np.sinh(grid), np.cosh(grid) * (grid[1] - grid[0])
        if self.support is Support.NON_NEGATIVE:
            # A weight of 0 marks the atom.
            return np.append(points, 0.0), np.append(weights, 0.0)
        return points, weights

    def build_sample_rule(self, uniforms: Floats) -> tuple[Floats, Floats]:
        """Return a continuous family's points and importance weights for `build_quadrature`, one for each uniform."""
        from scipy import special, stats

        if self.additive and self.source == "Normal":
            return special.ndtri(uniforms), np.ones_like(uniforms)
        # The proposal has heavy tails, so that no point has a large weight.
        proposal = stats.t(2 if self.additive else 7)
        if self.support is not Support.NON_NEGATIVE:
            return (points := proposal.ppf(uniforms)), 1 / proposal.pdf(points)
        # A weight of 0 marks the atom, which gets a third of the points.
        is_atom = uniforms < 1 / 3
        points = proposal.ppf(np.where(is_atom, 0.5, (3 * uniforms - 1) / 2))
        return points, np.where(is_atom, 0.0, 1 / (2 * proposal.pdf(points)))

    def build_quadrature(
        self, points: Tensor, weights: Tensor, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the node's values at the `points` of `build_rule`, and weights proportional to their probabilities."""
        import pytensor.tensor as pt

        if self.discrete:
            return points, weights * pt.exp(self.build_log_likelihood(points, predictor, scale, shape))
        if self.additive:
            if self.source != "Normal":
                weights = weights * pt.exp(self.build_log_likelihood(points, 0.0, 1.0, shape))
            return predictor + scale * points, weights
        return self._build_continuous_quadrature(points, weights, Arguments(pt.as_tensor(predictor), scale, shape))

    def _build_continuous_quadrature(
        self, points: Tensor, weights: Tensor, arguments: Arguments
    ) -> tuple[Tensor, Tensor]:
        """The rule is centered and scaled in the coordinate that maps the support onto the real line."""
        import pytensor.tensor as pt

        link, has_atom = self.support.link, self.support is Support.NON_NEGATIVE

        def build_log_density(coordinate: Tensor) -> Tensor:
            log_density = self.build_log_likelihood(link.apply_inverse(coordinate), *arguments)
            if link is Link.LOGIT:
                return log_density + coordinate - 2 * pt.softplus(coordinate)
            return log_density + coordinate if link is Link.LOG else log_density

        center = self._build_center(arguments)
        log_atom = self.build_log_likelihood(pt.zeros_like(center), *arguments) if has_atom else None
        log_mass = 0.0 if log_atom is None else pt.log1mexp(log_atom)
        # The standard deviation of the normal distribution that has the same density at the center.
        log_spread = log_mass - build_log_density(center) - math.log(2 * math.pi) / 2
        unbounded, bound = center + pt.exp(log_spread) * points, _MAX_COORDINATE[link]
        coordinates = pt.clip(unbounded, -bound, bound)
        log_weights = build_log_density(coordinates) + log_spread
        is_used = (log_weights > _MIN_LOG_WEIGHT) & (unbounded > -bound) & (unbounded < bound)
        values = link.apply_inverse(pt.switch(is_used, coordinates, center))
        probabilities = pt.switch(is_used, weights * pt.exp(log_weights), 0.0)
        if log_atom is None:
            return values, probabilities
        return pt.switch(weights > 0, values, 0.0), pt.switch(weights > 0, probabilities, pt.exp(log_atom))

    def _build_center(self, arguments: Arguments) -> Tensor:
        """Return a typical value, in the coordinate of the support's link."""
        if self.is_named or self.support is Support.NON_NEGATIVE:
            return arguments.predictor
        from pymc.distributions.distribution import support_point

        try:
            return self.support.link.apply(support_point(self.distribution(*arguments)))
        except NotImplementedError:
            # PyMC has no support point for a transformation of a distribution.
            return arguments.predictor

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Unpickling must preserve the identity of a named family.
        return (_get_named_family, (self.name,)) if self.is_named else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return self.name


def _get_named_family(name: str) -> Family:
    return NAMED_FAMILIES[name.casefold()]


def _as_links(link: str | Mapping[str, str] | None, main_parameter: str) -> dict[str, str]:
    if link is None or isinstance(link, Mapping):
        return dict(link or {})
    return {main_parameter: link}


class Noise(Family):
    """Additive noise from any location-scale distribution of PyMC.

    Parameters
    ----------
    distribution
        A PyMC distribution such as `pm.Logistic`, its name, or a function
        `(location, scale, **shape)` that returns `pm.Something.dist(...)`.
    **shape
        Its other arguments: a `Parameter` is estimated, and a number is held fixed.

    Notes
    -----
    `Model` raises `ModelError` if the distribution is not a location-scale family on the whole line.

    Examples
    --------
    >>> skewed = pplci.Noise("SkewNormal", alpha=pplci.Parameter(start=2, lower=-30, upper=30))
    >>> skewed, list(skewed.shape)
    (SkewNormal, ['alpha'])

    Pass it as `Model(noise=skewed)`, or as `Model(noise={"flow": skewed})` for one variable.
    """

    additive = True

    def __init__(self, distribution: DistributionLike, **shape: Parameter | float) -> None:
        self.name, self.source = get_distribution_name(distribution), distribution
        self.shape = {name: value for name, value in shape.items() if isinstance(value, Parameter)}
        self.fixed_arguments = {name: value for name, value in shape.items() if not isinstance(value, Parameter)}

    def require_location_scale(self) -> None:
        """Raise `ModelError` unless the standardized noise has one density at several locations and scales."""
        test_points = np.array([-3.0, -0.5, 0.25, 4.0])
        shape = {name: parameter.start for name, parameter in self.shape.items()}

        def compute_standardized_log_density(location: float, scale: float) -> Floats:
            log_density = self.build_log_likelihood(location + scale * test_points, location, scale, shape)
            return log_density.eval(mode="FAST_COMPILE") + np.log(scale)

        try:
            standard = compute_standardized_log_density(0.0, 1.0)
            # The distant locations reveal a truncation at any plausible value.
            transformed = [
                compute_standardized_log_density(*each) for each in ((2.0, 3.0), (_FAR, _FAR), (-_FAR, _FAR))
            ]
        except _PYMC_ERRORS as error:
            raise ModelError(
                f"Cannot use {self.name} as noise: {error}. Give its other arguments, as in "
                "Noise(pm.SkewNormal, alpha=Parameter(1))."
            ) from error
        if not (np.isfinite(standard).all() and np.allclose(standard, transformed, atol=_LOG_DENSITY_TOLERANCE)):
            raise ModelError(
                f"{self.name} is not a location-scale distribution on the whole line. Declare it as a pplci.Family, "
                "or as pplci.Censored."
            )
