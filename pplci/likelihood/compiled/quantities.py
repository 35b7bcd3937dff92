"""The `pm.Model` behind a user's model, and the elements of the variable that the user names in it."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pplci.errors import ModelError, format_names, suggest_name
from pplci.likelihood.compiled.graph import ModelGraph, Quantity
from pplci.likelihood.compiled.variables import find_free_inputs
from pplci.likelihood.profile import Interval


class Element(NamedTuple):
    position: tuple[int, ...]
    labels: tuple[str, ...]
    """By axis: its coordinate, or else its index."""

    def format_name(self, variable_name: str) -> str:
        return f"{variable_name}[{', '.join(self.labels)}]" if self.labels else variable_name


def resolve_pymc_model(model: Any) -> pm.Model:
    """Return `model` itself, or the `pm.Model` of a model of Bambi or pathmc."""
    if is_bambi_model(model):
        if not model.built:
            model.build()
        return model.backend.model
    if not isinstance(pymc_model := getattr(model, "pymc_model", model), pm.model.core.BaseModel):
        raise ModelError(
            f"model must be a pm.Model, or a model of Bambi or pathmc, not {type(model).__name__}. "
            "For a pplci.Model, pass model.to_pymc(data)."
        )
    return pymc_model


def is_bambi_model(model: Any) -> bool:
    return any(base.__module__ == "bambi.models" for base in type(model).__mro__)


def find_variable(model: Any, name: str) -> tuple[str, Variable]:
    """Return the name and the tensor of the variable that `name` refers to, which may be one element such as "b[0]"."""
    pymc_model = resolve_pymc_model(model)
    variables = {variable.name: variable for variable in (*pymc_model.free_RVs, *pymc_model.deterministics)}
    matches = [known for known in variables if name == known or (name.startswith(f"{known}[") and name.endswith("]"))]
    if not matches:
        raise ModelError(f"The model has no free variable or Deterministic {name!r}. {suggest_name(name, variables)}")
    variable_name = max(matches, key=len)
    if not variables[variable_name].dtype.startswith("float") and variables[variable_name] not in pymc_model.free_RVs:
        raise ModelError(f"{variable_name!r} is discrete, and only a continuous quantity has a profile likelihood.")
    if is_bambi_model(model):
        return variable_name, _uncenter_intercept(model, variable_name)
    return variable_name, variables[variable_name]


def _uncenter_intercept(model: Any, name: str) -> Variable:
    """Bambi samples an intercept at the predictors' means, and reports it at 0. Other variables are unchanged."""
    pymc_model = model.backend.model
    for backend_component in model.backend.distributional_components.values():
        component, design = backend_component.component, backend_component.design_matrix_without_intercept
        if design is not None and name == (component.intercept_term.alias or component.intercept_term.name):
            intercept = pymc_model[name]
            coefficients = [pymc_model[term.alias or term.name] for term in component.common_terms.values()]
            stacked = pt.concatenate([pt.atleast_Nd(each, n=intercept.ndim + 1) for each in coefficients])
            return intercept - design.mean(axis=0) @ stacked
    return pymc_model[name]


def compile_variable(graph: ModelGraph, name: str, tensor: Variable) -> Quantity:
    """Compile the variable `name`, which must not depend on a random effect."""
    if effects := find_free_inputs(graph.model, [tensor]).intersection(graph.roles.random_effects):
        names = format_names(sorted(map(str, effects)))
        raise ModelError(
            f"{name!r} depends on {names}, which is integrated out as a random effect. "
            "Profile a parameter of its distribution, or leave it out of random_effects=[...] to treat it as fixed."
        )
    return graph.compile_quantity(tensor)


def list_elements(model: pm.Model, variable_name: str, shape: tuple[int, ...], name: str) -> list[Element]:
    """Return every element of the variable if `name` is its name, and else the one that `name` selects."""
    dimensions = model.named_vars_to_dims.get(variable_name) or [None] * len(shape)
    labels = [model.coords.get(dimension) or range(length) for dimension, length in zip(dimensions, shape, strict=True)]
    elements = [
        Element(position, tuple(str(axis[index]) for axis, index in zip(labels, position, strict=True)))
        for position in np.ndindex(shape)
    ]
    if name == variable_name:
        return elements
    by_name = {Element((), tuple(map(str, each.position))).format_name(variable_name): each for each in elements}
    by_name |= {element.format_name(variable_name): element for element in elements}
    if (element := by_name.get(name) or by_name.get(name.replace(",", ", "))) is None:
        raise ModelError(f"{variable_name!r} has no element {name!r}. {suggest_name(name, by_name)}")
    return [element]


def find_bounds(graph: ModelGraph, tensor: Variable, quantity: Quantity, position: tuple[int, ...]) -> Interval:
    """Return the support of a free variable whose transform is elementwise with constant bounds, or the whole line."""
    transform = graph.model.rvs_to_transforms.get(tensor)
    if getattr(transform, "name", None) == "simplex":
        return 0.0, 1.0
    if getattr(transform, "ndim_supp", None) != 0 or find_free_inputs(graph.model, tensor.owner.inputs):
        return -np.inf, np.inf
    limits = [float(quantity.evaluate(np.full(len(graph.initial_point), end))[position]) for end in (-np.inf, np.inf)]
    return (-np.inf, np.inf) if np.isnan(limits).any() else (min(limits), max(limits))
