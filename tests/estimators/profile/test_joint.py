"""Joint and natural effects by `lrt` and `split`, against enumeration and constrained optimization."""

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.estimators.profile import compiled
from pplci.methods.method import invert_test
from tests.support import oracle
from tests.support.counterfactuals import (
    QUERIES,
    WITNESS_QUERY,
    build_mediation_system,
    compute_product_interval,
    draw_structural_system,
)

CONTRAST = ((0, 0.5), (1, -1.5))


@pytest.mark.parametrize("has_interventions", [False, True])
def test_a_joint_effect_on_an_unknown_graph_is_the_union_over_orders(has_interventions):
    rng = np.random.default_rng(3)
    system = draw_structural_system(rng, is_linear=True)
    frame = system.draw_frame(200, rng).assign(do="")
    if has_interventions:
        frame = pd.concat([frame, system.draw_frame(25, rng, {"m1": rng.normal(size=25)}).assign(do="m1")])
    frame = frame.drop(columns="c")
    result = pplci.effect(pplci.Dataset(frame, intervention="do"), ["x", "m2"], "y", contrast=CONTRAST, method="lrt")
    rows, graphs = oracle.Rows(frame), oracle.enumerate_graphs(4)
    deviances = [rows.compute_graph_deviance(graph, False) for graph in graphs]
    limit = min(deviances) + result.threshold
    expected = oracle.merge_intervals(
        oracle.compute_profile_interval(rows, graph, {0: 1.0, 2: -2.0}, 3, limit, False)
        for graph, deviance in zip(graphs, deviances, strict=True)
        if deviance <= limit and {0, 2} & {*graph[3]}
    )
    np.testing.assert_allclose(result.intervals, expected, atol=1e-4)
    assert result.structural_zero


@pytest.mark.parametrize("name", ["joint", "controlled direct", "direct past the first"])
def test_the_closed_form_equals_the_compiled_model(name):
    rng, (cause, options) = np.random.default_rng(1), QUERIES[name]
    system = draw_structural_system(rng, is_linear=True)
    data = pplci.Dataset(system.draw_frame(2000, rng))
    result = pplci.effect(data, cause, "y", system.build_model(), method="lrt", **options)
    general = invert_test(result.question, compiled.invert_lrt(result.question)).value_set(0)
    # The two correct for small samples in different ways.
    np.testing.assert_allclose(result.intervals, general.intervals, atol=2e-4)


@pytest.mark.parametrize(("weights", "seed"), [((0, 0), 0), ((0, 0), 1), ((0, 0.6), 2), ((0.6, 0), 3), ((0.2, 0.2), 4)])
def test_an_indirect_effect_near_zero_has_the_extremes_of_the_product(weights, seed):
    row_count = 150
    frame = build_mediation_system(*weights).draw_frame(row_count, np.random.default_rng(seed))
    result = pplci.effect(pplci.Dataset(frame), "x", "y", "x -> m -> y; x -> y", path="indirect", method="lrt")
    np.testing.assert_allclose(
        result.intervals, [compute_product_interval(*frame[["x", "m", "y"]].to_numpy().T)], rtol=1e-3
    )


def test_rows_that_set_the_mediator_are_used():
    rng, system, graph = np.random.default_rng(0), build_mediation_system(0.8, 0.5), "x -> m -> y; x -> y"
    observed = system.draw_frame(100, rng).assign(do="")
    assigned = system.draw_frame(900, rng, {"m": 3 * rng.normal(size=900)}).assign(do="m")

    def estimate_effect(frame, path):
        data = pplci.Dataset(frame, intervention="do")
        return pplci.effect(data, "x", "y", graph, path=path, method="lrt")

    alone, pooled = (estimate_effect(frame, "direct") for frame in (observed, pd.concat([observed, assigned])))
    assert 0.3 in pooled and np.ptp(pooled.hull) < 0.4 * np.ptp(alone.hull)
    # Without observational rows, the cause's effect on the mediator is unknown, but the direct effect is not.
    assert 0.3 in estimate_effect(assigned, "direct") and np.isfinite(estimate_effect(assigned, "direct").hull).all()
    assert estimate_effect(assigned, "indirect").hull == (-np.inf, np.inf)


@pytest.mark.parametrize("method", ["lrt", "split"])
def test_a_recanting_witness_in_a_nonlinear_model_gives_the_whole_line(method):
    rng, (cause, options) = np.random.default_rng(0), WITNESS_QUERY
    system = draw_structural_system(rng, is_linear=True)
    system.families["y"] = "binary"
    arguments = pplci.Dataset(system.draw_frame(300, rng)), cause, "y", system.build_model()
    result = pplci.effect(*arguments, method=method, **options)
    assert result.hull == (-np.inf, np.inf) and "'m1', which confounds a mediator" in " ".join(result.notes)
    with pytest.raises(pplci.NotApplicableError, match="confounds a mediator"):
        pplci.posterior(*arguments, **options)


@pytest.mark.parametrize(("noise", "method"), [("normal", "lrt"), ("normal", "split"), ("student-t", "lrt")])
def test_only_the_paths_that_the_intervention_leaves_count(noise, method):
    data = pplci.Dataset(build_mediation_system(0.8, 2.0).draw_frame(200, np.random.default_rng(0)))
    model = pplci.Model("x -> m -> y", noise=noise)
    assert pplci.effect(data, "x", "y", model, path="direct", method=method).text == "{0}"
    assert pplci.effect(data, ["x", "m"], "y", model, contrast=((0, 1), (1, 1)), method=method).text == "{0}"
    # The first cause is no ancestor of the outcome, and the second is.
    result = pplci.effect(data, ["y", "x"], "m", model, contrast=((0, 0), (1, 2)), method=method)
    assert 1.6 in result and not result.structural_zero


def test_a_category_may_be_any_cause_of_a_joint_effect():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(2, size=300), "arm": rng.choice(["a", "b", "c"], 300)})
    frame["y"] = frame["x"] + frame["arm"].map({"a": 0, "b": 5, "c": 1}) + rng.normal(size=300)
    design = pd.get_dummies(frame[["x", "arm"]], dtype=float)
    x, first, _, third = np.linalg.lstsq(design, frame["y"])[0]
    for causes, contrast in ((["x", "arm"], ((0, "a"), (1, "c"))), (["arm", "x"], (("a", 0), ("c", 1)))):
        result = pplci.effect(pplci.Dataset(frame), causes, "y", "x -> y <- arm", contrast=contrast, method="lrt")
        assert result.estimate == pytest.approx(x + third - first, rel=1e-5)
