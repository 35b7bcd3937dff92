"""The values of one pair's confidence set, and those that it computes on first use."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from pplci.answers.answer import Piece
from pplci.answers.diagnostics import MeanDifferences, Route
from pplci.answers.overlap import Overlap
from pplci.answers.point_estimates import EstimateSummary, summarize_estimates
from pplci.answers.provenance import ASYMPTOTIC, FINITE_SAMPLE, NO_GUARANTEE, MethodCallbacks, Provenance
from pplci.arrays import Floats
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import NotApplicableError, PplciError
from pplci.estimators.sensitivity import ConfounderStrength
from pplci.methods.method import Method
from pplci.problem.question import Question
from pplci.results.diagnosis import DeferredCheck
from pplci.value_set import ValueSet


@dataclass(frozen=True, repr=False)
class PairInference(ValueSet):
    """What was inferred about one pair. `ConfidenceSet` adds the output formats, and documents the fields."""

    cause: str
    outcome: str
    method: str
    alpha: float
    pieces: tuple[Piece, ...]
    notes: tuple[str, ...]
    converged: bool
    threshold: float | None
    question: Question = field(compare=False)
    solver: Method = field(compare=False)
    provenance: Provenance = field(compare=False)
    _callbacks: MethodCallbacks = field(compare=False)
    # Last, so that `==` runs the check only if all other fields are equal.
    _check: DeferredCheck

    @property
    def _working_set(self) -> ValueSet:
        """The set on the scale of `Estimand.evaluate`."""
        if not self.null_value:
            return self
        endpoints = self.question.estimand.from_reported_scale(np.array(self.intervals, float)).tolist()
        return ValueSet([(low, high) for low, high in endpoints], self.structural_zero)

    @cached_property
    def _estimates(self) -> EstimateSummary:
        return summarize_estimates(self._working_set, self.provenance.diagnostics, self.is_partially_identified)

    @property
    def is_partially_identified(self) -> bool:
        """Whether the set allows for a declared bound on confounding, so that no single estimate represents it."""
        return bool(self.question.model.confounding_bound and self.provenance.diagnostics.robustness)

    @property
    def estimate(self) -> float | None:
        """The point estimate, or None where the plausible structures disagree or do not identify the effect.

        They agree if their estimates lie within a quarter of a standard error. A structural zero beside an interval
        is a disagreement. Alone, it gives `null_value`.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> round(pplci.effect(data, "dose", "response").estimate, 1)
        0.4
        >>> pplci.effect(data, "response", "dose", pplci.Model(tiers=[["dose"], ["response"]])).estimate
        0.0
        >>> pplci.effect(data, "age", "dose").estimate is None
        True
        """
        consensus = self._estimates.consensus
        return consensus and float(self.question.estimand.to_reported_scale(np.array(consensus.value)))

    @property
    def standard_error(self) -> float | None:
        """The standard error of `estimate`, or None without one. A ratio's is that of its logarithm.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> round(pplci.effect(data, "dose", "response").standard_error, 1)
        0.1
        """
        consensus = self._estimates.consensus
        return consensus and float(consensus.standard_error)

    @property
    def estimate_range(self) -> tuple[float, float] | None:
        """The least and the greatest estimate under the plausible structures that have a path, or None.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> [round(value, 2) for value in pplci.effect(data, "age", "dose").estimate_range]
        [0.04, 0.04]
        """
        if self._estimates.value_range is None:
            return None
        low, high = self.question.estimand.to_reported_scale(np.array(self._estimates.value_range)).tolist()
        return low, high

    @property
    def means(self) -> tuple[float, float] | None:
        """The outcome's mean with the cause set to each value of the contrast, in the estimand's population.

        It is None for a slope, without an `estimate`, and for a method that estimates only the effect.

        Examples
        --------
        >>> data = pplci.read("examples/cohort.csv", covariates=["sex", "age", "education"], cluster="clinic")
        >>> control, treated = pplci.effect(data, "quit", "gain", "quit -> gain").means
        >>> round(treated - control)
        3
        """
        consensus = self._estimates.consensus
        if consensus is None or consensus.means is None:
            return None
        return float(consensus.means[0]), float(consensus.means[1])

    @property
    def overlap(self) -> Overlap | None:
        """How well the two arms overlap, under the least favourable adjustment set that was fitted.

        It has `effective_sample_sizes` (controls, treated), `propensity_range`, `is_poor`, `supported_populations`,
        and `to_frame()`, the covariate balance table. It is None unless the default method adjusted a comparison of
        two arms.

        Examples
        --------
        >>> data = pplci.read("examples/cohort.csv", covariates=["sex", "age", "education"], cluster="clinic")
        >>> overlap = pplci.effect(data, "quit", "gain", "quit -> gain").overlap
        >>> overlap.is_poor, list(overlap.to_frame().columns)
        (False, ['covariate', 'before', 'after_propensity', 'after'])
        """
        return self.provenance.diagnostics.overlap

    @property
    def model_check(self) -> ModelCheck:
        """Whether any permitted graph explains the data: `failed`, `pvalue`, and the `reason` if there is no check.

        It is computed on first use, once for all the sets of one call.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response").model_check.failed
        False
        """
        return self._check.result

    @property
    def route(self) -> str:
        """Under "auto", one of "graph", "experiment", "two-stage" and "ancestral". Otherwise the method's name.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response").route, pplci.effect(data, "age", "response").route
        ('experiment', 'two-stage')
        """
        return self.provenance.route

    @property
    def strategy(self) -> str | None:
        """How a declared graph identified the effect, or None on another route.

        One of "adjustment", "experiment", "instrument", "front door", "no path" and "not identified".
        """
        strategy = self.provenance.strategy
        return None if strategy is None else strategy.kind.value

    @property
    def guarantee(self) -> str:
        """One of "finite-sample", "asymptotic" and "none". The first is not claimed for clearly non-normal errors."""
        provenance, question = self.provenance, self.question
        # Only an exact guarantee under normal errors depends on the model check, which is costly.
        if provenance.guarantee != FINITE_SAMPLE or not provenance.is_built_in or not question.model.gaussian:
            return provenance.guarantee
        check = self.model_check
        if provenance.regression_route is None:
            return NO_GUARANTEE if check.not_normal else FINITE_SAMPLE
        is_causal_node = question.knowledge.get_causal_nodes(*question.pairs[0])
        is_non_normal = any(is_causal_node[question.data.index(name)] for name in check.not_normal)
        return ASYMPTOTIC if is_non_normal or check.failed or check.dependent_rows else FINITE_SAMPLE

    @property
    def shifts(self) -> MeanDifferences | None:
        """The experiment's mean differences in the `cause` and the `outcome`, each as `estimate`, `low` and `high`.

        `between` says which rows are compared. It is None unless the set is from an experiment that has
        controls or exactly two intervention values.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response").shifts.between
        'the treated rows less the control rows'
        """
        experiment = self.provenance.diagnostics.experiment
        return None if experiment is None else experiment.mean_differences

    @property
    def robustness_value(self) -> float | None:
        """How strong an unmeasured confounder would have to be for the set to contain `null_value`.

        It is the confounder's partial R-squared with both the cause and the outcome. It is 0 if the set contains that
        without confounding, and None if the set is not based on adjustment.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> graph = "age -> dose -> marker -> response; age -> response; dose -> response"
        >>> round(pplci.effect(data, "marker", "response", graph).robustness_value, 2)
        0.22
        """
        robustness = self.provenance.diagnostics.robustness
        if robustness is None:
            return None
        return 0.0 if self.structural_zero else robustness.value

    @cached_property
    def strongest_adjuster(self) -> ConfounderStrength | None:
        """The adjustment variable that removes the most bias, as a benchmark for `robustness_value`, or None."""
        robustness = self.provenance.diagnostics.robustness
        return robustness and self._callbacks.find_strongest_adjuster(self.question, robustness)

    @cached_property
    def pvalue(self) -> float:
        """The p-value of "no effect": it is below alpha exactly when the set at 1 - alpha excludes `null_value`.

        So it is 1 if every level keeps the structural zero. An experiment gives it in closed form. Any other set is
        recomputed at several levels, on first use, and then the least value that is reported is 1e-12.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "dose", "response").pvalue < 0.05, pplci.effect(data, "age", "response").pvalue < 0.05
        (True, False)
        """
        closed_form = self._closed_form_pvalue
        return self._callbacks.compute_pvalue(self.question, self._working_set) if closed_form is None else closed_form

    @property
    def _closed_form_pvalue(self) -> float | None:
        diagnostics = self.provenance.diagnostics
        # On any other route, the set may be the union of an experiment's and a further one.
        is_experiment_only = self.route == "experiment" and diagnostics.route in (None, Route.EXPERIMENT)
        return diagnostics.experiment.pvalue if diagnostics.experiment and is_experiment_only else None

    @property
    def excess(self) -> float:
        """For an outer set, the fraction by which it may be wider than the exact one. Otherwise 0.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> pplci.effect(data, "age", "response").excess
        0.0
        """
        return self.provenance.diagnostics.excess

    @property
    def rows_by_regime(self) -> dict[str, int]:
        """The number of observations, by the name of their regime."""
        return self.question.data.rows_by_regime

    @property
    def assumptions(self) -> list[str]:
        """The assumptions that the guarantee needs, one clause each."""
        return self.provenance.list_assumptions(None)

    def profile(self, values: ArrayLike) -> Floats:
        """The test statistic at each effect. Those at or below `threshold` form the intervals.

        Parameters
        ----------
        values
            Finite effects, in any shape. Ratios must be positive.

        Returns
        -------
        numpy.ndarray
            In the shape of `values`. It is infinite where no permitted order gives that effect, minus
            infinity where the data allow no test, and NaN where a solve failed.

        Raises
        ------
        NotApplicableError
            If the method inverts no test.
        PplciError
            If a value is not finite, or a ratio is not positive.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> result = pplci.effect(data, "dose", "response", method="lrt")
        >>> (result.profile([0.1, 0.5]) <= result.threshold).tolist()
        [False, True]
        """
        compute_profile = self._callbacks.compute_profile
        if compute_profile is None:
            raise NotApplicableError(f"The method {self.method!r} inverts no test, so it has no profile.")
        effects = np.asarray(values, float)
        effects = self.question.estimand.from_reported_scale(effects)
        if not np.isfinite(effects).all():
            raise PplciError(f"The effects to profile must be finite{' and positive' if self.null_value else ''}.")
        if not effects.size:
            return effects
        # `only` makes a copy, so that this result does not retain the search's tables.
        statistic = compute_profile(self.question.only(0), effects.ravel())
        return statistic.reshape(effects.shape)
