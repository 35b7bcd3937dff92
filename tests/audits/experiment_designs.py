"""Coverage and width of the default in experiments as they are run, and the cost of allowing for soft interventions.

Run `python -m tests.audits.experiment_designs [replications] [word ...]`.
Only the cells whose names contain a word are run. "Declared" is the same data with `soft=False`.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from tests.audits import arguments
from tests.audits.scenarios import draw_bernoulli


class Trial(NamedTuple):
    frame: pd.DataFrame
    true_effect: float
    dataset_options: dict[str, Any] = {}  # noqa: RUF012

    def estimate_effect(self, model=None, soft=None, **options):
        data = pplci.Dataset(self.frame, intervention="do", soft=soft, **self.dataset_options)
        return pplci.effect(data, "x", "y", model, **options)


def label_arms(is_treated):
    return np.where(is_treated, "x", "control")


def generate_noncompliance(rng, uptake=4.5, confounding=1.0, is_one_sided=False, risk_ratio=None, row_count=1000):
    """`uptake` is the log odds ratio of treatment between the arms. With `risk_ratio`, the outcome is binary."""
    assigned, health = np.arange(row_count) % 2, rng.normal(size=row_count)
    x = draw_bernoulli(rng, expit(uptake * (assigned - 0.5) + health)) * (assigned if is_one_sided else 1)
    y, true_effect = 0.5 * x + confounding * health + rng.normal(size=row_count), 0.5
    if risk_ratio:
        y, true_effect = draw_bernoulli(rng, 0.6 * expit(confounding * health) * risk_ratio**x), risk_ratio
    return Trial(pd.DataFrame({"x": x, "y": y, "do": label_arms(assigned)}), true_effect)


def generate_knockdown(rng, shift=1.5, confounding=0.7, row_count=200):
    """The first stage's t statistic is about 5 times `shift` at 200 rows."""
    is_treated, confounder = np.arange(row_count) % 2, rng.normal(size=row_count)
    x = confounder + rng.normal(size=row_count) - shift * is_treated
    y = 0.5 * x + confounding * confounder + rng.normal(size=row_count)
    return Trial(pd.DataFrame({"x": x, "y": y, "do": label_arms(is_treated)}), 0.5)


def generate_random_soft_trial(rng, shift_z=(5, 20)):
    """The arm shifts and rescales the cause. `shift_z` is the range of the first stage's expected t statistic."""
    row_count, treated_fraction = int(np.exp(rng.uniform(np.log(100), np.log(3000)))), rng.uniform(0.2, 0.8)
    is_treated = rng.random(row_count) < treated_fraction
    confounder, errors = rng.standard_t(rng.choice([5, 50]), (2, row_count))
    x = (rng.uniform(0.3, 1.5) * confounder + errors) * np.where(is_treated, rng.uniform(0.5, 1.3), 1)
    standard_error = np.sqrt(sum(x[arm].var() / arm.sum() for arm in (is_treated, ~is_treated)))
    x += is_treated * rng.choice([-1, 1]) * rng.uniform(*shift_z) * standard_error
    true_effect = rng.normal()
    y = true_effect * x + rng.uniform(-1, 1) * confounder + rng.normal(size=row_count)
    return Trial(pd.DataFrame({"x": x, "y": y, "do": label_arms(is_treated)}), true_effect)


def generate_hard_trial(rng, shift=0.0, spread=1.0, levels=None, confounding=0.7, row_count=400):
    """Half of the rows set the cause, to normal values or to `levels`. The others are observational."""
    is_treated, confounder = np.arange(row_count) % 2, rng.normal(size=row_count)
    doses = rng.normal(shift, spread, row_count) if levels is None else rng.choice(levels, row_count)
    x = np.where(is_treated, doses, 0.6 * confounder + 0.8 * rng.normal(size=row_count))
    y = 0.5 * x + confounding * confounder + rng.normal(size=row_count)
    return Trial(pd.DataFrame({"x": x, "y": y, "do": label_arms(is_treated)}), 0.5)


def generate_factorial_trial(rng, interaction=0.0, imbalance=0.0, has_arm_labels=False, row_count=400):
    """With `imbalance`, x is allocated more often where b is 1. `has_arm_labels` names only the active factors."""
    other = draw_bernoulli(rng, np.full(row_count, 0.5))
    x = draw_bernoulli(rng, 0.5 + imbalance * other)
    y = (0.5 + interaction * (other - 0.5)) * x + other + rng.normal(size=row_count)
    labels = np.array(["control", "x", "b", "x;b"])[(x + 2 * other).astype(int)] if has_arm_labels else "x;b"
    return Trial(pd.DataFrame({"x": x, "b": other, "y": y, "do": labels}), 0.5)


def generate_placebo_trial(rng, doses=(0, 1), curvature=0.0, row_count=300):
    """With `curvature`, the true effect is that of the contrast (0, 1)."""
    x = rng.choice(doses, row_count) * 1.0
    y = 0.5 * x + curvature * x * (x - 1) + rng.normal(size=row_count)
    return Trial(pd.DataFrame({"x": x, "y": y, "do": label_arms(x > 0)}), 0.5)


