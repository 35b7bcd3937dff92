"""The likelihood of a linear Gaussian graph whose latent confounders are integrated out, and what it identifies.

The likelihood factorizes over *districts*: sets of mechanisms that are connected through correlated errors.

Identification is decided from the rank of the Fisher information at generic parameters. That finds all that adjustment,
instrumental variables, the front door and experiments do, and what only linearity allows. It uses the intervention
values, but not the other data. Special parameters, such as those of an irrelevant instrument, can identify less; the
profile of the observed likelihood shows that.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.compiler.correlated_errors import CorrelatedErrors
from pplci.data.statistics import SufficientStatistics, reduce_to_error_contrasts
from pplci.errors import BudgetError, UnsolvedError, format_names
from pplci.graph.matrices import compute_total_effects
from pplci.likelihood.grid_profile import GridProfile
from pplci.likelihood.profile import LinearEffect
from pplci.numerics.newton import NO_SMOOTHING, Derivatives, OptimizerOptions, Solution, maximize
from pplci.numerics.r_factor import merge_r_factors_per_replicate
from pplci.problem.problem import Problem

MAX_PARAMETERS = 150
"""Of the mechanisms that are fitted jointly. Each Newton step costs the cube of this."""
_RANDOM_START_COUNT = 6
_OPTIMIZER_OPTIONS = OptimizerOptions(max_iterations=100, max_corrections=2)
_TIE_TOLERANCE = 1e-6
"""Solutions that converge to one maximum, or one flat ridge, agree to this."""
_MAX_PROPOSED_STARTS = 8
_RANK_TOLERANCE = 1e-10
"""On a unit diagonal, less information than this is rounding error, or the objective's ridge term."""
_NULL_SPACE_TOLERANCE = 1e-5
"""A gradient with a smaller fraction of its norm in the null space is orthogonal to it, up to rounding error."""
_COMPLEX_STEP = 1e-30
"""Complex-step differentiation subtracts nothing, so its step can be this small."""
_RIDGE = 1e-12
"""Relative to the Hessian's diagonal. It keeps rounding error from moving an unidentified parameter."""
_MAX_LOG_DETERMINANT = 600.0
"""Beyond this, a density overflows."""
_MIN_VARIANCE = 1e-14
"""For standardized variables. It keeps a starting point finite if the fit is exact."""


def _compute_lower_factor(factor: Floats) -> Floats:
    """Reduce `factor`, `(..., column, row)`, to a lower triangular matrix with the same cross products."""
    return np.asarray(np.linalg.qr(factor.mT, mode="r")).mT


