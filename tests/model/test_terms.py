"""Formulas in graph text: their edges, their columns against formulaic's, and their refusals."""

import formulaic
import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.model.families import POISSON
from pplci.problem.problem import Problem


def simulate_frame(row_count=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["x", "w", "z", "y"])
    return frame.assign(
        t=rng.uniform(1, 3, row_count), dept=rng.choice(list("abc"), row_count), k=rng.integers(0, 4, row_count)
    )


def bind_outcome(text, frame, **options):
    problem = Problem.bind(pplci.Dataset(frame), pplci.Model(text, **options))
    columns = dict(zip(problem.data.variables, problem.data.rows.values[0], strict=True))
    return next(node for node in problem.nodes if node.name == "y"), columns


def build_design(node, columns):
    return np.column_stack(np.broadcast_arrays(*node.predictors[0].build_columns(columns).values()))


@pytest.mark.parametrize(
    "text, expected",
    [
        ("x ~ w\ny ~ x + w", "w -> x; x -> y; w -> y"),
        ("w -> x\ny~x+\n  w  # a comment with ~", "w -> x; x -> y; w -> y"),
        ("y ~ x * w + bs(z, df=4) + (1 + v | site)", "y <- {x w z v}"),
        ("y ~ x; y ~ w; sigma ~ z", "y <- {x w z}"),
        ("y ~ x; sigma ~ y; z ~ sigma", "x -> y -> sigma -> z"),
        ('`IL-6` ~ "blood pressure" + log(a.b)', '"blood pressure" -> "IL-6"; "a.b" -> "IL-6"'),
        ("y | trials(n) ~ x", "x -> y; n -> y"),
        ("Surv(y, died) ~ x", "x -> y"),
        ("a ~~ b; a ~~ a; b ~ c", "a <-> b; c -> b"),
        ("u =~ a + b", "u [latent]; u -> {a b}"),
    ],
)
def test_formulas_declare_edges(text, expected):
    model, reference = pplci.Model(text), pplci.Model(expected)
    assert set(model.graph.edges) == set(reference.graph.edges)
    assert (set(model.graph), model.bidirected, model.latent) == (
        set(reference.graph),
        reference.bidirected,
        reference.latent,
    )


def test_a_sum_of_variables_is_the_linear_model():
    assert pplci.Model("y ~ x + w; x ~ w").gaussian


@pytest.mark.parametrize(
    "terms",
    [
        "x * w + I(z**2)",
        "x * dept",
        "0 + dept + x",
        "dept / x",
        "C(k) * x",
        "(x + w + z)**2 - x:w",
        "bs(z, df=6) + log(t)",
        "x + x:bs(z, df=4, degree=2)",
        "poly(z, 3) + scale(x)",
    ],
)
def test_the_columns_span_those_of_formulaic(terms):
    frame = simulate_frame()
    design = build_design(*bind_outcome(f"y ~ {terms}", frame))
    expected = np.asarray(formulaic.model_matrix(terms, frame))
    assert design.shape == expected.shape
    assert np.linalg.matrix_rank(np.hstack((design, expected))) == np.linalg.matrix_rank(design) == design.shape[1]


def test_a_spline_equals_formulaics_and_keeps_its_knots_under_an_intervention():
    frame = simulate_frame()
    node, columns = bind_outcome("y ~ bs(z, df=5)", frame)
    expected = formulaic.model_matrix("bs(z, df=5)", frame)
    np.testing.assert_allclose(build_design(node, columns), expected, atol=1e-12)
    intervened = expected.model_spec.get_model_matrix(pd.DataFrame({"z": [0.3]}))
    np.testing.assert_allclose(build_design(node, {"z": np.array([0.3])}), intervened, atol=1e-12)


@pytest.mark.parametrize("spline", ["bs(z, df=5)", "ns(z, df=4)"])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_spline_continues_along_its_tangent(spline, side):
    node, columns = bind_outcome(f"y ~ {spline}", simulate_frame())
    bound = side * (side * columns["z"]).max()
    inside, at_bound, outside = build_design(node, {"z": bound + side * np.array([-1e-6, 0, 5])})
    np.testing.assert_allclose((outside - at_bound) / 5, (at_bound - inside) / 1e-6, atol=1e-4)


def test_an_offset_has_no_coefficient():
    node, columns = bind_outcome("y ~ x + offset(log(t))", simulate_frame())
    assert list(node.parameters) == ["intercept", "weight[x]"]
    np.testing.assert_allclose(node.predictors[0].build_offset(columns), np.log(columns["t"]))


