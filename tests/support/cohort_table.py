"""A small table with a column for every role."""

import numpy as np
import pandas as pd

RNG = np.random.default_rng(0)
ROW_COUNT = 120
XY = pd.DataFrame({"x": RNG.normal(size=ROW_COUNT), "y": RNG.normal(size=ROW_COUNT)}).round(4)
COHORT = XY.assign(
    age=RNG.normal(50, 10, ROW_COUNT).round(1),
    sex=RNG.choice(["female", "male"], ROW_COUNT),
    arm=np.resize(["placebo", "low", "high"], ROW_COUNT),
    plate=[f"P{index}" for index in RNG.permutation(ROW_COUNT) % 12],
    ward=np.repeat(np.arange(6), 20) * 10,
    day=pd.date_range("2024-01-01", periods=ROW_COUNT)[::-1],
    do=np.where(np.arange(ROW_COUNT) < 100, "", "x"),
)
ROLES = {"intervention": "do", "covariates": ["age", "plate"], "cluster": "ward", "time": "day"}


def write_csv(frame, directory, name="rows.csv"):
    frame.to_csv(directory / name, index=False)
    return directory / name
