"""Computes a screen's confidence sets from its fits, on demand: as rows of a table, or as one `ConfidenceSet`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product, starmap

import numpy as np
import pandas as pd
from scipy.special import chdtri

from pplci.answers.answer import Piece
from pplci.answers.diagnostics import ExperimentSummary, MeanDifference, PairDiagnostics, PointEstimate, Route
from pplci.answers.point_estimates import summarize_estimates
from pplci.answers.provenance import ASYMPTOTIC
from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.experiment import compute_mean_differences, describe_soft_allowance
from pplci.estimators.screens.arms import UNMEASURED, PairTableBuilder
from pplci.estimators.screens.fits import OWN_TARGET, ScreenFits
from pplci.methods.auto import Auto
from pplci.methods.method import Method
from pplci.methods.runner import build_callbacks
from pplci.model.assumptions import Assumptions
from pplci.model.estimand import Estimand
from pplci.numerics.multiple_testing import compute_qvalues
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.diagnosis import DeferredCheck
from pplci.results.messages import NO_CHECK_ON_A_SCREEN
from pplci.results.pairs import Pair, insert_qvalues
from pplci.results.screen_effects import Screen
from pplci.results.screen_guides import tabulate_changes
from pplci.results.screen_messages import list_estimator_assumptions
from pplci.value_set import ValueSet, format_interval, merge_intervals

PAIR_MODEL = Assumptions(confounding="any")
"""The model of one pair's dataset, in which all the other variables are unmeasured."""
_ROWS_PER_CHUNK = 50_000
_NO_EXPERIMENT_NOTE = "Too few rows intervene on {cause} alone, or too few are controls. So no effect is ruled out."


