"""Test the mean and the family of a node that is not `Node.is_simple`, if its predictors are regressions.

The node is refitted with groups as fixed effects, so that its rows are independent. If the groups are too small for
that, it is fitted without them, and only its mean is tested, with a cluster-robust variance. Loads PyTensor.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.special import ndtri

from pplci.arrays import Floats, Ints
from pplci.compiler.derivatives import CACHE_SIZE, build_gradients, prepare_for_differentiation
from pplci.data.dependence import DesignEffect
from pplci.diagnostics.findings import MISSPECIFIED_FAMILY, Finding
from pplci.diagnostics.score_tests import COLLINEARITY_TOLERANCE, ScoreTest
from pplci.model.families import LOWER_BOUND, UPPER_BOUND
from pplci.model.family import Arguments
from pplci.model.links import Link, Tensor
from pplci.model.node import MEAN, SCALE, Node
from pplci.numerics.newton import NO_SMOOTHING, Derivatives, maximize
from pplci.numerics.pytensor_interpreter import CompiledFunction, compile_graph, disable_compiler

MAX_COEFFICIENT_COUNT = 300
MIN_OBSERVATIONS_PER_COEFFICIENT = 10
_MAX_PREDICTOR_COUNT = 15
"""The Hessian takes one pass over the rows for each."""
_STEP = 1e-5
_DRAW_COUNT = 200
"""For each row. Its rank among them, with ties broken at random, is uniform under the model."""
_POLYNOMIAL_DEGREE = 4
_RIDGE_OBSERVATIONS = 10
_DESCRIPTIONS = (
    ("lower values", "higher values"),
    ("less spread", "more spread"),
    ("errors that lean further left", "errors that lean further right"),
    ("lighter tails", "heavier tails"),
)
"""By the degree of the polynomial, for a negative and a positive component."""


def _list_targets(node: Node) -> list[str]:
    """Every parameter of the family is a predictor here. A constant one has only an intercept."""
    return [*(predictor.target for predictor in node.predictors), *[SCALE] * node.has_scale, *node.shape_parameters]


def _build_arguments(node: Node, predictors: Iterable[Tensor], inputs: dict[str, Tensor]) -> Arguments:
    by_target = dict(zip(_list_targets(node), predictors, strict=True))
    shape = {name: node.family.get_link(name).apply_inverse(by_target[name]) for name in node.shape_parameters}
    scale = Link.LOG.apply_inverse(by_target[SCALE]) if node.has_scale else 1.0
    return node.combine_predictors(by_target, inputs, scale, shape)


@lru_cache(maxsize=CACHE_SIZE)
def _compile_scores(node: Node, input_names: tuple[str, ...]) -> CompiledFunction:
    """From the values, the inputs and the predictors to the log-likelihood and each predictor's scores, by row."""
    observed, inputs = pt.dvector(), {name: pt.dvector() for name in input_names}
    predictors = [pt.dvector() for _ in _list_targets(node)]
    with disable_compiler():
        log_likelihood = node.family.build_log_likelihood(observed, *_build_arguments(node, predictors, inputs))
        total, _ = prepare_for_differentiation(log_likelihood.sum())
        return compile_graph([observed, *inputs.values(), *predictors], [total, *build_gradients(total, predictors)])


