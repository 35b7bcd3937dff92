"""What the formats of drawing programs share. An edge means what its drawing shows, whichever end it starts from."""

import re
from collections.abc import Collection
from enum import Enum, auto

from pplci.errors import ModelError
from pplci.graph.mixed_graph import MixedGraph
from pplci.names import clean_name


class Mark(Enum):
    """The mark at one endpoint of an edge."""

    TAIL = auto()
    HEAD = auto()
    CIRCLE = auto()


_ARROW_OF_MARKS = {
    (Mark.TAIL, Mark.TAIL): "--",
    (Mark.TAIL, Mark.HEAD): "->",
    (Mark.TAIL, Mark.CIRCLE): "--o",
    (Mark.HEAD, Mark.TAIL): "<-",
    (Mark.HEAD, Mark.HEAD): "<->",
    (Mark.HEAD, Mark.CIRCLE): "<-o",
    (Mark.CIRCLE, Mark.TAIL): "o--",
    (Mark.CIRCLE, Mark.HEAD): "o->",
    (Mark.CIRCLE, Mark.CIRCLE): "o-o",
}
_YED_MARKS = {"none": Mark.TAIL, "transparent_circle": Mark.CIRCLE}
_TRANSPARENT_COLOR = re.compile(r"transparent|invis|none|#[0-9a-f]{6}00", re.IGNORECASE)
# Such as "3", "n3", or yEd's "n0::n3" within a group.
_GENERATED_ID = re.compile(r"[n-]?\d+(?:::n\d+)*")


def format_arrow(left: Mark, right: Mark) -> str:
    """The arrow that has these marks at its endpoints."""
    return _ARROW_OF_MARKS[left, right]


def format_yed_arrow(source_shape: str, target_shape: str) -> str:
    """The arrow, such as "<-", for yEd's shapes at the two endpoints, in GraphML or GML. Most shapes are heads."""
    return format_arrow(_YED_MARKS.get(source_shape, Mark.HEAD), _YED_MARKS.get(target_shape, Mark.HEAD))


def is_transparent(color: str) -> bool:
    return _TRANSPARENT_COLOR.fullmatch(color) is not None


def normalize_drawing(graph: MixedGraph, layout_nodes: Collection[str]) -> MixedGraph:
    """Drop the isolated `layout_nodes`, such as the boxes around groups, sort the edges, and name the nodes.

    Drawing programs generate ids for their nodes. If every node has such an id, each is named by its label.
    """
    graph = graph.drop_nodes(set(layout_nodes).difference(*((edge.first, edge.second) for edge in graph.edges)))
    graph.sort_edges()
    names = {name: name for name in graph.nodes}
    if all(_GENERATED_ID.fullmatch(name) for name in graph.nodes):
        for name, attributes in graph.nodes.items():
            labels = (clean_name(attributes.get(key, "")) for key in ("label", "name"))
            names[name] = next(filter(None, labels), name)
        if len(set(names.values())) < len(names):
            raise ModelError("Two nodes have the same label.")
    return graph.rename_nodes(names)
