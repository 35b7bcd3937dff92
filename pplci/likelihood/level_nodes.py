"""Closed-form derivatives for the `NodeLikelihood` of a categorical or a proportional-odds node."""

from functools import cached_property

import numpy as np

from pplci.arrays import Floats
from pplci.likelihood.nodes import NodeLikelihood
from pplci.model.level_families import Categorical, Ordinal
from pplci.model.links import Link
from pplci.model.node import Node
from pplci.numerics.newton import NO_SMOOTHING, Derivatives


def build_node_likelihood(node: Node, parents: Floats, observed: Floats, covariates: Floats) -> NodeLikelihood:
    """Return the `NodeLikelihood` of any node whose only further predictors are a categorical family's."""
    if isinstance(node.family, Categorical):
        return _MultinomialLikelihood(node, parents, observed, covariates)
    is_logit = isinstance(node.family, Ordinal) and node.family.cumulative_link is Link.LOGIT
    return (_ProportionalOddsLikelihood if is_logit else NodeLikelihood)(node, parents, observed, covariates)


class _MultinomialLikelihood(NodeLikelihood):
    """A categorical node, which has a predictor for each level but the first. Its derivatives have a closed form."""

    is_nonsmooth = False

    @cached_property
    def _indicators(self) -> Floats:
        """`(predictor, observation)`."""
        assert isinstance(self.node.family, Categorical)
        return (np.array(self.node.family.values)[1:, None] == self.observed).astype(float)

    def _compute_probabilities(self, point: Floats) -> tuple[float, Floats]:
        """Return the log-likelihood, and the probabilities by `(predictor, observation)`."""
        logits = point.reshape(len(self._indicators), -1) @ self.design
        shift = logits.max(axis=0, initial=0.0)
        odds = np.exp(logits - shift)
        total = odds.sum(axis=0) + np.exp(-shift)
        return float(np.vdot(self._indicators, logits) - (shift + np.log(total)).sum()), odds / total

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        return self._compute_probabilities(point)[0]

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        value, probabilities = self._compute_probabilities(point)
        weighted = (probabilities[:, None] * self.design).reshape(len(point), self.observation_count)
        hessian = weighted @ weighted.T
        for start in self.predictor_starts:
            block = slice(start, start + self.mean_parameter_count)
            hessian[block, block] -= weighted[block] @ self.design.T
        return Derivatives(value, ((self._indicators - probabilities) @ self.design.T).ravel(), hessian)


class _ProportionalOddsLikelihood(NodeLikelihood):
    """A fast path. A level's probability is sigmoid(upper margin) sigmoid(-lower margin) (1 - exp(-gap)).

    The margins are linear in the coefficients and the gaps, so the first two factors form a logistic regression.
    """

    is_nonsmooth = False

    @cached_property
    def _margins_and_counts(self) -> tuple[Floats, Floats]:
        """The signed margins' design, `(parameter, margin)`, and the observations in each gap's level."""
        assert isinstance(self.node.family, Ordinal)
        levels = np.searchsorted(self.node.family.values, self.observed)
        gap_levels = np.arange(1, len(self.node.family.values) - 1)[:, None]
        upper = np.vstack((-self.design, gap_levels <= levels))[:, levels <= len(gap_levels)]
        lower = np.vstack((self.design, -1.0 * (gap_levels < levels)))[:, levels > 0]
        return np.hstack((upper, lower)), (gap_levels == levels).sum(axis=1)

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        return self.differentiate(point).value

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        (design, counts), constrained = self._margins_and_counts, self.transform.constrain(point)
        margins, gaps = constrained.values @ design, constrained.values[self.mean_parameter_count :]
        tails = np.exp(-np.abs(margins))
        value = (np.minimum(margins, 0) - np.log1p(tails)).sum() + counts @ np.log(-np.expm1(-gaps))
        gradient = design @ (np.where(margins > 0, tails, 1.0) / (1 + tails))
        hessian = -(design * (tails / (1 + tails) ** 2)) @ design.T
        indices, reciprocals = np.arange(self.mean_parameter_count, len(point)), 1 / np.expm1(gaps)
        gradient[indices] += counts * reciprocals
        hessian[indices, indices] -= counts * reciprocals * (1 + reciprocals)
        return constrained.convert_derivatives(Derivatives(float(value), gradient, hessian))
