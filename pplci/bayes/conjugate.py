"""The exact posterior of a linear Gaussian model: conjugate draws, and Bayesian model averaging over DAGs.

The prior on DAGs is uniform over the permitted causal orders, and then includes each allowed edge independently.
A shared variance is integrated by the trapezoid rule in its logarithm, which is accurate to rounding for so smooth an
integrand. A *cost* is a negative log probability.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pplci.arrays import Floats, Mask, split_into_slices
from pplci.bayes.draws import Draws
from pplci.compiler.conjugate_prior import resolve_priors
from pplci.likelihood.gaussian.costs import fill_log_minors, get_gaussian_costs
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.search.dag_distribution import DagDistribution
from pplci.search.dense import encode_sets, remove_bit

MAX_VARIABLES = 20
"""The score tables have an entry for each variable and each subset of the others."""
MAX_EXACT_ANCESTORS = 13
"""The limit on variables for exact ancestor probabilities, whose cost grows as 3 to the power of that number."""
_NEGLIGIBLE_COST = 22.0
"""A variance whose cost exceeds the minimum by this much has under 3e-10 of its weight."""
_MAX_IMBALANCE = 1.0
"""In the square root of a deviance. More could change the posterior odds of two graphs substantially."""
_BATCH_ELEMENT_COUNT = 500_000
"""The array elements in a batch of regressions, which take 4 MB."""


class ConjugatePosterior:
    """`regressions` includes the prior as pseudo-observations, so that least squares gives the posterior mean."""

    def __init__(self, question: Question, *, weighted: bool = False) -> None:
        """With covariates, graphs are compared on `weighted` likelihoods, as orders are in the likelihood methods."""
        problem = question.problem
        self.prior = resolve_priors(problem)
        statistics, mechanisms = self.prior.augment_statistics(problem)
        if weighted and problem.data.has_covariates:
            balanced = get_gaussian_costs(problem).likelihood
            mechanism_weights = balanced.counts / np.maximum(balanced.degrees_of_freedom, 1)
            # Each mechanism is active in one regime of error contrasts, and in the prior's, which is last.
            weights = np.append(mechanism_weights[mechanisms.regimes[:, :-1].argmax(axis=0)], 1.0)
            statistics = statistics._replace(
                factors=statistics.factors * np.sqrt(weights)[:, None, None], counts=statistics.counts * weights
            )
        self.regressions = GaussianLikelihood(statistics, mechanisms, problem.knowledge, self.prior.equal_variances)

    def score_parent_sets(self) -> tuple[Floats, Floats]:
        """Return `constant` and `half_rss`, by variable and by parent set as a bit mask over the other variables.

        The negative log marginal likelihood is `constant + half_rss / variance`. Unequal variances are integrated out,
        and `half_rss` is then 0.
        """
        regressions, precision_root = self.regressions, self.prior.precision_root
        variable_count = len(precision_root)
        # After this scaling, the prior's own determinant is 1.
        factors = regressions.factors / np.append(1.0, precision_root)[:, None]
        log_minors = np.empty((regressions.group_count, 2**variable_count))
        fill_log_minors(log_minors, factors)
        parent_counts = np.bitwise_count(np.arange(2 ** (variable_count - 1)))
        prior_shapes = self.prior.compute_variance_shape(np.arange(variable_count))  # By the number of parents.
        constant, half_rss = np.zeros((2, variable_count, len(parent_counts)))
        for variable, group, count in zip(regressions.node, regressions.group, regressions.counts, strict=True):
            # Split the sets by the variable's bit. The ratio of the two determinants is a residual sum of squares.
            excluding, including = log_minors[group].reshape(-1, 2, 2**variable).swapaxes(0, 1).reshape(2, -1)
            log_rss = including - excluding
            constant[variable] += excluding / 2
            if self.prior.equal_variances:
                half_rss[variable] += precision_root[variable] ** 2 * np.expm1(log_rss) / 2
            else:
                shapes = prior_shapes + count / 2
                log_normalizers = gammaln(prior_shapes) - gammaln(shapes)
                constant[variable] += shapes[parent_counts] * log_rss + log_normalizers[parent_counts]
        return constant, half_rss

    def draw(self, edges: Mask, draw_count: int, rng: np.random.Generator) -> Draws:
        """Draw parameters once for each graph of `edges`, `(graph, from, to)`, or `draw_count` times for one graph."""
        variables, column_count = self.regressions.node, edges.shape[1] + 2
        # The columns are the constant, the variables and padding. A deviation from the mean is for unit error variance.
        means, deviations = np.zeros((2, draw_count, column_count, len(variables)))
        rss = np.empty((draw_count, len(variables)))
        has_one_graph = len(edges) == 1
        batch_size = draw_count if has_one_graph else _BATCH_ELEMENT_COUNT // column_count**2
        for mechanism, batch in itertools.product(range(len(variables)), split_into_slices(draw_count, batch_size)):
            parents = (edges if has_one_graph else edges[batch])[:, :, variables[mechanism]]
            replicates, mechanisms = np.zeros(len(parents), int), np.full(len(parents), mechanism)
            regression, columns = self.regressions.orthogonalize_regressions(replicates, mechanisms, parents)
            normals = rng.standard_normal((batch.stop - batch.start, columns.shape[1] - 1))
            regressors = np.broadcast_to(columns[:, :-1], normals.shape)
            mean = regression.compute_coefficients()
            # Scaled to the residuals' norm, the perturbation is not lost to rounding when the mean is subtracted.
            residual_norm = np.sqrt(regression.rss[:, -1:])
            deviation = (regression.compute_coefficients(normals * residual_norm) - mean) / residual_norm
            np.put_along_axis(means[batch, :, mechanism], regressors, mean, axis=1)
            np.put_along_axis(deviations[batch, :, mechanism], regressors, deviation, axis=1)
            rss[batch, mechanism] = regression.rss[:, -1]

        scales = np.sqrt(self._draw_variances(edges, rss, rng))
        coefficients = means + deviations * scales[:, None]
        weights, centering_offset = coefficients[:, 1:-1], self.regressions.summary.shift[0]
        intercepts = coefficients[:, 0] + centering_offset[variables] - centering_offset @ weights
        return Draws(edges, weights, intercepts, scales, [{} for _ in variables])

    def _draw_variances(self, edges: Mask, rss: Floats, rng: np.random.Generator) -> Floats:
        """Draw `(draw, mechanism)` from the inverse gamma posteriors."""
        prior, counts = self.prior, self.regressions.counts
        prior_shapes = prior.compute_variance_shape(edges.sum(axis=1)[:, self.regressions.node])
        if not prior.equal_variances:
            return rss / 2 / rng.gamma(prior_shapes + counts / 2, size=rss.shape)
        # Each sum of squares includes its node's own prior rate, which the shared rate replaces.
        rate = prior.variance_rate[0] + (rss - prior.precision_root**2).sum(axis=1, keepdims=True) / 2
        shared_variance = rate / rng.gamma(prior_shapes[0, 0] + counts.sum() / 2, size=rate.shape)
        return shared_variance.repeat(edges.shape[1], axis=1)


class GraphPosterior(NamedTuple):
    graphs: Mask
    """`(draw, from, to)`."""
    edge_probabilities: Floats
    """`(from, to)`."""
    ancestor_probabilities: Floats
    """`(cause, variable)`: exact, for the requested causes. It is empty if they are counted from `graphs`."""


def average_over_graphs(
    question: Question, causes: list[int], draw_count: int, rng: np.random.Generator
) -> GraphPosterior:
    """Draw independent graphs, and compute the probabilities of all edges and of paths from the `causes`."""
    variable_count = len(question.data.variables)
    graphs = np.zeros((draw_count, variable_count, variable_count), bool)
    edges = np.zeros((variable_count, variable_count))
    ancestors = np.zeros((len(causes), variable_count))
    log_total = -math.inf
    for component, cost in _iterate_mixture_components(question):
        log_total = np.logaddexp(log_total, -cost)
        weight = math.exp(-cost - log_total)
        # Reservoir sampling: the graphs remain draws from the mixture of the components so far.
        is_replaced = rng.random(draw_count) < weight
        graphs[is_replaced] = component.draw(int(is_replaced.sum()), rng)
        edges += weight * (component.compute_edge_probabilities() - edges)
        if causes:
            ancestors += weight * (component.compute_ancestor_probabilities(causes) - ancestors)
    return GraphPosterior(graphs, edges.clip(0, 1), ancestors.clip(0, 1))


def can_compare_graphs(problem: Problem) -> bool:
    """Whether the weights of `compute_likelihood_weights` keep the covariates from favoring some orders."""
    if not problem.data.has_covariates or problem.knowledge.has_one_graph:
        return True
    regressions = get_gaussian_costs(problem).likelihood
    is_saturated = (regressions.degrees_of_freedom == 0) & (problem.mechanisms.regimes @ problem.data.counts > 0)
    return regressions.imbalance <= _MAX_IMBALANCE and not is_saturated.any()


def compute_prior_costs(question: Question) -> tuple[Floats, Floats | float]:
    """Return the costs by `(variable, parent set)`, and by `(variable, predecessor set)` or 0 if all orders tie.

    A set is indexed by its bit mask over the other variables.
    """
    knowledge, probability = question.knowledge, question.model.priors.edge_probability
    variables = np.arange(len(question.data.variables))
    subsets = np.arange(2 ** (len(variables) - 1))
    allowed = remove_bit(encode_sets(knowledge.allowed.T), variables)[:, None]
    required = remove_bit(encode_sets(knowledge.required.T), variables)[:, None]
    is_permitted = ((subsets & ~allowed) == 0) & ((subsets & required) == required)
    parent_costs = np.where(is_permitted, np.bitwise_count(subsets) * math.log((1 - probability) / probability), np.inf)
    if not knowledge.forbidden.any():
        return parent_costs, 0.0
    # With forbidden edges, orders differ in their number of possible edges.
    return parent_costs, np.bitwise_count(subsets & allowed) * -math.log1p(-probability)


def _iterate_mixture_components(question: Question) -> Iterator[tuple[DagDistribution, float]]:
    """Yield distributions over DAGs with their costs: one for unequal variances, or one for each shared variance."""
    posterior, precedes = ConjugatePosterior(question, weighted=True), question.knowledge.precedes
    prior = posterior.prior
    parent_costs, predecessor_costs = compute_prior_costs(question)
    constant, half_rss = posterior.score_parent_sets()
    constant += parent_costs
    if not prior.equal_variances:
        yield DagDistribution(constant, predecessor_costs, precedes), 0.0
        return
    shape = float(prior.compute_variance_shape(0)) + posterior.regressions.counts.sum() / 2
    rate = prior.variance_rate[0]
    # The log variance has a standard deviation of about 1 / sqrt(shape), and a spacing below that leaves an
    # error under 1e-10. In small samples it is skewed, and needs the upper limit.
    spacing = min(0.9 / math.sqrt(shape), 0.4)
    rss = posterior.regressions.fit_graph(get_gaussian_costs(question.problem).best_graph, coefficients=False).rss[0]
    center = math.log((rate + (rss - prior.precision_root**2).sum() / 2) / shape)
    min_cost = math.inf
    for steps in (itertools.count(), itertools.count(-1, -1)):
        for step in steps:
            variance = math.exp(center + step * spacing)
            graphs = DagDistribution(constant + half_rss / variance, predecessor_costs, precedes)
            cost = graphs.cost + shape * math.log(variance) + rate / variance
            if cost > min_cost + _NEGLIGIBLE_COST:
                break
            min_cost = min(min_cost, cost)
            yield graphs, cost
