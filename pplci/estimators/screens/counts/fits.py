"""The fold changes of all pairs of a screen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.screens.arms import UNMEASURED, Arms
from pplci.estimators.screens.counts.fold_changes import FoldChanges, RecenteredFieller, convert_to_pvalues
from pplci.estimators.screens.counts.model import CountModel
from pplci.estimators.screens.fits import OWN_TARGET, ScreenFits


@dataclass(frozen=True, eq=False)
class CountFits(ScreenFits):
    """Fold changes, from which the shifts and the effects follow."""

    model: CountModel
    fold_changes: FoldChanges
    """`(cause, outcome and then the cause)`."""
    common_factors: Floats
    """`(cause,)`: the fold change in the share of most genes, by which all were divided. 1 for a declared total."""
    common_factor_variances: Floats
    """`(cause,)`: of their logarithms."""

    @classmethod
    def from_model(cls, model: CountModel, arms: Arms, outcomes: Ints, is_requested: Mask | None = None) -> CountFits:
        """The arguments are those of `refit`."""
        compared = arms.regroup(arms.causes, model.select_comparable_rows(arms.treated_rows))
        fold_changes, factors = model.estimate(compared, outcomes, is_requested)
        return cls(compared, outcomes, model, fold_changes, *factors.T)

    @cached_property
    def pvalues(self) -> Floats:
        return np.where(self.is_pair, convert_to_pvalues(self.fold_changes.score[:, :-1]), np.nan)

    def select_pairs(self, causes: Ints, outcomes: Ints, alpha: float) -> tuple[AndersonRubin, AndersonRubin, Mask]:
        responses = np.column_stack((outcomes, np.full(len(outcomes), OWN_TARGET)))
        selected = self.fold_changes.select(causes[:, None], responses)
        shifts = selected.compute_shifts(alpha)
        # An unmeasured cause is its own treatment indicator.
        shifts[:, self.arms.cause_variables[causes] == UNMEASURED, -1] = 1.0
        sets = RecenteredFieller.from_shifts(shifts, selected.correlation[:, 0], alpha)
        return sets, sets, self.may_be_soft[causes]

    def compute_shifts(self, causes: Ints, outcomes: Ints, alpha: float) -> Floats:
        shifts = self.fold_changes.select(causes, outcomes).compute_shifts(alpha)
        return np.where(self.arms.has_both_arms[causes], shifts, np.nan)

    def compute_log2_fold_changes(self, causes: Ints, outcomes: Ints, alpha: float) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log2(self.fold_changes.select(causes, outcomes).compute_intervals(alpha))

    def compute_contrasts(self, causes: Ints, outcomes: Ints, truth: Floats | float = 0.0) -> tuple[Floats, Floats]:
        selected, ratio = self.fold_changes.select(causes, outcomes), np.maximum(1 + truth, 1e-6)
        return selected.ratio - 1, selected.linear * ratio + np.nan_to_num(selected.quadratic) * ratio**2

    def compute_comparable_shifts(self, causes: Ints, outcomes: Ints) -> Floats:
        return self.fold_changes.select(causes, outcomes).compute_finite_log2_ratios()

    def refit(self, arms: Arms, outcomes: Ints, is_requested: Mask | None = None) -> CountFits:
        return CountFits.from_model(self.model, arms, outcomes, is_requested)
