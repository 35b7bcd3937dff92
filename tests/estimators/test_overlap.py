import numpy as np
import pytest
from scipy.special import expit

from pplci.estimators.overlap import summarize_overlap
from pplci.model.estimand import TargetPopulation

ATE, ATT, ATC, ATO = TargetPopulation


def summarize_draw(intercept, slope, population=ATE, sampling_weights=None):
    rng = np.random.default_rng(0)
    covariate = rng.normal(size=4000)
    propensity = expit(intercept + slope * covariate)
    is_treated = rng.random(4000) < propensity
    weights = np.linalg.pinv(np.column_stack([is_treated, np.ones(4000), covariate]))[0]
    columns = np.array([covariate, np.full(4000, 0.1)])
    overlap = summarize_overlap(is_treated, propensity, weights, sampling_weights, columns, ["w", "c"], population)
    return overlap, covariate, is_treated, propensity, weights


def test_balance_and_effective_sample_size_match_their_definitions():
    overlap, covariate, is_treated, propensity, weights = summarize_draw(0, 1, ATT)
    treated, controls = covariate[is_treated], covariate[~is_treated]
    deviation = np.sqrt((treated.var() + controls.var()) / 2)
    odds = (propensity / (1 - propensity))[~is_treated]
    row, constant = overlap.balance
    assert row.before == pytest.approx((treated.mean() - controls.mean()) / deviation)
    assert row.after_propensity == pytest.approx((treated.mean() - np.average(controls, weights=odds)) / deviation)
    assert row.after == pytest.approx(0, abs=1e-10)
    assert constant == ("c", 0, 0, 0)
    assert overlap.observation_counts == (len(controls), len(treated))
    assert overlap.effective_sample_sizes == pytest.approx(
        [1 / np.sum(weights[~is_treated] ** 2), 1 / np.sum(weights[is_treated] ** 2)]
    )


def test_integer_sampling_weights_give_the_balance_of_repeated_rows():
    counts = np.arange(4000) % 3 + 1
    overlap, covariate, is_treated, *_ = summarize_draw(0, 1, sampling_weights=counts.astype(float))
    covariate, is_treated = covariate.repeat(counts), is_treated.repeat(counts)
    treated, controls = covariate[is_treated], covariate[~is_treated]
    expected = (treated.mean() - controls.mean()) / np.sqrt((treated.var() + controls.var()) / 2)
    assert overlap.balance[0].before == pytest.approx(expected)


@pytest.mark.parametrize(
    ("intercept", "slope", "expected"),
    [
        (0, 1, [ATE, ATT, ATC, ATO]),
        (-4, 0.2, [ATE, ATT, ATC, ATO]),
        (-5, 2, [ATT, ATO]),
        (5, 2, [ATC, ATO]),
        (0, 4, [ATO]),
    ],
)
def test_supported_populations(intercept, slope, expected):
    overlap = summarize_draw(intercept, slope)[0]
    assert overlap.supported_populations == expected
    assert overlap.is_poor == (ATE not in expected)


def test_separated_arms_support_no_population():
    is_treated = np.arange(10) >= 5
    weights = np.where(is_treated, 0.2, -0.2)
    overlap = summarize_overlap(is_treated, 1.0 * is_treated, weights, None, np.arange(10.0)[None], ["w"], ATO)
    assert overlap.supported_populations == []


@pytest.mark.parametrize(("unsupported_count", "is_poor"), [(98, False), (102, True)])
def test_overlap_is_poor_above_a_tenth_of_the_population(unsupported_count, is_poor):
    is_treated = np.arange(1000) >= 500
    propensity = np.where(np.arange(1000) < unsupported_count, 0.049, 0.051)
    weights = np.where(is_treated, 1, -1) / 500
    overlap = summarize_overlap(is_treated, propensity, weights, None, np.empty((0, 1000)), [], ATE)
    assert (overlap.unsupported_fraction, overlap.is_poor) == (unsupported_count / 1000, is_poor)
