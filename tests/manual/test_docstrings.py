"""Every example in a docstring runs, and everything public is documented."""

import doctest
import importlib.util
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pplci
from tests.support.paths import ROOT

PUBLIC = sorted(set(pplci.__all__) - {"__version__"})


def find_modules_with_examples():
    """Found from their text, so that collecting these tests imports nothing heavy."""
    for module in pkgutil.walk_packages(pplci.__path__, "pplci."):
        if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8"):
            yield module.name


@pytest.mark.parametrize("module", list(find_modules_with_examples()))
def test_examples_run(module, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    docstrings = doctest.DocTestFinder().find(importlib.import_module(module), extraglobs={"pplci": pplci})
    report = []
    for number, docstring in enumerate(docstring for docstring in docstrings if docstring.examples):
        if docstring.name.endswith(".to_netcdf") and not importlib.util.find_spec("h5py"):
            continue
        # A user who copies a public example has only `pplci`. An internal one also sees its module's names.
        if docstring.name.removeprefix(f"{module}.").split(".")[0] in PUBLIC:
            docstring.globs = {"pplci": pplci, "__name__": "example"}
        shutil.copytree(ROOT / "examples", tmp_path / str(number) / "examples")
        monkeypatch.chdir(tmp_path / str(number))
        runner.run(docstring, out=report.append)
        plt.close("all")
    assert runner.tries
    assert not runner.failures, "".join(report)


def get_section(documented, *titles):
    """The text under these headings of a NumPy-style docstring."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(documented.__doc__ or ""), flags=re.MULTILINE)
    return "".join(text for title, text in zip(parts[::2], parts[1::2], strict=True) if title in titles)


def find_undocumented_parameters(documented):
    """A result class, which users do not build, describes its fields under Attributes."""
    try:
        parameters = inspect.signature(documented).parameters
    except ValueError:  # An exception takes whatever its built-in base takes.
        return set()
    if getattr(documented, "_is_protocol", False):
        return set()
    entries = re.findall(r"^\S[^:\n]*", get_section(documented, "Parameters", "Attributes"), re.MULTILINE)
    described = {name for entry in entries for name in re.findall(r"\w+", entry)}
    return {name for name in parameters if not name.startswith("_")} - described - {"self", "cls"}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example(name):
    assert ">>>" in get_section(getattr(pplci, name), "Examples")


@pytest.mark.parametrize("name", PUBLIC)
def test_signatures_of_methods_can_be_inspected(name):
    """An unquoted annotation that names a lazily imported type would raise NameError."""
    for _, method in inspect.getmembers(getattr(pplci, name), inspect.isfunction):
        assert inspect.signature(method).parameters.keys() >= set(method.__kwdefaults__ or ())


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_is_documented(name):
    assert not find_undocumented_parameters(getattr(pplci, name))


@pytest.mark.parametrize("name", PUBLIC)
def test_each_function_says_what_it_returns_and_each_method_has_a_docstring(name):
    public = getattr(pplci, name)
    if not inspect.isclass(public):
        assert get_section(public, "Returns")
        return
    methods = [key for key, value in vars(public).items() if inspect.isroutine(value) or isinstance(value, property)]
    assert not [key for key in methods if not key.startswith("_") and not inspect.getdoc(getattr(public, key))]
