"""The default on a model with families, terms and groups: it uses the graph, so a wrong declaration does no harm."""

import numpy as np
import pandas as pd
import pytest

import pplci

ROW_COUNT = 1500


def simulate_departments():
    """The effect of x on y is 1 + 0.4 * 2, and that on the probability of "law" is 0.4."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, ROW_COUNT)
    dept = np.where(rng.random(ROW_COUNT) < 0.2 + 0.4 * x, "law", rng.choice(["arts", "physics"], ROW_COUNT))
    return pd.DataFrame({"x": x, "dept": dept, "y": x + 2 * (dept == "law") + rng.normal(size=ROW_COUNT)})


def test_a_wrong_family_and_wrong_terms_leave_the_default_set_unchanged():
    rng = np.random.default_rng(0)
    z = rng.normal(size=ROW_COUNT)
    x = 1 * (rng.normal(size=ROW_COUNT) < z)
    frame = pd.DataFrame({"z": z, "x": x, "y": 10 + x + z**2 + rng.normal(size=ROW_COUNT)})
    result = pplci.effect(frame, "x", "y", pplci.Model("x ~ z; y ~ x * z", noise={"y": "gamma"}))
    assert result.intervals == pplci.effect(frame, "x", "y", "x ~ z; y ~ x + z").intervals
    assert 1 in result
    assert "y" in result.model_check.wrong_means


def test_the_check_of_the_default_tests_the_declared_terms():
    rng = np.random.default_rng(0)
    z, x = rng.normal(size=(2, ROW_COUNT))
    frame = pd.DataFrame({"z": z, "x": x, "y": x + z**2 + rng.normal(size=ROW_COUNT)})
    assert pplci.effect(frame, "x", "y", "y ~ x + z").model_check.failed
    assert not pplci.effect(frame, "x", "y", "y ~ x + poly(z, 2)").model_check.failed


@pytest.mark.parametrize("is_coded", [False, True])
def test_a_category_is_a_mediator_a_cause_and_an_outcome(is_coded):
    frame, (arts, law) = simulate_departments(), ("arts", "law")
    if is_coded:
        frame, (arts, law) = frame.assign(dept=frame.dept.map({"arts": 1, "law": 2, "physics": 3})), (1, 2)
    model = pplci.Model("x -> dept -> y; x -> y", noise={"dept": "categorical"} if is_coded else "normal")
    questions = [("x", "y", None, 1.8), ("x", f"dept={law}", None, 0.4), ("dept", "y", (arts, law), 2.0)]
    for cause, outcome, contrast, expected in questions:
        result = pplci.effect(frame, cause, outcome, model, contrast=contrast)
        assert expected in result
        assert result.hull[1] - result.hull[0] < 0.35


def test_a_category_has_no_mean():
    with pytest.raises(pplci.DataError, match="'dept=law'"):
        pplci.effect(simulate_departments(), "x", "dept", "x -> dept")


def test_an_ordinal_outcome_of_text_is_coded_in_its_declared_order():
    frame = simulate_departments()
    levels = ["physics", "arts", "law"]
    expected = pplci.effect(frame.assign(dept=frame.dept.map(levels.index)), "x", "dept", "x -> dept").intervals
    declared = pplci.Model("x -> dept", noise={"dept": pplci.Ordinal(levels)})
    assert pplci.effect(frame, "x", "dept", declared).intervals == expected
    ordered = frame.assign(dept=pd.Categorical(frame.dept, levels, ordered=True))
    assert pplci.effect(ordered, "x", "dept", declared.replace(noise={"dept": "ordinal"})).intervals == expected


def simulate_sites(is_cause_by_site):
    rng = np.random.default_rng(0)
    site, level = np.repeat(np.arange(30), 20), rng.normal(size=30)
    x = rng.normal(size=30)[site] if is_cause_by_site else level[site] + rng.normal(size=600)
    return pd.DataFrame({"site": site, "x": x, "y": 0.5 * x + 2 * level[site] + rng.normal(size=600)})


def test_a_group_that_confounds_is_adjusted_for():
    frame = simulate_sites(is_cause_by_site=False)
    result = pplci.effect(frame, "x", "y", "y ~ x + (1 | site)")
    expected = pplci.effect(pplci.Dataset(frame, covariates="C(site)"), "x", "y", "x -> y")
    np.testing.assert_allclose(result.intervals, expected.intervals)
    assert 0.5 in result


def test_a_group_that_determines_the_cause_is_the_cluster():
    frame = simulate_sites(is_cause_by_site=True)
    expected = pplci.effect(pplci.Dataset(frame, cluster="site"), "x", "y", "x -> y")
    np.testing.assert_allclose(pplci.effect(frame, "x", "y", "y ~ x + (1 | site)").intervals, expected.intervals)


def test_a_cause_with_measurement_error_is_refused():
    with pytest.raises(pplci.NotApplicableError, match="measurement error"):
        pplci.effect(simulate_sites(is_cause_by_site=False), "x", "y", "y ~ me(x, 0.5)")


@pytest.mark.parametrize("terms", ["x + w", "x * w"])
def test_the_right_side_of_a_formula_may_be_dependent(terms):
    rng = np.random.default_rng(0)
    w = rng.normal(size=ROW_COUNT)
    x = w + rng.normal(size=ROW_COUNT)
    frame = pd.DataFrame({"w": w, "x": x, "y": x + w + rng.normal(size=ROW_COUNT)})
    result = pplci.effect(frame, "x", "y", f"y ~ {terms}")
    np.testing.assert_allclose(
        result.intervals, pplci.effect(frame, "x", "y", "w -> x -> y; w -> y").intervals, rtol=1e-3
    )
    assert not result.model_check.failed
    assert not pplci.check(frame, f"y ~ {terms}").model_check.failed
    assert pplci.check(frame, "x -> y <- w").model_check.failed
