"""An interpreter that runs any PyTensor computation graph as NumPy calls.

PyTensor's compiled backends take many seconds to start, and its Python linker spends most of a small call on checks,
which made profiles 1.4 to 1.9 times slower. The graphs here are short and operate on whole arrays.
Common operations become direct NumPy calls, and PyTensor's Python code runs the others.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Constant, Op, Variable, ancestors, graph_inputs, rewrite_graph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MissingInputError
from pytensor.link.c.op import COp
from pytensor.scan.op import Scan
from pytensor.tensor import TensorConstant, TensorType
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.xtensor.type import XTensorType
from scipy import special

from pplci.arrays import Floats, Ints

type CompiledFunction = Callable[..., list[Any]]
"""From a value for each input of a graph to the values of its outputs."""

type _Operation = Callable[..., Any]
"""From a node's operands to its result, or to a list if it has several."""

_UNSET = object()
_MAX_PYTHON_SCAN_OPERATIONS = 150_000
_MAX_MERGED_CONSTANT_SIZE = 100
"""Larger constants are not compared, which would take a pass over the data."""


def disable_compiler() -> AbstractContextManager[None]:
    """A context in which PyTensor evaluates constants without starting a compiler, and in double precision.

    It also records no Python stack for each variable that it creates.
    """
    return pytensor.config.change_flags(cxx="", floatX="float64", traceback__limit=0)


