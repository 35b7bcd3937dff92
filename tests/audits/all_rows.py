"""Coverage and width of stage two with and without downstream interventions, and of `lrt` on the known order.

Run `python -m tests.audits.all_rows [replications] [word ...]`.
Only the cells whose names contain a word are run.
"""

import time
from functools import partial

import numpy as np
import pandas as pd

import pplci
from pplci.estimators import downstream_interventions
from pplci.methods.runner import METHODS, run_method
from pplci.problem.question import Question
from pplci.structure.order_tests import run_likelihood_order_test
from tests.audits import arguments
from tests.support.downstream_scenarios import (
    WITHOUT_DOWNSTREAM,
    build_nonlinear_confounder,
    build_nonlinear_mediator,
    build_random_system,
)

SYSTEM_COUNT = 20
"""Random graphs in a cell. Each gets an equal fraction of the replications."""
VALUES_PER_BATCH = 1_000_000
DEFAULT_MAX_OPERATIONS = downstream_interventions.MAX_OPERATIONS
CELLS = {
    **{
        f"width, d={variable_count}, {dose}": partial(
            build_random_system, variable_count=variable_count, edge_probability=edge_probability, dose=dose
        )
        for variable_count, edge_probability in ((3, 0.8), (6, 0.6), (9, 0.4), (12, 0.3))
        for dose in ("varied", "constant")
    },
    **{
        f"noise, {noise}": partial(build_random_system, variable_count=5, edge_probability=0.8, noise=noise)
        for noise in ("uneven", "t(3)", "lognormal")
    },
    "design, doses at the mean": partial(
        build_random_system, variable_count=5, edge_probability=0.8, dose="at the mean"
    ),
    "design, two targets a row": partial(
        build_random_system, variable_count=5, edge_probability=0.8, targets_per_regime=2
    ),
    "design, three constant targets a row": partial(
        build_random_system, variable_count=5, edge_probability=0.8, targets_per_regime=3, dose="constant"
    ),
    "design, weak edges": partial(
        build_random_system, variable_count=4, edge_probability=1, plain=200, each=75, weight_range=(0.05, 0.2)
    ),
    **{
        f"small, {plain} and {each} rows, {dose}, {noise}": partial(
            build_random_system, variable_count=5, edge_probability=1, plain=plain, each=each, dose=dose, noise=noise
        )
        for plain, each in ((24, 12), (24, 200), (200, 12))
        for dose, noise in (("varied", "normal"), ("constant", "normal"), ("varied", "uneven"))
    },
    **{
        f"budget, {each} rows a target": partial(
            build_random_system, variable_count=6, edge_probability=0.8, each=each, weight_range=(0.1, 0.5)
        )
        for each in (20, 50, 200)
    },
    **{
        f"curved {name}, n={row_count}, {strength}": partial(build, strength=strength, row_count=row_count)
        for name, build in (("mediator", build_nonlinear_mediator), ("adjuster", build_nonlinear_confounder))
        for row_count in (200, 1000)
        for strength in (0.02, 0.05, 0.1, 0.3)
    },
}
ORDER_CELLS = {
    f"order test, d={variable_count}, {name}": partial(
        build_random_system,
        **{"variable_count": variable_count, "edge_probability": 1, "plain": 200, "each": 40} | options,
    )
    for variable_count in (3, 6, 9)
    for name, options in {
        "no edge to speak of": {"weight_range": (0.001, 0.002)},
        "weak edges": {"weight_range": (0.02, 0.15)},
        "weak edges, constant doses": {"weight_range": (0.02, 0.15), "dose": "constant"},
        "weak edges, few plain rows": {"weight_range": (0.001, 0.05), "plain": 2},
        "weak edges, t(3)": {"weight_range": (0.02, 0.15), "noise": "t(3)"},
        "sparse": {"edge_probability": 0.3},
        "doses at the mean": {"weight_range": (0.1, 0.5), "dose": "at the mean", "each": 10},
        "two rows a target": {"weight_range": (0.1, 0.5), "each": 2},
        "two targets a row": {"weight_range": (0.02, 0.15), "targets_per_regime": 2},
    }.items()
}


