"""Search limits, and the sets that can start an order."""

import itertools
import pickle

import numpy as np
import pytest

from pplci.graph.matrices import compute_transitive_closure
from pplci.search.builder import ZeroCosts, build_lattice, enumerate_prefix_sets
from pplci.search_limits import SEARCH_ADVICE, SearchBudgetError, SearchLimits
from tests.support.systems import sample_weights


def test_quick_limits_refuse_a_search_that_full_limits_allow(monkeypatch):
    monkeypatch.setattr("pplci.search.builder._MAX_QUICK_DENSE_BYTES", 0)
    costs, precedes = ZeroCosts(4, 1), np.zeros((4, 4), bool)
    assert build_lattice(costs, precedes, limits=SearchLimits.FULL).min_cost.tolist() == [0]
    with pytest.raises(SearchBudgetError) as raised:
        build_lattice(costs, precedes, limits=SearchLimits.QUICK)
    expected = f"Searching all orders of 4 variables would take too long. {SEARCH_ADVICE}"
    assert str(raised.value) == str(pickle.loads(pickle.dumps(raised.value))) == expected


def test_prefix_sets_are_those_that_some_order_starts_with():
    precedes = compute_transitive_closure(sample_weights(np.random.default_rng(0), 6, 0.3) != 0)
    orders = [order for order in itertools.permutations(range(6)) if not np.tril(precedes[np.ix_(order, order)]).any()]
    expected = {frozenset(order[:count]) for order in orders for count in range(7)}
    sets = enumerate_prefix_sets(precedes, np.ones(6, bool), len(expected))
    assert len(sets) == len(expected) and {frozenset(np.flatnonzero(row)) for row in sets} == expected
    assert enumerate_prefix_sets(precedes, np.ones(6, bool), len(expected) - 1) is None
