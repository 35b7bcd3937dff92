"""Discoveries in Papalexi et al.'s raw counts, beside Wilcoxon's test and a negative binomial score test.

Run `python -m tests.audits.screen_real papalexi_counts.h5ad [subsamples] [part ...]`, where a part is a key of `PARTS`.
The file has the columns `ko`, `guide`, `replicate` and `library_size`.
"""

import sys
from functools import cache, partial

import anndata
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import sparse, stats

import pplci
from pplci.estimators.screens.calibration import calibrate_screen, relabel_controls
from tests.audits import arguments

CONTROL = "non-targeting"
OPTIONS = {"intervention": "ko", "targets": {CONTROL: []}, "unmeasured_targets": True, "guide": "guide"}
VARIANTS = {
    "defaults": {},
    "replicate, depth": {"covariates": ["replicate", "library_size"]},
    "cluster": {"cluster": "replicate"},
    # A declared total that differs from the row sums is not corrected, so this tests each gene's share.
    "uncorrected": {"library_size": "doubled_size"},
}
MIN_MEAN, PERMUTATION_COUNT = 0.05, 2000
MAX_REFINED_SIZE, MAX_REFINED_PVALUE, REFINED_PERMUTATION_COUNT = 30, 2e-3, 200_000


@cache
def draw_permutations(row_count, treated_count, permutation_count):
    """`(permutation, row)`: indicators of the treated rows. The first permutation is the identity."""
    rng = np.random.default_rng(0)
    samples = [rng.choice(row_count, treated_count, replace=False) for _ in range(permutation_count)]
    indices = np.concatenate([np.arange(treated_count), *samples])
    starts = treated_count * np.arange(permutation_count + 2)
    return sparse.csr_array((np.ones(len(indices), np.float32), indices, starts), (permutation_count + 1, row_count))


def compute_permuted_scores(design, weights, residuals, indicators):
    """`(permutation, gene)`: the standardized efficient score. `weights` and `residuals` are `(row, gene)`."""
    inverse = np.linalg.inv(np.einsum("rs,rg,rt->gst", design, weights, design, optimize=True))
    residuals = residuals - weights * (design @ np.einsum("gst,tg->sg", inverse, design.T @ residuals))
    terms = np.dstack((residuals, weights[:, :, None] * design[:, None])).astype(np.float32)
    sums = (indicators @ terms.reshape(len(design), -1)).reshape(-1, *terms.shape[1:]).swapaxes(0, 1)
    # All but the last column of the design are the replicates' indicators, whose sum is 1.
    variance = sums[..., 1:-1].sum(axis=-1) - np.vecdot(sums[..., 1:] @ inverse, sums[..., 1:])
    return (sums[..., 0] / np.sqrt(variance)).T


def compute_skew_normal_pvalues(observed, null):
    """Two-sided, from a fit to the moments of `null`, `(permutation, gene)`."""
    skewness = stats.skew(null).clip(-0.99, 0.99)
    delta = np.sign(skewness) * np.sqrt(np.pi / 2 / (1 + ((4 - np.pi) / 2 / np.abs(skewness)) ** (2 / 3)))
    scale = null.std(axis=0) / np.sqrt(1 - 2 * delta**2 / np.pi)
    fitted = stats.skewnorm(
        delta / np.sqrt(1 - delta**2), null.mean(axis=0) - scale * delta * np.sqrt(2 / np.pi), scale
    )
    return np.minimum(2 * np.minimum(fitted.cdf(observed), fitted.sf(observed)), 1)


class Competitors:
    """Each test compares one target's `rows` with the controls, after multiplying their library sizes by `factor`."""

    def __init__(self, cells, genes):
        self.counts, obs = cells[:, genes].X.toarray().astype(float), cells.obs
        self.controls, self.depth = np.flatnonzero(obs["ko"] == CONTROL), obs["library_size"].to_numpy()
        self.design = np.column_stack((pd.get_dummies(obs["replicate"]), np.log(self.depth / self.depth.mean())))
        self.means, self.dispersions = np.empty(self.counts.shape), np.empty(len(genes))
        for gene, values in enumerate(self.counts.T):
            data = values[self.controls], self.design[self.controls]
            means = sm.GLM(*data, sm.families.Poisson()).fit().mu
            self.dispersions[gene] = max(((data[0] - means) ** 2 - means).sum() / (means**2).sum(), 1e-3)
            family = sm.families.NegativeBinomial(alpha=self.dispersions[gene])
            self.means[:, gene] = sm.GLM(*data, family).fit().predict(self.design)

    def test_wilcoxon(self, rows, factor):
        """With the tie correction and no continuity correction, as in scanpy."""
        treated, controls = (self.counts[each] / self.depth[each, None] for each in (rows, self.controls))
        result = stats.mannwhitneyu(treated / factor, controls, use_continuity=False, method="asymptotic")
        return {"Wilcoxon": np.nan_to_num(result.pvalue, nan=1.0)}

    def test_score(self, rows, factor):
        """As in SCEPTRE, with a skew-normal fit to the permutations. For small arms, also with the tail counted."""
        pooled = np.append(rows, self.controls)
        design, means = self.design[pooled], self.means[pooled]
        means[: len(rows)] *= factor
        terms = np.array([means, self.counts[pooled] - means]) / (1 + self.dispersions * means)
        indicators = draw_permutations(len(pooled), len(rows), PERMUTATION_COUNT)
        scores = compute_permuted_scores(design, *terms, indicators.toarray() if len(rows) > 50 else indicators)
        pvalues = {"score": compute_skew_normal_pvalues(scores[0], scores[1:])}
        if len(rows) <= MAX_REFINED_SIZE:
            refined = pvalues["score, exact tail"] = pvalues["score"].copy()
            if (is_small := refined < MAX_REFINED_PVALUE).any():
                indicators = draw_permutations(len(pooled), len(rows), REFINED_PERMUTATION_COUNT)
                scores = compute_permuted_scores(design, *terms[..., is_small], indicators)
                refined[is_small] = 2 * np.minimum(
                    (scores >= scores[0]).mean(axis=0), (scores <= scores[0]).mean(axis=0)
                )
        return pvalues


