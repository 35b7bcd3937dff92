"""Other tools' files give the edges that those tools mean."""

import networkx as nx
import numpy as np
import pytest

import pplci
from pplci.graph.mixed_graph import EdgeKind
from pplci.io.graphs.formats import read_graph
from pplci.study.setting import Setting
from pplci.study.study_file import StudyFile

ARROWS = {EdgeKind.DIRECTED: "->", EdgeKind.BIDIRECTED: "<->", EdgeKind.UNDIRECTED: "--"}


def read_edges(text, suffix=".txt", causes_in=None):
    """Such as "a->b, b--c", sorted."""
    formatted = []
    for edge in read_graph(suffix, text, causes_in).edges:
        endpoints = [edge.first, edge.second]
        formatted.append(ARROWS[edge.kind].join(endpoints if edge.kind is EdgeKind.DIRECTED else sorted(endpoints)))
    return ", ".join(sorted(formatted))


def load_text(directory, name, text, **options):
    (directory / name).write_text(text, encoding="utf-8")
    return pplci.Model.load(directory / name, **options)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a -> b [dir=back]", "b->a"),
        ('a -> b ["dir"="back"]', "b->a"),
        ("a -> b [color=red][dir=both]", "a<->b"),
        ("a -> b [dir=both, arrowtail=none, arrowhead=normal]", "a->b"),
        ("a -> b [dir=both; arrowhead=none]", "b->a"),
        ("a -> b [arrowtail=none, arrowhead=none]", "a--b"),
        ("a -> b [arrowtail=normal]", "a->b"),
        ("a -> b [dir=back arrowtail=none]", "a--b"),
        ("a -> b [arrowhead=tee]", "a->b"),
        ("a -> b [arrowsize=0]", "a--b"),
        ('a -> b [style="bold,invis"]; b -> c [color=transparent]; c -> d [color="#ff000000"]; a -> d', "a->d"),
        ("a -> b; EDGE [dir=back]; b -> c -> d; d -> e [dir=forward]", "a->b, c->b, d->c, d->e"),
        ("{ edge [dir=back] a -> b } b -> c", "b->a, b->c"),
        ("edge [style=invis] subgraph s { a -> b; b -> c [style=solid] }", "b->c"),
        ("subgraph s { edge [dir=back] } subgraph s { a -> b }", "b->a"),
        ("subgraph s { a { b } } x -> subgraph s {}", "x->a, x->b"),
        ("a -> {b, c}; d, e -> a", "a->b, a->c, d->a, e->a"),
        ("a -> { b -> c } [dir=back]", "b->a, b->c, c->a"),
        ('a:p:n -> "b:c":s; "node" -> "x" + "y"', "a->b:c, node->xy"),
        ('/* a -- c */ a -> b // b -> a\n# c -> a\n a [label="--"]', "a->b"),
        ("1 [label=<<b>age</b> &amp;<br/>sex>]; 2 [label=<dose>]; 1 -> 2", "age & sex->dose"),
        (r'node [label="\N"]; 1 [label="blood\npressure"]; 1 -> 2', "blood pressure->2"),
        ("a <- b; b <-> c; c -- d", "b->a, b<->c, c--d"),
    ],
)
def test_dot_means_what_graphviz_draws(body, expected):
    assert read_edges(f"digraph {{ {body} }}", ".dot") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('// note\n/* more\n*/ DiGraph "my graph"\n{ a -> b [dir=back] }', "b->a"),
        ("strict digraph { a -> b; a -> b [dir=back] }", "b->a"),
        ("graph { a -- b [dir=forward]; b -- c [dir=back] }", "a->b, c->b"),
        ("dag G { x -> y }", "x->y"),
        ("DAG { x\n-> y; graph [bb=1] }", "x->y"),
        ("dag { a -> { b -> c } d [e] -> {e [o]} }", "a->b, a->c, b->c, d->e"),
        ("[A][C][B|A][D|A:C]", "A->B, A->D, C->D"),
        ('[1] "[a b][c|a b]"\n', "a b->c"),
        ("a -> b b -> c a -> c", "a->b, a->c, b->c"),
        ("age -> dose dose -> risk age -> risk\n", "age->dose, age->risk, dose->risk"),
        ("a -> {b c} b -> c", "a->b, a->c, b->c"),
        ("dose -> log dose -> y", "dose->log dose, log dose->y"),
        ("age -> age group -> y", "age group->y, age->age group"),
        ("x -> blood sugar -> blood fat -> y", "blood fat->y, blood sugar->blood fat, x->blood sugar"),
        ("TNFα -> dose", "TNFα->dose"),
    ],
)
def test_text_and_files_give_the_same_edges(tmp_path, text, expected):
    for model in (pplci.Model(text), load_text(tmp_path, "graph.txt", text)):
        assert ", ".join(sorted(f"{source}->{target}" for source, target in model.graph.edges)) == expected


