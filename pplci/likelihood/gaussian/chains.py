"""The Gaussian profile likelihood of an effect through mediators, for many causal orders at once.

A *chain* is the nodes that follow the cause in an order, up to and including the outcome. Let t be the total effects
of the cause, and S_k the scatter matrix of node k's parents. A *deviation* d_k of node k's effect from what its
fitted weights imply adds d_k^2 / (t' S_k^-1 t) to its residual sum of squares. In coordinates z whose squares are the
added costs, the confidence region is a ball, and the outcome's effect is nearly linear.

This specializes `pplci.likelihood.profile.Profile`: an interval's endpoints are the effect's extremes on that ball.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.likelihood.gaussian.likelihood import GaussianLikelihood
from pplci.numerics.r_factor_regression import ABSENT, Orthogonalization, get_factor_columns, orthogonalize_columns
from pplci.numerics.sphere import BatchFunction, maximize_on_spheres

CONVERGENCE_FAILURE_NOTE = "An optimizer did not converge, so an endpoint of the set was replaced by a wider bound."

_MAX_UNIMODAL_RATIO = 1.15
"""Where the outer bound is within this factor of the linear approximation's width, there is one local maximum."""
_START_OFFSETS = (-4, -1, 1, 4)
"""How far the additional starts lie along a mediator's axis: moderately and almost entirely, in each direction."""
_ELEMENTS_PER_BATCH = 30_000
"""Bounds the memory of one solve. A chain's whiteners grow as the cube of its length."""
_EPSILON = 1e-100
"""Added to x so that expm1(x) / x and log1p(x) / x take their limit of 1 at 0."""
_MIN_SQUARED_NORM = 1e-280
"""Keeps the gradient of a norm finite at 0."""


def compute_error_scales(likelihood: GaussianLikelihood, rss: Floats, nodes: Ints) -> tuple[Floats, Floats]:
    """Return `error_scale` and `curvature` of `MediatorChains`, for `nodes` with residual sums of squares `rss`."""
    if likelihood.equal_variances:  # The cost is the residual sum of squares itself.
        return np.ones_like(rss), np.zeros_like(rss)
    counts = np.maximum(likelihood.counts[nodes], 1)  # The cost is n log(rss / n).
    return np.sqrt(rss / counts), 1 / counts


def compute_scale_inflation(curvature: Floats | float, z: Floats) -> Floats:
    """Return the root of the added residual sum of squares over `error_scale * z`. It increases with |z|."""
    exponent = z * z * curvature + _EPSILON
    return np.sqrt(np.expm1(exponent) / exponent)