def compile_graph(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Program:
    """Like `pytensor.function`, without a compiler. Arguments are not checked, and results may alias them.

    Shared variables are read at each call. Only the selected branch of an `ifelse` is evaluated.
    """
    return Program(inputs, outputs)


def lower_dimensions(expressions: list[Variable]) -> list[Variable]:
    """Variables with named dimensions, from `pymc.dims`, become plain tensors."""
    tensors = [pt.as_tensor(expression, allow_xtensor_conversion=True) for expression in expressions]
    has_dimensions = any(isinstance(variable.type, XTensorType) for variable in ancestors(tensors))
    return rewrite_graph(tensors, include=("lower_xtensor",)) if has_dimensions else tensors


class _Step(NamedTuple):
    """One node. `operands` selects from the list of every variable's value, and `results` are indices in it."""

    operation: _Operation
    operands: Callable[[list[Any]], Sequence[Any]]
    results: list[int]
    expired: list[int]
    """The arrays that no later step reads. Releasing them lets the next results reuse memory that is in the cache."""


class _Branch(NamedTuple):
    """The steps that compute some variables, in order, and the indices of their values."""

    steps: list[_Step | _Conditional]
    results: list[int]


class _Conditional(NamedTuple):
    """One `ifelse`."""

    condition: int
    if_true: _Branch
    if_false: _Branch
    results: list[int]


class Program:
    """A `CompiledFunction`."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        roots = [root for root in graph_inputs(outputs, blockers=inputs) if root not in inputs]
        self._shared = [root for root in roots if isinstance(root, SharedVariable)]
        if missing := [root for root in roots if not isinstance(root, SharedVariable | Constant)]:
            raise MissingInputError(f"The graph needs inputs that are not listed: {missing}")
        self._dtypes = [_get_dtype(variable) for variable in inputs]
        self._indices = {variable: index for index, variable in enumerate([*inputs, *self._shared])}
        self._argument_count = len(inputs) + len(self._shared)
        self._initial: list[Any] = []
        self._steps: dict[Apply, _Step | _Conditional] = {}
        # Equal constants, and equal operations on the same operands, share their values' indices.
        known: dict[Hashable, Sequence[Variable]] = {}
        for constant in (root for root in roots if isinstance(root, Constant)):
            is_small = isinstance(constant, TensorConstant) and constant.data.size <= _MAX_MERGED_CONSTANT_SIZE
            self._assign_indices(
                [constant], known.setdefault(constant.signature() if is_small else constant, [constant])
            )
        for node in toposort(outputs, blockers=inputs):
            first = known.setdefault((node.op, *self._get_indices(node.inputs)), node.outputs)
            self._assign_indices(node.outputs, first)
            if first is node.outputs:
                self._steps[node] = self._build_step(node)
        self._main = self._build_branch(outputs)
        if not any(isinstance(node.op, IfElse) for node in self._steps):
            self._mark_expired_values()

    def _assign_indices(self, variables: Sequence[Variable], equivalents: Sequence[Variable]) -> None:
        for variable, equivalent in zip(variables, equivalents, strict=True):
            if variable is equivalent:
                self._indices[variable] = self._argument_count + len(self._initial)
                self._initial.append(variable.data if isinstance(variable, Constant) else _UNSET)
            else:
                self._indices[variable] = self._indices[equivalent]

    def _mark_expired_values(self) -> None:
        last_readers = {
            self._indices[variable]: step
            for node, step in self._steps.items()
            for variable in node.inputs
            if variable.owner and getattr(variable, "ndim", 0)
        }
        for index, step in last_readers.items():
            if isinstance(step, _Step) and index not in self._main.results:
                step.expired.append(index)

    def _get_indices(self, variables: Sequence[Variable]) -> list[int]:
        return [self._indices[variable] for variable in variables]

    def _build_step(self, node: Apply) -> _Step | _Conditional:
        results = self._get_indices(node.outputs)
        if not isinstance(node.op, IfElse):
            return _Step(_translate_node(node), _build_getter(self._get_indices(node.inputs)), results, [])
        condition, *alternatives = node.inputs
        if_true, if_false = alternatives[: len(results)], alternatives[len(results) :]
        return _Conditional(
            self._indices[condition], self._build_branch(if_true), self._build_branch(if_false), results
        )

    def _build_branch(self, variables: Sequence[Variable]) -> _Branch:
        """Collect the steps that `variables` always need. The alternatives of an `ifelse` are evaluated lazily."""
        needed, steps = set(self._get_indices(variables)), []
        for node, step in reversed(self._steps.items()):
            if not needed.isdisjoint(step.results):
                steps.append(step)
                needed.update(self._get_indices(node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs))
        return _Branch(steps[::-1], self._get_indices(variables))

    def select_rows(self, rows: slice | Ints, row_count: int) -> Program:
        """Return the program on `rows` of each constant axis of length `row_count`. Only a row-wise one stays right."""
        selected, selected_count = copy.copy(self), len(np.broadcast_to(0, row_count)[rows])

        def select(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            if row_count in value.shape:
                return value[*(rows if length == row_count else slice(None) for length in value.shape)]
            is_length = value.size == 1 and value.dtype.kind == "i" and value.item() == row_count
            return np.full_like(value, selected_count) if is_length else value

        selected._initial = list(map(select, self._initial))
        return selected

    def __call__(self, *arguments: Any) -> list[Any]:
        values = [*map(_convert_value, arguments, self._dtypes, strict=True)]
        values += [variable.get_value(borrow=True) for variable in self._shared]
        values += self._initial
        with np.errstate(all="ignore"):
            _run_steps(self._main.steps, values)
        return [values[index] for index in self._main.results]


def _run_steps(steps: Iterable[_Step | _Conditional], values: list[Any]) -> None:
    for step in steps:
        if type(step) is _Step:
            operation, operands, targets, expired = step
            results = operation(*operands(values))
            for index in expired:
                values[index] = None
            if len(targets) == 1:
                values[targets[0]] = results
                continue
        else:
            assert isinstance(step, _Conditional)
            branch = step.if_true if values[step.condition] else step.if_false
            _run_steps((inner for inner in branch.steps if values[inner.results[0]] is _UNSET), values)
            results = [values[index] for index in branch.results]
        for index, result in zip(step.results, results, strict=True):
            values[index] = result


def _build_getter(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Gathers a node's operands faster than a loop, which would cost as much as a small operation."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _get_dtype(variable: Variable) -> np.dtype | None:
    """None for what is not an array, such as a slice or a random generator."""
    return np.dtype(variable.dtype) if isinstance(variable.type, TensorType) else None


def _convert_value(value: Any, dtype: np.dtype | None) -> Any:
    return value if dtype is None else np.asarray(value, dtype)


def _translate_node(node: Apply) -> _Operation:
    op = node.op
    if isinstance(op, Elemwise) and (function := _find_ufunc(node)):
        return function
    if isinstance(op, Sum):
        if node.inputs[0].dtype == "float64" and node.inputs[0].ndim == 2 and op.axis in ((0,), (1,)):
            return _sum_rows if op.axis == (0,) else _sum_columns
        return functools.partial(np.add.reduce, axis=op.axis, dtype=node.outputs[0].dtype)
    if isinstance(op, All):
        return functools.partial(np.logical_and.reduce, axis=op.axis)
    if isinstance(op, MakeVector):
        return lambda *elements: np.array(elements, op.dtype)
    if isinstance(op, DimShuffle) and [*op.shuffle] == sorted(op.shuffle):
        index = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return (lambda value: value.squeeze(tuple(op.drop))[index]) if op.drop else lambda value: value[index]
    if isinstance(op, OpFromGraph):
        # PyTensor freezes inner graphs, and a frozen one cannot be cloned.
        inner = op.fgraph.unfreeze()
        run: CompiledFunction = compile_graph(inner.inputs, inner.outputs)
    else:
        run = _wrap_perform(node)
    return run if len(node.outputs) > 1 else lambda *operands: run(*operands)[0]


# NumPy's reduction of a matrix with a short last axis is ten times slower than a matrix product.
def _sum_rows(matrix: Floats) -> Floats:
    return np.ones(len(matrix)) @ matrix


def _sum_columns(matrix: Floats) -> Floats:
    return matrix @ np.ones(matrix.shape[1])


def _broadcast_second(like: Any, value: Any) -> Any:
    return value if like.shape == value.shape else np.full(np.broadcast(like, value).shape, value)


# For these, PyTensor names a slow function, or none, and would then loop over the elements in Python.
_ELEMENTWISE: dict[str, _Operation] = {
    "Second": _broadcast_second,
    "Sigmoid": lambda value: 1 / (1 + np.exp(-value)),
    "Softplus": lambda value: np.maximum(value, 0.0) + np.log1p(np.exp(-np.abs(value))),
    "TriGamma": lambda value: special.zeta(2, value),
    "Identity": lambda value: value,
}


# NumPy's general power is ten times slower than a division.
_POWERS: dict[float, _Operation] = {
    -1: lambda base, _: 1 / base,
    2: lambda base, _: base * base,
    -2: lambda base, _: 1 / (base * base),
    -3: lambda base, _: 1 / (base * base * base),
}


def _find_power(exponent: Variable) -> _Operation | None:
    return _POWERS.get(exponent.data.item()) if isinstance(exponent, Constant) and exponent.data.size == 1 else None


def _find_ufunc(node: Apply) -> _Operation | None:
    """NumPy's or SciPy's function for an elementwise node, if there is one that gives the same result."""
    scalar_op, dtype = node.op.scalar_op, node.outputs[0].dtype
    name = type(scalar_op).__name__
    if name == "Pow" and node.inputs[0].dtype == dtype == "float64" and (power := _find_power(node.inputs[1])):
        return power
    if name == "Cast":
        return lambda value: value.astype(dtype)
    # NumPy would choose another type, such as half precision for the logarithm of a narrow integer.
    if dtype != "bool" and not any(variable.dtype == dtype for variable in node.inputs):
        return None
    if name in _ELEMENTWISE or not getattr(scalar_op, "nfunc_spec", None):
        return _ELEMENTWISE.get(name)
    path, arity, _ = scalar_op.nfunc_spec
    function = getattr(special if path.startswith("scipy.special") else np, path.rpartition(".")[2], None)
    if function is None or len(node.inputs) == arity:
        return function
    if node.inputs[0].dtype == dtype:
        return lambda *operands: functools.reduce(function, operands)
    # Start a long sum or product in its final type: in their own, two booleans would add up to True.
    return lambda first, *others: functools.reduce(function, others, first.astype(dtype))


def _wrap_perform(node: Apply) -> CompiledFunction:
    """PyTensor's own Python code for one node. It takes arrays, where NumPy's functions may have given scalars."""
    op, dtypes = node.op, [_get_dtype(variable) for variable in node.inputs]
    core = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(core, HasInnerGraph) or type(core).make_thunk not in (Op.make_thunk, COp.make_thunk):
        return _wrap_function(node, dtypes)
    with disable_compiler():
        op.prepare_node(node, None, None, "py")

    def perform_op(*operands: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, [*map(_convert_value, operands, dtypes, strict=True)], storage)
        return [output[0] for output in storage]

    return perform_op


def _wrap_function(node: Apply, dtypes: list[np.dtype | None]) -> CompiledFunction:
    """For a node that only runs inside a function of PyTensor's, such as a `scan`.

    A scan is compiled with numba once Python has run it for about as long as that takes.
    """
    inputs = [variable.type() for variable in node.inputs]
    with disable_compiler():
        outputs = node.clone_with_new_inputs(inputs).outputs
    operation_count, is_scan = 0, isinstance(node.op, Scan)

    @functools.cache
    def compile_function(mode: str) -> Any:
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    def call_function(*operands: Any) -> list[Any]:
        nonlocal operation_count
        if is_scan:
            operation_count += int(operands[0]) * len(node.op.fgraph.apply_nodes)
        mode = "NUMBA" if operation_count > _MAX_PYTHON_SCAN_OPERATIONS else "FAST_COMPILE"
        with disable_compiler():  # Some inner graphs are compiled at their first call.
            return compile_function(mode)(*map(_convert_value, operands, dtypes, strict=True))

    return call_function
