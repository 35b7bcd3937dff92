"""The mechanisms of a known graph, and the names and default priors of their parameters.

This module does not import PyMC.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.conjugate_prior import resolve_priors
from pplci.compiler.correlated_errors import CorrelatedErrors
from pplci.compiler.unobserved import estimate_factor_scores, find_missing_cells, has_latent_factors, list_proxies
from pplci.data.statistics import pool_by_mechanism
from pplci.errors import ModelError, format_names, suggest_name
from pplci.model.families import BINARY, LOWER_BOUND, NORMAL, UPPER_BOUND
from pplci.model.links import Link, Support
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import MEAN, SCALE, GroupTerm, Node, Predictor
from pplci.model.parameters import Prior, PriorLike
from pplci.model.terms import Terms
from pplci.problem.problem import Problem

LINK_SPREAD = 2.5
"""Replaces the error term's standard deviation in the priors of a predictor that has no units."""
SCALE_KEY = "(scale)"
"""The key of a node's constant scale among its parameters. A formula may have its own parameter named "scale"."""
_RANK_TOLERANCE = 1e-7
_RESERVED_NAMES = {
    *("variance", "weight", "level", "intercept", "total_effect", "effect", "likelihood"),
    *("coupling", "covariance", "reference_level", "row"),
    *("chain", "draw", "edge", "node", "scaled_node", "cause", "outcome", "covariate", "covariate_level", "link"),
}
"""The compiled model's own variables and dimensions."""


def escape_pymc_name(name: str) -> str:
    """Replace "/", which NetCDF forbids, and "::", which PyMC reserves, and add "_" to a reserved name."""
    escaped = name.replace("/", "∕").replace("::", "∶∶")
    return f"{escaped}_" if name.rstrip("_") in _RESERVED_NAMES else escaped


def compute_partial_sd(columns: Floats) -> Floats:
    """Return `(column,)`: each column's root mean square after the others are partialled out, ignoring collinearity."""
    norms = np.linalg.norm(columns, axis=1)
    if not norms.any():
        return norms
    factor = np.linalg.qr(columns.T / np.where(norms > 0, norms, 1), mode="r")
    inflation = np.linalg.norm(np.linalg.pinv(factor, rtol=_RANK_TOLERANCE), axis=1)
    return norms / np.maximum(inflation, 1) / math.sqrt(columns.shape[1])


def format_group_parameter(term: GroupTerm, kind: str, *effect_names: str) -> str:
    """Return a name such as "sd[site:intercept]", or "scale.sd[site:intercept]" for another predictor than the main."""
    return f"{'' if term.target == MEAN else f'{term.target}.'}{kind}[{term.group}:{','.join(effect_names)}]"


class Weight(NamedTuple):
    """The coefficient of one column of a regression."""

    name: str
    """Its key in `Node.parameters`."""
    edge: tuple[str, str]
    """Its term, and its predictor's label."""
    location: float
    """The value of the column at which `level` is defined."""
    precision_root: float
    """The prior standard deviation is the predictor's spread divided by this."""

    @property
    def label(self) -> str:
        return " -> ".join(self.edge)


class Component(NamedTuple):
    """One predictor of one mechanism. `level` is a centered intercept: the predictor at its weights' locations."""

    mechanism: int
    predictor: Predictor
    label: str
    weights: tuple[Weight, ...]
    """Empty for a nonlinear mechanism."""
    has_level: bool
    """Whether the model has a free `level`. That of a latent factor is 0, and some models integrate it out."""
    level_mean: float
    unit: float
    """A typical variation of the predictor: the node's standard deviation if they have the same units, or 1."""
    is_conjugate: bool
    """Whether the spread of the priors is the node's scale parameter. Otherwise it is `LINK_SPREAD * unit`."""

    @property
    def intercept_key(self) -> tuple[int, str]:
        """The mechanism and the intercept's name, which is empty if the predictor has none."""
        return self.mechanism, self.predictor.intercept_name or ""

    @property
    def locations(self) -> Floats:
        return np.array([weight.location for weight in self.weights])


