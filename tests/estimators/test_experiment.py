"""The cause's own experiment, against statsmodels and ivmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import pplci
from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.estimate import CLASSICAL
from pplci.estimators.experiment import ExperimentFit
from pplci.structure.experiments import find_experiments
from tests.support import scenarios
from tests.support.sandwich import compute_sandwich_df, compute_wider_interval
from tests.support.systems import assert_equal_results, assert_same_set, build_dataset


def test_two_arm_trial_is_a_regression_on_the_treatment_with_mean_differences():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.repeat([0, 5], 60), "do": "x"}).assign(y=lambda f: 0.12 * f.x + rng.normal(size=120))
    result = pplci.effect(build_dataset(frame), "x", "y")
    assert (result.method, result.route) == ("auto", "experiment")
    assert_same_set(result, compute_wider_interval("y ~ x", frame), False)
    assert result.shifts.cause == pytest.approx((5, 5, 5))
    assert result.shifts.outcome[1:] == pytest.approx(5 * np.array(result.hull))
    assert result.to_dict()["shifts"]["outcome"]["estimate"] == pytest.approx(np.diff(frame.groupby("x").y.mean())[0])


def test_varying_intervention_values_exclude_the_observational_regime():
    frame = scenarios.build_latent_confounder(1000, 1).simulate_dataset(1, 0).to_frame()
    assert_same_set(
        pplci.effect(build_dataset(frame), "x", "y"), compute_wider_interval("y ~ x", frame.query("do == 'x'")), False
    )


def compute_anderson_rubin_pvalue(frame, effect):
    """The larger of the classical and the sandwich test's."""
    fit = smf.ols(
        "rest ~ treated", frame.assign(rest=frame.y - effect * frame.x, treated=(frame["do"] != "") * 1.0)
    ).fit()
    sandwich = 2 * stats.t.sf(
        abs(fit.params["treated"] / fit.HC2_se["treated"]), compute_sandwich_df(fit.model.exog, 1)
    )
    return max(fit.pvalues["treated"], sandwich)


@pytest.mark.parametrize(("trial", "seed", "pieces"), [("constant", 0, 1), ("soft", 0, 1), ("weak soft", 5, 2)])
def test_anderson_rubin_pvalue_equals_alpha_at_each_endpoint(trial, seed, pieces):
    data = scenarios.build_latent_confounder(400, 1, trial).simulate_dataset(1, seed)
    if pieces == 2:
        # The condition moves the outcome but hardly the cause, which rules out small effects alone.
        frame = data.to_frame()
        frame.loc[frame["do"] != "", "y"] += 1
        data = build_dataset(frame, targets={"arm 1": "x"}, soft=True)
    result, frame = pplci.effect(data, "x", "y"), data.to_frame()
    assert len(result.intervals) == pieces
    for endpoint in result.finite_endpoints:
        assert compute_anderson_rubin_pvalue(frame, endpoint) == pytest.approx(0.05)
    for effect in np.linspace(-30, 30, 21):
        assert (effect in result) == (compute_anderson_rubin_pvalue(frame, effect) >= 0.05)


def test_classical_set_matches_ivmodels():
    """ivmodels 0.10: `inverse_anderson_rubin_test(Z, X, y, alpha=0.05, critical_values="f")`; Z marks the treated."""
    question = scenarios.build_latent_confounder(400, 1, "soft").simulate_question(1)
    both = ExperimentFit(question.problem, next(find_experiments(question)), 0.05).candidates
    fit = both.fit
    classical = fit._replace(**{name: getattr(fit, name)[[CLASSICAL]] for name in ("variance", "covariance", "df")})
    low, high = AndersonRubin(classical, 0.05).compute_pieces()
    assert (low[0, 0, 0], high[0, 0, 0]) == pytest.approx((0.38411933607, 0.80232913727), abs=1e-9)


def test_irrelevant_instrument_gives_the_whole_line_and_bounded_mean_differences():
    scenario = scenarios.build_latent_confounder(300, 1)._replace(
        arms=[scenarios.Arm(300), scenarios.Arm(60, soft={"x": 0.0})]
    )
    result = pplci.effect(scenario.simulate_dataset(1, 1), "x", "y")
    assert result.text == "(-∞, ∞)"
    assert result.shifts.outcome.low < 0 < result.shifts.outcome.high < 1


