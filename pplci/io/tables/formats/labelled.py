"""Stata and SPSS files, and their columns of codes with value labels, which R's haven stores too."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.io.stata import StataMissingValue

from pplci.arrays import Mask
from pplci.data.context import Column
from pplci.errors import format_names
from pplci.io.tables.cells import DECLARED_MISSING, ListedValues, normalize_text
from pplci.io.tables.formats.source import InputFile, Source, translate_errors
from pplci.io.tables.interventions import NO_INTERVENTION
from pplci.io.tables.table import ColumnRequest, Table, get_column
from pplci.names import clean_name

type ValueLabels = Mapping[Any, str]
"""From a column's codes, which are numbers or text, to their labels."""

_NONRESPONSE = (
    r"(missing|refus(ed|al|es?)|unknown|do(es)? ?n.?t know|do(es)? not know|dk|n/?a|inapplicable"
    r"|no (answer|response|reply|data)|non.?response|(declined?|prefers? not) to (answer|say|disclose)"
    r"|can(.?t|not) say|don.?t (remember|recall)|(legitimate|valid) skip|niu|not in universe"
    r"|not (applicable|available|answered|asked|ascertained|collected|known|measured|recorded|reported|specified"
    r"|stated))"
)
_NONRESPONSE_LABEL = re.compile(
    rf"[\W\d]*((system|user|item|data|value|answer)[ -])?{_NONRESPONSE}( (data|values?|answer|to (answer|say)))?"
    rf"(( or| and)? {_NONRESPONSE})*( ?[/,;:(\[].*| [-–] .*|\W*)"
)
"""The whole label, apart from a leading code and a trailing explanation: "9. Refused (by proxy)"."""
_MENTIONS_NONRESPONSE = re.compile(rf"(?!(no|none|never|all)\b|.*\bor more\b).*\b{_NONRESPONSE}\b.*")
_CONVENTIONAL_MISSING_CODE = re.compile(r"-\d+|9+[5-9]|[789]|77+|88+")

_STATA_EPOCH = np.datetime64("1960-01-01", "ms")
_STATA_DATE_UNITS = {"%td": "D", "%d": "D", "%tc": "ms", "%tC": "ms"}
"""By the prefix of a display format. %ty, %th, %tq, %tm and %tw count periods, and stay the numbers that Stata stores.

%tC counts leap seconds. Ignoring them shifts a time by under 30 seconds, and keeps the order.
"""


def read_stata(source: Source) -> list[Table]:
    """A .dta file. pandas reads the values, and pyreadstat the metadata. All of . and .a to .z are missing."""
    import pyreadstat

    # pandas' own categories would take an age with one labelled value for a category, and refuse repeated labels.
    options = {"convert_dates": False, "convert_categoricals": False}
    with translate_errors(source, "Stata data"):
        with pd.read_stata(source.path, iterator=True, **options) as file:
            frame, label_sets = file.read(), file.value_labels()
        with InputFile(source.path).open() as stream:
            # Latin-1 decodes any bytes, so a label with invalid UTF-8, which pandas tolerates, is no error.
            _, metadata = pyreadstat.read_dta(stream, metadataonly=True, encoding="ISO-8859-1")
        labels = []
        for index, name in enumerate(metadata.column_names):
            set_name = metadata.variable_to_label.get(name, "")
            utf8_set_name = set_name.encode("latin-1").decode(errors="replace")
            labels.append(label_sets.get(set_name) or label_sets.get(utf8_set_name, {}))
            display_format = (metadata.original_variable_types[name] or "").replace("%-", "%")
            for prefix, unit in _STATA_DATE_UNITS.items():
                if display_format.startswith(prefix):
                    elapsed = frame.iloc[:, index].to_numpy(float).astype(f"timedelta64[{unit}]")
                    frame.isetitem(index, _STATA_EPOCH + elapsed)

    def find_declared_missing(index: int) -> Mask:
        with translate_errors(source, "Stata data"):
            stored = pd.read_stata(source.path, columns=[frame.columns[index]], convert_missing=True, **options)
        return np.array([isinstance(cell, StataMissingValue) and cell.string != "." for cell in stored.iloc[:, 0]])

    return [build_labelled_table(source, frame, labels, find_declared_missing)]


