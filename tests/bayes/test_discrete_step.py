"""The step for missing discrete values against their exact conditional distribution."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pplci
from pplci.bayes.discrete_step import RowwiseMetropolis
from pplci.compiler.layout import Layout
from pplci.compiler.pymc_model import CompiledModel, Purpose
from pplci.numerics.pytensor_interpreter import compile_graph


@pytest.mark.parametrize("family", ["binary", "poisson"])
def test_the_chain_has_the_conditional_mean_of_each_missing_value(family):
    rng = np.random.default_rng(0)
    x = rng.binomial(1 if family == "binary" else 5, 0.4, 80).astype(float)
    frame = pd.DataFrame({"x": np.where(np.arange(80) < 10, np.nan, x), "y": x + rng.normal(size=80)})
    model = pplci.Model("x -> y", noise={"x": family})
    layout = Layout(pplci.Question.pose(pplci.Dataset(frame, missing="impute"), [], model).problem)
    compiled = CompiledModel(layout, Purpose.SAMPLING)
    pymc_model, start = compiled.model, compiled.parameters.initial_values
    # At 0, every whitened parameter has its initial value.
    point = {
        pymc_model.rvs_to_values[each].name: np.zeros(start[each.name].shape, each.dtype)
        for each in pymc_model.free_RVs
    }
    step = RowwiseMetropolis(pymc_model.discrete_value_vars, compiled, model=pymc_model)
    step.setup_chain(rng, 0, 1500)
    chain = [(point := step.step(point)[0])["x.unobserved"] for _ in range(1500)]

    function = compile_graph(pymc_model.free_RVs, [pymc_model["intercept"]])
    intercepts, values = function(*(start[each.name] for each in pymc_model.free_RVs))[0], np.arange(30)[:, None]
    prior = stats.bernoulli(expit(intercepts[0])) if family == "binary" else stats.poisson(np.exp(intercepts[0]))
    likelihood = stats.norm.pdf(frame.y[:10], intercepts[1] + start["weight"] * values, np.sqrt(start["variance"]))
    weights = prior.pmf(values) * likelihood
    # About four Monte Carlo errors.
    np.testing.assert_allclose(np.mean(chain, axis=0), (values * weights).sum(axis=0) / weights.sum(axis=0), atol=0.12)
