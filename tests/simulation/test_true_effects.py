"""True effects against simulated interventions, and the linear specialization against the g-formula."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

import pplci
from pplci.model.estimand import TotalEffect
from pplci.simulation.system import System
from pplci.simulation.true_effects import compute_true_effects, evaluate_g_formula

GRAPH = nx.DiGraph()
GRAPH.add_weighted_edges_from([("z", "x", 0.6), ("z", "y", -0.4), ("x", "m", 0.5), ("m", "y", 0.3), ("x", "y", 0.2)])


@pytest.mark.parametrize(("cause", "outcome"), [("x", "y"), ("z", "y"), ("y", "x")])
@pytest.mark.parametrize("estimand", [TotalEffect(), TotalEffect((3.0, 0.5))])
def test_linear_effects_equal_the_g_formula(estimand, cause, outcome):
    system = System.from_graph(pplci.Model(GRAPH, noise={"m": "laplace"}))
    system = replace(system, weights=system.weights * np.array([1.0, -2.0, 0.3])[:, None, None])
    expected = evaluate_g_formula(system, cause, outcome, estimand)
    np.testing.assert_allclose(compute_true_effects(system, cause, outcome, estimand), expected, atol=1e-12)


@pytest.mark.parametrize("noise", [{"y": "binary"}, {"m": "count", "y": "binary"}, {"m": "binary", "y": "count"}])
def test_nonlinear_effects_equal_the_simulated_difference_of_means(noise):
    model, row_count = pplci.Model(GRAPH, noise=noise), 100_000
    arms = [pplci.Do("x", row_count, mean=value, sd=0) for value in (0, 2)]
    reference, comparison = pplci.simulate(model, 0, arms).to_frame()["y"].to_numpy().reshape(2, row_count)
    standard_error = np.sqrt((reference.var() + comparison.var()) / row_count)
    [effect] = compute_true_effects(System.from_graph(model), "x", "y", TotalEffect((0.0, 2.0)))
    assert effect == pytest.approx(comparison.mean() - reference.mean(), abs=4 * standard_error)


def test_a_nonlinear_effect_needs_a_contrast():
    with pytest.raises(pplci.ModelError, match="needs a contrast"):
        compute_true_effects(System.from_graph(pplci.Model(GRAPH, noise={"y": "binary"})), "x", "y", TotalEffect())
