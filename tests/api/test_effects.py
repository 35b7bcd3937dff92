"""Tables, simultaneous sets and discoveries for many pairs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pplci
from pplci.cli import main

TRIAL = pd.read_csv("examples/trial.csv")
DATA = pplci.Dataset(TRIAL, intervention="do")
CHAIN = "age -> dose -> marker -> response; dose -> response; age -> response"


@pytest.mark.parametrize("model", [None, CHAIN])
def test_discoveries_and_simultaneous_sets(model):
    results = pplci.effects(DATA, model)
    qvalues = stats.false_discovery_control(results.to_frame(pvalue=True)["pvalue"])
    discoveries = results.discoveries(fdr=0.1)
    assert discoveries["qvalue"].to_numpy() == pytest.approx(np.sort(qvalues[qvalues < 0.1]), rel=1e-3)
    adjusted = pplci.effects(DATA, model, alpha=0.1 * len(discoveries) / 12)
    assert list(discoveries["set"]) == [
        adjusted[pair].text for pair in zip(discoveries["cause"], discoveries["outcome"], strict=True)
    ]
    simultaneous = pplci.effects(DATA, model, causes=["age", "dose"], outcomes=["dose", "response"], simultaneous=True)
    assert list(simultaneous) == [("age", "dose"), ("age", "response"), ("dose", "response")]
    assert simultaneous["dose", "response"].text == pplci.effect(DATA, "dose", "response", model, alpha=0.05 / 3).text
    assert "Simultaneous 95%" in str(simultaneous)


def test_the_command_line_has_the_same_names(capsys):
    data = ["examples/trial.csv", "--intervention", "do"]
    assert main(["effects", *data, "--discoveries"]) == 0
    assert "2 of 12 pairs have an effect" in capsys.readouterr().out
    assert main(["effect", *data, "--cause", "dose", "--outcome", "response", "--method", "lrt", "--pvalue"]) == 0
    assert "p-value of no effect" in capsys.readouterr().out
    assert main(["effects", *data, "--fdr", "0.1", "--simultaneous"]) == 2


@pytest.mark.parametrize(
    "model",
    [
        pplci.Model("a -> b -> c; d -> c; e"),
        pplci.Model("a -> b -> c; b <-> c; d; e"),
        pplci.Model(tiers=[["a", "d"], ["b", "e"], ["c"]]),
    ],
)
def test_the_table_has_the_row_of_each_pair(model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 5)), columns=list("abcde"))
    frame = frame.assign(b=frame.a + frame.b**3, d=np.where(frame.d > 0, "yes", "no"))
    results = pplci.effects(pplci.Dataset(frame), model)
    pd.testing.assert_frame_equal(results.to_frame(), pd.DataFrame([each.to_row() for each in results.values()]))
