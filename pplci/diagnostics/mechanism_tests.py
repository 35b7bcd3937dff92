"""Fit each variable as the model declares it, and test its mean and its family, one replicate at a time.

The mean gets score tests of added terms, which keep their level if the family is wrong. The family gets Neyman's smooth
test. Importing this module loads PyTensor.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.derivatives import compile_pointwise_scores
from pplci.data.dependence import DesignEffect
from pplci.data.subsampling import draw_systematic_sample
from pplci.diagnostics.distributional_tests import DistributionalFit, fit_distributional_node
from pplci.diagnostics.findings import (
    FAMILY_LEVEL_FRACTION,
    MECHANISM_SHIFT,
    MISSING_EDGE,
    MISSPECIFIED_FAMILY,
    MISSPECIFIED_MEAN,
    OVERDISPERSION,
    Finding,
    MechanismFindings,
    Residuals,
    adjust_pvalue,
    has_testable_families,
    is_testable_family,
)
from pplci.diagnostics.score_tests import (
    COLLINEARITY_TOLERANCE,
    MAX_INTERACTION_PARENTS,
    MIN_OBSERVATIONS,
    ScoreTest,
    assess_normality,
    clip_outliers,
)
from pplci.errors import UnsolvedError
from pplci.estimators.profile.inference import describe_covariate_limit
from pplci.likelihood.nodes import NodeLikelihood, find_node_maxima
from pplci.model.families import NORMAL, Family
from pplci.model.node import Node
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.newton import SMOOTHING_WIDTHS
from pplci.problem.problem import Problem

_ACCEPTANCE_PVALUE = 0.05
"""A variable whose family passes by this much takes a position without the other candidates being tested."""
_NORMALITY_LEVEL = 0.001
_MIN_OBSERVATIONS_PER_PARAMETER = 10
"""With fewer, the fit distorts the residuals too much for these tests."""
_MAX_FAMILY_OBSERVATIONS = 10_000
"""Each is simulated several times. This many detect any misfit that matters."""
_POLYNOMIAL_DEGREE = 6
"""Of the smooth test's polynomials in the errors' ranks. The scores absorb about two of them."""
_SIMULATED_VALUES, _MIN_SIMULATIONS = 40_000, 4
_RIDGE_OBSERVATIONS = 10
"""The variance of this many is added, to damp a component that few observations determine or the scores explain."""
_MIN_REPORTED_SKEWNESS = 0.08
"""A difference in quantile skewness above which that, and not the tails, is reported."""


def check_mechanisms(problem: Problem) -> MechanismFindings:
    """For a nonlinear model, which has a single graph."""
    if problem.model.inexact_names:
        return MechanismFindings([], [], {}, (), problem.data.variables)
    names, allowed = problem.data.variables, problem.knowledge.allowed
    fits = [
        (_fit_node if problem.model.get_node(name, ()).is_simple else _fit_distributional)(
            problem, index, allowed[:, index]
        )
        for index, name in enumerate(names)
    ]
    nodes = [node for node in fits if node is not None]
    by_node = [findings for node in nodes if (findings := node.check_mean())]
    mean_fraction = 1 - FAMILY_LEVEL_FRACTION * has_testable_families(problem)
    is_testable = [is_testable_family(problem.model.get_node(names[node.variable], ()).family) for node in nodes]
    families = [finding for node in compress(nodes, is_testable) if (finding := node.check_family())]
    return MechanismFindings(
        _adjust_findings([finding for findings in by_node for finding in findings], len(by_node) / mean_fraction),
        _adjust_findings(families, len(families) / FAMILY_LEVEL_FRACTION),
        {names[node.variable]: node.compute_residuals() for node in nodes},
        tuple(names[node.variable] for node in nodes if node.rejects_declared_normality()),
        tuple(name for name, node in zip(names, fits, strict=True) if node is None),
    )


def check_families(problem: Problem, order: tuple[int, ...]) -> MechanismFindings:
    """For a linear model, starting from an `order` that passed the tests of the means.

    Positions are filled from the last. A wrong order mixes the errors, so another variable may replace one that fails.
    """
    knowledge, names, remaining = problem.knowledge, problem.data.variables, list(order)
    is_testable = [is_testable_family(problem.model.get_node(name, ()).family) for name in names]
    findings, untested, may_reorder = [], [], not knowledge.has_one_graph
    while remaining:
        tried: dict[int, Finding | None] = {}
        for variable in [node for node in remaining[::-1] if not knowledge.precedes[node, remaining].any()]:
            is_candidate = knowledge.has_one_graph or np.isin(range(len(names)), remaining)
            parents = knowledge.allowed[:, variable] & is_candidate
            node = _fit_node(problem, variable, parents) if is_testable[variable] else None
            tried[variable] = finding = node and node.check_family()
            if not may_reorder or finding is None or finding.pvalue > _ACCEPTANCE_PVALUE / sum(is_testable):
                break
        else:
            variable, finding = max(tried.items(), key=lambda item: item[1].pvalue if item[1] else 1.0)
            # Once the check has failed, no other order can change that.
            may_reorder = finding is None or finding.pvalue > _ACCEPTANCE_PVALUE**2 / sum(is_testable)
        remaining.remove(variable)
        if finding is not None:
            findings.append(finding)
        elif is_testable[variable]:
            untested.append(names[variable])
    adjusted = _adjust_findings(findings, len(findings) / FAMILY_LEVEL_FRACTION)
    return MechanismFindings([], adjusted, {}, (), tuple(untested))


def _adjust_findings(findings: list[Finding], test_count: float) -> list[Finding]:
    return [finding._replace(pvalue=adjust_pvalue(finding.pvalue, test_count).item()) for finding in findings]


class _FittedDistribution(NamedTuple):
    family: Family
    observed: Floats
    location: Floats
    """Both `(observation,)`."""
    jacobian: Floats
    """`(parameter, observation)`: of the location."""
    scale: float
    shape: dict[str, float]

    def select(self, indices: Ints) -> _FittedDistribution:
        observed, location = self.observed[indices], self.location[indices]
        return self._replace(observed=observed, location=location, jacobian=self.jacobian[:, indices])

    def compute_scores(self, values: Floats, location: Floats, scale: float) -> list[Floats]:
        """The derivatives of each value's log density: in the location, then in the log scale and the shapes."""
        parameters = [*([] if self.family.discrete else [np.log(scale)]), *self.shape.values()]
        by_value = (np.full(len(values), parameter) for parameter in parameters)
        return list(compile_pointwise_scores(self.family)(values, location, SMOOTHING_WIDTHS[-1] * scale, *by_value))


