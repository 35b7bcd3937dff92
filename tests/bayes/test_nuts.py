"""NUTS against the conjugate posterior and against maximum likelihood."""

import itertools
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from scipy import special
from statsmodels.discrete.discrete_model import NegativeBinomial

import pplci
from tests.support.systems import TRIANGLE, build_dataset, build_digraph, simulate_triangle


@pytest.fixture
def numpy_backend(monkeypatch):
    """NUTS runs on NumPy calls. Compiling a new kind of model can take a minute, which a short chain does not repay."""
    import pymc as pm

    from pplci.numerics.pytensor_interpreter import compile_graph

    def compile_with_numpy(inputs, outputs, **options):
        run = compile_graph(inputs, outputs)
        return lambda point: run(point)

    def compile_density(self, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr("pymc.model.core.compile", compile_with_numpy)
            return density(self, *arguments, **options)

    sample, density = pm.sample, pm.Model.logp_dlogp_function
    fast_options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "max_treedepth": 3, "early_max_treedepth": 3}
    # So short a warm-up cannot learn a dense mass matrix, or recover from jitter.
    fast_options["init"] = "adapt_diag"
    monkeypatch.setattr(pm.Model, "logp_dlogp_function", compile_density)
    monkeypatch.setattr(pm, "sample", lambda *arguments, **options: sample(*arguments, **options | fast_options))


def assert_same_distribution(draws, expected):
    """The bounds are about four Monte Carlo errors, for 100 effective draws."""
    assert abs(draws.mean() - expected.mean()) < 0.4 * expected.std()
    assert draws.std() == pytest.approx(expected.std(), rel=0.28)


@pytest.mark.parametrize("variances", ["unequal", "equal"])
def test_nuts_agrees_with_the_conjugate_answer(variances, tmp_path):
    frame = simulate_triangle(count=6)
    data, model = (
        build_dataset(frame.assign(X2=frame.X2 + 1e6)),
        pplci.Model(build_digraph(TRIANGLE), variances=variances),
    )
    nuts, exact = (pplci.posterior(data, "X1", "X3", model, sampler=sampler) for sampler in ("nuts", None))
    assert nuts.draws.shape == (4, 1000)
    assert not nuts.problems
    result, expected = nuts.summary(), exact.summary()
    expected = expected.loc[result.index]
    assert ((result["mean"] - expected["mean"]).abs() < 4 * np.hypot(result["mcse_mean"], expected["mcse_mean"])).all()
    np.testing.assert_allclose(result["sd"], expected["sd"], rtol=0.12)
    pytest.importorskip("h5py")
    nuts.to_netcdf(tmp_path / "draws.nc")
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "draws.nc", group="posterior")["effect"], nuts.draws)


def test_edge_priors_are_used_and_poor_sampling_is_reported(numpy_backend):
    model = pplci.Model("X1 -> X2 -> X3; X1 -> X3", priors=pplci.Priors(edges={("X1", "X2"): (-1.0, 0.001)}))
    result = pplci.posterior(build_dataset(simulate_triangle()), "X1", "X2", model, draws=40, chains=2, tune=60)
    assert result.draws.mean() == pytest.approx(-1, abs=0.01)
    assert "POOR SAMPLING" in str(result)


def test_a_nonlinear_model_with_other_noise():
    model = pplci.Model("x -> y -> z", noise={"y": "student-t", "z": "binary"}, mechanisms={"y": "a + b * x^2"})
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    y = -1 + 0.7 * x**2 + 0.5 * rng.standard_t(5, 400)
    data = pplci.Dataset(pd.DataFrame({"x": x, "y": y, "z": rng.random(400) < special.expit(y)}))
    compared = pplci.compare(data, "x", "z", model, contrast=(0, 1.5))
    assert set(compared.sets) == {"auto", "split", "lrt"}
    assert compared.posterior.credible_set.hull == pytest.approx(compared.sets["lrt"].hull, abs=0.02)
    assert compared.posterior.predictive_check()["pvalue"].min() > 0.01
    assert np.isfinite(compared.posterior.with_log_likelihood().log_likelihood["rows"]).all()