class LatentObjective:
    """The `Objective` of some mechanisms, its *members*, with correlated errors, from the regimes' R factors.

    A point holds the coefficients, then the *error parameters*: the couplings of `errors` and the log variances.
    The graph is acyclic, so an observation's density is that of the errors of the members that are active in it.
    Regimes with the same active members form a *group*.

    Attributes
    ----------
    coefficient_members, coefficient_columns
        `(coefficient,)`: its member, and its column: 0 for the intercept, and otherwise the parent's index plus 1.
    is_active, counts, factors
        `(group, member)`, `(group,)` and `(group, column, row)`.
    """

    is_nonsmooth = False

    def __init__(
        self, errors: CorrelatedErrors, nodes: Ints, regressor_mask: Mask, summary: SufficientStatistics
    ) -> None:
        """`nodes` is `(member,)`, `regressor_mask` is `(member, column)`, and `summary` is of one replicate."""
        self.errors, self.nodes, self.regressor_mask = errors, nodes, regressor_mask
        self.coefficient_members, self.coefficient_columns = np.nonzero(regressor_mask)
        self._correlated_pairs = errors.pairs
        self.coefficient_count = len(self.coefficient_members)
        self.parameter_count = self.coefficient_count + len(self._correlated_pairs) + len(nodes)
        self.is_active, regimes = errors.group_regimes()
        self.counts: Ints = regimes @ summary.counts
        self.factors: Floats = merge_r_factors_per_replicate(summary.factors, regimes)[0]
        self._responses = self.factors[:, nodes + 1]
        self._regressors = self.factors[:, self.coefficient_columns]
        self._gram = self._regressors @ self._regressors.mT
        self._membership = np.arange(len(nodes))[:, None] == self.coefficient_members
        self._active_projection = self.is_active[:, :, None] * np.eye(len(nodes))
        self._inactive_projection = np.eye(len(nodes)) - self._active_projection
        self._constant = -np.log(2 * np.pi) / 2 * (self.counts @ self.is_active.sum(axis=1))

    def replace_summary(self, summary: SufficientStatistics) -> LatentObjective:
        """Return the objective with the same parameters on other observations."""
        return LatentObjective(self.errors, self.nodes, self.regressor_mask, summary)

    def compute_cholesky(self, error_parameters: np.ndarray) -> np.ndarray:
        """`(..., member, member)`: the Cholesky factor of the errors' covariance."""
        coupling_count = len(self._correlated_pairs)
        return self.errors.compute_cholesky_factor(
            error_parameters[..., :coupling_count], np.exp(error_parameters[..., coupling_count:])
        )

    def compute_error_parameters(self, covariance: Floats) -> Floats:
        """Invert `compute_cholesky`, for a `covariance` that is zero between uncorrelated members."""
        cholesky = np.linalg.cholesky(covariance)
        couplings = (cholesky / cholesky.diagonal())[tuple(self._correlated_pairs.T)]
        return np.concatenate((couplings, 2 * np.log(cholesky.diagonal())))

    def _compute_residuals(self, coefficients: Floats) -> Floats:
        """`(group, member, row)`."""
        return self._responses - (self._membership * coefficients) @ self._regressors

    def _compute_whiteners(self, cholesky: Floats) -> tuple[Floats, float]:
        """Return `(group, member, member)` matrices that decorrelate the active errors, and the log normalizer."""
        # The covariance is never formed, because an extreme effect makes it nearly singular.
        stacked = np.concatenate((self._active_projection @ cholesky, self._inactive_projection), axis=2)
        lower = _compute_lower_factor(stacked)
        log_determinants = np.log(np.abs(lower.diagonal(axis1=1, axis2=2))).sum(axis=1)
        if not (np.abs(log_determinants) < _MAX_LOG_DETERMINANT).all() or not np.isfinite(lower).all():
            return np.full(lower.shape, np.nan), np.nan
        # Invert the transpose: an upper triangular matrix needs no pivoting, which could meet a zero.
        inverse = np.linalg.inv(lower.mT).mT
        return inverse @ self._active_projection, self._constant - self.counts @ log_determinants

    def evaluate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> float:
        whiteners, log_normalizer = self._compute_whiteners(self.compute_cholesky(point[self.coefficient_count :]))
        whitened = whiteners @ self._compute_residuals(point[: self.coefficient_count])
        return float(log_normalizer - (whitened**2).sum() / 2)

    def differentiate(self, point: Floats, smoothing: float = NO_SMOOTHING) -> Derivatives:
        """The Hessian is exact wherever the error parameters are optimal, and damped elsewhere."""
        mean, error = slice(self.coefficient_count), slice(self.coefficient_count, None)
        perturbed = self.compute_cholesky(point[error] + 1j * _COMPLEX_STEP * np.eye(len(point[error])))
        cholesky, cholesky_jacobian = perturbed[0].real, perturbed.imag / _COMPLEX_STEP
        whiteners, log_normalizer = self._compute_whiteners(cholesky)
        whitened = whiteners @ self._compute_residuals(point[mean])
        scatter = whitened @ whitened.mT
        expected_scatter = self.counts[:, None, None] * np.eye(len(cholesky))
        # (group, error parameter, member, member): the derivative of the whitened covariance.
        jacobian = whiteners[:, None] @ cholesky_jacobian @ (whiteners @ cholesky).mT[:, None]
        jacobian = jacobian + jacobian.mT
        # Both are (group, member, coefficient).
        cross_products = whitened @ self._regressors.mT
        loadings = whiteners[:, :, self.coefficient_members]

        gradient, hessian = np.empty(len(point)), np.empty((len(point), len(point)))
        gradient[mean] = (loadings * cross_products).sum(axis=(0, 1))
        gradient[error] = np.einsum("gaij,gij->a", jacobian, scatter - expected_scatter) / 2
        hessian[mean, mean] = -(loadings.mT @ loadings * self._gram).sum(axis=0)
        hessian[error, mean] = -(jacobian @ cross_products[:, None] * loadings[:, None]).sum(axis=(0, 2))
        hessian[mean, error] = hessian[error, mean].T
        weighted = jacobian @ (expected_scatter / 2 - scatter)[:, None]
        hessian[error, error] = np.tensordot(jacobian, weighted, axes=((0, 2, 3), (0, 2, 3)))

        # Damping that vanishes with the error parameters' gradient keeps steps short in nearly flat directions.
        diagonal, log_variances = np.abs(hessian.diagonal()), slice(-len(cholesky), None)
        squared_decrement = (gradient[error] ** 2 / np.maximum(diagonal[error], _RIDGE**2)).sum()
        damping = (_RIDGE + min(squared_decrement / max(int(self.counts.sum()), 1), 1.0)) * diagonal
        damping[log_variances] += np.abs(gradient[log_variances])
        return Derivatives(float(log_normalizer - (whitened**2).sum() / 2), gradient, hessian - np.diag(damping))

    def fit_least_squares(self) -> Floats:
        """`(coefficient,)`: the maximum-likelihood coefficients if the errors were independent."""
        coefficients = np.zeros(self.coefficient_count)
        for member, mask in enumerate(self._membership):
            groups = self.is_active[:, member]
            if groups.any() and mask.any():
                design = np.concatenate(self._regressors[groups][:, mask], axis=1)
                coefficients[mask] = np.linalg.lstsq(design.T, self._responses[groups, member].ravel())[0]
        return coefficients

    def build_point(self, coefficients: Floats) -> Floats:
        """Complete `coefficients` to a start. Each member's error parameters come from the largest group with it."""
        lower, variances = np.eye(len(self.nodes)), np.ones(len(self.nodes))
        residuals, member_counts = self._compute_residuals(coefficients), self.is_active.sum(axis=1)
        for group in np.lexsort((self.counts, member_counts, self.counts > 2 * member_counts)):
            members = np.flatnonzero(self.is_active[group])
            if self.counts[group]:
                ridge = np.sqrt(_MIN_VARIANCE) * np.eye(len(members))
                scaled_residuals = residuals[group, members] / np.sqrt(self.counts[group])
                cholesky = _compute_lower_factor(np.hstack((scaled_residuals, ridge)))
                lower[np.ix_(members, members)] = cholesky / cholesky.diagonal()
                variances[members] = cholesky.diagonal() ** 2
        return np.concatenate((coefficients, lower[tuple(self._correlated_pairs.T)], np.log(variances)))


