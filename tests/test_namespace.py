"""The public names of the package."""

import ast
import inspect
from pathlib import Path

import pytest

import pplci

FUNCTIONS = ("effect", "effects", "compare", "check", "fit", "draw")


@pytest.mark.parametrize("verb", FUNCTIONS)
def test_each_function_suggests_its_options(verb):
    function = getattr(pplci, verb)
    assert inspect.isfunction(function)
    option = list(inspect.signature(function).parameters)[-1]
    with pytest.raises(pplci.PplciError, match=f"Did you mean '{option}'"):
        function(**{option + "s": None})


def test_type_checkers_see_the_names_that_are_loaded_on_first_use():
    tree = ast.parse(Path(pplci.__file__).with_suffix(".pyi").read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {alias.name for node in imports for alias in node.names} == set(pplci.__all__)
    assert all(hasattr(pplci, name) for name in pplci.__all__)
