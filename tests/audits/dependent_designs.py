"""Coverage and width of the default under trends, cluster-level confounding, repeated rows and outliers in the cause.

Run `python -m tests.audits.dependent_designs [replications] [word ...]`. Each design is swept over the strength of its
fault, where 0 is a correct model. `cost` is the median ratio of the width to that without the protections.
"""

import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

import pplci
from tests.audits import arguments

EFFECT = 0.5
GRAPHS = {
    "adjustment": {"graph": "x -> y"},
    "covariate": {"graph": "z -> x -> y; z -> y"},
    "unknown graph": {},
    "experiment": {},
    "instrument": {"graph": "v -> x -> y; x <-> y"},
    "front door": {"graph": "x -> m -> y; x <-> y"},
}


def build_system(rng, route, on_cause, on_outcome, sample_errors=None, is_binary=False):
    """The columns and the model of one route. The arrays `on_cause` and `on_outcome` confound what it estimates."""
    sample_errors = sample_errors or partial(rng.normal, size=len(on_cause))
    x = on_cause + sample_errors()
    x = (rng.random(len(x)) < expit(1.5 * on_cause)) * 1.0 if is_binary else x
    errors, hidden = on_outcome + sample_errors(), rng.normal(size=len(x))
    if route == "covariate":
        x = x if is_binary else x + 0.6 * hidden
        columns = {"z": hidden, "x": x, "y": EFFECT * x + 0.6 * hidden + errors}
    elif route == "instrument":
        cause = x + hidden + rng.normal(size=len(x))
        columns = {"v": x, "x": cause, "y": EFFECT * cause + hidden + errors}
    elif route == "front door":
        mediator = x + hidden + errors
        columns = {"x": x + hidden, "m": mediator, "y": EFFECT * mediator + hidden + rng.normal(size=len(x))}
    else:
        columns = {"x": x, "y": EFFECT * x + errors} | ({"do": "x"} if route == "experiment" else {})
    return pd.DataFrame(columns), {"intervention": "do" if route == "experiment" else None}, GRAPHS[route]


def sample_autoregression(rng, row_count, persistence):
    scale = np.sqrt(1 - persistence**2) or 1.0
    return lfilter([scale], [1, -persistence], rng.normal(size=row_count + 100))[100:]


def sample_trend(rng, shape, row_count):
    """A function of time with variance 1."""
    time = np.arange(row_count)
    period, phase = rng.choice([7, 12, 24, 52.18]), rng.uniform(0, 7)
    values = {
        "linear": time,
        "curved": np.exp(-(((time / row_count - rng.random()) / 0.15) ** 2)),
        "seasonal": np.sin(2 * np.pi * time / period + phase) + 0.5 * np.sin(4 * np.pi * time / period),
        "shifts": (time[:, None] > rng.uniform(0.1, 0.9, 3) * row_count) @ rng.normal(size=3),
        "drift": rng.normal(size=row_count).cumsum(),
    }[shape]
    return (values - values.mean()) / values.std()


def generate_trend(rng, strength, shape, route="adjustment", row_count=200, cause_scale=None, is_binary=False):
    """Without `cause_scale`, the trend has the same strength in the cause and in the outcome."""
    trend = sample_trend(rng, shape, row_count)
    on_cause = trend * (strength if cause_scale is None else cause_scale)
    frame, options, model = build_system(rng, route, on_cause, strength * trend, is_binary=is_binary)
    return frame.assign(day=np.arange(row_count)), options | {"time": "day"}, model


def generate_persistent_errors(rng, strength, route="adjustment", row_count=200):
    """Independent AR(1) errors, which are random walks at a `strength` of 1."""
    zeros, sample_errors = np.zeros(row_count), partial(sample_autoregression, rng, row_count, strength)
    frame, options, model = build_system(rng, route, zeros, zeros, sample_errors)
    return frame.assign(day=np.arange(row_count)), options | {"time": "day"}, model


def generate_undeclared_series(rng, strength, **options):
    frame, dataset_options, model = generate_persistent_errors(rng, strength, **options)
    return frame.drop(columns="day"), dataset_options | {"time": None}, model


def generate_persistent_cause(rng, strength, row_count=200):
    x = sample_autoregression(rng, row_count, strength)
    frame = pd.DataFrame({"x": x, "y": EFFECT * x + rng.normal(size=row_count), "day": np.arange(row_count)})
    return frame, {"time": "day"}, GRAPHS["adjustment"]


