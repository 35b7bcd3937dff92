"""Random structural equations, and counterfactual means by brute force. No code of pplci computes them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import pplci

NAMES = ("c", "x", "m1", "m2", "y")


class StructuralSystem(NamedTuple):
    families: dict
    coefficients: dict
    """By node and term. A term is a parent, a product such as "x:m1", or "intercept"."""

    def build_model(self):
        terms = {name: [term for term in self.coefficients[name] if term != "intercept"] for name in self.families}
        formulas = "; ".join(f"{name} ~ {' + '.join(each)}" for name, each in terms.items() if each)
        return pplci.Model(formulas, noise=self.families)

    def draw_noise(self, row_count, rng):
        return {name: rng.random(row_count) for name in self.families}

    def propagate(self, noise, settings):
        """Return every variable in the world where `settings`, by name, replace the equations."""
        values = {}
        for name, family in self.families.items():
            if name in settings:
                values[name] = settings[name] + np.zeros(len(noise[name]))
                continue
            predictor = np.zeros(len(noise[name]))
            for term, coefficient in self.coefficients[name].items():
                factors = [] if term == "intercept" else [values[parent] for parent in term.split(":")]
                predictor += coefficient * np.prod(factors, axis=0)
            if family == "normal":
                values[name] = predictor + special.ndtri(noise[name])
            elif family == "binary":
                values[name] = (noise[name] < special.expit(predictor)).astype(float)
            else:
                values[name] = stats.poisson.ppf(noise[name], np.exp(predictor))
        return values

    def draw_frame(self, row_count, rng, settings=None):
        return pd.DataFrame(self.propagate(self.draw_noise(row_count, rng), settings or {}))

    def simulate_outcomes(self, cause, options, row_count, rng):
        """Return `(2, row)`: the two potential outcomes that `pplci.effect(data, cause, "y", **options)` compares."""
        noise, (reference, comparison) = self.draw_noise(row_count, rng), options["contrast"]
        if not isinstance(cause, str):
            worlds = [dict(zip(cause, setting, strict=True)) for setting in (reference, comparison)]
            return np.array([self.propagate(noise, world)["y"] for world in worlds])

        def simulate_nested(value, mediator_value):
            natural = self.propagate(noise, {cause: mediator_value})
            return self.propagate(noise, {cause: value} | {name: natural[name] for name in options["mediators"]})["y"]

        if options["path"] == "direct":
            return np.array([simulate_nested(reference, reference), simulate_nested(comparison, reference)])
        return np.array([simulate_nested(comparison, reference), simulate_nested(comparison, comparison)])


def draw_structural_system(rng, is_linear):
    """Return a complete DAG on `NAMES`. Unless it `is_linear`, it has random families and a product in y."""
    families = dict.fromkeys(NAMES, "normal")
    if not is_linear:
        families |= {name: str(rng.choice(["normal", "binary"])) for name in ("x", "m1", "m2")}
        families["y"] = str(rng.choice(["normal", "binary", "count"]))
    coefficients = {}
    for index, name in enumerate(NAMES):
        terms = ["intercept", *NAMES[:index], *["x:m1"] * (name == "y" and not is_linear)]
        limit = 0.15 if families[name] == "count" else 0.8
        coefficients[name] = {term: rng.uniform(-limit, limit) for term in terms}
    return StructuralSystem(families, coefficients)


def build_mediation_system(first_weight, second_weight, direct_weight=0.3):
    coefficients = {"x": {}, "m": {"x": first_weight}, "y": {"x": direct_weight, "m": second_weight}}
    return StructuralSystem(dict.fromkeys(coefficients, "normal"), coefficients)


def compute_product_interval(cause, mediator, outcome):
    """Return the extremes of the product of the two paths' weights, over their 95% likelihood region."""
    row_count, angles, product = len(cause), np.linspace(0, 2 * np.pi, 1000), 1.0
    # The exact threshold of the regression with the fewest degrees of freedom.
    radius = np.sqrt(row_count * np.log1p(special.stdtrit(row_count - 3, 0.975) ** 2 / (row_count - 3)))
    for response, regressors, root in (
        (mediator, [cause], np.cos(angles)),
        (outcome, [cause, mediator], np.sin(angles)),
    ):
        design = np.column_stack([np.ones(row_count), *regressors])
        coefficients, [rss], *_ = np.linalg.lstsq(design, response)
        variance = rss * np.linalg.inv(design.T @ design)[-1, -1] * np.expm1((radius * root) ** 2 / row_count)
        product = product * (coefficients[-1] + np.sign(root) * np.sqrt(variance))
    return product.min(), product.max()


QUERIES = {
    "joint": (["x", "m2"], {"contrast": ((0, 1), (1, 0))}),
    "controlled direct": (["m1", "x"], {"contrast": ((1, 0), (1, 1))}),
    "direct past the first": ("x", {"contrast": (0, 1), "mediators": ["m1"], "path": "direct"}),
    "indirect through the first": ("x", {"contrast": (0, 1), "mediators": ["m1"], "path": "indirect"}),
    "direct past both": ("x", {"contrast": (1, 0), "mediators": ["m1", "m2"], "path": "direct"}),
    "indirect through both": ("x", {"contrast": (1, 0), "mediators": ["m1", "m2"], "path": "indirect"}),
}
"""By name, the cause and the options of `effect`. All are identified in every system."""
WITNESS_QUERY = ("x", {"contrast": (0, 1), "mediators": ["m2"], "path": "indirect"})
"""Here m1 confounds the mediator and the outcome, so only a linear system identifies it."""
