"""Every strategy by which an ADMG and a set of interventions identify a total effect in a linear system.

Adjustment, the front door and instruments need only observational data. In addition, a hard intervention may remove
the confounding, and any intervention that affects the cause may be an instrument.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Mask
from pplci.graph.matrices import (
    GraphMatrices,
    find_district,
    find_invalidating_targets,
    find_m_connected,
    find_reachable,
    multiply_boolean,
)

# Regression: one adjustment set, or the two stages of a front door.


class Adjustment(NamedTuple):
    """Regress `response` on `causes` and `adjustment_set`. The coefficients of the causes are their joint effects."""

    response: int
    causes: Mask
    adjustment_set: Mask
    invalidating_targets: Mask
    """Regimes that target none of these have the same regression, so they may be pooled."""

    @classmethod
    def from_graph(cls, graph: GraphMatrices, response: int, causes: Mask, adjustment_set: Mask) -> Adjustment:
        invalidating_targets = find_invalidating_targets(graph, response, causes | adjustment_set)
        return cls(response, causes, adjustment_set, invalidating_targets)


class FrontDoor(NamedTuple):
    """The effect sums, over the mediators, the cause's coefficient in one regression times the mediator's in another.

    Each regression has its own invalidating targets, and so its own regimes.
    """

    to_mediators: tuple[Adjustment, ...]
    """One for each mediator, in the order of the variables."""
    to_outcome: Adjustment
    """Its `causes` are the mediators."""


def _is_confounded(graph: GraphMatrices, cause: int, ancestors: Mask) -> Mask:
    """Whether no adjustment set is valid for an outcome that has these `(..., variable)` ancestors, itself included.

    That holds if and only if bidirected edges lead among them from the cause to a mediator or the outcome.
    """
    cause_mask = graph.to_mask(cause)
    descendants = graph.ancestor_matrix[cause] & ~cause_mask
    return (find_district(graph, cause_mask, ancestors) & descendants).any(axis=-1)


def _find_optimal_adjustment(graph: GraphMatrices, cause: int, outcome: int) -> Adjustment | None:
    """A valid adjustment set if there is any, for a cause that has a directed path to the outcome.

    It is Runge's O-set (2021), which has the least variance whenever the graph alone determines which set has.
    """
    ancestors = graph.ancestor_matrix[:, outcome]
    if _is_confounded(graph, cause, ancestors):
        return None
    cause_mask = graph.to_mask(cause)
    causal_nodes = graph.get_causal_nodes(cause, outcome)
    permitted = ~(multiply_boolean(causal_nodes, graph.ancestor_matrix) | cause_mask)
    # A node that shares a latent confounder with the outcome explains some of its error variance. One that is not an
    # ancestor is included only if it carries no further information about the cause.
    eligible = ancestors | ~find_m_connected(graph, cause_mask, ancestors & permitted)
    district = find_district(graph, causal_nodes, permitted & eligible)
    return Adjustment.from_graph(graph, outcome, cause_mask, (district | graph.get_parents(district)) & permitted)


def _find_front_door(graph: GraphMatrices, cause: int, outcome: int) -> FrontDoor | None:
    """The front-door set nearest to the outcome, if any. The cause must have a directed path to the outcome."""
    downstream = _find_nodes_after_front_door(graph, cause, outcome)
    if downstream is None:
        return None
    mediators = graph.get_parents(downstream) & graph.get_causal_nodes(cause, outcome) & ~downstream
    district = find_district(graph, downstream, graph.ancestor_matrix[:, outcome])
    adjustment_set = (district | graph.get_parents(district)) & ~downstream & ~mediators
    to_mediators = [_find_optimal_adjustment(graph, cause, mediator) for mediator in np.flatnonzero(mediators).tolist()]
    to_outcome = Adjustment.from_graph(graph, outcome, mediators, adjustment_set)
    return FrontDoor(tuple(filter(None, to_mediators)), to_outcome)


def _find_nodes_after_front_door(graph: GraphMatrices, cause: int, outcome: int) -> Mask | None:
    """The outcome, and the mediators that are downstream of every front-door set. Their other parents are such a set.

    A node is added only if no valid set could have it elsewhere, so None means that there is no front-door set.
    """
    causal_nodes = graph.get_causal_nodes(cause, outcome)
    confounded_with_cause = np.zeros(graph.node_count, bool)
    confounded_with_cause[causal_nodes] = _is_confounded(graph, cause, graph.ancestor_matrix.T[causal_nodes])
    downstream = graph.to_mask(outcome)
    while not graph.directed[cause, downstream].any():
        mediators = graph.get_parents(downstream) & causal_nodes & ~downstream
        mediators_and_children = mediators | multiply_boolean(mediators, graph.directed)
        # The outcome's regression must include these. A latent confounder then biases their own or their parents'
        # coefficient.
        district = find_district(graph, downstream, graph.ancestor_matrix[:, outcome]) & ~downstream
        invalid = (mediators & confounded_with_cause) | (mediators_and_children & district)
        if not invalid.any():
            return downstream
        downstream = downstream | (multiply_boolean(invalid, graph.ancestor_matrix) & causal_nodes)
    return None


# Instrumental variables, each with the set that it is conditioned on (van der Zander, Textor and Liskiewicz 2015).
# Neither contains a descendant of the cause, which is usable only where adjustment identifies the effect anyway.


class ConditionalInstrument(NamedTuple):
    instrument: int
    adjustment_set: Mask


class JointInstruments(NamedTuple):
    """Regress outcome - effect * cause on both sets. At the true effect, the coefficients of `instruments` are 0.

    Two or more instruments over-identify the effect.
    """

    instruments: Mask
    adjustment_set: Mask
    invalidating_targets: Mask
    """Regimes that target none of these have the same regression, so they may be pooled."""


def _build_residual_graph(graph: GraphMatrices, cause: int) -> GraphMatrices:
    """The graph in which each outcome stands for outcome - effect * cause."""
    return graph.remove_outgoing_edges(graph.to_mask(cause))


def _find_nearest_separators(graph: GraphMatrices, cause: int, outcome: int, ancestors: Mask) -> Mask:
    """The set nearest to the outcome that separates its error term from the other `(..., variable)` `ancestors`.

    It blocks the fewest paths into the cause, and explains the most error variance.
    """
    residual_graph, outcome_mask = _build_residual_graph(graph, cause), graph.to_mask(outcome)
    permitted = (ancestors | residual_graph.find_ancestors(outcome_mask)) & ~graph.ancestor_matrix[cause]
    return find_m_connected(residual_graph, outcome_mask, permitted) & permitted


def find_conditional_instruments(graph: GraphMatrices, cause: int, outcome: int) -> list[ConditionalInstrument]:
    """Every variable that is an instrument given some ancestors of itself and of the outcome.

    The list is empty only if no variable is an instrument given any set. Whether a particular one is, given a set that
    opens a collider, is NP-complete; but another, listed here, then exists.
    """
    candidates = np.flatnonzero(~graph.ancestor_matrix[cause])
    separators = _find_nearest_separators(graph, cause, outcome, graph.ancestor_matrix.T[candidates])
    separable = ~separators[np.arange(len(candidates)), candidates]
    candidates = candidates[separable]
    separators = separators[separable]
    relevant = find_m_connected(graph, graph.to_mask(cause), separators)[np.arange(len(candidates)), candidates]
    return list(map(ConditionalInstrument, candidates[relevant].tolist(), separators[relevant], strict=True))


def _find_joint_instruments(
    graph: GraphMatrices, cause: int, outcome: int, candidates: list[ConditionalInstrument]
) -> JointInstruments | None:
    """The most instruments that are valid given one set: that of one of the `candidates`, or one for all of them.

    One that affects the cause only through the others is omitted, as it would add a degree of freedom and no strength.
    """
    if not candidates:
        return None
    all_ancestors = np.any(graph.ancestor_matrix[:, [candidate.instrument for candidate in candidates]], axis=1)
    separators = [candidate.adjustment_set for candidate in candidates]
    separators.append(_find_nearest_separators(graph, cause, outcome, all_ancestors))
    adjustment_sets = np.array(list({separator.tobytes(): separator for separator in separators}.values()))

    residual_graph, cause_mask = _build_residual_graph(graph, cause), graph.to_mask(cause)
    violate_exclusion = find_m_connected(residual_graph, graph.to_mask(outcome), adjustment_sets)
    relevant = find_m_connected(graph, cause_mask, adjustment_sets)
    valid = relevant & ~violate_exclusion & ~adjustment_sets & ~graph.ancestor_matrix[cause]
    nearest = valid & find_m_connected(graph, cause_mask, adjustment_sets | valid)
    # Of two choices with as many instruments, the one that screens off more others lies nearer to the cause.
    best = np.lexsort((valid.sum(axis=1), nearest.sum(axis=1)))[-1]
    instruments, adjustment_set = nearest[best], adjustment_sets[best]
    invalidating_targets = find_invalidating_targets(residual_graph, outcome, instruments | adjustment_set)
    return JointInstruments(instruments, adjustment_set, invalidating_targets)


def find_declared_instruments(graph: GraphMatrices, cause: int, outcome: int) -> JointInstruments | None:
    """The instruments that stay valid if any two other variables may have a latent confounder.

    They are drawn as affecting the outcome only through the cause. Their own edges are taken as drawn.
    """
    declared = np.zeros(graph.node_count, bool)
    declared[[candidate.instrument for candidate in find_conditional_instruments(graph, cause, outcome)]] = True
    others = ~declared | _build_residual_graph(graph, cause).find_ancestors(graph.to_mask(outcome))
    confounded = others & others[:, None] & ~np.eye(graph.node_count, dtype=bool)
    worst_case = GraphMatrices(graph.directed, graph.bidirected | confounded)
    return _find_joint_instruments(worst_case, cause, outcome, find_conditional_instruments(worst_case, cause, outcome))


# All strategies together, given the interventions.


class InterventionDesign(NamedTuple):
    """Both masks are `(regime, variable)`."""

    targeted: Mask
    hard: Mask
    """The targets whose values were set, regardless of every other variable."""

    def select_regimes(self, invalidating_targets: Mask) -> Mask:
        """The regimes that target none of `invalidating_targets`, and so may be pooled."""
        return ~np.any(self.targeted[:, invalidating_targets], axis=1)


class ExperimentalAdjustment(NamedTuple):
    """An adjustment that is valid in regimes that set all of `targets`. The cause must vary in those regimes."""

    targets: Mask
    adjustment: Adjustment
    regimes: Mask
    """The regimes that may be pooled."""


class RegimeInstrument(NamedTuple):
    """The regime as an instrument.

    At the true effect, outcome - effect * cause has the same regression on `adjustment_set` in all regimes that target
    none of `invalidating_targets`.
    """

    adjustment_set: Mask
    invalidating_targets: Mask
    relevant_targets: Mask
    """The other targets that may affect the cause given `adjustment_set`. They always include the cause."""

    def is_relevant_in(self, design: InterventionDesign) -> bool:
        """Whether two usable regimes may differ in the cause."""
        usable = design.targeted[design.select_regimes(self.invalidating_targets)]
        return len(usable) > 1 and bool(usable[:, self.relevant_targets].any())


class Identification(NamedTuple):
    """A strategy is None, or empty, if the graph does not allow it or the design has no regime for it."""

    has_directed_path: bool
    """If False, the effect is 0, and no strategy is given."""
    adjustment: Adjustment | None = None
    instruments: JointInstruments | None = None
    front_door: FrontDoor | None = None
    experimental_adjustments: tuple[ExperimentalAdjustment, ...] = ()
    """Searched for only if `adjustment` is None."""
    regime_instrument: RegimeInstrument | None = None

    @property
    def is_identified(self) -> bool:
        observational = (self.adjustment, self.instruments, self.front_door)
        experimental = (self.experimental_adjustments, self.regime_instrument)
        return not self.has_directed_path or any(observational) or any(experimental)


class IdentifyingNodes(NamedTuple):
    """Acting on any one of these nodes would identify the effect. Each mask covers the latent nodes too."""

    measure: Mask
    """Latent nodes."""
    randomise: Mask
    """Targets of a hard intervention that allows adjustment in its own regime. They always include the cause."""
    shift: Mask
    """Targets of any intervention that, against a control regime, is an instrument. They always include the cause."""


def identify_effect(
    graph: GraphMatrices, cause: int, outcome: int, design: InterventionDesign | None = None
) -> Identification:
    """Without `design`, the data are observational. `design.select_regimes` gives the regimes of each strategy."""
    if not graph.ancestor_matrix[cause, outcome]:
        return Identification(has_directed_path=False)
    if design is None:
        no_targets = np.zeros((1, graph.node_count), bool)
        design = InterventionDesign(no_targets, no_targets)

    def has_regime(strategy: Adjustment | JointInstruments, eligible: Mask | bool = True) -> bool:
        return bool((design.select_regimes(strategy.invalidating_targets) & eligible).any())

    adjustment = _find_optimal_adjustment(graph, cause, outcome)
    if adjustment and not has_regime(adjustment):
        adjustment = None
    instruments = _find_joint_instruments(graph, cause, outcome, find_conditional_instruments(graph, cause, outcome))
    if instruments and not has_regime(instruments, eligible=~design.hard[:, cause]):
        instruments = None
    front_door = _find_front_door(graph, cause, outcome)
    if front_door and not all(map(has_regime, (*front_door.to_mediators, front_door.to_outcome))):
        front_door = None
    regime_instrument = find_regime_instrument(graph, cause, outcome)
    return Identification(
        has_directed_path=True,
        adjustment=adjustment,
        instruments=instruments,
        front_door=front_door,
        experimental_adjustments=() if adjustment else _find_experimental_adjustments(graph, cause, outcome, design),
        regime_instrument=regime_instrument if regime_instrument.is_relevant_in(design) else None,
    )


def is_observationally_identified(graph: GraphMatrices, cause: int, outcome: int) -> bool:
    """`identify_effect(graph, cause, outcome).is_identified`, without building the strategies."""
    return (
        not _is_confounded(graph, cause, graph.ancestor_matrix[:, outcome])
        or _find_nodes_after_front_door(graph, cause, outcome) is not None
        or bool(find_conditional_instruments(graph, cause, outcome))
    )


def find_regime_instrument(graph: GraphMatrices, cause: int, outcome: int) -> RegimeInstrument:
    adjustment_set = _find_nearest_separators(graph, cause, outcome, np.zeros(graph.node_count, bool))
    invalidating_targets = find_invalidating_targets(_build_residual_graph(graph, cause), outcome, adjustment_set)
    relevant_targets = find_invalidating_targets(graph, cause, adjustment_set) & ~invalidating_targets
    return RegimeInstrument(adjustment_set, invalidating_targets, relevant_targets)


def find_identifying_nodes(graph: GraphMatrices, measured: Mask, cause: int, outcome: int) -> IdentifyingNodes:
    """For an effect that observational data do not identify. `graph` includes the latent nodes."""

    def project_query(nodes: Mask) -> tuple[GraphMatrices, int, int]:
        return graph.project(nodes), int(nodes[:cause].sum()), int(nodes[:outcome].sum())

    measure, randomise, shift = np.zeros((3, graph.node_count), bool)
    for latent in np.flatnonzero(~measured).tolist():
        measure[latent] = is_observationally_identified(*project_query(measured | graph.to_mask(latent)))
    query = project_query(measured)
    randomise[measured] = _find_deconfounding_targets(*query)
    shift[measured] = find_regime_instrument(*query).relevant_targets
    return IdentifyingNodes(measure, randomise, shift)


def _find_experimental_adjustments(
    graph: GraphMatrices, cause: int, outcome: int, design: InterventionDesign
) -> tuple[ExperimentalAdjustment, ...]:
    """For a confounded pair: from each regime whose hard targets allow adjustment, a minimal subset that does."""
    ancestors = graph.ancestor_matrix[:, outcome]
    by_targets: dict[bytes, ExperimentalAdjustment] = {}
    for hard in design.hard[design.select_regimes(graph.get_causal_nodes(cause, outcome))]:
        targets = graph.to_mask(cause) if hard[cause] else _minimize_targets(graph, cause, outcome, hard & ancestors)
        if targets is None or targets.tobytes() in by_targets:
            continue
        adjustment = _find_optimal_adjustment(graph.intervene(targets), cause, outcome)
        assert adjustment is not None
        regimes = design.hard[:, targets].all(axis=1) & design.select_regimes(adjustment.invalidating_targets)
        if regimes.any():
            by_targets[targets.tobytes()] = ExperimentalAdjustment(targets, adjustment, regimes)
    return tuple(by_targets.values())


def _find_deconfounding_targets(graph: GraphMatrices, cause: int, outcome: int) -> Mask:
    """For a confounded pair: the variables of which setting any one allows adjustment."""
    targets = graph.to_mask(cause)
    for target in np.flatnonzero(graph.ancestor_matrix[:, outcome] & ~graph.ancestor_matrix[cause]).tolist():
        targets[target] = _removes_confounding(graph, cause, outcome, graph.to_mask(target))
    return targets


def _minimize_targets(graph: GraphMatrices, cause: int, outcome: int, targets: Mask) -> Mask | None:
    """A minimal subset of `targets` that removes the confounding, or None if all of them together do not."""
    if not targets.any() or not _removes_confounding(graph, cause, outcome, targets):
        return None
    for target in np.flatnonzero(targets).tolist():
        subset = targets & ~graph.to_mask(target)
        if _removes_confounding(graph, cause, outcome, subset):
            targets = subset
    return targets


def _removes_confounding(graph: GraphMatrices, cause: int, outcome: int, targets: Mask) -> bool:
    """For `targets` that are neither the cause nor its descendants."""
    # Setting a node removes its latent confounders, and the ancestors that affect the outcome only through it.
    ancestors = find_reachable(graph.to_mask(outcome), graph.directed.T, within=~targets)
    return not _is_confounded(graph, cause, ancestors)
