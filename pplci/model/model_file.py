"""The TOML format of model files: parsing them, and writing a fitted model as one."""

import json
import math
from dataclasses import asdict
from operator import itemgetter
from typing import Any, Literal

import networkx as nx
import tomli_w
from pydantic import ConfigDict, Field, PositiveFloat

from pplci.errors import ModelError, suggest_name
from pplci.graph.mixed_graph import get_bidirected_edges
from pplci.io.graphs.conversion import as_edges, as_graph
from pplci.model.assumptions import Assumptions
from pplci.model.equations import as_equation
from pplci.model.families import BINOMIAL, NORMAL, Binomial, Censored, FamilyLike, resolve_family
from pplci.model.family import NAMED_FAMILIES, Family
from pplci.model.level_families import LevelFamily, Ordinal
from pplci.model.mechanisms import Formula, Linear
from pplci.model.node import Node
from pplci.model.options import Confounding, ModelOptions, NoiseLike, Variances
from pplci.model.parameters import Parameter, Prior, Priors
from pplci.model.terms import Terms
from pplci.model.toml_schema import Section, parse_toml
from pplci.names import clean_name

type Edges = list[str | tuple[str, str]]
"""Each entry is text such as "a -> b", or a pair."""


class _ParameterSection(Section):
    start: float = Parameter.start
    spread: PositiveFloat | None = None
    lower: float = -math.inf
    upper: float = math.inf


class _CensoringSection(Section):
    lower: float | str | None = None
    upper: float | str | None = None
    event: str | None = None
    censored: str | None = None


class _NodeSection(Section):
    # Assumptions.
    latent: bool = False
    noise: str | None = None
    """A family's name, or that of a PyMC distribution."""
    link: str | dict[str, str] | None = None
    arguments: dict[str, float | str] = Field(default={})
    levels: list[str] | None = None
    trials: int | str | None = None
    censoring: _CensoringSection | None = None
    standard_error: PositiveFloat | str | None = None
    mean: str | None = None
    parameters: dict[str, _ParameterSection] = Field(default={})
    # The true values, for simulation.
    weights: dict[str, float] = Field(default={})
    covariances: dict[str, float] = Field(default={})
    """Between its error term and that of each node that a bidirected edge joins it to."""
    intercept: float | None = None
    variance: PositiveFloat | None = None
    values: dict[str, float | list[float]] | None = None
    covariates: dict[str, float] | None = None
    groups: dict[str, int] | None = None
    censored_fraction: float | None = None


