"""Posterior draws of all parameters, in one form for every sampler."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariate_regression import CovariateOffsets
from pplci.data.regime import find_mechanism_regimes
from pplci.data.sample import Sample
from pplci.graph.matrices import sort_topologically
from pplci.model.assumptions import Assumptions
from pplci.problem.problem import Problem
from pplci.simulation.system import System


class Draws(NamedTuple):
    """There is a mechanism for each variable, and then one for each target of a soft intervention."""

    edges: Mask
    """`(draw, from, to)`. For a known graph the first axis has length 1."""
    weights: Floats
    """`(draw, parent, mechanism)`."""
    intercepts: Floats
    """`(draw, mechanism)`."""
    scales: Floats
    """`(draw, mechanism)`."""
    named_parameters: list[dict[str, Floats]]
    """By mechanism, the draws of its `Node.named_parameters`."""
    covariate_coefficients: Sequence[CovariateOffsets] = ()
    """By mechanism, the coefficients of the covariates, if there are any."""
    correlations: Floats | None = None
    """`(draw, mechanism, mechanism)`, of the error terms, under latent confounders."""

    def build_systems(self, model: Assumptions, data: Sample, regime: int | None = None) -> System:
        """Return a system for each draw, with the mechanisms of `regime`, or by default the observational ones."""
        names, active = data.variables, _find_active_mechanisms(data, regime)
        parents = [np.array(names)[parent_mask] for parent_mask in self.edges.any(axis=0).T]
        return System(
            variables=names,
            nodes=tuple(map(model.get_node, names, parents, strict=True)),
            weights=self.weights[..., active],
            intercepts=self.intercepts[..., active],
            scales=self.scales[..., active],
            named_parameters=tuple(self.named_parameters[mechanism] for mechanism in active),
            order=sort_topologically(self.edges),
            correlations=None if self.correlations is None else self.correlations[:, active[:, None], active],
        )

    def compute_offsets(self, data: Sample, regime: int, variable: int, row_indices: Ints) -> Floats:
        """Return the covariates' contribution to a variable's predictor in `regime`. It broadcasts to `(draw, row)`."""
        if not data.has_covariates:
            return np.zeros((len(self.scales), 1))
        mechanism = _find_active_mechanisms(data, regime)[variable]
        return self.covariate_coefficients[mechanism].evaluate(data.covariate_matrix, row_indices)

    def select(self, draw_indices: Ints) -> Draws:
        """Return a subset of the draws."""
        return Draws(
            edges=self.edges if len(self.edges) == 1 else self.edges[draw_indices],
            weights=self.weights[draw_indices],
            intercepts=self.intercepts[draw_indices],
            scales=self.scales[draw_indices],
            named_parameters=[
                {name: value[draw_indices] for name, value in named.items()} for named in self.named_parameters
            ],
            covariate_coefficients=[coefficients.select(draw_indices) for coefficients in self.covariate_coefficients],
            correlations=None if self.correlations is None else self.correlations[draw_indices],
        )


def _find_active_mechanisms(data: Sample, regime: int | None) -> Ints:
    """Return `(variable,)`: the mechanism that generates each in `regime`, or by default its observational one."""
    active = np.arange(len(data.variables))
    if regime is not None:
        mechanisms = find_mechanism_regimes(data.hard, data.soft)
        in_regime = np.flatnonzero(mechanisms.regimes[:, regime])
        active[mechanisms.node[in_regime]] = in_regime
    return active


def draw_covariate_coefficients(
    problem: Problem, draws: Draws, mechanisms: Iterable[int], rng: np.random.Generator
) -> Draws:
    """Return `draws` with the intercepts and covariate coefficients of the linear Gaussian `mechanisms`.

    Under their flat prior they were integrated out. Here they are drawn conditionally on each draw's weights and scale.
    """
    data, draw_count = problem.data, len(draws.weights)
    if not data.has_covariates:
        return draws
    level_count, dense_count = len(data.covariate_matrix.level_proportions), len(data.covariate_matrix.dense)
    zeros = CovariateOffsets(np.zeros((draw_count, level_count)), np.zeros((draw_count, dense_count)))
    coefficients = list(draws.covariate_coefficients or [zeros] * len(draws.named_parameters))
    intercepts, regimes = draws.intercepts.copy(), problem.mechanisms.regimes
    # Where all mechanisms share their observations, their coefficients are correlated as their errors are.
    correlated_normals = None
    if draws.correlations is not None and (regimes == regimes[0]).all():
        independent_normals = rng.standard_normal((*draws.scales.shape, level_count + dense_count))
        correlated_normals = np.linalg.cholesky(draws.correlations) @ independent_normals
    for mechanism in mechanisms:
        regression = data.regress_on_covariates(regimes[mechanism])
        if not regression.row_mask.any():
            continue
        normals: Floats
        if correlated_normals is None:
            normals = rng.standard_normal((draw_count, level_count + len(regression.basis)))
        else:
            normals = correlated_normals[:, mechanism, : level_count + len(regression.basis)]
        # `(draw, variable)`: the linear combination that gives the response minus its parents' terms.
        combination = np.eye(len(data.variables))[problem.mechanisms.node[mechanism]] - draws.weights[:, :, mechanism]
        scale = draws.scales[:, mechanism, None]
        # The level means and the loadings on the basis are independent, as their regressors are orthogonal.
        means = combination @ regression.compute_level_means(regression.values)
        means += scale * normals[:, :level_count] / np.sqrt(np.maximum(regression.level_counts, 1))
        loadings = combination @ (regression.values @ regression.basis.T) + scale * normals[:, level_count:]
        intercept, coefficients[mechanism] = regression.convert_coordinates(means, loadings)
        intercepts[:, mechanism] = intercept + combination @ problem.summary.shift[0]
    return draws._replace(intercepts=intercepts, covariate_coefficients=coefficients)
