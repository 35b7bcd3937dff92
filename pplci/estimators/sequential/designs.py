"""The design of each stage of a regression sequence: its observations, and the terms that are always fitted."""

import itertools
from typing import NamedTuple

import numpy as np

from pplci.answers.assumptions import join_names
from pplci.arrays import Floats, Mask
from pplci.data.sample import Observations
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, CauseBasis, compute_spline_columns, find_arms, find_ties
from pplci.estimators.adaptive.contrast import Comparison, NotIdentifiedError, resolve_comparison
from pplci.estimators.adaptive.fit import EffectDesign
from pplci.estimators.adaptive.population import list_categorical_covariates, select_population
from pplci.estimators.effect import MIN_POPULATION_SIZE
from pplci.estimators.nuisance import add_nuisance_terms
from pplci.estimators.ols import Design, RegressionSpec, build_design
from pplci.estimators.outliers import exclude_outliers
from pplci.estimators.sequential.settings import Settings
from pplci.estimators.sequential.stage import StageDesign
from pplci.graph.mediation import RegressionSequence, Stage
from pplci.model.estimand import TotalEffect
from pplci.problem.problem import Problem

_MAX_INTERACTION_ORDER = 3
"""Of the products of earlier causes that are always fitted."""


class SequenceDesign(NamedTuple):
    stages: list[StageDesign]
    population: Floats
    """`(observation,)`, with sum 1."""
    slope_step: float
    """The change in the cause over which an average slope is estimated, and otherwise 1."""
    population_restriction: str | None
    notes: tuple[str, ...]


