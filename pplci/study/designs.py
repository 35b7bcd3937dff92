"""Candidate designs of a plan: intervention values, targets and the allocation of observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.dataset.dataset import Dataset
from pplci.errors import PplciError
from pplci.names import as_names, clean_name
from pplci.problem.question import Question
from pplci.simulation.interventions import Arm, Do, convert_arms

_MAX_LEVEL_COUNT = 10
"""A variable with at most this many values is set to those values alone."""
_GRID_SIZE = 5
"""Evenly spaced values, which can reveal a nonlinear response where two cannot."""
_RANGE_QUANTILES = (0.025, 0.975)
"""A simulation's extremes grow with its length, so these quantiles stand for a pilot's range."""


class ValueOptions(NamedTuple):
    """The arguments of `plan` that say how variables are set. Names are spelled as in the data."""

    limits: Mapping[str, Sequence[float]]
    values: Mapping[str, tuple[float, float]]
    spreads: Sequence[float] | None


class LabelledIntervention(NamedTuple):
    """An intervention on one variable, and its description."""

    intervention: Do
    text: str


def as_numbers(option: str, given: object) -> list[float]:
    """One number, or a list of them."""
    try:
        numbers = np.atleast_1d(np.asarray(given, float))
    except TypeError, ValueError:
        numbers = np.array([np.nan])
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise PplciError(f"{option} must be a list of finite numbers, not {given!r}.")
    return numbers.tolist()


def build_interventions(
    data: Dataset, name: str, choices: ValueOptions, is_pilot: bool
) -> dict[str, LabelledIntervention]:
    """The candidate interventions on `name`, keyed by a scheme that is the same for every variable."""
    column = data.rows.values[0, data.index(name)]
    levels = _select_levels(name, column, choices.limits.get(name), is_pilot)
    if choices.spreads is None:
        schemes = {"the ends of their ranges": levels[[0, -1]], "steps over their ranges": levels}
        found = {
            scheme: _build_discrete_intervention(data, name, intervention_values)
            for scheme, intervention_values in schemes.items()
        }
    else:
        is_unrestricted = name not in choices.limits and len(np.unique(column)) > _MAX_LEVEL_COUNT
        found = {
            f"{spread:g}× spread": _build_normal_intervention(name, column.mean(), spread * column.std())
            if is_unrestricted
            else _build_discrete_intervention(data, name, levels)
            for spread in choices.spreads
        }
    if name not in choices.values:
        return found
    moments = as_numbers(f"The values of {name!r}", choices.values[name])
    if len(moments) != 2:
        raise PplciError(f"The values of {name!r} must be a mean and a standard deviation, such as (2, 0).")
    return dict.fromkeys(found, _build_normal_intervention(name, *moments))


def _select_levels(name: str, column: Floats, limits: Sequence[float] | None, is_pilot: bool) -> Floats:
    """In ascending order: the variable's own few values, or even steps over its range."""
    distinct = np.unique(column)
    if limits is None:
        low, high = (
            distinct[[0, -1]]
            if is_pilot or len(distinct) <= _MAX_LEVEL_COUNT
            else np.quantile(column, _RANGE_QUANTILES)
        )
    else:
        low, high = _validate_limits(name, limits)
    within = distinct[(low <= distinct) & (distinct <= high)]
    if len(distinct) <= _MAX_LEVEL_COUNT and limits is None:
        return within
    steps = np.linspace(low, high, _GRID_SIZE)
    if (distinct % 1 == 0).all() and np.floor(high) > np.ceil(low):
        return np.unique(np.clip(steps.round(), np.ceil(low), np.floor(high)))
    if limits is not None:
        return np.unique(steps)
    # Three digits of the range give a practical value. Rounding must stay within the range.
    unit = 10 ** (np.floor(np.log10(high - low)) - 2) if high > low else 1.0
    return np.unique(np.clip((steps / unit).round(), np.ceil(low / unit), np.floor(high / unit)) * unit)


def _validate_limits(name: str, limits: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, limits)
    except TypeError, ValueError:
        low = high = np.nan
    if not (np.isfinite([low, high]).all() and low <= high):
        raise PplciError(f"The limits of {name!r} must be a lowest and a highest value, not {limits!r}.")
    return low, high


def _build_discrete_intervention(data: Dataset, name: str, levels: Floats) -> LabelledIntervention:
    intervention_values = list(dict.fromkeys(float(f"{level:.12g}") for level in levels))
    labels = data.labels.get(name)
    texts = [labels[int(dose)] if labels and dose in (0, 1) else f"{dose:.12g}" for dose in intervention_values]
    text = " and ".join(texts) if len(texts) <= 2 else f"{len(texts)} steps from {texts[0]} to {texts[-1]}"
    return LabelledIntervention(Do(name, 0, levels=intervention_values), text)


