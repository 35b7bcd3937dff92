"""Dose-response curves, with simultaneous bands."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pplci.answers.band import Band
from pplci.api.complete_cases import pose_on_complete_cases
from pplci.api.effect import bind_pose_options, solve
from pplci.api.model import Model, as_model
from pplci.api.posterior import build_posterior, compute_posterior_effects
from pplci.api.screen import extract_pair_dataset, requires_screen
from pplci.arrays import Floats
from pplci.bayes.sampling import sample_posterior
from pplci.dataset.dataset import Dataset, ensure_dataset
from pplci.errors import (
    BudgetError,
    DataError,
    NotApplicableError,
    PplciError,
    UnsolvedError,
    check_keywords,
    suggest_name,
)
from pplci.estimators.dose_response import estimate_covariate_error
from pplci.methods import dose_response as curves
from pplci.methods.auto import Auto
from pplci.methods.likelihood_ratio import LikelihoodRatio, SplitLikelihoodRatio
from pplci.methods.runner import METHODS
from pplci.model.estimand import TotalEffect
from pplci.names import clean_name
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.dose_response import Curve, DoseResponse
from pplci.results.posterior import Posterior

_POSTERIOR = "posterior"
_METHOD_NAMES = Auto.name, LikelihoodRatio.name, SplitLikelihoodRatio.name, _POSTERIOR
_MAX_VALUE_COUNT = 500
_DRAW_COUNT, _CHAIN_COUNT = 1000, 4


@check_keywords
def estimate_dose_response(
    data: Dataset,
    cause: str,
    outcome: str,
    model: Model | None = None,
    *,
    values: ArrayLike | None = None,
    method: str = "auto",
    alpha: float = 0.05,
    random_seed: int = 0,
) -> DoseResponse:
    """The curve E[outcome | do(cause = value)], with a band that holds at all `values` at once.

    Parameters
    ----------
    data
        The data, from `read`, `Dataset` or `simulate`.
    cause, outcome
        The names of two numeric variables.
    model
        What is assumed. By default the graph is unknown, and the band is the union over the plausible structures.
    values
        The doses. By default, those observed if they are few, and otherwise a grid from their 2nd to their 98th
        percentile. Outside the observed doses the band is unbounded.
    method
        "auto" needs no declared mechanism, and stays valid if a declared one is wrong. "lrt", "split" and
        "posterior" assume the declared mechanisms, which are linear unless the model says otherwise.
    alpha
        The band misses the curve at some value with at most this probability.
    random_seed
        The seed for the split, or for the posterior's draws.

    Returns
    -------
    DoseResponse

    Raises
    ------
    DataError, ModelError, NotApplicableError, BudgetError, PplciError
        As for `effect`.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do", soft=False)
    >>> table = pplci.estimate_dose_response(data, "dose", "response", values=[4, 1000]).to_frame()
    >>> list(table.columns), table["upper"].lt(float("inf")).tolist()
    (['value', 'estimate', 'lower', 'upper'], [True, False])
    """
    if not isinstance(method, str) or method not in _METHOD_NAMES:
        raise PplciError(f"A curve has no method {method!r}. {suggest_name(str(method), _METHOD_NAMES)}")
    pose = partial(_pose_question, data, (cause, outcome), model, alpha, random_seed)
    return DoseResponse([_estimate_curve(pose, method, _parse_values(values))], {}, alpha)


@check_keywords
def compare_dose_responses(
    data: Dataset,
    cause: str,
    outcome: str,
    model: Model | None = None,
    *,
    values: ArrayLike | None = None,
    alpha: float = 0.05,
    random_seed: int = 0,
) -> DoseResponse:
    """The bands of the default, "lrt", "split" and the posterior, side by side.

    Parameters
    ----------
    data, cause, outcome, model, values, alpha, random_seed
        As for `estimate_dose_response`.

    Returns
    -------
    DoseResponse
        A method that does not apply, or would pass a budget, is in its `skipped` with the reason.

    Raises
    ------
    DataError, ModelError, NotApplicableError, PplciError
        As for `compare`.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> pplci.compare_dose_responses(data, "dose", "response").methods
    ('auto', 'lrt', 'split', 'posterior')
    """
    pose = partial(_pose_question, data, (cause, outcome), model, alpha, random_seed)
    doses, results, skipped = _parse_values(values), list[Curve](), {}
    for method in track_progress(_METHOD_NAMES, "Comparing methods", len(_METHOD_NAMES)):
        try:
            results.append(_estimate_curve(pose, method, results[0].values if results else doses))
        except (BudgetError, NotApplicableError, UnsolvedError) as error:
            skipped[method] = str(error).partition("does not apply: ")[2] or str(error)
    if not results:
        raise NotApplicableError(f"No method applies. {' '.join(f'{name}: {text}' for name, text in skipped.items())}")
    return DoseResponse(results, skipped, alpha, _is_comparison=True)


def _parse_values(values: ArrayLike | None) -> Floats | None:
    if values is None:
        return None
    try:
        doses = np.array(values, float, ndmin=1)
    except TypeError, ValueError:
        doses = np.empty(0)
    if doses.ndim != 1 or not 0 < len(doses) <= _MAX_VALUE_COUNT or not np.isfinite(doses).all():
        raise PplciError(f"values must be a list of 1 to {_MAX_VALUE_COUNT} finite numbers.")
    return doses


def _pose_question(
    data: Dataset, pair: tuple[str, str], model: Model | None, alpha: float, random_seed: int, method: str
) -> Question:
    """The question about one contrast, whose answer says which structures are plausible and what they assume."""
    data, model, cause = ensure_dataset(data), as_model(model), clean_name(pair[0])
    if cause in data.categories:
        raise DataError(f"{cause!r} is a category, so it has no doses. Compare two of its levels with effect.")
    if requires_screen(data, cause, model):
        data, model = extract_pair_dataset(data, pair), Model(confounding="any")
    pose = bind_pose_options(alpha, random_seed, None, "ate", "difference")
    question = pose_on_complete_cases(pose, data, pair, model, METHODS.get(method, METHODS[LikelihoodRatio.name]))
    return replace(question, estimand=TotalEffect(curves.select_contrast(question)))


def _estimate_curve(pose: Callable[[str], Question], method: str, values: Floats | None) -> Curve:
    """`pose` gives the question for a method's name."""
    question = pose(method)
    contrast: ConfidenceSet | Posterior
    if method == Auto.name:
        logged = replace(question, regression_log=[])
        contrast = solve(logged, Auto())[question.names(0)]
        default = curves.DefaultCurve(logged, contrast, contrast.provenance.diagnostics)
        values = curves.select_values(question, default.regimes) if values is None else values
        band = default.estimate_band(values, has_consensus=contrast.estimate is not None)
        if (question.problem.declared_view or question.problem).model.mechanisms:
            # The band needs no likelihood, so it stands where that cannot be fitted.
            with suppress(BudgetError, NotApplicableError, UnsolvedError):
                band = curves.apply_declared_mechanisms(pose(LikelihoodRatio.name), values, band)
    elif method == _POSTERIOR:
        values = curves.select_values(question) if values is None else values
        curve_question = curves.pose_curve(question, values)
        sample = sample_posterior(question, None, _DRAW_COUNT, _CHAIN_COUNT)
        contrast = build_posterior(question, sample)
        draws = compute_posterior_effects(curve_question, sample)
        if sample.is_linear and question.data.has_covariates:
            # A linear system's draws hold the covariates at their sample means, which are estimates too.
            slope = float(np.median(contrast.draws)) / question.estimand.slope_factor
            error = estimate_covariate_error(question.problem, question.pairs[0], slope)
            draws = draws + np.random.default_rng([question.random_seed, 1]).normal(0, error, (len(draws), 1))
        band = Band.from_draws(draws, question.alpha)
    else:
        values = curves.select_values(question) if values is None else values
        question = curves.pose_likelihood_contrast(question, method)
        contrast = solve(question, METHODS[method])[question.names(0)]
        band = curves.estimate_likelihood_band(question, method, contrast, contrast.threshold or np.inf, values)
    return Curve(method, values, curves.restrict_band(question, values, band), contrast)
