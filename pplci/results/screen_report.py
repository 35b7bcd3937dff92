"""The sections of a screen's HTML report."""

import numpy as np
import pandas as pd

from pplci.estimators.screens.calibration import Calibration
from pplci.estimators.screens.counts.fits import CountFits
from pplci.estimators.screens.fits import ScreenFits
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Heading, Paragraph, Plot
from pplci.results import screen_messages
from pplci.results.pairs import Selection
from pplci.results.screen_check import describe_calibration, describe_target_shifts, label_null_pvalues
from pplci.results.screen_guides import Rejections

_MAX_CAUSES_DRAWN, _MAX_OUTCOMES_DRAWN = 45, 60
_MAX_BACKGROUND_PAIRS = 20_000
"""Of the volcano plot. More are thinned evenly."""
_MAX_LABELLED_PAIRS = 8


def _get_axis_label(fits: ScreenFits) -> str:
    return "log2 fold change" if isinstance(fits, CountFits) else "shift, in standard deviations"


def draw_heat_map(fits: ScreenFits, rejections: Rejections, canvas: Canvas) -> Axes:
    """Of the targets and outcomes with the most discoveries."""
    from pplci.report.screen_plots import plot_heat_map

    is_discovery = np.zeros_like(fits.is_pair)
    is_discovery[rejections.causes, rejections.outcomes] = rejections.is_confirmed
    # The smallest p-value breaks ties, and ranks those without a discovery.
    cause_keys = np.fmin.reduce(fits.pvalues, axis=1, initial=1.0) - is_discovery.sum(axis=1)
    causes = cause_keys.argsort()[:_MAX_CAUSES_DRAWN]
    outcome_keys = np.fmin.reduce(fits.pvalues[causes], axis=0, initial=1.0) - is_discovery[causes].sum(axis=0)
    outcomes = outcome_keys.argsort()[:_MAX_OUTCOMES_DRAWN]
    indices = np.ix_(causes, outcomes)
    shifts = pd.DataFrame(
        np.where(fits.is_pair[indices], fits.compute_comparable_shifts(*indices), np.nan),
        pd.Index(fits.arms.causes)[causes],
        pd.Index(fits.arms.data.variables)[fits.outcomes[outcomes]],
    )
    return plot_heat_map(shifts, is_discovery[indices], _get_axis_label(fits), canvas)


def draw_volcano(fits: ScreenFits, rejections: Rejections, canvas: Canvas) -> Axes:
    """Of every rejected pair, and a sample of the others."""
    from pplci.report.screen_plots import VOLCANO_STATUSES, plot_volcano

    rejected = np.ravel_multi_index((rejections.causes, rejections.outcomes), fits.is_pair.shape)
    background = np.setdiff1d(np.linspace(0, fits.is_pair.size - 1, _MAX_BACKGROUND_PAIRS, dtype=int), rejected)
    causes, outcomes = np.divmod(np.append(rejected, background[fits.is_pair.flat[background]]), len(fits.outcomes))
    status = np.zeros(len(causes), int)
    status[: len(rejected)] = 1 + rejections.is_confirmed
    points = pd.DataFrame(
        {
            "change": fits.compute_comparable_shifts(causes, outcomes),
            "pvalue": fits.pvalues[causes, outcomes],
            "status": np.array(VOLCANO_STATUSES)[status],
        }
    )
    labels = {
        index: (fits.arms.causes[causes[index]], fits.arms.data.variables[fits.outcomes[outcomes[index]]])
        for index in np.flatnonzero(rejections.is_confirmed)[:_MAX_LABELLED_PAIRS].tolist()
    }
    return plot_volcano(points, labels, _get_axis_label(fits), canvas)


def describe_plots(fits: ScreenFits, rejections: Rejections) -> Description:
    return [
        Plot(
            lambda figure: draw_volcano(fits, rejections, figure),
            "Each point is one target and one outcome. The strongest are named.",
        ),
        Plot(
            lambda figure: draw_heat_map(fits, rejections, figure),
            "The targets and outcomes with the most discoveries, which are dotted. Similar rows and columns are "
            "neighbours, and grey is a target's own column.",
        ),
    ]


def describe_discovery_section(selection: Selection, strongest: pd.DataFrame) -> Description:
    if not selection.discovery_count:
        return []
    text = f"{screen_messages.explain_measures(strongest).text} {selection.format_adjustment()}"
    if selection.discovery_count > len(strongest):
        text += f" The table has the strongest {len(strongest):,}; --discoveries gives them all."
    return [Heading("Discoveries"), Paragraph(text), screen_messages.tabulate_pairs(strongest, searchable=True)]


def describe_target_section(shifts: pd.DataFrame) -> Description:
    from pplci.report.screen_plots import plot_target_shifts

    section: Description = [Heading("How far each target moved"), describe_target_shifts(shifts)]
    label, columns = screen_messages.get_change_columns(shifts)
    measured = shifts[["cause", *columns]].set_axis(["cause", "shift", "low", "high"], axis=1).dropna()
    if len(measured):
        caption = f"Each target's own {label}. Orange intervals hold 0."
        section.append(Plot(lambda figure: plot_target_shifts(measured, label, figure), caption))
    return [*section, screen_messages.tabulate_knockdowns(shifts.sort_values("discoveries", ascending=False))]


def describe_guide_section(knockdowns: pd.DataFrame, effects: pd.DataFrame, removed: pd.DataFrame) -> Description:
    """The tables are those of `guide_shifts`, of `guide_effects`, and of the pairs that rest on one guide."""
    section: Description = [Heading("Guides")]
    if len(measured := knockdowns.dropna(subset="shift")):
        section += [Paragraph("How far each guide moved its target."), screen_messages.tabulate_knockdowns(measured)]
    if len(removed):
        text = (
            "These pairs rest on one of several guides, so they are not discoveries. That guide may have an off-target "
            "effect, or the others may be too weak to confirm it."
        )
        section += [Paragraph(text), screen_messages.tabulate_pairs(removed, searchable=True)]
    if len(effects):
        text = "Each guide's own estimate for the strongest pairs. Its knock-down is the change in its target."
        section += [Paragraph(text), screen_messages.tabulate_guides(effects, searchable=True)]
    return section


def describe_calibration_section(fits: ScreenFits, calibration: Calibration | None, fdr: float) -> Description:
    from pplci.report.screen_plots import plot_calibration

    section: Description = [Heading("Calibration"), describe_calibration(calibration, fdr)]
    if calibration is not None:
        label = label_null_pvalues(calibration)
        caption = f"The {label} should lie on or under the line. Real effects rise above it."
        null_pvalues, pvalues = calibration.pvalues.ravel(), fits.pvalues[fits.is_pair]
        section.append(Plot(lambda figure: plot_calibration(null_pvalues, label, pvalues, figure), caption))
    return section
