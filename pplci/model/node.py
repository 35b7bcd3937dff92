"""One variable of a DAG: a family, and the predictors that compute the family's parameters from the parents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.errors import ModelError
from pplci.model.families import BINARY, LOWER_BOUND, NEGATIVE_BINOMIAL, POISSON, UPPER_BOUND
from pplci.model.family import Arguments, Family
from pplci.model.links import Link, Support, Tensor
from pplci.model.mechanisms import Formula, Linear, Mechanism
from pplci.model.parameters import Parameter
from pplci.model.terms import Terms, quote_name

_TEST_POINT_COUNT = 64
_RELATIVE_STEP = 1e-5
"""A central difference with this step keeps about ten digits."""
_SPAN_TOLERANCE = 1e-7
"""A constant that is this close to the span of a Jacobian lies in it, up to the error of the central differences."""


MEAN, SCALE = "mean", "scale"
"""The targets of the main predictor, and of one for the scale of additive noise. Others are keys of `Family.shape`."""


def _get_prefix(target: str) -> str:
    return "" if target == MEAN else f"{target}."


class Predictor(NamedTuple):
    """The mechanism of one parameter of a node's family. Its methods take NumPy arrays too, if `is_regression`."""

    target: str
    link: Link
    mechanism: Mechanism
    parents: tuple[str, ...]
    takes_covariates: bool

    @property
    def _prefix(self) -> str:
        return _get_prefix(self.target)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """By their names in the node: the mechanism's own for the main predictor, and else "target.name"."""
        return {self._prefix + name: value for name, value in self.mechanism.parameters(self.parents).items()}

    @property
    def is_regression(self) -> bool:
        """Whether it is linear in its parameters."""
        return isinstance(self.mechanism, Linear | Terms)

    @property
    def intercept_name(self) -> str | None:
        has_intercept = isinstance(self.mechanism, Linear | Terms) and self.mechanism.intercept
        return f"{self._prefix}intercept" if has_intercept else None

    def build_columns(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the column of each of a regression's `parameters`. That of the intercept is 1.0."""
        assert isinstance(self.mechanism, Linear | Terms)
        columns = self.mechanism.build_columns({name: inputs[name] for name in self.parents if name in inputs})
        return {self._prefix + name: column for name, column in columns.items()}

    def build_offset(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the sum of the `offset(...)` terms."""
        return self.mechanism.build_offset(inputs) if isinstance(self.mechanism, Terms) else 0.0

    def build(self, inputs: Mapping[str, Tensor], coefficients: Mapping[str, Tensor]) -> Tensor:
        """Return the predictor by observation, or a scalar if it is the same for all."""
        parameters = {name: coefficients[self._prefix + name] for name in self.mechanism.parameters(self.parents)}
        return self.mechanism.mean({name: inputs[name] for name in self.parents}, parameters)


@dataclass(frozen=True)
class GroupTerm:
    """`(terms | group)`: coefficients of a predictor that vary by group, and are normal with mean zero."""

    target: str
    columns: tuple[str, ...]
    """The groups are the combinations of these columns' values."""
    terms: Terms
    correlated: bool = True

    @property
    def group(self) -> str:
        return ":".join(self.columns)

    @property
    def effect_names(self) -> tuple[str, ...]:
        """Such as "intercept" and "x"."""
        names = self.terms.coefficient_names
        return tuple(name if name == "intercept" else name.removeprefix("weight[")[:-1] for name in names)

    @property
    def sd_names(self) -> tuple[str, ...]:
        """The name under which a graph's `values` hold each effect's standard deviation."""
        return tuple(f"{_get_prefix(self.target)}sd[{self.group}:{effect}]" for effect in self.effect_names)

    @property
    def correlation_names(self) -> dict[tuple[int, int], str]:
        """The same for the correlations, by the indices of the two effects. Empty unless they are `correlated`."""
        pairs = combinations(enumerate(self.effect_names), 2) if self.correlated else ()
        prefix = _get_prefix(self.target)
        return {(row, column): f"{prefix}correlation[{self.group}:{a},{b}]" for (row, a), (column, b) in pairs}

    def build_columns(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the column of each effect. That of the intercept is 1.0."""
        return list(self.terms.build_columns(inputs).values())

    def __str__(self) -> str:
        return f"({self.terms} {'|' if self.correlated else '||'} {':'.join(map(quote_name, self.columns))})"


class Node(NamedTuple):
    """A variable whose distribution is `family.distribution(*build_arguments(parents, parameters))`.

    Every parameter is a named scalar, apart from the effects of `group_terms`. A study derives its seeds from the first
    four fields and from the reprs of `mechanism` and `family`, so they must not change.
    """

    name: str
    parents: tuple[str, ...]
    mechanism: Mechanism
    """That of the main predictor."""
    family: Family
    parameter_mechanisms: tuple[tuple[str, Mechanism], ...] = ()
    """The targets and mechanisms of the other predictors."""
    group_terms: tuple[GroupTerm, ...] = ()

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        """The main predictor comes first."""
        family, are_logits = self.family, self.family.support is Support.LEVELS
        others = (
            Predictor(target, Link.LOG if target == SCALE else family.get_link(target), each, self.parents, are_logits)
            for target, each in self.parameter_mechanisms
        )
        return Predictor(MEAN, family.link, self.mechanism, self.parents, True), *others

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """The parameters of all predictors."""
        if not self.parameter_mechanisms:
            return self.mechanism.parameters(self.parents)
        return {name: value for predictor in self.predictors for name, value in predictor.parameters.items()}

    @property
    def has_scale(self) -> bool:
        """Whether the node has one constant scale parameter."""
        return self.family.additive and SCALE not in dict(self.parameter_mechanisms)

    @property
    def shape_parameters(self) -> dict[str, Parameter]:
        """The family's shape parameters that have no predictor."""
        predicted = dict(self.parameter_mechanisms)
        return {name: parameter for name, parameter in self.family.shape.items() if name not in predicted}

    @property
    def has_linear_predictor(self) -> bool:
        """Whether the main predictor is an intercept and one weight for each parent."""
        return isinstance(self.mechanism, Linear)

    @property
    def has_linear_mean(self) -> bool:
        """Whether the conditional mean is linear in the parents, so that it depends only on their means."""
        has_varying_slopes = any(term.terms.terms for term in self.group_terms)
        return self.has_linear_predictor and self.family.additive and not has_varying_slopes

    @property
    def is_simple(self) -> bool:
        """Whether it has one predictor without formula terms, and additive noise or a plain binary or count family."""
        family = self.family
        is_additive = family.additive and family.uncensored is family
        is_simple_family = is_additive or family in (BINARY, POISSON, NEGATIVE_BINOMIAL)
        has_terms = isinstance(self.mechanism, Terms) or self.parameter_mechanisms or self.group_terms
        return is_simple_family and not has_terms

    @property
    def named_parameters(self) -> dict[str, Parameter]:
        """The parameters other than a linear main predictor's and the scale: the shape's, then the predictors'."""
        predictors = self.predictors[self.has_linear_predictor :]
        return self.shape_parameters | {name: value for each in predictors for name, value in each.parameters.items()}

    def build_predictor(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        """Return the main predictor by observation, or a scalar if it is the same for all."""
        return self._build_tensor(self.predictors[0], parents, parameters)

    def _build_tensor(
        self, predictor: Predictor, inputs: Mapping[str, Tensor], coefficients: Mapping[str, Tensor]
    ) -> Tensor:
        import pytensor.tensor as pt

        try:
            return pt.as_tensor(predictor.build(inputs, coefficients)).astype("float64")
        except KeyError as error:
            raise ModelError(f"The mechanism of {self.name!r} asks for {error}, which is not its parent.") from error

    def build_arguments(
        self, inputs: Mapping[str, Tensor], parameters: NodeParameters, offsets: Mapping[str, Tensor] | None = None
    ) -> Arguments:
        """Return the arguments of the family's methods.

        `inputs` holds the parents, and any censoring bounds. `offsets` are added to the predictors of their targets.
        """
        predictors = {each.target: self._build_tensor(each, inputs, parameters.predictor) for each in self.predictors}
        for target, offset in (offsets or {}).items():
            predictors[target] = predictors[target] + offset
        return self.combine_predictors(predictors, inputs, parameters.scale, parameters.shape)

    def combine_predictors(
        self, predictors: Mapping[str, Tensor], inputs: Mapping[str, Tensor], scale: Tensor, shape: Mapping[str, Tensor]
    ) -> Arguments:
        """`build_arguments`, from the value of each predictor by its target."""
        values = {name: shape[name] for name in self.shape_parameters}
        values |= {each.target: each.link.apply_inverse(predictors[each.target]) for each in self.predictors[1:]}
        values |= {argument: inputs[parent] for argument, parent in self.family.parent_arguments.items()}
        values |= {key: inputs[key] for key in (LOWER_BOUND, UPPER_BOUND) if key in inputs}
        if self.family.additive:
            scale = values.pop(SCALE, scale)
        return Arguments(predictors[MEAN], scale, values)


class NodeParameters(NamedTuple):
    """The values of a node's parameters, as numbers or tensors."""

    predictor: Mapping[str, Tensor]
    """Those of all predictors, by name."""
    scale: Tensor
    shape: Mapping[str, Tensor]


@dataclass(frozen=True)
class _MechanismWithBaseline:
    mechanism: Mechanism
    baseline_name: str

    def parameters(self, parents: Sequence[str]) -> Mapping[str, Parameter]:
        return {**self.mechanism.parameters(parents), self.baseline_name: Parameter(0.0)}

    def mean(self, parents: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        declared = {name: value for name, value in parameters.items() if name != self.baseline_name}
        return self.mechanism.mean(parents, declared) + parameters[self.baseline_name]


def add_baseline(node: Node, parent_values: Floats, reserved_names: Sequence[str]) -> Mechanism:
    """Return the node's mechanism plus an intercept named `baseline`, unless its parameters already span a constant.

    Covariates are centered, so a mechanism needs an intercept beside them. `parent_values` is `(parent, observation)`.
    """
    if node.predictors[0].intercept_name or _spans_constant(node, parent_values):
        return node.mechanism
    if isinstance(node.mechanism, Terms):
        return replace(node.mechanism, intercept=True)
    name = "baseline"
    while name in (*reserved_names, *node.parameters, *node.family.shape):
        name += "_"
    if isinstance(formula := node.mechanism, Formula):
        declared = {**formula._declared, name: Parameter(0.0)}
        return Formula(f"({formula.text}) + {name}", **declared)._bind_levels(formula._levels)
    return _MechanismWithBaseline(node.mechanism, name)


def _spans_constant(node: Node, parent_values: Floats) -> bool:
    """Whether the predictor's Jacobian spans the constant vector, at random values of the parents and parameters."""
    import pytensor.tensor as pt

    from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler

    node = node._replace(parameter_mechanisms=())
    if not node.parameters:
        return False
    parents = {name: pt.dvector() for name in node.parents}
    parameters = {name: pt.dscalar() for name in node.parameters}
    with disable_compiler():
        try:
            predictor = node.build_predictor(parents, parameters)
        except ModelError:
            return True  # Only a job that compiles this mechanism raises the error.
    function = compile_graph([*parents.values(), *parameters.values()], [predictor])

    rng = np.random.default_rng(0)
    lower, upper = parent_values.min(axis=1), parent_values.max(axis=1)
    test_points = rng.uniform(lower, upper, (_TEST_POINT_COUNT, len(parent_values))).T
    point = np.array([_draw_near_start(parameter, rng) for parameter in node.parameters.values()])

    def evaluate(values: Floats) -> Floats:
        return np.broadcast_to(function(*test_points, *values)[0], _TEST_POINT_COUNT)

    with np.errstate(all="ignore"):
        changes = np.array(
            [evaluate(point + step) - evaluate(point - step) for step in np.diag(_RELATIVE_STEP * point)]
        )
        jacobian = changes / np.maximum(np.abs(changes).max(axis=1, keepdims=True), 1e-300)
    if not np.isfinite(jacobian).all():
        return False
    constant = np.ones(_TEST_POINT_COUNT)
    projection = np.linalg.lstsq(jacobian.T, constant, rcond=_SPAN_TOLERANCE)[0] @ jacobian
    return bool(np.abs(projection - constant).max() < _SPAN_TOLERANCE)


def _draw_near_start(parameter: Parameter, rng: np.random.Generator) -> float:
    """Draw a value near `parameter.start`, which may itself be degenerate, as 0 is for a rate."""
    radius = 0.1 * (abs(parameter.start) or 1.0)
    return rng.uniform(max(parameter.start - radius, parameter.lower), min(parameter.start + radius, parameter.upper))
