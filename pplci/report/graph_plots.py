"""Drawings of graphs, with causes above their effects."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from pplci.report import Canvas
from pplci.report.blocks import Title
from pplci.report.canvas import BLUE, GREY, LIGHT_GREY, ORANGE, apply_style, resolve_axes, set_title, shorten_name


class LinkKind(Enum):
    """What a line between two nodes means, in the words of the legend."""

    EDGE = "edge"
    CUT = "cut by the intervention"
    CONFOUNDER = "hidden common cause"
    UNDIRECTED = "direction unknown"
    AFFECTS = "affects"
    COMES_BEFORE = "comes before"
    LINKED = "linked, order open"
    ORDER_OPEN = "order open"


class Link(NamedTuple):
    source: str
    target: str
    kind: LinkKind
    is_bidirected: bool = False
    """Whether it has two arrowheads, which it keeps when an intervention cuts it."""


class Drawing(NamedTuple):
    layout: nx.DiGraph
    """Every node. Its edges are not drawn: each only puts its source above its target."""
    links: Sequence[Link]
    intervened: Collection[str]
    latent: Collection[str] = ()


class _Point(NamedTuple):
    """Neighbouring nodes, and neighbouring layers, are 1 apart."""

    x: float
    y: float


_INTERVENED_COLOUR = "#fde68a"
_LINE_STYLES: dict[LinkKind, dict[str, Any]] = {
    LinkKind.EDGE: {"color": BLUE, "linestyle": "-"},
    LinkKind.CUT: {"color": GREY, "linestyle": ":"},
    LinkKind.CONFOUNDER: {"color": ORANGE, "linestyle": "--"},
    LinkKind.UNDIRECTED: {"color": GREY, "linestyle": "-"},
    LinkKind.AFFECTS: {"color": BLUE, "linestyle": "-"},
    LinkKind.COMES_BEFORE: {"color": GREY, "linestyle": "--"},
    LinkKind.LINKED: {"color": ORANGE, "linestyle": ":"},
    LinkKind.ORDER_OPEN: {"color": LIGHT_GREY, "linestyle": "-", "zorder": 0},
}
_UNDIRECTED_KINDS = (LinkKind.LINKED, LinkKind.ORDER_OPEN, LinkKind.UNDIRECTED)
_LATENT_BOX: dict[str, Any] = {"facecolor": "#f3f4f6", "edgecolor": GREY, "linestyle": "--"}
# Enough for a link to clear a node that lies between its ends.
_CURVATURE = 0.3
_INCHES_PER_LAYER = 0.8
# In layers. Longer links are cut off, or a row of very many nodes would make a very large figure.
_MAX_ARC_HEIGHT = 4


@apply_style
def plot_graph(drawing: Drawing, title: Title | None = None, canvas: Canvas = None) -> Axes:
    positions = _compute_positions(drawing.layout)
    half_width, depth = np.abs(list(positions.values())).max(axis=0)
    inches_per_node = 0.7 + 0.075 * max(len(shorten_name(node)) for node in positions)
    # A link within a layer arcs by half its curvature times its length. `arc_height` is in layers.
    endpoints = [(positions[link.source], positions[link.target]) for link in drawing.links]
    max_length = max((abs(start.x - end.x) for start, end in endpoints if start.y == end.y), default=0)
    arc_height = np.clip(_CURVATURE / 2 * max_length * inches_per_node / _INCHES_PER_LAYER - 0.5, 0, _MAX_ARC_HEIGHT)
    width = max(6.5, inches_per_node * (2 * half_width + 1.5))
    ax = resolve_axes(canvas, width, 2.2 + _INCHES_PER_LAYER * (depth + 2 * arc_height))

    labels: dict[str, Any] = {}
    for node, point in positions.items():
        colour = _INTERVENED_COLOUR if node in drawing.intervened else "white"
        box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": GREY}
        if node in drawing.latent:
            box |= _LATENT_BOX
        labels[node] = ax.text(point.x, point.y, shorten_name(node), ha="center", va="center", bbox=box, zorder=3)
    for link in drawing.links:
        start, end = positions[link.source], positions[link.target]
        curvature = _compute_curvature(start, end)
        if link.is_bidirected:
            # A directed edge may join the same two nodes, so this one curves more, and the other way.
            curvature = -1.5 * (curvature or _CURVATURE)
        arrow = FancyArrowPatch(
            start,
            end,
            arrowstyle="<|-|>" if link.is_bidirected else "-" if link.kind in _UNDIRECTED_KINDS else "-|>",
            connectionstyle=f"arc3,rad={curvature}",
            patchA=labels[link.source],
            patchB=labels[link.target],
            shrinkA=7,
            shrinkB=7,
            mutation_scale=14,
            linewidth=1.4,
            **_LINE_STYLES[link.kind],
        )
        ax.add_patch(arrow)

    handles = _create_legend_handles(drawing)
    if handles:
        ax.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0.02), ncols=3)
    ax.set(xlim=(-half_width - 0.9, half_width + 0.9), ylim=(-depth - 0.6 - arc_height, 0.5 + arc_height))
    ax.set_axis_off()
    if title:
        set_title(ax, title)
    return ax


def _compute_positions(layout: nx.DiGraph) -> dict[str, _Point]:
    """Centred layers from the top, with each node placed near its parents."""
    positions: dict[str, _Point] = {}

    def get_mean_parent_x(node: str) -> float:
        return float(np.mean([positions[parent].x for parent in layout.pred[node]] or [0.0]))

    for depth, layer in enumerate(nx.topological_generations(layout)):
        for index, node in enumerate(sorted(layer, key=get_mean_parent_x)):
            positions[node] = _Point(index - (len(layer) - 1) / 2, -depth)
    return positions


def _compute_curvature(start: _Point, end: _Point) -> float:
    """A link is straight if no node can lie in its way. Otherwise it curves away from the middle."""
    to_next_layer = start.y - end.y == 1
    side_by_side = start.y == end.y and abs(start.x - end.x) == 1
    if to_next_layer or side_by_side:
        return 0.0
    return _CURVATURE if start.x + end.x <= 0 else -_CURVATURE


def _create_legend_handles(drawing: Drawing) -> list[Artist]:
    # An ordinary edge needs no legend entry.
    kinds = {link.kind for link in drawing.links} - {LinkKind.EDGE}
    handles: list[Artist] = [
        Line2D([], [], label=kind.value, **_LINE_STYLES[kind]) for kind in LinkKind if kind in kinds
    ]
    if drawing.intervened:
        handles.append(Patch(facecolor=_INTERVENED_COLOUR, edgecolor=GREY, label="intervened on"))
    if drawing.latent:
        handles.append(Patch(label="not measured", **_LATENT_BOX))
    return handles
