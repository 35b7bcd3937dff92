"""Nonlinear functions of a mediator, which the front door treats as further mediators.

If the outcome's mean is b m + sum(c_k f_k(m)), the cause's effect is b times its effect on m, plus each c_k times its
effect on f_k(m). Each f_k is orthogonal to m given the adjustment set, so b remains the outcome's slope in m.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from pplci.arrays import Floats
from pplci.estimators.adaptive.cause_basis import compute_spline_columns
from pplci.estimators.ols import Design
from pplci.numerics.least_squares import OrthonormalBasis

_INCLUSION_LEVEL = 0.2
"""Of the test of linearity. It is lenient, as an omitted term biases the set and a needless one widens it little."""
_COLLINEARITY_TOLERANCE = 1e-9
_MIN_RESIDUAL_DF = 10


class MediatorTerms(NamedTuple):
    """Linear combinations of one mediator and its spline, in one replicate."""

    observed: Floats
    """`(observation,)`: the values of the mediator that determine its scale and the knots."""
    coefficients: Floats
    """`(term, column)`: of the columns of `_build_columns`."""

    def evaluate(self, values: Floats) -> Floats:
        """`(term, value)`."""
        return self.coefficients @ _build_columns(values, self.observed)

    def replace_response(self, index: int, design: Design) -> Design:
        """From the cause's regression on which the mediator is the response, to that of the term with this `index`."""
        response = self.evaluate(design.responses[0, 0])[index]
        return design._replace(responses=response[None, None], event_size=np.zeros((1, 1)))

    def replace_regressor(self, index: int, design: Design) -> Design:
        """From the outcome's regression on the mediator, to that on the term with this `index`, given the others."""
        terms = self.evaluate(design.regressor[0])
        fixed_terms = np.vstack((design.fixed_terms[0], design.regressor, np.delete(terms, index, axis=0)))
        return design._replace(regressor=terms[index][None], fixed_terms=fixed_terms[None])


def select_mediator_terms(design: Design, basis: OrthonormalBasis) -> list[MediatorTerms | None]:
    """For each replicate, the terms, or None if the response is compatible with being linear in the regressor.

    `basis` is that of the least-squares fit of `design`, whose regressor is the mediator.
    """
    is_identified = basis.norms[:, -1] > 0
    if not is_identified.any():
        return [None] * len(is_identified)
    # An unidentified replicate's regressor may be constant. Any other serves in its place, as it gets no terms.
    mediators = design.regressor[np.where(is_identified, np.arange(len(is_identified)), is_identified.argmax())]
    columns = basis.scale_rows(np.array([_build_columns(values, values) for values in mediators]))
    slopes = basis.compute_coordinates(columns)[:, :, -1]  # (replicate, column)
    splines = basis.compute_residuals(columns[:, 1:])
    residuals = basis.compute_residuals(basis.scale_rows(design.responses))[:, 0]
    eigenvalues, directions = np.linalg.eigh(splines @ splines.mT)
    is_estimable = eigenvalues > _COLLINEARITY_TOLERANCE * np.vecdot(columns, columns).max(axis=1, keepdims=True)
    scores = (directions.mT @ splines @ residuals[:, :, None])[:, :, 0]
    explained = (scores**2 / np.where(is_estimable, eigenvalues, np.inf)).sum(axis=1)
    term_count = is_estimable.sum(axis=1)
    df = residuals.shape[1] - basis.rank - term_count
    with np.errstate(all="ignore"):
        statistic = explained / term_count / (np.maximum(np.vecdot(residuals, residuals) - explained, 0) / df)
    is_selected = is_identified & (df >= _MIN_RESIDUAL_DF) & (fdtrc(term_count, df, statistic) < _INCLUSION_LEVEL)

    selected: list[MediatorTerms | None] = [None] * len(is_selected)
    for replicate in np.flatnonzero(is_selected).tolist():
        is_kept, slope = is_estimable[replicate], slopes[replicate]
        weights = (directions[replicate][:, is_kept] * np.sqrt(df[replicate] / eigenvalues[replicate, is_kept])).T
        selected[replicate] = MediatorTerms(mediators[replicate], np.c_[-weights @ slope[1:] / slope[0], weights])
    return selected


def _build_columns(values: Floats, observed: Floats) -> Floats:
    """`(column, value)`: the standardized mediator, then the nonlinear part of its natural cubic spline."""
    mean, deviation = observed.mean(), observed.std()
    standardized = (values - mean) / deviation
    return np.vstack((standardized, compute_spline_columns(standardized, (observed - mean) / deviation)))
