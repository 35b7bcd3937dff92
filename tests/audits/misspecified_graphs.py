"""Coverage and width of the default where the declared structure is wrong, and what its protections cost elsewhere.

Run `python -m tests.audits.misspecified_graphs [replications] [word ...]`.
Only the families whose names contain a word are run. Strength 0 is the correct model.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from pplci.graph.matrices import compute_total_effects
from tests.audits import arguments
from tests.audits.scenarios import Scenario

ROW_COUNT = 1000
NAMES = "zwmxy"
BASE_WEIGHTS = {"zx": 1.0, "xy": 0.5, "wy": 0.5}
BASE_GRAPH = "z -> x -> y; w -> y"


def simulate_system(rng, weights, row_count, target=None):
    """The equilibrium of a linear system, which may be cyclic. `weights` has keys such as "zx", for z -> x."""
    names = [name for name in NAMES if name in "".join(weights)]
    matrix = np.array([[weights.get(a + b, 0.0) * (b != target) for b in names] for a in names])
    effects = np.linalg.inv(np.eye(len(names)) - matrix)
    return pd.DataFrame(rng.normal(size=(row_count, len(names))) @ effects, columns=names), effects


def build_scenario(weights, graph, rng, target=None, hidden=()):
    """`target` has an experiment of as many rows. The `hidden` variables are left out of the data."""
    frame = simulate_system(rng, weights, ROW_COUNT)[0]
    true_effect = simulate_system(rng, weights, 1, "x")[1][tuple(frame.columns.get_indexer(["x", "y"]))]
    options = {}
    if target:
        experiment = simulate_system(rng, weights, ROW_COUNT, target)[0].assign(do=target)
        frame, options = pd.concat([frame.assign(do=""), experiment], ignore_index=True), {"intervention": "do"}
    return Scenario(frame.drop(columns=list(hidden)), round(true_effect, 12), options, {"graph": graph})


def generate_outcome_knockdown(effect, reverse_effect, shift, rng):
    """Half of the rows shift the outcome's error by `shift`, and are marked as a hard intervention on it."""
    is_treated = np.arange(2 * ROW_COUNT) % 2
    x_errors, y_errors = rng.normal(size=(2, 2 * ROW_COUNT))
    y = (effect * x_errors + y_errors - shift * is_treated) / (1 - effect * reverse_effect)
    frame = pd.DataFrame({"x": reverse_effect * y + x_errors, "y": y, "do": np.where(is_treated, "y", "")})
    return Scenario(frame, effect, {"intervention": "do"}, {"graph": None})


def generate_other_knockdown(is_parent, shift, rng):
    """As `generate_outcome_knockdown`, but the target m is a child of y or, with `is_parent`, lies between z and x."""
    is_treated = np.arange(2 * ROW_COUNT) % 2
    z, m, x, y = rng.normal(size=(4, 2 * ROW_COUNT))
    m += is_parent * 0.5 * z - shift * is_treated
    x += 0.5 * z + is_parent * 0.5 * m
    y += 0.5 * x + 0.5 * z
    m += (not is_parent) * 0.5 * y
    frame = pd.DataFrame({"z": z, "m": m, "x": x, "y": y, "do": np.where(is_treated, "m", "")})
    return Scenario(frame, 0.5, {"intervention": "do"}, {"graph": None})


def vary_edge(edge, weights, graph, **options):
    return lambda strength: partial(build_scenario, weights | {edge: strength}, graph, **options)


def generate_random_graph(omitted_count, rng, size=7):
    """A random DAG with a path from x to y. The declared graph omits `omitted_count` edges, and keeps a path."""
    while True:
        weights = np.triu(rng.uniform(0.1, 0.8, (size, size)) * rng.choice([-1, 1], (size, size)), 1)
        weights *= rng.random((size, size)) < 0.4
        declared, edges = weights != 0, rng.permutation(np.argwhere(weights))
        declared[tuple(edges[:omitted_count].T)] = False
        pairs = np.argwhere(np.triu(compute_total_effects(declared * 1.0), 1))
        if len(pairs) and (declared | declared.T).any(axis=0).all():
            break
    cause, outcome = rng.choice(pairs)
    names = [{cause: "x", outcome: "y"}.get(index, f"v{index}") for index in range(size)]
    effects = compute_total_effects(weights)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, size)) @ effects, columns=names)
    graph = "; ".join(f"{names[a]} -> {names[b]}" for a, b in np.argwhere(declared))
    return Scenario(frame, effects[cause, outcome], model_options={"graph": graph})


