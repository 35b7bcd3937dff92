"""Sets from graphs with latent confounders or undirected edges, against independent answers."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import pplci
from pplci.estimators.adaptive.search import TermSearch
from pplci.estimators.estimate import CLASSICAL
from pplci.estimators.front_door import maximize_on_ellipsoid
from pplci.estimators.instruments import fit_joint_test
from pplci.estimators.ols import Design
from pplci.graph.orientation import complete_orientation
from pplci.methods.runner import METHODS, run_method
from tests.support import graph_scenarios as g
from tests.support.graph_data import format_graph, simulate_exact_covariance
from tests.support.mixed_graphs import generate_questions
from tests.support.partially_directed_graphs import enumerate_dags, generate_graphs

WHOLE_LINE = [(-np.inf, np.inf)]


def estimate_effect(scenario, seed=0, graph=None, **options):
    model = pplci.Model(graph or scenario.model["graph"], confounding=options.pop("confounding", None))
    return pplci.effect(scenario.simulate_dataset(1, seed), "x", "y", model, **options)


def simulate_frame(scenario, seed=0):
    return scenario.simulate_dataset(1, seed).to_frame()


@pytest.mark.parametrize(
    ("scenario", "strategy", "through"),
    [
        (g.build_adjustment_scenario(2000), "adjustment", []),
        (g.build_instrument_scenario(2000, 400), "instrument", ["z0"]),
        (g.build_instrument_scenario(2000, 400, count=2), "instrument", ["z0", "z1"]),
        (g.build_front_door(2000, 30, 20, count=2), "front door", ["m0", "m1"]),
        (g.build_direct_experiment(2000), "experiment", ["x"]),
        (g.build_upstream_experiment(2000), "experiment", ["w"]),
        (g.build_upstream_experiment(6000, soft=True), "experiment", ["w"]),
    ],
)
def test_each_strategy_is_named_and_its_profile_crosses_the_threshold_at_the_endpoints(scenario, strategy, through):
    result = estimate_effect(scenario, seed=1)
    [(low, high)] = result.intervals
    assert low < scenario.truth < high < low + 0.3
    assert not result.structural_zero and not result.model_check.failed
    assert (result.route, result.strategy, result.to_row()["strategy"]) == ("graph", strategy, strategy)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["identification"]["through"] == through
    assert strategy in str(result)
    inside, outside = (result.profile([low + step, high - step]) for step in (1e-4, -1e-4))
    assert (inside <= result.threshold).all() and (outside > result.threshold).all()


def test_every_identified_effect_is_recovered_from_a_huge_sample(monkeypatch):
    """The data have exactly the system's covariance, so the set must contain the truth near its center.

    That holds for the linear terms, so the search for others is off.
    """
    monkeypatch.setattr(TermSearch, "_run_pass", lambda search: False)
    rng, strategies = np.random.default_rng(0), set()
    for graph, system, cause, outcome in generate_questions(7, 80):
        frame = simulate_exact_covariance(rng, system.covariance)
        names = list(frame)
        model = pplci.Model(format_graph(names, graph.directed, graph.bidirected, "<->"))
        result = pplci.effect(frame, names[cause], names[outcome], model, alpha=0.9)
        strategies.add(result.strategy)
        assert system.effects[cause, outcome] in result
        assert (result.intervals == WHOLE_LINE) == (result.strategy == "not identified")
        assert not result.to_dict()["identification"]["contradicted"] and not result.model_check.failed
    assert strategies == {"adjustment", "instrument", "front door", "not identified"}


def test_one_instrument_gives_the_wider_of_statsmodels_two_tests():
    frame = simulate_frame(g.build_instrument_scenario(3000, 30, uneven=0.5))
    result = pplci.effect(frame, "x", "y", pplci.Model("z0 -> x -> y; x <-> y"))
    for endpoint in result.intervals[0]:
        fit = sm.OLS(frame.y - endpoint * frame.x, sm.add_constant(frame.z0))
        pvalues = [fit.fit(cov_type=kind).pvalues["z0"] for kind in ("nonrobust", "HC2")]
        assert max(pvalues) == pytest.approx(0.05, abs=5e-4)  # The sandwich here has its own df.


def test_the_joint_set_inverts_the_f_test():
    frame = simulate_frame(g.build_instrument_scenario(200, 20, count=3))
    instruments, ones = frame[["z0", "z1", "z2"]], np.ones((1, 1, 200))
    responses = frame[["y", "x"]].to_numpy().T[None].copy()
    test = fit_joint_test(
        Design(None, None, ones, responses, np.zeros((1, 2)), (), None, None), ones, instruments.T.values[None]
    )
    for endpoints in test.compute_pieces(0.05):
        fit = sm.OLS(frame.y - endpoints[CLASSICAL, 0] * frame.x, sm.add_constant(instruments)).fit()
        assert fit.f_pvalue == pytest.approx(0.05)


def test_the_range_of_a_sum_of_products():
    rng, form = np.random.default_rng(0), np.kron([[0, 0.5], [0.5, 0]], np.eye(2))
    for scale in (0, 0.3, 3):
        center, axes = scale * rng.normal(size=4), rng.normal(size=(4, 4))

        def compute_negated_form(direction, center=center, axes=axes):
            point = center + axes @ direction / np.linalg.norm(direction)
            return -point @ form @ point

        best = -min(optimize.minimize(compute_negated_form, rng.normal(size=4)).fun for _ in range(5))
        assert maximize_on_ellipsoid(form, center[None], axes[None])[0] == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize(
    "scenario",
    [
        g.build_instrument_scenario(100, 1),
        g.build_instrument_scenario(100, 1, count=5, uneven=0.5),
        g.build_front_door(100, 0, 0),
        g.build_front_door(100, 2, 2),
    ],
)
def test_weak_instruments_and_weak_front_doors_keep_their_coverage(scenario):
    covers = run_method(METHODS["auto"], scenario.simulate_question(1000)).contains(scenario.truth)
    assert stats.binomtest(int(covers.sum()), 1000, 0.95, "less").pvalue > 0.01


def test_instruments_that_disagree_widen_the_set():
    result = estimate_effect(g.build_invalid_instrument(2000, 0.4))
    assert 0.5 in result and 0.5 + 0.4 / np.sqrt(50 * 1.09 / 2000) in result
    assert str(result).startswith("CROSS-CHECK FAILED") and "CROSS-CHECK FAILED" in result.to_row()["notes"]


def test_strategies_that_disagree_are_united():
    """The graph misses the confounding, so adjustment is wrong, and the instrument shows it."""
    scenario = g.build_instrument_scenario(2000, 400)
    result = estimate_effect(scenario, graph="z0 -> x -> y; h [latent]; h -> y")
    assert result.strategy == "adjustment" and result.model_check.failed
    assert 0.5 in result and len(result.intervals) == 2


def test_the_model_check_allows_for_latent_confounders():
    data = g.build_front_door(2000, 30, 20).simulate_dataset(1, 0)
    assert pplci.check(data, pplci.Model("x -> m0 -> y")).model_check.failed
    assert not pplci.check(data, pplci.Model("x -> m0 -> y; x <-> y")).model_check.failed
    [finding, *_] = pplci.check(data, pplci.Model("x <-> m0; m0 -> y")).findings
    assert (finding.variable, finding.kind) == ("y", "missing edge")
    assert not pplci.check(data, pplci.Model("x -- m0 -- y -- x")).model_check.failed
    assert pplci.check(data, pplci.Model("x -- m0 -- y")).model_check.failed


def test_an_unidentified_effect_lists_identifying_changes():
    scenario = g.build_upstream_experiment(200)._replace(arms=[g.Arm(200)])
    result = estimate_effect(scenario, graph="u [latent]; x <-> w <- u -> y; w -> x -> y")
    assert (result.strategy, result.intervals) == ("not identified", WHOLE_LINE)
    changes = result.to_dict()["identification"]["would_identify"]
    assert (changes["measure"], changes["measure_between"], changes["randomise"]) == (["u"], [["w", "x"]], ["w", "x"])
    assert "measuring u" in str(result)
    frame = simulate_frame(g.build_instrument_scenario(100, 50))
    result = pplci.effect(pplci.Dataset(frame, covariates=["z0"]), "x", "y", pplci.Model("z0 -> x -> y; x <-> y"))
    assert "leaving z0 out of the covariates" in " ".join(str(result).split())
    always_set = g.build_front_door(100, 5, 5)._replace(arms=[g.Arm(100, {"m0": lambda d: d.normal()})])
    assert estimate_effect(always_set).to_dict()["identification"]["would_identify"]["observe"]


@pytest.mark.parametrize("confounding", [None, "any"])
def test_an_instrument_is_not_used_after_selection_on_the_cause(confounding):
    frame = simulate_frame(g.build_instrument_scenario(1000, 400))
    frame["x"] = np.digitize(frame["x"], [-1, 0, 1])
    model = pplci.Model("z0 -> x -> y; x <-> y", confounding=confounding)
    assert pplci.effect(frame, "x", "y", model).strategy == "instrument"
    assert pplci.effect(frame, "x", "y", model, contrast=(1, 2)).intervals == WHOLE_LINE


def test_under_any_confounding_only_a_declared_instrument_counts():
    scenario = g.build_conditional_instrument(2000, 400)
    result = estimate_effect(scenario, graph="w -> {z0 x y}; z0 -> x -> y", confounding="any")
    assert result.intervals == estimate_effect(scenario).intervals and result.strategy == "instrument"
    assert estimate_effect(scenario, graph="z0 -> w -> y; z0 -> x -> y", confounding="any").intervals == WHOLE_LINE


@pytest.fixture(scope="module")
def judge_frame():
    """A judge is the instrument, a region confounds the judge, and errors are clustered by town."""
    rng, row_count = np.random.default_rng(3), 3000
    town, region, sex, judge_offset = (rng.integers(count, size=row_count) for count in (60, 3, 2, 3))
    judge, confounder = (region + judge_offset) % 4, rng.normal(size=row_count) + rng.normal(size=60)[town]
    x = np.array([0, 2, -1, 1])[judge] + confounder + rng.normal(size=row_count)
    m = 0.5 * x + rng.normal(size=row_count)
    y = m + np.array([0, 3, 1])[region] + sex + confounder + rng.normal(size=row_count)
    labels = {"judge": np.array(list("abcd"))[judge], "region": np.array(list("NSW"))[region]}
    return pd.DataFrame({"x": x, "m": m, "y": y, "sex": sex, "town": town, **labels})


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "town"}, {"covariates": ["sex"], "cluster": "town"}, {"time": "town"}]
)
@pytest.mark.parametrize(
    ("graph", "strategy"),
    [
        ("region -> judge -> x -> y; region -> y; x <-> y", "instrument"),
        ("x -> m -> y <- region; x <-> y; x <-> region", "front door"),
    ],
)
def test_strategies_support_categories_covariates_and_dependent_observations(judge_frame, graph, strategy, options):
    result = pplci.effect(pplci.Dataset(judge_frame, **options), "x", "y", pplci.Model(graph))
    [(low, high)] = result.intervals
    assert result.strategy == strategy and low < 0.5 < high < low + 0.6


def test_subgroups_all_pairs_and_reports(judge_frame, tmp_path):
    data, model = pplci.Dataset(judge_frame, covariates=["sex", "region"]), pplci.Model("judge -> x -> y; x <-> y")
    by_sex = pplci.effect(data, "x", "y", model, by="sex")
    assert all(0.5 in result and result.finite_endpoints for result in by_sex.values())
    assert "graph: instrument" in str(by_sex)
    model = pplci.Model("x -> m -> y; x <-> y")
    table = pplci.effects(data, model).to_frame().set_index(["cause", "outcome"])["strategy"]
    assert (table["x", "y"], table["m", "y"], table["y", "x"]) == ("front door", "adjustment", "no path")
    pplci.compare(data, "x", "y", model, methods=["auto", "two-stage"], sampler="exact").report(tmp_path / "page.html")
    assert "the front door through m" in (tmp_path / "page.html").read_text()


def test_a_cpdag_gives_the_union_over_its_dags():
    rng, tested_count = np.random.default_rng(0), 0
    for graph in generate_graphs(5, 60):
        dags, names = list(enumerate_dags(graph)), [f"v{k}" for k in range(len(graph.directed))]
        if not 1 < len(dags) <= 12 or not complete_orientation(graph, names).undirected.any():
            continue
        # The sample has exactly the independences of the graph, so no further edge is suggested.
        effects = np.linalg.inv(np.eye(len(names)) - dags[0] * rng.normal(size=dags[0].shape))
        errors = np.linalg.qr(np.column_stack((np.ones(60), rng.normal(size=(60, len(names))))))[0][:, 1:]
        frame = pd.DataFrame(errors @ effects, columns=names)
        data, pair = pplci.Dataset(frame), rng.choice(names, 2, replace=False)
        result = pplci.effect(data, *pair, pplci.Model(format_graph(names, graph.directed, graph.undirected, "--")))
        each = [pplci.effect(data, *pair, pplci.Model(format_graph(names, dag, dag & False, ""))) for dag in dags]
        union = []
        for low, high in sorted(interval for one in each for interval in one.intervals):
            union += [[low, high]] if not union or low > union[-1][1] else []
            union[-1][1] = max(union[-1][1], high)
        np.testing.assert_allclose(result.intervals, union, rtol=1e-8)
        assert result.structural_zero == any(one.structural_zero for one in each)
        assert "learned from these same rows voids the guarantee" in result.notes[0]
        tested_count += 1
    assert tested_count >= 15


def test_a_result_states_the_graph():
    result = estimate_effect(g.build_adjustment_scenario(100))
    assert "6 edges declared (4 directed, 2 bidirected); latent: u; parents of y: u, x" in " ".join(str(result).split())
    assert result.to_dict()["graph"]["outcome_parents"] == ["u", "x"]


def test_graph_queries_and_drawings_support_latent_confounders():
    graph = "u [latent]; x <- u -> y; x -> m -> y; z -> x; z <-> w"
    assert not pplci.is_back_door_set(graph, "x", "y", "u") and not pplci.is_adjustment_set(graph, "x", "y", "u")
    assert pplci.is_front_door_set(graph, "x", "y", "m") and not pplci.is_front_door_set(
        f"{graph}; m <-> y", "x", "y", "m"
    )
    assert not pplci.is_d_separated(graph, "w", "x") and pplci.is_d_separated(graph, "w", "x", "z")
    assert pplci.is_d_separated(pplci.mutilate(graph, "z"), "w", "x")
    assert pplci.is_d_separated("a -- b -- c", "a", "c", "b") and not pplci.is_d_separated("a -- b -- c", "a", "c")
    with pytest.raises(pplci.ModelError, match="without a direction"):
        pplci.mutilate("a -- b", "a")
    assert isinstance(pplci.mutilate(graph, "x"), nx.DiGraph)
    for drawn, keys in ((graph, ["hidden common cause", "not measured"]), ("a -- b -> c", ["direction unknown"])):
        assert [text.get_text() for text in pplci.draw(drawn).get_legend().get_texts()] == keys


def test_units_do_not_change_the_set_of_several_instruments():
    a, b, c, confounder, noise = np.random.default_rng(5).normal(size=(5, 60))
    x = a + b + c + confounder * (1 + a * a)
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "x": x, "y": x + confounder * np.abs(b) + noise * np.abs(a)})
    graph = "a -> x; b -> x; c -> x -> y; x <-> y"
    unscaled, scaled = (pplci.effect(frame.assign(y=frame["y"] * unit), "x", "y", graph).hull for unit in (1, 1e9))
    assert np.isfinite(unscaled).all()
    np.testing.assert_allclose(np.array(scaled) / 1e9, unscaled, rtol=1e-9)
