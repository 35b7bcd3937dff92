"""Clusters and time, against formulas on whole matrices and against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import linalg, stats

import pplci
from pplci.data.resampling import draw_evaluation_mask
from tests.support import dependent

GRAPH = "z -> x -> y; z -> y"


def make_rng(seed=0):
    return np.random.default_rng(seed)


def make_clustered_dataset(frame, **options):
    return pplci.Dataset(frame, intervention="do" if "do" in frame else None, cluster="site", **options)


def compute_width(result):
    return result.hull[1] - result.hull[0]


def compute_cr2_interval(formula, frame):
    """The wider of the classical and the CR2 interval, whose df is the least for intraclass correlations 0 and 1."""
    fit = smf.ols(formula, frame).fit()
    inverse = np.linalg.pinv(fit.model.exog)
    weights, residual_maker = inverse[fit.model.exog_names.index("x")], np.eye(len(frame)) - fit.model.exog @ inverse
    members = pd.get_dummies(frame["site"]).to_numpy()
    adjusted_weights = np.zeros(members.shape)
    for cluster, rows in enumerate(members.T):
        values, vectors = linalg.eigh(residual_maker[np.ix_(rows, rows)])
        inverse_root = vectors / np.sqrt(np.where(values > 1e-8, values, np.inf)) @ vectors.T
        adjusted_weights[rows, cluster] = inverse_root @ weights[rows]
    projected_weights = residual_maker @ adjusted_weights
    quadratic_forms = (
        projected_weights.T @ projected_weights,
        projected_weights.T @ members @ (members.T @ projected_weights),
    )
    df = min(np.trace(form) ** 2 / (form**2).sum() for form in quadratic_forms if np.trace(form) > 1e-12)
    sandwich = stats.t.isf(0.025, df) * np.linalg.norm(fit.resid @ adjusted_weights)
    return fit.params["x"] + np.array([-1, 1]) * max(sandwich, stats.t.isf(0.025, fit.df_resid) * fit.bse["x"])


@pytest.mark.parametrize("clusters", [6, 25])
def test_the_interval_is_cr2_with_few_degrees_of_freedom(clusters):
    frame = dependent.simulate_observational_clusters(make_rng(), clusters).sample(frac=1, random_state=0)
    result = pplci.effect(make_clustered_dataset(frame), "x", "y", GRAPH, method="two-stage")
    np.testing.assert_allclose(result.intervals, [compute_cr2_interval("y ~ z + x", frame)], rtol=1e-7)
    assert result.guarantee == "asymptotic"
    assert "rows with different site are independent" in result.assumptions


def test_a_trial_by_cluster_is_the_same_regression():
    frame = dependent.simulate_cluster_randomized_trial(make_rng(), 12)
    result = pplci.effect(make_clustered_dataset(frame), "x", "y")
    assert result.route == "experiment"
    np.testing.assert_allclose(result.intervals, [compute_cr2_interval("y ~ x", frame)], rtol=1e-7)


def test_the_cluster_may_be_a_covariate_too():
    frame = dependent.simulate_within_cluster_trial(make_rng(), 20).drop(columns=["z", "do"])
    result = pplci.effect(make_clustered_dataset(frame, covariates=["site"]), "x", "y", "x -> y", method="two-stage")
    np.testing.assert_allclose(result.intervals, [compute_cr2_interval("y ~ C(site) + x", frame)], rtol=1e-7)


def test_many_clusters_agree_with_statsmodels():
    frame = dependent.simulate_observational_clusters(make_rng(), 600)
    fit = smf.ols("y ~ z + x", frame).fit(cov_type="cluster", cov_kwds={"groups": frame["site"]})
    result = pplci.effect(make_clustered_dataset(frame), "x", "y", GRAPH, method="two-stage")
    # Its CR1 and normal critical value are a little narrower.
    assert 1 < compute_width(result) / np.ptp(fit.conf_int().loc["x"]) < 1.04


def test_a_declared_logistic_model_gets_the_same_correction():
    """With one binary cause, its risk difference is the regression's slope."""
    frame = dependent.simulate_binary_cluster_trial(make_rng(), 30)
    result = pplci.effect(
        make_clustered_dataset(frame), "x", "y", pplci.Model("x -> y", noise={"x": "binary", "y": "binary"})
    )
    expected = compute_cr2_interval("y ~ x", frame)
    # The likelihood's endpoints are not symmetric, as those of a t-interval are.
    np.testing.assert_allclose(result.intervals, [expected], atol=0.05 * np.ptp(expected))


def test_one_treated_cluster_gives_an_unbounded_set():
    frame = dependent.simulate_observational_clusters(make_rng(), 12).assign(
        x=lambda rows: (rows["site"] == 3) * 1.0, do="x"
    )
    assert pplci.effect(make_clustered_dataset(frame), "x", "y").hull == (-np.inf, np.inf)


def test_duplicated_rows_within_clusters_do_not_narrow_the_set():
    """Every stage is involved: the order test, the check and the intervals."""
    frame = dependent.simulate_constant_cluster_trial(make_rng(), 8).assign(site=lambda rows: np.arange(len(rows)))
    copies, pooled = frame.loc[frame.index.repeat(6)], pplci.Model(confounding="none")
    once, repeated = (pplci.effect(make_clustered_dataset(rows), "x", "y", pooled) for rows in (frame, copies))
    assert not repeated.model_check.failed
    np.testing.assert_allclose(repeated.hull, once.hull, atol=0.1 * compute_width(once))
    undeclared = pplci.effect(pplci.Dataset(copies.drop(columns="site"), intervention="do"), "x", "y", pooled)
    np.testing.assert_allclose(undeclared.hull, repeated.hull)


