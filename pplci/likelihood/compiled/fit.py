"""A PyMC model's maximum-likelihood fit, and the likelihood-ratio or split test that it gives."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pplci.arrays import Floats, Mask
from pplci.errors import ModelError, UnsolvedError
from pplci.likelihood.compiled.batches import build_likelihood
from pplci.likelihood.compiled.graph import ModelGraph
from pplci.likelihood.compiled.marginal import MarginalLikelihood
from pplci.likelihood.compiled.objective import ModelObjective
from pplci.likelihood.compiled.sparsity import EffectStructure, find_structure
from pplci.likelihood.compiled.variables import assign_roles
from pplci.numerics.newton import Solution


class ModelLikelihood:
    """`random_effects` and `required` are as for `assign_roles`."""

    def __init__(
        self, model: pm.Model, random_effects: Collection[str] | None, required: Iterable[Variable] = ()
    ) -> None:
        roles = assign_roles(model, random_effects, required)
        if not roles.parameters:
            raise ModelError("The likelihood has no free parameter, apart from any random effects.")
        self.graph = ModelGraph(model, roles)

    @cached_property
    def structure(self) -> EffectStructure | None:
        return find_structure(self.graph) if self.graph.effect_blocks else None

    def fit(self, term_mask: Mask | None = None) -> ModelFit:
        """Return the fit to the terms in `term_mask`, `(term,)`, or to all. It is computed on first use."""
        if self.structure is None:
            return ModelFit(ModelObjective(build_likelihood(self.graph, term_mask)))
        return ModelFit(ModelObjective(MarginalLikelihood(self.graph, self.structure, term_mask)))


class ModelFit:
    """Its properties raise `UnsolvedError` if no maximum is found."""

    def __init__(self, objective: ModelObjective) -> None:
        self.objective = objective

    @cached_property
    def maxima(self) -> list[Solution]:
        """The local maxima, best first."""
        return self.objective.find_maxima()

    @property
    def point(self) -> Floats:
        return self.maxima[0].point

    def compute_excess_deviance(self, training: ModelFit) -> float:
        """Return how much higher the deviance of these data is at the maximum of `training` than at their own."""
        maximum = self.maxima[0].value
        deviance = 0.0 if training is self else 2 * (maximum - self.objective.evaluate(training.point))
        if not np.isfinite(deviance):
            raise UnsolvedError("One half of the rows has zero likelihood under the fit to the other half.")
        return max(deviance, 0.0)


def compute_split_critical_value(alpha: float) -> float:
    return 2 * math.log(1 / alpha)
