"""Results equal the recorded ones, up to rounding and rewording. See record.py for how to record them."""

import pytest

from tests.regression.cases import CASES
from tests.regression.comparison import find_differences, load_expected, run_case

EXPECTED = load_expected()
# One case for each branch of the default method: its route, and whether its model check fails.
ROUTE_CASES = {
    "default/graph": ("graph", False),
    "default/declared-instrument": ("graph", False),
    "default/experiment": ("experiment", False),
    "default/experiment-after-graph-failure": ("experiment", True),
    "default/two-stage": ("two-stage", False),
    "default/ancestral-after-check-failure": ("ancestral", True),
    "default/ancestral-outer-set": ("ancestral", False),
    "default/ancestral-bounded-confounding": ("ancestral", False),
    "default/ancestral-any-confounding": ("ancestral", False),
}
METHODS = {"auto", "experiment", "ancestral", "two-stage", "split", "lrt", "dual", "learn-then-fit", "bootstrap"}
STRATEGIES = {"no path", "adjustment", "experiment", "front door", "instrument", "not identified"}


@pytest.mark.parametrize("name", CASES)
def test_result_equals_recorded_result(name):
    differences = list(find_differences(run_case(CASES[name]), EXPECTED[name], name, CASES[name].rtol))
    assert not differences, "\n".join(differences[:20])


def test_cases_reach_every_route_method_and_strategy():
    assert EXPECTED.keys() == CASES.keys()
    results = {name: values.get("result", {}) for name, values in EXPECTED.items()}
    routes = {name: (results[name]["route"], results[name]["model_check"]["failed"]) for name in ROUTE_CASES}
    assert routes == ROUTE_CASES
    assert {result.get("method") for result in results.values()} - {None} == METHODS
    assert {result.get("strategy") for result in results.values()} - {None} == STRATEGIES


@pytest.mark.parametrize(
    ("change", "paths"),
    [
        ({"low": 0.5 + 1e-13, "notes": ["Excluded 3 rows of X2."]}, []),
        ({"low": 0.5 + 1e-8}, ["case.low"]),
        ({"pvalue": 2e-30}, ["case.pvalue"]),
        ({"failed": 0}, ["case.failed"]),
        ({"strategy": "no path"}, ["case.strategy"]),
        ({"notes": []}, ["case.notes"]),
        ({"notes": ["Dropped 4 rows."]}, ["case.notes[0] (numbers)[0]"]),
        ({"extra": 1}, ["case (keys)"]),
    ],
)
def test_comparison_reports_the_path_of_each_difference(change, paths):
    expected = {"low": 0.5, "pvalue": 1e-30, "failed": False, "strategy": "front door", "notes": ["Dropped 3 rows."]}
    differences = find_differences(expected | change, expected, "case", 1e-9)
    assert [message.partition(":")[0] for message in differences] == paths
