"""A PyMC model's log-likelihood terms and their gradient, as functions of two flat vectors.

The *point* holds the parameters on PyMC's unconstrained scale. The *effects* hold the random effects, and normal ones
are standardized, so that a variance of 0 is not a singularity. The *terms* are the elements of each log density.
"""

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import ParameterValueError
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_inputs, graph_replace, rewrite_graph
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.type import XTensorType

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.derivatives import GRADIENT_ERRORS, simplify_graph
from pplci.errors import ModelError, format_names
from pplci.likelihood.compiled.variables import VariableRoles, find_free_inputs
from pplci.numerics.newton import DifferentiableFunction
from pplci.numerics.pytensor_interpreter import (
    CompiledFunction,
    Program,
    compile_graph,
    disable_compiler,
    lower_dimensions,
)

_DOMAIN_ERRORS = (ParameterValueError, np.linalg.LinAlgError)
"""What an inner graph or a matrix factorization raises outside the parameters' domain."""
_MIN_BEND, _LOG_ODDS_BEND = 1e-6, 0.35
"""The relative change of a transform's slope in a unit step: by rounding error, and for the logistic function."""
_MAX_PLAIN_TERM_COUNT, _CALL_OVERHEAD = 1_500_000, 2_000
"""Rewriting the gradient's graph costs about as much as it saves on this many terms. A call adds the second number."""
_CACHED_POINT_COUNT = 16
"""An optimizer asks for a constraint at one point several times, and a g-formula costs more than the likelihood."""


class Block(NamedTuple):
    """The part of a flat vector that belongs to one variable."""

    variable: Variable
    indices: slice
    shape: tuple[int, ...]


def _list_blocks(variables: Sequence[Variable], arrays: Sequence[Any]) -> list[Block]:
    stops = np.cumsum([np.size(array) for array in arrays], dtype=int).tolist()
    return [
        Block(variable, slice(stop - np.size(array), stop), np.shape(array))
        for variable, array, stop in zip(variables, arrays, stops, strict=True)
    ]


def _split_vector(vector: Floats, blocks: Sequence[Block]) -> list[Floats]:
    return [vector[block.indices].reshape(block.shape) for block in blocks]


def _join_arrays(arrays: Sequence[Any]) -> Floats:
    return np.ravel(arrays[0]) if len(arrays) == 1 else np.concatenate([np.empty(0), *map(np.ravel, arrays)])


class Gradients(NamedTuple):
    terms: Floats
    """`(term,)`."""
    point: Floats
    """The gradient of the terms' weighted sum in the point."""
    effects: Floats
    """Likewise, in the effects."""


