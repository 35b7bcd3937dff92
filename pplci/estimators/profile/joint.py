"""The linear Gaussian candidates of a joint intervention, on a known graph or over all plausible orders.

In a linear model a natural direct effect is one too: that of changing the cause with the mediators held fixed.
"""

from collections.abc import Iterator

import numpy as np

from pplci.answers.candidates import Candidates, StructuralZeros
from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Mask
from pplci.estimators.profile.segments import ChainCandidates
from pplci.graph.matrices import compute_transitive_closure
from pplci.likelihood.gaussian.chains import fit_chains
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.problem.question import Question
from pplci.search.lattice import LimitFunction, add_tie_margin
from pplci.structure.orders import MediatorOrders, MediatorOrderSearch

_MAX_PARTIAL_ORDERS = 300_000
"""Enough for two causes among 10 variables whose orders all tie."""


def generate_joint_candidates(
    question: Question, costs: GaussianCosts, get_limit: LimitFunction, get_zero_limit: LimitFunction
) -> Iterator[Candidates]:
    """Yield every order within a limit. Each limit is a function of the best cost: for effects, and for zeros."""
    (cause, outcome), shifts = question.pairs[0].tolist(), question.shifts
    if question.knowledge.has_one_graph:
        min_cost = costs.find_min_cost()
        batches = _iterate_dag_orders(question, min_cost, get_limit(min_cost))
    else:
        min_cost = costs.search_lattice(get_limit).min_cost
        batches = _iterate_plausible_orders(question, costs, get_limit, get_zero_limit)
    for batch in batches:
        if isinstance(batch, StructuralZeros):
            yield batch._replace(cause=cause)
            continue
        chains = fit_chains(costs.likelihood, batch.sets.replicate, batch.other_nodes, batch.cause, batch.nodes, shifts)
        orders = batch._replace(cause=cause, outcome=outcome)
        yield ChainCandidates(orders, chains, get_limit(min_cost), costs.deviance_scale)


def _iterate_dag_orders(question: Question, cost: Floats, limit: Floats) -> Iterator[MediatorOrders | StructuralZeros]:
    """Yield the nodes on the paths from the changed causes to the outcome. `cost` and `limit` are `(replicate,)`."""
    knowledge, (cause, outcome), shifts = question.knowledge, question.pairs[0].tolist(), question.shifts
    if not question.has_path(knowledge.allowed):
        yield StructuralZeros(cause, np.array([outcome]), np.arange(len(cost)), np.ones((len(cost), 1), bool))
        return
    reaches = compute_transitive_closure(knowledge.allowed & np.isnan(shifts)) | np.eye(len(shifts), dtype=bool)
    is_on_path = reaches[_find_changed_causes(shifts)].any(axis=0) & reaches[:, outcome]
    first, *nodes = knowledge.causal_order[is_on_path[knowledge.causal_order]].tolist()
    sets, repeats = AdjustmentSets.repeat_for_replicates(np.zeros_like(is_on_path), cost), (len(cost), 1)
    orders = MediatorOrders(first, outcome, sets, np.tile(~is_on_path, repeats), np.tile(nodes, repeats))
    if (is_accepted := cost <= add_tie_margin(limit)).any():
        yield orders.select(is_accepted)


def _iterate_plausible_orders(
    question: Question, costs: GaussianCosts, get_limit: LimitFunction, get_zero_limit: LimitFunction
) -> Iterator[MediatorOrders | StructuralZeros]:
    """Yield the partial orders from whichever changed cause comes first, up to the outcome."""
    outcome, shifts, lattice = int(question.pairs[0, 1]), question.shifts, costs.search_lattice(get_limit)
    limit, zero_limit = get_limit(lattice.min_cost), add_tie_margin(get_zero_limit(lattice.min_cost))
    is_changed, is_free = _find_changed_causes(shifts), np.isnan(shifts)
    # Swapping a node with one that is set changes the effect, even where it does not change the fit.
    interchangeable = costs.likelihood.interchangeable & is_free & is_free[:, None]
    search = MediatorOrderSearch(question.knowledge, lattice, limit, zero_limit, interchangeable, _MAX_PARTIAL_ORDERS)
    for first in np.flatnonzero(is_changed).tolist():
        for steps in lattice.iterate_steps(first, limit):
            steps = steps.select(~steps.predecessors[:, is_changed].any(axis=1))
            is_upstream = steps.predecessors[:, outcome]
            is_zero = is_upstream & (steps.total <= zero_limit[steps.replicate])
            yield StructuralZeros(first, np.array([outcome]), steps.replicate, is_zero[:, None])
            steps = steps.select(~is_upstream)
            yield from search.convert_chains(steps, first, outcome, search.find_chains(steps, outcome), shifts)


def _find_changed_causes(shifts: Floats) -> Mask:
    return np.nan_to_num(shifts) != 0
