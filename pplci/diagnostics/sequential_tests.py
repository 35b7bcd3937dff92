"""Test a linear model one variable at a time, along a causal order.

`OrderTester` searches for an order of a DAG whose variables all pass. `SeparationTester` tests what a graph with latent
confounders or undirected edges implies. `restrict_to_neighborhoods` makes a problem small enough to need no search.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.statistics import compute_statistics
from pplci.data.storage import Block
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.findings import (
    CONFOUNDING,
    MECHANISM_SHIFT,
    Finding,
    HypothesisFamily,
    Residuals,
    adjust_pvalue,
    collect_tested_kinds,
    select_strongest,
)
from pplci.diagnostics.node_tests import LocalMarkovClaim, NodeTester
from pplci.diagnostics.score_tests import Normality
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import GraphMatrices, find_district, find_invalidating_targets, sort_topologically
from pplci.graph.orientation import find_consistent_order
from pplci.numerics.grouping import group_equal_rows
from pplci.problem.problem import Problem
from pplci.problem.requirements import ProblemFeature
from pplci.structure.order_tests import compute_deviance_limit

_ACCEPTANCE_PVALUE = 0.1
"""A variable with a p-value above this takes a position without the other candidates being tested."""
_DEVIANCE_TOLERANCE = 1e-4
"""Deviances this close differ only by rounding, which depends on the units and the order of the columns."""
_NEIGHBORHOOD_RESTARTS = 3
"""With so many variables that only neighbors are tested, one greedy search often reaches a dead end."""
_NEIGHBOR_COUNT = 12
MIN_NEIGHBORHOOD_OBSERVATIONS = 50
"""The tests of a variable with all its neighbors need about this many."""
_MAX_NEIGHBORHOOD_ELEMENTS = 1_000_000
"""Observations times variables. Of more observations, a systematic sample is tested."""
_FIRST_REPLICATE = np.zeros(1, int)


class OrderTester:
    """Tests whether any plausible order passes the tests of all its variables.

    A wrong order can fail although the model holds: with skewed errors, a regression in the reverse direction is
    nonlinear. So if the maximum-likelihood order fails, another is built greedily from the last position to the first.
    It counts only if the order test does not reject it. Missing a passing order is a type I error, which widens a set.
    """

    def __init__(self, problem: Problem, neighbors: Mask | None = None, tests_binary_variance: bool = True) -> None:
        """With `neighbors`, `(variable, neighbor)`, a variable is regressed only on those of its predecessors."""
        self._problem, self._tests_binary_variance = problem, tests_binary_variance
        self._neighbors = np.ones((problem.variable_count,) * 2, bool) if neighbors is None else neighbors
        self._restart_count = 1 if neighbors is None else _NEIGHBORHOOD_RESTARTS
        # The caches are keyed by a variable and its predecessors.
        self._pvalues: dict[tuple[int, bytes], Floats] = {}
        """`(replicate,)`: -1 where not yet computed."""
        self._normality: dict[tuple[int, bytes], Normality] = {}
        """With fields `(replicate,)`."""
        self._first_replicate_tests: dict[tuple[int, bytes], list[HypothesisFamily]] = {}

    def search_orders(self, level: float, is_decided: Mask, initial_orders: Ints | None = None) -> tuple[Floats, Ints]:
        """The best p-value, `(replicate,)` or NaN without a test, and its order, `(replicate, position)`.

        Another order is sought where the first fails at `level`, except in the replicates that `is_decided` marks.
        `initial_orders` breaks ties in the likelihood. Without it, the variables' names do.
        """
        problem = self._problem
        limit = compute_deviance_limit(problem, level)
        best = self._order_by_name() if initial_orders is None else initial_orders.copy()
        if limit is not None:
            minimum = limit.lattice.min_cost
            tolerance = limit.costs.deviance_scale.compute_limit(minimum, _DEVIANCE_TOLERANCE) - minimum
            best = limit.lattice.find_best_order(best, tolerance)
        pvalue = self._compute_order_pvalues(best, np.arange(len(best)))
        failing = np.flatnonzero((pvalue < level) & ~is_decided)
        if problem.knowledge.has_one_graph or not failing.size:
            return pvalue, best
        other = best.copy()
        for _ in range(self._restart_count):
            other[failing] = self._rebuild_orders(other[failing], failing, level)
            plausible = failing if limit is None else failing[limit.is_within_limit(other)[failing]]
            other_pvalue = self._compute_order_pvalues(other[plausible], plausible)
            is_better = other_pvalue > pvalue[plausible]
            improved = plausible[is_better]
            pvalue[improved], best[improved] = other_pvalue[is_better], other[improved]
            failing = failing[pvalue[failing] < level]
            if not failing.size:
                break
            # A variable that fails has lost a parent to a later position. Reversed, it is tried before that parent.
            other = other[:, ::-1].copy()
        return pvalue, best

    def get_normality(self, orders: Ints) -> Normality:
        """With fields `(replicate, variable)`, along `orders` that `search_orders` has returned."""
        normality = Normality.create_empty(orders.shape)
        for position, nodes in enumerate(orders.T):
            predecessors = self._get_predecessors(orders, position)
            for group in group_equal_rows(np.column_stack((nodes, predecessors))):
                node = int(nodes[group[0]])
                if cached := self._normality.get((node, predecessors[group[0]].tobytes())):
                    for field, values in zip(normality, cached, strict=True):
                        field[group, node] = values[group]
        return normality

    def list_findings(self, order: Ints) -> list[Finding]:
        """Of the first replicate along `order`: the strongest test of each kind, variable and regime."""
        strongest = select_strongest(self._problem, self._get_first_replicate_tests(order))
        for finding in self._find_reversed_effects(list(strongest.values()), order):
            strongest.setdefault(finding[:3], finding)
        return list(strongest.values())

    def get_tested_kinds(self, order: Ints) -> set[str]:
        """The kinds of departure that the first replicate could show along `order`."""
        return collect_tested_kinds(self._get_first_replicate_tests(order))

    def _get_first_replicate_tests(self, order: Ints) -> list[list[HypothesisFamily]]:
        by_node = []
        for position, node in enumerate(order.tolist()):
            predecessors = self._get_predecessors(order[None], position)[0]
            key = node, predecessors.tobytes()
            if key not in self._first_replicate_tests:
                self._first_replicate_tests[key] = self._build_tester(node, predecessors, _FIRST_REPLICATE).run_tests()
            by_node.append(self._first_replicate_tests[key])
        return by_node

    def compute_residuals(self, order: Ints) -> dict[str, Residuals]:
        """Of the first replicate along `order`, for each variable that has enough observations."""
        by_name = {}
        for position, node in enumerate(order.tolist()):
            tester = self._build_tester(node, self._get_predecessors(order[None], position)[0], _FIRST_REPLICATE)
            if residuals := tester.get_residuals():
                by_name[self._problem.data.variables[node]] = residuals
        return by_name

    def _build_tester(self, node: int, predecessors: Mask, replicates: Ints) -> NodeTester:
        claim = LocalMarkovClaim.from_predecessors(self._problem, node, predecessors)
        return NodeTester(self._problem, claim, replicates, self._tests_binary_variance)

    def _get_predecessors(self, orders: Ints, position: int) -> Mask:
        """`(order, variable)`, among the neighbors. In a single graph they are all the non-descendants."""
        knowledge, nodes = self._problem.knowledge, orders[:, position]
        if knowledge.has_one_graph:
            is_self = np.arange(knowledge.variable_count) == nodes[:, None]
            return ~(knowledge.possible_ancestor_matrix[nodes] | is_self) & self._neighbors[nodes]
        return (orders.argsort(axis=1) < position) & self._neighbors[nodes]

    def _find_reversed_effects(self, findings: list[Finding], order: Ints) -> Iterator[Finding]:
        """If `order` puts an experiment's target after a variable that it shifts, they disagree on that effect."""
        data, position = self._problem.data, order.argsort()
        regime_index = {str(regime): index for index, regime in enumerate(data.regimes)}
        for finding in findings:
            if finding.kind != MECHANISM_SHIFT or not finding.detail.startswith("level"):
                continue
            shifted, targets = data.index(finding.variable), np.flatnonzero(data.targeted[regime_index[finding.regime]])
            if len(targets) != 1:
                continue
            target = targets[0]
            may_have_path = self._problem.knowledge.possible_ancestor_matrix[target, shifted]
            if may_have_path and position[target] > position[shifted]:
                yield finding._replace(kind=CONFOUNDING, detail=f"effect of {data.variables[target]}")

    def _order_by_name(self) -> Ints:
        """A permitted order for each replicate. Names break ties, so it does not depend on the order of the columns."""
        data, knowledge = self._problem.data, self._problem.knowledge
        order = np.lexsort((np.array(data.variables), knowledge.precedes.sum(axis=0)))
        return np.tile(order, (data.replicates, 1))

    def _compute_order_pvalues(self, orders: Ints, replicates: Ints) -> Floats:
        size = self._problem.variable_count
        by_position = [
            self._compute_node_pvalues(orders[:, position], self._get_predecessors(orders, position), replicates)
            for position in range(size)
        ]
        return adjust_pvalue(np.fmin.reduce(by_position, axis=0), size)

    def _compute_node_pvalues(self, nodes: Ints, predecessors: Mask, replicates: Ints) -> Floats:
        """For one variable and its `predecessors` in each of the `replicates`."""
        pvalue = np.empty(len(nodes))
        for group in group_equal_rows(np.column_stack((nodes, predecessors.astype(int)))):
            node, group_predecessors, selected = int(nodes[group[0]]), predecessors[group[0]], replicates[group]
            key = node, group_predecessors.tobytes()
            cached = self._pvalues.setdefault(key, np.full(self._problem.data.replicates, -1.0))
            missing = selected[cached[selected] < 0]
            if missing.size:
                tester = self._build_tester(node, group_predecessors, missing)
                families = tester.run_tests()
                if normality := tester.assess_normality():
                    stored = self._normality.setdefault(key, Normality.create_empty(len(cached)))
                    stored.is_rejected[missing], stored.kurtosis_z[missing] = normality
                if missing[0] == 0:
                    self._first_replicate_tests[key] = families
                by_family = [adjust_pvalue(family.pvalue.min(axis=1), len(family.details)) for family in families]
                cached[missing] = adjust_pvalue(np.min(by_family, axis=0), len(by_family)) if by_family else np.nan
            pvalue[group] = cached[selected]
        return pvalue

    def _rebuild_orders(self, orders: Ints, replicates: Ints, level: float) -> Ints:
        """Fill each position, from the last, with a variable that passes. Those late in `orders` are tried first."""
        size, precedes = self._problem.variable_count, self._problem.knowledge.precedes
        orders, active = orders.copy(), np.arange(len(orders))
        for position in range(size - 1, 0, -1):
            remaining = orders[active].argsort(axis=1) <= position
            best_pvalue, best_position = np.full(len(active), -1.0), np.full(len(active), position)
            for candidate in range(position, -1, -1):
                nodes = orders[active, candidate]
                tried = np.flatnonzero((best_pvalue < _ACCEPTANCE_PVALUE) & ~(precedes[nodes] & remaining).any(axis=1))
                nodes = nodes[tried]
                predecessors = remaining[tried] & (np.arange(size) != nodes[:, None]) & self._neighbors[nodes]
                pvalue = self._compute_node_pvalues(nodes, predecessors, replicates[active[tried]])
                pvalue = np.nan_to_num(pvalue, nan=1)
                is_better = pvalue > best_pvalue[tried]
                best_pvalue[tried[is_better]], best_position[tried[is_better]] = pvalue[is_better], candidate
            for row, start in zip(active, best_position, strict=True):
                orders[row, start : position + 1] = np.roll(orders[row, start : position + 1], -1)
            active = active[adjust_pvalue(best_pvalue, size) >= level]
        return orders


