"""Multiple imputation, against known conditional distributions and the data before deletion."""

import zlib

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from pplci.data.imputation import impute_columns
from pplci.errors import BudgetError, DataError
from tests.audits.imputation import run_replication


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def delete_values(column, probability, rng):
    incomplete = column.copy() if isinstance(column, pd.Categorical) else column.astype(float)
    incomplete[rng.random(len(column)) < probability] = np.nan
    return incomplete


def complete_copies(columns, **options):
    imputations = impute_columns(columns, **options)
    return [
        {name: imputations.complete_column(name, column, index) for name, column in columns.items()}
        for index in range(len(imputations))
    ]


def test_gaussian_imputations_follow_the_conditional_distribution(rng):
    x = rng.normal(size=4000)
    later = x + rng.normal(size=4000)
    imputations = impute_columns({"x": delete_values(x, expit(later - 1), rng), "later": later})
    errors = imputations.values["x"] - later[imputations.missing_rows["x"]] / 2
    assert errors.mean() == pytest.approx(0, abs=0.05)
    assert errors.var() == pytest.approx(0.5, rel=0.08)


@pytest.mark.parametrize("is_binary", [False, True])
def test_between_imputation_variance_includes_parameter_uncertainty(is_binary, rng):
    """With 200 of 1,000 values observed, the completed mean has posterior variance s^2 (1/200 - 1/1000)."""
    ratios = []
    for _ in range(4):
        y = np.append(rng.binomial(1, 0.3, 200) if is_binary else rng.normal(size=200), np.full(800, np.nan))
        means = [copy["y"].mean() for copy in complete_copies({"y": y})]
        ratios.append(np.var(means, ddof=1) / (np.nanvar(y) * (1 / 200 - 1 / 1000)))
    assert np.mean(ratios) == pytest.approx(1, abs=0.35)  # Fixed parameters would give 0.2.


@pytest.mark.parametrize("name", ["x", "y", "z"])
def test_squares_and_products_survive_imputation(name, rng):
    z = rng.normal(size=3000)
    x = rng.binomial(1, expit(z)).astype(float)
    y = x + 0.7 * z**2 + x * z + rng.normal(size=3000)
    columns = {"x": x, "y": y, "z": z, "later": y + rng.normal(size=3000)}

    def fit_coefficients(copy):
        x, z = copy["x"], copy["z"]
        return np.linalg.lstsq(np.column_stack((x, z**2, x * z, z, np.ones(3000))), copy["y"])[0][:3]

    copies = complete_copies(columns | {name: delete_values(columns[name], expit(columns["later"] / 2 - 1.2), rng)})
    estimates = np.mean([fit_coefficients(copy) for copy in copies], axis=0)
    assert estimates == pytest.approx(fit_coefficients(columns), abs=0.09)


def test_imputed_values_stay_in_the_support(rng):
    z = rng.normal(size=500)
    columns = {
        "binary": np.where(z + rng.normal(size=500) > 0, 2, 1),
        "count": rng.poisson(np.exp(z)),
        "scale": np.clip(np.round(z + rng.normal(size=500) + 3), 1, 5),
        "positive": np.exp(z + rng.normal(size=500)),
        "earnings": np.maximum(z + rng.normal(size=500), 0),
        "constant": np.full(500, 7),
    }
    incomplete = {name: delete_values(column, 0.2, rng) for name, column in columns.items()}
    values = impute_columns(incomplete | {"z": z}).values
    assert set(values["binary"].flat) == {1, 2}
    assert set(values["scale"].flat) == {1, 2, 3, 4, 5}
    assert set(values["constant"].flat) == {7}
    assert (values["count"] % 1 == 0).all() and values["count"].min() == 0
    assert values["positive"].min() > 0
    assert values["earnings"].min() == 0
    assert (values["earnings"] == 0).mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("level_count", [3, 12, 13, 200])
def test_imputed_category_keeps_its_association(level_count, rng):
    codes, level_means = rng.integers(level_count, size=3000), np.linspace(-2, 2, level_count)
    y = level_means[codes] + rng.normal(size=3000)
    site = delete_values(pd.Categorical(codes), expit(y / 2 - 1.5), rng)
    imputations = impute_columns({"site": site, "y": y})
    errors = y[site.isna()] - level_means[imputations.values["site"]]
    assert errors.var() == pytest.approx(1, abs=0.25)  # A draw that ignores y gives more than 3.
    completed = imputations.complete_column("site", site, 0)
    assert completed.dtype == site.dtype and not completed.isna().any()


