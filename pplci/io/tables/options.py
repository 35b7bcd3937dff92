"""The options of `Dataset` and `read`, and the roles that they give the columns."""

import re
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any, NamedTuple

from pplci.data.formula import CovariateTerms, parse_covariate_terms
from pplci.errors import DataError, NotApplicableError, format_names
from pplci.io.tables.cells import CellValues
from pplci.io.tables.table import Table
from pplci.names import NameIndex, as_names, is_unnamed

type Names = str | int | Iterable[str | int]
"""One name or several. A column may be named by a number."""

type Targets = Mapping[Any, Names | None]
"""From labels, of any type that a cell can hold, to the variables that they intervene on."""

_NON_TARGETING_LABEL = re.compile(r"(?i).*(non.?target|scram|safe.?harbo).*|ntc?(g?[\W_\d].*)?")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that apply to every format. `Dataset` documents them."""

    intervention: Any = None
    targets: Targets | None = None
    variables: Names | None = None
    exclude: Names | None = None
    log: Names | bool | None = False
    missing: str = "error"
    missing_codes: CellValues | None = None
    real_values: CellValues | bool | None = None
    soft: Names | bool | None = None
    unmeasured_targets: bool = False
    covariates: Names | None = None
    categorical: Names | None = None
    cluster: str | int | None = None
    time: str | int | None = None
    weights: str | int | None = None
    frequency_weights: str | int | None = None
    library_size: str | int | None = None
    guide: str | int | None = None

    def __post_init__(self) -> None:
        # The options may be applied more than once, and may be pickled.
        for name, value in vars(self).items():
            if value is not None and isinstance(value, Iterator | KeysView | ValuesView):
                object.__setattr__(self, name, tuple(value))
        if self.missing not in ("error", "drop", "impute"):
            raise DataError(f"missing must be 'error', 'drop' or 'impute', not {self.missing!r}.")
        if self.targets is not None and not isinstance(self.targets, Mapping):
            raise DataError("targets must map each label to its variables, such as {'u0126': ['Mek']}.")
        if not isinstance(self.unmeasured_targets, bool):
            raise DataError(f"unmeasured_targets must be True or False, not {self.unmeasured_targets!r}.")
        if isinstance(self.missing_codes, bool):
            raise DataError("missing_codes must list values, such as [-99, '*'].")

    def require_screen_support(self) -> None:
        """The single pass over a screen has no weighted or pooled form."""
        is_given = {
            "weights": self.weights is not None,
            "frequency_weights": self.frequency_weights is not None,
            "missing='impute'": self.missing == "impute",
        }
        if option := next(filter(is_given.get, is_given), None):
            raise NotApplicableError(
                f"A screen, with its many variables or unmeasured targets, cannot use {option}. Select a few "
                "variables and their targets with variables (--variables)."
            )

    @property
    def declares_screen(self) -> bool:
        """Whether a table of many variables is a screen."""
        has_control_guides = any(_NON_TARGETING_LABEL.fullmatch(str(label)) for label in self.targets or ())
        return self.soft is True or self.requires_screen or has_control_guides

    @property
    def requires_screen(self) -> bool:
        """Whether an option is given that only a screen can have, whatever its number of variables."""
        return self.unmeasured_targets or self.guide is not None or self.library_size is not None


class ColumnRoles(NamedTuple):
    """The role of each column, as far as the options and the first table's header determine it.

    Names are spelled as in that header.
    """

    selected: list[str]
    """The variables and categories, which only their cells can tell apart."""
    intervention: list[str]
    """The columns that mark interventions."""
    covariates: CovariateTerms
    cluster: str | None
    time: str | None
    weights: str | None
    frequency_weights: str | None
    library_size: str | None
    guide: str | None
    categorical: set[str]
    """The columns that were declared to be categories."""
    skipped: list[str]
    """The intervention columns and those in `exclude`."""

    @property
    def context(self) -> list[str]:
        """The covariates and the `design` columns, each once."""
        return list(dict.fromkeys((*self.covariates.columns, *self.design)))

    @property
    def design(self) -> list[str]:
        """The cluster, the time, the library size, the guide and the `weight_columns`."""
        return [*filter(None, (self.cluster, self.time, self.library_size, self.guide)), *self.weight_columns]

    @property
    def weight_columns(self) -> list[str]:
        """The sampling weights and the frequency weights."""
        return [*filter(None, (self.weights, self.frequency_weights))]


def assign_column_roles(table: Table, options: ReadOptions, intervention_columns: Sequence[str]) -> ColumnRoles:
    """Match the names in `options` against the header of `table`."""
    header_index = NameIndex(table.header)

    def match_names(names: object) -> list[str]:
        return [table.header[header_index.locate(name, table.location)] for name in as_names(names)]

    def match_single_name(option: str, name: object) -> str | None:
        if not isinstance(name, str | int | None):
            raise DataError(f"{option} must be the name of one column, not a {type(name).__name__}.")
        return None if name is None else match_names(name)[0]

    for cell_values in (options.missing_codes, options.real_values):
        if isinstance(cell_values, Mapping):
            match_names([name for name in cell_values if name != "*"])
    intervention = match_names(intervention_columns)
    covariates = parse_covariate_terms(options.covariates, table.header, table.location)
    cluster = match_single_name("cluster", options.cluster)
    guide = match_single_name("guide", options.guide)
    library_size = None if options.library_size is False else match_single_name("library_size", options.library_size)
    roles = ColumnRoles(
        selected=[],
        intervention=intervention,
        covariates=covariates,
        cluster=cluster,
        time=None if isinstance(options.time, bool) else match_single_name("time", options.time),
        weights=match_single_name("weights", options.weights),
        frequency_weights=match_single_name("frequency_weights", options.frequency_weights),
        library_size=library_size,
        guide=None if guide in intervention else guide,
        categorical={*match_names(options.categorical), *covariates.categorical, *filter(None, [cluster, guide])},
        skipped=intervention + match_names(options.exclude),
    )
    if ambiguous := [name for name in (*intervention, *roles.context) if name in table.ambiguous_columns]:
        raise DataError(
            f"{table.location} has more than one column called {format_names(ambiguous)}: a gene and a column of obs. "
            "Rename the column of obs."
        )
    if conflicting := [name for name in covariates.columns if name in roles.skipped]:
        raise DataError(f"A covariate cannot also be excluded, or mark interventions: {format_names(conflicting)}.")
    for name in roles.weight_columns:
        if roles.design.count(name) > 1 or name in (*roles.categorical, *intervention):
            raise DataError(f"{name!r} holds weights, so it can have no other role than that of a numeric covariate.")
    if options.variables is None:
        return roles._replace(selected=list_named_columns(table, roles.skipped + roles.context))
    names = match_names(options.variables)
    if len(set(names)) < len(names):
        raise DataError(f"variables lists a column twice: {format_names(names)}.")
    excluded = {*roles.skipped, *covariates.columns, *roles.weight_columns, library_size, guide}
    return roles._replace(selected=[name for name in names if name not in excluded])


def list_named_columns(table: Table, skipped: Sequence[str]) -> list[str]:
    """The named columns, except the `skipped`, which need not exist, and those that only name or describe rows."""
    excluded = {*skipped, *table.index_columns, *table.annotation_columns}
    in_other_case = {name.casefold() for name in skipped if name not in table.header}
    return [
        name
        for name in table.header
        if name not in excluded and name.casefold() not in in_other_case and not is_unnamed(name)
    ]
