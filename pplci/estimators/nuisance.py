"""Protect a regression against cluster-level confounding, and against trends in time.

A declared cluster or time adds fixed effects or functions of time to the design. They are omitted only where they would
absorb nearly all of the cause, as in a cluster-randomized trial, and leave the estimate as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import MAX_DENSE_BYTES, select_codes
from pplci.data.dependence import REPEATED_ROWS, assign_score_blocks, assign_time_blocks
from pplci.data.sample import Sample
from pplci.errors import BudgetError
from pplci.estimators.estimate import compute_interval
from pplci.estimators.ols import Design, fit_ols
from pplci.estimators.trends import build_polynomials, build_trend_terms
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.least_squares import OrthonormalBasis

_MAX_GROUP_INFLATION, _MAX_TREND_INFLATION, _MAX_CUBIC_INFLATION, _MAX_LINEAR_INFLATION = 8.0, 20.0, 1.5, 200.0
"""Terms with a larger variance inflation factor are added only if they move the estimate significantly."""
_WORKING_CORRELATION = 0.03
"""Of the errors in a group. Fixed effects remove its design effect, which offsets their variance inflation."""
_SHIFT_LEVEL = 0.05
_MIN_RETAINED_FRACTION = 1e-9
_MIN_RESIDUAL_DF = 5
_MIN_SERIES_STEPS = 12
_MIN_ROWS_PER_STEP = 3
"""With fewer on average, fixed effects of the time steps would discard much of the sample."""
_MIN_VARYING_GROUPS = 5
"""The effective number of groups in which the regressor must vary, for fixed effects to be added at any inflation."""
_COSTLY_COMPARISON_NOTE = (
    " That discards most of the variation of {cause}. If no common cause is hidden, confounding='none' uses it."
)


class _Candidate(NamedTuple):
    """A design with nuisance terms."""

    design: Design
    max_inflation: float
    partial_trend: str | None = None
    """The name of the trend, if its terms absorb only some of the functions of time."""
    groups: Ints | None = None
    """`(observation,)`: the codes of the added fixed effects, if any."""
    is_costly: bool = False
    """Whether it was selected above `max_inflation`, and only because confounding is not ruled out."""


def add_nuisance_terms(
    design: Design, data: Sample, times: Floats | None, is_fitted: Mask, is_unconfounded: bool
) -> tuple[Design, tuple[str, ...]]:
    """`design`, a batch of one, with terms for the cluster and the time of `data`; and notes that describe them.

    `times` and `is_fitted` are `(observation,)`. The terms depend only on the fitted observations.
    `is_unconfounded` says that the regressor is randomized, or that no common cause is declared to be hidden.
    """
    cause, notes, rows = design.names[-1], [], np.flatnonzero(is_fitted)
    if len(rows) <= _MIN_RESIDUAL_DF:
        return design, ()
    # Observations that only define the population borrow the terms of fitted ones, which a contrast cancels.
    sources = np.where(is_fitted, is_fitted.cumsum() - 1, np.arange(len(is_fitted)) % len(rows))
    if data.cluster_name not in (None, REPEATED_ROWS) and design.clusters is not None:
        codes = np.unique(design.clusters[rows], return_inverse=True)[1]
        if not _has_copied_outcomes(design.responses[0, 0, rows], codes):
            candidates = _iterate_fixed_effects(design, str(data.cluster_name), codes[sources])
            if selected := _select_candidate(design, candidates, rows, is_unconfounded):
                design = selected.design
                notes.append(
                    f"Only rows with the same {data.cluster_name} are compared, so nothing they share can confound."
                    + _COSTLY_COMPARISON_NOTE.format(cause=cause) * selected.is_costly
                )
            elif not data.targeted.any() and not _is_nested(design.fixed_effect_codes, codes[sources]):
                notes.append(
                    f"Rows with different {data.cluster_name} are compared, since those with the same one say too "
                    f"little. So nothing unmeasured that they share may affect both {cause} and the outcome."
                )
    if times is None or not np.ptp(times[rows]):
        return design, tuple(notes)
    name, (distinct, steps) = str(data.time_name), np.unique(times[rows], return_inverse=True)
    linear = _add_terms(design, build_polynomials(distinct, 1)[:, steps[sources]])
    selected = _select_candidate(design, iter([_Candidate(linear, _MAX_LINEAR_INFLATION, "a linear trend")]), rows)
    base = selected.design if selected else design
    candidates = _iterate_time_terms(design, name, distinct, steps, sources, rows)
    selected = _select_candidate(base, candidates, rows, is_unconfounded) or selected
    if selected is None or selected.partial_trend:
        allowed = f"only {selected.partial_trend}" if selected else "no trend"
        notes.append(
            f"{name} nearly determines {cause}, as in a before-and-after design, so {allowed} is allowed for. Any "
            "other change over time counts as an effect."
        )
    design = selected.design if selected else design
    if not data.cluster_name:
        residuals = _compute_residuals(select_design_rows(design, rows))[0]
        errors = np.array([_subtract_slope(residuals[0], each) for each in residuals[1:]])
        if selected and not selected.partial_trend and selected.groups is None:
            fraction = (selected.design.fixed_terms.shape[1] - 1) / len(distinct)
            choices = (assign_score_blocks(np.array([residuals[0], each]), steps, fraction) for each in errors)
            blocks = min(choices, key=np.max)
        else:
            blocks = assign_time_blocks(errors, steps)
        design = design._replace(clusters=None if blocks.max() + 1 == len(rows) else blocks[sources])
    return design, tuple(notes)


def _has_copied_outcomes(outcome: Floats, clusters: Ints) -> bool:
    """Whether the outcome was measured once for a cluster, as after a join or in stacked imputations.

    It then cannot respond to the cause within the cluster.
    """
    values = np.unique(outcome, return_inverse=True)[1]
    cell_sizes = np.unique(clusters * len(values) + values, return_counts=True)[1]
    tied, within, total = (sizes @ (sizes - 1.0) for sizes in (cell_sizes, np.bincount(clusters), np.bincount(values)))
    chance = total / (len(values) * (len(values) - 1))
    # A discrete outcome may persist in a cluster, so its excess of ties must be nearly complete.
    return bool(within and tied / within - chance > (0.2 if chance < 0.05 else 0.9) * (1 - chance))


def _iterate_time_terms(
    design: Design, name: str, times: Floats, steps: Ints, sources: Ints, rows: Ints
) -> Iterator[_Candidate]:
    """In decreasing order of protection. `steps`, `(fitted observation,)`, indexes the distinct `times`."""
    if len(steps) >= _MIN_ROWS_PER_STEP * len(times):
        yield from _iterate_fixed_effects(design, name, steps[sources])
    if len(times) >= _MIN_SERIES_STEPS:
        fitted = select_design_rows(design, rows)
        cause, outcome, *_ = _compute_residuals(fitted)[0] / (1 if fitted.weights is None else np.sqrt(fitted.weights))
        yield _Candidate(
            _add_terms(design, build_trend_terms(times, steps, cause, outcome)[:, sources]), _MAX_TREND_INFLATION
        )
        cubic = _add_terms(design, build_polynomials(times, 3)[:, steps[sources]])
        yield _Candidate(cubic, _MAX_CUBIC_INFLATION, "a cubic trend")


def _add_terms(design: Design, terms: Floats) -> Design:
    """`terms` is `(term, observation)`. A constant is added too, so that the origin of time has no effect."""
    constant = np.ones((1, 1, terms.shape[1]))
    return design._replace(fixed_terms=np.concatenate((design.fixed_terms, constant, terms[None]), axis=1))


def _is_nested(inner: Ints | None, outer: Ints) -> bool:
    """Whether each level of `inner` lies in one level of `outer`."""
    return inner is not None and not demean_by_group(outer[None] + 1.0, inner).round(6).any()


def _iterate_fixed_effects(design: Design, name: str, codes: Ints) -> Iterator[_Candidate]:
    """The design with fixed effects for `codes`, `(observation,)`. Raises `BudgetError` past the memory limit.

    Yields nothing if the regressor is constant within each level, as the fixed effects would absorb it.
    """
    if _is_nested(codes, np.unique(design.regressor[0], return_inverse=True)[1]):
        return
    factors = [(name, codes)]
    if (absorbed := design.fixed_effect_codes) is not None:
        if _is_nested(absorbed, codes):
            factors.clear()
        if not factors or not _is_nested(codes, absorbed):
            factors.append((design.fixed_effect_name, absorbed))
    # Only one factor can be absorbed. The one with fewer levels gets indicators.
    *others, (absorbed_name, absorbed) = sorted(factors, key=lambda factor: factor[1].max())
    design = design._replace(fixed_effect_name=absorbed_name, fixed_effect_codes=absorbed)
    for other_name, other in others:
        if 32 * other.max() * len(other) > MAX_DENSE_BYTES:
            raise BudgetError(
                f"Fixed effects for both {absorbed_name} and {other_name} need {other.max():,} indicator columns of "
                f"{len(other):,} rows, which exceed the limit of {MAX_DENSE_BYTES / 1e9:g} GB. Merge levels of "
                f"{other_name}, or use fewer rows. If nothing that a level of {name} shares can confound, use "
                "method='two-stage'."
            )
        if other_name not in design.sources:
            indicators, names = np.arange(1, other.max() + 1)[None, :, None] == other, (other_name,) * other.max()
            design = design._replace(
                adjustment_matrix=np.concatenate((design.adjustment_matrix, indicators), axis=1),
                names=(*design.names[:-1], *names, design.names[-1]),
                sources=(*design.sources, *names),
            )
    yield _Candidate(design, _MAX_GROUP_INFLATION, groups=codes)


def _select_candidate(
    base: Design, candidates: Iterator[_Candidate], rows: Ints, is_unconfounded: bool = True
) -> _Candidate | None:
    """The first whose variance inflation factor is within its limit, or whose interval excludes the `base` estimate.

    That test has little power. So unless `is_unconfounded`, fixed effects are selected wherever they can be estimated.
    """
    base = select_design_rows(base, rows)
    base_residuals = _compute_residuals(base)[0]
    base_squares = _compute_sums_of_squares(base_residuals)
    for candidate in candidates if base_squares.all() else ():
        design = select_design_rows(candidate.design, rows)
        residuals, df = _compute_residuals(design)
        cause_fraction, error_fraction = _compute_sums_of_squares(residuals) / base_squares
        if cause_fraction < _MIN_RETAINED_FRACTION or df < _MIN_RESIDUAL_DF:
            continue
        design_effect = 1.0
        if candidate.groups is not None:
            sums = np.bincount(candidate.groups[rows], base_residuals[0])
            design_effect += _WORKING_CORRELATION * (sums @ sums / base_squares[0] - 1)
        estimate = None
        if error_fraction * len(rows) / df > candidate.max_inflation * cause_fraction * design_effect:
            estimate = compute_interval(fit_ols(design).estimate, _SHIFT_LEVEL)[1:, 0, 0]
        if (
            estimate is None
            or not estimate[0] <= base_residuals[0] @ base_residuals[1] / base_squares[0] <= estimate[1]
        ):
            return candidate
        if candidate.groups is not None and not is_unconfounded:
            squares = np.bincount(candidate.groups[rows], residuals[0] ** 2)
            if squares.sum() ** 2 >= min(_MIN_VARYING_GROUPS, len(squares) / 2) * (squares @ squares):
                return candidate._replace(is_costly=True)
    return None


def select_design_rows(design: Design, rows: Ints) -> Design:
    if len(rows) == design.regressor.shape[1]:
        return design
    names = ("regressor", "adjustment_matrix", "fixed_terms", "responses", "weights")
    fields = {name: values.take(rows, axis=-1) for name in names if (values := getattr(design, name)) is not None}
    for name in ("fixed_effect_codes", "clusters"):
        fields[name] = select_codes(getattr(design, name), rows)
    return design._replace(**fields)


def _compute_residuals(design: Design) -> tuple[Floats, int]:
    """`(1 + response, observation)`: of the regressor and the responses on the other terms, weighted; and their df."""
    columns = np.concatenate((design.regressor[:, None], design.responses), axis=1)
    terms = np.concatenate((np.ones_like(columns[:, :1]), design.fixed_terms, design.adjustment_matrix), axis=1)
    basis = OrthonormalBasis.from_terms(terms, design.fixed_effect_codes, weights=design.weights)
    return basis.compute_residuals(basis.scale_rows(columns))[0], columns.shape[2] - int(basis.rank[0])


def _compute_sums_of_squares(residuals: Floats) -> Floats:
    """`(2,)`: of the regressor's residuals, and of the first response's residuals on those."""
    errors = _subtract_slope(*residuals[:2])
    return np.array([residuals[0] @ residuals[0], errors @ errors])


def _subtract_slope(regressor: Floats, response: Floats) -> Floats:
    return response - regressor * (regressor @ response) / (regressor @ regressor or 1.0)
