"""Mechanisms: how a node's predictor is computed from its parents."""

import ast
import copy
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pplci.errors import ModelError, format_names, suggest_name
from pplci.io.graphs.formulas import MAX_FORMULA_LENGTH
from pplci.model.links import Tensor, build_indicator, get_namespace
from pplci.model.parameters import Parameter, convert_parameters
from pplci.names import clean_name

# A formula may come from a file. This limit and `MAX_FORMULA_LENGTH` keep it within those of Python's parser and stack.
MAX_FORMULA_DEPTH = 100
_MAX_LITERAL = 1e300
"""A literal such as 1e999 parses as infinity."""
_NAME_PATTERN = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*)\b(?!\s*\()")
"""A name in backticks, or an identifier that is not called as a function."""
FUNCTIONS = ("exp", "log", "log1p", "sqrt", "tanh", "sin", "cos", "sigmoid", "softplus")
_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: lambda value: value,
}
_COMPARISONS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}


@runtime_checkable
class Mechanism(Protocol):
    """How a variable's mean follows from its parents. Any hashable object with these two methods is one.

    `Formula` and `Function` cover most needs. Write a class when the parameters depend on the parents.

    Examples
    --------
    >>> class SumOfSquares:
    ...     def parameters(self, parents):
    ...         return {f"gain_{name}": pplci.Parameter(0.5) for name in parents}
    ...
    ...     def mean(self, parents, parameters):
    ...         return sum(parameters[f"gain_{name}"] * value**2 for name, value in parents.items())
    >>> isinstance(SumOfSquares(), pplci.Mechanism)
    True
    >>> pplci.Model("speed -> drag", mechanisms={"drag": SumOfSquares()}).linear
    False
    """

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        """Declare the unknown parameters.

        Parameters
        ----------
        parents
            The names of the variable's parents.

        Returns
        -------
        Mapping[str, Parameter]
            Each parameter, by its name.
        """

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        """Build the mean as a PyTensor expression that works row by row.

        Parameters
        ----------
        parents
            The values of each parent, by its name.
        parameters
            The value of each parameter, by its name.

        Returns
        -------
        Tensor
            The mean. For a binary variable it is the log odds, and for a count the log of the rate.
        """

    def __hash__(self) -> int:
        """Compiled functions are cached by mechanism. The default hash of an object suffices."""


def get_weight_name(parent: str) -> str:
    """Return the name of the coefficient of `parent` in a linear mechanism."""
    return f"weight[{parent}]"


