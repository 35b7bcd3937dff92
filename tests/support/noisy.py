"""Systems whose noise is not normal, drawn without pplci."""

import numpy as np
from scipy.special import stdtrit

import pplci
from pplci.data.regime import Regime
from pplci.data.storage import Block
from tests.support.scenarios import Arm, Scenario
from tests.support.systems import list_variable_names

ANY = pplci.Model(noise="any")
LAWS = {
    "laplace": lambda rng, size: rng.laplace(0, 0.5**0.5, size),
    "uniform": lambda rng, size: rng.uniform(-(3**0.5), 3**0.5, size),
    "gamma": lambda rng, size: rng.gamma(2, 0.5**0.5, size) - 2**0.5,
    "lognormal": lambda rng, size: (rng.lognormal(0, 1, size) - np.exp(0.5)) / 2.16,
    "t(3)": lambda rng, size: rng.standard_t(3, size) / 3**0.5,
    "normal": lambda rng, size: rng.standard_normal(size),
    "t(1.5)": lambda rng, size: rng.standard_t(1.5, size),
    "two values": lambda rng, size: 2.0 * (rng.random(size) < 0.3),
    "rare spikes": lambda rng, size: 5.0 * (rng.random(size) < 0.03),
}


def simulate_random_systems(rng, distribution, replicates, size, row_count, probability=0.6):
    """Values `(replicate, variable, row)` and total effects `(replicate, from, to)`, in the order X1, X2, ..."""
    shape = (replicates, size, size)
    weights = np.triu(rng.uniform(0.3, 1, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < probability), 1)
    if size == 2:
        weights[:, 0, 1] = 0.8
    effects = np.linalg.inv(np.eye(size) - weights).round(12)
    return effects.swapaxes(1, 2) @ LAWS[distribution](rng, (replicates, size, row_count)), effects


def build_observational_dataset(values):
    codes = np.zeros(values.shape[2], np.uint16)
    return pplci.Dataset.from_parts(tuple(list_variable_names(values.shape[1])), (Regime(),), [Block(values, codes)])


def _build_pair(distribution, row_count, cause, outcome):
    def sample_error(draw):
        return LAWS[distribution](draw.rng, draw.shape)

    equations = {
        "u": sample_error,
        "x": lambda v: cause(v, sample_error(v)),
        "y": lambda v: outcome(v, sample_error(v)),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, {"noise": "any"})


def build_heteroskedastic_pair(distribution, row_count, strength):
    """The outcome's noise grows with the size of the cause."""
    return _build_pair(
        distribution, row_count, lambda _, e: e, lambda v, e: 0.5 * v.x + e * np.sqrt(1 + strength * v.x**2)
    )


def build_confounded_pair(distribution, row_count, strength):
    return _build_pair(
        distribution, row_count, lambda v, e: strength * v.u + e, lambda v, e: 0.5 * v.x + strength * v.u + e
    )


def build_confounded_null_pair(distribution, row_count, strength):
    """x measures a latent cause of y, with normal error of this size, and has no effect."""
    scenario = _build_pair(
        distribution, row_count, lambda v, _: v.u + strength * v.normal(), lambda v, e: 0.5 * v.u + e
    )
    return scenario._replace(truth=0.0)


def build_mismeasured_pair(distribution, row_count, strength):
    """y causes x, and is seen with normal error of this size."""
    scenario = _build_pair(
        distribution, row_count, lambda v, _: v.u + 0.2 * v.normal(), lambda v, _: v.u + strength * v.normal()
    )
    return scenario._replace(truth=0.0)


def build_nonlinear_pair(distribution, row_count, strength):
    """The cause is nonlinear in its own parent, which also drives the outcome."""

    def sample_error(draw):
        return LAWS[distribution](draw.rng, draw.shape)

    equations = {
        "z": sample_error,
        "x": lambda v: 0.7 * v.z + strength * np.clip(v.z, -3, 3) ** 3 + sample_error(v),
        "y": lambda v: 0.5 * (v.x + v.z) + sample_error(v),
    }
    return Scenario(equations, [Arm(row_count)], 0.5, {"noise": "any"})


def compute_known_order_width(values, cause, outcome):
    """Of the classical 95% interval that adjusts for all that truly comes before the cause."""
    centred = values[:, [*range(cause + 1), outcome]]
    centred = centred - centred.mean(axis=2, keepdims=True)
    r_factor, df = np.abs(np.linalg.qr(centred.swapaxes(1, 2), mode="r")), values.shape[2] - cause - 2
    return 2 * stdtrit(df, 0.975) * r_factor[:, -1, -1] / r_factor[:, -2, -2] / np.sqrt(df)