class ModelGraph:
    """Data containers are read once, so that a later `pm.set_data` changes no result.

    Attributes
    ----------
    parameter_blocks, effect_blocks, term_blocks
        By variable, its part of the point, of the effects, and of the terms. The data's terms precede the effects'.
    initial_point, initial_effects
        From the model's initial values.
    is_nonsmooth
        Whether a term has a nondifferentiable point, such as that of an absolute value.
    """

    def __init__(self, model: pm.Model, roles: VariableRoles) -> None:
        self.model, self.roles = model, roles
        self.data_variables = [*model.observed_RVs, *model.potentials]
        values = {variable: model.rvs_to_values[variable] for variable in (*roles.parameters, *roles.random_effects)}
        self._value_inputs = {value: pt.tensor(dtype=value.dtype, shape=value.type.shape) for value in values.values()}
        self._point_inputs = [self._value_inputs[values[variable]] for variable in roles.parameters]
        self._smoothing = pt.dscalar()
        with disable_compiler():
            initial_values = self._compute_initial_values()
            effect_inputs, terms = self._build_terms()
            self._inputs = [*self._point_inputs, *effect_inputs, self._smoothing]
            prepared = simplify_graph(terms, self._smoothing, is_relative=not effect_inputs)
            self._terms, self.is_nonsmooth = prepared.expressions, prepared.is_nonsmooth
            self._is_valid = pt.all([*prepared.conditions, *self._build_support_conditions(), np.True_])
        self._term_function = compile_graph(self._inputs, [self._is_valid, *self._terms])

        point_values = [initial_values[variable] for variable in roles.parameters]
        effect_values = [
            np.zeros_like(initial_values[variable]) if self._is_standardized(variable) else initial_values[variable]
            for variable in roles.random_effects
        ]
        self.parameter_blocks = _list_blocks(roles.parameters, point_values)
        self.effect_blocks = _list_blocks(roles.random_effects, effect_values)
        self.initial_point, self.initial_effects = _join_arrays(point_values), _join_arrays(effect_values)
        _, *initial_terms = self._term_function(*point_values, *effect_values, 1.0)
        self.term_blocks = _list_blocks([*self.data_variables, *roles.random_effects], initial_terms)
        self.term_count = self.term_blocks[-1].indices.stop
        self._unit_weights = np.ones(self.term_count)
        self._plain_call_count = _MAX_PLAIN_TERM_COUNT // (self.term_count + _CALL_OVERHEAD)
        """How many more gradients are computed without rewriting their graph."""

    def _compute_initial_values(self) -> dict[Variable, Floats]:
        model = self.model
        expressions = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
        return dict(zip(model.free_RVs, compile_graph([], lower_dimensions(expressions))(), strict=True))

    def _is_standardized(self, variable: Variable) -> bool:
        return isinstance(variable.owner.op, NormalRV | MvNormalRV) and self.model.rvs_to_transforms[variable] is None

    def _build_terms(self) -> tuple[list[Variable], list[Variable]]:
        """Return an input for each random effect, and the log densities of the data and then of those inputs."""
        model, effects = self.model, self.roles.random_effects
        modeled = [*self.data_variables, *(variable for variable in effects if not self._is_standardized(variable))]
        try:
            log_densities = model.logp(modeled, sum=False)
        except (NotImplementedError, RuntimeError) as error:
            raise ModelError(f"PyMC has no log density for one of {format_names(modeled)}: {error}") from error
        terms = dict(zip(modeled, self._bind_inputs(log_densities), strict=True))
        inputs = {variable: self._value_inputs[model.rvs_to_values[variable]] for variable in effects}
        # In reverse order, since an effect's distribution may depend on earlier effects.
        for variable in filter(self._is_standardized, reversed(effects)):
            value, standard = inputs[variable], inputs[variable].type()
            mean, spread = self._bind_inputs(model.replace_rvs_by_values(variable.owner.op.dist_params(variable.owner)))
            if isinstance(variable.owner.op, NormalRV):
                effect = mean + spread * standard
            else:
                effect = mean + (pt.linalg.cholesky(spread) @ standard[..., None])[..., 0]
            terms = dict(zip(terms, graph_replace(list(terms.values()), {value: effect}, strict=False), strict=True))
            inputs[variable], terms[variable] = standard, -(standard**2 + np.log(2 * np.pi)) / 2
        return list(inputs.values()), [terms[variable] for variable in (*self.data_variables, *effects)]

    def _build_support_conditions(self) -> list[Variable]:
        """A transform keeps a parameter within its prior's support. Without one, the prior's density shows it."""
        untransformed = [
            variable
            for variable in self.roles.parameters
            if self.model.rvs_to_transforms[variable] is None
            and not isinstance(variable.owner.op, NormalRV | MvNormalRV)
            and not find_free_inputs(self.model, variable.owner.inputs)
        ]
        log_priors = self.model.logp(untransformed, sum=False) if untransformed else []
        return [pt.all(log_prior > -np.inf) for log_prior in self._bind_inputs(log_priors)]

    def _bind_inputs(self, expressions: list[Variable]) -> list[Variable]:
        """Return plain tensors that depend on this graph's inputs in place of PyMC's, and on copies of any data."""
        replacements = {}
        for root in graph_inputs(expressions):
            if isinstance(root, SharedVariable):
                replacements[root] = root.type.make_constant(root.get_value())
            elif (own := self._value_inputs.get(root)) is not None:
                replacements[root] = as_xtensor(own, root.dims) if isinstance(root.type, XTensorType) else own
        return lower_dimensions(graph_replace(expressions, replacements) if replacements else expressions)

    @cached_property
    def _gradient_graph(self) -> tuple[list[Variable], list[Variable]]:
        """The inputs, which end with the terms' weights, and the outputs."""
        weights = [term.type() for term in self._terms]
        with disable_compiler():
            try:
                gradients = _build_weighted_gradients(self._terms, weights, self._inputs[:-1])
            except GRADIENT_ERRORS as error:
                raise ModelError(
                    f"PyTensor cannot differentiate the likelihood of {format_names(self.data_variables)}: {error}. "
                    "Give the operation a gradient, or write it in PyTensor's own operations."
                ) from error
        return [*self._inputs, *weights], [self._is_valid, *self._terms, *gradients]

    @cached_property
    def _plain_gradient_function(self) -> Program:
        return compile_graph(*self._gradient_graph)

    @cached_property
    def _gradient_function(self) -> Program:
        """Rewriting makes it faster, and keeps NaN in the unselected branch of a switch out of the gradient."""
        inputs, outputs = self._gradient_graph
        with disable_compiler():
            return compile_graph(inputs, rewrite_graph(outputs, include=("canonicalize",), clone=True))

    def select_rows(self, rows: slice | Ints) -> ModelGraph:
        """Return the graph on these `rows` of the data. It is right only if all terms are computed row by row."""
        selected, row_count = copy.copy(self), self.term_blocks[0].shape[0]
        selected._term_function = self._term_function.select_rows(rows, row_count)
        selected._gradient_function = self._gradient_function.select_rows(rows, row_count)
        terms = [np.broadcast_to(0.0, block.shape)[rows] for block in self.term_blocks]
        selected.term_blocks = _list_blocks(self.data_variables, terms)
        selected.term_count = selected.term_blocks[-1].indices.stop
        selected._plain_call_count = 0
        selected._unit_weights = self._unit_weights[: selected.term_count]
        return selected

    def _list_arguments(self, point: Floats, effects: Floats, smoothing: float) -> list[Any]:
        return [*_split_vector(point, self.parameter_blocks), *_split_vector(effects, self.effect_blocks), smoothing]

    def evaluate(self, point: Floats, effects: Floats, smoothing: float) -> Floats:
        """Return the terms, `(term,)`. All are NaN outside the parameters' domain."""
        try:
            is_valid, *terms = self._term_function(*self._list_arguments(point, effects, smoothing))
        except _DOMAIN_ERRORS:
            is_valid = False
        return _join_arrays(terms) if is_valid else np.full(self.term_count, np.nan)

    def differentiate(self, point: Floats, effects: Floats, smoothing: float, weights: Floats | None) -> Gradients:
        """Return the terms, and the gradients of their sum with `weights`, `(term,)`, which default to 1."""
        weight_arrays = _split_vector(self._unit_weights if weights is None else weights, self.term_blocks)
        arguments = *self._list_arguments(point, effects, smoothing), *weight_arrays
        if self._plain_call_count:
            self._plain_call_count -= 1
            gradients = self._run_gradient_function(self._plain_gradient_function, arguments)
            if np.isfinite(gradients.point.sum() + gradients.effects.sum()) or not np.isfinite(gradients.terms).any():
                return gradients
            self._plain_call_count = 0
        return self._run_gradient_function(self._gradient_function, arguments)

    def _run_gradient_function(self, function: Program, arguments: Sequence[Any]) -> Gradients:
        try:
            is_valid, *outputs = function(*arguments)
        except _DOMAIN_ERRORS:
            is_valid = False
        if not is_valid:
            return Gradients(
                np.full(self.term_count, np.nan), self.initial_point * np.nan, self.initial_effects * np.nan
            )
        start, stop = len(self.term_blocks), len(self.term_blocks) + len(self.parameter_blocks)
        return Gradients(_join_arrays(outputs[:start]), _join_arrays(outputs[start:stop]), _join_arrays(outputs[stop:]))

    @property
    def transform_scales(self) -> Floats:
        """`(coordinate,)`: the distance over which its transform is far from linear. It is 1 for a logarithm."""
        return self._transform_shapes[0]

    @property
    def is_unbounded_above(self) -> Mask:
        """`(coordinate,)`: whether its parameter grows exponentially with it."""
        return self._transform_shapes[1]

    @cached_property
    def _transform_shapes(self) -> tuple[Floats, Mask]:
        scales, is_exponential = np.full(len(self.initial_point), np.inf), np.zeros(len(self.initial_point), bool)
        blocks = [block for block in self.parameter_blocks if self.model.rvs_to_transforms[block.variable] is not None]
        for block in blocks:
            with disable_compiler():
                expressions = self._bind_inputs(self.model.replace_rvs_by_values([block.variable]))
            constrain = Quantity(expressions[0], self._point_inputs, self.parameter_blocks).evaluate
            for index in range(block.indices.start, block.indices.stop):
                step = np.arange(len(scales)) == index
                first, second = np.diff([constrain(self.initial_point + length * step) for length in range(3)], axis=0)
                if (bend := np.abs(second - first).max() / (np.abs(first).max() or 1.0)) > _MIN_BEND:
                    scales[index] = max(_LOG_ODDS_BEND / bend, 1.0)
                    is_exponential[index] = np.isinf(constrain(np.where(step, np.inf, self.initial_point))).any()
        return scales, is_exponential

    def compute_values(self, tensors: list[Variable], point: Floats) -> list[Floats]:
        """Evaluate `tensors`, functions of the model's parameters, once."""
        with disable_compiler():
            expressions = self._bind_inputs(self.model.replace_rvs_by_values(list(map(pt.as_tensor, tensors))))
        return compile_graph(self._point_inputs, expressions)(*_split_vector(point, self.parameter_blocks))

    def compile_quantity(self, tensor: Variable) -> Quantity:
        """Compile `tensor`, a function of the model's parameters and not of its random effects."""
        with disable_compiler():
            (expression,) = self._bind_inputs(self.model.replace_rvs_by_values([tensor]))
            (expression,) = simplify_graph([expression.astype("float64")]).expressions
        return Quantity(expression, self._point_inputs, self.parameter_blocks)


