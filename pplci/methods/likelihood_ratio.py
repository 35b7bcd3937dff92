"""The methods "lrt", "split" and "dual", which test the causal order and the effect jointly by a likelihood.

The default's robust form of "lrt" is here too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from pplci.answers.answer import Answer
from pplci.answers.assumptions import (
    GRAPH_ADJUSTMENT,
    AssumptionSet,
    SolvedPair,
    list_mechanism_assumptions,
    list_model_assumptions,
)
from pplci.answers.candidates import Inversion
from pplci.answers.combination import take_majority
from pplci.answers.diagnostics import DiagnosticsLog
from pplci.answers.provenance import FINITE_SAMPLE
from pplci.arrays import Floats, Ints, Mask
from pplci.data.resampling import draw_evaluation_mask
from pplci.diagnostics.model_check import find_relevant_failures, run_model_check
from pplci.errors import NotApplicableError, PplciError, UnsolvedError, format_names, require_count
from pplci.estimators.profile.dual import invert_dual_test
from pplci.estimators.profile.inference import (
    describe_covariate_limit,
    describe_incidental_parameters,
    invert_lrt,
    invert_split_test,
)
from pplci.likelihood.gaussian.costs import get_gaussian_costs
from pplci.methods.method import (
    ComponentTest,
    InvertedTest,
    UnionOfTests,
    build_unconstrained_inversion,
    get_search_cost_objection,
    invert_test,
)
from pplci.methods.two_stage import RobustTwoStage
from pplci.numerics.grouping import merge_groupings
from pplci.problem import requirements
from pplci.problem.estimand_checks import get_compound_likelihood_objection
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature, Requirements, Restriction
from pplci.progress import track_progress
from pplci.structure.order_tests import get_min_row_count, get_selection_bias_objection, has_too_few_rows

MAX_REPEATS = 1_000
_MAX_QUICK_VARIABLES = 6
"""In open order, where a family is not additive. Each further one multiplies the time by about five."""
_MAX_DUAL_GRAPH_VARIABLES = 50
"""On a sparse graph "dual" has no closed form, and each step of its optimizer grows as the cube of the edge count."""
_EXTRAPOLATION_NOTE = "The rows alone do not identify this contrast, so the set rests on the declared mechanisms."


class _LikelihoodMethod(InvertedTest):
    """It models every variable's mechanism, so it needs a search, and selection on the cause can bias it."""

    factorizes: ClassVar[bool] = True
    """Whether the likelihood is a product over the mechanisms."""

    def objection(self, question: Question) -> str | None:
        reason = super().objection(question) or get_compound_likelihood_objection(question)
        return reason or get_selection_bias_objection(question, factorizes=self.factorizes)

    def solves_estimand(self, question: Question) -> bool:
        return question.estimand.is_compound

    def get_cost_objection(self, problem: Problem) -> str | None:
        open_count = int(problem.knowledge.unordered_pairs.sum(axis=0).max())
        if not problem.model.linear and not problem.knowledge.has_one_graph and open_count > _MAX_QUICK_VARIABLES:
            return f"with these families, profiling the orders of {open_count} variables would take too long"
        return get_search_cost_objection(problem)


class LikelihoodRatio(_LikelihoodMethod):
    """The likelihood-ratio test on all observations (Strieder and Drton 2023)."""

    name = "lrt"
    supports_compound_estimands = True
    restrictions = (
        *requirements.NEEDS_LIKELIHOOD,
        requirements.NEEDS_NO_UNDIRECTED_EDGES,
        *requirements.NEEDS_NO_CONFOUNDING,
        requirements.NEEDS_INDEPENDENT_OBSERVATIONS,
        Restriction(
            ProblemFeature.NOT_GAUSSIAN | ProblemFeature.UNKNOWN_ORDER, "with non-Gaussian noise it needs a known graph"
        ),
        Restriction(
            ProblemFeature.SOFT_INTERVENTIONS | ProblemFeature.UNKNOWN_ORDER,
            "with soft interventions it needs a known graph",
        ),
        requirements.NEEDS_NO_PARTIAL_VARIANCES,
    )

    def objection(self, question: Question) -> str | None:
        question = _add_varying_intercepts(question)
        reason = super().objection(question) or describe_incidental_parameters(question.problem)
        return reason or _get_sample_size_objection(question.problem)

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return super().get_assumptions(problem.with_varying_intercepts())._replace(list_clauses=_list_lrt_assumptions)

    def solves_estimand(self, question: Question) -> bool:
        return super().solves_estimand(question) or not question.problem.with_varying_intercepts().model.linear

    def build_inversion(self, question: Question) -> Inversion:
        return invert_lrt(_add_varying_intercepts(question))


