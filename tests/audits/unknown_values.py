"""Coverage and width of restricted means, and of `lrt` with measurement error, on systems with random weights.

Run `python -m tests.audits.unknown_values [replications] [word ...]`.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import pplci
from tests.audits import arguments

TRUTH_ROW_COUNT = 100_000


def draw_survival(rng, row_count):
    """The times are lognormal, so neither their declared family nor their Cox regression is right."""
    effect, confounding, on_cause, on_confounder = rng.uniform(-0.7, 0.7, 4)
    z, noise = rng.normal(size=(2, TRUTH_ROW_COUNT))
    times = np.exp(effect * np.array([[0], [1]]) + confounding * z + 0.8 * noise)
    truth, z = np.diff(times.clip(max=1.5).mean(axis=1)).item(), z[:row_count]
    x = 1.0 * (rng.random(row_count) < expit(0.7 * z))
    unit = rng.exponential(size=row_count)
    time, follow_up = (
        np.choose(x.astype(int), times[:, :row_count]),
        3 * np.exp(on_cause * x + on_confounder * z) * unit,
    )
    frame = pd.DataFrame({"z": z, "x": x, "t": np.minimum(time, follow_up), "died": time < follow_up})
    model = pplci.Model("x ~ z; Surv(t, died) ~ x + z", noise={"x": "binary", "t": "weibull"})
    return truth, pplci.effect(frame, "x", "min(t, 1.5)", model)


def draw_measurement_error(rng):
    effect, on_cause, on_outcome = rng.uniform(-1, 1, 3)
    z, *noise = rng.normal(size=(4, 300))
    x = on_cause * z + noise[0]
    frame = pd.DataFrame({"z": z + 0.6 * noise[1], "x": x, "y": effect * x + on_outcome * z + noise[2]})
    return effect, pplci.effect(frame, "x", "y", "x ~ z; y ~ x + me(z, 0.6)", method="lrt", contrast=(0, 1))


CELLS = {
    "restricted mean, 200 rows": partial(draw_survival, row_count=200),
    "restricted mean, 2,000 rows": partial(draw_survival, row_count=2000),
    "measurement error": draw_measurement_error,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count = arguments.get_replication_count(300)
    for name in arguments.select_names(CELLS):
        records = []
        for index in range(count):
            try:
                truth, result = CELLS[name](np.random.default_rng([index, *name.encode()]))
            except pplci.DataError:  # Too few rows reach the limit.
                continue
            records.append((truth in result, np.ptp(result.hull)))
        covered, widths = zip(*records, strict=True)
        print(f"{name:<42}{len(records)} sets cover {np.mean(covered):.3f}, width {np.median(widths):.3f}", flush=True)
