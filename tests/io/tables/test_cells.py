"""Dates that are stored as text."""

import numpy as np
import pandas as pd
import pytest

import pplci
from tests.support.systems import simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
DAYS = pd.date_range("2023-12-01", periods=100)


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y %H:%M", "%Y/%m/%d", "%B %d, %Y", "%d-%b-%y", "%Y-%m-%d %I:%M %p"],
)
def test_dates_are_parsed_exactly(date_format):
    data = pplci.Dataset(FRAME.assign(day=DAYS.strftime(date_format)), intervention="do", time="day")
    assert data.to_frame()["day"].tolist() == DAYS.tolist()


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/01/2024", "01/02/2024", "01/03/2024"], "day or the month"),
        (["13/01/2024", "01/14/2024"], "day or the month"),
        (["1.2.24 10:00", "2.1.24 11:00"], "day or the month"),
        (["24/01/30", "24/02/01", "24/02/02"], "day or the year"),
        (["2024-01-30", "2024-02-30"], "'2024-02-30' in data row 2"),
        (["2024-01-30", "01/02/2024"], "'01/02/2024' in data row 2"),
    ],
)
def test_ambiguous_or_invalid_dates_are_errors(dates, message):
    with pytest.raises(pplci.DataError, match=message):
        pplci.Dataset(FRAME.assign(day=np.resize(dates, 100)), intervention="do", time="day")
