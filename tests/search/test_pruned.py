"""The pruned lattice, against the dense one and against a smaller search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pplci
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.problem.question import Question
from pplci.search.dense import DenseLattice
from pplci.search.pruned import PrunedLattice
from tests.support.systems import (
    assert_equal_results,
    build_dataset,
    build_digraph,
    list_variable_names,
    simulate_random_frame,
)


@pytest.mark.parametrize("knowledge", [{}, {"tiers": [["X2"], ["X1", "X5"]], "forbidden": [("X3", "X4")]}])
@pytest.mark.parametrize("regimes", [{(): 200}, {(): 150, (0,): 30, (2, 3): 30}])
@pytest.mark.parametrize("variances", ["unequal", "equal"])
@given(seed=st.integers(0, 10_000))
def test_dense_and_pruned_search_agree(seed, variances, regimes, knowledge):
    model = pplci.Model(variances=variances, **knowledge)
    question = Question.pose(build_dataset(simulate_random_frame(seed, 7, regimes)), [], model)
    costs, precedes = get_gaussian_costs(question.problem), question.knowledge.precedes
    dense = DenseLattice(costs.build_table(), precedes)
    pruned = PrunedLattice(costs, precedes, 1, lambda best: costs.deviance_scale.compute_limit(best, 12), 10**6)
    assert pruned.min_cost == pytest.approx(dense.min_cost, rel=1e-11)
    for node in range(7):
        limit = costs.deviance_scale.compute_limit(dense.min_cost, 12)
        results = [
            {
                predecessors.tobytes(): total
                for steps in lattice.iterate_steps(node, limit)
                for predecessors, total in zip(steps.predecessors, steps.total, strict=True)
            }
            for lattice in (dense, pruned)
        ]
        assert results[0] == pytest.approx(results[1], rel=1e-10)


def test_fifty_ill_conditioned_variables_match_a_smaller_search():
    """The order is unambiguous here, so tiers that state part of it must leave the set as it is."""
    rng = np.random.default_rng(0)
    weights = np.triu(rng.uniform(0.5, 1, (50, 50)), 1)
    graph = build_digraph(weights)
    data = pplci.simulate(graph, 20_000)
    free = pplci.effect(data, "X3", "X6", pplci.Model(variances="equal"), method="dual")
    tiered = pplci.Model(variances="equal", tiers=[list_variable_names(50)[:20], list_variable_names(50)[20:]])
    assert_equal_results(free, pplci.effect(data, "X3", "X6", tiered, method="dual"), 1e-6)
    assert pplci.total_effects(graph).loc["X3", "X6"] in free
    assert not free.structural_zero
