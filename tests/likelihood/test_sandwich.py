"""The ratio of the sandwich standard error to the model's, against statsmodels and against leaving rows out."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import special

import pplci
from pplci.likelihood.numeric import NumericLikelihood


def compute_ratio(columns, graph, contrast=None, **settings):
    """Return the ratio for the effect of x on y."""
    data = pplci.Dataset(pd.DataFrame(columns), **({"intervention": "do"} if "do" in columns else {}))
    question = pplci.Question.pose(data, [("x", "y")], pplci.Model(graph, **settings), contrast=contrast)
    return NumericLikelihood(question.problem).compute_sandwich_ratio(*question.pairs[0], question.estimand).ratio


@pytest.mark.parametrize(("noise", "family"), [("count", sm.families.Poisson()), ("binary", sm.families.Binomial())])
def test_a_generalized_linear_model_against_statsmodels(noise, family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    counts = rng.poisson(np.exp(0.5 * x) * rng.gamma(0.5, 2, 100))
    y = counts if noise == "count" else (counts > 0).astype(int)
    design = sm.add_constant(x)
    fit = sm.GLM(y, design, family).fit(tol=1e-13)
    # statsmodels' HC3 for these models is HC0, so the leverages are applied here.
    scores = fit.model.score_obs(fit.params) / (1 - fit.get_hat_matrix_diag())[:, None]
    contrast_design = np.array([[1.0, 0.0], [1.0, 2.0]])
    gradient = (family.link.inverse_deriv(contrast_design @ fit.params) * [-1, 1]) @ contrast_design
    direction = fit.cov_params() @ gradient
    expected = np.linalg.norm(scores @ direction) / np.sqrt(gradient @ direction)
    assert compute_ratio({"x": x, "y": y}, "x -> y", (0, 2), noise={"y": noise}) == pytest.approx(expected, rel=1e-5)


def test_least_squares_gives_hc3():
    rng = np.random.default_rng(0)
    z, x = rng.normal(size=(2, 60))
    y = x + z + x**2 * rng.normal(size=60)
    fit = sm.OLS(y, sm.add_constant(np.column_stack([x, z]))).fit()
    maximum_likelihood_error = fit.bse[1] * np.sqrt(fit.df_resid / fit.nobs)
    result = compute_ratio({"x": x, "y": y, "z": z}, "z -> x -> y; z -> y", noise=pm.Normal)
    assert result == pytest.approx(fit.HC3_se[1] / maximum_likelihood_error, rel=1e-5)


def test_terms_on_different_rows_against_leaving_each_row_out():
    rng = np.random.default_rng(0)
    x, shock = rng.normal(size=(2, 90))
    do = np.where(np.arange(90) % 3, "", "m")
    m = np.where(do == "", x + x * shock, rng.normal(size=90))
    y = m + x * shock + 0.3 * rng.normal(size=90)
    first, second = sm.OLS(m[do == ""], sm.add_constant(x[do == ""])).fit(), sm.OLS(y, sm.add_constant(m)).fit()
    changes = first.params[1] * second.get_influence().dfbeta[:, 1]
    changes[do == ""] += second.params[1] * first.get_influence().dfbeta[:, 1]
    variance = sum(
        (other.params[1] * fit.bse[1]) ** 2 * fit.df_resid / fit.nobs
        for fit, other in ((first, second), (second, first))
    )
    result = compute_ratio({"x": x, "m": m, "y": y, "do": do}, "x -> m -> y", noise=pm.Normal)
    assert result == pytest.approx(np.linalg.norm(changes) / np.sqrt(variance), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "draw"),
    [
        ({"noise": "laplace"}, lambda rng, size: rng.laplace(size=size)),
        ({"noise": "student-t"}, lambda rng, size: rng.standard_t(4, size)),
        ({"noise": "logistic", "variances": "equal"}, lambda rng, size: rng.logistic(size=size)),
        ({"mechanisms": {"y": "a + b * m + c * m^2"}}, lambda rng, size: rng.normal(size=size)),
    ],
)
def test_the_ratio_is_near_one_under_the_true_model(settings, draw):
    x, first, second = draw(np.random.default_rng(0), (3, 4000))
    columns = {"x": x, "m": x + first, "y": x + first + second}
    assert compute_ratio(columns, "x -> m -> y", (0, 1), **settings) == pytest.approx(1, abs=0.1)


def test_the_ratio_is_not_finite_when_it_cannot_be_computed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    counts = rng.poisson(3, 40)
    ratios = {
        "separated": compute_ratio({"x": x, "y": x > 0}, "x -> y", (0, 1), noise={"y": "binary"}),
        "no events in one arm": compute_ratio(
            {"x": x > 0, "y": counts * (x > 0)}, "x -> y", (0, 1), noise={"y": "count"}
        ),
        "one treated row": compute_ratio(
            {"x": np.arange(40) == 0, "y": counts + 1}, "x -> y", (0, 1), noise={"y": "count"}
        ),
        "constant intervention": compute_ratio(
            {"x": np.ones(40), "y": counts, "do": "x"}, "x -> y", (0, 1), noise={"y": "count"}
        ),
        "no path": compute_ratio({"x": x, "y": special.expit(x)}, "y -> x", noise="laplace"),
        "unknown graph": compute_ratio({"x": x, "y": counts}, None, noise="laplace"),
        "too few rows": compute_ratio({"x": x[:5], "y": counts[:5]}, "x -> y", noise="student-t"),
    }
    assert {case: value for case, value in ratios.items() if np.isfinite(value)} == {}
