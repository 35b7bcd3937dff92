"""Named data-generating processes for `tests.audits.estimator`. The cause is "x" and the outcome is "y"."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

DIRECT_EDGE = {"graph": "x -> y"}
INTERVENTION = {"intervention": "do"}


class Scenario(NamedTuple):
    """A sample, its true effect, and the keyword arguments of `Dataset`, `Model` and `effect`."""

    frame: pd.DataFrame
    true_effect: float
    dataset_options: Mapping[str, Any] = MappingProxyType({})
    model_options: Mapping[str, Any] = MappingProxyType({})
    effect_options: Mapping[str, Any] = MappingProxyType({})
    least_squares_error: float = np.nan
    """The standard error of linear regression on the same rows, for comparison. For a ratio, on the log scale."""


def draw_bernoulli(rng, probability):
    return (rng.random(np.shape(probability)) < probability) * 1.0


def build_cohort(covariates, x, y, true_effect):
    frame = pd.DataFrame(covariates).add_prefix("z")
    return Scenario(frame.assign(x=x, y=y), true_effect, {"covariates": list(frame)}, DIRECT_EDGE)


def generate_quadratic_confounder(rng, row_count=500):
    z = rng.normal(size=(row_count, 12))
    index = 0.5 * (z[:, 0] ** 2 - 1) + 0.3 * z[:, 1:5].sum(axis=1)
    x = draw_bernoulli(rng, expit(index))
    return build_cohort(z, x, 0.5 * x + index + rng.normal(size=row_count), 0.5)


def generate_effect_modifier(rng, row_count=800):
    z = rng.normal(size=(row_count, 20))
    x = draw_bernoulli(rng, expit(z[:, 0] - 1.5))
    return build_cohort(z, x, x * (1 + z[:, 0]) + 0.3 * z[:, :5].sum(axis=1) + rng.normal(size=row_count), 1.0)


def generate_integer_coded_confounder(rng, row_count=300):
    """The confounder is the parity of the last column's code."""
    z = rng.integers(1, 9, (row_count, 5))
    x = draw_bernoulli(rng, 0.25 + 0.5 * (z[:, 4] % 2))
    return build_cohort(z * 1.0, x, 0.5 * x + z[:, 4] % 2 + rng.normal(size=row_count), 0.5)


def generate_three_way_threshold(rng, row_count=2000):
    z = rng.normal(size=(row_count, 20))
    risk = (z[:, 0] > 0) * (z[:, 1] > -0.3) * (z[:, 2] < 0.5)
    x = draw_bernoulli(rng, expit(2 * risk - 1 + 0.3 * z[:, 3]))
    return build_cohort(z, x, x + 2 * risk + z[:, 3] + rng.normal(size=row_count), 1.0)


def generate_kang_schafer(rng, row_count=1000):
    latent = rng.normal(size=(row_count, 4))
    x = draw_bernoulli(rng, expit(latent @ [-1, 0.5, -0.25, -0.1]))
    y = 210 + latent @ [27.4, 13.7, 13.7, 13.7] + 10 * x + rng.normal(size=row_count)
    a, b, c, d = latent.T
    z = np.column_stack([np.exp(a / 2), b / (1 + np.exp(a)) + 10, (a * c / 25 + 0.6) ** 3, (b + d + 20) ** 2])
    return build_cohort(z, x, y, 10.0)


def generate_poor_overlap(rng, row_count=2000):
    z = rng.normal(size=(row_count, 2))
    x = draw_bernoulli(rng, expit(1.5 * z[:, 0]))
    return build_cohort(z, x, x * (1.5 - 0.5 * z[:, 0] ** 2) + z.sum(axis=1) + rng.normal(size=row_count), 1.0)


def generate_conditional_instrument(rng, row_count=500):
    z, confounder = rng.normal(size=(row_count, 12)), rng.normal(size=row_count)
    instrument = 0.4 * z[:, 0] ** 2 + rng.normal(size=row_count)
    x = instrument + confounder + rng.normal(size=row_count)
    cohort = build_cohort(z, x, 0.5 * x + 0.5 * z[:, 0] ** 2 + confounder + rng.normal(size=row_count), 0.5)
    return cohort._replace(frame=cohort.frame.assign(v=instrument), model_options={"graph": "v -> x -> y; x <-> y"})


