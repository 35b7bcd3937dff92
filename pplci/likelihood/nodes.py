"""The log-likelihoods of nodes with any family and mechanism, as `Objective`s, and their local maxima.

This module loads PyTensor.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.compiler.approximation import draw_nonlinear_starts
from pplci.compiler.derivatives import (
    CompiledFamily,
    PredictorDerivatives,
    compile_family,
    compile_pointwise_scores,
    compile_predictor,
)
from pplci.compiler.layout import SCALE_KEY
from pplci.errors import UnsolvedError
from pplci.model.families import NORMAL
from pplci.model.node import Node, NodeParameters
from pplci.model.parameters import Parameter
from pplci.numerics.newton import NO_SMOOTHING, Derivatives, Solution, find_distinct_maxima, maximize

# The numbers of random mean parameters drawn. Only the few with the highest likelihood become starts.
_LINEAR_DRAW_COUNT = 60
_LARGE_SAMPLE_DRAW_COUNT = 20
_START_COUNT = 12
"""Divided among the initial shapes."""
_MIN_STARTS_PER_SHAPE = 4
_LARGE_SAMPLE_RATIO = 50
"""Observations per parameter. With more, a linear mechanism rarely has several maxima, and each start is costly."""
_SUBSAMPLE_SIZE = 10_000


class ConstrainedParameters(NamedTuple):
    """Each parameter's value, and its derivatives in its unconstrained coordinate. All are `(parameter,)`."""

    values: Floats
    first_derivatives: Floats
    second_derivatives: Floats

    def convert_derivatives(self, derivatives: Derivatives) -> Derivatives:
        """Convert a function's `derivatives` in the parameters to those in the unconstrained coordinates."""
        (value, gradient, hessian), first = derivatives, self.first_derivatives
        hessian = hessian * np.outer(first, first) + np.diag(gradient * self.second_derivatives)
        return Derivatives(value, gradient * first, hessian)


