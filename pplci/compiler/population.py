"""The rows over which the g-formula averages: those that represent the population without interventions."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints, Mask
from pplci.problem.problem import Problem


class Population(NamedTuple):
    """An empirical distribution. A *pattern* is a distinct combination of the values that are averaged over."""

    row_indices: Ints
    """`(pattern,)`: one row that has it."""
    weights: Floats
    """`(pattern,)`: the proportion of the population's rows that have it."""
    row_patterns: Ints
    """`(row,)`: the pattern of each row of the sample, or -1 outside the population."""

    @classmethod
    def from_columns(cls, columns: Sequence[np.ndarray], row_mask: Mask) -> Population:
        """Group the rows of `row_mask` by their values in `columns`, each `(row,)`."""
        rows = np.flatnonzero(row_mask)
        codes = np.zeros(len(rows), np.int64)
        for column in columns:
            column_codes, levels = pd.factorize(column[rows])
            codes = pd.factorize(codes * len(levels) + column_codes)[0]
        _, first_rows, counts = np.unique(codes, return_index=True, return_counts=True)
        row_patterns = np.full(len(row_mask), -1)
        row_patterns[rows] = codes
        return cls(rows[first_rows], counts / len(rows), row_patterns)

    @property
    def row_weights(self) -> Floats:
        """`(row,)`: equal within the population, and 0 outside it. They sum to 1."""
        is_member = self.row_patterns >= 0
        return is_member / is_member.sum()

    def subsample(self, max_pattern_count: int) -> Population:
        """Return this population or, if it has more patterns, that of a fixed random subset of its rows."""
        if len(self.weights) <= max_pattern_count:
            return self
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self.row_patterns >= 0))[:max_pattern_count]
        return Population.from_columns([self.row_patterns], np.isin(np.arange(len(self.row_patterns)), rows))


def find_population_rows(problem: Problem, names: Iterable[str]) -> Mask:
    """Return `(row,)`: the rows in which no intervention can have changed the variables `names`."""
    data = problem.data
    is_named = np.isin(data.variables, list(names))
    is_upstream = is_named | problem.knowledge.possible_ancestor_matrix[:, is_named].any(axis=1)
    return ~data.targeted[:, is_upstream].any(axis=1)[data.rows.codes]


def list_covariate_columns(problem: Problem) -> list[np.ndarray]:
    """Return the `(row,)` columns that distinguish the covariates' patterns."""
    covariates = problem.data.covariate_matrix
    return [*covariates.dense, *([] if covariates.absorbed is None else [covariates.absorbed])]
