"""Posterior draws of regressions on different graphs, and what follows from them. This module loads PyTensor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.bayes.draws import Draws
from pplci.compiler.layout import SCALE_KEY
from pplci.errors import NotApplicableError
from pplci.graph.matrices import compute_transitive_closure, sort_topologically
from pplci.likelihood.nodes import list_parameters
from pplci.likelihood.regression import Regression, simulate_mediators
from pplci.likelihood.sampled_g_formula import MIN_DRAW_COUNT
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import Node
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress

BATCH_ELEMENT_COUNT = 16_000
"""Draws times rows. The intermediate arrays of a family's functions then fit in the CPU cache."""


class RegressionDraws(NamedTuple):
    nodes: tuple[Node, ...]
    """By mechanism, its node with every allowed parent."""
    parameters: list[Floats]
    """By mechanism, `(draw, parameter)` in the order of `list_parameters`. An absent parent's weights are 0."""
    pareto_k: float
    effective_draw_count: float
    """Both of the importance weights."""

    def to_draws(self, problem: Problem, edges: Mask) -> Draws:
        """Return the form that simulations take, without the covariates. `edges` is `(draw, from, to)`."""
        zeros, covariate_count = np.zeros(len(edges)), problem.data.covariate_matrix.to_columns().shape[0]
        named = [
            {
                key: each
                for key, each in zip(list_parameters(node, covariate_count), values.T, strict=True)
                if isinstance(key, str)
            }
            for node, values in zip(self.nodes, self.parameters, strict=True)
        ]
        weights = [[each.get(get_weight_name(name), zeros) for name in problem.data.variables] for each in named]
        intercepts = np.transpose([each.get("intercept", zeros) for each in named])
        scales = np.transpose([each.pop(SCALE_KEY, zeros + 1) for each in named])
        return Draws(edges, np.transpose(weights), intercepts, scales, named)

    def compute_means(self, question: Question, edges: Mask) -> Floats:
        """Return `(draw, intervention value)`: the first pair's interventional means, by the g-formula.

        The other variables keep their values, in the rows where no intervention can have changed them. Those rows get
        Bayesian bootstrap weights.
        """
        data, estimand, (cause, outcome) = question.data, question.estimand, question.pairs[0].tolist()
        if estimand.is_natural:
            raise NotApplicableError(
                "'posterior' does not apply: with these families, a natural effect needs a known graph."
            )
        causes = question.cause_indices if estimand.is_joint else np.array([cause])
        settings = (
            estimand.intervention_table.T if estimand.is_joint else np.array(estimand.intervention_values)[:, None]
        )
        is_cause, identity = np.isin(range(len(data.variables)), causes), np.eye(len(data.variables), dtype=bool)
        reaches = compute_transitive_closure(edges & ~is_cause) | identity
        is_modeled = (reaches[:, causes].any(axis=1) & reaches[:, :, outcome] & ~is_cause) | identity[outcome]
        is_kept = (edges & is_modeled[:, None]).any(axis=2) & ~is_modeled & ~is_cause
        is_upstream = ((compute_transitive_closure(edges) | identity) & is_kept[:, None]).any(axis=2)
        is_population = ~(is_upstream @ data.targeted.T)  # (draw, regime)
        if not is_population.any(axis=1).all():
            raise NotApplicableError(
                f"'posterior' does not apply: in a plausible graph, every row intervenes on an ancestor of "
                f"{data.variables[outcome]!r}, so no row represents the population. Add observational rows."
            )
        groups: dict[tuple[tuple[int, ...], bytes], list[int]] = {}
        for draw, order in enumerate(sort_topologically(edges & is_modeled[:, None] & is_modeled[:, :, None])):
            key = tuple(order[is_modeled[draw, order]].tolist()), is_population[draw].tobytes()
            groups.setdefault(key, []).append(draw)

        means, rng = np.empty((len(edges), len(settings))), np.random.default_rng(question.random_seed)
        all_covariates = data.covariate_matrix.to_columns()
        for (order, _), draws in track_progress(groups.items(), "Averaging", len(groups)):
            population = np.flatnonzero(is_population[draws[0], data.rows.codes])
            repeat_count = max(MIN_DRAW_COUNT // len(population), 1) if len(order) > 1 else 1
            rows = np.repeat(population, repeat_count)
            inputs = dict(zip(data.variables, data.rows.values[0][:, rows], strict=True))
            arms = [
                inputs
                | {data.variables[each]: np.full(len(rows), value) for each, value in zip(causes, setting, strict=True)}
                for setting in settings
            ]
            *mediators, last = (Regression(self.nodes[variable]) for variable in order)
            covariates = all_covariates[:, rows]
            for batch in split_into_slices(len(draws), 4 * BATCH_ELEMENT_COUNT // len(rows) + 1):
                *mediator_parameters, parameters = (self.parameters[variable][draws[batch]] for variable in order)
                weights = rng.exponential(size=(len(parameters), len(population)))
                weights, seed = weights / weights.sum(axis=1, keepdims=True), int(rng.integers(2**32))
                for index, arm in enumerate(arms):
                    values = simulate_mediators(mediators, mediator_parameters, arm, covariates, seed)
                    arguments = last.compute_arguments(parameters, last.list_columns(values, covariates), len(rows))
                    by_row = last.compute_means(arguments).reshape(*weights.shape, repeat_count)
                    means[draws[batch], index] = np.einsum("drk,dr->d", by_row, weights) / repeat_count
        return means

    def _iterate_arguments(
        self, problem: Problem, draw_indices: Ints | slice, regime: int, row_indices: Ints
    ) -> Iterator[tuple[Regression, Floats, list[Floats]]]:
        """Yield each mechanism of `regime`, with its observed values and its arguments at the observed parents."""
        data = problem.data
        inputs = dict(zip(data.variables, data.rows.values[0][:, row_indices], strict=True))
        covariates = data.covariate_matrix.to_columns()[:, row_indices]
        for mechanism in np.flatnonzero(problem.mechanisms.regimes[:, regime]):
            regression, parameters = Regression(self.nodes[mechanism]), self.parameters[mechanism][draw_indices]
            arguments = regression.compute_arguments(
                parameters, regression.list_columns(inputs, covariates), len(row_indices)
            )
            yield regression, inputs[regression.node.name], arguments

    def compute_log_likelihood(self, problem: Problem) -> Floats:
        """Return `(draw, row)`."""
        total = np.zeros((len(self.parameters[0]), len(problem.data)))
        for regime in range(len(problem.data.regimes)):
            rows = np.flatnonzero(problem.data.rows.codes == regime)
            for batch in split_into_slices(len(total), 16 * BATCH_ELEMENT_COUNT // len(rows) + 1):
                for regression, observed, arguments in self._iterate_arguments(problem, batch, regime, rows):
                    total[batch, rows] += regression.compute_log_densities(observed, arguments)
        return total

    def replicate_rows(
        self, problem: Problem, draw_indices: Ints, regime: int, row_indices: Ints, rng: np.random.Generator
    ) -> Iterator[tuple[str, Floats, Floats]]:
        """Yield each variable's name, its observed values, and `(draw, row)` replicates given its observed parents."""
        for regression, observed, arguments in self._iterate_arguments(problem, draw_indices, regime, row_indices):
            yield regression.node.name, observed, regression.draw(rng, arguments)
