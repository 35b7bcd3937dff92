"""Each guide's own estimate, and whether the guides of a target agree."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr, ndtri

from pplci.arrays import Floats, Ints, Mask
from pplci.data.guides import split_label
from pplci.estimators.estimate import MIN_PVALUE
from pplci.estimators.screens.arms import Arms
from pplci.estimators.screens.fits import ScreenFits
from pplci.estimators.screens.layout import partition_causes

_MAX_PAIRS_PER_FIT = 10_000_000
"""Guides times outcomes."""
_CONFIRMATION_FRACTION = 0.2
"""Of the false discovery rate. A weak off-target effect is selected only where chance makes the other guides agree."""


class Guides(NamedTuple):
    """The treated rows of each cause, split by guide. A cell with two guides for a cause is in a group of its own."""

    names: list[str]
    rows: list[Ints]
    starts: Ints
    """`(cause + 1,)`: the guides of cause k are `starts[k]` to `starts[k + 1]`."""

    @classmethod
    def from_arms(cls, arms: Arms) -> Guides:
        """Without labels, each cause has one guide, of its own name."""
        labels = arms.data.context.guides
        if labels is None:
            return cls(list(arms.causes), list(arms.treated_rows), np.arange(len(arms.causes) + 1))
        parts, targets = _infer_guide_targets(arms)
        names, rows, starts = [], [], [0]
        for cause, treated in zip(arms.causes, arms.treated_rows, strict=True):
            codes, inverse = np.unique(labels.codes[treated], return_inverse=True)
            # A lone guide is the cause's even if other targets use its name, as with guides numbered within genes.
            own_parts = (
                [part for part in parts[code] if cause in targets[part] or len(parts[code]) == 1] for code in codes
            )
            texts = [";".join(each) or cause for each in own_parts]
            _, first, groups = np.unique([text.casefold() for text in texts], return_index=True, return_inverse=True)
            names += [texts[index] for index in first]
            rows += [treated[groups[inverse] == group] for group in range(len(first))]
            starts.append(len(names))
        return cls(names, rows, np.array(starts))

    @property
    def counts(self) -> Ints:
        """`(cause,)`."""
        return np.diff(self.starts)

    def list_indices(self, causes: Ints) -> tuple[Ints, Ints]:
        """For each guide of each of `causes`: the position of its cause in that array, and its own index."""
        positions = np.repeat(np.arange(len(causes)), self.counts[causes])
        first_items = np.append(0, self.counts[causes].cumsum())[positions]
        return positions, self.starts[causes][positions] + np.arange(len(positions)) - first_items


def _infer_guide_targets(arms: Arms) -> tuple[list[list[str]], dict[str, set[str]]]:
    """The guides of each label, and each guide's targets: those that all its cells have."""
    data, labels = arms.data, arms.data.context.guides
    assert labels is not None
    parts = [sorted(set(split_label(str(label)))) for label in labels.categories]
    targets: dict[str, set[str]] = {}
    keys = pd.unique(labels.codes.astype(np.int64) * len(data.regimes) + data.codes)
    for label, regime in zip(*np.divmod(keys, len(data.regimes)), strict=True):
        cell_targets = set(data.regimes[regime].all_targets)
        for part in parts[label]:
            targets[part] = targets.get(part, cell_targets) & cell_targets
    return parts, targets


def find_control_guides(arms: Arms) -> dict[str, Ints]:
    """The indices of the control rows that have each guide without a target."""
    labels = arms.data.context.guides
    if labels is None:
        return {}
    parts, targets = _infer_guide_targets(arms)
    rows: dict[str, list[int]] = defaultdict(list)
    for row, code in zip(arms.control_rows.tolist(), labels.codes[arms.control_rows].tolist(), strict=True):
        for part in parts[code]:
            if not targets[part]:
                rows[part].append(row)
    return {name: np.array(rows[name]) for name in sorted(rows)}


class GuideFits(NamedTuple):
    """The estimates of the guides of some pairs. An *item* is one guide of one pair."""

    fits: ScreenFits
    """Its causes are the guides."""
    pairs: Ints
    guides: Ints
    causes: Ints
    outcomes: Ints
    """These four are `(item,)`. They index the requested pairs, `Guides`, and the causes and outcomes of `fits`."""


