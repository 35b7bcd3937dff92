"""Bounds on the profile likelihood of a *segment*: all the chains that differ only in the order of their mediators.

Each chain is compared with one *reference* covariance, under which the effect does not depend on that order. The
chain's effect differs from it by a sum over its steps, and each term is bounded from the step's set of predecessors.
docs/mathematics.md derives this. Any reference is valid, and one that fits the data gives tight bounds.

The *discrepancy* is the distance of the mediators' effects from the reference's, in the reference's metric.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask, split_into_slices
from pplci.likelihood.gaussian.chains import compute_error_scales, compute_scale_inflation
from pplci.likelihood.gaussian.costs import GaussianCosts
from pplci.numerics.kernel import kernel
from pplci.search.chains import SegmentLayer
from pplci.search.lattice import Lattice

_STEPS_PER_BATCH = 1024
_ANGLES = np.linspace(0, np.pi / 2, 97)
"""They divide the radius between the mediators and the outcome. Each arc is bounded by the worse of its endpoints."""
_MARGIN = 1e-6
"""Relative. It covers the rounding error of the reference, which is a covariance matrix and not a factor."""
_RIDGE = 1e-7
"""Relative to each variance. It keeps the reference well enough conditioned for that margin."""


class EffectBounds(NamedTuple):
    """Lower and upper bounds on the effects of all chains of each segment, with the outcome placed next."""

    at_estimate: Floats
    """`(segment, 2)`: without any added cost."""
    at_limit: Floats
    """`(segment, 2)`: with all the added cost that the limit allows."""


def _compute_reference_covariance(costs: GaussianCosts, replicate: int) -> Floats:
    """Return the observational covariance of the best-fitting graph."""
    likelihood = costs.likelihood
    fits = likelihood.fit_graph(costs.best_graph)
    variances = (fits.rss / np.maximum(likelihood.counts, 1))[replicate, : likelihood.variable_count]
    total_effects = np.linalg.inv(fits.residual_weights[replicate, : likelihood.variable_count, 1:])
    covariance = total_effects * np.where(variances > 0, variances, 1.0) @ total_effects.T
    return covariance + _RIDGE * np.diag(covariance.diagonal())


def _condition_covariance(covariance: Floats, sets: Mask) -> tuple[Floats, Floats]:
    """Return the slopes on each set, `(set, regressor, response)`, and the conditional covariance of that shape."""
    scale = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(scale, scale)
    within = np.where(sets[:, :, None] & sets[:, None], correlation, np.eye(len(scale)))
    slopes = np.linalg.solve(within, correlation * sets[:, :, None]) * (scale / scale[:, None])
    return slopes, (covariance - covariance @ slopes) * (~sets[:, :, None] & ~sets[:, None])


class _StepRegressions(NamedTuple):
    """Each node's regression on its predecessors, compared with the reference's. The first axis is the step."""

    slope_difference: Floats
    """`(step, variable)`: its slopes minus the reference's."""
    inverse_scatter: Floats
    """`(step, variable, variable)`: of its parents."""
    max_eigenvalue: Floats
    """Of that inverse times the reference. NaN if the parents are collinear."""
    error_scale: Floats
    curvature: Floats
    """As in `MediatorChains`."""
    reference_scale: Floats
    downstream_effect: Floats
    """In the reference: the node's residual standard deviation, and its total effect on the outcome."""


class _LinkTerms(NamedTuple):
    """How a link's node deviates from the effect that the reference implies. Every field is `(link,)`.

    It deviates by `offset`, plus at most `sensitivity` times the discrepancy, plus at most the node's z times the
    root of the leverage, which is a quadratic in the discrepancy.
    """

    offset: Floats
    sensitivity: Floats
    constant: Floats
    linear: Floats
    quadratic: Floats
    reference_scale: Floats
    downstream_effect: Floats

    def compute_leverage(self, discrepancy: Floats) -> Floats:
        return self.constant + discrepancy * (2 * self.linear + discrepancy * self.quadratic)

    def compute_max_rate(self, worst: _WorstCase, curvature: float, radius: Floats) -> Floats:
        """Return the deviation per unit of the node's z, for any z up to `radius` at the earlier nodes."""
        discrepancy, rate = worst.discrepancy, worst.discrepancy_rate
        # The leverage is a quadratic in that z, and the warping divides it by another. Their ratio has one maximum.
        slope = rate * (self.linear + discrepancy * self.quadratic)
        excess = self.quadratic * rate**2 - curvature * self.compute_leverage(discrepancy)
        maximizer = np.fmin(2 * slope / np.abs(np.sqrt(excess**2 + 4 * curvature * slope**2) - excess), radius)
        return np.sqrt(self.compute_leverage(discrepancy + maximizer * rate) / (1 + curvature * maximizer**2))


