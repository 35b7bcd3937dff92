"""The Markov chain that redraws each incomplete column given all the others.

A column that predicts the others linearly is drawn from its regression on them, fitted on its observed rows. Where it
enters a later column's mean through a square or a product, no such regression is compatible. It is then drawn from its
regression on its predecessors times the likelihood of its successors, as in Bartlett et al. (2015).
"""

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.imputation.columns import DiscreteColumn, ModelColumn, NumericColumn
from pplci.data.imputation.design import Design
from pplci.data.imputation.discriminant import draw_indices, draw_levels
from pplci.data.imputation.ordering import select_order
from pplci.data.imputation.regressions import LocationScaleRegression, MultinomialRegression
from pplci.data.imputation.selection import prune_features

type Regression = LocationScaleRegression | MultinomialRegression

_CANDIDATE_COUNT = 8
_MAX_BATCH_ROWS = 2_000


class Chain:
    """The state is the missing rows of the design's columns, which already hold values. Each sweep overwrites them."""

    def __init__(self, design: Design, previous: Chain | None, rng: np.random.Generator) -> None:
        """The search for the column order continues from that of the `previous` chain, if it has one."""
        self._design, columns = design, design.columns
        initial_ranks = previous.ranks if previous and previous.is_factored.any() else None
        self.ranks: Ints
        self.ranks, has_nonlinear_effect = select_order(design, initial_ranks, rng)
        is_incomplete = np.array([len(column.missing_rows) > 0 for column in columns])
        self._incomplete_columns = [index for index in np.argsort(self.ranks).tolist() if is_incomplete[index]]
        self.is_factored: Mask = is_incomplete & has_nonlinear_effect
        first_rank = self.ranks[self.is_factored].min(initial=len(columns))
        # Missingness may depend on successors, so a regression on predecessors needs the imputed rows too.
        self._sequential_regressions = {
            index: self._build_regression(column, self.ranks < self.ranks[index], np.ones_like(column.is_observed))
            for index, column in enumerate(columns)
            if self.ranks[index] >= first_rank and column.linear_count
        }
        self._full_regressions = {
            index: self._build_regression(column, np.arange(len(columns)) != index, column.is_observed)
            for index, column in enumerate(columns)
            if is_incomplete[index] and not self.is_factored[index] and not column.is_grouping
        }

    def _build_regression(self, column: ModelColumn, is_predictor: Mask, is_fitted: Mask) -> Regression:
        # A candidate value does not update its cluster's mean, so that mean must not be in a successor's likelihood.
        is_resampled = self.is_factored & is_fitted.all()
        features = self._design.find_features(is_predictor, has_cluster_mean=~is_resampled)
        if column.linear_count == 1:
            features = prune_features(self._design, features, self._design.columns.index(column), is_resampled)
        if isinstance(column, NumericColumn):
            return LocationScaleRegression(self._design, column, is_predictor, features, is_fitted)
        return MultinomialRegression(self._design, column, is_predictor, features, is_fitted)

    def run_sweeps(self, count: int, rng: np.random.Generator) -> None:
        for _ in range(count):
            for regression in self._sequential_regressions.values():
                regression.draw_parameters(rng)
            for index in self._incomplete_columns:
                draw = self._draw_factored if self.is_factored[index] else self._draw_direct
                self._design.assign_imputed(index, draw(index, rng))
            self._design.update_cluster_means()

    def _draw_direct(self, index: int, rng: np.random.Generator) -> np.ndarray:
        design, column = self._design, self._design.columns[index]
        if isinstance(column, DiscreteColumn) and column.is_grouping:
            return draw_levels(column, design.matrix[:, : len(design.terms)], rng)
        regression = self._full_regressions[index]
        regression.draw_parameters(rng)
        if isinstance(regression, MultinomialRegression):
            return draw_indices(regression.predict(column.missing_rows), rng)
        return regression.draw_values(column.missing_rows, 1, rng)[:, 0]

    def _draw_factored(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """Resample among candidates by the successors' likelihood: all levels, or the current value and new draws.

        Including the current value leaves the conditional distribution invariant for any number of candidates.
        """
        column, regression = self._design.columns[index], self._sequential_regressions[index]
        rows = column.missing_rows
        if isinstance(regression, MultinomialRegression):
            logits = regression.predict(rows)
            return self._resample_candidates(index, np.indices(logits.shape)[1], logits, rng)
        candidates = np.column_stack((column.values[rows], regression.draw_values(rows, _CANDIDATE_COUNT - 1, rng)))
        values = self._resample_candidates(index, candidates, np.zeros(candidates.shape), rng)
        if regression.column.is_continuous:
            # Draws from donors rarely reach a tail, or a narrow likelihood. A local step does.
            lattice, log_densities = regression.build_lattice(rows, values, _CANDIDATE_COUNT, rng)
            values = regression.column.round_to_support(
                self._resample_candidates(index, lattice, log_densities, rng), rng
            )
        return values

    def _resample_candidates(
        self, index: int, candidates: np.ndarray, log_weights: Floats, rng: np.random.Generator
    ) -> np.ndarray:
        """`candidates` and `log_weights` are `(missing row, candidate)`. The successors' likelihood is added here."""
        rows = self._design.columns[index].missing_rows
        for batch in split_into_slices(len(rows), _MAX_BATCH_ROWS):
            log_weights[batch] += self._compute_successor_log_likelihood(index, rows[batch], candidates[batch])
        return candidates[np.arange(len(rows)), draw_indices(log_weights, rng)]

    def _compute_successor_log_likelihood(self, index: int, rows: Ints, candidates: np.ndarray) -> Floats:
        """`(row, candidate)`."""
        terms, block = self._design.find_terms(index), self._design.matrix[rows]
        changes = self._design.evaluate_candidates(index, rows, candidates) - block[:, terms].T[..., None]
        changes = changes.reshape(len(terms), -1)
        log_likelihood = np.zeros(candidates.shape)
        for successor, regression in self._sequential_regressions.items():
            if self.ranks[successor] > self.ranks[index]:
                shifts = (regression.coefficients[terms].T @ changes).reshape(-1, *candidates.shape)
                log_likelihood += regression.compute_log_likelihood(
                    rows, regression.predict(rows, block).T[..., None] + shifts
                )
        return log_likelihood
