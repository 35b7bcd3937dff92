"""Every verb on an unknown or partly known graph whose variables have different families."""

import pickle
from unittest import mock

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import pplci
from tests.support.mixed_oracle import enumerate_edge_probabilities, enumerate_split_set
from tests.support.mixed_systems import MixedSystem, simulate_study

CHAIN = [("x0", "x1"), ("x1", "x2"), ("x0", "x2")]


def build_study(families, row_count=400, seed=0, **design):
    rng = np.random.default_rng(seed)
    system = MixedSystem(families, rng, edges=CHAIN)
    return system, *simulate_study(system, rng, row_count, **design)


@pytest.fixture(scope="module")
def labelled():
    """x0 is binary, x1 is a category of text, and x2 is a count."""
    system, frame, _, _ = build_study(["binary", "categorical", "poisson"])
    frame["x1"] = np.array(["east", "north", "south"])[frame["x1"].astype(int)]
    return system, frame, pplci.Dataset(frame)


@pytest.mark.parametrize(
    "knowledge",
    [{}, {"tiers": [["x0"], ["x1", "x2"]]}, {"forbidden": [("x2", "x0")]}, {"graph": "x0 -- x1; x1 -- x2; x0 -- x2"}],
)
def test_default_takes_no_direction_from_the_families(knowledge):
    system, *_, data = build_study(["binary", "poisson", "gamma"])
    declared = pplci.effect(data, "x0", "x2", system.build_model(**knowledge))
    undeclared = pplci.effect(data, "x0", "x2", pplci.Model(**knowledge))
    assert (declared.intervals, declared.structural_zero) == (undeclared.intervals, undeclared.structural_zero)
    assert any("takes no direction" in note for note in declared.notes)


def test_default_adjusts_for_a_categorical_variable_by_its_indicators(labelled):
    system, frame, data = labelled
    indicators = pd.get_dummies(frame, drop_first=True, dtype=float)
    expected = pplci.effect(pplci.Dataset(indicators), "x0", "x2")
    assert np.allclose(pplci.effect(data, "x0", "x2", system.build_model()).intervals, expected.intervals)


@pytest.mark.parametrize("method", ["auto", "split"])
def test_a_categorical_variable_is_a_cause_or_by_level_an_outcome(labelled, method):
    system, _, data = labelled
    model, rng = system.build_model(tiers=[["x0"], ["x1", "x2"]]), np.random.default_rng(1)
    result = pplci.effect(data, "x1", "x2", model, method=method, contrast=("east", "south"))
    assert system.compute_effect("x1", "x2", (0, 2), 50_000) in result and np.isfinite(result.hull).all()
    low, high = ((system.simulate(50_000, rng, {"x0": value})["x1"] == 0).mean() for value in (0, 1))
    result = pplci.effect(data, "x0", "x1=east", model, method=method)
    assert high - low in result and np.ptp(result.hull) < 0.9
    with pytest.raises(pplci.DataError, match="has no mean"):
        pplci.effect(data, "x0", "x1", model, method=method)


def test_fit_equals_the_best_compiled_fit_over_all_orders():
    system, *_, data = build_study(["categorical", "ordinal", "gamma"], hard=["x1"], soft=["x2"], arm_row_count=100)
    fitted = pplci.fit(data, system.build_model())
    known = pplci.fit(data, system.build_model(nx.DiGraph(fitted.graph.edges)))
    assert fitted.loglik == pytest.approx(known.loglik, abs=1e-5)
    for name in system.names:
        assert fitted.graph.nodes[name].get("values", {}) == pytest.approx(
            known.graph.nodes[name].get("values", {}), abs=1e-3
        )
    for order in (["x0", "x2", "x1"], ["x2", "x1", "x0"], ["x1", "x0", "x2"]):
        assert pplci.fit(data, system.build_model(tiers=[[name] for name in order])).loglik <= fitted.loglik + 1e-6


@pytest.mark.parametrize("families", [["binary", "poisson", "gamma"], ["normal", "categorical", "ordinal"]])
def test_split_equals_enumeration_over_orders(families):
    system, frame, targets, data = build_study(families, hard=["x1"], arm_row_count=100)
    evaluation = np.arange(len(frame)) % 2 == 0
    result = pplci.effect(
        data, "x0", "x2", system.build_model(), method="split", contrast=(0, 1), evaluation=evaluation
    )
    has_zero, intervals = enumerate_split_set(system, frame, targets, evaluation, "x0", "x2")
    assert result.structural_zero == has_zero
    hull = np.min(result.intervals), np.max(result.intervals)
    assert hull == pytest.approx((np.min(intervals), np.max(intervals)), abs=0.02 * np.ptp(intervals))