@pytest.mark.parametrize("method", ["bootstrap", "learn-then-fit", "split"])
def test_the_other_methods_widen_with_clusters(method):
    frame = dependent.simulate_constant_cluster_trial(make_rng(), 40).assign(site=lambda rows: np.arange(len(rows)))
    copies = frame.loc[frame.index.repeat(4)]
    once, repeated = (pplci.effect(make_clustered_dataset(rows), "x", "y", method=method) for rows in (frame, copies))
    assert 0.8 < compute_width(repeated) / compute_width(once) < 1.25


def test_a_split_keeps_clusters_whole():
    data = make_clustered_dataset(dependent.simulate_constant_cluster_trial(make_rng(), 10))
    is_evaluation = draw_evaluation_mask(data, 0)
    assert len(set(data.clusters[is_evaluation])) == 5
    assert set(data.clusters[is_evaluation]).isdisjoint(data.clusters[~is_evaluation])
    assert set(data.rows.codes[is_evaluation]) == set(data.rows.codes[~is_evaluation]) == {0, 1}
    with pytest.raises(pplci.PplciError, match="all of a cluster's rows or none"):
        pplci.effect(data, "x", "y", method="split", evaluation=np.arange(len(data)) % 2 == 0)


@pytest.mark.parametrize("role", ["cluster", "time"])
@pytest.mark.parametrize(
    "run_analysis",
    [
        lambda data: pplci.effect(data, "x", "y", method="lrt"),
        lambda data: pplci.effect(data, "x", "y", method="dual"),
        lambda data: pplci.posterior(data, "x", "y"),
        lambda data: pplci.plan(data, "x", "y", 100),
        lambda data: pplci.Model().to_pymc(data),
    ],
)
def test_an_analysis_that_requires_independent_rows_raises_an_error(run_analysis, role):
    with pytest.raises(pplci.PplciError, match="needs independent rows"):
        run_analysis(pplci.Dataset(dependent.simulate_observational_clusters(make_rng(), 10), **{role: "site"}))


def test_a_comparison_and_its_report_name_the_skipped_methods(tmp_path):
    comparison = pplci.compare(pplci.Dataset(dependent.simulate_time_series(make_rng(), 300), time="day"), "x", "y")
    assert {"split", "lrt", "dual", "posterior"} <= set(comparison.skipped)
    comparison.report(tmp_path / "page.html")
    assert "independent halves" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_series_cover_whether_or_not_time_is_declared():
    frames = [dependent.simulate_time_series(make_rng(seed), 400) for seed in range(60)]
    declared = [pplci.effect(pplci.Dataset(frame, time="day"), "x", "y", GRAPH) for frame in frames]
    undeclared = [pplci.effect(frame.drop(columns="day"), "x", "y", GRAPH) for frame in frames]
    assert sum(dependent.EFFECT in result for result in declared) >= 55
    assert sum(dependent.EFFECT in result for result in undeclared) >= 55


def test_the_order_of_the_rows_does_not_matter_once_time_is_declared():
    frame = dependent.simulate_time_series(make_rng(), 300)
    shuffled = frame.sample(frac=1, random_state=0)
    first, second = (pplci.effect(pplci.Dataset(rows, time="day"), "x", "y", GRAPH) for rows in (frame, shuffled))
    np.testing.assert_allclose(first.intervals, second.intervals, rtol=1e-9)


def test_rows_that_are_in_order_need_no_time_column(tmp_path):
    frame = dependent.simulate_time_series(make_rng(), 300)
    frame.drop(columns="day").assign(version=1).to_csv(tmp_path / "rows.csv", index=False)
    in_order = pplci.effect(pplci.read(tmp_path / "rows.csv", time=True), "x", "y", GRAPH)
    by_column = pplci.effect(pplci.Dataset(frame, time="day"), "x", "y", GRAPH)
    np.testing.assert_allclose(in_order.intervals, by_column.intervals, rtol=1e-9)


@pytest.mark.parametrize(
    "frame",
    [dependent.simulate_time_series(make_rng(), 200), dependent.simulate_observational_clusters(make_rng(), 60)],
)
def test_autocorrelated_residuals_are_a_finding_that_names_both_options(frame):
    frame = frame[["z", "x", "y"]]
    result = pplci.effect(frame, "x", "y", GRAPH)
    warning = " ".join(str(result).split("\n\n")[0].split())
    assert warning.startswith("DEPENDENT ROWS") and "(--cluster)" in warning and "(--time" in warning
    assert result.guarantee == "asymptotic"
    assert pplci.check(frame, GRAPH).findings[0].kind == "dependent rows"
    assert pplci.effect(frame.sample(frac=1, random_state=0), "x", "y", GRAPH).model_check.dependent_rows is None


@pytest.mark.parametrize("column", ["z", "x"])
def test_a_file_that_is_sorted_by_a_cause_gives_no_warning(column):
    frame = dependent.simulate_time_series(make_rng(), 500, persistence=0).drop(columns="day").sort_values(column)
    assert pplci.effect(frame, "x", "y", GRAPH).model_check.dependent_rows is None