class SeparationTester:
    """Tests the conditional independences of a graph with latent confounders or undirected edges.

    A confounded variable is independent of earlier ones given its Markov blanket, not its parents (Richardson 2003).
    And the DAGs of a CPDAG share their separations, but not their mechanisms. So only a variable whose parents are
    known, and that has no latent confounder, has its mechanism tested as in a DAG.
    """

    def __init__(self, problem: Problem, tests_binary_variance: bool = True) -> None:
        self._problem, replicate_count = problem, problem.data.replicates
        self.order, claims = iterate_graph_claims(problem)
        self._by_claim: list[list[HypothesisFamily]] = []
        self._normality = Normality.create_empty((replicate_count, problem.variable_count))
        assessed_nodes: set[int] = set()
        for claim in claims:
            tester = NodeTester(problem, claim, np.arange(replicate_count), tests_binary_variance)
            if families := tester.run_tests(in_dag=False):
                self._by_claim.append(families)
            if claim.node not in assessed_nodes and (normality := tester.assess_normality()):
                assessed_nodes.add(claim.node)
                for field, values in zip(self._normality, normality, strict=True):
                    field[:, claim.node] = values

    def compute_pvalue(self) -> Floats:
        """`(replicate,)`: NaN if the graph implies nothing that the data can test."""
        by_family = [
            adjust_pvalue(family.pvalue.min(axis=1), len(family.details) * len(families) * len(self._by_claim))
            for families in self._by_claim
            for family in families
        ]
        return np.min(by_family, axis=0) if by_family else np.full(self._problem.data.replicates, np.nan)

    def get_normality(self, orders: Ints) -> Normality:
        """With fields `(replicate, variable)`, from each variable's first regression."""
        return self._normality

    def list_findings(self, order: Ints) -> list[Finding]:
        """Of the first replicate. They do not depend on `order`."""
        return list(select_strongest(self._problem, self._by_claim).values())

    def get_tested_kinds(self, order: Ints) -> set[str]:
        """The kinds of departure that the first replicate could show. They do not depend on `order`."""
        return collect_tested_kinds(self._by_claim)


