"""What the parsers of graph text share: a token stream, node roles, and errors for unsupported syntax.

Unsupported syntax, such as a formula, would otherwise be parsed as node names.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MAX_EDGES, Attributes

MAX_DEPTH = 50
"""The maximum nesting depth of braces. The parsers are recursive, and no real graph comes near it."""

_QUOTING_ADVICE = "If it is one name, put it in double quotes."
_EDGE_ADVICE = "Write one edge per statement, as in 'a -> b; a -> c'."

# Arrow characters other than the vertical ones, which occur in names such as "TNF↑".
_UNICODE_ARROW = r"[\u2190\u2192\u2194\u2196-\u21ff\u2794-\u27bf\u27f0-\u27ff\u2900-\u297f\u2b00-\u2b0d\u2b60-\u2b95]"
_UNSUPPORTED_ARROW = re.compile(
    rf"{_UNICODE_ARROW}|[-–—−=~]+ ?>|< ?[–—−=~]+|< -(?!\d)|^>(?! ?\d)|(?<!\S)-[.|]+(?!\S)|(?<!\S)(?:-\+|\+-)(?!\S)"
)
# The first pattern that occurs in an unquoted name describes the syntax.
_SYNTAX_IN_NAME = (
    (_UNSUPPORTED_ARROW, "has an unsupported arrow. The arrows are ->, <-, <-> and --."),
    (re.compile(r"^['‘`]|[“”]"), "has an unmatched or unsupported quote."),
    (re.compile(r"^\|.*\|"), f"has a Mermaid edge label. {_EDGE_ADVICE}"),
    (re.compile(r"^[-*+•] "), f"starts with a list bullet. {_EDGE_ADVICE}"),
    (re.compile(r" \+ "), "is a sum of terms, as in a formula. Write 'y <- x + w' as 'y <- {x w}'."),
    (re.compile(r"^[-+*<>|&:/\\.()–—−•]+$"), f"is an operator, which graph text does not have. {_EDGE_ADVICE}"),
)
_OPERATOR_IN_STATEMENT = re.compile(r"[<>|]|:(?:\s|$)|\s[-–—−&]+\s|^[(*%@]\w")
_SYMBOL_OR_NUMBER = re.compile(r"[^\W\d]\d*|[-+]?[\d.]+")

_TERM = r"[^\W\d][\w.]*"
_FORMULA = re.compile(rf"({_TERM})\s*(=~|~~|~|=)\s*({_TERM}(?:\s*\+\s*{_TERM})*)")
_FORMULA_EXAMPLES = "'y ~ x + w' is 'x -> y; w -> y', and 'a ~~ b' is 'a <-> b'"


class Token(NamedTuple):
    kind: str
    """Such as "name" or "arrow". Punctuation such as "{" is its own kind, and "stop" follows the last token."""
    text: str
    line: int


class TokenStream:
    def __init__(self, tokens: list[Token]) -> None:
        stop = Token("stop", "the end", tokens[-1].line if tokens else 1)
        # The next token is the last, where removing it is O(1).
        self._remaining = [stop, *reversed(tokens)]

    def is_next(self, *kinds: str) -> bool:
        return self._remaining[-1].kind in kinds

    def take(self, *kinds: str) -> Token | None:
        """Consume the next token if it is of one of these kinds."""
        return self._remaining.pop() if self.is_next(*kinds) else None

    def require(self, kind: str, expected: str) -> str:
        """Consume the next token, which must be of this kind, and return its text."""
        if not self.is_next(kind):
            raise self.build_error(expected)
        return self._remaining.pop().text

    def build_error(self, expected: str) -> ModelError:
        token = self._remaining[-1]
        advice = "Put names in double quotes." if token.text in ("'", "`") else "Write edges as a -> b."
        return ModelError(f"Line {token.line} of the graph: expected {expected}, but found {token.text!r}. {advice}")


def parse_roles(roles: Collection[str]) -> Attributes:
    """The node attributes for those of dagitty's roles that change the meaning of the graph."""
    spellings = {"latent": ("latent", "unobserved", "l", "u"), "selected": ("selected", "s"), "factor": ("factor",)}
    return {key: True for key, names in spellings.items() if any(name in roles for name in names)}


