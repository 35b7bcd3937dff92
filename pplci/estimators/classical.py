"""Classical t intervals for any number of adjustment sets, from the regimes' R factors alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplci.answers.candidates import Candidates, SymmetricIntervals
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.data.subsampling import SUBSAMPLE_SIZE
from pplci.estimators.estimate import compute_t_critical_value, convert_t_to_chi2
from pplci.numerics.r_factor import compute_r_factors
from pplci.numerics.r_factor_regression import AdjustedRegressions, regress_on_adjustment_sets
from pplci.parallel import map_in_threads
from pplci.problem.problem import Problem
from pplci.search.pruned import find_distinct_rows
from pplci.structure.evidence import IntervalBounds, RegressionBatch

type RegressionSource = Callable[[], Iterator[RegressionBatch]]
"""Each call starts a new pass over all the plausible regressions for one cause."""

type Estimator = Callable[[Problem, RegressionSource, float, DiagnosticsLog], Iterator[Candidates]]
"""Yields an interval at significance level `alpha` for each regression, and records anything else in the log.

The candidates' statistic at an effect is the chi-square, with one degree of freedom, that has its p-value.
"""

_MAX_MERGED_VARIABLES = 40
"""Merging R factors costs the cube of all variables. With more, a small regression may be faster on observations."""
_MAX_STACKED_VARIABLES = 200
"""Sets share work through a stack that is cubic in the variables on which they differ. With more, a batch is halved."""


@dataclass
class TIntervals(SymmetricIntervals):
    """One t interval for each adjustment set and outcome."""

    standard_error: Floats
    """`(set, outcome)`. Infinite where the coefficient is not identified."""
    df: Floats
    """`(set, 1)`."""
    regimes: Mask
    """`(set, regime)`: the regimes of each regression."""
    alpha: float

    @cached_property
    def _critical_value(self) -> Floats:
        return compute_t_critical_value(self.df, self.alpha)

    def compute_half_width(self) -> Floats:
        return self._critical_value * self.standard_error

    def compute_deviance(self, set_indices: Ints, distance: Floats) -> Floats:
        return convert_t_to_chi2(distance / self.standard_error[set_indices], self.df[set_indices])


def compute_classical_intervals(
    problem: Problem, regressions: RegressionSource, alpha: float, diagnostics: DiagnosticsLog
) -> Iterator[TIntervals]:
    """An `Estimator`. Exact if the outcome is linear in the cause and the set, with homoskedastic normal errors."""
    # A known graph has one set per pair, which costs less than handing it to a thread.
    map_batches = map if problem.knowledge.has_one_graph and problem.data.replicates == 1 else map_in_threads
    return map_batches(lambda batch: compute_t_intervals(problem, batch, alpha), regressions())


def compute_t_intervals(problem: Problem, batch: RegressionBatch, alpha: float) -> TIntervals:
    """Regress the outcomes on the cause, each set and any covariates, on the set's usable regimes."""
    if batch.bounds is not None:
        return _convert_bounds(batch, batch.bounds, alpha)
    summary = problem.summary
    if batch.regimes.shape[1] == 1 and batch.regimes.all() and not summary.has_covariates:
        factors, factor_index = summary.factors[:, 0], batch.sets.replicate
        counts = summary.counts.repeat(len(factors))
    else:
        distinct_sets, factor_index = find_distinct_rows(batch.sets.replicate, batch.regimes)
        factors, counts = _pool_regimes(problem, batch, distinct_sets)
        # Consecutive sets with the same R factor share their work.
        order = factor_index.argsort(kind="stable")
        batch, factor_index = batch.select(order), factor_index[order]
    fit = _regress_batch(factors, factor_index, batch)
    df = counts[factor_index, None] - fit.rank
    with np.errstate(divide="ignore"):
        standard_error = np.sqrt(np.where(fit.rss > 0, fit.rss, np.inf) / (fit.cause_rss * np.maximum(df, 0)))
    return TIntervals(*batch[:4], fit.slope, standard_error, np.maximum(df, 1), batch.regimes, alpha)


def _pool_regimes(problem: Problem, batch: RegressionBatch, set_indices: Ints) -> tuple[Floats, Ints]:
    """`SufficientStatistics.pool` for these sets' usable regimes. Only the columns that `batch` uses are valid."""
    summary, usable, replicates = problem.summary, batch.regimes[set_indices], batch.sets.replicate[set_indices]
    is_wide = problem.variable_count > _MAX_MERGED_VARIABLES
    if not is_wide or len(usable) != 1 or not usable.any() or summary.has_covariates:
        return summary.pool(replicates, usable)
    variables = np.union1d(np.flatnonzero(batch.sets.mask.any(axis=0)), [batch.cause, *batch.outcomes])
    count = summary.counts[usable[0]].sum()
    if count * len(variables) ** 2 >= usable.sum() * problem.variable_count**3 or len(problem.data) > SUBSAMPLE_SIZE:
        return summary.pool(replicates, usable)
    values = problem.select_observations(usable[0], variables, replicates).values
    narrow_factors, _ = compute_r_factors(values, np.zeros(values.shape[:2]), np.zeros(count, np.uint8), 1)
    factors = np.zeros((1, problem.variable_count + 1, len(variables) + 1))
    factors[0, [0, *variables + 1]] = narrow_factors[0, 0]
    factors[0, 0] *= problem.model.intercept
    return factors, np.array([count])


def _regress_batch(factors: Floats, factor_index: Ints, batch: RegressionBatch) -> AdjustedRegressions:
    sets, limit = batch.sets.mask, _MAX_STACKED_VARIABLES
    if sets.shape[1] <= limit or np.count_nonzero(sets.any(axis=0) & ~sets.all(axis=0)) <= limit:
        return regress_on_adjustment_sets(factors, factor_index, sets, batch.cause, batch.outcomes)
    halves = split_into_slices(len(sets), (len(sets) + 1) // 2)
    fits = [_regress_batch(factors, factor_index[half], batch.select(half)) for half in halves]
    return AdjustedRegressions._make(map(np.concatenate, zip(*fits, strict=True)))


def _convert_bounds(batch: RegressionBatch, bounds: IntervalBounds, alpha: float) -> TIntervals:
    """Use each group's largest standard error, so that a widening proportional to it covers all the group's sets."""
    low, high, scale, df = (field[:, None] for field in bounds)
    with np.errstate(invalid="ignore"):
        is_bounded = np.isfinite(high - low + scale)
        standard_error = np.where(is_bounded, scale / np.sqrt(df), np.inf)
        center = np.where(is_bounded, (low + high) / 2, 0.0)
        slack = np.where(is_bounded, (high - low) / 2 - compute_t_critical_value(df, alpha) * standard_error, 0.0)
    return TIntervals(*batch[:4], center, standard_error, df, batch.regimes, alpha, slack=slack)
