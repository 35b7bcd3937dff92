"""The dual likelihood-ratio test (Strieder and Drton 2024), whose likelihood has the total effects as parameters.

Without missing edges, fixing an effect has a closed form. With them, each plausible graph is a `DualObjective`.

If the cause and the outcome share an error variance, the product of all dual costs w is still the same in every order.
The statistic is then 2n times the log of the *mean ratio* (w_cause + w_outcome) / sqrt(w_cause w_outcome), which
depends only on those two steps of the order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from pplci.answers.candidates import Candidates, Inversion, QuadraticIntervals, StructuralZeros, SymmetricIntervals
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.profile.specialization import CriticalValues, ProfileCandidates, widen_on_failure
from pplci.graph.matrices import compute_total_effects, compute_transitive_closure
from pplci.likelihood.gaussian.costs import GaussianCosts, get_gaussian_costs
from pplci.likelihood.gaussian.likelihood import DevianceScale, GaussianLikelihood
from pplci.likelihood.profile import LinearEffect, LocalProfile
from pplci.numerics.newton import NO_SMOOTHING, Derivatives, find_distinct_maxima
from pplci.numerics.r_factor_regression import ABSENT, orthogonalize_columns, regress_on_adjustment_sets
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.problem.requirements import ProblemFeature
from pplci.progress import track_progress
from pplci.search.chains import build_symmetry_constraint, enumerate_orders
from pplci.search.lattice import Lattice, Steps, add_tie_margin
from pplci.search.supersets import SupersetIndex
from pplci.structure.order_tests import compute_chi2_critical_value, count_order_df
from pplci.structure.orders import build_permitted_orders, get_adjustment_sets

MAX_PARTIAL_ORDERS = 15_000
"""With missing edges, where each distinct graph needs a numerical fit."""
_MAX_FULLY_CACHED_VARIABLES = 16
"""With more variables, the steps of all nodes would take too much memory."""
_DIFFERENCE_STEP = 1e-4
"""For the Hessian, relative to the ratio of a node's residual norm to its parent's norm."""


def invert_dual_test(question: Question) -> Inversion:
    """Return the test of order and effect together, with chi-square critical values for `question.alpha`."""
    problem, df = question.problem, count_order_df(question.problem)
    critical_value, zero_critical_value = compute_chi2_critical_value(np.array([df + 1, df]), question.alpha).tolist()
    has_missing_edges = question.knowledge.forbidden.any()
    costs = _build_dual_costs(problem)
    # In every other case, the candidates' cost is the test statistic itself.
    searches_orders = problem.equal_variances and not has_missing_edges
    scale = costs.deviance_scale if searches_orders else DevianceScale()

    def generate_candidates(max_statistic: float) -> Iterator[Candidates]:
        critical_values = CriticalValues(max_statistic, zero_critical_value)
        if has_missing_edges:
            for replicate in range(question.data.replicates):
                yield from widen_on_failure(question, replicate, _generate_sparse(question, replicate, critical_values))
        elif searches_orders:
            lattice = costs.search_lattice(lambda best: scale.compute_limit(best, max_statistic))
            yield from _generate_quadratics(question, lattice, scale, critical_values)
        elif ProblemFeature.PARTIAL_VARIANCES in problem.features:
            yield from _generate_with_shared_variance(question, critical_values)
        else:
            yield from _generate_quadratics(question, build_permitted_orders(problem).lattice, scale, critical_values)

    def compute_statistic(cost: Floats) -> Floats:
        return scale.compute_difference(cost, costs.search_lattice().min_cost) if searches_orders else cost

    return Inversion(critical_value, generate_candidates, compute_statistic)


def _build_dual_costs(problem: Problem) -> GaussianCosts:
    return GaussianCosts(get_gaussian_costs(problem).likelihood, dual=True, search_limits=problem.search_limits)


def _generate_quadratics(
    question: Question, lattice: Lattice, scale: DevianceScale, critical_values: CriticalValues
) -> Iterator[Candidates]:
    """For maximal graphs with equal or unequal variances."""
    likelihood = get_gaussian_costs(question.problem).likelihood
    limit = scale.compute_limit(lattice.min_cost, critical_values.effect)
    zero_limit = add_tie_margin(scale.compute_limit(lattice.min_cost, critical_values.zero))

    def solve_steps(pairs: CauseGroup, steps: Steps) -> list[Candidates]:
        cause, outcomes = pairs
        precedes_cause = steps.predecessors[:, outcomes]
        accepts_zero = steps.total <= zero_limit[steps.replicate]
        zeros = StructuralZeros(cause, outcomes, steps.replicate, precedes_cause & accepts_zero[:, None])
        sets, with_effect = get_adjustment_sets(steps), np.flatnonzero(~precedes_cause.all(axis=1))
        if len(with_effect) < len(precedes_cause):
            sets, precedes_cause = sets.select(with_effect), precedes_cause[with_effect]
        fit = regress_on_adjustment_sets(likelihood.factors, sets.replicate, sets.mask, cause, outcomes)
        quadratics = QuadraticIntervals(
            cause,
            outcomes,
            sets,
            ~precedes_cause,
            fit.slope,
            curvature=(1 if scale.is_pooled else fit.cause_rss) / np.where(fit.rss > 0, fit.rss, np.inf),
            observation_count=None if scale.is_pooled else likelihood.counts[0],
            limit=limit,
            deviance_scale=scale,
        )
        return [zeros, quadratics]

    for pairs in question.by_cause:
        for candidates in map_in_threads(partial(solve_steps, pairs), lattice.iterate_steps(pairs.cause, limit)):
            yield from candidates


def _compute_mean_ratios(first: Floats, seconds: Floats, increase: Floats | float = 0.0) -> Floats:
    """`(step, 2)`: for each `first` cost, raised by `increase`, and its two `seconds`, which may be infinite."""
    exists = np.isfinite(seconds)
    seconds = np.where(exists, seconds, 1.0)
    ratio = ((first + increase)[:, None] + seconds) / np.sqrt(first[:, None] * seconds)
    return np.where(exists, ratio, np.inf)


class _PairOrders(NamedTuple):
    """The orders in which one variable precedes another."""

    steps: Steps
    """Of the first, with its dual cost as `cost` and the least mean ratio as `total`."""
    second_costs: SupersetIndex
    """For each step, the dual costs that the second can then have."""
    best_second_cost: Floats
    """`(step,)`: the one of those that gives the least mean ratio."""
    min_ratio: Floats
    """`(replicate,)`."""


@dataclass
class _SharedVarianceIntervals(SymmetricIntervals):
    orders: _PairOrders
    rss: Floats
    """`(set, 1)`: the outcome's."""
    min_ratio: Floats
    """`(set,)`: the least mean ratio, in either direction, of each set's replicate."""
    observation_count: int
    critical_value: float

    def compute_wald_error(self) -> Floats:
        pair_cost = self.orders.steps.cost + self.orders.best_second_cost
        return np.sqrt(self.rss * pair_cost[:, None] / (2 * self.observation_count))

    def compute_half_width(self) -> Floats:
        first = self.orders.steps.cost[:, None]
        max_ratio = (self.min_ratio * np.exp(self.critical_value / (2 * self.observation_count)))[:, None]
        # The slack for the effect is concave in sqrt(w_outcome), so the best cost is adjacent to its maximizer.
        seconds = self.orders.second_costs.find_nearest((first * max_ratio**2 / 4)[:, 0])
        slacks = np.where(np.isfinite(seconds), max_ratio * np.sqrt(first * seconds) - first - seconds, -np.inf)
        slack = slacks.max(axis=1, keepdims=True)
        return np.where(slack >= 0, np.sqrt(slack * self.rss), -np.inf)

    def compute_deviance(self, set_indices: Ints, distance: Floats, /) -> Floats:
        first, increase, ratios = self.orders.steps.cost, np.zeros(len(self.rss)), []
        for column in distance.T:
            increase[set_indices] = column**2 / self.rss[set_indices, 0]
            seconds = self.orders.second_costs.find_nearest(first + increase)
            ratios.append(_compute_mean_ratios(first, seconds, increase)[set_indices].min(axis=1))
        return 2 * self.observation_count * np.log(np.column_stack(ratios) / self.min_ratio[set_indices, None])

    def evaluate_deviance(self, values: Floats) -> Floats:
        # One search of the supersets serves all sets, so iterate over the effects and not over the sets.
        set_indices = np.arange(len(self.slope))
        return np.array([self.compute_deviance(set_indices, value - self.slope).min() for value in values])


