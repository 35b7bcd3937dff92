"""The likelihood-ratio test of causal orders, which keeps those whose Gaussian deviance is near the minimum.

Its degrees of freedom and small-sample corrections, which docs/mathematics.md derives, serve the other likelihood
methods too. So do the conditions under which a search over orders is quick, and valid.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, chdtrc, chdtri

from pplci.arrays import Floats, Ints, Mask
from pplci.likelihood.gaussian.costs import GaussianCosts, get_error_contrast_costs, get_gaussian_costs
from pplci.likelihood.gaussian.goodness_of_fit import compute_lack_of_fit, find_large_regimes, get_kurtosis_inflation
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question
from pplci.problem.requirements import ProblemFeature
from pplci.search.builder import MAX_SEARCH_VARIABLES, get_quick_state_limit, has_few_states, is_dense_search_quick
from pplci.search.lattice import Lattice, add_tie_margin
from pplci.structure.evidence import RegressionBatch
from pplci.structure.orders import OrderConfidenceSet, build_permitted_orders

_NON_PAIRWISE_FEATURES = (
    ProblemFeature.EQUAL_VARIANCES
    | ProblemFeature.PARTIAL_VARIANCES
    | ProblemFeature.SOFT_INTERVENTIONS
    | ProblemFeature.COVARIATES
    | ProblemFeature.DEPENDENT_OBSERVATIONS
    | ProblemFeature.SAMPLING_WEIGHTS
    | ProblemFeature.IMPUTED_VALUES
)
"""With any of these, a deviance is not a sum over pairs of variables."""
_BISECTION_STEPS = 24
"""They bracket a critical value to seven digits, and the upper endpoint is used."""

_MAX_MERGE_WORK = 10_000_000_000
"""Groups of regimes times regimes times variables cubed, for the R factors that a search starts from."""
_MAX_CHECK_WORK = 30_000_000_000
"""Rows times variables cubed, for the model check's regressions along an order. The order test relies on them."""
_MAX_CHECKED_ROWS = 100_000
_MIN_STATES_PER_VARIABLE = 4
"""Even one unambiguous order takes about this many."""


class DevianceLimit(NamedTuple):
    costs: GaussianCosts
    lattice: Lattice
    limit: Floats
    """`(replicate,)`: the maximum cost of an order that is not rejected."""

    def is_within_limit(self, orders: Ints) -> Mask:
        """`(replicate,)`, for one order in each replicate, `(replicate, position)`."""
        likelihood = self.costs.likelihood
        fits = likelihood.fit_graph(likelihood.knowledge.build_maximal_dags(orders), False)
        return likelihood.compute_total_cost(fits) <= add_tie_margin(self.limit)


@dataclass(frozen=True)
class _CutConfidenceSet(OrderConfidenceSet):
    """Tests each adjustment set against its own limit, which is below that for a whole order.

    A set only cuts the order in three: itself, the cause and the rest. Its best order is unconstrained within those
    parts, so only the pairs that the cut separates contribute degrees of freedom.
    """

    def iterate_regressions(self, pairs: CauseGroup) -> Iterator[RegressionBatch]:
        identifiable, df = _find_identifiable_pairs(self.problem).astype(np.float32), count_order_df(self.problem)
        min_cost = self.lattice.min_cost
        # `limit` includes the corrections for heavy tails and small samples, which apply here too.
        inflation = (self.limit - min_cost) / compute_chi2_critical_value(df, self.alpha_spent)
        for batch in super().iterate_regressions(pairs):
            replicate, predecessors, cost = batch.sets
            successors = ~predecessors
            successors[:, pairs.cause] = False
            pair_count = ((predecessors @ identifiable) * successors).sum(axis=1) + identifiable[pairs.cause].sum()
            critical_value = compute_swap_critical_values(df, self.alpha_spent)[pair_count.astype(int)]
            kept = np.flatnonzero(cost <= add_tie_margin(min_cost[replicate] + inflation[replicate] * critical_value))
            if kept.size:
                yield batch.select(kept)


def has_order_test(problem: Problem) -> bool:
    """Whether interventions, forbidden edges or equal variances can distinguish the permitted orders."""
    regimes = problem.memoize(_find_testable_regimes)
    if problem.knowledge.has_one_graph or not regimes.any():
        return False
    return bool(problem.data.soft[regimes].any() or count_order_df(problem))


