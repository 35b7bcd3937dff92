"""Results as the options --discoveries, --by-guide and --pvalue show them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

import pplci
from pplci.progress import track_progress
from pplci.report.blocks import Table, render_text
from pplci.report.spreadsheet import to_json_records
from pplci.results.effects import describe_discoveries
from pplci.results.screen_messages import tabulate_guides
from pplci.version import RESULT_FORMAT

if TYPE_CHECKING:
    from pplci.report import Canvas


@dataclass
class Discoveries:
    effects: pplci.Effects
    fdr: float
    guide_filter: bool = True
    json_key: ClassVar[str] = "discoveries"

    @cached_property
    def _frame(self) -> pd.DataFrame:
        if isinstance(self.effects, pplci.ScreenEffects):
            return self.effects.discoveries(self.fdr, self.guide_filter)
        return self.effects.discoveries(self.fdr)

    def to_frame(self) -> pd.DataFrame:
        return self._frame

    def to_dict(self) -> dict[str, Any]:
        counts = {"format": RESULT_FORMAT, "fdr": self.fdr, "pairs": len(self.effects)}
        return {**counts, self.json_key: to_json_records(self._frame), "notes": list(self.effects.notes)}

    def plot(self, canvas: "Canvas") -> None:
        self.effects.plot(canvas)

    def report(self, path: str) -> None:
        if isinstance(self.effects, pplci.ScreenEffects):
            self.effects.report(path, self.fdr)
        else:
            self.effects.report(path)

    def __str__(self) -> str:
        return render_text(describe_discoveries(self.effects, self.fdr, self._frame))


class GuideEffects(Discoveries):
    """Each guide's estimate for a screen's discoveries."""

    json_key = "guides"

    @cached_property
    def _frame(self) -> pd.DataFrame:
        if not isinstance(self.effects, pplci.ScreenEffects):
            raise pplci.NotApplicableError("--by-guide needs a screen, whose labels are guides.")
        return self.effects.guide_effects(fdr=self.fdr)

    def __str__(self) -> str:
        return render_text([tabulate_guides(self._frame)])


@dataclass
class WithPvalues:
    result: Any
    """One set, or a mapping to sets."""

    def to_frame(self) -> pd.DataFrame:
        return self.result.to_frame(**self._option)

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict(**self._option)

    @property
    def _option(self) -> dict[str, bool]:
        return {} if isinstance(self.result, Discoveries) else {"pvalue": True}

    def __str__(self) -> str:
        if isinstance(self.result, Discoveries | pplci.ScreenEffects):
            return str(self.result)
        sets = (
            self.result if isinstance(self.result, Mapping) else {(self.result.cause, self.result.outcome): self.result}
        )
        rows = [
            (" on ".join(key) if isinstance(key, tuple) else str(key), f"{one.pvalue:.3g}")
            for key, one in track_progress(sets.items(), "Finding p-values", len(sets))
        ]
        return f"{self.result}\n\n{render_text([Table(rows, ('', 'p-value of no effect'))])}"
