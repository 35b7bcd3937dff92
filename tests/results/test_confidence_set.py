"""The printed form and the JSON of one confidence set."""

import json
import pickle

import numpy as np

import pplci
from tests.support.systems import build_dataset, simulate_observations


def test_a_result_explains_itself_and_is_strict_json():
    frame = simulate_observations(np.random.default_rng(0), np.zeros((2, 2)), {(0,): 30, (1,): 30}, do_sd=0)
    result = pplci.effect(build_dataset(frame), "X1", "X2")
    for phrase in (
        "{0} ∪ (-∞, ∞)",
        "no path leads",
        "unbounded",
        "30 do(X1)",
        "asymptotic",
        "no hidden variable",
    ):
        assert phrase in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["intervals"] == [["-Infinity", "Infinity"]]
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_advice_omits_what_the_design_already_has():
    data = pplci.simulate(pplci.Model.load("M3.1"), 200, pplci.Do("X1", 50))
    text = str(pplci.effect(data, "X1", "X3", pplci.Model(tiers=[["X1"], ["X2", "X3"]]), method="two-stage"))
    assert "more rows that intervene on X1" in text and "tiers or" not in text and "an experiment on" not in text