def _build_normal_intervention(name: str, mean: float, sd: float) -> LabelledIntervention:
    return LabelledIntervention(Do(name, 0, mean, sd), f"{mean:.3g} ± {sd:.3g}")


DesignFactory = Callable[[int], dict[str, list[Arm]]]
"""Maps a number of observations to designs by name."""

# With more variables than this to choose from, only the cause and the outcome are tried alone.
_MAX_SINGLE_TARGET_COUNT = 12
_MAX_NAMED_TARGET_COUNT = 3


class DesignOptions(NamedTuple):
    """The arguments of `plan` that shape its default designs."""

    targets: Sequence[str] | None
    observational: Sequence[float]
    intervention_values: ValueOptions
    is_pilot: bool


def allocate_rows(rows: int, observational: float, interventions: Sequence[Arm]) -> list[Arm]:
    """Leave the proportion `observational` of `rows` without intervention, and divide the rest evenly."""
    arms: list[Arm] = []
    if interventions:
        each, remainder = divmod(rows - round(rows * observational), len(interventions))
        for number, intervention in enumerate(interventions):
            arms.append(replace(intervention, rows=each + 1 if number < remainder else each))
    observational_arm = Do((), rows - sum(arm.rows for arm in arms))
    return [arm for arm in (observational_arm, *arms) if arm.rows]


def scale_designs(designs: Mapping[str, Sequence[Arm]], rows: int, rescale: bool) -> dict[str, list[Arm]]:
    """The user's designs, within `rows` or else rescaled to them."""
    found = {}
    for name, given in designs.items():
        arms = convert_arms(given, f"The design {name!r}")
        ends = np.cumsum([0, *(arm.rows for arm in arms)])
        if not rescale and ends[-1] > rows:
            raise PplciError(f"The design {name!r} has {ends[-1]:,} rows, more than the budget of {rows:,}.")
        if rescale:
            ends = np.round(ends * rows / max(ends[-1], 1)).astype(int)
        found[clean_name(name)] = [
            replace(arm, rows=count) for arm, count in zip(arms, np.diff(ends).tolist(), strict=True)
        ]
    return found


class CandidateDesigns:
    """Every combination of a group of targets, a scheme of values and an observational proportion."""

    def __init__(self, question: Question, choices: DesignOptions) -> None:
        data, intervention_values = question.data, choices.intervention_values
        intervention_values = intervention_values._replace(
            limits=_key_by_column(data, intervention_values.limits),
            values=_key_by_column(data, intervention_values.values),
        )
        settable = [_get_column_name(data, name) for name in as_names(choices.targets)] or list(data.variables)
        schemes = {name: build_interventions(data, name, intervention_values, choices.is_pilot) for name in settable}
        self._shares = choices.observational
        self._interventions: dict[str, list[Do]] = {}
        for group in _list_target_groups(settable, list(question.names(0))):
            for scheme in schemes[group[0]]:
                interventions = [schemes[name][scheme].intervention for name in group]
                text = schemes[group[0]][scheme].text if len(group) == 1 else scheme
                if len(group) > 1 and all(name in intervention_values.values for name in group):
                    text = "the given values"
                if interventions not in self._interventions.values():
                    self._interventions[f"{_format_group(group)} at {text}"] = interventions

    def __call__(self, rows: int) -> dict[str, list[Arm]]:
        designs = {"observational rows only": allocate_rows(rows, 1, [])}
        for name, interventions in self._interventions.items():
            for share in self._shares:
                designs[f"{name}, {share:.0%} observational"] = allocate_rows(rows, share, interventions)
        return designs


def _key_by_column[Value](data: Dataset, by_name: Mapping[str, Value]) -> dict[str, Value]:
    return {_get_column_name(data, name): value for name, value in by_name.items()}


def _get_column_name(data: Dataset, name: str) -> str:
    """As the data spell it."""
    return data.variables[data.index(name)]


def _list_target_groups(settable: list[str], pair: list[str]) -> list[list[str]]:
    """Each variable alone, the cause with the outcome, and all. A group's variables are set in separate rows."""
    groups = [[name] for name in settable if len(settable) <= _MAX_SINGLE_TARGET_COUNT or name in pair]
    if set(pair) < set(settable):
        groups.append(pair)
    if len(settable) > 1:
        groups.append(settable)
    return groups


def _format_group(group: list[str]) -> str:
    if len(group) > _MAX_NAMED_TARGET_COUNT:
        return f"each of {len(group)} variables"
    return ", ".join(f"do({name})" for name in group)
