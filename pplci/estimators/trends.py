"""Functions of time that absorb confounding by time: trends, drifts, seasons and level shifts."""

import numpy as np
from scipy.fft import dct, next_fast_len, rfft

from pplci.arrays import Floats, Ints
from pplci.numerics.least_squares import OrthonormalBasis

_UNDERSMOOTHING = 5
"""Multiplies the number of cosines that predicts best. Removing a bias takes more of them than prediction does."""
_MAX_DRIFT_BIAS = 0.3
"""In standard errors: what a random walk in both series may leave at the frequencies that are not removed."""
_MIN_WALK_Z = 1.5
"""The evidence of a random walk that each series must show."""
_MAX_STEP_AUTOCORRELATION = -0.3
"""Of the cause's differences. It is -0.5 for white noise, and 0 for a pure random walk, which no filter separates."""
_MAX_FITTED_FRACTION = 0.6
"""Of the time steps."""
_MAX_OPERATIONS = 1e8
"""Observations times the squared number of cosines."""
_SELECTION_THRESHOLDS = np.array([0.0, 8.0])
"""For the cause and for the outcome, added to twice the logarithm of the number of time steps.

A term that is selected by the cause alone cannot bias the estimate, so it needs little evidence.
"""
_MAX_SELECTED_COUNT = 16
_OVERSAMPLING = 8
"""Of the periodogram's frequencies."""


def build_polynomials(times: Floats, degree: int) -> Floats:
    """`(degree, observation)`: the Legendre polynomials of `times`, without the constant."""
    return np.polynomial.legendre.legvander(2 * (times - times.min()) / np.ptp(times) - 1, degree).T[1:]


def build_trend_terms(times: Floats, steps: Ints, cause: Floats, outcome: Floats) -> Floats:
    """`(term, observation)`: a cubic, low-frequency cosines, and the sinusoids and steps that either series shows.

    `times`, `(step,)`, is ascending, and `steps`, `(observation,)`, indexes it. `cause` and `outcome` are
    `(observation,)`. Removing many cosines is a high-pass filter, which for a random walk acts as differencing.
    """
    step_count, sizes = len(times), np.bincount(steps)
    series = np.array([np.bincount(steps, values) / sizes for values in (cause, outcome)])
    differences = np.diff(series)
    series[1] -= series[0] * (differences[0] @ differences[1]) / (differences[0] @ differences[0] or 1.0)
    max_count = min(int(_MAX_FITTED_FRACTION * step_count), int((_MAX_OPERATIONS / len(steps)) ** 0.5))
    count = int(step_count**0.5 * 0.7)
    polynomials = build_polynomials(times, 3)
    series -= np.linalg.lstsq(polynomials.T, (series - series.mean(axis=1, keepdims=True)).T)[0].T @ polynomials
    cause_count, error_count = (_count_predictive_cosines(each, count) for each in series)
    undersmoothed = min(count + _UNDERSMOOTHING * (cause_count - count), 2 * step_count // 5)
    count = max(undersmoothed, min(error_count, 2 * step_count // 5), _count_drift_cosines(series, count))
    # The cubic replaces the three lowest frequencies.
    cosines = np.cos(
        np.outer(np.arange(4, min(count, max_count) + 1), np.pi * (np.arange(step_count) + 0.5) / step_count)
    )
    terms = np.vstack((polynomials, cosines))
    return np.vstack((terms, *_select_seasons_and_shifts(times, series, terms)))[:, steps]


def _count_predictive_cosines(residuals: Floats, min_count: int) -> int:
    """The number of lowest frequencies that minimizes generalized cross-validation, for `residuals`, `(step,)`."""
    step_count = len(residuals)
    remainders = (dct(residuals, norm="ortho")[::-1] ** 2).cumsum()[::-1]
    counts = np.arange(min_count, step_count // 2)
    return int(counts[(remainders[counts + 1] / (step_count - counts - 1) ** 2).argmin()])


def _count_drift_cosines(series: Floats, min_count: int) -> int:
    """The fewest cosines that limit the bias to `_MAX_DRIFT_BIAS`, if `series`, `(2, step)`, share a random walk.

    Each spectrum above `min_count` is fitted as white noise plus a random walk, whose spectrum decays slowly.
    """
    step_count = series.shape[1]
    frequencies = np.arange(min_count + 1, step_count)
    powers = dct(series, norm="ortho")[:, frequencies] ** 2
    walk = (2 * np.sin(np.pi * frequencies / (2 * step_count))) ** -2
    step_variances = np.polynomial.polynomial.polyfit(walk, powers.T, 1)[1]
    standard_errors = powers.mean(axis=1) * np.sqrt(2 / (len(walk) * walk.var()))
    steps = np.diff(series[0])
    is_pure_walk = steps[1:] @ steps[:-1] > _MAX_STEP_AUTOCORRELATION * (steps @ steps)
    if is_pure_walk or (step_variances <= _MIN_WALK_Z * standard_errors).any():
        return min_count
    # Each sum is over the frequencies that remain.
    walk_sums, cause_sums, error_sums = np.vstack((walk, powers))[:, ::-1].cumsum(axis=1)[:, ::-1]
    squared_bias = step_variances.prod() * walk_sums**2
    is_sufficient = squared_bias <= _MAX_DRIFT_BIAS**2 * cause_sums * error_sums / (step_count - frequencies)
    return int(frequencies[is_sufficient].min(initial=step_count)) - 1


def _select_seasons_and_shifts(times: Floats, series: Floats, terms: Floats) -> list[Floats]:
    """Further terms, each `(step,)`, by forward selection for `series`, `(2, step)`."""
    step_count = len(times)
    positions = (times - times[0]) / max(np.median(np.diff(times)), np.ptp(times) / (4 * step_count))
    grid = np.rint(positions).astype(int)
    size = next_fast_len(_OVERSAMPLING * (int(grid[-1]) + 1), real=True)
    basis = OrthonormalBasis.from_terms(np.vstack((np.ones(step_count), terms))[None])
    vectors = basis.vectors[0, basis.norms[0] > 0]
    tolerance, selected = 1e-20 * np.vecdot(series, series) + 1e-300, list[Floats]()
    thresholds = 2 * np.log(step_count) + _SELECTION_THRESHOLDS
    while len(selected) < min(_MAX_SELECTED_COUNT, step_count // 8):
        residuals = series - (series @ vectors.T) @ vectors
        variances = np.vecdot(residuals, residuals) / max(step_count - len(vectors), 1) + tolerance
        spectrum = rfft([np.bincount(grid, each) for each in residuals], size)
        season_scores = np.abs(spectrum) ** 2 * (2 / step_count)
        shift_norms = np.arange(1, step_count + 1) - (vectors.cumsum(axis=1) ** 2).sum(axis=0)
        shift_scores = residuals.cumsum(axis=1) ** 2 / np.maximum(shift_norms, 0.5)
        excess = np.hstack((season_scores, shift_scores)) / variances[:, None] - thresholds[:, None]
        if excess.max() <= 0:
            break
        index = int(excess.max(axis=0).argmax())
        if index < spectrum.shape[1]:
            angles = 2 * np.pi * index / size * positions
            candidates = [np.cos(angles), np.sin(angles).round(9)]
        else:
            candidates = [(np.arange(step_count) <= index - spectrum.shape[1]) * 1.0]
        for term in candidates:
            vector = term - (vectors @ term) @ vectors
            selected.append(term)
            if vector @ vector > 1e-10 * step_count:
                vectors = np.vstack((vectors, vector / np.linalg.norm(vector)))
    return selected
