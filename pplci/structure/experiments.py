"""The evidence of the cause's own experiment: which regimes form it, and what the instrument is.

In a linear system with any latent confounders, outcome - effect * cause has the same distribution in control regimes
and in regimes that intervene on the cause. So the design is an instrument.

Regimes that are marked as hard interventions may in fact be soft, as under noncompliance. The cause's values in them
are then confounded, and only the indicator of the treated arm is an instrument.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.graph.matrices import find_reachable
from pplci.numerics.grouping import group_equal_rows
from pplci.problem.problem import Problem
from pplci.problem.question import CauseGroup, Question

_MIN_RELATIVE_SD = 0.25
"""Intervention values vary if their standard deviation is this fraction of the cause's. Less is jitter."""
_VALUE_TOLERANCE = 1e-6
"""Relative to the distance between a contrast's values. It allows for a file in single precision."""
_MAX_LEVEL_COUNT, _MIN_MEAN_LEVEL_SIZE = 10, 3
"""Intervention values are dose levels if they are at most this many, with this many observations each on average."""
MIN_ARM_SIZE = 2
"""An arm with one observation has no variance estimate."""


class Experiment(NamedTuple):
    """The experiment on one cause, for some replicates and outcomes."""

    cause: int
    outcomes: Ints
    replicates: Ints
    stratum: Ints
    """`(regime,)`: regimes with the same other targets share a stratum. -1 marks those that are not used."""
    has_varying_values: bool
    """If True, the instrument is the intervention value, where the cause is set. If False, it indicates treatment."""
    adjustment_set: Mask
    """`(variable,)`: the variables that are known to precede the cause, and the other factors of a factorial design."""


def find_experiments(question: Question) -> Iterator[Experiment]:
    """The results cover, once each, the replicates and pairs whose cause has an experiment."""
    for pairs in question.by_cause:
        for experiment in question.problem.memoize(_list_experiments, pairs.cause, tuple(pairs.outcomes.tolist())):
            # Selecting observations by the cause's value makes treatment dependent on the cause's parents.
            if question.selected_on_cause and not experiment.has_varying_values:
                continue
            if question.model.linear or _matches_contrast(question.problem, experiment, question.contrast or ()):
                yield experiment


def _list_experiments(problem: Problem, cause: int, outcomes: tuple[int, ...]) -> list[Experiment]:
    return list(find_experiments_for_cause(problem, CauseGroup(cause, np.array(outcomes))))


def _matches_contrast(problem: Problem, experiment: Experiment, contrast: tuple[float, ...]) -> bool:
    """Whether it sets the cause only to `contrast`. In a nonlinear model, no other experiment identifies that."""
    offset = problem.summary.shift[:, [experiment.cause]]
    values = get_intervention_values(problem, experiment.cause, experiment.stratum >= 0) + offset
    # Subtracting and adding the centering offset rounds.
    tolerance = _VALUE_TOLERANCE * np.ptp(contrast) + 4 * np.spacing(np.abs(offset).max() + np.abs(contrast).max())
    return experiment.has_varying_values and bool((np.abs(values[..., None] - contrast) <= tolerance).any(axis=2).all())


