"""The profile inverter on objectives that come from no graph, against sets that are known in closed form."""

from functools import partial

import numpy as np
import pytest
from scipy import special

from pplci.likelihood.grid_profile import GridProfile
from pplci.likelihood.profile import LocalProfile
from pplci.numerics.newton import Derivatives, find_distinct_maxima

MAX_DEVIANCE = 3.84


class NormalMixture:
    """The log density, up to a constant, of equally weighted normal components with one precision matrix."""

    is_nonsmooth = False

    def __init__(self, means, precision=((1.0, 0.0), (0.0, 1.0))):
        self.means, self.precision = np.array(means, float), np.array(precision)

    def evaluate(self, point, smoothing=0.0):
        return self.differentiate(point).value

    def differentiate(self, point, smoothing=0.0):
        gradients = (self.means - point) @ self.precision
        log_densities = -np.vecdot(gradients, self.means - point) / 2
        weights = special.softmax(log_densities)
        gradient = weights @ gradients
        hessian = (gradients - gradient).T * weights @ (gradients - gradient) - self.precision
        return Derivatives(float(special.logsumexp(log_densities)), gradient, hessian)


class TruncatedNormal(NormalMixture):
    """Undefined where the first coordinate exceeds 1, so that every solve there fails."""

    def differentiate(self, point, smoothing=0.0):
        derivatives = super().differentiate(point)
        return derivatives if point[0] <= 1 else derivatives._replace(value=np.nan)


def get_first_coordinate(point):
    return point[0], np.array([1.0, 0.0])


def compute_ratio(point):
    return point[0] / point[1], np.array([1.0, -point[0] / point[1]]) / point[1]


def build_profile(kind, objective, estimand):
    def propose_starts(point, target):
        """Both estimands are linear in the first coordinate."""
        value, gradient = estimand(point)
        return [point + np.array([(target - value) / gradient[0], 0.0])]

    maxima = find_distinct_maxima(objective, objective.means, "the test's objective")
    if kind is LocalProfile:
        return LocalProfile(objective, estimand, maxima)
    return GridProfile(objective, estimand, maxima, propose_starts, objective.means[0])


def compute_fieller_roots(numerator, denominator):
    """Solve (numerator - r denominator)^2 = MAX_DEVIANCE (1 + r^2) for the ratio r."""
    return np.sort(np.roots([denominator**2 - MAX_DEVIANCE, -2 * numerator * denominator, numerator**2 - MAX_DEVIANCE]))


@pytest.mark.parametrize("kind", [LocalProfile, GridProfile])
def test_a_ratio_gives_fiellers_interval(kind):
    profile = build_profile(kind, NormalMixture([[3, 4]]), compute_ratio)
    np.testing.assert_allclose(profile.compute_intervals(MAX_DEVIANCE), [compute_fieller_roots(3, 4)], rtol=1e-6)
    ratios = np.array([-0.5, 0.75, 2.0])
    np.testing.assert_allclose(profile.compute_deviances(ratios), (3 - 4 * ratios) ** 2 / (1 + ratios**2), atol=1e-8)
    assert not profile.has_failed


def test_a_weak_denominator_gives_fiellers_two_rays():
    profile = build_profile(GridProfile, NormalMixture([[3, 1]]), compute_ratio)
    lower, upper = compute_fieller_roots(3, 1)
    intervals = profile.compute_intervals(MAX_DEVIANCE)
    np.testing.assert_allclose(intervals[:2], [(-np.inf, lower), (upper, np.inf)], rtol=1e-6)
    assert all(stop <= lower or start >= upper for start, stop in intervals[2:])
    assert not profile.has_failed


@pytest.mark.parametrize("kind", [LocalProfile, GridProfile])
def test_separate_maxima_give_disjoint_intervals(kind):
    profile = build_profile(kind, NormalMixture([[-8, 0], [8, 1]]), get_first_coordinate)
    expected = np.add.outer([-8, 8], np.sqrt(MAX_DEVIANCE) * np.array([-1, 1]))
    np.testing.assert_allclose(sorted(profile.compute_intervals(MAX_DEVIANCE)), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", [LocalProfile, GridProfile])
def test_a_flat_direction_gives_the_whole_line(kind):
    profile = build_profile(kind, NormalMixture([[1, 1]], precision=np.ones((2, 2))), get_first_coordinate)
    assert profile.compute_intervals(MAX_DEVIANCE)[0] == (-np.inf, np.inf)
    assert not profile.has_failed


@pytest.mark.parametrize("kind", [LocalProfile, GridProfile])
def test_a_failed_solve_widens_only_its_side(kind):
    profile = build_profile(kind, TruncatedNormal([[0, 0]]), get_first_coordinate)
    np.testing.assert_allclose(profile.compute_intervals(MAX_DEVIANCE)[0], (-np.sqrt(MAX_DEVIANCE), np.inf), rtol=1e-6)
    assert profile.has_failed


def propose_both_ridges(point, target):
    """The second ridge is proposed only near the upper endpoint, so that only a restart can find it."""
    return [np.array([target, 0.0]), np.array([target, 2.5 if 1.5 < target < 2.5 else 0.0])]


class LocalProfileWithFixedStarts(LocalProfile):
    def _propose_restarts(self, origin, endpoint, threshold):
        return propose_both_ridges(origin.solution.point, endpoint.target)


@pytest.mark.parametrize(
    "kind",
    [LocalProfileWithFixedStarts, partial(GridProfile, propose_starts=propose_both_ridges, default_start=np.zeros(2))],
)
def test_a_restart_finds_a_higher_ridge_at_an_endpoint(kind):
    """Only the first component's maximum is given. The second component determines the upper endpoint."""
    objective = NormalMixture([[0, 0], [0.5, 2.5]], precision=np.diag([1.0, 9.0]))
    profile = kind(objective, get_first_coordinate, find_distinct_maxima(objective, [np.zeros(2)], "the mixture"))
    expected = [(-np.sqrt(MAX_DEVIANCE), 0.5 + np.sqrt(MAX_DEVIANCE))]
    np.testing.assert_allclose(profile.compute_intervals(MAX_DEVIANCE), expected, rtol=1e-6)
    assert not profile.has_failed
