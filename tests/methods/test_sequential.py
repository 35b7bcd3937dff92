"""The default's joint and natural effects, against brute-force simulation and closed forms."""

import itertools

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.estimators.front_door import maximize_on_ellipsoid
from tests.support.mediation_systems import draw_joint_system, draw_mediation_system

MEDIATION = "x -> m -> y; x -> y"
WITNESS = MEDIATION + "; x -> l -> m; l -> y"
UNBOUNDED = [(-np.inf, np.inf)]


def solve_natural(columns, model=MEDIATION, path="indirect", **options):
    data = pplci.Dataset(pd.DataFrame(columns), **({"intervention": "do"} if "do" in columns else {}))
    return pplci.effect(data, "x", "y", model, mediators="m", path=path, **options)


def simulate_chain(seed, row_count=2000, direct=0.5, to_mediator=0.6, to_outcome=0.7):
    rng = np.random.default_rng(seed)
    x = rng.integers(2, size=row_count) * 1.0
    m = to_mediator * x + rng.normal(size=row_count)
    return {"x": x, "m": m, "y": direct * x + to_outcome * m + rng.normal(size=row_count)}


def simulate_witness(row_count=3000):
    """The indirect effect through m is (0.5 + 0.8 * 0.5) * 0.7, and the direct one 0.3 + 0.8 * 0.6."""
    noise = np.random.default_rng(0).normal(size=(4, row_count))
    x = (noise[0] > 0) * 1.0
    witness = 0.8 * x + noise[1]
    m = 0.5 * x + 0.5 * witness + noise[2]
    return {"x": x, "l": witness, "m": m, "y": 0.3 * x + 0.6 * witness + 0.7 * m + noise[3]}


def assert_estimates(result, expected, max_error):
    assert abs(result.estimate - expected) < 3 * result.standard_error
    assert result.standard_error < max_error


@pytest.mark.parametrize("is_nonlinear", [False, True])
@pytest.mark.parametrize(
    ("seed", "options"),
    list(
        enumerate(
            [
                {"path": "indirect"},
                {"path": "direct"},
                {"path": "indirect", "binary": ""},
                {"path": "direct", "binary": ""},
                {"path": "indirect", "binary": "xmy"},
                {"path": "indirect", "binary": "xy", "scale": "ratio"},
                {"path": "indirect", "mediators": ("m", "n")},
                {"binary": "ab"},
                {"binary": ""},
                {"binary": "ab", "contrast": ((0, 1), (1, 1))},
                {"binary": "b", "contrast": ((0.5, 0), (0.5, 1))},
            ]
        )
    ),
)
def test_estimates_equal_brute_force_simulation(seed, options, is_nonlinear):
    rng = np.random.default_rng(seed)
    system = (draw_mediation_system if "path" in options else draw_joint_system)(
        rng, is_nonlinear=is_nonlinear, **options
    )
    result = system.solve_query(system.simulate_columns(system.draw_noise(rng, 8000)))
    truth = system.compute_effect(system.draw_noise(rng, 100_000))
    transform = np.log if "scale" in options else float
    assert abs(transform(result.estimate) - transform(truth)) < 3 * result.standard_error
    assert result.standard_error < 0.1


def test_binary_variables_give_the_mediation_formula_and_the_effects_add_up():
    columns = {name: (values > 0.4) * 1.0 for name, values in simulate_chain(0).items()}
    frame = pd.DataFrame(columns)
    risks, mediator = frame.groupby(["x", "m"]).y.mean(), frame.groupby("x").m.mean()
    indirect, direct = (solve_natural(columns, path=path).estimate for path in ("indirect", "direct"))
    assert indirect == pytest.approx((risks[1, 1] - risks[1, 0]) * (mediator[1] - mediator[0]))
    assert direct + indirect == pytest.approx(np.diff(frame.groupby("x").y.mean())[0])


def test_a_weak_indirect_effect_has_the_range_of_the_product_over_an_ellipse():
    columns = simulate_chain(3, 5000, to_mediator=0.05, to_outcome=0.05)
    frame = pd.DataFrame({name: (values > 0.1) * 1.0 for name, values in columns.items()})
    factors = [frame.groupby("x").m, frame[frame.x == 1].groupby("m").y]
    center = np.array([[np.diff(each.mean())[0] for each in factors]])
    axes = np.diag([1.96 * np.sqrt((each.var() / each.size()).sum()) for each in factors])[None]
    form = np.array([[0, 0.5], [0.5, 0]])
    expected = -maximize_on_ellipsoid(-form, center, axes)[0], maximize_on_ellipsoid(form, center, axes)[0]
    assert solve_natural(frame).hull == pytest.approx(expected, abs=0.01 * np.ptp(expected))


def test_the_profile_and_the_pvalue_agree_with_the_set():
    result = solve_natural(simulate_chain(1, 200))
    assert np.asarray(result.profile(result.hull)).ravel()[-2:] == pytest.approx(3.841, rel=1e-3)
    assert solve_natural(simulate_chain(1, 200), alpha=result.pvalue).hull[0] == pytest.approx(0, abs=1e-5)


