"""The values that each stage of a regression sequence sets, to give the two means of an estimand."""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.graph.mediation import RegressionSequence
from pplci.model.estimand import UNIT_CONTRAST, Contrast, EffectPath
from pplci.problem.question import Question

UNSET = -1
"""In place of an end of the contrast: the stage's cause keeps its observed values."""


class Settings(NamedTuple):
    """A *chain* sets each stage's cause to one end of its contrast, and gives one mean of the outcome."""

    contrasts: dict[int, Contrast | None]
    """By cause. None is an average slope."""
    ends: Ints
    """`(chain, stage)`: 0, 1 or `UNSET`."""
    combination: Floats
    """`(2, chain)`: the estimand's means, as linear combinations of the chains'."""
    is_linear: bool = False
    """Whether the sequence is valid only in a linear model."""


def build_settings(question: Question, sequence: RegressionSequence) -> Settings:
    estimand, causes = question.estimand, [stage.cause for stage in sequence.stages]
    first = estimand.contrast or (UNIT_CONTRAST if question.names(0)[0] in question.data.binary else None)
    values = [first, *(contrast for _, contrast in estimand.other_causes)]
    contrasts = dict(zip(question.cause_indices.tolist(), values, strict=True))
    later_count, is_direct = len(causes) - 1, estimand.path is EffectPath.DIRECT
    if estimand.is_joint or not later_count:
        is_changed = [(contrast := contrasts[cause]) is None or contrast[0] != contrast[1] for cause in causes]
        return Settings(contrasts, np.outer([0, 1], is_changed), np.eye(2))
    is_linear = causes[0] != causes[1]
    if first is not None and not is_linear:
        return Settings(contrasts, np.array([[0, 0], [0, 1]] if is_direct else [[0, 1], [1, 1]]), np.eye(2))
    # The first two chains give the total effect. The others give the controlled direct effect in a linear model, and
    # otherwise the indirect slope at the cause's mean.
    ends = np.array([[end, *[later] * later_count] for later in (UNSET, 0) for end in (0, 1)])
    cross_world = [1, 0, -1, 1] if is_linear else [0, 1, 1, -1]
    combination = np.array([[1, 0, 0, 0], cross_world] if is_direct else [cross_world, [0, 1, 0, 0]], float)
    return Settings(contrasts, ends, combination, is_linear)