def find_experiments_for_cause(problem: Problem, pairs: CauseGroup) -> Iterator[Experiment]:
    """Outcomes that have the same valid regimes share an experiment."""
    data, knowledge, cause = problem.data, problem.knowledge, pairs.cause
    if not data.targeted[:, cause].any():
        return
    is_factor = problem.memoize_across_views(_find_factors) & (np.arange(problem.variable_count) != cause)
    invalidating = _find_invalidating_targets(problem, pairs, is_factor)
    strata = _assign_strata(problem, cause)
    in_treated_stratum = np.isin(strata, strata[data.targeted[:, cause]])
    is_valid = np.zeros((len(invalidating), len(strata)), bool)
    is_valid[:, in_treated_stratum] = invalidating.astype(float) @ data.targeted[in_treated_stratum].T == 0
    # An outcome that comes first cannot be adjusted for, and its experiment only tests that knowledge.
    is_earlier = knowledge.precedes[pairs.outcomes, cause]
    for columns in group_equal_rows(np.column_stack((is_valid, is_earlier))):
        valid_regimes = is_valid[columns[0]]
        adjustment_set = knowledge.precedes[:, cause] & ~is_earlier[columns[0]]
        adjustment_set |= is_factor & data.hard[valid_regimes].any(axis=0)
        dose_regimes = valid_regimes & data.hard[:, cause]
        two_arm_regimes = valid_regimes & _has_both_arms(problem, cause, strata)
        control_regimes = two_arm_regimes & ~data.targeted[:, cause]
        if dose_regimes.any() and _is_constant(problem, cause, control_regimes):
            # A placebo arm is one more dose.
            varies = np.ptp(get_intervention_values(problem, cause, dose_regimes), axis=1) > 0
            dose_regimes = dose_regimes | control_regimes
        else:
            varies = _find_varying_replicates(problem, cause, np.where(valid_regimes, strata, -1))
        outcomes = pairs.outcomes[columns]
        for replicates, regimes, values_vary in ((varies, dose_regimes, True), (~varies, two_arm_regimes, False)):
            if replicates.any() and regimes.any():
                stratum = np.where(regimes, strata, -1)
                yield Experiment(cause, outcomes, np.flatnonzero(replicates), stratum, values_vary, adjustment_set)


def _find_factors(problem: Problem) -> Mask:
    """`(variable,)`: the targets that have no parents in any regime, being either set or at one placebo value."""
    hard = problem.data.hard
    is_factor = hard.any(axis=0) & ~problem.data.soft.any(axis=0)
    for variable in np.flatnonzero(is_factor & ~hard.all(axis=0)).tolist():
        is_factor[variable] = _is_constant(problem, variable, ~hard[:, variable])
    return is_factor


def _is_constant(problem: Problem, variable: int, regimes: Mask) -> bool:
    """Whether `variable` has one value in these `regimes`, which have enough observations, in every replicate."""
    if problem.data.counts[regimes].sum() < MIN_ARM_SIZE:
        return False
    return not np.ptp(get_intervention_values(problem, variable, regimes), axis=1).any()


def _find_invalidating_targets(problem: Problem, pairs: CauseGroup, is_factor: Mask) -> Mask:
    """`(outcome, variable)`: the outcome and its possible mediators. In a nonlinear model, any ancestor of it."""
    knowledge, cause = problem.knowledge, pairs.cause
    invalidating = knowledge.find_invalidating_targets(cause, pairs.outcomes, ~is_factor)
    if problem.model.linear:
        # A mediator has a directed path from the cause that passes through neither the outcome nor a factor.
        is_outcome = pairs.outcomes[:, None] == np.arange(problem.variable_count)
        within = knowledge.possible_ancestor_matrix[cause] & ~is_factor & ~is_outcome
        invalidating &= is_outcome | find_reachable(knowledge.allowed[cause] & within, knowledge.allowed, within)
    return invalidating


def add_control_arm(problem: Problem, experiment: Experiment) -> Experiment | None:
    """The same regimes as one treated arm, against the control regimes of their strata. None if there are none."""
    strata = _assign_strata(problem, experiment.cause)
    regimes = np.isin(strata, experiment.stratum) & _has_both_arms(problem, experiment.cause, strata)
    if not regimes.any():
        return None
    return experiment._replace(stratum=np.where(regimes, strata, -1), has_varying_values=False)


def is_cause_assigned(problem: Problem, experiment: Experiment) -> bool:
    """Whether the design determines the cause's value: it sets several, or the cause is constant in each arm."""
    if experiment.has_varying_values:
        return True
    is_used, is_treated = experiment.stratum >= 0, problem.data.targeted[:, experiment.cause]
    arms = (get_intervention_values(problem, experiment.cause, is_used & arm) for arm in (is_treated, ~is_treated))
    return not any(np.ptp(values[experiment.replicates], axis=1).any() for values in arms)


