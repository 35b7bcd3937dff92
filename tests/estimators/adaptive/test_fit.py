"""The default's estimator, through the public API, against effects that are known by construction."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import pplci
from pplci.estimators.adaptive.fit import AdaptiveFit, EffectDesign, fit_adaptive
from pplci.estimators.adaptive.search import TermSearch
from pplci.estimators.ols import Design
from pplci.model.estimand import TotalEffect
from tests.audits import scenarios

FILES = Path(__file__).parents[2] / "faults" / "estimates"
WHOLE_LINE = [(-np.inf, np.inf)]


def estimate_effect(frame, dataset_options=None, **options):
    reserved = ("x", "y", *(dataset_options or {}).values())
    covariates = [name for name in frame if name not in reserved]
    data = pplci.Dataset(frame, **({"covariates": covariates} if covariates else {}), **(dataset_options or {}))
    return pplci.effect(data, "x", "y", pplci.Model("x -> y"), **options)


def compute_width(result):
    return result.hull[1] - result.hull[0]


def assert_near(result, expected, max_width):
    """Within one width of the estimate, which is four standard errors, so that no seed is special."""
    assert abs(result.estimate - expected) < compute_width(result) < max_width


def simulate_modified_effect(row_count=4000):
    """The effect is 1 + z, and the log odds of treatment are z - 1."""
    rng = np.random.default_rng(0)
    z, w = rng.normal(size=(2, row_count))
    propensity = expit(z - 1)
    x = 1.0 * (rng.random(row_count) < propensity)
    y = 10 + x * (1 + z) + np.sin(2 * z) + w + rng.normal(size=row_count) / 2
    return pd.DataFrame({"z": z, "w": w, "x": x, "y": y}), propensity


@pytest.mark.parametrize(
    ("name", "max_width"),
    [
        ("quadratic_confounder", 0.6),
        ("effect_modifier", 0.7),
        ("integer_coded_confounder", 0.9),
        ("three_way_threshold", 0.35),
        ("kang_schafer", 3.0),
        ("poor_overlap", 0.4),
        ("conditional_instrument", 0.5),
        ("u_shaped_response", 1.6),
    ],
)
def test_named_systems_are_covered(name, max_width):
    results = []
    for seed in range(10):
        scenario = getattr(scenarios, f"generate_{name}")(np.random.default_rng(seed))
        data, model = pplci.Dataset(scenario.frame, **scenario.dataset_options), pplci.Model(**scenario.model_options)
        results.append(pplci.effect(data, "x", "y", model, **scenario.effect_options))
    assert sum(scenario.true_effect in result for result in results) >= 8
    assert np.median([compute_width(result) for result in results]) < max_width


def test_linear_model_costs_little_width():
    ratios = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(1000, 10))
        frame = pd.DataFrame(z).add_prefix("z").assign(x=1.0 * (rng.random(1000) < expit(0.3 * z[:, :4].sum(axis=1))))
        frame["y"] = frame.x + z.sum(axis=1) + rng.normal(size=1000)
        interval = smf.ols("y ~ " + " + ".join(frame.columns[:-1]), frame).fit().conf_int().loc["x"]
        ratios.append(compute_width(estimate_effect(frame)) / np.ptp(interval))
    assert 0.97 < np.median(ratios) < 1.05


def test_correct_propensity_removes_the_bias_of_an_outcome_that_cannot_be_learnt():
    """The modifier is spread thinly over the squares of many covariates."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(8000, 30))
    index = z.sum(axis=1) / np.sqrt(30)
    x = 1.0 * (rng.random(8000) < expit(index - 1))
    effect = np.sign(index) + np.sin(3 * z).sum(axis=1) / 4
    frame = pd.DataFrame(z).add_prefix("z").assign(x=x, y=x * effect + rng.normal(size=8000))
    assert smf.ols("y ~ " + " + ".join(frame.columns[:-1]), frame).fit().params["x"] > 0.2
    result = estimate_effect(frame)
    assert 0 in result and compute_width(result) < 0.25


@pytest.mark.parametrize("estimand", ["ate", "att", "atc", "overlap"])
def test_each_population_has_its_own_effect(estimand):
    frame, e = simulate_modified_effect()
    weights = {"ate": np.ones_like(e), "att": e, "atc": 1 - e, "overlap": e * (1 - e)}[estimand]
    assert_near(estimate_effect(frame, estimand=estimand), np.average(1 + frame.z, weights=weights), 0.17)


