"""Regress all downstream variables jointly, also on regimes that intervene on some of them, in an unknown order.

Let W be the constant, the adjustment variables and the cause, and U = X - G W the residuals of the downstream variables
X. In a regime that intervenes on some of them, U is A z plus error, where z is the targets' part of U and A their
unknown effects. So such a regime is informative about G in every direction but those of A. docs/mathematics.md derives
the steps.

*Base* regimes intervene on no downstream variable, and *added* regimes do. All computations are in whitened
coordinates: on the base regimes, W is orthonormal and the residuals have unit covariance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.estimators.estimate import Estimate
from pplci.graph.matrices import compute_transitive_closure, multiply_boolean
from pplci.numerics.grouping import group_equal_rows
from pplci.numerics.least_squares import invert_with_ridge
from pplci.numerics.r_factor import merge_r_factors
from pplci.numerics.r_factor_regression import get_factor_columns, orthogonalize_columns
from pplci.numerics.sandwich import LEVERAGE_TOLERANCE, compute_sandwich_covariance
from pplci.problem.problem import Problem

_MIN_ADDED_PER_COLUMN = 2
"""Observations that an added regime needs per column. With fewer, its targets' effects would be too imprecise."""
_MIN_BASE_PER_COLUMN = 4
"""Observations that the base regimes need per column, since the weights are estimated from their residuals."""
_MIN_OBSERVATIONS = 12
"""However few the columns, an added regime needs this many observations, and the base regimes twice as many."""
_REGIME_OVERHEAD = 30_000
"""The cost of gathering one regime of one set, in operations of a dense solve."""
_GAUSS_NEWTON_STEPS = 2
"""One step is asymptotically efficient, and the second helps where the base regimes are small."""
_WHITENING_TOLERANCE = 1e-12
"""If a column's residual has less than this fraction of its squared norm, whitening would lose half the digits."""
_MAX_BATCH_ELEMENTS = 300_000
"""Bounds the size of one batch's largest array, which keeps it in cache."""


def group_outcomes(problem: Problem, outcomes: Ints) -> Iterator[tuple[Ints, Mask]]:
    """Yield the indices of `outcomes` that have the same possible ancestors, and the mask of those and the outcomes.

    The mask must be closed under ancestors, or an intervention outside it could change its variables' distribution.
    """
    ancestors = problem.memoize(_find_possible_ancestors)[outcomes]
    return ((indices, ancestors[indices[0]]) for indices in group_equal_rows(ancestors))


def _find_possible_ancestors(problem: Problem) -> Mask:
    return compute_transitive_closure(problem.knowledge.allowed).T | np.eye(problem.variable_count, dtype=bool)


