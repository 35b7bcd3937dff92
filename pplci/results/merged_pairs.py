"""The sets of pairs that were solved on different rows, because they need different incomplete columns."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Self

import numpy as np
import pandas as pd

from pplci.arrays import Ints
from pplci.problem.question import Question
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.diagnosis import DeferredCheck
from pplci.results.pairs import Pair, PairSets, SolvedPairs

_ROWS_NOTE = (
    "Each pair uses all the rows that have the columns that its estimate needs. The rows and the model check shown for "
    "all pairs are those of the complete cases."
)


class MergedPairs(PairSets):
    """The pairs of `question`, which is posed on the complete cases, with each one's set from one of the `parts`."""

    def __init__(self, question: Question, check: DeferredCheck, parts: Sequence[SolvedPairs]) -> None:
        self._question, self.check, self.method = question.only(slice(None)), check, parts[0].method
        self.notes = (*(note for note in parts[0].notes if all(note in part.notes for part in parts)), _ROWS_NOTE)
        self._parts = _prepend_notes(parts, self.notes)
        part_indices = {pair: index for index, part in enumerate(parts) for pair in part}
        self._part_indices = {pair: part_indices[pair] for pair in map(question.names, range(len(question.pairs)))}

    def with_notes(self, *notes: str) -> Self:
        extended = super().with_notes(*notes)
        extended._parts = _prepend_notes(self._parts, extended.notes)
        return extended

    def __getitem__(self, pair: tuple[object, object]) -> ConfidenceSet:
        data = self.question.data
        cause, outcome = (data.variables[index] for index in data.pair(*pair))
        return self._parts[self._part_indices[cause, outcome]][cause, outcome]

    def __contains__(self, pair: object) -> bool:
        return pair in self._part_indices

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._part_indices)

    def __len__(self) -> int:
        return len(self._part_indices)

    @property
    def question(self) -> Question:
        return self._question

    def deduplicate(self) -> tuple[list[Pair], Ints]:
        """As `SolvedPairs.deduplicate`, with each pair as its own group."""
        return list(self), np.arange(len(self))

    def iterate_tables(self, pvalue: bool) -> Iterator[pd.DataFrame]:
        table = pd.concat([table for part in self._parts for table in part.iterate_tables(pvalue)], ignore_index=True)
        row_indices = {pair: index for index, pair in enumerate(pair for part in self._parts for pair in part)}
        yield table.iloc[[row_indices[pair] for pair in self]].reset_index(drop=True)

    def count_rejections(self, alpha: float) -> int:
        return sum(part.count_rejections(alpha) for part in self._parts)

    def tabulate_rejections(self, alpha: float) -> pd.DataFrame:
        tables = [part.tabulate_rejections(alpha) for part in self._parts]
        return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def _prepend_notes(parts: Sequence[SolvedPairs], shared_notes: tuple[str, ...]) -> list[SolvedPairs]:
    """Copies of the `parts` whose notes start with the shared ones, as `Effects` expects."""
    copies = [copy(part) for part in parts]
    for part in copies:
        part.notes = tuple(dict.fromkeys((*shared_notes, *part.notes)))
    return copies
