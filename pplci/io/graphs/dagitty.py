"""dagitty's `dag { ... }`, and bare text such as "a -> b -> c; a -> c", which may hold formulas.

Inside braces, spaces separate names, as in dagitty. Outside, a name may contain spaces.
Double quotes protect any name. Single quotes, typographic quotes and backticks protect one without an arrow.
"""

import itertools
import re

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MixedGraph, is_backward_arrow
from pplci.io.graphs.formulas import FORMULAS_ATTRIBUTE, replace_formulas
from pplci.io.graphs.syntax import (
    MAX_DEPTH,
    Token,
    TokenStream,
    parse_roles,
    require_edge_count,
    require_no_edge_rows,
    require_no_formula,
    require_supported_name,
)
from pplci.names import clean_name

_ARROW = r"<-@|<?-+>|<-+|@-+[>@]?|--+@?|→|←|↔"
# Tetrad's "a o-> b" must not be parsed as an edge from "a o". In dagitty, though, that o is a node.
_CIRCLED_ARROW = r"""(?<=[\w"][ ])(?:o-[->o]|[<-]-o)(?=[ ]+[\w"])"""
_TOKEN = r"""
      (?P<space>[^\S\n]+)
    | (?P<comment>(?<![^\s;])(?:\#|//).*|(?<!\S)/\*(?s:.*?)(?:\*/|\Z))
    | (?P<end>[;\n])
    | (?P<arrow>{arrow})
    | (?P<quoted>"(?:[^"\\\n]|\\.)*"|['‘“`](?:(?!{plain_arrow})[^\n;"])+?['’”`](?!\w))
    | (?P<attributes>\[(?:[^\]"]|"[^"]*")*\])
    | (?P<mark>[{{}},=])
    | (?P<word>(?:(?!{plain_arrow})[^\s;"\[\]{{}},=])+)
    | (?P<other>.)
"""
_WRAPPED_TOKEN = re.compile(_TOKEN.format(arrow=_ARROW, plain_arrow=_ARROW), re.VERBOSE)
_BARE_TOKEN = re.compile(_TOKEN.format(arrow=f"{_CIRCLED_ARROW}|{_ARROW}", plain_arrow=_ARROW), re.VERBOSE)
_ATTRIBUTE = re.compile(r"""(?P<key>"[^"]*"|[^\s,;="\[\]]+)(?:\s*=\s*(?:"[^"]*"|[^\s,;"\]]*))?""")

_ROLES = {"latent", "unobserved", "u", "selected", "exposure", "source", "outcome", "target", "adjusted"}
# Within a chain of bare text these are more likely units, as in "time [s] -> volume [l]".
_ABBREVIATED_ROLES = {"l", "s", "e", "o", "a"}
_DOT_ATTRIBUTES = {"dir", "arrowhead", "arrowtail", "style"}
# Such as "x" or "X12". Two of these side by side are two names.
_SYMBOL = re.compile(r"[^\W\d]\d*")


def parse_dagitty(body: str, keyword: str) -> MixedGraph:
    """Parse what follows the opening brace of a "dag", "pdag", "mag" or "pag"."""
    tokens = _tokenize_text(body, _WRAPPED_TOKEN)
    require_no_formula(body, tokens, allow_settings=True)
    graph = _Parser(tokens, is_wrapped=True).parse()
    if keyword == "mag":
        graph.ancestral_kind = "MAG"
    elif keyword == "pag":
        graph.ancestral_kind = "PAG"
    return graph


def parse_bare_text(text: str) -> MixedGraph:
    """Parse statements that are not wrapped in braces."""
    text, statements = replace_formulas(text)
    words = _tokenize_text(text, _BARE_TOKEN)
    require_no_formula(text, words, allow_settings=False)
    tokens = _join_adjacent_words(words)
    if _omits_separators(tokens):
        tokens = _insert_separators(words)
    graph = _Parser(tokens, is_wrapped=False).parse()
    connected = {name for edge in graph.edges for name in (edge.first, edge.second)}
    require_no_edge_rows(_find_name_statements(tokens), connected, is_multiline="\n" in text.strip())
    for statement in statements:
        attributes = graph.nodes[statement.response]
        attributes[FORMULAS_ATTRIBUTE] = (*attributes.get(FORMULAS_ATTRIBUTE, ()), statement)
    return graph


