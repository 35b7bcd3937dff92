"""Covariates: columns that precede every variable, and their design matrix.

The categorical covariate with the most levels is *absorbed* if it has many: regressions remove it as a fixed effect,
by subtracting level means. All other covariates become *dense* columns.
"""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.formula import CovariateTerms, expand_formula
from pplci.errors import BudgetError
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.r_factor import compute_r_factors

MAX_DENSE_LEVELS = 10
"""A categorical covariate with more levels is cheaper to absorb than to expand into indicators."""
MAX_DENSE_BYTES = 1_000_000_000

_MAX_QR_COLUMNS = 100
"""With more columns, a Gram matrix is much faster than a QR decomposition. With fewer, its threads may cost more."""
_GRAM_RANK_TOLERANCE = 1e-4
"""A larger Cholesky pivot of unit-length columns proves linear independence in spite of rounding."""
_RANK_TOLERANCE = 1e-10
"""A unit-length column is collinear with the earlier ones if its residual is shorter than this."""


@dataclass(frozen=True, eq=False)
class CovariateMatrix:
    """The covariates of some observations, as regressors. Without covariates it has no columns."""

    dense: Floats
    """`(column, row)`: numeric covariates, indicators of all levels but the first, and formula terms.

    The columns are centered over the whole sample.
    """
    dense_names: tuple[str, ...]
    dense_sources: tuple[str, ...]
    """For each dense column, the covariate or the formula term that it comes from."""
    is_expandable: Mask
    """`(column,)`: numeric covariates and indicators, from which a regression may build splines and interactions."""
    absorbed: Ints | None
    """`(row,)`: the level codes of the absorbed covariate, from 0 without gaps."""
    absorbed_name: str | None

    @staticmethod
    def build_empty(row_count: int) -> CovariateMatrix:
        return CovariateMatrix(np.empty((0, row_count)), (), (), np.empty(0, bool), None, None)

    def select_rows(self, row_indices: Ints) -> CovariateMatrix:
        """The same columns, with the remaining absorbed levels renumbered."""
        return CovariateMatrix(
            self.dense.take(row_indices, axis=1),
            self.dense_names,
            self.dense_sources,
            self.is_expandable,
            select_codes(self.absorbed, row_indices),
            self.absorbed_name,
        )

    @property
    def expandable_columns(self) -> Floats:
        """`(column, row)`: see `is_expandable`."""
        return self.dense if self.is_expandable.all() else self.dense[self.is_expandable]

    @property
    def expandable_names(self) -> tuple[str, ...]:
        return tuple(compress(self.dense_names, self.is_expandable))

    @property
    def fixed_columns(self) -> Floats:
        """`(column, row)`: the other formula terms, which enter every regression unchanged."""
        return self.dense[~self.is_expandable]

    @property
    def level_proportions(self) -> Floats:
        """`(level,)`: the proportion of rows at each absorbed level. Without an absorbed covariate, `[1.0]`."""
        return np.ones(1) if self.absorbed is None else np.bincount(self.absorbed) / len(self.absorbed)

    @property
    def column_count(self) -> int:
        """The number of coefficients, apart from the intercept."""
        return len(self.dense) + len(self.level_proportions) - 1

    def to_columns(self) -> Floats:
        """`(column, row)`: the dense columns, then centered indicators of all absorbed levels but the first."""
        if self.absorbed is None:
            return self.dense
        proportions = self.level_proportions
        indicators = np.arange(1, len(proportions))[:, None] == self.absorbed
        return np.concatenate((self.dense, indicators - proportions[1:, None]))

    def build_basis(self) -> OrthonormalBasis:
        """An orthonormal basis of the intercept and the covariates, as a batch of one."""
        return OrthonormalBasis.from_terms(np.vstack((np.ones(self.dense.shape[1]), self.dense))[None], self.absorbed)


@dataclass(frozen=True, eq=False)
class Covariates(CovariateMatrix):
    """The covariates of a whole sample, with their source columns. With an intercept, the matrix has full rank."""

    names: tuple[str, ...]
    """The names of the source columns."""
    frame: pd.DataFrame
    """The source columns: numbers as floats, dates as days, and the rest as categoricals."""
    is_numeric: Mask
    """`(column,)`: the dense columns that are numeric source columns."""
    terms: CovariateTerms
    redundant: tuple[str, ...]
    """The plain covariates that are collinear with the others, and so have no dense column."""

    @property
    def level_names(self) -> list[str]:
        """A name, such as "site[Oslo]", for each absorbed level."""
        name = self.absorbed_name
        return [] if name is None else [f"{name}[{level}]" for level in self.frame[name].cat.categories]


def select_codes(codes: Ints | None, row_indices: Ints) -> Ints | None:
    """The level or cluster codes of these rows, renumbered from 0 without gaps."""
    if codes is None:
        return None
    selected = codes[row_indices]
    return (np.bincount(selected) > 0).cumsum()[selected] - 1


class _DenseColumn(NamedTuple):
    name: str
    source: str | None
    """The plain covariate that it comes from, or None for a formula term."""
    values: Floats | Mask


