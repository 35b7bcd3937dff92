"""The printed assumptions, the status of the model check, and a posterior's conflict with the default's set."""

import pickle

import numpy as np
import pytest

import pplci

ROW_COUNT = 1500


def draw_cohort(seed=0, curvature=0.0, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    z, first, second, third = rng.normal(size=(4, row_count))
    x = z + curvature * z**2 + first
    return {"z": z, "x": x, "t": (z + third > 0) * 1.0, "y": 0.5 * x + z + curvature * z**2 + second}


def build_dataset(cause, **options):
    columns = draw_cohort()
    return pplci.Dataset({name: columns[name] for name in ("z", cause, "y")}, covariates=["z"], **options)


def join_assumptions(cause, data=None, model=None, **options):
    data = build_dataset(cause) if data is None else data
    return "; ".join(pplci.effect(data, cause, "y", model or f"{cause} -> y", **options).assumptions)


@pytest.mark.parametrize(("cause", "contrast"), [("t", None), ("x", None), ("x", (0, 1))])
def test_the_default_assumes_overlap_and_no_linearity(cause, contrast):
    text = join_assumptions(cause, contrast=contrast)
    assert "linear" not in text
    assert "(overlap)" in text and "can be learnt from the rows" in text and "measured without error" in text
    assert ("is smooth in it" in text) == (contrast is not None)


def test_the_effect_on_the_treated_needs_only_one_sided_overlap():
    assert "controls can occur at every value" in join_assumptions("t", estimand="att")


@pytest.mark.parametrize("method", ["two-stage", "ancestral", "lrt"])
def test_a_named_method_assumes_linearity_for_a_contrast(method):
    assert "y is linear in x" in join_assumptions("x", method=method, contrast=(0, 2))


def test_a_declared_family_adds_no_assumption_on_the_mean():
    columns = draw_cohort()
    data = pplci.Dataset({"z": columns["z"], "x": columns["t"], "y": (columns["y"] > 0) * 1}, covariates=["z"])
    text = join_assumptions("x", data, pplci.Model("x -> y", noise={"y": "binary"}))
    assert "(overlap)" in text and "declared means" not in text


def test_an_instrument_assumes_monotonicity_and_no_linearity():
    data = pplci.Dataset({name: draw_cohort()[name] for name in "zxy"})
    text = join_assumptions("x", data, "z -> x -> y; x <-> y")
    assert "monotonicity" in text and "linear" not in text


@pytest.mark.parametrize(
    ("options", "clause"),
    [
        ({"missing": "drop", "weights": "w"}, "probabilities of sampling"),
        ({"missing": "drop", "exclude": ["w"]}, "whether a row was dropped"),
        ({"missing": "impute", "exclude": ["w"]}, "missing at random"),
    ],
)
def test_weights_and_missing_values_have_their_own_clauses(options, clause):
    columns = draw_cohort(row_count=300)
    columns["w"] = 1 + columns.pop("t")
    columns["z"][:20] = np.nan
    assert clause in join_assumptions("x", pplci.Dataset(columns, covariates=["z"], **options))
    assert clause not in join_assumptions("x")


def test_a_check_without_an_estimable_test_has_no_pvalue():
    result = pplci.effect(build_dataset("t"), "t", "y", "t -> y")
    assert result.model_check.pvalue is None
    assert "none, as the graph implies nothing" in str(result)


def test_a_check_of_linearity_alone_says_that_the_graph_is_untested():
    assert pplci.effect(build_dataset("x"), "x", "y", "x -> y").model_check.only_form_tested
    data = pplci.simulate(pplci.Model.load("examples/trial.toml"), 200)
    assert not pplci.check(data, "age -> dose -> marker -> response").model_check.only_form_tested


def build_binary_trial(direct_shift=0.0):
    rng = np.random.default_rng(0)
    is_treated = np.arange(ROW_COUNT) % 2 == 1
    x = is_treated + 0.1 * rng.normal(size=ROW_COUNT)
    y = (rng.random(ROW_COUNT) < 0.05 + 0.3 * is_treated) * 1
    age = rng.normal(size=ROW_COUNT) + direct_shift * is_treated
    return pplci.Dataset({"age": age, "x": x, "y": y}, intervention=np.where(is_treated, "x", ""))


@pytest.mark.parametrize("model", [None, "age -> y; x -> y"])
def test_the_heteroskedasticity_of_a_binary_outcome_is_no_failure(model):
    result = pplci.effect(build_binary_trial(), "x", "y", model)
    assert not result.model_check.failed and result.model_check.heteroskedastic_binary
    assert "UNEVEN NOISE" not in str(result) and 0.3 in result


def test_a_binary_outcome_masks_no_other_failure():
    assert pplci.check(build_binary_trial(direct_shift=0.5), "age -> y; x -> y").model_check.failed


def test_a_heteroskedastic_binary_variable_disables_the_order_test_and_voids_a_likelihood():
    assert pplci.effect(build_binary_trial(), "age", "y").route == "ancestral"
    assert str(pplci.effect(build_binary_trial(), "x", "y", method="lrt")).count("UNEVEN NOISE") == 1
    assert "UNEVEN NOISE" in str(pplci.effects(build_binary_trial(), method="two-stage"))


def compute_posterior(curvature, row_count=ROW_COUNT):
    columns = draw_cohort(curvature=curvature, row_count=row_count)
    data = pplci.Dataset({name: columns[name] for name in "zxy"}, covariates=["z"])
    return pplci.posterior(data, "x", "y", "x -> y", sampler="exact", draws=200)


def test_a_posterior_starts_with_its_conflict_under_a_nonlinear_confounder():
    posterior = compute_posterior(curvature=0.4)
    assert 0.5 not in posterior.credible_set
    assert "POSTERIOR CONFLICTS WITH THE DEFAULT" in str(posterior).strip().splitlines()[0]
    assert posterior.to_dict()["conflict"] == posterior.notes[0]


def test_a_posterior_conflicts_with_a_trial_beside_confounded_rows():
    hidden, first, second = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    is_trial = np.arange(ROW_COUNT) < 200
    x = first + hidden * ~is_trial
    data = pplci.Dataset({"x": x, "y": 0.5 * x + hidden + second}, intervention=np.where(is_trial, "x", ""))
    assert pplci.posterior(data, "x", "y", draws=200).conflict is not None


def test_a_correct_posterior_lists_its_assumptions_and_no_declared_probability():
    posterior = compute_posterior(curvature=0.0, row_count=8000)
    restored = pickle.loads(pickle.dumps(posterior))
    text = " ".join(str(restored).split())
    assert restored.conflict is None and restored.assumptions == posterior.assumptions
    assert "the covariates' terms enter linearly" in text
    assert "P(no effect) not estimated, as the model requires a path from x to y" in text


def test_a_required_edge_declares_the_path_and_tiers_do_not():
    data = pplci.Dataset({name: draw_cohort()[name] for name in "zxy"})
    assert pplci.posterior(data, "x", "y", pplci.Model(required=[("x", "y")]), draws=50).is_path_declared
    assert not pplci.posterior(data, "x", "y", pplci.Model(tiers=[["x"], ["y"]]), draws=50).is_path_declared
