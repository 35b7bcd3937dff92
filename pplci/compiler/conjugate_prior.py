"""A model's `Priors` as arrays over the variables, with defaults computed from the data."""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.data.regime import MechanismRegimes
from pplci.data.statistics import SufficientStatistics, pool_by_mechanism
from pplci.problem.problem import Problem

_CONSTANT_TOLERANCE = 1e-14
"""A column whose standard deviation is this fraction of its mean, or less, is constant up to rounding."""


class ConjugatePrior(NamedTuple):
    """The normal-inverse-gamma prior that `pplci.Priors` describes."""

    location: Floats
    """`(variable,)`."""
    precision_root: Floats
    """`(variable,)`: sqrt(strength) * scale. Its square is a weight's prior precision, for unit error variance."""
    equal_variances: bool

    def compute_variance_shape(self, parent_counts: Ints | int) -> Floats:
        """Return the inverse gamma's shape for each of `parent_counts`, which a shared variance ignores."""
        return ((np.zeros_like(parent_counts) if self.equal_variances else np.asarray(parent_counts)) + 3) / 2

    @property
    def variance_rate(self) -> Floats:
        """`(variable,)`: the inverse gamma's rate. A shared variance takes that of the least variable column."""
        root = self.precision_root
        return (np.full_like(root, root.min()) if self.equal_variances else root) ** 2 / 2

    def augment_statistics(self, problem: Problem) -> tuple[SufficientStatistics, MechanismRegimes]:
        """Append the prior as a regime of pseudo-observations, so that least squares gives the posterior mean."""
        statistics, mechanisms = pool_by_mechanism(problem.summary, problem.mechanisms, self.location)
        has_intercept = statistics.factors[0, :, 0].any()
        factor = np.diag([float(has_intercept), *self.precision_root])
        factor[1:, 0] = self.location - statistics.shift[0]
        factors = np.concatenate((statistics.factors, factor[None, None]), axis=1)
        # The new regime has the count 0, and every mechanism is active in it.
        regimes = np.column_stack((mechanisms.regimes, np.ones(len(mechanisms.node), bool)))
        augmented = SufficientStatistics(factors, np.append(statistics.counts, 0), statistics.shift)
        return augmented, MechanismRegimes(mechanisms.node, regimes)


def resolve_priors(problem: Problem) -> ConjugatePrior:
    """Return the model's priors, with each location and scale that the user left out estimated from the data."""
    data, priors, statistics = problem.data, problem.model.priors, problem.summary
    location, scale = statistics.compute_moments()
    if statistics.has_covariates:
        # The prior scale is the residual one, which may be far smaller than the marginal standard deviation.
        (factor,), (degrees_of_freedom,) = statistics.pool(np.zeros(1, int), np.ones((1, len(data.regimes)), bool))
        scale = np.linalg.norm(factor[1:], axis=1) / math.sqrt(max(degrees_of_freedom, 1))
    if problem.model.intercept:
        for name, value in priors.location.items():
            location[data.index(name)] = value
    for name, value in priors.scale.items():
        scale[data.index(name)] = value
    scale[scale <= _CONSTANT_TOLERANCE * np.abs(location)] = 1.0
    return ConjugatePrior(location, scale * math.sqrt(priors.strength), problem.equal_variances)
