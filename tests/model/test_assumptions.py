"""Declaring a model, and the validation of its assumptions."""

import dataclasses
import pickle

import networkx as nx
import pytest

import pplci
from tests.support.systems import assert_equal_results, build_dataset, simulate_triangle

EDGES = {("IL-6", "blood pressure"), ("blood pressure", "bp.sys"), ("0", "bp.sys")}


GRAPH = nx.DiGraph(sorted(EDGES))


@pytest.mark.parametrize(
    "graph",
    [
        GRAPH,
        nx.relabel_nodes(GRAPH, {"0": 0}),
        sorted(EDGES),
        "IL-6 -> blood pressure -> bp.sys <- 0",
        'IL-6->blood pressure # the main path\n{"blood pressure", 0} -> bp.sys;',
        'dag { bb="0,0,1,1"\n IL-6 [exposure,pos="1,2"] IL-6 -> "blood pressure" bp.sys <- {0 "blood pressure"} }',
    ],
)
def test_equivalent_graph_declarations(graph):
    assert set(pplci.Model(graph).graph.edges) == EDGES


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"graph": "X1 -> X2 -> X3 -> X1"}, "cycle: X1 -> X2 -> X3 -> X1"),
        ({"graph": "X1 -> X22"}, "'X22'.*Did you mean 'X2'"),
        ({"tiers": [["X1"], ["x2"]]}, "Did you mean 'X2'"),
        ({"tiers": ["X1", "X2"]}, "list of lists"),
        ({"tiers": [["X1"], ["X1", "X2"]]}, "more than one tier"),
        ({"tiers": [["X1"], ["X2"]], "required": ["X2 -> X3 -> X1"]}, "contradict the tiers"),
        ({"required": [("X1", "X2")], "forbidden": [("X1", "X2")]}, "present and forbidden"),
        ({"required": ["X1 -> X2 -> X1"]}, "cycle"),
        ({"graph": "X1 -> X2", "required": [("X2", "X1")]}, "graph lacks it"),
        ({"graph": "X1 -> X3"}, "no node 'X2'"),
        ({"graph": "X1 -> X2", "mechanisms": {"X2": "a * x1"}}, "exactly its parents"),
        ({"mechanisms": {"X2": "a * X1"}}, "known graph"),
        ({"variances": "eqaul"}, "Did you mean 'equal'"),
        ({"noise": "laplase"}, "Did you mean 'laplace'"),
    ],
)
def test_inconsistent_assumptions_are_rejected(declaration, message):
    with pytest.raises(pplci.ModelError, match=message):
        pplci.effect(build_dataset(simulate_triangle()), "X1", "X2", pplci.Model(**declaration))


def test_a_model_is_immutable():
    graph = GRAPH.copy()
    model = pplci.Model(graph)
    graph.add_edge("x", "y")
    assert set(model.graph.edges) == EDGES
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.variances = "equal"
    with pytest.raises(nx.NetworkXError):
        model.graph.add_edge("x", "y")


def test_a_model_survives_pickling_and_replacing():
    model = pplci.Model(GRAPH, tiers=[["IL-6"], ["bp.sys"]], noise={"0": "laplace"}, mechanisms={"0": "level"})
    for restored in (pickle.loads(pickle.dumps(model)), dataclasses.replace(model), model.replace()):
        assert repr(restored).startswith("Model(")
        assert set(restored.graph.edges) == EDGES
        assert (restored.tiers, restored.noise, restored.mechanisms) == (model.tiers, model.noise, model.mechanisms)


@pytest.mark.parametrize(
    ("call", "misspelled", "expected"),
    [
        (pplci.Model, "varainces", "variances"),
        (pplci.Model().replace, "teirs", "tiers"),
        (pplci.Model().to_pymc, "ordre", "order"),
        (pplci.Priors, "strenght", "strength"),
        (pplci.Parameter, "lowr", "lower"),
    ],
)
def test_a_misspelled_option_suggests_the_correct_one(call, misspelled, expected):
    with pytest.raises(pplci.PplciError, match=f"Did you mean '{expected}'"):
        call(**{misspelled: 1})


def test_columns_outside_the_graph_are_left_out_with_a_note():
    frame = simulate_triangle().query("do != 'X3'")
    result = pplci.effect(build_dataset(frame), "X1", "X2", "X1 -> X2")
    assert_equal_results(result, pplci.effect(build_dataset(frame.drop(columns="X3")), "X1", "X2", "X1 -> X2"))
    assert "'X3'" in result.notes[0]
