"""The likelihood of a graph with any families and mechanisms, maximized numerically. This module loads PyTensor."""

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.g_formula import GFormula, select_g_formula
from pplci.compiler.population import Population, find_population_rows, list_covariate_columns
from pplci.compiler.quadrature import QUADRATURE_ORDERS, QuadratureRule
from pplci.errors import BudgetError, ModelError, UnsolvedError
from pplci.likelihood.level_nodes import build_node_likelihood
from pplci.likelihood.nodes import (
    JointLikelihood,
    NodeLikelihood,
    ParameterKey,
    find_node_maxima,
)
from pplci.likelihood.profile import LinearEffect, LocalProfile
from pplci.likelihood.sampled_g_formula import SampledGFormula
from pplci.likelihood.sandwich import SandwichRatio, compute_sandwich_ratio
from pplci.model.estimand import Estimand
from pplci.numerics.newton import DifferentiableFunction, Solution, find_distinct_maxima
from pplci.problem.problem import Problem
from pplci.progress import track_progress
from pplci.search.builder import ZeroCosts
from pplci.search.lattice import Lattice
from pplci.search.pruned import PrunedLattice
from pplci.search_limits import SearchBudgetError

MAX_STATES = 1024
"""Of the search over orders. Each set of predecessors needs a numerical fit of every other node."""
MAX_FITTED_ROW_COUNT = 200_000_000
"""The limit on those fits times the rows, where a family is not additive. It takes some minutes."""
_MAX_JOINT_MAXIMA = 64
"""The limit on the combinations of the terms' local maxima that a profile follows."""
_MIN_RETAINED_DEVIANCE = 200.0
"""Local maxima within this deviance of a term's best are retained at any critical value, for `compute_deviances`."""
_QUADRATURE_TOLERANCE = 1e-5
"""In standard errors of the estimand: too little to change a set's endpoints visibly."""


type _TermKey = tuple[int, frozenset[int]]
"""A mechanism and its parents."""


class EstimandFit(NamedTuple):
    """The terms that an estimand depends on, their maxima (best first), and the estimand as a function of them."""

    joint: JointLikelihood
    estimand: DifferentiableFunction
    maxima: list[Solution]
    is_unimodal: bool = False
    quadrature_error: float = 0.0
    means: tuple[float, float] | None = None
    """The interventional means at the best maximum, unless the outcome has additive noise."""
    deviance_inflation: float = 1.0
    """The estimand's variance with the sampling error of the average over rows, divided by that without it."""


