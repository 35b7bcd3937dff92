"""The printed form of sets and intervals."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pplci.value_set import ValueSet, format_interval


def test_sets_are_formatted_with_outward_rounding():
    assert ValueSet([(0.3104, 0.7196)], True).text == "{0} ∪ [0.310, 0.720]"
    assert ValueSet([(-np.inf, -2.0), (1e-5, 1500.0)], False).text == "(-∞, -2.00] ∪ [0.00001, 1500]"
    assert ValueSet([], False).text == "∅"


@settings(max_examples=300)
@given(st.floats(-1e12, 1e12).filter(lambda x: not 0 < abs(x) < 1e-30), st.floats(1e-3, 1e3), st.integers(-9, 9))
def test_a_printed_interval_contains_the_exact_one(low, width, power):
    low, high = low * 10.0**power, (low + width) * 10.0**power
    output, slack = json.loads(format_interval(low, high)), 1e-8 * (high - low) + 1e-15 * abs(low)
    assert output[0] <= low + slack
    assert high - slack <= output[1]
    assert np.sign(output).tolist() == np.sign([low, high]).tolist()
