"""Read the true parameters of a system from the attributes of its graph."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pplci.arrays import Floats
from pplci.errors import ModelError, suggest_name
from pplci.graph.mixed_graph import get_bidirected_edges
from pplci.model.assumptions import Assumptions
from pplci.model.binding import bind_model
from pplci.model.families import NORMAL
from pplci.model.level_families import LevelFamily, Ordinal
from pplci.model.mechanisms import get_weight_name
from pplci.model.node import Node

if TYPE_CHECKING:
    import networkx as nx


def bind_to_attributes(model: Assumptions) -> Assumptions:
    """Bind `model` without data. Levels come from the attribute `levels`, or are 0, 1, ... for a list of cutpoints."""
    assert model.graph is not None
    if model.linear:
        return model
    families, labels = {}, {}
    for name, attributes in model.graph.nodes(data=True):
        family, levels = model.get_declared_family(name), attributes.get("levels")
        cutpoints = attributes.get("values", {}).get("cutpoints")
        if levels is None and isinstance(cutpoints, Sequence | np.ndarray):
            levels = range(len(cutpoints) + 1)
        if levels is not None and not isinstance(family, LevelFamily):
            labels[name] = tuple(map(str, levels))
        elif levels is not None and isinstance(family, LevelFamily) and not family.labels:
            families[name] = family.with_levels(levels)
    return bind_model(model.replace_families(families) if families else model, {}, labels)


def read_intercept(node: Node, attributes: Mapping[str, Any]) -> float:
    """Return the main predictor's intercept. An ordinal node's first cutpoint is subtracted from it."""
    values = attributes.get("values", {})
    declared = values.get("intercept", 0.0) if node.predictors[0].is_regression else 0.0
    intercept = require_number(attributes.get("intercept", declared), "intercept", node.name)
    return intercept - _read_cutpoints(node, values)[0] if "cutpoints" in values else intercept


def _read_cutpoints(node: Node, values: Mapping[str, Any]) -> Floats:
    cutpoints = np.array([require_number(each, "cutpoints", node.name) for each in np.ravel(values["cutpoints"])])
    family = node.family
    if not isinstance(family, Ordinal) or len(cutpoints) != len(family.labels) - 1 or (np.diff(cutpoints) <= 0).any():
        raise ModelError(
            f"cutpoints need {node.name} to be ordinal, and must increase, with one fewer than its levels."
        )
    return cutpoints


def read_weights(graph: "nx.DiGraph", nodes: Sequence[Node]) -> Floats:
    """Return `(from, to)`. Only the edges into a node with a linear predictor have weights."""
    indices = {node.name: index for index, node in enumerate(nodes)}
    weights = np.zeros((len(nodes), len(nodes)))
    for node in nodes:
        for parent in node.parents if node.has_linear_predictor else ():
            weight = graph.edges[parent, node.name].get("weight")
            weights[indices[parent], indices[node.name]] = require_number(weight, "weight", f"{parent} -> {node.name}")
    return weights


def read_named_parameters(node: Node, graph: "nx.DiGraph") -> dict[str, float]:
    """Return the values of `node.named_parameters`, and of the group terms' standard deviations and correlations.

    A shape parameter defaults to its initial value, and an intercept or a correlation to 0. The coefficient of a term
    may be given under its label alone, or on its edge if the term is a parent. A list gives all elements of a vector.
    """
    attributes = graph.nodes[node.name]
    correlation_names = [name for term in node.group_terms for name in term.correlation_names.values()]
    names = [*node.named_parameters, *(name for term in node.group_terms for name in term.sd_names), *correlation_names]
    values: dict[str, Any] = {name: parameter.start for name, parameter in node.shape_parameters.items()}
    values |= dict.fromkeys(filter(None, (*correlation_names, *(each.intercept_name for each in node.predictors))), 0.0)
    if node.predictors[0].is_regression:
        values |= {get_weight_name(parent): edge.get("weight") for parent, edge in graph.pred[node.name].items()}
    for key, value in attributes.get("values", {}).items():
        if key == "cutpoints":
            values |= zip(node.family.shape, np.diff(_read_cutpoints(node, {key: value})), strict=True)
            continue
        matches = [name for name in names if name in (key, get_weight_name(key))]
        if is_vector := isinstance(value, list | tuple | np.ndarray):
            matches = [name for name in names if name.startswith((f"{key}[", f"weight[{key}["))]
        if not matches and key not in ("scale", "intercept"):
            raise ModelError(f"{node.name} has no parameter {key!r}. {suggest_name(key, [*names, 'scale'])}")
        if is_vector and len(value) != len(matches):
            raise ModelError(f"{key} of {node.name} has {len(matches)} elements, not {len(value)}.")
        values |= zip(matches, value if is_vector else [value], strict=False)
    if node.predictors[0].intercept_name:
        values["intercept"] = read_intercept(node, attributes)
    return {name: require_number(values.get(name), name, node.name) for name in names}


def read_scale(node: Node, attributes: Mapping[str, Any], parameters: Mapping[str, float]) -> float:
    """Return the error term's scale, as given or from its variance, which defaults to 1."""
    if not node.has_scale:
        return 1.0
    unit_variance = node.family.compute_unit_variance({name: parameters.get(name, 0.0) for name in node.family.shape})
    if "scale" in attributes.get("values", {}):
        scale = require_number(attributes["values"]["scale"], "scale", node.name)
    elif unit_variance is None and "variance" in attributes:
        raise ModelError(f"The variance of {node.name}'s noise is not known from its scale. Give values.scale instead.")
    else:
        variance = require_number(attributes.get("variance", 1.0), "variance", node.name)
        scale = math.sqrt(max(variance, 0) / (unit_variance or 1))
    if not scale > 0:
        raise ModelError(f"The noise of {node.name} must have a positive variance.")
    return scale


def read_correlations(graph: "nx.DiGraph", nodes: Sequence[Node], scales: Sequence[float]) -> Floats | None:
    """Return the error terms' correlations, `(1, variable, variable)`, or None if `graph` has no bidirected edge."""
    edges = get_bidirected_edges(graph)
    if not edges:
        return None
    indices = {node.name: index for index, node in enumerate(nodes)}
    correlations = np.eye(len(nodes))
    for pair, attributes in edges.items():
        first, second = (indices[name] for name in pair)
        if nodes[first].family is not NORMAL or nodes[second].family is not NORMAL:
            raise ModelError(
                f"To simulate {' <-> '.join(pair)}, both need normal noise. For other noise, declare their common "
                "cause as a latent node."
            )
        covariance = require_number(attributes.get("covariance"), "covariance", " <-> ".join(pair))
        correlations[first, second] = correlations[second, first] = covariance / (scales[first] * scales[second])
    if np.linalg.eigvalsh(correlations)[0] <= 0:
        raise ModelError("The covariances of the bidirected edges are too large for the variances of their ends.")
    return correlations[None]


def require_number(value: object, attribute_name: str, owner_name: str) -> float:
    if not isinstance(value, int | float | np.number) or not np.isfinite(value):
        raise ModelError(f"To simulate, {owner_name} needs a finite number as its {attribute_name}, not {value!r}.")
    return float(value)
