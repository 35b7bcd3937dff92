"""Huber's clipping of residuals, which keeps a few outliers from deciding a test."""

import numpy as np

from pplci.arrays import Floats

_CLIP_THRESHOLD = 3.0
"""In mean absolute deviations. For normal errors that is 2.4 standard deviations, which costs almost no power."""


def clip_outliers(centered: Floats) -> Floats:
    """Scale by the mean absolute deviation along the last axis, and clip."""
    return np.clip(scale_by_mean_deviation(centered), -_CLIP_THRESHOLD, _CLIP_THRESHOLD)


def scale_by_mean_deviation(centered: Floats) -> Floats:
    scale = np.abs(centered).mean(axis=-1, keepdims=True)
    return centered / np.where(scale > 0, scale, np.inf)
