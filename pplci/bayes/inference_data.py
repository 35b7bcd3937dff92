"""A posterior sample as ArviZ's groups, which are xarray datasets."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pplci.bayes.checks import compute_pointwise_log_likelihood
from pplci.bayes.labels import LabeledParameters, label_draws, split_chains
from pplci.bayes.sampling import PosteriorSample
from pplci.compiler.layout import Layout, escape_pymc_name
from pplci.model.mechanisms import get_weight_name
from pplci.version import __version__

if TYPE_CHECKING:
    import xarray as xr


def build_groups(sample: PosteriorSample, variables: dict[str, Any]) -> dict[str, Any]:
    """Return the groups by name. The posterior holds `variables`, and then the parameters."""
    import xarray as xr

    groups = sample.groups or {"posterior": xr.Dataset(*_label_parameters(sample))}
    posterior = groups["posterior"]
    coords = {
        "chain": np.arange(sample.chain_count),
        "draw": np.arange(len(sample.draws.weights) // sample.chain_count),
    }
    posterior = posterior.assign_coords(coords).assign(variables)[[*variables, *posterior.data_vars]]
    return groups | {"posterior": posterior.assign_attrs(pplci_version=__version__)}


def _label_parameters(sample: PosteriorSample) -> LabeledParameters:
    """In an average over graphs, an edge has the weight 0 in the draws that lack it."""
    if not sample.graph_posterior:
        layout = Layout(sample.problem)
        return label_draws(layout, sample.draws, range(len(layout.nodes)), sample.chain_count)
    data, chain_count = sample.problem.data, sample.chain_count
    names, systems = data.variables, sample.draws.build_systems(sample.problem.model, data)
    sources, targets = np.nonzero(sample.draws.edges.any(axis=0))
    variables = {
        "weight": split_chains(chain_count, "edge", systems.weights[:, sources, targets]),
        "intercept": split_chains(chain_count, "node", systems.intercepts),
        "variance": split_chains(chain_count, "node", systems.scales**2),
    }
    if sample.regression_draws:
        # Shapes, a categorical parent's weights and a categorical node's further logits have no place in those arrays.
        in_arrays = {"intercept", *map(get_weight_name, names)}
        for name, named in zip(names, sample.draws.named_parameters, strict=False):
            variables |= {
                escape_pymc_name(f"{name}.{key}"): (("chain", "draw"), values.reshape(chain_count, -1))
                for key, values in named.items()
                if key not in in_arrays
            }
    edges = [f"{names[source]} -> {names[target]}" for source, target in zip(sources, targets, strict=True)]
    return variables, {"node": list(names), "edge": edges}


def add_log_likelihood(sample: PosteriorSample, groups: dict[str, Any]) -> dict[str, Any]:
    """Return `groups` with the group `log_likelihood`, whose variable `rows` is the pointwise log-likelihood."""
    import xarray as xr

    log_likelihood = xr.Dataset(
        {"rows": split_chains(sample.chain_count, "row", compute_pointwise_log_likelihood(sample))},
        {dimension: groups["posterior"][dimension] for dimension in ("chain", "draw")},
    )
    return groups | {"log_likelihood": log_likelihood}


def build_tree(groups: dict[str, Any]) -> "xr.DataTree":
    """Return the groups that are not empty as the tree that ArviZ takes."""
    import xarray as xr

    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
