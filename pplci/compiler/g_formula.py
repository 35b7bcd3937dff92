"""The g-formula: interventional means, and estimands of them, as differentiable functions of the parameters.

`GFormula` serves the profile likelihood, the posterior and the true effects of a simulation. For a linear model it
reduces to a sum over directed paths: `build_total_effects` here, and `graph.matrices.compute_total_effects` in NumPy.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pplci.arrays import Floats, split_into_slices
from pplci.compiler.derivatives import CACHE_SIZE, build_gradients, is_elementwise, prepare_for_differentiation
from pplci.compiler.population import find_population_rows
from pplci.compiler.quadrature import QUADRATURE_ORDERS, Quadrature, QuadratureRule, count_grid_points
from pplci.model.counterfactuals import CounterfactualKey, CounterfactualNetwork
from pplci.model.estimand import SINGLE_INTERVENTION, Estimand, InterventionScheme
from pplci.model.families import NORMAL
from pplci.model.family import Arguments
from pplci.model.links import Tensor
from pplci.model.node import MEAN, Node, NodeParameters
from pplci.numerics.pytensor_interpreter import CompiledFunction, compile_graph, disable_compiler
from pplci.problem.problem import Problem

BATCH_GRID_SIZE = 200_000
"""Patterns are evaluated in batches of about this many grid points, to bound the memory."""
_MIN_VARIANCE = 1e-100
"""Keeps the derivative of a standard deviation finite where a group term's columns are all 0."""


def build_total_effects(weights: Tensor) -> Tensor:
    """Return a linear model's slopes by `(cause, outcome)`, from edge `weights` by `(from, to)`."""
    return pt.linalg.inv(pt.eye(weights.shape[-1]) - weights)


class MechanismValues(NamedTuple):
    parameters: NodeParameters
    offsets: Mapping[str, Tensor]
    """By predictor's target, the covariates' contribution: a scalar, or `(pattern,)`."""
    group_factors: Sequence[Sequence[Sequence[Tensor]]]
    """By group term, the rows of the Cholesky factor of its effects' covariance, each up to the diagonal."""


class EstimandDerivatives(NamedTuple):
    value: float
    gradient: Floats
    """`(parameter,)`."""
    offset_gradient: Floats
    """`(column, pattern)`."""


class _MeansGraph(NamedTuple):
    """The symbolic weighted means by pattern, and the inputs that they are a function of."""

    inputs: list[Tensor]
    parameters: list[Tensor]
    columns: list[Tensor]
    means: Tensor