class JointSpec(NamedTuple):
    """The variables and regimes of each regression of a batch. They depend on the design, and on no observed value."""

    adjustment_set: Mask
    downstream: Mask
    """`(set, variable)`: the variables that follow the cause, and are the outcome or its possible ancestors."""
    base_regimes: Mask
    added_regimes: Mask
    """`(set, regime)`. A set without added regimes gets no joint regression."""

    @classmethod
    def from_sets(cls, problem: Problem, cause: int, adjustment_set: Mask, ancestors: Mask) -> JointSpec:
        """`adjustment_set` is `(set, variable)`, and `ancestors` is from `group_outcomes`."""
        data = problem.data
        downstream = ancestors & ~adjustment_set
        downstream[:, cause] = False
        column_count = (adjustment_set | downstream).sum(axis=1, keepdims=True) + 2
        base = ~multiply_boolean(downstream, data.targeted.T)
        # A soft intervention changes a mechanism in unknown ways, and one on all these variables is uninformative.
        added = ~base & ~multiply_boolean(downstream, data.soft.T) & multiply_boolean(downstream, ~data.hard.T)
        added &= data.counts >= np.maximum(_MIN_ADDED_PER_COLUMN * column_count, _MIN_OBSERVATIONS)
        added &= (base @ data.counts)[:, None] >= np.maximum(_MIN_BASE_PER_COLUMN * column_count, 2 * _MIN_OBSERVATIONS)
        return cls(adjustment_set, downstream, base, added)

    def select(self, sets: Ints) -> JointSpec:
        return JointSpec._make(field[sets] for field in self)

    def count_operations(self) -> Floats:
        """`(set,)`: the approximate cost of each fit."""
        parameter_count = (self.adjustment_set.sum(axis=1) + 2.0) * self.downstream.sum(axis=1)
        regime_count = self.added_regimes.sum(axis=1)
        solve_cost = parameter_count**2 * (parameter_count + 10 * regime_count)
        return np.where(regime_count > 0, solve_cost + _REGIME_OVERHEAD * regime_count, 0.0)

    def split_batches(self) -> Iterator[Ints]:
        """Yield the indices of sets with added regimes, in batches of equal dimensions for one `JointRegression`."""
        sets = np.flatnonzero(self.added_regimes.any(axis=1))
        shapes = np.column_stack((self.adjustment_set[sets].sum(axis=1) + 2, self.downstream[sets].sum(axis=1)))
        for group in group_equal_rows(shapes):
            regime_count = self.added_regimes[sets[group]].sum(axis=1).max()
            element_count = max(shapes[group[0]].prod() ** 2, regime_count * (self.downstream.shape[1] + 1) ** 2)
            for span in split_into_slices(len(group), _MAX_BATCH_ELEMENTS // int(element_count)):
                yield sets[group[span]]


class _RegimeFits(NamedTuple):
    """The added regimes' regressions on z, at one value of G. The leading axes are `(set, added regime)`."""

    target_map: Floats
    """`(target, column)`: maps an observation to z."""
    target_precision: Floats
    """`(target, target)`: the inverse Gram matrix of z."""
    regressor_slopes: Floats
    """`(regressor, target)`: of W on z."""
    projection: Floats
    """`(downstream, downstream)`: onto the orthogonal complement of A."""
    residual_gram: Floats
    """`(regressor, regressor)`: of the residuals of W on z."""


class JointRegression:
    """Fits one batch of `JointSpec.split_batches`. `outcomes` is `(set, outcome)`."""

    def __init__(self, problem: Problem, cause: int, replicate: Ints, spec: JointSpec, outcomes: Ints) -> None:
        self._problem, self._replicate, self._spec = problem, replicate, spec
        set_count, downstream = len(replicate), get_factor_columns(spec.downstream)
        constant, cause_column = np.zeros((set_count, int(problem.model.intercept)), int), cause + 1
        regressors = constant, get_factor_columns(spec.adjustment_set), np.full((set_count, 1), cause_column)
        self._columns = np.hstack((*regressors, downstream))
        downstream_count = downstream.shape[1]
        self._regressor_count = regressor_count = self._columns.shape[1] - downstream_count
        self.df: Floats = spec.base_regimes @ problem.data.counts - float(regressor_count)
        root, self.is_solved = self._compute_root()
        self._whitener = np.linalg.inv(root)
        self._added_regimes = get_factor_columns(spec.added_regimes) - 1
        """`(set, added regime)`: regime indices, padded with negative values."""
        self._gram = self._compute_gram_matrices()
        self._targets = self._compute_target_directions(downstream - 1, root[:, regressor_count:, regressor_count:])

        # Only the last whitened regressor contains the cause.
        loadings = (outcomes[:, :, None] + 1 == downstream[:, None]) @ root[:, regressor_count:]
        loadings /= root[:, regressor_count - 1, regressor_count - 1, None, None]
        contrasts = np.zeros((*outcomes.shape, downstream_count, regressor_count))
        contrasts[..., -1] = loadings[:, :, regressor_count:]
        self._correction = np.zeros((set_count, downstream_count, regressor_count))
        """`(set, downstream, regressor)`: G minus its estimate on the base regimes."""
        for step in range(_GAUSS_NEWTON_STEPS):
            self._take_step(contrasts if step == _GAUSS_NEWTON_STEPS - 1 else contrasts[:, :0])
        base_slope = loadings[:, :, regressor_count - 1]
        self.slope: Floats = base_slope + (contrasts * self._correction[:, None]).sum(axis=(2, 3))
        """`(set, outcome)`, like `variance`."""

        # Estimated weights inflate the variance and deflate its estimate, each by about the fraction of variance that
        # they save, times their number over the sample size (as Kackar and Harville found for mixed models).
        variance, base_variance = (contrasts * self._weights).sum(axis=(2, 3)), (contrasts**2).sum(axis=(2, 3))
        saved_fraction = 1 - variance / np.where(base_variance > 0, base_variance, np.inf)
        self._inflation = 1 + 2 * saved_fraction * ((downstream_count - 1) / (self.df - downstream_count))[:, None]
        self.variance: Floats = variance * self._inflation

    def _compute_root(self) -> tuple[Floats, Mask]:
        """`(set, column, column)`: the lower triangular inverse of the whitener; and the sets that have one."""
        factors = merge_r_factors(self._problem.summary.factors, self._replicate, self._spec.base_regimes)
        slopes, rss = orthogonalize_columns(factors, np.arange(len(factors)), self._columns)
        root = slopes.mT * np.sqrt(rss)[:, None]
        centered_squares = (root[:, :, int(self._problem.model.intercept) :] ** 2).sum(axis=2)
        is_solved = (rss > _WHITENING_TOLERANCE * centered_squares).all(axis=1)
        root[:, :, self._regressor_count :] /= np.sqrt(self.df)[:, None, None]
        root[~is_solved] = np.eye(root.shape[1])
        return root, is_solved

    def _compute_gram_matrices(self) -> Floats:
        """`(set, added regime, column, column)`."""
        regimes, replicate = np.maximum(self._added_regimes, 0)[:, :, None], self._replicate[:, None, None]
        factors = self._whitener[:, None] @ self._problem.summary.factors[replicate, regimes, self._columns[:, None]]
        factors[(self._added_regimes < 0) | ~self.is_solved[:, None]] = 0.0
        return factors @ factors.mT

    def _compute_target_directions(self, downstream: Ints, root: Floats) -> Floats:
        """`(set, added regime, target, downstream)`: each target's residual as a unit vector, padded with zeros."""
        regimes = self._added_regimes
        is_target = self._problem.data.hard[np.maximum(regimes, 0)[:, :, None], downstream[:, None]]
        is_target[regimes < 0] = False
        indices = get_factor_columns(is_target.reshape(-1, downstream.shape[1])).reshape(*regimes.shape, -1) - 1
        directions = root / np.linalg.norm(root, axis=2, keepdims=True)
        return directions[np.arange(len(root))[:, None, None], np.maximum(indices, 0)] * (indices >= 0)[..., None]

    def _fit_regimes(self) -> _RegimeFits:
        split, correction, targets = self._regressor_count, self._correction[:, None], self._targets
        target_map = np.concatenate((-targets @ correction, targets), axis=3)
        cross_products = self._gram @ target_map.mT
        precision = _invert_gram(target_map @ cross_products)
        slopes = cross_products @ precision
        regressor_slopes = slopes[:, :, :split]
        effects = slopes[:, :, split:] - correction @ regressor_slopes
        projection = np.eye(correction.shape[2]) - effects @ _invert_gram(effects.mT @ effects) @ effects.mT
        residual_gram = self._gram[:, :, :split, :split] - regressor_slopes @ cross_products[:, :, :split].mT
        return _RegimeFits(target_map, precision, regressor_slopes, projection, residual_gram)

    def _take_step(self, contrasts: Floats) -> None:
        """Update G. Also solve for the weights of `contrasts`, `(set, outcome, downstream, regressor)`."""
        set_count, downstream_count, split = self._correction.shape
        parameter_count = downstream_count * split
        self._regime_fits = fits = self._fit_regimes()
        cross_products = self._gram[:, :, split:, :split] - self._correction[:, None] @ self._gram[:, :, :split, :split]
        score = (fits.projection @ cross_products).sum(axis=1) - self._correction
        # The information is the identity plus, for each regime, the Kronecker product of these two matrices.
        projections = fits.projection.reshape(set_count, -1, downstream_count**2)
        products = projections.mT @ fits.residual_gram.reshape(set_count, -1, split**2)
        information = products.reshape(set_count, downstream_count, downstream_count, split, split).swapaxes(2, 3)
        information = information.reshape(set_count, parameter_count, -1) + np.eye(parameter_count)
        right_sides = np.concatenate((score[:, None], contrasts), axis=1).reshape(set_count, -1, parameter_count)
        solution = np.linalg.solve(information, right_sides.mT).mT
        self._correction = self._correction + solution[:, 0].reshape(score.shape)
        self._weights = solution[:, 1:].reshape(contrasts.shape)

    def compute_estimate(self) -> Estimate:
        """For the first outcome, with an HC2-type sandwich whose df are the effective number of squared weights."""
        sample, counts, spec = self._problem.subsample, self._problem.data.counts, self._spec
        base_maps, added_maps = self._build_influence_maps()
        downstream_count, is_used = self._correction.shape[1], spec.base_regimes | spec.added_regimes
        sandwich, trace, trace_of_square = np.zeros((3, len(self._replicate)))
        for regime in np.flatnonzero(is_used.any(axis=0) & (counts > 0)):
            sets = np.flatnonzero(is_used[:, regime])
            regime_maps = added_maps[sets, (self._added_regimes[sets] == regime).argmax(axis=1)]
            maps = np.where(spec.base_regimes[sets, regime, None, None], base_maps[sets], regime_maps)
            values = sample.values.compress(sample.codes == regime, axis=2)
            values = np.concatenate((np.ones_like(values[:, :1]), values), axis=1)
            sampled_fraction = values.shape[2] / counts[regime]
            for span in split_into_slices(len(sets), _MAX_BATCH_ELEMENTS // values[0].size):
                batch = sets[span]
                mapped = maps[span] @ values[self._replicate[batch, None], self._columns[batch]]
                weights, residuals, leverage_roots = np.split(mapped, [downstream_count, 2 * downstream_count], axis=1)
                one_minus_leverage = np.maximum(1 - _sum_products(leverage_roots, leverage_roots), LEVERAGE_TOLERANCE)
                influence = _sum_products(weights, residuals) / np.sqrt(one_minus_leverage)
                sandwich[batch] += compute_sandwich_covariance(influence).variances / sampled_fraction
                squares = _sum_products(weights, weights)
                trace[batch] += squares.sum(axis=1) / sampled_fraction
                trace_of_square[batch] += (squares**2 / one_minus_leverage).sum(axis=1) / sampled_fraction**2
        variance = np.array((self.variance[:, 0], sandwich * self._inflation[:, 0]))[..., None]
        df = np.array((self.df, np.maximum(trace**2 / trace_of_square, 1.0)))[..., None]
        return Estimate(self.slope[:, :1], variance, variance, df)

    def _build_influence_maps(self) -> tuple[Floats, Floats]:
        """Stacked maps from an observation to its weights, its residuals, and a vector whose squared norm is leverage.

        They are `(set, ..., column)` for the base regimes, and `(set, added regime, ..., column)` for the others.
        """
        split, fits, whitener = self._regressor_count, self._regime_fits, self._whitener
        regressors, residuals = whitener[:, :split], whitener[:, split:] - self._correction @ whitener[:, :split]
        inverse_root = np.linalg.inv(np.linalg.cholesky(np.eye(split) + fits.residual_gram.sum(axis=1)))
        targets = fits.target_map @ whitener[:, None]
        residualized = regressors[:, None] - fits.regressor_slopes @ targets
        eigenvalues, eigenvectors = np.linalg.eigh(fits.target_precision)
        base = (self._weights[:, 0] @ regressors, residuals, inverse_root @ regressors, np.zeros_like(targets[:, 0]))
        added = (
            fits.projection @ self._weights[:, :1] @ residualized,
            np.broadcast_to(residuals[:, None], (*targets.shape[:2], *residuals.shape[1:])),
            inverse_root[:, None] @ residualized,
            np.sqrt(np.abs(eigenvalues))[..., None] * eigenvectors.mT @ targets,
        )
        return np.concatenate(base, axis=1), np.concatenate(added, axis=2)


def _sum_products(first: Floats, second: Floats) -> Floats:
    """Reduce two `(set, coordinate, observation)` to `(set, observation)`."""
    return np.einsum("sco,sco->so", first, second)


def _invert_gram(gram: Floats) -> Floats:
    """Constant intervention values can make targets collinear; the missing directions then get no weight."""
    return invert_with_ridge(gram, 1 + np.trace(gram, axis1=-2, axis2=-1))
