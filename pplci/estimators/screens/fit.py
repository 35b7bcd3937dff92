"""Fit every pair of a screen: by the count model for raw counts, and otherwise by least squares."""

from pplci.arrays import Ints
from pplci.errors import BudgetError, NotApplicableError, format_names
from pplci.estimators.screens.arms import Arms
from pplci.estimators.screens.counts.fits import CountFits
from pplci.estimators.screens.counts.library import Library
from pplci.estimators.screens.counts.model import fit_count_model
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.linear import fit_linear
from pplci.structure.experiments import MIN_ARM_SIZE

MAX_PAIRS = 250_000_000
"""Each takes up to 48 bytes."""


def uses_count_model(arms: Arms, library: Library | None) -> bool:
    """It needs controls and a library size, and cannot give a slope over assigned values."""
    if library is None or not library.measures_depth or len(arms.control_rows) < MIN_ARM_SIZE:
        return False
    return not arms.has_varying_values.any()


def fit_screen(arms: Arms, outcomes: Ints, library: Library | None, cross_check: bool = True) -> ScreenFits:
    """Estimate the effect of every cause of `arms` on `outcomes`, which are indices among the variables."""
    if len(arms.causes) * len(outcomes) > MAX_PAIRS:
        raise BudgetError(
            f"{len(arms.causes):,} causes and {len(outcomes):,} outcomes exceed the limit of {MAX_PAIRS:,} pairs. "
            "Select some with causes (--causes) or outcomes (--outcomes)."
        )
    if library is None or not uses_count_model(arms, library) or not library.is_count[outcomes].any():
        return fit_linear(arms, outcomes, cross_check)
    if others := [arms.data.variables[outcome] for outcome in outcomes if not library.is_count[outcome]]:
        raise NotApplicableError(
            f"Some outcomes are raw counts, and these are not: {format_names(others)}. Ask for the two kinds in "
            "separate calls."
        )
    return CountFits.from_model(fit_count_model(arms, outcomes, library), arms, outcomes)