class _LinkTable(NamedTuple):
    """The distinct links, without the inflation that depends on their slack."""

    terms: Floats
    """`(field of _LinkTerms, link)`."""
    curvature: Floats
    """`(link,)`."""


@kernel
def _fill_link_table(
    table: _LinkTable, first: int, steps: _StepRegressions, links: tuple[Ints, Ints], origins: tuple[Floats, Floats]
) -> None:
    """Fill the entries from `first` on. `links` has each one's step and origin.

    `origins` has the cause's effects, `(origin, variable)`, and the covariance given the cause and its predecessors.
    """
    size = origins[0].shape[1]
    weights, active = np.empty(size), np.empty(size, np.uint32)
    for link in range(links[0].size):
        step, origin = links[0][link], links[1][link]
        effects, covariance = origins[0][origin], origins[1][origin]
        difference, inverse_scatter = steps.slope_difference[step], steps.inverse_scatter[step]
        offset = constant = squared_sensitivity = squared_linear = 0.0
        # Only the cause and the mediators before the node have terms that are not 0.
        count = 0
        for variable in range(size):
            active[np.uint64(count)] = variable
            is_later = (effects[variable] != 0) | (covariance[variable, variable] != 0)
            count += is_later & ((difference[variable] != 0) | (inverse_scatter[variable, variable] != 0))
        for first_index in range(count):
            row, total = active[first_index], 0.0
            for second_index in range(count):
                total += inverse_scatter[row, active[second_index]] * effects[active[second_index]]
            weights[row] = total
            offset, constant = offset + difference[row] * effects[row], constant + total * effects[row]
        for first_index in range(count):
            row, on_difference, on_weights = active[first_index], 0.0, 0.0
            for second_index in range(count):
                column = active[second_index]
                on_difference += covariance[row, column] * difference[column]
                on_weights += covariance[row, column] * weights[column]
            squared_sensitivity += difference[row] * on_difference
            squared_linear += weights[row] * on_weights
        terms, variance = table.terms[:, first + link], steps.error_scale[step] ** 2
        terms[0], terms[1], terms[2] = offset, abs(squared_sensitivity) ** 0.5, variance * constant
        terms[3], terms[4] = variance * abs(squared_linear) ** 0.5, variance * steps.max_eigenvalue[step]
        terms[5], terms[6] = steps.reference_scale[step], steps.downstream_effect[step]
        table.curvature[first + link] = steps.curvature[step]


class _WorstCase(NamedTuple):
    """Each field is its maximum over a segment's chains, `(segment,)`.

    z is the root of the mediators' added cost c, warped to `expm1(curvature * c) / curvature`. In those units, the
    cost that a node adds and the leverage that it gives to later nodes grow at the same rate.
    """

    decrease: Floats
    increase: Floats
    squared_direct_gain: Floats
    indirect_gain: Floats
    """The mediators change the outcome's effect by at most `decrease` or `increase`, plus z times `gain`."""
    squared_discrepancy: Floats
    direct_rate: Floats
    squared_indirect_rate: Floats
    """Their discrepancy is at most `discrepancy`, plus z times `discrepancy_rate`."""

    @property
    def gain(self) -> Floats:
        return np.sqrt(self.squared_direct_gain) + self.indirect_gain

    @property
    def discrepancy(self) -> Floats:
        return np.sqrt(self.squared_discrepancy)

    @property
    def discrepancy_rate(self) -> Floats:
        return self.direct_rate + np.sqrt(self.squared_indirect_rate)

    def select(self, indices: Ints) -> _WorstCase:
        return _WorstCase._make(field[indices] for field in self)


