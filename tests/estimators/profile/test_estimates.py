"""Point estimates of the likelihood methods, against least squares and the curvature of their own profiles."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pplci
from pplci.estimators.profile.dual import invert_dual_test
from pplci.estimators.profile.inference import invert_lrt
from pplci.methods.method import compute_profile, invert_test
from pplci.problem.question import Question
from tests.support import systems

FULL_GRAPH = "X1 -> X2 -> X3; X1 -> X3"
TIERS = [["X1"], ["X2"], ["X3"]]


def build_question(row_count, pair=("X1", "X3"), **model_options):
    frame = systems.simulate_observations(np.random.default_rng(0), systems.TRIANGLE, {(): row_count}, sd=3.0)
    return frame, Question.pose(systems.build_dataset(frame), [pair], pplci.Model(**model_options))


def get_estimates(question, inversion):
    return invert_test(question, inversion).details[tuple(question.pairs[0])].estimates


@pytest.mark.parametrize(
    ("invert", "model_options"),
    [
        (invert_lrt, {"graph": FULL_GRAPH}),
        (invert_lrt, {"graph": FULL_GRAPH, "variances": "equal"}),
        (invert_lrt, {"tiers": [["X1"], ["X2", "X3"]]}),
        (invert_lrt, {"graph": FULL_GRAPH, "noise": "student-t"}),
        (invert_lrt, {"graph": "X1 -> X2 -> X3; X1 <-> X3"}),
        (invert_dual_test, {"tiers": TIERS}),
        (invert_dual_test, {"tiers": TIERS, "variances": "equal"}),
        (invert_dual_test, {"tiers": TIERS, "variances": "partial"}),
        (invert_dual_test, {"graph": "X1 -> X2 -> X3"}),
    ],
)
def test_the_statistic_is_quadratic_around_the_estimate(invert, model_options):
    _, question = build_question(1000, **model_options)
    inversion = invert(question)
    estimate, step = get_estimates(question, inversion)[0], 0.1
    values = estimate.value + estimate.standard_error * np.array([-step, 0, step])
    below, minimum, above = compute_profile(question, inversion, values)
    # The latent statistic is rescaled by a small-sample correction of 0.5%.
    np.testing.assert_allclose([below - minimum, above - minimum], step**2, rtol=0.01)


def test_an_open_order_gives_the_extreme_least_squares_slopes():
    frame, question = build_question(300, pair=("X2", "X3"), tiers=[["X1", "X2"], ["X3"]])
    fits = [smf.ols(formula, frame).fit() for formula in ("X3 ~ X2", "X3 ~ X2 + X1")]
    estimates = get_estimates(question, invert_lrt(question))
    np.testing.assert_allclose([each.value for each in estimates], sorted(fit.params["X2"] for fit in fits))
    max_error = max(fit.bse["X2"] * np.sqrt(fit.df_resid / fit.nobs) for fit in fits)
    np.testing.assert_allclose([each.standard_error for each in estimates], max_error)


def test_a_binary_outcome_gives_the_risk_in_each_arm():
    frame = pd.DataFrame({"x": np.repeat([0, 1], 100), "y": np.repeat([0, 1, 0, 1], [80, 20, 55, 45])})
    model = pplci.Model("x -> y", noise={"y": "bernoulli"})
    result = pplci.effect(frame, "x", "y", model, method="lrt", contrast=(0, 1))
    np.testing.assert_allclose(result.means, [0.2, 0.45], rtol=1e-6)
    np.testing.assert_allclose(result.estimate, 0.25, rtol=1e-6)
    np.testing.assert_allclose(result.standard_error, np.sqrt((0.2 * 0.8 + 0.45 * 0.55) / 100), rtol=0.02)
