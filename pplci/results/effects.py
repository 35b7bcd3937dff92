"""The confidence sets of many pairs: lookup, tables, discoveries, plots and the printed form."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from pplci.answers.provenance import ASYMPTOTIC, NO_GUARANTEE
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import NotApplicableError
from pplci.files import FilePath
from pplci.names import clean_name
from pplci.numerics.multiple_testing import compute_qvalues
from pplci.problem.question import Question
from pplci.progress import show_progress, track_progress
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Entry, Heading, Headline, Plot, Table, Title, WarningBlock
from pplci.report.spreadsheet import write_table
from pplci.results import estimand_messages, messages, set_messages
from pplci.results.base import ReportableResult
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.merged_pairs import MergedPairs
from pplci.results.pairs import Pair, PairSets, Selection, SolvedPairs, insert_qvalues, validate_fdr

ORDER_CAPTION = "The order of the variables, as far as the sets settle it. Arrows that others imply are left out."
# With more, the drawing of the order is unreadable, and a report omits it.
_MAX_VARIABLES_DRAWN = 30
_MAX_PRINTED_PAIRS = 5_000
_MAX_PRINTED_PAIR_NOTES = 4


class Effects(ReportableResult, Mapping[Pair, ConfidenceSet]):
    """A mapping from `(cause, outcome)` to its `ConfidenceSet`.

    `effects` returns one. Each set holds its level on its own, unless they are `simultaneous`.

    `plot` draws a matrix, in which each cell is the effect of its row on its column.

    Attributes
    ----------
    notes
        How the data were preprocessed, and any caveats.
    solver
        The method itself.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> results = pplci.effects(data, method="lrt")
    >>> results["dose", "marker"].text
    '[0.477, 0.723]'
    >>> [pair for pair, result in results.items() if 0 not in result]
    [('dose', 'marker'), ('dose', 'response')]
    """

    def __init__(
        self, _pairs: SolvedPairs | MergedPairs, _notes: tuple[str, ...] = (), _familywise_alpha: float | None = None
    ) -> None:
        """`_familywise_alpha` is given if the sets are simultaneous. Each then has a Bonferroni-corrected alpha."""
        self.solver = _pairs.method
        self.notes = (*_pairs.notes, *_notes)
        self._alpha, self._familywise_alpha = _pairs.question.alpha, _familywise_alpha
        self._solved = _pairs.with_notes(*_notes, *self._list_simultaneous_notes())
        self._sources: tuple[PairSets, ...] = (self._solved,)

    def __getitem__(self, pair: tuple[object, object]) -> ConfidenceSet:
        cause, outcome = map(clean_name, pair)
        # For a pair that no source has, the first raises the error.
        source = next((source for source in self._sources if (cause, outcome) in source), self._sources[0])
        return source[cause, outcome]

    def __contains__(self, pair: object) -> bool:
        return any(pair in source for source in self._sources)

    def __iter__(self) -> Iterator[Pair]:
        for source in self._sources:
            yield from source

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    @property
    def question(self) -> Question:
        """The `Question` that was answered. No single one covers a screen, so there it is the first pair's."""
        return self._sources[0].question

    @property
    def guarantee(self) -> str:
        """The weakest of the sets' guarantees."""
        guarantees = {result.guarantee for result in self._distinct_sets}
        return next((name for name in (NO_GUARANTEE, ASYMPTOTIC) if name in guarantees), min(guarantees))

    @property
    def model_check(self) -> ModelCheck:
        """The `model_check` that all the sets share. It is computed on first use."""
        return self._solved.check.result

    def discoveries(self, fdr: float = 0.05) -> pd.DataFrame:
        """The pairs that have an effect, with sets that are adjusted for the selection.

        Parameters
        ----------
        fdr
            The false discovery rate. It also bounds the false coverage rate of the selected sets.

        Returns
        -------
        pandas.DataFrame
            The columns of `to_frame`, sorted by `pvalue`. `alpha` is the sets' own: `fdr` times the fraction of the
            pairs that were selected. `qvalue` is the least `fdr` that selects the pair.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effects(data).discoveries(fdr=0.05)[["cause", "outcome"]]
          cause   outcome
        0  dose    marker
        1  dose  response
        """
        with show_progress("Selecting"):
            table = self._tabulate_rejections(self._find_selection_alpha(fdr))
        return insert_qvalues(table, compute_qvalues(table["pvalue"].to_numpy(float), len(self)))

    def _find_selection_alpha(self, fdr: float) -> float:
        """The greatest level `fdr * k / len(self)` at which at least k sets exclude 0. Those are the discoveries."""
        validate_fdr(fdr)
        rank = pair_count = len(self)
        while 0 < (rejection_count := self._count_rejections(fdr * rank / pair_count)) < rank:
            rank = rejection_count
        return fdr * rank / pair_count

    def _count_rejections(self, alpha: float) -> int:
        return sum(source.count_rejections(alpha) for source in self._sources)

    def _tabulate_rejections(self, alpha: float) -> pd.DataFrame:
        """The pairs whose set at 1 - `alpha` excludes 0, sorted by p-value."""
        return self._solved.tabulate_rejections(alpha).sort_values("pvalue", kind="stable", ignore_index=True)

    def write(self, path: FilePath, pvalue: bool = False) -> None:
        """Write the table of `to_frame`, without holding all of a screen's at once.

        Parameters
        ----------
        path
            The file to write or replace. Its name ends in .csv, .tsv, .parquet or .xlsx.
        pvalue
            As for `to_frame`.

        Raises
        ------
        PplciError
            If the file cannot be written, or the data were read from it.

        Examples
        --------
        >>> pplci.effects(pplci.read("examples/trial.csv", intervention="do")).write("effects.parquet")
        """
        write_table(path, iterate_tables(self, pvalue), self._data.sources)

    def to_frame(self, pvalue: bool = False) -> pd.DataFrame:
        """The sets as a table.

        Parameters
        ----------
        pvalue
            Whether to compute each `pvalue` even if that needs further solves. Otherwise only experiments' are given.

        Returns
        -------
        pandas.DataFrame
            A row for each pair, with the columns of `ConfidenceSet.to_frame`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> frame = pplci.effects(data, method="lrt").to_frame()
        >>> frame.loc[frame["excludes_zero"], ["cause", "outcome", "set"]]
          cause   outcome             set
        4  dose    marker  [0.477, 0.723]
        5  dose  response  [0.260, 0.699]
        """
        return pd.concat(iterate_tables(self, pvalue), ignore_index=True)

    def to_dict(self, pvalue: bool = False) -> dict[str, Any]:
        """The sets as plain JSON.

        Parameters
        ----------
        pvalue
            As for `to_frame`.

        Returns
        -------
        dict
            Its `effects` lists each pair's `ConfidenceSet.to_dict`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> len(pplci.effects(data).to_dict()["effects"])
        12
        """
        results = track_progress(self.values(), "Listing the sets", len(self))
        return self._add_json_header({"effects": [result.to_dict(pvalue) for result in results]})

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.set_plots import plot_set_matrix

        heading = f"{self._confidence_level} sets for every total effect{self._estimand_suffix}"
        if self._familywise_alpha:
            heading = f"Simultaneous {self._confidence_level} sets for total effects{self._estimand_suffix}"
        pairs, inverse = self._solved.deduplicate()
        sets = [self[pair] for pair in pairs]
        cells = {pair: sets[index] for pair, index in zip(self, inverse, strict=True)}
        return plot_set_matrix(self._data.variables, cells, set_messages.build_plot_title(sets[0], heading), ax)

    def plot_graph(self, ax: Canvas = None) -> Axes:
        """Draw the variables, with what is settled and what is open about their order.

        Arrows that follow by transitivity are omitted.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> ax = pplci.effects(data).plot_graph()
        """
        from pplci.report.graph_plots import plot_graph
        from pplci.results.drawings import build_order_drawing

        variable_count = len(self._data.variables)
        if len(self) != variable_count * (variable_count - 1):
            raise NotApplicableError("The order needs the sets of all pairs. Leave out causes and outcomes.")
        return plot_graph(build_order_drawing(self, self._data), Title("What is settled about the order"), ax)

    def _describe(self) -> Description:
        return [*self._list_warnings(), *self._describe_sets(), self._describe_context()]

    def _describe_discoveries(self, fdr: float, discoveries: pd.DataFrame) -> Description:
        selection = Selection(fdr, len(self), len(discoveries))
        rows = [(row.cause, row.outcome, row.set, row.route, f"{row.pvalue:.2g}") for row in discoveries.itertuples()]
        table = Table(rows, ("cause", "outcome", "set", "route", "p-value"))
        return [*self._list_warnings(), *selection.describe(table), self._describe_context()]

    def _describe_report(self) -> tuple[str, Description]:
        sections: Description = [
            Heading("Answer"),
            *self._list_warnings(),
            Plot(self.plot, "Each cell is the effect of its row on its column."),
            *self._describe_sets(),
            *messages.describe_data_section(
                self._data, self._list_all_notes(), self.question.estimand.get_measure(True)
            ),
            Heading("Method and assumptions"),
            Entries(self._list_method_entries()),
        ]
        if len(self._data.variables) <= _MAX_VARIABLES_DRAWN:
            sections.append(Plot(self.plot_graph, ORDER_CAPTION))
        return "Which variables affect which?", sections + self._solved.check.describe_section()

    @cached_property
    def _distinct_sets(self) -> list[ConfidenceSet]:
        """All the sets or, if they are very many, those that remain after deduplication."""
        pairs = self if len(self) <= _MAX_PRINTED_PAIRS else self._solved.deduplicate()[0]
        return [self._solved[pair] for pair in pairs]

    @property
    def _data(self) -> Dataset:
        return self.question.data

    @property
    def _confidence_level(self) -> str:
        return messages.format_confidence_level(self._familywise_alpha or self._alpha)

    def _format_headline(self) -> str:
        sets = f"{self._confidence_level} confidence sets for total effects{self._estimand_suffix}"
        if self._familywise_alpha:
            return f"Simultaneous {sets}. All hold at once."
        return f"{sets}. Each holds on its own, not jointly."

    @property
    def _estimand_suffix(self) -> str:
        return estimand_messages.format_estimand_suffix(self.question.estimand)

    def _list_simultaneous_notes(self) -> list[str]:
        if self._familywise_alpha is None:
            return []
        # The family may include pairs that this object does not hold.
        family_size = round(self._familywise_alpha / self._alpha)
        return [f"This is one of {family_size:,} sets that hold all at once, at {self._confidence_level}."]

    def _list_warnings(self) -> list[WarningBlock]:
        if self._distinct_sets[0].provenance.requires_model:
            consequence = messages.GUARANTEE_IS_VOID
        elif self.model_check.only_families or not self.question.model.linear:
            consequence = "Each set that rests on what failed was widened, and has a note. The others stand."
        elif any(result.route == "graph" for result in self._distinct_sets):
            consequence = "Each set also holds the effect in any graph that the failure suggests, with a note."
        else:
            consequence = "So these answers do not rest on the linear model."
        warnings = messages.list_check_warnings(self.model_check, consequence)
        if self._distinct_sets[0].provenance.requires_model:
            warnings += messages.list_variance_warnings(self.model_check, "this method")
        return warnings

    def _describe_sets(self) -> Description:
        lines, sets = [self._format_headline()], self._distinct_sets
        null_set = f"{{{self.question.estimand.null_value:g}}}"
        if len(sets) < len(self):
            sets = [result for result in sets if result.intervals] or sets
            lines.append(f"The {len(self) - len(sets):,} pairs whose set is {null_set} alone are not listed.")
        lines.append(f"{null_set} means that in some plausible graph no path leads from the cause to the outcome.")
        rows = [[result.cause, result.outcome, *set_messages.list_table_cells(result)] for result in sets]
        header = ["cause", "outcome", "set", "estimate", "route", ""]
        if sets[0].route == sets[0].method:
            route_column = header.index("route")
            for row in (header, *rows):
                del row[route_column]
        return [Headline("\n".join(lines)), Table(rows, header)]

    def _describe_context(self) -> Entries:
        entries = [
            *self._list_method_entries(),
            *messages.list_problem_entries(self.question.problem, None, self.model_check),
            *messages.list_label_entries(self._data, self.question.estimand.get_measure(True)),
            *messages.list_note_entries(self._list_all_notes()),
        ]
        return Entries(entries)

    def _list_method_entries(self) -> list[Entry]:
        """The assumptions of each route that was taken, from one of its pairs that has an interval."""
        examples: dict[str, ConfidenceSet] = {}
        for result in self._distinct_sets:
            route = set_messages.format_route_label(result)
            if route not in examples or (result.intervals and not examples[route].intervals):
                examples[route] = result
        entries = [Entry("Method", self.solver.name)]
        for route, result in examples.items():
            clauses = "; ".join(result.provenance.list_assumptions(("the cause", "the outcome")))
            entries.append(Entry("Assumes", clauses if route == result.method else f"on the route {route}: {clauses}"))
        guarantee = self.guarantee
        weakest = next(result for result in self._distinct_sets if result.guarantee == guarantee)
        return [*entries, Entry("Guarantee", set_messages.format_guarantee(weakest))]

    def _list_all_notes(self) -> list[str]:
        """The shared notes, and then the first few of those that only some pairs have."""
        pairs_by_note: dict[str, list[str]] = {}
        for result in self._distinct_sets:
            for note in result.notes[len(self._solved.notes) :]:
                pairs_by_note.setdefault(note, []).append(f"{result.cause} on {result.outcome}")
        pair_notes = [
            f"{pairs[0]}: {note}" if len(pairs) == 1 else f"For {len(pairs)} pairs: {note}"
            for note, pairs in pairs_by_note.items()
        ]
        overflow = "There are {} more notes on single pairs: see --csv or to_frame()."
        return [*self.notes, *messages.truncate_list(pair_notes, _MAX_PRINTED_PAIR_NOTES, overflow)]


def iterate_tables(effects: Effects, pvalue: bool) -> Iterator[pd.DataFrame]:
    """The rows of `to_frame`, in chunks."""
    first, *others = effects._sources
    for chunk in first.iterate_tables(pvalue):
        yield chunk
    for source in others:
        yield from (align_columns(table, chunk) for table in source.iterate_tables(pvalue))


def align_columns(table: pd.DataFrame, screen_table: pd.DataFrame) -> pd.DataFrame:
    """Only a screen has several sources. The rows of its other pairs take its columns."""
    return table.assign(measure="effect", treated_rows=0).reindex(columns=screen_table.columns)


def describe_discoveries(effects: Effects, fdr: float, discoveries: pd.DataFrame) -> Description:
    """The printed form of `effects.discoveries(fdr)`."""
    return effects._describe_discoveries(fdr, discoveries)
