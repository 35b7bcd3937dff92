"""Dose-response curves and their bands, over the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from pplci.arrays import Floats
from pplci.report import Canvas
from pplci.report.blocks import Title
from pplci.report.canvas import GREY, RED, apply_style, get_series_colour, resolve_axes, set_title, shorten_name

_MAX_SEPARATE_VALUES = 10
"""Up to this many values are drawn as error bars, since nothing is claimed between them."""
_BAR_SPACING = 0.012
"""Between the methods' error bars at one value, as a fraction of the horizontal range."""


class CurveSeries(NamedTuple):
    """Every array is `(value,)`."""

    label: str
    lower: Floats
    upper: Floats
    estimate: Floats
    alternatives: Sequence[Floats]
    """The estimates of structures that disagree."""


@apply_style
def plot_curves(
    values: Floats, series: Sequence[CurveSeries], points: Floats, names: tuple[str, str], title: Title, canvas: Canvas
) -> Axes:
    """`points` is `(2, row)`, and `names` are those of the two axes. Only the first band is filled."""
    ax, order = resolve_axes(canvas, 7.0, 4.6), values.argsort()
    opacity = float(np.clip(150 / max(points.shape[1], 1), 0.12, 0.5))
    ax.scatter(points[0], points[1], s=9, color=GREY, alpha=opacity, linewidths=0, rasterized=True)
    is_separate, span = len(values) <= _MAX_SEPARATE_VALUES, np.ptp([*values, *points[0]])
    for index, (label, lower, upper, estimate, alternatives) in enumerate(series):
        colour, doses = get_series_colour(index), values[order]
        bounds = np.where(np.isfinite(upper - lower), [lower, upper], np.nan)[:, order]
        if is_separate:
            doses = doses + _BAR_SPACING * span * (index - (len(series) - 1) / 2)
            ax.vlines(doses, *bounds, color=colour, linewidth=2, label=label)
            ax.plot(doses, bounds.T, "_", color=colour, markersize=9)
        elif index == 0:
            ax.fill_between(doses, *bounds, color=colour, alpha=0.25, linewidth=0, label=label)
        else:
            ax.plot(doses, bounds[0], doses, bounds[1], color=colour, linewidth=1, linestyle="--")[0].set_label(label)
        width = 2 if index == 0 and not is_separate else 0.8
        ax.plot(doses, estimate[order], ".:" if is_separate else "-", color=colour, linewidth=width)
        for curve in alternatives:
            ax.plot(doses, curve[order], "x" if is_separate else ":", color=colour)
    is_unbounded = ~np.isfinite(series[0].upper - series[0].lower)
    if is_unbounded.any():
        style: dict[str, Any] = {"color": RED, "linestyle": ":", "linewidth": 1, "label": "cannot answer"}
        ax.vlines(values[is_unbounded], 0, 1, transform=ax.get_xaxis_transform(), **style)
        ax.update_datalim([(value, 0) for value in values], updatey=False)
        ax.autoscale_view()
    if len(series) > 1 or is_unbounded.any():
        ax.legend(frameon=True, framealpha=0.9, edgecolor="none")
    ax.set_xlabel(shorten_name(names[0]))
    ax.set_ylabel(shorten_name(names[1]))
    set_title(ax, title)
    return ax