class _DistributionSection(Section):
    """Every field but `distribution` is a numeric argument of it."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]
    distribution: str

    def to_prior(self) -> Prior:
        return Prior(**self.model_dump())


class _PriorsSection(Section):
    strength: PositiveFloat = Priors.strength
    edge_probability: float = Field(default=Priors.edge_probability, gt=0, lt=1)
    location: dict[str, float] = Field(default={})
    scale: dict[str, PositiveFloat] = Field(default={})
    edges: dict[str, tuple[float, PositiveFloat] | _DistributionSection] = Field(default={})
    parameters: dict[str, _DistributionSection] = Field(default={})


class _ModelFile(Section):
    format: Literal[1] = 1
    description: str = ""
    graph: str | Edges | None = None
    confounding: Confounding | None = None
    variances: Variances = "unequal"
    intercept: bool = True
    tiers: list[list[str]] | None = None
    required: Edges | None = None
    forbidden: Edges | None = None
    noise: str = "normal"
    priors: _PriorsSection = _PriorsSection()
    nodes: dict[str, _NodeSection] = Field(default={})


def parse_model_file(text: str) -> ModelOptions:
    """Return the arguments of the `Model` that `text` declares."""
    file = parse_toml(text, _ModelFile)
    nodes = {clean_name(name): node for name, node in file.nodes.items()}
    graph = None
    if file.graph is not None:
        graph = as_graph(file.graph).to_networkx()
        _attach_true_values(graph, nodes)
    elif any(node.model_fields_set - {"noise"} for node in nodes.values()):
        raise ModelError("nodes: latent nodes, means and true parameters need a graph.")
    return {
        "graph": graph,
        "confounding": file.confounding,
        "variances": file.variances,
        "intercept": file.intercept,
        "tiers": file.tiers,
        "required": file.required,
        "forbidden": file.forbidden,
        "noise": _convert_noise(file.noise, nodes, graph),
        "mechanisms": {
            name: _convert_formula(name, node) for name, node in nodes.items() if node.mean or node.parameters
        },
        "measurement_error": {name: node.standard_error for name, node in nodes.items() if node.standard_error},
        "priors": _convert_priors(file.priors),
    }


def _attach_true_values(graph: nx.DiGraph, nodes: dict[str, _NodeSection]) -> None:
    bidirected_edges = get_bidirected_edges(graph)
    for name, node in nodes.items():
        if name not in graph:
            raise ModelError(f"nodes.{name}: the graph has no such node. {suggest_name(name, graph)}")
        graph.nodes[name].update(
            node.model_dump(
                include={"intercept", "variance", "values", "covariates", "levels", "groups", "censored_fraction"},
                exclude_none=True,
            )
        )
        for parent, weight in node.weights.items():
            if not graph.has_edge(clean_name(parent), name):
                raise ModelError(f"nodes.{name}.weights: the graph has no edge {parent} -> {name}.")
            graph.edges[clean_name(parent), name]["weight"] = weight
        for other, covariance in node.covariances.items():
            edge = next((edge for pair, edge in bidirected_edges.items() if {*pair} == {name, clean_name(other)}), None)
            if edge is None:
                raise ModelError(f"nodes.{name}.covariances: the graph has no edge {name} <-> {other}.")
            if edge.setdefault("covariance", covariance) != covariance:
                raise ModelError(f"nodes.{name}.covariances: {name} <-> {other} is given two different values.")
        if node.latent:
            graph.nodes[name]["latent"] = True


def _convert_noise(default: str, nodes: dict[str, _NodeSection], graph: nx.DiGraph | None) -> NoiseLike:
    family_fields = {"noise", "link", "trials", "censoring"}
    by_node: dict[str, FamilyLike] = {}
    for name, node in nodes.items():
        try:
            if node.model_fields_set & family_fields or (node.levels and default != "normal"):
                by_node[name] = _convert_family(node.noise or default, node)
        except ModelError as error:
            raise ModelError(f"nodes.{name}: {error}") from error
    if not by_node:
        return default
    if graph is not None:
        return dict.fromkeys(graph, default) | by_node
    # Without a graph the other variables have no names yet, and can only be left normal.
    if default != "normal":
        raise ModelError("noise: without a graph, give one family for all variables or one for each node.")
    return by_node


def _convert_family(name: str, node: _NodeSection) -> Family:
    """A capitalized name that is not a family's is that of a PyMC distribution. No code is run."""
    is_distribution = name[:1].isupper() and (
        bool(node.link or node.arguments) or name.casefold() not in NAMED_FAMILIES
    )
    family = Family(name, node.link, **node.arguments) if is_distribution else resolve_family(name)  # type: ignore[arg-type]
    if node.trials is not None:
        if family not in (NORMAL, BINOMIAL):
            raise ModelError(f"trials belong to the family binomial, not {family}.")
        family = Binomial(node.trials)
    if isinstance(family, Ordinal) and isinstance(node.link, str):
        family = Ordinal(link=node.link)
    elif (node.link or node.arguments) and not is_distribution:
        family = Family(name, node.link, **node.arguments)  # type: ignore[arg-type]
    if isinstance(family, LevelFamily) and node.levels is not None:
        family = family.with_levels(node.levels)
    return Censored(family, **node.censoring.model_dump()) if node.censoring else family


def _convert_formula(name: str, node: _NodeSection) -> Formula:
    try:
        declared = {key: Parameter(**parameter.model_dump()) for key, parameter in node.parameters.items()}
        return Formula(node.mean or "0", **declared)
    except ModelError as error:
        raise ModelError(f"nodes.{name}: {error}") from error