@pytest.mark.parametrize(
    ("text", "latent"),
    [
        ("dag { U [l] U -> x }", ["U"]),
        ('dag { U [pos="1,2", "latent"] U -> x }', ["U"]),
        ("dag { U [label=u] U -> x }", []),
        ("dag { U -> x [u] }", []),
        ("U [l]; U -> x", ["U"]),
        ("U [latent] U -> x U -> y", ["U"]),
        ("digraph { x; node [latent=true]; U -> x }", ["U"]),
        ("digraph { U [latent]; U -> x }", ["U"]),
        ("Graph Nodes:\n(U);x\nGraph Edges:\n1. (U) --> x", ["U"]),
    ],
)
def test_latent_nodes(text, latent):
    assert read_graph(".txt", text).latent == latent


def test_a_layout_node_is_not_a_variable():
    assert list(pplci.Model("digraph { gap [style=invis]; gap -> a [style=invis]; a -> b }").graph) == ["a", "b"]


def format_graphml(content, edgedefault="directed", keys=""):
    return (
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns" xmlns:y="http://www.yworks.com/xml/graphml">'
        f'{keys}<graph edgedefault="{edgedefault}">{content}</graph></graphml>'
    )


def format_yed_node(identifier, label, inside=""):
    drawing = f"<y:ShapeNode><y:NodeLabel>{label}</y:NodeLabel></y:ShapeNode>"
    return f'<node id="{identifier}"><data key="d6">{drawing}</data>{inside}</node>'


def format_yed_edge(source, target, drawing):
    return f'<edge source="{source}" target="{target}"><data key="d9"><y:ArcEdge>{drawing}</y:ArcEdge></data></edge>'


@pytest.mark.parametrize(
    ("at_source", "at_target", "expected"),
    [
        ("none", "standard", "a->b"),
        ("delta", "none", "b->a"),
        ("standard", "standard", "a<->b"),
        ("none", "none", "a--b"),
    ],
)
def test_yed_arrows(at_source, at_target, expected):
    edge = format_yed_edge("n0", "n1", f'<y:Arrows source="{at_source}" target="{at_target}"/>')
    assert (
        read_edges(format_graphml(format_yed_node("n0", "a") + format_yed_node("n1", "b") + edge), ".graphml")
        == expected
    )

    shapes = {"sourceArrow": at_source, "targetArrow": at_target}
    heads = " ".join(f'{end} "{shape}"' for end, shape in shapes.items() if shape != "none")
    nodes = 'node [id 0 label "a"] node [id 1 label "b"] node [id 2 label "box" isGroup 1]'
    gml = f'Creator "yFiles" graph [ directed 1 {nodes} edge [source 0 target 1 graphics [fill "#000000" {heads}]] ]'
    assert read_edges(gml, ".gml") == expected
    assert list(read_graph(".gml", gml).nodes) == ["a", "b"]


def test_yed_groups_and_invisible_lines():
    group = format_yed_node(
        "n0", "Group 1", f"<graph>{format_yed_node('n0::n0', 'a')}{format_yed_node('n0::n1', 'b')}</graph>"
    )
    forward = '<y:Arrows source="none" target="standard"/>'
    edges = format_yed_edge("n0::n0", "n0::n1", forward) + format_yed_edge("n0::n1", "n1", forward)
    invisible_edge = format_yed_edge("n1", "n0::n0", f'<y:LineStyle hasColor="false"/>{forward}')
    text = format_graphml(group + format_yed_node("n1", "c") + edges + invisible_edge)
    assert read_edges(text) == "a->b, b->c"
    assert list(read_graph(".graphml", text).nodes) == ["a", "b", "c"]