def generate_u_shaped_response(rng, row_count=1000):
    z = rng.normal(size=(row_count, 1))
    x = 7 + 0.5 * z[:, 0] + 1.2 * rng.normal(size=row_count)
    y = 0.1 * (x - 7) ** 2 + 0.5 * z[:, 0] + rng.normal(size=row_count)
    return build_cohort(z, x, y, -0.9)._replace(effect_options={"contrast": (4, 7)})


def generate_unused_missing_column(rng, row_count=1000):
    """x and y are complete. Dropping the rows that lack score, which the estimate does not need, selects on y."""
    x = draw_bernoulli(rng, np.full(row_count, 0.5))
    y = x + rng.normal(size=row_count)
    score = np.where(draw_bernoulli(rng, expit(1.5 * y)), 0.3 * y + rng.normal(size=row_count), np.nan)
    return Scenario(pd.DataFrame({"x": x, "y": y, "score": score, "do": "x"}), 1.0, INTERVENTION | {"missing": "drop"})


def generate_noncompliance(rng, row_count=1000):
    """The assigned arm is marked as an intervention on x, but compliance depends on health."""
    assigned, health = draw_bernoulli(rng, np.full(row_count, 0.5)), rng.normal(size=row_count)
    x = draw_bernoulli(rng, expit(4.5 * assigned - 3 + health))
    frame = pd.DataFrame({"x": x, "y": health + rng.normal(size=row_count), "do": np.where(assigned, "x", "control")})
    return Scenario(frame, 0.0, INTERVENTION)


def generate_undeclared_soft_intervention(rng, row_count=200):
    treated, confounder = np.arange(row_count) % 2, rng.normal(size=row_count)
    x = confounder + rng.normal(size=row_count) - 1.5 * treated
    y = 0.5 * x + 0.7 * confounder + rng.normal(size=row_count)
    return Scenario(pd.DataFrame({"x": x, "y": y, "do": np.where(treated, "x", "control")}), 0.5, INTERVENTION)


def generate_factorial_trial(rng, row_count=200):
    """Two factors are randomized in every row."""
    x, other = draw_bernoulli(rng, np.full((2, row_count), 0.5))
    frame = pd.DataFrame({"x": x, "b": other, "y": 0.5 * x + other + rng.normal(size=row_count), "do": "x;b"})
    return Scenario(frame, 0.5, INTERVENTION, {"forbidden": ["x -> b", "b -> x"]})


def generate_placebo_trial(rng, row_count=300):
    """x is constant within each arm, and the placebo arm is labelled as the control."""
    x = draw_bernoulli(rng, np.full(row_count, 0.5))
    frame = pd.DataFrame({"x": x, "y": 0.5 * x + rng.normal(size=row_count), "do": np.where(x, "x", "control")})
    return Scenario(frame, 0.5, INTERVENTION)


def generate_duplicated_rows(rng, subject_count=150):
    x = draw_bernoulli(rng, np.full(subject_count, 0.5))
    errors, age = rng.normal(size=(2, subject_count))
    frame = pd.DataFrame({"x": x, "y": 0.5 * x + errors, "age": age, "do": "x"})
    indices = rng.permutation(np.repeat(np.arange(subject_count), rng.integers(1, 6, subject_count)))
    return Scenario(frame.iloc[indices].reset_index(drop=True), 0.5, INTERVENTION)


def generate_common_trend(rng, row_count=200):
    time = np.arange(row_count)
    x, y = 2 * time / row_count + rng.normal(size=(2, row_count))
    return Scenario(pd.DataFrame({"time": time, "x": x, "y": y}), 0.0, {"time": "time"}, DIRECT_EDGE)


