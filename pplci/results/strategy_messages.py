"""Messages on how a declared graph identified one effect. Each `question` here is about that pair alone."""

from collections.abc import Sequence

from pplci.answers.assumptions import join_names
from pplci.answers.diagnostics import AlternativeStrategy, IdentifyingChanges, Strategy, StrategyKind
from pplci.problem.question import Question
from pplci.problem.requirements import ProblemFeature
from pplci.report.blocks import Entry
from pplci.results import messages
from pplci.value_set import ValueSet

_WEAK_INSTRUMENT_F = 10.0
"""The usual rule of thumb for the first-stage F. It affects only the message: the set is valid at any strength."""
_MAX_PRINTED_ALTERNATIVES = 6


def _format_strategy_name(kind: StrategyKind, through: Sequence[str]) -> str:
    """Such as "the instrument distance"."""
    prefixes = {
        StrategyKind.INSTRUMENT: "the instrument" if len(through) == 1 else "the instruments",
        StrategyKind.FRONT_DOOR: "the front door through",
        StrategyKind.EXPERIMENT: "the experiment on",
    }
    return f"{prefixes[kind]} {join_names(through)}" if kind in prefixes else kind.value


def list_strategy_entries(strategy: Strategy, question: Question, answer_factor: float) -> list[Entry]:
    """`answer_factor` scales the sets of the alternative strategies to the contrast."""
    entries = [Entry("Strategy", _format_strategy(strategy, question))]
    if strategy.first_stage_f is not None:
        weak = ", which is weak: the set allows for that" if strategy.first_stage_f < _WEAK_INSTRUMENT_F else ""
        entries.append(Entry("First stage", f"F = {strategy.first_stage_f:,.1f}{weak}"))
    cross_checks = [
        _format_alternative(alternative, answer_factor)
        for alternative in strategy.alternatives[:_MAX_PRINTED_ALTERNATIVES]
    ]
    if strategy.agreement_pvalue is not None:
        verb = "DISAGREE" if strategy.instruments_disagree else "agree"
        pvalue = messages.format_pvalue(strategy.agreement_pvalue)
        cross_checks.insert(0, f"the instruments {verb} with each other ({pvalue})")
    if cross_checks:
        entries.append(Entry("Cross-check", "; ".join(cross_checks)))
    elif strategy.kind in (StrategyKind.INSTRUMENT, StrategyKind.FRONT_DOOR):
        entries.append(Entry("Cross-check", "none, as the graph gives the effect in only this way"))
    return entries


def _format_strategy(strategy: Strategy, question: Question) -> str:
    (cause, outcome), kind = question.names(0), strategy.kind
    if kind is StrategyKind.NO_PATH:
        return f"no path: the graph has none from {cause} to {outcome}"
    if strategy.identifying_changes and strategy.identifying_changes.keep_all_levels:
        return f"not identified: an instrument is not valid among rows that were chosen by their level of {cause}"
    if strategy.identifying_changes and strategy.identifying_changes.observe:
        return "not identified: the graph would allow it, but not on rows with these interventions"
    if kind is StrategyKind.NOT_IDENTIFIED:
        return "not identified: no adjustment set, instrument, front door or experiment removes the hidden confounding"
    text = _format_strategy_name(kind, strategy.through)
    if strategy.first_stage_f is not None:
        text += ", as an instrument" if kind is StrategyKind.EXPERIMENT else ""
        text += ", with an Anderson-Rubin set"
    elif kind is StrategyKind.EXPERIMENT:
        text += ", which cuts the confounding"
    elif kind is StrategyKind.ADJUSTMENT and ProblemFeature.UNDIRECTED_EDGES in question.problem.features:
        text += f", united over every set of parents that the undirected edges allow {cause}"
    elif kind is StrategyKind.ADJUSTMENT and ProblemFeature.LATENT_VARIABLES in question.problem.features:
        text += ", which leaves no path through a hidden cause open"
    if strategy.observation_count is not None and strategy.observation_count < len(question.data):
        text += f", on the {strategy.observation_count:,} rows that allow it"
    return text