def iterate_graph_claims(problem: Problem) -> tuple[Ints, Iterator[LocalMarkovClaim]]:
    """A causal order of the declared graph, and what the graph implies along it."""
    if ProblemFeature.UNDIRECTED_EDGES in problem.features:
        order = find_consistent_order(problem.pdag)
        return order, _iterate_pdag_claims(problem, order)
    order = sort_topologically(problem.projection.directed)
    return order, _iterate_admg_claims(problem, order)


def _iterate_admg_claims(problem: Problem, order: Ints) -> Iterator[LocalMarkovClaim]:
    """Every separable pair is tested once. If any set separates a pair, so does a subset of their ancestors."""
    graph, targeted, position = problem.projection, problem.data.targeted, order.argsort()
    is_ancestor = graph.ancestor_matrix
    for node in order.tolist():
        if not graph.bidirected[node].any():
            parents = graph.directed[:, node]
            yield LocalMarkovClaim(node, parents, ~is_ancestor[node] & ~parents, ~targeted[:, node])
            continue
        earlier = np.flatnonzero(position < position[node])
        # The blanket among all the earlier variables separates most of them at once.
        blankets = np.tile(_find_markov_blanket(graph, node, position <= position[node]), (len(earlier), 1))
        is_inside = blankets[np.arange(len(earlier)), earlier]
        joint_ancestors = is_ancestor.T[earlier[is_inside]] | is_ancestor[:, node]
        blankets[is_inside] = _find_markov_blanket(graph, node, joint_ancestors)
        is_separable = ~blankets[np.arange(len(earlier)), earlier]
        by_blanket: dict[bytes, tuple[Mask, Mask]] = {}
        for other, blanket in zip(earlier[is_separable], blankets[is_separable], strict=True):
            by_blanket.setdefault(blanket.tobytes(), (blanket, np.zeros(graph.node_count, bool)))[1][other] = True
        if not by_blanket:
            by_blanket[b""] = _find_markov_blanket(graph, node, is_ancestor[:, node]), np.zeros(graph.node_count, bool)
        for blanket, separated in by_blanket.values():
            regimes: Mask = np.ones(len(targeted), bool)
            if targeted.any():
                regimes = ~np.any(targeted[:, find_invalidating_targets(graph, node, blanket | separated)], axis=1)
            yield LocalMarkovClaim(node, blanket, separated, regimes, is_mechanism=False)


