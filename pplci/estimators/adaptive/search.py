"""Greedy forward selection of terms, as in MARS (Friedman 1991), by the outcome equation and by imbalance."""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, NO_CAUSE
from pplci.estimators.adaptive.features import LINEAR, MAX_BINS, Features
from pplci.estimators.adaptive.products import score_products
from pplci.estimators.adaptive.regression import EXACT_FIT, Extension, GrowingRegression, sum_squares_by_cluster
from pplci.estimators.adaptive.scoring import (
    SCREENING,
    Projections,
    RegressionState,
    Scans,
    ScoreRule,
    Workspace,
    combine_statistics,
    score_candidates,
)

_OUTCOME_THRESHOLD, _BALANCE_THRESHOLD = 5.0, 5.0
"""Added to twice the logarithm of the number of candidates."""
_MIN_OUTCOME_STATISTIC, _MAX_IMBALANCE_FRACTION = 6.0, 0.4
"""However imbalanced a term is, it needs that statistic in the outcome equation, and the rest of its threshold."""
_SCREENING_MARGIN = 3.0
_MAX_SCREENED_FEATURES = 8
"""For each scan of one parent."""
_MAX_COUNTED_PARENTS = 20
_MAX_FACTORS = 3
_MAX_LEVERAGE = 0.9
"""A term may not raise an observation's leverage above this, as its residual would no longer show its variance."""
_MIN_CLUSTER_FRACTION = 0.05
"""Of a vector's squared norm. A cluster with less is not checked for its leverage."""
_MAX_VARIANCE_RATIO = 4.0
"""Balancing stops when it has multiplied the variance by this."""
_OUTCOME_PASSES, _BALANCE_PASSES = 3, 2
_SPARE_CACHE_ENTRIES = 128
"""Of 9 kB each, for parents other than the constant and the cause."""
_STRONGEST_FEATURE_COUNT, _PAIR_COUNT = 4, 6
"""How many features are parents from the start: for their main effects, and for their best product with another."""


class SearchPrecision(NamedTuple):
    """A coarser search is faster. It selects fewer terms, and the variance allows for more omitted ones."""

    min_relevance: float
    """A term must change the estimate's mean squared error by this fraction."""
    max_rejections: int
    """A pass ends when this many of the best candidates in a row fail the robust tests, as outliers make them do."""


FINE_SEARCH, COARSE_SEARCH = SearchPrecision(0.02, 32), SearchPrecision(0.15, 4)


class Factor(NamedTuple):
    feature: int
    table: bytes
    """Its value in each bin. Bytes, so that equal factors are recognized."""


class Term(NamedTuple):
    cause_function: int
    factors: tuple[Factor, ...]

    @property
    def is_root(self) -> bool:
        """Whether it is the constant or the cause, whose candidates are scored exactly in every scan."""
        return not self.factors and self.cause_function <= LINEAR_CAUSE


class Selection(NamedTuple):
    """The evidence on which one vector of the basis was selected."""

    vector: int
    response: int
    statistic: float
    """The squared t statistic in the outcome equation."""
    threshold: float

    @property
    def marginality(self) -> float:
        """The fraction of the statistic that chance could explain. It falls quickly above twice the threshold."""
        ratio = self.threshold / self.statistic
        return min(ratio, 1.0) * min(2 * ratio, 1.0) ** 2


class OutcomeModel(NamedTuple):
    """The state of a `GrowingRegression` after the selection for the outcome."""

    size: int
    residuals: Floats
    """`(response, observation)`."""
    leverage: Floats
    df: int
    selections: Sequence[Selection]
    noisy_responses: list[int]
    """The responses that are not fitted exactly, as a first stage is under full compliance."""

    @classmethod
    def from_regression(cls, regression: GrowingRegression, df: int, selections: Sequence[Selection]) -> OutcomeModel:
        noisy = [response for response in range(len(regression.responses)) if not regression.is_exact_fit(response)]
        return cls(regression.size, regression.residuals, regression.leverage, df, selections, noisy)