def generate_before_and_after(rng, strength, persistence=0.0, row_count=200):
    x = (np.arange(row_count) >= row_count * rng.uniform(0.35, 0.65)) * 1.0
    y = (
        EFFECT * x
        + strength * sample_trend(rng, "linear", row_count)
        + sample_autoregression(rng, row_count, persistence)
    )
    return pd.DataFrame({"x": x, "y": y, "day": np.arange(row_count)}), {"time": "day"}, GRAPHS["adjustment"]


def generate_clusters(rng, strength, route="adjustment", shape=(50, 10), cause_scale=0.7, is_binary=False):
    """`shape` is the number of clusters and their size. The outcome also has a random effect of its own."""
    site = np.arange(shape[0]).repeat(shape[1])
    confounder, random_effect = rng.normal(size=(2, shape[0]))[:, site]
    on_outcome = strength * confounder + 0.5 * random_effect
    frame, options, model = build_system(rng, route, cause_scale * confounder, on_outcome, is_binary=is_binary)
    return frame.assign(site=site), options | {"cluster": "site"}, model


def generate_undeclared_clusters(rng, strength, shape):
    """Each cluster's rows are consecutive. `strength` is the SD of independent random effects on both variables."""
    random_effects = strength * rng.normal(size=(2, shape[0])).repeat(shape[1], axis=1)
    return build_system(rng, "adjustment", *random_effects)


def generate_cluster_trial(rng, strength, cluster_count=50):
    """`strength` is the fraction of rows that cross over from their cluster's arm."""
    site = np.arange(cluster_count).repeat(10)
    x = (site % 2 != (rng.random(len(site)) < strength)) * 1.0
    y = EFFECT * x + 0.5 * rng.normal(size=cluster_count)[site] + rng.normal(size=len(site))
    return pd.DataFrame({"x": x, "y": y, "site": site}), {"cluster": "site"}, GRAPHS["adjustment"]


def generate_panel(rng, strength, unit_count=30, period_count=12):
    site, day = np.divmod(np.arange(unit_count * period_count), period_count)
    confounder = rng.normal(size=unit_count)[site] + rng.normal(size=period_count)[day]
    frame, options, model = build_system(rng, "adjustment", 0.5 * confounder, strength * confounder)
    return frame.assign(site=site, day=day), options | {"cluster": "site", "time": "day"}, model


def generate_repeated_rows(rng, strength, decimals=15, subject_count=150):
    """Each row has a Poisson number of further copies, with mean `strength`."""
    zeros = np.zeros(subject_count)
    frame, options, model = build_system(rng, "covariate", zeros, zeros, is_binary=True)
    indices = rng.permutation(np.arange(subject_count).repeat(1 + rng.poisson(strength, subject_count)))
    return frame.round(decimals).iloc[indices].reset_index(drop=True), options, model


def generate_outliers(rng, strength, count=1, route="covariate", row_count=200, column="x"):
    """`strength` is added to `count` recorded values of `column`."""
    frame, options, model = build_system(rng, route, np.zeros(row_count), np.zeros(row_count))
    frame.loc[: count - 1, column] += strength
    return frame, options, model