def list_tested_genes(cells):
    return list(cells.var_names[np.ravel(cells.X.mean(axis=0)) > MIN_MEAN])


def iterate_subsamples(cells, size, count):
    """Yields all the controls and `size` cells of each target, and the indices of each target's cells in `cells`."""
    labels, rng = cells.obs["ko"].to_numpy(), np.random.default_rng(2)
    for _ in range(1 if size is None else count):
        arms = {
            name: rng.permutation(np.flatnonzero(labels == name))[:size] for name in sorted(set(labels) - {CONTROL})
        }
        yield cells[np.sort(np.concatenate([np.flatnonzero(labels == CONTROL), *arms.values()]))].copy(), arms


def select_competitor_pairs(competitors, arms, factors, genes):
    """Each test's discoveries, as a mask `(target, gene)`. A target's own gene is no pair."""
    tests = [
        competitors.test_wilcoxon(rows, factors[name]) | competitors.test_score(rows, factors[name])
        for name, rows in arms.items()
    ]
    is_pair, masks = np.array(list(arms))[:, None] != genes, {}
    for name in set.intersection(*map(set, tests)):
        masks[name] = np.zeros_like(is_pair)
        masks[name][is_pair] = stats.false_discovery_control(np.array([each[name] for each in tests])[is_pair]) < 0.05
    return masks


def audit_power(cells, subsample_count, size):
    """The competitors run twice: on each gene's share, as is usual, and with pplci's correction of the total."""
    genes, rows = list_tested_genes(cells), []
    competitors = Competitors(cells, genes)
    for subsample, arms in iterate_subsamples(cells, size, subsample_count):
        counts = {}
        for name, options in VARIANTS.items():
            results = pplci.effects(pplci.Dataset(subsample, **OPTIONS, **options), outcomes=genes)
            counts[f"pplci, {name}"] = len(results.discoveries(guide_filter=False))
            counts[f"pplci, {name}, filtered"] = len(results.discoveries())
            if name in ("defaults", "uncorrected"):
                fits = results._screen.fits
                factors = dict(zip(fits.arms.causes, fits.common_factors, strict=True))
                for test, mask in select_competitor_pairs(competitors, arms, factors, genes).items():
                    counts[f"{test}, {'corrected' if name == 'defaults' else name}"] = mask.sum()
        rows.append(counts)
    print(f"{size or 'all'} cells a target\n{pd.DataFrame(rows).agg(['mean', 'sem']).T.sort_index().round(1)}")


