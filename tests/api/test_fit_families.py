"""`fit` for each family against R, and the round trip of a fit through a model file."""

import numpy as np
import pytest

import pplci
from tests.support.family_systems import OUTCOMES, load_system

# R 4 on `simulate(system, 500)`, with f = y ~ x + z: the intercept, the weights of x and z, and the other parameters.
R_ESTIMATES = {
    # glm(f, binomial); glm(f, poisson); MASS::glm.nb(f); glm(cbind(y, 10 - y) ~ x + z, binomial)
    "binary": ([-0.024157, 0.456459, 0.182363], {}),
    "poisson": ([-0.171564, 0.611323, 0.345975], {}),
    "negative-binomial": ([0.039706, 0.537741, 0.306253], {"alpha": 2.931629}),
    "binomial": ([-0.115514, 0.607624, 0.289927], {}),
    # glm(f, Gamma("log")) with MASS::gamma.shape, for the hurdle on the positive rows; glm(f, inverse.gaussian("log"))
    "gamma": ([0.074501, 0.478805, 0.304600], {"alpha": 1.854250}),
    "hurdle-gamma": ([0.047219, 0.466479, 0.324971], {"psi": 0.71, "alpha": 1.802311}),
    "Wald": ([-0.007741, 0.462729, 0.331357], {"lam": 2.854786}),
    # survival::survreg(Surv(y, event) ~ x + z, dist = ...)
    "lognormal": ([0.043623, 0.468355, 0.303049], {"sigma": 0.607891}),
    "weibull": ([-0.005354, 0.508450, 0.336035], {"alpha": 1.438522}),
    "censored weibull": ([-0.044203, 0.537069, 0.320971], {"alpha": 1.463424}),
    "censored normal": ([0.074403, 0.423388, 0.313282], {"variance": 1.006808}),
    # MASS::polr(f), whose first cutpoint is minus the intercept; nnet::multinom(f)
    "ordinal": ([1.004825, 0.396815, 0.379355], {"gap[1]": 0.993750, "gap[2]": 1.453892}),
    "categorical": (
        [-0.107270, 0.498591, 0.260131],
        {"logit[c].intercept": -0.042227, "logit[c].weight[x]": -0.428296, "logit[c].weight[z]": 0.336980},
    ),
    # pscl::zeroinfl(y ~ x + z | 1, dist = ...)
    "zero-inflated-poisson": ([0.976337, 0.473544, 0.268301], {"psi": 0.692733}),
    "zero-inflated-negative-binomial": ([1.600938, 0.403381, 0.273803], {"psi": 0.704078, "alpha": 3.140394}),
}
# lme4::lmer(y ~ x + z + (1 | site), REML = FALSE), and glmer with nAGQ = 25: the same, and the intercepts' sd.
LME4_ESTIMATES = {
    "normal": [0.125184, 0.424146, 0.189956, 0.916748],
    "binary": [0.111420, 0.276419, 0.236258, 0.790537],
    "poisson": [0.034513, 0.500298, 0.347702, 0.973393],
}


def fit_outcome(model):
    fit = pplci.fit(pplci.simulate(model, 500).to_frame(), model)
    node = fit.graph.nodes["y"]
    coefficients = [node["intercept"], *(fit.graph.edges[parent, "y"]["weight"] for parent in "xz")]
    return fit, coefficients, {**node, **node.get("values", {})}


def require_round_trip(fit, directory):
    fit.save(directory / "fitted.toml")
    loaded = pplci.simulate(pplci.Model.load(directory / "fitted.toml"), 50).to_frame()
    assert loaded.equals(pplci.simulate(fit, 50).to_frame())


@pytest.mark.parametrize("family", R_ESTIMATES)
def test_the_estimates_equal_those_of_r(family, tmp_path):
    fit, coefficients, others = fit_outcome(load_system(tmp_path, OUTCOMES[family]))
    expected_coefficients, expected_others = R_ESTIMATES[family]
    np.testing.assert_allclose(coefficients, expected_coefficients, atol=2e-5)
    assert {name: others[name] for name in expected_others} == pytest.approx(expected_others, rel=1e-4, abs=2e-5)
    require_round_trip(fit, tmp_path)


def test_a_beta_regression_equals_that_of_statsmodels(tmp_path):
    from statsmodels.othermod.betareg import BetaModel

    model = load_system(tmp_path, OUTCOMES["beta"])
    expected = BetaModel.from_formula("y ~ x + z", pplci.simulate(model, 500).to_frame()).fit(method="newton", disp=0)
    _, coefficients, others = fit_outcome(model)
    np.testing.assert_allclose([*coefficients, np.log(others["nu"])], expected.params, atol=2e-5)


@pytest.mark.parametrize("family", LME4_ESTIMATES)
def test_varying_intercepts_equal_those_of_lme4(family, tmp_path):
    outcome = OUTCOMES[family] + '\nvalues = { "sd[site:intercept]" = 0.8 }'
    fit, coefficients, others = fit_outcome(load_system(tmp_path, outcome, " + (1 | site)"))
    np.testing.assert_allclose([*coefficients, others["sd[site:intercept]"]], LME4_ESTIMATES[family], atol=2e-4)
    require_round_trip(fit, tmp_path)
