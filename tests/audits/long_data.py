"""Coverage and width of an experiment whose errors come from a subsample, beside those from all rows.

Run `python -m tests.audits.long_data [replications] [word ...]`. The subsample is reduced, to keep the data small.
"""

import numpy as np
import pandas as pd

import pplci
from pplci.data import subsampling
from tests.audits import arguments

ROW_COUNT, SUBSAMPLE_SIZE, EFFECT = 30_000, 3_000, 0.5
CELLS = {
    f"{intervention}, {noise} noise": (intervention, noise)
    for intervention in ("varied doses", "soft")
    for noise in ("uneven", "t(3)")
}


def simulate_experiment(rng, intervention, noise):
    z, confounder, treatment, error = rng.normal(size=(4, ROW_COUNT))
    treated = np.arange(ROW_COUNT) % 3 == 0
    x = np.where(
        treated, 1 + z + confounder + treatment if intervention == "soft" else 1 + treatment, z + confounder + treatment
    )
    error = error * (0.3 + np.abs(x)) if noise == "uneven" else 2 * rng.standard_t(3, ROW_COUNT)
    frame = pd.DataFrame({"z": z, "x": x, "y": EFFECT * x + z + 0.5 * z**2 + confounder + error})
    return pplci.Dataset(frame.assign(do=np.where(treated, "x", "")), intervention="do", soft=intervention == "soft")


def measure_cell(intervention, noise, replications):
    rng, runs = np.random.default_rng(0), []
    for _ in range(replications):
        data, sets = simulate_experiment(rng, intervention, noise), []
        for subsample_size in (SUBSAMPLE_SIZE, ROW_COUNT):
            subsampling.SUBSAMPLE_SIZE = subsampling._TOTAL_REGIME_QUOTA = subsample_size
            sets.append(pplci.effect(data, "x", "y", method="experiment"))
        runs.append([EFFECT in sets[0], EFFECT in sets[1], np.ptp(sets[0].hull) / np.ptp(sets[1].hull)])
    return dict(zip(("covers", "from all rows", "width ratio"), np.mean(runs, axis=0), strict=True))


if __name__ == "__main__":
    table = {
        name: measure_cell(*CELLS[name], arguments.get_replication_count(500)) for name in arguments.select_names(CELLS)
    }
    print(pd.DataFrame(table).T.round(3).to_string())
