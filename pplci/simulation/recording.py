"""How simulated values become a table: group columns, censoring, measurement error and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats
from pplci.data.context import Column
from pplci.dataset.dataset import Dataset
from pplci.dataset.recoding import convert_to_category
from pplci.errors import ModelError
from pplci.model.assumptions import Assumptions
from pplci.model.families import Censored
from pplci.model.level_families import LevelFamily
from pplci.model.node import Node

DEFAULT_GROUP_COUNT = 30
DEFAULT_CENSORED_FRACTION = 0.25


class Recording(NamedTuple):
    """The settings of a simulation that are not parameters of the model."""

    group_counts: Mapping[str, int] = {}
    """By group column."""
    censored_fractions: Mapping[str, float] = {}
    """By variable that a column censors."""
    standard_errors: Mapping[str, str | float] = {}
    labels: Mapping[str, tuple[str, ...]] = {}
    """By variable whose values are codes."""

    @classmethod
    def from_model(cls, model: Assumptions) -> Recording:
        """Read the node attributes `groups`, `censored_fraction` and `levels` of a bound model."""
        assert model.graph is not None
        group_counts, fractions, labels = dict[str, int](), {}, {}
        for name, attributes in model.graph.nodes(data=True):
            group_counts |= attributes.get("groups", {})
            if "censored_fraction" in attributes:
                fractions[name] = attributes["censored_fraction"]
            family = model.get_declared_family(name)
            if isinstance(family, LevelFamily) and family.is_coded and name not in model.latent:
                labels[name] = family.labels
        if not all(isinstance(count, int) and count > 1 for count in group_counts.values()):
            raise ModelError(f"groups must map each column to a count of at least 2, not {group_counts}.")
        if not all(0 <= fraction <= 0.5 for fraction in fractions.values()):
            raise ModelError(f"censored_fraction must be from 0 to 0.5, not {fractions}.")
        return cls(group_counts, fractions, model.measurement_error, labels)

    def draw_group_columns(self, nodes: Sequence[Node], row_count: int, rng: np.random.Generator) -> dict[str, Column]:
        """Assign the rows at random to groups of equal size, independently for each group column."""
        names = dict.fromkeys(name for node in nodes for term in node.group_terms for name in term.columns)
        columns = {}
        for name in names:
            if any(node.name == name for node in nodes):
                raise ModelError(f"To simulate, {name!r} cannot be both a node and the group of a group term.")
            count = min(self.group_counts.get(name, DEFAULT_GROUP_COUNT), row_count)
            labels = pd.Index([f"{name} {number}" for number in range(1, count + 1)], object)
            columns[name] = pd.Categorical.from_codes(rng.permutation(row_count) % count, labels)
        return columns

    def record_values(self, nodes: Sequence[Node], values: Floats, rng: np.random.Generator) -> dict[str, Column]:
        """Censor `values`, `(replicate, variable, row)`, and add measurement error, in place.

        Returns the columns of bounds and indicators, each `(row,)`.
        """
        columns: dict[str, Column] = {}
        for index, node in enumerate(nodes):
            if isinstance(error := self.standard_errors.get(node.name, 0.0), str):
                raise ModelError(f"To simulate, the standard error of {node.name} must be a number, not a column.")
            if error:
                values[:, index] += error * rng.standard_normal(values[:, index].shape)
            if isinstance(node.family, Censored):
                fraction = self.censored_fractions.get(node.name, DEFAULT_CENSORED_FRACTION)
                columns |= _censor_values(node.family, values[:, index], fraction, rng)
        return columns

    def attach_labels(self, data: Dataset) -> Dataset:
        """Return `data` as reading its table would give it: more than two labels make a category."""
        if not self.labels:
            return data
        data = data._derive(context=replace(data.context, labels=dict(self.labels)))
        for name in (name for name, labels in self.labels.items() if len(labels) > 2 and data.replicates == 1):
            data = convert_to_category(data, name)
        return data


def _censor_values(family: Censored, values: Floats, fraction: float, rng: np.random.Generator) -> dict[str, Column]:
    """`values` is `(replicate, row)`. A random bound is another row's value, so it censors half of the time."""
    columns = {}
    for option, source in family.options.items():
        is_lower, bound = option == "lower", source
        if isinstance(source, str):
            if len(values) > 1:
                raise ModelError(f"Replicates cannot share the censoring column {source!r}.")
            is_bounded = rng.random(values.shape[1]) < 2 * fraction
            extreme = values.min() - np.ptp(values) if is_lower else values.max() + np.ceil(np.ptp(values))
            bound = np.where(is_bounded, rng.choice(values[0], values.shape[1]), extreme)
            is_censored = 1.0 * (values[0] >= bound)
            columns[source] = {"event": 1 - is_censored, "censored": is_censored}.get(option, bound)
        (np.maximum if is_lower else np.minimum)(values, bound, out=values)
    return columns
