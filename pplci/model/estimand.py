"""Estimands: functions of the interventional means E[outcome | do(cause = value)].

`compiler.g_formula` computes those means from a model's parameters. An estimand says which means it needs, over which
population, how it combines them, and what it is called.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import logit

from pplci.arrays import Floats
from pplci.errors import PplciError, format_names
from pplci.model.assumptions import Assumptions
from pplci.model.families import BINARY
from pplci.value_set import ValueSet

type Contrast = tuple[float, float]
"""The reference value of the cause, then the value that is compared with it."""
type ContrastLike = tuple[float | str, float | str]
"""A contrast as the user gives it: two numbers, or two labels of a categorical cause."""
type JointContrastLike = tuple[Sequence[float | str], Sequence[float | str]]
"""Two settings of a joint intervention, each with one value or label for each cause."""

UNIT_CONTRAST: Contrast = (0.0, 1.0)


class TargetPopulation(StrEnum):
    """The observations over which an effect is averaged. The values are those of the option `estimand`."""

    ALL = "ate"
    TREATED = "att"
    CONTROLS = "atc"
    OVERLAP = "overlap"
    """Each observation has the weight e (1 - e), where e is its propensity score."""

    def compute_tilt(self, control_probability: Floats, treated_probability: Floats) -> Floats:
        """Return this population's density relative to that of all observations, up to a constant."""
        tilt = np.ones_like(treated_probability)
        if self in (TargetPopulation.TREATED, TargetPopulation.OVERLAP):
            tilt = tilt * treated_probability
        return tilt * control_probability if self in (TargetPopulation.CONTROLS, TargetPopulation.OVERLAP) else tilt


class EffectPath(StrEnum):
    """The paths along which the change of the cause acts. The values are those of the option `path`."""

    TOTAL = "total"
    DIRECT = "direct"
    """For the contrast (a, b), it compares Y(b, M(a)) with Y(a, M(a)), where M are the mediators."""
    INDIRECT = "indirect"
    """It compares Y(b, M(b)) with Y(b, M(a)), so that the two natural effects compose the total effect."""


class InterventionScheme(NamedTuple):
    """The part of an estimand that determines which mechanisms its means depend on."""

    other_causes: tuple[str, ...] = ()
    mediators: tuple[str, ...] = ()
    is_varied: tuple[bool, ...] = (True,)
    """By row of `Estimand.intervention_table`: whether it differs between the means."""
    is_difference: bool = False
    """Whether the terms that are the same in both means may be left out."""


SINGLE_INTERVENTION = InterventionScheme()


