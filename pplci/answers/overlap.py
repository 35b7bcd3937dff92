"""The record of how well the two arms of an adjusted comparison overlap."""

from typing import NamedTuple

import pandas as pd

from pplci.model.estimand import TargetPopulation
from pplci.value_set import to_json_number

MAX_UNSUPPORTED_FRACTION = 0.1
"""Overlap is poor if a larger fraction of the target population has almost no counterparts in the other arm."""
_MAX_UNSUPPORTED_OVERLAP_FRACTION = 0.5
"""The overlap weights already discount such observations, so they dominate only where the arms are separated."""


class Balance(NamedTuple):
    """One column's standardised mean differences: treated minus controls, over the pooled standard deviation."""

    covariate: str
    before: float
    after_propensity: float
    """Under the inverse-propensity weights of the target population."""
    after: float
    """Under the estimator's own weights."""


class Overlap(NamedTuple):
    """The overlap and the covariate balance under one adjustment set. Pairs are (controls, treated)."""

    population: TargetPopulation
    observation_counts: tuple[int, int]
    effective_sample_sizes: tuple[float, float]
    """Kish's, of the estimator's weights."""
    propensity_range: tuple[float, float]
    unsupported_fractions: tuple[tuple[TargetPopulation, float], ...]
    """For each population, the fraction that lacks the counterparts that it needs."""
    balance: tuple[Balance, ...]

    @property
    def unsupported_fraction(self) -> float:
        return dict(self.unsupported_fractions)[self.population]

    @property
    def supported_populations(self) -> list[TargetPopulation]:
        limits = {TargetPopulation.OVERLAP: _MAX_UNSUPPORTED_OVERLAP_FRACTION}
        return [
            population
            for population, fraction in self.unsupported_fractions
            if fraction <= limits.get(population, MAX_UNSUPPORTED_FRACTION)
        ]

    @property
    def is_poor(self) -> bool:
        return self.population not in self.supported_populations

    @property
    def severity(self) -> tuple[float, float]:
        """A sort key that is greater for worse overlap."""
        return self.unsupported_fraction, -min(self.effective_sample_sizes)

    def to_frame(self) -> pd.DataFrame:
        """The covariate balance table, with a row for each column that was adjusted for."""
        return pd.DataFrame(self.balance, columns=list(Balance._fields))

    def to_dict(self) -> dict[str, object]:
        arms = ("control", "treated")
        return {
            "poor": self.is_poor,
            "unsupported_fraction": self.unsupported_fraction,
            "supported_estimands": [population.value for population in self.supported_populations],
            "rows": dict(zip(arms, self.observation_counts, strict=True)),
            "effective_sample_size": dict(zip(arms, self.effective_sample_sizes, strict=True)),
            "propensity_range": list(self.propensity_range),
            "balance": [
                {"covariate": row.covariate, **dict(zip(row._fields[1:], map(to_json_number, row[1:]), strict=True))}
                for row in self.balance
            ],
        }
