"""Tests of all the variables at once: against the saturated model, for autocorrelation, and of equal variances."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from pplci.arrays import Floats
from pplci.diagnostics.findings import AUTOCORRELATION, UNEQUAL_VARIANCES, Finding, Residuals, adjust_pvalue
from pplci.diagnostics.score_tests import ClippedRegression, GroupComparison
from pplci.likelihood.gaussian.costs import get_error_contrast_costs
from pplci.likelihood.gaussian.goodness_of_fit import compute_lack_of_fit, find_large_regimes, get_kurtosis_inflation
from pplci.numerics.least_squares import OrthonormalBasis
from pplci.problem.problem import Problem
from pplci.problem.row_order import get_autocorrelations

_HEAVY_TAIL_FACTOR = 1.5
"""Above this kurtosis correction, a sample's kurtosis mostly understates the true one, so it is applied twice."""
_AUTOCORRELATION_LEVEL = 1e-4
"""Far below the model check's level, as this raises a warning that no route resolves."""


class SaturatedModelTest(NamedTuple):
    """Every field is `(replicate,)`."""

    pvalue: Floats
    """NaN without degrees of freedom."""
    statistic: Floats
    df: Floats


def compare_with_saturated_model(problem: Problem) -> SaturatedModelTest | None:
    """The best order's likelihood against a separate Gaussian for each regime. It detects many small departures.

    None where the model fits any data of this design.
    """
    data = problem.data
    regimes = find_large_regimes(data) & (~data.hard).any(axis=1)
    if not regimes.any():
        return None
    costs = get_error_contrast_costs(problem, regimes)
    if regimes.sum() == 1 and not data.hard[regimes].any() and costs.likelihood.interchangeable.all():
        return None
    fit = compute_lack_of_fit(costs, data.hard[regimes])
    if (fit.df <= 0).all():
        return None
    correction = get_kurtosis_inflation(problem)
    correction = np.where(correction > _HEAVY_TAIL_FACTOR, correction**2, correction)
    statistic, df = fit.statistic / fit.bartlett_factor / correction, np.maximum(fit.df, 1)
    if data.has_design_effect:
        pvalue = data.design_effect.compute_pvalue(statistic / df, df, np.inf)
    else:
        pvalue = chdtrc(df, statistic)
    return SaturatedModelTest(np.where(fit.df > 0, pvalue, np.nan), statistic, fit.df)


def find_autocorrelation(problem: Problem) -> list[Finding]:
    """Lag-1 autocorrelation of the variables' errors, if neither clusters nor a time are declared."""
    data, (correlation, pvalue) = problem.data, get_autocorrelations(problem)
    variables = np.flatnonzero(pvalue < _AUTOCORRELATION_LEVEL)
    findings = [
        Finding(data.variables[variable], "all", AUTOCORRELATION, pvalue[variable].item(), r**2, f"correlation {r:.2f}")
        for variable, r in zip(variables.tolist(), correlation[variables].tolist(), strict=True)
    ]
    return sorted(findings, key=lambda finding: -finding.size)


def find_unequal_variances(problem: Problem, residuals: dict[str, Residuals]) -> list[Finding]:
    """Levene's test of each variable's errors, in their own units, against all the others'."""
    if not problem.equal_variances or len(residuals) < 2:
        return []
    standard_deviations = problem.subsample.values[0].std(axis=1)
    errors = [fit.residual * standard_deviations[problem.data.index(name)] for name, fit in residuals.items()]
    pooled = np.concatenate(errors)[None, None]
    codes = np.repeat(np.arange(len(errors)), [len(error) for error in errors])
    constant = OrthonormalBasis.from_terms(np.ones_like(pooled))
    comparison = GroupComparison(ClippedRegression(constant, pooled, problem.data.design_effect), codes, len(errors))
    pvalues, sizes = comparison.score_scale()
    pvalues, ratios = adjust_pvalue(pvalues[0], len(errors)), comparison.compute_scale_ratios()[0]
    return [
        Finding(name, "all", UNEQUAL_VARIANCES, float(pvalue), float(size), f"noise {ratio:.2f} times the others'")
        for name, pvalue, size, ratio in zip(residuals, pvalues, sizes[0], ratios, strict=True)
    ]