def _find_markov_blanket(graph: GraphMatrices, node: int, ancestral_sets: Mask) -> Mask:
    """Within each of the `ancestral_sets`, `(..., variable)`, which contain no child of `node`."""
    district = find_district(graph, np.broadcast_to(graph.to_mask(node), ancestral_sets.shape), ancestral_sets)
    return (district | graph.get_parents(district)) & ~graph.to_mask(node)


def _iterate_pdag_claims(problem: Problem, order: Ints) -> Iterator[LocalMarkovClaim]:
    """Along one of the DAGs. They differ in which regimes share a regression, so one regime is used."""
    graph, data, position = problem.pdag, problem.data, order.argsort()
    single_regime = np.arange(len(data.counts)) == np.lexsort((data.counts, ~data.targeted.any(axis=1)))[-1]
    for node in order.tolist():
        is_earlier = position < position[node]
        parents = is_earlier & (graph.directed | graph.undirected)[:, node]
        if graph.undirected[node].any():
            yield LocalMarkovClaim(node, parents, is_earlier & ~parents, single_regime, is_mechanism=False)
        else:
            # Its parents are the same in every DAG, and so are its descendants.
            yield LocalMarkovClaim(node, parents, is_earlier & ~parents, ~data.targeted[:, node])


class NeighborhoodProblem(NamedTuple):
    """The part of a problem that can be checked without a search over orders."""

    problem: Problem
    """Of the tested observations. Every order of its model has the same likelihood."""
    neighbors: Mask
    """`(variable, neighbor)`."""
    omissions: str
    """What the full check would also have tested."""