class _AddedTerms(NamedTuple):
    kind: str
    columns: Floats
    """`(column, observation)`."""
    details: list[str]


class _FittedNode(NamedTuple):
    problem: Problem
    variable: int
    parents: Mask
    row_indices: Ints
    """In `problem.subsample`."""
    term: NodeLikelihood
    estimate: Floats
    distribution: _FittedDistribution

    def check_family(self) -> Finding:
        values = np.vstack((self.distribution.observed, self.distribution.location))
        subsample = self.distribution.select(draw_systematic_sample(values, _MAX_FAMILY_OBSERVATIONS))
        return _run_smooth_test(self.term.node.name, subsample, self.problem.data.design_effect)

    def check_mean(self) -> list[Finding]:
        scores, term = self._compute_location_scores(), self.term
        jacobian, weights = term.build_weighted_regression(self.estimate)
        polynomials = _build_polynomial_terms(term.node, term.parents, term.covariates, self.distribution.location)
        return _run_mean_tests(self, polynomials, partial(_score_added_terms, scores, jacobian, weights))

    def compute_residuals(self) -> Residuals:
        """A discrete variable's are Pearson residuals, against its location."""
        family, observed, location, *_ = self.distribution
        codes = self.problem.subsample.codes[self.row_indices]
        if family.discrete:
            information = np.maximum(self.term.build_weighted_regression(self.estimate).weights, 1e-300)
            return Residuals(location, self._compute_location_scores() / np.sqrt(information), codes)
        scale = observed.std() or 1.0
        return Residuals((location - observed.mean()) / scale, (observed - location) / scale, codes)

    def rejects_declared_normality(self) -> bool:
        family, observed, location, *_ = self.distribution
        if family is not NORMAL:
            return False
        errors = observed - location
        return bool(assess_normality(observed[None], (errors - errors.mean())[None]).is_rejected[0])

    def _compute_location_scores(self) -> Floats:
        """For normal errors and for counts, these are proportional to the residuals."""
        distribution = self.distribution
        return distribution.compute_scores(distribution.observed, distribution.location, distribution.scale)[0]


