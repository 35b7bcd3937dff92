"""Intervention regimes, and the truncated factorization: which mechanisms are active in which regimes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.arrays import Ints, Mask


@dataclass(frozen=True)
class Regime:
    """The intervention under which an observation was made. The default is no intervention."""

    targets: tuple[str, ...] = ()
    """The targets of a hard intervention, which removes their dependence on their parents."""
    soft: tuple[str, ...] = ()
    """The targets of a soft intervention, which keep their parents under a changed mechanism."""
    condition: str = ""
    """Distinguishes soft interventions, which may act differently on the same target."""
    unmeasured: tuple[str, ...] = ()
    """Targets that are not variables. No model describes the observations of such a regime."""

    @property
    def all_targets(self) -> tuple[str, ...]:
        return (*self.targets, *self.soft, *self.unmeasured)

    def __str__(self) -> str:
        parts = [f"do({', '.join(self.targets)})"] if self.targets else []
        if self.soft:
            parts.append(f"{self.condition}: soft({', '.join(self.soft)})")
        if self.unmeasured:
            parts.append(f"unmeasured({', '.join(self.unmeasured)})")
        return " ".join(parts) or "observational"


class MechanismRegimes(NamedTuple):
    """Each variable's observational mechanism, in the variables' order, then one for each soft intervention target."""

    node: Ints
    """`(mechanism,)`: the index of the variable that it generates."""
    regimes: Mask
    """`(mechanism, regime)`: the regimes in which it is active."""

    def format_labels(self, variables: Sequence[str], regimes: Sequence[Regime]) -> list[str]:
        """A name for each mechanism, such as "Mek", or "Mek [u0126]" under a soft intervention."""
        soft_nodes = self.node[len(variables) :]
        soft_regimes = self.regimes[len(variables) :].argmax(axis=1)
        soft_labels = [
            f"{variables[node]} [{regimes[regime].condition}]"
            for node, regime in zip(soft_nodes, soft_regimes, strict=True)
        ]
        return [*variables, *soft_labels]


def find_mechanism_regimes(hard: Mask, soft: Mask) -> MechanismRegimes:
    """`hard` and `soft`, both `(regime, variable)`, are the masks of the intervention targets."""
    regime_count, variable_count = soft.shape
    soft_regimes, soft_nodes = soft.nonzero()
    return MechanismRegimes(
        node=np.concatenate((np.arange(variable_count), soft_nodes)),
        regimes=np.concatenate((~(hard | soft).T, soft_regimes[:, None] == np.arange(regime_count))),
    )