def read_spss(source: Source) -> list[Table]:
    """A .sav, .zsav or .por file. Values that it declares missing are missing."""
    import pyreadstat

    is_portable = source.path.suffix.lower() == ".por"
    with translate_errors(source, "SPSS data"):
        frame, metadata = (pyreadstat.read_por if is_portable else pyreadstat.read_sav)(str(source.path))

    def find_declared_missing(index: int) -> Mask:
        name = frame.columns[index]
        if is_portable:
            # `read_por` has no `user_missing`, so any NaN may be a user-defined missing value.
            return frame[name].isna().to_numpy()
        with translate_errors(source, "SPSS data"):
            stored, _ = pyreadstat.read_sav(str(source.path), usecols=[name], user_missing=True)
        return _find_empty(frame[name]) & ~_find_empty(stored[name])

    labels = [metadata.variable_value_labels.get(name, {}) for name in frame.columns]
    return [build_labelled_table(source, frame, labels, find_declared_missing)]


def _find_empty(column: pd.Series) -> Mask:
    return (column.isna() | (column == "")).to_numpy()


class _CodedColumn(NamedTuple):
    codes: pd.Series
    """(row,), with NaN for the codes that `missing_codes` lists."""
    labels: ValueLabels
    distinct_codes: list[Any]
    """The distinct codes, sorted."""
    nonresponses: list[Any]
    """Those among them whose label means that the value is missing."""
    is_category: bool

    def decode(self, missing: Sequence[Any]) -> Column:
        """The column without the `missing` codes. Levels keep the order of codes, and equal labels stay distinct."""
        if not self.is_category:
            return self.codes.mask(self.codes.isin(missing)).values
        kept = [code for code in self.distinct_codes if code not in missing]
        names = [clean_name(self.labels.get(code) or code) for code in kept]
        levels = [
            name if names.count(name) == 1 else f"{name} ({clean_name(code)})"
            for name, code in zip(names, kept, strict=True)
        ]
        return pd.Categorical.from_codes(pd.Index(kept).get_indexer(self.codes), levels, ordered=True)

    def decode_interventions(self, column_names: Sequence[str]) -> Column:
        """As an intervention column. It takes even a few labels if they contradict the integer codes."""
        texts = {code: normalize_text(self.labels[code]) for code in self.distinct_codes if code in self.labels}
        code_by_text = dict.fromkeys(NO_INTERVENTION, 0)
        code_by_text |= {name.casefold(): code for code, name in enumerate(column_names, 1)}
        answers = {code: text for code, text in texts.items() if code not in self.nonresponses}
        if not self.is_category and all(code_by_text.get(text, code) == code for code, text in answers.items()):
            return self.decode(self.nonresponses)
        # "Not applicable" stays a label, which `targets` can map. Beside "control", "N/A" must not mean a control row.
        has_controls = not NO_INTERVENTION.isdisjoint(answers.values())
        missing = [code for code in self.nonresponses if has_controls and texts[code] in NO_INTERVENTION]
        return self._replace(is_category=True).decode(missing)


