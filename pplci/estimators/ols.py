"""Build the design of a regression from a problem's observations, and fit it by ordinary least squares.

The first axis of every array is the batch of replicates.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints, Mask
from pplci.data.covariates import CovariateMatrix
from pplci.data.sample import Observations
from pplci.estimators.estimate import CLASSICAL, SANDWICH, Estimate, compute_moments
from pplci.estimators.rare_events import compute_rare_event_variance, get_event_sizes
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.numerics.sandwich import FactoredCovariance, adjust_for_leverage
from pplci.problem.problem import Problem

MIN_SUBSAMPLE_DF = 200
"""A subsample with fewer sandwich degrees of freedom lacks the influential observations, as with a rare treatment."""


class RegressionSpec(NamedTuple):
    """The variables and the observations of a regression. Variables and replicates are given by index."""

    regressor: int
    outcomes: Ints
    adjustment_variables: Ints
    regimes: Mask
    replicates: Ints
    instrumented: int | None = None
    """If the regressor is an instrument: the cause, which is one more response after the outcomes."""

    def list_variables(self, *others: int) -> Ints:
        """The columns that `build_design` expects: the adjustment variables, any `others`, then the responses."""
        first_stage = [] if self.instrumented is None else [self.instrumented]
        return np.array([*self.adjustment_variables.tolist(), *others, *self.outcomes.tolist(), *first_stage], int)


class Design(NamedTuple):
    """The arrays of a batch of regressions."""

    regressor: Floats
    """`(batch, observation)`: the cause, or an instrument for it. Its coefficient is the one that is estimated."""
    adjustment_matrix: Floats
    """`(batch, variable, observation)`. The adaptive fit may add functions and products of these."""
    fixed_terms: Floats
    """`(batch, term, observation)`: the intercept, and other terms that are never expanded."""
    responses: Floats
    """`(batch, response, observation)`."""
    event_size: Floats
    """`(batch, response)`: the size of one event, for a binary or count response, and otherwise 0."""
    names: tuple[str, ...]
    """Of the adjustment variables, and last of the regressor."""
    fixed_effect_codes: Ints | None = None
    clusters: Ints | None = None
    """Both `(observation,)`, with contiguous codes."""
    weights: Floats | None = None
    """`(observation,)`: sampling weights."""
    sources: tuple[str, ...] = ()
    """For each adjustment variable, the column that it comes from. The indicators of one covariate share theirs."""
    fixed_effect_name: str = ""

    def add_covariates(self, covariates: CovariateMatrix, clusters: Ints | None) -> Design:
        """Adjust for the `covariates` of these observations, and allow for dependence within their `clusters`."""
        return self._replace(
            adjustment_matrix=_append_columns(self.adjustment_matrix, covariates.expandable_columns),
            fixed_terms=_append_columns(self.fixed_terms, covariates.fixed_columns),
            names=(*self.names[:-1], *covariates.expandable_names, self.names[-1]),
            sources=(*self.names[:-1], *compress(covariates.dense_sources, covariates.is_expandable)),
            fixed_effect_name=covariates.absorbed_name or "",
            fixed_effect_codes=covariates.absorbed,
            clusters=clusters,
        )

    def select(self, items: Ints | slice) -> Design:
        """Some `items` of the batch."""
        batched_fields = ("regressor", "adjustment_matrix", "fixed_terms", "responses", "event_size")
        return self._replace(**{name: getattr(self, name)[items] for name in batched_fields})


def build_design(
    problem: Problem,
    spec: RegressionSpec,
    observations: Observations,
    regressor: Floats | None = None,
    fixed_terms: Floats | None = None,
) -> Design:
    """`observations` has the columns of `spec.list_variables`.

    The default `regressor` is the column after the adjustment variables, and the default `fixed_terms` the intercept.
    """
    values, names = observations.values, problem.data.variables
    adjustment_count, outcome_count = len(spec.adjustment_variables), len(spec.outcomes)
    responses = values[:, -outcome_count - (spec.instrumented is not None) :]
    # A first stage gets no rare-event correction, since only the outcome's coefficient is tested.
    event_size = np.zeros(responses.shape[:2])
    event_size[:, :outcome_count] = get_event_sizes(problem, spec.outcomes)[spec.replicates]
    if fixed_terms is None:
        fixed_terms = np.ones((len(values), int(problem.model.intercept), values.shape[2]))
    design = Design(
        regressor=values[:, adjustment_count] if regressor is None else regressor,
        adjustment_matrix=values[:, :adjustment_count],
        fixed_terms=fixed_terms,
        responses=responses,
        event_size=event_size,
        names=tuple(names[variable] for variable in (*spec.adjustment_variables.tolist(), spec.regressor)),
        weights=observations.weights,
    )
    return design.add_covariates(observations.covariates, observations.clusters)


def _append_columns(columns: Floats, covariates: Floats) -> Floats:
    """`covariates` has no batch axis, as a dataset with covariates has one replicate."""
    return np.concatenate((columns, covariates[None]), axis=1) if len(covariates) else columns


class OlsFit(NamedTuple):
    estimate: Estimate
    basis: OrthonormalBasis


def fit_ols(design: Design) -> OlsFit:
    """Regress the responses on the fixed terms, the adjustment variables and the regressor, in that order."""
    terms = np.concatenate((design.fixed_terms, design.adjustment_matrix, design.regressor[:, None]), axis=1)
    basis = OrthonormalBasis.from_terms(terms, design.fixed_effect_codes, weights=design.weights)
    responses = basis.scale_rows(design.responses)
    coordinates = basis.compute_coordinates(responses)
    residuals = basis.compute_residuals(responses, coordinates)
    residual_df = terms.shape[2] - basis.rank
    return OlsFit(estimate_last_slope(design, basis, coordinates[:, :, -1], residuals, residual_df), basis)


def estimate_last_slope(
    design: Design, basis: OrthonormalBasis, coordinates: Floats, residuals: Floats, residual_df: Ints
) -> Estimate:
    """The coefficient of the last term of `basis`. `coordinates`, `(batch, response)`, are on its vector.

    `residuals`, `(batch, response, observation)`, is overwritten. `residual_df` is `(batch,)`.
    """
    # By Frisch-Waugh-Lovell, the weights are the regressor's residual over its squared norm.
    is_identified = basis.norms[:, -1] > 0
    norm = np.where(is_identified, basis.norms[:, -1], 1.0)[:, None]
    adjustment = adjust_for_leverage(basis, design.clusters)
    df = np.fmax(np.array((residual_df, adjustment.df)), 1.0)[:, :, None]
    classical = compute_moments(FactoredCovariance(residuals)) / (norm * norm * df[CLASSICAL])
    influence = np.multiply(residuals, (adjustment.weights / norm)[:, None], out=residuals)
    estimate = Estimate.from_influence(coordinates / norm, influence, design.clusters, classical, df)
    if design.event_size.any():
        squares = (basis.scale_rows(basis.vectors[:, -1]) / norm) ** 2
        error_variance = estimate.variance[SANDWICH] / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)
        max_weight = np.sqrt(squares.max(axis=1, keepdims=True))
        estimate.variance[SANDWICH] += compute_rare_event_variance(max_weight, design.event_size, error_variance)
    estimate.variance[:, ~is_identified | (residual_df < 1)] = np.inf
    estimate.variance[SANDWICH, adjustment.is_unbounded] = np.inf
    return estimate if design.weights is None else estimate.keep_sandwich()
