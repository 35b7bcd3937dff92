"""Which random effects interact in the log-likelihood, and an order of elimination that keeps their Hessian sparse.

Dependence is found by group testing, so it needs no rule for any operation: perturb the inputs whose code has a given
bit, and see which outputs change. That takes two evaluations for each bit of an index.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pplci.arrays import Floats, Ints, Mask
from pplci.errors import BudgetError, ModelError, format_names
from pplci.likelihood.compiled.graph import Block, ModelGraph

MAX_ROUNDS = 500
"""Each round of elimination costs a few gradients in every evaluation of the marginal likelihood."""
_MAX_HESSIAN_ENTRIES = 20_000_000
_PERTURBATION = 0.1
_PROBE_ATTEMPTS = 8


class Dependence(NamedTuple):
    """By output, the bits that are 1 in the code of some input that it depends on, and the bits that are 0 in one."""

    ones: Ints
    zeros: Ints

    @property
    def is_dependent(self) -> Mask:
        return (self.ones | self.zeros) != 0

    @property
    def ambiguous_bits(self) -> Ints:
        return self.ones & self.zeros

    def select(self, outputs: slice | Ints) -> Dependence:
        return Dependence(self.ones[outputs], self.zeros[outputs])


class EffectStructure(NamedTuple):
    """The sparsity of the effects' Hessian."""

    rounds: Ints
    """`(effect,)`: when each is eliminated. An effect has at most one neighbor in each later round."""
    earlier: Ints
    later: Ints
    """`(entry,)`: the two effects of each off-diagonal entry that may be nonzero."""
    groups: Ints
    """`(effect,)`: the connected components."""
    term_groups: Ints | None
    """`(term,)`: each term's component, or -1 if it has no effect. None if some term sums over several components."""

    @property
    def round_count(self) -> int:
        return int(self.rounds.max()) + 1


def find_structure(graph: ModelGraph) -> EffectStructure:
    """Probe at a random point, where no dependence vanishes by coincidence."""
    point, effects = _draw_probe_point(graph)

    def compute_gradient(values: Floats) -> Floats:
        return graph.differentiate(point, values, 1.0, None).effects

    blocks = graph.effect_blocks
    codes = {block.variable: _build_gray_codes(block.shape) for block in blocks}
    dependence = {
        block.variable: _probe_dependence(compute_gradient, effects, block.indices, codes[block.variable])
        for block in blocks
    }
    entries = []
    for first, second in itertools.combinations_with_replacement(blocks, 2):
        sides = [
            _Side(block, codes[block.variable], dependence[other.variable].select(block.indices))
            for block, other in ((first, second), (second, first))
        ]
        entries.append(_list_entries(*sorted(sides, key=_Side.count_candidates)))
    rows, columns = np.concatenate(entries, axis=1)
    adjacency = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(effects),) * 2)
    adjacency = _remove_diagonal(adjacency + adjacency.T)
    rounds = _assign_rounds(adjacency, blocks)
    groups = connected_components(adjacency, directed=False)[1].astype(int)

    terms = _probe_dependence(lambda values: graph.evaluate(point, values, 1.0), effects, slice(None), groups)
    term_groups = None if terms.ambiguous_bits.any() else np.where(terms.is_dependent, terms.ones, -1)
    rows, columns = adjacency.nonzero()
    is_ordered = rounds[rows] < rounds[columns]
    return EffectStructure(rounds, rows[is_ordered], columns[is_ordered], groups, term_groups)


def _draw_probe_point(graph: ModelGraph) -> tuple[Floats, Floats]:
    rng = np.random.default_rng(0)
    for scale in _PERTURBATION * 0.1 ** np.arange(_PROBE_ATTEMPTS):
        point, effects = (
            start + scale * rng.random(len(start)) for start in (graph.initial_point, graph.initial_effects)
        )
        if np.isfinite(graph.differentiate(point, effects, 1.0, None).effects).all():
            return point, effects
    raise ModelError("The likelihood is not finite near the initial values. Give the variables an initval.")


def _build_gray_codes(shape: tuple[int, ...]) -> Ints:
    """`(element,)`: each axis has its own bits, and neighbors along an axis differ in one, as a series needs."""
    codes = np.zeros(shape, int)
    for indices, length in zip(np.indices(shape), shape, strict=True):
        codes = codes << (length - 1).bit_length() | indices ^ indices >> 1
    return codes.ravel()


