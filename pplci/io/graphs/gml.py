"""GML, with yEd's arrows and groups. networkx's reader does not keep the source and target of an undirected edge."""

import html
import re
from typing import Any

from pplci.errors import ModelError
from pplci.graph.mixed_graph import Attributes, MixedGraph
from pplci.io.graphs.drawing import format_yed_arrow, is_transparent, normalize_drawing

type Block = dict[str, list[Any]]
"""The content of a pair of brackets. A key may be repeated, and each value is a number, a string or a block."""

_TOKEN = re.compile(r'"[^"]*"|#.*|[\[\]]|[^\s\[\]"]+|"')
# The values of GML's standard attribute `arrow`.
_ARROWS = {"last": "->", "first": "<-", "both": "<->", "none": "--"}
_YED_ARROWS = ("sourceArrow", "targetArrow")


def parse_gml(text: str) -> MixedGraph:
    file = _parse_blocks(text)
    if len(file.get("graph", [])) != 1:
        raise ModelError("Expected GML with exactly one graph.")
    content = file["graph"][0]
    directed = content.get("directed") == [1]
    edges = [_convert_block(edge) for edge in content.get("edge", [])]
    is_yed = (
        file.get("Creator") == ["yFiles"]
        or "hierarchic" in content
        or any(key in edge.get("graphics", {}) for edge in edges for key in _YED_ARROWS)
    )

    graph = MixedGraph(undirected_notation=None if directed else "networkx")
    for node in map(_convert_block, content.get("node", [])):
        _add_node(graph, node)
    for edge in edges:
        source, target = (_pop_endpoint(edge, endpoint, graph) for endpoint in ("source", "target"))
        graphics = edge.pop("graphics", {})
        if graphics.get("visible") != 0 and not is_transparent(graphics.get("fill", "")):
            arrow = _get_drawn_arrow(graphics, is_yed) or ("->" if edge.get("directed", directed) else "--")
            graph.add_edge(source, arrow, target, edge)
    return normalize_drawing(graph, [name for name, node in graph.nodes.items() if node.get("isGroup")])


def _add_node(graph: MixedGraph, node: Attributes) -> None:
    name = str(node.pop("id", ""))
    if not name or name in graph.nodes:
        raise ModelError(f"Each node needs an id of its own, but one has {name!r}.")
    drawn_label = node.get("LabelGraphics")
    if isinstance(drawn_label, dict) and "text" in drawn_label:
        node.setdefault("label", drawn_label["text"])
    graph.add_node(name, node)


def _pop_endpoint(edge: Attributes, endpoint: str, graph: MixedGraph) -> str:
    name = str(edge.pop(endpoint, ""))
    if name not in graph.nodes:
        raise ModelError(f"An edge has the {endpoint} {name!r}, which is the id of no node.")
    return name


def _get_drawn_arrow(graphics: Attributes, is_yed: bool) -> str | None:
    """None if the drawing does not specify it, so that the attribute `directed` applies."""
    if graphics.get("arrow") in _ARROWS and not any(key in graphics for key in _YED_ARROWS):
        return _ARROWS[graphics["arrow"]]
    if graphics and is_yed:
        # yEd writes nothing for an end without a head.
        return format_yed_arrow(graphics.get("sourceArrow", "none"), graphics.get("targetArrow", "none"))
    return None


def _convert_block(block: Block) -> Attributes:
    """A key that is given once has its value, and one that is repeated has a list."""
    attributes = {}
    for key, values in block.items():
        converted = [_convert_block(value) if isinstance(value, dict) else value for value in values]
        attributes[key] = converted[0] if len(converted) == 1 else converted
    return attributes


def _parse_blocks(text: str) -> Block:
    tokens = (token for token in _TOKEN.findall(text) if not token.startswith("#"))
    open_blocks: list[Block] = [{}]
    for key in tokens:
        if key == "]" and len(open_blocks) > 1:
            open_blocks.pop()
            continue
        value = next(tokens, "]")
        if not key.isidentifier() or value in ("]", '"'):
            raise ModelError(f"Not valid GML: expected a key and its value, but found {key!r} and {value!r}.")
        values = open_blocks[-1].setdefault(key, [])
        if value == "[":
            open_blocks.append({})
            values.append(open_blocks[-1])
        else:
            values.append(_parse_value(value))
    if len(open_blocks) > 1:
        raise ModelError("Not valid GML: a '[' is never closed.")
    return open_blocks[0]


def _parse_value(token: str) -> str | float:
    if token.startswith('"'):
        return html.unescape(token[1:-1])
    try:
        return int(token) if token.lstrip("+-").isdigit() else float(token)
    except ValueError:
        return token
