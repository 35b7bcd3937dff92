"""Reduce the plausible structures' point estimates to the one that a result reports, if they agree."""

import math
from typing import NamedTuple

from pplci.answers.diagnostics import PairDiagnostics, PointEstimate
from pplci.value_set import ValueSet

_MAX_RELATIVE_SPREAD = 0.25
"""Estimates agree if their range is at most this fraction of the least standard error."""


class EstimateSummary(NamedTuple):
    """On the scale of `Estimand.evaluate`."""

    consensus: PointEstimate | None
    """None unless all plausible structures agree."""
    value_range: tuple[float, float] | None
    """Of the structures that have a directed path and identify the effect. None if there are none."""


def summarize_estimates(
    values: ValueSet, diagnostics: PairDiagnostics, is_partially_identified: bool
) -> EstimateSummary:
    """Summarise the estimates in `diagnostics`, which belong to the confidence set `values`."""
    if not values.intervals:
        return EstimateSummary(PointEstimate(0.0, 0.0) if values.structural_zero else None, None)
    estimates = sorted(
        (each for each in diagnostics.estimates if math.isfinite(each.value + each.standard_error)),
        key=lambda estimate: estimate.value,
    )
    if not estimates or values.intervals == [(-math.inf, math.inf)]:
        return EstimateSummary(None, None)
    low, high = estimates[0].value, estimates[-1].value
    standard_errors = [estimate.standard_error for estimate in estimates]
    is_complete = len(estimates) == len(diagnostics.estimates) and not diagnostics.is_outer_set
    has_one_population = len({estimate.population_restriction for estimate in estimates}) == 1
    agree = has_one_population and high - low <= _MAX_RELATIVE_SPREAD * min(standard_errors)
    if values.structural_zero or is_partially_identified or not (is_complete and agree):
        return EstimateSummary(None, (low, high))
    return EstimateSummary(estimates[len(estimates) // 2]._replace(standard_error=max(standard_errors)), (low, high))
