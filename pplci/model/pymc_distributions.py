"""What `Family` infers about a PyMC distribution: its parametrization, its mean and its support."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pplci.errors import ModelError, suggest_name
from pplci.model.links import Support, Tensor, get_namespace

type DistributionLike = str | Callable[..., Tensor]
"""A PyMC distribution, its name, or a function that returns an unnamed one."""


class Parametrization(NamedTuple):
    """PyMC accepts several sets of arguments for one distribution. This is the one that suits a regression."""

    links: dict[str, str]
    """By argument. The first has the main predictor."""
    mean: str | Callable[..., Tensor] | None = None
    """The argument that equals the mean, or a function of all arguments. None if the mean needs quadrature."""


def compute_lognormal_mean(mu: Tensor, sigma: Tensor) -> Tensor:
    return get_namespace(mu, sigma).exp(mu + sigma**2 / 2)


def compute_weibull_mean(beta: Tensor, alpha: Tensor) -> Tensor:
    xp = get_namespace(alpha)
    return beta * xp.exp(xp.gammaln(1 + 1 / alpha))


def compute_inflated_mean(mu: Tensor, psi: Tensor, **_: Tensor) -> Tensor:
    return psi * mu


def compute_binomial_mean(p: Tensor, n: Tensor, psi: Tensor = 1.0) -> Tensor:
    return psi * n * p


_MEAN_AND_SIGMA = Parametrization({"mu": "log", "sigma": "log"}, "mu")
_LOCATION_AND_SIGMA = {"mu": "identity", "sigma": "log"}
PARAMETRIZATIONS = {
    "Normal": Parametrization(_LOCATION_AND_SIGMA, "mu"),
    "StudentT": Parametrization({**_LOCATION_AND_SIGMA, "nu": "log"}, "mu"),
    "SkewNormal": Parametrization({**_LOCATION_AND_SIGMA, "alpha": "identity"}),
    "SkewStudentT": Parametrization({**_LOCATION_AND_SIGMA, "a": "log", "b": "log"}),
    "ExGaussian": Parametrization({**_LOCATION_AND_SIGMA, "nu": "log"}),
    "Moyal": Parametrization(_LOCATION_AND_SIGMA),
    "TruncatedNormal": Parametrization(_LOCATION_AND_SIGMA),
    "Laplace": Parametrization({"mu": "identity", "b": "log"}, "mu"),
    "AsymmetricLaplace": Parametrization({"mu": "identity", "b": "log", "kappa": "log"}),
    "Logistic": Parametrization({"mu": "identity", "s": "log"}, "mu"),
    "Gumbel": Parametrization({"mu": "identity", "beta": "log"}),
    "Cauchy": Parametrization({"alpha": "identity", "beta": "log"}, "alpha"),
    "VonMises": Parametrization({"mu": "identity", "kappa": "log"}, "mu"),
    "LogNormal": Parametrization(_LOCATION_AND_SIGMA, compute_lognormal_mean),
    "Gamma": _MEAN_AND_SIGMA,
    "InverseGamma": _MEAN_AND_SIGMA,
    "Wald": Parametrization({"mu": "log", "lam": "log"}, "mu"),
    "Weibull": Parametrization({"beta": "log", "alpha": "log"}, compute_weibull_mean),
    "Exponential": Parametrization({"scale": "log"}, "scale"),
    "HalfNormal": Parametrization({"sigma": "log"}),
    "HalfStudentT": Parametrization({"sigma": "log", "nu": "log"}),
    "Rice": Parametrization({"nu": "log", "sigma": "log"}),
    "Beta": Parametrization({"mu": "logit", "nu": "log"}, "mu"),
    "Bernoulli": Parametrization({"p": "logit"}, "p"),
    "Binomial": Parametrization({"p": "logit"}, compute_binomial_mean),
    "Geometric": Parametrization({"p": "logit"}),
    "DiscreteWeibull": Parametrization({"q": "logit", "beta": "log"}),
    "Poisson": Parametrization({"mu": "log"}, "mu"),
    "NegativeBinomial": Parametrization({"mu": "log", "alpha": "log"}, "mu"),
    "ZeroInflatedPoisson": Parametrization({"mu": "log", "psi": "logit"}, compute_inflated_mean),
    "ZeroInflatedNegativeBinomial": Parametrization(
        {"mu": "log", "psi": "logit", "alpha": "log"}, compute_inflated_mean
    ),
    "ZeroInflatedBinomial": Parametrization({"p": "logit", "psi": "logit"}, compute_binomial_mean),
    "HurdlePoisson": Parametrization({"mu": "log", "psi": "logit"}),
    "HurdleNegativeBinomial": Parametrization({"mu": "log", "psi": "logit", "alpha": "log"}),
    "HurdleGamma": Parametrization({"mu": "log", "psi": "logit", "sigma": "log"}, compute_inflated_mean),
    "HurdleLogNormal": Parametrization({**_LOCATION_AND_SIGMA, "psi": "logit"}),
}


def get_distribution_name(distribution: DistributionLike) -> str:
    return distribution if isinstance(distribution, str) else getattr(distribution, "__name__", "custom")


def get_constructor(distribution: DistributionLike) -> Callable[..., Tensor]:
    """Return the function that builds the unnamed distribution."""
    if isinstance(distribution, str):
        import pymc as pm

        names = pm.distributions.__all__
        if distribution not in names:
            raise ModelError(f"PyMC has no distribution {distribution!r}. {suggest_name(distribution, names)}")
        distribution = getattr(pm, distribution)
    if not callable(distribution):
        raise ModelError(f"A family needs a PyMC distribution or a function that returns one, not {distribution!r}.")
    return getattr(distribution, "dist", distribution)


def list_arguments(distribution: DistributionLike) -> dict[str, bool]:
    """Return whether each named argument of the distribution is required."""
    parameters = inspect.signature(get_constructor(distribution)).parameters.values()
    return {
        parameter.name: parameter.default is parameter.empty
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def infer_support(distribution: Any, name: str) -> Support:
    """Return the support of an unnamed scalar `distribution`, from where its log density is finite."""
    import pymc as pm

    if distribution.ndim:
        raise ModelError(f"A node holds one number per row, but {name} is multivariate.")

    def is_possible(*values: float) -> bool:
        log_density = pm.logp(distribution, np.array(values, distribution.dtype))
        with np.errstate(all="ignore"):
            return bool(np.isfinite(log_density.eval(mode="FAST_COMPILE")).any())

    if np.dtype(distribution.dtype).kind != "f":
        if is_possible(-1):
            raise ModelError(f"A discrete family must generate counts, but {name} generates negative values.")
        return Support.COUNT if is_possible(2, 3) else Support.BINARY
    if is_possible(-0.5, -3.0):
        return Support.REAL
    if name.startswith("Hurdle"):
        return Support.NON_NEGATIVE
    return Support.POSITIVE if is_possible(1.5, 1000.0) else Support.UNIT