class _DistributionalNode(NamedTuple):
    """The same for a node that is not `Node.is_simple`."""

    problem: Problem
    variable: int
    parents: Mask
    row_indices: Ints
    """In `problem.subsample`."""
    fit: DistributionalFit

    def check_family(self) -> Finding | None:
        return self.fit.test_family(self.problem.data.design_effect)

    def check_mean(self) -> list[Finding]:
        node, inputs, location = self.fit.regression.node, self.fit.regression.inputs, self.fit.location
        parents = np.reshape([inputs[name] for name in node.parents], (-1, len(location)))
        covariates = self.problem.subsample.covariates.to_columns()[:, self.row_indices]
        return _run_mean_tests(
            self, _build_polynomial_terms(node, parents, covariates, location), self.fit.score_added_terms
        )

    def compute_residuals(self) -> Residuals:
        """Randomized quantile residuals, against the standardized main predictor."""
        location, codes = self.fit.location, self.problem.subsample.codes[self.row_indices]
        fitted = (location - location.mean()) / (location.std() or 1.0)
        return Residuals(fitted, self.fit.compute_quantile_residuals(), codes)

    def rejects_declared_normality(self) -> bool:
        if self.fit.regression.node.family is not NORMAL:
            return False
        finding = self.check_family()
        return finding is not None and finding.pvalue < _NORMALITY_LEVEL


def _run_mean_tests(
    node: _FittedNode | _DistributionalNode,
    polynomials: Iterable[_AddedTerms],
    score_terms: Callable[[Floats, DesignEffect], ScoreTest],
) -> list[Finding]:
    """The strongest of each family of tests. The p-values are adjusted for all of this variable's tests."""
    data, findings = node.problem.data, []
    shift_detail = "its level" if node.problem.model.has_plain_nodes else "its level or a slope"
    for kind, columns, details in (*polynomials, *_iterate_structural_terms(node)):
        pvalue, size = score_terms(columns, data.design_effect)
        if test_count := np.count_nonzero(~np.isnan(pvalue)):
            best = int(np.nanargmax(size))
            regime, detail = (details[best], shift_detail) if kind == MECHANISM_SHIFT else ("all", details[best])
            adjusted = adjust_pvalue(pvalue[best], float(test_count)).item()
            findings.append(Finding(data.variables[node.variable], regime, kind, adjusted, size[best].item(), detail))
    return _adjust_findings(findings, len(findings))


def _iterate_structural_terms(node: _FittedNode | _DistributionalNode) -> Iterator[_AddedTerms]:
    """The variables that the graph separates from the node, and the regimes that do not target it."""
    problem, subsample = node.problem, node.problem.subsample
    is_separated = ~(problem.knowledge.possible_ancestor_matrix[node.variable] | node.parents)
    is_separated[node.variable] = False
    if problem.data.variables[node.variable] in problem.model.exogenous:
        # Its dependence on any other variable is tested there, unless that is exogenous too.
        is_separated[:] = False
    if is_separated.any():
        columns = _center_and_clip(subsample.values[0, is_separated][:, node.row_indices])
        details = [f"most with {name}" for name in compress(problem.data.variables, is_separated)]
        yield _AddedTerms(MISSING_EDGE, columns, details)
    codes = subsample.codes[node.row_indices]
    regimes = np.flatnonzero(np.bincount(codes) >= MIN_OBSERVATIONS)
    # The observational regime is the reference, so a difference is attributed to the others.
    regimes = regimes[problem.data.targeted[regimes].any(axis=1)]
    if regimes.size:
        labels = [str(problem.data.regimes[regime]) for regime in regimes]
        indicators = (codes == regimes[:, None]) * 1.0
        yield _AddedTerms(MECHANISM_SHIFT, indicators, labels)
        # For such a model this check replaces the linear one, which compares the slopes with the experiments'.
        if not problem.model.has_plain_nodes and node.parents.any():
            parents = _center_and_clip(subsample.values[0, node.parents][:, node.row_indices])
            yield _AddedTerms(MECHANISM_SHIFT, np.concatenate(parents[:, None] * indicators), labels * len(parents))


def _fit_distributional(problem: Problem, variable: int, parents: Mask) -> _DistributionalNode | None:
    """Where `variable` is not intervened on. None if it cannot be tested."""
    if describe_covariate_limit(problem):
        return None
    data, subsample = problem.data, problem.data.get_stratified_subsample()
    node = problem.model.get_node(data.variables[variable], compress(data.variables, parents))
    rows = np.flatnonzero(~data.targeted[subsample.codes, variable])
    columns = dict(zip(data.variables, subsample.values[0], strict=True))
    rows = rows[draw_systematic_sample(subsample.values[0][:, rows], _MAX_FAMILY_OBSERVATIONS)]
    # A sample with columns of bounds is never subsampled, and otherwise a bound is the same in all rows.
    inputs = {name: columns[name] for name in node.parents} | problem.get_node_columns(node)
    fit = fit_distributional_node(
        node,
        columns[node.name][rows],
        {name: column[rows] for name, column in inputs.items()},
        subsample.covariates.to_columns()[:, rows],
        {term.group: problem.get_groups(term.group).codes[rows] for term in node.group_terms},
    )
    return fit and _DistributionalNode(problem, variable, parents, rows, fit)


