"""The kernels' binned sums give the statistics of a regression on the candidate's own column."""

import numpy as np
import pytest

from pplci.estimators.adaptive.features import LINEAR, Features
from pplci.estimators.adaptive.scoring import (
    SCREENING,
    Projections,
    RegressionState,
    Scans,
    ScoreRule,
    Workspace,
    score_candidates,
)

ROW_COUNT = 600
RNG = np.random.default_rng(0)
COLUMNS = np.array([np.zeros(ROW_COUNT), *RNG.normal(size=(2, ROW_COUNT)), RNG.integers(8, size=ROW_COUNT)])
SHAPES = {
    "square": (1, COLUMNS[1] ** 2),
    "step": (1, 3.0 * (COLUMNS[1] > 0.7)),
    "hinge": (2, 4 * np.maximum(-0.5 - COLUMNS[2], 0)),
    "subset": (3, 2 * (COLUMNS[3] % 2)),
}


def build_features():
    features = Features.allocate(*COLUMNS.shape)
    features.fill(1, COLUMNS[1:])
    return features


@pytest.mark.parametrize("cached_count", [0, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_best_function_has_the_squared_t_statistic_of_its_column(shape, cached_count):
    """The parent is 0 in a quarter of the rows. The projections on `cached_count` vectors are from an earlier call."""
    (feature, signal), features, rng = SHAPES[shape], build_features(), np.random.default_rng(1)
    parent = rng.uniform(0.5, 1.5, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.75)
    basis = np.linalg.qr(np.column_stack([parent, *(COLUMNS[1:] * parent), *rng.normal(size=(5, ROW_COUNT))])).Q
    outcome = parent * signal + np.random.default_rng(2).normal(size=ROW_COUNT) / 4
    residuals, zeros, ones = outcome - basis @ (outcome @ basis), np.zeros(ROW_COUNT), np.ones(ROW_COUNT)
    rule, work, projections = (
        ScoreRule(1.0, 1.0, 100.0, 0.0, 0.0),
        Workspace.allocate(*COLUMNS.shape),
        Projections.allocate(4),
    )

    def run_scan(vectors, start, stop, entry):
        state = RegressionState(np.ascontiguousarray(vectors), residuals, zeros, zeros, ones, parent[None], np.zeros(1))
        scans, scores = (
            Scans(np.array([[0, 0, start, stop, entry]]), np.zeros(0, int), np.zeros((0, 256))),
            np.zeros((1, 4)),
        )
        return scores[0], score_candidates((rule, rule), state, scans, features, projections, work, scores)

    run_scan(basis.T[:cached_count], 0, 4, 0)
    (scores, _), (screened, _) = run_scan(basis.T, 0, 4, 0), run_scan(basis.T, 0, 4, SCREENING)
    assert scores.argmax() == screened.argmax() == feature
    penalty = run_scan(basis.T, feature, feature + 1, feature)[1]
    column = parent * work.best_table[features.codes[feature]]
    new_part = column - basis @ (column @ basis)
    statistic = (new_part @ residuals) ** 2 / (new_part @ new_part)
    np.testing.assert_allclose(scores[feature] + penalty, statistic)
    assert statistic > 0.85 * residuals @ residuals


def test_bins_keep_the_order_and_the_ties_of_the_values():
    features = build_features()
    assert features.bin_counts[0] == 1 and features.is_discrete.tolist() == [False, False, False, True]
    np.testing.assert_array_equal(features.codes[3], COLUMNS[3])
    assert (np.diff(features.codes[1][COLUMNS[1].argsort()].astype(int)) >= 0).all()
    standardized = (COLUMNS[1] - COLUMNS[1].mean()) / COLUMNS[1].std()
    assert np.std(features.tables[1, LINEAR][features.codes[1]] - standardized) < 0.02
