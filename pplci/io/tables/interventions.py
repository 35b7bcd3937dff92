"""Interventions: give each row a label, and resolve each distinct label to a regime."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Ints, Mask
from pplci.data.context import Column
from pplci.data.guides import split_label
from pplci.data.regime import Regime
from pplci.errors import DataError, format_names, suggest_name
from pplci.io.tables.cells import DECLARED_MISSING, SPREADSHEET_ERROR, UNCALCULATED_FORMULA
from pplci.io.tables.options import ReadOptions
from pplci.io.tables.table import Table
from pplci.names import NameIndex, as_names, clean_name

type Label = str | tuple[str, ...]
"""A cell or a condition's name, or the names that a mask marks."""

NO_INTERVENTION = frozenset(
    {"", "0", "-", "--", "–", "—", ".", "na", "n/a", "nan", "<na>", "null", "none", "no", "false"}
    | {"obs", "observed", "observation", "observational", "no intervention", "control", "baseline"}
)
_INTEGER = re.compile(r"([0-9]+)(\.0*)?")
_CONTROL_NAME = re.compile(r"(?i).*(non.?target|control|ctrl|scram|safe.?harbo|vehicle).*|(ntc?|neg)([\W_].*|\d*)")
_POSSIBLE_SEPARATOR = re.compile(r"[;,|+&]")
"""A name may contain + or &, so these separate a label only if all its parts are known."""
_MASK_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_ZERO_DECIMALS = re.compile(r"\.0+$")


class RowLabels(NamedTuple):
    """The intervention labels of some rows."""

    codes: Ints
    """(row,): the index of each row's label."""
    labels: list[Label]
    """They may repeat, and some may have no row."""
    is_in_table: bool = False
    """Whether the labels come from columns of the table."""

    def find_labelled_rows(self) -> Mask:
        """`(row,)`: whether the table has a label in that row, which is then not blank."""
        return np.array([bool(label) and self.is_in_table for label in self.labels])[self.codes]

    def select_rows(self, rows: Mask | Ints) -> RowLabels:
        return self._replace(codes=self.codes[rows])

    def to_categorical(self) -> pd.Categorical:
        """`(row,)`: the labels as text."""
        texts = pd.Categorical([label if isinstance(label, str) else ";".join(label) for label in self.labels])
        return texts[self.codes]

    def renumber(self) -> RowLabels:
        """The same rows, with only the distinct labels that occur, numbered by first occurrence."""
        occurring = pd.unique(self.codes) if len(self.labels) > 1 else self.codes[:1]
        index_by_label: dict[Label, int] = {}
        new_codes = np.zeros(len(self.labels), np.promote_types(np.uint16, np.min_scalar_type(len(occurring))))
        for code in occurring:
            new_codes[code] = index_by_label.setdefault(self.labels[code], len(index_by_label))
        return self._replace(codes=new_codes[self.codes], labels=list(index_by_label))


