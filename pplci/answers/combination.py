"""Combine several answers into one: by the union of their sets, or by a majority vote."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from pplci.answers.answer import Answer
from pplci.answers.diagnostics import PairDiagnostics
from pplci.answers.intervals import IntervalTable
from pplci.arrays import Floats, Ints, Mask
from pplci.problem.question import Question

_OUTER_MAJORITY = PairDiagnostics(
    notes=("Some splits gave an outer set, so their majority is one too: it holds the exact one.",),
    excess=np.inf,
    is_outer_set=True,
)


class PartialAnswer(NamedTuple):
    """The answer for some replicates and pairs of a question."""

    answer: Answer
    replicates: Ints
    pairs: Ints
    """The indices of the answer's replicates and pairs in the whole question."""
    is_included: Mask | None = None
    """`(replicate, pair)` of the whole question: where its sets enter the union, if not everywhere."""


def unite_answers(question: Question, parts: Sequence[PartialAnswer]) -> Answer:
    """Where `parts` overlap, their sets are united. Each part's notes are attached to its own pairs.

    The threshold is the chi-square critical value with one degree of freedom, to which the parts' profiles are scaled.
    """
    shape = question.data.replicates, len(question.pairs)
    zero, tables = np.zeros(shape, bool), [IntervalTable.create_empty(question.problem.variable_count)]
    log: dict[tuple[int, int], PairDiagnostics] = {}
    for answer, replicates, pairs, is_included in parts:
        is_included = np.ones(shape, bool) if is_included is None else is_included
        indices = np.ix_(replicates, pairs)
        zero[indices] |= answer.zero & is_included[indices]
        key = (replicates[:, None] * shape[1] + pairs).ravel()[answer.merged.key]
        is_kept = is_included.ravel()[key]
        tables.append(IntervalTable._make(field[is_kept] for field in answer.merged._replace(key=key)))
        if shape[0] == 1:
            _merge_diagnostics(log, answer, question.pairs[pairs[is_included[0, pairs]]])
    converged = all(part.answer.converged for part in parts)
    table = IntervalTable.concatenate(tables).merge_overlaps()
    return Answer(table, zero, threshold=chdtri(1, question.alpha), converged=converged, details=log)


def _merge_diagnostics(log: dict[tuple[int, int], PairDiagnostics], answer: Answer, pairs: Ints) -> None:
    """Add the diagnostics and notes of `answer` to `log`, for `pairs`, which is `(pair, 2)`."""
    # Most pairs of a large question have no diagnostics of their own, and share one record.
    shared = PairDiagnostics().with_notes(answer.notes)
    for pair in zip(*pairs.T.tolist(), strict=True):
        diagnostics = answer.details.get(pair)
        if diagnostics is None:
            diagnostics = shared
        elif answer.notes:
            diagnostics = diagnostics.with_notes([*answer.notes, *diagnostics.notes])
        log[pair] = diagnostics.merge(log[pair]) if pair in log else diagnostics


def take_majority(answers: list[Answer]) -> Answer:
    """The values that lie in the sets of more than half of `answers`."""
    min_votes = len(answers) // 2 + 1
    votes = [answer.merged for answer in answers if answer.merged.key.size] or [answers[0].merged]
    key, endpoints = _find_covered_intervals(IntervalTable.concatenate(votes), min_votes)

    # Each interval inherits the adjustment sets of the votes for its lower endpoint.
    adjustment_sets, scores = [], []
    for vote in votes:
        index = vote.locate(key, endpoints[:, 0], endpoints[:, 0])
        adjustment_sets.append(vote.adjustment_sets[index])
        scores.append(np.where(index[:, None] < 0, np.nan, vote.scores[index]))
    table = IntervalTable(key, endpoints, np.concatenate(adjustment_sets, axis=1), np.concatenate(scores, axis=1))

    zero_has_majority = np.sum([answer.contains(0.0) for answer in answers], axis=0) >= min_votes
    return Answer(
        table.merge_overlaps(),
        zero=zero_has_majority & np.any([answer.zero for answer in answers], axis=0),
        notes=list(dict.fromkeys(note for answer in answers for note in answer.notes)),
        threshold=answers[0].threshold,
        converged=all(answer.converged for answer in answers),
        details=_take_majority_diagnostics(answers),
    )


def _take_majority_diagnostics(answers: list[Answer]) -> dict[tuple[int, int], PairDiagnostics]:
    """The numbers in a note on outer bounds apply to one split only. Any other note is kept if most splits have it."""
    by_pair = {}
    for pair in {pair for answer in answers for pair in answer.details}:
        votes = [answer.details[pair] for answer in answers if pair in answer.details]
        note_counts = Counter(note for vote in votes for note in vote.notes)
        common_notes = tuple(note for note, count in note_counts.items() if 2 * count > len(answers))
        is_outer = any(vote.is_outer_set for vote in votes)
        by_pair[pair] = _OUTER_MAJORITY if is_outer else PairDiagnostics(notes=common_notes)
    return by_pair


def _find_covered_intervals(votes: IntervalTable, min_votes: int) -> tuple[Ints, Floats]:
    """The keys and endpoints of the intervals that at least `min_votes` of `votes` cover."""
    key, value = votes.key.repeat(2), votes.endpoints.ravel()
    change = np.tile([1, -1], len(votes.key))
    # Sweep the endpoints in order, with openings before closings, counting the intervals that are open.
    order = np.lexsort((-change, value, key))
    key, value, change = key[order], value[order], change[order]
    open_count = change.cumsum()
    starts = (change > 0) & (open_count == min_votes)
    stops = (change < 0) & (open_count == min_votes - 1)
    return key[starts], np.column_stack((value[starts], value[stops]))
