"""Random systems of mixed families, simulated in plain NumPy, with true effects by brute force."""

import warnings
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci

FAMILIES = ("normal", "binary", "poisson", "gamma", "ordinal", "categorical", "negative-binomial")


class MixedSystem:
    """The variables are in causal order. Weights into a log link are small, so that every mean is moderate."""

    def __init__(self, families, rng, edge_probability=0.5, edges=None):
        self.families = dict(zip((f"x{index}" for index in range(len(families))), families, strict=True))
        self.names = list(self.families)
        if edges is None:
            edges = [edge for edge in combinations(self.names, 2) if rng.random() < edge_probability]
        self.weights = {}
        for parent, child in edges:
            size = 0.25 if self.families[child] in ("poisson", "gamma", "negative-binomial") else 0.8
            size *= 0.5 if self.families[parent] in ("poisson", "negative-binomial") else 1
            # By the child's logit, and by the indicator of a categorical parent.
            self.weights[parent, child] = size * rng.uniform(0.5, 1, (2, 2)) * rng.choice([-1, 1], (2, 2))

    def simulate(self, row_count, rng, do=None, shift=None):
        """`do` maps names to values, and `shift` to what a soft intervention adds to their predictors."""
        values = {}
        for name, family in self.families.items():
            predictors = np.full((2, row_count), (shift or {}).get(name, 0.0))
            for (parent, child), weights in self.weights.items():
                if child == name and self.families[parent] == "categorical":
                    predictors += weights @ (values[parent] == [[1], [2]])
                elif child == name:
                    predictors += weights[:, :1] * (values[parent] - (self.families[parent] != "normal"))
            values[name] = _draw_family(family, predictors, rng).astype(float)
            if name in (do or {}):
                values[name] = np.broadcast_to(do[name], row_count)
        return pd.DataFrame(values, dtype=float)

    def compute_effect(self, cause, outcome, contrast=(0, 1), row_count=400_000):
        """It is exactly 0 without a directed path."""
        descendants = {cause}
        for parent, child in sorted(self.weights, key=lambda edge: self.names.index(edge[0])):
            descendants |= {child} if parent in descendants else set()
        if outcome not in descendants:
            return 0.0
        low, high = (self.simulate(row_count, np.random.default_rng(0), {cause: value})[outcome] for value in contrast)
        return high.mean() - low.mean()

    def build_model(self, *arguments, **options):
        return pplci.Model(*arguments, noise=self.families, **options)


def _draw_family(family, predictors, rng):
    predictor = predictors[0]
    match family:
        case "normal":
            return predictor + rng.standard_normal(len(predictor))
        case "binary":
            return rng.random(len(predictor)) < expit(predictor)
        case "poisson":
            return rng.poisson(np.exp(predictor))
        case "negative-binomial":
            return rng.poisson(np.exp(predictor) * rng.gamma(3, 1 / 3, len(predictor)))
        case "gamma":
            return np.exp(predictor) * rng.gamma(5, 1 / 5, len(predictor))
        case "ordinal":
            return np.searchsorted([-1, 0.3, 1.5], predictor + rng.logistic(size=len(predictor)))
    return (np.vstack((0 * predictor, predictors)) + rng.gumbel(size=(3, len(predictor)))).argmax(axis=0)


def simulate_study(system, rng, row_count, hard=(), soft=(), arm_row_count=0):
    """Return the rows, each row's hard target or "", and the dataset. A hard intervention sets plausible values."""
    frames = [system.simulate(row_count, rng)]
    frames += [
        system.simulate(arm_row_count, rng, do={name: rng.choice(frames[0][name], arm_row_count)}) for name in hard
    ]
    frames += [system.simulate(arm_row_count, rng, shift={name: 0.7}) for name in soft]
    frame = pd.concat(frames, ignore_index=True)
    labels = np.repeat(["", *hard, *soft], [len(each) for each in frames])
    options = {"intervention": "do", "soft": list(soft) or False} if hard or soft else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*looks like intervention codes")
        data = pplci.Dataset(frame.assign(do=labels) if options else frame, **options)
    return frame, np.where(np.isin(labels, soft), "", labels), data