def _probe_dependence(function: Callable[[Floats], Floats], values: Floats, inputs: slice, codes: Ints) -> Dependence:
    """Find how the outputs of `function` depend on `values[inputs]`, whose elements have these `codes`."""
    baseline, rng = function(values), np.random.default_rng(0)
    dependence = Dependence(np.zeros(len(baseline), int), np.zeros(len(baseline), int))
    for bit in range(max(int(codes.max()).bit_length(), 1)):
        for bit_value, bits in ((1, dependence.ones), (0, dependence.zeros)):
            perturbed = values.copy()
            perturbed[inputs] += _PERTURBATION * rng.uniform(0.5, 1, len(codes)) * (codes >> bit & 1 == bit_value)
            bits[function(perturbed) != baseline] |= 1 << bit
    return dependence


class _Side(NamedTuple):
    """One of the two variables of a block of the Hessian."""

    block: Block
    codes: Ints
    dependence: Dependence
    """Of its gradient on the other variable."""

    def count_candidates(self) -> int:
        return int((1 << np.bitwise_count(self.dependence.ambiguous_bits).astype(int)) @ self.dependence.is_dependent)


def _list_entries(side: _Side, other: _Side) -> Ints:
    """Return `(2, entry)`: the pairs of effects in which each has a code that the other may depend on."""
    if side.count_candidates() > _MAX_HESSIAN_ENTRIES:
        raise _build_budget_error([side.block, other.block])
    rows, ambiguous = np.flatnonzero(side.dependence.is_dependent), side.dependence.ambiguous_bits
    candidates = (side.dependence.ones & ~ambiguous)[rows]
    for bit in range(int(ambiguous.max()).bit_length()):
        is_split = ambiguous[rows] >> bit & 1 == 1
        rows, candidates = np.append(rows, rows[is_split]), np.append(candidates, candidates[is_split] | 1 << bit)
    indices_by_code = np.full(2 << int(other.codes.max()).bit_length(), -1)
    indices_by_code[other.codes] = np.arange(len(other.codes))
    columns = indices_by_code[candidates]
    reverse, codes = other.dependence.select(columns), side.codes[rows]
    is_entry = (columns >= 0) & reverse.is_dependent & ((codes ^ reverse.ones) & ~reverse.ambiguous_bits == 0)
    return np.array([side.block.indices.start + rows[is_entry], other.block.indices.start + columns[is_entry]])


def _remove_diagonal(matrix: sparse.csr_array) -> sparse.csr_array:
    return (sparse.triu(matrix, 1) + sparse.tril(matrix, -1)).tocsr()


def _assign_rounds(adjacency: sparse.csr_array, blocks: list[Block]) -> Ints:
    """Multiple minimum-degree elimination. Nested factors take a round each, and a series about log(length)."""
    rounds, rng = np.zeros(adjacency.shape[0], int), np.random.default_rng(0)
    remaining = np.arange(len(rounds))
    for current in range(MAX_ROUNDS):
        degrees = np.diff(adjacency.indptr)
        if (degrees == len(remaining) - 1).all() and current + len(remaining) <= MAX_ROUNDS:
            rounds[remaining] = current + np.arange(len(remaining))
            return rounds
        is_selected = _select_independent_set(adjacency, degrees + rng.random(len(degrees)))
        rounds[remaining[is_selected]] = current
        remaining, kept_rows = remaining[~is_selected], adjacency[~is_selected]
        if not len(remaining):
            return rounds
        eliminated = kept_rows[:, is_selected]
        adjacency = _remove_diagonal(kept_rows[:, ~is_selected] + eliminated @ eliminated.T)
        if adjacency.nnz > _MAX_HESSIAN_ENTRIES or np.diff(adjacency.indptr).min() > MAX_ROUNDS:
            break
    raise _build_budget_error(blocks)


def _select_independent_set(adjacency: sparse.csr_array, priorities: Floats) -> Mask:
    """Luby's algorithm for a maximal independent set that prefers low `priorities`, `(node,)`."""
    rows, columns = adjacency.nonzero()
    is_selected, is_open = np.zeros(len(priorities), bool), np.ones(len(priorities), bool)
    while is_open.any():
        is_minimum = is_open.copy()
        is_minimum[rows[is_open[columns] & (priorities[columns] < priorities[rows])]] = False
        is_selected |= is_minimum
        is_open &= ~is_minimum
        is_open[rows[is_minimum[columns]]] = False
    return is_selected


def _build_budget_error(blocks: list[Block]) -> BudgetError:
    names = format_names(dict.fromkeys(block.variable.name for block in blocks))
    return BudgetError(
        f"Integrating out {names} couples more than {MAX_ROUNDS} effects, which is the limit. For a Gaussian process, "
        "use pm.gp.Marginal or pm.gp.HSGP. For crossed factors, the limit applies to all but the largest."
    )