@dataclass(frozen=True)
class Estimand(ABC):
    """A function of the outcome's means under interventions: on the cause, on several causes, or nested.

    It names neither the first cause nor the outcome, so one estimand serves every pair of a question. Methods work on
    the scale of `evaluate`, on which no effect is 0. A result converts their sets with `to_reported_scale`.

    Attributes
    ----------
    contrast
        The two values of the cause. None is a unit change in a linear model, where the starting value is irrelevant.
    population
        The observations over which both means are averaged.
    other_causes
        The further targets of a joint intervention, each with its two values. A cause's two values may then be equal.
    path, mediators
        For a natural effect: its kind, and the names of the mediators.
    scale
        The value of the option `scale` that selects this class.
    null_value
        The reported value if the cause does not affect the outcome.
    outcome_range
        The least and the greatest value of an outcome for which the scale is defined.
    """

    contrast: Contrast | None = None
    population: TargetPopulation = TargetPopulation.ALL
    other_causes: tuple[tuple[str, Contrast], ...] = ()
    path: EffectPath = EffectPath.TOTAL
    mediators: tuple[str, ...] = ()
    scale: ClassVar[str]
    null_value: ClassVar[float]
    outcome_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @property
    def averages_over_all(self) -> bool:
        return self.population is TargetPopulation.ALL

    @property
    def is_joint(self) -> bool:
        return bool(self.other_causes)

    @property
    def is_natural(self) -> bool:
        return self.path is not EffectPath.TOTAL

    @property
    def is_compound(self) -> bool:
        """Whether its interventions involve other variables than the first cause."""
        return self.is_joint or self.is_natural

    @property
    def is_difference(self) -> bool:
        """Whether a constant that is added to the outcome cancels."""
        return self.scale == TotalEffect.scale

    @property
    def is_default(self) -> bool:
        """Whether it is one cause's total effect as a difference in the whole population, which a slope gives."""
        return self.averages_over_all and self.is_difference and not self.is_compound

    def format_options(self) -> str:
        """Return the options that differ from their defaults, such as "estimand='att' with scale='ratio'"."""
        options = [] if self.averages_over_all else [f"estimand={self.population.value!r}"]
        options += ["several causes"] * self.is_joint + [f"path={self.path.value!r}"] * self.is_natural
        return " with ".join(options if self.scale == TotalEffect.scale else [*options, f"scale={self.scale!r}"])

    @property
    def intervention_values(self) -> tuple[float, ...]:
        """The values of the first cause that are compared."""
        return self.contrast or UNIT_CONTRAST

    @property
    def intervention_table(self) -> Floats:
        """`(setting, mean)`: the value of each cause and, for a natural effect, the one that the mediators receive.

        Examples
        --------
        >>> TotalEffect((0.0, 2.0), path=EffectPath.INDIRECT, mediators=("m",)).intervention_table.tolist()
        [[2.0, 2.0], [0.0, 2.0]]
        """
        values = self.intervention_values
        if self.path is EffectPath.DIRECT:
            return np.array([values, (values[0], values[0])], float)
        if self.path is EffectPath.INDIRECT:
            return np.array([(values[1], values[1]), values], float)
        return np.array([values, *(contrast for _, contrast in self.other_causes)], float)

    @property
    def scheme(self) -> InterventionScheme:
        if not self.is_compound:
            return SINGLE_INTERVENTION
        is_varied = tuple((np.ptp(self.intervention_table, axis=1) > 0).tolist())
        other_causes = tuple(name for name, _ in self.other_causes)
        return InterventionScheme(other_causes, self.mediators, is_varied, self.is_difference)

    @abstractmethod
    def evaluate(self, means: Floats) -> Floats:
        """Return the estimand, `(...)`, from interventional `means` of shape `(..., intervention value)`."""

    @abstractmethod
    def compute_gradient(self, means: Floats) -> Floats:
        """Return the derivative of `evaluate` with respect to each of `means`, in the same shape."""

    def to_reported_scale(self, values: Floats) -> Floats:
        """Convert `values` from the scale of `evaluate`."""
        return values

    def from_reported_scale(self, values: Floats) -> Floats:
        """Convert `values` to the scale of `evaluate`."""
        return values

    def report_set(self, values: ValueSet) -> ValueSet:
        """Convert a set from the scale of `evaluate`."""
        return values

    @abstractmethod
    def get_measure(self, binary_outcome: bool) -> str:
        """Return the name of the effect measure, such as "risk difference"."""

    @property
    def slope_factor(self) -> float:
        """The difference in means divided by the slope, where the interventional mean is linear in the cause."""
        reference, comparison = self.intervention_values
        return comparison - reference

    def get_contrast_labels(self, cause_labels: Sequence[str] | None) -> tuple[str, str] | None:
        """Return the labels of the two intervention values, given those of the cause's codes from 0, or None."""
        return _get_labels(self.intervention_values, cause_labels)

    def format_settings(self, cause: str, labels: Mapping[str, Sequence[str]]) -> tuple[str, str]:
        """Return the two compared values as text, such as "0" and "1", or "(0, no)" and "(2, yes)" if it is joint."""
        by_cause = [
            _get_labels(values, labels.get(name)) or [f"{value:g}" for value in values]
            for name, values in ((cause, self.intervention_values), *self.other_causes)
        ]
        reference, comparison = (", ".join(setting) for setting in zip(*by_cause, strict=True))
        return (f"({reference})", f"({comparison})") if self.is_joint else (reference, comparison)

    def format_causes(self, cause: str) -> str:
        """Return such as "dose and diet" for the first `cause` "dose"."""
        return " and ".join([cause, *(name for name, _ in self.other_causes)])

    def format_route(self) -> str:
        """Return such as " through weight" or " not through weight" for a natural effect, and otherwise ""."""
        if self.path is EffectPath.DIRECT:
            return f" not through {' or '.join(self.mediators)}"
        return f" through {' or '.join(self.mediators)}" if self.is_natural else ""

    def format_name(
        self,
        cause: str,
        outcome: str,
        labels: Mapping[str, Sequence[str]] = {},
        binary_outcome: bool = False,
        kind: str = "",
    ) -> str:
        """Return the printed name, such as "effect of dose, from 0 to 2, on death (a risk difference)".

        `labels` are those of each variable's codes. `kind`, such as "average treatment effect", precedes the measure.
        """
        has_settings = self.contrast or self.get_contrast_labels(labels.get(cause))
        change = ", from {} to {},".format(*self.format_settings(cause, labels)) if has_settings else ""
        qualifiers = [kind] if kind else []
        if binary_outcome or self.scale != TotalEffect.scale:
            measure = self.get_measure(binary_outcome)
            qualifiers.append(f"{'an' if measure[0] in 'aeiou' else 'a'} {measure}")
        prefix = "joint " * self.is_joint + f"natural {self.path} " * self.is_natural
        name = f"{prefix}effect of {self.format_causes(cause)}{change} on {outcome}{self.format_route()}"
        return f"{name} ({', '.join(qualifiers)})" if qualifiers else name


