"""Fix what a model's nodes take from the data: levels, knots, and which parents are categories."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pplci.arrays import Floats
from pplci.errors import DataError, ModelError
from pplci.io.tables.categorical import format_level
from pplci.model.assumptions import Assumptions
from pplci.model.equations import Equation, as_equation
from pplci.model.families import BINARY, CATEGORICAL, NORMAL
from pplci.model.family import Family
from pplci.model.level_families import Categorical, LevelFamily
from pplci.model.links import Support
from pplci.model.terms import BindingData


def list_category_factors(model: Assumptions) -> set[str]:
    """Return the variables that some mechanism takes as categories."""
    return {name for mechanism in model.mechanisms.values() for name in as_equation(mechanism).category_names}


def bind_model[Model: Assumptions](
    model: Model, columns: Mapping[str, Floats], labels: Mapping[str, tuple[str, ...]]
) -> Model:
    """Return the model whose `declared_nodes` have all their parameters.

    `columns` holds each variable's values, `(row,)`, and is empty for a simulation. `labels` holds the labels of the
    variables that are codes. A variable without a declared family is categorical if it has more than two, or is in
    `C()`.
    """
    factors = list_category_factors(model)
    families: dict[str, Family] = {}
    for name in model.graph or columns:
        family = model.get_declared_family(name)
        if family is NORMAL and name in columns and (name in factors or len(labels.get(name, ())) > 2):
            family = BINARY if Support.BINARY.contains(columns[name]).all() else CATEGORICAL
        try:
            families[name] = family.bind(columns[name], labels.get(name)) if name in columns else family
        except DataError as error:
            raise DataError(f"{name!r} is {family}, so {error}.") from error
        if (
            isinstance(bound_family := families[name], LevelFamily)
            and not bound_family.labels
            and name not in model.latent
        ):
            raise ModelError(f"{name!r} is {family}, so without data it needs the attribute levels, or cutpoints.")
    levels = {name: _get_levels(family, labels.get(name)) for name, family in families.items()}
    levels |= {name: _get_levels(BINARY, pair) for name, pair in labels.items() if len(pair) == 2}
    for name in factors:
        if not levels[name] and name in columns and not model.mixed_graph.get_parents(name):
            levels[name] = {format_level(value): value for value in np.unique(columns[name]).tolist()}
    categories = frozenset(name for name, family in families.items() if isinstance(family, Categorical))
    data = BindingData(columns, {name: each for name, each in levels.items() if each}, categories)

    mechanisms = dict(model.mechanisms)
    for name, family in () if model.has_unknown_edges else families.items():
        assert model.graph is not None
        parents = list(model.graph.pred[name])
        if name in mechanisms or not categories.isdisjoint(parents):
            equation = as_equation(mechanisms.get(name))
            has_columns = all(parent in columns for parent in parents)
            family = equation.modify_family(name, family)
            try:
                bound = equation.bind(parents, family, data if has_columns else data._replace(columns={}))
            except ModelError as error:
                raise ModelError(f"In the formula for {name!r}: {error}") from error
            is_bare = name in mechanisms and not isinstance(mechanisms[name], Equation)
            mechanisms[name] = bound.mechanism if is_bare else bound
    changed = {name: family for name, family in families.items() if family != model.get_declared_family(name)}
    if not changed and mechanisms == model.mechanisms:
        return model
    noise = families if isinstance(model.noise, Family) else {**model.noise, **changed}
    return replace(model, noise=noise if changed else model.noise, mechanisms=mechanisms)


def _get_levels(family: Family, labels: tuple[str, ...] | None) -> dict[str, float]:
    if isinstance(family, LevelFamily):
        return family.levels
    return dict(zip(labels or ("0", "1"), (0.0, 1.0), strict=True)) if family.support is Support.BINARY else {}
