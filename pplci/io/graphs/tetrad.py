"""Tetrad's text formats: graphs, and knowledge files with tiers and required and forbidden edges."""

import re
from dataclasses import dataclass, field
from typing import TypedDict

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MAX_EDGES, Edge, MixedGraph
from pplci.names import clean_name

WILDCARD = "*"
"""In the name of a variable in tiers or in edge constraints, it matches any text."""

# Such as "1. a --> b". Tetrad's notes on the edge may follow, and then its frequencies in a bootstrap.
_EDGE = re.compile(
    r"(?:\d+\.\s+)?(?P<left>\S.*?)\s(?P<arrow>[<o-]-[>o-])\s+(?P<right>\S+(?:\s[^\s\[]\S*)*?)"
    r"(?P<notes>(?:\s+(?:dd|nl|pd|pl))*)(?:\s+\[.*)?"
)
# "Possibly direct" and "possibly latent" are notes only on a PAG's edges.
_PAG_NOTES = {"pd", "pl"}

_KNOWLEDGE_HEADER = re.compile(r"(?:\s|(?://|#).*)*+/knowledge\b[^\S\n]*(?P<delimiter>\w*)", re.IGNORECASE)
_TIER = re.compile(r"(?P<number>\d{1,6})(?P<marks>[*-]*)(?P<names>(?:[\s,:].*)?)")
# The word after "/knowledge" names the delimiter. The default is any whitespace.
_SEPARATORS = {"comma": ",", "tab": r"\t", "colon": ":"}
_EDGE_SECTIONS = ("forbiddirect", "requiredirect")
_GROUP_SECTIONS = ("forbiddengroup", "requiredgroup")


class KnowledgeOptions(TypedDict):
    """The arguments of `pplci.Model` that a knowledge file declares."""

    tiers: list[list[str]]
    forbidden: list[Edge]
    required: list[Edge]


@dataclass
class _Tier:
    names: list[str] = field(default_factory=list)
    marks: str = ""
    """A star forbids edges within the tier, and a dash forbids those that skip the next tier."""


def parse_tetrad_graph(text: str) -> MixedGraph:
    graph = MixedGraph()
    section = ""
    for line_number, line in _enumerate_lines(text):
        edge = _EDGE.fullmatch(line)
        if line.endswith(":") and not edge:
            section = line.casefold()
        elif edge and section in ("graph nodes:", "graph edges:"):
            graph.add_edge(_add_node(graph, edge["left"]), edge["arrow"], _add_node(graph, edge["right"]))
            if _PAG_NOTES.intersection(edge["notes"].split()):
                graph.ancestral_kind = "PAG"
        elif section == "graph nodes:":
            for name in filter(str.strip, line.split(";" if ";" in line else ",")):
                _add_node(graph, name)
        elif section == "graph edges:" or edge:
            raise ModelError(
                f"Line {line_number}: expected edges such as '1. a --> b' under 'Graph Edges:', but found {line!r}."
            )
    return graph


def _enumerate_lines(text: str) -> list[tuple[int, str]]:
    """The lines of any Tetrad file that are neither blank nor comments, each after its number."""
    stripped = enumerate((line.strip() for line in text.splitlines()), 1)
    return [(number, line) for number, line in stripped if line and not line.startswith(("//", "#"))]


def _add_node(graph: MixedGraph, raw_name: str) -> str:
    """Add a node and return its name. Tetrad writes a latent node as (u), and a selection node as [s]."""
    name = clean_name(raw_name)
    role = {"()": "latent", "[]": "selected"}.get(name[0] + name[-1])
    if role is None:
        graph.add_node(name)
        return name
    graph.add_node(name[1:-1], {role: True})
    return name[1:-1]


def is_knowledge_file(text: str) -> bool:
    return _KNOWLEDGE_HEADER.match(text) is not None


def parse_knowledge_file(text: str) -> KnowledgeOptions:
    header = _KNOWLEDGE_HEADER.match(text)
    assert header is not None
    separator = _SEPARATORS.get(header["delimiter"].casefold(), r"\s")
    tiers: dict[int, _Tier] = {}
    lines_by_section: dict[str, list[list[str]]] = {section: [] for section in _EDGE_SECTIONS + _GROUP_SECTIONS}
    section = ""
    for line_number, line in _enumerate_lines(text)[1:]:
        names = _split_names(line, separator)
        tier_line = _TIER.fullmatch(line)
        if line.casefold() in ("addtemporal", *lines_by_section):
            section = line.casefold()
        elif section == "addtemporal" and tier_line:
            tier = tiers.setdefault(int(tier_line["number"]), _Tier())
            tier.names += _split_names(tier_line["names"], separator)
            tier.marks += tier_line["marks"]
        elif section in _GROUP_SECTIONS or (section in _EDGE_SECTIONS and len(names) == 2):
            lines_by_section[section].append(names)
        else:
            raise ModelError(f"Line {line_number}: expected a tier, an edge or a section's name, but found {line!r}.")

    ordered = [tiers[number] for number in sorted(tiers)]
    forbidden = [(source, target) for source, target in lines_by_section["forbiddirect"]]
    required = [(source, target) for source, target in lines_by_section["requiredirect"]]
    return {
        "tiers": [tier.names for tier in ordered],
        "forbidden": forbidden + _expand_groups(lines_by_section["forbiddengroup"]) + _expand_tier_marks(ordered),
        "required": required + _expand_groups(lines_by_section["requiredgroup"]),
    }


def _split_names(line: str, separator: str) -> list[str]:
    """Double quotes protect a name that contains the separator."""
    matches = re.findall(rf'\s*"([^"]*)"|([^{separator}]+)', line)
    names = (clean_name(quoted or unquoted) for quoted, unquoted in matches)
    return [name for name in names if name]


def _expand_groups(lines: list[list[str]]) -> list[Edge]:
    """Lines come in pairs. Each pair denotes every edge from a name in its first line to one in its second."""
    if len(lines) % 2:
        raise ModelError("A group needs two lines: one of causes, and then one of effects.")
    groups = list(zip(lines[::2], lines[1::2], strict=True))
    if sum(len(sources) * len(targets) for sources, targets in groups) > MAX_EDGES:
        raise ModelError(f"The groups are past the limit of {MAX_EDGES:,} edges.")
    return [edge for sources, targets in groups for edge in _pair_names(sources, targets)]


def _pair_names(sources: list[str], targets: list[str]) -> list[Edge]:
    """Without self-loops. A wildcard is paired with itself, as it matches several names."""
    return [(source, target) for source in sources for target in targets if source != target or WILDCARD in source]


def _expand_tier_marks(tiers: list[_Tier]) -> list[Edge]:
    if sum(len(tier.names) for tier in tiers) ** 2 > MAX_EDGES:
        raise ModelError("The tiers hold more variables than pplci can take.")
    forbidden = []
    for index, tier in enumerate(tiers):
        targets = []
        if "*" in tier.marks:
            targets += tier.names
        if "-" in tier.marks:
            targets += [name for later in tiers[index + 2 :] for name in later.names]
        forbidden += _pair_names(tier.names, targets)
    return forbidden