class ChainBounds:
    """For one replicate and pair, and the sets `predecessors`, `(origin, variable)`, that may precede the cause."""

    def __init__(
        self, costs: GaussianCosts, lattice: Lattice, replicate: int, pair: tuple[int, int], predecessors: Mask
    ) -> None:
        self._likelihood = costs.likelihood
        self._lattice, self._replicate, (cause, self._outcome) = lattice, replicate, pair
        self._reference = _compute_reference_covariance(costs, replicate)
        variables = np.arange(self._likelihood.variable_count)
        _, curvatures = compute_error_scales(self._likelihood, np.ones(len(variables)), variables)
        self._curvature = float(np.median(curvatures))
        _, covariance = _condition_covariance(self._reference, predecessors)
        self._effects = covariance[:, cause] / covariance[:, cause, cause, None]
        """`(origin, variable)`: of the cause, in the reference."""
        _, self._conditional_covariance = _condition_covariance(self._reference, predecessors | (variables == cause))

    def bound_layers(
        self, layers: list[SegmentLayer], limit: float, segments: Sequence[Ints], slacks: Sequence[Floats]
    ) -> list[EffectBounds]:
        """For each layer, bound its `segments`, whose best chains cost `slacks` less than `limit`."""
        link_keys = [self._encode_links(previous, layer.source, layer.node) for previous, layer in pairwise(layers)]
        outcome_keys = [self._encode_links(*each, self._outcome) for each in zip(layers, segments, strict=True)]
        worst, bounds = _WorstCase(*np.zeros((len(_WorstCase._fields), len(layers[0].state)))), []
        with np.errstate(all="ignore"):
            # A step recurs in many layers and cost bands, and is fitted once.
            keys, inverse = np.unique(np.concatenate(outcome_keys + link_keys), return_inverse=True)
            table = self._tabulate_links(keys)
            indices = np.split(inverse, np.cumsum([len(each) for each in outcome_keys + link_keys]))
            for index, layer in enumerate(layers):
                if index:
                    radius = self._compute_link_radius(layers[index - 1], layer, limit)
                    terms = self._get_link_terms(table, indices[len(layers) + index - 1], radius)
                    worst = self._extend_chains(worst.select(layer.source), layer, terms, radius)
                radius = np.sqrt(np.maximum(slacks[index], 0))
                terms = self._get_link_terms(table, indices[index], radius)
                origin = layer.origin[segments[index]]
                bounds.append(self._bound_effects(worst.select(segments[index]), origin, terms, radius))
        return bounds

    def _encode_links(self, layer: SegmentLayer, segments: Ints, node: Ints | int) -> Ints:
        """Keys for placing `node` after these `segments`. They sort by state, then by node, then by origin."""
        step = layer.state[segments] * self._likelihood.variable_count + node
        return step * len(self._effects) + layer.origin[segments]

    def _inflate_radius(self, radius: Floats) -> Floats:
        return radius * compute_scale_inflation(self._curvature, radius)

    def _compute_link_radius(self, previous: SegmentLayer, layer: SegmentLayer, limit: float) -> Floats:
        suffix_cost = self._lattice.suffix_cost[layer.state[layer.target]]
        return np.sqrt(np.maximum(limit - previous.prefix_cost[layer.source] - layer.cost - suffix_cost, 0))

    def _extend_chains(self, earlier: _WorstCase, layer: SegmentLayer, terms: _LinkTerms, radius: Floats) -> _WorstCase:
        """`earlier` is that of each link's source."""
        direct_rate = terms.compute_max_rate(earlier, self._curvature, self._inflate_radius(radius))
        indirect, indirect_rate = terms.sensitivity * earlier.discrepancy, terms.sensitivity * earlier.discrepancy_rate
        effect, magnitude, scale = terms.downstream_effect, np.abs(terms.downstream_effect), terms.reference_scale
        by_link = _WorstCase(
            decrease=earlier.decrease - effect * terms.offset + magnitude * indirect,
            increase=earlier.increase + effect * terms.offset + magnitude * indirect,
            squared_direct_gain=earlier.squared_direct_gain + (magnitude * direct_rate) ** 2,
            indirect_gain=earlier.indirect_gain + magnitude * indirect_rate,
            squared_discrepancy=earlier.squared_discrepancy + ((np.abs(terms.offset) + indirect) / scale) ** 2,
            direct_rate=np.maximum(earlier.direct_rate, direct_rate / scale),
            squared_indirect_rate=earlier.squared_indirect_rate + (indirect_rate / scale) ** 2,
        )
        return _WorstCase._make(np.maximum.reduceat(field, layer.first_links) for field in by_link)

    def _bound_effects(self, worst: _WorstCase, origin: Ints, terms: _LinkTerms, radius: Floats) -> EffectBounds:
        min_discrepancy, rate, gain = worst.discrepancy, worst.discrepancy_rate, worst.gain
        radius, max_distance = self._inflate_radius(radius), np.zeros(len(origin))
        for start, stop in pairwise(_ANGLES):
            min_z, max_z = radius * np.sin(start), radius * np.sin(stop)
            discrepancy = min_discrepancy + max_z * rate
            outcome_rate = np.sqrt(terms.compute_leverage(discrepancy) / (1 + self._curvature * min_z**2))
            distance = max_z * gain + terms.sensitivity * discrepancy + radius * np.cos(start) * outcome_rate
            max_distance = np.maximum(max_distance, distance)
        center = self._effects[origin, self._outcome] + terms.offset

        def compute_endpoints(distance: Floats) -> Floats:
            distance = distance + _MARGIN * (max_distance + np.abs(center))
            endpoints = np.column_stack((center - worst.decrease - distance, center + worst.increase + distance))
            return np.where(np.isfinite(endpoints), endpoints, [-np.inf, np.inf])

        return EffectBounds(compute_endpoints(terms.sensitivity * min_discrepancy), compute_endpoints(max_distance))

    def _get_link_terms(self, table: _LinkTable, indices: Ints, radius: Floats) -> _LinkTerms:
        terms = _LinkTerms(*table.terms.take(indices, axis=1))
        # A node with fewer observations than the common curvature allows for deviates further at the same cost.
        inflation = compute_scale_inflation(table.curvature[indices], radius)
        factor = np.maximum(inflation / compute_scale_inflation(self._curvature, radius), 1) ** 2
        return terms._replace(
            constant=factor * terms.constant, linear=factor * terms.linear, quadratic=factor * terms.quadratic
        )

    def _tabulate_links(self, keys: Ints) -> _LinkTable:
        table = _LinkTable(np.empty((len(_LinkTerms._fields), len(keys))), np.empty(len(keys)))
        step_keys, origin = np.divmod(keys, len(self._effects))
        step_keys, starts, step = np.unique(step_keys, return_index=True, return_inverse=True)
        starts = np.append(starts, len(keys))
        for batch in split_into_slices(len(step_keys), _STEPS_PER_BATCH):
            steps = self._fit_steps(*np.divmod(step_keys[batch], self._likelihood.variable_count))
            span = slice(starts[batch.start], starts[batch.stop])
            links = step[span] - batch.start, origin[span]
            _fill_link_table(table, span.start, steps, links, (self._effects, self._conditional_covariance))
        return table

    def _fit_steps(self, state: Ints, node: Ints) -> _StepRegressions:
        likelihood = self._likelihood
        predecessors = self._lattice.get_prefix_sets(state)
        parents = predecessors & likelihood.knowledge.allowed.T[node]
        fit, columns = likelihood.orthogonalize_regressions(np.full(len(node), self._replicate), node, parents)
        parent_rss = fit.rss[:, :-1]
        # Maps the regression's positions to the variables. The constant and the padding have none.
        selection = (columns[:, None, :-1] == np.arange(1, likelihood.variable_count + 1)[:, None]).astype(float)
        norms = np.sqrt(np.where(parent_rss > 0, parent_rss, np.inf))
        inverse_root = selection @ np.linalg.inv(fit.slopes[:, :-1, :-1]) / norms[:, None]
        max_eigenvalue = np.linalg.eigvalsh(inverse_root.mT @ self._reference @ inverse_root)[:, -1]
        _, first, inverse = np.unique(state, return_index=True, return_inverse=True)
        slopes, covariance = _condition_covariance(self._reference, predecessors[first])
        return _StepRegressions(
            (selection @ fit.compute_coefficients()[:, :, None])[:, :, 0] - slopes[inverse, :, node],
            inverse_root @ inverse_root.mT,
            np.where(((parent_rss == 0) & (columns[:, :-1] > 0)).any(axis=1), np.nan, max_eigenvalue),
            *compute_error_scales(likelihood, fit.rss[:, -1], node),
            reference_scale=np.sqrt(covariance[inverse, node, node]),
            downstream_effect=covariance[inverse, node, self._outcome] / covariance[inverse, node, node],
        )
