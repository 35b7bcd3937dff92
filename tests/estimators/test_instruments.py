"""The joint test of several instruments, against the test of one."""

import numpy as np
import pytest

from pplci.estimators.anderson_rubin import AndersonRubin
from pplci.estimators.instruments import fit_joint_test
from pplci.estimators.ols import Design, fit_ols


@pytest.mark.parametrize("clusters", [None, np.arange(150) % 20], ids=["HC2", "CR2"])
@pytest.mark.parametrize(("strength", "direct_effect", "piece_count"), [(1, 0, 1), (0, 2, 2)], ids=["interval", "rays"])
def test_joint_test_of_one_instrument_equals_the_single_instrument_test(strength, direct_effect, piece_count, clusters):
    instrument, confounder, cause_error, outcome_error = np.random.default_rng(0).normal(size=(4, 150))
    cause = strength * instrument + confounder + cause_error
    outcome = 0.5 * cause + direct_effect * instrument + confounder + outcome_error
    intercept, responses = np.ones((1, 1, 150)), np.array([[outcome, cause]])
    design = Design(instrument[None], intercept[:, :0], intercept, responses, np.zeros((1, 2)), ("z",), None, clusters)
    joint = fit_joint_test(design, intercept, instrument[None, None])
    single = AndersonRubin(fit_ols(design).estimate, alpha=0.05)
    effects = np.linspace(-3, 3, 7)
    np.testing.assert_allclose(joint.compute_statistic(effects), single.compute_statistic(effects))
    joint_low, joint_high = joint.compute_pieces(0.05)
    assert (joint_low <= joint_high).sum() == 2 * piece_count
    if piece_count == 1:
        np.testing.assert_allclose([joint_low.min(), joint_high.max()], np.array(single.compute_pieces())[:, 0, 0, 0])
    else:
        np.testing.assert_allclose([joint_low, joint_high], single.compute_pieces())
