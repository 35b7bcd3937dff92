"""Graphviz's DOT: statements, subgraphs and the scope of defaults. An edge means what Graphviz draws for it.

It also accepts what dagitty allows in a `digraph`: the arrows `<-` and `<->`, and roles such as `[latent]`.
"""

import html
import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MixedGraph
from pplci.io.graphs.drawing import Mark, format_arrow, is_transparent, normalize_drawing
from pplci.io.graphs.syntax import (
    MAX_DEPTH,
    Token,
    TokenStream,
    parse_roles,
    require_edge_count,
    require_supported_name,
)

type Settings = dict[str, str]

_ARROW = r"<->|<-@?|->|--@?|@-[->@]"
_TOKEN = re.compile(
    rf"""
      (?P<space>\s+|(?:\#|//).*|/\*(?s:.*?)(?:\*/|\Z))
    | (?P<arrow>{_ARROW})
    | (?P<quoted>"(?:[^"\\]|\\(?s:.))*+")
    | (?P<word>(?:(?!{_ARROW})[-.\w\x80-\U0010ffff])+)
    | (?P<mark>.)
    """,
    re.VERBOSE,
)
_KEYWORDS = ("node", "edge", "graph", "subgraph")
_ANGLE = re.compile("[<>]")
_DIRECTION_OF_OPERATOR = {"->": "forward", "<-": "back", "<->": "both", "--": "none"}
_ZERO = re.compile(r"0+\.?0*|\.0+")


def parse_dot(body: str, directed: bool, strict: bool) -> MixedGraph:
    """Parse what follows the opening brace. In a `strict` graph, an edge that is written again is the same edge."""
    parser = _Parser(_tokenize_text(body), strict)
    parser.parse()

    graph = MixedGraph(undirected_notation=None if directed else "dot")
    for name, settings in parser.nodes.items():
        graph.add_node(name, settings)
        graph.add_node(name, parse_roles([key for key, value in settings.items() if value == "true"]))
        if "label" in settings:
            # \N stands for the name, and \n, \l and \r end a line.
            graph.add_node(name, {"label": re.sub(r"\\[nlr]", " ", settings["label"].replace(r"\N", name))})
    for edge in parser.edges.values():
        if _is_invisible(edge.settings):
            continue
        cluster = edge.settings.get("lhead") or edge.settings.get("ltail")
        if cluster and parser.compound:
            raise ModelError(f"{edge.tail} -> {edge.head} is drawn to the whole of {cluster!r}. Give each node's edge.")
        graph.add_edge(edge.tail, _get_drawn_arrow(edge.operator, edge.settings), edge.head)
    invisible_nodes = [name for name, settings in parser.nodes.items() if "invis" in settings.get("style", "")]
    return normalize_drawing(graph, invisible_nodes)


def _get_drawn_arrow(operator: str, settings: Settings) -> str:
    """The arrow, such as "<-", that is drawn between the edge's tail on the left and its head on the right."""
    if operator not in _DIRECTION_OF_OPERATOR:
        return operator
    direction = settings.get("dir")
    if direction not in _DIRECTION_OF_OPERATOR.values():
        direction = _DIRECTION_OF_OPERATOR[operator]
    if _is_zero(settings, "arrowsize"):
        direction = "none"
    tail = _parse_mark(settings.get("arrowtail", ""), is_drawn=direction in ("back", "both"))
    head = _parse_mark(settings.get("arrowhead", ""), is_drawn=direction in ("forward", "both"))
    return format_arrow(tail, head)


def _is_invisible(settings: Settings) -> bool:
    """Such edges affect only the layout."""
    if "invis" in settings.get("style", "") or is_transparent(settings.get("color", "")):
        return True
    # A line of no width still shows its arrowheads.
    return _is_zero(settings, "penwidth") and _get_drawn_arrow("->", settings) == "--"


def _parse_mark(shape: str, is_drawn: bool) -> Mark:
    if shape == "odot":
        # A PAG's circle counts even where `dir` hides it, as the edge would otherwise be read as a DAG's.
        return Mark.CIRCLE
    if not is_drawn or re.fullmatch("(?:none)+", shape):
        return Mark.TAIL
    # Any other shape, such as the bar of an inhibitor, marks the effect.
    return Mark.HEAD


def _is_zero(settings: Settings, key: str) -> bool:
    return _ZERO.fullmatch(settings.get(key, "")) is not None


def _tokenize_text(text: str) -> list[Token]:
    tokens = []
    line = 1
    offset = 0
    while match := _TOKEN.match(text, offset):
        kind = match.lastgroup or ""
        lexeme = match.group()
        if lexeme == "<":
            lexeme = _match_html_string(text, offset, line)
            tokens.append(Token("name", _strip_markup(lexeme[1:-1]), line))
        elif kind == "quoted":
            tokens.append(Token("name", lexeme[1:-1].replace("\\\n", "").replace('\\"', '"'), line))
        elif kind == "word":
            tokens.append(Token(lexeme.lower() if lexeme.lower() in _KEYWORDS else "name", lexeme, line))
            require_supported_name(tokens[-1])
        elif kind != "space":
            tokens.append(Token(lexeme if kind == "mark" else kind, lexeme, line))
        line += lexeme.count("\n")
        offset += len(lexeme)
    return tokens


def _match_html_string(text: str, start: int, line: int) -> str:
    """From an opening angle bracket to the one that matches it."""
    depth = 0
    for angle in _ANGLE.finditer(text, start):
        depth += 1 if angle.group() == "<" else -1
        if depth == 0:
            return text[start : angle.end()]
    raise ModelError(f"Line {line} of the graph: a '<' is never closed.")


