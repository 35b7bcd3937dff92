"""Candidates are batches of structures that a test does not reject, with the effects that each leaves plausible."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pplci.answers.diagnostics import DiagnosticsLog
from pplci.answers.intervals import AdjustmentSets, SetBuilder
from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.errors import UnsolvedError
from pplci.likelihood.gaussian.likelihood import DevianceScale
from pplci.problem.question import Question

_MAX_PROFILE_ELEMENTS = 1_000_000
"""Adjustment sets times effects in one step of a profile, which bounds its memory."""


class Candidates(Protocol):
    def add_to(self, builder: SetBuilder) -> None:
        """Add the effects that these structures leave plausible."""

    def evaluate_deviance(self, values: Floats) -> Floats:
        """The least deviance of any of these structures at each effect. Called only for one pair and one replicate."""


class Inversion(NamedTuple):
    """A test, in the form that gives both its confidence sets and its profile."""

    critical_value: float
    iterate_candidates: Callable[[float], Iterator[Candidates]]
    """The structures that are not rejected at any given critical value."""
    compute_statistic: Callable[[Floats], Floats] = np.positive
    """From a deviance to the test statistic."""
    notes: tuple[str, ...] = ()
    guarantee: str | None = None
    """Set where it differs from the method's own."""
    depends_on_critical_value: bool = True
    """False if `iterate_candidates` ignores the critical value."""
    diagnostics: DiagnosticsLog | None = None
    """The log in which the estimator records, if any. It is complete once `iterate_candidates` has been exhausted."""


class StructuralZeros(NamedTuple):
    """Structures in which no directed path leads from the cause to the outcome."""

    cause: int
    outcomes: Ints
    replicate: Ints
    """`(structure,)`."""
    is_zero: Mask
    """`(structure, outcome)`."""

    @classmethod
    def from_pair(cls, replicate: int, cause: int, outcome: int) -> StructuralZeros:
        return cls(cause, np.array([outcome]), np.array([replicate]), np.array([[True]]))

    def add_to(self, builder: SetBuilder) -> None:
        builder.add_zeros(self.cause, self.outcomes, self.replicate, self.is_zero)

    def evaluate_deviance(self, values: Floats) -> Floats:
        return np.full(len(values), np.inf)


class Unconstrained(NamedTuple):
    """Replicates whose data rule out no effect that the background knowledge allows."""

    question: Question
    replicates: Ints
    reason: str | UnsolvedError
    is_pair_note: bool = False
    """Whether `reason` is noted on the question's unbounded pairs only, and not on the whole answer."""

    def add_to(self, builder: SetBuilder) -> None:
        knowledge, note = self.question.knowledge, f"{self.reason} So no effect is ruled out."
        if not self.is_pair_note:
            builder.add_note(note, failure=isinstance(self.reason, UnsolvedError))
        count = len(self.replicates)
        empty_sets = np.zeros((count, knowledge.variable_count), bool)
        no_sets = AdjustmentSets(self.replicates, empty_sets, np.full(count, np.nan))
        for cause, outcomes in self.question.by_cause:
            may_have_path = self.question.find_possible_effects(cause, outcomes)
            is_ordered = knowledge.precedes[cause, outcomes] | self.question.estimand.is_compound
            may_be_zero = ~(may_have_path & is_ordered)
            builder.add_zeros(cause, outcomes, self.replicates, np.tile(may_be_zero, (count, 1)))
            high = np.tile(np.where(may_have_path, np.inf, -np.inf), (count, 1))
            builder.add_intervals(cause, outcomes, no_sets, -high, high)
            for outcome in outcomes[may_have_path & self.is_pair_note].tolist():
                builder.diagnostics.record_note(cause, outcome, note)

    def evaluate_deviance(self, values: Floats) -> Floats:
        return np.full(len(values), -np.inf if self.question.may_have_effect[0] else np.inf)


@dataclass
class SymmetricIntervals(ABC):
    """One interval centered on a slope for each adjustment set and outcome."""

    cause: int
    outcomes: Ints
    sets: AdjustmentSets
    has_interval: Mask
    """`(set, outcome)`: where there is an interval."""
    slope: Floats
    """`(set, outcome)`."""
    slack: Floats | None = field(default=None, kw_only=True)
    """`(set, outcome)`, where one entry bounds many sets: how much further their intervals extend on each side."""

    @abstractmethod
    def compute_half_width(self) -> Floats:
        """`(set, outcome)`. Negative where even the slope is rejected."""

    @abstractmethod
    def compute_deviance(self, set_indices: Ints, distance: Floats, /) -> Floats:
        """`(selected set, effect)`: the deviance of effects at this `distance` from each selected set's slope."""

    def compute_wald_error(self) -> Floats | None:
        """`(set, outcome)`: the slope's standard error. None if the estimator records its own point estimates."""
        return None

    def add_to(self, builder: SetBuilder) -> None:
        with np.errstate(all="ignore"):
            half_width = np.where(self.has_interval, self.compute_half_width(), -np.inf)
            if len(builder.zero) == 1 and (standard_error := self.compute_wald_error()) is not None:
                builder.add_estimates(self.cause, self.outcomes, self.slope, standard_error, half_width >= 0)
        if self.slack is not None:
            half_width += self.slack
        builder.add_intervals(self.cause, self.outcomes, self.sets, self.slope - half_width, self.slope + half_width)

    def evaluate_deviance(self, values: Floats) -> Floats:
        with_interval = np.flatnonzero(self.has_interval[:, 0])
        min_deviance = np.full(len(values), np.inf)
        for span in split_into_slices(len(with_interval), _MAX_PROFILE_ELEMENTS // len(values)):
            set_indices = with_interval[span]
            distance = values - self.slope[set_indices]
            if self.slack is not None:
                distance = np.maximum(np.abs(distance) - self.slack[set_indices], 0)
            min_deviance = np.minimum(min_deviance, self.compute_deviance(set_indices, distance).min(axis=0))
        return min_deviance


@dataclass
class QuadraticIntervals(SymmetricIntervals):
    """Fixing the effect adds `curvature * distance^2` to a set's score or, with a sample size n, n `log1p` of that."""

    curvature: Floats
    """`(set, outcome)`."""
    observation_count: int | None
    limit: Floats
    """`(replicate,)`: the greatest deviance that is not rejected."""
    deviance_scale: DevianceScale = field(default_factory=DevianceScale)
    """Of the scores."""

    def compute_wald_error(self) -> Floats:
        variance_factor = self.deviance_scale.compute_cost_derivative(self.sets.score) / (self.observation_count or 1)
        return np.sqrt(variance_factor[:, None] / self.curvature)

    def compute_half_width(self) -> Floats:
        margin = np.maximum(self.limit[self.sets.replicate] - self.sets.score, 0)[:, None]
        if self.observation_count is not None:
            margin = np.expm1(margin / self.observation_count)
        return np.sqrt(margin / self.curvature)

    def compute_deviance(self, set_indices: Ints, distance: Floats, /) -> Floats:
        increase = self.curvature[set_indices] * distance**2
        if self.observation_count is not None:
            increase = self.observation_count * np.log1p(increase)
        return self.sets.score[set_indices, None] + increase
