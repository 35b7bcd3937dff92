"""False discoveries, coverage and tail probabilities, on simulated screens of counts.

Run `python -m tests.audits.screen [replications] [word ...]`.
"""

import numpy as np
from scipy import stats

import pplci
from tests.audits import arguments
from tests.support.screens import list_gene_names, simulate_guide_screen

BATCH, CLUSTER, DEPTH = {"covariates": ["batch"]}, {"cluster": "batch"}, {"library_size": "depth"}
BATCHES = {"batches": 4, "batch_sd": 0.5, "imbalance": 1.0}
REPLICATES = {"batches": 3, "batch_sd": 0.5, "replicate_sd": 0.15}
MANY_GUIDES = {"guides_per_cell": 10, "targets": 50, "each": 400}
ONE_SIDED = {"genes": 300, "moved": 0.2, "increasing": 0}
TRANSCRIPTOME = {"genes": 2000, "targets": 5, "moved": 0.02, "typical": 0.3}
SETTINGS = {
    "base": ({}, {}),
    "no effects": ({"moved": 0, "states": 4}, {}),
    "30 cells": ({"each": 30}, {}),
    "30 cells, sparse": ({"each": 30, "typical": 0.2, "states": 4}, {}),
    "30 controls": ({"controls": 30}, {}),
    "high counts": ({"typical": 30, "dispersion": 0.1}, {}),
    "half of the cells respond": ({"responding": 0.5}, {}),
    "unequal depth": ({"control_depth": 0.5}, {}),
    "unequal depth, as a covariate": ({"control_depth": 0.5}, {"covariates": ["depth"]}),
    "batches": (BATCHES, BATCH),
    "batches, 40": (BATCHES | {"batches": 40}, BATCH),
    "hidden states": ({"states": 4}, {}),
    "off-target guides": ({"guides": 4, "off_target": 0.05}, {}),
    "off-target guides, no effects": ({"guides": 4, "off_target": 0.05, "moved": 0}, {}),
    "off-target guides, two a target": ({"guides": 2, "off_target": 0.05}, {}),
    "ten guides a cell": (MANY_GUIDES, {}),
    "ten guides a cell, off-target": (MANY_GUIDES | {"guides": 4, "off_target": 0.02}, {}),
    "three replicates": (REPLICATES, CLUSTER),
    "three replicates, two targets": (REPLICATES | {"targets": 2, "each": 500}, CLUSTER),
    "three wells a target": ({"batches": 3, "replicate_sd": 0.15, "is_nested": True}, CLUSTER),
    "all at once": (BATCHES | {"control_depth": 0.7, "states": 4, "guides": 4, "off_target": 0.02}, BATCH),
    "panel of 10": ({"genes": 10, "targets": 5, "moved": 0.15, "typical": 5}, {}),
    "panel of 20": ({"genes": 20, "targets": 10, "moved": 0.15, "typical": 5}, {}),
    "panel of 150": ({"genes": 150}, {}),
    "panel of 300": ({"genes": 300}, {}),
    "panel of 300, declared total": ({"genes": 300}, DEPTH),
    "panel of 300, a fifth fall": (ONE_SIDED, {}),
    "panel of 300, a fifth fall, 30 cells": (ONE_SIDED | {"each": 30}, {}),
    "panel of 300, a fifth fall, 1,000 cells": (ONE_SIDED | {"targets": 4, "each": 1000, "controls": 1000}, {}),
    "panel of 300, two fifths fall": (ONE_SIDED | {"moved": 0.4}, {}),
    "panel of 300, the top 15 fall": ({"genes": 300, "program_size": 15, "program_fold_change": 0.7}, {}),
    "panel of 2,000, the top 100 fall": (TRANSCRIPTOME | {"program_size": 100, "program_fold_change": 0.7}, {}),
    "panel of 2,000": (TRANSCRIPTOME, {}),
    "random": (None, BATCH),
    "log scale": ({"states": 4}, {}),
    "log scale, off-target guides": ({"guides": 4, "off_target": 0.05}, {}),
    "log scale, three replicates": (REPLICATES | {"targets": 8}, CLUSTER),
    "log scale, ten guides a cell": (MANY_GUIDES | {"genes": 60}, {}),
}
NULL_SCREENS = {
    "tails, counts near 0.05": {"typical": 0.05},
    "tails, counts near 0.5": {"typical": 0.5},
    "tails, the same, 30 controls": {"typical": 0.5, "controls": 30},
    "tails, the same, controls at half depth": {"typical": 0.5, "control_depth": 0.5},
    "tails, Poisson near 2": {"typical": 2, "dispersion": 0, "states": 1},
    "tails, counts near 1,000": {"typical": 1000},
}
TAIL_LEVELS = (0.05, 1e-2, 1e-3, 1e-4, 1e-5)


