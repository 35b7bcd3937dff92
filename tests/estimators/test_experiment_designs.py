"""Noncompliance, factorial designs, placebo arms and unequal allocation, against regressions and known effects."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import pplci
from pplci.cli.entry import main
from pplci.structure.experiments import has_assigned_levels
from tests.audits import experiment_designs as designs
from tests.support import scenarios
from tests.support.sandwich import compute_wider_interval
from tests.support.systems import assert_equal_results, assert_same_set, build_dataset

MODELS = {"unknown": None, "graph": "x -> y", "unconfounded": pplci.Model(confounding="none")}


def create_rng():
    return np.random.default_rng(0)


def assert_contains(result, other):
    assert all(any(a <= low + 1e-9 and high - 1e-9 <= b for a, b in result.intervals) for low, high in other.intervals)


@pytest.mark.parametrize("generate", [designs.generate_noncompliance, designs.generate_knockdown])
def test_unset_soft_gives_the_union_of_both_declarations(generate):
    trial = generate(np.random.default_rng(2), confounding=1.0)  # Its doses have no outliers, which would widen `hard`.
    default, soft, hard = (trial.estimate_effect(soft=value) for value in (None, True, False))
    assert_same_set(hard, compute_wider_interval("y ~ x", trial.frame.query("do == 'x'")), False)
    for effect in np.linspace(-1, 2, 301):
        assert (effect in default) == (effect in soft or effect in hard)
    assert trial.true_effect in default and trial.true_effect not in hard
    assert default.pvalue == pytest.approx(max(soft.pvalue, hard.pvalue))
    assert default.shifts == soft.shifts and default.estimate is None
    assert any(clause.startswith("either") for clause in default.assumptions)
    assert "the intervention set x, and did not merely push it" in hard.assumptions


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{}, {"contrast": (1, 0)}, {"estimand": "att"}, {"scale": "odds-ratio"}], ids=str)
def test_every_route_and_estimand_contains_the_compliers_effect(model, options):
    trial = designs.generate_noncompliance(create_rng(), uptake=2, confounding=0.3, risk_ratio=0.6)
    result = trial.estimate_effect(MODELS[model], **options)
    options = {name: value for name, value in options.items() if name != "estimand"}
    assert_contains(result, trial.estimate_effect(soft=True, **options))
    assert np.isfinite(result.hull).all()
    assert (result.profile(np.mean(result.intervals, axis=1)) <= result.threshold).all()
    assert result.profile(result.hull) == pytest.approx(result.threshold, rel=1e-4)


def test_contrast_of_a_knockdown_contains_the_scaled_slope():
    trial = designs.generate_knockdown(create_rng())
    low, high = trial.estimate_effect(contrast=(-2, 0)).hull
    assert low == pytest.approx(2 * trial.estimate_effect(soft=True).hull[0]) and high > 1


def build_shifted_trial(shift_z, direct_effect_z=0.0):
    """Both arms have the same standardized doses and errors. The standard error of each mean difference is 0.1."""
    x, errors = np.tile(np.linalg.qr(np.c_[np.ones(200), create_rng().uniform(size=(200, 2))])[0].T[1:] * 199**0.5, 2)
    is_treated = np.arange(400) >= 200
    x = x + 0.1 * shift_z * is_treated
    y = 0.5 * x + errors + 0.1 * direct_effect_z * is_treated
    return designs.Trial(pd.DataFrame({"x": x, "y": y, "do": designs.label_arms(is_treated)}), 0.5)


@pytest.mark.parametrize(("shift_z", "direct_effect_z"), [(1.5, 0), (-2, 1), (2.5, -2), (1.2, 3)])
def test_weak_shift_gives_the_effects_that_fit_the_minimum_shift(shift_z, direct_effect_z):
    trial = build_shifted_trial(shift_z, direct_effect_z)
    result, bias = trial.estimate_effect(), np.linspace(-5, 5, 10_001)
    estimated_shift = np.abs(shift_z + bias * direct_effect_z) / (1 + bias**2)
    accepted = 0.5 + bias[estimated_shift + 1.649 * (1 + bias**2 / 2) / (1 + bias**2) >= 2.75]
    accepted = np.append(accepted, trial.estimate_effect(soft=False).hull)
    assert result.hull == pytest.approx((accepted.min(), accepted.max()), abs=0.005)
    assert result.profile(result.hull) == pytest.approx(result.threshold)
    assert (0 in result) == (result.pvalue > 0.05)
    assert result.estimate == pytest.approx(0.5)
    assert any("at least 2.75 standard errors" in clause for clause in result.assumptions)
    assert (np.multiply(result.hull, -0.999) > trial.estimate_effect(contrast=(0, -1)).hull[0]).all()


@pytest.mark.parametrize(
    ("shift_z", "direct_effect_z", "soft"), [(1.05, 0, False), (0, 3.05, False), (2.62, 0, True), (0, 3.15, True)]
)
def test_thresholds_of_the_soft_allowance(shift_z, direct_effect_z, soft):
    trial = build_shifted_trial(shift_z, direct_effect_z)
    assert trial.estimate_effect().hull == pytest.approx(trial.estimate_effect(soft=soft).hull)


def test_doses_drawn_like_the_natural_values_give_bounded_sets():
    scenario = scenarios.build_latent_confounder(1000, 0)
    sets = scenario.evaluate_coverage(300)
    assert np.isfinite(sets.width).mean() > 0.99 and sets.covers.mean() > 0.93
    assert sets.width.median() < 1.1 * scenario._replace(is_hard_declared=True).evaluate_coverage(300).width.median()


@pytest.mark.parametrize(
    ("values", "control_values", "expected"),
    [
        ([1, 2, 3] * 5, np.linspace(0, 4, 50), True),
        ([1, 2, 3] * 5, [0] * 9, True),
        ([0, 1] * 9, [0] * 9, False),
        ([0, 1, 2] * 5, [1, 2, 5, 6, 7, 8, 9], False),
        ([0.3, 1.2, 2.9], np.linspace(0, 4, 50), False),
        ([*range(11)] * 5, [-1] * 9, False),
    ],
)
def test_assigned_levels_are_few_and_absent_from_the_controls(values, control_values, expected):
    assert has_assigned_levels(np.array(values), np.array(control_values)) == expected


def test_knockdown_does_not_make_its_target_an_ancestor_of_its_parent():
    frame = designs.generate_knockdown(create_rng(), row_count=1000).frame
    frame["z"] = frame["x"] + 1.5 * (frame["do"] == "x") + create_rng().permutation(frame["y"].to_numpy()) / 3
    assert pplci.effect(build_dataset(frame, soft=False), "z", "x", method="ancestral").text == "{0}"
    assert pplci.effect(build_dataset(frame), "z", "x", method="ancestral").intervals


@pytest.mark.parametrize("scale", ["ratio", "odds-ratio"])
def test_ratio_is_that_of_the_compliers_means(scale):
    trial = designs.generate_noncompliance(create_rng(), risk_ratio=0.6)
    frame = trial.frame.assign(offered=(trial.frame["do"] == "x") * 1.0)
    shifts = frame.eval("a = (1 - x) * y \n b = x * y").groupby("offered")[["a", "b", "x"]].mean().diff().iloc[1]
    means = np.array([-shifts.a, shifts.b]) / shifts.x
    result = trial.estimate_effect(soft=True, scale=scale)
    assert np.log(result.estimate) == pytest.approx(np.diff((np.log if scale == "ratio" else logit)(means))[0])
    assert result.means == pytest.approx(tuple(means))
    data = pplci.Dataset(frame.drop(columns="do"))
    assert_equal_results(pplci.effect(data, "x", "y", "offered -> x -> y; x <-> y", scale=scale), result)
    reverse = trial.estimate_effect(soft=True, scale=scale, contrast=(1, 0))
    assert reverse.hull == pytest.approx(1 / np.array(result.hull[::-1]))


def test_ratio_has_the_standard_error_of_the_jackknife():
    trial = designs.generate_noncompliance(create_rng(), uptake=2, risk_ratio=0.6)
    x, y, is_offered = trial.frame.x.to_numpy(), trial.frame.y.to_numpy(), (trial.frame["do"] == "x").to_numpy()
    products = np.array([(x - 1) * y, x * y])
    controls, treated = (
        ((products * arm).sum(axis=1, keepdims=True) - products * arm) / (arm.sum() - arm)
        for arm in (~is_offered, is_offered)
    )
    expected = np.diff(np.log(treated - controls), axis=0).std() * np.sqrt(len(x) - 1)
    assert trial.estimate_effect(soft=True, scale="ratio").standard_error == pytest.approx(expected, rel=0.02)


def test_ratio_is_unbounded_for_an_irrelevant_arm():
    trial = designs.generate_noncompliance(create_rng(), uptake=0, risk_ratio=0.6)
    assert trial.estimate_effect(soft=True, scale="ratio").hull == (0, np.inf)


def test_factorial_trial_needs_no_declaration_and_averages_over_the_other_factor():
    trials = [designs.generate_factorial_trial(create_rng(), 2.0, 0.4, each, 4000) for each in (False, True)]
    means = trials[0].frame.groupby(["x", "b"]).y.mean()
    expected = (means[1] - means[0]) @ trials[0].frame.b.value_counts(normalize=True)
    for trial in trials:
        assert trial.estimate_effect().estimate == pytest.approx(expected, abs=0.005)
    assert_equal_results(
        trials[0].estimate_effect(pplci.Model(forbidden=["x -> b", "b -> x"])), trials[0].estimate_effect()
    )


def test_factor_with_a_natural_mechanism_may_be_a_mediator():
    rng = create_rng()
    x, errors, outcome_errors = rng.normal(size=(3, 400))
    observational = pd.DataFrame({"x": x, "b": x + errors, "y": 1.5 * x + errors + outcome_errors, "do": ""})
    data = build_dataset(pd.concat([designs.generate_factorial_trial(rng).frame, observational]))
    with pytest.raises(pplci.NotApplicableError, match="possible mediator"):
        pplci.effect(data, "x", "y", method="experiment")
    result = pplci.effect(data, "x", "y", pplci.Model(forbidden=["x -> b"]), method="experiment")
    expected = compute_wider_interval("y ~ x + b", data.to_frame().query("do != ''"))
    assert_same_set(result, expected, False, 1e-6)  # The adaptive fit's degrees of freedom differ slightly.


@pytest.mark.parametrize("doses", [(0, 1), (0, 1, 2, 4), (0, 1, 1.1)])
@pytest.mark.parametrize("options", [{}, {"contrast": (0, 1)}], ids=str)
def test_placebo_arm_is_a_dose_of_zero(doses, options):
    trial = designs.generate_placebo_trial(create_rng(), doses)
    result = trial.estimate_effect(**options)
    assert_equal_results(result, trial._replace(frame=trial.frame.assign(do="x")).estimate_effect(**options))
    assert_same_set(
        result, compute_wider_interval("y ~ x", trial.frame.query("x in (0, 1)") if options else trial.frame), False
    )


def test_target_that_is_constant_in_all_rows_is_refused():
    frame = designs.generate_placebo_trial(create_rng()).frame
    with pytest.raises(pplci.DataError, match="constant"):
        build_dataset(frame.assign(x=0.0))


def test_unequal_allocation_averages_over_both_arms():
    trial = designs.generate_stratified_allocation(create_rng(), row_count=4000)
    means = trial.frame.groupby(["x", "site"]).y.mean()
    expected = (means[1] - means[0]) @ trial.frame.site.value_counts(normalize=True)
    assert trial.estimate_effect().estimate == pytest.approx(expected, abs=0.015)


def test_declaration_survives_selections_and_simulated_arms_are_declared():
    trial = designs.generate_knockdown(create_rng())
    data = build_dataset(trial.frame, soft=False).select_rows(np.arange(200) > 9)
    assert not pplci.effect(data, "x", "y").notes
    simulated = pplci.simulate(pplci.Model.load("M2.1"), 200, pplci.Do("X1", 200, mean=2))
    assert_equal_results(pplci.effect(simulated, "X1", "X2"), pplci.effect(simulated, "X1", "X2", method="experiment"))


def test_command_line_declares_hard_interventions(tmp_path, capsys):
    trial, path = designs.generate_knockdown(create_rng()), tmp_path / "trial.csv"
    trial.frame.to_csv(path, index=False)
    arguments = ["effect", str(path), "--cause", "x", "--outcome", "y", "--intervention", "do", "--no-soft"]
    assert main(arguments) == 0
    assert f": {trial.estimate_effect(soft=False).text}\n" in capsys.readouterr().out
    assert main([*arguments, "--soft"]) != 0


def test_a_weak_knockdown_is_taken_as_possibly_soft():
    """The shift is 2.5 standard errors, which a test at the 1% level detects in half of the samples."""
    trials = [designs.generate_knockdown(np.random.default_rng(seed), shift=0.5) for seed in range(40)]
    assert sum(trial.true_effect in trial.estimate_effect() for trial in trials) >= 31


@pytest.mark.parametrize("options", [{"spread": 2, "confounding": 0}, {"confounding": 1.5}], ids=["variance", "slope"])
def test_an_arm_that_changes_more_than_the_mean_needs_a_significant_shift(options):
    trials = [designs.generate_hard_trial(np.random.default_rng(seed), **options) for seed in range(30)]
    assert sum(np.ptp(trial.estimate_effect().hull) < 0.7 for trial in trials) >= 29