class _Regression:
    """An `Objective` in the coefficients of all predictors."""

    is_nonsmooth = False

    def __init__(self, node: Node, observed: Floats, inputs: dict[str, Floats], extra: dict[str, Floats]) -> None:
        """`extra` holds further columns by target, `(column, row)`."""
        self.node, self.observed, self.inputs = node, observed, inputs
        count, by_target = len(observed), {predictor.target: predictor for predictor in node.predictors}
        self.designs: list[Floats] = []
        """By predictor: an orthogonal basis of its columns, `(column, row)`."""
        self.offsets = np.zeros((len(_list_targets(node)), count))
        for index, target in enumerate(_list_targets(node)):
            columns = by_target[target].build_columns(inputs).values() if target in by_target else [1.0]
            design = np.array([np.broadcast_to(column, count) for column in (*columns, *extra.get(target, ()))])
            self.designs.append(_orthogonalize_design(design.reshape(-1, count)))
            self.offsets[index] = by_target[target].build_offset(inputs) if target in by_target else 0.0
        self._splits = np.cumsum([len(design) for design in self.designs])
        self.parameter_count = int(self._splits[-1])
        self._units = np.ones(len(self.designs))
        self._units[0] = observed.std() if node.family.additive else 1.0
        self._function = _compile_scores(node, tuple(inputs))

    def build_start(self) -> Floats:
        family = self.node.family
        values = {name: family.get_link(name).apply(np.float64(each.start)) for name, each in family.shape.items()}
        values |= {MEAN: family.estimate_predictor(self.observed), SCALE: np.log(self.observed.std() or 1.0)}
        targets = zip(_list_targets(self.node), self.designs, self.offsets, strict=True)
        return np.concatenate([design @ (values[target] - offset) for target, design, offset in targets]) / len(
            self.observed
        )

    def compute_predictors(self, point: Floats) -> Floats:
        """Return `(predictor, row)`."""
        blocks = zip(np.split(point, self._splits[:-1]), self.designs, strict=True)
        return self.offsets + [coefficients @ design for coefficients, design in blocks]

    def compute_scores(self, predictors: Floats) -> tuple[float, Floats]:
        """Return the log-likelihood, and its derivative in each predictor, `(predictor, row)`."""
        value, *scores = self._function(self.observed, *self.inputs.values(), *predictors)
        return float(value), np.array([np.broadcast_to(score, len(self.observed)) for score in scores])

    def compute_curvatures(self, predictors: Floats) -> Floats:
        """Return the second derivatives, `(predictor, predictor, row)`, by central differences of the scores."""
        steps = _STEP * np.diag(self._units)[:, :, None]
        changes = [
            self.compute_scores(predictors + step)[1] - self.compute_scores(predictors - step)[1] for step in steps
        ]
        return np.array(changes) / (2 * _STEP * self._units[:, None, None])

    def expand_scores(self, by_predictor: Floats) -> Floats:
        """Apply the chain rule, from `(predictor, row)` to `(coefficient, row)`."""
        return np.concatenate([design * row for design, row in zip(self.designs, by_predictor, strict=True)])

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        return self.compute_scores(self.compute_predictors(point))[0]

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        predictors = self.compute_predictors(point)
        value, scores = self.compute_scores(predictors)
        rows = zip(self.designs, self.compute_curvatures(predictors), strict=True)
        hessian = np.concatenate([design @ self.expand_scores(curvatures).T for design, curvatures in rows])
        return Derivatives(value, self.expand_scores(scores).sum(axis=1), (hessian + hessian.T) / 2)


def _orthogonalize_design(design: Floats) -> Floats:
    """Return rows with a mean square of 1 and the same span."""
    if not len(design):
        return design
    norms = np.maximum(np.linalg.norm(design, axis=1, keepdims=True), 1e-300)
    _, singular_values, basis = np.linalg.svd(design / norms, full_matrices=False)
    return basis[singular_values**2 > COLLINEARITY_TOLERANCE] * np.sqrt(design.shape[1])


