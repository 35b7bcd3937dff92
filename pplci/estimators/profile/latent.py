"""The `Specialization` for a linear Gaussian graph with latent confounders. docs/mathematics.md has the argument."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import chdtrc, chdtri

from pplci.answers.candidates import Candidates, Inversion, Unconstrained
from pplci.arrays import Mask
from pplci.data.resampling import SplitStatistics, summarize_split
from pplci.data.statistics import reduce_to_error_contrasts
from pplci.errors import UnsolvedError, format_names
from pplci.estimators.profile.specialization import (
    ZERO_HELD_OUT_LIKELIHOOD,
    Estimates,
    MaximumLikelihood,
    ProfileCandidates,
    build_linear_estimates,
)
from pplci.likelihood.latent import LatentLikelihood, build_latent_profile, count_observations_and_columns
from pplci.likelihood.profile import Profile
from pplci.problem.problem import Problem
from pplci.problem.question import Question
from pplci.structure.orders import iterate_dag_zeros

_NOT_IDENTIFIED = "With these latent confounders, no number of such rows would identify the effect."
_WEAKLY_IDENTIFIED = "The graph identifies the effect, but these rows do so only weakly, as with a weak instrument."


def invert_lrt(question: Question) -> Inversion:
    return _invert_test(question, None, float(chdtri(1, question.alpha)))


def invert_split_test(question: Question, evaluation_mask: Mask, critical_value: float) -> Inversion:
    return _invert_test(question, evaluation_mask, critical_value)


def _invert_test(question: Question, evaluation_mask: Mask | None, critical_value: float) -> Inversion:
    """Without an `evaluation_mask`, this is the likelihood-ratio test on all observations."""
    get_replicate = lru_cache(maxsize=1)(question.problem.select_replicate)

    def test_pair(replicate: int, pair_index: int, max_statistic: float) -> Candidates:
        problem, (cause, outcome) = get_replicate(replicate), question.pairs[pair_index].tolist()
        likelihood = problem.memoize(LatentLikelihood)
        pair_question, replicates = question.about(np.array([pair_index])), np.array([replicate])
        if not likelihood.is_identified(cause, outcome):
            return Unconstrained(pair_question, replicates, _NOT_IDENTIFIED, is_pair_note=True)
        min_statistic, deviance_inflation = 0.0, 1.0
        try:
            if evaluation_mask is None:
                profile, max_deviance = _build_lrt_profile(likelihood, cause, outcome, question.alpha)
                deviance_inflation = max_deviance / critical_value  # The statistic is rescaled to 1 df.
            else:
                profile, min_statistic = _build_split_profile(problem, cause, outcome, evaluation_mask)
        except UnsolvedError as error:
            return Unconstrained(pair_question, replicates, error)
        scale = likelihood.standardization.scale
        return ProfileCandidates(
            profile,
            replicate,
            (cause, outcome),
            min_statistic,
            max_statistic,
            deviance_inflation=deviance_inflation,
            effect_scale=float(scale[outcome] / scale[cause]),
            unbounded_note=_WEAKLY_IDENTIFIED,
        )

    def generate_candidates(max_statistic: float) -> Iterator[Candidates]:
        yield from iterate_dag_zeros(question)
        has_path = question.knowledge.possible_ancestor_matrix[*question.pairs.T]
        for replicate in range(question.data.replicates):
            for pair_index in np.flatnonzero(has_path).tolist():
                yield test_pair(replicate, pair_index, max_statistic)

    return Inversion(critical_value, generate_candidates, depends_on_critical_value=False)


def _build_lrt_profile(likelihood: LatentLikelihood, cause: int, outcome: int, alpha: float) -> tuple[Profile, float]:
    """Also return the greatest deviance that is not rejected, corrected for small samples and weak identification."""
    objective, effect = likelihood.build_effect(cause, outcome)
    counts, column_counts = count_observations_and_columns(objective)
    if (counts < 2 * column_counts + 2).any():
        min_count = 2 * column_counts.max() + 2
        raise UnsolvedError(f"The likelihood ratio needs {min_count} rows for each set of targets here.")
    profile = build_latent_profile(objective, effect, likelihood.find_maxima(objective))
    correction = float((counts / (counts - column_counts - 1)).max())
    restriction_count = likelihood.count_restrictions(cause, outcome)
    strength = min(profile.asymptotic_deviances) / correction
    return profile, correction * compute_conditional_critical_value(restriction_count, strength, alpha)


def _build_split_profile(problem: Problem, cause: int, outcome: int, evaluation_mask: Mask) -> tuple[Profile, float]:
    """Also return the statistic at the profile's maximum. It is valid however weak the identification is."""
    likelihood = problem.memoize(LatentLikelihood)
    objective, effect = likelihood.build_effect(cause, outcome)
    summary = reduce_to_error_contrasts(summarize_split(problem.data, evaluation_mask))
    training, evaluation = (
        objective.replace_summary(likelihood.standardization.transform(problem.apply_intercept_option(half)))
        for half in SplitStatistics.from_interleaved(summary)
    )
    held_out = evaluation.evaluate(likelihood.find_maxima(training)[0].point)
    if not np.isfinite(held_out):
        raise UnsolvedError(ZERO_HELD_OUT_LIKELIHOOD)
    profile = build_latent_profile(evaluation, effect, likelihood.find_maxima(evaluation))
    return profile, 2 * (held_out - profile.max_log_likelihood)


