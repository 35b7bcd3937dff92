"""Coverage and width of the default's natural and joint effects, on random systems.

Run `python -m tests.audits.mediation [systems] [word ...]`. Each system has 20 datasets. The oracle fits the true terms
and simulates the g-formula. Its width is 3.92 standard deviations of its estimates.
"""

import time
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from tests.audits import arguments
from tests.support.mediation_systems import BASELINE, draw_joint_system, draw_mediation_system

DATASET_COUNT, TRUTH_ROW_COUNT, ORACLE_COPY_COUNT = 20, 200_000, 5


class Cell(NamedTuple):
    draw: object
    row_count: int = 1000
    design: str = ""


def define_natural(path="indirect", is_nonlinear=False, row_count=1000, design="", **options):
    return Cell(partial(draw_mediation_system, path=path, is_nonlinear=is_nonlinear, **options), row_count, design)


def define_joint(is_nonlinear=False, row_count=1000, design="", **options):
    return Cell(partial(draw_joint_system, is_nonlinear=is_nonlinear, **options), row_count, design)


CELLS = {
    "indirect, linear": define_natural(),
    "indirect, linear, 100 rows": define_natural(row_count=100),
    "indirect, linear, slope": define_natural(binary=""),
    "indirect, first path 0": define_natural(slopes=(0, None)),
    "indirect, second path 0": define_natural(slopes=(None, 0)),
    "indirect, both paths 0": define_natural(slopes=(0, 0)),
    "indirect, both paths weak": define_natural(slopes=(0.14, 0.09)),
    "indirect, nonlinear": define_natural(is_nonlinear=True),
    "indirect, nonlinear, 5,000 rows": define_natural(is_nonlinear=True, row_count=5000),
    "indirect, nonlinear, first path 0": define_natural(is_nonlinear=True, slopes=(0, None)),
    "indirect, nonlinear, second path 0": define_natural(is_nonlinear=True, slopes=(None, 0)),
    "indirect, nonlinear, continuous cause": define_natural(is_nonlinear=True, binary=""),
    "indirect, nonlinear, three mediators": define_natural(is_nonlinear=True, mediators=("m", "n", "o")),
    "indirect, nonlinear, all binary": define_natural(is_nonlinear=True, binary="xmy"),
    "indirect, risk ratio": define_natural(binary="xy", scale="ratio"),
    "indirect, nonlinear, 40 clusters": define_natural(is_nonlinear=True, design="clusters"),
    "indirect, nonlinear, weights": define_natural(is_nonlinear=True, design="weights"),
    "indirect, nonlinear, half set m": define_natural(is_nonlinear=True, design="m"),
    "direct, linear, slope": define_natural("direct", binary=""),
    "direct, nonlinear": define_natural("direct", True),
    "joint, linear, 200 rows": define_joint(row_count=200),
    "joint, linear, continuous causes": define_joint(binary=""),
    "joint, nonlinear": define_joint(True),
    "joint, nonlinear, continuous causes": define_joint(True, binary=""),
    "joint, nonlinear, all binary": define_joint(True, binary="alby"),
    "joint, nonlinear, second cause fixed": define_joint(True, contrast=((0, 1), (1, 1))),
    "joint, nonlinear, 40 clusters": define_joint(True, design="clusters"),
    "joint, nonlinear, weights": define_joint(True, design="weights"),
    "joint, linear, partly known order": define_joint(binary="", design="tiers"),
}


def simulate_dataset(system, cell, rng):
    """The frame, and the options of its `Dataset`."""
    count = cell.row_count
    if cell.design == "clusters":
        frame = pd.DataFrame(system.simulate_columns(system.draw_noise(rng, count, count // 40)))
        return frame.assign(site=np.arange(count) // (count // 40)), {"cluster": "site"}
    if cell.design == "weights":
        frame = pd.DataFrame(system.simulate_columns(system.draw_noise(rng, 2 * count)))
        probability = 0.2 + 0.6 * expit(frame.y - frame.y.mean() + frame.c1)
        return frame.assign(weight=1 / probability)[rng.random(2 * count) < probability], {"weights": "weight"}
    if cell.design == "m":
        is_set = np.arange(count) % 2 == 1
        columns = system.simulate_columns(
            system.draw_noise(rng, count), {"m": np.where(is_set, rng.normal(0, 1.5, count), np.nan)}
        )
        return pd.DataFrame(columns).assign(do=np.where(is_set, "m", "")), {"intervention": "do"}
    return pd.DataFrame(system.simulate_columns(system.draw_noise(rng, count))), {}


def estimate_with_true_terms(system, frame, noise):
    columns, nodes = {name: frame[name].to_numpy() for name in frame}, {}
    for name, node in system.nodes.items():
        weights = columns.get("weight", np.ones(len(frame))) * (columns.get("do", np.array("")) != name)
        matrix, coefficients = node.build_matrix(columns), node.coefficients
        for _ in range(5 if node.is_binary else 1):
            mean = expit(matrix @ coefficients) if node.is_binary else matrix @ coefficients
            hessian = matrix.T * (weights * (mean * (1 - mean) if node.is_binary else 1)) @ matrix
            coefficients = coefficients + np.linalg.pinv(hessian) @ (matrix.T @ (weights * (columns[name] - mean)))
        nodes[name] = node._replace(coefficients=coefficients)
    totals = np.cumsum(columns.get("weight", np.ones(len(frame))))
    rows = totals.searchsorted((np.arange(len(noise["y"])) + 0.5) / len(noise["y"]) * totals[-1])
    return system._replace(nodes=nodes).compute_effect(noise | {name: columns[name][rows] for name in BASELINE})


def audit_system(cell, rng):
    """The coverage, the median width, and that over the oracle's."""
    system = cell.draw(rng)
    truth = system.compute_effect(system.draw_noise(rng, TRUTH_ROW_COUNT))
    model = pplci.Model(tiers=[list(BASELINE), ["a", "l", "b"], ["y"]]) if cell.design == "tiers" else system.graph
    noise, results, estimates = system.draw_noise(rng, ORACLE_COPY_COUNT * cell.row_count), [], []
    for _ in range(DATASET_COUNT):
        frame, options = simulate_dataset(system, cell, rng)
        result = system.solve_query(pplci.Dataset(frame, **options), model)
        results.append((truth in result, np.ptp(result.hull)))
        estimates.append(estimate_with_true_terms(system, frame, noise))
    is_covered, widths = np.transpose(results)
    return is_covered.mean(), np.median(widths), np.median(widths) / (3.92 * np.std(estimates, ddof=1))


def main():
    print("| Cell | Coverage | Median width | Over the oracle's | Worst system |\n| --- | --- | --- | --- | --- |")
    for name in arguments.select_names(CELLS):
        rng, system_count = np.random.default_rng(zlib.crc32(name.encode())), arguments.get_replication_count(10)
        coverage, widths, ratios = np.transpose([audit_system(CELLS[name], rng) for _ in range(system_count)])
        figures = f"{coverage.mean():.3f} | {np.median(widths):.3f} | {np.median(ratios):.2f} | {coverage.min():.2f}"
        print(f"| {name} | {figures} |", flush=True)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
