"""The forms in which a user may give each argument of a model, and their conversion to the fields of `Assumptions`."""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Literal, TypedDict, get_args

import numpy as np

from pplci.arrays import Floats
from pplci.errors import ModelError, format_names, suggest_name
from pplci.graph.mixed_graph import MAX_EDGES, Edge, MixedGraph
from pplci.io.graphs.conversion import EdgesLike, GraphLike
from pplci.io.graphs.formulas import FORMULAS_ATTRIBUTE
from pplci.io.graphs.tetrad import WILDCARD
from pplci.model.equations import Equation, as_equation, find_measurement_errors
from pplci.model.families import NORMAL, Family, FamilyLike, resolve_family
from pplci.model.mechanisms import Formula, Mechanism
from pplci.model.parameters import Priors
from pplci.names import as_names, clean_name

type Confounding = Literal["none", "any"] | float
"""No unmeasured confounding; any; or a bound on a confounder's partial R-squared with the cause and the outcome."""
type Variances = Literal["unequal", "equal", "partial"]
"""Each error term has its own variance; all share one; or those of the cause and the outcome share one."""
type Tiers = tuple[tuple[str, ...], ...]
type TiersLike = Sequence[Iterable[str]]
type NoiseLike = FamilyLike | Mapping[str, FamilyLike]
type MechanismsLike = Mapping[str, str | Mechanism]

VARIANCES: tuple[Variances, ...] = get_args(Variances.__value__)
_CONFOUNDING_KEYWORDS = ("none", "any")


class ModelOptions(TypedDict, total=False):
    """Any of the arguments of `pplci.Model`."""

    graph: GraphLike | None
    confounding: Confounding | None
    variances: Variances
    intercept: bool
    tiers: TiersLike | None
    required: EdgesLike | None
    forbidden: EdgesLike | None
    noise: NoiseLike
    mechanisms: MechanismsLike | None
    measurement_error: Mapping[str, str | float] | None
    priors: Priors


class GraphConstraints(TypedDict):
    """The fields of a model that may contain wildcards."""

    tiers: Tiers
    required: tuple[Edge, ...]
    forbidden: tuple[Edge, ...]


def check_confounding(confounding: object) -> None:
    """Raise `ModelError` unless `confounding` is None or a `Confounding`."""
    if confounding is None or (isinstance(confounding, str) and confounding in _CONFOUNDING_KEYWORDS):
        return
    if isinstance(confounding, Real) and not isinstance(confounding, bool) and 0 <= float(confounding) < 1:
        return
    is_text = isinstance(confounding, str)
    advice = suggest_name(confounding, _CONFOUNDING_KEYWORDS) if is_text else "It may be 'none' or 'any'."
    raise ModelError(
        f"confounding cannot be {confounding!r}. {advice} A bound is a fraction from 0 to below 1, such as 0.05."
    )


def convert_tiers(tiers: TiersLike | None) -> Tiers:
    """Return `tiers` without empty tiers, and without duplicates within a tier."""
    if tiers is None:
        return ()
    if not isinstance(tiers, list | tuple) or any(isinstance(tier, str | int) for tier in tiers):
        raise ModelError(f"tiers must be a list of lists of names, such as [['age'], ['dose']], not {tiers!r}.")
    distinct = [tuple(dict.fromkeys(as_names(tier))) for tier in tiers]
    if repeated := _find_repeated_names(distinct):
        raise ModelError(f"{repeated[0]!r} is in more than one tier.")
    return tuple(filter(None, distinct))


def get_tier_indices(tiers: Tiers, variables: Sequence[str]) -> Floats:
    """Return the index of each variable's tier, or NaN if it is in none."""
    index_by_name = {name: index for index, tier in enumerate(tiers) for name in tier}
    return np.array([index_by_name.get(name, np.nan) for name in variables])


def convert_noise(noise: NoiseLike) -> Family | dict[str, Family]:
    """Return one validated family, or one for each variable that `noise` names."""
    if isinstance(noise, Mapping):
        return {clean_name(name): resolve_family(family) for name, family in noise.items()}
    return resolve_family(noise)


def convert_mechanisms(mechanisms: MechanismsLike | None) -> dict[str, Mechanism]:
    """Return `mechanisms` with each string parsed as a `Formula`."""
    mechanisms = mechanisms or {}
    if not isinstance(mechanisms, Mapping):
        raise ModelError(f"Expected a mapping from variables' names, not {mechanisms!r}.")
    return {clean_name(name): _convert_mechanism(mechanism) for name, mechanism in mechanisms.items()}


def _convert_mechanism(mechanism: str | Mechanism) -> Mechanism:
    if isinstance(mechanism, str):
        return Formula(mechanism)
    if not isinstance(mechanism, Mechanism):
        raise ModelError(f"A mechanism is a formula, a pplci.Function or a Mechanism, not {mechanism!r}.")
    return mechanism


