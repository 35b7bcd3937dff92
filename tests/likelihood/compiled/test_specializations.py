"""`fit`, `lrt` and `split` from the compiled model, and each fast path against it."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pplci
from pplci.estimators.profile import compiled, gaussian, numeric
from pplci.methods.method import invert_test
from pplci.problem.question import Question
from tests.support import pymc_models as models

TABLE = models.simulate_table()
REFERENCES = pd.read_csv(
    Path(__file__).parents[2] / "reference" / "profile_intervals.csv", index_col=[0, 1]
).sort_index()


@pytest.mark.parametrize(
    ("fast_path", "outcome", "settings"),
    [
        (gaussian, "grouped", {}),
        (gaussian, "grouped", {"variances": "equal"}),
        (numeric, "grouped", {"noise": "logistic"}),
        (numeric, "grouped", {"noise": "student-t"}),
        (numeric, "count", {"noise": {"count": "poisson"}}),
        (numeric, "count", {"noise": {"count": "negative-binomial"}}),
        (numeric, "grouped_binary", {"noise": {"grouped_binary": "binary"}}),
        (numeric, "grouped", {"mechanisms": {"grouped": pplci.Formula("a + b * x + b**2 * x**2 / 9", a=0, b=1)}}),
    ],
)
def test_a_fast_path_equals_the_compiled_model(fast_path, outcome, settings):
    """Every row sets the cause, so that both split tests have the same terms."""
    frame = TABLE[["x", outcome]].assign(do="x")
    data = pplci.Dataset(frame, intervention="do")
    question = Question.pose(data, [("x", outcome)], pplci.Model(f"x -> {outcome}", **settings), contrast=(0, 1))
    fast, general = (each.maximize_likelihood(question.problem) for each in (fast_path, compiled))
    assert fast.log_likelihood == pytest.approx(general.log_likelihood, abs=1e-6)
    mask = np.arange(len(frame)) % 2 == 0
    fast, general = (
        invert_test(question, each.invert_split_test(question, mask, 6.0)).value_set(0)
        for each in (fast_path, compiled)
    )
    assert fast.hull == pytest.approx(general.hull, abs=1e-4)


def test_a_mediated_effect_equals_the_closed_form():
    data = pplci.Dataset(TABLE[["x", "cost", "grouped"]])
    question = Question.pose(data, [("x", "grouped")], pplci.Model("x -> cost -> grouped"))
    inversions = [each.invert_lrt(question) for each in (gaussian, compiled)]
    fast, general = (invert_test(question, inversion).value_set(0).hull for inversion in inversions)
    # Their small-sample corrections differ in the second order.
    assert fast == pytest.approx(general, abs=0.003 * np.ptp(fast))


@pytest.mark.parametrize("variances", ["unequal", "equal"])
def test_the_numerical_dual_equals_the_profile_of_its_pymc_model(variances):
    """The dual likelihood is a normal one of rows with the inverse sample covariance, whose precision is the model's
    covariance."""
    graph = nx.DiGraph()
    graph.add_weighted_edges_from([("w", "x", 0.6), ("x", "m", 0.8), ("m", "y", 0.5), ("w", "y", -0.4)])
    frame = pplci.simulate(pplci.Model(graph), 150, random_seed=1).to_frame()[list(graph)]
    centered = (frame - frame.mean()).to_numpy()
    with pm.Model() as model:
        indices = np.nonzero(nx.to_numpy_array(graph))
        total_effects = pt.linalg.inv(np.eye(4) - pt.zeros((4, 4))[indices].set(pm.Normal("weights", shape=4)))
        scales = pm.HalfNormal("scales", shape=(4 if variances == "unequal" else 1, 1))
        root, rows = scales * total_effects, centered @ np.linalg.inv(centered.T @ centered / len(centered))
        pm.MvNormal("rows", np.zeros(4), tau=root.T @ root, observed=rows)
        pm.Deterministic("effect", total_effects[1, 3])
    result = pplci.effect(frame, "x", "y", pplci.Model(graph, variances=variances), method="dual")
    expected = pplci.profile_likelihood(model, "effect").hull
    assert result.hull == pytest.approx(expected, abs=1e-3 * np.ptp(expected))


def test_censored_noise_is_not_fitted_by_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    data = pplci.Dataset(pd.DataFrame({"x": x, "y": np.clip(5 * x + rng.normal(size=1000), -4, 4)}))
    noise = pplci.Noise(lambda mean, sd: pm.Censored.dist(pm.Normal.dist(mean, sd), lower=-4, upper=4))
    model = pplci.Model("x -> y", noise={"y": noise})
    assert pplci.fit(data, model).graph.edges["x", "y"]["weight"] == pytest.approx(5, abs=0.15)
    for method in ("lrt", "split"):
        low, high = pplci.effect(data, "x", "y", model, method=method, contrast=(0, 1)).hull
        assert 4.3 < low < 5 < high < 5.7


def test_a_cluster_gives_varying_intercepts_in_the_likelihood_ratio():
    data = pplci.Dataset(TABLE[["x", "w", "intercepts_only", "group"]], cluster="group")
    graph = "x -> intercepts_only; w -> intercepts_only"
    result = pplci.effect(data, "x", "intercepts_only", graph, method="lrt", contrast=(1, 3))
    low, high = 2 * REFERENCES.loc["linear_mixed", "slope"].to_numpy()
    assert result.estimate == pytest.approx((low + high) / 2, abs=1e-3)
    assert 1 < np.ptp(result.hull) / (high - low) < 1.02
    assert "rows are independent given the effects of group" in " ".join(result.assumptions)


def test_a_cause_at_the_level_of_few_groups_gets_the_t_interval_of_their_means():
    import statsmodels.formula.api as smf

    frame = TABLE.assign(arm=TABLE["group"] % 2)[TABLE["group"] < 8]
    data = pplci.Dataset(frame[["arm", "grouped", "group"]].assign(grouped=frame["grouped"] + frame["group"]))
    result = pplci.effect(data, "arm", "grouped", "grouped ~ arm + (1 | group)", method="lrt", contrast=(0, 1))
    expected = (
        smf.ols("grouped ~ arm", data.to_frame().astype({"arm": float}).groupby("group")[["arm", "grouped"]].mean())
        .fit()
        .conf_int()
        .loc["arm"]
    )
    assert result.hull == pytest.approx(expected.tolist(), abs=0.01 * np.ptp(expected))
