"""Simulated screens, for tests, audits and benchmarks."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import pplci

OPTIONS = {"intervention": "guide", "targets": {"non-targeting": []}, "soft": True}


class Screen(NamedTuple):
    counts: np.ndarray
    """(cell, gene)"""
    cells: pd.DataFrame
    """`guide`, and what is known of each cell."""
    shifts: np.ndarray
    """(target, gene): the true differences in mean counts from the controls. Target k is gene k."""

    @property
    def genes(self):
        return list_gene_names(self.counts.shape[1])

    def build_frame(self, *others):
        return pd.concat([pd.DataFrame(self.counts, columns=self.genes), self.cells[["guide", *others]]], axis=1)

    def build_anndata(self):
        anndata = pytest.importorskip("anndata")
        from scipy import sparse

        obs = self.cells.astype({"guide": "category"}).rename(index=str)
        return anndata.AnnData(sparse.csr_matrix(self.counts, dtype=np.float32), obs, pd.DataFrame(index=self.genes))


def list_gene_names(count):
    return [f"G{index + 1:02d}" for index in range(count)]


def simulate_count_screen(
    rng, genes, targets, each, controls, moved=0.05, typical=1.0, states=4, dispersion=0.5, plates=8
):
    """Negative binomial counts. A hidden state and a depth act on all of a cell's genes, and a knock-down on a few."""
    base = typical * rng.lognormal(0, 1.2, genes)
    base[:targets] += 3 * typical
    folds = np.ones((targets + 1, genes))
    is_affected = rng.random((targets, genes)) < moved
    folds[:targets][is_affected] = np.exp(
        rng.choice([-1, 1], is_affected.sum()) * rng.uniform(0.5, 1.5, is_affected.sum())
    )
    folds[np.arange(targets), np.arange(targets)] = 0.2
    arm = rng.permutation(np.append(np.repeat(np.arange(targets), each), np.full(controls, targets)))
    # One state is rare, and each has its own marker genes.
    state_probabilities = 0.4 ** np.arange(states) / (0.4 ** np.arange(states)).sum()
    programme = np.exp(rng.normal(0, 1.5, (states, genes)) * (rng.random((states, genes)) < 0.3))
    programme /= state_probabilities @ programme
    state, depth = rng.choice(states, len(arm), p=state_probabilities), rng.lognormal(-0.08, 0.4, len(arm))
    counts = np.empty((len(arm), genes), np.float32)
    for start in range(0, len(arm), 5000):
        rows = slice(start, start + 5000)
        mean = base * folds[arm[rows]] * programme[state[rows]] * depth[rows, None]
        counts[rows] = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, mean.shape) if dispersion else mean)
    guide = np.array([*list_gene_names(targets), "non-targeting"], object)[arm]
    plate = np.array([f"plate {index}" for index in range(plates)], object)[rng.integers(plates, size=len(arm))]
    return Screen(counts, pd.DataFrame({"guide": guide, "depth": depth, "plate": plate}), base * (folds[:targets] - 1))


class GuideScreen(NamedTuple):
    counts: np.ndarray
    """(cell, gene)"""
    cells: pd.DataFrame
    """`guide`, `depth` and `batch`."""
    fold_changes: np.ndarray
    """(target, gene): of the gene that is targeted, without off-target effects. Target k is gene k."""
    off_target: np.ndarray
    """(target, gene): whether one guide has an effect that its target lacks."""

    def build_dataset(self, **options):
        """Only the columns of `cells` that `options` name are included."""
        genes = list_gene_names(self.counts.shape[1])
        named = ["guide", *options.get("covariates", ()), *filter(None, map(options.get, ("cluster", "library_size")))]
        frame = pd.concat([pd.DataFrame(self.counts, columns=genes), self.cells[list(dict.fromkeys(named))]], axis=1)
        targets = {"NT*": []} | {f"{gene}_g*": gene for gene in genes[: len(self.fold_changes)]}
        return pplci.Dataset(frame, intervention="guide", targets=targets, unmeasured_targets=True, **options)


