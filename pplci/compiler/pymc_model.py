"""Compile a DAG to a plain PyMC model.

The generative model draws every node from its mechanism. The truncated factorization conditions it: each mechanism
has a term for the rows that do not intervene on its variable.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.g_formula import build_total_effects
from pplci.compiler.gaussian_terms import (
    build_weight_matrix,
    declare_error_covariance,
    observe_regimes,
    observe_statistics,
)
from pplci.compiler.layout import SCALE_KEY, Component, Layout, build_design, escape_pymc_name
from pplci.compiler.parameters import ModelParameters, get_level_key
from pplci.compiler.whitening import BeyondBounds, Whitening
from pplci.model.families import NORMAL, drop_bounds
from pplci.model.family import Arguments, Family
from pplci.model.links import Support, Tensor
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import Node
from pplci.numerics.pytensor_interpreter import disable_compiler

STANDARDIZED_SUFFIX = ".standardized"
"""Ends the names of the free variables that only a model for NUTS has."""


class Purpose(Enum):
    """What a compiled model is for. All have the same parameters, and all but the first the same likelihood."""

    GENERATIVE = auto()
    """Every node is a free variable over all rows, from its observational mechanism."""
    CONDITIONED = auto()
    """A child reads its parents' random variables, so that `pm.do` and predictive sampling propagate to it."""
    SAMPLING = auto()
    """Designs are precomputed, and densities are those that are cheapest to differentiate."""
    LIKELIHOOD = auto()
    """The same, with flat priors."""
    NUTS = auto()
    """As for sampling, but a normal node's unobserved values are a function of standardized free variables."""


class NodeTerm(NamedTuple):
    """One variable of the PyMC model that holds values of a node, with its distribution."""

    column: str
    family: Family
    arguments: Arguments
    row_indices: Ints


