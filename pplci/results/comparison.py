"""Every method that applies, the posterior and the baselines, side by side."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pplci.answers.provenance import NO_GUARANTEE
from pplci.problem.question import Question
from pplci.report import Axes, Canvas
from pplci.report.blocks import Bullets, Description, Entries, Entry, Heading, Headline, Paragraph, Plot, Table
from pplci.results import estimand_messages, messages, set_messages
from pplci.results.base import ReportableResult
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.effects import ORDER_CAPTION, Effects
from pplci.results.posterior import (
    Posterior,
    build_null_probability_entry,
    describe_posterior_section,
    list_posterior_warnings,
    plot_with_posterior,
)

_POSTERIOR_CAVEAT = (
    " A posterior weighs graphs by a prior, so it can be narrower, and can drop a graph that the data only disfavour."
)


@dataclass(frozen=True, repr=False)
class Comparison(ReportableResult):
    """Several answers to one question. `compare` returns one.

    `plot` draws the sets as a forest plot, with the baselines in grey and the posterior last.

    Attributes
    ----------
    sets
        Each method's `ConfidenceSet`, by the method's name.
    posterior
        The `Posterior`, or None if it was left out.
    skipped
        Why each method that is missing was left out, by its name.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> comparison = pplci.compare(data, "dose", "response", methods=["lrt", "dual"])
    >>> comparison.sets["lrt"].text
    '[0.260, 0.699]'
    >>> comparison.skipped
    {'dual': 'it needs observational rows only, and these include interventions'}
    """

    sets: dict[str, ConfidenceSet]
    posterior: Posterior | None
    skipped: dict[str, str]
    _solve_all_pairs: Callable[[], Effects] | None = field(default=None, compare=False)
    """Given where that is cheap, for the report's drawing of the order."""

    @property
    def lead(self) -> ConfidenceSet:
        """The first set, which a report gives as the answer."""
        return next(iter(self.sets.values()))

    @property
    def question(self) -> Question:
        """The `Question` that the first set answers."""
        return self.lead.question

    @property
    def notes(self) -> list[str]:
        """The notes of all the answers, each once."""
        return list(dict.fromkeys(note for answer in self._answers for note in answer.notes))

    def to_frame(self) -> pd.DataFrame:
        """The answers as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each method and for the posterior, with the baselines last.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> comparison = pplci.compare(data, "dose", "response", methods=["learn-then-fit", "lrt"])
        >>> comparison.to_frame()[["method", "guarantee"]]
                   method     guarantee
        0             lrt    asymptotic
        1       posterior      Bayesian
        2  learn-then-fit  no guarantee
        """
        rows = [answer.to_row() for answer in self._answers]
        rows.sort(key=lambda row: row["guarantee"] == NO_GUARANTEE)
        return pd.DataFrame(rows).replace({"guarantee": {NO_GUARANTEE: "no guarantee"}})

    def to_dict(self) -> dict[str, Any]:
        """The answers as plain JSON.

        Returns
        -------
        dict
            A list of `sets`, the `posterior` or None, and `skipped`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> list(pplci.compare(data, "dose", "response", methods=["lrt"]).to_dict())
        ['format', 'sets', 'posterior', 'skipped']
        """
        fields = {
            "sets": [result.to_dict() for result in self.sets.values()],
            "posterior": self.posterior.to_dict() if self.posterior else None,
            "skipped": self.skipped,
        }
        return self._add_json_header(fields)

    def _draw(self, ax: Canvas) -> Axes:
        rows = [set_messages.build_plot_row(result) for result in self.sets.values()]
        return plot_with_posterior(rows, self.posterior, set_messages.build_plot_title(self.lead), ax)

    @property
    def _answers(self) -> list[ConfidenceSet | Posterior]:
        return [*self.sets.values(), self.posterior] if self.posterior else [*self.sets.values()]

    @property
    def _estimand_name(self) -> str:
        return estimand_messages.format_headline_estimand(self.question, self.lead)

    def _describe(self) -> Description:
        lead, warnings = self.lead, self.posterior._warnings if self.posterior else []
        entries = [
            *(entry for entry in estimand_messages.list_estimate_entries(lead) if entry.label != "Estimate"),
            *set_messages.list_route_entries(lead),
            Entry("Assumes", f"{lead.method}: {'; '.join(lead.assumptions)}"),
            *messages.list_problem_entries(self.question.problem, lead.outcome, lead.model_check),
            *messages.list_note_entries(note for note in self.notes if note not in warnings),
        ]
        if self.posterior:
            entries.insert(0, build_null_probability_entry(self.posterior, " in the posterior"))
        level = messages.format_confidence_level(lead.alpha)
        return [
            *messages.list_check_warnings(lead.model_check, self._format_failure_consequence()),
            *messages.list_variance_warnings(lead.model_check, "a method that rests on a normal linear model"),
            *(list_posterior_warnings(self.posterior) if self.posterior else []),
            Headline(f"{level} sets for the {self._estimand_name}"),
            self._tabulate_answers(),
            Entries(entries),
            Entries(messages.list_skipped_entries(self.skipped)),
        ]

    def _describe_report(self) -> tuple[str, Description]:
        lead = self.lead
        sections: Description = [
            *self._describe_answer_section(),
            *messages.describe_data_section(self.question.data, self.notes, self.question.estimand.get_measure(True)),
            Heading("Method and assumptions"),
            Entries([entry for entry in set_messages.list_method_entries(lead) if entry.label != "Assumes"]),
            Paragraph("It assumes that:"),
            Bullets(lead.assumptions),
            *self._list_plots(),
            *estimand_messages.describe_balance_section(lead.overlap),
            *lead._check.describe_section(),
            *(describe_posterior_section(self.posterior) if self.posterior else []),
        ]
        return f"What is the {self._estimand_name}?", sections

    def _describe_answer_section(self) -> Description:
        has_posterior = self.posterior is not None
        return [
            Heading("Answer"),
            *set_messages.describe_answer(self.lead),
            Entries(estimand_messages.list_estimate_entries(self.lead)),
            Plot(
                self.plot,
                "Segments are intervals, a dot is exactly no effect, and an arrowhead is an unbounded end."
                + " The shaded curve is the posterior density, given that there is an effect." * has_posterior,
            ),
            *(list_posterior_warnings(self.posterior) if self.posterior else []),
            self._tabulate_answers(),
            Entries(messages.list_skipped_entries(self.skipped)),
            Paragraph(
                "If its assumptions hold, a confidence set keeps its level whichever permitted graph is true."
                + _POSTERIOR_CAVEAT * has_posterior
            ),
        ]

    def _format_failure_consequence(self) -> str:
        valid_methods = [result.method for result in self.sets.values() if not result.provenance.requires_model]
        if not valid_methods:
            return messages.GUARANTEE_IS_VOID
        return f"So rely on {' or '.join(valid_methods)}. The others rest on that model."

    def _tabulate_answers(self) -> Table:
        rows = []
        for row in self.to_frame().itertuples():
            label, assumptions = row.method, "the prior too"
            estimate = estimand_messages.format_estimate(row.estimate, row.standard_error, row.null_value)
            if result := self.sets.get(row.method):
                label, assumptions = set_messages.format_method_label(result), result.provenance.assumption_summary
                estimate = estimand_messages.format_estimate_cell(result)
            rows.append((label, row.set, estimate, f"{row.width:.3g}", row.guarantee, assumptions))
        return Table(rows, header=("method", "set", "estimate", "width", "guarantee", "rests on"))

    def _list_plots(self) -> list[Plot]:
        """The first set's profile and sensitivity analysis, and the graph or order, where they apply and are cheap."""
        from pplci.report.graph_plots import plot_graph
        from pplci.results.drawings import build_graph_drawing

        lead, plots = self.lead, []
        if lead.intervals:
            caption = "The intervals are where the test statistic is below its threshold."
            plots.append(Plot(lambda figure: lead.plot_profile(ax=figure), caption))
        if lead.robustness_value is not None and lead._has_fast_search:
            caption = "The set, as the bound on a hidden common cause grows."
            plots.append(Plot(lambda figure: lead.plot_sensitivity(ax=figure), caption))
        if self.question.model.graph is not None:
            drawing = build_graph_drawing(self.question.problem.declared)
            plots.append(Plot(lambda figure: plot_graph(drawing, canvas=figure), "The declared graph."))
        elif self._solve_all_pairs:
            plots.append(Plot(self._solve_all_pairs().plot_graph, ORDER_CAPTION))
        return plots