class MediatorChains(NamedTuple):
    """Chains of one length. A `radius`, `(chain,)`, is the square root of the cost that may be added."""

    estimate: Floats
    """`(chain,)`: the estimated total effect on the outcome."""
    is_unidentified: Mask
    """`(chain,)`: whether collinearity leaves the effect unidentified."""
    error_scale: Floats
    """`(node, chain)`: the error's fitted standard deviation, or 1 with equal variances."""
    curvature: Floats
    """`(node, chain)`: z adds `error_scale^2 * expm1(curvature * z^2) / curvature` to the node's RSS."""
    downstream_effect: Floats
    """`(node, chain)`: each node's fitted total effect on the outcome."""
    whiteners: tuple[Floats, ...]
    """For node k, `(k, k, chain)`: the map from (1, d_1, ..., d_k-1) to a vector of squared norm t' S_k^-1 t."""

    def select(self, selection: Ints | Mask) -> MediatorChains:
        return MediatorChains(
            self.estimate[selection],
            self.is_unidentified[selection],
            self.error_scale[:, selection],
            self.curvature[:, selection],
            self.downstream_effect[:, selection],
            tuple(whitener[..., selection] for whitener in self.whiteners),
        )

    def differentiate(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the effect minus its estimate, `(chain,)`, and its gradient in `z`, `(node, chain)`."""
        inflation = compute_scale_inflation(self.curvature, z)
        root_rss = z * self.error_scale * inflation  # The signed root of each node's added residual sum of squares.
        deviations = np.ones((len(z) + 1, z.shape[1]))  # (1, d_1, d_2, ...)
        norms, norm_gradients = np.empty_like(z), []
        for node, whitener in enumerate(self.whiteners):
            whitened = np.einsum("ijc,jc->ic", whitener, deviations[: node + 1])
            norms[node] = np.sqrt((whitened * whitened).sum(axis=0) + _MIN_SQUARED_NORM)
            deviations[node + 1] = root_rss[node] * norms[node]
            norm_gradients.append(np.einsum("ijc,ic->jc", whitener[:, 1:], whitened / norms[node]))
        # Backpropagate: a node's deviation also changes the norm, and so the deviation, of each later node.
        adjoints = self.downstream_effect.copy()
        for node in range(len(z) - 1, 0, -1):
            adjoints[:node] += adjoints[node] * root_rss[node] * norm_gradients[node]
        root_rss_derivatives = self.error_scale * np.exp(z * z * self.curvature) / inflation
        return (self.downstream_effect * deviations[1:]).sum(axis=0), adjoints * norms * root_rss_derivatives

    def _compute_gradient_at_estimate(self) -> Floats:
        """`(node, chain)`: the gradient of `differentiate` at z = 0."""
        norms = np.array([np.linalg.norm(whitener[:, 0], axis=0) for whitener in self.whiteners])
        return self.downstream_effect * norms * self.error_scale

    def compute_wald_distance(self, radius: Floats) -> Floats:
        """`(chain,)`: the effect's greatest distance from its estimate, to first order in `radius`."""
        distance = radius * np.linalg.norm(self._compute_gradient_at_estimate(), axis=0)
        return np.where(self.is_unidentified, np.inf, distance)

    def bound_distance(self, radius: Floats) -> Floats:
        """`(chain,)`: an upper bound on the effect's distance from its estimate. It is exact without a mediator."""
        with np.errstate(all="ignore"):
            # Node by node, this becomes a bound on d_k / z_k, given those on the earlier deviations.
            rates = self.error_scale * compute_scale_inflation(self.curvature, radius)
            for node, whitener in enumerate(self.whiteners):
                constant = whitener[:, 0]
                linear = whitener[:, 1:] * rates[:node] * radius
                cross_term = np.linalg.norm((constant[:, None] * linear).sum(axis=0), axis=0)
                rates[node] *= np.sqrt((constant**2).sum(axis=0) + 2 * cross_term + (linear**2).sum(axis=(0, 1)))
            distance = radius * np.linalg.norm(self.downstream_effect * rates, axis=0)
        return np.where(self.is_unidentified | np.isnan(distance), np.inf, distance)

    def bound_cost(self, distance: Floats) -> Floats:
        """`(chain,)`: an upper bound on the cost of an effect at `distance`, from the outcome's weights alone."""
        rate = np.where(self.is_unidentified, np.inf, self._compute_gradient_at_estimate()[-1])
        curvature = self.curvature[-1] + _EPSILON
        return np.log1p((distance / rate) ** 2 * curvature) / curvature

    def maximize_distance(self, radius: Floats, sign: Floats) -> tuple[Floats, Mask]:
        """Maximize the effect's distance from its estimate in the direction `sign`. All arrays are `(chain,)`.

        Also returns where the optimizer failed. The distance there is `bound_distance`.
        """
        distance, has_failed = self.bound_distance(radius), np.zeros(len(radius), bool)
        length = len(self.whiteners)
        if length == 1:
            return distance, has_failed
        unsolved = np.flatnonzero(np.isfinite(distance) & (distance > 0))
        for batch in split_into_slices(len(unsolved), _ELEMENTS_PER_BATCH // length**3):
            indices = unsolved[batch]
            maxima = self.select(indices)._maximize_on_sphere(radius[indices], sign[indices], distance[indices])
            has_failed[indices] = np.isnan(maxima)
            distance[indices] = np.fmin(maxima, distance[indices])
        return distance, has_failed

    def _maximize_on_sphere(self, radius: Floats, sign: Floats, distance_bound: Floats) -> Floats:
        """`(chain,)`: the greatest distance on the ball's surface, or NaN if the optimizer failed from any start."""
        gradient = self._compute_gradient_at_estimate()
        gradient_norm = np.linalg.norm(gradient, axis=0)
        linear_maximizer = sign * gradient / gradient_norm
        nonlinear = np.flatnonzero(distance_bound > _MAX_UNIMODAL_RATIO * radius * gradient_norm)
        additional_starts = _generate_starts(linear_maximizer[:, nonlinear], sign[nonlinear])
        starts = np.concatenate((linear_maximizer, *additional_starts), axis=1)
        chain_indices = np.concatenate((np.arange(len(radius)), np.tile(nonlinear, len(additional_starts))))
        signed_chains = self._replace(downstream_effect=self.downstream_effect * sign)

        def select_functions(start_indices: Ints) -> BatchFunction:
            chains, radii = signed_chains.select(chain_indices[start_indices]), radius[chain_indices[start_indices]]
            return lambda direction: chains.differentiate(direction * radii)

        distance = np.full(len(radius), -np.inf)
        with np.errstate(invalid="ignore"):
            np.maximum.at(distance, chain_indices, maximize_on_spheres(select_functions, starts))
        return distance


def _generate_starts(linear_maximizer: Floats, sign: Floats) -> list[Floats]:
    """Return further starts, each `(node, chain)`, around the maximizer of the linear approximation.

    A product of weak effects has a maximum for each sign of a mediator's deviation, so each is offset both ways.
    """
    *mediator_axes, outcome_axis = np.eye(len(linear_maximizer))[:, :, None]
    center = (linear_maximizer + sign * outcome_axis) / 2
    return [center, *(center + offset * axis for axis in mediator_axes for offset in _START_OFFSETS)]


def fit_chains(
    likelihood: GaussianLikelihood,
    replicate: Ints,
    predecessors: Mask,
    cause: int,
    nodes: Ints,
    shifts: Floats | None = None,
) -> MediatorChains:
    """Fit the chains `nodes`, `(chain, node)`, which each end with the outcome.

    `predecessors`, `(chain, variable)`, marks the variables that precede the cause, and that it cannot affect.
    For a joint intervention, `shifts`, `(variable,)`, has the change of each variable that is set, and NaN elsewhere.
    """
    chain_count, length = nodes.shape
    paths = np.column_stack((np.full(chain_count, cause), nodes))
    # `effects[chain, to, from]` is a total effect, by position in `paths`.
    effects = np.tile(np.eye(length + 1), (chain_count, 1, 1))
    path_shifts = np.full(paths.shape, np.nan) if shifts is None else shifts[paths]
    is_set = ~np.isnan(path_shifts)
    effects[is_set[:, 0], 0, 0] = path_shifts[is_set[:, 0], 0]
    is_unidentified = np.zeros(chain_count, bool)
    rss = np.empty((length, chain_count))
    whiteners = []
    for position in range(1, length + 1):
        path = paths[:, : position + 1]
        (slopes, column_rss), is_parent = _regress_last_node(likelihood, replicate, predecessors, path)
        parent_rss, rss[position - 1] = column_rss[:, :-1], column_rss[:, -1]
        is_unidentified |= (is_parent & (parent_rss == 0)).any(axis=1) & ~is_set[:, position]

        # The effects on the parents' orthogonalized residuals, whose scatter matrix is diagonal.
        residual_effects = np.linalg.solve(slopes[:, :-1, :-1].mT, effects[:, :position, :position])
        effects[:, position, :position] = (slopes[:, :-1, -1, None] * residual_effects).sum(axis=1)
        if (is_fixed := is_set[:, position]).any():
            effects[is_fixed, position, :position] = np.outer(path_shifts[is_fixed, position], np.eye(position)[0])
        whitener = residual_effects / np.sqrt(np.where(parent_rss > 0, parent_rss, np.inf))[:, :, None]
        whiteners.append(np.ascontiguousarray(whitener.transpose(1, 2, 0)))

    error_scales, curvature = compute_error_scales(likelihood, rss, nodes.T)
    downstream_effects = effects[:, -1, 1:].T.copy()
    return MediatorChains(
        effects[:, -1, 0],
        is_unidentified,
        error_scales * ~is_set[:, 1:].T,
        curvature,
        downstream_effects,
        tuple(whiteners),
    )


def _regress_last_node(
    likelihood: GaussianLikelihood, replicate: Ints, predecessors: Mask, paths: Ints
) -> tuple[Orthogonalization, Mask]:
    """Regress the last node of `paths`, `(chain, position)`, on its allowed `predecessors`, then on the path.

    The result keeps only the positions of `paths`. The mask marks the earlier ones that are allowed parents.
    """
    allowed, upstream, node = likelihood.knowledge.allowed, paths[:, :-1], paths[:, -1]
    is_parent = allowed[upstream, node[:, None]]
    constant, adjustment_columns = np.zeros(len(node), int), get_factor_columns(predecessors & allowed.T[node])
    columns = np.column_stack((constant, adjustment_columns, np.where(is_parent, upstream + 1, ABSENT), node + 1))
    slopes, rss = orthogonalize_columns(likelihood.factors, likelihood.get_factor_index(replicate, node), columns)
    on_path = slice(-paths.shape[1], None)
    return Orthogonalization(slopes[:, on_path, on_path], rss[:, on_path]), is_parent
