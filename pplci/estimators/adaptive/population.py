"""The population over which an effect is averaged, without the covariate levels in which it is not identified."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE
from pplci.estimators.adaptive.contrast import Comparison, NotIdentifiedError
from pplci.estimators.ols import Design
from pplci.model.estimand import TargetPopulation

_CHANCE_LEVEL = 0.01
"""The cause's constancy within levels is structural if it is this improbable, allowing for the number of levels."""
_MIN_UNIT_COUNT, _MAX_PERIOD_COUNT = 3, 500
_MIN_STAIRCASE_EVIDENCE = 10.0
"""Minus the logarithm of a bound on the probability that units switch arms in order by chance."""
_PRETEST_SIZE = 1_000


class CategoricalCovariate(NamedTuple):
    name: str
    codes: Ints
    """`(observation,)`, from 0."""


class StaggeredAdoption(NamedTuple):
    """Two covariates that together determine the arm, as a unit and a period do once a policy spreads."""

    unit: CategoricalCovariate
    period: CategoricalCovariate


class Population(NamedTuple):
    kind: TargetPopulation
    is_member: Mask
    is_identified: Mask
    """Both `(observation,)`. The second marks the covariate levels that identify the effect, and contains the first."""
    restriction: str | None
    """How the population differs from the one that was requested."""
    adoption: StaggeredAdoption | None


def list_categorical_covariates(design: Design) -> list[CategoricalCovariate]:
    """The absorbed covariate, those that have indicators, and any other column with two values."""
    covariates, matrix = [], design.adjustment_matrix[0]
    if design.fixed_effect_codes is not None:
        covariates.append(CategoricalCovariate(design.fixed_effect_name, design.fixed_effect_codes))
    # The first observations identify a continuous column, without a pass over all.
    if all(len(set(values)) > 2 for values in matrix[:, :8].tolist()):
        return covariates
    sources, is_maximum = np.array(design.sources), matrix == matrix.max(axis=1, keepdims=True)
    is_two_valued = (is_maximum | (matrix == matrix.min(axis=1, keepdims=True))).all(axis=1) & ~is_maximum.all(axis=1)
    for source in dict.fromkeys(sources[is_two_valued].tolist()):
        indicators = is_maximum[is_two_valued & (sources == source)]
        codes = np.where(indicators.any(axis=0), indicators.argmax(axis=0) + 1, 0)
        covariates.append(CategoricalCovariate(source, codes))
    return covariates


def select_population(
    design: Design, categorical: Sequence[CategoricalCovariate], comparison: Comparison, is_member: Mask
) -> Population:
    """The part of `is_member`, `(observation,)`, that the estimand names. Raises `NotIdentifiedError`."""
    kind, at_contrast, is_fitted = comparison.estimand.population, comparison.at_contrast, comparison.is_fitted
    adoption, descriptions = None, []
    if at_contrast is not None:
        # The arms then have no overlap, but parallel trends identify the effect on the treated.
        if adoption := _find_staggered_adoption(design, categorical, at_contrast[1], is_fitted):
            if kind not in (TargetPopulation.ALL, TargetPopulation.TREATED):
                raise NotIdentifiedError(
                    f"{adoption.unit.name} and {adoption.period.name} together determine {design.names[-1]}, so only "
                    "estimand='att' is identified."
                )
            descriptions += ["among the treated"] * (kind is TargetPopulation.ALL)
            kind, categorical = TargetPopulation.TREATED, [*adoption, *categorical]
        if kind in (TargetPopulation.CONTROLS, TargetPopulation.TREATED):
            is_member = is_member & at_contrast[int(kind is TargetPopulation.TREATED)]

    is_identified, restrictions = np.ones(len(is_member), bool), []
    for name, codes in categorical if kind is not TargetPopulation.OVERLAP else ():
        is_populated = np.bincount(codes, is_member & is_identified) > 0
        is_kept = _find_identified_levels(
            codes[is_fitted], comparison.basis.columns[LINEAR_CAUSE, is_fitted], is_populated, bool(adoption)
        )
        if not is_kept[is_populated].all():
            is_identified &= is_kept[codes]
            restrictions.append(f"{np.count_nonzero(is_populated & is_kept)} of {is_populated.sum()} levels of {name}")
    if (fixed_effect_codes := design.fixed_effect_codes) is not None:
        # Nothing predicts the outcome at a level that has no fitted observation.
        is_identified &= (np.bincount(fixed_effect_codes, is_fitted) > 0)[fixed_effect_codes]
    if not (is_member & is_identified).any():
        raise NotIdentifiedError
    descriptions += [f"in the {' and the '.join(restrictions)} in which the cause varies"] * bool(restrictions)
    return Population(kind, is_member & is_identified, is_identified, ", ".join(descriptions) or None, adoption)


