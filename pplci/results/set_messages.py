"""Messages on one confidence set: what it means, how it was obtained, and what would narrow it."""

import math

from pplci.answers.answer import Piece
from pplci.answers.assumptions import INDEPENDENT_NOISE
from pplci.answers.diagnostics import ExperimentSummary, MeanDifference, Route, StrategyKind
from pplci.answers.provenance import FINITE_SAMPLE, NO_GUARANTEE
from pplci.diagnostics.model_check import find_relevant_failures
from pplci.errors import format_names
from pplci.model.estimand import OddsRatio
from pplci.problem.requirements import NOT_ONE_DAG
from pplci.report.blocks import Description, Entry, Explanation, Headline, SetRow, Title, WarningBlock
from pplci.results import estimand_messages, messages, strategy_messages
from pplci.results.inference import PairInference
from pplci.value_set import format_interval

_MAX_PRINTED_ADJUSTMENT_SET_SIZE = 25
"""Of a larger set, only the size is printed. `pieces` and the JSON list it."""
_FAMILY_IS_UNUSED = "This answer does not rest on the declared family, so it stands."
_FAILURE_CONSEQUENCES = {
    "experiment": "This answer does not rest on the model, but on the experiment alone.",
    "ancestral": "So this answer does not rest on the linear model, and may be wider for it.",
    "sequential regression": "This answer does not rest on the linear model. On a declared graph it includes the "
    "effect with any edges that the failure suggests.",
    "graph": "So the set also holds the effect in any graph that the failure suggests and that would change it. "
    "Correct the graph if you can.",
}


# What the set means.


def describe_answer(result: PairInference) -> Description:
    """Any warnings, the set, and the interpretation of each of its parts."""
    level = messages.format_confidence_level(result.alpha)
    estimand = estimand_messages.format_headline_estimand(result.question, result)
    conclusion = _format_conclusion(result)
    if result.model_check.failed and result.provenance.requires_model:
        conclusion = f"If the model held, this would say: {conclusion}"
    parts = [Entry(f"{{{result.null_value:g}}}", _explain_structural_zero(result))] if result.structural_zero else []
    parts += [
        Entry(format_interval(piece.low, piece.high, result.null_value), _explain_piece(result, piece))
        for piece in result.pieces
    ]
    return [
        *list_check_warnings(result),
        *map(WarningBlock, strategy_messages.list_contradictions(result.provenance.strategy)),
        *estimand_messages.list_overlap_blocks(result),
        Headline(f"{level} confidence set for the {estimand}", result.text),
        Explanation(conclusion, parts),
    ]


def _format_conclusion(result: PairInference) -> str:
    question = result.question
    null_value, route = question.estimand.null_value, question.estimand.format_route()
    cause, outcome = question.estimand.format_causes(result.cause), result.outcome
    subject = f"setting {cause}" if question.estimand.is_joint else cause
    route = f" along paths{route}" if route else ""
    if result.hull is None:
        return "No value is plausible: the splits disagree, which suggests that the model does not fit."
    if not result.intervals:
        return f"{subject} does not affect {outcome}{route} in any plausible graph."
    if result.strategy == StrategyKind.NOT_IDENTIFIED:
        return "The graph and the design do not identify this effect."
    if _is_explained_by_notes(result):
        return " ".join(["These rows do not identify this estimand.", *result.provenance.diagnostics.notes])
    if not result.finite_endpoints:
        return "These rows cannot bound the effect."
    if null_value in result:
        return f"The data do not rule out that {subject} has no effect on {outcome}{route}."
    low, high = result.hull
    if low < null_value < high:
        return f"{subject} affects {outcome}{route}, but the sign is not settled."
    direction = "raises" if low > null_value else "lowers"
    affected = (_format_risk(result) or outcome) + route
    if not question.estimand.averages_over_all:
        affected += f", in {estimand_messages.POPULATION_NOUNS[question.estimand.population]}"
    if labels := estimand_messages.get_arm_labels(question):
        return f"Changing {cause} from {labels[0]} to {labels[1]} {direction} {affected}."
    return f"Raising {cause} {direction} {affected}."


