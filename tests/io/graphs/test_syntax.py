"""Graph input gives the intended graph or an error that names its syntax, both as text and as a file."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.problem.problem import Problem

TRIANGLE = {("w", "x"), ("w", "y"), ("x", "y")}
RCD_MATRIX = pd.DataFrame([[0, 0, 0], [0.8, 0, np.nan], [0, np.nan, 0]], list("wxy"), list("wxy"))


@pytest.fixture(params=["text", "file"])
def read_model(request, tmp_path):
    def read(text, suffix=".txt"):
        path = tmp_path / f"graph{suffix}"
        path.write_text(text, encoding="utf-8")
        return pplci.Model(text) if request.param == "text" else pplci.Model.load(path)

    return read


def make_dataset(columns):
    return pplci.Dataset(pd.DataFrame(np.random.default_rng(0).normal(size=(60, len(columns))), columns=columns))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('g <- dagify(y ~ x + w, x ~ w, exposure = "x")', "dagify.*'x -> y; w -> y; w -> x'"),
        ("dag { y ~ x + w }", "formula"),
        ("y = x + w", "equation.*'x -> y; w -> y'"),
        ("dag { w -> x; y = x }", "equation"),
        ("y <- x + w", "sum of terms"),
        ("dag { y <- x + w }", "operator"),
        *((f"w -> x\nx {arrow} y", "unsupported arrow") for arrow in "=> ==> <= ~> ⇒ ⟶ ➔ –> ->> -.-> -+".split()),  # noqa: SIM905
        ("dag { x => y }", "unsupported arrow|operator"),
        ("digraph { x → y }", "unsupported arrow"),
        ("digraph { “blood pressure” -> y }", "quote"),
        ("digraph { 'blood pressure' -> y }", "double quotes"),
        ("'w -> x'\n'x -> y'", "quote"),
        ("x y\nz x\nz y", "NCOL"),
        ("0 1\n2 0\n2 1", "NCOL"),
        ("0 1 0.5\n2 0 0.3\n2 1 1", "NCOL"),
        ("x y {}\nz x {'weight': 1}", "networkx edge list"),
        ("x y; z x; z y", "NCOL"),
        ("dose risk 0.5\nage weight 1.5", "NCOL"),
        ("x\tpp\ty\nz\tpp\tx", "SIF"),
        ("x -> y\nz x", "no arrow"),
        ("dose -> risk\ndose causes risk", "no arrow"),
        ("w: x y\nx: y", "adjacency list"),
        ("w -> x; x > y", "no arrow"),
        ("x,y\nz,x\nz,y", "comma list"),
        ("w -> x, y", "comma list"),
        ("graph TD\n  w --> x\n  x --> y", "Mermaid"),
        ("%% note\nflowchart LR; w --> x", "Mermaid"),
        ("w -->|causes| x", "Mermaid"),
        ("```\nw -> x\n```", "Markdown"),
        ("- w -> x\n- x -> y", "bullet"),
        ("1. w -> x\n2. x -> y", "numbered list"),
        ("@startuml\nw --> x\n@enduml", "PlantUML"),
        ('*Vertices 2\n1 "x"\n2 "y"\n*Arcs\n1 2', "Pajek"),
        ("# w\nx\ny 0.5\n# x\ny", "LGL"),
        ('{"w": "x", "x": "y"}', "JSON"),
        ("g <- dagitty('dag { x -> y }')", "R code"),
    ],
)
def test_unsupported_syntax_is_named(read_model, text, message):
    with pytest.raises(pplci.ModelError, match=message):
        read_model(text)


@pytest.mark.parametrize("quotes", ["''", '""', "``", "‘’", "“”"])
@pytest.mark.parametrize("template", ["dag{NAME -> x  NAME -> y  x -> y}", "NAME->x; NAME -> y;# note\nx -> y"])
def test_quotes_delimit_a_name(read_model, quotes, template):
    graph = read_model(template.replace("NAME", "blood pressure".join(quotes))).graph
    assert list(graph) == ["blood pressure", "x", "y"]
    assert set(graph.edges) == {("blood pressure", "x"), ("blood pressure", "y"), ("x", "y")}


@pytest.mark.parametrize(
    "name", ["blood pressure", "Crohn's disease", "5' UTR", "CD4+ T cells", "dose (mg)", "% fat", "x group", "week 1"]
)
def test_unquoted_names_may_hold_spaces(read_model, name):
    assert list(read_model(f"{name} -> x\n{name} -> y").graph) == [name, "x", "y"]
    assert list(read_model(f"{name}\nx -> y").graph) == [name, "x", "y"]


def test_double_quotes_protect_operators(read_model):
    assert list(read_model('"a ~ b" -> "c + d"; "x => y"').graph) == ["a ~ b", "c + d", "x => y"]


@pytest.mark.parametrize(
    "text",
    [
        'graph[directed 1 node[id "w"] node[id "x"] node[id "y"] '
        'edge[source "w" target "x"] edge[source "w" target "y"] edge[source "x" target "y"]]',
        'Creator "igraph"\nVersion 1\n' + "\n".join(nx.generate_gml(nx.DiGraph(sorted(TRIANGLE)))),
        "<!-- note -->\n" + "\n".join(nx.generate_graphml(nx.DiGraph(sorted(TRIANGLE)))),
        "\ufeffGraph Nodes:\r\nw;x;y\r\nGraph Edges:\r\n1. w --> x\r\n2. w --> y\r\n3. x --> y",
        "from to\nw x\nw y\nx y",
        "from,to,type\nw,x,-->\nw,y,-->\nx,y,-->",
        "cause,w,x,y\nw,0,1,1\nx,0,0,1\ny,0,0,0",
    ],
)
def test_every_format_is_accepted_as_text(read_model, text):
    assert set(read_model(text).graph.edges) == TRIANGLE
    assert not pplci.is_d_separated(text, "w", "y", given="x")


def test_malformed_xml_is_a_model_error(read_model):
    with pytest.raises(pplci.ModelError, match="Not a readable graph"):
        read_model("<graphml><graph>")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("x <- smokng -> y", "Did you mean 'smoking'"),
        ("x <- SMOKING -> y", "Did you mean 'smoking'"),
        ("x <- pressure -> y", "Did you mean 'blood pressure'"),
        ("dag { blood pressure -> x -> y }", "Did you mean 'blood pressure'"),
        ("x -> y; smoking and x -> y", "parsed as one name"),
        ("smoking -> x; x -> y 0.5; smoking -> y", "parsed as one name"),
        ("My diagram\nx -> y", "no edge"),
    ],
)
def test_no_latent_advice_for_misspelled_or_misparsed_nodes(graph, message):
    with pytest.raises(pplci.ModelError, match=message) as caught:
        pplci.effect(make_dataset(["x", "y", "smoking", "blood pressure"]), "x", "y", graph)
    assert "latent" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [RCD_MATRIX.to_csv(na_rep="nan"), RCD_MATRIX.to_csv(), RCD_MATRIX.to_csv(index=False, na_rep="NaN")],
)
def test_lingam_nan_pair_is_a_bidirected_edge(read_model, text):
    model = read_model(text, ".csv")
    assert (list(model.graph.edges(data="weight")), model.bidirected) == ([("w", "x", 0.8)], (("x", "y"),))


def test_lingam_matrix_as_frame_and_array():
    for matrix, (w, x, y) in [
        (RCD_MATRIX, "wxy"),
        (RCD_MATRIX.T.rename_axis("cause"), "wxy"),
        (RCD_MATRIX.to_numpy(), ["X1", "X2", "X3"]),
    ]:
        model = pplci.Model(matrix)
        assert (list(model.graph.edges), model.bidirected) == ([(w, x)], ((x, y),))
    assert pplci.Model(",x,y\nx,0,nan\ny,nan,0").bidirected == (("x", "y"),)
    assert list(pplci.Model(np.array([[0, 1], [1, 2]])).graph.edges) == [("0", "1"), ("1", "2")]


@pytest.mark.parametrize("text", [",w,x,y\nw,0,1,0\nx,0,0,\ny,0,,0", ",w,x,y\nw,0,0,0\nx,1,0,nan\ny,0,0,0"])
def test_other_missing_cells_are_errors(read_model, text):
    with pytest.raises(pplci.ModelError, match="row x and column y is empty"):
        read_model(text, ".csv")


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 0, 0], [-1, 0, -1], [-1, -1, 0]],
        [[0, 0, 0], [-1, 0, 0], [-1, 1, 0]],
        [[-1, -1, -1], [1, -1, -1], [-1, -1, -1]],
        [[0.0, 0.0, 0.0], [-1.0, 0.0, 0.0], [-1.0, -1.0, 0.0]],
    ],
)
@pytest.mark.parametrize("causes_in", [None, "rows", "columns"])
def test_lingam_prior_knowledge_is_refused(tmp_path, rows, causes_in):
    pd.DataFrame(rows, list("wxy"), list("wxy")).to_csv(tmp_path / "prior.csv")
    with pytest.raises(pplci.ModelError, match=r"LiNGAM's prior knowledge.*-1 is unknown"):
        pplci.Model.load(tmp_path / "prior.csv", causes_in)
    with pytest.raises(pplci.ModelError, match="LiNGAM's prior knowledge"):
        pplci.Model(np.array(rows))


def test_tetrad_wildcards_match_columns(tmp_path):
    path = tmp_path / "knowledge.txt"
    path.write_text("/knowledge\naddtemporal\n1* X*\n2 a.X y\nforbiddirect\n*2 y\nrequiredirect\na.* y")
    data = make_dataset(["X1", "X2", "a.X", "y"])
    explicit = pplci.Model(
        tiers=[["X1", "X2"], ["a.X", "y"]], required=["a.X -> y"], forbidden=["X2 -> y; X1 -> X2 -> X1"]
    )
    expanded = Problem.bind(data, pplci.Model.load(path)).model
    assert (expanded.tiers, expanded.required) == (explicit.tiers, explicit.required)
    assert set(expanded.forbidden) == set(explicit.forbidden)
    assert str(pplci.effect(data, "a.X", "y", pplci.Model.load(path))) == str(pplci.effect(data, "a.X", "y", explicit))
    assert pplci.Model.load(path).replace(graph="X1 -> a.X -> y; X2").tiers == explicit.tiers
    with pytest.raises(pplci.ModelError, match=r"Tetrad knowledge.*Model\.load"):
        pplci.Model(path.read_text())


def test_a_column_name_takes_precedence_over_a_wildcard():
    model = Problem.bind(make_dataset(["X*", "X1", "y"]), pplci.Model(tiers=[["X*"], ["y"]])).model
    assert model.tiers == (("X*",), ("y",))


@pytest.mark.parametrize(
    ("tiers", "message"), [([["Z*"], ["y"]], "matches none"), ([["X*"], ["X2"]], "'X2' in more than one tier")]
)
def test_invalid_wildcards_are_errors(tiers, message):
    with pytest.raises(pplci.ModelError, match=message):
        Problem.bind(make_dataset(["X1", "X2", "y"]), pplci.Model(tiers=tiers))
