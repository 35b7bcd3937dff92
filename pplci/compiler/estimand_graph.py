"""An estimand as a function of a compiled model's free variables, for the posterior and the profile likelihood."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt

from pplci.arrays import Floats, Ints, split_into_slices
from pplci.compiler.g_formula import BATCH_GRID_SIZE, GFormula, MechanismValues
from pplci.compiler.population import Population, find_population_rows, list_covariate_columns
from pplci.compiler.pymc_model import CompiledModel
from pplci.compiler.quadrature import QuadratureRule, count_grid_points
from pplci.model.estimand import Estimand, MeanRatio, OddsRatio, TotalEffect
from pplci.model.links import Link, Tensor
from pplci.numerics.pytensor_interpreter import CompiledFunction, compile_graph, disable_compiler

_PILOT_PATTERN_COUNT = 200
"""The quadrature is selected on this many patterns."""
_MAX_TOTAL_GRID_SIZE = 2_000_000
"""Beyond this many patterns times grid points, the average is over a subsample, whose sampling error is allowed for."""
_MIN_PATTERN_COUNT = 500
_LINKS = {TotalEffect.scale: Link.IDENTITY, MeanRatio.scale: Link.LOG, OddsRatio.scale: Link.LOGIT}
"""By scale, the function of the two means whose difference is `Estimand.evaluate`. Other estimands are the means."""


class EstimandGraph(NamedTuple):
    value: Tensor
    """On the scale of `Estimand.evaluate`: a scalar or, for a curve, `(intervention value,)`."""
    means: Tensor
    """`(intervention value,)`."""
    influence: Tensor
    """`(..., row)`: each row's share of the sampling error of the average over the population, or 0 outside it."""
    quadrature_error: float


class InterventionalMeans:
    """The g-formula on the parameters of `compiled`, which must have the mechanisms of `g_formula.nodes`.

    Attributes
    ----------
    population
        The rows that are averaged over.
    """

    def __init__(self, compiled: CompiledModel, g_formula: GFormula, estimand: Estimand) -> None:
        self._compiled, self._g_formula, self._estimand = compiled, g_formula, estimand
        layout = compiled.layout
        # What enters the outcome's mean additively cancels from a difference, so its mean replaces it.
        self._varying_names = g_formula.list_averaged_names(estimand)
        self._offset_nodes = g_formula.offset_nodes if estimand.is_difference else g_formula.nodes
        columns = list_covariate_columns(layout.problem) if self._offset_nodes else []
        for name in self._varying_names:
            columns += [layout.columns[name], layout.find_unobserved_rows(name) * np.arange(1, len(layout.data) + 1)]
        self._row_mask = find_population_rows(layout.problem, self._varying_names)
        self.population = Population.from_columns(columns, self._row_mask)
        self.max_counts = {node.name: float(layout.columns[node.name].max()) for node in g_formula.nodes}

    def build_pattern_means(self, row_indices: Tensor, rules: Sequence[QuadratureRule]) -> Tensor:
        """Return `(intervention value, pattern)` for the patterns of `row_indices`."""
        compiled, layout, g_formula = self._compiled, self._compiled.layout, self._g_formula
        population_rows = np.flatnonzero(self._row_mask)

        def select_column(name: str) -> Tensor:
            column = compiled.columns[name] if compiled.columns else layout.columns[name]
            if name in self._varying_names:
                return pt.as_tensor(column)[row_indices]
            return pt.as_tensor(column[population_rows].mean())

        covariates, values = layout.data.covariate_matrix, {}
        level_codes = np.zeros(len(layout.data), int) if covariates.absorbed is None else covariates.absorbed
        for node in g_formula.nodes:
            mechanism, offsets = layout.get_mechanism(node.name), {}
            rows = row_indices if node in self._offset_nodes else population_rows
            for component in layout.components[mechanism] if layout.data.has_covariates else ():
                dense, codes = pt.as_tensor(covariates.dense.T)[rows], pt.as_tensor(level_codes)[rows]
                offset = pt.as_tensor(compiled.parameters.build_covariate_offset(component, dense, codes))
                offsets[component.predictor.target] = offset if node in self._offset_nodes else offset.mean()
            parameters = compiled.parameters.get_node_parameters(mechanism)
            values[node.name] = MechanismValues(parameters, offsets, compiled.parameters.group_factors[mechanism])
        columns = {name: select_column(name) for name in g_formula.observed_names}
        means = g_formula.build_means(values, columns, self._estimand.intervention_table, rules, row_indices)
        return means + pt.zeros(pt.as_tensor(row_indices).shape)

    @cached_property
    def _function(self) -> CompiledFunction:
        rows, rules = pt.lvector(), self._g_formula.quadrature.create_symbolic_rules()
        with disable_compiler():
            means = self.build_pattern_means(rows, rules)
        return compile_graph([*self._compiled.model.free_RVs, rows, *chain(*rules)], [means])

    def compute_pattern_means(
        self, values: Mapping[str, Floats], row_indices: Ints, rules: Sequence[QuadratureRule]
    ) -> Floats:
        """Evaluate `build_pattern_means` at the `values` of the free variables, by name."""
        point = [values[variable.name] for variable in self._compiled.model.free_RVs]
        batches = split_into_slices(len(row_indices), BATCH_GRID_SIZE // count_grid_points(rules) + 1)
        return np.concatenate(
            [self._function(*point, row_indices[batch], *chain(*rules))[0] for batch in batches], axis=1
        )

    @cached_property
    def _pilot_population(self) -> Population:
        return self.population.subsample(_PILOT_PATTERN_COUNT)

    def estimate_roughly(self, values: Mapping[str, Floats], rules: Sequence[QuadratureRule]) -> float:
        """Return the estimand in a small subsample of the population. Of a curve, return the mean of its values."""
        row_indices, weights, _ = self._pilot_population
        return float(self._estimand.evaluate(self.compute_pattern_means(values, row_indices, rules) @ weights).mean())

    def select_quadrature(
        self, values: Mapping[str, Floats], tolerance: float
    ) -> tuple[list[QuadratureRule], float, Population]:
        """Return rules that are accurate to `tolerance` at `values`, their error, and a population within budget."""
        rules, error = self._g_formula.select_quadrature(
            lambda rules: self.estimate_roughly(values, rules),
            self.max_counts,
            tolerance,
            len(self._pilot_population.weights),
        )
        max_pattern_count = max(_MAX_TOTAL_GRID_SIZE // count_grid_points(rules), _MIN_PATTERN_COUNT)
        return rules, error, self.population.subsample(max_pattern_count)

    def build_estimand(self, values: Mapping[str, Floats], tolerance: float) -> EstimandGraph:
        """Return the estimand, with a quadrature that is accurate to `tolerance` at `values`."""
        rules, error, population = self.select_quadrature(values, tolerance)
        with disable_compiler():
            pattern_means = self.build_pattern_means(population.row_indices, rules)
            means = (pattern_means * population.weights).sum(axis=1)
            value, deviations = means, pattern_means - means[:, None]
            if link := _LINKS.get(self._estimand.scale):
                transformed = link.apply(means)
                value = transformed[1] - transformed[0]
                deviations = (pt.grad(value, means)[:, None] * deviations).sum(axis=0)
            return EstimandGraph(value, means, deviations[..., population.row_patterns] * population.row_weights, error)
