"""Pickling and copying of results."""

import copy
import pickle

import numpy as np
import pytest

import pplci
from tests.support.systems import build_dataset, simulate_triangle


def create_large_frame():
    frame = simulate_triangle(count=5000)
    rng = np.random.default_rng(0)
    return frame.assign(age=rng.normal(size=len(frame)), site=rng.choice(list("abcdefghijklmn"), len(frame)))


NO_CONTEXT, GRAPH = {"exclude": ["age", "site"]}, "X1 -> X2 -> X3; X1 -> X3"
LARGE_RESULTS = {
    "experiment": (NO_CONTEXT, lambda data: pplci.effect(data, "X1", "X3")),
    "adjustment": (NO_CONTEXT, lambda data: pplci.effect(data, "X2", "X3", GRAPH)),
    "covariates": ({"covariates": ["age", "site"]}, lambda data: pplci.effect(data, "X2", "X3", GRAPH)),
    "clusters": ({"cluster": "site", "time": "age"}, lambda data: pplci.effect(data, "X2", "X3")),
    "effects": (NO_CONTEXT, lambda data: pplci.effects(data, GRAPH)),
    "subgroups": ({"covariates": ["age", "site"]}, lambda data: pplci.effect(data, "X1", "X3", by="site")),
    "fit": (NO_CONTEXT, lambda data: pplci.fit(data, GRAPH)),
    "posterior": (NO_CONTEXT, lambda data: pplci.posterior(data, "X1", "X3", draws=50)),
    "comparison": (NO_CONTEXT, lambda data: pplci.compare(data, "X1", "X3", methods=["auto", "lrt"])),
}


@pytest.mark.parametrize("kind", LARGE_RESULTS)
def test_a_pickled_result_has_the_same_output_without_the_observations(kind):
    frame, (options, compute) = create_large_frame(), LARGE_RESULTS[kind]
    result = compute(build_dataset(frame, **options))
    stored = pickle.dumps(result)
    restored = pickle.loads(stored)
    assert str(restored) == str(result) == str(pickle.loads(pickle.dumps(restored)))
    if kind != "effects":  # Its sets are built on demand, and then lack the strongest adjuster.
        assert restored.to_dict() == result.to_dict()
    assert not any(value.tobytes() in stored for value in frame["X2"].to_numpy()[:20])


def test_a_pickled_result_cannot_be_recomputed_but_a_copy_can():
    result = pplci.effect(build_dataset(create_large_frame(), **NO_CONTEXT), "X2", "X3", GRAPH)
    restored = pickle.loads(pickle.dumps(result))
    assert restored == result
    with pytest.raises(pplci.DataError, match="leaves behind when it is pickled"):
        restored.profile([0.5])
    for duplicate in (copy.copy(result), copy.deepcopy(result)):
        assert duplicate.profile([0.5]) == result.profile([0.5])


def test_a_streamed_file_and_its_results_can_be_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr("pplci.io.tables.store.MAX_IN_MEMORY_BYTES", 1000)
    create_large_frame().to_csv(tmp_path / "rows.csv", index=False)
    data = pplci.read(tmp_path / "rows.csv", intervention="do", **NO_CONTEXT)
    result = pplci.effect(data, "X1", "X3", method="split")
    assert len(pickle.dumps(result)) < 20_000
    restored_data, restored = pickle.loads(pickle.dumps((data, result)))
    assert restored == result == pplci.effect(restored_data, "X1", "X3", method="split")