def _convert_priors(section: _PriorsSection) -> Priors:
    edges = {
        edge: prior if isinstance(prior, tuple) else prior.to_prior()
        for text, prior in section.edges.items()
        for edge in as_edges(text, "priors.edges")
    }
    parameters = {name: prior.to_prior() for name, prior in section.parameters.items()}
    return Priors(**section.model_dump(exclude={"edges", "parameters"}), edges=edges, parameters=parameters)


def format_model_file(graph: nx.DiGraph, model: Assumptions) -> str:
    """Return the text of a model file for `model`, with the parameter values that are attributes of `graph`."""
    bidirected_edges = get_bidirected_edges(graph)
    # Graph text quotes a name as JSON does.
    quoted = {name: json.dumps(name, ensure_ascii=False) for name in graph}
    statements = [
        *quoted.values(),
        *(f"{quoted[name]} [latent]" for name, is_latent in graph.nodes(data="latent") if is_latent is True),
        *(f"{quoted[source]} -> {quoted[target]}" for source, target in graph.edges),
        *(f"{quoted[first]} <-> {quoted[second]}" for first, second in bidirected_edges),
    ]
    nodes = {}
    labels = {
        factor.variable: [label for label, _ in sorted(dict(factor.options)["levels"], key=itemgetter(1))]
        for mechanism in model.mechanisms.values()
        for terms in as_equation(mechanism).all_terms
        for factor in terms.factors
        if "levels" in dict(factor.options)
    }
    for name, attributes in graph.nodes(data=True):
        parents = graph.pred[name]
        statements += as_equation(model.mechanisms.get(name)).format_statements(name)
        fields = {"levels": labels.get(name), **_describe_node(model.get_node(name, parents))}
        fields["standard_error"] = model.measurement_error.get(name)
        fields["weights"] = {parent: edge["weight"] for parent, edge in parents.items() if "weight" in edge}
        fields["covariances"] = {
            second: edge["covariance"]
            for (first, second), edge in bidirected_edges.items()
            if first == name and "covariance" in edge
        }
        fields |= {key: value for key, value in attributes.items() if key in _NodeSection.model_fields}
        nodes[name] = _drop_empty_fields(fields)
    document = {
        "format": 1,
        "confounding": model.confounding if model.confounding_bound is None else model.confounding_bound,
        "variances": model.variances,
        "intercept": model.intercept,
        "graph": "; ".join(statements),
        "nodes": nodes,
    }
    return tomli_w.dumps(_drop_empty_fields(document))


def _describe_node(node: Node) -> dict[str, Any]:
    """Return the fields of `_NodeSection` that state assumptions."""
    family = node.family.uncensored
    fields: dict[str, Any] = {"noise": family.name.lower()}
    if isinstance(node.family, Censored):
        fields["censoring"] = node.family.options
    if isinstance(family, LevelFamily):
        fields["levels"] = list(family.labels) or None
    elif isinstance(family, Binomial):
        fields["trials"] = family.trials
    elif not family.is_named:
        fields["noise"] = family.source_name
        fields["link"] = {
            family.main_parameter: family.link.value,
            **{key: family.get_link(key).value for key in family.shape},
        }
        fields["arguments"] = {**family.fixed_arguments, **family.parent_arguments}
    if not isinstance(node.mechanism, Linear | Formula | Terms) or fields["noise"] is None:
        raise ModelError(f"A model file cannot hold the Python objects that describe {node.name!r}.")
    if isinstance(formula := node.mechanism, Formula):
        fields["mean"] = formula.text
        names = (name for name in formula.names if name not in node.parents)
        fields["parameters"] = {name: _get_finite_fields(formula._declared.get(name, Parameter())) for name in names}
    return fields


def _get_finite_fields(parameter: Parameter) -> dict[str, float]:
    """None and infinite bounds are defaults, which the schema does not accept as values."""
    return {key: value for key, value in asdict(parameter).items() if value is not None and math.isfinite(value)}


def _drop_empty_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in ({}, None)}
