"""The design matrix that all conditional models share, kept current as the imputed values change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.imputation.columns import ModelColumn

_MAX_BATCH_ROWS = 1_000


class Factor(NamedTuple):
    """One basis function of one column."""

    column: int
    basis: int


type Term = tuple[Factor, ...]
"""The product of at most two factors, of different columns. The empty product is the intercept."""


def list_linear_terms(columns: Sequence[ModelColumn]) -> list[Term]:
    """The intercept, then each column's z-score or indicators."""
    factors = [Factor(index, basis) for index, column in enumerate(columns) for basis in range(column.linear_count)]
    return [(), *((factor,) for factor in factors)]


def get_term_columns(terms: Sequence[Term]) -> Ints:
    """`(term, 2)`: the column of each factor, or -1 for none."""
    return np.array([[factor.column for factor in term] + [-1] * (2 - len(term)) for term in terms], int).reshape(-1, 2)


def evaluate_terms(columns: Sequence[ModelColumn], terms: Sequence[Term], rows: Ints | slice) -> Floats:
    """`(row, term)`, at the current values."""
    factors = {factor for term in terms for factor in term}
    bases = {
        (index, basis): columns[index].evaluate_basis(basis, columns[index].values[rows]) for index, basis in factors
    }
    matrix = np.ones((len(terms), len(columns[0].values[rows])))
    for product, term in zip(matrix, terms, strict=True):
        for factor in term:
            product *= bases[factor]
    return matrix.T


class Design:
    """The features are the linear terms, the `nonlinear_terms`, and with `clusters` the linear terms' cluster means.

    Cluster means separate within-cluster from between-cluster slopes (Mundlak 1978).
    """

    def __init__(self, columns: Sequence[ModelColumn], nonlinear_terms: Sequence[Term], clusters: Ints | None) -> None:
        self.columns, self._clusters = columns, clusters
        linear_terms = list_linear_terms(columns)
        self.linear_count = len(linear_terms)
        self.terms = [*linear_terms, *nonlinear_terms]
        averaged_terms = [] if clusters is None else linear_terms[1:]
        self.feature_columns = get_term_columns([*self.terms, *averaged_terms])
        """`(feature, 2)`."""
        self.matrix = np.zeros((len(columns[0].values), len(self.feature_columns)))
        """`(row, feature)`."""
        self.matrix[:, : len(self.terms)] = evaluate_terms(columns, self.terms, slice(None))
        self.gram = self.matrix.T @ self.matrix
        self.update_cluster_means()

    def update_cluster_means(self) -> None:
        if self._clusters is None:
            return
        sizes = np.bincount(self._clusters)
        for feature, values in enumerate(self.matrix.T[1 : self.linear_count], len(self.terms)):
            self.matrix[:, feature] = (np.bincount(self._clusters, values) / sizes)[self._clusters]
        self.gram = self.matrix.T @ self.matrix

    def find_features(self, is_allowed: Mask, has_cluster_mean: Mask) -> Ints:
        """The features that use only allowed columns, from the intercept on. Both masks are `(column,)`."""
        is_used = np.append(is_allowed, True)[self.feature_columns].all(axis=1)
        is_used[len(self.terms) :] &= has_cluster_mean[self.feature_columns[len(self.terms) :, 0]]
        return np.flatnonzero(is_used)

    def select_block(self, rows: Ints, features: Ints) -> Floats:
        """`(row, feature)`: a copy of part of `matrix`, made in batches to avoid a temporary of all its features."""
        block = np.empty((len(rows), len(features)))
        for batch in split_into_slices(len(rows), _MAX_BATCH_ROWS):
            self.matrix.take(rows[batch], axis=0).take(features, axis=1, out=block[batch], mode="clip")
        return block

    def find_terms(self, index: int) -> Ints:
        """The terms that have a factor of column `index`."""
        return np.flatnonzero((self.feature_columns[: len(self.terms)] == index).any(axis=1))

    def evaluate_candidates(self, index: int, rows: Ints, candidates: np.ndarray) -> Floats:
        """`(term, row, candidate)`: `find_terms(index)`, with `candidates`, `(row, candidate)`, in column `index`."""
        terms = [self.terms[term] for term in self.find_terms(index)]
        own_bases = [next(factor.basis for factor in term if factor.column == index) for term in terms]
        bases = {basis: self.columns[index].evaluate_basis(basis, candidates) for basis in set(own_bases)}
        cofactors = [tuple(factor for factor in term if factor.column != index) for term in terms]
        return (
            np.array([bases[basis] for basis in own_bases]) * evaluate_terms(self.columns, cofactors, rows).T[..., None]
        )

    def assign_imputed(self, index: int, values: np.ndarray) -> None:
        """Write `values` to the missing rows of column `index`, and update `matrix` and `gram`."""
        column, terms = self.columns[index], self.find_terms(index)
        rows = column.missing_rows
        column.values[rows] = values
        block = self.matrix[rows]
        previous_products = block[:, terms].T @ block
        block[:, terms] = evaluate_terms(self.columns, [self.terms[term] for term in terms], rows)
        self.matrix[rows] = block
        self.gram[terms] += block[:, terms].T @ block - previous_products
        self.gram[:, terms] = self.gram[terms].T
