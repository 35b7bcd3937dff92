"""Every method against enumeration of orders and a raw constrained optimizer."""

import numpy as np
import pytest

import pplci
from tests.support import oracle
from tests.support.systems import (
    CLASSICAL,
    TRIANGLE,
    assert_same_set,
    build_dataset,
    build_digraph,
    get_even_row_mask,
    simulate_observations,
    simulate_random_frame,
)

MIXED = {(): 60, (0,): 25, (1, 2): 25}
VARIANCES = pytest.mark.parametrize("variances", ["unequal", "equal"])


@VARIANCES
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_two_stage(seed, intercept, variances):
    frame = simulate_random_frame(seed, 5, MIXED, 0.4, noise=np.random.default_rng(seed).logistic)
    results = pplci.effects(
        build_dataset(frame), pplci.Model(variances=variances, intercept=intercept), method=CLASSICAL
    )
    equal = variances == "equal"
    for cause, outcome in [(0, 3), (4, 1)]:
        expected = oracle.compute_two_stage_set(frame, cause, outcome, 9 + 4 * equal, equal=equal, intercept=intercept)
        assert_same_set(results[f"X{cause + 1}", f"X{outcome + 1}"], *expected)


@VARIANCES
@pytest.mark.parametrize(("seed", "intercept"), [(1, True), (3, True), (2, False)])
def test_lrt_and_split(seed, intercept, variances):
    frame, equal = simulate_random_frame(seed, 4, MIXED, 0.4), variances == "equal"
    data, model = build_dataset(frame), pplci.Model(variances=variances, intercept=intercept)
    result = pplci.effect(data, "X1", "X4", model, method="lrt")
    assert_same_set(result, *oracle.compute_lrt_set(frame, 0, 3, 6 + 3 * equal, equal=equal, intercept=intercept), 1e-6)
    result = pplci.effect(data, "X4", "X2", model, method="split", evaluation=get_even_row_mask(frame))
    assert_same_set(
        result, *oracle.compute_split_set(frame, get_even_row_mask(frame), 3, 1, equal=equal, intercept=intercept), 1e-6
    )


def test_an_endpoint_with_several_local_maxima():
    frame = simulate_random_frame(0, 4, MIXED, 0.4)
    model = pplci.Model(variances="equal")
    result = pplci.effect(build_dataset(frame), "X4", "X2", model, method="split", evaluation=get_even_row_mask(frame))
    # From `oracle.split(frame, even_rows(frame), 3, 1, equal=True, starts=12)`, which takes seconds.
    assert_same_set(result, [[-2.04039398, 1.28709672]], True, 1e-6)


@pytest.mark.parametrize(
    ("seed", "endpoints"),
    [
        (0, [-28.2965895, 26.8980656]),
        (1, [-9.4692378, 9.0279553]),
        (3, [-11.5286506, 10.7176257]),
        (4, [-7.0974520, 6.1855169]),
        (5, [-24.2805632, 23.1263713]),
    ],
)
def test_products_of_weak_effects_in_few_rows(seed, endpoints):
    """Here the problem is not convex, and one start would miss the outermost endpoint.

    The endpoints are those of `oracle.split` on the complete graph, from 40 starts, which takes seconds for each.
    """
    weights = np.triu(np.full((4, 4), 0.05), 1)
    frame = simulate_observations(np.random.default_rng(seed), weights, {(): 14, (1,): 10, (2,): 10}, do_sd=0.3)
    result = pplci.effect(
        build_dataset(frame), "X1", "X4", build_digraph(weights), method="split", evaluation=get_even_row_mask(frame)
    )
    assert_same_set(result, [endpoints], False, 1e-5)


@pytest.mark.parametrize(("variances", "df"), [("equal", 3), ("partial", 1), ("unequal", 0)])
@pytest.mark.parametrize("forbidden", [[], [(0, 2)], [(0, 3), (1, 2)]])
def test_dual(variances, df, forbidden):
    frame = simulate_random_frame(4, 4, {(): 150}, 0.3)
    model = pplci.Model(variances=variances, forbidden=[(f"X{a + 1}", f"X{b + 1}") for a, b in forbidden])
    expected = oracle.compute_dual_set(
        frame, 0, 3, variances, df + len(forbidden), oracle.enumerate_graphs(4, forbidden=forbidden)
    )
    assert_same_set(pplci.effect(build_dataset(frame), "X1", "X4", model, method="dual"), *expected, 1e-6)