class Quantity:
    """An array-valued function of the point."""

    def __init__(self, expression: Variable, inputs: list[Variable], blocks: list[Block]) -> None:
        self._expression, self._inputs, self._blocks = expression, inputs, blocks
        self._value_function = compile_graph(inputs, [expression])

    def evaluate(self, point: Floats) -> Floats:
        return np.asarray(self._value_function(*_split_vector(point, self._blocks))[0])

    @cached_property
    def _gradient_function(self) -> CompiledFunction:
        weights = self._expression.type()
        with disable_compiler():
            gradients = _build_weighted_gradients([self._expression], [weights], self._inputs)
        return compile_graph([*self._inputs, weights], [self._expression, *gradients])

    def select_element(self, index: tuple[int, ...], shape: tuple[int, ...]) -> DifferentiableFunction:
        """Return the value and gradient of the element at `index`. `shape` is that of the quantity."""
        weights = np.zeros(shape)
        weights[index] = 1.0

        @lru_cache(maxsize=_CACHED_POINT_COUNT)
        def differentiate_element(coordinates: bytes) -> tuple[float, Floats]:
            point = np.frombuffer(coordinates)
            try:
                values, *gradients = self._gradient_function(*_split_vector(point, self._blocks), weights)
            except _DOMAIN_ERRORS:
                return np.nan, point * np.nan
            return float(np.asarray(values)[index]), _join_arrays(gradients)

        return lambda point: differentiate_element(point.tobytes())


def _build_weighted_gradients(
    tensors: list[Variable], weights: list[Variable], inputs: list[Variable]
) -> list[Variable]:
    known_gradients = dict(zip(tensors, weights, strict=True))
    return pt.grad(None, inputs, known_grads=known_gradients, disconnected_inputs="ignore", return_disconnected="zero")
