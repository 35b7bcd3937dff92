"""Neither the units of the data nor PyTensor's precision changes an answer."""

import numpy as np
import pandas as pd
import pytest

import pplci

TRIAL = pd.read_csv("examples/trial.csv")
GRAPH = pplci.Model("age -> dose -> marker -> response; dose -> response; age -> response")


def load_trial(unit=1.0, **options):
    return pplci.Dataset(TRIAL.assign(**TRIAL.drop(columns="do") * unit), intervention="do", **options)


@pytest.mark.parametrize("unit", [1e-20, 1e16, 1e40])
@pytest.mark.parametrize("model", [None, GRAPH])
def test_units_change_neither_sets_nor_draws(unit, model):
    for pair in (("dose", "response"), ("age", "response")):
        actual, expected = (pplci.effect(data, *pair, model) for data in (load_trial(unit), load_trial()))
        np.testing.assert_allclose(actual.intervals, expected.intervals, rtol=1e-7)
    actual, expected = (
        pplci.posterior(data, "dose", "response", model, sampler="exact", draws=100)
        for data in (load_trial(unit), load_trial())
    )
    np.testing.assert_allclose(actual.draws, expected.draws, rtol=1e-7)


def test_single_precision_in_pytensor_changes_nothing():
    import pytensor

    def compute_log_likelihood():
        posterior = pplci.posterior(load_trial(), "dose", "response", GRAPH, sampler="exact", draws=20)
        return posterior.with_log_likelihood().log_likelihood["rows"].values

    with pytensor.config.change_flags(floatX="float32"):
        single_precision = compute_log_likelihood()
    np.testing.assert_array_equal(single_precision, compute_log_likelihood())


@pytest.mark.parametrize("options", [{}, {"covariates": ["age"]}, {"soft": "marker"}])
def test_exact_draws_fill_every_parameter_of_the_pymc_model(options):
    data = load_trial(**options)
    posterior = pplci.posterior(data, "dose", "response", GRAPH, sampler="exact", draws=200).idata.posterior
    compiled = GRAPH.to_pymc(data)
    for variable in compiled.free_RVs:
        [axis] = compiled.named_vars_to_dims[variable.name]
        assert posterior[variable.name].dims[2] == axis and tuple(posterior[axis].values) == compiled.coords[axis]
    # `level` is a node's mean where its parents are at theirs, which is near its own.
    level = posterior["level"].sel(node="response").mean().item()
    assert level == pytest.approx(TRIAL["response"].mean(), abs=0.05)
