"""Estimands: their values, gradients and names, and how a user's contrast selects one."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

import pplci
from pplci.model.estimand import TotalEffect, build_estimand


def test_total_effect_is_the_difference_of_the_means_in_each_replicate():
    assert TotalEffect((1.0, 3.0)).evaluate(np.array([[0.5, 2.0], [4.0, 1.0]])).tolist() == [1.5, -3.0]


@pytest.mark.parametrize("estimand", [TotalEffect(), TotalEffect((4.0, 1.5))])
def test_gradient_null_value_and_slope_factor_agree_with_the_function(estimand):
    means = np.array([0.3, 0.7])
    assert estimand.compute_gradient(means) == pytest.approx(approx_fprime(means, estimand.evaluate))
    assert estimand.evaluate(np.array([0.3, 0.3])) == estimand.null_value
    linear_means = 7.0 + 0.4 * np.array(estimand.intervention_values)
    assert estimand.evaluate(linear_means) == pytest.approx(0.4 * estimand.slope_factor)


@pytest.mark.parametrize(
    ("contrast", "options", "expected"),
    [
        (None, {}, "effect of x on y"),
        ((0.0, 2.5), {}, "effect of x, from 0 to 2.5, on y"),
        (None, {"labels": {"x": ("no", "yes")}}, "effect of x, from no to yes, on y"),
        ((1.0, 0.0), {"labels": {"x": ("no", "yes")}}, "effect of x, from yes to no, on y"),
        ((0.0, 2.0), {"labels": {"x": ("no", "yes")}}, "effect of x, from 0 to 2, on y"),
        (None, {"binary_outcome": True}, "effect of x on y (a risk difference)"),
    ],
)
def test_printed_name(contrast, options, expected):
    assert TotalEffect(contrast).format_name("x", "y", **options) == expected


def test_a_declared_binary_cause_gets_the_unit_contrast():
    assert build_estimand(pplci.Model(), ["x"], None) == TotalEffect()
    assert build_estimand(pplci.Model(), ["x"], ("1", 3)) == TotalEffect((1.0, 3.0))
    assert build_estimand(pplci.Model("x -> y", noise="binary"), ["x"], None) == TotalEffect((0.0, 1.0))


@pytest.mark.parametrize("contrast", [(1, 1), (0, np.inf), ("low", "high"), (1, 2, 3), 2])
def test_an_invalid_contrast_is_rejected(contrast):
    with pytest.raises(pplci.PplciError, match="two different values"):
        build_estimand(pplci.Model(), ["x"], contrast)
