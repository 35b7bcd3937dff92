"""Text and JSON fields on the estimand, its point estimate and overlap. Each `question` here is about one pair."""

import math
from typing import Any

from pplci.answers.diagnostics import PairDiagnostics, StrategyKind
from pplci.answers.overlap import Overlap
from pplci.model.estimand import EffectPath, Estimand, TargetPopulation, parse_number
from pplci.problem.question import Question
from pplci.report.blocks import Description, Entry, Heading, Paragraph, Table, WarningBlock
from pplci.results.inference import PairInference
from pplci.results.messages import format_confidence_level

_SLOPE, _LOCAL = "slope", "late"
_ESTIMAND_NAMES: dict[str, str] = {
    _SLOPE: "average slope",
    _LOCAL: "local average treatment effect",
    TargetPopulation.ALL: "average treatment effect",
    TargetPopulation.TREATED: "effect on the treated",
    TargetPopulation.CONTROLS: "effect on the controls",
    TargetPopulation.OVERLAP: "overlap-weighted effect",
}
POPULATION_NOUNS = {
    TargetPopulation.ALL: "the rows",
    TargetPopulation.TREATED: "the treated rows",
    TargetPopulation.CONTROLS: "the control rows",
    TargetPopulation.OVERLAP: "the overlap population",
}
_DEFAULT_METHOD = "auto"
_COMPLIANCE_TOLERANCE = 1e-6
_MAX_DECIMALS, _MAX_FIXED_POINT_VALUE = 7, 1e9


# The estimand.


def _classify_estimand(question: Question, diagnostics: PairDiagnostics) -> str:
    """A key of `_ESTIMAND_NAMES`. An instrument identifies the effect only for the units whose cause it changes."""
    is_binary = question.names(0)[0] in question.data.binary
    if not is_binary and question.contrast is None:
        return _SLOPE
    strategy, experiment = diagnostics.strategy, diagnostics.experiment
    has_instrument = strategy and (strategy.kind is StrategyKind.INSTRUMENT or strategy.first_stage_f is not None)
    shifts = experiment.mean_differences if experiment and not experiment.intervention_values_vary else None
    has_noncompliance = is_binary and shifts and abs(abs(shifts.cause.estimate) - 1) > _COMPLIANCE_TOLERANCE
    population = question.estimand.population
    return _LOCAL if population is TargetPopulation.ALL and (has_instrument or has_noncompliance) else population.value


def get_arm_labels(question: Question) -> tuple[str, str] | None:
    """The two values of the cause that are compared, as text. None for a slope."""
    if question.contrast is None and question.names(0)[0] not in question.data.binary:
        return None
    return question.estimand.format_settings(question.names(0)[0], question.data.labels)


def format_estimand(question: Question, result: PairInference | None = None) -> str:
    """Such as "effect of dose on response (average slope)".

    Only the default method's `result` names the kind of average. The others assume a model in which all kinds agree.
    """
    data, (cause, outcome), qualifiers = question.data, question.names(0), []
    diagnostics = PairDiagnostics() if result is None else result.provenance.diagnostics
    is_default_method = result is not None and result.method == _DEFAULT_METHOD
    if (is_default_method and not question.estimand.is_compound) or not question.estimand.averages_over_all:
        qualifiers.append(_ESTIMAND_NAMES[_classify_estimand(question, diagnostics)])
    if result is not None and result.question is question:
        restrictions = dict.fromkeys(estimate.population_restriction for estimate in diagnostics.estimates)
        if len(restrictions) > 1:
            qualifiers.append("under some plausible graphs only " + " or ".join(filter(None, restrictions)))
        else:
            qualifiers += filter(None, restrictions)
    return question.estimand.format_name(cause, outcome, data.labels, outcome in data.binary, " ".join(qualifiers))


def format_headline_estimand(question: Question, result: PairInference | None = None) -> str:
    """`format_estimand`, with "total" before the effect of one cause along all paths."""
    return "total " * (not question.estimand.is_compound) + format_estimand(question, result)


def list_estimand_notes(diagnostics: PairDiagnostics) -> list[str]:
    """For tables, which print neither a pair's own estimand nor its warnings."""
    restrictions = dict.fromkeys(estimate.population_restriction for estimate in diagnostics.estimates)
    notes = [f"The effect is that {restriction}." for restriction in restrictions if restriction]
    return [*_list_overlap_warnings(diagnostics.overlap), *notes]


def format_estimand_suffix(estimand: Estimand) -> str:
    """For a heading over many pairs, such as " (effect on the treated, ratio scale)". Empty for the defaults."""
    qualifiers = [] if estimand.averages_over_all else [_ESTIMAND_NAMES[estimand.population]]
    qualifiers += [f"{estimand.scale} scale"] if estimand.null_value else []
    return f" ({', '.join(qualifiers)})" if qualifiers else ""


def format_plot_title(question: Question, result: PairInference | None = None) -> str:
    return f"{format_confidence_level(question.alpha)} sets for the {format_estimand(question, result)}"


