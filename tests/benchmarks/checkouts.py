"""CPU times of this checkout beside another, such as the last release. Linux only.

Run `BASELINE=path/to/checkout python -m tests.benchmarks.checkouts [word ...]`. Both checkouts run each job at the same
time, pinned to one core, so that they see the same load. LIGHT_TUNNEL may name the directory of those data.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from tests.benchmarks.features import FEATURES, SHAPES, build_arguments, write_study
from tests.benchmarks.timing import intervened, is_selected, observed
from tests.support.systems import simulate_sparse_system

WORKER = """
import contextlib, io, json, os, sys, time, warnings
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
import pandas as pd, pplci
from pplci.cli import main
warnings.simplefilter("ignore")
for path, expression in map(json.loads, sys.stdin):
    frame, code, times = pd.read_parquet(path), compile(expression, "job", "eval"), []
    intervention = "do" if "do" in frame else None
    # A short job is repeated after its first run, which may load kernels. A long one runs once.
    with contextlib.redirect_stdout(io.StringIO()):
        while sum(times[1:]) < 0.3 and sum(times) < 4:
            started = time.process_time()
            eval(code)
            times.append(time.process_time() - started)
    print(pd.Series(times[1:] or times).median(), flush=True)
"""
DATASET = "pplci.Dataset(frame, intervention=intervention)"
EQUAL, PARTIAL = "pplci.Model(variances='equal')", "pplci.Model(variances='partial')"
TUNNEL_VARIABLES = "red green blue current ir_1 ir_2 ir_3 vis_1 vis_2 vis_3 pol_1 pol_2 angle_1 angle_2 l_11 l_12"


def format_one_pair(arguments=""):
    return f"pplci.effect({DATASET}, 'X1', 'X2', {arguments})"


def format_all_pairs(arguments=""):
    return f"list(pplci.effects({DATASET}, {arguments}).values())"


def list_frame_jobs():
    """`(label, frame, expression)`."""
    three, ten, twelve = observed(3, 911, 0.3), observed(10, 911, 0.3), observed(12, 5000, 0.3)
    weights, _, wide = simulate_sparse_system(100, 500, 1000)
    edges = [f"X{parent + 1} -> X{child + 1}" for parent, child in zip(*weights.nonzero(), strict=True)]
    graph = "; ".join([*wide.columns[:500], *edges])
    jobs = [
        ("Dataset, d=10", ten, DATASET),
        ("default, printed, d=10", observed(10, 5000, 0.3), f"str({format_one_pair()})"),
        ("default, printed, d=10, intervened", intervened(10, 3000, 200, 0.3), f"str({format_one_pair()})"),
        ("default, all pairs, d=12", observed(12, 1000, 0.3), format_all_pairs()),
        ("default, all pairs, d=12, intervened", intervened(12, 400, 50, 0.3), format_all_pairs()),
        (
            "default, 20 causes, known graph, d=500",
            wide,
            f"pplci.effects({DATASET}, {graph!r}, causes=frame.columns[:500:25])",
        ),
        ("adjustment", three, format_one_pair("'X3 -> X1 -> X2; X3 -> X2'")),
        ("instrument", three, format_one_pair("'X3 -> X1 -> X2; X1 <-> X2'")),
        ("front door", three, format_one_pair("'X1 -> X3 -> X2; X1 <-> X2'")),
        ("dual, partial, d=10", ten, format_one_pair(f"{PARTIAL}, method='dual'")),
        ("dual, partial, d=18", observed(18, 911, 0.3), format_one_pair(f"{PARTIAL}, method='dual'")),
        ("dual, equal, d=100", observed(100, 20_000, 0.3), format_one_pair(f"{EQUAL}, method='dual'")),
    ]
    for method in ("dual", "two-stage"):
        jobs.append((f"{method}, equal, all pairs, d=12", twelve, format_all_pairs(f"{EQUAL}, method={method!r}")))
    for method, size in (("split", 3), ("lrt", 3), ("split", 8), ("lrt", 8)):
        jobs.append((f"{method}, d={size}", intervened(size, 200, 100, 0.3, 1), format_one_pair(f"method={method!r}")))
    if directory := os.environ.get("LIGHT_TUNNEL"):
        targets = {"reference": ""} | {f"{color}_mid": color for color in ("red", "green", "blue")}
        frames = [pd.read_csv(f"{directory}/uniform_{name}.csv").assign(do=target) for name, target in targets.items()]
        for size, causes in ((10, ["ir_2"]), (16, ["ir_2", "pol_1", "red"]), (16, None)):
            frame = pd.concat(frames, ignore_index=True)[[*TUNNEL_VARIABLES.split()[:size], "do"]]
            jobs.append((f"light tunnel, d={size}, causes {causes}", frame, format_all_pairs(f"causes={causes}")))
    return jobs


def iterate_jobs(directory):
    """Yield `(label, path, expression)` for the selected jobs, after writing the input at `path`."""
    for label, frame, expression in list_frame_jobs():
        if is_selected(label := f"frame: {label}"):
            frame.to_parquet(directory / "frame.parquet")
            yield label, directory / "frame.parquet", expression
    for shape, (size, row_count) in SHAPES.items():
        path = directory / f"{shape}.parquet"
        graph = write_study(path, size, row_count, seed=1)
        for feature, line in FEATURES.items():
            if is_selected(label := f"{shape}: {feature}"):
                yield label, path, f"main({build_arguments(line, path, graph)})"


def compare_checkouts(checkouts, jobs):
    """Print each job's seconds in the two `checkouts`, and the ratio of the second to the first."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], cwd=checkout, **options) for checkout in checkouts]
    for label, path, expression in jobs:
        for worker in workers:
            print(json.dumps([str(path), expression]), file=worker.stdin, flush=True)
        baseline, current = (float(worker.stdout.readline()) for worker in workers)
        print(f"{label:<64}{baseline:9.4f} s{current:9.4f} s{current / baseline:7.2f}", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as input_directory:
        compare_checkouts((os.environ["BASELINE"], Path(__file__).parents[2]), iterate_jobs(Path(input_directory)))
