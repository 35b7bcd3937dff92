"""Sampling weights, frequency weights, and columns that look like either."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import pplci
from pplci.cli.entry import main
from pplci.data.resampling import resample_by_weight
from pplci.errors import BudgetError, DataError, NotApplicableError, PplciWarning
from pplci.io.tables.weights import MAX_REPEATED_VALUES

CONFOUNDED = "z -> x -> y; z -> y"


def draw_survey(row_count=2000, seed=0):
    """A linear system with slope 0.5, whose rows are sampled by their outcome."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=3 * row_count)
    x = z + rng.normal(size=len(z))
    y = 0.5 * x + z + rng.normal(size=len(z))
    probability = np.where(y > 1, 0.9, 0.15)
    frame = pd.DataFrame({"z": z, "x": x, "y": y, "sampling_weight": 1 / probability})
    return frame[rng.random(len(z)) < probability][:row_count].reset_index(drop=True)


def draw_frequency_table(name="count"):
    """The rows, and their table of counts."""
    rng = np.random.default_rng(1)
    z = rng.integers(20, 26, 3000)
    x = rng.binomial(1, (z - 19) / 7)
    rows = pd.DataFrame({"z": z, "x": x, "y": rng.binomial(1, 0.1 + 0.4 * x + 0.05 * (z - 20))})
    table = rows.value_counts().rename(name).reset_index()
    return table.loc[table.index.repeat(table[name])].drop(columns=name).reset_index(drop=True), table


@pytest.mark.parametrize("level_count", [0, 3, 40])
def test_statistics_give_weighted_least_squares(level_count):
    frame = draw_survey(400)
    terms = frame[["z", "x"]]
    if level_count:
        frame["site"] = [f"s{index % level_count}" for index in range(len(frame))]
        terms = terms.join(pd.get_dummies(frame["site"], drop_first=True, dtype=float))
    data = pplci.Dataset(frame, weights="sampling_weight", covariates=["site"] if level_count else None)
    expected = sm.WLS(frame["y"], sm.add_constant(terms), frame["sampling_weight"] / frame["sampling_weight"].mean())
    (factor,), (df,) = data.summary.pool(np.zeros(1, int), np.ones((1, 1), bool))
    coefficients = np.linalg.lstsq(factor[:3].T, factor[3])[0]
    assert coefficients[2] == pytest.approx(expected.fit().params["x"])
    assert ((factor[3] - coefficients @ factor[:3]) ** 2).sum() == pytest.approx(expected.fit().ssr)
    assert df == len(frame) - level_count


def test_the_model_check_tests_the_population():
    frame = draw_survey()
    assert pplci.check(frame.drop(columns="sampling_weight"), CONFOUNDED).model_check.failed
    data = pplci.Dataset(frame, weights="sampling_weight")
    assert not pplci.check(data, CONFOUNDED).model_check.failed
    assert pplci.check(data, "z -> x -> y").model_check.failed


def test_resampling_rounds_each_weight_and_ignores_the_row_order():
    frame = draw_survey(500)
    data = pplci.Dataset(frame, weights="sampling_weight")
    multiplicities = np.bincount(resample_by_weight(data), minlength=len(data))
    assert np.abs(multiplicities - data.weights).max() < 1
    reversed_data = pplci.Dataset(frame[::-1], weights="sampling_weight")
    assert np.array_equal(np.bincount(resample_by_weight(reversed_data), minlength=len(data))[::-1], multiplicities)


def test_weights_follow_selections_and_pickles():
    frame = draw_survey(8000)
    data, mask = pplci.Dataset(frame, weights="sampling_weight"), (frame["z"] > 0).to_numpy()
    assert data.select_rows(mask).to_frame().equals(frame[mask].reset_index(drop=True))
    result = pplci.effect(data, "x", "y", CONFOUNDED)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize("option", ["weights", "frequency_weights"])
def test_a_row_of_weight_zero_is_dropped_with_its_missing_values(option):
    frame = draw_survey(50).assign(sampling_weight=2.0)
    frame.loc[3, ["y", "sampling_weight"]] = np.nan, 0
    data = pplci.Dataset(frame, **{option: "sampling_weight"})
    assert data.variables == ("z", "x", "y") and len(data) == (49 if option == "weights" else 98)
    assert data.notes == ("Rows of weight 0 left out: 1.",)


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("weights", -1, "row 4: column 'w' holds -1, but a weight cannot be negative"),
        ("weights", np.nan, "row 4: column 'w' holds no weight"),
        ("weights", "heavy", "'heavy'"),
        ("frequency_weights", np.nan, "holds no weight"),
        ("frequency_weights", 1.5, "holds 1.5, but frequency_weights are whole numbers"),
    ],
)
def test_an_invalid_weight_is_an_error(option, value, message, missing):
    frame = draw_survey(20).drop(columns="sampling_weight").assign(w=[1, 2, 3, value, *[2] * 16])
    with pytest.raises(DataError, match=message):
        pplci.Dataset(frame, missing=missing, **{option: "w"})


@pytest.mark.parametrize(
    "run_job",
    [
        lambda data: pplci.effect(data, "x", "y", CONFOUNDED, method="lrt"),
        lambda data: pplci.effect(data, "x", "y", CONFOUNDED, method="split"),
        lambda data: pplci.posterior(data, "x", "y", CONFOUNDED),
        lambda data: pplci.fit(data, CONFOUNDED),
    ],
)
def test_likelihoods_refuse_sampling_weights(run_job):
    with pytest.raises(pplci.PplciError, match="cannot use sampling weights"):
        run_job(pplci.Dataset(draw_survey(200), weights="sampling_weight"))


