"""The default where the data contradict the declared graph, acyclicity or a declared family."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pplci
from tests.audits.misspecified_graphs import (
    BASE_GRAPH,
    BASE_WEIGHTS,
    build_scenario,
    generate_other_knockdown,
    generate_outcome_knockdown,
    generate_skewed_confounder,
)
from tests.support.scenarios import build_batch_shift

FEEDBACK_WEIGHTS = {"xy": 0.4, "yx": 0.5, "zx": 0.7, "zy": 0.7}


def solve_scenario(scenario, alpha=0.05, **model_options):
    data = pplci.Dataset(scenario.frame, **scenario.dataset_options)
    return pplci.effect(data, "x", "y", pplci.Model(**scenario.model_options | model_options), alpha=alpha)


def build_seeded_scenario(weights, graph, **options):
    return build_scenario(weights, graph, np.random.default_rng(1), **options)


def test_a_declared_graph_adjusts_for_the_parents_of_the_cause():
    scenario = build_seeded_scenario(BASE_WEIGHTS | {"zy": 0.5}, BASE_GRAPH)
    expected = smf.ols("y ~ x + z + w", scenario.frame).fit().conf_int().loc["x"]
    assert solve_scenario(scenario).hull == pytest.approx(tuple(expected), abs=0.01)


@pytest.mark.parametrize(
    ("weights", "graph", "options", "max_width"),
    [
        (BASE_WEIGHTS | {"xw": 0.5}, BASE_GRAPH, {}, 0.55),
        (BASE_WEIGHTS | {"xw": 0.5}, f"{BASE_GRAPH}; w -> x", {}, 0.55),
        ({"zx": 1.0, "zy": 0.5, "xy": 0.5}, "z -> x; z -> y", {}, 0.6),
        ({"zx": 1.0, "zy": 0.5, "xy": 0.5, "zw": 1.0}, "z -> x; z -> y; z -- w", {}, 0.6),
        ({"zx": 1.0, "zy": 0.5, "xy": 0.5, "mw": 1.0, "my": 1.0}, "z -> x; z -> y; w <-> y", {"hidden": "m"}, 0.7),
        (FEEDBACK_WEIGHTS, None, {"target": "y"}, 0.6),
        (FEEDBACK_WEIGHTS, "z -> y -> x; z -> x", {"target": "y"}, 0.6),
    ],
    ids=["mediator", "reversed", "direct", "direct-pdag", "direct-admg", "feedback", "feedback-dag"],
)
def test_a_failed_check_adds_the_effect_that_it_suggests(weights, graph, options, max_width):
    scenario = build_seeded_scenario(weights, graph, **options)
    result = solve_scenario(scenario, alpha=0.01)
    assert result.model_check.failed
    assert scenario.true_effect in result
    assert np.ptp(result.hull) < max_width
    assert any("set includes" in note for note in result.notes)
    endpoints = np.array(result.finite_endpoints)
    np.testing.assert_allclose(result.profile(endpoints[endpoints != 0]), result.threshold, rtol=1e-5)


def test_only_tiers_keep_a_bare_structural_zero_after_a_failed_check():
    scenario = build_seeded_scenario(FEEDBACK_WEIGHTS, None, target="y")
    assert solve_scenario(scenario, tiers=[["y"], ["x"]]).text == "{0}"
    for options in ({"required": ["y -> x"]}, {"confounding": "any"}, {"confounding": 0.01}):
        assert solve_scenario(scenario, **options).intervals


def test_an_off_target_intervention_on_the_outcome_is_not_taken_for_feedback_alone():
    scenario = build_seeded_scenario({"xy": 0.5}, None, target="y")
    scenario.frame.loc[scenario.frame["do"] == "y", ["x", "y"]] += [1.5, 2.0]
    scenario.frame.loc[scenario.frame["do"] == "y", "x"] += 0.8 * scenario.frame.y
    assert 0.5 in solve_scenario(scenario, alpha=0.01)


@pytest.mark.parametrize("options", [{"required": ["y -> x"]}, {"graph": "y -> x", "confounding": "any"}])
def test_after_a_failed_check_an_experiment_overrides_a_declared_zero(options):
    scenario = build_seeded_scenario({"xy": 0.5}, None, target="x")
    expected = smf.ols("y ~ x", scenario.frame[scenario.frame["do"] == "x"]).fit().conf_int().loc["x"]
    assert solve_scenario(scenario, **options).hull == pytest.approx(tuple(expected), abs=0.01)


def solve_replications(weights, graph, **options):
    """An experiment is declared hard, since its doses resemble the natural values."""
    scenarios = (build_scenario(weights, graph, np.random.default_rng(seed), **options) for seed in range(30))
    declaration = {"soft": False} if "target" in options else {}
    return [solve_scenario(each._replace(dataset_options=each.dataset_options | declaration)) for each in scenarios]


@pytest.mark.parametrize(
    ("weights", "graph", "options", "true_effect"),
    [({"zx": 1.0, "zy": 0.5}, "z -> x; z -> y", {}, 0.11), ({"yx": 0.5}, None, {"target": "y"}, 0.14)],
    ids=["omitted-edge", "feedback"],
)
def test_a_structural_zero_gains_an_interval_before_the_check_fails(weights, graph, options, true_effect):
    """The model check has about 50% power at `true_effect`."""
    assert sum(result.text == "{0}" for result in solve_replications(weights, graph, **options)) >= 21
    results = solve_replications(weights | {"xy": true_effect}, graph, **options)
    assert sum(result.model_check.failed for result in results) <= 22
    assert sum(true_effect in result for result in results) >= 26
    assert all(result.structural_zero and np.ptp(result.hull) < 0.4 for result in results)
    widened = next(result for result in results if result.intervals and not result.model_check.failed)
    assert any("weakly suggest" in note for note in widened.notes)
    assert widened.profile(widened.hull[1]) == pytest.approx(widened.threshold, rel=1e-5)


def test_a_batch_shift_does_not_rule_out_the_true_order():
    assert build_batch_shift(1000, 1).evaluate_coverage(40)["covers"].mean() >= 0.875


def test_a_shifted_mechanism_adds_the_estimate_without_its_regime():
    scenario = build_seeded_scenario(BASE_WEIGHTS, BASE_GRAPH, target="z")
    frame = scenario.frame
    frame["y"] += 0.6 * frame.x * (frame["do"] == "z")
    expected = smf.ols("y ~ x + z + w", frame[frame["do"] == ""]).fit().conf_int().loc["x"]
    assert solve_scenario(scenario).intervals[0] == pytest.approx(tuple(expected), abs=0.01)


def test_a_declared_family_gives_the_set_of_no_declaration_with_hidden_causes():
    rng = np.random.default_rng(0)
    z, confounder, errors = rng.normal(size=(3, 1000))
    x = (z + confounder > 0) * 1.0
    frame = pd.DataFrame({"z": z, "x": x, "y": (x + confounder + errors > 0) * 1.0})
    graph = "z -> x -> y; x <-> y"
    declared = pplci.effect(frame, "x", "y", pplci.Model(graph, noise={"x": "binary", "y": "binary"}))
    assert declared.strategy == "instrument"
    assert declared.hull == pytest.approx(pplci.effect(frame, "x", "y", graph).hull)


def test_a_declared_mechanism_includes_the_average_over_the_observed_confounder():
    scenario = generate_skewed_confounder(1, {"y": "a + b * x + c * z"}, np.random.default_rng(1))
    result, undeclared = solve_scenario(scenario), solve_scenario(scenario, noise="normal", mechanisms={})
    assert scenario.true_effect in result
    assert result.hull[0] <= undeclared.hull[0] + 1e-9 and undeclared.hull[1] <= result.hull[1] + 1e-9


@pytest.mark.parametrize(
    "generate",
    [
        partial(generate_outcome_knockdown, 0.5, 0, 0.25),
        partial(generate_outcome_knockdown, 0.4, 0.5, 1),
        partial(generate_other_knockdown, False, 0.25),
        partial(build_scenario, {"xy": 0.3, "yx": 0.5}, None, target="y"),
    ],
    ids=["outcome", "feedback", "child", "natural-doses"],
)
def test_possibly_soft_arm_on_a_descendant_does_not_rule_out_the_effect(generate):
    scenarios = [generate(np.random.default_rng(seed)) for seed in range(12)]
    assert sum(scenario.true_effect in solve_scenario(scenario) for scenario in scenarios) >= 10
