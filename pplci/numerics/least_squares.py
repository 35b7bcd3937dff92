"""Least squares on observations, for a batch of design matrices at once, through an orthonormal basis of each."""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.kernel import inline, kernel
from pplci.numerics.r_factor import compute_r_factors
from pplci.numerics.r_factor_regression import RANK_TOLERANCE, orthogonalize_columns

_TILE_ROWS = 512
_RIDGE = 1e-12


class OrthonormalBasis(NamedTuple):
    """The QR decomposition of each design matrix of a batch, after absorbing any fixed effects."""

    vectors: Floats
    """`(batch, term, observation)`: each term's residual on the earlier terms, at norm 1, or 0 if it is collinear."""
    leverage: Floats
    """`(batch, observation)`: the diagonal of the hat matrix."""
    slopes: Floats
    """`(batch, term, term)`: the unit upper triangular matrix that maps those residuals to the terms."""
    norms: Floats
    """`(batch, term)`: the norm of each term's residual."""
    fixed_effect_codes: Ints | None
    """`(observation,)`: contiguous codes of fixed effects. Their indicators precede the terms and have no vectors."""
    row_scale: Floats | None = None
    """`(observation,)`: for weighted least squares, the roots of the weights. All columns are multiplied by them."""

    @classmethod
    def from_terms(
        cls,
        terms: Floats,
        fixed_effect_codes: Ints | None = None,
        rank_tolerance: float = RANK_TOLERANCE,
        weights: Floats | None = None,
    ) -> OrthonormalBasis:
        """Decompose `terms`, `(batch, term, observation)`, which is overwritten. No constant is added."""
        batch_size, term_count, observation_count = terms.shape
        leverage = np.zeros((batch_size, observation_count))
        row_scale = None if weights is None else np.sqrt(weights)
        if row_scale is not None:
            terms *= row_scale
        if fixed_effect_codes is not None:
            terms = demean_by_group(terms, fixed_effect_codes, row_scale)
            leverage += compute_fixed_effect_leverage(fixed_effect_codes, weights)
        terms = np.ascontiguousarray(terms)
        factors, _ = compute_r_factors(terms, np.zeros(terms.shape[:2]), np.zeros(observation_count, np.uint8), 1)
        columns = np.arange(1, term_count + 1)
        orthogonalization = orthogonalize_columns(factors[:, 0], np.arange(batch_size), columns, rank_tolerance)
        norms = np.sqrt(orthogonalization.rss)
        _orthonormalize_terms(terms, leverage, orthogonalization.slopes, norms)
        return cls(terms, leverage, orthogonalization.slopes, norms, fixed_effect_codes, row_scale)

    @property
    def rank(self) -> Ints:
        """`(batch,)`, including the fixed effects."""
        fixed_effect_count = 0 if self.fixed_effect_codes is None else self.fixed_effect_codes.max() + 1
        return (self.norms > 0).sum(axis=1) + fixed_effect_count

    def compute_coordinates(self, columns: Floats) -> Floats:
        """Project `columns`, `(batch, column, observation)`, on the basis: `(batch, column, vector)`."""
        return columns @ self.vectors.swapaxes(1, 2)

    def compute_residuals(self, columns: Floats, coordinates: Floats | None = None) -> Floats:
        """`(batch, column, observation)`: the residuals of `columns`. Pass their `coordinates` if they are known."""
        fitted = (self.compute_coordinates(columns) if coordinates is None else coordinates) @ self.vectors
        return np.subtract(self.absorb_fixed_effects(columns), fitted, out=fitted)

    def absorb_fixed_effects(self, columns: Floats) -> Floats:
        """The residuals of `columns`, `(..., observation)`, on the fixed effects, if there are any."""
        if self.fixed_effect_codes is None:
            return columns
        return demean_by_group(columns, self.fixed_effect_codes, self.row_scale)

    def scale_rows(self, columns: Floats) -> Floats:
        """Multiply `columns`, `(..., observation)`, by `row_scale`, as the other methods expect."""
        return columns if self.row_scale is None else columns * self.row_scale

    def compute_coefficients(self, coordinates: Floats) -> Floats:
        """Convert `coordinates`, `(batch, column, vector)`, to regression coefficients, `(batch, column, term)`."""
        on_residuals = coordinates / np.where(self.norms > 0, self.norms, np.inf)[:, None]
        return np.linalg.solve(self.slopes, on_residuals.swapaxes(1, 2)).swapaxes(1, 2)


def compute_fixed_effect_leverage(codes: Ints, weights: Floats | None) -> Floats:
    """`(observation,)`: each observation's fraction of its level's total weight."""
    return (1 if weights is None else weights) / np.bincount(codes, weights)[codes]


def invert_with_ridge(gram: Floats, scale: Floats | float = 1.0) -> Floats:
    """Invert Gram matrices, `(..., column, column)`, that may be singular. `scale`, `(...)`, bounds their entries.

    One inverse regresses each column on all the others, where `OrthonormalBasis` would need a decomposition for each.
    """
    size = gram.shape[-1]
    regularized = gram + np.multiply.outer(_RIDGE * scale, np.eye(size))
    return 1 / regularized if size == 1 else np.linalg.inv(regularized)


@inline
def _subtract_earlier(vectors: Floats, weights: Floats, term: int, start: int, stop: int) -> None:
    """Four vectors at a time share their loads and stores of the term."""
    target = vectors[term, start:stop]
    for first in range(0, term - 3, 4):
        a, b, c, d = weights[first], weights[first + 1], weights[first + 2], weights[first + 3]
        source_a, source_b = vectors[first, start:stop], vectors[first + 1, start:stop]
        source_c, source_d = vectors[first + 2, start:stop], vectors[first + 3, start:stop]
        for row in range(target.size):
            target[row] -= a * source_a[row] + b * source_b[row] + c * source_c[row] + d * source_d[row]
    for earlier in range(term - term % 4, term):
        weight, source = weights[earlier], vectors[earlier, start:stop]
        for row in range(target.size):
            target[row] -= weight * source[row]


@kernel
def _orthonormalize_terms(terms: Floats, leverages: Floats, slopes: Floats, all_norms: Floats) -> None:
    """Forward substitution, a tile of rows at a time, so that the vectors stay in cache."""
    batch_size, term_count, row_count = terms.shape
    weights = np.empty(term_count)
    for item in range(batch_size):
        vectors, norms = terms[item], all_norms[item]
        for start in range(0, row_count, _TILE_ROWS):
            stop = min(start + _TILE_ROWS, row_count)
            leverage = leverages[item, start:stop]
            for term in range(term_count):
                for earlier in range(term):
                    weights[earlier] = slopes[item, earlier, term] * norms[earlier]
                _subtract_earlier(vectors, weights, term, start, stop)
                scale, target = 1 / norms[term] if norms[term] > 0 else 0.0, vectors[term, start:stop]
                for row in range(target.size):
                    target[row] *= scale
                    leverage[row] += target[row] * target[row]