def test_a_screen_refuses_weights():
    with pytest.raises(NotApplicableError, match="cannot use weights"):
        frame = draw_survey(20).assign(do=["", "drug"] * 10)
        pplci.Dataset(frame, intervention="do", unmeasured_targets=True, weights="sampling_weight")


@pytest.mark.parametrize("method", ["auto", "two-stage", "lrt", "split", "bootstrap"])
@pytest.mark.parametrize("covariates", [None, ["z"]])
def test_frequency_weights_equal_repeated_rows(method, covariates):
    rows, table = draw_frequency_table()
    expected = pplci.effect(pplci.Dataset(rows, covariates=covariates), "x", "y", CONFOUNDED, method=method)
    data = pplci.Dataset(table, frequency_weights="count", covariates=covariates)
    assert np.allclose(pplci.effect(data, "x", "y", CONFOUNDED, method=method).intervals, expected.intervals)
    assert data.to_frame().equals(pplci.Dataset(rows, covariates=covariates).to_frame())


def test_repeated_rows_are_not_reported_as_autocorrelated():
    data = pplci.Dataset(draw_frequency_table()[1], frequency_weights="count")
    assert pplci.check(data, CONFOUNDED).model_check.dependent_rows is None


def test_counts_past_the_limit_are_refused():
    table = draw_frequency_table()[1].assign(count=MAX_REPEATED_VALUES)
    with pytest.raises(BudgetError, match="counts in 'count' sum to at least"):
        pplci.Dataset(table, frequency_weights="count")
    with pytest.raises(BudgetError, match="past the limit of 500,000 with categories, covariates"):
        pplci.Dataset(table.assign(count=100_000), frequency_weights="count", covariates=["z"])


def test_the_command_line_takes_frequency_weights(tmp_path, capsys):
    rows, table = draw_frequency_table()
    table.to_csv(tmp_path / "table.csv", index=False)
    arguments = ["effect", str(tmp_path / "table.csv"), "--cause", "x", "--outcome", "y", "--graph", CONFOUNDED]
    main([*arguments, "--frequency-weights", "count"])
    assert pplci.effect(rows, "x", "y", CONFOUNDED).text in capsys.readouterr().out


@pytest.mark.parametrize("graph", [CONFOUNDED, None])
@pytest.mark.parametrize("name", ["sampling_weight", "WTMEC2YR", "Survey Weight", "pweight", "PERWT", "weight", "wt"])
def test_undeclared_sampling_weights_are_reported(name, graph):
    frame = draw_survey(300).rename(columns={"sampling_weight": name})
    with pytest.warns(PplciWarning, match=f"'{name}' looks like sampling weights"):
        result = pplci.effect(frame, "x", "y", graph)
    assert any("looks like sampling weights" in note for note in result.notes)


def test_normalized_weights_are_reported_under_any_name():
    frame = draw_survey(300)
    frame["v005"] = frame["sampling_weight"] / frame.pop("sampling_weight").mean()
    with pytest.warns(PplciWarning, match="'v005' looks like sampling weights"):
        pplci.effect(frame, "x", "y", CONFOUNDED)


def test_weights_that_variables_omits_are_reported():
    with pytest.warns(PplciWarning, match="looks like sampling weights"):
        pplci.effect(pplci.Dataset(draw_survey(300), variables=["z", "x", "y"]), "x", "y", CONFOUNDED)


@pytest.mark.parametrize("graph", [CONFOUNDED, None])
@pytest.mark.parametrize("name", ["count", "Freq", "n", "people"])
def test_an_undeclared_frequency_table_is_an_error(name, graph):
    with pytest.raises(DataError, match=f"'{name}' looks like counts"):
        pplci.effect(draw_frequency_table(name)[1], "x", "y", graph)


def test_a_two_by_two_table_is_an_error():
    table = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [40, 11, 23, 31]}
    with pytest.raises(DataError, match="'n' looks like counts"):
        pplci.effect(table, "x", "y", "x -> y")
    assert len(pplci.Dataset(table, frequency_weights="n")) == 105


def iterate_ordinary_analyses():
    rng, survey = np.random.default_rng(2), draw_survey(300)
    cohort, table = survey.drop(columns="sampling_weight"), draw_frequency_table()[1]
    yield cohort.assign(weight=rng.normal(75, 14, 300), w=rng.normal(size=300)), "y", CONFOUNDED
    yield cohort.assign(birth_weight=rng.normal(3.4, 0.5, 300), wt=rng.normal(3, 0.7, 300)), "y", None
    yield cohort.assign(weight=rng.lognormal(size=300)), "weight", "x -> weight"
    yield cohort.assign(count=rng.poisson(3, 300)), "count", "x -> count"
    yield cohort.assign(count=rng.poisson(3, 300)), "y", None
    yield table.drop(columns="y").drop_duplicates(["z", "x"]), "count", "x -> count; z -> count"
    yield pplci.Dataset(survey, exclude="sampling_weight"), "y", CONFOUNDED
    yield pplci.Dataset(survey, variables=list(survey)), "y", CONFOUNDED
    yield pplci.Dataset(table, exclude="count"), "y", CONFOUNDED
    panel = {"firm": np.arange(200) // 10, "year": np.arange(200) % 10, "staff": rng.poisson(50, 200)}
    yield pd.DataFrame(panel | {"x": rng.integers(0, 2, 200), "y": rng.integers(0, 2, 200)}), "y", "x -> y"


@pytest.mark.parametrize(("data", "outcome", "graph"), list(iterate_ordinary_analyses()))
def test_ordinary_columns_are_not_reported(data, outcome, graph):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*looks like (sampling weights|counts)")
        result = pplci.effect(data, "x", outcome, graph)
    assert not any("--weights" in note or "--frequency-weights" in note for note in result.notes)
