"""Loading models from files of every format, and the bundled models."""

import contextlib

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pplci
from pplci.graph.mixed_graph import EdgeKind
from pplci.io.graphs.formats import read_graph
from pplci.model.loading import list_bundled_models
from tests.support.paths import TESTS

EDGES = {("IL-6", "blood pressure"), ("blood pressure", "bp.sys"), ("0", "bp.sys")}


GRAPH = nx.DiGraph(sorted(EDGES))


FILES = {
    "a.gml": "\n".join(nx.generate_gml(GRAPH)),
    "a.graphml": "\n".join(nx.generate_graphml(GRAPH)),
    "a.dot": 'digraph { node [shape=box]; subgraph cluster { "IL-6" -> "blood pressure" } '
    '{0 "blood pressure"} -> "bp.sys" }',
    "b.dot": 'digraph { 1 [label="IL-6"]; 2 [label="blood pressure"]; 3 [label="bp.sys"]; '
    "1 -> 2 -> 3; 3 -> 0 [dir=back] }",
    "edges.csv": "to;from\nblood pressure;IL-6\nbp.sys;blood pressure\n\nbp.sys;0\n",
    "matrix.csv": nx.to_pandas_adjacency(GRAPH, dtype=int).to_csv(),
    "a.toml": 'graph = [["IL-6", "blood pressure"], "blood pressure -> bp.sys", [0, "bp.sys"]]',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_graph_files(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert set(pplci.Model.load(tmp_path / name, causes_in="rows").graph.edges) == EDGES


def test_tetrad_files(tmp_path):
    (tmp_path / "graph.txt").write_text("Graph Nodes:\na;b;c\n\nGraph Edges:\n1. a --> b\n")
    (tmp_path / "known.txt").write_text("/knowledge\naddtemporal\n1* a b\n2 c\nforbiddirect\na c\nrequiredirect\nb c")
    graph, knowledge_model = (pplci.Model.load(tmp_path / name) for name in ("graph.txt", "known.txt"))
    assert (list(graph.graph), list(graph.graph.edges)) == (["a", "b", "c"], [("a", "b")])
    assert (knowledge_model.tiers, knowledge_model.required) == ((("a", "b"), ("c",)), (("b", "c"),))
    assert set(knowledge_model.forbidden) == {("a", "b"), ("b", "a"), ("a", "c")}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "dag { a <-> b; a <-> a }", "joins a node to itself"),
        ("a.txt", "dag { a -- b; b <-> c }", "without a direction"),
        ("a.txt", "dag { u [latent] u -> b }", "two measured nodes"),
        ("a.txt", "a -> b\nb -> ", "Line 2"),
        ("a.txt", "Graph Nodes:\na;b\nGraph Edges:\n1. a o-> b", "PAG"),
        ("a.dot", "digraph { a -> b [dir=both]; b -> c [dir=none] }", "bidirected"),
        ("a.dot", "digraph { edge [dir=none]; a -> b -> c -> d -> a }", "No DAG fits"),
        ("a.dot", "graph { a -- b }", "without a direction"),
        ("a.dot", "digraph { a -> b -> a }", "cycle: a -> b -> a"),
        ("a.dot", 'digraph { U [observed="no"]; U -> b }', "latent"),
        ("a.gml", "graph [ node [ id 0 ] node [ id 1 ] edge [ source 0 target 1 ] ]", "no direction"),
        ("a.csv", "a,b\nb,c\n", "header 'from,to'"),
        ("a.toml", 'graph = "a -> b"\nvarainces = "equal"', "varainces: no such field"),
        ("a.toml", 'graph = "a -> b"\n[nodes.b]\nvariance = -1', r"nodes\.b\.variance"),
        ("a.toml", 'graph = "a -> b"\n[nodes.a]\nweights = { b = 1 }', r"nodes\.a\.weights"),
        (
            "a.toml",
            'graph = "a -> b"\n[nodes.b]\nmean = "__import__(\'os\').getpid()"',
            r"nodes\.b: The formula",
        ),
        ("a.toml", "format = 2", "format"),
        ("a.toml", "\n", "is empty"),
        ("a.csv", ",a,b,c\na,0,1,0\nb,0,0,\nc,0,0,0\n", "row b and column c is empty"),
        ("a.toml", "graph = ", "line 1"),
        ("a.toml", "#" * 5_000_001, "limit"),
    ],
    ids=range(21),
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(pplci.PplciError, match=message):
        pplci.Model.load(tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "text", "latent"),
    [
        (".txt", "dag { u [latent] b <- a; b <-> c; c -- u }", ["u"]),
        (".dot", "digraph { u [latent=true]; b -> a [dir=back]; b -> c [dir=both]; c -> u [dir=none] }", ["u"]),
        (".txt", "Graph Nodes:\na;b;c;(u)\nGraph Edges:\n1. b <-- a\n2. b <-> c\n3. c --- u", ["u"]),
        (".csv", "from,to,type\na,b,directed\nb,c,bidirected\nc,u,undirected", []),
    ],
)
def test_parsers_keep_edges_that_a_model_rejects(suffix, text, latent):
    graph = read_graph(suffix, text)
    assert graph.get_edges(EdgeKind.DIRECTED) == [("a", "b")]
    assert graph.get_edges(EdgeKind.BIDIRECTED) == [("b", "c")]
    assert graph.get_edges(EdgeKind.UNDIRECTED) == [("c", "u")]
    assert graph.latent == latent
    with pytest.raises(pplci.ModelError, match="c -- u is an edge without a direction"):
        pplci.Model(graph)


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_models_are_recovered_from_simulated_data(name):
    model = pplci.Model.load(name)
    data = pplci.simulate(model, 20_000, pplci.Do(next(iter(model.graph)), 1000, mean=2))
    fitted = pplci.fit(data, model).graph
    for source, target, weight in model.graph.edges(data="weight"):
        assert fitted.edges[source, target]["weight"] == pytest.approx(weight, abs=0.03)
    assert [variance for _, variance in fitted.nodes(data="variance")] == pytest.approx([1] * len(fitted), abs=0.04)


