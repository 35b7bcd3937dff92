"""Joint and natural effects by the g-formula, against brute-force simulation of the interventions."""

import itertools

import numpy as np
import pytest

import pplci
from pplci.compiler.g_formula import get_g_formula
from pplci.graph.matrices import GraphMatrices
from pplci.graph.mediation import find_recanting_witnesses
from pplci.model.counterfactuals import CounterfactualNetwork
from pplci.model.estimand import EffectPath, TotalEffect
from pplci.model.node import NodeParameters
from pplci.problem.interventions import parse_intervention_options
from pplci.simulation.system import System
from pplci.simulation.true_effects import compute_true_effects
from tests.support.counterfactuals import NAMES, QUERIES, WITNESS_QUERY, draw_structural_system

ROW_COUNT = 60_000


def pose_query(system, cause, options, scale="difference"):
    cause, interventions = parse_intervention_options(
        cause, "y", options.get("mediators"), options.get("path", "total")
    )
    data = pplci.Dataset(system.draw_frame(50, np.random.default_rng(0)))
    arguments = {"contrast": options["contrast"], "scale": scale, "interventions": interventions}
    return pplci.Question.pose(data, [(cause, "y")], system.build_model(), **arguments)


def evaluate_at_true_parameters(system, question):
    estimand, parameters = question.estimand, {}
    g_formula = get_g_formula(question.problem.nodes, *question.names(0), scheme=estimand.scheme)
    for name, terms in system.coefficients.items():
        named = {term if term == "intercept" else f"weight[{term}]": value for term, value in terms.items()}
        parameters[name] = NodeParameters(named, 1.0, {})
    flattened = np.array(g_formula.flatten_parameters(parameters))
    return g_formula.evaluate(estimand, flattened, g_formula.build_rules(14), np.empty((0, 1)), np.ones(1))


def assert_matches_simulation(value, outcomes):
    differences = outcomes[1] - outcomes[0]
    assert value == pytest.approx(differences.mean(), abs=4 * differences.std() / np.sqrt(ROW_COUNT) + 1e-9)


@pytest.mark.filterwarnings("ignore:The column")
@pytest.mark.parametrize("seed", range(4))
def test_nonlinear_queries_equal_the_simulated_interventions(seed):
    rng = np.random.default_rng(seed)
    system = draw_structural_system(rng, is_linear=False)
    for cause, options in QUERIES.values():
        value = evaluate_at_true_parameters(system, pose_query(system, cause, options))
        assert_matches_simulation(value, system.simulate_outcomes(cause, options, ROW_COUNT, rng))


@pytest.mark.parametrize("seed", range(2))
def test_linear_queries_equal_the_simulated_interventions(seed):
    rng = np.random.default_rng(seed)
    system = draw_structural_system(rng, is_linear=True)
    graph = system.build_model().graph.copy()
    for parent, child in graph.edges:
        graph.edges[parent, child]["weight"] = system.coefficients[child][parent]
    path_sums = System.from_graph(pplci.Model(graph))
    for cause, options in (*QUERIES.values(), WITNESS_QUERY):
        question, outcomes = pose_query(system, cause, options), system.simulate_outcomes(cause, options, 10, rng)
        [path_sum] = compute_true_effects(path_sums, *question.names(0), question.estimand)
        values = [path_sum, evaluate_at_true_parameters(system, question)]
        assert values == pytest.approx([np.diff(outcomes.mean(axis=1)).item()] * 2)


def test_a_natural_ratio_equals_that_of_the_simulated_means():
    rng, (cause, options) = np.random.default_rng(5), QUERIES["indirect through both"]
    system = draw_structural_system(rng, is_linear=False)
    system.families["y"] = "binary"
    system.coefficients["y"] |= {"m1": 1.5, "m2": -0.5}
    outcomes = system.simulate_outcomes(cause, options, ROW_COUNT, rng)
    value = evaluate_at_true_parameters(system, pose_query(system, cause, options, "ratio"))
    assert_matches_simulation(0.0, outcomes * np.array([[np.exp(value)], [1.0]]))


def test_cross_world_nodes_are_the_recanting_witnesses_of_every_dag():
    names, model = NAMES[1:], pplci.Model("x -> m1 -> m2 -> y", noise="binary")
    for entries in itertools.product([False, True], repeat=6):
        edges = np.zeros((4, 4), bool)
        edges[np.triu_indices(4, 1)] = entries
        nodes = tuple(model.get_node(name, np.array(names)[edges[:, index]]) for index, name in enumerate(names))
        for mediator in (1, 2):
            scheme = TotalEffect(path=EffectPath.INDIRECT, mediators=(names[mediator],)).scheme
            witnesses = find_recanting_witnesses(GraphMatrices(edges), 0, 3, np.arange(4) == mediator)
            found = CounterfactualNetwork(nodes, "x", "y", scheme).list_cross_world_names()
            assert found == np.array(names)[witnesses].tolist()
