"""GraphML, with nested graphs and yEd's drawings. networkx's reader would drop the first and ignore the second."""

from collections.abc import Callable
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pplci.errors import ModelError
from pplci.graph.mixed_graph import Attributes, MixedGraph
from pplci.io.graphs.drawing import format_yed_arrow, is_transparent, normalize_drawing


def _is_true(text: str) -> bool:
    return text.strip().casefold() in ("true", "1")


_CONVERSIONS: dict[str, Callable[[str], object]] = {
    "boolean": _is_true,
    "int": int,
    "integer": int,
    "long": int,
    "float": float,
    "double": float,
}


class _Key(NamedTuple):
    """The declaration of an attribute."""

    name: str
    convert: Callable[[str], object]
    applies_to: str
    default: str | None


def parse_graphml(text: str) -> MixedGraph:
    root = ElementTree.fromstring(text.lstrip())
    for element in root.iter():
        # Writers differ in their namespaces.
        element.tag = element.tag.rpartition("}")[2]
    if root.tag != "graphml" or len(root.findall("graph")) != 1:
        raise ModelError("Expected GraphML with exactly one graph.")
    if root.find(".//hyperedge") is not None:
        raise ModelError("The graph has a hyperedge. Give an edge for each cause and effect.")
    keys = {key.attrib["id"]: _parse_key(key) for key in root.findall("key") if "attr.name" in key.attrib}

    graph = MixedGraph()
    nodes = list(root.iter("node"))
    for node in nodes:
        graph.add_node(node.attrib["id"], _parse_attributes(node, keys) | _get_drawn_label(node))
    for scope in root.iter("graph"):
        for edge in scope.findall("edge"):
            if not _is_invisible(edge):
                source, target = edge.attrib["source"], edge.attrib["target"]
                graph.add_edge(source, _get_arrow(edge, scope), target, _parse_attributes(edge, keys))
    return normalize_drawing(graph, [node.attrib["id"] for node in nodes if node.find("graph") is not None])


def _parse_key(key: Element) -> _Key:
    convert = _CONVERSIONS.get(key.get("attr.type", ""), str)
    return _Key(key.attrib["attr.name"], convert, key.get("for", "all"), key.findtext("default"))


def _parse_attributes(element: Element, keys: dict[str, _Key]) -> Attributes:
    texts = {identifier: key.default for identifier, key in keys.items() if key.applies_to in (element.tag, "all")}
    texts |= {data.attrib["key"]: data.text for data in element.findall("data") if data.get("key") in keys}
    return {keys[identifier].name: keys[identifier].convert(text) for identifier, text in texts.items() if text}


def _get_drawn_label(node: Element) -> Attributes:
    texts = [label.text for label in node.findall("data//NodeLabel") if label.text and label.text.strip()]
    return {"label": texts[0]} if texts else {}


def _is_invisible(edge: Element) -> bool:
    line = edge.find("data//LineStyle")
    return line is not None and (line.get("hasColor") == "false" or is_transparent(line.get("color", "")))


def _get_arrow(edge: Element, scope: Element) -> str:
    arrows = edge.find("data//Arrows")
    if arrows is not None:
        return format_yed_arrow(arrows.get("source", "none"), arrows.get("target", "none"))
    if "directed" in edge.attrib:
        return "->" if _is_true(edge.attrib["directed"]) else "--"
    return "->" if scope.get("edgedefault") == "directed" else "--"
