"""What an estimator is asked for: an estimand, and the observations that only define its population."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.arrays import Mask
from pplci.model.estimand import Estimand, TotalEffect
from pplci.problem.problem import Problem


@dataclass(frozen=True, eq=False)
class AllLevels:
    """The data before a contrast selected two of a categorical cause's levels. The others count as level 0."""

    problem: Problem
    is_selected: Mask
    """`(row,)`."""


class Target(NamedTuple):
    estimand: Estimand
    all_levels: AllLevels | None = None

    def get_slope_factor(self, problem: Problem, cause: int) -> float | None:
        """The estimand divided by the cause's average slope, or None if that ratio depends on the response's form."""
        estimand = self.estimand
        if not estimand.is_default or estimand.contrast is None:
            return 1.0 if estimand.is_default else None
        values = problem.subsample.values[:, cause, :, None] + problem.summary.shift[:, cause, None, None]
        is_tied = np.abs(values - estimand.contrast) <= 1e-6 * abs(estimand.slope_factor)
        return estimand.slope_factor if is_tied.any(axis=2).all() else None


AVERAGE_SLOPE = Target(TotalEffect())
