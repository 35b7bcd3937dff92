"""Likelihoods that integrate out true values, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pplci
from pplci.compiler.layout import Layout
from pplci.compiler.pymc_model import STANDARDIZED_SUFFIX, CompiledModel, Purpose
from pplci.numerics.pytensor_interpreter import compile_graph

TRUE_VALUES, MEASUREMENT_NOISE, *NOISE = np.random.default_rng(0).normal(size=(5, 200))
OUTCOME = 0.8 * TRUE_VALUES + 0.6 * NOISE[0]


def test_measurement_error_gives_the_corrected_slope():
    measured = TRUE_VALUES + 0.5 * MEASUREMENT_NOISE
    result = pplci.effect(
        pd.DataFrame({"x": measured, "y": OUTCOME}), "x", "y", "y ~ me(x, 0.5)", method="lrt", contrast=(0, 1)
    )
    covariance = np.cov(measured, OUTCOME, bias=True)
    assert result.estimate == pytest.approx(covariance[0, 1] / (covariance[0, 0] - 0.25), rel=1e-4)


def test_a_censored_parent_has_the_bivariate_tobit_likelihood():
    recorded = TRUE_VALUES.clip(-0.5)

    def compute_cost(parameters):
        mean, sd, intercept, slope, scale = parameters
        outcome_mean, outcome_sd = intercept + slope * mean, np.hypot(slope * sd, scale)
        exact = stats.norm.logpdf(recorded, mean, sd) + stats.norm.logpdf(OUTCOME, intercept + slope * recorded, scale)
        conditional = mean + slope * (sd / outcome_sd) ** 2 * (OUTCOME - outcome_mean), sd * scale / outcome_sd
        censored = stats.norm.logpdf(OUTCOME, outcome_mean, outcome_sd) + stats.norm.logcdf(-0.5, *conditional)
        return -np.where(recorded > -0.5, exact, censored).sum()

    expected = optimize.minimize(compute_cost, [0, 1, 0, 0.8, 0.6])
    model = pplci.Model("x -> y", noise={"x": pplci.Censored("normal", lower=-0.5)})
    fit = pplci.fit(pd.DataFrame({"x": recorded, "y": OUTCOME}), model)
    assert fit.loglik == pytest.approx(-expected.fun, abs=5e-3)
    assert fit.graph.edges["x", "y"]["weight"] == pytest.approx(expected.x[3], abs=1e-3)


def test_two_unknown_values_in_a_logistic_row_are_left_to_the_posterior():
    frame = pd.DataFrame({"x": TRUE_VALUES, "z": NOISE[1], "y": OUTCOME > 0})
    model = pplci.Model("y ~ me(x, 0.5) + me(z, 0.5)", noise={"y": "binary"})
    with pytest.raises(pplci.NotApplicableError, match="multiple integral"):
        pplci.effect(frame, "x", "y", model, method="lrt", contrast=(0, 1))


def test_a_factors_sampled_coordinates_are_standard_normal_at_any_parameters():
    frame = pd.DataFrame({"a": TRUE_VALUES + NOISE[1], "b": TRUE_VALUES + NOISE[2], "x": OUTCOME, "y": NOISE[0]})
    problem = pplci.Question.pose(frame, [("x", "y")], pplci.Model("u =~ a + b; x ~ u; y ~ x + u")).problem
    model, rng = CompiledModel(Layout(problem), Purpose.NUTS).model, np.random.default_rng(0)
    evaluate, name = compile_graph(model.value_vars, [model.logp()]), f"u{STANDARDIZED_SUFFIX}"
    shapes = model.eval_rv_shapes()
    point = {each.name: rng.normal(size=shapes[each.name]) for each in model.value_vars}
    change = evaluate(*point.values())[0] - evaluate(*(point | {name: 0 * point[name]}).values())[0]
    assert change == pytest.approx(-point[name] @ point[name] / 2)