def _build_scale_fields(question: Question, result: PairInference | None) -> dict[str, Any]:
    kind = _classify_estimand(question, PairDiagnostics() if result is None else result.provenance.diagnostics)
    return {"estimand": kind, "scale": question.estimand.scale, "null_value": question.estimand.null_value}


def build_estimand_json(question: Question, result: PairInference | None = None) -> dict[str, Any]:
    """What the effect compares, and what was adjusted for."""
    data, (cause, outcome) = question.data, question.names(0)
    return {
        **_build_scale_fields(question, result),
        "estimand_name": format_estimand(question, result),
        "contrast": _build_contrast_json(question),
        **_build_intervention_fields(question),
        "measure": question.estimand.get_measure(outcome in data.binary),
        "labels": {name: list(data.labels[name]) for name in (cause, outcome) if name in data.labels},
        "covariates": list(data.covariates.names) if data.covariates else [],
        "cluster": data.cluster_name,
        "time": data.time_name,
        "weights": data.weights_name,
        "frequency_weights": data.frequency_name,
    }


def build_estimand_columns(question: Question, result: PairInference | None = None) -> dict[str, Any]:
    """The same for a table, with only the columns that apply to the dataset. All its pairs get the same columns."""
    data, outcome = question.data, question.names(0)[1]
    fields = _build_intervention_fields(question)
    columns = {name: value if isinstance(value, str) else ", ".join(value) for name, value in fields.items()}
    if question.estimand.is_joint:
        columns["cause_from"], columns["cause_to"] = question.estimand.format_settings(
            question.names(0)[0], data.labels
        )
    elif data.labels:
        columns["cause_from"], columns["cause_to"] = question.levels(0) or ("", "")
    if data.labels:
        columns["outcome_level"] = data.labels[outcome][1] if outcome in data.labels else ""
    if data.binary:
        columns["measure"] = question.estimand.get_measure(outcome in data.binary)
    roles = {
        "covariates": ", ".join(data.covariates.names) if data.covariates else None,
        "cluster": data.cluster_name,
        "time": data.time_name,
        "weights": data.weights_name,
        "frequency_weights": data.frequency_name,
    }
    return columns | {column: text for column, text in roles.items() if text} | _build_scale_fields(question, result)


def _build_intervention_fields(question: Question) -> dict[str, str | list[str]]:
    """Empty for the total effect of one cause."""
    estimand = question.estimand
    if estimand.is_joint:
        return {"causes": [question.data.variables[index] for index in question.cause_indices]}
    return {"path": estimand.path.value, "mediators": list(estimand.mediators)} if estimand.is_natural else {}


def _build_contrast_json(question: Question) -> list[Any] | None:
    """Labels that are numeric codes are written as numbers. A joint contrast is two lists of the causes' codes."""
    if question.estimand.is_joint:
        return question.estimand.intervention_table.T.tolist()
    labels = question.levels(0)
    if labels is None:
        return list(question.contrast) if question.contrast else None
    codes = [parse_number(label) for label in labels]
    return codes if all(map(math.isfinite, codes)) else list(labels)


# The point estimate.


def build_estimate_json(result: PairInference) -> dict[str, Any]:
    return {
        "estimate": result.estimate,
        "standard_error": result.standard_error,
        "estimate_range": result.estimate_range and list(result.estimate_range),
        "means": result.means and list(result.means),
        "overlap": result.overlap and result.overlap.to_dict(),
    }


def build_estimate_columns(result: PairInference) -> dict[str, float]:
    """The arms' columns are present only if some cause of the dataset can have arms."""
    missing_pair, question = (math.nan, math.nan), result.question
    estimates = {"estimate": result.estimate, "standard_error": result.standard_error}
    columns = {name: math.nan if value is None else value for name, value in estimates.items()}
    if question.data.binary or question.contrast:
        columns["control_mean"], columns["treated_mean"] = result.means or missing_pair
        sizes = result.overlap.effective_sample_sizes if result.overlap else missing_pair
        columns["control_effective_size"], columns["treated_effective_size"] = sizes
    return columns


def format_number(value: float, standard_error: float) -> str:
    """Rounded to the second significant digit of `standard_error`, or to a whole number."""
    if not 0 < standard_error < math.inf:
        return f"{value:.4g}"
    decimals = max(1 - math.floor(math.log10(standard_error)), 0)
    if decimals <= _MAX_DECIMALS and abs(value) < _MAX_FIXED_POINT_VALUE:
        return f"{value:z.{decimals}f}"
    return f"{value:.4g}"


def format_estimate(estimate: float | None, standard_error: float | None, null_value: float) -> str:
    """Empty if `estimate` is None or NaN."""
    if estimate is None or standard_error is None or math.isnan(estimate):
        return ""
    # By the delta method, a ratio's standard error is the ratio times that of its logarithm.
    return format_number(estimate, standard_error * (estimate if null_value else 1))


def format_estimate_cell(result: PairInference) -> str:
    """The estimate or, where the plausible structures disagree, what they give, such as "0 or 0.49 to 0.55"."""
    if result.estimate is not None or result.estimate_range is None or result.is_partially_identified:
        return format_estimate(result.estimate, result.standard_error, result.null_value)
    return f"{result.null_value:g} or " * result.structural_zero + _format_range(result.estimate_range)


