"""Sensitivity of regression intervals to an unmeasured confounder of bounded strength (Cinelli and Hazlett 2020).

The confounder has a partial R-squared of at most R with the cause and with the outcome, given the adjustment set. It
then biases a slope by at most R / sqrt(1 - R), in *standardized units*: the outcome's residual standard deviation over
the cause's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplci.answers.candidates import Candidates
from pplci.answers.diagnostics import DiagnosticsLog, PairDiagnostics, Robustness
from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.classical import TIntervals
from pplci.estimators.estimate import compute_t_critical_value
from pplci.estimators.refit import WidenedIntervals, Widening
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.least_squares import invert_with_ridge
from pplci.problem.problem import Problem

_MIN_UNEXPLAINED_FRACTION = 1e-12
"""Keeps the bias finite for a confounder that determines the cause."""


def apply_confounding_bound(
    problem: Problem, batches: Iterable[Candidates], diagnostics: DiagnosticsLog
) -> Iterator[Candidates]:
    """Widen the regression intervals by the model's confounding bound, if any, and record their robustness values."""
    bound = problem.model.confounding_bound
    if not bound and problem.data.replicates > 1:
        yield from batches
        return
    for batch in batches:
        if isinstance(batch, TIntervals):
            batch = WidenedIntervals.from_widening(batch, Widening.identity(batch.slope.shape))
        if isinstance(batch, WidenedIntervals) and batch.is_single_regression:
            if problem.data.replicates == 1:
                record_robustness(batch, diagnostics)
            if bound:
                batch = _widen_by_bound(batch, bound)
        yield batch


def record_robustness(intervals: WidenedIntervals, diagnostics: DiagnosticsLog) -> None:
    """For each outcome of one replicate, record the robustness value of the set whose interval would reach 0 first."""
    half_width, unit, critical_value = _standardize_intervals(intervals)
    with np.errstate(all="ignore"):
        distance = np.fmax((np.abs(intervals.slope) - half_width) / unit, 0.0)
    rows = np.where(intervals.has_interval, distance, np.inf).argmin(axis=0)
    columns = np.arange(len(rows))
    values = compute_robustness_value(distance[rows, columns], critical_value[rows, 0])
    for column in columns[intervals.has_interval[rows, columns]].tolist():
        adjustment_set, regimes = intervals.sets.mask[rows[column]], intervals.classical.regimes[rows[column]]
        robustness = Robustness(values[column].item(), adjustment_set.copy(), regimes.copy())
        diagnostics.record(intervals.cause, intervals.outcomes[column].item(), PairDiagnostics(robustness=robustness))


def _widen_by_bound(intervals: WidenedIntervals, bound: float) -> WidenedIntervals:
    half_width, unit, critical_value = _standardize_intervals(intervals)
    with np.errstate(all="ignore"):
        extension = half_width + unit * _compute_bias_bound(bound, critical_value) - intervals.compute_half_width()
    return replace(intervals, extension=intervals.extension + np.where(np.isnan(extension), np.inf, extension))


def _standardize_intervals(intervals: WidenedIntervals) -> tuple[Floats, Floats, Floats]:
    """The half-widths, the standardized unit, and the classical half-width in that unit.

    They use one degree of freedom less, which adjusting for the confounder would cost.
    """
    classical = intervals.classical
    with np.errstate(all="ignore"):
        critical_value = compute_t_critical_value(classical.df - 1, classical.alpha) / np.sqrt(classical.df - 1)
        # The classical standard error measures the residual deviations. A sandwich here would understate the bias.
        unit = classical.standard_error * np.sqrt(classical.df)
        half_width = unit * critical_value * intervals.ratio + intervals.extension
        return half_width, unit * np.fmax(intervals.bias_ratio, 1.0), critical_value


def _compute_bias_bound(partial_r_squared: float, critical_value: Floats) -> Floats:
    """The furthest that a confounder can move an endpoint. `critical_value` is the standardized half-width.

    Beyond a turning point the maximum is interior: explaining less of the outcome leaves a larger standard error.
    """
    at_boundary = partial_r_squared / np.sqrt(1 - partial_r_squared)
    in_interior = np.sqrt((partial_r_squared + critical_value**2) / (1 - partial_r_squared)) - critical_value
    return np.where(partial_r_squared <= 1 - critical_value**2, at_boundary, in_interior)


