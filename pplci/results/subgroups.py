"""One effect, within each level of a covariate."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from pplci.dataset.serialization import strip_large_dataset
from pplci.io.tables.categorical import format_level
from pplci.problem.question import Question
from pplci.problem.subgroups import Level, format_subgroup_note
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Entry, Heading, Headline, Plot, Table, Title, WarningBlock
from pplci.results import estimand_messages, messages, set_messages
from pplci.results.base import ReportableResult
from pplci.results.confidence_set import ConfidenceSet

_MAX_PRINTED_NOTES = 12


class Subgroups(ReportableResult, Mapping[Level, ConfidenceSet]):
    """A mapping from each level of a covariate to the `ConfidenceSet` from its observations alone.

    `effect` returns one when it is given `by`. Each set holds its level on its own, not jointly with the rest.

    `plot` draws the sets as a forest plot.

    Attributes
    ----------
    by
        The name of the covariate.

    Examples
    --------
    >>> rows = pplci.read("examples/trial.csv", intervention="do").to_frame()
    >>> data = pplci.Dataset(rows.assign(site=["north", "south"] * 175), intervention="do", covariates=["site"])
    >>> results = pplci.effect(data, "dose", "marker", by="site")
    >>> list(results), 0 in results["north"]
    (['north', 'south'], False)
    """

    def __init__(self, by: str, _question: Question, _sets: Mapping[Level, ConfidenceSet]) -> None:
        self.by = by
        self._question = _question.only(0)
        self._sets = dict(_sets)
        self._sets_by_text = {format_level(level): result for level, result in _sets.items()}

    @property
    def question(self) -> Question:
        """The `Question` that was answered, on the whole dataset."""
        return self._question

    def __getstate__(self) -> dict[str, Any]:
        # If the whole dataset is large, the pickle omits each subgroup's observations too.
        for result in self.values():
            strip_large_dataset(result.question.data, whole=self.question.data)
        return super().__getstate__()

    def __getitem__(self, level: Level) -> ConfidenceSet:
        # Levels match as text, so 2, 2.0 and "2" agree.
        return self._sets_by_text[format_level(level)]

    def __iter__(self) -> Iterator[Level]:
        return iter(self._sets)

    def __len__(self) -> int:
        return len(self._sets)

    def to_frame(self, pvalue: bool = False) -> pd.DataFrame:
        """The sets as a table.

        Parameters
        ----------
        pvalue
            As for `ConfidenceSet.to_dict`.

        Returns
        -------
        pandas.DataFrame
            A row for each subgroup: `by`, its `level`, its number of `rows`, and the columns of
            `ConfidenceSet.to_frame`.

        Examples
        --------
        >>> rows = pplci.read("examples/trial.csv", intervention="do").to_frame()
        >>> data = pplci.Dataset(rows.assign(site=["north", "south"] * 175), intervention="do", covariates=["site"])
        >>> pplci.effect(data, "dose", "marker", by="site").to_frame()["rows"].tolist()
        [175, 175]
        """
        return pd.DataFrame(
            {"by": self.by, "level": level, "rows": len(result.question.data), **result.to_row(pvalue)}
            for level, result in self.items()
        )

    def to_dict(self, pvalue: bool = False) -> dict[str, Any]:
        """The sets as plain JSON.

        Parameters
        ----------
        pvalue
            As for `ConfidenceSet.to_dict`.

        Returns
        -------
        dict
            Its `subgroups` lists each `ConfidenceSet.to_dict`, with its `level`.

        Examples
        --------
        >>> rows = pplci.read("examples/trial.csv", intervention="do").to_frame()
        >>> data = pplci.Dataset(rows.assign(site=["north", "south"] * 175), intervention="do", covariates=["site"])
        >>> [each["level"] for each in pplci.effect(data, "dose", "marker", by="site").to_dict()["subgroups"]]
        ['north', 'south']
        """
        subgroups = [{"level": level, **result.to_dict(pvalue)} for level, result in self.items()]
        return self._add_json_header({"by": self.by, "subgroups": subgroups})

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.set_plots import plot_sets

        rows = [set_messages.build_plot_row(result, f"{self.by} = {level}") for level, result in self.items()]
        warning = "Model check failed in a subgroup" if self._list_warnings() else None
        return plot_sets(
            rows, None, Title(estimand_messages.format_plot_title(self.question, self._first_set), warning), ax
        )

    def _describe(self) -> Description:
        entries = [
            *self._list_method_entries(),
            *messages.list_graph_entries(self.question.problem, self.question.names(0)[1]),
            *messages.list_data_entries(self.question.data),
            *messages.list_note_entries(self._list_notes()),
        ]
        return [*self._describe_sets(), Entries(entries)]

    def _describe_report(self) -> tuple[str, Description]:
        sections: Description = [
            Heading("Answer"),
            *self._describe_sets(),
            Plot(self.plot, "Each set is from the rows of its subgroup alone."),
            *messages.describe_data_section(
                self.question.data, self._list_notes(), self.question.estimand.get_measure(True)
            ),
            Heading("Method and assumptions"),
            Entries(self._list_method_entries()),
        ]
        return f"What is the {self._estimand_name}, by {self.by}?", sections

    @property
    def _first_set(self) -> ConfidenceSet:
        return next(iter(self.values()))

    @property
    def _estimand_name(self) -> str:
        return estimand_messages.format_headline_estimand(self.question, self._first_set)

    def _describe_sets(self) -> Description:
        confidence_level = messages.format_confidence_level(self.question.alpha)
        headline = (
            f"{confidence_level} confidence sets for the {self._estimand_name}, "
            f"by {self.by}.\nEach holds on its own, not jointly."
        )
        rows = [
            (str(level), f"{len(result.question.data):,}", *set_messages.list_table_cells(result))
            for level, result in self.items()
        ]
        table = Table(rows, header=(self.by, "rows", "set", "estimate", "route", ""))
        return [*self._list_warnings(), Headline(headline), table]

    def _list_warnings(self) -> list[WarningBlock]:
        return [
            WarningBlock(f"Where {self.by} = {level}: {warning.text}")
            for level, result in self.items()
            for warning in set_messages.list_check_warnings(result)
        ]

    def _list_method_entries(self) -> list[Entry]:
        """An unbounded set assumes nothing, so it is ignored unless all are unbounded."""
        results = [result for result in self.values() if result.finite_endpoints] or list(self.values())
        entries = [
            Entry("Method", results[0].method),
            *(Entry("Assumes", "; ".join(result.assumptions)) for result in results),
            *(Entry("Guarantee", set_messages.format_guarantee(result)) for result in results),
        ]
        return list(dict.fromkeys(entries))

    def _list_notes(self) -> list[str]:
        """The notes on the whole dataset, and then the first few of each subgroup's own."""
        shared_notes = messages.list_problem_notes(self.question.problem)
        subgroup_notes = [
            f"Where {self.by} = {level}: {note}"
            for level, result in self.items()
            for note in result.notes
            if note not in (*shared_notes, format_subgroup_note(self.by, level))
        ]
        overflow = "There are {} more notes on subgroups: see --csv or to_frame()."
        return [*shared_notes, *messages.truncate_list(subgroup_notes, _MAX_PRINTED_NOTES, overflow)]
