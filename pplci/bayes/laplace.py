"""The posterior over DAGs for any families. This module loads PyTensor.

Each parent set's marginal likelihood is Laplace's approximation, and the sum over orders is exact. Graphs and
parameters are drawn from that approximation, and corrected by Pareto-smoothed importance sampling (PSIS).
"""

import math
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, split_into_slices
from pplci.bayes.conjugate import GraphPosterior, compute_prior_costs
from pplci.bayes.regression_draws import BATCH_ELEMENT_COUNT, RegressionDraws
from pplci.bayes.regression_prior import MechanismPrior, RegressionPrior
from pplci.errors import BudgetError, UnsolvedError
from pplci.likelihood.nodes import NodeLikelihood, build_start
from pplci.likelihood.numeric import MAX_STATES, NumericLikelihood, require_fit_budget
from pplci.likelihood.regression import Regression
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature, Derivatives, OptimizerOptions, maximize
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.search.dag_distribution import DagDistribution
from pplci.search.dense import decode_sets, encode_sets, remove_bit

MAX_PARENT_SETS = 5 * MAX_STATES
"""Summed over the variables. It is the number for 10 variables in open order."""
_MIN_PROPOSAL_COUNT = 2000
"""With fewer draws, the Pareto shape of the importance weights is too noisy to report."""
_OPTIONS = OptimizerOptions(tolerance=1e-3)
"""The mode is within 0.03 standard errors, and the log marginal likelihood within about 1e-3."""
_MAX_LOG_WEIGHT_RANGE = 500.0
"""A draw outside the prior's support gets a weight this far below the largest, as PSIS needs finite logarithms."""


class _LogPosterior:
    """An `Objective`. A nonsmooth likelihood keeps its widest smoothing, which the importance weights correct."""

    is_nonsmooth = False

    def __init__(self, term: NodeLikelihood, prior: RegressionPrior) -> None:
        self._term, self._prior = term, prior
        self._last: tuple[Floats, Derivatives] | None = None

    def evaluate(self, point: Floats, smoothing: float = 0.0) -> float:
        """The line search nearly always accepts its first point, whose derivatives are needed next."""
        return self.differentiate(point).value

    def differentiate(self, point: Floats, smoothing: float = 0.0) -> Derivatives:
        if self._last is None or self._last[0] is not point:
            likelihood, prior = self._term.differentiate(point, SMOOTHING_WIDTHS[0]), self._prior.differentiate(point)
            gradient, hessian = likelihood.gradient + prior.gradient, likelihood.hessian + prior.hessian
            self._last = point, Derivatives(likelihood.value + prior.value, gradient, hessian)
        return self._last[1]


class _NormalApproximation(NamedTuple):
    mode: Floats
    covariance_root: Floats
    log_density: float
    """The unnormalized log posterior at the mode."""

    @property
    def log_marginal_likelihood(self) -> float:
        log_volume = np.linalg.slogdet(self.covariance_root).logabsdet + len(self.mode) * math.log(2 * math.pi) / 2
        return float(self.log_density + log_volume)


