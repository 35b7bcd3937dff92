"""Parse the `covariates` option: a list of columns, or a formula that formulaic expands."""

import csv
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pplci.errors import DataError, format_names
from pplci.names import as_names, clean_name, find_name, locate_column

_OPERATOR_PATTERN = re.compile(r"[~+*:(`{]")
_COLUMN_PATTERN = r"`(?P<quoted>[^`]+)`|(?<![\w.])(?P<bare>[^\W\d]\w*)\b(?!\s*(?:\(|=[^=]))"
"""A name in backticks, or one that is neither a function nor a keyword argument."""
_CATEGORICAL_PATTERN = re.compile(rf"(?<![\w.])C\(\s*(?:{_COLUMN_PATTERN})")


class CovariateTerms(NamedTuple):
    columns: tuple[str, ...] = ()
    """Every column that the terms use."""
    plain: tuple[str, ...] = ()
    """The columns that are terms without any transformation."""
    categorical: tuple[str, ...] = ()
    """The columns that a formula wraps in C()."""
    formula: str = ""
    """The formula, if it has any term that is not plain."""

    def add_plain(self, names: Sequence[str]) -> CovariateTerms:
        """Add these columns as plain terms."""
        return self._replace(
            columns=_deduplicate_names(*self.columns, *names), plain=_deduplicate_names(*self.plain, *names)
        )


def describe_formula_roles(formula: str, names: Sequence[str]) -> str:
    """The explanation for an error that arises because `formula` made covariates of the columns `names`."""
    return (
        f"The covariate formula {formula!r} takes {format_names(names)}, and a covariate cannot be the cause or the "
        "outcome. If the formula took the cause, remove the cause from it: the default method already lets the effect "
        "vary with the covariates."
    )


def _deduplicate_names(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def parse_covariate_terms(covariates: object, header: Sequence[str], source_location: str) -> CovariateTerms:
    """A string is read as one column name if possible, else as comma-separated names, else as a formula."""
    names = as_names(covariates)
    if isinstance(covariates, str) and find_name(names[0], header) is None:
        names = as_names(filter(None, next(csv.reader(names, skipinitialspace=True))))
        if _OPERATOR_PATTERN.search(covariates) and any(find_name(name, header) is None for name in names):
            return _collect_formula_terms(covariates, header, source_location)
    return CovariateTerms().add_plain([header[locate_column(name, header, source_location)] for name in names])


def _collect_formula_terms(formula: str, header: Sequence[str], source_location: str) -> CovariateTerms:
    columns, plain, categorical = [], [], []
    has_other_terms = False
    for term in _parse_formula(formula):
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                _check_column(factor.expr, header, source_location)
                columns.append(factor.expr)
                continue
            for match in _CATEGORICAL_PATTERN.finditer(factor.expr):
                categorical.append(_get_matched_name(match))
            # formulaic's own list of a formula's variables misses those inside splines and polynomials.
            columns += [
                name for name in map(_get_matched_name, re.finditer(_COLUMN_PATTERN, factor.expr)) if name in header
            ]
        name = _find_plain_column(term)
        if name is None:
            has_other_terms = True
        else:
            _check_column(name, header, source_location)
            plain.append(name)
    categorical = [name for name in categorical if name in header]
    if not columns:
        raise DataError(f"The covariates {formula!r} name no column of {source_location}.")
    return CovariateTerms(
        _deduplicate_names(*columns),
        _deduplicate_names(*plain),
        _deduplicate_names(*categorical),
        formula if has_other_terms else "",
    )


def _check_column(name: str, header: Sequence[str], source_location: str) -> None:
    header_name = header[locate_column(name, header, source_location)]
    if header_name != name:
        raise DataError(f"A formula's names must match in letter case: write {header_name!r}, not {name!r}.")


def _get_matched_name(match: re.Match[str]) -> str:
    return match["quoted"] or match["bare"]


def _find_plain_column(term: Any) -> str | None:
    """The column, if the term is only that column or C() of it."""
    if len(term.factors) != 1:
        return None
    factor = term.factors[0]
    if factor.eval_method.value == "lookup":
        return str(factor.expr)
    match = _CATEGORICAL_PATTERN.fullmatch(factor.expr.removesuffix(")"))
    return _get_matched_name(match) if match else None


def _parse_formula(formula: str) -> list[Any]:
    """The terms, without the intercept."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise DataError(f"Cannot read the covariates {formula!r} as a formula: {_get_first_line(error)}") from error
    if not isinstance(parsed, SimpleFormula):
        raise DataError(f"The covariates are only the right side of a formula, such as 'age + sex', not {formula!r}.")
    return [term for term in parsed if term.degree > 0]


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def expand_formula(formula: str, frame: pd.DataFrame) -> pd.DataFrame:
    """The columns of the terms that are not plain, without an intercept."""
    from formulaic import SimpleFormula
    from formulaic.errors import FormulaicError

    terms = [term for term in _parse_formula(formula) if _find_plain_column(term) is None]
    try:
        # A logarithm of a negative value warns, and is reported below.
        with warnings.catch_warnings(action="ignore"):
            # `build_covariates` drops collinear columns, once the plain terms are known too.
            matrix = SimpleFormula(terms).get_model_matrix(
                frame, context={}, na_action="ignore", ensure_full_rank=False
            )
    except (FormulaicError, TypeError, ValueError) as error:
        raise DataError(f"Cannot compute the covariates {formula!r}: {_get_first_line(error)}") from error
    columns = pd.DataFrame(np.asarray(matrix, float), columns=[clean_name(name) for name in matrix.columns])
    for name, column in columns.items():
        if not np.isfinite(column).all():
            raise DataError(f"The covariate term {name!r} is missing or infinite in some rows. Change the formula.")
    return columns
