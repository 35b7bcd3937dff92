"""Which questions are answered by a screen's single pass over its experiments, without a model of all variables."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from pplci.api.model import Model
from pplci.api.screen_pairs import PAIR_MODEL, FittedScreen
from pplci.arrays import Ints
from pplci.dataset.dataset import Dataset
from pplci.errors import DataError, NotApplicableError, format_names, require_alpha, require_seed
from pplci.estimators.screens.arms import UNMEASURED, Arms, PairTableBuilder
from pplci.estimators.screens.counts.library import MIN_PANEL_SIZE, find_library
from pplci.estimators.screens.fit import fit_screen, uses_count_model
from pplci.estimators.screens.fits import ScreenFits
from pplci.methods.auto import Auto
from pplci.methods.experiment import ExperimentMethod
from pplci.methods.method import Method
from pplci.model.estimand import build_estimand
from pplci.names import NameIndex, clean_name
from pplci.progress import show_progress
from pplci.results.confidence_set import ConfidenceSet
from pplci.results.screen_messages import list_fit_notes

MAX_MODELLED_VARIABLES = 16
"""For a screen with more, `compare`, `check` and `plan` omit everything that needs a search over orders."""
_MAX_PAIRWISE_VARIABLES = 30
"""Any table with more takes the single pass if all its causes have an experiment. It then has no model check."""


def supports_screens(method: Method) -> bool:
    return isinstance(method, Auto | ExperimentMethod)


def select_screened_causes(data: Dataset, causes: Sequence[str], model: Model, method: Method) -> list[str]:
    """The `causes` for which the single pass gives the same sets as their route, and those that are not measured."""
    targets, variables = set(data.targets), set(data.variables)
    unmeasured = [name for name in causes if name in targets and name not in variables and name not in data.categories]
    is_supported = supports_screens(method) and data.time_name is None
    if unmeasured and not is_supported:
        reason, advice = f"the method {method.name!r} cannot give", "Use method 'auto'"
        if supports_screens(method):
            reason, advice = "cannot allow for a time", "Declare a cluster in place of the time"
        raise NotApplicableError(
            f"For a target that is not measured, the effect is the shift from the controls, which {reason}: "
            f"{format_names(unmeasured, max_count=6)}. {advice}, or leave those out of the causes."
        )
    has_knowledge = model.graph is not None or model.tiers or model.required or model.forbidden
    pools_regimes = model.confounding == "none" and isinstance(method, Auto)
    is_simple_sample = data.weights is None and not data.imputed_names and data.replicates == 1
    if not is_supported or not model.linear or has_knowledge or pools_regimes or not is_simple_sample:
        return unmeasured
    model.check_names(data.columns)
    if data.is_screen:
        return [name for name in causes if name in targets and name not in data.categories]
    # With incomplete columns, each pair has its own rows. With clusters, it may have fixed effects.
    has_plain_columns = not data.categories and not data.incomplete_columns and not data.cluster_name
    if len(variables) > _MAX_PAIRWISE_VARIABLES and targets.issuperset(causes) and has_plain_columns:
        data.require_all_usable()
        if Arms.from_targets(data, causes).has_experiment.all():
            return list(causes)
    return unmeasured


def is_screened(data: Dataset, cause: object, model: Model, method: Method) -> bool:
    """Whether a single pair with this `cause` is answered from its experiment alone."""
    name = clean_name(cause)
    if data.wide and name not in data.targets and model.graph is None:
        # Report a misspelled name before the screen is found too large for a model.
        data.index(name)
    is_eligible = data.is_screen or (name in data.targets and name not in data.variables)
    return is_eligible and bool(select_screened_causes(data, [name], model, method))


def is_too_wide_to_model(data: Dataset, model: Model) -> bool:
    return data.is_screen and model.graph is None and len(data.variables) > MAX_MODELLED_VARIABLES


def requires_screen(data: Dataset, cause: object, model: Model) -> bool:
    """Whether only the experiment on `cause` can answer, or can within the time limits."""
    is_unmeasured = clean_name(cause) not in data.variables
    return (is_unmeasured or is_too_wide_to_model(data, model)) and is_screened(data, cause, model, Auto())


def describe_model_limit(data: Dataset) -> str:
    """Why a job that needs a model is omitted, if `is_too_wide_to_model`."""
    return (
        f"it needs a model of all the screen's {len(data.variables):,} variables, which would take too long; select up "
        f"to {MAX_MODELLED_VARIABLES} with variables, or declare a graph"
    )


def build_arms(data: Dataset, causes: Sequence[str]) -> Arms:
    """The experiments on `causes`, which must have controls or intervention values that vary."""
    arms = Arms.from_targets(data, causes)
    if not len(arms.control_rows) and not arms.has_varying_values.any():
        largest = (";".join(data.regimes[code].all_targets) for code in (-data.counts).argsort()[:3])
        raise DataError(
            "No row is a control, so there is nothing to compare the targets with. Say which label marks the controls, "
            f"as in targets={{'non-targeting': []}} (--target non-targeting=). "
            f"The commonest are {format_names(largest)}."
        )
    return arms


def find_estimand_objection(method: Method, contrast: Any, estimand: str, scale: str) -> str | None:
    """Why a screen's single pass cannot answer these options, or None if it can.

    One pair can then take the general path, on `extract_pair_dataset`.
    """
    if scale != "difference":
        return f"it estimates differences in means, not scale={scale!r}"
    if estimand != "ate":
        return f"it has no propensity score for each target, which estimand={estimand!r} needs"
    if contrast is not None and isinstance(method, Auto):
        return (
            "it estimates slopes, which determine a contrast only if the response is linear (method='experiment' "
            "assumes that)"
        )
    return None


def solve_screen(
    data: Dataset,
    causes: Sequence[str],
    outcomes: Sequence[str] | None,
    method: Method,
    alpha: float,
    contrast: Any,
    random_seed: int,
    estimand: str = "ate",
    scale: str = "difference",
) -> FittedScreen:
    """`outcomes` default to all variables or, in a screen of raw counts, to all that are counts."""
    require_seed(random_seed)
    arms, variables = build_arms(data, causes), NameIndex(data.variables)
    if contrast is not None and (arms.cause_variables == UNMEASURED).any():
        raise NotApplicableError("A contrast needs values of the cause, which a target that is not measured lacks.")
    target = build_estimand(PAIR_MODEL, list(causes), contrast, estimand, scale)
    if objection := find_estimand_objection(method, contrast, estimand, scale):
        raise NotApplicableError(
            f"A screen's single pass does not apply: {objection}. Leave that option out, or ask for one pair with "
            "effect."
        )
    outcome_indices = (
        None if outcomes is None else np.array([variables.locate(name, "The screen") for name in outcomes])
    )
    with show_progress("Fitting the screen"):
        fits, notes = fit_outcomes(arms, outcome_indices, isinstance(method, Auto))
    return FittedScreen(fits, method, target, alpha, random_seed, notes)


def fit_outcomes(
    arms: Arms, outcomes: Ints | None, cross_check: bool = True, max_outcomes: int | None = None
) -> tuple[ScreenFits, list[str]]:
    """The fits, and notes on them. The default `outcomes` are thinned evenly to `max_outcomes`."""
    data, notes = arms.data, []
    library = find_library(data) if data.is_screen else None
    is_default = np.ones(len(data.variables), bool)
    if library and uses_count_model(arms, library):
        is_default = library.is_count
    elif library:
        remedy = "Leave out soft=False (--no-soft) to normalise them."
        if not library.measures_depth:
            remedy = f"With fewer than {MIN_PANEL_SIZE} genes, that needs a column of totals as library_size."
        notes.append(f"The values look like raw counts, but were not normalised for depth. {remedy}")
    if outcomes is None:
        outcomes = np.flatnonzero(is_default)
        outcomes = outcomes[
            np.linspace(0, len(outcomes) - 1, min(len(outcomes), max_outcomes or len(outcomes)), dtype=int)
        ]
        if others := list(compress(data.variables, ~is_default)):
            notes.append(f"Columns left out, as they are not counts: {format_names(others)}. Name them in outcomes.")
    fits = fit_screen(arms, outcomes, library, cross_check)
    return fits, notes + list_fit_notes(fits, arms)


def solve_screened_pair(
    data: Dataset,
    pair: tuple[object, object],
    method: Method,
    alpha: float,
    contrast: Any,
    random_seed: int,
) -> ConfidenceSet:
    require_alpha(alpha)
    cause, outcome = _resolve_pair(data, pair)
    screen = solve_screen(data, [cause], [outcome], method, float(alpha), contrast, random_seed)
    return screen.build_set(0, 0)


def extract_pair_dataset(data: Dataset, pair: tuple[object, object]) -> Dataset:
    """The two variables of `pair`, in the cause's experiment and the controls. Counts keep their library size."""
    cause, outcome = _resolve_pair(data, pair)
    arms, library = build_arms(data, [cause]), find_library(data) if data.is_screen else None
    sizes = library.sizes if library and uses_count_model(arms, library) else None
    return PairTableBuilder(arms, 0, sizes).build_table(data.index(outcome))


def _resolve_pair(data: Dataset, pair: tuple[object, object]) -> tuple[str, str]:
    cause, outcome = map(clean_name, pair)
    if cause == outcome:
        data.pair(cause, outcome)  # Raises the usual error.
    return cause, data.variables[data.index(outcome)]
