"""Tables of a screen's own shifts and of its guides, and the discoveries that the guides confirm."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pplci.arrays import Ints, Mask
from pplci.estimators.screens.arms import UNMEASURED
from pplci.estimators.screens.fits import OWN_TARGET, ScreenFits
from pplci.estimators.screens.guides import Guides, GuideTests, compare_guides, fit_guides
from pplci.results.screen_messages import FOLD_CHANGE_COLUMNS


class Rejections(NamedTuple):
    """The pairs whose pooled test rejects, by ascending p-value. Arrays are `(pair,)`."""

    causes: Ints
    outcomes: Ints
    tests: GuideTests
    is_confirmed: Mask
    """False where the evidence rests on one of several guides."""

    @classmethod
    def from_fits(cls, fits: ScreenFits, guides: Guides, alpha: float, fdr: float) -> Rejections:
        """`alpha` is the level that the false discovery rate `fdr` gives each test."""
        causes, outcomes = np.nonzero(fits.pvalues < alpha)
        order = fits.pvalues[causes, outcomes].argsort(kind="stable")
        causes, outcomes = causes[order], outcomes[order]
        tests = compare_guides(fits, guides, causes, outcomes)
        return cls(causes, outcomes, tests, tests.find_confirmed(fdr))

    def tabulate_tests(self, indices: Ints) -> pd.DataFrame:
        """A row for each of these pairs."""
        names = ("guide_count", "guide_agreement_pvalue", "other_guides_pvalue")
        table = pd.DataFrame({name: field[indices] for name, field in zip(names, self.tests, strict=True)})
        return table.assign(rests_on_one_guide=~self.is_confirmed[indices])


def tabulate_changes(fits: ScreenFits, causes: Ints, outcomes: Ints, alpha: float) -> pd.DataFrame:
    """A row for each pair, with its shift and any log2 fold change, and their bounds."""
    columns = dict(zip(("shift", "shift_low", "shift_high"), fits.compute_shifts(causes, outcomes, alpha), strict=True))
    if (fold_changes := fits.compute_log2_fold_changes(causes, outcomes, alpha)) is not None:
        columns |= zip(FOLD_CHANGE_COLUMNS, fold_changes, strict=True)
    return pd.DataFrame(columns)


def _tabulate_own_changes(fits: ScreenFits, causes: Ints, alpha: float) -> pd.DataFrame:
    table = tabulate_changes(fits, causes, np.full(len(causes), OWN_TARGET), alpha)
    table.loc[fits.arms.cause_variables[causes] == UNMEASURED] = np.nan
    return table


def tabulate_target_shifts(fits: ScreenFits, alpha: float) -> pd.DataFrame:
    """A row for each cause, with the change in the cause itself. It is NaN for an unmeasured cause."""
    arms = fits.arms
    changes = _tabulate_own_changes(fits, np.arange(len(arms.causes)), alpha)
    table = pd.concat([pd.DataFrame({"cause": arms.causes, "treated_rows": arms.treated_counts}), changes], axis=1)
    return table.rename(columns={"shift_low": "low", "shift_high": "high"})


def tabulate_guide_shifts(fits: ScreenFits, guides: Guides, alpha: float) -> pd.DataFrame:
    """`tabulate_target_shifts`, with a row for each guide."""
    causes = np.arange(len(fits.arms.causes))
    batches = fit_guides(fits, guides, causes, np.full(len(causes), OWN_TARGET))
    table = pd.concat([tabulate_target_shifts(batch.fits, alpha) for batch in batches], ignore_index=True)
    table.insert(1, "guide", guides.names)
    return table


def tabulate_guide_effects(
    fits: ScreenFits, guides: Guides, causes: Ints, outcomes: Ints, alpha: float
) -> pd.DataFrame:
    """A row for each guide of each pair. `causes` and `outcomes` are `(pair,)`, and the index is the pair's."""
    tables, names = [], np.array(fits.arms.data.variables, object)
    # A placeholder pair gives an empty table its columns.
    requested = (causes, outcomes) if len(causes) else (np.zeros(1, int), np.zeros(1, int))
    for batch in fit_guides(fits, guides, *requested):
        labels = {
            "cause": np.array(batch.fits.arms.causes, object)[batch.causes],
            "outcome": names[batch.fits.outcomes[batch.outcomes]],
            "guide": np.array(guides.names, object)[batch.guides],
            "treated_rows": batch.fits.arms.treated_counts[batch.causes],
        }
        changes = tabulate_changes(batch.fits, batch.causes, batch.outcomes, alpha)
        changes["pvalue"] = batch.fits.pvalues[batch.causes, batch.outcomes]
        knockdowns = _tabulate_own_changes(batch.fits, batch.causes, alpha).add_prefix("target_")
        tables.append(pd.concat([pd.DataFrame(labels), changes, knockdowns], axis=1).set_axis(batch.pairs))
    table = pd.concat(tables).sort_index(kind="stable")
    return table if len(causes) else table[:0]
