"""Hundreds of variables, from a DataFrame. Times are CPU times, and each job runs on graphs of several seeds."""

import time

import numpy as np

import pplci
from tests.benchmarks.timing import intervened, is_selected, show
from tests.support.systems import build_dataset, build_digraph, list_variable_names, simulate_sparse_system

SEEDS = range(100, 109)


def timed(job):
    started = time.process_time()
    return job(), time.process_time() - started


def one_pair(size, rows, target, widest, each=0, seeds=SEEDS):
    label = f"one pair, d={size}, n={rows:,}" + (f" and {each} for every target" if each else ", nothing known")
    if not is_selected(label):
        return
    times, ratios = [], []
    for seed in seeds:
        _, pair, frame = simulate_sparse_system(seed, size, rows, each)
        asked = [list_variable_names(size)[k] for k in pair]
        result, elapsed = timed(lambda: pplci.effect(build_dataset(frame), *asked, pplci.Model(confounding="none")))  # noqa: B023
        times.append(elapsed)
        ratios.append(1 + result.excess)
    show(label, np.median(times), target)
    verdict = "" if widest is None else f" (target {widest}{'' if np.median(ratios) <= widest else ', MISSED'})"
    print(f"    width over the best inner set: median {np.median(ratios):.3f}{verdict}, worst {max(ratios):.3f}")


def many_mediators(method, probability):
    label = f"{method}, d=12, every variable a target, edge probability {probability}, slowest of 3"
    if is_selected(label):
        frames = [intervened(12, 200, 100, probability, seed) for seed in SEEDS[:3]]
        runs = [timed(lambda: pplci.effect(build_dataset(frame), "X2", "X3", method=method)) for frame in frames]  # noqa: B023
        show(label, max(elapsed for _, elapsed in runs), 20)
        print(f"    width over the best inner set: worst {1 + max(result.excess for result, _ in runs):.3f}")


def known_graph(rows):
    label = f"all pairs, known graph, d=500, n={rows:,}"
    if is_selected(label):
        weights, _, frame = simulate_sparse_system(SEEDS[0], 500, rows)
        show(label, timed(lambda: pplci.effects(build_dataset(frame), build_digraph(weights)))[1], 10)


def warm_up():
    weights, _, frame = simulate_sparse_system(0, 45, 200, 20, range(2, 45))
    pplci.effect(build_dataset(frame), "X1", "X2")
    pplci.effects(build_dataset(frame), build_digraph(weights))
    pplci.effect(build_dataset(intervened(6, 200, 100, 0)), "X2", "X3", method="split")


if __name__ == "__main__":
    warm_up()
    for size, rows, target, widest in ((50, 1000, 0.1, 1.03), (100, 1000, 1, 1.1), (300, 2000, 3, 1.3)):
        one_pair(size, rows, target, widest)
        one_pair(size, 5000, target, widest)
    one_pair(500, 5000, None, None, seeds=SEEDS[:3])
    one_pair(300, 2000, None, None, each=50, seeds=SEEDS[:3])
    for method in ("split", "lrt"):
        for probability in (0, 0.1, 0.3, 1):
            many_mediators(method, probability)
    for rows in (1000, 2000):
        known_graph(rows)