@VARIANCES
@pytest.mark.parametrize(
    ("knowledge", "permitted", "forbidden", "df"),
    [
        ({"tiers": [["X1"], ["X3", "X4"]]}, lambda o: o.index(0) < min(o.index(2), o.index(3)), [], 4),
        ({"required": [("X2", "X4")]}, lambda o: o.index(1) < o.index(3), [], 5),
        ({"forbidden": [("X1", "X4"), ("X3", "X2")]}, lambda o: True, [(0, 3), (2, 1)], 8),
    ],
)
def test_knowledge(knowledge, permitted, forbidden, df, variances):
    frame, equal = simulate_random_frame(7, 4, MIXED, 0.2), variances == "equal"
    data, model = build_dataset(frame), pplci.Model(variances=variances, **knowledge)
    candidates = oracle.enumerate_graphs(4, permitted, forbidden)
    expected = oracle.compute_lrt_set(frame, 0, 3, df + 3 * equal, candidates, equal)
    assert_same_set(pplci.effect(data, "X1", "X4", model, method="lrt"), *expected, 1e-6)
    result = pplci.effect(data, "X1", "X4", model, method="split", evaluation=get_even_row_mask(frame))
    assert_same_set(result, *oracle.compute_split_set(frame, get_even_row_mask(frame), 0, 3, candidates, equal), 1e-6)


SPARSE = [(), (0, 4), (1,), (0, 2, 5), (), (4,)]
SPARSE_WEIGHTS = oracle.build_weight_matrix(SPARSE, [0.6, 0.5, -0.7, 0.3, 0.8, 0.4, 0.9])


@VARIANCES
def test_known_graph(variances):
    frame = simulate_observations(np.random.default_rng(0), SPARSE_WEIGHTS, {(): 60, (1,): 30, (5,): 30, (3,): 20})
    data, model = build_dataset(frame), pplci.Model(build_digraph(SPARSE_WEIGHTS), variances=variances)
    expected = oracle.compute_lrt_set(frame, 0, 3, 0, [SPARSE], variances == "equal", most_parents=3)
    assert_same_set(pplci.effect(data, "X1", "X4", model, method="lrt"), *expected, 1e-6)
    result = pplci.effect(data, "X1", "X4", model, method="split", evaluation=get_even_row_mask(frame))
    assert_same_set(
        result, *oracle.compute_split_set(frame, get_even_row_mask(frame), 0, 3, [SPARSE], variances == "equal"), 1e-6
    )

    result = pplci.effect(data, "X1", "X4", model, method=CLASSICAL)
    used = frame["do"].isin(["", "X6"]).to_numpy()
    assert_same_set(result, [oracle.compute_t_interval(oracle.Rows(frame), used, 0, 3, [4, 5], 0.05)], False)
    assert result.pieces[0].adjustment_sets == (("X5", "X6"),)
    assert result.guarantee == "finite-sample"
    assert pplci.effect(data, "X4", "X1", model).text == "{0}"


@pytest.mark.parametrize("variances", ["equal", "partial", "unequal"])
def test_dual_on_a_sparse_graph(variances):
    frame = simulate_observations(np.random.default_rng(1), SPARSE_WEIGHTS, {(): 120})
    result = pplci.effect(
        build_dataset(frame), "X1", "X4", pplci.Model(build_digraph(SPARSE_WEIGHTS), variances=variances), method="dual"
    )
    assert_same_set(result, *oracle.compute_dual_set(frame, 0, 3, variances, 0, [SPARSE]), 1e-6)


def test_a_regime_is_pooled_if_its_target_has_no_path_to_the_outcome():
    frame = simulate_observations(np.random.default_rng(0), TRIANGLE, {(): 40, (2,): 400})
    result = pplci.effect(build_dataset(frame), "X1", "X2", pplci.Model(tiers=[["X1", "X2"], ["X3"]]), method=CLASSICAL)
    assert_same_set(result, [oracle.compute_t_interval(oracle.Rows(frame), np.ones(440, bool), 0, 1, [], 0.05)], True)


def test_repeated_splits_give_the_majority_set():
    data = build_dataset(simulate_random_frame(3, 3, MIXED))
    combined = pplci.effect(data, "X1", "X2", method="split", repeats=5, random_seed=8)
    seeds = np.random.SeedSequence(8).generate_state(5)
    singles = [pplci.effect(data, "X1", "X2", method="split", alpha=0.025, random_seed=seed) for seed in seeds]
    values = [0.0, *np.linspace(-3, 3, 601)]
    assert [value in combined for value in values] == [sum(value in s for s in singles) >= 3 for value in values]
    assert combined.pieces[0].adjustment_sets


def test_fit_finds_the_best_order():
    frame = simulate_random_frame(5, 4, MIXED)
    rows = oracle.Rows(frame)
    best = min(oracle.enumerate_graphs(4), key=lambda graph: rows.compute_graph_deviance(graph, False))
    fitted = pplci.fit(build_dataset(frame))
    assert fitted.loglik == pytest.approx(-rows.compute_graph_deviance(best, False) / 2, rel=1e-12)
    for node, parents in enumerate(best):
        coefficients, rss = rows.fit_regression(node, parents)
        attributes = fitted.graph.nodes[rows.names[node]]
        weights = [fitted.graph.edges[rows.names[parent], rows.names[node]]["weight"] for parent in parents]
        np.testing.assert_allclose(
            [attributes["intercept"], *weights, attributes["variance"]], [*coefficients, rss / rows.counts[node]]
        )
