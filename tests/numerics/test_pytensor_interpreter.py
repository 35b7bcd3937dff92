"""The NumPy interpreter of PyTensor graphs against `pytensor.function`, and unusual mechanisms from end to end."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import ifelse
from scipy import optimize, special

import pplci
from pplci.compiler.derivatives import compile_predictor
from pplci.model.node import Node
from pplci.numerics.pytensor_interpreter import compile_graph, disable_compiler
from tests.support.systems import assert_equal_results


def scan(step, **arguments):
    return pytensor.scan(step, return_updates=False, **arguments)


def apply_inner_graph(x, b):
    values, factor = pt.dvector(), pt.dscalar()
    inner = OpFromGraph([values, factor], [ifelse(factor > 0, pt.sin(values), values**2), values * factor])
    first, second = inner(x, b)
    return first + second


def apply_nested_ifelse(x, b):
    first, second = ifelse(b > 0, [x, pt.exp(x)], [x * b, -x])
    return first * ifelse(x.sum() > 0, second, ifelse(b > 1, first, pt.cos(second)))


def solve_batched(x, b):
    matrices = pt.eye(2) * 3 + pt.tanh(x * b)[:, None, None]
    return pt.linalg.solve(matrices, pt.stack([x, x**2], axis=1), b_ndim=1).sum(axis=1)


SHARED = pytensor.shared(np.array([0.5, 2.0]))

# Each takes a vector and a scalar, and gives a vector of the same length.
OPERATIONS = {
    "ifelse": lambda x, b: ifelse(b > 0, b * x, pt.tanh(x)),
    "nested ifelse": apply_nested_ifelse,
    "scan": lambda x, b: scan(
        lambda row, last, b: pt.tanh(b * last) + row, sequences=x, outputs_info=b, non_sequences=b
    ),
    "iterated map": lambda x, b: scan(lambda last, b: pt.sin(last * b), outputs_info=x, non_sequences=b, n_steps=3)[-1],
    "OpFromGraph": apply_inner_graph,
    "Blockwise": solve_batched,
    "vectorised OpFromGraph": lambda x, b: pt.vectorize(OpFromGraph([b], [pt.exp(b / 9)]), "()->()")(x),
    "switch": lambda x, b: pt.switch(x > b, x, b * x) + pt.clip(x, -1, 1) + pt.maximum(x, b),
    "lookup": lambda x, b: pt.stack([b, 2 * b, b**2])[(x > 0).astype("int64") + (x > 1)] * x,
    "slices": lambda x, b: x[::-1][1:3].set(b) + x[pt.argsort(x)][0].inc(b) + x[x > 0].sum(),
    "joins": lambda x, b: pt.concatenate([x[1:], b[None]]) + pt.outer(x, x).T.mean(axis=0) + pt.cumsum(x),
    "products": lambda x, b: pt.stack([x, pt.sin(x)], axis=1) @ pt.stack([b, 1.0]) + pt.einsum("i,j->i", x, pt.cos(x)),
    "reductions": lambda x, b: (x - x.max()) / (1 + x.std()) + pt.special.softmax(x * b) + pt.logsumexp(x),
    "special": lambda x, b: pt.erf(x) + pt.gammaln(1 + x**2) + pt.softplus(x * b) + pt.i0(pt.sin(x)) + pt.sigmoid(x),
    "incomplete gamma": lambda x, b: pt.gammainc(1 + b**2, 1 + x**2),
    "narrow types": lambda x, b: pt.add(x > 0, x, x > b) + pt.log(2 + (x > 0).astype("int8")) + pt.round(x) + x % 2,
    "shared variable": lambda x, b: SHARED[0] * x + SHARED[1] * b,
}


def assert_runs_like_pytensor(operations, rng):
    x, b = pt.dvector(), pt.dscalar()
    with disable_compiler():
        value = x
        for operation in operations:
            value = OPERATIONS[operation](value, b)
        outputs = [value, *pt.grad(pt.sin(value).sum(), [x, b], disconnected_inputs="ignore")]
        reference = pytensor.function([x, b], outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    compiled = compile_graph([x, b], outputs)
    for scalar in (-0.7, 0.4, 1.3):
        vector = rng.normal(size=rng.integers(4, 8))
        for result, expected in zip(compiled(vector, scalar), reference(vector, scalar), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12, err_msg=str(operations))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_kind_of_operation_and_its_gradient(operation):
    assert_runs_like_pytensor([operation], np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(8))
def test_random_compositions(seed):
    rng = np.random.default_rng(seed)
    assert_runs_like_pytensor(rng.choice(list(OPERATIONS), 3), rng)


def test_only_the_selected_branch_runs():
    x = pt.dvector()
    compiled = compile_graph([x], [ifelse(x.shape[0] > 5, x[5], x[0])])
    assert compiled(np.arange(3.0)) == [0]
    assert compiled(np.arange(6.0)) == [5]


def test_booleans_in_a_long_sum_count_as_numbers():
    """PyTensor 3's Python backend joins them with `or`, so it is no reference here."""
    x = pt.dscalar()
    assert compile_graph([x], [pt.add(x > 0, x > 1, x)])(2.0) == [4]


