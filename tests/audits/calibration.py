"""Simulation-based calibration of posteriors. It needs nutpie.

Run `python -m tests.audits.calibration [replications] [word ...]`. Under a correct posterior, the rank of a parameter
that was drawn from the prior is uniform among the posterior draws given the data that it generated.
"""

import logging
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pplci
from pplci import Prior
from tests.audits.arguments import get_replication_count, select_names

ROW_COUNT, RANK_COUNT, BIN_COUNT = 60, 100, 10
SLOPE, POSITIVE = Prior("Normal", mu=0, sigma=0.5), Prior("Gamma", alpha=4, beta=2)
COEFFICIENTS = dict.fromkeys(["y.intercept", "y.weight[x]"], SLOPE)
# By name: the formula, the family and the priors.
MODELS = {
    "gamma": ("y ~ x", "gamma", COEFFICIENTS | {"y.alpha": POSITIVE}),
    "ordinal": ("y ~ x", "ordinal", COEFFICIENTS | {"y.gap[1]": POSITIVE}),
    "multilevel": (
        "y ~ x + (1 | site)",
        "binary",
        COEFFICIENTS | {"y.sd[site:intercept]": Prior("HalfNormal", sigma=1)},
    ),
}


def build_frame(family, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=row_count), np.arange(row_count) % 10
    predictor = 0.5 * x + rng.normal(size=10)[site] * (family == "binary")
    latent = predictor + rng.logistic(size=row_count)
    outcomes = {
        "gamma": rng.gamma(2, np.exp(predictor) / 2),
        "ordinal": np.digitize(latent, [0, 1]),
        "binary": 1 * (latent > 0),
    }
    frame = pd.DataFrame({"x": x, "y": outcomes[family], "site": site.astype(str)})
    return frame if family == "binary" else frame.drop(columns="site")


def build_model(name):
    formula, family, priors = MODELS[name]
    return pplci.Model(formula, noise={"y": family}, priors=pplci.Priors(parameters=priors))


def compute_rank(truth, draws):
    return int((np.ravel(draws)[:: np.size(draws) // RANK_COUNT][: RANK_COUNT - 1] < truth).sum())


def rank_nuts(name, replication_count):
    """The model is compiled once, and each replication replaces its `pm.Data`."""
    import nutpie

    _, family, priors = MODELS[name]
    frame = build_frame(family)
    pymc_model = build_model(name).to_pymc(frame)
    generative = pm.do(build_model(name).to_pymc(frame, generative=True), {"x": frame["x"].to_numpy()})
    *truths, outcomes = pm.draw(
        [generative[each] for each in (*priors, "y")], replication_count, random_seed=0, mode="FAST_COMPILE"
    )
    compiled, ranks = nutpie.compile_pymc_model(pymc_model), {parameter: [] for parameter in priors}
    for replication, outcome in enumerate(outcomes):
        options = {"draws": 400, "tune": 300, "chains": 1, "seed": replication, "progress_bar": False}
        posterior = nutpie.sample(compiled.with_data(**{"y data": outcome}), **options).posterior
        for parameter, truth in zip(priors, truths, strict=True):
            ranks[parameter].append(compute_rank(truth[replication], posterior[parameter].values))
    return ranks


def rank_exact(replication_count):
    """The default priors of an interaction model, with a fixed location and scale so that they ignore the outcome."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(15, 3)), columns=["x", "z", "y"])
    model = pplci.Model("y ~ x * z", priors=pplci.Priors(location={"y": 0}, scale={"y": 1}))
    generative = pm.do(model.to_pymc(frame, generative=True), {name: frame[name].to_numpy() for name in "xz"})
    names = ["weight", "variance", "y"]
    weights, variances, outcomes = pm.draw(
        [generative[name] for name in names], replication_count, random_seed=0, mode="FAST_COMPILE"
    )
    ranks = {"x:z -> y": [], "variance[y]": []}
    for replication, outcome in enumerate(outcomes):
        result = pplci.posterior(
            frame.assign(y=outcome), "y", "x", model, contrast=(0, 1), draws=25, random_seed=replication
        )
        posterior = result.idata.posterior
        ranks["x:z -> y"].append(compute_rank(weights[replication, -1], posterior["weight"].values[..., -1]))
        ranks["variance[y]"].append(compute_rank(variances[replication, -1], posterior["variance"].values[..., -1]))
    return ranks


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    count = get_replication_count(200)
    for name in select_names(["exact", *MODELS]):
        for parameter, ranks in (rank_exact(count) if name == "exact" else rank_nuts(name, count)).items():
            pvalue = stats.chisquare(np.bincount(np.array(ranks) * BIN_COUNT // RANK_COUNT, minlength=BIN_COUNT)).pvalue
            coverage = np.mean([5 <= rank < 95 for rank in ranks])
            print(f"{name:<12}{parameter:<24}p = {pvalue:.3f}  90% interval covers {coverage:.1%}", flush=True)
