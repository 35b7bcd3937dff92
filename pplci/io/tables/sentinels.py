"""Detect sentinel values: extreme codes, such as -999, that stand for a missing value.

Being extreme is no evidence, as heavy tails give such values too. The evidence is that the value is *exactly* one of
the conventional codes. So the test asks how often even Cauchy tails would put their most extreme values on those codes.
"""

from collections.abc import Collection

import numpy as np

from pplci.arrays import Floats, Ints


def list_both_precisions(number: float) -> list[float]:
    """`number`, and the value that a fraction such as -99.9 has in a file of single precision."""
    with np.errstate(over="ignore"):
        return [number, float(np.float32(number))]


def _add_single_precision(numbers: list[float]) -> frozenset[float]:
    return frozenset(stored for number in numbers for stored in list_both_precisions(number))


def _add_both_signs(texts: list[str]) -> list[float]:
    return [sign * float(text) for text in texts for sign in (1, -1)]


_LENGTHS = range(2, 13)
_NINES = [f"{'9' * length}.{'9' * decimals}" for length in _LENGTHS for decimals in range(5)]
_NEAR_NINES = ["9" * (length - 1) + last for length in _LENGTHS for last in "012345678" if length > 2 or last > "4"]
_REPEATED_DIGITS = [digit * length for length in _LENGTHS for digit in "5678"]
_MACHINE_LIMITS = ["32767", "32768", "65535", "2147483647", "2147483648", "1e20", "1e30", "1e35", "1e36", "1e37"]
_FILL_VALUES = ["9.969209968386869e36", "3.4028234663852886e38", "1e38", "1e99", "999.25"]
_NEGATIVE_ROUND = [-float(digit * 10**power) for digit in range(1, 10) for power in range(2, 10)]

_COMMON_CODES = _add_single_precision([-9.0, *_add_both_signs(_NINES + _MACHINE_LIMITS + _FILL_VALUES)])
_RARE_CODES = _add_single_precision(
    [-1.0, -7.0, -8.0, 9.0, -9.9, -9.99, *_NEGATIVE_ROUND, *_add_both_signs(_NEAR_NINES + _REPEATED_DIGITS)]
)
SENTINEL_CODES = _COMMON_CODES | _RARE_CODES

INTERIOR_SENTINEL_CODES = (-99.0, -999.0, -9999.0, -99999.0)
"""These are searched for inside a column's range too. Positive ones are not, as prices have point masses there."""

_COMMON_CODE_ALPHA = 2e-3
"""Low enough to accept heavy-tailed counts, and high enough to detect one 99 among counts up to 15."""
_HEAVY_TAIL_ALPHA = 1e-4
"""Cauchy tails are a worst case, except for a column whose other values show such tails."""
_MIN_HEAVY_TAIL_EXTENT = 8
"""In median absolute deviations. A million normal values reach about 7."""
_RARE_CODE_ALPHA = 1e-5
"""The rare codes are many, so each must be much less likely."""
_MIN_GAP = 0.25
"""As a fraction of the other values' range. Without a gap, a code is the limit of a detector or a scale."""
_MIN_GAP_IN_MEAN_SPACINGS = 10
"""Few rows leave wide gaps by chance."""
_MAX_DISCRETE_LEVELS = 10
_MAX_DESIGN_STEP_RATIO = 3
"""The spacing of designed levels, such as 1, 3 and 9, grows by up to this factor."""
_MIN_ROWS = 4
_MIN_ROWS_FOR_SIGN = 20
_MIN_POINT_MASS_COUNT = 3


def find_sentinels(values: Floats, real_values: Collection[float] = ()) -> list[float]:
    """The sentinels among `values` `(row,)`. Those in `real_values` are never reported."""
    distinct, counts = np.unique(values[~np.isnan(values)].astype(float), return_counts=True)
    if len(distinct) < 2:
        return []
    codes = SENTINEL_CODES.difference(real_values)
    is_symmetric_scale = distinct[0] == -distinct[-1] and distinct[-1] < 99
    if is_symmetric_scale:
        return []
    lowest = _find_extreme_codes(distinct[::-1], counts[::-1], codes)
    highest = _find_extreme_codes(distinct, counts, codes)
    return sorted({*lowest, *highest, *_find_point_masses(distinct, counts, codes)})


