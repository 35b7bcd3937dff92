"""Sentinel codes are errors until an option explains them, and valid columns are not rejected."""

import numpy as np
import pandas as pd
import pytest

import pplci
from pplci.cli import main
from pplci.io.tables import store
from pplci.io.tables.sentinels import find_sentinels
from tests.support.systems import build_dataset, list_variable_names, simulate_random_frame, simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
VALUES = FRAME[list_variable_names(3)] + 10


def read_rows(tmp_path, content, **options):
    path = tmp_path / "rows.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return pplci.read(path, **options).to_frame()


RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": RNG.normal(size=300).round(3),
    "age": RNG.integers(20, 80, 300),
    "rating": RNG.integers(1, 6, 300),
    "income": RNG.lognormal(10, 1, 300).round(),
    "profit": RNG.normal(0, 3000, 300).round(2),
    "binary": RNG.integers(0, 2, 300),
}


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("normal", [-99]),
        ("normal", [9999]),
        ("normal", [-999.9]),
        ("normal", [-9]),
        ("normal", [1e30]),
        ("age", [999]),
        ("age", [-1] * 5),
        ("age", [998, 999, -99]),
        ("rating", [99]),
        ("rating", [9] * 8),
        ("rating", [77] * 3),
        ("income", [-99]),
        ("income", [9_999_999]),
        ("profit", [-999] * 4),
        ("binary", [9] * 6),
    ],
)
@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_a_sentinel_is_an_error_until_it_is_explained(kind, codes, precision):
    frame = pd.DataFrame({"x": COLUMNS[kind].astype(precision), "y": COLUMNS["normal"][::-1]})
    frame.loc[10 : 9 + len(codes), "x"] = np.array(codes, precision)
    with pytest.raises(pplci.DataError, match=r"row 11: column 'x' holds .*missing_codes.*real_values"):
        pplci.Dataset(frame)
    with pytest.raises(pplci.DataError, match=f"missing: {len(codes)} in 'x'"):
        pplci.Dataset(frame, missing_codes=codes)
    assert len(pplci.Dataset(frame, missing_codes={"x": codes}, missing="drop")) == 300 - len(codes)
    for real_values in (codes, {"x": codes}, True):
        assert len(pplci.Dataset(frame, real_values=real_values)) == 300


DISTRIBUTIONS = {
    "t(3)": lambda rng, n: rng.standard_t(3, n).round(2),
    "Cauchy": lambda rng, n: rng.standard_cauchy(n).round(1),
    "whole Cauchy": lambda rng, n: rng.standard_cauchy(n).round(),
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n).round(1),
    "counts": lambda rng, n: rng.negative_binomial(0.3, 0.03, n),
    "sparse counts": lambda rng, n: rng.poisson(rng.lognormal(-2.5, 1.5, n)),
    "percent": lambda rng, n: np.minimum(rng.normal(80, 15, n).round(), 99),
    "whole normal": lambda rng, n: rng.normal(4, 2, n).round(),
    "doses": lambda rng, n: rng.choice([0, 1, 3, 9], n),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_clean_columns_are_rarely_rejected(distribution):
    rng = np.random.default_rng(0)
    is_rejected = [
        bool(find_sentinels(DISTRIBUTIONS[distribution](rng, rows) * 1.0))
        for rows in (20, 100, 1000)
        for _ in range(300)
    ]
    # The rule allows 0.2% on each side, under the heaviest tails.
    assert np.mean(is_rejected) < 0.004


def test_a_constant_intervention_value_is_no_sentinel():
    assert len(build_dataset(FRAME.assign(X1=FRAME.X1.mask(FRAME["do"] == "X1", 99)))) == 100


def test_a_sentinel_is_found_late_in_a_streamed_file_and_under_a_logarithm(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 1000)
    frame = simulate_random_frame(0, 2, {(): 70_000})[list_variable_names(2)] + 10
    frame.loc[69_000, "X2"] = 9999
    frame.to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(pplci.DataError, match="row 69001: column 'X2' holds 9999"):
        pplci.read(tmp_path / "rows.parquet", log=True)


def test_text_may_be_declared_missing(tmp_path):
    text = VALUES.astype(object).mask(VALUES.X2[3] == VALUES, "*").to_csv(index=False)
    with pytest.raises(pplci.DataError, match=r"row 5: column 'X2' holds '\*'.*missing_codes"):
        read_rows(tmp_path, text)
    assert len(read_rows(tmp_path, text, missing_codes="*", missing="drop")) == 99


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("", 2),
        ("--missing-codes -99,-999 --missing drop", 0),
        ("--missing-codes X2=-99 --missing drop", 0),
        ("--missing-codes X1=-99 --missing drop", 2),
        ("--real-values -99", 0),
        ("--real-values all", 0),
    ],
)
def test_codes_on_the_command_line(tmp_path, arguments, status):
    VALUES.assign(X2=VALUES.X2.mask(VALUES.index == 3, -99)).to_csv(tmp_path / "rows.csv", index=False)
    assert (
        main(["effect", str(tmp_path / "rows.csv"), "--cause", "X1", "--outcome", "X2", *arguments.split()]) == status
    )
