"""What the formulas of graph text declare about one variable, and the node that it makes with a family and parents."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pplci.errors import ModelError, format_names
from pplci.io.graphs.formulas import FormulaStatement
from pplci.model.families import BINARY, BINOMIAL, NORMAL, Binomial, Censored
from pplci.model.family import Family
from pplci.model.level_families import Categorical, Ordinal
from pplci.model.mechanisms import Formula, Linear, Mechanism
from pplci.model.node import MEAN, SCALE, GroupTerm, Node
from pplci.model.terms import BindingData, Terms

_SCALE_NAMES = ("sigma", SCALE)


@dataclass(frozen=True)
class Equation:
    """A model keeps these among its `mechanisms`. Parents that no part of it reads are linear terms of the mean."""

    mechanism: Mechanism = Terms()  # noqa: RUF009 (immutable)
    """That of the main predictor."""
    parameter_terms: tuple[tuple[str, Terms], ...] = ()
    """For other parameters of the family, under the names that the user wrote."""
    group_terms: tuple[GroupTerm, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    """See `FormulaStatement.options`."""

    @classmethod
    def from_statements(cls, statements: Sequence[FormulaStatement]) -> Equation:
        """Several statements about one parameter are added, as in lavaan."""
        terms, group_terms, options = {MEAN: Terms()}, [], dict[str, Any]()
        for statement in statements:
            target = statement.parameter or MEAN
            terms[target] = terms.get(target, Terms()).add_terms(Terms.from_syntax(statement.fixed))
            options |= statement.options
            for syntax, columns, correlated in statement.groups:
                group_terms.append(GroupTerm(target, columns, Terms.from_syntax(syntax), correlated))
                if group_terms[-1].terms.offsets or not (syntax.terms or syntax.intercept):
                    raise ModelError(f"A group term of {statement.response!r} needs an effect, and takes no offset.")
        return cls(terms.pop(MEAN), tuple(terms.items()), tuple(dict.fromkeys(group_terms)), tuple(options.items()))

    @property
    def is_linear(self) -> bool:
        """Whether it declares no more than edges do."""
        terms = self.mechanism
        is_plain = isinstance(terms, Terms) and terms.is_sum_of_variables and terms.intercept
        return is_plain and self == Equation(terms)

    @property
    def all_terms(self) -> list[Terms]:
        main = [self.mechanism] if isinstance(self.mechanism, Terms) else []
        return [*main, *(terms for _, terms in self.parameter_terms), *(group.terms for group in self.group_terms)]

    @property
    def names(self) -> set[str]:
        """The variables that its terms read, or that index a vector parameter."""
        return {name for terms in self.all_terms for name in terms.names} | self.category_names

    @property
    def category_names(self) -> set[str]:
        """The variables that are wrapped in `C()`, or that index a vector parameter."""
        indices = self.mechanism._index_by_vector.values() if isinstance(self.mechanism, Formula) else ()
        factors = (factor for terms in self.all_terms for factor in terms.factors if factor.is_category)
        return {*indices, *(str(factor.variable) for factor in factors)}

    def hold_fixed(self, name: str) -> Equation:
        """Return the equation for rows in which `name` is constant."""
        return replace(
            self,
            mechanism=self.mechanism.hold_fixed(name) if isinstance(self.mechanism, Terms) else self.mechanism,
            parameter_terms=tuple((target, terms.hold_fixed(name)) for target, terms in self.parameter_terms),
            group_terms=tuple(replace(term, terms=term.terms.hold_fixed(name)) for term in self.group_terms),
        )

    def modify_family(self, name: str, family: Family) -> Family:
        """Return `family` with the trials or the censoring of the left side."""
        options = dict(self.options)
        if "trials" in options:
            declared = Binomial(options.pop("trials"))
            if family not in (NORMAL, BINARY, BINOMIAL, declared):
                raise ModelError(f"The formula gives {name!r} trials, so it is binomial, not {family}.")
            family = declared
        return Censored(family, **options) if options and family.uncensored is family else family

    def build_node(self, name: str, parents: tuple[str, ...], family: Family, intercept: bool) -> Node:
        """`intercept` is the model's option."""
        family = self.modify_family(name, family)
        mechanism = self._complete(parents, family).mechanism
        if isinstance(mechanism, Terms):
            # An ordinal node's intercept is its first cutpoint.
            mechanism = replace(mechanism, intercept=(mechanism.intercept and intercept) or isinstance(family, Ordinal))
            if mechanism.is_sum_of_variables and {*mechanism.names} == {*parents} and mechanism.intercept == intercept:
                mechanism = Linear(intercept)
        others: list[tuple[str, Mechanism]] = [
            (_resolve_target(name, family, target), terms) for target, terms in self.parameter_terms
        ]
        groups = [replace(term, target=_resolve_target(name, family, term.target)) for term in self.group_terms]
        if isinstance(family, Categorical):
            others += [(logit, mechanism) for logit in family.shape]
            groups += [replace(term, target=logit) for logit in family.shape for term in self.group_terms]
        return Node(name, parents, mechanism, family, tuple(others), tuple(groups))

    def _complete(self, parents: Iterable[str], family: Family) -> Equation:
        if not isinstance(self.mechanism, Terms):
            return self
        used = {*self.names, *family.parent_arguments.values()}
        return replace(self, mechanism=self.mechanism.add_variables(name for name in parents if name not in used))

    def bind(self, parents: Sequence[str], family: Family, data: BindingData) -> Equation:
        """Return the equation with a term for every parent, and with its knots and levels fixed."""
        mechanism = self._complete(parents, family).mechanism
        if isinstance(mechanism, Formula):
            for name in sorted(data.categories & mechanism._scalar_names):
                raise ModelError(f"{name!r} is a category, so it can only index a vector, as in effect[{name}].")
            mechanism = mechanism._bind_levels(data.levels)
        return Equation(
            mechanism.bind(data) if isinstance(mechanism, Terms) else mechanism,
            tuple((target, terms.bind(data)) for target, terms in self.parameter_terms),
            tuple(replace(term, terms=term.terms.bind(data)) for term in self.group_terms),
            self.options,
        )

    def format_statements(self, name: str) -> list[str]:
        """Return the formulas of graph text that declare the terms. The left sides leave out `options`."""
        by_target: dict[str, list[object]] = {target: [terms] for target, terms in self.parameter_terms}
        if isinstance(self.mechanism, Terms) and self.mechanism != Terms():
            by_target[MEAN] = [self.mechanism]
        for term in self.group_terms:
            by_target.setdefault(term.target, []).append(term)
        quoted = f"`{name}`"
        return [
            f"{quoted if target == MEAN else f'{target}({quoted})'} ~ {' + '.join(map(str, summands))}"
            for target, summands in by_target.items()
        ]

    def parameters(self, parents: Sequence[str]) -> Any:
        return self.mechanism.parameters(parents)

    def mean(self, parents: Mapping[str, Any], parameters: Mapping[str, Any]) -> Any:
        return self.mechanism.mean(parents, parameters)