def simulate_guide_screen(
    rng,
    genes=100,
    targets=20,
    each=100,
    controls=500,
    *,
    guides=1,
    guides_per_cell=1,
    moved=0.05,
    off_target=0.0,
    typical=1.0,
    dispersion=0.5,
    states=1,
    control_depth=1.0,
    batches=1,
    batch_sd=0.0,
    imbalance=0.0,
    replicate_sd=0.0,
    is_nested=False,
    responding=1.0,
    increasing=0.5,
    program_size=0,
    program_fold_change=1.0,
):
    """Negative binomial counts, with labels such as G01_g2;NT_g1.

    `moved` and `off_target` are the fractions of genes that a target and its first guide change. `imbalance` makes each
    target favor some batches, and `replicate_sd` gives each target and gene a random effect in each batch, whose size
    varies between genes. If `is_nested`, each target has its own batches. A guide acts in `responding` of its cells.
    `increasing` is the fraction of effects that are increases. Each target also multiplies the `program_size` most
    abundant genes by `program_fold_change`.
    """
    base = typical * rng.lognormal(0, 1.2, genes)
    base[:targets] += 3 * typical

    def draw_fold_changes(fraction):
        signs = rng.choice([-1, 1], (targets, genes), p=None if increasing == 0.5 else (1 - increasing, increasing))
        sizes = signs * rng.uniform(0.5, 1.5, (targets, genes))
        return np.exp(sizes * (rng.random((targets, genes)) < fraction))

    folds = draw_fold_changes(moved)
    folds[:, np.argsort(-base)[:program_size]] *= program_fold_change
    folds[np.arange(targets), np.arange(targets)] = 0.2
    side_effects = np.where(folds == 1, draw_fold_changes(off_target), 1.0)
    if guides_per_cell == 1:
        arms = rng.permutation(np.append(np.repeat(np.arange(targets), each), np.full(controls, targets)))[:, None]
    else:
        # A tenth of the library is non-targeting.
        draws = rng.random((each * targets // guides_per_cell, targets + max(targets // 10, 1)))
        arms = draws.argsort(axis=1)[:, :guides_per_cell].clip(max=targets)
    numbers = np.where(arms < targets, rng.integers(guides, size=arms.shape), rng.integers(10, size=arms.shape))
    names, row_count = [*list_gene_names(targets), "NT"], len(arms)
    labels = [
        ";".join(f"{names[arm]}_g{number + 1}" for arm, number in zip(*cell, strict=True))
        for cell in zip(arms, numbers, strict=True)
    ]

    preferences = np.exp(
        imbalance * rng.normal(size=(targets + 1, batches)) * (np.arange(targets + 1) < targets)[:, None]
    )
    batch = (preferences[arms[:, 0]] / rng.exponential(size=(row_count, batches))).argmax(axis=1)
    state_probabilities = 0.4 ** np.arange(states) / (0.4 ** np.arange(states)).sum()
    programs = np.exp(rng.normal(0, 1.5, (states, genes)) * (rng.random((states, genes)) < 0.3))
    depth = rng.lognormal(-0.08, 0.4, row_count) * np.where((arms == targets).all(axis=1), control_depth, 1.0)
    means = base * depth[:, None] * np.exp(rng.normal(0, batch_sd, (batches, genes)))[batch]
    means *= (programs / (state_probabilities @ programs))[rng.choice(states, row_count, p=state_probabilities)]
    unit_effects = rng.normal(size=(targets + 1, batches, genes)) * replicate_sd * rng.lognormal(0, 0.3, genes)
    means *= np.exp(unit_effects)[arms[:, 0], batch]
    for arm, number in zip(arms.T, numbers.T, strict=True):
        is_active = (arm < targets) & (rng.random(row_count) < responding)
        means[is_active] *= folds[arm[is_active]]
        means[is_active & (number == 0)] *= side_effects[arm[is_active & (number == 0)]]
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape) if dispersion else means)
    batch_names = np.char.add("b", (batch + is_nested * batches * arms[:, 0]).astype(str))
    cells = pd.DataFrame({"guide": labels, "depth": depth, "batch": batch_names})
    return GuideScreen(counts.astype(np.float32), cells, 1 + responding * (folds - 1), side_effects != 1)