def _format_alternative(alternative: AlternativeStrategy, factor: float) -> str:
    scaled = [(low * factor, high * factor) for low, high in alternative.values.intervals]
    intervals = sorted((min(endpoints), max(endpoints)) for endpoints in scaled)
    values = ValueSet(intervals, False, null_value=alternative.values.null_value)
    text = f"{values.text} by {_format_strategy_name(alternative.kind, alternative.through)}"
    return text if alternative.disagrees else f"{text}, which agrees"


def list_contradictions(strategy: Strategy | None) -> list[str]:
    """A warning if the cross-check failed, and otherwise an empty list."""
    if strategy is None or not strategy.is_contradicted:
        return []
    name = _format_strategy_name(strategy.kind, strategy.through)
    if strategy.instruments_disagree:
        finding = f"{name[0].upper()}{name[1:]} give different effects"
    else:
        others = [
            _format_strategy_name(alternative.kind, alternative.through)
            for alternative in strategy.alternatives
            if alternative.disagrees
        ]
        finding = f"The effect by {name} is not that by {join_names(others, 'or')}"
    consequence = (
        "The set unites their answers, and holds if any one of them is right."
        if strategy.is_widened
        else "The set rests on the experiment alone."
    )
    return [f"CROSS-CHECK FAILED. {finding}, so the graph is wrong, or the effect is not one slope. {consequence}"]


def format_advice(strategy: Strategy, question: Question) -> str | None:
    """What would narrow the set. None where the general advice for a graph applies."""
    cause, outcome = question.names(0)
    if strategy.identifying_changes is not None:
        return _format_identifying_changes(strategy.identifying_changes, cause, outcome)
    if strategy.is_contradicted:
        return "correcting the graph, so that only the strategies that you trust remain"
    if strategy.first_stage_f is not None:
        return f"more rows, an instrument that moves {cause} further, or an experiment on {cause}"
    if ProblemFeature.UNDIRECTED_EDGES in question.problem.features:
        experiment = "method='experiment'" if cause in question.data.targets else f"an experiment on {cause}"
        return f"directing the undirected edges at {cause}, in the graph or with tiers; {experiment}; or more rows"
    return None


def _format_identifying_changes(changes: IdentifyingChanges, cause: str, outcome: str) -> str:
    if changes.keep_all_levels:
        return f"leaving out the contrast, if {cause} is a quantity; or recoding it to two levels that cover all rows"
    if changes.observe:
        return f"rows without intervention; or an experiment on {cause} alone"
    steps = []
    if changes.free_covariates:
        covariates = join_names(changes.free_covariates, "or")
        steps.append(f"leaving {covariates} out of the covariates, to serve as an instrument")
    if changes.measure:
        steps.append(f"measuring {join_names(changes.measure, 'or')}")
    if changes.measure_between:
        edges = [" <-> ".join(pair) for pair in changes.measure_between]
        steps.append(f"measuring the common causes behind {join_names(edges, 'or')}")
    targets = list(dict.fromkeys((cause, *changes.randomise, *changes.shift)))
    steps.append(f"an experiment on {join_names(targets, 'or')}")
    steps.append(f"measuring an instrument, which moves {cause} and has no other link to {outcome}")
    return "; or ".join(steps)


def explain_unbounded_set(strategy: Strategy, question: Question) -> str | None:
    cause, outcome = question.names(0)
    if strategy.identifying_changes and strategy.identifying_changes.observe:
        return f"in all the rows, an intervention changes how {cause} reaches {outcome}, or what would show it"
    if strategy.kind is StrategyKind.NOT_IDENTIFIED:
        return f"a hidden cause could explain any association of {cause} with {outcome}, however many rows there are"
    if strategy.first_stage_f is not None:
        instrument = _format_strategy_name(strategy.kind, strategy.through)
        return f"{cause} is not moved clearly enough by {instrument} to limit the effect"
    return None