def restrict_to_neighborhoods(problem: Problem) -> NeighborhoodProblem | None:
    """For a problem with too many orders. None without enough observational data.

    On observational data every order of a Gaussian model fits, and so does every subset of its variables. So each
    variable can be tested given a few neighbors. They are selected from the covariances, of which the tests are
    independent.
    """
    data, knowledge = problem.data, problem.knowledge
    counts = data.counts * ~data.targeted.any(axis=1)
    if counts.max() < MIN_NEIGHBORHOOD_OBSERVATIONS or data.replicates > 1:
        return None
    sample = _sample_regime(problem, int(counts.argmax()))
    order_only = BackgroundKnowledge(knowledge.allowed | knowledge.forbidden, knowledge.precedes, knowledge.required)
    restricted = Problem(sample, replace(problem.model, variances="unequal"), order_only, problem.declared)
    is_omitted = {
        "the comparison of regimes": len(data.regimes) > 1,
        "the forbidden edges": knowledge.forbidden.any(),
        "the equal variances": problem.equal_variances,
        f"curves in any but a variable's {_NEIGHBOR_COUNT} closest neighbours": True,
        f"all but {len(sample):,} rows": len(sample) < counts.max(),
    }
    return NeighborhoodProblem(restricted, _find_neighbors(restricted), "; ".join(filter(is_omitted.get, is_omitted)))


def _sample_regime(problem: Problem, regime: int) -> Dataset:
    data, subsample = problem.data, problem.subsample
    rows = np.flatnonzero(subsample.codes == regime)
    sample_size = min(len(rows), _MAX_NEIGHBORHOOD_ELEMENTS // problem.variable_count)
    rows = rows[np.linspace(0, len(rows) - 1, sample_size).astype(int)]
    if data.context.is_tied_to_rows:  # Such a dataset is never subsampled, so the indices are those of its rows.
        return data.select_rows(np.isin(np.arange(len(data)), rows))
    values = subsample.values.take(rows, axis=2) + problem.summary.shift[:, :, None]
    block = Block(values, np.zeros(len(rows), np.uint16))
    statistics = compute_statistics([block], data.shift, 1)
    return Dataset.from_parts(data.variables, (data.regimes[regime],), [block], statistics, data.notes)


def _find_neighbors(problem: Problem) -> Mask:
    """Those with the greatest partial correlations. A ridge keeps these defined if the covariance is singular."""
    (factor,), (df,) = problem.data.summary.pool(_FIRST_REPLICATE, np.ones((1, 1), bool))
    centered = factor[1:, 1:]
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    standardized = centered / np.where(norms > 0, norms, np.inf)
    precision = np.linalg.inv(standardized @ standardized.T + np.eye(problem.variable_count) / max(df, 1))
    strength = precision**2 / precision.diagonal()
    np.fill_diagonal(strength, -1.0)
    return (-strength).argsort(axis=1).argsort(axis=1) < _NEIGHBOR_COUNT
