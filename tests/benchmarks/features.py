"""Every feature on a small, a long and a wide file: as a new process, and again in that process, as from Python.

Run `python -m tests.benchmarks.features [word ...]`. Set SEED to draw systems that nothing was tuned to.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.timing import is_selected
from tests.support.systems import sample_weights, simulate_observations

SHAPES = {"small": (7, 600), "long": (7, 300_000), "wide": (16, 3_000)}
TIMEOUT_SECONDS = 120
TWICE = """
import sys, time
from pplci.cli import main
status, first = main(sys.argv[1:]), time.time()
main(sys.argv[1:])
print(status, first, time.time() - first)
"""
QUESTION_ARGUMENTS = "--cause X2 --outcome X6"
FEATURES = {
    "default": f"effect {QUESTION_ARGUMENTS}",
    "default, by experiment": "effect --cause X3 --outcome X6",
    "p-value": f"effect {QUESTION_ARGUMENTS} --pvalue",
    "known graph": f"effect {QUESTION_ARGUMENTS} --graph GRAPH",
    "hidden causes": f"effect {QUESTION_ARGUMENTS} --graph 'X1 -> X2 -> X6; X2 <-> X6; X3; X5'",
    "bounded hidden causes": f"effect {QUESTION_ARGUMENTS} --confounding 0.05",
    "any noise": f"effect {QUESTION_ARGUMENTS} --noise any",
    "covariates": f"effect {QUESTION_ARGUMENTS} --covariates age,site",
    "clusters": f"effect {QUESTION_ARGUMENTS} --cluster site",
    "time": f"effect {QUESTION_ARGUMENTS} --time",
    "subgroups": f"effect {QUESTION_ARGUMENTS} --covariates sex --by sex",
    "split": f"effect {QUESTION_ARGUMENTS} --method split",
    "lrt": f"effect {QUESTION_ARGUMENTS} --method lrt",
    "Student-t lrt, known graph": f"effect {QUESTION_ARGUMENTS} --method lrt --noise student-t --graph GRAPH",
    "bootstrap": f"effect {QUESTION_ARGUMENTS} --method bootstrap",
    "plot": f"effect {QUESTION_ARGUMENTS} --plot FOLDER/set.png",
    "report": f"effect {QUESTION_ARGUMENTS} --report FOLDER/report.html",
    "report, known graph": f"effect {QUESTION_ARGUMENTS} --graph GRAPH --report FOLDER/report.html",
    "all pairs": "effects",
    "all pairs, report": "effects --report FOLDER/report.html",
    "check": "check",
    "fit": "fit",
    "posterior": f"posterior {QUESTION_ARGUMENTS}",
    "posterior, known graph": f"posterior {QUESTION_ARGUMENTS} --graph GRAPH",
    "compare": f"compare {QUESTION_ARGUMENTS}",
    "plan": f"plan {QUESTION_ARGUMENTS} --budget 400",
}


def write_study(path, size, rows, seed):
    """A random system in which X2 affects X6, and X3 and X5 were intervened on. Gives its graph."""
    rng = np.random.default_rng([seed, size])
    weights = np.triu(rng.uniform(0.3, 0.9, (size, size)), 1) * (np.triu(sample_weights(rng, size, 0.6)) != 0)
    weights[0, 1] = weights[1, 5] = 0.6
    frame = simulate_observations(rng, weights, {(): rows * 3 // 5, (2,): rows // 5, (4,): rows // 5})
    count = len(frame)
    others = {"site": rng.integers(40, size=count).astype(str), "sex": rng.choice(["f", "m"], count)}
    frame = frame.assign(age=rng.normal(50, 10, count), site="s" + others["site"].astype(object), sex=others["sex"])
    frame.sample(frac=1, random_state=seed).to_parquet(path, index=False)
    edges = [f"X{parent + 1} -> X{child + 1}" for parent, child in np.argwhere(weights)]
    return "; ".join([*frame.columns[:size], *edges])


def build_arguments(line, path, graph):
    """The command line for one value of `FEATURES`, on the file at `path`. Outputs go in that file's directory."""
    verb, *words = shlex.split(line.replace("GRAPH", repr(graph)).replace("FOLDER", str(path.parent)))
    unused = [name for name in ("age", "site", "sex") if name not in line]
    return [verb, str(path), "--intervention", "do", "--exclude", ",".join(unused), *words]


def timed(words):
    started = time.time()
    try:
        run = subprocess.run(
            [sys.executable, "-c", TWICE, *words], capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        return f"over {TIMEOUT_SECONDS} s for both"
    status, first, again = map(float, run.stdout.split()[-3:])
    refusal = f"  {run.stderr.splitlines()[-1][:100]}" if status else ""
    return f"{first - started:7.1f} s{again:9.3f} s{refusal}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for shape, (size, rows) in SHAPES.items():
            path = Path(directory) / f"{shape}.parquet"
            graph = write_study(path, size, rows, int(os.environ.get("SEED", 0)))
            for feature, line in FEATURES.items():
                if is_selected(label := f"{shape}: {feature}"):
                    words = build_arguments(line, path, graph)
                    print(f"{label:<40}{timed(words)}", flush=True)