class RowLabeler:
    """Labels rows according to the `intervention` option, in any of its forms."""

    def __init__(self, tables: Sequence[Table], options: ReadOptions) -> None:
        intervention = options.intervention
        has_conditions = tables[0].condition is not None and (len(tables) > 1 or options.targets is not None)
        self.by_condition = has_conditions and intervention is None
        """Whether the tables' names are the labels."""
        self.is_declared = has_conditions or intervention is not None
        self.columns: list[str] = []
        """The table's columns that mark interventions."""
        self.external_row_count: int | None = None
        """The number of rows, if the labels or the mask were passed separately from the table."""
        self._external_columns: list[Column] = []
        self._masked_variables: list[str] = []
        self._mask_lacks_names = False
        if isinstance(intervention, Mapping) and all(np.ndim(column) == 0 for column in intervention.values()):
            self._masked_variables = [clean_name(variable) for variable in intervention]
            self.columns = [clean_name(column) for column in intervention.values()]
        elif isinstance(intervention, str | int):
            self.columns = [clean_name(intervention)]
        elif intervention is not None:
            self._set_external(intervention.to_pandas() if hasattr(intervention, "to_pandas") else intervention)

    def _set_external(self, intervention: Any) -> None:
        if isinstance(intervention, Mapping | pd.DataFrame):
            self._masked_variables = [clean_name(name) for name in intervention]
            self._external_columns = [np.array(intervention[name]) for name in intervention]
        elif not pd.api.types.is_list_like(intervention):
            raise DataError(f"intervention must be a column's name, labels or a mask, not {intervention!r}.")
        elif np.array(intervention, object).ndim == 2 and np.asarray(intervention).dtype.kind in "biuf":
            self._mask_lacks_names = True
            self._external_columns = list(np.array(intervention).T)
        else:
            self._external_columns = [pd.Series(list(intervention), dtype=object).values]
        self.external_row_count = len(self._external_columns[0]) if self._external_columns else 0

    def set_mask_names(self, variables: Sequence[str]) -> None:
        """A mask that is a bare array has a column for each variable, in their order."""
        if self._mask_lacks_names:
            if len(self._external_columns) != len(variables):
                raise DataError(f"The mask has {len(self._external_columns)} columns for {len(variables)} variables.")
            self._masked_variables = list(variables)

    def label_rows(self, table: Table, cells: list[Column], row_offset: int, row_count: int) -> RowLabels:
        """Label `row_count` rows, after `row_offset` rows of all the tables. `cells` are their `columns`."""
        if self.external_row_count is not None:
            if row_offset + row_count > self.external_row_count:
                raise DataError(f"The interventions cover only {self.external_row_count} rows. Give one for each row.")
            cells = [column[row_offset : row_offset + row_count] for column in self._external_columns]
        if not cells:
            return RowLabels(np.zeros(row_count, np.uint8), [(table.condition or "") if self.by_condition else ""])
        codes, labels = (
            _label_by_mask(self._masked_variables, cells) if self._masked_variables else _label_by_cells(cells[0])
        )
        # A streamed text file keeps these codes in memory.
        return RowLabels(codes.astype(np.min_scalar_type(len(labels))), labels, is_in_table=bool(self.columns))


def _label_by_cells(cells: Column) -> tuple[Ints, list[Label]]:
    if isinstance(cells, pd.Categorical):
        codes, distinct = cells.codes, cells.categories
    else:
        try:
            codes, distinct = pd.factorize(cells)
        except TypeError:
            # Cells that hold lists of targets cannot be hashed.
            codes, distinct = pd.factorize(np.array([_join_targets(cell) for cell in cells], object))
    # A missing cell has the code -1, and gets the empty label.
    return codes + np.int32(1), ["", *(clean_name(_join_targets(cell)) for cell in distinct.tolist())]


def _join_targets(cell: Any) -> object:
    return ";".join(map(str, cell)) if pd.api.types.is_list_like(cell) else cell


def _label_by_mask(variables: Sequence[str], columns: Sequence[Column]) -> tuple[Ints, list[Label]]:
    mask = np.empty((len(columns[0]), len(variables)), bool)
    for index, column in enumerate(columns):
        codes, labels = _label_by_cells(column)
        flags = [_MASK_VALUES.get(_ZERO_DECIMALS.sub("", str(label)).casefold()) for label in labels]
        for code in np.unique(codes):
            if flags[code] is None:
                raise DataError(f"The mask for {variables[index]!r} holds {labels[code]!r}. Use true or false.")
        mask[:, index] = np.array(flags, bool)[codes]
    patterns, codes = np.unique(mask, axis=0, return_inverse=True)
    return codes.ravel(), [tuple(np.array(variables, object)[pattern]) for pattern in patterns]


type TargetIndices = tuple[int, ...]
"""In ascending order. Unmeasured targets are numbered after the variables."""


