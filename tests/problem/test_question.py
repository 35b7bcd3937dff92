"""Contrasts between labels or codes. They select rows on a collider, which must not bias the order test."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pplci
from pplci.structure.order_tests import get_selection_bias_objection
from tests.support.categories import get_text
from tests.support.sandwich import compute_wider_interval

QUERY = {"cause": "x", "outcome": "y", "contrast": ("a", "b")}


def simulate_arm(rng, row_count, level=None):
    """The level b raises y by 0.5. Without an intervention, w is a cause of x."""
    w = rng.normal(size=row_count)
    code = np.digitize(w + rng.normal(size=row_count), [-1, 0.3]) if level is None else np.full(row_count, level)
    y = 0.5 * (code == 1) + w + rng.normal(size=row_count)
    return pd.DataFrame({"w": w, "x": np.array(list("abc"))[code], "y": y, "do": "" if level is None else "x"})


RNG = np.random.default_rng(0)
FRAME = pd.concat([simulate_arm(RNG, 3000), simulate_arm(RNG, 1000, level=1)], ignore_index=True)
DATA = pplci.Dataset(FRAME, intervention="do")


@pytest.mark.parametrize("method", ["auto", "ancestral", "two-stage"])
def test_the_cause_is_not_mistaken_for_an_ancestor_of_its_parent(method):
    result = pplci.effect(DATA, **QUERY, method=method)
    adjusted = smf.ols("y ~ x + w", FRAME[FRAME["x"] != "c"]).fit().conf_int().loc["x[T.b]"]
    [interval] = [(low, high) for low, high in result.intervals if low <= 0.5 <= high]
    if method != "two-stage":  # The adaptive fit corrects least squares toward inverse-propensity weights.
        assert interval == pytest.approx(tuple(adjusted), abs=0.15 * np.ptp(adjusted))
    else:
        assert all(endpoint in result for endpoint in adjusted * 0.999 + 0.001 * adjusted.mean())
    assert "can mislead a test of the order" in " ".join(result.notes)


@pytest.mark.parametrize("graph", [None, "w -> x -> y; x <-> y"])
def test_likelihood_methods_reject_selection_on_the_cause(graph):
    for method in ("lrt", "split"):
        with pytest.raises(pplci.NotApplicableError, match="chosen by its level"):
            pplci.effect(DATA, **QUERY, model=graph, method=method)
    with pytest.raises(pplci.NotApplicableError, match="chosen by its level"):
        pplci.posterior(DATA, **QUERY, model=graph)


def test_selection_is_valid_in_a_known_dag_or_if_the_cause_is_randomized():
    assert 0.5 in pplci.effect(DATA, **QUERY, model="w -> x -> y; w -> y", method="lrt")
    trial = pplci.Dataset(pd.concat([simulate_arm(RNG, 200, level) for level in range(3)]), intervention="do")
    assert 0.5 in pplci.effect(trial, **QUERY, method="lrt")


def test_selection_in_a_known_dag_biases_only_a_likelihood_that_does_not_factorize():
    question = pplci.Question.pose(DATA, [("x", "y")], pplci.Model("w -> x -> y; w -> y"), contrast=("a", "b"))
    assert get_selection_bias_objection(question) is None
    assert "chosen by its level" in get_selection_bias_objection(question, factorizes=False)


def simulate_trial(row_count=300):
    rng = np.random.default_rng(1)
    drug = rng.choice(["placebo", "low", "high"], row_count)
    return pd.DataFrame(
        {"drug": drug, "y": pd.Series(drug).map({"placebo": 0, "low": 5, "high": -3}) + rng.normal(size=row_count)}
    )


@pytest.mark.parametrize("first, second", [("placebo", "high"), ("low", "placebo")])
@pytest.mark.parametrize("randomised", [False, True])
def test_a_contrast_of_labels_compares_their_rows(first, second, randomised):
    frame = simulate_trial()
    data = pplci.Dataset(frame.assign(do="drug"), intervention="do") if randomised else frame
    result = pplci.effect(data, "drug", "y", None if randomised else "drug -> y", contrast=(first, second))
    two_arms = frame[frame["drug"].isin([first, second])].assign(x=lambda rows: (rows["drug"] == second) * 1.0)
    np.testing.assert_allclose(result.intervals, [compute_wider_interval("y ~ x", two_arms)], rtol=1e-3)
    assert f"from {first} to {second}" in get_text(result)
    assert result.to_dict()["contrast"] == [first, second]


def test_a_contrast_of_codes_compares_two_levels_instead_of_a_slope():
    frame = simulate_trial()
    coded = frame.assign(drug=frame["drug"].map({"placebo": 1, "low": 2, "high": 3}))
    by_label = pplci.effect(frame, "drug", "y", "drug -> y", contrast=("low", "high"))
    np.testing.assert_allclose(
        pplci.effect(coded, "drug", "y", "drug -> y", contrast=(2, 3)).intervals, by_label.intervals
    )


def test_a_misspelled_label_suggests_the_right_one():
    with pytest.raises(pplci.PplciError, match="placebo"):
        pplci.effect(simulate_trial(), "drug", "y", "drug -> y", contrast=("placbo", "high"))


def test_two_labels_are_named_and_give_a_risk_difference():
    rng = np.random.default_rng(0)
    treated = rng.random(600) < 0.5
    died = rng.random(600) < np.where(treated, 0.2, 0.5)
    frame = pd.DataFrame({"arm": np.where(treated, "drug", "placebo"), "died": np.where(died, "yes", "no")})
    result = pplci.effect(frame, "arm", "died", "arm -> died")
    assert np.mean(result.hull) == pytest.approx(died[treated].mean() - died[~treated].mean())
    assert "from placebo to drug, on died (average treatment effect, a risk difference)" in get_text(result)
    assert "lowers the probability that died is yes" in get_text(result)
    reversed_result = pplci.effect(frame, "arm", "died", "arm -> died", contrast=("drug", "placebo"))
    np.testing.assert_allclose(reversed_result.hull, -np.array(result.hull[::-1]))


def test_rows_that_were_selected_on_the_cause_are_no_control_arm():
    """Among the observational rows with a low dose, the latent confounder is low too."""
    rng = np.random.default_rng(0)
    confounder, treated = rng.normal(size=4000), np.arange(4000) < 1000
    dose = np.where(treated, 1, np.clip(np.round(2 + confounder), 0, 4))
    frame = pd.DataFrame({"dose": dose, "y": confounder + rng.normal(size=4000), "do": np.where(treated, "dose", "")})
    data, confounded_model = pplci.Dataset(frame, intervention="do"), pplci.Model(confounding="any")
    assert 0 in pplci.effect(data, "dose", "y", confounded_model, contrast=(0, 1))
