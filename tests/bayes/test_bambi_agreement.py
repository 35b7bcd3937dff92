"""The compiled posterior density against Bambi's stored moments. The audit compares NUTS draws for every family."""

import json

import numpy as np
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import special, stats

from pplci.numerics.pytensor_interpreter import compile_graph
from tests.audits.bambi_agreement import STORED, build_analysis


@pytest.mark.parametrize("name", ["gamma", "beta", "zero-inflated-poisson"])
def test_importance_sampling_gives_bambis_moments(name):
    frame, model = build_analysis(name)
    moments = json.loads(STORED.read_text())[name]["moments"]
    mean, sd = (np.array([each[key] for each in moments.values()]) for key in ("mean", "sd"))
    pymc_model = remove_value_transforms(model.to_pymc(frame))
    variables = [pymc_model[parameter] for parameter in moments]
    log_density = pymc_model.logp([*variables, pymc_model["y"]])
    evaluate = compile_graph([pymc_model.rvs_to_values[each] for each in variables], [log_density])
    standardized = stats.norm.ppf(stats.qmc.Sobol(len(mean), rng=0).random(1024))
    points = mean + 1.3 * sd * standardized
    is_valid = (points[:, 2] > 0) & ((points[:, 2] < 1) | ("y.psi" not in moments))
    points, standardized = points[is_valid], standardized[is_valid]
    weights = special.softmax([evaluate(*point)[0] for point in points] + (standardized**2).sum(axis=1) / 2)
    np.testing.assert_allclose((weights @ points - mean) / sd, 0, atol=0.12)
    np.testing.assert_allclose(np.sqrt(weights @ (points - mean) ** 2), sd, rtol=0.1)
