"""What every method declares, and what its results compute on demand."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.methods.runner import METHODS

TRIAL = pd.read_csv("examples/trial.csv")
DATA = pplci.Dataset(TRIAL, intervention="do")
OBSERVED = pplci.Dataset(TRIAL[:25].drop(columns="do"))
CHAIN = "age -> dose -> marker -> response; dose -> response; age -> response"


@pytest.mark.parametrize(
    ("data", "model", "method"),
    [
        *((DATA, None, method) for method in ("auto", "experiment", "ancestral", "two-stage", "split", "lrt")),
        (OBSERVED, None, "learn-then-fit"),
        (OBSERVED, CHAIN, "auto"),
        (OBSERVED, CHAIN, "dual"),
        (OBSERVED, "age -> dose -> response; dose <-> response", "auto"),
        (OBSERVED, pplci.Model(CHAIN, confounding=0.02), "auto"),
    ],
)
def test_zero_leaves_the_set_at_the_pvalue(data, model, method):
    def solve_at(alpha):
        return pplci.effect(data, "dose", "response", model, method=method, alpha=alpha)

    pvalue = solve_at(0.05).pvalue
    assert 1e-12 < pvalue < 0.99
    assert 0 in solve_at(pvalue * 0.999)
    assert 0 not in solve_at(pvalue * 1.001)
    assert solve_at(0.5).pvalue == pytest.approx(pvalue, rel=1e-4)


def test_a_structural_zero_that_no_level_rejects_has_a_pvalue_of_1():
    assert pplci.effect(OBSERVED, "dose", "marker").pvalue == 1
    assert pplci.effect(DATA, "response", "dose", CHAIN).pvalue == 1


def test_a_weak_experiment_with_a_modifier_tests_the_shift_over_both_arms():
    rng = np.random.default_rng(0)
    treated = np.arange(2000) < 1000
    age = rng.normal(1.5 * treated, 1)
    columns = {
        "x": treated + rng.normal(0, 12, 2000),
        "y": treated * (2 * age - 0.8) + rng.normal(0, 0.3, 2000),
        "age": age,
    }
    data = pplci.Dataset(columns, intervention=np.where(treated, "x", ""), soft=True, covariates=["age"])
    result = pplci.effect(data, "x", "y")
    # The shift in y is -0.8 at the observational mean age, and 0.7 at the pooled one.
    assert result.shifts.outcome.estimate == pytest.approx(2 * age.mean() - 0.8, abs=0.06)
    assert 0.7 in result and 0 not in result
    assert 0 in pplci.effect(data, "x", "y", alpha=result.pvalue * 0.99)


@pytest.mark.parametrize(
    ("model", "method", "clause"),
    [
        (None, "auto", "the intervention reaches response only through dose"),
        (pplci.Model(confounding="none"), "auto", "effects are linear"),
        (CHAIN, "auto", "the declared graph is right"),
        ("age -> dose -> response; dose <-> response", "auto", "the intervention reaches response only through dose"),
        (None, "ancestral", "no confounding is left after adjusting for all that comes earlier"),
        (CHAIN, "two-stage", "response is linear in dose and in what is adjusted for"),
        (None, "lrt", "each variable has its own error variance"),
    ],
)
def test_a_pickled_result_keeps_its_assumptions_and_callbacks(model, method, clause):
    result = pplci.effect(DATA, "dose", "response", model, method=method)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.assumptions == result.assumptions
    assert any(assumption.startswith(clause) for assumption in restored.assumptions)
    assert restored.pvalue == result.pvalue
    np.testing.assert_array_equal(restored.profile([0.1, 0.5]), result.profile([0.1, 0.5]))


@pytest.mark.parametrize(
    ("method", "reason"),
    [("lrt", "noise='any' names none"), ("dual", "the model allows any"), ("ancestral", None), ("auto", None)],
)
def test_the_first_violated_restriction_gives_the_reason(method, reason):
    question = pplci.Question.pose(DATA, None, pplci.Model(noise="any", confounding="any"))
    objection = METHODS[method].objection(question)
    assert objection is None if reason is None else reason in objection


def test_only_methods_that_search_declare_a_wide_table_too_costly():
    data = pplci.Dataset(np.random.default_rng(0).normal(size=(200, 40)))
    problem = pplci.Question.pose(data, None, pplci.Model()).problem
    within_limit = [name for name, method in METHODS.items() if method.get_cost_objection(problem) is None]
    assert within_limit == ["auto", "experiment", "ancestral"]
