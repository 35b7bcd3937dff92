"""The column order in which regressions of each column on its predecessors best describe the joint distribution.

Linear Gaussian regressions fit every order equally. Otherwise a response tends to follow its arguments. The order is a
device for imputation, and no evidence on the causal order.
"""

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.imputation.columns import DiscreteColumn
from pplci.data.imputation.design import Design
from pplci.data.imputation.selection import MIN_TERM_STATISTIC, RIDGE

_MAX_MOVED_COLUMNS = 20
_MAX_INSERTION_POSITIONS = 8
_MAX_PASSES = 4
_MAX_RESIDUAL_ELEMENTS = 10_000
"""Rows times columns, in the subsample that estimates the residuals' departure from normality."""


class _OrderScore:
    """With each nonlinear term placed after its last column, one Cholesky factor holds all regressions of an order."""

    def __init__(self, design: Design, rng: np.random.Generator) -> None:
        term_count, self._row_count = len(design.terms), len(design.matrix)
        self.gram = design.gram[:term_count, :term_count] / self._row_count + RIDGE * np.eye(term_count)
        self._term_columns = design.feature_columns[:term_count]
        self._is_nonlinear = np.arange(term_count) >= design.linear_count
        is_response = np.array([column.linear_count == 1 for column in design.columns] + [False])
        is_discrete = np.array([isinstance(column, DiscreteColumn) for column in design.columns])
        self.responses = np.flatnonzero(is_response[self._term_columns[:, 0]] & ~self._is_nonlinear)
        """The linear terms of the numeric and binary columns."""
        self._is_binary = is_discrete[self._term_columns[self.responses, 0]]
        rows = rng.permutation(self._row_count)[: _MAX_RESIDUAL_ELEMENTS // max(len(self.responses), 1)]
        self._sample = design.matrix[rows, :term_count].T.copy()
        self._indicators = self._sample[self.responses[self._is_binary]]
        self.tolerance = 2 * self._row_count / len(rows)
        """A difference of scores that may be due to chance, or to the subsample."""
        self._scores: dict[tuple[int, ...], float] = {}

    def _factorize_gram(self, order: list[int]) -> tuple[Ints, Floats]:
        ranks = np.append(np.argsort(order), -1)
        terms = np.argsort(2 * ranks[self._term_columns].max(axis=1) + self._is_nonlinear, kind="stable")
        return terms, np.linalg.cholesky(self.gram[terms][:, terms])

    def compute_score(self, order: list[int]) -> float:
        """Half the AIC: the negative log-likelihood plus the number of nonlinear coefficients."""
        if tuple(order) not in self._scores:
            terms, factor = self._factorize_gram(order)
            positions = np.argsort(terms)
            responses, is_binary = positions[self.responses], self._is_binary
            standard_deviations = factor.diagonal()[responses]
            residuals = np.linalg.solve(factor.T, np.eye(len(terms))[:, responses])[positions].T @ self._sample
            entropy = np.log(standard_deviations[~is_binary]).sum() - _estimate_negentropy(residuals[~is_binary])
            entropy += self._estimate_log_loss(residuals[is_binary], standard_deviations[is_binary, None])
            penalty = np.cumsum(self._is_nonlinear[terms])[responses].sum()
            self._scores[tuple(order)] = self._row_count * entropy + penalty
        return self._scores[tuple(order)]

    def _estimate_log_loss(self, residuals: Floats, standard_deviations: Floats) -> float:
        """Of discriminant analysis, whose log odds follow from least squares. `residuals` is `(indicator, row)`."""
        is_event = self._indicators > 0
        frequencies = is_event.mean(axis=1, keepdims=True).clip(RIDGE, 1 - RIDGE)
        variances = standard_deviations**2
        midpoints = (1 - variances / (frequencies * (1 - frequencies))) * (0.5 - frequencies)
        fitted = self._indicators - residuals * standard_deviations
        log_odds = np.log(frequencies / (1 - frequencies)) + (fitted - midpoints) / variances
        return np.log1p(np.exp(np.where(is_event, -log_odds, log_odds).clip(max=30))).mean(axis=1).sum()

    def find_predictive_columns(self, order: list[int]) -> Ints:
        """The columns of the nonlinear terms that predict a later column."""
        terms, factor = self._factorize_gram(order)
        statistics = self._row_count * (factor / factor.diagonal()[:, None])[~self._is_nonlinear[terms]] ** 2
        # About the maximum of the statistics of all candidate terms for all columns, if none has an effect.
        critical_value = max(6 * np.log(np.count_nonzero(~self._is_nonlinear)), MIN_TERM_STATISTIC)
        return self._term_columns[terms[self._is_nonlinear[terms] & (statistics.max(axis=0) > critical_value)]]


def select_order(design: Design, initial_ranks: Ints | None, rng: np.random.Generator) -> tuple[Ints, Mask]:
    """Each column's rank, and whether a nonlinear term of it predicts a later column. Both are `(column,)`.

    The search starts from `initial_ranks`, if an earlier search gave them.
    """
    columns = design.columns
    # Categories are never moved, and precede every other column.
    order = sorted(
        range(len(columns)), key=lambda index: (columns[index].linear_count == 1, len(columns[index].missing_rows))
    )
    involved_columns = design.feature_columns[design.linear_count : len(design.terms)].ravel().tolist()
    if not any(len(columns[index].missing_rows) for index in involved_columns if index >= 0):
        return np.argsort(order), np.zeros(len(columns), bool)
    score = _OrderScore(design, rng)
    first_position = len(columns) - len(score.responses)
    moved_columns = _find_moved_columns(design, score)
    positions = np.unique(np.linspace(first_position, len(columns) - 1, _MAX_INSERTION_POSITIONS).round().astype(int))

    def search_insertions(order: list[int]) -> list[int]:
        for _ in range(_MAX_PASSES):
            previous_order = order
            for index in moved_columns:
                others = [other for other in order if other != index]
                candidates = ([*others[:position], index, *others[position:]] for position in positions)
                best = min(candidates, key=score.compute_score)
                order = best if score.compute_score(best) < score.compute_score(order) - score.tolerance else order
            if order == previous_order:
                break
        return order

    if initial_ranks is None:
        # A second start has the columns that nonlinear terms predict best at its end.
        starts = [order, [index for index in order if index not in moved_columns] + moved_columns[::-1]]
    else:
        starts = [np.argsort(initial_ranks).tolist()]
    order = min(map(search_insertions, starts), key=score.compute_score)
    # A complete column needs no model if it precedes the incomplete ones, so move it there where the fit permits.
    max_score = score.compute_score(order) + 2 * score.tolerance
    for index in [index for index in order[first_position:] if len(columns[index].missing_rows) == 0]:
        position = next(
            position
            for position, other in enumerate(order)
            if position >= first_position and (other == index or len(columns[other].missing_rows))
        )
        candidate = [*order[:position], index, *(other for other in order[position:] if other != index)]
        order = candidate if score.compute_score(candidate) <= max_score else order
    return np.argsort(order), np.isin(np.arange(len(columns)), score.find_predictive_columns(order))


def _find_moved_columns(design: Design, score: _OrderScore) -> list[int]:
    """The columns that the nonlinear terms predict best, given the other columns or marginally."""
    gram, responses, linear_count = score.gram, score.responses, design.linear_count
    linear_precisions = np.linalg.inv(gram[:linear_count, :linear_count]).diagonal()[responses]
    covariance = gram - np.outer(gram[0], gram[0])
    products = np.outer(gram.diagonal()[responses], gram.diagonal()[linear_count:])
    gains = np.log(np.linalg.inv(gram).diagonal()[responses] / linear_precisions)
    gains += (covariance[responses, linear_count:] ** 2 / products).max(axis=1)
    return design.feature_columns[responses[np.argsort(-gains)[:_MAX_MOVED_COLUMNS]], 0].tolist()


def _estimate_negentropy(residuals: Floats) -> float:
    """Hyvarinen's (1998) approximation, summed over `residuals`, `(column, row)`, which have unit variance."""
    residuals = residuals - residuals.mean(axis=1, keepdims=True)
    residuals /= residuals.std(axis=1, keepdims=True) + RIDGE
    kernels = np.exp(-(residuals**2) / 2)
    asymmetry, peakedness = (residuals * kernels).mean(axis=1), kernels.mean(axis=1) - np.sqrt(0.5)
    return 36 / (8 * np.sqrt(3) - 9) * (asymmetry @ asymmetry) + 24 / (16 * np.sqrt(3) - 27) * (peakedness @ peakedness)
