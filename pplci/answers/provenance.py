"""Plain records that a method gives to a result: how a set was obtained, and what its guarantee depends on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pplci.answers.answer import Answer
from pplci.answers.diagnostics import PairDiagnostics, Robustness, Strategy
from pplci.arrays import Floats
from pplci.problem.question import Question
from pplci.value_set import ValueSet

FINITE_SAMPLE, ASYMPTOTIC, NO_GUARANTEE = "finite-sample", "asymptotic", "none"


@dataclass(frozen=True)
class Provenance:
    """How the confidence set of one pair was obtained."""

    route: str
    """The name of the default method's route, or else of the method."""
    route_reason: str | None
    """Why the default method took this route. It completes "two-stage, as ..."."""
    regression_route: str | None
    """The default's route that has the same assumptions. None for a likelihood, a baseline or a user's method."""
    is_built_in: bool
    requires_model: bool
    """Whether a failed model check voids the set. The default and its fallback routes allow for one."""
    guarantee: str
    """The guarantee if the model holds."""
    strategy: Strategy | None
    """How a declared graph identified the effect. None without a graph, and for a likelihood."""
    diagnostics: PairDiagnostics
    answer_factor: float
    """The factor by which the method's answer was scaled to the contrast."""
    assumption_summary: str
    """A few words, for a table that compares methods."""
    list_assumptions: Callable[[tuple[str, str] | None], list[str]]
    """One clause each. Its argument, unless None, replaces the names of the cause and the outcome."""


@dataclass(frozen=True)
class MethodCallbacks:
    """What a result may compute on demand, bound to one method. Each is picklable."""

    run: Callable[[Question], Answer]
    """Solve another question, such as the same pairs at another level."""
    describe: Callable[[Question, PairDiagnostics, str | None, bool], Provenance]
    """From one pair's question and diagnostics, the answer's guarantee, and whether the set has an interval."""
    compute_pvalue: Callable[[Question, ValueSet], float]
    """Of no effect, from one pair's question and its set on the scale of `Estimand.evaluate`."""
    compute_profile: Callable[[Question, Floats], Floats] | None
    """The test statistic at each effect, on the scale of `Estimand.evaluate`. None if the method inverts no test."""
    run_with_confounding: Callable[[Question, list[float]], list[ValueSet]]
    """One pair's set under each bound on confounding."""
    find_strongest_adjuster: Callable[[Question, Robustness], Any]
    """The partial R-squared of the strongest adjustment variable, as an estimator's record, or None."""


class Prediction(NamedTuple):
    """The set that a held-out experiment gives, and the set that the remaining data predict for it."""

    cause: str
    outcome: str
    predicted: ValueSet
    """The default method's set, without the observations that intervene on the cause."""
    experiment: ValueSet
    """The set from those observations."""

    @property
    def agrees(self) -> bool:
        """Whether the two sets intersect."""
        if self.predicted.structural_zero and 0 in self.experiment:
            return True
        return any(
            low <= other_high and other_low <= high
            for low, high in self.predicted.intervals
            for other_low, other_high in self.experiment.intervals
        )

    @property
    def decisive(self) -> bool:
        """Whether the prediction determines if there is an effect. A wide one intersects nearly any set."""
        return not self.predicted.intervals or 0 not in self.predicted
