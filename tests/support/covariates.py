"""A three-variable system with covariates, and its least-squares reference fits."""

import numpy as np
import pandas as pd
import statsmodels.api as sm

import pplci

NAMES = ["x", "m", "y"]

COVARIATES = ["age", "site", "batch"]

GRAPH = "x -> m; m -> y; x -> y"


def simulate_frame(seed=0, rows=450, targets=("", "x", "m"), levels=25):
    rng = np.random.default_rng(seed)
    do = np.resize(targets, rows)
    batch, site = rng.integers(levels, size=rows), rng.integers(3, size=rows)
    frame = pd.DataFrame({"age": rng.normal(50, 9, rows), "site": site.astype(str), "batch": batch.astype(str)})
    frame[["site", "batch"]] = "level " + frame[["site", "batch"]]
    for name, weights in {"x": {}, "m": {"x": 0.8}, "y": {"x": 0.3, "m": 0.5}}.items():
        values = rng.normal(size=levels)[batch] + 0.1 * frame["age"] + site + rng.normal(size=rows)
        values += sum(weight * frame[parent] for parent, weight in weights.items())
        frame[name] = np.where(do == name, rng.normal(5, 2, rows), values)
    return frame.assign(do=do)


def build_dataset(frame, covariates=COVARIATES):
    return pplci.Dataset(frame[[*NAMES, *covariates, "do"]], intervention="do", covariates=covariates)


def build_design_matrix(frame, columns=()):
    return sm.add_constant(pd.get_dummies(frame[[*columns, *COVARIATES]], drop_first=True, dtype=float))


def fit_ols(frame, node, parents):
    untargeted = frame[frame["do"] != node]
    return sm.OLS(untargeted[node], build_design_matrix(untargeted, parents)).fit()


def get_endpoints(result):
    return [result.intervals[0][0], result.intervals[-1][1]]
