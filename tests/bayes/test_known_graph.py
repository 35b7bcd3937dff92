"""Posteriors of known graphs: the population of a contrast, units, exact draws and PyMC's conventions."""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from scipy import stats
from scipy.special import expit

import pplci
from pplci.bayes.model_draws import compute_effect_draws
from pplci.compiler.layout import Layout
from pplci.compiler.likelihood_model import compile_estimand_model
from pplci.model.estimand import MeanRatio, TotalEffect
from pplci.numerics.pytensor_interpreter import compile_graph

UNCOMPILED = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False, "random_seed": 0}


def simulate_interaction(row_count=500):
    """The modifier is skewed, and so far from 0 that x and its product with it are nearly collinear."""
    rng = np.random.default_rng(0)
    z = 100 + rng.lognormal(size=row_count)
    x = rng.normal(size=row_count) + 0.2 * (z - 100)
    return pd.DataFrame({"z": z, "x": x, "y": x * (z - 100) + rng.normal(size=row_count)})


@pytest.fixture(scope="module")
def interaction():
    return pplci.posterior(simulate_interaction(), "x", "y", "x ~ z; y ~ x * z", contrast=(0, 1), draws=250)


def test_a_normal_regression_on_any_terms_has_exact_draws(interaction):
    frame = simulate_interaction()
    fit = smf.ols("y ~ x * z", frame).fit()
    assert "exact" in interaction.computation
    weight = interaction.idata.posterior["weight"].sel(edge="x:z -> y")
    assert float(weight.mean()) == pytest.approx(fit.params["x:z"], abs=0.2 * fit.bse["x:z"])
    assert float(weight.std()) == pytest.approx(fit.bse["x:z"], rel=0.15)
    # The average over rows adds its own sampling error.
    average = fit.t_test([0, 1, 0, frame.z.mean()])
    standard_error = np.hypot(average.sd.item(), fit.params["x:z"] * frame.z.sem())
    assert interaction.draws.mean() == pytest.approx(average.effect.item(), abs=0.15 * standard_error)
    assert interaction.draws.std() == pytest.approx(standard_error, rel=0.1)


def test_arviz_has_the_groups_of_its_checks(interaction):
    idata = interaction.with_predictions()
    assert az.psense_summary(idata, var_names=["effect"])["prior"].max() < 0.05
    predicted, observed = idata.posterior_predictive["y"], idata.observed_data["y"]
    assert float((predicted.mean(("chain", "draw")) - observed).std()) == pytest.approx(1, abs=0.1)
    assert {variable.name for variable in interaction.model.free_RVs} <= set(idata.prior.data_vars)
    assert idata.prior_predictive["y"].shape == (1, 250, 500)
    assert float(idata.prior_predictive["y"].std()) > 2 * float(observed.std())
    assert isinstance(pickle.loads(pickle.dumps(interaction)).model, pm.Model)


def test_do_on_the_generative_model_reaches_every_row():
    model = pplci.Model.load("M3.1")
    data = pplci.simulate(model, 200, [pplci.Do("X1", 200), pplci.Do("X2", 200), pplci.Soft("X3", 100)])
    result = pplci.posterior(data, "X1", "X3", model, draws=50)
    generative, means = model.to_pymc(data, generative=True), []
    assert not generative.observed_RVs
    for value in (0.0, 1.0):
        intervened = pm.do(generative, {"X1": np.full(len(data), value)})
        predicted = pm.sample_posterior_predictive(result.idata, intervened, var_names=["X3"], **UNCOMPILED)
        means.append(float(predicted.posterior_predictive["X3"].mean()))
    assert means[1] - means[0] == pytest.approx(result.draws.mean(), abs=0.02)


def test_a_contrast_is_averaged_over_the_observed_confounder_in_rows_that_do_not_set_it():
    rng = np.random.default_rng(0)
    z = np.append(rng.lognormal(0, 1.2, 3000), np.full(1000, -2.0))
    x = rng.random(4000) < expit(0.5 * z - 1)
    frame = pd.DataFrame({"z": z, "x": x, "y": rng.random(4000) < expit(1.5 * x + 1.2 * z - 3)}).astype(float)
    data = pplci.Dataset(frame.assign(do=np.where(z < 0, "z", "")), intervention="do")
    model = pplci.Model("x ~ z; y ~ x + z", noise={"x": "binary", "y": "binary"})
    fit, population = smf.logit("y ~ x + z", frame).fit(disp=False), frame[:3000]
    expected = (fit.predict(population.assign(x=1.0)) - fit.predict(population.assign(x=0.0))).mean()
    assert pplci.effect(data, "x", "y", model, method="lrt").estimate == pytest.approx(expected, rel=1e-5)

    # Draws that differ a little take the path on which each evaluates a subset of the rows.
    problem, slope = (
        pplci.Question.pose(data, [("x", "y")], model).problem,
        fit.params["x"] + np.linspace(-0.1, 0.1, 4000),
    )
    layout = Layout(problem)
    labels, coefficients = layout.build_coords(range(3))["edge"], {"x -> y": slope, "z -> y": fit.params["z"]}
    level = fit.params["Intercept"] + slope * x.mean() + fit.params["z"] * z.mean()
    weights = np.column_stack([coefficients.get(label, 0.0) + 0 * slope for label in labels])
    arrays = {
        "weight": ("edge", weights),
        "level": ("node", level[:, None].repeat(3, axis=1)),
        "variance": ("scaled_node", np.ones((4000, 1))),
    }
    posterior = xr.Dataset(
        {name: (("chain", "draw", dimension), array[None]) for name, (dimension, array) in arrays.items()}
    )
    assert compute_effect_draws(problem, "x", "y", TotalEffect((0, 1)), posterior, 0).mean() == pytest.approx(
        expected, abs=5e-4
    )


