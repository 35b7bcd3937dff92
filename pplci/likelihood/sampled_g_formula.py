"""The g-formula along one order of the mediators, by importance sampling. This module loads PyTensor.

An unknown graph has too many orders to compile a `GFormula` for each. Here the mediators are drawn once, at the
maximum-likelihood point. At any other point the draws are reweighted, so the estimand is smooth in the parameters.
"""

from collections.abc import Mapping

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.likelihood.nodes import JointLikelihood
from pplci.likelihood.regression import Regression, simulate_mediators
from pplci.model.estimand import Estimand

MIN_DRAW_COUNT = 2048
"""Of the mediators, for each intervention. Each row of the population has at least one draw."""
_MIN_EFFECTIVE_DRAW_COUNT = 30
"""With a smaller effective sample size the estimand is NaN, so that a profile fails and its set widens."""


class SampledGFormula:
    """A `DifferentiableFunction` of a point of `joint`, whose terms are the mediators in order, and then the outcome.

    Attributes
    ----------
    row_indices
        `(draw,)`: the row of the sample that supplies each draw's other variables.
    means, influence
        At `point`: the interventional means, and each draw's share of the estimand's error, `(draw,)`.
    """

    def __init__(
        self,
        joint: JointLikelihood,
        point: Floats,
        estimand: Estimand,
        cause: str,
        columns: Mapping[str, Floats],
        covariates: Floats,
        population_rows: Ints,
    ) -> None:
        """`columns`, each `(row,)`, and `covariates`, `(column, row)`, are those of the whole sample."""
        self._joint, self._estimand = joint, estimand
        self._regressions = regressions = [Regression(term.node) for term in joint.indices]
        repeat_count = -(-MIN_DRAW_COUNT // len(population_rows)) if len(regressions) > 1 else 1
        self.row_indices = rows = np.repeat(population_rows, repeat_count)
        parameters = [term.compute_natural_values(point[indices][None]) for term, indices in joint.indices.items()]
        inputs, covariates = {name: column[rows] for name, column in columns.items()}, covariates[:, rows]
        arms = [
            simulate_mediators(
                regressions[:-1], parameters[:-1], inputs | {cause: np.full(len(rows), value)}, covariates, 0
            )
            for value in estimand.intervention_values
        ]
        # The interventions are concatenated along the axis of the rows.
        self._values = {name: np.concatenate([arm[name].ravel() for arm in arms]) for name in arms[0]}
        covariates = np.tile(covariates, len(arms))
        self._designs = [
            np.reshape(each.list_columns(self._values, covariates), (-1, covariates.shape[1])) for each in regressions
        ]
        arguments = self._compute_arguments(parameters)
        self._proposal_log_densities = self._compute_log_densities(arguments)
        outcomes = regressions[-1].compute_means(arguments[-1]).reshape(len(arms), -1)
        self.means = outcomes.mean(axis=1)
        self.influence = estimand.compute_gradient(self.means) @ (outcomes - self.means[:, None]) / len(rows)
        self._cached = point, self._differentiate_estimand(point)

    def _compute_arguments(self, parameters: list[Floats]) -> list[list[Floats]]:
        return [
            regression.compute_arguments(values, design, design.shape[1])
            for regression, values, design in zip(self._regressions, parameters, self._designs, strict=True)
        ]

    def _compute_log_densities(self, arguments: list[list[Floats]]) -> Floats:
        """Return `(intervention value, draw)`: the joint log density of the mediators."""
        total = np.zeros((1, self._designs[0].shape[1]))
        for regression, own_arguments in zip(self._regressions[:-1], arguments, strict=False):
            total += regression.compute_log_densities(self._values[regression.node.name], own_arguments)
        return total.reshape(-1, len(self.row_indices))

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        return self._cached[1] if point is self._cached[0] else self._differentiate_estimand(point)

    @np.errstate(all="ignore")
    def _differentiate_estimand(self, point: Floats) -> tuple[float, Floats]:
        natural = [term.compute_natural_parameters(point[indices]) for term, indices in self._joint.indices.items()]
        arguments = self._compute_arguments([values[None] for values, _ in natural])
        log_weights = self._compute_log_densities(arguments) - self._proposal_log_densities
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        if len(natural) > 1 and not (weights**2).sum(axis=1).max() < 1 / _MIN_EFFECTIVE_DRAW_COUNT:
            return np.nan, np.full(len(point), np.nan)
        outcomes = self._regressions[-1].compute_means(arguments[-1]).reshape(weights.shape)
        means = (weights * outcomes).sum(axis=1)
        outcome_cotangent = self._estimand.compute_gradient(means)[:, None] * weights
        mediator_cotangent = outcome_cotangent * (outcomes - means[:, None])
        gradients = []
        for index, (regression, (_, jacobian)) in enumerate(zip(self._regressions, natural, strict=True)):
            is_outcome = index == len(natural) - 1
            cotangent = (outcome_cotangent if is_outcome else mediator_cotangent).reshape(1, -1)
            observed = None if is_outcome else self._values[regression.node.name]
            gradients.append(
                regression.backpropagate_weights(cotangent, observed, arguments[index], self._designs[index]) @ jacobian
            )
        return float(self._estimand.evaluate(means)), np.concatenate(gradients)
