"""The general `Specialization`: the likelihood of the compiled PyMC model, on a known graph. This module loads PyMC."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import chdtrc, stdtrit

from pplci.answers.candidates import Candidates, Inversion, StructuralZeros, Unconstrained
from pplci.arrays import Floats, Mask
from pplci.compiler.estimand_graph import EstimandGraph
from pplci.compiler.likelihood_model import LikelihoodModel, compile_estimand_model, compile_likelihood_model
from pplci.data.covariate_regression import CovariateOffsets
from pplci.estimators.profile.specialization import (
    Estimates,
    MaximumLikelihood,
    ProfileCandidates,
    build_node_estimates,
    widen_on_failure,
)
from pplci.likelihood.compiled.fit import ModelFit, ModelLikelihood
from pplci.likelihood.compiled.graph import Quantity
from pplci.likelihood.compiled.profile import ModelProfile
from pplci.model.node import GroupTerm, Node
from pplci.numerics.grouping import demean_by_group
from pplci.numerics.newton import SMOOTHING_WIDTHS, Curvature, DifferentiableFunction
from pplci.problem.estimand_checks import describe_cross_world_dependence
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.structure.order_tests import compute_chi2_critical_value
from pplci.structure.orders import iterate_dag_zeros


def _fit_model(compiled: LikelihoodModel) -> ModelFit:
    parameters = [variable for variable in compiled.model.free_RVs if variable.name not in compiled.random_effects]
    return ModelLikelihood(compiled.model, compiled.random_effects, parameters).fit()


class EstimandFit:
    """One pair's estimand, and the mechanisms that it depends on, fitted to the rows of `row_mask` in one replicate."""

    def __init__(self, problem: Problem, question: Question, pair: tuple[int, int], row_mask: Mask | None) -> None:
        self._problem = problem
        self._compiled = compile_estimand_model(problem, *pair, question.estimand, row_mask)
        self.fit = _fit_model(self._compiled)
        self._graph = self.fit.objective.graph
        self._element: tuple[int, ...] = ()

    def select_element(self, index: int) -> EstimandFit:
        """For a curve: a view with the profile and the factors of one of its means. It shares the fit."""
        _ = self.means_and_influence, self._quantity
        view = copy(self)
        view._element = (index,)
        return view

    @cached_property
    def estimand_graph(self) -> EstimandGraph:
        parameters = self._graph.roles.parameters
        values = self._graph.compute_values(parameters, self.fit.point)
        return self._compiled.build_estimand({each.name: value for each, value in zip(parameters, values, strict=True)})

    @cached_property
    def profile(self) -> ModelProfile:
        return ModelProfile(self.fit.objective, self._estimand, self.fit.maxima, is_expensive=True)

    @cached_property
    def _quantity(self) -> Quantity:
        return self._graph.compile_quantity(self.estimand_graph.value)

    @cached_property
    def _estimand(self) -> DifferentiableFunction:
        return self._quantity.select_element(self._element, self.means_and_influence[1].shape[:-1])

    @cached_property
    def means_and_influence(self) -> list[Floats]:
        return self._graph.compute_values([self.estimand_graph.means, self.estimand_graph.influence], self.fit.point)

    @property
    def _nodes(self) -> list[Node]:
        return [node for node in self._problem.nodes if node.name in self._compiled.estimates]

    def compute_population_factor(self) -> float:
        """Return the estimand's variance with the sampling error of the average over rows, over that without it."""
        influence, variance = self.means_and_influence[1][self._element], self.profile.standard_error**2
        groupings = [self._problem.get_groups(term.group).codes for node in self._nodes for term in node.group_terms]
        groupings += [codes for codes in [self._problem.data.effective_clusters] if codes is not None]
        totals = [influence, *(np.bincount(codes, influence) for codes in groupings)]
        return 1 + max(float(each @ each) for each in totals) / variance if variance > 0 else 1.0

    def compute_small_sample_factor(self, critical_value: float) -> float:
        """Bartlett's factor for a regression, on the rows of each mechanism and on the groups of each group term.

        That of the groups applies in proportion to their share of the estimand's variance.
        """
        factors = [1.0]
        for node in self._nodes:
            parameter_count = len(node.parameters) + self._problem.data.covariate_matrix.column_count
            variable = self._problem.data.index(node.name)
            row_count = self._problem.mechanisms.regimes[variable] @ self._problem.data.counts
            factors.append(_compute_bartlett_factor(row_count, parameter_count, critical_value))
            for term in node.group_terms:
                groups = self._problem.get_groups(term.group)
                factor = _compute_bartlett_factor(
                    len(groups.categories), self._count_group_level_columns(node, term), critical_value
                )
                factors.append(1 + (factor - 1) * self._compute_group_share(node, term))
        return max(factors)

    def _count_group_level_columns(self, node: Node, term: GroupTerm) -> int:
        """The constant, and each parent or covariate with most of its variance between the groups."""
        data, codes = self._problem.data, self._problem.get_groups(term.group).codes
        columns = [*(data.rows.values[0, data.index(parent)] for parent in node.parents), *data.covariate_matrix.dense]
        return 1 + sum(demean_by_group(column[None], codes).var() < column.var() / 2 for column in columns)

    def _compute_group_share(self, node: Node, term: GroupTerm) -> float:
        """Return the relative increase of the estimand's variance when the term's variances double, at most 1."""
        point, objective = self.fit.point, self.fit.objective
        scales = [self._compiled.estimates[node.name][name] for name in term.sd_names]
        is_scale = np.zeros(len(point), bool)
        for block in self._graph.parameter_blocks:
            is_scale[block.indices] = block.variable in scales
        gradient = self._estimand(point)[1][~is_scale]
        variances = []
        for log_factor in (0, np.log(2) / 2):
            hessian = objective.differentiate(point + log_factor * is_scale, SMOOTHING_WIDTHS[0]).hessian
            if not np.isfinite(hessian).all():
                return 1.0
            curvature = Curvature(-hessian[~is_scale][:, ~is_scale], relative_error=objective.options.hessian_error)
            variances.append(gradient @ curvature.solve(gradient))
        return float(np.clip(variances[1] / variances[0] - 1, 0, 1)) if variances[0] > 0 else 1.0