@dataclass(frozen=True)
class Linear:
    """The default mechanism: a weighted sum of the parents."""

    intercept: bool = True

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        weights = [get_weight_name(parent) for parent in parents]
        names = ["intercept", *weights] if self.intercept else weights
        return dict.fromkeys(names, Parameter(0.0))

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        terms = (parameters[get_weight_name(name)] * value for name, value in parents.items())
        return sum(terms, parameters["intercept"] if self.intercept else 0.0)

    def build_columns(self, parents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each coefficient's column by its name."""
        columns = {get_weight_name(name): value for name, value in parents.items()}
        return {"intercept": 1.0, **columns} if self.intercept else columns


class Function:
    """A mechanism from a Python function that builds a PyTensor expression.

    Parameters
    ----------
    function
        It is called as `function(parents, **parameters)`, where `parents` maps names to values, and returns the mean.
    **parameters
        Each keyword declares a parameter, by a `Parameter` or by its initial value. A list of those declares a vector,
        whose elements are reported as `name[0]`, `name[1]` and so on.

    Examples
    --------
    >>> def saturating(parents, top, half):
    ...     return top * parents["dose"] / (half + parents["dose"])
    >>> mechanism = pplci.Function(saturating, top=5, half=pplci.Parameter(2, lower=0))
    >>> model = pplci.Model("dose -> response", mechanisms={"response": mechanism})
    >>> mechanism.mean({"dose": 2.0}, {"top": 6.0, "half": 1.0})
    4.0
    """

    def __init__(
        self, function: Callable[..., Tensor], /, **parameters: Parameter | float | Sequence[Parameter | float]
    ) -> None:
        self._function = function
        self._element_names: dict[str, list[str]] = {}
        scalars: dict[str, Any] = {}
        for name, value in parameters.items():
            if isinstance(value, Sequence | np.ndarray):
                self._element_names[name] = [f"{name}[{index}]" for index in range(len(value))]
                scalars |= zip(self._element_names[name], value, strict=True)
            else:
                scalars[name] = value
        self._parameters = convert_parameters(scalars)

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        """Return the declared parameters, whatever the parents. See `Mechanism.parameters`."""
        return self._parameters

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        """Call the function. See `Mechanism.mean`."""
        arguments = dict(parameters)
        for name, element_names in self._element_names.items():
            elements = [arguments.pop(element) for element in element_names]
            arguments[name] = get_namespace(*elements).stack(elements)
        return self._function(parents, **arguments)


class Formula:
    """A mechanism written as arithmetic, such as `"base + top * dose / (half + dose)"`.

    Parameters
    ----------
    text
        Names, numbers, `+ - * / ^`, comparisons, and the functions `exp`, `log`, `log1p`, `sqrt`, `tanh`, `sin`, `cos`,
        `sigmoid` and `softplus`. It must use all the variable's parents, and every other name is a parameter.
        `base[dept]` is a vector parameter with one element for each level of the parent `dept`.
        Put backticks around a name that is not a plain word, as in `` `IL-6` ``.
    **parameters
        A `Parameter`, or an initial value, for any of the parameters. The rest start at 1, without bounds.

    Attributes
    ----------
    text
        As it was given.
    names
        The parents and parameters, in the order in which they first appear.

    Raises
    ------
    ModelError
        If the text holds anything else, or a keyword is not in it.

    Examples
    --------
    >>> saturating = pplci.Formula("top * dose / (half + dose)", half=pplci.Parameter(2, lower=0))
    >>> list(saturating.parameters(["dose"]))
    ['top', 'half']
    >>> model = pplci.Model("dose -> response", mechanisms={"response": saturating})
    """

    def __init__(self, text: str, /, **parameters: Parameter | float) -> None:
        self.text = text
        self._declared = convert_parameters(parameters)
        self._name_by_placeholder: dict[str, str] = {}
        self._index_by_vector: dict[str, str] = {}
        self._scalar_names: set[str] = set()
        self._levels: Mapping[str, Mapping[str, float]] = {}
        if len(text) > MAX_FORMULA_LENGTH:
            raise ModelError(f"A formula may have {MAX_FORMULA_LENGTH:,} characters, but this one has {len(text):,}.")
        try:
            # The syntax tree is only traversed. It is never compiled or executed.
            source = _NAME_PATTERN.sub(self._add_placeholder, " ".join(text.split()))
            self._tree = ast.parse(source.replace("^", "**").strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ModelError(f"The formula {text!r} is not arithmetic: {error}.") from error
        self._validate_tree(self._tree, 0)
        self.names = tuple(dict.fromkeys(self._name_by_placeholder.values()))
        for name in self._scalar_names.intersection(self._index_by_vector):
            raise ModelError(f"In the formula {text!r}, the vector {name!r} needs an index wherever it occurs.")
        for name in self._declared:
            if name not in self.names:
                raise ModelError(f"The formula {text!r} has no parameter {name!r}. {suggest_name(name, self.names)}")

    def _add_placeholder(self, match: re.Match[str]) -> str:
        """Replace a name with a Python identifier, so that `lambda` and `IL-6` parse too."""
        placeholder = f"name{len(self._name_by_placeholder)}"
        self._name_by_placeholder[placeholder] = clean_name(match.group(1) or match.group(2))
        return f" {placeholder} "

    def _validate_tree(self, node: ast.AST, depth: int) -> None:
        """Raise `ModelError` unless the subtree at `node` is arithmetic."""
        operands: list[ast.expr]
        match node:
            case ast.Constant(int() | float() as value) if abs(value) < _MAX_LITERAL:
                operands = []
            case ast.Name(name) if name in self._name_by_placeholder:
                self._scalar_names.add(self._name_by_placeholder[name])
                operands = []
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                operands = [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                operands = [operand]
            case ast.Subscript(ast.Name(vector), ast.Name(index)) if {vector, index} <= {*self._name_by_placeholder}:
                vector, index = self._name_by_placeholder[vector], self._name_by_placeholder[index]
                is_only_indexed = self._index_by_vector.setdefault(vector, index) == index
                if not is_only_indexed or vector == index:
                    raise ModelError(f"In the formula {self.text!r}, {vector!r} may be indexed by one variable only.")
                operands = []
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                operands = [left, right]
            case ast.Call(ast.Name(name), [operand], []) if name in FUNCTIONS:
                operands = [operand]
            case _:
                raise ModelError(
                    f"The formula {self.text!r} may hold only names, numbers, + - * / ^ and {format_names(FUNCTIONS)}."
                )
        if depth > MAX_FORMULA_DEPTH:
            raise ModelError(f"A formula may nest {MAX_FORMULA_DEPTH} operations at most.")
        for operand in operands:
            self._validate_tree(operand, depth + 1)

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        """Return every name that is not a parent. See `Mechanism.parameters`."""
        return {
            element: self._declared.get(name, Parameter())
            for name in self.names
            if name not in parents
            for element in (self._get_elements(name) if name in self._index_by_vector else [name])
        }

    def _get_elements(self, vector: str) -> dict[str, float]:
        """By the name of each element of `vector`, the value of the index that selects it."""
        levels = self._levels.get(self._index_by_vector[vector], {})
        return {f"{vector}[{label}]": value for label, value in levels.items()}

    def _bind_levels(self, levels: Mapping[str, Mapping[str, float]]) -> Formula:
        """Return the formula whose vectors have an element for each of `levels`, by variable and label."""
        for vector, index in self._index_by_vector.items():
            if index not in levels:
                raise ModelError(f"{vector}[{index}] needs {index!r} to be a binary, ordinal or categorical parent.")
        bound = copy.copy(self)
        bound._levels = {index: levels[index] for index in self._index_by_vector.values()}
        return bound

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        """Build the formula as a PyTensor expression. See `Mechanism.mean`."""
        return self._build_expression(self._tree, {**parameters, **parents})

    def _build_expression(self, node: ast.expr, values: Mapping[str, Tensor]) -> Tensor:
        match node:
            case ast.Constant(int() | float() as number):
                xp = get_namespace(*values.values())
                return xp.constant(number, dtype="float64") if hasattr(xp, "constant") else np.float64(number)
            case ast.Subscript(ast.Name(vector), index):
                codes = self._build_expression(index, values)
                elements = self._get_elements(self._name_by_placeholder[vector]).items()
                return sum(values[element] * build_indicator(codes, value) for element, value in elements)
            case ast.Compare(left, [comparison], [right]):
                operands = self._build_expression(left, values), self._build_expression(right, values)
                return np.float64(1) * _COMPARISONS[type(comparison)](*operands)
            case ast.Name(placeholder):
                return values[self._name_by_placeholder[placeholder]]
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self._build_expression(left, values), self._build_expression(right, values))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self._build_expression(operand, values))
            case ast.Call(ast.Name(function), [argument]):
                value = self._build_expression(argument, values)
                return getattr(get_namespace(value), function)(value)
        raise AssertionError("_validate_tree rejects every other node.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula):
            return False
        return (self.text, self._declared, self._levels) == (other.text, other._declared, other._levels)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"
