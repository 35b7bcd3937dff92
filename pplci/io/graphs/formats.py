"""Select the parser for a graph file or text. A new format is a module in this package, and an entry in `_FORMATS`."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MixedGraph
from pplci.io.graphs.bnlearn import is_model_string, parse_model_string
from pplci.io.graphs.dagitty import parse_bare_text, parse_dagitty
from pplci.io.graphs.dot import parse_dot
from pplci.io.graphs.gml import parse_gml
from pplci.io.graphs.graphml import parse_graphml
from pplci.io.graphs.tabular import CausesIn, is_table, parse_table
from pplci.io.graphs.tetrad import parse_tetrad_graph

_USE_ARROWS = "Write the edges as in 'a -> b; a -> c', or export the graph as GraphML, GML or DOT."
_USE_LOAD = "Save it as a file, and pass the path to Model.load (--model)."


class _GraphFormat(NamedTuple):
    """A file has this format if it has one of the suffixes, or if the pattern `opening` follows any comments."""

    parse: Callable[[str], MixedGraph]
    opening: str
    suffixes: tuple[str, ...] = ()


class _UnsupportedFormat(NamedTuple):
    """A format without a parser, whose lines would be read as node names. Text in it starts with `pattern`."""

    name: str
    pattern: str
    advice: str = _USE_ARROWS


# The first that matches is used.
_FORMATS = (
    _GraphFormat(parse_graphml, r"<\?xml|<!--|<!doctype|<(?:\w+:)?graphml", (".graphml", ".xml")),
    _GraphFormat(
        parse_gml, r'(?:\w+\s+(?:"[^"]*"|[\d.]+)\s+)*+graph\s*\[(?:\s|#.*)*+\w++(?:\s*[\["]|\s+[-\d])', (".gml",)
    ),
    _GraphFormat(parse_tetrad_graph, r"graph nodes:"),
)
_COMMENTS = r"(?:\s|(?://|#).*)*+"

# The unsupported formats also have comments that start with %.
_ANY_COMMENTS = r"(?:\s|(?://|#|%).*)*+"
_UNSUPPORTED_FORMATS = (
    _UnsupportedFormat(
        "a Mermaid diagram",
        rf"(?:\s*---\n(?s:.*?)\n---)?{_ANY_COMMENTS}"
        r"(?:```mermaid|(?:graph|flowchart)[ \t]+(?:TD|TB|BT|LR|RL)\b(?!\s*[-<{])|flowchart[ \t]*\n)",
    ),
    _UnsupportedFormat("a Markdown code block", r"\s*```", "Remove the lines with ```."),
    _UnsupportedFormat("a PlantUML diagram", rf"{_ANY_COMMENTS}@start\w+"),
    _UnsupportedFormat("a Pajek network", rf"{_ANY_COMMENTS}\*(?:network|vertices|arcs|edges)\b"),
    _UnsupportedFormat(
        "an LGL adjacency list", r"\s*(?:# \S+\n(?:(?:(?!->|<-|--)[^\s#;{\[])++(?: [-+.\de]+)?\n)*+)++\s*\Z"
    ),
    _UnsupportedFormat("JSON or a Python literal", r"""\s*(?:\{\s*(?:"[^"]*"|'[^']*')\s*:|\[\s*[\[({])"""),
    _UnsupportedFormat("a networkx edge list", r"\s*\w+ \w+ \{(?:\}|'\w+':)"),
    _UnsupportedFormat("a numbered list", r"\s*1[.)] .*\s+2[.)] ", "Remove the numbers, or double-quote the names."),
    _UnsupportedFormat(
        "R code", rf"{_ANY_COMMENTS}(?:\S+\s*(?:<-|=)\s*)?(?:dagitty::)?dagitty\(", "Pass only the text 'dag { ... }'."
    ),
    _UnsupportedFormat("a Tetrad knowledge file", rf"{_ANY_COMMENTS}/knowledge\b", _USE_LOAD),
    _UnsupportedFormat(
        "a TOML model file",
        rf"""{_ANY_COMMENTS}(?:format\s*=\s*\d|(?:description|graph|tiers)\s*=\s*["'\[])""",
        "Save it with the suffix .toml, and pass the path to Model.load (--model).",
    ),
)

# Such as "dag {" or 'strict digraph "my graph" {', with comments anywhere.
_GAP = r"(?:\s|(?:\#|//).*|/\*(?s:.*?)\*/)*+"
_OPENING = re.compile(
    rf"""{_GAP} (?P<strict>strict\b{_GAP})? (?P<keyword>dag|pdag|mag|pag|graph|digraph)\b {_GAP}
    (?:[\w.-]++|"(?:[^"\\]|\\.)*+")? {_GAP} \{{""",
    re.VERBOSE | re.IGNORECASE,
)

# The XML and CSV parsers and the conversions of their text report malformed input with errors of all these kinds.
_PARSER_ERRORS = (ParseError, csv.Error, ValueError, LookupError, TypeError, AttributeError, RecursionError)


@contextmanager
def translate_parser_errors() -> Iterator[None]:
    """Raise `ModelError` in place of a library's error for malformed input."""
    try:
        yield
    except _PARSER_ERRORS as error:
        raise ModelError(f"Not a readable graph: {error}.") from error


@translate_parser_errors()
def read_graph(suffix: str, text: str, causes_in: CausesIn | None = None) -> MixedGraph:
    """`suffix` is empty for text that is not from a file. The default is "a -> b", dagitty, DOT or bnlearn's string."""
    text = "\n".join(text.removeprefix("\ufeff").splitlines()) + "\n"
    for candidate in _FORMATS:
        if suffix in candidate.suffixes or re.match(f"{_COMMENTS}(?:{candidate.opening})", text, re.IGNORECASE):
            return candidate.parse(text)
    if suffix in (".csv", ".tsv") or is_table(text):
        return parse_table(text, causes_in)
    for unsupported in _UNSUPPORTED_FORMATS:
        if re.match(unsupported.pattern, text, re.IGNORECASE):
            raise ModelError(f"The text is {unsupported.name}, not graph text. {unsupported.advice}")
    return parse_graph_text(text)


def parse_graph_text(text: str) -> MixedGraph:
    """Parse "a -> b -> c", dagitty, DOT or a bnlearn model string. An error gives the line."""
    opening = _OPENING.match(text)
    if opening is None:
        return parse_model_string(text) if is_model_string(text) else parse_bare_text(text)
    keyword = opening["keyword"].lower()
    # Keep the opening's line breaks, so that errors give the right line numbers.
    body = "\n" * opening.group().count("\n") + text[opening.end() :]
    if keyword in ("graph", "digraph"):
        return parse_dot(body, directed=keyword == "digraph", strict=opening["strict"] is not None)
    return parse_dagitty(body, keyword)