def _generate_with_shared_variance(question: Question, critical_values: CriticalValues) -> Iterator[Candidates]:
    """For maximal graphs in which the cause and the outcome share an error variance."""
    likelihood = get_gaussian_costs(question.problem).likelihood
    lattice = build_permitted_orders(question.problem).lattice
    factors, observation_count = likelihood.factors, likelihood.counts[0]

    @lru_cache(maxsize=None if likelihood.variable_count <= _MAX_FULLY_CACHED_VARIABLES else 2)
    def get_steps(node: int) -> Steps:
        """Return every permitted step of `node`, with its dual cost."""
        steps = Steps._make(map(np.concatenate, zip(*lattice.iterate_steps(node, lattice.min_cost), strict=True)))
        fit = regress_on_adjustment_sets(factors, steps.replicate, steps.predecessors, ABSENT, np.array([node]))
        return steps._replace(cost=1 / fit.rss[:, 0])

    def find_orders(first: int, second: int) -> _PairOrders:
        earlier, later = get_steps(first), get_steps(second)
        earlier, later = earlier.select(~earlier.predecessors[:, second]), later.select(later.predecessors[:, first])
        costs = SupersetIndex(earlier.replicate, earlier.predecessors, later.replicate, later.predecessors, later.cost)
        seconds = costs.find_nearest(earlier.cost)
        ratios = _compute_mean_ratios(earlier.cost, seconds)
        best_second_cost = np.where(ratios[:, 0] <= ratios[:, 1], seconds[:, 0], seconds[:, 1])
        earlier = earlier._replace(total=np.minimum(*ratios.T))
        min_ratio = np.full(likelihood.replicate_count, np.inf)
        np.minimum.at(min_ratio, earlier.replicate, earlier.total)
        return _PairOrders(earlier, costs, best_second_cost, min_ratio)

    for cause, outcome in track_progress(question.pairs, "Testing pairs", len(question.pairs)):
        forward, backward = find_orders(cause, outcome), find_orders(outcome, cause)
        min_ratio, outcomes = np.minimum(forward.min_ratio, backward.min_ratio), np.array([outcome])
        zero_statistic = 2 * observation_count * np.log(backward.min_ratio / min_ratio)
        accepts_zero = np.isfinite(backward.min_ratio) & (zero_statistic <= critical_values.zero)
        yield StructuralZeros(cause, outcomes, np.arange(likelihood.replicate_count), accepts_zero[:, None])
        sets = get_adjustment_sets(forward.steps)
        if len(sets.replicate):
            fit = regress_on_adjustment_sets(factors, sets.replicate, sets.mask, cause, outcomes)
            yield _SharedVarianceIntervals(
                cause,
                outcomes,
                sets,
                np.ones(fit.slope.shape, bool),
                fit.slope,
                orders=forward,
                rss=fit.rss,
                min_ratio=min_ratio[sets.replicate],
                observation_count=observation_count,
                critical_value=critical_values.effect,
            )