def generate_skewed_confounder(sigma, mechanisms, rng):
    def draw_confounder(count):
        return rng.lognormal(sigma=sigma, size=count) if sigma else rng.normal(size=count)

    z, population = draw_confounder(ROW_COUNT), draw_confounder(100_000)
    x = (rng.random(ROW_COUNT) < expit(0.3 * z - 0.5)) * 1.0
    frame = pd.DataFrame({"z": z, "x": x, "y": (rng.random(ROW_COUNT) < expit(x + z - 1.5)) * 1.0})
    model = {"graph": "z -> x -> y; z -> y", "noise": {"x": "binary", "y": "binary"}, "mechanisms": mechanisms}
    return Scenario(frame, np.mean(expit(population - 0.5) - expit(population - 1.5)), model_options=model)


FAMILIES = {
    "omitted confounding edge": (vary_edge("zy", BASE_WEIGHTS, BASE_GRAPH), (0, 0.12, 0.5)),
    "omitted edge to a mediator": (vary_edge("xw", BASE_WEIGHTS, BASE_GRAPH), (0.05, 0.1, 0.5)),
    "omitted direct edge": (
        vary_edge("xy", {"zx": 1.0, "zy": 0.5, "wy": 0.5}, "z -> x; z -> y; w -> y"),
        (0, 0.05, 0.1, 0.11, 0.15, 0.5),
    ),
    "omitted path": (vary_edge("xw", {"zx": 1.0, "zy": 0.5, "wy": 0.5}, "z -> x; z -> y; w -> y"), (0.07, 0.1, 0.2)),
    "omitted edge, undirected graph": (vary_edge("zy", BASE_WEIGHTS, "z -> x -> y; w -> y; w -- z"), (0.12,)),
    "omitted edge, hidden cause": (
        vary_edge("zy", BASE_WEIGHTS | {"mw": 1.0, "my": 1.0}, f"{BASE_GRAPH}; w <-> y", hidden="m"),
        (0.15,),
    ),
    "reversed edge": (vary_edge("xw", BASE_WEIGHTS, f"{BASE_GRAPH}; w -> x"), (0.5,)),
    "feedback": (vary_edge("xy", {"yx": 0.5}, None, target="y"), (0, 0.07, 0.14, 0.25, 0.4)),
    "feedback, confounder": (vary_edge("xy", {"yx": 0.5, "zx": 0.7, "zy": 0.7}, None, target="y"), (-0.4,)),
    "feedback, declared graph": (vary_edge("xy", {"yx": 0.5}, "y -> x", target="y"), (0.4,)),
    "outcome knocked down by": (lambda shift: partial(generate_outcome_knockdown, 0.5, 0, shift), (0.2, 0.35, 1)),
    "child knocked down by": (lambda shift: partial(generate_other_knockdown, False, shift), (0.25, 1)),
    "parent knocked down by": (lambda shift: partial(generate_other_knockdown, True, shift), (0.25, 1)),
    "feedback, knock-down": (lambda effect: partial(generate_outcome_knockdown, effect, 0.5, 1), (0, 0.2, 0.4)),
    "correct, instrument of weight": (vary_edge("zx", BASE_WEIGHTS, BASE_GRAPH), (0.3, 3)),
    "random graphs, omitted edges": (lambda count: partial(generate_random_graph, count), (0, 1, 2)),
    "skewed confounder, families": (lambda sigma: partial(generate_skewed_confounder, sigma, {}), (0, 1)),
    "skewed confounder, mechanism": (
        lambda sigma: partial(generate_skewed_confounder, sigma, {"y": "a + b * x + c * z"}),
        (0, 1),
    ),
}


def measure_cell(generate, replication_count):
    """The baseline is "two-stage", which trusts the graph, or else the default without declared families."""
    rows = []
    for seed in range(replication_count):
        scenario = generate(np.random.default_rng(seed))
        data, model = pplci.Dataset(scenario.frame, **scenario.dataset_options), pplci.Model(**scenario.model_options)
        result = pplci.effect(data, "x", "y", model)
        method = "two-stage" if model.linear and not model.has_latent_variables else "auto"
        baseline = pplci.effect(data, "x", "y", pplci.Model(scenario.model_options["graph"]), method=method)
        width, baseline_width = np.ptp(result.hull), np.ptp(baseline.hull)
        ratio = width / baseline_width if baseline_width else np.nan
        is_covered = [scenario.true_effect in each for each in (result, baseline)]
        rows.append((result.model_check.failed, *is_covered, not result.intervals, width, ratio))
    table = pd.DataFrame(
        rows, columns=["check fails", "covers", "baseline covers", "only zero", "width", "width ratio"]
    )
    return table.iloc[:, :4].mean().to_dict() | table.iloc[:, 4:].median().to_dict()


if __name__ == "__main__":
    for family in arguments.select_names(FAMILIES):
        build, strengths = FAMILIES[family]
        for strength in strengths:
            cell = measure_cell(build(strength), arguments.get_replication_count(1000))
            print(f"{family:32} {strength:5g}", *(f" {name} {value:.3f}" for name, value in cell.items()), flush=True)
