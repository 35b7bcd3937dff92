"""Indexes, lazy frames and AnnData objects."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import pplci

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)).round(3), columns=["x", "y", "z"])
ARMS = [""] * 30 + ["x"] * 20 + ["y"] * 10
REGIMES = {"observational": 30, "do(x)": 20, "do(y)": 10}
SITES = np.resize(list("abcdef"), 60)


def assert_column_equal(data, name, expected):
    np.testing.assert_allclose(data.to_frame()[name].to_numpy(float), expected, rtol=1e-12)


@pytest.mark.parametrize("levels", [["site"], ["day", "site"], ["site", "do", "z", "day"]])
def test_index_levels_take_any_role(levels):
    frame = VALUES.assign(site=SITES, do=ARMS, day=pd.date_range("2024-01-01", periods=60, tz="CET"))
    options = {"intervention": "do", "cluster": "site", "time": "day", "covariates": "z"}
    expected = pplci.Dataset(frame, **options).to_frame()
    pd.testing.assert_frame_equal(pplci.Dataset(frame.set_index(levels), **options).to_frame(), expected)


def test_an_index_is_used_only_if_an_option_names_it():
    data = pplci.Dataset(VALUES.set_index("z"))
    assert (data.variables, data.notes) == (("x", "y"), ("The index was left out: 'z'.",))
    assert pplci.Dataset(VALUES.set_index("z"), variables=["z", "x"]).variables == ("z", "x")
    assert pplci.Dataset(VALUES.set_index("z", drop=False)).variables == ("x", "y", "z")


@pytest.mark.parametrize("variables", [None, ["y", "z"]])
def test_undeclared_interventions_in_an_index_level(variables):
    with pytest.raises(pplci.DataError, match="index 'do' looks like interventions"):
        pplci.Dataset(VALUES.assign(site=SITES, do=ARMS).set_index(["site", "do"]), variables=variables)


def test_lazy_frames():
    dask_frames = pytest.importorskip("dask.dataframe")
    frame = VALUES.assign(do=ARMS)
    for lazy in (dask_frames.from_pandas(frame, npartitions=3), pl.from_pandas(frame).lazy()):
        data = pplci.Dataset(lazy, intervention="do")
        assert data.rows_by_regime == REGIMES
        assert_column_equal(data, ["x", "y", "z"], VALUES)


def build_anndata(matrix, **columns):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"do": pd.Categorical(ARMS), **columns}, index=[f"cell{k}" for k in range(60)])
    return anndata.AnnData(matrix, obs=obs, var=pd.DataFrame(index=VALUES.columns))


@pytest.mark.parametrize("obs_name", ["z", " z", "Z"])
def test_a_gene_is_kept_if_obs_has_its_name(tmp_path, obs_name):
    cells = build_anndata(VALUES.to_numpy(), **{obs_name: SITES})
    cells.write_h5ad(tmp_path / "rows.h5ad")
    for data in (pplci.Dataset(cells, intervention="do"), pplci.read(tmp_path / "rows.h5ad", intervention="do")):
        assert data.variables == ("x", "y", "z")
        assert_column_equal(data, "z", VALUES["z"])


@pytest.mark.parametrize("role", ["intervention", "covariates", "cluster", "time"])
def test_a_role_cannot_name_both_a_gene_and_an_obs_column(role):
    with pytest.raises(pplci.DataError, match="more than one column called 'z': a gene and a column of obs"):
        pplci.Dataset(build_anndata(VALUES.to_numpy(), z=SITES), **{role: "z"})


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_lazy_and_backed_anndata(tmp_path, to_matrix):
    anndata, dask_arrays = pytest.importorskip("anndata"), pytest.importorskip("dask.array")
    path, matrix = tmp_path / "rows.h5ad", to_matrix(VALUES.to_numpy())
    build_anndata(matrix, site=SITES).write_h5ad(path)
    with_dask = build_anndata(dask_arrays.from_array(matrix, chunks=(25, 3)), site=SITES)
    for cells in (anndata.experimental.read_lazy(path), anndata.read_h5ad(path, backed="r"), with_dask):
        data = pplci.Dataset(cells, intervention="do", cluster="site")
        assert data.rows_by_regime == REGIMES
        assert_column_equal(data, ["x", "y", "z"], VALUES)


def test_h5ad_without_a_build_of_h5py(tmp_path, monkeypatch):
    (tmp_path / "rows.h5ad").touch()
    read = pplci.read
    with monkeypatch.context() as patch, pytest.raises(pplci.DataError) as caught:
        patch.setitem(sys.modules, "h5py", None)
        patch.setattr(sys, "version_info", (3, 15, 0, "final", 0))
        read(tmp_path / "rows.h5ad")
    assert "h5py, which has no build for Python 3.15" in str(caught.value)
    assert "pip install" not in str(caught.value)
