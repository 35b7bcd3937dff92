"""The log-likelihood of the parameters alone, with any random effects integrated out, and its gradient.

One formula serves every case: adaptive Gauss-Hermite quadrature about the effects' mode. With one node it is Laplace's
approximation, which is exact where the effects are linear and Gaussian. Second and third derivatives are differences of
PyTensor's gradient, along one direction for each round of elimination.
"""

from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import logsumexp, softmax

from pplci.arrays import Floats, Ints, Mask
from pplci.errors import ModelError, UnsolvedError, format_names
from pplci.likelihood.compiled.graph import Gradients, ModelGraph
from pplci.likelihood.compiled.sparsity import EffectStructure
from pplci.numerics.newton import SMOOTHING_WIDTHS

_NODE_COUNTS = (3, 5, 9, 15, 25, 41, 65, 101, 161, 255)
_QUADRATURE_TOLERANCE = 1e-3
"""In log-likelihood. Only the change in this error between the maximum and an endpoint moves the endpoint."""
_HESSIAN_STEP = 1e-3
_THIRD_DERIVATIVE_STEP = 1e-2
"""Both steps are in conditional standard deviations of the effects."""
_MODE_TOLERANCE = 1e-17
"""Of the squared Newton decrement for each effect. The log-determinant has a first-order error in the mode."""
_STALLED_MODE_TOLERANCE = 1e-9
_MAX_MODE_ITERATIONS = 100
_MAX_CURVATURE_CHANGE = 10
"""If the curvature has grown by more, the difference step was too long, and the Hessian is computed again."""
_LINEARITY_TOLERANCE = 1e-9
_MAX_SMOOTHING_EFFECT = 0.5
"""In log-likelihood. Each effect at a nondifferentiable point changes it by about 2 over a hundredfold width."""


class Integration(Enum):
    """How the random effects are integrated out. The value is the phrase that results print."""

    EXACT = "exactly"
    QUADRATURE = "by adaptive Gauss-Hermite quadrature"
    LAPLACE = "by Laplace's approximation"


class ConditionalLikelihood:
    """The sum of the terms in `term_mask`, `(term,)`, or of all. Without random effects, that is the likelihood."""

    def __init__(self, graph: ModelGraph, term_mask: Mask | None = None) -> None:
        self.graph = graph
        self._term_mask = term_mask
        self.node_count = 1
        """Of the quadrature over each random effect."""

    def evaluate_terms(self, point: Floats, effects: Floats, smoothing: float) -> Floats:
        return self._apply_mask(self.graph.evaluate(point, effects, smoothing))

    def differentiate_terms(
        self, point: Floats, effects: Floats, smoothing: float, weights: Floats | None = None
    ) -> Gradients:
        if self._term_mask is not None:
            weights = self._term_mask * (1.0 if weights is None else weights)
        gradients = self.graph.differentiate(point, effects, smoothing, weights)
        return gradients._replace(terms=self._apply_mask(gradients.terms))

    def _apply_mask(self, terms: Floats) -> Floats:
        return terms if self._term_mask is None else np.where(self._term_mask, terms, 0.0)

    def evaluate(self, point: Floats, smoothing: float) -> float:
        return float(self.evaluate_terms(point, self.graph.initial_effects, smoothing).sum())

    def differentiate(self, point: Floats, smoothing: float) -> tuple[float, Floats]:
        terms, gradient, _ = self.differentiate_terms(point, self.graph.initial_effects, smoothing)
        return float(terms.sum()), gradient

    def select_rows(self, rows: slice | Ints) -> ConditionalLikelihood:
        """Return the likelihood of `ModelGraph.select_rows`."""
        if (mask := self._term_mask) is not None:
            mask = np.concatenate(
                [mask[each.indices].reshape(each.shape)[rows].ravel() for each in self.graph.term_blocks]
            )
        return ConditionalLikelihood(self.graph.select_rows(rows), mask)

    def draw_subsample(self) -> ConditionalLikelihood | None:
        """Return the likelihood of a few of the rows, if that is much cheaper and can be built."""
        return None

    def refine_quadrature(self, point: Floats) -> bool:
        """Make the approximation precise enough near `point`, and return whether that changed it."""
        return False