def test_graphml_nesting_directions_and_defaults():
    inner = '<graph edgedefault="directed"><node id="d"/><edge source="d" target="c"/></graph>'
    nodes = f'<node id="a"><data key="k">false</data></node><node id="b"/><node id="c">{inner}</node>'
    edges = '<edge source="b" target="a" directed="true"/><edge source="b" target="c"/>'
    key = '<key id="k" for="node" attr.name="latent" attr.type="boolean"><default>true</default></key>'
    text = format_graphml(nodes + edges, "undirected", key)
    assert read_edges(text, ".graphml") == "b--c, b->a, d->c"
    assert read_graph(".graphml", text).latent == ["b", "c", "d"]


@pytest.mark.parametrize(
    ("directed", "edge", "expected"),
    [
        (0, 'graphics [arrow "last"]', "β->a"),
        (1, 'graphics [arrow "first"]', "a->β"),
        (1, "graphics [width 2.0]", "β->a"),
        (1, "graphics [visible 0]", ""),
        (0, "directed 1", "β->a"),
    ],
)
def test_gml(directed, edge, expected):
    text = f'graph [directed {directed} node [id 0 label "a"] node [id 1 label "β"] edge [source 1 target 0 {edge}]]'
    assert read_edges(text) == expected


@pytest.mark.parametrize(("name", "write"), [("a.gml", nx.generate_gml), ("a.graphml", nx.generate_graphml)])
def test_true_parameters_survive(tmp_path, name, write):
    graph = nx.DiGraph([("α", "b", {"weight": -1.5e-7})])
    graph.nodes["b"]["variance"] = 2.0
    loaded = load_text(tmp_path, name, "\n".join(write(graph))).graph
    assert (loaded.edges["α", "b"], loaded.nodes["b"]["variance"]) == ({"weight": -1.5e-7}, 2.0)


@pytest.mark.parametrize(
    ("text", "causes_in", "expected"),
    [
        (",x,m,y\nx,0,0,0\nm,0.8,0,0\ny,0,-0.5,0", "columns", "m->y, x->m"),
        (",x,m,y\ny,0,1,0\nx,0,0,0\nm,1,0,0", "columns", "m->y, x->m"),
        ('"","x","m","y"\n"x",0,1,0\n"m",1,0,0\n"y",0,1,0', "columns", "m--x, m->y"),
        ('"x" "y"\n"x" 0 1\n"y" 0 0', "rows", "x->y"),
        (",x,y\n0,0,0\n1,2.5,0", "columns", "x->y"),
        (",x,y\nx,0,-1.5\ny,0,0", "columns", "y->x"),
        (",source,outcome\nsource,0,0.5\noutcome,0,0", "rows", "source->outcome"),
        ("source,dose,outcome\n0,1,0\n0,0,1\n0,0,0", "rows", "dose->outcome, source->dose"),
        ("from/to,x,y\nx,0,1\ny,0,0", None, "x->y"),
        ("child,x,y\nx,0,1\ny,0,0", None, "y->x"),
        ("a,b,c,d\n0,-1,0,0\n1,0,-1,0\n0,-1,0,1\n0,0,1,0", None, "a->b, b--c, c<->d"),
        ("a,b\n0,-1\n1,0", "columns", "a->b"),
        ('"from","to"\n"1","a","b"\n"2","b","c"', None, "a->b, b->c"),
        ('"from" "to"\n"1" "a a" "b"\n"3" "b" "c"', None, "a a->b, b->c"),
        ('"","from","to"\n"1","a","b"\n"2","b","a"\n"3","b","c"', None, "a--b, b->c"),
        ("from,to\n1,2\n2,3", None, "1->2, 2->3"),
        ("from,to\na,b,\nb,c,", None, "a->b, b->c"),
        ("source,cause,effect\nSmith,a,b", None, "a->b"),
        ("from,to,type,direction\na,b,inhibits,undirected\nb,c,activates,-->", None, "a--b, b->c"),
        ("from,to,directed\na,b,FALSE\nb,c,TRUE", None, "a--b, b->c"),
    ],
)
def test_tables(text, causes_in, expected):
    assert read_edges(text, ".csv", causes_in) == expected
    if "-->" not in text:
        assert read_edges(text, ".txt", causes_in) == expected


