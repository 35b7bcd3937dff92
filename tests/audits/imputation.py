"""Coverage and width after multiple imputation. Run `python -m tests.audits.imputation [replications] [word ...]`.

Each replication draws a new system. One or all of the cause, the outcome and a confounder are missing at random given a
later column. The analysis is "regression", the correctly specified one with a sandwich variance, or "default", which is
`pplci.effect` on a `Dataset` with missing="impute". Widths are relative to the same analysis before any deletion.
"""

import warnings
import zlib
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

import pplci
from pplci.data.imputation import impute_columns
from pplci.estimators.estimate import SANDWICH, Estimate
from pplci.estimators.pooling import pool_estimates
from tests.audits import arguments

ROW_COUNT = 600
INCOMPLETE_COLUMNS = {"outcome": ["y"], "confounder": ["z"], "cause": ["x"], "all": ["x", "y", "z"]}
SYSTEMS = ("linear", "nonlinear", "dose", "skewed", "clustered")
"""All but the first have a squared confounder and effect modification. The cause is binary, except for "dose"."""
CELLS = {
    f"{analysis} {system} {role} {fraction:.0%}": (analysis, system, role, fraction)
    for analysis, system, role, fraction in product(
        ("regression", "default"), SYSTEMS, INCOMPLETE_COLUMNS, (0.1, 0.3, 0.5)
    )
}
GRAPH = "w -> z; z -> x; v -> x; w -> y; v -> y; z -> y; x -> y; x -> later; y -> later; z -> later"


def simulate_system(system, rng, row_count=ROW_COUNT):
    """The complete columns, the clusters or None, and the average effect of x on y. For "dose" it is a mean slope."""

    def draw_coefficient(low=0.3, high=1.0):
        return rng.choice([-1, 1]) * rng.uniform(low, high)

    def draw_errors():
        return (rng.gamma(2, size=row_count) - 2) / np.sqrt(2) if system == "skewed" else rng.normal(size=row_count)

    clusters = np.arange(row_count) // 6 if system == "clustered" else None

    def draw_intercepts():
        return 0 if clusters is None else 0.7 * rng.normal(size=row_count)[clusters]

    w, v = rng.normal(size=row_count), rng.binomial(1, 0.4, row_count).astype(float)
    z = 0.5 * w + 0.85 * draw_errors() + 0.7 * draw_intercepts()
    is_nonlinear, effect = system != "linear", draw_coefficient(0, 1)
    index = draw_coefficient() * z + draw_coefficient(0, 0.5) * v + is_nonlinear * draw_coefficient(0, 0.4) * (z**2 - 1)
    x = index + draw_errors() if system == "dose" else rng.binomial(1, expit(index + draw_intercepts())).astype(float)
    y = effect * x + draw_coefficient() * z + draw_coefficient() * w + draw_coefficient() * v + draw_intercepts()
    y += is_nonlinear * (draw_coefficient(0.1, 0.6) * z**2 + draw_coefficient(0.2, 0.8) * x * z) + draw_errors()
    later = y + draw_coefficient() * x + draw_coefficient() * z + draw_errors()
    return {"w": w, "v": v, "z": z, "x": x, "y": y, "later": later}, clusters, effect


def delete_values(columns, names, fraction, rng):
    """Missingness follows a probit model in the normal score of the later column, with mean `fraction`."""
    scores = ndtri((columns["later"].argsort().argsort() + 0.5) / len(columns["later"]))
    probabilities = ndtr(np.sqrt(2) * ndtri(fraction) + scores)
    return columns | {
        name: np.where(rng.random(len(probabilities)) < probabilities, np.nan, columns[name]) for name in names
    }


def fit_regression(columns, clusters):
    """The coefficient of x, which is the average effect because z has mean 0."""
    w, v, z, x, y = (columns[name] for name in "wvzxy")
    design = np.column_stack((x, np.ones(len(x)), w, v, z, z**2, x * z))
    weights = np.linalg.pinv(design)
    influence = weights[0] * (y - design @ (weights @ y)) / np.sqrt(1 - np.vecdot(design, weights.T))
    totals = influence if clusters is None else np.bincount(clusters, influence)
    variance = np.full((2, 1, 1), totals @ totals)
    return Estimate(np.array([[weights[0] @ y]]), variance, variance, np.full((2, 1, 1), len(totals) - 7.0))


def compute_regression_interval(columns, clusters):
    imputations = impute_columns(columns, clusters=clusters)
    copies = (
        {name: imputations.complete_column(name, column, index) for name, column in columns.items()}
        for index in range(len(imputations))
    )
    pooled = pool_estimates([fit_regression(copy, clusters) for copy in copies])
    return pooled.coefficient.item() + np.array([-1, 1]) * pooled.compute_half_widths(0.05)[SANDWICH].item()


def compute_default_interval(columns, clusters):
    frame, cluster = (columns, None) if clusters is None else (columns | {"unit": clusters}, "unit")
    with warnings.catch_warnings(action="ignore", category=pplci.PplciWarning):
        data = pplci.Dataset(frame, cluster=cluster, missing="impute")
        return pplci.effect(data, "x", "y", pplci.Model(GRAPH)).hull


def run_replication(analysis, system, role, fraction, rng):
    """Whether the interval covers with complete data, complete cases and imputation; its relative width and error."""
    columns, clusters, effect = simulate_system(system, rng)
    names = INCOMPLETE_COLUMNS[role]
    incomplete = delete_values(columns, names, fraction / (1.5 if len(names) > 1 else 1), rng)
    is_complete = pd.DataFrame(incomplete).notna().all(axis=1).to_numpy()
    complete_cases = {name: column[is_complete] for name, column in columns.items()}
    compute_interval = compute_regression_interval if analysis == "regression" else compute_default_interval
    intervals = {
        "complete data": compute_interval(columns, clusters),
        "complete cases": compute_interval(complete_cases, None if clusters is None else clusters[is_complete]),
        "imputed": compute_interval(incomplete, clusters),
    }
    width = np.ptp(intervals["imputed"])
    return {name: low <= effect <= high for name, (low, high) in intervals.items()} | {
        "relative width": width / np.ptp(intervals["complete data"]),
        "squared z-score": (3.92 * (np.mean(intervals["imputed"]) - effect) / width) ** 2,
    }


def simulate_cells(names, replication_count):
    """One row for each replication."""
    records = []
    for name in names:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        labels = dict(zip(("cell", "analysis", "system", "role", "fraction"), (name, *CELLS[name]), strict=True))
        records += [labels | run_replication(*CELLS[name], rng) for _ in range(replication_count)]
    return pd.DataFrame(records)


def print_summary(records):
    statistics = dict.fromkeys(("complete data", "complete cases", "imputed", "squared z-score"), "mean")
    statistics["relative width"] = "median"
    for keys in ("cell", ["analysis", "system"], ["analysis", "role"], ["analysis", "fraction"], "analysis"):
        print(records.groupby(keys, sort=False).agg(statistics).round(3).to_string(), end="\n\n")
    coverage = records.groupby("cell")["imputed"].mean()
    print(f"Worst cell: {coverage.idxmin()}, {coverage.min():.3f}")


if __name__ == "__main__":
    print_summary(simulate_cells(arguments.select_names(CELLS), arguments.get_replication_count(200)))
