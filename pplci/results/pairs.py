"""The confidence sets of many pairs, held as arrays, and the selection of discoveries among them.

A `ConfidenceSet` is built only when a pair is looked up. Discoveries are selected by the Benjamini-Hochberg procedure,
and their sets control the false coverage rate (Benjamini and Yekutieli, 2005).
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pplci.answers.answer import Answer, Piece
from pplci.answers.diagnostics import PairDiagnostics
from pplci.answers.provenance import MethodCallbacks
from pplci.arrays import Floats, Ints, Mask
from pplci.errors import PplciError
from pplci.methods.method import Method
from pplci.problem.question import Question
from pplci.progress import show_progress, track_progress
from pplci.report.blocks import Description, Headline, Paragraph, Table
from pplci.results import estimand_messages, messages, strategy_messages
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.diagnosis import DeferredCheck
from pplci.value_set import ValueSet

DEFAULT_FDR = 0.05

type Pair = tuple[str, str]
"""The names of a cause and an outcome."""


class PairSets(Mapping[Pair, ConfidenceSet]):
    """What `Effects` needs from a source of sets: a method's answer, or a screen."""

    method: Method
    notes: tuple[str, ...]
    """These are added to every set."""

    @property
    @abstractmethod
    def question(self) -> Question: ...

    def with_notes(self, *notes: str) -> Self:
        extended = copy(self)
        extended.notes += notes
        return extended

    @abstractmethod
    def iterate_tables(self, pvalue: bool) -> Iterator[pd.DataFrame]:
        """A row for each pair, in one or more chunks."""

    @abstractmethod
    def count_rejections(self, alpha: float) -> int:
        """The number of pairs whose set at 1 - `alpha` excludes the null value."""


class SolvedPairs(PairSets):
    """A method's `answer` to a `question`. `method` is only stored: `callbacks` does any further computation."""

    def __init__(
        self, question: Question, method: Method, answer: Answer, callbacks: MethodCallbacks, check: DeferredCheck
    ) -> None:
        self._question = question.only(slice(None))
        self.method, self.check = method, check
        self.notes = (*messages.list_problem_notes(question.problem), *answer.notes)
        self._answer, self._callbacks = answer, callbacks
        causes, outcomes = np.array(question.data.variables, object)[question.pairs.T].tolist()
        self._indices = {pair: index for index, pair in enumerate(zip(causes, outcomes, strict=True))}
        self._last_recomputed: SolvedPairs | None = None

    def __getitem__(self, pair: tuple[object, object]) -> ConfidenceSet:
        data, answer = self.question.data, self._answer
        # The dataset resolves a name that differs in case, and suggests one for a misspelling.
        variable_indices = data.pair(*pair)
        cause, outcome = (data.variables[index] for index in variable_indices)
        pair_index = self._indices[cause, outcome]
        replicate = 0  # Only a study has others.
        question, pieces = self.question.only(pair_index), answer.pieces(replicate, pair_index, data.variables)
        diagnostics = answer.details.get(variable_indices, PairDiagnostics())
        values = ValueSet([(piece.low, piece.high) for piece in pieces], bool(answer.zero[replicate, pair_index]))
        values = question.estimand.report_set(values)
        pieces = tuple(
            Piece(*interval, piece.adjustment_sets, piece.more)
            for interval, piece in zip(values.intervals, pieces, strict=True)
        )
        caveats = strategy_messages.list_contradictions(diagnostics.strategy)
        caveats += estimand_messages.list_estimand_notes(diagnostics)
        return ConfidenceSet(
            intervals=values.intervals,
            structural_zero=values.structural_zero,
            null_value=values.null_value,
            cause=cause,
            outcome=outcome,
            method=self.method.name,
            alpha=question.alpha,
            pieces=pieces,
            notes=(*self.notes, *caveats, *diagnostics.notes),
            converged=answer.converged,
            threshold=answer.threshold,
            question=question,
            solver=self.method,
            provenance=self._callbacks.describe(question, diagnostics, answer.guarantee, bool(pieces)),
            _callbacks=self._callbacks,
            _check=self.check,
        )

    def __contains__(self, pair: object) -> bool:
        return pair in self._indices

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def question(self) -> Question:
        return self._question

    def deduplicate(self, is_distinct: Mask | bool = False) -> tuple[list[Pair], Ints]:
        """Group the pairs whose set is only {0} by outcome and route, as most of very many pairs are like that.

        Returns the first pair of each group, and `(pair,)` indices into those. A pair that has an interval or
        diagnostics of its own, or is marked in `is_distinct`, forms its own group.
        """
        is_zero_only = self._answer.zero[0] & ~np.asarray(is_distinct)
        is_zero_only[self._answer.merged.key] = False
        representatives, no_diagnostics = np.arange(len(self)), PairDiagnostics()
        is_binary = np.isin(self.question.data.variables, self.question.data.binary).tolist()
        first_by_group: dict[tuple[object, ...], int] = {}
        candidates = zip(np.flatnonzero(is_zero_only).tolist(), self.question.pairs[is_zero_only].tolist(), strict=True)
        for index, (cause, outcome) in candidates:
            diagnostics = self._answer.details.get((cause, outcome), no_diagnostics)
            has_fit = diagnostics.experiment or diagnostics.robustness or diagnostics.downstream_observation_count
            if not has_fit and not diagnostics.notes:
                strategy_kind = diagnostics.strategy and diagnostics.strategy.kind
                group = outcome, is_binary[cause], diagnostics.route, diagnostics.guarantee, strategy_kind
                representatives[index] = first_by_group.setdefault(group, index)
        pairs, (unique, inverse) = list(self), np.unique(representatives, return_inverse=True)
        return [pairs[index] for index in unique], inverse

    def iterate_tables(self, pvalue: bool) -> Iterator[pd.DataFrame]:
        data, (causes, outcomes) = self.question.data, self.question.pairs.T
        # A row also depends on its cause through any mediators, the cause's labels, and the solves for a p-value.
        has_labels = np.isin(data.variables, list(data.labels))[causes]
        may_have_path = self.question.knowledge.possible_ancestor_matrix[causes, outcomes]
        pairs, inverse = self.deduplicate(may_have_path | has_labels | pvalue)
        rows = [self[pair].to_row(pvalue) for pair in track_progress(pairs, "Making the table", len(pairs))]
        table = pd.DataFrame(rows).iloc[inverse].reset_index(drop=True)
        yield table.assign(cause=[cause for cause, _ in self], intervals=table["intervals"].map(list))

    def count_rejections(self, alpha: float) -> int:
        return int(self._recompute_pairs(alpha)._excludes_zero.sum())

    def tabulate_rejections(self, alpha: float) -> pd.DataFrame:
        """A row for each pair that `count_rejections` counts."""
        sets = self._recompute_pairs(alpha)
        pairs = list(compress(sets, sets._excludes_zero))
        rows = [sets[pair].to_row(pvalue=True) for pair in track_progress(pairs, "Finding p-values", len(pairs))]
        return pd.DataFrame(rows, columns=list(next(iter(sets.values())).to_row()))

    @property
    def _excludes_zero(self) -> Mask:
        """`(pair,)`."""
        return ~self._answer.contains(0.0)[0]

    def _recompute_pairs(self, alpha: float) -> SolvedPairs:
        """The same pairs at another level. The last is cached, as its rejections are counted and then tabulated."""
        if self._last_recomputed is None or self._last_recomputed.question.alpha != alpha:
            question = replace(self.question.only(slice(None)), alpha=alpha)
            with show_progress("Solving"):
                answer = self._callbacks.run(question)
            self._last_recomputed = SolvedPairs(question, self.method, answer, self._callbacks, self.check)
        return self._last_recomputed