def test_a_matrix_keeps_its_weights_either_way(tmp_path):
    model = load_text(tmp_path, "a.csv", ",x,y\nx,0,0\ny,0.8,0", causes_in="columns")
    assert list(model.graph.edges(data="weight")) == [("x", "y", 0.8)]
    with pytest.raises(pplci.ModelError, match="'rows' or 'columns', not 'row'"):
        pplci.Model.load(tmp_path / "a.csv", causes_in="row")


def test_a_study_reads_causes_in_rows(tmp_path):
    (tmp_path / "graph.csv").write_text(",x,y\nx,0,0.5\ny,0,0\n")
    (fields,) = StudyFile(model="graph.csv", pairs=[("x", "y"), ("y", "x")]).expand()
    batch = Setting(fields, tmp_path).draw(1, 0.05, np.random.default_rng(0))
    assert batch.true_effects.tolist() == [[0.5, 0]]


def test_tetrad_names_and_notes():
    text = "// saved\nGraph Nodes:\na;b c;d\n\nGraph Edges:\n1. a --> b c dd nl\n2. b c --- d [no edge]:0.2;\n"
    assert read_edges(text + "Graph Attributes:\nBIC: -1.5") == "a->b c, b c--d"


def test_tetrad_knowledge_with_commas_and_groups(tmp_path):
    tiers = "/knowledge comma\naddtemporal\n0 blood pressure, age\n1, y, z\n"
    model = load_text(tmp_path, "a.txt", tiers + "forbiddengroup\nage, y\nz\nrequiredgroup\nage\ny")
    assert model.tiers == (("blood pressure", "age"), ("y", "z"))
    assert (model.forbidden, model.required) == ((("age", "z"), ("y", "z")), (("age", "y"),))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "mag { x -> y }", "is a MAG"),
        ("a.txt", "pag G { x -> y }", "is a PAG"),
        ("a.txt", "dag { x <-@ y }", "PAG"),
        ("a.txt", "x o-> y", "PAG"),
        ("a.txt", "x --- y; y <-> z", "x -- y is an edge without a direction"),
        ("a.txt", "Graph Nodes:\na;b\nGraph Edges:\n1. a --> b pd pl", "is a PAG"),
        ("a.dot", "digraph { a -> b [dir=both, arrowtail=odot] }", "a o-> b is an edge of a PAG"),
        ("a.csv", "a,b\n0,2\n1,0", "PAG"),
        ("a.csv", "a,b\n0,2\n3,0", "is a MAG"),
        ("a.txt", "dag { S [selected] x -> S }", "selection nodes: 'S'"),
        ("a.txt", "dag { S [s] x -> S }", "selection nodes: 'S'"),
        ("a.txt", "Graph Nodes:\na;[S]\nGraph Edges:\n1. a --> S", "selection nodes: 'S'"),
        ("a.csv", ",x,y\nx,0,1\ny,0,0", "does not say which way.*causes_in"),
        ("a.csv", "from,to,strength,direction\na,b,0.9,0.6\nb,a,0.9,0.4", "arc strengths"),
        ("a.dot", "digraph { compound=true; subgraph cluster0 { b c } a -> b [lhead=cluster0] }", "whole of"),
        ("a.dot", "digraph {\n a -> b\n b -> }", "Line 3"),
        ("a.txt", "a -> b [dir=back]", "is DOT"),
        ("a.txt", "time [s] -> y", "double quotes"),
        ("a.txt", "[a][a|b]", "twice"),
        ("a.graphml", format_graphml("<hyperedge/>"), "hyperedge"),
        ("a.txt", "/knowledge\nforbiddengroup\na b", "two lines"),
    ],
)
def test_unsupported_content_is_named_in_the_error(tmp_path, name, text, message):
    with pytest.raises(pplci.ModelError, match=message):
        load_text(tmp_path, name, text)