class DualObjective:
    """An `Objective`: minus half the dual deviance of one replicate and graph. A point holds the edges' weights.

    A node's dual cost is the squared norm of its whitened total effects. Nodes that share a variance add their costs.
    """

    is_nonsmooth = False

    def __init__(self, likelihood: GaussianLikelihood, edges: Mask, variance_groups: Mask) -> None:
        """`edges` is `(from, to)`. `variance_groups`, `(variance, variable)`, marks the nodes that share each one."""
        self._edges = edges
        self._sources, self._targets = edges.nonzero()
        self._observation_count = likelihood.counts[0]
        self._variance_groups = variance_groups.astype(float)
        # A square root of the sample precision matrix. Column 0 is the constant.
        slopes, rss = orthogonalize_columns(likelihood.factors, np.zeros(1, int), np.arange(len(edges) + 1))
        self._whitener = np.linalg.inv(slopes[0, 1:, 1:]) / np.sqrt(rss[0, 1:])
        fits = likelihood.fit_graph(edges)
        norms = np.linalg.norm(likelihood.factors[0, 1:, 1:], axis=1)
        self._steps = _DIFFERENCE_STEP * np.sqrt(fits.rss[0, self._targets]) / norms[self._sources]
        least_squares = -fits.residual_weights[0, self._targets, self._sources + 1]
        self._maxima = find_distinct_maxima(self, [least_squares], "the dual model")
        self.min_deviance = -2 * self._maxima[0].value

    def _evaluate_batch(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the values and the gradients at `points`, `(batch, edge)`."""
        weights = np.zeros((len(points), *self._edges.shape))
        weights[:, self._sources, self._targets] = points
        total_effects = compute_total_effects(weights)
        whitened = total_effects @ self._whitener
        pooled_costs = np.vecdot(whitened, whitened) @ self._variance_groups.T
        group_sizes = self._variance_groups.sum(axis=1)
        values = -self._observation_count / 2 * np.log(pooled_costs) @ group_sizes
        # The differential of the total effects T in the weights W is T dW T.
        cost_derivatives = -self._observation_count / 2 * (group_sizes / pooled_costs) @ self._variance_groups
        gradients = total_effects.mT @ (2 * cost_derivatives[:, :, None] * whitened) @ whitened.mT
        return values, gradients[:, self._sources, self._targets]

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        values, _ = self._evaluate_batch(point[None])
        return float(values[0])

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        """The Hessian only determines the steps, so finite differences of the exact gradient suffice."""
        values, gradients = self._evaluate_batch(np.vstack((point, point + np.diag(self._steps))))
        hessian = (gradients[1:] - gradients[0]) / self._steps[:, None]
        return Derivatives(float(values[0]), gradients[0], (hessian + hessian.T) / 2)

    def build_profile(self, cause: int, outcome: int) -> LocalProfile | None:
        """Return the profile of the total effect, or None if there is no directed path from `cause` to `outcome`."""
        if not compute_transitive_closure(self._edges)[cause, outcome]:
            return None
        effect = LinearEffect(cause, outcome, self._sources, self._targets, np.arange(len(self._sources)))
        return LocalProfile(self, effect, self._maxima)


def _generate_sparse(question: Question, replicate: int, critical_values: CriticalValues) -> Iterator[Candidates]:
    """For a sparse graph or forbidden edges, in one replicate."""
    problem, limit = question.problem.select_replicate(replicate), critical_values.effect
    likelihood, graphs = get_gaussian_costs(problem).likelihood, _find_plausible_graphs(problem, question.pairs, limit)
    objectives: list[DualObjective] = []
    for cause, outcome in question.pairs:
        # Only partial variances make the fits depend on the pair.
        if not objectives or ProblemFeature.PARTIAL_VARIANCES in problem.features:
            groups = _build_variance_groups(problem, cause, outcome)
            tracked_graphs = track_progress(graphs, "Fitting", len(graphs))
            objectives = [DualObjective(likelihood, edges, groups) for edges in tracked_graphs]
        min_deviance = min(objective.min_deviance for objective in objectives)
        for edges, objective in track_progress(zip(graphs, objectives, strict=True), "Solving graphs", len(graphs)):
            profile, statistic = objective.build_profile(cause, outcome), objective.min_deviance - min_deviance
            if profile is None and statistic <= critical_values.zero:
                yield StructuralZeros.from_pair(replicate, cause, outcome)
            elif profile is not None and statistic <= limit:
                yield ProfileCandidates(profile, replicate, (cause, outcome), statistic, limit, edges[:, cause])


def _find_plausible_graphs(problem: Problem, pairs: Ints, critical_value: float) -> Mask:
    """`(graph, from, to)`: every maximal graph whose deviance could be within `critical_value` of the best."""
    knowledge = problem.knowledge
    if knowledge.has_one_graph:
        return knowledge.allowed[None]
    if problem.equal_variances:
        # Costs that ignore the forbidden edges are a lower bound, and any one graph's cost is an upper bound.
        costs, one_group = _build_dual_costs(problem), np.ones((1, problem.variable_count), bool)
        incumbent = DualObjective(costs.likelihood, costs.best_graph[0], one_group).min_deviance
        limit = np.exp(np.array([incumbent + critical_value]) / costs.deviance_scale.density_count)
        lattice = costs.search_lattice(lambda _: limit)
    else:
        lattice, limit = build_permitted_orders(problem).lattice, np.zeros(1)
    shares_variances = bool(problem.features & (ProblemFeature.EQUAL_VARIANCES | ProblemFeature.PARTIAL_VARIANCES))
    is_movable = np.logical_and(~knowledge.forbidden.any(axis=0), not shares_variances)
    # Moving the cause or the outcome changes the effect, though not the distribution.
    is_movable[pairs.ravel()] = False
    swappable = np.outer(is_movable, is_movable) & knowledge.unordered_pairs
    plausible_orders = enumerate_orders(lattice, limit, build_symmetry_constraint(swappable), MAX_PARTIAL_ORDERS)
    return np.unique(knowledge.build_maximal_dags(plausible_orders), axis=0)


def _build_variance_groups(problem: Problem, cause: int, outcome: int) -> Mask:
    """`(variance, node)`: the nodes that share each error variance."""
    if problem.equal_variances:
        return np.ones((1, problem.variable_count), bool)
    groups = np.eye(problem.variable_count, dtype=bool)
    if ProblemFeature.PARTIAL_VARIANCES in problem.features:
        groups[cause, outcome] = True
        return np.delete(groups, outcome, axis=0)
    return groups
