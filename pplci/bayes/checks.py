"""Checks of a posterior: the pointwise log-likelihood, predictive checks, and dependence on the prior."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import chdtri

from pplci.arrays import Floats, Ints
from pplci.bayes.draws import Draws
from pplci.bayes.sampling import PosteriorSample
from pplci.compiler.unobserved import has_latent_factors
from pplci.data.sample import Sample
from pplci.errors import BudgetError, UnsolvedError
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.simulation.interventions import Do

MAX_POINTWISE_SIZE = 250_000_000
"""The limit on draws times observations, which take 2 GB."""
_REPLICATE_COUNT = 200
"""Enough for two-sided p-values down to 0.01."""
_MAX_REPLICATED_OBSERVATIONS = 2_000
"""The predictive check uses a random subset of this size from each regime."""
_PREDICTIVE_CHECK_COLUMNS = ["regime", "variable", "statistic", "observed", "low", "high", "pvalue"]

type _Replicates = Iterator[tuple[int, str, Floats, Floats]]
"""A regime, a variable, its observed values, and their replicates by `(replicate, row)`."""


def check_pointwise_size(draw_count: int, observation_count: int) -> None:
    """Raise `BudgetError` if the pointwise log-likelihood would take too much memory."""
    if draw_count * observation_count > MAX_POINTWISE_SIZE:
        raise BudgetError(f"Draws times rows is past the limit of {MAX_POINTWISE_SIZE:,}. Use fewer draws.")


def compute_pointwise_log_likelihood(sample: PosteriorSample) -> Floats:
    """Return `(draw, observation)`: the joint log density of the variables without a hard intervention."""
    check_pointwise_size(len(sample.draws.weights), len(sample.problem.data))
    if sample.regression_draws:
        return sample.regression_draws.compute_log_likelihood(sample.problem)
    if sample.groups is None or sample.is_gaussian:
        return compute_gaussian_log_likelihood(sample.problem, sample.draws)
    from pplci.bayes.model_draws import compute_row_log_likelihood

    return compute_row_log_likelihood(sample.problem, sample.groups["posterior"])


def compute_gaussian_log_likelihood(problem: Problem, draws: Draws) -> Floats:
    """The closed form of `compute_pointwise_log_likelihood`, which also serves draws from different graphs."""
    data = problem.data
    total = np.zeros((len(draws.weights), len(data)))
    for regime in track_progress(range(len(data.regimes)), "Scoring rows", len(data.regimes)):
        system = draws.build_systems(problem.model, data, regime)
        row_indices = np.flatnonzero(data.rows.codes == regime)
        values = data.rows.values[:, :, row_indices]
        correlated_variables, errors = system.get_correlated_errors()[0], {}
        for variable in np.flatnonzero(~data.hard[regime]).tolist():
            means = system.intercepts[:, variable, None] + system.weights[:, :, variable] @ values[0]
            means += draws.compute_offsets(data, regime, variable, row_indices)
            scale = system.scales[:, variable, None]
            standardized = (values[0, variable] - means) / scale
            total[:, row_indices] -= (standardized**2 + np.log(2 * np.pi * scale**2)) / 2
            if variable in correlated_variables:
                errors[variable] = standardized
        if system.correlations is not None and errors:
            total[:, row_indices] += _compute_copula_log_density(system.correlations, errors)
    return total


def _compute_copula_log_density(correlations: Floats, errors: dict[int, Floats]) -> Floats:
    """Return the Gaussian copula's log density, `(draw, observation)`, of standardized `errors` given by variable."""
    submatrix = correlations[:, list(errors)][:, :, list(errors)]
    quadratic_form = np.linalg.inv(submatrix) - np.eye(len(errors))
    log_density = -np.linalg.slogdet(submatrix).logabsdet[:, None] / 2
    for (row, row_errors), (column, column_errors) in product(enumerate(errors.values()), repeat=2):
        log_density = log_density - quadratic_form[:, row, column, None] * row_errors * column_errors / 2
    return log_density


def run_predictive_check(question: Question, sample: PosteriorSample) -> pd.DataFrame:
    """Replicate each regime, with its intervention values and covariates, and compare means and standard deviations."""
    data, alpha = sample.problem.data, question.alpha
    rng = np.random.default_rng(question.random_seed)
    draw_indices = np.linspace(0, len(sample.draws.weights) - 1, _REPLICATE_COUNT).astype(int)
    replicate = _replicate_gaussian_model if sample.is_gaussian else _replicate_compiled_model
    replicate, records = _replicate_regressions if sample.regression_draws else replicate, []
    for regime, name, observed_values, replicated_values in replicate(sample, draw_indices, rng):
        for statistic_name, statistic in (("mean", np.mean), ("sd", np.std)):
            observed, replicated = float(statistic(observed_values)), statistic(replicated_values, axis=1)
            low, high = np.quantile(replicated, [alpha / 2, 1 - alpha / 2])
            pvalue = _compute_two_sided_pvalue(observed, replicated)
            records.append((str(data.regimes[regime]), name, statistic_name, observed, low, high, pvalue))
    return pd.DataFrame(records, columns=_PREDICTIVE_CHECK_COLUMNS)


