"""The numerical likelihood, against the Gaussian closed forms and against global optimizers."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pplci
from pplci.numerics import newton
from tests.support.systems import (
    TRIANGLE,
    assert_equal_results,
    build_dataset,
    build_digraph,
    get_even_row_mask,
    simulate_observations,
    simulate_triangle,
)

TRIANGLE_GRAPH = build_digraph(TRIANGLE)


@pytest.mark.parametrize("method", ["split", "lrt"])
@pytest.mark.parametrize("settings", [{}, {"variances": "equal"}, {"intercept": False}])
def test_sets_equal_the_gaussian_closed_form(method, settings):
    """A PyMC class as the noise selects the numerical likelihood, and its name selects the closed form."""
    data = build_dataset(simulate_triangle(count=20))
    closed_form, numeric = (
        pplci.effects(data, pplci.Model(TRIANGLE_GRAPH, noise=noise, **settings), method=method)
        for noise in ("normal", pm.Normal)
    )
    for pair in closed_form:
        assert_equal_results(numeric[pair], closed_form[pair], 1e-7)
    values = [-0.5, 0.4, 1.5]
    np.testing.assert_allclose(numeric["X1", "X3"].profile(values), closed_form["X1", "X3"].profile(values), atol=1e-6)


def test_sets_equal_the_gaussian_closed_form_on_an_unknown_graph():
    data = build_dataset(simulate_triangle(count=15))
    closed_form, numeric = (
        pplci.effect(data, "X1", "X3", pplci.Model(noise=n), method="split") for n in ("normal", pm.Normal)
    )
    assert_equal_results(numeric, closed_form, 1e-7)
    assert pplci.fit(data, pplci.Model(noise=pm.Normal)).loglik == pytest.approx(pplci.fit(data).loglik, abs=1e-8)


def minimize_absolute_residuals(design, values):
    """Return the minimum sum of absolute residuals, from the dual linear program."""
    return -optimize.linprog(-values, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(-1, 1)).fun


@pytest.mark.parametrize("seed", range(3))
def test_laplace_endpoints_against_linear_programming(seed):
    rng = np.random.default_rng(seed)
    frame = simulate_observations(rng, TRIANGLE, {(): 40, (1,): 20}, noise=rng.laplace)
    result = pplci.effect(build_dataset(frame), "X1", "X3", pplci.Model(TRIANGLE_GRAPH, noise="laplace"), method="lrt")
    observational, ones = frame[frame["do"] == ""], np.ones(60)

    def compute_deviance(effect, b21):
        second = minimize_absolute_residuals(ones[:40, None], observational.X2 - b21 * observational.X1)
        third = minimize_absolute_residuals(
            np.column_stack([ones, frame.X2 - b21 * frame.X1]), frame.X3 - effect * frame.X1
        )
        return 80 * np.log(second) + 120 * np.log(third)

    best = 80 * np.log(minimize_absolute_residuals(np.column_stack([ones[:40], observational.X1]), observational.X2))
    best += 120 * np.log(minimize_absolute_residuals(np.column_stack([ones, frame.X1, frame.X2]), frame.X3))
    for endpoint in result.hull:
        start = min(np.linspace(-0.5, 1.5, 41), key=lambda b21, endpoint=endpoint: compute_deviance(endpoint, b21))
        bounds = start - 0.05, start + 0.05
        minimum = optimize.minimize_scalar(
            lambda b, endpoint=endpoint: compute_deviance(endpoint, b), bounds=bounds, options={"xatol": 1e-8}
        )
        assert minimum.fun - best == pytest.approx(result.threshold, abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_multimodal_student_t_against_differential_evolution(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=60)
    y = np.where(np.arange(60) % 2, 2, -2) * x + 0.1 * rng.normal(size=60)
    model = pplci.Model("x -> y", noise={"y": "student-t"})
    result = pplci.effect(pplci.Dataset(pd.DataFrame({"x": x, "y": y})), "x", "y", model, method="lrt", alpha=1e-4)

    def minimize_deviance(low, high):
        def compute_deviance(point):
            return -2 * stats.t.logpdf(
                y[:, None], np.exp(point[3]), point[0] + point[1] * x[:, None], np.exp(point[2])
            ).sum(axis=0)

        bounds = [(-2, 2), (low, high), (-4, 2), (0, np.log(1000))]
        options = {"tol": 1e-10, "popsize": 40, "vectorized": True, "updating": "deferred", "polish": False}
        return optimize.differential_evolution(compute_deviance, bounds, seed=0, **options).fun

    best = min(minimize_deviance(-3, -1), minimize_deviance(-1, 1), minimize_deviance(1, 3))
    for endpoint in np.ravel(result.intervals):
        assert minimize_deviance(endpoint, endpoint + 1e-12) - best == pytest.approx(result.threshold, abs=1e-4)
    for value in (-2.0, 0.0, 2.0):
        assert (value in result) == (minimize_deviance(value, value + 1e-12) - best <= result.threshold)


def test_every_maximum_within_the_limit_is_followed(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    frame = pd.DataFrame({"x": x, "y": np.where(np.arange(60) % 2, 2, -2) * x + 0.1 * rng.normal(size=60)})
    model = pplci.Model("x -> y", noise={"y": "student-t"})
    expected = pplci.effect(frame, "x", "y", model, method="lrt", alpha=1e-4)
    monkeypatch.setattr("pplci.likelihood.numeric._MIN_RETAINED_DEVIANCE", 1.0)
    assert len(expected.intervals) == 2
    assert_equal_results(pplci.effect(frame, "x", "y", model, method="lrt", alpha=1e-4), expected)


def test_distinct_maxima_of_equal_value_are_both_included():
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    y = 2 * x + 0.1 * rng.normal(size=30)
    mirrored = pd.DataFrame({"x": np.tile(x, 2), "y": np.concatenate((y, -y))})
    result = pplci.effect(mirrored, "x", "y", pplci.Model("x -> y", noise={"y": "student-t"}), method="lrt")
    assert 2 in result
    assert -2 in result


def test_laplace_noise_reveals_the_order_from_observational_rows():
    rng = np.random.default_rng(0)
    data = build_dataset(simulate_observations(rng, np.array([[0, 0.8], [0, 0]]), {(): 2000}, noise=rng.laplace))
    result = pplci.effect(data, "X1", "X2", pplci.Model(noise="laplace"), method="split")
    assert 0.8 in result
    assert 0 not in result
    assert 0 in pplci.effect(data, "X1", "X2", method="split")


@pytest.mark.parametrize(
    ("noise", "distribution"),
    [
        (pm.Logistic, stats.logistic),
        ("gumbel", stats.gumbel_r),
        (pplci.Noise(pm.SkewNormal, alpha=pplci.Parameter(2.0)), stats.skewnorm),
        (pplci.Noise(lambda mu, scale: pm.StudentT.dist(3, mu=mu, sigma=scale)), stats.t),
    ],
)
def test_any_location_scale_family_against_scipy(noise, distribution):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.gumbel(size=300), "y": rng.normal(size=300)})
    fitted = pplci.fit(pplci.Dataset(frame), pplci.Model("x; y", noise={"x": noise}))
    best = distribution.fit(frame.x, **({"fdf": 3} if distribution is stats.t else {}))
    expected = distribution.logpdf(frame.x, *best).sum() + stats.norm.logpdf(frame.y, *stats.norm.fit(frame.y)).sum()
    assert fitted.loglik == pytest.approx(expected, abs=1e-5)


def test_a_family_that_is_not_location_scale_is_refused():
    with pytest.raises(pplci.ModelError, match="not a location-scale"):
        pplci.Model(noise=pplci.Noise(pm.LogNormal))


def test_a_formula_that_is_linear_gives_the_linear_set():
    data = build_dataset(simulate_triangle(count=30))
    model = pplci.Model(TRIANGLE_GRAPH, mechanisms={"X3": "c + a * X1 + b * X2"})
    numeric = pplci.effect(data, "X1", "X3", model, method="lrt", contrast=(1, 3))
    assert_equal_results(numeric, pplci.effect(data, "X1", "X3", TRIANGLE_GRAPH, method="lrt"), factor=2)
    assert_equal_results(numeric, pplci.effect(data, "X1", "X3", TRIANGLE_GRAPH, method="lrt", contrast=(1, 3)))


def find_endpoints_by_slsqp(compute_deviance, compute_effect, start, threshold):
    best = optimize.minimize(compute_deviance, start, jac="3-point")
    within = {"type": "ineq", "fun": lambda point: best.fun + threshold - compute_deviance(point)}
    options = {"method": "SLSQP", "jac": "3-point", "constraints": within, "options": {"ftol": 1e-12}}
    options["bounds"] = [(value - 1, value + 1) for value in best.x]
    return [
        sign * optimize.minimize(lambda point, sign=sign: sign * compute_effect(point), best.x, **options).fun
        for sign in (1, -1)
    ]


def test_noise_that_passes_through_a_square_is_integrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    m = 0.7 * x + rng.normal(size=200)
    y = 0.5 * m**2 * x + rng.normal(size=200)
    model = pplci.Model("x -> m -> y; x -> y", mechanisms={"y": "b * m^2 * x"})
    result = pplci.effect(pd.DataFrame({"x": x, "m": m, "y": y}), "x", "y", model, method="lrt", contrast=(0, 2))

    def compute_deviance(point):
        fits = stats.norm.logpdf(m, point[0] + point[1] * x, np.exp(point[2])) + stats.norm.logpdf(
            y, point[3] * m**2 * x, np.exp(point[4])
        )
        return -2 * fits.sum()

    def compute_effect(point):
        return 2 * point[3] * ((point[0] + 2 * point[1]) ** 2 + np.exp(2 * point[2]))

    assert result.hull == pytest.approx(
        find_endpoints_by_slsqp(compute_deviance, compute_effect, np.zeros(5), result.threshold), abs=1e-5
    )


def test_a_binary_mediator_and_a_count_outcome():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    m = rng.random(300) < special.expit(x)
    y = rng.poisson(np.exp(0.5 + 0.8 * m))
    model = pplci.Model("x -> m -> y", noise={"m": "binary", "y": "count"})
    data = pplci.Dataset(pd.DataFrame({"x": x, "m": m, "y": y}))
    result = pplci.effect(data, "x", "y", model, method="lrt", contrast=(-1, 1))

    def compute_deviance(point):
        fits = stats.bernoulli.logpmf(m, special.expit(point[0] + point[1] * x)) + stats.poisson.logpmf(
            y, np.exp(point[2] + point[3] * m)
        )
        return -2 * fits.sum()

    def compute_effect(point):
        return (
            (special.expit(point[0] + point[1]) - special.expit(point[0] - point[1]))
            * np.exp(point[2])
            * np.expm1(point[3])
        )

    assert result.hull == pytest.approx(
        find_endpoints_by_slsqp(compute_deviance, compute_effect, np.zeros(4), result.threshold), abs=1e-5
    )
    with pytest.raises(pplci.PplciError, match="contrast"):
        pplci.effect(data, "x", "y", model, method="lrt")
    with pytest.raises(pplci.DataError, match="'y' is declared bernoulli"):
        pplci.effect(data, "m", "y", model.replace(noise={"m": "binary", "y": "binary"}), method="lrt")


def test_a_saturating_response_in_any_units():
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 1000, 200)
    response = 50 + 300 * dose / (150 + dose) + 20 * rng.normal(size=200)
    data = pplci.Dataset(pd.DataFrame({"dose": dose, "response": response, "do": "dose"}), intervention="do")
    mean = pplci.Function(
        lambda parents, base, top, half: base + top * parents["dose"] / (half + parents["dose"]),
        base=0,
        top=1,
        half=pplci.Parameter(1, lower=0),
    )
    model = pplci.Model("dose -> response", mechanisms={"response": mean})
    expected, _ = optimize.curve_fit(
        lambda d, base, top, half: base + top * d / (half + d), dose, response, (50, 300, 150)
    )
    values = pplci.fit(data, model).graph.nodes["response"]["values"]
    assert [values["base"], values["top"], values["half"]] == pytest.approx(expected, rel=1e-4)
    result = pplci.effect(data, "dose", "response", model, method="split", contrast=(0, 150))
    assert 150 in result
    assert 100 not in result


def test_a_failed_solve_never_narrows(monkeypatch):
    frame = simulate_triangle()
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 1)
    model = pplci.Model(TRIANGLE_GRAPH, noise="student-t")
    result = pplci.effect(build_dataset(frame), "X1", "X3", model, method="split", evaluation=get_even_row_mask(frame))
    assert result.intervals == [(-np.inf, np.inf)]
    assert not result.converged


def test_new_rows_and_values_compile_nothing_new(monkeypatch):
    model = pplci.Model(TRIANGLE_GRAPH, noise="logistic", mechanisms={"X2": "a + b * X1"})
    pplci.effect(build_dataset(simulate_triangle(0, 20)), "X1", "X3", model, method="lrt", contrast=(0, 1))
    monkeypatch.delattr("pplci.compiler.derivatives.compile_graph")
    monkeypatch.delattr("pplci.compiler.g_formula.compile_graph")
    result = pplci.effect(build_dataset(simulate_triangle(1, 30)), "X1", "X3", model, method="lrt", contrast=(1, 3))
    assert result.converged
    assert result.profile(result.hull) == pytest.approx([result.threshold] * 2, abs=1e-3)


def test_a_constant_intervention_value_leaves_the_effect_unidentified():
    frame = simulate_observations(np.random.default_rng(0), TRIANGLE, {(0,): 100}, do_sd=0)
    result = pplci.effect(build_dataset(frame), "X1", "X3", pplci.Model(TRIANGLE_GRAPH, noise="laplace"), method="lrt")
    assert result.intervals == [(-np.inf, np.inf)]


def test_a_method_that_does_not_apply_names_one_that_does():
    with pytest.raises(pplci.NotApplicableError, match=r"normal noise.*'split'"):
        pplci.effect(build_dataset(simulate_triangle()), "X1", "X3", pplci.Model(noise="laplace"), method="two-stage")


def test_subsampling_and_batching_change_no_set_and_lose_no_maximum(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 2 * x + 0.3 * rng.standard_t(3, 300)
    mirrored = pd.DataFrame({"x": np.tile(x, 2), "y": np.concatenate((y, -y))})
    model = pplci.Model("x -> y", noise={"y": "student-t"})
    expected = pplci.effect(mirrored, "x", "y", model, method="lrt")
    monkeypatch.setattr("pplci.likelihood.nodes._SUBSAMPLE_SIZE", 140)
    monkeypatch.setattr("pplci.compiler.derivatives._BATCH_SIZE", 256)
    assert_equal_results(pplci.effect(mirrored, "x", "y", model, method="lrt"), expected, 1e-5)
