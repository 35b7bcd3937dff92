"""What is reported about one pair beside its confidence set, and the log in which estimators record it."""

import math
from collections.abc import Iterable
from enum import Enum, StrEnum
from typing import NamedTuple

from pplci.answers.overlap import Overlap
from pplci.arrays import Mask
from pplci.value_set import ValueSet, format_interval, to_json_number


class Route(Enum):
    """The routes of the default method, each as its reported name and a distinguishing label.

    `pplci.methods.auto.ROUTES` says when each is taken.
    """

    GRAPH = "graph", "declared"
    DECLARED_INSTRUMENT = "graph", "declared instrument"
    EXPERIMENT = "experiment", "available"
    EXPERIMENT_OVER_GRAPH = "experiment", "graph rejected"
    EXPERIMENT_OVER_ZERO = "experiment", "structural zero rejected"
    SEQUENTIAL = "sequential regression", "joint or natural effect"
    TWO_STAGE = "two-stage", "model check passed"
    ANCESTRAL_AFTER_FAILURE = "ancestral", "model check failed"
    ANCESTRAL_HETEROSKEDASTIC = "ancestral", "heteroskedastic binary variable"
    ANCESTRAL_POSSIBLY_SOFT = "ancestral", "possibly soft intervention"
    ANCESTRAL_OVER_BUDGET = "ancestral", "search budget exceeded"
    ANCESTRAL_BOUNDED_CONFOUNDING = "ancestral", "bounded confounding"
    ANCESTRAL_ANY_CONFOUNDING = "ancestral", "arbitrary confounding"

    @property
    def title(self) -> str:
        return self.value[0]


class MeanDifference(NamedTuple):
    """A difference in means, and its interval at the confidence level of the set."""

    estimate: float
    low: float
    high: float

    def to_dict(self) -> dict[str, float | str]:
        return {name: to_json_number(value) for name, value in self._asdict().items()}


class MeanDifferences(NamedTuple):
    """The effect of an intervention on the means of the cause and of the outcome."""

    cause: MeanDifference
    outcome: MeanDifference
    between: str
    """Which observations are compared."""

    def to_dict(self) -> dict[str, object]:
        return {"cause": self.cause.to_dict(), "outcome": self.outcome.to_dict(), "between": self.between}


class ExperimentSummary(NamedTuple):
    """The experiment on the cause that a set uses."""

    intervention_values_vary: bool
    """Whether the instrument is the intervention value, and not the contrast with the controls."""
    observation_count: int
    mean_differences: MeanDifferences | None
    pvalue: float | None = None
    """Of the null hypothesis of no effect."""
    is_measured: bool = True
    """If False, the cause is a condition, and its effect is the outcome's mean difference."""
    is_screen: bool = False


class PointEstimate(NamedTuple):
    """The estimate under one plausible structure, on the scale of `Estimand.evaluate`: a ratio is in logarithms."""

    value: float
    standard_error: float
    """Infinite where the effect is not identified."""
    means: tuple[float, float] | None = None
    """The outcome's interventional means at the two values of the contrast. None for an average slope."""
    population_restriction: str | None = None
    """Where the effect is identified only for part of the population: which, as in "in the 9 of 11 levels of site
    that have both arms"."""

    def rescale(self, factor: float) -> PointEstimate:
        """A slope's estimate, for a change in the cause that is `factor` times as large."""
        return self._replace(value=self.value * factor, standard_error=self.standard_error * abs(factor), means=None)


class Robustness(NamedTuple):
    """The robustness value of the adjustment set whose interval unmeasured confounding would bring to 0 first."""

    value: float
    """The least partial R-squared that a confounder would need with both the cause and the outcome."""
    adjustment_set: Mask
    regimes: Mask


class StrategyKind(StrEnum):
    ADJUSTMENT = "adjustment"
    EXPERIMENT = "experiment"
    INSTRUMENT = "instrument"
    FRONT_DOOR = "front door"
    NO_PATH = "no path"
    NOT_IDENTIFIED = "not identified"


class AlternativeStrategy(NamedTuple):
    """A further identification strategy that the graph allows, used as a cross-check."""

    kind: StrategyKind
    through: tuple[str, ...]
    values: ValueSet
    """For a unit change in the cause."""
    disagrees: bool

    def to_dict(self) -> dict[str, object]:
        strategy = {"strategy": self.kind.value, "through": list(self.through)}
        return {**strategy, **self.values.to_dict(), "disagrees": self.disagrees}


class IdentifyingChanges(NamedTuple):
    """Changes to the design. Any one entry of any field would identify the effect. The field names are JSON keys."""

    measure: tuple[str, ...] = ()
    """Latent variables."""
    measure_between: tuple[tuple[str, str], ...] = ()
    """Bidirected edges, whose confounders would have to be measured."""
    randomise: tuple[str, ...] = ()
    shift: tuple[str, ...] = ()
    free_covariates: tuple[str, ...] = ()
    """Covariates that are instruments in the declared graph."""
    observe: bool = False
    """Whether observational data would identify it, as only the interventions prevent identification."""
    keep_all_levels: bool = False
    """Whether an instrument would identify it, had the contrast not excluded the cause's other levels."""

    def to_dict(self) -> dict[str, object]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in self._asdict().items()}
        return fields | {"measure_between": [list(edge) for edge in self.measure_between]}


