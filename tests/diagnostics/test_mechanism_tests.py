"""The model check of declared families and mechanisms, and negative-binomial counts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pplci
from tests.support.paths import TESTS
from tests.support.sandwich import compute_wider_interval

COUNTS = pplci.Model("x -> y", noise={"y": "count"})
NEGATIVE_BINOMIAL = COUNTS.replace(noise={"y": "negative-binomial"})


def read_case(name):
    return pplci.read(TESTS / "faults" / f"{name}.csv")


def test_uniform_errors_declared_laplace_fail_and_the_default_does_not_depend_on_it():
    data, model = read_case("uniform-noise"), pplci.Model(noise="laplace")
    split, default = (pplci.effect(data, "x", "y", model, method=method) for method in ("split", "auto"))
    assert split.model_check == default.model_check == pplci.check(data, model).model_check
    assert split.model_check.failed
    assert "lighter tails than laplace. So this answer has no guarantee" in " ".join(str(split).split())
    assert "does not rest on the declared family" in " ".join(str(default).split())
    for result in (default, pplci.effect(data, "x", "y", pplci.Model(noise="any"))):
        assert result.hull == pytest.approx((0.96, 1.03), abs=0.005)


def test_overdispersed_counts_fail_and_the_negative_binomial_fits_them():
    data = read_case("overdispersed-counts")
    default = pplci.effect(data, "x", "y", COUNTS, contrast=(0, 1))
    assert default.hull == pytest.approx((-0.88, 0.34), abs=0.015)
    assert default.model_check.only_families
    assert [finding.kind for finding in pplci.check(data, COUNTS).findings] == ["overdispersion"]
    corrected = pplci.effect(data, "x", "y", NEGATIVE_BINOMIAL, contrast=(0, 1), method="lrt")
    assert not corrected.model_check.failed
    assert corrected.hull == pytest.approx((-0.88, 0.34), abs=0.08)


@pytest.mark.parametrize("noise", ["normal", "laplace"])
def test_split_names_the_column_that_leaves_it_unbounded(noise):
    model = pplci.Model(tiers=[["z", "rare"], ["x"], ["y"]], noise=noise)
    result = pplci.effect(read_case("rare-indicator-split"), "x", "y", model, method="split")
    assert any("only one value of 'rare'" in note for note in result.notes)


def test_negative_binomial_counts_are_read_simulated_and_fitted(tmp_path):
    (tmp_path / "model.toml").write_text(
        'format = 1\ngraph = "x -> y"\n[nodes.y]\nnoise = "negative-binomial"\nintercept = 1.0\nweights = { x = 0.5 }\n'
        "values = { alpha = 1.5 }\n"
    )
    model = pplci.Model.load(tmp_path / "model.toml")
    data = pplci.simulate(model, 3000)
    fit, frame = pplci.fit(data, model), data.to_frame()
    node, slope = fit.graph.nodes["y"], fit.graph.edges["x", "y"]["weight"]
    alpha, mean = node["values"]["alpha"], np.exp(node["intercept"] + slope * frame["x"])
    assert (slope, alpha) == pytest.approx((0.5, 1.5), rel=0.1)
    expected = stats.nbinom.logpmf(frame["y"], alpha, alpha / (alpha + mean)).sum()
    expected += stats.norm.logpdf(frame["x"], frame["x"].mean(), frame["x"].std(ddof=0)).sum()
    assert fit.loglik == pytest.approx(expected, abs=1e-6)


def estimate_quadratic_and_count_effects(**options):
    """The effects of x from 0 to 1 on y, which is 1, and on the count w, which is exp(0.5) - 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    frame = pd.DataFrame({"x": x, "y": x * x + rng.normal(size=1000), "w": rng.poisson(np.exp(x / 2))})
    model = pplci.Model("x -> y; x -> w", noise={"w": "count"}, **options)
    return [pplci.effect(frame, "x", outcome, model, contrast=(0, 1)) for outcome in "yw"]


def test_without_declared_mechanisms_a_nonlinear_mean_is_estimated():
    quadratic, count = estimate_quadratic_and_count_effects()
    assert 1 in quadratic and 0 not in quadratic and np.isfinite(quadratic.hull).all()
    assert np.exp(0.5) - 1 in count and 0 not in count and np.isfinite(count.hull).all()


def test_a_misspecified_mechanism_widens_only_the_sets_that_depend_on_it():
    misspecified, well_specified = estimate_quadratic_and_count_effects(mechanisms={"y": pplci.Formula("a + b * x")})
    assert misspecified.model_check.wrong_means == ("y",)
    assert 1 in misspecified
    assert "was widened" in " ".join(str(misspecified).split())
    # Its likelihood-ratio interval lies inside the adaptive estimator's, which every declared mechanism includes.
    assert np.exp(0.5) - 1 in well_specified
    assert well_specified.hull == pytest.approx(estimate_quadratic_and_count_effects()[1].hull)
    assert "was widened" not in " ".join(str(well_specified).split())


def test_after_a_misspecified_mean_a_binary_cause_gets_spline_adjustment():
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, 4000)
    x = rng.random(4000) < expit(z * z - 1.5)
    frame = pd.DataFrame({"z": z, "x": x * 1.0, "y": 1.0 * (rng.random(4000) < 0.1 + 0.1 * x + 0.15 * z * z)})
    model = pplci.Model("z -> x -> y; z -> y", noise={"y": "binary"})
    result = pplci.effect(frame, "x", "y", model, contrast=(0, 1))
    assert 0.1 not in pplci.effect(frame, "x", "y", model, contrast=(0, 1), method="lrt")
    assert 0.1 in result
    assert np.ptp(result.hull) < 0.4
    assert result.profile([0.1]) < result.threshold


def test_after_a_misspecified_mean_the_experiment_on_the_cause_is_used():
    rng = np.random.default_rng(0)
    x, do = np.append(rng.normal(size=1000), np.tile([0.0, 2.0], 200)), [""] * 1000 + ["x"] * 400

    def estimate_effect(log_mean):
        data = pplci.Dataset({"x": x, "y": rng.poisson(np.exp(log_mean)), "do": do}, intervention="do")
        return pplci.effect(data, "x", "y", COUNTS, contrast=(0, 2)), data.rows.values[0, 1, 1000:]

    well_specified, _ = estimate_effect(x / 2)
    undeclared = pplci.effect(well_specified.question.data, "x", "y", "x -> y", contrast=(0, 2))
    assert not well_specified.model_check.failed and well_specified.hull == pytest.approx(undeclared.hull)
    assert "contradict a linear model on the declared graph" in " ".join(str(well_specified).split())
    result, y = estimate_effect(1 - (x - 0.5) ** 2)
    assert result.route == "experiment" and result.model_check.wrong_means == ("y",)
    low, high = compute_wider_interval("y ~ x", pd.DataFrame({"x": np.tile([0, 1], 200), "y": y}))
    # The rare-event variance may add a little.
    assert result.hull[0] <= low + 1e-9 and high <= result.hull[1] + 1e-9 and np.ptp(result.hull) < 1.2 * (high - low)
    assert np.exp(-1.25) - np.exp(0.75) in result
    assert result.profile(result.hull) == pytest.approx(result.threshold)