def _find_name_statements(tokens: list[Token]) -> list[Token]:
    """The unquoted names that are a whole statement."""
    statements = (list(group) for _, group in itertools.groupby(tokens, lambda token: token.kind == "end"))
    return [first for first, *rest in statements if first.kind == "word" and not rest]


def _tokenize_text(text: str, pattern: re.Pattern[str]) -> list[Token]:
    tokens = []
    line = 1
    for match in pattern.finditer(text):
        kind = match.lastgroup or ""
        lexeme = match.group()
        if kind == "quoted":
            tokens.append(Token(kind, re.sub(r"\\(.)", r"\1", lexeme[1:-1]), line))
        elif kind == "mark":
            tokens.append(Token(lexeme, lexeme, line))
        elif kind not in ("space", "comment"):
            tokens.append(Token(kind, lexeme, line))
        line += lexeme.count("\n")
    return tokens


def _join_adjacent_words(tokens: list[Token]) -> list[Token]:
    """Adjacent words outside braces form one name."""
    joined: list[Token] = []
    depth = 0
    for token in tokens:
        depth += {"{": 1, "}": -1}.get(token.kind, 0)
        if depth == 0 and token.kind == "word" and joined and joined[-1].kind == "word":
            joined[-1] = token._replace(text=f"{joined[-1].text} {token.text}")
        else:
            joined.append(token)
    return joined


def _starts_statement(previous: Token, token: Token) -> bool:
    """Whether one operand follows another, with no arrow between them."""
    return previous.kind in ("word", "quoted", "attributes", "}") and token.kind in ("word", "quoted", "{")


def _insert_separators(tokens: list[Token]) -> list[Token]:
    separated = tokens[:1]
    for previous, token in itertools.pairwise(tokens):
        if _starts_statement(previous, token):
            separated.append(Token("end", ";", token.line))
        separated.append(token)
    return separated


def _omits_separators(tokens: list[Token]) -> bool:
    """Whether the text is like "a -> b b -> c", as dagitty allows, and not like "age -> blood pressure -> risk"."""
    line = [token for token in tokens if token.kind != "end"]
    first = next((index for index, token in enumerate(tokens) if token.kind != "end"), 0)
    if line != tokens[first : first + len(line)]:
        # Text that has a separator between some statements has one between all.
        return False
    if any(
        previous.kind in ("attributes", "}") and _starts_statement(previous, token)
        for previous, token in itertools.pairwise(line)
    ):
        return True

    names = [token.text.split() for token in line if token.kind == "word"]
    spaced = [words for words in names if len(words) > 1]
    if not spaced or len(names[0]) > 1 or len(names[-1]) > 1 or any(len(words) > 2 for words in spaced):
        return False
    if any(previous[-1] == after[0] for previous, after in itertools.pairwise(names)):
        # As in "age -> age group -> risk", which would have age cause itself.
        return False
    if all(_SYMBOL.fullmatch(word) for words in spaced for word in words):
        return True
    # Statements share their nodes, so the target that ends one recurs as a source or as a whole name.
    # "log" in "dose -> log dose -> y" is not, nor is "blood" in "x -> blood sugar -> blood pressure -> y".
    sources = {words[-1] for words in names}
    all_words = [word for words in names for word in words]
    each_recurs = all(any(all_words.count(word) > 1 for word in words) for words in spaced)
    return each_recurs and any(words[0] in sources for words in spaced)


