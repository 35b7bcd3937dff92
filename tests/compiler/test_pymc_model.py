"""The compiled PyMC model, whose likelihood every specialization must equal."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pplci
from pplci.bayes.model_draws import compute_row_log_likelihood
from tests.support.systems import TRIANGLE, build_dataset, build_digraph, simulate_triangle

GRAPH, FRAME = build_digraph(TRIANGLE), simulate_triangle(count=20)


FAST_COMPILE = {"mode": "FAST_COMPILE"}


def evaluate_at(compiled, expression, values):
    """Evaluate with the free variables at `values`."""
    point = {}
    for variable in compiled.free_RVs:
        transform, value = compiled.rvs_to_transforms[variable], np.asarray(values[variable.name], float)
        point[compiled.rvs_to_values[variable].name] = (
            transform.forward(value, *variable.owner.inputs).eval(**FAST_COMPILE) if transform else value
        )
    return compiled.compile_fn(expression, inputs=compiled.value_vars, on_unused_input="ignore", **FAST_COMPILE)(point)


def get_fitted_values(compiled, fitted, data):
    graph, means = fitted.graph, data.to_frame().mean(numeric_only=True) * fitted.model.intercept
    nodes = [graph.nodes[name] for name in data.variables]
    return {
        "weight": [graph.edges[edge.split(" -> ")]["weight"] for edge in compiled.coords["edge"]],
        "level": [
            graph.nodes[k]["intercept"] + sum(e["weight"] * means[a] for a, e in graph.pred[k].items()) for k in graph
        ],
        "variance": [n["values"]["scale"] ** 2 if "values" in n else n["variance"] for n in nodes][
            : len(compiled.coords["scaled_node"])
        ],
    } | {f"{name}.nu": graph.nodes[name].get("values", {}).get("nu") for name in graph}


@pytest.mark.parametrize("sufficient", [False, True])
@pytest.mark.parametrize("settings", [{}, {"variances": "equal"}, {"intercept": False}, {"noise": {"X2": "laplace"}}])
def test_the_log_likelihood_equals_that_of_the_fit(settings, sufficient):
    data, model = build_dataset(FRAME), pplci.Model(GRAPH, **settings)
    compiled, fitted = model.to_pymc(data, sufficient=sufficient), pplci.fit(data, model)
    assert evaluate_at(compiled, compiled.datalogp, get_fitted_values(compiled, fitted, data)) == pytest.approx(
        fitted.loglik, abs=1e-6
    )


def test_the_objective_the_pymc_model_and_the_pointwise_likelihood_agree():
    data, model = build_dataset(FRAME), pplci.Model(GRAPH, noise={"X2": "laplace", "X3": "student-t"})
    compiled, fitted = model.to_pymc(data), pplci.fit(data, model)
    # PyMC's transform cannot reach a bound, and the fitted nu may lie on one.
    values = get_fitted_values(compiled, fitted, data)
    values["X3.nu"] = min(values["X3.nu"], 1000 - 1e-6)
    assert evaluate_at(compiled, compiled.datalogp, values) == pytest.approx(fitted.loglik, abs=1e-6)
    names = [variable.name for variable in compiled.free_RVs]
    posterior = xr.Dataset({name: (compiled.named_vars_to_dims.get(name, ()), values[name]) for name in names})
    problem = pplci.Question.pose(data, [], model).problem
    pointwise = compute_row_log_likelihood(problem, posterior.expand_dims(chain=1, draw=1))
    assert pointwise.sum() == pytest.approx(fitted.loglik, abs=1e-6)


def test_each_node_is_observed_where_it_has_no_intervention():
    compiled = pplci.Model().to_pymc(build_dataset(FRAME[:-5]), order=["X1", "X2", "X3"])
    assert isinstance(compiled, pm.Model)
    for variable in compiled.observed_RVs:
        expected_rows = FRAME[:-5].query("do != @variable.name")
        np.testing.assert_array_equal(
            compiled.rvs_to_values[variable].eval(**FAST_COMPILE), expected_rows[variable.name]
        )
        assert list(compiled.coords[f"{variable.name} row"]) == list(expected_rows.index)
    assert "X1 -> X2" in pm.model_to_graphviz(compiled).source
    with pytest.raises(pplci.ModelError, match="causal order"):
        pplci.Model().to_pymc(build_dataset(FRAME))


def test_do_propagates_to_descendants():
    compiled = pplci.Model(GRAPH).to_pymc(build_dataset(FRAME.query("do == ''")))
    fixed = {
        "weight": [0.5, 0.25, 0.5],
        "intercept": np.zeros(3),
        "variance": np.full(3, 1e-12),
        "X1": np.full(40, 2.0),
    }
    intervened = pm.do(compiled, {name: np.array(value) for name, value in fixed.items()})
    outcome, effects = pm.draw([intervened["X3"], intervened["total_effect"]], **FAST_COMPILE)
    np.testing.assert_allclose(outcome, 1.0, atol=1e-4)
    assert effects[0, 2] == pytest.approx(0.5)


def test_pymc_samples_it_whatever_the_names():
    renamed = {"X1": "p44/42", "X2": "chain", "X3": "blood pressure"}
    data = build_dataset(FRAME.rename(columns=renamed).replace(renamed))
    model = pplci.Model([(renamed[a], renamed[b]) for a, b in GRAPH.edges])
    with model.to_pymc(data):
        options = {"compile_kwargs": {"mode": "NUMBA"}, "progressbar": False, "random_seed": 0}
        idata = pm.sample(500, tune=300, chains=1, nuts_sampler="pymc", compute_convergence_checks=False, **options)
        predicted = pm.sample_posterior_predictive(
            idata, var_names=["blood pressure"], **options | {"compile_kwargs": dict(FAST_COMPILE)}
        )
    effect = idata.posterior["total_effect"].sel(cause="p44/42", outcome="blood pressure")
    exact = pplci.posterior(data, "p44/42", "blood pressure", model, sampler="exact").draws
    assert float(effect.mean()) == pytest.approx(exact.mean(), abs=0.25 * exact.std())
    assert predicted.posterior_predictive["blood pressure"].shape == (1, 500, 80)
