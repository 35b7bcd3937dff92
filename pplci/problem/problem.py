"""A model bound to a dataset."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.data.regime import MechanismRegimes, find_mechanism_regimes
from pplci.data.sample import Observations
from pplci.data.statistics import SufficientStatistics
from pplci.dataset.dataset import Dataset
from pplci.dataset.selection import build_self_weighting_resample, select_imputation, select_replicates
from pplci.dataset.serialization import strip_large_dataset
from pplci.dataset.undeclared_weights import report_undeclared_weights
from pplci.errors import DataError, ModelError
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import GraphMatrices, build_adjacency_matrix, sort_topologically
from pplci.model.assumptions import Assumptions
from pplci.model.equations import Equation, as_equation
from pplci.model.families import ANY, NORMAL
from pplci.model.node import MEAN, GroupTerm, Node, add_baseline
from pplci.model.options import Confounding, get_tier_indices
from pplci.model.terms import Terms
from pplci.problem.node_columns import (
    bind_nodes,
    build_censoring_bounds,
    convert_imputed_covariates,
    get_groups,
    get_numbers,
    is_constant_within,
)
from pplci.problem.repeated_rows import REPEATED_ROWS, cluster_repeated_rows
from pplci.problem.requirements import ProblemFeature
from pplci.problem.roles import RoleRequest, assign_roles, expand_model_wildcards
from pplci.search_limits import SearchLimits


def _memoized_property[Value](compute: Callable[[Problem], Value]) -> cached_property[Value]:
    """A cached property that goes through `Problem.memoize`, so that it is computed once for all search limits."""
    return cached_property(wraps(compute)(lambda problem: problem.memoize(compute)))


@dataclass(frozen=True, eq=False)
class Problem:
    """A dataset, its model, and what follows from both. Variables are identified by index.

    A *view* is a problem with the same dataset and other assumptions. Views share one of the two caches.
    """

    data: Dataset
    model: Assumptions
    """It names only `data.variables`, and its graph's latent nodes."""
    knowledge: BackgroundKnowledge
    """The constraints on directed edges. With latent confounders they are incomplete: see `projection`."""
    declared: Assumptions | None = None
    """The model as the user gave it, which may also name covariates and categories."""
    search_limits: SearchLimits = SearchLimits.FULL
    declared_view: Problem | None = None
    """If the families and terms were dropped before binding: the problem with them, which the model check tests."""
    _models_cluster: bool = False
    """Whether group terms account for the data's cluster."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _sample_cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def bind(cls, data: Dataset, model: Assumptions, request: RoleRequest = RoleRequest()) -> Problem:  # noqa: B008 (a tuple)
        """Give each column its role, and check the model's names and families against the data."""
        model = expand_model_wildcards(data, model)
        data, bound_model = assign_roles(data, model, request)
        data = report_undeclared_weights(
            data, {*model.names, *model.auxiliary_columns, *request.pair, request.by or ""}, bool(request.pair)
        )
        data = cluster_repeated_rows(data, request.pair)
        _check_model_against_data(data, bound_model)
        bound_model = _add_mechanism_intercepts(data, bind_nodes(data, bound_model))
        return cls(data, bound_model, _build_knowledge(data, bound_model), model)

    @property
    def variable_count(self) -> int:
        return self.knowledge.variable_count

    @_memoized_property
    def projection(self) -> GraphMatrices:
        """The declared graph among the variables. A latent confounder is a bidirected edge."""
        if self.model.undirected and self.knowledge.has_one_graph:
            return GraphMatrices(self.knowledge.allowed)
        return self.model.mixed_graph.project(self.data.variables)

    @_memoized_property
    def pdag(self) -> GraphMatrices:
        """The declared graph that has undirected edges, maximally oriented."""
        return self.model.orient_graph(self.data.variables)

    @_memoized_property
    def features(self) -> ProblemFeature:
        model, data = self.model, self.data
        nodes = () if model.linear or model.has_unknown_edges else model.declared_nodes
        conditions = {
            ProblemFeature.COMPILED_LIKELIHOOD: bool(model.inexact_names) or not all(node.is_simple for node in nodes),
            ProblemFeature.GROUP_TERMS: any(node.group_terms for node in nodes),
            ProblemFeature.CENSORING: any(node.family.uncensored is not node.family for node in nodes),
            ProblemFeature.MEASUREMENT_ERROR: bool(model.inexact_names),
            ProblemFeature.COUPLED_INTEGRALS: _has_coupled_integrals(model),
            ProblemFeature.NOT_GAUSSIAN: not model.gaussian,
            ProblemFeature.NOT_LINEAR: not model.linear,
            ProblemFeature.UNKNOWN_NOISE: ANY in model.families,
            ProblemFeature.EQUAL_VARIANCES: model.variances == "equal",
            ProblemFeature.PARTIAL_VARIANCES: model.variances == "partial",
            ProblemFeature.INTERVENTIONS: data.targeted.any(),
            ProblemFeature.SOFT_INTERVENTIONS: data.soft.any(),
            ProblemFeature.SINGLE_GRAPH: self.knowledge.has_one_graph,
            ProblemFeature.UNKNOWN_ORDER: not self.knowledge.has_one_graph,
            ProblemFeature.NO_DECLARED_GRAPH: model.graph is None,
            ProblemFeature.LATENT_VARIABLES: model.has_latent_variables,
            ProblemFeature.UNDIRECTED_EDGES: bool(model.undirected) and not self.knowledge.has_one_graph,
            ProblemFeature.EDGE_PRIORS: bool(model.priors.edges or model.priors.parameters),
            ProblemFeature.COVARIATES: data.has_covariates,
            ProblemFeature.DEPENDENT_OBSERVATIONS: data.has_dependent_rows and not self._models_cluster,
            ProblemFeature.TIME_SERIES: data.cluster_name is None and data.time_name is not None,
            ProblemFeature.SAMPLING_WEIGHTS: data.weights_name is not None,
            ProblemFeature.IMPUTED_VALUES: bool(data.imputed_names),
            ProblemFeature.NO_CONFOUNDING: model.confounding == "none",
            ProblemFeature.BOUNDED_CONFOUNDING: model.confounding_bound is not None,
            ProblemFeature.ANY_CONFOUNDING: model.confounding == "any",
        }
        return ProblemFeature(sum(feature.value for feature, is_present in conditions.items() if is_present))

    @property
    def equal_variances(self) -> bool:
        return self.model.variances == "equal"

    @_memoized_property
    def mechanisms(self) -> MechanismRegimes:
        return find_mechanism_regimes(self.data.hard, self.data.soft)

    @_memoized_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes in topological order, if the graph is known."""
        names, edges = np.array(self.data.variables, object), self.knowledge.allowed
        return tuple(self.model.get_node(names[node], names[edges[:, node]]) for node in self.knowledge.causal_order)

    @_memoized_property
    def structural_nodes(self) -> tuple[Node, ...]:
        """The nodes of the declared graph, latent ones included, in topological order."""
        names = [node.name for node in self.model.declared_nodes]
        order = sort_topologically(build_adjacency_matrix(names, self.model.mixed_graph.get_edges()))
        return tuple(self.model.declared_nodes[index] for index in order)

    def get_groups(self, name: str) -> pd.Categorical:
        """`(row,)`: the groups of a `GroupTerm.group`."""
        return self.memoize_across_views(_get_groups, name)

    def get_node_columns(self, node: Node) -> dict[str, Floats]:
        """The inputs of `Node.build_arguments` other than the parents, each `(row,)`."""
        return build_censoring_bounds(self.data, node.name, node.family)

    @_memoized_property
    def measurement_errors(self) -> dict[str, Floats]:
        """By variable that is measured with error, its known standard errors, `(row,)`."""
        errors = {name: get_numbers(self.data, error) for name, error in self.model.measurement_error.items()}
        for name in (name for name, values in errors.items() if not (values > 0).all()):
            raise DataError(f"The standard errors of {name!r} must be positive, not {errors[name].min():g}.")
        return errors

    def with_varying_intercepts(self) -> Problem:
        """A view in which the cluster gives a varying intercept to each node that varies within clusters.

        It is this problem if there is no cluster, or if the graph is not one DAG of measured variables.
        """
        is_one_dag = self.knowledge.has_one_graph and not self.model.has_latent_variables
        if self.data.cluster_name in (None, REPEATED_ROWS) or not is_one_dag or self._models_cluster:
            return self
        return self.memoize(_build_varying_intercept_view).replace_search_limits(self.search_limits)

    def with_imputed_nodes(self) -> Problem:
        """A problem in which each imputed covariate is a node, so that it has a distribution to impute from.

        They are appended to the variables. It is this problem if none can be: see `convert_imputed_covariates`.
        """
        data, model = convert_imputed_covariates(self.data, self.model)
        return self if data is self.data else replace(Problem.bind(data, model), declared=self.declared)

    @_memoized_property
    def summary(self) -> SufficientStatistics:
        """The statistics of each regime, with or without the intercept as the model declares."""
        return self.apply_intercept_option(self.data.summary)

    def apply_intercept_option(self, summary: SufficientStatistics) -> SufficientStatistics:
        """Remove the intercept from `summary` if the model has none."""
        return summary if self.model.intercept else summary.drop_intercept()

    def select_observations(
        self, regimes: Mask, variables: Ints | None = None, replicates: Ints | None = None, *, subsample: bool = False
    ) -> Observations:
        """`Sample.select_observations`, minus `summary.shift`, which is zero in a model without intercepts."""
        center = self.model.intercept
        return self.data.select_observations(regimes, variables, replicates, subsample=subsample, center=center)

    @property
    def subsample(self) -> Observations:
        """`Sample.get_stratified_subsample`, minus `summary.shift`. It is cached, so it must not be modified."""
        return self.memoize_across_views(_center_subsample)

    @_memoized_property
    def imputations(self) -> tuple[Problem, ...]:
        """This problem on each completed copy of the data, with the same rows. Empty if no value is imputed."""
        copies = (self.memoize_across_views(_bind_imputation, index) for index in range(self.data.imputation_count))
        return tuple(copy._build_view(self.model, self.knowledge) for copy in copies)

    @property
    def self_weighting(self) -> Problem:
        """The problem on which the structure is tested: this one or, with sampling weights, a resample by weight.

        Those tests are unweighted. The resample's repeated rows form clusters, whose design effect they allow for.
        """
        if self.data.weights_name is None:
            return self
        return self.memoize(_build_self_weighting_view).replace_search_limits(self.search_limits)

    def memoize[Value](self, compute: Callable[..., Value], *arguments: Hashable) -> Value:
        """`compute(self, *arguments)`, cached for all methods and checks."""
        return self._get_or_compute(self._cache, compute, arguments)

    def memoize_across_views[Value](self, compute: Callable[..., Value], *arguments: Hashable) -> Value:
        """The same, cached for all views too. The result must not depend on the graph or the error distribution."""
        return self._get_or_compute(self._sample_cache, compute, arguments)

    def _get_or_compute[Value](self, cache: dict, compute: Callable[..., Value], arguments: tuple) -> Value:
        key = (compute, *arguments)
        if key not in cache:
            cache[key] = compute(self, *arguments)
        return cache[key]

    def copy_without_cache(self) -> Problem:
        """A copy with empty caches, which releases the memory of searches and subsamples."""
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle omits the caches, and the rows of a large dataset."""
        return vars(self) | {"data": strip_large_dataset(self.data), "_cache": {}, "_sample_cache": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Problem:
        return self

    def _build_view(self, model: Assumptions, knowledge: BackgroundKnowledge) -> Problem:
        view = Problem(
            self.data, model, knowledge, self.declared, self.search_limits, self.declared_view, self._models_cluster
        )
        object.__setattr__(view, "_sample_cache", self._sample_cache)
        return view

    def replace_search_limits(self, limits: SearchLimits) -> Problem:
        """A view that shares both caches."""
        if limits is self.search_limits:
            return self
        view = replace(self)
        vars(view).update(vars(self), search_limits=limits)
        return view

    def with_knowledge(self, knowledge: BackgroundKnowledge) -> Problem:
        """A view with other constraints on the graph."""
        return self._build_view(self.model, knowledge)

    def with_confounding(self, confounding: Confounding | None) -> Problem:
        return self._build_view(replace(self.model, confounding=confounding), self.knowledge)

    def without_graph(self) -> Problem:
        """A view with only the declared tiers, required edges and forbidden edges."""
        if self.model.graph is None:
            return self
        return self.with_knowledge(_build_order_constraints(self.data, self.model))

    def as_linear_gaussian(self) -> Problem:
        """The view that regressions use: no mechanisms or families, and equal variances only for normal errors."""
        if self.model.gaussian and ProblemFeature.PARTIAL_VARIANCES not in self.features:
            return self
        return self.memoize(_build_gaussian_view).replace_search_limits(self.search_limits)

    def select_replicate(self, index: int) -> Problem:
        return self.select_replicates(np.array([index]))

    def select_replicates(self, indices: Ints) -> Problem:
        """The replicates with these ascending `indices`."""
        if len(indices) == self.data.replicates:
            return self
        return replace(self, data=select_replicates(self.data, indices))


def _has_coupled_integrals(model: Assumptions) -> bool:
    if not (names := model.inexact_names):
        return False
    nodes = [node for node in model.declared_nodes if not {node.name, *node.parents}.isdisjoint(names)]
    is_normal = all(
        node.family is NORMAL and node.has_linear_predictor and not node.parameter_mechanisms for node in nodes
    )
    return not is_normal and (len(names) > 1 or any(node.group_terms for node in model.declared_nodes))


def _get_groups(problem: Problem, name: str) -> pd.Categorical:
    return get_groups(problem.data, name)


def _build_varying_intercept_view(problem: Problem) -> Problem:
    data, model, cluster = problem.data, problem.model, problem.data.cluster_name
    assert cluster is not None
    if model.has_unknown_edges:
        model = bind_nodes(data, model.replace_edges(data.variables, problem.knowledge.allowed))
    mechanisms, term = dict(model.mechanisms), GroupTerm(MEAN, (cluster,), Terms())
    # Fixed effects of the cluster leave no variation for varying intercepts.
    for index, name in enumerate(() if cluster in data.covariate_names else data.variables):
        equation = as_equation(mechanisms.get(name))
        is_declared = any((each.target, each.group) == (MEAN, cluster) for each in equation.group_terms)
        if not is_declared and not is_constant_within(data.rows.values[0, index], problem.get_groups(cluster)):
            mechanisms[name] = replace(equation, group_terms=(*equation.group_terms, term))
    view = problem._build_view(replace(model, mechanisms=mechanisms), problem.knowledge)
    object.__setattr__(view, "_models_cluster", True)
    return view


def _center_subsample(problem: Problem) -> Observations:
    observations = problem.data.get_stratified_subsample()
    return observations._replace(values=observations.values - problem.summary.shift[:, :, None])


def _bind_imputation(problem: Problem, copy_index: int) -> Problem:
    return replace(problem, data=select_imputation(problem.data, copy_index))


def _bind_self_weighting_resample(problem: Problem) -> Problem:
    return replace(problem, data=build_self_weighting_resample(problem.data))


def _build_self_weighting_view(problem: Problem) -> Problem:
    return problem.memoize_across_views(_bind_self_weighting_resample)._build_view(problem.model, problem.knowledge)


def _build_gaussian_view(problem: Problem) -> Problem:
    return problem._build_view(
        replace(problem.model, noise=NORMAL, mechanisms={}, measurement_error={}, variances="unequal"),
        problem.knowledge,
    )


def _build_knowledge(data: Dataset, model: Assumptions) -> BackgroundKnowledge:
    if model.graph is None:
        return _build_order_constraints(data, model)
    if model.undirected:
        return BackgroundKnowledge.from_pdag(model.orient_graph(data.variables))
    if model.latent:
        return BackgroundKnowledge.from_dag(model.mixed_graph.project(data.variables).directed)
    return BackgroundKnowledge.from_dag(build_adjacency_matrix(data.variables, model.graph.edges))


def _add_mechanism_intercepts(data: Dataset, model: Assumptions) -> Assumptions:
    """Covariates are fitted with an intercept, in declared mechanisms too."""
    if not data.has_covariates or model.graph is None or not model.mechanisms:
        return model
    mechanisms = dict(model.mechanisms)
    for name in model.mechanisms:
        node = model.get_node(name, model.graph.pred[name])
        if not {name, *node.parents}.isdisjoint(model.latent):
            continue  # No job fits such a mechanism.
        parents = data.rows.values[0, [data.index(parent) for parent in node.parents]]
        if (mechanism := add_baseline(node, parents, data.variables)) is not node.mechanism:
            declared = mechanisms[name]
            mechanisms[name] = replace(declared, mechanism=mechanism) if isinstance(declared, Equation) else mechanism
    return replace(model, mechanisms=mechanisms)


def _build_order_constraints(data: Dataset, model: Assumptions) -> BackgroundKnowledge:
    names, count = (*data.variables, *model.latent), len(data.variables)
    return BackgroundKnowledge.from_constraints(
        tier=get_tier_indices(model.tiers, data.variables),
        required=build_adjacency_matrix(names, model.required)[:count, :count],
        # A path through a latent node would look like the edge that is forbidden.
        forbidden=build_adjacency_matrix(data.variables, () if model.latent else model.forbidden),
    )


def _check_model_against_data(data: Dataset, model: Assumptions) -> None:
    """Check that the model's options suit the data."""
    if data.has_covariates and not model.intercept:
        raise ModelError("Covariates are fitted with an intercept, so they cannot go with intercept=False.")
    is_additive = model.linear or (model.graph is not None and all(node.has_scale for node in model.declared_nodes))
    if model.variances != "unequal" and (not is_additive or data.soft.any()):
        raise ModelError(
            "Soft interventions, and variables without a constant error variance, need variances='unequal'."
        )