class GFormula:
    """The outcome's mean under an intervention, by the truncated factorization, for each pattern of the kept values.

    The intervention sets the cause or, by `scheme`, several causes, or is nested as in Y(a, M(a')).

    A node is integrated by quadrature only if it enters something nonlinear. Elsewhere it is replaced by its mean.
    Group effects are integrated over their distribution. Additive noise counts as having the mean 0.

    `build_means` gives the graph. `evaluate` and `differentiate` compile it once for any data. They take `parameters`
    in the order of `flatten_parameters`, `pattern_weights`, and `columns` by `(column, pattern)`: the covariates'
    offset of each of `offset_nodes`, and then the values of `observed_names`.

    Attributes
    ----------
    nodes
        The nodes whose parameters the means depend on, in causal order.
    observed_names
        The non-descendants of the cause that those nodes read, whose values are kept.
    cross_world_names
        Unless it is empty, the means are not identified, and take those nodes' two values as independent.
    has_effect
        Whether the means can differ.
    nonlinear_inputs
        The names of the variables that enter something nonlinear.
    integrated_nodes, offset_nodes
        The nodes that need a quadrature rule, and those whose covariate offsets enter something nonlinear.
    axes
        By integration variable: its key, and the target of the predictor whose group effects it is, or None.
    quadrature
        The grid over those variables.
    """

    def __init__(
        self,
        nodes: tuple[Node, ...],
        cause: str,
        outcome: str,
        has_covariates: bool = False,
        observes: bool = False,
        unobserved: tuple[str, ...] = (),
        scheme: InterventionScheme = SINGLE_INTERVENTION,
    ) -> None:
        """`nodes` are in causal order.

        If it `observes` the variables that descend from neither the cause nor `unobserved`, it omits their mechanisms.
        """
        self._outcome = outcome
        self._network = network = CounterfactualNetwork(nodes, cause, outcome, scheme, observes, unobserved)
        self.nodes, self.observed_names = network.list_nodes(network.steps), network.observed_names
        self.cross_world_names = network.list_cross_world_names()
        self.has_effect, self.nonlinear_inputs = network.has_effect, {key.name for key in network.nonlinear_keys}
        self.integrated_nodes = network.list_nodes(step for step in network.steps if step.is_integrated)
        nonlinear_steps = [step for step in network.steps if step.is_integrated or not step.node.family.additive]
        self.offset_nodes = network.list_nodes(nonlinear_steps if has_covariates else ())
        self.axes: list[tuple[CounterfactualKey, str | None]] = []
        variables = []
        for key, node, _, is_integrated in nonlinear_steps:
            # Normal group effects of a normal node only add to its variance.
            targets = dict.fromkeys(term.target for term in node.group_terms)
            axes = [target for target in targets if target != MEAN or node.family is not NORMAL]
            self.axes += [(key, target) for target in [*axes, *[None] * is_integrated]]
            variables += [(NORMAL, node.name)] * len(axes) + [(node.family, node.name)] * is_integrated
        self.quadrature = Quadrature(variables)

    def list_averaged_names(self, estimand: Estimand) -> list[str]:
        """Return those of `observed_names` whose distribution matters. An additive term cancels from a difference."""
        return [name for name in self.observed_names if not estimand.is_difference or name in self.nonlinear_inputs]

    def build_rules(
        self, order: int = QUADRATURE_ORDERS[0], max_counts: Mapping[str, float] = {}
    ) -> list[QuadratureRule]:
        """See `Quadrature.build_rules`."""
        return self.quadrature.build_rules(order, max_counts)

    def select_quadrature(
        self,
        evaluate: Callable[[list[QuadratureRule]], float],
        max_counts: Mapping[str, float],
        tolerance: float,
        pattern_count: int = 1,
    ) -> tuple[list[QuadratureRule], float]:
        """See `Quadrature.select_rules`."""
        return self.quadrature.select_rules(evaluate, max_counts, tolerance, pattern_count, self._outcome)

    def build_means(
        self,
        values: Mapping[str, MechanismValues],
        columns: Mapping[str, Tensor],
        intervention_table: Tensor,
        rules: Sequence[QuadratureRule],
        pattern_keys: Tensor,
    ) -> Tensor:
        """Return `(intervention value, pattern)`. `columns` holds each of `observed_names`: a scalar, or `(pattern,)`.

        `intervention_table` is the estimand's. The grid has an axis for its columns, one for each rule, and the
        patterns last. The integers `pattern_keys`, `(pattern,)`, select each pattern's block of any Sobol' points.
        """
        axis_count = 2 + len(rules)

        def align_with_axis(array: Tensor, axis: int) -> Tensor:
            array, order = pt.as_tensor(array), [0 if other == axis else "x" for other in range(axis_count)]
            if array.ndim == 1:
                return array.dimshuffle(order)
            return array[:, pattern_keys % array.shape[1]].dimshuffle([*order[:-1], 1])

        def align_rule(key: CounterfactualKey, target: str | None) -> tuple[Tensor, Tensor, int | None]:
            """Return the points, the weights, and their axis unless other variables share it."""
            variable = self.axes.index((key, target))
            [(index, members)] = (each for each in enumerate(self.quadrature.axes) if variable in each[1])
            points, weights = (align_with_axis(array[members.index(variable)], index + 1) for array in rules[index])
            return points, weights, index + 1 if len(members) == 1 else None

        def normalize_weights(weights: Tensor, axis: int | None) -> Tensor:
            return weights if axis is None else weights / weights.sum(axis=axis, keepdims=True)

        network = self._network
        grid = {CounterfactualKey(name): column for name, column in columns.items()}
        grid |= {key: align_with_axis(intervention_table[row], 0) for row, key in enumerate(network.settings)}
        grid |= dict.fromkeys(network.cancelled_keys, pt.zeros(()))
        probability = pt.ones_like(grid[network.settings[0]])
        for key, node, parent_keys, is_integrated in network.steps:
            parents = {name: grid[parent_key] for name, parent_key in parent_keys.items()}
            parameters, offsets = values[node.name].parameters, dict(values[node.name].offsets)
            variances = _build_group_variances(node, parents, values[node.name].group_factors)
            for target in [target for target in variances if (key, target) in self.axes]:
                points, weights, axis = align_rule(key, target)
                offsets[target] = offsets.get(target, 0.0) + pt.sqrt(variances.pop(target)) * points
                probability = probability * normalize_weights(weights, axis)
            arguments = _build_arguments_on_grid(node, parents, parameters, offsets)
            if not is_integrated:
                grid[key] = node.family.build_mean(*arguments)
                continue
            if variances:
                arguments = arguments._replace(scale=pt.sqrt(arguments.scale**2 + variances[MEAN]))
            points, weights, axis = align_rule(key, None)
            grid[key], weights = node.family.build_quadrature(points, weights, *arguments)
            probability = probability * normalize_weights(weights, axis)
        rule_axes = tuple(range(1, axis_count - 1))
        means = (probability * grid[network.outcome_key]).sum(axis=rule_axes)
        # Variables that share an axis have importance weights, of which only the product can be normalized.
        return means if len(rules) == len(self.axes) else means / probability.sum(axis=rule_axes)

    # Numerical evaluation

    def flatten_parameters(
        self, parameters: Mapping[str, NodeParameters], group_factors: Mapping[str, Any] | None = None
    ) -> list[Tensor]:
        """Return, for each of `nodes`: its predictors' parameters, any scale, its shape, and its `group_factors`."""
        flattened = []
        for node in self.nodes:
            coefficients, scale, shape = parameters[node.name]
            flattened += [*(coefficients[name] for name in node.parameters), *[scale] * node.has_scale]
            flattened += [shape[name] for name in node.shape_parameters]
            flattened += [entry for factor in (group_factors or {}).get(node.name, ()) for entry in chain(*factor)]
        return flattened

    def evaluate(
        self,
        estimand: Estimand,
        parameters: Floats,
        rules: list[QuadratureRule],
        columns: Floats,
        pattern_weights: Floats,
    ) -> float:
        """Return the estimand's value."""
        return float(
            estimand.evaluate(self.compute_pattern_means(estimand, parameters, rules, columns) @ pattern_weights)
        )

    def compute_pattern_means(
        self, estimand: Estimand, parameters: Floats, rules: list[QuadratureRule], columns: Floats
    ) -> Floats:
        """Return `(intervention value, pattern)`."""
        batches = _batch_arguments(estimand, parameters, rules, columns, np.ones(columns.shape[1]))
        return np.concatenate([self._means_function(*arguments)[0] for _, arguments in batches], axis=1)

    def differentiate(
        self,
        estimand: Estimand,
        parameters: Floats,
        rules: list[QuadratureRule],
        columns: Floats,
        pattern_weights: Floats,
    ) -> EstimandDerivatives:
        """Return the estimand's value, and its gradients in `parameters` and in the offsets of `columns`."""

        def backpropagate_weights(cotangent: Floats) -> tuple[Floats, Floats, Floats]:
            means, gradient = np.zeros(len(cotangent)), np.zeros(len(parameters))
            offset_gradient = np.empty((len(self.offset_nodes), len(pattern_weights)))
            for batch, arguments in _batch_arguments(estimand, parameters, rules, columns, pattern_weights):
                batch_means, batch_gradient, *by_offset_node = self._gradient_function(*arguments, cotangent)
                means += batch_means
                gradient += batch_gradient
                offset_gradient[:, batch] = np.reshape(by_offset_node, offset_gradient[:, batch].shape)
            return means, gradient, offset_gradient

        # One pass suffices if the estimand's gradient does not depend on the means, as for a difference.
        cotangent = estimand.compute_gradient(np.full(len(estimand.intervention_values), 0.5))
        means, gradient, offset_gradient = backpropagate_weights(cotangent)
        if ((cotangent_at_means := estimand.compute_gradient(means)) != cotangent).any():
            _, gradient, offset_gradient = backpropagate_weights(cotangent_at_means)
        return EstimandDerivatives(float(estimand.evaluate(means)), gradient, offset_gradient)

    @cached_property
    def _graph(self) -> _MeansGraph:
        def create_scalars(names: Iterable[str]) -> dict[str, Tensor]:
            return {name: pt.dscalar() for name in names}

        offsets = {node.name: pt.dvector() for node in self.offset_nodes}
        columns = {name: pt.dvector() for name in self.observed_names}
        values = {
            node.name: MechanismValues(
                NodeParameters(create_scalars(node.parameters), pt.dscalar(), create_scalars(node.shape_parameters)),
                {MEAN: offsets[node.name]} if node.name in offsets else {},
                [[pt.dscalars(row + 2)[1:] for row in range(len(term.effect_names))] for term in node.group_terms],
            )
            for node in self.nodes
        }
        intervention_table, pattern_weights = pt.dmatrix(), pt.dvector()
        rules = self.quadrature.create_symbolic_rules()
        with disable_compiler():
            pattern_keys = pt.arange(pattern_weights.shape[0])
            means = self.build_means(values, columns, intervention_table, rules, pattern_keys) * pattern_weights
            means, _ = prepare_for_differentiation(means)
        parameters = self.flatten_parameters(
            {name: each.parameters for name, each in values.items()},
            {name: each.group_factors for name, each in values.items()},
        )
        inputs = [
            intervention_table,
            *parameters,
            *chain(*rules),
            *offsets.values(),
            *columns.values(),
            pattern_weights,
        ]
        return _MeansGraph(inputs, parameters, list(offsets.values()), means)

    @cached_property
    def _means_function(self) -> CompiledFunction:
        return compile_graph(self._graph.inputs, [self._graph.means])

    @cached_property
    def _gradient_function(self) -> CompiledFunction:
        """Takes a cotangent last, and returns the means and the gradients of their product with it."""
        inputs, parameters, offsets, means = self._graph
        cotangent = pt.dvector()
        with disable_compiler():
            means = means.sum(axis=1)
            gradients = build_gradients((cotangent * means).sum(), [*parameters, *offsets])
            outputs = [means, pt.stack(gradients[: len(parameters)]), *gradients[len(parameters) :]]
        return compile_graph([*inputs, cotangent], outputs)


