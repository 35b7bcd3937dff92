"""Plots of confidence and credible sets: as a forest plot, under a profile, against a confounding bound, or by pair."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from pplci.arrays import Floats
from pplci.report import Canvas
from pplci.report.blocks import SetRow, Title
from pplci.report.canvas import (
    BLUE,
    GREY,
    LIGHT_GREY,
    ORANGE,
    RED,
    apply_style,
    estimate_title_height,
    resolve_axes,
    set_title,
    shorten_name,
    wrap_label,
)
from pplci.value_set import ValueSet, format_interval

# A smaller probability would be labelled 0.00.
_MIN_LABELLED_PROBABILITY = 0.005
# In row heights. The gap leaves space for the density.
_GAP_ABOVE_POSTERIOR = 0.7
_DENSITY_HEIGHT = 1.15
_LABEL_LINE_LENGTH = 30
_MAX_RATIO_WITH_DENSE_TICKS = 1000
# With more variables, the matrix's cells are too small for text.
_MAX_VARIABLES_WITH_CELL_TEXT = 15
_SIGN_COLOURS = {
    "no effect": "#f9fafb",
    "may be none": "#d1d5db",
    "positive": "#93c5fd",
    "negative": "#fdba74",
    "either sign": "#d8b4fe",
}
_SIGN_CODES = {sign: code for code, sign in enumerate(_SIGN_COLOURS)}


class PosteriorRow(NamedTuple):
    values: ValueSet
    probability_zero: float
    density: tuple[Floats, Floats] | None
    """Effects and the density at each, both `(point,)`, conditional on a nonzero effect."""


def compute_axis_limits(sets: Sequence[ValueSet], margin: float) -> tuple[float, float]:
    """The range of the sets' finite points, extended by the fraction `margin` of its width on each side.

    For ratios, the width is measured on the log scale.
    """
    points: list[float] = []
    for values in sets:
        points += values.finite_endpoints
        if values.structural_zero:
            points.append(values.null_value)
    null_value = sets[0].null_value
    low, high = min(points, default=null_value), max(points, default=null_value)
    if null_value:
        factor = (high / low) ** margin if high > low else 2.0
        return low / factor, high * factor
    padding = margin * (high - low) or 1.0
    return low - padding, high + padding


def _format_effect_axis(axis: Axis, null_value: float, limits: tuple[float, float], suffix: str = "") -> None:
    """Set the scale, the `limits` and the label. Ratios, whose `null_value` is 1, get a log scale."""
    name = "x" if axis is axis.axes.xaxis else "y"
    if null_value:
        axis.axes.set(**{f"{name}scale": "log"})
        if limits[1] / limits[0] < _MAX_RATIO_WITH_DENSE_TICKS:
            # Within one decade, this locator falls back on linearly spaced ticks.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    label = "effect, as a ratio" if null_value else "effect"
    axis.axes.set(**{f"{name}lim": limits, f"{name}label": label + suffix})


@apply_style
def plot_sets(rows: Sequence[SetRow], posterior: PosteriorRow | None, title: Title, canvas: Canvas = None) -> Axes:
    """A forest plot. From the top: the sets with a guarantee, those without, and the posterior."""
    rows = sorted(rows, key=lambda row: not row.has_guarantee)
    sets = [row.values for row in rows]
    labels = [wrap_label(row.label, _LABEL_LINE_LENGTH) + "\n(no guarantee)" * (not row.has_guarantee) for row in rows]
    colours = [BLUE if row.has_guarantee else GREY for row in rows]
    positions: list[float] = list(range(len(rows)))
    if posterior:
        sets.append(posterior.values)
        labels.append("posterior")
        colours.append(ORANGE)
        positions.append(len(rows) + _GAP_ABOVE_POSTERIOR)

    bottom, limits = positions[-1], compute_axis_limits(sets, margin=0.1)
    ax = resolve_axes(canvas, 7.5, 1.5 + 0.45 * (bottom + 1) + estimate_title_height(title))
    null_value, has_dot = sets[0].null_value, any(values.structural_zero for values in sets)
    ax.axvline(null_value, color=LIGHT_GREY, zorder=0)
    _format_effect_axis(ax.xaxis, null_value, limits, f" (a dot is exactly {null_value:g})" * has_dot)
    ax.set_ylim(bottom + 0.9, -0.6)
    for values, position, colour in zip(sets, positions, colours, strict=True):
        _draw_set(ax, values, position, colour, limits)
    if posterior:
        _draw_posterior(ax, posterior, bottom)
    ax.set_yticks(positions, labels)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    set_title(ax, title)
    return ax


@apply_style
def plot_profile(
    effects: Floats,
    statistics: Floats,
    values: ValueSet,
    *,
    critical_value: float,
    critical_value_label: str,
    limits: tuple[float, float],
    title: Title,
    canvas: Canvas = None,
    axis_label: str | None = None,
    posterior: PosteriorRow | None = None,
) -> Axes:
    """The test `statistics` against the `effects`, both `(point,)`, with the confidence set `values` beneath.

    A `posterior` adds its density, at an arbitrary height, and its interval.
    """
    is_finite = np.isfinite(statistics)
    ax = resolve_axes(canvas, 7.5, 3.4 + estimate_title_height(title))
    ax.plot(effects, np.where(is_finite, statistics, np.nan), color=BLUE, label="test statistic")
    ax.axhline(critical_value, color=RED, linestyle="--", linewidth=1, label=critical_value_label)
    minimum = float(statistics[is_finite].min(initial=0.0))
    depth = critical_value - minimum
    _draw_set(ax, values, minimum - 0.15 * depth, BLUE, limits)
    _format_effect_axis(ax.xaxis, values.null_value, limits)
    ax.set(ylim=(minimum - 0.35 * depth, critical_value + 1.5 * depth), ylabel="test statistic")
    if axis_label:
        ax.set_xlabel(axis_label)
    if posterior:
        _draw_set(ax, posterior.values, minimum - 0.27 * depth, ORANGE, limits)
    if posterior and posterior.density:
        draws, density = posterior.density
        top = minimum + 1.5 * depth * density / density.max()
        ax.fill_between(draws, minimum, top, color=ORANGE, alpha=0.25, linewidth=0, label="posterior")
    ax.legend(loc="upper center", ncols=3, frameon=True, edgecolor="none", framealpha=0.9)
    set_title(ax, title)
    return ax


@apply_style
def plot_sensitivity(
    bounds: Floats,
    sets: Sequence[ValueSet],
    *,
    robustness_value: float,
    benchmark: tuple[str, float] | None,
    title: Title,
    canvas: Canvas = None,
) -> Axes:
    """A vertical set at each confounding bound.

    `benchmark` is the name of the strongest adjustment variable, and the bound that allows the bias that it removes.
    """
    null_value = sets[0].null_value
    limits = compute_axis_limits([*sets, ValueSet([], True, null_value=null_value)], margin=0.1)
    ax = resolve_axes(canvas, 7.5, 3.6 + estimate_title_height(title))
    ax.axhline(null_value, color=LIGHT_GREY, zorder=0)
    for bound, values in zip(bounds, sets, strict=True):
        _draw_set(ax, values, bound, BLUE, limits, vertical=True)
    if robustness_value:
        ax.axvline(robustness_value, color=RED, linestyle="--", linewidth=1, label="robustness value")
    if benchmark:
        name, bound = benchmark
        ax.axvline(bound, color=GREY, linestyle=":", linewidth=1.5, label=f"as strong as {shorten_name(name)}")
    if robustness_value or benchmark:
        ax.legend(loc="upper left", frameon=True, edgecolor="none", framealpha=0.9)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("the share of the cause and the outcome that a hidden cause explains")
    _format_effect_axis(ax.yaxis, null_value, limits)
    set_title(ax, title)
    return ax


def _draw_set(
    ax: Axes, values: ValueSet, position: float, colour: str, limits: tuple[float, float], vertical: bool = False
) -> None:
    """Intervals as segments, the structural zero as a dot, and an infinite endpoint as an arrowhead."""

    def get_coordinates(effects: Sequence[float] | Floats) -> tuple[Floats, Floats]:
        along, across = np.asarray(effects), np.full(len(effects), position)
        return (across, along) if vertical else (along, across)

    # Vertical sets stand closer together, so their markers are smaller.
    arrowheads, arrowhead_size, dot_size, dot_outline = ("v^", 9, 8, 1.0) if vertical else ("<>", 11, 11, 1.5)
    for endpoints in values.intervals:
        ax.plot(*get_coordinates(np.clip(endpoints, *limits)), color=colour, linewidth=5, solid_capstyle="butt")
        for endpoint, limit, arrowhead in zip(endpoints, limits, arrowheads, strict=True):
            if endpoint not in values.finite_endpoints:
                ax.plot(*get_coordinates([limit]), arrowhead, color=colour, markersize=arrowhead_size, clip_on=False)
    if values.structural_zero:
        (dot,) = ax.plot(*get_coordinates([values.null_value]), "o", color=colour, markersize=dot_size, zorder=3)
        dot.set(markeredgecolor="white", markeredgewidth=dot_outline)


def _draw_posterior(ax: Axes, posterior: PosteriorRow, baseline: float) -> None:
    if posterior.density:
        effects, density = posterior.density
        # The vertical axis points down.
        top = baseline - _DENSITY_HEIGHT * density / density.max()
        ax.fill_between(effects, baseline, top, color=ORANGE, alpha=0.25, linewidth=0)
    if posterior.probability_zero >= _MIN_LABELLED_PROBABILITY:
        label = f"P(no effect) = {posterior.probability_zero:.2f}"
        # The label starts at the null value, and extends towards the middle of the plot.
        null_value = posterior.values.null_value
        low, high = ax.xaxis.get_transform().transform(np.array(ax.get_xlim()))
        alignment: Literal["left", "right"] = "left" if low + high >= 0 else "right"
        ax.annotate(
            label, (null_value, baseline), (0, -18), textcoords="offset points", ha=alignment, color=ORANGE, fontsize=9
        )


@apply_style
def plot_set_matrix(
    names: Sequence[str], sets: Mapping[tuple[str, str], ValueSet], title: Title, canvas: Canvas = None
) -> Axes:
    """A row for each cause and a column for each outcome, coloured by the sign of the effect."""
    variable_count = len(names)
    has_text = variable_count <= _MAX_VARIABLES_WITH_CELL_TEXT
    side_inches = 0.8 * variable_count if has_text else min(0.25 * variable_count, 16)
    ax = resolve_axes(canvas, 3.4 + side_inches, 1.9 + 0.75 * side_inches)

    codes = np.full((variable_count, variable_count), np.nan)
    for (cause, outcome), values in sets.items():
        row, column = names.index(cause), names.index(outcome)
        codes[row, column] = _SIGN_CODES[_classify_sign(values)]
        if has_text:
            ax.text(column, row, _format_cell(values), ha="center", va="center", fontsize=7.5)
    borders = np.arange(variable_count + 1) - 0.5
    colours = ListedColormap(list(_SIGN_COLOURS.values()))
    ax.pcolormesh(borders, borders, codes, cmap=colours, vmin=-0.5, vmax=len(_SIGN_COLOURS) - 0.5, edgecolors="white")

    labels = [shorten_name(name, 20) for name in names]
    ax.set_xticks(range(variable_count), labels, rotation=40, ha="right")
    ax.set_yticks(range(variable_count), labels)
    has_gaps = has_text and any(len(values.intervals) > 1 for values in sets.values())
    xlabel = "outcome (* the range has gaps)" if has_gaps else "outcome"
    ax.set(xlabel=xlabel, ylabel="cause", ylim=(variable_count - 0.5, -0.5))
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    handles = [
        Patch(facecolor=colour, edgecolor=LIGHT_GREY, label=sign)
        for sign, colour in _SIGN_COLOURS.items()
        if _SIGN_CODES[sign] in codes
    ]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
    set_title(ax, title)
    return ax


def _classify_sign(values: ValueSet) -> str:
    if not values.intervals:
        return "no effect"
    if values.null_value in values:
        return "may be none"
    if all(low > values.null_value for low, _ in values.intervals):
        return "positive"
    if all(high < values.null_value for _, high in values.intervals):
        return "negative"
    return "either sign"


def _format_cell(values: ValueSet) -> str:
    """A cell fits one range, so an asterisk marks a range that has gaps."""
    lines = [f"{{{values.null_value:g}}}"] if values.structural_zero else []
    if values.intervals:
        lows, highs = zip(*values.intervals, strict=True)
        asterisk = " *" if len(values.intervals) > 1 else ""
        lines.append(format_interval(min(lows), max(highs), values.null_value).replace(", ", ",\n") + asterisk)
    return "\n".join(lines)