def _fit_node(problem: Problem, variable: int, parents: Mask) -> _FittedNode | None:
    """Where `variable` is not intervened on. None if the observations are too few, or the likelihood has no maximum."""
    if describe_covariate_limit(problem):
        return None
    data, subsample = problem.data, problem.subsample
    rows = np.flatnonzero(~data.targeted[subsample.codes, variable])
    values = subsample.values[0][np.append(np.flatnonzero(parents), variable)[:, None], rows]
    if problem.model.linear:
        indices = draw_systematic_sample(values, _MAX_FAMILY_OBSERVATIONS)
        rows, values = rows[indices], values[:, indices]
    offset = problem.summary.shift[0]
    node = problem.model.get_node(data.variables[variable], compress(data.variables, parents))
    observed = np.round(values[-1] + offset[variable]) if node.family.discrete else values[-1] + offset[variable]
    # The subsample is centered, and a mechanism such as a square root may need its parents to the last digit.
    is_complete = len(subsample.codes) == len(data)
    inputs = data.rows.values[0][parents][:, rows] if is_complete else values[:-1] + offset[parents, None]
    term = NodeLikelihood(node, inputs, observed, subsample.covariates.to_columns()[:, rows])
    if term.observation_count < _MIN_OBSERVATIONS_PER_PARAMETER * max(term.parameter_count, 1):
        return None
    try:
        estimate = find_node_maxima(term)[0].point
    except UnsolvedError:
        return None
    location = term.evaluate_predictor(term.transform.constrain(estimate).values[: term.mean_parameter_count])
    parameters = term.get_named_parameters(estimate)
    jacobian = term.build_weighted_regression(estimate).regressors
    if not np.isfinite(jacobian).all():
        return None
    shape = dict(parameters.shape)
    fitted = _FittedDistribution(node.family, term.observed, location, jacobian, parameters.scale, shape)
    return _FittedNode(problem, variable, parents, rows, term, estimate, fitted)


def _center_and_clip(columns: Floats) -> Floats:
    """`columns` is `(column, observation)`."""
    shifted = columns - columns[:, :1]  # A constant is then exactly 0.
    return clip_outliers(shifted - shifted.mean(axis=1, keepdims=True))


def _build_polynomial_terms(node: Node, parents: Floats, covariates: Floats, location: Floats) -> Iterator[_AddedTerms]:
    """Two families, so that the many higher-order terms do not cost the squares power."""
    parents, covariates, names = _center_and_clip(parents), _center_and_clip(covariates), node.parents
    details = [f"most in {name}" for name in names]
    low_order = np.vstack((np.ones((1, len(location))), parents, parents**2))
    yield _AddedTerms(MISSPECIFIED_MEAN, low_order, ["most in its level", *details * 2])
    fitted = _center_and_clip(location[None])
    columns = [parents**3, parents**4, covariates**2, fitted**2, fitted**3]
    details = [*details * 2, *["most in a covariate"] * len(covariates), *["most in its fitted value"] * 2]
    if len(parents) <= MAX_INTERACTION_PARENTS:
        for first, second in itertools.combinations(range(len(parents)), 2):
            columns.append(parents[first] * parents[second])
            details.append(f"most in {names[first]} times {names[second]}")
    yield _AddedTerms(MISSPECIFIED_MEAN, np.vstack(columns), details)


def _score_added_terms(
    scores: Floats, jacobian: Floats, weights: Floats, columns: Floats, design_effect: DesignEffect
) -> ScoreTest:
    """Test each of the `columns` as a term added to the location. The fields are `(column,)`, and NaN without a test.

    `scores` and `weights`, `(observation,)`, are the location's score and, up to a factor, its information, at the
    maximum of the likelihood. `jacobian` is `(parameter, observation)`.
    """
    root_weights, count = np.sqrt(np.maximum(weights, 1e-300)), len(weights)
    basis, weighted = OrthonormalBasis.from_terms((jacobian * root_weights)[None]), columns * root_weights
    residualized = basis.compute_residuals(weighted[None])[0]
    partial_squares, pearson = np.vecdot(residualized, residualized), scores / root_weights
    partial_squares[partial_squares <= COLLINEARITY_TOLERANCE * np.vecdot(weighted, weighted)] = np.nan
    df = count - int(basis.rank[0])
    dispersion = np.vecdot(scores, scores) / np.vecdot(root_weights, root_weights) * count / df
    # The larger of the quasi-likelihood variance and the sandwich variance.
    variance = np.maximum(np.maximum(dispersion * partial_squares, residualized**2 @ pearson**2), 1e-300)
    statistic = (residualized @ pearson) ** 2 / variance
    return ScoreTest(design_effect.compute_pvalue(statistic, 1, df), statistic / count)


