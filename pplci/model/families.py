"""The built-in families, `Censored`, and the conversion of a user's `noise` to a family."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import ModelError, suggest_name
from pplci.model.family import NAMED_FAMILIES, ClosedForms, Family, Noise
from pplci.model.level_families import Categorical, Ordinal
from pplci.model.links import Link, Support, Tensor
from pplci.model.parameters import Parameter
from pplci.model.pymc_distributions import (
    compute_binomial_mean,
    compute_inflated_mean,
    compute_lognormal_mean,
    compute_weibull_mean,
    get_distribution_name,
)
from pplci.names import clean_name

LOWER_BOUND, UPPER_BOUND = "censoring.lower", "censoring.upper"
"""The keys of `Arguments.shape` for the censoring bounds. Without them, a censored family is its uncensored one."""
_MAX_RATE = math.exp(40)
"""NumPy draws Poisson counts as 64-bit integers, which overflow near exp(43.7)."""


def _draw_poisson(rng: np.random.Generator, rate: Floats, scale: Floats, psi: Floats | None = None) -> Floats:
    if rate.max(initial=0) > _MAX_RATE:
        raise ModelError("A count's rate is too large to simulate. Its mechanism gives the logarithm of the rate.")
    return _inflate_zeros(rng, rng.poisson(rate).astype(float), psi)


def _draw_gamma(
    rng: np.random.Generator, mean: Floats, scale: Floats, alpha: Floats, psi: Floats | None = None
) -> Floats:
    if not np.all(alpha > 0):
        raise ModelError("The alpha of a gamma or negative-binomial variable must be positive.")
    return _inflate_zeros(rng, mean * rng.gamma(alpha, 1 / alpha, mean.shape), psi)


def _draw_negative_binomial(
    rng: np.random.Generator, mean: Floats, scale: Floats, alpha: Floats, psi: Floats | None = None
) -> Floats:
    """Draw from the gamma-Poisson mixture."""
    return _draw_poisson(rng, _draw_gamma(rng, mean, scale, alpha), scale, psi)


def _draw_binomial(rng: np.random.Generator, probability: Floats, scale: Floats, n: Floats) -> Floats:
    if not Support.COUNT.contains(np.asarray(n)).all():
        raise ModelError("To simulate a binomial variable, its trials must be counts. Declare a count family for them.")
    return rng.binomial(np.asarray(n, int), probability).astype(float)


def _draw_bernoulli(rng: np.random.Generator, probability: Floats, scale: Floats) -> Floats:
    return (rng.random(probability.shape) < probability).astype(float)


def _draw_lognormal(rng: np.random.Generator, log_median: Floats, scale: Floats, sigma: Floats) -> Floats:
    return rng.lognormal(log_median, sigma)


def _draw_weibull(rng: np.random.Generator, beta: Floats, scale: Floats, alpha: Floats) -> Floats:
    return beta * rng.weibull(alpha, beta.shape)


def _draw_beta(rng: np.random.Generator, mean: Floats, scale: Floats, nu: Floats) -> Floats:
    # A draw within rounding of an endpoint must stay inside the support.
    return np.clip(rng.beta(mean * nu, (1 - mean) * nu), np.finfo(float).tiny, np.nextafter(1, 0))


def _inflate_zeros(rng: np.random.Generator, values: Floats, psi: Floats | None) -> Floats:
    return values if psi is None else values * (rng.random(values.shape) < psi)


def _build_gamma(mu: Tensor, alpha: Tensor, psi: Tensor | None = None) -> Tensor:
    """The shape `alpha` is constant, as in a generalized linear model. PyMC's `mu` goes with a constant variance."""
    import pymc as pm

    if psi is None:
        return pm.Gamma.dist(alpha=alpha, beta=alpha / mu)
    return pm.HurdleGamma.dist(psi=psi, alpha=alpha, beta=alpha / mu)


def _build_negative_binomial_log_density(observed: Tensor, log_mean: Tensor, alpha: Tensor) -> Tensor:
    import pytensor.tensor as pt

    log_odds = log_mean - pt.log(alpha)
    log_binomial_coefficient = pt.gammaln(observed + alpha) - pt.gammaln(alpha) - pt.gammaln(observed + 1)
    return log_binomial_coefficient + observed * log_odds - (observed + alpha) * pt.softplus(log_odds)


