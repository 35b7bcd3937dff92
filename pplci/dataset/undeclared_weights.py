"""Warn of, or refuse, an analysis that would ignore a column that looks like weights or counts."""

from collections.abc import Collection

from pplci.dataset.dataset import Dataset, issue_warning
from pplci.errors import DataError
from pplci.io.tables.undeclared_weights import WeightEvidence

_ALTERNATIVE = "If not, leave it out with exclude (--exclude), or list it in variables (--variables)."


def report_undeclared_weights(data: Dataset, used_names: Collection[str], has_pair: bool) -> Dataset:
    """`data`, whose columns have their roles, with a note on each such column that is not among the `used_names`.

    Those are the columns that the question or the model names. Without a pair of interest, every variable is an
    outcome, so only strong evidence counts against one.

    Raises
    ------
    DataError
        If the table is evidently one of counts. Ignoring them would give each combination the same probability.
    """
    if not data._weight_evidence:
        return data
    notes = []
    for name, evidence in data._weight_evidence:
        if name in used_names or name in data.targets:
            continue
        is_left_out = name not in data.columns
        if evidence is WeightEvidence.SAMPLING_WEIGHTS or (
            evidence is WeightEvidence.POSSIBLE_SAMPLING_WEIGHTS and is_left_out
        ):
            notes.append(
                f"The column {name!r} looks like sampling weights, but the rows were not weighted, so this describes "
                "the sample and not the population. If it holds weights, pass it as weights (--weights). "
                f"{_ALTERNATIVE}"
            )
            continue
        message = (
            f"The column {name!r} looks like counts of identical observations, but each row would count once. If it "
            f"holds such counts, pass it as frequency_weights (--frequency-weights). {_ALTERNATIVE}"
        )
        is_table = evidence in (WeightEvidence.FREQUENCY_TABLE, WeightEvidence.POSSIBLE_FREQUENCY_TABLE)
        if is_table and (is_left_out or has_pair):
            raise DataError(message)
        if evidence is WeightEvidence.FREQUENCY_TABLE or (evidence is WeightEvidence.COUNT_NAME and is_left_out):
            notes.append(message)
    for note in notes:
        issue_warning(note)
    return data._derive(notes=(*data.notes, *notes), weight_evidence=())
