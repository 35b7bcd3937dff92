"""Each closed form against the log density of `Model.to_pymc`, and hand-written gradients against differences."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize

import pplci
from pplci.data.covariate_regression import CovariateOffsets
from pplci.estimators.profile.dual import DualObjective
from pplci.likelihood.gaussian.chains import fit_chains
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.likelihood.gaussian.likelihood import MechanismFits
from pplci.likelihood.latent import LatentLikelihood
from pplci.likelihood.numeric import NumericLikelihood
from pplci.likelihood.profile import LinearEffect
from pplci.problem.problem import Problem
from tests.support.systems import (
    TRIANGLE,
    build_dataset,
    build_digraph,
    simulate_observations,
    simulate_random_frame,
    simulate_triangle,
)

GRAPH = build_digraph(TRIANGLE)
EDGES = TRIANGLE > 0
# Arbitrary parameters, far from the maximum.
WEIGHTS = np.array([[0, 0.9, -0.3], [0, 0, 0.2], [0, 0, 0]])
INTERCEPTS = np.array([0.4, -0.2, 0.1])
VARIANCES = np.array([0.7, 1.6, 1.1])


def evaluate_pymc_model(model, data, weights, intercepts, variances, **other_values):
    """Return the log-likelihood of the compiled model, whose `level`s are the intercepts at the parents' means."""
    compiled = model.to_pymc(data)
    values = {"weight": weights[EDGES], "variance": variances, **other_values}
    if model.intercept:
        values["level"] = intercepts + data.rows.values[0].mean(axis=1) @ weights
    fixed = pm.do(compiled, values)
    assert not fixed.free_RVs
    return fixed.logp().eval(mode="FAST_COMPILE")


@pytest.mark.parametrize("settings", [{}, {"variances": "equal"}, {"intercept": False}])
def test_the_gaussian_closed_form_equals_the_pymc_model(settings):
    data, model = build_dataset(simulate_triangle(count=20)), pplci.Model(GRAPH, **settings)
    costs = get_gaussian_costs(Problem.bind(data, model))
    likelihood, shift = costs.likelihood, costs.likelihood.summary.shift[0]
    variances = np.array([1.3]) if model.variances == "equal" else VARIANCES
    residual_weights = np.eye(3) - WEIGHTS.T
    residual = np.column_stack((residual_weights @ shift - INTERCEPTS * model.intercept, residual_weights))
    deviance = likelihood.compute_deviance(
        MechanismFits(None, None, residual[None]), np.broadcast_to(variances, (1, 3))
    )
    assert -deviance[0] / 2 == pytest.approx(
        evaluate_pymc_model(model, data, WEIGHTS, INTERCEPTS, variances), rel=1e-12
    )

    # The cost that the search over orders minimizes is that same deviance at its minimum.
    fits = likelihood.fit_graph(EDGES)
    min_deviance = likelihood.compute_deviance(fits, likelihood.estimate_variances(fits))
    np.testing.assert_allclose(costs.deviance_scale.to_deviance(costs.find_min_cost()), min_deviance, rtol=1e-12)


def simulate_with_soft_interventions(covariates):
    """Two variables have a second mechanism, and `batch` has enough levels to be absorbed."""
    frame = pplci.simulate(GRAPH, 50, [pplci.Soft("X2", 40), pplci.Soft("X3", 40), pplci.Do("X2", 30)]).to_frame()
    rng = np.random.default_rng(0)
    columns = {"age": frame["X1"] + rng.normal(size=160), "batch": [f"batch {index % 12}" for index in range(160)]}
    frame = frame.assign(**{name: columns[name] for name in covariates})
    return build_dataset(
        frame, targets={"soft 1": "X2", "soft 2": "X3", "X2": "X2"}, soft="soft*", covariates=covariates
    )


@pytest.mark.parametrize("sufficient", [False, True])
@pytest.mark.parametrize("covariates", [[], ["age"], ["age", "batch"]])
def test_the_closed_form_equals_the_pymc_model_with_soft_interventions_and_covariates(covariates, sufficient):
    data, model, rng = simulate_with_soft_interventions(covariates), pplci.Model(GRAPH), np.random.default_rng(1)
    problem = Problem.bind(data, model)
    likelihood, (nodes, regimes) = get_gaussian_costs(problem).likelihood, problem.mechanisms
    assert nodes.tolist() == [0, 1, 2, 1, 2]
    parent_mask, (observed,) = EDGES.T[nodes], data.rows.values
    weights, intercepts, variances = parent_mask * rng.normal(size=(5, 3)), rng.normal(size=5), rng.uniform(1, 2, 5)
    residual_weights = np.eye(3)[nodes] - weights
    residual = np.column_stack((residual_weights @ likelihood.summary.shift[0] - intercepts, residual_weights))
    (deviance,) = likelihood.compute_deviance(MechanismFits(None, None, residual[None]), variances[None])

    values = {"weight": weights[parent_mask], "variance": variances}
    if covariates and not sufficient:
        # The closed form is that of the error contrasts. The observations have the same residual sum of squares at
        # the least-squares coefficients of the covariates, and one more density for each coefficient.
        design = np.vstack((np.ones(len(data)), data.covariates.to_columns())).T
        for mechanism, label in enumerate(problem.mechanisms.format_labels(data.variables, data.regimes)):
            row_mask, residuals = regimes[mechanism, data.rows.codes], residual_weights[mechanism] @ observed
            coefficients, _, rank, _ = np.linalg.lstsq(design[row_mask], residuals[row_mask])
            offsets = CovariateOffsets.from_coefficients(data.covariates, coefficients[1:])
            values |= {f"{label}.covariates": offsets.dense, f"{label}.levels": offsets.levels}
            intercepts[mechanism] = coefficients[0]
            deviance += rank * np.log(2 * np.pi * variances[mechanism])
    values["level"] = intercepts + weights @ observed.mean(axis=1)
    compiled = model.to_pymc(data, sufficient=sufficient)
    fixed = pm.do(compiled, {variable.name: values[variable.name] for variable in compiled.free_RVs})
    assert fixed.logp().eval(mode="FAST_COMPILE") == pytest.approx(-deviance / 2, rel=1e-10)