def compute_conditional_critical_value(restriction_count: int, strength: float, alpha: float) -> float:
    """Return the c that Q + c R / max(strength, c) exceeds with probability `alpha`.

    Q and R are independent chi-squares, with 1 and `restriction_count` df. With instrumental variables this is the
    conditional likelihood-ratio test's critical value, if `strength` is the profile's greatest deviance.
    """
    lower_bound, upper_bound = chdtri([1, 1 + restriction_count], alpha)
    if not restriction_count or strength <= upper_bound:
        return float(upper_bound)

    def compute_excess_size(critical_value: float) -> float:
        def evaluate_integrand(root_q: float) -> float:
            density = np.sqrt(2 / np.pi) * np.exp(-(root_q**2) / 2)
            return density * chdtrc(restriction_count, strength * (1 - root_q**2 / critical_value))

        # R matters only in a thin boundary layer below Q = c, which quadrature over the whole range would miss.
        layer_start = np.sqrt(critical_value * max(1 - chdtri(restriction_count, 1e-12) / strength, 0.0))
        return chdtrc(1, critical_value) + quad(evaluate_integrand, layer_start, np.sqrt(critical_value))[0] - alpha

    return float(brentq(compute_excess_size, lower_bound * (1 - 1e-9), upper_bound * (1 + 1e-6)))


def maximize_likelihood(problem: Problem) -> MaximumLikelihood:
    """Maximize each district separately. Among equally good parameters, return those found from least squares."""
    likelihood, mechanism_count = LatentLikelihood(problem), len(problem.mechanisms.node)
    coefficients, covariance = np.zeros((mechanism_count, problem.variable_count + 1)), np.zeros((mechanism_count,) * 2)
    is_identified, log_likelihood = np.ones(coefficients.shape, bool), 0.0
    districts = likelihood.errors.districts
    for district in np.unique(districts):
        objective = likelihood.build_objective(districts == district)
        if not len(objective.counts):
            continue
        point, value, converged = likelihood.find_maxima(objective)[0]
        if not converged:
            node_names = likelihood.format_node_names(objective)
            raise UnsolvedError(f"The optimizer found no maximum of the likelihood of {node_names}.")
        members, count = objective.errors.mechanisms, objective.coefficient_count
        indices = members[objective.coefficient_members], objective.coefficient_columns
        cholesky, null_space = objective.compute_cholesky(point[count:]), likelihood.compute_null_space(objective)
        coefficients[indices], covariance[np.ix_(members, members)] = point[:count], cholesky @ cholesky.T
        is_identified[indices] = [null_space.is_identified(gradient) for gradient in np.eye(count, len(point))]
        log_likelihood += value

    # Undo the standardization. The first mechanisms are the variables' own.
    (mean, scale), own = likelihood.standardization, slice(problem.variable_count)
    weights = coefficients[own, 1:] * scale[:, None] / scale
    intercepts = mean + scale * coefficients[own, 0] - weights @ mean
    covariance = covariance[own, own] * np.outer(scale, scale)
    counts = problem.mechanisms.regimes @ likelihood.summary.counts
    log_likelihood -= float(counts @ np.log(scale)[problem.mechanisms.node])

    names, edges = problem.data.variables, problem.projection.directed
    estimates = {
        names[node]: build_linear_estimates(
            problem, edges, node, weights[node], intercepts[node], covariance[node, node]
        )
        for node in np.flatnonzero(problem.mechanisms.regimes[own] @ problem.data.counts).tolist()
    }
    bidirected: dict[tuple[str, str], Estimates] = {
        (names[first], names[second]): {"covariance": float(covariance[first, second])}
        for first, second in np.argwhere(np.triu(problem.projection.bidirected))
    }
    notes = _list_fit_notes(problem, is_identified[own, 1:])
    return MaximumLikelihood(log_likelihood, edges, estimates, notes, bidirected)


def _list_fit_notes(problem: Problem, is_identified: Mask) -> list[str]:
    """`is_identified` is `(to, from)`, for the edges' weights."""
    names = problem.data.variables
    notes = ["Latent confounders are integrated out. They appear as covariances, and in the variances and weights."]
    if unidentified := [f"{names[source]} -> {names[target]}" for target, source in np.argwhere(~is_identified)]:
        notes.append(
            f"NOT IDENTIFIED: the weights of {format_names(unidentified)} are arbitrary. Others fit exactly as "
            "well, with other intercepts, variances and covariances."
        )
    if problem.data.has_covariates:
        notes.append("The variances and the log-likelihood are those left after partialling out the covariates.")
    return notes
