"""The grid on which the g-formula integrates: a product of quadrature rules, or fixed quasi-Monte Carlo points."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt

from pplci.errors import BudgetError, ModelError
from pplci.model.family import Family
from pplci.model.links import Tensor

MAX_GRID_SIZE = 2_000_000
"""The limit on the points in the product of all quadrature rules."""
MAX_TOTAL_GRID_SIZE = 20_000_000
"""The limit on those points, summed over all patterns."""
QUADRATURE_ORDERS = (3, 4, 6, 9, 14, 21, 32, 48, 72, 108)
"""Tried in turn. Each is about 1.5 times the previous one."""
_TOLERANCE_FACTOR_AT_LIMIT = 1000
"""If no higher order is within the limits, this multiple of the tolerance is accepted."""
_MAX_CONTINUOUS_GRID_SIZE = 4096
"""If the product of the continuous variables' rules of the third order is larger, they share Sobol' points."""
_SOBOL_SIZES = (16, 64, 256, 1024, 4096, 16384)
"""The points of one pattern. Patterns take different blocks of the sequence, so that their errors average out."""
_MAX_TOTAL_SOBOL_GRID_SIZE = 10_000
"""Past this many points times patterns, a larger size is tried only while the error is large."""
_SOBOL_TOLERANCE_FACTOR = 10
"""The error of Sobol' points falls only about in proportion to their number, so they get a larger tolerance."""
_COMPARISON_SEEDS = (1, 2, 3, 4)


class QuadratureRule(NamedTuple):
    """Integrates over one axis of the grid. Both arrays are `(variable, point)`, or `(variable, point, block)`."""

    points: Tensor
    weights: Tensor


class Quadrature:
    """Integrates over `variables`, each a family and the name of its node.

    Attributes
    ----------
    axes
        By axis of the grid, the indices of its variables. Only the axis of Sobol' points has more than one.
    """

    def __init__(self, variables: Sequence[tuple[Family, str]]) -> None:
        self._variables = variables
        continuous = [index for index, (family, _) in enumerate(variables) if not family.discrete]
        sizes = (len(variables[index][0].build_rule(QUADRATURE_ORDERS[2], 0)[0]) for index in continuous)
        self._shared = continuous if math.prod(sizes) > _MAX_CONTINUOUS_GRID_SIZE else []
        self.axes = [[index] for index in range(len(variables)) if index not in self._shared]
        self.axes += [self._shared] if self._shared else []

    def create_symbolic_rules(self) -> list[QuadratureRule]:
        return [QuadratureRule(*(pt.dtensor3s if axis is self._shared else pt.dmatrices)(2)) for axis in self.axes]

    def build_rules(
        self, order: int, max_counts: Mapping[str, float], sobol_size: int = _SOBOL_SIZES[0], seed: int = 0
    ) -> list[QuadratureRule]:
        """Return a rule for each of `axes`. `max_counts` holds each count's largest plausible value."""
        rules = []
        for axis in self.axes:
            variables = [self._variables[index] for index in axis]
            if axis is self._shared:
                from scipy.stats import qmc

                # The shift keeps every coordinate strictly inside (0, 1).
                sequence = qmc.Sobol(len(axis), bits=30, rng=seed).random(max(sobol_size, _SOBOL_SIZES[-1])) + 2.0**-31
                uniforms = sequence.reshape(-1, sobol_size, len(axis)).T
                parts = [family.build_sample_rule(row) for (family, _), row in zip(variables, uniforms, strict=True)]
            else:
                parts = [family.build_rule(order, max_counts.get(name, 0)) for family, name in variables]
            rules.append(QuadratureRule(*map(np.array, zip(*parts, strict=True))))
        return rules

    def select_rules(
        self,
        evaluate: Callable[[list[QuadratureRule]], float],
        max_counts: Mapping[str, float],
        tolerance: float,
        pattern_count: int,
        outcome: str,
    ) -> tuple[list[QuadratureRule], float]:
        """Return the smallest rules at which `evaluate` is accurate to `tolerance`, and its estimated error."""
        select = self._select_sobol_size if self._shared else self._select_order
        tolerance *= _SOBOL_TOLERANCE_FACTOR if self._shared else 1
        rules, error = select(evaluate, max_counts, tolerance, pattern_count)
        if not error <= 2 * _TOLERANCE_FACTOR_AT_LIMIT * tolerance:
            raise ModelError(
                f"The mean of {outcome!r} under the intervention cannot be integrated accurately. It may not "
                "exist: look for a pole in a mechanism, or heavy-tailed noise inside a power or an exponential."
            )
        return rules, error

    def _select_order(
        self,
        evaluate: Callable[[list[QuadratureRule]], float],
        max_counts: Mapping[str, float],
        tolerance: float,
        pattern_count: int,
    ) -> tuple[list[QuadratureRule], float]:
        """An order is compared with the next two."""
        candidates: list[list[QuadratureRule]] = []
        values: list[float] = []
        for order in QUADRATURE_ORDERS:
            rules = self.build_rules(order, max_counts)
            if candidates and count_grid_points(rules) == count_grid_points(candidates[-1]):
                return rules, 0.0  # Every sum is over finitely many values.
            if not _is_within_limits(rules, pattern_count):
                break
            candidates.append(rules)
            values.append(evaluate(rules))
            value_range = float(np.ptp(values[-3:]))
            if len(values) >= 3 and value_range <= tolerance:
                return candidates[-3], value_range
        if len(values) < 2:
            raise _build_budget_error(rules)
        # Doubled, as the highest order has an error of its own.
        return candidates[-2], 2 * abs(values[-1] - values[-2])

    def _select_sobol_size(
        self,
        evaluate: Callable[[list[QuadratureRule]], float],
        max_counts: Mapping[str, float],
        tolerance: float,
        pattern_count: int,
    ) -> tuple[list[QuadratureRule], float]:
        """A point set is compared with other scrambles, which are larger and extend the support of each count."""
        order, higher_order = QUADRATURE_ORDERS[1:3]
        for size in _SOBOL_SIZES:
            rules = self.build_rules(order, max_counts, size)
            if not _is_within_limits(rules, pattern_count):
                raise _build_budget_error(rules)
            others = [
                evaluate(self.build_rules(higher_order, max_counts, 4 * size, seed)) for seed in _COMPARISON_SEEDS
            ]
            error = 2 * float(np.sqrt(np.mean((np.array(others) - evaluate(rules)) ** 2)))
            next_size = 4 * count_grid_points(rules) * pattern_count
            factor = _TOLERANCE_FACTOR_AT_LIMIT if next_size > _MAX_TOTAL_SOBOL_GRID_SIZE else 1
            if error <= factor * tolerance or next_size > MAX_GRID_SIZE:
                break
        return rules, error


def count_grid_points(rules: Sequence[QuadratureRule]) -> int:
    return math.prod(rule.points.shape[1] for rule in rules)


def _is_within_limits(rules: Sequence[QuadratureRule], pattern_count: int) -> bool:
    return count_grid_points(rules) <= min(MAX_GRID_SIZE, MAX_TOTAL_GRID_SIZE / pattern_count)


def _build_budget_error(rules: Sequence[QuadratureRule]) -> BudgetError:
    return BudgetError(
        f"The effect is a sum over {count_grid_points(rules):,} combinations of its mediators' values, which is past "
        "the limit. Leave discrete mediators out of the graph, with edges from their parents to their children."
    )