def test_further_targets_form_a_stratum_only_where_they_cannot_mediate():
    scenario = scenarios.build_linear_scenario(400, targets=["x"])
    both = scenarios.Arm(400, {"x": scenarios.sample_normal, "z": scenarios.sample_normal})
    frame = scenario._replace(arms=[*scenario.arms, both]).simulate_dataset(1, 0).to_frame()
    alone, trials = frame.query("do == 'x'"), frame.query("do != ''")
    assert_same_set(
        pplci.effect(build_dataset(frame, soft=False), "x", "y"), compute_wider_interval("y ~ x", alone), False
    )
    no_path = pplci.Model(forbidden=[("z", "y"), ("z", "w"), ("z", "x")])
    stratified = compute_wider_interval("y ~ x + two + two:z", trials.assign(two=(trials["do"] != "x") * 1.0))
    assert_same_set(pplci.effect(build_dataset(frame, soft=False), "x", "y", no_path), stratified, False)


def test_declared_reverse_order_is_binding():
    data = scenarios.build_latent_confounder(300, 1).simulate_dataset(1, 0)
    assert pplci.effect(data, "x", "y", pplci.Model(tiers=[["y"], ["x"]])).text == "{0}"


def test_named_method_requires_an_experiment():
    data = scenarios.build_latent_confounder(300, 1).simulate_dataset(1, 0)
    with pytest.raises(pplci.NotApplicableError, match=r"rows that intervene on 'y'.*'auto'"):
        pplci.effect(data, "y", "x", method="experiment")
    results = pplci.effects(data, method="experiment")
    assert_equal_results(results["x", "y"], pplci.effect(data, "x", "y"))
    assert results["y", "x"].intervals == [(-np.inf, np.inf)]
    assert "no experiment" in results["y", "x"].notes[0]


def test_nonlinear_model_requires_an_experiment_at_the_contrast_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.repeat([1, 3], 60), "do": "x"}).assign(y=lambda f: f.x**2 + rng.normal(size=120))
    model = pplci.Model("x -> y", mechanisms={"y": "a + b * x^2"}, confounding="any")
    assert_same_set(
        pplci.effect(build_dataset(frame), "x", "y", model, contrast=(3, 1)),
        -2 * compute_wider_interval("y ~ x", frame)[::-1],
        False,
    )
    assert pplci.effect(build_dataset(frame), "x", "y", model, contrast=(1, 2)).text == "(-∞, ∞)"


def test_default_widens_where_measured_values_are_declared_hard_interventions():
    """The condition shifts x, which still depends on an unmeasured confounder."""
    frame = scenarios.build_latent_confounder(2000, 1, "soft").simulate_dataset(1, 0).to_frame()
    data = pplci.Dataset(frame.assign(do=np.where(frame["do"] == "", "", "x")), intervention="do")
    truth = scenarios.build_latent_confounder(2000, 1, "soft").truth
    default = pplci.effect(data, "x", "y")
    assert truth in default and truth not in pplci.effect(data, "x", "y", method="experiment")
    assert "soft=False" in " ".join(default.notes)
    assert default.profile([truth])[0] <= default.threshold


LOGISTIC = pplci.Model("z -> y; x -> y", noise={"y": "binary"})


def simulate_logistic_trial(seed, treatment_levels, z=None):
    rng = np.random.default_rng(seed)
    x, own_z = rng.choice(treatment_levels, 1000) * 1.0, rng.normal(size=1000) if z is None else np.full(1000, z)
    y = rng.logistic(size=1000) < 2 * x + own_z - 1
    return pd.DataFrame({"z": own_z, "x": x, "y": y * 1.0, "do": "x" if z is None else "x;z"})


def test_nonlinear_model_excludes_interventions_on_other_causes_of_the_outcome():
    alone = simulate_logistic_trial(0, (0, 1))
    both = pd.concat([alone, simulate_logistic_trial(1, (0, 1), z=4.0)])
    result, expected = (
        pplci.effect(build_dataset(frame), "x", "y", LOGISTIC, contrast=(0, 1), method="experiment")
        for frame in (both, alone)
    )
    assert_equal_results(result, expected)
    assert 0.3935 in result  # The mean of expit(z + 1) - expit(z - 1).


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (1.23e10, 1), (0.3, 0.1)])
def test_nonlinear_contrast_values_are_matched_in_any_units(origin, unit):
    def estimate_contrast(treatment_levels, origin, unit):
        frame = simulate_logistic_trial(0, treatment_levels)
        frame["x"] = origin + unit * frame["x"]
        return pplci.effect(
            build_dataset(frame), "x", "y", LOGISTIC, contrast=(origin, origin + unit), method="experiment"
        )

    assert_equal_results(estimate_contrast((0, 1), origin, unit), estimate_contrast((0, 1), 0, 1))
    with pytest.raises(pplci.NotApplicableError, match="exactly the two doses"):
        estimate_contrast((0, 1, 5), origin, unit)