def _compute_bartlett_factor(count: int, parameter_count: int, critical_value: float) -> float:
    """Return a normal regression's exact likelihood-ratio threshold, over the chi-square `critical_value`."""
    df = max(count - parameter_count, 1)
    return float(count * np.log1p(stdtrit(df, chdtrc(1, critical_value) / 2) ** 2 / df) / critical_value)


def invert_lrt(question: Question) -> Inversion:
    return _invert_test(question, None, float(compute_chi2_critical_value(1, question.alpha)))


def invert_split_test(question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
    return _invert_test(question, evaluation_mask, critical_value)


def _invert_test(question: Question, evaluation_mask: Mask | None, critical_value: float) -> Inversion:
    """Without an `evaluation_mask`, this is the likelihood-ratio test on all observations."""

    is_compound, replicates = question.estimand.is_compound, np.arange(question.data.replicates)

    @lru_cache(maxsize=1)
    def fit_pair(replicate: int, pair: tuple[int, int]) -> ProfileCandidates:
        problem = question.problem.select_replicate(replicate)
        fit = EstimandFit(problem, question, pair, evaluation_mask)
        inflation, min_cost = fit.compute_population_factor(), 0.0
        if evaluation_mask is None:
            inflation *= fit.compute_small_sample_factor(critical_value)
        else:
            min_cost = -fit.fit.compute_excess_deviance(EstimandFit(problem, question, pair, ~evaluation_mask).fit)
        first, second = fit.means_and_influence[0].tolist()
        return ProfileCandidates(
            fit.profile,
            replicate,
            pair,
            min_cost,
            critical_value,
            adjustment_set=None if is_compound else question.knowledge.find_optimal_adjustment_set(*pair),
            deviance_inflation=inflation,
            quadrature_error=fit.estimand_graph.quadrature_error,
            means=None
            if problem.model.get_node(problem.data.variables[pair[1]], ()).family.additive
            else (first, second),
        )

    def test_replicate(replicate: int, max_statistic: float) -> Iterator[Candidates]:
        for cause, outcome in question.pairs.tolist():
            if is_compound or question.knowledge.possible_ancestor_matrix[cause, outcome]:
                yield replace(fit_pair(replicate, (cause, outcome)), limit=max_statistic)

    def test_replicates(max_statistic: float) -> Iterator[Candidates]:
        if not is_compound:
            yield from iterate_dag_zeros(question)
        elif not question.has_path(question.knowledge.allowed):
            cause, outcomes = question.by_cause[0]
            yield StructuralZeros(cause, outcomes, replicates, np.ones((len(replicates), 1), bool))
            return
        elif reason := describe_cross_world_dependence(question):
            yield Unconstrained(question, replicates, reason, is_pair_note=True)
            return
        for replicate in range(question.data.replicates):
            yield from widen_on_failure(question, replicate, test_replicate(replicate, max_statistic))

    return Inversion(critical_value, test_replicates, lambda deviance: deviance)


def maximize_likelihood(problem: Problem) -> MaximumLikelihood:
    compiled = compile_likelihood_model(problem)
    fit = _fit_model(compiled)
    estimates = {}
    for node in (node for node in problem.nodes if node.name in compiled.estimates):
        tensors = compiled.estimates[node.name]
        values = fit.objective.graph.compute_values(list(tensors.values()), fit.point)
        estimates[node.name] = _build_estimates(problem, node, dict(zip(tensors, values, strict=True)))
    return MaximumLikelihood(fit.maxima[0].value, problem.knowledge.allowed, estimates, notes=[])


def _build_estimates(problem: Problem, node: Node, parameters: dict[str, Floats]) -> Estimates:
    """Vector parameters are the coefficients of covariates."""
    estimates = build_node_estimates(
        node, {name: float(each) for name, each in parameters.items() if not np.ndim(each)}
    )
    if (covariates := problem.data.covariates) is not None:
        estimates["covariates"] = {}
        vector_names = [name for name, value in parameters.items() if np.ndim(value)]
        # A categorical node has coefficients for each level, whose names begin with that level's.
        for prefix in dict.fromkeys(name.removesuffix("covariates").removesuffix("levels") for name in vector_names):
            offsets = CovariateOffsets(
                parameters.get(f"{prefix}levels", np.zeros(1)), parameters.get(f"{prefix}covariates", np.empty(0))
            )
            estimates["covariates"] |= {prefix + name: value for name, value in offsets.to_dict(covariates).items()}
    return estimates
