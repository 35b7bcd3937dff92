"""Least squares for every pair of a screen, by the fastest path that applies."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.estimate import CLASSICAL, Estimate, compute_interval
from pplci.estimators.ols import fit_ols
from pplci.estimators.screens.arms import MIN_PARTNER_SCORE, UNMEASURED, Arms
from pplci.estimators.screens.covariate_terms import SPLINE_TERM_COUNT
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.layout import CauseBatch, ScreenLayout, run_in_threads, store_tile
from pplci.estimators.screens.mean_difference import fit_mean_differences
from pplci.estimators.screens.replicates import ReplicateVariance, compute_concentration, split_by_cluster
from pplci.estimators.screens.shared_controls import MAX_FIXED_EFFECTS, MAX_TREATED_ROWS, fit_with_shared_controls
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.parallel import map_in_threads

_MAX_SEPARATE_FIT_COST = 2e10
"""Rows times terms times responses, summed over all causes: about five seconds."""
_MAX_PAIRS_PER_STEP = 50_000
_MAX_REFERENCE_OUTCOMES = 100


@dataclass(frozen=True, eq=False)
class LinearFits(ScreenFits):
    """Differences in means."""

    estimate: Estimate
    """On each cause's instrument. The batch is the causes, and the responses are the outcomes and then the cause."""
    indicator_estimate: Estimate
    """On the treatment indicator. It is the same object, unless some cause's intervention values vary."""
    cross_check: bool
    """Whether a set includes the Wald ratio's where interventions that are marked as hard may be soft."""
    shares_controls: bool
    """Whether `fit_with_shared_controls` fitted any cause."""

    @cached_property
    def pvalues(self) -> Floats:
        pvalues = np.empty(self.is_pair.shape)

        def fill_pvalues(causes: slice) -> None:
            # P-values do not depend on alpha.
            slope, wald = (
                AndersonRubin(estimate.select(causes), alpha=0.5)
                for estimate in (self.estimate, self.indicator_estimate)
            )
            pvalues[causes] = slope.compute_pvalues()
            if (may_be_soft := self.may_be_soft[causes, None]).any():
                pvalues[causes] = np.maximum(pvalues[causes], wald.compute_pvalues() * may_be_soft)

        list(map_in_threads(fill_pvalues, split_into_slices(len(pvalues), _MAX_PAIRS_PER_STEP // len(self.outcomes))))
        pvalues[~self.is_pair] = np.nan
        return pvalues

    def select_pairs(self, causes: Ints, outcomes: Ints, alpha: float) -> tuple[AndersonRubin, AndersonRubin, Mask]:
        slope, wald = (
            AndersonRubin(_select_pairs(estimate, causes, outcomes), alpha)
            for estimate in (self.estimate, self.indicator_estimate)
        )
        return slope, wald, self.may_be_soft[causes]

    @cached_property
    def may_be_soft(self) -> Mask:
        return self.cross_check & self.arms.may_be_soft

    def compute_shifts(self, causes: Ints, outcomes: Ints, alpha: float) -> Floats:
        shifts = compute_interval(_select_pairs(self.indicator_estimate, causes, outcomes), alpha)[:, :, 0]
        return np.where(self.arms.has_both_arms[causes], shifts, np.nan)

    def compute_contrasts(self, causes: Ints, outcomes: Ints, truth: Floats | float = 0.0) -> tuple[Floats, Floats]:
        estimate = _select_pairs(self.indicator_estimate, causes, outcomes)
        variance = estimate.variance[..., 0].max(axis=0)
        return estimate.coefficient[:, 0], np.where(variance > 0, variance, np.inf)

    def compute_comparable_shifts(self, causes: Ints, outcomes: Ints) -> Floats:
        arms, fit, indices = self.arms, self.estimate, (causes, outcomes)
        # A t statistic times the root of this is in standard deviations of the outcome (per one of a varying cause).
        inverse_sizes = 1 / arms.treated_counts.clip(1) + ~arms.has_varying_values / arms.control_counts.clip(1)
        variance = fit.variance[CLASSICAL][indices]
        return fit.coefficient[indices] * np.sqrt(inverse_sizes[causes] / np.where(variance > 0, variance, np.inf))

    def refit(self, arms: Arms, outcomes: Ints, is_requested: Mask | None = None) -> LinearFits:
        return fit_linear(arms, outcomes, self.cross_check)


def _select_pairs(estimate: Estimate, causes: Ints, outcomes: Ints) -> Estimate:
    responses = np.column_stack((outcomes, np.full(len(outcomes), -1)))
    coefficient, variance, covariance = (field[..., causes[:, None], responses] for field in estimate[:3])
    return Estimate(coefficient, variance, covariance, estimate.df[:, causes])


def fit_linear(arms: Arms, outcomes: Ints, cross_check: bool) -> LinearFits:
    """`outcomes` are indices among the variables."""
    layout = ScreenLayout(arms, outcomes)
    indicator, shares_controls = _fit_indicators(layout)
    if arms.has_many_targets:
        _adjust_for_other_targets(layout, indicator)
    estimates = [indicator]
    if arms.has_varying_values.any():
        estimates.append(Estimate._make(map(np.copy, indicator)))
        fit_separately(layout, np.flatnonzero(arms.has_varying_values), estimates[1], on_intervention_values=True)
    if arms.is_within_clusters:
        _add_replicate_variance(layout, estimates)
    # An unmeasured cause is its own treatment indicator, so its first stage is exactly 1.
    is_unmeasured = arms.cause_variables == UNMEASURED
    for estimate in estimates:
        estimate.coefficient[is_unmeasured, -1] = 1.0
        estimate.variance[:, is_unmeasured, -1] = estimate.covariance[:, is_unmeasured] = 0.0
    return LinearFits(arms, outcomes, estimates[-1], indicator, cross_check, shares_controls)


def _fit_indicators(layout: ScreenLayout) -> tuple[Estimate, bool]:
    """The estimate on the treatment indicator, and whether `fit_with_shared_controls` fitted any cause."""
    arms, estimate = layout.arms, layout.allocate_estimate()
    causes, shared_causes = np.flatnonzero(arms.has_both_arms), np.empty(0, int)
    if not arms.is_partition:
        fit_separately(layout, causes, estimate)
    elif arms.covariates.column_count:
        shared_causes = fit_with_shared_controls(layout, _select_shared_causes(layout, causes), estimate)
        fit_separately(layout, np.setdiff1d(causes, shared_causes), estimate)
    else:
        fit_mean_differences(layout, causes, estimate)
    return estimate, len(shared_causes) > 0


def _adjust_for_other_targets(layout: ScreenLayout, estimate: Estimate) -> None:
    """Subtract the omitted-variable bias from the clear effects of the other targets in each arm's rows."""
    arms, all_arms = layout.arms, layout.arms.include_all_targets()
    is_complete = all_arms is arms and np.array_equal(layout.outcomes, layout.variables)
    fit = estimate if is_complete else _fit_indicators(ScreenLayout(all_arms, layout.variables))[0]
    is_clear = fit.coefficient**2 > MIN_PARTNER_SCORE**2 * fit.variance.max(axis=0)
    effects = np.where(is_clear, fit.coefficient, 0.0)[:, :-1]
    # (arm, target): the regression of each target's indicator on the arm's, given the intercept and the dense terms.
    terms = np.vstack((np.ones(len(arms.data)), arms.covariates.dense))
    basis = OrthonormalBasis.from_terms(terms[None]).vectors[0].T
    own, others = arms.membership.T @ basis, all_arms.membership.T @ basis
    products = (arms.membership.T @ all_arms.membership).toarray()
    is_own = (products == arms.treated_counts[:, None]) & (np.array(arms.causes)[:, None] == all_arms.causes)
    slopes = (products - own @ others.T) / np.maximum(arms.treated_counts - np.vecdot(own, own), 1e-6)[:, None]
    bias = np.where(is_own, 0.0, slopes) @ effects
    estimate.coefficient[:, :-1] -= bias[:, layout.outcome_columns]
    estimate.coefficient[:, -1] -= bias[np.arange(len(bias)), layout.cause_columns]


def _add_replicate_variance(layout: ScreenLayout, estimates: list[Estimate]) -> None:
    """Add the variance of an effect between clusters to `estimates`, which compare rows within clusters.

    The first is on the treatment indicator. Any other gains the same fraction of its variance.
    """
    arms, all_arms, clusters = layout.arms, layout.arms.include_all_targets(), layout.arms.data.clusters
    assert clusters is not None
    variable_count = len(arms.data.variables)
    reference = np.linspace(0, variable_count - 1, min(variable_count, _MAX_REFERENCE_OUTCOMES)).astype(int)
    variables = np.union1d(layout.variables, reference)
    units, groups = split_by_cluster(all_arms.treated_rows, clusters)
    if not units:
        for estimate in estimates:
            estimate.variance[:] = np.inf
        return
    unit_arms = arms.regroup([all_arms.causes[group] for group in groups], units)
    fit, _ = _fit_indicators(ScreenLayout(unit_arms, variables))
    variances = fit.variance[CLASSICAL, :, :-1]
    scale = np.where(np.isfinite(variances), variances, 0.0).sum(axis=0)
    between = ReplicateVariance.from_units(
        fit.coefficient[:, :-1], variances, groups, scale, variables.searchsorted(reference)
    )
    variance = between.variance[variables.searchsorted(layout.variables)]
    for cause in np.flatnonzero(arms.has_both_arms).tolist():
        concentration = compute_concentration(clusters[arms.treated_rows[cause]])
        extra = concentration * variance[np.append(layout.outcome_columns, layout.cause_columns[cause])]
        own = estimates[0].variance[:, cause]
        inflation = 1 + np.divide(extra, own, out=np.zeros_like(own), where=np.isfinite(own) & (own > 0))
        for estimate in estimates:
            estimate.variance[:, cause] *= inflation
            estimate.df[:, cause] = np.minimum(estimate.df[:, cause], between.df)


def _select_shared_causes(layout: ScreenLayout, causes: Ints) -> Ints:
    """The `causes` to fit by updating the control regression; empty if separate fits are cheap or it cannot apply.

    The choice depends on the design alone.
    """
    arms, covariates = layout.arms, layout.arms.covariates
    row_counts = len(arms.control_rows) + arms.treated_counts[causes]
    fixed_effect_count = covariates.column_count - len(covariates.dense)
    term_count = len(covariates.dense) + SPLINE_TERM_COUNT * layout.has_spline.sum()
    # The constant accounts for the passes that any fit makes.
    cost = row_counts.sum() * (term_count + 20.0) * (len(layout.outcomes) + term_count + 20)
    is_cheap = cost <= _MAX_SEPARATE_FIT_COST or len(causes) == 1
    has_enough_controls = len(arms.control_rows) >= 5 * (term_count + fixed_effect_count + 4)
    if (
        is_cheap
        or not has_enough_controls
        or fixed_effect_count > MAX_FIXED_EFFECTS
        or arms.sandwich_clusters is not None
    ):
        return causes[:0]
    return causes[arms.treated_counts[causes] <= MAX_TREATED_ROWS]


def fit_separately(layout: ScreenLayout, causes: Ints, output: Estimate, on_intervention_values: bool = False) -> None:
    """The general path: fill `output` by one regression for each cause. Without covariates it equals `ExperimentFit`.

    The instrument is the treatment indicator or, if `on_intervention_values`, the cause under its hard interventions.
    """
    arms = layout.arms

    def fit_cause(batch: CauseBatch, cause: int) -> None:
        if on_intervention_values:
            rows, doses = arms.get_doses(cause)
            design = layout.build_design(rows, rows, doses - doses[0])
        else:
            rows = arms.get_compared_rows(cause)
            design = layout.build_design(rows, arms.control_rows, np.isin(rows, arms.treated_rows[cause]) * 1.0)
        for tile in layout.split_outcomes(len(rows)):
            values = batch.get_values(rows, np.append(layout.outcome_columns[tile], layout.cause_columns[cause]))
            responses, event_size = np.ascontiguousarray(values.T), np.append(layout.event_size[tile], 0.0)
            fit = fit_ols(design._replace(responses=responses[None], event_size=event_size[None]))
            store_tile(output, np.array([cause]), tile, fit.estimate)

    for batch in layout.read_batches(causes):
        run_in_threads(partial(fit_cause, batch), batch.causes.tolist(), "Fitting each target")
