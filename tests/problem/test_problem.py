"""Binding models with latent nodes, bidirected edges or undirected edges, and the caches of a problem's views."""

import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.model.model_file import format_model_file
from pplci.problem.problem import Problem
from pplci.problem.requirements import ProblemFeature
from pplci.search_limits import SearchLimits


def bind_model(model, columns, **options):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, len(columns))), columns=list(columns))
    return Problem.bind(pplci.Dataset(frame, **options), model)


def get_named_edges(problem, matrix):
    return {"".join(problem.data.variables[node] for node in pair) for pair in np.argwhere(matrix)}


def test_latent_variables_survive_every_copy(tmp_path):
    graph = nx.DiGraph([("u", "x"), ("u", "y"), ("x", "y")], bidirected={("x", "z"): {"covariance": 0.5}})
    graph.add_node("z")
    graph.add_node("u", observed="no")
    model = pplci.Model(graph)
    (tmp_path / "model.toml").write_text(format_model_file(model.graph, model))
    copies = (pickle.loads(pickle.dumps(model)), model.replace(), pplci.Model.load(tmp_path / "model.toml"))
    for copy in (model, pplci.Model(model), *copies):
        assert copy.latent == ("u",)
        assert copy.graph.graph["bidirected"] == {("x", "z"): {"covariance": 0.5}}


def test_a_bound_model_has_the_latent_projection():
    problem = bind_model(pplci.Model("u [latent]; m [latent]; x <- u -> y; x -> m -> y; z <-> x"), "xyzu")
    assert problem.data.variables == ("x", "y", "z")
    assert ProblemFeature.LATENT_VARIABLES in problem.features
    assert (
        get_named_edges(problem, problem.projection.directed)
        == get_named_edges(problem, problem.knowledge.allowed)
        == {"xy"}
    )
    assert get_named_edges(problem, np.triu(problem.projection.bidirected)) == {"xy", "xz"}


@pytest.mark.parametrize("graph", ["x <-> c; c <-> y; x -> y", "u [latent]; x <- u -> c; c <-> y; x -> y"])
def test_a_covariate_that_is_a_collider_confounds(graph):
    problem = bind_model(pplci.Model(graph), "xyc", covariates=["c"])
    assert get_named_edges(problem, problem.projection.bidirected) == {"xy", "yx"}


def test_other_knowledge_directs_edges():
    assert ProblemFeature.UNDIRECTED_EDGES in bind_model(pplci.Model("a -- b -- c"), "abc").features
    for problem in (
        bind_model(pplci.Model("a -- b -- c", tiers=[["a"], ["b"]]), "abc"),
        bind_model(pplci.Model("a -- b -- c", forbidden=["b -> a"]), "abc"),
        bind_model(pplci.Model("a -- b -- c"), "abc", covariates=["a"]),
    ):
        assert get_named_edges(problem, problem.knowledge.allowed) - {"ab"} == {"bc"}


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"graph": "u -> x -> y; u -> y"}, r"'u', which is not in the data.*u \[latent\]"),
        ({"graph": "x <-> y", "confounding": "none"}, "contradicts the graph"),
        ({"graph": "x -- y -- z", "required": ["x -> y", "z -> y"]}, "no possible direction"),
        ({"graph": "x -- y", "noise": {"y": pplci.Censored("normal", 0)}}, "every edge is directed"),
        ({"required": ["x <-> y"]}, "takes directed edges"),
    ],
)
def test_contradictions_are_named(declaration, message):
    with pytest.raises(pplci.ModelError, match=message):
        bind_model(pplci.Model(**declaration), "xyz")


def test_a_latent_node_is_no_covariate():
    with pytest.raises(pplci.ModelError, match="a covariate is measured"):
        bind_model(pplci.Model("u [latent]; x <- u -> y"), "xyu", covariates=["u"])


@pytest.mark.parametrize(
    ("name", "text", "causes_in"),
    [
        ("pcalg.csv", '"","a","b","c","d"\n"a",0,1,0,0\n"b",1,0,0,0\n"c",0,1,0,1\n"d",0,0,0,0', "columns"),
        ("causal-learn.csv", "a,b,c,d\n0,-1,0,0\n-1,0,-1,0\n0,1,0,1\n0,0,-1,0", None),
        ("tetrad.txt", "Graph Nodes:\na;b;c;d\n\nGraph Edges:\n1. a --- b\n2. b --> c dd nl\n3. d --> c\n", None),
        ("dagitty.txt", "pdag {\na -- b\nb -> c\nd -> c\n}", None),
    ],
)
def test_a_cpdag_as_each_tool_writes_it(tmp_path, name, text, causes_in):
    (tmp_path / name).write_text(text)
    model = pplci.Model.load(tmp_path / name, causes_in)
    assert (set(model.graph.edges), model.undirected) == ({("b", "c"), ("d", "c")}, (("a", "b"),))


@pytest.mark.parametrize("name", ["summary", "mechanisms", "nodes", "projection"])
def test_a_property_is_computed_once_for_all_search_limits(name):
    problem = bind_model(pplci.Model("x -> y", noise="laplace", intercept=False), "xy")
    quick = problem.replace_search_limits(SearchLimits.QUICK)
    assert getattr(quick, name) is getattr(problem, name)
    assert getattr(quick.as_linear_gaussian(), name) is getattr(problem.as_linear_gaussian(), name)
    assert (problem.search_limits, quick.as_linear_gaussian().search_limits) == (SearchLimits.FULL, SearchLimits.QUICK)


def test_a_view_with_other_assumptions_has_its_own_features():
    problem = bind_model(pplci.Model(), "xy")
    assert ProblemFeature.ANY_CONFOUNDING not in problem.features
    assert ProblemFeature.ANY_CONFOUNDING in problem.with_confounding("any").features