def _is_explained_by_notes(result: PairInference) -> bool:
    """Whether the set is unbounded because no fit identifies the estimand. The pair's notes then give the reason."""
    diagnostics = result.provenance.diagnostics
    has_fit = any(math.isfinite(estimate.standard_error) for estimate in diagnostics.estimates)
    is_unbounded = bool(result.intervals) and not result.finite_endpoints
    is_adaptive = result.provenance.regression_route is not None or result.question.estimand.is_compound
    is_adaptive &= result.strategy != StrategyKind.NOT_IDENTIFIED
    return is_unbounded and is_adaptive and not has_fit and bool(diagnostics.notes)


def _format_risk(result: PairInference) -> str | None:
    event = _format_event(result)
    return event and f"the probability {event}"


def _format_event(result: PairInference) -> str | None:
    """Such as "that death is yes". None unless the outcome is binary."""
    data, outcome = result.question.data, result.outcome
    if outcome not in data.binary:
        return None
    return f"that {outcome} is {data.labels.get(outcome, ('0', '1'))[1]}"


def _explain_structural_zero(result: PairInference) -> str:
    model, estimand = result.question.model, result.question.estimand
    if model.graph is None:
        graphs = "some plausible graph" if result.intervals else "every plausible graph"
    elif result.intervals and model.undirected:
        graphs = "some DAG that the declared graph stands for"
    elif result.question.may_have_effect[0] and not (estimand.is_compound and not result.intervals):
        graphs = "a graph that the rows suggest"
    else:
        graphs = "the declared graph"
    source = "a cause that is changed" if estimand.is_joint else result.cause
    route = " but through another cause" if estimand.is_joint else estimand.format_route()
    return f"exactly no effect: in {graphs}, no path leads from {source} to {result.outcome}{route}"


def _explain_piece(result: PairInference, piece: Piece) -> str:
    question, strategy = result.question, result.provenance.strategy
    is_unbounded, risk = math.isinf(piece.high - piece.low), _format_risk(result)
    quantity = risk or f"the mean of {result.outcome}"
    if _is_explained_by_notes(result):
        return "no value is ruled out"
    if is_unbounded and strategy and (reason := strategy_messages.explain_unbounded_set(strategy, question)):
        return f"unbounded: {reason}"
    if is_unbounded and result.route == "experiment":
        text = f"unbounded: the experiment does not move {result.cause} clearly enough to limit the effect"
    elif is_unbounded:
        text = "unbounded: in some plausible graph, the rows say too little to limit the effect"
    elif isinstance(question.estimand, OddsRatio):
        text = f"the factor by which the odds {_format_event(result) or f'of {result.outcome}'} are multiplied"
    elif result.null_value:
        text = f"the factor by which {quantity} is multiplied"
    elif estimand_messages.get_arm_labels(question):
        text = f"the change in {quantity}"
    else:
        text = f"the change in {risk or result.outcome} when {result.cause} is raised by 1"
    adjustment = _format_adjustment(result, piece)
    return f"{text}, adjusting for {adjustment}" if adjustment else text


def _format_adjustment(result: PairInference, piece: Piece) -> str:
    """What the interval adjusts for, or an empty string if that needs no mention."""
    if result.question.estimand.is_compound and result.provenance.regression_route is None:
        return ""  # A likelihood combines several regressions.
    alternatives = [_format_adjustment_set(names) for names in piece.adjustment_sets]
    text = " or ".join([*alternatives, "further sets"] if alternatives and piece.more else alternatives)
    has_covariates = result.question.data.covariates is not None
    if any(piece.adjustment_sets):
        return f"the covariates, and for {text}" if has_covariates else text
    if has_covariates:
        return "" if math.isinf(piece.high - piece.low) and not alternatives else "the covariates"
    uses_adjustment = result.route != "experiment" and result.strategy in (None, StrategyKind.ADJUSTMENT)
    return text if uses_adjustment else ""


