"""Copies of a row form a cluster, a repeated identifier is an error, and chance ties change nothing."""

import numpy as np
import pandas as pd
import pytest

import pplci

MODEL = pplci.Model(graph="z -> x -> y; z -> y")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def repeated_frame(rng):
    """One subject has 40 copies, as the best control does in matching with replacement."""
    z, errors = rng.normal(size=(2, 200))
    x = (z + rng.normal(size=200) > 0) * 1
    frame = pd.DataFrame({"id": np.arange(200), "z": z, "x": x, "y": 0.5 * x + z + errors})
    return frame.iloc[rng.permutation(np.arange(200).repeat([40, *rng.integers(1, 5, 199)]))].reset_index(drop=True)


def get_cluster_name(data):
    return pplci.Question.pose(data, [("x", "y")], MODEL).data.cluster_name


@pytest.mark.parametrize("is_joined", [False, True])
def test_copies_give_the_set_of_declared_clusters(rng, repeated_frame, is_joined):
    """After a join, the copies of a subject differ in the columns of the other table."""
    frame = repeated_frame.assign(z=repeated_frame.z + is_joined * rng.normal(size=len(repeated_frame)))
    result = pplci.effect(frame.drop(columns="id"), "x", "y", MODEL)
    assert result.hull == pytest.approx(pplci.effect(pplci.Dataset(frame, cluster="id"), "x", "y", MODEL).hull)
    assert any("only 200 distinct observations" in note for note in result.notes)
    assert "rows are independent, apart from identical copies" in result.assumptions


def test_copies_are_found_with_a_binary_outcome_and_after_rounding(repeated_frame):
    frame = repeated_frame.drop(columns="id")
    assert get_cluster_name(frame.assign(y=(frame.y > 0) * 1)) and get_cluster_name(frame.round(1))


@pytest.mark.parametrize("model", [MODEL, None])
def test_repeated_identifier_is_an_error_that_names_cluster(rng, repeated_frame, model):
    frame = repeated_frame.assign(y=repeated_frame.y + rng.normal(size=len(repeated_frame)))
    with pytest.raises(pplci.DataError, match=r"'id'.*as cluster \(--cluster\)"):
        pplci.effect(frame, "x", "y", model)


def test_identifier_of_independent_rows_is_left_out(rng, repeated_frame):
    frame = repeated_frame.assign(y=rng.normal(size=len(repeated_frame)))
    assert 0 in pplci.effect(frame, "x", "y", MODEL)


@pytest.mark.parametrize("row_count", [100, 1000, 20_000])
def test_chance_ties_are_left_alone(rng, row_count):
    z, x_errors, errors = rng.normal(size=(3, row_count))
    x = (z + x_errors > 0) * 1
    pressure = np.round(130 + 15 * (z + errors))
    tables = [
        {"z": z > 0, "x": x, "y": errors > 0},
        {"z": np.round(50 + 10 * z), "x": x, "y": np.where(rng.random(row_count) < 0.6, pressure.round(-1), pressure)},
        {"z": np.maximum(z, 0), "x": x, "y": np.maximum(z + errors, 0)},
        {"z": z.round(1), "x": (z + 0.3 * x_errors).round(1), "y": (z + 0.3 * errors).round(1)},
        {"z": z > 0, "x": x, "y": np.log1p(rng.poisson(np.exp(3 + z)))},
    ]
    assert [get_cluster_name(pd.DataFrame(table) * 1.0) for table in tables] == [None] * len(tables)


def test_frequency_weights_are_left_alone(repeated_frame):
    counts = repeated_frame.drop(columns="id").value_counts().reset_index()
    assert get_cluster_name(pplci.Dataset(counts, frequency_weights="count")) is None