def fit_guides(fits: ScreenFits, guides: Guides, causes: Ints, outcomes: Ints) -> Iterator[GuideFits]:
    """In batches of causes. `causes` and `outcomes` are `(pair,)` indices into `fits`, which may be OWN_TARGET."""
    distinct = np.unique(causes)
    for batch in partition_causes(distinct, guides.counts[distinct], _MAX_PAIRS_PER_FIT / len(fits.outcomes)):
        pairs = np.flatnonzero(np.isin(causes, batch))
        batch_positions, batch_guides = guides.list_indices(batch)
        names = [fits.arms.causes[cause] for cause in batch[batch_positions]]
        arms = fits.arms.regroup(names, [guides.rows[guide] for guide in batch_guides])
        positions, item_guides = guides.list_indices(causes[pairs])
        item_outcomes, item_causes = outcomes[pairs][positions], batch_guides.searchsorted(item_guides)
        used = np.unique(outcomes[pairs].clip(0))
        item_outcomes = np.where(item_outcomes < 0, item_outcomes, used.searchsorted(item_outcomes))
        is_requested = np.zeros((len(names), len(used) + 1), bool)
        is_requested[item_causes, item_outcomes] = True
        refitted = fits.refit(arms, fits.outcomes[used], is_requested[:, :-1])
        yield GuideFits(refitted, pairs[positions], item_guides, item_causes, item_outcomes)


class GuideTests(NamedTuple):
    """Each field is `(pair,)`. The p-values are NaN unless two guides have estimates."""

    guide_count: Ints
    agreement_pvalue: Floats
    """Cochran's Q test that all guides have the same effect."""
    other_guides_pvalue: Floats
    """The largest one-sided p-value, in the direction of the pooled estimate, after any one guide is left out."""

    def find_confirmed(self, fdr: float) -> Mask:
        """Apply the Benjamini-Hochberg procedure to `other_guides_pvalue`. A pair with one guide passes.

        Each rank is lowered by a half. Off-target effects relax the threshold that selects the pairs, so without real
        effects one pair would otherwise pass by chance in more than `fdr` of screens.
        """
        pvalues = np.sort(self.other_guides_pvalue[self.guide_count > 1])
        rejected = pvalues[pvalues * len(pvalues) <= _CONFIRMATION_FRACTION * fdr * (np.arange(len(pvalues)) + 0.5)]
        return (self.guide_count < 2) | (self.other_guides_pvalue <= rejected.max(initial=-1.0))


def compare_guides(fits: ScreenFits, guides: Guides, causes: Ints, outcomes: Ints) -> GuideTests:
    """`causes` and `outcomes` are `(pair,)` indices into `fits`."""
    tests = GuideTests(np.minimum(guides.counts[causes], 1), *np.full((2, len(causes)), np.nan))
    # A slope over assigned values is no comparison with the controls, so it has no part for each guide.
    selected = np.flatnonzero((guides.counts[causes] > 1) & ~fits.arms.has_varying_values[causes])
    pooled, _ = fits.compute_contrasts(causes[selected], outcomes[selected])
    for batch in fit_guides(fits, guides, causes[selected], outcomes[selected]):
        estimates, variances = batch.fits.compute_contrasts(batch.causes, batch.outcomes, pooled[batch.pairs])
        is_valid = np.isfinite(variances)
        estimates, variances, item_causes = estimates[is_valid], variances[is_valid], batch.causes[is_valid]
        pairs, groups = np.unique(batch.pairs[is_valid], return_inverse=True)
        pvalues = np.maximum(batch.fits.pvalues[item_causes, batch.outcomes[is_valid]], MIN_PVALUE)
        scores = -ndtri(pvalues / 2) * np.sign(estimates * pooled[pairs][groups])
        sizes = batch.fits.arms.treated_counts[item_causes]
        # The fraction of a guide's variance that comes from the controls, which all guides share.
        shared = sizes / (sizes + batch.fits.arms.control_counts[item_causes])
        counts, indices = np.bincount(groups), selected[pairs]
        agreement = _test_homogeneity(estimates, variances * (1 - shared), groups)
        tests.guide_count[indices] = counts
        tests.agreement_pvalue[indices] = np.where(counts > 1, agreement, np.nan)
        others = _test_without_each(scores, sizes, shared, groups)
        tests.other_guides_pvalue[indices] = np.where(counts > 1, others, np.nan)
    return tests


def _test_homogeneity(estimates: Floats, variances: Floats, groups: Ints) -> Floats:
    """`(group,)`: the p-value of Cochran's Q. The arguments are `(item,)`."""
    means = np.bincount(groups, estimates / variances) / np.bincount(groups, 1 / variances)
    statistic = np.bincount(groups, (estimates - means[groups]) ** 2 / variances)
    return chdtrc(np.maximum(np.bincount(groups) - 1, 1), statistic)


def _test_without_each(scores: Floats, sizes: Ints, shared: Floats, groups: Ints) -> Floats:
    """`(group,)`: the largest p-value of Stouffer's weighted sum of all `scores` but one. Arguments are `(item,)`."""

    def sum_others(values: Floats) -> Floats:
        return np.bincount(groups, values)[groups] - values

    weights = np.sqrt(sizes / (1 - shared))
    variance = sum_others(sizes * 1.0) + sum_others(weights * np.sqrt(shared)) ** 2
    pvalues = np.zeros(groups.max(initial=-1) + 1)
    np.maximum.at(pvalues, groups, ndtr(-sum_others(weights * scores) / np.sqrt(np.maximum(variance, 1e-12))))
    return pvalues
