"""The observations that a `Sample` selects, against selections in pandas."""

import numpy as np
import pandas as pd
import pytest

from pplci.data import subsampling
from pplci.data.regime import Regime
from pplci.data.sample import Sample
from pplci.data.storage import Block
from pplci.dataset.dataset import Dataset

REGIMES = (Regime(), Regime(("x",)), Regime(("y",)))


def simulate_sample(counts, replicate_count=1):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(np.arange(3, dtype=np.uint16), counts))
    values = rng.normal(10, 1, (replicate_count, 3, len(codes)))
    blocks = [Block(values[:, :, :50].copy(), codes[:50]), Block(values[:, :, 50:].copy(), codes[50:])]
    return Sample(("x", "y", "z"), REGIMES, blocks), values, codes


@pytest.mark.parametrize("regimes", [[True, True, True], [True, False, True], [False, True, False]])
@pytest.mark.parametrize("variables, replicates", [([2, 0, 1], [0, 1, 2, 3]), ([1], [3])])
@pytest.mark.parametrize("center", [False, True])
def test_selected_values_are_a_copy_of_the_requested_elements(regimes, variables, replicates, center):
    sample, values, codes = simulate_sample([80, 10, 30], replicate_count=4)
    regimes = np.array(regimes)
    observations = sample.select_observations(regimes, np.array(variables), np.array(replicates), center=center)
    expected = (values - center * sample.shift[:, :, None])[np.ix_(replicates, variables, regimes[codes])]
    np.testing.assert_array_equal(observations.values, expected)
    np.testing.assert_array_equal(observations.codes, codes[regimes[codes]])
    np.testing.assert_array_equal(sample.rows.values, values)
    assert observations.values.flags.c_contiguous and not np.shares_memory(observations.values, sample.rows.values)
    assert observations.covariates.to_columns().shape == (0, regimes[codes].sum())
    assert observations.clusters is None


def test_covariates_and_clusters_are_aligned_with_the_selected_rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=["x", "y", "age"])
    frame = frame.assign(site=rng.integers(15, size=300), ward=rng.integers(40, size=300))
    frame["do"] = np.where((frame["site"] % 2 == 1) & (frame["ward"] > 9), "x", "")
    data = Dataset(frame, intervention="do", covariates="age + C(site) + I(age**2)", cluster="ward")
    observations, treated = data.select_observations(data.hard[:, 0]), frame[frame["do"] == "x"]
    covariates = observations.covariates
    np.testing.assert_array_equal(observations.values[0].T, treated[["x", "y"]])
    np.testing.assert_allclose(covariates.expandable_columns, [treated["age"] - frame["age"].mean()])
    np.testing.assert_allclose(covariates.fixed_columns, [treated["age"] ** 2 - (frame["age"] ** 2).mean()])
    np.testing.assert_array_equal(covariates.absorbed, pd.factorize(treated["site"], sort=True)[0])
    np.testing.assert_array_equal(observations.clusters, pd.factorize(treated["ward"], sort=True)[0])
    assert covariates.column_count == len(covariates.to_columns()) == 2 + 6


def test_a_long_table_is_subsampled_only_on_request(monkeypatch):
    monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 3000)
    monkeypatch.setattr(subsampling, "_TOTAL_REGIME_QUOTA", 3000)
    sample, values, codes = simulate_sample([25_000, 4000, 1000])
    regimes = np.array([True, False, True])
    np.testing.assert_allclose(sample.sampling_rates, [0.1, 0.25, 1.0])
    np.testing.assert_array_equal(sample.select_observations(regimes).values, values[:, :, regimes[codes]])

    # The tolerances are four binomial standard deviations.
    uniform = sample.select_observations(regimes, subsample=True)
    assert (np.abs(np.bincount(uniform.codes) - [2500, 0, 100]) <= [190, 0, 38]).all()
    assert np.isin(uniform.values[0, 0], values[0, 0, regimes[codes]]).all()
    stratified = sample.get_stratified_subsample()
    assert (np.abs(np.bincount(stratified.codes) - [2500, 1000, 1000]) <= [190, 110, 0]).all()
