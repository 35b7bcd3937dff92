"""One stage of a regression sequence. Once its terms are selected, its predictions are linear in the response."""

from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.estimators.adaptive.cause_basis import LINEAR_CAUSE, CauseBasis
from pplci.estimators.adaptive.contrast import NotIdentifiedError
from pplci.estimators.adaptive.correction import Correction
from pplci.estimators.adaptive.regression import GrowingRegression
from pplci.estimators.adaptive.search import FINE_SEARCH, OutcomeModel, Term, TermSearch
from pplci.estimators.ols import Design
from pplci.estimators.sequential.settings import UNSET
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import adjust_for_leverage

_NEGLIGIBLE_WEIGHT = 1e-14
"""Relative. An observation with this weight has no effect on the fit, and still gets its predictions."""
_CANCELLATION_TOLERANCE = 1e-6
_OMITTED_TERM_FRACTION = 0.5
"""Terms just below the threshold are taken to have this fraction of the squared bias of those just above it."""


class StageDesign(NamedTuple):
    """All stages have the same observations."""

    design: Design
    basis: CauseBasis
    is_fitted: Mask
    modifiers: Floats
    """`(modifier, observation)`: their products with the cause are in every fit."""
    population: Floats
    """`(observation,)`: approximately the weights with which the earlier stages average the predictions."""
    selects_terms: bool


class StageError(NamedTuple):
    """One stage's part of an estimate's error."""

    influence: Floats
    """`(observation,)`."""
    df: float
    squared_bias: float
    """What terms that narrowly missed selection may add. Infinite if an observation without a residual matters."""


type TermFactors = list[tuple[str, Floats]]
"""The factors of a term that are each a function of one adjustment variable: its name, and `(observation,)` values."""


class _RecordingSearch(TermSearch):
    """It records the factors of the terms that it selects."""

    def record_terms(self, names: Sequence[str], terms: list[TermFactors]) -> None:
        """Append to `terms` from now on. `names` are those of the covariates."""
        self._names, self._terms = names, terms

    @override
    def _add_parents(self, term: Term, own_parent: Term) -> None:
        codes, factors = self._features.codes, [each for each in term.factors if each.feature <= len(self._names)]
        self._terms.append([(self._names[index - 1], np.frombuffer(table)[codes[index]]) for index, table in factors])
        super()._add_parents(term, own_parent)


