"""The default priors of `compiler.layout` on one regression, in the coordinates of its `NodeLikelihood`."""

import math

import numpy as np
from scipy.special import gammaln, ndtr

from pplci.arrays import Floats
from pplci.compiler.approximation import WEAK_PRIOR_FACTOR
from pplci.compiler.layout import LINK_SPREAD, Layout
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.likelihood.nodes import NodeLikelihood, ParameterTransform
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import Node
from pplci.numerics.newton import Derivatives
from pplci.problem.problem import Problem

_STEP = 1e-4
"""Of the central differences in a shape parameter's coordinate."""
_LOG_NORMALIZER = math.log(2 * math.pi) / 2


def _build_edgeless_layout(problem: Problem) -> Layout:
    """The priors of a level and a scale do not depend on the parents."""
    knowledge = BackgroundKnowledge.from_dag(np.zeros_like(problem.knowledge.allowed))
    return Layout(problem.with_knowledge(knowledge), custom_priors=False)


class MechanismPrior:
    """What the priors of all parent sets of one mechanism share. `largest` is its term with every allowed parent.

    Attributes
    ----------
    moments
        By coefficient's name, the location and the precision root of its column.
    """

    def __init__(self, problem: Problem, mechanism: int, largest: NodeLikelihood) -> None:
        node, data, strength_root = largest.node, problem.data, math.sqrt(problem.model.priors.strength)
        layout = problem.memoize(_build_edgeless_layout)
        prior, variable, component = layout.prior, data.index(node.name), layout.components[mechanism][0]
        columns = node.predictors[0].build_columns(dict(zip(data.variables, data.rows.values[0], strict=True)))
        self.moments = {name: (np.mean(each), strength_root * np.std(each) or 1.0) for name, each in columns.items()}
        self.moments |= {
            get_weight_name(name): (location, root)
            for name, location, root in zip(data.variables, prior.location, prior.precision_root, strict=True)
        }
        self.unit, self.level_mean = component.unit, component.level_mean
        self.variance_rate = float(prior.variance_rate[variable])
        self.compute_variance_shape = prior.compute_variance_shape
        spread = LINK_SPREAD * self.unit
        if node.family.additive:
            spread = WEAK_PRIOR_FACTOR * (float(data.rows.values[0, variable].std()) or 1.0)
        self.covariate_roots = data.covariate_matrix.to_columns().std(axis=1) / spread
        self.shape_prior = _ShapePrior(node, self.unit)


class _ShapePrior:
    """Independent truncated normal distributions, with the Jacobian of the parameters' transform."""

    def __init__(self, node: Node, unit: float) -> None:
        parameters = list(node.shape_parameters.values())
        self._transform = ParameterTransform(parameters)
        rows = [
            (each.start, each.spread or WEAK_PRIOR_FACTOR * max(abs(each.start), unit), each.lower, each.upper)
            for each in parameters
        ]
        self._mean, self._sd, lower, upper = np.reshape(rows, (-1, 4)).T[:, :, None]
        mass = ndtr((upper - self._mean) / self._sd) - ndtr((lower - self._mean) / self._sd)
        self._log_normalizer = np.log(mass * self._sd) + _LOG_NORMALIZER
        # The transform between two bounds is periodic, and only one period has mass.
        self._max_coordinate = np.where(np.isfinite(upper - lower), math.pi / 2, np.inf)

    def evaluate(self, coordinates: Floats) -> Floats:
        """Return each log density. Both are `(shape parameter, draw)`."""
        values, slopes, _ = self._transform.constrain(coordinates)
        log_density = np.log(np.abs(slopes)) - ((values - self._mean) / self._sd) ** 2 / 2 - self._log_normalizer
        return np.where(np.abs(coordinates) < self._max_coordinate, log_density, -np.inf)


class RegressionPrior:
    """The normalized prior of the points of `term`. Its coefficients are normal, given any scale."""

    def __init__(self, shared: MechanismPrior, term: NodeLikelihood) -> None:
        predictor, self._shared = term.node.predictors[0], shared
        names = [name for name in predictor.parameters if name != predictor.intercept_name]
        locations, roots = np.reshape([shared.moments[name] for name in names], (-1, 2)).T
        has_level, predictor_count = predictor.intercept_name is not None, len(term.predictor_starts)
        # `root @ coefficients - center` is standard normal, after the level and the weights are divided by the spread.
        root = np.diag([*[1.0] * has_level, *roots, *shared.covariate_roots])
        self._center = np.zeros(predictor_count * len(root))
        if has_level:
            root[0, 1:], response_mean = term.compute_level_shift(locations)
            self._center[0] = shared.level_mean - response_mean
        self._root = np.kron(np.eye(predictor_count), root)
        self._has_spread = np.tile(np.arange(len(root)) < len(predictor.parameters), predictor_count)
        self._constant = predictor_count * (np.log(root.diagonal()).sum() - len(root) * _LOG_NORMALIZER)
        self._has_scale, self._spread_count = term.node.family.additive, int(self._has_spread.sum())
        self._shape_start = len(self._center) + self._has_scale
        self._variance_shape = float(shared.compute_variance_shape(len(names)))
        if self._has_scale:
            self._constant += self._variance_shape * math.log(shared.variance_rate) - gammaln(self._variance_shape)
            self._constant += math.log(2)

    def _standardize_points(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the log spread, `(draw,)`, and the coefficients' divisors and deviations, `(draw, coefficient)`."""
        count = len(self._center)
        constant = np.full(len(points), math.log(LINK_SPREAD * self._shared.unit))
        log_spread = points[:, count] if self._has_scale else constant
        divisors = np.exp(log_spread[:, None] * self._has_spread)
        return log_spread, divisors, (points[:, :count] @ self._root.T - self._center) / divisors

    def evaluate(self, points: Floats) -> Floats:
        """Return the log density, `(draw,)`, of `points` by `(draw, coordinate)`."""
        log_spread, _, deviations = self._standardize_points(points)
        log_density = self._constant - (deviations**2).sum(axis=1) / 2 - self._spread_count * log_spread
        if self._has_scale:
            log_density -= 2 * self._variance_shape * log_spread + self._shared.variance_rate * np.exp(-2 * log_spread)
        if points.shape[1] > self._shape_start:
            log_density += self._shared.shape_prior.evaluate(points[:, self._shape_start :].T).sum(axis=0)
        return log_density

    def differentiate(self, point: Floats) -> Derivatives:
        (log_spread,), (divisors,), (deviations,) = self._standardize_points(point[None])
        count, root = len(deviations), self._root / divisors[:, None]
        gradient, hessian = np.zeros(len(point)), np.zeros((len(point), len(point)))
        gradient[:count], hessian[:count, :count] = -deviations @ root, -root.T @ root
        if self._has_scale:
            scaled = deviations * self._has_spread
            squares = scaled @ scaled + 2 * self._shared.variance_rate * np.exp(-2 * log_spread)
            gradient[count] = squares - self._spread_count - 2 * self._variance_shape
            hessian[count, count] = -2 * squares
            hessian[count, :count] = hessian[:count, count] = 2 * scaled @ root
        if (shapes := np.arange(self._shape_start, len(point))).size:
            below, center, above = self._shared.shape_prior.evaluate(point[shapes, None] + [-_STEP, 0, _STEP]).T
            gradient[shapes] = (above - below) / (2 * _STEP)
            hessian[shapes, shapes] = (above - 2 * center + below) / _STEP**2
        return Derivatives(float(self.evaluate(point[None])[0]), gradient, hessian)
