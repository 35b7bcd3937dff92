"""The user's assumptions, in the one form that every method and the compiler read."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from pplci.arrays import Mask
from pplci.errors import ModelError, format_names, suggest_name
from pplci.graph.matrices import GraphMatrices, build_adjacency_matrix
from pplci.graph.mixed_graph import Edge, EdgeKind, MixedGraph, get_networkx_edges, require_acyclic
from pplci.graph.orientation import complete_orientation
from pplci.io.graphs.conversion import GraphLike, as_frozen_networkx
from pplci.model.equations import Equation, as_equation
from pplci.model.families import ANY, BINOMIAL, NORMAL, Censored, Family
from pplci.model.level_families import Categorical, Ordinal
from pplci.model.links import Support
from pplci.model.mechanisms import Formula, Linear, Mechanism
from pplci.model.node import Node
from pplci.model.options import (
    VARIANCES,
    Confounding,
    GraphConstraints,
    Tiers,
    Variances,
    check_confounding,
    expand_wildcards,
    get_tier_indices,
)
from pplci.model.parameters import Priors
from pplci.model.terms import BindingData

if TYPE_CHECKING:
    import networkx as nx

_PLAIN_NAME_PATTERN = re.compile(r"\w+(?:[-. ']\w+)*")


@dataclass(frozen=True, eq=False)
class Assumptions:
    """The fields of a `pplci.Model`, which converts the user's arguments to them and adds the public methods.

    The fields are validated against each other here, and against the data when a `Problem` is built.
    """

    graph: "nx.DiGraph | None" = None
    """Frozen, in the form that `graph.mixed_graph` describes. None if the graph is unknown."""
    _: KW_ONLY
    confounding: Confounding | None = None
    variances: Variances = "unequal"
    intercept: bool = True
    tiers: Tiers = ()
    required: tuple[Edge, ...] = ()
    forbidden: tuple[Edge, ...] = ()
    noise: Family | Mapping[str, Family] = NORMAL
    """One family for all variables, or those of some variables. The rest are then normal."""
    mechanisms: Mapping[str, Mechanism] = field(default_factory=dict)
    """Only those that were declared, with an `Equation` for what formulas declare. The rest are linear."""
    measurement_error: Mapping[str, str | float] = field(default_factory=dict)
    """By variable, its standard error, or the column that holds it."""
    priors: Priors = field(default_factory=Priors)

    def __post_init__(self) -> None:
        check_confounding(self.confounding)
        if self.variances not in VARIANCES:
            raise ModelError(f"variances cannot be {self.variances!r}. {suggest_name(self.variances, VARIANCES)}")
        if self.intercept not in (True, False):
            raise ModelError(f"intercept must be True or False, not {self.intercept!r}.")
        if not isinstance(self.priors, Priors):
            raise ModelError(f"priors must be a pplci.Priors, not {self.priors!r}.")
        if self.graph is not None:
            _check_names_exist(self._list_referenced_names(), list(self.graph), "graph")
        self._check_edges()
        self._check_mechanisms()
        self._check_graph()

    # The graph

    @cached_property
    def mixed_graph(self) -> MixedGraph:
        """The known graph. It must not be modified. The declared order of a node's parents is that of `graph.pred`."""
        assert self.graph is not None
        return MixedGraph.from_networkx(self.graph)

    @property
    def latent(self) -> tuple[str, ...]:
        """The nodes of the graph that are not measured."""
        flags = () if self.graph is None else self.graph.nodes(data="latent")
        return tuple(name for name, is_latent in flags if is_latent is True)

    @property
    def exogenous(self) -> tuple[str, ...]:
        """The roots that only formulas introduce. As in a regression, they may depend on each other in any way."""
        if self.graph is None or self.undirected or self.has_latent_variables:
            return ()
        return tuple(name for name, flag in self.graph.nodes(data="exogenous") if flag and not self.graph.pred[name])

    @property
    def bidirected(self) -> tuple[Edge, ...]:
        """The pairs that the graph joins by `<->`, for an unmeasured confounder."""
        return () if self.graph is None else tuple(get_networkx_edges(self.graph, EdgeKind.BIDIRECTED))

    @property
    def undirected(self) -> tuple[Edge, ...]:
        """The pairs that the graph joins by `--`, as either may cause the other."""
        return () if self.graph is None else tuple(get_networkx_edges(self.graph, EdgeKind.UNDIRECTED))

    @property
    def has_unknown_edges(self) -> bool:
        """Whether there is no graph, or one with undirected edges, so that `declared_nodes` do not give the parents."""
        return self.graph is None or bool(self.undirected)

    @property
    def has_latent_variables(self) -> bool:
        """Whether the graph has a latent node or a bidirected edge."""
        return bool(self.latent or self.bidirected)

    @property
    def confounding_bound(self) -> float | None:
        """The bound on the partial R-squared, if `confounding` is a number."""
        return None if self.confounding is None or isinstance(self.confounding, str) else float(self.confounding)

    def orient_graph(self, variables: Sequence[str], first: Collection[str] = ()) -> GraphMatrices:
        """Return the maximally oriented PDAG over `variables`, given the constraints and that `first` come first."""
        tiers, is_first = get_tier_indices(self.tiers, variables), np.isin(variables, list(first))
        precedes = (tiers[:, None] < tiers) | (is_first[:, None] & ~is_first)
        precedes |= build_adjacency_matrix(variables, self.required)
        precedes |= build_adjacency_matrix(variables, self.forbidden).T
        return complete_orientation(self.mixed_graph.to_matrices(variables), variables, precedes)

    # The nodes

    def get_declared_family(self, name: str) -> Family:
        """Return the family that `noise` gives the variable. Its formula may add trials or censoring."""
        return self.noise if isinstance(self.noise, Family) else self.noise.get(name, NORMAL)

    def get_node(self, name: str, parents: Iterable[str]) -> Node:
        """Return the node of the variable `name`, if it has these `parents`."""
        family = self.get_declared_family(name)
        mechanism, parents = self.mechanisms.get(name), tuple(map(str, parents))
        if mechanism is None and not self.linear and self.has_unknown_edges:
            # On a known graph, `bind_model` has already given the categorical parents their indicators.
            families = {parent: self.get_declared_family(parent) for parent in parents}
            levels = {key: each.levels for key, each in families.items() if isinstance(each, Categorical)}
            if levels and all(levels.values()):
                mechanism = Equation().bind(parents, family, BindingData({}, levels, frozenset(levels)))
        if mechanism is None and not family.parent_arguments and not isinstance(family, Categorical):
            return Node(name, parents, Linear(self.intercept), family)
        return as_equation(mechanism).build_node(name, parents, family, self.intercept)

    @cached_property
    def declared_nodes(self) -> tuple[Node, ...]:
        """The nodes of the known graph, latent ones included, in its order. They are bound if the model is."""
        return () if self.graph is None else tuple(self.get_node(name, self.graph.pred[name]) for name in self.graph)

    @property
    def auxiliary_columns(self) -> tuple[str, ...]:
        """The columns that the model reads beside its variables: groups, censoring and standard errors."""
        nodes = () if self.linear else self.declared_nodes
        names = [name for node in nodes for term in node.group_terms for name in term.columns]
        names += [name for node in nodes if isinstance(node.family, Censored) for name in node.family.column_names]
        names += [error for error in self.measurement_error.values() if isinstance(error, str)]
        return tuple(dict.fromkeys(names))

    @property
    def inexact_names(self) -> list[str]:
        """The variables whose true values must be integrated out: those measured with error, and censored parents."""
        nodes = () if self.linear else self.declared_nodes
        parents = {parent for node in nodes for parent in node.parents}
        censored = [node.name for node in nodes if isinstance(node.family, Censored) and node.name in parents]
        return [*self.measurement_error, *censored]

    @property
    def families(self) -> list[Family]:
        """The families that were declared."""
        return [self.noise] if isinstance(self.noise, Family) else list(self.noise.values())

    @property
    def linear(self) -> bool:
        """Whether every variable is a weighted sum of its parents plus noise, and is recorded exactly."""
        is_additive = all(family.additive and family.uncensored is family for family in self.families)
        return is_additive and not self.mechanisms and not self.measurement_error

    @property
    def has_plain_nodes(self) -> bool:
        """Whether every node is simple, and takes nothing from the data but its parents: no knots, levels or errors."""
        if self.linear:
            return True
        if self.has_unknown_edges:
            return all(Node("", (), Linear(), family).is_simple for family in self.families)
        has_terms = any(as_equation(mechanism).names for mechanism in self.mechanisms.values())
        return not has_terms and not self.measurement_error and all(node.is_simple for node in self.declared_nodes)

    @property
    def has_linear_means(self) -> bool:
        """Whether every conditional mean is linear, so that one slope describes an effect."""
        return self.linear or (self.graph is not None and all(node.has_linear_mean for node in self.declared_nodes))

    @property
    def gaussian(self) -> bool:
        """Whether the model is linear with normal errors, so that the closed forms apply."""
        return self.linear and all(family is NORMAL for family in self.families)

    @property
    def names(self) -> set[str]:
        """The variables that any field names."""
        return {*self._list_referenced_names(), *(self.graph or ())}

    # Derived assumptions

    def replace_graph(self, graph: GraphLike) -> Self:
        """Return the same assumptions on a known `graph`."""
        return replace(self, graph=as_frozen_networkx(graph))

    def replace_families(self, families: Mapping[str, Family]) -> Self:
        """Return the same assumptions on a known graph, with these families for some of its variables."""
        if not isinstance(self.noise, Family):
            return replace(self, noise={**self.noise, **families})
        others = {} if self.noise is NORMAL else dict.fromkeys(self.graph or (), self.noise)
        return replace(self, noise={**others, **families})

    def replace_edges(self, variables: Sequence[str], edges: Mask) -> Self:
        """Return the same assumptions on the graph of the `(from, to)` matrix `edges` over `variables`."""
        import networkx as nx

        graph = nx.from_numpy_array(edges, create_using=nx.DiGraph, edge_attr=None, nodelist=variables)
        return self.replace_graph(graph)

    def replace_variable(self, name: str, substitutes: Sequence[str]) -> Self:
        """Return the assumptions with `substitutes` in place of `name`. Each has its tier, constraints and edges."""

        def expand_names(*names: str) -> list[tuple[str, ...]]:
            return list(itertools.product(*((name, *substitutes) if each == name else (each,) for each in names)))

        graph = None
        if self.graph is not None:
            graph = MixedGraph(dict(self.mixed_graph.nodes), list(self.mixed_graph.edges))
            for substitute in substitutes:
                graph.add_node(substitute)
            for edge in self.mixed_graph.edges:
                for first, second in expand_names(edge.first, edge.second)[1:]:
                    graph.add_edge(first, edge.arrow, second)
            for first, second in itertools.combinations(substitutes, 2):
                graph.add_edge(first, "->", second)
        return replace(
            self,
            graph=None if graph is None else as_frozen_networkx(graph),
            tiers=tuple((*tier, *substitutes) if name in tier else tier for tier in self.tiers),
            required=tuple((first, second) for edge in self.required for first, second in expand_names(*edge)),
            forbidden=tuple((first, second) for edge in self.forbidden for first, second in expand_names(*edge)),
        ).drop_variables([name])

    def expand_wildcards(self, names: Sequence[str]) -> Self:
        """Return the same assumptions, with each pattern such as `X*` replaced by the `names` that it matches."""
        constraints = GraphConstraints(tiers=self.tiers, required=self.required, forbidden=self.forbidden)
        expanded = expand_wildcards(constraints, names)
        return self if expanded is constraints else replace(self, **expanded)

    def drop_variables(self, names: Collection[str], held_fixed: Collection[str] = ()) -> Self:
        """Return the assumptions about the variables other than `names`, conditional on those that are `held_fixed`.

        In a graph, `held_fixed` must include their measured ancestors, and the other `names` their descendants.
        """
        graph = None
        if self.graph is not None:
            graph = self.mixed_graph
            if self.undirected:
                # An orientation must remain after the nodes that force it are dropped.
                graph = graph.orient(self.orient_graph(list(graph.nodes), held_fixed).directed)
            graph = graph.drop_nodes(set(names).difference(held_fixed))
            conditioned = [name for name in held_fixed if name in graph.nodes]
            graph = graph.condition_on(conditioned) if self.has_latent_variables else graph.drop_nodes(conditioned)
            names = {*names, *self.latent}.difference(graph.nodes)

        def filter_edges(edges: Iterable[Edge]) -> tuple[Edge, ...]:
            return tuple(edge for edge in edges if edge[0] not in names and edge[1] not in names)

        def filter_mapping[Value](by_name: Mapping[str, Value]) -> dict[str, Value]:
            return {name: value for name, value in by_name.items() if name not in names}

        tiers = (tuple(name for name in tier if name not in names) for tier in self.tiers)
        priors = replace(
            self.priors,
            location=filter_mapping(self.priors.location),
            scale=filter_mapping(self.priors.scale),
            edges={edge: self.priors.edges[edge] for edge in filter_edges(self.priors.edges)},
        )
        return replace(
            self,
            graph=None if graph is None else as_frozen_networkx(graph),
            tiers=tuple(filter(None, tiers)),
            required=filter_edges(self.required),
            forbidden=filter_edges(self.forbidden),
            noise=self.noise if isinstance(self.noise, Family) else filter_mapping(self.noise),
            mechanisms=filter_mapping(self.mechanisms),
            measurement_error=filter_mapping(self.measurement_error),
            priors=priors,
        )

    # Validation

    def check_names(self, variables: Sequence[str]) -> None:
        """Raise `ModelError` if the model names a measured variable that is not in `variables`."""
        if self.graph is None:
            _check_names_exist(self._list_referenced_names(), variables, "data")
            return
        valid_names = {*variables, *self.latent}
        for name in self.graph:
            if name not in valid_names:
                advice = self._advise_on_formula(name) or _advise_on_missing_node(name, self.mixed_graph, variables)
                raise ModelError(f"The model names {name!r}, which is not in the data. {advice}")
        _check_names_exist(self.auxiliary_columns, variables, "data")

    def _advise_on_formula(self, name: str) -> str | None:
        """If the missing column `name` may be a parameter, as in Bambi's formulas, or a label, as in lavaan's."""
        for node in self.declared_nodes:
            if name in node.family.shape and not self.mixed_graph.get_children(name):
                return f"For a parameter of {node.name!r}, write '{name}({node.name}) ~ ...'."
            terms = as_equation(self.mechanisms.get(node.name)).all_terms
            products = (term for each in terms for term in each.terms if len(term) > 1)
            if len(name) <= 2 and any(factor.variable == name for term in products for factor in term):
                return f"In a formula '{name}*x' is an interaction, and not a label of a coefficient."
        return None

    def _list_referenced_names(self) -> list[str]:
        """Return the variables that any field but the graph names."""
        noise_names = () if isinstance(self.noise, Family) else self.noise
        constraint_names = itertools.chain(*self.tiers, *self.required, *self.forbidden)
        return [*constraint_names, *noise_names, *self.mechanisms, *self.measurement_error, *self.priors.variable_names]

    def _check_edges(self) -> None:
        present = self.required
        if self.graph is not None:
            present = tuple(self.graph.edges)
            undirected = {frozenset(edge) for edge in self.undirected}
            for source, target in (*self.required, *self.priors.edges):
                if {source, target} not in undirected and not self.graph.has_edge(source, target):
                    raise ModelError(
                        f"The edge {source} -> {target} is required or has a prior, but the graph lacks it."
                    )
        forbidden = set(self.forbidden)
        for source, target in present:
            if (source, target) in forbidden:
                raise ModelError(f"The edge {source} -> {target} is both present and forbidden.")
        # A graph without tiers is already known to be acyclic.
        if present and (self.graph is None or self.tiers):
            _check_order_exists(present, self.tiers)

    def _check_graph(self) -> None:
        if self.graph is None:
            return
        if self.undirected:
            self.orient_graph(list(self.graph))
        if len(self.graph) - len(self.latent) < 2:
            raise ModelError(f"A graph needs two measured nodes, but {format_names(self.latent)} are marked as latent.")
        if self.confounding == "none" and self.has_latent_variables:
            measured = self.mixed_graph.measured
            for first, second in np.argwhere(self.mixed_graph.project(measured).bidirected):
                raise ModelError(
                    f"confounding='none' contradicts the graph, in which {measured[first]!r} and {measured[second]!r} "
                    "have a hidden common cause."
                )

    def _check_mechanisms(self) -> None:
        if self.confounding_bound is not None and not self.linear:
            raise ModelError(
                "A bound on confounding needs a linear model. Leave out the mechanisms and the binary or count noise: "
                "the effect on a 0/1 outcome is then a risk difference."
            )
        if ANY in self.families and not self.linear:
            raise ModelError(
                "noise='any' needs a linear model. With mechanisms, or binary or count variables, leave it out: the "
                "default allows for noise that is not as declared."
            )
        if self.has_unknown_edges:
            reads_columns = (
                family.uncensored is not family or family.parent_arguments or family is BINOMIAL
                for family in self.families
            )
            if self.mechanisms or self.measurement_error or any(reads_columns):
                raise ModelError(
                    "Mechanisms, measurement error, censoring and a column of trials need a known graph, in which "
                    "every edge is directed."
                )
            if not self.intercept and any(family.support is Support.LEVELS for family in self.families):
                raise ModelError("Without a known graph, ordinal and categorical variables need intercept=True.")
            return
        for node in self.declared_nodes:
            self._check_node(node)

    def _check_node(self, node: Node) -> None:
        assert self.graph is not None
        name, family, equation = node.name, node.family, as_equation(self.mechanisms.get(node.name))
        if family is BINOMIAL:
            raise ModelError(
                f"{name!r} is binomial, so it needs its trials: write '{name} | trials(n) ~ ...', or declare "
                "pplci.Binomial('n'). For one trial, declare it binary."
            )
        if isinstance(family, Ordinal) and not self.intercept:
            raise ModelError(f"The first cutpoint of {name!r} is an intercept, so it cannot go with intercept=False.")
        if family.uncensored is not family and name in self.measurement_error:
            raise ModelError(f"{name!r} cannot be both censored and measured with error.")
        is_continuous = not family.discrete and family.support is not Support.NON_NEGATIVE
        if family.uncensored is not family and not is_continuous and self.graph.out_degree(name):
            raise ModelError(
                f"{name!r} is a censored parent, so its value beyond the bound is integrated out by its density, and "
                f"{family.uncensored} has none. Declare a continuous family for it."
            )
        others = {*equation.names, *family.parent_arguments.values()}
        if missing := others.difference(node.parents):
            raise ModelError(f"The terms of {name!r} take {format_names(sorted(missing))}, so it needs those parents.")
        if isinstance(equation.mechanism, Formula):
            parents, used = set(node.parents), set(equation.mechanism.names) & set(self.graph)
            if used | others != parents:
                raise ModelError(
                    f"The formula for {name!r} must use exactly its parents, {format_names(sorted(parents)) or 'none'}"
                    f", but uses {format_names(sorted(used)) or 'none'}. Put backticks around names such as `IL-6`."
                )


