"""The linear Gaussian likelihood as one least-squares regression for each mechanism.

A *mechanism* is one regression of a node on its parents. Mechanism k is variable k's own, and those of soft
interventions follow. An order's *cost* is a sum over its mechanisms, and is monotone in its deviance.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.regime import MechanismRegimes
from pplci.data.statistics import SufficientStatistics, compute_likelihood_weights
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.numerics.r_factor import merge_r_factors_per_replicate
from pplci.numerics.r_factor_regression import Orthogonalization, build_regression_columns, orthogonalize_columns

_LOG_2_PI_E = 1 + np.log(2 * np.pi)
"""What each Gaussian density adds to a maximized -2 log-likelihood, besides its log variance."""
_MIN_VARIANCE = 1e-300
"""Keeps the logarithm of an exact fit finite."""
_SLOPES_PER_BATCH = 100_000
"""Bounds the memory of one batch of regressions."""


def compute_log_variance(rss: Floats, counts: Ints | Floats) -> Floats:
    """Return the log of the maximum-likelihood variance, from residual sums of squares over `counts` observations."""
    return np.log(np.maximum(rss / np.maximum(counts, 1), _MIN_VARIANCE))


class DevianceScale(NamedTuple):
    """Converts between costs and deviances, which are -2 log-likelihoods."""

    is_pooled: bool = False
    """Whether all mechanisms share a variance. Up to a constant, the deviance is then `density_count * log(cost)`."""
    density_count: float = 0
    """The number of Gaussian densities in the likelihood."""

    def compute_difference(self, cost: Floats, reference: Floats) -> Floats:
        """Return the deviance of `cost` minus that of the `reference` cost."""
        return self.density_count * np.log(cost / reference) if self.is_pooled else cost - reference

    def compute_limit(self, reference: Floats, difference: Floats | float) -> Floats:
        """Return the cost whose deviance exceeds that of the `reference` cost by `difference`."""
        with np.errstate(over="ignore"):
            return reference * np.exp(difference / self.density_count) if self.is_pooled else reference + difference

    def compute_cost_derivative(self, cost: Floats) -> Floats:
        """Return the derivative of the cost with respect to the deviance, at `cost`."""
        return cost / self.density_count if self.is_pooled else np.ones_like(cost)

    def to_deviance(self, cost: Floats) -> Floats:
        """Return the deviance with its constant."""
        return self.compute_difference(cost, self._unit_variance_cost) + self.density_count * _LOG_2_PI_E

    def to_cost(self, deviance: Floats) -> Floats:
        return self.compute_limit(self._unit_variance_cost, deviance - self.density_count * _LOG_2_PI_E)

    @property
    def _unit_variance_cost(self) -> Floats:
        return np.array(self.density_count if self.is_pooled else 0.0)


class MechanismFits(NamedTuple):
    """Least-squares fits."""

    rss: Floats
    """`(replicate, mechanism)`: residual sums of squares."""
    rank: Floats
    """`(replicate, mechanism)`: of the regressors, including the intercept."""
    residual_weights: Floats
    """`(replicate, mechanism, column)`: the weights on the constant and centered variables that give the residual."""


class GaussianLikelihood:
    """Holds each mechanism's observations as an R factor. Mechanisms with the same observations form a *group*.

    With covariates, the observations are replaced by their error contrasts, weighted if orders are to be compared.

    Attributes
    ----------
    variable_count, replicate_count, group_count
        The numbers of variables, replicates and groups.
    node, group
        `(mechanism,)`: its variable, and its group. Groups are numbered in order of appearance.
    degrees_of_freedom
        `(mechanism,)`: its number of observations, minus the degrees of freedom of any covariates.
    counts
        `(mechanism,)`: that number times the mechanism's likelihood weight.
    imbalance
        As in `LikelihoodWeights`.
    """

    def __init__(
        self,
        summary: SufficientStatistics,
        mechanisms: MechanismRegimes,
        knowledge: BackgroundKnowledge,
        equal_variances: bool,
    ) -> None:
        self.summary = summary
        self.knowledge = knowledge
        self.equal_variances = equal_variances
        self.variable_count = knowledge.variable_count
        self.replicate_count = len(summary.factors)
        self.node: Ints = mechanisms.node

        indices: dict[bytes, int] = {}
        self.group: Ints = np.array([indices.setdefault(mask.tobytes(), len(indices)) for mask in mechanisms.regimes])
        self.group_count = len(indices)
        self._group_regimes = np.array([np.frombuffer(mask, bool) for mask in indices])

        self.degrees_of_freedom: Ints = mechanisms.regimes @ summary.counts
        self.counts: Ints | Floats = self.degrees_of_freedom
        self.imbalance = 0.0
        if summary.has_covariates:
            self._partial_out_covariates()
        self.deviance_scale = DevianceScale(equal_variances, float(self.counts.sum()))

    def _partial_out_covariates(self) -> None:
        factors, degrees_of_freedom = self.summary.pool(np.zeros(self.group_count, int), self._group_regimes)
        self.counts = self.degrees_of_freedom = degrees_of_freedom[self.group]
        if self.group_count > 1 and not self.knowledge.has_one_graph:
            weights, self.imbalance = compute_likelihood_weights(self.summary, self._group_regimes)
            factors *= np.sqrt(weights)[:, None, None]
            self.counts = self.degrees_of_freedom * weights[self.group]
        self.factors = factors

    @cached_property
    def factors(self) -> Floats:
        """`(factor, column, row)`: one for each replicate and group, at the index `get_factor_index`."""
        merged = merge_r_factors_per_replicate(self.summary.factors, self._group_regimes)
        return merged.reshape(-1, self.variable_count + 1, self.variable_count + 1)

    def get_factor_index(self, replicate: Ints, mechanism: Ints | int) -> Ints:
        return replicate * self.group_count + self.group[mechanism]

    @cached_property
    def interchangeable(self) -> Mask:
        """`(variable, variable)`: pairs that can be swapped in an order without changing the fitted distribution."""
        if self.equal_variances:
            return np.zeros((self.variable_count, self.variable_count), bool)
        is_unconstrained = (np.bincount(self.node) == 1) & ~self.knowledge.forbidden.any(axis=0)
        group = self.group[: self.variable_count]
        return (group[:, None] == group) & is_unconstrained[:, None] & is_unconstrained

    def compute_cost(self, rss: Floats, counts: Ints | Floats) -> Floats:
        """Return the cost of a mechanism with this residual sum of squares over `counts` observations."""
        return rss if self.equal_variances else counts * compute_log_variance(rss, counts)

    def orthogonalize_regressions(
        self, replicate: Ints, mechanism: Ints, parents: Mask
    ) -> tuple[Orthogonalization, Ints]:
        """Regress each query's mechanism on its `parents`, `(query, variable)`. Also returns the factor columns."""
        columns = build_regression_columns(parents, self.node[mechanism])
        return orthogonalize_columns(self.factors, self.get_factor_index(replicate, mechanism), columns), columns

    def fit_graph(self, edges: Mask, coefficients: bool = True) -> MechanismFits:
        """Fit every mechanism on its parents in `edges`, which is `(from, to)` or `(replicate, from, to)`.

        Without `coefficients`, the result's `residual_weights` are undefined.
        """
        shape = (self.replicate_count, len(self.node))
        query_count = self.replicate_count * len(self.node)
        replicate, mechanism = np.divmod(np.arange(query_count), len(self.node))
        graphs = edges.reshape(-1, self.variable_count, self.variable_count)
        parents = graphs[replicate if len(graphs) > 1 else 0, :, self.node[mechanism]]
        rss, rank = np.empty((2, query_count))
        # The padding is column -1, so an extra last column receives its weights.
        residual = np.zeros((query_count, self.variable_count + 2))
        max_column_count = int(parents.sum(axis=1).max()) + 2
        for batch in split_into_slices(query_count, _SLOPES_PER_BATCH // max_column_count**2):
            regression, columns = self.orthogonalize_regressions(replicate[batch], mechanism[batch], parents[batch])
            rss[batch], rank[batch] = regression.rss[:, -1], regression.rank
            if coefficients:
                np.put_along_axis(residual[batch], columns[:, :-1], -regression.compute_coefficients(), axis=1)
        residual[np.arange(query_count), self.node[mechanism] + 1] = 1.0
        return MechanismFits(rss.reshape(shape), rank.reshape(shape), residual[:, :-1].reshape(*shape, -1))

    def compute_total_cost(self, fits: MechanismFits) -> Floats:
        """`(replicate,)`."""
        return self.compute_cost(fits.rss, self.counts).sum(axis=1)

    def estimate_variances(self, fits: MechanismFits) -> Floats:
        """`(replicate, mechanism)`: the maximum-likelihood error variances."""
        if self.equal_variances:
            return np.broadcast_to(fits.rss.sum(axis=1, keepdims=True) / max(self.counts.sum(), 1), fits.rss.shape)
        return fits.rss / np.maximum(self.counts, 1)

    @cached_property
    def maximal_fits(self) -> MechanismFits:
        """Every mechanism on all its allowed parents."""
        return self.fit_graph(self.knowledge.allowed, coefficients=False)

    @property
    def has_exact_fit(self) -> Mask:
        """`(replicate,)`: whether some permitted graph has an unbounded likelihood."""
        is_exact = self.maximal_fits.rss == 0
        return np.asarray(is_exact.all(axis=1) if self.equal_variances else (is_exact & (self.counts > 0)).any(axis=1))

    def compute_deviance(self, fits: MechanismFits, variances: Floats) -> Floats:
        """`(replicate,)`: the -2 log-likelihood of these observations at any parameters, such as a held-out fit.

        `variances` is `(replicate, mechanism)`. The result is infinite if an observed mechanism has variance 0.
        """
        factors = self.factors.reshape(self.replicate_count, self.group_count, self.variable_count + 1, -1)
        rss = ((fits.residual_weights[:, :, None] @ factors[:, self.group]) ** 2).sum(axis=(2, 3))
        is_observed = self.counts > 0
        is_positive = variances[:, is_observed] > 0
        safe_variances = np.where(is_positive, variances[:, is_observed], 1.0)
        terms = self.counts[is_observed] * np.log(2 * np.pi * safe_variances) + rss[:, is_observed] / safe_variances
        return np.where(is_positive.all(axis=1), terms.sum(axis=1), np.inf)
