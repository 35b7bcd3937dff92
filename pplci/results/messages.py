"""Text and JSON fields that several result types share: on the data, the graph and the model check."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pplci.data.covariates import Covariates
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.model_check import ModelCheck
from pplci.errors import format_names
from pplci.problem.problem import Problem
from pplci.report.blocks import Description, Entries, Entry, Heading, Paragraph, Table, WarningBlock

GUARANTEE_IS_VOID = "So this answer has no guarantee."
NO_CHECK_ON_A_SCREEN = "a screen's sets come from its experiments, and rest on no model of the other variables"
GUARANTEE_DESCRIPTIONS = {
    "finite-sample": "finite-sample: it holds at any number of rows if the assumptions, including the error "
    "distribution, are exact",
    "asymptotic": "asymptotic: it holds as every regime's rows grow in number",
    "none": "none: this baseline ignores that the graph was chosen from the data",
}
_LEARNED_GRAPH_NOTE = (
    "A graph that was learned from these same rows voids the guarantee, as its mistakes are not allowed for. If this "
    "one was, leave the graph out: the default then allows for the doubt about it."
)
# So far into the tail, the digits of an approximate p-value are meaningless.
_MIN_PRINTED_PVALUE, _MAX_PRINTED_PVALUE = 1e-12, 0.99
_MAX_PRINTED_NAMES = 12
_MAX_PRINTED_COVARIATES = 30


def format_confidence_level(alpha: float) -> str:
    """Such as "95%"."""
    return f"{100 * (1 - alpha):.10g}%"


def format_pvalue(pvalue: float) -> str:
    if pvalue > _MAX_PRINTED_PVALUE:
        return f"p > {_MAX_PRINTED_PVALUE:g}"
    return f"p < {_MIN_PRINTED_PVALUE:g}" if pvalue < _MIN_PRINTED_PVALUE else f"p = {pvalue:.2g}"


def truncate_list(items: Sequence[str], max_count: int, template: str = "and {} more") -> list[str]:
    """The first `max_count` items, followed by `template` with the number of any others."""
    omitted_count = len(items) - max_count
    return [*items[:max_count], template.format(omitted_count)] if omitted_count > 0 else list(items)


def _format_name_list(names: Sequence[str], omitted_suffix: str = "") -> str:
    text, omitted_count = ", ".join(names[:_MAX_PRINTED_NAMES]), len(names) - _MAX_PRINTED_NAMES
    return f"{text} and {omitted_count} more{omitted_suffix}" if omitted_count > 0 else text


def list_note_entries(notes: Iterable[str]) -> list[Entry]:
    return [Entry("Note", note) for note in notes]


def list_skipped_entries(reasons: Mapping[str, str]) -> list[Entry]:
    """An entry for each distinct reason in `reasons`, which is by the name of what was skipped."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [Entry("Left out", f"{', '.join(names)}: {reason}") for reason, names in names_by_reason.items()]


# The data.


def list_data_entries(data: Dataset) -> list[Entry]:
    """The observation counts, such as "200 observational, 100 do(dose)", and the columns that are not variables."""
    counts = [f"{count:,} {regime}" for regime, count in data.rows_by_regime.items()]
    return [Entry("Rows", _format_name_list(counts, " regimes")), *list_role_entries(data)]


def list_role_entries(data: Dataset) -> list[Entry]:
    """The covariates, the clusters, the time and the weights."""
    entries = []
    if data.covariates is not None:
        entries.append(Entry("Covariates", _format_covariates(data.covariates)))
    if cluster := data.context.cluster:
        entries.append(Entry("Clusters", f"{len(cluster.values.categories):,}, by {cluster.name}"))
    if data.time_name is not None:
        within = "" if data.clusters is None else ", within clusters, which allow for any dependence among their rows"
        entries.append(Entry("Time", data.time_name + within))
    if data.weights_name is not None:
        entries.append(Entry("Weights", f"{data.weights_name}, as sampling weights"))
    if data.frequency_name is not None:
        entries.append(Entry("Weights", f"{data.frequency_name}, as counts of repeated rows"))
    return entries


def _format_covariates(covariates: Covariates) -> str:
    terms = []
    for name in covariates.terms.plain:
        column = covariates.frame[name]
        level_count = len(column.cat.categories) if column.dtype == "category" else 0
        terms.append(f"{name} ({level_count:,} levels)" if level_count > 2 else name)
    terms = truncate_list(terms, _MAX_PRINTED_COVARIATES)
    if covariates.terms.formula:
        terms.append(covariates.terms.formula)
    return ", ".join(terms)


def list_label_entries(data: Dataset, measure: str = "risk difference") -> list[Entry]:
    """For a result about many variables: what the codes 0 and 1 of each stand for, and their `measure`."""
    entries = []
    if data.labels:
        codes = {name: [f"{label} ({code})" for code, label in enumerate(each)] for name, each in data.labels.items()}
        changes = "; ".join(f"{name} from {' to '.join(labels)}" for name, labels in codes.items())
        entries.append(Entry("Labels", changes))
    if data.binary:
        entries.append(Entry("Binary", f"an effect on {' or '.join(data.binary)} is reported as the {measure}"))
    return entries