def compute_robustness_value(distance: Floats, critical_value: Floats) -> Floats:
    """The partial R-squared that moves an endpoint by the standardized `distance`, or 0 if that is not positive."""
    with np.errstate(all="ignore"):
        at_boundary = 2 / (1 + np.sqrt(1 + 4 / distance**2))
        in_interior = 1 - (1 + critical_value**2) / (1 + (distance + critical_value) ** 2)
    return np.where(distance > 0, np.where(at_boundary <= 1 - critical_value**2, at_boundary, in_interior), 0.0)


class ConfounderStrength(NamedTuple):
    """Of a measured confounder, as a benchmark for an unmeasured one. The field names are JSON keys."""

    name: str
    of_cause: float
    """Its partial R-squared with the cause, given the other adjustment variables."""
    of_outcome: float
    """The same with the outcome, given the cause too."""

    @classmethod
    def from_gram_matrices(cls, name: str, adjusted: Floats, omitted: Floats) -> ConfounderStrength:
        """From the residual Gram matrices of the cause and the outcome, `(2, 2)`, with and without the confounder."""
        of_cause = 1 - adjusted[0, 0] / omitted[0, 0]
        of_outcome = 1 - np.linalg.det(adjusted) / np.linalg.det(omitted) / (1 - of_cause)
        return cls(name, max(float(of_cause), 0.0), max(float(of_outcome), 0.0))

    @property
    def bias(self) -> float:
        """The omitted-variable bias that it could cause, in standardized units."""
        return float(np.sqrt(self.of_outcome * self.of_cause / max(1 - self.of_cause, _MIN_UNEXPLAINED_FRACTION)))

    @property
    def equivalent_bound(self) -> float:
        """The confounding bound that allows the same bias."""
        return compute_robustness_value(np.array(self.bias), np.zeros(())).item()


def find_strongest_confounder(
    problem: Problem, pair: Ints, adjustment_set: Mask, regimes: Mask
) -> ConfounderStrength | None:
    """Among the adjustment variables and covariates of one linear regression. A categorical one counts once."""
    variables = np.flatnonzero(adjustment_set)
    observations = problem.select_observations(regimes, np.append(variables, pair), np.zeros(1, int), subsample=True)
    covariates, values = observations.covariates, observations.values[0]
    sources = [*covariates.dense_sources, *(problem.data.variables[variable] for variable in variables)]
    if len(covariates.dense):
        values = np.vstack((covariates.dense, values))
    if problem.model.intercept:
        values -= values.mean(axis=1, keepdims=True)

    demeaned = values if covariates.absorbed is None else demean_by_group(values, covariates.absorbed)
    precision, norms = _invert_correlation(demeaned)
    adjusted = np.linalg.inv(precision[-2:, -2:])
    omitted = {}
    for name in dict.fromkeys(sources):
        # Omitting columns takes the Schur complement of their block of the precision matrix.
        block = np.flatnonzero(np.array(sources) == name)
        correction = precision[-2:, block] @ np.linalg.solve(precision[np.ix_(block, block)], precision[block, -2:])
        omitted[name] = np.linalg.inv(precision[-2:, -2:] - correction)
    if covariates.absorbed_name is not None:
        pooled_precision, pooled_norms = _invert_correlation(values)
        scale = pooled_norms[-2:] / norms[-2:]
        omitted[covariates.absorbed_name] = np.linalg.inv(pooled_precision[-2:, -2:]) * np.outer(scale, scale)
    strengths = (ConfounderStrength.from_gram_matrices(name, adjusted, gram) for name, gram in omitted.items())
    return max(strengths, key=lambda strength: strength.bias, default=None)


def _invert_correlation(values: Floats) -> tuple[Floats, Floats]:
    """The inverse Gram matrix of `values`, `(column, observation)`, scaled to unit norms; and the original norms."""
    gram = values @ values.T
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    return invert_with_ridge(gram / np.outer(norms, norms)), norms
