"""Random dose-response studies, with their true curves and the band of an analyst who knows the model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci

SHAPES = {
    "line": lambda x: x,
    "saturation": lambda x: 3 * expit(2.5 * x + 2),
    "sigmoid": lambda x: np.tanh(2 * x),
    "parabola": lambda x: 0.5 * x**2,
    "hump": lambda x: 2 * np.exp(-((x - 0.3) ** 2)),
    "wave": lambda x: np.sin(2 * x),
    "exponential": lambda x: np.exp(0.6 * x),
    "kink": lambda x: np.maximum(x - 0.4, 0) * 1.5,
}
JUMP = {"jump": lambda x: 1.0 * (x > 0.2)}
TERMS = (
    lambda a, b: (a**2 - 1) / 1.4,
    lambda a, b: np.sin(2 * a),
    lambda a, b: 1.5 * np.abs(a) - 1.2,
    lambda a, b: a * b,
    lambda a, b: 2.0 * (a > 0.5) - 0.6,
    lambda a, b: 1.3 * np.tanh(a + b),
)
COVARIATE_COUNT, CLUSTER_SIZE = 4, 10


@dataclass
class Study:
    data: pplci.Dataset
    model: pplci.Model
    frame: pd.DataFrame
    build_features: Callable
    """From doses and `(row, covariate)` covariates, the true mean's `(row, feature)` design."""
    coefficients: np.ndarray
    is_binary: bool

    def simulate_curve(self, values, row_count=40_000):
        """The mean outcome of new units that are given each dose. Antithetic pairs reduce the simulation's error."""
        covariates = np.random.default_rng(0).standard_normal((row_count // 2, COVARIATE_COUNT))
        covariates = np.vstack((covariates, -covariates))
        link = expit if self.is_binary else np.asarray
        doses = np.ones(row_count)
        return np.array([link(self.build_features(doses * v, covariates) @ self.coefficients).mean() for v in values])

    def compute_analyst_band(self, values):
        """The true regression, averaged over the rows, with a sandwich covariance and a sup-t critical value."""
        frame, link = self.frame, expit if self.is_binary else np.asarray
        covariates, weights = frame.filter(like="z").to_numpy(), frame["weight"].to_numpy() / frame["weight"].sum()
        design, coefficients = self.build_features(frame["x"].to_numpy(), covariates), np.zeros(len(self.coefficients))
        for _ in range(8 if self.is_binary else 2):
            means = link(design @ coefficients)
            inverse = np.linalg.pinv(design.T * weights * (means * (1 - means) if self.is_binary else 1) @ design)
            scores = design.T * weights * (frame["y"].to_numpy() - means)
            coefficients = coefficients + inverse @ scores.sum(axis=1)
        estimates, influence = [], []
        for value in values:
            design = self.build_features(np.full(len(frame), value), covariates)
            means = link(design @ coefficients)
            gradient = weights * (means * (1 - means) if self.is_binary else 1) @ design
            estimates.append(weights @ means)
            influence.append(
                np.bincount(frame["site"], gradient @ inverse @ scores + weights * (means - estimates[-1]))
            )
        covariance = np.array(influence) @ np.transpose(influence)
        errors = np.sqrt(covariance.diagonal())
        draws = np.random.default_rng(0).multivariate_normal(0 * errors, covariance, 2000, check_valid="ignore")
        half_widths = np.quantile(np.abs(draws / errors).max(axis=1), 0.95) * errors
        return estimates - half_widths, estimates + half_widths


def draw_study(rng, row_count=1000, features=(), shapes=SHAPES):
    """The cause is `x` and the outcome `y`. `features` names the departures from linear confounding."""
    shape = list(shapes.values())[rng.integers(len(shapes))]
    has_terms, has_modifier = "nonlinear" in features, "modifier" in features
    terms = [(TERMS[rng.integers(len(TERMS))], *rng.permutation(COVARIATE_COUNT)[:2]) for _ in range(2 * has_terms)]
    modifier_shape = (shape, SHAPES["line"])[rng.integers(2)]

    def build_confounders(z):
        return np.column_stack([z, *(term(z[:, first], z[:, second]) for term, first, second in terms)])

    def build_features(x, z):
        modified = [modifier_shape(x) * z[:, 0]] * has_modifier
        return np.column_stack([np.ones(len(x)), shape(x), build_confounders(z), *modified])

    covariates = rng.standard_normal((row_count, COVARIATE_COUNT))
    confounders, site = build_confounders(covariates), np.arange(row_count)
    noise = rng.standard_normal((2, row_count))
    if "clusters" in features:
        site = site // CLUSTER_SIZE
        noise = 0.8 * noise + 0.6 * rng.standard_normal((2, site.max() + 1))[:, site]
    dose = confounders @ rng.uniform(-0.4, 0.4, confounders.shape[1]) + 0.9 * noise[0]
    is_set = np.arange(row_count) < row_count * 0.5 * ("experiment" in features)
    dose = np.where(is_set, rng.uniform(-2, 2, row_count), dose)
    if "arms" in features:
        dose = np.digitize(dose, [-0.9, -0.3, 0.3, 0.9]) * 0.75 - 1.5
    design = build_features(dose, covariates)
    coefficients = np.array([rng.uniform(-1, 1), rng.uniform(0.5, 1.5), *rng.uniform(-0.8, 0.8, design.shape[1] - 2)])
    if "heteroskedastic" in features:
        noise[1] *= np.exp(0.4 * dose.clip(-2, 2) + 0.3 * covariates[:, 1])
    outcome = design @ coefficients + noise[1]
    if "binary" in features:
        outcome = 1.0 * (rng.random(row_count) < expit(design @ coefficients))
    names = [f"z{index}" for index in range(COVARIATE_COUNT)]
    frame = pd.DataFrame(covariates, columns=names).assign(x=dose, y=outcome, site=site, weight=1.0)
    columns, options, model = [*names, "x", "y"], {"covariates": names}, pplci.Model("x -> y")
    if "weights" in features:
        probability = 0.2 + 0.8 * expit(covariates[:, 0] + noise[1])
        frame = frame.assign(weight=1 / probability)[rng.random(row_count) < probability]
        columns, options = [*columns, "weight"], options | {"weights": "weight"}
    if "clusters" in features:
        columns, options = [*columns, "site"], options | {"cluster": "site"}
    if "experiment" in features:
        frame["do"] = np.where(is_set, "x", "")
        columns, options = [*columns, "do"], options | {"intervention": "do"}
    if "unknown graph" in features:
        options, model = options | {"covariates": names[2:]}, pplci.Model()
    data = pplci.Dataset(frame[columns], **options)
    return Study(data, model, frame, build_features, coefficients, "binary" in features)
