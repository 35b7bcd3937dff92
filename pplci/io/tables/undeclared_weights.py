"""Detect columns that look like sampling weights or counts, but were not declared as such.

Only the analysis shows whether such a column is ignored, or is simply its outcome. So this module records the
evidence, and `dataset/undeclared_weights.py` acts on it.
"""

import math
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

import numpy as np
import pandas as pd

from pplci.arrays import Floats, Ints
from pplci.io.tables.options import ColumnRoles
from pplci.io.tables.parsing import ParsedChunk

_WEIGHT_WORD = r"(weights?|wgts?|wghts?|wts?)"
_SAMPLING_NAME = re.compile(
    r"(.*_)?(sampl(e|ing)|samp|survey|svy|design|person|household|hh|respondent|final|base|panel|population|pop|probab"
    r"ility|prob|propensity|selection|inclusion|post_?strat\w*|rak(e|ed|ing)|calibrat\w+|analysis|analytic|expansion"
    rf"|ip|ipw|iptw|mec|exam|interview|cross_?sectional|longitudinal|non_?response)_?{_WEIGHT_WORD}(_\w+|\d+)?"
    rf"|{_WEIGHT_WORD}_(sampling|survey|design|person|household)|expansion_factor"
    # Conventions of Stata and of large public surveys.
    r"|[pa]weights?|s?ipw|s?iptw|wt(mec|int|saf|dr)\w*|perwt|asecwt|wtfinl|wtfa\w*|wtss\w*|p?wgtp|pspwght|dweight"
    r"|anweight|llcpwt|fnlwgt|w_fstuwt|discwt|perwt\d\df"
)
_AMBIGUOUS_WEIGHT_NAME = re.compile(rf"{_WEIGHT_WORD}\d*|gewicht|poids|peso|ponderaci[oó]n|pondération")
"""These may as well be a mass."""
_SHORT_WEIGHT_NAME = re.compile(r"[ps]?w")
_FREQUENCY_NAME = re.compile(rf"(f|freq|frequency)_?{_WEIGHT_WORD}|(row|obs|case)_counts?|(n|num)_?(obs|rows)")
_COUNT_NAME = re.compile(r"counts?|freqs?|frequency|frequencies|n")
_POSSIBLE_COUNT_NAME = re.compile(r"(.*_)?(counts?|cnt|freq|frequency|total|number|num|n)(_.*)?")

_MIN_WEIGHT_VARIATION = 0.75
"""A coefficient of variation. That of a body weight is about 0.2 among adults, and 0.6 among growing animals."""
_MIN_ROWS_FOR_VALUES = 30
_NORMALIZATION_TOLERANCE = 1e-4
_MAX_STRATUM_WEIGHTS, _MIN_STRATUM_WEIGHT_RATIO = 12, 2.0
"""So few distinct values, so far apart, are the weights of strata."""
_MAX_INSPECTED_ROWS = 2_000
_MAX_TABLE_COLUMNS = 16
_MIN_EXPECTED_DUPLICATES = 5.0
"""Where chance would give this many pairs of equal rows, rows that are all distinct were aggregated."""
_MAX_SMALL_TABLE_ROWS = 20


class WeightEvidence(Enum):
    SAMPLING_WEIGHTS = auto()
    """The name says so, or the values agree with a name such as "weight"."""
    POSSIBLE_SAMPLING_WEIGHTS = auto()
    """The values agree, under a name that could be anything."""
    FREQUENCY_TABLE = auto()
    """The name says so, or the other columns list distinct combinations and the name agrees."""
    POSSIBLE_FREQUENCY_TABLE = auto()
    """The other columns list distinct combinations, as they also do in a factorial experiment."""
    COUNT_NAME = auto()
    """Only the name suggests counts."""


def detect_undeclared_weights(
    chunk: ParsedChunk, candidates: Sequence[str], roles: ColumnRoles, encoded: Collection[str]
) -> dict[str, WeightEvidence]:
    """By name, among the `candidates`. One that the first `chunk` lacks is judged by its name alone.

    `encoded` columns hold labels or times.
    """
    evidence: dict[str, WeightEvidence | None] = {}
    # The table is needed only for a column of counts, whose values are neither negative nor fractional.
    may_hold_counts = ((chunk.profile.minima >= 0) & ~(chunk.values[:, 0] % 1 > 0)).any()
    table = _encode_discrete_table(chunk) if may_hold_counts and not roles.weight_columns else None
    for name in candidates:
        if name in encoded:
            continue
        key = _normalize_name(name)
        is_parsed = name in chunk.column_indices and name not in chunk.errors
        index = chunk.column_indices[name] if is_parsed else None
        if index is not None and not 0 <= chunk.profile.minima[index] < chunk.profile.maxima[index]:
            continue
        if not roles.weight_columns:
            evidence[name] = _assess_counts(key, chunk, index, table)
        if roles.weights is None and not evidence.get(name):
            evidence[name] = _assess_sampling_weights(key, chunk, index)
    return {name: found for name, found in evidence.items() if found}