def _format_adjustment_set(names: tuple[str, ...]) -> str:
    if len(names) > _MAX_PRINTED_ADJUSTMENT_SET_SIZE:
        return f"{len(names)} variables"
    return "{" + ", ".join(names) + "}" if names else "nothing"


# Warnings and labels.


def list_check_warnings(result: PairInference) -> list[WarningBlock]:
    warnings = messages.list_check_warnings(result.model_check, _format_failure_consequence(result))
    if result.provenance.requires_model:
        warnings += messages.list_variance_warnings(result.model_check, "this method")
    return warnings


def _format_failure_consequence(result: PairInference) -> str:
    """What a failed model check means for this set."""
    provenance, question, check = result.provenance, result.question, result.model_check
    route, is_from_graph = provenance.diagnostics.route, provenance.regression_route == "graph"
    if (
        is_from_graph
        and question.model.mechanisms
        and not question.model.has_latent_variables
        and find_relevant_failures(question, check)
    ):
        return "The effect rests on that, so this answer was widened."
    if check.only_families and not provenance.requires_model:
        return _FAMILY_IS_UNUSED
    if route is Route.DECLARED_INSTRUMENT:
        return "This answer allows for hidden causes, but still needs the instruments' own edges to be as drawn."
    if route is Route.EXPERIMENT_OVER_GRAPH and question.problem.features & NOT_ONE_DAG:
        return "So this answer unites the experiment's set with the graph's. For the first alone, use that method."
    if is_from_graph and provenance.diagnostics.experiment:
        return _FAILURE_CONSEQUENCES["experiment"]
    if provenance.requires_model:
        return messages.GUARANTEE_IS_VOID
    return _FAILURE_CONSEQUENCES.get(provenance.regression_route or "", messages.GUARANTEE_IS_VOID)


def build_plot_title(result: PairInference, text: str | None = None) -> Title:
    """`text`, which by default names the estimand, with a warning if a check failed."""
    text = text or estimand_messages.format_plot_title(result.question, result)
    if result.provenance.strategy and result.provenance.strategy.is_contradicted:
        return Title(text, "Cross-check failed")
    if result.model_check.failed:
        return Title(text, "Model check failed" + ": no guarantee" * result.provenance.requires_model)
    if result.model_check.heteroskedastic_binary and result.provenance.requires_model:
        return Title(text, "Uneven noise: no guarantee")
    if result.overlap and result.overlap.is_poor:
        return Title(text, "Poor overlap")
    if result.model_check.dependent_rows:
        return Title(text, "The rows seem dependent: declare cluster or time")
    return Title(text)


def build_plot_row(result: PairInference, label: str | None = None) -> SetRow:
    return SetRow(label or format_method_label(result), result, has_guarantee=result.guarantee != NO_GUARANTEE)


def format_method_label(result: PairInference) -> str:
    """The method, and its route if it selected one."""
    return result.method if result.route == result.method else f"{result.method}: {result.route}"


def format_route_label(result: PairInference) -> str:
    """The route, and its strategy if it selected one, as on a graph with latent confounders."""
    return f"{result.route}: {result.strategy}" if result.provenance.diagnostics.strategy else result.route


def list_table_cells(result: PairInference) -> list[str]:
    """For a table of sets: the set, its estimate, its route, and whether it excludes the null value."""
    verdict = "" if result.null_value in result else f"excludes {result.null_value:g}"
    return [result.text, estimand_messages.format_estimate_cell(result), format_route_label(result), verdict]


def list_note_entries(result: PairInference) -> list[Entry]:
    """The notes, except those that `describe_answer` already shows."""
    warnings = strategy_messages.list_contradictions(result.provenance.strategy)
    warnings += estimand_messages.list_estimand_notes(result.provenance.diagnostics)
    warnings += result.provenance.diagnostics.notes if _is_explained_by_notes(result) else ()
    return messages.list_note_entries(note for note in result.notes if note not in warnings)