def _draw_regime_rows(data: Sample, regime: int, rng: np.random.Generator) -> Ints:
    return rng.permutation(np.flatnonzero(data.rows.codes == regime))[:_MAX_REPLICATED_OBSERVATIONS]


def _replicate_gaussian_model(sample: PosteriorSample, draw_indices: Ints, rng: np.random.Generator) -> _Replicates:
    data, thinned = sample.problem.data, sample.draws.select(draw_indices)
    for index, regime in enumerate(track_progress(data.regimes, "Predicting", len(data.regimes))):
        row_indices = _draw_regime_rows(data, index, rng)
        observed_values = data.rows.values[0][:, row_indices]
        offsets = [thinned.compute_offsets(data, index, node, row_indices) for node in range(len(data.variables))]
        system, arms = thinned.build_systems(sample.problem.model, data, index), [Do(regime.targets, len(row_indices))]
        replicated_values = system.draw_values(arms, _REPLICATE_COUNT, rng, observed_values, np.stack(offsets, 1))
        for variable in np.flatnonzero(~data.hard[index]):
            yield index, data.variables[variable], observed_values[variable], replicated_values[:, variable]


def _replicate_regressions(sample: PosteriorSample, draw_indices: Ints, rng: np.random.Generator) -> _Replicates:
    assert sample.regression_draws is not None
    for regime in range(len(sample.problem.data.regimes)):
        rows = _draw_regime_rows(sample.problem.data, regime, rng)
        for replicates in sample.regression_draws.replicate_rows(sample.problem, draw_indices, regime, rows, rng):
            yield regime, *replicates


def _replicate_compiled_model(sample: PosteriorSample, draw_indices: Ints, rng: np.random.Generator) -> _Replicates:
    from pplci.bayes.model_draws import replicate_columns

    assert sample.groups is not None
    data = sample.problem.data
    rows_by_regime = [_draw_regime_rows(data, regime, rng) for regime in range(len(data.regimes))]
    checked_rows = np.concatenate(rows_by_regime)
    columns = replicate_columns(sample.problem, sample.groups["posterior"], draw_indices, checked_rows, rng)
    # The values that are neither missing nor censored are a selection, which need not follow the mechanism.
    parents = {parent for node in sample.problem.nodes for parent in node.parents}
    censored = (node.name for node in sample.problem.nodes if node.family.uncensored is not node.family)
    selected = parents.intersection((*data.imputed_names, *censored))
    names = [name for name in data.variables if name not in selected]
    for regime, name in product(range(len(data.regimes)), names):
        is_used = (data.rows.codes[checked_rows] == regime) & ~np.isnan(columns[name][0])
        if is_used.any():
            yield regime, name, data.rows.values[0, data.index(name), checked_rows[is_used]], columns[name][:, is_used]


def _compute_two_sided_pvalue(observed: float, replicated: Floats) -> float:
    """The observed value counts as one more replicate, so the p-value is never 0."""
    tail_count = min((replicated <= observed).sum(), (replicated >= observed).sum())
    return min(2 * (tail_count + 1) / (len(replicated) + 1), 1.0)


def describe_prior_dependence(question: Question) -> str | None:
    """Return a note if latent confounders leave the first pair's effect unidentified or weakly identified."""
    problem, (cause, outcome) = question.problem, question.pairs[0].tolist()
    is_confounded = problem.model.has_latent_variables and not has_latent_factors(problem.model)
    if not is_confounded or not problem.knowledge.possible_ancestor_matrix[cause, outcome]:
        return None
    from pplci.likelihood.latent import LatentLikelihood, build_latent_profile

    likelihood = LatentLikelihood(problem)
    if not likelihood.is_identified(cause, outcome):
        return (
            "With these hidden causes the effect is not identified, so its posterior rests on the prior, however "
            "many rows there are. The confidence set is the whole line."
        )
    objective, effect = likelihood.build_effect(cause, outcome)
    try:
        profile = build_latent_profile(objective, effect, likelihood.find_maxima(objective))
        statistic_at_infinity = min(profile.asymptotic_deviances)
    except UnsolvedError:
        statistic_at_infinity = 0.0
    if statistic_at_infinity > chdtri(1 + likelihood.count_restrictions(cause, outcome), question.alpha):
        return None
    return (
        "These rows identify the effect only weakly, so the ends of the credible set rest on the prior. The "
        "confidence set is unbounded."
    )
