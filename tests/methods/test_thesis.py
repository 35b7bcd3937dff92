"""The thesis's results for two and three variables, derived afresh for its zero-mean model."""

import numpy as np
import pytest
from scipy import optimize

import pplci
from tests.support import oracle
from tests.support.systems import (
    TRIANGLE,
    assert_same_set,
    build_dataset,
    build_digraph,
    get_even_row_mask,
    simulate_observations,
    simulate_triangle,
)


def compute_quadratic_endpoints(rows, cause, outcome, adjusted, margin):
    """Inequality (5.18): the residual sum of squares, a parabola in the effect, may grow by exp(margin / n)."""
    untargeted = rows.values[~rows.hit[:, outcome]]
    x, y = (
        untargeted[:, k] - untargeted[:, adjusted] @ np.linalg.lstsq(untargeted[:, adjusted], untargeted[:, k])[0]
        for k in (cause, outcome)
    )
    bound = (y @ y - (x @ y) ** 2 / (x @ x)) * np.exp(margin / len(untargeted))
    return np.sort(np.roots([x @ x, -2 * x @ y, y @ y - bound]))


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.2])
def test_two_variables(weight):
    frame = simulate_observations(
        np.random.default_rng(1), np.array([[0, weight], [0, 0]]), {(): 120, (0,): 90, (1,): 90}
    )
    forward, backward = oracle.enumerate_graphs(2)
    rows, limit = oracle.compute_split_limit(frame, get_even_row_mask(frame), [forward, backward], intercept=False)
    model = pplci.Model(intercept=False)
    result = pplci.effect(build_dataset(frame), "X1", "X2", model, method="split", evaluation=get_even_row_mask(frame))
    endpoints = compute_quadratic_endpoints(rows, 0, 1, [], limit - rows.compute_graph_deviance(forward, False))
    assert_same_set(result, [endpoints], rows.compute_graph_deviance(backward, False) <= limit, 1e-10)


@pytest.fixture
def three_variables():
    frame, graph = simulate_triangle(), [(), (0,), (0, 1)]
    rows, limit = oracle.compute_split_limit(frame, get_even_row_mask(frame), [graph], intercept=False)
    model = pplci.Model(build_digraph(TRIANGLE), intercept=False)
    results = pplci.effects(build_dataset(frame), model, method="split", evaluation=get_even_row_mask(frame))
    return rows, limit - rows.compute_graph_deviance(graph, False), results


def test_cases_one_and_two(three_variables):
    rows, margin, results = three_variables
    assert_same_set(results["X1", "X2"], [compute_quadratic_endpoints(rows, 0, 1, [], margin)], False, 1e-10)
    assert_same_set(results["X2", "X3"], [compute_quadratic_endpoints(rows, 1, 2, [0], margin)], False, 1e-10)


def test_case_three(three_variables):
    """With b31 = effect - b32 b21 and b21 fixed, b32 is a regression, which leaves a search in b21 alone."""
    rows, margin, results = three_variables
    second, third = (rows.values[~rows.hit[:, node]].T for node in (1, 2))

    def compute_statistic(effect):
        def compute_deviance(b21):
            x, y = third[1] - b21 * third[0], third[2] - effect * third[0]
            rss = ((second[1] - b21 * second[0]) ** 2).sum(), y @ y - (x @ y) ** 2 / (x @ x)
            return rows.counts[1:] @ np.log(
                np.divide(rss, [rows.fit_regression(1, [0])[1], rows.fit_regression(2, [0, 1])[1]])
            )

        return optimize.minimize_scalar(compute_deviance, bracket=(0, 1), tol=1e-10).fun

    endpoints = [
        optimize.brentq(lambda effect: compute_statistic(effect) - margin, 0.5, bracket_end, xtol=1e-13)
        for bracket_end in (-3, 3)
    ]
    assert_same_set(results["X1", "X3"], [endpoints], False, 1e-9)
    values = [-1.0, 0.3, 2.0]
    np.testing.assert_allclose(
        results["X1", "X3"].profile(values), [compute_statistic(v) - margin + 2 * np.log(20) for v in values]
    )