def _check_order_exists(edges: Sequence[Edge], tiers: Tiers) -> None:
    """Raise `ModelError` unless some order of the variables agrees with both `edges` and `tiers`."""
    require_acyclic(edges, "The required edges have a cycle")
    precedences: list[tuple[str | int, str | int]] = list(edges)
    # An auxiliary node between two tiers replaces an edge for every pair across them.
    for boundary, (earlier, later) in enumerate(itertools.pairwise(tiers)):
        precedences += [*((name, boundary) for name in earlier), *((boundary, name) for name in later)]
    require_acyclic(precedences, "The edges contradict the tiers, as together they form a cycle")


def _check_names_exist(names: Iterable[str], known_names: Sequence[str], container: str) -> None:
    known = set(known_names)
    for name in names:
        if name not in known:
            advice = suggest_name(name, known_names)
            raise ModelError(f"The model names {name!r}, which is not in the {container}. {advice}")


def _advise_on_missing_node(name: str, graph: MixedGraph, columns: Sequence[str]) -> str:
    """Suggest `[latent]` only if `name` cannot be a misspelled column or misparsed text.

    In those cases a latent node would remove a measured confounder, or its edges, from the graph.
    """
    words = _split_words(name)
    contained = [column for column in columns if _split_words(column) and _split_words(column) < words]
    overlapping = [column for column in columns if not words.isdisjoint(_split_words(column))]
    if contained and " " in name:
        return (
            f"It contains {format_names(contained)}, so several names or statements may have been parsed as one "
            "name. Put an arrow between names and ';' between statements, or correct the spelling."
        )
    if difflib.get_close_matches(name.casefold(), [column.casefold() for column in columns], n=1):
        return suggest_name(name, columns)
    if overlapping:
        return f"Did you mean {format_names(overlapping)}? Inside braces, a name with spaces needs double quotes."
    if not any(name in (edge.first, edge.second) for edge in graph.edges):
        return "It has no edge, so it may be a title or a line in another syntax. Write it with arrows, or remove it."
    if not _PLAIN_NAME_PATTERN.fullmatch(name):
        return f"Its punctuation was parsed as part of the name. {suggest_name(name, columns)}"
    unused = [column for column in columns if column not in graph.nodes]
    renaming = f"If it is one of the columns {format_names(unused)}, use that name. " if unused else ""
    return f'{renaming}If it was not measured, mark it in the graph, as in "{name} [latent]".'


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
