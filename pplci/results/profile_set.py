"""The confidence sets that `profile_likelihood` returns."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pplci.answers.model_answer import ModelAnswer
from pplci.arrays import Floats
from pplci.errors import NotApplicableError, PplciError, suggest_name
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries, Headline, Table, Title
from pplci.results import profile_messages
from pplci.results.base import PlottableResult, Result
from pplci.results.messages import format_confidence_level
from pplci.value_set import ValueSet, to_json_number

_PROFILE_POINTS = 41
_DENSITY_POINTS = 200


@dataclass(frozen=True, repr=False)
class ProfileSet(PlottableResult, ValueSet):
    """The values of one scalar of a PyMC model that the data do not rule out. `profile_likelihood` returns one.

    `value in result` tests a value, and printing the result explains it. `plot` is `plot_profile`.

    Attributes
    ----------
    intervals
        The lower and upper endpoint of each interval. They are sorted and disjoint, and may be infinite.
    structural_zero, null_value
        False and 0, as no graph is involved.
    name
        The variable, with its coordinates if it is an element.
    method
        "lrt" or "split".
    alpha
        The set misses the truth with at most this probability: asymptotically for "lrt", and at any size for "split".
    estimate, standard_error
        The maximum-likelihood estimate from all the data, and its Wald standard error. None if no maximum was found.
    threshold
        The critical value of the statistic that `profile` returns.
    roles
        By name, how each variable of the model entered the likelihood.
    converged
        False if a solve failed, and the set is therefore wider than the exact one.
    notes
        What limits the set, and any reason to doubt its threshold.
    credible_interval
        The posterior's equal-tailed interval at the same level, or None without `idata`.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     successes = pm.Binomial("successes", 20, pm.Beta("p", 1, 1), observed=0)
    >>> result = pplci.profile_likelihood(model, "p")
    >>> result.text, 0 in result, result.roles["p"]
    ('[0.000, 0.092]', True, 'maximized, with no prior')
    """

    name: str
    method: str
    alpha: float
    estimate: float | None
    standard_error: float | None
    threshold: float
    roles: dict[str, str]
    converged: bool
    notes: list[str]
    credible_interval: tuple[float, float] | None
    _answer: ModelAnswer

    @classmethod
    def from_answer(cls, answer: ModelAnswer) -> Self:
        """Wrap a method's answer. Users call `profile_likelihood`."""
        return cls(
            answer.intervals,
            False,
            answer.name,
            answer.method,
            answer.alpha,
            answer.estimate,
            answer.standard_error,
            answer.threshold,
            dict(answer.roles),
            answer.failure is None,
            [*profile_messages.list_set_notes(answer), *profile_messages.list_threshold_notes(answer)],
            profile_messages.compute_credible_interval(answer),
            answer,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle omits the compiled model."""
        return vars(self) | {"_answer": self._answer._replace(compute_statistics=None)}

    def profile(self, values: ArrayLike) -> Floats:
        """The test statistic at each of `values`. The set holds those at which it is at most `threshold`.

        Parameters
        ----------
        values
            Values of the variable.

        Returns
        -------
        numpy.ndarray
            Of the shape of `values`. It is NaN where no maximum was found, as outside the variable's range.

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 1.0])
        >>> pplci.profile_likelihood(model, "mu").profile([0, 2, 3]).round(3)
        array([ 4.,  4., 16.])
        """
        if self._answer.compute_statistics is None:
            raise NotApplicableError("This result has no profile, as no maximum was found or it was unpickled.")
        grid = np.asarray(values, float)
        return self._answer.compute_statistics(grid.ravel()).reshape(grid.shape)

    def plot_profile(self, values: ArrayLike | None = None, ax: Canvas = None) -> Axes:
        """Draw the test statistic with its threshold and the set, and any posterior.

        Parameters
        ----------
        values
            The values at which to compute it. By default, a grid that extends slightly beyond the set.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 1.0])
        >>> ax = pplci.profile_likelihood(model, "mu").plot_profile()
        """
        from pplci.report.set_plots import PosteriorRow, compute_axis_limits, plot_profile

        credible = ValueSet([self.credible_interval] if self.credible_interval else [], False)
        if values is None:
            shown = [self, credible]
            if self.estimate is not None and self.standard_error is not None and math.isfinite(self.standard_error):
                # Under separation, the standard error is meaninglessly large.
                spread = min(self.standard_error, abs(self.estimate))
                shown.append(ValueSet([(self.estimate - spread, self.estimate + spread)], False))
            low, high = np.clip(compute_axis_limits(shown, margin=0.25), *self._answer.bounds)
            grid = np.union1d(np.linspace(low, high, _PROFILE_POINTS), self.finite_endpoints)
        elif not (grid := np.sort(np.asarray(values, float).ravel())).size:
            raise PplciError("Give at least one value to profile.")
        posterior = None
        if self._answer.posterior is not None:
            from scipy.stats import gaussian_kde

            draws, points = self._answer.posterior.draws, np.linspace(grid[0], grid[-1], _DENSITY_POINTS)
            posterior = PosteriorRow(credible, 0.0, (points, gaussian_kde(draws)(points)) if np.ptp(draws) else None)
        return plot_profile(
            grid,
            self.profile(grid),
            self,
            critical_value=self.threshold,
            critical_value_label=f"{format_confidence_level(self.alpha)} threshold",
            limits=(grid[0], grid[-1]),
            title=Title(f"Profile likelihood of {self.name}: {self.text}"),
            canvas=ax,
            axis_label=self.name,
            posterior=posterior,
        )

    def _draw(self, ax: Canvas) -> Axes:
        return self.plot_profile(ax=ax)

    def to_dict(self) -> dict[str, Any]:
        """The set and its attributes as plain JSON.

        Returns
        -------
        dict
            An infinite number is the text "-Infinity" or "Infinity".

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 1.0])
        >>> pplci.profile_likelihood(model, "mu").to_dict()["intervals"]
        [[0.02..., 1.97...]]
        """
        fields = {
            "name": self.name,
            "set": self.text,
            "intervals": super().to_dict()["intervals"],
            "estimate": self.estimate and to_json_number(self.estimate),
            "standard_error": self.standard_error and to_json_number(self.standard_error),
            "method": self.method,
            "alpha": self.alpha,
            "credible_interval": self.credible_interval and list(self.credible_interval),
            "roles": self.roles,
            "converged": self.converged,
            "notes": self.notes,
        }
        return self._add_json_header(fields)

    def to_row(self) -> dict[str, Any]:
        """The one row of `to_frame`.

        Returns
        -------
        dict
            A value for each column.

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 1.0])
        >>> pplci.profile_likelihood(model, "mu").to_row()["excludes_zero"]
        True
        """
        row = {"name": self.name, "estimate": self.estimate, "standard_error": self.standard_error, **super().to_row()}
        del row["structural_zero"]
        if self.credible_interval:
            row["posterior_low"], row["posterior_high"] = self.credible_interval
        return row | {"method": self.method, "alpha": self.alpha, "converged": self.converged}

    def to_frame(self) -> pd.DataFrame:
        """The set as a table.

        Returns
        -------
        pandas.DataFrame
            One row. Its `width` is that of the hull, from `hull_low` to `hull_high`.

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 1.0])
        >>> pplci.profile_likelihood(model, "mu").to_frame()[["name", "set"]]
          name           set
        0   mu  [0.02, 1.98]
        """
        return pd.DataFrame([self.to_row()])

    def _describe(self) -> Description:
        headline = Headline(f"{format_confidence_level(self.alpha)} confidence set for {self.name}", self.text)
        entries = [
            *profile_messages.list_value_entries(self._answer),
            *profile_messages.list_model_entries(self._answer),
        ]
        return [headline, Entries([*entries, *profile_messages.list_note_entries(self.notes)])]


class ProfileSets(Result, Sequence[ProfileSet]):
    """A `ProfileSet` for each element of an array, in row-major order. Each holds at its level separately.

    Select one by its position, by a tuple of indices, by its coordinates as in `result["age"]`, or by its name.

    Attributes
    ----------
    name, shape
        Those of the variable.
    sets
        The list of the elements' sets.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model(coords={"arm": ["placebo", "drug"]}) as model:
    ...     cured = pm.Binomial("cured", 50, pm.Uniform("p", dims="arm"), observed=[10, 30])
    >>> result = pplci.profile_likelihood(model, "p")
    >>> len(result), result["drug"].text, result[0].name
    (2, '[0.461, 0.729]', 'p[placebo]')
    """

    def __init__(self, name: str, shape: tuple[int, ...], sets: list[ProfileSet]) -> None:
        self.name, self.shape, self.sets = name, shape, sets

    def __len__(self) -> int:
        return len(self.sets)

    def __iter__(self) -> Iterator[ProfileSet]:
        return iter(self.sets)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return self.sets[np.arange(len(self)).reshape(self.shape)[key]]
        if not isinstance(key, str):
            return self.sets[key]
        by_name = {each.name: each for each in self.sets}
        if (found := by_name.get(key) or by_name.get(f"{self.name}[{key}]")) is None:
            raise KeyError(f"{self.name!r} has no element {key!r}. {suggest_name(f'{self.name}[{key}]', by_name)}")
        return found

    def to_dict(self) -> dict[str, Any]:
        """The sets as plain JSON.

        Returns
        -------
        dict
            The `name`, the `shape`, and under `sets` each element's `ProfileSet.to_dict`.

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     cured = pm.Binomial("cured", 50, pm.Uniform("p", shape=2), observed=[10, 30])
        >>> pplci.profile_likelihood(model, "p").to_dict()["sets"][1]["name"]
        'p[1]'
        """
        sets = [each.to_dict() for each in self]
        return self._add_json_header({"name": self.name, "shape": list(self.shape), "sets": sets})

    def to_frame(self) -> pd.DataFrame:
        """The sets as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each element, as in `ProfileSet.to_frame`.

        Examples
        --------
        >>> import pymc as pm
        >>> with pm.Model() as model:
        ...     cured = pm.Binomial("cured", 50, pm.Uniform("p", shape=2), observed=[10, 30])
        >>> pplci.profile_likelihood(model, "p").to_frame()["estimate"].round(3).tolist()
        [0.2, 0.6]
        """
        return pd.DataFrame([each.to_row() for each in self])

    def _describe(self) -> Description:
        answers = [each._answer for each in self]
        rows = [profile_messages.format_row(answer) for answer in answers]
        notes = itertools.chain(
            *map(profile_messages.list_set_notes, answers), profile_messages.list_threshold_notes(answers[0])
        )
        entries = [*profile_messages.list_model_entries(answers[0]), *profile_messages.list_note_entries(notes)]
        return [
            Headline(f"{format_confidence_level(answers[0].alpha)} confidence sets for each element of {self.name}"),
            Table([list(row.values()) for row in rows], list(rows[0])),
            Entries(entries),
        ]
