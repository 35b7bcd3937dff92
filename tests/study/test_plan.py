"""Plans that can be run, and numbers of rows against the textbook's."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.power import TTestIndPower

import pplci
from pplci.study import design_simulation
from tests.support.systems import CLASSICAL

TRUTH = pplci.Model.load("M2.1")
TWO_ARMS = {"trial": [pplci.Do("X1", 2, levels=[0, 1])]}


def pilot():
    rng = np.random.default_rng(0)
    treated, lamp, heat = rng.random(80) < 0.25, rng.integers(0, 256, 80), rng.lognormal(size=80)
    reading = treated + 0.01 * lamp + heat + rng.normal(size=80)
    return pd.DataFrame({"drug": np.where(treated, "yes", "no"), "lamp": lamp, "heat": heat, "reading": reading})


def get_values_by_target(plan):
    arms = [arm for design in plan.designs.values() for arm in design if arm.targets]
    assert all(arm.levels for arm in arms)
    return {name: {dose for arm in arms if arm.targets == (name,) for dose in arm.levels} for name in pilot()}


def test_doses_are_those_that_the_pilot_shows():
    frame = pilot()
    plan = pplci.plan(frame, "drug", "reading", 60, replications=10)
    doses = get_values_by_target(plan)
    assert doses["drug"] == {0, 1} and "do(drug) at no and yes, 0% observational" in plan.designs
    assert all(dose % 1 == 0 for dose in doses["lamp"])
    for name in ("lamp", "heat", "reading"):
        low, high = frame[name].agg(["min", "max"])
        assert low <= min(doses[name]) < low + 0.02 * (high - low) and 0.98 * high < max(doses[name]) <= high


def test_limits_take_the_place_of_the_range_even_with_spreads():
    limits = {"lamp": (10, 20), "heat": (0, 0.5)}
    plan = pplci.plan(
        pilot(), "lamp", "reading", 60, targets=["lamp", "heat", "drug"], limits=limits, spreads=[2], replications=10
    )
    doses = get_values_by_target(plan)
    assert doses["lamp"] == {10, 12, 15, 18, 20} and doses["heat"] == {0, 0.125, 0.25, 0.375, 0.5}
    assert doses["drug"] == {0, 1}


def test_levels_are_set_in_equal_shares():
    frame = pplci.simulate(TRUTH, 0, pplci.Do("X1", 90, levels=[0, 5, 7])).to_frame()
    assert frame["X1"].value_counts().to_dict() == {0: 30, 5: 30, 7: 30}


def test_rows_for_a_power_are_those_of_the_t_test():
    effect = pplci.total_effects(TRUTH).loc["X1", "X2"] / np.sqrt(TRUTH.graph.nodes["X2"].get("variance", 1))
    plan = pplci.plan(
        TRUTH, "X1", "X2", model="X1 -> X2", power=0.8, designs=TWO_ARMS, method=CLASSICAL, replications=2000
    )
    # The chance has an error of 0.009, which is 2.5% of the rows, and the search stops within 3%.
    assert plan.budget == pytest.approx(2 * TTestIndPower().solve_power(effect, alpha=0.05, power=0.8), rel=0.08)
    assert plan.goal_met and sum(arm.rows for arm in plan.best) == plan.budget
    assert str(plan).startswith(f"It takes about {plan.budget} new rows")


def test_rows_for_a_width_follow_the_standard_error():
    plan = pplci.plan(TRUTH, "X1", "X2", width=0.3, targets=["X1"], limits={"X1": (0, 1)}, replications=100)
    variance = TRUTH.graph.nodes["X2"].get("variance", 1)
    assert plan.budget == pytest.approx(variance * (4 * 1.96 / 0.3) ** 2, rel=0.05)
    assert plan.best[0].levels == (0, 1)


def test_a_goal_out_of_reach_is_said_to_be():
    plan = pplci.plan(TRUTH, "X2", "X1", 200, power=0.8, replications=20)
    assert plan.goal_met is False and str(plan).startswith("No design of 200 new rows")


def test_the_analysis_takes_the_true_models_assumptions_but_not_its_graph():
    watch = {"watch": [pplci.Do((), 2000)]}
    equal = TRUTH.replace(variances="equal")
    chances = [
        pplci.plan(truth, "X1", "X2", 2000, model, designs=watch, replications=20).to_frame()["excludes_zero"][0]
        for truth, model in ((equal, None), (equal, pplci.Model()), (TRUTH.replace(variances="unequal"), None))
    ]
    assert chances[0] > 0.8 and chances[1:] == [0, 0]


def test_ties_go_to_the_design_that_intervenes_least():
    designs = {
        "both": [pplci.Do("X1", 50), pplci.Do("X2", 50)],
        "one": [pplci.Do("X1", 100)],
        "none": [pplci.Do((), 100)],
    }
    plan = pplci.plan(TRUTH, "X2", "X1", 100, "X1 -> X2", designs=designs, method="two-stage", replications=10)
    assert list(plan.designs) == ["none", "one", "both"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Give a budget"),
        ({"power": 80}, "such as 0.8"),
        ({"width": 0}, "positive"),
        ({"budget": 50, "limits": {"X1": (2, 1)}}, "lowest and a highest"),
        ({"budget": 50, "limits": {"X9": (0, 1)}}, "X9"),
        ({"budget": 50, "values": {"X1": 2}}, "a mean and a standard deviation"),
        ({"budget": 50, "spreads": "wide"}, "finite numbers"),
        ({"budget": 50, "designs": {"mine": "X1"}}, "pplci.Do"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.plan(TRUTH, "X1", "X2", **options)


def test_designs_that_the_method_cannot_analyse_are_left_out_by_name():
    plan = pplci.plan(TRUTH, "X1", "X2", 50, method="experiment", observational=0.5, spreads=2, replications=10)
    assert plan.best[1].targets == ("X1",) and "observational rows only" not in plan.designs
    assert "'observational rows only'" in plan.notes[-1]


def test_a_mistake_shows_before_the_pilot_is_sampled(monkeypatch):
    monkeypatch.delattr("pplci.study.pilot.sample_posterior")
    with pytest.raises(pplci.DataError, match="Did you mean 'lamp'"):
        pplci.plan(pilot(), "drug", "reading", 50, targets=["lmp"])


def test_designs_that_are_plainly_behind_stop_early_and_the_best_are_as_in_a_full_run(monkeypatch):
    def planned():
        return pplci.plan(pplci.Model.load("M3.1"), "X1", "X3", 120, replications=100, method="lrt")

    raced = planned()
    monkeypatch.setattr(design_simulation, "SCREENING_REPLICATION_COUNT", 100)
    full = planned()
    assert "plainly behind stopped at 50" in raced.notes[0] and "stopped" not in full.notes[0]
    assert raced.to_frame()[:4].equals(full.to_frame()[:4])
    assert len(raced.to_frame()) == len(full.to_frame())


def test_slow_simulation_has_a_first_round_and_the_same_best_designs(monkeypatch):
    def run_plan():
        return pplci.plan(pplci.Model.load("M3.1"), "X1", "X3", 120, replications=20, method="two-stage")

    monkeypatch.setattr(design_simulation, "compute_batch_size", lambda *arguments: 5)
    raced = run_plan()
    monkeypatch.setattr(design_simulation, "_FIRST_ROUND_REPLICATION_COUNT", 1)
    full = run_plan()
    assert "plainly behind stopped at 10." in raced.notes[0] and "stopped" not in full.notes[0]
    assert raced.to_frame()[:2].equals(full.to_frame()[:2])