def _strip_markup(markup: str) -> str:
    spaced = re.sub(r"<(?:br|/td)\b[^<>]*>", " ", markup, flags=re.IGNORECASE)
    return html.unescape(re.sub("<[^<>]*>", "", spaced))


class _DotEdge(NamedTuple):
    tail: str
    operator: str
    head: str
    settings: Settings


@dataclass
class _Scope:
    """The graph or a subgraph. One that has a name may be opened again, and keeps its state."""

    node_defaults: ChainMap[str, str] = field(default_factory=ChainMap)
    edge_defaults: ChainMap[str, str] = field(default_factory=ChainMap)
    nodes: dict[str, None] = field(default_factory=dict)
    subgraphs: dict[str, _Scope] = field(default_factory=dict)
    depth: int = 0

    def open_subgraph(self, name: str | None) -> _Scope:
        scope = _Scope(self.node_defaults.new_child(), self.edge_defaults.new_child(), depth=self.depth + 1)
        return scope if name is None else self.subgraphs.setdefault(name, scope)


class _Operand(NamedTuple):
    nodes: dict[str, None]
    """A subgraph's own collection, as the edge also reaches nodes that join it later in the statement."""
    is_subgraph: bool


class _Parser:
    def __init__(self, tokens: list[Token], strict: bool) -> None:
        self.nodes: dict[str, Settings] = {}
        self.edges: dict[object, _DotEdge] = {}
        self.compound = False
        """Whether an edge may end at the box around a cluster."""
        self._tokens = TokenStream(tokens)
        self._strict = strict

    def parse(self) -> None:
        self._parse_statements(_Scope())
        self._tokens.take(";")
        self._tokens.require("stop", "nothing after the closing brace")

    def _parse_statements(self, scope: _Scope) -> None:
        if scope.depth > MAX_DEPTH:
            raise self._tokens.build_error("fewer nested braces")
        while not self._tokens.take("}"):
            if self._tokens.take("node"):
                scope.node_defaults.update(self._parse_settings())
            elif self._tokens.take("edge"):
                scope.edge_defaults.update(self._parse_settings())
            elif self._tokens.take("graph"):
                self._apply_graph_settings(self._parse_settings())
            elif not self._tokens.take(";", ","):
                self._parse_statement(scope)

    def _apply_graph_settings(self, settings: Settings) -> None:
        if "compound" in settings:
            self.compound = settings["compound"].casefold() not in ("false", "no", "0", "")

    def _parse_statement(self, scope: _Scope) -> None:
        name = self._parse_name() if self._tokens.is_next("name") else None
        if name is not None and self._tokens.take("="):
            self._apply_graph_settings({name: self._parse_name()})
            return
        operands = [self._parse_operand(scope) if name is None else self._parse_node_list(scope, name)]
        operators = []
        while operator := self._tokens.take("arrow"):
            operators.append(operator.text)
            operands.append(self._parse_operand(scope))
        settings = self._parse_settings()

        if not operators and not operands[0].is_subgraph:
            for node in operands[0].nodes:
                self.nodes[node].update(settings)
        for arrow, (tails, heads) in zip(operators, itertools.pairwise(operands), strict=True):
            require_edge_count(len(self.edges) + len(tails.nodes) * len(heads.nodes))
            defaults = dict(scope.edge_defaults)
            for tail, head in itertools.product(tails.nodes, heads.nodes):
                self._add_edge(_DotEdge(tail, arrow, head, dict(defaults)), settings)

    def _add_edge(self, edge: _DotEdge, settings: Settings) -> None:
        """An edge that is there already takes the new settings, but not the defaults."""
        identity: object = len(self.edges)
        if self._strict or "key" in settings:
            endpoints = frozenset((edge.tail, edge.head)) if edge.operator == "--" else (edge.tail, edge.head)
            identity = (endpoints, edge.operator, None if self._strict else settings["key"])
        self.edges.setdefault(identity, edge).settings.update(settings)

    def _parse_operand(self, scope: _Scope) -> _Operand:
        if not self._tokens.is_next("subgraph", "{"):
            return self._parse_node_list(scope, self._parse_name())
        is_named = self._tokens.take("subgraph") and self._tokens.is_next("name")
        subgraph = scope.open_subgraph(self._parse_name() if is_named else None)
        if self._tokens.take("{"):
            self._parse_statements(subgraph)
        elif not subgraph.nodes:
            raise self._tokens.build_error("'{'")
        scope.nodes.update(subgraph.nodes)
        return _Operand(subgraph.nodes, is_subgraph=True)

    def _parse_node_list(self, scope: _Scope, first: str) -> _Operand:
        names = [first]
        while mark := self._tokens.take(":", ","):
            if mark.kind == ":":
                # A port only says where on the node the edge ends.
                self._parse_name()
            elif self._tokens.is_next("name"):
                names.append(self._parse_name())
        for name in names:
            self.nodes.setdefault(name, dict(scope.node_defaults))
            scope.nodes[name] = None
        return _Operand(dict.fromkeys(names), is_subgraph=False)

    def _parse_settings(self) -> Settings:
        """Any number of lists in brackets. A key without a value is true."""
        settings = {}
        while self._tokens.take("["):
            while not self._tokens.take("]"):
                if not self._tokens.take(",", ";"):
                    key = self._parse_name()
                    settings[key] = self._parse_name() if self._tokens.take("=") else "true"
        return settings

    def _parse_name(self) -> str:
        name = self._tokens.require("name", "a name")
        while self._tokens.take("+"):
            name += self._tokens.require("name", "a quoted text")
        return name