class DistributionalFit(NamedTuple):
    regression: _Regression
    point: Floats
    clusters: Ints | None
    """`(row,)`: the groups that the fit ignores, if any."""

    @property
    def location(self) -> Floats:
        """`(row,)`: the main predictor."""
        return self.regression.compute_predictors(self.point)[0]

    def score_added_terms(self, columns: Floats, design_effect: DesignEffect) -> ScoreTest:
        """Test each of `columns`, `(column, row)`, as a term of the main predictor. NaN where there is no test."""
        regression, count = self.regression, columns.shape[1]
        predictors = regression.compute_predictors(self.point)
        scores, curvatures = regression.compute_scores(predictors)[1], regression.compute_curvatures(predictors)[0]
        hessian = regression.differentiate(self.point).hessian
        cross = columns @ regression.expand_scores(curvatures).T
        coefficients = np.linalg.lstsq(hessian, cross.T, rcond=1e-12)[0].T
        efficient = columns * scores[0] - coefficients @ regression.expand_scores(scores)
        information = np.vecdot(coefficients, cross) - columns**2 @ curvatures[0]
        variance, df = np.vecdot(efficient, efficient), count - regression.parameter_count
        if self.clusters is not None:
            totals = np.array([np.bincount(self.clusters, row) for row in efficient])
            variance, df = np.maximum(variance, np.vecdot(totals, totals)), len(np.unique(self.clusters)) - 1
        # The larger of the model's variance and the sandwich variance.
        variance = np.maximum(np.maximum(variance, information) * count / (count - regression.parameter_count), 1e-300)
        design = regression.designs[0]
        residuals = columns - columns @ design.T @ design / count
        is_collinear = np.vecdot(residuals, residuals) <= COLLINEARITY_TOLERANCE * np.vecdot(columns, columns)
        statistic = np.where(is_collinear, np.nan, efficient.sum(axis=1) ** 2 / variance)
        return ScoreTest(design_effect.compute_pvalue(statistic, 1, df), statistic / count)

    def compute_ranks(self) -> Floats:
        """`(row,)`: the randomized probability integral transform. A censored row's is drawn beyond its bound.

        The seed is fixed, so that the result depends only on the data.
        """
        regression, rng = self.regression, np.random.default_rng(0)
        observed, inputs = regression.observed, regression.inputs
        predictors = regression.compute_predictors(self.point)
        predictor, scale, shape = _build_arguments(regression.node, predictors, inputs)
        shape = {name: value for name, value in shape.items() if name not in (LOWER_BOUND, UPPER_BOUND)}
        draws = regression.node.family.draw(rng, np.tile(predictor, (_DRAW_COUNT, 1)), np.asarray(scale), shape)
        lower = np.where(observed <= inputs.get(LOWER_BOUND, -np.inf), 0, (draws < observed).sum(axis=0))
        upper = np.where(observed >= inputs.get(UPPER_BOUND, np.inf), _DRAW_COUNT, (draws <= observed).sum(axis=0))
        return rng.uniform(lower, upper + 1) / (_DRAW_COUNT + 1)

    def compute_quantile_residuals(self) -> Floats:
        return ndtri(self.compute_ranks())

    def test_family(self, design_effect: DesignEffect) -> Finding | None:
        """Neyman's smooth test of the ranks, with each component orthogonalized to the scores."""
        regression, node = self.regression, self.regression.node
        if self.clusters is not None:
            return None
        degree, count = _POLYNOMIAL_DEGREE, len(regression.observed)
        polynomials = np.polynomial.legendre.legvander(2 * self.compute_ranks() - 1, degree)[:, 1:]
        polynomials *= np.sqrt(2 * np.arange(degree) + 3)
        scores = regression.expand_scores(regression.compute_scores(regression.compute_predictors(self.point))[1]).T
        scores /= np.maximum(np.linalg.norm(scores, axis=0), 1e-300)
        residuals = polynomials - scores @ np.linalg.lstsq(scores, polynomials, rcond=1e-8)[0]
        df, total = count - regression.parameter_count, residuals.sum(axis=0)
        variance = residuals.T @ residuals * count / df + _RIDGE_OBSERVATIONS * np.eye(degree)
        statistic = total @ np.linalg.solve(variance, total)
        worst = int(np.abs(total).argmax())
        detail = f"{_DESCRIPTIONS[worst][int(total[worst] > 0)]} than {node.family.name}"
        pvalue = float(design_effect.compute_pvalue(statistic / degree, degree, df))
        return Finding(node.name, "all", MISSPECIFIED_FAMILY, pvalue, float(statistic / (statistic + count)), detail)


def fit_distributional_node(
    node: Node, observed: Floats, inputs: dict[str, Floats], covariates: Floats, groups: dict[str, Ints]
) -> DistributionalFit | None:
    """None if the node cannot be tested. `covariates` is `(column, row)`, and the other arrays are `(row,)`."""
    if (
        not all(predictor.is_regression for predictor in node.predictors)
        or len(_list_targets(node)) > _MAX_PREDICTOR_COUNT
    ):
        return None
    max_count = min(len(observed) // MIN_OBSERVATIONS_PER_COEFFICIENT, MAX_COEFFICIENT_COUNT)
    extra = {predictor.target: covariates for predictor in node.predictors if predictor.takes_covariates}
    levels = {group: np.unique(codes) for group, codes in groups.items()}
    effect_count = sum(len(levels[term.group]) * len(term.effect_names) for term in node.group_terms)
    clusters = None
    # In a discrete node, a group without variation has no finite effect.
    if effect_count + len(node.parameters) + len(covariates) <= max_count and not node.family.discrete:
        for term in node.group_terms:
            indicators = levels[term.group][:, None] == groups[term.group]
            columns = [indicators * column for column in term.build_columns(inputs)]
            extra[term.target] = np.vstack((extra.get(term.target, covariates[:0]), *columns))
    elif node.group_terms:
        # Otherwise the marginal mean has a different form, or no single clustering covers the dependence.
        has_slopes = any(term.terms.terms for term in node.group_terms)
        if (has_slopes and not node.family.additive) or len(groups) > 1:
            return None
        (clusters,) = groups.values()
    regression = _Regression(node._replace(group_terms=()), observed, inputs, extra)
    if regression.parameter_count > max_count + len(node.family.shape) + 1:
        return None
    solution = maximize(regression, regression.build_start())
    return DistributionalFit(regression, solution.point, clusters) if solution.converged else None
