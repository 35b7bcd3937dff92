"""Saving a fitted model."""

import pplci


def test_a_saved_fit_keeps_the_confounding_bound(tmp_path):
    truth = pplci.Model.load("M2.1")
    pplci.fit(pplci.simulate(truth, 50), truth.replace(confounding=0.1)).save(tmp_path / "fit.toml")
    assert pplci.Model.load(tmp_path / "fit.toml").confounding == 0.1
