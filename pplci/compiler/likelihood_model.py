"""The PyMC models from which the likelihood methods take their objective and their estimand."""

from collections.abc import Mapping, Sequence

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.compiler.estimand_graph import EstimandGraph, InterventionalMeans
from pplci.compiler.g_formula import select_g_formula
from pplci.compiler.layout import Layout
from pplci.compiler.pymc_model import CompiledModel, Purpose
from pplci.errors import UnsolvedError
from pplci.model.estimand import Estimand
from pplci.model.links import Tensor
from pplci.problem.problem import Problem

_RELATIVE_TOLERANCE = 1e-6


class LikelihoodModel:
    """A model with flat priors. Its free variables and their transforms do not depend on `row_mask`.

    Attributes
    ----------
    model
        The `pm.Model`, which starts at `initial_values`.
    initial_values
        By free variable, an estimate from the rows of `row_mask`.
    random_effects
        The free variables that are integrated out: standard normal group effects, and unobserved values.
    row_indices
        By observed variable, its rows in the sample.
    estimates
        By variable and then by parameter name, a tensor of the free variables. All are scalars but `covariates`, by
        dense column, and `levels`, by absorbed level.
    """

    def __init__(self, layout: Layout, mechanisms: Sequence[int], row_mask: Mask | None) -> None:
        self._compiled = CompiledModel(layout, Purpose.LIKELIHOOD, mechanisms, row_mask)
        parameters = self._compiled.parameters
        self.model = self._compiled.model
        self.row_indices = {name: term.row_indices for name, term in self._compiled.observed_terms.items()}
        self.initial_values = parameters.initial_values
        self.random_effects = (*parameters.random_effects, *self._compiled.unobserved_terms)
        for name, value in self.initial_values.items():
            self.model.set_initval(self.model[name], value)
        self.estimates: dict[str, dict[str, Tensor]] = {}
        for mechanism in (mechanism for mechanism in mechanisms if mechanism < len(layout.data.variables)):
            label = layout.labels[mechanism]
            self.estimates[label] = estimates = parameters.get_named_parameters(mechanism)
            for component in layout.components[mechanism]:
                for kind, by_label in (("covariates", parameters.covariates), ("levels", parameters.fixed_effects)):
                    if component.label in by_label:
                        estimates[f"{component.label}.{kind}".removeprefix(f"{label}.")] = by_label[component.label]


class EstimandModel(LikelihoodModel):
    """The mechanisms that an estimand depends on, and any that share their scale or unobserved values."""

    def __init__(self, layout: Layout, cause: str, outcome: str, estimand: Estimand, row_mask: Mask | None) -> None:
        unobserved = tuple(layout.model.inexact_names)
        g_formula = select_g_formula(layout.problem, layout.ordered_nodes, cause, outcome, estimand, unobserved)
        mechanisms = sorted(layout.get_mechanism(node.name) for node in g_formula.nodes)
        for mechanism in mechanisms:
            if not layout.select_rows(mechanism, row_mask).size:
                raise UnsolvedError(
                    f"Every row intervenes on {layout.labels[mechanism]!r}, so its mechanism cannot be fitted."
                )
        is_coupled = layout.prior.equal_variances or unobserved
        super().__init__(layout, _list_observed(layout, row_mask) if is_coupled else mechanisms, row_mask)
        self._means = InterventionalMeans(self._compiled, g_formula, estimand)
        self._default_tolerance = _RELATIVE_TOLERANCE * (
            1.0 if estimand.null_value else float(np.std(layout.columns[outcome]))
        )

    def build_estimand(
        self, values: Mapping[str, Floats] | None = None, tolerance: float | None = None
    ) -> EstimandGraph:
        """Return the estimand, whose quadrature is accurate to `tolerance` at the free variables' `values`."""
        values = {**self.initial_values, **(values or {})}
        return self._means.build_estimand(values, self._default_tolerance if tolerance is None else tolerance)


def _list_observed(layout: Layout, row_mask: Mask | None) -> list[int]:
    return [mechanism for mechanism in range(len(layout.nodes)) if layout.select_rows(mechanism, row_mask).size]


def _build_layout(problem: Problem) -> Layout:
    return Layout(problem, custom_priors=False)


def compile_likelihood_model(problem: Problem, row_mask: Mask | None = None) -> LikelihoodModel:
    """Return the model of all mechanisms that have any rows in the sample, fitted on the rows of `row_mask`."""
    layout = problem.memoize(_build_layout)
    return LikelihoodModel(layout, _list_observed(layout, None), row_mask)


def compile_estimand_model(
    problem: Problem, cause: int, outcome: int, estimand: Estimand, row_mask: Mask | None = None
) -> EstimandModel:
    """Return the model of `estimand`, fitted on the rows of `row_mask`. A path must lead from `cause` to `outcome`."""
    names = problem.data.variables
    return EstimandModel(problem.memoize(_build_layout), names[cause], names[outcome], estimand, row_mask)
