"""The value of an estimand in systems whose parameters are known, or are draws from a posterior."""

import numpy as np

from pplci.arrays import Floats
from pplci.errors import ModelError, format_names
from pplci.graph.matrices import compute_total_effects
from pplci.model.estimand import Estimand
from pplci.simulation.interventions import Do
from pplci.simulation.system import System

_PILOT_OBSERVATION_COUNT = 200
"""For each intervention value, in the simulation that sets the tolerance and the support of each count."""
_RELATIVE_TOLERANCE = 1e-7
"""Relative to the outcome's standard deviation: far below the sampling error of any study."""
_ABSOLUTE_TOLERANCE = 1e-12
"""For an outcome that is constant in the pilot simulation."""


def compute_true_effects(system: System, cause: str, outcome: str, estimand: Estimand) -> Floats:
    """Return the estimand, `(replicate, ...)`, in the population that the system generates.

    It is on the scale of `Estimand.evaluate`. A ratio needs error terms whose means are zero.
    """
    if all(node.has_linear_mean for node in system.nodes):
        return estimand.evaluate(_compute_linear_means(system, cause, outcome, estimand))
    if estimand.contrast is None:
        raise ModelError("The true effect is not linear, so it needs a contrast, such as [0, 1].")
    return evaluate_g_formula(system, cause, outcome, estimand)


def _compute_linear_means(system: System, cause: str, outcome: str, estimand: Estimand) -> Floats:
    """Return `(replicate, mean)`. Those of a difference omit the intercepts, which cancel."""
    # The covariates' offsets average zero, so the means follow from the intercepts.
    intercepts = system.intercepts * (not estimand.is_difference)
    table, scheme = estimand.intervention_table, estimand.scheme

    def compute_means(targets: list[str], values: Floats) -> Floats:
        """Return `(replicate, mean, variable)` with `targets` set to `values`, `(..., mean, target)`."""
        indices = [system.variables.index(name) for name in targets]
        weights, inputs = system.weights.copy(), np.repeat(intercepts[:, None], table.shape[1], axis=1)
        weights[..., indices], inputs[..., indices] = 0.0, values
        return inputs @ compute_total_effects(weights)

    if not scheme.mediators:
        return compute_means([cause, *scheme.other_causes], table.T)[..., system.variables.index(outcome)]
    nested = compute_means([cause], table[1:].T)
    nested[..., system.variables.index(cause)] = table[0]
    targets = [cause, *scheme.mediators]
    values = nested[..., [system.variables.index(name) for name in targets]]
    return compute_means(targets, values)[..., system.variables.index(outcome)]


def evaluate_g_formula(system: System, cause: str, outcome: str, estimand: Estimand) -> Floats:
    """The general path of `compute_true_effects`, for replicates that share one graph. It imports PyTensor."""
    from pplci.compiler.g_formula import get_g_formula
    from pplci.compiler.quadrature import QuadratureRule

    replicate_count = len(system.weights)
    ordered_nodes = tuple(system.nodes[variable] for variable in system.order[0])
    g_formula = get_g_formula(ordered_nodes, cause, outcome, scheme=estimand.scheme)
    if not g_formula.has_effect:
        return np.zeros(replicate_count)
    if names := g_formula.cross_world_names:
        raise ModelError(f"The true effect depends on how {format_names(names)} would vary jointly under both values.")
    correlated_variables, _ = system.get_correlated_errors()
    if sum(system.nodes[variable] in g_formula.integrated_nodes for variable in correlated_variables) > 1:
        raise ModelError(
            "The true effect passes correlated errors through something nonlinear. Declare their common cause as a "
            "latent node, in place of the bidirected edge."
        )
    group_factors = {
        node.name: [
            [row[: index + 1] for index, row in enumerate(system.build_group_factor(variable, term).transpose(1, 2, 0))]
            for term in node.group_terms
        ]
        for variable, node in enumerate(system.nodes)
    }
    flattened = g_formula.flatten_parameters(system.get_node_parameters(), group_factors)
    parameters = np.column_stack([np.broadcast_to(value, replicate_count) for value in flattened])

    def evaluate(replicate: int, rules: list[QuadratureRule]) -> float:
        return g_formula.evaluate(estimand, parameters[replicate], rules, np.empty((0, 1)), np.ones(1))

    causes = [cause, *estimand.scheme.other_causes]
    settings = zip(estimand.intervention_values, *(values for _, values in estimand.other_causes), strict=True)
    arms = [Do(causes, _PILOT_OBSERVATION_COUNT, list(setting), sd=0) for setting in settings]
    (pilot,) = system.select(slice(1)).draw_values(arms, 1, np.random.default_rng(0))
    max_counts = dict(zip(system.variables, pilot.max(axis=1), strict=True))
    tolerance = _RELATIVE_TOLERANCE * pilot[system.variables.index(outcome)].std() + _ABSOLUTE_TOLERANCE

    # The rules that suffice for the first replicate are used for all.
    rules, _ = g_formula.select_quadrature(lambda rules: evaluate(0, rules), max_counts, tolerance)
    return np.array([evaluate(replicate, rules) for replicate in range(replicate_count)])
