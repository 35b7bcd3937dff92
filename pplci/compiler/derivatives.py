"""A node's log-likelihood and predictor as NumPy functions with derivatives, for the numerical objectives.

They are built from `Family.build_log_likelihood` and `Node.build_predictor`, as the PyMC model is, and compiled apart:
one compiled family then serves every mechanism, by the chain rule. Data are arguments, so each is compiled once.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, Constant, FunctionGraph, ancestors, graph_inputs, rewrite_graph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.utils import MethodNotDefined
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pplci.arrays import Floats, split_into_slices
from pplci.errors import ModelError
from pplci.model.families import Family, Tensor
from pplci.model.level_families import Categorical
from pplci.model.node import Node
from pplci.numerics.pytensor_interpreter import CompiledFunction, compile_graph, disable_compiler

CACHE_SIZE = 256
"""Caches of compiled functions are bounded, as a key may be a user's object that is created for each call."""
_BATCH_SIZE = 16_000
"""A graph holds all its intermediate arrays at once. With this many observations they fit in the CPU cache."""
GRADIENT_ERRORS = (NullTypeGradError, MethodNotDefined, NotImplementedError)
_RELATIVE_STEP = 1e-7
"""For a forward difference: near the square root of the machine epsilon."""
_MIN_RELATIVE_CHANGE = 1e-9
"""A step that changes the predictor by this fraction of its magnitude leaves about seven digits in the difference."""
_MAX_RELATIVE_STEP = 1e-4
"""Relative to the parameter, or to 1 if that is larger. It ends the step search for a parameter with no effect."""