class ParameterTransform:
    """Smooth maps from the real line onto each parameter's range.

    One bound is enforced by an exponential. Two are enforced by a sine, on the log scale if both are positive.
    A sine attains both bounds, so a maximum on the boundary is an interior maximum in the unconstrained coordinate.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._ranges = {
            index: (parameter.lower, parameter.upper)
            for index, parameter in enumerate(parameters)
            if np.isfinite([parameter.lower, parameter.upper]).any()
        }

    def constrain(self, point: Floats) -> ConstrainedParameters:
        """`point` is `(parameter, ...)`, and so are the results."""
        values, first, second = point.copy(), np.ones_like(point), np.zeros_like(point)
        for index, (lower, upper) in self._ranges.items():
            values[index], first[index], second[index] = _constrain_value(point[index], lower, upper)
        return ConstrainedParameters(values, first, second)

    def unconstrain(self, values: Floats) -> Floats:
        """Apply the inverse map, which is NaN outside the range."""
        point = np.array(values, float)
        with np.errstate(all="ignore"):
            for index, (lower, upper) in self._ranges.items():
                point[index] = _unconstrain_value(point[index], lower, upper)
        return point


def _constrain_value(coordinate: float, lower: float, upper: float) -> tuple[float, float, float]:
    """Return the value, and its first and second derivatives."""
    if np.isinf(upper) or np.isinf(lower):
        bound, offset = (lower, np.exp(coordinate)) if np.isinf(upper) else (upper, -np.exp(coordinate))
        return bound + offset, offset, offset
    if lower <= 0:
        return _apply_sine(coordinate, lower, upper)
    logarithm, first, second = _apply_sine(coordinate, np.log(lower), np.log(upper))
    value = np.exp(logarithm)
    return value, value * first, value * (second + first**2)


def _apply_sine(coordinate: float, lower: float, upper: float) -> tuple[float, float, float]:
    amplitude, sine = (upper - lower) / 2, np.sin(coordinate)
    return lower + amplitude * (1 + sine), amplitude * np.cos(coordinate), -amplitude * sine


def _unconstrain_value(value: float, lower: float, upper: float) -> float:
    if np.isinf(upper) or np.isinf(lower):
        return np.log(value - lower if np.isinf(upper) else upper - value)
    if lower > 0:
        lower, value, upper = np.log([lower, value, upper])
    return np.arcsin(2 * (value - lower) / (upper - lower) - 1)


class WeightedRegression(NamedTuple):
    regressors: Floats
    """`(mean parameter, observation)`: the Jacobian of the predictor."""
    weights: Floats
    """`(observation,)`: the expected information on the predictor. With additive errors it is constant, taken as 1."""


type ParameterKey = str | tuple[str, int]
"""A parameter's name in its node, `SCALE_KEY`, or a predictor's target with the index of a covariate column."""


def list_parameters(node: Node, covariate_count: int) -> dict[ParameterKey, Parameter]:
    """Return the node's parameters, in the order of a point's coordinates."""
    parameters: dict[ParameterKey, Parameter] = {}
    for predictor in node.predictors:
        parameters.update(predictor.parameters.items())
        parameters.update(((predictor.target, index), Parameter()) for index in range(covariate_count))
    if node.family.additive:
        parameters[SCALE_KEY] = Parameter()
    # A formula's parameter may have the name of a shape parameter.
    parameters.update(
        ((name, -1) if name in parameters else name, each) for name, each in node.shape_parameters.items()
    )
    return parameters


class NodeLikelihood:
    """One mechanism's log-likelihood on the observations that it generates.

    A point holds the mean parameters of each predictor, then any log scale and shape parameters. The mean parameters
    are the mechanism's own, then the coefficients of any covariates. A linear mechanism's intercept is taken at the
    regressors' means, so that large offsets cost no precision.

    Attributes
    ----------
    observation_count, mean_parameter_count, parameter_count
        The numbers of observations, of one predictor's mean parameters, and of coordinates of a point.
    parameters, predictor_starts
        See `list_parameters`; the index in a point of each predictor's first coordinate.
    covariate_slice
        The slice of a point that holds the covariates' coefficients.
    observed
        `(observation,)`: the node's values, centered if an intercept can absorb their mean.
    design
        `(regressor, observation)`: a linear mechanism's regressors; otherwise a constant, parents and covariates.
    """

    def __init__(self, node: Node, parents: Floats, observed: Floats, covariates: Floats) -> None:
        """`parents` is `(parent, observation)`, and `covariates` is `(column, observation)`."""
        self.node = node
        self.parents = parents
        self.covariates = covariates
        self.observation_count = len(observed)
        predictor = node.predictors[0]
        self.is_linear = predictor.is_regression
        self._has_scale = node.family.additive
        self.parameters = list_parameters(node, len(covariates))
        self.transform = ParameterTransform(list(self.parameters.values()))
        self.mean_parameter_count = len(predictor.parameters) + len(covariates)
        self.covariate_slice = slice(self.mean_parameter_count - len(covariates), self.mean_parameter_count)
        self.parameter_count = len(self.parameters)
        self.predictor_starts = [index * self.mean_parameter_count for index in range(len(node.predictors))]

        has_intercept = predictor.intercept_name is not None
        self._is_centered = has_intercept and self.observation_count > 0
        if self.is_linear and not node.has_linear_predictor:
            columns_by_name = predictor.build_columns(dict(zip(node.parents, parents, strict=True)))
            parents = np.array(list(columns_by_name.values())[has_intercept:])
        columns = np.concatenate((parents, covariates))
        self._regressor_means = columns.mean(axis=1) if self._is_centered else np.zeros(len(columns))
        self._response_mean = observed.mean() if self._is_centered and self._has_scale else 0.0
        self.observed = observed - self._response_mean
        regressors = columns - self._regressor_means[:, None]
        if self._is_centered:
            # Centering a constant column leaves rounding error, which would count as variation.
            regressors[(columns == columns[:, :1]).all(axis=1)] = 0.0
        constant_count = 1 if has_intercept or not self.is_linear else 0
        self.design = np.vstack([np.ones((constant_count, self.observation_count)), regressors])

    @cached_property
    def _family(self) -> CompiledFamily:
        return compile_family(self.node.family)

    @property
    def is_nonsmooth(self) -> bool:
        return self._family.is_nonsmooth

    def select_observations(self, selection: slice) -> NodeLikelihood:
        observed = self.observed[selection] + self._response_mean
        return type(self)(self.node, self.parents[:, selection], observed, self.covariates[:, selection])

    @cached_property
    def least_squares_coefficients(self) -> Floats:
        """`(regressor,)`, of `design`. Regressors are normalized, so that units do not affect a collinear fit."""
        norms = np.maximum(np.linalg.norm(self.design, axis=1), 1e-300)  # A regressor of zeros stays zero.
        return np.linalg.lstsq(self.design.T / norms, self.observed)[0] / norms

    @cached_property
    def residual_scale(self) -> float:
        """The mean absolute residual. Dividing by it makes the smoothing width independent of units."""
        if not self._has_scale or not self.observation_count:
            return 1.0
        scale = np.abs(self.observed - self.least_squares_coefficients @ self.design).mean()
        return float(scale) if scale > 0 else 1.0

    def evaluate_predictor(self, mean_parameters: Floats) -> Floats:
        """`(observation,)`: the predictor."""
        if self.is_linear:
            return mean_parameters @ self.design
        parameters, coefficients = np.split(mean_parameters, [self.covariate_slice.start])
        return compile_predictor(self.node).evaluate(self.parents, parameters) + coefficients @ self.covariates

    def _differentiate_predictor(self, mean_parameters: Floats) -> PredictorDerivatives:
        if self.is_linear:
            hessian = np.zeros((self.mean_parameter_count, self.mean_parameter_count))
            return PredictorDerivatives(mean_parameters @ self.design, self.design, self.design.dot, lambda _: hessian)
        parameters, coefficients = np.split(mean_parameters, [self.covariate_slice.start])
        mechanism, covariates = compile_predictor(self.node).differentiate(self.parents, parameters), self.covariates
        if not len(covariates):
            return mechanism
        return PredictorDerivatives(
            mechanism.predictor + coefficients @ covariates,
            np.concatenate((mechanism.jacobian, covariates)),
            lambda weights: np.concatenate((mechanism.weighted_gradient(weights), covariates @ weights)),
            lambda weights: np.pad(mechanism.weighted_hessian(weights), (0, len(covariates))),
        )

    def _get_family_parameters(self, values: Floats) -> list[float]:
        """Return the log scale, relative to `residual_scale`, and the shape."""
        log_scale = [values[self.mean_parameter_count] - np.log(self.residual_scale)] if self._has_scale else []
        return [*log_scale, *values[self.mean_parameter_count + self._has_scale :]]

    def _scale_inputs(self, predictor: Floats) -> tuple[Floats, Floats]:
        return self.observed / self.residual_scale, predictor / self.residual_scale

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        values = self.transform.constrain(point).values
        predictor = self.evaluate_predictor(values[: self.mean_parameter_count])
        value = self._family.evaluate(*self._scale_inputs(predictor), smoothing, *self._get_family_parameters(values))
        return value - self.observation_count * np.log(self.residual_scale)

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        """Apply the chain rule to the family's density, the predictor and the parameter transform."""
        constrained = self.transform.constrain(point)
        values = constrained.values
        mean_count, scale = self.mean_parameter_count, self.residual_scale
        predictor, jacobian, weighted_gradient, weighted_hessian = self._differentiate_predictor(values[:mean_count])
        family = self._family.differentiate(
            *self._scale_inputs(predictor), smoothing, *self._get_family_parameters(values)
        )

        gradient, hessian = np.empty(self.parameter_count), np.empty((self.parameter_count, self.parameter_count))
        gradient[:mean_count] = weighted_gradient(family.predictor_scores) / scale
        hessian[:mean_count, :mean_count] = (jacobian * family.predictor_curvatures) @ jacobian.T / scale**2
        hessian[:mean_count, :mean_count] += weighted_hessian(family.predictor_scores) / scale
        gradient[mean_count:] = family.noise_gradient
        hessian[mean_count:, mean_count:] = family.noise_hessian
        for index, cross_derivatives in enumerate(family.cross_derivatives, start=mean_count):
            hessian[index, :mean_count] = hessian[:mean_count, index] = jacobian @ cross_derivatives / scale

        value = family.value - self.observation_count * np.log(scale)
        return constrained.convert_derivatives(Derivatives(value, gradient, hessian))

    def compute_scores(self, point: Floats, smoothing: float) -> Floats:
        """`(coordinate, observation)`: each observation's contribution to the gradient."""
        values, first_derivatives, _ = self.transform.constrain(point)
        predictor, jacobian, _, _ = self._differentiate_predictor(values[: self.mean_parameter_count])
        family_parameters = [np.full(self.observation_count, value) for value in self._get_family_parameters(values)]
        score_function = compile_pointwise_scores(self.node.family)
        predictor_scores, *family_scores = score_function(*self._scale_inputs(predictor), smoothing, *family_parameters)
        scores = np.vstack([jacobian * predictor_scores / self.residual_scale, *family_scores])
        return scores * first_derivatives[:, None]

    def build_weighted_regression(self, point: Floats) -> WeightedRegression:
        """Return the weighted least-squares problem that approximates the fit of the mean near `point`."""
        values = self.transform.constrain(point).values
        predictor, jacobian, _, _ = self._differentiate_predictor(values[: self.mean_parameter_count])
        if self._has_scale:
            return WeightedRegression(jacobian, np.ones(self.observation_count))
        # Under a log or logit link the observed information is linear in the count, so its mean is that at the mean.
        counts = np.exp(predictor) if self.node.family.shape else self.observed
        family = self._family.differentiate(counts, predictor, NO_SMOOTHING, *self._get_family_parameters(values))
        return WeightedRegression(jacobian, np.abs(family.predictor_curvatures))

    def compute_natural_values(self, points: Floats) -> Floats:
        """Return `(draw, parameter)`: the parameters as the model declares them, at `points` of that shape.

        This undoes the parameter transform, the centering and the logarithm of the scale.
        """
        values, mean_count = self.transform.constrain(points.T).values, self.mean_parameter_count
        for start in self.predictor_starts if self._is_centered else ():
            values[start] += self._response_mean - self._regressor_means @ values[start + 1 : start + mean_count]
        if self._has_scale:
            values[mean_count] = np.exp(values[mean_count])
        return values.T

    def compute_natural_parameters(self, point: Floats) -> tuple[Floats, Floats]:
        """Return `compute_natural_values` at one point, and its Jacobian, `(parameter, coordinate)`."""
        (values,), mean_count = self.compute_natural_values(point[None]), self.mean_parameter_count
        jacobian = np.diag(self.transform.constrain(point).first_derivatives)
        for start in self.predictor_starts if self._is_centered else ():
            jacobian[start, start + 1 : start + mean_count] = -self._regressor_means
        if self._has_scale:
            jacobian[mean_count, mean_count] = values[mean_count]
        return values, jacobian

    def compute_level_shift(self, locations: Floats) -> tuple[Floats, float]:
        """Return the centered regressors at these `locations` of the parents' columns, and the response's centering.

        The constant is left out. The covariates are at 0, which is their mean.
        """
        regressors = np.append(locations, np.zeros(len(self.covariates)))
        return regressors - self._regressor_means, float(self._response_mean)

    def get_named_parameters(self, point: Floats) -> NodeParameters:
        """Return the natural parameters by name. A node without additive noise has the scale 1."""
        values = self.compute_natural_parameters(point)[0].tolist()
        by_key, shape_names = dict(zip(self.parameters, values, strict=True)), self.node.shape_parameters
        shape = dict(zip(shape_names, values[len(values) - len(shape_names) :], strict=True))
        return NodeParameters({name: by_key[name] for name in self.node.parameters}, by_key.get(SCALE_KEY, 1.0), shape)

    def get_weight_index(self, parent: str) -> int:
        """Return the index of the weight of `parent` in a point, for a linear mechanism."""
        return self.covariate_slice.start - len(self.node.parents) + self.node.parents.index(parent)

    def convert_point(self, source: NodeLikelihood, point: Floats) -> Floats:
        """Convert a `point` of `source`, which is the same node on other observations, to this centering."""
        converted = point.copy()
        if self._is_centered:
            for start in self.predictor_starts:
                weights = point[start + 1 : start + self.mean_parameter_count]
                regressor_offset = weights @ (self._regressor_means - source._regressor_means)
                converted[start] = point[start] + source._response_mean - self._response_mean + regressor_offset
        return converted