def run_likelihood_order_test(
    problem: Problem, alpha: float, min_tail_factor: Floats | float = 1.0
) -> OrderConfidenceSet:
    """An `OrderTest`. The correction for heavy tails is at least `min_tail_factor`."""
    data = problem.data
    notes: tuple[str, ...] = ()
    if omitted_count := data.counts[(~data.hard).any(axis=1) & ~problem.memoize(_find_testable_regimes)].sum():
        notes = (f"Rows left out of the order test, as they are too few to tell orders apart: {omitted_count}.",)
    tested = compute_deviance_limit(problem, alpha, min_tail_factor)
    if tested is None:
        return build_permitted_orders(problem, notes)
    is_pairwise = not (problem.features & _NON_PAIRWISE_FEATURES or problem.knowledge.forbidden.any())
    set_type = _CutConfidenceSet if is_pairwise else OrderConfidenceSet
    return set_type(problem, tested.lattice, tested.limit, alpha, notes)


def compute_deviance_limit(
    problem: Problem, alpha: float, min_tail_factor: Floats | float = 1.0
) -> DevianceLimit | None:
    """None if the data cannot distinguish orders."""
    problem = problem.self_weighting
    if not has_order_test(problem):
        return None
    data, regimes = problem.data, problem.memoize(_find_testable_regimes)
    has_soft_targets = data.soft[regimes].any()
    df: Floats | Ints = np.array(count_order_df(problem))
    costs = (get_error_contrast_costs if has_soft_targets else get_gaussian_costs)(problem, regimes)
    inflation = np.array(compute_small_sample_factor(problem, costs.likelihood.degrees_of_freedom))
    if has_soft_targets:
        # No smaller model is known to contain every order, so the saturated one bounds the test.
        saturated = compute_lack_of_fit(costs, data.hard[regimes])
        df, inflation = saturated.df, np.maximum(inflation, saturated.bartlett_factor)
    critical_value = compute_chi2_critical_value(df, alpha)
    if data.has_design_effect:
        robust_value = data.design_effect.compute_chi2_critical_value(np.maximum(df, 1), alpha)
        critical_value = np.where(df > 0, robust_value, critical_value)
    critical_value = adjust_for_imbalance(critical_value, costs.likelihood.imbalance)
    threshold = np.maximum(get_kurtosis_inflation(problem), min_tail_factor) * inflation * critical_value
    lattice = costs.search_lattice(lambda min_cost: costs.deviance_scale.compute_limit(min_cost, threshold))
    return DevianceLimit(costs, lattice, costs.deviance_scale.compute_limit(lattice.min_cost, threshold))


def _find_testable_regimes(problem: Problem) -> Mask:
    """Drop the regimes of any node that has too few observations, until no node has."""
    data = problem.data
    untargeted = ~data.targeted
    regimes = find_large_regimes(data) if data.soft.any() else np.ones(len(data.regimes), bool)
    while True:
        is_undersampled = has_too_few_rows(problem, problem.summary.count_degrees_of_freedom(untargeted.T & regimes))
        if not is_undersampled.any():
            return regimes & (~data.hard).any(axis=1)
        regimes = regimes & ~untargeted[:, is_undersampled].any(axis=1)


def _find_identifiable_pairs(problem: Problem) -> Mask:
    """`(variable, variable)`: the unordered pairs of which one is the target of a hard intervention."""
    is_target = np.asarray(problem.data.hard.any(axis=0))
    pairs = problem.knowledge.unordered_pairs & (is_target[:, None] | is_target)
    np.fill_diagonal(pairs, False)
    return pairs


def count_order_df(problem: Problem) -> int:
    """The degrees of freedom of an order test: identifiable pairs, forbidden edges and variance constraints."""
    knowledge = problem.knowledge
    if knowledge.has_one_graph:
        return 0
    df = int(np.triu(_find_identifiable_pairs(problem)).sum() + knowledge.forbidden.sum())
    if problem.equal_variances:
        return df + problem.variable_count - 1
    if ProblemFeature.PARTIAL_VARIANCES in problem.features:
        return df + 1
    return df


def compute_chi2_critical_value(df: Floats | Ints | int, alpha: float) -> Floats:
    """The upper `alpha` quantile. It is infinite for `df == 0`, where all orders tie and none is rejected."""
    return np.where(np.asarray(df) > 0, chdtri(np.maximum(df, 1), alpha), np.inf)


def adjust_for_imbalance(critical_value: Floats, imbalance: float) -> Floats:
    """Increase a chi-square critical value for the `imbalance` that covariates leave between the nodes."""
    return (np.sqrt(critical_value) + imbalance) ** 2 if imbalance else critical_value


