"""Random numbers that make `Family.draw` a low-variance integration rule, coupled across interventions."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri

from pplci.arrays import Floats
from pplci.numerics.kernel import kernel

_MAX_EXACT_RATE = 100.0
"""Above this rate, the Cornish-Fisher expansion gives a Poisson quantile's distribution to about 1e-4."""


class CoupledGenerator(np.random.Generator):
    """Its first uniform, normal or Poisson draw is the quantile at `uniforms`, `(row,)`, broadcast over leading axes.

    Later and other draws are pseudorandom. Two generators with equal seeds and `uniforms` thus give common random
    numbers, whatever the predictors are.
    """

    _uniforms: Floats | None = None

    @classmethod
    def from_uniforms(cls, uniforms: Floats, seed: int) -> CoupledGenerator:
        generator = cls(np.random.PCG64(seed))
        generator._uniforms = uniforms
        return generator

    def _take_uniforms(self, size: Any) -> Floats:
        uniforms, self._uniforms = self._uniforms, None
        return super().random(size) if uniforms is None else uniforms

    def random(self, size: Any) -> Floats:  # type: ignore[override]
        return np.broadcast_to(self._take_uniforms(size), size)

    def standard_normal(self, size: Any) -> Floats:  # type: ignore[override]
        return np.broadcast_to(ndtri(self._take_uniforms(size)), size)

    def poisson(self, rates: Floats) -> Floats:  # type: ignore[override]
        uniforms = self.random(rates.shape)
        counts = np.empty(rates.shape)
        _fill_poisson_quantiles(counts.ravel(), rates.ravel(), uniforms.flatten())
        if (is_large := rates > _MAX_EXACT_RATE).any():
            normals, large = ndtri(uniforms[is_large]), rates[is_large]
            counts[is_large] = np.round(large + np.sqrt(large) * normals + (normals**2 - 1) / 6)
        return counts


@kernel
def _fill_poisson_quantiles(counts: Floats, rates: Floats, uniforms: Floats) -> None:
    """All are `(element,)`. A rate above `_MAX_EXACT_RATE` gets 0."""
    for index in range(counts.size):
        rate, count = rates[index], 0
        if rate <= _MAX_EXACT_RATE:
            probability = math.exp(-rate)
            remainder = uniforms[index] - probability
            while remainder > 0.0 and probability > 0.0:
                count += 1
                probability *= rate / count
                remainder -= probability
        counts[index] = count