class SequenceDesigner:
    """For one replicate."""

    def __init__(self, problem: Problem, sequence: RegressionSequence, outcome: int, settings: Settings) -> None:
        self._problem, self._stages, self._outcome, self._settings = problem, sequence.stages, outcome, settings
        self._offsets, self._notes = problem.summary.shift[0], list[str]()
        is_large = problem.data.counts[sequence.population_regimes].sum() >= MIN_POPULATION_SIZE
        self._population_regimes = sequence.population_regimes if is_large else self._stages[0].regimes
        regimes = np.any([self._population_regimes, *(stage.regimes for stage in self._stages)], axis=0)
        is_used = self._stages[-1].adjustment_set.copy()
        is_used[[self._stages[-1].cause, outcome]] = True
        self._columns = is_used.cumsum() - 1
        self._observations: Observations = problem.select_observations(regimes, np.flatnonzero(is_used))

    def build(self) -> SequenceDesign:
        """Raises `NotIdentifiedError`."""
        self._drop_outliers()
        observations, samples = self._observations, list[StageDesign]()
        self._weights = np.ones(len(observations.codes)) if observations.weights is None else observations.weights
        self._in_population = self._population_regimes[observations.codes]
        self._is_supported = np.ones((self._problem.variable_count, len(observations.codes)), bool)
        """By cause: where it has a value at which the later stages can predict."""
        for stage in reversed(self._stages):
            sample, comparison = self._build_stage(stage)
            samples.insert(0, sample)
        samples = self._add_nuisance_terms(samples)
        first = samples[0].design
        population = select_population(first, list_categorical_covariates(first), comparison, self._in_population)
        if population.adoption:
            raise NotIdentifiedError(f"The covariates determine {first.names[-1]}, as in staggered adoption.")
        weights, notes = self._weights * population.is_member, tuple(dict.fromkeys(self._notes))
        return SequenceDesign(samples, weights / weights.sum(), comparison.slope_step, population.restriction, notes)

    def _get_values(self, variable: int) -> Floats:
        return self._observations.values[0, self._columns[variable]]

    def _build_design(self, cause: int, adjustment_set: Mask) -> Design:
        outcomes, adjusted = np.array([self._outcome]), np.flatnonzero(adjustment_set)
        spec = RegressionSpec(cause, outcomes, adjusted, self._population_regimes, np.zeros(1, int))
        values = self._observations.values[:, self._columns[spec.list_variables(cause)]]
        return build_design(self._problem, spec, self._observations._replace(values=values))

    def _drop_outliers(self) -> None:
        """The last stage has every variable."""
        stage, is_kept = self._stages[-1], np.ones(len(self._observations.codes), bool)
        design = self._build_design(stage.cause, stage.adjustment_set)
        sample, notes = exclude_outliers(EffectDesign(design, is_kept, is_kept, 0.0, np.zeros(1)), None)
        self._observations = self._observations.select(sample.is_fitted)
        self._notes += notes

    def _resolve_comparison(self, cause: int, is_fitted: Mask) -> Comparison:
        values, offset, name = self._get_values(cause), self._offsets[cause], self._problem.data.variables[cause]
        contrast = self._settings.contrasts.get(cause, (offset, offset))
        if not is_fitted.any() or not np.ptp(values[is_fitted]):
            raise NotIdentifiedError(f"{name} does not vary in the rows that identify the effect.")
        if self._settings.is_linear:
            ends = np.array(contrast or (offset, offset + 1)) - offset
            return Comparison(TotalEffect(), CauseBasis.build_linear(values, ends), is_fitted)
        if contrast is None or contrast[0] != contrast[1]:
            return resolve_comparison(TotalEffect(contrast), values, offset, name, is_fitted)
        # The search needs a contrast. The chains use only its first end.
        others = values[is_fitted & ~find_ties(values, np.array(contrast[:1]) - offset)[0]]
        second = float(np.quantile(others, 0.5, method="lower")) + offset
        if find_arms(values[is_fitted]) is None:
            second = float(max(np.quantile(others, [0.25, 0.75]) + offset, key=lambda each: abs(each - contrast[0])))
        return resolve_comparison(TotalEffect((contrast[0], second)), values, offset, name, is_fitted)

    def _build_stage(self, stage: Stage) -> tuple[StageDesign, Comparison]:
        settings, modifiers = self._settings, np.flatnonzero(stage.modifiers).tolist()
        is_fitted = stage.regimes[self._observations.codes] & self._is_supported[stage.cause]
        comparisons = {}
        for cause in [*(each for each in modifiers if each in settings.contrasts), stage.cause]:
            comparison = comparisons[cause] = self._resolve_comparison(cause, is_fitted & self._is_supported[cause])
            is_fitted = comparison.is_fitted
            if comparison.at_contrast is not None:
                self._is_supported[cause] &= comparison.at_contrast.any(axis=0)
        basis, adjustment_set, population = comparison.basis, stage.adjustment_set.copy(), self._in_population
        factors, terms = list[Floats](), list[Floats]()
        if len(comparisons) > 1 and not settings.is_linear:
            self._require_settings_observed(comparisons, is_fitted)
            factors, terms = _build_earlier_cause_terms(comparisons, is_fitted, adjustment_set)
        elif modifiers and not settings.is_linear:
            factors, terms = self._build_mediator_terms(modifiers, comparison)
            if settings.contrasts[stage.cause] is None:
                values = self._get_values(stage.cause)
                ends = np.average(values, weights=self._weights * population) + np.array([0, comparison.slope_step])
                basis = CauseBasis.build_spline(values, ends, is_fitted)
            elif comparison.at_contrast is not None:
                population = comparison.at_contrast[0]
        design, shape = self._build_design(stage.cause, adjustment_set), (-1, len(is_fitted))
        design = design._replace(fixed_terms=np.vstack((design.fixed_terms[0], np.reshape(terms, shape)))[None])
        selects_terms = not settings.is_linear and (design.adjustment_matrix.size > 0 or comparison.has_spline)
        arguments = np.reshape(factors, shape), self._weights * population, selects_terms
        return StageDesign(design, basis, is_fitted, *arguments), comparison

    def _require_settings_observed(self, comparisons: dict[int, Comparison], is_fitted: Mask) -> None:
        """The values of the discrete causes must occur together, or their interaction would be assumed."""
        for end in (0, 1):
            is_match, values = is_fitted, []
            for cause, comparison in comparisons.items():
                if comparison.at_contrast is not None and (contrast := self._settings.contrasts[cause]):
                    is_match = is_match & comparison.at_contrast[end * (contrast[0] != contrast[1])]
                    values.append(f"{self._problem.data.variables[cause]} = {contrast[end]:g}")
            if not is_match.any():
                raise NotIdentifiedError(f"No row that identifies the effect has {join_names(values)}.")

    def _build_mediator_terms(self, mediators: list[int], comparison: Comparison) -> tuple[list[Floats], list[Floats]]:
        """The standardized mediators, and the nonlinear terms of their splines."""
        factors, terms = list[Floats](), list[Floats]()
        is_fitted, names = comparison.is_fitted, self._problem.data.variables
        for mediator in mediators:
            values = self._get_values(mediator)
            if comparison.at_contrast is not None:
                reference = values[comparison.at_contrast[0] & self._stages[0].regimes[self._observations.codes]]
                compared = values[comparison.at_contrast[1] & is_fitted]
                if not np.ptp(compared) and (reference != compared[0]).any():
                    raise NotIdentifiedError(
                        f"{names[mediator]} is constant at the contrast's second value of "
                        f"{names[self._stages[0].cause]}, so no row shows the outcome there at its other values."
                    )
            if not np.ptp(values[is_fitted]):
                raise NotIdentifiedError(f"{names[mediator]} does not vary in the rows that identify the effect.")
            factors.append((values - values[is_fitted].mean()) / values[is_fitted].std())
            terms += list(compute_spline_columns(factors[-1], factors[-1][is_fitted]))
        return factors, terms

    def _add_nuisance_terms(self, samples: list[StageDesign]) -> list[StageDesign]:
        """The cluster gets fixed effects in all stages or in none, as a stage without them could not average them."""
        data, times = self._problem.data, self._observations.times
        if not data.has_dependent_rows:
            return samples
        is_declared = (self._problem.declared or self._problem.model).confounding == "none"

        def protect_stage(stage: Stage, sample: StageDesign, with_clusters: bool) -> tuple[Design, tuple[str, ...]]:
            is_unconfounded = is_declared or bool(data.targeted[stage.regimes, stage.cause].any())
            design = sample.design if with_clusters else sample.design._replace(clusters=None)
            design, notes = add_nuisance_terms(design, data, times, sample.is_fitted, is_unconfounded)
            return design._replace(clusters=sample.design.clusters), notes

        pairs = list(zip(self._stages, samples, strict=True))
        protected = [protect_stage(*pair, with_clusters=True) for pair in pairs]
        if len({design.fixed_effect_name for design, _ in protected}) > 1:
            protected = [protect_stage(*pair, with_clusters=False) for pair in pairs]
            self._notes.append(
                f"Rows with different {data.cluster_name} are compared, so nothing they share may confound."
            )
        self._notes += [note for _, notes in protected for note in notes]
        return [sample._replace(design=design) for sample, (design, _) in zip(samples, protected, strict=True)]


def _build_earlier_cause_terms(
    comparisons: dict[int, Comparison], is_fitted: Mask, adjustment_set: Mask
) -> tuple[list[Floats], list[Floats]]:
    """The products of the earlier causes; and those with their splines. The last comparison is the stage's own.

    A discrete cause that determines the stage's own is removed from `adjustment_set`, as setting one sets the other.
    """
    *earlier, (_, own) = comparisons.items()
    linear, splines = [], list[Floats]()
    for cause, comparison in earlier:
        if own.at_contrast is not None and comparison.at_contrast is not None:
            is_equal = (own.at_contrast[1] == comparison.at_contrast[1])[is_fitted]
            if is_equal.all() or not is_equal.any():
                adjustment_set[cause] = False
                continue
        linear.append(comparison.basis.columns[LINEAR_CAUSE])
        splines += list(comparison.basis.columns[LINEAR_CAUSE + 1 : comparison.basis.required_count])
    orders = range(1, _MAX_INTERACTION_ORDER + 1)
    products = [np.prod(each, axis=0) for order in orders for each in itertools.combinations(linear, order)]
    return products, products[len(linear) :] + splines
