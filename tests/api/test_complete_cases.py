"""missing="drop" drops a row only for a column that the estimate uses."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pplci

GRAPH = "i -> x -> m -> y -> d; z -> x; z -> y; m -> k"
ROW_COUNT = 600


def draw_cohort(*incomplete):
    """The effect of x on y is 0.5. Each of the `incomplete` columns is missing mostly where y is high."""
    rng = np.random.default_rng(0)
    i, z, *errors = rng.normal(size=(7, ROW_COUNT))
    x = i + z + errors[0]
    m = x + errors[1]
    y = 0.5 * m + z + errors[2]
    frame = pd.DataFrame({"i": i, "z": z, "x": x, "m": m, "y": y, "d": y + errors[3], "k": m + errors[4]})
    for name in incomplete:
        frame.loc[y + rng.normal(size=ROW_COUNT) > 1, name] = np.nan
    return frame


def draw_trial():
    rng = np.random.default_rng(1)
    x, age = rng.binomial(1, 0.5, ROW_COUNT), rng.normal(size=ROW_COUNT)
    y = x + age + rng.normal(size=ROW_COUNT)
    score = np.where(y + rng.normal(size=ROW_COUNT) > 0, 0.3 * y + rng.normal(size=ROW_COUNT), np.nan)
    age[:10] = np.nan
    return pd.DataFrame({"age": age, "x": x, "y": y, "score": score, "do": "x"})


def count_rows(result):
    return len(result.question.data)


@pytest.mark.parametrize("method", ["auto", "experiment"])
def test_an_experiment_needs_only_the_pair(method):
    frame = draw_trial()
    result = pplci.effect(pplci.Dataset(frame, intervention="do", missing="drop"), "x", "y", method=method)
    expected = pplci.effect(pplci.Dataset(frame[["x", "y", "do"]], intervention="do"), "x", "y", method=method)
    assert count_rows(result) == ROW_COUNT and result.intervals == expected.intervals


def test_an_experiment_needs_what_it_adjusts_for():
    data = pplci.Dataset(draw_trial(), intervention="do", missing="drop")
    result = pplci.effect(data, "x", "y", pplci.Model(tiers=[["age"], ["x", "y", "score"]]))
    assert count_rows(result) == ROW_COUNT - 10


def test_an_experiment_does_not_need_the_target_of_another():
    frame = draw_trial()
    frame.loc[500:, ["do", "y"]] = "score", 50.0
    result = pplci.effect(pplci.Dataset(frame, intervention="do", missing="drop"), "x", "y")
    expected = pplci.effect(pplci.Dataset(frame[:500][["x", "y", "do"]], intervention="do"), "x", "y")
    assert count_rows(result) == 500 and np.allclose(result.intervals, expected.intervals)


def test_a_forbidden_edge_does_not_rule_out_a_path_through_a_dropped_mediator():
    data = pplci.Dataset(draw_trial(), intervention="do", missing="drop")
    result = pplci.effect(data, "x", "y", pplci.Model(forbidden=[("x", "y")]))
    assert 1 in result and not result.structural_zero


@pytest.mark.parametrize("names", [["i"], ["m"], ["d"], ["k"], ["i", "m", "d", "k"]])
def test_a_graph_needs_only_the_adjustment_set(names):
    result = pplci.effect(pplci.Dataset(draw_cohort(*names), missing="drop"), "x", "y", GRAPH)
    # The cause's parent i is adjusted for too, unless that would cost rows.
    expected = pplci.effect(draw_cohort(), "x", "y", "z -> x -> y; z -> y" + "; i -> x" * ("i" not in names))
    assert count_rows(result) == ROW_COUNT and np.allclose(result.intervals, expected.intervals, atol=0.01)


@pytest.mark.parametrize(
    ("name", "model", "method", "drops_rows"),
    [
        ("z", GRAPH, "auto", True),
        ("m", GRAPH, "lrt", True),
        ("d", GRAPH, "lrt", False),
        ("i", "i -> x -> y; x <-> y; y -> d", "auto", True),
        ("d", "i -> x -> y; x <-> y; y -> d", "auto", False),
        ("m", "x -> m -> y; x <-> y", "auto", True),
        ("d", None, "auto", True),
        ("m", pplci.Model(tiers=[["i", "z"], ["x"], ["m", "y", "d", "k"]]), "auto", False),
        ("m", pplci.Model(tiers=[["i", "z"], ["x", "m", "y", "d", "k"]]), "auto", True),
    ],
)
def test_rows_are_dropped_for_the_columns_of_each_route(name, model, method, drops_rows):
    frame = draw_cohort(name)
    result = pplci.effect(pplci.Dataset(frame, missing="drop"), "x", "y", model, method=method)
    assert count_rows(result) == (frame[name].count() if drops_rows else ROW_COUNT)


def test_columns_that_are_never_observed_together_do_not_stop_an_experiment():
    frame = draw_trial()
    frame["age"] = frame["age"].where(frame["score"].isna())
    assert count_rows(pplci.effect(pplci.Dataset(frame, intervention="do", missing="drop"), "x", "y")) == ROW_COUNT


@pytest.mark.parametrize(
    ("frame", "intervention", "model"), [(draw_trial(), "do", None), (draw_cohort("m", "d"), None, GRAPH)]
)
def test_effects_agrees_with_effect(frame, intervention, model):
    data = pplci.Dataset(frame, intervention=intervention, missing="drop")
    results = pplci.effects(data, model)
    for pair, result in results.items():
        expected = pplci.effect(data, *pair, model)
        assert np.allclose(result.intervals, expected.intervals) and count_rows(result) == count_rows(expected)
    table = results.to_frame()
    assert list(zip(table["cause"], table["outcome"], strict=True)) == list(results)
    assert list(table["set"]) == [result.text for result in results.values()]
    assert ["x", "y"] in results.discoveries()[["cause", "outcome"]].to_numpy().tolist()
    assert "Each pair uses all the rows" in str(pickle.loads(pickle.dumps(results)))


def test_compare_gives_each_method_its_own_rows():
    data = pplci.Dataset(draw_cohort("m"), missing="drop")
    comparison = pplci.compare(data, "x", "y", GRAPH, methods=["auto", "lrt"])
    assert comparison.sets["auto"].intervals == pplci.effect(data, "x", "y", GRAPH).intervals
    assert count_rows(comparison.sets["lrt"]) < count_rows(comparison.sets["auto"])
