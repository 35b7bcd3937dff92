"""The order test for independent errors of any distribution."""

import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import pplci
from pplci.cli import main
from pplci.diagnostics.model_check import is_model_rejected
from pplci.numerics.independence import StandardizedSample, compute_independence_scores
from pplci.problem.question import Question
from pplci.structure import independence
from tests.support import noisy, scenarios
from tests.support.noisy import ANY
from tests.support.systems import build_dataset, list_variable_names, simulate_observations


def simulate_frame(distribution, variable_count=2, row_count=2000, seed=0):
    values, effects = noisy.simulate_random_systems(
        np.random.default_rng(seed), distribution, 1, variable_count, row_count
    )
    return pd.DataFrame(values[0].T, columns=list_variable_names(variable_count)), effects[0]


def compute_reference_score(values, regressors, node):
    """Hansen's J from its definition, with numerical derivatives in the coefficients."""

    def compute_residuals(response, predictors):
        design = np.vstack((np.ones(values.shape[1]), values[predictors])).T
        residuals = values[response] - design @ np.linalg.lstsq(design, values[response])[0]
        return residuals / np.abs(residuals).mean()

    def compute_features(u):
        raw = np.array([np.clip(u, -4, 4), u / (1 + u * u / 2), 1 / (1 + u * u / 2)])
        return raw - raw.mean(axis=1, keepdims=True)

    u, row_count, regressor_count = compute_residuals(node, regressors), values.shape[1], len(regressors)
    own, given = (
        compute_features(u),
        np.vstack([compute_features(compute_residuals(j, [k for k in regressors if k != j])) for j in regressors]),
    )
    ridge = 1e-3 + regressor_count / (row_count - 1) * (u.var() / 3) ** 5
    variance = np.kron(
        own @ own.T / row_count + ridge * np.eye(3), given @ given.T / row_count + 1e-3 * np.eye(3 * regressor_count)
    )
    w = 1 / (1 + u * u / 2)
    slopes = np.mean([np.abs(u) < 4, w - u * u * w * w, -u * w * w], axis=1)
    root = np.linalg.cholesky(np.linalg.inv(variance)).T
    jacobian = np.kron(slopes[:, None], given @ values[regressors].T / row_count)
    min_objective = np.linalg.lstsq(root @ jacobian, root @ (own @ given.T).ravel() / row_count)[1][0]
    return -2 * chi2.logsf((row_count - 1 - regressor_count) * min_objective, 8 * regressor_count)


def test_the_statistic_is_hansens():
    values = simulate_frame("gamma", 4, 500)[0].to_numpy().T
    actual = compute_independence_scores(
        StandardizedSample.from_values(values[None], None), np.zeros(1, int), np.array([[0, 1]]), np.array([[2, 3]])
    )[0]
    # The cube root's p-value is within 1% of the chi-square's.
    np.testing.assert_allclose(
        actual, [compute_reference_score(values, [0, 1], node) for node in (2, 3)], rtol=0.01, atol=0.01
    )


def test_the_search_keeps_what_enumeration_keeps():
    frame, _ = simulate_frame("laplace", 4, 500, seed=3)
    sample, first = StandardizedSample.from_values(frame.to_numpy().T[None], None), np.zeros(1, int)
    costs = {
        order: sum(
            compute_independence_scores(sample, first, np.array([order[:k]]), np.array([[order[k]]])).item()
            for k in (1, 2, 3)
        )
        for order in itertools.permutations(range(4))
    }
    passing = [order for order, cost in costs.items() if cost <= min(costs.values()) + chi2.isf(0.005, 6)]
    assert 1 < len(passing) < 24
    problem = Question.pose(frame, [("X1", "X2")], ANY).problem.as_linear_gaussian()
    kept = independence.run_independence_order_test(problem, 0.01)
    for node in range(4):
        steps = kept.lattice.iterate_steps(node, kept.limit)
        actual = {frozenset(np.flatnonzero(mask).tolist()) for batch in steps for mask in batch.predecessors}
        assert actual == {frozenset(order[: order.index(node)]) for order in passing}


