"""The public protocol of a method, the base classes of the built-in ones, and how a test is inverted."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
from scipy.special import chdtri

from pplci.answers.answer import Answer
from pplci.answers.assumptions import AssumptionSet, get_model_assumptions
from pplci.answers.candidates import Candidates, Inversion, StructuralZeros, Unconstrained
from pplci.answers.combination import PartialAnswer, unite_answers
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.answers.intervals import SetBuilder, mark_zeros
from pplci.answers.provenance import ASYMPTOTIC
from pplci.arrays import Floats, Ints, Mask
from pplci.errors import UnsolvedError
from pplci.estimators.classical import Estimator
from pplci.estimators.profile.segments import BoundedSegments
from pplci.estimators.sensitivity import apply_confounding_bound
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.problem.requirements import Requirements, Restriction
from pplci.problem.target import AVERAGE_SLOPE, Target
from pplci.progress import track_progress
from pplci.structure.evidence import RegressionBatch, StructureEvidence
from pplci.structure.order_tests import is_merging_quick, may_search_be_quick

ORDER_ALPHA_FRACTION = 0.2
"""The fraction of alpha that evidence on the causal order may spend."""
_MAX_CRITICAL_VALUE = 1e12
"""A statistic that is still infinite at this critical value belongs to an effect that no order gives."""


@runtime_checkable
class Method(Protocol):
    """A way to make confidence sets. Any object with these four members is one.

    Pass it as `method=` to `effect`, `effects` or `plan`, or in `extra_methods=` to `compare` or `run_study`.

    Examples
    --------
    >>> class Guess:
    ...     name, guarantee = "guess", "none"
    ...
    ...     def objection(self, question):
    ...         return None
    ...
    ...     def solve(self, question):
    ...         return pplci.Answer.collect(question, lambda data, cause, outcome: ([(0.25, 0.75)], False))
    >>> data = pplci.simulate(pplci.Model.load("M2.1"), 100)
    >>> pplci.effect(data, "X1", "X2", method=Guess()).intervals
    [(0.25, 0.75)]
    """

    @property
    def name(self) -> str:
        """What results and studies call it."""

    @property
    def guarantee(self) -> str:
        """One of "finite-sample", "asymptotic" and "none"."""

    def objection(self, question: Question) -> str | None:
        """Say whether the method applies.

        Parameters
        ----------
        question
            What the method would be asked.

        Returns
        -------
        str or None
            None if it applies, or else a reason that completes "The method does not apply:".
        """

    def solve(self, question: Question) -> Answer:
        """Make the sets.

        Parameters
        ----------
        question
            The data, the model, the pairs and the level.

        Returns
        -------
        Answer
            For a linear model, the effects of a unit change. pplci scales them to any contrast.
        """


class BuiltInMethod(ABC):
    """A `Method` that also declares its requirements, its cost and its assumptions."""

    name: ClassVar[str]
    guarantee: ClassVar[str] = ASYMPTOTIC
    restrictions: ClassVar[tuple[Restriction, ...]] = ()
    has_closed_form: ClassVar[bool] = False
    """Whether each pair's set is a closed form, so that all pairs cost little more than one."""
    supports_compound_estimands: ClassVar[bool] = False
    """Whether it gives joint and natural effects."""

    def objection(self, question: Question) -> str | None:
        if question.estimand.is_compound and not self.supports_compound_estimands:
            return "it gives only the total effect of one cause"
        return Requirements(self.name, self.restrictions).get_unsupported_reason(question.problem.features)

    def get_cost_objection(self, problem: Problem) -> str | None:
        """Why the method would take more than seconds, or None. `compare` then omits it, unless it was requested."""
        return None

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return get_model_assumptions(problem.model)

    def solves_estimand(self, question: Question) -> bool:
        """Whether its answer in a linear model is for `question.estimand`. If not, the answer is a slope."""
        return False

    @abstractmethod
    def solve(self, question: Question) -> Answer: ...


class ProfiledMethod(BuiltInMethod):
    """A method that has a test statistic for every effect."""

    @abstractmethod
    def profile(self, question: Question, values: Floats) -> Floats:
        """The statistic at each of the `values`, for a question about one pair and one replicate."""


class InvertedTest(ProfiledMethod):
    """A method whose set is the effects that one test does not reject."""

    @abstractmethod
    def build_inversion(self, question: Question) -> Inversion: ...

    def solve(self, question: Question) -> Answer:
        return invert_test(question, self.build_inversion(question))

    def profile(self, question: Question, values: Floats) -> Floats:
        return compute_profile(question, self.build_inversion(question), values)


@dataclass(frozen=True)
class AdaptiveMethod(BuiltInMethod):
    """A method whose estimator is the adaptive one, which fits any estimand."""

    assumes_linearity: bool = field(default=True, kw_only=True)
    """Whether a difference between two values of the cause is the slope times their distance, as when it is named."""

    def solves_estimand(self, question: Question) -> bool:
        if question.estimand.is_compound:
            return self.supports_compound_estimands
        return not (self.assumes_linearity and question.estimand.is_default and question.model.linear)

    def get_target(self, question: Question) -> Target:
        return question.target if self.solves_estimand(question) else AVERAGE_SLOPE


class ComponentTest(NamedTuple):
    """A test for some replicates and pairs of a question."""

    replicates: Ints
    pairs: Ints
    question: Question
    """About those replicates and pairs only. Its model may differ from the whole question's."""
    inversion: Inversion


