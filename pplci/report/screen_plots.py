"""Plots of a screen: a volcano plot, a heat map, each target's own shift, and a Q-Q plot of p-values."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.cluster.hierarchy import leaves_list, linkage

from pplci.arrays import Floats, Ints, Mask
from pplci.report import Canvas
from pplci.report.blocks import Title
from pplci.report.canvas import BLUE, GREY, ORANGE, apply_style, resolve_axes, set_title, shorten_name

VOLCANO_STATUSES = ("not significant", "rests on one guide", "discovery")
_VOLCANO_TICKS = (0, 2, 5, 10, 20, 50, 100, 200, 300)
_MAX_LABELLED_TARGETS = 50
_QQ_POINT_COUNT = 400
"""Evenly spaced on the log scale."""


@apply_style
def plot_heat_map(mean_differences: pd.DataFrame, is_discovery: Mask, label: str, canvas: Canvas = None) -> Axes:
    """`mean_differences`, in the unit `label`, are `(cause, outcome)` like `is_discovery`. NaN marks no pair."""
    values = mean_differences.fillna(0.0).to_numpy()
    rows, columns = _order_by_clustering(values), _order_by_clustering(values.T)
    indices = np.ix_(rows, columns)
    causes = [shorten_name(name, 16) for name in mean_differences.index[rows]]
    outcomes = [shorten_name(name, 16) for name in mean_differences.columns[columns]]
    height = max(1.4 + 0.15 * len(rows), 2.8) + 0.07 * max(map(len, outcomes), default=0)
    ax = resolve_axes(canvas, max(2.6 + 0.13 * len(columns), 6.0), height)
    # A quantile, so that one outlier does not compress the colour scale.
    limit = max(float(np.quantile(np.abs(values[is_discovery] if is_discovery.any() else values), 0.9)), 0.5)
    colours = mpl.colormaps["RdBu_r"].with_extremes(bad="#9ca3af")
    image = ax.imshow(mean_differences.to_numpy()[indices], colours, aspect="auto", vmin=-limit, vmax=limit)
    row, column = is_discovery[indices].nonzero()
    ax.scatter(column, row, s=7, c="black", edgecolors="white", linewidths=0.4)
    ax.set_xticks(range(len(columns)), outcomes, rotation=90, fontsize=7.5)
    ax.set_yticks(range(len(rows)), causes, fontsize=7.5)
    ax.set(xlabel="outcome", ylabel="target")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.figure.colorbar(image, ax=ax, label=label, extend="both", aspect=30)
    set_title(ax, Title("How each intervention shifted each outcome"))
    return ax


@apply_style
def plot_volcano(points: pd.DataFrame, labels: dict[int, tuple[str, str]], unit: str, canvas: Canvas = None) -> Axes:
    """`points` has the columns `change`, `pvalue` and `status`. `labels` gives some rows' cause and outcome."""
    ax, heights = resolve_axes(canvas, 7.5, 4.8), -np.log10(points["pvalue"].clip(lower=1e-300))
    ax.axvline(0, color=GREY, linewidth=0.8)
    for status, colour in zip(VOLCANO_STATUSES, ("#c4c9d1", ORANGE, BLUE), strict=True):
        if (is_drawn := points["status"] == status).any():
            ax.scatter(points["change"][is_drawn], heights[is_drawn], s=9, c=colour, linewidths=0, label=status)
    # Ordinary discoveries would be hidden under the strongest on a linear axis.
    ax.set_yscale("function", functions=(lambda y: np.sign(y) * np.sqrt(np.abs(y)), lambda y: y * np.abs(y)))
    top = max(1.15 * heights.max(), 5)
    ax.set_yticks([tick for tick in _VOLCANO_TICKS if tick <= top])
    limit = 1.1 * max(points["change"].abs().max(), 0.5)
    ax.set(xlabel=unit, ylabel="−log10 p, on a square-root scale", xlim=(-limit, limit), ylim=(0, top))
    # Labels are stacked in the right margin, where they cannot overlap.
    for rank, (index, pair) in enumerate(labels.items()):
        ax.annotate(
            " → ".join(shorten_name(name, 14) for name in pair),
            (points["change"][index], heights[index]),
            (1.02, 0.97 - 0.055 * rank),
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "color": "#c4c9d1", "linewidth": 0.5, "relpos": (0, 0.5)},
        )
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, markerscale=2, handletextpad=0.1)
    set_title(ax, Title("Volcano plot"))
    return ax


def _order_by_clustering(rows: Floats) -> Ints:
    return leaves_list(linkage(rows, "average", optimal_ordering=True)) if len(rows) > 2 else np.arange(len(rows))


@apply_style
def plot_target_shifts(shifts: pd.DataFrame, label: str, canvas: Canvas = None) -> Axes:
    """`shifts` has the columns `cause`, `shift`, `low` and `high`."""
    shifts, ax = shifts.sort_values("shift"), resolve_axes(canvas, 7.5, 3.4)
    # A gene that was never detected has a log fold change of minus infinity.
    finite = np.nan_to_num(shifts[["shift", "low", "high"]].to_numpy(), posinf=0, neginf=0)
    shifts[["shift", "low", "high"]] = shifts[["shift", "low", "high"]].clip(finite.min() - 1, finite.max() + 1)
    positions, has_labels = np.arange(len(shifts)), len(shifts) <= _MAX_LABELLED_TARGETS
    colours = np.where((shifts["low"] <= 0) & (shifts["high"] >= 0), ORANGE, BLUE).tolist()
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.vlines(positions, shifts["low"], shifts["high"], colors=colours, linewidth=1.5 if has_labels else 0.4)
    ax.scatter(positions, shifts["shift"], s=16 if has_labels else 2, c=colours if has_labels else "black", zorder=3)
    if has_labels:
        ax.set_xticks(positions, [shorten_name(name, 16) for name in shifts["cause"]], rotation=90, fontsize=8)
    ax.set(xlabel="target" if has_labels else "targets, by their shift", ylabel=f"{label} in the target itself")
    set_title(ax, Title("How far each target moved"))
    return ax


@apply_style
def plot_calibration(
    null_pvalues: Floats, null_label: str, observed_pvalues: Floats | None, canvas: Canvas = None
) -> Axes:
    """A Q-Q plot of p-values, each `(pair,)`, against the uniform distribution."""
    ax = resolve_axes(canvas, 6.0, 4.5)
    max_expected = np.log10(2 * max(len(null_pvalues), 0 if observed_pvalues is None else len(observed_pvalues)))
    # The p-values of real effects are far below any null p-value, and would compress the axis.
    max_observed = np.ceil(2 * max_expected)
    for label, pvalues, colour in (
        ("real targets", observed_pvalues, ORANGE),
        (null_label, null_pvalues, BLUE),
    ):
        if pvalues is not None:
            ranks = np.unique(np.geomspace(1, len(pvalues), _QQ_POINT_COUNT).round().astype(int)) - 1
            observed = -np.log10(np.maximum(np.sort(pvalues)[ranks], 10**-max_observed))
            ax.plot(-np.log10((ranks + 0.5) / len(pvalues)), observed, ".", color=colour, markersize=4, label=label)
    ax.plot([0, max_expected], [0, max_expected], color=GREY, linewidth=1, label="an exact test, with no effect")
    ax.set(xlabel="expected −log10 p", ylabel=f"observed −log10 p, up to {max_observed:.0f}")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, columnspacing=1, handletextpad=0.3)
    set_title(ax, Title("Calibration"))
    return ax
