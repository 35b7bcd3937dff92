"""What each likelihood offers to `inference`, and the parts that their implementations share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pplci.answers.candidates import Candidates, Inversion, Unconstrained
from pplci.answers.intervals import SetBuilder
from pplci.arrays import Floats, Mask
from pplci.errors import UnsolvedError, format_names
from pplci.likelihood.gaussian.chains import CONVERGENCE_FAILURE_NOTE
from pplci.likelihood.profile import Interval, Profile
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import Node
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.structure.order_tests import (
    adjust_for_imbalance,
    compute_chi2_critical_value,
    compute_small_sample_factor,
    count_order_df,
)

ZERO_HELD_OUT_LIKELIHOOD = "One half of the rows has zero likelihood under the fit to the other half."
_NEGLIGIBLE_QUADRATURE_ERROR = 1e-12
"""A smaller error is rounding error, and gets no note."""

type Estimates = dict[str, Any]
"""One variable's parameters by name. Each is a number, except `values` and `covariates`, which are mappings too."""


class MaximumLikelihood(NamedTuple):
    log_likelihood: float
    edges: Mask
    """`(from, to)`."""
    estimates: dict[str, Estimates]
    """By variable. A variable on which every observation intervenes is missing."""
    notes: list[str]
    bidirected: dict[tuple[str, str], Estimates] | None = None


