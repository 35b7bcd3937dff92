"""On random mixed graphs of up to 7 nodes: does pplci identify every effect that DoWhy does, and correctly?

Run `python -m tests.audits.identification [graphs]`. DoWhy runs in the interpreter that DOWHY_PYTHON names,
or else in this one.
"""

import json

import numpy as np
import pandas as pd

import pplci
from tests.audits import arguments
from tests.benchmarks.graphs import run_dowhy
from tests.support.graph_data import format_graph, simulate_exact_covariance
from tests.support.mixed_graphs import generate_questions


def list_canonical_edges(graph):
    """Each bidirected edge as a node that the frame lacks."""
    directed = [(f"v{a}", f"v{b}") for a, b in np.argwhere(graph.directed)]
    return directed + [(f"u{a}{b}", f"v{end}") for a, b in np.argwhere(np.triu(graph.bidirected)) for end in (a, b)]


def score_dowhy(estimands, truth):
    """DoWhy also offers instruments that are not measured, or whose ratio is not the effect."""
    system, cause, outcome = truth
    measured = [int(name[1:]) for name in estimands["instruments"] if name.startswith("v")]
    ratios = system.covariance[measured, outcome] / system.covariance[measured, cause]
    is_correct = bool(np.isclose(ratios, system.effects[cause, outcome]).any())
    return {
        "back door": estimands["backdoor"],
        "front door": estimands["frontdoor"],
        "instrument": is_correct,
        "unmeasured instrument": bool(estimands["instruments"]) and not measured,
        "wrong instrument": bool(measured) and not is_correct,
    }


if __name__ == "__main__":
    rng, records, queries, truths = np.random.default_rng(0), [], [], []
    for graph, system, cause, outcome in generate_questions(0, arguments.get_replication_count(1000)):
        frame = simulate_exact_covariance(rng, system.covariance)
        names = list(frame)
        model = pplci.Model(format_graph(names, graph.directed, graph.bidirected, "<->"))
        # Nearly a point, so that it holds only an effect that was recovered.
        result = pplci.effect(frame, names[cause], names[outcome], model, alpha=0.9)
        records.append({"strategy": result.strategy, "holds the truth": system.effects[cause, outcome] in result})
        truths.append((system, cause, outcome))
        queries.append({"names": names, "edges": list_canonical_edges(graph), "pair": [names[cause], names[outcome]]})
    table = pd.DataFrame(records)
    if estimands := run_dowhy("identify", text=json.dumps(queries)):
        table = table.join(pd.DataFrame(map(score_dowhy, estimands, truths, strict=True)).add_prefix("DoWhy: "))
    print(table.assign(graphs=1).groupby("strategy").sum().to_string())
