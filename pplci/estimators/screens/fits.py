"""What the estimates of all pairs of a screen provide, whether they are differences in means or fold changes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.screens.arms import Arms

OWN_TARGET = -1
"""The outcome index that stands for each cause's own variable."""


@dataclass(frozen=True, eq=False)
class ScreenFits(ABC):
    """Arguments named `causes` and `outcomes` index those of the fits. They are `(pair,)` unless stated."""

    arms: Arms
    outcomes: Ints
    """Their indices among the variables."""

    @cached_property
    def is_pair(self) -> Mask:
        """`(cause, outcome)`: False where the two are the same variable."""
        return self.arms.cause_variables[:, None] != self.outcomes

    @cached_property
    @abstractmethod
    def pvalues(self) -> Floats:
        """`(cause, outcome)`: of the null hypothesis of no effect. NaN where there is no pair."""

    @cached_property
    def may_be_soft(self) -> Mask:
        """`(cause,)`: whether its set unites the slope over its intervention values with the ratio of shifts."""
        return np.zeros(len(self.arms.causes), bool)

    @cached_property
    def intervention_value_counts(self) -> Ints:
        """`(cause,)`: its number of distinct intervention values, or 0 if they are not its instrument."""
        arms, counts = self.arms, np.zeros(len(self.arms.causes), int)
        for cause in np.flatnonzero(arms.has_varying_values).tolist():
            counts[cause] = len(np.unique(arms.get_doses(cause)[1]))
        return counts

    @abstractmethod
    def select_pairs(self, causes: Ints, outcomes: Ints, alpha: float) -> tuple[AndersonRubin, AndersonRubin, Mask]:
        """With the pairs as the batch: their sets, their sets against the controls, and where to unite the two."""

    @abstractmethod
    def compute_shifts(self, causes: Ints, outcomes: Ints, alpha: float) -> Floats:
        """`(3, pair)`: the difference in means from the controls, and its bounds. NaN without both arms."""

    def compute_log2_fold_changes(self, causes: Ints, outcomes: Ints, alpha: float) -> Floats | None:
        """`(3, pair)`: the estimate and its bounds. None unless the outcomes are counts."""
        return None

    @abstractmethod
    def compute_contrasts(self, causes: Ints, outcomes: Ints, truth: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Estimates whose mean is 0 without an effect, and their variances if that mean is `truth`."""

    @abstractmethod
    def compute_comparable_shifts(self, causes: Ints, outcomes: Ints) -> Floats:
        """Log2 fold changes, or else shifts in standard deviations. The arguments broadcast against each other."""

    @abstractmethod
    def refit(self, arms: Arms, outcomes: Ints, is_requested: Mask | None = None) -> ScreenFits:
        """Apply the same estimator to other `arms`, and to `outcomes`, which are some of `self.outcomes`.

        Pairs outside `is_requested`, `(cause, outcome)`, may be left unidentified.
        """