@pytest.mark.parametrize("distribution", ["laplace", "uniform", "gamma", "lognormal", "t(3)"])
def test_it_identifies_the_direction_at_almost_no_cost_in_width(distribution):
    frame, _ = simulate_frame(distribution)
    result, known = pplci.effect(frame, "X1", "X2", ANY), pplci.effect(frame, "X1", "X2", "X1 -> X2")
    assert (result.route, result.structural_zero) == ("two-stage", False)
    assert np.ptp(known.hull) < np.ptp(result.hull) < 1.03 * np.ptp(known.hull)
    assert pplci.effect(frame, "X2", "X1", ANY).text == "{0}"
    assert any("noise is independent" in clause for clause in result.assumptions)


def test_normal_noise_keeps_the_zero():
    frame, _ = simulate_frame("normal")
    assert pplci.effect(frame, "X1", "X2", ANY).structural_zero
    assert "noise='any'" not in str(pplci.effect(frame, "X1", "X2"))


@pytest.mark.parametrize("distribution", ["lognormal", "two values"])
def test_the_true_order_is_rarely_rejected(distribution):
    values, _ = noisy.simulate_random_systems(np.random.default_rng(0), distribution, 300, 3, 400)
    assert (
        is_model_rejected(Question.pose(noisy.build_observational_dataset(values), [("X1", "X3")], ANY).problem).mean()
        < 0.03
    )


def test_a_named_family_gets_the_same_test_and_an_undeclared_one_gets_advice():
    frame, _ = simulate_frame("laplace")
    assert (
        pplci.effect(frame, "X1", "X2", pplci.Model(noise="laplace")).text == pplci.effect(frame, "X1", "X2", ANY).text
    )
    advice = " ".join(str(pplci.effect(frame, "X1", "X2")).split())
    assert "could settle the direction" in advice
    assert "That assumes that each variable's noise is independent" in advice
    assert "could settle" not in str(pplci.effect(frame, "X1", "X2", "X1 -> X2"))


def test_interventions_and_non_normal_errors_identify_different_directions():
    def draw_noise(size):
        return np.column_stack((rng.normal(size=(size[0], 2)), rng.uniform(-2, 2, (size[0], 2))))

    rng, weights = np.random.default_rng(0), np.diag([0.8] * 3, 1)
    data = build_dataset(simulate_observations(rng, weights, {(): 2000, (0,): 500}, noise=draw_noise))
    pooled = pplci.Model(confounding="none")
    both = pooled.replace(noise="any")
    assert not pplci.effect(data, "X1", "X2", both).structural_zero
    assert not pplci.effect(data, "X3", "X4", both).structural_zero
    assert pplci.effect(data, "X3", "X4", pooled).structural_zero


@pytest.mark.parametrize(
    "scenario", [noisy.build_confounded_pair("uniform", 2000, 1), noisy.build_heteroskedastic_pair("gamma", 2000, 1)]
)
def test_if_no_order_passes_the_check_fails_and_the_set_widens(scenario):
    data = scenario.simulate_dataset(1, 0)
    result = pplci.effect(data, "x", "y", ANY)
    assert (result.route, result.structural_zero) == ("ancestral", True)
    assert result.model_check == pplci.check(data, ANY).model_check
    assert "dependent noise" in set(pplci.check(data, ANY).to_frame()["kind"])


def test_knowledge_is_binding():
    frame, _ = simulate_frame("uniform", 3, seed=1)
    result = pplci.effect(frame, "X1", "X3", ANY.replace(tiers=[["X3"], ["X1", "X2"]]))
    assert result.text == "{0}"
    assert result.model_check.failed


def test_covariates_are_adjusted_for():
    frame, _ = simulate_frame("uniform")
    age, batch = np.random.default_rng(1).lognormal(size=len(frame)), np.arange(len(frame)) // 5
    frame = frame.add(3 * age + 5 * np.sin(batch), axis=0).assign(age=age, batch=pd.Categorical(batch))
    result = pplci.effect(pplci.Dataset(frame, covariates=["age", "batch"]), "X1", "X2", ANY)
    assert (result.route, result.structural_zero, 0.8 in result) == ("two-stage", False, True)


