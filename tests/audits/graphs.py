"""Coverage and width of the default on graphs with bidirected or undirected edges, and the level of its checks.

Run `python -m tests.audits.graphs [replications] [word ...]`.
Only the families whose names contain a word are run.
"""

import itertools
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from pplci.diagnostics.model_check import is_model_rejected
from pplci.methods.runner import METHODS, run_method
from tests.audits import arguments
from tests.audits.default import VALUES_PER_BATCH
from tests.support import graph_scenarios as g

ROW_COUNTS = (100, 1000)
T_STATISTICS = (0, 1, 2, 3, 10)


def sweep_row_counts(build):
    return {f"n={n}": partial(build, n) for n in ROW_COUNTS}


def sweep_first_stage_f(build):
    """An F of 1 is that of an instrument that does nothing."""
    return {f"n={n}, F={f}": partial(build, n, f - 1) for n, f in itertools.product(ROW_COUNTS, (1, 3, 10, 30, 100))}


def sweep_front_door_weights(count):
    pairs = itertools.combinations_with_replacement(T_STATISTICS, 2)
    return {f"n=300, t={a} and {b}": partial(g.build_front_door, 300, a, b, count) for a, b in pairs}


FAMILIES = {
    "adjustment": sweep_row_counts(g.build_adjustment_scenario),
    "adjustment, curved": sweep_row_counts(partial(g.build_adjustment_scenario, curve=0.3)),
    "one instrument": sweep_first_stage_f(g.build_instrument_scenario),
    "one instrument, uneven noise": sweep_first_stage_f(partial(g.build_instrument_scenario, uneven=0.5)),
    "one instrument, binary": sweep_first_stage_f(g.build_binary_instrument),
    "one instrument, conditional": sweep_first_stage_f(g.build_conditional_instrument),
    "three instruments": sweep_first_stage_f(partial(g.build_instrument_scenario, count=3)),
    "three instruments, uneven noise": sweep_first_stage_f(partial(g.build_instrument_scenario, count=3, uneven=0.5)),
    "three instruments, conditional": sweep_first_stage_f(partial(g.build_conditional_instrument, count=3)),
    "ten instruments": sweep_first_stage_f(partial(g.build_instrument_scenario, count=10)),
    "front door": sweep_front_door_weights(1),
    "front door, three mediators": sweep_front_door_weights(3),
    "experiment on the cause": sweep_row_counts(g.build_direct_experiment),
    "experiment that cuts": sweep_row_counts(g.build_upstream_experiment),
    "experiment that shifts": sweep_row_counts(partial(g.build_upstream_experiment, soft=True)),
    "undirected edges": sweep_row_counts(g.build_undirected_edge),
    "wrong graph: an instrument leaks": {
        f"n=1000, {w}": partial(g.build_invalid_instrument, 1000, w) for w in (0.05, 0.1, 0.2, 0.4)
    },
}


def measure_cell(family, cell, replications):
    scenario, parts = FAMILIES[family][cell](), []
    batch_size = max(VALUES_PER_BATCH // sum(arm.rows for arm in scenario.arms), 1)
    for seed, start in enumerate(range(0, replications, batch_size)):
        question = scenario.simulate_question(
            min(batch_size, replications - start), [seed, *f"{family} {cell}".encode()]
        )
        answer = run_method(METHODS["auto"], question)
        columns = {"covers": answer.contains(scenario.truth)[:, 0], "width": answer.widths[:, 0]}
        parts.append(pd.DataFrame(columns | {"check fails": is_model_rejected(question.problem)}))
    results = pd.concat(parts)
    return {
        "family": family,
        "cell": cell,
        "covers": results["covers"].mean(),
        "median width": np.median(results["width"]),
        "unbounded": np.isinf(results["width"]).mean(),
        "check fails": results["check fails"].mean(),
    }


if __name__ == "__main__":
    replications = arguments.get_replication_count(2000)
    cells = [(name, cell) for name in arguments.select_names(FAMILIES) for cell in FAMILIES[name]]
    table = pd.DataFrame(Parallel(-1)(delayed(measure_cell)(*cell, replications) for cell in cells))
    print(table.round(3).to_string(index=False))
    print("\nThe worst cell of each family\n")
    print(table.loc[table.groupby("family", sort=False)["covers"].idxmin()].round(3).to_string(index=False))