def measure_order_test_level(cell, replications):
    """How often the order test, at 1%, rejects the set that precedes x in the true order; in the worst system too."""
    rejection_rates = []
    for seed in range(SYSTEM_COUNT):
        scenario, _ = ORDER_CELLS[cell](seed)
        question = scenario.simulate_question(max(replications // SYSTEM_COUNT, 1), [seed, *cell.encode()])
        names = list(scenario.equations)
        true_set, accepted = np.isin(question.data.variables, names[: names.index("x")]), set()
        for batch in run_likelihood_order_test(question.problem, 0.01).iterate_regressions(question.by_cause[0]):
            accepted.update(batch.sets.replicate[(batch.sets.mask == true_set).all(axis=1)].tolist())
        rejection_rates.append(1 - len(accepted) / question.data.replicates)
    return {"lost": np.mean(rejection_rates), "in the worst system": max(rejection_rates)}


def build_methods(cell, scenario, edges):
    """By name, a method and its model."""
    graph, unconfounded = pplci.Model(format_graph(scenario, edges)), pplci.Model(confounding="none")
    if cell.startswith("curved"):
        models = {"auto": pplci.Model(), "auto, none": unconfounded, "auto, graph": graph}
        return {"two-stage": (METHODS["two-stage"], pplci.Model())} | {
            n: (METHODS["auto"], m) for n, m in models.items()
        }
    order = pplci.Model(tiers=[[name] for name in scenario.equations])
    return {
        "lrt": (METHODS["lrt"], order),
        "two-stage": (METHODS["two-stage"], pplci.Model()),
        "plain": (WITHOUT_DOWNSTREAM, pplci.Model()),
        "graph": (METHODS["two-stage"], graph),
    }


def compute_median_cost(data):
    """A limit on operations that half of the replicates exceed, so that the estimator depends on the data."""
    downstream_interventions.MAX_OPERATIONS = DEFAULT_MAX_OPERATIONS
    question = Question.pose(data, [("x", "y")], pplci.Model())
    orders = run_likelihood_order_test(question.problem, 0.01)
    operation_counts = downstream_interventions.count_operations(
        question.problem, partial(orders.iterate_regressions, question.by_cause[0])
    )
    return np.median(operation_counts[:, data.index("y")])


def format_graph(scenario, edges):
    return "; ".join([*scenario.equations, *map(" -> ".join, edges)])


def measure_cell(cell, replications):
    """Coverage over all systems. A width is the mean over systems of its median, as a ratio to `lrt`'s if that ran."""
    covers, widths, seconds = [], [], {}
    for seed in range(SYSTEM_COUNT):
        scenario, edges = CELLS[cell](seed)
        count, parts = max(replications // SYSTEM_COUNT, 1), []
        batch_size = max(VALUES_PER_BATCH // (sum(arm.rows for arm in scenario.arms) * len(scenario.equations)), 1)
        for start in range(0, count, batch_size):
            data, columns = scenario.simulate_dataset(min(batch_size, count - start), [seed, start, *cell.encode()]), {}
            downstream_interventions.MAX_OPERATIONS = (
                compute_median_cost(data) if cell.startswith("budget") else DEFAULT_MAX_OPERATIONS
            )
            for name, (method, model) in build_methods(cell, scenario, edges).items():
                start_time = time.process_time()
                answer = run_method(method, Question.pose(data, [("x", "y")], model))
                seconds[name] = seconds.get(name, 0) + time.process_time() - start_time
                columns |= {
                    ("covers", name): answer.contains(scenario.truth)[:, 0],
                    ("width", name): answer.widths[:, 0],
                }
            parts.append(pd.DataFrame(columns))
        results = pd.concat(parts)
        width = results["width"].median()
        covers.append(results["covers"].mean())
        widths.append(width / width.get("lrt", 1))
    summary = {"covers": pd.DataFrame(covers).mean(), "width": pd.DataFrame(widths).mean()}
    return pd.concat(summary | {"ms": pd.Series(seconds) * 1000 / replications})


if __name__ == "__main__":
    replications = arguments.get_replication_count(2000)
    selected_cells = arguments.select_names(CELLS | ORDER_CELLS)
    if cells := [cell for cell in selected_cells if cell in ORDER_CELLS]:
        print(
            pd.DataFrame({cell: measure_order_test_level(cell, replications) for cell in cells}).T.round(4).to_string()
        )
    for is_nonlinear in (False, True):
        if cells := [cell for cell in selected_cells if cell in CELLS and cell.startswith("curved") == is_nonlinear]:
            print(pd.DataFrame({cell: measure_cell(cell, replications) for cell in cells}).T.round(3).to_string())
