"""The model-free checks of a screen: whether each intervention changed its target, and whether p-values are valid."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import NotApplicableError, format_names
from pplci.estimators.screens.calibration import Calibration
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Headline, Paragraph, WarningBlock
from pplci.report.spreadsheet import to_json_records
from pplci.results import messages
from pplci.results.base import PlottableResult
from pplci.results.pairs import DEFAULT_FDR

_TOO_FEW_CONTROLS = "There are too few control rows to relabel."
_WARNING_LEVEL = 0.01
"""The level of the binomial test on the number of tries with a false discovery."""


@dataclass(frozen=True, repr=False, eq=False)
class ScreenCheck(PlottableResult):
    """What `check` returns for a screen that is too large for the model check.

    `plot` draws a Q-Q plot of the negative controls' p-values.

    Attributes
    ----------
    target_shifts
        The mean difference in each intervention's own target, as in `ScreenEffects.target_shifts`.
    calibration
        The `pvalues`, `(try, pair)`, of each of the non-targeting `guides` or, with fewer than three, of controls that
        were relabelled at random. None if the controls are too few.
    skipped
        Why each part of the usual check was left out, by its name.
    notes
        How the data were preprocessed.
    findings
        There are none, as they come from the model check.

    Examples
    --------
    >>> options = {"intervention": "guide", "targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
    >>> result = pplci.check(pplci.read("examples/screen.csv", **options))
    >>> list(result.skipped), result.calibration.tries_with_a_discovery(0.05)
    (['model check', 'predictions'], 0)
    """

    target_shifts: pd.DataFrame
    calibration: Calibration | None
    skipped: dict[str, str]
    notes: list[str]
    findings: list = field(default_factory=list)

    @property
    def model_check(self) -> ModelCheck:
        """It has no p-value, and gives the `reason`."""
        return ModelCheck(None, reason=self.skipped["model check"])

    def to_frame(self) -> pd.DataFrame:
        """The `target_shifts`.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> list(pplci.check(screen).to_frame().columns)[:6]
        ['cause', 'treated_rows', 'shift', 'low', 'high', 'log2_fold_change']
        """
        return self.target_shifts

    def to_dict(self) -> dict[str, Any]:
        """The check as plain JSON, with the calibration in summary.

        Examples
        --------
        >>> options = {"targets": {"non-targeting": []}, "soft": True, "unmeasured_targets": True}
        >>> screen = pplci.read("examples/screen.csv", intervention="guide", **options)
        >>> pplci.check(screen).to_dict()["calibration"]["tries_with_a_discovery"]
        0
        """
        calibration = self.calibration and {
            "tries": len(self.calibration.pvalues),
            "tries_with_a_discovery": self.calibration.tries_with_a_discovery(DEFAULT_FDR),
            "share_below_0.05": float((self.calibration.pvalues < 0.05).mean()),
            "guides": list(self.calibration.guides),
        }
        fields = {
            "model_check": self.model_check.to_dict(),
            "findings": self.findings,
            "target_shifts": to_json_records(self.target_shifts),
            "calibration": calibration,
            "skipped": self.skipped,
            "notes": self.notes,
        }
        return self._add_json_header(fields)

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.screen_plots import plot_calibration

        if self.calibration is None:
            raise NotApplicableError(_TOO_FEW_CONTROLS)
        return plot_calibration(self.calibration.pvalues.ravel(), label_null_pvalues(self.calibration), None, ax)

    def _describe(self) -> Description:
        return [
            Headline("Check of a screen"),
            describe_calibration(self.calibration, DEFAULT_FDR),
            describe_target_shifts(self.target_shifts),
            Entries([*messages.list_skipped_entries(self.skipped), *messages.list_note_entries(self.notes)]),
        ]


def describe_calibration(calibration: Calibration | None, fdr: float) -> Paragraph | WarningBlock:
    from scipy.special import bdtrc

    if calibration is None:
        return Paragraph(_TOO_FEW_CONTROLS)
    try_count, pair_count = calibration.pvalues.shape
    # Every discovery is a type I error.
    counts = calibration.count_discoveries(fdr)
    error_count = int(np.count_nonzero(counts))
    fraction = (calibration.pvalues < 0.05).mean()
    outcome = f"any discovery among {pair_count:,} pairs, and {fraction:.1%} of the p-values were below 0.05."
    if calibration.guides:
        text = (
            f"Each non-targeting guide (median {calibration.rows_each:,} rows) was analysed as a target, against the "
            f"other controls. {error_count} of {try_count} gave {outcome}"
        )
        if error_count:
            found = (f"{name} ({count:,})" for name, count in zip(calibration.guides, counts, strict=True) if count)
            text += f" Guides with discoveries: {', '.join(found)}."
    else:
        text = (
            f"Control rows were relabelled at random, in groups of {calibration.rows_each:,}, so that no effect is "
            f"real. {error_count} of {try_count} {'try' if try_count == 1 else 'tries'} gave {outcome}"
        )
    text += " This cannot show whether real targets differ from the controls in other ways, such as their batch."
    if not error_count or bdtrc(error_count - 1, try_count, fdr) >= _WARNING_LEVEL:
        return Paragraph(text)
    if calibration.uses_slopes:
        text += " If the targets' values were measured, and not assigned, use soft=True (--soft)."
    return WarningBlock(f"THE P-VALUES ARE TOO SMALL. {text}")


def label_null_pvalues(calibration: Calibration) -> str:
    return "non-targeting guides" if calibration.guides else "relabelled controls"


def describe_target_shifts(shifts: pd.DataFrame) -> Paragraph:
    measured = shifts.dropna(subset="shift")
    unchanged = measured.loc[(measured["low"] <= 0) & (measured["high"] >= 0), "cause"]
    text = f"{len(measured) - len(unchanged):,} of {len(shifts):,} interventions clearly moved their own target."
    if len(unchanged):
        text += (
            f" These did not, so their effects are unbounded, though their shifts are not: {format_names(unchanged)}."
        )
    if len(measured) < len(shifts):
        text += f" For {len(shifts) - len(measured):,}, the target was not measured or the rows are too few."
    return Paragraph(text)
