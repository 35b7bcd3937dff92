"""Make sets agree with the range of the outcome, which symmetric intervals ignore."""

from dataclasses import replace

import numpy as np

from pplci.answers.answer import Answer
from pplci.arrays import Floats
from pplci.problem.question import Question

_BOUNDARY_TOLERANCE = 1e-9
"""Relative to the larger mean."""


def apply_outcome_range(question: Question, answer: Answer) -> Answer:
    """`answer` must be for `question.estimand`."""
    table = answer.merged
    if question.data.replicates > 1 or not table.key.size:
        return answer
    adjust = _open_at_empty_arms if question.estimand.null_value else _clip_risk_differences
    endpoints = adjust(question, answer)
    if np.array_equal(endpoints, table.endpoints):
        return answer
    return replace(answer, merged=table._replace(endpoints=endpoints).merge_overlaps())


def _clip_risk_differences(question: Question, answer: Answer) -> Floats:
    """A difference between two risks lies in [-1, 1]. An unbounded set stays so, to show that nothing is ruled out."""
    data, endpoints = question.data, answer.merged.endpoints
    is_outside = np.isfinite(endpoints).all(axis=1) & (np.abs(endpoints) > 1).any(axis=1)
    if not is_outside.any():
        return endpoints
    is_binary = np.isin(data.variables, data.binary)[question.pairs[answer.merged.key]]
    is_clipped = is_outside & is_binary[:, 1] & (is_binary[:, 0] | (question.contrast is not None))
    return np.where(is_clipped[:, None], endpoints.clip(-1, 1), endpoints)


def _open_at_empty_arms(question: Question, answer: Answer) -> Floats:
    """If an arm's mean is at the end of the range, as without events, the data bound a ratio on one side only."""
    (low, high), endpoints = question.estimand.outcome_range, answer.merged.endpoints.copy()
    for key in np.unique(answer.merged.key).tolist():
        diagnostics = answer.details.get(tuple(question.pairs[key].tolist()))
        for means in filter(None, (each.means for each in diagnostics.estimates)) if diagnostics else ():
            tolerance = _BOUNDARY_TOLERANCE * max(map(abs, means))
            is_lowest, is_highest = np.array(means) <= low + tolerance, np.array(means) >= high - tolerance
            is_open = is_lowest[::-1] | is_highest
            endpoints[np.ix_(answer.merged.key == key, is_open)] = np.array([-np.inf, np.inf])[is_open]
    return endpoints
