"""Effective draws a CPU second beside Bambi and pathmc, with compilation. It needs both, and uses nutpie if it can.

Each tool has its default priors and tuning, and four chains of 1,000 draws. Draws are effective for the slope of x.
The time of pplci includes the g-formula, which the others do not compute.
"""

import logging
import time
import warnings

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pathmc
from scipy.special import expit

import pplci
from tests.benchmarks.timing import is_selected

OPTIONS = {"chains": 4, "cores": 1, "random_seed": 0, "progressbar": False, "compute_convergence_checks": False}


def simulate_frame(case, row_count=2000):
    # New data in every run, so that no tool finds the whole compiled model in a cache.
    rng = np.random.default_rng()
    z, site = rng.normal(size=row_count), rng.integers(40, size=row_count)
    x = 0.6 * z + rng.normal(size=row_count)
    m = 0.5 * x + rng.normal(size=row_count)
    predictor = 0.4 * x + 0.3 * z + 0.3 * m * (case == "gaussian") + rng.normal(size=40)[site] * (case == "multilevel")
    if case == "gaussian":
        y = predictor + rng.normal(size=row_count)
    elif case == "gamma":
        y = rng.gamma(3, np.exp(predictor) / 3)
    else:
        y = (rng.random(row_count) < expit(predictor)).astype(int)
    return pd.DataFrame({"z": z, "x": x, "m": m, "y": y, "site": site.astype(str)})


def sample_pplci(frame, formula, family):
    model = pplci.Model(f"x ~ z; {formula}", noise={"y": family})
    data = pplci.Dataset(frame[[name for name in frame if name in formula]])
    result = pplci.posterior(data, "x", "y", model, contrast=(0, 1), cores=1)
    return result.idata.posterior["weight"].sel(edge="x -> y")


def sample_bambi(frame, formula, family):
    link = {"gamma": "log"}.get(family)
    return bambi.Model(formula.split("; ")[-1], frame, family=family, link=link).fit(**OPTIONS).posterior["x"]


def sample_pathmc(frame, formula, family):
    model = pathmc.model(formula.replace("; ", "\n"), frame.drop(columns="site"), families={"y": family})
    return model.fit(compute_log_likelihood=False, **OPTIONS).posterior["beta_y"].sel(y_predictors="x")


CASES = {
    "gaussian": ("m ~ x; y ~ x + m + z", "gaussian", [sample_pplci, sample_bambi, sample_pathmc]),
    "logistic": ("y ~ x + z", "bernoulli", [sample_pplci, sample_bambi, sample_pathmc]),
    "gamma": ("y ~ x + z", "gamma", [sample_pplci, sample_bambi]),
    "multilevel": ("y ~ x + z + (1 | site)", "bernoulli", [sample_pplci, sample_bambi]),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for case, (formula, family, samplers) in CASES.items():
        frame = simulate_frame(case)
        for sample in samplers:
            if is_selected(label := f"{case} {sample.__name__.removeprefix('sample_')}"):
                started = time.process_time()
                draws = sample(frame, formula, family).values
                elapsed, ess = time.process_time() - started, float(az.ess(draws))
                print(f"{label:<20}{elapsed:6.1f} s{ess:8.0f} ESS{ess / elapsed:8.0f} a second", flush=True)