# How the set was obtained.


def list_method_entries(result: PairInference) -> list[Entry]:
    entries = [
        Entry("Method", result.method),
        *list_route_entries(result),
        Entry("Assumes", "; ".join(result.assumptions)),
        Entry("Guarantee", format_guarantee(result)),
    ]
    optional = [("Robustness", _format_robustness(result)), ("To narrow it", _format_advice(result))]
    return entries + [Entry(label, text) for label, text in optional if text]


def list_route_entries(result: PairInference) -> list[Entry]:
    """The route and its reason, the identification strategy, and the experiment."""
    provenance, diagnostics = result.provenance, result.provenance.diagnostics
    entries = []
    if provenance.route_reason is not None:
        entries.append(Entry("Route", f"{provenance.route}, as {provenance.route_reason}"))
    if provenance.strategy:
        entries += strategy_messages.list_strategy_entries(
            provenance.strategy, result.question, provenance.answer_factor
        )
    if downstream := diagnostics.downstream_observation_count:
        entries.append(Entry("Later targets", _format_downstream_observations(result, downstream)))
    if experiment := diagnostics.experiment:
        entries.append(Entry("Experiment", _format_experiment(experiment, result.cause, result.outcome)))
        if result.shifts and experiment.is_measured:
            in_cause, in_outcome = map(_format_mean_difference, (result.shifts.cause, result.shifts.outcome))
            text = f"{result.cause} by {in_cause} and {result.outcome} by {in_outcome}, in {result.shifts.between}"
            entries.append(Entry("Shifts", text))
    return entries


def _format_downstream_observations(result: PairInference, observation_count: int) -> str:
    quantifier = "the" if result.question.knowledge.has_one_graph else "up to"
    observations = f"{quantifier} {observation_count:,} rows that set a variable after {result.cause}"
    return f"{observations} are used too, which needs linear mediators"


def _format_experiment(experiment: ExperimentSummary, cause: str, outcome: str) -> str:
    observations = f"{experiment.observation_count:,} treated and control rows"
    if not experiment.is_measured:
        return f"the shift in {outcome}, from {observations}, as {cause} was not measured"
    if experiment.intervention_values_vary:
        return f"the slope over the {experiment.observation_count:,} rows that set {cause}"
    return (
        f"the shift in {outcome} over the shift in {cause}, from {observations}; if the response is nonlinear, that "
        "ratio is what the set is for"
    )


def _format_mean_difference(difference: MeanDifference) -> str:
    # An intervention value is known exactly, so its interval is only rounding error.
    if difference.high - difference.low <= 1e-9 * abs(difference.estimate):
        return f"{difference.estimate:.6g}"
    return f"{difference.estimate:.3g} {format_interval(difference.low, difference.high)}"


def format_guarantee(result: PairInference) -> str:
    guarantee, provenance = result.guarantee, result.provenance
    if guarantee == NO_GUARANTEE != provenance.guarantee:
        return (
            f"none: it needs normal errors, and those of {format_names(result.model_check.not_normal)} clearly are not"
        )
    if not provenance.is_built_in:
        return f"{guarantee}, as the method itself declares"
    if guarantee == FINITE_SAMPLE and provenance.regression_route:
        return (
            "finite-sample: it holds at any number of rows if effects are linear and errors normal with constant "
            "variance, and otherwise as the rows grow in number"
        )
    return messages.GUARANTEE_DESCRIPTIONS.get(guarantee, guarantee)