class Strategy(NamedTuple):
    """How a declared graph identified one effect, and how the alternatives compare."""

    kind: StrategyKind
    through: tuple[str, ...] = ()
    """The instruments, the mediators or the experiment's targets."""
    observation_count: int | None = None
    first_stage_f: float | None = None
    agreement_pvalue: float | None = None
    """Of the overidentification test, that several instruments give the same effect."""
    instruments_disagree: bool = False
    alternatives: tuple[AlternativeStrategy, ...] = ()
    is_widened: bool = False
    """Whether the set is the union with the alternatives that disagree."""
    identifying_changes: IdentifyingChanges | None = None

    @property
    def is_contradicted(self) -> bool:
        return self.instruments_disagree or any(alternative.disagrees for alternative in self.alternatives)

    def to_dict(self) -> dict[str, object]:
        return {
            "through": list(self.through),
            "first_stage_f": None if self.first_stage_f is None else to_json_number(self.first_stage_f),
            "instruments_agree_pvalue": self.agreement_pvalue,
            "other_strategies": [alternative.to_dict() for alternative in self.alternatives],
            "contradicted": self.is_contradicted,
            "would_identify": self.identifying_changes and self.identifying_changes.to_dict(),
        }


class PairDiagnostics(NamedTuple):
    """Everything that is reported about one pair, apart from its set."""

    notes: tuple[str, ...] = ()
    route: Route | None = None
    guarantee: str | None = None
    """Set where it differs from the whole answer's."""
    experiment: ExperimentSummary | None = None
    strategy: Strategy | None = None
    robustness: Robustness | None = None
    excess: float = 0.0
    """For an outer set, the fraction by which its hull may be wider than the exact one's."""
    downstream_observation_count: int = 0
    """The most observations that intervene downstream of the cause which any adjustment set used."""
    is_outer_set: bool = False
    """Whether the set is an outer set. Bounds that only fill a gap leave `excess` at 0."""
    estimates: tuple[PointEstimate, ...] = ()
    """One for each structure that was fitted on the observations, apart from structural zeros."""
    overlap: Overlap | None = None
    """Of a two-valued cause, under the adjustment set whose overlap is worst."""

    def merge(self, earlier: PairDiagnostics) -> PairDiagnostics:
        """These diagnostics, with the notes of both, the lesser robustness and overlap, and the greater excess."""
        robustnesses = filter(None, (earlier.robustness, self.robustness))
        overlaps = filter(None, (earlier.overlap, self.overlap))
        merged = self._replace(
            overlap=max(overlaps, key=lambda overlap: overlap.severity, default=None),
            robustness=min(robustnesses, key=lambda robustness: robustness.value, default=None),
            excess=max(earlier.excess, self.excess),
            downstream_observation_count=max(earlier.downstream_observation_count, self.downstream_observation_count),
            is_outer_set=earlier.is_outer_set or self.is_outer_set,
            estimates=tuple(dict.fromkeys((*earlier.estimates, *self.estimates))),
        )
        return merged.with_notes([*earlier.notes, *self.notes])

    def with_notes(self, notes: Iterable[str]) -> PairDiagnostics:
        return self._replace(notes=tuple(dict.fromkeys(notes)))


class DiagnosticsLog:
    """Collects each pair's diagnostics while an estimator streams its intervals. Repeating a record changes nothing."""

    def __init__(self, standard_error_factor: float = 1.0) -> None:
        self.standard_error_factor = standard_error_factor
        """Multiplies the model-based standard errors of `SetBuilder.add_estimates`, as a sandwich correction does."""
        self.by_pair: dict[tuple[int, int], PairDiagnostics] = {}
        """By the indices of the cause and the outcome."""

    def record(self, cause: int, outcome: int, diagnostics: PairDiagnostics) -> None:
        earlier = self.by_pair.get((cause, outcome), PairDiagnostics())
        diagnostics = diagnostics._replace(experiment=diagnostics.experiment or earlier.experiment)
        self.by_pair[cause, outcome] = diagnostics.merge(earlier)

    def drop_estimates(self, cause: int, outcome: int) -> None:
        """Remove the pair's point estimates so far, as a fit on more observations supersedes them."""
        if (cause, outcome) in self.by_pair:
            self.by_pair[cause, outcome] = self.by_pair[cause, outcome]._replace(estimates=())

    def record_note(self, cause: int, outcome: int, note: str) -> None:
        self.record(cause, outcome, PairDiagnostics(notes=(note,)))


def describe_outer_bound(
    structures: str, inner: tuple[float, float], outer: tuple[float, float], suffix: str = ""
) -> PairDiagnostics:
    """For a set that bounds too many `structures`: the exact set spans at least `inner`, and the bounds `outer`."""
    inner_width = inner[1] - inner[0]
    excess = max(float((outer[1] - outer[0]) / inner_width) - 1, 0.0) if inner_width > 0 else math.inf
    note = f"The {structures} are too many to list, so this is an outer set, which holds the exact one."
    if math.isfinite(excess):
        note += (
            f" From end to end it is at most {math.ceil(1000 * excess) / 10:g}% wider: for a change of 1, the "
            f"bounds give {format_interval(*outer)} and the exact set spans at least {format_interval(*inner)}.{suffix}"
        )
    return PairDiagnostics(notes=(note,), excess=excess, is_outer_set=True)
