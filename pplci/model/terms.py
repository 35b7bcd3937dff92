"""The right side of a formula as a mechanism: products of factors, each with its own coefficients, and offsets."""

import ast
import copy
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.errors import ModelError, format_names, suggest_name
from pplci.io.graphs.formulas import TermList
from pplci.io.tables.categorical import format_level
from pplci.model.bases import BASES
from pplci.model.links import Tensor, build_indicator
from pplci.model.mechanisms import FUNCTIONS, Formula, get_weight_name
from pplci.model.parameters import Parameter

MAX_COEFFICIENT_COUNT = 1_000
_CATEGORY = "C"
_IDENTITY_FUNCTIONS = ("I", "me")
_FUNCTION_NAMES = (*BASES, _CATEGORY, *_IDENTITY_FUNCTIONS, "offset", *FUNCTIONS)

type Levels = Mapping[str, float]
"""By label, the number that stands for it in the column."""


class BindingData(NamedTuple):
    """What the terms are bound to."""

    columns: Mapping[str, Floats]
    """By variable, `(row,)`. Empty for a simulation."""
    levels: Mapping[str, Levels]
    """Those of each variable that has finitely many."""
    categories: frozenset[str]
    """The variables that are categories even without `C()`."""


def quote_name(name: str) -> str:
    """Return `name` as a formula writes it."""
    return name if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name}`"


@dataclass(frozen=True)
class Factor:
    """An arithmetic `operand` of the parents, to which `function` may apply a basis or a category's indicators."""

    operand: Formula
    function: str = ""
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    """Once it is bound, everything that `build_columns` needs."""

    @classmethod
    def from_name(cls, name: str) -> Factor:
        return cls(Formula(quote_name(name)))

    @classmethod
    def from_syntax(cls, expression: ast.expr) -> Factor:
        match expression:
            case ast.Call(ast.Name(function), [operand, *_]) if function in _IDENTITY_FUNCTIONS:
                return cls(_convert_arithmetic(operand))
            case ast.Call(ast.Name(function), [operand, *arguments], keywords) if function in (*BASES, _CATEGORY):
                options = tuple((str(keyword.arg), _convert_literal(keyword.value)) for keyword in keywords)
                factor = cls(_convert_arithmetic(operand), function, tuple(map(_convert_literal, arguments)), options)
                if function == _CATEGORY and (factor.variable is None or arguments or {*dict(options)} - {"reference"}):
                    raise ModelError("C() takes a variable's name, and optionally reference='label'.")
                return factor
            case ast.Call(ast.Name(function)) if function not in FUNCTIONS:
                raise ModelError(f"A formula has no function {function!r}. {suggest_name(function, _FUNCTION_NAMES)}")
        return cls(_convert_arithmetic(expression))

    @property
    def variable(self) -> str | None:
        """The operand, if it is only a name."""
        names = self.operand.names
        return names[0] if len(names) == 1 and self.operand.text == quote_name(names[0]) else None

    @property
    def is_category(self) -> bool:
        return self.function == _CATEGORY

    def bind(self, data: BindingData) -> Factor:
        options, variable = dict(self.options), self.variable
        if variable is not None and (self.is_category or (not self.function and variable in data.categories)):
            return self._bind_category(variable, data.levels, options.get("reference"))
        if categories := data.categories.intersection(self.operand.names):
            raise ModelError(f"The term {self} needs numbers, but {format_names(sorted(categories))} is a category.")
        values = None
        if data.columns:
            with np.errstate(all="ignore"):
                values = self.operand.mean(data.columns, {})
            if not np.isfinite(values).all():
                raise ModelError(f"The term {self.operand.text} is missing or infinite in some rows.")
        if not self.function:
            return self
        try:
            options = BASES[self.function].bind(values, *self.arguments, **options)
        except (TypeError, ValueError) as error:
            reason = re.sub(r"_bind\w+", self.function, str(error))
            raise ModelError(f"Cannot use the term {self}: {reason}.") from error
        return Factor(self.operand, self.function, (), tuple(options.items()))

    def _bind_category(self, variable: str, levels: Mapping[str, Levels], reference: object) -> Factor:
        if variable not in levels:
            raise ModelError(f"{self} needs the levels of {variable!r}. Declare it binary, ordinal or categorical.")
        labels = list(levels[variable])
        reference = labels[0] if reference is None else format_level(reference)
        if reference not in labels:
            raise ModelError(f"{variable!r} has no level {reference!r}. {suggest_name(reference, labels)}")
        ordered = tuple(sorted(levels[variable].items(), key=lambda level: level[0] != reference))
        return Factor(self.operand, _CATEGORY, (), (("reference", reference), ("levels", ordered)))

    def build_columns(self, inputs: Mapping[str, Tensor], keep_reference: bool) -> dict[str, Tensor]:
        """Return the columns by label. A category's first level has one only with `keep_reference`."""
        values, label = self.operand.mean(inputs, {}), self.variable or self.operand.text
        if self.is_category:
            levels = dict(self.options)["levels"][not keep_reference :]
            return {f"{label}[{level}]": build_indicator(values, value) for level, value in levels}
        if not self.function:
            return {label: values}
        columns, label = BASES[self.function].build(values, **dict(self.options)), f"{self.function}({label})"
        if len(columns) == 1:
            return {label: columns[0]}
        return {f"{label}[{index}]": column for index, column in enumerate(columns, start=1)}

    def __str__(self) -> str:
        """As a formula writes it, with the options that it is bound to."""
        if not self.function:
            return self.operand.text if self.variable else f"I({self.operand.text})"
        options = (f"{key}={_format_literal(value)}" for key, value in self.options if key != "levels")
        return f"{self.function}({', '.join([self.operand.text, *map(_format_literal, self.arguments), *options])})"


def _convert_arithmetic(expression: ast.expr) -> Formula:
    expression = copy.deepcopy(expression)
    for node in ast.walk(expression):
        if isinstance(node, ast.Name):
            node.id = quote_name(node.id)
    formula = Formula(ast.unparse(expression))
    if not formula.names:
        raise ModelError(f"The term {formula.text} names no variable.")
    return formula


def _convert_literal(expression: ast.expr) -> Any:
    match expression:
        case ast.Constant(str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(elements) | ast.Tuple(elements):
            return tuple(map(_convert_literal, elements))
    raise ModelError(f"An option in a formula is a number, a string or a list, not {ast.unparse(expression)}.")


def _format_literal(value: object) -> str:
    return repr(list(value) if isinstance(value, tuple) else value)


@dataclass(frozen=True)
class Terms:
    """A mechanism that is linear in its parameters. It must be bound before it has parameters or columns."""

    terms: tuple[tuple[Factor, ...], ...] = ()
    intercept: bool = True
    offsets: tuple[Factor, ...] = ()

    @classmethod
    def from_syntax(cls, syntax: TermList) -> Terms:
        terms, offsets = [], []
        for term in syntax.terms:
            match term:
                case [ast.Call(ast.Name("offset"), [operand], [])]:
                    offsets.append(Factor(_convert_arithmetic(operand)))
                case _:
                    terms.append(tuple(map(Factor.from_syntax, term)))
        return cls(tuple(terms), syntax.intercept, tuple(offsets))

    def add_terms(self, other: Terms) -> Terms:
        terms, offsets = dict.fromkeys(self.terms + other.terms), dict.fromkeys(self.offsets + other.offsets)
        return Terms(tuple(terms), self.intercept and other.intercept, tuple(offsets))

    def add_variables(self, names: Iterable[str]) -> Terms:
        return self.add_terms(Terms(tuple((Factor.from_name(name),) for name in names)))

    def hold_fixed(self, name: str) -> Terms:
        """Return the terms for rows in which `name` is constant. The coefficients absorb its own factors."""
        terms = [tuple(factor for factor in term if factor.operand.names != (name,)) for term in self.terms]
        return replace(self, terms=tuple(dict.fromkeys(filter(None, terms))), intercept=self.intercept or () in terms)

    @property
    def factors(self) -> list[Factor]:
        return [*itertools.chain(*self.terms), *self.offsets]

    @property
    def names(self) -> tuple[str, ...]:
        """The variables that it reads."""
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.operand.names))

    @property
    def is_sum_of_variables(self) -> bool:
        is_plain = all(len(term) == 1 and term[0].variable and not term[0].function for term in self.terms)
        return is_plain and not self.offsets

    def bind(self, data: BindingData) -> Terms:
        """Return the terms with their knots and levels fixed."""
        terms = tuple(dict.fromkeys(tuple(factor.bind(data) for factor in term) for term in self.terms))
        if any(offset.bind(data).is_category for offset in self.offsets):
            raise ModelError(f"An offset in {self} is a category.")
        bound = replace(self, terms=terms)
        zeros = dict.fromkeys(self.names, np.zeros(1))
        with np.errstate(all="ignore"):
            count = sum(math.prod(len(factor.build_columns(zeros, True)) for factor in term) for term in terms)
        if count > MAX_COEFFICIENT_COUNT:
            raise ModelError(f"A formula may have {MAX_COEFFICIENT_COUNT:,} coefficients, but {self} has {count:,}.")
        return bound

    def build_columns(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each coefficient's column by its label. That of "intercept" is 1.0."""
        return dict(self._iterate_columns(inputs))

    def _iterate_columns(self, inputs: Mapping[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        """As in R, a category keeps its reference level in a term whose other factors are not a term themselves."""
        spanned = {frozenset(term) for term in self.terms}
        if self.intercept:
            spanned.add(frozenset())
            yield "intercept", 1.0
        for term in self.terms:
            by_factor = []
            for factor in term:
                margin = frozenset(term) - {factor}
                by_factor.append(factor.build_columns(inputs, keep_reference=margin not in spanned).items())
                if factor.is_category:
                    spanned.add(margin)
            for combination in itertools.product(*by_factor):
                labels, (first, *others) = zip(*combination, strict=True)
                yield get_weight_name(":".join(labels)), math.prod(others, start=first)

    @cached_property
    def coefficient_names(self) -> tuple[str, ...]:
        with np.errstate(all="ignore"):
            names = [name for name, _ in self._iterate_columns(dict.fromkeys(self.names, np.zeros(1)))]
        if len(set(names)) < len(names):
            raise ModelError(f"The formula {self} applies one function to one variable twice.")
        return tuple(names)

    def build_offset(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return sum((offset.operand.mean(inputs, {}) for offset in self.offsets), 0.0)

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        return dict.fromkeys(self.coefficient_names, Parameter(0.0))

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        products = (parameters[name] * column for name, column in self.build_columns(parents).items())
        return sum(products, self.build_offset(parents))

    def __str__(self) -> str:
        terms = [":".join(map(str, term)) for term in self.terms]
        offsets = [f"offset({offset.operand.text})" for offset in self.offsets]
        return " + ".join(["1" if self.intercept else "0", *terms, *offsets])

    def __repr__(self) -> str:
        return f"Terms({str(self)!r})"