def test_a_recanting_witness_needs_declared_linearity():
    columns = simulate_witness()
    result = solve_natural(columns, WITNESS)
    assert result.intervals == UNBOUNDED and "l (a recanting witness)" in " ".join(result.notes)
    mechanisms = {"l": "a * x", "m": "b * x + c * l", "y": "d * x + e * l + f * m"}
    for term in ("g * l * m", "g * (l > 100)", "g * tanh(l - h)"):
        nonlinear = pplci.Model(WITNESS, mechanisms=mechanisms | {"y": f"{mechanisms['y']} + {term}"})
        assert solve_natural(columns, nonlinear).intervals == UNBOUNDED
    model = pplci.Model(WITNESS, mechanisms=mechanisms)
    assert_estimates(solve_natural(columns, model), 0.63, 0.04)
    assert_estimates(solve_natural(columns, model, "direct"), 0.78, 0.06)


def test_a_hidden_cause_of_the_mediator_and_the_outcome_gives_the_reason():
    result = solve_natural(simulate_chain(0), MEDIATION + "; m <-> y")
    assert result.intervals == UNBOUNDED and "hidden cause" in " ".join(result.notes)


def test_declared_linearity_and_rows_that_set_the_mediator_remove_its_confounding():
    noise, is_set = np.random.default_rng(0).normal(size=(5, 4000)), np.arange(4000) % 2 == 1
    x = noise[0]
    m = np.where(is_set, 2 * noise[1], 0.6 * x + noise[2] + noise[3])
    columns = {"x": x, "m": m, "y": 0.5 * x + 0.7 * m + noise[3] + noise[4], "do": np.where(is_set, "m", "")}
    model = pplci.Model(MEDIATION + "; m <-> y", mechanisms={"m": "a * x", "y": "b * x + c * m"})
    assert_estimates(solve_natural(columns, model, contrast=(0, 1)), 0.42, 0.04)
    assert_estimates(solve_natural(columns, model, "direct", contrast=(0, 1)), 0.5, 0.05)
    assert solve_natural(columns, MEDIATION + "; m <-> y").intervals == UNBOUNDED


def test_three_causes_with_a_three_way_interaction():
    noise = np.random.default_rng(0).normal(size=(5, 4000))
    a = (noise[0] > 0) * 1.0
    confounder = a + noise[1]
    b = (confounder / 2 + noise[2] > 0) * 1.0
    c = (b + noise[3] > 0.5) * 1.0
    frame = pd.DataFrame({"a": a, "l": confounder, "b": b, "c": c, "y": confounder + 2 * a * b * c + noise[4]})
    graph = "a -> l -> b -> c -> y; a -> y; l -> y; b -> y"
    assert_estimates(pplci.effect(pplci.Dataset(frame), ["c", "a", "b"], "y", graph), 3, 0.08)


def test_an_indirect_effect_without_a_direct_path_may_use_the_front_door():
    noise = np.random.default_rng(0).normal(size=(4, 3000))
    x = noise[0] + noise[1]
    m = 0.5 * x + noise[2]
    columns, graph = {"x": x, "m": m, "y": 0.8 * m + noise[0] + noise[3]}, "x -> m -> y; x <-> y"
    assert_estimates(solve_natural(columns, graph), 0.4, 0.03)
    assert solve_natural(columns, graph, "direct").intervals == []


def test_a_missing_direct_edge_is_a_structural_zero_unless_the_data_contradict_it():
    result = solve_natural(simulate_chain(0, direct=0), "x -> m -> y", "direct")
    assert result.structural_zero and not result.intervals
    assert 0.5 in solve_natural(simulate_chain(0), "x -> m -> y", "direct")


def test_rows_that_set_the_mediator_narrow_the_set():
    observed, experiment = simulate_chain(0, 400, to_mediator=2, to_outcome=0.1), simulate_chain(1, 4000, 0.5, 0, 0.1)
    frame = pd.concat([pd.DataFrame(observed).assign(do=""), pd.DataFrame(experiment).assign(do="m")])
    result = solve_natural(frame)
    assert 0.2 in result and np.ptp(result.hull) < 0.5 * np.ptp(solve_natural(observed).hull)


def test_a_mediator_that_is_constant_in_the_compared_arm_is_not_identified():
    columns = simulate_chain(0)
    columns["m"] = (columns["m"] > 0) * columns["x"]
    assert np.isfinite(solve_natural(columns).hull).all()
    assert solve_natural(columns, contrast=(1, 0)).intervals == UNBOUNDED


def test_natural_effects_unite_the_orders_or_give_the_reason():
    columns = simulate_chain(0)
    result = solve_natural(columns, pplci.Model(tiers=[["x"], ["m", "y"]]))
    assert result.structural_zero and result.intervals == solve_natural(columns).intervals
    result = solve_natural(simulate_witness(), pplci.Model(tiers=[["x"], ["l", "m"], ["y"]]))
    assert result.intervals == UNBOUNDED and "In a plausible graph" in " ".join(result.notes)