class JointLikelihood:
    """The sum of the log-likelihoods of several `terms`. With `equal_variances`, they share one scale."""

    def __init__(self, terms: Sequence[NodeLikelihood], equal_variances: bool) -> None:
        self.is_nonsmooth = any(term.is_nonsmooth for term in terms)
        self.indices: dict[NodeLikelihood, Ints] = {}
        """For each term, the indices of its coordinates in a joint point."""
        index_by_key: dict[Hashable, int] = {}
        for term in terms:
            keys: list[Hashable] = [(term, coordinate) for coordinate in range(term.parameter_count)]
            if equal_variances:
                keys[term.mean_parameter_count] = "shared scale"
            self.indices[term] = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys], int)

    def join_points(self, points: Sequence[Floats]) -> Floats:
        """Build a joint point from one point of each term. A shared coordinate gets their mean."""
        indices = np.concatenate(list(self.indices.values()))
        return np.bincount(indices, np.concatenate(points)) / np.bincount(indices)

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        return sum(term.evaluate(point[indices], smoothing) for term, indices in self.indices.items())

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        value, gradient, hessian = 0.0, np.zeros(len(point)), np.zeros((len(point), len(point)))
        for term, indices in self.indices.items():
            derivatives = term.differentiate(point[indices], smoothing)
            value += derivatives.value
            gradient[indices] += derivatives.gradient
            hessian[indices[:, None], indices] += derivatives.hessian
        return Derivatives(value, gradient, hessian)