@pytest.mark.parametrize("families", [["binary", "poisson", "gamma"], ["normal", "categorical", "ordinal"]])
def test_edge_probabilities_equal_enumeration(families):
    system, frame, targets, data = build_study(families, 120, hard=["x1"], arm_row_count=30)
    result = pplci.posterior(data, "x0", "x2", system.build_model(), contrast=(0, 1), draws=250)
    expected = enumerate_edge_probabilities(system, frame, targets, 2000)
    assert result.edge_probabilities.to_numpy() == pytest.approx(expected, abs=0.02)
    assert ((expected > 0.1) & (expected < 0.9)).any() and result.pareto_k < 0.7


def test_posterior_of_the_effect_matches_the_likelihood_on_the_true_graph():
    system, *_, data = build_study(["binary", "poisson", "normal"], 3000, hard=["x1"], soft=["x2"], arm_row_count=300)
    result = pplci.posterior(data, "x0", "x2", system.build_model(required=CHAIN), draws=250)
    expected = pplci.effect(data, "x0", "x2", system.build_model(nx.DiGraph(CHAIN)), method="lrt")
    assert result.draws.mean() == pytest.approx(expected.estimate, abs=0.15 * expected.standard_error)
    assert result.draws.std() == pytest.approx(expected.standard_error, rel=0.1)


def test_posterior_reports_its_approximation_and_what_directs_the_edges(labelled):
    system, frame, _ = labelled
    data = pplci.Dataset(frame.assign(age=np.random.default_rng(0).normal(50, 10, len(frame))), covariates=["age"])
    result = pickle.loads(pickle.dumps(pplci.posterior(data, "x0", "x2", system.build_model(), draws=50)))
    assert f"k = {result.pareto_k:.2f}" in result.computation and not result.problems
    assert any("form of the declared families" in note for note in result.notes)
    assert not result.model_check.failed and result.predictive_check()["pvalue"].min() > 0.05
    fitted = pplci.fit(data, system.build_model())
    log_likelihood = result.with_log_likelihood().log_likelihood["rows"].sum("row")
    assert fitted.loglik - 30 < log_likelihood.mean() < fitted.loglik


def test_check_finds_a_wrong_family_in_the_best_order():
    system, *_, data = build_study(["binary", "normal", "negative-binomial"], 1500)
    assert not pplci.check(data, system.build_model()).model_check.failed
    assert pplci.check(data, pplci.Model(noise={"x0": "binary", "x2": "poisson"})).model_check.failed


@pytest.mark.parametrize("method", ["auto", "split"])
def test_plan_from_a_pilot_prefers_the_experiment_on_the_cause(labelled, method):
    system, _, data = labelled
    designs = {"observe": [pplci.Do((), 20)], "randomize": [pplci.Do("x0", 400, mean=value, sd=0) for value in (0, 1)]}
    ranked = pplci.plan(data, "x0", "x2", 800, system.build_model(), designs=designs, method=method, replications=10)
    assert list(ranked.designs) == ["randomize", "observe"]


def test_too_many_variables_are_refused_before_any_fit(monkeypatch):
    monkeypatch.setattr("pplci.likelihood.nodes.NodeLikelihood.differentiate", None)
    rng = np.random.default_rng(0)
    system = MixedSystem(["binary", "normal"] * 5 + ["poisson"], rng, 0.2)
    data, model = simulate_study(system, rng, 300)[-1], system.build_model()
    for run_job in (
        lambda: pplci.fit(data, model),
        lambda: pplci.effect(data, "x0", "x1", model, method="split"),
        lambda: pplci.posterior(data, "x0", "x1", model),
    ):
        with pytest.raises(pplci.BudgetError, match="10 variables"):
            run_job()


def test_values_outside_a_family_are_refused():
    *_, data = build_study(["binary", "normal", "poisson"])
    with pytest.raises(pplci.DataError, match="'x1' is declared gamma"):
        pplci.fit(data, pplci.Model(noise={"x1": "gamma"}))


def test_split_on_few_rows_widens_in_bounded_work():
    system, *_, data = build_study(["binary", "poisson", "binary"], 24)
    with mock.patch("pplci.likelihood.profile.maximize", side_effect=AssertionError("Root finding can take minutes.")):
        result = pplci.effect(data, "x0", "x2", system.build_model(), method="split")
    assert result.structural_zero and np.ptp(result.hull) > 1


def test_the_profile_of_split_meets_its_threshold_at_the_endpoints():
    system, *_, data = build_study(["binary", "ordinal", "gamma"])
    result = pplci.effect(data, "x0", "x2", system.build_model(), method="split")
    assert result.profile(np.array(result.intervals[0])) == pytest.approx(2 * np.log(20), abs=0.4)