def as_equation(mechanism: Mechanism | None) -> Equation:
    """Wrap an entry of a model's `mechanisms`. None is the linear default."""
    if mechanism is None:
        return Equation()
    return mechanism if isinstance(mechanism, Equation) else Equation(mechanism)


def _resolve_target(name: str, family: Family, target: str) -> str:
    has_shape = not isinstance(family, Ordinal | Categorical)
    if target == MEAN or (has_shape and target in family.shape):
        return target
    if family.additive and target in _SCALE_NAMES:
        return SCALE
    known = [*_SCALE_NAMES[: family.additive], *(family.shape if has_shape else ())]
    raise ModelError(
        f"{target}({name}) is not a parameter of the family {family}, which has {format_names(known) or 'no other'}. "
        "A left side cannot transform a variable: transform its column, or declare a family such as 'lognormal'."
    )


def find_measurement_errors(statements: Iterable[FormulaStatement]) -> dict[str, str | float]:
    """Return, for each `me(x, se)`, the column or the number that is the standard error of `x`."""
    lists = (terms for each in statements for terms in (each.fixed, *(group.terms for group in each.groups)))
    errors: dict[str, Any] = {}
    for factor in (factor for terms in lists for term in terms.terms for factor in term):
        match factor:
            case ast.Call(ast.Name("me"), [ast.Name(name), ast.Name(error) | ast.Constant(error)], []):
                errors[name] = error
            case ast.Call(ast.Name("me")):
                raise ModelError("me() takes a variable and its standard error, as in me(x, x_se) or me(x, 0.3).")
    return errors
