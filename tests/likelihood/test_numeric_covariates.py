"""Fits, posteriors, the PyMC model and the numerical likelihood with covariates, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import pplci
from pplci.likelihood.numeric import NumericLikelihood
from pplci.model.estimand import TotalEffect
from pplci.problem.problem import Problem
from tests.support.covariates import (
    COVARIATES,
    GRAPH,
    NAMES,
    build_dataset,
    build_design_matrix,
    fit_ols,
    get_endpoints,
    simulate_frame,
)

BINARY = pplci.Model("x -> y", noise={"y": "binary"})


def build_binary_table(row_count=600, level_count=12):
    frame = simulate_frame(rows=row_count, targets=("",), levels=level_count)
    log_odds = 0.8 * (frame["x"] - frame["x"].mean()) - 0.15 * (frame["age"] - 50)
    return frame.assign(y=(np.random.default_rng(1).random(row_count) < special.expit(log_odds)).astype(float))


@pytest.mark.parametrize("graph", [GRAPH, None])
def test_the_fit_is_that_of_least_squares(graph):
    frame = simulate_frame()
    fitted = pplci.fit(build_dataset(frame), graph)
    fits = {node: fit_ols(frame, node, NAMES[:index]) for index, node in enumerate(NAMES)}
    assert fitted.loglik == pytest.approx(sum(fit.llf for fit in fits.values()))
    assert fitted.graph.edges["x", "m"]["weight"] == pytest.approx(fits["m"].params["x"])
    node, expected = fitted.graph.nodes["m"], fits["m"].params
    assert node["intercept"] == pytest.approx(build_design_matrix(frame).mean() @ expected.drop("x"))
    assert node["variance"] == pytest.approx(fits["m"].ssr / fit_ols(frame, "m", []).df_resid)
    assert node["covariates"]["age"] == pytest.approx(expected["age"])
    difference = node["covariates"]["batch[level 7]"] - node["covariates"]["batch[level 0]"]
    assert difference == pytest.approx(expected["batch_level 7"])


def test_rows_from_a_saved_fit_say_where_the_covariates_are(tmp_path):
    data = build_dataset(simulate_frame())
    fitted = pplci.fit(data, GRAPH)
    fitted.save(tmp_path / "fit.toml")
    for source in (fitted, pplci.Model.load(tmp_path / "fit.toml")):
        assert "at their means" in pplci.simulate(source, 50).notes[0]
    with pytest.raises(pplci.NotApplicableError, match="covariates"):
        pplci.plan(data, "x", "y", 100)


def test_the_exact_posterior_is_near_least_squares():
    frame = simulate_frame()
    frame[NAMES] += 1000 * (frame[["site"]] == "level 1").to_numpy() * (frame[["do"]].to_numpy() != NAMES)
    result, expected = (
        pplci.posterior(build_dataset(frame), "m", "y", GRAPH, sampler="exact"),
        fit_ols(frame, "y", ["x", "m"]),
    )
    assert result.draws.mean() == pytest.approx(expected.params["m"], abs=0.1 * expected.bse["m"])
    assert result.draws.std() == pytest.approx(expected.bse["m"], rel=0.05)


def test_predictions_use_each_row_s_covariates():
    frame = simulate_frame()
    result = pplci.posterior(build_dataset(frame), "x", "y", draws=100)
    assert result.probability_zero < 0.01
    assert result.predictive_check()["pvalue"].min() > 0.02
    fits = [fit_ols(frame, node, NAMES[:index]) for index, node in enumerate(NAMES)]
    # On average, each parameter costs a half.
    expected = sum(fit.llf - (len(fit.params) + 1) / 2 for fit in fits)
    assert float(result.with_log_likelihood().log_likelihood["rows"].sum("row").mean()) == pytest.approx(
        expected, abs=3
    )


def test_many_small_levels_do_not_favour_a_wrong_graph():
    rng, level_count = np.random.default_rng(0), 1000
    do = np.tile(["", "", "y", "y", "y", "y"], level_count)
    x = rng.normal(size=len(do))
    y = np.where(do == "y", 0.0, 0.7 * x + rng.normal(size=len(do)))
    frame = pd.DataFrame({"x": x, "y": y, "do": do, "subject": np.arange(level_count).repeat(6)})
    data = pplci.Dataset(frame, intervention="do", covariates=["subject"], categorical=["subject"])
    assert 0.7 in pplci.posterior(data, "x", "y", draws=100).credible_set
    for analyze in (pplci.effect, pplci.posterior):
        with pytest.raises(pplci.NotApplicableError, match="need 999"):
            analyze(data, "x", "y", pplci.Model("x -> y", mechanisms={"y": "a * x**3"}), contrast=(0, 1))


def test_the_pymc_model_has_the_likelihood_of_the_fit():
    import pymc as pm

    data = build_dataset(build_binary_table())
    fitted, compiled = pplci.fit(data, BINARY), BINARY.to_pymc(data)
    nodes, weight = fitted.graph.nodes, fitted.graph.edges["x", "y"]["weight"]
    values = {
        "weight": [weight],
        "variance": [nodes["x"]["variance"]],
        "level": [nodes["x"]["intercept"], nodes["y"]["intercept"] + weight * data.rows.values[0, 0].mean()],
    }
    for name in "xy":
        for part, axis in (("covariates", "covariate"), ("levels", "covariate_level")):
            values[f"{name}.{part}"] = [nodes[name]["covariates"][label] for label in compiled.coords[axis]]
    fixed = pm.do(compiled, {name: np.array(value) for name, value in values.items()})
    assert fixed.logp().eval(mode="FAST_COMPILE") == pytest.approx(fitted.loglik)


def test_a_risk_difference_is_averaged_over_the_covariates():
    frame = build_binary_table()
    columns = build_design_matrix(frame, ["x"])
    logit = sm.Logit(frame["y"], columns)
    best, low, high = logit.fit(disp=0), columns.assign(x=5).to_numpy(), columns.assign(x=7).to_numpy()

    def compute_deviance(effect):
        root = np.linalg.cholesky(best.cov_params())

        def compute_violation(step):
            point = best.params.to_numpy() + root @ step
            return 100 * ((special.expit(high @ point) - special.expit(low @ point)).mean() - effect)

        solved = optimize.minimize(
            lambda step: -logit.loglike(best.params.to_numpy() + root @ step),
            np.zeros(len(root)),
            constraints={"type": "eq", "fun": compute_violation},
            tol=1e-10,
        )
        return 2 * (best.llf + solved.fun)

    result = pplci.effect(build_dataset(frame), "x", "y", BINARY, contrast=(5, 7), method="lrt")
    # The threshold grows by the sampling variance of the average over rows, relative to the delta method's.
    low_risks, high_risks = special.expit(low @ best.params), special.expit(high @ best.params)
    gradient = (high_risks * (1 - high_risks) @ high - low_risks * (1 - low_risks) @ low) / len(frame)
    inflation = 1 + np.var(high_risks - low_risks) / len(frame) / (gradient @ best.cov_params() @ gradient)
    factor = inflation * len(frame) / (len(frame) - len(best.params) - 2)
    for endpoint in get_endpoints(result):
        assert compute_deviance(endpoint) == pytest.approx(factor * stats.chi2(1).isf(0.05), abs=1e-4)


def test_separated_and_singleton_levels_leave_the_set_bounded():
    frame = build_binary_table()
    frame.loc[frame["batch"] == "level 3", "y"] = 0.0
    frame.loc[0, "batch"] = "alone"
    low, high = get_endpoints(pplci.effect(build_dataset(frame), "x", "y", BINARY, contrast=(5, 7)))
    assert 0.1 < low < high < 0.4


def test_the_sandwich_is_hc3():
    frame = simulate_frame(targets=("",))
    problem = Problem.bind(build_dataset(frame), pplci.Model("x -> y", noise={"x": "laplace"}))
    fit = fit_ols(frame, "y", ["x"])
    expected = fit.HC3_se["x"] / (fit.bse["x"] * np.sqrt(fit.df_resid / fit.nobs))
    assert NumericLikelihood(problem).compute_sandwich_ratio(0, 1, TotalEffect()).ratio == pytest.approx(expected)


@pytest.mark.parametrize(("formula", "added"), [("a * x**2", True), ("b + (a - b) * x**2", False)])
def test_a_mechanism_gets_a_constant_if_it_has_none(formula, added):
    frame = simulate_frame(targets=("",), levels=12)
    frame["y"] += frame["x"] ** 2
    model, expected = (
        pplci.Model("x -> y", mechanisms={"y": formula}),
        fit_ols(frame.assign(m=frame["x"] ** 2), "y", ["m"]),
    )
    assert ("baseline" in pplci.fit(build_dataset(frame), model).graph.nodes["y"]["values"]) == added
    result = pplci.effect(build_dataset(frame), "x", "y", model, contrast=(0, 1), method="lrt")
    np.testing.assert_allclose(get_endpoints(result), expected.conf_int().loc["m"], atol=0.02 * expected.bse["m"])


def test_lrt_refuses_incidental_parameters():
    data = build_dataset(build_binary_table(level_count=40), COVARIATES)
    with pytest.raises(pplci.NotApplicableError, match="bias"):
        pplci.effect(data, "x", "y", BINARY, contrast=(5, 7), method="lrt")