@pytest.mark.parametrize("estimand", [TotalEffect((0.0, 1.0)), MeanRatio((0.0, 1.0))])
def test_the_estimand_integrates_a_categorical_mediator_and_group_effects(estimand):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 60))
    frame = pd.DataFrame({"x": x, "z": z, "m": list("abc") * 20, "y": rng.poisson(2, 60), "site": list("pqrst") * 12})
    model = pplci.Model("m ~ x; y ~ m + z + (1 | site)", noise={"m": "categorical", "y": "poisson"})
    question = pplci.Question.pose(frame, [("x", "y")], model, contrast=(0, 1))
    compiled = compile_estimand_model(question.problem, *question.pairs[0], estimand)
    values = {name: value + 0.2 * rng.random(value.shape) for name, value in compiled.initial_values.items()}
    graph, estimates = compiled.build_estimand(values, 1e-9), compiled.estimates

    def evaluate(tensor):
        return compile_graph(compiled.model.free_RVs, [tensor])(
            *(values[each.name] for each in compiled.model.free_RVs)
        )[0]

    m, y = ({name: evaluate(tensor) for name, tensor in estimates[node].items()} for node in "my")
    doses = np.array([[0.0], [1.0]])
    odds = np.exp([0, m["intercept"], m["logit[c].intercept"]] + doses * [0, m["weight[x]"], m["logit[c].weight[x]"]])
    factors = odds @ np.exp([0, y["weight[m[b]]"], y["weight[m[c]]"]]) / odds.sum(axis=1)
    row_means = factors[:, None] * np.exp(y["intercept"] + y["weight[z]"] * z + y["sd[site:intercept]"] ** 2 / 2)
    means = row_means.mean(axis=1)
    assert evaluate(graph.value) == pytest.approx(estimand.evaluate(means), rel=1e-6)
    influence = estimand.compute_gradient(means) @ (row_means - means[:, None]) / 60
    np.testing.assert_allclose(evaluate(graph.influence), influence, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "powers"),
    [
        ({"mechanisms": {"y": "a + b * x"}}, {"y.a": (0, 1), "y.b": (-1, 1)}),
        ({"mechanisms": {"y": "top * x / (half + x)"}}, {"y.top": (0, 1), "y.half": (1, 0)}),
        ({"noise": {"y": "gamma"}}, {"weight": (-1, 0), "y.alpha": (0, 0)}),
    ],
)
def test_default_priors_scale_with_the_units(options, powers):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 10, 200)
    y, units, quantiles = 5 * x / (2 + x) + 0.1 * rng.normal(size=200), np.array([0.01, 1000.0]), []
    for x_unit, y_unit in (np.ones(2), units):
        compiled = pplci.Model("x -> y", **options).to_pymc(pd.DataFrame({"x": x * x_unit, "y": y * y_unit}))
        draws = pm.draw([compiled[name] for name in powers], 3, random_seed=0, mode="FAST_COMPILE")
        quantiles.append(np.array([np.ravel(each) for each in draws]))
    factors = (units ** np.array(list(powers.values()))).prod(axis=1)
    np.testing.assert_allclose(quantiles[1], quantiles[0] * factors[:, None], rtol=1e-3)


def test_unsupported_missing_values_are_refused():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(stats.norm.rvs(size=(60, 3), random_state=rng), columns=["x", "y", "age"])
    frame.loc[:5, "age"] = np.nan
    model = pplci.Model("x -> y", mechanisms={"y": "a * exp(b * x)"})
    with pytest.raises(pplci.NotApplicableError, match="Make them nodes of the graph"):
        pplci.posterior(pplci.Dataset(frame, covariates=["age"], missing="impute"), "x", "y", model, contrast=(0, 1))
    with pytest.raises(pplci.NotApplicableError, match="needs a known graph"):
        pplci.posterior(pplci.Dataset(frame, missing="impute"), "x", "y")


def test_an_additive_factor_that_every_row_sets_cancels_from_a_difference():
    rng = np.random.default_rng(0)
    x, z, w, noise = rng.normal(size=(4, 300))
    frame = pd.DataFrame({"x": x, "z": z, "w": w, "y": x * (1 + z) + 3 * w + noise})
    data = pplci.Dataset(frame.assign(do="w"), intervention="do")
    expected = smf.ols("y ~ x * z + w", frame).fit().t_test([0, 1, 0, z.mean(), 0]).effect.item()
    result = pplci.effect(data, "x", "y", "y ~ x * z + w", contrast=(0, 1), method="lrt")
    assert result.estimate == pytest.approx(expected, rel=1e-5)