class CompiledModel:
    """A PyMC model of `mechanisms` (default: all), whose likelihood has the rows of `row_mask` (default: all).

    The parameters are `weight`, `level` and `variance`, which all mechanisms share, and those named `NODE.NAME`.

    Attributes
    ----------
    model
        The `pm.Model`.
    columns
        By variable or factor, `(row,)`: an array, or a tensor if some values are random variables.
    observed_terms
        By name of an observed variable. A model with correlated errors has none.
    unobserved_terms
        By name of a free variable that holds values of a node.
    """

    def __init__(
        self,
        layout: Layout,
        purpose: Purpose = Purpose.CONDITIONED,
        mechanisms: Sequence[int] | None = None,
        row_mask: Mask | None = None,
    ) -> None:
        self.layout, self._row_mask = layout, row_mask
        self._is_linked = purpose in (Purpose.GENERATIVE, Purpose.CONDITIONED)
        self._is_noncentered = purpose is Purpose.NUTS
        self._data: dict[tuple[str, bytes], Tensor] = {}
        self.columns: dict[str, Tensor] = {}
        self.observed_terms: dict[str, NodeTerm] = {}
        self.unobserved_terms: dict[str, NodeTerm] = {}
        mechanisms = range(len(layout.nodes)) if mechanisms is None else mechanisms
        sufficient = [mechanism for mechanism in mechanisms if mechanism in layout.sufficient_mechanisms]
        pointwise = [mechanism for mechanism in mechanisms if mechanism not in sufficient]
        with disable_compiler(), pm.Model(coords=layout.build_coords(mechanisms), model=None) as self.model:
            self.parameters = ModelParameters(layout, mechanisms, flat=purpose is Purpose.LIKELIHOOD, row_mask=row_mask)
            if sufficient:
                observe_statistics(layout, self.parameters, sufficient)
            if pointwise:
                self.columns = dict(layout.columns)
                self.model.add_coord("row", np.arange(len(layout.data)))
            if purpose is Purpose.GENERATIVE:
                self._generate_nodes()
            elif pointwise and layout.correlated_errors:
                observe_regimes(layout, self.parameters)
            else:
                ranks = {node.name: rank for rank, node in enumerate(layout.ordered_nodes)}
                for mechanism in sorted(pointwise, key=lambda mechanism: ranks[layout.nodes[mechanism].name]):
                    self._observe_node(mechanism)
            if self._is_linked and layout.model.linear and not layout.factors:
                self._declare_total_effects()

    def _declare_data(self, name: str, values: np.ndarray, row_indices: Ints, owner: str) -> Tensor:
        """Return `pm.Data` for the `row_indices` of `values`, `(row, ...)`. Nodes that have the same rows share it."""
        key, has_all_rows = (name, row_indices.tobytes()), len(row_indices) == len(values)
        if key not in self._data:
            dims = ("row" if has_all_rows else f"{owner} row", "covariate")[: values.ndim]
            name = escape_pymc_name(name if has_all_rows else f"{name} of {owner}")
            self._data[key] = pm.Data(name, values[row_indices], dims=dims if self._is_linked else None)
        return self._data[key]

    def _build_predictor(self, component: Component, inputs: dict[str, Tensor], row_count: int) -> Tensor:
        predictor, parameters = component.predictor, self.parameters
        if self._is_linked or not predictor.is_regression:
            coefficients = {name: parameters.get((component.mechanism, name)) for name in predictor.parameters}
            return predictor.build({name: pt.as_tensor(value) for name, value in inputs.items()}, coefficients)
        value = parameters.get(get_level_key(component)) + predictor.build_offset(inputs)
        names = [weight.name for weight in component.weights]
        if not names:
            return value
        if all(isinstance(column, np.ndarray) for column in inputs.values()):
            centered = build_design(predictor, names, inputs, row_count).T - component.locations
            design = pm.Data(escape_pymc_name(f"{component.label} design"), np.ascontiguousarray(centered))
            return value + design @ parameters.gather_weights(component)
        columns = predictor.build_columns(inputs)
        for weight in component.weights:
            value += parameters.get((component.mechanism, weight.name)) * (columns[weight.name] - weight.location)
        return value

    def _build_arguments(self, mechanism: int, inputs: dict[str, Tensor], row_indices: Ints, owner: str) -> Arguments:
        """Return the arguments of the mechanism's family at `row_indices`, where `inputs` holds the parents."""
        layout, parameters, node = self.layout, self.parameters, self.layout.nodes[mechanism]
        covariates, dense, level_codes = layout.data.covariate_matrix, None, None
        if len(covariates.dense):
            dense = self._declare_data("covariate values", covariates.dense.T, row_indices, owner)
        if covariates.absorbed is not None:
            level_codes = self._declare_data("covariate codes", covariates.absorbed, row_indices, owner)
        predictors = {
            component.predictor.target: self._build_predictor(component, inputs, len(row_indices))
            + parameters.build_covariate_offset(component, dense, level_codes)
            for component in layout.components[mechanism]
        }
        for term, effects in zip(node.group_terms, parameters.group_effects[mechanism], strict=True):
            group_codes = layout.problem.get_groups(term.group).codes.astype(np.int64)
            codes = self._declare_data(f"{term.group} codes", group_codes, row_indices, owner)
            for effect, column in zip(effects, term.build_columns(inputs), strict=True):
                predictors[term.target] += effect[codes] * column
        shape = {name: parameters.get((mechanism, name)) for name in node.shape_parameters}
        arguments = node.combine_predictors(predictors, inputs, parameters.get((mechanism, SCALE_KEY)), shape)
        if self._is_linked and node.family.discrete and "n" in node.family.parent_arguments:
            # NumPy's generators refuse a number of trials that is stored as a float.
            return arguments._replace(shape={**arguments.shape, "n": arguments.shape["n"].astype("int64")})
        return arguments

    def _generate_nodes(self) -> None:
        layout, row_count = self.layout, self.model.dim_lengths["row"]
        row_indices, errors = np.arange(len(layout.data)), None
        if layout.correlated_errors:
            # The errors are drawn jointly, so that an intervention leaves those of other nodes as they were.
            observational = slice(len(layout.data.variables))
            covariance = declare_error_covariance(layout, self.parameters)[observational, observational]
            self.model.add_coord("error node", layout.data.variables)
            errors = pm.MvNormal("errors of nodes", 0.0, covariance, dims=("row", "error node"))
        for node in layout.ordered_nodes:
            mechanism, name = layout.get_mechanism(node.name), escape_pymc_name(node.name)
            inputs = {parent: self.columns[parent] for parent in node.parents}
            predictor, scale, shape = self._build_arguments(mechanism, inputs, row_indices, name)
            predictor = pt.broadcast_to(predictor, (row_count,))
            if node.name in layout.exposures:
                variable = pm.Data(name, layout.columns[node.name], dims="row")
            elif errors is None:
                # PyMC has no transform for a distribution with an atom.
                options = {"default_transform": None} if node.family.support is Support.NON_NEGATIVE else {}
                distribution = node.family.distribution(predictor, scale, shape)
                variable = self.model.register_rv(distribution, name, dims=("row",), **options)
            else:
                variable = pm.Deterministic(name, predictor + errors[:, mechanism], dims="row")
            self.columns[node.name] = node.family.decode(variable).astype("float64")

    def _observe_node(self, mechanism: int) -> None:
        """Declare the mechanism's observed values, its unobserved values, and any measurements of those."""
        layout, node = self.layout, self.layout.nodes[mechanism]
        name, rows = escape_pymc_name(layout.labels[mechanism]), layout.select_rows(mechanism, self._row_mask)
        self.model.add_coord(f"{name} row", rows)
        inputs = {parent: self.columns[parent][rows] for parent in node.parents}
        inputs |= {key: column[rows] for key, column in layout.problem.get_node_columns(node).items()}
        arguments = self._build_arguments(mechanism, inputs, rows, name)
        arguments = arguments._replace(predictor=pt.as_tensor(arguments.predictor) + np.zeros(len(rows)))
        is_unobserved = layout.find_unobserved_rows(node.name)[rows]
        if not is_unobserved.any():
            self._declare_observed(name, f"{name} row", node, arguments, rows)
            return
        if not is_unobserved.all():
            self.model.add_coord(f"{name} observed row", rows[~is_unobserved])
            selected = _select_arguments(arguments, ~is_unobserved)
            self._declare_observed(name, f"{name} observed row", node, selected, rows[~is_unobserved])
        self._declare_unobserved(mechanism, _select_arguments(arguments, is_unobserved), rows[is_unobserved])

    def _declare_unobserved(self, mechanism: int, arguments: Arguments, rows: Ints) -> None:
        layout, node, label = self.layout, self.layout.nodes[mechanism], self.layout.labels[mechanism]
        family, arguments = node.family.uncensored, arguments._replace(shape=drop_bounds(arguments.shape))
        name, values = escape_pymc_name(label), layout.columns[node.name]
        errors = layout.problem.measurement_errors.get(node.name, np.zeros(len(values)))
        is_measured = (errors[rows] > 0) & ~layout.missing.get(node.name, np.zeros(len(values), bool))[rows]
        start, options = _move_into_support(family, values[rows], values), {"dims": (f"{name} unobserved row",)}
        self.model.add_coord(*options["dims"], rows)
        variable_name = name if node.name in layout.factors else f"{name}.unobserved"
        if (sides := layout.find_censoring_sides(node.name)[rows]).any():
            link = family.support.link
            scale = float(np.std(link.apply(values[family.contains(values)]))) or 1.0
            options |= {"default_transform": BeyondBounds(start, sides, link, scale)}
            start = link.apply_inverse(link.apply(start) + sides * scale / 2)
        elif family.support is Support.REAL:
            error_sd = self.parameters.approximations[label].error_sd
            sds = np.where(is_measured, np.minimum(errors[rows], error_sd), error_sd)
            options |= {"default_transform": Whitening(start, sds)}
        if self._is_noncentered and family is NORMAL and not sides.any():
            precision = is_measured / np.where(is_measured, errors[rows], 1.0) ** 2
            mean, sd = self._build_conditional_normal(node.name, arguments, rows, precision)
            standardized = self.parameters.register(
                f"{name}{STANDARDIZED_SUFFIX}", pm.Flat.dist(shape=len(rows)), np.zeros(len(rows))
            )
            variable = pm.Deterministic(variable_name, mean + sd * standardized, dims=options["dims"])
            pm.Potential(f"{name}.density", family.build_log_likelihood(variable, *arguments) + pt.log(sd))
        else:
            distribution = family.distribution(*arguments)
            variable = self.parameters.register(variable_name, distribution, family.encode(start), **options)
            self.unobserved_terms[variable_name] = NodeTerm(node.name, family, arguments, rows)
        self._set_column(node.name, rows, family.decode(variable))
        if is_measured.any():
            measured_rows, dimension = rows[is_measured], f"{name} measured row"
            self.model.add_coord(dimension, measured_rows)
            true_values = variable[np.flatnonzero(is_measured)]
            pm.Normal(
                f"{name}.measured", true_values, errors[measured_rows], observed=values[measured_rows], dims=dimension
            )
            arguments = Arguments(true_values, errors[measured_rows], {})
            self.observed_terms[f"{name}.measured"] = NodeTerm(node.name, NORMAL, arguments, measured_rows)

    def _build_conditional_normal(
        self, name: str, arguments: Arguments, rows: Ints, measurement_precision: Floats
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of a normal node, given its measurements and normal children.

        They only set the sampler's coordinates, in which the values are nearly independent of the parameters.
        """
        layout = self.layout
        precision = 1 / arguments.scale**2 + measurement_precision
        total = arguments.predictor / arguments.scale**2 + measurement_precision * layout.columns[name][rows]
        for mechanism, child in enumerate(layout.nodes):
            if name not in child.parents or child.family is not NORMAL or not child.has_linear_predictor:
                continue
            is_used = layout.regimes[mechanism, layout.data.rows.codes] & ~layout.find_unobserved_rows(child.name)
            inputs = {parent: self.columns[parent][rows] for parent in child.parents} | {name: pt.zeros(len(rows))}
            offset, scale, _ = self._build_arguments(mechanism, inputs, rows, f"{escape_pymc_name(name)} values")
            weight = self.parameters.get((mechanism, get_weight_name(name)))
            precision = precision + is_used[rows] * (weight / scale) ** 2
            total = total + is_used[rows] * weight * (layout.columns[child.name][rows] - offset) / scale**2
        return total / precision, precision**-0.5

    def _declare_observed(self, name: str, dimension: str, node: Node, arguments: Arguments, rows: Ints) -> None:
        family, values = node.family, self.layout.columns[node.name][rows]
        self.observed_terms[name] = NodeTerm(node.name, family, arguments, rows)
        if self._is_linked:
            distribution = family.distribution(*arguments)
            observed = pm.Data(f"{name} data", family.encode(values).astype(distribution.dtype), dims=dimension)
            variable = self.model.register_rv(distribution, name, observed=observed, dims=(dimension,))
            if node.name not in self.layout.exposures:
                self._set_column(node.name, rows, family.decode(variable))
            return

        def build_log_likelihood(observed: Tensor, predictor: Tensor, scale: Tensor, *shape: Tensor) -> Tensor:
            return family.build_log_likelihood(
                observed, predictor, scale, dict(zip(arguments.shape, shape, strict=True))
            )

        # The observations are constant, so that PyTensor folds the terms that depend on them alone.
        parameters = (arguments.predictor, arguments.scale, *arguments.shape.values())
        pm.CustomDist(name, *parameters, logp=build_log_likelihood, observed=values, dims=(dimension,))

    def _set_column(self, name: str, rows: Ints, values: Tensor) -> None:
        values = values.astype("float64")
        has_all_rows = len(rows) == len(self.layout.data)
        self.columns[name] = values if has_all_rows else pt.as_tensor(self.columns[name])[rows].set(values)

    def _declare_total_effects(self) -> None:
        variables = self.layout.data.variables
        self.model.add_coords({"cause": variables, "outcome": variables})
        # The mechanisms of soft interventions come after the variables' own, and do not enter an effect.
        weights = build_weight_matrix(self.layout, self.parameters, range(len(variables)))
        # Without a directed path, the matrix inverse may hold rounding error in place of an exact zero.
        has_path = self.layout.problem.knowledge.possible_ancestor_matrix | np.eye(len(variables), dtype=bool)
        pm.Deterministic("total_effect", build_total_effects(weights) * has_path, dims=("cause", "outcome"))


def _select_arguments(arguments: Arguments, row_mask: Mask) -> Arguments:
    def select(value: Any) -> Any:
        return value[np.flatnonzero(row_mask)] if getattr(value, "ndim", 0) and not row_mask.all() else value

    shape = {name: select(value) for name, value in arguments.shape.items()}
    return Arguments(select(arguments.predictor), select(arguments.scale), shape)


def _move_into_support(family: Family, guesses: Floats, column: Floats) -> Floats:
    """Replace the `guesses` that the family cannot generate, such as a negative cost, by the median of `column`."""
    return np.where(
        family.contains(guesses), guesses, np.quantile(column[family.contains(column)], 0.5, method="lower")
    )
