"""Likelihoods with latent confounders.

Run `python -m tests.audits.hidden_likelihood [replications] [word ...]`.
"""

from typing import NamedTuple

import networkx as nx
import numpy as np

import pplci
from tests.audits import arguments

ROW_COUNT = 300


class Cell(NamedTuple):
    weights: dict[str, float]
    """By edge. The node u is latent, and acts on x and y."""
    effect: float = 0.5
    arms: tuple[pplci.Do, ...] = ()


def build_instrument_cell(count: int, first_stage_f: float) -> Cell:
    """The error of x has a variance of 10, so F is about 1 + ROW_COUNT * weight**2 / 10."""
    weight = np.sqrt(10 * (first_stage_f - 1) / ROW_COUNT)
    return Cell({"x y": 0.5, **{f"z{index} x": weight for index in range(count)}})


CELLS = {
    "1 instrument, F = 2": build_instrument_cell(1, 2),
    "1 instrument, F = 100": build_instrument_cell(1, 100),
    "8 instruments, F = 1.5": build_instrument_cell(8, 1.5),
    "8 instruments, F = 10": build_instrument_cell(8, 10),
    "front door": Cell({"x m": 0.5, "m y": 1.0}),
    "experiment on the cause": Cell({"x y": 0.5}, arms=(pplci.Do("x", 100, mean=2, sd=0),)),
}


def main(replications):
    for name in arguments.select_names(CELLS):
        cell = CELLS[name]
        graph = nx.DiGraph()
        graph.add_node("u", latent=True)
        graph.add_weighted_edges_from((*edge.split(), w) for edge, w in {"u x": 3, "u y": 3, **cell.weights}.items())
        for method in ("lrt", "split"):
            scores = []
            for seed in range(replications if method == "lrt" else replications // 5):
                data = pplci.simulate(graph, ROW_COUNT, cell.arms, random_seed=seed)
                result = pplci.effect(data, "x", "y", graph, method=method)
                scores.append((cell.effect in result, sum(high - low for low, high in result.intervals)))
            covered, widths = np.transpose(scores)
            print(
                f"{name:26}{method:7}covers {covered.mean():.3f} of {len(covered)}  "
                f"median width {np.median(widths):.3f}  unbounded {np.isinf(widths).mean():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(arguments.get_replication_count(200))
