"""Partial the intercept and the covariates out of the variables, on the observations of any set of regimes.

A *stratum* is the rows of one regime at one absorbed level. Without an absorbed covariate, all rows have one level.
The *columns* are the dense covariates, scaled to unit length, followed by the centered variables. `statistics`
defines a *factor*.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix, Covariates
from pplci.errors import NotApplicableError
from pplci.numerics.grouping import sum_by_group
from pplci.numerics.kernel import kernel
from pplci.numerics.r_factor import compute_r_factors, merge_r_factors

RANK_TOLERANCE = 1e-11
"""A residual is rounding error if it is shorter than this fraction of its column's norm over all rows."""
_CHOLESKY_TOLERANCE = 1e-3
"""If every Cholesky pivot exceeds this fraction of its column's norm, the Gram matrix keeps ten digits."""


class StratumTable(NamedTuple):
    """The statistics of the nonempty strata, sorted by regime and then by level."""

    regime: Ints
    """`(stratum,)`."""
    level: Ints
    """`(stratum,)`."""
    counts: Floats
    """`(stratum,)`: the number of observations, or the sum of their sampling weights."""
    means: Floats
    """`(stratum, column)`."""
    within_factors: Floats
    """`(regime, column, row)`: the factor of the deviations from the stratum means."""
    residual_tolerances: Floats
    """`(variable,)`: the norm up to which a residual is rounding error."""


class PartialledFactor(NamedTuple):
    """The regression of the variables on the absorbed levels and the dense covariates, in factor form."""

    factor: Floats
    """`(variable, row)`, square: the factor of the residuals."""
    degrees_of_freedom: int
    """The number of observations minus the rank of the regressors."""
    whitener: Floats
    """`(direction, dense column)`: makes the dense columns orthonormal, once their level means are subtracted."""
    loadings: Floats
    """`(variable, direction)`: the variables' coefficients on those directions."""


@kernel
def _accumulate_strata(sums: Floats, counts: Floats, table: StratumTable, regimes: Mask) -> None:
    for stratum in range(table.regime.size):
        if regimes[table.regime[stratum]]:
            level, count = table.level[stratum], table.counts[stratum]
            counts[level] += count
            for column in range(sums.shape[1]):
                sums[level, column] += count * table.means[stratum, column]


def factorize_groups(columns: Floats, codes: Ints, group_count: int) -> Floats:
    """From `(column, row)` to a square factor for each group, `(group, column, row)`."""
    factors, _ = compute_r_factors(columns[None], np.zeros((1, len(columns))), codes, group_count)
    factors[:, :, 0] = 0.0
    # With the constant set to zero, a merge folds each factor's first row into the others.
    merged = merge_r_factors(factors, np.zeros(group_count, int), np.eye(group_count, dtype=bool))
    return np.ascontiguousarray(merged[:, 1:, 1:])


def _factorize_columns(columns: Floats) -> Floats:
    return factorize_groups(np.ascontiguousarray(columns), np.zeros(columns.shape[1], np.uint8), 1)[0]


