"""The default's interval for an indirect effect beside that of statsmodels' `Mediation`, in CPU time.

Run `python -m tests.benchmarks.mediation [jobs.csv]`. Without the JOBS II file, it simulates a trial of that size.
"""

import sys
import time

import numpy as np
import pandas as pd
from statsmodels.api import OLS
from statsmodels.stats.mediation import Mediation

import pplci

COVARIATES = ["econ_hard", "sex", "age"]


def simulate_trial(row_count=899):
    noise = np.random.default_rng(0).normal(size=(6, row_count))
    frame = pd.DataFrame({"econ_hard": noise[0], "sex": noise[1] > 0, "age": noise[2], "treat": noise[3] > -0.4}) * 1.0
    frame["job_seek"] = 0.1 * frame.treat + 0.1 * frame.econ_hard + 0.7 * noise[4]
    return frame.assign(depress2=0.1 * frame.econ_hard - 0.2 * frame.job_seek + 0.6 * noise[5])


def solve_with_pplci(frame):
    data, graph = pplci.Dataset(frame, covariates=COVARIATES), "treat -> job_seek -> depress2; treat -> depress2"
    return pplci.effect(data, "treat", "depress2", graph, path="indirect").hull


def solve_with_statsmodels(frame):
    """With a tenth of its default number of draws, to which its time is proportional."""
    terms = " + ".join(["treat", *COVARIATES])
    models = [OLS.from_formula(each, frame) for each in (f"depress2 ~ job_seek + {terms}", f"job_seek ~ {terms}")]
    return tuple(Mediation(*models, "treat", "job_seek").fit(n_rep=100).summary().loc["ACME (average)"].iloc[1:3])


def main():
    frame = pd.read_csv(sys.argv[1]) if sys.argv[1:] else simulate_trial()
    frame = frame[["treat", "job_seek", "depress2", *COVARIATES]]
    solve_with_pplci(frame)
    for solve, count in ((solve_with_pplci, 20), (solve_with_statsmodels, 1)):
        started = time.process_time()
        low, high = [solve(frame) for _ in range(count)][-1]
        print(f"{solve.__name__}: [{low:.3f}, {high:.3f}] in {(time.process_time() - started) / count:.3f} s")


if __name__ == "__main__":
    main()