def build_labelled_table(
    source: Source, frame: pd.DataFrame, labels: Sequence[ValueLabels], find_declared_missing: Callable[[int], Mask]
) -> Table:
    """A table of `frame`, in which all kinds of missing value are NaN. `labels` has an entry for each column.

    `find_declared_missing` takes a column index, and returns the rows `(row,)` that hold a user-defined missing
    value. It is called only for intervention columns, where an empty cell can mean "no intervention".
    """
    names = [clean_name(name) for name in frame.columns]
    coded_columns = {
        index: _classify_codes(frame.iloc[:, index], column_labels, ListedValues.for_column(name, source.missing_codes))
        for index, (name, column_labels) in enumerate(zip(names, labels, strict=True))
        if column_labels
    }
    notes = [
        f"In {names[index]!r}, values labelled {format_names(column.labels[code] for code in column.nonresponses)} are "
        "missing, unless real_values (--real-values) lists them."
        for index, column in coded_columns.items()
        if column.nonresponses
    ]

    @cache
    def decode_interventions(index: int) -> Column:
        stored = frame.iloc[:, index]
        cells = pd.Series(coded_columns[index].decode_interventions(names)) if index in coded_columns else stored
        is_empty = cells.isna().to_numpy()
        if not is_empty.any() and not pd.api.types.is_string_dtype(cells):
            return cells.values
        is_unknown = find_declared_missing(index) | (is_empty & ~_find_empty(stored))
        levels = set(map(normalize_text, cells.dropna().unique())) if cells.dtype == "category" else set()
        if not NO_INTERVENTION.isdisjoint(levels - {""}):
            is_unknown = is_empty
        return cells.astype(object).mask(is_unknown, DECLARED_MISSING).values if is_unknown.any() else cells.values

    def decode_column(index: int, request: ColumnRequest) -> Column:
        if index in request.intervention_indices:
            return decode_interventions(index)
        if index not in coded_columns:
            return get_column(frame.iloc[:, index])
        column, real_values = coded_columns[index], ListedValues.for_column(names[index], request.real_values)
        return column.decode([code for code in column.nonresponses if not _is_listed(code, column.labels, real_values)])

    def read_chunks(request: ColumnRequest) -> Iterator[list[Column]]:
        return request.split_rows([decode_column(index, request) for index in request.indices], len(frame))

    table = source.build_table(frame, notes)

    def read_matrices(indices: Sequence[int]) -> Iterator[Any] | None:
        has_labels = not coded_columns.keys().isdisjoint(indices)
        return None if has_labels or not table.read_matrices else table.read_matrices(indices)

    return replace(table, read_chunks=read_chunks, read_matrices=read_matrices)


def _is_listed(code: Any, labels: ValueLabels, listed: ListedValues) -> bool:
    return code in listed.numbers or (code in labels and normalize_text(labels[code]) in listed.texts)


def _classify_codes(stored: pd.Series, labels: ValueLabels, missing: ListedValues) -> _CodedColumn:
    listed = [*missing.numbers, *(code for code in labels if _is_listed(code, labels, missing))]
    codes = stored.mask(stored.isin(listed) | (stored == ""))
    distinct_codes = sorted(codes.dropna().unique().tolist())
    texts = {code: normalize_text(labels[code]).replace("_", " ") for code in distinct_codes if code in labels}
    nonresponses = [code for code, text in texts.items() if _NONRESPONSE_LABEL.fullmatch(text)]
    answer_count = len(distinct_codes) - len(nonresponses)
    if 2 * (len(texts) - len(nonresponses)) > answer_count:
        # In "Accepted" and "Refused", or "Present" and "Missing", both labels are values.
        return _CodedColumn(codes, labels, distinct_codes, nonresponses if answer_count > 1 else [], is_category=True)
    # Labels on a few values only, such as the ends of a scale, leave a column of numbers. There, "Age unknown" is
    # missing only on a conventional code outside the range of the unlabelled values. So is any label on such a code,
    # in any language, if it is well beyond both labelled ends.
    unlabelled = [code for code in distinct_codes if code not in labels]
    nonresponses += [
        code
        for code, text in texts.items()
        if code not in nonresponses
        and _CONVENTIONAL_MISSING_CODE.fullmatch(clean_name(code))
        and not unlabelled[0] < code < unlabelled[-1]
        and (_MENTIONS_NONRESPONSE.fullmatch(text) or _is_off_scale(code, unlabelled, labels))
    ]
    return _CodedColumn(codes, labels, distinct_codes, nonresponses, is_category=False)


def _is_off_scale(code: Any, unlabelled: Sequence[Any], labels: ValueLabels) -> bool:
    """Whether labels adjoin both ends of the sorted `unlabelled` codes, and a gap separates `code` from those."""
    if isinstance(code, str):
        return False
    lower_end, upper_end = unlabelled[0] - 1, unlabelled[-1] + 1
    if lower_end not in labels or upper_end not in labels:
        return False
    # A scale may have several labelled values at each end.
    between = range(int(code) + 1, int(lower_end)) if code < lower_end else range(int(upper_end) + 1, int(code))
    return any(other not in labels for other in between)
