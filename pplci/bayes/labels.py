"""Convert between `Draws` and the labeled variables of a known graph's PyMC model. This does not import PyMC."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pplci.arrays import Floats
from pplci.bayes.draws import Draws
from pplci.compiler.layout import SCALE_KEY, Layout, Weight
from pplci.data.covariate_regression import CovariateOffsets

if TYPE_CHECKING:
    import xarray as xr

type LabeledParameters = tuple[dict[str, Any], dict[str, Any]]
"""The `data_vars` and `coords` of an xarray dataset."""


def split_chains(chain_count: int, dimension: str, values: Floats) -> tuple[tuple[str, ...], Floats]:
    """Return an xarray variable over `(chain, draw, dimension)` from `values` whose chains are concatenated."""
    return ("chain", "draw", dimension), values.reshape(chain_count, len(values) // chain_count, values.shape[1])


def label_draws(layout: Layout, draws: Draws, mechanisms: Sequence[int], chain_count: int) -> LabeledParameters:
    """Return the free variables of the normal regressions `mechanisms`. PyMC would redraw a missing one."""

    def get_weight(mechanism: int, weight: Weight) -> Floats:
        if not layout.nodes[mechanism].has_linear_predictor:
            return draws.named_parameters[mechanism][weight.name]
        return draws.weights[:, layout.data.index(weight.edge[0]), mechanism]

    def stack_columns(columns: list[Floats]) -> Floats:
        return np.reshape(columns, (len(columns), len(draws.weights))).T

    levels, intercepts = [], []
    for mechanism, _, _, weights, *_ in layout.list_levels(mechanisms):
        intercepts.append(draws.named_parameters[mechanism].get("intercept", draws.intercepts[:, mechanism]))
        levels.append(intercepts[-1] + sum(weight.location * get_weight(mechanism, weight) for weight in weights))
    scaled = layout.list_variances(mechanisms)[: 1 if layout.prior.equal_variances else None]
    arrays = {
        "weight": (
            "edge",
            stack_columns([get_weight(each.mechanism, weight) for each, weight in layout.list_weights(mechanisms)]),
        ),
        "level": ("node", stack_columns(levels)),
        "intercept": ("node", stack_columns(intercepts)),
        "variance": ("scaled_node", draws.scales[:, scaled] ** 2),
    }
    for mechanism in mechanisms if layout.data.has_covariates else ():
        coefficients = draws.covariate_coefficients[mechanism]
        arrays[layout.format_parameter_name(mechanism, "covariates")] = "covariate", coefficients.dense
        arrays[layout.format_parameter_name(mechanism, "levels")] = "covariate_level", coefficients.levels
    coords = layout.build_coords(mechanisms)
    variables = {name: split_chains(chain_count, *array) for name, array in arrays.items() if array[0] in coords}
    return variables, coords


def read_draws(layout: Layout, posterior: "xr.Dataset") -> Draws:
    """Return the parameters of the variables' mechanisms. Those that `posterior` lacks are 0, and such a scale is 1."""
    draw_count, variables = posterior.sizes["chain"] * posterior.sizes["draw"], layout.data.variables
    mechanisms = range(len(layout.problem.mechanisms.node))

    def get_values(name: str) -> Floats:
        """Return `(draw, entry)`, or one column of zeros."""
        return posterior[name].values.reshape(draw_count, -1) if name in posterior else np.zeros((draw_count, 1))

    def get_entries(name: str) -> dict[str, Floats]:
        labels = posterior[posterior[name].dims[-1]].values.tolist() if name in posterior else []
        return dict(zip(labels, get_values(name).T, strict=False))

    weight, intercept, variance = map(get_entries, ("weight", "intercept", "variance"))
    weights, intercepts = (
        np.zeros((draw_count, len(variables), len(mechanisms))),
        np.zeros((draw_count, len(mechanisms))),
    )
    scales, named_parameters, covariate_coefficients = np.ones_like(intercepts), [], []
    for mechanism in mechanisms:
        node, label = layout.nodes[mechanism], layout.labels[mechanism]
        names = [*node.parameters, *node.shape_parameters, *layout.list_group_parameters(mechanism), SCALE_KEY]
        values = {name: get_values(layout.format_parameter_name(mechanism, name))[:, 0] for name in names}
        for component in layout.components[mechanism]:
            values |= {each.name: weight[each.label] for each in component.weights if each.label in weight}
            if component.label in intercept:
                values[component.intercept_key[1]] = intercept[component.label]
        scale = values.pop(SCALE_KEY)
        if (mechanism, SCALE_KEY) not in layout.distributions:
            scale = np.sqrt(variance.get("all" if layout.prior.equal_variances else label, 1.0))
        scales[:, mechanism] = scale
        if node.has_linear_predictor:
            intercepts[:, mechanism] = values.pop("intercept", 0.0)
            for parent, each in zip(node.parents, layout.components[mechanism][0].weights, strict=True):
                if parent not in layout.factors:
                    weights[:, layout.data.index(parent), mechanism] = values.pop(each.name)
        named_parameters.append(values)
        if (covariates := layout.data.covariates) is not None:
            proportions = covariates.level_proportions
            effects = get_values(layout.format_parameter_name(mechanism, "levels")) + np.zeros(len(proportions))
            dense = get_values(layout.format_parameter_name(mechanism, "covariates")) + np.zeros(len(covariates.dense))
            covariate_coefficients.append(CovariateOffsets(effects - (effects @ proportions)[:, None], dense))
    edges = layout.problem.knowledge.allowed[None]
    return Draws(edges, weights, intercepts, scales, named_parameters, covariate_coefficients)