def find_possibly_soft_replicates(problem: Problem, comparison: Experiment) -> Mask:
    """`(replicate,)` of `comparison`, which has a control arm: where nothing shows that its interventions are hard."""
    data, cause, is_used = problem.data, comparison.cause, comparison.stratum >= 0
    if data.context.is_hard_declared:
        return np.zeros(len(comparison.replicates), bool)
    arms = (is_used & data.hard[:, cause], is_used & ~data.targeted[:, cause])
    values, control_values = (get_intervention_values(problem, cause, arm)[comparison.replicates] for arm in arms)
    return ~np.fromiter(map(has_assigned_levels, values, control_values, strict=True), bool)


def has_assigned_levels(values: Floats, control_values: Floats) -> bool:
    """Whether the intervention `values` are a few levels that the cause does not take by itself, so that they were set.

    A soft intervention on a discrete cause changes only the frequencies of its values. Both arguments are `(row,)`.
    """
    levels = np.unique(values)
    if not 0 < len(levels) <= min(_MAX_LEVEL_COUNT, len(values) / _MIN_MEAN_LEVEL_SIZE):
        return False
    in_range = control_values[(levels[0] <= control_values) & (control_values <= levels[-1])]
    return bool(2 * np.isin(in_range, levels).sum() <= len(in_range))


def get_intervention_values(problem: Problem, cause: int, regimes: Mask) -> Floats:
    """`(replicate, row)`: the cause's centered values in the subsample of these regimes."""
    subsample = problem.subsample
    return subsample.values[:, cause].compress(regimes[subsample.codes], axis=1)


def _assign_strata(problem: Problem, cause: int) -> Ints:
    """`(regime,)`. Each soft condition has its own mechanism, so one with other targets is a separate stratum."""
    name, codes = problem.data.variables[cause], dict[object, int]()
    keys = [
        (frozenset(regime.targets) - {name}, regime.condition if set(regime.soft) - {name} else None)
        for regime in problem.data.regimes
    ]
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def _has_both_arms(problem: Problem, cause: int, strata: Ints) -> Mask:
    """`(regime,)`: whether its stratum has enough treated and control observations."""
    treated, counts = problem.data.targeted[:, cause], problem.data.counts
    arms = [np.bincount(strata, counts * arm) for arm in (treated, ~treated)]
    return (np.minimum(*arms) >= MIN_ARM_SIZE)[strata]


def _find_varying_replicates(problem: Problem, cause: int, stratum: Ints) -> Mask:
    """`(replicate,)`: whether the intervention values vary in some regime."""
    data, varies = problem.data, np.zeros(problem.data.replicates, bool)
    for regime in np.flatnonzero(data.hard[:, cause] & (stratum >= 0) & (data.counts > MIN_ARM_SIZE)):
        values = get_intervention_values(problem, cause, np.arange(len(stratum)) == regime)
        varies |= has_varying_values(values, get_intervention_values(problem, cause, stratum == stratum[regime]))
    return varies


def has_varying_values(values: Floats, stratum_values: Floats) -> Mask:
    """`(replicate,)`: whether one regime's intervention `values` take exactly two levels, or are dispersed enough.

    `stratum_values` are the cause's values in its whole stratum. Both arguments are `(replicate, row)`.
    """
    extremes = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    extreme_counts = [np.count_nonzero(values == extreme, axis=1) for extreme in extremes]
    is_binary = sum(extreme_counts) == values.shape[1]
    is_dispersed = (np.ptp(values, axis=1) > 0) & (values.std(axis=1) >= _MIN_RELATIVE_SD * stratum_values.std(axis=1))
    return np.where(is_binary, np.minimum(*extreme_counts) >= MIN_ARM_SIZE, is_dispersed)