def draw_sizes(rng):
    return {
        "genes": int(rng.integers(30, 100)),
        "each": int(30 * 10 ** rng.random()),
        "controls": int(100 * 20 ** rng.random()),
        "guides": int(rng.integers(1, 5)),
        "typical": 0.2 * 50 ** rng.random(),
        "dispersion": 0.05 * 30 ** rng.random(),
        "states": int(rng.integers(1, 6)),
        "control_depth": 2 ** rng.uniform(-1, 1),
        "batches": int(rng.integers(2, 16)),
        "batch_sd": rng.uniform(0, 0.7),
        "imbalance": rng.random(),
        "responding": rng.uniform(0.6, 1),
    }


def measure_screen(seed, sizes, options, is_log_scale):
    """The false discovery proportions after and before the filter on guides, the power, coverages and the width."""
    rng = np.random.default_rng(seed)
    screen = simulate_guide_screen(rng, **draw_sizes(rng) if sizes is None else sizes)
    if is_log_scale:
        screen = screen._replace(counts=np.log1p(screen.counts / screen.cells[["depth"]].to_numpy()))
    results = pplci.effects(screen.build_dataset(**options))
    indices = {name: index for index, name in enumerate(list_gene_names(screen.counts.shape[1]))}
    found = results.discoveries(guide_filter=False)
    is_false = (
        screen.fold_changes[found["cause"].map(indices).to_numpy(int), found["outcome"].map(indices).to_numpy(int)] == 1
    )
    is_kept = (
        ~found["rests_on_one_guide"].to_numpy(bool) if "rests_on_one_guide" in found else np.ones(len(found), bool)
    )
    effect_count = (screen.fold_changes != 1).sum() - len(screen.fold_changes)
    power = (~is_false & is_kept).sum() / effect_count if effect_count else np.nan
    rates = is_false[is_kept].sum() / max(is_kept.sum(), 1), is_false.sum() / max(len(found), 1), power
    if is_log_scale:
        return *rates, np.nan, np.nan, np.nan
    # Where a guide has an off-target effect, the pooled fold change is not the gene's.
    fits = results._screen.fits
    causes, outcomes = np.nonzero(fits.is_pair & ~screen.off_target)
    truth = np.log2(screen.fold_changes[causes, outcomes])
    _, low, high = fits.compute_log2_fold_changes(causes, outcomes, 0.05)
    is_covered = (low <= truth) & (truth <= high)
    return *rates, is_covered.mean(), is_covered[truth != 0].mean() if truth.any() else np.nan, np.median(high - low)


def audit_error_rates(replications):
    print(f"{'':<42}{'FDR':>14}{'unfiltered':>11}{'power':>7}{'coverage':>9}{'of effects':>16}{'width':>7}")
    for name in arguments.select_names(SETTINGS):
        runs = np.array([measure_screen(seed, *SETTINGS[name], "log" in name) for seed in range(replications)])
        runs = np.ma.masked_invalid(runs)
        fdr, unfiltered, power, coverage, of_effects, width = runs.mean(axis=0).filled(np.nan)
        errors = (runs.std(axis=0) / np.sqrt(replications)).filled(np.nan)
        rates = f"{fdr:>6.3f} ± {errors[0]:.3f}{unfiltered:>11.3f}{power:>7.2f}"
        print(f"{name:<42}{rates}{coverage:>9.3f}{of_effects:>8.3f} ± {errors[4]:.3f}{width:>7.2f}", flush=True)


def audit_tail_probabilities(replications):
    """With no effect, how often a p-value is below each level, over that level. Welch's t-test is for comparison."""
    print(f"\n{'30 cells a target':<42}" + "".join(f"{level:>8g}" for level in TAIL_LEVELS) + "   Welch    pairs")
    for name in arguments.select_names(NULL_SCREENS):
        pvalues, welch_pvalues = [], []
        for seed in range(max(replications // 5, 1)):
            sizes = {"genes": 600, "targets": 100, "each": 30, "controls": 1000, "moved": 0, "states": 4}
            screen = simulate_guide_screen(np.random.default_rng(seed), **sizes | NULL_SCREENS[name])
            pvalues.append(pplci.effects(screen.build_dataset())._screen.pvalues[:, 100:])
            by_guide = (screen.counts / screen.cells[["depth"]].to_numpy())[screen.cells["guide"].argsort(), 100:]
            arms = by_guide[:3000].reshape(100, 30, -1), by_guide[None, 3000:]
            moments = [part for arm in arms for part in (arm.mean(axis=1), arm.std(axis=1, ddof=1), arm.shape[1])]
            welch_pvalues.append(stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue)
        ratios = "".join(f"{np.less(pvalues, level).mean() / level:>8.2f}" for level in TAIL_LEVELS)
        print(f"{name:<42}{ratios}{np.less(welch_pvalues, 1e-4).mean() / 1e-4:>8.1f}{np.size(pvalues):>9}", flush=True)


if __name__ == "__main__":
    audit_error_rates(arguments.get_replication_count(100))
    audit_tail_probabilities(arguments.get_replication_count(100))
