"""Nodes whose predictors are linear in one design, evaluated for batches of parameters. This module loads PyTensor.

Only a family's own functions are compiled, so a new parent set or order of the nodes costs no compilation.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from pplci.arrays import Floats
from pplci.compiler.derivatives import compile_row_function
from pplci.model.coupled_draws import CoupledGenerator
from pplci.model.links import Link
from pplci.model.node import Node

_MAX_LOG_MEAN = 30.0
"""Simulated log-linear predictors are capped here, below the largest rate that a count can be drawn at."""


class Regression(NamedTuple):
    """*Parameters* are `(draw, parameter)`, as `NodeLikelihood.compute_natural_values` orders them.

    *Arguments* are the predictors, each `(draw, row)`, and then any scale and the shape, each `(draw, 1)`.
    """

    node: Node

    def list_columns(self, inputs: Mapping[str, Floats], covariates: Floats) -> list[Floats]:
        """Return the regressors, each `(row,)` or `(draw, row)` as `inputs` are. `covariates` is `(column, row)`."""
        columns = self.node.predictors[0].build_columns(inputs).values()
        return [*(each if np.ndim(each) else np.ones(covariates.shape[1]) for each in columns), *covariates]

    def compute_arguments(self, parameters: Floats, columns: Sequence[Floats] | Floats, row_count: int) -> list[Floats]:
        """`columns` are those of `list_columns`, or their array."""
        predictor_count = 1 + len(self.node.parameter_mechanisms)
        flat, noise = np.split(parameters, [predictor_count * len(columns)], axis=1)
        coefficients = flat.reshape(len(parameters), predictor_count, len(columns)).swapaxes(0, 1)
        if isinstance(columns, np.ndarray):
            return [*coefficients @ columns, *noise.T[:, :, None]]
        used = np.flatnonzero(coefficients.any(axis=(0, 1))).tolist()
        shared = [index for index in used if columns[index].ndim == 1]
        predictors = coefficients[:, :, shared] @ np.reshape([columns[index] for index in shared], (-1, row_count))
        for index in (index for index in used if index not in shared):
            predictors += coefficients[:, :, index, None] * columns[index]
        return [*predictors, *noise.T[:, :, None]]

    def compute_log_densities(self, observed: Floats, arguments: Sequence[Floats]) -> Floats:
        """Return `(draw, row)`, for `observed` values by `(row,)`."""
        return compile_row_function(self.node.family, is_mean=False).evaluate(observed, arguments)

    def compute_means(self, arguments: Sequence[Floats]) -> Floats:
        """Return `(draw, row)`."""
        return compile_row_function(self.node.family, is_mean=True).evaluate(np.empty(0), arguments)

    def backpropagate_weights(
        self, weights: Floats, observed: Floats | None, arguments: Sequence[Floats], design: Floats
    ) -> Floats:
        """For one draw, return the gradient, `(parameter,)`, of the sum of the log densities times `weights`.

        Without `observed` values, it is that of the means.
        """
        function = compile_row_function(self.node.family, is_mean=observed is None)
        gradients = function.backpropagate_weights(weights, np.empty(0) if observed is None else observed, arguments)
        predictor_count = 1 + len(self.node.parameter_mechanisms)
        by_predictor = [design @ gradient[0] for gradient in gradients[:predictor_count]]
        return np.concatenate([*by_predictor, *(gradient[0] for gradient in gradients[predictor_count:])])

    def draw(self, rng: np.random.Generator, arguments: Sequence[Floats]) -> Floats:
        """Return `(draw, row)`."""
        family, (predictor, *others) = self.node.family, arguments
        scale = others.pop(0) if family.additive else np.ones((1, 1))
        if family.link is Link.LOG:
            predictor = np.minimum(predictor, _MAX_LOG_MEAN)
        return np.asarray(family.draw(rng, predictor, scale, dict(zip(family.shape, others, strict=True))), float)


@lru_cache(maxsize=32)
def _get_sobol_points(dimension: int, count: int) -> Floats:
    return qmc.Sobol(dimension, bits=30, rng=0).random_base2((count - 1).bit_length())[:count].T + 2.0**-31


def simulate_mediators(
    regressions: Sequence[Regression],
    parameters: Sequence[Floats],
    inputs: Mapping[str, Floats],
    covariates: Floats,
    seed: int,
) -> dict[str, Floats]:
    """Return `inputs` with a draw, `(draw, row)`, of each of `regressions` in turn, on shifted Sobol' points.

    Calls with one `seed` have common random numbers.
    """
    values, row_count = dict(inputs), covariates.shape[1]
    for index, (regression, own_parameters) in enumerate(zip(regressions, parameters, strict=True)):
        own_seed = seed * len(regressions) + index
        shift = np.random.default_rng(own_seed).integers(2**30) / 2**30
        uniforms = (_get_sobol_points(len(regressions), row_count)[index] + shift) % 1
        columns = regression.list_columns(values, covariates)
        arguments = regression.compute_arguments(own_parameters, columns, row_count)
        values[regression.node.name] = regression.draw(CoupledGenerator.from_uniforms(uniforms, own_seed), arguments)
    return values
