"""Time unknown graphs of mixed families. Run `python -m tests.benchmarks.mixed_graphs [JOB:COUNT[:TIERS]]`."""

import sys
import time

import numpy as np

import pplci
from tests.support.mixed_systems import FAMILIES, MixedSystem, simulate_study

ROW_COUNT = 2000
JOBS = {
    "posterior": lambda data, pair, model: pplci.posterior(data, *pair, model).credible_set.text,
    "split": lambda data, pair, model: pplci.effect(data, *pair, model, method="split").text,
    "fit": lambda data, pair, model: pplci.fit(data, model).loglik,
}


def time_job(job, variable_count, tier_count=1):
    """The rows are observational. The first call of a process also imports PyMC and compiles each family."""
    rng = np.random.default_rng(variable_count)
    system = MixedSystem((FAMILIES * 2)[:variable_count], rng, 0.4)
    data = simulate_study(system, rng, ROW_COUNT)[-1]
    outcome = "x4" if variable_count == 6 else system.names[-1]
    tiers = [tier.tolist() for tier in np.array_split(system.names, tier_count)]
    start = time.process_time()
    result = JOBS[job](data, ("x1", outcome), system.build_model(tiers=tiers))
    print(f"{job}, {variable_count} variables: {time.process_time() - start:.1f} CPU seconds; {result}", flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or ["split:6", "posterior:8", "posterior:10", "split:10:3"]:
        name, *counts = case.split(":")
        time_job(name, *map(int, counts))