def _format_range(endpoints: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" if abs(value) < 999 else f"{value:.0f}" for value in endpoints))


def list_estimate_entries(result: PairInference) -> list[Entry]:
    """The estimate or the range of the estimates, the mean in each arm, and the overlap."""
    texts = {"Estimate": _describe_estimate(result), "Means": _describe_means(result)}
    texts["Overlap"] = result.overlap and _describe_overlap(result.overlap)
    return [Entry(label, text) for label, text in texts.items() if text]


def _describe_estimate(result: PairInference) -> str | None:
    if result.estimate_range is None:
        return None
    if result.standard_error is not None:
        error = f"standard error {format_number(result.standard_error, result.standard_error)}"
        suffix = ", from the evaluation rows alone" if result.method == "split" else ""
        estimate = format_estimate(result.estimate, result.standard_error, result.null_value)
        return f"{estimate} ({error}{' on the log scale' if result.null_value else ''}){suffix}"
    (low, high), span = result.estimate_range, _format_range(result.estimate_range)
    if result.structural_zero:
        return f"none, as the plausible graphs disagree: {result.null_value:g} without a path, and {span} with one"
    if result.is_partially_identified:
        return f"none, as a hidden cause is allowed for; without one, {span}"
    if result.provenance.diagnostics.is_outer_set:
        return f"none, as the plausible graphs are too many to fit; those that were fitted give {span}"
    if low == high:
        return f"none, as some plausible fits do not identify this effect; the others give {span}"
    return f"none, as the plausible fits disagree: they give {span}"


def _describe_means(result: PairInference) -> str | None:
    question, levels = result.question, get_arm_labels(result.question)
    if result.means is None or result.standard_error is None or levels is None:
        return None
    precision = result.standard_error * (min(result.means) if result.null_value else 1)
    first, second = (format_number(mean, precision) for mean in result.means)
    quantity = "risk" if result.outcome in question.data.binary else "mean"
    population = question.estimand.population
    suffix = "" if question.estimand.averages_over_all else f", in {POPULATION_NOUNS[population]}"
    estimand, subject = question.estimand, f"the {quantity} of {result.outcome} would be {first}"
    if estimand.is_natural:
        mediators = " and ".join(estimand.mediators)
        if estimand.path is EffectPath.DIRECT:
            return (
                f"with {mediators} as under {result.cause} = {levels[0]}, {subject} with {result.cause} set to "
                f"{levels[0]}, and {second} with it set to {levels[1]}"
            )
        return (
            f"with {result.cause} set to {levels[1]}, {subject} with {mediators} as under {result.cause} = "
            f"{levels[0]}, and {second} with {mediators} as under {result.cause} = {levels[1]}"
        )
    causes, pronoun = estimand.format_causes(result.cause), "them" if estimand.is_joint else "it"
    return f"{subject} with {causes} set to {levels[0]}, and {second} with {pronoun} set to {levels[1]}{suffix}"


# Overlap.


def _describe_overlap(overlap: Overlap) -> str:
    controls, treated = (
        f"{size:,.0f} of {count:,}"
        for size, count in zip(overlap.effective_sample_sizes, overlap.observation_counts, strict=True)
    )
    low, high = overlap.propensity_range
    text = f"effective sample size {treated} treated and {controls} controls; propensity {low:.3f} to {high:.3f}"
    if overlap.balance:
        worst = max(overlap.balance, key=lambda row: abs(row.before))
        after = max(abs(row.after) for row in overlap.balance)
        text += (
            f"; largest standardised mean difference {abs(worst.before):.2f} ({worst.covariate}), and {after:.2f} "
            "after weighting"
        )
    return text


def describe_balance_section(overlap: Overlap | None) -> Description:
    if overlap is None or not overlap.balance:
        return []
    rows = [(row.covariate, *(format_number(value, 0.1) for value in row[1:])) for row in overlap.balance]
    return [
        Heading("Covariate balance"),
        Paragraph("Standardised mean differences, treated minus controls."),
        Table(rows, ("covariate", "unadjusted", "propensity weights", "estimator's weights")),
    ]


def _list_overlap_warnings(overlap: Overlap | None) -> list[str]:
    """A warning if overlap is poor for the estimand, and otherwise an empty list."""
    if overlap is None or not overlap.is_poor:
        return []
    alternatives = [f"the {_ESTIMAND_NAMES[each]} (estimand={each.value!r})" for each in overlap.supported_populations]
    advice = "The covariates almost separate the arms, so no estimand is well supported."
    if alternatives:
        advice = f"The data better support {' and '.join(alternatives)}."
    return [
        f"POOR OVERLAP. {overlap.unsupported_fraction:.0%} of {POPULATION_NOUNS[overlap.population]} have almost no "
        f"counterparts in the other arm, so the {_ESTIMAND_NAMES[overlap.population]} rests on extrapolation. {advice}"
    ]


def list_overlap_blocks(result: PairInference) -> list[WarningBlock]:
    return [WarningBlock(text) for text in _list_overlap_warnings(result.overlap)]