def simulate_two_causes(settings=(), row_count=1500):
    """A hidden cause drives b and y. Rows at each of the `settings` follow those without an intervention."""
    rng, frames = np.random.default_rng(0), []
    for setting in ({}, *settings):
        hidden, *noise = rng.normal(size=(4, row_count))
        a = np.broadcast_to(setting.get("a", (noise[0] > 0) * 1.0), row_count)
        b = np.broadcast_to(setting.get("b", (a + hidden + noise[1] > 0.5) * 1.0), row_count)
        frames.append(
            pd.DataFrame({"a": a, "b": b, "y": a + 2 * b + a * b + hidden + noise[2], "do": ",".join(setting)})
        )
    return pplci.Dataset(pd.concat(frames), intervention="do")


@pytest.mark.parametrize("model", [None, "a -> b -> y; a -> y; b <-> y"])
def test_an_experiment_on_both_causes_needs_only_the_compared_settings(model):
    data = simulate_two_causes([{"a": 0, "b": 0}, {"a": 1, "b": 1}])
    assert_estimates(pplci.effect(data, ["a", "b"], "y", model), 4, 0.06)
    result = pplci.effect(data, ["a", "b"], "y", model, contrast=((0, 0), (0, 1)))
    assert result.intervals == UNBOUNDED and "has a = 0 and b = 1" in " ".join(result.notes)


def test_an_undeclared_soft_intervention_does_not_remove_confounding():
    noise, is_shifted = np.random.default_rng(0).normal(size=(4, 2000)), np.arange(2000) % 2
    a, b = noise[0] + noise[1:3] - 0.5 * is_shifted
    columns = {"c": noise[0], "a": a, "b": b, "y": a + b + 2 * noise[0] + noise[3]}
    data = pplci.Dataset(pd.DataFrame(columns).assign(do=np.where(is_shifted, "a,b", "")), intervention="do")
    result = pplci.effect(data, ["a", "b"], "y", contrast=((0, 0), (1, 1)))
    assert 2 in result and np.isfinite(result.hull).all() and "soft=False" in " ".join(result.notes)


def test_a_confounded_cause_needs_rows_that_set_it():
    graph = "a -> b -> y; a -> y; b <-> y"
    assert pplci.effect(simulate_two_causes([{"a": 1}]), ["a", "b"], "y", graph).intervals == UNBOUNDED
    assert_estimates(pplci.effect(simulate_two_causes([{"b": 0}, {"b": 1}]), ["a", "b"], "y", graph), 4, 0.08)
    controlled = pplci.effect(simulate_two_causes([{"b": 1}]), ["a", "b"], "y", graph, contrast=((0, 1), (1, 1)))
    assert_estimates(controlled, 2, 0.08)


@pytest.mark.parametrize("model", [pplci.Model(), "a -- l; l -- b; a -- b; a -> y; l -> y; b -> y"])
def test_a_joint_effect_is_the_union_over_the_dags(model):
    noise = np.random.default_rng(0).normal(size=(4, 1000))
    a = noise[0]
    confounder = a + noise[1]
    b = 0.5 * confounder + 0.3 * a + noise[2]
    data = pplci.Dataset(pd.DataFrame({"a": a, "l": confounder, "b": b, "y": a + confounder + b + noise[3]}))
    options = {"cause": ["a", "b"], "outcome": "y", "contrast": ((0, 0), (1, 1))}
    orders = itertools.permutations("alby") if isinstance(model, pplci.Model) else []
    orders = list(orders) or [(*order, "y") for order in itertools.permutations("alb")]
    graphs = ["; ".join(" -> ".join(edge) for edge in itertools.combinations(order, 2)) for order in orders]
    parts = [pplci.effect(data, model=graph, **options) for graph in graphs]
    result, grid = pplci.effect(data, model=model, **options), np.linspace(-1, 5, 301)
    assert result.structural_zero == any(part.structural_zero for part in parts)
    differences = [(value in result) != any(value in part for part in parts) for value in grid]
    assert 3 in result and sum(differences) <= 2


def test_too_many_orders_give_the_reason():
    data = pplci.Dataset(pd.DataFrame(np.random.default_rng(0).normal(size=(200, 14))).add_prefix("v"))
    result = pplci.effect(data, ["v0", "v1"], "v2", contrast=((0, 0), (1, 1)))
    assert result.intervals == UNBOUNDED and "too many" in " ".join(result.notes)


def test_imputation_and_sampling_weights():
    frame = pd.DataFrame(simulate_chain(0, 600))
    counts = np.random.default_rng(0).integers(1, 3, len(frame))
    incomplete = frame.assign(m=frame.m.where((frame.y < 1) | (counts == 1)))
    options = {"cause": "x", "outcome": "y", "model": MEDIATION, "path": "indirect"}
    imputed = pplci.effect(pplci.Dataset(incomplete, missing="impute"), **options)
    complete_error = solve_natural(frame).standard_error
    assert_estimates(imputed, 0.42, 2 * complete_error)
    assert imputed.standard_error > complete_error
    weighted = pplci.effect(pplci.Dataset(frame.assign(count=counts), weights="count"), **options)
    assert_estimates(weighted, 0.42, 2 * complete_error)
