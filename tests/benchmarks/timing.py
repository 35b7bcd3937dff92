"""What the benchmarks share. Run one as `python -m tests.benchmarks.sets [word ...]`."""

import sys
import time
from pathlib import Path

import numpy as np

from tests.support.systems import sample_weights, simulate_observations


def seconds(job, budget=2.0):
    """The median of repeated warm runs; a slow job runs once more after its first."""
    job()
    times = []
    while not times or (sum(times) < budget and len(times) < 200):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def is_selected(label):
    return all(word in label for word in sys.argv[1:] if not Path(word).exists())


def show(label, elapsed, target=None):
    verdict = "" if target is None else f"  (target {target:g} s{'' if elapsed <= target else ', MISSED'})"
    print(f"{label:<72}{elapsed * 1e3:>11.2f} ms{verdict}", flush=True)


def measure(label, prepare, target=None):
    """`prepare()` gives the job, so that inputs are made only for jobs that run."""
    if is_selected(label):
        show(label, seconds(prepare()), target)


def observed(size, rows, probability, seed=0):
    rng = np.random.default_rng(seed)
    return simulate_observations(rng, sample_weights(rng, size, probability, 0.5), {(): rows}).drop(columns="do")


def intervened(size, rows, each, probability, seed=0):
    rng = np.random.default_rng(seed)
    regimes = {(): rows} | {(k,): each for k in range(size)}
    return simulate_observations(rng, sample_weights(rng, size, probability, 0.5), regimes)