class Selection(NamedTuple):
    """How many pairs were selected, at which false discovery rate."""

    fdr: float
    pair_count: int
    discovery_count: int
    unconfirmed_count: int = 0
    """Further pairs that were selected, and then left out for resting on one of several guides."""

    @property
    def alpha(self) -> float:
        """That of each selected set."""
        return self.fdr * (self.discovery_count + self.unconfirmed_count) / self.pair_count

    def format_fdr(self) -> str:
        return f"{100 * self.fdr:.10g}%"

    def format_adjustment(self) -> str:
        decimals = max(-math.floor(math.log10(self.alpha)) - 1, 0)
        return (
            f"The sets are widened for having been selected, to {100 * (1 - self.alpha):.{decimals}f}%, "
            f"so that on average at most {self.format_fdr()} of them miss."
        )

    def describe(self, table: Table) -> Description:
        counts = f"{self.discovery_count:,} of {self.pair_count:,}"
        headline = Headline(f"{counts} pairs have an effect, at a false discovery rate of {self.format_fdr()}.")
        blocks: Description = [table, Paragraph(self.format_adjustment())] if self.discovery_count else []
        return [headline, *self.describe_caveats(), *blocks]

    def describe_caveats(self) -> Description:
        text = (
            f"Left out: {self.unconfirmed_count:,} more that {'rests' if self.unconfirmed_count == 1 else 'rest'} on "
            "one of several guides, and that the others do not confirm. To list those too, use "
            "discoveries(guide_filter=False) or --no-guide-filter."
        )
        return [Paragraph(text)] if self.unconfirmed_count else []


def insert_qvalues(table: pd.DataFrame, qvalues: Floats) -> pd.DataFrame:
    """Add the column `qvalue` after `pvalue`, in place."""
    table.insert(list(table.columns).index("pvalue") + 1, "qvalue", qvalues)
    return table


def validate_fdr(fdr: object) -> None:
    if not isinstance(fdr, Real) or not 0 < float(fdr) < 1:
        raise PplciError(f"fdr must lie strictly between 0 and 1 (0.05 allows 5% false discoveries), not {fdr!r}.")