def test_the_latent_objective_equals_the_pymc_model():
    data, model = build_dataset(simulate_triangle(count=20)), pplci.Model("X1 -> X2 -> X3; X1 -> X3; X2 <-> X3")
    problem = Problem.bind(data, model)
    likelihood = LatentLikelihood(problem)
    objective, (mean, scale) = likelihood.build_objective(np.ones(3, bool)), likelihood.standardization
    coefficients = np.column_stack((INTERCEPTS + mean @ WEIGHTS - mean, WEIGHTS.T * scale)) / scale[:, None]
    error_parameters = np.append(0.6 * scale[1] / scale[2], np.log(VARIANCES / scale**2))
    point = np.concatenate((coefficients[objective.regressor_mask], error_parameters))
    log_jacobian = problem.mechanisms.regimes @ data.counts @ np.log(scale)
    expected = evaluate_pymc_model(model, data, WEIGHTS, INTERCEPTS, VARIANCES, coupling=np.array([0.6]))
    assert objective.evaluate(point) - log_jacobian == pytest.approx(expected, rel=1e-12)
    differences = optimize.approx_fprime(point, objective.evaluate)
    np.testing.assert_allclose(objective.differentiate(point).gradient, differences, atol=1e-3)


def test_the_numerical_likelihood_equals_the_pymc_model():
    data, model = build_dataset(simulate_triangle(count=20)), pplci.Model(GRAPH, noise="logistic")
    rng, weights, intercepts, variances, value = np.random.default_rng(0), np.zeros((3, 3)), [], [], 0.0
    for node, term in enumerate(NumericLikelihood(Problem.bind(data, model)).get_terms(EDGES)):
        point = rng.normal(size=term.parameter_count) / 2
        intercept, *weights[:node, node], scale = term.compute_natural_parameters(point)[0]
        intercepts.append(intercept)
        variances.append(scale**2)
        value += term.evaluate(point)
    expected = evaluate_pymc_model(model, data, weights, np.array(intercepts), np.array(variances))
    assert value == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("variance_groups", [np.eye(3), np.ones((1, 3)), np.array([[1, 0, 1], [0, 1, 0]])])
def test_the_dual_objective_equals_the_dense_dual_likelihood(variance_groups):
    """The dual likelihood exchanges the sample and model covariances, so it is no density of the PyMC model."""
    data = build_dataset(simulate_observations(np.random.default_rng(0), TRIANGLE, {(): 50}))
    objective = DualObjective(
        get_gaussian_costs(Problem.bind(data, pplci.Model(GRAPH))).likelihood, EDGES, variance_groups > 0
    )
    precision = np.linalg.inv(49 * np.cov(data.rows.values[0]))

    def compute_dense_value(point):
        weights = np.zeros((3, 3))
        weights[EDGES] = point
        total_effects = np.linalg.inv(np.eye(3) - weights)

        def compute_divergence(log_variances):
            covariance = total_effects.T * np.exp(log_variances @ variance_groups) @ total_effects
            return np.trace(covariance @ precision) - np.linalg.slogdet(covariance)[1]

        return -25 * optimize.minimize(compute_divergence, np.full(len(variance_groups), 4.0), tol=1e-10).fun

    first, second = WEIGHTS[EDGES], TRIANGLE[EDGES]
    expected = compute_dense_value(first) - compute_dense_value(second)
    assert objective.evaluate(first) - objective.evaluate(second) == pytest.approx(expected, abs=1e-7)
    differences = optimize.approx_fprime(first, objective.evaluate)
    np.testing.assert_allclose(objective.differentiate(first).gradient, differences, atol=1e-4)


@pytest.mark.parametrize("variances", ["unequal", "equal"])
def test_the_gradient_along_a_chain_equals_finite_differences(variances):
    problem = Problem.bind(build_dataset(simulate_random_frame(0, 4, {(): 12})), pplci.Model(variances=variances))
    likelihood, predecessors = get_gaussian_costs(problem).likelihood, np.zeros((1, 4), bool)
    chains = fit_chains(likelihood, np.zeros(1, int), predecessors, 0, np.array([[1, 2, 3]]))
    z = np.array([1.5, -2.0, 0.7])
    differences = optimize.approx_fprime(z, lambda point: chains.differentiate(point[:, None])[0][0])
    np.testing.assert_allclose(chains.differentiate(z[:, None])[1][:, 0], differences, atol=1e-6)


def test_a_linear_effect_sums_the_products_along_paths():
    effect = LinearEffect(7, 2, np.array([7, 7, 4]), np.array([4, 2, 2]), np.array([0, 1, 3]))
    value, gradient = effect(np.array([2.0, 3.0, 9.0, 5.0]))
    assert (value, gradient.tolist()) == (13, [5, 1, 0, 2])