def find_node_maxima(term: NodeLikelihood, nested: Mapping[ParameterKey, float] | None = None) -> list[Solution]:
    """Return the local maxima, best first: from one start if `term` is log-concave, and otherwise from several.

    `nested` is the maximum with a parent fewer. A generalized linear model starts there alone, unless that fails.
    Raises `UnsolvedError` if the global maximum cannot be found.
    """
    # A heavy-tailed family can treat half of the observations as outliers to fit the others exactly.
    if term.observation_count <= (term.parameter_count if term.node.family.log_concave else 2 * term.parameter_count):
        raise UnsolvedError(f"There are too few rows to fit {term.node.name!r}.")
    is_generalized_linear = nested is not None and not term.node.family.additive
    if is_generalized_linear and (solution := maximize(term, build_start(term, nested))).converged:
        return [solution]
    starts = _generate_starts(term)
    if len(starts) > 2 and term.is_linear and term.observation_count > 4 * _SUBSAMPLE_SIZE:
        # Most starts converge to one maximum, so deduplicate them on a subsample first.
        subsample = term.select_observations(slice(None, None, term.observation_count // _SUBSAMPLE_SIZE))
        with suppress(UnsolvedError):
            starts[1:] = [term.convert_point(subsample, maximum.point) for maximum in find_node_maxima(subsample)]
    return find_distinct_maxima(term, starts, repr(term.node.name))


def build_start(term: NodeLikelihood, nested: Mapping[ParameterKey, float] | None) -> Floats:
    """Return one starting point. `nested` is a point of the mechanism with fewer parents, by its `parameters`."""
    if nested is None or (term.node.family is NORMAL and term.observation_count > term.parameter_count):
        return _build_point(term, _compute_initial_mean(term), _list_initial_shapes(term)[0])
    return np.array([nested.get(key, 0.0) for key in term.parameters])


def _compute_initial_mean(term: NodeLikelihood) -> Floats:
    """Return the mean parameters of all predictors."""
    family, parameters = term.node.family, list(term.parameters.values())
    if term.is_linear and family.additive:
        return term.least_squares_coefficients
    mean = np.array(
        [each.start for each in parameters[: len(term.predictor_starts) * term.mean_parameter_count]], float
    )
    if family.additive:
        mean[term.covariate_slice] = term.least_squares_coefficients[len(term.design) - len(term.covariates) :]
    elif term.node.predictors[0].intercept_name:
        mean[0] = family.estimate_predictor(term.observed)
    return mean


def _generate_starts(term: NodeLikelihood) -> list[Floats]:
    """The random starts have a fixed seed, so that a fit depends on the data alone."""
    family, shapes, initial_mean = term.node.family, _list_initial_shapes(term), _compute_initial_mean(term)
    starts = [_build_point(term, initial_mean, shapes[0])]
    if term.is_linear and family.log_concave:
        return starts

    rng, means = np.random.default_rng(0), [initial_mean]
    is_large_sample = term.is_linear and term.observation_count > _LARGE_SAMPLE_RATIO * term.parameter_count
    if not term.is_linear:
        declared, covariate_coefficients = np.split(initial_mean, [term.covariate_slice.start])
        draws = draw_nonlinear_starts(declared, term.observed, term.parents, rng)
        means += [np.append(draw, covariate_coefficients) for draw in draws]
    elif family.additive:  # At a fixed shape, a generalized linear model has one maximum.
        for _ in range(_LARGE_SAMPLE_DRAW_COUNT if is_large_sample else _LINEAR_DRAW_COUNT):
            # An exact fit to a random minimal subset, as in high-breakdown robust regression.
            subset = rng.choice(term.observation_count, term.mean_parameter_count, replace=False)
            means.append(np.linalg.lstsq(term.design.T[subset], term.observed[subset])[0])
    starts_per_shape = 1 if is_large_sample else max(_START_COUNT // len(shapes), _MIN_STARTS_PER_SHAPE)
    for shape in shapes:
        points = [_build_point(term, mean, shape) for mean in means]
        with np.errstate(all="ignore"):
            values = np.nan_to_num([term.evaluate(point) for point in points], nan=-np.inf)
        starts += [points[index] for index in values.argsort()[::-1][:starts_per_shape]]
    return starts


def _build_point(term: NodeLikelihood, mean: Floats, shape: Floats) -> Floats:
    """Return the point with these `mean` and `shape` parameters, and a robust estimate of the residuals' scale."""
    if not term.node.family.additive or not term.observation_count:
        mean = np.append(mean, np.zeros(int(term.node.family.additive)))
        return term.transform.unconstrain(np.append(mean, shape))
    with np.errstate(all="ignore"):
        distances, rank = np.abs(term.observed - term.evaluate_predictor(mean)), term.observation_count // 3
    if term.node.family is NORMAL and term.is_linear and distances.any():
        return np.append(mean, np.log(np.mean(distances**2)) / 2)  # The maximum, if `mean` is by least squares.
    tertile = np.partition(distances, rank)[rank]
    # The lower tertile ignores up to two thirds of the observations, and is about 1 / 2.2 of a normal or Student scale.
    # The lower bound keeps the logarithm finite when a third of the observations are fitted exactly.
    scale = max(2.2 * tertile, 1e-3 * term.residual_scale)
    return term.transform.unconstrain(np.concatenate((mean, [np.log(scale)], shape)))


def _list_initial_shapes(term: NodeLikelihood) -> list[Floats]:
    """Return the declared shape, then each parameter near each end of its range, where heavy tails add maxima."""
    parameters = list(term.node.shape_parameters.values())
    declared = np.array([parameter.start for parameter in parameters])
    shapes = [declared]
    for index, parameter in enumerate(parameters):
        # Without a bound, move by twice the start's magnitude. With one, stop short, as the gradient is 0 there.
        for bound, if_unbounded in ((parameter.lower, -parameter.start), (parameter.upper, 3 * parameter.start)):
            shape = declared.copy()
            shape[index] = bound + (parameter.start - bound) / 20 if np.isfinite(bound) else if_unbounded
            shapes.append(shape)
    return shapes
