"""The g-formula against direct integration, its gradients, and its linear specialization."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import optimize, special, stats

import pplci
from pplci.compiler import g_formula as g_formula_module
from pplci.compiler.g_formula import build_total_effects, get_g_formula
from pplci.likelihood.profile import LinearEffect
from pplci.model.estimand import Estimand, TotalEffect

MODEL = pplci.Model("x -> m -> y; x -> y", noise={"y": "binary"})
NODES = (MODEL.get_node("x", ()), MODEL.get_node("m", ["x"]), MODEL.get_node("y", ["x", "m"]))
# The intercept, weight and scale of m; then the intercept of y, and its weights of x and m.
PARAMETERS = np.array([0.2, 0.7, 0.9, -0.5, 0.3, 0.8])
OFFSETS, PATTERN_WEIGHTS = np.array([[-0.3, 0.1, 0.4], [0.5, 0.0, -0.2]]), np.array([0.2, 0.5, 0.3])


@dataclass(frozen=True)
class RiskRatio(Estimand):
    """An estimand whose gradient depends on the means."""

    null_value = 1.0
    slope_factor = np.nan

    def evaluate(self, means):
        return means[..., 1] / means[..., 0]

    def compute_gradient(self, means):
        return np.stack([-means[..., 1] / means[..., 0] ** 2, 1 / means[..., 0]], axis=-1)

    def get_measure(self, binary_outcome):
        return "risk ratio"


def integrate_risk(cause_value):
    """P(y = 1 | do(x = cause_value)) by SciPy's adaptive quadrature."""
    risks = [
        stats.norm(0.2 + 0.7 * cause_value + mediator_offset, 0.9).expect(
            lambda mediator, offset=outcome_offset: special.expit(-0.5 + 0.3 * cause_value + 0.8 * mediator + offset)
        )
        for mediator_offset, outcome_offset in OFFSETS.T
    ]
    return PATTERN_WEIGHTS @ risks


@pytest.mark.parametrize("batch_grid_size", [200_000, 1])
@pytest.mark.parametrize(("estimand_class", "combine"), [(TotalEffect, np.subtract), (RiskRatio, np.divide)])
def test_an_estimand_and_its_gradients(estimand_class, combine, batch_grid_size, monkeypatch):
    monkeypatch.setattr(g_formula_module, "BATCH_GRID_SIZE", batch_grid_size)
    estimand, g_formula = estimand_class((-1.0, 2.0)), get_g_formula(NODES, "x", "y", True)
    rules = g_formula.build_rules(32, {})

    def evaluate(parameters, offsets):
        return g_formula.evaluate(estimand, parameters, rules, offsets, PATTERN_WEIGHTS)

    value, gradient, offset_gradient = g_formula.differentiate(estimand, PARAMETERS, rules, OFFSETS, PATTERN_WEIGHTS)
    expected = combine(integrate_risk(2.0), integrate_risk(-1.0))
    assert [value, evaluate(PARAMETERS, OFFSETS)] == pytest.approx([expected, expected], rel=1e-7)
    expected_gradient = optimize.approx_fprime(PARAMETERS, evaluate, 1e-8, OFFSETS)
    expected_offset_gradient = optimize.approx_fprime(
        OFFSETS.ravel(), lambda offsets: evaluate(PARAMETERS, offsets.reshape(OFFSETS.shape))
    )
    # Forward differences keep about half of the digits.
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)
    np.testing.assert_allclose(offset_gradient.ravel(), expected_offset_gradient, atol=1e-6)


def test_the_sum_over_paths_equals_the_g_formula_of_a_linear_model():
    names, model = ["a", "b", "c", "d"], pplci.Model(intercept=False)
    weights = np.triu(np.random.default_rng(0).normal(size=(4, 4)), 1)
    g_formula = get_g_formula(tuple(model.get_node(name, names[:index]) for index, name in enumerate(names)), "a", "d")
    # Each node after the cause has its parents' weights, and then its scale.
    parameters = np.concatenate([[*weights[:target, target], 1.0] for target in (1, 2, 3)])
    is_scale = parameters == 1.0
    general = g_formula.differentiate(TotalEffect(), parameters, [], np.empty((0, 1)), np.ones(1))
    sources, targets = np.tril_indices(4, -1)[::-1]
    value, gradient = LinearEffect(0, 3, sources, targets, np.arange(6))(weights[sources, targets])
    assert value == pytest.approx(general.value)
    np.testing.assert_allclose(gradient, general.gradient[~is_scale], atol=1e-12)
    assert build_total_effects(weights).eval(mode="FAST_COMPILE")[0, -1] == pytest.approx(general.value)


@pytest.mark.parametrize(("family", "count"), [("normal", 8), ("gamma", 5), ("hurdle-gamma", 4), ("laplace", 4)])
def test_many_continuous_mediators_are_integrated_within_the_reported_error(family, count):
    """A count's mean is the product of the mediators' moment generating functions."""
    mediators, slope = [f"m{index}" for index in range(count)], -0.2
    model = pplci.Model(
        f"x -> {{{' '.join(mediators)}}} -> y", noise={"y": "poisson", **dict.fromkeys(mediators, family)}
    )
    nodes = (model.get_node("x", ()), *(model.get_node(m, ["x"]) for m in mediators), model.get_node("y", mediators))
    predictor = 0.1 + 0.5 * np.array([0.0, 1.0])
    gamma = (1 - slope * np.exp(predictor) / 3) ** -3
    shape, generating = {
        "normal": ([0.9], np.exp(slope * predictor + (0.9 * slope) ** 2 / 2)),
        "laplace": ([0.9], np.exp(slope * predictor) / (1 - (0.9 * slope) ** 2)),
        "gamma": ([3.0], gamma),
        "hurdle-gamma": ([0.7, 3.0], 0.3 + 0.7 * gamma),
    }[family]
    parameters = np.array([0.1, 0.5, *shape] * count + [0.0] + [slope] * count)
    g_formula = get_g_formula(nodes, "x", "y")

    def evaluate(rules):
        return g_formula.evaluate(TotalEffect((0.0, 1.0)), parameters, rules, np.empty((0, 1)), np.ones(1))

    rules, error = g_formula.select_quadrature(evaluate, {}, 1e-4)
    assert len(rules) == 1
    assert abs(evaluate(rules) - np.diff(generating**count).item()) <= error < 0.01