def _get_labels(values: Sequence[float], labels: Sequence[str] | None) -> tuple[str, str] | None:
    if labels is None or not {*values} <= {*range(len(labels))}:
        return None
    return labels[int(values[0])], labels[int(values[-1])]


@dataclass(frozen=True)
class TotalEffect(Estimand):
    """E[outcome | do(cause = b)] - E[outcome | do(cause = a)] for the contrast (a, b). Without one, the slope.

    Examples
    --------
    >>> estimand = TotalEffect((1.0, 3.0))
    >>> float(estimand.evaluate(np.array([0.5, 2.0]))), estimand.slope_factor
    (1.5, 2.0)
    >>> estimand.format_name("dose", "response")
    'effect of dose, from 1 to 3, on response'
    """

    scale, null_value = "difference", 0.0

    def evaluate(self, means: Floats) -> Floats:
        return means[..., 1] - means[..., 0]

    def compute_gradient(self, means: Floats) -> Floats:
        return np.broadcast_to([-1.0, 1.0], means.shape)

    def get_measure(self, binary_outcome: bool) -> str:
        return "risk difference" if binary_outcome else "mean difference"


@dataclass(frozen=True)
class MeanRatio(Estimand):
    """E[outcome | do(cause = b)] / E[outcome | do(cause = a)]. `evaluate` gives its logarithm.

    Examples
    --------
    >>> estimand = MeanRatio()
    >>> float(estimand.to_reported_scale(estimand.evaluate(np.array([0.25, 0.5]))))
    2.0
    """

    scale, null_value = "ratio", 1.0
    outcome_range = (0.0, math.inf)

    def evaluate(self, means: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(means[..., 1]) - np.log(means[..., 0])

    def compute_gradient(self, means: Floats) -> Floats:
        return np.array([-1.0, 1.0]) / means

    def to_reported_scale(self, values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(values)

    def from_reported_scale(self, values: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(values, 0))

    def report_set(self, values: ValueSet) -> ValueSet:
        endpoints = self.to_reported_scale(np.array(values.intervals, float)).tolist()
        return ValueSet([(low, high) for low, high in endpoints], values.structural_zero, null_value=self.null_value)

    def get_measure(self, binary_outcome: bool) -> str:
        return "risk ratio" if binary_outcome else "ratio of means"


@dataclass(frozen=True)
class OddsRatio(MeanRatio):
    """The marginal odds ratio of the two interventional means. `evaluate` gives its logarithm.

    Examples
    --------
    >>> estimand = OddsRatio()
    >>> round(float(estimand.to_reported_scale(estimand.evaluate(np.array([0.25, 0.5])))), 6)
    3.0
    """

    scale = "odds-ratio"
    outcome_range = (0.0, 1.0)

    def evaluate(self, means: Floats) -> Floats:
        return logit(means[..., 1]) - logit(means[..., 0])

    def compute_gradient(self, means: Floats) -> Floats:
        return np.array([-1.0, 1.0]) / (means * (1 - means))

    def get_measure(self, binary_outcome: bool) -> str:
        return "odds ratio"


@dataclass(frozen=True)
class InterventionalCurve(Estimand):
    """E[outcome | do(cause = value)] at each of `values`. It is a vector: `evaluate` returns the means themselves.

    Examples
    --------
    >>> InterventionalCurve(values=(0.0, 1.0, 4.0)).intervention_table.tolist()
    [[0.0, 1.0, 4.0]]
    """

    values: tuple[float, ...] = UNIT_CONTRAST
    scale, null_value = "mean", 0.0

    @property
    def intervention_values(self) -> tuple[float, ...]:
        return self.values

    def evaluate(self, means: Floats) -> Floats:
        return means

    def compute_gradient(self, means: Floats) -> Floats:
        return np.ones_like(means)

    def get_measure(self, binary_outcome: bool) -> str:
        return "risk" if binary_outcome else "mean"


SCALES: dict[str, type[Estimand]] = {kind.scale: kind for kind in (TotalEffect, MeanRatio, OddsRatio)}


def build_estimand(
    model: Assumptions, causes: Sequence[str], contrast: Any, population: str = "ate", scale: str = "difference"
) -> Estimand:
    """Return the estimand for the user's options. `complete_estimand` then checks it against the data."""
    return replace(parse_estimand(population, scale), contrast=_resolve_contrast(model, causes, contrast))


def parse_estimand(population: str, scale: str) -> Estimand:
    """Return the estimand, without a contrast, for the options `estimand` and `scale`, or raise `PplciError`."""
    populations = [each.value for each in TargetPopulation]
    for option, value, choices in (("estimand", population, populations), ("scale", scale, list(SCALES))):
        if value not in choices:
            raise PplciError(f"{option} must be one of {format_names(choices)}, not {value!r}.")
    return SCALES[scale](None, TargetPopulation(population))


def _resolve_contrast(model: Assumptions, causes: Sequence[str], contrast: Any) -> Contrast | None:
    if contrast is not None:
        return parse_contrast(contrast)
    if model.linear or not causes:
        return None
    if model.has_linear_means:
        return UNIT_CONTRAST
    return UNIT_CONTRAST if all(model.get_node(cause, ()).family is BINARY for cause in causes) else None


def parse_contrast(contrast: Any) -> Contrast:
    """Return the user's `contrast` as two distinct finite numbers, or raise `PplciError`."""
    reference, comparison = map(parse_number, unpack_contrast(contrast))
    if not math.isfinite(reference - comparison) or reference == comparison:
        raise _build_contrast_error(contrast)
    return reference, comparison


def unpack_contrast(contrast: Any) -> tuple[Any, Any]:
    """Return the two entries of the user's `contrast`, which may be labels, or raise `PplciError`."""
    try:
        reference, comparison = contrast
    except TypeError, ValueError:
        raise _build_contrast_error(contrast) from None
    return reference, comparison


def parse_number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is not numeric."""
    try:
        return float(value)
    except TypeError, ValueError:
        return math.nan


def _build_contrast_error(contrast: Any) -> PplciError:
    return PplciError(
        f"contrast must be two different values of the cause, not {contrast!r}. Labels serve only for one cause that "
        "has them."
    )
