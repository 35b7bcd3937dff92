"""The variance between replicates, pooled over targets and outcomes.

Three replicates leave one pair two degrees of freedom, too few for a cluster-robust variance. A screen has many more:
each *unit*, which is one target's rows in one cluster, has a random effect whose variance all targets share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.structure.experiments import MIN_ARM_SIZE

_MAX_UNITS, _MAX_UNITS_PER_GROUP = 300, 30
_PRIOR_DF = 4.0
"""What the other outcomes add to one outcome's degrees of freedom."""


class ReplicateVariance(NamedTuple):
    """The variance of a unit's random effect."""

    variance: Floats
    """`(outcome,)`. Infinite if no target has two clusters."""
    df: float

    @classmethod
    def from_units(
        cls, estimates: Floats, variances: Floats, groups: Ints, scale: Floats, reference: Ints
    ) -> ReplicateVariance:
        """DerSimonian and Laird's estimate for each outcome, but at least that of the `reference` outcomes together.

        `estimates` and their `variances` are `(unit, outcome)`. The units of one of `groups`, `(unit,)`, have the same
        mean. Variances are comparable between outcomes after division by `scale`, `(outcome,)`.
        """
        is_valid = np.isfinite(estimates) & np.isfinite(variances) & (variances > 0)
        weights, estimates = 1 / np.where(is_valid, variances, np.inf), np.where(is_valid, estimates, 0.0)
        excess, information = np.zeros((2, len(scale)))
        for group in np.unique(groups):
            own, values = weights[groups == group], estimates[groups == group]
            total = np.maximum(own.sum(axis=0), 1e-300)
            squares = (own * (values - (own * values).sum(axis=0) / total) ** 2).sum(axis=0)
            excess += squares - np.maximum((own > 0).sum(axis=0) - 1, 0)
            information += own.sum(axis=0) - (own**2).sum(axis=0) / total
        common_information = (information * scale)[reference].sum()
        if not common_information > 0:
            return cls(np.full(len(scale), np.inf), 1.0)
        common = max(excess[reference].sum() / common_information, 0.0)
        variance = np.maximum(excess / np.where(information > 0, information, np.inf), common * scale)
        return cls(variance, len(groups) - len(np.unique(groups)) + _PRIOR_DF)


def split_by_cluster(groups: Sequence[Ints], clusters: Ints | None) -> tuple[list[Ints], Ints]:
    """The row indices of the units of the largest `groups` that have several, and the group of each, `(unit,)`."""
    assert clusters is not None
    units: list[Ints] = []
    unit_groups: list[int] = []
    for group in np.argsort([-len(rows) for rows in groups], kind="stable").tolist():
        rows = groups[group]
        sizes = np.bincount(clusters[rows])
        largest = np.argsort(-sizes, kind="stable")[: min((sizes >= MIN_ARM_SIZE).sum(), _MAX_UNITS_PER_GROUP)]
        if len(largest) > 1:
            units += [rows[clusters[rows] == cluster] for cluster in largest]
            unit_groups += [group] * len(largest)
        if len(units) >= _MAX_UNITS:
            break
    return units, np.array(unit_groups, int)


def compute_concentration(clusters: Ints) -> float:
    """The sum of the clusters' squared shares of the rows: the variance of their mean random effect, at variance 1."""
    return float(((np.bincount(clusters) / max(len(clusters), 1)) ** 2).sum())
