"""The restricted mean of a censored variable, which is identified without its family.

The outcome "min(NAME, LIMIT)" becomes a column of pseudo-values that have its conditional mean, by the doubly robust
transformation of Rubin and van der Laan. "max(NAME, LIMIT)" is its mirror image, for left censoring.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.dataset.dataset import Dataset
from pplci.dataset.recoding import set_variables
from pplci.dataset.selection import get_column
from pplci.errors import DataError
from pplci.graph.mixed_graph import MixedGraph
from pplci.model.assumptions import Assumptions
from pplci.model.families import LOWER_BOUND, UPPER_BOUND
from pplci.problem.node_columns import RestrictedOutcome, add_sibling_node, build_censoring_bounds, get_numbers

_BIN_COUNT = 200
"""Values are grouped into at most this many bins, in each of which an event precedes any censoring."""
_MIN_ROWS_AT_LIMIT = 5
_MAX_LEVEL_COUNT = 200
_MIN_UNCENSORED_PROBABILITY = 0.01


def add_restricted_outcome(
    data: Dataset, model: Assumptions, cause: str, outcome: RestrictedOutcome
) -> tuple[Dataset, MixedGraph]:
    """Return the data with the pseudo-values, and the graph with their node, which has the variable's parents."""
    name, graph = outcome.name, model.mixed_graph
    if name in data.imputed_names or data.replicates > 1:
        raise DataError(f"{outcome.label!r} needs one table, in which no value of {name!r} is imputed.")
    bounds = build_censoring_bounds(data, name, model.get_node(name, graph.get_parents(name)).family)
    near, far = (UPPER_BOUND, LOWER_BOUND)[:: outcome.sign]
    values, limit = outcome.sign * get_numbers(data, name), outcome.sign * outcome.limit
    if far in bounds and (values <= outcome.sign * bounds[far]).any():
        raise DataError(f"{name!r} is censored on the other side too, so {outcome.label!r} is not identified.")
    is_censored = (values < limit) & (values >= (outcome.sign * bounds[near] if near in bounds else np.inf))
    features = _build_features(data, [each for each in graph.get_parents(name) if each not in model.latent])
    cause_codes, cause_levels = pd.factorize(get_column(data, cause))
    is_stratified = len(cause_levels) == 2 or cause in data.categories
    is_targeted = data.targeted[data.rows.codes, data.index(name)]
    strata, pseudo_values = cause_codes * is_stratified, np.minimum(values, limit)
    for stratum in np.unique(strata[is_censored & ~is_targeted]):
        rows = np.flatnonzero((strata == stratum) & ~is_targeted)
        if (count := int((values[rows] >= limit).sum())) < _MIN_ROWS_AT_LIMIT:
            where = f" where {cause!r} is {cause_levels[stratum]}" * is_stratified
            raise DataError(
                f"{outcome.label!r} is not identified: {count} rows{where} reach the limit, and it needs "
                f"{_MIN_ROWS_AT_LIMIT}. Choose a limit that more rows reach."
            )
        pseudo_values[rows] = compute_pseudo_values(pseudo_values[rows], is_censored[rows], features[rows])
    data = set_variables(data, {outcome.label: outcome.sign * pseudo_values}, like=name)
    if is_censored.any():
        data = data.with_note(
            f"Censoring is assumed independent of {name!r} given its parents. The hazard of either must be "
            "proportional in them and their squares."
        )
    return data, add_sibling_node(graph, name, outcome.label)


def _build_features(data: Dataset, parents: list[str]) -> Floats:
    """Return `(row, feature)`: the standardized numbers with their squares, and an indicator of each level."""
    features = [np.empty((len(data), 0))]
    for column in (get_column(data, name) for name in dict.fromkeys((*parents, *data.covariate_names))):
        if isinstance(column, pd.Categorical):
            frequent_levels = np.argsort(-np.bincount(column.codes))[:_MAX_LEVEL_COUNT]
            features.append(column.codes[:, None] == frequent_levels)
        elif (numbers := np.asarray(column, float)).std():
            standardized = (numbers - numbers.mean()) / numbers.std()
            features.append(np.column_stack((standardized, standardized**2)))
    return np.hstack(features)


class _Hazard(NamedTuple):
    baseline: Floats
    """`(bin,)`."""
    risk: Floats
    """`(row,)`."""

    def compute_probability(self, index: int) -> Floats:
        return -np.expm1(-self.baseline[index] * self.risk)


def _fit_hazard(last_bins: Ints, has_event: Mask, features: Floats, bin_count: int) -> _Hazard:
    """Cox's regression with a ridge. A row is at risk through its entry of `last_bins`, which may be -1."""
    from scipy.optimize import minimize

    def sum_at_risk(weights: Floats) -> Floats:
        return np.bincount(last_bins + 1, weights, bin_count + 2)[::-1].cumsum()[::-1][1:-1]

    event_counts = np.bincount(last_bins[has_event], minlength=bin_count)

    def compute_cost(coefficients: Floats) -> tuple[float, Floats]:
        predictor = features @ coefficients
        risk = np.exp(predictor := predictor - predictor.max())
        totals = sum_at_risk(risk) + np.finfo(float).tiny
        expected = risk * np.append(0, (event_counts / totals).cumsum())[np.minimum(last_bins + 1, bin_count)]
        cost = event_counts @ np.log(totals) - predictor[has_event].sum() + coefficients @ coefficients / 2
        return float(cost), (expected - has_event) @ features + coefficients

    start = np.zeros(features.shape[1])
    predictor = features @ (minimize(compute_cost, start, jac=True, method="L-BFGS-B").x if start.size else start)
    risk, counts = np.exp(predictor - predictor.max()), sum_at_risk(np.ones(len(features)))
    return _Hazard(-np.log1p(-event_counts / counts) * counts / sum_at_risk(risk), risk)


def compute_pseudo_values(values: Floats, is_censored: Mask, features: Floats) -> Floats:
    """Return `(row,)`, whose mean given `features` is that of the uncensored values. The largest value is the limit."""
    limit = values.max()
    distinct = np.unique(values[values < limit])
    edges = np.unique(np.quantile(distinct, np.linspace(0, 1, _BIN_COUNT + 1)[1:], method="inverted_cdf"))
    bins, has_event = np.searchsorted(edges, values), ~is_censored & (values < limit)
    bin_means = np.bincount(bins, values) / np.maximum(np.bincount(bins), 1)
    event = _fit_hazard(bins, has_event, features, len(edges))
    censoring = _fit_hazard(bins - has_event, is_censored, features, len(edges))
    cumulative = np.append(0, censoring.baseline.cumsum())

    def compute_weights(indices: Ints | int) -> Floats:
        """The inverse probability of no censoring before these bins."""
        return 1 / np.maximum(np.exp(-cumulative[indices] * censoring.risk), _MIN_UNCENSORED_PROBABILITY)

    # Each row's sum of weights is 1. `expected` is the mean of a value that lies beyond the current bin.
    pseudo_values, expected = ~is_censored * values * compute_weights(bins), np.full(len(values), limit)
    for index in reversed(range(len(edges))):
        before, after = compute_weights(index), compute_weights(index + 1)
        pseudo_values += expected * ((is_censored & (bins == index)) * before - (bins > index) * (after - before))
        expected += event.compute_probability(index) * (bin_means[index] - expected)
    return pseudo_values
