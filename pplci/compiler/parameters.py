"""The parameters of a compiled model: their priors, their transforms and their initial values."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from pymc.logprob.transforms import LogTransform
from scipy.linalg import block_diag

from pplci.arrays import Floats, Mask
from pplci.compiler.approximation import WEAK_PRIOR_FACTOR, approximate_mechanism
from pplci.compiler.layout import (
    LINK_SPREAD,
    SCALE_KEY,
    Component,
    Layout,
    compute_partial_sd,
    escape_pymc_name,
    format_group_parameter,
)
from pplci.compiler.whitening import Whitening
from pplci.model.links import Tensor
from pplci.model.node import GroupTerm, NodeParameters
from pplci.model.parameters import Parameter, build_prior_distribution
from pplci.numerics.grouping import demean_by_group

_CORRELATION = Parameter(0.0, lower=-1.0, upper=1.0)

type Key = tuple[int, str]
"""A mechanism, and the name of one of its scalar parameters."""


def get_level_key(component: Component) -> Key:
    return component.mechanism, f"({component.predictor.target} level)"


class ModelParameters:
    """Declares the parameters of `mechanisms` in the model context that is open.

    With `flat`, priors are improper, and only group effects have a density. The transforms come from all rows.

    Attributes
    ----------
    initial_values
        By free variable, an estimate from the rows of `row_mask`.
    random_effects
        The free variables that are standardized group effects.
    covariates, fixed_effects
        By component label, the coefficients of the dense covariates, and the centered effects of the absorbed levels.
    group_factors, group_effects
        By mechanism, and then by group term: the rows of the Cholesky factor of the effects' covariance, and each
        effect by group.
    """

    def __init__(
        self, layout: Layout, mechanisms: Sequence[int], *, flat: bool = False, row_mask: Mask | None = None
    ) -> None:
        self._layout, self._mechanisms, self._flat = layout, mechanisms, flat
        self._distributions = layout.distributions
        self._components = [component for mechanism in mechanisms for component in layout.components[mechanism]]
        self._slots: dict[Key, tuple[Tensor, int | None]] = {}
        self.initial_values: dict[str, Floats] = {}
        self.random_effects: list[str] = []
        self.covariates: dict[str, Tensor] = {}
        self.fixed_effects: dict[str, Tensor] = {}
        self.group_factors: dict[int, list[list[list[Tensor]]]] = {}
        self.group_effects: dict[int, list[list[Tensor]]] = {}
        self.approximations = self._approximate_components(None)
        self._starts = self.approximations if row_mask is None else self._approximate_components(row_mask)

        self._declare_scales()
        self._declare_weights()
        self._declare_levels()
        for component in self._components:
            self._declare_nonlinear_parameters(component)
            if component.predictor.takes_covariates and component.mechanism not in layout.sufficient_mechanisms:
                self._declare_covariates(component)
        for mechanism in mechanisms:
            node = layout.nodes[mechanism]
            for name, parameter in node.shape_parameters.items():
                sd = WEAK_PRIOR_FACTOR * max(abs(parameter.start), layout.components[mechanism][0].unit)
                self._declare_bounded((mechanism, name), parameter, (parameter.start, sd), parameter.start)
            self.group_factors[mechanism] = [self._declare_group_factor(mechanism, term) for term in node.group_terms]
            terms = zip(node.group_terms, self.group_factors[mechanism], strict=True)
            self.group_effects[mechanism] = [self._declare_group_effects(mechanism, *pair) for pair in terms]

    def _approximate_components(self, row_mask: Mask | None) -> dict[str, Any]:
        approximations = (
            each for index in self._mechanisms for each in approximate_mechanism(self._layout, index, row_mask)
        )
        return {component.label: each for component, each in zip(self._components, approximations, strict=True)}

    # Access

    def get(self, key: Key) -> Tensor:
        variable, index = self._slots[key]
        return variable if index is None else variable[index]

    def gather(self, keys: Sequence[Key]) -> Tensor:
        """Return the vector of these parameters, by one indexing operation if one variable holds them all."""
        if not keys:
            return pt.as_tensor(np.empty(0))
        variables, indices = zip(*(self._slots[key] for key in keys), strict=True)
        if None in indices or any(variable is not variables[0] for variable in variables):
            return pt.stack([self.get(key) for key in keys])
        is_contiguous = indices == tuple(range(indices[0], indices[0] + len(keys)))
        return variables[0][slice(indices[0], indices[-1] + 1) if is_contiguous else np.array(indices)]

    def gather_weights(self, component: Component) -> Tensor:
        return self.gather([(component.mechanism, weight.name) for weight in component.weights])

    def get_node_parameters(self, mechanism: int) -> NodeParameters:
        node = self._layout.nodes[mechanism]
        return NodeParameters(
            {name: self.get((mechanism, name)) for name in node.parameters},
            self.get((mechanism, SCALE_KEY)),
            {name: self.get((mechanism, name)) for name in node.shape_parameters},
        )

    def get_named_parameters(self, mechanism: int) -> dict[str, Tensor]:
        """Return each scalar parameter by name, including `scale` and the parameters of the group terms."""
        named = {name: self.get(key) for key in self._slots if key[0] == mechanism and (name := key[1])[0] != "("}
        return {"scale": self.get((mechanism, SCALE_KEY))} | named if self._layout.has_scale(mechanism) else named

    def build_covariate_offset(self, component: Component, dense: Tensor, level_codes: Tensor) -> Tensor:
        """Return the covariates' contribution to a predictor, `(row,)`, or 0. `dense` is `(row, column)`."""
        offset = 0.0
        if component.label in self.covariates:
            offset = dense @ self.covariates[component.label]
        if component.label in self.fixed_effects:
            offset = offset + self.fixed_effects[component.label][level_codes]
        return offset

    # Declarations

    def register(self, name: str, prior: Tensor, start: Floats | float, **options: Any) -> Tensor:
        """Add a free variable to the model. `options` are those of `pm.Model.register_rv`."""
        self.initial_values[name] = np.asarray(start, float)
        return pm.modelcontext(None).register_rv(prior, name, **options)

    def _register_vector(self, name: str, prior: Tensor, start: Floats, dimension: str, transform: Whitening) -> Tensor:
        if self._flat:
            prior = (pm.HalfFlat if name == "variance" else pm.Flat).dist(shape=len(start))
        return self.register(name, prior, start, dims=(dimension,), default_transform=transform)

    def _declare_custom(self, key: Key, start: float, standard_error: float) -> None:
        """Declare a parameter with the user's distribution, which also determines its support."""
        name, prior = self._layout.format_parameter_name(*key), self._distributions[key]
        with pm.Model(model=None) as scratch:
            transform = scratch.rvs_to_transforms[scratch.register_rv(build_prior_distribution(prior), name)]
        options = {"default_transform": Whitening(start, standard_error)} if transform is None else {}
        if isinstance(transform, LogTransform) and start > standard_error > 0:
            options = {"default_transform": Whitening(np.log(start), standard_error / start, log_scale=True)}
        distribution = build_prior_distribution(prior)
        self._slots[key] = self.register(name, distribution, start, **options), None
        log_density = pm.logp(build_prior_distribution(prior), np.float64(start), warn_rvs=False)
        if not np.isfinite(log_density.eval(mode="FAST_COMPILE")):
            del self.initial_values[name]  # PyMC then starts at a central point of the prior.

    def _declare_bounded(
        self,
        key: Key,
        parameter: Parameter,
        default: tuple[float, float],
        start: float,
        whitening: Whitening | None = None,
    ) -> None:
        """`default` is the mean and the standard deviation of the prior if `parameter` has no spread."""
        if key in self._distributions:
            self._declare_custom(key, start, abs(start) or 1.0)
            return
        mean, sd = default if parameter.spread is None else (parameter.start, parameter.spread)
        lower, upper = (float(bound) if math.isfinite(bound) else None for bound in (parameter.lower, parameter.upper))
        transform: Any = whitening
        if lower is None and upper is None:
            prior = pm.Flat.dist() if self._flat else pm.Normal.dist(mean, sd)
        else:
            prior = pm.Flat.dist() if self._flat else pm.TruncatedNormal.dist(mean, sd, lower=lower, upper=upper)
            transform = Interval(lower, upper)
        name = self._layout.format_parameter_name(*key)
        self._slots[key] = self.register(name, prior, start, default_transform=transform), None

    def _declare_scales(self) -> None:
        layout = self._layout
        for mechanism in self._mechanisms:
            key, label = (mechanism, SCALE_KEY), layout.labels[mechanism]
            self._slots[key] = pt.constant(1.0, dtype="float64"), None
            if key in self._distributions:
                self._declare_custom(key, self._starts[label].error_sd, self.approximations[label].error_sd)
        mechanisms = layout.list_variances(self._mechanisms)
        if not mechanisms:
            return
        is_shared = layout.prior.equal_variances

        def pool_variances(approximations: dict[str, Any]) -> tuple[Floats, Floats]:
            fits = [approximations[layout.labels[mechanism]] for mechanism in mechanisms]
            variances, sizes = np.array([(fit.error_sd**2, fit.sample_size) for fit in fits]).T
            return (
                (np.array([variances @ sizes / sizes.sum()]), sizes.sum(keepdims=True))
                if is_shared
                else (variances, sizes)
            )

        declared = [layout.components[mechanism][0] for mechanism in mechanisms[: 1 if is_shared else None]]
        prior = pm.InverseGamma.dist(
            layout.prior.compute_variance_shape(np.array([len(each.weights) * each.is_conjugate for each in declared])),
            layout.prior.variance_rate[[layout.get_variable(each.mechanism) for each in declared]],
        )
        variances, sizes = pool_variances(self.approximations)
        whitening = Whitening(np.log(variances), np.sqrt(2 / sizes), log_scale=True)
        scale = pt.sqrt(
            self._register_vector("variance", prior, pool_variances(self._starts)[0], "scaled_node", whitening)
        )
        for index, mechanism in enumerate(mechanisms):
            self._slots[mechanism, SCALE_KEY] = scale, 0 if is_shared else index

    def _build_spreads(self, components: Sequence[Component]) -> Tensor:
        """Return the spread of each component's priors."""
        conjugate = [index for index, component in enumerate(components) if component.is_conjugate]
        scales = self.gather([(components[index].mechanism, SCALE_KEY) for index in conjugate])
        if len(conjugate) == len(components):
            return scales
        constants = pt.as_tensor(np.array([LINK_SPREAD * component.unit for component in components]))
        return constants[np.array(conjugate)].set(scales) if conjugate else constants

    def _declare_weights(self) -> None:
        layout = self._layout
        means, starts, roots = [np.empty(0)], [np.empty(0)], [np.empty((0, 0))]
        for component in self._components:
            (mean, root), start = (
                self.approximations[component.label].weights,
                self._starts[component.label].weights.mean,
            )
            keys = [(component.mechanism, weight.name) for weight in component.weights]
            is_default = np.array([key not in self._distributions for key in keys], bool)
            for index in np.flatnonzero(~is_default).tolist():
                self._declare_custom(keys[index], start[index], np.linalg.norm(root[index]))
            means.append(mean[is_default])
            starts.append(start[is_default])
            roots.append(np.linalg.qr(root[is_default].T, mode="r").T)
        entries = layout.list_weights(self._mechanisms)
        if not entries:
            return
        # An edge has either the user's fixed standard deviation, or a multiple of its predictor's spread.
        normal_edges = layout.model.priors.normal_edges
        prior_mean, fixed_sd = np.array([normal_edges.get(weight.edge, (0.0, 0.0)) for _, weight in entries]).T
        multiple = np.where(fixed_sd == 0, [1 / weight.precision_root for _, weight in entries], 0.0)
        prior = pm.Normal.dist(prior_mean, fixed_sd + multiple * self._build_spreads([each for each, _ in entries]))
        whitening = Whitening(np.concatenate(means), block_diag(*roots))
        variable = self._register_vector("weight", prior, np.concatenate(starts), "edge", whitening)
        for index, (component, weight) in enumerate(entries):
            self._slots[component.mechanism, weight.name] = variable, index

    def _declare_levels(self) -> None:
        """Give each regression a `level` and an intercept. One is free or 0, and determines the other."""
        components = self._layout.list_levels(self._mechanisms)
        for component in self._components:
            if component.has_level or not component.predictor.is_regression:
                continue
            key, shift = component.intercept_key, self._build_shifts([component])[0]
            self._slots[get_level_key(component)] = pt.constant(0.0, dtype="float64"), None
            if key in self._distributions:
                start = self._starts[component.label]
                weight_error = np.linalg.norm(component.locations @ start.weights.covariance_root)
                intercept = start.level - component.locations @ start.weights.mean
                self._declare_custom(key, intercept, np.hypot(start.level_error, weight_error))
                self._slots[get_level_key(component)] = self.get(key) + shift, None
            elif component.predictor.intercept_name is not None:
                self._slots[key] = -shift, None
        if not components:
            return
        prior = pm.Normal.dist(np.array([each.level_mean for each in components]), self._build_spreads(components))
        means, errors = np.array([self.approximations[each.label][:2] for each in components]).T
        starts = np.array([self._starts[each.label].level for each in components])
        level = self._register_vector("level", prior, starts, "node", Whitening(means, errors))
        intercept = pm.Deterministic("intercept", level - self._build_shifts(components), dims="node")
        for index, component in enumerate(components):
            self._slots[get_level_key(component)] = level, index
            self._slots[component.intercept_key] = intercept, index

    def _build_shifts(self, components: Sequence[Component]) -> Tensor:
        """Return each component's level minus its intercept."""
        weights = self.gather([(each.mechanism, weight.name) for each in components for weight in each.weights])
        return (block_diag(*(each.locations[None] for each in components)) * weights).sum(axis=1)

    def _declare_nonlinear_parameters(self, component: Component) -> None:
        for name, estimate in self.approximations[component.label].named.items():
            key, start = (component.mechanism, name), self._starts[component.label].named[name].value
            if key in self._distributions:
                self._declare_custom(key, start, estimate.standard_error)
                continue
            parameter, whitening = component.predictor.parameters[name], Whitening(*estimate[:2])
            self._declare_bounded(key, parameter, (0.0, estimate.prior_sd), start, whitening)

    @cached_property
    def _covariate_sds(self) -> Floats:
        """`(dense column,)`: the standard deviations given the other covariates."""
        covariates = self._layout.data.covariate_matrix
        codes = np.zeros(len(self._layout.data), int) if covariates.absorbed is None else covariates.absorbed
        return compute_partial_sd(demean_by_group(covariates.dense, codes))

    def _declare_covariates(self, component: Component) -> None:
        """Declare `LABEL.covariates`, by dense column, and `LABEL.levels`, of which only differences are identified."""
        layout, label, covariates = self._layout, component.label, self._layout.data.covariate_matrix
        if not layout.data.has_covariates:
            return
        node, sd = layout.nodes[component.mechanism], LINK_SPREAD * component.unit
        if node.family.additive and node.name not in layout.factors:
            marginal_sd = layout.data.summary.compute_moments()[1][layout.get_variable(component.mechanism)]
            sd = WEAK_PRIOR_FACTOR * (marginal_sd or 1.0)
        approximation, start = self.approximations[label], self._starts[label]
        if len(covariates.dense):
            prior, name = pm.Normal.dist(0.0, sd / self._covariate_sds), escape_pymc_name(f"{label}.covariates")
            whitening = Whitening(*approximation.covariates)
            self.covariates[label] = self._register_vector(name, prior, start.covariates.mean, "covariate", whitening)
        if covariates.absorbed is not None:
            prior, name = (
                pm.Normal.dist(0.0, sd, shape=len(covariates.level_proportions)),
                escape_pymc_name(f"{label}.levels"),
            )
            whitening = Whitening(*approximation.fixed_effects)
            effects = self._register_vector(name, prior, start.fixed_effects.mean, "covariate_level", whitening)
            self.fixed_effects[label] = effects - (effects * covariates.level_proportions).sum()

    def _declare_group_factor(self, mechanism: int, term: GroupTerm) -> list[list[Tensor]]:
        """Declare the effects' standard deviations and correlations. Return the rows of the Cholesky factor."""
        layout = self._layout
        [component] = (each for each in layout.components[mechanism] if each.predictor.target == term.target)
        columns = term.build_columns(layout.get_inputs(layout.nodes[mechanism]))
        # An intercept must offset the slopes of columns that are far from 0.
        extrapolation = 1 + sum(abs(np.mean(column)) / np.std(column) for column in columns if np.std(column) > 0)
        factor = []
        for name, column, row in zip(
            term.effect_names, columns, self._declare_correlations(mechanism, term), strict=True
        ):
            key, unit = (mechanism, format_group_parameter(term, "sd", name)), component.unit / (np.std(column) or 1)
            prior_sd = LINK_SPREAD * unit * (1 if np.std(column) > 0 else extrapolation)
            self._declare_bounded(key, Parameter(lower=0.0), (0.0, prior_sd), unit / 2)
            factor.append([self.get(key) * entry for entry in row])
        return factor

    def _declare_correlations(self, mechanism: int, term: GroupTerm) -> list[list[Tensor]]:
        """Return the rows of the correlations' Cholesky factor. The free variables are partial correlations."""
        names, rows = term.effect_names, list[list[Tensor]]()
        for index, name in enumerate(names):
            remainder, row = 1.0, [] if term.correlated else [0.0] * index
            for earlier in range(index) if term.correlated else ():
                key = mechanism, format_group_parameter(term, "correlation", names[earlier], name)
                partial_key = (mechanism, key[1].replace("correlation[", "partial_correlation[")) if earlier else key
                self._declare_bounded(partial_key, _CORRELATION, (0.0, 1.0), 0.0)
                row.append(remainder * self.get(partial_key))
                remainder = remainder * pt.sqrt(1 - self.get(partial_key) ** 2)
                if earlier:
                    correlation = pt.add(*(first * second for first, second in zip(row, rows[earlier], strict=True)))
                    self._slots[key] = pm.Deterministic(self._layout.format_parameter_name(*key), correlation), None
                    del self._slots[partial_key]
            rows.append([*row, remainder])
        return rows

    def _declare_group_effects(self, mechanism: int, term: GroupTerm, factor: list[list[Tensor]]) -> list[Tensor]:
        """Declare the effects in the non-centered form, and return each one by group."""
        layout, pymc_model = self._layout, pm.modelcontext(None)
        groups = layout.problem.get_groups(term.group).categories
        dimensions = [escape_pymc_name(f"{term.group} group")]
        pymc_model.add_coord(dimensions[0], [str(group) for group in groups])
        name = layout.format_parameter_name(mechanism, format_group_parameter(term, "offset", *term.effect_names))
        if len(factor) > 1:
            dimensions.append(f"{name} effect")
            pymc_model.add_coord(dimensions[1], term.effect_names)
        shape = (len(groups), len(factor))[: len(dimensions)]
        standardized = self.register(name, pm.Normal.dist(0.0, 1.0, shape=shape), np.zeros(shape), dims=dimensions)
        self.random_effects.append(name)
        columns = [standardized[:, index] for index in range(len(factor))] if len(factor) > 1 else [standardized]
        return [
            pm.Deterministic(
                layout.format_parameter_name(mechanism, format_group_parameter(term, "effect", effect_name)),
                pt.add(*(entry * column for entry, column in zip(row, columns, strict=False))),
                dims=dimensions[0],
            )
            for effect_name, row in zip(term.effect_names, factor, strict=True)
        ]