def _find_identified_levels(codes: Ints, cause: Floats, is_populated: Mask, is_structural: bool) -> Mask:
    """`(level,)`: those with two values of `cause`, or all if the populated ones may lack a second by chance.

    Such small levels get the effect that the other levels predict for them.
    """
    level_count = len(is_populated)
    sizes, last_values = np.bincount(codes, minlength=level_count), np.zeros(level_count)
    last_values[codes] = cause
    varies = np.bincount(codes, cause != last_values[codes], level_count) > 0
    is_constant = is_populated & ~varies
    if is_structural or not is_constant.any():
        return varies
    ordered, values = np.sort(cause), last_values[is_constant]
    frequencies = (ordered.searchsorted(values, "right") - ordered.searchsorted(values)) / len(ordered)
    probabilities = frequencies ** np.maximum(sizes[is_constant] - 1, 0)
    return varies | (probabilities.min() * level_count >= _CHANCE_LEVEL)


def _find_staggered_adoption(
    design: Design, categorical: Sequence[CategoricalCovariate], is_treated: Mask, is_fitted: Mask
) -> StaggeredAdoption | None:
    """The period may be categorical, in any order, or numeric."""
    many_valued = [each for each in categorical if each.codes.max() + 1 >= _MIN_UNIT_COUNT]
    for unit in many_valued:
        units, in_arm = unit.codes[is_fitted], is_treated[is_fitted]
        for period in many_valued:
            codes = period.codes[is_fitted]
            treated_fractions = np.bincount(codes, in_arm) / np.maximum(np.bincount(codes), 1)
            if period is not unit and _is_staircase(units, treated_fractions[codes], in_arm):
                return StaggeredAdoption(unit, period)
        names = [each.name for each in categorical]
        for source, values in zip(design.sources, design.adjustment_matrix[0], strict=True):
            if source not in names and _is_staircase(units, values[is_fitted], in_arm):
                periods, codes = np.unique(values, return_inverse=True)
                if len(periods) <= min(_MAX_PERIOD_COUNT, len(values) / _MIN_UNIT_COUNT):
                    return StaggeredAdoption(unit, CategoricalCovariate(source, codes))
    return None


def _is_staircase(units: Ints, times: Floats, is_treated: Mask) -> bool:
    """Whether all of each unit's treated observations are later than its untreated ones."""
    for span in (slice(_PRETEST_SIZE), slice(None)):
        first_treated, last_untreated = np.full((2, units.max() + 1), [[np.inf], [-np.inf]])
        in_arm = is_treated[span]
        np.minimum.at(first_treated, units[span][in_arm], times[span][in_arm])
        np.maximum.at(last_untreated, units[span][~in_arm], times[span][~in_arm])
        if not (first_treated > last_untreated).all():
            return False
    switching_sizes = np.bincount(units)[np.isfinite(first_treated - last_untreated)]
    return bool(np.log(switching_sizes - 1).sum() > _MIN_STAIRCASE_EVIDENCE)
