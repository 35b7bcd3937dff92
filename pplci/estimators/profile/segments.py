"""Gaussian candidates whose effect depends on the order of the mediators.

Each order is solved as a chain. Where they are too many, every segment of `pplci.search.chains` gets a bound, and those
with the most extreme bounds are solved, up to a limit on the work. So the set contains the exact one, and is exact if
the remaining bounds lie within what was solved.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from pplci.answers.candidates import Candidates
from pplci.answers.diagnostics import describe_outer_bound
from pplci.answers.intervals import AdjustmentSets, IntervalTable, SetBuilder
from pplci.arrays import Floats, Ints, Mask
from pplci.errors import BudgetError
from pplci.likelihood.gaussian.chain_bounds import ChainBounds
from pplci.likelihood.gaussian.chains import CONVERGENCE_FAILURE_NOTE, MediatorChains, fit_chains
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.likelihood.gaussian.likelihood import DevianceScale
from pplci.numerics.grouping import group_equal_rows
from pplci.problem.question import Question
from pplci.search.chains import Chains, build_segment_layers, expand_segments
from pplci.search.lattice import Steps, add_tie_margin
from pplci.search_limits import SearchLimits
from pplci.structure.orders import MediatorOrders, MediatorOrderSearch

MAX_LINKS = 3_000_000
"""Enough for all the orders of 14 variables."""
MAX_SOLVER_WORK = 2_000_000
"""In chains times their length cubed."""
_COST_BAND_COUNT = 12
"""Chains are grouped only within one band of cost, if `MAX_LINKS` allows."""
_PILOT_SEGMENT_COUNT = 24
"""On each side, the best chains of so many segments are solved first, which gives an inner bound on the exact set."""
_MAX_EXHAUSTIVE_WORK = 1_500_000
"""In chains times their length cubed. Up to this, every chain is solved."""
_MAX_FALLBACK_PARTIAL_ORDERS = 2_000_000
"""Applies where even the bounds would take too long."""
_FIRST_BATCH_SIZE = 64
"""For each replicate. Once the widest chains are solved, most others lie within their union and need no solving."""
_RADIUS_TOLERANCE = 1e-10
"""Relative, and well below the error of the solves whose root is sought."""


class ChainCandidates(NamedTuple):
    """Orders whose effect may run through mediators, so that their endpoints must be solved for."""

    orders: MediatorOrders
    chains: MediatorChains
    limit: Floats
    """`(replicate,)`."""
    deviance_scale: DevianceScale

    @classmethod
    def fit_orders(cls, costs: GaussianCosts, orders: MediatorOrders, limit: Floats) -> ChainCandidates:
        chains = fit_chains(costs.likelihood, orders.sets.replicate, orders.other_nodes, orders.cause, orders.nodes)
        return cls(orders, chains, limit, costs.deviance_scale)

    @property
    def _has_mediators(self) -> bool:
        return self.orders.nodes.shape[1] > 1

    def _add_intervals(self, builder: SetBuilder, indices: Ints, below: Floats, above: Floats) -> None:
        orders, estimate = self.orders, self.chains.estimate[indices]
        lower, upper = (estimate - below)[:, None], (estimate + above)[:, None]
        builder.add_intervals(orders.cause, np.array([orders.outcome]), orders.sets.select(indices), lower, upper)

    def _add_estimates(self, builder: SetBuilder) -> None:
        orders = self.orders
        unit_radius = np.sqrt(self.deviance_scale.compute_cost_derivative(orders.sets.score))
        estimate, standard_error = self.chains.estimate, self.chains.compute_wald_distance(unit_radius)
        builder.add_estimates(orders.cause, np.array([orders.outcome]), estimate[:, None], standard_error[:, None])

    def add_to(self, builder: SetBuilder) -> None:
        if len(builder.zero) == 1:
            self._add_estimates(builder)
        sets, estimate = self.orders.sets, self.chains.estimate
        radius = np.sqrt(np.maximum(self.limit[sets.replicate] - sets.score, 0))
        bound = self.chains.bound_distance(radius)
        if not self._has_mediators:
            self._add_intervals(builder, np.arange(len(bound)), bound, bound)
            return
        key = builder.get_key(sets.replicate, self.orders.cause, self.orders.outcome)
        widest_first = bound.argsort()[::-1]
        for batch in filter(len, np.split(widest_first, [_FIRST_BATCH_SIZE * len(builder.zero)])):
            solved = builder.merge_intervals()
            is_outside = solved.locate(key[batch], (estimate - bound)[batch], (estimate + bound)[batch]) < 0
            below, above = np.zeros((2, len(batch)))
            if is_outside.any():
                indices, signs = np.tile(batch[is_outside], 2), np.repeat([-1.0, 1.0], is_outside.sum())
                distance, has_failed = self.chains.select(indices).maximize_distance(radius[indices], signs)
                below[is_outside], above[is_outside] = distance.reshape(2, -1)
                if has_failed.any():
                    builder.add_note(CONVERGENCE_FAILURE_NOTE, failure=True)
            self._add_intervals(builder, batch, below, above)

    def evaluate_deviance(self, values: Floats) -> Floats:
        from scipy.optimize.elementwise import find_root

        # Start from an upper bound on the cost, and solve only the chains that might improve on it.
        chains, score = self.chains, self.orders.sets.score
        min_cost, unsolved = np.empty(len(values)), []
        for value_index, value in enumerate(values):
            distance = np.abs(value - chains.estimate)
            min_cost[value_index] = (score + chains.bound_cost(distance)).min()
            radius = np.sqrt(np.maximum(min_cost[value_index] - score, 0))
            may_improve = (chains.bound_distance(radius) > distance) & ~chains.is_unidentified
            unsolved += [(value_index, index, radius[index]) for index in np.flatnonzero(may_improve)]
        if not unsolved or not self._has_mediators:
            return min_cost
        value_indices, chain_indices, max_radius = map(np.array, zip(*unsolved, strict=True))
        offset = values[value_indices] - chains.estimate[chain_indices]

        def compute_overshoot(radius: Floats, active: Floats) -> Floats:
            indices = active.astype(int)
            signs = np.where(offset[indices] < 0, -1.0, 1.0)
            distance, _ = chains.select(chain_indices[indices]).maximize_distance(radius, signs)
            return distance - np.abs(offset[indices])

        bracket, tolerances = (np.zeros(len(unsolved)), max_radius), {"xrtol": _RADIUS_TOLERANCE}
        roots = find_root(compute_overshoot, bracket, args=(np.arange(len(unsolved)),), tolerances=tolerances)
        np.fmin.at(min_cost, value_indices, score[chain_indices] + np.where(roots.success, roots.x, max_radius) ** 2)
        return min_cost


class BoundedSegments(NamedTuple):
    """The `Candidates` of one pair's unsolved segments. The arrays' first axis is the segment."""

    cause: int
    outcome: int
    sets: AdjustmentSets
    radius: Floats
    at_estimate: Floats
    at_limit: Floats
    """As in `EffectBounds`."""
    may_be_zero: Mask

    @classmethod
    def concatenate(cls, parts: list[BoundedSegments]) -> BoundedSegments:
        sets = AdjustmentSets._make(map(np.concatenate, zip(*(part.sets for part in parts), strict=True)))
        return cls(*parts[0][:2], sets, *map(np.concatenate, zip(*(part[3:] for part in parts), strict=True)))

    def add_to(self, builder: SetBuilder) -> None:
        """Must follow all the pair's solved chains, against which it measures its excess width."""
        key, (lower, upper) = builder.get_key(self.sets.replicate, self.cause, self.outcome), self.at_limit.T
        solved, outcomes = builder.merge_intervals(), np.array([self.outcome])
        widens = (solved.locate(key, lower, upper) < 0) | (self.may_be_zero & ~builder.zero.ravel()[key])
        if not widens.any():
            return
        builder.add_intervals(self.cause, outcomes, self.sets.select(widens), lower[widens, None], upper[widens, None])
        builder.add_zeros(self.cause, outcomes, self.sets.replicate, self.may_be_zero[:, None])
        if len(builder.zero) == 1:
            endpoints = solved.endpoints[solved.key == key[0]]
            inner = endpoints.min(initial=np.inf), endpoints.max(initial=-np.inf)
            outer = min(inner[0], lower.min()), max(inner[1], upper.max())
            diagnostics = describe_outer_bound("orders of the mediators", inner, outer)
            builder.diagnostics.record(self.cause, self.outcome, diagnostics)

    def evaluate_deviance(self, values: Floats) -> Floats:
        """It equals the limit at the bounds. Elsewhere, the root of the added cost is interpolated linearly."""
        min_cost = np.empty(len(values))
        with np.errstate(all="ignore"):
            for index, value in enumerate(values):
                fraction = np.fmax((value - self.at_estimate) / (self.at_limit - self.at_estimate), 0).max(axis=1)
                min_cost[index] = (self.sets.score + (fraction * self.radius) ** 2).min(initial=np.inf)
        return min_cost


