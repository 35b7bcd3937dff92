"""Coverage and width with covariates. Run `python -m tests.audits.covariates [replications] [word ...]`."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from tests.audits import arguments

GRAPH = "x -> m; m -> y; x -> y"
BINARY = pplci.Model("x -> y", noise={"y": "binary"})
LAPLACE = pplci.Model("x -> y", noise={"y": "laplace"})
GAUSSIAN_METHODS = ("two-stage", "split", "lrt", "posterior")


class Cell(NamedTuple):
    row_count: int
    level_count: int
    model: pplci.Model
    methods: tuple[str, ...]
    targets: tuple[str, ...] = ("",)
    batch_by_condition: bool = False


CELLS = {
    "equal variances, 3 rows a level": Cell(600, 200, pplci.Model(variances="equal"), (*GAUSSIAN_METHODS, "dual")),
    "graph, 2 rows a level": Cell(200, 100, pplci.Model(GRAPH), (*GAUSSIAN_METHODS, "dual")),
    "experiments, 12 batches": Cell(300, 12, pplci.Model(), GAUSSIAN_METHODS, ("", "x", "m")),
    "experiments, 4 rows a level": Cell(1200, 300, pplci.Model(), GAUSSIAN_METHODS, ("", "x", "y", "y")),
    "batches within conditions": Cell(300, 12, pplci.Model(), GAUSSIAN_METHODS, ("", "x", "m"), True),
    "binary outcome, 20 rows a level": Cell(620, 30, BINARY, ("auto",)),
    "laplace noise, 20 rows a level": Cell(420, 20, LAPLACE, ("lrt",)),
}


def simulate_cell(cell: Cell, rng: np.random.Generator) -> tuple[pplci.Dataset, float]:
    """A dataset whose variables all depend on a numeric covariate and a batch, and the effect of x on y."""
    do, age = np.resize(cell.targets, cell.row_count), rng.normal(size=cell.row_count)
    batch = np.arange(cell.row_count) % cell.level_count
    if not cell.batch_by_condition:
        batch = rng.permutation(batch)
    offset = age + rng.normal(size=cell.level_count)[batch]

    def sample_variable(name: str, mean: np.ndarray) -> np.ndarray:
        return np.where(do == name, rng.normal(0, 2, cell.row_count), mean + rng.normal(size=cell.row_count))

    x = sample_variable("x", offset)
    m = sample_variable("m", 0.8 * x - 2 * offset)
    y, truth = sample_variable("y", 0.3 * x + 0.5 * m + 3 * offset), 0.7
    if cell.model is BINARY:
        y, truth = rng.random(cell.row_count) < expit(x - offset), float((expit(1 - offset) - expit(-offset)).mean())
    elif cell.model is LAPLACE:
        y = truth * x + 3 * offset + rng.laplace(size=cell.row_count)
    frame = pd.DataFrame({"x": x, "m": m, "y": y, "do": do, "age": age, "batch": batch})
    return pplci.Dataset(frame, intervention="do", covariates=["age", "batch"], categorical=["batch"]), truth


def compute_set(data: pplci.Dataset, model: pplci.Model, method: str):
    if method == "posterior":
        return pplci.posterior(data, "x", "y", model, sampler="exact", draws=100).credible_set
    return pplci.effect(data, "x", "y", model, method=method, contrast=(0, 1) if model is BINARY else None)


def main(replications):
    for name in arguments.select_names(CELLS):
        cell = CELLS[name]
        rng, scores = np.random.default_rng(0), {method: [] for method in cell.methods}
        for _ in range(replications):
            data, truth = simulate_cell(cell, rng)
            for method in cell.methods:
                result = compute_set(data, cell.model, method)
                scores[method].append((truth in result, sum(high - low for low, high in result.intervals)))
        for method, method_scores in scores.items():
            covered, widths = np.transpose(method_scores)
            print(f"{name:34}{method:11}covers {covered.mean():.3f}  median width {np.median(widths):.3f}", flush=True)


if __name__ == "__main__":
    main(arguments.get_replication_count(200))
