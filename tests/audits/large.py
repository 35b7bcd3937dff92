"""Coverage and width of the default on 100 variables, where its set comes from bounds.

Run `python -m tests.audits.large [replications] [word ...]`. Each replication has its own graph and pair.
"""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import pplci
from pplci.graph.matrices import sort_topologically
from tests.audits import arguments
from tests.support.systems import (
    build_dataset,
    build_digraph,
    compute_true_effects,
    list_variable_names,
    simulate_sparse_system,
)

VARIABLE_COUNT = 100
SKEWED = "skewed noise"
CELLS = {
    "nothing known, n=300": {"rows": 300},
    "nothing known, n=1000": {"rows": 1000},
    f"nothing known, n=1000, {SKEWED}": {"rows": 1000},
    "every variable a target, n=1000 and 100 each": {"rows": 1000, "each": 100},
    "tiers before, around and after the cause, n=1000": {"rows": 1000},
}


def build_tiers(weights, cause, outcome):
    """The cause shares its tier with 24 variables, and the outcome comes later if possible. The set is narrow."""
    order = sort_topologically(weights != 0).tolist()
    stop = max(min(order.index(cause) + 13, order.index(outcome)), 25)
    tiers = order[: stop - 25], order[stop - 25 : stop], order[stop:]
    return [[list_variable_names(VARIABLE_COUNT)[k] for k in tier] for tier in tiers if tier]


def measure_replication(cell, replication):
    seed = [replication, *cell.encode()]
    skewed = np.random.default_rng([*seed, 1]).standard_exponential if SKEWED in cell else None
    weights, pair, frame = simulate_sparse_system(seed, VARIABLE_COUNT, **CELLS[cell], noise=skewed)
    data, pair_names = build_dataset(frame), [list_variable_names(VARIABLE_COUNT)[k] for k in pair]
    model = pplci.Model(confounding="none", tiers=build_tiers(weights, *pair) if "tiers" in cell else ())
    result, known = (pplci.effect(data, *pair_names, each_model) for each_model in (model, build_digraph(weights)))
    return {
        "cell": cell,
        "covers": compute_true_effects(weights)[pair] in result,
        "excludes 0": 0 not in result,
        "check fails": result.model_check.failed,
        "width": np.ptp(result.hull),
        "width, graph known": np.ptp(known.hull),
        "excess": result.excess,
    }


if __name__ == "__main__":
    replications = arguments.get_replication_count(200)
    cells = arguments.select_names(CELLS)
    runs = pd.DataFrame(
        Parallel(-1)(delayed(measure_replication)(cell, k) for cell in cells for k in range(replications))
    )
    summaries = {name: "mean" if runs[name].dtype == bool else "median" for name in runs.columns[1:]}
    print(runs.groupby("cell", sort=False).agg(summaries).round(3).to_string())
