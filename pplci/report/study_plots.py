"""Plots of simulation studies and of plans."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pplci.report import Canvas
from pplci.report.blocks import Title
from pplci.report.canvas import (
    BLUE,
    GREY,
    RED,
    AxesArray,
    apply_style,
    create_panels,
    estimate_title_height,
    get_series_colour,
    resolve_axes,
    set_title,
    shorten_name,
    wrap_label,
)

_MEASURE_LABELS = {
    "coverage": "coverage",
    "width": "mean width",
    "contains_zero": "share of sets with 0",
    "check_failed": "share of failed checks",
}
# More than these would be unreadable.
_MAX_PANELS = 24
_MAX_DESIGNS = 15
# Error bars extend this many Monte Carlo standard errors each way, for about 95% coverage.
_ERROR_BAR_MULTIPLIER = 2


@apply_style
def plot_study(
    results: pd.DataFrame,
    y: str,
    x: str,
    lines: list[str],
    panels: list[str],
    *,
    heading: str = "",
    figure: Figure | None = None,
) -> AxesArray:
    """The measure `y` against the column `x`: a line for each value of `lines`, and a panel for each of `panels`.

    If `x` is categorical, its levels are on the vertical axis and the measure on the horizontal one.
    """
    results_by_panel = _split_groups(results, panels)[:_MAX_PANELS]
    line_names = [name for name, _ in _split_groups(results, lines)]
    levels = list(dict.fromkeys(results[x]))
    is_numeric = pd.api.types.is_numeric_dtype(results[x])
    panel_height = 2.5 if is_numeric else 0.8 + 0.1 * results[x].nunique() * (1 + len(line_names) / 3)

    def get_size(row_count: int, column_count: int) -> tuple[float, float]:
        return max(3.3 * column_count, 7.5), panel_height * row_count + 1.1

    figure, axes = create_panels(figure, len(results_by_panel), get_size, shared=True)
    for ax, (panel_name, panel) in zip(axes, results_by_panel, strict=True):
        for line_name, line in _split_groups(panel, lines):
            line_index = line_names.index(line_name)
            style: dict[str, Any] = {"color": get_series_colour(line_index), "markersize": 3.5, "linewidth": 1.3}
            if is_numeric:
                line = line.sort_values(x)
                ax.errorbar(line[x], line[y], yerr=_ERROR_BAR_MULTIPLIER * line[f"{y}_error"], fmt="o-", **style)
            else:
                # The series are dodged within each level's row.
                heights = line[x].map(levels.index) + 0.7 * ((line_index + 0.5) / len(line_names) - 0.5)
                ax.errorbar(line[y], heights, xerr=_ERROR_BAR_MULTIPLIER * line[f"{y}_error"], fmt="o", **style)
        if y == "coverage":
            draw_nominal_level = ax.axhline if is_numeric else ax.axvline
            draw_nominal_level(1 - results["alpha"].iloc[0], color=GREY, linestyle="--", linewidth=0.8)
        if is_numeric:
            ax.set(xlabel=x, ylabel=_MEASURE_LABELS[y])
        else:
            ax.set_yticks(range(len(levels)), [shorten_name(str(level), 50) for level in levels], fontsize=8)
            ax.set(xlabel=_MEASURE_LABELS[y], ylim=(len(levels) - 0.5, -0.5))
        ax.set_title(panel_name, fontsize=9)
        ax.label_outer()

    if lines:
        colours = map(get_series_colour, range(len(line_names)))
        handles = [Line2D([], [], color=colour, marker="o", markersize=3.5) for colour in colours]
        figure.legend(handles, line_names, loc="outside lower center", ncols=3)
    figure.suptitle(heading, x=0.01, ha="left", fontsize=11)
    return axes


@apply_style
def plot_plan(designs: pd.DataFrame, title: Title, canvas: Canvas = None) -> Axes:
    """A bar for each of the first designs, from the columns `design`, `width`, `width_error` and `excludes_zero`."""
    shown = designs.head(_MAX_DESIGNS)
    bounded = np.isfinite(shown["width"])
    # An unbounded design's bar runs a little past the longest other one.
    max_width = np.max(shown["width"][bounded].to_numpy(), initial=0.0) or 1.0
    lengths = shown["width"].where(bounded, 1.15 * max_width)
    errors = _ERROR_BAR_MULTIPLIER * shown["width_error"].fillna(0)
    ax = resolve_axes(canvas, 9, 1.4 + 0.36 * len(shown) + estimate_title_height(title))
    ax.barh(range(len(shown)), lengths, xerr=errors, color=np.where(bounded, BLUE, RED), height=0.65, ecolor=GREY)
    bars = zip(lengths + errors, shown["excludes_zero"], bounded, strict=True)
    for height, (end, power, is_bounded) in enumerate(bars):
        caveat = "" if is_bounded else ", may be unbounded"
        ax.text(end, height, f"  {power:.0%}{caveat}", va="center", fontsize=9)
    ax.set_yticks(range(len(shown)), [wrap_label(design, 60) for design in shown["design"]], fontsize=8.5)
    ax.set(xlim=(0, 1.5 * lengths.max() or 1), ylim=(len(shown) - 0.4, -0.6))
    ax.set_xlabel("expected width (labels: chance of excluding 0)")
    set_title(ax, title)
    return ax


def _split_groups(frame: pd.DataFrame, columns: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """The rows for each combination of values in `columns`, under a name such as "n = 100, method = lrt"."""
    if not columns:
        return [("", frame)]
    groups = []
    for values, rows in frame.groupby(columns, sort=False, dropna=False):
        name = ", ".join(f"{column} = {value}" for column, value in zip(columns, values, strict=True))
        groups.append((name, rows))
    return groups
