"""The pointwise log-likelihood and posterior predictive checks."""

import numpy as np
from scipy import stats

import pplci
from tests.support import oracle
from tests.support.systems import TRIANGLE, build_dataset, build_digraph, simulate_triangle


def test_pointwise_likelihood_loo_and_predictive_checks():
    frame = simulate_triangle(count=400)
    data, wrong = build_dataset(frame), "X3 -> X2 -> X1; X3 -> X1"
    result = pplci.posterior(data, "X1", "X3", build_digraph(TRIANGLE), sampler="exact", draws=100)
    pointwise = result.with_log_likelihood().log_likelihood["rows"]
    first, weights = result.idata.posterior.isel(chain=0, draw=0), np.zeros((3, 3))
    weights[np.triu_indices(3, 1)] = first["weight"]
    rows = oracle.Rows(frame)
    densities = stats.norm.logpdf(
        rows.values, first["intercept"].values + rows.values @ weights, np.sqrt(first["variance"].values)
    )
    np.testing.assert_allclose(pointwise[0, 0], (densities * ~rows.hit).sum(axis=1))

    table = pplci.compare_graphs(data, {"wrong": wrong, "right": build_digraph(TRIANGLE)})
    assert list(table.index) == ["right", "wrong"]
    assert table.loc["wrong", "difference"] > 3 * table.loc["wrong", "difference_se"]
    assert (result.predictive_check()["pvalue"] < 0.02).sum() <= 1
    assert (pplci.posterior(data, "X1", "X3", wrong, sampler="exact").predictive_check()["pvalue"] < 0.02).sum() >= 4