def _list_lrt_assumptions(pair: SolvedPair) -> list[str]:
    return list_model_assumptions(pair._replace(question=_add_varying_intercepts(pair.question)))


def _add_varying_intercepts(question: Question) -> Question:
    return replace(question, problem=question.problem.with_varying_intercepts())


class RobustLikelihoodRatio(UnionOfTests):
    """The default on a declared graph with declared mechanisms: a sandwich-adjusted likelihood ratio.

    If the declared means are right and the error distribution is not, as with overdispersed counts, the statistic is a
    chi-square times the ratio of the sandwich variance to the model's. Dividing by that ratio restores its level.
    """

    name = "graph"

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return GRAPH_ADJUSTMENT._replace(list_clauses=list_mechanism_assumptions)

    def iterate_tests(self, question: Question) -> Iterator[ComponentTest]:
        """Every replicate and pair has its own variance ratio."""
        for replicate in range(question.data.replicates):
            replicate_question = replace(question, problem=question.problem.select_replicate(replicate))
            for pair in np.arange(len(question.pairs))[:, None]:
                yield from _build_tests(replicate_question.about(pair), np.array([replicate]), pair)


def _build_tests(question: Question, replicate: Ints, pair: Ints) -> list[ComponentTest]:
    """The declared model's test, and the adaptive estimator's, so that a wrong mechanism costs no coverage.

    Where the data alone do not identify the contrast, the declared model extrapolates, unless the data contradict it.
    """
    problem = question.problem
    declared_test = ComponentTest(replicate, pair, question, _build_sandwich_inversion(question))
    undeclared = replace(question, problem=problem.as_linear_gaussian())
    inversion = RobustTwoStage().build_inversion(undeclared)
    if failures := find_relevant_failures(question, problem.memoize(run_model_check)):
        note = (
            f"The rows contradict {' and '.join(failures)}, on which this effect depends. So the set also holds that "
            "of the adaptive estimator, which needs no declared mean."
        )
        return [declared_test, ComponentTest(replicate, pair, undeclared, inversion._replace(notes=(note,)))]
    if np.isinf(invert_test(undeclared, inversion).widths).any():
        return [
            declared_test._replace(
                inversion=declared_test.inversion._replace(notes=(*declared_test.inversion.notes, _EXTRAPOLATION_NOTE))
            )
        ]
    # Without its diagnostics, the point estimate stays that of the declared model.
    return [declared_test, ComponentTest(replicate, pair, undeclared, inversion._replace(diagnostics=None))]


