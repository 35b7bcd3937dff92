"""Limit the effect of a few extreme values of the cause, or of what is adjusted for, on an estimate.

Gross outliers are excluded. Milder ones may be legitimate tail values, so they stay in the fit, and the variance gains
the square of the change that excluding them makes.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.errors import format_names
from pplci.estimators.adaptive.fit import EffectDesign
from pplci.estimators.estimate import SANDWICH, Estimate
from pplci.estimators.ols import Design
from pplci.numerics.grouping import sort_lexicographically

_MAX_OUTLIER_COUNT, _MIN_ROWS_PER_OUTLIER = 5, 20
_NEGLIGIBLE_INFLUENCE = 0.2
"""In standard errors. Mild outliers with less influence are not worth a second fit."""


class OutlierLimits(NamedTuple):
    """What the squared deviations of outliers from the median must exceed, in multiples of the ordinary values'."""

    mean_factor: float
    max_factor: float
    """For each outlier: of the mean and of the maximum."""
    share: float
    """For all outliers together: of the sum."""
    min_count: int = 1


type ColumnLimits = tuple[OutlierLimits, OutlierLimits]
"""For the regressor, and for any other column."""
GROSS_LIMITS = OutlierLimits(50.0, 3.0, 0.25), OutlierLimits(50.0, 3.0, 0.6)


def build_mild_limits(row_count: int) -> ColumnLimits:
    """Outliers in the regressor bias a slope by their share of it, and its standard error is about 1 / sqrt(rows).

    The sandwich variance already allows for a single one.
    """
    return OutlierLimits(10.0, 1.0, row_count**-0.5, min_count=2), OutlierLimits(16.0, 1.5, 0.25)


def find_outliers(columns: Floats, limits: ColumnLimits = GROSS_LIMITS) -> dict[int, Ints]:
    """By index in `columns`, `(column, observation)`: the few observations that lie far from all others.

    The first column is the regressor, whose slope they would decide. In others, they would cancel the adjustment.
    Selection on a regressor does not bias the slope of the other observations.
    """
    outliers, row_count = dict[int, Ints](), columns.shape[1]
    if row_count < _MIN_ROWS_PER_OUTLIER:
        return outliers
    squares = np.square(columns - columns.sum(axis=1, keepdims=True) / row_count)
    for index, (peak, total) in enumerate(zip(squares.max(axis=1).tolist(), squares.sum(axis=1).tolist(), strict=True)):
        own = limits[index > 0]
        factor = _MAX_OUTLIER_COUNT + 1 + min(row_count / own.mean_factor, _MAX_OUTLIER_COUNT / own.share)
        if factor * peak > total and (rows := _find_column_outliers(columns[index], own)) is not None:
            outliers[index] = rows
    return outliers


def _find_column_outliers(values: Floats, limits: OutlierLimits) -> Ints | None:
    """The largest group of extreme `values`, `(observation,)`, that is beyond the `limits`."""
    ordered, row_count, end_count = np.sort(values), len(values), _MAX_OUTLIER_COUNT + 1
    median = (ordered[(row_count - 1) // 2] + ordered[row_count // 2]) / 2
    deviations = np.square(ordered - median)
    largest = sorted(deviations[:end_count].tolist() + deviations[-end_count:].tolist(), reverse=True)
    inner_total = float(deviations[end_count:-end_count].sum())
    # Counting only the values off the median keeps the few treated observations of a rare treatment.
    max_count = min(int(np.count_nonzero(deviations)) // _MIN_ROWS_PER_OUTLIER, _MAX_OUTLIER_COUNT)
    for count in range(max_count, limits.min_count - 1, -1):
        total = inner_total + sum(largest[count:])
        minima = limits.mean_factor * total / (row_count - count), limits.share * total / count
        if largest[count - 1] > max(limits.max_factor * largest[count], *minima):
            return np.flatnonzero(np.square(values - median) >= largest[count - 1])
    return None


def list_items_with_outliers(design: Design, has_first_stage: bool) -> list[int]:
    """The regressions of a batch without adjustment whose regressor or first stage has gross or mild outliers."""
    columns = np.stack((design.regressor, design.responses[:, -1])[: 1 + has_first_stage], axis=1)
    all_limits = GROSS_LIMITS, build_mild_limits(max(columns.shape[-1], 1))
    return [item for item, values in enumerate(columns) if any(find_outliers(values, each) for each in all_limits)]


def exclude_outliers(
    sample: EffectDesign, first_stage_name: str | None, limits: ColumnLimits = GROSS_LIMITS
) -> tuple[EffectDesign, tuple[str, ...]]:
    """Exclude the outliers of the cause, and of what is adjusted for. Also returns a note if there are any.

    With a `first_stage_name`, the last response is the cause of that name.
    """
    design, is_fitted = sample.design, sample.is_fitted.copy()
    first_stage = design.responses[0, -1:] if first_stage_name else design.responses[0, :0]
    columns = np.concatenate((design.regressor, design.adjustment_matrix[0], first_stage))
    outliers = find_outliers(columns if is_fitted.all() else columns[:, is_fitted], limits)
    if not outliers:
        return sample, ()
    rows = np.flatnonzero(is_fitted)[np.unique(np.concatenate(list(outliers.values())))]
    names = design.names[-1], *design.names[:-1], str(first_stage_name)
    note = (
        f"{len(rows)} of the rows {'was' if len(rows) == 1 else 'were'} left out, for a value of "
        f"{format_names(dict.fromkeys(names[index] for index in outliers))} so far from all others that it would "
        "decide the estimate. Check the most extreme values."
    )
    # They stay in the arrays, with ordinary values, since callers align other columns with the observations.
    in_population, sources = sample.in_population.copy(), np.arange(len(is_fitted))
    is_fitted[rows] = in_population[rows] = False
    # The median observation is the source, so that the order of the rows has no effect.
    keys = design.adjustment_matrix[0].sum(axis=0), design.responses[0, 0], design.regressor[0]
    order = sort_lexicographically(keys)
    sources[rows] = order[is_fitted[order]][is_fitted.sum() // 2]
    fields = ("regressor", "adjustment_matrix", "responses")
    design = design._replace(**{name: getattr(design, name).take(sources, axis=-1) for name in fields})
    return sample._replace(design=design, is_fitted=is_fitted, in_population=in_population), (note,)


def may_change_estimate(estimate: Estimate, sample: EffectDesign, trimmed: EffectDesign) -> bool:
    """Whether `trimmed` needs its own fit. A curve can hide the influence of the regressor's extreme values."""
    if sample.design.clusters is not None or estimate.influence.shape[-1] != len(sample.is_fitted):
        return True
    rows, regressor = sample.is_fitted & ~trimmed.is_fitted, sample.design.regressor[0]
    if np.ptp(regressor[trimmed.is_fitted]) < np.ptp(regressor[sample.is_fitted]):
        return True
    influence = estimate.influence[0][:, rows].sum(axis=1)
    return bool((influence**2 > _NEGLIGIBLE_INFLUENCE**2 * estimate.variance[SANDWICH, 0]).any())


def add_outlier_variance(estimate: Estimate, trimmed: Estimate) -> Estimate:
    """Add the squared difference from the `trimmed` estimate, if that is identified. Both are a batch of one."""
    if not np.isfinite(trimmed.variance).all():
        return estimate
    change = estimate.coefficient - trimmed.coefficient
    return estimate._replace(
        variance=estimate.variance + change**2, covariance=estimate.covariance + change * change[:, -1:]
    )
