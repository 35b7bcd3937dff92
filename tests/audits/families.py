"""Coverage and width of `lrt` for each family and for varying intercepts, beside the default's.

Run `python -m tests.audits.families [replications] [name ...]`. Each replication draws its own weights.
"""

import tempfile
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import pplci
from pplci.simulation.system import System
from tests.audits import arguments
from tests.support.family_systems import OUTCOMES, get_outcome_name, load_system

ROW_COUNT = 300
TRUTH_ROW_COUNT = 100_000
SITES = 'groups = { site = 15 }\nvalues = { "sd[site:intercept]" = 0.7 }'
SYSTEMS = {name: (outcome, "") for name, outcome in OUTCOMES.items() if name not in ("normal", "student-t", "Wald")}
SYSTEMS |= {
    f"{name}, varying intercepts": (f"{OUTCOMES[name]}\n{SITES}", " + (1 | site)") for name in ("normal", "binary")
}


def compute_true_effect(model, family):
    """By simulation of both interventions without censoring, which is independent of the g-formula.

    The two arms share their seed. Each row is its own group.
    """
    system, means = System.from_graph(model), []
    for value in (0, 1):
        values = system.draw_values([pplci.Do("x", TRUTH_ROW_COUNT, value, sd=0)], 1, np.random.default_rng(0))
        outcome = values[0, system.variables.index("y")]
        means.append(np.mean(outcome == 1 if family == "categorical" else outcome))
    return means[1] - means[0]


def measure_replication(name, index):
    with tempfile.TemporaryDirectory() as directory:
        model = load_system(Path(directory), *SYSTEMS[name])
    rng, graph = np.random.default_rng([index, *name.encode()]), nx.DiGraph(model.graph)
    nx.set_edge_attributes(graph, {edge: rng.uniform(-0.7, 0.7) for edge in graph.edges}, "weight")
    model = model.replace(graph=graph)
    data, truth = (
        pplci.simulate(model, ROW_COUNT, random_seed=int(rng.integers(2**31))),
        compute_true_effect(model, name),
    )
    record = {"system": name}
    # Without its family, the mean of a censored outcome is not identified.
    for method in ("lrt",) if "censored" in name else ("lrt", "auto"):
        result = pplci.effect(data, "x", get_outcome_name(name), model, method=method)
        record |= {f"{method} coverage": truth in result, f"{method} width": np.ptp(result.hull)}
    return record


def summarize(records):
    frame = pd.DataFrame(records).astype({"auto coverage": float})
    statistics = {column: "mean" if "coverage" in column else "median" for column in frame.columns[1:]}
    return frame.groupby("system", sort=False).agg(statistics).round(3)


if __name__ == "__main__":
    indices, names = range(arguments.get_replication_count(100)), arguments.select_names(SYSTEMS)
    print(summarize([measure_replication(name, index) for index in indices for name in names]).to_string())
