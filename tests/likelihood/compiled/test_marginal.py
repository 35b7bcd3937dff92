"""The marginal likelihood's gradient, its sparsity, and the batches of long data."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import expit
from scipy.stats import binom, norm

import pplci
from pplci.likelihood.compiled import batches, marginal, sparsity
from pplci.likelihood.compiled.fit import ModelLikelihood
from pplci.likelihood.compiled.marginal import Integration
from pplci.likelihood.compiled.units import draw_split
from tests.support import pymc_models as models

TABLE = models.simulate_table()


@pytest.mark.parametrize(
    ("build", "node_count", "integration", "round_count"),
    [
        (models.build_varying_slopes, 1, Integration.EXACT, 2),
        (models.build_logistic_mixed, 1, Integration.QUADRATURE, 1),
        (models.build_logistic_mixed, 3, Integration.QUADRATURE, 1),
        (partial(models.build_crossed, is_binary=True), 1, Integration.LAPLACE, 7),
    ],
)
def test_the_gradient_is_that_of_the_value(build, node_count, integration, round_count):
    model = ModelLikelihood(build(TABLE), None)
    likelihood, point = model.fit().objective.likelihood, model.graph.initial_point + 0.2
    likelihood.node_count = node_count
    differences = [
        (likelihood.evaluate(point + step, 0) - likelihood.evaluate(point - step, 0)) / 2e-3
        for step in 1e-3 * np.eye(len(point))
    ]
    np.testing.assert_allclose(likelihood.differentiate(point, 0)[1], differences, atol=3e-4)
    assert (likelihood.integration, model.structure.round_count) == (integration, round_count)


def build_binary_pairs(group_sd):
    rng = np.random.default_rng(0)
    observed = rng.logistic(group_sd * rng.standard_normal(300), size=(2, 300)) > 0
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("sd"), shape=300)
        pm.Bernoulli("y", logit_p=effects, observed=observed)
    return model, observed


def test_quadrature_is_accurate_where_it_needs_many_nodes():
    model, observed = build_binary_pairs(8)
    grid, discordant_count = np.linspace(-9, 9, 20_001), (observed[0] != observed[1]).sum()

    def compute_log_likelihood(sd):
        discordant = 2 * np.trapezoid(expit(sd * grid) * expit(-sd * grid) * norm.pdf(grid), grid)
        return binom.logpmf(discordant_count, 300, discordant)

    maximum = binom.logpmf(discordant_count, 300, discordant_count / 300)
    result = pplci.profile_likelihood(model, "sd")
    deviances = [2 * (maximum - compute_log_likelihood(end)) for end in result.hull]
    assert deviances == pytest.approx([3.841, 3.841], abs=0.03)


def test_quadrature_that_does_not_converge_gives_the_whole_range(monkeypatch):
    monkeypatch.setattr(marginal, "_NODE_COUNTS", (3, 5, 9))
    result = pplci.profile_likelihood(build_binary_pairs(8)[0], "sd")
    assert result.hull == (0, np.inf) and "did not converge with 9 quadrature nodes" in str(result)


def test_nan_in_an_unselected_branch_stays_out_of_the_gradient():
    doses = np.array([-1.0, 4.0])
    with pm.Model() as model:
        pm.Normal("y", pt.switch(doses > 0, pt.sqrt(doses * pm.Normal("slope", 1)), 0), observed=[0.0, 3.0])
    graph = ModelLikelihood(model, None).graph
    assert graph.differentiate(np.ones(1), graph.initial_effects, 0, None).point == pytest.approx([1.0])


def test_a_series_needs_logarithmically_many_rounds():
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("walk", sigma=pm.HalfNormal("step"), init_dist=pm.Normal.dist(), shape=1000)
        pm.StudentT("y", 5, lam=pt.exp(-2 * walk), observed=np.ones(1000))
    structure = ModelLikelihood(model, None).structure
    assert np.abs(structure.earlier - structure.later).tolist() == [1] * 999
    assert structure.round_count < 20


def test_too_many_coupled_effects_are_refused(monkeypatch):
    monkeypatch.setattr(sparsity, "MAX_ROUNDS", 5)
    with pytest.raises(pplci.BudgetError, match="'effects', 'rater_effects' couples more than 5"):
        pplci.profile_likelihood(models.build_crossed(TABLE), "slope")


def test_too_many_parameters_are_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("means", shape=1001), observed=np.zeros(1001))
    with pytest.raises(pplci.BudgetError, match="'means' is a random effect"):
        pplci.profile_likelihood(model, "means[0]")


def test_the_split_keeps_groups_whole():
    model = ModelLikelihood(models.build_logistic_mixed(TABLE), None)
    training, evaluation = (mask[: len(TABLE)] for mask in draw_split(model.graph, model.structure, 0))
    assert (training != evaluation).all()
    assert TABLE["group"][training].nunique() == TABLE["group"][evaluation].nunique() == 10


@pytest.mark.parametrize("method", ["lrt", "split"])
def test_batches_give_the_set_of_all_rows(monkeypatch, method):
    model = models.build_gamma(TABLE)
    expected = pplci.profile_likelihood(model, "slope", method=method)
    monkeypatch.setattr(batches, "BATCH_SIZE", 45)
    assert isinstance(ModelLikelihood(model, None).fit().objective.likelihood, batches.BatchedLikelihood)
    assert pplci.profile_likelihood(model, "slope", method=method).hull == pytest.approx(expected.hull, abs=1e-5)


def test_a_model_that_mixes_its_rows_is_not_batched(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SIZE", 50)
    with pm.Model() as model:
        trend = pt.exp(pm.Normal("rate") * TABLE["x"].to_numpy())
        pm.Normal("y", trend - trend.mean(), observed=TABLE["w"])
    assert not isinstance(ModelLikelihood(model, None).fit().objective.likelihood, batches.BatchedLikelihood)