def test_sampling_weights_define_the_population():
    frame, _ = simulate_modified_effect()
    frame["weight"] = np.where(frame.z > 0, 3.0, 1.0)
    assert_near(estimate_effect(frame, {"weights": "weight"}), np.average(1 + frame.z, weights=frame.weight), 0.17)


def test_ratio_is_that_of_the_two_means():
    frame, _ = simulate_modified_effect()
    result = estimate_effect(frame, scale="ratio")
    np.testing.assert_allclose(result.means, [10, 11], atol=0.15)
    assert result.estimate == pytest.approx(result.means[1] / result.means[0])


@pytest.mark.parametrize("arms", [("a", "b", "c"), (0, 1, 2), (0.0, 0.25, 7.5)], ids=["labels", "codes", "doses"])
def test_two_of_three_arms_are_compared_in_the_whole_population(arms):
    """Among those in the first two arms, the effect would be 0.5."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=4000)
    arm = np.where(rng.random(4000) < expit(1.5 * z), 2, rng.integers(2, size=4000))
    frame = pd.DataFrame({"z": z, "x": np.array(arms)[arm], "y": (arm == 1) * (1 + z) - 5 * (arm == 2) + z})
    frame["y"] += rng.normal(size=4000) / 2
    assert_near(estimate_effect(frame, contrast=arms[:2]), 1 + z.mean(), 0.25)


@pytest.mark.parametrize(
    ("name", "contrast", "expected", "max_width"),
    [("hump", (0, 5), 5, 0.7), ("saturating", (20, 40), 3.88, 0.5), ("downturn", (8, 10), -4, 1.3)],
)
def test_contrast_is_not_a_slope_times_a_length(name, contrast, expected, max_width):
    result = pplci.effect(pplci.read(FILES / f"dose_{name}.csv", intervention="do"), "dose", "y", contrast=contrast)
    assert expected in result and compute_width(result) < max_width


def test_risk_difference_is_at_most_one():
    result = pplci.effect(pplci.read(FILES / "dose_binary.csv", intervention="do"), "dose", "y", contrast=(0, 10))
    assert 0.8 < result.hull[0] < result.estimate <= result.hull[1] == 1


@pytest.mark.parametrize(
    ("name", "contrast", "reason"), [("downturn", (8, 11), "outside the observed"), ("hump", (0, 4), "only the values")]
)
def test_unobserved_value_is_unbounded(name, contrast, reason):
    result = pplci.effect(pplci.read(FILES / f"dose_{name}.csv", intervention="do"), "dose", "y", contrast=contrast)
    assert result.intervals == WHOLE_LINE and any(reason in note for note in result.notes)


@pytest.mark.parametrize("curvature", [0.0, 0.3])
def test_average_slope_says_when_the_response_is_nonlinear(curvature):
    """The confounder's square makes y look nonlinear in x in both cases."""
    z, x_errors, y_errors = np.random.default_rng(0).normal(size=(3, 1500))
    x = z + x_errors
    result = estimate_effect(pd.DataFrame({"z": z, "x": x, "y": x + curvature * x**2 + z**2 + y_errors}))
    assert any("y is nonlinear in x" in note for note in result.notes) == bool(curvature)
    assert_near(result, 1, 0.25)


def test_eleven_sites_modify_the_effect():
    result = estimate_effect(pd.read_csv(FILES / "sites_11.csv"))
    assert 0.919 in result and compute_width(result) < 0.25


def test_level_without_both_arms_leaves_the_population():
    rng = np.random.default_rng(0)
    site = rng.integers(6, size=1800)
    x = 1.0 * (rng.random(1800) < 0.5) * (site > 0)
    frame = pd.DataFrame({"site": pd.Categorical(site), "x": x, "y": x * site + rng.normal(size=1800)})
    result = estimate_effect(frame)
    assert "in the 5 of 6 levels of site" in str(result) and "POOR OVERLAP" not in str(result)
    assert_near(result, site[site > 0].mean(), 0.3)


@pytest.mark.parametrize("covariates", ["C(firm) + C(month)", "C(firm) + month"])
def test_staggered_adoption_gives_the_imputation_estimate(covariates):
    frame = pd.read_csv(FILES / "staggered_some_never.csv")
    untreated_fit, treated = smf.ols("y ~ C(firm) + C(month)", frame[frame.on == 0]).fit(), frame[frame.on == 1]
    result = pplci.effect(pplci.Dataset(frame, covariates=covariates, cluster="firm"), "on", "y", "on -> y")
    assert result.estimate == pytest.approx((treated.y - untreated_fit.predict(treated)).mean())
    assert 2.21 in result and "among the treated" in str(result)


