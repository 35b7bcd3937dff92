"""The default with censored variables, and with terms of a subgroup's column."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.duration.survfunc import SurvfuncRight

import pplci
from pplci.problem.restricted_mean import compute_pseudo_values

RNG = np.random.default_rng(0)
Z, NOISE = RNG.normal(size=(2, 3000))
X = 1.0 * (RNG.random(3000) < 1 / (1 + np.exp(-Z)))
TIMES = np.exp(0.4 * np.array([[0], [1]]) - 0.6 * Z + 0.8 * NOISE)
TIME, FOLLOW_UP = np.where(X, TIMES[1], TIMES[0]), RNG.exponential(4 * np.exp(0.5 * Z - 0.5 * X))
FRAME = pd.DataFrame({"z": Z, "x": X, "t": np.minimum(TIME, FOLLOW_UP), "died": TIME < FOLLOW_UP})
WRONG_FAMILY = pplci.Model("x ~ z; Surv(t, died) ~ x + z", noise={"x": "binary", "t": "weibull"})


def test_without_features_the_mean_is_the_area_under_the_kaplan_meier_curve():
    times, has_event = FRAME["t"].round(1).to_numpy(), FRAME["died"].to_numpy()
    curve = SurvfuncRight(times, has_event)
    area = np.diff([0, *curve.surv_times.clip(max=3), 3]) @ [1, *curve.surv_prob]
    values = compute_pseudo_values(times.clip(max=3), ~has_event & (times < 3), np.empty((3000, 0)))
    assert values.mean() == pytest.approx(area, rel=1e-9)


def test_a_restricted_mean_allows_for_censoring_that_depends_on_the_parents():
    truth = np.diff(TIMES.clip(max=3).mean(axis=1)).item()
    assert truth in pplci.effect(FRAME, "x", "min(t, 3)", WRONG_FAMILY)
    assert truth not in pplci.effect(FRAME.assign(t=FRAME["t"].clip(upper=3)), "x", "t", "x ~ z; t ~ x + z")


def test_a_limit_that_no_row_reaches_is_refused():
    with pytest.raises(pplci.DataError, match="0 rows where 'x' is"):
        pplci.effect(FRAME, "x", "min(t, 500)", WRONG_FAMILY)


def test_a_left_censored_variable_is_exact_above_its_bound():
    frame = FRAME.assign(t=TIME.clip(0.5))[:400]
    model = pplci.Model("x ~ z; t ~ x + z", noise={"x": "binary", "t": pplci.Censored("lognormal", lower=0.5)})
    expected = pplci.effect(frame.assign(t=frame["t"].clip(1)), "x", "t", "x ~ z; t ~ x + z")
    assert pplci.effect(frame, "x", "max(t, 1)", model).estimate == pytest.approx(expected.estimate)


def test_the_default_needs_no_censored_mediator_but_needs_a_censored_confounder():
    frame = pd.DataFrame({"z": Z, "x": X, "m": (X + NOISE).clip(0), "y": X + NOISE + Z})[:400]
    censored = pplci.Censored("normal", lower=0)
    model = pplci.Model("x ~ z; m ~ x; y ~ m + z", noise={"x": "binary", "m": censored})
    assert pplci.effect(frame, "x", "y", model).hull == pytest.approx((0.8, 1.2), abs=0.15)
    model = pplci.Model("x ~ z; y ~ x + z", noise={"x": "binary", "z": censored})
    assert pplci.effect(frame.assign(z=frame["z"].clip(0)), "x", "y", model).hull == (-np.inf, np.inf)


def test_subgroups_of_a_column_that_a_formula_names():
    frame = pd.DataFrame({"z": Z, "x": X, "g": np.resize(list("abc"), 3000), "y": X + NOISE + Z})[:300]
    for level, result in pplci.effect(frame, "x", "y", "y ~ x * g + z", method="lrt", by="g").items():
        assert result.estimate == pytest.approx(smf.ols("y ~ x + z", frame[frame["g"] == level]).fit().params["x"])


def test_the_uncensored_mean_is_not_identified_without_a_family():
    result = pplci.effect(FRAME[:300], "x", "t", WRONG_FAMILY)
    assert result.hull == (-np.inf, np.inf)
    assert "min(t, LIMIT)" in " ".join(result.notes)