def audit_known_effects(cells, subsample_count):
    """Shuffle the labels, and thin each target's counts by the decreases that were discovered for the real target."""
    genes, rng = list_tested_genes(cells), np.random.default_rng(3)
    found = pplci.effects(pplci.Dataset(cells, **OPTIONS), outcomes=genes).discoveries(guide_filter=False)
    decreases = found.query("log2_fold_change < 0").pivot(index="cause", columns="outcome", values="log2_fold_change")
    cells = shuffle_labels(cells, rng)
    probabilities = 2 ** decreases.reindex(index=cells.obs["ko"].to_numpy(), columns=cells.var_names).fillna(0)
    counts = rng.binomial(cells.X.toarray().astype(int), probabilities)
    cells.X, cells.obs["library_size"] = sparse.csr_matrix(counts, dtype=np.float32), counts.sum(axis=1)
    competitors, rows = Competitors(cells, genes), []
    for size in (None, 100, 30):
        for subsample, arms in iterate_subsamples(cells, size, subsample_count // 2):
            results = pplci.effects(pplci.Dataset(subsample, **OPTIONS), outcomes=genes)
            found = results.discoveries(guide_filter=False).pivot(index="cause", columns="outcome", values="pvalue")
            masks = select_competitor_pairs(competitors, arms, dict.fromkeys(arms, 1.0), genes)
            masks["pplci"], is_real = (each.reindex(index=arms, columns=genes).notna() for each in (found, decreases))
            for name, mask in masks.items():
                true_count, count = (is_real & mask).to_numpy().sum(), np.asarray(mask).sum()
                rows.append((str(size or "all"), name, true_count, count - true_count, 1 - true_count / count))
    table = pd.DataFrame(rows, columns=["cells", "test", "true", "false", "FDR"])
    print(f"{decreases.count().sum()} known effects\n{table.groupby(['cells', 'test']).mean().round(3)}")


def shuffle_labels(cells, rng):
    """A copy in which the guides and their targets are permuted over the cells."""
    shuffled, order = cells.copy(), rng.permutation(len(cells))
    for name in ("ko", "guide"):
        shuffled.obs[name] = cells.obs[name].array[order]
    return shuffled


def audit_wilcoxon_tail(cells, try_count):
    """Each try compares 25 random groups of 30 controls with the other controls, by the normal approximation."""
    rng, controls = np.random.default_rng(4), cells[cells.obs["ko"] == CONTROL, list_tested_genes(cells)]
    ranks = stats.rankdata(controls.X.toarray() / controls.obs[["library_size"]].to_numpy(float), axis=0)
    ranks = stats.zscore(ranks, ddof=1) / np.sqrt(30 * (1 - 30 / len(ranks)))
    scores = np.array([rng.choice(ranks, (25, 30), replace=False).sum(axis=1).ravel() for _ in range(try_count)])
    qvalues = stats.false_discovery_control(2 * stats.norm.sf(np.abs(scores)), axis=1)
    print(f"Wilcoxon, controls relabelled in groups of 30: {(qvalues < 0.05).any(axis=1).sum()} of {try_count}")


def audit_nulls(cells, subsample_count):
    rng, try_count, is_control = np.random.default_rng(1), 15 * subsample_count, cells.obs["ko"] == CONTROL
    for name, options in VARIANTS.items():
        calibration = pplci.check(pplci.Dataset(cells, **OPTIONS, **options)).calibration
        counts = dict(zip(calibration.guides, calibration.count_discoveries(0.05).tolist(), strict=True))
        print(f"{name}: discoveries of each non-targeting guide: {counts}; least p {calibration.pvalues.min():.2g}")
    # Calibration needs one target beside the controls.
    small, counts = cells[is_control | (cells.obs["ko"] == "SPI1")].copy(), []
    guides, rows = small.obs["guide"].array.copy(), np.flatnonzero(small.obs["ko"] == CONTROL)
    for _ in range(try_count):
        guides[rows] = guides[rng.permutation(rows)]
        small.obs["guide"] = guides
        fits = pplci.effects(pplci.Dataset(small, **OPTIONS))._screen.fits
        counts.append(calibrate_screen(fits).count_discoveries(0.05) > 0)
    print(f"non-targeting guides shuffled: {np.sum(counts)} of {np.size(counts)} guides")
    print(f"  and at least one of the guides in {np.any(counts, axis=1).sum()} of {try_count} shuffles")
    for size in (30, 100, 500):
        calibration = relabel_controls(fits, size, permutation_count=try_count)
        print(f"controls relabelled in groups of {size}: {calibration.tries_with_a_discovery(0.05)} of {try_count}")
    audit_wilcoxon_tail(cells, try_count)
    shuffled_count, thinned_count, controls = 0, 0, cells[is_control].X.toarray()
    for _ in range(try_count):
        results = pplci.effects(pplci.Dataset(shuffle_labels(cells, rng), **OPTIONS))
        shuffled_count += len(results.discoveries(guide_filter=False)) > 0
        thinned, is_thinned = controls.copy(), rng.random(len(controls)) < 0.5
        thinned[is_thinned] = rng.binomial(thinned[is_thinned].astype(int), 0.7)
        labels = np.where(is_thinned, "thinned", "")
        results = pplci.effects(pplci.Dataset(thinned, intervention=labels, unmeasured_targets=True))
        thinned_count += len(results.discoveries()) > 0
    print(f"all labels shuffled: {shuffled_count} of {try_count}")
    print(f"half of the controls at 70% depth: {thinned_count} of {try_count}")


PARTS = {
    "all-cells": partial(audit_power, size=None),
    "hundred-cells": partial(audit_power, size=100),
    "thirty-cells": partial(audit_power, size=30),
    "known-effects": audit_known_effects,
    "nulls": audit_nulls,
}

if __name__ == "__main__":
    all_cells = anndata.read_h5ad(sys.argv.pop(1))
    all_cells.obs["doubled_size"] = 2 * all_cells.obs["library_size"]
    for part in arguments.select_names(PARTS):
        PARTS[part](all_cells, arguments.get_replication_count(10))