def generate_stratified_allocation(rng, site_count=4, has_arm_labels=True, row_count=1000):
    """The treated fraction and the effect both rise from site to site."""
    site = rng.integers(site_count, size=row_count)
    position = site / (site_count - 1) - 0.5
    x = draw_bernoulli(rng, 0.6 + 0.6 * position)
    y = (0.5 + 2 * position) * x + 2 * position + rng.normal(size=row_count)
    frame = pd.DataFrame({"x": x, "y": y, "site": site, "do": label_arms(x) if has_arm_labels else "x"})
    return Trial(frame, 0.5, {"covariates": ["site"], "categorical": ["site"]})


def generate_mediator_interaction(rng, interaction=0.12, row_count=300):
    x = draw_bernoulli(rng, np.full(4 * row_count, 0.5))
    mediator = np.r_[2 * x[:row_count], np.full(3 * row_count, 4)] + rng.normal(size=4 * row_count)
    y = 0.3 * x + 0.5 * mediator + interaction * x * mediator + rng.normal(size=4 * row_count)
    frame = pd.DataFrame({"x": x, "m": mediator, "y": y, "do": [""] * row_count + ["m"] * 3 * row_count})
    return Trial(frame, 1.3 + 2 * interaction)


def build_cell(generate, options=None, **parameters):
    """`options` are those of `effect`."""
    name = ", ".join([generate.__name__.removeprefix("generate_"), *map("{0[0]}={0[1]}".format, parameters.items())])
    return f"{name} {options or ''}".strip(), (partial(generate, **parameters), options or {})


GRAPH, CONTRAST = {"model": "x -> y"}, {"contrast": (0, 1)}
CELLS = dict(
    [
        *(build_cell(generate_noncompliance, confounding=value) for value in (0.1, 0.3, 0.6, 1.0)),
        *(build_cell(generate_noncompliance, uptake=value) for value in (0.4, 0.6, 0.8, 1.5)),
        build_cell(generate_noncompliance, is_one_sided=True, uptake=1.0, confounding=0.3),
        *(build_cell(generate_noncompliance, options, confounding=0.3) for options in (GRAPH, {"estimand": "att"})),
        *(build_cell(generate_noncompliance, {"scale": "ratio"}, risk_ratio=0.6, uptake=value) for value in (1.5, 4.5)),
        *(build_cell(generate_knockdown, confounding=value) for value in (0.1, 0.3, 0.7, 1.5)),
        *(build_cell(generate_knockdown, shift=value) for value in (0.0, 0.25, 0.5, 0.6, 0.75, 1.0)),
        *(build_cell(generate_knockdown, shift=0.6, confounding=value) for value in (0.2, 3)),
        *(build_cell(generate_knockdown, options, confounding=0.3) for options in (GRAPH, {"contrast": (-1, 0)})),
        *(build_cell(generate_random_soft_trial, shift_z=value) for value in ((3, 5), (5, 20))),
        *(
            build_cell(generate_factorial_trial, interaction=1.5, imbalance=imbalance, has_arm_labels=has_arm_labels)
            for imbalance, has_arm_labels in product((0, 0.4), (False, True))
        ),
        build_cell(generate_placebo_trial),
        build_cell(generate_placebo_trial, doses=(0, 1, 2, 4)),
        build_cell(generate_placebo_trial, CONTRAST, doses=(0, 1, 2, 4), curvature=-0.2),
        *(build_cell(generate_stratified_allocation, site_count=value) for value in (2, 4, 30)),
        build_cell(generate_stratified_allocation, has_arm_labels=False),
        build_cell(generate_stratified_allocation, GRAPH),
        *(
            build_cell(generate_mediator_interaction, {"model": "x -> m -> y; x -> y"}, interaction=value)
            for value in (0, 0.12, 0.25)
        ),
        *(build_cell(generate_hard_trial, shift=value) for value in (0, 0.15, 0.3, 0.5, 1, 2, 4)),
        build_cell(generate_hard_trial, spread=2),
        build_cell(generate_hard_trial, confounding=0),
        build_cell(generate_hard_trial, shift=1.5, spread=0),
        build_cell(generate_hard_trial, levels=(0, 1, 2)),
        *(build_cell(generate_hard_trial, GRAPH, confounding=0, shift=value) for value in (0, 1, 2)),
    ]
)


def measure_cell(generate, options, replication_count):
    """The coverage; the fractions of sets that are unbounded, and twice as wide as with `soft=False`; both widths."""
    rows = []
    for seed in range(replication_count):
        trial = generate(np.random.default_rng([24, seed]))
        result = declared = trial.estimate_effect(**options)
        if any("soft=False" in note for note in result.notes):
            declared = trial.estimate_effect(soft=False, **options)
        rows.append((trial.true_effect in result, *(each.hull[1] - each.hull[0] for each in (result, declared))))
    is_covered, *widths = np.transpose(rows)
    return is_covered.mean(), np.isinf(widths[0]).mean(), np.mean(widths[0] > 2 * widths[1]), *np.median(widths, axis=1)


if __name__ == "__main__":
    print("| Cell | Coverage | Unbounded | Doubled | Width | Declared |\n| --- | --- | --- | --- | --- | --- |")
    for name in arguments.select_names(CELLS):
        cell = measure_cell(*CELLS[name], arguments.get_replication_count(400))
        print("| {} | {:.3f} | {:.3f} | {:.2f} | {:.3g} | {:.3g} |".format(name, *cell), flush=True)
