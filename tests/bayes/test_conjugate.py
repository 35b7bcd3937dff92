"""The exact posterior over graphs, against enumeration and against its own prior."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import pplci
from tests.support import oracle
from tests.support.systems import (
    TRIANGLE,
    build_dataset,
    build_digraph,
    compute_true_effects,
    list_variable_names,
    simulate_observations,
    simulate_random_frame,
)


def compute_log_marginal_likelihood(rows, graph, equal):
    """The rows' marginal distribution is multivariate t, with one dimension for each observation."""
    mean, rate = rows.values.mean(axis=0), 0.5 * rows.values.var(axis=0)
    total, rss = 0.0, 0.0
    for node, parents in enumerate(graph):
        centered = rows.values[~rows.hit[:, node]] - mean
        shape = np.eye(len(centered)) + 1 + centered[:, parents] / rate[list(parents)] @ centered[:, parents].T
        if equal:
            total -= np.linalg.slogdet(shape)[1] / 2
            rss += centered[:, node] @ np.linalg.solve(shape, centered[:, node])
        else:
            df = len(parents) + 3
            total += stats.multivariate_t.logpdf(centered[:, node], shape=shape * rate[node] / df, df=df)
    return total - equal * (3 + rows.counts.sum()) / 2 * np.log(rate.min() + rss)


def enumerate_posterior(frame, equal, edge_probability=0.5, permitted=lambda order: True, forbidden=(), required=()):
    rows, prior = oracle.Rows(frame), {}
    for complete_graph in oracle.enumerate_graphs(rows.size, permitted, forbidden):
        subsets = [[s for k in range(len(p) + 1) for s in itertools.combinations(sorted(p), k)] for p in complete_graph]
        for graph in itertools.product(*subsets):
            if all(a in graph[b] for a, b in required):
                edges, possible = sum(map(len, graph)), sum(map(len, complete_graph))
                prior[graph] = prior.get(graph, 0) + edge_probability**edges * (1 - edge_probability) ** (
                    possible - edges
                )
    weights = special.softmax(
        [np.log(mass) + compute_log_marginal_likelihood(rows, graph, equal) for graph, mass in prior.items()]
    )
    pairs = [(a, b) for a in range(rows.size) for b in range(rows.size)]
    edges = weights @ [[a in graph[b] for a, b in pairs] for graph in prior]
    ancestors = weights @ [[a != b and oracle.has_path(graph, a, b) for a, b in pairs] for graph in prior]
    return edges.reshape(rows.size, -1), ancestors.reshape(rows.size, -1)


@pytest.mark.parametrize("variances", ["unequal", "equal"])
@pytest.mark.parametrize("variable_count", [2, 3, 4])
def test_the_average_equals_enumeration(variable_count, variances):
    frame = simulate_random_frame(variable_count, variable_count, {(): 12, (0,): 6})
    result = pplci.posterior(build_dataset(frame), "X1", "X2", pplci.Model(variances=variances))
    edges, ancestors = enumerate_posterior(frame, variances == "equal")
    np.testing.assert_allclose(result.edge_probabilities, edges, atol=1e-8)
    np.testing.assert_allclose(result.ancestor_probabilities, ancestors, atol=1e-8)
    assert result.probability_zero == pytest.approx(1 - ancestors[0, 1], abs=1e-8)
    assert (result.draws == 0).mean() == pytest.approx(result.probability_zero, abs=0.03)
    edge_frequencies = (result.idata.posterior["weight"] != 0).mean(("chain", "draw")).to_series()
    for edge, fraction in edge_frequencies.items():
        assert fraction == pytest.approx(result.edge_probabilities.loc[tuple(edge.split(" -> "))], abs=0.03)


def test_the_average_respects_background_knowledge():
    frame = simulate_random_frame(0, 4, {(): 12, (1,): 6})
    knowledge = {"tiers": [["X1"], ["X3"]], "forbidden": ["X2 -> X3"], "required": ["X4 -> X2"]}
    result = pplci.posterior(
        build_dataset(frame), "X1", "X2", pplci.Model(**knowledge, priors=pplci.Priors(edge_probability=0.3))
    )
    edges, ancestors = enumerate_posterior(frame, False, 0.3, lambda o: o.index(0) < o.index(2), [(1, 2)], [(3, 1)])
    np.testing.assert_allclose(result.edge_probabilities, edges, atol=1e-10)
    np.testing.assert_allclose(result.ancestor_probabilities, ancestors, atol=1e-10)


def test_observational_data_identify_no_direction_in_any_units():
    frame = simulate_observations(np.random.default_rng(0), np.array([[0, 0.8], [0, 0]]), {(): 300})
    original = pplci.posterior(build_dataset(frame), "X1", "X2")
    rescaled = pplci.posterior(build_dataset(frame.assign(X1=frame.X1 * 1e-6 + 5)), "X1", "X2")
    assert original.probability_zero == pytest.approx(0.5, abs=1e-9)
    np.testing.assert_allclose(rescaled.draws * 1e-6, original.draws, atol=1e-7)
    assert original.credible_set.structural_zero
    assert len(original.credible_set.intervals) == 1
    assert np.mean([value in original.credible_set for value in original.draws.ravel()]) == pytest.approx(
        0.95, abs=0.005
    )


@pytest.mark.parametrize("known", [True, False])
def test_simulation_based_calibration(known):
    """With systems drawn from the prior, the truth's rank among the posterior draws is uniform."""
    rng, ranks = np.random.default_rng(0), []
    priors = pplci.Priors(
        location=dict.fromkeys(list_variable_names(3), 0.0), scale=dict.fromkeys(list_variable_names(3), 1.0)
    )
    model = pplci.Model(build_digraph(TRIANGLE) if known else None, priors=priors)
    for seed in range(300):
        order = rng.permutation(3)
        edges = TRIANGLE != 0 if known else np.triu(rng.random((3, 3)) < 0.5, 1)[np.ix_(order, order)]
        sd = np.sqrt(0.25 / rng.gamma((edges.sum(axis=0) + 3) / 2))
        weights, level = edges * rng.normal(size=(3, 3)) * sd / np.sqrt(0.5), rng.normal(0, sd)
        frame = simulate_observations(
            rng, weights, {(): 8, (1,): 4}, noise=lambda size, m=level, s=sd: rng.normal(m, s, size)
        )
        draws = pplci.posterior(
            build_dataset(frame), "X1", "X3", model, sampler="exact", draws=99, chains=1, random_seed=seed
        ).draws
        truth = compute_true_effects(weights)[0, 2]
        ranks.append((draws < truth).sum() + rng.integers((draws == truth).sum() + 1))
    assert stats.chisquare(np.bincount(np.array(ranks) // 10, minlength=10)).pvalue > 0.01