def test_a_shared_variable_is_read_at_each_call():
    shared, x = pytensor.shared(2.0), pt.dscalar()
    compiled = compile_graph([x], [shared * x])
    shared.set_value(3.0)
    assert compiled(2.0) == [6]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_mechanism_has_derivatives(operation):
    mechanism = pplci.Function(lambda parents, a, b: a * OPERATIONS[operation](parents["x"], b), a=1, b=1)
    predictor = compile_predictor(Node("y", ("x",), mechanism, pplci.Noise("Normal")))
    parents, weights = np.random.default_rng(0).normal(size=(2, 1, 6))
    point = np.array([1.5, 0.6])
    derivatives = predictor.differentiate(parents, point)
    slopes = optimize.approx_fprime(point, lambda at: predictor.evaluate(parents, at))
    hessian = optimize.approx_fprime(
        point, lambda at: predictor.differentiate(parents, at).weighted_gradient(weights[0])
    )
    np.testing.assert_allclose(derivatives.weighted_gradient(weights[0]), weights[0] @ slopes, rtol=1e-4, atol=1e-5)
    # Forward differences keep about half of the digits.
    np.testing.assert_allclose(derivatives.jacobian, slopes.T, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(derivatives.weighted_hessian(weights[0]), hessian, rtol=1e-4, atol=1e-5)


def simulate_chain():
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    m = 0.8 * x + rng.normal(size=80)
    return pd.DataFrame({"x": x, "m": m, "y": 1 + 0.5 * m**2 + x + rng.normal(size=80)})


def predict_with_ifelse(parents, a, b):
    return a + parents["x"] + ifelse(b > 0, b * parents["m"] ** 2, b * parents["x"])


def predict_with_scan(parents, a, b):
    return (
        a
        + parents["x"]
        + scan(
            lambda last, m: last * m, outputs_info=b * pt.ones_like(parents["m"]), non_sequences=parents["m"], n_steps=2
        )[-1]
    )


def predict_with_matrix(parents, a, b):
    return parents["x"] + pt.stack([pt.ones_like(parents["m"]), parents["m"] ** 2], axis=1) @ pt.stack([a, b])


@pytest.mark.parametrize("function", [predict_with_ifelse, predict_with_scan, predict_with_matrix])
def test_an_unusual_mechanism_gives_the_set_of_its_formula(function):
    data, graph = pplci.Dataset(simulate_chain()), "x -> m -> y; x -> y"
    unusual = pplci.Model(graph, mechanisms={"y": pplci.Function(function, a=0, b=1)})
    formula = pplci.Model(graph, mechanisms={"y": "a + x + b * m^2"})
    assert pplci.fit(data, unusual).loglik == pytest.approx(pplci.fit(data, formula).loglik, abs=1e-8)
    result, expected = (
        pplci.effect(data, "x", "y", model, method="lrt", contrast=(0, 1)) for model in (unusual, formula)
    )
    assert result.converged
    assert_equal_results(result, expected)
    assert "y.b" in unusual.to_pymc(data).named_vars


def test_each_draw_takes_its_own_branch():
    mechanism = pplci.Function(predict_with_ifelse, a=0, b=1)
    predictor = compile_predictor(Node("y", ("x", "m"), mechanism, pplci.Noise("Normal")))
    x, m, a, b = np.full(4, 2.0), np.full(4, 3.0), np.zeros(4), np.array([1.0, 1.0, -1.0, 2.0])
    np.testing.assert_array_equal(predictor.evaluate_pointwise(x, m, a, b), [11, 11, 0, 20])


def test_a_mechanism_without_second_derivatives_is_fitted():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.2, 6, 10)
    y = special.gammainc(2.5, x) + 0.05 * rng.normal(size=10)
    mechanism = pplci.Function(lambda parents, k: pt.gammainc(k, parents["x"]), k=pplci.Parameter(1, lower=0))
    fitted = pplci.fit(
        pplci.Dataset(pd.DataFrame({"x": x, "y": y})), pplci.Model("x -> y", mechanisms={"y": mechanism})
    )
    (expected,), _ = optimize.curve_fit(lambda x, k: special.gammainc(k, x), x, y, [2.0])
    assert fitted.graph.nodes["y"]["values"]["k"] == pytest.approx(expected, rel=1e-5)