def _build_zero_inflated_log_density(
    observed: Tensor, log_mean: Tensor, psi: Tensor, alpha: Tensor | None = None
) -> Tensor:
    import pytensor.tensor as pt

    if alpha is None:
        log_count = observed * log_mean - pt.exp(log_mean) - pt.gammaln(observed + 1)
    else:
        log_count = _build_negative_binomial_log_density(observed, log_mean, alpha)
    return pt.switch(observed > 0, pt.log(psi) + log_count, pt.log1p(psi * pt.expm1(log_count)))


def _build_gamma_log_density(observed: Tensor, log_mean: Tensor, alpha: Tensor, psi: Tensor | None = None) -> Tensor:
    import pytensor.tensor as pt

    log_value = pt.log(observed if psi is None else pt.switch(observed > 0, observed, 1.0))
    log_ratio = log_value - log_mean
    log_gamma = alpha * (pt.log(alpha) + log_ratio - pt.exp(log_ratio)) - log_value - pt.gammaln(alpha)
    return log_gamma if psi is None else pt.switch(observed > 0, pt.log(psi) + log_gamma, pt.log1p(-psi))


def _reject_unspecified_distribution(*arguments: Any) -> NoReturn:
    raise ModelError("noise='any' specifies no distribution. To simulate, name a family, such as 'laplace'.")


def _define_noise(name: str, source: Any, shape: Mapping[str, Parameter] | None = None, **closed_forms: Any) -> Family:
    return Family.define(name, source, additive=True, shape=shape or {}, closed_forms=ClosedForms(**closed_forms))


def _define_family(
    name: str, source: Any, support: Support, closed_forms: ClosedForms, mean: Any = "mu", **shape: Parameter
) -> Family:
    main_parameter = {"Bernoulli": "p", "Weibull": "beta"}.get(source, "mu")
    link = Link.IDENTITY if source == "LogNormal" else support.link
    attributes = {"main_parameter": main_parameter, "link": link, "mean": mean, "shape": shape}
    return Family.define(name, source, support=support, closed_forms=closed_forms, **attributes)