class Strata:
    """Statistics from which any regimes can be pooled without another pass over the rows. They are computed lazily."""

    def __init__(
        self,
        values: Floats,
        dense: Floats,
        levels: Ints | None,
        codes: Ints,
        regime_count: int,
        weights: Floats | None = None,
    ) -> None:
        """`values` is `(variable, row)` and centered, `dense` is `(column, row)`, and `codes` are regime indices.

        With sampling `weights`, `(row,)` of mean 1, the regressions are weighted least squares.
        """
        self.weights = weights
        self.values = values
        self.dense = dense
        self.levels: Ints = np.zeros(len(codes), np.int64) if levels is None else levels
        self.codes = codes
        self.regime_count = regime_count
        self.level_count = int(self.levels.max(initial=0)) + 1

    def regroup(self, codes: Ints, group_count: int) -> Strata:
        """The same rows, with other groups as their regimes."""
        return Strata(self.values, self.dense, self.levels, codes, group_count, self.weights)

    def select_rows(self, row_indices: Ints) -> Strata:
        values, dense = self.values[:, row_indices], self.dense[:, row_indices]
        weights = None if self.weights is None else self.weights[row_indices]
        return Strata(values, dense, self.levels[row_indices], self.codes[row_indices], self.regime_count, weights)

    @cached_property
    def _row_counts(self) -> Ints:
        """`(regime,)`."""
        return np.bincount(self.codes, minlength=self.regime_count)

    @cached_property
    def dense_norms(self) -> Floats:
        """`(dense column,)`: the divisor that scales each to unit length."""
        norms = np.sqrt(np.vecdot(self.dense, self.dense))
        return np.where(norms > 0, norms, 1.0)

    @cached_property
    def table(self) -> StratumTable:
        keys, strata = np.unique(self.codes.astype(np.int64) * self.level_count + self.levels, return_inverse=True)
        counts = np.bincount(strata, self.weights).astype(float)
        columns = np.concatenate((self.dense, self.values))
        columns[: len(self.dense)] /= self.dense_norms[:, None]
        means = sum_by_group(columns if self.weights is None else columns * self.weights, strata, len(counts)) / counts
        for column, column_means in zip(columns, means, strict=True):
            column -= column_means[strata]
        if self.weights is not None:
            columns *= np.sqrt(self.weights)
        regime, level = np.divmod(keys, self.level_count)
        within_factors = factorize_groups(columns, self.codes, self.regime_count)
        tolerances = RANK_TOLERANCE * np.sqrt(np.vecdot(self.values, self.values))
        return StratumTable(regime, level, counts, np.ascontiguousarray(means.T), within_factors, tolerances)

    @cached_property
    def _gram_matrices(self) -> Floats:
        """`(regime, column, column)`: the uncentered sums of products."""
        table = self.table
        gram_matrices = table.within_factors @ table.within_factors.swapaxes(1, 2)
        weighted_means = table.means * np.sqrt(table.counts)[:, None]
        starts = np.searchsorted(table.regime, np.arange(1, self.regime_count))
        for gram_matrix, means in zip(gram_matrices, np.split(weighted_means, starts), strict=True):
            gram_matrix += means.T @ means
        return gram_matrices

    def compute_level_means(self, regimes: Mask) -> tuple[Floats, Floats]:
        """Each level's means, `(level, column)`, and its number of observations, `(level,)`, within `regimes`."""
        sums, counts = np.zeros((self.level_count, self.table.means.shape[1])), np.zeros(self.level_count)
        _accumulate_strata(sums, counts, self.table, np.ascontiguousarray(regimes))
        return sums / np.where(counts > 0, counts, 1)[:, None], counts

    def _compute_between_deviations(self, regimes: Mask, level_means: Floats) -> tuple[Floats, Ints]:
        """The weighted deviations of stratum means from level means, `(column, stratum)`, and the strata's regimes."""
        table = self.table
        is_selected = regimes[table.regime]
        deviations = table.means[is_selected] - level_means[table.level[is_selected]]
        return (deviations * np.sqrt(table.counts[is_selected])[:, None]).T, table.regime[is_selected]

    def partial_out(self, regimes: Mask) -> PartialledFactor:
        """Regress the variables on the covariates within `regimes`, where the covariates may be collinear."""
        means, counts = self.compute_level_means(regimes)
        between, _ = self._compute_between_deviations(regimes, means)
        factor = _factorize_columns(np.concatenate((*self.table.within_factors[regimes], between), axis=1))
        dense, variables = np.split(factor, [len(self.dense)])
        left, singular_values, right = np.linalg.svd(dense, full_matrices=False)
        is_nonzero = singular_values > RANK_TOLERANCE
        loadings = variables @ right[is_nonzero].T
        residuals = _factorize_columns(variables - loadings @ right[is_nonzero])
        residuals[np.linalg.norm(residuals, axis=1) <= self.table.residual_tolerances] = 0.0
        degrees_of_freedom = int(self._row_counts[regimes].sum() - np.count_nonzero(counts) - is_nonzero.sum())
        whitener = left.T[is_nonzero] / singular_values[is_nonzero, None]
        return PartialledFactor(residuals, degrees_of_freedom, whitener, loadings)

    def pool(self, regimes: Mask) -> tuple[Floats, int]:
        """The `factor` and `degrees_of_freedom` of `partial_out`, by a faster Cholesky decomposition where accurate."""
        means, counts = self.compute_level_means(regimes)
        weighted_means = means * np.sqrt(counts)[:, None]
        gram_matrix = self._gram_matrices[regimes].sum(axis=0)
        dense_count = len(self.dense)
        tolerances = np.concatenate((np.full(dense_count, RANK_TOLERANCE), self.table.residual_tolerances))
        min_pivots = np.maximum(_CHOLESKY_TOLERANCE * np.sqrt(gram_matrix.diagonal()), tolerances / _CHOLESKY_TOLERANCE)
        try:
            factor = np.linalg.cholesky(gram_matrix - weighted_means.T @ weighted_means)
            if (factor.diagonal() > min_pivots).all():
                rank = int(np.count_nonzero(counts)) + dense_count
                return factor[dense_count:, dense_count:], int(self._row_counts[regimes].sum()) - rank
        except np.linalg.LinAlgError:
            pass
        partialled = self.partial_out(regimes)
        return partialled.factor, partialled.degrees_of_freedom

    def allocate_degrees_of_freedom(self, regimes: Mask) -> Floats:
        """`(regime,)`: each regime's part of the pooled degrees of freedom, the sum of 1 - leverage over its rows."""
        table, dense_count = self.table, len(self.dense)
        means, counts = self.compute_level_means(regimes)
        whitener = self.partial_out(regimes).whitener
        between, stratum_regimes = self._compute_between_deviations(regimes, means)
        parts = np.bincount(
            table.regime, table.counts * (1 - 1 / np.maximum(counts, 1)[table.level]), self.regime_count
        )
        parts -= np.bincount(stratum_regimes, ((whitener @ between[:dense_count]) ** 2).sum(axis=0), self.regime_count)
        parts -= ((whitener @ table.within_factors[:, :dense_count]) ** 2).sum(axis=(1, 2))
        return np.where(regimes, np.maximum(parts, 0), 0.0)