class TermSearch:
    """Adds terms to `regression`. Every selected term, and each of its parts, is a parent of further candidates."""

    def __init__(
        self,
        regression: GrowingRegression,
        covariates: Floats,
        df: int,
        fitted_count: int,
        clusters: Ints | None,
        precision: SearchPrecision,
    ) -> None:
        """`covariates` is `(covariate, observation)`. `regression` has `df` residual degrees of freedom."""
        self._regression, self._clusters, self._covariate_count = regression, clusters, len(covariates)
        self._capacity, self._fitted_count = df + regression.size, fitted_count
        # Each pass may add the propensity score as a feature, and each for an outcome its prognostic score too.
        self._feature_count, observation_count = 1 + len(covariates), covariates.shape[1]
        max_count = self._feature_count + 2 * _OUTCOME_PASSES * len(regression.responses) + _BALANCE_PASSES
        self._features = Features.allocate(max_count, observation_count)
        self._linear = self._features.fill(1, covariates)
        self._work = Workspace.allocate(max_count, observation_count)
        self._projections = Projections.allocate(2 * max_count + _SPARE_CACHE_ENTRIES)
        self._cache_entries: dict[tuple[Term, int], int] = {}
        self._cause_differences = regression.cause_basis.differences
        self._tie_breaker, self._precision = itertools.count(), precision
        self.selections: list[Selection] = []
        self._support: list[float] = []
        self._propensity_index: Floats | None = None
        self._scored_size = 0
        """The size of the basis for which `_product_scores` was last computed."""
        self.linear_propensity_index = regression.fitted_cause
        """The cause's fitted values on the linear terms."""

    def select_for_outcome(self, response: int) -> None:
        """Add terms that predict this response, on less evidence if they are imbalanced."""
        self._run_passes(_OUTCOME_PASSES, response)

    def select_for_balance(self) -> Floats:
        """Add terms by their imbalance alone, which for a numeric cause approximates inverse-propensity weights.

        Returns each new vector's support: 1, or less the more its imbalance is extrapolation.
        """
        self._run_passes(_BALANCE_PASSES, max_variance_ratio=_MAX_VARIANCE_RATIO)
        return np.array(self._support)

    def select_for_propensity(self) -> None:
        """Add the imbalanced functions of the covariates, which are those that predict the cause."""
        self._run_passes(1, covariates_only=True)

    def _run_passes(
        self,
        count: int,
        response: int | None = None,
        max_variance_ratio: float = math.inf,
        covariates_only: bool = False,
    ) -> None:
        regression = self._regression
        self._response, self._selected_count = response, 0
        self._max_squared_weights = max_variance_ratio * regression.weight_squares
        self._cause_functions = range(1 if covariates_only else len(regression.cause_basis.columns))
        self._uses_indices = self._covariate_count > 1 and not covariates_only
        self._max_size = self._regression.size + min(self._df // 4, int(2.5 * self._df**0.5), 200)
        self._parents = dict.fromkeys(Term(function, ()) for function in self._cause_functions)
        self._update_state()
        self._queue: list[tuple[float, int, Term, int]] = []
        for _ in range(count):
            if not self._run_pass():
                break

    @property
    def _df(self) -> int:
        return self._capacity - self._regression.size

    def _update_state(self) -> None:
        regression = self._regression
        self._residuals = regression.residuals[self._response or 0]
        self._state = RegressionState(
            regression.vectors,
            self._residuals,
            regression.population,
            regression.weights,
            regression.row_scale,
            regression.cause_basis.columns,
            self._cause_differences,
        )

    def _is_finished(self) -> bool:
        regression, response = self._regression, self._response
        return regression.size >= self._max_size or (response is not None and regression.is_exact_fit(response))

    def _run_pass(self) -> bool:
        """Scan all parents, and select until no candidate remains. Returns whether any was selected."""
        if self._is_finished():
            return False
        count = self._selected_count
        if self._uses_indices:
            self._add_indices()
        if self._covariate_count > 1:
            self._add_linear_parents()
        self._queue.clear()
        self._scan_parents([*self._parents])
        # Lazy evaluation: a queued score is recomputed only when it is the highest.
        self._rejection_count = 0
        while self._queue and self._rejection_count < self._precision.max_rejections and not self._is_finished():
            _, _, parent, feature = heapq.heappop(self._queue)
            self._test_candidate(parent, feature)
        return self._selected_count > count

    def _add_indices(self) -> None:
        """The propensity and prognostic scores become features, which turns a link function into a few terms."""
        regression, indices = self._regression, []
        propensity = regression.fitted_cause
        previous = self._propensity_index
        if previous is None or (previous is not propensity and np.abs(propensity - previous).max() > 1e-9):
            self._propensity_index = propensity
            indices.append(propensity)
        if self._response is not None:
            response = regression.responses[self._response]
            cause_means = regression.cause_basis.columns.sum(axis=1) / len(response)
            change = regression.predict(regression.vectors @ response, cause_means)
            prognosis = (response - self._residuals) / regression.row_scale + change
            indices.append(prognosis)
            covariances = self._linear @ (prognosis - prognosis.sum() / len(response))
            self._add_strongest(np.abs(covariances).tolist(), NO_CAUSE, _STRONGEST_FEATURE_COUNT)
        if indices:
            self._features.fill(self._feature_count, np.array(indices))
            self._feature_count += len(indices)

    def _add_linear_parents(self) -> None:
        """The covariates that are in the most promising products of two."""
        state, chance = self._state, 4 * math.log(self._covariate_count)
        if self._response is not None or self._scored_size != len(state.vectors):
            arguments = state.weights, state.residuals, state.cause_columns[LINEAR_CAUSE], state.row_scale
            self._product_scores = (score_products(self._linear, *arguments) - chance).tolist()
            self._scored_size = len(state.vectors)
        imbalance, outcome, modifier = self._product_scores
        self._add_strongest(imbalance if self._response is None else outcome, NO_CAUSE, _PAIR_COUNT)
        if self._response is not None:
            self._add_strongest(modifier, LINEAR_CAUSE, _PAIR_COUNT)

    def _add_strongest(self, scores: list[float], cause_function: int, count: int) -> None:
        """The `count` covariates with the highest positive `scores` become parents."""
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:count]:
            if scores[index] > 0:
                factor = Factor(index + 1, self._features.tables[index + 1, LINEAR].tobytes())
                self._parents[Term(cause_function, (factor,))] = None

    def _build_rule(self, is_root: bool) -> tuple[ScoreRule, float]:
        """Also returns the threshold for the candidates of a parent that `is_root` or not."""
        regression, df = self._regression, float(self._df)
        threshold = _BALANCE_THRESHOLD if self._response is None else _OUTCOME_THRESHOLD
        candidate_count = self._feature_count
        if not is_root:
            candidate_count *= min(len(self._parents), _MAX_COUNTED_PARENTS)
        # The more terms prove real, the more likely the next one is, as in control of the false discovery rate.
        threshold += 2 * math.log(candidate_count) - math.log(1 + self._selected_count)
        threshold = max(threshold, _MIN_OUTCOME_STATISTIC)
        cap = (
            math.inf
            if self._response is None
            else min(threshold - _MIN_OUTCOME_STATISTIC, _MAX_IMBALANCE_FRACTION * threshold)
        )
        rule = ScoreRule(
            regression.residual_squares[self._response or 0] / df,
            regression.weight_squares / df,
            df,
            cap,
            self._precision.min_relevance,
            threshold - _SCREENING_MARGIN,
        )
        return rule, threshold

    def _get_entry(self, parent: Term, feature: int) -> int:
        """The index in `_projections`. Those of a root's features are consecutive."""
        entries, max_count = self._cache_entries, len(self._features.codes)
        if parent.is_root:
            return parent.cause_function * max_count + feature
        if len(entries) == _SPARE_CACHE_ENTRIES and (parent, feature) not in entries:
            entries.clear()
            self._projections.vector_counts[2 * max_count :] = 0
        return entries.setdefault((parent, feature), 2 * max_count + len(entries))

    def _run_scans(
        self, rules: tuple[ScoreRule, ScoreRule], scans: Sequence[tuple[Term, int, int, int]]
    ) -> tuple[Floats, float]:
        """`score_candidates`, for each scan's parent, range of features and entry. Returns the scores too."""
        factors = [factor for parent, *_ in scans for factor in parent.factors]
        batch = Scans(
            np.array([(parent.cause_function, len(parent.factors), *others) for parent, *others in scans]),
            np.array([factor.feature for factor in factors], np.int64),
            np.ndarray((len(factors), MAX_BINS), float, b"".join([factor.table for factor in factors])),
        )
        scores = np.empty((len(scans), self._feature_count))
        return scores, score_candidates(
            rules, self._state, batch, self._features, self._projections, self._work, scores
        )

    def _scan_parents(self, parents: Sequence[Term]) -> None:
        """Queue each parent's promising features."""
        (root_rule, root_threshold), (rule, threshold) = map(self._build_rule, (True, False))
        rules, thresholds = (root_rule, rule), (root_threshold, threshold)
        count = self._feature_count if self._uses_indices else 1 + self._covariate_count
        # Screening would miss functions that are nearly linear, where the linear ones are in the basis.
        scans = [
            (
                each,
                0,
                count if len(each.factors) < _MAX_FACTORS else 1,
                self._get_entry(each, 0) if each.is_root else SCREENING,
            )
            for each in parents
        ]
        for (parent, _, count, entry), row in zip(scans, self._run_scans(rules, scans)[0].tolist(), strict=True):
            if (
                entry == SCREENING
                and not parent.factors
                and parent.cause_function >= self._regression.cause_basis.required_count
            ):
                row[0] = self._run_scans(rules, [(parent, 0, 1, self._get_entry(parent, 0))])[0][0, 0]
            threshold = thresholds[entry == SCREENING]
            features = [feature for feature in range(count) if row[feature] > threshold - _SCREENING_MARGIN]
            if len(features) > 1 and entry == SCREENING:
                features = sorted(features, key=lambda each: np.float32(threshold - row[each]))[:_MAX_SCREENED_FEATURES]
            for feature in features:
                self._queue_candidate(row[feature] - threshold, parent, feature)

    def _queue_candidate(self, excess: float, parent: Term, feature: int) -> None:
        # In single precision, scores that differ only by rounding are tied.
        heapq.heappush(self._queue, (-float(np.float32(excess)), next(self._tie_breaker), parent, feature))

    def _test_candidate(self, parent: Term, feature: int) -> None:
        """Select the best function of `feature`, if its score is still the highest and a robust test agrees."""
        regression = self._regression
        (rule, threshold), work = self._build_rule(parent.is_root), self._work
        scores, penalty = self._run_scans(
            (rule, rule), [(parent, feature, feature + 1, self._get_entry(parent, feature))]
        )
        excess = scores[0, feature] - threshold
        if not excess > 0:
            return
        if self._queue and excess < -0.9 * self._queue[0][0]:
            self._queue_candidate(excess, parent, feature)
            return
        self._rejection_count += 1
        factor = work.factor * work.best_table.take(self._features.codes[feature])
        extension = regression.orthonormalize(parent.cause_function, factor)
        if extension is None or not self._is_admissible(extension):
            return
        statistics = self._compute_robust_statistics(rule, extension)
        threshold += penalty
        score, min_statistic = combine_statistics(rule, *statistics)
        if score < threshold:
            return
        self._rejection_count = 0

        size = regression.size
        if self._response is not None:
            self.selections.append(Selection(size, self._response, statistics[0], max(threshold, min_statistic)))
        regression.append(extension)
        self._selected_count += 1
        # A modifier brings its main effect, so that the fit does not depend on the coding of the cause.
        main_effect = regression.orthonormalize(NO_CAUSE, factor) if parent.cause_function != NO_CAUSE else None
        if main_effect and self._is_admissible(main_effect):
            regression.append(main_effect)
        self._update_state()
        if self._response is None:
            self._support += [statistics[1] / (statistics[2] * rule.df)] * (regression.size - size)
        factors = parent.factors
        if feature:
            factors = tuple(sorted((*factors, Factor(feature, work.best_table.tobytes()))))
            self._queue_candidate(excess, parent, feature)
        self._add_parents(Term(parent.cause_function, factors), parent)

    def _is_admissible(self, extension: Extension) -> bool:
        regression, squares = self._regression, extension.vector**2
        if regression.weight_squares + extension.imbalance**2 > self._max_squared_weights:
            return False
        if self._clusters is not None and self._overfits_cluster(extension.vector, self._clusters):
            return False
        # An observation that was already fitted closely may lose half of what remains.
        return bool(
            (squares <= np.maximum(_MAX_LEVERAGE - regression.leverage, (1 - regression.leverage) / 2 + 1e-9)).all()
        )

    def _overfits_cluster(self, vector: Floats, clusters: Ints) -> bool:
        """Whether `vector` would raise some cluster's leverage above the limit, along its own part in that cluster."""
        fractions = np.bincount(clusters, vector**2)
        for cluster in np.flatnonzero(fractions > _MIN_CLUSTER_FRACTION):
            coordinates = self._regression.vectors[:, clusters == cluster] @ vector[clusters == cluster]
            if fractions[cluster] + coordinates @ coordinates / fractions[cluster] > _MAX_LEVERAGE:
                return True
        return False

    def _compute_robust_statistics(self, rule: ScoreRule, extension: Extension) -> tuple[float, float, float]:
        """The arguments of `combine_statistics`, by the largest of the classical and the sandwich variances.

        So neither outliers nor the shared errors of a cluster select a term.
        """
        regression, vector, residuals = self._regression, extension.vector, self._residuals
        coordinate, effects = float(vector @ residuals), regression.compute_effects(extension)
        on_outcome = vector * (residuals - coordinate * vector) / np.maximum(1 - vector**2, 1e-8)
        on_imbalance = vector * regression.weights - regression.population * (effects - regression.population @ effects)
        outcome_variance = max(rule.residual_variance - coordinate**2 / rule.df, EXACT_FIT * coordinate**2)
        imbalance_variance = rule.weight_variance
        for clusters in (None,) if self._clusters is None else (None, self._clusters):
            sandwich = sum_squares_by_cluster(on_outcome, clusters) * self._fitted_count / rule.df
            outcome_variance = max(outcome_variance, sandwich)
            imbalance_variance = max(imbalance_variance, sum_squares_by_cluster(on_imbalance, clusters))
        squared_imbalance = extension.imbalance**2
        variance_step = squared_imbalance / (rule.weight_variance * rule.df)
        return coordinate**2 / outcome_variance, squared_imbalance / imbalance_variance, variance_step

    def _add_parents(self, term: Term, own_parent: Term) -> None:
        """The term, its counterpart with or without the cause, and its parts, whose candidates can move a knot."""
        function, factors = term
        parents = [term, *(Term(function, factors[:index] + factors[index + 1 :]) for index in range(len(factors)))]
        if LINEAR_CAUSE in self._cause_functions:
            parents.append(Term(LINEAR_CAUSE if function == NO_CAUSE else NO_CAUSE, factors))
        for parent in parents:
            if parent not in self._parents or (parent.factors and parent != own_parent):
                self._parents[parent] = None
                self._scan_parents([parent])