class UnionOfTests(ProfiledMethod):
    """A method whose set is the effects that at least one of several tests does not reject."""

    @abstractmethod
    def iterate_tests(self, question: Question) -> Iterator[ComponentTest]: ...

    def solve(self, question: Question) -> Answer:
        parts = [
            PartialAnswer(invert_test(test.question, test.inversion), test.replicates, test.pairs)
            for test in self.iterate_tests(question)
        ]
        return unite_answers(question, parts)

    def profile(self, question: Question, values: Floats) -> Floats:
        tests = self.iterate_tests(question)
        profiles = [compute_rescaled_profile(test.question, test.inversion, values) for test in tests]
        return np.minimum.reduce(profiles)


def get_search_cost_objection(problem: Problem) -> str | None:
    """The cost limit of a method that searches the causal orders, or fits every variable's mechanism."""
    if problem.model.graph is None and not may_search_be_quick(problem.as_linear_gaussian()):
        return f"searching the orders of {problem.variable_count} variables would take too long"
    if not is_merging_quick(problem):
        return f"fitting {problem.variable_count} variables to {len(problem.data.regimes)} regimes would take too long"
    return None


def build_adjustment_inversion(question: Question, evidence: StructureEvidence, estimator: Estimator) -> Inversion:
    """Join `evidence` on the structure to an `estimator`: unite the intervals of all plausible adjustment sets.

    The true set is discarded with probability `evidence.alpha_spent`, and its interval misses with the rest of alpha.
    Splitting alpha in this way, after Berger and Boos, spares each interval the order test's degrees of freedom.
    """
    problem, alpha, log = question.problem, question.alpha - evidence.alpha_spent, DiagnosticsLog()

    def iterate_regressions(pairs: CauseGroup, is_zero: Mask) -> Iterator[RegressionBatch]:
        for batch in evidence.iterate_regressions(pairs):
            mark_zeros(is_zero, batch.sets.replicate, batch.outcomes, ~batch.has_path)
            if batch.has_path.any():
                yield batch.drop_zero_effects()

    def iterate_candidates(_: float) -> Iterator[Candidates]:
        for pairs in track_progress(question.by_cause, "Solving each cause", len(question.by_cause)):
            is_zero = np.zeros((problem.data.replicates, problem.variable_count), bool)
            regressions = partial(iterate_regressions, pairs, is_zero)
            if question.regression_log is not None:
                question.regression_log.append((problem, regressions, alpha))
            intervals = estimator(problem, regressions, alpha, log)
            yield from apply_confounding_bound(problem, intervals, log)
            yield StructuralZeros(pairs.cause, pairs.outcomes, np.arange(len(is_zero)), is_zero[:, pairs.outcomes])

    return Inversion(
        chdtri(1, alpha), iterate_candidates, notes=evidence.notes, depends_on_critical_value=False, diagnostics=log
    )


def build_fixed_inversion(question: Question, candidates: Candidates, log: DiagnosticsLog | None = None) -> Inversion:
    """For `candidates` whose statistic is chi-square with one degree of freedom, and that need no search."""
    return Inversion(
        chdtri(1, question.alpha), lambda _: iter([candidates]), depends_on_critical_value=False, diagnostics=log
    )


def build_unconstrained_inversion(question: Question, reason: str | UnsolvedError) -> Inversion:
    """It rejects no effect that the background knowledge allows."""
    replicates = np.arange(question.data.replicates)
    return build_fixed_inversion(question, Unconstrained(question, replicates, reason, isinstance(reason, str)))


def invert_test(question: Question, inversion: Inversion) -> Answer:
    """The union of all the effects that the test does not reject."""
    builder = SetBuilder(question, inversion.diagnostics)
    for candidates in inversion.iterate_candidates(inversion.critical_value):
        candidates.add_to(builder)
    notes = [*inversion.notes, *builder.notes]
    return replace(Answer.of(builder), notes=notes, threshold=inversion.critical_value, guarantee=inversion.guarantee)


def compute_profile(question: Question, inversion: Inversion, values: Floats) -> Floats:
    """The statistic at each effect. The critical value is raised until no excluded structure could lower it."""
    critical_value, statistic = inversion.critical_value, None
    while True:
        deviances, has_outer_bounds = [np.full(len(values), np.inf)], False
        for candidates in inversion.iterate_candidates(critical_value):
            deviances.append(candidates.evaluate_deviance(values))
            has_outer_bounds |= isinstance(candidates, BoundedSegments)
        if has_outer_bounds:
            # Bounds loosen as the critical value rises, and the profile would then disagree with the set.
            return inversion.compute_statistic(np.min(deviances, axis=0)) if statistic is None else statistic
        statistic = inversion.compute_statistic(np.min(deviances, axis=0))
        max_statistic = float(np.nanmax(statistic, initial=critical_value))
        is_exhaustive = not inversion.depends_on_critical_value or question.knowledge.has_one_graph
        if max_statistic <= critical_value or is_exhaustive or critical_value > _MAX_CRITICAL_VALUE:
            return statistic
        # Just above the maximum, so that rounding cannot force another iteration.
        critical_value = max_statistic * (1 + 1e-6) if np.isfinite(max_statistic) else 10 * critical_value


def compute_rescaled_profile(question: Question, inversion: Inversion, values: Floats) -> Floats:
    """`compute_profile`, on the scale whose critical value is the chi-square's at `alpha`, with one df."""
    return compute_profile(question, inversion, values) * (chdtri(1, question.alpha) / inversion.critical_value)