class _Parser:
    """A statement is a chain of operands joined by arrows. An operand is a name, or statements in braces."""

    def __init__(self, tokens: list[Token], is_wrapped: bool) -> None:
        # To dagitty, a semicolon or a new line is a space.
        self._tokens = TokenStream([token for token in tokens if not (is_wrapped and token.kind == "end")])
        self._is_wrapped = is_wrapped
        self._graph = MixedGraph()
        self._settings: list[tuple[str, Token]] = []

    def parse(self) -> MixedGraph:
        if self._is_wrapped:
            self._parse_group(depth=0)
            self._tokens.require("stop", "nothing after the closing brace")
            self._require_no_equation()
            return self._graph
        while not self._tokens.take("stop"):
            if not self._tokens.take("end"):
                self._parse_statement(depth=0)
                if self._tokens.is_next(","):
                    raise self._tokens.build_error(
                        "';' between statements, or a comma list in braces as in a -> {b, c}"
                    )
                if not self._tokens.is_next("end", "stop"):
                    raise self._tokens.build_error("an arrow, a semicolon or a new line")
        return self._graph

    def _require_no_equation(self) -> None:
        """`y = x` has the syntax of a drawing's setting, and would be ignored."""
        for key, value in self._settings:
            if key in self._graph.nodes or (value.kind == "word" and value.text in self._graph.nodes):
                raise ModelError(
                    f"Line {value.line} of the graph: '{key} = {value.text}' is an equation. Write edges as a -> b."
                )

    def _parse_group(self, depth: int) -> list[str]:
        """Parse statements up to a closing brace, and return the nodes that they mention."""
        if depth > MAX_DEPTH:
            raise self._tokens.build_error("fewer nested braces")
        mentioned = []
        while not self._tokens.take("}"):
            if not self._tokens.take(",", "end"):
                mentioned += self._parse_statement(depth)
        return list(dict.fromkeys(mentioned))

    def _parse_statement(self, depth: int) -> list[str]:
        left = self._parse_operand(depth)
        if self._is_wrapped and self._tokens.take("="):
            # A setting of the drawing, such as bb="0,0,1,1".
            if value := self._take_name():
                self._settings += [(key, value) for key in left]
            return []
        self._declare_nodes(left, after_arrow=False)
        mentioned = list(left)
        while arrow := self._tokens.take("arrow"):
            right = self._parse_operand(depth)
            self._declare_nodes(right, after_arrow=True)
            self._add_edges(left, arrow.text, right)
            mentioned += right
            left = right
        return mentioned

    def _parse_operand(self, depth: int) -> list[str]:
        if self._tokens.take("{"):
            names = self._parse_group(depth + 1)
            if not names:
                raise self._tokens.build_error("a name between the braces before this")
            return names
        token = self._take_name()
        if token is None or not clean_name(token.text):
            raise self._tokens.build_error("a name")
        return [clean_name(token.text)]

    def _take_name(self) -> Token | None:
        token = self._tokens.take("word", "quoted")
        if token is not None and token.kind == "word":
            require_supported_name(token)
        return token

    def _declare_nodes(self, names: list[str], after_arrow: bool) -> None:
        """Add nodes, and read the attributes in brackets that may follow them."""
        attributes = self._tokens.take("attributes")
        if attributes and self._is_wrapped and names == ["graph"]:
            # Settings of the drawing.
            return
        for name in names:
            self._graph.add_node(name)
        if attributes is None:
            return
        keys = {match["key"].strip('"').casefold() for match in _ATTRIBUTE.finditer(attributes.text)}
        in_chain = after_arrow or self._tokens.is_next("arrow")
        if not self._is_wrapped:
            _require_roles(names[-1], attributes.text, keys, in_chain)
        elif after_arrow and not self._tokens.is_next("arrow"):
            # dagitty gives these to the edges, where none changes the meaning.
            return
        for name in names:
            self._graph.add_node(name, parse_roles(keys))

    def _add_edges(self, left: list[str], arrow: str, right: list[str]) -> None:
        require_edge_count(len(self._graph.edges) + len(left) * len(right))
        if is_backward_arrow(arrow):
            # Edges are listed source by source, whichever way they are written.
            left, arrow, right = right, "->", left
        for first, second in itertools.product(left, right):
            self._graph.add_edge(first, arrow, second)


def _require_roles(name: str, brackets: str, keys: set[str], in_chain: bool) -> None:
    """Raise `ModelError` for brackets in bare text that may not be dagitty's attributes."""
    if in_chain and "=" in brackets and keys & _DOT_ATTRIBUTES:
        raise ModelError(f"{brackets} is DOT. Put the graph inside digraph {{ }}, or write the arrow that you mean.")
    roles = _ROLES if in_chain else _ROLES | _ABBREVIATED_ROLES
    if "=" not in brackets and not keys & roles:
        # Most likely a unit, as in "dose [mg]".
        raise ModelError(f'Put a name with brackets in double quotes: "{name} {brackets}".')
