import numpy as np
import statsmodels.api as sm
from scipy.special import expit

from pplci.estimators.adaptive.propensity import fit_probabilities


def test_probabilities_equal_a_logistic_regression_for_a_rare_and_nearly_separated_arm():
    rng = np.random.default_rng(0)
    index = rng.lognormal(size=5000)
    labels = rng.random(5000) < expit(1.5 * index - 14)
    expected = sm.Logit(labels, sm.add_constant(index)).fit(disp=False).predict()
    assert labels.mean() < 0.02
    np.testing.assert_allclose(fit_probabilities(labels, np.ones(5000), index), expected, atol=0.03)