class FittedScreen(Screen):
    """An integer `cause` or `outcome` is an index into `causes` or `outcomes`."""

    def __init__(
        self, fits: ScreenFits, method: Method, estimand: Estimand, alpha: float, random_seed: int, notes: list[str]
    ) -> None:
        self.fits, self.method, self.estimand = fits, method, estimand
        self.alpha, self.random_seed = alpha, random_seed
        self.data, self.causes, self.is_pair = fits.arms.data, fits.arms.causes, fits.is_pair
        self.outcomes = tuple(self.data.variables[index] for index in fits.outcomes)
        self.notes = (*self.data.notes, *notes)
        self._cause_indices = {name: index for index, name in enumerate(self.causes)}
        self._outcome_indices = {name: index for index, name in enumerate(self.outcomes)}
        self._sorted_pvalues, self._sorted_below = np.empty(0), 0.0
        self._last_builder: PairTableBuilder | None = None

    def __getitem__(self, pair: Pair) -> ConfidenceSet:
        return self.build_set(*self.locate(pair))

    def __contains__(self, pair: object) -> bool:
        if not isinstance(pair, tuple) or len(pair) != 2:
            return False
        cause, outcome = pair
        return cause != outcome and cause in self._cause_indices and outcome in self._outcome_indices

    def __iter__(self) -> Iterator[Pair]:
        pairs = product(self.causes, self.outcomes)
        return ((cause, outcome) for cause, outcome in pairs if cause != outcome)

    def __len__(self) -> int:
        return int(self.is_pair.sum())

    @property
    def question(self) -> Question:
        return next(iter(self.values())).question

    def locate(self, pair: Pair) -> tuple[int, int]:
        cause, outcome = pair
        if pair in self:
            return self._cause_indices[cause], self._outcome_indices[outcome]
        # The dataset suggests a name for a misspelling.
        if cause == outcome or cause not in self.data.targets:
            self.data.pair(cause, outcome)
        self.data.index(outcome)
        raise KeyError(pair)

    def iterate_tables(self, pvalue: bool) -> Iterator[pd.DataFrame]:
        sorted_pvalues = np.sort(self.pvalues[self.is_pair])
        qvalues = compute_qvalues(sorted_pvalues, len(self))
        for table in self._tabulate_chunks(np.flatnonzero(self.is_pair), self.alpha):
            yield insert_qvalues(table, qvalues[sorted_pvalues.searchsorted(table["pvalue"])])

    def count_rejections(self, alpha: float) -> int:
        # The selection tries decreasing levels, so the p-values are sorted only once.
        if alpha > self._sorted_below:
            self._sorted_pvalues, self._sorted_below = np.sort(self.pvalues[self.pvalues < alpha]), alpha
        return int(self._sorted_pvalues.searchsorted(alpha))

    def tabulate_pairs(self, causes: Ints, outcomes: Ints, alpha: float) -> pd.DataFrame:
        return pd.concat(self._tabulate_chunks(causes * len(self.outcomes) + outcomes, alpha), ignore_index=True)

    def _tabulate_chunks(self, flat_indices: Ints, alpha: float) -> Iterator[pd.DataFrame]:
        """`flat_indices` are into the `(cause, outcome)` arrays. If there are none, it yields one empty table."""
        chunks = split_into_slices(len(flat_indices), _ROWS_PER_CHUNK) or [slice(0)]
        for chunk in track_progress(chunks, "Making the table", len(chunks)):
            yield self._tabulate_chunk(*np.divmod(flat_indices[chunk], len(self.outcomes)), alpha)

    @property
    def pvalues(self) -> Floats:
        """`(cause, outcome)`, and NaN where there is no pair."""
        return self.fits.pvalues

    def _tabulate_chunk(self, causes: Ints, outcomes: Ints, alpha: float) -> pd.DataFrame:
        """A row for each pair. Both arrays are `(pair,)`."""
        arms = self.fits.arms
        slope, ratio, may_be_soft = self.fits.select_pairs(causes, outcomes, alpha)
        value_sets = self._compute_sets(slope, ratio, may_be_soft)
        rows = [values.to_row() for values in value_sets]
        sets = pd.DataFrame(rows, columns=list(ValueSet([], False).to_row()))
        estimate, standard_error = self._compute_estimates(slope)
        all_estimates = np.array([self._compute_estimates(ratio), (estimate, standard_error)])
        for pair in np.flatnonzero(may_be_soft).tolist():
            diagnostics = PairDiagnostics(estimates=tuple(starmap(PointEstimate, all_estimates[:, :, pair].tolist())))
            consensus = summarize_estimates(value_sets[pair], diagnostics, False).consensus
            estimate[pair], standard_error[pair] = consensus[:2] if consensus else (np.nan, np.nan)
        leading_columns = {
            "cause": np.array(self.causes, object)[causes],
            "outcome": np.array(self.outcomes, object)[outcomes],
            "measure": np.array(["effect", "shift"], object)[(arms.cause_variables[causes] == UNMEASURED) * 1],
            "estimate": estimate,
            "standard_error": standard_error,
        }
        return pd.concat([pd.DataFrame(leading_columns), sets], axis=1).assign(
            pvalue=self.pvalues[causes, outcomes],
            **tabulate_changes(self.fits, causes, outcomes, alpha),
            treated_rows=arms.treated_counts[causes],
            alpha=alpha,
            method=self.method.name,
            route="experiment",
            guarantee=ASYMPTOTIC,
        )

    def build_set(self, cause: int, outcome: int) -> ConfidenceSet:
        slope, ratio, may_be_soft = self.fits.select_pairs(np.array([cause]), np.array([outcome]), self.alpha)
        [values] = self._compute_sets(slope, ratio, may_be_soft)
        # Pairs are mostly looked up cause by cause, so the last cause's observations are cached.
        if self._last_builder is None or self._last_builder.cause != cause:
            self._last_builder = PairTableBuilder(self.fits.arms, cause)
        problem = Problem.bind(self._last_builder.build_table(int(self.fits.outcomes[outcome])), PAIR_MODEL)
        question = Question(problem, np.array([[0, 1]]), self.alpha, self.random_seed, self.estimand)
        diagnostics = self._build_diagnostics(cause, outcome, slope, ratio)
        tests = (slope, ratio) if may_be_soft[0] else (slope,)
        callbacks = replace(build_callbacks(self.method), compute_profile=partial(_compute_profile, tests))
        provenance = callbacks.describe(question, diagnostics, ASYMPTOTIC, True)
        list_assumptions = partial(_append_clauses, provenance.list_assumptions, list_estimator_assumptions(self.fits))
        return ConfidenceSet(
            intervals=values.intervals,
            structural_zero=False,
            cause=self.causes[cause],
            outcome=self.outcomes[outcome],
            method=self.method.name,
            alpha=self.alpha,
            pieces=tuple(Piece(low, high, ((),), more=False) for low, high in values.intervals),
            notes=(*self.notes, *diagnostics.notes),
            converged=True,
            threshold=float(chdtri(1, self.alpha)),
            question=question,
            solver=self.method,
            provenance=replace(provenance, list_assumptions=list_assumptions),
            _callbacks=callbacks,
            _check=DeferredCheck.from_reason(problem, NO_CHECK_ON_A_SCREEN),
        )

    def _compute_estimates(self, slope: AndersonRubin) -> tuple[Floats, Floats]:
        """`(pair,)`: the Wald ratios and their delta-method standard errors. Both are NaN where not identified."""
        factor, (ratio, standard_error) = self.estimand.slope_factor, np.array(slope.compute_wald_ratios())[:, :, 0]
        standard_error *= abs(factor)
        is_identified = np.isfinite(standard_error)
        return np.where(is_identified, ratio * factor, np.nan), np.where(is_identified, standard_error, np.nan)

    def _compute_sets(self, slope: AndersonRubin, ratio: AndersonRubin, may_be_soft: Mask) -> list[ValueSet]:
        """Each pair's set from `slope`, united with that from `ratio` where `may_be_soft`."""
        endpoints = np.array(slope.compute_pieces())  # (2, piece, pair, 1)
        if may_be_soft.any():
            ratio_endpoints = np.array(replace(ratio, is_active=may_be_soft[:, None]).compute_pieces())
            endpoints = np.append(endpoints, ratio_endpoints, axis=1)
        low, high = endpoints[..., 0] * self.estimand.slope_factor
        if self.estimand.slope_factor < 0:
            low, high = high, low
        has_one_interval = ((low == low[0]) & (high == high[0])).all(axis=0).tolist()
        first_intervals = zip(low[0].tolist(), high[0].tolist(), strict=True)
        return [
            ValueSet(
                [first] if has_one_interval[pair] else merge_intervals(zip(low[:, pair], high[:, pair], strict=True)),
                False,
            )
            for pair, first in enumerate(first_intervals)
        ]

    def _build_diagnostics(
        self, cause: int, outcome: int, slope: AndersonRubin, ratio: AndersonRubin
    ) -> PairDiagnostics:
        arms, shifts = self.fits.arms, None
        pvalue, is_measured = float(self.pvalues[cause, outcome]), bool(arms.cause_variables[cause] != UNMEASURED)
        if self.fits.intervention_value_counts[cause] == 2 and not self.fits.may_be_soft[cause]:
            intervention_values = np.unique(arms.get_doses(cause)[1])
            [shifts] = compute_mean_differences(slope.fit, slope.alpha, intervention_values)
        elif arms.has_both_arms[cause]:
            [shifts] = compute_mean_differences(ratio.fit, ratio.alpha, None)
            # A count's interval is not symmetric.
            bounds = self.fits.compute_shifts(np.array([cause, cause]), np.array([outcome, OWN_TARGET]), self.alpha)
            of_outcome, of_cause = starmap(MeanDifference, bounds.T.tolist())
            shifts = shifts._replace(outcome=of_outcome, cause=of_cause if is_measured else shifts.cause)
        values_vary = bool(arms.has_varying_values[cause])
        observation_count = (
            len(arms.get_doses(cause)[0])
            if values_vary
            else int(arms.treated_counts[cause] + arms.control_counts[cause])
        )
        notes: tuple[str, ...] = (
            () if arms.has_experiment[cause] else (_NO_EXPERIMENT_NOTE.format(cause=self.causes[cause]),)
        )
        route = Route.EXPERIMENT if isinstance(self.method, Auto) else None
        experiment = ExperimentSummary(values_vary, observation_count, shifts, pvalue, is_measured, is_screen=True)
        tests = [slope]
        if self.fits.may_be_soft[cause]:
            tests, notes = [ratio, slope], (describe_soft_allowance(self.causes[cause]),)
        fold_change = self.fits.compute_log2_fold_changes(np.array([cause]), np.array([outcome]), self.alpha)
        if fold_change is not None and not np.isnan(fold_change).any():
            value, low, high = fold_change[:, 0].tolist()
            notes += (f"The log2 fold change of {self.outcomes[outcome]} is {value:.3g} {format_interval(low, high)}.",)
        fitted = (np.ravel(self._compute_estimates(test)).tolist() for test in tests)
        estimates = tuple(PointEstimate(value, error) for value, error in fitted if math.isfinite(value))
        return PairDiagnostics(notes, route, experiment=experiment, estimates=estimates)


def _compute_profile(tests: tuple[AndersonRubin, ...], question: Question, effects: Floats) -> Floats:
    """`(effect,)`: the least statistic of one pair's `tests`. A refit of `question` would use other covariate terms."""
    return np.min([test.compute_statistic(effects)[0] for test in tests], axis=0)


def _append_clauses[Names](list_clauses: Callable[[Names], list[str]], clauses: list[str], names: Names) -> list[str]:
    return [*list_clauses(names), *clauses]
