"""`Dataset`: a `Sample` that is read from a user's table, with its notes and the errors of its unused columns."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pplci.arrays import Mask
from pplci.data.context import Column, Context, describe_confounded_batches
from pplci.data.formula import describe_formula_roles
from pplci.data.regime import Regime
from pplci.data.sample import Sample
from pplci.data.statistics import SufficientStatistics
from pplci.data.storage import Block, Blocks, WideStorage
from pplci.errors import DataError, PplciWarning, check_keywords, format_names, suggest_name
from pplci.io.tables.cells import CellValues
from pplci.io.tables.formats.frames import build_frame_tables
from pplci.io.tables.options import Names, ReadOptions, Targets
from pplci.io.tables.pipeline import ParsedTable, read_tables
from pplci.io.tables.schema import DatasetParts
from pplci.io.tables.table import Table
from pplci.io.tables.validation import find_degeneracy_errors
from pplci.names import as_names, clean_name

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
_MAX_SHOWN_LEVELS = 5


class Dataset(Sample):
    """Observational and interventional rows.

    Parameters
    ----------
    frame
        A pandas, Polars, Arrow or Dask frame, an AnnData object, a mapping of columns, or a dense or sparse array,
        whose columns become X1, X2 and so on. Or a mapping from conditions to frames.
    intervention
        The column whose cells hold a target's name, several joined by ";", nothing, an integer
        code (0 for none, k for the k-th variable) or a label that `targets` explains. Or those
        cells themselves; or a boolean mask, as a frame, an array, or a mapping from variables
        to boolean columns.
    targets
        Maps labels, which may hold "*", to the variables that they intervene on.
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

    Attributes
    ----------
    variables : tuple of str
        The names of the variables, in the order of the arrays.
    regimes : tuple
        One for each distinct set of targets, in order of appearance.
    notes : tuple of str
        What was left out or transformed. Results repeat these.
    sources : tuple of Path
        The files that were read, which no output may replace.
    context : Context
        The labels, categories, covariates, cluster, time and weights, which the properties of those names show.
    is_screen : bool
        Whether the rows were read as a screen. `effects` then takes the targets as its causes by default.

    Raises
    ------
    DataError
        If a cell, a column or a label cannot be used. The message names it. An error within one column is raised
        only once that column is used, so that it cannot stop an analysis whose graph lacks the column.
    BudgetError
        If there are too many variables or distinct labels.

    See Also
    --------
    read : The same, from files.

    Notes
    -----
    Simulations hold many *replicates* of the same design in one dataset, and every method solves
    them together. A dataset made from a table has one.

    Examples
    --------
    >>> columns = {
    ...     "dose": [1.2, 0.4, 2.2, 1.7, 3.0, 0.0],
    ...     "response": [2.0, 1.1, 3.9, 2.8, 4.4, 0.6],
    ...     "do": ["", "", "", "", "dose", "dose"],
    ... }
    >>> pplci.Dataset(columns, intervention="do")
    <Dataset of dose, response; rows observational: 4, do(dose): 2>
    """

    notes: tuple[str, ...]
    sources: tuple[Path, ...]
    is_screen: bool = False

    @check_keywords
    def __init__(
        self,
        frame: Any,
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
    ) -> None:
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
        _require_same_row_order(frame, intervention)
        self._read_tables(build_frame_tables(frame), options)

    @classmethod
    def from_parts(
        cls,
        variables: tuple[str, ...],
        regimes: tuple[Regime, ...],
        blocks: Blocks,
        summary: SufficientStatistics | None = None,
        notes: tuple[str, ...] = (),
        *,
        sources: tuple[Path, ...] = (),
        context: Context | None = None,
        wide: WideStorage | None = None,
    ) -> Dataset:
        """Wrap rows that are known to be valid, without any check.

        Parameters
        ----------
        variables, regimes, notes, sources, context
            As the attributes.
        blocks
            The blocks of rows, or a function that starts a pass over them.
        summary
            Their statistics, if these are known already.
        wide
            The rows of a screen, from which `blocks` then come.

        Returns
        -------
        Dataset
        """
        parts = DatasetParts(variables, regimes, blocks, context, summary, wide=wide, notes=notes)
        return cls._from_parts(parts, sources)

    @classmethod
    def _from_parts(cls, parts: DatasetParts, sources: tuple[Path, ...]) -> Dataset:
        data = cls.__new__(cls)
        data._initialize_parts(parts, sources, None)
        return data

    def _read_tables(self, tables: list[Table], options: ReadOptions, sources: tuple[Path, ...] = ()) -> None:
        parts, parsed_table = read_tables(tables, options)
        for message in parts.warnings:
            issue_warning(message)
        self._initialize_parts(parts, sources, parsed_table)

    def _initialize_parts(
        self, parts: DatasetParts, sources: tuple[Path, ...], parsed_table: ParsedTable | None
    ) -> None:
        super().__init__(
            parts.variables,
            parts.regimes,
            parts.blocks,
            parts.context,
            summary=parts.summary,
            subsample=parts.subsample,
            wide=parts.wide,
        )
        self.notes, self.sources, self.is_screen = parts.notes, sources, parts.is_screen
        self._column_errors = dict(parts.column_errors)
        self._weight_evidence = parts.weight_evidence
        self._parsed_table = parsed_table
        if self.covariates is not None:
            batch_notes = describe_confounded_batches(self.covariates.frame, self.regimes, self.codes)
            self.notes = tuple(dict.fromkeys((*self.notes, *batch_notes)))

    def _derive(self, **changes: Any) -> Dataset:
        """A dataset with some of its `DatasetParts` changed. It keeps the column errors, but not the parsed table."""
        parts = DatasetParts(
            self.variables,
            self.regimes,
            self._blocks,
            self.context,
            wide=self.wide,
            notes=self.notes,
            is_screen=self.is_screen,
            column_errors=tuple(self._column_errors.items()),
            weight_evidence=self._weight_evidence,
        )
        if "blocks" not in changes:
            summary, subsample = vars(self).get("summary"), vars(self).get("sample")
            parts = parts._replace(summary=summary and summary._replace(covariates=None), subsample=subsample)
        return Dataset._from_parts(parts._replace(**changes), self.sources)

    @property
    def columns(self) -> tuple[str, ...]:
        """Every name that a model may use: variables, categories, covariates and so on, usable or not."""
        return tuple(dict.fromkeys((*self.variables, *self.context.columns, *self._column_errors)))

    @property
    def incomplete_columns(self) -> tuple[str, ...]:
        """With missing="drop": the variables and categories whose missing values cost rows if an estimate uses them."""
        return self._parsed_table.incomplete_columns if self._parsed_table else ()

    def index(self, name: object) -> int:
        """Find a variable.

        Parameters
        ----------
        name
            Its name.

        Returns
        -------
        int
            Its index in `variables`.

        Raises
        ------
        DataError
            If there is no such variable. For a column with an error or another role, the message says which.
        """
        name = clean_name(name)
        if name in self.variables:
            return self.variables.index(name)
        if name in self._column_errors:
            raise DataError(self._column_errors[name])
        if name not in self.categories and name in self.targets:
            raise DataError(
                f"{name!r} is a target, but not among the variables. It can only be the cause in effect or effects, "
                "which give the shift from the control rows."
            )
        if name in self.categories:
            raise build_category_error(name, self.categories[name])
        if name in (self.weights_name, self.frequency_name):
            raise DataError(f"{name!r} holds the weights, so it cannot be a variable too.")
        if self.covariates and self.covariates.terms.formula and name in self.covariate_names:
            raise DataError(describe_formula_roles(self.covariates.terms.formula, [name]))
        if name in self.context.columns:
            raise DataError(
                f"{name!r} is a covariate, the cluster or the time, so it cannot be a variable too. To ask about it, "
                "take it out of that option."
            )
        raise DataError(f"There is no variable {name!r}. {suggest_name(name, self.columns)}")

    def pair(self, cause: object, outcome: object) -> tuple[int, int]:
        """Find the two variables of a question.

        Parameters
        ----------
        cause, outcome
            Their names.

        Returns
        -------
        tuple of int
            Their indices in `variables`.

        Raises
        ------
        DataError
            If either is not a variable, or they are the same.
        """
        if self.index(cause) == self.index(outcome):
            raise DataError(f"The cause and the outcome are the same, {str(cause)!r}. Name two variables.")
        return self.index(cause), self.index(outcome)

    def replicate(self, number: int) -> Dataset:
        """Take one replicate of a simulation.

        Parameters
        ----------
        number
            Its index, from 0.

        Returns
        -------
        Dataset
        """
        block = Block(self.rows.values[number : number + 1], self.rows.codes)
        return self._derive(blocks=[block])

    def restrict(self, kept: Sequence[int], note: str) -> Dataset:
        """Keep only some of the variables.

        Parameters
        ----------
        kept
            Their indices, which include every target.
        note
            The reason, for `notes`.

        Returns
        -------
        Dataset
        """
        return self._select_variables(kept, self.context, notes=(*self.notes, note))

    def with_note(self, note: str) -> Dataset:
        """The same rows, with one more of the `notes`.

        Parameters
        ----------
        note
            A sentence for results to repeat.

        Returns
        -------
        Dataset
        """
        return self._derive(notes=(*self.notes, note))

    def _select_variables(self, indices: Sequence[int], context: Context, **changes: Any) -> Dataset:
        def read_blocks() -> Iterator[Block]:
            return (Block(np.ascontiguousarray(values[:, indices]), codes) for values, codes in self.blocks())

        variables = tuple(self.variables[index] for index in indices)
        context = context.drop_columns([name for name in self.variables if name not in variables])
        # Recomputing the statistics would read a streamed file again.
        summary = self.summary.select_variables(indices) if "summary" in vars(self) else None
        return self._derive(
            variables=variables, blocks=read_blocks, summary=summary, context=context, wide=None, **changes
        )

    def require_all_usable(self) -> None:
        """Raise the column error that `read` deferred, if there is one. An analysis without a graph uses every column.

        Raises
        ------
        DataError
            If a column has an error.
        """
        for message in self._column_errors.values():
            raise DataError(message)

    def require_variation(self) -> None:
        """Repeat the check for constant and collinear variables, after a selection of rows.

        Raises
        ------
        DataError
            If a variable is constant, or follows exactly from others.
        """
        for message in find_degeneracy_errors(self.variables, self.regimes, self.summary).values():
            raise DataError(message)

    def select_rows(self, mask: Mask) -> Dataset:
        """Keep some of the rows. Regimes, levels and clusters that lose all theirs are dropped.

        Parameters
        ----------
        mask
            (row,): True for the rows to keep.

        Returns
        -------
        Dataset

        Raises
        ------
        DataError
            If the mask is not one boolean for each row, or keeps none.

        Examples
        --------
        >>> data = pplci.read("examples/trial.csv", intervention="do")
        >>> data.select_rows(data.to_frame()["do"] != "marker").rows_by_regime
        {'observational': 200, 'do(dose)': 100}
        """
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != (len(self),) or not mask.any():
            raise DataError(f"Rows are chosen by a boolean mask of the {len(self)} rows, which keeps at least one.")
        occurring, codes = np.unique(self.codes[mask], return_inverse=True)
        codes = codes.astype(self.codes.dtype)
        wide = self.wide and WideStorage(self.wide.matrix.select_rows(mask), codes)
        return self._derive(
            regimes=tuple(self.regimes[code] for code in occurring),
            blocks=wide.iterate_blocks if wide else [Block(np.ascontiguousarray(self.rows.values[:, :, mask]), codes)],
            context=self.context.select_rows(mask),
            wide=wide,
        )

    def to_frame(self, intervention: str = "do") -> pd.DataFrame:
        """The rows as a pandas frame.

        Parameters
        ----------
        intervention
            The name of a last column with each row's targets or soft condition. It is added only if there are any.

        Returns
        -------
        pandas.DataFrame
            The variables, with their labels if they have some, then the categories, covariates, time, cluster and
            sampling weights. Frequency weights give repeated rows, and imputed cells are missing.

        Raises
        ------
        DataError
            If another column has that name, or has an error.

        Examples
        --------
        >>> pplci.read("examples/trial.csv", intervention="do").to_frame().tail(1)
                age   dose  marker  response      do
        349  57.076  3.873   5.553     8.911  marker
        """
        self.require_all_usable()
        columns: dict[str, Column] = dict(zip(self.variables, self.rows.values[0], strict=True))
        for name, pair in self.labels.items():
            # Being ordered, the labels keep their codes if the frame becomes a dataset again.
            columns[name] = pd.Categorical.from_codes(columns[name].astype(int), pair, ordered=True)
        frame = pd.DataFrame(columns | self.context.columns, copy=True)
        for name in self.imputed_names:
            frame[name] = frame[name].mask(self.context.imputed[name].cell_indices >= 0)
        labels = np.array([regime.condition or ";".join(regime.all_targets) for regime in self.regimes], object)
        if any(labels):
            if intervention in frame.columns:
                raise DataError(f"A variable is called {intervention!r}. Give the intervention column another name.")
            frame[intervention] = labels[self.rows.codes]
        return frame

    def __repr__(self) -> str:
        if self.wide:
            control_count = self.rows_by_regime.get(str(Regime()), 0)
            sizes = f"{len(self.variables):,} variables, {len(self.targets):,} targets and {len(self):,} rows"
            return f"<Dataset of a screen: {sizes}, of which {control_count:,} are controls>"
        regimes = ", ".join(f"{regime}: {count:,}" for regime, count in self.rows_by_regime.items())
        others = {
            "categories": list(self.categories),
            "covariates": self.covariate_names,
            "cluster": as_names(self.cluster_name),
            "time": as_names(self.time_name),
            "weights": as_names(self.weights_name),
            "frequency weights": as_names(self.frequency_name),
            "imputed": self.imputed_names,
            "unusable": list(self._column_errors),
        }
        roles = "".join(f"; {role} {', '.join(names)}" for role, names in others.items() if names)
        return f"<Dataset of {', '.join(self.variables)}{roles}; rows {regimes}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pass over files cannot be pickled, so their rows are pickled instead."""
        blocks = [self.rows] if callable(self._blocks) and not self.wide else self._blocks
        return {**self.__dict__, "_blocks": blocks}


