"""The model check of nodes with other families, further predictors, censoring and group terms."""

import pytest

import pplci
from tests.support.family_systems import OUTCOMES, load_system

SITES = 'values = { "sd[site:intercept]" = 1 }'


@pytest.mark.parametrize(
    "outcome, terms",
    [
        *((OUTCOMES[name], "") for name in ("gamma", "ordinal", "categorical", "hurdle-gamma", "censored weibull")),
        (SITES, " + (1 | site)"),
        (f'noise = "binary"\n{SITES}', " + (1 | site)"),
    ],
)
def test_the_true_model_passes(outcome, terms, tmp_path):
    model = load_system(tmp_path, outcome, terms)
    check = pplci.check(pplci.simulate(model, 1000), model).model_check
    assert (check.failed, check.untested) == (False, ())


@pytest.mark.parametrize(
    "truth, declared",
    [
        ("lognormal", "gamma"),
        ("zero-inflated-negative-binomial", "zero-inflated-poisson"),
        ("censored weibull", pplci.Censored("lognormal", event="observed")),
    ],
)
def test_a_wrong_family_is_found(truth, declared, tmp_path):
    model = load_system(tmp_path, OUTCOMES[truth])
    check = pplci.check(pplci.simulate(model, 2000), model.replace(noise={"x": "binary", "y": declared})).model_check
    assert check.wrong_families == ("y",)


@pytest.mark.parametrize("family", ["gamma", "ordinal"])
def test_an_omitted_term_is_found(family, tmp_path):
    outcome = OUTCOMES[family].replace("{", '{ "z ** 2" = 0.4,')
    data = pplci.simulate(load_system(tmp_path, outcome, " + I(z^2)"), 2000)
    diagnosis = pplci.check(data, load_system(tmp_path, OUTCOMES[family]))
    assert diagnosis.model_check.wrong_means == ("y",)
    assert "most in z" in str(diagnosis)