def test_nuts_on_negative_binomial_counts_agrees_with_statsmodels(numpy_backend):
    """With this many rows the posterior is close to the normal distribution around the maximum."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.5 * x)))
    model = pplci.Model("x -> y", noise={"y": "negative-binomial"})
    data = pplci.Dataset(pd.DataFrame({"x": x, "y": y}))
    result = pplci.posterior(data, "x", "y", model, contrast=(0, 1), chains=1, draws=300, tune=80)
    fitted = NegativeBinomial(y, np.column_stack([np.ones(600), x])).fit(disp=False)
    intercept, slope, dispersion = rng.multivariate_normal(fitted.params, fitted.cov_params(), 20_000).T
    assert_same_distribution(result.draws, np.exp(intercept + slope) - np.exp(intercept))
    [alpha] = [values for name, values in result.idata["posterior"].data_vars.items() if "alpha" in name]
    assert_same_distribution(1 / alpha.values, dispersion)


def test_nuts_under_a_latent_confounder_agrees_with_the_instrumental_variable_estimate(numpy_backend):
    rng = np.random.default_rng(0)
    z, confounder, *noise = rng.normal(size=(4, 2000))
    x = 4 * z + confounder + noise[0]
    y = 0.5 * x + confounder + noise[1]
    data = pplci.Dataset(pd.DataFrame({"z": z, "x": x, "y": y}))
    result = pplci.posterior(data, "x", "y", "z -> x -> y; x <-> y", chains=1, draws=150, tune=40)
    # Least squares would give 0.56, which is seven standard errors away.
    slope = np.cov(z, y)[0, 1] / np.cov(z, x)[0, 1]
    error = np.std(y - slope * x) * z.std() / np.cov(z, x)[0, 1] / 2000**0.5
    assert_same_distribution(result.draws, rng.normal(slope, error, 20_000))
    assert result.idata["posterior"]["covariance"].mean() == pytest.approx(np.cov(x, y - slope * x)[0, 1], abs=0.05)
    assert "RESTS ON THE PRIOR" not in str(result)


def test_an_imputed_covariate_becomes_a_parent_of_every_variable(numpy_backend):
    """The covariate is missing mostly where y is large, so the complete rows give a biased slope."""
    rng = np.random.default_rng(0)
    z, *noise = rng.normal(size=(3, 600))
    x = 0.5 * z + noise[0]
    y = x + 0.5 * z + noise[1]
    frame = pd.DataFrame({"x": x, "y": y, "z": np.where(rng.random(600) < 0.8 * (y > 0), np.nan, z)})
    data = pplci.Dataset(frame, covariates=["z"], missing="impute")
    result = pplci.posterior(data, "x", "y", "x -> y", chains=1, draws=100, tune=60)
    full, complete = (smf.ols("y ~ x + z", each).fit().params["x"] for each in (frame.assign(z=z), frame.dropna()))
    assert abs(result.draws.mean() - full) < 0.05 < abs(complete - full)
    assert result.edge_probabilities.loc["z"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("interrupt_step", [3, 35])
def test_ctrl_c_in_any_chain_gives_no_posterior(numpy_backend, monkeypatch, interrupt_step):
    """PyMC would go on with the next chain, and then return too few draws."""
    steps = itertools.count(1)

    def advance_progress():
        if next(steps) == interrupt_step:
            raise KeyboardInterrupt

    monkeypatch.setattr("pplci.bayes.nuts.count_steps", lambda *_: nullcontext(advance_progress))
    with pytest.raises(KeyboardInterrupt):
        pplci.posterior(
            build_dataset(simulate_triangle()),
            "X1",
            "X2",
            build_digraph(TRIANGLE),
            draws=10,
            tune=10,
            chains=2,
            sampler="nuts",
        )
    assert next(steps) == interrupt_step + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samplers": "nuts"}, "Did you mean 'sampler'"),
        ({"target_acept": 0.9}, "Did you mean 'target_accept'"),
        ({"target_accept": 0.9, "sampler": "exact"}, "an option of NUTS"),
    ],
)
def test_sample_options_are_validated(options, message):
    with pytest.raises(pplci.PplciError, match=message):
        pplci.posterior(build_dataset(simulate_triangle()), "X1", "X2", build_digraph(TRIANGLE), **options)
