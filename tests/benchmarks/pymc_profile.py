"""`profile_likelihood` beside `pytensor.function` with iminuit's MINOS, and beside lme4's `confint`.

Run `python -m tests.benchmarks.pymc_profile [word ...]`. It needs iminuit, and `Rscript` with lme4.
Each time is the CPU time from a newly built model to one interval, with the libraries loaded. The first run of a model
shows the peer's compilation, if PyTensor's cache on disk is empty. The median of the later runs is without it.
"""

import subprocess
import tempfile
import time

import iminuit
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pplci
from tests.benchmarks.timing import is_selected
from tests.support import pymc_models as models

LME4 = """suppressMessages(library(lme4)); d <- read.csv(commandArgs(TRUE)[1])
run <- function() suppressMessages(confint(lmer(intercepts_only ~ x + w + (1 | group), d, REML = FALSE), "{}"))
invisible(run()); time <- system.time(ends <- run()); cat(time[[1]] + time[[2]], ends)"""


def run_minos(model):
    start = model.initial_point()
    (cost,), point = pm.pytensorf.join_nonshared_inputs(start, [-model.datalogp], model.value_vars)
    values = np.concatenate([np.ravel(start[variable.name]) for variable in model.value_vars])
    minuit = iminuit.Minuit(
        pytensor.function([point], cost), values, grad=pytensor.function([point], pt.grad(cost, point))
    )
    minuit.errordef = 0.5
    index = model.free_RVs.index(model["slope"])  # All variables are scalars.
    (error,) = minuit.migrad().minos(index, cl=0.95).merrors.values()
    return minuit.values[index] + error.lower, minuit.values[index] + error.upper


def run_pplci(model, variable="slope"):
    return pplci.profile_likelihood(model, variable).hull


def measure_run(job, *arguments):
    start = time.process_time()
    endpoints = job(*arguments)
    return time.process_time() - start, *endpoints


def show_comparison(label, own, peer):
    difference = np.abs(np.subtract(own[1:], peer[1:])).max() / (own[2] - own[1])
    print(f"| {label} | {own[0]:.3f} s | {peer[0]:.2f} s | {peer[0] / own[0]:.1f} | {difference:.0e} |", flush=True)


def main():
    print("| Model | pplci | Peer | Ratio | Endpoint difference over width |\n| --- | --- | --- | --- | --- |")
    for job in (run_pplci, run_minos):
        job(models.build_poisson(models.simulate_table()))
    for row_count in (2_000, 1_000_000):
        table = models.simulate_table(row_count)
        for name in ("logistic", "gamma", "censored"):
            if is_selected(label := f"{name}, {row_count:,} rows"):
                build_model = getattr(models, f"build_{name}")
                first, *later = (
                    [measure_run(job, build_model(table)) for job in (run_pplci, run_minos)]
                    for _ in range(8 if row_count < 10_000 else 2)
                )
                show_comparison(f"{label}, first run", *first)
                show_comparison(f"{label}, cached", *np.median(later, axis=0))
    table = models.simulate_table(20_000, 1_000)
    for variable, term in (("slope", "x"), ("group_sd", ".sig01")):
        if is_selected(label := f"random intercept, {variable}"):
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                table.to_csv(file.name)
                output = subprocess.run(
                    ["Rscript", "-e", LME4.format(term), file.name], capture_output=True, check=True
                )
            own = measure_run(run_pplci, models.build_linear_mixed(table), variable)
            show_comparison(label, own, [float(word) for word in output.stdout.split()])


if __name__ == "__main__":
    main()
