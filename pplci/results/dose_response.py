"""A dose-response curve with its simultaneous band, by one method or by several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.answers.band import Band
from pplci.answers.provenance import ASYMPTOTIC
from pplci.arrays import Floats
from pplci.dataset.serialization import DatasetWithoutRows
from pplci.problem.question import Question
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Entry, Heading, Headline, Plot, Table, Title, WarningBlock
from pplci.results import estimand_messages, messages, set_messages, strategy_messages
from pplci.results.base import ReportableResult
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.posterior import Posterior, list_posterior_warnings
from pplci.value_set import to_json_number

_MAX_PLOTTED_ROWS = 2_000
_FLAT_NOTE = "In a plausible graph no path leads from {cause} to {outcome}, so the band holds a flat curve."
_DISAGREEMENT_NOTE = (
    "The plausible structures disagree, so the band is their union, and there is no one estimate. The plot shows each. "
    "An experiment on {cause}, tiers or a graph would narrow it."
)


class Curve(NamedTuple):
    """One method's band."""

    method: str
    values: Floats
    band: Band
    contrast: ConfidenceSet | Posterior
    """The same method's result for one contrast, which has the route, the assumptions and the checks."""


class DoseResponse(ReportableResult):
    """E[outcome | do(cause = value)] at several values, with a band that holds at all of them at once.

    `estimate_dose_response` returns one for one method, and `compare_dose_responses` for several.

    `plot` draws each curve and its band over the data.

    Attributes
    ----------
    cause, outcome
        The names of the two variables.
    values
        The doses.
    methods
        The names of the methods that gave a band.
    skipped
        In a comparison, the reason why each other method gave none.
    alpha
        A band misses the curve at some value with at most this probability.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.estimate_dose_response(data, "dose", "response", values=[2, 4])
    95% simultaneous band for the mean of response if dose is set
    <BLANKLINE>
    dose  estimate  band
    ...
    """

    def __init__(
        self, _curves: Sequence[Curve], skipped: Mapping[str, str], alpha: float, _is_comparison: bool = False
    ) -> None:
        self._curves, self._is_comparison = tuple(_curves), _is_comparison
        self.skipped, self.alpha = dict(skipped), float(alpha)
        self.values, self.methods = _curves[0].values, tuple(curve.method for curve in _curves)
        self.cause, self.outcome = self.question.names(0)

    @property
    def question(self) -> Question:
        """The `Question` about one contrast, from which the first method took its route."""
        return self._curves[0].contrast.question

    @property
    def notes(self) -> list[str]:
        """How the data were preprocessed, where the rows cannot answer, and any caveats."""
        methods_by_note: dict[str, list[str]] = {}
        for curve in self._curves:
            for note in dict.fromkeys(self._list_notes(curve)):
                methods_by_note.setdefault(note, []).append(curve.method)
        return [
            note if len(methods) == len(self.methods) else f"{', '.join(methods)}: {note}"
            for note, methods in methods_by_note.items()
        ]

    def to_frame(self) -> pd.DataFrame:
        """The band as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each `value`, with its `estimate`, `lower` and `upper`. The estimate is NaN where the band is
            unbounded, or the plausible structures disagree. A comparison has those rows for each `method`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.estimate_dose_response(data, "dose", "response").to_frame().shape
        (25, 4)
        """
        frames = [
            pd.DataFrame({"method": method, "value": values, "estimate": band[0], "lower": band[1], "upper": band[2]})
            for method, values, band, _ in self._curves
        ]
        return pd.concat(frames, ignore_index=True) if self._is_comparison else frames[0].drop(columns="method")

    def to_dict(self) -> dict[str, Any]:
        """The bands, with their assumptions, as plain JSON.

        Returns
        -------
        dict
            Its `curves` has an entry for each method. A missing estimate is None, and an infinite bound is the text
            "-Infinity" or "Infinity".

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.estimate_dose_response(data, "dose", "response", values=[1000]).to_dict()["curves"][0]["upper"]
        ['Infinity']
        """
        curves = [
            {
                "method": curve.method,
                "estimate": [None if math.isnan(each) else each for each in curve.band.estimate.tolist()],
                "lower": list(map(to_json_number, curve.band.lower.tolist())),
                "upper": list(map(to_json_number, curve.band.upper.tolist())),
                "assumptions": self._list_assumptions(curve),
                "model_check": curve.contrast.model_check.to_dict(),
                "warnings": [warning.text for warning in _list_warnings(curve)],
                "notes": self._list_notes(curve),
            }
            for curve in self._curves
        ]
        fields = {"cause": self.cause, "outcome": self.outcome, "alpha": self.alpha, "values": self.values.tolist()}
        fields |= {"curves": curves, "skipped": self.skipped, "random_seed": self.question.random_seed}
        return self._add_json_header(fields)

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.curve_plots import CurveSeries, plot_curves

        data, points = self.question.data, np.empty((2, 0))
        if not isinstance(data, DatasetWithoutRows):
            regimes = ~data.targeted[:, self.question.pairs[0, 1]]
            points = data.select_observations(regimes, self.question.pairs[0], subsample=True).values[0]
            points = points[:, np.random.default_rng(0).permutation(points.shape[1])[:_MAX_PLOTTED_ROWS]]
        series = [
            CurveSeries(method, band.lower, band.upper, band.estimate, band.curves)
            for method, _, band, _ in self._curves
        ]
        has_failed = self._curves[0].contrast.model_check.failed and self.methods[0] != "auto"
        title = Title(self._headline, "Model check failed: no guarantee" if has_failed else None)
        return plot_curves(self.values, series, points, (self.cause, self.outcome), title, ax)

    @property
    def _headline(self) -> str:
        kind = "credible band" if self.methods == ("posterior",) else "bands" if self._is_comparison else "band"
        level = messages.format_confidence_level(self.alpha)
        return f"{level} simultaneous {kind} for the mean of {self.outcome} if {self.cause} is set"

    def _describe(self) -> Description:
        first = self._curves[0].contrast
        entries = [
            *self._list_method_entries(),
            *messages.list_problem_entries(self.question.problem, self.outcome, first.model_check),
            *messages.list_note_entries(self.notes),
        ]
        return [*self._describe_bands(), Entries(entries)]

    def _describe_report(self) -> tuple[str, Description]:
        check = self._curves[0].contrast.model_check
        entries = [*self._list_method_entries(), Entry("Model check", messages.format_check_status(check))]
        sections: Description = [
            Heading("Answer"),
            Plot(self.plot, "The points are the rows as observed. Where the cause is confounded, the curve departs."),
            *self._describe_bands(),
            *messages.describe_data_section(self.question.data, self.notes),
            Heading("Method and assumptions"),
            Entries([*entries, *messages.list_graph_entries(self.question.problem, self.outcome)]),
        ]
        return f"How does {self.outcome} respond to the dose of {self.cause}?", sections

    def _describe_bands(self) -> Description:
        labels = dict(enumerate(self.question.data.labels.get(self.cause, ())))
        doses = [labels.get(value) or f"{value:g}" for value in self.values.tolist()]
        columns = [_format_band(curve.band) for curve in self._curves]
        cells = [columns[0][0], *(intervals for _, intervals in columns)]
        header = self.cause, "estimate", *(self.methods if self._is_comparison else ["band"])
        warnings = dict.fromkeys(
            WarningBlock(f"{curve.method}: {warning.text}") if self._is_comparison else warning
            for curve in self._curves
            for warning in _list_warnings(curve)
        )
        return [*warnings, Headline(self._headline), Table(list(zip(doses, *cells, strict=True)), header)]

    def _list_method_entries(self) -> list[Entry]:
        entries = []
        for curve in self._curves:
            entries.append(Entry("Method", curve.method))
            if isinstance(curve.contrast, ConfidenceSet):
                routes = set_messages.list_route_entries(curve.contrast)
                entries += [entry for entry in routes if entry.label in ("Route", "Strategy")]
            entries.append(Entry("Assumes", "; ".join(self._list_assumptions(curve))))
        if self.methods != ("posterior",):
            entries.append(Entry("Guarantee", f"{messages.GUARANTEE_DESCRIPTIONS[ASYMPTOTIC]}, at all values at once"))
        return [*entries, *messages.list_skipped_entries(self.skipped)]

    def _list_assumptions(self, curve: Curve) -> list[str]:
        """Those of the contrast, which hold for each value. The default's band assumes smoothness, and no mechanism."""
        clauses = [clause.replace("both compared values", "each value") for clause in curve.contrast.assumptions]
        clauses = [clause for clause in clauses if not clause.startswith("the contrast is")]
        if curve.method != "auto":
            return clauses
        smoothness = f"if {self.cause} is continuous, the mean of {self.outcome} is smooth in it"
        clauses = [clause for clause in clauses if not clause.startswith("the declared means")]
        return list(dict.fromkeys([*clauses, smoothness]))

    def _list_notes(self, curve: Curve) -> list[str]:
        contrast, templates = curve.contrast, [_DISAGREEMENT_NOTE] * bool(curve.band.curves)
        if isinstance(contrast, Posterior):
            return [*curve.band.notes, *messages.list_problem_notes(contrast.question.problem)]
        templates += [_FLAT_NOTE] * contrast.structural_zero
        own = [template.format(cause=self.cause, outcome=self.outcome) for template in templates]
        # A curve has no contrast to leave out.
        inherited = (note.removesuffix(" Leave that out to get the slope.") for note in contrast.notes)
        return [*own, *inherited, *curve.band.notes]


def _list_warnings(curve: Curve) -> list[WarningBlock]:
    contrast = curve.contrast
    if isinstance(contrast, Posterior):
        consequence = "So this posterior is of a model that does not fit."
        return [*list_posterior_warnings(contrast), *messages.list_check_warnings(contrast.model_check, consequence)]
    contradictions = strategy_messages.list_contradictions(contrast.provenance.strategy)
    return [*set_messages.list_check_warnings(contrast), *map(WarningBlock, contradictions)]


def _format_band(band: Band) -> tuple[list[str], list[str]]:
    """The estimates and the intervals, with the digits that the narrowest interval needs."""
    precision = float((band.upper - band.lower).min()) / 4
    estimates, lower, upper = (
        ["" if math.isnan(each) else estimand_messages.format_number(each, precision) for each in column.tolist()]
        for column in band[:3]
    )
    intervals = [f"[{low}, {high}]" for low, high in zip(lower, upper, strict=True)]
    return estimates, ["unbounded" if text == "[-inf, inf]" else text for text in intervals]