def test_the_six_orders_of_three_variables_are_bundled():
    assert len({tuple(nx.topological_sort(pplci.Model.load(f"M3.{k}").graph)) for k in range(1, 7)}) == 6


GRAPH_TOKENS = ["a", "b", "IL-6", "dag", "->", "<-", "<->", "--", *'-;\n {}[]"=,#\\']
TOML_KEYS = ("graph", "tiers", "required", "noise", "mean", "weights", "values", "edges", "format")
FILE_TOKENS = [
    *(f"{key} = " for key in TOML_KEYS),
    *('"a -> b"', '"b*a"', '"(("', "[", "]", '"a"', "{ a = 1 }", "nan", "1", "\n", "\n[nodes.b]\n", "\n[priors]\n"),
    *(",", "digraph {", "}", "a -> b", "/knowledge\naddtemporal\n", "Graph Nodes:\n", "from,to\n"),
    *("graph [", "node [ id 1 ]"),
]


@settings(max_examples=1500)
@given(st.one_of(st.text(), st.lists(st.sampled_from(GRAPH_TOKENS)).map("".join)))
def test_any_graph_text_gives_a_model_or_an_error(text):
    with contextlib.suppress(pplci.PplciError):
        assert nx.is_directed_acyclic_graph(pplci.Model(text).graph)


def draw_mutated_file(draw):
    name = draw(st.sampled_from(sorted(FILES)))
    text = draw(st.sampled_from([FILES[name], (TESTS / "stored" / "model-format-1.toml").read_text()]))
    start = draw(st.integers(0, len(text)))
    return name, (
        text[:start] + draw(st.sampled_from(GRAPH_TOKENS + FILE_TOKENS)) + text[start + draw(st.integers(0, 9)) :]
    ).encode()


@settings(max_examples=900)
@given(
    st.one_of(
        st.composite(draw_mutated_file)(),
        st.tuples(
            st.sampled_from([*FILES, "a.txt"]),
            st.one_of(st.binary(), st.lists(st.sampled_from(FILE_TOKENS)).map(lambda parts: "".join(parts).encode())),
        ),
    )
)
def test_any_model_file_gives_a_model_or_an_error(tmp_path, file):
    (tmp_path / file[0]).write_bytes(file[1])
    with contextlib.suppress(pplci.PplciError):
        assert isinstance(pplci.Model.load(tmp_path / file[0], "rows"), pplci.Model)
