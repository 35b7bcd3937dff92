"""What all plots share: the style, the colours, figure and axes creation, and label layout.

Throughout the plots, figure sizes are in inches and were tuned visually.
"""

import functools
import io
import math
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from numpy.typing import NDArray

from pplci.report import Canvas
from pplci.report.blocks import Title

AxesArray = NDArray[np.object_]
"""`(panel,)`: the axes of a plot that has several."""

BLUE = "#0b62a4"
ORANGE = "#d97706"
RED = "#c2410c"
GREY = "#6b7280"
LIGHT_GREY = "#e5e7eb"

SERIES_COLOUR_COUNT = 10
"""The number of series after which the colours repeat."""

_MAX_GRID_COLUMNS = 3
_MAX_NAME_LENGTH = 28
_MIN_TITLE_LINE_LENGTH, _MAX_TITLE_LINE_LENGTH = 20, 75
_MARGIN_INCHES = 0.2
_OFFSCREEN_LABEL = "offscreen"
# matplotlib's own font lacks the scripts of East and South Asia. These come with Linux, macOS or Windows.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Hiragino Sans GB", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI"),
)
_REGULAR_FONT_WEIGHT = 400
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def apply_style[**Arguments, Drawn](plot: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """Decorate `plot` to draw in the package's style, in which a `$` or `_` in a name is not parsed as TeX."""

    @functools.wraps(plot)
    def plot_with_style(*arguments: Arguments.args, **options: Arguments.kwargs) -> Drawn:
        with mpl.rc_context(_STYLE | {"font.family": _list_font_families()}):
            return plot(*arguments, **options)

    return plot_with_style


def _list_font_families() -> list[str]:
    """The user's fonts, followed by the installed fallback fonts."""
    # Naming a font that is not installed would log a warning for every label.
    installed = {font.name for font in fontManager.ttflist if font.weight == _REGULAR_FONT_WEIGHT}
    return [*mpl.rcParams["font.family"], *(name for name in _FALLBACK_FONTS if name in installed)]


def create_offscreen_figure() -> Figure:
    """A figure that needs no display. Any plot accepts it in place of axes, and sets its size."""
    figure = Figure(layout="constrained")
    figure.set_label(_OFFSCREEN_LABEL)
    return figure


def render_image(draw: Callable[[Figure], object], image_format: str, dots_per_inch: int) -> tuple[bytes, float]:
    """Call `draw` on an offscreen figure. Returns the encoded image, and its width in inches."""
    figure, content = create_offscreen_figure(), io.BytesIO()
    with warnings.catch_warnings():
        # The font may lack the glyphs of a name.
        warnings.filterwarnings("ignore", "Glyph")
        draw(figure)
        figure.savefig(content, format=image_format, dpi=dots_per_inch)
    return content.getvalue(), figure.get_figwidth()


def _resolve_figure(figure: Figure | None, width: float, height: float) -> Figure:
    """The user's figure unchanged, or a new or offscreen one of the given size."""
    if figure is None:
        import matplotlib.pyplot as plt

        return plt.figure(figsize=(width, height), layout="constrained")
    if figure.get_label() == _OFFSCREEN_LABEL:
        figure.set_size_inches(width, height)
    return figure


def resolve_axes(canvas: Canvas, width: float, height: float) -> Axes:
    """The user's axes unchanged, or new ones. The size applies only to a new or offscreen figure."""
    if isinstance(canvas, Axes):
        return canvas
    return _resolve_figure(canvas, width, height).subplots()


def create_panels(
    figure: Figure | None, panel_count: int, get_size: Callable[[int, int], tuple[float, float]], shared: bool = False
) -> tuple[Figure, AxesArray]:
    """A grid of axes, `shared` or not. `get_size(row_count, column_count)` gives the figure's width and height."""
    column_count = min(max(panel_count, 1), _MAX_GRID_COLUMNS)
    row_count = max(math.ceil(panel_count / column_count), 1)
    figure = _resolve_figure(figure, *get_size(row_count, column_count))
    axes = figure.subplots(row_count, column_count, squeeze=False, sharex=shared, sharey=shared).ravel()
    for unused in axes[panel_count:]:
        unused.set_axis_off()
    return figure, axes[:panel_count]


def get_series_colour(index: int) -> tuple[float, float, float, float]:
    return mpl.colormaps["tab10"](index % SERIES_COLOUR_COUNT)


def shorten_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Elide the middle of a long name, as related names mostly differ in their prefix or suffix."""
    if len(name) <= max_length:
        return name
    prefix_length = max_length // 2
    return f"{name[:prefix_length]}…{name[prefix_length + 1 - max_length :]}"


def wrap_label(label: str, line_length: int) -> str:
    """Fit a label of several words on about two lines."""
    words = " ".join(shorten_name(word, min(line_length, _MAX_NAME_LENGTH)) for word in label.split(" "))
    # Lines break between words, so they are seldom full.
    return textwrap.fill(shorten_name(words, round(1.8 * line_length)), line_length, break_on_hyphens=False)


def estimate_title_height(title: Title) -> float:
    """The inches that a long title needs beyond its first line."""
    return 0.2 * (len(title.text) // 50)


def set_title(ax: Axes, title: Title) -> None:
    """Wrap the title to the width that the labels of the vertical axis leave. Set those labels first."""
    labels = ax.yaxis.get_tightbbox() if ax.axison else None
    available_width = ax.figure.bbox.width - (labels.width if labels else 0) - _MARGIN_INCHES * ax.figure.dpi
    for line_length in range(_MAX_TITLE_LINE_LENGTH, _MIN_TITLE_LINE_LENGTH - 1, -5):
        lines = [textwrap.fill(part, line_length) for part in title if part]
        artist = ax.set_title("\n".join(lines), color=RED if title.warning else "black")
        if artist.get_window_extent().width <= available_width:
            return
