"""Renders plain values as text, HTML, plots and spreadsheets.

Nothing here imports datasets, models or results. A result describes itself with the records in `blocks`, which
become text or HTML. Every renderer escapes user-supplied names, so that they are never interpreted as markup.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# An alias is evaluated lazily, so a module can be annotated with these without loading matplotlib.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure
type Canvas = Axes | Figure | None
"""Where to draw: on these axes, on new axes in this figure, or in a new figure."""
