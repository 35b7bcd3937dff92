"""A ranking of designs for the next experiment."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pplci.diagnostics.model_check import ModelCheck
from pplci.model.estimand import TotalEffect
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Headline, Paragraph, Table, Title, WarningBlock
from pplci.report.spreadsheet import to_json_records
from pplci.results import messages
from pplci.results.base import PlottableResult
from pplci.simulation.interventions import Arm

_MAX_PRINTED_DESIGNS = 12


@dataclass(frozen=True, repr=False)
class Plan(PlottableResult):
    """Designs for new observations, ranked by the expected width of the confidence set. `plan` returns one.

    `plot` draws the expected widths of the best 15 designs as bars, each labelled with its power.

    Attributes
    ----------
    cause, outcome
        The effect that the experiment is for.
    budget
        The number of new observations.
    designs
        Each design's list of `Do`, by its name, best first.
    table
        What `to_frame` gives a copy of.
    notes
        How the designs were simulated, and any caveats.
    model_check
        The pilot's, or None without a pilot.
    goal, goal_met
        The requested width or power, in words, and whether `budget` rows reach it. None without a goal.

    Examples
    --------
    >>> truth = pplci.Model.load("M2.1")
    >>> designs = {"few": [pplci.Do("X1", 10)], "many": [pplci.Do("X1", 100)]}
    >>> ranking = pplci.plan(truth, "X1", "X2", 100, designs=designs, replications=20)
    >>> list(ranking.designs)
    ['many', 'few']
    >>> list(ranking.to_frame().columns)
    ['design', 'width', 'width_error', 'excludes_zero', 'excludes_zero_error', 'unbounded']
    """

    cause: str
    outcome: str
    budget: int
    designs: dict[str, list[Arm]]
    table: pd.DataFrame
    notes: list[str]
    model_check: ModelCheck | None = None
    goal: str | None = None
    goal_met: bool | None = None

    @property
    def best(self) -> list[Arm]:
        """The interventions of the first design, which `simulate` takes."""
        return next(iter(self.designs.values()))

    def to_frame(self) -> pd.DataFrame:
        """The ranking as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each `design`, best first. `width` is the expected width of the set, and
            `excludes_zero` its power. Each has its Monte Carlo standard error in a column that ends
            in `_error`. `unbounded` is the fraction of unbounded sets; any at all make the width infinite.

        Examples
        --------
        >>> designs = {"all": [pplci.Do("X1", 100)]}
        >>> ranking = pplci.plan(pplci.Model.load("M2.1"), "X1", "X2", 100, designs=designs, replications=20)
        >>> ranking.to_frame()["design"].tolist()
        ['all']
        """
        return self.table.copy()

    def to_dict(self) -> dict[str, Any]:
        """The ranking as plain JSON.

        Returns
        -------
        dict
            Its `designs` lists the rows of `to_frame`. An infinite width is the text "Infinity", and
            its error is None.

        Examples
        --------
        >>> pplci.plan(pplci.Model.load("M2.1"), "X1", "X2", 100, replications=10).to_dict()["budget"]
        100
        """
        fields = {
            "cause": self.cause,
            "outcome": self.outcome,
            "budget": self.budget,
            "goal": self.goal,
            "goal_met": self.goal_met,
            "designs": to_json_records(self.table),
            "notes": self.notes,
            "model_check": self.model_check and self.model_check.to_dict(),
        }
        return self._add_json_header(fields)

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.study_plots import plot_plan

        title = Title(f"{self.budget:,} new rows for the {self._estimand_name}")
        return plot_plan(self.table, title, ax)

    @property
    def _estimand_name(self) -> str:
        return TotalEffect().format_name(self.cause, self.outcome)

    def _describe(self) -> Description:
        rows = []
        for rank, row in enumerate(self.table.head(_MAX_PRINTED_DESIGNS).itertuples(), start=1):
            width = f"{row.width:.3g} ± {row.width_error:.1g}"
            if row.unbounded:
                width = f"∞ ({100 * row.unbounded:.3g}% unbounded)"
            power = f"{row.excludes_zero:.0%} ± {row.excludes_zero_error:.0%}"
            rows.append((str(rank), row.design, width, power))
        description: Description = [
            Headline(f"Designs for {self.budget:,} new rows, for the {self._estimand_name}"),
            Table(rows, header=("rank", "design", "expected width", "excludes 0")),
        ]
        if self.goal_met:
            description.insert(0, Paragraph(f"It takes about {self.budget:,} new rows to have {self.goal}."))
        elif self.goal:
            advice = "Try a larger budget or wider limits. No number of rows excludes 0 if there may be no effect."
            description.insert(0, WarningBlock(f"No design of {self.budget:,} new rows has {self.goal}. {advice}"))
        omitted_count = len(self.table) - len(rows)
        if omitted_count:
            description.append(Paragraph(f"There are {omitted_count} more designs: see --csv or to_frame()."))
        if self.model_check:
            consequence = "The pilot's systems were drawn from that model, so this ranking may mislead."
            description = [*messages.list_check_warnings(self.model_check, consequence), *description]
        return [*description, Entries(messages.list_note_entries(self.notes))]