@pytest.mark.parametrize("option", ["regimes", "clusters", "weights"])
def test_design_columns_are_predictors(option, rng):
    codes = np.arange(1000) // (250 if option == "regimes" else 10)
    means = 3 * rng.normal(size=100)[codes]
    value = {"regimes": pd.Categorical(codes), "clusters": codes, "weights": np.exp(means)}[option]
    imputations = impute_columns({"y": delete_values(means + rng.normal(size=1000), 0.2, rng)}, **{option: value})
    errors = imputations.values["y"] - means[imputations.missing_rows["y"]]
    assert errors.var() == pytest.approx(1.1, abs=0.3)


def test_result_ignores_column_order_and_units(rng):
    x = rng.normal(size=300)
    y = delete_values(x**2 + rng.normal(size=300), 0.2, rng)
    expected = impute_columns({"x": x, "y": y}).values["y"]
    np.testing.assert_array_equal(impute_columns({"y": y, "x": x}).values["y"], expected)
    np.testing.assert_allclose(
        impute_columns({"x": 1e6 * x + 1e9, "y": y / 1e6}).values["y"] * 1e6, expected, atol=1e-4
    )


def test_imputation_count_follows_the_missing_fraction(rng):
    x, y = rng.normal(size=(2, 200))
    counts = [
        len(impute_columns({"x": x, "y": np.where(np.arange(200) < count, np.nan, y)})) for count in (0, 1, 60, 170)
    ]
    assert counts == [1, 5, 15, 40]


def test_column_without_information_is_refused(rng):
    x = rng.normal(size=40)
    with pytest.raises(DataError, match="'y' has no observed value"):
        impute_columns({"x": x, "y": np.full(40, np.nan)})
    with pytest.raises(DataError, match="'y' has 4 observed values"):
        impute_columns({"x": x, "y": np.where(np.arange(40) < 4, x, np.nan)})
    regimes = pd.Categorical(["observational", "do(x)"] * 20)
    with pytest.raises(DataError, match=r"'y' is missing in every row of the regime 'do\(x\)'"):
        impute_columns({"x": x, "y": np.where(regimes == "do(x)", np.nan, x)}, regimes=regimes)


def test_input_past_a_limit_is_refused(rng):
    with pytest.raises(BudgetError, match="201 predictors"):
        impute_columns({f"x{index}": delete_values(rng.normal(size=300), 0.1, rng) for index in range(201)})
    with pytest.raises(BudgetError, match="regressions of 10,000 rows on 100 predictors"):
        impute_columns({f"x{index}": delete_values(rng.normal(size=10_000), 0.5, rng) for index in range(100)})
    with pytest.raises(BudgetError, match="'name' has missing values and 1,001 levels"):
        impute_columns({"x": rng.normal(size=1002), "name": pd.Categorical([None, *range(1001)])})


def test_effect_of_one_among_many_regimes_is_not_shrunk(rng):
    codes = np.arange(4000) // 100
    y = np.where(np.arange(4000) % 2, np.nan, rng.normal(size=4000))
    y += (codes == 0) * 0.35 - pd.Series(y).groupby(codes).transform("mean").to_numpy()
    imputations = impute_columns({"y": y}, regimes=pd.Categorical(codes))
    assert imputations.values["y"][:, :50].mean() == pytest.approx(0.35, abs=0.1)


@pytest.mark.parametrize("row_count", [30, 400])
def test_degenerate_columns_give_finite_imputations(row_count, rng):
    x, indices = rng.normal(size=row_count), np.arange(row_count)
    columns = {
        "x": delete_values(x, 0.1, rng),
        "duplicate": x,
        "square": delete_values(x**2, 0.1, rng),
        "separated": delete_values(x > 0, 0.1, rng),
        "rare": delete_values(indices == 0, 0.1, rng),
        "outlier": delete_values(np.where(indices == 1, 1e9, x), 0.1, rng),
        "one level": delete_values(pd.Categorical(["a"] * row_count), 0.1, rng),
        "cluster level": delete_values(np.sqrt(indices // 5), 0.1, rng),
    }
    values = impute_columns(columns, clusters=indices // 5, weights=np.ones(row_count)).values
    assert all(np.isfinite(draws).all() for draws in values.values())
    assert np.median(np.abs(values["x"] - x[np.isnan(columns["x"])])) < 0.05


def test_chain_is_stable_where_clusters_lose_most_values():
    """Unbounded ratios of scales, or needless nonlinear terms, make the imputations of this system diverge."""
    rng = np.random.default_rng(zlib.crc32(b"regression clustered all 50%"))
    assert run_replication("regression", "clustered", "all", 0.5, rng)["relative width"] < 3
