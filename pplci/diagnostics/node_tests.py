"""The tests of one variable's linear regression on a set of variables that precede it."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix
from pplci.data.sample import Observations
from pplci.diagnostics.findings import (
    CONFOUNDING,
    HETEROSKEDASTICITY,
    IMPERFECT_INTERVENTION,
    MECHANISM_SHIFT,
    MISSING_EDGE,
    NONLINEARITY,
    HypothesisFamily,
    Residuals,
)
from pplci.diagnostics.score_tests import (
    MAX_INTERACTION_PARENTS,
    MIN_OBSERVATIONS,
    ClippedRegression,
    GroupComparison,
    Normality,
    ScoreTest,
    assess_normality,
    clip_outliers,
    compute_moment_scores,
)
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.problem.problem import Problem
from pplci.structure.order_tests import has_order_test


class LocalMarkovClaim(NamedTuple):
    """In `regimes`, `node` has one regression on the variables `given`, to which the `separated` add nothing."""

    node: int
    given: Mask
    separated: Mask
    regimes: Mask
    is_mechanism: bool = True
    """Whether `given` are its parents, with no latent confounder. Only then are its errors independent of them."""

    @classmethod
    def from_predecessors(cls, problem: Problem, node: int, predecessors: Mask) -> LocalMarkovClaim:
        """The claim of a DAG in which `node` has every parent that is permitted among its `predecessors`."""
        is_allowed = problem.knowledge.allowed[:, node]
        return cls(node, predecessors & is_allowed, predecessors & ~is_allowed, ~problem.data.targeted[:, node])


class _NodeRegression(NamedTuple):
    fit: ClippedRegression
    parents: Floats
    """`(batch, parent, observation)`."""
    response: Floats
    """`(batch, 1, observation)`."""
    codes: Ints


def _standardize_subsample(problem: Problem) -> Observations:
    """Each variable at mean 0 and variance 1."""
    values = problem.subsample.values
    varies = np.ptp(values, axis=2, keepdims=True) > 0
    scale = np.where(varies, values.std(axis=2, keepdims=True), np.inf)
    return problem.subsample._replace(values=(values - values.mean(axis=2, keepdims=True)) / scale)


class NodeTester:
    """Tests one `LocalMarkovClaim` in a batch of replicates."""

    def __init__(
        self, problem: Problem, claim: LocalMarkovClaim, replicates: Ints, tests_binary_variance: bool = True
    ) -> None:
        """Without `tests_binary_variance`, a 0/1 variable may be heteroskedastic, as its mean sets its variance."""
        self._tests_variance = tests_binary_variance or problem.data.variables[claim.node] not in problem.data.binary
        self._problem, self._data, self._claim, self._replicates = problem, problem.data, claim, replicates
        self._node, self._parents = claim.node, np.flatnonzero(claim.given)
        self._predecessors = claim.given | claim.separated

    def run_tests(self, in_dag: bool = True) -> list[HypothesisFamily]:
        """Without `in_dag`, only the tests that stay valid with latent confounders or undirected edges elsewhere."""
        families: list[HypothesisFamily] = []
        if regression := self._regression:
            if self._claim.is_mechanism:
                families += self._check_linearity(regression)
            families += self._check_invariance(regression)
            if in_dag and self._tests_variance and self._problem.memoize(has_order_test):
                families += self._check_homoskedasticity(regression)
            families += self._check_separations(regression)
        if self._claim.is_mechanism:
            for regime in np.flatnonzero(self._data.hard[:, self._node]).tolist():
                families += self._check_hard_intervention(regime)
        if in_dag:
            families += self._check_confounding()
        return families

    def assess_normality(self) -> Normality | None:
        regression = self._regression
        return regression and assess_normality(regression.response[:, 0], regression.fit.residuals[:, 0])

    def get_residuals(self) -> Residuals | None:
        """Of the batch's first replicate."""
        if (regression := self._regression) is None:
            return None
        residuals = regression.fit.residuals[0, 0]
        return Residuals(regression.response[0, 0] - residuals, residuals, regression.codes)

    @cached_property
    def _regression(self) -> _NodeRegression | None:
        """The variable's fit in the claim's regimes. None if the observations are too few."""
        if not self._has_enough_observations(self._claim.regimes, len(self._parents)):
            return None
        values, codes, covariates, *_ = self._select_observations(self._claim.regimes, [*self._parents, self._node])
        parents, response = values[:, :-1], values[:, -1:]
        return _NodeRegression(self._regress_responses(covariates, parents, response), parents, response, codes)

    def _select_observations(self, regimes: Mask, variables: Ints | list[int]) -> Observations:
        observations = self._problem.memoize_across_views(_standardize_subsample)
        return observations.select(regimes[observations.codes], np.asarray(variables, int), self._replicates)

    def _regress_responses(self, covariates: CovariateMatrix, columns: Floats, responses: Floats) -> ClippedRegression:
        """On the constant, the `covariates` and the `columns`."""
        batch_size, _, count = responses.shape
        fixed = np.vstack((np.ones(count), covariates.dense))
        terms = np.concatenate((np.broadcast_to(fixed, (batch_size, *fixed.shape)), columns), axis=1)
        basis = OrthonormalBasis.from_terms(terms, covariates.absorbed)
        # The residuals of other regressions are uncorrelated with the separated variables, but not once clipped.
        return ClippedRegression(basis, responses, self._data.design_effect, clip=self._claim.is_mechanism)

    def _has_enough_observations(self, regimes: Mask, term_count: int) -> bool:
        count = int(self._data.counts[regimes].sum())
        if count and self._data.has_covariates:
            count -= self._select_observations(regimes, []).covariates.column_count
        return count >= 2 * term_count + MIN_OBSERVATIONS

    def _get_names(self, variables: Ints) -> list[str]:
        return [self._data.variables[variable] for variable in variables]

    def _build_family(
        self, kind: str, test: ScoreTest, details: list[str], regime: Ints | int = -1
    ) -> HypothesisFamily:
        count = len(details)
        pvalue, size = (field.reshape(len(field), count) for field in test)
        return HypothesisFamily(kind, pvalue, size, np.full(count, self._node), np.broadcast_to(regime, count), details)

    def _check_linearity(self, regression: _NodeRegression) -> Iterator[HypothesisFamily]:
        """Squares, cubes and interactions. Two families, so that the many products do not cost the squares power."""
        fit, parents, response, _ = regression
        names = self._get_names(self._parents)
        if not names:
            return
        clipped = clip_outliers(parents - parents.mean(axis=2, keepdims=True))
        details, indices = [f"most in {name}" for name in names], np.arange(len(names))
        factors = [clipped, clipped * clipped]
        yield self._build_family(NONLINEARITY, fit.score_columns(factors[1]), details)
        # Each further column is a product of two factors. The first are the cubes.
        first, second = [*indices], [*indices + len(names)]
        if len(names) > 1:
            predicted, index = response - fit.residuals, 2 * len(names)
            fitted = clip_outliers(predicted - predicted.mean(axis=2, keepdims=True))
            factors += [fitted, fitted * fitted]
            first, second = [*first, index, index], [*second, index, index + 1]
            details = [*details, *["most in their weighted sum"] * 2]
        if 1 < len(names) <= MAX_INTERACTION_PARENTS:
            earlier, later = np.triu_indices(len(names), 1)
            first, second = [*first, *earlier], [*second, *later]
            details += [f"most in {a} times {b}" for a, b in itertools.combinations(names, 2)]
        test = fit.score_products(np.concatenate(factors, axis=1), first, second)
        yield self._build_family(NONLINEARITY, test, details)

    def _check_homoskedasticity(self, regression: _NodeRegression) -> Iterator[HypothesisFamily]:
        """Whether the scale or the skewness of the errors changes with a parent.

        Only the order test assumes that it does not. A nonlinear mechanism that is fitted in the reverse direction
        often shows in no other way.
        """
        if not len(self._parents):
            return
        fit, details = regression.fit, [f"most with {name}" for name in self._get_names(self._parents)]
        centered = regression.parents - regression.parents.mean(axis=2, keepdims=True)
        constant = OrthonormalBasis.from_terms(np.ones_like(fit.residuals))
        moments = ClippedRegression(constant, compute_moment_scores(fit.residuals), fit.design_effect, clip=False)
        squares = ClippedRegression(fit.basis, clip_outliers(fit.residuals) ** 2, fit.design_effect, clip=False)
        tests = moments.score_columns(centered), squares.score_columns(clip_outliers(centered) ** 2)
        test = ScoreTest._make(np.concatenate(fields, axis=1) for fields in zip(*tests, strict=True))
        yield self._build_family(HETEROSKEDASTICITY, test, details * 3)

    def _check_invariance(self, regression: _NodeRegression) -> Iterator[HypothesisFamily]:
        """Whether the regression is the same in all regimes."""
        counts = self._data.counts * self._claim.regimes
        is_tested = counts >= MIN_OBSERVATIONS
        if is_tested.sum() < 2:
            return
        # A difference is attributed to the others, not to the reference: the observational regime, or else the largest.
        is_observational = is_tested & ~self._data.targeted.any(axis=1)
        is_tested[np.argmax(is_observational if is_observational.any() else counts)] = False
        regimes = np.flatnonzero(is_tested)
        comparison = GroupComparison(regression.fit, regression.codes, len(counts))
        means = [f"level or slopes (mean {mean:+.2f} sd)" for mean in comparison.compute_mean_differences()[0, regimes]]
        scales = [f"noise times {ratio:.2f}" for ratio in comparison.compute_scale_ratios()[0, regimes]]
        tests = [(comparison.score_intercept(), means)]
        if self._tests_variance:
            tests.append((comparison.score_scale(), scales))
        if len(self._parents):
            tests.append((comparison.score_coefficients(), means))
        for test, details in tests:
            by_regime = ScoreTest._make(field[:, regimes] for field in test)
            yield self._build_family(MECHANISM_SHIFT, by_regime, details, regimes)

    def _check_separations(self, regression: _NodeRegression) -> Iterator[HypothesisFamily]:
        separated = np.flatnonzero(self._claim.separated & ~self._claim.given)
        if separated.size:
            test = regression.fit.score_columns(self._select_observations(self._claim.regimes, separated).values)
            yield self._build_family(MISSING_EDGE, test, [f"most with {name}" for name in self._get_names(separated)])

    def _check_hard_intervention(self, regime: int) -> Iterator[HypothesisFamily]:
        """An intervention value may depend on the other targets' values, but on no other variable."""
        regimes, is_target = np.arange(len(self._data.regimes)) == regime, self._data.hard[regime]
        targets = np.flatnonzero(self._predecessors & is_target)
        others = np.flatnonzero(self._predecessors & ~is_target)
        if not others.size or not self._has_enough_observations(regimes, len(targets)):
            return
        values, _, covariates, *_ = self._select_observations(regimes, [*targets, self._node])
        # Minus its first value, a constant intervention value is exactly 0, and leaves no rounding error to test.
        fit = self._regress_responses(covariates, values[:, :-1], values[:, -1:] - values[:, -1:, :1])
        test = fit.score_columns(self._select_observations(regimes, others).values)
        details = [f"most on {name}" for name in self._get_names(others)]
        yield self._build_family(IMPERFECT_INTERVENTION, test, details, regime)

    def _check_confounding(self) -> Iterator[HypothesisFamily]:
        """Whether the variable's effect on each later one is the same in its experiments as in observational data."""
        data, node = self._data, self._node
        outcomes = np.flatnonzero(self._problem.knowledge.possible_ancestor_matrix[node] & ~self._predecessors)
        outcomes = outcomes[outcomes != node]
        target_counts = data.targeted.sum(axis=1)
        controls = target_counts == 0
        if not outcomes.size or not self._has_enough_observations(controls, len(self._parents) + 1):
            return
        is_experiment = (target_counts == 1) & data.targeted[:, node] & (data.counts >= MIN_OBSERVATIONS)
        for regime in np.flatnonzero(is_experiment).tolist():
            regimes = controls | (np.arange(len(controls)) == regime)
            observations = self._select_observations(regimes, [*self._parents, node])
            values, is_treated = observations.values, observations.codes == regime
            column = treated = np.broadcast_to(is_treated, values[:, :1].shape) * 1.0
            if data.hard[regime, node]:
                # A confounder reaches the outcome through the variable's own error, which only the controls have.
                column, (observed, _, covariates, *_) = np.zeros_like(treated), observations.select(~is_treated)
                column[:, :, ~is_treated] = self._regress_responses(
                    covariates, observed[:, :-1], observed[:, -1:]
                ).residuals
                values_vary = np.ptp(values[:, -1:, is_treated], axis=2, keepdims=True) > 0
                values = np.concatenate((values, treated * values_vary), axis=1)
            fit = self._regress_responses(
                observations.covariates, values, self._select_observations(regimes, outcomes).values
            )
            details = [f"effect of {data.variables[node]}"] * len(outcomes)
            family = self._build_family(CONFOUNDING, fit.score_columns(column), details, regime)
            yield family._replace(variable=outcomes)