def _format_robustness(result: PairInference) -> str | None:
    cause, outcome, question = result.cause, result.outcome, result.question
    diagnostics = result.provenance.diagnostics
    robustness, downstream = diagnostics.robustness, diagnostics.downstream_observation_count
    if robustness is None:
        if question.model.confounding_bound is not None and result.intervals:
            return "the bound on hidden causes plays no part, as this set does not rest on adjustment"
        return None
    # The sensitivity analysis cannot use observations that intervene downstream of the cause.
    subset = f" on the rows that set nothing after {cause}" if downstream else ""
    if robustness.value == 0:
        return f"0, as an interval{subset} reaches {result.null_value:g} without any hidden cause"
    text = (
        f"a hidden common cause would have to explain {_format_percentage(robustness.value)} of the remaining "
        f"variance of both {cause} and {outcome} to bring an interval{subset} to {result.null_value:g}"
    )
    if result.structural_zero:
        text = f"if {cause} does come first, {text}"
    elif question.model.graph is None and not question.knowledge.has_one_graph:
        text = f"among the plausible orders, {text}"
    if adjuster := result.strongest_adjuster:
        text += (
            f"; the strongest measured adjuster, {adjuster.name}, explains {_format_percentage(adjuster.of_cause)} of "
            f"{cause}'s and {_format_percentage(adjuster.of_outcome)} of {outcome}'s"
        )
    return text


def _format_percentage(fraction: float) -> str:
    """Two significant digits, or three where a fraction near 1 would round to 100%."""
    if fraction < 0.0005:
        return "under 0.1%"
    return f"{100 * fraction:.{1 if fraction < 0.0995 or fraction > 0.99 else 0}f}%"


# What would narrow the set.


def _format_advice(result: PairInference) -> str | None:
    """None for the set {0}, and for a method that is not one of the default's routes."""
    provenance, question = result.provenance, result.question
    if provenance.regression_route is None or not result.intervals or _is_explained_by_notes(result):
        return None
    if question.estimand.is_compound:
        return "more rows" if question.knowledge.has_one_graph else "declaring the order, with tiers or a graph"
    if provenance.strategy and (advice := strategy_messages.format_advice(provenance.strategy, question)):
        return advice
    if provenance.regression_route in ("experiment", "graph") and provenance.diagnostics.experiment:
        return "; or ".join(_list_experiment_advice(result))
    has_known_order = question.knowledge.has_one_graph and question.model.confounding != "any"
    if provenance.regression_route == "graph" or has_known_order:
        return f"more rows, or measuring further causes of {result.outcome}"
    return "; or ".join(_list_unknown_order_advice(result))


def _list_experiment_advice(result: PairInference) -> list[str]:
    question, route = result.question, result.provenance.diagnostics.route
    steps = [f"more rows that intervene on {result.cause}, or a larger change in it"]
    can_pool = len(question.data.regimes) > 1 and not result.model_check.failed
    if route is Route.EXPERIMENT and question.model.confounding is None and can_pool:
        steps.append("declaring confounding='none', if you know that no common cause is hidden, to pool all rows")
    return steps


def _list_unknown_order_advice(result: PairInference) -> list[str]:
    cause, question, route = result.cause, result.question, result.provenance.diagnostics.route
    model, cause_index, precedes = question.model, question.pairs[0, 0], question.knowledge.precedes
    is_target = question.data.targeted[:, cause_index].any()
    steps = [f"more rows that intervene on {cause} alone" if is_target else f"an experiment on {cause}"]
    # The cause itself is always neither before nor after the cause.
    if model.confounding != "any" and (~precedes[cause_index] & ~precedes[:, cause_index]).sum() > 1:
        steps.append(f"declaring what comes before {cause}, with {'finer ' * bool(model.tiers)}tiers or a graph")
    if route is Route.TWO_STAGE:
        # The error distribution of a binary variable depends on its parents, so it cannot orient an edge.
        non_normal = [name for name in result.model_check.not_normal if name not in question.data.binary]
        if non_normal and model.gaussian and result._check.allows_independence_test:
            steps.append(
                "declaring noise='any' (--noise any), which could settle the direction, as the errors of "
                f"{format_names(non_normal)} are plainly not normal. That assumes that {INDEPENDENT_NOISE}"
            )
    if route is Route.ANCESTRAL_ANY_CONFOUNDING:
        steps.append(f"declaring an instrument for {cause}, in a graph")
    if route is Route.ANCESTRAL_AFTER_FAILURE:
        steps.append("correcting what the model check found")
    return steps
