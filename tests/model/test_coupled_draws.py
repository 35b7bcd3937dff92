import numpy as np
from scipy import stats

from pplci.model.coupled_draws import CoupledGenerator


def test_first_draw_is_the_quantile_at_the_uniforms():
    uniforms = (np.arange(1000) + 0.5) / 1000
    rates = np.array([[0.01], [3.0], [99.0], [101.0], [1e6]]) + 0 * uniforms
    counts = CoupledGenerator.from_uniforms(uniforms, 0).poisson(rates)
    errors = counts - stats.poisson.ppf(uniforms, rates)
    assert not errors[:3].any() and np.abs(errors).max() <= 1 and np.abs(errors).mean() < 0.01


def test_later_draws_are_independent_of_the_first():
    generator = CoupledGenerator.from_uniforms((np.arange(4000) + 0.5) / 4000, 0)
    first, second = generator.standard_normal((1, 4000)), generator.random((1, 4000))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
