"""The fast path with covariates and many causes: regress the controls once, and update that fit for each cause.

In an orthonormal basis of the controls' terms, let the treated rows have the coordinates U, and let R be their
prediction errors under the controls' fit. Then R has covariance I + U U', and generalized least squares of R on the
terms that only the treated rows have equals the regression on both arms.

One thing differs from a separate fit for each cause: the sandwich takes each control's residual and leverage from the
regression of the controls alone, on the terms that all causes share.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.estimators.estimate import CLASSICAL, SANDWICH, Estimate
from pplci.estimators.rare_events import compute_rare_event_variance
from pplci.estimators.screens.covariate_terms import compute_index_coefficients
from pplci.estimators.screens.layout import CauseBatch, ScreenLayout, partition_causes, run_in_threads, store_tile
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import LEVERAGE_TOLERANCE

MAX_TREATED_ROWS = 1_500
"""The update is quadratic in a cause's rows. With more, a separate fit is as fast."""
MAX_FIXED_EFFECTS = 500
"""Here each fixed effect takes an indicator column."""
_MAX_TOTAL_LEVERAGE = 1e7
"""Of a cause's rows under the controls' fit. With more extrapolation than this, the update would lose its digits."""
_RANK_TOLERANCE = 1e-16
"""Of a term's squared norm on the controls. It is coarser than usual, since the update extrapolates their fit."""
_NOVEL_TERM_TOLERANCE = 1e-6
"""A combination of unit-norm terms that is 0 on all rows is computed as less than this."""
_MAX_GROUP_ROWS = 50_000
"""Treated rows whose terms and updates are in memory at once."""
_MAX_STEP_ELEMENTS = 2_000_000
"""Control rows times columns. Larger arrays cost more to allocate than to fill."""


def fit_with_shared_controls(layout: ScreenLayout, causes: Ints, output: Estimate) -> Ints:
    """Fill `output`, and return the `causes` for which it is valid.

    The other causes have covariates too far from the controls'.
    """
    is_far = np.zeros(len(layout.arms.causes), bool)
    for batch in layout.read_batches(causes):
        sizes = layout.arms.treated_counts[batch.causes]
        # An even number of equal groups keeps two cores busy.
        group_count = 2 * np.ceil(sizes.sum() / (2 * _MAX_GROUP_ROWS))
        groups = partition_causes(batch.causes, sizes, sizes.sum() / group_count)
        run_in_threads(partial(_fit_group, layout, batch, output, is_far), groups, "Fitting the targets")
    return causes[~is_far[causes]]


class _ControlFit(NamedTuple):
    """The regression of the controls alone, and the treated rows' terms in its basis."""

    vectors: Floats
    """`(vector, control)`: an orthonormal basis of the terms."""
    one_minus_leverage: Floats
    """`(control,)`."""
    treated_coordinates: Floats
    """`(treated row, vector)`: U."""
    novel_terms: Floats
    """`(treated row, term)`: combinations of terms that are 0 on all controls, such as a batch without controls."""

    @classmethod
    def from_terms(cls, terms: Floats, control_count: int) -> _ControlFit:
        """`terms` is `(term, row)`, with the controls first."""
        controls, treated = terms[:, :control_count], terms[:, control_count:]
        basis = OrthonormalBasis.from_terms(controls[None].copy(), rank_tolerance=_RANK_TOLERANCE)
        is_independent = basis.norms[0] > 0
        vectors = basis.vectors[0] if is_independent.all() else basis.vectors[0, is_independent]
        coordinates = treated.T @ basis.compute_coefficients(np.eye(len(terms))[None, is_independent])[0].T
        collinear = controls[~is_independent]
        novel_terms = treated[~is_independent].T - coordinates @ (vectors @ collinear.T)
        norms = np.linalg.norm(collinear, axis=1)
        novel_terms /= np.where(norms > 0, norms, 1.0)
        novel_terms[np.abs(novel_terms) < _NOVEL_TERM_TOLERANCE] = 0.0
        return cls(vectors, 1 - basis.leverage[0], coordinates, novel_terms)

    def orthonormalize_indices(self, covariates: Floats, boundaries: Ints) -> tuple[Floats, list[Floats]]:
        """Extend the basis by each cause's squared index. `boundaries` splits the treated rows by cause.

        `covariates` is `(column, row)`, with the controls first. Returns the new vectors, `(cause, control)`, which are
        0 where the term is collinear, and each cause's U with its new column last.
        """
        control_count = self.vectors.shape[1]
        covariates = covariates - covariates[:, :control_count].mean(axis=1, keepdims=True)
        controls, blocks = covariates[:, :control_count], np.split(covariates[:, control_count:], boundaries, axis=1)
        coefficients = compute_index_coefficients(np.array([block.mean(axis=1) for block in blocks]), controls)
        vectors = (coefficients @ controls) ** 2
        projections = vectors @ self.vectors.T
        vectors -= projections @ self.vectors
        squares = np.vecdot(vectors, vectors)
        norms = np.sqrt(np.where(squares > _RANK_TOLERANCE * np.vecdot(projections, projections), squares, np.inf))
        coordinates = np.split(self.treated_coordinates, boundaries)
        for index, shared in enumerate(coordinates):
            residual = (coefficients[index] @ blocks[index]) ** 2 - shared @ projections[index]
            coordinates[index] = np.column_stack((shared, residual / norms[index]))
        return vectors / norms[:, None], coordinates