class StageFit:
    """Arrays of values and weights are `(chain, observation)`, and `ends` is `(chain,)`."""

    def __init__(self, sample: StageDesign, responses: Floats, later_terms: Sequence[TermFactors]) -> None:
        """Select terms for `responses`, `(response, observation)`. Raises `NotIdentifiedError`.

        The responses contain the `later_terms` exactly, so their factors in this stage's variables need no search.
        """
        design, is_fitted = sample.design, sample.is_fitted
        weights = np.where(is_fitted, 1.0, _NEGLIGIBLE_WEIGHT) * (1.0 if design.weights is None else design.weights)
        known = [[values for name, values in term if name in design.names[:-1]] for term in later_terms]
        inherited = [np.prod(factors, axis=0) for factors in known if factors]
        terms = np.vstack((np.ones(len(weights)), design.fixed_terms[0], design.adjustment_matrix[0], *inherited))[None]
        self.terms = list(later_terms)
        """With those that this stage selects."""
        base = OrthonormalBasis.from_terms(terms, design.fixed_effect_codes, weights=weights)
        regression = GrowingRegression(base, sample.basis, responses, sample.population / sample.population.sum())
        name, codes, fitted_count = design.names[-1], design.fixed_effect_codes, int(is_fitted.sum())
        if not regression.cause_terms:
            raise NotIdentifiedError(f"{name} does not vary, given what is adjusted for.")
        for modifier in sample.modifiers:
            if extension := regression.orthonormalize(LINEAR_CAUSE, modifier):
                regression.append(extension)
        capacity = fitted_count - (0 if codes is None else len(np.unique(codes[is_fitted])))
        if capacity <= regression.size:
            raise NotIdentifiedError(f"Too few rows identify the regression on {name}.")

        search, covariates = None, np.ascontiguousarray(design.adjustment_matrix[0])
        if sample.selects_terms:
            arguments = capacity - regression.size, fitted_count, design.clusters, FINE_SEARCH
            search = _RecordingSearch(regression, covariates, *arguments)
            search.record_terms(design.names[:-1], self.terms)
            for response in range(len(responses)):
                search.select_for_outcome(response)
        self._model = OutcomeModel.from_regression(
            regression, capacity - regression.size, search.selections if search else ()
        )
        model_weights, support = regression.weights, search.select_for_balance() if search else np.empty(0)
        correction = Correction.from_added_terms(regression, self._model, support)
        factors = correction.compute_shrinkage(self._model, model_weights, design.clusters, 1.0).factors
        self._shrinkage = np.concatenate((np.ones(self._model.size), factors))
        """`(vector,)`: below 1 for the vectors that were added only for balance."""
        model_vectors = regression.vectors[None, : self._model.size]
        self._basis = base._replace(vectors=model_vectors, leverage=self._model.leverage[None])
        self._regression, self._clusters = regression, design.clusters

    def predict(self, responses: Floats, ends: Ints) -> Floats:
        """The regressions of `responses`, with the cause at these `ends`."""
        regression = self._regression
        scaled = responses * regression.row_scale
        coordinates = scaled @ regression.vectors.T * self._shrinkage
        predictions = self._combine_vectors(coordinates, scaled) / regression.row_scale
        for chain in np.flatnonzero(ends != UNSET):
            cause_values = regression.cause_basis.at_contrast[:, ends[chain]]
            predictions[chain] += regression.predict(coordinates[chain], cause_values)
        return predictions

    def propagate_weights(self, weights: Floats, ends: Ints) -> Floats:
        """The transpose of `predict`: from weights on the predictions to the equivalent ones on the responses."""
        row_scale, coordinates = self._regression.row_scale, self._compute_mean_coordinates(weights, ends)
        return self._combine_vectors(coordinates * self._shrinkage, weights / row_scale) * row_scale

    def compute_error(self, responses: Floats, weights: Floats, ends: Ints) -> StageError:
        """Of the sum, over the chains, of the inner product of `weights` and the predictions of `responses`."""
        regression, model = self._regression, self._model
        scaled, coordinates = responses * regression.row_scale, self._compute_mean_coordinates(weights, ends)
        # Under the prior that gives the shrinkage, the posterior variance is that of these weights.
        weights = self._combine_vectors(coordinates * np.sqrt(self._shrinkage), weights / regression.row_scale)
        contributions = (coordinates * (scaled @ regression.vectors.T)).sum(axis=0)
        squared_bias = sum(contributions[each.vector] ** 2 * each.marginality for each in model.selections)
        residuals = self._basis.compute_residuals(scaled[None])[0]
        if (responses == responses[0]).all():
            weights, residuals = weights.sum(axis=0, keepdims=True), residuals[:1]

        influence, df = np.zeros(weights.shape[1]), float(model.df)
        for chain_weights, chain_residuals in zip(weights, residuals, strict=True):
            if (norm := np.linalg.norm(chain_weights)) > 0:
                adjustment = adjust_for_leverage(self._basis, self._clusters, chain_weights[None] / norm)
                influence += norm * adjustment.weights[0] * chain_residuals
                df = min(df, float(adjustment.df[0]))
        # An observation that is alone at its level has the same weight in each chain, which cancels in a difference.
        total = weights.sum(axis=0)
        is_cancelled = (norm := np.linalg.norm(total)) <= _CANCELLATION_TOLERANCE * np.linalg.norm(weights)
        if not is_cancelled and adjust_for_leverage(self._basis, self._clusters, total[None] / norm).is_unbounded[0]:
            squared_bias = np.inf
        # A term that was the best of many costs the residuals more than one degree of freedom.
        overfitting = 1 + sum(each.statistic * each.marginality for each in model.selections) / model.df
        return StageError(influence * np.sqrt(overfitting), max(df, 1.0), _OMITTED_TERM_FRACTION * squared_bias)

    def _compute_mean_coordinates(self, weights: Floats, ends: Ints) -> Floats:
        """`(chain, vector)`: each vector's weighted sum, with the cause at the chain's end."""
        regression = self._regression
        coordinates = weights / regression.row_scale @ regression.vectors.T
        for chain in np.flatnonzero(ends != UNSET):
            regression.population = weights[chain]
            coordinates[chain] = regression.compute_mean_coordinates()[ends[chain]]
        return coordinates

    def _combine_vectors(self, coordinates: Floats, scaled: Floats) -> Floats:
        """The vectors with these `coordinates`, plus the projection of `scaled` on any fixed effects."""
        return coordinates @ self._regression.vectors + (scaled - self._basis.absorb_fixed_effects(scaled))
