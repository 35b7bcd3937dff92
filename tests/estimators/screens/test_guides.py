"""Labels, guides, cells with many guides and replicates, for counts and for normalized values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import pplci
from pplci.estimators.screens.guides import GuideTests
from tests.support.screens import list_gene_names, simulate_guide_screen

ON_BOTH_SCALES = pytest.mark.parametrize("is_log_scale", [False, True], ids=["counts", "log"])


def simulate_screen(is_log_scale, seed, *sizes, **options):
    screen = simulate_guide_screen(np.random.default_rng(seed), *sizes, **options)
    normalized = np.log1p(screen.counts / screen.cells[["depth"]].to_numpy())
    return screen._replace(counts=normalized) if is_log_scale else screen


def look_up_pairs(matrix, table):
    """The elements of `matrix`, `(target, gene)`, for the rows of `table`."""
    return matrix[tuple(table[name].str[1:].to_numpy(int) - 1 for name in ("cause", "outcome"))]


@pytest.mark.parametrize("variable_count", [3, 60])
@pytest.mark.parametrize("separator", [";", " ; ", ",", "|", "+"])
def test_labels_are_split_before_they_are_mapped(separator, variable_count):
    expected = {"NT_1": (), "NT_1;NT_2": (), "NT_1;B_g1": ("X2",), "A_g1;B_g1": ("X1", "X2"), "A_g1;A_g2;NT_1": ("X1",)}
    labels = [label.replace(";", separator) for label in expected] * 30
    values = np.random.default_rng(0).normal(size=(len(labels), variable_count))
    data = pplci.Dataset(values, intervention=labels, targets={"NT*": [], "A_g*": "X1", "B_g*": "X2"})
    assert [data.regimes[code].soft for code in data.codes[:5]] == list(expected.values())


def test_pattern_may_cover_punctuation_but_not_an_unmapped_guide():
    values = np.random.default_rng(0).normal(size=(40, 2))
    described = pplci.Dataset(values, intervention=["drug, 10 mg", ""] * 20, targets={"drug*": "X1"})
    assert described.rows_by_regime == {"do(X1)": 20, "observational": 20}
    options = {"intervention": ["NT_1;C_g1", "NT_1"] * 20, "targets": {"NT*": []}}
    with pytest.raises(pplci.DataError, match="'C_g1'"):
        pplci.Dataset(values, **options)
    assert pplci.Dataset(values, **options, unmeasured_targets=True).targets == ("C_g1",)


def test_shuffled_labels_give_no_discovery_and_check_follows_effects():
    rng = np.random.default_rng(1)
    values = rng.normal(size=(1200, 24)) + rng.normal(size=(1200, 1))
    options = {"intervention": rng.choice(["", "", "X1", "X2", "X3"], 1200), "unmeasured_targets": True}
    screen, declared_hard = pplci.Dataset(values, **options), pplci.Dataset(values, **options, soft=False)
    assert pplci.effects(screen).discoveries().empty
    assert "TOO SMALL" not in str(pplci.check(screen))
    assert len(pplci.effects(declared_hard).discoveries()) > 60
    assert "TOO SMALL" in str(pplci.check(declared_hard))
    undeclared = pplci.Dataset(np.tile(values, 2) + rng.normal(size=(1200, 48)), intervention=options["intervention"])
    assert pplci.effects(undeclared, causes=undeclared.targets).discoveries().empty


@ON_BOTH_SCALES
def test_off_target_guide_makes_no_discovery(is_log_scale):
    screen = simulate_screen(is_log_scale, 2, 60, 4, 400, 800, guides=4, off_target=0.1, typical=5)
    results = pplci.effects(screen.build_dataset())
    unfiltered, found = results.discoveries(guide_filter=False), results.discoveries()
    is_off_target = look_up_pairs(screen.off_target, unfiltered)
    assert is_off_target.sum() > 10
    assert unfiltered["rests_on_one_guide"][is_off_target].all()
    assert (unfiltered["guide_agreement_pvalue"][is_off_target] < 0.01).mean() > 0.8
    assert (look_up_pairs(screen.fold_changes, found) != 1).sum() == (screen.fold_changes != 1).sum() - 4
    assert results.target_shifts()["discoveries"].sum() == len(found)
    assert f"Left out: {len(unfiltered) - len(found)} more" in " ".join(str(results).split())


def test_guide_estimates_and_their_agreement_match_means_and_analysis_of_variance():
    screen = simulate_screen(True, 3, 12, 2, 600, 2000, guides=3, moved=0, typical=10)
    results, labels = pplci.effects(screen.build_dataset()), screen.cells["guide"]
    controls = screen.counts[labels.str.startswith("NT")].mean(axis=0)
    table = results.guide_effects("G02", "G09")
    groups = [screen.counts[labels == guide] for guide in ("G02_g1", "G02_g2", "G02_g3")]
    shifts = np.array([group.mean(axis=0) - controls for group in groups])
    np.testing.assert_allclose(table[["shift", "target_shift"]], shifts[:, [8, 1]])
    np.testing.assert_allclose(results.guide_shifts()["shift"][3:], shifts[:, 1])
    expected = stats.f_oneway(*(group[:, 8] for group in groups)).pvalue
    assert table["guide_agreement_pvalue"][0] == pytest.approx(expected, abs=0.07)


def test_column_of_guides_may_number_them_within_genes():
    screen = simulate_screen(False, 4, 20, 2, 90, 100, guides=3)
    frame = pd.DataFrame(screen.counts, columns=list_gene_names(20))
    frame[["gene", "number"]] = screen.cells["guide"].str.split("_g", expand=True)
    results = pplci.effects(pplci.Dataset(frame, intervention="gene", guide="number", targets={"NT": []}))
    expected = pplci.effects(screen.build_dataset()).guide_shifts()
    pd.testing.assert_frame_equal(results.guide_shifts().drop(columns="guide"), expected.drop(columns="guide"))


@ON_BOTH_SCALES
def test_calibration_names_a_non_targeting_guide_with_effects(is_log_scale):
    screen = simulate_screen(is_log_scale, 5, 30, 2, 50, 600, typical=5)
    screen.counts[screen.cells["guide"] == "NT_g3", 20:23] *= 3
    result = pplci.check(screen.build_dataset())
    assert len(result.to_dict()["calibration"]["guides"]) == 10
    assert result.calibration.guides[result.calibration.count_discoveries(0.05).argmax()] == "NT_g3"
    assert "NT_g3 (" in " ".join(str(result).split())


@ON_BOTH_SCALES
def test_many_guides_in_a_cell_match_a_joint_regression(is_log_scale):
    screen = simulate_screen(is_log_scale, 6, 30, 20, 1000, guides_per_cell=10, moved=0.1, typical=5)
    results = pplci.effects(screen.build_dataset(library_size=None if is_log_scale else "depth"))
    table, names = results.to_frame(), list_gene_names(20)
    indicators = np.column_stack([screen.cells["guide"].str.contains(name) for name in names]).astype(float)
    assert list(results.target_shifts()["treated_rows"]) == list(indicators.sum(axis=0))
    is_null = look_up_pairs(screen.fold_changes, table) == 1
    assert (table["pvalue"][is_null] < 0.05).mean() < 0.08
    assert (table["qvalue"][~is_null] < 0.05).all()
    if not is_log_scale:
        errors = table["log2_fold_change"] - np.log2(look_up_pairs(screen.fold_changes, table))
        assert errors.abs().quantile(0.95) < 0.15
    assert results["G01", "G25"].rows_by_regime["observational"] == 2000 - indicators[:, 0].sum()


def test_designed_pairs_are_compared_with_the_controls():
    labels = np.repeat(["", "X1", "X2", "X1;X2"], [50, 30, 30, 100])
    values = np.random.default_rng(7).normal(size=(210, 4))
    results = pplci.effects(pplci.Dataset(values, intervention=labels, unmeasured_targets=True))
    assert list(results.target_shifts()["treated_rows"]) == [30, 30]


@ON_BOTH_SCALES
def test_three_replicates_keep_power_and_allow_for_their_variance(is_log_scale):
    options = {"batches": 3, "batch_sd": 0.7, "imbalance": 1, "replicate_sd": 0.15, "typical": 5, "dispersion": 0.2}
    screen = simulate_screen(is_log_scale, 8, 50, 8, 300, 900, **options)
    within, naive = (
        pplci.effects(screen.build_dataset(**roles)).to_frame()
        for roles in ({"cluster": "batch"}, {"covariates": ["batch"]})
    )
    is_null = look_up_pairs(screen.fold_changes, within) == 1
    assert (within["pvalue"][is_null] < 0.05).mean() < 0.07 < 0.3 < (naive["pvalue"][is_null] < 0.05).mean()
    assert (within["qvalue"][~is_null] < 0.05).mean() > 0.7
    if is_log_scale:
        rows = screen.cells["guide"].str.contains("G01|NT")
        design = pd.get_dummies(screen.cells["batch"]).assign(treated=screen.cells["guide"] == "G01_g1")[rows]
        expected = sm.OLS(screen.counts[rows, 1], design.to_numpy(float)).fit().params[-1]
        assert within["shift"][0] == pytest.approx(expected)


@ON_BOTH_SCALES
def test_targets_in_one_cluster_each_are_unbounded_with_a_note(is_log_scale):
    screen = simulate_screen(is_log_scale, 9, 20, 2, 50, 200, batches=2)
    cells = screen.cells.assign(
        batch=screen.cells["guide"].map({"G01_g1": "b0", "G02_g1": "b1"}).fillna(screen.cells["batch"])
    )
    results = pplci.effects(screen._replace(cells=cells).build_dataset(cluster="batch"))
    assert (results.to_frame()["pvalue"] == 1).all()
    assert "variance between them is unknown" in " ".join(results.notes)


@pytest.mark.parametrize(("smallest", "confirmed_count"), [([4e-4], 1), ([8e-4], 0), ([8e-4, 1.4e-3], 2)])
def test_a_lone_pair_needs_stronger_confirmation(smallest, confirmed_count):
    """Of ten pairs at a rate of 0.05, the first two thresholds are 0.0005 and 0.0015."""
    pvalues = np.pad(smallest, (0, 10 - len(smallest)), constant_values=0.5)
    assert GuideTests(np.full(10, 3), pvalues, pvalues).find_confirmed(0.05).sum() == confirmed_count
