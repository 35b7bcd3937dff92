"""Gaussian latent confounders, integrated out: they leave a covariance between the error terms that they affect.

The covariance is L diag(variances) L', with L unit lower triangular. The entry of L for a confounded pair is a free
parameter, the *coupling*, and the zero covariances of the other pairs determine the rest. This parameterizes the
positive definite matrices with those zeros one to one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from pplci.arrays import Ints, Mask
from pplci.model.families import Tensor
from pplci.problem.problem import Problem


class CorrelatedErrors(NamedTuple):
    """The covariance structure of some mechanisms' error terms. A *member* is an index into `mechanisms`."""

    mechanisms: Ints
    """`(member,)`, in causal order."""
    is_correlated: Mask
    """`(member, member)`, symmetric: the pairs whose errors are correlated."""
    is_active: Mask
    """`(member, regime)`: where each is active. A hard intervention removes a mechanism and its correlations."""

    @classmethod
    def from_problem(cls, problem: Problem) -> CorrelatedErrors:
        """For all mechanisms. That of a soft intervention has the confounders of the mechanism that it replaces."""
        variables, regimes = problem.mechanisms
        order = problem.knowledge.causal_order.argsort()[variables].argsort(kind="stable")
        variables, regimes = variables[order], regimes[order]
        confounded = problem.projection.bidirected
        # Two mechanisms of one variable are never active together, but a zero would constrain their other covariances.
        is_correlated = (confounded | np.diag(confounded.any(axis=0)))[np.ix_(variables, variables)]
        is_observed = regimes @ problem.data.counts > 0
        is_correlated &= is_observed & is_observed[:, None] & ~np.eye(len(variables), dtype=bool)
        return cls(order, is_correlated, regimes)

    def select_members(self, members: Ints | Mask) -> CorrelatedErrors:
        """Return the structure of a subset of the members."""
        return CorrelatedErrors(
            self.mechanisms[members], self.is_correlated[members][:, members], self.is_active[members]
        )

    @property
    def districts(self) -> Ints:
        """`(member,)`: the index of its district (c-component). The likelihood factorizes over districts."""
        return connected_components(self.is_correlated)[1]

    @property
    def pairs(self) -> Ints:
        """`(coupling, 2)`: the later and the earlier member of each correlated pair."""
        return np.argwhere(np.tril(self.is_correlated))

    def group_regimes(self) -> tuple[Mask, Mask]:
        """Group the regimes by their active members. Return the masks `(group, member)` and `(group, regime)`."""
        members, group_by_regime = np.unique(self.is_active.T, axis=0, return_inverse=True)
        nonempty_groups = np.flatnonzero(members.any(axis=1))
        return members[nonempty_groups], nonempty_groups[:, None] == group_by_regime

    def list_correlated_groups(self) -> list[tuple[Ints, Mask]]:
        """Return the active mechanisms and the regimes of each group, in each district with several members."""
        districts, groups = self.districts, []
        for district in np.unique(districts[self.is_correlated.any(axis=0)]):
            errors = self.select_members(districts == district)
            for members, regimes in zip(*errors.group_regimes(), strict=True):
                groups.append((errors.mechanisms[members], regimes))
        return groups

    def compute_lower_entries(
        self, couplings: Sequence[Tensor], variances: Sequence[Tensor]
    ) -> dict[tuple[int, int], Tensor]:
        """Return the structurally nonzero entries of L below the diagonal, from numbers, arrays or tensors."""
        entries: dict[tuple[int, int], Tensor] = {}
        free_entries = {(row, column): couplings[index] for index, (row, column) in enumerate(self.pairs.tolist())}
        for row in sorted({row for row, _ in free_entries}):
            for column in range(row):
                shared = [k for k in range(column) if (row, k) in entries and (column, k) in entries]
                if (row, column) in free_entries:
                    entries[row, column] = free_entries[row, column]
                elif shared:
                    implied_covariance = sum(entries[row, k] * entries[column, k] * variances[k] for k in shared)
                    entries[row, column] = -implied_covariance / variances[column]
        return entries

    def compute_cholesky_factor(self, couplings: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the Cholesky factor, `(..., member, member)`, from `(..., coupling)` and `(..., member)`."""
        lower = np.eye(len(self.is_correlated)) + np.zeros_like(variances)[..., None]
        for (row, column), entry in self.compute_lower_entries(list(couplings.T), list(variances.T)).items():
            lower[..., row, column] = entry
        return lower * np.sqrt(variances)[..., None, :]
