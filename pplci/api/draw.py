"""A picture of a known graph."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

from pplci.errors import check_keywords
from pplci.report import Canvas
from pplci.report.graph_plots import plot_graph
from pplci.results.drawings import build_graph_drawing


@check_keywords
def draw(graph: Any, intervened: str | Iterable[str] = (), ax: Canvas = None) -> Axes:
    """Draw a graph, with causes above their effects. Latent nodes and bidirected edges are dashed.

    Parameters
    ----------
    graph
        A `Model` with a graph, an `nx.DiGraph`, an edge list, or text such as "a -> b -> c".
    intervened
        One node or several. They are marked, and the edges into them are drawn as cut.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ModelError
        If the graph has a cycle, or lacks a node of `intervened`.

    Examples
    --------
    >>> ax = pplci.draw("age -> dose -> response; age -> response", intervened="dose")
    >>> [label.get_text() for label in ax.get_legend().get_texts()]
    ['cut by the intervention', 'intervened on']
    """
    return plot_graph(build_graph_drawing(graph, intervened), canvas=ax)
