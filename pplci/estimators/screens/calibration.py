"""A negative control: analyze control rows as if they were targets, with the estimator of the real ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplci.arrays import Floats, Ints
from pplci.estimators.screens.counts.fits import CountFits
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.guides import find_control_guides
from pplci.numerics.multiple_testing import compute_qvalues
from pplci.structure.experiments import MIN_ARM_SIZE

_MAX_PERMUTATIONS, _MAX_PSEUDO_TARGETS = 20, 50
_MAX_CALIBRATION_COST = 1e8
"""Controls times outcomes, summed over all permutations, which keeps them to a few seconds."""
_MIN_CONTROLS, _MIN_GUIDE_ROWS = 20, 5
_MIN_CONTROL_GUIDES = 3


class Calibration(NamedTuple):
    """The p-values of pseudo-targets, which should be uniform or conservative."""

    pvalues: Floats
    """`(try, pair)`. A try is one non-targeting guide, or one random relabelling."""
    rows_each: int
    """The median size of a pseudo-target."""
    uses_slopes: bool
    """Whether some estimates are slopes over the targets' values, which is valid only if those were assigned."""
    guides: tuple[str, ...] = ()
    """The non-targeting guide of each try. Empty if the controls were relabelled at random."""

    def count_discoveries(self, fdr: float) -> Ints:
        """`(try,)`: the number of hypotheses that the Benjamini-Hochberg procedure rejects at level `fdr`."""
        return np.array([(compute_qvalues(row, len(row)) < fdr).sum() for row in np.sort(self.pvalues)])

    def tries_with_a_discovery(self, fdr: float) -> int:
        """Count the tries in which the Benjamini-Hochberg procedure at level `fdr` rejects any hypothesis."""
        return int(np.count_nonzero(self.count_discoveries(fdr)))


def calibrate_screen(fits: ScreenFits, random_seed: int = 0) -> Calibration | None:
    """Compare each non-targeting guide with the other controls or, with too few such guides, relabel the controls.

    Returns None if there are too few controls.
    """
    arms = fits.arms
    if len(arms.control_rows) < _MIN_CONTROLS:
        return None
    guides = {
        name: rows
        for name, rows in find_control_guides(arms).items()
        if _MIN_GUIDE_ROWS <= len(rows) <= len(arms.control_rows) - _MIN_GUIDE_ROWS
    }
    if len(guides) < _MIN_CONTROL_GUIDES:
        return relabel_controls(fits, int(np.median(arms.treated_counts)), random_seed)
    names = sorted(sorted(guides, key=lambda name: -len(guides[name]))[:_MAX_PSEUDO_TARGETS])
    treated_rows = [guides[name] for name in names]
    pvalues = _fit_pseudo_targets(fits, treated_rows, arms.control_rows)
    return Calibration(
        pvalues, int(np.median(list(map(len, treated_rows)))), bool(arms.has_varying_values.any()), tuple(names)
    )


def relabel_controls(
    fits: ScreenFits, target_size: int, random_seed: int = 0, permutation_count: int | None = None
) -> Calibration:
    """Each permutation relabels up to half of the controls, as pseudo-targets of about `target_size` rows."""
    arms, controls = fits.arms, fits.arms.control_rows
    target_size = int(np.clip(target_size, MIN_ARM_SIZE, len(controls) // 4))
    target_count = min(len(controls) // (2 * target_size), _MAX_PSEUDO_TARGETS)
    if permutation_count is None:
        # With covariates or clusters, each pseudo-target may need a separate least-squares fit.
        has_separate_fits = arms.data.context.columns and not isinstance(fits, CountFits)
        cost = len(controls) * len(fits.outcomes) * (5 * target_count if has_separate_fits else 1)
        permutation_count = int(np.clip(_MAX_CALIBRATION_COST // cost, 1, _MAX_PERMUTATIONS))
    rng, pvalues = np.random.default_rng(random_seed), []
    for _ in range(permutation_count):
        *groups, others = map(
            np.sort, np.split(rng.permutation(controls), target_size * np.arange(1, target_count + 1))
        )
        pvalues.append(_fit_pseudo_targets(fits, groups, others).ravel())
    return Calibration(np.array(pvalues), target_size, bool(arms.has_varying_values.any()))


def _fit_pseudo_targets(fits: ScreenFits, treated_rows: list[Ints], control_rows: Ints) -> Floats:
    """`(pseudo-target, outcome)`: p-values. Each takes the name of a real cause, and its kind of intervention."""
    arms, is_hard = fits.arms, np.zeros_like(fits.arms.is_hard)
    causes = np.arange(len(treated_rows)) % len(arms.causes)
    for cause, rows in zip(causes.tolist(), treated_rows, strict=True):
        is_hard[rows] = len(arms.get_hard_intervention_rows(cause)) > 0
    names = tuple(arms.causes[cause] for cause in causes)
    pseudo_arms = replace(arms.regroup(names, treated_rows), control_rows=control_rows, is_hard=is_hard)
    return np.nan_to_num(fits.refit(pseudo_arms, fits.outcomes).pvalues, nan=1.0)
