"""The graphs over which a joint or a natural effect is united, where the model does not declare one DAG.

Without a declared graph they are complete DAGs. A regression sequence that is valid in one is valid in its subgraphs,
and depends only on the predecessors of the causes. So one DAG represents all orders that agree on those.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pplci.arrays import Ints, Mask
from pplci.graph.matrices import GraphMatrices
from pplci.graph.orientation import apply_meek_rules
from pplci.problem.question import Question


def iterate_extensions(graph: GraphMatrices) -> Iterator[GraphMatrices]:
    """Every DAG of a maximally oriented `graph`."""
    if not graph.undirected.any():
        yield graph
        return
    edge = np.zeros_like(graph.directed)
    edge[tuple(np.argwhere(graph.undirected)[0])] = True
    for oriented in (edge, edge.T):
        yield from iterate_extensions(apply_meek_rules(graph.orient(oriented)))


def build_complete_dag(question: Question, prefixes: Sequence[Mask]) -> GraphMatrices:
    """Its order starts with each of the nested `prefixes`, and otherwise has the outcome as late as it may be."""
    precedes, outcome = question.knowledge.precedes, question.pairs[0, 1]
    lateness = 2 * precedes[outcome] + (np.arange(len(precedes)) == outcome)
    position = np.lexsort((precedes.sum(axis=0), lateness, -np.sum(prefixes, axis=0))).argsort()
    return GraphMatrices(position[:, None] < position)


def iterate_joint_dags(question: Question, predecessor_sets: dict[int, Mask]) -> Iterator[GraphMatrices]:
    """`predecessor_sets` has the plausible sets of each cause, `(set, variable)`."""
    outcome, identity = question.pairs[0, 1], np.eye(question.problem.variable_count, dtype=bool)

    def extend_prefixes(prefixes: list[Mask], remaining: Ints) -> Iterator[GraphMatrices]:
        if not remaining.size:
            yield build_complete_dag(question, prefixes)
            return
        is_last_yielded = False
        for cause in remaining.tolist():
            sets = predecessor_sets[cause]
            for predecessors in sets[(sets >= prefixes[-1]).all(axis=1) & ~sets[:, remaining].any(axis=1)]:
                if not predecessors[outcome]:
                    extended = [*prefixes, predecessors, predecessors | identity[cause]]
                    yield from extend_prefixes(extended, remaining[remaining != cause])
                elif not is_last_yielded:
                    # The remaining causes follow the outcome, so their order is irrelevant.
                    is_last_yielded, is_later = True, identity[remaining].any(axis=0)
                    is_later |= question.knowledge.precedes[remaining].any(axis=0)
                    yield build_complete_dag(question, [*prefixes, ~is_later])

    return extend_prefixes([np.zeros(len(identity), bool)], question.cause_indices)


def iterate_mediation_dags(question: Question, predecessor_sets: Mask) -> Iterator[GraphMatrices]:
    """For each set of the cause, one DAG for each subset of the later mediators that may precede the outcome.

    Every other variable that may lie between the cause and those mediators does, as that is the unidentified case.
    """
    precedes, (cause, outcome) = question.knowledge.precedes, question.pairs[0]
    identity = np.eye(len(precedes), dtype=bool)
    mediators = identity[question.mediator_indices].any(axis=0)
    for predecessors in predecessor_sets:
        first = predecessors | identity[cause]
        is_possible = mediators & ~first & ~precedes[outcome] & ~predecessors[outcome]
        optional = np.flatnonzero(is_possible & ~precedes[:, outcome])
        for subset in range(2 ** len(optional)):
            excluded = identity[optional[[bool(subset >> bit & 1) for bit in range(len(optional))]]].any(axis=0)
            is_later = excluded | precedes[excluded].any(axis=0) | precedes[outcome] | identity[outcome]
            included = is_possible & ~is_later
            between = first | ((~precedes[included]).any(axis=0) & ~mediators & ~is_later)
            yield build_complete_dag(question, [predecessors, first, between, between | included, first | ~excluded])
