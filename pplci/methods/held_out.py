"""Hold out each experiment in turn, and compare its sets with those that the remaining data predict."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pplci.answers.provenance import Prediction
from pplci.dataset.selection import select_regimes
from pplci.errors import BudgetError
from pplci.methods.alternatives import AlternativeStructures
from pplci.methods.auto import Auto
from pplci.methods.experiment import ExperimentMethod, has_experiment
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress

MAX_VARIABLES = 16
"""Without a declared graph, each experiment takes its own search, and more variables would take minutes."""
_MAX_COPIED_ELEMENTS = 2_000_000_000
"""Each held-out experiment takes a copy of the remaining observations, and of their statistics."""
_MIN_REMAINING_OBSERVATIONS = 3
_PREDICTOR = Auto(AlternativeStructures(tests_zeros=False))
"""The held-out experiment is what tests a structural zero, so weak evidence against one must not blunt it."""


def predict_held_out_experiments(problem: Problem, alpha: float = 0.05) -> list[Prediction]:
    data = problem.data
    if not problem.model.linear:
        return []  # Each pair would need its own contrast.
    if problem.variable_count > MAX_VARIABLES and not problem.knowledge.has_one_graph and data.targeted.any():
        raise BudgetError(f"Hiding each experiment in turn is limited to {MAX_VARIABLES} variables in open order.")
    causes = np.flatnonzero(data.targeted.any(axis=0)).tolist()
    element_count = (len(data) + len(data.regimes) * problem.variable_count) * problem.variable_count
    if len(causes) * element_count > _MAX_COPIED_ELEMENTS:
        raise BudgetError(f"Hiding each of {len(causes)} experiments in turn would take too long, and was left out.")
    return [
        prediction
        for cause in track_progress(causes, "Hiding experiments", len(causes))
        for prediction in _predict_experiment(problem, cause, alpha)
    ]


def _predict_experiment(problem: Problem, cause: int, alpha: float) -> Iterator[Prediction]:
    data, remaining_regimes = problem.data, ~problem.data.targeted[:, cause]
    pairs = np.array([(cause, outcome) for outcome in range(problem.variable_count) if outcome != cause])
    # The model is under test, so the experiment does not use its graph, and the prediction assumes no confounding.
    question = Question(problem.without_graph(), pairs, alpha)
    is_testable = has_experiment(question)[0] & question.knowledge.possible_ancestor_matrix[cause, pairs[:, 1]]
    question = question.about(np.flatnonzero(is_testable))
    if not len(question.pairs) or data.counts[remaining_regimes].sum() < _MIN_REMAINING_OBSERVATIONS:
        return
    remaining = select_regimes(data, remaining_regimes)
    training = replace(problem, data=remaining, model=replace(problem.model, confounding=None))
    predicted, observed = _PREDICTOR.solve(replace(question, problem=training)), ExperimentMethod().solve(question)
    for pair in range(len(question.pairs)):
        yield Prediction(*question.names(pair), predicted.value_set(pair), observed.value_set(pair))
