"""Coverage and width of `lrt` and `split` for natural and joint effects, beside an analyst who knows the model.

Run `python -m tests.audits.queries [replications] [name ...]`. The analyst of a linear system fits the true
regressions by least squares, and takes the central 95% of the effect over draws of their coefficients.
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

import pplci
from tests.audits import arguments
from tests.support.counterfactuals import (
    QUERIES,
    StructuralSystem,
    build_mediation_system,
    compute_product_interval,
    draw_structural_system,
)

ROW_COUNT, TRUTH_ROW_COUNT, ANALYST_DRAW_COUNT = 300, 40_000, 4000
INDIRECT = ("x", {"contrast": (0, 1), "mediators": ["m"], "path": "indirect"})


def draw_mediation_system(first_weight, second_weight, rng):
    return build_mediation_system(first_weight, second_weight, rng.uniform(-0.8, 0.8))


def draw_null_system(rng):
    """A nonlinear system in which x does not affect m1."""
    system = draw_structural_system(rng, is_linear=False)
    system.coefficients["m1"]["x"] = 0.0
    return system


LINEAR, NONLINEAR = (partial(draw_structural_system, is_linear=is_linear) for is_linear in (True, False))
CELLS = {
    **{
        f"indirect, paths {first} and {second}": (partial(draw_mediation_system, first, second), INDIRECT)
        for first, second in ((0, 0), (0, 0.5), (0.5, 0), (0.15, 0.15))
    },
    "indirect, random linear": (LINEAR, QUERIES["indirect through both"]),
    "indirect, random nonlinear": (NONLINEAR, QUERIES["indirect through both"]),
    "indirect, nonlinear with a path of 0": (draw_null_system, QUERIES["indirect through the first"]),
    "direct, random nonlinear": (NONLINEAR, QUERIES["direct past both"]),
    "joint, random nonlinear": (NONLINEAR, QUERIES["joint"]),
    "closed form: direct, random linear": (LINEAR, QUERIES["direct past the first"]),
    "closed form: joint, random linear": (LINEAR, QUERIES["joint"]),
    "closed form: joint, unknown graph": (LINEAR, QUERIES["joint"]),
}


def compute_analyst_interval(system, frame, query, rng):
    coefficients = {}
    for name, terms in system.coefficients.items():
        parents = [term for term in terms if term != "intercept"]
        design = frame[parents].assign(intercept=1.0).to_numpy()
        estimate, [rss], *_ = np.linalg.lstsq(design, frame[name])
        covariance = rss / (len(design) - len(estimate)) * np.linalg.inv(design.T @ design)
        draws = rng.multivariate_normal(estimate, covariance, ANALYST_DRAW_COUNT)
        coefficients[name] = dict(zip([*parents, "intercept"], draws.T, strict=True))
    # Each simulated row has its own coefficients, and the noise cancels.
    outcomes = StructuralSystem(system.families, coefficients).simulate_outcomes(*query, ANALYST_DRAW_COUNT, rng)
    return np.quantile(outcomes[1] - outcomes[0], [0.025, 0.975])


def measure_replication(name, index):
    rng, (draw_system, (cause, options)) = np.random.default_rng([index, *name.encode()]), CELLS[name]
    system = draw_system(rng)
    frame, model, record = system.draw_frame(ROW_COUNT, rng), system.build_model(), {"cell": name}
    outcomes = system.simulate_outcomes(cause, options, 2 if model.linear else TRUTH_ROW_COUNT, rng)
    truth = np.mean(outcomes[1] - outcomes[0])
    for method in ("lrt", "split") if name.startswith("closed form") or index % 5 == 0 else ("lrt",):
        result = pplci.effect(
            pplci.Dataset(frame), cause, "y", None if "unknown" in name else model, method=method, **options
        )
        record |= {f"{method} coverage": float(truth in result), f"{method} width": np.ptp(result.hull)}
    if model.linear:
        low, high = compute_analyst_interval(system, frame, (cause, options), rng)
        record |= {"analyst coverage": float(low <= truth <= high), "analyst width": high - low}
    return record


def measure_product_coverage(first_weight, second_weight, replication_count=4000):
    """The coverage of the closed form that tests hold `lrt` equal to, which is quick enough for many replications."""
    rng, system, count = np.random.default_rng(0), build_mediation_system(first_weight, second_weight), 0
    for _ in range(replication_count):
        low, high = compute_product_interval(*system.propagate(system.draw_noise(ROW_COUNT, rng), {}).values())
        count += low <= first_weight * second_weight <= high
    return count / replication_count


def summarize_records(records):
    frame = pd.DataFrame(records)
    statistics = {column: "mean" if "coverage" in column else "median" for column in frame.columns[1:]}
    by_cell = frame.groupby("cell", sort=False)
    return (
        by_cell.agg(statistics).round(3).assign(unbounded=by_cell["lrt width"].agg(lambda each: np.isinf(each).sum()))
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", pplci.PplciWarning)
    if arguments.select_names(["product"]):
        for weights in ((0, 0), (0, 0.15), (0, 0.5), (0.5, 0), (0.05, 0.05), (0.1, 0.1), (0.15, 0.15), (0.3, 0.3)):
            print("product", weights, measure_product_coverage(*weights), flush=True)
    for cell in arguments.select_names(CELLS):
        start = time.process_time()
        table = summarize_records(
            [measure_replication(cell, each) for each in range(arguments.get_replication_count(100))]
        )
        print(table.assign(seconds=round(time.process_time() - start)).to_string(), flush=True)