@pytest.mark.parametrize("role", ["cluster", "time"])
def test_with_dependent_rows_it_is_skipped_with_a_note(role):
    data = pplci.Dataset(simulate_frame("uniform")[0].assign(t=np.arange(2000) // 4), **{role: "t"})
    result = pplci.effect(data, "X1", "X2", ANY)
    assert result.text == pplci.effect(data, "X1", "X2").text
    assert any("needs independent rows" in note for note in result.notes)


def test_over_budget_or_with_few_rows_it_is_skipped_with_a_note(monkeypatch):
    frame, _ = simulate_frame("uniform", 4)
    assert any("20 rows for each" in note for note in pplci.effect(frame[:60], "X1", "X4", ANY).notes)
    monkeypatch.setattr(independence, "_MAX_WORK", 50_000)
    result = pplci.effect(frame, "X1", "X4", ANY)
    assert result.structural_zero
    assert any("budget" in note for note in result.notes)


def test_a_sample_of_the_rows_does_not_depend_on_their_order_or_units(monkeypatch):
    monkeypatch.setattr(independence, "_TARGET_WORK", 0)
    frame, _ = simulate_frame("gamma", 3, 5000)
    first = pplci.effect(frame, "X1", "X3", ANY)
    second = pplci.effect(1e6 * frame.sample(frac=1, random_state=0)[["X3", "X1", "X2"]] + 1e9, "X1", "X3", ANY)
    assert any("sample of 2,000 rows" in note for note in first.notes)
    assert first.text == second.text
    assert first.model_check.pvalue == pytest.approx(second.model_check.pvalue, rel=1e-6)


def test_a_constant_intervention_value_and_a_variable_that_is_always_set():
    scenario = scenarios.build_linear_scenario(600, scenarios.ERRORS["uniform"], (), {"noise": "any"})
    arms = [scenarios.Arm(600, {"z": lambda _: 1.0}), scenarios.Arm(600, {"z": lambda _: 2.0, "w": lambda _: 0.0})]
    result = pplci.effect(scenario._replace(arms=arms).simulate_dataset(1, 0), "x", "y", ANY)
    assert (0.5 in result, result.structural_zero) == (True, False)


def test_jobs_that_need_a_likelihood_refuse_it_by_name():
    frame, known = simulate_frame("uniform", row_count=100)[0], ANY.replace(graph="X1 -> X2")
    jobs = [
        lambda: pplci.fit(frame, known),
        lambda: pplci.posterior(frame, "X1", "X2", known),
        lambda: pplci.effect(frame, "X1", "X2", known, method="split"),
        lambda: pplci.effect(frame, "X1", "X2", known, method="lrt"),
        lambda: pplci.simulate(pplci.Model.load("M2.1").replace(noise="any"), 10),
        lambda: known.replace(mechanisms={"X2": "a * X1^2"}),
    ]
    for job in jobs:
        with pytest.raises(pplci.PplciError, match="noise='any'"):
            job()


def test_files_studies_and_the_command_line_take_it(tmp_path, capsys):
    frame, _ = simulate_frame("uniform")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "model.toml").write_text('format = 1\nnoise = "any"\n')
    assert pickle.loads(pickle.dumps(ANY)).noise is ANY.noise
    for options in (["--noise", "any"], ["--model", str(tmp_path / "model.toml")]):
        main(["effect", str(tmp_path / "rows.csv"), "--cause", "X1", "--outcome", "X2", "--json", *options])
        assert json.loads(capsys.readouterr().out)["structural_zero"] is False
    study = {"model": "M2.1", "noise": "laplace", "n": 2000, "observational": 1.0, "methods": ["auto"]}
    table = pplci.run_study(study | {"assume": {"noise": "any"}, "replications": 20}, workers=1)
    assert table["width"][0] < 0.15


def test_split_skips_only_orders_that_add_nothing(monkeypatch):
    from pplci.likelihood.profile import LocalProfile

    values, _ = noisy.simulate_random_systems(np.random.default_rng(0), "laplace", 1, 3, 300, probability=0)
    decisions, test, model = [], LocalProfile.stays_within, pplci.Model(noise="laplace")
    monkeypatch.setattr(LocalProfile, "stays_within", lambda *given: decisions.append(test(*given)) or decisions[-1])
    with_skipping = pplci.effect(noisy.build_observational_dataset(values), "X1", "X3", model, method="split")
    monkeypatch.setattr(LocalProfile, "stays_within", lambda *_: False)
    full = pplci.effect(noisy.build_observational_dataset(values), "X1", "X3", model, method="split")
    assert any(decisions)
    assert (with_skipping.intervals, with_skipping.pieces) == (full.intervals, full.pieces)
