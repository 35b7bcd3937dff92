"""Transforms that give a sampler or an optimizer coordinates of unit scale."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pplci.arrays import Floats
from pplci.model.links import Link, Tensor


class Whitening(Transform):
    """The variable, or its logarithm, is `mean + root @ z`. It changes the coordinates, and not the model.

    `root` is a square root of the approximate posterior covariance: a matrix, or a standard deviation by element.
    """

    name = "whitened"

    def __init__(self, mean: Floats | float, root: Floats | float, *, log_scale: bool = False) -> None:
        self._mean, self._root = np.asarray(mean, float), np.asarray(root, float)
        self._log_scale = log_scale
        self.ndim_supp = int(self._root.ndim == 2)

    def _multiply_by_root(self, root: Floats, value: Tensor) -> Tensor:
        # A sum replaces the matrix product, which some backends leave to a slow BLAS.
        return (value[..., None, :] * root).sum(axis=-1) if self.ndim_supp else value * root

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        centered = (pt.log(value) if self._log_scale else pt.as_tensor(value)) - self._mean
        return self._multiply_by_root(np.linalg.inv(self._root) if self.ndim_supp else 1 / self._root, centered)

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        affine = self._mean + self._multiply_by_root(self._root, value)
        return pt.exp(affine) if self._log_scale else affine

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        log_derivatives = (
            self._mean + self._multiply_by_root(self._root, value) if self._log_scale else pt.zeros_like(value)
        )
        if self.ndim_supp:
            return log_derivatives.sum(axis=-1) + np.linalg.slogdet(self._root)[1]
        return log_derivatives + np.log(self._root)


class BeyondBounds(Transform):
    """Keeps each value above its bound where `sides` is 1, and below it where it is -1. Where it is 0 there is none.

    `link` maps the support onto the real line, on which `scale` is a typical distance from a bound.
    """

    name = "censored"
    ndim_supp = 0

    def __init__(self, bounds: Floats, sides: Floats, link: Link, scale: float) -> None:
        self._origins, self._link = link.apply(bounds), link
        self._is_bounded, self._scales = sides != 0, np.where(sides < 0, -scale, scale)

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        distance = (self._link.apply(pt.as_tensor(value)) - self._origins) / self._scales
        return pt.switch(self._is_bounded, pt.log(pt.expm1(distance)), distance)

    def _build_coordinate(self, value: Tensor) -> Tensor:
        return self._origins + self._scales * pt.switch(self._is_bounded, pt.softplus(value), value)

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return self._link.apply_inverse(self._build_coordinate(pt.as_tensor(value)))

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        log_derivative = np.log(np.abs(self._scales)) - self._is_bounded * pt.softplus(-value)
        if self._link is Link.IDENTITY:
            return log_derivative
        coordinate = self._build_coordinate(value)
        return log_derivative + coordinate - (2 * pt.softplus(coordinate) if self._link is Link.LOGIT else 0)
