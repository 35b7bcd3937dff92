"""A system whose confounder is categorical."""

import numpy as np
import pandas as pd

import pplci

GRAPH = "region -> x -> y; region -> y"
TIERS = pplci.Model(tiers=[["region"], ["x"], ["y"]])


def simulate_regions(row_count=400, seed=0):
    """The regions' means are not linear in their codes."""
    rng = np.random.default_rng(seed)
    code = rng.integers(4, size=row_count)
    level = np.array([0, 3, -2, 1])[code]
    x = level + rng.normal(size=row_count)
    return pd.DataFrame(
        {"region": np.array(list("NESW"))[code], "x": x, "y": 0.5 * x + level + rng.normal(size=row_count)}
    )


def get_text(result):
    return " ".join(str(result).split())
