"""A Metropolis step for missing discrete values, which NUTS cannot sample."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.step_methods.compound import BlockedStep

from pplci.compiler.pymc_model import CompiledModel
from pplci.model.level_families import LevelFamily
from pplci.model.links import Support
from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler

_SWEEP_COUNT = 2
"""Proposals for each value between two steps of NUTS."""


class RowwiseMetropolis(BlockedStep):
    """Given the parameters, rows are independent, so one evaluation of the density tests a proposal in every row.

    PyMC's own steps evaluate the whole density for each missing value, which takes quadratic time.
    """

    name = "rowwise_metropolis"

    def __init__(self, vars: list[Any], compiled: CompiledModel, **options: Any) -> None:
        """`vars` are the discrete value variables of `compiled.model`."""
        self.vars, pymc_model = vars, compiled.model
        terms = compiled.observed_terms | compiled.unobserved_terms
        with disable_compiler():
            total = pt.zeros(len(compiled.layout.data))
            densities = pymc_model.logp([pymc_model[name] for name in terms], jacobian=False, sum=False)
            for term, density in zip(terms.values(), densities, strict=True):
                total = total[term.row_indices].inc(density)
        self._names = [variable.name for variable in pymc_model.value_vars]
        self._row_densities = compile_graph(pymc_model.value_vars, [total])
        self._terms = {variable.name: terms[variable.name] for variable in vars}
        self._spreads = {name: 1 + compiled.layout.columns[term.column].std() for name, term in self._terms.items()}

    def _evaluate_log_density(self, point: dict[str, np.ndarray]) -> np.ndarray:
        return self._row_densities(*(point[name] for name in self._names))[0]

    def _propose_values(self, name: str, values: np.ndarray) -> np.ndarray:
        """Both proposals are symmetric: any level, or a random step of a count."""
        family = self._terms[name].family
        if family.support is Support.COUNT:
            return values + self.rng.normal(0, self._spreads[name], len(values)).round().astype(values.dtype)
        return self.rng.integers(len(family.values) if isinstance(family, LevelFamily) else 2, size=len(values))

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        densities = self._evaluate_log_density(point).copy()
        for name in [*self._terms] * _SWEEP_COUNT:
            rows, proposal = self._terms[name].row_indices, self._propose_values(name, point[name])
            proposed = self._evaluate_log_density(point | {name: proposal})[rows]
            is_accepted = proposed - densities[rows] > -self.rng.exponential(size=len(rows))
            point = point | {name: np.where(is_accepted, proposal, point[name])}
            densities[rows[is_accepted]] = proposed[is_accepted]
        return point, [{}]