class _Mechanism:
    """The approximate posterior of one mechanism under each parent set, a bit mask over the other variables."""

    def __init__(self, problem: Problem, likelihood: NumericLikelihood, index: int) -> None:
        self._likelihood, self._index, self.variable = likelihood, index, int(problem.mechanisms.node[index])
        self._variable_count = problem.variable_count
        self.largest = likelihood.get_term(index, np.ones(problem.variable_count, bool))
        self._columns = dict(zip(problem.data.variables, problem.data.rows.values[0], strict=True))
        self._rows = np.flatnonzero(problem.mechanisms.regimes[index, problem.data.rows.codes])
        self._observed = self._columns[self.largest.node.name][self._rows]
        self._prior = MechanismPrior(problem, index, self.largest)
        self._approximations: dict[int, _NormalApproximation] = {}

    def _get_term(self, parent_set: int) -> NodeLikelihood:
        parents = decode_sets(np.array(parent_set), self._variable_count - 1)[0]
        return self._likelihood.get_term(self._index, np.insert(parents, self.variable, False))

    def fit(self, parent_set: int) -> float:
        """Return the log marginal likelihood. Fit the subsets of `parent_set` first, as they supply the start."""
        term = self._get_term(parent_set)
        objective = _LogPosterior(term, RegressionPrior(self._prior, term))
        for nested in (self._likelihood.find_nested_maximum(term), None):
            if (solution := maximize(objective, build_start(term, nested), options=_OPTIONS)).converged:
                break
        else:
            raise UnsolvedError(f"The optimizer found no mode of the posterior of {term.node.name!r}.")
        self._likelihood.record_maximum(term, solution)
        root = Curvature(-objective.differentiate(solution.point).hessian).inverse_root
        self._approximations[parent_set] = approximation = _NormalApproximation(solution.point, root, solution.value)
        return approximation.log_marginal_likelihood if term.observation_count else 0.0

    def draw(self, parent_sets: Ints, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return the parameters of `largest`, which are 0 for absent parents, and the log importance weights."""
        columns = {key: index for index, key in enumerate(self.largest.parameters)}
        parameters, log_weights = np.zeros((len(parent_sets), len(columns))), np.zeros(len(parent_sets))
        for parent_set in np.unique(parent_sets).tolist():
            draws, term = np.flatnonzero(parent_sets == parent_set), self._get_term(parent_set)
            mode, root, log_density = self._approximations[parent_set]
            normals = rng.standard_normal((len(draws), len(mode)))
            points = mode + normals @ root.T
            parameters[np.ix_(draws, [columns[key] for key in term.parameters])] = term.compute_natural_values(points)
            log_proposal = log_density - (normals**2).sum(axis=1) / 2
            log_weights[draws] = RegressionPrior(self._prior, term).evaluate(points) - log_proposal
        if not len(self._rows):
            return parameters, np.zeros(len(parent_sets))
        regression = Regression(self.largest.node)
        inputs = {name: self._columns[name][self._rows] for name in regression.node.parents}
        design = np.reshape(regression.list_columns(inputs, self.largest.covariates), (-1, len(self._rows)))
        for batch in split_into_slices(len(parameters), BATCH_ELEMENT_COUNT // len(self._rows) + 1):
            arguments = regression.compute_arguments(parameters[batch], design, len(self._rows))
            log_weights[batch] += regression.compute_log_densities(self._observed, arguments).sum(axis=1)
        return parameters, log_weights


def sample_graphs(
    question: Question, draw_count: int, rng: np.random.Generator
) -> tuple[GraphPosterior, RegressionDraws]:
    """Raises `BudgetError` before any fit if there are too many parent sets."""
    problem = question.problem
    costs, predecessor_costs = compute_prior_costs(question)
    parent_sets = [np.flatnonzero(np.isfinite(row)).tolist() for row in costs]
    if (set_count := sum(map(len, parent_sets))) > MAX_PARENT_SETS:
        raise BudgetError(
            f"With these families each parent set needs a numerical fit. The limit is {MAX_PARENT_SETS:,} sets (10 "
            f"variables in open order), and there are {set_count:,}. Declare tiers or forbidden edges, or use fewer "
            "variables."
        )
    require_fit_budget(problem, set_count)
    likelihood = NumericLikelihood(problem)
    mechanisms = [_Mechanism(problem, likelihood, index) for index in range(len(problem.mechanisms.node))]
    fits = [(mechanism, parent_set) for mechanism in mechanisms for parent_set in parent_sets[mechanism.variable]]
    for mechanism, parent_set in track_progress(fits, "Fitting parent sets", len(fits)):
        costs[mechanism.variable, parent_set] -= mechanism.fit(parent_set)

    distribution = DagDistribution(costs, predecessor_costs, problem.knowledge.precedes)
    graphs = distribution.draw(max(draw_count, _MIN_PROPOSAL_COUNT), rng)
    with np.errstate(all="ignore"):
        draws = [
            mechanism.draw(remove_bit(encode_sets(graphs[:, :, mechanism.variable]), mechanism.variable), rng)
            for mechanism in track_progress(mechanisms, "Weighting draws", len(mechanisms))
        ]
    weights, pareto_k = smooth_importance_weights(np.sum([log_weights for _, log_weights in draws], axis=0))
    # The unweighted draws are a control variate, whose mean is known exactly.
    edges = distribution.compute_edge_probabilities() + np.tensordot(weights - 1 / len(weights), graphs, axes=1)
    selected = _resample_systematically(weights, draw_count, rng)
    nodes = tuple(mechanism.largest.node for mechanism in mechanisms)
    return (
        GraphPosterior(graphs[selected], edges.clip(0, 1), np.empty((0, len(edges)))),
        RegressionDraws(nodes, [values[selected] for values, _ in draws], pareto_k, float(1 / (weights @ weights))),
    )


def smooth_importance_weights(log_weights: Floats) -> tuple[Floats, float]:
    """Return the normalized weights, and the Pareto shape k of their tail."""
    from arviz_stats.base import array_stats

    log_weights = np.fmax(log_weights - np.nanmax(log_weights), -_MAX_LOG_WEIGHT_RANGE)
    # ArviZ takes log-likelihoods, whose negatives are the log weights of leave-one-out cross-validation.
    smoothed, pareto_k = array_stats.psislw(-log_weights)
    weights = np.exp(smoothed - smoothed.max())
    return weights / weights.sum(), float(pareto_k)


def _resample_systematically(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    indices = np.cumsum(weights).searchsorted((np.arange(count) + rng.random()) / count)
    return rng.permutation(np.minimum(indices, len(weights) - 1))
