"""Whole-band coverage of `estimate_dose_response` on random systems, beside an analyst who knows the model.

python -m tests.audits.dose_response REPLICATIONS [SEED [CELL ...]]
"""

import sys
import time

import numpy as np

import pplci
from tests.support.dose_response import JUMP, SHAPES, draw_study

LINE = {"line": SHAPES["line"]}
CELLS = {
    "line": {"shapes": LINE},
    "curves": {},
    "nonlinear": {"features": ["nonlinear"]},
    "modifier": {"features": ["nonlinear", "modifier"]},
    "heteroskedastic": {"features": ["nonlinear", "modifier", "heteroskedastic"]},
    "small": {"features": ["nonlinear", "modifier"], "row_count": 200},
    "large": {"features": ["nonlinear", "modifier"], "row_count": 5000},
    "binary": {"features": ["nonlinear", "modifier", "binary"]},
    "arms": {"features": ["nonlinear", "modifier", "arms"]},
    "clusters": {"features": ["nonlinear", "clusters"]},
    "weights": {"features": ["nonlinear", "modifier", "weights"]},
    "experiment": {"features": ["nonlinear", "modifier", "experiment"]},
    "unknown": {"features": ["unknown graph"]},
    "jump": {"shapes": JUMP},
    "lrt": {"shapes": LINE, "method": "lrt"},
    "split": {"shapes": LINE, "method": "split"},
    "posterior": {"shapes": LINE, "method": "posterior"},
    "logistic": {"shapes": LINE, "features": ["binary"], "row_count": 500, "method": "lrt", "values": [-1.5, 0, 1.5]},
}


def audit_cell(name, replication_count, seed):
    outcomes, seconds, design = [], 0.0, dict(CELLS[name])
    options = {key: design.pop(key) for key in ("method", "values") if key in design}
    for replication in range(replication_count):
        study = draw_study(np.random.default_rng([seed, list(CELLS).index(name), replication]), **design)
        model = study.model.replace(noise={"y": "binary"}) if options and study.is_binary else study.model
        start = time.process_time()
        table = pplci.estimate_dose_response(study.data, "x", "y", model, **options).to_frame()
        seconds += time.process_time() - start
        truth = study.simulate_curve(table["value"], 20_000)
        bands = table[["lower", "upper"]].to_numpy().T, study.compute_analyst_band(table["value"])
        widths = [np.mean(upper - lower) for lower, upper in bands]
        outcomes.append([*(((lower <= truth) & (truth <= upper)).all() for lower, upper in bands), *widths])
    covered, analyst_covered, width, analyst_width = np.transpose(outcomes)
    print(
        f"{name:16} coverage {covered.mean():.3f}  analyst {analyst_covered.mean():.3f}  width {np.median(width):.2f}  "
        f"analyst {np.median(analyst_width):.2f}  ratio {np.median(width / analyst_width):.2f}  "
        f"unbounded {np.isinf(width).mean():.2f}  {seconds / replication_count:.3f} s",
        flush=True,
    )


if __name__ == "__main__":
    for cell in sys.argv[3:] or CELLS:
        audit_cell(cell, int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
