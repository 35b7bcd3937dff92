"""The likelihood of linear Gaussian mechanisms from sufficient statistics, and under correlated errors.

Sufficient statistics give the density of the rows at a cost that is independent of the sample size.
"""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pplci.arrays import Floats, Ints
from pplci.compiler.approximation import WEAK_PRIOR_FACTOR
from pplci.compiler.g_formula import build_total_effects
from pplci.compiler.layout import SCALE_KEY, Layout, escape_pymc_name
from pplci.compiler.parameters import ModelParameters, get_level_key
from pplci.compiler.whitening import Whitening
from pplci.data.statistics import reduce_to_error_contrasts
from pplci.model.links import Tensor
from pplci.numerics.r_factor import merge_r_factors_per_replicate


def gather_edges(layout: Layout, parameters: ModelParameters, mechanisms: Sequence[int]) -> tuple[Ints, Ints, Tensor]:
    """Return, by edge into the linear `mechanisms`: its parent variable, its index in `mechanisms`, and its weight."""
    parents = [layout.data.index(parent) for mechanism in mechanisms for parent in layout.nodes[mechanism].parents]
    counts = [len(layout.nodes[mechanism].parents) for mechanism in mechanisms]
    keys = [(mechanism, weight.name) for mechanism in mechanisms for weight in layout.components[mechanism][0].weights]
    return np.array(parents, int), np.repeat(np.arange(len(mechanisms)), counts), parameters.gather(keys)


def build_weight_matrix(layout: Layout, parameters: ModelParameters, mechanisms: Sequence[int]) -> Tensor:
    """Return `(variable, mechanism)`."""
    parents, targets, weights = gather_edges(layout, parameters, mechanisms)
    return pt.zeros((len(layout.data.variables), len(mechanisms)))[parents, targets].set(weights)


def declare_error_covariance(layout: Layout, parameters: ModelParameters) -> Tensor:
    """Declare `coupling` and `covariance`, by correlated pair, and return the `(mechanism, mechanism)` matrix.

    The `variance` of a mechanism is then conditional on the errors of the earlier ones.
    """
    errors, lower = layout.correlated_errors, pt.eye(len(layout.nodes))
    scale = parameters.gather([(mechanism, SCALE_KEY) for mechanism in range(len(layout.nodes))])
    if errors is None or not len(errors.pairs):
        return lower * scale**2
    later, earlier = errors.mechanisms[errors.pairs.T]
    error_sd = np.array([parameters.approximations[label].error_sd for label in layout.labels])
    standard_errors = error_sd[later] / error_sd[earlier] / np.sqrt(layout.degrees_of_freedom[later] + 1)
    # The prior of a weight, with the earlier error term as the parent.
    prior = pm.Normal.dist(0.0, scale[later] / scale[earlier] / np.sqrt(layout.model.priors.strength))
    start = np.zeros(len(later))
    coupling = parameters.register(
        "coupling", prior, start, dims=("link",), default_transform=Whitening(start, standard_errors)
    )
    entries = errors.compute_lower_entries(coupling, scale[errors.mechanisms] ** 2)
    lower = lower[tuple(errors.mechanisms[np.array(list(entries)).T])].set(pt.stack(list(entries.values())))
    root = lower * scale
    # A sum replaces the matrix product, which some backends leave to a slow BLAS.
    covariance = (root[:, None] * root).sum(axis=-1)
    pm.Deterministic("covariance", covariance[later, earlier], dims="link")
    return covariance


def _declare_reference_level(layout: Layout, parameters: ModelParameters) -> Tensor:
    """Declare each mechanism's `level` at the reference covariates of `reduce_to_error_contrasts`."""
    variables = layout.problem.mechanisms.node
    location, (_, marginal_sd) = layout.prior.location[variables], layout.data.summary.compute_moments()
    prior = pm.Normal.dist(
        location, WEAK_PRIOR_FACTOR * np.maximum(marginal_sd, layout.prior.precision_root)[variables]
    )
    standard_errors = np.array([parameters.approximations[label].level_error for label in layout.labels])
    return parameters.register(
        "reference_level", prior, location, default_transform=Whitening(location, standard_errors)
    )