class _Update(NamedTuple):
    """Linear maps of one cause's R, each `(..., treated row)`."""

    weights: Floats
    """To the treatment's coefficient."""
    residual_maker: Floats
    """To the residuals of the regression on both arms."""
    rank: int
    is_bounded: bool

    @classmethod
    def from_terms(cls, coordinates: Floats, novel_terms: Floats) -> _Update:
        """`coordinates` is U. The treated rows' own terms are `novel_terms`, and last a constant."""
        row_count = len(coordinates)
        whitener = np.linalg.inv(np.linalg.cholesky(np.eye(row_count) + coordinates @ coordinates.T))
        terms = np.vstack((novel_terms.T[novel_terms.any(axis=0)], np.ones(row_count)))
        basis = OrthonormalBasis.from_terms((terms @ whitener.T)[None])
        projections = basis.vectors[0] @ whitener
        residual_maker = whitener.T @ whitener - projections.T @ projections
        weights = projections[-1] / (basis.norms[0, -1] or np.inf)
        has_weight = weights**2 > LEVERAGE_TOLERANCE * (weights @ weights)
        depends_on_exact_fit = (has_weight & (residual_maker.diagonal() < LEVERAGE_TOLERANCE)).any()
        is_bounded = bool(basis.norms[0, -1] > 0 and not depends_on_exact_fit)
        return cls(weights, residual_maker, int(basis.rank[0]), is_bounded)

    @property
    def hc2_squares(self) -> Floats:
        """`(treated row,)`: the squared weights, over 1 minus the leverage."""
        one_minus_leverage = self.residual_maker.diagonal()
        return self.weights**2 / np.where(one_minus_leverage < LEVERAGE_TOLERANCE, np.inf, one_minus_leverage)

    def compute_df(self, control_rank: int, control_squares: Floats, control_hc2_squares: Floats) -> Floats:
        """The classical df, and Bell and McCaffrey's with an upper bound for the controls' small part of trace(A^2)."""
        hc2_squares, squared_entries = self.hc2_squares, self.residual_maker**2
        control_entries = np.maximum(self.residual_maker.diagonal() - squared_entries.sum(axis=1), 0)
        cross_term = control_hc2_squares.max() * hc2_squares @ control_entries
        trace_of_square = hc2_squares @ squared_entries @ hc2_squares + 2 * cross_term
        trace_of_square += control_hc2_squares @ control_squares
        trace = control_squares.sum() + self.weights @ self.weights
        classical_df = len(control_squares) + len(self.weights) - control_rank - self.rank
        sandwich_df = trace**2 / trace_of_square if trace_of_square > 0 else 1.0
        return np.maximum(np.array([classical_df, sandwich_df]), 1.0)


class _ControlMoments(NamedTuple):
    """The controls' contribution to each cause's estimate."""

    coordinates: Floats
    """`(vector, column)`: of the responses."""
    index_coordinates: Floats
    """`(cause, column)`: the same, on each cause's own vector."""
    squares: Floats
    """`(2, cause, column)`: sums of squared residuals, unweighted and with the sandwich's weights."""
    cross_products: Floats
    """The same, of products with the cause's residuals."""


