"""Coverage and width of the default with clusters, serial dependence and batch shifts, declared and not.

Run `python -m tests.audits.dependence [replications] [word ...]`.
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import pplci
from tests.audits import arguments
from tests.support import dependent as d

GRAPH, POOLED = {"graph": "z -> x -> y; z -> y"}, {"confounding": "none"}
LOGISTIC = {"graph": "x -> y", "noise": {"x": "binary", "y": "binary"}}
SITE, DAY, PLATE = {"cluster": "site"}, {"time": "day"}, {"covariates": ["plate"]}
CLUSTER_COUNTS, ROW_COUNTS = (10, 25, 100), (100, 500, 2000)


class Family(NamedTuple):
    simulate: object
    sizes: tuple
    role: dict
    model: dict
    truth: float = d.EFFECT


FAMILIES = {
    "clusters, trial by cluster": Family(d.simulate_cluster_randomized_trial, CLUSTER_COUNTS, SITE, {}),
    "clusters, trial within": Family(d.simulate_within_cluster_trial, CLUSTER_COUNTS, SITE, {}),
    "clusters, constant dose by cluster": Family(d.simulate_constant_cluster_trial, CLUSTER_COUNTS, SITE, {}),
    "clusters, the same, order tested": Family(d.simulate_constant_cluster_trial, CLUSTER_COUNTS, SITE, POOLED),
    "clusters, observational": Family(d.simulate_observational_clusters, CLUSTER_COUNTS, SITE, GRAPH),
    "clusters, binary outcome": Family(
        d.simulate_binary_cluster_trial, CLUSTER_COUNTS, SITE, {"graph": "x -> y"}, d.BINARY_EFFECT
    ),
    "clusters, declared binary": Family(
        d.simulate_binary_cluster_trial, CLUSTER_COUNTS, SITE, LOGISTIC, d.BINARY_EFFECT
    ),
    "series, observational": Family(d.simulate_time_series, ROW_COUNTS, DAY, GRAPH),
    "series, experiment": Family(partial(d.simulate_time_series, experiment=True), ROW_COUNTS, DAY, {}),
    "series, order tested": Family(partial(d.simulate_time_series, experiment=True), ROW_COUNTS, DAY, POOLED),
    "batches, observational": Family(d.simulate_batches, (10, 50), PLATE, GRAPH),
    "batches, experiment": Family(partial(d.simulate_batches, experiment=True), (10, 50), PLATE, {}),
    "batches, order tested": Family(partial(d.simulate_batches, experiment=True), (10, 50), PLATE, POOLED),
}


def compute_width(result):
    return sum(high - low for low, high in result.intervals)


def measure_cell(name, size, replications):
    warnings.simplefilter("ignore", pplci.PplciWarning)
    family, rng, records = FAMILIES[name], np.random.default_rng([size, *name.encode()]), []
    model = pplci.Model(**family.model)
    for index in range(replications):
        frame = family.simulate(rng, size)
        intervention = "do" if "do" in frame else None
        declared = pplci.effect(pplci.Dataset(frame, intervention=intervention, **family.role), "x", "y", model)
        records.append({"covers": family.truth in declared, "width": compute_width(declared)})
        if index % 4 == 0:  # These are only for comparison.
            undeclared = pplci.effect(pplci.Dataset(frame.iloc[:, :-1], intervention=intervention), "x", "y", model)
            records[-1] |= {
                "check fails": declared.model_check.failed,
                "undeclared covers": family.truth in undeclared,
                "undeclared width": compute_width(undeclared),
                "finding": undeclared.model_check.dependent_rows is not None,
            }
    results = pd.DataFrame(records).astype(float)
    return {"family": name, "size": size} | {
        column: values.median() if column.endswith("width") else values.mean() for column, values in results.items()
    }


if __name__ == "__main__":
    replications = arguments.get_replication_count(2000)
    cells = [(name, size) for name in arguments.select_names(FAMILIES) for size in FAMILIES[name].sizes]
    table = pd.DataFrame(Parallel(-1)(delayed(measure_cell)(*cell, replications) for cell in cells))
    print(table.round(3).to_string(index=False))