def observe_regimes(layout: Layout, parameters: ModelParameters) -> None:
    """Declare one multivariate normal for each regime, over the variables without a hard intervention.

    A variable for each node would have to condition on its parents' errors, and `pm.do` would not remove that.
    """
    pymc_model, data, mechanisms = pm.modelcontext(None), layout.data, range(len(layout.nodes))
    (values,), codes = data.rows
    covariance, weights = (
        declare_error_covariance(layout, parameters),
        build_weight_matrix(layout, parameters, mechanisms),
    )
    intercepts = pt.zeros(len(mechanisms))
    if layout.model.intercept:
        intercepts = parameters.gather([(mechanism, "intercept") for mechanism in mechanisms])
    for index, regime in enumerate(data.regimes):
        active, row_indices = np.flatnonzero(layout.regimes[:, index]), np.flatnonzero(codes == index)
        if not active.size:
            continue
        variables, intervention_values = (
            layout.problem.mechanisms.node[active],
            values[:, row_indices].T * data.hard[index],
        )
        exogenous_means = intercepts[active] + intervention_values @ weights[:, active]
        if data.has_covariates:
            covariates, components = data.covariate_matrix, (layout.components[mechanism][0] for mechanism in active)
            level_codes = None if covariates.absorbed is None else covariates.absorbed[row_indices]
            dense, zeros = pt.as_tensor(covariates.dense.T[row_indices]), np.zeros(len(row_indices))
            offsets = [zeros + parameters.build_covariate_offset(each, dense, level_codes) for each in components]
            exogenous_means += pt.stack(offsets, axis=1)
        total_effects = build_total_effects(weights[variables][:, active])
        name = escape_pymc_name(str(regime))
        pymc_model.add_coord(f"{name} row", row_indices)
        pymc_model.add_coord(f"{name} variable", [data.variables[variable] for variable in variables])
        pm.MvNormal(
            name,
            mu=exogenous_means @ total_effects,
            cov=total_effects.T @ covariance[active][:, active] @ total_effects,
            observed=values[np.ix_(variables, row_indices)].T,
            dims=(f"{name} row", f"{name} variable"),
        )


def observe_statistics(layout: Layout, parameters: ModelParameters, mechanisms: Sequence[int]) -> None:
    """Add the likelihood of the linear Gaussian `mechanisms` as one potential.

    An R factor is a few pseudo-observations with the Gram matrix of the observations. With covariates it has that of
    the error contrasts, which integrates out their coefficients and, without latent confounders, the intercept.
    """
    errors, location = layout.correlated_errors, layout.prior.location
    statistics, regimes = layout.statistics, layout.statistics_regimes
    independent: Sequence[int] = mechanisms
    reference_level = None
    if errors is not None:
        # Correlated errors must be paired by observation, so covariates are partialled out within each regime.
        statistics, regimes = reduce_to_error_contrasts(layout.problem.summary), layout.regimes
        covariance = declare_error_covariance(layout, parameters)
        reference_level = _declare_reference_level(layout, parameters) if layout.data.has_covariates else None
        independent = errors.mechanisms[~errors.is_correlated.any(axis=0)].tolist()

    def build_residuals(members: Sequence[int], factors: Floats) -> Tensor:
        """Return `(member, pseudo-observation)`. `factors` is `(member, column, pseudo-observation)`."""
        constant, variables = factors[:, 0], layout.problem.mechanisms.node[members]
        # Center each factor at the prior locations, where `level` is defined.
        centered = factors[:, 1:] - (location - statistics.shift[0])[:, None] * constant[:, None]
        if reference_level is None:
            levels = parameters.gather([get_level_key(layout.components[member][0]) for member in members])
        else:
            levels = reference_level[np.array(members)]
        residuals = centered[np.arange(len(members)), variables] - (levels - location[variables])[:, None] * constant
        parents, targets, weights = gather_edges(layout, parameters, members)
        if not parents.size:
            return residuals
        return residuals - pt.zeros(constant.shape)[targets].inc(weights[:, None] * centered[targets, parents])

    deviances = []
    if independent:
        residuals = build_residuals(
            independent, merge_r_factors_per_replicate(statistics.factors, regimes)[0, independent]
        )
        scale = parameters.gather([(mechanism, SCALE_KEY) for mechanism in independent])
        counts = regimes[independent] @ statistics.counts
        deviances.append((counts * pt.log(2 * np.pi * scale**2) + (residuals**2).sum(axis=1) / scale**2).sum())
    for active, group in errors.list_correlated_groups() if errors else ():
        factors = merge_r_factors_per_replicate(statistics.factors, group[None])[0]
        residuals = build_residuals(active.tolist(), factors.repeat(len(active), axis=0))
        root = pt.linalg.cholesky(covariance[active][:, active], on_error="nan")
        whitened = pt.linalg.solve_triangular(root, residuals, lower=True, check_finite=False)
        log_determinant = pt.log(2 * np.pi * pt.diag(root) ** 2).sum()
        deviances.append((group @ statistics.counts) * log_determinant + (whitened**2).sum())
    pm.Potential("likelihood", -sum(deviances, pt.as_tensor(0.0)) / 2)