def _find_extreme_codes(distinct: Floats, counts: Ints, codes: frozenset[float]) -> list[float]:
    """The sentinels at the end of the `distinct` values, which are sorted towards the tail that is tested."""
    innermost = len(distinct)
    while innermost > 1 and distinct[innermost - 1] in codes:
        innermost -= 1
    for cut in range(innermost, len(distinct)):
        others, candidates = (distinct[:cut], counts[:cut]), (distinct[cut:], counts[cut:])
        if counts[:cut].sum() >= _MIN_ROWS and (
            _is_too_extreme(*others, *candidates) or _are_only_negatives(*others, *candidates)
        ):
            return distinct[cut:].tolist()
    return []


def _is_too_extreme(others: Floats, other_counts: Ints, candidates: Floats, candidate_counts: Ints) -> bool:
    is_common = not _COMMON_CODES.isdisjoint(candidates.tolist())
    if len(others) == 1:
        # The column may be an indicator, such as the treatment levels 0 and 99.
        return is_common and not 0 < candidates[0] < 999
    spacings = np.abs(np.diff(others))
    gap = abs(candidates[0] - others[-1])
    if gap < np.ptp(others) * max(_MIN_GAP, _MIN_GAP_IN_MEAN_SPACINGS / other_counts.sum()):
        return False
    if len(others) <= _MAX_DISCRETE_LEVELS and gap <= _MAX_DESIGN_STEP_RATIO * spacings.max():
        return False
    resolution = min(spacings.min(), 1.0)
    median = _compute_weighted_median(others, other_counts)
    extent = max(abs(others[-1] - median), resolution)
    distances = np.abs(candidates - median)
    # Under Cauchy tails, a value beyond `extent` has the density extent / distance^2.
    log_probabilities = np.log(resolution) + np.log(extent) - 2 * np.log(distances)
    median_deviation = _compute_weighted_median(np.abs(others - median), other_counts)
    is_heavy_tailed = extent > _MIN_HEAVY_TAIL_EXTENT * max(median_deviation, resolution)
    alpha = _HEAVY_TAIL_ALPHA if is_heavy_tailed else _COMMON_CODE_ALPHA
    return bool(candidate_counts @ log_probabilities < np.log(alpha if is_common else _RARE_CODE_ALPHA))


def _compute_weighted_median(values: Floats, counts: Ints) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(counts[order].cumsum(), counts.sum() / 2)])


def _are_only_negatives(others: Floats, other_counts: Ints, candidates: Floats, candidate_counts: Ints) -> bool:
    """Among incomes, -99 is not extreme, but nothing else is negative."""
    is_large_sample = len(others) > _MAX_DISCRETE_LEVELS and other_counts.sum() >= _MIN_ROWS_FOR_SIGN
    if candidates.max() > 0 or others.min() < 0 or not is_large_sample:
        return False
    if candidates.min() <= -99 and not _COMMON_CODES.isdisjoint(candidates.tolist()):
        return True
    continues_scale = candidates[0] == -1 and 1 in others
    return bool(candidate_counts.max() >= _MIN_POINT_MASS_COUNT) and not continues_scale


def _find_point_masses(distinct: Floats, counts: Ints, codes: frozenset[float]) -> list[float]:
    """Codes that repeat inside the range of a column whose other values hardly do."""
    point_masses = []
    for code in codes.intersection(INTERIOR_SENTINEL_CODES):
        index = int(np.searchsorted(distinct, code))
        if not 0 < index < len(distinct) - 1 or distinct[index] != code or counts[index] < _MIN_POINT_MASS_COUNT:
            continue
        nearby = slice(max(index - _MAX_DISCRETE_LEVELS, 0), index + _MAX_DISCRETE_LEVELS + 1)
        resolution = min(np.diff(distinct).min(), 1.0)
        expected_count = (counts[nearby].sum() - counts[index]) * resolution / np.ptp(distinct[nearby])
        is_fine_grained = len(distinct) > _MAX_DISCRETE_LEVELS and np.median(counts[nearby]) == 1
        # A Poisson count reaches k with a probability of at most (e * expected / k)^k.
        log_probability = counts[index] * np.log(np.e * expected_count / counts[index])
        if is_fine_grained and log_probability < np.log(_RARE_CODE_ALPHA):
            point_masses.append(code)
    return point_masses