def test_common_events_add_no_width():
    """Earnings are 0 for a third, and have a long tail."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.arange(440) % 2, "y": (rng.random(440) < 0.67) * rng.exponential(8000, 440)})
    interval = smf.ols("y ~ x", frame).fit(cov_type="HC2", use_t=True).conf_int().loc["x"]
    assert compute_width(estimate_effect(frame)) == pytest.approx(np.ptp(interval), rel=0.01)


@pytest.mark.parametrize("empty_arm", [0, 1])
def test_arm_without_events_gives_a_one_sided_ratio(empty_arm):
    x = np.arange(600) % 2
    result = estimate_effect(pd.DataFrame({"x": x, "y": (x != empty_arm) * (np.arange(600) < 120)}), scale="ratio")
    assert result.hull[1 - empty_arm] == (0 if empty_arm else np.inf) and 1 not in result


def test_exact_outcome_needs_no_search():
    z, x = np.random.default_rng(0).normal(size=(2, 200))
    result = estimate_effect(pd.DataFrame({"z": z, "w": z**3, "x": x, "y": 2 * x + z + 1e-7 * np.sin(1e3 * x)}))
    assert result.estimate == pytest.approx(2) and compute_width(result) < 1e-6


@pytest.mark.parametrize(("is_experiment", "seed", "row_count"), [(False, 10, 1500), (True, 6, 100), (True, 7, 100)])
def test_row_order_does_not_change_the_set(is_experiment, seed, row_count):
    """Mirrored hinges have tied scores, and an experiment's first stage has only rounding errors as residuals."""
    z, w, v, x, error = np.random.default_rng(seed).normal(size=(5, row_count))
    x += 0 if is_experiment else np.abs(z) + np.maximum(w, 0)
    nonlinear = 3 * np.abs(z - 1) * np.abs(w) + 9 * np.abs(w - 0.5) + np.abs(v) * np.abs(z)
    y = x + error + (z if is_experiment else nonlinear)
    frame = pd.DataFrame({"z": z, "w": w, "v": v, "x": x, "y": y})
    frame = frame.assign(do="x") if is_experiment else frame
    options = {"covariates": ["z", "w", "v"], "intervention": "do" if is_experiment else None}
    hulls = [
        pplci.effect(pplci.Dataset(frame.sample(frac=1, random_state=order), **options), "x", "y").hull
        for order in range(6)
    ]
    np.testing.assert_allclose(hulls, [hulls[0]] * 6, rtol=1e-8)


@pytest.mark.parametrize("option", [None, "weights", "clusters", "fixed_effect_codes", "is_fitted", "event_size"])
def test_least_squares_path_equals_the_general_inference(option, monkeypatch):
    rng, row_count = np.random.default_rng(3), 300
    x, y, *covariates = rng.normal(size=(4, row_count))
    y, codes = x + y if option != "event_size" else 1.0 * (y > 2.2), rng.integers(30, size=row_count)
    design = Design(
        3 * x[None],
        np.array([covariates]),
        np.ones((1, 1, row_count)),
        y[None, None],
        np.zeros((1, 1)),
        ("a", "b", "x"),
        sources=("a", "b"),
    )
    values = {
        "weights": rng.uniform(0.5, 2, row_count),
        "clusters": codes,
        "fixed_effect_codes": codes % 2,
        "event_size": np.ones((1, 1)),
    }
    design = design._replace(**{option: values[option]}) if option in values else design
    sample = EffectDesign(design, (codes > 3) | (option != "is_fitted"), codes < 25, 1.0, np.zeros(1))
    monkeypatch.setattr(TermSearch, "_run_pass", lambda search: False)
    (estimate, report), calls = fit_adaptive(sample, TotalEffect(), with_report=True), []

    def infer_generally(fit, regression, model):
        calls.append(fit)
        return fit._infer_with_correction(regression, model, None, np.empty(0), True)

    monkeypatch.setattr(AdaptiveFit, "_infer_by_least_squares", infer_generally)
    expected, expected_report = fit_adaptive(sample, TotalEffect(), with_report=True)
    assert len(calls) == 1
    for actual, general in zip((*estimate, report.predictions), (*expected, expected_report.predictions), strict=True):
        np.testing.assert_allclose(actual, general, rtol=1e-8, atol=1e-12)
