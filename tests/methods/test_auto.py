"""The default's routes, and a short form of the audit."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.answers.diagnostics import Route
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.methods.ancestral import Ancestral
from pplci.methods.auto import ROUTES
from pplci.methods.two_stage import RobustTwoStage
from pplci.structure.ancestral import find_ancestral_relations
from tests.support import scenarios as s
from tests.support.systems import assert_equal_results, build_dataset, simulate_triangle

LINEAR = s.build_linear_scenario(600, targets=["z", "x"]).simulate_dataset(1, 0)
NONLINEAR = s.build_cubic_cause(1000, 0.3, dose=2, spread=2).simulate_dataset(1, 0)
CONFOUNDED = s.build_latent_confounder(2000, 1).simulate_dataset(1, 0)
GRAPH = "z -> x -> w -> y; x -> y; z -> y"


@pytest.mark.parametrize(
    ("data", "cause", "model", "route"),
    [
        (LINEAR, "x", {"graph": GRAPH}, "graph"),
        (LINEAR, "x", {"graph": GRAPH, "confounding": "any"}, "experiment"),
        (LINEAR, "x", {}, "experiment"),
        (LINEAR, "x", {"confounding": "none"}, "two-stage"),
        (LINEAR, "w", {}, "two-stage"),
        (LINEAR, "w", {"noise": "any"}, "two-stage"),
        (LINEAR, "w", {"variances": "partial"}, "two-stage"),
        (LINEAR, "w", {"confounding": "any"}, "ancestral"),
        (NONLINEAR, "x", {}, "ancestral"),
        (NONLINEAR, "x", {"graph": "z -> x -> y; z -> y"}, "graph"),
        (CONFOUNDED, "x", {"graph": "x -> y"}, "experiment"),
        (CONFOUNDED, "x", {"confounding": "none"}, "ancestral"),
    ],
)
def test_it_takes_the_first_route_that_applies(data, cause, model, route):
    result = pplci.effect(data, cause, "y", pplci.Model(**model))
    assert (result.method, result.route, result.to_dict()["route"]) == ("auto", route, route)
    assert f"Route {route}, as" in " ".join(str(result).split())
    assert "no guarantee" not in " ".join(str(result).split())
    assert str(result).startswith("MODEL CHECK FAILED") == (data is not LINEAR)
    endpoints = np.array(result.finite_endpoints)
    np.testing.assert_allclose(result.profile(endpoints), np.full(len(endpoints), result.threshold), rtol=1e-6)


def test_the_table_has_every_route_and_ends_with_an_unconditional_rule():
    assert {rule.route for rule in ROUTES} == set(Route)
    assert not ROUTES[-1].features and ROUTES[-1].condition is None


def test_a_failed_check_gives_the_union_of_two_stage_and_ancestral():
    result = pplci.effect(NONLINEAR, "x", "y")
    for method in (RobustTwoStage(), Ancestral(assumes_linearity=False)):
        other = pplci.effect(NONLINEAR, "x", "y", method=method)
        assert other.route == method.name
        assert all(endpoint in result for endpoint in other.finite_endpoints)
        assert result.structural_zero >= other.structural_zero
    assert "no guarantee" in " ".join(str(pplci.effect(NONLINEAR, "x", "y", method="two-stage")).split())


def test_the_experiment_overrides_a_rejected_graph_even_against_its_order():
    assert_equal_results(
        pplci.effect(CONFOUNDED, "x", "y", "y -> x"), pplci.effect(CONFOUNDED, "x", "y", method="experiment")
    )


def test_over_the_search_budget_it_takes_the_ancestral_route(monkeypatch):
    def raise_budget_error(*_):
        raise pplci.BudgetError("Too many orders.")

    expected = pplci.effect(LINEAR, "w", "y", method="ancestral")
    monkeypatch.setattr("pplci.likelihood.gaussian.costs.GaussianCosts.search_lattice", raise_budget_error)
    result = pplci.effect(LINEAR, "w", "y")
    assert result.route == "ancestral"
    assert_equal_results(result, expected)


def test_with_any_confounding_only_experiments_and_the_order_constrain_an_effect():
    results = pplci.effects(LINEAR, pplci.Model(confounding="any"))
    assert results["w", "y"].intervals == [(-np.inf, np.inf)]
    assert results["w", "x"].text == "{0}"
    assert pplci.effect(LINEAR, "y", "w", pplci.Model(confounding="any", tiers=[["w"], ["y"]])).text == "{0}"
    with pytest.raises(pplci.NotApplicableError, match=r"hidden.*'experiment'"):
        pplci.effect(LINEAR, "x", "y", pplci.Model(confounding="any"), method="lrt")
    with pytest.raises(pplci.ModelError, match="Did you mean 'none'"):
        pplci.Model(confounding="nonee")


def test_holm_and_cycles():
    no_edges = np.zeros((3, 3), bool)
    knowledge = BackgroundKnowledge.from_constraints(np.full(3, np.nan), no_edges, no_edges)
    pvalues = np.array([[[np.nan, 0.002, 0.003], [0.5, np.nan, 0.006], [np.nan] * 3]])
    assert np.argwhere(find_ancestral_relations(pvalues, knowledge, 0.01).ancestors[0]).tolist() == [[0, 1], [0, 2]]
    pvalues[0, 1] = 1e-9, np.nan, 1e-9
    relations = find_ancestral_relations(pvalues, knowledge, 0.01)
    assert np.argwhere(relations.contradictory[0]).tolist() == [[0, 1], [1, 0]]
    assert np.argwhere(relations.ancestors[0]).tolist() == [[0, 2], [1, 2]]


def test_experiments_that_contradict_each_other_are_reported():
    frame = simulate_triangle(count=300)
    rows = frame["do"] == "X2"
    frame.loc[rows, "X1"] += frame.X2[rows]
    result = pplci.effect(build_dataset(frame), "X1", "X3", method="ancestral")
    assert "'X1 moves X2', 'X2 moves X1'" in result.notes[-1]


def test_finite_sample_is_claimed_only_with_its_condition_and_for_normal_errors():
    assert pplci.effect(LINEAR, "x", "y", GRAPH).guarantee == "asymptotic"
    result = pplci.effect(LINEAR, "x", "y", GRAPH, method="two-stage")
    assert result.guarantee == "finite-sample"
    assert "if effects are linear and errors normal" in " ".join(str(result).split())
    skewed = s.build_linear_scenario(600, s.ERRORS["lognormal"]).simulate_dataset(1, 0)
    claims = [pplci.effect(skewed, "x", "y", GRAPH, method=name).guarantee for name in ("auto", "two-stage", "split")]
    assert claims == ["asymptotic", "asymptotic", "none"]


def test_overdispersed_counts_widen_the_likelihood_ratio_by_the_sandwich():
    import statsmodels.formula.api as smf

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=500)})
    frame["y"] = rng.poisson(rng.gamma(0.5, 6 + 2 * frame.x))
    model = pplci.Model("x -> y", noise={"y": "count"})
    robust, unadjusted = (
        pplci.effect(frame, "x", "y", model, contrast=(0, 1), method=name) for name in ("auto", "lrt")
    )
    expected = smf.ols("y ~ x", frame).fit(cov_type="HC3").conf_int().loc["x"]
    assert robust.route == "graph"
    assert robust.hull == pytest.approx(tuple(expected), abs=0.02 * np.ptp(expected))
    assert np.ptp(robust.hull) > 2 * np.ptp(unadjusted.hull)
    assert robust.profile(robust.hull) == pytest.approx([robust.threshold] * 2, rel=1e-5)


def test_studies_run_the_new_methods_and_keep_their_own_default():
    study = {"model": "M3.1", "observational": 0.4, "replications": 100}
    assert pplci.run_study(study, workers=1)["method"].tolist() == ["two-stage"]
    study |= {"methods": ["auto", "experiment", "ancestral"], "assume": {"confounding": "any"}}
    table = pplci.run_study(study, workers=1).set_index("method")
    assert table.loc["auto", "width"] == table.loc["experiment", "width"]
    assert table.loc["ancestral", "unbounded"] == 1


# Each scenario, and the limit on its median width: about 15% above the measured one.
SHORT_AUDIT = [
    (partial(s.build_latent_confounder, 500, 1, "hard"), 0.69),
    (partial(s.build_latent_confounder, 500, 1, "constant"), 0.5),
    (partial(s.build_latent_confounder, 500, 1, "soft"), 0.5),
    (partial(s.build_mismeasured_confounder, 500, 1), 0.69),
    (partial(s.build_heteroskedastic_errors, 500, 1), 0.39),
    (partial(s.build_binary_outcome, 500, 0.5), 0.36),
    (partial(s.build_rare_events, 500, 0.05), 0.28),
    (partial(s.build_sparse_counts, 500, 0.02), 0.46),
    (partial(s.build_zero_inflated_outcome, 500, 0.3), 0.66),
    (partial(s.build_quadratic_confounder, 300, 1), 1.04),
    (partial(s.build_interacting_confounders, 300, 1), 0.85),
    (partial(s.build_coded_categories, 100, 1), 1.17),
    (partial(s.build_effect_modifier, 100, 1), 1.42),
    (partial(s.build_intervened_modifier, 200, 1), 2.28),
    (partial(s.build_cubic_cause, 2000, 0.2), 0.83),
    (partial(s.build_heterogeneous_effect, 100), 1.62),
    (partial(s.build_jittered_intervention, 300), 0.49),
    (partial(s.build_intervened_outcome, 200), 0.47),
    (partial(s.build_additional_soft_target, 200), 0.43),
    (partial(s.build_confounded_doses, 300), 1.04),
]
# Weak interventions mostly give unbounded sets. The minimum fraction of bounded ones is half the measured one.
WEAK_INTERVENTION_AUDIT = [
    (partial(s.build_latent_confounder, 500, 1, "weak constant"), 0.01),
    (partial(s.build_latent_confounder, 500, 1, "weak soft"), 0.07),
    (partial(s.build_weak_interventions, 300), 0.05),
]


def format_scenario_id(value):
    return f"{value.func.__name__}{value.args}" if isinstance(value, partial) else None


@pytest.mark.parametrize(("scenario", "max_median_width"), SHORT_AUDIT, ids=format_scenario_id)
def test_it_covers_where_the_model_fails(scenario, max_median_width):
    """0.92 is 95% less two and a half Monte Carlo errors."""
    scores = scenario().evaluate_coverage(330)
    assert scores["covers"].mean() > 0.92
    assert np.isfinite(scores["width"]).all()
    assert scores["width"].median() < max_median_width


@pytest.mark.parametrize("build", [s.build_sparse_counts, s.build_zero_inflated_outcome])
def test_it_covers_where_a_small_arm_misses_the_large_events(build):
    """0.936 is 95% less two Monte Carlo errors."""
    assert build(300, 0.3).evaluate_coverage(1000)["covers"].mean() > 0.936


@pytest.mark.parametrize(("scenario", "min_bounded_fraction"), WEAK_INTERVENTION_AUDIT, ids=format_scenario_id)
def test_it_covers_with_weak_interventions(scenario, min_bounded_fraction):
    scores = scenario().evaluate_coverage(330)
    assert scores["covers"].mean() > 0.92
    assert np.isfinite(scores["width"]).mean() > min_bounded_fraction
