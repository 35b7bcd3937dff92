"""The printed parts of a `ProfileSet`."""

import math
from collections.abc import Iterator

import numpy as np

from pplci.answers.model_answer import ModelAnswer
from pplci.report.blocks import Entry
from pplci.results.messages import format_confidence_level, truncate_list
from pplci.results.messages import list_note_entries as list_note_entries
from pplci.value_set import ValueSet, format_interval

_METHODS = {
    "lrt": "lrt: the profile likelihood ratio, with its asymptotic chi-square threshold. It assumes the model.",
    "split": "split: the split likelihood ratio, valid at any sample size. It assumes the model and independent units.",
}
_MAX_LISTED_VARIABLES = 10
_MAX_ENDPOINT_SHIFT = 0.15
"""As a fraction of the set's width. Sampling error and the skewness of a likelihood move an endpoint by less."""


def compute_credible_interval(answer: ModelAnswer) -> tuple[float, float] | None:
    if answer.posterior is None:
        return None
    low, high = np.quantile(answer.posterior.draws, [answer.alpha / 2, 1 - answer.alpha / 2]).tolist()
    return low, high


def _format_estimate(answer: ModelAnswer) -> str:
    return "none" if answer.estimate is None else f"{answer.estimate:.4g}"


def _describe_prior_influence(answer: ModelAnswer) -> tuple[str, str]:
    """Return what rests on the prior, as a table's cell and as a sentence."""
    credible, intervals = compute_credible_interval(answer), answer.posterior and answer.posterior.ratio_intervals
    if credible is None or not intervals:
        return "unknown", "The likelihood was not solved, so the prior's influence is unknown."
    low, high = intervals[0][0], intervals[-1][1]
    if len(intervals) == 1 and (low, high) == answer.bounds:
        return "all", "The data exclude no value, so the posterior's interval rests on the prior."
    if sides := [side for side, end in (("lower", low), ("upper", high)) if math.isinf(end)]:
        limits = f"{' and '.join(sides)} limit{'s' * (len(sides) > 1)}"
        return (
            limits,
            f"The data alone give no {' or '.join(sides)} limit, so the prior supplies the posterior's {limits}.",
        )
    shifts = np.subtract(credible, (low, high)) / (high - low)
    if np.abs(shifts).max() <= _MAX_ENDPOINT_SHIFT:
        return "little", "The posterior agrees with the likelihood alone, so little rests on the prior."
    changes = f"is {1 + shifts[1] - shifts[0]:.0%} as wide as the likelihood-ratio set, and its center is "
    changes += f"{'higher' if shifts.sum() > 0 else 'lower'} by {abs(shifts.mean()):.0%} of that set's width"
    return "some", f"The posterior's interval {changes}. That difference rests on the priors."


def format_row(answer: ModelAnswer) -> dict[str, str]:
    """The cells of one element in a table, by column."""
    row = {"element": answer.name, "estimate": _format_estimate(answer), "set": ValueSet(answer.intervals, False).text}
    if credible := compute_credible_interval(answer):
        row |= {"posterior": format_interval(*credible), "rests on the prior": _describe_prior_influence(answer)[0]}
    return row


def list_value_entries(answer: ModelAnswer) -> Iterator[Entry]:
    is_bounded = np.isfinite(answer.intervals).all() and answer.intervals != [answer.bounds]
    if answer.estimate is not None:
        error = f" (standard error {answer.standard_error:.3g})" if is_bounded else ""
        yield Entry("Estimate", f"{_format_estimate(answer)}{error}, by maximum likelihood")
    if credible := compute_credible_interval(answer):
        yield Entry("Posterior", f"{format_interval(*credible)}, equal-tailed {format_confidence_level(answer.alpha)}")
        yield Entry("Prior", _describe_prior_influence(answer)[1])


def list_model_entries(answer: ModelAnswer) -> Iterator[Entry]:
    yield Entry("Method", _METHODS[answer.method])
    for index, role in enumerate(dict.fromkeys(answer.roles.values())):
        names = [name for name, own_role in answer.roles.items() if own_role == role]
        yield Entry("" if index else "Variables", f"{', '.join(truncate_list(names, _MAX_LISTED_VARIABLES))}: {role}")


def list_set_notes(answer: ModelAnswer) -> Iterator[str]:
    if answer.failure:
        yield f"{answer.failure} So the set for {answer.name} is widened to the limit of its range."
    elif answer.intervals == [answer.bounds]:
        yield f"The data exclude no value of {answer.name}: it is not identified, or only weakly."


def list_threshold_notes(answer: ModelAnswer) -> Iterator[str]:
    if answer.irregularities:
        yield (
            f"The chi-square threshold may give the wrong coverage here: {'; '.join(answer.irregularities)}. "
            'method="split" stays valid.'
        )