def _run_smooth_test(name: str, distribution: _FittedDistribution, design_effect: DesignEffect) -> Finding:
    """Neyman's smooth test against simulations from `distribution`.

    Each component is orthogonalized to the scores, so that estimation error does not affect it (Neyman's C(alpha)).
    The seed is fixed and the observations are sorted, so that the p-value depends only on the data.
    """
    order = np.lexsort((distribution.observed, distribution.location))
    family, observed, location, jacobian, scale, shape = distribution.select(order)
    count, degree = len(observed), _POLYNOMIAL_DEGREE
    if not family.discrete:
        observed, location = (observed - location) / scale, np.zeros(count)
    simulation_count = max(_SIMULATED_VALUES // count, _MIN_SIMULATIONS)
    shapes = {parameter: np.array(value) for parameter, value in shape.items()}
    draws = family.draw(np.random.default_rng(0), np.tile(location, (simulation_count, 1)), np.ones(1), shapes)
    values = np.vstack((observed, draws))  # (1 + simulation, observation), with the data first.
    errors = np.sqrt(values + 3 / 8) - np.sqrt(np.exp(location) + 3 / 8) if family.discrete else values

    ranks = np.sort(errors[1:], axis=None).searchsorted(errors) / draws.size
    polynomials = np.polynomial.legendre.legvander(2 * ranks - 1, degree)[..., 1:] * np.sqrt(2 * np.arange(degree) + 3)
    scores = distribution.compute_scores(values.ravel(), np.tile(location, len(values)), scale=1.0)
    location_score, *other_scores = (score.reshape(*values.shape, 1) for score in scores)
    components = np.concatenate((polynomials, location_score * jacobian.T, *other_scores), axis=2)
    components -= components[1:].mean(axis=0)
    simulated, total = components[1:].reshape(draws.size, -1), components[0].sum(axis=0)
    covariance = simulated.T @ simulated / (simulation_count - 1)
    score_scale = np.sqrt(np.maximum(covariance.diagonal()[degree:], 1e-300))[:, None]
    score_correlation = covariance[degree:, degree:] / (score_scale * score_scale.T)
    cross_covariance = covariance[degree:, :degree]
    coefficients = np.linalg.lstsq(score_correlation, cross_covariance / score_scale, rcond=1e-10)[0] / score_scale
    residual = total[:degree] - total[degree:] @ coefficients
    variance = (covariance[:degree, :degree] - cross_covariance.T @ coefficients) * (1 + 1 / simulation_count)
    statistic = residual @ np.linalg.solve(variance + _RIDGE_OBSERVATIONS * np.eye(degree), residual)
    pvalue = float(design_effect.compute_pvalue(statistic / degree, degree, count))
    kind, detail = _describe_misfit(values, location, family)
    return Finding(name, "all", kind, pvalue, float(statistic / (statistic + count)), detail)


def _describe_misfit(values: Floats, location: Floats, family: Family) -> tuple[str, str]:
    """The kind and the detail of a finding. `values` holds the data, and then the simulations."""
    if family.discrete:
        squares = (values - np.exp(location)) ** 2
        ratio = squares[0].mean() / max(squares[1:].mean(), 1e-300)
        if ratio > 1 and not family.shape:
            return OVERDISPERSION, f"{ratio:.3g} times the variance that {family} allows"
        zero_fractions = (values == 0).mean(axis=1)
        zeros = f"{zero_fractions[0]:.0%} zeros for {zero_fractions[1:].mean():.0%}"
        return MISSPECIFIED_FAMILY, f"{ratio:.2g} times the variance of {family}, and {zeros}"

    def compute_quantile_shape(errors: Floats) -> Floats:
        low, lower, median, upper, high = np.quantile(errors, [0.025, 0.25, 0.5, 0.75, 0.975])
        return np.array([high + low - 2 * median, lower - upper]) / max(high - low, 1e-300)

    skewness, tail_weight = compute_quantile_shape(values[0]) - compute_quantile_shape(values[1:])
    if abs(skewness) > _MIN_REPORTED_SKEWNESS:
        return MISSPECIFIED_FAMILY, f"errors that lean further {'right' if skewness > 0 else 'left'} than {family}"
    return MISSPECIFIED_FAMILY, f"{'heavier' if tail_weight > 0 else 'lighter'} tails than {family}"