class Standardization(NamedTuple):
    """A variable is `mean + scale * standardized value`. Both fields are `(variable,)`."""

    mean: Floats
    scale: Floats

    @classmethod
    def from_summary(cls, summary: SufficientStatistics) -> Standardization:
        stacked = np.concatenate(summary.factors[0], axis=1)
        constant, variables = stacked[0], stacked[1:]
        mean = variables @ constant / (constant @ constant or 1.0)
        scale = np.linalg.norm(variables - np.outer(mean, constant), axis=1) / np.sqrt(summary.counts.sum() or 1)
        return cls(summary.shift[0] + mean, np.where(scale > 0, scale, 1.0))

    def transform(self, summary: SufficientStatistics) -> SufficientStatistics:
        factors = summary.factors.copy()
        factors[:, :, 1:] -= (self.mean - summary.shift[0])[:, None] * factors[:, :, :1]
        factors[:, :, 1:] /= self.scale[:, None]
        return SufficientStatistics(factors, summary.counts, np.zeros_like(summary.shift))


class InformationNullSpace(NamedTuple):
    """The directions in which an objective's parameters can change without changing the distribution."""

    point: Floats
    """The generic parameters at which it is computed."""
    scales: Floats
    """`(coordinate,)`: they give the information a unit diagonal."""
    basis: Floats
    """`(coordinate, direction)`: orthonormal after that scaling."""

    def is_identified(self, gradient: Floats) -> bool:
        """Whether the distribution determines a function that has this `gradient` at `point`."""
        scaled = gradient * self.scales
        return bool(np.linalg.norm(scaled @ self.basis) <= _NULL_SPACE_TOLERANCE * np.linalg.norm(scaled))


