"""Which edges a declared graph may lack: tests of its conditional independences, from the sufficient statistics."""

from typing import NamedTuple

import numpy as np

from pplci.answers.intervals import AdjustmentSets
from pplci.arrays import Floats, Ints, Mask
from pplci.diagnostics.findings import FINDING_LEVEL
from pplci.diagnostics.model_check import CHECK_LEVEL
from pplci.diagnostics.sequential_tests import iterate_graph_claims
from pplci.estimators.classical import compute_t_intervals
from pplci.estimators.effect import Regression, fit_effect
from pplci.estimators.ols import RegressionSpec
from pplci.graph.matrices import GraphMatrices
from pplci.problem.problem import Problem
from pplci.problem.target import AVERAGE_SLOPE
from pplci.structure.evidence import RegressionBatch


class MissingEdges(NamedTuple):
    """All fields are `(replicate, variable, variable)`."""

    pvalue: Floats
    """That the second variable adds nothing to the regression of the first. NaN where the graph does not imply it."""
    is_significant: Mask
    """Symmetric: every test of the pair rejects, at a familywise level of `FINDING_LEVEL`."""
    edge_pvalue: Floats
    """Of an edge from the first variable to the second: in the second's regression if tested, else the first's."""


def find_missing_edges(problem: Problem) -> MissingEdges:
    """For a linear model with a declared graph."""
    problem = problem.self_weighting
    pvalue = np.full((problem.data.replicates, problem.variable_count, problem.variable_count), np.nan)
    for claim in iterate_graph_claims(problem)[1]:
        others = np.flatnonzero(claim.separated & ~claim.given & (np.arange(problem.variable_count) != claim.node))
        if others.size and claim.regimes.any():
            pvalue[:, claim.node, others] = _test_independence(problem, claim.node, others, claim.given, claim.regimes)
    # An indirect dependence disappears given the parents of one of the two variables.
    by_pair = np.fmax(pvalue, pvalue.mT)
    is_significant = by_pair * np.triu(~np.isnan(by_pair[0])).sum() < FINDING_LEVEL
    return MissingEdges(pvalue, is_significant, np.where(np.isnan(pvalue.mT), pvalue, pvalue.mT))


def find_reversible_neighbors(problem: Problem, graph: GraphMatrices, missing: Mask, node: int) -> Mask:
    """`(variable,)`, in the first replicate: the neighbors whose edge with `node` may have the wrong direction.

    A `missing` edge between two neighbors is also explained if `node` is wrongly drawn as a collider between them, or
    wrongly as none. They are then independent with the opposite conditioning on `node`.
    """
    problem, is_reversible = problem.self_weighting, np.zeros(len(missing), bool)
    directed = graph.directed
    neighbors = np.flatnonzero(directed[node] | directed[:, node] | graph.bidirected[node] | graph.undirected[node])
    for pair in neighbors[np.argwhere(np.triu(missing[neighbors][:, neighbors]))]:
        given = directed[:, pair].any(axis=1)
        given[pair] = False
        opposite = given.copy()
        opposite[node] = directed[pair, node].all()
        regimes = ~problem.data.targeted[:, [*pair, node]].any(axis=1)
        if regimes.any() and _test_independence(problem, pair[0], pair[1:], opposite, regimes)[0, 0] > CHECK_LEVEL:
            is_reversible[pair] |= _confirms_dependence(problem, pair, given, regimes)
    return is_reversible


def _confirms_dependence(problem: Problem, pair: Ints, given: Mask, regimes: Mask) -> bool:
    """Whether the adaptive estimator finds it too. Nonlinear functions of `given` can cause a partial correlation."""
    spec = RegressionSpec(pair[0], pair[1:], np.flatnonzero(given), regimes, np.zeros(1, int))
    estimate = fit_effect(problem, Regression.from_spec(spec), AVERAGE_SLOPE).estimate
    return bool(np.abs(estimate.coefficient).item() > estimate.compute_half_widths(CHECK_LEVEL).max())


def _test_independence(problem: Problem, node: int, others: Ints, given: Mask, regimes: Mask) -> Floats:
    """`(replicate, other)`: the p-value of the partial correlation with `node`."""
    count = problem.data.replicates
    sets, has_path = AdjustmentSets.repeat_for_replicates(given, np.zeros(count)), np.ones((count, len(others)), bool)
    fit = compute_t_intervals(problem, RegressionBatch(node, others, sets, has_path, np.tile(regimes, (count, 1))), 0.5)
    statistic = np.nan_to_num(fit.slope / fit.standard_error) ** 2
    return problem.data.design_effect.compute_pvalue(statistic, 1, fit.df)[fit.sets.replicate.argsort()]
