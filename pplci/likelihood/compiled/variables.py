"""Which free variables of a PyMC model are parameters, and which are random effects."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.simulator import SimulatorRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, ancestors
from pytensor.tensor.random.basic import LaplaceRV, NormalRV, StudentTRV

from pplci.errors import ModelError, format_names, suggest_name
from pplci.numerics.pytensor_interpreter import compile_graph, lower_dimensions

_REARRANGEMENTS = frozenset(
    {"DimShuffle", "Reshape", "SpecifyShape", "ViewOp", "CumOp", "Neg", "Cast", "Identity", "Transpose"}
)
_SELECTIONS = frozenset({"Subtensor", "AdvancedSubtensor", "Index"})
_PRODUCTS = frozenset({"Mul", "TrueDiv", "Dot", "StructuredDot"})
_OVERRIDE = "Pass random_effects=[...] with every variable to integrate out; the others are then parameters."


class VariableRoles(NamedTuple):
    """The free variables that the likelihood depends on, or that the user asks about, in the model's order."""

    parameters: list[Variable]
    random_effects: list[Variable]


def assign_roles(
    model: pm.Model, random_effects: Collection[str] | None, required: Iterable[Variable]
) -> VariableRoles:
    """Recognize the random effects, unless `random_effects` names them. Priors' hyperparameters drop out.

    The free variables that the `required` tensors depend on are kept, even if the likelihood does not depend on them.
    """
    _require_likelihood(model)
    by_name = {variable.name: variable for variable in model.free_RVs}
    for name in random_effects or ():
        if name not in by_name:
            raise ModelError(f"random_effects names {name!r}, which is no free variable. {suggest_name(name, by_name)}")
    latent = set(_find_random_effects(model) if random_effects is None else map(by_name.get, random_effects))
    used = find_free_inputs(model, [*_list_likelihood_inputs(model), *required])
    for variable in reversed(model.free_RVs):
        if variable in used and variable in latent:
            used |= find_free_inputs(model, variable.owner.inputs)
    for variable in model.free_RVs:
        if variable in used and variable.dtype != "float64":
            raise ModelError(_describe_unsupported_type(variable))
    return VariableRoles(
        [variable for variable in model.free_RVs if variable in used - latent],
        [variable for variable in model.free_RVs if variable in used & latent],
    )


def find_free_inputs(model: pm.Model, tensors: Iterable[Variable], blockers: Iterable[Variable] = ()) -> set[Variable]:
    """Return the free variables that `tensors` depend on directly, and not through another random variable."""
    return set(ancestors(tensors, blockers=[*model.basic_RVs, *blockers])).intersection(model.free_RVs)


def is_imputed(variable: Variable) -> bool:
    """Whether `variable` holds the missing values of an observed one, by PyMC's name for it."""
    return variable.name.endswith("_unobserved")


def _list_likelihood_inputs(model: pm.Model) -> list[Variable]:
    return [*(tensor for variable in model.observed_RVs for tensor in variable.owner.inputs), *model.potentials]


def _require_likelihood(model: pm.Model) -> None:
    if not model.observed_RVs and not model.potentials:
        raise ModelError("The model has no likelihood. Give a variable its data with observed=, or use pm.observe.")
    for variable in model.observed_RVs:
        if isinstance(variable.owner.op, SimulatorRV):
            raise ModelError(
                f"{variable.name!r} is a simulator, which has no likelihood to profile. Give it a distribution with a "
                "log density, or keep to its posterior from pm.sample_smc."
            )
        if isinstance(variable.owner.op, MinibatchRandomVariable):
            raise ModelError(f"{variable.name!r} is observed in minibatches. Observe all its data, without total_size.")


def _describe_unsupported_type(variable: Variable) -> str:
    if variable.dtype.startswith("float"):
        return f"{variable.name!r} is {variable.dtype}, which is too imprecise. Build the model with floatX='float64'."
    return (
        f"{variable.name!r} is a discrete latent variable, so the likelihood has no gradient in it. Sum it out with "
        "pm.Mixture or pymc_extras.marginalize, or fix its value with pm.do."
    )