class Layout:
    """A mechanism for each variable, then for each target of a soft intervention, and then for each latent factor.

    Attributes
    ----------
    labels, nodes, regimes
        By mechanism: its name, its `Node`, and the `(regime,)` mask of where it is active.
    statistics, statistics_regimes, degrees_of_freedom
        The sufficient statistics with covariates partialled out, each mechanism's regimes among them, and its
        observations less the rank of the covariates.
    gaussian_mechanisms
        Those that are linear and normal, and whose variable and parents are observed without error.
    sufficient_mechanisms
        Those whose likelihood is computed from sufficient statistics, which integrate out any covariates and `level`.
    correlated_errors
        The covariance structure under latent confounders that are integrated out, or None.
    factors
        The latent nodes whose values are sampled.
    missing
        By variable, the `(row,)` mask of its imputed cells.
    distributions
        By mechanism and parameter name, the priors that replace the defaults.
    """

    def __init__(self, problem: Problem, *, sufficient: bool = False, custom_priors: bool = True) -> None:
        self.problem = problem
        self.data = data = problem.data
        self.model = model = problem.model
        if custom_priors and (latent := sorted(set(model.priors.variable_names).intersection(model.latent))):
            raise ModelError(f"The priors' edges, location and scale cannot name the latent {format_names(latent)}.")
        self.factors = model.latent if has_latent_factors(model) else ()
        is_confounded = model.has_latent_variables and not self.factors
        self.correlated_errors = CorrelatedErrors.from_problem(problem) if is_confounded else None
        self.missing = find_missing_cells(problem)
        self.prior = resolve_priors(problem)
        self.statistics, pooled_mechanisms = pool_by_mechanism(problem.summary, problem.mechanisms, self.prior.location)
        self.statistics_regimes = pooled_mechanisms.regimes
        self.degrees_of_freedom = self.statistics_regimes @ self.statistics.counts

        self.ordered_nodes = problem.structural_nodes if self.factors else problem.nodes
        node_by_name = {node.name: node for node in self.ordered_nodes}
        names = [*(data.variables[variable] for variable in problem.mechanisms.node), *self.factors]
        self.nodes = [node_by_name[name] for name in names]
        self.labels = [*problem.mechanisms.format_labels(data.variables, data.regimes), *self.factors]
        self.regimes = np.vstack((problem.mechanisms.regimes, np.ones((len(self.factors), len(data.regimes)), bool)))
        self.distributions = self._resolve_distributions() if custom_priors else {}

        uncertain = {*self.factors, *self.missing, *model.inexact_names}
        self._normal_regressions = [
            mechanism
            for mechanism, node in enumerate(self.nodes)
            if node.family is NORMAL
            and node.predictors[0].is_regression
            and not (node.parameter_mechanisms or node.group_terms)
            and uncertain.isdisjoint((node.name, *node.parents))
        ]
        self.gaussian_mechanisms = [each for each in self._normal_regressions if self.nodes[each].has_linear_predictor]
        needs_intercepts = data.has_covariates and any(name == "intercept" for _, name in self.distributions)
        self.sufficient_mechanisms = self.gaussian_mechanisms if sufficient and not needs_intercepts else []

    @property
    def conjugate_mechanisms(self) -> list[int]:
        """The mechanisms whose posterior is normal-inverse-gamma, and independent of all others'."""
        if self.correlated_errors or self.prior.equal_variances:
            return []
        custom_labels = {target for _, target in self.model.priors.edges}
        custom_labels.update(self.labels[mechanism] for mechanism, _ in self.distributions)
        # Only sufficient statistics integrate covariates out.
        candidates = self.sufficient_mechanisms if self.data.has_covariates else self._normal_regressions
        return [mechanism for mechanism in candidates if self.labels[mechanism] not in custom_labels]

    def get_mechanism(self, name: str) -> int:
        """Return the observational mechanism of a variable or a factor."""
        return self.labels.index(name)

    def get_variable(self, mechanism: int) -> int:
        """Return the index of the variable that a mechanism generates. A factor has none."""
        return int(self.problem.mechanisms.node[mechanism])

    def format_parameter_name(self, mechanism: int, parameter_name: str) -> str:
        """Return the name of the PyMC variable for a parameter that belongs to one mechanism."""
        return escape_pymc_name(
            f"{self.labels[mechanism]}.{'scale' if parameter_name == SCALE_KEY else parameter_name}"
        )

    def _resolve_distributions(self) -> dict[tuple[int, str], PriorLike]:
        distributions: dict[tuple[int, str], PriorLike] = {}
        for name in self.factors:
            # A positive first loading determines the factor's sign.
            proxy = self.get_mechanism(list_proxies(self.model, name)[0])
            sigma = LINK_SPREAD * self._compute_unit(proxy)
            distributions[proxy, get_weight_name(name)] = Prior("HalfNormal", sigma=sigma)
        if not self.model.priors.distributions:
            return distributions
        keys = {}
        for mechanism, (label, node) in enumerate(zip(self.labels, self.nodes, strict=True)):
            if self.has_scale(mechanism) and not self.prior.equal_variances:
                keys[f"{label}.scale"] = keys[f"{label}.sigma"] = mechanism, SCALE_KEY
            sds = (format_group_parameter(term, "sd", name) for term in node.group_terms for name in term.effect_names)
            names = (*node.parameters, *node.shape_parameters, *sds)
            keys |= {f"{label}.{name}": (mechanism, name) for name in names}
        for name, prior in self.model.priors.distributions.items():
            if name not in keys:
                raise ModelError(f"The priors name {name!r}, which is not a parameter. {suggest_name(name, keys)}")
            distributions[keys[name]] = prior
        return distributions

    # Rows

    @cached_property
    def exposures(self) -> set[str]:
        """The roots that give numbers of trials or offsets. Their declared family could draw impossible values."""
        names = {name for node in self.nodes for name in node.family.parent_arguments.values()}
        regressions = (each.mechanism for node in self.nodes for each in node.predictors)
        for offset in (offset for terms in regressions if isinstance(terms, Terms) for offset in terms.offsets):
            names.update(offset.operand.names)
        return {node.name for node in self.nodes if node.name in names and not node.parents and node.family is NORMAL}

    @cached_property
    def columns(self) -> dict[str, Floats]:
        """By name, `(row,)`: each variable's values, with first guesses for missing cells and for factors."""
        columns = dict(zip(self.data.variables, self.data.rows.values[0], strict=True))
        return columns | {name: estimate_factor_scores(self.problem, name) for name in self.factors}

    def get_inputs(self, node: Node, row_indices: Ints | slice = slice(None)) -> dict[str, Floats]:
        """Return the `columns` of a node's parents at these rows."""
        return {parent: self.columns[parent][row_indices] for parent in node.parents}

    def select_rows(self, mechanism: int, row_mask: Mask | None = None) -> Ints:
        """Return the rows of `row_mask` that the mechanism generates, except missing values that no child reads."""
        name, is_selected = self.nodes[mechanism].name, self.regimes[mechanism, self.data.rows.codes]
        if name in self.missing and not any(name in node.parents for node in self.nodes):
            is_selected = is_selected & ~self.missing[name]
        return np.flatnonzero(is_selected if row_mask is None else is_selected & row_mask)

    def find_unobserved_rows(self, name: str) -> Mask:
        """Return `(row,)`: where the true value of a variable or a factor is unknown."""
        is_unobserved = np.full(len(self.data), name in self.factors) | self.missing.get(name, False)
        return is_unobserved | (name in self.model.measurement_error) | (self.find_censoring_sides(name) != 0)

    def find_censoring_sides(self, name: str) -> Floats:
        """Return `(row,)`: 1 or -1 where a parent's true value is above or below the recorded one, and else 0."""
        sides = np.zeros(len(self.data))
        if name in self.model.inexact_names:
            bounds = self.problem.get_node_columns(self.nodes[self.get_mechanism(name)])
            sides += self.columns[name] >= bounds.get(UPPER_BOUND, np.inf)
            sides -= self.columns[name] <= bounds.get(LOWER_BOUND, -np.inf)
        return np.where(self.missing.get(name, False), 0.0, sides)

    # Parameters

    def has_scale(self, mechanism: int) -> bool:
        """Whether the mechanism has a free constant scale. That of a factor is 1."""
        return self.nodes[mechanism].has_scale and self.nodes[mechanism].name not in self.factors

    def list_group_parameters(self, mechanism: int) -> list[str]:
        """Return the names of the standard deviations and the correlations of the mechanism's group effects."""
        names = []
        for term in self.nodes[mechanism].group_terms:
            pairs = combinations(term.effect_names, 2) if term.correlated else ()
            names += [format_group_parameter(term, "sd", name) for name in term.effect_names]
            names += [format_group_parameter(term, "correlation", *pair) for pair in pairs]
        return names

    @cached_property
    def components(self) -> list[tuple[Component, ...]]:
        """By mechanism, one for each of its node's predictors. The first is the main one."""
        return [
            tuple(self._build_component(mechanism, predictor) for predictor in node.predictors)
            for mechanism, node in enumerate(self.nodes)
        ]

    def _compute_unit(self, mechanism: int) -> float:
        node = self.nodes[mechanism]
        if node.name in self.factors or not has_natural_units(node):
            return 1.0
        return float(self.prior.precision_root[self.get_variable(mechanism)] / math.sqrt(self.model.priors.strength))

    def _build_component(self, mechanism: int, predictor: Predictor) -> Component:
        node, is_main = self.nodes[mechanism], predictor.target == MEAN
        label = self.labels[mechanism] if is_main else f"{self.labels[mechanism]}.{predictor.target}"
        has_intercept = predictor.is_regression and predictor.intercept_name is not None
        is_integrated = self.data.has_covariates and mechanism in self.sufficient_mechanisms
        has_level = has_intercept and not is_integrated and node.name not in self.factors
        return Component(
            mechanism,
            predictor,
            label,
            self._build_weights(node, predictor, label) if predictor.is_regression else (),
            has_level and (mechanism, predictor.intercept_name) not in self.distributions,
            self._compute_level_mean(mechanism, predictor) if has_intercept and node.name not in self.factors else 0.0,
            self._compute_unit(mechanism) if is_main else 1.0,
            is_main and predictor.is_regression and self.has_scale(mechanism) and not node.group_terms,
        )

    def _build_weights(self, node: Node, predictor: Predictor, label: str) -> tuple[Weight, ...]:
        names = [name for name in predictor.parameters if name != predictor.intercept_name]
        strength_root, is_centered = math.sqrt(self.model.priors.strength), predictor.intercept_name is not None
        if predictor.target == MEAN and node.has_linear_predictor:
            variables = [None if name in self.factors else self.data.index(name) for name in node.parents]
            locations = [0.0 if index is None else self.prior.location[index] for index in variables]
            roots = [strength_root if index is None else self.prior.precision_root[index] for index in variables]
        else:
            # Terms such as x and x:w can be nearly collinear, and their weights then far exceed the marginal scale.
            design = build_design(predictor, names, self.get_inputs(node), len(self.data))
            locations = list(design.mean(axis=1) * is_centered)
            partial_sd = compute_partial_sd(design - np.array(locations)[:, None])
            roots = list(strength_root * np.where(partial_sd > 0, partial_sd, 1.0))
        terms = (name.partition("weight[")[2].removesuffix("]") for name in names)
        return tuple(
            Weight(name, (term, label), float(location * is_centered), float(root))
            for name, term, location, root in zip(names, terms, locations, roots, strict=True)
        )

    def _compute_level_mean(self, mechanism: int, predictor: Predictor) -> float:
        node, location = self.nodes[mechanism], self.prior.location[self.get_variable(mechanism)]
        if predictor.target == SCALE:
            return float(predictor.link.apply(self._compute_unit(mechanism)))
        if predictor.target != MEAN:
            return float(predictor.link.apply(float(node.family.shape[predictor.target].start)))
        if node.family.additive:
            level = location
        elif node.family is BINARY:
            level = 0.0
        elif node.family.support is Support.COUNT and node.family.link is Link.LOG:
            # Half a count keeps the logarithm finite for a column of zeros.
            level = math.log(max(location, 0) + 0.5)
        else:
            level = node.family.estimate_predictor(self.columns[node.name][self.select_rows(mechanism)])
        return float(
            level if node.has_linear_predictor else level - np.mean(predictor.build_offset(self.get_inputs(node)))
        )

    def list_weights(self, mechanisms: Iterable[int]) -> list[tuple[Component, Weight]]:
        """Return the entries of the variable `weight`: those of `mechanisms` that have no distribution of their own."""
        components = (component for mechanism in mechanisms for component in self.components[mechanism])
        pairs = ((component, weight) for component in components for weight in component.weights)
        return [pair for pair in pairs if (pair[0].mechanism, pair[1].name) not in self.distributions]

    def list_levels(self, mechanisms: Iterable[int]) -> list[Component]:
        """Return the entries of the variables `level` and `intercept`."""
        return [
            component for mechanism in mechanisms for component in self.components[mechanism] if component.has_level
        ]

    def list_variances(self, mechanisms: Iterable[int]) -> list[int]:
        """Return the mechanisms whose squared scale is in the variable `variance`."""
        scaled = filter(self.has_scale, mechanisms)
        return [mechanism for mechanism in scaled if (mechanism, SCALE_KEY) not in self.distributions]

    def build_coords(self, mechanisms: Iterable[int]) -> dict[str, list[str]]:
        """Return the labels along each nonempty dimension of the parameters of `mechanisms`."""
        mechanisms = list(mechanisms)
        covariates = None if set(mechanisms).issubset(self.sufficient_mechanisms) else self.data.covariates
        errors = self.correlated_errors
        correlated_pairs = errors.mechanisms[errors.pairs] if errors else np.empty((0, 2), int)
        scaled_labels = [self.labels[mechanism] for mechanism in self.list_variances(mechanisms)]
        coords = {
            "edge": [weight.label for _, weight in self.list_weights(mechanisms)],
            "node": [component.label for component in self.list_levels(mechanisms)],
            "scaled_node": ["all"] if self.prior.equal_variances else scaled_labels,
            "link": [f"{self.labels[earlier]} <-> {self.labels[later]}" for later, earlier in correlated_pairs],
            "covariate": list(covariates.dense_names) if covariates else [],
            "covariate_level": covariates.level_names if covariates else [],
        }
        return {dimension: labels for dimension, labels in coords.items() if labels}


def has_natural_units(node: Node) -> bool:
    """Whether the node's main predictor has the units of its variable."""
    family = node.family
    is_location = family.support is Support.REAL or isinstance(family.mean, str)
    return family.additive or (family.link in (Link.IDENTITY, Link.SOFTPLUS) and is_location)


def build_design(predictor: Predictor, names: list[str], inputs: Mapping[str, Any], row_count: int) -> Floats:
    """Return `(weight, row)`: the columns of the weights `names`."""
    columns = predictor.build_columns(inputs)
    return np.array([np.broadcast_to(columns[name], row_count) for name in names], float).reshape(len(names), row_count)