def _build_sandwich_inversion(question: Question) -> Inversion:
    from pplci.likelihood.numeric import NumericLikelihood

    problem, (cause, outcome) = question.problem, question.pairs[0]
    if reason := describe_incidental_parameters(problem):
        raise NotApplicableError(f"The likelihood ratio does not apply: {reason}.")
    # The sandwich allows for dependent observations, which the unadjusted likelihood ratio refuses.
    restrictions = [
        each for each in LikelihoodRatio.restrictions if each != requirements.NEEDS_INDEPENDENT_OBSERVATIONS
    ]
    reason = Requirements(LikelihoodRatio.name, tuple(restrictions)).get_unsupported_reason(problem.features)
    if reason := reason or _get_sample_size_objection(problem):
        return build_unconstrained_inversion(question, f"The likelihood ratio does not apply: {reason}.")
    inversion = invert_lrt(question)
    if not question.knowledge.possible_ancestor_matrix[cause, outcome]:
        return inversion
    try:
        error_ratio, df = problem.memoize(NumericLikelihood).compute_sandwich_ratio(cause, outcome, question.estimand)
    except UnsolvedError as error:
        return build_unconstrained_inversion(question, error)
    if not np.isfinite(error_ratio):
        reason = "The rows do not show how far the noise may differ from the declared one."
        return build_unconstrained_inversion(question, reason)
    t_correction = stdtrit(df, question.alpha / 2) / ndtri(question.alpha / 2)
    critical_value = inversion.critical_value * max(error_ratio * t_correction, 1.0) ** 2
    return inversion._replace(critical_value=critical_value, diagnostics=DiagnosticsLog(max(error_ratio, 1.0)))


def _get_sample_size_objection(problem: Problem) -> str | None:
    """Why some mechanisms have too few observations for the likelihood-ratio test, or None."""
    observation_counts = problem.summary.count_degrees_of_freedom(problem.mechanisms.regimes)
    undersampled = problem.mechanisms.node[has_too_few_rows(problem, observation_counts)]
    if not undersampled.size:
        return None
    names = format_names(problem.data.variables[node] for node in undersampled)
    reason = f"there are too few rows, as {names} would each need {get_min_row_count(problem)} without an intervention"
    return f"{reason}, beyond one for each coefficient of the covariates" if problem.data.has_covariates else reason


def _list_group_names(problem: Problem, *, is_common: bool = False) -> set[str]:
    """Return the grouping columns of any node's group terms or, with `is_common`, of every node that has parents."""
    if ProblemFeature.GROUP_TERMS not in problem.features:
        return set()
    by_node = [{term.group for term in node.group_terms} for node in problem.nodes if node.parents or not is_common]
    return set.intersection(*by_node) if is_common and by_node else set().union(*by_node)


def _find_independent_units(problem: Problem) -> Ints | None:
    """`(row,)`: the sets of rows that no cluster or group links to each other. None if every row is its own."""
    groupings = [problem.get_groups(name).codes for name in sorted(_list_group_names(problem))]
    if not groupings:
        return problem.data.clusters
    return merge_groupings([*groupings, *([] if problem.data.clusters is None else [problem.data.clusters])])


