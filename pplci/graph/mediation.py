"""Identification of natural effects and joint interventions, from an ADMG and the design, by sequential regression.

The last stage regresses the outcome on one cause and an adjustment set, and predicts it with that cause set. Each
earlier stage does the same to the next stage's predictions. For a joint intervention that is Robins' g-formula. For a
natural effect both stages set the same cause, to different values, which is Pearl's mediation formula.
"""

from typing import NamedTuple

import numpy as np

from pplci.arrays import Mask
from pplci.graph.identification import InterventionDesign
from pplci.graph.matrices import GraphMatrices, find_invalidating_targets, find_reachable, sort_topologically


class Stage(NamedTuple):
    """One regression of a sequence."""

    cause: int
    adjustment_set: Mask
    modifiers: Mask
    """Both `(variable,)`. The second has the earlier causes or the mediators, whose interaction is always fitted."""
    regimes: Mask
    """`(regime,)`: those in which the regression is the same as under the intervention."""


class RegressionSequence(NamedTuple):
    """The regressions that identify an effect, in causal order."""

    stages: tuple[Stage, ...]
    population_regimes: Mask
    """`(regime,)`: those in which the first adjustment set has its observational distribution."""

    def to_bytes(self) -> bytes:
        """A key that is equal for equal sequences."""
        fields = [field for stage in self.stages for field in stage]
        return b"".join(np.asarray(field).tobytes() for field in (*fields, self.population_regimes))


def has_direct_path(graph: GraphMatrices, cause: int, outcome: int, mediators: Mask) -> bool:
    """Whether a directed path avoids all `mediators`. If not, the natural direct effect is exactly 0."""
    return bool(find_reachable(graph.to_mask(cause), graph.directed, ~mediators)[outcome])


def has_indirect_path(graph: GraphMatrices, cause: int, outcome: int, mediators: Mask) -> bool:
    """Whether a directed path passes one of the `mediators`. If not, the natural indirect effect is exactly 0."""
    return bool((graph.get_causal_nodes(cause, outcome) & mediators).any())


def find_recanting_witnesses(graph: GraphMatrices, cause: int, outcome: int, mediators: Mask) -> Mask:
    """The other descendants of `cause` that affect both a mediator and, by another path, the outcome.

    A natural effect needs the values of such a node under both values of the cause. Only a linear model identifies it.
    """
    reached = find_reachable(graph.to_mask(cause), graph.directed, ~mediators)
    return reached & _find_shared_ancestors(graph, cause, outcome, mediators)


def find_effective_causes(graph: GraphMatrices, causes: Mask, outcome: int) -> Mask:
    """The `causes` with a directed path to the outcome that avoids the others. Setting the others changes nothing."""
    return causes & graph.intervene(causes).find_ancestors(graph.to_mask(outcome))


def identify_joint_effect(
    graph: GraphMatrices, causes: Mask, outcome: int, design: InterventionDesign, natural: Mask | None = None
) -> RegressionSequence | None:
    """One stage for each of the `causes`, which must all be effective. None if no sequence is valid.

    The stages also identify the mean in which the `natural` causes keep the values that their mechanisms give.
    """
    order = [node for node in sort_topologically(graph.directed).tolist() if causes[node]]
    kept = causes & False if natural is None else natural
    sequences = []
    for candidates in _list_adjustment_candidates(graph, causes, outcome):
        stages, responses, later = list[Stage](), graph.to_mask(outcome), np.zeros_like(causes)
        for cause in reversed(order):
            later |= graph.to_mask(cause)
            adjustment_set = (candidates | causes) & ~graph.find_descendants(later)
            given = adjustment_set | graph.to_mask(cause)
            regimes = _find_stable_regimes(graph, responses, given, causes & ~(kept & ~given), design)
            stages.insert(0, Stage(cause, adjustment_set, causes & ~later, regimes))
            responses = adjustment_set | (given & kept)
        sequences.append(_build_sequence(graph, stages, design))
    return _select_sequence(sequences)


