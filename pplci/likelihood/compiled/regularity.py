"""How each variable of a model was treated, and where the likelihood ratio's threshold is unreliable."""

from collections.abc import Iterator

import numpy as np
from pymc.distributions.mixture import MixtureRV
from pytensor.graph import Variable, ancestors

from pplci.errors import format_names
from pplci.likelihood.compiled.fit import ModelFit
from pplci.likelihood.compiled.graph import ModelGraph
from pplci.likelihood.compiled.marginal import Integration, MarginalLikelihood
from pplci.likelihood.compiled.variables import find_free_inputs, is_imputed

_MIN_OBSERVATIONS_PER_PARAMETER = 15
"""With this many, a normal regression's nominal 95% interval covers about 94.3%, by the t distribution."""
_MIN_GROUP_COUNT = 30
"""With this many, that for the mean of balanced groups covers 94.4%."""
_BOUND_DISTANCE = 8.0
"""On the scale of a logarithm or log odds."""
_BOUND_DEVIANCE = 1e-3


def describe_roles(fit: ModelFit) -> dict[str, str]:
    """By the name of each free variable, observed variable and potential: how it enters the likelihood."""
    graph, likelihood = fit.objective.graph, fit.objective.likelihood
    roles = {variable.name: "not in the likelihood" for variable in graph.model.free_RVs}
    roles |= {variable.name: "maximized, with no prior" for variable in graph.roles.parameters}
    if isinstance(likelihood, MarginalLikelihood):
        nodes = f" with {likelihood.node_count} nodes" * (likelihood.integration is Integration.QUADRATURE)
        text = f"integrated out {likelihood.integration.value}{nodes}"
        roles |= {variable.name: text for variable in graph.roles.random_effects}
    roles |= {variable.name: "observed" for variable in graph.model.observed_RVs}
    return roles | {potential.name: "a potential, counted as likelihood" for potential in graph.model.potentials}


def list_irregularities(fit: ModelFit) -> Iterator[str]:
    """Yield a clause for each reason why the likelihood-ratio statistic may not be chi-square."""
    graph = fit.objective.graph
    if names := _find_parameters_at_bounds(fit):
        yield f"the estimate of {format_names(names)} is at a bound of its range"
    if names := [variable.name for variable in graph.model.observed_RVs if _is_mixture(graph, variable)]:
        yield f"{format_names(names)} is a mixture"
    elif len(fit.maxima) > 1 and fit.maxima[0].value - fit.maxima[1].value < 5:
        yield "the likelihood has several maxima"
    observation_count = graph.term_blocks[len(graph.data_variables) - 1].indices.stop
    is_pointwise = all(block.shape for block in graph.term_blocks)
    if is_pointwise and observation_count < _MIN_OBSERVATIONS_PER_PARAMETER * len(fit.point):
        yield f"there are only {observation_count} observations for {len(fit.point)} parameters"
    for block in graph.effect_blocks:
        if max(block.shape, default=1) < _MIN_GROUP_COUNT and not is_imputed(block.variable):
            yield f"{block.variable.name!r} has only {max(block.shape, default=1)} levels"


def _is_mixture(graph: ModelGraph, variable: Variable) -> bool:
    """Zero inflation is no such mixture, as only one of its components has parameters."""
    return any(
        isinstance(tensor.owner.op, MixtureRV) and _count_estimated_components(graph, tensor) > 1
        for tensor in ancestors([variable], blockers=graph.model.free_RVs)
        if tensor.owner
    )


def _count_estimated_components(graph: ModelGraph, mixture: Variable) -> int:
    _, _, *components = mixture.owner.inputs
    # A single component holds all of them along its last axis.
    return 2 if len(components) == 1 else sum(bool(find_free_inputs(graph.model, [each])) for each in components)


def _find_parameters_at_bounds(fit: ModelFit) -> list[str]:
    """A parameter is at a bound if the likelihood is constant on one side of its transformed value, but not on both."""
    objective, (point, value, _) = fit.objective, fit.maxima[0]
    scales, names = objective.graph.transform_scales, []
    for block in objective.graph.parameter_blocks:
        for index in np.intersect1d(objective.find_saturated_coordinates(point), np.r_[block.indices]):
            step = _BOUND_DISTANCE * scales[index] * (np.arange(len(point)) == index)
            outwards = np.sign(point[index] - objective.graph.initial_point[index]) * step
            is_flat = [
                2 * (value - objective.evaluate(point + each)) < _BOUND_DEVIANCE
                for each in (outwards / 4, -4 * outwards)
            ]
            if is_flat[0] and not is_flat[1]:
                names.append(block.variable.name)
    return list(dict.fromkeys(names))