class Specialization(Protocol):
    """The likelihood of one class of models. `compiled`, `gaussian`, `numeric` and `latent` implement it."""

    def invert_lrt(self, question: Question) -> Inversion:
        """Return the likelihood-ratio test of order and effect together, at the level `question.alpha`."""

    def invert_split_test(self, question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
        """Return the test that compares the profile on `evaluation_mask` with a fit to the other observations."""

    def maximize_likelihood(self, problem: Problem) -> MaximumLikelihood:
        """Fit the known graph, or the maximal graph of the best order."""


@dataclass(frozen=True)
class ProfileCandidates:
    """The `Candidates` of one structure, replicate and pair, from the `Profile` of any objective."""

    profile: Profile
    replicate: int
    pair: tuple[int, int]
    min_cost: float
    """The cost at an effect is this plus the profile's deviance over `deviance_inflation`."""
    limit: float
    """The greatest cost that is not rejected."""
    adjustment_set: Mask | None = None
    deviance_inflation: float = 1.0
    effect_scale: float = 1.0
    """The effect at which the profile's estimand is 1."""
    quadrature_error: float = 0.0
    means: tuple[float, float] | None = None
    """The interventional means at the estimate, if known."""
    unbounded_note: str | None = None
    """Explains an unbounded set that no failure caused."""

    def compute_intervals(self, max_deviance: float) -> list[Interval]:
        return self.profile.compute_intervals(max_deviance)

    def _add_estimate(self, builder: SetBuilder, intervals: list[Interval]) -> None:
        """An estimate outside `intervals` is only a local maximum, and is not reported."""
        (cause, outcome), estimate = self.pair, self.profile.estimate
        if any(lower <= estimate <= upper for lower, upper in intervals):
            value, standard_error = self.effect_scale * np.array([[[estimate]], [[self.profile.standard_error]]])
            builder.add_estimates(cause, np.array([outcome]), value, standard_error)
            if self.means is not None:
                builder.means[self.pair] = self.means

    def add_to(self, builder: SetBuilder) -> None:
        intervals = self.compute_intervals(max(self.limit - self.min_cost, 0.0) * self.deviance_inflation)
        error = self.quadrature_error
        endpoints = np.array(intervals) * self.effect_scale + [-error, error]
        builder.add_pair_intervals(self.replicate, *self.pair, endpoints.tolist(), self.adjustment_set)
        if len(builder.zero) == 1:
            self._add_estimate(builder, intervals)
        if self.profile.has_failed:
            builder.add_note(CONVERGENCE_FAILURE_NOTE, failure=True)
        elif self.unbounded_note and np.isinf(endpoints).any():
            builder.diagnostics.record_note(*self.pair, self.unbounded_note)
        if error > _NEGLIGIBLE_QUADRATURE_ERROR:
            builder.add_note(f"The contrast was integrated numerically; the set is widened by its error, {error:.1e}.")

    def evaluate_deviance(self, values: Floats) -> Floats:
        return self.min_cost + self.profile.compute_deviances(values / self.effect_scale) / self.deviance_inflation


def widen_on_failure(question: Question, replicate: int, candidates: Iterator[Candidates]) -> Iterator[Candidates]:
    """Yield from `candidates`. If they raise `UnsolvedError`, reject no effect in `replicate`."""
    try:
        yield from candidates
    except UnsolvedError as error:
        yield Unconstrained(question, np.array([replicate]), error)


class CriticalValues(NamedTuple):
    """The greatest statistics that are not rejected."""

    effect: float
    zero: float
    """For a structural zero, which has one degree of freedom fewer."""


def compute_lrt_critical_values(question: Question, imbalance: float = 0.0) -> CriticalValues:
    """Return chi-square quantiles with a small-sample correction. `imbalance` is that of `LikelihoodWeights`."""
    problem, df = question.problem, count_order_df(question.problem)
    residual_df = problem.summary.count_degrees_of_freedom(problem.mechanisms.regimes)
    correction = compute_small_sample_factor(problem, residual_df)
    quantiles = compute_chi2_critical_value(np.array([df + 1, df]), question.alpha)
    return CriticalValues(*(correction * adjust_for_imbalance(quantiles, imbalance)).tolist())


def describe_constant_half(problem: Problem, evaluation_mask: Mask) -> str | None:
    """Name any variables that are constant within one half of the split, in the first replicate."""
    data, names = problem.data, []
    values, codes = data.rows
    for variable, name in enumerate(data.variables):
        if problem.model.get_node(name, ()).family.discrete:
            continue  # Its likelihood is bounded.
        is_observational = ~data.targeted[codes, variable]
        halves = [values[0, variable, is_observational & mask] for mask in (evaluation_mask, ~evaluation_mask)]
        if any(len(half) > problem.variable_count + 1 and np.ptp(half) == 0 for half in halves):
            names.append(name)
    if not names:
        return None
    return (
        f"Within one half of the rows there is only one value of {format_names(names)}, which the model then fits "
        "exactly. Exclude that variable, declare it a covariate, or use the default method."
    )


def build_node_estimates(node: Node, parameters: Mapping[str, float]) -> Estimates:
    """Arrange a node's scalar `parameters`. Those that a linear Gaussian node does not have go under `values`."""
    values = dict(parameters)
    estimates: Estimates = {}
    if node.has_linear_predictor:
        estimates = {name: values.pop(name, 0.0) for name in ("intercept", *map(get_weight_name, node.parents))}
    if node.has_scale and node.shape_parameters.keys() == node.family.shape.keys():
        shape = {name: values[name] for name in node.shape_parameters}
        if unit_variance := node.family.compute_unit_variance(shape):
            estimates["variance"] = unit_variance * values["scale"] ** 2
    return estimates | ({"values": values} if values else {})


def build_linear_estimates(
    problem: Problem, edges: Mask, node: int, weights: Floats, intercept: float, variance: float
) -> Estimates:
    """Name the parameters of a linear Gaussian node. `weights`, `(variable,)`, is read only at its parents."""
    data, parents = problem.data, np.flatnonzero(edges[:, node])
    estimates: Estimates = {get_weight_name(data.variables[parent]): float(weights[parent]) for parent in parents}
    estimates |= {"intercept": float(intercept), "variance": float(variance)}
    if data.covariates is not None:
        # The covariates were partialled out, so regress the node's residual on them.
        regression = data.regress_on_covariates(problem.mechanisms.regimes[node])
        residual_weights = np.eye(problem.variable_count)[node] - weights * edges[:, node]
        centered_intercept, offsets = regression.compute_coefficients(residual_weights @ regression.values)
        estimates["intercept"] = float(centered_intercept + residual_weights @ problem.summary.shift[0])
        estimates["covariates"] = offsets.to_dict(data.covariates)
    return estimates
