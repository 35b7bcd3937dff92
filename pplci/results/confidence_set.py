"""The confidence set for one effect, with its JSON, table, plots and printed form."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pplci.errors import NotApplicableError, PplciError
from pplci.report import Axes, Canvas
from pplci.report.blocks import Description, Entries
from pplci.results import estimand_messages, messages, set_messages
from pplci.results.base import PlottableResult
from pplci.results.inference import PairInference
from pplci.value_set import to_json_number

# A Gaussian profile has a closed form. Any other costs a maximization at each point.
_GAUSSIAN_PROFILE_POINTS = 121
_NUMERIC_PROFILE_POINTS = 25
# Each confounding bound costs a search, which is slow on an unknown graph with many variables.
_FAST_SENSITIVITY_POINTS, _SLOW_SENSITIVITY_POINTS = 21, 5
_MAX_VARIABLES_FOR_FAST_SEARCH = 14
# The range of the largest bound that is plotted by default. Near 1, a set becomes unbounded.
_MIN_LARGEST_BOUND, _MAX_LARGEST_BOUND = 0.1, 0.95


@dataclass(frozen=True, repr=False)
class ConfidenceSet(PlottableResult, PairInference):
    """The effects that the data do not rule out: disjoint intervals, with or without the structural zero.

    `effect` returns one. `value in result` tests an effect, and printing the result explains it.

    `plot` draws intervals as segments, the structural zero as a dot, and an infinite endpoint as an arrowhead.

    Attributes
    ----------
    intervals
        The lower and upper endpoint of each interval. They are sorted and disjoint, and may be infinite.
    structural_zero
        Whether the effect may be exactly `null_value` because no path leads from the cause to the outcome.
    null_value
        The value that means no effect: 0 for a difference, and 1 for a ratio.
    cause, outcome
        The names of the two variables.
    method
        The name of the method.
    alpha
        The set misses the truth with at most this probability, in the sense of `guarantee`.
    pieces
        Each interval as `low` and `high`, with the most plausible `adjustment_sets` behind it, and
        whether there are `more` of those.
    notes
        How the data were preprocessed, and any caveats.
    converged
        False if a solve failed, and the set is therefore wider than the exact one.
    threshold
        The test statistic's critical value, or None if the method inverts no test. See `profile`.
    question
        The `Question` that the method answered.
    solver
        The method itself.
    provenance
        How the set was obtained, as its method declares.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> result = pplci.effect(data, "marker", "response", method="lrt")
    >>> result.text
    '{0} ∪ [0.29, 0.81]'
    >>> 0 in result, 0.1 in result, 0.5 in result
    (True, False, True)
    """

    def to_dict(self, pvalue: bool = False) -> dict[str, Any]:
        """The set, with all that is known of it, as plain JSON.

        Parameters
        ----------
        pvalue
            Whether to compute the `pvalue` even if that needs further solves. Otherwise only an experiment's is given.

        Returns
        -------
        dict
            An infinite endpoint is the text "-Infinity" or "Infinity".

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response", method="lrt").to_dict()["intervals"]
        [[0.26..., 0.69...]]
        """
        pieces = [
            {
                "interval": [to_json_number(piece.low), to_json_number(piece.high)],
                "adjustment_sets": [list(names) for names in piece.adjustment_sets],
                "more": piece.more,
            }
            for piece in self.pieces
        ]
        adjuster, strategy = self.strongest_adjuster, self.provenance.strategy
        fields = {
            "cause": self.cause,
            "outcome": self.outcome,
            **estimand_messages.build_estimand_json(self.question, self),
            **super().to_dict(),
            **estimand_messages.build_estimate_json(self),
            "method": self.method,
            "route": self.route,
            "strategy": self.strategy,
            "identification": strategy and strategy.to_dict(),
            "graph": messages.build_graph_json(self.question.problem, self.outcome),
            "shifts": self.shifts and self.shifts.to_dict(),
            "robustness_value": self.robustness_value,
            "strongest_adjuster": adjuster._asdict() if adjuster else None,
            "pvalue": self.pvalue if pvalue else self._closed_form_pvalue,
            "alpha": self.alpha,
            "guarantee": self.guarantee,
            "pieces": pieces,
            "rows_by_regime": self.rows_by_regime,
            "assumptions": self.assumptions,
            "model_check": self.model_check.to_dict(),
            "converged": self.converged,
            "excess": to_json_number(self.excess),
            "notes": list(self.notes),
            "random_seed": self.question.random_seed,
        }
        return self._add_json_header(fields)

    def to_row(self, pvalue: bool = False) -> dict[str, Any]:
        """The one row of `to_frame`.

        Parameters
        ----------
        pvalue
            As for `to_dict`.

        Returns
        -------
        dict
            A value for each column.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response").to_row()["excludes_zero"]
        True
        """
        effect_pvalue = self.pvalue if pvalue else self._closed_form_pvalue
        check_pvalue = self.model_check.pvalue
        return {
            "cause": self.cause,
            "outcome": self.outcome,
            "method": self.method,
            **super().to_row(),
            "alpha": self.alpha,
            "guarantee": self.guarantee,
            "model_check_pvalue": math.nan if check_pvalue is None else check_pvalue,
            "notes": " ".join(self.notes),
            "route": self.route,
            "robustness_value": math.nan if self.robustness_value is None else self.robustness_value,
            "pvalue": math.nan if effect_pvalue is None else effect_pvalue,
            **estimand_messages.build_estimand_columns(self.question, self),
            **({} if self.question.model.graph is None else {"strategy": self.strategy or ""}),
            **estimand_messages.build_estimate_columns(self),
        }

    def to_frame(self, pvalue: bool = False) -> pd.DataFrame:
        """The set as a table.

        Parameters
        ----------
        pvalue
            As for `to_dict`.

        Returns
        -------
        pandas.DataFrame
            One row. Its `width` is that of the hull, from `hull_low` to `hull_high`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response", method="lrt").to_frame()[["set", "excludes_zero"]]
                      set  excludes_zero
        0  [0.260, 0.699]           True
        """
        return pd.DataFrame([self.to_row(pvalue)])

    def _draw(self, ax: Canvas) -> Axes:
        from pplci.report.set_plots import plot_sets

        return plot_sets([set_messages.build_plot_row(self)], None, set_messages.build_plot_title(self), ax)

    def plot_profile(self, values: ArrayLike | None = None, ax: Canvas = None) -> Axes:
        """Draw the test statistic against the effect, with its threshold.

        Parameters
        ----------
        values
            The effects at which to compute it. By default, a grid that extends slightly beyond the set.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Raises
        ------
        NotApplicableError
            If the method inverts no test.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> ax = pplci.effect(data, "dose", "response", method="lrt").plot_profile()
        """
        from pplci.report.set_plots import compute_axis_limits, plot_profile

        if values is None:
            limits = compute_axis_limits([self], margin=0.25)
            point_count = _GAUSSIAN_PROFILE_POINTS if self.question.model.gaussian else _NUMERIC_PROFILE_POINTS
            # With the endpoints on the grid, the curve meets the critical value exactly where the set ends.
            grid = np.geomspace(*limits, point_count) if self.null_value else np.linspace(*limits, point_count)
            effects = np.union1d(grid, self.finite_endpoints)
        else:
            effects = np.asarray(values, float).ravel()
            if not effects.size:
                raise PplciError("Give at least one effect to profile.")
            limits = effects.min(), effects.max()
        heading = f"{self.route}: the {estimand_messages.format_estimand(self.question, self)}"
        return plot_profile(
            effects,
            self.profile(effects),
            self,
            critical_value=self.threshold or 0.0,
            critical_value_label=f"{messages.format_confidence_level(self.alpha)} threshold",
            limits=limits,
            title=set_messages.build_plot_title(self, heading),
            canvas=ax,
        )

    def plot_sensitivity(self, bounds: ArrayLike | None = None, ax: Canvas = None) -> Axes:
        """Draw the set that `Model(confounding=bound)` gives, as the bound grows.

        Parameters
        ----------
        bounds
            Partial R-squared values in [0, 1). By default, they extend past the robustness value and the strongest
            adjustment variable.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Raises
        ------
        NotApplicableError
            If the set is not based on adjustment.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> ax = pplci.effect(data, "age", "dose").plot_sensitivity([0, 0.05, 0.1])
        """
        from pplci.report.set_plots import plot_sensitivity

        robustness, adjuster = self.provenance.diagnostics.robustness, self.strongest_adjuster
        if robustness is None:
            raise NotApplicableError("Only a set that rests on adjustment has a sensitivity to hidden causes to draw.")
        benchmark = adjuster and (adjuster.name, adjuster.equivalent_bound)
        if bounds is None:
            largest = max(_MIN_LARGEST_BOUND, 1.5 * robustness.value, 1.1 * benchmark[1] if benchmark else 0)
            point_count = _FAST_SENSITIVITY_POINTS if self._has_fast_search else _SLOW_SENSITIVITY_POINTS
            bounds = np.linspace(0, min(largest, _MAX_LARGEST_BOUND), point_count)
        grid = np.asarray(bounds, float).ravel()
        if not grid.size:
            raise PplciError("Give at least one bound.")
        return plot_sensitivity(
            grid,
            self._callbacks.run_with_confounding(self.question, grid.tolist()),
            robustness_value=robustness.value,
            benchmark=benchmark,
            title=set_messages.build_plot_title(self),
            canvas=ax,
        )

    @property
    def _has_fast_search(self) -> bool:
        problem = self.question.problem
        return problem.model.graph is not None or problem.variable_count <= _MAX_VARIABLES_FOR_FAST_SEARCH

    def _describe(self) -> Description:
        entries = [
            *estimand_messages.list_estimate_entries(self),
            *set_messages.list_method_entries(self),
            *messages.list_problem_entries(self.question.problem, self.outcome, self.model_check),
            *set_messages.list_note_entries(self),
        ]
        return [*set_messages.describe_answer(self), Entries(entries)]