class LatentLikelihood:
    """Builds and maximizes the objectives of one replicate, on standardized variables.

    Covariates are partialled out within each regime, which is exact for any covariance of the errors.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.errors = CorrelatedErrors.from_problem(problem)
        parents = problem.knowledge.allowed.T[problem.mechanisms.node]
        self._regressor_mask = np.column_stack((np.full(len(parents), problem.model.intercept), parents))
        """`(mechanism, column)`: the constant and the parents."""
        summary = reduce_to_error_contrasts(problem.summary)
        self.standardization = Standardization.from_summary(summary)
        self.summary = self.standardization.transform(summary)

    def build_objective(self, members: Mask) -> LatentObjective:
        """`members` must mark whole districts of `errors`."""
        errors = self.errors.select_members(members)
        nodes, regressor_mask = (
            self._problem.mechanisms.node[errors.mechanisms],
            self._regressor_mask[errors.mechanisms],
        )
        parameter_count = regressor_mask.sum() + len(errors.pairs) + len(nodes)
        if parameter_count > MAX_PARAMETERS and len(nodes) > 1:
            raise BudgetError(
                f"Latent confounders require a joint fit of {parameter_count:,} parameters, and the limit is "
                f"{MAX_PARAMETERS}. Declare upstream variables as covariates, or use the default method."
            )
        return LatentObjective(errors, nodes, regressor_mask, self.summary)

    def _find_districts(self, cause: int, outcome: int) -> list[Mask]:
        """Return those with a mechanism on a causal path. The others' likelihood does not depend on the effect."""
        districts = self.errors.districts
        causal_nodes = np.flatnonzero(self._problem.knowledge.get_causal_nodes(cause, outcome))
        is_on_path = np.isin(self.errors.mechanisms, causal_nodes)
        return [districts == district for district in np.unique(districts[is_on_path])]

    def build_effect(self, cause: int, outcome: int) -> tuple[LatentObjective, LinearEffect]:
        """Return the objective that the total effect depends on, and the standardized effect as its function."""
        objective = self.build_objective(np.any(self._find_districts(cause, outcome), axis=0))
        # A variable's own mechanism has the variable's index. Those of soft interventions carry no effect.
        sources = objective.coefficient_columns - 1
        mechanisms = objective.errors.mechanisms[objective.coefficient_members]
        causal_nodes = np.flatnonzero(self._problem.knowledge.get_causal_nodes(cause, outcome))
        indices = np.flatnonzero(np.isin(mechanisms, causal_nodes) & np.isin(sources, [cause, *causal_nodes]))
        return objective, LinearEffect(cause, outcome, sources[indices], mechanisms[indices], indices)

    def find_maxima(self, objective: LatentObjective) -> list[Solution]:
        """Maximize from least squares and from random starts around it. Best first, whether converged or not."""
        observation_counts, column_counts = count_observations_and_columns(objective)
        if not observation_counts.size or (observation_counts <= column_counts).any():
            raise UnsolvedError(f"There are too few rows to fit {self.format_node_names(objective)}.")
        least_squares = objective.fit_least_squares()
        is_confounded = objective.errors.is_correlated[objective.coefficient_members].any(axis=1)
        is_perturbed = is_confounded & (objective.coefficient_columns > 0)
        shape = (_RANDOM_START_COUNT if is_perturbed.any() else 0, len(least_squares))
        starts = [least_squares, *(least_squares + is_perturbed * np.random.default_rng(0).standard_normal(shape))]
        solutions = [maximize(objective, objective.build_point(start), options=_OPTIMIZER_OPTIONS) for start in starts]
        solutions = [solution for solution in solutions if np.isfinite(solution.value)]
        if not solutions:
            raise UnsolvedError("The optimizer found no maximum of the likelihood.")
        # The sort is stable, so a fit that is not unique stays near least squares.
        best = max(solution.value for solution in solutions)
        solutions.sort(
            key=lambda solution: (min(solution.value - best, -_TIE_TOLERANCE), solution.converged), reverse=True
        )
        return solutions

    def format_node_names(self, objective: LatentObjective) -> str:
        return format_names(dict.fromkeys(self._problem.data.variables[node] for node in objective.nodes))

    def is_identified(self, cause: int, outcome: int) -> bool:
        """Whether this design identifies the total effect at generic parameters."""
        if not self._problem.knowledge.possible_ancestor_matrix[cause, outcome]:
            return True
        objective, effect = self.build_effect(cause, outcome)
        null_space = self.compute_null_space(objective)
        return null_space.is_identified(effect(null_space.point)[1])

    def compute_null_space(self, objective: LatentObjective) -> InformationNullSpace:
        (coefficients, covariance, summary), members = self._generic_model, objective.errors.mechanisms
        error_parameters = objective.compute_error_parameters(covariance[np.ix_(members, members)])
        point = np.concatenate((coefficients[members][objective.regressor_mask], error_parameters))
        information = -objective.replace_summary(summary).differentiate(point).hessian
        # A regressor that is always zero, or a coupling of errors that never co-occur, has only rounding error.
        scales = 1 / np.sqrt(np.where(information.diagonal() > _RANK_TOLERANCE**2, information.diagonal(), 1.0))
        eigenvalues, eigenvectors = np.linalg.eigh(information * scales * scales[:, None])
        return InformationNullSpace(point, scales, eigenvectors[:, eigenvalues < _RANK_TOLERANCE])

    def count_restrictions(self, cause: int, outcome: int) -> int:
        """Count the overidentifying restrictions of the effect's districts. A single mechanism has none."""
        districts = [members for members in self._find_districts(cause, outcome) if members.sum() > 1]
        return sum(self._count_district_restrictions(self.build_objective(members)) for members in districts)

    def _count_district_restrictions(self, objective: LatentObjective) -> int:
        """Compare the identified parameters with those of an unrestricted regression in each group of regimes."""
        _, _, generic_summary = self._generic_model
        generic, unrestricted_count = objective.replace_summary(generic_summary), 0
        for members, factor in zip(generic.is_active, generic.factors, strict=True):
            is_exogenous = objective.regressor_mask[members].any(axis=0)
            is_exogenous[objective.nodes[members] + 1] = False
            member_count = int(members.sum())
            rank = np.count_nonzero(np.linalg.svd(factor[is_exogenous], compute_uv=False) > _RANK_TOLERANCE)
            unrestricted_count += member_count * int(rank) + member_count * (member_count + 1) // 2
        identified_count = objective.parameter_count - self.compute_null_space(objective).basis.shape[1]
        return max(unrestricted_count - identified_count, 0)

    @cached_property
    def _generic_model(self) -> tuple[Floats, Floats, SufficientStatistics]:
        """Random parameters, and the statistics that they imply for one observation of each regime.

        They are the coefficients, `(mechanism, column)`, and the errors' covariance, `(mechanism, mechanism)`.
        """
        problem, observed, rng = self._problem, self.summary, np.random.default_rng(0)
        nodes = problem.mechanisms.node

        def draw_parameters(mask: Mask) -> Floats:
            return mask * rng.uniform(0.6, 1.2, mask.shape) * rng.choice([-1, 1], mask.shape)

        # This scaling keeps the variances near 1 for any number of parents.
        parent_counts = np.maximum(self._regressor_mask[:, 1:].sum(axis=1), 1)
        coefficients = draw_parameters(self._regressor_mask) / np.sqrt(parent_counts)[:, None]
        covariance = draw_parameters(
            np.tril(self.errors.select_members(self.errors.mechanisms.argsort()).is_correlated)
        )
        covariance += covariance.T
        covariance += np.diag(np.abs(covariance).sum(axis=1) + rng.uniform(0.5, 1.0, len(nodes)))
        covariance /= np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))

        factors = np.zeros_like(observed.factors)
        for regime in np.flatnonzero(observed.counts):
            active = np.flatnonzero(problem.mechanisms.regimes[:, regime])
            weights = np.zeros((problem.variable_count + 1, problem.variable_count + 1))
            weights[:, nodes[active] + 1] = coefficients[active].T
            # The constant and the targets keep their observed moments. The other columns get independent errors.
            observed_factor = observed.factors[0, regime] / np.sqrt(observed.counts[regime])
            exogenous = np.pad(observed_factor, ((0, 0), (0, len(active))))
            cholesky = np.linalg.cholesky(covariance[np.ix_(active, active)])
            exogenous[nodes[active] + 1] = np.pad(cholesky, ((0, 0), (observed_factor.shape[1], 0)))
            factors[0, regime] = _compute_lower_factor(compute_total_effects(weights).T @ exogenous)
        return coefficients, covariance, SufficientStatistics(factors, np.minimum(observed.counts, 1), observed.shift)


