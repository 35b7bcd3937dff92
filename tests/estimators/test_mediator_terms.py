"""The front door through a mediator that acts nonlinearly."""

import numpy as np
import pytest

import pplci

GRAPH = "x -> m -> y; x <-> y"


def draw_columns(response, row_count=3000, seed=0):
    hidden, first, second, third = np.random.default_rng(seed).normal(size=(4, row_count))
    x = (hidden + first > 1.2) * 1.0
    return {"x": x, "m": x + second, "y": response(x + second) + hidden + third}


@pytest.mark.parametrize(
    ("response", "expected"),
    [(np.square, 1.0), (lambda m: 2.0 * (m > 1), 0.683), (lambda m: np.exp(m / 2), np.exp(0.625) - np.exp(0.125))],
)
def test_the_set_holds_the_effect_through_a_nonlinear_mediator(response, expected):
    result = pplci.effect(pplci.Dataset(draw_columns(response)), "x", "y", GRAPH)
    assert result.strategy == "front door"
    assert expected in result and 0 not in result
    assert result.hull[0] < result.estimate < result.hull[1]


def test_a_mediator_with_three_values_gets_one_term():
    columns = draw_columns(np.zeros_like)
    columns["m"] = np.digitize(columns["m"], [0, 1]) / 2
    columns["y"] += 2 * (columns["m"] == 1)
    result = pplci.effect(pplci.Dataset(columns), "x", "y", GRAPH)
    assert 0.683 in result and 0 not in result


def test_two_mediators_with_covariates_clusters_and_weights():
    columns = draw_columns(np.square)
    z, noise = np.random.default_rng(1).normal(size=(2, 3000))
    columns |= {"z": z, "k": columns["x"] + noise, "site": np.arange(3000) % 100, "w": 1.0 + (z > 0)}
    columns["y"] += z**2 + 0.5 * columns["k"]
    data = pplci.Dataset(columns, covariates=["z"], cluster="site", weights="w")
    result = pplci.effect(data, "x", "y", f"{GRAPH}; x -> k -> y")
    assert 1.5 in result and 0.5 not in result


def test_the_terms_do_not_depend_on_the_mediators_units():
    columns = draw_columns(np.square)
    rescaled = columns | {"m": 1e6 - 1e3 * columns["m"]}
    hulls = [pplci.effect(pplci.Dataset(each), "x", "y", GRAPH).hull for each in (columns, rescaled)]
    assert hulls[0] == pytest.approx(hulls[1], abs=0.01)