get_g_formula = lru_cache(maxsize=CACHE_SIZE)(GFormula)
"""Returns a cached `GFormula`, so that each is compiled once."""


def select_g_formula(
    problem: Problem,
    nodes: tuple[Node, ...],
    cause: str,
    outcome: str,
    estimand: Estimand,
    unobserved: tuple[str, ...] = (),
) -> GFormula:
    """Return the g-formula that keeps the observed non-descendants of `cause`.

    If every row intervenes upstream of those that `estimand` depends on, all are integrated over their mechanisms.
    """
    has_covariates, scheme = problem.data.has_covariates, estimand.scheme
    g_formula = get_g_formula(nodes, cause, outcome, has_covariates, True, unobserved, scheme)
    if find_population_rows(problem, g_formula.list_averaged_names(estimand)).any():
        return g_formula
    return get_g_formula(nodes, cause, outcome, has_covariates, scheme=scheme)


def _batch_arguments(
    estimand: Estimand, parameters: Floats, rules: list[QuadratureRule], columns: Floats, pattern_weights: Floats
) -> Iterator[tuple[slice, list[Any]]]:
    """Yield each batch of patterns, with its values for `_MeansGraph.inputs`."""
    common = [estimand.intervention_table, *parameters, *chain(*rules)]
    for batch in split_into_slices(len(pattern_weights), BATCH_GRID_SIZE // count_grid_points(rules) + 1):
        yield batch, [*common, *columns[:, batch], pattern_weights[batch]]


def _build_group_variances(
    node: Node, parents: Mapping[str, Tensor], group_factors: Sequence[Sequence[Sequence[Tensor]]]
) -> dict[str, Tensor]:
    """Return, by target, the variance that the group effects add to the predictor."""
    variances: dict[str, Tensor] = {}
    for term, factor in zip(node.group_terms, group_factors, strict=True):
        columns = term.build_columns(parents)
        for index in range(len(factor)):
            loading = sum(row[index] * column for row, column in zip(factor[index:], columns[index:], strict=True))
            variances[term.target] = variances.get(term.target, _MIN_VARIANCE) + loading**2
    return variances


def _build_arguments_on_grid(
    node: Node, parents: Mapping[str, Tensor], parameters: NodeParameters, offsets: Mapping[str, Tensor]
) -> Arguments:
    """A mechanism that is not elementwise expects vectors, so it receives the flattened grid."""
    if not parents or node.predictors[0].is_regression or is_elementwise(node):
        return node.build_arguments(parents, parameters, offsets)
    arrays = pt.broadcast_arrays(*parents.values())
    vectors = {name: pt.flatten(array) for name, array in zip(parents, arrays, strict=True)}
    main = pt.broadcast_to(node.build_predictor(vectors, parameters.predictor), (arrays[0].size,))
    predictors = {each.target: each.build(parents, parameters.predictor) for each in node.predictors[1:]}
    predictors[MEAN] = pt.specify_shape(main.reshape(arrays[0].shape), arrays[0].type.shape)
    predictors = {target: predictor + offsets.get(target, 0.0) for target, predictor in predictors.items()}
    return node.combine_predictors(predictors, parents, parameters.scale, parameters.shape)
