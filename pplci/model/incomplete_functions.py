"""Fast derivatives of the incomplete gamma and beta functions in their shape, for the likelihood of censored values.

PyTensor computes those by a series for each element, which takes minutes without a compiler. Loads PyTensor.
"""

import math
from collections.abc import Iterable

import pytensor.tensor as pt
from pytensor.graph import FunctionGraph, Variable, ancestors

from pplci.model.links import Tensor

_FUNCTION_NAMES = ("GammaInc", "GammaIncC", "BetaInc")
"""All their arguments but the last are shapes."""
_GRID_STEP = 0.002
"""In the logarithm of a shape. The interpolation error is then near the rounding error of its second derivative."""
_OFFSETS = (-2, -1, 0, 1, 2)


def interpolate_shapes(expression: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Return `expression` with each such function interpolated in every shape that depends on the `parameters`."""
    symbolic = {parameter for parameter in parameters if isinstance(parameter, Variable)}
    replacements: dict[Variable, Variable] = {}
    for node in FunctionGraph(outputs=[expression], clone=False).toposort():
        inputs = [replacements.get(variable, variable) for variable in node.inputs]
        is_incomplete = type(getattr(node.op, "scalar_op", None)).__name__ in _FUNCTION_NAMES
        shapes = node.inputs[:-1] if is_incomplete else ()
        if indices := [index for index, shape in enumerate(shapes) if symbolic.intersection(ancestors([shape]))]:
            replacements[node.outputs[0]] = _interpolate(node.op, inputs, indices)
        elif any(variable in replacements for variable in node.inputs):
            replacements |= zip(node.outputs, node.clone_with_new_inputs(inputs, strict=False).outputs, strict=True)
    return replacements.get(expression, expression)


def _interpolate(function: Tensor, inputs: list[Tensor], indices: list[int]) -> Tensor:
    """Lagrange's polynomial through the nearest grid points. They are integers, so no gradient passes through them."""
    if not indices:
        return function(*inputs)
    index, *others = indices
    position = pt.log(inputs[index]) / _GRID_STEP
    nearest = pt.round(position).astype("int64")
    terms = []
    for offset in _OFFSETS:
        shifted = [
            *inputs[:index],
            pt.exp((nearest + offset) * pt.constant(_GRID_STEP, dtype="float64")),
            *inputs[index + 1 :],
        ]
        weight = math.prod((position - nearest - other) / (offset - other) for other in _OFFSETS if other != offset)
        terms.append(weight * _interpolate(function, shifted, others))
    return sum(terms)