def _find_random_effects(model: pm.Model) -> Iterator[Variable]:
    """A random effect is an array whose distribution has estimated parameters, in the centered or non-centered form.

    A prior that is only scaled by a parameter of the likelihood, as a conjugate one is, does not make one.
    """
    graph = FunctionGraph(outputs=[*model.observed_RVs, *model.potentials, *model.free_RVs], clone=False)
    hyperparameters = {
        variable: find_free_inputs(model, variable.owner.inputs) for variable in model.free_RVs if variable.ndim
    }
    centered = {variable for variable, inputs in hyperparameters.items() if inputs}
    scalings = {
        variable: list(_find_scalings(model, graph, variable, centered))
        for variable in hyperparameters
        if variable not in centered and (_has_zero_mean(variable) or model.rvs_to_transforms[variable] is None)
    }
    products = [scaling.product for found in scalings.values() for scaling in found]
    direct = find_free_inputs(model, _list_likelihood_inputs(model), blockers=products)
    for variable in hyperparameters:
        is_conjugate = hyperparameters[variable] <= direct and _has_zero_mean(variable)
        if (variable in centered and not is_conjugate) or is_imputed(variable):
            yield variable
        elif found := [scaling for scaling in scalings.get(variable, ()) if not scaling.scales <= direct]:
            scales = format_names(sorted({scale.name for scaling in found for scale in scaling.scales}))
            is_standard = _has_zero_mean(variable) and _has_unit_scale(variable)
            if is_standard and all(scaling.is_positive_scale for scaling in found):
                yield variable
            elif is_standard or any(scaling.is_positive_scale for scaling in found):
                raise ModelError(
                    f"{variable.name!r} is multiplied by {scales}, so it "
                    f"may be a non-centered random effect, or parameters with a prior. {_OVERRIDE}"
                )


class _Scaling(NamedTuple):
    product: Variable
    scales: set[Variable]
    """The free variables in the other factors."""
    is_positive_scale: bool
    """Whether those factors have the form of a standard deviation or a Cholesky factor."""


def _find_scalings(
    model: pm.Model, graph: FunctionGraph, variable: Variable, latent: set[Variable]
) -> Iterator[_Scaling]:
    """Follow `variable` through linear operations, to the first products with other free variables."""
    pending = [(variable, False)]
    while pending:
        tensor, is_expanded = pending.pop()
        for node, index in graph.clients[tensor]:
            operation = _get_operation_name(node)
            if not node.outputs or not getattr(node.outputs[0].type, "ndim", 0):
                continue
            if operation in _REARRANGEMENTS | _SELECTIONS and index == 0:
                pending.append((node.outputs[0], is_expanded or operation in _SELECTIONS - {"Subtensor"}))
            elif operation in ("Add", "Sub") and not is_expanded and find_free_inputs(model, node.inputs) == {variable}:
                pending.append((node.outputs[0], False))  # Such as z - z.mean().
            elif operation in _PRODUCTS:
                factors = [factor for position, factor in enumerate(node.inputs) if position != index]
                scales = find_free_inputs(model, factors) - latent - {variable}
                if scales:
                    is_positive = _is_positive_scale(model, variable, factors, scales, is_expanded)
                    yield _Scaling(node.outputs[0], scales, is_positive)
                else:
                    pending.append((node.outputs[0], is_expanded or operation.endswith("Dot")))


def _is_positive_scale(
    model: pm.Model, variable: Variable, factors: list[Variable], scales: set[Variable], is_expanded: bool
) -> bool:
    """`is_expanded` means that the variable has been mapped to the observations, where a scale must be a scalar."""
    varying = [factor for factor in factors if find_free_inputs(model, [factor])]
    if is_expanded and not all(all(factor.type.broadcastable) for factor in varying):
        return False
    # With a scale of its own for each element, it is a shrinkage prior such as the horseshoe.
    if variable.ndim == 1 and any(scale.ndim == 1 and _have_equal_size(scale, variable) for scale in scales):
        return False
    is_exponential = any(tensor.owner and _get_operation_name(tensor.owner) == "Exp" for tensor in ancestors(varying))
    return is_exponential or any(model.rvs_to_transforms[scale] is not None for scale in scales)


def _have_equal_size(first: Variable, second: Variable) -> bool:
    first_draw, second_draw = compile_graph([], lower_dimensions([first, second]))()
    return first_draw.size == second_draw.size > 1


def _get_operation_name(node: Apply) -> str:
    return type(getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))).__name__


def _is_constant(tensor: Variable, value: float) -> bool:
    roots = [root for root in ancestors([tensor]) if root.owner is None]
    return all(isinstance(root, Constant) for root in roots) and bool(
        np.all(compile_graph([], lower_dimensions([tensor]))()[0] == value)
    )


def _get_location_and_scale(variable: Variable) -> tuple[Variable, Variable] | None:
    """None unless the distribution is one that serves as the standard form of a random effect."""
    node = variable.owner
    op = getattr(node.op, "core_op", node.op)  # That of pymc.dims wraps the plain one.
    if isinstance(op, NormalRV | LaplaceRV | StudentTRV):
        return node.inputs[-2], node.inputs[-1]
    if isinstance(op, ZeroSumNormalRV):
        return pt.constant(0), node.inputs[-2]
    return None


def _has_zero_mean(variable: Variable) -> bool:
    return (parameters := _get_location_and_scale(variable)) is not None and _is_constant(parameters[0], 0)


def _has_unit_scale(variable: Variable) -> bool:
    return (parameters := _get_location_and_scale(variable)) is not None and _is_constant(parameters[1], 1)
