"""Changes that carry no information about the effect move the default's set by no more than noise."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pplci

ROW_COUNT = 540
"""At 20 rows per term, a spline in every covariate fits for 12 covariates and not for 13."""
TRUE_EFFECT = 1.0
MAX_ENDPOINT_SHIFT = 0.15
"""As a fraction of the set's width, which makes it 0.6 standard errors."""


@cache
def simulate_cohort(cause_type, covariate_count, site_count):
    """The site or, if `site_count` is 0, the last covariate's square confounds. Both columns modify the effect."""
    rng = np.random.default_rng([covariate_count, site_count])
    z = rng.normal(size=(ROW_COUNT, covariate_count))
    frame = pd.DataFrame(z).add_prefix("z")
    confounding = 0.3 * z[:, :2].sum(axis=1)
    effect = TRUE_EFFECT + 0.4 * z[:, -1]
    if site_count:
        site = rng.integers(site_count, size=ROW_COUNT)
        site_effect = np.linspace(-1.4, 1.4, site_count)[site]
        confounding, effect = confounding + site_effect, effect + site_effect
        frame["site"] = [f"site {level}" for level in site]
    else:
        confounding += 0.5 * (z[:, -1] ** 2 - 1)
    if cause_type == "binary":
        x = 1.0 * (rng.random(ROW_COUNT) < expit(confounding - 0.7 * bool(site_count)))
    else:
        x = 0.5 * confounding + (0.4 + expit(2 * (effect - TRUE_EFFECT))) * rng.normal(size=ROW_COUNT)
    return frame.assign(x=x, y=effect * x + confounding + rng.normal(size=ROW_COUNT))


def compute_endpoints(frame):
    data = pplci.Dataset(frame, covariates=[name for name in frame if name not in ("x", "y")])
    return np.array(pplci.effect(data, "x", "y", pplci.Model("x -> y")).hull)


@cache
def compute_original_endpoints(*cohort_design):
    return compute_endpoints(simulate_cohort(*cohort_design))


def assert_within_noise(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=MAX_ENDPOINT_SHIFT * np.ptp(expected))


def reverse_columns(frame, rng):
    return frame[frame.columns[::-1]]


def shuffle_rows(frame, rng):
    return frame.iloc[rng.permutation(len(frame))].reset_index(drop=True)


def change_covariate_units(frame, rng):
    factors = {name: rng.choice([-1, 1]) * 10 ** rng.uniform(-3, 3) for name in frame.filter(regex="^z")}
    return frame.assign(**{name: factor * (frame[name] + rng.uniform(-50, 50)) for name, factor in factors.items()})


def add_irrelevant_covariate(frame, rng):
    return pd.concat([pd.DataFrame({"irrelevant": rng.normal(size=len(frame))}), frame], axis=1)


@pytest.mark.parametrize("cause_type", ["binary", "numeric"])
@pytest.mark.parametrize(("covariate_count", "site_count"), [(12, 0), (13, 0), (3, 10), (3, 11)])
class TestCohort:
    @pytest.fixture
    def cohort_design(self, cause_type, covariate_count, site_count):
        return cause_type, covariate_count, site_count

    def test_midpoint_is_within_three_standard_errors_of_the_true_effect(self, cohort_design):
        endpoints = compute_original_endpoints(*cohort_design)
        assert np.ptp(endpoints) < 0.8
        assert abs(endpoints.mean() - TRUE_EFFECT) < 3 * np.ptp(endpoints) / (2 * 1.96)

    @pytest.mark.parametrize(
        "transform", [reverse_columns, shuffle_rows, change_covariate_units, add_irrelevant_covariate]
    )
    def test_set_is_invariant(self, cohort_design, transform):
        frame = transform(simulate_cohort(*cohort_design), np.random.default_rng(0))
        assert_within_noise(compute_endpoints(frame), compute_original_endpoints(*cohort_design))

    def test_set_scales_with_the_outcome(self, cohort_design):
        frame = simulate_cohort(*cohort_design)
        endpoints = compute_endpoints(frame.assign(y=300 - 40 * frame.y))
        assert_within_noise(endpoints[::-1] / -40, compute_original_endpoints(*cohort_design))

    def test_set_scales_inversely_with_the_cause(self, cohort_design):
        frame = simulate_cohort(*cohort_design)
        endpoints = compute_endpoints(frame.assign(x=2.5 + 0.04 * frame.x))
        assert_within_noise(0.04 * endpoints, compute_original_endpoints(*cohort_design))


@pytest.mark.parametrize("cause_type", ["binary", "numeric"])
@pytest.mark.parametrize("site_count", [9, 10, 11])
def test_set_is_invariant_to_splitting_a_site(cause_type, site_count):
    frame = simulate_cohort(cause_type, 3, site_count)
    is_relabelled = (frame.site == "site 4") & (frame.index % 2 == 0)
    endpoints = compute_endpoints(frame.assign(site=frame.site.mask(is_relabelled, "new site")))
    assert_within_noise(endpoints, compute_original_endpoints(cause_type, 3, site_count))
