"""A dense table of step costs has each node's own regression, whether or not its group shares a table of minors."""

import numpy as np
import pytest

import pplci
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.problem.question import Question
from pplci.search.dense import remove_bit
from tests.support.systems import sample_weights, simulate_observations


@pytest.mark.parametrize("forbidden", [[], [("X1", "X5")]])
@pytest.mark.parametrize("intercept", [True, False])
def test_table_has_the_cost_of_each_regression(intercept, forbidden):
    rng, size = np.random.default_rng(0), 10
    frame = simulate_observations(rng, sample_weights(rng, size, 0.4), {(): 100, (2,): 50})
    model = pplci.Model(intercept=intercept, forbidden=forbidden)
    problem = Question.pose(pplci.Dataset(frame, intervention="do"), [("X1", "X2")], model).problem
    table, (values, codes) = get_gaussian_costs(problem).build_table().values[:, 0], problem.data.rows
    for node in range(size):
        rows = values[0][:, ~problem.data.hard[codes, node]]
        for mask in rng.integers(1 << size, size=5) & ~(1 << node):
            parents = [each for each in range(size) if mask >> each & 1 and not problem.knowledge.forbidden[each, node]]
            matrix = np.vstack((np.full(rows.shape[1], 1.0 * intercept), rows[parents])).T
            residuals = rows[node] - matrix @ np.linalg.lstsq(matrix, rows[node])[0]
            expected = len(residuals) * np.log(np.mean(residuals**2))
            np.testing.assert_allclose(table[node, remove_bit(mask, node)], expected, atol=1e-8)
