"""Widen a sandwich variance where neighboring rows are dependent, and neither a cluster nor a time is declared.

Only the variance changes. Functions of the row index are not adjusted for, since the file may be sorted by a collider.
"""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import ndtri

from pplci.arrays import Floats
from pplci.data.dependence import correct_autocorrelation
from pplci.estimators.estimate import SANDWICH, Estimate, compute_t_critical_value
from pplci.problem.problem import Problem
from pplci.problem.row_order import compute_lag_statistics, get_autocorrelations, is_sorted_within_groups

_AUTOCORRELATION_LEVEL = 0.01
"""Above the level of the warning, since undetected autocorrelation costs coverage in a short series."""
_MIN_INFLUENCE_Z = 1.0
"""Influence values with a smaller lag-1 z statistic need no allowance, which saves the test of the residuals."""
_NOMINAL_ALPHA = 0.05
"""The responses share their degrees of freedom, so a ratio of critical values at this level scales the variance."""
_MIN_DF = 5
"""It limits the number of lags."""
_MAX_UNSAMPLED_ROWS = 2_000_000
"""A longer dataset is subsampled even if its rows are dependent."""


def needs_all_rows(problem: Problem) -> bool:
    """Whether a long dataset must not be subsampled, since a subsample loses the order of its dependent rows."""
    data = problem.data
    is_subsampled = bool(data.sampling_rates.min() < 1)
    return is_subsampled and len(data) <= _MAX_UNSAMPLED_ROWS and _has_autocorrelated_rows(problem)


def _has_autocorrelated_rows(problem: Problem) -> bool:
    return problem.data.replicates == 1 and bool((get_autocorrelations(problem).pvalue < _AUTOCORRELATION_LEVEL).any())


def add_serial_variance(problem: Problem, estimate: Estimate, outcomes: Floats, has_first_stage: bool) -> Estimate:
    """Allow for the autocorrelation of the influence values, for a batch of one. The variance never decreases.

    `outcomes` is `(response, observation)`. One that the file is sorted by is autocorrelated for that reason alone.
    With a first stage, an outcome's allowance is that of its residual at the Wald ratio, which the set is a test of.
    """
    if not estimate.influence.size:
        return estimate
    influence, coefficients = estimate.influence[0], estimate.coefficient[0]
    if has_first_stage:
        influence = influence[:-1] - np.outer(coefficients[:-1] / (coefficients[-1] or np.inf), influence[-1])
    responses = np.flatnonzero(compute_lag_statistics(influence)[1] > _MIN_INFLUENCE_Z)
    if not responses.size or not _has_autocorrelated_rows(problem):
        return estimate
    variance = estimate.variance.copy()
    for response in responses.tolist():
        if is_sorted_within_groups(outcomes[response]):
            continue
        values = influence[response]
        variance[SANDWICH, 0, response] += (_estimate_design_effect(values) - 1) * (values @ values)
    return estimate._replace(variance=variance)


def _estimate_design_effect(values: Floats) -> float:
    """The variance of the sum of the centered `values`, `(row,)`, over that under independence.

    It sums the autocorrelations until a pair of consecutive ones has a negative sum (Geyer's initial positive
    sequence), and allows for the degrees of freedom of that sum.
    """
    row_count, size = len(values), next_fast_len(2 * len(values), real=True)
    autocovariances = irfft(np.abs(rfft(values, size)) ** 2, size)[: 2 * max(row_count // (4 * _MIN_DF), 1)]
    correlations = autocovariances / autocovariances[0]
    pair_sums = correlations.reshape(-1, 2).sum(axis=1)
    pair_sums = pair_sums[np.logical_and.accumulate(pair_sums > 0)]
    window_fraction = (4 * len(pair_sums) - 1) / row_count
    t_ratio = compute_t_critical_value(np.array(1 / window_fraction), _NOMINAL_ALPHA) / ndtri(_NOMINAL_ALPHA / 2)
    # Centering biases each autocorrelation downward, and a short series often truncates the sum too early.
    correlation = correct_autocorrelation(correlations[1], row_count)
    return t_ratio**2 * max((2 * pair_sums.sum() - 1) / (1 - window_fraction), (1 + correlation) / (1 - correlation))
