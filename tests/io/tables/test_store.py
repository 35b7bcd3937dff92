"""A streamed file gives the results of the same rows in memory."""

import numpy as np
import pytest

import pplci
from pplci.data import subsampling
from pplci.io.tables import store, table
from tests.support.systems import assert_equal_results, build_dataset, simulate_random_frame


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_streamed_file_gives_the_frames_sets(tmp_path, monkeypatch, suffix):
    frame = simulate_random_frame(0, 3, {(): 100_000, (0,): 40_000, (1, 2): 20_000})
    path = tmp_path / f"rows.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 1000)
    streamed = pplci.read(path, intervention="do")
    for method in ("two-stage", "split"):
        actual, expected = (pplci.effects(data, method=method) for data in (streamed, build_dataset(frame)))
        assert actual.model_check.pvalue == pytest.approx(expected.model_check.pvalue, rel=1e-6)
        for pair in expected:
            assert_equal_results(actual[pair], expected[pair], 1e-9)
    getattr(frame[1:], f"to_{suffix}")(path, index=False)
    if suffix == "csv":  # Its numbers were copied.
        assert_equal_results(pplci.effects(streamed, method="split")["X1", "X2"], expected["X1", "X2"], 1e-9)
    else:
        with pytest.raises(pplci.DataError, match="changed"):
            pplci.effect(streamed, "X1", "X2", method="split")


@pytest.mark.parametrize("rows", ["sorted", "shuffled", "repeated", "labels that mean the same"])
def test_the_default_reads_a_long_file_once_and_gives_the_frames_set(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(table, "MAX_CHUNK_ROWS", 2000)
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 100_000)
    for name in ("SUBSAMPLE_SIZE", "_TOTAL_REGIME_QUOTA"):
        monkeypatch.setattr(subsampling, name, 4000)
    frame = simulate_random_frame(0, 3, {(): 20_000, (0,): 8000, (2,): 2000})
    frame = frame if rows == "sorted" else frame.sample(frac=1, random_state=0)
    frame = frame.round(0) if rows == "repeated" else frame
    mixed_case = frame.assign(do=frame["do"].mask(frame.index % 2 == 0, frame["do"].str.lower()))
    (mixed_case if rows.startswith("labels") else frame).to_parquet(tmp_path / "rows.parquet", index=False)
    streamed, expected = pplci.read(tmp_path / "rows.parquet", intervention="do"), build_dataset(frame)
    if not rows.startswith("labels"):
        (tmp_path / "rows.parquet").unlink()
    assert 4000 < len(streamed.sample.codes) < 6000
    assert np.array_equal(streamed.sample.values, expected.sample.values)
    assert_equal_results(pplci.effect(streamed, "X1", "X2"), pplci.effect(expected, "X1", "X2"), 1e-9)


def test_a_text_file_is_parsed_again_if_its_values_exceed_the_spool_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_CHUNK_ROWS", 100)
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(store, "MAX_SPOOL_BYTES", 5000)
    frame = simulate_random_frame(0, 3, {(): 400, (0,): 200})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert pplci.read(tmp_path / "rows.csv", intervention="do").rows.values == pytest.approx(
        build_dataset(frame).rows.values
    )
