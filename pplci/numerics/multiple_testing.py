"""The false discovery rate."""

import numpy as np

from pplci.arrays import Floats


def compute_qvalues(sorted_pvalues: Floats, test_count: int) -> Floats:
    """The Benjamini-Hochberg adjusted p-values of the smallest of `test_count` p-values, in ascending order."""
    rates = sorted_pvalues * test_count / np.arange(1, len(sorted_pvalues) + 1)
    return np.minimum.accumulate(rates[::-1])[::-1]