class _Precision:
    """The effects' negative Hessian H, factorized. Raises `LinAlgError` unless it is positive definite."""

    def __init__(self, structure: EffectStructure, diagonal: Floats, off_diagonal: Floats) -> None:
        self._rounds, self.diagonal = structure.rounds, diagonal
        self._pivots, self._factor = diagonal, None
        if len(off_diagonal) and np.isfinite(diagonal.sum() + off_diagonal.sum()):
            self._order = np.argsort(structure.rounds, kind="stable")
            ranks = np.argsort(self._order)
            rows, columns = ranks[structure.earlier], ranks[structure.later]
            entries = np.concatenate((off_diagonal, off_diagonal, diagonal))
            indices = np.concatenate((rows, columns, ranks)), np.concatenate((columns, rows, ranks))
            try:
                self._factor = splu(sparse.csc_array((entries, indices)), "NATURAL", 0, options={"SymmetricMode": True})
            except RuntimeError as error:
                raise np.linalg.LinAlgError from error
            self._pivots = self._factor.U.diagonal()
        if not (np.isfinite(self._pivots.sum() + off_diagonal.sum()) and (self._pivots > 0).all()):
            raise np.linalg.LinAlgError
        self.log_determinant = float(np.log(self._pivots).sum())

    def solve(self, vector: Floats) -> Floats:
        if self._factor is None:
            return vector / self.diagonal
        solution = np.empty_like(vector)
        solution[self._order] = self._factor.solve(vector[self._order])
        return solution

    @cached_property
    def directions(self) -> Floats:
        """`(round, effect)`: the columns of a square root of H^-1, summed within each round.

        Columns of one round share no term, so a sum of second derivatives along these is a trace with H^-1.
        """
        if self._factor is None:
            return 1 / np.sqrt(self.diagonal[None])
        permutation = self._factor.perm_c
        roots = np.zeros((len(permutation), self._rounds.max() + 1))
        roots[permutation, self._rounds[self._order]] = np.sqrt(self._pivots[permutation])
        columns = np.empty_like(roots)
        columns[self._order] = (self._factor.L @ roots)[permutation]
        return self.solve(columns).T


class _Mode(NamedTuple):
    effects: Floats
    precision: _Precision
    gradients: Gradients


