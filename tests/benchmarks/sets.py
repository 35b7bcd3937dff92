"""Confidence sets, warm, from a DataFrame. Paths to a Sachs residuals file or a network's edge list add jobs."""

import sys
from functools import partial

import numpy as np
import pandas as pd

import pplci
from tests.benchmarks.timing import intervened, is_selected, measure, observed, seconds, show

EQUAL, PARTIAL = pplci.Model(variances="equal"), pplci.Model(variances="partial")


def one(frame, model=None, pair=("X1", "X2"), **options):
    marks = "do" if "do" in frame else None
    return lambda: pplci.effect(pplci.Dataset(frame, intervention=marks), *pair, model, **options)


def every(frame, model=None, **options):
    marks = "do" if "do" in frame else None
    return lambda: list(pplci.effects(pplci.Dataset(frame, intervention=marks), model, **options).values())


def printed(frame):
    """With the model check, which only a result that is read needs."""
    ask = one(frame)
    return lambda: str(ask())


def job(label, target, kind, rows, *arguments, **options):
    measure(label, lambda: kind(rows(), *arguments, **options), target)


def given(suffix):
    return next((word for word in sys.argv[1:] if word.endswith(suffix)), None)


def default():
    for probability in (0, 0.3, 1):
        graph = f"edge probability {probability}"
        job(f"default, d=10, n=5000, observational, {graph}", 0.05, printed, partial(observed, 10, 5000, probability))
        rows = partial(intervened, 10, 3000, 200, probability)
        job(f"default, d=10, n=5000, all intervened, {graph}", 0.05, printed, rows)
        job(
            f"default, all pairs, d=12, n=1000, observational, {graph}",
            1,
            every,
            partial(observed, 12, 1000, probability),
        )
        rows = partial(intervened, 12, 400, 50, probability)
        job(f"default, all pairs, d=12, n=1000, all intervened, {graph}", 1, every, rows)


def unknown_graphs():
    if sachs := given("residuals.csv"):
        job(
            "dual, partial, Sachs residuals",
            0.003,
            one,
            partial(pd.read_csv, sachs),
            PARTIAL,
            ("PKC", "Jnk"),
            method="dual",
        )
    for size in (10, 12, 18):
        job(f"dual, partial, d={size}", None, one, partial(observed, size, 911, 0.3), PARTIAL, method="dual")
    for probability in (0, 0.3, 1):
        graph = f"edge probability {probability}"
        for method, target in (("dual", 0.02), ("two-stage", 0.2)):
            rows = partial(observed, 12, 5000, probability)
            job(f"all pairs, {method}, equal, d=12, {graph}", target, every, rows, EQUAL, method=method)
        for size, target in ((20, 2), (24, 15)):
            rows = partial(observed, size, 5000, probability)
            job(f"dual, equal, d={size}, {graph}", target, one, rows, EQUAL, method="dual")
        job(
            f"two-stage, all intervened, d=20, {graph}",
            5,
            one,
            partial(intervened, 20, 1000, 200, probability),
            method="two-stage",
        )
        for method in ("split", "lrt"):
            for size, target in ((3, 0.005), (8, 3)):
                rows = partial(intervened, size, 200, 100, probability, seed=1)
                job(
                    f"{method}, all intervened, d={size}, {graph}",
                    target,
                    one,
                    rows,
                    pair=("X2", "X3"),
                    method=method,
                )
    for size, count, target in ((50, 10_000, 0.15), (100, 20_000, 1)):
        for seed in range(3):
            rows = partial(observed, size, count, 0.3, seed)
            job(
                f"dual, equal, d={size}, edge probability 0.3, seed {seed}",
                target,
                one,
                rows,
                EQUAL,
                method="dual",
            )


def knowledge():
    names = [f"X{k + 1}" for k in range(40)]
    tiers = pplci.Model(tiers=[names[k : k + 10] for k in range(0, 40, 10)])
    for label, rows in (
        ("observational", partial(observed, 40, 5000, 0)),
        ("all intervened", partial(intervened, 40, 1000, 100, 0)),
    ):
        job(f"two-stage, four tiers of ten, {label}", 1, one, rows, tiers, ("X15", "X35"), method="two-stage")
    if (edges := given("_edges.csv")) and is_selected("network"):
        model = pplci.Model.load(edges)
        frame = pplci.simulate(model, 5000).to_frame()
        related = [pair for pair, value in pplci.total_effects(model).stack().items() if value and pair[0] != pair[1]]
        for method, target in (("two-stage", 0.02), ("split", 0.2)):
            slowest = max(seconds(one(frame, model, pair, method=method), 0.01) for pair in related)
            show(f"{method}, known network, slowest of {len(related)} related pairs", slowest, target)


def other_noise():
    import networkx as nx

    graph = nx.from_numpy_array(np.triu(np.full((5, 5), 0.4), 1), create_using=nx.DiGraph, nodelist=list("abcde"))
    for noise in ("student-t", "laplace"):
        known = pplci.Model(graph, noise=noise)
        rows = pplci.simulate(known, 2000).to_frame
        targets = (1, 20) if noise == "student-t" else (None, None)
        job(f"split, {noise}, known graph, d=5", targets[0], one, rows, known, ("a", "e"), method="split")
        job(
            f"split, {noise}, unknown graph, d=5",
            targets[1],
            one,
            rows,
            pplci.Model(noise=noise),
            ("a", "e"),
            method="split",
        )


if __name__ == "__main__":
    default()
    unknown_graphs()
    knowledge()
    other_noise()
