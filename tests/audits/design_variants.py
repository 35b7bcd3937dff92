"""The default on random variants of each faulty design: sizes, effects, error distributions and the fault's strength.

Run `python -m tests.audits.design_variants [replications] [word ...]`. No threshold was tuned on these generators.
"""

import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from tests.audits import arguments
from tests.audits.experiment_designs import label_arms
from tests.audits.scenarios import DIRECT_EDGE, INTERVENTION, Scenario, draw_bernoulli


class Variant:
    """The random parameters that all designs share. `strength` is in [0, 1], and 0 is the weakest fault."""

    def __init__(self, rng):
        self.rng, self.strength, self.effect = rng, rng.random(), rng.uniform(-1, 1)
        self.row_count, self.sign = int(150 * 10 ** rng.random()), rng.choice([-1, 1])
        self.is_treated = rng.random(self.row_count) < rng.uniform(0.3, 0.7)

    def sample_errors(self):
        """`(row,)`, with variance 1: normal, t(5), gamma or uniform."""
        rng, count = self.rng, self.row_count
        return [
            rng.normal(size=count),
            rng.standard_t(5, count) * 0.6**0.5,
            (rng.gamma(4, size=count) - 4) / 2,
            rng.uniform(-1, 1, count) * 3**0.5,
        ][rng.integers(4)]

    def convert_z_to_weight(self, min_z, max_z):
        """A coefficient between standardized variables, whose z statistic is log-uniform in this range."""
        return self.sign * min_z * (max_z / min_z) ** self.strength / np.sqrt(self.row_count)

    def build_scenario(self, x, bias, dataset_options, model_options=None, **columns):
        """The outcome is linear in `x`, plus `bias` and an error."""
        frame = pd.DataFrame({"x": x, "y": self.effect * x + bias + self.sample_errors(), **columns})
        return Scenario(frame, self.effect, dataset_options, model_options or {})


def generate_noncompliance(v):
    health, age = v.sample_errors(), v.sample_errors()
    x = draw_bernoulli(v.rng, expit(v.rng.uniform(2, 6) * (v.is_treated - 0.5) + health + 0.5 * age))
    x *= v.is_treated | (v.rng.random() < 0.5)
    options = INTERVENTION | {"covariates": ["age"]}
    return v.build_scenario(x, 1.5 * v.sign * v.strength * health + age, options, age=age, do=label_arms(v.is_treated))


def generate_multiplicative_knockdown(v):
    confounder = v.sample_errors()
    x = (5 + confounder + v.sample_errors()) * np.where(v.is_treated, v.rng.uniform(0.2, 0.85), 1)
    return v.build_scenario(x, 1.5 * v.sign * v.strength * confounder, INTERVENTION, do=label_arms(v.is_treated))


def generate_three_factors(v):
    x, b, c = v.is_treated * 1.0, *v.rng.integers(3, size=(2, v.row_count))
    return v.build_scenario(x, 2 * v.strength * (x * (b - 1) + c), INTERVENTION, b=b, c=c, do="x;b;c")


def generate_placebo_and_doses(v):
    x = v.is_treated * v.rng.choice(v.rng.uniform(0.5, 3, v.rng.integers(1, 5)), v.row_count)
    return v.build_scenario(x, v.strength * x * v.sample_errors(), INTERVENTION, do=label_arms(v.is_treated))


def generate_copied_rows(v):
    z = v.sample_errors()
    scenario = v.build_scenario(z + v.sample_errors(), z, {"covariates": ["z"]}, DIRECT_EDGE, z=z)
    indices = np.arange(v.row_count).repeat(v.rng.geometric(1 - 0.7 * v.strength, v.row_count))
    return scenario._replace(frame=scenario.frame.iloc[v.rng.permutation(indices)].reset_index(drop=True))


def generate_irregular_trend(v):
    day = v.rng.uniform(size=v.row_count)
    trend = np.polynomial.legendre.legval(2 * day - 1, v.rng.normal(size=5))
    trend *= 1.5 * v.strength / trend.std()
    return v.build_scenario(trend + v.sample_errors(), v.sign * trend, {"time": "day"}, DIRECT_EDGE, day=day)