def build_gradients(scalar: Tensor, variables: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradient of `scalar` in each of `variables`, which is zero if `scalar` does not depend on it."""
    return pt.grad(scalar, list(variables), disconnected_inputs="ignore", return_disconnected="zero")


class SimplifiedGraph(NamedTuple):
    expressions: list[Tensor]
    conditions: list[Tensor]
    """The parameter checks that were removed. The expressions are valid where all are true."""
    is_nonsmooth: bool
    """Whether anything was smoothed."""


def simplify_graph(
    expressions: Sequence[Tensor], smoothing: Tensor | None = None, *, is_relative: bool = False
) -> SimplifiedGraph:
    """Remove PyMC's parameter checks, smooth |x| of arrays to sqrt(x^2 + `smoothing`^2), and stabilize numerically.

    With `is_relative`, the width is `smoothing` times the root mean square of x, so that units do not matter.
    """
    graph = FunctionGraph(outputs=list(expressions), clone=True, copy_inputs=False)
    for node in graph.toposort():
        if node in graph.apply_nodes and isinstance(node.op, CheckAndRaise):
            for condition in node.inputs[1:]:
                graph.add_output(pt.as_tensor(condition).all(), import_missing=True)
            graph.replace(node.outputs[0], node.inputs[0])
    # A condition has no gradient, so an absolute value in it alone needs no smoothing.
    differentiated, is_nonsmooth = set(ancestors(graph.outputs[: len(expressions)])), False
    for node in graph.toposort():
        operation = type(getattr(node.op, "scalar_op", None)).__name__
        if smoothing is not None and node.outputs[0] in differentiated and _is_nonsmooth(operation, node):
            operand = node.inputs[0]
            argument = operand if len(node.inputs) == 1 else operand - node.inputs[1]
            square = argument * argument
            magnitude = pt.sqrt(square + smoothing * smoothing * (square.mean() if is_relative else 1))
            midpoint = operand - argument / 2
            smoothed = {
                "Abs": magnitude,
                "Sign": argument / magnitude,
                "Maximum": midpoint + magnitude / 2,
                "Minimum": midpoint - magnitude / 2,
            }
            graph.replace(node.outputs[0], smoothed[operation], import_missing=True)
            is_nonsmooth = True
    rewrite_graph(graph, include=("canonicalize", "stabilize"), custom_rewrite=dfs_rewriter(_merge_switch_branches))
    outputs = graph.outputs
    return SimplifiedGraph(outputs[: len(expressions)], outputs[len(expressions) :], is_nonsmooth)


@node_rewriter([pt.switch])
def _merge_switch_branches(graph: FunctionGraph, node: Apply) -> list[Tensor] | None:
    """Rewrite switch(c, f(a), f(b)) as f(switch(c, a, b)), which halves the cost of a Bernoulli log density."""
    condition, first, second = node.inputs
    if not (
        first.owner and second.owner and isinstance(first.owner.op, Elemwise) and first.owner.op == second.owner.op
    ):
        return None
    pairs = list(zip(first.owner.inputs, second.owner.inputs, strict=False))
    if len(first.owner.inputs) != len(second.owner.inputs) or sum(left is not right for left, right in pairs) != 1:
        return None
    merged = first.owner.op(*(left if left is right else pt.switch(condition, left, right) for left, right in pairs))
    return [merged] if merged.type == node.outputs[0].type else None


def _is_nonsmooth(operation: str, node: Apply) -> bool:
    """Whether `node` has a nondifferentiable point for each element of an array that is not constant."""
    if operation not in ("Abs", "Sign", "Maximum", "Minimum") or node.outputs[0].dtype != "float64":
        return False
    is_array = any(size != 1 for size in node.outputs[0].type.shape)
    is_constant = all(isinstance(root, Constant) for root in graph_inputs(node.inputs))
    return is_array and not is_constant and (len(node.inputs) > 1 or not _has_fixed_sign(node.inputs[0]))


def _has_fixed_sign(tensor: Tensor) -> bool:
    """Whether no element can cross 0. PyMC takes the absolute value of a precision, for one."""
    if tensor.owner is None:
        return isinstance(tensor, Constant)
    operation = type(getattr(tensor.owner.op, "scalar_op", tensor.owner.op)).__name__
    if operation in ("Mul", "TrueDiv", "Neg", "DimShuffle", "ViewOp"):
        return all(map(_has_fixed_sign, tensor.owner.inputs))
    return operation in ("Exp", "Sigmoid", "Softplus")


def prepare_for_differentiation(expression: Tensor, smoothing: Tensor | None = None) -> tuple[Tensor, bool]:
    """Return the one expression of `simplify_graph`, and whether it is nonsmooth."""
    (simplified,), _, is_nonsmooth = simplify_graph([expression], smoothing)
    return simplified, is_nonsmooth


class _FamilyGraph(NamedTuple):
    """A family's log-likelihood, summed over observations. The noise parameters are the log scale, then the shape."""

    inputs: list[Tensor]
    predictor: Tensor
    noise_parameters: list[Tensor]
    log_likelihood: Tensor
    is_nonsmooth: bool


def _build_family_graph(family: Family, create_parameter: Callable[[], Tensor]) -> _FamilyGraph:
    observed, predictor, smoothing = pt.dvector(), pt.dvector(), pt.dscalar()
    log_scale = [create_parameter()] if family.additive else []
    shape = {name: create_parameter() for name in family.shape}
    noise_parameters, scale = [*log_scale, *shape.values()], pt.exp(log_scale[0]) if log_scale else None
    log_likelihood = family.build_log_likelihood(observed, predictor, scale, shape).sum()
    inputs = [observed, predictor, smoothing, *noise_parameters]
    return _FamilyGraph(inputs, predictor, noise_parameters, *prepare_for_differentiation(log_likelihood, smoothing))


class FamilyDerivatives(NamedTuple):
    """The log-likelihood, with its derivatives in each observation's predictor and in the noise parameters."""

    value: float
    predictor_scores: Floats
    """`(observation,)`: the first derivative in the predictor."""
    predictor_curvatures: Floats
    """`(observation,)`: the second derivative in the predictor."""
    noise_gradient: Sequence[float]
    noise_hessian: Sequence[Sequence[float]]
    cross_derivatives: Sequence[Floats]
    """`(noise parameter, observation)`: the second derivative in the parameter and the predictor."""


class CompiledFamily:
    """Each method takes the observed values, their predictors, the smoothing, and then each noise parameter."""

    def __init__(self, family: Family) -> None:
        with disable_compiler():
            graph = _build_family_graph(family, pt.dscalar)
            variables = [graph.predictor, *graph.noise_parameters]
            predictor_scores, *noise_scores = build_gradients(graph.log_likelihood, variables)
            outputs = [graph.log_likelihood, predictor_scores, *build_gradients(predictor_scores.sum(), variables[:1])]
            for score in noise_scores:
                outputs += [score, *build_gradients(score, variables)]
            outputs = rewrite_graph(outputs, include=("canonicalize",))
        self.is_nonsmooth = graph.is_nonsmooth
        self._outputs_per_parameter = 1 + len(variables)
        self._value_function = compile_graph(graph.inputs, [graph.log_likelihood])
        self._derivatives_function = compile_graph(graph.inputs, outputs)

    def evaluate(self, *arguments: Any) -> float:
        """Return the log-likelihood."""
        return float(_evaluate_in_batches(self._value_function, *arguments)[0])

    def differentiate(self, *arguments: Any) -> FamilyDerivatives:
        """Return the log-likelihood with its first and second derivatives."""
        value, scores, curvatures, *noise = _evaluate_in_batches(self._derivatives_function, *arguments)
        stride = self._outputs_per_parameter
        hessian = [noise[start + 2 : start + stride] for start in range(0, len(noise), stride)]
        return FamilyDerivatives(float(value), scores, curvatures, noise[::stride], hessian, noise[1::stride])


def _evaluate_in_batches(function: CompiledFunction, observed: Floats, predictor: Floats, *scalars: float) -> list[Any]:
    """Evaluate a `function` whose outputs are either by observation or sums over the observations."""
    if len(observed) <= _BATCH_SIZE:
        return function(observed, predictor, *scalars)
    batches = split_into_slices(len(observed), _BATCH_SIZE)
    outputs = [function(observed[batch], predictor[batch], *scalars) for batch in batches]
    return [np.concatenate(parts) if np.ndim(parts[0]) else sum(parts) for parts in zip(*outputs, strict=True)]


@lru_cache(maxsize=CACHE_SIZE)
def compile_family(family: Family) -> CompiledFamily:
    """Return the cached log-likelihood of `family`, with its derivatives."""
    return CompiledFamily(family)


@lru_cache(maxsize=CACHE_SIZE)
def compile_pointwise_scores(family: Family) -> CompiledFunction:
    """Return a function for each observation's score in its predictor, and then in each noise parameter.

    Its arguments are those of `CompiledFamily`, but with each noise parameter repeated for every observation.
    """
    with disable_compiler():
        graph = _build_family_graph(family, pt.dvector)
        scores = build_gradients(graph.log_likelihood, [graph.predictor, *graph.noise_parameters])
        return compile_graph(graph.inputs, rewrite_graph(scores, include=("canonicalize",)))


class RowFunction:
    """A family's log density or mean, by `(draw, row)`.

    Its `arguments` are the predictors, each `(draw, row)`, and then any scale and the shape, each `(draw, 1)`.
    """

    def __init__(self, family: Family, is_mean: bool) -> None:
        observed, predictor = pt.dvector(), pt.dmatrix()
        scale = [pt.dcol()] if family.additive else []
        shape = {name: pt.dmatrix() if isinstance(family, Categorical) else pt.dcol() for name in family.shape}
        arguments = predictor, scale[0] if scale else None, shape
        with disable_compiler():
            output = (
                family.build_mean(*arguments) if is_mean else family.build_log_likelihood(observed[None], *arguments)
            )
            self._output, _ = prepare_for_differentiation(output)
        self._inputs = [observed, predictor, *scale, *shape.values()]
        self._function = compile_graph(self._inputs, [self._output])

    def evaluate(self, observed: Floats, arguments: Sequence[Floats]) -> Floats:
        """`observed` is `(row,)`. The mean ignores it."""
        return self._function(observed, *arguments)[0]

    def backpropagate_weights(self, weights: Floats, observed: Floats, arguments: Sequence[Floats]) -> list[Floats]:
        """Return the gradient, in each of `arguments`, of the sum of `evaluate` times `weights`."""
        return self._gradient_function(weights, observed, *arguments)

    @cached_property
    def _gradient_function(self) -> CompiledFunction:
        weights = pt.dmatrix()
        with disable_compiler():
            gradients = build_gradients((weights * self._output).sum(), self._inputs[1:])
            return compile_graph([weights, *self._inputs], rewrite_graph(gradients, include=("canonicalize",)))


compile_row_function = lru_cache(maxsize=CACHE_SIZE)(RowFunction)
"""Returns a cached `RowFunction`."""


class PredictorDerivatives(NamedTuple):
    """A predictor, with its derivatives in the mechanism's parameters."""

    predictor: Floats
    """`(observation,)`."""
    jacobian: Floats
    """`(parameter, observation)`."""
    weighted_gradient: Callable[[Floats], Floats]
    """From a weight for each observation to the weighted sum of their gradients, `(parameter,)`. Always exact."""
    weighted_hessian: Callable[[Floats], Floats]
    """Likewise for their Hessians, `(parameter, parameter)`."""


class _PredictorGraph(NamedTuple):
    inputs: list[Tensor]
    """The parents, then the parameters."""
    parameters: list[Tensor]
    predictor: Tensor


def _build_predictor_graph(node: Node, create_parameter: Callable[[], Tensor]) -> _PredictorGraph:
    parents = {name: pt.dvector() for name in node.parents}
    parameters = {name: create_parameter() for name in node.parameters}
    with disable_compiler():
        predictor = node.build_predictor(parents, parameters)
    return _PredictorGraph([*parents.values(), *parameters.values()], [*parameters.values()], predictor)


def is_elementwise(node: Node) -> bool:
    """Whether the node's mechanism only broadcasts, and so accepts parents and parameters of any shapes."""
    predictor = _build_predictor_graph(node, pt.dscalar).predictor
    operations = (variable.owner.op for variable in ancestors([predictor]) if variable.owner)
    return all(isinstance(operation, Elemwise | DimShuffle) for operation in operations)


class CompiledPredictor:
    """The predictor of any mechanism, which receives vectors for parents and scalars for parameters, as in PyMC.

    `parents` is `(parent, observation)`, and `parameters` is `(parameter,)`.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._graph = _build_predictor_graph(node, pt.dscalar)
        self._function = compile_graph(self._graph.inputs, [self._graph.predictor])

    def evaluate(self, parents: Floats, parameters: Floats) -> Floats:
        """Return the predictor, `(observation,)`."""
        return np.broadcast_to(self._function(*parents, *parameters)[0], parents.shape[1])

    def evaluate_pointwise(self, *columns: Floats) -> Floats:
        """Return the predictor, or a scalar, from each parent and then each parameter, all by observation."""
        if not columns or not len(columns[0]):
            return np.empty(0) if columns else self._function()[0]
        parents, parameters = np.split(np.array(columns), [len(self._node.parents)])
        run_starts = np.flatnonzero((parameters[:, 1:] != parameters[:, :-1]).any(axis=0)) + 1
        runs = zip(np.split(parents, run_starts, axis=1), parameters.T[[0, *run_starts]], strict=True)
        return np.concatenate([self.evaluate(*run) for run in runs])

    def differentiate(self, parents: Floats, parameters: Floats) -> PredictorDerivatives:
        """The weighted gradient, which locates a maximum, is exact. The other derivatives are forward differences.

        PyTensor cannot differentiate every gradient again: it fails on some, and is wrong on some scans.
        """
        predictor = self.evaluate(parents, parameters)
        steps, jacobian = np.empty(len(parameters)), np.empty((len(parameters), len(predictor)))
        for index in range(len(parameters)):
            steps[index], jacobian[index] = self._compute_forward_difference(parents, parameters, index, predictor)

        def compute_weighted_gradient(weights: Floats, point: Floats = parameters) -> Floats:
            return np.array(self._gradient_function(*parents, *point, weights))

        def compute_weighted_hessian(weights: Floats) -> Floats:
            perturbed = [compute_weighted_gradient(weights, point) for point in parameters + np.diag(steps)]
            hessian = (np.array(perturbed) - compute_weighted_gradient(weights)) / steps[:, None]
            return (hessian + hessian.T) / 2

        return PredictorDerivatives(predictor, jacobian, compute_weighted_gradient, compute_weighted_hessian)

    def _compute_forward_difference(
        self, parents: Floats, parameters: Floats, index: int, predictor: Floats
    ) -> tuple[float, Floats]:
        """Return a step in `parameters[index]` that exceeds the rounding error, and the difference quotient."""
        value, perturbed = parameters[index], parameters.copy()
        # The step leads away from zero, which is the most common bound and the most common condition of an `ifelse`.
        step = _RELATIVE_STEP * value or _RELATIVE_STEP
        while True:
            perturbed[index] = value + step
            change = self.evaluate(parents, perturbed) - predictor
            is_too_small = np.abs(change).max() < _MIN_RELATIVE_CHANGE * np.abs(predictor).max()
            if not is_too_small or not abs(100 * step) <= _MAX_RELATIVE_STEP * max(abs(value), 1) < np.inf:
                return step, change / step
            step *= 100

    @cached_property
    def _gradient_function(self) -> CompiledFunction:
        graph, weights = self._graph, pt.dvector()
        with disable_compiler():
            try:
                gradients = build_gradients((weights * graph.predictor).sum(), graph.parameters)
            except GRADIENT_ERRORS as error:
                message = f"PyTensor cannot differentiate the mechanism of {self._node.name!r}: {error}"
                raise ModelError(message) from error
        return compile_graph([*graph.inputs, weights], gradients)


class _CompiledElementwisePredictor(CompiledPredictor):
    """A fast path. Each observation has its own copy of the parameters, so the gradient of the sum is the Jacobian."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._pointwise_graph = _build_predictor_graph(node, pt.dvector)
        self._pointwise_function = compile_graph(self._pointwise_graph.inputs, [self._pointwise_graph.predictor])

    def evaluate_pointwise(self, *columns: Floats) -> Floats:
        return self._pointwise_function(*columns)[0]

    def differentiate(self, parents: Floats, parameters: Floats) -> PredictorDerivatives:
        if self._derivatives_function is None:
            return super().differentiate(parents, parameters)
        parameter_count, observation_count = len(parameters), parents.shape[1]
        outputs = self._derivatives_function(*parents, *np.repeat(parameters[:, None], observation_count, axis=1))
        table = np.empty((len(outputs), observation_count))
        for index, output in enumerate(outputs):
            table[index] = output  # A constant output is a scalar.
        jacobian, hessians = table[1 : 1 + parameter_count], table[1 + parameter_count :]

        def compute_weighted_hessian(weights: Floats) -> Floats:
            return (hessians @ weights).reshape(parameter_count, parameter_count)

        return PredictorDerivatives(table[0], jacobian, jacobian.dot, compute_weighted_hessian)

    @cached_property
    def _derivatives_function(self) -> CompiledFunction | None:
        """By observation: the predictor, its gradient, and its Hessian's entries. None if PyTensor lacks any."""
        graph = self._pointwise_graph
        with disable_compiler():
            try:
                gradients = build_gradients(graph.predictor.sum(), graph.parameters)
                hessian = [entry for row in gradients for entry in build_gradients(row.sum(), graph.parameters)]
            except GRADIENT_ERRORS:
                return None
        return compile_graph(graph.inputs, [graph.predictor, *gradients, *hessian])


@lru_cache(maxsize=CACHE_SIZE)
def compile_predictor(node: Node) -> CompiledPredictor:
    """Return the cached predictor of `node`, with its derivatives."""
    return _CompiledElementwisePredictor(node) if is_elementwise(node) else CompiledPredictor(node)