class CovariateOffsets(NamedTuple):
    """The coefficients of the covariates in one mechanism. The offset that they add averages zero over the sample.

    Leading axes, if any, index posterior draws.
    """

    levels: Floats
    """`(..., level)`: the centered fixed effect of each absorbed level. Without an absorbed covariate, one zero."""
    dense: Floats
    """`(..., dense column)`."""

    @classmethod
    def from_coefficients(cls, covariates: CovariateMatrix, coefficients: Floats) -> CovariateOffsets:
        """From the coefficients of `covariates.to_columns()`."""
        dense, levels = np.split(coefficients, [len(covariates.dense)])
        levels = np.append(0.0, levels)
        return cls(levels - levels @ covariates.level_proportions, dense)

    def evaluate(self, covariates: CovariateMatrix, row_indices: Ints) -> Floats:
        """`(..., row)`: the offsets of these rows."""
        offsets = self.dense @ covariates.dense[:, row_indices]
        return offsets if covariates.absorbed is None else offsets + self.levels[..., covariates.absorbed[row_indices]]

    def select(self, draws: Ints | int | slice) -> CovariateOffsets:
        return CovariateOffsets(self.levels[draws], self.dense[draws])

    def to_dict(self, covariates: Covariates) -> dict[str, float]:
        coefficients = dict(zip(covariates.dense_names, self.dense.tolist(), strict=True))
        if covariates.absorbed is None:
            return coefficients
        return coefficients | dict(zip(covariates.level_names, self.levels.tolist(), strict=True))