def convert_measurement_error(errors: Mapping[str, str | float] | None) -> dict[str, str | float]:
    """Return each variable's standard error as a positive number or a column's name."""
    if not isinstance(errors or {}, Mapping):
        raise ModelError(f"measurement_error must map variables to standard errors or columns, not {errors!r}.")
    converted: dict[str, str | float] = {}
    for name, error in (errors or {}).items():
        if not isinstance(error, str) and not (isinstance(error, Real) and 0 < float(error) < math.inf):
            raise ModelError(f"The standard error of {name!r} must be positive, or a column's name, not {error!r}.")
        converted[clean_name(name)] = clean_name(error) if isinstance(error, str) else float(error)
    return converted


def apply_formulas(
    declared: MixedGraph,
    noise: Family | dict[str, Family],
    mechanisms: dict[str, Mechanism],
    errors: dict[str, str | float],
) -> tuple[MixedGraph, dict[str, Mechanism], dict[str, str | float]]:
    """Move what the graph's formulas declare into `mechanisms` and the measurement `errors`.

    The graph that is returned also has an edge from each column that a family takes, such as a binomial's trials.
    A root that only right sides name gets the attribute `exogenous`.
    """
    graph, mechanisms = MixedGraph({}, list(declared.edges)), dict(mechanisms)
    responses: set[str] = set()
    formula_edges: set[Edge] = set()
    for name, attributes in declared.nodes.items():
        attributes = dict(attributes)
        statements = attributes.pop(FORMULAS_ATTRIBUTE) if isinstance(attributes.get(FORMULAS_ATTRIBUTE), tuple) else ()
        graph.add_node(name, attributes)
        if not statements:
            continue
        responses.add(name)
        formula_edges |= {(parent, name) for statement in statements for parent in statement.parents}
        errors = find_measurement_errors(statements) | errors
        equation = Equation.from_statements(statements)
        if name in mechanisms:
            if not Equation(equation.mechanism).is_linear or isinstance(mechanisms[name], Equation):
                raise ModelError(f"{name!r} has both terms in the graph and an entry in mechanisms. Keep one.")
            equation = replace(equation, mechanism=mechanisms[name])
        if equation != as_equation(mechanisms.get(name)) and not equation.is_linear:
            mechanisms[name] = equation
    edges = set(graph.get_edges())
    for name in {source for source, _ in formula_edges} - responses:
        if all(edge in formula_edges for edge in edges if name in edge):
            graph.add_node(name, {"exogenous": True})
    for name in declared.nodes:
        family = noise if isinstance(noise, Family) else noise.get(name, NORMAL)
        for parent in family.parent_arguments.values():
            if (parent, name) not in edges:
                graph.add_edge(parent, "->", name)
    return graph, mechanisms, errors


def expand_wildcards(constraints: GraphConstraints, names: Sequence[str]) -> GraphConstraints:
    """Replace each pattern such as `X*` with the `names` that it matches. An entry that is in `names` is no pattern."""
    entries = itertools.chain(*constraints["tiers"], *constraints["required"], *constraints["forbidden"])
    patterns = dict.fromkeys(entry for entry in entries if WILDCARD in entry and entry not in names)
    if not patterns:
        return constraints
    matches = {pattern: _match_names(pattern, names) for pattern in patterns}
    tiers = tuple(
        tuple(dict.fromkeys(name for entry in tier for name in matches.get(entry, [entry])))
        for tier in constraints["tiers"]
    )
    if repeated := _find_repeated_names(tiers):
        raise ModelError(f"The wildcards {format_names(patterns)} put {format_names(repeated)} in more than one tier.")
    return {
        "tiers": tiers,
        "required": _expand_edges(constraints["required"], matches),
        "forbidden": _expand_edges(constraints["forbidden"], matches),
    }


def _find_repeated_names(tiers: Iterable[Sequence[str]]) -> list[str]:
    """Return the names that are in an earlier tier too, from the first tier that has any."""
    seen: set[str] = set()
    for tier in tiers:
        if repeated := [name for name in tier if name in seen]:
            return repeated
        seen.update(tier)
    return []


def _match_names(pattern: str, names: Sequence[str]) -> list[str]:
    # In fnmatch, "?" and "[" are special too.
    escaped = re.sub(r"[?\[]", r"[\g<0>]", pattern)
    matched = [name for name in names if fnmatch.fnmatchcase(name, escaped)]
    if not matched:
        raise ModelError(f"The wildcard {pattern!r} matches none of {format_names(names)}.")
    return matched


def _expand_edges(edges: Sequence[Edge], matches: dict[str, list[str]]) -> tuple[Edge, ...]:
    groups = [(matches.get(source, [source]), matches.get(target, [target])) for source, target in edges]
    if sum(len(sources) * len(targets) for sources, targets in groups) > MAX_EDGES:
        raise ModelError(f"The wildcards {format_names(matches)} expand past the limit of {MAX_EDGES:,} edges.")
    pairs = (pair for sources, targets in groups for pair in itertools.product(sources, targets))
    return tuple(dict.fromkeys((source, target) for source, target in pairs if source != target))
