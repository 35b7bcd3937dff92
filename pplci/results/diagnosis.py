"""The result of `check`, and the deferred model check that confidence sets share."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from pplci.answers.provenance import Prediction
from pplci.arrays import Ints
from pplci.dataset.dataset import Dataset
from pplci.dataset.serialization import strip_large_dataset
from pplci.diagnostics.findings import ADVICE_BY_KIND, Finding, Residuals
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import BudgetError, NotApplicableError
from pplci.problem.problem import Problem
from pplci.report import Figure
from pplci.report.blocks import Description, Entries, Entry, Heading, Headline, Paragraph, Plot, Table
from pplci.results import messages
from pplci.results.base import Result

if TYPE_CHECKING:
    from pplci.report.canvas import AxesArray

_MAX_PRINTED_FINDINGS = 25
_MAX_REPORTED_FINDINGS = 15
_MAX_PRINTED_PREDICTIONS = 15


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """Whether the model fits, and where it does not. `check` returns one.

    Attributes
    ----------
    model_check
        Whether any permitted graph explains the data: `failed`, `pvalue`, and the `reason` if there is no check.
    findings
        The departures from the model, largest first. Each has a `variable`, `regime`, `kind`, `pvalue`,
        `size` and `detail`. The p-values are adjusted for multiplicity. There are none unless the check fails.
    order
        The best causal order, along which the residuals were taken.
    residuals
        By variable, its fitted values and residuals, in standard deviations.
    data
        The dataset that was checked.
    notes
        How the data were preprocessed, and which regimes were too small to check.
    problem
        The model, bound to that dataset.

    Examples
    --------
    >>> diagnosis = pplci.check(pplci.read("examples/trial.csv", intervention="do"))
    >>> diagnosis.model_check.failed, diagnosis.findings
    (False, [])
    >>> diagnosis.order
    ['age', 'dose', 'marker', 'response']
    """

    model_check: ModelCheck
    findings: list[Finding]
    order: list[str]
    residuals: dict[str, Residuals]
    data: Dataset
    notes: list[str]
    problem: Problem = field(compare=False)
    _predict_held_out: Callable[[Problem], list[Prediction]] = field(compare=False)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Each experiment's set, and what the other observations predict for it. It is computed on first use.

        Returns
        -------
        pandas.DataFrame
            A row for each `cause` with an experiment and each `outcome`. `predicted` is the default's set without
            the rows that intervene on the cause, and `experiment` is the set from those rows. It `agrees` if the
            two share a value, and is `decisive` if the prediction says whether there is an effect.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> bool(pplci.check(data).predictions["agrees"].all())
        True
        """
        predictions = [] if isinstance(self._held_out, str) else self._held_out
        rows = [
            (row.cause, row.outcome, row.predicted.text, row.experiment.text, row.agrees, row.decisive)
            for row in predictions
        ]
        return pd.DataFrame(rows, columns=["cause", "outcome", "predicted", "experiment", "agrees", "decisive"])

    @cached_property
    def _held_out(self) -> list[Prediction] | str:
        """The predictions, or the reason why they would exceed a budget."""
        try:
            return self._predict_held_out(self.problem.copy_without_cache())
        except BudgetError as error:
            return str(error)

    def _list_notes(self) -> list[str]:
        return [*self.notes, self._held_out] if isinstance(self._held_out, str) else list(self.notes)

    @property
    def advice(self) -> dict[str, str]:
        """What to do about each kind of finding that there is."""
        return {finding.kind: ADVICE_BY_KIND[finding.kind] for finding in self.findings}

    def to_frame(self) -> pd.DataFrame:
        """The findings as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each finding, largest first.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> list(pplci.check(data).to_frame().columns)
        ['variable', 'regime', 'kind', 'pvalue', 'size', 'detail']
        """
        return pd.DataFrame(self.findings, columns=Finding._fields)

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as plain JSON.

        Returns
        -------
        dict
            `model_check`, `findings`, `order`, `notes` and `predictions`, without the residuals.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.check(data).to_dict()["model_check"]["failed"]
        False
        """
        fields = {
            "model_check": self.model_check.to_dict(),
            "findings": [finding._asdict() for finding in self.findings],
            "order": self.order,
            "notes": self._list_notes(),
            "predictions": self.predictions.to_dict("records"),
        }
        return self._add_json_header(fields)

    def plot(self, figure: Figure | None = None) -> "AxesArray":
        """Draw residuals against fitted values, by regime, for up to 12 variables with the worst first.

        Parameters
        ----------
        figure
            The figure to draw in. By default, a new one.

        Returns
        -------
        numpy.ndarray
            The axes of each variable.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> len(pplci.check(data).plot())
        4
        """
        from pplci.report.diagnostic_plots import ResidualPanel, plot_residuals

        largest_findings: dict[str, str] = {}
        for finding in self.findings:
            largest_findings.setdefault(finding.variable, finding.kind)
        names, series = self._assign_series()
        panels = []
        for name in dict.fromkeys([*largest_findings, *self.order]):
            if name in self.residuals:
                fitted, residuals, regimes = self.residuals[name]
                panels.append(ResidualPanel(name, fitted, residuals, series[regimes], largest_findings.get(name)))
        return plot_residuals(panels, names, figure)

    def _assign_series(self) -> tuple[list[str], Ints]:
        """The names of the plotted series, and `(regime,)` indices into them.

        If there are more regimes than colours, all but the largest and those with findings are pooled.
        """
        from pplci.report.canvas import SERIES_COLOUR_COUNT

        names = [str(regime) for regime in self.data.regimes]
        if len(names) <= SERIES_COLOUR_COUNT:
            return names, np.arange(len(names))
        indices = {name: index for index, name in enumerate(names)}
        with_findings = [indices[finding.regime] for finding in self.findings if finding.regime in indices]
        largest = (-self.data.counts).argsort(kind="stable").tolist()
        separate = list(dict.fromkeys([largest[0], *with_findings, *largest]))[: SERIES_COLOUR_COUNT - 1]
        # The pooled series is drawn first, so that it hides no other.
        series = np.zeros(len(names), int)
        series[separate] = np.arange(1, SERIES_COLOUR_COUNT)
        return [f"{len(names) - len(separate):,} other regimes", *(names[regime] for regime in separate)], series

    def _describe(self) -> Description:
        description: Description = [Headline(f"Model check: {messages.format_check_status(self.model_check)}")]
        if self.findings:
            description.append(self._tabulate_findings(_MAX_PRINTED_FINDINGS))
        else:
            description.append(Paragraph("No variable or regime stands out."))
        omitted_count = len(self.findings) - _MAX_PRINTED_FINDINGS
        if omitted_count > 0:
            description.append(Paragraph(f"There are {omitted_count} weaker findings: see --json or to_frame()."))
        return [
            *description,
            self._describe_advice(),
            Paragraph(
                f"Residuals are those of the best order: {', '.join(self.order)}. "
                "Findings are largest first, and p-values are adjusted for their number."
            ),
            *self._describe_predictions(),
            Entries([*messages.list_role_entries(self.data), *messages.list_note_entries(self._list_notes())]),
        ]

    def _describe_predictions(self) -> Description:
        predictions = self.predictions.sort_values(["agrees", "decisive"], ascending=[True, False], kind="stable")
        if predictions.empty:
            return []
        agreement_count = predictions["agrees"].sum()
        decisive_agreements = predictions["agrees"][predictions["decisive"]]
        summary = (
            f"With each experiment held out in turn, the other rows agreed with it on {agreement_count} of "
            f"{len(predictions)} pairs. They said whether there is an effect for {len(decisive_agreements)}, and "
            f"agreed on {sum(decisive_agreements)} of those. Trust the pairs that have no experiment that far, "
            "allowing for up to one in 20 that disagrees by chance."
        )
        rows = [
            (row.cause, row.outcome, row.predicted, row.experiment, "agrees" if row.agrees else "DISAGREES")
            for row in predictions.head(_MAX_PRINTED_PREDICTIONS).itertuples()
        ]
        header = ("cause", "outcome", "predicted", "experiment", "")
        description: Description = [Paragraph(summary), Table(rows, header)]
        if omitted_count := len(predictions) - len(rows):
            description.append(Paragraph(f"There are {omitted_count} more pairs: see --json or predictions."))
        return description

    def _tabulate_findings(self, max_count: int) -> Table:
        rows = [
            (finding.variable, finding.regime, finding.kind, messages.format_pvalue(finding.pvalue), finding.detail)
            for finding in self.findings[:max_count]
        ]
        return Table(rows, header=("variable", "regime", "looks like", "", ""))

    def _describe_advice(self) -> Entries:
        return Entries([Entry(kind, advice) for kind, advice in self.advice.items()])


class DeferredCheck:
    """A model check that runs on first use. All the sets of one question share it, so it runs at most once.

    The check is nearly free with the tables that the method's search cached in the problem, and costs a second search
    without them. But those can take hundreds of megabytes, and a user may keep many results. So only the newest check
    retains them, and only until it has run.
    """

    _newest: ClassVar[weakref.ref[DeferredCheck] | None] = None

    def __init__(
        self,
        problem: Problem,
        check_model: Callable[[Problem], ModelCheck],
        diagnose: Callable[[Problem], Diagnosis] | None = None,
        allows_independence_test: bool = False,
    ) -> None:
        self._problem, self._check_model, self._diagnose = problem, check_model, diagnose
        self.allows_independence_test = allows_independence_test
        """Whether declaring `noise="any"` would test the order, which is the advice if errors are not normal."""
        previous = DeferredCheck._newest() if DeferredCheck._newest else None
        if previous is not None:
            previous._release_tables()
        DeferredCheck._newest = weakref.ref(self)

    @classmethod
    def from_reason(cls, problem: Problem, reason: str) -> DeferredCheck:
        """For data that allow no check."""
        return cls(problem, partial(_skip_check, reason))

    @cached_property
    def result(self) -> ModelCheck:
        check = self._check_model(self._problem)
        self._release_tables()
        return check

    def describe_section(self) -> Description:
        """The section of a report, with the findings and the residual plot where they can be computed."""
        section: Description = [
            Heading("Model check"),
            Paragraph(
                f"Result: {messages.format_check_status(self.result)}. The check asks whether any permitted graph "
                "explains the rows of all regimes, with the declared means and families, and nothing hidden but "
                "what a declared graph shows. Passing does not prove the assumptions."
            ),
        ]
        if self._diagnose is None:
            return section
        with suppress(NotApplicableError, BudgetError):
            diagnosis = self._diagnose(self._problem.copy_without_cache())
            if diagnosis.findings:
                section += [diagnosis._tabulate_findings(_MAX_REPORTED_FINDINGS), diagnosis._describe_advice()]
            caption = "Residuals along the best order. Under the model, every line is flat at 0."
            section.append(Plot(diagnosis.plot, caption))
        return section

    def _release_tables(self) -> None:
        self._problem = self._problem.copy_without_cache()

    def __getstate__(self) -> dict[str, Any]:
        """If the pickle omits the observations, the check must run now."""
        if strip_large_dataset(self._problem.data) is self._problem.data:
            return vars(self)
        result = self.result
        return vars(self) | {"result": result}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeferredCheck):
            return NotImplemented
        return self is other or self.result == other.result


def _skip_check(reason: str, problem: Problem) -> ModelCheck:
    return ModelCheck(None, reason=reason)