class NumericLikelihood:
    """Builds and caches the `NodeLikelihood`s, or *terms*, of one replicate. Costs are deviances.

    Methods raise `UnsolvedError` if a maximum cannot be found.
    """

    def __init__(self, problem: Problem, row_mask: Mask | None = None) -> None:
        """`row_mask` selects the observations to use; the default is all."""
        self._problem = problem
        self._knowledge = problem.knowledge
        self._nodes = problem.mechanisms.node
        self._mechanism_masks = problem.mechanisms.regimes[:, problem.data.rows.codes]
        if row_mask is not None:
            self._mechanism_masks = self._mechanism_masks & row_mask
        self._covariates = problem.data.covariate_matrix.to_columns()
        # A term holds a copy of its rows, and a search visits thousands. So only their maxima are retained.
        self._terms = WeakValueDictionary[_TermKey, NodeLikelihood]()
        self._keys = WeakKeyDictionary[NodeLikelihood, _TermKey]()
        self._maxima: dict[_TermKey, list[Solution]] = {}
        self._named_maxima: dict[_TermKey, tuple[float, dict[ParameterKey, float]]] = {}

    def get_term(self, mechanism: int, parents: Mask) -> NodeLikelihood:
        """Return one mechanism's likelihood, given those of `parents` that the model allows."""
        variable = self._nodes[mechanism]
        parents = parents & self._knowledge.allowed[:, variable]
        key = mechanism, frozenset(np.flatnonzero(parents).tolist())
        if (term := self._terms.get(key)) is None:
            data, row_mask = self._problem.data, self._mechanism_masks[mechanism]
            values = data.rows.values[0][:, row_mask]
            node = self._problem.model.get_node(data.variables[variable], itertools.compress(data.variables, parents))
            term = build_node_likelihood(node, values[parents], values[variable], self._covariates[:, row_mask])
            self._terms[key], self._keys[term] = term, key
        return term

    def get_terms(self, edges: Mask) -> list[NodeLikelihood]:
        """Return each mechanism's term in the graph `edges`, `(from, to)`."""
        return [self.get_term(mechanism, edges[:, variable]) for mechanism, variable in enumerate(self._nodes)]

    def find_maxima(self, term: NodeLikelihood) -> list[Solution]:
        """Return the local maxima of `term`, best first."""
        if (key := self._keys[term]) not in self._maxima:
            self._maxima[key] = find_node_maxima(term, self.find_nested_maximum(term))
            self.record_maximum(term, self._maxima[key][0])
        return self._maxima[key]

    def record_maximum(self, term: NodeLikelihood, maximum: Solution) -> None:
        """Keep `maximum` as a starting point for the terms that have one more parent."""
        coordinates = dict(zip(term.parameters, maximum.point.tolist(), strict=True))
        self._named_maxima[self._keys[term]] = maximum.value, coordinates

    def find_nested_maximum(self, term: NodeLikelihood) -> dict[ParameterKey, float] | None:
        """Return the highest recorded maximum of the mechanism of `term` without one of its parents, if any."""
        mechanism, parents = self._keys[term]
        nested = filter(None, (self._named_maxima.get((mechanism, parents - {parent})) for parent in parents))
        return max(nested, key=lambda maximum: maximum[0], default=(0.0, None))[1]

    def compute_step_costs(self, replicate: Ints, predecessors: Mask, allowed: Mask) -> tuple[Floats, Floats]:
        """For the search over orders, by `(state, variable)`: the cost of placing it next, and a trivial bound."""
        costs = np.zeros(predecessors.shape)
        steps = np.argwhere(allowed[:, self._nodes])
        for state, mechanism in track_progress(steps, "Fitting nodes", len(steps)):
            term = self.get_term(mechanism, predecessors[state])
            if term.observation_count:
                costs[state, self._nodes[mechanism]] -= 2 * self.find_maxima(term)[0].value
        return costs, np.full(predecessors.shape, -np.inf)

    @cached_property
    def lattice(self) -> Lattice:
        """The costs of all permitted causal orders."""
        precedes = self._knowledge.precedes
        try:
            # A dry run, which fails before any node is fitted.
            dry_run = PrunedLattice(ZeroCosts(len(precedes), 1), precedes, 1, np.positive, MAX_STATES)
        except BudgetError as error:
            raise SearchBudgetError(
                f"Non-Gaussian noise needs numerical fits for every set of predecessors, and is limited to "
                f"{MAX_STATES:,} sets (10 variables)."
            ) from error
        require_fit_budget(self._problem, len(dry_run.prefix_cost) * len(precedes) // 2)
        return PrunedLattice(self, precedes, 1, np.positive, MAX_STATES)

    @cached_property
    def best_graph(self) -> Mask:
        """`(from, to)`: the known graph, or the maximal graph of the best order."""
        if self._knowledge.has_one_graph:
            return self._knowledge.allowed
        return self._knowledge.build_maximal_dags(self.lattice.find_best_order()[0])

    @cached_property
    def best_points(self) -> dict[NodeLikelihood, Floats]:
        """The maximum-likelihood point of each term of the best graph that has observations."""
        terms = [term for term in self.get_terms(self.best_graph) if term.observation_count]
        if not self._problem.equal_variances:
            return {term: self.find_maxima(term)[0].point for term in terms}
        joint = JointLikelihood(terms, equal_variances=True)
        best = self._find_joint_maxima(joint, 0.0)[0]
        return {term: best.point[indices] for term, indices in joint.indices.items()}

    @property
    def min_deviance(self) -> float:
        return -2 * sum(term.evaluate(point) for term, point in self.best_points.items())

    def compute_held_out_deviance(self, training: NumericLikelihood) -> float:
        """Return the -2 log-likelihood of these observations under the best fit to those of `training`."""
        deviance, edges = 0.0, training.best_graph
        for term, fitted in zip(self.get_terms(edges), training.get_terms(edges), strict=True):
            if not term.observation_count:
                continue
            if not fitted.observation_count:
                return np.inf
            deviance -= 2 * term.evaluate(term.convert_point(fitted, training.best_points[fitted]))
        return deviance if np.isfinite(deviance) else np.inf

    def compute_sandwich_ratio(self, cause: int, outcome: int, estimand: Estimand) -> SandwichRatio:
        """Return the sandwich standard error of `estimand` over the model-based one: near 1 if the families are right.

        It is NaN or infinite without a known graph, a directed path, a maximum or an identified estimand, or if one
        observation determines a parameter.
        """
        knowledge = self._knowledge
        if not knowledge.has_one_graph or not knowledge.possible_ancestor_matrix[cause, outcome]:
            return SandwichRatio(np.nan)
        path = [cause, *knowledge.causal_order[knowledge.get_causal_nodes(cause, outcome)[knowledge.causal_order]]]
        try:
            fit = self.fit_estimand(estimand, path, np.ones(knowledge.variable_count, bool), max_deviance=0.0)
        except UnsolvedError, BudgetError, ModelError:
            return SandwichRatio(np.nan)
        point, clusters = fit.maxima[0].point, self._problem.data.effective_clusters
        _, gradient = fit.estimand(point)
        row_masks = {term: self._mechanism_masks[self._keys[term][0]] for term in fit.joint.indices}
        return compute_sandwich_ratio(fit.joint, point, gradient, row_masks, clusters)

    def fit_estimand(self, estimand: Estimand, path: list[int], predecessors: Mask, max_deviance: float) -> EstimandFit:
        """Fit the terms that `estimand` depends on, and keep at least the local maxima within `max_deviance`.

        `path` is the cause, any mediators in causal order, and the outcome. Each variable after the cause may depend
        on those in `predecessors` and on the path before it. In a linear model, the result is for a unit change.
        """
        problem, names = self._problem, self._problem.data.variables
        variables = np.arange(len(names))
        if problem.model.linear or problem.model.has_unknown_edges:
            terms = [
                self.get_term(path[step], predecessors | np.isin(variables, path[:step]))
                for step in range(1, len(path))
            ]
            joint = self._join_terms(terms)
            if not problem.model.linear:
                return self._sample_g_formula(estimand, path, predecessors, joint, max_deviance)
            effect = _build_linear_effect(joint, [names[variable] for variable in path])
            is_unimodal = len(terms) == 1 and terms[0].node.family.log_concave
            return EstimandFit(joint, effect, self._find_joint_maxima(joint, max_deviance), is_unimodal)
        g_formula = select_g_formula(problem, problem.nodes, names[path[0]], names[path[-1]], estimand)
        averaged_names = g_formula.list_averaged_names(estimand)
        columns = [problem.data.rows.values[0, names.index(name)] for name in averaged_names]
        columns += list_covariate_columns(problem) if g_formula.offset_nodes else []
        population = Population.from_columns(columns, find_population_rows(problem, averaged_names))
        population = population.subsample(max(1_000_000 // 10 ** len(g_formula.axes), 500))
        terms = [self.get_term(names.index(node.name), np.ones(len(names), bool)) for node in g_formula.nodes]
        joint = self._join_terms(terms)
        return self._fit_g_formula(g_formula, population, estimand, joint, self._find_joint_maxima(joint, max_deviance))

    def _sample_g_formula(
        self, estimand: Estimand, path: list[int], predecessors: Mask, joint: JointLikelihood, max_deviance: float
    ) -> EstimandFit:
        """Average over the rows in which no intervention can have changed the variables that keep their values."""
        data, maxima = self._problem.data, self._find_joint_maxima(joint, max_deviance)
        is_kept = predecessors & self._knowledge.allowed[:, path[1:]].any(axis=1)
        is_upstream = is_kept | (predecessors & self._knowledge.possible_ancestor_matrix[:, is_kept].any(axis=1))
        rows = np.flatnonzero(~data.targeted[:, is_upstream].any(axis=1)[data.rows.codes])
        if not rows.size:
            raise UnsolvedError("In a plausible order, every row intervenes on a variable that precedes the cause.")
        columns = {data.variables[variable]: data.rows.values[0, variable] for variable in np.flatnonzero(is_kept)}
        cause = data.variables[path[0]]
        g_formula = SampledGFormula(joint, maxima[0].point, estimand, cause, columns, self._covariates, rows)
        if not np.isfinite(g_formula(maxima[0].point)[0]):
            raise UnsolvedError(f"In a plausible order, the mean of {data.variables[path[-1]]!r} overflows.")
        # The influence holds the error of both the population's rows and the mediators' draws.
        units = g_formula.row_indices
        influence = np.bincount(
            units if data.effective_clusters is None else data.effective_clusters[units], g_formula.influence
        )
        return _add_population_error(
            EstimandFit(joint, g_formula, maxima), influence, g_formula.means, list(joint.indices)[-1]
        )

    def _fit_g_formula(
        self,
        g_formula: GFormula,
        population: Population,
        estimand: Estimand,
        joint: JointLikelihood,
        maxima: list[Solution],
    ) -> EstimandFit:
        """Select the quadrature at the best of `maxima`. `joint` begins with the terms of `g_formula.nodes`."""
        terms = list(joint.indices)[: len(g_formula.nodes)]
        covariate_indices = [
            joint.indices[term][term.covariate_slice]
            for term, node in zip(terms, g_formula.nodes, strict=True)
            if node in g_formula.offset_nodes
        ]
        data, (row_indices, pattern_weights, row_patterns) = self._problem.data, population
        patterns = self._covariates[:, row_indices]  # (covariate column, pattern)
        observed = [data.rows.values[0, data.index(name), row_indices] for name in g_formula.observed_names]
        # The g-formula takes each node's own parameters, and the covariates only through their offsets.
        own_indices = [np.delete(np.arange(term.parameter_count), term.covariate_slice) for term in terms]

        def convert_point(point: Floats) -> tuple[Floats, list[Floats], Floats]:
            """Return the g-formula's parameters, each term's Jacobian of them, and the covariate offsets."""
            parameters, jacobians = [], []
            for term, indices in zip(terms, own_indices, strict=True):
                values, jacobian = term.compute_natural_parameters(point[joint.indices[term]])
                parameters.append(values[indices])
                jacobians.append(jacobian[indices])
            offsets = [point[indices] @ patterns for indices in covariate_indices]
            return np.concatenate(parameters), jacobians, np.reshape([*offsets, *observed], (-1, len(row_indices)))

        def differentiate_estimand(rules: list[QuadratureRule], point: Floats) -> tuple[float, Floats]:
            parameters, jacobians, offsets = convert_point(point)
            value, parameter_gradient, offset_gradients = g_formula.differentiate(
                estimand, parameters, rules, offsets, pattern_weights
            )
            gradient, start = np.zeros(len(point)), 0
            for term, jacobian in zip(terms, jacobians, strict=True):
                gradient[joint.indices[term]] += parameter_gradient[start : start + len(jacobian)] @ jacobian
                start += len(jacobian)
            for coefficients, offset_gradient in zip(covariate_indices, offset_gradients, strict=True):
                gradient[coefficients] += patterns @ offset_gradient
            return value, gradient

        max_counts = {term.node.name: float(term.observed.max()) for term in terms}
        coarsest = partial(differentiate_estimand, g_formula.build_rules(QUADRATURE_ORDERS[0], max_counts))
        tolerance = _QUADRATURE_TOLERANCE * LocalProfile(joint, coarsest, maxima).standard_error
        rules, error = g_formula.select_quadrature(
            lambda rules: differentiate_estimand(rules, maxima[0].point)[0], max_counts, tolerance, len(pattern_weights)
        )
        fit = EstimandFit(joint, partial(differentiate_estimand, rules), maxima, quadrature_error=error)
        parameters, _, offsets = convert_point(maxima[0].point)
        pattern_means = g_formula.compute_pattern_means(estimand, parameters, rules, offsets)
        means = pattern_means @ pattern_weights
        influence = (estimand.compute_gradient(means) @ (pattern_means - means[:, None]))[row_patterns]
        influence *= population.row_weights
        if data.effective_clusters is not None:
            influence = np.bincount(data.effective_clusters, influence)
        return _add_population_error(fit, influence, means, terms[-1])

    def _join_terms(self, terms: Sequence[NodeLikelihood]) -> JointLikelihood:
        """Join `terms`, followed by any other terms that share their scale."""
        for term in terms:
            if not term.observation_count:
                raise UnsolvedError(f"Every row intervenes on {term.node.name!r}, so its mechanism cannot be fitted.")
        if not self._problem.equal_variances:
            return JointLikelihood(terms, equal_variances=False)
        observed_terms = [term for term in self.get_terms(self._knowledge.allowed) if term.observation_count]
        return JointLikelihood(list(dict.fromkeys([*terms, *observed_terms])), equal_variances=True)

    def _find_joint_maxima(self, joint: JointLikelihood, max_deviance: float) -> list[Solution]:
        """Return the local maxima, best first, from each combination of the terms' maxima within `max_deviance`."""
        max_deviance = max(max_deviance, _MIN_RETAINED_DEVIANCE)
        retained = [
            [maximum for maximum in maxima if 2 * (maxima[0].value - maximum.value) <= max_deviance]
            for maxima in map(self.find_maxima, joint.indices)
        ]
        combinations = list(itertools.islice(itertools.product(*retained), _MAX_JOINT_MAXIMA + 1))
        if len(combinations) > _MAX_JOINT_MAXIMA:
            raise UnsolvedError("The likelihood has too many local maxima to follow.")
        points = [joint.join_points([maximum.point for maximum in combination]) for combination in combinations]
        if self._problem.equal_variances:
            return find_distinct_maxima(joint, points, "the model")
        # Terms without shared parameters are at a joint maximum when each is at one of its own.
        values = [sum(maximum.value for maximum in combination) for combination in combinations]
        return [Solution(points[index], values[index], True) for index in np.argsort(values)[::-1]]


def require_fit_budget(problem: Problem, fit_count: int) -> None:
    """Raise `SearchBudgetError` if `fit_count` regressions on the problem's rows would take too long."""
    if not problem.model.linear and fit_count * len(problem.data) > MAX_FITTED_ROW_COUNT:
        raise SearchBudgetError(
            f"These families need about {fit_count:,} numerical fits to {len(problem.data):,} rows, and fits times "
            f"rows is limited to {MAX_FITTED_ROW_COUNT:,}."
        )


def _add_population_error(fit: EstimandFit, influence: Floats, means: Floats, outcome: NodeLikelihood) -> EstimandFit:
    """`influence` is each independent unit's share of the error of the average over the population."""
    variance = LocalProfile(fit.joint, fit.estimand, fit.maxima).standard_error ** 2
    fit = fit._replace(deviance_inflation=1 + float(influence @ influence) / variance if variance > 0 else 1.0)
    return fit if outcome.node.family.additive else fit._replace(means=(float(means[0]), float(means[1])))


def _build_linear_effect(joint: JointLikelihood, path: Sequence[str]) -> LinearEffect:
    """Of the first variable of `path` on the last. `joint` begins with the linear terms of all but the first."""
    edges = [
        (path.index(parent), target, joint.indices[term][term.get_weight_index(parent)])
        for target, term in zip(range(1, len(path)), joint.indices, strict=False)
        for parent in term.node.parents
        if parent in path
    ]
    return LinearEffect(0, len(path) - 1, *np.array(edges).T)
