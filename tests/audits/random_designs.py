"""The design of a random study: its size, its estimand and its strata. A seed determines it, without drawing rows."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.audits.random_functions import TERMS, draw_key

ROW_BANDS = {(200, 499): 0.24, (500, 1999): 0.43, (2000, 9999): 0.23, (10_000, 100_000): 0.1}
COVARIATE_BANDS = {(1, 3): 0.16, (4, 12): 0.36, (13, 30): 0.28, (31, 100): 0.2}
LEVEL_BANDS = {(1, 1): 0.45, (3, 10): 0.18, (11, 50): 0.17, (51, 300): 0.2}
OVERLAPS = {"good": 0.4, "moderate": 0.4, "poor": 0.2}
CAUSES = {"binary": 0.55, "three-arm": 0.12, "slope": 0.18, "contrast": 0.15}
ESTIMANDS = {"ate": 0.5, "att": 0.24, "atc": 0.12, "overlap": 0.14}
OUTCOMES = {
    "continuous": 0.22,
    "heteroskedastic": 0.14,
    "skewed": 0.12,
    "binary": 0.2,
    "rare-binary": 0.12,
    "count": 0.1,
    "zero-inflated": 0.1,
}
ADDITIVE_OUTCOMES, BINARY_OUTCOMES = ("continuous", "heteroskedastic", "skewed"), ("binary", "rare-binary")
NONLINEARITIES = {"none": 3, "mixed": 2} | dict.fromkeys(TERMS, 1)
MIN_ROWS_PER_PARAMETER = 6
MIN_RARE_OUTCOME_ROW_COUNT = 500
THINNING_SIZE = 25_000
"""A design whose rows times covariates exceed this is kept with probability `THINNING_SIZE` over that product."""
MAX_SKIPPED_SEEDS = 20_000


class Design(NamedTuple):
    seed: int
    row_count: int
    covariate_count: int
    level_count: int
    """1 if there is no categorical covariate."""
    overlap: str
    cause: str
    estimand: str
    scale: str
    outcome: str
    nonlinearity: str
    modified: bool
    clustered: bool

    def get_strata(self):
        """Return the design's stratum for each factor."""
        return {
            "rows": format_band(self.row_count, ROW_BANDS),
            "covariates": format_band(self.covariate_count, COVARIATE_BANDS),
            "levels": "none" if self.level_count == 1 else format_band(self.level_count, LEVEL_BANDS),
            **{
                name: getattr(self, name)
                for name in ("overlap", "cause", "estimand", "scale", "outcome", "nonlinearity")
            },
            "modified": "yes" if self.modified else "no",
            "clustered": "yes" if self.clustered else "no",
        }


def format_band(count, bands):
    return next(f"{low}-{high}" for low, high in bands if low <= count <= high)


def draw_count(rng, bands):
    """Draw a band by its probability, and a log-uniform integer within it."""
    low, high = draw_key(rng, bands)
    return int(low * ((high + 1) / low) ** rng.random())


def draw_sizes(rng):
    """Draw the counts of rows, covariates and levels."""
    while True:
        rows, covariates, levels = (draw_count(rng, bands) for bands in (ROW_BANDS, COVARIATE_BANDS, LEVEL_BANDS))
        is_feasible = rows >= MIN_ROWS_PER_PARAMETER * (covariates + levels) and (levels == 1 or covariates > 1)
        if is_feasible and rng.random() < THINNING_SIZE / (rows * covariates):
            return rows, covariates, levels


def draw_design(seed):
    rng = np.random.default_rng([seed, *b"design"])
    sizes, cause, outcome = draw_sizes(rng), draw_key(rng, CAUSES), draw_key(rng, OUTCOMES)
    if outcome == "rare-binary" and sizes[0] < MIN_RARE_OUTCOME_ROW_COUNT:
        outcome = "binary"
    scales = {"difference": 0.45, "ratio": 0.3, "odds-ratio": 0.3 * (outcome in BINARY_OUTCOMES)}
    return Design(
        seed,
        *sizes,
        overlap=draw_key(rng, OVERLAPS),
        cause=cause,
        estimand=draw_key(rng, ESTIMANDS) if cause == "binary" else "ate",
        scale="difference" if cause == "slope" or outcome in ADDITIVE_OUTCOMES else draw_key(rng, scales),
        outcome=outcome,
        nonlinearity=draw_key(rng, NONLINEARITIES),
        modified=rng.random() < 0.65,
        clustered=rng.random() < 0.15,
    )


def select_designs(first_seed, count, filters=()):
    """Return the first `count` designs from `first_seed` on that match all `filters`, such as "cause=binary,slope"."""
    conditions = [(factor, values.split(",")) for factor, _, values in (text.partition("=") for text in filters)]
    factors = list(draw_design(0).get_strata())
    if unknown := [factor for factor, _ in conditions if factor not in factors]:
        raise ValueError(f"filters name the unknown factors {unknown}. The factors are {factors}.")
    designs = []
    for seed in itertools.count(first_seed):
        if len(designs) == count:
            break
        design = draw_design(seed)
        strata = design.get_strata()
        if all(strata[factor] in values for factor, values in conditions):
            designs.append(design)
        elif not designs and seed - first_seed > MAX_SKIPPED_SEEDS:
            raise ValueError(f"None of {MAX_SKIPPED_SEEDS} seeds matches filters={filters}.")
    return designs