def _fit_group(layout: ScreenLayout, batch: CauseBatch, output: Estimate, is_far: Mask, causes: Ints) -> None:
    """Set `is_far`, `(cause,)`, for the `causes` that are too far from the controls. Their `output` is invalid."""
    arms, boundaries = layout.arms, layout.arms.treated_counts[causes].cumsum()[:-1]
    rows = np.concatenate([arms.control_rows, *(arms.treated_rows[cause] for cause in causes)])
    design = layout.build_design(rows, arms.control_rows)
    terms = [design.fixed_terms[0], design.adjustment_matrix[0]]
    if (codes := design.fixed_effect_codes) is not None:
        terms.insert(1, np.arange(1, codes.max() + 1)[:, None] == codes)
    controls = _ControlFit.from_terms(np.vstack(terms), len(arms.control_rows))
    index_vectors, coordinates = controls.orthonormalize_indices(arms.covariates.dense[:, rows], boundaries)
    is_far[causes] = [(block**2).sum() > _MAX_TOTAL_LEVERAGE for block in coordinates]
    coordinates = [block * ~far for block, far in zip(coordinates, is_far[causes], strict=True)]
    updates = list(map(_Update.from_terms, coordinates, np.split(controls.novel_terms, boundaries), strict=True))
    # (cause, control): the controls' squared weights in each cause's coefficient.
    weight_coordinates = np.array([update.weights @ block for update, block in zip(updates, coordinates, strict=True)])
    squares = weight_coordinates[:, :-1] @ controls.vectors + weight_coordinates[:, -1:] * index_vectors
    squares *= squares
    has_residual = controls.one_minus_leverage > LEVERAGE_TOLERANCE
    hc2_squares = squares * (has_residual / np.maximum(controls.one_minus_leverage, LEVERAGE_TOLERANCE))
    shared = _sum_controls(
        batch, arms.control_rows, controls.vectors, index_vectors, hc2_squares, layout.cause_columns[causes]
    )

    for index, (cause, update) in enumerate(zip(causes.tolist(), updates, strict=True)):
        column = layout.cause_columns[cause]
        df = update.compute_df(len(controls.vectors) + index_vectors[index].any(), squares[index], hc2_squares[index])
        errors = batch.get_values(arms.treated_rows[cause])
        errors -= coordinates[index] @ np.vstack((shared.coordinates, shared.index_coordinates[index]))
        residuals, weights = update.residual_maker @ errors, update.hc2_squares
        variance = shared.squares[:, index] + (np.einsum("rc,rc->c", errors, residuals), weights @ residuals**2)
        covariance = np.array((errors[:, column], weights * residuals[:, column])) @ residuals
        covariance += shared.cross_products[:, index]
        for moments in (variance, covariance):
            moments[CLASSICAL] /= df[CLASSICAL]
            # A control of leverage 1 has no residual, so the pooled error variance replaces its square.
            moments[SANDWICH] += squares[index, ~has_residual].sum() * moments[CLASSICAL]
            moments[CLASSICAL] *= squares[index].sum() + update.weights @ update.weights
        variance += 0.0 if update.is_bounded else np.inf
        responses = np.append(layout.outcome_columns, column)
        variance, covariance = variance[:, responses], covariance[:, responses]
        max_weight = max(np.abs(update.weights).max(), np.sqrt(squares[index].max()))
        error_variance = variance[SANDWICH, :-1] / (squares[index].sum() + update.weights @ update.weights)
        variance[SANDWICH, :-1] += compute_rare_event_variance(max_weight, layout.event_size, error_variance)
        coefficient = (update.weights @ errors)[None, responses]
        estimate = Estimate(coefficient, variance[:, None], covariance[:, None], df[:, None, None])
        store_tile(output, np.array([cause]), slice(len(layout.outcomes)), estimate)


def _sum_controls(
    batch: CauseBatch, rows: Ints, vectors: Floats, index_vectors: Floats, hc2_squares: Floats, cause_columns: Ints
) -> _ControlMoments:
    column_count = batch.stored.shape[1]
    steps = split_into_slices(len(rows), _MAX_STEP_ELEMENTS // column_count)
    coordinates, index_coordinates = (
        np.zeros((len(vectors), column_count)),
        np.zeros((len(index_vectors), column_count)),
    )
    for step in steps:
        coordinates += vectors[:, step] @ batch.get_values(rows[step])
    squares, cross_products = np.zeros((2, 2, len(cause_columns), column_count))
    for step in steps:
        residuals = batch.get_values(rows[step])
        residuals -= vectors[:, step].T @ coordinates
        index_coordinates += index_vectors[:, step] @ residuals
        cross_products[CLASSICAL] += residuals[:, cause_columns].T @ residuals
        cross_products[SANDWICH] += (hc2_squares[:, step] * residuals[:, cause_columns].T) @ residuals
        residuals *= residuals
        squares[CLASSICAL] += residuals.sum(axis=0)
        squares[SANDWICH] += hc2_squares[:, step] @ residuals
    squares[CLASSICAL] = np.maximum(squares[CLASSICAL] - index_coordinates**2, 0)
    cross_products[CLASSICAL] -= np.take_along_axis(index_coordinates, cause_columns[:, None], 1) * index_coordinates
    return _ControlMoments(coordinates, index_coordinates, squares, cross_products)