class RegimeResolver:
    """Interprets labels as keys of `targets`, integer codes or variable names."""

    def __init__(
        self,
        variables: Sequence[str],
        options: ReadOptions,
        unselected: Sequence[str] = (),
        reserved: Collection[str] = (),
        is_screen: bool = False,
    ) -> None:
        """A target may be one of the `unselected` columns or, with `unmeasured_targets`, anything not `reserved`.

        If `is_screen`, interventions are soft unless `options.soft` is given.
        """
        self._variables = list(variables)
        self._measured = NameIndex(variables)
        self._unmeasured = NameIndex(unselected)
        self._accepts_any_name = options.unmeasured_targets
        self._reserved = reserved
        self.code_order: Sequence[str] | None = None
        """The columns that integer codes count, in the table's order. None if the labels cannot be codes."""
        self._targets = {
            clean_name("" if label is None else label): self._find_targets(as_names(names), f"targets[{label!r}]")
            for label, names in (options.targets or {}).items()
        }
        self._keys = NameIndex(self._targets)
        self._patterns_by_prefix: dict[str, list[str]] = {}
        for key in self._targets:
            if "*" in key:
                self._patterns_by_prefix.setdefault(re.split(r"[*?\[]", key.casefold())[0], []).append(key)
        self._prefix_lengths = sorted(set(map(len, self._patterns_by_prefix)))
        self._key_by_label: dict[str, str | None] = {}
        self._all_soft = options.soft is True or (options.soft is None and is_screen)
        self._soft_patterns = [] if isinstance(options.soft, bool) else as_names(options.soft)

    def may_be_codes(self, labels: Collection[Label]) -> bool:
        """Whether resolving some of `labels` may need `code_order`."""
        has_integers = any(isinstance(label, str) and _INTEGER.fullmatch(label) for label in labels)
        return has_integers and not self._targets.keys() - {""}

    def resolve(self, labels: Sequence[Label]) -> tuple[tuple[Regime, ...], Ints]:
        """The regimes of a dataset whose distinct labels are `labels`, and each label's index among them."""
        text_labels = [label for label in labels if isinstance(label, str)]
        for text in text_labels:
            self._require_no_spreadsheet_error(text)
        distinct = set(text_labels)
        normalized_labels = {label: self._normalize_integer(label, distinct) for label in text_labels}
        has_declared_missing = DECLARED_MISSING in distinct and DECLARED_MISSING not in self._targets
        if has_declared_missing:
            if "" in distinct:
                raise DataError(
                    "Some intervention cells are empty, and others hold a value that the file declares missing. Fill "
                    f"in the missing ones, or map their label {DECLARED_MISSING!r} in targets. To separate those rows "
                    f"from the controls, use targets={{{DECLARED_MISSING!r}: 'unknown', '': []}} and "
                    "unmeasured_targets=True."
                )
            normalized_labels[DECLARED_MISSING] = ""
        for pattern in self._soft_patterns:
            if not any(_matches_pattern(text, pattern) for text in {*text_labels, *normalized_labels.values()}):
                raise DataError(
                    f"No condition is called {pattern!r}, as soft says. {suggest_name(pattern, text_labels)}"
                )
        parts = {text: self._split_label(text) for text in normalized_labels.values()}
        unmapped = [text for text in parts if parts[text] != [text] or self._find_key(text) is None]
        are_codes = self._are_codes(unmapped)
        has_explicit_control = "0" in unmapped if are_codes else () in self._targets.values()
        if "" in unmapped and (has_explicit_control or has_declared_missing):
            raise DataError(
                "Some intervention cells are empty, while others say that there was no intervention. Fill "
                "them in or, if empty means none, say so with targets={'': []} (--target =). If it means "
                "unknown, as for a cell without a guide, use targets={'': 'unknown'} and unmeasured_targets=True."
            )
        regimes = []
        for label in labels:
            if isinstance(label, tuple):
                regimes.append(self._build_regime(self._find_targets(label, "The mask"), ";".join(label)))
            else:
                normalized = normalized_labels[label]
                indices = {
                    index for part in parts[normalized] for index in self._resolve_part(part, normalized, are_codes)
                }
                regimes.append(self._build_regime(tuple(sorted(indices)), normalized, label))
        index_by_regime = {regime: index for index, regime in enumerate(dict.fromkeys(regimes))}
        code_type = np.promote_types(np.uint16, np.min_scalar_type(len(index_by_regime)))
        return tuple(index_by_regime), np.array([index_by_regime[regime] for regime in regimes], code_type)

    def _require_no_spreadsheet_error(self, label: str) -> None:
        if not SPREADSHEET_ERROR.fullmatch(label) or self._keys.find(label) is not None:
            return
        if label == UNCALCULATED_FORMULA:
            raise DataError(
                "The intervention column holds a formula without a value. Open the workbook in a spreadsheet "
                "program and save it, so that its formulas are calculated."
            )
        raise DataError(
            f"The intervention column holds the spreadsheet error {label}, so what was done to those rows is not "
            f"known. Correct the cells or, if it means no intervention, say so with targets={{{label!r}: []}} "
            f"(--target '{label}=')."
        )

    def _normalize_integer(self, label: str, all_labels: Collection[str]) -> str:
        """Turn 2.0 or 02 into 2, unless the label means something as it is written, or 2 is another condition."""
        number = _INTEGER.fullmatch(label)
        if number is None or label in self._targets or label in self._measured:
            return label
        normalized = str(int(number[1]))
        is_another_condition = normalized in all_labels and normalized in self._targets and number[1] != normalized
        matches_pattern = normalized not in self._targets and self._find_key(label) is not None
        return label if is_another_condition or matches_pattern else normalized

    def _build_regime(self, indices: TargetIndices, condition: str, as_written: str = "") -> Regime:
        offset = len(self._variables)
        names = tuple(self._variables[index] for index in indices if index < offset)
        unmeasured = tuple(self._unmeasured.names[index - offset] for index in indices if index >= offset)
        is_soft = self._all_soft or any(
            _matches_pattern(text, pattern)
            for pattern in self._soft_patterns
            for text in (condition, as_written, *split_label(condition))
        )
        if names and is_soft:
            return Regime(soft=names, condition=condition.casefold(), unmeasured=unmeasured)
        return Regime(names, unmeasured=unmeasured)

    def _find_key(self, label: str) -> str | None:
        """The key of `targets` that applies to `label`: an equal one, or else a pattern."""
        index = self._keys.find(label)
        if index is not None:
            return self._keys.names[index]
        if label not in self._key_by_label:
            matching = self._list_matching_patterns(label)
            if len({self._targets[key] for key in matching}) > 1:
                raise DataError(f"The label {label!r} matches {format_names(matching)} in targets, which disagree.")
            self._key_by_label[label] = matching[0] if matching else None
        return self._key_by_label[label]

    def _list_matching_patterns(self, label: str) -> list[str]:
        prefixes = (label.casefold()[:length] for length in self._prefix_lengths if 0 < len(label) >= length)
        keys = (key for prefix in prefixes for key in self._patterns_by_prefix.get(prefix, ()))
        return [key for key in keys if _matches_pattern(label, key)]

    def _split_label(self, label: str) -> list[str]:
        """The parts of `label` that are mapped separately, so that a pattern cannot absorb a second guide."""
        if not _POSSIBLE_SEPARATOR.search(label) or self._keys.find(label) is not None:
            return [label]
        if self._measured.find(label) is not None or self._unmeasured.find(label) is not None:
            return [label]
        patterns = self._list_matching_patterns(label)
        if any(map(_POSSIBLE_SEPARATOR.search, patterns)):
            return [label]
        if all(map(self._is_known, parts := split_label(label, _POSSIBLE_SEPARATOR))):
            return parts
        parts = split_label(label)
        # A comma may also be punctuation, as in "drug, 10 mg".
        is_description = not self._accepts_any_name and not re.search("[;|]", label)
        return [label] if patterns and is_description and not any(map(self._is_known, parts[1:])) else parts

    def _is_known(self, part: str) -> bool:
        return self._find_key(part) is not None or self._measured.find(part) is not None

    def _are_codes(self, unmapped: list[str]) -> bool:
        """Whether the labels count the variables, rather than name them."""
        numbers = [label for label in unmapped if label == "0" or label.casefold() not in NO_INTERVENTION]
        if self.code_order is None or not numbers or not all(map(_INTEGER.fullmatch, numbers)):
            return False
        # "0" is the code for no intervention, unless a variable has that name.
        possible_names = [label for label in numbers if label != "0" or "0" in self._variables]
        if not all(label in self._variables for label in possible_names):
            return True
        interpretations_agree = all(str(self._variables.index(label) + 1) == label for label in possible_names)
        if "" in unmapped or (interpretations_agree and "0" not in numbers):
            return False
        if possible_names:
            raise DataError(
                f"The interventions {format_names(numbers)} could be variables' names or their positions. Say which "
                "with targets (--target LABEL=VARIABLE)."
            )
        return True

    def _resolve_part(self, part: str, label: str, are_codes: bool) -> TargetIndices:
        key = self._find_key(part)
        if key is not None:
            return self._targets[key]
        if are_codes and _INTEGER.fullmatch(part):
            return self._resolve_code(int(float(part)))
        if part not in self._measured and part.casefold() in NO_INTERVENTION:
            if self._measured.find(part) is not None:
                raise DataError(f"The label {part!r} could be a variable or no intervention. Map it in targets.")
            return ()
        return self._find_targets([part], f"The label {label!r}")

    def _resolve_code(self, code: int) -> TargetIndices:
        if code == 0:
            return ()
        assert self.code_order is not None
        code_order = list(self.code_order)
        if code > max(len(self._variables), len(code_order)):
            raise DataError(f"The intervention code {code} is past the {len(self._variables)} variables.")
        if self._variables[code - 1 : code] != code_order[code - 1 : code]:
            raise DataError(
                f"The intervention code {code} means one variable in the table and another in your selection. "
                "Say which with targets (--target CODE=VARIABLE)."
            )
        return (code - 1,)

    def _find_targets(self, names: Sequence[str], location: str) -> TargetIndices:
        return tuple(sorted({self._find_target(name, location) for name in names if name}))

    def _find_target(self, name: str, location: str) -> int:
        index = self._measured.find(name)
        if index is not None and (name in self._measured or name not in self._unmeasured):
            return index
        index = self._unmeasured.find(name)
        if index is None and self._accepts_any_name and name not in self._reserved:
            index = self._unmeasured.add(name)
        if index is None:
            raise DataError(
                f"{location} gives the intervention target {name!r}, which is not among the variables. "
                f"{suggest_name(name, self._variables)} If it names a condition, map it to its variables, or "
                "to none, with targets (--target LABEL=VARIABLES). If some targets were not measured, say so with "
                "unmeasured_targets=True (--unmeasured-targets)."
            )
        return len(self._variables) + index


def describe_possible_controls(regimes: Sequence[Regime]) -> list[str]:
    """With `unmeasured_targets`, a label of controls that was not mapped is read as a target."""
    names = dict.fromkeys(name for regime in regimes for name in regime.unmeasured if _CONTROL_NAME.fullmatch(name))
    advice = "If they are controls, map them to no target with targets (--target LABEL=)."
    return [f"These labels were taken for targets: {format_names(names, max_count=6)}. {advice}"] if names else []


def _matches_pattern(label: str, pattern: str) -> bool:
    label, pattern = label.casefold(), pattern.casefold()
    return label == pattern or ("*" in pattern and fnmatchcase(label, pattern))
