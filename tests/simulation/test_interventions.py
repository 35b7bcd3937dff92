"""Soft interventions: a target keeps its parents, under a mechanism of its own."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pplci
from tests.support import oracle
from tests.support.systems import (
    CLASSICAL,
    TRIANGLE,
    assert_equal_results,
    assert_same_set,
    build_dataset,
    build_digraph,
    get_even_row_mask,
)

GRAPH = build_digraph(TRIANGLE)
DATA = pplci.simulate(GRAPH, 200, [pplci.Soft("X1", 200, shift=2), pplci.Soft("X2", 200, gain=-1, noise=2)])
FRAME = DATA.to_frame()


def test_declared_conditions_and_their_likelihood():
    data = build_dataset(FRAME, targets={"soft 1": "X1", "soft 2": "X2"}, soft="soft*")
    assert data.regimes == DATA.regimes
    expected = 0.0
    for node, condition in enumerate(["soft 1", "soft 2", None]):
        for _, part in FRAME.groupby(FRAME["do"] == condition):
            rss = oracle.Rows(part).fit_regression(node, range(node))[1]
            expected -= len(part) / 2 * (np.log(2 * np.pi * rss / len(part)) + 1)
    assert pplci.fit(data).loglik == pytest.approx(expected)


def test_two_stage_uses_observations_without_interventions_on_the_path():
    result = pplci.effect(DATA, "X1", "X3", method=CLASSICAL)
    used = (FRAME["do"] != "soft 2").to_numpy()
    assert_same_set(result, [oracle.compute_t_interval(oracle.Rows(FRAME), used, 0, 2, [], 0.04)], False)
    assert not result.model_check.failed
    longer = pplci.simulate(GRAPH, 600, [pplci.Soft("X1", 600, shift=2), pplci.Soft("X2", 600, gain=-1, noise=2)])
    hard = build_dataset(longer.to_frame(), targets={"soft 1": "X1", "soft 2": "X2"})
    assert pplci.effect(hard, "X1", "X3").model_check.failed


def test_split_agrees_with_the_numerical_objective():
    options = {"method": "split", "evaluation": get_even_row_mask(FRAME)}
    fast, general = (pplci.effect(DATA, "X1", "X3", pplci.Model(noise=n), **options) for n in ("normal", pm.Normal))
    assert_equal_results(fast, general)
    assert 0.5 in fast


def test_posteriors():
    averaged, exact, nuts = (
        pplci.posterior(DATA, "X1", "X2", model, sampler=sampler)
        for model, sampler in ((None, None), (GRAPH, "exact"), (GRAPH, "nuts"))
    )
    slope = np.polyfit(*FRAME.query("do != 'soft 2'")[["X1", "X2"]].to_numpy().T, 1)[0]
    assert pd.Series([p.draws.mean() for p in (averaged, exact, nuts)]).sub(slope).abs().max() < 0.005
    assert averaged.probability_zero < 1e-6
    assert exact.predictive_check()["pvalue"].min() > 0.01
