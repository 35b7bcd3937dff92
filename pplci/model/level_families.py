"""The families with finitely many levels: ordinal and categorical."""

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import DataError, ModelError, format_names
from pplci.io.tables.categorical import format_level
from pplci.model.family import Family
from pplci.model.links import Link, Support, Tensor, build_indicator, get_namespace
from pplci.model.parameters import Parameter

MAX_LEVELS = 100
"""Each level has its own parameters, and is a point of every quadrature over the node."""


class LevelFamily(Family):
    """A family that is defined by the probability of each level. Instances are compared by value."""

    source = "Categorical"
    support = Support.LEVELS
    labels: tuple[str, ...] = ()
    """Empty until they are declared, or bound to a column."""
    values: tuple[float, ...] = ()
    """The number in the column for each label: the label itself if all are numbers, and else its index."""

    def with_levels(self, labels: Sequence[object], *, are_coded: bool = False) -> Self:
        """Return the family on these levels. With `are_coded`, even numeric labels are stored as their indices."""
        family = copy.copy(self)
        family.labels = tuple(map(format_level, labels))
        if not 2 <= len(set(family.labels)) == len(labels) <= MAX_LEVELS:
            raise ModelError(
                f"The family {self.name} needs 2 to {MAX_LEVELS} distinct levels, not {format_names(family.labels)}."
            )
        numbers = None if are_coded else parse_increasing_numbers(family.labels)
        family.values = numbers or tuple(map(float, range(len(labels))))
        family.shape = family._declare_shape()
        return family

    @property
    def levels(self) -> dict[str, float]:
        """By label, its value."""
        return dict(zip(self.labels, self.values, strict=True))

    @property
    def is_coded(self) -> bool:
        """Whether the column holds indices of the labels, and not the labels themselves."""
        return tuple(map(format_level, self.values)) != self.labels

    def __copy__(self) -> Self:
        family = object.__new__(type(self))
        vars(family).update(vars(self))
        return family

    def _declare_shape(self) -> dict[str, Parameter]:
        raise NotImplementedError

    def build_probabilities(self, predictor: Tensor, shape: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the probability of each level."""
        raise NotImplementedError

    def bind(self, values: Floats, labels: tuple[str, ...] | None) -> Family:
        """A declared level that does not occur is dropped, as its parameter has no finite estimate."""
        distinct = np.unique(values)
        if not 2 <= len(distinct) <= MAX_LEVELS:
            raise DataError(f"it must hold 2 to {MAX_LEVELS} distinct values, not {len(distinct):,}")
        if labels is not None:
            family = self.with_levels(labels, are_coded=True)
        else:
            family = copy.copy(self) if self.labels else self.with_levels(distinct.tolist())
        occurring = [level for level in zip(family.labels, family.values, strict=True) if level[1] in distinct]
        if len(occurring) == len(distinct):
            family.labels, family.values = zip(*occurring, strict=True)
            family.shape = family._declare_shape()
        return family

    def encode(self, values: Tensor) -> Tensor:
        return sum(index * build_indicator(values, value) for index, value in enumerate(self.values))

    def decode(self, draws: Tensor) -> Tensor:
        return sum(np.float64(value) * build_indicator(draws, index) for index, value in enumerate(self.values))

    def contains(self, values: Floats) -> Mask:
        return np.isin(values, self.values)

    def distribution(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        probabilities = pt.broadcast_arrays(*map(pt.as_tensor, self.build_probabilities(predictor, shape)))
        return pm.Categorical.dist(p=pt.stack(probabilities, axis=-1))

    def build_log_likelihood(
        self, observed: Tensor, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]
    ) -> Tensor:
        import pytensor.tensor as pt

        return pt.log(self._select_probability(observed, predictor, shape))

    def _select_probability(self, values: Tensor, predictor: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        levels = zip(self.values, self.build_probabilities(predictor, shape), strict=True)
        return sum(probability * build_indicator(values, value) for value, probability in levels)

    def build_mean(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        levels = zip(self.values, self.build_probabilities(predictor, shape), strict=True)
        return sum(probability * np.float64(value) for value, probability in levels)

    def draw(self, rng: np.random.Generator, predictor: Floats, scale: Floats, shape: Mapping[str, Floats]) -> Floats:
        uniform = rng.random(predictor.shape)
        cumulative = accumulate(self.build_probabilities(predictor, shape)[:-1])
        return np.array(self.values)[sum((uniform >= bound).astype(int) for bound in cumulative)]

    def build_rule(self, order: int, max_count: float) -> tuple[Floats, Floats]:
        return np.array(self.values), np.ones(len(self.values))

    def build_quadrature(
        self, points: Tensor, weights: Tensor, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        return points, weights * self._select_probability(points, predictor, shape)

    def _get_key(self) -> tuple[object, ...]:
        return type(self), self.name, self.labels, self.values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LevelFamily) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())


class Ordinal(LevelFamily):
    """Ordered levels, by the cumulative link model. An effect on such a variable is on its mean code.

    `noise="ordinal"` is `Ordinal()`. P(y <= k) is the inverse link of `cutpoint[k] - predictor`. The predictor has
    an intercept, so the first cutpoint is 0, and the parameter `gap[k]` is `cutpoint[k] - cutpoint[k - 1]`.

    Parameters
    ----------
    levels
        From lowest to highest. A column of text needs them, unless it is an ordered pandas categorical. Its codes
        are then 0, 1 and so on. By default they are the distinct numbers of the column.
    link
        "logit" for proportional odds, "probit" or "cloglog".

    Raises
    ------
    ModelError
        If the link is another, or the levels are not 2 to 100 distinct labels.

    Examples
    --------
    >>> pain = pplci.Ordinal(["none", "mild", "severe"], link="probit")
    >>> pain, list(pain.shape)
    (ordinal-probit, ['gap[1]'])
    """

    def __init__(self, levels: Sequence[object] | None = None, link: str = "logit") -> None:
        self.cumulative_link = Link.parse(link)
        if self.cumulative_link.default_parameter.upper != 1:
            raise ModelError(f"An ordinal link is 'logit', 'probit' or 'cloglog', not {link!r}.")
        self.name = "ordinal" if self.cumulative_link is Link.LOGIT else f"ordinal-{self.cumulative_link.value}"
        if levels is not None:
            vars(self).update(vars(self.with_levels(levels)))

    def _declare_shape(self) -> dict[str, Parameter]:
        gap = Parameter(min(1.0, 5 / len(self.labels)), spread=5.0, lower=0.0)
        return {f"gap[{index}]": gap for index in range(1, len(self.labels) - 1)}

    def build_probabilities(self, predictor: Tensor, shape: Mapping[str, Tensor]) -> list[Tensor]:
        gaps = [shape[name] for name in self.shape]
        margins = [cutpoint - predictor for cutpoint in accumulate(gaps, initial=0.0)]
        xp, cdf = get_namespace(*margins), self.cumulative_link.apply_inverse
        if self.cumulative_link is Link.LOGIT:
            # A product has no cancellation in the upper tail.
            bounds = zip(pairwise(margins), gaps, strict=True)
            inner = [cdf(upper) * cdf(-lower) * -xp.expm1(-gap) for (lower, upper), gap in bounds]
            return [cdf(margins[0]), *inner, cdf(-margins[-1])]

        def compute_survival(margin: Tensor) -> Tensor:
            return cdf(-margin) if self.cumulative_link is Link.PROBIT else xp.exp(-xp.exp(margin))

        inner = [
            xp.switch(lower > 0, compute_survival(lower) - compute_survival(upper), cdf(upper) - cdf(lower))
            for lower, upper in pairwise(margins)
        ]
        return [cdf(margins[0]), *inner, compute_survival(margins[-1])]

    def estimate_predictor(self, values: Floats) -> float:
        return -float(self.cumulative_link.apply(((values == self.values[0]).sum() + 0.5) / (values.size + 1)))


class Categorical(LevelFamily):
    """Unordered levels, by multinomial logistic regression with the first level as the reference.

    The main predictor is the log odds of the second level. Each further level has a shape parameter `logit[label]`,
    which a node predicts from the same terms.
    """

    name = "categorical"
    outcome_level: str | None = None
    """The label whose probability is the mean."""

    def __init__(self) -> None:
        pass

    def _declare_shape(self) -> dict[str, Parameter]:
        return {f"logit[{label}]": Parameter(0.0, spread=5.0) for label in self.labels[2:]}

    def with_outcome_level(self, label: str) -> Self:
        family = copy.copy(self)
        family.outcome_level = label
        return family

    def build_probabilities(self, predictor: Tensor, shape: Mapping[str, Tensor]) -> list[Tensor]:
        logits = [predictor, *(shape[name] for name in self.shape)]
        xp, log_total = get_namespace(*logits), 0.0
        for logit in logits:
            log_total = log_total + xp.softplus(logit - log_total)
        return [xp.exp(logit - log_total) for logit in (0.0, *logits)]

    def build_mean(self, predictor: Tensor, scale: Tensor, shape: Mapping[str, Tensor]) -> Tensor:
        if self.outcome_level is None:
            return super().build_mean(predictor, scale, shape)
        return self.build_probabilities(predictor, shape)[self.labels.index(self.outcome_level)]

    def estimate_predictor(self, values: Floats) -> float:
        reference_count, count = ((values == value).sum() + 0.5 for value in self.values[:2])
        return float(np.log(count / reference_count))

    def _get_key(self) -> tuple[object, ...]:
        return *super()._get_key(), self.outcome_level


def parse_increasing_numbers(labels: Sequence[str]) -> tuple[float, ...] | None:
    """Return the labels as numbers, or None unless they are numbers in increasing order."""
    try:
        numbers = tuple(map(float, labels))
    except ValueError:
        return None
    return numbers if all(lower < upper for lower, upper in pairwise(numbers)) else None