def generate_unequal_clusters(v):
    shares = v.rng.dirichlet(np.full(v.rng.integers(12, 60), 2))
    site = v.rng.choice(len(shares), v.row_count, p=shares)
    confounder = v.rng.normal(size=len(shares))[site]
    x = confounder + v.sample_errors()
    x = (x > 0) * 1.0 if v.rng.random() < 0.5 else x
    return v.build_scenario(x, 1.5 * v.sign * v.strength * confounder, {"cluster": "site"}, DIRECT_EDGE, site=site)


def generate_feedback(v):
    effect, reverse = np.clip(v.convert_z_to_weight(6, 15), -0.8, 0.8), v.rng.choice([-1, 1]) * v.rng.uniform(0.4, 0.8)
    x_errors, doses = v.sample_errors(), v.rng.normal(v.rng.choice([0, 2]), 1.5, v.row_count)
    y = np.where(v.is_treated, doses, (effect * x_errors + v.sample_errors()) / (1 - effect * reverse))
    frame = pd.DataFrame({"x": reverse * y + x_errors, "y": y, "do": np.where(v.is_treated, "y", "")})
    return Scenario(frame, effect, INTERVENTION)


def generate_omitted_confounding_edge(v):
    z, w = v.sample_errors(), v.sample_errors()
    x = v.rng.uniform(0.3, 1.5) * z + 0.5 * w + v.sample_errors()
    model = {"graph": v.rng.choice(["z -> x -> y; w -> x; w -> y", "z -> y; x -> y; w -> x; w -> y"]).item()}
    return v.build_scenario(x, v.convert_z_to_weight(1, 12) * z + 0.5 * w, {}, model, z=z, w=w)


def generate_omitted_direct_edge(v):
    z, w, v.effect = v.sample_errors(), v.sample_errors(), v.convert_z_to_weight(3.3, 12)
    return v.build_scenario(z + v.sample_errors(), z + w, {}, {"graph": "z -> x; z -> y; w -> y"}, z=z, w=w)


def generate_mediator_interaction(v):
    x, interaction = draw_bernoulli(v.rng, np.full(v.row_count, 0.5)), 0.5 * v.sign * v.strength
    m = np.where(v.is_treated, 4, 2 * x) + v.sample_errors()
    model, labels = {"graph": "x -> m -> y; x -> y"}, np.where(v.is_treated, "m", "")
    scenario = v.build_scenario(x, (0.5 + interaction * x) * m, INTERVENTION, model, m=m, do=labels)
    return scenario._replace(true_effect=v.effect + 1 + 2 * interaction)


def generate_skewed_confounder(v):
    z, population = np.split(v.rng.gamma(3 - 2.5 * v.strength, size=v.row_count + 100_000), [v.row_count])
    x = draw_bernoulli(v.rng, expit(0.4 * z - 0.7))
    frame = pd.DataFrame({"z": z, "x": x, "y": draw_bernoulli(v.rng, expit(v.effect * x + z - 2))})
    model = {"graph": "z -> x -> y; z -> y", "noise": {"x": "binary", "y": "binary"}}
    return Scenario(frame, np.mean(expit(v.effect + population - 2) - expit(population - 2)), model_options=model)


GENERATORS = {name.removeprefix("generate_"): value for name, value in vars().items() if name.startswith("generate_")}


def measure_design(name, replication_count):
    rows = []
    for seed in range(replication_count):
        variant = Variant(np.random.default_rng([seed, *name.encode()]))
        scenario = GENERATORS[name](variant)
        data, model = pplci.Dataset(scenario.frame, **scenario.dataset_options), pplci.Model(**scenario.model_options)
        result = pplci.effect(data, "x", "y", model)
        rows.append((variant.strength > 0.5, scenario.true_effect in result, np.ptp(result.hull)))
    return pd.DataFrame(rows, columns=["is_strong", "covers", "width"])


if __name__ == "__main__":
    warnings.simplefilter("ignore", pplci.PplciWarning)
    for name in arguments.select_names(GENERATORS):
        table = measure_design(name, arguments.get_replication_count(400))
        weak, strong = table.groupby("is_strong").covers.mean()
        print(
            f"{name:26} coverage {table.covers.mean():.3f} (weaker half {weak:.3f}, stronger {strong:.3f}), "
            f"width {table.width.median():.2f}, unbounded {np.isinf(table.width).mean():.3f}",
            flush=True,
        )