def identify_natural_effect(
    graph: GraphMatrices, cause: int, outcome: int, mediators: Mask, design: InterventionDesign
) -> RegressionSequence | None:
    """Two stages, for a cause with an indirect path. None if no sequence is valid without linearity."""
    is_cause, is_outcome = graph.to_mask(cause), graph.to_mask(outcome)
    if find_recanting_witnesses(graph, cause, outcome, mediators).any():
        return None
    # A shared ancestor that the cause reaches only through mediators has the same value in both worlds.
    shared = _find_shared_ancestors(graph, cause, outcome, mediators)
    mediators = (mediators | shared) & graph.get_causal_nodes(cause, outcome)
    fixed, sequences = is_cause | mediators, []
    for candidates in _list_adjustment_candidates(graph, is_cause, outcome):
        baseline = candidates & ~graph.find_descendants(is_cause)
        # No experiment makes the mediators in one world independent of the outcome in the other.
        if (find_invalidating_targets(graph.intervene(is_cause), outcome, baseline | fixed) & mediators).any():
            continue
        mediator_regimes = _find_stable_regimes(graph, mediators, baseline | is_cause, is_cause, design)
        outcome_regimes = _find_stable_regimes(graph, is_outcome, baseline | fixed, fixed, design)
        stages = [
            Stage(cause, baseline, np.zeros_like(mediators), mediator_regimes),
            Stage(cause, baseline | mediators, mediators, outcome_regimes),
        ]
        sequences.append(_build_sequence(graph, stages, design))
    return _select_sequence(sequences)


def _find_shared_ancestors(graph: GraphMatrices, cause: int, outcome: int, mediators: Mask) -> Mask:
    """The ancestors of a mediator between the pair that reach the outcome without passing a mediator or the cause."""
    between = mediators & graph.get_causal_nodes(cause, outcome)
    free = ~(between | graph.to_mask(cause))
    return graph.find_ancestors(between) & find_reachable(graph.to_mask(outcome), graph.directed.T, free)


def _list_adjustment_candidates(graph: GraphMatrices, causes: Mask, outcome: int) -> list[Mask]:
    """The parents of the causes and of the nodes on their paths. With latent confounders, also all ancestors."""
    ancestors = graph.find_ancestors(graph.to_mask(outcome))
    parents = graph.get_parents(graph.find_descendants(causes) & ancestors)
    return [parents, ancestors] if graph.bidirected.any() else [parents]


def _find_stable_regimes(
    graph: GraphMatrices, responses: Mask, given: Mask, intervened: Mask, design: InterventionDesign
) -> Mask:
    """`(regime,)`: where `responses` have the same distribution, `given` those nodes, as under do(`intervened`).

    That is the stability of Dawid and Didelez (2010): no node whose mechanism differs may have an open path to them.
    """
    is_stable = np.empty(len(design.hard), bool)
    for hard in np.unique(design.hard & intervened, axis=0):
        cut, invalidating = graph.intervene(hard), np.zeros_like(given)
        for response in np.flatnonzero(responses & ~given).tolist():
            invalidating |= find_invalidating_targets(cut, response, given) | graph.to_mask(response)
        rows = ((design.hard & intervened) == hard).all(axis=1)
        is_stable[rows] = ~((design.targeted[rows] | intervened) & invalidating).any(axis=1)
    return is_stable


def _build_sequence(graph: GraphMatrices, stages: list[Stage], design: InterventionDesign) -> RegressionSequence:
    is_shifted = (design.targeted & graph.find_ancestors(stages[0].adjustment_set)).any(axis=1)
    return RegressionSequence(tuple(stages), ~is_shifted)


def _select_sequence(sequences: list[RegressionSequence]) -> RegressionSequence | None:
    """The first of those whose stages can use the most regimes, if every stage can use one."""
    valid = [each for each in sequences if all(stage.regimes.any() for stage in each.stages)]
    return max(valid, key=lambda each: sum(int(stage.regimes.sum()) for stage in each.stages), default=None)
