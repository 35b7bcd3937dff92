"""Labels that list several guides or targets."""

import re

import numpy as np
import pandas as pd

from pplci.arrays import Ints

_SEPARATOR = re.compile(r"[;,|]")


def split_label(label: str, separator: re.Pattern[str] = _SEPARATOR) -> list[str]:
    """The nonempty parts of `label`, without surrounding spaces."""
    return [part for part in map(str.strip, separator.split(label)) if part]


def count_guides(labels: pd.Categorical) -> Ints:
    """`(row,)`: the number of parts in each of `labels`."""
    return np.array([len(split_label(label)) for label in labels.categories], int)[labels.codes]
