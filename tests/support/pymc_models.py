"""Seeded tables and PyMC models, which tests, audits and benchmarks of `profile_likelihood` share."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

SLOPE = 0.5
GROUP_SD = 0.8


def simulate_table(row_count=200, group_count=20, seed=0):
    """One response of each kind. In all, the coefficient of `x` is `SLOPE`."""
    rng = np.random.default_rng(seed)
    x, w = rng.standard_normal((2, row_count))
    group, rater = np.arange(row_count) % group_count, rng.integers(0, 6, row_count)
    predictor = 0.3 + SLOPE * x - 0.4 * w
    intercepts, slopes = GROUP_SD * rng.standard_normal((2, group_count))[:, group]
    dose = np.resize([0.0, 0.5, 1, 2, 4, 8], row_count)
    responses = {
        "count": rng.poisson(np.exp(predictor)),
        "binary": (rng.random(row_count) < expit(predictor)).astype(int),
        "cost": rng.gamma(3, np.exp(predictor) / 3),
        "censored": np.minimum(predictor + rng.standard_normal(row_count), 1),
        "rating": np.digitize(predictor + rng.logistic(size=row_count), [-1, 0.3, 1.5]),
        "saturating": 1 + 3 * dose / (1.5 + dose) + 0.7 * rng.standard_normal(row_count),
        "grouped": predictor + intercepts + slopes * x + 0.6 * rng.normal(size=6)[rater] + rng.normal(size=row_count),
        "grouped_binary": (rng.random(row_count) < expit(predictor + intercepts)).astype(int),
        "intercepts_only": predictor + intercepts + rng.standard_normal(row_count),
    }
    return pd.DataFrame({"x": x, "w": w, "dose": dose, "group": group, "rater": rater, **responses})


def build_predictor(table, has_intercept=True):
    predictor = pm.Normal("slope") * table["x"].to_numpy() + pm.Normal("other") * table["w"].to_numpy()
    return predictor + pm.Normal("intercept") if has_intercept else predictor


def build_intercepts(codes, name="effects", sd_name="group_sd", is_centered=True):
    sd, level_count = pm.HalfNormal(sd_name), codes.nunique()
    effects = pm.Normal(name, 0, sd, shape=level_count) if is_centered else sd * pm.Normal(name, shape=level_count)
    return effects[codes.to_numpy()]


def build_poisson(table):
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(build_predictor(table)), observed=table["count"])
    return model


def build_logistic(table):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=build_predictor(table), observed=table["binary"])
    return model


def build_gamma(table):
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 5)
        pm.Gamma("y", shape, shape / pt.exp(build_predictor(table)), observed=table["cost"])
    return model


def build_censored(table):
    with pm.Model() as model:
        latent = pm.Normal.dist(build_predictor(table), pm.HalfNormal("sigma"))
        pm.Censored("y", latent, lower=None, upper=1, observed=table["censored"])
    return model


def build_ordinal(table):
    with pm.Model() as model:
        cutpoints = pm.Normal("cutpoints", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", build_predictor(table, False), cutpoints, observed=table["rating"], compute_p=False)
    return model


def build_saturating(table):
    with pm.Model() as model:
        dose = table["dose"].to_numpy()
        mean = pm.Normal("baseline") + pm.Normal("top", 0, 5) * dose / (pm.LogNormal("half") + dose)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=table["saturating"])
    return model


def build_linear_mixed(table, is_centered=True):
    with pm.Model() as model:
        mean = build_predictor(table) + build_intercepts(table["group"], is_centered=is_centered)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=table["intercepts_only"])
    return model


def build_logistic_mixed(table, is_centered=False):
    with pm.Model() as model:
        log_odds = build_predictor(table) + build_intercepts(table["group"], is_centered=is_centered)
        pm.Bernoulli("y", logit_p=log_odds, observed=table["grouped_binary"])
    return model


def build_crossed(table, is_binary=False):
    with pm.Model() as model:
        predictor = build_predictor(table) + build_intercepts(table["group"])
        predictor += build_intercepts(table["rater"], "rater_effects", "rater_sd", is_centered=False)
        if is_binary:
            pm.Bernoulli("y", logit_p=predictor, observed=table["grouped"] > 0)
        else:
            pm.Normal("y", predictor, pm.HalfNormal("sigma"), observed=table["grouped"])
    return model


def build_varying_slopes(table, is_centered=True):
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        shape, codes = (table["group"].nunique(), 2), table["group"].to_numpy()
        if is_centered:
            effects = pm.MvNormal("effects", np.zeros(2), chol=root, shape=shape)
        else:
            effects = pm.Normal("effects", shape=shape) @ root.T
        mean = build_predictor(table) + effects[codes, 0] + effects[codes, 1] * table["x"].to_numpy()
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=table["grouped"])
    return model
