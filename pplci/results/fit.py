"""A fitted graph."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pplci.dataset.dataset import Dataset
from pplci.files import FilePath, require_suffix, write_text
from pplci.graph.mixed_graph import get_bidirected_edges
from pplci.model.assumptions import Assumptions
from pplci.report.blocks import Description, Entries, Headline, Table
from pplci.results import messages
from pplci.results.base import Result

if TYPE_CHECKING:
    import networkx as nx

_MAX_PRINTED_COVARIATES = 5


@dataclass(frozen=True, repr=False)
class Fit(Result):
    """The maximum-likelihood parameters of one graph. `fit` returns one.

    Attributes
    ----------
    loglik
        The log-likelihood at its maximum.
    graph
        A `networkx.DiGraph` with the edge attribute `weight`, and the node attributes `intercept` and
        `variance`. Other parameters are in the node attribute `values`, and the covariates'
        coefficients in `covariates`. A parameter without observations is omitted.
        Latent confounders are in `graph.graph["bidirected"]`, as the `covariance` of each pair that they link.
    model
        What was assumed.
    data
        The dataset that was fitted.
    notes
        How the data were preprocessed, and any caveats.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> fitted = pplci.fit(data, "dose -> marker -> response")
    >>> round(fitted.graph.edges["dose", "marker"]["weight"], 2)
    0.6
    """

    loglik: float
    graph: "nx.DiGraph"
    model: Assumptions
    data: Dataset
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The fit as plain JSON.

        Returns
        -------
        dict
            `loglik`, `nodes` by name, a list of `edges`, and `notes`. A bidirected edge has `between` and
            `covariance`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.fit(data, "dose -> marker").to_dict()["edges"]
        [{'from': 'dose', 'to': 'marker', 'weight': 0.60...}]
        """
        edges = [{"from": source, "to": target, **values} for source, target, values in self.graph.edges(data=True)]
        edges += [{"between": list(pair), **values} for pair, values in get_bidirected_edges(self.graph).items()]
        nodes = dict(self.graph.nodes(data=True))
        return self._add_json_header({"loglik": self.loglik, "nodes": nodes, "edges": edges, "notes": list(self.notes)})

    def save(self, path: FilePath) -> None:
        """Write a model file that `Model.load` and `simulate` take.

        Parameters
        ----------
        path
            The TOML file to write or replace.

        Raises
        ------
        PplciError
            If the file cannot be written, or the data were read from it.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.fit(data, "dose -> marker -> response").save("fitted.toml")
        >>> len(pplci.simulate(pplci.Model.load("fitted.toml"), 50))
        50
        """
        from pplci.model.model_file import format_model_file

        require_suffix(path, "a model file", ".toml")
        # The notes are kept, so that a weight that is not identified is not mistaken for an estimate.
        comments = "".join(f"# {json.dumps(note)[1:-1]}\n" for note in self.notes)
        write_text(path, comments + format_model_file(self.graph, self.model), self.data.sources)

    def _describe(self) -> Description:
        edges = [
            (f"{source} -> {target}", _format_parameters(values))
            for source, target, values in self.graph.edges(data=True)
        ]
        edges += [
            (" <-> ".join(pair), _format_parameters(values))
            for pair, values in get_bidirected_edges(self.graph).items()
        ]
        nodes = [(name, _format_parameters(values)) for name, values in self.graph.nodes(data=True)]
        entries = messages.list_role_entries(self.data) + messages.list_label_entries(self.data)
        entries += messages.list_note_entries(self.notes)
        return [Headline("Log-likelihood", f"{self.loglik:.6f}"), Table(edges), Table(nodes), Entries(entries)]


def _format_parameters(attributes: Mapping[str, Any]) -> str:
    """The parameters of a node or an edge, with those in `values` and `covariates` last."""
    parameters = dict(attributes)
    other_parameters, covariates = parameters.pop("values", {}), parameters.pop("covariates", {})
    texts = [
        f"{name} {value:.6g}" for group in (parameters, other_parameters, covariates) for name, value in group.items()
    ]
    return ", ".join(messages.truncate_list(texts, len(texts) - len(covariates) + _MAX_PRINTED_COVARIATES))
