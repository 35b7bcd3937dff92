"""Stored sets from an enumeration of every order, on synthetic rows."""

import json

import pandas as pd
import pytest

import pplci
from tests.support.paths import TESTS
from tests.support.systems import CLASSICAL, assert_same_set, get_even_row_mask

REFERENCE_DIRECTORY = TESTS / "reference"
CASES = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, list(case.values())[:6])))
def test_reference_set(case):
    frame = pd.read_csv(REFERENCE_DIRECTORY / case["file"])
    data = pplci.read(REFERENCE_DIRECTORY / case["file"], intervention="do" if "do" in frame else None)
    options = {"method": CLASSICAL if case["method"] == "two-stage" else case["method"], "alpha": case["alpha"]}
    options |= {"evaluation": get_even_row_mask(frame)} if case["method"] == "split" else {}
    model = pplci.Model(variances=case["variances"])
    result = pplci.effect(data, case["cause"], case["outcome"], model, **options)
    assert_same_set(result, case["intervals"], case["structural_zero"], 1e-6)