def build_covariates(frame: pd.DataFrame, terms: CovariateTerms) -> Covariates:
    """`frame` has the columns of `terms`, without missing values or unused levels."""
    level_counts = {name: len(frame[name].cat.categories) for name in terms.plain if frame[name].dtype == "category"}
    absorbed_name = max(level_counts, key=level_counts.__getitem__, default=None)
    if absorbed_name is not None and level_counts[absorbed_name] <= MAX_DENSE_LEVELS:
        absorbed_name = None
    absorbed = None if absorbed_name is None else frame[absorbed_name].cat.codes.to_numpy(np.int64)
    unabsorbed_names = [name for name in terms.plain if name != absorbed_name]
    _check_memory_limit(sum(level_counts.get(name, 1) for name in unabsorbed_names), len(frame))
    columns = [column for name in unabsorbed_names for column in _encode_covariate(name, frame[name])]
    if terms.formula:
        expanded = expand_formula(terms.formula, frame)
        columns += [_DenseColumn(str(name), None, values.to_numpy()) for name, values in expanded.items()]

    dense = np.empty((len(columns), len(frame)))
    for centered, column in zip(dense, columns, strict=True):
        # Subtracting the first value makes a constant column exactly zero.
        np.subtract(column.values, column.values[0], out=centered, dtype=float)
        centered -= centered.mean()
    is_independent = _find_independent_columns(dense, absorbed)
    if not is_independent.all():
        dense, columns = dense[is_independent], list(compress(columns, is_independent))
    sources = {column.source for column in columns}
    is_expandable = [
        column.source is not None or _is_two_valued(values) for column, values in zip(columns, dense, strict=True)
    ]
    return Covariates(
        dense=dense,
        dense_names=tuple(column.name for column in columns),
        dense_sources=tuple(column.source or column.name.partition("[")[0] for column in columns),
        is_expandable=np.array(is_expandable, bool),
        absorbed=absorbed,
        absorbed_name=absorbed_name,
        names=terms.columns,
        frame=frame,
        is_numeric=np.array([column.name == column.source for column in columns], bool),
        terms=terms,
        redundant=tuple(name for name in unabsorbed_names if name not in sources),
    )


def _encode_covariate(name: str, column: pd.Series) -> list[_DenseColumn]:
    if column.dtype != "category":
        return [_DenseColumn(name, name, column.to_numpy())]
    codes = column.cat.codes.to_numpy()
    levels = list(enumerate(column.cat.categories))[1:]
    return [_DenseColumn(f"{name}[{level}]", name, codes == code) for code, level in levels]


def _is_two_valued(values: Floats) -> bool:
    return bool(((values == values.min()) | (values == values.max())).all())


def _check_memory_limit(column_count: int, row_count: int) -> None:
    if 8 * column_count * max(row_count, column_count) > MAX_DENSE_BYTES:
        raise BudgetError(
            f"The covariates need {column_count:,} columns of {row_count:,} rows, which exceeds the limit of "
            f"{MAX_DENSE_BYTES / 1e9:g} GB. Only the category with the most levels needs no indicator columns; merge "
            "levels of the others."
        )


def _find_independent_columns(dense: Floats, absorbed: Ints | None) -> Mask:
    """`(column,)`: whether each centered column is linearly independent of the absorbed levels and earlier columns."""
    norms = np.sqrt(np.einsum("cr,cr->c", dense, dense))
    is_independent = norms > 0
    if not is_independent.any():
        return is_independent
    within = dense[is_independent]
    within /= norms[is_independent, None]
    if absorbed is not None:
        level_counts = np.bincount(absorbed)
        for column in within:
            column -= (np.bincount(absorbed, column) / level_counts)[absorbed]
    # A Gram matrix keeps only half the digits, so it can prove independence, but not collinearity.
    if len(within) > _MAX_QR_COLUMNS and _is_well_conditioned(within @ within.T):
        return is_independent
    factors, _ = compute_r_factors(within[None], np.zeros((1, len(within))), np.zeros(within.shape[1], np.uint8), 1)
    is_independent[is_independent] = _run_gram_schmidt(factors[0, 0, 1:].T)
    return is_independent


def _is_well_conditioned(gram_matrix: Floats) -> bool:
    try:
        return bool(np.linalg.cholesky(gram_matrix).diagonal().min() > _GRAM_RANK_TOLERANCE)
    except np.linalg.LinAlgError:
        return False


def _run_gram_schmidt(matrix: Floats) -> Mask:
    """`(column,)`: whether each column, of at most unit length, is linearly independent of the earlier ones."""
    is_independent = np.zeros(matrix.shape[1], bool)
    basis = np.zeros(matrix.shape[::-1])
    for index, column in enumerate(matrix.T):
        # The second projection removes the rounding error that the first leaves along the basis.
        for _ in range(2):
            column = column - (basis @ column) @ basis
        norm = np.linalg.norm(column)
        if norm > _RANK_TOLERANCE:
            basis[index] = column / norm
            is_independent[index] = True
    return is_independent