def describe_data_section(data: Dataset, notes: Iterable[str], measure: str = "risk difference") -> Description:
    return [
        Heading("Data"),
        Paragraph(f"Variables: {', '.join(data.variables)}."),
        Table([(regime, f"{count:,}") for regime, count in data.rows_by_regime.items()], header=("regime", "rows")),
        Entries([*list_role_entries(data), *list_label_entries(data, measure)]),
        *map(Paragraph, notes),
    ]


# The declared graph. It is summarized so that a misread or mistyped one is noticed.


def build_graph_json(problem: Problem, outcome: str | None) -> dict[str, Any] | None:
    """The edge counts, and the neighbours of `outcome`. None without a graph."""
    model = problem.declared or problem.model
    if model.graph is None:
        return None

    def list_neighbours(edges: tuple[tuple[str, str], ...]) -> list[str]:
        return [first if second == outcome else second for first, second in edges if outcome in (first, second)]

    return {
        "edges": len(model.graph.edges) + len(model.bidirected) + len(model.undirected),
        "bidirected": len(model.bidirected),
        "undirected": len(model.undirected),
        "latent": list(model.latent),
        # An intervention target is a variable even if the graph lacks it.
        "outcome_parents": list(model.graph.pred.get(outcome, ())),
        "outcome_undirected": list_neighbours(model.undirected),
        "outcome_bidirected": list_neighbours(model.bidirected),
    }


def list_graph_entries(problem: Problem, outcome: str | None) -> list[Entry]:
    """`build_graph_json` as text."""
    graph = build_graph_json(problem, outcome)
    if graph is None:
        return []
    text = f"{graph['edges']:,} {'edge' if graph['edges'] == 1 else 'edges'} declared"
    counts = {kind: graph[kind] for kind in ("bidirected", "undirected")}
    if any(counts.values()):
        counts = {"directed": graph["edges"] - sum(counts.values()), **counts}
        text += f" ({', '.join(f'{count:,} {kind}' for kind, count in counts.items() if count)})"
    if graph["latent"]:
        text += f"; latent: {_format_name_list(graph['latent'])}"
    if outcome is not None:
        text += f"; parents of {outcome}: {_format_name_list(graph['outcome_parents']) or 'none'}"
    if graph["outcome_undirected"]:
        text += f", and possibly {_format_name_list(graph['outcome_undirected'])}"
    if graph["outcome_bidirected"]:
        text += f"; it shares a hidden cause with {_format_name_list(graph['outcome_bidirected'])}"
    return [Entry("Graph", text)]


def list_problem_notes(problem: Problem) -> list[str]:
    """The dataset's notes, and those on a graph with undirected edges, which usually comes from causal discovery."""
    model, notes = problem.declared or problem.model, list(problem.data.notes)
    if model.graph is None or not model.undirected:
        return notes
    notes.append(_LEARNED_GRAPH_NOTE)
    names = list(model.graph)
    indices, directed = {name: index for index, name in enumerate(names)}, model.orient_graph(names).directed
    both_directions = (edge for pair in model.undirected for edge in (pair, pair[::-1]))
    if oriented := [f"{tail} -> {head}" for tail, head in both_directions if directed[indices[tail], indices[head]]]:
        notes.append(
            "These undirected edges were directed, as the other way would make a cycle or a collider that the graph "
            f"does not show, or contradict the other knowledge: {format_names(oriented)}."
        )
    return notes


# The model check.


def format_check_status(check: ModelCheck) -> str:
    if check.pvalue is None:
        return f"none, as {check.reason}"
    status = f"{'FAILED' if check.failed else 'passed'} ({format_pvalue(check.pvalue)})"
    if check.only_form_tested and not check.failed:
        status += " for the form of the regressions only: these rows cannot test the graph"
    if check.untested:
        status += f" without the declared distribution of {format_names(check.untested)}, which could not be tested"
    if check.left_out:
        status += f" in part (the orders are too many to search, so it left out {check.left_out})"
    return f"{status}, if the rows are independent, which they do not seem to be" if check.dependent_rows else status


def list_check_warnings(check: ModelCheck, consequence: str = GUARANTEE_IS_VOID) -> list[WarningBlock]:
    """A warning if the check failed, which states the `consequence`, and one if the observations seem dependent."""
    warnings = []
    if check.pvalue is not None and check.failed:
        findings = " ".join(check.contradictions) or "No permitted graph explains these rows."
        advice = "For more, run `pplci check` or pplci.check(data)."
        warnings.append(f"MODEL CHECK FAILED ({format_pvalue(check.pvalue)}). {findings} {consequence} {advice}")
    if check.dependent_rows:
        warnings.append(f"DEPENDENT ROWS. {check.dependent_rows}")
    return [WarningBlock(text) for text in warnings]


def list_variance_warnings(check: ModelCheck, subject: str) -> list[WarningBlock]:
    """For a `subject`, such as "this method", whose likelihood has a constant error variance."""
    text = (
        f"UNEVEN NOISE. A 0/1 variable's variance changes with its mean, but {subject} assumes that it is constant, "
        "and so has no guarantee. The default method allows for it."
    )
    return [WarningBlock(text)] if check.heteroskedastic_binary else []


def list_problem_entries(problem: Problem, outcome: str | None, check: ModelCheck) -> list[Entry]:
    """The graph, the data and the model check, which do not depend on the method."""
    check_entry = Entry("Model check", format_check_status(check))
    return [*list_graph_entries(problem, outcome), *list_data_entries(problem.data), check_entry]
