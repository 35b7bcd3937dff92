"""Rows of sums or means are detected, and observations are not mistaken for them."""

import numpy as np
import pandas as pd
import pytest

import pplci
from tests.support.systems import list_variable_names, simulate_random_frame, simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
VALUES = FRAME[list_variable_names(3)] + 10


def stack_rows(*parts):
    return pd.concat([part.to_frame().T if isinstance(part, pd.Series) else part for part in parts])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (stack_rows(VALUES, VALUES.sum(), VALUES.mean()), "row 101 holds the sums"),
        (stack_rows(VALUES, VALUES.std(), VALUES.max(), VALUES.sum().round(1)), "row 103 holds the sums"),
        (stack_rows(VALUES, VALUES.mean().round(3), VALUES.std()), "row 101 holds the means"),
        (stack_rows(VALUES.sum(), VALUES), "row 1 holds the sums"),
        (stack_rows(VALUES[:40], VALUES[:40].sum(), VALUES[40:], VALUES[40:].sum()), "row 41 holds the sums"),
        (stack_rows(VALUES.round(), VALUES.round().sum(), VALUES.count()), "row 101 holds the sums"),
        (stack_rows(VALUES, pd.Series(np.nan, list_variable_names(3)), VALUES.sum()), "row 102 holds the sums"),
    ],
)
@pytest.mark.parametrize("log", [False, True])
def test_a_row_of_totals_is_named_wherever_it_is(frame, message, log):
    with pytest.raises(pplci.DataError, match=message):
        pplci.Dataset(frame, log=log)


def test_a_total_below_many_chunks():
    values = simulate_random_frame(0, 2, {(): 65_535})[list_variable_names(2)] + 1
    with pytest.raises(pplci.DataError, match="row 65537 holds the sums"):
        pplci.Dataset(stack_rows(values, values.std(), values.sum(), values.min()))


def test_small_integers_are_not_mistaken_for_totals():
    rng = np.random.default_rng(0)
    for _ in range(200):
        pplci.Dataset(rng.integers(-1, 2, (60, 2)))
        pplci.Dataset(rng.poisson(0.3, (60, 2)), variables=list_variable_names(2))