@dataclass(frozen=True)
class SplitLikelihoodRatio(_LikelihoodMethod):
    """Universal inference (Wasserman, Ramdas and Balakrishnan 2020; Lee 2022), valid at any sample size."""

    evaluation: ArrayLike | None = None
    """A mask of the observations to test on, in place of a random half. It must not depend on their values."""
    repeats: int = 1
    name = "split"
    supports_compound_estimands = True
    guarantee = FINITE_SAMPLE
    restrictions = (
        *requirements.NEEDS_LIKELIHOOD,
        requirements.NEEDS_NO_UNDIRECTED_EDGES,
        *requirements.NEEDS_NO_CONFOUNDING,
        Restriction(
            ProblemFeature.TIME_SERIES, "it needs two independent halves, which a series in time does not have"
        ),
        Restriction(
            ProblemFeature.DEPENDENT_OBSERVATIONS | ProblemFeature.COVARIATES,
            "it allows for clusters or covariates, but not both",
        ),
        requirements.NEEDS_GRAPH_FOR_EQUAL_VARIANCES,
        requirements.NEEDS_NO_PARTIAL_VARIANCES,
    )

    def __post_init__(self) -> None:
        require_count("repeats", self.repeats, maximum=MAX_REPEATS)
        if self.evaluation is not None and self.repeats > 1:
            raise PplciError("Give either evaluation, which fixes one split, or repeats.")

    def objection(self, question: Question) -> str | None:
        if reason := super().objection(question) or describe_covariate_limit(question.problem):
            return reason
        if (units := _find_independent_units(question.problem)) is not None and not units.any():
            return "it needs two independent halves, and the group terms link all rows. Use 'lrt'"
        return None

    def build_inversion(self, question: Question) -> Inversion:
        mask, clusters = self.get_evaluation_mask(question), question.data.clusters
        if question.data.cluster_name in _list_group_names(question.problem, is_common=True):
            clusters = None  # The likelihood describes the dependence within a cluster.
        # Under any dependence among m observations, the m-th root of their likelihood ratio has mean <= 1 (Hölder).
        max_cluster_size = 1 if clusters is None else int(np.bincount(clusters[mask]).max())
        return invert_split_test(question, mask, 2 * max_cluster_size * math.log(1 / question.alpha))

    def solve(self, question: Question) -> Answer:
        if self.repeats == 1:
            return super().solve(question)
        return take_majority([SplitLikelihoodRatio().solve(split) for split in self._iterate_splits(question)])

    def profile(self, question: Question, values: Floats) -> Floats:
        if self.repeats == 1:
            return super().profile(question, values)
        profiles = [SplitLikelihoodRatio().profile(split, values) for split in self._iterate_splits(question)]
        return np.sort(profiles, axis=0)[self.repeats // 2]

    def get_evaluation_mask(self, question: Question) -> Mask:
        units = _find_independent_units(question.problem)
        if self.evaluation is None:
            return draw_evaluation_mask(question.data, question.random_seed, units)
        mask, row_count = np.asarray(self.evaluation), len(question.data)
        if mask.dtype != bool or mask.shape != (row_count,) or mask.all() or not mask.any():
            raise PplciError(f"evaluation must be a boolean mask of the {row_count} rows that marks some, but not all.")
        if units is not None and np.isin(units[mask], units[~mask]).any():
            raise PplciError("evaluation must mark all of a cluster's rows or none, to keep the halves independent.")
        return mask

    def _iterate_splits(self, question: Question) -> Iterator[Question]:
        """At `alpha / 2` each, a majority of them errs with probability at most alpha, by Markov's inequality."""
        seeds = np.random.SeedSequence(question.random_seed).generate_state(self.repeats).tolist()
        for seed in track_progress(seeds, "Repeating the split", self.repeats):
            yield replace(question, alpha=question.alpha / 2, random_seed=seed)


class DualLikelihoodRatio(_LikelihoodMethod):
    """The dual likelihood-ratio test (Strieder and Drton 2024), for observational data."""

    name = "dual"
    factorizes = False
    has_closed_form = True
    restrictions = (
        requirements.NEEDS_NO_LATENT_NODES,
        requirements.NEEDS_NO_UNDIRECTED_EDGES,
        *requirements.NEEDS_NO_CONFOUNDING,
        requirements.NEEDS_INDEPENDENT_OBSERVATIONS,
        Restriction(ProblemFeature.INTERVENTIONS, "it needs observational rows only, and these include interventions"),
        requirements.NEEDS_LINEAR_GAUSSIAN_MODEL,
    )

    def objection(self, question: Question) -> str | None:
        if reason := super().objection(question):
            return reason
        min_count = question.problem.variable_count + 2
        costs = get_gaussian_costs(question.problem)
        if question.data.has_covariates and (
            costs.likelihood.degrees_of_freedom[0] < min_count or not costs.has_common_observations
        ):
            return f"the covariates determine a variable, or leave fewer than {min_count} rows"
        if len(question.data) < min_count or not costs.has_common_observations:
            return f"there are too few rows, as it needs {min_count}"
        return None

    def get_cost_objection(self, problem: Problem) -> str | None:
        if reason := super().get_cost_objection(problem):
            return reason
        if problem.model.graph is not None and problem.variable_count > _MAX_DUAL_GRAPH_VARIABLES:
            return f"maximising over a graph of {problem.variable_count} variables would take too long"
        return None

    def build_inversion(self, question: Question) -> Inversion:
        return invert_dual_test(question)
