"""The model check that results run on first use."""

import gc
import pickle

import pytest

import pplci
from pplci.diagnostics.model_check import run_model_check
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.results.diagnosis import DeferredCheck
from tests.support.systems import build_dataset, simulate_triangle

DATA = build_dataset(simulate_triangle(count=30))
CHECKED_PROBLEMS = []


def record_check(problem):
    """It is at module level, as results pickle it."""
    CHECKED_PROBLEMS.append(problem)
    return run_model_check(problem)


@pytest.fixture
def checked_problems(monkeypatch):
    """A list that grows by one with each deferred model check."""
    CHECKED_PROBLEMS.clear()
    initialize = DeferredCheck.__init__
    monkeypatch.setattr(DeferredCheck, "__init__", lambda self, problem, *_: initialize(self, problem, record_check))
    return CHECKED_PROBLEMS


def test_the_check_runs_on_first_use_and_once_for_all_pairs(checked_problems):
    results = pplci.effects(DATA)
    assert all(result.text for result in results.values())
    pickle.dumps(results)
    assert not checked_problems
    assert "Model check" in str(results)
    assert all(result.model_check is results.model_check for result in results.values())
    assert len(checked_problems) == 1


def test_a_comparison_runs_one_check_for_all_its_methods(checked_problems):
    comparison = pplci.compare(DATA, "X1", "X3", methods=["lrt", "split"])
    assert not checked_problems
    assert comparison.to_frame()["model_check_pvalue"].nunique() == 1
    assert len(checked_problems) == 1


def test_a_result_pickled_before_its_check_is_equal_after():
    result = pplci.effect(DATA, "X1", "X3", method="two-stage")
    restored = pickle.loads(pickle.dumps(result))
    assert restored == result
    assert restored.model_check == pplci.check(DATA).model_check
    assert str(restored) == str(result)
    assert result != pplci.effect(DATA, "X1", "X3", alpha=0.1)


def test_only_the_newest_result_retains_search_tables_and_only_until_its_check():
    def count_tables():
        gc.collect()
        return sum(type(item) is GaussianCosts for item in gc.get_objects())

    results = [pplci.effect(DATA, "X1", "X3", method="two-stage")]
    initial_count = count_tables()
    results += [pplci.effect(DATA, "X1", "X3", method="two-stage") for _ in range(3)]
    assert count_tables() == initial_count
    assert b"GaussianCosts" not in pickle.dumps(results[-1])
    assert results[-1].model_check == results[0].model_check
    assert count_tables() < initial_count
