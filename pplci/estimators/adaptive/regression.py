"""A least-squares fit that grows by one term at a time, with the weights that give its estimate of the contrast."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, NO_CAUSE, CauseBasis
from pplci.numerics.least_squares import OrthonormalBasis

_COLLINEARITY_TOLERANCE = 1e-10
"""Of a term's squared norm."""
EXACT_FIT = 1e-16
"""Of a response's sum of squares. Smaller residuals are rounding error."""
_MIN_SPARE_VECTORS, _MAX_SPARE_VECTORS, _MAX_SPARE_ELEMENTS = 8, 48, 1_000_000


class Extension(NamedTuple):
    """A term, orthonormalized on the present basis."""

    cause_function: int
    covariate_factor: Floats
    vector: Floats
    """These two are `(observation,)`."""
    term_coefficients: Floats
    """`(term,)`: `vector` as a combination of the present terms and, last, this one."""
    imbalance: float
    """The estimator's weights gain this multiple of `vector`."""


class GrowingRegression:
    """Its columns and responses are multiplied by `row_scale`, the square root of each observation's weight.

    The estimate is the inner product of `weights` and a response. Those weights are the shortest that give every term
    its exact mean change over the contrast, in the population: they *balance* the terms.
    """

    def __init__(self, base: OrthonormalBasis, cause_basis: CauseBasis, responses: Floats, population: Floats) -> None:
        """`base` spans the terms without the cause. `population`, `(observation,)`, has sum 1."""
        self.base, self.cause_basis, self.population = base, cause_basis, population
        self.row_scale = np.ones(len(population)) if base.row_scale is None else base.row_scale
        vectors = base.vectors[0] if base.norms.all() else base.vectors[0, base.norms[0] > 0]
        self.size = len(vectors)
        spare_count = min(max(_MAX_SPARE_ELEMENTS // len(population), _MIN_SPARE_VECTORS), _MAX_SPARE_VECTORS)
        self._storage = np.empty((self.size + spare_count, len(population)))
        """`(vector, observation)`: the orthonormal basis, and room for more."""
        self._storage[: self.size] = vectors
        self._term_coefficients = np.eye(len(self._storage))
        self.responses = responses * self.row_scale
        self.residuals = base.compute_residuals(self.responses[None])[0]
        """`(response, observation)`."""
        self.leverage, self.weights = base.leverage[0], np.zeros(len(population))
        self._response_squares: list[float] = np.vecdot(self.responses, self.responses).tolist()
        self.cause_terms: list[int] = []
        """The indices of the terms that depend on the cause."""
        self._cause_functions: list[int] = []
        self._covariate_factors: list[Floats] = []
        for function in range(LINEAR_CAUSE, cause_basis.required_count):
            if extension := self.orthonormalize(function, np.ones(len(population))):
                self.append(extension)
            elif function == LINEAR_CAUSE:
                break

    @property
    def vectors(self) -> Floats:
        """`(vector, observation)`."""
        return self._storage[: self.size]

    def is_exact_fit(self, response: int) -> bool:
        return self.residual_squares[response] <= EXACT_FIT * self._response_squares[response]

    def orthonormalize(self, function: int, factor: Floats) -> Extension | None:
        """None if the term is collinear with the basis."""
        column = self.row_scale * self.cause_basis.columns[function] * factor
        coordinates = self.vectors @ column
        vector = self.base.absorb_fixed_effects(column) - coordinates @ self.vectors
        squared_norm = vector @ vector
        if not squared_norm > _COLLINEARITY_TOLERANCE * (column @ column):
            return None
        norm = math.sqrt(squared_norm)
        imbalance = self.cause_basis.differences[function] * (self.population @ factor) - self.weights @ column
        coefficients = np.concatenate((self._term_coefficients[: self.size, : self.size] @ coordinates, [-1.0])) / -norm
        return Extension(function, factor, vector / norm, coefficients, imbalance / norm)

    def append(self, extension: Extension) -> None:
        if self.size == len(self._storage):
            growth = max(self.size // 2, _MIN_SPARE_VECTORS)
            previous, self._storage = self._storage, np.empty((self.size + growth, len(self.population)))
            self._storage[: self.size] = previous
            self._term_coefficients = np.pad(self._term_coefficients, (0, growth))
        vector = self._storage[self.size] = extension.vector
        self._term_coefficients[: self.size + 1, self.size] = extension.term_coefficients
        if extension.cause_function != NO_CAUSE:
            self.cause_terms.append(self.size)
            self._cause_functions.append(extension.cause_function)
            self._covariate_factors.append(extension.covariate_factor)
        self.size += 1
        vars(self).pop("fitted_cause", None)
        self.weights = self.weights + extension.imbalance * vector
        self.residuals = self.residuals - (self.residuals @ vector)[:, None] * vector
        self.leverage = self.leverage + vector * vector
        self.residual_squares: list[float] = np.vecdot(self.residuals, self.residuals).tolist()
        self.weight_squares = float(self.weights @ self.weights)

    def compute_effects(self, extension: Extension) -> Floats:
        """`(observation,)`: the change of the extension's vector over the contrast."""
        differences, coefficients = self.cause_basis.differences, extension.term_coefficients
        effects = coefficients[-1] * differences[extension.cause_function] * extension.covariate_factor
        for term, function, factor in self._iterate_cause_terms():
            effects += coefficients[term] * differences[function] * factor
        return effects

    def predict(self, coordinates: Floats, cause_values: Floats) -> Floats:
        """`(..., observation)`: what setting the cause adds to the fitted values that have these `coordinates`.

        `coordinates` are on the first vectors, and `cause_values`, `(..., function)`, are the cause basis's new values.
        """
        coefficients = self._term_coefficients[: self.size, : len(coordinates)] @ coordinates
        change = np.zeros((*cause_values.shape[:-1], len(self.population)))
        for term, function, factor in self._iterate_cause_terms():
            if term < len(coordinates):
                change += (cause_values[..., function, None] - self.cause_basis.columns[function]) * (
                    coefficients[term] * factor
                )
        return change

    def compute_mean_coordinates(self) -> Floats:
        """`(2, vector)`: each vector's mean over the population, with the cause at each end of the contrast."""
        coordinates = np.array([self.vectors @ (self.population / self.row_scale)] * 2)
        for term, function, factor in self._iterate_cause_terms():
            weighted = self.population * factor
            change = self.cause_basis.at_contrast[function] * weighted.sum()
            change -= weighted @ self.cause_basis.columns[function]
            coordinates += change[:, None] * self._term_coefficients[term, : self.size]
        return coordinates

    @cached_property
    def fitted_cause(self) -> Floats:
        """`(observation,)`: the standardized cause's fitted values on the terms that do not depend on it."""
        cause = self.cause_basis.columns[LINEAR_CAUSE]
        # Within the basis, these directions span the complement of those terms.
        directions = self._term_coefficients[self.cause_terms, : self.size]
        coordinates = directions @ (self.vectors @ (cause * self.row_scale))
        gram = directions @ directions.T
        residual = (coordinates / gram[0] if len(gram) == 1 else np.linalg.solve(gram, coordinates)) @ directions
        return cause - residual @ self.vectors / self.row_scale

    def compute_covariate_basis(self) -> Floats:
        """`(vector, observation)`: uncorrelated columns of variance 1 that span the terms without the cause."""
        directions = self._term_coefficients[self.cause_terms, : self.size]
        complement = np.linalg.qr(directions.T, mode="complete").Q[:, len(directions) :]
        return complement.T @ self.vectors * (np.linalg.norm(self.row_scale) / self.row_scale)

    def _iterate_cause_terms(self) -> zip[tuple[int, int, Floats]]:
        return zip(self.cause_terms, self._cause_functions, self._covariate_factors, strict=True)


def sum_squares_by_cluster(values: Floats, clusters: Ints | None) -> float:
    """The variance of the sum of `values`, `(observation,)`, which have mean 0."""
    sums = values if clusters is None else np.bincount(clusters, values)
    return float(sums @ sums)
