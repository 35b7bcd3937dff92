"""Credible sets, and the comparison of graphs by leave-one-out cross-validation."""

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.bayes.summaries import compute_pointwise_loo
from tests.support.systems import TRIANGLE, build_dataset, build_digraph, simulate_observations, simulate_triangle


def test_the_credible_set_can_be_disjoint():
    frame = simulate_observations(np.random.default_rng(0), np.array([[0, 1, 1.5], [0, 0, 0.4], [0, 0, 0]]), {(): 3000})
    assert len(pplci.posterior(build_dataset(frame), "X2", "X3").credible_set.intervals) == 2


def test_alpha_sets_the_credible_level():
    result = pplci.posterior(build_dataset(simulate_triangle()), "X1", "X3", alpha=0.3)
    low, high = result.summary().loc["effect", ["hdi_low", "hdi_high"]]
    assert ((low <= result.draws) & (result.draws <= high)).mean() == pytest.approx(0.7, abs=0.002)
    assert result.credible_set.hull == pytest.approx((low, high), abs=0.015)


def test_compare_graphs_has_unrounded_columns_of_its_own():
    data = build_dataset(simulate_triangle(count=20))
    models = {"wrong": "X3 -> X2 -> X1", "right": build_digraph(TRIANGLE)}
    table = pplci.compare_graphs(data, models, draws=100)
    assert list(table.columns) == ["elpd", "se", "difference", "difference_se", "unreliable_rows"]
    pointwise_by_model = {}
    for name, model in models.items():
        result = compute_pointwise_loo(
            pplci.posterior(data, "X1", "X3", model, sampler="exact", draws=100).with_log_likelihood()
        )
        pointwise_by_model[name] = result.elpd_i.values
    for name, pointwise in pointwise_by_model.items():
        difference, root = pointwise_by_model["right"] - pointwise, len(pointwise) ** 0.5
        expected = [pointwise.sum(), pointwise.std() * root, difference.sum(), difference.std() * root]
        np.testing.assert_allclose(table.loc[name].iloc[:4], expected, rtol=1e-9)
    alone = pplci.compare_graphs(data, {"right": models["right"]}, draws=100)
    pd.testing.assert_frame_equal(alone, table.iloc[:1])