@cache
def compute_swap_critical_values(max_pair_count: int, alpha: float) -> Floats:
    """`(max_pair_count + 1,)`: the upper `alpha` quantile of the gain in deviance from swapping up to k pairs.

    A swap frees one constraint and imposes another. Its gain Z^2 - Z'^2 exceeds any positive value at most 1 / sqrt(2)
    times as often as Z^2 does, so the sum is at most a chi-square whose degrees of freedom are binomial.
    """
    pair_count, df = np.arange(max_pair_count + 1).clip(1)[:, None], np.arange(max(max_pair_count, 1) + 1)
    probabilities = np.diff(bdtr(np.minimum(df, pair_count), pair_count, np.sqrt(0.5)))
    low, high = np.zeros(pair_count.shape), chdtri(pair_count, alpha)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_low = (probabilities * chdtrc(df[1:], middle)).sum(axis=1, keepdims=True) > alpha
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return high[:, 0]


def _count_max_coefficients(problem: Problem) -> int:
    """The maximum number of parents of a node, plus the intercept."""
    return int(problem.knowledge.allowed.sum(axis=0).max()) + 1


def get_min_row_count(problem: Problem) -> int:
    """With fewer observations for some node, a wrong order can fit best by overfitting."""
    return 2 * _count_max_coefficients(problem) + 2


def has_too_few_rows(problem: Problem, counts: Ints) -> Mask:
    """Whether each mechanism's number of observations is positive, but below `get_min_row_count`."""
    return (counts > 0) & (counts < get_min_row_count(problem))


def compute_small_sample_factor(problem: Problem, counts: Ints) -> float:
    """The factor on a chi-square critical value, for the mechanism with the fewest observations."""
    if not counts.any():
        return 1.0
    min_count = counts[counts > 0].min()
    return float(min_count / (min_count - _count_max_coefficients(problem) - 1))


def may_search_be_quick(problem: Problem) -> bool:
    """Whether to start an exact search under `SearchLimits.QUICK`. It depends only on the design and the model.

    A search that relies on pruning may still raise `SearchBudgetError`.
    """
    return problem.memoize(_may_search_be_quick)


def is_merging_quick(problem: Problem) -> bool:
    """Whether each variable's own regimes can be merged into one R factor quickly, as any likelihood requires."""
    return np.unique(problem.data.targeted, axis=1).size * problem.variable_count**3 <= _MAX_MERGE_WORK


def _may_search_be_quick(problem: Problem) -> bool:
    data, knowledge, variable_count = problem.data, problem.knowledge, problem.variable_count
    by_node = bool(data.targeted.any() or knowledge.forbidden.any())
    if knowledge.has_one_graph or is_dense_search_quick(variable_count, by_node):
        return True
    check_work = min(len(data), _MAX_CHECKED_ROWS) * variable_count**3
    if variable_count > MAX_SEARCH_VARIABLES or check_work > _MAX_CHECK_WORK or not is_merging_quick(problem):
        return False
    if has_few_states(knowledge.precedes):
        return True
    # Pruning needs order constraints, or a bound on the later steps.
    has_bound = problem.equal_variances and not data.targeted.any()
    if not has_order_test(problem) or not (knowledge.precedes.any() or has_bound):
        return False
    return get_quick_state_limit(variable_count, by_node) >= _MIN_STATES_PER_VARIABLE * variable_count


def has_selection_bias(question: Question) -> bool:
    """Whether a contrast selected observations by a cause that may have parents.

    Regressions that include the cause are unaffected. But it is a collider, so in the selected observations its parents
    are dependent, and differ from those under an intervention on it. An order test can then reject the true order.
    """
    if not question.selected_on_cause:
        return False
    cause = question.pairs[0, 0]
    has_parents = question.knowledge.allowed[:, cause].any() or question.model.has_latent_variables
    return bool(has_parents and not question.data.hard[:, cause].all())


def describe_selection_bias(question: Question) -> str:
    return (
        f"Rows that were chosen by their level of {question.names(0)[0]} can mislead a test of the order, so only "
        "declared knowledge rules an order out."
    )


def get_selection_bias_objection(question: Question, *, factorizes: bool = True) -> str | None:
    """Why a likelihood that models the cause's own distribution does not apply, or None if it does.

    If it `factorizes` over the nodes, then in one DAG without latent variables that distribution is a separate factor,
    and cannot bias the effect.
    """
    if not has_selection_bias(question):
        return None
    if factorizes and not question.problem.features & (ProblemFeature.UNKNOWN_ORDER | ProblemFeature.LATENT_VARIABLES):
        return None
    return f"it models what drives {question.names(0)[0]}, which rows that were chosen by its level distort"