class CovariateRegression:
    """Least squares on the intercept and the covariates, with a result for each observation of some regimes."""

    def __init__(self, strata: Strata, regimes: Mask) -> None:
        if strata.weights is not None:
            raise NotApplicableError("The regression on the covariates alone cannot use sampling weights.")
        self._strata = strata
        self.row_mask: Mask = regimes[strata.codes]
        """`(row of the sample,)`: the observations that are used."""
        self.level_codes: Ints = strata.levels[self.row_mask]
        """`(row,)`: their absorbed levels."""
        means, counts = strata.compute_level_means(regimes)
        self.level_counts = counts
        """`(level,)`: the number of observations used."""
        self._dense_means: Floats = means[:, : len(strata.dense)] * strata.dense_norms  # (level, dense column)
        self._whitener: Floats = np.zeros((0, len(strata.dense)))  # (direction, dense column)
        if self.row_mask.any():
            self._whitener = strata.partial_out(regimes).whitener / strata.dense_norms
        self.rank = int(np.count_nonzero(counts)) + len(self._whitener)
        self.degrees_of_freedom = len(self.level_codes) - self.rank

    @cached_property
    def values(self) -> Floats:
        """`(variable, row)`: the variables, minus the sample's centering offset."""
        return self._strata.values[:, self.row_mask]

    @property
    def residual_tolerances(self) -> Floats:
        """`(variable,)`: the norm up to which a variable's residual is rounding error."""
        return self._strata.table.residual_tolerances

    @cached_property
    def basis(self) -> Floats:
        """`(direction, row)`: an orthonormal basis of the dense columns, orthogonal to the absorbed levels."""
        within = self._strata.dense.compress(self.row_mask, axis=1)
        within -= self._dense_means.T.take(self.level_codes, axis=1)
        return self._whitener @ within

    @property
    def leverage(self) -> Floats:
        """`(row,)`."""
        return 1 / self.level_counts[self.level_codes] + np.einsum("dr,dr->r", self.basis, self.basis)

    def compute_level_means(self, responses: Floats) -> Floats:
        """From `(..., row)` to `(..., level)`."""
        return sum_by_group(responses, self.level_codes, len(self.level_counts)) / np.maximum(self.level_counts, 1)

    def compute_residuals(self, responses: Floats) -> Floats:
        """From `(..., row)` to the same shape."""
        within = responses - self.compute_level_means(responses).take(self.level_codes, axis=-1)
        return within - within @ self.basis.T @ self.basis

    def compute_coefficients(self, responses: Floats) -> tuple[Floats, CovariateOffsets]:
        """The intercept at the sample's mean covariates, and the coefficients, for `responses`, `(..., row)`."""
        means = self.compute_level_means(responses)
        return self.convert_coordinates(means, (responses - means.take(self.level_codes, axis=-1)) @ self.basis.T)

    def convert_coordinates(self, means: Floats, loadings: Floats) -> tuple[Floats, CovariateOffsets]:
        """The intercept at the sample's mean covariates, `(...)`, and the covariates' coefficients.

        The fitted values have the level `means`, `(..., level)`, and the `loadings` on `basis`, `(..., direction)`.
        Collinear columns get the minimum-norm coefficients, and a level without observations gets the fixed effect 0.
        """
        dense = loadings @ self._whitener
        level_intercepts = means - dense @ self._dense_means.T
        is_observed = self.level_counts > 0
        weights = is_observed * np.bincount(self._strata.levels)
        intercept = np.vecdot(level_intercepts, weights) / weights.sum()
        return intercept, CovariateOffsets(np.where(is_observed, level_intercepts - intercept[..., None], 0.0), dense)