def count_observations_and_columns(objective: LatentObjective) -> tuple[Ints, Ints]:
    """For each district in each group: the observations in which those members are active, and their columns."""
    observation_counts, column_counts = [], []
    districts = objective.errors.districts
    for district in np.unique(districts):
        for members in objective.is_active[objective.counts > 0] & (districts == district):
            if members.any():
                columns = objective.regressor_mask[members].any(axis=0)
                columns[objective.nodes[members] + 1] = True
                observation_counts.append(objective.counts[objective.is_active[:, members].all(axis=1)].sum())
                column_counts.append(columns.sum())
    return np.array(observation_counts, int), np.array(column_counts, int)


def build_latent_profile(objective: LatentObjective, effect: LinearEffect, maxima: list[Solution]) -> GridProfile:
    """Under latent confounding, any effect may be weakly identified, so its profile needs a grid."""

    def propose_starts(point: Floats, target: float) -> list[Floats]:
        """Reach `target` by changing a single edge's weight, in which the effect is linear."""
        value, gradient = effect(point)
        steepest_first = effect.indices[np.argsort(-np.abs(gradient[effect.indices]))]
        starts = []
        for index in steepest_first[gradient[steepest_first] != 0][:_MAX_PROPOSED_STARTS]:
            coefficients = point[: objective.coefficient_count].copy()
            coefficients[index] += (target - value) / gradient[index]
            starts.append(objective.build_point(coefficients))
        return starts

    return GridProfile(objective, effect, maxima, propose_starts, objective.build_point(objective.fit_least_squares()))