def _normalize_name(name: str) -> str:
    """In snake case: "Sampling Weight" and "samplingWeight" both become "sampling_weight"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").casefold()


def _assess_sampling_weights(key: str, chunk: ParsedChunk, index: int | None) -> WeightEvidence | None:
    """`index` is that of the column in `chunk`, whose values are not negative."""
    if _SAMPLING_NAME.fullmatch(key):
        return WeightEvidence.SAMPLING_WEIGHTS
    row_count = chunk.values.shape[1]
    if index is None or row_count < _MIN_ROWS_FOR_VALUES:
        return None
    total, minimum = chunk.profile.sums[index], chunk.profile.minima[index]
    is_normalized = minimum > 0 and min(abs(total / row_count - 1), abs(total - 1)) < _NORMALIZATION_TOLERANCE
    is_named = bool(_AMBIGUOUS_WEIGHT_NAME.fullmatch(key))
    if not is_named and not _SHORT_WEIGHT_NAME.fullmatch(key):
        return WeightEvidence.POSSIBLE_SAMPLING_WEIGHTS if is_normalized else None
    values = chunk.values[index, :_MAX_INSPECTED_ROWS]
    values = values[values > 0]
    if len(values) < _MIN_ROWS_FOR_VALUES or (not is_named and not (values % 1).any()):
        return None
    has_unit_mean = is_named and abs(values.mean() - 1) < 2 * values.std() / math.sqrt(len(values))
    levels = np.unique(values)
    has_strata = len(levels) <= _MAX_STRATUM_WEIGHTS and levels[-1] >= _MIN_STRATUM_WEIGHT_RATIO * levels[0]
    if is_normalized or has_unit_mean or has_strata or values.std() > _MIN_WEIGHT_VARIATION * values.mean():
        return WeightEvidence.SAMPLING_WEIGHTS if is_named else WeightEvidence.POSSIBLE_SAMPLING_WEIGHTS
    return None


def _assess_counts(key: str, chunk: ParsedChunk, index: int | None, table: Ints | None) -> WeightEvidence | None:
    """`table` is from `_encode_discrete_table`."""
    is_named = bool(_COUNT_NAME.fullmatch(key) or _FREQUENCY_NAME.fullmatch(key))
    if index is None:
        return WeightEvidence.COUNT_NAME if is_named and key != "n" else None
    if (not is_named and table is None) or (chunk.values[index, :_MAX_INSPECTED_ROWS] % 1 > 0).any():
        return None
    if _FREQUENCY_NAME.fullmatch(key):
        return WeightEvidence.FREQUENCY_TABLE
    if table is not None:
        others = np.delete(table, index, axis=0)
        others = others[others.max(axis=1) > 0]
        if _lists_combinations(others, accepts_small=is_named):
            if is_named:
                return WeightEvidence.FREQUENCY_TABLE
            # In a panel, the unit and the period alone make the rows distinct.
            is_minimal = all(_has_duplicates(np.delete(others, column, axis=0)) for column in range(len(others)))
            if is_minimal or _POSSIBLE_COUNT_NAME.fullmatch(key):
                return WeightEvidence.POSSIBLE_FREQUENCY_TABLE
    return WeightEvidence.COUNT_NAME if is_named else None


def _encode_discrete_table(chunk: ParsedChunk) -> Ints | None:
    """`(column, row)`: codes of the leading rows' values, then of their labels. None if two columns are continuous."""
    values: Floats = chunk.values[:, :_MAX_INSPECTED_ROWS]
    if len(values) > _MAX_TABLE_COLUMNS:
        return None
    columns, continuous_count = [], 0
    for column in (*values, chunk.row_labels.codes[:_MAX_INSPECTED_ROWS]):
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        continuous_count += _is_continuous(len(levels), len(codes))
        if continuous_count > 1:
            return None
        columns.append(codes)
    return np.array(columns)


def _is_continuous(level_count: int, row_count: int) -> bool:
    return level_count > max(row_count / 2, 2)


def _has_duplicates(codes: Ints) -> bool:
    """Whether two rows of `codes`, `(column, row)`, are equal."""
    keys = np.zeros(codes.shape[1], np.uint64)
    for column in codes:
        keys = keys * np.uint64(2 * _MAX_INSPECTED_ROWS + 1) + column.astype(np.uint64)
    return len(pd.unique(keys)) < len(keys)


def _lists_combinations(codes: Ints, accepts_small: bool) -> bool:
    """Whether the rows of `codes`, `(column, row)`, are all distinct, and that is unlikely to be chance."""
    level_counts, row_count = (codes.max(axis=1) + 1).tolist(), codes.shape[1]
    if len(codes) < 2 or _is_continuous(max(level_counts), row_count) or _has_duplicates(codes):
        return False
    if row_count == math.prod(level_counts) or (accepts_small and row_count <= _MAX_SMALL_TABLE_ROWS):
        return True
    match_probability = math.prod(((np.bincount(column) / row_count) ** 2).sum() for column in codes)
    return bool(math.comb(row_count, 2) * match_probability >= _MIN_EXPECTED_DUPLICATES)
