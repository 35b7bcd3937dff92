"""Graphs with hidden causes or undirected edges: 100 nodes, and DoWhy on the same three strategies.

Run `python -m tests.benchmarks.graphs [word ...]`. DoWhy is not a dependency. It runs in this Python if it is
installed, or else in the one that DOWHY_PYTHON names.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import pplci
from pplci.graph.matrices import GraphMatrices
from pplci.graph.orientation import apply_meek_rules
from tests.benchmarks.timing import is_selected, seconds, show

SIZE, ROWS, PAIRS = 100, 2000, 20
TARGET, TARGET_RATIO = 0.2, 10
NAMES = [f"v{k}" for k in range(SIZE)]
STRATEGIES = {
    "adjustment": "w0 -> x; w0 -> y; w1 -> x; w1 -> y; w2 -> x; w2 -> y; x -> y",
    "instrument": "z -> x; u -> x; u -> y; x -> y",
    "front door": "u -> x; u -> y; x -> m; m -> y",
}


def large_system(rng, degree, hidden):
    edges = np.triu(rng.random((SIZE, SIZE)) < degree / SIZE, 1)
    confounded = np.argwhere(np.triu(rng.random((SIZE, SIZE)) < hidden / SIZE, 1))
    noise = rng.normal(size=(ROWS, SIZE))
    for pair in confounded:
        noise[:, pair] += 0.7 * rng.normal(size=(ROWS, 1))
    weights = edges * rng.uniform(0.3, 0.7, edges.shape) * rng.choice([-1, 1], edges.shape)
    return edges, confounded, pd.DataFrame(noise @ np.linalg.inv(np.eye(SIZE) - weights), columns=NAMES)


def text_of(directed, arrow, others):
    edges = [f"v{a} -> v{b}" for a, b in np.argwhere(directed)]
    return "; ".join([*NAMES, *edges, *(f"v{a} {arrow} v{b}" for a, b in others)])


def cpdag_of(edges):
    skeleton = GraphMatrices(np.zeros_like(edges), undirected=edges | edges.T)
    return apply_meek_rules(skeleton.orient(edges & (skeleton.nonadjacent.astype(int) @ edges > 0)))


def large_graphs():
    """Random pairs that a path joins. For a CPDAG, their causes have an undirected edge."""
    for kind, degree in ((kind, degree) for kind in ("mixed graph", "CPDAG") for degree in (2, 4)):
        label, rng = f"100-node {kind}, {degree} edges at a node", np.random.default_rng(degree)
        if not is_selected(label):
            continue
        edges, confounded, frame = large_system(rng, degree, degree / 2 if kind == "mixed graph" else 0)
        paths = nx.to_numpy_array(nx.transitive_closure_dag(nx.DiGraph(edges)), nodelist=range(SIZE)) > 0
        text = text_of(edges, "<->", confounded)
        if kind == "CPDAG":
            cpdag = cpdag_of(edges)
            text = text_of(cpdag.directed, "--", np.argwhere(np.triu(cpdag.undirected)))
            paths &= cpdag.undirected.any(axis=1)[:, None]
        pairs = [(NAMES[a], NAMES[b]) for a, b in rng.permutation(np.argwhere(paths))[:PAIRS]]

        def answer(pair, frame=frame, text=text):
            return pplci.effect(frame, *pair, pplci.Model(text))

        times = [seconds(lambda pair=pair: answer(pair), budget=0.1) for pair in pairs]
        show(f"{label}: median pair", float(np.median(times)), TARGET)
        show(f"{label}: slowest pair", max(times), TARGET)
        show(f"{label}: printed, with the check", seconds(lambda pair=pairs[0]: str(answer(pair))))


def small_frame(edges):
    graph, rng, columns = pplci.Model(edges).graph, np.random.default_rng(0), {}
    for name in nx.topological_sort(graph):
        columns[name] = rng.normal(size=ROWS) + sum(0.7 * columns[parent] for parent in graph.pred[name])
    return pd.DataFrame(columns).drop(columns="u", errors="ignore")


def run_dowhy(*arguments, text):
    """What `dowhy_side.py` answers to this input, or None if it cannot run."""
    command = [os.environ.get("DOWHY_PYTHON", sys.executable), "-I", Path(__file__).with_name("dowhy_side.py")]
    run = subprocess.run([*command, *arguments], input=text, capture_output=True, text=True, check=False)
    if run.returncode:
        print(f"DoWhy did not run: {run.stderr.strip().splitlines()[-1]}")
        return None
    return json.loads(run.stdout.splitlines()[-1])


def beside_dowhy():
    for strategy, edges in STRATEGIES.items():
        if not is_selected(f"DoWhy {strategy}"):
            continue
        frame, text = small_frame(edges), f"{edges}; u [latent]" if "u ->" in edges else edges

        def answer(frame=frame, text=text):
            return pplci.effect(frame, "x", "y", pplci.Model(text))

        assert answer().strategy == strategy
        ours = seconds(answer)
        show(f"{strategy}: pplci, {answer().text}", ours)
        show(f"{strategy}: pplci, printed with the check", seconds(lambda: str(answer())))
        theirs = run_dowhy(strategy, edges, text=frame.to_csv(index=False))
        if theirs is None:
            continue
        show(f"{strategy}: DoWhy {theirs['version']}, {np.round(theirs['interval'], 3).tolist()}", theirs["seconds"])
        ratio = theirs["seconds"] / ours
        print(f"  {ratio:.0f}x  (target {TARGET_RATIO}x{'' if ratio >= TARGET_RATIO else ', MISSED'})")


if __name__ == "__main__":
    large_graphs()
    beside_dowhy()