def require_edge_count(edge_count: int) -> None:
    """Call this before a statement is expanded into edges."""
    if edge_count > MAX_EDGES:
        raise ModelError(f"The graph is past the limit of {MAX_EDGES:,} edges.")


def require_supported_name(token: Token) -> None:
    """Raise `ModelError` if an unquoted name contains an arrow, a quote or an operator of another syntax."""
    for pattern, description in _SYNTAX_IN_NAME:
        if pattern.search(token.text):
            raise _build_syntax_error(token, description)


def require_no_formula(text: str, tokens: Sequence[Token], allow_settings: bool) -> None:
    """Raise `ModelError` for a formula or an equation. With `allow_settings`, `key=value` is valid."""
    for token in tokens:
        if (token.kind == "word" and "~" in token.text) or (token.kind == "=" and not allow_settings):
            line = re.sub(r'"[^"]*"', '"..."', text.split("\n")[token.line - 1]).strip()
            statement = token._replace(text=line)
            if re.search(r"[=~]>|<=", line):
                raise _build_syntax_error(statement, _SYNTAX_IN_NAME[0][1])
            syntax = "formula syntax (lavaan, R or dagify)" if "~" in line else "an equation"
            raise _build_syntax_error(statement, f"is {syntax}, not graph text. {_suggest_edges(text)}")


def require_no_edge_rows(statements: Sequence[Token], connected: Collection[str], is_multiline: bool) -> None:
    """Raise `ModelError` if an isolated node is more likely an edge without an arrow, such as "x y" or "x: y".

    `statements` are the unquoted names that form a whole statement. `connected` are the nodes that have an edge.
    """
    isolated = {token.text: token for token in statements if token.text not in connected}
    word_counts = Counter(word for name in isolated for word in name.split())
    for name, token in isolated.items():
        words = name.split()
        if connected:
            is_edge_row = sum(word in connected for word in words) > 1 or (
                any(word in connected for word in words) and all(map(_SYMBOL_OR_NUMBER.fullmatch, words))
            )
        else:
            is_edge_row = is_multiline or any(word_counts[word] > 1 for word in words)
        if _OPERATOR_IN_STATEMENT.search(name) or (len(words) > 1 and is_edge_row):
            raise _build_syntax_error(
                token,
                "has no arrow, like a row of an edge list (NCOL, SIF) or of an adjacency list. "
                f"{_EDGE_ADVICE} Rows of just a cause and its effect load under the header 'from to'.",
            )


def _build_syntax_error(token: Token, description: str) -> ModelError:
    return ModelError(f"Line {token.line} of the graph: {token.text!r} {description} {_QUOTING_ADVICE}")


def _suggest_edges(text: str) -> str:
    """The graph text for all formulas in `text`, or an example if any of them is more than a sum of names."""
    source = re.sub(r"#.*|^.*\bdagify\(", "", text, flags=re.MULTILINE)
    operator = "~" if "~" in source else "="
    # A line that ends or starts with "+" continues a formula.
    statements = [statement.strip() for statement in re.split(r"[;,\n]", re.sub(r"\s*\+\s*", "+", source))]
    formulas = [_FORMULA.fullmatch(statement.removesuffix(")")) for statement in statements if operator in statement]
    edges = [edge for formula in formulas if formula for edge in _convert_formula(*formula.groups())]
    if not edges or not all(formulas):
        return f"Write each term as an edge: {_FORMULA_EXAMPLES}."
    return f"Write the edges with arrows: '{'; '.join(dict.fromkeys(edges))}'."


def _convert_formula(left: str, operator: str, right: str) -> list[str]:
    terms = right.split("+")
    if operator == "=~":
        return [f"{left} [latent]", *(f"{left} -> {term}" for term in terms)]
    if operator == "~~":
        return [f"{left} <-> {term}" for term in terms if term != left]
    return [f"{term} -> {left}" for term in terms]
