"""`read`: a `Dataset` from data files."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

from pplci.dataset.dataset import Dataset
from pplci.errors import DataError, check_keywords
from pplci.files import FilePath
from pplci.io.tables.cells import CellValues
from pplci.io.tables.formats.registry import expand_inputs, list_files, open_tables
from pplci.io.tables.formats.source import Source
from pplci.io.tables.options import Names, ReadOptions, Targets
from pplci.names import as_names


@check_keywords
def read(
    path: FilePath | Iterable[FilePath] | Mapping[str, FilePath],
    *,
    intervention: Any = None,
    targets: Targets | None = None,
    variables: Names | None = None,
    exclude: Names | None = None,
    log: Names | bool | None = False,
    missing: str = "error",
    missing_codes: CellValues | None = None,
    real_values: CellValues | bool | None = None,
    soft: Names | bool | None = None,
    unmeasured_targets: bool = False,
    covariates: Names | None = None,
    categorical: Names | None = None,
    cluster: str | int | None = None,
    time: str | int | None = None,
    weights: str | int | None = None,
    frequency_weights: str | int | None = None,
    library_size: str | int | None = None,
    guide: str | int | None = None,
    sheet: Names | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read CSV, TSV, Excel, Parquet, Arrow, Stata, SPSS, R or AnnData files as one dataset.

    Parameters
    ----------
    path
        A file, a directory, a pattern, a list of those, or a mapping from conditions to files. Text may be
        compressed, and "-" is standard input. A directory of Parquet parts is one table. Without an `intervention`
        column, the name of each file or sheet is its condition.
    intervention
        The column that says what each row intervened on, or any other form that `Dataset` takes.
    targets
        Maps labels, or the names of files or sheets, to the variables that they intervene on. A key may hold "*".
    variables
        The columns to use. By default all are used.
    exclude
        The columns to leave out.
    log
        Take the natural logarithm of these variables, or of all with True.
    missing
        "error"; "drop" to leave out the rows that lack a value that the estimate uses; or "impute" for multiple
        imputation, which assumes that values are missing at random given all columns. Results record what was done.
    missing_codes
        Further values that mean "missing", such as ``[-99, "*"]``, or a mapping from columns to those.
    real_values
        Extreme values such as 9999 that look like codes for "missing" but were measured: a list, a mapping
        from columns to lists, or True for all.
    soft
        The labels, or all with True, whose targets keep their parents under a changed mechanism. The others are then
        hard, and False says that all are. Unset, a screen's are soft, and otherwise the default method allows for
        either kind.
    unmeasured_targets
        Whether labels may name targets that are no columns. Such a condition can be a cause, and its effect is the
        shift from the control rows.
    covariates
        Columns of any type that come before every variable, and are always adjusted for: a list of names, or
        the right side of a formula, such as ``"sex + bs(age, df=4) + C(site)"``.
    categorical
        Columns of numbers that are codes of categories. Text and declared categories need no listing.
    cluster
        A column whose equal values mark dependent rows.
    time
        A column of numbers or dates that orders serially dependent rows, or True if they are in order already.
    weights
        A column of sampling weights, such as inverse probabilities of selection. Effects are then those in the
        population that the weights define. Rows of weight 0 are left out.
    frequency_weights
        A column of counts. Each row stands for that many identical observations.
    library_size
        A screen's column of each cell's total count. For raw counts it defaults to the row sums. False analyses
        counts as plain numbers, with neither normalisation nor fold changes.
    guide
        A screen's column of guides, where `intervention` names their targets. By default the labels are the guides.
    sheet
        The sheets or R objects to read, or "*" for all; or the AnnData layer. By default, each visible sheet
        that holds a table is a condition.
    decimal
        The decimal mark, "." or ",", where it is ambiguous.
    delimiter
        The character between cells, where it is ambiguous.
    encoding
        The codec of text files, such as "cp1251" or "shift_jis". By default UTF-8, UTF-16 or Windows-1252 is detected.

    Returns
    -------
    Dataset

    Raises
    ------
    DataError
        If a file cannot be read, its reader is not installed, or a cell, a column or a label cannot be used.
    BudgetError
        If there are too many variables or distinct labels.

    Notes
    -----
    An error within one column, such as a missing value, is deferred until that column is used, so that it cannot stop
    an analysis whose graph lacks the column. It is raised at once if an option names the column, if the column is an
    intervention's target, or if fewer than two others are left.

    Examples
    --------
    >>> data = pplci.read("examples/trial.csv", intervention="do")
    >>> data.variables
    ('age', 'dose', 'marker', 'response')
    >>> data.rows_by_regime
    {'observational': 200, 'do(dose)': 100, 'do(marker)': 50}
    """
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}.")
    if delimiter is not None and len(delimiter) != 1:
        raise DataError(f"delimiter must be one character, not {delimiter!r}.")
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"encoding must name a text codec, such as 'utf-8' or 'cp1251', not {encoding!r}.") from error
    options = ReadOptions(
        intervention=intervention,
        targets=targets,
        variables=variables,
        exclude=exclude,
        log=log,
        missing=missing,
        missing_codes=missing_codes,
        real_values=real_values,
        soft=soft,
        unmeasured_targets=unmeasured_targets,
        covariates=covariates,
        categorical=categorical,
        cluster=cluster,
        time=time,
        weights=weights,
        frequency_weights=frequency_weights,
        library_size=library_size,
        guide=guide,
    )
    inputs = expand_inputs(path)
    files = tuple(file.resolve() for input_path, _ in inputs for file in list_files(input_path))
    if not files or len(set(files)) < len(files):
        raise DataError("Give at least one file, and each only once: rows that count twice narrow a set.")
    tables = []
    for input_path, condition in inputs:
        source = Source(input_path, as_names(sheet), decimal, delimiter, missing_codes, encoding)
        tables += open_tables(source, condition, has_intervention=intervention is not None)
    data = Dataset.__new__(Dataset)
    data._read_tables(tables, options, files)
    return data