class Binomial(Family):
    """The number of successes in a known number of trials, with a logit link. An effect is on that number.

    A formula can declare it too: `admitted | trials(applicants) ~ gender`, or Bambi's `p(y, n) ~ x`.

    Parameters
    ----------
    trials
        One number for all rows, or the name of a column, which becomes a parent.

    Raises
    ------
    ModelError
        If `trials` is neither a name nor a positive whole number.

    Examples
    --------
    >>> model = pplci.Model("gender -> admitted", noise={"admitted": pplci.Binomial("applicants")})
    >>> list(model.graph.predecessors("admitted"))
    ['gender', 'applicants']
    """

    name, source, main_parameter = "binomial", "Binomial", "p"
    link, support = Link.LOGIT, Support.COUNT
    closed_forms = ClosedForms(_draw_binomial, log_concave=True)

    def __init__(self, trials: str | float) -> None:
        self.mean = compute_binomial_mean
        if isinstance(trials, str):
            self.trials: str | int = clean_name(trials)
            self.parent_arguments = {"n": clean_name(trials)}
        elif isinstance(trials, int | float | np.number) and trials >= 1 and trials % 1 == 0:
            self.trials = int(trials)
            self.fixed_arguments = {"n": int(trials)}
        else:
            raise ModelError(f"trials must be a column's name or a positive whole number, not {trials!r}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binomial) and self.trials == other.trials

    def __hash__(self) -> int:
        return hash(self.trials)

    def __repr__(self) -> str:
        return f"Binomial({self.trials!r})"


class Censored(Family):
    """A family whose value is recorded only up to a bound. An effect is on the mean of the uncensored value.

    Parameters
    ----------
    family
        A family, its name or a PyMC distribution.
    lower, upper
        A number, or the name of a column with each row's bound. A value at a bound stands for any value beyond it.
    event
        A column that is 1 where the value was observed, and 0 where it is only known to be larger, as the status
        in R's `Surv(time, status)`.
    censored
        The same with the opposite coding: 1 where the value is only known to be larger. Or Bambi's coding, with the
        labels "left", "none" and "right", or -1, 0 and 1.

    Raises
    ------
    ModelError
        If no censoring is declared, or it is declared twice.

    Examples
    --------
    >>> survival = pplci.Censored("weibull", event="died")
    >>> pplci.Model("treated -> months", noise={"months": survival}).families
    [Censored(weibull, event='died')]
    >>> detection_limit = pplci.Censored("lognormal", lower=0.5)
    """

    def __init__(
        self,
        family: FamilyLike,
        lower: float | str | None = None,
        upper: float | str | None = None,
        *,
        event: str | None = None,
        censored: str | None = None,
    ) -> None:
        self._base = base = resolve_family(family)
        given = {"lower": lower, "upper": upper, "event": event, "censored": censored}
        self.options: dict[str, Any] = {
            key: clean_name(value) if isinstance(value, str) else value
            for key, value in given.items()
            if value is not None
        }
        if not self.options or sum(key in self.options for key in ("upper", "event", "censored")) > 1:
            raise ModelError("Censored needs lower, or one of upper, event and censored.")
        for key, value in self.options.items():
            is_bound = key in ("lower", "upper") and isinstance(value, int | float | np.number) and value == value
            if not isinstance(value, str) and not is_bound:
                raise ModelError(f"{key} of Censored cannot be {value!r}.")
        if not self.column_names and not self.options.get("lower", -math.inf) < self.options.get("upper", math.inf):
            raise ModelError(f"Censored needs lower < upper, not {lower!r} and {upper!r}.")
        if base is ANY or base.uncensored is not base or base.support in (Support.BINARY, Support.LEVELS):
            raise ModelError(f"The family {base} cannot be censored.")
        self.name = f"censored {base.name}"
        for attribute in ("source", "link", "main_parameter", "shape", "shape_links", "support", "additive", "mean"):
            setattr(self, attribute, getattr(base, attribute))
        self.parent_arguments = base.parent_arguments

    @property
    def uncensored(self) -> Family:
        """The family of the uncensored value."""
        return self._base

    @property
    def column_names(self) -> list[str]:
        """The columns that hold bounds or indicators."""
        return [value for value in self.options.values() if isinstance(value, str)]

    def bind(self, values: Floats, labels: tuple[str, ...] | None) -> Family:
        return Censored(self._base.bind(values, labels), **self.options)

    def contains(self, values: Floats) -> Mask:
        return self._base.contains(values)

    def estimate_predictor(self, values: Floats) -> float:
        return self._base.estimate_predictor(values)

    def distribution(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm

        distribution = self._base.distribution(predictor, scale, drop_bounds(shape))
        if LOWER_BOUND not in shape and UPPER_BOUND not in shape:
            return distribution
        return pm.Censored.dist(distribution, lower=shape.get(LOWER_BOUND), upper=shape.get(UPPER_BOUND))

    def build_log_likelihood(
        self, observed: Tensor, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]
    ) -> Tensor:
        from pplci.model.incomplete_functions import interpolate_shapes

        log_likelihood = super().build_log_likelihood(observed, predictor, scale, shape)
        return interpolate_shapes(log_likelihood, [predictor, *drop_bounds(shape).values()])

    def build_mean(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        return self._base.build_mean(predictor, scale, drop_bounds(shape))

    def draw(self, rng: np.random.Generator, predictor: Floats, scale: Floats, shape: Mapping[str, Floats]) -> Floats:
        values = self._base.draw(rng, predictor, scale, drop_bounds(shape))
        return np.clip(values, shape.get(LOWER_BOUND, -np.inf), shape.get(UPPER_BOUND, np.inf))

    def compute_unit_variance(self, shape: Mapping[str, float]) -> float | None:
        return self._base.compute_unit_variance(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Censored) and (self._base, self.options) == (other._base, other.options)

    def __hash__(self) -> int:
        return hash((self._base, *self.options.items()))

    def __repr__(self) -> str:
        return f"Censored({self._base}, {', '.join(f'{key}={value!r}' for key, value in self.options.items())})"


def drop_bounds(shape: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `shape` without the censoring bounds."""
    return {name: value for name, value in shape.items() if name not in (LOWER_BOUND, UPPER_BOUND)}


NORMAL = _define_noise(
    "normal",
    "Normal",
    log_concave=True,
    sampler=lambda rng, location, scale: location + scale * rng.standard_normal(location.shape),
    unit_variance=lambda: 1.0,
)
LAPLACE = _define_noise(
    "laplace",
    "Laplace",
    log_concave=True,
    sampler=lambda rng, location, scale: location + scale * rng.laplace(size=location.shape),
    unit_variance=lambda: 2.0,
)
STUDENT_T = _define_noise(
    "student-t",
    "StudentT",
    {"nu": Parameter(start=5.0, spread=20.0, lower=1.0, upper=1000.0)},
    sampler=lambda rng, location, scale, nu: location + scale * rng.standard_t(nu, location.shape),
    unit_variance=lambda nu: nu / (nu - 2) if nu > 2 else None,
)
ANY = _define_noise("any", _reject_unspecified_distribution, sampler=_reject_unspecified_distribution)
"""Additive noise of unspecified distribution that is independent of the node's non-descendants."""

_DISPERSION = Parameter(start=2.0, spread=20.0, lower=0.01, upper=10_000.0)
"""A count's variance is mu + mu^2 / alpha. At the upper bound it is Poisson's for all but very large means."""
_POSITIVE_SHAPE = Parameter(start=2.0, spread=50.0, lower=0.0)
_PSI = Parameter(start=0.7, spread=1.0, lower=0.0, upper=1.0)
"""The probability that a value is not a structural zero."""

BINARY = _define_family("bernoulli", "Bernoulli", Support.BINARY, ClosedForms(_draw_bernoulli, log_concave=True), "p")
POISSON = _define_family("poisson", "Poisson", Support.COUNT, ClosedForms(_draw_poisson, log_concave=True))
NEGATIVE_BINOMIAL = _define_family(
    "negative-binomial",
    "NegativeBinomial",
    Support.COUNT,
    ClosedForms(_draw_negative_binomial, log_density=_build_negative_binomial_log_density),
    alpha=_DISPERSION,
)
BINOMIAL = Family.define("binomial", "Binomial", link=Link.LOGIT, support=Support.COUNT)
"""A placeholder for `Binomial`, until a formula gives the trials."""
CATEGORICAL = Categorical()

_FAMILIES = (
    *(NORMAL, LAPLACE, STUDENT_T, ANY, BINARY, POISSON, NEGATIVE_BINOMIAL, BINOMIAL, CATEGORICAL),
    *(_define_noise(name, name) for name in ("Logistic", "Cauchy", "Gumbel", "Moyal")),
    *(Ordinal(link=link) for link in ("logit", "probit", "cloglog")),
    _define_family(
        "gamma",
        _build_gamma,
        Support.POSITIVE,
        ClosedForms(_draw_gamma, log_density=_build_gamma_log_density),
        alpha=_POSITIVE_SHAPE,
    ),
    _define_family(
        "lognormal",
        "LogNormal",
        Support.POSITIVE,
        ClosedForms(_draw_lognormal),
        compute_lognormal_mean,
        sigma=Parameter(start=1.0, spread=2.5, lower=0.0),
    ),
    _define_family(
        "weibull",
        "Weibull",
        Support.POSITIVE,
        ClosedForms(_draw_weibull),
        compute_weibull_mean,
        alpha=Parameter(start=1.0, spread=10.0, lower=0.0),
    ),
    _define_family(
        "beta", "Beta", Support.UNIT, ClosedForms(_draw_beta), nu=Parameter(start=5.0, spread=200.0, lower=0.0)
    ),
    _define_family(
        "zero-inflated-poisson",
        "ZeroInflatedPoisson",
        Support.COUNT,
        ClosedForms(_draw_poisson, log_density=_build_zero_inflated_log_density),
        compute_inflated_mean,
        psi=_PSI,
    ),
    _define_family(
        "zero-inflated-negative-binomial",
        "ZeroInflatedNegativeBinomial",
        Support.COUNT,
        ClosedForms(_draw_negative_binomial, log_density=_build_zero_inflated_log_density),
        compute_inflated_mean,
        psi=_PSI,
        alpha=_DISPERSION,
    ),
    _define_family(
        "hurdle-gamma",
        _build_gamma,
        Support.NON_NEGATIVE,
        ClosedForms(_draw_gamma, log_density=_build_gamma_log_density),
        compute_inflated_mean,
        psi=_PSI,
        alpha=_POSITIVE_SHAPE,
    ),
)
NAMED_FAMILIES.update(
    {family.name.casefold(): family for family in _FAMILIES}, gaussian=NORMAL, binary=BINARY, count=POISSON
)

_FAMILY_BY_DISTRIBUTION = {
    **{family.source: family for family in _FAMILIES if isinstance(family.source, str) and not family.additive},
    "Categorical": CATEGORICAL,
    "Gamma": NAMED_FAMILIES["gamma"],
    "HurdleGamma": NAMED_FAMILIES["hurdle-gamma"],
    "OrderedLogistic": NAMED_FAMILIES["ordinal"],
    "OrderedProbit": NAMED_FAMILIES["ordinal-probit"],
}

type FamilyLike = str | Family | Callable[..., Tensor]
"""A family, its name, or a PyMC distribution."""


def resolve_family(noise: FamilyLike) -> Family:
    """Return the validated family that the user's `noise` specifies."""
    if isinstance(noise, str):
        if (family := NAMED_FAMILIES.get(noise.strip().casefold().replace("_", "-"))) is None:
            raise ModelError(f"There is no noise family {noise!r}. {suggest_name(noise, NAMED_FAMILIES)}")
        return family
    if not isinstance(noise, Family) and not callable(noise):
        raise ModelError(f"noise must be a name, a PyMC distribution or a pplci.Family, not {noise!r}.")
    family = noise if isinstance(noise, Family) else _wrap_distribution(noise)
    if isinstance(family, Noise):
        if censored := _extract_censoring(family):
            return censored
        family.require_location_scale()
    return family


def _extract_censoring(noise: Noise) -> Censored | None:
    """Return `noise` as `Censored` if it is a function that returns `pm.Censored.dist` with constant bounds."""
    if isinstance(noise.source, str) or hasattr(noise.source, "dist"):
        return None
    from pymc.distributions.censored import CensoredRV

    try:
        owner = noise.distribution(0.0, 1.0, {name: each.start for name, each in noise.shape.items()}).owner
    except TypeError, ValueError, AttributeError:
        return None  # `require_location_scale` reports it.
    if not isinstance(owner.op, CensoredRV):
        return None
    lower, upper = (float(bound.eval(mode="FAST_COMPILE")) for bound in owner.inputs[1:3])
    base = Noise(partial(_build_uncensored, noise.source), **noise.shape, **noise.fixed_arguments)
    return Censored(base, lower if lower > -math.inf else None, upper if upper < math.inf else None)


def _build_uncensored(source: Callable[..., Tensor], *arguments: Tensor, **shape: Tensor) -> Tensor:
    return source(*arguments, **shape).owner.inputs[0]


@cache
def _wrap_distribution(distribution: Callable[..., Tensor]) -> Family:
    """Return one family for each `distribution`, as compiled likelihoods are cached by family."""
    if not hasattr(distribution, "dist"):
        return Noise(distribution)
    name = get_distribution_name(distribution)
    if name in _FAMILY_BY_DISTRIBUTION:
        return _FAMILY_BY_DISTRIBUTION[name]
    noise = Noise(distribution, **(STUDENT_T.shape if name == "StudentT" else {}))
    family = Family(distribution)
    has_only_scale = family.support is Support.REAL and len(family.shape) == 1 + len(noise.shape)
    return noise if has_only_scale and name != "VonMises" else family
