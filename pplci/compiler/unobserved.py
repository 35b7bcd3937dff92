"""The values that a posterior samples beside the parameters: missing cells, mismeasured values and latent factors."""

import numpy as np

from pplci.arrays import Floats, Mask
from pplci.errors import format_names
from pplci.model.assumptions import Assumptions
from pplci.model.families import NORMAL
from pplci.model.links import Support
from pplci.problem.problem import Problem

_MIN_PROXIES = 2
_MIN_CHILDREN = 3
"""With these, the covariances identify a factor's loadings up to their common sign."""


def list_proxies(model: Assumptions, name: str) -> list[str]:
    """Return the measured children of `name` that have only latent parents and no children."""
    graph, latent = model.graph, set(model.latent)
    assert graph is not None
    children = (child for child in graph.succ[name] if child not in latent)
    return [child for child in children if not graph.succ[child] and latent.issuperset(graph.pred[child])]


def has_latent_factors(model: Assumptions) -> bool:
    """Whether every latent node is a normal *factor* that proxies identify, so that its values can be sampled."""
    if model.graph is None or not model.latent or model.bidirected or model.undirected:
        return False
    return all(
        len(list_proxies(model, name)) >= _MIN_PROXIES
        and len(model.graph.succ[name]) >= _MIN_CHILDREN
        and model.get_node(name, ()).family is NORMAL
        and name not in model.mechanisms
        for name in model.latent
    )


def estimate_factor_scores(problem: Problem, name: str) -> Floats:
    """Return `(row,)`: the proxies' standardized first principal component, which rises with the first proxy."""
    data = problem.data
    proxies = data.rows.values[0, [data.index(proxy) for proxy in list_proxies(problem.model, name)]]
    centered = proxies - proxies.mean(axis=1, keepdims=True)
    standardized = centered / np.maximum(centered.std(axis=1, keepdims=True), np.finfo(float).tiny)
    loadings = np.linalg.eigh(standardized @ standardized.T).eigenvectors[:, -1]
    scores = np.copysign(1, loadings[0]) * loadings @ standardized
    return scores / scores.std()


def find_missing_cells(problem: Problem) -> dict[str, Mask]:
    """Return, for each variable that has imputed cells, their `(row,)` mask."""
    data = problem.data
    return {name: data.context.imputed[name].cell_indices >= 0 for name in data.imputed_names if name in data.variables}


def describe_unsupported_values(problem: Problem) -> str | None:
    """Return why some missing value cannot be sampled, to follow "does not apply:", or None."""
    data, missing = problem.data, find_missing_cells(problem)
    if covariates := [name for name in data.imputed_names if name not in missing]:
        return (
            f"it imputes {format_names(covariates)} as parents of every variable, which needs a DAG of measured "
            "variables, and no formula of the covariates or nonlinear mechanism. Make them nodes of the graph"
        )
    for node in problem.nodes if missing else ():
        variable, support = data.index(node.name), node.family.support
        if node.name not in missing or not problem.knowledge.allowed[variable].any():
            continue
        if (missing[node.name] & data.hard[data.rows.codes, variable]).any():
            return f"some rows set {node.name!r} to a missing value, for which the model has no distribution"
        if support is Support.NON_NEGATIVE:
            return f"a missing {node.name!r} may be 0 or continuous, and no sampler moves between the two"
    return None


def describe_modeled_values(problem: Problem) -> list[str]:
    """Return a note for each kind of unobserved quantity that a posterior samples."""
    notes, model = [], problem.model
    if missing := find_missing_cells(problem):
        notes.append(f"The posterior imputes the missing values of {format_names(missing)} from the declared model.")
    if model.inexact_names:
        notes.append(f"The effect concerns the true values of {format_names(model.inexact_names)}.")
    if has_latent_factors(model):
        notes.append(
            f"Each of the latent {format_names(model.latent)} is one normal variable, measured by its proxies."
        )
    if groups := sorted(
        {term.group for node in model.declared_nodes for term in node.group_terms} if model.graph else ()
    ):
        notes.append(
            f"The effects of {format_names(groups)} are normal, and independent of each node's parents. The contrast "
            "is averaged over their distribution."
        )
    return notes
