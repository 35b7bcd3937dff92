"""Goodness-of-fit plots: residuals against fitted values, and posterior predictive checks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from pplci.arrays import Floats, Ints
from pplci.report import Canvas
from pplci.report.blocks import Title
from pplci.report.canvas import (
    BLUE,
    GREY,
    LIGHT_GREY,
    RED,
    SERIES_COLOUR_COUNT,
    AxesArray,
    apply_style,
    create_panels,
    get_series_colour,
    resolve_axes,
    set_title,
    shorten_name,
)

# More than these would be unreadable.
_MAX_PANELS = 12
_POINTS_PER_REGIME = 300
_MAX_PREDICTIVE_CHECKS = 30
_MAX_SHORT_LABEL_LENGTH = 14

# In standard deviations. Fitted values that differ only by rounding belong to a variable without parents.
_CONSTANT_FIT_TOLERANCE = 1e-9
# A trend needs fitted values that span a tenth of a standard deviation, and ten observations in each bin.
_MIN_TREND_RANGE = 0.1
_TREND_BIN_COUNT = 10
_MIN_TREND_OBSERVATIONS = 10 * _TREND_BIN_COUNT


class ResidualPanel(NamedTuple):
    """One variable's fitted values and residuals, in standard deviations."""

    variable: str
    fitted: Floats
    """`(observation,)`"""
    residuals: Floats
    """`(observation,)`"""
    regimes: Ints
    """`(observation,)`: indices into the names of the regimes."""
    finding: str | None
    """The kind of its largest departure from the model, if any."""


@apply_style
def plot_residuals(
    panels: Sequence[ResidualPanel], regime_names: Sequence[str], figure: Figure | None = None
) -> AxesArray:
    """Residuals against fitted values, coloured by regime, for as many of the first panels as fit."""
    panels = panels[:_MAX_PANELS]
    figure, axes = create_panels(figure, len(panels), lambda rows, columns: (max(3.2 * columns, 6.5), 2.5 * rows + 0.9))
    for ax, panel in zip(axes, panels, strict=True):
        _draw_panel(ax, panel)
    labels = [shorten_name(name) for name in regime_names[:SERIES_COLOUR_COUNT]]
    handles = [Line2D([], [], color=get_series_colour(regime)) for regime in range(len(labels))]
    # Two long names fit across the narrowest figure, and four short ones.
    legend_column_count = 2 if any(len(label) > _MAX_SHORT_LABEL_LENGTH for label in labels) else 4
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count)
    return axes


@apply_style
def plot_predictive(checks: pd.DataFrame, canvas: Canvas = None) -> Axes:
    """Each observed statistic against its predicted range, for the most extreme.

    `checks` has the columns `regime`, `variable`, `statistic`, `observed`, `low` and `high`.
    """
    half_width = (checks["high"] - checks["low"]) / 2
    # A range without width gives a distance of 0.
    distance = (checks["observed"] - checks["low"] - half_width) / half_width.where(half_width > 0, np.inf)
    shown = checks.assign(distance=distance).loc[distance.abs().nlargest(_MAX_PREDICTIVE_CHECKS).index].sort_index()
    ax = resolve_axes(canvas, 7.5, 1.6 + 0.22 * len(shown))
    ax.axvspan(-1, 1, color=LIGHT_GREY)
    ax.scatter(shown["distance"], range(len(shown)), c=np.where(shown["distance"].abs() > 1, RED, BLUE), zorder=2)
    labels = [
        f"{shorten_name(row.regime, 22)}: {row.statistic} of {shorten_name(row.variable, 22)}"
        for row in shown.itertuples()
    ]
    ax.set_yticks(range(len(shown)), labels, fontsize=8)
    ax.set(xlabel="observed, in half-widths\nof the predicted range (grey)", ylim=(len(shown) - 0.3, -0.7))
    set_title(ax, Title("Posterior predictive checks by regime"))
    return ax


def _draw_panel(ax: Axes, panel: ResidualPanel) -> None:
    """A variable without parents has one fitted value, so its regimes are set side by side instead."""
    has_parents = np.ptp(panel.fitted) >= _CONSTANT_FIT_TOLERANCE
    regimes = np.unique(panel.regimes)
    for position, regime in enumerate(regimes):
        in_regime = panel.regimes == regime
        residuals = panel.residuals[in_regime]
        x = panel.fitted[in_regime] if has_parents else position + np.linspace(-0.04, 0.04, len(residuals))
        stride = max(len(residuals) // _POINTS_PER_REGIME, 1)
        colour = get_series_colour(regime)
        ax.scatter(x[::stride], residuals[::stride], s=4, color=colour, alpha=0.25, linewidths=0)
        _draw_trend(ax, x, residuals, colour)
    ax.axhline(0, color=GREY, linewidth=0.7)

    if panel.finding:
        ax.set_title(f"{shorten_name(panel.variable)}:\n{panel.finding}", color=RED, fontsize=10)
    else:
        ax.set_title(shorten_name(panel.variable), color="black", fontsize=10)
    # A quantile, so that one outlier does not compress the axis.
    limit = 1.3 * np.quantile(np.abs(panel.residuals), 0.995)
    ax.set(ylabel="residual (sd)", ylim=(-limit, limit))
    if has_parents:
        ax.set(xlabel="fitted (sd)")
    else:
        ax.set(xlabel="regime", xticks=[], xlim=(-0.6, len(regimes) - 0.4))


def _draw_trend(ax: Axes, x: Floats, residuals: Floats, colour: ColorType) -> None:
    """The mean residual in bins along `x`, or one mean if no trend could be seen."""
    can_show_trend = np.ptp(x) > _MIN_TREND_RANGE and len(x) >= _MIN_TREND_OBSERVATIONS
    bins = np.array_split(x.argsort(), _TREND_BIN_COUNT if can_show_trend else 1)
    mean_x = [x[indices].mean() for indices in bins]
    mean_residuals = [residuals[indices].mean() for indices in bins]
    ax.plot(mean_x, mean_residuals, "o-", color=colour, markersize=3, linewidth=1.6)
