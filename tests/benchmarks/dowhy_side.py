"""DoWhy with its default settings, for `benchmarks.graphs` and `audits.identification`. It runs in DoWhy's Python."""

import json
import sys
import time

import dowhy
import networkx as nx
import numpy as np
import pandas as pd

METHODS = {
    "adjustment": "backdoor.linear_regression",
    "instrument": "iv.instrumental_variable",
    "front door": "frontdoor.two_stage_regression",
}
BUDGET = 2.0


def interval(frame, strategy, edges):
    graph = nx.DiGraph(edge.split(" -> ") for edge in edges.split("; "))
    model = dowhy.CausalModel(frame, "x", "y", graph=graph)
    estimand = model.identify_effect(proceed_when_unidentifiable=True)
    estimate = model.estimate_effect(estimand, method_name=METHODS[strategy], confidence_intervals=True)
    return np.ravel(estimate.get_confidence_intervals()).tolist()


def timed(*arguments):
    """A first run that takes longer than the budget is not repeated."""
    times = []
    while sum(times) < BUDGET:
        started = time.perf_counter()
        ends = interval(*arguments)
        times.append(time.perf_counter() - started)
    return {"version": dowhy.__version__, "seconds": float(np.median(times[1:] or times)), "interval": ends}


def identified(names, edges, pair):
    graph = nx.DiGraph(edges)
    graph.add_nodes_from(names)
    model = dowhy.CausalModel(pd.DataFrame(0.0, index=range(3), columns=names), *pair, graph=graph)
    found = model.identify_effect(proceed_when_unidentifiable=True)
    doors = {name: found.estimands.get(name) is not None for name in ("backdoor", "frontdoor")}
    return doors | {"instruments": list(found.instrumental_variables or ())}


if __name__ == "__main__":
    if sys.argv[1] == "identify":
        print(json.dumps([identified(**question) for question in json.load(sys.stdin)]))
    else:
        print(json.dumps(timed(pd.read_csv(sys.stdin), *sys.argv[1:])))
