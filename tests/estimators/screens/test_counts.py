"""The count model, against statsmodels, exact conditional tests, permutations and known fold changes."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, stats

import pplci
from pplci.cli import main
from tests.support.screens import list_gene_names, simulate_guide_screen

SCREEN = simulate_guide_screen(
    np.random.default_rng(0), 30, 3, 80, 400, moved=0.15, batches=3, batch_sd=0.5, imbalance=1
)


def fit_two_arms(counts, treated_count, sizes=None, **options):
    """The first `treated_count` rows of `counts`, `(cell, gene)`, have an unmeasured target."""
    frame = pd.DataFrame(counts).add_prefix("g").assign(total=1.0 if sizes is None else sizes)
    labels = np.where(frame.index < treated_count, "target", "")
    data = pplci.Dataset(frame, intervention=labels, unmeasured_targets=True, library_size="total", **options)
    return pplci.effects(data).to_frame()


@pytest.mark.parametrize("batch_count", [3, 12], ids=["indicators", "absorbed"])
def test_fold_changes_and_intervals_match_negative_binomial_regression(batch_count):
    screen = simulate_guide_screen(
        np.random.default_rng(1), 12, 1, 300, 3000, moved=0.4, typical=3, batches=batch_count, batch_sd=0.5, imbalance=1
    )
    actual = pplci.effects(screen.build_dataset(covariates=["batch"], library_size="depth")).to_frame()
    design = np.column_stack((pd.get_dummies(screen.cells["batch"]), screen.cells["guide"] == "G01_g1")).astype(float)
    for gene, row in enumerate(actual.itertuples(), 1):
        family = sm.families.NegativeBinomial(alpha=0.5)
        expected = sm.GLM(screen.counts[:, gene], design, family, exposure=screen.cells["depth"].to_numpy()).fit()
        assert row.log2_fold_change * np.log(2) == pytest.approx(expected.params[-1], abs=0.4 * expected.bse[-1])
        width = (row.log2_fold_change_high - row.log2_fold_change_low) * np.log(2)
        assert width == pytest.approx(2 * 1.96 * expected.bse[-1], rel=0.2)


def test_tail_probabilities_match_a_permutation_test_on_skewed_counts():
    rng = np.random.default_rng(2)
    means = np.geomspace(0.5, 50, 24) * rng.gamma(0.7, 1 / 0.7, (530, 24))
    means[:30] *= np.tile([2.0, 0.45], 12)
    counts = rng.poisson(means)
    actual = fit_two_arms(counts, 30)["pvalue"].to_numpy()
    # With equal library sizes, the score is the sum of the treated counts.
    samples = np.array([rng.choice(530, 30, replace=False) for _ in range(40_000)])
    differences = sum(counts[rows] for rows in samples.T) - counts[:30].sum(axis=0)
    upper = (differences > 0).mean(axis=0) + (differences == 0).mean(axis=0) / 2
    expected = 2 * np.minimum(upper, 1 - upper)
    is_resolved = (expected > 2e-3) & (expected < 0.2)  # At least 40 permutations are as extreme.
    assert is_resolved.sum() >= 10
    np.testing.assert_allclose(np.log(actual[is_resolved]), np.log(expected[is_resolved]), atol=0.3)


@pytest.mark.parametrize(("treated_events", "control_events"), [(0, 20), (0, 60), (8, 10), (12, 0), (1, 0)])
def test_sparse_gene_matches_fishers_exact_test(treated_events, control_events):
    counts = np.zeros((1000, 2))
    counts[:treated_events, 0] = counts[200 : 200 + control_events, 0] = 1
    row = fit_two_arms(counts + [0, 1] * np.random.default_rng(0).poisson(3, (1000, 1)), 200).iloc[0]
    exact = stats.hypergeom(1000, treated_events + control_events, 200)
    tail = min(exact.cdf(treated_events), exact.sf(treated_events - 1))
    # The mid-p value is half of Fisher's at the edge of the support.
    assert 0.8 * tail < row["pvalue"] < 4 * tail or row["pvalue"] > tail > 0.1
    assert np.isfinite(row["log2_fold_change_high"])


def test_one_outlier_is_no_discovery():
    counts = np.random.default_rng(3).poisson(2, (1030, 2))
    counts[0, 0] = 5000
    assert fit_two_arms(counts, 30)["pvalue"][0] > 0.01


@pytest.mark.parametrize("alpha", [0.5, 0.05, 1e-4])
def test_intervals_exclude_no_effect_exactly_when_the_test_rejects(alpha):
    screen = simulate_guide_screen(np.random.default_rng(4), 80, 10, 30, 200, typical=0.3, states=4, moved=0.3)
    table = pplci.effects(screen.build_dataset(), alpha=alpha).to_frame()
    is_rejected = table["pvalue"] < alpha
    assert 0 < is_rejected.sum() < len(table)
    assert (table["excludes_zero"] == is_rejected).all()
    for name in ("log2_fold_change", "shift"):
        assert (((table[f"{name}_low"] > 0) | (table[f"{name}_high"] < 0)) == is_rejected).all()
        assert table[name].between(table[f"{name}_low"], table[f"{name}_high"]).all()
    np.testing.assert_allclose(table["qvalue"], stats.false_discovery_control(table["pvalue"]))


def test_unequal_depth_gives_no_discovery_unless_the_model_is_turned_off():
    screen = simulate_guide_screen(np.random.default_rng(5), 60, 1, 500, 500, moved=0, control_depth=0.7)
    assert pplci.effects(screen.build_dataset()).discoveries().empty
    assert len(pplci.effects(screen.build_dataset(library_size=False)).discoveries()) > 40


def test_depth_and_batch_as_covariates_cost_no_power():
    screen = simulate_guide_screen(np.random.default_rng(6), 60, 10, 50, 1000, batches=4)
    widths = [
        pplci.effects(screen.build_dataset(**options)).to_frame().eval("log2_fold_change_high - log2_fold_change_low")
        for options in ({}, {"covariates": ["depth", "batch"]})
    ]
    assert (widths[1] / widths[0]).median() < 1.01


@pytest.mark.parametrize(("gene_count", "fraction"), [(12, 0.5), (100, 0.1), (300, 0.5), (300, 0.1), (1000, 0.03)])
def test_target_that_moves_the_total_is_not_normalized_by_it(gene_count, fraction):
    """The target adds `fraction` of the total to the first gene."""
    rng = np.random.default_rng(7)
    means = 10 * rng.lognormal(0, 0.3, (1200, 1)) * rng.gamma(10, 0.1, (1200, gene_count))
    means[:400, 0] *= 1 + fraction * gene_count
    labels = np.repeat(["target", ""], [400, 800])
    results = pplci.effects(pplci.Dataset(rng.poisson(means), intervention=labels, unmeasured_targets=True))
    found = results.discoveries()
    assert "moved the total" in " ".join(results.notes)
    assert found["outcome"][0] == "X1"
    assert len(found) <= 2
    assert found["log2_fold_change"][0] == pytest.approx(np.log2(1 + fraction * gene_count), abs=0.1)
    assert results.to_frame()["log2_fold_change"][1:].mean() == pytest.approx(0, abs=0.01)


def test_change_in_the_most_abundant_genes_is_not_taken_for_a_change_in_the_total():
    """Like the ribosomal protein genes, the 100 most abundant of 1,000 fall together."""
    screen = simulate_guide_screen(
        np.random.default_rng(9), 1000, 1, 500, 500, moved=0, typical=2, program_size=100, program_fold_change=0.7
    )
    estimates, truth = pplci.effects(screen.build_dataset()).to_frame()["log2_fold_change"], screen.fold_changes[0, 1:]
    assert estimates[truth == 1].median() == pytest.approx(0, abs=0.03)
    assert estimates[truth != 1].median() == pytest.approx(np.log2(0.7), abs=0.03)


def test_common_factor_of_sparse_genes_is_unbiased_and_has_its_stated_variance():
    screen = simulate_guide_screen(np.random.default_rng(10), 300, 200, 30, 6000, moved=0, typical=0.2)
    # The target's own gene is the only one that changes, and without its column the true factor is 1.
    options = {"intervention": screen.cells["guide"], "targets": {"NT*": []}, "unmeasured_targets": True}
    fits = pplci.effects(pplci.Dataset(screen.counts[:, 200:], **options))._screen.fits
    errors = np.log(fits.common_factors)
    assert abs(errors.mean()) < 0.15 * np.sqrt(1 / 30 / screen.counts[:, 200:].sum(axis=1).mean())
    assert errors.var() == pytest.approx(fits.common_factor_variances.mean(), rel=0.4)


def test_one_pair_and_a_pickle_give_the_sets_of_the_whole_screen():
    data = SCREEN.build_dataset(covariates=["batch"])
    results = pickle.loads(pickle.dumps(pplci.effects(data)))
    single = pplci.effect(data, "G01", "G20")
    np.testing.assert_allclose(single.intervals, results["G01", "G20"].intervals, atol=0.02 * np.ptp(single.hull))
    assert "log2 fold change of G20" in str(single)
    assert single.profile(list(single.hull)) == pytest.approx(single.threshold, rel=1e-4)


def test_ratio_of_one_pair_is_adjusted_for_depth():
    screen = simulate_guide_screen(np.random.default_rng(5), 60, 1, 300, 300, moved=0, typical=5, control_depth=0.6)
    frame = pd.DataFrame(screen.counts[:, 1:]).add_prefix("g")
    data = pplci.Dataset(frame, intervention=screen.cells["guide"], targets={"NT*": []}, unmeasured_targets=True)
    assert 1 in pplci.effect(data, "G01_g1", "g3", scale="ratio")


def test_batch_without_controls_is_left_out():
    cells = SCREEN.cells.assign(
        batch=SCREEN.cells["batch"].mask(SCREEN.cells["guide"].eq("G01_g1") & (SCREEN.cells.index % 2 == 0), "new")
    )
    results = pplci.effects(SCREEN._replace(cells=cells).build_dataset(covariates=["batch"]))
    assert results.target_shifts()["treated_rows"][0] == 80 - (cells["batch"] == "new").sum()
    assert "no control has their batch" in " ".join(results.notes)


def test_columns_that_are_not_counts_are_kept_apart():
    frame = pd.DataFrame(SCREEN.counts).add_prefix("g").assign(mito=SCREEN.cells["depth"])
    options = {"intervention": SCREEN.cells["guide"], "targets": {"NT*": []}, "unmeasured_targets": True}
    data = pplci.Dataset(frame, **options)
    results, expected = pplci.effects(data), pplci.effects(pplci.Dataset(frame.drop(columns="mito"), **options))
    pd.testing.assert_frame_equal(results.discoveries(), expected.discoveries())
    assert "not counts: 'mito'" in " ".join(results.notes)
    assert "log2_fold_change" not in pplci.effects(data, outcomes="mito").to_frame()
    with pytest.raises(pplci.NotApplicableError, match="separate calls"):
        pplci.effects(data, outcomes=["mito", "g4"])
    with pytest.raises(pplci.DataError, match="applies to raw counts"):
        pplci.effects(pplci.Dataset(np.log1p(frame), **options, library_size="mito"))
    with pytest.raises(pplci.DataError, match="not positive"):
        pplci.Dataset(frame, **options, library_size="g20")
    few_genes = pplci.effects(pplci.Dataset(frame.iloc[:, :9], **options))
    assert "not normalised for depth" in " ".join(few_genes.notes)
    ratings = np.random.default_rng(0).integers(1, 6, SCREEN.counts.shape)
    assert "log2_fold_change" not in pplci.effects(pplci.Dataset(ratings, **options)).to_frame()


def test_sparse_file_on_the_command_line_equals_the_dense_frame(tmp_path, capsys):
    anndata = pytest.importorskip("anndata")
    screen = simulate_guide_screen(np.random.default_rng(8), 60, 3, 120, 300, guides=3, off_target=0.1)
    screen.counts[screen.cells["guide"].str.startswith("G01"), 10], screen.counts[:, 11] = 0, 0
    obs = screen.cells.assign(gene=screen.cells["guide"].str.partition("_")[0]).rename(index=str)
    cells = anndata.AnnData(sparse.csr_matrix(screen.counts), obs, pd.DataFrame(index=list_gene_names(60)))
    cells.write_h5ad(tmp_path / "screen.h5ad")
    command = [
        "effects",
        str(tmp_path / "screen.h5ad"),
        "--intervention",
        "gene",
        "--guide",
        "guide",
        "--target",
        "NT=",
    ]
    command += ["--library-size", "depth", "--json"]
    results = pplci.effects(screen.build_dataset(library_size="depth"))
    for option, key, expected in (
        (["--discoveries", "--report", str(tmp_path / "page.html")], "discoveries", results.discoveries()),
        (["--no-guide-filter"], "discoveries", results.discoveries(guide_filter=False)),
        (["--by-guide"], "guides", results.guide_effects()),
    ):
        assert main([*command, *option]) == 0
        rows = json.loads(capsys.readouterr().out)[key]
        np.testing.assert_allclose(
            [float(row["log2_fold_change"]) for row in rows], expected["log2_fold_change"], atol=1e-4
        )
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.index(">log2 fold change<") < page.index(">q-value<") < page.index(">effect<")
    assert all(text in page for text in ("<h2>Guides", "G02_g3", "Each non-targeting guide", "rest on one of several"))
