"""Convert results to JSON values, and compare them with the recorded ones."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

import pplci

EXPECTED_PATH = Path(__file__).with_name("expected.json")
# The absolute tolerance is this multiple of the relative one. It does not apply to p-values.
ATOL_FACTOR = 1e-3
# Strings under these keys are identifiers, even if they contain spaces.
IDENTIFIER_KEYS = {
    "route",
    "method",
    "guarantee",
    "strategy",
    "cause",
    "outcome",
    "variable",
    "regime",
    "kind",
    "measure",
}
NUMBER_PATTERN = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?|∞)")


def load_expected():
    """Return the recorded results by case name."""
    return json.loads(EXPECTED_PATH.read_text("utf-8"))


def run_case(case):
    """Return the result of `case` as JSON values."""
    with warnings.catch_warnings():
        # Results repeat these warnings in their notes.
        warnings.simplefilter("ignore", pplci.PplciWarning)
        return convert_to_json(case.compute_result())


def convert_to_json(value):
    """Convert frames, arrays and containers recursively. Non-finite floats become strings."""
    match value:
        case pd.DataFrame():
            return convert_to_json({"index": value.index.tolist(), "columns": value.to_dict("list")})
        case np.ndarray() | np.generic():
            return convert_to_json(value.tolist())
        case Mapping():
            return {str(key): convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [convert_to_json(item) for item in value]
        case float():
            return value if math.isfinite(value) else str(value)
        case None | int() | str():
            return value
    raise TypeError(f"cannot convert {type(value).__name__} to JSON")


def iterate_leaves(actual, expected, path, key=""):
    """Yield `(path, key, actual, expected)` for each scalar, and each container whose keys or length differ."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            yield f"{path} (keys)", key, sorted(actual), sorted(expected)
        for name in [name for name in expected if name in actual]:
            yield from iterate_leaves(actual[name], expected[name], f"{path}.{name}", name)
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, items in enumerate(zip(actual, expected, strict=True)):
            yield from iterate_leaves(*items, f"{path}[{index}]", key)
    else:
        yield path, key, actual, expected


def is_prose(key, value):
    """Return whether `value` is text that may be reworded: it has a space and a word, and is no identifier."""
    return isinstance(value, str) and key not in IDENTIFIER_KEYS and " " in value and bool(re.search("[a-z]{2}", value))


def extract_numbers(text):
    """Return the numbers in `text`, in order. Digits within names such as X1 are excluded."""
    return [float(match.replace(",", "").replace("∞", "inf")) for match in NUMBER_PATTERN.findall(text)]


def find_differences(actual, expected, path, rtol):
    """Yield a message with the path of each value that differs. Of prose, only the numbers are compared."""
    for leaf_path, key, actual_leaf, expected_leaf in iterate_leaves(actual, expected, path):
        if is_prose(key, expected_leaf) and isinstance(actual_leaf, str) and actual_leaf:
            numbers = extract_numbers(actual_leaf), extract_numbers(expected_leaf)
            yield from find_differences(*numbers, f"{leaf_path} (numbers)", rtol)
            continue
        if {type(actual_leaf), type(expected_leaf)} in ({float}, {int, float}):
            atol = 0 if "pvalue" in key else rtol * ATOL_FACTOR
            is_equal = math.isclose(actual_leaf, expected_leaf, rel_tol=rtol, abs_tol=atol)
        else:
            is_equal = type(actual_leaf) is type(expected_leaf) and actual_leaf == expected_leaf
        if not is_equal:
            yield f"{leaf_path}: actual {actual_leaf!r}, expected {expected_leaf!r}"