def issue_warning(message: str) -> None:
    """Attribute the warning to the user's call."""
    warnings.warn(message, PplciWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def _require_same_row_order(frame: Any, intervention: Any) -> None:
    """Separate labels are matched to rows by position, whereas pandas would match them by index."""
    if not isinstance(frame, pd.DataFrame) or not isinstance(intervention, pd.Series | pd.DataFrame):
        return
    frame_index, label_index = frame.index, intervention.index
    if len(frame_index) != len(label_index) or frame_index.equals(label_index) or not frame_index.is_unique:
        return
    if frame_index.isin(label_index).all():
        raise DataError(
            "intervention has the frame's index in another order. To match the rows by index, pass "
            "intervention.loc[frame.index]; to match them by position, intervention.set_axis(frame.index)."
        )


def ensure_dataset(data: object) -> Dataset:
    """Accept a frame as observational rows. As for a file, a column's error is raised only if a model uses it."""
    return data if isinstance(data, Dataset) else Dataset(data)


def build_category_error(name: str, column: pd.Categorical, obstacle: str = "") -> DataError:
    """For a category that is used where a number is needed. `obstacle` is a sentence on why it has no role."""
    levels = list(column.categories)
    return DataError(
        f"{name!r} is a category with {len(levels):,} levels ({format_names(levels, _MAX_SHOWN_LEVELS)}), not a "
        "number. It can be one of the covariates (--covariates); a node to adjust for in a declared graph or an "
        f"earlier tier; or the cause, with contrast={tuple(levels[:2])!r} (--contrast). If it marks interventions, "
        "pass it as intervention (--intervention). If it identifies units with several rows, pass it as cluster "
        f"(--cluster). If it is a column of numbers after all, list it in variables (--variables). {obstacle}".rstrip()
    )
