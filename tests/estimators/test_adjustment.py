"""The sandwich and the adaptive fit, against statsmodels and against dense matrix formulas."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pplci
from pplci.data import subsampling
from tests.support import oracle, scenarios
from tests.support.sandwich import compute_wider_interval
from tests.support.systems import CLASSICAL, assert_equal_results, assert_same_set, build_dataset, simulate_random_frame

GRAPH = "z -> x -> y; z -> y"


def simulate_frame(scenario, seed=0):
    return scenario.simulate_dataset(1, seed).to_frame()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("strength", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_two_stage_is_the_wider_of_the_classical_and_the_sandwich_interval(seed, strength, intercept):
    frame = simulate_frame(scenarios.build_heteroskedastic_errors(150, strength), seed)
    result = pplci.effect(frame, "x", "y", pplci.Model(GRAPH, intercept=intercept), method="two-stage")
    assert_same_set(result, compute_wider_interval("y ~ x + z" if intercept else "y ~ x + z - 1", frame), False)


def test_classical_interval_is_used_where_it_is_wider():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300)})
    frame["y"] = frame.x + rng.normal(size=300) / (1 + frame.x**2)
    assert_same_set(pplci.effect(frame, "x", "y", "x -> y"), smf.ols("y ~ x", frame).fit().conf_int().loc["x"], False)


def test_binary_outcome_gets_the_rare_event_variance():
    frame = simulate_frame(scenarios.build_binary_outcome(300, 0.3))
    fit = smf.ols("y ~ x", frame).fit()
    weights = np.linalg.pinv(fit.model.exog)[1]
    error_variance = fit.HC2_se["x"] ** 2 / (weights @ weights)
    rare_event_variance = 2 * (weights**2).max() * (1 - 4 * error_variance)
    assert rare_event_variance > 0
    result = pplci.effect(frame, "x", "y", "x -> y")
    assert_same_set(result, compute_wider_interval("y ~ x", frame, added_to_sandwich=rare_event_variance), False)
    assert result.guarantee == "asymptotic"


def test_coefficient_that_depends_on_one_observation_is_unbounded():
    assert pplci.effect(simulate_frame(scenarios.build_unit_leverage(50)), "x", "y", "x -> y").text == "(-∞, ∞)"


def assert_near_oracle(result, expected):
    """`expected` is the interval of the correctly specified regression, which needs no selection of terms."""
    assert result.estimate == pytest.approx(np.mean(expected), abs=np.ptp(expected) / 4)
    assert 0.9 < np.ptp(result.hull) / np.ptp(expected) < 1.25


def test_default_estimates_the_average_effect_over_levels():
    frame = simulate_frame(scenarios.build_categorical_modifier(400, 1))
    centered = pd.get_dummies(frame.z, prefix="level", dtype=float).iloc[:, 1:].set_axis(["a", "b"], axis=1)
    frame = frame.join(centered - centered.mean())
    slopes = smf.ols("y ~ x * (a + b)", frame).fit().params
    averaging = (slopes["x:a"] * frame.a + slopes["x:b"] * frame.b).var() / (len(frame) - 1)
    result = pplci.effect(frame[["x", "y", "z"]], "x", "y", GRAPH)
    assert_near_oracle(result, compute_wider_interval("y ~ x * (a + b)", frame, added=averaging))
    assert smf.ols("y ~ x + z", frame).fit().params["x"] not in result


@pytest.mark.parametrize(
    ("scenario", "formula"),
    [
        (scenarios.build_quadratic_confounder, "y ~ x + z + I(z**2)"),
        (scenarios.build_coded_categories, "y ~ x + C(z)"),
        (scenarios.build_interacting_confounders, "y ~ x + z * w"),
        (scenarios.build_effect_modifier, "y ~ x * center(z)"),
    ],
)
def test_default_is_near_the_correctly_specified_regression(scenario, formula):
    system = scenario(1000, 1)
    frame = simulate_frame(system)
    modifier_slope = smf.ols(formula, frame).fit().params.get("x:center(z)", 0.0)
    averaging = modifier_slope**2 * frame.z.var() / len(frame)
    result = pplci.effect(frame, "x", "y", pplci.Model(**system.model))
    assert_near_oracle(result, compute_wider_interval(formula, frame, added=averaging))
    assert smf.ols("y ~ x + z", frame).fit().params["x"] not in result


def test_extremal_sets_are_refitted_and_their_widening_is_propagated():
    frame = simulate_random_frame(3, 6, {(): 120}, 0.4, noise=np.random.default_rng(0).laplace).rename(
        columns={"X1": "x"}
    )
    others, fits = ["X3", "X4", "X5", "X6"], []
    for subset in range(16):
        adjustment_set = [name for bit, name in enumerate(others) if subset >> bit & 1]
        formula = " + ".join(["X2 ~ x", *adjustment_set])
        classical = smf.ols(formula, frame).fit().conf_int().loc["x"].to_numpy()
        fits.append(
            {"size": len(adjustment_set), "classical": classical, "robust": compute_wider_interval(formula, frame)}
        )
    criteria = [lambda f: f["size"], lambda f: -f["size"], lambda f: f["classical"][0], lambda f: -f["classical"][1]]
    # All orders fit equally well, so the narrowest is selected as the best-fitting.
    extremal_fits = [min(fits, key=criterion) for criterion in [*criteria, lambda f: np.ptp(f["classical"])]]
    ratio = max(np.ptp(fit["robust"]) / np.ptp(fit["classical"]) for fit in extremal_fits)
    intervals = [
        fit["robust"]
        if any(fit is extremal for extremal in extremal_fits)
        else fit["classical"].mean() + ratio * (fit["classical"] - fit["classical"].mean())
        for fit in fits
    ]
    assert_same_set(
        pplci.effect(build_dataset(frame), "x", "X2", method="two-stage"), oracle.merge_intervals(intervals), True
    )


def test_recomputed_intervals_equal_retained_intervals(monkeypatch):
    data = build_dataset(simulate_random_frame(0, 7, {(): 200, (0,): 50}, 0.2))
    retained = pplci.effect(data, "X2", "X5")
    monkeypatch.setattr("pplci.estimators.adjustment._MAX_RETAINED_INTERVALS", 0)
    monkeypatch.setattr("pplci.structure.orders._FACTOR_ELEMENTS_PER_BATCH", 300)
    assert_equal_results(pplci.effect(data, "X2", "X5"), retained)


def test_two_stage_is_nearly_as_narrow_as_classical_under_homoskedasticity():
    scenario = scenarios.build_linear_scenario(1000, model={"tiers": [["z"], ["x"]]})
    robust, classical = (scenario.evaluate_coverage(100, method)["width"].mean() for method in ("two-stage", CLASSICAL))
    assert classical < robust < 1.06 * classical


class TestLongData:
    @pytest.fixture(autouse=True)
    def shrink_subsample(self, monkeypatch):
        monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 5000)
        monkeypatch.setattr(subsampling, "_MAX_REGIME_QUOTA", 5000)

    @pytest.mark.parametrize(
        "scenario",
        [scenarios.build_heteroskedastic_errors, scenarios.build_quadratic_confounder, scenarios.build_binary_outcome],
    )
    def test_subsample_approximates_the_full_data_set_in_any_row_order(self, scenario, monkeypatch):
        system = scenario(60_000, 0.3)
        frame, model = simulate_frame(system), pplci.Model(**system.model)
        sampled = pplci.effect(frame, "x", "y", model)
        assert_equal_results(pplci.effect(frame.sample(frac=1, random_state=0), "x", "y", model), sampled, 1e-9)
        monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 60_000)
        full = pplci.effect(frame, "x", "y", model)
        # Least squares is a poor control variate under nonlinear confounding, so that case is refitted on all rows.
        assert np.allclose(sampled.hull, full.hull, rtol=1e-9) == (scenario is scenarios.build_quadratic_confounder)
        assert np.ptp(sampled.hull) == pytest.approx(np.ptp(full.hull), rel=0.25)
        assert system.truth in sampled

    @pytest.mark.parametrize("strength", [0.3, 1])
    def test_subsample_that_is_not_refitted_is_no_less_precise_than_its_own_fit(self, strength, monkeypatch):
        monkeypatch.setattr("pplci.estimators.adjustment._MAX_REFITTED_OBSERVATIONS", 0)
        system = scenarios.build_quadratic_confounder(60_000, strength)
        result = pplci.effect(simulate_frame(system), "x", "y", GRAPH)
        # Given z, the cause and the outcome have unit error variances.
        assert 60_000**-0.5 < result.standard_error < 1.1 * 5000**-0.5
        assert system.truth in result

    @pytest.mark.parametrize("kind", ["varied", "constant", "soft", "beside another"])
    @pytest.mark.parametrize("model", [{}, {"intercept": False}], ids=str)
    def test_experiment_has_the_exact_estimate_and_approximate_standard_errors(self, kind, model, monkeypatch):
        rng, row_count = np.random.default_rng(0), 60_000
        z, confounder, noise, cause_error, w = rng.normal(size=(5, row_count))
        treated = np.arange(row_count) % 3 == 0
        treated_x = {"constant": 2, "soft": 2 + z + confounder}.get(kind, 1 + cause_error)
        x = np.where(treated, treated_x, z + confounder + cause_error)
        y = 5 + 0.5 * x + z + 0.5 * z**2 + confounder + noise * (1 + 2 * treated)
        labels = np.where(treated, np.where((kind == "beside another") & (noise * confounder * w > 0), "x;z", "x"), "")
        frame = pd.DataFrame({"z": z, "x": x, "y": y, "do": labels})
        data, model = pplci.Dataset(frame, intervention="do", soft=kind == "soft"), pplci.Model(**model)
        sampled = pplci.effect(data, "x", "y", model, method="experiment")
        monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", row_count)
        full = pplci.effect(data, "x", "y", model, method="experiment")
        assert sampled.intervals != full.intervals
        assert sampled.shifts.outcome.estimate == pytest.approx(full.shifts.outcome.estimate, rel=1e-9)
        assert_equal_results(sampled, full, 0.03 * np.ptp(full.hull))

    def test_rare_treatment_is_fitted_on_all_observations(self):
        frame = simulate_frame(scenarios.build_binary_outcome(60_000, 0.5, treated=0.001))
        treated = frame.query("x == 1").y
        half_width = np.ptp(pplci.effect(frame, "x", "y", "x -> y").hull) / 2
        assert half_width == pytest.approx(2 * treated.sem(), rel=0.1)