def test_a_vector_parameter_has_an_element_for_each_level():
    frame = simulate_frame()
    node, columns = bind_outcome("x -> y <- dept", frame, mechanisms={"y": "base[dept] + b * x"})
    values = {"base[a]": 1.0, "base[b]": 2.0, "base[c]": 4.0, "b": 0.5}
    assert list(node.parameters) == list(values)
    expected = frame.dept.map({"a": 1, "b": 2, "c": 4}) + 0.5 * frame.x
    np.testing.assert_allclose(node.predictors[0].build(columns, values), expected)


def test_a_function_receives_its_vector_parameter_whole():
    frame = simulate_frame()
    polynomial = pplci.Function(
        lambda parents, beta: beta[0] + beta[1] * parents["x"] + beta[2] * parents["x"] ** 2, beta=[0, 0, 0]
    )
    values = pplci.fit(frame, pplci.Model("x -> y", mechanisms={"y": polynomial})).graph.nodes["y"]["values"]
    expected = np.polynomial.polynomial.polyfit(frame.x, frame.y, 2)
    np.testing.assert_allclose([values[f"beta[{index}]"] for index in range(3)], expected, atol=1e-5)


@pytest.mark.parametrize(
    "text, message",
    [
        ("y ~ x + open('file')", "no function 'open'"),
        ("y ~ x + I(x.sum())", "may hold only"),
        ("y ~ bs(x, df=len(x))", "a number, a string or a list"),
        ("y ~ {[z for z in x]}", "not an expression"),
        ("y ~ 0.5*x", "offset"),
        ("log(y) ~ x", "cannot transform"),
        ("y ~ x | site", "needs parentheses"),
        ("y ~ x + (1 | log(site))", "a group is a column"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuv"), "more than 500 terms"),
        ("Surv(t, died) ~ x; y ~ me(t, 0.5)", "both censored and measured"),
    ],
)
def test_an_unsupported_formula_is_refused(text, message):
    with pytest.raises(pplci.ModelError, match=message):
        pplci.Model(text)


@pytest.mark.parametrize(
    "text, noise, message",
    [
        ("y ~ log(x)", {}, r"log\(x\) is missing or infinite"),
        ("y ~ bs(dept)", {}, "'dept' is a category"),
        ("y ~ bs(k, df=12)", {}, "knots must be distinct"),
        ("y ~ x + (1 | clinic)", {}, "'clinic', which is not in the data"),
        ("y ~ x", {"y": "gamma"}, "must hold positive numbers"),
        ("k ~ x", {"k": "gamma"}, "hurdle-gamma"),
        ("t ~ x", {"t": "beta"}, "strictly between 0 and 1"),
        ("k ~ x", {"k": "binomial"}, "needs its trials"),
        ("k | trials(2) ~ x", {}, "no less than it"),
        ("y ~ x", {"y": "ordinal"}, "2 to 100 distinct values"),
        ("dept ~ x", {"dept": "ordinal"}, "order of its labels"),
        ("Surv(t, k) ~ x", {"t": "weibull"}, "event indicator"),
        ("y ~ x", {"y": pplci.Censored("normal", upper=0)}, "past the bound"),
    ],
)
def test_data_that_contradict_a_declaration_are_refused(text, noise, message):
    with pytest.raises(pplci.PplciError, match=message):
        Problem.bind(pplci.Dataset(simulate_frame()), pplci.Model(text, noise=noise))


def test_a_list_of_formulas_keeps_their_terms():
    assert pplci.Model(["y ~ x * z", "x -> w"]).mechanisms == pplci.Model("y ~ x * z; x -> w").mechanisms != {}


@pytest.mark.parametrize(
    "text, family, expected",
    [
        ("y | trials(constant) ~ x", "binomial", pplci.Binomial(3)),
        ("y ~ x", pplci.Censored("poisson", upper="constant"), pplci.Censored("poisson", upper=3)),
        ("Surv(y, one) ~ x", "poisson", POISSON),
    ],
)
def test_a_constant_column_stands_for_its_value(text, family, expected):
    frame = simulate_frame().assign(y=lambda frame: frame.k, constant=3, one=1).drop(columns="k")
    node, _ = bind_outcome(text, frame, noise={"y": family})
    assert (node.family, node.parents) == (expected, ("x",))
