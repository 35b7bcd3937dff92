"""Study files: blocks of settings, in which every list of alternatives is crossed with the others."""

import itertools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from pplci.errors import BudgetError
from pplci.graph.mixed_graph import MAX_NODES
from pplci.model.model_file import Edges
from pplci.model.options import Confounding, Variances
from pplci.model.toml_schema import Section

MAX_SETTINGS = 20_000
Proportion = Annotated[float, Field(ge=0, le=1)]
Measure = Literal["coverage", "width", "contains_zero", "check_failed"]
MAIN_MEASURES: tuple[Measure, ...] = ("coverage", "width", "contains_zero")


def _wrap_in_list(value: object) -> object:
    """A single value is the only alternative."""
    return value if isinstance(value, list) else [value]


def _wrap_list_in_list(value: object) -> object:
    """The same, where each alternative is itself a list."""
    return value if isinstance(value, list) and value and isinstance(value[0], list) else [value]


type OneOrMore[Value] = Annotated[list[Value], BeforeValidator(_wrap_in_list), Field(min_length=1)]


class Assume(Section):
    """The model that the methods are given. `graph` and `noise` say whether they get the true ones, or "any" noise."""

    graph: bool = False
    tiers: Annotated[int, Field(ge=1)] | list[list[str]] | None = None
    """The tiers, or how many equal ones to cut the true order into."""
    required: Edges | None = None
    forbidden: Edges | None = None
    confounding: Confounding | None = None
    variances: Variances = "unequal"
    intercept: bool = True
    noise: bool | Literal["any"] = False


class Block(Section):
    """Settings that differ only in the fields named in `CROSSED_FIELDS`. docs/studies.md describes each field."""

    label: str = ""
    model: OneOrMore[str | None] = Field(default=[None])
    size: OneOrMore[Annotated[int, Field(ge=2, le=MAX_NODES)] | None] = Field(default=[None])
    edge_probability: OneOrMore[Proportion | None] = Field(default=[None])
    weight_range: tuple[NonNegativeFloat, NonNegativeFloat] = (0.5, 1.0)
    weight: OneOrMore[float | None] = Field(default=[None])
    sd: Annotated[list[list[PositiveFloat] | None], BeforeValidator(_wrap_list_in_list)] = Field(default=[None])
    noise: OneOrMore[str | dict[str, str] | None] = Field(default=[None])
    hidden: list[str] = Field(default=[])
    n: OneOrMore[Annotated[int, Field(ge=3, le=100_000_000)]] = Field(default=[500])
    observational: OneOrMore[Proportion] = Field(default=[1.0])
    targets: Literal["all"] | list[str] = "all"
    do_mean: OneOrMore[float] = Field(default=[0.0])
    do_sd: OneOrMore[NonNegativeFloat] = Field(default=[1.0])
    soft: bool = False
    assume: Assume = Assume()
    methods: OneOrMore[str] = Field(default=["two-stage"])
    pairs: list[tuple[str, str]] | None = None
    contrast: tuple[float, float] | None = None
    check: bool = False
    replications: Annotated[int, Field(ge=1, le=100_000_000)] = 1000


CROSSED_FIELDS = (
    "model",
    "size",
    "edge_probability",
    "weight",
    "sd",
    "noise",
    "n",
    "observational",
    "do_mean",
    "do_sd",
)
"""The fields of a block that hold alternatives."""


@dataclass(frozen=True, kw_only=True)
class SettingFields:
    """A `Block` with one alternative chosen for each crossed field."""

    label: str
    model: str | None
    size: int | None
    edge_probability: float | None
    weight_range: tuple[float, float]
    weight: float | None
    sd: list[float] | None
    noise: str | dict[str, str] | None
    hidden: list[str]
    n: int
    observational: float
    targets: Literal["all"] | list[str]
    do_mean: float
    do_sd: float
    soft: bool
    assume: Assume
    methods: list[str]
    pairs: list[tuple[str, str]] | None
    contrast: tuple[float, float] | None
    check: bool
    replications: int


class Figure(Section):
    """The measure `y` against the column `x`, for the rows of the results that match `where`."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    title: str = ""
    y: Measure
    x: str
    lines: OneOrMore[str] | None = None
    panels: OneOrMore[str] | None = None
    where: dict[str, str | float] = Field(default={})


class StudyFile(Block):
    """Its own fields are the defaults of every block."""

    format: Literal[1] = 1
    description: str = ""
    random_seed: int = Field(default=0, ge=0)
    alpha: float = Field(default=0.05, gt=0, lt=1)
    settings: list[Block] = Field(default=[Block()], min_length=1)
    figures: list[Figure] = Field(default=[])

    def expand(self) -> list[SettingFields]:
        """Every combination of alternatives, block by block."""
        blocks = [
            {name: getattr(block if name in block.model_fields_set else self, name) for name in Block.model_fields}
            for block in self.settings
        ]
        if sum(math.prod(len(block[name]) for name in CROSSED_FIELDS) for block in blocks) > MAX_SETTINGS:
            raise BudgetError(f"The study has more than {MAX_SETTINGS:,} settings.")
        return [
            SettingFields(**block | dict(zip(CROSSED_FIELDS, choices, strict=True)))
            for block in blocks
            for choices in itertools.product(*(block[name] for name in CROSSED_FIELDS))
        ]
