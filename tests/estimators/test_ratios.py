"""Ratios under the default, where the weights of the two means do not cancel."""

import numpy as np
import pandas as pd
import pytest

import pplci


@pytest.mark.parametrize("site_count", [3, 40], ids=["indicators", "absorbed"])
@pytest.mark.parametrize("scale", ["ratio", "odds-ratio"])
def test_a_level_with_one_observation_barely_changes_a_ratio(scale, site_count):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=800)
    sites = ["singleton", *(f"site {level}" for level in rng.integers(site_count, size=799))]
    frame = pd.DataFrame({"site": sites, "x": x, "y": 1 * (rng.random(800) < 0.3 + 0.2 * x)})
    actual, expected = (
        pplci.effect(pplci.Dataset(rows, covariates=["site"]), "x", "y", "x -> y", scale=scale).hull
        for rows in (frame, frame[1:])
    )
    assert actual == pytest.approx(expected, rel=0.02)