def generate_cluster_confounding(rng, cluster_count=50):
    cluster = np.repeat(np.arange(cluster_count), 10)
    confounder, (x_errors, y_errors) = rng.normal(size=cluster_count)[cluster], rng.normal(size=(2, len(cluster)))
    x = 0.7 * confounder + x_errors
    frame = pd.DataFrame({"cluster": cluster, "x": x, "y": 0.5 * x + confounder + y_errors})
    return Scenario(frame, 0.5, {"cluster": "cluster"}, DIRECT_EDGE)


def generate_feedback(rng, row_count=500):
    """x and y affect each other, and only y has an experiment."""
    x_errors, y_errors = rng.normal(size=(2, 2 * row_count))
    y = np.r_[(0.4 * x_errors + y_errors)[:row_count] / (1 - 0.4 * 0.5), rng.normal(size=row_count)]
    frame = pd.DataFrame({"x": 0.5 * y + x_errors, "y": y, "do": [""] * row_count + ["y"] * row_count})
    return Scenario(frame, 0.4, INTERVENTION)


def build_misspecified_graph(rng, graph, confounder_weight, row_count=1000):
    z, w, x_errors, y_errors = rng.normal(size=(4, row_count))
    x = z + x_errors
    frame = pd.DataFrame({"z": z, "w": w, "x": x, "y": 0.5 * x + confounder_weight * z + 0.5 * w + y_errors})
    return Scenario(frame, 0.5, model_options={"graph": graph})


def generate_omitted_confounding_edge(rng):
    return build_misspecified_graph(rng, "z -> x -> y; w -> y", 0.5)


def generate_omitted_weak_edge(rng):
    return build_misspecified_graph(rng, "z -> x -> y; w -> y", 0.12)


def generate_omitted_direct_edge(rng):
    return build_misspecified_graph(rng, "z -> x; z -> y; w -> y", 0.5)


def generate_mediator_interaction(rng, row_count=300):
    x = draw_bernoulli(rng, np.full(4 * row_count, 0.5))
    mediator = np.r_[2 * x[:row_count], np.full(3 * row_count, 4)] + rng.normal(size=4 * row_count)
    y = 0.3 * x + 0.5 * mediator + 0.12 * x * mediator + rng.normal(size=4 * row_count)
    frame = pd.DataFrame({"x": x, "m": mediator, "y": y, "do": [""] * row_count + ["m"] * 3 * row_count})
    return Scenario(frame, 1.54, INTERVENTION, {"graph": "x -> m -> y; x -> y"})


def generate_skewed_confounder(rng, row_count=5000):
    """The logistic model is correct, and the confounder z is lognormal."""
    z = rng.lognormal(size=row_count)
    x = draw_bernoulli(rng, expit(0.3 * z - 0.5))
    frame = pd.DataFrame({"z": z, "x": x, "y": draw_bernoulli(rng, expit(x + z - 1.5))})
    return Scenario(
        frame, 0.196, model_options={"graph": "z -> x -> y; z -> y", "noise": {"x": "binary", "y": "binary"}}
    )


SCENARIOS = {
    "quadratic_confounder": generate_quadratic_confounder,
    "effect_modifier": generate_effect_modifier,
    "integer_coded_confounder": generate_integer_coded_confounder,
    "three_way_threshold": generate_three_way_threshold,
    "kang_schafer": generate_kang_schafer,
    "poor_overlap": generate_poor_overlap,
    "conditional_instrument": generate_conditional_instrument,
    "u_shaped_response": generate_u_shaped_response,
    "unused_missing_column": generate_unused_missing_column,
    "noncompliance": generate_noncompliance,
    "undeclared_soft_intervention": generate_undeclared_soft_intervention,
    "factorial_trial": generate_factorial_trial,
    "placebo_trial": generate_placebo_trial,
    "duplicated_rows": generate_duplicated_rows,
    "common_trend": generate_common_trend,
    "cluster_confounding": generate_cluster_confounding,
    "feedback": generate_feedback,
    "omitted_confounding_edge": generate_omitted_confounding_edge,
    "omitted_weak_edge": generate_omitted_weak_edge,
    "omitted_direct_edge": generate_omitted_direct_edge,
    "mediator_interaction": generate_mediator_interaction,
    "skewed_confounder": generate_skewed_confounder,
}
