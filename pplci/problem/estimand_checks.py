"""Complete a question's estimand from the data, and check that the data define it."""

from dataclasses import replace

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError, PplciError, format_names
from pplci.model.counterfactuals import CounterfactualNetwork
from pplci.model.estimand import UNIT_CONTRAST, Contrast, EffectPath
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature

_CONTRAST_ADVICE = "Give contrast=(a, b) (--contrast A B)"


def complete_estimand(question: Question) -> Question:
    """Give two-valued causes the contrast that the estimand needs, and validate the outcomes' range for its scale.

    Call it once the question has its final pairs.
    """
    estimand = question.estimand
    if not len(question.pairs) or (estimand.is_default and question.model.linear):
        return question
    if estimand.contrast is None:
        contrast = _infer_contrast(question)
        # A linear model compares 0 with 1 anyway, and its results state only a contrast that differs.
        if contrast != UNIT_CONTRAST or not question.model.linear:
            question = replace(question, estimand=replace(estimand, contrast=contrast))
    if estimand.null_value:
        _require_outcome_range(question)
    return question


def describe_cross_world_dependence(question: Question) -> str | None:
    """Return why the declared mechanisms do not identify a natural effect, or None. A linear model always does."""
    if not question.estimand.is_natural or question.model.linear or not question.knowledge.has_one_graph:
        return None
    (cause, outcome), scheme = question.names(0), question.estimand.scheme
    names = CounterfactualNetwork(question.problem.nodes, cause, outcome, scheme).list_cross_world_names()
    if not names:
        return None
    return (
        f"{cause!r} affects {format_names(names)}, which confounds a mediator and {outcome!r}, and the model is not "
        "linear in it. No data then identify a natural effect, unless that is among the mediators too."
    )


def is_shift_of_gaussian_model(question: Question) -> bool:
    """Whether the estimand is a linear Gaussian model's response to `Question.shifts`, which has a closed form."""
    return question.model.gaussian and question.estimand.path is not EffectPath.INDIRECT


def get_compound_likelihood_objection(question: Question) -> str | None:
    """Return why `lrt` and `split` cannot give a joint or natural effect, to complete "does not apply:", or None."""
    estimand, features = question.estimand, question.problem.features
    if not estimand.is_compound:
        return None
    options = estimand.format_options()
    if ProblemFeature.LATENT_VARIABLES in features:
        return "with hidden causes it gives only the total effect of one cause"
    if estimand.null_value and question.model.get_node(question.names(0)[1], ()).family.additive:
        return (
            f"for {options} a likelihood needs a graph, and binary, count or positive noise (--noise) for the outcome"
        )
    if ProblemFeature.NO_DECLARED_GRAPH in features and not is_shift_of_gaussian_model(question):
        return f"for {options} it needs a known graph" + " or linear mechanisms and normal noise" * estimand.is_joint
    return None


def _infer_contrast(question: Question) -> Contrast:
    """The two values that all the causes take. In a linear model, a natural effect may be that of a unit change."""
    data, causes = question.data, np.unique(question.pairs[:, 0]).tolist()
    contrasts = {data.variables[cause]: _find_two_values(data, cause) for cause in causes}
    contrast, *others = set(contrasts.values())
    if contrast is not None and not others:
        return contrast
    if question.estimand.averages_over_all and question.estimand.is_difference:
        if question.model.linear:
            return UNIT_CONTRAST
        raise PplciError(f"In a nonlinear model the effect depends on the doses. {_CONTRAST_ADVICE}.")
    numeric = [name for name, values in contrasts.items() if values is None]
    reason = f"there are more in {format_names(numeric)}" if numeric else "the causes do not have the same two"
    advice = ", or list only two-valued causes in causes (--causes)" if len(contrasts) > 1 else ""
    raise PplciError(
        f"{question.estimand.format_options()} compares two values of the cause, but {reason}. "
        f"{_CONTRAST_ADVICE}{advice}."
    )


def _find_two_values(data: Dataset, variable: int) -> Contrast | None:
    if data.variables[variable] in data.binary:
        return UNIT_CONTRAST
    values: Floats = np.empty(0)
    for block in data.blocks():
        values = np.union1d(values, block.values[:, variable])
        if len(values) > 2:
            return None
    return (float(values[0]), float(values[1])) if len(values) == 2 else None


def _require_outcome_range(question: Question) -> None:
    data, estimand = question.data, question.estimand
    outcomes = np.unique(question.pairs[:, 1])
    (min_allowed, max_allowed), (minima, maxima) = estimand.outcome_range, _compute_ranges(data, outcomes)
    for index in np.flatnonzero((minima < min_allowed) | (maxima > max_allowed)):
        requirement = "a non-negative outcome" if np.isinf(max_allowed) else "an outcome in [0, 1]"
        scales = "scale='difference'" + " or 'ratio'" * bool(minima[index] >= 0)
        advice = ", or leave it out of outcomes (--outcomes)" if len(outcomes) > 1 else ""
        raise DataError(
            f"scale={estimand.scale!r} needs {requirement}, but {data.variables[outcomes[index]]!r} ranges from "
            f"{minima[index]:g} to {maxima[index]:g}. Use {scales}{advice}."
        )


def _compute_ranges(data: Dataset, variables: Ints) -> tuple[Floats, Floats]:
    """The minimum and the maximum of each of `variables`."""
    minima, maxima = np.full(len(variables), np.inf), np.full(len(variables), -np.inf)
    for block in data.blocks():
        values = block.values[:, variables]
        minima = np.minimum(minima, values.min(axis=(0, 2), initial=np.inf))
        maxima = np.maximum(maxima, values.max(axis=(0, 2), initial=-np.inf))
    return minima, maxima
