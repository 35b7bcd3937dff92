"""The model check, and its account of what fails."""

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.diagnostics.model_check import is_model_rejected
from tests.support import oracle, scenarios
from tests.support.systems import (
    TRIANGLE,
    build_dataset,
    simulate_observations,
    simulate_random_frame,
    simulate_triangle,
)


def compute_rejection_rate(scenario, replicates=400):
    return is_model_rejected(scenario.simulate_question(replicates).problem).mean()


def test_it_holds_its_level_in_small_regimes_of_many_variables():
    study = {"size": 8, "n": 450, "observational": 0.11, "check": True, "replications": 300}
    assert pplci.run_study(study, workers=1)["check_failed"][0] < 0.025


@pytest.mark.parametrize("targets", [(), ("z", "y")])
@pytest.mark.parametrize("errors", ["normal", "t(3)", "lognormal"])
def test_it_holds_its_level_whatever_the_errors(errors, targets):
    assert compute_rejection_rate(scenarios.build_linear_scenario(400, scenarios.ERRORS[errors], targets)) < 0.025


@pytest.mark.parametrize("errors", ["normal", "t(3)"])
def test_it_has_power_against_nonlinearity_under_heavy_tails(errors):
    assert compute_rejection_rate(scenarios.build_bounded_quadratic(scenarios.ERRORS[errors], 1000, 0.1), 100) > 0.85


def test_a_sparse_column_does_not_mask_a_departure():
    frame = simulate_departure("shifted mechanism").to_frame()
    frame["rare"] = np.random.default_rng(0).random(len(frame)) < 0.003
    assert pplci.check(build_dataset(frame)).model_check.pvalue < 1e-12


@pytest.mark.parametrize("trial", ["hard", "constant", "soft"])
def test_it_reports_confounding_when_the_experiment_disagrees(trial):
    result = pplci.effect(
        scenarios.build_latent_confounder(2000, 1, trial).simulate_dataset(1, 0), "x", "y", method="two-stage"
    )
    warning = " ".join(str(result).split("\n\n")[0].split())
    assert warning.startswith("MODEL CHECK FAILED")
    assert "A hidden common cause is a likely reason" in warning


def test_every_question_gets_the_same_check_and_prints_it_first():
    data = simulate_departure("nonlinearity")
    designs = {"watch": [pplci.Do((), 20)]}
    results = [
        pplci.effect(data, "X2", "X3", method="split", alpha=0.2),
        pplci.effects(data),
        pplci.posterior(data, "X1", "X2"),
        pplci.plan(data, "X1", "X2", 20, designs=designs, replications=10),
    ]
    for result in results:
        assert result.model_check == pplci.check(data).model_check
        assert str(result).startswith("MODEL CHECK FAILED")


@pytest.mark.parametrize("method", ["experiment", "ancestral", "two-stage", "split", "lrt"])
def test_a_named_method_runs_no_check_until_it_is_read(method, monkeypatch):
    monkeypatch.delattr("pplci.diagnostics.model_check.OrderTester")
    result = pplci.effect(build_dataset(simulate_triangle()), "X1", "X3", method=method)
    assert 0.5 in result
    with pytest.raises(NameError):
        print(result)


def test_holding_out_each_experiment_shows_whether_the_model_predicts_it():
    true_model = pd.concat(pplci.check(build_dataset(simulate_triangle(seed, 400))).predictions for seed in range(15))
    assert len(true_model) == 90
    assert true_model["agrees"].mean() > 0.9
    data = scenarios.build_latent_confounder(2000, 1).simulate_dataset(1, 0)
    [row] = pplci.check(data, "x -> y").predictions.itertuples()
    observational, trial = (data.to_frame().query(f"do == '{label}'") for label in ("", "x"))
    assert row.predicted == pplci.effect(build_dataset(observational), "x", "y", "x -> y").text
    assert row.experiment == pplci.effect(build_dataset(trial), "x", "y").text
    assert row.decisive
    assert not row.agrees
    assert "DISAGREES" in str(pplci.check(data, "x -> y"))


def test_its_statistic_from_raw_rows():
    frame = simulate_observations(
        np.random.default_rng(0), TRIANGLE, {(): 4000, (0,): 4000}, noise=np.random.default_rng(0).uniform
    )
    check, rows = pplci.effect(build_dataset(frame), "X1", "X2").model_check, oracle.Rows(frame)
    saturated_deviance = sum(
        oracle.Rows(part).compute_graph_deviance([(), (0,), (0, 1)], False)
        for _, part in frame.assign(do="").groupby(frame["do"])
    )
    saturated_deviance -= 4000 * (np.log(2 * np.pi * frame.query("do == 'X1'").X1.var(ddof=0)) + 1)
    assert check.df == 7
    assert check.statistic == pytest.approx(
        min(rows.compute_graph_deviance(g, False) for g in oracle.enumerate_graphs(3)) - saturated_deviance, rel=2e-3
    )


def test_a_missing_check_is_reported():
    result = pplci.effect(build_dataset(simulate_triangle().query("do == ''").head(7)), "X1", "X2")
    assert result.model_check.pvalue is None
    assert "none, as the rows are too few" in str(result)


def simulate_departure(kind):
    frame, rng = simulate_triangle(count=400), np.random.default_rng(1)
    if kind == "shifted mechanism":
        frame.loc[frame["do"] == "X1", "X3"] += 0.8
    elif kind == "nonlinearity":
        frame.loc[frame["do"] != "X3", "X3"] += 0.25 * frame.X1**2
    else:
        rows = frame["do"] == "X3"
        frame.loc[rows, "X3"] = 0.7 * frame.X2[rows] + rng.normal(size=400)
    return build_dataset(frame)


@pytest.mark.parametrize(
    ("kind", "regime"),
    [("shifted mechanism", "do(X1)"), ("nonlinearity", "all"), ("target still depends", "do(X3)")],
)
def test_the_first_finding_is_the_true_departure(kind, regime):
    diagnosis = pplci.check(simulate_departure(kind))
    assert diagnosis.findings[0][:3] == ("X3", regime, kind)
    assert diagnosis.model_check.failed
    assert str(pplci.effect(simulate_departure(kind), "X1", "X2")).startswith("MODEL CHECK FAILED")


def test_true_models_seldom_have_findings_and_false_declarations_do():
    data = build_dataset(simulate_triangle(count=400))
    assert sum(bool(pplci.check(build_dataset(simulate_triangle(seed))).findings) for seed in range(100)) <= 9
    assert pplci.check(data, "X1 -> X2 -> X3").findings[0][:3] == ("X3", "all", "missing edge")
    unequal_variances = build_dataset(simulate_triangle(count=400, sd=np.array([1, 1, 2])))
    assert pplci.check(unequal_variances, pplci.Model(variances="equal")).findings[0][:3] == (
        "X3",
        "all",
        "unequal variance",
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_columns_order_does_not_choose_among_orders_that_tie(seed):
    frame = simulate_random_frame(seed, 5, {(): 200, (2,): 100})
    first, second = (pplci.effect(build_dataset(rows), "X1", "X2").model_check for rows in (frame, frame.iloc[:, ::-1]))
    assert first.pvalue == pytest.approx(second.pvalue)