SWEEP, SHORT_SWEEP = (0, 0.1, 0.2, 0.35, 0.6, 1.5), (0, 0.3, 1)
OTHER_ROUTES = ("covariate", "unknown graph", "experiment", "instrument", "front door")
SHAPES = ("linear", "curved", "seasonal", "shifts", "drift")
DESIGNS = {
    **{f"time, {shape}": (partial(generate_trend, shape=shape), SWEEP[1:]) for shape in SHAPES},
    **{
        f"time, strong {shape}": (partial(generate_trend, shape=shape, cause_scale=1.5), SHORT_SWEEP)
        for shape in SHAPES
    },
    **{f"time, {route}": (partial(generate_trend, shape="curved", route=route), SHORT_SWEEP) for route in OTHER_ROUTES},
    "time, binary cause": (partial(generate_trend, shape="seasonal", is_binary=True), SHORT_SWEEP),
    "time, persistent errors": (generate_persistent_errors, (0, 0.5, 0.8, 0.95, 1)),
    **{
        f"undeclared, {count} rows": (partial(generate_undeclared_series, row_count=count), (0, 0.2, 0.35, 0.5, 0.8))
        for count in (100, 1000)
    },
    **{f"undeclared, {route}": (partial(generate_undeclared_series, route=route), (0.7,)) for route in OTHER_ROUTES},
    **{
        f"undeclared, clusters of {size}": (partial(generate_undeclared_clusters, shape=(30, size)), (0.4, 0.6, 1))
        for size in (10, 60)
    },
    "time, persistent cause": (generate_persistent_cause, (0.5, 0.8, 1)),
    "time, before and after": (generate_before_and_after, SHORT_SWEEP),
    "time, before and after, AR(0.6)": (partial(generate_before_and_after, persistence=0.6), (0, 1)),
    "clusters, 50 of 10": (generate_clusters, SWEEP),
    "clusters, 10 of 50": (partial(generate_clusters, shape=(10, 50)), SHORT_SWEEP),
    "clusters, 150 of 2": (partial(generate_clusters, shape=(150, 2)), SHORT_SWEEP),
    "clusters, binary cause": (partial(generate_clusters, is_binary=True), SHORT_SWEEP),
    "clusters, binary cause in pairs": (partial(generate_clusters, shape=(150, 2), is_binary=True), SHORT_SWEEP),
    "clusters, 86% between": (partial(generate_clusters, cause_scale=2.5), SHORT_SWEEP),
    "clusters, 99% between": (partial(generate_clusters, cause_scale=10), (0, 0.3, 1, 5)),
    **{f"clusters, {route}": (partial(generate_clusters, route=route), SHORT_SWEEP) for route in OTHER_ROUTES},
    "clusters, trial with crossover": (generate_cluster_trial, (0, 0.004, 0.02, 0.1)),
    "panel": (generate_panel, SHORT_SWEEP),
    "repeated rows": (generate_repeated_rows, (0, 0.05, 0.15, 0.5, 2)),
    "repeated rows, one decimal": (partial(generate_repeated_rows, decimals=1), (0, 0.05, 0.15, 0.5, 2)),
    "outliers, one": (generate_outliers, (0, 5, 10, 15, 25, 1e3, 1e6)),
    "outliers, confounder": (partial(generate_outliers, column="z"), (5, 8, 11, 15, 1e3)),
    "outliers, three": (partial(generate_outliers, count=3), (3, 4.5, 6, 8, 10, 15, 1e3)),
    "outliers, three in 2,000": (partial(generate_outliers, count=3, row_count=2000), (6, 9, 15)),
    **{f"outliers, {route}": (partial(generate_outliers, route=route), (5, 10, 15, 1e3)) for route in OTHER_ROUTES[2:]},
}


def estimate_effect(frame, options, model):
    return pplci.effect(pplci.Dataset(frame, **options), "x", "y", pplci.Model(**model))


def compute_width(result):
    return sum(high - low for low, high in result.intervals)


def compute_unprotected_width(design):
    with (
        patch("pplci.estimators.protection.add_nuisance_terms", lambda design, *_: (design, ())),
        patch("pplci.estimators.protection.add_serial_variance", lambda _, estimate, *__: estimate),
        patch("pplci.estimators.outliers.find_outliers", lambda *_: {}),
    ):
        return compute_width(estimate_effect(*design))


def measure_cell(name, strength, replication_count):
    rng, is_covered, widths, costs = np.random.default_rng([int(1000 * strength), *name.encode()]), [], [], []
    for index in range(replication_count):
        design = DESIGNS[name][0](rng, strength)
        result = estimate_effect(*design)
        is_covered.append(EFFECT in result)
        widths.append(compute_width(result))
        if index % 5 == 0:
            costs.append(widths[-1] / compute_unprotected_width(design))
    return np.mean(is_covered), np.median(widths), np.median(costs)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pplci.PplciWarning)
    print(f"{'design':34} strength: coverage, width, cost")
    for name in arguments.select_names(DESIGNS):
        count = arguments.get_replication_count(400)
        cells = {strength: measure_cell(name, strength, count) for strength in DESIGNS[name][1]}
        row = " | ".join("{:g}: {:.3f} {:.2f} {:.2f}".format(strength, *cell) for strength, cell in cells.items())
        print(f"{name:34} {row}", flush=True)