def generate_chain_candidates(
    question: Question, costs: GaussianCosts, search: MediatorOrderSearch, pair: tuple[int, int], steps: Steps
) -> Iterator[Candidates]:
    """Solve every order of the mediators after the cause's `steps`, or bound them if they are too many."""
    with suppress(BudgetError):
        chains = search.find_chains(steps, pair[1])
        work = sum(len(batch.nodes) * batch.nodes.shape[1] ** 3 for batch in chains)
        if work <= _MAX_EXHAUSTIVE_WORK * len(search.limit):
            return _solve_chains(costs, search, pair, steps, chains)
    return chain.from_iterable(
        _bound_chains(question, costs, search, pair, steps.select(indices))
        for indices in group_equal_rows(steps.replicate[:, None])
    )


def _solve_chains(
    costs: GaussianCosts, search: MediatorOrderSearch, pair: tuple[int, int], steps: Steps, chains: list[Chains]
) -> Iterator[Candidates]:
    for batch in search.convert_chains(steps, *pair, chains):
        if isinstance(batch, MediatorOrders):
            yield ChainCandidates.fit_orders(costs, batch, search.limit)
        else:
            yield batch


def _bound_chains(
    question: Question, costs: GaussianCosts, search: MediatorOrderSearch, pair: tuple[int, int], steps: Steps
) -> Iterator[Candidates]:
    """`steps` are of one replicate. If even the segments are too many, enumerate the chains with a higher limit."""
    lattice, replicate, (cause, outcome) = search.lattice, int(steps.replicate[0]), pair
    limit = float(search.limit[replicate])
    build_layers = partial(build_segment_layers, lattice, steps.next_state, steps.total, outcome, limit)
    layers = build_layers(MAX_LINKS // 2, _COST_BAND_COUNT) or build_layers(MAX_LINKS, 1)
    if not layers:
        is_quick = question.problem.search_limits is SearchLimits.QUICK
        fallback = search if is_quick else replace(search, budget=_MAX_FALLBACK_PARTIAL_ORDERS)
        yield from _solve_chains(costs, search, pair, steps, fallback.find_chains(steps, outcome))
        return

    # For each layer: the cost from the outcome onwards, the segments within the limit, and their total cost.
    remaining_costs, segments, scores = [], [], []
    for layer in layers:
        outcome_cost, next_state = lattice.get_node_transitions(layer.state, outcome)
        remaining_costs.append(outcome_cost + lattice.suffix_cost[next_state])
        total = layer.prefix_cost + remaining_costs[-1]
        segments.append(np.flatnonzero(total <= add_tie_margin(np.array(limit))))
        scores.append(total[segments[-1]])
    bounds = ChainBounds(costs, lattice, replicate, pair, steps.predecessors)
    layer_bounds = bounds.bound_layers(layers, limit, segments, [limit - score for score in scores])

    # From here on, the segments of all layers are in one array.
    at_estimate, at_limit = map(np.concatenate, zip(*layer_bounds, strict=True))
    depth = np.arange(len(layers)).repeat([len(indices) for indices in segments])
    index_in_layer, score = np.concatenate(segments), np.concatenate(scores)
    origin = np.concatenate([layer.origin[indices] for layer, indices in zip(layers, segments, strict=True)])
    chain_counts = np.concatenate([layer.chain_count[indices] for layer, indices in zip(layers, segments, strict=True)])

    def solve_segments(selected: Ints, best_only: bool) -> Iterator[Candidates]:
        chains = []
        for last in np.unique(depth[selected]).tolist():
            indices = index_in_layer[selected[depth[selected] == last]]
            remaining_cost = remaining_costs[last][indices]
            chains.append(expand_segments(layers[: last + 1], indices, outcome, remaining_cost, limit, best_only))
        return _solve_chains(costs, search, pair, steps, chains)

    # The most extreme bounds may be loose, so the best-fitting segments are solved too.
    radius = np.sqrt(np.maximum(limit - score, 0))
    pilot = np.unique([key.argsort()[:_PILOT_SEGMENT_COUNT] for key in (at_limit[:, 0], -at_limit[:, 1], -radius)])
    inner = SetBuilder(question)
    for batch in solve_segments(pilot, best_only=True):
        batch.add_to(inner)
        yield batch
    key = inner.get_key(np.full(len(score), replicate), cause, outcome)
    solved = _select_segments_to_solve(inner.merge_intervals(), key, at_limit, work=chain_counts * (depth + 1) ** 3)
    yield from solve_segments(solved, best_only=False)

    rest = np.delete(np.arange(len(score)), solved)
    sets = AdjustmentSets(np.full(len(rest), replicate), steps.predecessors[origin[rest]], score[rest])
    # Without a direct edge, forbidden edges may block every path along some chain.
    may_be_zero = (sets.score <= search.zero_limit[replicate]) & ~search.knowledge.allowed[pair]
    yield BoundedSegments(cause, outcome, sets, radius[rest], at_estimate[rest], at_limit[rest], may_be_zero)


def _select_segments_to_solve(inner: IntervalTable, key: Ints, bounds: Floats, work: Floats) -> Ints:
    """Return the segments whose `bounds` extend beyond `inner`, furthest first, up to `MAX_SOLVER_WORK`."""
    outside = np.flatnonzero(inner.locate(key, bounds[:, 0], bounds[:, 1]) < 0)
    lower, upper = inner.endpoints.min(initial=np.inf), inner.endpoints.max(initial=-np.inf)
    with np.errstate(invalid="ignore"):
        extension = np.fmax(lower - bounds[outside, 0], bounds[outside, 1] - upper)
    outside = outside[(-extension).argsort(kind="stable")]
    return outside[work[outside].cumsum() <= MAX_SOLVER_WORK]