class MarginalLikelihood(ConditionalLikelihood):
    """Each mode search starts from the previous mode. The value is NaN where no mode is found."""

    def __init__(self, graph: ModelGraph, structure: EffectStructure, term_mask: Mask | None = None) -> None:
        super().__init__(graph, term_mask)
        self._structure = structure
        self._round_masks = structure.rounds == np.arange(structure.round_count)[:, None]
        self._previous: _Mode | None = None
        self._previous_key: tuple[bytes, float] | None = None
        if self._has_linear_gradient():
            self.integration = Integration.EXACT
        elif structure.round_count == 1 and structure.term_groups is not None:
            self.integration = Integration.QUADRATURE
        else:
            self.integration = Integration.LAPLACE
        if graph.is_nonsmooth:
            self._require_curvature()

    def _require_curvature(self) -> None:
        """At a nondifferentiable mode, the curvature depends on the smoothing, and says nothing about the integral."""
        with np.errstate(all="ignore"):
            coarse, fine = (
                self.evaluate(self.graph.initial_point, smoothing) for smoothing in SMOOTHING_WIDTHS[[2, 4]]
            )
        if not abs(coarse - fine) < _MAX_SMOOTHING_EFFECT:
            raise ModelError(
                f"{format_names(self.graph.roles.random_effects)} cannot be integrated out, as the log density has "
                "nondifferentiable points in it, like those of a Laplace distribution. Use a smooth distribution "
                "such as Student's t, or treat the effects as fixed."
            )

    def _has_linear_gradient(self) -> bool:
        rng, graph = np.random.default_rng(0), self.graph
        point = graph.initial_point + 0.01 * rng.random(len(graph.initial_point))
        start, step = rng.standard_normal((2, len(graph.initial_effects)))
        first, middle, last = (
            self.differentiate_terms(point, graph.initial_effects + start + length * step, SMOOTHING_WIDTHS[0]).effects
            for length in (0, 3, 6)
        )
        tolerance = _LINEARITY_TOLERANCE * np.abs(last - first).max() + 1e-14 * np.abs(middle).max()
        return bool(np.abs(first - 2 * middle + last).max() <= tolerance)

    def refine_quadrature(self, point: Floats) -> bool:
        if self.integration is not Integration.QUADRATURE:
            return False
        previous_count = self.node_count
        candidates, value = [count for count in _NODE_COUNTS if count >= previous_count], np.nan
        for index, self.node_count in enumerate(candidates):
            coarser_value, value = value, self.evaluate(point, SMOOTHING_WIDTHS[-1])
            if abs(value - coarser_value) < _QUADRATURE_TOLERANCE:
                self.node_count = candidates[index - 1]
                return self.node_count != previous_count
        raise UnsolvedError(
            f"The integral over {format_names(self.graph.roles.random_effects)} did not converge with "
            f"{self.node_count} quadrature nodes, as happens when the groups alone predict a discrete outcome."
        )

    def _factorize_precision(
        self, point: Floats, effects: Floats, smoothing: float, gradient: Floats, scales: Floats
    ) -> _Precision:
        """Differentiate `gradient` once for each round. A Hessian that is not negative definite is damped."""
        structure, is_exact = self._structure, self.integration is Integration.EXACT
        steps = scales if is_exact else _HESSIAN_STEP * scales
        changes = np.empty(self._round_masks.shape)
        for index, step in enumerate(self._round_masks * steps):
            forward = self.differentiate_terms(point, effects + step, smoothing).effects
            if is_exact:
                changes[index] = gradient - forward
            else:
                changes[index] = (self.differentiate_terms(point, effects - step, smoothing).effects - forward) / 2
        diagonal = changes[structure.rounds, np.arange(len(effects))] / steps
        off_diagonal = changes[structure.rounds[structure.later], structure.earlier] / steps[structure.later]
        try:
            return _Precision(structure, diagonal, off_diagonal)
        except np.linalg.LinAlgError:
            damped = _Precision(structure, np.abs(diagonal) + 1, off_diagonal[:0])
            damped.log_determinant = np.nan
            return damped

    def _find_mode(self, point: Floats, smoothing: float) -> _Mode | None:
        key = (point.tobytes(), smoothing)
        if key == self._previous_key:
            return self._previous
        starts = [(self.graph.initial_effects, None)]
        for effects, precision in starts if self._previous is None else [self._previous[:2], *starts]:
            try:
                mode = self._maximize_effects(point, smoothing, effects, precision)
            except np.linalg.LinAlgError:
                continue
            if mode is not None and np.isfinite(mode.precision.log_determinant):
                self._previous, self._previous_key = mode, key
                return mode
        return None

    def _maximize_effects(
        self, point: Floats, smoothing: float, effects: Floats, precision: _Precision | None
    ) -> _Mode | None:
        """Newton's method. It keeps a factorization while that converges fast, and ends with the one at the mode."""
        gradients, is_exact = self.differentiate_terms(point, effects, smoothing), self.integration is Integration.EXACT
        is_current, previous_decrement = False, 0.0 if is_exact else np.inf
        tolerance, min_rate = _MODE_TOLERANCE * len(effects), 0.01 ** (1 / self._structure.round_count)
        for _ in range(_MAX_MODE_ITERATIONS):
            value, gradient = gradients.terms.sum(), gradients.effects
            if not np.isfinite(value + gradient.sum()):
                return None
            decrement = np.inf if precision is None else float(gradient @ precision.solve(gradient))
            if precision is None or (not is_current and not tolerance < decrement < min_rate * previous_decrement):
                scales = np.ones(len(effects)) if precision is None else 1 / np.sqrt(precision.diagonal)
                precision = self._factorize_precision(point, effects, smoothing, gradient, scales)
                is_current = is_exact or float((scales**2 * precision.diagonal).max()) < _MAX_CURVATURE_CHANGE
                decrement = float(gradient @ precision.solve(gradient))
            has_stalled = previous_decrement / 2 < decrement < _STALLED_MODE_TOLERANCE
            if is_current and (decrement <= tolerance or has_stalled):
                return _Mode(effects, precision, gradients)
            step, rounding_error = precision.solve(gradient), 1e-13 * np.abs(gradients.terms).sum()
            for _ in range(_MAX_MODE_ITERATIONS // 4):
                gradients = self.differentiate_terms(point, effects + step, smoothing)
                if gradients.terms.sum() >= value - rounding_error:
                    break
                step = step / 4
            else:
                return None
            effects, previous_decrement = effects + step, decrement
            is_current = is_current and (is_exact or decrement < _STALLED_MODE_TOLERANCE * 1e-3)
        return None

    def _integrate_effects(self, point: Floats, smoothing: float, mode: _Mode) -> tuple[float, Floats]:
        """Return the log-likelihood, and each node's share of each group's integral, `(node, group)`."""
        log_volume = (len(mode.effects) * np.log(2 * np.pi) - mode.precision.log_determinant) / 2
        value, term_groups = float(mode.gradients.terms.sum() + log_volume), self._structure.term_groups
        if self.node_count == 1:
            return value, np.empty(0)
        assert term_groups is not None
        nodes, weights = hermegauss(self.node_count)
        log_ratios = np.zeros((len(nodes), len(mode.effects)))
        for index in np.flatnonzero(np.abs(nodes) > 1e-9):
            terms = self.evaluate_terms(point, mode.effects + nodes[index] * mode.precision.directions[0], smoothing)
            log_ratios[index] = np.bincount(term_groups + 1, terms - mode.gradients.terms)[1:]
        log_ratios += (np.log(weights / weights.sum()) + nodes**2 / 2)[:, None]
        return value + float(logsumexp(log_ratios, axis=0).sum()), softmax(log_ratios, axis=0)

    def evaluate(self, point: Floats, smoothing: float) -> float:
        mode = self._find_mode(point, smoothing)
        return np.nan if mode is None else self._integrate_effects(point, smoothing, mode)[0]

    def differentiate(self, point: Floats, smoothing: float) -> tuple[float, Floats]:
        """The gradient includes the movement of the nodes with the mode and its curvature, so it matches the value."""
        if (mode := self._find_mode(point, smoothing)) is None:
            return np.nan, point * np.nan
        value, shares = self._integrate_effects(point, smoothing, mode)

        def differentiate_at(offset: Floats, group_weights: Floats | None = None) -> Floats:
            """Return the gradient in the point, and then in the effects. The last weight is for terms of no group."""
            weights = None if group_weights is None else group_weights[self._structure.term_groups]
            return np.concatenate(self.differentiate_terms(point, mode.effects + offset, smoothing, weights)[1:])

        gradient = center = np.concatenate(mode.gradients[1:])
        directions, scale_weights = mode.precision.directions, None
        if self.node_count > 1:
            # By group: the derivative of the quadrature in the logarithm of its nodes' spacing.
            gradient, scale_weights = np.zeros_like(center), np.append(np.ones(len(mode.effects)), 0.0)
            for node, node_shares in zip(hermegauss(self.node_count)[0], shares, strict=True):
                node_gradient = differentiate_at(node * directions[0], np.append(node_shares, 1 / self.node_count))
                gradient += node_gradient
                scale_weights[self._structure.groups] += node_gradient[len(point) :] * node * directions[0]
            center = differentiate_at(np.zeros_like(mode.effects), scale_weights)

        is_exact = self.integration is Integration.EXACT
        step = 1.0 if is_exact else _THIRD_DERIVATIVE_STEP
        for offset in step * directions:
            difference = differentiate_at(offset, scale_weights) - 2 * center + differentiate_at(-offset, scale_weights)
            gradient = gradient + difference / (2 * step**2)
        if not is_exact:
            # The implicit function theorem gives the movement of the mode.
            shift = mode.precision.solve(gradient[len(point) :])
            if (length := np.abs(shift * np.sqrt(mode.precision.diagonal)).max() / _HESSIAN_STEP) > 0:
                gradient = (
                    gradient + length * (differentiate_at(shift / length) - differentiate_at(-shift / length)) / 2
                )
        return value, gradient[: len(point)]
