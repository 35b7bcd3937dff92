"""The arms of a simulated experiment: hard and soft interventions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats
from pplci.data.regime import Regime
from pplci.errors import ModelError, PplciError, check_keywords, require_count
from pplci.names import as_names


class DoValues(NamedTuple):
    """The normal distribution of the values that an intervention gives one target."""

    mean: float
    sd: float


@dataclass(frozen=True, init=False)
class Do:
    """A hard intervention: rows in which some variables are set, whatever their parents are.

    Parameters
    ----------
    targets
        The name or names that are set. With none, the rows are observational.
    rows
        The number of rows.
    mean, sd
        The targets get independent normal values; `sd=0` fixes them at `mean`. Each is one number, or one for
        each target.
    levels
        For one target, in place of those: the values that it is set to, each in an equal fraction of the rows.

    Raises
    ------
    PplciError
        If a target is repeated, or a number is outside its range.

    Examples
    --------
    >>> pplci.Do("dose", 200, mean=5, sd=0)
    Do(targets=('dose',), rows=200, mean=(5.0,), sd=(0.0,))
    >>> pplci.Do(["dose", "age"], 50, mean=[5, 60])
    Do(targets=('dose', 'age'), rows=50, mean=(5.0, 60.0), sd=(1.0, 1.0))
    >>> pplci.Do("lamp", 60, levels=[0, 128, 255])
    Do(targets=('lamp',), rows=60, levels=(0.0, 128.0, 255.0))
    """

    targets: tuple[str, ...]
    rows: int
    mean: tuple[float, ...]
    sd: tuple[float, ...]
    levels: tuple[float, ...] = ()

    @check_keywords
    def __init__(
        self,
        targets: str | Iterable[str],
        rows: int,
        mean: float | Sequence[float] = 0.0,
        sd: float | Sequence[float] = 1.0,
        *,
        levels: Sequence[float] = (),
    ) -> None:
        names, level_values = tuple(as_names(targets)), np.asarray(levels, float).ravel()
        require_count("rows", rows, 0)
        if level_values.size:
            if len(names) != 1 or not np.isfinite(level_values).all():
                raise PplciError("levels must be finite numbers, for an intervention with one target.")
            mean, sd = level_values.mean(), level_values.std()
        vars(self).update(  # The dataclass is frozen.
            targets=names,
            rows=rows,
            mean=_broadcast_to_targets("mean", mean, len(names)),
            sd=_broadcast_to_targets("sd", sd, len(names)),
            levels=tuple(level_values.tolist()),
        )
        if min(self.sd, default=0) < 0 or len(set(names)) < len(names):
            raise PplciError("An intervention needs distinct targets, and an sd that is not negative.")

    def __repr__(self) -> str:
        values = f"levels={self.levels}" if self.levels else f"mean={self.mean}, sd={self.sd}"
        return f"Do(targets={self.targets}, rows={self.rows}, {values})"


@dataclass(frozen=True, init=False)
class Soft:
    """A soft intervention: rows in which some variables have modified mechanisms, but still depend on their parents.

    Parameters
    ----------
    targets
        The name or names whose mechanisms are modified.
    rows
        The number of rows.
    shift, gain
        Each target's location becomes `gain * location + shift`.
    noise
        The factor on the scale of each target's noise.

    Raises
    ------
    PplciError
        If there is no target, or `noise` is not positive.

    Examples
    --------
    >>> knockdown = pplci.Soft("X1", 100, shift=-2, noise=0.5)
    >>> len(pplci.simulate(pplci.Model.load("M2.1"), 300, knockdown))
    400
    """

    targets: tuple[str, ...]
    rows: int
    shift: float
    gain: float
    noise: float

    @check_keywords
    def __init__(
        self, targets: str | Iterable[str], rows: int, shift: float = 1.0, gain: float = 1.0, noise: float = 1.0
    ) -> None:
        require_count("rows", rows, 0)
        vars(self).update(targets=tuple(as_names(targets)), rows=rows, shift=shift, gain=gain, noise=noise)
        if not self.targets or not noise > 0:
            raise PplciError("A soft intervention needs a target, and a positive noise.")


Arm = Do | Soft
"""The observations of an experiment that receive the same intervention."""


def convert_arms(value: Arm | Iterable[Arm], option_name: str) -> list[Arm]:
    """Return one arm or several as a list. An error refers to them as `option_name`."""
    arms = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(arm, Do | Soft) for arm in arms):
        raise ModelError(f"{option_name} must be pplci.Do or pplci.Soft objects, such as [Do('dose', 200)].")
    return arms


def draw_intervention_values(arm: Do, target: str, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """Draw the values that `arm` gives `target`. The last axis of `shape` is the observation."""
    index = arm.targets.index(target)
    # An arm with `levels` advances the generator too, so that compared designs have common random numbers.
    values = rng.normal(arm.mean[index], arm.sd[index], shape)
    return np.broadcast_to(np.resize(arm.levels, shape[-1]), shape) if arm.levels else values


def build_regime(arm: Arm, arm_index: int, variables: tuple[str, ...]) -> Regime:
    """Hard arms with the same targets have the same regime. Each soft arm has its own, named by `arm_index`."""
    targets = tuple(name for name in variables if name in arm.targets)
    return Regime(targets) if isinstance(arm, Do) else Regime(soft=targets, condition=f"soft {arm_index}")


def _broadcast_to_targets(option_name: str, value: float | Sequence[float], target_count: int) -> tuple[float, ...]:
    values = np.atleast_1d(np.asarray(value, float))
    if values.shape not in ((1,), (target_count,)) or not np.isfinite(values).all():
        raise PplciError(f"{option_name} must be a finite number, or one for each of {target_count} targets.")
    return tuple(np.broadcast_to(values, target_count).tolist())
