"""missing="impute": how a dataset and a problem carry the completed copies."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.errors import DataError

GRAPH = "z -> x -> y; z -> y; site -> y"


def draw_frames(row_count=400):
    """The complete rows, and the same with y missing at random given `later`, and some of z and site missing."""
    rng = np.random.default_rng(0)
    z, site = rng.normal(size=row_count), rng.integers(0, 3, row_count)
    x = z + rng.normal(size=row_count)
    y = 0.5 * x + z + site + rng.normal(size=row_count)
    later = y + 0.1 * rng.normal(size=row_count)
    complete = pd.DataFrame({"z": z, "x": x, "y": y, "later": later, "site": np.array(list("abc"))[site]})
    is_missing = {"y": later + rng.normal(size=row_count) > 2.5} | {
        name: rng.random(row_count) < 0.1 for name in ("z", "site")
    }
    return complete, complete.assign(**{name: complete[name].mask(mask) for name, mask in is_missing.items()})


def test_completed_problems_differ_only_in_the_missing_cells():
    complete, frame = draw_frames()
    problem = pplci.Question.pose(pplci.Dataset(frame, missing="impute"), [("x", "y")], pplci.Model(GRAPH)).problem
    assert problem.data.imputed_names == ("z", "y", "site") and len(problem.imputations) >= 5
    copies = [copy.data.to_frame() for copy in problem.imputations]
    for name in problem.data.imputed_names:
        values, is_observed = np.array([copy[name] for copy in copies]), frame[name].notna().to_numpy()
        assert (values[:, is_observed] == frame[name].to_numpy()[is_observed]).all()
        assert (values[0] != values[1]).any()
    assert all(not copy.imputations and copy.data.variables == ("z", "x", "y") for copy in problem.imputations)
    # `later` is outside the graph, and predicts y to within 0.1, where the graph's columns leave an error of 1.
    errors = (np.mean([copy["y"] for copy in copies], axis=0) - complete["y"])[frame["y"].isna()]
    assert np.sqrt((errors**2).mean()) < 0.3


def test_imputed_cells_follow_a_selection_of_rows():
    frame = draw_frames()[1]
    data, mask = pplci.Dataset(frame, missing="impute", covariates=["site"]), (frame["x"] > 0).to_numpy()
    selected = data.select_rows(mask).to_frame()
    assert np.array_equal(selected[list(frame)].isna(), frame[mask].isna())
    assert not data.select_rows(frame.notna().all(axis=1).to_numpy()).imputed_names


def test_an_imputed_column_outside_the_graph_restricts_no_method():
    complete, frame = draw_frames()
    data = pplci.Dataset(
        complete.assign(later=frame["y"]).assign(later=lambda rows: rows["later"] ** 3), missing="impute"
    )
    expected = pplci.effect(complete, "x", "y", GRAPH, method="lrt")
    assert np.allclose(pplci.effect(data, "x", "y", GRAPH, method="lrt").intervals, expected.intervals)


@pytest.mark.parametrize(
    "run_job",
    [
        lambda data: pplci.effect(data, "x", "y", GRAPH, method="lrt"),
        lambda data: pplci.effect(data, "x", "y", GRAPH, method="bootstrap"),
    ],
)
def test_jobs_without_pooling_refuse(run_job):
    with pytest.raises(pplci.PplciError, match="treat imputed values as observed"):
        run_job(pplci.Dataset(draw_frames(100)[1], missing="impute"))


def test_an_imputed_column_cannot_select_rows():
    data = pplci.Dataset(draw_frames(100)[1], missing="impute")
    with pytest.raises(DataError, match="'site' has imputed values"):
        pplci.effect(data, "x", "y", GRAPH, by="site")


def test_columns_that_cannot_be_imputed():
    frame = draw_frames(100)[1]
    with pytest.raises(DataError, match="'site' is the cluster or the time"):
        pplci.Dataset(frame, missing="impute", cluster="site")
    data = pplci.Dataset(frame.assign(empty=np.nan, constant=frame["y"] * 0 + 5), missing="impute")
    assert data.variables == ("z", "x", "y", "later")
    with pytest.raises(DataError, match="'constant' is empty or constant"):
        data.index("constant")


def test_the_design_effect_is_that_of_a_single_imputation():
    """For a mean, with a fraction f missing completely at random and no predictor, it is (1 + f) / (1 - f)."""
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(1000, 2)), columns=["x", "y"])
    frame.loc[:299, "y"] = np.nan
    assert 1.3 / 0.7 - 1e-9 <= pplci.Dataset(frame, missing="impute").design_effect.inflation < 3


def test_a_result_survives_pickling():
    result = pplci.effect(pplci.Dataset(draw_frames(6000)[1], missing="impute"), "x", "y", GRAPH)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
